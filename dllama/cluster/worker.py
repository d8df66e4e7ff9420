"""A worker: serves one root after another, and holds nothing in between but its disk cache."""

import gc
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NoReturn, cast

import numpy as np

from dllama.cluster import arrays, checks
from dllama.cluster import messages as m
from dllama.cluster.checks import require
from dllama.cluster.exchange import Exchange
from dllama.cluster.keeper import Keeper
from dllama.cluster.mesh import TICK_MS
from dllama.cluster.messages import ROOT_RANK, ProtocolError
from dllama.cluster.options import MAX_WORKERS
from dllama.cluster.sockets import Listener
from dllama.cluster.watchdog import Pace, Watchdog
from dllama.cluster.weight_cache import WeightCache
from dllama.cluster.worker_mesh import PeerLost, RootGone, WorkerMesh, greeting
from dllama.errors import DllamaError, NoRoom, reason_for
from dllama.graph.arrays import Bytes
from dllama.graph.quarters import held_format
from dllama.node import automatic, machine
from dllama.node.node import Node
from dllama.node.runner import Usage
from dllama.node.stored_rows import StoredRows
from dllama.node.weights import WeightPiece
from dllama.plan.footprint import footprint
from dllama.plan.options import DeviceOptions, format_size

log = logging.getLogger(__name__)
_PIECE_BYTES, _PIECES_AHEAD = 2 << 20, 8
_MOST_PUT_OFF = MAX_WORKERS + 1  # steps: one for each stage
_KEEP_SECONDS = 20.0  # and the root's timeout


def serve(
    listener: Listener, options: DeviceOptions, cache_limit: int, on_stuck: Callable[[], None]
) -> NoReturn:
    gc.freeze()  # what was imported need not be searched for garbage after every run
    keeper, watchdog = Keeper(options), Watchdog(listener, on_stuck)
    # While a root repairs its cluster, the shard stays for as long as that root keeps calling.
    owner, keep_seconds, keep_until = b"", 0.0, math.inf
    while True:
        listener.someone_left()
        hello = _next_hello(listener)
        if hello and hello[1].session.secret == owner:
            keep_until = time.monotonic() + keep_seconds
        if hello and not hello[1].claims:
            listener.send(hello[0], m.encode(m.Done()))
        elif hello:
            sender, session = hello[0], hello[1].session
            if session.secret != owner:
                keeper.forget()
            run = _Session(WorkerMesh(listener, sender, session), keeper, watchdog, cache_limit)
            owner, keep_seconds = session.secret, run.serve()
            keep_until = time.monotonic() + keep_seconds
        if time.monotonic() >= keep_until:
            keeper.forget()
            machine.return_memory()
            owner, keep_until = b"", math.inf
            log.info("The root left; waiting for the next.")


def _next_hello(listener: Listener) -> tuple[bytes, m.Hello] | None:
    if listener.socket.poll(TICK_MS) and (arrival := listener.receive()):
        hello = greeting(listener, *arrival)
        return (arrival[0], hello) if isinstance(hello, m.Hello) else None
    return None


class _Session:
    def __init__(
        self, mesh: WorkerMesh, keeper: Keeper, watchdog: Watchdog, cache_limit: int
    ) -> None:
        self._mesh, self._keeper, self._watchdog = mesh, keeper, watchdog
        self._cache_limit = cache_limit
        self._answered = False  # the last step left logits

    def serve(self) -> float:
        """Returns the seconds for which to expect the same root again."""
        expected = _KEEP_SECONDS
        try:
            self._mesh.send(ROOT_RANK, m.Done())
            join = self._mesh.receive(ROOT_RANK, m.Join)
            require(0 < join.rank <= len(join.addresses), "the worker's rank is out of range")
            expected += join.timeout
            with self._watchdog.reporting_to(self._mesh, join.timeout):
                self._mesh.join(join)
                self._mesh.send(ROOT_RANK, m.Done())
                assignment = self._answer_survey()
                self._run_steps(self._load(assignment, join.rank), assignment, join.rank)
        except RootGone as gone:
            return expected * gone.returns
        except Exception as error:  # whatever one root does, the next is served
            self._report(error)
            if not isinstance(error, PeerLost):
                self._keeper.forget()
            return expected
        finally:
            self._mesh.close()

    def _report(self, error: Exception) -> None:
        reason, lost = reason_for(error), error.rank if isinstance(error, PeerLost) else None
        # It may be this worker that froze.
        cause = f"no link to worker {self._mesh.connections[lost].address}" if lost else reason
        foreseen = isinstance(error, DllamaError | MemoryError)
        log.error("Ending this run: %s", cause, exc_info=not foreseen)
        self._mesh.tell_root(m.Failed(reason, lost, isinstance(error, NoRoom)))

    def _answer_survey(self) -> m.Assign:
        while True:
            match self._mesh.receive_any(ROOT_RANK)[1]:
                case m.Describe(spec, measure):
                    checks.check_spec(spec)
                    self._mesh.send(ROOT_RANK, self._keeper.offer(spec, measure))
                case m.MeasureLink(rank):
                    self._mesh.send(ROOT_RANK, m.LinkMeasured(self._mesh.measure_link(rank)))
                case m.Preview(spec, shard):
                    checks.check_spec(spec)
                    checks.check_shard(spec, shard)
                    self._mesh.send(ROOT_RANK, m.Previewed(self._keeper.preview(spec, shard)))
                case m.Assign() as assignment:
                    return assignment
                case other:
                    raise ProtocolError(f"{type(other).__name__} came before Assign")

    def _load(self, assignment: m.Assign, rank: int) -> Node:
        spec, shard, group = assignment.spec, assignment.shard, assignment.group
        checks.check_spec(spec)
        checks.check_shard(spec, shard)
        others = {*group, assignment.source, assignment.target} - {rank, ROOT_RANK}
        require(
            rank in group
            and len(set(group)) == len(group)
            and rank not in (assignment.source, assignment.target)
            and others <= self._mesh.connections.keys()
            and shard.reduces == (len(group) > 1),
            "the assignment's ranks do not fit the run",
        )
        for unused in self._mesh.connections.keys() - others:
            self._mesh.disconnect(unused)
        kept = self._keeper.keep(spec, shard, assignment.fingerprint)
        node = kept or self._fill(assignment)
        self._mesh.send(ROOT_RANK, m.Loaded(node.holdings, kept is not None))
        self._mesh.bytes_sent = self._mesh.bytes_received = 0
        for holding in node.holdings:
            verb = "keeps" if kept else "holds"
            log.info("%s %s %s.", holding.device, verb, format_size(holding.weight_bytes))
        return node

    def _fill(self, assignment: m.Assign) -> Node:
        spec, shard, keeper = assignment.spec, assignment.shard, self._keeper
        cost, offer = footprint(spec, shard), automatic.capacity(keeper.devices, spec)
        require(offer.cpu_threads or not spec.in_quarters, "a GPU cannot hold quarters of blocks")
        need, room = cost.memory, offer.for_shard(cost).memory
        if need > room:
            raise NoRoom(f"its shard needs {format_size(need)}, but {format_size(room)} is free")

        def fill(node: Node) -> None:
            node.load(lambda pieces: self._fetch(assignment, pieces), _PIECE_BYTES)

        node = keeper.load(spec, shard, assignment.fingerprint, fill)
        machine.return_memory()
        return node

    def _fetch(self, assignment: m.Assign, pieces: Iterable[WeightPiece]) -> Iterator[Bytes]:
        cache, upcoming = WeightCache(self._cache_limit, assignment.fingerprint), iter(pieces)
        ahead: deque[tuple[WeightPiece, bytes | None]] = deque()
        done = 0
        while True:
            for piece in islice(upcoming, _PIECES_AHEAD - len(ahead)):
                ahead.append((piece, cache.get(piece)))
                if ahead[-1][1] is None:
                    self._mesh.send(ROOT_RANK, m.Fetch(piece))
            if not ahead:
                return
            piece, cached = ahead.popleft()
            data = self._mesh.receive(ROOT_RANK, m.Data).data if cached is None else cached
            block = held_format(assignment.spec.formats[piece.name], piece.columns)
            row_bytes = block.row_bytes(len(piece.columns))
            rows = arrays.as_array(data, np.uint8, len(piece.rows), row_bytes)
            if cached is None:
                cache.put(piece, data)
            yield rows
            done += len(data)
            self._mesh.send(ROOT_RANK, m.Loading(done))
            self._mesh.pump(0)

    def _run_steps(self, node: Node, assignment: m.Assign, rank: int) -> NoReturn:
        mesh, spec = self._mesh, assignment.spec
        exchange = Exchange(mesh, assignment.group, rank, spec, node.threads, assignment.uncut_rows)
        config = spec.config
        width = config.residual_width if assignment.shard.layers.start else config.input_width
        ends_model = assignment.shard.vocab or config.pooling
        is_last = assignment.shard.layers.stop == len(config.layers)
        yields = spec.yields_residuals and is_last and rank == assignment.group[0]
        watchdog, pace = self._watchdog, Pace(footprint(spec, assignment.shard).read_per_token)

        def computing() -> float:
            return node.busy_seconds - exchange.seconds

        held = False
        put_off: deque[m.Run] = deque()
        while True:
            if put_off and not held:
                sender, message = assignment.source, cast(m.Message, put_off.popleft())
            else:
                sender, message = mesh.receive_any(assignment.source, ROOT_RANK)
            match message:
                case m.Run() if sender == assignment.source and held:
                    require(len(put_off) <= _MOST_PUT_OFF, "too many steps came before a Release")
                    put_off.append(message)
                case m.Release() if sender == ROOT_RANK and held:
                    held = False
                case m.Run() if sender == assignment.source:
                    mesh.io_thread.leave_this_core()
                    checks.check_run(spec, message, width)
                    step, x = arrays.read_run(message, width)
                    watchdog.step_allowance, before = pace.allowance(len(x)), computing()
                    result = node.run(step, x, exchange if assignment.shard.reduces else None)
                    if not len(step.wanted):  # or the next step would seem stuck on this one
                        node.wait()
                    pace.record(len(x), computing() - before)
                    self._answered = bool(ends_model and len(step.wanted))
                    held = message.holds and assignment.target == ROOT_RANK
                    residuals = node.residuals() if yields else None
                    if not isinstance(result, np.ndarray):
                        mesh.send(ROOT_RANK, arrays.result_message(result, residuals))
                    elif assignment.target == ROOT_RANK:
                        mesh.send(ROOT_RANK, arrays.result_message(None, residuals))
                    else:
                        handed = arrays.run_message(step, StoredRows.of(result), message.holds)
                        mesh.send(assignment.target, handed)
                case m.GetLogits() if self._answered:
                    mesh.send(ROOT_RANK, m.Data(node.logits().tobytes()))
                case m.GetUsage():
                    traffic = mesh.bytes_sent, mesh.bytes_received
                    usage = Usage(computing(), 0.0, *traffic, machine.resident_memory())
                    mesh.send(ROOT_RANK, m.Used(usage))
                case _:
                    raise ProtocolError(f"{type(message).__name__} came out of order")
