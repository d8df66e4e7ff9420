"""Long steps, whose micro-batches overlap their all-reduces, compute what one node does."""

import sys

import numpy as np
import pytest
from msgspec.structs import replace

from dllama.backends.cpu.program import Bound
from dllama.cluster import decision, mesh
from dllama.cluster.exchange import Exchange
from dllama.cluster.keys import new_key
from dllama.cluster.root import Root
from dllama.models.synthetic import random_checkpoint
from dllama.node.devices import Devices, list_gpus
from dllama.node.node import Node
from support.clusters import CPU_ONLY, PROMPT, SMALL, engine_on, lone_reply, reply
from support.engines import random_prompt, request_for, run_together
from support.graphs import worst_row_error
from support.shapes import SHAPES
from support.variants_offload import DRIVERS, require_driver
from support.variants_vulkan import assert_nothing_invalid, require_vulkan
from support.workers import running_workers

_WIDE = replace(SMALL, dim=512, layers=2)  # enough for three nodes to scatter a micro-batch
WIDE = _WIDE.config()
CONFIGS = {
    "plain": WIDE,
    "work after the sum": replace(_WIDE, out_bias=True, post_norms=True).config(),
    "window": replace(_WIDE, window=64, windowed_layers=(0,)).config(),
    "experts": replace(_WIDE, experts=4, active_experts=2).config(),
    "experts cut within a block": replace(_WIDE, hidden=16, experts=48, active_experts=4).config(),
    **{name: replace(config, dim=512, vocab=512) for name, config in SHAPES.items()},
}


@pytest.fixture(scope="module")
def workers():
    with running_workers(2, *CPU_ONLY, "--cache-size", 0) as started:
        yield [worker.address for worker in started]


def outcome(addresses, config, **flags):
    """Steps of two, three and four micro-batches; with sequences that end inside one, too."""
    with engine_on(addresses, random_checkpoint("wide", config, "f32"), **flags) as engine:
        logits = np.vstack(list(engine.score(random_prompt(270), first=200)))
        prompts = [random_prompt(length, seed=length) for length in (40, 300, 570)]
        requests = [request_for(engine, prompt, 3, temperature=1.0) for prompt in prompts]
        return logits, run_together(engine, requests)


def assert_same(addresses, config, **flags):
    (expected, replies), found = outcome([], config), outcome(addresses, config, **flags)
    assert worst_row_error(found[0], expected) < 1e-4
    assert found[1] == replies


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", CONFIGS)
def test_micro_batches_change_nothing(workers, name, count):
    assert_same(workers[:count], CONFIGS[name])


@pytest.mark.skipif(sys.platform == "win32", reason="there is no courier")
@pytest.mark.parametrize("name", CONFIGS)
def test_a_root_without_a_courier_gets_the_same_bits_from_workers_with_one(
    workers, name, monkeypatch
):
    def logits():
        model = random_checkpoint("wide", CONFIGS[name], "f32")
        with engine_on(workers, model, buffer_float_type="q80") as engine:
            scores = np.vstack(list(engine.score(random_prompt(9), first=1)))
            return scores, list(reply(engine, PROMPT[:5]))

    carried, carry = [], Exchange.carry
    monkeypatch.setattr(Exchange, "carry", lambda *a: (carried.append(len(a[1])), carry(*a)))
    expected, tokens = logits()
    assert max(carried) >= len(CONFIGS[name].sublayers)
    carried.clear()
    monkeypatch.setattr(mesh, "zmq_functions", lambda: None)
    found, again = logits()
    assert np.array_equal(found, expected) and again == tokens and not carried


def test_encryption_leaves_lent_messages_as_they_are(tmp_path):
    (key := tmp_path / "key").write_text(new_key())
    with running_workers(2, *CPU_ONLY, "--cache-size", 0, "--key-file", key) as keyed:
        assert_same([worker.address for worker in keyed], WIDE, key_file=key)


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["vulkan", *DRIVERS])
def test_micro_batches_on_a_node_with_a_gpu(workers, driver, no_first_use_check):
    require_vulkan() if driver == "vulkan" else require_driver(driver)
    model = random_checkpoint("short", replace(SMALL, layers=2).config(), "f32")

    def logits(addresses, **flags):
        with engine_on(addresses, model, **flags) as engine:
            return np.vstack(list(engine.score(random_prompt(257), first=254)))

    found = logits(workers[:1], accelerator="1/8", gpu_driver=driver)
    assert worst_row_error(found, logits([])) < 1e-4
    assert_nothing_invalid()


@pytest.mark.slow
def test_a_node_with_two_gpus_and_a_worker(workers, monkeypatch, no_first_use_check):
    require_vulkan()
    twice = (list_gpus("vulkan")[0],) * 2
    with engine_on([]) as engine:
        expected = list(reply(engine, PROMPT[:8]))
    monkeypatch.setattr(Devices, "find", lambda options: Devices(options, twice, demanded=True))
    with engine_on(workers[:1], accelerator="2/3") as engine:
        assert len(engine.runner.holdings["root"]) == 3
        assert list(reply(engine, PROMPT[:8])) == expected
    assert_nothing_invalid()


def test_a_pipeline_starts_on_a_prompts_next_chunk_before_the_last_is_done(workers, monkeypatch):
    events = []
    for owner, name in ((Node, "run"), (Root, "_finish_oldest")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, m=method: (events.append(m.__name__), m(*a))[1])
    expected = lone_reply()
    with engine_on(workers, split="pipeline") as engine:
        events.clear()
        assert list(reply(engine)) == expected
    assert events.index("_finish_oldest") >= 3  # a chunk for each stage is under way


def rows_run(workers, monkeypatch, config, prompt):
    """By the root, in each segment in turn: its shard's, and its host's."""
    rows, run = ([], []), Bound.__call__

    def counting(bound, segment):
        count = bound.step.rows
        rows[not bound.step.outbox].append(f"{count} alone" if bound.step.alone else count)
        run(bound, segment)

    monkeypatch.setattr(Bound, "__call__", counting)
    monkeypatch.setattr(Exchange, "carries", lambda *_: False)
    with engine_on(workers, random_checkpoint("wide", config, "f32")) as engine:
        run_together(engine, [request_for(engine, random_prompt(prompt), 1)])
    return rows


def test_only_the_wanted_rows_pass_the_last_feed_forward(workers, monkeypatch):
    assert rows_run(workers, monkeypatch, WIDE, 520) == ([128] * 4 * 3 + [8] * 3 + [1], [])


def test_a_node_routes_only_its_strip_of_each_micro_batch(workers, monkeypatch):
    expected = [150] * 6 + [1], ["50 alone", "50 alone", 1]
    assert rows_run(workers, monkeypatch, CONFIGS["experts"], 300) == expected


def test_a_fast_link_leaves_a_mixtures_step_whole(workers, monkeypatch):
    timed = []
    monkeypatch.setattr(decision, "uncut_rows", lambda *a: timed.extend(a[2]) or 512)
    expected = [300] * 3 + [1], ["100 alone", 1]
    assert rows_run(workers, monkeypatch, CONFIGS["experts"], 300) == expected
    assert len(timed) == 3
    assert_same(workers, CONFIGS["experts"])
