import os
import platform
from contextlib import closing
from types import SimpleNamespace

import pytest

from dllama import storage
from support.variants_vulkan import backend_module

clock, commands, device = map(backend_module, ("clock", "commands", "device"))


@pytest.mark.parametrize("side_by_side", [False, True])
def test_the_idle_kernel_is_renewed_unless_it_holds_up_the_main_queue(
    gpu, monkeypatch, calls, side_by_side
):
    opened = device.open_device(gpu.index)
    monkeypatch.setattr(clock, "_TURNS", 10)
    answers = iter([not side_by_side])
    monkeypatch.setattr(commands.Runner, "is_done", lambda runner: next(answers, True))
    with closing(commands.Runner(opened)) as main, closing(clock.ClockKeeper(opened, main)) as kept:
        kept.renew()
        calls.clear()
        kept.renew()
    assert calls["vkQueueSubmit"] == 2 * side_by_side


def test_the_idle_kernel_rests_only_while_another_process_keeps_the_same_card(
    gpu, monkeypatch, calls
):
    opened, now = device.open_device(gpu.index), [0.0]
    monkeypatch.setattr(clock, "_TURNS", 10)
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now[0]))
    answers = iter([False])
    monkeypatch.setattr(commands.Runner, "is_done", lambda runner: next(answers, True))

    def runs_at(seconds, other_signs=None):
        if other_signs:
            storage.remember("cards", (platform.node(), other_signs), os.getpid() + 1)
        now[0] = seconds
        calls.clear()
        kept.renew()
        return calls["vkQueueSubmit"] > 0

    card = opened.adapter.uuid
    with closing(commands.Runner(opened)) as main, closing(clock.ClockKeeper(opened, main)) as kept:
        assert runs_at(0, card) and runs_at(1)  # that was an earlier run's sign
        assert runs_at(2, "another card")
        assert not runs_at(3, card) and not runs_at(4) and not runs_at(5.9)
        assert runs_at(6.5)
        assert runs_at(60, card)  # it came and went while this one idled
