"""Starts the nodes of a benchmark's cluster, each on cores of its own, and times them."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.hosts import private_hosts
from benchmarks.programs import DLLAMA, output
from benchmarks.relay import Relay

_START_SECONDS = 30


@dataclass(frozen=True)
class Network:
    mbit: int = 0  # between namespaces, through tc tbf
    delay_ms: int = 0  # each way, through a relay on loopback

    def __str__(self) -> str:
        if self.mbit:
            return f"{self.mbit / 1000:g} Gbit/s"
        return f"{self.delay_ms} ms" if self.delay_ms else "loopback"


@dataclass(frozen=True)
class Workload:
    model: Path | str  # a file, or a shape
    prefill: int
    decode: int
    repeats: int


class Timing(NamedTuple):
    prefill: float
    decode: float
    plan: str = ""


def ordered_cores() -> list[int]:
    """Those that this process may use, with the second threads of a core last."""

    def place(core: int) -> tuple[bool, int]:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        first = siblings.read_text().replace("-", ",").split(",")[0] if siblings.exists() else core
        return int(first) != core, core

    return sorted(os.sched_getaffinity(0), key=place)


class Rig(ExitStack):
    """Node 0 is the root. `rivals` busy loops share the last node's cores."""

    def __init__(self, threads: Sequence[int], network: Network, rivals: int = 0) -> None:
        super().__init__()
        self._threads, self._network, self._rivals = threads, network, rivals

    def __enter__(self) -> "Rig":
        count, mbit = len(self._threads), self._network.mbit
        hosts = self.enter_context(private_hosts(count, mbit)) if mbit else []
        self._ips = [host.ip for host in hosts] or ["127.0.0.1"] * count
        cores = iter(ordered_cores())
        self._prefixes = [
            ["taskset", "--cpu-list", ",".join(str(next(cores)) for _ in range(threads))]
            + (hosts[node].prefix if hosts else [])
            for node, threads in enumerate(self._threads)
        ]
        for _ in range(self._rivals * self._threads[-1]):
            self._start(count - 1, sys.executable, "-c", "while True: pass")
        return self

    def time_dllama(self, work: Workload, flags: Sequence[str]) -> Timing:
        worker = [*DLLAMA, "worker", "--port", 0, "--insecure", "--cache-size", 0]
        servers = [
            self._start(node, *worker, "--host", self._ips[node], *self._devices(node))
            for node in range(1, len(self._threads))
        ]
        addresses = [self._address(node, server) for node, server in enumerate(servers, 1)]
        done = output(
            *(*self._prefixes[0], *DLLAMA, "bench", "--json", *self._devices(0), *flags),
            *("--model" if isinstance(work.model, Path) else "--shape", work.model),
            *("-p", work.prefill, "-n", work.decode, "-r", work.repeats),
            *(["--workers", *addresses] if addresses else []),
        )
        result = json.loads(done.stdout)
        return Timing(result["prefill_tps"], result["decode_tps"], _plan(result["shards"]))

    def time_llama_cpp(self, work: Workload, folder: Path) -> Timing:
        """In a cluster every node runs an RPC server; the root's is reached without the network."""
        nodes, addresses = len(self._threads), []
        for node in range(nodes if nodes > 1 else 0):
            flags = "-t", self._threads[node], "-H", self._ips[node], "-p", _free_port()
            server = self._start(node, folder / "ggml-rpc-server", *flags)
            addresses.append(self._address(node, server))
        done = output(
            *(*self._prefixes[0], folder / "llama-bench", "-m", work.model, "-t", self._threads[0]),
            *("-p", work.prefill, "-n", work.decode, "-r", work.repeats, "-o", "json"),
            *(["--rpc", ",".join(addresses), "-ngl", 99] if addresses else []),
        )
        return Timing(*(test["avg_ts"] for test in json.loads(done.stdout)))

    def _devices(self, node: int) -> list[object]:
        return ["--nthreads", self._threads[node], "--accelerator", 0]

    def _start(self, node: int, *command: object) -> subprocess.Popen[bytes]:
        words, nowhere = [*self._prefixes[node], *map(str, command)], subprocess.DEVNULL
        process = self.enter_context(subprocess.Popen(words, stdout=nowhere, stderr=nowhere))
        self.callback(process.kill)
        return process

    def _address(self, node: int, server: subprocess.Popen[bytes]) -> str:
        port = _listening_port(server)
        if node and self._network.delay_ms:
            return self.enter_context(Relay(port, self._network.delay_ms / 1000)).address
        return f"{self._ips[node]}:{port}"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _listening_port(server: subprocess.Popen[bytes]) -> int:
    """From the kernel's table of that process's namespace: not every server prints its port."""
    folder, deadline = Path(f"/proc/{server.pid}"), time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline and server.poll() is None:
        time.sleep(0.05)
        with suppress(OSError):
            own = {str(descriptor.readlink()) for descriptor in (folder / "fd").iterdir()}
            for row in map(str.split, (folder / "net/tcp").read_text().splitlines()[1:]):
                if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                    return int(row[1].partition(":")[2], 16)
    sys.exit(f"{server.args!r} did not start")


def _plan(shards: list[dict[str, Any]]) -> str:
    if len(shards) == 1:
        return "root alone" if shards[0]["node"] == "root" else "one worker alone"
    split = "tensor" if shards[0]["layers"] == shards[1]["layers"] else "pipeline"
    total = sum(shard["weight_bytes"] for shard in shards)
    return f"{split} " + ":".join(f"{100 * shard['weight_bytes'] / total:.0f}" for shard in shards)
