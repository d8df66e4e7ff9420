"""Settles what the user left open on one node: its threads, its GPU share, its memory."""

import platform

from dllama import storage
from dllama.graph.shard import Shard
from dllama.models.decoder import ModelSpec
from dllama.node import machine
from dllama.node.devices import Devices, Setting
from dllama.node.probe import measure_speed
from dllama.plan.choose import Capacity, Speed
from dllama.plan.cut import is_empty, whole_model
from dllama.plan.footprint import footprint

_GPU_RESERVE = 384 << 20  # for the driver, the display and staging
_SPLIT_GAIN = 1.1  # two devices must beat the faster one clearly: a probe is only a sample


def _machine_key(devices: Devices) -> object:
    return platform.node(), machine.usable_cores(), [gpu.name for gpu in devices.gpus]


def _tuning_key(devices: Devices, spec: ModelSpec) -> object:
    return _machine_key(devices), spec.config, spec.formats


def remember_tuning(devices: Devices, spec: ModelSpec, setting: Setting) -> bool:
    return storage.remember("tuning", _tuning_key(devices, spec), setting)


def _gpu_memory(devices: Devices) -> int:
    return sum(max(gpu.free_bytes - _GPU_RESERVE, 0) for gpu in devices.gpus)


def _is_automatic(devices: Devices) -> bool:
    return devices.options.fraction is None and not devices.options.demands_gpu


def capacity(devices: Devices, spec: ModelSpec) -> Capacity:
    options, memory = devices.options, machine.free_memory()
    own_memory = _gpu_memory(devices) if all(g.kind == "discrete" for g in devices.gpus) else 0
    fast_memory = own_memory or memory
    if _is_automatic(devices):
        memory += own_memory
    elif own_memory:
        shards = devices.shards(spec, whole_model(spec))
        needs = [0 if is_empty(shard) else footprint(spec, shard).memory for shard in shards]
        pools = ((memory, needs[0]), (own_memory, sum(needs[1:])))
        memory = fast_memory = min(free * sum(needs) // need for free, need in pools if need)
    if options.max_memory is not None:
        memory = min(memory, max(options.max_memory - machine.resident_memory(), 0))
    return Capacity(memory, min(fast_memory, memory), options.demands_gpu)


def settle(devices: Devices, spec: ModelSpec, shard: Shard) -> Devices:
    """Fills in the open options: as `dllama tune` left them, or else from a probe."""
    tuned = storage.recall("tuning", _tuning_key(devices, spec), Setting)
    threads = devices.options.threads or (tuned.threads if tuned else devices.threads)
    if not _is_automatic(devices):
        return devices
    fraction = 0.0
    if devices.gpus:
        fraction = tuned.fraction if tuned else _best_fraction(devices, threads)
        need = max(footprint(spec, shard).memory, 1)
        if all(gpu.kind == "discrete" for gpu in devices.gpus):
            fraction = max(fraction, 1 - machine.free_memory() / need)
        fraction = min(fraction, _gpu_memory(devices) / need)
    return devices.with_setting(Setting(threads, fraction))


def _best_fraction(devices: Devices, threads: int) -> float:
    key = _machine_key(devices), threads
    fraction = storage.recall("probes", key, float)
    if fraction is None:
        fraction = _probe_fraction(devices, threads)
        storage.remember("probes", key, fraction)
    return fraction


def _probe_fraction(devices: Devices, threads: int) -> float:
    def speed(fraction: float) -> float:
        return measure_speed(devices.with_setting(Setting(threads, fraction))).decode

    cpu, gpu = speed(0.0), speed(1.0)
    if gpu <= cpu:
        return 0.0
    balanced = gpu / (gpu + cpu)
    # An integrated GPU shares the CPU's memory bus, so only a run of both tells what they gain.
    needed = _SPLIT_GAIN * gpu
    return balanced if gpu + cpu > needed and speed(balanced) > needed else 1.0


def node_speed(devices: Devices, spec: ModelSpec) -> Speed:
    """How fast the node would be on this model, as far as a probe can tell."""
    devices = settle(devices, spec, whole_model(spec))
    options = devices.options
    if options.gpu_layers is None and not options.cpu_moe:
        return measure_speed(devices)
    # Here the CPU and the GPU take turns, so their times add up.
    on_cpu = footprint(spec, devices.shards(spec, whole_model(spec))[0]).read_per_token
    share = on_cpu / footprint(spec, whole_model(spec)).read_per_token
    cpu, gpu = (measure_speed(devices.with_setting(Setting(devices.threads, f))) for f in (0, 1))
    return Speed(
        1 / (share / cpu.decode + (1 - share) / gpu.decode),
        1 / (share / cpu.prefill + (1 - share) / gpu.prefill),
    )
