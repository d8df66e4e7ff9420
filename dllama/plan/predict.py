"""How fast a cut would run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

from dllama.graph.micro_batches import MICRO_BATCH_ROWS
from dllama.graph.pools import VALUE_BYTES
from dllama.graph.shard import Shard
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.plan.costs import Costs
from dllama.plan.cut import Split
from dllama.plan.footprint import pipeline_chunk
from dllama.plan.survey import Survey

# Plans compete on the time for one such request.
_PROMPT_TOKENS, _REPLY_TOKENS = 1024, 128
# The hosts' own work in an all-reduce, beside the link's delay: once, a peer, a value.
_ALL_REDUCE_SECONDS, _PEER_SECONDS, _VALUE_SECONDS = 100e-6, 50e-6, 2e-9


@dataclass(frozen=True)
class Prediction:
    decode_tps: float
    prefill_tps: float

    @property
    def request_seconds(self) -> float:
        return _PROMPT_TOKENS / self.prefill_tps + _REPLY_TOKENS / self.decode_tps


# For each node that takes part, the bytes that a token reads in each kind of work, the head last.
Reads = dict[int, list[float]]


def reads_of(costs: Costs, shards: Sequence[Shard]) -> Reads:
    return {
        node: [
            *(cost.read for cost in costs.blocks(shard)),
            costs.host(shard.layers).read,
            costs.head(shard.vocab).read,
        ]
        for node, shard in enumerate(shards)
        if not shard.is_empty
    }


class Predictor:
    def __init__(self, costs: Costs, survey: Survey) -> None:
        self._spec, self._survey = costs.spec, survey
        self._summed = self._spec.config.summed_values
        self._worst_link = cache(self._find_worst_link)

    def predict(self, split: Split, reads: Reads) -> Prediction:
        config, speeds, used = self._spec.config, self._survey.speeds, list(reads)
        decodes = [[part / speeds[node].decode for part in reads[node]] for node in used]
        layers = {node: sum(reads[node][:-1]) for node in used}  # a prompt skips the head
        prefill = max(layers[node] / speeds[node].prefill for node in used)
        delay, bandwidth = self._worst_link(frozenset([0, *used]))
        if split == "pipeline" or len(used) == 1:
            hops, residual_seconds = len({0, *used}), 4 * config.residual_width / bandwidth
            steps = _PROMPT_TOKENS / pipeline_chunk(self._spec, _PROMPT_TOKENS, len(used))
            prefill = max(prefill, residual_seconds) * (1 + (len(used) - 1) / steps)
            # The stages take a long step in turn.
            in_turn = sum(layers[node] / speeds[node].best_prefill for node in used)
            prefill = min(prefill, in_turn + (hops - 1) * residual_seconds)
            hop = _ALL_REDUCE_SECONDS + delay + residual_seconds if hops > 1 else 0.0
            return Prediction(1 / (sum(map(sum, decodes)) + hops * hop), 1 / prefill)

        embedding_seconds = 4 * config.input_width / bandwidth
        delay, bandwidth = self._worst_link(frozenset(used))
        count, peers = len(config.sublayers), len(used) - 1
        sending = self._summed * VALUE_BYTES[self._spec.activations] / bandwidth
        late = delay + max(self._survey.stalls[node] for node in used)
        all_reduce = late + _ALL_REDUCE_SECONDS + peers * (_PEER_SECONDS + sending / count)
        # After each block, all wait for the slowest.
        decode = sum(map(max, zip(*decodes, strict=True))) + (count + 2) * all_reduce
        # Micro-batches overlap: the nodes, the wire or one's round trip sets a prompt's pace.
        work, wire = prefill + self._summed * _VALUE_SECONDS, sending * 2 * peers / len(used)
        trip = ((work + wire) * MICRO_BATCH_ROWS + count * min(peers, 2) * late) / USUAL_STEP_ROWS
        return Prediction(1 / decode, 1 / (max(work, wire, trip) + peers * embedding_seconds))

    def _find_worst_link(self, nodes: frozenset[int]) -> tuple[float, float]:
        links = [self._survey.links[pair] for pair in combinations(sorted(nodes), 2)]
        return (
            max((link.delay for link in links), default=0.0),
            min((link.bandwidth for link in links), default=math.inf),
        )
