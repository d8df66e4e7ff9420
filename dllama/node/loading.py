"""Reads a node's weights from a checkpoint on the same machine."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby
from threading import Lock, Thread

from dllama.backends.program import ParallelLoader
from dllama.graph.arrays import Bytes
from dllama.graph.quarters import cut_columns
from dllama.models.checkpoint import Checkpoint
from dllama.node import machine
from dllama.node.node import Load, Node
from dllama.node.weights import WeightPiece
from dllama.storage import signals_held

_PIECE_BYTES = 8 << 20
_TICK_SECONDS = 0.1  # on Windows no signal ends a wait


def read_pieces(checkpoint: Checkpoint, pieces: Iterable[WeightPiece]) -> Iterator[Bytes]:
    """Each is valid until the next is taken, so the file never becomes resident as a whole."""
    for piece in pieces:
        tensor, rows = checkpoint.tensors[piece.name], piece.rows
        raw = tensor.read(piece.expert, rows.start, rows.stop)
        yield cut_columns(raw, tensor.format, piece.columns)
        tensor.release(piece.expert, rows.start, rows.stop)


def load_node(node: Node, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    lock = Lock()

    def load(job: Load) -> None:
        for raw in read_pieces(checkpoint, [job.piece]):
            job.take(raw)
            with lock:
                advance(raw.size)

    for program, jobs in groupby(node.loads(_PIECE_BYTES), lambda job: job.program):
        if isinstance(program, ParallelLoader):
            _share_out(load, deque(jobs), min(program.loaders, machine.usable_cores()))
        else:
            for job in jobs:
                load(job)


def _share_out(load: Callable[[Load], None], jobs: deque[Load], threads: int) -> None:
    """No exception leaves it while a thread still writes: the caller then frees that memory.

    A pool's threads would keep a server that is told to stop until the last weight.
    """
    failures: list[BaseException] = []

    def work(signals: list[int]) -> None:
        while not (signals or failures):
            try:
                job = jobs.popleft()
            except IndexError:
                return
            try:
                load(job)
            except BaseException as error:
                failures.append(error)

    while jobs and not failures:  # a signal's handler may let the load go on
        with signals_held(only_handled=True) as signals, ExitStack() as started:
            for _ in range(threads):
                thread = Thread(target=work, args=[signals])
                thread.start()
                started.callback(_join, thread)
    if failures:
        raise failures[0]


def _join(thread: Thread) -> None:
    while thread.is_alive():
        thread.join(_TICK_SECONDS)
