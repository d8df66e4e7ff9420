"""A graph on one GPU: records each segment once for a bucket of steps, and replays it."""

from collections import defaultdict
from contextlib import suppress

import numpy as np

from dllama.backends import bulk
from dllama.backends.vulkan.clock import ClockKeeper
from dllama.backends.vulkan.commands import Recording, Runner
from dllama.backends.vulkan.device import open_device
from dllama.backends.vulkan.lowering import Ports, lower
from dllama.backends.vulkan.memory import Memory, Region
from dllama.backends.vulkan.op_table import LOWERINGS, lay_out, state_shape
from dllama.backends.vulkan.pools import open_pools
from dllama.backends.vulkan.script import Script
from dllama.backends.vulkan.step_data import (
    Bucket,
    StepLayout,
    StepWriter,
    Turns,
    run_starts,
)
from dllama.backends.vulkan.tuning import Tuning, power_above
from dllama.backends.vulkan.weights import Weights
from dllama.errors import DllamaError, UsageError
from dllama.graph.arrays import Bytes, Floats
from dllama.graph.graph import Graph
from dllama.graph.ops import Attend
from dllama.graph.passes import require_lowerings
from dllama.graph.pools import PAGE_POSITIONS
from dllama.graph.sparse_ops import Select, Turn
from dllama.graph.step import MAX_CANDIDATES, Candidates, Step

_SMALLEST_DEPTH, _DEPTH_FACTOR = 8, 4  # in pages
_SMALLEST_TABLE = 1024
_FEW_SEGMENTS = 3  # a GPU with more takes turns with other devices
_MOST_BUCKETS = 64  # a busy server meets ever new ones


def rows_of(region: Region, rows: int) -> Floats:
    return region.mapped().view(np.float32).reshape(rows, -1)


class Replay:
    """A recording, with views of the host's memory that it reads and writes."""

    def __init__(self, recording: Recording, ports: Ports, bucket: Bucket) -> None:
        self.recording, self.head, self.read_at_once = recording, ports.head, ports.read_at_once
        self.inputs = [rows_of(port, bucket.rows) for port in ports.inputs]
        if ports.output:
            self.output = rows_of(ports.output, bucket.rows)
        self.candidates = self.logits = None
        if ports.head and ports.head.sent:
            self.logits = rows_of(ports.head.sent, bucket.wanted)
        if ports.head and ports.head.candidates:
            self.candidates = rows_of(ports.head.candidates, bucket.wanted), bucket.candidates


class VulkanProgram:
    loaders = 8  # NumPy repacks a gigabyte or two a second on each

    def __init__(
        self, graph: Graph, index: int, tier: str | None = None, tuning: Tuning | None = None
    ) -> None:
        """Takes the device's best tier by default. Tests pass a `tuning` of their own."""
        self._graph, self._device = graph, open_device(index)
        adapter = self._device.adapter
        if tier not in (None, *adapter.tiers):
            raise UsageError(f"{adapter.name} cannot run the {tier} shaders")
        self.device = f"vulkan:{index} ({adapter.name})"
        require_lowerings(graph, LOWERINGS, self.device)
        self._tuning = tuning or Tuning.of(adapter, tier or adapter.tiers[0])
        attends = [op for op in graph.ops if isinstance(op, Attend)]
        turning = (op.cache if isinstance(op, Select) else op for op in graph.ops)
        self._turns = {op.rope: Turns(op.rope) for op in turning if isinstance(op, Attend | Turn)}
        self._attention_shapes = list(
            {(op.group, op.head_dim, op.latent): op for op in attends}.values()
        )
        self._replays: dict[Bucket, dict[tuple[int, bool], Replay]] = {}
        self._reads: dict[Region, Recording] = {}
        self._writers: dict[tuple[int, int], StepWriter] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._token_writer: StepWriter | None = None  # of the last step, if that was a lone token
        self._sizes: tuple[int, ...] = ()  # of the last step
        self._fetched = 0.0  # the share of recent steps whose whole logits were asked for
        self._profiling = False
        self._timed: Recording | None = None  # its timings are still to be read
        self._memory, self._runner = Memory(self._device), Runner(self._device)
        self._clock: ClockKeeper | None = None
        has_spare = self._device.families["spare"] != self._device.families["main"]
        if adapter.kind == "discrete" and has_spare and len(graph.segments) > _FEW_SEGMENTS:
            self._clock = ClockKeeper(self._device, self._runner)
        self._weights = Weights(graph, self._memory)
        for op in graph.ops:
            lay_out(self._weights, op)
        try:
            self._pools = open_pools(graph, state_shape, self._memory, self._runner, self._tuning)
            self.weight_bytes = self._weights.allocate(self._tuning.binding_limit)
        except DllamaError:
            self.close()
            raise
        self._paged = [index for index in self._pools if graph.pools[index].kind == "pages"]

    def load(self, name: str, expert: int, first_row: int, raw: Bytes) -> None:
        self._weights.load(name, expert, first_row, raw)

    def begin(self, step: Step) -> None:
        """The last step may still be running, but it has read its input."""
        self._weights.uploads.finish()
        self._runner.wait_for_first()
        pages = 0
        for index, pool in self._pools.items():
            table = step.tables[index]
            if (last_id := max(table.item(table.argmax()), 0)) >= pool.capacity:
                self.wait()
                self._forget()
                pool.grow(last_id + 1)
            if index in self._paged:
                pages = max(pages, table.shape[1])

        self._rows, self._wanted = rows, wanted = len(step.positions), len(step.wanted)
        last_position = step.positions.item(step.positions.argmax() if rows > 1 else 0)
        run_rows, starts = 1, None
        if rows > (sequences := step.sequences.item(-1) + 1):
            run_rows = self._run_rows(self._tuning.row_bucket(rows))
            starts = run_starts(step, run_rows)
        runs, last_page = 0 if starts is None else len(starts), last_position // PAGE_POSITIONS
        sizes = rows, wanted, step.candidates, runs, run_rows, sequences * pages, last_page
        sends = wanted == 1 and self._fetched > 0.5
        self._fetched *= 0.9
        if (sends, *sizes) != self._sizes:  # which change seldom within a reply
            self._sizes = sends, *sizes
            self._bucket = self._bucket_for(*sizes)._replace(sends_logits=sends)
        if step.layout and step.layout.both_ways:
            self._sizes, self._bucket = (), self._bucket._replace(both_ways=step.layout.both_ways)
        bucket = self._bucket
        if len(self._replays) >= _MOST_BUCKETS and bucket not in self._replays:
            self.wait()
            self._drop(next(iter(self._replays)))
        writer = self._writers.get((bucket.rows, bucket.table_words)) or self._make_writer()
        if rows == wanted == 1 and writer is self._token_writer and not step.layout:
            writer.write_next_token(step, last_position)
        else:
            writer.write(step, last_position, pages, starts)
            self._token_writer = writer if rows == wanted == 1 else None
        self._step_unsent = True

    def submit(self, segment: int, *inputs: Floats) -> None:
        self._runner.wait_for_first()
        if self._clock:
            self._clock.renew()
        key = segment, self._step_unsent
        self._replay = replay = self._replays.get(self._bucket, {}).get(key) or self._record(*key)
        for port, x in zip(replay.inputs, inputs, strict=True):
            bulk.copy(port[: self._rows], x)
        self.wait()
        if replay.recording.submissions:
            self._runner.start(replay.recording, marks_first=replay.read_at_once)
            self._timed = replay.recording if self._profiling else None
        self._step_unsent = False

    def collect(self) -> Floats:
        self.wait()
        # A copy, since a view would dangle once the buffer grows.
        return self._replay.output[: self._rows].copy()

    def collect_candidates(self) -> Candidates | None:
        if not self._wanted:
            return None  # so the host prepares a prompt's next step meanwhile
        self.wait()
        if not self._replay.candidates:
            return None
        words, count = self._replay.candidates
        words = words[: self._wanted].copy()
        ids = words.view(np.int32)[:, :count]
        return Candidates(ids, words[:, count:-2], words[:, -2], words[:, -1])

    def wait(self) -> None:
        self._runner.wait()
        if timed := self._timed:
            self._timed = None
            self._add_timings(timed)

    def logits(self) -> Floats:
        self.wait()
        self._fetched += 0.1
        if self._replay.logits is not None:
            return self._replay.logits[: self._wanted]
        pieces = self._replay.head.logits if self._replay.head else []
        logits = np.empty((self._wanted, pieces[-1][0].stop if pieces else 0), np.float32)
        for ids, region in pieces:
            logits[:, ids.start : ids.stop] = self._read(region, len(ids))[: self._wanted]
        return logits

    def profile(self, enabled: bool) -> dict[str, float]:
        self.wait()
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        if enabled != self._profiling:
            self._forget()
            self._profiling = enabled
        return seconds

    def close(self) -> None:
        for finish in (self._runner.wait, self._weights.uploads.close):
            with suppress(DllamaError):  # a lost device still takes its memory back
                finish()
        self._forget()
        if self._clock:
            self._clock.close()
            self._clock = None
        self._runner.close()
        self._memory.close()
        self._device.pipelines.save()

    def _bucket_for(
        self,
        rows: int,
        wanted: int,
        candidates: int,
        runs: int,
        run_rows: int,
        table_words: int,
        last_page: int,
    ) -> Bucket:
        depth = _SMALLEST_DEPTH
        while table_words and depth <= last_page:
            depth *= _DEPTH_FACTOR
        return Bucket(
            rows=self._tuning.row_bucket(rows),
            wanted=self._tuning.row_bucket(wanted),
            gathers=wanted < rows,
            candidates=MAX_CANDIDATES if candidates > 1 else candidates,
            depth=depth,
            runs=runs and power_above(runs),
            run_rows=run_rows,
            table_words=max(_SMALLEST_TABLE, power_above(table_words)),
        )

    def _run_rows(self, rows: int) -> int:
        most = (self._tuning.run_rows(self._graph, op) for op in self._attention_shapes)
        return min([rows, *most])

    def _script(self) -> Script:
        bucket, pools = self._bucket, {index: self._graph.pools[index] for index in self._pools}
        layout = StepLayout(bucket.rows, bucket.table_words, list(self._turns), pools)
        parts = self._graph, self._tuning, self._memory, self._weights, self._pools
        return Script(*parts, bucket, layout, bucket.rows)

    def _make_writer(self) -> StepWriter:
        script = self._script()
        region = script.step_region(on_host=True)
        script.step_region()  # grown now, it cannot lose a step that one segment has sent
        self._settle()
        writer = StepWriter(script.layout, region, self._turns)
        self._writers[self._bucket.rows, self._bucket.table_words] = writer
        return writer

    def _record(self, segment: int, sends_step: bool) -> Replay:
        script = self._script()
        ports = lower(script, self._graph.segments[segment], sends_step)
        self._settle()
        replay = Replay(Recording(self._device), ports, self._bucket)
        try:
            if script.dispatches:
                replay.recording.record(script.dispatches, self._tuning.work_limit, self._profiling)
        except BaseException:
            replay.recording.free()
            raise
        self._replays.setdefault(self._bucket, {})[segment, sends_step] = replay
        return replay

    def _read(self, region: Region, width: int) -> Floats:
        landing = self._memory.scratch("logits", region.size // 4, on_host=True)
        if self._memory.will_move():
            self._drop_reads()  # nothing else names this buffer
        self._memory.settle()
        if region not in self._reads:
            self._reads[region] = copy = Recording(self._device)
            copy.record_copies([(region.buffer, landing.buffer, [(0, 0, region.size)])])
        self._runner.start(self._reads[region])
        self._runner.wait()
        return landing.mapped().view(np.float32).reshape(-1, width)

    def _add_timings(self, recording: Recording) -> float:
        """To the profile, once it has run. Returns their sum."""
        total = 0.0
        for label, seconds in recording.timings():
            self._seconds[label] += seconds
            total += seconds
        return total

    def _settle(self) -> None:
        if self._memory.will_move():
            self.wait()
            self._forget()
        self._memory.settle()

    def _forget(self) -> None:
        """Drops all that names a buffer."""
        self._writers.clear()
        self._timed = None
        self._drop_reads()
        for bucket in list(self._replays):
            self._drop(bucket)

    def _drop_reads(self) -> None:
        while self._reads:
            self._reads.popitem()[1].free()

    def _drop(self, bucket: Bucket) -> None:
        for replay in self._replays.pop(bucket).values():
            replay.recording.free()
