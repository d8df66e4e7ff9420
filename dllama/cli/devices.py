import argparse
from typing import Any

from dllama.backends.cpu import host
from dllama.backends.vulkan.devices import list_gpus
from dllama.cli import report
from dllama.errors import DllamaError
from dllama.node import machine
from dllama.plan.options import format_size

HELP = "list this machine's CPU and GPUs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check", action="store_true", help="compare each device and tier with the reference"
    )


def run(args: argparse.Namespace) -> None:
    isa, cores, free = host.instruction_set(), machine.usable_cores(), machine.free_memory()
    gpus = list_gpus()
    result: dict[str, Any] = {
        "cpu": {"instruction_set": isa, "cores": cores, "free_bytes": free},
        "gpus": gpus,
    }
    rows = [("cpu", isa, f"{cores} cores", f"{format_size(free)} free", "")]
    rows += [
        (
            f"vulkan:{gpu.index}",
            gpu.name,
            gpu.kind,
            f"{format_size(gpu.free_bytes)} free of {format_size(gpu.memory_bytes)}",
            f"tiers: {', '.join(gpu.tiers)}",
        )
        for gpu in gpus
    ]
    if not args.json:
        print(report.aligned(rows), flush=True)
        if not gpus:
            report.note("No Vulkan device was found; models run on the CPU.")
    faults: dict[str, str | None] = {}
    if args.check:
        from dllama.backends.vulkan.check import check_tier

        for gpu in gpus:
            for tier in gpu.tiers:
                faults[f"vulkan:{gpu.index} {tier}"] = check_tier(gpu.index, tier, thorough=True)
        result["checks"] = {name: fault or "ok" for name, fault in faults.items()}
    if args.json:
        report.print_json(result)
    elif args.check:
        print(report.aligned(result["checks"].items()))
    if wrong := [name for name, fault in faults.items() if fault]:
        raise DllamaError(f"wrong results from {', '.join(wrong)}; update the driver")
