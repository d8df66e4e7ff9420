"""Coarse ops over named buffers: plain data. `backends/reference.py` defines what each computes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from dllama.graph.arrays import Floats, Ints
from dllama.graph.formula import Columns, Formula, Postfix, postfix
from dllama.graph.graph import Graph
from dllama.graph.pools import State

# How a gate g and an up-projection u combine: silu(g) u; gelu(g) u; with g at most CLAMP and u
# within ±CLAMP, g σ(CLAMPED_SLOPE g) (u + 1); or, likewise within LIMIT, silu(g) u.
Activation = Literal["silu", "gelu_tanh", "clamped", "limited"]
CLAMP, CLAMPED_SLOPE, LIMIT = 7.0, 1.702, 10.0
Scoring = Literal["softmax", "sigmoid", "root_softplus"]
MAX_HEAD_DIM, MAX_SCAN_SIZE, MAX_TAPS = 576, 128, 4


@dataclass(frozen=True)
class Norm:
    """RMS norm: x * weight / sqrt(mean(x²) + eps)."""

    weight: str
    eps: float


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one a pair; there may be none
    interleaved: bool = False
    magnitude: float = 1.0
    offset: int = 0  # the first value of a head that turns; those outside the pairs stay
    axes: tuple[int, ...] = ()  # for each pair, the coordinate that stands for a row's position

    def table(self, positions: Ints) -> Floats:
        """[rows, pairs, (cos, sin)]. Made on the host: GPU sines are poor at large angles."""
        by_pair = positions[:, None] if positions.ndim == 1 else positions[:, self.axes]
        angles = by_pair.astype(np.float32) * np.array(self.frequencies, np.float32)
        turns: Floats = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        return turns * np.float32(self.magnitude)


def _named(*weights: str | Norm | None) -> tuple[str, ...]:
    return tuple(w.weight if isinstance(w, Norm) else w for w in weights if w)


def _input_widths(graph: Graph, src: str, *weights: str | Norm | None) -> tuple[int, ...]:
    return graph.buffers[src], *(len(graph.weights[name].columns) for name in _named(*weights))


@dataclass(frozen=True)
class Op:
    """Says what it touches, which is all that `passes.py` knows of it. Its rows are independent."""

    label: str = field(default="", kw_only=True)  # the kind of work, for profiles

    def reads(self, graph: Graph) -> tuple[Columns, ...]:
        raise NotImplementedError

    def writes(self, graph: Graph) -> tuple[Columns, ...]:
        raise NotImplementedError

    def equal_widths(self, graph: Graph) -> tuple[int, ...]:
        """Those of buffers and weights that it takes to be the same."""
        return ()

    @property
    def matrices(self) -> tuple[str, ...]:
        return ()

    @property
    def vectors(self) -> tuple[str, ...]:
        """The f32 weights that are not multiplied as matrices. Most have one row."""
        return ()

    @property
    def use(self) -> float:
        """The share of its matrices that one row reads, on average."""
        return 1.0

    def scratch(self, graph: Graph) -> int:
        """The floats a row that a backend may need beside the buffers, while the op runs."""
        return 0


@dataclass(frozen=True)
class Stateful(Op):
    """An op whose rows depend on the earlier ones of their sequence, so that none is skipped."""

    state: State = field(kw_only=True)

    @property
    def state_values(self) -> int:
        """What it keeps for each position of a page, or in each slot."""
        raise NotImplementedError


@dataclass(frozen=True)
class _BetweenBuffers(Op):
    src: str
    dst: str

    def reads(self, graph: Graph) -> tuple[Columns, ...]:
        return (graph.whole(self.src),)

    def writes(self, graph: Graph) -> tuple[Columns, ...]:
        return (graph.whole(self.dst),)


@dataclass(frozen=True)
class BetweenColumns(Op):
    src: Columns
    dst: Columns

    def reads(self, graph: Graph) -> tuple[Columns, ...]:
        return (self.src,)

    def writes(self, graph: Graph) -> tuple[Columns, ...]:
        return (self.dst,)


@dataclass(frozen=True)
class MatMul(_BetweenBuffers):
    """dst = (or +=) the products W · norm(src) + bias, side by side. Formats may differ."""

    weights: tuple[str, ...]
    biases: tuple[str, ...] = ()  # none, or one a weight
    norm: Norm | None = None
    accumulate: bool = False
    column: int = 0  # of dst, where the products start. Its other columns stay as they are.

    def reads(self, graph: Graph) -> tuple[Columns, ...]:
        return super().reads(graph) + self.writes(graph) * self.accumulate

    def writes(self, graph: Graph) -> tuple[Columns, ...]:
        width = sum(len(graph.weights[name].rows) for name in self.weights)
        return (Columns(self.dst, self.column, width),)

    def equal_widths(self, graph: Graph) -> tuple[int, ...]:
        return _input_widths(graph, self.src, *self.weights, self.norm)

    @property
    def matrices(self) -> tuple[str, ...]:
        return self.weights

    @property
    def vectors(self) -> tuple[str, ...]:
        return _named(*self.biases, self.norm)

    def scratch(self, graph: Graph) -> int:
        return graph.buffers[self.src] // 2  # its input, rounded


@dataclass(frozen=True)
class HeadMatMul(_BetweenBuffers):
    """Each head has its own matrix, stored as an expert of the weight.

    A head of src is the matrix's columns and then `passed` values, which follow its product in dst
    as they are. The heads land side by side from `column` on; other columns stay as they are.
    """

    weight: str
    passed: int = 0
    column: int = 0

    def writes(self, graph: Graph) -> tuple[Columns, ...]:
        weight = graph.weights[self.weight]
        return (Columns(self.dst, self.column, weight.experts * (len(weight.rows) + self.passed)),)

    @property
    def matrices(self) -> tuple[str, ...]:
        return (self.weight,)

    def scratch(self, graph: Graph) -> int:
        return graph.buffers[self.src]


@dataclass(frozen=True)
class GatedMatMul(_BetweenBuffers):
    """dst = activation(gate · h, up · h), with h = norm(src)."""

    gate: str
    up: str
    activation: Activation
    norm: Norm | None

    def equal_widths(self, graph: Graph) -> tuple[int, ...]:
        return _input_widths(graph, self.src, self.gate, self.up, self.norm)

    @property
    def matrices(self) -> tuple[str, ...]:
        return self.gate, self.up

    @property
    def vectors(self) -> tuple[str, ...]:
        return _named(self.norm)


@dataclass(frozen=True)
class Attend(_BetweenBuffers, Stateful):
    """Splits src into q, k and v; norms and turns q and k; stores k and v; attends.

    The heads land in dst from `dst_offset` on. The rest of dst reads as zero: those columns share
    a quantisation block with ours but belong to another shard. Its pool says what a row sees.
    """

    heads: int
    kv_heads: int
    head_dim: int  # even, at most MAX_HEAD_DIM
    group: int  # query head h reads KV head (h + group_offset) // group
    group_offset: int
    rope: Rope
    scale: float
    cap: float = 0.0  # if set, a scaled score s becomes cap * tanh(s / cap)
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    dst_offset: int = 0
    sinks: str | None = None  # [heads]: one more score, which only joins the softmax's denominator
    # (strength, period): a query is multiplied by 1 + strength * ln(1 + position // period).
    query_growth: tuple[float, int] | None = None
    latent: int = 0  # if set, src has no v: a value is this many leading values of its key
    stores: bool = True  # if not, src has only q, and an earlier op with this state has stored

    @property
    def value_dim(self) -> int:
        """Of a head in dst."""
        return self.latent or self.head_dim

    @property
    def vectors(self) -> tuple[str, ...]:
        return _named(self.q_norm, self.k_norm, self.sinks)

    @property
    def state_values(self) -> int:
        return self.stores * (1 if self.latent else 2) * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Route(_BetweenBuffers):
    """Scores the experts by weight · norm(src) + bias; keeps the best, the lowest id on a tie.

    dst is [active, (id, weight)], best first. Ids are whole numbers, held as floats.
    """

    weight: str  # f32
    norm: Norm | None
    active: int
    normalize: bool  # the kept weights sum to 1
    exact: bool = False  # the same to the bit on every CPU, where several nodes route a row
    scoring: Scoring = "softmax"
    bias: str | None = None
    selection_bias: str | None = None  # is added to the scores to rank them, but not to weigh them
    groups: int = 1  # of adjacent experts, ranked by the sum of their best two
    kept_groups: int = 1  # only their experts can be chosen
    scale: float = 1.0  # multiplies the kept weights, after `normalize`
    expert_scales: str | None = None  # likewise, one an expert

    def equal_widths(self, graph: Graph) -> tuple[int, ...]:
        return _input_widths(graph, self.src, self.weight, self.norm)

    @property
    def matrices(self) -> tuple[str, ...]:
        return (self.weight,)

    @property
    def vectors(self) -> tuple[str, ...]:
        return _named(self.norm, self.bias, self.selection_bias, self.expert_scales)


@dataclass(frozen=True)
class Experts(_BetweenBuffers):
    """dst = (or +=) the weighted sum of the chosen experts' feed-forwards of norm(src).

    Its weights hold `held` experts from the id `first` on. A choice of any other adds nothing.
    """

    routes: str  # as a Route writes them
    gate: str | None  # None: the channels are relu(up · h)², whatever the activation
    up: str
    down: str
    activation: Activation
    norm: Norm | None
    active: int
    first: int
    held: int
    total: int  # that the router chooses among
    accumulate: bool = False
    gate_bias: str | None = None  # each is f32, with one row for each held expert
    up_bias: str | None = None
    down_bias: str | None = None
    gate_scale: str | None = None  # each is f32 [held], and multiplies a product before its bias
    up_scale: str | None = None
    down_scale: str | None = None

    def reads(self, graph: Graph) -> tuple[Columns, ...]:
        own = graph.whole(self.src), graph.whole(self.routes)
        return own + self.writes(graph) * self.accumulate

    def equal_widths(self, graph: Graph) -> tuple[int, ...]:
        return _input_widths(graph, self.src, self.gate, self.up, self.norm)

    @property
    def matrices(self) -> tuple[str, ...]:
        return _named(self.gate, self.up, self.down)

    @property
    def vectors(self) -> tuple[str, ...]:
        biases = self.gate_bias, self.up_bias, self.down_bias
        return _named(self.norm, *biases, self.gate_scale, self.up_scale, self.down_scale)

    @property
    def use(self) -> float:
        return self.active / self.total

    def scratch(self, graph: Graph) -> int:
        """Its input, rounded. For each choice: its channels plain and rounded, and its output."""
        channels = len(graph.weights[self.up].rows)
        return graph.buffers[self.src] + self.active * (2 * channels + graph.buffers[self.dst])


@dataclass(frozen=True)
class Add(_BetweenBuffers):
    """dst += norm(src + bias)."""

    bias: str | None = None
    norm: Norm | None = None

    def reads(self, graph: Graph) -> tuple[Columns, ...]:
        return graph.whole(self.src), graph.whole(self.dst)

    def equal_widths(self, graph: Graph) -> tuple[int, ...]:
        return graph.buffers[self.dst], *_input_widths(graph, self.src, self.bias, self.norm)

    @property
    def vectors(self) -> tuple[str, ...]:
        return _named(self.bias, self.norm)


@dataclass(frozen=True)
class Map(Op):
    """dst = formula, value by value. A source is dst itself, or lies apart from it."""

    dst: Columns
    formula: Formula

    @cached_property
    def postfix(self) -> Postfix:
        return postfix(self.formula)

    def reads(self, graph: Graph) -> tuple[Columns, ...]:
        return self.postfix.sources

    def writes(self, graph: Graph) -> tuple[Columns, ...]:
        return (self.dst,)

    @property
    def vectors(self) -> tuple[str, ...]:
        return self.postfix.vectors


@dataclass(frozen=True)
class Normalize(BetweenColumns):
    """dst = x / sqrt(mean(x²) + eps) * weight + bias. dst is src, or lies apart from it."""

    group: int  # columns of src at a time
    eps: float
    centered: bool = False  # x is src less the group's mean: a LayerNorm
    weight: str | None = None  # as wide as src, like the bias
    bias: str | None = None

    @property
    def vectors(self) -> tuple[str, ...]:
        return _named(self.weight, self.bias)


@dataclass(frozen=True)
class Shift(_BetweenBuffers, Stateful):
    """dst = the src of the position before; zeros at a sequence's start."""

    width: int

    @property
    def state_values(self) -> int:
        return self.width


@dataclass(frozen=True)
class Convolve(_BetweenBuffers, Stateful):
    """dst = silu(bias + each column's last few values, weighted). A sequence starts after zeros.

    It reads `width` columns of src from `start` on, and fills as many of dst from `column` on.
    """

    width: int
    weight: str  # f32 [width, taps], the oldest first
    taps: int  # from 2 to 16; a recurrent mixer has MAX_TAPS at most
    bias: str | None = None
    start: int = 0
    column: int = 0

    def reads(self, graph: Graph) -> tuple[Columns, ...]:
        return (Columns(self.src, self.start, self.width),)

    def writes(self, graph: Graph) -> tuple[Columns, ...]:
        return (Columns(self.dst, self.column, self.width),)

    @property
    def vectors(self) -> tuple[str, ...]:
        return _named(self.weight, self.bias)

    @property
    def state_values(self) -> int:
        return (self.taps - 1) * self.width


@dataclass(frozen=True)
class Scan(_BetweenBuffers, Stateful):
    """Each head keeps a matrix S [key, value], which is zero at a sequence's start.

    S ← diag(decay) S + b (aᵀ S) + k vᵀ, and y = Sᵀ q. The fields of those names are the columns of
    src where each starts, head after head. dst is y; with a bonus, sum(q k bonus) v follows it.

    With a `rate`, that and the decay are one number a head, and v is replaced by rate * v; or, if
    it `corrects`, by rate * (v - decay Sᵀ k). It then has no a, b or bonus, and reads last.
    """

    heads: int
    key_size: int  # at most MAX_SCAN_SIZE, like the value size
    value_size: int
    q: int
    k: int
    v: int
    decay: int
    a: int | None = None  # both or neither
    b: int | None = None
    reads_first: bool = False  # y comes from S as it was before the row
    bonus: str | None = None  # [heads * key_size]
    rate: int | None = None
    corrects: bool = False
    group: int = 1  # with a rate: head h takes the q and k of head h // group

    @property
    def vectors(self) -> tuple[str, ...]:
        return _named(self.bonus)

    @property
    def state_values(self) -> int:
        return self.heads * self.key_size * self.value_size


@dataclass(frozen=True)
class ScalarScan(_BetweenBuffers, Stateful):
    """src is k and then v. Each channel averages its v so far, with weights that fade.

    dst = (n + e^(first + k) v) / (d + e^(first + k)); then n ← w n + eᵏ v and d ← w d + eᵏ, with
    w = exp(-exp(decay)). The state is n and d over a common power of e, and that exponent.
    """

    width: int
    decay: str
    first: str

    @property
    def vectors(self) -> tuple[str, ...]:
        return self.decay, self.first

    @property
    def state_values(self) -> int:
        return 3 * self.width


@dataclass(frozen=True)
class Head(Op):
    """Logits weight · norm(src) for the step's wanted rows. Always the last op of a graph."""

    src: str
    weight: str
    norm: Norm | None
    choosable: int  # only this many leading rows may be candidates: the rest pad the vocabulary
    cap: float = 0.0  # if set, a logit z becomes cap * tanh(z / cap)

    def reads(self, graph: Graph) -> tuple[Columns, ...]:
        return (graph.whole(self.src),)

    def writes(self, graph: Graph) -> tuple[Columns, ...]:
        return ()

    @property
    def matrices(self) -> tuple[str, ...]:
        return (self.weight,)

    @property
    def vectors(self) -> tuple[str, ...]:
        return _named(self.norm)
