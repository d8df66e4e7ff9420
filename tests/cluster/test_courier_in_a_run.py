"""A courier shares its sockets with the mesh and the watchdog, and a run notices nothing."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import numpy as np
import pytest
import zmq

from dllama.cluster import mesh, sockets
from dllama.cluster import messages as m
from support.clusters import CPU_ONLY, PROMPT, engine_on
from support.engines import request_for
from support.workers import Worker, patched

# So that the courier does its work on a busy test machine too.
PATIENT = """
from dllama.cluster import courier, sockets
courier.SPIN_SECONDS, courier.SLICE_SECONDS, sockets._CROWDED_SECONDS = 0.05, 1, 0
"""
WITHOUT = "from dllama.cluster import mesh; mesh.zmq_functions = lambda: None"
MANY_SIGNS = """
import threading, time
from dllama.cluster.watchdog import Watchdog
def sign(dog):
    while not time.sleep(0.0003):
        if mesh := dog._mesh:
            dog._send_sign(mesh)
watch = Watchdog._watch
def watch_and_sign(dog):
    threading.Thread(target=sign, args=[dog], daemon=True).start()
    watch(dog)
Watchdog._watch = watch_and_sign
"""
# As a GPU's node runs them, one at a time. Together, the late ones take over three timeouts.
SLOW_SEGMENTS = """
import itertools, time
from dllama.node import phases
phases.StepLoop._only_cpu = property(lambda _: None, lambda *_: None)
compute, calls = phases._compute, itertools.count()
phases._compute = lambda *given: (time.sleep(0.5 * (39 <= next(calls) < 51)), compute(*given))[1]
"""


@pytest.fixture(autouse=True)
def patient_root(monkeypatch):
    monkeypatch.setattr(sockets, "_CROWDED_SECONDS", 0)


@contextmanager
def workers_with(count, *changes):
    with ExitStack() as stack:
        flags, program = (*CPU_ONLY, "--cache-size", 0), patched(PATIENT, *changes)
        yield [stack.enter_context(Worker(*flags, program=program)).address for _ in range(count)]


def long_reply(engine, tokens=200):
    return list(engine.tokens(request_for(engine, PROMPT[:3], tokens, temperature=1.0)))


def refusals(addresses, stop):
    """Another root, which keeps calling."""
    hello, count = m.encode(m.Hello(m.PROTOCOL_VERSION, m.Session(secrets.token_bytes(16), 1))), 0
    with zmq.Context() as context, ExitStack() as stack:
        calls = [stack.enter_context(context.socket(zmq.DEALER)) for _ in addresses]
        for call, address in zip(calls, addresses, strict=True):
            call.linger = 0
            call.connect(f"tcp://{address}")
        while not stop.is_set():
            for call in calls:
                call.send(hello)
                assert call.poll(20_000) and m.decode(call.recv()).busy
                count += 1
    return count


@pytest.mark.parametrize("shares", ["1,1", "1,1,1,1"])
def test_signs_of_life_and_another_root_change_no_reply(shares):
    with engine_on([]) as engine:
        expected = long_reply(engine)
    with (
        workers_with(shares.count(","), MANY_SIGNS) as addresses,
        engine_on(addresses, shares=shares) as engine,
        ThreadPoolExecutor(1) as pool,
    ):
        runner, stop = engine.runner, Event()
        refused = pool.submit(refusals, addresses, stop)
        try:
            assert long_reply(engine) == expected
        finally:
            stop.set()
        assert refused.result() and engine.runner is runner


def test_traffic_is_counted_alike_with_and_without_a_courier(monkeypatch):
    def traffic(*changes):
        with workers_with(2, *changes) as addresses, engine_on(addresses, timeout=1000) as engine:
            long_reply(engine, 50)
            return [(used.bytes_sent, used.bytes_received) for used in engine.usage().values()]

    carried = traffic()
    monkeypatch.setattr(mesh, "zmq_functions", lambda: None)
    assert np.allclose(carried, traffic(WITHOUT), rtol=0, atol=64)  # a sign of life or two


@pytest.mark.slow
def test_a_slow_worker_that_never_waits_is_not_stuck(caplog):
    with workers_with(1, SLOW_SEGMENTS) as addresses, engine_on(addresses, timeout=1) as engine:
        runner = engine.runner
        long_reply(engine, 8)
        assert engine.runner is runner and "no progress" not in caplog.text
