"""A usual desktop with a card, whose probes answer at once."""

import dataclasses

from msgspec.structs import replace

from dllama.backends.program import Gpu
from dllama.engine.options import Options
from dllama.engine.setup import model_spec, settled_alone
from dllama.errors import DllamaError
from dllama.models.synthetic import SHAPES, random_checkpoint
from dllama.node import devices as devices_module
from dllama.node import machine, probe, prompt_probe
from dllama.node.devices import Devices
from dllama.plan.borrowing import Needs, PromptRates
from dllama.plan.fitting import Plan
from dllama.plan.footprint import footprint
from dllama.plan.options import DeviceOptions
from dllama.plan.survey import Speed
from support.shapes import big_mixture

GIB = 1 << 30
ALONE = Plan("tensor", (1.0,))
MIXTURE = big_mixture()  # 17 GiB


def shape(name, context=4096):
    return model_spec(random_checkpoint("", SHAPES[name], "q4_0"), Options(max_seq_len=context))


class Desktop:
    def __init__(self, patch):
        self.gpu = Gpu(0, "card", "discrete", 24 * GIB, 24 * GIB, ("dot", "portable"), True, GIB)
        self.free, self.cpu_reads, self.gpu_reads = 64 * GIB, 50e9, 400e9
        self.rates = PromptRates(cpu=1 / 300e9, gpu=1 / 8000e9, upload=1 / 25e9)
        self.rates_for_all = {}  # how they differ when the GPU holds nothing itself
        self.prompt_probes, self.turn = 0, 50e-6
        patch.setattr(devices_module, "list_gpus", lambda driver: [self.gpu])
        patch.setattr(machine, "free_memory", lambda: self.free)
        patch.setattr(probe, "decode_seconds", self._decode)
        patch.setattr(probe, "measure_speed", lambda *_: Speed(self.cpu_reads, 300e9))
        patch.setattr(prompt_probe, "prompt_rates", self._prompt)

    def has(self, **changes):
        self.gpu = dataclasses.replace(self.gpu, **changes)

    def _decode(self, devices, small):
        share, read = devices.options.fraction, footprint(small, small.whole).read_per_token
        waits = self.turn * len(small.config.sublayers)
        if devices.options.cpu_moe:
            on_cpu = footprint(small, devices.shards(small, small.whole)[0]).read_per_token
            return on_cpu / self.cpu_reads + (read - on_cpu) / self.gpu_reads + waits
        waits *= 0 < share < 1
        return read * max(share / self.gpu_reads, (1 - share) / self.cpu_reads) + waits

    def _prompt(self, devices, small, of_experts):
        self.prompt_probes += 1
        if not self.rates:
            raise DllamaError("it garbles them")
        return self.rates if of_experts else replace(self.rates, **self.rates_for_all)


def find(**flags):
    return Devices.find(DeviceOptions.parse(**flags))


def start(spec, **flags):
    """As a lone machine does: the devices, and the GPU's whole need."""
    spec, _, devices = settled_alone(spec, find(**flags), fixed_context=False)
    long_steps = Needs.of(spec, spec.whole).memory(max(devices.long_rows.stop - 1, 0))
    return devices, footprint(spec, devices.shards(spec, spec.whole)[1]).memory + long_steps
