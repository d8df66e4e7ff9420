"""Chooses the split and the shares from what the nodes and their links measured."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate

from dllama.graph.shard import Shard
from dllama.models.spec import ModelSpec
from dllama.plan.costs import Costs, total
from dllama.plan.cut import Split, cut
from dllama.plan.fitting import Plan, left_for_shards, spare_memory
from dllama.plan.footprint import footprint
from dllama.plan.predict import Prediction, Predictor, reads_of
from dllama.plan.survey import Survey

_REPLACEMENT_GAIN = 1.15  # a remembered plan stays, with its cached weights, for any smaller gain
_WORKER_GAIN = 1.05  # less than this over the root alone is not worth an upload
_DECODE_LOSS = 1.15  # a quicker prompt is never bought with more than this of the reply
_SAME_SPEED = 1.08  # a probe cannot tell closer speeds apart, and equal machines are common
_CAUTION = 1.25  # a node of a third the speed gets a quarter of the other's share
_GROUPS_CUT = 4  # groups of nodes whose plans are compared by their real cuts
_REPAIRS, _LEAST_REPAIR = 12, 0.001  # of a plan whose cut overfills a node


_Aim = tuple[Split, dict[int, float]]  # the proportions that a plan would have, but for memory


def _levelled(speeds: Mapping[int, float]) -> dict[int, float]:
    """Gives nodes of nearly the same speed the same one."""
    levelled, level = {}, math.inf
    for node in sorted(speeds, key=lambda node: -speeds[node]):
        levelled[node] = level = level if speeds[node] * _SAME_SPEED >= level else speeds[node]
    return levelled


def _cautious(speeds: Mapping[int, float]) -> dict[int, float]:
    """A little less for slow nodes: too much on one of them costs more than on a fast one."""
    return {node: speed**_CAUTION for node, speed in speeds.items()}


class Planner:
    def __init__(self, spec: ModelSpec, survey: Survey) -> None:
        self._spec, self._survey, self._costs = spec, survey, Costs(spec)
        self._predictor = Predictor(self._costs, survey)
        self._whole, self._reads = footprint(spec, spec.whole), reads_of(self._costs, [spec.whole])
        layers = total(self._costs.blocks(spec.whole)).held
        self._head_weight = self._costs.head(spec.whole.vocab).held / layers
        self._nodes = range(len(survey.capacities))
        offered = [capacity.memory for capacity in survey.capacities]
        self._limits = [max(limit, 0) for limit in left_for_shards(spec, offered)]
        self._divisible = self._whole.weights + self._whole.state
        self._caps = [limit / self._divisible for limit in self._limits]  # before any scratch
        self._shards, self._shortfalls = cache(self._cut), cache(self._find_shortfalls)
        self.predict = cache(self._predict)

    def choose(
        self, split: Split | None, shares: tuple[float, ...] | None, remembered: Plan | None
    ) -> Plan:
        """The quickest plan that fits. If none does, the nearest, for `fit_context` to judge."""
        splits: list[Split] = [split] if split else ["tensor", "pipeline"]
        if shares:
            plans = [plan for kind in splits if self._fits(plan := Plan(kind, shares))]
        else:
            plans = self._search(splits)
        if not plans:
            nearest = [Plan(kind, shares or self._by_room(kind)) for kind in splits]
            return min(nearest, key=lambda p: (self._stops_borrowing(p), sum(self._shortfalls(p))))
        best = min(self._worth_running(plans), key=self._seconds)
        if remembered and self._is_whole(remembered) and self._fits(remembered):
            close = self._seconds(remembered) < self._seconds(best) * _REPLACEMENT_GAIN
            return remembered if close else best
        return best

    def predict_cut(self, split: Split, shards: Sequence[Shard]) -> Prediction:
        return self._predictor.predict(split, reads_of(self._costs, shards))

    def _worth_running(self, plans: Sequence[Plan]) -> Sequence[Plan]:
        alone = min((p for p in plans if max(p.shares) == 1), key=self._seconds, default=None)
        slowest = self.predict(alone).decode_tps / _DECODE_LOSS if alone else 0.0
        return [plan for plan in plans if self.predict(plan).decode_tps >= slowest]

    def _cut(self, plan: Plan) -> list[Shard]:
        return cut(self._costs, plan.split, self._spec.whole, plan.shares)

    def _predict(self, plan: Plan) -> Prediction:
        return self.predict_cut(plan.split, self._shards(plan))

    def _seconds(self, plan: Plan) -> float:
        return _weighed(plan, self.predict(plan))

    def _rough_seconds(self, plan: Plan) -> float:
        """As if the cut met its shares exactly. It only decides which plans are cut at all."""
        shares = enumerate(plan.shares)
        reads = {node: [share * part for part in self._reads[0]] for node, share in shares if share}
        return _weighed(plan, self._predictor.predict(plan.split, reads))

    def _find_shortfalls(self, plan: Plan) -> list[int]:
        spares = spare_memory(self._spec, self._shards(plan), self._survey.capacities)
        return [max(-spare, 0) for spare in spares]

    def _is_whole(self, plan: Plan) -> bool:
        shares = plan.shares
        return len(shares) == len(self._nodes) and min(shares) >= 0 and math.isclose(sum(shares), 1)

    def _fits(self, plan: Plan) -> bool:
        pairs = zip(plan.shares, self._survey.capacities, strict=True)
        keeps_pinned = all(share for share, capacity in pairs if capacity.pinned)
        return keeps_pinned and not self._stops_borrowing(plan) and not any(self._shortfalls(plan))

    def _stops_borrowing(self, plan: Plan) -> bool:
        """Only a node that has its layers to itself can run long steps."""
        pairs = zip(self._shards(plan), self._survey.capacities, strict=True)
        return any(offer.must_borrow and s.reduces and not s.is_empty for s, offer in pairs)

    def _search(self, splits: Sequence[Split]) -> list[Plan]:
        """The plans that fit: of each node alone, and of the most promising groups."""
        alone = [Plan(splits[0], tuple(float(i == n) for i in self._nodes)) for n in self._nodes]
        plans = [
            p for p, limit in zip(alone, self._limits, strict=True) if limit >= self._whole.memory
        ]
        plans, fitting_groups = [plan for plan in plans if self._fits(plan)], 0
        for nodes in sorted(self._groups(splits), key=lambda nodes: self._promise(nodes, splits)):
            fitted = [plan for aim in self._aims(nodes, splits) if (plan := self._fitted(aim))]
            plans, fitting_groups = plans + fitted, fitting_groups + bool(fitted)
            if fitting_groups == _GROUPS_CUT:
                break
        if plans:
            return plans
        roomy = [(split, self._by_room(split)) for split in splits]
        aims = [(split, {n: s for n, s in enumerate(shares) if s}) for split, shares in roomy]
        return [plan for aim in aims if (plan := self._fitted(aim))]

    def _by_room(self, split: Split) -> tuple[float, ...]:
        """Shares that fill all nodes alike, whatever their speed."""
        rooms = [float(limit) for limit in self._limits]
        if not any(rooms):
            return (1 / len(rooms),) * len(rooms)
        shards = cut(self._costs, split, self._spec.whole, rooms)
        pairs = zip(rooms, shards, strict=True)
        spare = [max(room - footprint(self._spec, shard).scratch, 0) for room, shard in pairs]
        rooms = spare if any(spare) else rooms
        return tuple(room / sum(rooms) for room in rooms)

    def _groups(self, splits: Sequence[Split]) -> Iterator[list[int]]:
        """All nodes; then ever fewer, dropping the least useful."""
        nodes = list(self._nodes)
        while len(nodes) > 1:
            yield nodes
            free = [node for node in nodes if not self._survey.capacities[node].pinned]
            if not free:
                return
            rests = ([node for node in nodes if node != dropped] for dropped in free)
            nodes = min(rests, key=lambda rest: self._promise(rest, splits))

    def _promise(self, nodes: Sequence[int], splits: Sequence[Split]) -> float:
        plans = (self._fill(aim, self._caps) for aim in self._aims(nodes, splits))
        return min(map(self._rough_seconds, filter(None, plans)), default=math.inf)

    def _aims(self, nodes: Sequence[int], splits: Sequence[Split]) -> list[_Aim]:
        speeds = self._survey.speeds
        decode = _levelled({node: speeds[node].decode for node in nodes})
        prefill = _levelled({node: speeds[node].prefill for node in nodes})
        both = {node: math.sqrt(decode[node] * prefill[node]) for node in nodes}
        with_head = _levelled({node: speeds[node].best_prefill for node in nodes})
        with_head[max(nodes)] += self._head_weight * sum(with_head.values())
        # A pipeline decodes quickest with its fastest nodes full.
        fastest_first = {
            node: (speed / max(decode.values())) ** 8 for node, speed in decode.items()
        }
        aims: list[_Aim] = [
            *(("tensor", _cautious(by)) for by in (decode, both, prefill)),
            ("pipeline", with_head),
            ("pipeline", fastest_first),
        ]
        return [aim for aim in aims if aim[0] in splits]

    def _fitted(self, aim: _Aim) -> Plan | None:
        """Takes from the nodes that the real cut overfills, and gives to the others."""
        caps = list(self._caps)
        for attempt in range(1, _REPAIRS + 1):
            if (plan := self._fill(aim, caps)) is None or self._fits(plan):
                return plan
            for node, missing in enumerate(self._shortfalls(plan)):
                if missing:  # ever more, since a small change may not move a border
                    excess = attempt * max(missing / self._divisible, _LEAST_REPAIR)
                    caps[node] = max(plan.shares[node] - excess, 0)
        return None

    def _fill(self, aim: _Aim, caps: Sequence[float]) -> Plan | None:
        """Shares in the aim's proportions, but none beyond its cap."""
        split, weights = aim
        if sum(caps[node] for node in weights) < 1:
            return None
        shares, left = dict.fromkeys(self._nodes, 0.0), 1.0
        waiting = sorted(weights, key=lambda node: caps[node] / weights[node])
        from_here_on = list(accumulate(weights[node] for node in reversed(waiting)))
        for node, remaining in zip(waiting, reversed(from_here_on), strict=True):
            shares[node] = min(left * (weights[node] / remaining), caps[node])
            left -= shares[node]
        return Plan(split, tuple(shares.values()))


def _weighed(plan: Plan, prediction: Prediction) -> float:
    return prediction.request_seconds * (1 if plan.shares[0] == 1 else _WORKER_GAIN)
