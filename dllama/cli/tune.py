import argparse

from dllama.cli import flags, report
from dllama.cli.bench import add_subject_flags, open_subject
from dllama.engine.setup import model_spec
from dllama.engine.tuning import best_setting, sweep
from dllama.errors import UsageError
from dllama.node.automatic import remember_tuning
from dllama.node.devices import Devices

HELP = "find and remember the best --nthreads and --accelerator for a model"
_BAR_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject_flags(parser)
    flags.add_run_flags(parser)


def run(args: argparse.Namespace) -> None:
    options = flags.run_options(args)
    if options.workers or options.gpu_layers or options.cpu_moe:
        raise UsageError("tune tries one machine's shares: drop --workers, --gpu-layers, --cpu-moe")
    options = flags.run_options(args, accelerator="auto")
    checkpoint, devices = open_subject(args, options), Devices.find(options.devices)
    for curve in sweep(checkpoint, options, devices):
        setting, speed = next(reversed(curve.items()))
        report.note(f"tried {setting.threads} threads, GPU {setting.fraction:.0%}: {speed:.1f}")
    best = best_setting(curve)
    if not remember_tuning(devices, model_spec(checkpoint, options), best):
        report.note("The cache folder cannot be written, so the result is not remembered.")
    points = sorted(curve.items(), key=lambda point: (point[0].fraction, point[0].threads))
    if args.json:
        listed = [
            {"nthreads": s.threads, "accelerator": s.fraction, "decode_tps": v} for s, v in points
        ]
        report.print_json({"nthreads": best.threads, "accelerator": best.fraction, "curve": listed})
        return
    rows = [("threads", "GPU", "tokens/s", "")]
    for setting, speed in points:
        bar = "#" * round(_BAR_WIDTH * speed / max(curve.values())) + " best" * (setting == best)
        rows.append((str(setting.threads), f"{setting.fraction:.0%}", f"{speed:.1f}", bar))
    print(report.aligned(rows))
    print(f"--nthreads {best.threads} --accelerator {best.fraction:g}")
