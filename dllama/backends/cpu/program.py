"""A graph on the CPU: compiled once, then one native call a segment."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dllama.backends.cpu.compiler import NativeSegment, aim_at_router, compile_segments
from dllama.backends.cpu.lent_pages import page_views
from dllama.backends.cpu.library import NULL, Native, check, chosen_kernels, core, ffi, new, pointer
from dllama.backends.cpu.lowerings import LOWERINGS
from dllama.backends.cpu.resources import Resources
from dllama.backends.cpu.threads import Threads
from dllama.backends.cpu.weights import WeightStore
from dllama.backends.cpu.wire import Outbox
from dllama.backends.program import PageViews
from dllama.errors import DllamaError
from dllama.graph.arrays import Bytes, Floats
from dllama.graph.graph import Graph
from dllama.graph.long_steps import BorrowedAttend
from dllama.graph.passes import require_lowerings
from dllama.graph.step import MAX_CANDIDATES, Candidates, Step, last_seen


@dataclass(slots=True)
class Bound:
    """Runs any of a program's segments on some rows of the present step."""

    step: Native
    segments: Sequence[NativeSegment]
    threads: Threads
    kept_alive: object  # what the step points to

    def __call__(self, segment: int) -> None:
        ops = self.segments[segment].ops
        if status := core().dl_run(self.threads.machine, ops, len(ops), self.step):
            check(status)


class CpuProgram:
    """Implements `Program`. The calling thread is one of the `threads` that compute.

    Given another program's threads, it takes their instruction set and does not close them.
    """

    def __init__(self, graph: Graph, threads: int | Threads, isa: str | None = None) -> None:
        self._owns_threads = not isinstance(threads, Threads)
        if not isinstance(threads, Threads):
            threads = Threads(chosen_kernels(isa), threads)
        self.threads, count = threads, threads.count
        self.device = f"cpu ({threads.kernels.name}, {count} thread{'s' * (count != 1)})"
        require_lowerings(graph, LOWERINGS, self.device)
        resources = Resources(graph, threads.machine)
        self._open: Resources | None = resources
        self._segments = compile_segments(resources)
        self.weight_bytes = resources.weights.nbytes

        # The step is copied to arrays that stay put, which costs less than finding its addresses.
        self._most_rows = rows = resources.rows
        self._positions, self._sequences, self._wanted = np.zeros((3, rows), np.int32)
        self._ends = np.zeros((len(graph.pools), rows), np.int32)
        self._temperatures, self._log_sums = np.zeros((2, rows), np.float32)
        self._best_ids = np.zeros(rows * MAX_CANDIDATES, np.int32)
        self._best_logits = np.zeros(rows * MAX_CANDIDATES, np.float32)
        self._buffers = new("float *[]", [pointer(x) for x in resources.buffers.values()])
        self._tables = new("Table[]", len(graph.pools))
        fields = {
            "buffers": self._buffers,
            "tables": self._tables,
            "positions": pointer(self._positions),
            "sequences": pointer(self._sequences),
            "wanted": pointer(self._wanted),
            "temperatures": pointer(self._temperatures),
            "best_ids": pointer(self._best_ids),
            "best_logits": pointer(self._best_logits),
            "log_sums": pointer(self._log_sums),
            "exact": graph.exact,
        }
        self._step = new("Step *", fields)
        self._output: Floats = np.zeros((0, 0), np.float32)

    @property
    def _resources(self) -> Resources:
        if self._open is None or not self.threads.machine:
            raise DllamaError("The model is closed")
        return self._open

    @property
    def weights(self) -> WeightStore:
        """For a GPU to borrow."""
        return self._resources.weights

    def page(self, op: BorrowedAttend, number: int) -> PageViews:
        """For a GPU to read and to fill."""
        resources = self._resources
        return page_views(op, resources.graph.kv_type, resources.stored(op.lent, number))

    def load(self, name: str, expert: int, first_row: int, raw: Bytes) -> None:
        self._resources.weights.load(name, expert, first_row, raw)

    def begin(self, step: Step) -> None:
        native, rows, wanted = self._step, len(step.positions), len(step.wanted)
        native.rows = native.all_rows = 0  # so that nothing runs after a refusal
        if not wanted <= rows <= self._most_rows or step.candidates < 0:
            raise DllamaError(f"A step has {rows} rows, {wanted} of them wanted: too many")
        self._positions[:rows], self._sequences[:rows] = step.positions, step.sequences
        self._wanted[:wanted], self._temperatures[:wanted] = step.wanted, step.temperatures
        runs = int(step.sequences[-1]) + 1 if rows else 0
        for index, store in enumerate(self._resources.pools):
            if store.entry_bytes:
                store.describe(step.tables[index], rows, runs, self._tables[index])
                self._describe_ends(step, index)
        native.serial += 1
        if step.layout:
            self._resources.turn_by(step.layout.coordinates, native.serial)
        native.rows, native.all_rows, native.wanted_count = rows, rows, wanted
        native.sequence_count, native.candidates = runs, min(step.candidates, MAX_CANDIDATES)

    def _describe_ends(self, step: Step, pool: int) -> None:
        ends = last_seen(step, pool, self._resources.graph.pools[pool])
        self._tables[pool].ends = NULL if ends is None else pointer(self._ends[pool])
        if ends is not None:
            self._ends[pool, : len(ends)] = ends

    def submit(self, segment: int, *inputs: Floats) -> None:
        if self._open is None:
            raise DllamaError("The model is closed")
        native, step = self._segments[segment], self._step
        for buffer, x in zip(native.inputs, inputs, strict=True):
            buffer[: step.rows] = x
        self._output = native.output
        check(core().dl_run(self.threads.machine, native.ops, len(native.ops), step))

    def bind(
        self,
        rows: slice,
        buffers: Mapping[str, Floats],
        outbox: Outbox | None = None,
        alone: bool = False,
    ) -> Bound:
        """Its segments then run in place on the caller's buffers.

        With an outbox, the output goes there, and perhaps not to its buffer. This is `submit` with
        little Python: the weights have swept it out of the caches, so it costs several times more.
        A node that routes these rows `alone` has nobody to agree with, and does so faster.
        """
        resources, segments = self._resources, self._segments
        first, stop, _ = rows.indices(self._step.all_rows)
        step = new("Step *", self._step[0])
        step.first_row, step.rows, step.alone = first, stop - first, alone
        step.positions += first
        step.sequences += first
        step.buffers = addresses = self._addresses_with(buffers, step.rows)
        if outbox:
            assert outbox.shape[0] == step.rows
            step.outbox = outbox.native
        if segments:
            self._output = segments[-1].output  # the logits, if there are any
        pointed_to = self, resources, addresses, [*buffers.values()], outbox
        return Bound(step, segments, self.threads, pointed_to)

    def _addresses_with(self, buffers: Mapping[str, Floats], rows: int) -> Native:
        resources, addresses = self._resources, new(ffi.typeof(self._buffers), len(self._buffers))
        ffi.memmove(addresses, self._buffers, ffi.sizeof(addresses))
        for name, x in buffers.items():
            if (own := resources.buffers.get(name)) is not None:
                assert x.flags.carray and x.shape == (rows, own.shape[1])
                addresses[resources.buffer_numbers[name]] = pointer(x)
        return addresses

    def read_router_after(self, segment: int, host: "CpuProgram", routing: int) -> None:
        """While the node then waits, its threads fetch the router of that segment of the host's."""
        aim_at_router(self._segments[segment], host._segments[routing])

    def collect(self) -> Floats:
        return self._output[: self._step.rows]

    def collect_candidates(self) -> Candidates | None:
        rows, count = self._step.wanted_count, self._step.candidates
        if not (rows and count):
            return None
        ids = self._best_ids[: rows * count].reshape(rows, count)
        logits = self._best_logits[: rows * count].reshape(rows, count)
        return Candidates(ids, logits, logits[:, -1], self._log_sums[:rows])

    def logits(self) -> Floats:
        return self._output[: self._step.wanted_count]

    def profile(self, enabled: bool) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        for segment in self._segments if self._step.timed else ():
            for label, op in zip(segment.labels, segment.ops, strict=True):
                seconds[label] += op.seconds
                op.seconds = 0
        self._step.timed = enabled
        return dict(seconds)

    def close(self) -> None:
        if self._owns_threads:
            self.threads.close()
        self._open, self._segments = None, []
        self._output = np.zeros((0, 0), np.float32)
