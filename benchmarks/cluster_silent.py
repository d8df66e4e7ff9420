"""Runs a module on a node that neither sends partial sums nor waits for them.

Its answers are wrong. Its speed is the most that any network could give on these cores and memory.
"""

import runpy
import sys
from collections.abc import Sequence

from dllama.cluster.mesh import Mesh
from dllama.cluster.sockets import Raw

_courier = Mesh.courier
_last_sent: dict[int, Raw] = {}  # by size


def _keep(_mesh: Mesh, _ranks: Sequence[int], raw: Raw) -> None:
    _last_sent[len(raw)] = raw


def _echo(_mesh: Mesh, ranks: Sequence[int], size: int, _pause: object) -> list[memoryview]:
    """As routes, zeros would send all rows to one expert."""
    return [memoryview(_last_sent.get(size) or bytes(size))] * len(ranks)


if __name__ == "__main__":
    Mesh.courier = lambda mesh, _places, threads: _courier(mesh, {}, threads)
    Mesh.send_sum, Mesh.receive_sums = _keep, _echo
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
