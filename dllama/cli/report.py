"""What the commands print about a run."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from dllama.graph.shard import Shard
from dllama.plan.options import format_size

if TYPE_CHECKING:  # `dllama tokenize` loads no backend
    from dllama.models.spec import ModelSpec
    from dllama.node.node import Holding
    from dllama.node.runner import Runner, Usage

IN_QUARTERS = (
    "Experts are cut at the nearest quarter of a block, so that all nodes work on every one."
)


def note(line: str = "") -> None:
    print(line, file=sys.stderr)


def print_json(result: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(result) + b"\n")


def aligned(rows: Iterable[Sequence[str]], indent: str = "") -> str:
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def describe(spec: "ModelSpec", shard: Shard) -> str:
    if shard.is_empty:
        return "only long prompts"
    pairs = [*zip(shard.units, spec.units, strict=True)]
    pairs += [pair for pair in zip(shard.dense, spec.dense_units, strict=False) if pair[0]]
    blocks = dict.fromkeys(f"{len(units.of(span))} {units.noun}" for span, units in pairs)
    layers = f"layers {shard.layers.start}-{shard.layers.stop - 1}"
    if shard.whole_layers:
        first, shared = shard.layers.start, shard.shared_layers
        layers = f"all of layers {first}-{shared.start - 1}; of {shared.start}-{shared.stop - 1}"
    return ", ".join([layers, *blocks, f"{len(shard.vocab)} vocabulary rows"])


def shards(by_node: Mapping[str, Sequence["Holding"]]) -> list[dict[str, Any]]:
    return [
        {
            "node": node,
            "device": holding.device,
            "weight_bytes": holding.weight_bytes,
            "layers": list(range(holding.shard.layers.start, holding.shard.layers.stop)),
            "whole_layers": holding.shard.unshared_layers,
            "gpu_prompts": holding.long_rows.start or None,
        }
        for node, holdings in by_node.items()
        for holding in holdings
    ]


def shard_rows(spec: "ModelSpec", by_node: Mapping[str, Sequence["Holding"]]) -> list[list[str]]:
    return [
        [node, holding.device, format_size(holding.weight_bytes), describe(spec, holding.shard)]
        for node, holdings in by_node.items()
        for holding in holdings
    ]


def print_summary(name: str, runner: "Runner", draft: Sequence["Holding"] = ()) -> None:
    from dllama.graph.step import USUAL_STEP_ROWS
    from dllama.node.runner import ROOT

    spec = runner.spec
    declared = spec.config.tensors
    formats = [kind for name, kind in spec.formats.items() if declared[name].kind == "matrix"]
    commonest = max(set(formats) - {"f32"} or {"f32"}, key=formats.count)
    has_pages = any(pool.kind == "pages" for pool in spec.pools)
    context = f"context {spec.context}" + f" in {spec.kv_type}" * has_pages
    steps = f", steps of {spec.step_rows}" * (spec.step_rows > USUAL_STEP_ROWS)
    note(
        f"{name}: {spec.config.family}, {commonest} weights, {spec.activations} buffers, "
        f"{context}{steps}"
    )
    rows = shard_rows(spec, runner.holdings)
    rows += [[ROOT, each.device, format_size(each.weight_bytes), "draft layer"] for each in draft]
    note(aligned(rows, "  "))
    if spec.in_quarters:
        note(f"  {IN_QUARTERS}")
    if spec.few_logits:
        note(f"  Memory is tight, so a step yields the logits of {spec.logit_rows} tokens at most.")


def print_usage(usage: dict[str, "Usage"], stages: int) -> None:
    from dllama.node.runner import bottleneck

    rows = [
        [node, f"computing {used.compute_seconds:.2f} s", f"waiting {used.wait_seconds:.2f} s"]
        + [f"sent {format_size(used.bytes_sent)}", f"received {format_size(used.bytes_received)}"]
        * (len(usage) > 1)
        for node, used in usage.items()
    ]
    note(aligned(rows, "  "))
    if len(usage) > 1:
        note(f"  bottleneck: {bottleneck(usage, stages)}")
