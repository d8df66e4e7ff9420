"""Up to how many rows a mixture's step is quicker whole than in micro-batches.

These hide the time on the wire, but each reads all the experts again.
"""

import math
from collections.abc import Iterable, Sequence

from dllama.graph.long_steps import MAX_LONG_ROWS
from dllama.graph.micro_batches import MICRO_BATCH_ROWS
from dllama.graph.pools import VALUE_BYTES
from dllama.graph.shard import Shard
from dllama.models.spec import ModelSpec
from dllama.plan.footprint import footprint
from dllama.plan.survey import Capacity, Link

_THREAD_READS = 25e9  # bytes a second, on the quickest cores: a doubt goes to micro-batches
_CORE_SENDS = 2e9  # likewise. That much of a link's time is a core's, and cannot be hidden.


def uncut_rows(
    spec: ModelSpec, nodes: Sequence[tuple[Shard, Capacity]], links: Iterable[Link]
) -> int:
    """For the nodes of a tensor split. It takes no more `links` than it needs.

    It is a power of two, so that noise in timing them seldom changes how a prompt is cut.
    """
    config, count = spec.config, len(nodes)
    if count < 2 or not config.is_sparse or not all(offer.cpu_threads for _, offer in nodes):
        return 0
    rereading = max(footprint(spec, s).routed / c.cpu_threads for s, c in nodes) / _THREAD_READS
    row_bytes = config.summed_values * VALUE_BYTES[spec.activations] * 2 * (count - 1) / count
    rounds, rows = len(config.sublayers) * min(count - 1, 2), float(MAX_LONG_ROWS)
    for link in links:
        left = rereading - rounds * link.delay
        row_seconds = row_bytes * (1 / link.bandwidth - 1 / _CORE_SENDS)
        if left <= max(2 * MICRO_BATCH_ROWS * row_seconds, 0):
            return 0
        rows = min(rows, left / row_seconds) if row_seconds > 0 else rows
    return 1 << round(math.log2(rows))
