"""A random crowd on a model of the devices' memory, whose places each hold a text's beginning."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from dllama.engine.requests import Request
from dllama.engine.scheduler import Scheduler
from dllama.errors import RequestFailed
from dllama.graph.pools import NO_ID, Pool
from dllama.graph.pools import PAGE_POSITIONS as PAGE
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.plan.footprint import largest_step

CONTEXT, LOGIT_ROWS = 12 * PAGE, 12
FULL, NARROW, WIDE = Pool("pages", 0, 24), Pool("pages", 24, 12), Pool("pages", 150, 16)
FEW_SLOTS, SLOTS = Pool("slots", size=3), Pool("slots", size=16)
MODELS = {
    "full": [FULL],
    "windowed": [WIDE],
    "three paged": [NARROW, FULL, WIDE],
    "few slots": [FEW_SLOTS],
    "slots": [SLOTS],
    "hybrid": [FULL, SLOTS],
    "windowed hybrid": [SLOTS, WIDE, Pool("slots", 1, 9)],
}


def beginnings(tokens):
    """A number for each count of leading tokens."""
    found = [0]
    for token in tokens:
        found.append(hash((found[-1], token)))
    return found


class Writer(Request):
    """Follows its text, whose first `prompt` tokens are given. It may break off on the way."""

    def __init__(self, text, prompt, first, fails_at):
        super().__init__(text[:prompt])
        self.text, self.position, self.fails_at = text, first, fails_at
        self.beginnings = beginnings(text)

    @property
    def first_wanted(self):
        return self.position

    def take(self, answers, rows):
        guesses = iter(self.draft)
        for _ in rows:
            self.position += 1
            if self.position == self.fails_at:
                raise RequestFailed("as planned")
            if self.position == len(self.tokens):
                self.tokens.append(self.text[self.position])
                self.done = len(self.tokens) == len(self.text)
                if self.done or self.tokens[-1] != next(guesses, None):
                    return


class Rig:
    """The scheduler's runner, embeddings and speculation in one."""

    stages = 3

    def __init__(self, pools, rng):
        sizes = {"logit_rows": LOGIT_ROWS, "replies": LOGIT_ROWS, "sequences": 1}
        config = SimpleNamespace(is_encoder=False, is_sparse=False)
        sizes |= {"step_rows": USUAL_STEP_ROWS, "long_rows": 0, "choosable": 1, "config": config}
        self.spec = SimpleNamespace(pools=pools, context=CONTEXT, **sizes)
        self.rng, self.memory, self.seen, self.holdings = rng, {}, Counter(), {}
        self.scheduler = Scheduler(self, self, LOGIT_ROWS, self)

    def of(self, runs):
        return runs

    def collect(self):
        return None

    def record(self, rows, seconds):
        pass

    def follow(self, step, runs):
        pass

    def forget(self, request):
        self.seen["evictions"] += not request.done

    def propose(self, requests, context, most_rows):
        spare = most_rows - len(requests)
        for request in requests:
            ahead = request.text[len(request.tokens) :][: min(self.rng.randrange(6), spare)]
            request.draft = [token if self.rng.random() < 0.8 else 9 for token in ahead]
            spare -= len(ahead)

    def submit(self, step, runs):
        assert 0 < len(step.positions) <= USUAL_STEP_ROWS
        assert len(step.wanted) <= LOGIT_ROWS
        assert len(step.positions) <= largest_step(self.spec, in_pipeline=True)
        owners = {request.lease: request for request in self.scheduler.requests}
        for index, (pool, table) in enumerate(zip(self.spec.pools, step.tables, strict=True)):
            assert NO_ID <= table.min() <= table.max() < pool.size
            reads, writes = [], []
            for number, run in enumerate(runs):
                rows, owner = step.sequences == number, owners[run.lease]
                states = owner.beginnings[: run.start + 1]
                for token in run.tokens:
                    states.append(hash((states[-1], token)))
                self.seen["guesses"] += len(owner.draft)
                if pool.kind == "slots":
                    read, written = self._slots(table[rows].tolist(), states, run.start)
                else:
                    read, written = self._pages(table[number].tolist(), states, run.start, pool)
                assert all(self.memory[index, place] == state for place, state in read.items())
                reads.append(read.keys() - written.keys())
                writes.append(written)
            everything = [place for written in writes for place in written]
            assert len(set(everything)) == len(everything)
            assert not any(read.intersection(everything) for read in reads)
            self.memory |= {(index, p): state for run in writes for p, state in run.items()}

    def _slots(self, table, states, start):
        source, targets = table[0][0], [target for _, target in table]
        assert (source == NO_ID) == (start == 0)
        assert targets[-1] != NO_ID
        kept = [slot for slot in targets if slot != NO_ID]
        assert len(set(kept)) == len(kept)
        assert source not in kept[:-1]
        written = dict(zip(targets, states[start + 1 :], strict=True))
        written.pop(NO_ID, None)
        return {source: states[start]} if start else {}, written

    def _pages(self, table, states, start, pool):
        first = max(start + 1 - pool.window, 0) if pool.window else 0
        assert NO_ID not in table[first // PAGE : (len(states) - 2) // PAGE + 1]
        ends = [p for p in range(first, start) if p in (first, start - 1) or p % PAGE == PAGE - 1]
        return tuple(
            {(table[p // PAGE], p % PAGE): states[p + 1] for p in positions}
            for positions in (ends, range(start, len(states) - 1))
        )


def random_writer(rng, texts):
    known = rng.choice(texts[-6:])
    prompt = known[: rng.choice([len(known), rng.randrange(len(known))])][: CONTEXT - 300]
    prompt += rng.choices(range(3), k=rng.choice([1, 40, 130]))
    texts.append(text := prompt + rng.choices(range(3), k=rng.choice([1, 20, 140])))
    first = len(prompt) - 1 if rng.random() < 0.9 else max(len(prompt) - 30, 0)
    writer = Writer(text, len(prompt), first, rng.randrange(8 * len(text)))
    writer.shares_prefix = rng.random() < 0.9
    return writer


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2, 3))])
def test_every_row_finds_the_state_of_its_own_text(model, seed):
    rng = random.Random(seed)
    rig, writers = Rig(MODELS[model], rng), []
    scheduler, texts = rig.scheduler, [rng.choices(range(3), k=300) for _ in range(2)]
    while len(writers) < 100 or scheduler.requests:
        if len(writers) < 100 and (not scheduler.requests or rng.random() < 0.02):
            for _ in range(rng.choice([1, 1, 3, 12])):
                writers.append(random_writer(rng, texts))
                scheduler.add(writers[-1])
        scheduler.step()
        if scheduler.requests and rng.random() < 0.005:
            (cancelled := rng.choice(scheduler.requests)).done = True
            scheduler.remove(cancelled)
    assert sum(writer.tokens == writer.text for writer in writers) > 70
    assert any(writer.reused_tokens for writer in writers)
    assert rig.seen["guesses"]
    assert rig.seen["evictions"] or not any(pool.kind == "pages" for pool in MODELS[model])
    assert scheduler.pools.used_share == 0
