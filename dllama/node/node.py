"""One machine's shards, as programs that are loaded and run together."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar, TypeVarTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dllama.backends.cpu.program import CpuProgram
from dllama.backends.cpu.threads import Threads
from dllama.backends.program import Borrower, Program, RunsAhead
from dllama.errors import DllamaError
from dllama.graph.arrays import Bytes, Floats
from dllama.graph.graph import Graph, Weight
from dllama.graph.long_steps import BorrowingGraph
from dllama.graph.micro_batches import cuts_of, part_of
from dllama.graph.shard import EMPTY, Shard, Span
from dllama.graph.step import Candidates, Step
from dllama.models.borrowing import Holder, build_borrowing
from dllama.models.spec import ModelSpec
from dllama.models.stack import ShardWork, build_host, build_shard, needs_every_row
from dllama.node.candidates import join_candidates
from dllama.node.long_steps import Borrowing, in_pieces
from dllama.node.phases import Peers, Phase, StepLoop
from dllama.node.weights import WeightPiece, pieces_of
from dllama.plan.borrowing import Needs
from dllama.plan.footprint import footprint, largest_step

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Seat = tuple[Callable[[Graph], Program], Shard]


class Holding(Struct, frozen=True):
    """What one device really holds."""

    device: str
    shard: Shard
    weight_bytes: int
    long_rows: Span = EMPTY  # of the long steps for which it borrows the CPU's weights

    @property
    def on_gpu(self) -> bool:
        return self.device.partition(" ")[0] != "cpu"

    def most_memory(self, spec: ModelSpec) -> int:
        """With full pools, and the buffers of its longest step."""
        rows = self.long_rows
        borrowing = Needs.of(spec, spec.whole).memory(rows.stop - 1) if rows else 0
        return footprint(spec, self.shard).memory + borrowing


class Load(NamedTuple):
    program: Program
    piece: WeightPiece
    take: Callable[[Bytes], None]  # its rows


class _Part(NamedTuple):
    program: Program
    shard: Shard
    work: ShardWork
    graph: Graph  # the work's, with any segments for long steps


class Node:
    def __init__(
        self,
        spec: ModelSpec,
        seats: Sequence[Seat],
        long_rows: Span = EMPTY,
        demanded: bool = False,
    ) -> None:
        """GPUs come first in `seats`: the CPU then works while they do.

        With `long_rows` there is one GPU, which borrows the CPU's weights for such steps.
        """
        self._spec, self._host = spec, None
        self._parts: list[_Part] = []
        shared = [shard.shared_layers for _, shard in seats if shard.reduces and not shard.is_empty]
        layers = Span(
            min((s.start for s in shared), default=0), max((s.stop for s in shared), default=0)
        )
        self._host_graph, all_reduces = build_host(spec, layers)
        seats = [seat for seat in seats if long_rows or not seat[1].is_empty]
        works = [build_shard(spec, replace(s, layers=EMPTY) if s.is_empty else s) for _, s in seats]
        graphs: Sequence[Graph] = [work.graph for work in works]
        if long_rows:
            gpu, cpu = (
                Holder(shard, graph) for (_, shard), graph in zip(seats, graphs, strict=True)
            )
            *graphs, self._host_graph = build_borrowing(spec, gpu, cpu, self._host_graph)
        try:
            for (compile_graph, shard), work, graph in zip(seats, works, graphs, strict=True):
                self._parts.append(_Part(compile_graph(graph), shard, work, graph))
            if self._host_graph.segments:
                self._host = CpuProgram(self._host_graph, self.threads or 1)
        except BaseException:
            self.close()
            raise
        self._borrowing = None
        if long_rows:
            borrower, lender = (part.program for part in self._parts)
            assert isinstance(borrower, Borrower) and isinstance(lender, CpuProgram)
            programs = borrower, lender, self._host
            self._borrowing = Borrowing(*programs, spec.pools, long_rows, demanded)
        held = {layer for _, s in seats for layer in range(s.layers.start, s.layers.stop)}
        self._most_rows = largest_step(spec, in_pipeline=len(held) < len(spec.config.layers))
        working = [part.program for part in self._parts if not part.shard.is_empty]
        self._loop = StepLoop(working, self._host, self._host_graph)
        phases = {index: Phase(all_reduce=each) for index, each in all_reduces.items()}
        for program, _, (graph, starts), _ in self._parts:
            for index, (start, segment) in enumerate(zip(starts, graph.segments, strict=True)):
                phase = phases.setdefault(start, Phase())
                phase.segments.append((program, index, segment.inputs))
                phase.ends_in_head = segment.output is None
        self._phases = [phases[start] for start in sorted(phases)]
        self._loop.read_routers_ahead(self._phases)
        self._yields = spec.yields_residuals and len(spec.config.layers) - 1 in held
        self._residuals: list[Floats] = []
        body = sum(start < needs_every_row(spec) for start in phases)
        self._body, self._tail = self._phases[:body], self._phases[body:]
        heads = [part for part in self._parts if part.shard.vocab]
        self._heads = sorted(heads, key=lambda part: part.shard.vocab.start)
        self._wants_rows = False  # the last step
        self.busy_seconds = 0.0  # in steps, exchanges included

    @property
    def holdings(self) -> list[Holding]:
        rows = self._borrowing.rows if self._borrowing else EMPTY
        return [
            Holding(program.device, shard, program.weight_bytes, EMPTY if index else rows)
            for index, (program, shard, *_) in enumerate(self._parts)
        ]

    @property
    def threads(self) -> Threads | None:
        """Of the CPU's shard, if there is one."""
        programs = (part.program for part in self._parts)
        return next((p.threads for p in programs if isinstance(p, CpuProgram)), None)

    @property
    def weight_bytes(self) -> int:
        """What `load` will ask for."""
        return sum(weight.nbytes for _, _, weight in self._weights())

    def load(
        self, fetch: Callable[[Iterable[WeightPiece]], Iterator[Bytes]], piece_bytes: int
    ) -> None:
        """`fetch` yields each piece's rows in turn, and may read ahead."""
        jobs = list(self.loads(piece_bytes))
        for job, raw in zip(jobs, fetch(job.piece for job in jobs), strict=True):
            job.take(raw)

    def loads(self, piece_bytes: int) -> Iterator[Load]:
        for program, name, weight in self._weights():
            for piece in pieces_of(weight, piece_bytes):
                place = piece.expert - weight.first_expert, piece.rows.start - weight.rows.start
                yield Load(program, piece, partial(_load, program, name, *place))

    def run(self, step: Step, x: Floats, peers: Peers | None = None) -> Floats | Candidates | None:
        """Takes embeddings or a residual, which it may overwrite.

        Returns the residual or, from the last layer's holders, candidates.
        """
        residual = self.start(step, x, peers)
        return self.candidates() or residual

    def start(self, step: Step, x: Floats, peers: Peers | None = None) -> Floats | None:
        """As `run`, but a GPU may still be working on the head's `candidates`."""
        started, self._wants_rows = time.perf_counter(), len(step.wanted) > 0
        try:
            config, self._residuals = self._spec.config, []
            if (missing := config.residual_width - x.shape[1]) > 0:
                x = np.concatenate([x, np.zeros((len(x), missing), np.float32)], 1)
            is_whole = missing < 0 or (step.layout and step.layout.both_ways)  # for its images
            if len(step.wanted) or not self._spec.long_rows or is_whole:
                return self._run_usual(step, x, peers)
            if self._borrowing and self._borrowing.rows:
                most = self._borrowing.rows.stop - 1
                return in_pieces(self._run_long, step, x, self._spec.pools, most)
            return self._run_in_pieces(step, x, peers)
        finally:
            self.busy_seconds += time.perf_counter() - started

    def candidates(self) -> Candidates | None:
        """Of the last step. None if it wanted no rows, or if the head is elsewhere."""
        started = time.perf_counter()
        found = self._candidates() if self._wants_rows else None
        self.busy_seconds += time.perf_counter() - started
        return found

    def wait(self) -> None:
        """For a step that wanted no rows: `run` may return while a GPU still works on it."""
        started = time.perf_counter()
        for program, *_ in self._heads:
            if isinstance(program, RunsAhead):
                _on(program, program.wait)
        self.busy_seconds += time.perf_counter() - started

    def logits(self) -> Floats:
        """This node's columns of the last step's logits; without a head, the wanted residuals.

        They last only until the next step.
        """
        if self._spec.config.pooling:
            return self._wanted_rows
        parts = [_on(part.program, part.program.logits) for part in self._heads]
        return np.hstack(parts) if len(parts) > 1 else parts[0]

    def residuals(self) -> Floats:
        """Of the last step's rows, after the last layer. The spec must ask for them."""
        return np.concatenate(self._residuals) if len(self._residuals) > 1 else self._residuals[0]

    def profile(self, enabled: bool) -> dict[str, dict[str, float]]:
        """Seconds by device and kind of work: see Program.profile."""
        return {part.program.device: part.program.profile(enabled) for part in self._parts}

    def close(self) -> None:
        if self._host:  # first: its threads may be another program's
            self._host.close()
        while self._parts:
            self._parts.pop().program.close()

    def _run_usual(self, step: Step, x: Floats, peers: Peers | None) -> Floats | None:
        given = None
        if width := self._spec.config.given_width:
            given = np.zeros((len(x), width), np.float32)
            if x.shape[1] > self._spec.config.residual_width:
                x, given[:] = x[:, :-width].copy(), x[:, -width:]
        if len(x) == 1 and not self._yields:
            x = self._loop.run(self._phases, step, x, peers, (), given)
        else:
            is_cut = peers and len(x) > peers.uncut_rows
            cuts = cuts_of(step, self._spec.pools, self._spec.config.is_sparse) if is_cut else []
            x = self._loop.run(self._body, step, x, peers, cuts, given)
            if self._yields:
                self._residuals.append(x.copy())
            if self._tail and not len(step.wanted):
                return None
            if self._tail:
                rows = slice(int(step.wanted[0]), int(step.wanted[-1]) + 1)
                self._loop.run(self._tail, part_of(step, self._spec.pools, rows), x[rows], peers)
        if self._spec.config.pooling:
            self._wanted_rows = x[step.wanted]
        return None if self._heads else x

    def _run_in_pieces(self, step: Step, x: Floats, peers: Peers | None) -> Floats | None:
        run = partial(self._run_usual, peers=peers)
        return in_pieces(run, step, x, self._spec.pools, self._most_rows)

    def _run_long(self, step: Step, x: Floats) -> Floats | None:
        assert self._borrowing
        gpu = self._parts[0].program
        if not _on(gpu, self._borrowing.begin, step):
            return self._run_in_pieces(step, x, None)
        x = _on(gpu, self._borrowing.run, step, x)
        if self._yields:
            self._residuals.append(x.copy())
        return None if self._heads else x

    def _weights(self) -> Iterator[tuple[Program, str, Weight]]:
        graphs = [(part.program, part.graph) for part in self._parts]
        graphs += [(self._host, self._host_graph)] if self._host else []
        for program, graph in graphs:
            borrowed = graph.borrowed if isinstance(graph, BorrowingGraph) else ()
            yield from ((program, n, w) for n, w in graph.weights.items() if n not in borrowed)

    def _candidates(self) -> Candidates | None:
        answers = [
            (shard.vocab.start, _on(program, program.collect_candidates))
            for program, shard, *_ in self._heads
        ]
        found = [(first, answer) for first, answer in answers if answer is not None]
        return join_candidates(found) if found else None


def _load(program: Program, name: str, expert: int, first_row: int, raw: Bytes) -> None:
    _on(program, program.load, name, expert, first_row, raw)


def _on(program: Program, method: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Calls a program's method, and names its device in a failure."""
    try:
        return method(*arguments)
    except DllamaError as error:
        raise DllamaError(f"{program.device}: {error}") from None
