"""What a new plan keeps, whom it spares, and a start with some of the workers."""

import socket
from contextlib import ExitStack

import pytest

from dllama.cluster.decision import Decider, Decision
from dllama.engine.options import Options
from dllama.engine.setup import model_spec
from dllama.errors import DllamaError, UsageError
from dllama.node import probe
from dllama.plan.cut import cut_model
from dllama.plan.fitting import Plan
from support.clusters import (
    CPU_ONLY,
    HEAVY_MODEL,
    MODEL,
    PROMPT,
    engine_on,
    eventually,
    lone_reply,
    nodes,
    reply,
)
from support.engines import request_for
from support.workers import Worker

UNCACHED = (*CPU_ONLY, "--cache-size", 0)


@pytest.fixture(scope="module")
def steady():
    with Worker(*CPU_ONLY) as worker:
        yield worker.address


@pytest.fixture
def latecomer():
    """An address at which nobody listens, and what starts a worker there."""
    with ExitStack() as stack:
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        yield f"127.0.0.1:{port}", lambda: stack.enter_context(Worker(*CPU_ONLY, port=port))


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
@pytest.mark.parametrize("lost", "bcd")
def test_the_first_plans_to_be_weighed_after_a_loss_move_only_one_node(split, lost):
    spec, names = model_spec(MODEL, Options()), list("abcd")
    plan = Plan(split, (0.25,) * 4)
    last = Decision(names, [], plan, spec, cut_model(spec, split, plan.shares), None)
    decider = Decider(spec, None, None)
    decider.loaded(last)
    names = [name for name in names if name != lost]
    heirs = list(decider._heirs(names))
    assert heirs
    for heir in heirs:
        shards = cut_model(spec, heir.split, heir.shares)
        assert sum(shard != last.held[n] for n, shard in zip(names, shards, strict=True)) == 1


def test_a_root_with_no_share_is_not_timed_and_gets_none_after_a_loss(monkeypatch, steady):
    monkeypatch.setattr(probe, "miniature", lambda *_: pytest.fail("the root was timed"))
    with Worker(*CPU_ONLY) as other:
        flags = {"shares": "0,1,1", "split": "auto", "timeout": 2}
        with engine_on([steady, other.address], **flags) as engine:
            assert nodes(engine) == {steady, other.address}
            other.process.kill()
            assert list(reply(engine)) == lone_reply()
            assert nodes(engine) == {steady}


def test_min_workers_starts_without_one_and_takes_it_when_it_comes(steady, latecomer):
    late, start = latecomer
    with engine_on([late, steady], min_workers=1, timeout=2) as engine:
        assert nodes(engine) == {"root", steady}
        assert engine.health.causes() == [f"worker {late} does not answer"]
        start()
        eventually(engine.take_back_workers)
        assert list(reply(engine)) == lone_reply()
        assert nodes(engine) == {"root", steady, late}


@pytest.mark.slow
def test_a_newcomer_that_gets_no_share_costs_no_weights_and_no_cached_state(steady, latecomer):
    late, start = latecomer
    with engine_on([steady, late], min_workers=1, shares="1,1,0", timeout=2) as engine:
        list(reply(engine))
        start()
        eventually(engine.take_back_workers)
        assert engine.health.workers[late].state == "spare"
        assert (engine.runner.kept, engine.runner.weight_bytes_sent) == ({"root", steady}, 0)
        again = request_for(engine, PROMPT, len(lone_reply()), temperature=1.0)
        assert list(engine.tokens(again)) == lone_reply()
        assert again.reused_tokens == 576


def test_min_workers_waits_no_longer_than_it_is_told_to(latecomer):
    late, _ = latecomer
    cause = f"worker {late} does not answer; --min-workers is 1, and 0 answered .*--max-wait"
    with pytest.raises(DllamaError, match=cause) as failure:
        engine_on([late], min_workers=1, max_wait=0.5, timeout=1)
    assert not isinstance(failure.value, UsageError)


def test_min_workers_keeps_to_the_shares_when_all_are_there():
    with (
        Worker(*CPU_ONLY, "--max-memory", "1k") as worker,
        pytest.raises(DllamaError, match="short"),
    ):
        engine_on([worker.address], min_workers=1, max_wait=0, shares="0,1")


@pytest.mark.parametrize(("listed", "cause"), [([], "needs --workers"), (["127.0.0.1:1"], "more")])
def test_min_workers_that_can_never_be_met(listed, cause):
    with pytest.raises(UsageError, match=f"--min-workers.*{cause}"):
        engine_on(listed, min_workers=2)


@pytest.mark.slow
def test_survivors_hold_their_shards_while_the_model_does_not_fit(monkeypatch):
    """Neither worker can hold the model alone, and neither has a cache to load from."""
    small = *UNCACHED, "--max-memory", "150M"
    flags = {"max_memory": "1k", "max_seq_len": 64, "shares": "0,1,1", "min_workers": 0}
    with ExitStack() as stack:
        kept, lost = (stack.enter_context(Worker(*small)) for _ in range(2))
        addresses = [kept.address, lost.address]
        engine = stack.enter_context(engine_on(addresses, HEAVY_MODEL, timeout=2, **flags))
        whole, tell, troubles = engine.runner.weight_bytes_sent, engine.health.tell, []

        def return_once_missed(text, *level):
            tell(text, *level)
            if text.startswith("Waiting"):
                troubles.append(text)
                stack.enter_context(Worker(*small, port=lost.port))

        monkeypatch.setattr(engine.health, "tell", return_once_missed)
        lost.process.kill()
        assert list(reply(engine, PROMPT[:8])) == lone_reply(model_is_heavy=True)
        assert engine.runner.kept == {kept.address}
        assert engine.runner.weight_bytes_sent == whole // 2
    (trouble,) = troubles
    assert "does not fit" in trouble and "short" in trouble
