"""A node with AMX stays awake for a late sum, unless others need its core."""

from types import SimpleNamespace

import pytest

from dllama.backends.cpu.library import Kernels
from dllama.cluster import mesh
from dllama.cluster.exchange import Exchange
from dllama.cluster.messages import SUM_HEADER, Sum
from dllama.cluster.sockets import SPIN_SECONDS, Crowding, give_way
from dllama.models.spec import ModelSpec
from support.clusters import SMALL


class LatePeer(mesh.Mesh):
    """Its clock moves only while it spins."""

    blame = _read = _ways = _transmit = None

    def __init__(self, lateness):
        super().__init__(None)
        self.lateness, self.now, self.slept = lateness, 1.0, False

    def courier(self, places, threads):
        return None

    def pump(self, wait_ms=mesh.TICK_MS):
        self.slept = True
        self._deliver(1, Sum(SUM_HEADER))

    def _take_in_soon(self, rank, pause):
        self.now += SPIN_SECONDS
        if has_come := self.now - 1 >= self.lateness:
            self._deliver(1, Sum(SUM_HEADER))
        return has_come


@pytest.mark.parametrize(
    ("isa", "lateness", "crowded", "spun", "slept"),
    [
        ("amx", 0.03, False, 0.03, False),
        ("amx", 9, False, 0.05, True),
        ("amx", 0.03, True, 0, True),
        ("neon-dot", 0.03, False, 0, True),
        (None, 0.03, False, 0, True),
    ],
)
def test_how_long_it_spins_before_it_sleeps(monkeypatch, isa, lateness, crowded, spun, slept):
    links = LatePeer(lateness)
    threads = isa and SimpleNamespace(kernels=Kernels(isa, None), read_ahead=give_way)
    Exchange(links, [0, 1], 0, ModelSpec(SMALL.config(), {}, 256, 512, "q80"), threads)
    monkeypatch.setattr(mesh, "time", SimpleNamespace(perf_counter=lambda: links.now))
    monkeypatch.setattr(Crowding, "until", 2 * crowded)
    assert links.receive_sums([1], len(SUM_HEADER), give_way) == [SUM_HEADER]
    assert links.slept == slept
    assert links.now - 1 == pytest.approx(spun, abs=2.5 * SPIN_SECONDS)
