"""Checks every size and index that came over the network, before native code sees it."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from dllama.cluster.messages import ProtocolError, Run, RunLayout
from dllama.errors import UsageError
from dllama.graph.pools import NO_ID, PAGE_POSITIONS, Pool
from dllama.graph.shard import Shard, Span
from dllama.graph.weight_formats import FORMATS
from dllama.models.spec import ModelSpec
from dllama.node.weights import WeightPiece

_MAX_POSITIONS = 1 << 24
_Table = list[list[int]]


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ProtocolError(problem)


def _within(span: Span, size: int, granule: int = 1) -> bool:
    aligned = span.start % granule == 0 and (span.stop % granule == 0 or span.stop == size)
    return 0 <= span.start <= span.stop <= size and (aligned or span.start == span.stop)


def check_spec(spec: ModelSpec) -> None:
    config = spec.config
    try:
        config.check()
    except UsageError as error:
        raise ProtocolError(str(error)) from None
    require(
        spec.context and 0 < spec.choosable <= config.vocab, "the context or vocabulary is empty"
    )
    pages = [pool.size for pool in spec.pools if pool.kind == "pages"]
    require(
        max(pages, default=0) * PAGE_POSITIONS <= _MAX_POSITIONS,
        "the KV cache has too many positions",
    )
    require(spec.formats.keys() == config.tensors.keys(), "the tensors are not those of the config")
    for name, (shape, kind) in config.tensors.items():
        block = FORMATS.get(spec.formats[name])
        usable = block and shape.columns % block.block_values == 0
        require(
            usable and (kind != "f32" or spec.formats[name] == kind), f"{name} has a bad format"
        )


def check_shard(spec: ModelSpec, shard: Shard) -> None:
    whole = spec.whole
    spans, sizes = ((s.layers, s.vocab, *s.units) for s in (shard, whole))
    require(
        len(spans) == len(sizes)
        and all(map(_within, spans, map(len, sizes)))
        and not (shard.is_empty or shard.whole_layers or shard.dense),
        "the shard lies outside the model",
    )
    config = spec.config
    require(
        all(map(config.can_cut_before, (shard.layers.start, shard.layers.stop)))
        and shard.units == tuple(shard.units[leader] for leader in config.leaders),
        "the shard parts layers that share a cache",
    )
    if shard.vocab:
        is_last = shard.layers.stop == whole.layers.stop
        require(is_last and shard.vocab.start < spec.choosable, "the shard's head is misplaced")
    require(
        shard.reduces or shard.units == whole.units,
        "a shard with part of a layer must join an all-reduce",
    )


def check_piece(spec: ModelSpec, shape: tuple[int, int, int] | None, piece: WeightPiece) -> None:
    if shape is None:
        raise ProtocolError("a piece of an unknown tensor was asked for")
    rows, columns, experts = shape
    require(
        _within(piece.rows, rows)
        and _within(piece.columns, columns, spec.tensor_grain(piece.name))
        and 0 <= piece.expert < experts,
        f"a piece outside {piece.name} was asked for",
    )


def check_run(spec: ModelSpec, run: Run, width: int) -> None:
    """`width` is that of the rows that this node takes."""
    rows, wanted = len(run.positions), run.wanted
    require(rows and len(run.sequences) == rows, "a step has no rows")
    is_whole = wanted or run.given or (run.layout and run.layout.both_ways)
    most_rows = spec.most_rows if is_whole else max(spec.most_rows, spec.long_rows)
    require(rows <= most_rows, "a step has too many rows")
    require(
        all(a < b for a, b in pairwise([-1, *wanted, rows])), "the wanted rows are out of order"
    )
    require(len(wanted) <= spec.logit_rows, "a step wants too many rows of logits")
    block = FORMATS.get(run.format)
    require(block and not width % block.block_values, "the residual's format is unusable")
    is_whole_row = run.given == spec.config.given_width and width == spec.config.residual_width
    require(not run.given or (is_whole_row and run.format == "f32"), "a step's rows are too wide")
    require(len(run.temperatures) == len(wanted), "the temperatures do not match the wanted rows")
    runs: list[slice] = []
    for index, (sequence, members) in enumerate(groupby(run.sequences)):
        require(sequence == index, "the sequences are out of order")
        start = runs[-1].stop if runs else 0
        runs.append(slice(start, start + len(list(members))))
        positions = run.positions[runs[-1]]
        require(
            0 <= positions[0] <= positions[-1] < spec.context, "a position is outside the context"
        )
        in_order = positions == list(range(positions[0], positions[0] + len(positions)))
        require(in_order, "a sequence's positions are not consecutive")
    if run.layout:
        _check_layout(spec, run.layout, run.positions, runs)
    require(len(run.tables) == len(spec.pools), "a step does not have one table a pool")
    for pool, table in zip(spec.pools, run.tables, strict=True):
        if pool.kind == "slots":
            _check_slots(pool, table, runs)
        else:
            _check_pages(pool, table, [run.positions[each] for each in runs], spec.context)


def _check_layout(
    spec: ModelSpec, layout: RunLayout, positions: list[int], runs: Sequence[slice]
) -> None:
    fits = len(layout.coordinates) == len(layout.ends) == len(positions)
    require(fits, "a layout does not have one entry a row")
    inside = all(0 <= at < spec.context for row in layout.coordinates for at in row)
    require(inside, "a coordinate is outside the context")
    paged = [index for index, pool in enumerate(spec.pools) if pool.kind == "pages"]
    is_ordered = layout.both_ways == [index for index in paged if index in layout.both_ways]
    require(is_ordered, "a layout names a pool that has no pages")
    for rows in runs:
        # So an image is a stretch of rows that all end at its last, within their run.
        own, ends = positions[rows], layout.ends[rows]
        steps = zip(own, ends, [*ends[1:], None], strict=True)
        is_sound = all(end == at or (end > at and end == then) for at, end, then in steps)
        require(is_sound, "a row sees past its image")


def _check_pages(pool: Pool, table: _Table, runs: Sequence[list[int]], context: int) -> None:
    require(len(table) == len(runs), "a page table does not have one row a sequence")
    width = len(table[0])
    require(width <= -(-context // PAGE_POSITIONS), "a page table is longer than the context")
    for pages, positions in zip(table, runs, strict=True):
        first, last = max(positions[0] + 1 - pool.window, 0) if pool.window else 0, positions[-1]
        require(last // PAGE_POSITIONS < len(pages) == width, "a page table is too short")
        visible = pages[first // PAGE_POSITIONS : last // PAGE_POSITIONS + 1]
        in_pool = min(pages) >= NO_ID and max(pages) < pool.size
        require(in_pool and NO_ID not in visible, "a page is out of range")


def _check_slots(pool: Pool, table: _Table, runs: Sequence[slice]) -> None:
    paired = len(table) == runs[-1].stop and all(len(pair) == 2 for pair in table)
    require(paired, "a slot table does not have one pair a row")
    reads, writes = zip(*table, strict=True)
    require(all(NO_ID <= slot < pool.size for slot in reads + writes), "a slot is out of range")
    written = [slot for slot in writes if slot != NO_ID]
    apart = set(written)
    require(len(apart) == len(written), "two rows write one slot")
    for rows in runs:
        first, last = reads[rows.start], writes[rows.stop - 1]
        require(last != NO_ID, "a sequence's last row has no slot")
        require(first == last or first not in apart, "a slot is written while it is read")
