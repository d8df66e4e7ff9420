"""Decides on a plan for the nodes that are there: the user's, as far as they can hold it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from dllama import storage
from dllama.cluster.messages import Offer
from dllama.cluster.options import ClusterOptions
from dllama.cluster.root_mesh import RootMesh
from dllama.cluster.survey import Surveyor, untimed
from dllama.errors import NoRoom, UsageError, WorkerFull
from dllama.graph.shard import Shard
from dllama.models.decoder import stored_key
from dllama.models.spec import ModelSpec
from dllama.node.layout import Memory
from dllama.node.room import tell_giving_way
from dllama.node.runner import ROOT
from dllama.plan.choose import Planner
from dllama.plan.costs import Costs, total
from dllama.plan.cut import Split, cut_model
from dllama.plan.fitting import Plan, fit_context, least_wanted, next_smaller
from dllama.plan.overlap import uncut_rows
from dllama.plan.quartering import quartered
from dllama.plan.survey import Capacity, Survey


@dataclass(frozen=True)
class Decision:
    names: list[str]  # by rank, as are the offers, the shards and the plan's shares
    offers: list[Offer]
    plan: Plan
    spec: ModelSpec
    shards: list[Shard]
    survey: Survey | None  # None where nothing had to be measured
    overrules: bool = False  # the user's split or shares, which did not fit
    uncut_rows: int = 0  # a step of up to so many has no micro-batches

    @property
    def held(self) -> dict[str, Shard]:
        pairs = zip(self.names, self.shards, strict=True)
        return {name: shard for name, shard in pairs if not shard.is_empty}

    @property
    def memory(self) -> dict[str, Memory]:
        nodes = zip(self.names, self.shards, self.offers, strict=True)
        return {
            name: Memory.of(self.spec, shard, offer.capacity, name == ROOT)
            for name, shard, offer in nodes
        }


class _Wish(NamedTuple):
    """What is settled before anything is timed."""

    split: Split | None
    shares: tuple[float, ...] | None
    ranks: list[int]  # that may get a share

    def plan(self, nodes: int) -> Plan | None:
        """None if it takes measurements."""
        if not self.split and len(self.ranks) > 1:
            return None
        equal = tuple((rank in self.ranks) / len(self.ranks) for rank in range(nodes))
        return Plan(self.split or "tensor", self.shares or equal)

    def capacities(self, offers: Sequence[Offer]) -> list[Capacity]:
        return [
            offer.capacity if self.shares or rank in self.ranks else Capacity(0, 0)
            for rank, offer in enumerate(offers)
        ]


class Decider:
    def __init__(self, spec: ModelSpec, options: ClusterOptions, surveyor: Surveyor) -> None:
        self._options, self._surveyor = options, surveyor
        self._wanted = self._best = spec  # as it was asked for, and the most that was ever loaded
        self._known: set[str] = set()
        self._last: Decision | None = None
        self._proposed = spec  # what the nodes were last asked to hold, or to be timed with
        self._asked: tuple[str, ...] = ()
        self._ceilings: dict[tuple[str, ...], ModelSpec] = {}  # for nodes that had no room

    def decide(self, mesh: RootMesh, strict: bool, time_all: bool = False) -> Decision:
        """If `strict`, a split or shares that do not fit are an error."""
        names, fixed, self._asked = mesh.names, self._options.fixed_context, tuple(mesh.names)
        # Only a new node can add to the context of a loaded model.
        most = self._best if self._known.issuperset(names) else self._wanted
        most = self._ceilings.get(self._asked, most)
        least = self._least(most)
        self._proposed = replace(least, few_logits=True)  # as a node is timed
        wishes, offers = list(self._wishes(names)), []
        wish = wishes[0]
        if not strict:
            offers = self._surveyor.offers(mesh, least)
            wish = self._roomiest(wishes, least, offers, names)
        plan, survey = wish.plan(len(names)), None
        if time_all or plan is None:
            timed = range(len(names)) if time_all else wish.ranks
            offers = self._surveyor.offers(mesh, least, timed)
            survey = self._surveyor.survey(mesh, wish.capacities(offers), timed)
            if not (plan and wish.split):
                plan = self._choose(Planner(least, survey), least, wish, names)
        offers = offers or self._surveyor.offers(mesh, least)
        shards, asked = cut_model(most, plan.split, plan.shares), self._options
        capacities = [offer.capacity for offer in offers]
        loaded = self._still_loaded(names, shards)
        spec = fit_context(most, plan, capacities, names, fixed, loaded)
        # Quarters take more room, and a node would load its shard again for them.
        if self._asked not in self._ceilings and (not loaded or loaded.in_quarters):
            spec, shards = quartered(spec, plan, shards, capacities)
        overrules = bool(asked.split or asked.shares) and not (wish.split or wish.shares)
        self._proposed = spec
        nodes = enumerate(zip(shards, capacities, strict=True))
        sharing = {rank: (s, c) for rank, (s, c) in nodes if s.reduces and not s.is_empty}
        links = (link for _, link in self._surveyor.links_among(mesh, sharing))
        uncut = uncut_rows(spec, [*sharing.values()], links)
        return Decision(names, offers, plan, spec, shards, survey, overrules, uncut)

    def give_way(self, refusal: NoRoom | WorkerFull, needed: bool) -> bool:
        """Whether a smaller plan is left. Only a `needed` worker may cost a useful context."""
        is_optional = isinstance(refusal, WorkerFull) and not needed
        shortest = self._least(self._proposed).context if is_optional else 0
        smaller = next_smaller(self._proposed, self._options.fixed_context)
        if not smaller or smaller.context < shortest:
            return False
        tell_giving_way(self._proposed, smaller, refusal)
        self._ceilings[self._asked] = smaller
        return True

    def forget_ceilings(self) -> None:
        self._ceilings.clear()

    def loaded(self, decision: Decision) -> None:
        new, best = decision.spec, self._best
        if self._last is None or (new.context, new.sequences) > (best.context, best.sequences):
            self._best = new.unplanned()
        self._known.update(decision.names)
        self._last = decision

    def _least(self, most: ModelSpec) -> ModelSpec:
        """Once a model is loaded, requests count on its context."""
        shorter = min(self._best, most, key=lambda spec: spec.context)
        return least_wanted(shorter, self._options.fixed_context or self._last is not None)

    def _still_loaded(self, names: Sequence[str], shards: Sequence[Shard]) -> ModelSpec | None:
        """The last plan's, if a node could keep its shard."""
        if (last := self._last) is None:
            return None
        before = cut_model(last.spec.unplanned(), last.plan.split, last.plan.shares)
        same = set(zip(names, shards, strict=True)) & set(zip(last.names, before, strict=True))
        return last.spec if any(not shard.is_empty for _, shard in same) else None

    def _wishes(self, names: list[str]) -> Iterator[_Wish]:
        """The user's; then any plan that spares the nodes with a share of 0; then any at all."""
        options, everyone = self._options, list(range(len(names)))
        if options.shares is None:
            yield _Wish(options.split, None, everyone)
            if options.split:
                yield _Wish(None, None, everyone)
            return
        given = dict(zip([ROOT, *(options.addresses or ())], options.shares, strict=True))
        if ranks := [rank for rank in everyone if given[names[rank]]]:
            left = 1.0 if len(names) == len(given) else sum(given[name] for name in names)
            yield _Wish(options.split, tuple(given[name] / left for name in names), ranks)
            yield _Wish(None, None, ranks)
        if ranks != everyone:
            yield _Wish(None, None, everyone)

    def _roomiest(
        self, wishes: list[_Wish], least: ModelSpec, offers: list[Offer], names: list[str]
    ) -> _Wish:
        """The first that holds the context, or else the most of it. No node is timed for this."""
        contexts: list[tuple[int, _Wish]] = []
        capacities = [offer.capacity for offer in offers]
        for wish in wishes:
            plan = wish.plan(len(names))
            if plan is None:
                planner = Planner(least, untimed(wish.capacities(offers)))
                plan = planner.choose(wish.split, wish.shares, None)
            try:
                fitted = fit_context(least, plan, capacities, names, self._options.fixed_context)
            except UsageError:
                if wish is wishes[-1] and not contexts:
                    raise
                continue
            if fitted.context == least.context:
                return wish
            contexts.append((fitted.context, wish))
        return max(contexts, key=lambda pair: pair[0])[1]

    def _choose(self, planner: Planner, spec: ModelSpec, wish: _Wish, names: list[str]) -> Plan:
        for heir in self._heirs(names) if wish.shares is None else ():
            if planner.choose(wish.split, None, heir) == heir:
                return heir
        key = stored_key(spec.config), spec.formats, names, wish.split, wish.shares
        plan = planner.choose(wish.split, wish.shares, storage.recall("plans", key, Plan))
        storage.remember("plans", key, plan)
        return plan

    def _heirs(self, names: list[str]) -> Iterator[Plan]:
        """The last plan, with each missing node's part given to a neighbour: the rest stay put."""
        last = self._last
        if last is None or not set(names) <= set(last.names):
            return
        shares = dict(zip(last.names, last.plan.shares, strict=True))
        if last.plan.split == "pipeline":  # borders stay only under the shares that they really cut
            costs = Costs(last.spec)
            for name, shard in last.held.items():
                shares[name] = total(costs.blocks(shard)).held + costs.head(shard.vocab).held
        holders, whole = list(last.held), sum(shares[name] for name in last.held)
        for order in (holders, holders[::-1]):
            parts, owed, heir = dict.fromkeys(names, 0.0), 0.0, None
            for name in order:
                owed += shares[name] / whole
                if name in parts:
                    parts[name], owed, heir = owed, 0.0, name
            if heir:
                parts[heir] += owed
                yield Plan(last.plan.split, tuple(parts.values()))
