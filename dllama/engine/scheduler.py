"""Packs requests into steps: a row for each, and as much of the oldest prompts as fits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dllama.engine.pages import GONE, KvPages, PageTable
from dllama.engine.requests import Answers, Request
from dllama.graph.blocks import Floats, Ints
from dllama.graph.step import MAX_STEP_ROWS, Step
from dllama.node.runner import Runner
from dllama.plan.choose import pipeline_chunk

_MAX_RUNNING = 32


class _Run(NamedTuple):
    """A request's rows in one step."""

    request: Request
    table: PageTable
    start: int
    stop: int


class Scheduler:
    def __init__(self, runner: Runner, embed: Callable[[Sequence[int]], Floats]) -> None:
        self._embed = embed
        self.requests: list[Request] = []  # the oldest first
        self.restart(runner)

    def restart(self, runner: Runner) -> None:
        """Goes on with an empty KV cache: every request's context is computed again."""
        self._runner, self._pages = runner, KvPages(runner.spec)
        for request in self.requests:
            request.table = None

    def add(self, request: Request) -> None:
        if not request.done:
            self.requests.append(request)

    def remove(self, request: Request) -> None:
        if request in self.requests:
            self._evict(request)
            self.requests.remove(request)

    def step(self) -> None:
        runs = self._schedule()
        step, answer_rows = _build_step(runs)
        tokens = [token for run in runs for token in run.request.tokens[run.start : run.stop]]
        self._runner.submit(step, self._embed(tokens))
        # Without wanted rows nothing is awaited, so a pipeline's stages overlap.
        answers = Answers(self._runner) if len(step.wanted) else None
        for (request, table, _, stop), rows in zip(runs, answer_rows, strict=True):
            if answers and rows:
                request.take(answers, rows)
            self._pages.advance(table, request.tokens, stop, request.shares_prefix)
            if request.done:
                self.remove(request)

    def _schedule(self) -> list[_Run]:
        runs: list[_Run] = []
        active = self.requests[:_MAX_RUNNING]
        spare = self._step_rows() - len(active)  # each request has one row for certain
        for index, request in enumerate(active):
            table = request.table or self._admit(request)
            if table is None:
                break
            stop = min(
                len(request.tokens),
                table.filled + 1 + max(spare, 0),
                request.first_wanted + request.most_wanted,
            )
            if not self._reserve(table, stop, younger=active[index + 1 :]):
                break
            spare -= stop - table.filled - 1
            runs.append(_Run(request, table, table.filled, stop))
        return runs

    def _step_rows(self) -> int:
        if self._runner.stages == 1:
            return MAX_STEP_ROWS
        prompt = max(len(r.tokens) - (r.reused_tokens or 0) for r in self.requests)
        return min(pipeline_chunk(prompt, self._runner.stages), MAX_STEP_ROWS)

    def _admit(self, request: Request) -> PageTable | None:
        table = self._pages.open(request.tokens, request.first_wanted * request.shares_prefix)
        if not self._pages.has_room(table, len(request.tokens)):
            self._pages.close(table)
            return None
        if request.reused_tokens is None:
            request.reused_tokens = table.filled
        request.table = table
        return table

    def _reserve(self, table: PageTable, positions: int, younger: list[Request]) -> bool:
        """The youngest requests give up their pages, so that the oldest always gets on."""
        while not self._pages.reserve(table, positions):
            if not younger:
                return False
            self._evict(younger.pop())
        return True

    def _evict(self, request: Request) -> None:
        if request.table:
            self._pages.close(request.table)
            request.table = None


def _padded(tables: Sequence[list[int]]) -> Ints:
    width = max(map(len, tables))
    return np.array([table + [GONE] * (width - len(table)) for table in tables], np.int32)


def _build_step(runs: Sequence[_Run]) -> tuple[Step, list[range]]:
    """The step, and which of its answers each run owns."""
    positions: list[int] = []
    sequences: list[int] = []
    wanted: list[int] = []
    temperatures: list[float] = []
    answer_rows, candidates = [], 0
    for index, (request, _, start, stop) in enumerate(runs):
        positions += range(start, stop)
        sequences += [index] * (stop - start)
        count = max(stop - request.first_wanted, 0)
        answer_rows.append(range(len(wanted), len(wanted) + count))
        wanted += range(len(positions) - count, len(positions))
        temperatures += [request.temperature] * count
        candidates = max(candidates, request.candidates if count else 0)
    pages = _padded([run.table.pages for run in runs])
    windowed = runs[0].table.window_pages
    step = Step(
        np.array(positions, np.int32),
        np.array(sequences, np.int32),
        pages,
        _padded([run.table.window_pages for run in runs]) if windowed else pages,
        np.array(wanted, np.int32),
        np.array(temperatures, np.float32),
        candidates,
    )
    return step, answer_rows
