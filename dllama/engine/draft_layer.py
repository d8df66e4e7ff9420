"""Runs a model's own multi-token-prediction layer, whole and on the root.

Its row at a position reads the model's hidden state there and the next token, and guesses the token
after that. A further guess reads the layer's own hidden state in place of the model's.

Its cache goes by the model's page ids, so it is shared, reused and evicted along with the model's.
(Where two texts part right at a border, that page's last row keeps the first one's next token.)
Its slots hold only an indexer's unfinished group. They are its own, and have no snapshots.
"""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dllama.engine.draft_node import start_beside
from dllama.engine.odds import Choice
from dllama.engine.options import Options
from dllama.engine.pools import Lease
from dllama.engine.requests import Answers, Continuation, Request
from dllama.engine.steps import Embeddings, Run, build_step
from dllama.graph.arrays import Floats
from dllama.graph.pools import NO_ID, PAGE_POSITIONS
from dllama.graph.step import Step
from dllama.graph.weight_formats import dequantize
from dllama.models import names
from dllama.models.checkpoint import Checkpoint
from dllama.models.config import ModelConfig
from dllama.node.runner import Runner
from dllama.node.stored_rows import StoredRows
from dllama.plan.footprint import largest_step

_MOST_PUT_OFF = 64  # rows. While nothing is guessed, they share one reading of the weights


@dataclass(slots=True)
class _Rows:
    """Positions of one sequence that the layer has yet to see."""

    pages: dict[int, list[int]]  # by the layer's pools
    start: int
    tokens: list[int]  # the one after each position
    hidden: Floats
    slot_before: int = NO_ID
    slot: int = NO_ID

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def take(self, count: int) -> "_Rows":
        first = dataclasses.replace(self, tokens=self.tokens[:count], hidden=self.hidden[:count])
        if first.tokens:
            self.start, self.slot_before = first.stop, self.slot
            self.tokens, self.hidden = self.tokens[count:], self.hidden[count:]
        return first

    def keeps_pages_in(self, later: "_Rows") -> bool:
        """A window gives up its old ones."""
        return all(later.pages[pool][: len(own)] == own for pool, own in self.pages.items())

    def as_run(self, wanted: int = 0, temperature: float = 1.0, candidates: int = 0) -> Run:
        slots = {self.start: self.slot_before, self.stop: self.slot}
        lease = Lease(self.pages, [], self.start, self.stop, shared=False, slots=slots)
        return Run(lease, self.start, self.tokens, wanted, temperature, candidates)

    def extend(self, later: "_Rows") -> None:
        self.pages, self.tokens = later.pages, self.tokens + later.tokens
        self.hidden = np.concatenate([self.hidden, later.hidden])


class DraftLayer:
    def __init__(self, checkpoint: Checkpoint, model: Runner, options: Options) -> None:
        """Close it before the model, whose threads it uses."""
        draft, spec = checkpoint.draft, model.spec.draft
        assert draft and spec
        self._model, self._embeddings = model, Embeddings(draft)
        self._models_hidden = _HiddenStates(checkpoint, draft.config)
        self._own_hidden = _HiddenStates(draft, draft.config)
        paged = ((i, pool) for i, pool in enumerate(draft.config.pools) if pool.kind == "pages")
        self._models_pools = {index: checkpoint.config.pools.index(pool) for index, pool in paged}
        self._slot_count = sum(pool.size for pool in spec.pools if pool.kind == "slots")
        self._slots: dict[Lease, int] = {}
        self._most_rows = largest_step(spec, in_pipeline=False)
        self._awaited: deque[dict[Lease, tuple[int, _Rows]]] = deque()  # with their first rows
        self._backlog: dict[Lease, _Rows] = {}  # of the sequences in the model's latest step
        self.runner = start_beside(model, draft, spec, options)

    def follow(self, step: Step, runs: Mapping[Request, Run]) -> None:
        """Takes every step of the model, once its leases have advanced.

        A pipeline's hidden states come some steps late. The order of steps is kept all the same,
        so a page's new owner always writes after its old one.
        """
        final, first = {}, 0
        for index, (request, run) in enumerate(runs.items()):
            if isinstance(request, Continuation) and (count := run.lease.filled - run.start):
                tokens = request.tokens[run.start + 1 : run.lease.filled + 1]
                tokens += request.tokens[-1:] * (count - len(tokens))  # an echo has no next token
                held = -(-run.lease.filled // PAGE_POSITIONS)
                pools = self._models_pools.items()
                pages = {own: step.tables[pool][index, :held].tolist() for own, pool in pools}
                final[run.lease] = first, _Rows(pages, run.start, tokens, _NOT_YET)
            first += len(run.tokens)
        self._awaited.append(final)
        for residuals in self._model.take_residuals():
            self._put_off(self._awaited.popleft(), residuals)

    def can_guess(self, request: Request) -> bool:
        rows = self._backlog.get(request.lease) if request.lease and not self._awaited else None
        return bool(rows and rows.tokens and rows.stop == len(request.tokens) - 1)

    def rounds(self, most: Mapping[Continuation, int]) -> Iterator[dict[Continuation, Choice]]:
        """Each is one step of the layer, with one more guess for every request that can go on."""
        if self._backlog_rows > self._most_rows:
            self._catch_up(but=1)
        texts = {request: list(request.tokens) for request in most}
        samplers = {request: request.sampler.twin() for request in most}
        behind = {lease: rows.take(len(rows.tokens)) for lease, rows in self._backlog.items()}
        asked = {request: behind.pop(request.lease) for request in most if request.lease}
        others = [rows for rows in behind.values() if rows.tokens]
        spare_slots = dict(zip(asked, self._free_slots(), strict=False))
        while asked:
            hidden = self._own_hidden.of(self._run(others, asked))
            answers, choices, later = Answers(self.runner), {}, {}
            for row, (request, rows) in enumerate(asked.items()):
                text, position = texts[request], len(texts[request]) - 1
                if not (choice := Choice.of(answers, row, samplers[request], text)):
                    continue
                choices[request] = choice
                text.append(choice.token)
                # Rows of guesses are overwritten later. They stay in the last page, its own.
                has_room = position % PAGE_POSITIONS and request in spare_slots
                if has_room and len(text) - len(request.tokens) < most[request]:
                    own, slots = hidden[row : row + 1], (rows.slot, spare_slots[request])
                    later[request] = _Rows(rows.pages, position, text[-1:], own, *slots)
            yield choices
            others, asked = [], later

    def close(self) -> None:
        self.runner.close()

    @property
    def _backlog_rows(self) -> int:
        return sum(len(rows.tokens) for rows in self._backlog.values())

    def _put_off(self, final: dict[Lease, tuple[int, _Rows]], residuals: Floats) -> None:
        if final.keys() != self._backlog.keys() or not all(
            rows.keeps_pages_in(final[lease][1]) for lease, rows in self._backlog.items()
        ):  # pages may have changed hands
            self._catch_up(but=0)
            self._backlog = {}
            held = self._slots.items()  # a lease that is closed has nothing reserved
            self._slots = {lease: slot for lease, slot in held if lease.reserved or lease in final}
        hidden = self._models_hidden.of(residuals)
        for lease, (first, rows) in final.items():
            rows.hidden = hidden[first : first + len(rows.tokens)]
            if lease in self._backlog:
                self._backlog[lease].extend(rows)
                continue
            rows.slot_before = rows.slot = self._slots.get(lease, NO_ID)
            if rows.slot == NO_ID:
                rows.slot = self._slots[lease] = next(self._free_slots())
            self._backlog[lease] = rows
        if self._backlog_rows > len(self._backlog) + _MOST_PUT_OFF:
            self._catch_up(but=1)

    def _free_slots(self) -> Iterator[int]:
        if not self._slot_count:
            return itertools.repeat(NO_ID)
        return iter(sorted(set(range(self._slot_count)) - set(self._slots.values())))

    def _catch_up(self, but: int) -> None:
        """A sequence's last row is the one that makes its first guess."""
        batch, spare = [], self._most_rows
        for rows in self._backlog.values():
            while count := min(max(len(rows.tokens) - but, 0), spare):
                batch.append(rows.take(count))
                if not (spare := spare - count):
                    self._run(batch, {})
                    batch, spare = [], self._most_rows
        if batch:
            self._run(batch, {})

    def _run(self, others: Sequence[_Rows], asked: Mapping[Continuation, _Rows]) -> Floats:
        """Returns the residual of the last row of each that is `asked`."""
        runs = [rows.as_run() for rows in others]
        for request, rows in asked.items():
            sampler = request.sampler.twin()
            runs.append(rows.as_run(1, sampler.temperature, max(sampler.candidates, 2)))
        step = build_step(self.runner.spec.pools, runs)
        hidden = np.concatenate([rows.hidden for rows in (*others, *asked.values())])
        x = np.hstack([self._embeddings.of(runs).values(), hidden])
        self.runner.submit(step, StoredRows.of(x))
        return self.runner.take_residuals()[0][step.wanted]


_NOT_YET: Floats = np.zeros((0, 0), np.float32)


class _HiddenStates:
    """What the layer reads of a residual: all its streams, or else what a head would multiply."""

    def __init__(self, source: Checkpoint, layer: ModelConfig) -> None:
        self._config, self._norm = source.config, None
        if not layer.streams:
            tensor = source.tensors[names.FINAL_NORM]
            self._norm = dequantize(tensor.read(0, 0, 1), tensor.format).copy()

    def of(self, residuals: Floats) -> Floats:
        config, x = self._config, residuals[:, : self._config.streams_width]
        if self._norm is None:
            return x
        with np.errstate(all="ignore"):  # the model's own logits report a NaN
            x = x.reshape(len(x), -1, config.dim).mean(1) if config.streams else x
            mean_square = np.square(x).mean(1, keepdims=True)
            normed: Floats = x / np.sqrt(mean_square + np.float32(config.norm_eps)) * self._norm
        return normed
