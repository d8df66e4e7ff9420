"""What the probes find of a node's devices on a model. Each runs once, and is remembered."""

import logging
import platform
from functools import cached_property

from dllama import storage
from dllama.errors import DllamaError
from dllama.models.decoder import stored_key
from dllama.models.spec import ModelSpec
from dllama.node import machine, probe, prompt_probe
from dllama.node.devices import Devices
from dllama.plan.borrowing import PromptRates
from dllama.plan.costs import Costs, total
from dllama.plan.footprint import footprint
from dllama.plan.placement import Placement, Rates

log = logging.getLogger(__name__)


def threads_key(spec: ModelSpec) -> object:
    model = stored_key(spec.config), spec.formats, spec.activations
    return platform.node(), machine.usable_cores(), *model


def share_key(devices: Devices, spec: ModelSpec) -> object:
    gpus, options = [gpu.name for gpu in devices.gpus], devices.options
    return threads_key(spec), devices.threads, options.driver, gpus, *filter(None, [options.tier])


class Timings:
    def __init__(self, devices: Devices, spec: ModelSpec) -> None:
        self._devices, self._spec = devices, spec
        self._prompts: dict[bool, PromptRates] = {}
        self._borrows_badly = False

    def step_seconds(self, share: float, of_experts: bool = False) -> float:
        """Of the miniature, for one token."""
        key = self._key((share, "of experts") if of_experts else share)
        found = storage.recall("probes", key, float)
        if found is None or not found > 0:
            placed = self._devices.placed(Placement(share, of_experts))
            found = probe.decode_seconds(placed, self._small)
            storage.remember("probes", key, found)
        return found

    def rates(self, with_experts: bool, with_prompts: bool) -> Rates:
        """`with_experts`, they also serve the placements that leave only those in RAM."""
        cpu, gpu, half = map(self.step_seconds, (0.0, 1.0, 0.5))
        small, blocks = self._small, len(self._small.config.sublayers)
        read = footprint(small, small.whole).read_per_token
        all_reduce = beside_experts = max(half - max(cpu, gpu) / 2, 0) / blocks
        if with_experts:
            experts = self._devices.placed(Placement(0.0, True)).shards(small, small.whole)[0]
            sparse = total(Costs(small).blocks(experts)).read / read
            work = sparse * cpu + (1 - sparse) * gpu
            beside_experts = max(self.step_seconds(0.0, of_experts=True) - work, 0) / blocks
        is_measured = with_prompts and self.prompt_rates(with_experts)
        prompts = self._prompts if is_measured else {}
        return Rates(cpu / read, gpu / read, all_reduce, beside_experts, prompts)

    def prompt_rates(self, of_experts: bool) -> PromptRates | None:
        """None, once the GPU has failed. It always borrows everything first: a fault shows best."""
        for kind in (False, of_experts):
            if not (self._borrows_badly or kind in self._prompts):
                try:
                    self._prompts[kind] = self._remembered_prompts(kind)
                except DllamaError as error:
                    log.warning("Prompts run where their weights live: %s", error)
                    self._borrows_badly = True
        return None if self._borrows_badly else self._prompts[of_experts]

    def _remembered_prompts(self, of_experts: bool) -> PromptRates:
        key = self._key("prompts beside experts" if of_experts else "prompts")
        if (rates := storage.recall("probes", key, PromptRates)) is None:
            rates = prompt_probe.prompt_rates(self._devices, self._small, of_experts)
            storage.remember("probes", key, rates)
        return rates

    @cached_property
    def _small(self) -> ModelSpec:
        return probe.miniature(self._devices, self._spec)

    def _key(self, what: object) -> object:
        return share_key(self._devices, self._spec), stored_key(self._small.config), what
