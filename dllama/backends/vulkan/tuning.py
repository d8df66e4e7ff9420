"""Chooses kernel shapes from a device's properties. Any choice gives the same answers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dllama.backends.vulkan.adapter import MATRIX, PORTABLE, Adapter, MatrixShape
from dllama.backends.vulkan.kv_cache import head_quads
from dllama.backends.vulkan.memory import ceil_div
from dllama.backends.vulkan.weights import TILE_ROWS, Matrix
from dllama.graph.ops import Attend
from dllama.graph.step import PAGE_POSITIONS

_LARGEST_BINDING = 1 << 30  # every device can allocate this much at once
_SMALL_SHARED_BYTES = 16 << 10
# Operations in one submission: a fraction of a second, so that no watchdog fires.
_WORK_LIMITS = {"discrete": 200 * 10**9, "integrated": 40 * 10**9, "software": 10**9}


def power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def power_below(count: int) -> int:
    return 1 << (max(1, count).bit_length() - 1)


class MatmulTile(NamedTuple):
    """The constants of matmul.comp."""

    batch: int
    height: int
    stride: int
    batch_parts: int
    height_parts: int
    column_parts: int

    @property
    def subgroups(self) -> int:
        return self.batch_parts * self.height_parts * self.column_parts

    def pool_size(self, shape: MatrixShape) -> int:
        factors = (self.batch + self.height) * (4 * self.stride + 1)
        return max(factors, self.column_parts * self.batch_parts * shape.m * (self.height // 4 + 1))


# Largest first. Small tiles take more columns at a time, since few of them run side by side.
MATMUL_TILES = [
    MatmulTile(128, 128, 2, 2, 4, 1),
    MatmulTile(64, 64, 4, 2, 2, 2),
    MatmulTile(64, 64, 2, 2, 2, 1),
    MatmulTile(32, 64, 4, 1, 2, 4),
    MatmulTile(32, 64, 2, 2, 4, 1),
    MatmulTile(32, 32, 8, 1, 1, 8),
    MatmulTile(16, 64, 4, 1, 2, 4),
    MatmulTile(16, 32, 8, 1, 1, 8),
]


class AttentionTile(NamedTuple):
    heads: int
    rows: int


@dataclass(frozen=True)
class Tuning:
    cores: int
    max_threads: int
    shared_bytes: int
    binding_limit: int
    work_limit: int
    modest: bool  # few registers, or a slow compiler: small kernels, and few variants of each
    integer_dot: bool
    matrix_shape: MatrixShape | None

    @classmethod
    def of(cls, adapter: Adapter, tier: str) -> "Tuning":
        limits = adapter.limits
        modest = (
            adapter.kind == "software" or limits.maxComputeSharedMemorySize <= _SMALL_SHARED_BYTES
        )
        return cls(
            cores=adapter.cores(),
            max_threads=min(
                limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024
            ),
            shared_bytes=limits.maxComputeSharedMemorySize,
            binding_limit=min(limits.maxStorageBufferRange, _LARGEST_BINDING),
            work_limit=_WORK_LIMITS["software" if modest else adapter.kind],
            modest=modest,
            integer_dot=tier != PORTABLE,
            matrix_shape=adapter.matrix_shape if tier == MATRIX else None,
        )

    @property
    def threads(self) -> int:
        """For the kernels that have no shape of their own."""
        return min(256, power_below(self.max_threads))

    @property
    def matmul_rows(self) -> int:
        """From this many rows on, cooperative matrices beat the matvec."""
        return 16

    def row_bucket(self, rows: int) -> int:
        return max(power_above(rows), 4 if self.modest and rows > 1 else 0) if rows else 0

    def matvec_batch(self, rows: int) -> int:
        return min(self.row_bucket(rows), 4 if self.modest else 8)

    def matvec_shape(self, matrix: Matrix, batch: int, groups: int) -> tuple[int, int]:
        """(slices of a row, units in flight): enough loads under way to fill the memory bus."""
        tiles, layout = 1 + matrix.gated, matrix.layout
        unit_bytes = layout.block_bytes // layout.block_units
        run = 1 if self.modest else power_below(144 // (unit_bytes * tiles * min(batch, 2)))
        run = math.gcd(min(run, 4), matrix.units)
        room = (self.shared_bytes - 64) // (4 * batch * (tiles * TILE_ROWS + 1) + 8 * TILE_ROWS)
        most = min(room, self.max_threads // TILE_ROWS // (1 if batch == 1 else 2))
        if self.modest:
            return min(most, 4), run
        slices = min(most, max(4, power_below(self.cores * 48 // groups)))
        runs = matrix.units // run
        return ceil_div(runs, ceil_div(runs, slices)), run

    def matmul_tile(self, matrix: Matrix, rows: int, batches: int | None = None) -> MatmulTile:
        """The largest tile that keeps most cores busy. With `batches`, one of exactly `rows`."""
        tiles = [
            tile
            for tile in self.matmul_tiles(matrix.gated)
            if tile.batch == rows or (tile.batch < rows and not batches)
        ]

        def groups(tile: MatmulTile) -> int:
            height = matrix.channels * (1 + matrix.gated)
            return ceil_div(height, tile.height) * (batches or rows // tile.batch)

        return max(tiles, key=lambda tile: min(groups(tile), self.cores * 3 // 4))

    def matmul_tiles(self, gated: bool) -> list[MatmulTile]:
        shape = self.matrix_shape
        assert shape

        def fits(tile: MatmulTile) -> bool:
            threads = tile.subgroups * shape.subgroup_size
            return (
                tile.height <= threads <= self.max_threads
                and threads <= min(tile.height, 4 * tile.batch) * tile.stride
                and tile.height >= TILE_ROWS * (1 + gated)
                and 16 * tile.pool_size(shape) + 64 <= self.shared_bytes
            )

        return list(filter(fits, MATMUL_TILES))

    def attention_tile(self, op: Attend, rows: int) -> AttentionTile:
        """How many query heads and rows share one read of the keys, for runs of up to `rows`."""
        shares = self.threads // PAGE_POSITIONS
        query_bytes = 16 * head_quads(op) + 4 * PAGE_POSITIONS * (shares + 2) + 8
        room = (self.shared_bytes - 16 * self.threads - 4 * PAGE_POSITIONS) // query_bytes
        queries = min(room, 4 if self.modest else 8)
        heads = ceil_div(op.group, ceil_div(op.group, queries))
        return AttentionTile(heads, min(rows, queries // heads))

    def attention_splits(self, groups: int, pages: int) -> int:
        """Into how many parts the keys go, when there are `groups` workgroups without any."""
        return min(pages, power_below(4 * self.cores // groups))
