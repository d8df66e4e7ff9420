"""Real nodes whose experts are cut inside K-quant blocks."""

import logging
from functools import cache

import numpy as np
import pytest
from msgspec.structs import replace

from dllama.cluster import decision
from dllama.errors import DllamaError
from dllama.models.blocks.mixture import Mixture
from dllama.models.synthetic import random_checkpoint
from dllama.plan import quartering
from dllama.plan.survey import Capacity
from support.clusters import CPU_ONLY, PROMPT, SMALL, engine_on, nodes, reply
from support.variants_vulkan import require_vulkan
from support.workers import Worker, misbehaving, settling

DENSE = replace(SMALL, dim=256, head_dim=32, rope=replace(SMALL.rope, dims=32)).config()
LAYER = DENSE.layers[0][0], Mixture(hidden=256, experts=4, active=2, shared=256)
DOWNS = "q4_k", "q5_k", "q6_k"
MODEL = random_checkpoint(
    "quarters",
    replace(DENSE, layers=(LAYER,) * 3),
    lambda name: DOWNS[int(name[4])] if "ffn_down" in name else "q8_0",
)
EXACT = {"buffer_float_type": "f32"}
TEXT = PROMPT[:40]


@cache
def lone():
    with engine_on([], MODEL, **EXACT) as engine:
        return np.vstack([rows.copy() for rows in engine.score(TEXT, 0)]), list(reply(engine, TEXT))


def test_the_logits_are_one_nodes_and_the_cache_tells_quarters_from_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("DLLAMA_CACHE", str(tmp_path))
    sent = []
    with Worker(*CPU_ONLY) as worker:
        for shares, in_quarters in (("1,3", True), ("2,3", False), ("1,1", True), ("1,3", True)):
            with engine_on([worker.address], MODEL, shares=shares, **EXACT) as engine:
                assert engine.runner.spec.in_quarters == in_quarters
                logits = np.vstack([rows.copy() for rows in engine.score(TEXT, 0)])
                assert abs(logits - lone()[0]).max() < 1e-4 * abs(lone()[0]).max()
                sent.append(engine.runner.weight_bytes_sent)
    assert min(sent[:3]) > sent[3] == 0


def test_the_root_keeps_its_quarters_when_a_worker_is_loaded_again():
    with (
        Worker(*CPU_ONLY, program=misbehaving(5, "raise MemoryError")) as worker,
        engine_on([worker.address], MODEL, **EXACT) as engine,
    ):
        assert list(reply(engine, TEXT)) == lone()[1]
        assert engine.runner.spec.in_quarters
        assert nodes(engine) - engine.runner.kept == {worker.address}


def test_a_worker_without_room_for_quarters_costs_only_those(caplog):
    caplog.set_level(logging.INFO)
    program = settling("if spec.in_quarters: raise NoRoom('it is a little short')")
    with (
        Worker(*CPU_ONLY, program=program) as worker,
        engine_on([worker.address], MODEL, **EXACT) as engine,
    ):
        engine.restart()
        spec = engine.runner.spec
        assert not (spec.in_quarters or spec.few_logits) and spec.context == SMALL.context
        assert engine.runner.kept == {"root", worker.address}
        assert list(reply(engine, TEXT)) == lone()[1]
    (line,) = (line for line in caplog.messages if line.startswith("Planning again"))
    assert "with experts in whole blocks" in line


@pytest.mark.slow
def test_a_worker_with_a_gpu_gets_whole_blocks_and_refuses_quarters(monkeypatch):
    require_vulkan()

    def as_if_on_cpus(spec, plan, shards, _capacities):
        return quartering.quartered(
            spec, plan, shards, [Capacity(1 << 40, 1 << 40, cpu_threads=1)] * 2
        )

    with Worker("--accelerator", 1) as worker:
        with engine_on([worker.address], MODEL, **EXACT) as engine:
            assert not engine.runner.spec.in_quarters
            assert list(reply(engine, TEXT)) == lone()[1]
        monkeypatch.setattr(decision, "quartered", as_if_on_cpus)
        with pytest.raises(DllamaError, match="a GPU cannot hold quarters"):
            engine_on([worker.address], MODEL, **EXACT)
