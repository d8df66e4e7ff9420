"""Hands out a model's pages and slots, and keeps them for later sequences that begin alike."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dllama.engine.ids import IdPool
from dllama.engine.slots import SlotPool
from dllama.graph.pools import NO_ID, PAGE_POSITIONS, Pool
from dllama.graph.step import USUAL_STEP_ROWS

# A template may rewrite this many of a prompt's last tokens, which open the reply, next turn.
_GENERATION_PROMPT = 32
_REMEMBERED_KEYS = 1 << 16
Salts = Mapping[int, bytes]  # by a page's number: what else decides its state, such as an image


@dataclass(slots=True, eq=False)
class Lease:
    """What one sequence holds. A *border* is a count of positions that fills whole pages."""

    pages: dict[int, list[int]]  # by the pool's place in the model's
    keys: list[bytes]  # of the leading full pages
    filled: int  # positions whose state is stored, and final
    reserved: int  # positions that have room
    shared: bool  # others may reuse what it computes
    slots: dict[int, int] = field(default_factory=dict)  # by the positions that the state has seen
    marks: set[int] = field(default_factory=set)  # borders at which a snapshot is favoured
    passing: bytes = b""  # the key of its latest snapshot at any other border
    salts: Salts = field(default_factory=dict)


def last_border(positions: int) -> int:
    return positions - positions % PAGE_POSITIONS


def _pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


def _next_key(keys: list[bytes], tokens: Sequence[int], salts: Salts) -> bytes:
    """The state at a border depends on every token up to there."""
    start = len(keys) * PAGE_POSITIONS
    own = array("i", tokens[start : start + PAGE_POSITIONS]).tobytes() + salts.get(len(keys), b"")
    return hashlib.blake2b(b"".join(keys[-1:]) + own, digest_size=16).digest()


class _PagePool(IdPool):
    def __init__(self, pool: Pool, step_rows: int) -> None:
        super().__init__(pool.size)
        self.window, self._step_rows = pool.window, step_rows

    def first_visible(self, position: int) -> int:
        return max(position + 1 - self.window, 0) // PAGE_POSITIONS if self.window else 0

    def has_visible(self, keys: Sequence[bytes], count: int) -> bool:
        """Whether a sequence could go on after that many pages."""
        first = self.first_visible(count * PAGE_POSITIONS)
        return all(key in self.cached for key in keys[first:count])

    def has_room(self, pages: int) -> bool:
        if self.window:  # prompts hold only a few at a time
            pages = min(pages, _pages_for(self.window + self._step_rows) + 1)
        return pages <= self.available


class StatePools:
    """For each step: `reserve`, perhaps `reserve_snapshots` and `reserve_guesses`, then `advance`.

    Every device runs steps in order, so a step counts as done once it is submitted. If one breaks
    off, its leases can only be closed.
    """

    def __init__(self, pools: Sequence[Pool], step_rows: int = USUAL_STEP_ROWS) -> None:
        paged = ((index, pool) for index, pool in enumerate(pools) if pool.kind == "pages")
        self._paged = {index: _PagePool(pool, step_rows) for index, pool in paged}
        self._windowed = [(i, pool) for i, pool in self._paged.items() if pool.window]
        self._unwindowed = [pool for pool in self._paged.values() if not pool.window]
        # Slot pools all need the same ids at the same times.
        sizes = [pool.size for pool in pools if pool.kind == "slots"]
        self._slots = SlotPool(min(sizes)) if sizes else None
        self._seen: dict[bytes, None] = {}  # keys, where no pool has a page for each

    @property
    def used_share(self) -> float:
        """Of the fullest pool."""
        pools = [*self._paged.values(), self._slots]
        return max((1 - pool.available / pool.size for pool in pools if pool), default=0.0)

    @property
    def guess_room(self) -> int:
        """How many guessed rows the slots allow."""
        return self._slots.spare if self._slots else USUAL_STEP_ROWS

    def open(
        self,
        tokens: Sequence[int],
        reusable: int,
        prompt: int,
        shared: bool = True,
        salts: Salts | None = None,
    ) -> Lease:
        """Holds as many of the first `reusable` positions as are cached. `prompt` is its length."""
        keys = self._known_keys(tokens, reusable if shared else 0, salts or {})
        known = count = len(keys)
        while count and not self._can_resume(keys, count):
            count -= 1
        filled = count * PAGE_POSITIONS
        lease = Lease({}, keys[:count], filled, filled, shared, salts=salts or {})
        for index, pool in self._paged.items():
            first = pool.first_visible(filled)
            visible = [pool.share(pool.cached[key]) for key in lease.keys[first:]]
            lease.pages[index] = [NO_ID] * first + visible
        if self._slots and shared:
            if count:
                lease.slots[filled] = self._slots.share(self._slots.cached[lease.keys[-1]])
            # Where two texts part, as after a system prompt, a third is likely to.
            places = filled, known * PAGE_POSITIONS, prompt - _GENERATION_PROMPT, prompt - 1
            lease.marks = {last_border(place) for place in places if place >= PAGE_POSITIONS}
        return lease

    def has_room(self, demands: Sequence[tuple[Lease, int]]) -> bool:
        """For each of these leases to reach that many positions."""
        pages = sum(_pages_for(stop) - _pages_for(lease.reserved) for lease, stop in demands)
        slots = sum(self._lacks_slot(lease) for lease, _ in demands)
        return all(pool.has_room(pages) for pool in self._paged.values()) and (
            not self._slots or slots <= self._slots.available
        )

    def reserve(self, lease: Lease, stop: int) -> bool:
        """For a run from `lease.filled` to `stop`, wholly or not at all."""
        slots = self._slots
        if slots and self._lacks_slot(lease) and not slots.available:
            return False
        if not self._extend(lease, stop):
            return False
        if slots:
            if lease.filled in lease.marks:
                slots.favour(lease.keys[-1])
            lease.slots[stop] = slots.successor(lease.slots.get(lease.filled, NO_ID))
        return True

    def reserve_snapshots(self, lease: Lease) -> None:
        """For the marks inside its run. Call it once every run of the step has its own slot."""
        if self._slots:
            for mark in sorted(lease.marks):
                if lease.filled < mark < lease.reserved and self._slots.available:
                    lease.slots[mark] = self._slots.take()

    def reserve_guesses(self, lease: Lease, count: int) -> int:
        """For up to `count` more rows, after any of which it may go on. Returns how many."""
        last, count = lease.reserved, min(count, self.guess_room)
        if not count or not self._extend(lease, last + count):
            return 0
        if self._slots:
            slots = lease.slots
            slots |= {last + 1 + index: self._slots.take() for index in range(count)}
            if last > lease.filled and slots[last] == slots.get(lease.filled):
                # Only a run's last row may overwrite the slot that it starts from.
                slots[last], slots[last + count] = slots[last + count], slots[last]
        return count

    def advance(self, lease: Lease, tokens: Sequence[int], filled: int) -> None:
        """Makes that many positions final, and gives back what was reserved for wrong guesses."""
        if filled < lease.reserved:
            self._trim(lease, filled)
        while lease.shared and len(lease.keys) < filled // PAGE_POSITIONS:
            self._publish_page(lease, _next_key(lease.keys, tokens, lease.salts))
        for index, pool in self._windowed:
            pages = lease.pages[index]
            for number in range(pool.first_visible(lease.filled), pool.first_visible(filled)):
                pool.release(pages[number])
                pages[number] = NO_ID
        if self._slots:
            self._settle_slots(self._slots, lease, filled)
        lease.filled = filled

    def close(self, lease: Lease) -> None:
        self._trim(lease, 0)
        while self._slots and lease.slots:
            self._slots.release(lease.slots.popitem()[1])

    def _known_keys(self, tokens: Sequence[int], positions: int, salts: Salts) -> list[bytes]:
        """Of the leading pages that have been computed before."""
        caches = [pool.cached for pool in self._unwindowed]
        keys: list[bytes] = []
        while len(keys) < positions // PAGE_POSITIONS:
            key = _next_key(keys, tokens, salts)
            if not (all(key in cache for cache in caches) if caches else key in self._seen):
                break
            keys.append(key)
        return keys

    def _can_resume(self, keys: Sequence[bytes], count: int) -> bool:
        if self._slots and keys[count - 1] not in self._slots.cached:
            return False
        return all(pool.has_visible(keys, count) for _, pool in self._windowed)

    def _lacks_slot(self, lease: Lease) -> bool:
        slot = lease.slots.get(lease.filled, NO_ID)
        return self._slots is not None and not self._slots.has_one_user(slot)

    def _extend(self, lease: Lease, positions: int) -> bool:
        if missing := _pages_for(positions) - _pages_for(lease.reserved):
            if any(missing > pool.available for pool in self._paged.values()):
                return False
            for index, pool in self._paged.items():
                lease.pages[index] += [pool.take() for _ in range(missing)]
        lease.reserved = positions
        return True

    def _trim(self, lease: Lease, positions: int) -> None:
        lease.reserved, kept = positions, _pages_for(positions)
        for index, pool in self._paged.items():
            # Last pages first: they are then evicted before the prefix that they depend on.
            while len(lease.pages[index]) > kept:
                if (page := lease.pages[index].pop()) != NO_ID:
                    pool.release(page)

    def _publish_page(self, lease: Lease, key: bytes) -> None:
        for index, pool in self._paged.items():
            pool.publish(lease.pages[index][len(lease.keys)], key)
        lease.keys.append(key)
        if not self._unwindowed:
            self._seen[key] = None
            if len(self._seen) > _REMEMBERED_KEYS:
                del self._seen[next(iter(self._seen))]

    def _settle_slots(self, pool: SlotPool, lease: Lease, filled: int) -> None:
        """A state at a border becomes a snapshot where it lies: the next run writes another."""
        for position, slot in sorted(lease.slots.items()):
            if lease.shared and lease.filled < position <= filled and not position % PAGE_POSITIONS:
                key = lease.keys[position // PAGE_POSITIONS - 1]
                pool.drop_unless_favoured(lease.passing)
                lease.passing = b"" if key in pool.cached else key
                pool.publish(slot, key)
                if position in lease.marks:
                    pool.favour(key)
                    lease.passing = b""
            if position != filled:
                pool.release(lease.slots.pop(position))
