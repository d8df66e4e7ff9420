"""An open context shrinks when a node finds no room for a plan that its offer allowed."""

import json
import logging

import pytest
from msgspec.structs import replace

from dllama.cli import main
from dllama.cluster.decision import Decider
from dllama.errors import DllamaError, NoRoom
from dllama.library.write import write_gguf
from dllama.models.synthetic import random_checkpoint
from dllama.node import automatic
from dllama.plan.survey import Speed
from support.clusters import (
    CPU_ONLY,
    MODEL,
    PROMPT,
    REPLY_TOKENS,
    SMALL,
    before_call,
    engine_on,
    eventually,
    nodes,
    reply,
)
from support.workers import Worker, dllama, patched, settling

SHORT_PROMPT = PROMPT[:100]


def full_above(context, **settings):
    program = settling(f"if spec.context > {context}: raise NoRoom('its card is full')")
    return Worker(*CPU_ONLY, program=program, **settings)


def root_is_full_above(monkeypatch, context, alone=False):
    settle = automatic.settle

    def settle_tightly(devices, spec, shard):
        if spec.context > context and (shard == spec.whole or not alone):
            raise NoRoom("its card is full")
        return settle(devices, spec, shard)

    monkeypatch.setattr(automatic, "settle", settle_tightly)


@pytest.fixture(scope="module")
def cramped():
    with full_above(256) as worker:
        yield worker.address


def assert_answers_as_one_node(engine):
    with engine_on([]) as alone:
        expected = list(reply(alone, SHORT_PROMPT))
    assert list(reply(engine, SHORT_PROMPT)) == expected and len(expected) == REPLY_TOKENS


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_a_full_worker_halves_it_until_it_has_room(cramped, split, caplog):
    caplog.set_level(logging.INFO)
    with engine_on([cramped], split=split) as engine:
        assert f"with a context of 256: worker {cramped}: its card is full" in caplog.text
        assert (engine.context, nodes(engine)) == (256, {"root", cramped})
        assert not engine.health.causes()
        assert_answers_as_one_node(engine)


def test_a_context_that_was_asked_for_is_refused_in_the_workers_words(cramped):
    with pytest.raises(DllamaError, match=f"worker {cramped}: its card is full"):
        engine_on([cramped], max_seq_len=512)


def test_a_worker_that_is_not_needed_may_not_cost_a_useful_context(cramped):
    with engine_on([cramped], min_workers=0) as engine:
        assert (engine.context, nodes(engine)) == (1024, {"root"})
        assert engine.health.causes() == [f"worker {cramped} failed: its card is full"]
    with engine_on([cramped], min_workers=1) as engine:
        assert (engine.context, nodes(engine)) == (256, {"root", cramped})


def test_a_worker_that_is_not_needed_may_shorten_a_long_context_to_4096():
    model = random_checkpoint("long", replace(SMALL, context=12288).config(), "f32")
    with full_above(4096) as worker, engine_on([worker.address], model, min_workers=0) as engine:
        assert (engine.context, nodes(engine)) == (4096, {"root", worker.address})


def test_a_full_worker_is_needed_however_often_it_has_declined(monkeypatch):
    root_is_full_above(monkeypatch, 0, alone=True)
    program = settling("if spec.context > 512 and len(shard.layers) > 2: raise NoRoom('full')")
    with (
        Worker(*CPU_ONLY, program=program) as full,
        Worker(*CPU_ONLY) as other,
        engine_on([full.address, other.address], split="pipeline", timeout=2) as engine,
    ):
        assert engine.context == 1024
        other.process.kill()
        list(reply(engine, SHORT_PROMPT))
        for _ in range(3):
            engine.restart()
            assert (engine.context, nodes(engine)) == (512, {"root", full.address})


def test_logits_give_way_first_and_come_back_with_a_new_cut(caplog):
    caplog.set_level(logging.INFO)
    program = settling("if not spec.few_logits: raise NoRoom('its card is full')")
    with (
        Worker(*CPU_ONLY, program=program) as worker,
        engine_on([worker.address], timeout=1) as engine,
    ):
        assert engine.context == 1024 and engine.runner.spec.few_logits
        assert f"worker {worker.address}: its card is full" in caplog.text
        worker.process.kill()
        assert_answers_as_one_node(engine)
        assert nodes(engine) == {"root"} and not engine.runner.spec.few_logits


def test_a_root_that_has_no_room_to_be_timed_is_timed_with_less(monkeypatch):
    def time_tightly(devices, spec):
        if spec.context > 512:
            raise NoRoom("its card is full")
        return Speed(1e9, 1e9)

    monkeypatch.setattr(automatic, "node_speed", time_tightly)
    with Worker(*CPU_ONLY, program=settling()) as worker:
        for least in (None, 0):
            with engine_on([worker.address], split="auto", min_workers=least) as engine:
                assert engine.context == 512


def test_a_root_that_has_room_with_few_logits_can_be_timed(monkeypatch):
    def time_tightly(devices, spec):
        if not spec.few_logits:
            raise NoRoom("its card is full")
        return Speed(1e9, 1e9)

    monkeypatch.setattr(automatic, "node_speed", time_tightly)
    with (
        Worker(*CPU_ONLY, program=settling()) as worker,
        engine_on([worker.address], split="auto") as engine,
    ):
        assert engine.context == 1024


def test_the_context_is_whole_again_once_the_same_nodes_have_room(monkeypatch):
    with Worker(*CPU_ONLY) as worker, engine_on([worker.address], timeout=1) as engine:
        with monkeypatch.context() as while_full:
            root_is_full_above(while_full, 512)
            worker.process.kill()
            list(reply(engine, SHORT_PROMPT))
        assert engine.context == 512
        engine.restart()
        assert (engine.context, nodes(engine)) == (1024, {"root"})


def test_the_context_is_whole_again_without_the_worker_that_was_full(monkeypatch):
    with full_above(512) as worker:
        before_call(monkeypatch, Decider, "give_way", 2, worker.process.kill)
        with engine_on([worker.address], timeout=1) as engine:
            assert (engine.context, nodes(engine)) == (1024, {"root"})


def test_a_worker_gives_way_if_its_memory_has_gone_since_its_offer():
    program = patched(
        "from dllama.cluster import worker",
        "from msgspec.structs import replace",
        "real = worker.footprint",
        "worker.footprint = lambda spec, shard: real(",
        "    replace(spec, sequences=1 << 30) if spec.context > 512 else spec, shard)",
    )
    with Worker(*CPU_ONLY, program=program) as worker, engine_on([worker.address]) as engine:
        assert (engine.context, nodes(engine)) == (512, {"root", worker.address})


@pytest.mark.slow
@pytest.mark.parametrize("full", ["root", "worker", "newcomer"])
def test_a_later_worker_neither_breaks_nor_shortens_a_loaded_context(monkeypatch, full):
    if full == "root":
        root_is_full_above(monkeypatch, 512)
    with Worker(*CPU_ONLY) as absent:
        late, port = absent.address, absent.port
    with (
        full_above(512 if full == "worker" else 1024) as first,
        engine_on([first.address, late], min_workers=1, timeout=2) as engine,
    ):
        assert engine.context == (context := 1024 if full == "newcomer" else 512)
        with full_above(256 if full == "newcomer" else 1024, port=port):

            def has_been_tried():
                assert_answers_as_one_node(engine)
                return late in nodes(engine) or "card is full" in str(engine.health.causes())

            eventually(has_been_tried)
            joined = {late} if full != "newcomer" else set()
            assert (engine.context, nodes(engine)) == (context, {"root", first.address, *joined})


def test_plan_shows_the_context_that_a_run_would_get(cramped, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(automatic, "node_speed", lambda *_: Speed(1e9, 1e9))
    write_gguf(MODEL, path := tmp_path / "model.gguf")
    flags = "--model", path, "--nthreads", 1, *CPU_ONLY, "--json"
    contexts = []
    both = "--workers", cramped, "--split", "pipeline"
    for more in ((), both, (*both, "--min-workers", 0), (*both, "--min-workers", 1)):
        main.run([*map(str, ("plan", *flags, *more))])
        contexts.append(json.loads(capsys.readouterr().out)["context"])
    assert contexts == [1024, 256, 1024, 256]


def test_plan_refuses_the_shares_that_a_run_would():
    flags = "--shape", "1b", "--max-seq-len", 256, "--split", "tensor", "--shares", "1,9", *CPU_ONLY
    with Worker(*CPU_ONLY, "--max-memory", "600M") as worker:
        done = dllama("plan", *flags, "--workers", worker.address, "--min-workers", 1)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{worker.address} is " in done.stderr and "MiB short" in done.stderr


@pytest.mark.slow
def test_a_full_root_waits_for_a_worker_that_is_still_busy_with_the_first_plan(monkeypatch):
    root_is_full_above(monkeypatch, 512)
    slow = settling("time.sleep(3 * (spec.context > 512 and not spec.few_logits))")
    with (
        Worker(*CPU_ONLY, program=slow) as worker,
        engine_on([worker.address], timeout=2) as engine,
    ):
        assert (engine.context, nodes(engine)) == (512, {"root", worker.address})
        assert_answers_as_one_node(engine)
