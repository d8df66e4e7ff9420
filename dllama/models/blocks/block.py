"""What every block says of itself."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dllama.formats.tensor import Shape
from dllama.graph.pools import Pool
from dllama.graph.shard import Part, Span

if TYPE_CHECKING:
    from dllama.models.builder import Builder

Grain = Callable[[str], int]  # `ModelSpec.grain`
Ids = NDArray[np.int64]
KERNEL_ROWS = 16  # kernels work on this many rows of a matrix at once
SAMPLE_WIDTH = _ANY_GRAIN = 256  # whole blocks in every weight format


class Declared(NamedTuple):
    """A *factor* runs in any format that a file has, but is too small and fine to quantise.

    A *table* is only looked up, by the root and in the file.
    """

    shape: Shape
    kind: Literal["matrix", "factor", "f32", "table"]


class Lookup(NamedTuple):
    """The rows of a block's own table that come with each token, as `b.looked_up`."""

    role: str
    width: int  # of all those rows
    tokens: int  # that choose them: the row's own, and the latest before it
    rows: Callable[[Ids], Ids]  # of [step rows, tokens], the latest first; -1 before the start


def matrix(rows: int, columns: int, experts: int = 1) -> Declared:
    return Declared(Shape(rows, columns, experts), "matrix")


def factor(rows: int, columns: int, count: int = 1) -> Declared:
    return Declared(Shape(rows, columns, count), "factor")


def vector(width: int) -> Declared:
    return Declared(Shape(1, width), "f32")


def layer_norm(role: str, width: int) -> dict[str, Declared]:
    return {f"{role}.weight": vector(width), f"{role}.bias": vector(width)}


def weights(**roles: Declared) -> dict[str, Declared]:
    return {f"{role}.weight": declared for role, declared in roles.items()}


class Units(NamedTuple):
    """The pieces that a block can be cut into: `size` of its `whole` heads, channels or such."""

    noun: str
    whole: int
    size: int = 1
    step: int = 1  # cuts on multiples of this many units run faster

    @property
    def all(self) -> Span:
        return Span(0, self.whole).covering(self.size)

    def of(self, units: Span) -> Span:
        """The heads or channels in those units."""
        return Span(*(min(edge * self.size, self.whole) for edge in (units.start, units.stop)))


def channels(count: int, grain: int) -> Units:
    """In runs that the matrix which reads them holds as whole blocks."""
    return Units("channels", count, max(grain, KERNEL_ROWS))


def fewer_channels(count: int, share: float) -> int:
    kept = max(int(count * share), 1)
    return min(kept + -kept % _ANY_GRAIN, count)


class Block(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """It reads the residual, and makes a sum to which each of its units contributes.

    Stored tunings are found by a digest of the fields that are not at their default.
    """

    def tensors(self, dim: int) -> dict[str, Declared]:
        """By their names within a layer."""
        raise NotImplementedError

    def units(self, dim: int, grain: Grain) -> Units:
        raise NotImplementedError

    def build(self, b: "Builder", units: Span) -> None:
        """Writes the ops that put these units' part in `b.sum`."""
        raise NotImplementedError

    def dense_units(self, grain: Grain) -> Units:
        """Of a sparse block: what every token reads beside its units. A GPU may take it apart."""
        return Units("shared channels", 0)

    def build_part(self, b: "Builder", part: Part) -> None:
        """In place of `build`, for a block that has dense units. Either span may be empty."""
        self.build(b, part.units)

    def before(self, b: "Builder") -> None:
        """Writes the ops whose results all shards need, or must agree on."""

    def finish(self, b: "Builder") -> None:
        """Writes the ops that take the whole sum to the residual. With none, it is added."""

    @property
    def pool(self) -> Pool | None:
        return None

    @property
    def pools(self) -> tuple[Pool, ...]:
        """For a block that has more than that one."""
        return (self.pool,) if self.pool else ()

    @property
    def lookup(self) -> Lookup | None:
        return None

    @property
    def carried_width(self) -> int:
        """Of `b.carried`: what it leaves for a later block, or finds there."""
        return 0

    @property
    def producer(self) -> Self | None:
        """If it keeps no state itself: it reads that of the latest earlier block equal to this."""
        return None

    @property
    def table_width(self) -> int:
        """Of a second table, whose row for the token it finds at the end of the residual."""
        return 0

    @property
    def is_sparse(self) -> bool:
        """Whether a token reads only a few of its weights."""
        return False

    def sum_width(self, dim: int) -> int:
        return dim

    def residual_width(self, dim: int) -> int:
        return dim

    def given_width(self, dim: int) -> int:
        """Of `b.given`: values that come with each row of a step, apart from the residual."""
        return 0

    @property
    def last_given_layer(self) -> int:
        """That reads `b.given`, which goes no further than the first stage of a pipeline."""
        return 0

    @property
    def usual_context(self) -> int | None:
        return None

    def check(self, dim: int) -> None:
        """Raises a UsageError for settings that do not fit one another."""

    def narrowed(self, share: float, grain: Grain) -> Self:
        """A block that runs like this one with about that share of the weights, to be timed."""
        return self

    def sample(self) -> Self:
        """A small block with the same ops, for a model SAMPLE_WIDTH wide, to be checked."""
        return self
