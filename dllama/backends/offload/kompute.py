"""The Kompute driver: `kp`, running the Vulkan backend's portable product shader."""

import logging
import math
from functools import cache
from typing import Any

import numpy as np

from dllama.backends.offload.driver import UNIT, Job, Matrix, Slab, padded
from dllama.backends.program import Gpu
from dllama.backends.vulkan import devices
from dllama.backends.vulkan.adapter import find_adapter
from dllama.backends.vulkan.commands import NONE
from dllama.backends.vulkan.pipelines import SPIRV, manifest
from dllama.backends.vulkan.products import Mode, Packing
from dllama.backends.vulkan.weights import TILE_ROWS, Layout
from dllama.errors import DllamaError
from dllama.graph import blocks
from dllama.graph.blocks import Bytes, Floats

_root_handlers = logging.root.handlers[:]
import kp  # type: ignore[import-not-found, unused-ignore]  # noqa: E402

logging.root.handlers[:] = _root_handlers  # kp adds one, which would print each message twice

FORMATS = tuple(blocks.FORMATS)
ERRORS = (RuntimeError,)
_PASS_ROWS = 16  # in a submission of several: kp records sizes, and copies whole tensors
_OPERAND_UNIT_WORDS = 36
_PACK_THREADS = 128

Tensor = Any


def list_gpus() -> list[Gpu]:
    return [
        Gpu(g.index, g.name, g.kind, g.memory_bytes, g.free_bytes, ()) for g in devices.list_gpus()
    ]


def version(index: int) -> str:
    return str([find_adapter(index).identity, manifest()["sources"]])


@cache
def _spirv(shader: str) -> bytes:
    return (SPIRV / f"{shader}.spv").read_bytes()


class KomputeDriver:
    """`start` does all the work: kp cannot submit a recorded sequence without waiting for it."""

    def __init__(self, index: int) -> None:
        self._adapter = adapter = find_adapter(index)
        self._manager = kp.Manager(index)
        if self._manager.get_device_properties()["device_name"] != adapter.name:
            raise DllamaError(f"Kompute does not find {adapter.name}; use --gpu-driver vulkan")
        limits = adapter.limits
        threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        self._slices = min(threads // TILE_ROWS, 16 if adapter.kind == "discrete" else 4)
        self._scratch: dict[tuple[str, int], Tensor] = {}
        self._packers: dict[tuple[str, int, int], Any] = {}
        self._sequences: dict[tuple[Job, int], Any] = {}
        self._unsent: dict[int, Tensor] = {}
        self._result: Floats = np.zeros((0, 0), np.float32)

    def allocate(self, slab: Slab) -> int:
        size = -(-slab.rows // TILE_ROWS) * _tile_bytes(slab)
        slab.memory = self._manager.tensor_t(np.zeros(size // 4, np.uint32))
        return size

    def write(self, slab: Slab, first_row: int, raw: Bytes) -> None:
        tiles = np.empty((-(-len(raw) // TILE_ROWS), _tile_bytes(slab)), np.uint8)
        Layout.of(slab.format).repack(raw, tiles)
        start = first_row // TILE_ROWS * _tile_bytes(slab)
        slab.memory.data().view(np.uint8)[start : start + tiles.size] = tiles.ravel()
        self._unsent[id(slab)] = slab.memory

    def start(self, job: Job, x: Floats) -> None:
        while self._unsent:
            self._manager.sequence().eval(kp.OpTensorSyncDevice([self._unsent.popitem()[1]]))
        width = job.result_width
        self._result = np.empty((len(x), width), np.float32)
        for first in range(0, len(x), _PASS_ROWS):
            rows = x[first : first + _PASS_ROWS]
            bucket = _PASS_ROWS if len(rows) > 1 else 1
            if (job, bucket) not in self._sequences:
                self._sequences[job, bucket] = self._record(job, bucket)
            self._tensor("step", 4).data().view(np.uint32)[0] = len(rows)
            self._tensor("source", bucket * x.shape[1]).data()[: rows.size] = rows.ravel()
            self._sequences[job, bucket].eval()
            result = self._tensor("result", bucket * width).data()
            self._result[first : first + len(rows)] = result.reshape(bucket, width)[: len(rows)]

    def finish(self) -> Floats:
        return self._result

    def close(self) -> None:
        for held in (self._sequences, self._packers, self._scratch, self._unsent):
            held.clear()
        self._manager = None  # which destroys what is left

    def _tensor(self, role: str, words: int) -> Tensor:
        if (role, words) not in self._scratch:
            self._scratch[role, words] = self._manager.tensor(np.zeros(words, np.float32))
        return self._scratch[role, words]

    def _record(self, job: Job, rows: int) -> Any:
        """kp has no barrier between dispatches, but a copy of a tensor to the host implies one."""
        matrix, sequence = job.matrix, self._manager.sequence()
        source = self._tensor("source", rows * matrix.columns)
        sequence.record(kp.OpTensorSyncDevice([self._tensor("step", 4), source]))
        operand = self._pack(sequence, "source", rows, matrix.columns)
        if job.gating:
            gelu = job.gating.activation == "gelu_tanh"
            self._multiply(sequence, matrix, operand, "hidden", rows, Mode.STORE)
            up, mode = job.gating.up, Mode.GATE_BY_RESULT
            self._multiply(sequence, up, operand, "hidden", rows, mode, gelu)
            matrix, operand = job.gating.down, self._pack(sequence, "hidden", rows, matrix.rows)
        self._multiply(sequence, matrix, operand, "result", rows, Mode.STORE)
        return sequence

    def _pack(self, sequence: Any, role: str, rows: int, width: int) -> Tensor:
        words = rows * padded(width) // UNIT * _OPERAND_UNIT_WORDS
        operand = self._tensor(f"packed {role}", words)
        if (role, rows, width) not in self._packers:
            self._packers[role, rows, width] = self._algorithm(
                "pack",
                _PACK_THREADS,
                (-(-width // _PACK_THREADS), rows, 1),
                {"source": self._tensor(role, rows * width), "nextoperand": operand},
                {},
                {"width": width, "next_kind": Packing.FLOAT},
            )
        sequence.record(kp.OpAlgoDispatch(self._packers[role, rows, width]))
        sequence.record(kp.OpTensorSyncLocal([operand]))
        return operand

    def _multiply(
        self,
        sequence: Any,
        matrix: Matrix,
        operand: Tensor,
        role: str,
        rows: int,
        mode: Mode,
        gelu: bool = False,
    ) -> None:
        result, units = self._tensor(role, rows * matrix.rows), padded(matrix.columns) // UNIT
        batch, software = min(rows, 4), self._adapter.kind == "software"
        for slab in matrix.slabs:
            layout, block = Layout.of(slab.format), blocks.FORMATS[slab.format]
            constants = {
                "format": block.ggml_id,
                "block_units": layout.block_units,
                "wide_pieces": layout.wide_pieces,
                "narrow_pieces": layout.narrow_pieces,
                "batch": batch,
                "rows": 1,
                "run": math.gcd(units, 2) if block.quantized and rows == 1 and not software else 1,
            }
            arguments = {
                "units": units,
                "channels": slab.rows,
                "first_column": slab.first_row,
                "result_width": matrix.rows,
                "mode": mode,
                "gelu": gelu,
                "experts": 1,
            }
            groups = rows // batch, -(-slab.rows // TILE_ROWS), 1
            buffers = {"weights": slab.memory, "operand": operand, "result": result}
            threads = self._slices * TILE_ROWS
            algorithm = self._algorithm("matvec", threads, groups, buffers, constants, arguments)
            sequence.record(kp.OpAlgoDispatch(algorithm))
        sequence.record(kp.OpTensorSyncLocal([result]))

    def _algorithm(
        self,
        shader: str,
        threads: int,
        groups: tuple[int, int, int],
        buffers: dict[str, Tensor],
        constants: dict[str, int],
        arguments: dict[str, int],
    ) -> Any:
        """kp takes bindings, constants and arguments by position. What is not named is zero."""
        interface, step = manifest()["shaders"][shader], self._tensor("step", 4)
        tensors = [self._tensor("unused", 4)] * (max(interface["buffers"].values()) + 1)
        for name, tensor in (buffers | {"step": step}).items():
            tensors[interface["buffers"][name]] = tensor
        values = np.zeros(max(interface["constants"].values(), default=0) + 1, np.uint32)
        values[0] = threads
        for name, value in constants.items():
            values[interface["constants"][name]] = value
        arguments = {"bias": NONE, "next_norm": NONE} | arguments
        pushed = np.array([arguments.get(name, 0) for name in interface["arguments"]], np.uint32)
        return self._manager.algorithm(tensors, _spirv(shader), groups, values, pushed)


def _tile_bytes(slab: Slab) -> int:
    return TILE_ROWS * blocks.FORMATS[slab.format].row_bytes(padded(slab.columns))


open_driver = KomputeDriver
