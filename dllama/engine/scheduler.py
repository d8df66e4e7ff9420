"""Packs requests into steps: a row for each reply, and as much of the prompts as fits."""

import time
from collections import deque
from typing import TYPE_CHECKING, cast

from dllama.engine.images import Seen
from dllama.engine.pools import Lease, StatePools, last_border
from dllama.engine.requests import Answers, Request
from dllama.engine.spells import Spells
from dllama.engine.steps import Embeddings, Run, build_step
from dllama.errors import DllamaError, RequestFailed
from dllama.graph.pools import PAGE_POSITIONS
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.node.runner import Pipeline, Runner
from dllama.plan.footprint import largest_step, pipeline_chunk

if TYPE_CHECKING:
    from dllama.engine.speculation import Speculation

_LEAST_CHUNK = 32  # a prompt gets this many rows beside an older one, so a short one need not wait
_LONGEST_PAUSE = 0.25  # seconds for which a step's prompt rows should hold replies up


class Scheduler:
    def __init__(
        self,
        runner: Runner,
        embeddings: Embeddings,
        parallel: int,
        speculation: "Speculation | None" = None,
    ) -> None:
        self._embeddings, self._parallel, self._speculation = embeddings, parallel, speculation
        self._rows_beside_replies = USUAL_STEP_ROWS // 2
        self.requests: list[Request] = []  # the oldest first
        self.restart(runner)

    def restart(self, runner: Runner) -> None:
        """Goes on with empty pools: every request's context is computed again."""
        self._runner, self.pools = runner, StatePools(runner.spec.pools, runner.spec.step_rows)
        self._under_way: deque[dict[Request, Run]] = deque()
        self._spells = Spells()
        self._most_rows = largest_step(runner.spec, in_pipeline=runner.stages > 1)
        self._long_rows = _long_rows(runner)
        holdings = (holding for node in runner.holdings.values() for holding in node)
        self._head_on_gpu = any(holding.on_gpu and holding.shard.vocab for holding in holdings)
        self._logit_rows = min(runner.spec.logit_rows, self._most_rows)
        if runner.spec.config.is_encoder:  # no text is cut short to keep a row for a later one
            self._logit_rows += self._parallel
        for request in self.requests:
            request.lease = None
            self._evict(request)  # a draft model may have broken off in mid-step too

    def resume(self, runner: Runner) -> None:
        """Goes on with a runner whose nodes still hold the last one's state."""
        self._runner = runner
        if self._under_way:
            self.restart(runner)

    @property
    def overlaps(self) -> bool:
        """Steps are under way whose answers only `step` may take."""
        return bool(self._under_way)

    def wind_down(self) -> None:
        """No more steps start until those under way have ended."""
        self._spells.cut_short()

    def add(self, request: Request) -> None:
        if not request.done:
            self.requests.append(request)

    def remove(self, request: Request) -> None:
        if request in self.requests:
            self._evict(request)
            self.requests.remove(request)

    def step(self) -> None:
        active = self._admit()
        replies = [request for request in active if _unread(request) == 1]
        mixed = len(replies) < len(active)
        if self._runner.stages > 1 and len(replies) > 1 and not (mixed or self._speculation):
            self._step_pipeline(replies)
        elif self._under_way:
            self._finish_oldest()
        else:
            self._step_whole(active, replies)

    def _step_pipeline(self, replies: list[Request]) -> None:
        started = time.perf_counter()
        if self._spells.overlaps(len(replies), self.overlaps):
            rows = self._submit_some(replies)
            if not rows or len(self._under_way) == self._runner.stages:
                self._finish_oldest()
        elif self._under_way:
            rows = 0
            self._finish_oldest()
        else:
            rows = len(replies)
            self._step_whole(replies, replies)
        self._spells.record(rows, time.perf_counter() - started)

    def _submit_some(self, replies: list[Request]) -> int:
        """One stage's share of the replies, from those in no step yet. Returns how many."""
        busy = {run.lease for runs in self._under_way for run in runs.values()}
        free = [request for request in replies if request.lease not in busy]
        runs = self._reserve(free[: -(-len(replies) // self._runner.stages)], {})
        if batch := list(runs.values()):
            if not self._under_way:
                self._runner.collect()  # the steps of requests that were dropped
            step = build_step(self._runner.spec.pools, batch)
            holds = any(request.may_need_logits for request in runs)
            self._pipeline.submit_more(step, self._embeddings.of(batch), holds)
            self._under_way.append(runs)
        return len(batch)

    def _finish_oldest(self) -> None:
        if not self._under_way:  # all its requests were evicted
            return
        answers = Answers(self._runner, self._pipeline.collect_oldest)
        for row, (request, run) in enumerate(self._under_way.popleft().items()):
            if request.lease is run.lease:
                self._finish(request, run, answers, range(row, row + 1))
        self._pipeline.release()
        self._drop_unawaited()

    def _drop_unawaited(self) -> None:
        pairs = (pair for runs in self._under_way for pair in runs.items())
        if not any(request.lease is run.lease for request, run in pairs):
            self._under_way.clear()

    @property
    def _pipeline(self) -> Pipeline:
        return cast(Pipeline, self._runner)

    def _step_whole(self, active: list[Request], replies: list[Request]) -> None:
        mixed = len(replies) < len(active)
        if self._speculation and not mixed:
            most_rows = min(self._logit_rows, len(replies) + self.pools.guess_room)
            self._speculation.propose(replies, self._runner.spec.context, most_rows)
        started = time.perf_counter()
        runs = self._reserve_long(active) if mixed else None
        runs = runs or self._reserve(
            active, self._share_rows(active, len(replies)) if mixed else {}
        )
        if not (batch := list(runs.values())):  # its one image could not be read
            return
        step = build_step(self._runner.spec.pools, batch)
        self._runner.submit(step, self._embeddings.of(batch))
        for request, run in runs.items():
            if run.wanted and self._head_on_gpu:
                request.look_ahead()
        # Without wanted rows nothing is awaited, so a pipeline's stages overlap.
        answers = Answers(self._runner) if len(step.wanted) else None
        seconds, rows = time.perf_counter() - started, len(step.positions)
        if mixed and replies:
            self._pace(rows - len(replies), seconds)
        elif self._speculation and not mixed:
            self._speculation.record(rows, seconds)
        first = 0
        for request, run in runs.items():
            self._finish(request, run, answers, range(first, first + run.wanted))
            first += run.wanted
        if self._speculation:
            self._speculation.follow(step, runs)

    def _admit(self) -> list[Request]:
        """The requests that hold a lease. One that finds no room keeps the younger ones waiting."""
        active: list[Request] = []
        places = self._parallel - sum(1 for request in self.requests if request.lease)
        for request in self.requests:
            if not request.lease and places:
                fits = self._open(request, active)
                places = places - bool(request.lease) if fits else 0
            if request.lease:
                active.append(request)
        return active

    def _open(self, request: Request, older: list[Request]) -> bool:
        """False if room is short. It also waits while an older one computes a page of its own."""
        tokens, reusable = request.tokens, request.first_wanted * request.shares_prefix
        shares, salts = request.shares_prefix, request.images.salts if request.images else {}
        lease = self.pools.open(tokens, reusable, request.prompt_length, shares, salts)
        promised = [(other.lease, len(other.tokens)) for other in older if other.lease]
        fits = not older or self.pools.has_room([*promised, (lease, len(tokens))])
        if not fits or any(_promises(other, tokens, lease, reusable) for other in older):
            self.pools.close(lease)
            return fits
        if request.reused_tokens is None:
            request.reused_tokens = lease.filled
        request.lease = lease
        return True

    def _share_rows(self, active: list[Request], replies: int) -> dict[Request, int]:
        """The rows of each prompt: a few for every one, and the rest for the oldest."""
        if self._runner.spec.config.is_encoder:
            return _whole_texts(active)
        rows = {request: 0 for request in active if _unread(request) > 1}
        allowed = USUAL_STEP_ROWS if replies else self._runner.spec.step_rows
        spare = min(self._prompt_rows(active, replies), min(self._most_rows, allowed) - replies)
        for most in (_LEAST_CHUNK, allowed):
            for request, given in rows.items():
                rows[request] = min(_unread(request), most, given + spare)
                spare -= rows[request] - given
        return _with_whole_images(rows, allowed - replies)

    def _prompt_rows(self, active: list[Request], replies: int) -> int:
        if replies:
            return self._rows_beside_replies
        if self._runner.stages == 1:
            return self._runner.spec.step_rows
        prompt = max(len(request.tokens) - (request.reused_tokens or 0) for request in active)
        return pipeline_chunk(self._runner.spec, prompt, self._runner.stages)

    def _pace(self, prompt_rows: int, seconds: float) -> None:
        if prompt_rows >= _LEAST_CHUNK:
            chunks = int(prompt_rows * _LONGEST_PAUSE / max(seconds, 1e-6)) // _LEAST_CHUNK
            self._rows_beside_replies = min(max(chunks, 2) * _LEAST_CHUNK, USUAL_STEP_ROWS)

    def _reserve_long(self, active: list[Request]) -> dict[Request, Run] | None:
        """A long step of the oldest prompt, unless it would hold up a reply or a short prompt."""
        request, lease, sizes = active[0], active[0].lease, self._long_rows
        if not (sizes and lease) or min(map(_unwanted, active)) < sizes.start:
            return None
        rows = min(_unwanted(request), sizes[-1])
        while not self.pools.reserve(lease, lease.filled + rows):  # nobody is evicted for it
            if (rows := rows // 2) < sizes.start:
                return None
        self.pools.reserve_snapshots(lease)
        tokens = request.tokens[lease.filled : lease.filled + rows]
        run = Run(lease, lease.filled, tokens, 0, request.temperature, 0, text=request.tokens)
        return {request: run._replace(images=request.images)}

    def _reserve(self, active: list[Request], rows: dict[Request, int]) -> dict[Request, Run]:
        """Room goes to every request's own rows, then to snapshots, and last to drafts."""
        runs: dict[Request, Run] = {}
        wanted_rows, allowed = 0, self._logit_rows - len(active)  # a row is kept for each later one
        for request in active:
            allowed += 1
            lease, first_wanted = request.lease, request.first_wanted
            if lease is None:
                continue
            most_wanted = max(min(request.most_wanted, allowed) - wanted_rows, 1)
            start = lease.filled
            stop = min(start + rows.get(request, 1), first_wanted + most_wanted)
            seen = self._look(request, start, stop) if request.images else ()
            if stop == start or request.done or not self._make_room(request, lease, stop):
                request.draft = []
                continue
            wanted, tokens = max(stop - first_wanted, 0), request.tokens[start:stop]
            settings = request.temperature, request.candidates, request.second_text
            sequence = request.tokens, request.images, seen
            runs[request] = Run(lease, start, tokens, wanted, *settings, *sequence)
            wanted_rows += wanted
        if rows:
            for run in runs.values():
                self.pools.reserve_snapshots(run.lease)
        elif self._speculation:
            runs = {request: self._with_draft(request, run) for request, run in runs.items()}
        return runs

    def _look(self, request: Request, start: int, stop: int) -> Seen:
        """The tower is apart from the model, so its failure ends only this request."""
        try:
            return request.images.seen(start, stop) if request.images and start < stop else ()
        except DllamaError as error:
            request.fail(error)
            self.remove(request)
            return ()

    def _with_draft(self, request: Request, run: Run) -> Run:
        if not request.draft:
            return run
        del request.draft[self.pools.reserve_guesses(run.lease, len(request.draft)) :]
        return run._replace(tokens=run.tokens + request.draft, wanted=1 + len(request.draft))

    def _make_room(self, request: Request, lease: Lease, positions: int) -> bool:
        """The youngest requests give up their leases, so that the oldest always gets on."""
        while not self.pools.reserve(lease, positions):
            youngest = next(other for other in reversed(self.requests) if other.lease)
            if youngest is request:
                return False
            self._evict(youngest)
        return True

    def _finish(self, request: Request, run: Run, answers: Answers | None, rows: range) -> None:
        try:
            if answers and rows:
                request.take(answers, rows)
        except RequestFailed as error:
            request.fail(error)
        else:
            filled = run.start + len(run.tokens)
            if request.draft:
                request.draft, filled = [], len(request.tokens) - 1
            self.pools.advance(run.lease, request.tokens, filled)
        if request.done:
            self.remove(request)

    def _evict(self, request: Request) -> None:
        if request.lease:
            self.pools.close(request.lease)
        request.lease, request.draft = None, []
        self._drop_unawaited()
        if self._speculation:
            self._speculation.forget(request)


def _unread(request: Request) -> int:
    """Its tokens whose state is not stored yet."""
    return len(request.tokens) - (request.lease.filled if request.lease else 0)


def _unwanted(request: Request) -> int:
    """Those before the first whose logits it wants, and before its next image."""
    start, stop = request.lease.filled if request.lease else 0, request.first_wanted
    tiles = request.images.within(start, stop) if request.images else ()
    return min((tile.start for tile in tiles), default=stop) - start


def _with_whole_images(rows: dict[Request, int], most: int) -> dict[Request, int]:
    """A run ends before an image that sees all of itself or, where there is room, after it."""
    cut = {}
    for request, count in rows.items():
        start = request.lease.filled if request.lease else 0
        if count and request.images and (tile := request.images.cut_by(start + count)):
            rows[request], cut[request] = max(tile.start - start, 0), tile.stop - start
    for request, whole in cut.items():
        if sum(rows.values()) - rows[request] + whole <= most:
            rows[request] = whole
    return rows


def _long_rows(runner: Runner) -> range:
    """The sizes of long step that some node gains by. The others cut it up for themselves."""
    holdings = runner.holdings.values() if runner.spec.long_rows else ()
    spans = [holding.long_rows for node in holdings for holding in node if holding.long_rows]
    least, stop = min((s.start for s in spans), default=0), max((s.stop for s in spans), default=0)
    return range(max(least, 2), min(stop, runner.spec.long_rows + 1))


def _whole_texts(requests: list[Request]) -> dict[Request, int]:
    """The oldest, however long, and each later one that still fits."""
    rows: dict[Request, int] = {}
    spare = USUAL_STEP_ROWS
    for request in requests:
        rows[request] = _unread(request) if _unread(request) <= spare or not rows else 0
        spare -= rows[request]
    return rows


def _promises(request: Request, tokens: list[int], found: Lease, reusable: int) -> bool:
    """Whether it has yet to compute, and will then share, more of these tokens than were found.

    If so, the last border that the two have in common is marked for a snapshot.
    """
    lease, own = request.lease, request.tokens
    if not (lease and lease.shared):
        return False
    unlike = (page * PAGE_POSITIONS for page, _ in lease.salts.items() ^ found.salts.items())
    end = last_border(max(found.filled, lease.filled)) + PAGE_POSITIONS
    limit = min(reusable, len(own), *unlike)
    if end > limit or own[:end] != tokens[:end]:
        return False
    while (stop := end + PAGE_POSITIONS) <= limit and own[end:stop] == tokens[end:stop]:
        end = stop
    lease.marks.add(end)
    return True
