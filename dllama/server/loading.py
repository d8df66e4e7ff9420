"""Loads one model beside others, within the memory that they leave. This all blocks."""

import gc
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from dllama.chat.conversation import Conversations
from dllama.engine.engine import Engine
from dllama.engine.options import Options, checked
from dllama.engine.own_sampling import own_sampling
from dllama.engine.sampling import Sampling
from dllama.engine.setup import model_spec
from dllama.errors import UsageError
from dllama.models.checkpoint import Checkpoint
from dllama.node import automatic, machine
from dllama.node.devices import Devices
from dllama.node.runner import ROOT
from dllama.plan.fitting import least_wanted
from dllama.plan.footprint import draft_footprint, footprint
from dllama.plan.options import format_size
from dllama.plan.survey import Capacity
from dllama.server.catalog import Offer
from dllama.server.intake import Intake
from dllama.server.service import Service

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Defaults:
    """For what a request leaves out."""

    sampling: Mapping[str, Any]  # the flags that were given
    from_model: bool  # `--sampling model`
    max_tokens: int | None
    ignore_eos: bool


@dataclass(frozen=True)
class LoadedModel:
    offer: Offer
    service: Service
    intake: Intake

    @property
    def name(self) -> str:
        return self.offer.name

    @property
    def engine(self) -> Engine:
        return self.service.engine


class Loader:
    def __init__(
        self,
        start_engine: Callable[[Checkpoint, Options], Engine],
        max_queue: int,
        defaults: Defaults,
    ) -> None:
        self._start_engine, self.max_queue, self._defaults = start_engine, max_queue, defaults
        self._resident_when_empty = machine.resident_memory()

    def in_the_way(
        self, offer: Offer, checkpoint: Checkpoint, loaded: Collection[LoadedModel]
    ) -> list[LoadedModel]:
        """The models of which one must go before this one can load."""
        if offer.options.workers:  # its plan gives the root no more than it has room for
            return [model for model in loaded if model.offer.options.workers]
        if not loaded:
            return []
        need, room = least_memory(checkpoint, offer.options), _capacity(checkpoint, offer.options)
        if need <= room.fast_memory - self._promised(loaded):
            return []
        if (short := need - room.memory - sum(_most_memory(model) for model in loaded)) > 0:
            if not offer.options.max_seq_len:  # a shorter context may yet do
                short -= need - _weight_bytes(checkpoint, offer.options)
            if short > 0:
                raise UsageError(
                    f"it does not fit in memory even alone: {format_size(short)} short; "
                    "add a worker, or use smaller weights or a smaller --max-seq-len"
                )
        return list(loaded)

    def load(
        self, offer: Offer, checkpoint: Checkpoint, loaded: Collection[LoadedModel], spare: int = 0
    ) -> LoadedModel:
        """Its KV cache leaves `spare` bytes for further models, if it can."""
        options, defaults, conversations = offer.options, self._defaults, None
        is_chat = offer.summary.kind == "chat"
        if is_chat and (options.chat_template or checkpoint.tokenizer.chat_template):
            conversations = Conversations(
                checkpoint.tokenizer, options.chat_template, checkpoint.load_tower
            )
        elif is_chat:
            log.info("%s has no chat template: chat needs --chat-template.", offer.name)
        own = self._own_sampling(offer, checkpoint)
        sampling = own if defaults.from_model else checked(defaults.sampling, Sampling)
        if not loaded:
            self._resident_when_empty = machine.resident_memory()
        if (promised := self._promised(loaded)) or spare:
            room = _capacity(checkpoint, options).memory - promised
            if room - spare >= least_memory(checkpoint, options):
                room -= spare
            options = replace(options, max_memory=machine.resident_memory() + max(room, 0))
        engine = self._start_engine(checkpoint, options)
        try:
            intake = Intake(
                engine,
                conversations,
                sampling,
                defaults.max_tokens,
                defaults.ignore_eos,
                own,
                offer.modelfile.system,
            )
            model = LoadedModel(offer, Service(engine, self.max_queue), intake)
        except BaseException:
            engine.close()
            raise
        gc.freeze()  # a full collection of all that is loaded would hold up every reply
        return model

    def _own_sampling(self, offer: Offer, checkpoint: Checkpoint) -> Sampling:
        try:
            return own_sampling(checkpoint, offer.modelfile, self._defaults.sampling)
        except UsageError as error:
            if self._defaults.from_model:
                raise
            log.warning("%s; using the server's", error)
            return checked(self._defaults.sampling, Sampling)

    def _promised(self, loaded: Collection[LoadedModel]) -> int:
        """A KV cache takes its memory as it fills, so some of what looks free is spoken for."""
        taken = machine.resident_memory() - self._resident_when_empty
        return max(sum(_most_memory(m, cpu_only=True) for m in loaded) - max(taken, 0), 0)


def reclaim_memory() -> None:
    """After a model has been closed and forgotten."""
    gc.unfreeze()
    machine.return_memory()
    gc.freeze()


def least_memory(checkpoint: Checkpoint, options: Options) -> int:
    spec = least_wanted(model_spec(checkpoint, options), bool(options.max_seq_len))
    return footprint(spec, spec.whole).memory + draft_footprint(spec).memory


def _weight_bytes(checkpoint: Checkpoint, options: Options) -> int:
    spec = model_spec(checkpoint, options)
    return footprint(spec, spec.whole).weights + draft_footprint(spec).weights


def _capacity(checkpoint: Checkpoint, options: Options) -> Capacity:
    return automatic.capacity(Devices.find(options.devices), model_spec(checkpoint, options))


def _most_memory(model: LoadedModel, cpu_only: bool = False) -> int:
    """On this machine."""
    runner = model.engine.runner
    held = [(runner.spec, holding) for holding in runner.holdings.get(ROOT, ())]
    if draft := runner.spec.draft:
        held += [(draft, holding) for holding in model.engine.draft_holdings]
    return sum(
        holding.most_memory(spec) for spec, holding in held if not (cpu_only and holding.on_gpu)
    )
