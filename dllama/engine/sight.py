"""Runs a model's vision tower on the root. Nothing of it is loaded until an image arrives."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from dllama.backends.cpu.program import CpuProgram
from dllama.backends.program import Program
from dllama.chat.images import Tile
from dllama.engine.options import Options
from dllama.errors import DllamaError, TextOnly, UsageError
from dllama.formats.images import Image
from dllama.graph.arrays import Floats, Ints
from dllama.graph.graph import FloatType, Graph
from dllama.graph.passes import row_floats
from dllama.graph.step import Layout, lone_step
from dllama.graph.weight_formats import FORMATS
from dllama.library.towers import in_eight_bits
from dllama.models.checkpoint import Checkpoint
from dllama.node.devices import GPU_RESERVE, Devices, list_gpus
from dllama.node.room import room_beside
from dllama.node.runner import ROOT, Runner

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

    from dllama.models.vision.tower import Tower

log = logging.getLogger(__name__)
_KEPT_BYTES = 128 << 20  # of encoded tiles: a later turn may resume within an image
_KEPT_IMAGES = 4  # cut into tiles
_PIECE_ROWS = 4096


class Sight:
    def __init__(
        self, checkpoint: Checkpoint, options: Options, runner: Callable[[], Runner]
    ) -> None:
        self._checkpoint, self._options, self._runner = checkpoint, options, runner
        self.tower = checkpoint.load_tower()
        self._loaded: tuple[Graph, Program] | None = None
        self._avoids_gpu = False
        self._encoded: OrderedDict[tuple[bytes, int], Floats] = OrderedDict()
        self._tiles = lru_cache(_KEPT_IMAGES)(self._cut)

    def encode(self, tile: Tile) -> Floats:
        key, kept = (tile.image.digest, tile.number), self._encoded
        if key not in kept:
            kept[key] = self._encode(self._tiles(tile.image)[tile.number], tile)
            while len(kept) > 1 and sum(rows.nbytes for rows in kept.values()) > _KEPT_BYTES:
                kept.popitem(last=False)
        kept.move_to_end(key)
        return kept[key]

    def unload(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded[1].close()

    def _cut(self, image: Image) -> list["Pixels"]:
        return self.tower.tiles(image.pixels())

    def _encode(self, pixels: "Pixels", tile: Tile) -> Floats:
        gpu = None if self._loaded else self._roomy_gpu()
        on_gpu = gpu is not None or (self._loaded and not isinstance(self._loaded[1], CpuProgram))
        try:
            graph, program = self._loaded = self._loaded or self._load(gpu)
            return self.tower.encode(pixels, tile.grid, graph, partial(_run, graph, program))
        except DllamaError as error:
            self.unload()
            if not on_gpu:
                raise
            log.warning("Images are now encoded on the CPU: %s", error)
            self._avoids_gpu = True
            return self._encode(pixels, tile)

    def _load(self, gpu: int | None) -> tuple[Graph, Program]:
        spec, tower = self._runner().spec, self.tower
        if _is_quantised(tower, self._checkpoint, self._options):
            tower = in_eight_bits(tower, self._checkpoint)
        graph, tensors = tower.build()
        kv_type: FloatType = "f32" if spec.kv_type == "f32" else "f16"
        graph = replace(graph, activations=spec.activations, kv_type=kv_type)
        program = self._program(graph, gpu)
        try:
            for name, tensor in tensors.items():
                for start in range(0, tensor.shape.rows, _PIECE_ROWS):
                    rows = start, min(start + _PIECE_ROWS, tensor.shape.rows)
                    program.load(name, 0, start, tensor.read(0, *rows))
                    tensor.release(0, *rows)
        except BaseException:
            program.close()
            raise
        log.info("The vision tower: %d MiB on %s.", program.weight_bytes >> 20, program.device)
        return graph, program

    def _program(self, graph: Graph, gpu: int | None) -> Program:
        options = self._options.devices
        if gpu is None:
            return CpuProgram(graph, Devices(options, ()).threads)
        from dllama.backends.vulkan.check import trusted_tier
        from dllama.backends.vulkan.program import VulkanProgram

        return VulkanProgram(graph, gpu, trusted_tier(gpu, self._runner().spec, options.tier))

    def _roomy_gpu(self) -> int | None:
        """One that the model uses, and that would still have room for all of its context."""
        runner, options = self._runner(), self._options.devices
        held = {each.device.partition(" ")[0]: each for each in runner.holdings.get(ROOT, ())}
        if self._avoids_gpu or not any(name.startswith("vulkan:") for name in held):
            return None
        need = _memory(self.tower)
        with suppress(DllamaError):
            for gpu in list_gpus("vulkan"):
                if holding := held.get(f"vulkan:{gpu.index}"):
                    cap = options.max_gpu_memory or gpu.memory_bytes
                    if need + GPU_RESERVE <= room_beside(gpu, [holding], runner.spec, cap):
                        return gpu.index
        return None


def tower_memory(checkpoint: Checkpoint, options: Options) -> int:
    """What the first image adds to the root; 0 for a model that reads none."""
    try:
        tower = checkpoint.load_tower()
    except UsageError as error:
        if not isinstance(error, TextOnly):
            log.warning("Images would be refused: %s", error)
        return 0
    if _is_quantised(tower, checkpoint, options):
        tower = in_eight_bits(tower, checkpoint, keeps=False)
    return _memory(tower)


def _is_quantised(tower: "Tower", checkpoint: Checkpoint, options: Options) -> bool:
    is_chosen = tower.file and options.weights_float_type in (None, "f32", "f16")
    return not is_chosen and any(FORMATS[kind].quantized for kind in checkpoint.formats.values())


def _memory(tower: "Tower") -> int:
    """With the buffers of its largest tile."""
    graph, _ = tower.build()
    return graph.weight_bytes + 4 * graph.context * (row_floats(graph) + 2 * tower.dim)


def _run(graph: Graph, program: Program, segment: int, inputs: list[Floats], at: Ints) -> Floats:
    step = lone_step(graph.pools, 0, len(at), candidates=0)
    step.layout = Layout(at, step.positions)
    program.begin(step)
    program.submit(segment, *inputs)
    return program.collect().copy()
