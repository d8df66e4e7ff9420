"""Chooses kernel shapes from a device's properties. Any choice gives the same answers."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dllama.backends.vulkan.adapter import (
    FRAGMENT_SHAPE,
    FRAGMENTS,
    MATRIX,
    PORTABLE,
    Adapter,
    MatrixShape,
)
from dllama.backends.vulkan.memory import ceil_div, round_up
from dllama.backends.vulkan.weights import TILE_ROWS, Layout, Matrix
from dllama.graph.graph import Graph
from dllama.graph.ops import Attend, Scan
from dllama.graph.pools import PAGE_POSITIONS
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.graph.weight_formats import FORMATS

_SMALL_SHARED_BYTES = 16 << 10
_THIN_CHANNELS, _THIN_ROWS = 512, 4  # more channels give the cores enough whole tiles
_STAGED_BYTES = 8  # of shared memory that operand.glsl takes for an invocation
_RANKING_BYTES = 4608  # for the logits of 1,024 experts, and the chosen ones
_FRAGMENT_OCTETS = 16  # the registers hold no larger head
_WIDE_UNITS = ("f16", "bf16", "q5_k", "q6_k")  # formats whose unit is four or five loads
_LARGE_TILE, _LEAST_EXPERT_BATCH = 128, 32
_SHORT_PAGES = 8  # one core reads this many sooner than a second dispatch could merge parts
_WIDE_OCTETS = 32  # a larger head is too much for the registers of one subgroup
_SUBGROUPS = 4  # of attend_matrix.comp
_WIDE_RUN_ROWS = 4  # 20 or 128 heads then leave no row of a matrix empty
# Operations in one submission: a fraction of a second, so that no watchdog fires.
_WORK_LIMITS = {"discrete": 200 * 10**9, "integrated": 40 * 10**9, "software": 10**9}
_CORES_PER_LIMIT = 8  # of those that have matrix units


def power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def power_below(count: int) -> int:
    return 1 << (max(1, count).bit_length() - 1)


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal shares that hold `most` at most."""
    return ceil_div(count, ceil_div(count, most))


def head_octets(op: Attend) -> int:
    """A head is padded to a multiple of 16 numbers, which is what matrix units take."""
    return ceil_div(op.head_dim, 16) * 2


def value_octets(op: Attend) -> int:
    return ceil_div(op.value_dim, 16) * 2


def cached_sides(op: Attend) -> int:
    """Keys and values, or a latent that is both."""
    return 1 if op.latent else 2


def _is_wide(op: Attend) -> bool:
    return head_octets(op) > _WIDE_OCTETS


def _slice_bytes(matrix: Matrix, batch: int) -> int:
    return 4 * batch * ((1 + matrix.gated) * TILE_ROWS + 1) + _STAGED_BYTES * TILE_ROWS


class MatvecShape(NamedTuple):
    """The constants of matvec.comp."""

    slices: int
    run: int
    rows: int
    ahead: bool
    held: int = 0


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
    MatmulTile(128, 192, 2, 2, 6, 1),
    MatmulTile(64, 128, 2, 2, 4, 1),
    MatmulTile(64, 64, 4, 2, 2, 2),
    MatmulTile(64, 64, 2, 2, 2, 1),
    MatmulTile(32, 128, 2, 1, 4, 2),
    MatmulTile(32, 64, 4, 1, 2, 4),
    MatmulTile(32, 64, 2, 2, 4, 1),
    MatmulTile(32, 32, 8, 1, 1, 8),
    MatmulTile(16, 64, 4, 1, 2, 4),
    MatmulTile(16, 32, 8, 1, 1, 8),
]


class AttentionTile(NamedTuple):
    on_matrices: bool
    threads: int
    heads: int
    queries: int
    keys: int  # at a time, for a team or (on matrices) for the workgroup
    slices: int = 1  # of a head, among the subgroups
    splits: int = 1
    in_fragments: bool = False
    run_work: int = 0
    runs_at_once: int = 1  # in one dispatch


class ScanTile(NamedTuple):
    """The shape of scan.comp's workgroup."""

    parts: int
    columns: int
    stretch: int


@dataclass(frozen=True)
class Tuning:
    cores: int
    max_threads: int
    shared_bytes: int
    binding_limit: int
    group_limit: int  # workgroups along an axis
    work_limit: int
    spare_bytes: int  # that a pool may take before it needs them
    modest: bool  # few registers, or a slow compiler: small kernels, and few variants of each
    integer_dot: bool
    matrix_shape: MatrixShape | None
    uploads_loans: bool = False  # borrowed weights are copied first, and not read in place
    fragments: bool = False  # the layout of a cooperative matrix is known

    @classmethod
    def of(cls, adapter: Adapter, tier: str) -> "Tuning":
        limits = adapter.limits
        modest = (
            adapter.kind == "software" or limits.maxComputeSharedMemorySize <= _SMALL_SHARED_BYTES
        )
        on_matrices = tier in (MATRIX, FRAGMENTS)
        work_limit = _WORK_LIMITS["software" if modest else adapter.kind]
        if on_matrices and not modest:
            work_limit *= max(adapter.cores() // _CORES_PER_LIMIT, 1)
        return cls(
            cores=adapter.cores(),
            max_threads=min(
                limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024
            ),
            shared_bytes=limits.maxComputeSharedMemorySize,
            binding_limit=adapter.binding_bytes,
            group_limit=min(limits.maxComputeWorkGroupCount),
            work_limit=work_limit,
            spare_bytes=adapter.memory_bytes // 64 if adapter.kind == "discrete" else 0,
            modest=modest,
            integer_dot=tier != PORTABLE,
            matrix_shape=adapter.matrix_shape if on_matrices else None,
            uploads_loans=adapter.kind == "discrete",
            fragments=tier == FRAGMENTS,
        )

    @property
    def threads(self) -> int:
        """For the kernels that have no shape of their own."""
        return min(256, power_below(self.max_threads))

    @property
    def matmul_rows(self) -> int:
        """From this many rows on, cooperative matrices beat the matvec."""
        return 16

    def beside(self, *layouts: Layout) -> "Tuning":
        """For a product: without the shared memory that any of these formats' grids takes."""
        taken = max(layout.grid_bytes for layout in layouts)
        return replace(self, shared_bytes=self.shared_bytes - taken) if taken else self

    def row_bucket(self, rows: int) -> int:
        return max(power_above(rows), 4 if self.modest and rows > 1 else 0) if rows else 0

    def matvec_batch(self, rows: int) -> int:
        return min(self.row_bucket(rows), 4 if self.modest else 8)

    def is_thin(self, matrix: Matrix, rows: int) -> bool:
        """Whether matvec_thin.comp takes it."""
        floats = not FORMATS[matrix.layout.format].quantized
        return floats and matrix.channels <= _THIN_CHANNELS and rows <= _THIN_ROWS

    def most_slices(self, matrix: Matrix, batch: int) -> int:
        tiles = 1 + matrix.gated
        most = min(
            (self.shared_bytes - 128) // _slice_bytes(matrix, batch),
            self.max_threads // TILE_ROWS // (tiles if batch <= 2 else 2),
        )
        return min(most, 4) if self.modest else most

    def holding(self, shape: MatvecShape, matrix: Matrix, operand_bytes: int) -> MatvecShape:
        """With one row's operand in shared memory, if that has room."""
        spare = self.shared_bytes - _RANKING_BYTES - shape.slices * _slice_bytes(matrix, 1)
        return shape._replace(held=operand_bytes // 16) if operand_bytes <= spare else shape

    def matvec_shape(self, matrix: Matrix, batch: int, groups: int, mixed: int = 1) -> MatvecShape:
        """Keeps enough loads under way to fill the memory bus, within the registers.

        Each of the `mixed` experts of a workgroup gets as many slices.
        """
        tiles, layout, most = 1 + matrix.gated, matrix.layout, self.most_slices(matrix, batch)
        if self.modest:
            return MatvecShape(most // mixed * mixed, 1, 1, False)
        light = layout.block_units == 1 and layout.wide_pieces <= 2
        run, rows, ahead, teams_per_core = 1, 1, True, 32
        if batch > 2:
            rows = (
                1 if layout.format == "f32" else (2 if layout.format in _WIDE_UNITS else 4) // tiles
            )
            ahead, teams_per_core = False, 16
        elif layout.block_units > 1 and (layout.format != "q6_k" or batch == 1):
            # Adjacent units share most of their bytes.
            run, ahead = math.gcd(4 // batch, matrix.units), False
        elif light and batch * tiles * layout.wide_pieces <= 2:
            run = math.gcd(2, matrix.units)
        slices = max(8 if batch <= 2 else 4, power_below(self.cores * teams_per_core // groups))
        turns = ceil_div(matrix.units // run, rows)
        each = even_share(turns, max(1, min(slices, most) // mixed))
        return MatvecShape(mixed * each, run, rows, ahead)

    def matmul_tile(self, matrix: Matrix, rows: int, batches: int | None = None) -> MatmulTile:
        """The largest tile that keeps most cores busy. With `batches`, one of exactly `rows`."""
        tiles = [
            tile
            for tile in self.matmul_tiles(matrix.gated)
            if tile.batch == rows or (tile.batch < rows and not batches)
        ]

        def groups(tile: MatmulTile) -> int:
            height = matrix.channels * (1 + matrix.gated)
            return ceil_div(height, tile.height) * (batches or matrix.experts * rows // tile.batch)

        def duration(tile: MatmulTile) -> int:
            return ceil_div(groups(tile), self.cores) * tile.height

        busy = max(tiles, key=lambda tile: min(groups(tile), self.cores * 2 // 3))
        if busy.batch < _LARGE_TILE:
            return busy
        # A core holds one large tile at a time, so a half-empty last round costs a whole one.
        return min((tile for tile in tiles if tile.batch == busy.batch), key=duration)

    def fragment_tile(
        self, matrix: Matrix, rows: int, batches: int | None = None
    ) -> MatmulTile | None:
        """For matmul_fragments.comp, which cannot share a row's columns out among idle cores."""
        most = self._fragment_rows(matrix.layout)
        batch = rows if batches else most
        if not (0 < batch <= min(rows, most) and (batches or matrix.layout.format == "q4_k")):
            return None
        heights = ceil_div(matrix.channels * (1 + matrix.gated), _LARGE_TILE)
        if heights * (batches or matrix.experts * rows // batch) <= self.cores * 2 // 3:
            return None
        return MatmulTile(batch, _LARGE_TILE, 4, 1, _LARGE_TILE // TILE_ROWS, 1)

    def _fragment_rows(self, layout: Layout) -> int:
        """The most step rows whose sums the registers hold, beside that format's weights."""
        if not (self.fragments and FORMATS[layout.format].quantized) or layout.grid_bytes:
            return 0
        return 64 if layout.format in ("q4_k", "q6_k") else 32

    def expert_batch(self, usual_rows: int, layouts: list[Layout]) -> int:
        """Each batch decodes its weights again, and an expert's last batch is part empty."""
        most = max(_LEAST_EXPERT_BATCH, usual_rows // 2)
        fitting = min(map(self._fragment_rows, layouts))
        if fitting and most <= 2 * fitting:
            most = min(most, fitting)
        return max(tile.batch for tile in self.matmul_tiles(True) if tile.batch <= most)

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

    def norm_team(self, group: int) -> int:
        """The invocations that share a group of columns."""
        return min(self.threads, power_above(ceil_div(group, 4)))

    def scan_tile(self, op: Scan, several_rows: bool) -> ScanTile:
        """Rows take turns, so the time is that of one invocation: it gets few keys."""
        parts, columns = min(ceil_div(op.key_size, 8), 4 if self.modest else 8), 16
        keys = round_up(op.key_size, 4 * parts)
        fields = 5 * keys if op.rate is None else 2 * keys + 2
        row_bytes = 4 * (fields + (parts + 1) * (columns + 1))
        fitting = (self.shared_bytes - 8 * parts * columns) // row_bytes
        stretch = min(power_below(fitting), 4 if self.modest else columns)
        return ScanTile(parts, columns, stretch if several_rows else 1)

    def run_rows(self, graph: Graph, op: Attend) -> int:
        """How many rows of a sequence may share one read of its keys."""
        rows = _WIDE_RUN_ROWS if _is_wide(op) else USUAL_STEP_ROWS
        tile = self._matrix_attention(graph, op, rows) or self._team_attention(
            op, op.group, USUAL_STEP_ROWS
        )
        return tile.queries // tile.heads

    def attention_tile(
        self, graph: Graph, op: Attend, run_rows: int, runs: int, pages: int
    ) -> AttentionTile:
        """Spreads the work over the cores: by heads while the context is short, then by keys."""
        short = pages <= _SHORT_PAGES
        # One row's heads fill a matrix if they all read the same latent.
        fills_matrices = run_rows > 1 or (op.latent and _is_wide(op) and not short)
        tile = self._matrix_attention(graph, op, run_rows) if fills_matrices else None
        heads = power_above(ceil_div(op.heads * runs, self.cores)) if short else op.group
        tile = tile or self._team_attention(op, heads, run_rows)
        run_work = 4 * run_rows * op.heads * 8 * head_octets(op) * pages * PAGE_POSITIONS
        tile = tile._replace(run_work=run_work, runs_at_once=max(self.work_limit // run_work, 1))
        if short and not (tile.on_matrices or _is_wide(op)):
            return tile
        groups = min(runs, tile.runs_at_once) * op.kv_heads * ceil_div(op.group, tile.heads)
        at_once = 1 if tile.in_fragments and tile.threads > 128 else 2  # workgroups of a core
        return tile._replace(splits=max(1, min(pages, at_once * self.cores // groups)))

    def _team_attention(self, op: Attend, most_heads: int, most_rows: int) -> AttentionTile:
        octets, most = head_octets(op), 2 if self.modest else 4 if most_rows == 1 else 8
        heads = even_share(op.group, min(most, most_heads))
        queries = heads * min(most_rows, most // heads)
        threads = min(self.max_threads, 64 if self.modest else 512 if queries == 1 else 256)
        if self.shared_bytes < 32 << 10:
            threads = min(threads, 128)
        teams = min(max(8, power_below(threads // octets)), 32)
        keys = 2 if self.modest or queries > 1 else 4
        if _is_wide(op):
            teams = min(max(2, threads // octets), self.max_threads // octets)
            keys = 4 if op.latent and queries <= 4 and not self.modest else keys
        return AttentionTile(False, teams * octets, heads, queries, keys)

    def _fragment_attention(self, op: Attend, run_rows: int) -> AttentionTile:
        """The queries pass through the room of a stretch's keys and values."""
        shape, keys = FRAGMENT_SHAPE, PAGE_POSITIONS
        heads, size = even_share(op.group, shape.m), 32 * keys * (head_octets(op) + 1)
        if heads * run_rows <= keys or size > self.shared_bytes:
            keys //= 2
        threads = 2 * keys // shape.m * shape.subgroup_size
        return AttentionTile(True, threads, heads, 2 * keys, keys, in_fragments=True)

    def _matrix_attention(self, graph: Graph, op: Attend, run_rows: int) -> AttentionTile | None:
        shape = self.matrix_shape
        if not shape or "f32" in (graph.activations, graph.kv_type):
            return None
        fewest_keys = max(shape.n, shape.k, 8 * shape.subgroup_size // shape.m)
        key_counts, slices, most_heads = [max(2 * shape.n, fewest_keys)], 1, shape.m
        if _is_wide(op):
            key_counts.append(fewest_keys)
            slices, most_heads = _SUBGROUPS, shape.m // run_rows
        if 8 * head_octets(op) % (slices * shape.k) or 8 * value_octets(op) % (slices * shape.n):
            return None
        queries, heads = _SUBGROUPS // slices * shape.m, even_share(op.group, max(1, most_heads))
        if self.fragments and not op.latent and head_octets(op) <= _FRAGMENT_OCTETS:
            return self._fragment_attention(op, run_rows)
        for keys in key_counts:
            factors = max(queries, cached_sides(op) * keys) * (head_octets(op) + 1)
            scores = _SUBGROUPS * shape.m * (max(keys // 4, keys // 8 + shape.n // 4) + 1)
            if 16 * (factors + scores) <= self.shared_bytes:
                threads = _SUBGROUPS * shape.subgroup_size
                return AttentionTile(True, threads, heads, queries, keys, slices)
        return None
