"""What a block writes its ops with."""

from dllama.graph.formula import Columns, Formula, Vector, as_formula
from dllama.graph.graph import Graph, Segment, Weight
from dllama.graph.ops import Add, Map, MatMul, Norm, Normalize, Op
from dllama.graph.passes import require_matching_widths
from dllama.graph.pools import Pool, State
from dllama.graph.quarters import held_format
from dllama.graph.shard import Span
from dllama.models.amended_ops import amended
from dllama.models.amendments import Amendment
from dllama.models.spec import ModelSpec

RESIDUAL, GIVEN, MIXTURE = "residual", "given", "mixture of streams"


class Builder:
    """Collects one graph's buffers and weights. Tensors are named by their role in `layer`."""

    def __init__(self, spec: ModelSpec, on_host: bool = False) -> None:
        self._spec, self.on_host = spec, on_host
        self.dim, self.context, self.grain = spec.config.dim, spec.context, spec.grain
        self.config, self.norm_eps = spec.config, spec.config.norm_eps
        self._buffers = {RESIDUAL: spec.config.residual_width}
        self._weights: dict[str, Weight] = {}
        self._ops: list[Op] = []
        self.layer: int | None = None
        self.has_given = True  # or else the ops are for steps in which that is zero
        self.residual = Columns(RESIDUAL, 0, self.dim)
        self.sum = self.residual  # where the block's result goes
        self.streams = Columns(RESIDUAL, 0, spec.config.streams_width)

    @property
    def accumulates(self) -> bool:
        """Whether the result is added straight to the residual."""
        return self.sum.buffer == RESIDUAL

    @property
    def given(self) -> Columns:
        self._buffers[GIVEN] = width = self._spec.config.given_width
        return Columns(GIVEN, 0, width)

    @property
    def looked_up(self) -> Columns:
        assert self.layer is not None
        own = self._spec.config.lookups[self.layer]
        return Columns(RESIDUAL, own.start, own.lookup.width)

    def read_from(self, mixer: str | None) -> None:
        """With a mixer, what it reads from the streams stands for the residual."""
        self.residual = self.buffer(MIXTURE, self.dim) if mixer else Columns(RESIDUAL, 0, self.dim)

    def carried(self, width: int) -> Columns:
        return Columns(RESIDUAL, self._spec.config.input_width, width)

    def add(self, op: Op) -> None:
        is_amended = self._spec.amendments and any(map(self.amendment, op.matrices))
        self._ops += amended(self, op) if is_amended else (op,)

    def held(self, weight: str) -> Weight:
        return self._weights[weight]

    def amendment(self, weight: str) -> Amendment | None:
        return self._spec.amendments.get(self._weights[weight].tensor)

    def take_ops(self) -> list[Op]:
        ops, self._ops = self._ops, []
        return ops

    def graph(self, segments: list[Segment]) -> Graph:
        spec = self._spec
        settings = spec.context, spec.pools, spec.activations, spec.kv_type, self.on_host
        graph = Graph(tuple(segments), self._buffers, self._weights, *settings, spec.step_rows)
        require_matching_widths(graph)
        return graph

    def buffer(self, name: str, width: int) -> Columns:
        """Blocks share those of the same name and width, so none outlasts its block."""
        self._buffers[f"{name} {width}"] = width
        return Columns(f"{name} {width}", 0, width)

    def state(self, name: str, pool: Pool) -> State:
        """In a layer that shares another's state, that one's."""
        config = self._spec.config
        assert self.layer is not None
        owner = config.producers.get(self.layer, self.layer)
        return State(f"{name} of layer {owner}", config.pools.index(pool))

    def as_buffer(self, columns: Columns) -> Columns:
        """Products read whole buffers, so a part of one is copied."""
        if columns.width == self._buffers[columns.buffer]:
            return columns
        return self.map(self.buffer(f"{columns.buffer} at {columns.start}", columns.width), columns)

    def add_normed(self, src: Columns, role: str) -> None:
        """Adds a whole buffer's norm to the residual, and may overwrite that buffer."""
        if self._buffers[RESIDUAL] == self.dim:
            self.add(Add(src.buffer, RESIDUAL, norm=self.norm(role)))
        else:
            self.add(Normalize(src, src, self.dim, self.norm_eps, weight=self.weight(role)))
            self.map(self.residual, self.residual + src)

    def weight(
        self,
        role: str,
        rows: Span | None = None,
        columns: Span | None = None,
        experts: Span | None = None,
        kind: str = "weight",
    ) -> str:
        tensor = f"{role}.{kind}" if self.layer is None else f"blk.{self.layer}.{role}.{kind}"
        return self.slice_of(tensor, rows, columns, experts)

    def slice_of(
        self,
        tensor: str,
        rows: Span | None = None,
        columns: Span | None = None,
        experts: Span | None = None,
    ) -> str:
        shape = self._spec.config.tensors[tensor].shape
        rows, columns = rows or Span(0, shape.rows), columns or Span(0, shape.columns)
        experts = experts or Span(0, shape.experts)
        stored_as = held_format(self._spec.formats[tensor], columns).name
        weight, name = Weight(tensor, stored_as, rows, columns, len(experts), experts.start), tensor
        while self._weights.setdefault(name, weight) != weight:
            name += "+"  # another slice of the same tensor
        return name

    def bias(self, role: str, columns: Span | None = None) -> str:
        return self.weight(role, columns=columns, kind="bias")

    def vector(self, role: str, columns: Span | None = None) -> Vector:
        return Vector(self.weight(role, columns=columns))

    def norm(self, role: str) -> Norm:
        return Norm(self.weight(role), self.norm_eps)

    def input_norm(self, role: str) -> Norm | None:
        """A block's own, unless the streams are normed as they are read."""
        streams = self._spec.config.streams
        return None if streams and streams.replaces_norms else self.norm(role)

    def whole_blocks(self, role: str, columns: Span) -> Span:
        """The least columns of a matrix that a shard can hold, and that include these."""
        return columns.covering(self.grain(role)).scaled(self.grain(role))

    def layer_norm(self, src: Columns, dst: Columns, role: str) -> None:
        eps = self._spec.config.norm_eps
        self.add(Normalize(src, dst, src.width, eps, True, self.weight(role), self.bias(role)))

    def map(self, dst: Columns, formula: Formula | float) -> Columns:
        self.add(Map(dst, as_formula(formula)))
        return dst

    def zeros_around(self, dst: Columns, start: int, width: int) -> Columns:
        """Clears the columns that are other shards' to fill, and returns this one's."""
        for other in (dst.part(0, start), dst.part(start + width, dst.width - start - width)):
            if other.width:
                self.map(other, 0.0)
        return dst.part(start, width)

    def product(
        self, src: Columns, role: str, dst: Columns, rows: Span | None = None, label: str = ""
    ) -> Columns:
        """Of a whole buffer."""
        weight = self.weight(role, rows=rows)
        self.add(MatMul(src.buffer, dst.buffer, (weight,), column=dst.start, label=label))
        return dst

    def contribute(self, src: Columns, role: str, columns: Span, label: str) -> None:
        """Puts the product of a whole buffer and those columns of a matrix in the sum."""
        weight, adds = self.weight(role, columns=columns), self.accumulates
        self.add(MatMul(src.buffer, self.sum.buffer, (weight,), accumulate=adds, label=label))
