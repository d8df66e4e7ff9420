"""Runs a module on a node that neither sends partial sums nor waits for them.

Its answers are wrong. Its speed is the most that any network could give on these cores and memory.
"""

import runpy
import sys
from collections.abc import Sequence
from functools import cache

from dllama.cluster.mesh import Mesh

_zeros, _courier = cache(bytearray), Mesh.courier


def _receive_zeros(_mesh: Mesh, ranks: Sequence[int], size: int, _pause: object) -> list[bytearray]:
    return [_zeros(size)] * len(ranks)


if __name__ == "__main__":
    Mesh.courier = lambda mesh, _places, threads: _courier(mesh, {}, threads)
    Mesh.send_sum, Mesh.receive_sums = lambda *_: None, _receive_zeros
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
