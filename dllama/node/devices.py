"""Matches a node's options with its devices, and opens them."""

import logging
from dataclasses import dataclass, replace
from functools import partial

from msgspec import Struct

from dllama.backends.cpu.program import CpuProgram
from dllama.backends.cpu.threads import Threads
from dllama.backends.offload import drivers
from dllama.backends.program import Gpu, Program
from dllama.errors import UsageError
from dllama.graph.graph import Graph
from dllama.graph.long_steps import BorrowingGraph
from dllama.graph.shard import EMPTY, Shard, Span
from dllama.models.spec import ModelSpec
from dllama.models.stack import build_shard
from dllama.node import machine
from dllama.node.node import Holding, Node, Seat
from dllama.plan.cut import cut_for_devices
from dllama.plan.footprint import overhead
from dllama.plan.options import DeviceOptions, GpuDriver, format_size
from dllama.plan.placement import Placement

log = logging.getLogger(__name__)
GPU_RESERVE = 384 << 20  # for the driver, the display and staging
_PREFERENCE = {"discrete": 0, "integrated": 1, "software": 2}
_INTERFACES = {"vulkan": "Vulkan", "kompute": "Vulkan", "opencl": "OpenCL", "hip": "ROCm or CUDA"}
_MOST_LEFT_ON_CPU = 0.1  # of what the user gave to a GPU


class Setting(Struct, frozen=True):
    """What tuning decides."""

    threads: int
    fraction: float


def list_gpus(driver: GpuDriver) -> list[Gpu]:
    if driver != "vulkan":
        return drivers.find(driver).list_gpus()
    from dllama.backends.vulkan import devices

    return devices.list_gpus()


def _capped(gpu: Gpu, cap: int | None) -> Gpu:
    if cap is None:
        return gpu
    return replace(
        gpu, memory_bytes=min(gpu.memory_bytes, cap), free_bytes=min(gpu.free_bytes, cap)
    )


def _weight_bytes(spec: ModelSpec, part: Shard) -> int:
    return 0 if part.is_empty else build_shard(spec, part).graph.weight_bytes


@dataclass(frozen=True)
class Devices:
    options: DeviceOptions
    gpus: tuple[Gpu, ...]
    demanded: bool = False  # the user chose the GPUs' share, so it must be met
    long_rows: Span = EMPTY  # of the long steps for which the GPU borrows the CPU's weights
    demands_long: bool = False

    @classmethod
    def find(cls, options: DeviceOptions) -> "Devices":
        """Refuses an explicit request that cannot be met."""
        cap = options.max_gpu_memory
        if cap is not None and cap <= GPU_RESERVE and options.fraction != 0:
            raise UsageError(
                f"--max-gpu-memory must be over the driver's {format_size(GPU_RESERVE)}, "
                "as in 8G; for no GPU, use --accelerator 0"
            )
        found = cls._find(options)
        if options.gpu_prompts and (obstacle := found._borrowing_obstacle()):
            raise UsageError(f"--gpu-prompts {options.gpu_prompts} cannot be met: {obstacle}")
        return found

    @classmethod
    def _find(cls, options: DeviceOptions) -> "Devices":
        if options.fraction == 0:
            return cls(options, ())
        driver, demanded = options.driver, options.demands_gpu
        present = {gpu.index: gpu for gpu in list_gpus(driver)}
        if not present and (demanded or options.gpu_indices or driver != "vulkan"):
            raise UsageError(
                f"no usable {_INTERFACES[driver]} device was found; install the GPU's "
                f"{_INTERFACES[driver]} driver, or use --accelerator 0"
            )
        for index in options.gpu_indices:
            if index not in present:
                raise UsageError(f"there is no GPU {index}; `dllama devices` lists them")
        best = sorted(present.values(), key=lambda gpu: (_PREFERENCE[gpu.kind], -gpu.memory_bytes))
        gpus = [present[index] for index in options.gpu_indices] or best[:1]
        for gpu in gpus:
            if options.tier and options.tier not in gpu.tiers:
                raise UsageError(
                    f"{gpu.name} cannot run --gpu-tier {options.tier}; "
                    f"it has {', '.join(gpu.tiers)}"
                )
        gpus = [_capped(gpu, options.max_gpu_memory) for gpu in gpus]
        usable = tuple(gpu for gpu in gpus if demanded or gpu.kind != "software")
        if not usable and (options.gpu_indices or driver != "vulkan"):
            log.info("%s is a software device: only --accelerator above 0 uses it.", gpus[0].name)
        return cls(options, usable, demanded)

    @property
    def threads(self) -> int:
        return self.options.threads or machine.usable_cores()

    @property
    def is_automatic(self) -> bool:
        return self.options.fraction is None and not self.options.demands_gpu

    @property
    def fills_one_card(self) -> bool:
        """Whether a discrete Vulkan GPU is to hold the whole of a shard that fits it."""
        kinds, options = [gpu.kind for gpu in self.gpus], self.options
        takes_all = self.is_automatic or options.fraction == 1
        return takes_all and kinds == ["discrete"] and options.driver == "vulkan"

    def may_borrow(self, spec: ModelSpec) -> bool:
        """Whether the GPU may come to run long steps with weights that the CPU holds."""
        options = self.options
        if self._borrowing_obstacle() or spec.config.pooling or options.fraction == 1:
            return False
        if options.gpu_prompts is None:
            return self.gpus[0].kind != "software"
        return options.gpu_prompts > 0

    def _borrowing_obstacle(self) -> str | None:
        if len(self.gpus) != 1:
            return f"it needs one GPU, and {len(self.gpus) or 'none'} would be used"
        if not self.gpus[0].can_borrow:
            return f"the driver of {self.gpus[0].name} cannot map the weights in RAM"
        return None

    def with_long_rows(self, rows: Span, demanded: bool = False) -> "Devices":
        return replace(self, long_rows=rows, demands_long=demanded)

    def with_threads(self, threads: int) -> "Devices":
        return replace(self, options=replace(self.options, threads=threads))

    def placed(self, placement: Placement) -> "Devices":
        share, of_experts = placement.share, placement.of_experts
        options = replace(
            self.options,
            threads=self.threads,
            fraction=None if of_experts else share,
            gpu_layers=None,
            cpu_moe=of_experts,
            expert_share=share * of_experts,
            by_layers=placement.by_layers,
        )
        return Devices(options, self.gpus)

    def shards(self, spec: ModelSpec, shard: Shard) -> list[Shard]:
        """The CPU's, then each GPU's."""
        # What is free changes from run to run, so only a share that is ours to choose follows it.
        sizes = [gpu.memory_bytes if self.demanded else gpu.free_bytes for gpu in self.gpus]
        taken = GPU_RESERVE + (overhead(spec, shard) if len(sizes) > 1 else 0)
        sizes = [max(size - taken, 1) for size in sizes]
        return cut_for_devices(spec, shard, self.options, sizes)

    def holdings(self, spec: ModelSpec, shard: Shard) -> list[Holding]:
        """Those of the node that `open_node` would make, but for a backend's padding."""
        on_cpu, *on_gpus = self.shards(spec, shard)
        names = [f"{self.options.driver}:{gpu.index} ({gpu.name})" for gpu in self.gpus]
        parts = [(name, part, self.long_rows) for name, part in zip(names, on_gpus, strict=True)]
        return [
            Holding(name, part, _weight_bytes(spec, part), rows)
            for name, part, rows in [*parts, ("cpu", on_cpu, EMPTY)]
            if rows or not part.is_empty
        ]

    def open_node(self, spec: ModelSpec, shard: Shard, threads: Threads | None = None) -> Node:
        """It may borrow the `threads` of a node with which it takes turns."""
        on_cpu, *on_gpus = self.shards(spec, shard)
        compile_on = self._vulkan_program if self.options.driver == "vulkan" else self._offloaded
        seats: list[Seat] = [
            (partial(compile_on, gpu, spec), part)
            for gpu, part in zip(self.gpus, on_gpus, strict=True)
        ]
        seats.append((partial(CpuProgram, threads=threads or self.threads), on_cpu))
        return Node(spec, seats, self.long_rows, self.demands_long)

    def _vulkan_program(self, gpu: Gpu, spec: ModelSpec, graph: Graph) -> Program:
        from dllama.backends.vulkan.borrowing import BorrowingProgram
        from dllama.backends.vulkan.check import trusted_tier
        from dllama.backends.vulkan.program import VulkanProgram

        kind = BorrowingProgram if isinstance(graph, BorrowingGraph) else VulkanProgram
        return kind(graph, gpu.index, trusted_tier(gpu.index, spec, self.options.tier))

    def _offloaded(self, gpu: Gpu, spec: ModelSpec, graph: Graph) -> Program:
        from dllama.backends.offload.weights import Remainder

        driver = self.options.driver
        left = Remainder.of(graph, drivers.find(driver).FORMATS)
        if self.demanded and left.in_formats > _MOST_LEFT_ON_CPU:
            raise UsageError(
                f"--gpu-driver {driver} cannot hold {left.formats}, so {left.in_formats:.0%} of "
                "the GPU's share would stay on the CPU; use --accelerator auto, --gpu-driver "
                "vulkan, or a model in Q4_0, Q8_0 or Q4_K_M"
            )
        drivers.check_once(driver, gpu, spec)
        return drivers.open_program(driver, gpu, self.threads, graph)
