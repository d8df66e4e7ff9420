"""An open context shrinks when a node finds no room for a plan that its offer allowed."""

import json

import pytest

from dllama.cli import main
from dllama.errors import DllamaError, NoRoom
from dllama.library.write import write_gguf
from dllama.node import automatic
from dllama.plan.survey import Speed
from support.clusters import CPU_ONLY, MODEL, PROMPT, REPLY_TOKENS, engine_on, nodes, reply
from support.workers import Worker, patched

SHORT_PROMPT = PROMPT[:100]


def settling(*lines):
    return patched(
        "import time; from dllama.errors import NoRoom; from dllama.node import automatic",
        "from dllama.plan.survey import Speed",
        "settle, automatic.node_speed = automatic.settle, lambda *_: Speed(1e9, 1e9)",
        "def settle_oddly(devices, spec, shard):",
        *(f"    {line}" for line in lines),
        "    return settle(devices, spec, shard)",
        "automatic.settle = settle_oddly",
    )


@pytest.fixture(scope="module")
def cramped():
    program = settling("if spec.context > 256: raise NoRoom('its card is full')")
    with Worker(*CPU_ONLY, program=program) as worker:
        yield worker.address


def assert_answers_as_one_node(engine):
    with engine_on([]) as alone:
        expected = list(reply(alone, SHORT_PROMPT))
    assert list(reply(engine, SHORT_PROMPT)) == expected and len(expected) == REPLY_TOKENS


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_a_full_worker_halves_it_until_it_has_room(cramped, split):
    with engine_on([cramped], split=split) as engine:
        assert (engine.context, nodes(engine)) == (256, {"root", cramped})
        assert not engine.health.causes()
        assert_answers_as_one_node(engine)


def test_a_context_that_was_asked_for_is_refused_in_the_workers_words(cramped):
    with pytest.raises(DllamaError, match=f"worker {cramped}: its card is full"):
        engine_on([cramped], max_seq_len=512)


def test_plan_shows_the_context_that_a_run_would_get(cramped, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(automatic, "node_speed", lambda *_: Speed(1e9, 1e9))
    write_gguf(MODEL, path := tmp_path / "model.gguf")
    flags = "--model", path, "--nthreads", 1, *CPU_ONLY, "--json"
    contexts = []
    for more in ((), ("--workers", cramped, "--split", "pipeline")):
        main.run([*map(str, ("plan", *flags, *more))])
        contexts.append(json.loads(capsys.readouterr().out)["context"])
    assert contexts == [1024, 256]


@pytest.mark.slow
def test_a_full_root_waits_for_a_worker_that_is_still_busy_with_the_first_plan(monkeypatch):
    settle = automatic.settle

    def settle_tightly(devices, spec, shard):
        if spec.context > 512:
            raise NoRoom("its card is full")
        return settle(devices, spec, shard)

    monkeypatch.setattr(automatic, "settle", settle_tightly)
    slow = settling("time.sleep(3 * (spec.context > 512))")
    with (
        Worker(*CPU_ONLY, program=slow) as worker,
        engine_on([worker.address], timeout=2) as engine,
    ):
        assert (engine.context, nodes(engine)) == (512, {"root", worker.address})
        assert_answers_as_one_node(engine)
