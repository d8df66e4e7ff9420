import argparse
from collections.abc import Iterator
from typing import Any

from dllama.cli import flags, report
from dllama.cli.bench import add_subject_flags, open_subject
from dllama.cluster.decision import Decision
from dllama.cluster.formation import Formation
from dllama.engine.setup import cluster_options, model_spec, open_model
from dllama.engine.sight import tower_memory
from dllama.node.devices import Devices
from dllama.plan.choose import Planner
from dllama.plan.footprint import draft_footprint, footprint
from dllama.plan.options import format_size
from dllama.plan.survey import Survey

HELP = "show how a model would be split, without sending weights"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject_flags(parser)
    flags.add_run_flags(parser)
    parser.add_argument("--speculate", action="store_true", help="with the model's draft layer")


def run(args: argparse.Namespace) -> None:
    options = flags.run_options(args)
    if args.model and not args.shape:
        checkpoint = open_model(args.model, options, keeps=False)
        if checkpoint.load_tokenizer:
            _ = checkpoint.tokenizer  # it counts in the root's memory
    else:
        checkpoint = open_subject(args, options)
    spec, devices = model_spec(checkpoint, options), Devices.find(options.devices)
    decision, holdings = Formation(checkpoint, spec, devices, cluster_options(options)).preview()
    assert decision.survey
    planner = Planner(decision.spec, decision.survey)
    speed = planner.predict_cut(decision.plan.split, decision.shards)
    result = {
        "split": decision.plan.split,
        "context": decision.spec.context,
        "in_quarters": decision.spec.in_quarters,
        "decode_tps": speed.decode_tps,
        "prefill_tps": speed.prefill_tps,
        "draft_layer_bytes": draft_footprint(decision.spec).memory,
        "tower_bytes": tower_memory(checkpoint, options),
        "nodes": list(_nodes(decision, decision.survey)),
        "shards": report.shards(holdings),
    }
    if args.json:
        report.print_json(result)
    else:
        _print(result, report.shard_rows(decision.spec, holdings))


def _nodes(decision: Decision, survey: Survey) -> Iterator[dict[str, Any]]:
    spec, plan = decision.spec, decision.plan
    whole, memory = footprint(spec, spec.whole), decision.memory
    for rank, shard in enumerate(decision.shards):
        offer, link = decision.offers[rank], survey.links.get((0, rank))
        reading = survey.speeds[rank].decode
        cost = None if shard.is_empty else footprint(spec, shard)
        yield {
            "node": decision.names[rank],
            "share": plan.shares[rank] if cost else 0.0,
            "weight_bytes": cost.weights if cost else 0,
            "memory_bytes": offer.resident_bytes + memory[decision.names[rank]].needed,
            "free_bytes": offer.resident_bytes + memory[decision.names[rank]].offered,
            "decode_tps": cost and reading / cost.read_per_token,
            "alone_decode_tps": reading / whole.read_per_token,
            "delay_seconds": link and link.delay,
            "bytes_per_second": link and link.bandwidth,
        }


def _print(result: dict[str, Any], shard_rows: list[list[str]]) -> None:
    rows = [["node", "share", "weights", "memory", "of", "tokens/s", "alone", "link to the root"]]
    for node in result["nodes"]:
        delay, rate = node["delay_seconds"], node["bytes_per_second"]
        rows.append(
            [
                node["node"],
                f"{node['share']:.0%}",
                *(format_size(node[f"{key}_bytes"]) for key in ("weight", "memory", "free")),
                f"{node['decode_tps']:.1f}" if node["decode_tps"] else "left out",
                f"{node['alone_decode_tps']:.1f}",
                f"{delay * 1e3:.2f} ms, {rate / 125e3:,.0f} Mbit/s" if rate else "",
            ]
        )
    print(report.aligned(rows))
    if any(shard["device"] != "cpu" for shard in result["shards"]):
        print(report.aligned([["node", "device", "weights", "holds"], *shard_rows]))
    for shard in result["shards"]:
        if least := shard["gpu_prompts"]:
            print(f"The GPU of {shard['node']} runs prompts of {least} tokens or more by itself.")
    if result["in_quarters"]:
        print(report.IN_QUARTERS)
    if draft := result["draft_layer_bytes"]:
        print(f"The root's memory includes {format_size(draft)} for the draft layer.")
    if tower := result["tower_bytes"]:
        root = result["nodes"][0]
        short = root["memory_bytes"] + tower - root["free_bytes"]
        cure = f" It is {format_size(short)} short of that; give it less, or a shorter context."
        print(f"Images add up to {format_size(tower)} to the root's memory.{cure * (short > 0)}")
    alone = sum(node["share"] > 0 for node in result["nodes"]) == 1
    how = "one node" if alone else f"{result['split']} split"
    print(
        f"{how}, context {result['context']}; predicted: "
        f"prefill {result['prefill_tps']:.1f}, decode {result['decode_tps']:.1f} tokens/s"
    )
