"""Many requests in one engine: each gets what it would get alone."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dllama.engine.sampling import Sampler, Sampling
from dllama.errors import ContextFull, DllamaError, RequestFailed, UsageError, WorkerLost
from dllama.node.stored_rows import StoredRows
from dllama.plan.footprint import footprint
from dllama.plan.survey import Capacity
from support.engines import (
    random_engine,
    random_prompt,
    record_steps,
    request_for,
    run_together,
    tiny_engine,
)
from support.graphs import worst_row_error
from support.shapes import SMALL
from support.tiny_models import LATER_NAMES, slow
from support.variants_vulkan import require_vulkan
from support.workers import running_workers

LENGTHS = (1, 150, 7, 64, 65, 200, 33, 128)
SAMPLINGS = ({"temperature": 0}, {}, {"top_p": 1, "temperature": 2}, {"presence_penalty": 1})


def crowd(engine):
    return [
        request_for(engine, random_prompt(length, seed), 40, **SAMPLINGS[seed % 4])
        for seed, length in enumerate(LENGTHS)
    ]


def alone(name):
    with tiny_engine(name) as engine:
        return [run_together(engine, [request])[0] for request in crowd(engine)]


def test_generation_follows_the_logits_of_a_fresh_context():
    with tiny_engine() as engine:
        request = request_for(engine, random_prompt(70), 30, temperature=1.5)
        tokens = run_together(engine, [request])[0]
        logits = np.concatenate(list(engine.score(tokens)))
    sampler = Sampler(Sampling(temperature=1.5, seed=1))
    assert tokens[70:] == [sampler.from_logits(tokens[:n], logits[n - 1]) for n in range(70, 100)]


@pytest.mark.parametrize("name", ["llama", "gemma3", "mistral", "qwen3-moe"])
@pytest.mark.parametrize("contexts", [8, 2, 1])
def test_a_crowd_gets_the_replies_of_lone_users_even_when_pages_run_out(name, contexts):
    with tiny_engine(name, kv_contexts=contexts) as engine:
        steps = record_steps(engine)
        assert run_together(engine, crowd(engine)) == alone(name)
        assert engine.scheduler.pools.used_share == 0
    assert max(table.max() for step in steps for table in step.tables) < 4 * contexts
    if contexts == 8:
        assert max(len(step.tables[0]) for step in steps) == 8
        assert len(steps) < 50


@pytest.mark.parametrize("name", slow(LATER_NAMES))
def test_every_later_family_batches_and_reuses_a_prefix(name):
    turns = [random_prompt(150), random_prompt(150) + random_prompt(40, seed=1)]
    with tiny_engine(name) as engine:
        expected = run_together(engine, [request_for(engine, turns[1], 20)])
    with tiny_engine(name, kv_contexts=2) as engine:
        assert run_together(engine, crowd(engine)) == alone(name)
        run_together(engine, [request_for(engine, turns[0], 1)])
        assert run_together(engine, [second := request_for(engine, turns[1], 20)]) == expected
    assert second.reused_tokens == 128


@pytest.mark.parametrize("share", ["1/2", "1"])
@pytest.mark.slow
def test_a_crowd_on_a_gpu(share, no_first_use_check):
    require_vulkan()
    with tiny_engine(accelerator=share, kv_contexts=3) as engine:
        assert run_together(engine, crowd(engine)) == alone("llama")


def test_a_crowd_on_a_cluster():
    with running_workers(1, "--accelerator", "0") as (worker,):
        for split in ("tensor", "pipeline"):
            with tiny_engine(workers=worker.address, split=split, kv_contexts=3) as engine:
                assert run_together(engine, crowd(engine)) == alone("llama")


@pytest.mark.parametrize("prompt", [["a", "b"], [1.5], None])
def test_what_is_no_prompt_is_the_callers_mistake(prompt):
    with tiny_engine() as engine, pytest.raises(UsageError, match="one text, or a list of token"):
        request_for(engine, prompt, 1)


def test_no_more_run_at_once_than_asked():
    with tiny_engine(kv_contexts=8, parallel=3) as engine:
        steps = record_steps(engine)
        assert run_together(engine, crowd(engine)) == alone("llama")
    assert max(len(step.tables[0]) for step in steps) == 3


def test_threads_share_an_engine():
    with tiny_engine(kv_contexts=4) as engine, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda request: list(engine.tokens(request)), crowd(engine)))
    assert replies == [tokens[n:] for tokens, n in zip(alone("llama"), LENGTHS, strict=True)]


def test_a_reply_goes_on_and_a_short_prompt_starts_beside_long_prompts():
    with tiny_engine(kv_contexts=8) as engine:
        engine.add(talking := request_for(engine, [5], 100))
        engine.step()
        long = [request_for(engine, random_prompt(250, seed), 1) for seed in range(3)]
        for request in [*long, short := request_for(engine, random_prompt(20), 1)]:
            engine.add(request)
        engine.step()
        assert (talking.generated, short.generated, long[-1].generated) == (2, 1, 0)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_prompt_sent_many_times_at_once_is_computed_once(name):
    with tiny_engine(name, kv_contexts=4) as engine:
        requests = [request_for(engine, random_prompt(200), 9) for _ in range(4)]
        first, *others = run_together(engine, requests)
    assert [request.reused_tokens for request in requests] == [0, 192, 192, 192]
    assert others == [first] * 3


def test_a_cancelled_request_frees_its_pages_and_disturbs_nobody():
    with tiny_engine(kv_contexts=2) as engine:
        requests = crowd(engine)
        for request in requests:
            engine.add(request)
        engine.step()
        for cancelled in requests[1::2]:
            engine.remove(cancelled)
        run_together(engine, [])
        assert [request.tokens for request in requests[::2]] == alone("llama")[::2]
        assert engine.scheduler.pools.used_share == 0


def test_a_reply_ends_at_its_limit_its_end_token_or_the_context():
    with tiny_engine(kv_contexts=4) as engine:
        end = {min(engine.tokenizer.end_ids): 100}
        requests = [
            request_for(engine, [5], 0),
            request_for(engine, [5], 3),
            engine.continuation([5], Sampling(logit_bias=end), None, ignore_eos=False),
            request_for(engine, random_prompt(250), None),
        ]
        run_together(engine, requests)
        with pytest.raises(ContextFull, match=r"257 tokens .* holds 256"):
            request_for(engine, [5] * 257, 1)
    ends = [(request.generated, request.finish_reason) for request in requests]
    assert ends == [(0, "length"), (3, "length"), (1, "stop"), (7, "context")]


def test_logprobs_are_those_of_the_whole_logits():
    with tiny_engine() as engine:
        request = request_for(engine, random_prompt(140), 5, temperature=0.3)
        request.record_logprobs(3, prompt_too=True)
        tokens = run_together(engine, [request])[0]
        logits = np.concatenate(list(engine.score(tokens)))[:, : engine.checkpoint.choosable]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert list(request.logprobs) == list(range(1, 145))
    for position, (chosen, best) in request.logprobs.items():
        assert chosen == pytest.approx(expected[position - 1, tokens[position]], abs=1e-3)
        assert [token for token, _ in best] == np.argsort(-expected[position - 1])[:3].tolist()


def test_logits_that_are_not_finite_fail_that_request_alone():
    with tiny_engine(kv_contexts=2) as engine:
        submit = engine.runner.submit

        def poisoned(step, embeddings):
            x = embeddings.values()
            x[step.positions == 99] = np.nan
            submit(step, StoredRows.of(x))

        engine.runner.submit = poisoned
        engine.add(healthy := crowd(engine)[0])
        with pytest.raises(RequestFailed, match="not finite"):
            list(engine.tokens(request_for(engine, random_prompt(90), 20)))
        run_together(engine, [])
    assert healthy.tokens == alone("llama")[0]


def test_replies_go_on_unchanged_after_a_restart():
    with tiny_engine(kv_contexts=4) as engine:
        requests = crowd(engine)
        for request in requests:
            engine.add(request)
        for _ in range(10):
            engine.step()

        def lost():
            raise WorkerLost("here", "is gone")

        engine.runner.collect = lost
        run_together(engine, [])
    assert [request.tokens for request in requests] == alone("llama")


def test_a_failed_restart_leaves_no_request_behind(monkeypatch):
    def refuse():
        raise DllamaError("no room")

    with tiny_engine() as engine:
        monkeypatch.setattr(type(engine._source), "has_returned_worker", lambda _: True)
        monkeypatch.setattr(type(engine._source), "start", lambda _: refuse())
        with pytest.raises(DllamaError, match="no room"):
            list(engine.tokens(request_for(engine, [5], 3)))
        assert not engine.scheduler.requests


def test_ctrl_c_waits_for_the_step_and_leaves_the_engine_usable():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with tiny_engine() as engine:
        submit, request = engine.runner.submit, request_for(engine, [5], 9)
        engine.runner.submit = lambda *step: (signal.raise_signal(signal.SIGINT), submit(*step))
        with pytest.raises(KeyboardInterrupt):
            list(engine.tokens(request))
        assert request.generated == 1
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
        engine.runner.submit = submit
        assert len(list(engine.tokens(request_for(engine, [5], 9)))) == 9


def test_tight_memory_scores_a_text_in_shorter_steps_and_keeps_the_context(monkeypatch):
    def scored():
        with random_engine(SMALL.config(), parallel=1) as engine:
            steps = record_steps(engine)
            logits = np.concatenate(list(engine.score(random_prompt(20), 0)))
            return engine.runner.spec, [len(step.wanted) for step in steps], logits

    spec, wanted, expected = scored()
    room = footprint(spec, spec.whole).memory - 1
    monkeypatch.setattr("dllama.node.automatic.capacity", lambda *_: Capacity(room, room))
    tight, fewer, found = scored()
    assert (wanted, fewer, tight.context) == ([20], [8, 8, 4], spec.context)
    assert worst_row_error(found, expected) < 1e-4
