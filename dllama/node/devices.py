"""Matches a node's options with its devices, and opens them."""

from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from dllama.backends.cpu.program import CpuProgram
from dllama.backends.program import Gpu, Program
from dllama.errors import UsageError
from dllama.graph.ops import Graph
from dllama.graph.shard import Shard
from dllama.models.decoder import ModelSpec
from dllama.node import machine
from dllama.node.node import Node, Placement
from dllama.plan.cut import cut_for_devices
from dllama.plan.options import DeviceOptions

_PREFERENCE = {"discrete": 0, "integrated": 1, "software": 2}


class Setting(Struct, frozen=True):
    """What tuning decides."""

    threads: int
    fraction: float


@dataclass(frozen=True)
class Devices:
    options: DeviceOptions
    gpus: tuple[Gpu, ...]

    @classmethod
    def find(cls, options: DeviceOptions) -> "Devices":
        """Refuses an explicit request that cannot be met."""
        if options.fraction == 0:
            return cls(options, ())
        from dllama.backends.vulkan.devices import list_gpus

        present = {gpu.index: gpu for gpu in list_gpus()}
        if not present and (options.demands_gpu or options.gpu_indices):
            raise UsageError(
                "no usable Vulkan device was found; install the GPU's Vulkan driver, "
                "or use --accelerator 0"
            )
        for index in options.gpu_indices:
            if index not in present:
                raise UsageError(f"there is no GPU {index}; `dllama devices` lists them")
        best = sorted(present.values(), key=lambda gpu: (_PREFERENCE[gpu.kind], -gpu.memory_bytes))
        gpus = [present[index] for index in options.gpu_indices] or best[:1]
        return cls(options, tuple(g for g in gpus if options.demands_gpu or g.kind != "software"))

    @property
    def threads(self) -> int:
        return self.options.threads or machine.usable_cores()

    def with_setting(self, setting: Setting) -> "Devices":
        return Devices(DeviceOptions(setting.threads, setting.fraction), self.gpus)

    def shards(self, spec: ModelSpec, shard: Shard) -> list[Shard]:
        """The CPU's, then each GPU's."""
        return cut_for_devices(spec, shard, self.options, [gpu.memory_bytes for gpu in self.gpus])

    def open_node(self, spec: ModelSpec, shard: Shard) -> Node:
        on_cpu, *on_gpus = self.shards(spec, shard)
        placements: list[Placement] = [
            (partial(_gpu_program, gpu.index), part)
            for gpu, part in zip(self.gpus, on_gpus, strict=True)
        ]
        return Node(spec, [*placements, (partial(CpuProgram, threads=self.threads), on_cpu)])


def _gpu_program(index: int, graph: Graph) -> Program:
    from dllama.backends.vulkan.check import trusted_tier
    from dllama.backends.vulkan.program import VulkanProgram

    return VulkanProgram(graph, index, trusted_tier(index))
