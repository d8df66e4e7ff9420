"""Orders this process's CPUs so that the first ones each have a physical core to themselves."""

import multiprocessing
import os
import time
from functools import cache
from multiprocessing.process import BaseProcess
from pathlib import Path

from dllama.backends.cpu.host import read_bandwidth

_WINDOW_SECONDS, _WINDOWS = 0.005, 4
_SLOWED = 0.8  # a busy sibling thread leaves about 0.6 of the speed
_READ_MEGABYTES = 2048  # for any thread count, since all share the last cache


@cache
def ordered_cores() -> tuple[list[int], list[int]]:
    """One CPU of each core, and the CPUs that share a core with those."""
    cpus = sorted(os.sched_getaffinity(0))
    firsts = list({_core(cpu): cpu for cpu in reversed(cpus)}.values())[::-1]
    if len(firsts) == len(cpus) > 2:  # a virtual machine may not tell
        speeds = _fastest_first(cpus)
        firsts = [cpu for cpu, speed in speeds.items() if speed > _SLOWED * max(speeds.values())]
        cpus = list(speeds)
    return firsts, [cpu for cpu in cpus if cpu not in firsts]


def read_rate(threads: int) -> float:
    """GB/s of a plain read on the first of those CPUs."""
    own, shared = ordered_cores()
    cpus = [*own, *shared]
    os.sched_setaffinity(0, cpus[:threads])
    try:
        return read_bandwidth(threads, _READ_MEGABYTES) / 1e9
    finally:
        os.sched_setaffinity(0, cpus)


def _core(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)


def _fastest_first(cpus: list[int]) -> dict[int, int]:
    """Each CPU is the fastest of the rest while those before it are busy, and has that speed."""
    speeds: dict[int, int] = {}
    spinners: list[BaseProcess] = []
    try:
        while rest := {cpu: _speed(cpu) for cpu in cpus if cpu not in speeds}:
            cpu = max(rest, key=rest.__getitem__)
            speeds[cpu] = rest[cpu]
            os.sched_setaffinity(0, {cpu})
            spinners.append(multiprocessing.get_context("fork").Process(target=_spin))
            spinners[-1].start()
    finally:
        os.sched_setaffinity(0, cpus)
        for spinner in spinners:
            spinner.kill()
            spinner.join()
    return speeds


def _turns(seconds: float) -> int:
    turns, deadline = 0, time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for _ in range(1000):
            turns += 1
    return turns


def _speed(cpu: int) -> int:
    os.sched_setaffinity(0, {cpu})
    return max(_turns(_WINDOW_SECONDS) for _ in range(_WINDOWS))


def _spin() -> None:
    _turns(60)
