"""The flags that several commands share, and how they become options."""

import argparse
import re
from typing import TYPE_CHECKING, Any, get_args

from msgspec.structs import asdict

from dllama.cli import report
from dllama.engine.options import Options, checked
from dllama.errors import UsageError
from dllama.formats.encoding import WEIGHT_TYPES
from dllama.plan.options import GpuDriver, GpuTier

if TYPE_CHECKING:  # a worker shares these flags, and needs no engine
    from dllama.engine.engine import Engine
    from dllama.engine.sampling import Sampling
    from dllama.models.checkpoint import Checkpoint

_TYPES = ["f32", "f16", "q80"]


def word(text: str) -> str:
    return text.strip().lower()


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _buffer_type(text: str) -> str:
    """The flag allows a rounding, so our coarsest one serves for distributed-llama's q40."""
    return "q80" if word(text) == "q40" else word(text)


def _segments_as_layers(text: str) -> int:
    """distributed-llama has two segments to a layer."""
    if not (match := re.fullmatch(r"(\d+):(\d+)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not FROM:TO")
    return max(int(match[2]) - int(match[1]) + 2, 0) // 2


def add_model_name(
    parser: argparse._ActionsContainer, required: bool = True, several: bool = False
) -> None:
    kinds = "a file, a folder, owner/name[:QUANT], a hub URL or a name from `dllama list`"
    parser.add_argument(
        "--model",
        required=required and not several,
        action="append" if several else "store",
        help=f"(or -m, or the first argument) {kinds}" + "; may be repeated" * several,
    )


def add_model_flags(
    parser: argparse.ArgumentParser, required: bool = True, several: bool = False
) -> None:
    add_model_name(group := parser.add_argument_group("model"), required, several)
    add = group.add_argument
    add("--tokenizer", metavar="FILE", help="a .t file, tokenizer.json, tekken.json or the like")
    add(
        "--weights-float-type",
        type=word,
        choices=WEIGHT_TYPES,
        help="quantise float weights on load, cached (default: q80 for safetensors)",
    )


def add_node_flags(parser: argparse.ArgumentParser) -> None:
    """What a worker and the root both take."""
    add = parser.add_argument_group("devices").add_argument
    add("--nthreads", type=int, metavar="N", help="CPU threads (default: the physical cores)")
    add("--accelerator", metavar="SHARE", help="the GPU's share of each matmul: auto, 1/3 or 25%%")
    add("--gpu-layers", type=int, metavar="N", help="put the last N layers on the GPU instead")
    add("--gpu-index", type=int, nargs="+", metavar="I", help="which GPUs: see `dllama devices`")
    add("--gpu-driver", type=word, choices=get_args(GpuDriver), help="(default: vulkan)")
    add("--cpu-moe", action="store_true", help="routed experts on the CPU, the rest on the GPU")
    add("--max-memory", metavar="SIZE", help="the most that this node may hold, as in 6G")
    add("--assume-memory", metavar="SIZE", help="count on this much RAM, whatever looks free")
    add("--max-gpu-memory", metavar="SIZE", help="the most that each GPU may hold, as in 8G")
    add("--gpu-tier", type=word, choices=get_args(GpuTier), help="Vulkan's shaders (default: best)")
    add(
        "--gpu-prompts",
        metavar="auto|off|N",
        help="from N tokens on, the GPU also runs weights in RAM",
    )
    add("--key-file", metavar="FILE", help="the cluster's key (or DLLAMA_KEY): see `dllama keygen`")
    add(
        "--timeout", type=float, metavar="S", help="name a lost node within this time (default: 10)"
    )
    add("--gpu-segments", dest="gpu_layers", type=_segments_as_layers, help=argparse.SUPPRESS)


def add_context_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("context").add_argument
    add(
        "--buffer-float-type",
        type=_buffer_type,
        choices=_TYPES,
        help="activations in quantised matmuls and on the wire (default: q80 if quantised)",
    )
    add("--max-seq-len", type=count, metavar="N", help="context (default: what fits, up to 32768)")
    add("--kv-type", type=word, choices=_TYPES, help="the KV cache's storage (default: f16)")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add_node_flags(parser)
    add = parser.add_argument_group("adapter").add_argument
    add("--lora", metavar="ADAPTER", help="a PEFT folder, its hub name, or a GGUF adapter")
    add("--lora-scale", type=float, metavar="X", help="multiplies its effect (default: 1)")
    add = parser.add_argument_group("images").add_argument
    add("--mmproj", metavar="FILE", help="a GGUF's vision tower (default: the one beside it)")
    add_context_flags(parser)
    add = parser.add_argument_group("cluster").add_argument
    add("--workers", nargs="+", metavar="HOST:PORT", help="workers to use, or `auto` to find them")
    add("--split", type=word, choices=["auto", "tensor", "pipeline"], help="(default: auto)")
    add("--shares", metavar="2,1,1", help="each node's share of the model, the root's first")
    add("--min-workers", type=count, metavar="N", help="start with N, take others as they come")
    add("--max-wait", type=float, metavar="S", help="a request's wait for a repair (default: 120)")


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 0.8)")
    add("--top-p", "--topp", type=float, metavar="P", help="(default: 0.9)")
    add("--top-k", type=int, metavar="K", help="(default: off)")
    add("--min-p", type=float, metavar="P", help="drop tokens below P times the best one's chance")
    add("--seed", type=int, metavar="N", help="(default: random)")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages seen tokens")
    add("--no-repeat-ngram-size", type=int, metavar="N", help="never repeat a run of N tokens")
    add("--max-tokens", type=count, metavar="N", help="the most new tokens")
    add("--ignore-eos", action="store_true", help="go on past an end token")


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT")
    parser.add_argument("--prompt-file", metavar="FILE", help="UTF-8 text; - is standard input")


def read_prompt(args: argparse.Namespace) -> str:
    from dllama.text.files import read_text

    if (args.prompt is None) == (args.prompt_file is None):
        raise UsageError("give either --prompt or --prompt-file")
    prompt: str = read_text(args.prompt_file) if args.prompt is None else args.prompt
    return prompt


def run_options(args: argparse.Namespace, **overrides: Any) -> Options:
    given = {name: getattr(args, name, None) for name in Options.__struct_fields__}
    return checked(given | overrides, Options)


def read_sampling(args: argparse.Namespace) -> "Sampling":
    from dllama.engine.sampling import Sampling

    return checked(
        {name: getattr(args, name, None) for name in Sampling.__struct_fields__}, Sampling
    )


def given_sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Only the flags that the user gave, which lie over a model's own settings."""
    names = read_sampling(args).__struct_fields__
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """Checked keywords for `generate` and `chat`."""
    return asdict(read_sampling(args)) | {
        "max_tokens": args.max_tokens,
        "ignore_eos": args.ignore_eos,
    }


def start_engine(checkpoint: "Checkpoint", options: Options, waits: bool = True) -> "Engine":
    from dllama.engine.engine import Engine
    from dllama.engine.setup import warn_of_lowered_context

    warn_of_lowered_context(checkpoint, options)
    engine = Engine(checkpoint, options, waits)
    if engine.runner.holdings:
        adapter = f" with the adapter {options.lora}" * (options.lora is not None)
        scale = "" if options.lora_scale is None else f" at scale {options.lora_scale:g}"
        report.print_summary(
            checkpoint.name + adapter + scale, engine.runner, engine.draft_holdings
        )
    return engine
