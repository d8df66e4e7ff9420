"""What every model file is opened as."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dllama.errors import TextOnly, UsageError
from dllama.formats.tensor import Tensor
from dllama.graph.arrays import Bytes
from dllama.graph.graph import Weight
from dllama.graph.quarters import cut_columns
from dllama.models.config import ModelConfig
from dllama.storage import digest
from dllama.text.tokenizer import Tokenizer
from dllama.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from dllama.models.vision.tower import Tower

TENSORS_VERSION = 1  # raise it when the same files come to give other bytes, to outdate caches
TOKENIZER_CURE = (
    "give its .t file, its tokenizer.json or RWKV's World vocabulary (rwkv_vocab_v20230424.txt) "
    "with --tokenizer"
)


def no_tower() -> "Tower":
    raise TextOnly


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: ModelConfig
    tensors: dict[str, Tensor]  # exactly those of config.tensors, in that order
    # Lazy, so that it can be built while the weights load. None: the model has no vocabulary.
    load_tokenizer: Callable[[], Tokenizer] | None
    choosable: int  # the tokenizer's size, or config.vocab without one
    load_vocabulary: Callable[[], Vocabulary] | None = None  # the tokenizer, for writing it out
    files: tuple[Path, ...] = ()  # that hold the weights
    edition: str = ""  # tells these tensors from others that the same files have given
    load_tower: Callable[[], "Tower"] = no_tower  # raises a UsageError that says why there is none
    tokenizer_cure: str = TOKENIZER_CURE
    draft: "Checkpoint | None" = None  # its draft layer, if that is to run

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.load_tokenizer is None:
            raise UsageError(f"{self.name} has no vocabulary; {self.tokenizer_cure}")
        return self.load_tokenizer()

    @property
    def reads_images(self) -> bool:
        with suppress(UsageError):
            return self.load_tower().mark in self.tokenizer.vocabulary.added
        return False

    @property
    def formats(self) -> dict[str, str]:
        return {name: tensor.format for name, tensor in self.tensors.items()}

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the tensors may have. An adapter's factors go by its digest instead."""
        factors = {name for each in self.config.amendments for name in (each.a, each.b)}
        stamps = [
            (bytes(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
            for path in self.files
        ]
        layout = [(n, t.format, *t.shape) for n, t in self.tensors.items() if n not in factors]
        key = TENSORS_VERSION, self.config.family, stamps, layout
        return digest((*key, self.edition) if self.edition else key)

    def pieces(self, weight: Weight, rows: int) -> Iterator[tuple[int, int, Bytes]]:
        """A weight's slice as (expert, first row, bytes), each valid until the next is taken."""
        tensor = self.tensors[weight.tensor]
        for index in range(weight.experts):
            expert = weight.first_expert + index
            for start in range(weight.rows.start, weight.rows.stop, rows):
                stop = min(start + rows, weight.rows.stop)
                raw = cut_columns(tensor.read(expert, start, stop), tensor.format, weight.columns)
                yield index, start - weight.rows.start, raw
                tensor.release(expert, start, stop)
