"""Staging buffers come back, whatever ends a load."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dllama.errors import DllamaError
from support.variants_vulkan import backend_module

commands, device, memory, uploads = map(backend_module, ("commands", "device", "memory", "uploads"))


def test_every_threads_staging_is_freed_on_a_lost_device(gpu, calls, monkeypatch):
    def lose(_):
        raise DllamaError("the GPU was lost")

    def stage(_):
        together.wait()
        sent.stage(16, [(target, 0)])

    opened, together = device.open_device(gpu.index), threading.Barrier(3)
    with closing(memory.Memory(opened)) as held, ThreadPoolExecutor(3) as pool:
        sent, target = uploads.Uploads(opened), held.allocate(16)
        list(pool.map(stage, range(3)))
        monkeypatch.setattr(commands.Runner, "wait", lose)
        with pytest.raises(DllamaError, match="lost"):
            sent.close()
        assert calls["vkDestroyFence"] == 2 * 3
