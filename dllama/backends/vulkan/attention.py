"""Dispatches attention: store the step's keys and values, attend in parts, merge the parts."""

import math

from dllama.backends.vulkan.commands import NONE
from dllama.backends.vulkan.kv_cache import KV_TYPES, head_quads
from dllama.backends.vulkan.memory import Region, ceil_div
from dllama.backends.vulkan.pipelines import Kernel, kernel
from dllama.backends.vulkan.products import Operand, hand_over
from dllama.backends.vulkan.script import Script
from dllama.backends.vulkan.tuning import power_below
from dllama.backends.vulkan.weights import UNIT
from dllama.graph.ops import Attend
from dllama.graph.step import PAGE_POSITIONS

_STORE_THREADS = 64  # the quads of the widest head


def _queries(script: Script, op: Attend) -> Region:
    return script.memory.scratch("queries", script.rows * op.heads * 4 * head_quads(op))


def _cache_constants(script: Script, op: Attend) -> dict[str, int]:
    return {"kv_type": KV_TYPES[script.graph.kv_type], "quads": head_quads(op)}


def _page_arguments(script: Script, op: Attend, pages: range) -> dict[str, int]:
    return {
        "pages_at": script.layout.window_pages_at if op.window else script.layout.pages_at,
        "first_page": pages.start,
        "page_count": len(pages),
        "heads": op.heads,
        "kv_heads": op.kv_heads,
    }


def store(script: Script, op: Attend) -> None:
    for pages, chunk in script.cache.chunks(op):
        script.run(
            kernel("store_kv", _STORE_THREADS, **_cache_constants(script, op)),
            (op.heads + 2 * op.kv_heads, script.rows, 1),
            {"cache": chunk, "source": script.buffer(op.src), "queries": _queries(script, op)},
            runs_at=script.layout.single_rows_at,
            head_dim=op.head_dim,
            turns_at=script.layout.turns_at[op.rope],
            pairs=len(op.rope.frequencies),
            interleaved=op.rope.interleaved,
            q_norm=script.norm_at(op.q_norm),
            k_norm=script.norm_at(op.k_norm),
            q_eps=op.q_norm.eps if op.q_norm else 0,
            k_eps=op.k_norm.eps if op.k_norm else 0,
            q_scale=op.scale / math.log(2),
            **_page_arguments(script, op, pages),
        )


def _choose_kernel(script: Script, op: Attend) -> tuple[Kernel, int]:
    """Also returns a workgroup's query heads."""
    tuning, quads = script.tuning, head_quads(op)
    tile = tuning.attention_tile(op, script.bucket.run_rows)
    slices = power_below(tuning.threads // quads)
    lengths = quads * PAGE_POSITIONS // tuning.threads, PAGE_POSITIONS // slices
    constants = _cache_constants(script, op) | {
        "heads": tile.heads,
        "queries": tile.heads * tile.rows,
        "unroll": math.gcd(1 if tuning.modest else 8, *lengths),
        "slices": slices,
    }
    return kernel("attend", tuning.threads, **constants), tile.heads


def attend(script: Script, op: Attend, then: Operand | None) -> None:
    bucket, layout, quads = script.bucket, script.layout, head_quads(op)
    chosen, heads = _choose_kernel(script, op)
    head_groups, runs = op.kv_heads * ceil_div(op.group, heads), bucket.runs or bucket.rows
    depth = bucket.depth
    if op.window:
        depth = min(depth, ceil_div(op.window + bucket.run_rows, PAGE_POSITIONS) + 1)
    splits = script.tuning.attention_splits(head_groups * runs, depth)
    chunks = list(script.cache.chunks(op))
    parts = splits * len(chunks)
    region = script.memory.scratch("attention", script.rows * op.heads * parts * 4 * (quads + 1))
    run_work = 16 * bucket.run_rows * op.heads * quads * depth * PAGE_POSITIONS
    runs_at_once = max(1, script.tuning.work_limit // run_work)
    for index, (pages, chunk) in enumerate(chunks):
        for first_run in range(0, runs, runs_at_once):
            count = min(runs_at_once, runs - first_run)
            script.run(
                chosen,
                (splits, head_groups, count),
                {"cache": chunk, "queries": _queries(script, op), "parts": region},
                count * run_work,
                runs_at=(layout.runs_at if bucket.runs else layout.single_rows_at) + 4 * first_run,
                group=op.group,
                group_offset=op.group_offset,
                window=op.window or NONE,
                first_part=index * splits,
                parts=parts,
                **_page_arguments(script, op, pages),
            )

    threads, width = script.tuning.threads, script.graph.buffers[op.dst]
    slices = min(threads // UNIT, power_below(parts))
    buffers, arguments = hand_over(script, then)
    script.run(
        kernel("merge", threads, slices=slices),
        (ceil_div(width, threads // slices), script.rows, 1),
        buffers | {"parts": region, "result": script.buffer(op.dst)},
        0,
        width=width,
        first_column=op.dst_offset,
        heads=op.heads,
        head_dim=op.head_dim,
        quads=quads,
        parts=parts,
        **arguments,
    )
