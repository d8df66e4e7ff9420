"""What every backend makes of a graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from numpy.typing import NDArray

from dllama.graph.arrays import Bytes, Floats
from dllama.graph.graph import Weight
from dllama.graph.long_steps import BorrowedAttend
from dllama.graph.step import Candidates, Step

PIECE_ROWS = 64


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    kind: Literal["discrete", "integrated", "software"]
    memory_bytes: int
    free_bytes: int
    tiers: tuple[str, ...]  # the shader tiers that it can run, best first
    can_borrow: bool = False  # its driver maps the process's own memory
    binding_bytes: int = 0  # the most that one buffer of a step may take


class Program(Protocol):
    """Load each weight once; then, per step: `begin`, and `submit` and a collect for each segment.

    One thread calls at a time. Returned arrays may be views that the next `begin` or `submit`
    overwrites. A lost device or a failed allocation raises DllamaError.
    """

    device: str  # for people: "cpu (avx512-vnni, 4 threads)", "vulkan:0 (NVIDIA H100)"
    weight_bytes: int  # what the weights really take there

    def load(self, name: str, expert: int, first_row: int, raw: Bytes) -> None:
        """Takes a piece of a weight: [rows, row bytes] in the file's block layout.

        `first_row` counts from the slice's start, and is a multiple of PIECE_ROWS. `raw` may be
        read-only, unaligned and strided between rows, and is gone after the call.
        """

    def begin(self, step: Step) -> None:
        """Starts a step, growing scratch buffers and pools if it needs more."""

    def submit(self, segment: int, *inputs: Floats) -> None:
        """Copies the segment's inputs [rows, width] and starts it. A CPU also finishes it."""

    def collect(self) -> Floats:
        """Waits for the submitted segment, and returns its output [rows, width]."""

    def collect_candidates(self) -> Candidates | None:
        """Waits for a segment that ends in a Head. None if the step asked for no candidates.

        A `RunsAhead` does not wait if no row is wanted.
        """

    def logits(self) -> Floats:
        """The whole logits [wanted, head rows] of the step, after `collect_candidates`.

        They may lie in the device's memory: do not read them after the next `begin`, or `close`.
        """

    def profile(self, enabled: bool) -> dict[str, float]:
        """Returns the seconds timed by kind of work since the last call; sets whether to go on."""

    def close(self) -> None:
        """Frees the device's memory and threads. Safe to call twice, and after a failure."""


@runtime_checkable
class ParallelLoader(Protocol):
    loaders: int  # this many threads may call `load` at once


@runtime_checkable
class RunsAhead(Protocol):
    def wait(self) -> None:
        """Until all that was submitted is done."""


class PageViews(NamedTuple):
    """One op's part of a page. Each is [KV head, position, ...], whatever its layout."""

    sides: list[NDArray[Any]]  # keys and values, or a latent: [..., head size]
    scales: list[NDArray[Any]]  # of int8 sides: one for each 32 numbers, [...]


PageLender = Callable[[BorrowedAttend, int], PageViews]


class Lender(Protocol):
    """The CPU's matrices. An expert is strips of a few rows, and experts follow one another."""

    def lend(self, weight: Weight) -> Bytes:
        """Its memory, in whole pages that it shares with no other."""

    def strip_rows(self, format_name: str) -> int: ...

    def repack(self, format_name: str, raw: Bytes) -> Bytes:
        """What those rows of a file would be, as strips."""


@runtime_checkable
class Borrower(Protocol):
    """A program that runs long steps: `begin`, `begin_long`, then `run_long`."""

    def begin(self, step: Step) -> None: ...

    def begin_long(self, step: Step, lender: Lender) -> None:
        """Takes the rest of the memory that the step needs. A failure leaves pools as they were."""

    def run_long(
        self, x: Floats, on_cpu: Callable[[int, Mapping[str, Floats]], None], pages: PageLender
    ) -> Floats:
        """Returns a view of the residual. `on_cpu` runs a CPU's segment on those buffers."""

    def stop_borrowing(self) -> None:
        """Gives back what long steps took."""
