"""Which steps of more than the usual rows would make a prompt quicker."""

from collections.abc import Sequence

from dllama.graph.long_steps import MAX_LONG_ROWS
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.models.spec import ModelSpec
from dllama.plan.borrowing import Needs, long_step_sizes
from dllama.plan.survey import Capacity

_DENSE_ON_A_CARD = 1024  # these fill its cores; with more, it waits longer for its first input
# With many threads, a mixture's prompt waits for its experts' weights. And a step that grows with
# the threads takes as long, so a new request waits no longer.
_ROWS_A_THREAD, _MOST_ON_CPUS = 128, 2048
_MARGIN = 2  # of a step's buffers: an image tower may come later


def larger_steps(
    spec: ModelSpec, offers: Sequence[Capacity], spare: int, travels: bool, loaded: int = 0
) -> list[int]:
    """The largest first, for nodes that share every layer and each have `spare` bytes left.

    A node that has its shard `loaded` for so many rows would load it again for any other number.
    """
    config, binding = spec.config, offers[0].gpu_binding if len(offers) == 1 else 0
    if binding:
        most = MAX_LONG_ROWS if config.is_sparse else _DENSE_ON_A_CARD
    elif config.is_sparse and all(offer.cpu_threads for offer in offers):
        most = min(_ROWS_A_THREAD * sum(offer.cpu_threads for offer in offers), _MOST_ON_CPUS)
    else:
        return []
    most = loaded or most
    sizes = [rows for rows in long_step_sizes(spec, travels) if USUAL_STEP_ROWS < rows <= most]
    if config.pooling or not sizes:
        return []
    needs = Needs.of(spec, spec.whole)
    bound = (rows for rows in sizes if not binding or rows <= needs.most_rows(binding))
    return [rows for rows in bound if _MARGIN * needs.buffers(rows) <= spare]
