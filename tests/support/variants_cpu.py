"""The CPU backend, once for each instruction set that this CPU's architecture has."""

import platform
from contextlib import contextmanager
from functools import partial

import pytest

from dllama.backends.cpu.library import supported_kernels
from dllama.backends.cpu.program import CpuProgram

TUNED = {
    "x86_64": ("amx", "avx512-vnni", "avx-vnni", "avx2"),
    "aarch64": ("neon-i8mm", "neon-dot", "neon"),
    "arm64": ("neon-dot", "neon"),
}
TILED_FROM = 24  # rows, from which the sets with matrix tiles round to bf16 in place of int8
INSTRUCTION_SETS, TILED_SETS = [], []
VARIANTS = {}


@contextmanager
def forced(name):
    if name not in supported_kernels():
        pytest.skip(f"this CPU cannot run {name}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLLAMA_CPU_ISA", name)
        yield


def make_program(name, graph, threads=3):
    with forced(name):
        return CpuProgram(graph, threads)


def restrict_to(*names):
    INSTRUCTION_SETS[:] = names
    TILED_SETS[:] = [name for name in names if name in ("amx", "plain-tiles")]
    VARIANTS.clear()
    VARIANTS.update({f"cpu-{name}": partial(make_program, name) for name in names})


restrict_to(*TUNED.get(platform.machine(), ()), "portable")
