"""Gets from a checkpoint and options to a loaded runner, on this machine or a cluster."""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from dllama.engine.options import Options
from dllama.errors import NoRoom, UsageError
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.graph.weight_formats import FORMATS
from dllama.library.open import open_checkpoint, with_mmproj
from dllama.models.checkpoint import Checkpoint
from dllama.models.spec import DraftShape, ModelSpec
from dllama.node import automatic, machine
from dllama.node.devices import Devices
from dllama.node.health import Health
from dllama.node.layout import Layout, Memory
from dllama.node.loading import load_node
from dllama.node.room import tell_giving_way
from dllama.node.runner import ROOT, LocalRunner, Runner
from dllama.plan.fitting import Plan, fit_context, next_smaller
from dllama.plan.options import parse_shares
from dllama.progress import progress

if TYPE_CHECKING:  # a lone machine does not pay for importing ZeroMQ
    from dllama.cluster.options import ClusterOptions

log = logging.getLogger(__name__)
DEFAULT_CONTEXT = 32768


def open_model(model: str, options: Options, keeps: bool = True) -> Checkpoint:
    """Names a mistake in the options first: opening may mean a long download."""
    if options.devices.demands_gpu:
        Devices.find(options.devices)
    if options.workers:
        cluster_options(options)
    adapter = None
    if options.lora is not None:
        from dllama.library.adapter import open_adapter

        adapter = open_adapter(options.lora, options.lora_scale)
    elif options.lora_scale is not None:
        raise UsageError("--lora-scale needs --lora")
    kind = options.weights_float_type
    checkpoint = open_checkpoint(model, options.tokenizer, kind, adapter, keeps)
    if options.mmproj is not None:
        checkpoint = with_mmproj(checkpoint, options.mmproj)
    if adapter:
        from dllama.library.amend import without_adapted_tower

        checkpoint = without_adapted_tower(checkpoint, adapter)
    if options.speculate and not options.draft_model:
        from dllama.library.draft_layer import with_draft_layer

        checkpoint = with_draft_layer(checkpoint, kind, keeps)
    return checkpoint


def model_spec(checkpoint: Checkpoint, options: Options) -> ModelSpec:
    """Its context is the longest that is wanted: planning may shorten it to fit memory."""
    config, draft = checkpoint.config, checkpoint.draft
    formats = checkpoint.formats
    quantized = any(FORMATS[kind].quantized for kind in formats.values())
    usual = config.usual_context or DEFAULT_CONTEXT
    return ModelSpec(
        config,
        formats,
        min(options.max_seq_len or usual, config.context),
        checkpoint.choosable,
        options.buffer_float_type or ("q80" if quantized else "f32"),
        options.kv_type,
        options.kv_contexts,
        options.parallel,
        yields_residuals=bool(draft),
        draft_layer=DraftShape(draft.config, draft.formats) if draft else None,
    )


def warn_of_lowered_context(checkpoint: Checkpoint, options: Options) -> None:
    if (options.max_seq_len or 0) > (most := checkpoint.config.context):
        log.warning("--max-seq-len is lowered to %d, the most that %s has.", most, checkpoint.name)


class RunnerSource(Protocol):
    spec: ModelSpec  # the most that is wanted
    health: Health

    def start(self) -> Runner:
        """Each call after the first replaces a runner that has been retired."""

    def retire(self, runner: Runner, cause: BaseException | None) -> None:
        """Closes it, but for what the next one can use. `cause` is what broke it, if anything."""

    def has_returned_worker(self) -> bool:
        """Cheap enough for every step."""

    def close(self) -> None: ...


def runner_source(checkpoint: Checkpoint, options: Options) -> RunnerSource:
    spec, devices = model_spec(checkpoint, options), Devices.find(options.devices)
    if options.workers:
        from dllama.cluster.formation import Formation

        return Formation(checkpoint, spec, devices, cluster_options(options))
    if options.shares is not None:
        parse_shares(options.shares, nodes=1)
    if options.min_workers:
        raise UsageError("--min-workers needs --workers, with addresses or `auto`")
    return _ThisMachine(checkpoint, spec, devices, bool(options.max_seq_len))


def cluster_options(options: Options) -> "ClusterOptions":
    from dllama.cluster.options import ClusterOptions

    return ClusterOptions.parse(
        options.workers,
        None if options.split == "auto" else options.split,
        options.shares,
        options.key_file,
        options.timeout,
        fixed_context=bool(options.max_seq_len),
        min_workers=options.min_workers,
    )


def fitted_alone(
    spec: ModelSpec, devices: Devices, fixed_context: bool
) -> tuple[ModelSpec, Memory]:
    room, alone = automatic.capacity(devices, spec), Plan("tensor", (1.0,))
    spec = fit_context(spec, alone, [room], ["this machine"], fixed_context)
    return spec, Memory.of(spec, spec.whole, room)


def settled_alone(
    spec: ModelSpec, devices: Devices, fixed_context: bool
) -> tuple[ModelSpec, Memory, Devices]:
    while True:
        spec, memory = fitted_alone(spec, devices, fixed_context)
        try:
            settled = automatic.settle(devices, spec, spec.whole)
            break
        except NoRoom as error:
            if not (smaller := next_smaller(spec, fixed_context)):
                raise
            tell_giving_way(spec, smaller, error)
            spec = smaller
    if settled.gpus and settled.options.fraction != 1:  # larger steps were for the card alone
        spec = replace(spec, step_rows=USUAL_STEP_ROWS)
    return spec, memory, settled


@dataclass
class _ThisMachine:
    checkpoint: Checkpoint
    spec: ModelSpec
    devices: Devices
    fixed_context: bool
    health: Health = field(default_factory=Health)
    stale: bool = False  # what the devices had free, and whether they are there at all

    def start(self) -> Runner:
        if self.stale:
            self.devices = Devices.find(self.devices.options)
        self.stale = True
        spec, memory, settled = settled_alone(self.spec, self.devices, self.fixed_context)
        node = settled.open_node(spec, spec.whole)
        try:
            with progress("Loading", node.weight_bytes) as advance:
                load_node(node, self.checkpoint, advance)
        except BaseException:
            node.close()
            raise
        self.health.layout = Layout({ROOT: memory})
        return LocalRunner(spec, node)

    def retire(self, runner: Runner, cause: BaseException | None) -> None:
        runner.close()
        machine.return_memory()

    def has_returned_worker(self) -> bool:
        return False

    def close(self) -> None:
        pass
