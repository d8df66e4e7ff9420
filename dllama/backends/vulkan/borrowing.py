"""A program that also runs a node's long steps, with matrices that it borrows from the CPU."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from dllama.backends import bulk
from dllama.backends.program import Lender, PageLender
from dllama.backends.vulkan.api import Handle
from dllama.backends.vulkan.commands import Recording
from dllama.backends.vulkan.loans import Loans
from dllama.backends.vulkan.lowering import lower
from dllama.backends.vulkan.page_copies import PageCopies
from dllama.backends.vulkan.program import Replay, VulkanProgram, rows_of
from dllama.backends.vulkan.script import CpuTurn, PageTurn, Pause, Routed
from dllama.backends.vulkan.step_data import Bucket
from dllama.backends.vulkan.weights import Loan
from dllama.errors import DllamaError
from dllama.graph.arrays import Floats
from dllama.graph.step import Step


class _Stretch(NamedTuple):
    """What runs between two pauses."""

    after: Pause | None
    submissions: list[Handle]


class _LongReplay(Replay):
    stretches: list[_Stretch]


class BorrowingProgram(VulkanProgram):
    """Implements `Borrower`, for a `BorrowingGraph`."""

    _loans: Loans | None = None
    _page_copies: PageCopies | None = None

    def begin_long(self, step: Step, lender: Lender) -> None:
        self.wait()
        self._long_step = step
        key = len(self._graph.segments) - 1, True
        self._replay = self._replays.get(self._bucket, {}).get(key) or self._record_long(lender)
        self._replays.setdefault(self._bucket, {})[key] = self._replay
        if not self._page_copies:
            self._page_copies = PageCopies(self._graph, self._device, self._runner, self._pools)
        self._page_copies.reserve(step)

    def run_long(
        self, x: Floats, on_cpu: Callable[[int, Mapping[str, Floats]], None], pages: PageLender
    ) -> Floats:
        replay, runner, started = self._replay, self._runner, time.perf_counter()
        loans, copies = self._loans, self._page_copies
        assert isinstance(replay, _LongReplay) and loans and copies
        bulk.copy(replay.inputs[0][: self._rows], x)
        cpu_seconds = 0.0
        with copies.step(self._long_step, pages), loans.step(runner):
            for after, submissions in replay.stretches:
                match after:
                    case Loan():
                        loans.deliver()
                    case Routed(batches):
                        loans.expect_choices(batches)
                    case PageTurn(op, returns=True):
                        copies.give_back(op)
                    case PageTurn(op):
                        copies.bring(op)
                    case CpuTurn(segment):
                        loans.fill_ring()
                        copies.settle()
                        runner.drain()
                        cpu_seconds -= time.perf_counter()
                        on_cpu(segment, self._views(after, self._bucket))
                        cpu_seconds += time.perf_counter()
                runner.enqueue(submissions)
            copies.settle()
            runner.drain()
        if self._profiling:
            timed = self._add_timings(replay.recording)
            self._seconds["borrowing"] += time.perf_counter() - started - cpu_seconds - timed
        return replay.output[: self._rows]

    def stop_borrowing(self) -> None:
        with suppress(DllamaError):
            self._runner.wait()
        self._forget()
        self._memory.drop_scratch()
        self._close_loans()

    def close(self) -> None:
        with suppress(DllamaError):
            self._runner.wait()
        self._close_loans()
        super().close()

    def _close_loans(self) -> None:
        if self._loans:
            self._loans.close()
            self._loans = None
        if self._page_copies:
            self._page_copies.close()
            self._page_copies = None

    def _views(self, turn: CpuTurn, bucket: Bucket) -> dict[str, Floats]:
        return {name: rows_of(port, bucket.rows)[: self._rows] for name, port in turn.ports.items()}

    def _record_long(self, lender: Lender) -> _LongReplay:
        script = self._script()
        ports = lower(script, self._graph.segments[-1], sends_step=True)
        self._settle()
        order = [pause for _, pause in script.pauses if isinstance(pause, Loan)]
        if not self._loans:
            self._loans = Loans(self._graph, self._device, self._weights, self._tuning)
            if order:
                self._loans.open(lender, order, self._runner)
        assert order == self._loans.order
        self._device.pipelines.get(dispatch.kernel for dispatch in script.dispatches)  # all at once
        replay = _LongReplay(Recording(self._device), ports, self._bucket)
        replay.stretches = []
        pauses = [(0, None), *script.pauses, (len(script.dispatches), None)]
        try:
            for (start, after), (stop, _) in pairwise(pauses):
                own, limit = script.dispatches[start:stop], self._tuning.work_limit
                submissions = replay.recording.record(own, limit, self._profiling) if own else []
                replay.stretches.append(_Stretch(after, submissions))
        except BaseException:
            replay.recording.free()
            raise
        return replay
