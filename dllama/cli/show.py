import argparse

from dllama.cli import flags, report
from dllama.engine.setup import model_spec
from dllama.families.shared import registry
from dllama.graph.weight_formats import FORMATS
from dllama.library.local import summarize, values_by_format
from dllama.library.open import preview
from dllama.library.sampling_defaults import sampling_defaults
from dllama.library.stores import modelfile_of
from dllama.plan.footprint import footprint
from dllama.plan.options import format_size

HELP = "describe a model that is on this machine"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    flags.add_context_flags(parser)
    families = sorted(family.name for family in registry.families())
    parser.epilog = (
        "dllama opens Hugging Face folders of safetensors, little-endian GGUF 2 and 3, .m files, "
        f"and RWKV's .pth and .bin. Families: {', '.join(families)}. "
        f"Weight types: {', '.join(FORMATS)}."
    )


def run(args: argparse.Namespace) -> None:
    stored, loaded = preview(args.model, args.tokenizer, args.weights_float_type)
    summary = summarize(stored.config, stored.tensors, stored.files)
    spec = model_spec(loaded, flags.run_options(args))
    cost, types = footprint(spec, spec.whole), values_by_format(stored.tensors)
    facts = {
        "name": stored.name,
        "family": summary.family,
        "kind": summary.kind,
        "parameters": summary.parameters,
        "types": dict(types.most_common()),
        "bytes": summary.size,
        "max_context": summary.context,
        "context": spec.context,
        "weight_bytes": cost.weights,
        "memory_bytes": cost.memory,
        "sampling": sampling_defaults(stored) | dict(modelfile_of(args.model).sampling),
    }
    if args.json:
        report.print_json(facts)
        return
    shares = (f"{kind} {_percent(count / types.total())}" for kind, count in types.most_common())
    memory = f"{format_size(cost.memory)} at a context of {spec.context}"
    rows = [
        ("family", f"{summary.family}, for {summary.kind}"),
        ("parameters", f"{summary.parameters:,}"),
        ("types", ", ".join(shares)),
        ("on disk", format_size(summary.size)),
        ("context", f"up to {summary.context}"),
        ("memory", f"{memory}, of which {format_size(cost.weights)} are weights"),
    ]
    print(f"{stored.name}\n{report.aligned(rows, '  ')}")


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"
