"""The nodes of an all-reduce end with the same bits, whatever order their messages take."""

import functools
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
from msgspec.structs import replace

from dllama.cluster.exchange import Exchange
from dllama.models.spec import ModelSpec
from dllama.node.phases import Routing
from support.clusters import SMALL

SPEC = ModelSpec(replace(SMALL, dim=1024).config(), {}, 256, 512, "q80")
LAYERS = 5


class Links:
    """As with ZeroMQ, a lent message is read late: only when its receiver gets to it."""

    def __init__(self, rank, queues):
        self.rank, self.queues = rank, queues

    def courier(self, places, threads):
        return None

    def send_sum(self, ranks, raw):
        for rank in ranks:
            self.queues[self.rank, rank].put(bytearray(raw) if type(raw) is memoryview else raw)

    def receive_sums(self, ranks, size, pause):
        return [bytearray(self.queues[rank, self.rank].get(timeout=30)) for rank in ranks]


@pytest.mark.parametrize("group", [[0, 1], [1, 2, 4], [0, 1, 2, 3, 4]], ids=len)
@pytest.mark.parametrize(("rows", "batches"), [(1, 1), (67, 1), (67, 3), (682, 2)])
@pytest.mark.parametrize("accumulate", [True, False])
def test_every_node_gets_the_same_sum(group, rows, batches, accumulate):
    """Of 682 rows, two of three strips fill one frame, and the last takes two."""
    queues = {(sender, receiver): SimpleQueue() for sender in group for receiver in group}
    partials = np.random.default_rng(0).standard_normal(
        (5, LAYERS, batches, rows, 1024), np.float32
    )

    def run(rank):
        exchange = Exchange(Links(rank, queues), group, rank, SPEC, None)
        totals = np.zeros((batches, rows, 1024), np.float32)
        prepared = [exchange.prepare(total, accumulate, batches) for total in totals]
        for layer in partials[rank]:
            for (outbox, all_reduce), partial in zip(prepared, layer, strict=True):
                outbox.fill(partial)
                all_reduce(None)
        exchange.finish()
        return totals

    with ThreadPoolExecutor(len(group)) as nodes:
        first, *others = nodes.map(run, group)
    assert all(np.array_equal(first, other) for other in others)
    assert np.allclose(first, partials[group, 0 if accumulate else -1 :].sum((0, 1)), atol=0.3)


@pytest.mark.parametrize("batches", [1, 3])
def test_every_node_gets_the_routes_that_each_made_of_its_summed_strip(batches):
    group, rows = [0, 2, 3, 4], 67
    queues = {(sender, receiver): SimpleQueue() for sender in group for receiver in group}
    partials = np.random.default_rng(0).standard_normal((5, batches, rows, 1024), np.float32)

    def run(rank):
        exchange = Exchange(Links(rank, queues), group, rank, SPEC, None)
        totals, routes = (np.zeros((batches, rows, width), np.float32) for width in (1024, 6))
        own = exchange.own_strip(totals[0])
        prepared = [exchange.prepare(total, True, batches) for total in totals]
        for _ in range(LAYERS):
            for at, (outbox, all_reduce) in enumerate(prepared):
                outbox.fill(partials[rank, at])
                route = functools.partial(np.copyto, routes[at, own], totals[at, own, :6])
                all_reduce(Routing(route, routes[at]))
        exchange.finish()
        return totals, routes

    with ThreadPoolExecutor(len(group)) as nodes:
        for totals, routes in nodes.map(run, group):
            assert np.allclose(totals, LAYERS * partials[group].sum(0), atol=0.5)
            assert np.array_equal(routes, totals[..., :6])
