"""Everything that nodes say to each other, as MessagePack. docs/cluster.md gives the order."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from dllama.cluster.options import MAX_WORKERS
from dllama.errors import DllamaError
from dllama.graph.shard import Shard
from dllama.graph.step import MAX_CANDIDATES, MAX_STEP_ROWS
from dllama.models.decoder import ModelSpec
from dllama.node.node import Holding, Piece
from dllama.node.runner import Usage
from dllama.plan.choose import Capacity, Link, Speed

PROTOCOL_VERSION = 1
ROOT_RANK = 0
Rank = Annotated[int, Meta(ge=0, le=MAX_WORKERS)]
Numbers = Annotated[list[int], Meta(max_length=MAX_STEP_ROWS)]


class ProtocolError(DllamaError):
    """A message that is malformed, out of range or out of order."""


class _Message(Struct, tag=True):
    pass


# Hello's `version` and Refused keep their form for ever, so that any two releases can disagree.
class Hello(_Message):
    version: int
    session: bytes = b""  # a secret of this run, by which workers know each other


class Refused(_Message):
    reason: str
    busy: bool = False


class Done(_Message):
    """Answers Hello and Join."""


class Join(_Message):
    """Connect to the other workers, who have the ranks 1, 2, ... in this order."""

    rank: Rank
    addresses: Annotated[list[str], Meta(max_length=MAX_WORKERS)]


class PeerHello(_Message):
    session: bytes
    rank: Rank


class Describe(_Message):
    spec: ModelSpec
    measure: bool


class Offer(_Message):
    capacity: Capacity
    speed: Speed | None
    resident_bytes: int


class MeasureLink(_Message):
    rank: Rank


class LinkMeasured(_Message):
    link: Link


class Ping(_Message):
    padding: bytes = b""


class Pong(_Message):
    pass


class Assign(_Message):
    spec: ModelSpec
    shard: Shard
    fingerprint: str  # names the weights, for the worker's cache
    group: list[Rank]  # the nodes that share these layers, in the order in which they add
    source: Rank  # sends this node its steps
    target: Rank  # takes its results


class Fetch(_Message):
    piece: Piece


class Data(_Message):
    """Answers Fetch and GetLogits; between the nodes of a group, a partial sum."""

    data: bytes


class Loading(_Message):
    done: int  # bytes so far


class Loaded(_Message):
    holdings: list[Holding]


class Run(_Message):
    positions: Numbers
    sequences: Numbers
    pages: list[list[int]]
    window_pages: list[list[int]]
    wanted: Numbers
    temperatures: list[Annotated[float, Meta(ge=1e-6, le=1e6)]]
    candidates: Annotated[int, Meta(ge=0, le=MAX_CANDIDATES)]
    residual: bytes


class Result(_Message):
    """A step's candidates; all empty if it has none."""

    ids: bytes = b""
    logits: bytes = b""
    floor: bytes = b""
    log_sum: bytes = b""


class GetLogits(_Message):
    pass


class GetUsage(_Message):
    pass


class Used(_Message):
    usage: Usage


class Failed(_Message):
    reason: str
    lost: Rank | None = None  # the peer whose loss is the cause


class Alive(_Message):
    """Ignored. Sending it shows a worker whether its root is still connected."""


class Bye(_Message):
    pass


Message = (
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
    | Assign
    | Fetch
    | Data
    | Loading
    | Loaded
    | Run
    | Result
    | GetLogits
    | GetUsage
    | Used
    | Failed
    | Alive
    | Bye
)
encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def decode(raw: bytes) -> Message:
    try:
        return _decoder.decode(raw)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {str(error)[:200]}") from None
