import argparse
from typing import Any

from dllama.cli import flags, report
from dllama.cli.bench import add_subject_flags, open_subject
from dllama.cluster.formation import Decision, Formation
from dllama.engine.setup import cluster_options, model_spec
from dllama.node.devices import Devices
from dllama.plan.cut import cut_model, is_empty
from dllama.plan.footprint import footprint
from dllama.plan.options import format_size

HELP = "show how a model would be split, without sending weights"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject_flags(parser)
    flags.add_run_flags(parser)


def run(args: argparse.Namespace) -> None:
    options = flags.run_options(args)
    checkpoint, devices = open_subject(args, options), Devices.find(options.devices)
    spec = model_spec(checkpoint, options)
    decision = Formation(checkpoint, spec, devices, cluster_options(options)).preview()
    assert decision.planner
    speed, nodes = decision.planner.predict(decision.plan), _nodes(decision)
    if args.json:
        report.print_json(
            {
                "split": decision.plan.split,
                "context": decision.spec.context,
                "decode_tps": speed.decode_tps,
                "prefill_tps": speed.prefill_tps,
                "nodes": nodes,
            }
        )
        return
    rows = [("node", "share", "weights", "memory", "of", "tokens/s on its share")]
    for node in nodes:
        sizes = [format_size(node[f"{key}_bytes"]) for key in ("weight", "memory", "free")]
        pace = f"{node['decode_tps']:.1f}" if node["decode_tps"] else "left out"
        rows.append((node["node"], f"{node['share']:.0%}", sizes[0], sizes[1], sizes[2], pace))
    print(report.aligned(rows))
    print(
        f"{decision.plan.split} split; memory is for a full context of {decision.spec.context}; "
        f"predicted: decode {speed.decode_tps:.1f}, prefill {speed.prefill_tps:.0f} tokens/s"
    )


def _nodes(decision: Decision) -> list[dict[str, Any]]:
    plan, nodes = decision.plan, []
    shards = cut_model(decision.spec, plan.split, plan.shares)
    for name, offer, share, shard in zip(
        decision.names, decision.offers, plan.shares, shards, strict=True
    ):
        cost = None if is_empty(shard) else footprint(decision.spec, shard)
        nodes.append(
            {
                "node": name,
                "share": share,
                "weight_bytes": cost.weights if cost else 0,
                "memory_bytes": offer.resident_bytes + (cost.memory if cost else 0),
                "free_bytes": offer.resident_bytes + offer.capacity.memory,
                "decode_tps": cost and offer.speed and offer.speed.decode / cost.read_per_token,
            }
        )
    return nodes
