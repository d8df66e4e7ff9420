"""The CPU backend's threads, its lifetime and its choice of an instruction set."""

import gc
import os
import platform
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from dllama.backends.cpu import host
from dllama.backends.cpu.library import supported_kernels
from dllama.backends.cpu.program import CpuProgram
from dllama.backends.cpu.threads import read_ahead_bytes
from dllama.errors import DllamaError, UsageError
from dllama.graph.ops import MatMul
from support.graphs import Sketch, make_step


def product(threads):
    s = Sketch()
    op = MatMul("x", "y", (s.matrix("q4_0", 700, 64),))
    return s.load(CpuProgram(s.graph([op], {"x": 64, "y": 700}, activations="q80"), threads))


def run(program, rows=3):
    program.begin(make_step({0: (0, rows)}))
    program.submit(0, Sketch().input(rows, 64))
    return program.collect().copy()


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_every_instruction_set_of_this_cpu_is_found():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "amx": {"amx_tile", "amx_bf16", "avx512_vnni"},
        "avx512-vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
        "avx-vnni": {"avx_vnni", "avx2"},
        "avx2": {"avx2", "fma", "f16c"},
        "neon-i8mm": {"i8mm", "asimddp"},
        "neon-dot": {"asimddp"},
        "neon": {"asimd"} if platform.machine() == "aarch64" else {"none"},
        "portable": set(),
    }
    assert list(supported_kernels()) == [name for name in needs if needs[name] <= flags]


@pytest.mark.parametrize("typed", ["portable", " Portable\n"])
def test_an_instruction_set_can_be_forced(monkeypatch, typed):
    monkeypatch.setenv("DLLAMA_CPU_ISA", typed)
    with closing(product(1)) as program:
        assert program.device == "cpu (portable, 1 thread)"


def test_an_empty_setting_picks_the_best_instruction_set(monkeypatch):
    monkeypatch.setenv("DLLAMA_CPU_ISA", "")
    assert host.instruction_set() == next(iter(supported_kernels()))


def test_an_unusable_instruction_set_is_refused_with_the_choices(monkeypatch):
    foreign = "avx2" if "neon" in supported_kernels() else "neon"
    for name, fault in ((foreign, "this CPU cannot run"), ("sse9", "there is no instruction set")):
        monkeypatch.setenv("DLLAMA_CPU_ISA", name)
        with pytest.raises(UsageError, match=f"{fault} '{name}'; use one of .*portable"):
            product(1)


@pytest.mark.parametrize("threads", [0, -1, 1025])
def test_an_impossible_thread_count_is_refused(threads):
    with pytest.raises(UsageError, match="from 1 to 1024"):
        product(threads)


@pytest.mark.parametrize("closed", [True, False])
def test_threads_end_with_the_program(closed):
    before = thread_ids()
    program = product(4)
    started = thread_ids() - before
    assert len(started) >= 3
    run(program)
    if closed:
        program.close()
    else:
        del program
        gc.collect()
    eventually(lambda: len(started & thread_ids()) <= len(started) - 3)


def test_a_closed_program_refuses_work_and_its_results_stay_readable():
    program = product(2)
    expected, view = run(program), program.collect()
    program.close()
    program.close()
    with pytest.raises(DllamaError, match="closed"):
        run(program)
    assert np.array_equal(view, expected)


def test_idle_threads_sleep_and_wake_for_work():
    before = thread_ids()
    with closing(product(3)) as program:
        started, expected = thread_ids() - before, run(program)

        def spent():
            threads = psutil.Process().threads()
            return sum(t.user_time + t.system_time for t in threads if t.id in started)

        def resting():
            earlier = spent()
            time.sleep(0.1)
            return spent() == earlier

        eventually(resting)
        assert np.array_equal(run(program), expected)


def test_programs_with_more_threads_than_cores_run_side_by_side():
    def results(threads):
        with closing(product(threads)) as program:
            return {run(program).tobytes() for _ in range(200)}

    with ThreadPoolExecutor(3) as pool:
        assert len(set.union(*pool.map(results, (1, 9, 33)))) == 1


def test_a_forked_child_computes_alone_and_closes():
    script = """
        import os, signal, time
        from test_threads import product, run
        program = product(4)
        expected = run(program)
        for pause in (0, 0.05):  # with the threads awake, and asleep
            time.sleep(pause)
            if not (child := os.fork()):
                signal.alarm(30)
                same = all((run(program) == expected).all() for _ in range(20))
                program.close()
                os._exit(not same)
            assert os.waitpid(child, 0)[1] == 0
            assert (run(program) == expected).all()
    """
    paths = [str(Path(__file__).parent), *sys.path]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True)


@pytest.mark.parametrize(
    ("expert", "first_row", "shape"),
    [(1, 0, (64, 36)), (0, 640, (64, 36)), (0, 32, (64, 36)), (0, 0, (64, 18)), (0, -64, (64, 36))],
)
def test_a_piece_that_does_not_fit_is_refused(expert, first_row, shape):
    with closing(product(1)) as program, pytest.raises(DllamaError, match="does not fit"):
        program.load("w0", expert, first_row, np.zeros(shape, np.uint8))


def test_a_profile_names_the_work_since_the_last():
    with closing(product(1)) as program:
        assert program.profile(True) == {}
        run(program)
        assert program.profile(True)["matmul"] > 0
        assert program.profile(False) == {"matmul": 0}


def test_a_program_that_borrows_threads_leaves_them_running():
    with closing(product(3)) as owner:
        before, borrower = thread_ids(), product(owner.threads)
        assert thread_ids() <= before and borrower.device == owner.device
        expected = run(borrower)
        borrower.close()
        assert np.array_equal(run(owner), expected)
        borrower = product(owner.threads)
        borrower.begin(make_step({0: (0, 1)}))
        bound = borrower.bind(slice(0, 1), {})
    for use in (lambda: run(borrower), lambda: bound(0)):
        with pytest.raises(DllamaError, match="closed"):
            use()


@pytest.mark.parametrize(
    ("levels", "kilobytes"),
    [
        ([("512K", "1"), ("2048K", "f")], 768),
        ([("1024K", "00000000,0000000f"), ("", "f")], 192),
        ([("2048K", "1"), ("107520K", "ffff")], 4096),
        ([], 768),
    ],
)
def test_a_thread_reads_ahead_no_more_than_its_caches_hold(tmp_path, levels, kilobytes):
    for index, (size, users) in enumerate(levels):
        (level := tmp_path / f"index{index}").mkdir()
        (level / "size").write_text(f"{size}\n")
        (level / "shared_cpu_map").write_text(f"{users}\n")
    assert read_ahead_bytes(tmp_path) == kilobytes << 10
