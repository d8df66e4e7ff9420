"""Runs a module on a node that neither sends partial sums nor waits for them.

Its answers are wrong. It decodes as fast as any network could let it on these cores and memory.
A prompt would prove nothing: without the others' sums, a mixture's rows go to fewer experts.
"""

import runpy
import sys

from dllama.cluster.mesh import Mesh

_courier = Mesh.courier

if __name__ == "__main__":
    Mesh.courier = lambda mesh, _places, threads: _courier(mesh, {}, threads)
    Mesh.send_sum = lambda _mesh, _ranks, _raw: None
    Mesh.receive_sums = lambda _mesh, ranks, size, _pause: [memoryview(bytes(size))] * len(ranks)
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
