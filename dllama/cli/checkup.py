"""The doctor's checks. They download nothing, load no model and claim no worker.

Each imports what it needs itself, since a broken installation is among the things to find.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from dllama import system
from dllama.engine.options import Options
from dllama.errors import DllamaError
from dllama.node import machine
from dllama.plan.options import format_size
from dllama.storage import cache_folder
from dllama.text.files import expanded

_PCI, _RENDERERS = Path("/sys/bus/pci/devices"), Path("/dev/dri")
_DISPLAY_CLASS = "0x03"
_MESA = "Mesa's Vulkan driver (on Debian: apt install mesa-vulkan-drivers)"
_VENDORS = {
    "0x10de": ("NVIDIA", "NVIDIA's own driver, with its Vulkan part"),
    "0x1002": ("AMD", _MESA),
    "0x8086": ("Intel", _MESA),
}
_LITTLE = 1 << 30  # of memory or disk: too little for any model but a toy
_SILENT_CURE = (
    "start `dllama worker` there, with --host 0.0.0.0 and the key if it is another machine, "
    "and open its port in the firewall"
)
_USUAL_CURES = {
    "cpu": "install dllama again",
    "gpu": "`dllama devices` lists what the flags can name",
    "model": "check its name, or download it again",
    "key": "copy the cluster's key here, or make one with `dllama keygen`",
    "workers": "give each as HOST or HOST:PORT",
}


class Finding(NamedTuple):
    status: Literal["ok", "warn", "fail"]
    subject: str
    detail: str
    cure: str = ""


Findings = Iterator[Finding]


def checkup(model: str | None, options: Options) -> Findings:
    checks: dict[str, Callable[[], Findings]] = {
        "cpu": _cpu,
        "gpu": lambda: _gpus(options),
        "memory": _memory,
        "model": lambda: _model(model, options) if model else iter(()),
        "cache": _cache,
        "key": lambda: _key(options),
        "workers": lambda: _workers(options) if options.workers else iter(()),
    }
    for subject, check in checks.items():
        try:
            yield from check()
        except (DllamaError, OSError) as error:
            yield _failure(subject, str(error), _USUAL_CURES.get(subject, ""))


def _failure(subject: str, message: str, usual_cure: str = "") -> Finding:
    """Our errors have their cure after a semicolon."""
    cause, _, cure = message.partition("; ")
    return Finding("fail", subject, cause, cure or usual_cure)


def _cpu() -> Findings:
    from dllama.backends.cpu import host

    cores = machine.usable_cores()
    yield Finding("ok", "cpu", f"{host.instruction_set()}, {cores} core{'s' * (cores != 1)}")


def _gpus(options: Options) -> Findings:
    from dllama.node.devices import Devices, list_gpus

    driver = options.gpu_driver
    real = [gpu for gpu in list_gpus(driver) if gpu.kind != "software"]
    for gpu in real:
        memory = f"{format_size(gpu.free_bytes)} free of {format_size(gpu.memory_bytes)}"
        yield Finding("ok", f"{driver}:{gpu.index}", f"{gpu.name}, {memory}")
    if not real and driver == "vulkan":
        yield _without_vulkan()
    Devices.find(options.devices)  # what the flags demand


def _without_vulkan() -> Finding:
    if system.IS_MAC:
        return Finding("warn", "gpu", "Vulkan cannot use this Mac's GPU", "brew install molten-vk")
    if not _PCI.exists():  # only Linux lists the hardware there
        detail = "Vulkan lists no GPU, so models run on the CPU"
        return Finding("ok", "gpu", f"{detail} (a GPU needs its maker's driver)")
    cards = (card for card in _PCI.glob("*") if _read(card / "class").startswith(_DISPLAY_CLASS))
    known = [_VENDORS[vendor] for card in cards if (vendor := _read(card / "vendor")) in _VENDORS]
    nodes = sorted(_RENDERERS.glob("renderD*"))
    if nodes and not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        cure = "join the group that owns it (sudo usermod -aG render $USER), and log in again"
        return Finding("warn", "gpu", f"you may not open {nodes[0]}", cure)
    if not known:
        return Finding("ok", "gpu", "no GPU hardware was found, so models run on the CPU")
    maker, driver = known[0]
    cure = f"install {driver} and the loader (libvulkan1); in a container, pass the GPU in"
    return Finding("warn", "gpu", f"Vulkan cannot use this machine's {maker} GPU", cure)


def _read(path: Path) -> str:
    return path.read_text().strip()


def _memory() -> Findings:
    free = machine.free_memory()
    cure = "close other programs, or add a worker" * (free < _LITTLE)
    yield Finding("warn" if cure else "ok", "memory", f"{format_size(free)} free", cure)


def _model(model: str, options: Options) -> Findings:
    from dllama.engine.setup import model_spec, settled_alone
    from dllama.library.open import preview
    from dllama.node.devices import Devices
    from dllama.plan.footprint import footprint

    loaded = preview(model, options.tokenizer, options.weights_float_type)[1]
    spec = model_spec(loaded, options)
    if not options.workers:
        spec, _, _ = settled_alone(spec, Devices.find(options.devices), bool(options.max_seq_len))
    memory = format_size(footprint(spec, spec.whole).memory)
    verdict = "`dllama plan` shows how the nodes would share that" if options.workers else "it fits"
    yield Finding(
        "ok", "model", f"{loaded.name} takes {memory} at a context of {spec.context}: {verdict}"
    )


def _cache() -> Findings:
    folder, cure = cache_folder("").absolute(), "or set DLLAMA_CACHE to another folder"
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        detail = f"{folder} cannot be written: {error.strerror}"
        yield Finding("warn", "cache", detail, f"mend that, {cure}")
        return
    free = shutil.disk_usage(nearest).free
    cure = f"free some with `dllama list` and `dllama rm`, {cure}" * (free < _LITTLE)
    yield Finding("warn" if cure else "ok", "cache", f"{format_size(free)} free in {folder}", cure)


def _key(options: Options) -> Findings:
    from dllama.cluster.keys import ClusterKey

    if not ClusterKey.find(name := options.key_file):
        yield Finding("ok", "key", "none; a worker on another machine needs one: `dllama keygen`")
    elif name and os.name == "posix" and _is_open_to_others(expanded(name)):
        yield Finding("warn", "key", f"other users may read {name}", f"chmod 600 {name}")
    else:
        yield Finding("ok", "key", f"from {name or 'DLLAMA_KEY'}")


def _is_open_to_others(path: Path) -> bool:
    return path.is_file() and bool(path.stat().st_mode & 0o044)


def _workers(options: Options) -> Findings:
    import zmq

    from dllama.cluster import messages as m
    from dllama.cluster.calls import SILENT, answers
    from dllama.cluster.sockets import Connection, Socket
    from dllama.engine.setup import cluster_options

    cluster = cluster_options(options)
    addresses = cluster.addresses or _announced()
    hello = m.encode(m.Hello(m.PROTOCOL_VERSION, m.Session(secrets.token_bytes(16), 0), False))
    context: zmq.Context[Socket] = zmq.Context()
    try:
        calls = [Connection(context, at, cluster.key, cluster.timeout, hello) for at in addresses]
        seconds = cluster.timeout / 2
        refusals = dict(answers(dict.fromkeys(calls, seconds), seconds, restarting=False))
    finally:
        context.destroy(0)
    for call in calls:
        if not (refusal := refusals[call]):
            yield Finding("ok", call.address, "answers" + ", encrypted" * bool(cluster.key))
        elif refusal == m.BUSY:
            yield Finding("warn", call.address, refusal, "end that run before you start another")
        else:
            cure = _SILENT_CURE if refusal == SILENT else "look at that worker's log"
            yield _failure(call.address, refusal, cure)


def _announced() -> tuple[str, ...]:
    from dllama.cluster.discovery import find_workers

    if not (found := find_workers()):
        raise DllamaError("none announces itself; start them with --announce, or list them")
    return found
