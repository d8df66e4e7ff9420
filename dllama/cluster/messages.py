"""Everything that nodes say to each other, as MessagePack. docs/cluster.md gives the order."""

from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from dllama.cluster.options import MAX_WORKERS
from dllama.errors import DllamaError
from dllama.graph.long_steps import MAX_LONG_ROWS
from dllama.graph.shard import Shard
from dllama.graph.step import MAX_CANDIDATES, MAX_WHOLE_ROWS
from dllama.models.spec import ModelSpec
from dllama.node.node import Holding
from dllama.node.runner import Usage
from dllama.node.weights import WeightPiece
from dllama.plan.survey import Capacity, Link, Speed

PROTOCOL_VERSION = 10
STUCK_TIMEOUTS = 3  # without progress, after which a worker counts as stuck
MAX_MESSAGE_BYTES = 80 << 20  # to a worker: 64 MiB of rows (512, if 32,768 wide) and tables
BUSY = "is busy with another root"
ROOT_RANK = 0
SUM_HEADER = b"\xc1"  # the one byte that starts no MessagePack
Rank = Annotated[int, Meta(ge=0, le=MAX_WORKERS)]
_MOST_ROWS = max(MAX_WHOLE_ROWS, MAX_LONG_ROWS)
Numbers = Annotated[list[int], Meta(max_length=_MOST_ROWS)]
Table = Annotated[list[list[int]], Meta(max_length=_MOST_ROWS)]


class ProtocolError(DllamaError):
    """A message that is malformed, out of range or out of order."""


class WrongVersion(ProtocolError):
    """The Hello of another release."""


class _Message(Struct, tag=True):
    pass


class Session(Struct, frozen=True):
    secret: bytes  # a root's own: its workers know it, and each other, by this
    attempt: int  # rises each time that the root forms its cluster


# Hello's `version` and Refused keep their form for ever, so that any two releases can disagree.
class _AnyHello(_Message, tag="Hello"):
    version: int


class Hello(_AnyHello, tag="Hello"):
    session: Session
    claims: bool = True  # or else only asks whether the worker could be had


class Refused(_Message):
    reason: str
    busy: bool = False


class Done(_Message):
    """Answers Hello and Join."""


class Join(_Message):
    """Connect to the other workers, who have the ranks 1, 2, ... in this order."""

    rank: Rank
    addresses: Annotated[list[str], Meta(max_length=MAX_WORKERS)]
    timeout: Annotated[float, Meta(ge=1, le=3600)]


class PeerHello(_Message):
    session: Session
    rank: Rank


class Describe(_Message):
    spec: ModelSpec
    measure: bool


class Offer(_Message):
    capacity: Capacity
    speed: Speed | None
    stall: float  # seconds for which other programs make the node late
    resident_bytes: int


class MeasureLink(_Message):
    rank: Rank


class LinkMeasured(_Message):
    link: Link


class Ping(_Message):
    padding: bytes = b""


class Pong(_Message):
    pass


class Preview(_Message):
    """Asks how the node would share that shard among its devices."""

    spec: ModelSpec
    shard: Shard


class Previewed(_Message):
    holdings: list[Holding]


class Assign(_Message):
    spec: ModelSpec
    shard: Shard
    fingerprint: str  # names the weights, for the worker's cache
    group: list[Rank]  # the nodes that share these layers, in the order in which they add
    source: Rank  # sends this node its steps
    target: Rank  # takes its results
    uncut_rows: int = 0  # a step of up to so many has no micro-batches


class Fetch(_Message):
    piece: WeightPiece


class Data(_Message):
    """Answers Fetch and GetLogits."""

    data: bytes


class Sum(Struct, gc=False):
    """A sum or a strip's routes, behind SUM_HEADER. Not MessagePack: it is read where it lies."""

    raw: memoryview


class Loading(_Message):
    done: int  # bytes so far


class Loaded(_Message):
    holdings: list[Holding]
    kept: bool = False  # from the last attempt, with its pools' state


class RunLayout(Struct):
    coordinates: Annotated[list[tuple[int, int, int]], Meta(max_length=_MOST_ROWS)]
    ends: Numbers
    both_ways: Numbers


class Run(_Message):
    positions: Numbers
    sequences: Numbers
    tables: list[Table]
    wanted: Numbers
    temperatures: list[Annotated[float, Meta(ge=1e-6, le=1e6)]]
    candidates: Annotated[int, Meta(ge=0, le=MAX_CANDIDATES)]
    residual: bytes
    format: str = "f32"  # embeddings travel as the model stores them
    scale: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    holds: bool = False  # the last stage begins no later step until Release
    layout: RunLayout | None = None
    given: int = 0  # values that follow each row's residual


class Result(_Message):
    """A step's candidates; all empty if it has none."""

    ids: bytes = b""
    logits: bytes = b""
    floor: bytes = b""
    log_sum: bytes = b""
    residuals: bytes = b""  # from the first node of the last stage, if the spec yields them


class GetLogits(_Message):
    pass


class Release(_Message):
    """The root is done with the whole logits of a step that holds."""


class GetUsage(_Message):
    pass


class Used(_Message):
    usage: Usage


class Failed(_Message):
    reason: str
    lost: Rank | None = None  # the peer whose loss is the cause
    is_full: bool = False  # its devices have no room for the plan


class Alive(_Message):
    """A worker's sign of life. Sending it also shows whether the root is still connected."""


class Bye(_Message):
    keep: bool = False  # the shard, since another attempt follows


Encodable = (
    Hello
    | Refused
    | Done
    | Join
    | PeerHello
    | Describe
    | Offer
    | MeasureLink
    | LinkMeasured
    | Ping
    | Pong
    | Preview
    | Previewed
    | Assign
    | Fetch
    | Data
    | Loading
    | Loaded
    | Run
    | Result
    | GetLogits
    | Release
    | GetUsage
    | Used
    | Failed
    | Alive
    | Bye
)
Message = Encodable | Sum
encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Encodable] = msgspec.msgpack.Decoder(Encodable)
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


def decode(raw: bytes | memoryview, limit: int | None = None) -> Message:
    if limit and len(raw) > limit:
        raise ProtocolError(f"a message of {len(raw)} bytes is over the limit of {limit}")
    if raw[:1] == SUM_HEADER:
        return Sum(memoryview(raw))
    try:
        return _decoder.decode(raw)
    except _UNREADABLE as error:
        raise ProtocolError(f"malformed message: {str(error)[:200]}") from None


def check_version(raw: memoryview) -> None:
    """Refuses the Hello of another version, whatever else it holds."""
    with suppress(*_UNREADABLE):
        version = msgspec.msgpack.decode(raw, type=_AnyHello).version
        if version != PROTOCOL_VERSION:
            raise WrongVersion(
                f"speaks protocol version {PROTOCOL_VERSION} and the root version {version}; "
                "install the same dllama on both"
            )
