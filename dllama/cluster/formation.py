"""Forms a cluster: claims the workers, plans and loads. After a loss, does it again."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass

from dllama import storage
from dllama.cluster.messages import Offer
from dllama.cluster.options import ClusterOptions
from dllama.cluster.root import Root
from dllama.cluster.root_mesh import RootMesh
from dllama.cluster.survey import collect_offers, survey
from dllama.errors import DllamaError, WorkerLost
from dllama.formats.checkpoint import Checkpoint
from dllama.models.decoder import ModelSpec
from dllama.node.devices import Devices
from dllama.node.runner import ROOT
from dllama.plan.choose import Plan, Planner, fit_context, shortest_useful
from dllama.plan.cut import cut_model, is_empty

log = logging.getLogger(__name__)
_MAX_ATTEMPTS = 4
_RETURN_CHECK_SECONDS, _RETURN_WAIT_SECONDS = 10.0, 0.25


@dataclass(frozen=True)
class Decision:
    names: list[str]  # by rank, as are the offers and the plan's shares
    offers: list[Offer]
    plan: Plan
    spec: ModelSpec
    planner: Planner | None  # None where nothing had to be measured


class Formation:
    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, devices: Devices, options: ClusterOptions
    ) -> None:
        self._checkpoint, self._spec = checkpoint, spec
        self._devices, self._options = devices, options
        if options.addresses is None:
            from dllama.cluster.discovery import find_workers

            self._addresses = find_workers()
        else:
            self._addresses = options.addresses
        self._absent: list[str] = []
        self._formed = False  # until then, an absent worker is the user's to fix
        self._checked_for_returns = 0.0

    def start(self) -> Root:
        loss = None
        for _ in range(_MAX_ATTEMPTS):
            try:
                return self._form()
            except WorkerLost as error:
                log.warning("%s; recovering", loss := error)
            except DllamaError as error:
                if loss:
                    raise DllamaError(f"{loss}, and without it {error}") from None
                raise
        raise DllamaError(f"{loss}; giving up after {_MAX_ATTEMPTS} attempts")

    def preview(self) -> Decision:
        """What `start` would decide, with everything measured. No weights travel."""
        with closing(self._open_mesh()) as mesh:
            self._gather(mesh)
            return self._decide(mesh, always_measure=True)

    def has_returned_worker(self) -> bool:
        """Cheap enough to ask between requests."""
        if not self._absent or time.monotonic() < self._checked_for_returns + _RETURN_CHECK_SECONDS:
            return False
        self._checked_for_returns = time.monotonic()
        with closing(self._open_mesh()) as mesh:
            return len(mesh.gather(self._absent, _RETURN_WAIT_SECONDS)) < len(self._absent)

    def _open_mesh(self) -> RootMesh:
        return RootMesh(self._options.key, self._options.timeout)

    def _form(self) -> Root:
        owner: RootMesh | Root
        owner = mesh = self._open_mesh()
        try:
            self._gather(mesh)
            decision = self._decide(mesh, always_measure=False)
            shards = dict(
                enumerate(cut_model(decision.spec, decision.plan.split, decision.plan.shares))
            )
            for rank in [rank for rank, shard in shards.items() if is_empty(shard)]:
                del shards[rank]
                if rank:
                    log.info("Worker %s gets no share in this plan.", decision.names[rank])
                    mesh.release(rank)
            owner = root = Root(mesh, decision.spec, shards)
            root.load(self._checkpoint, self._devices)
        except BaseException:
            owner.close()
            raise
        self._spec = decision.spec  # a later plan never lengthens the context
        return root

    def _gather(self, mesh: RootMesh) -> None:
        absent = mesh.gather(self._addresses, self._options.timeout / 2)
        for address, reason in absent.items():
            if not self._formed:
                raise DllamaError(f"worker {address} {reason}")
            log.warning("Going on without worker %s.", address)
        self._formed, self._absent = True, list(absent)
        self._checked_for_returns = time.monotonic()
        mesh.join()

    def _decide(self, mesh: RootMesh, always_measure: bool) -> Decision:
        options, names = self._options, [ROOT, *mesh.addresses]
        # Shares that were set for the whole cluster say nothing about what is left of it.
        shares = None if self._absent else options.shares
        plan = Plan("tensor", (1.0,)) if len(names) == 1 else None
        if options.split and not self._absent:
            plan = Plan(options.split, shares or (1 / len(names),) * len(names))
        spec = self._spec if options.fixed_context else shortest_useful(self._spec)
        measure = always_measure or plan is None
        offers = collect_offers(mesh, self._devices, spec, measure)
        planner = Planner(spec, survey(mesh, offers)) if measure else None
        if planner and plan is None:
            key = spec.config, spec.formats, names, options.split, shares
            plan = planner.choose(options.split, shares, storage.recall("plans", key, Plan))
            storage.remember("plans", key, plan)
        assert plan
        capacities = [offer.capacity for offer in offers]
        spec = fit_context(self._spec, plan, capacities, names, options.fixed_context)
        return Decision(names, offers, plan, spec, planner)
