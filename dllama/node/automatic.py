"""Settles what the user left open on one node: its threads, its GPU's part, its long steps."""

import logging
import math
from collections.abc import Callable
from functools import cached_property

from msgspec.structs import replace

from dllama import storage
from dllama.errors import DllamaError, NoRoom, UsageError
from dllama.graph.shard import EMPTY, Shard, Span
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.models.spec import ModelSpec
from dllama.node import probe, room
from dllama.node.devices import Devices, Setting
from dllama.node.room import capacity
from dllama.node.timings import Timings, share_key, threads_key
from dllama.plan.borrowing import Needs, break_even, long_step_sizes
from dllama.plan.costs import Costs, total
from dllama.plan.fitting import next_smaller
from dllama.plan.footprint import footprint
from dllama.plan.options import format_size
from dllama.plan.placement import Judge, Placement, Room
from dllama.plan.survey import Speed

__all__ = ["capacity", "node_speed", "remember_share", "remember_threads", "settle"]

log = logging.getLogger(__name__)
_SPLIT_GAIN = 1.04  # two devices must beat the faster one clearly: a probe is only a sample
_STEPS = 32  # shares are probed at multiples of 1 / this, so that the times can be remembered
_PART_HELD = 0.9  # of a node's capacity, when it is timed for a model that it cannot hold


def remember_threads(spec: ModelSpec, threads: int) -> bool:
    return storage.remember("tuning", threads_key(spec), threads)


def remember_share(devices: Devices, spec: ModelSpec, setting: Setting) -> bool:
    key = share_key(devices.with_threads(setting.threads), spec)
    return storage.remember("tuning", key, setting.fraction)


def settle(devices: Devices, spec: ModelSpec, shard: Shard) -> Devices:
    """Fills in the open options: as `dllama tune` left them, or else from probes."""
    settler = _Settler(devices, spec, shard)
    settled = settler.settled()
    if settler.refusal:
        raise settler.refusal
    if devices.is_automatic and devices.gpus and not shard.is_empty:
        log.info("--accelerator auto: %s.", _described(settled, spec, shard))
    for remark in settler.remarks:
        log.info("%s", remark)
    if rows := settled.long_rows:
        log.info(
            "The GPU runs prompts of %d tokens or more, %d at a time, with the weights in RAM too.",
            *(rows.start, rows.stop - 1),
        )
    return settled


def _described(devices: Devices, spec: ModelSpec, shard: Shard) -> str:
    names, options = " and ".join(gpu.name for gpu in devices.gpus), devices.options
    if options.by_layers:
        count = devices.shards(spec, shard)[1].whole_layers
        return f"the experts of {count} of {len(shard.layers)} layers, and all the rest, on {names}"
    if options.cpu_moe:
        return f"{options.expert_share:.0%} of each layer's experts, and all the rest, on {names}"
    return f"{options.fraction:.0%} of every block on {names}"


class _Settler:
    """A probe runs only if its answer matters."""

    def __init__(self, devices: Devices, spec: ModelSpec, shard: Shard) -> None:
        if not devices.options.threads:
            tuned = storage.recall("tuning", threads_key(spec), int)
            if tuned and 0 < tuned <= devices.threads:
                devices = devices.with_threads(tuned)
        self._devices, self._spec, self._shard = devices, spec, shard
        self._forced, self._timings = devices.options.gpu_prompts, Timings(devices, spec)
        # Neither counts for a node that is only being timed: its real shard may be smaller.
        self.remarks: list[str] = []
        self.refusal: UsageError | None = None

    def settled(self) -> Devices:
        devices = self._devices
        if not devices.is_automatic:
            room.require_room(devices, self._spec, self._shard)
        elif not devices.gpus or self._shard.is_empty:
            return devices.placed(Placement(0.0))
        else:
            try:
                devices = self._placed()
            except _ProbeFailed as error:
                log.warning("Running on the CPU alone: %s", error)
                return devices.placed(Placement(0.0))
        return devices.with_long_rows(self._long_rows(devices), bool(self._forced))

    def speed(self) -> Speed:
        devices, spec, shard = self.settled(), self._spec, self._shard
        options, read = devices.options, footprint(spec, shard).read_per_token
        lent = footprint(spec, devices.shards(spec, shard)[0], shard)
        if options.gpu_layers is None and not options.cpu_moe:
            speed = probe.measure_speed(devices, spec)
        else:  # here the CPU and the GPU mostly take turns, so their times add up
            share = lent.read_per_token / read
            cpu, gpu = (probe.measure_speed(devices.placed(Placement(s)), spec) for s in (0, 1))
            speed = Speed(
                1 / (share / cpu.decode + (1 - share) / gpu.decode),
                1 / (share / cpu.prefill + (1 - share) / gpu.prefill),
            )
        if devices.long_rows and (rates := self._timings.prompt_rates(options.cpu_moe)):
            seconds = rates.upload * lent.weights / (devices.long_rows.stop - 1) + rates.gpu * read
            return replace(speed, long_prefill=read / seconds)
        return speed

    def _placed(self) -> Devices:
        devices, spec, shard = self._devices, self._spec, self._shard
        cost, relief = footprint(spec, shard), room.host_relief(devices)
        movable = max(room.on_gpu(devices, cost).memory, 1)
        spare = room.host_room(devices) - cost.memory
        most = self._fitting(Placement(min(max(spare, 0) / movable, 1.0) if relief < 0 else 1.0))
        least = room.least_share(devices, spec, shard, most) if relief > 0 else 0.0
        if least is None:
            return self._squeezed(most)
        tuned = self._tuned_share(least, most)
        try:
            wanted = self._probed_share(least, most) if tuned is None else tuned
            share = self._fitting(Placement(wanted))
            # Tuning knows only shares of every block, which may be a poor use of a small GPU.
            is_final = share == 1 or not most or (tuned is not None and most == 1)
            judged = None if is_final else self._judged(share)
        except DllamaError as error:
            raise (error if least else _ProbeFailed(error)) from None
        placed = judged or devices.placed(Placement(share))
        if tuned is not None and placed.options.fraction == share:
            self.remarks.append("That share is the one that `dllama tune` found.")
        return placed

    def _tuned_share(self, least: float, most: float) -> float | None:
        tuned = storage.recall("tuning", share_key(self._devices, self._spec), float)
        applies = tuned is not None and least <= tuned <= most and self._shard == self._spec.whole
        return tuned if applies else None

    def _probed_share(self, least: float, most: float) -> float:
        if least == most:
            return most
        return max(fastest_share(self._timings.step_seconds, most), least)

    def _squeezed(self, most: float) -> Devices:
        """No share of every block fits, but one of experts may: it repeats no cache."""
        if most and (judged := self._judged(most)):
            return judged
        missing = room.host_excess(self._devices.placed(Placement(most)), self._spec, self._shard)
        raise NoRoom(
            f"the model does not fit in memory: with the GPUs full, {format_size(missing)} are "
            "short; use smaller weights or a smaller --max-seq-len (--assume-memory overrides this)"
        )

    def _fitting(self, wanted: Placement, kept: int = 0) -> float:
        return room.fitting_share(self._devices, self._spec, self._shard, wanted, kept)

    def _judged(self, for_decode: float) -> Devices | None:
        """The best placement for a prompt and its reply whose real cut fits, given a choice."""
        devices, spec, shard = self._devices, self._spec, self._shard
        pairs = zip(spec.config.blocks, shard.units, strict=True)
        has_experts = any(block.is_sparse and units for block, units in pairs)
        if devices.options.driver != "vulkan" or not (has_experts or self._step_sizes):
            return None
        rooms = {False: self._room(False)}
        if has_experts and (for_experts := self._room(True)).at_none >= 0:
            rooms[True] = for_experts
        rates = self._timings.rates(with_experts=True in rooms, with_prompts=bool(self._step_sizes))
        sizes = self._step_sizes if rates.prompts or self._forced else []
        if not (self._forced and sizes):
            sizes = [0, *sizes]
        kept = {rows: self._needs.memory(rows) for rows in sizes}
        judge = Judge(Costs(spec), shard, rates, len(devices.gpus) == 1)
        for wanted in judge.ranked(for_decode, rooms, [*kept.items()]):
            memory = kept.get(wanted.long_rows, 0)
            placed = devices.placed(wanted._replace(share=self._fitting(wanted, memory)))
            fits_gpus = min(room.gpu_spares(placed, spec, shard)) >= memory
            if fits_gpus and room.host_excess(placed, spec, shard) <= 0:
                return placed
        return None

    def _room(self, of_experts: bool) -> Room:
        ends = (self._devices.placed(Placement(share, of_experts)) for share in (0.0, 1.0))
        return Room(*(sum(room.gpu_spares(end, self._spec, self._shard)) for end in ends))

    def _long_rows(self, devices: Devices) -> Span:
        """From the length at which borrowing pays, to the most that the GPU has room for."""
        spec, shard, forced = self._spec, self._shard, self._forced
        if not devices.may_borrow(spec) or not (forced or self._step_sizes):
            return EMPTY
        (on_cpu, on_gpu), costs = devices.shards(spec, shard), Costs(spec)
        if not total(costs.blocks(on_cpu)).held:
            return EMPTY
        (spare,) = room.gpu_spares(devices, spec, shard)
        draft = None if shard.layers.start or devices.options.gpu_layers else spec.draft
        if draft and devices.demanded:  # the root loads it later, and it cannot give way
            spare -= sum(room.gpu_needs(devices, draft, draft.whole))
        if not room.host_relief(devices):
            spare = min(spare, -room.host_excess(devices, spec, shard))
        most = next((rows for rows in self._step_sizes if self._needs.memory(rows) <= spare), 0)
        if forced and forced > most:
            smaller = None if shard.reduces else next_smaller(spec, fixed=False)
            kind = NoRoom if smaller and forced <= smaller.context else UsageError
            self.refusal = kind(f"--gpu-prompts {forced} cannot be met: {self._obstacle(most)}")
            return EMPTY
        if forced:
            return Span(forced, most + 1)
        if not most:
            self.remarks.append(f"Prompts run where their weights live: {self._obstacle(most)}.")
        if not (most and (rates := self._timings.prompt_rates(devices.options.cpu_moe))):
            return EMPTY
        # A pipeline's stages work on usual steps at once, and on one long step in turn.
        stages = len(spec.config.layers) / len(shard.layers)
        least = stages * break_even(rates, costs, on_cpu, on_gpu)
        return Span(math.ceil(least), most + 1) if least <= most else EMPTY

    def _obstacle(self, most: int) -> str:
        if self._shard.reduces:
            return "this node shares its layers with others; use --split pipeline"
        if most:
            return f"the context and the memory allow steps of {most} tokens"
        if not self._step_sizes:
            return "the memory or the GPU's buffers are too small for long steps"
        need = format_size(self._needs.memory(self._step_sizes[-1]))
        shortest = max(self._forced or 0, USUAL_STEP_ROWS)
        cure = "; a smaller --max-seq-len may free it" * (self._spec.context > shortest)
        return f"{self._devices.gpus[0].name} lacks the {need} that long steps take{cure}"

    @cached_property
    def _needs(self) -> Needs:
        return Needs.of(self._spec, self._shard)

    @cached_property
    def _step_sizes(self) -> list[int]:
        if self._shard.reduces or not self._devices.may_borrow(self._spec):
            return []
        return self._needs.step_sizes(self._spec, self._devices.gpus[0].binding_bytes)


class _ProbeFailed(DllamaError):
    """On a node that can do without its GPUs."""


def fastest_share(seconds: Callable[[float], float], most: float) -> float:
    """`seconds` times a step at a share. It is called as seldom as will do."""
    cpu, gpu = seconds(0.0), seconds(1.0)
    if gpu >= cpu:
        return 0.0
    alone, to_beat = (1.0, gpu) if most == 1 else (0.0, cpu)
    balanced = cpu / (cpu + gpu)
    split = min(round(balanced * _STEPS), math.floor(most * _STEPS), _STEPS - 1) / _STEPS
    # All-reduces cost time, and an integrated GPU shares the CPU's memory bus: only a run can tell.
    ideal = max(split * gpu, (1 - split) * cpu)
    if ideal * _SPLIT_GAIN < to_beat and seconds(split) * _SPLIT_GAIN < to_beat:
        return split
    return alone


def node_speed(devices: Devices, spec: ModelSpec) -> Speed:
    """How fast the node would be on this model, or on as many of its layers as it can hold."""
    whole, offered = spec.whole, capacity(devices, spec)
    spec = replace(spec, long_rows=long_step_sizes(spec, False)[0] if offered.borrows else 0)
    if devices.gpus and (part := offered.memory / footprint(spec, whole).memory) < 1:
        stops = range(1, len(whole.layers) + 1)
        allowed = [stop for stop in stops if spec.config.can_cut_before(stop)]
        fitting = (stop for stop in allowed if stop <= _PART_HELD * part * len(stops))
        whole = replace(whole, layers=Span(0, max(fitting, default=allowed[0])), vocab=EMPTY)
    return _Settler(devices, spec, whole).speed()
