"""Forms a cluster: claims the workers, plans and loads. Whenever they change, does it again."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from dllama.cluster.calls import SILENT
from dllama.cluster.decision import Decider, Decision
from dllama.cluster.keeper import Keeper
from dllama.cluster.lookout import Lookout
from dllama.cluster.messages import ROOT_RANK, Preview, Previewed, Session
from dllama.cluster.options import ClusterOptions
from dllama.cluster.pauses import Pauses
from dllama.cluster.root import Root
from dllama.cluster.root_mesh import LinkLost, RootMesh
from dllama.cluster.roster import Roster
from dllama.cluster.sockets import HEARTBEAT_SHARE
from dllama.cluster.survey import Surveyor
from dllama.errors import (
    ClusterDown,
    DllamaError,
    NoRoom,
    UsageError,
    WorkerFailed,
    WorkerFull,
    WorkerLost,
)
from dllama.models.checkpoint import Checkpoint
from dllama.models.spec import ModelSpec
from dllama.node.devices import Devices
from dllama.node.health import Health
from dllama.node.layout import Layout
from dllama.node.node import Holding
from dllama.node.runner import ROOT, Runner
from dllama.plan.options import format_size

_T = TypeVar("_T")
_MAX_ATTEMPTS = 4  # and two more for each worker, which may have to be left out
_FIRST_CALL_SECONDS = 2.0  # with --min-workers: whoever is later than this is taken later
_PATIENCE = 30  # timeouts, for a worker that lives but is still finishing the last run's step
_OVERRULED = "These nodes cannot hold the model as --split and --shares ask; planning freely."


def _addresses(options: ClusterOptions) -> Sequence[str]:
    if options.addresses is None:
        from dllama.cluster.discovery import find_workers

        if not (found := find_workers()) and options.min_workers is None:
            raise DllamaError(
                "no worker announces itself; start them with --announce, "
                "or list them with --workers"
            )
        return found
    # Where the order says nothing, another order must not mean other shards and a new upload.
    return options.addresses if options.split or options.shares else sorted(options.addresses)


class Formation:
    """Implements `setup.RunnerSource`."""

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, devices: Devices, options: ClusterOptions
    ) -> None:
        self.spec, self.health = spec, Health()
        self._checkpoint, self._options = checkpoint, options
        self._session = Session(secrets.token_bytes(16), 0)
        self._keeper = Keeper(devices.options, devices)
        self._surveyor = Surveyor(self._keeper)
        self._decider = Decider(spec, options, self._surveyor)
        self._roster = Roster(_addresses(options), self.health, options.timeout)
        self._lookout = Lookout(self._roster, options, lambda: self._session)
        self._pauses = Pauses(HEARTBEAT_SHARE * options.timeout)
        # Until the first link-up an absent worker, and until the first load a failure, is an error.
        self._needs_all = self._strict = options.min_workers is None
        self._last: Decision | None = None
        self._intact = False  # the nodes of the last plan still hold their pools' state
        self._silent: set[str] = set()
        self._tries = 0

    def start(self) -> Root:
        self._tries += 1
        self._decider.forget_ceilings()
        try:
            if back := self._roster.returned():
                word = "is back" if self._last else "is there"
                self.health.tell(" ".join(f"Worker {name} {word}." for name in back), logging.INFO)
            return self._until_settled(self._form)
        except BaseException:
            self._intact = False
            self._roster.formed(None)
            raise
        finally:
            if not self._strict:
                self._lookout.start()

    def retire(self, runner: Runner, cause: BaseException | None) -> None:
        assert isinstance(runner, Root)
        self._intact, self._silent = cause is None, runner.silent_workers()
        if isinstance(cause, WorkerLost) and not self._was_paused():
            self._note_loss(cause)
        runner.close(keep=True)
        if cause and not isinstance(cause, WorkerLost):
            self._keeper.forget()

    def has_returned_worker(self) -> bool:
        return self._roster.has_returned_worker()

    def preview(self) -> tuple[Decision, dict[str, list[Holding]]]:
        """What `start` would decide, and each node then hold. No weights travel."""
        return self._until_settled(self._preview)

    def close(self) -> None:
        self._lookout.close()
        self._pauses.close()
        self._keeper.drop()

    def _giving_way(self, attempt: Callable[[bool], _T], needed: bool) -> _T:
        """Tries again with smaller pools while a node has no room for its shard."""
        again = False
        while True:
            try:
                return attempt(again)
            except (NoRoom, WorkerFull) as error:
                if not self._decider.give_way(error, needed or self._strict):
                    raise
                again, self._intact = True, False

    def _preview(
        self, left_out: set[str], needed: bool, again: bool
    ) -> tuple[Decision, dict[str, list[Holding]]]:
        with closing(self._open_mesh()) as mesh:
            self._gather(mesh, left_out, needed, again)
            decision = self._decide(mesh, time_all=True)
            if decision.overrules:
                self.health.tell(_OVERRULED)
            spec, held = decision.spec, decision.held
            workers = {name: mesh.names.index(name) for name in held if name != ROOT}
            for name, rank in workers.items():
                mesh.send(rank, Preview(spec, held[name]))
            own = {ROOT: self._keeper.preview(spec, held[ROOT])} if ROOT in held else {}
            others = {name: mesh.receive(r, Previewed).holdings for name, r in workers.items()}
            return decision, own | others

    def _open_mesh(self) -> RootMesh:
        self._pauses.take()
        return RootMesh(self._options.key, self._options.timeout)

    def _until_settled(self, attempt: Callable[[set[str], bool, bool], _T]) -> _T:
        left_out: set[str] = set()
        needed, loss = False, None
        for _ in range(attempts := _MAX_ATTEMPTS + 2 * len(self._roster.addresses)):
            try:
                return self._giving_way(partial(attempt, left_out, needed), needed)
            except WorkerLost as error:
                if self._needs_all or (self._strict and isinstance(error, WorkerFailed)):
                    raise DllamaError(str(error)) from None
                self._intact, loss = False, error
                if self._was_paused():
                    continue
                blamed = self._note_loss(error, isinstance(error, WorkerFull) and not needed)
                if isinstance(error, LinkLost):
                    left_out.add(blamed)
            except (ClusterDown, UsageError):
                if needed or not self._roster.could_wait(left_out):
                    raise
                needed = True
        raise ClusterDown(f"{loss}; giving up after {attempts} attempts")

    def _was_paused(self) -> bool:
        """Then no worker is to blame. One that is gone as well will not answer the next call."""
        if seconds := self._pauses.take():
            self.health.tell(
                f"The root stood still for {seconds:.0f} s; calling its workers again."
            )
        return bool(seconds)

    def _note_loss(self, loss: WorkerLost, declined: bool = False) -> str:
        """Of two workers that cannot reach each other, the newcomer gives way."""
        address, reason, proven = loss.address, loss.reason, self._roster.is_proven
        if isinstance(loss, LinkLost) and proven(address) and not proven(loss.other):
            address, reason = loss.other, reason.replace(loss.other, address)
        self._roster.lost(address, reason, declined)
        self._surveyor.forget(address)
        return address

    def _form(self, left_out: set[str], needed: bool, again: bool) -> Root:
        mesh = self._open_mesh()
        try:
            self._gather(mesh, left_out, needed, again)
            self._needs_all = False
            decision = self._decide(mesh)
            shards = {rank: s for rank, s in enumerate(decision.shards) if not s.is_empty}
            for rank in mesh.connections.keys() - shards.keys():
                mesh.release(rank)
            if ROOT_RANK not in shards:
                self._keeper.drop()
            root = Root(mesh, decision.spec, shards, self._keeper, decision.uncut_rows)
            root.load(self._checkpoint)
        except BaseException as error:
            self._silent = mesh.silent_workers()
            mesh.close(keep=isinstance(error, WorkerLost | ClusterDown))
            raise
        last = self._last
        same = last is not None and last.held == decision.held
        root.has_state = self._intact and same and root.kept == set(decision.held)
        self._decider.loaded(decision)
        self.health.layout = Layout(decision.memory, self._surveyor.links, root.round_trips)
        self._roster.formed(decision.held)
        self._tell_plan(decision, root)
        self._last, self._strict = decision, False
        return root

    def _gather(self, mesh: RootMesh, left_out: set[str], needed: bool, again: bool) -> None:
        """If they are called `again`, some may still be busy with a plan that was given up."""
        options, first = self._options, not self._session.attempt
        seconds = options.timeout / 2
        if first and not self._needs_all:
            seconds = min(seconds, _FIRST_CALL_SECONDS)
        called = self._roster.to_call(left_out, needed)
        alive = {name for name, was_there in called.items() if was_there or again} - self._silent
        patience = {n: _PATIENCE * options.timeout if n in alive else seconds for n in called}
        self._session = replace(self._session, attempt=self._session.attempt + 1)
        for address, reason in mesh.gather(patience, self._session, seconds, not first).items():
            if self._needs_all:
                raise DllamaError(f"worker {address} {reason}{self._advice() * (reason == SILENT)}")
            self._roster.absent(address, reason, first)
            self._surveyor.forget(address)
        for address in mesh.addresses:
            self._roster.answered(address)
        least = options.min_workers or 0
        if self._last is None and len(mesh.addresses) < least:
            raise ClusterDown(f"--min-workers is {least}, and {len(mesh.addresses)} answered")
        mesh.join()

    def _advice(self) -> str:
        key = "this key" if self._options.key else "a key"
        return f"; start `dllama worker` there, and on another machine give it --host and {key}"

    def _decide(self, mesh: RootMesh, time_all: bool = False) -> Decision:
        strict = self._last is None and len(mesh.addresses) == len(self._roster.addresses)
        try:
            return self._decider.decide(mesh, strict, time_all)
        except UsageError as error:
            if (strict and self._strict) or isinstance(error, NoRoom):
                raise
            raise ClusterDown(str(error)) from None

    def _tell_plan(self, decision: Decision, root: Root) -> None:
        """The command prints the first plan, if it comes at the first try."""
        tell = self.health.tell
        if missing := self.health.in_state("missing"):
            tell(f"Going on without worker {', '.join(missing)}.", logging.INFO)
        for name in self.health.in_state("spare"):
            tell(f"Worker {name} gets no share in this plan.", logging.INFO)
        if decision.overrules:
            tell(_OVERRULED)
        if self._tries == 1:
            return
        parts = []
        for name, shard in decision.held.items():
            size = format_size(sum(holding.weight_bytes for holding in root.holdings[name]))
            layers = f", layers {shard.layers.start}-{shard.layers.stop - 1}" * (root.stages > 1)
            parts.append(f"{name} {'keeps' if name in root.kept else 'holds'} {size}{layers}")
        how = "one node" if len(parts) == 1 else f"{decision.plan.split} split"
        tell(f"New plan: {how}, context {decision.spec.context}; {'; '.join(parts)}.", logging.INFO)
