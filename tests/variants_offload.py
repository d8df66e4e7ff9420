"""The offload backend, once for each driver."""

import os
from functools import cache, partial

import pytest

from dllama.backends.offload import drivers
from dllama.errors import UsageError

DRIVERS = ("kompute", "opencl", "hip")


@cache
def _best_gpu(driver):
    """Or why there is none."""
    try:
        gpus = drivers.find(driver).list_gpus()
    except UsageError as error:
        return str(error)
    return min(gpus, key=lambda gpu: gpu.kind == "software", default=f"{driver} finds no device")


def require_driver(driver):
    """Returns the GPU to test on. Skips without one; CI has one for each driver but hip."""
    gpu = _best_gpu(driver)
    if isinstance(gpu, str):
        (pytest.fail if os.environ.get("CI") and driver != "hip" else pytest.skip)(gpu)
    return gpu


def make_program(driver, graph):
    return drivers.open_program(driver, require_driver(driver), 2, graph)


VARIANTS = {f"offload-{driver}": partial(make_program, driver) for driver in DRIVERS}
