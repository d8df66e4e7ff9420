import argparse
from dataclasses import replace
from functools import partial

from dllama.cli import flags, report
from dllama.cli.bench import add_subject_flags, open_subject
from dllama.engine.options import Options
from dllama.engine.setup import model_spec
from dllama.engine.tuning import Curve, best_setting, decode_speed, sweep
from dllama.errors import UsageError
from dllama.node.automatic import remember_share, remember_threads
from dllama.node.devices import Devices, Setting

HELP = "find and remember the best --nthreads and --accelerator for a model"
_BAR_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject_flags(parser)
    flags.add_run_flags(parser)


def run(args: argparse.Namespace) -> None:
    if args.workers or args.gpu_layers or args.cpu_moe:
        raise UsageError("tune tries one machine's shares: drop --workers, --gpu-layers, --cpu-moe")
    # Here --gpu-index only says which GPUs to try.
    options = flags.run_options(args, accelerator=args.accelerator or "auto", gpu_layers=None)
    devices = _devices(options)
    checkpoint = open_subject(args, options)
    curve = sweep(devices, partial(decode_speed, checkpoint, options))
    best, spec, stored = best_setting(curve), model_spec(checkpoint, options), True
    # Threads that suit a GPU's fixed share say nothing about other shares.
    if not options.nthreads and not devices.options.fraction:
        stored &= remember_threads(spec, best.threads)
    if devices.gpus and devices.options.fraction is None:
        stored &= remember_share(devices, spec, best)
    if not stored:
        report.note("The cache folder cannot be written, so the result is not remembered.")
    curve = dict(sorted(curve.items(), key=lambda point: (point[0].fraction, point[0].threads)))
    if args.json:
        points = [_as_flags(setting) | {"decode_tps": speed} for setting, speed in curve.items()]
        report.print_json({**_as_flags(best), "curve": points})
    else:
        _print(curve, best)


def _devices(options: Options) -> Devices:
    """A device that is named is tried even if it is a software one."""
    wanted = options.devices
    if wanted.fraction is None and (wanted.gpu_indices or wanted.driver != "vulkan"):
        return Devices(wanted, Devices.find(replace(wanted, fraction=1.0)).gpus)
    return Devices.find(wanted)


def _as_flags(setting: Setting) -> dict[str, float]:
    return {"nthreads": setting.threads, "accelerator": setting.fraction}


def _print(curve: Curve, best: Setting) -> None:
    rows = [("threads", "GPU", "tokens/s", "")]
    for setting, speed in curve.items():
        bar = "#" * round(_BAR_WIDTH * speed / max(curve.values())) + " best" * (setting == best)
        rows.append((str(setting.threads), f"{setting.fraction:.0%}", f"{speed:.1f}", bar))
    print(report.aligned(rows))
    print(f"--nthreads {best.threads} --accelerator {best.fraction:g}")
