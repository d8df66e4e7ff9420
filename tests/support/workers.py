"""Real `dllama` processes for tests. Workers listen on loopback, at any free port."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager

DLLAMA = [sys.executable, "-m", "dllama"]


def dllama(*arguments, timeout=120, **settings):
    """Runs a command to its end, and returns the completed process."""
    command = [*DLLAMA, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **settings)


def dllama_json(*arguments, **settings):
    done = dllama(*arguments, "--json", **settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def patched(*lines):
    """The dllama command, with something changed first."""
    return [sys.executable, "-c", "\n".join([*lines, "from dllama.cli.main import main; main()"])]


def misbehaving(step, statement):
    """Runs the statement in that step of the process, or with None in each: `number` counts."""
    return patched(
        "import ctypes, itertools, time; from dllama.node.phases import StepLoop",
        "begin, numbers = StepLoop._begin_devices, itertools.count(1)",
        "def begin_badly(*arguments):",
        f"    if (number := next(numbers)) == ({step} or number):",
        f"        {statement}",
        "    begin(*arguments)",
        "StepLoop._begin_devices = begin_badly",
    )


def settling(*lines):
    """Runs the lines before a node places a shard, with `spec` and `NoRoom` at hand."""
    return patched(
        "import time; from dllama.errors import NoRoom; from dllama.node import automatic",
        "from dllama.plan.survey import Speed",
        "settle, automatic.node_speed = automatic.settle, lambda *_: Speed(1e9, 1e9)",
        "def settle_oddly(devices, spec, shard):",
        *(f"    {line}" for line in lines),
        "    return settle(devices, spec, shard)",
        "automatic.settle = settle_oddly",
    )


def losing_its_gpu(omen, once=False):
    """Vulkan reports a lost device while that file exists."""
    return patched(
        "import os, dllama.backends.vulkan.commands as commands",
        f"check, omen, DEVICE_LOST = commands.check, {str(omen)!r}, -4",
        "def check_badly(result):",
        f"    if (lost := os.path.exists(omen)) and {once}:",
        "        os.remove(omen)",
        "    check(DEVICE_LOST if lost else result)",
        "commands.check = check_badly",
    )


class Worker:
    """Starts at once, so that several can start side by side. `address` waits until it listens."""

    def __init__(self, *flags, port=0, program=DLLAMA, **settings):
        command = [*program, "worker", "--json", "--port", str(port), "--nthreads", "1"]
        self.process = subprocess.Popen(
            [*command, *map(str, flags)], stdout=subprocess.PIPE, text=True, **settings
        )
        self._address = None

    @property
    def address(self):
        if self._address is None:
            line = self.process.stdout.readline()
            assert line, f"the worker exited with status {self.process.wait()}"
            self._address = json.loads(line)["address"]
        return self._address

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


@contextmanager
def running_workers(count, *flags):
    with ExitStack() as stack:
        yield [stack.enter_context(Worker(*flags)) for _ in range(count)]
