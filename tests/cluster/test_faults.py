"""Workers and roots die, freeze and lose their links, and the reply stays the same."""

import itertools
import logging
import os
import resource
import signal
import subprocess
import time
from contextlib import ExitStack

import psutil
import pytest

from benchmarks.relay import Relay
from dllama.cluster import root
from dllama.cluster.keys import new_key
from dllama.engine import scheduler
from dllama.errors import DllamaError, UsageError
from dllama.node.node import Node
from support.clusters import (
    CPU_ONLY,
    HEAVY_MODEL,
    PROMPT,
    assert_serves,
    before_call,
    engine_on,
    eventually,
    lone_reply,
    nodes,
    reply,
)
from support.engines import random_prompt, record_steps, request_for, run_together
from support.paths import FIXTURES
from support.servers import Server
from support.tiny_models import TinyModel
from support.variants_vulkan import require_vulkan
from support.workers import DLLAMA, Worker, losing_its_gpu, misbehaving, patched

TIMEOUT = 2
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def survivor():
    with Worker(*CPU_ONLY) as worker:
        yield worker


class Victim(ExitStack):
    """A worker that suffers a fault on `strike`, and may come back when the root has named it."""

    def __init__(self, fault, returns=False):
        super().__init__()
        self.fault, self.returns, self.worker = fault, returns, self._start(0)
        self.relay = self.enter_context(Relay(self.worker.port)) if fault == "cut" else None
        self.address = (self.relay or self.worker).address
        self.struck_at = self.named_at = None
        listener, logger = logging.Handler(), logging.getLogger("dllama")
        listener.emit = self._hear
        logger.addHandler(listener)
        self.callback(logger.removeHandler, listener)

    def strike(self):
        self.struck_at = time.monotonic()
        if self.fault == "cut":
            self.relay.cut()
        else:
            number = signal.SIGKILL if self.fault == "killed" else signal.SIGSTOP
            self.worker.process.send_signal(number)
            os.waitid(os.P_PID, self.worker.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)

    def come_back(self):
        if self.fault == "cut":
            self.relay.mend()
        elif self.fault == "frozen":
            self.worker.process.send_signal(signal.SIGCONT)
        else:
            self.worker = self._start(self.worker.port)
            assert self.worker.address == self.address

    def _start(self, port):
        return self.enter_context(Worker(*CPU_ONLY, "--cache-size", 0, port=port, env=_no_cache()))

    def _hear(self, record):
        if f"worker {self.address} was lost" in record.getMessage() and not self.named_at:
            self.named_at = time.monotonic()
            if self.returns:
                self.come_back()


def _no_cache():
    return os.environ | {"DLLAMA_CACHE": os.devnull}


def fault_cases():
    """Every fault in every phase, with and without a return. A spread of them runs every time."""
    axes = ["killed", "frozen", "cut"], ["upload", "prefill", "decode"], [True, False]
    quick = {("killed", "decode", False), ("frozen", "prefill", True), ("cut", "upload", True)}
    for number, case in enumerate(itertools.product(*axes)):
        split = ("tensor", "pipeline")[(number + number // 2) % 2]
        yield pytest.param(*case, split, marks=() if case in quick else slow)


@pytest.mark.parametrize(("fault", "phase", "returns", "split"), list(fault_cases()))
def test_the_reply_goes_on_after_a_fault(monkeypatch, survivor, fault, phase, returns, split):
    with Victim(fault, returns) as victim:
        if phase == "upload":
            before_call(monkeypatch, root, "read_pieces", 5, victim.strike)
        elif phase == "prefill":
            before_call(monkeypatch, root.Root, "submit", 2, victim.strike)
        with engine_on([victim.address, survivor.address], split=split, timeout=TIMEOUT) as engine:
            tokens = []
            for token in reply(engine):
                tokens.append(token)
                if phase == "decode" and len(tokens) == 7:
                    victim.strike()
            assert (victim.address in nodes(engine)) == returns
            if returns and phase != "upload":
                assert engine.runner.kept >= {"root", survivor.address}
    assert tokens == lone_reply()
    assert victim.named_at - victim.struck_at < 3 * TIMEOUT


@slow
def test_a_worker_that_freezes_under_a_full_send_buffer_is_missed(monkeypatch):
    with Victim("frozen", returns=True) as victim:
        before_call(monkeypatch, root, "read_pieces", 8, lambda: (time.sleep(0.1), victim.strike()))
        with engine_on([victim.address], HEAVY_MODEL, shares="0,1", timeout=TIMEOUT) as engine:
            assert list(reply(engine, PROMPT[:8])) == lone_reply(model_is_heavy=True)
    assert victim.named_at


def test_a_worker_that_returns_later_is_taken_back_in_the_middle_of_a_reply():
    with Victim("killed") as victim, engine_on([victim.address], timeout=TIMEOUT) as engine:
        victim.strike()
        tokens = reply(engine)
        first = list(itertools.islice(tokens, 7))
        assert nodes(engine) == {"root"}
        victim.come_back()
        eventually(engine._source.has_returned_worker)
        assert [*first, *tokens] == lone_reply()
        assert nodes(engine) == {"root", victim.address}


def test_a_loss_that_leaves_too_little_memory_ends_the_run_with_both_reasons():
    with Victim("killed") as victim:
        flags = {"shares": "0,1", "max_memory": "1k", "timeout": TIMEOUT}
        with engine_on([victim.address], **flags) as engine:
            victim.strike()
            cause = f"worker {victim.address} was lost.*does not fit.*root is .* short"
            with pytest.raises(DllamaError, match=cause) as failure:
                list(reply(engine))
    assert not isinstance(failure.value, UsageError)  # exit status 1: the user made no mistake


def _talker(address, *flags):
    """A root that has printed its first word, and never stops on its own before it is stopped."""
    command = [*DLLAMA, "inference", "--model", TinyModel("llama").path, "--prompt", "a"]
    command += ["--workers", address, "--split", "pipeline", "--ignore-eos", "--nthreads", 1]
    words = [str(word) for word in (*command, *CPU_ONLY, *flags)]
    # A shell's background job ignores Ctrl-C, and its children would too.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, inherited)
    assert process.stdout.read(1)
    return process


@slow
def test_the_command_names_a_frozen_worker_within_ten_seconds_and_exits_with_1():
    with Worker(*CPU_ONLY) as worker, Relay(worker.port, delay=0.02) as link:
        with _talker(link.address, "--shares", "0,1", "--max-memory", "1k") as talker:
            worker.process.send_signal(signal.SIGSTOP)
            frozen = time.monotonic()
            lines = (line for line in talker.stderr if b"was lost" in line)
            assert link.address.encode() in next(lines)
            assert time.monotonic() < frozen + 10
            assert next(lines).startswith(b"dllama: ")
        assert talker.returncode == 1


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGINT, pytest.param(signal.SIGSTOP, marks=slow)]
)
def test_a_worker_serves_the_next_root_however_the_last_one_ended(number):
    with Worker(*CPU_ONLY, "--timeout", TIMEOUT, stderr=subprocess.PIPE) as worker:
        with Relay(worker.port, delay=0.02) as link, _talker(link.address) as talker:
            talker.send_signal(number)
            assert any("The root left" in line for line in worker.process.stderr)
            if number == signal.SIGINT:
                assert talker.wait() == 130
            talker.kill()
        assert_serves([worker.address])


def test_a_worker_frees_its_memory_when_its_root_leaves(survivor):
    assert_serves([survivor.address])
    process = psutil.Process(survivor.process.pid)
    with engine_on([survivor.address], HEAVY_MODEL, shares="0,1") as engine:
        list(reply(engine, PROMPT[:8]))
        held = engine.runner.holdings[survivor.address][0].weight_bytes
        loaded = process.memory_info().rss
    eventually(lambda: process.memory_info().rss < loaded - 0.95 * held)


def test_a_second_root_is_told_that_the_worker_is_busy(survivor):
    with engine_on([survivor.address]) as first:
        with pytest.raises(DllamaError, match=f"{survivor.address} is busy with another root"):
            engine_on([survivor.address])
        assert list(reply(first)) == lone_reply()
    assert_serves([survivor.address])


def test_a_root_shuts_down_beside_a_frozen_worker():
    with Victim("frozen") as victim, engine_on([victim.address], timeout=3600):
        victim.strike()


def test_a_worker_shuts_down_beside_a_silent_root():
    with Victim("cut") as victim, engine_on([victim.address]):
        victim.strike()
        victim.worker.process.terminate()
        assert victim.worker.process.wait() == 0


@slow
def test_nodes_that_compute_for_longer_than_the_timeout_stay_alive(monkeypatch, caplog):
    dawdler = patched(
        "import ctypes, dllama.cluster.arrays as arrays",
        "read, naps = arrays.read_run, [3]",
        # PyDLL keeps the interpreter's lock, so no Python thread could answer for the node.
        "arrays.read_run = lambda *a: (naps and ctypes.PyDLL(None).sleep(naps.pop()), read(*a))[1]",
    )
    before_call(monkeypatch, Node, "run", 1, lambda: time.sleep(3))
    with Worker(*CPU_ONLY, "--timeout", TIMEOUT, program=dawdler) as worker:
        assert_serves([worker.address], timeout=TIMEOUT)
    assert not caplog.records


@slow
def test_a_message_that_takes_longer_than_the_timeout_is_no_silence(monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "pipeline_chunk", lambda *_: 512)
    monkeypatch.setattr(scheduler, "largest_step", lambda *_, **__: 512)
    with (
        Worker(*CPU_ONLY, "--timeout", 2 * TIMEOUT) as worker,
        Relay(worker.port, buffer=64 << 10) as link,
        engine_on([link.address], HEAVY_MODEL, split="pipeline", timeout=2 * TIMEOUT) as engine,
    ):
        link.rate = 300e3  # the step's 2 MB take over six seconds
        assert len(list(reply(engine, PROMPT[:512]))) == len(lone_reply())
    assert not caplog.records


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
def test_a_failed_allocation_names_its_node_and_device():
    with Worker(*CPU_ONLY) as worker:
        assert_serves([worker.address])
        size = psutil.Process(worker.process.pid).memory_info().vms
        resource.prlimit(worker.process.pid, resource.RLIMIT_AS, (size + (75 << 20),) * 2)
        with pytest.raises(DllamaError, match=f"(?i)worker {worker.address}: .*memory.*CPU"):
            engine_on([worker.address], HEAVY_MODEL, shares="0,1")
        assert_serves([worker.address])


@slow
def test_a_lost_gpu_is_named_and_the_reply_goes_on_without_its_worker(tmp_path, caplog):
    require_vulkan()
    omen = tmp_path / "lose the GPU"
    with (
        Worker("--accelerator", 1, program=losing_its_gpu(omen)) as worker,
        engine_on([worker.address]) as engine,
    ):
        device = engine.runner.holdings[worker.address][0].device
        omen.touch()
        assert list(reply(engine)) == lone_reply()
        assert nodes(engine) == {"root"}
    assert caplog.messages[0].startswith(
        f"worker {worker.address} failed: {device}: the GPU was lost"
    )


@slow
def test_a_gpu_workers_step_ends_when_its_gpu_is_done():
    """Or the watchdog would time a prompt's step by its submission, and take the next for stuck."""
    require_vulkan()
    strict = patched(
        "from dllama.backends.vulkan.program import VulkanProgram",
        "from dllama.cluster.watchdog import Pace",
        "submit, record, runners = VulkanProgram.submit, Pace.record, set()",
        "VulkanProgram.submit = lambda p, *given: runners.add(p._runner) or submit(p, *given)",
        "def record_if_idle(*given):",
        "    assert not any(runner._in_flight for runner in runners)",
        "    record(*given)",
        "Pace.record = record_if_idle",
    )
    with (
        Worker("--accelerator", 1, program=strict) as worker,
        engine_on([worker.address], split="pipeline") as engine,
    ):
        steps = record_steps(engine)
        run_together(engine, [request_for(engine, random_prompt(100), 1)])
        assert not len(steps[0].wanted) and worker.address in nodes(engine)


def test_a_worker_whose_allocation_fails_in_a_step_is_loaded_again(survivor, caplog):
    failing = misbehaving(5, "raise MemoryError")
    with (
        Worker(*CPU_ONLY, program=failing) as worker,
        engine_on([worker.address, survivor.address]) as engine,
    ):
        assert list(reply(engine)) == lone_reply()
        assert nodes(engine) - engine.runner.kept == {worker.address}
    assert caplog.messages[0] == f"worker {worker.address} failed: the CPU ran out of memory"


@slow
@pytest.mark.parametrize(
    ("hang", "restarts"),
    [
        ("ctypes.CDLL(None).pause()", True),
        ("while True: pass", True),
        ("ctypes.PyDLL(None).pause()", False),
    ],
    ids=["asleep", "spinning", "holding the interpreter"],
)
def test_a_worker_that_is_stuck_in_a_step_is_named(survivor, caplog, hang, restarts):
    with (
        Worker(*CPU_ONLY, program=misbehaving(20, hang)) as worker,
        engine_on([survivor.address, worker.address], timeout=1) as engine,
    ):
        assert list(reply(engine)) == lone_reply()
        assert caplog.messages[0].startswith(f"worker {worker.address} failed: it made no progress")
        assert survivor.address in nodes(engine)
        if restarts:
            eventually(lambda: engine.take_back_workers() or worker.address in nodes(engine))
            assert worker.address in nodes(engine)


@slow
@pytest.mark.parametrize("is_ended", [False, True])
def test_a_stuck_worker_keeps_a_key_that_came_by_pipe_and_obeys_sigterm(monkeypatch, is_ended):
    key, number = new_key(), signal.SIGTERM.value * is_ended
    hang = f"ctypes.CDLL(None).system(b'kill -{number} $PPID; sleep 9')"
    flags = *CPU_ONLY, "--key-file", "-"
    with Worker(*flags, program=misbehaving(20, hang), stdin=subprocess.PIPE) as worker:
        with worker.process.stdin as pipe:
            pipe.write(key)
        worker.process.stdin = None
        monkeypatch.setenv("DLLAMA_KEY", key)
        with engine_on([worker.address], timeout=1) as engine:
            assert list(reply(engine)) == lone_reply()
            if is_ended:
                assert worker.process.wait(30) == 0
            else:
                eventually(lambda: engine.take_back_workers() or worker.address in nodes(engine))


@slow
def test_a_root_that_slept_blames_no_worker(survivor, tmp_path):
    log = tmp_path / "log"
    flags = "--model", FIXTURES / "llama/model.gguf", "--split", "tensor", "--timeout", 1
    with log.open("w") as file, Server(*flags, "--workers", survivor.address, stderr=file) as root:
        before = root.complete("a").choices[0].text
        root.process.send_signal(signal.SIGSTOP)
        time.sleep(9)  # until the worker has given the root up
        root.process.send_signal(signal.SIGCONT)
        assert root.complete("a").choices[0].text == before
    assert "The root stood still" in log.read_text() and "was lost" not in log.read_text()


@slow
def test_a_worker_whose_steps_take_many_timeouts_is_only_slow(caplog):
    """Each step is longer than the last, and the third is beyond what a first one is allowed."""
    dawdler = misbehaving(None, "time.sleep({2: 1.5, 4: 6}.get(number, 0))")  # 3 is the 2nd's head
    with Worker(*CPU_ONLY, program=dawdler) as worker:
        assert_serves([worker.address], timeout=1)
    assert not caplog.records


def test_a_failure_of_the_roots_own_device_names_the_root(monkeypatch, survivor):
    def fail():
        raise MemoryError

    with engine_on([survivor.address]) as engine:
        before_call(monkeypatch, Node, "run", 1, fail)
        with pytest.raises(DllamaError, match="root: the CPU ran out of memory"):
            list(reply(engine))
