"""The root of a loaded cluster: holds its own shard, sends out steps and gathers the answers."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from msgspec.structs import replace

from dllama.cluster import arrays, checks
from dllama.cluster import messages as m
from dllama.cluster.exchange import Exchange
from dllama.cluster.keeper import Keeper
from dllama.cluster.messages import ROOT_RANK, ProtocolError
from dllama.cluster.root_mesh import RootMesh
from dllama.errors import DllamaError, UsageError, WorkerLost, reason_for
from dllama.graph.arrays import Floats
from dllama.graph.shard import Shard
from dllama.graph.step import Candidates, Step
from dllama.models.checkpoint import Checkpoint
from dllama.models.spec import ModelSpec
from dllama.node import machine
from dllama.node.candidates import join_candidates
from dllama.node.loading import load_node, read_pieces
from dllama.node.node import Holding, Node
from dllama.node.runner import ROOT, Usage
from dllama.node.stored_rows import StoredRows
from dllama.plan.footprint import footprint
from dllama.progress import progress

_REQUESTS_PER_PIECE = 8  # of each worker, served between two pieces of the root's own


class Root:
    def __init__(
        self,
        mesh: RootMesh,
        spec: ModelSpec,
        shards: Mapping[int, Shard],
        keeper: Keeper,
        uncut_rows: int,
    ) -> None:
        """`shards` are by rank, ascending, and none is empty. The mesh is now this object's."""
        self.spec, self._mesh, self._shards, self._keeper = spec, mesh, shards, keeper
        self._uncut_rows = uncut_rows
        groups: dict[int, list[int]] = {}
        for rank, shard in shards.items():
            groups.setdefault(shard.layers.start, []).append(rank)
        self._groups = list(groups.values())
        self._workers = [rank for rank in shards if rank != ROOT_RANK]
        self._first = [rank for rank in self._groups[0] if rank != ROOT_RANK]
        self._last = [rank for rank in self._groups[-1] if rank != ROOT_RANK]
        self._reduces = ROOT_RANK in shards and bool(self._first)
        self._exchange: Exchange | None = None
        self._in_flight: deque[tuple[Step, Candidates | None, bool]] = deque()
        self._held = False  # the last stage waits for a Release
        self._wanted = 0
        self._yielder = self._groups[-1][0] if spec.yields_residuals else None
        self._residuals: list[Floats] = []
        self._row_bytes = 4 * max(spec.config.sum_widths)
        self._stepping_seconds = 0.0
        self.stages = len(groups)
        # A root that joins all-reduces must read a step's results before the next one's sums.
        self._ahead = 0 if self._reduces else self.stages
        self.node: Node | None = None
        self.holdings: dict[str, list[Holding]] = {}
        self.round_trips: dict[str, float] = {}  # in seconds, as `usage` last found them
        self.weight_bytes_sent = 0
        self.kept: set[str] = set()  # the nodes that did not have to load
        self.has_state = False
        self.loss: WorkerLost | None = None
        self.silent_workers = mesh.silent_workers

    def load(self, checkpoint: Checkpoint) -> None:
        """The workers fetch their pieces while the root loads its own."""
        mesh, spec = self._mesh, self.spec
        self._assign(checkpoint.fingerprint)
        total = sum(footprint(spec, shard).weights for shard in self._shards.values())
        with progress("Loading", total) as advance:
            mesh.on_upload = self._uploader(checkpoint, advance)
            if own := self._shards.get(ROOT_RANK):

                def advance_and_serve(amount: int) -> None:
                    advance(amount)
                    for _ in range(_REQUESTS_PER_PIECE):
                        if not mesh.pump(0):
                            break

                wanted = spec, own, checkpoint.fingerprint
                fill = partial(load_node, checkpoint=checkpoint, advance=advance_and_serve)
                try:
                    if kept := self._keeper.keep(*wanted):
                        self.kept.add(ROOT)
                    self.node = kept or self._keeper.load(*wanted, fill)
                except (DllamaError, MemoryError) as error:
                    raise _attributed(error) from None
                self.holdings[ROOT] = self.node.holdings
                if self._reduces:
                    group, threads, uncut = self._groups[0], self.node.threads, self._uncut_rows
                    self._exchange = Exchange(mesh, group, ROOT_RANK, spec, threads, uncut)
            for rank in self._workers:
                loaded = mesh.receive(rank, m.Loaded)
                self.holdings[self._name(rank)] = loaded.holdings
                if loaded.kept:
                    self.kept.add(self._name(rank))
        mesh.on_upload = None
        machine.return_memory()
        mesh.bytes_sent = mesh.bytes_received = 0

    def submit(self, step: Step, embeddings: StoredRows) -> None:
        self.submit_more(step, embeddings, False)

    def submit_more(self, step: Step, embeddings: StoredRows, holds: bool) -> None:
        if self.loss:
            raise self.loss
        started = time.perf_counter()
        self._mesh.longest_message = len(step.positions) * self._row_bytes
        if len(self._in_flight) > self._ahead:
            self._finish_oldest()
        while self._in_flight and self._mesh.pump(0):  # to hear of a loss before more long work
            pass
        self._mesh.io_thread.leave_this_core()
        if self._first:
            self._mesh.send(self._first, arrays.run_message(step, embeddings, holds))
        result = None
        if self.node:
            try:
                result = self.node.run(step, embeddings.values(), self._exchange)
            except (DllamaError, MemoryError) as error:
                raise _attributed(error) from None
            if self._yielder == ROOT_RANK:
                self._residuals.append(self.node.residuals())
            if self.stages > 1 and isinstance(result, np.ndarray):
                handed = arrays.run_message(step, StoredRows.of(result), holds)
                self._mesh.send(self._groups[1], handed)
        self._in_flight.append((step, result if isinstance(result, Candidates) else None, holds))
        self._stepping_seconds += time.perf_counter() - started

    def collect(self) -> Candidates | None:
        found = None
        while self._in_flight:
            found = self.collect_oldest()
        self.release()
        return found

    def collect_oldest(self) -> Candidates | None:
        started = time.perf_counter()
        found = self._finish_oldest()
        self._stepping_seconds += time.perf_counter() - started
        return found

    def release(self) -> None:
        if self._held:
            self._held = False
            self._mesh.send(self._last, m.Release())

    def logits(self) -> Floats:
        holders = {rank: len(shard.vocab) for rank, shard in self._shards.items() if shard.vocab}
        if self.spec.config.pooling:  # every node of the last stage has the same residuals
            holders = {self._groups[-1][0]: self.spec.config.residual_width}
        self._mesh.longest_message = 4 * self._wanted * sum(holders.values())
        self._mesh.send(holders.keys() - {ROOT_RANK}, m.GetLogits())
        parts = [self.node.logits()] if self.node and holders.pop(ROOT_RANK, 0) else []
        for rank, width in holders.items():
            data = self._mesh.receive(rank, m.Data).data
            try:
                parts.append(arrays.as_array(data, np.float32, self._wanted, width))
            except ProtocolError as error:
                raise self._mesh.blame(rank, error) from None
        return np.hstack(parts)

    def take_residuals(self) -> list[Floats]:
        taken, self._residuals = self._residuals, []
        return taken

    def usage(self) -> dict[str, Usage]:
        mesh = self._mesh
        computing = self.node.busy_seconds if self.node else 0.0
        computing -= self._exchange.seconds if self._exchange else 0.0
        traffic = mesh.bytes_sent, mesh.bytes_received
        nodes = {ROOT: Usage(computing, 0.0, *traffic, machine.resident_memory())}
        try:
            if not self.loss:
                self.collect()
                nodes |= self._ask_for_usage()
        except WorkerLost as loss:  # statistics are not worth a recovery: the next step has it
            self.loss = loss
        return {
            name: replace(used, wait_seconds=max(self._stepping_seconds - used.compute_seconds, 0))
            for name, used in nodes.items()
        }

    def close(self, keep: bool = False) -> None:
        """With `keep`, every node holds on to its shard for the next plan."""
        self._mesh.close(keep)
        self.node = self._exchange = None
        if not keep:
            self._keeper.drop()

    def _name(self, rank: int) -> str:
        return self._mesh.addresses[rank - 1]

    def _ask_for_usage(self) -> dict[str, Usage]:
        """Takes the answers as they come, and so times each link for nothing."""
        answers: dict[int, Usage] = {}
        asked = time.perf_counter()
        self._mesh.send(self._workers, m.GetUsage())
        while due := [rank for rank in self._workers if rank not in answers]:
            rank, answer = self._mesh.receive_first(due, m.Used)
            answers[rank] = answer.usage
            self.round_trips[self._name(rank)] = time.perf_counter() - asked
        return {self._name(rank): answers[rank] for rank in self._workers}

    def _assign(self, fingerprint: str) -> None:
        leaders = [ROOT_RANK, *(group[0] for group in self._groups), ROOT_RANK]
        for stage, group in enumerate(self._groups):
            source, target = leaders[stage], leaders[stage + 2]
            for rank in set(group) - {ROOT_RANK}:
                shard, uncut = self._shards[rank], self._uncut_rows
                self._mesh.send(
                    rank, m.Assign(self.spec, shard, fingerprint, group, source, target, uncut)
                )

    def _uploader(
        self, checkpoint: Checkpoint, advance: Callable[[int], None]
    ) -> Callable[[int, m.Fetch | m.Loading], None]:
        loaded = dict.fromkeys(self._workers, 0)

        def serve(rank: int, message: m.Fetch | m.Loading) -> None:
            if isinstance(message, m.Loading):
                advance(message.done - loaded[rank])
                loaded[rank] = message.done
                return
            tensor = checkpoint.tensors.get(message.piece.name)
            try:
                checks.check_piece(self.spec, tensor.shape if tensor else None, message.piece)
            except ProtocolError as error:
                raise self._mesh.blame(rank, error) from None
            for rows in read_pieces(checkpoint, [message.piece]):
                self._mesh.send(rank, m.Data(rows.tobytes()))
                self.weight_bytes_sent += rows.size

        return serve

    def _finish_oldest(self) -> Candidates | None:
        self.release()
        step, own, self._held = self._in_flight.popleft()
        self._wanted = len(step.wanted)
        parts = [(0, own)] if own else []
        for rank in self._last:
            result, vocab = self._mesh.receive(rank, m.Result), self._shards[rank].vocab
            try:
                if vocab and self._wanted and step.candidates:
                    parts.append((0, arrays.read_result(result, self._wanted, vocab)))
                if rank == self._yielder:
                    shape = len(step.positions), self.spec.config.residual_width
                    self._residuals.append(arrays.as_array(result.residuals, np.float32, *shape))
            except ProtocolError as error:
                raise self._mesh.blame(rank, error) from None
        return join_candidates(parts) if parts else None


def _attributed(error: DllamaError | MemoryError) -> DllamaError:
    """Names the root in a failure of its own devices."""
    if isinstance(error, WorkerLost | ProtocolError | UsageError):
        return error
    return DllamaError(f"{ROOT}: {reason_for(error)}")
