"""The paged KV cache. shaders/cache.glsl describes a page."""

from collections.abc import Iterator

from dllama.backends.vulkan.commands import Runner
from dllama.backends.vulkan.memory import Buffer, Memory, Region, ceil_div
from dllama.graph.ops import Attend, Graph
from dllama.graph.step import PAGE_POSITIONS

KV_TYPES = {"f32": 0, "f16": 1, "q80": 2}
_OCTET_BYTES = {"f32": 32, "f16": 16, "q80": 8}
_FIRST_PAGES = 16
_MOST_SPARE_PAGES = 128


def head_octets(op: Attend) -> int:
    """A head is padded to a multiple of 16 numbers, which is what matrix units take."""
    return ceil_div(op.head_dim, 16) * 2


class _Layer:
    def __init__(self, op: Attend, kv_type: str, binding_limit: int) -> None:
        scale_bytes = 4 * ceil_div(head_octets(op), 8) if kv_type == "q80" else 0
        slot_bytes = head_octets(op) * _OCTET_BYTES[kv_type] + scale_bytes
        self.page_bytes = 2 * op.kv_heads * PAGE_POSITIONS * slot_bytes
        self.chunk_pages = max(1, binding_limit // self.page_bytes)
        self.windowed = bool(op.window)
        self.chunks: list[Buffer] = []


class KvCache:
    def __init__(self, graph: Graph, memory: Memory, runner: Runner, binding_limit: int) -> None:
        self._memory, self._runner = memory, runner
        self._layers = {
            op.layer: _Layer(op, graph.kv_type, binding_limit)
            for segment in graph.segments
            for op in segment.ops
            if isinstance(op, Attend)
        }
        self._context_pages = ceil_div(graph.context, PAGE_POSITIONS)
        # Pages held, by whether the layers are windowed.
        self.capacity = {layer.windowed: 0 for layer in self._layers.values()}

    def chunks(self, op: Attend) -> Iterator[tuple[range, Region]]:
        """Each chunk of a layer, with the page ids that it holds."""
        layer = self._layers[op.layer]
        for index, chunk in enumerate(layer.chunks):
            first = index * layer.chunk_pages
            yield range(first, first + chunk.size // layer.page_bytes), chunk.whole()

    def grow(self, windowed: bool, pages: int, spare_bytes: int) -> None:
        """Doubles up to one whole context, which memory was planned for; then grows by quarters.

        Growing costs as much as a long prefill, so it adds `spare_bytes` at least.
        """
        held = self.capacity[windowed]
        layers = [layer for layer in self._layers.values() if layer.windowed == windowed]
        if pages <= self._context_pages:
            pages = min(max(pages, 2 * held, _FIRST_PAGES), self._context_pages)
        else:
            pages = max(pages, held + held // 4)
        spare_pages = spare_bytes // sum(layer.page_bytes for layer in layers)
        pages = max(pages, held + min(spare_pages, _MOST_SPARE_PAGES))
        for layer in layers:
            self._grow_layer(layer, pages)
        self.capacity[windowed] = pages

    def _grow_layer(self, layer: _Layer, pages: int) -> None:
        for index, first in enumerate(range(0, pages, layer.chunk_pages)):
            size = min(layer.chunk_pages, pages - first) * layer.page_bytes
            if index == len(layer.chunks):
                layer.chunks.append(self._memory.allocate(size))
            elif (old := layer.chunks[index]).size < size:
                layer.chunks[index] = self._memory.allocate(size)
                self._runner.start_copies([(old, layer.chunks[index], [(0, 0, old.size)])])
                self._runner.wait()
                self._memory.release(old)
