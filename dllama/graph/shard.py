"""The part of a model that one device holds."""

from typing import NamedTuple

from msgspec import Struct


class Span(Struct, frozen=True, array_like=True):
    """A half-open range that can travel in a message."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __contains__(self, index: int) -> bool:
        return self.start <= index < self.stop

    def scaled(self, factor: int) -> "Span":
        return Span(self.start * factor, self.stop * factor)

    def covering(self, size: int) -> "Span":
        """The groups of `size` that this span touches."""
        first = self.start // size
        return Span(first, -(-self.stop // size) if self else first)


EMPTY = Span(0, 0)


class Part(NamedTuple):
    """Of one block."""

    units: Span
    dense: Span = EMPTY  # of its dense units, if it is sparse

    def __bool__(self) -> bool:
        return bool(self.units or self.dense)


class Shard(Struct, frozen=True):
    layers: Span
    units: tuple[Span, ...]  # of each of the config's distinct blocks, in all those layers
    vocab: Span  # rows of the output head; empty unless the shard has the last layer
    reduces: bool  # other shards hold the rest of these layers, so an all-reduce ends each block
    whole_layers: int = 0  # of a GPU's reducing shard: it has this many first layers to itself
    dense: tuple[Span, ...] = ()  # of a device's: each block's, unless they go with its units

    @property
    def shared_layers(self) -> Span:
        return (
            Span(self.layers.start + self.whole_layers, self.layers.stop) if self.reduces else EMPTY
        )

    @property
    def unshared_layers(self) -> int:
        return len(self.layers) - len(self.shared_layers)

    @property
    def is_empty(self) -> bool:
        return not (self.layers and any((*self.units, *self.dense, self.vocab, self.whole_layers)))
