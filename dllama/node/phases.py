"""The loop that runs a step on one node: its devices compute, all-reduce, and compute again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from dllama.backends.cpu.library import Native, new
from dllama.backends.cpu.program import Bound, CpuProgram
from dllama.backends.cpu.wire import Outbox
from dllama.backends.program import Program
from dllama.errors import DllamaError
from dllama.graph.arrays import Floats
from dllama.graph.graph import Graph
from dllama.graph.micro_batches import part_of, with_carries
from dllama.graph.ops import Route
from dllama.graph.step import Step
from dllama.models.builder import GIVEN, RESIDUAL
from dllama.models.stack import AllReduce


class Routing(NamedTuple):
    """The router that follows a sum. Each node runs it on its own strip, and tells the others."""

    route_strip: Callable[[], None]
    routes: Floats  # of all the sum's rows


Reduce = Callable[[Routing | None], None]


class Peers(Protocol):
    """The other nodes that share this one's layers."""

    uncut_rows: int  # a step of up to so many has no micro-batches

    def prepare(self, total: Floats, accumulate: bool, under_way: int) -> tuple[Outbox, Reduce]:
        """An outbox, and the all-reduce that puts what all nodes have in theirs in `total`.

        It returns as soon as fewer than `under_way` all-reduces are unfinished.
        """

    def own_strip(self, total: Floats) -> slice | None:
        """The rows that this node sums for all, if such a total is summed by strips."""

    def carries(self, rows: int) -> bool:
        """Whether native code can do the all-reduces of a step so small."""

    def carry(self, calls: Native, stations: Sequence[tuple[Bound, Outbox | None]]) -> None:
        """Runs each call's segment at its station, and then the all-reduce of any outbox there."""

    def finish(self) -> None:
        """Completes the all-reduces that are under way."""


@dataclass(eq=False)
class Phase:
    """Segments that run at the same time, each with its inputs."""

    segments: list[tuple[Program, int, tuple[str, ...]]] = field(default_factory=list)
    all_reduce: AllReduce | None = None  # without one, the output is the next residual
    ends_in_head: bool = False


def _nothing(*_: object) -> None:
    pass


class _Path(NamedTuple):
    """How one micro-batch's partial sums get to one buffer."""

    take: Callable[[Floats], None]  # a sum that has been collected
    reduce: Reduce = _nothing
    outbox: Outbox | None = None
    compute: Bound | None = None  # runs a CPU segment straight into the outbox


class _MicroBatch(NamedTuple):
    buffers: dict[str, Floats]
    host: Bound | None
    paths: dict[str, _Path]
    step: Step | None  # if the devices must begin it at each turn
    routings: dict[int, Routing]  # by the phase whose sum they follow


class StepLoop:
    def __init__(self, programs: Sequence[Program], host: CpuProgram | None, graph: Graph) -> None:
        """`graph` is the host's: its buffers are what lasts from one phase to the next."""
        self._programs, self._host, self._graph = programs, host, graph
        self._only_cpu = next((p for p in programs if isinstance(p, CpuProgram)), None)
        if len(programs) > 1:
            self._only_cpu = None
        # By the first of some phases, and their number. A look at each would delay every token.
        self._targets: dict[tuple[Phase, int], list[str]] = {}
        self._scripts: dict[tuple[Phase, int], tuple[int, Native]] = {}

    def read_routers_ahead(self, phases: Sequence[Phase]) -> None:
        """Every node reads the whole router, and can do that while it waits for the others."""
        latest: tuple[CpuProgram, int] | None = None  # the CPU's last segment
        for phase in phases:
            routing = phase.all_reduce.before if phase.all_reduce else None
            if latest and self._host and routing is not None:
                latest[0].read_router_after(latest[1], self._host, routing)
            on_cpu = ((p, i) for p, i, _ in phase.segments if isinstance(p, CpuProgram))
            latest = next(on_cpu, latest)

    def run(
        self,
        phases: Sequence[Phase],
        step: Step,
        x: Floats,
        peers: Peers | None,
        cuts: Sequence[slice] = (),
        given: Floats | None = None,
    ) -> Floats:
        """`cuts` make micro-batches, which need peers. They take turns, in order."""
        cuts = cuts or [slice(0, len(x))]
        inputs = {RESIDUAL: x} if given is None else {RESIDUAL: x, GIVEN: given}
        batches = self._begin(phases, step, inputs, peers, cuts)
        if peers and self._only_cpu and len(cuts) == 1 and phases and peers.carries(len(x)):
            phases = self._carry(phases, batches[0], peers)
        owed: int | None = None  # the host's segment that finishes the phase before
        for index, phase in enumerate(phases):
            before, target, finish = phase.all_reduce or (None, None, None)
            for buffers, host, paths, own_step, routings in batches:
                if host and owed is not None:
                    host(owed)
                if host and before is not None and index - 1 not in routings:
                    host(before)
                if own_step:
                    self._begin_devices(own_step)
                if target is None:
                    residual = _compute(phase, buffers, RESIDUAL)
                    if not paths:
                        x = buffers[RESIDUAL] = residual
                    elif not phase.ends_in_head:  # the all-reduces to come are bound to it
                        buffers[RESIDUAL][:] = residual
                    continue
                take, reduce, _, compute = paths[target]
                if compute and phase.segments:
                    compute(phase.segments[0][1])
                else:
                    take(_compute(phase, buffers, target))
                reduce(routings.get(index))
            owed = finish
        if peers:
            peers.finish()
        for batch in batches:
            if batch.host and owed is not None:
                batch.host(owed)
        return x

    def _carry(self, phases: Sequence[Phase], batch: _MicroBatch, peers: Peers) -> Sequence[Phase]:
        """Leaves the first phases to native code, which knows no head. Returns the rest."""
        stations = [(path.compute, path.outbox) for path in batch.paths.values() if path.compute]
        stations += [(batch.host, None)] if batch.host else []
        if (key := (phases[0], len(phases))) not in self._scripts:
            self._scripts[key] = _script(phases, [*batch.paths], [bound for bound, _ in stations])
        count, calls = self._scripts[key]
        peers.carry(calls, stations)
        return phases[count:]

    def _begin(
        self,
        phases: Sequence[Phase],
        step: Step,
        inputs: dict[str, Floats],
        peers: Peers | None,
        cuts: Sequence[slice],
    ) -> list[_MicroBatch]:
        targets = self._targets_of(phases) if phases else []
        pools, cpu = self._graph.pools, self._only_cpu if peers else None
        step = with_carries(step, pools, cuts) if len(cuts) > 1 else step
        begins_once = cpu or len(cuts) == 1
        if begins_once:
            self._begin_devices(step)
        if not targets:
            return [_MicroBatch(inputs, None, {}, None, {})]
        if self._host:
            self._host.begin(step)
        batches = []
        for rows in cuts:
            buffers = {name: values[rows] for name, values in inputs.items()}
            for name, width in self._graph.buffers.items() if self._host else ():
                if name not in inputs:
                    buffers[name] = np.empty((rows.stop - rows.start, width), np.float32)
            paths = {}
            for name in targets:
                if peers:
                    outbox, reduce = peers.prepare(buffers[name], name == RESIDUAL, len(cuts))
                    bound = cpu.bind(rows, buffers, outbox) if cpu else None
                    paths[name] = _Path(outbox.fill, reduce, outbox, bound)
                else:
                    paths[name] = _Path(_taker(buffers[name], name == RESIDUAL))
            host = self._host.bind(rows, buffers) if self._host else None
            own_step = None if begins_once else part_of(step, pools, rows)
            strip = peers.own_strip(buffers[RESIDUAL]) if peers and RESIDUAL in paths else None
            routings = self._routings(phases, rows, strip, buffers) if strip else {}
            batches.append(_MicroBatch(buffers, host, paths, own_step, routings))
        return batches

    def _targets_of(self, phases: Sequence[Phase]) -> list[str]:
        if (key := (phases[0], len(phases))) not in self._targets:
            self._targets[key] = sorted({p.all_reduce.target for p in phases if p.all_reduce})
        return self._targets[key]

    def _routings(
        self, phases: Sequence[Phase], rows: slice, strip: slice, buffers: dict[str, Floats]
    ) -> dict[int, Routing]:
        """Where the host does nothing but route between one sum and the shards' next work."""
        if not self._host:
            return {}
        own = slice(rows.start + strip.start, rows.start + strip.stop)
        own_buffers = {name: values[strip] for name, values in buffers.items()}
        host = self._host.bind(own, own_buffers, alone=True)
        routings = {}
        for index, pair in enumerate(pairwise(phase.all_reduce for phase in phases)):
            match pair:
                case AllReduce(finish=None), AllReduce(before=int(before)):
                    match self._graph.segments[before].ops:
                        case [Route(dst=routes)]:
                            routings[index] = Routing(partial(host, before), buffers[routes])
        return routings

    def _begin_devices(self, step: Step) -> None:
        try:
            for program in self._programs:
                program.begin(step)
        except DllamaError as error:
            raise DllamaError(f"{program.device}: {error}") from None


def _script(
    phases: Sequence[Phase], targets: list[str], stations: Sequence[Bound]
) -> tuple[int, Native]:
    """How many phases in a row end in an all-reduce of the CPU's work, and those as calls.

    There is a station for each of the `targets`, and then the host's.
    """
    calls, count, host = [], 0, len(targets)
    for phase in phases:
        if not (phase.all_reduce and phase.segments):
            break
        (before, target, finish), count = phase.all_reduce, count + 1
        turns = (host, before), (targets.index(target), phase.segments[0][1]), (host, finish)
        for station, segment in turns:
            if segment is not None:
                ops = stations[station].segments[segment].ops
                calls.append((ops, len(ops), station))
    return count, new("Call[]", calls)


def _taker(total: Floats, accumulate: bool) -> Callable[[Floats], None]:
    def add(part: Floats) -> None:
        np.add(total, part, out=total)

    return add if accumulate else lambda part: np.copyto(total, part)


def _compute(phase: Phase, buffers: dict[str, Floats], target: str) -> Floats:
    """The sum of the devices' outputs. A head is only started, and leaves the residual as it is."""
    total = None
    try:
        for program, segment, inputs in phase.segments:
            program.submit(segment, *[buffers[name] for name in inputs])
        if phase.ends_in_head:
            return buffers[target]
        for program, _, _ in phase.segments:
            total = program.collect() if total is None else total + program.collect()
    except DllamaError as error:
        raise DllamaError(f"{program.device}: {error}") from None
    return np.zeros_like(buffers[target]) if total is None else total
