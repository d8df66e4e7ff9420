"""Finds the fastest threads and GPU share for a model, by running it."""

import logging
import statistics
from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from dllama.engine.engine import Engine
from dllama.engine.measure import SpeedTest
from dllama.engine.options import Options
from dllama.errors import DllamaError
from dllama.formats.checkpoint import Checkpoint
from dllama.node.devices import Devices, Setting

log = logging.getLogger(__name__)
_RUN_SECONDS = 0.4
_MAX_TOKENS = 128
_NOISE = 1.02  # a later setting, with more threads or devices, must win by more than this

Curve = dict[Setting, float]  # decode tokens/s


def best_setting(curve: Curve) -> Setting:
    top = max(curve.values())
    return next(setting for setting, speed in curve.items() if speed * _NOISE >= top)


def sweep(checkpoint: Checkpoint, options: Options, devices: Devices) -> Iterator[Curve]:
    """Yields the curve as it grows: threads on the CPU alone, then the GPU's share."""
    curve: Curve = {}
    failure = None
    for setting in _settings(devices, curve):
        try:
            curve[setting] = _decode_speed(checkpoint, options, setting)
        except DllamaError as error:  # mostly a share that does not fit its device
            log.info("--accelerator %.3g is left out: %s", setting.fraction, error)
            failure = error
        else:
            yield curve
    if failure and not curve:
        raise failure


def _settings(devices: Devices, curve: Curve) -> Iterator[Setting]:
    most = devices.threads
    counts = {most} if devices.options.threads else {most // 4, most // 2, most * 3 // 4, most}
    for threads in sorted(counts - {0}):
        yield Setting(threads, 0.0)
    if not devices.gpus:
        return
    threads = best_setting(curve).threads if curve else most
    for fraction in (1.0, 0.75, 0.5, 0.25):
        yield Setting(threads, fraction)
    for step in (1 / 8, 1 / 16):
        centre = best_setting(curve).fraction if curve else 0.5
        yield from (Setting(threads, f) for f in (centre - step, centre + step) if 0 < f < 1)


def _decode_speed(checkpoint: Checkpoint, options: Options, setting: Setting) -> float:
    fixed = replace(
        options, nthreads=setting.threads, accelerator=setting.fraction, max_seq_len=2 * _MAX_TOKENS
    )
    with closing(Engine(checkpoint, fixed)) as engine:
        test = SpeedTest(engine)
        tokens = min(max(round(test.decode_tps(2) * _RUN_SECONDS), 2), _MAX_TOKENS)
        return statistics.median(test.decode_tps(tokens) for _ in range(3))
