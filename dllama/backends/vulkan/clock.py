"""Keeps a card's clock up while it takes turns with a CPU.

Its driver sees it idle for most of a token, and slows it sixfold. So a kernel that takes one
subgroup runs on a spare queue, until a few milliseconds after the last segment.
"""

import math
import os
import platform
import random
import time
from contextlib import suppress

from dllama import storage
from dllama.backends.vulkan.commands import Recording, Runner
from dllama.backends.vulkan.device import Device
from dllama.backends.vulkan.memory import Memory
from dllama.backends.vulkan.pipelines import kernel
from dllama.backends.vulkan.waves import Dispatch
from dllama.errors import DllamaError

_THREADS = 32
_TURNS = 1 << 21  # about 5 ms
_SIGN_SECONDS = 0.4, 0.6  # at random: nodes in lock-step would both read, and then both write
_SHARED_SECONDS = 3.0


class _Register:
    """Where the processes that keep one card's clock sign in turn, and so find each other."""

    def __init__(self, card: str) -> None:
        self._card = platform.node(), card  # machines may share a cache folder, and their ids
        self._due = self._met_at = -math.inf

    def is_shared(self) -> bool:
        now = time.monotonic()
        if now >= self._due:
            is_recent = now < self._due + _SHARED_SECONDS  # else the other may be long gone
            if is_recent and storage.recall("cards", self._card, int) not in (None, os.getpid()):
                self._met_at = now
            storage.remember("cards", self._card, os.getpid())
            self._due = now + random.SystemRandom().uniform(*_SIGN_SECONDS)
        return now < self._met_at + _SHARED_SECONDS


class ClockKeeper:
    def __init__(self, device: Device, runner: Runner) -> None:
        """`runner` is the program's, and idle."""
        self._memory = Memory(device)
        self._runners = [Runner(device, "spare") for _ in range(2)]
        self._recordings: list[Recording] = []
        self._device, self._runner, self._has_started = device, runner, False
        self._register = _Register(device.adapter.uuid)

    def renew(self) -> None:
        if not self._has_started:
            self._start()
        if self._register.is_shared():  # the other's segments would each wait out a time slice
            return
        for runner, recording in zip(self._runners, self._recordings, strict=False):
            if runner.is_done():
                runner.wait()
                runner.start(recording)

    def close(self) -> None:
        for runner in self._runners:
            with suppress(DllamaError):  # the program meets it too
                runner.wait()
            runner.close()
        self._free_recordings()
        self._memory.close()

    def _start(self) -> None:
        """It stays off on a device whose queues take turns."""
        self._has_started, probe = True, Recording(self._device)
        try:
            self._record(probe, 1)
            for _ in self._runners:
                self._recordings.append(Recording(self._device, "spare"))
                self._record(self._recordings[-1], _TURNS)
            self._runners[0].start(self._recordings[0])
            self._runner.start(probe)
            self._runner.wait()
        finally:
            probe.free()
        if self._runners[0].is_done():
            self._free_recordings()

    def _record(self, recording: Recording, turns: int) -> None:
        buffers = {"vectors": self._memory.allocate(4 * _THREADS).whole()}
        dispatch = Dispatch("", kernel("idle", _THREADS), (1, 1, 1), buffers, {"turns": turns})
        recording.record([dispatch], 0, False)

    def _free_recordings(self) -> None:
        while self._recordings:
            self._recordings.pop().free()
