"""What a node's devices can hold, and the cuts that fit them."""

import logging
from collections.abc import Callable, Sequence

from dllama.backends.program import Gpu
from dllama.errors import NoRoom
from dllama.graph.shard import Shard
from dllama.models.spec import ModelSpec
from dllama.node import machine
from dllama.node.devices import GPU_RESERVE, Devices
from dllama.node.node import Holding
from dllama.plan.footprint import Footprint, footprint, overhead
from dllama.plan.options import format_size
from dllama.plan.placement import Placement
from dllama.plan.survey import Capacity, Store

log = logging.getLogger(__name__)
_FILL = 0.9  # of a GPU that shares a model: a cut moves in steps, and repeats some heads
_HALVINGS = 9


def room_beside(gpu: Gpu, held: Sequence[Holding], spec: ModelSpec, cap: int | None) -> int:
    """The model's pools and buffers take their memory later, so a GPU has less than it shows."""
    room = gpu.free_bytes + sum(holding.weight_bytes for holding in held)
    most = sum(holding.most_memory(spec) for holding in held)
    return (room if cap is None else min(room, cap)) - most


def host_room(devices: Devices) -> int:
    assumed = devices.options.assumed_memory
    return machine.free_memory() if assumed is None else max(assumed - machine.resident_memory(), 0)


def gpu_rooms(devices: Devices) -> list[int]:
    return [max(gpu.free_bytes - GPU_RESERVE, 0) for gpu in devices.gpus]


def on_gpu(devices: Devices, cost: Footprint) -> Footprint:
    """The offload drivers leave the pools with the host."""
    is_vulkan = devices.options.driver == "vulkan"
    return cost if is_vulkan else Footprint(cost.weights, routed=cost.routed)


def host_relief(devices: Devices) -> int:
    """The host's memory that a byte on the GPUs frees: none where they share it, or copy it."""
    discrete = all(gpu.kind == "discrete" for gpu in devices.gpus)
    return discrete - (devices.options.driver == "kompute") if devices.gpus else 0


def gpu_needs(devices: Devices, spec: ModelSpec, shard: Shard) -> list[int]:
    parts = devices.shards(spec, shard)[1:]
    return [on_gpu(devices, footprint(spec, part, shard)).memory for part in parts]


def gpu_spares(devices: Devices, spec: ModelSpec, shard: Shard) -> list[int]:
    """Negative for a GPU that is overfilled."""
    pairs = zip(gpu_rooms(devices), gpu_needs(devices, spec, shard), strict=True)
    return [room - need for room, need in pairs]


def host_excess(devices: Devices, spec: ModelSpec, shard: Shard) -> int:
    """What the real cut leaves to the host, beyond its free memory."""
    on_cpu, *on_gpus = devices.shards(spec, shard)
    costs = [footprint(spec, part, shard) for part in on_gpus]
    kept = sum(cost.memory - host_relief(devices) * on_gpu(devices, cost).memory for cost in costs)
    return footprint(spec, on_cpu, shard).memory + kept - host_room(devices)


def capacity(devices: Devices, spec: ModelSpec) -> Capacity:
    """In bytes of a shard's footprint, which counts as one what the devices hold together."""
    options, automatic, relief = devices.options, devices.is_automatic, host_relief(devices)
    memory = fast_memory = free = host_room(devices)
    rooms, whole = gpu_rooms(devices), footprint(spec, spec.whole)
    stores = _stores(devices, spec, free) if devices.gpus and not automatic else []
    if automatic and options.driver == "vulkan":
        each = overhead(spec, spec.whole)
        shared = free + whole.scratch - each + sum(max(int(_FILL * r) - each, 0) for r in rooms)
        memory, fast_memory = (
            max(shared, free, *rooms) if relief else free,
            relief * sum(rooms) or free,
        )
    elif automatic:
        memory = fast_memory = free + max(relief, 0) * min(sum(rooms), whole.weights)
    if options.max_memory is not None:
        allowed = max(options.max_memory - machine.resident_memory(), 0)
        memory = min(memory, allowed)
        if stores:  # they then set the capacity
            stores.append(Store(allowed))
    return Capacity(
        memory,
        min(fast_memory, memory),
        options.demands_gpu,
        devices.may_borrow(spec),
        cpu_threads=0 if devices.gpus else devices.threads,
        gpu_binding=devices.gpus[0].binding_bytes if devices.fills_one_card and rooms[0] else 0,
        must_borrow=bool(options.gpu_prompts) and devices.may_borrow(spec),
        stores=tuple(stores),
    ).for_shard(whole)


def _stores(devices: Devices, spec: ModelSpec, free: int) -> list[Store]:
    """The GPUs' and the host's, under the share that the user chose."""
    whole, relief = footprint(spec, spec.whole), host_relief(devices)
    on_cpu, *parts = (footprint(spec, p, spec.whole) for p in devices.shards(spec, spec.whole))
    on_gpus = [on_gpu(devices, cost) for cost in parts]
    if devices.options.driver != "vulkan":
        host = Store(max(free + relief * sum(cost.weights for cost in on_gpus), 0))
    elif relief or devices.options.max_gpu_memory is not None:
        host = Store.of(free, on_cpu if relief else whole, whole, False)
    else:
        return []  # the GPU has the host's memory
    pairs = zip(gpu_rooms(devices), on_gpus, strict=True)
    return [*(Store.of(room, cost, whole, True) for room, cost in pairs), host]


def require_room(devices: Devices, spec: ModelSpec, shard: Shard) -> None:
    """A capacity is one number for a node, so it cannot speak for every cut of every shard."""
    needs = gpu_needs(devices, spec, shard) if devices.gpus else []
    cap = devices.options.max_gpu_memory
    for gpu, need in zip(devices.gpus, needs, strict=True):
        if need > gpu.free_bytes and (gpu.kind == "discrete" or cap is not None):
            limit = "under --max-gpu-memory" if gpu.free_bytes == cap else "free"
            raise NoRoom(
                f"{gpu.name} would hold {format_size(need)}, but has {format_size(gpu.free_bytes)} "
                f"{limit}; use --accelerator auto, a smaller share or a smaller --max-seq-len"
            )


def _nearest(holds: Callable[[float], bool], wanted: float, safe: float) -> float:
    """The share nearest to the wanted one at which something holds, as it does at the safe one."""
    if holds(wanted):
        return wanted
    for _ in range(_HALVINGS):
        middle = (wanted + safe) / 2
        wanted, safe = (wanted, middle) if holds(middle) else (middle, safe)
    return safe


def fitting_share(
    devices: Devices, spec: ModelSpec, shard: Shard, wanted: Placement, kept: int = 0
) -> float:
    """Its share, or the largest smaller one whose real cut leaves `kept` free on every GPU."""

    def fits(share: float) -> bool:
        return min(gpu_spares(devices.placed(wanted._replace(share=share)), spec, shard)) >= kept

    return _nearest(fits, wanted.share, 0.0)


def least_share(devices: Devices, spec: ModelSpec, shard: Shard, most: float) -> float | None:
    """The smallest whose real cut leaves the host no more than it can hold."""

    def fits(share: float) -> bool:
        return host_excess(devices.placed(Placement(share)), spec, shard) <= 0

    return _nearest(fits, 0.0, most) if fits(0.0) or fits(most) else None


def tell_giving_way(refused: ModelSpec, smaller: ModelSpec, cause: Exception) -> None:
    if refused.in_quarters:
        change = "experts in whole blocks"
    elif smaller.context < refused.context:
        change = f"a context of {smaller.context}"
    elif smaller.sequences < refused.sequences:
        change = "a cache for fewer contexts"
    else:
        change = "fewer rows of logits"
    log.info("Planning again, with %s: %s", change, cause)
