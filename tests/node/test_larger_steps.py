"""Steps of more than the usual rows give the same answers."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from dllama.cli.report import print_summary
from dllama.engine.images import Images
from dllama.node.devices import Devices
from dllama.plan.borrowing import Needs
from dllama.plan.choose import Planner
from dllama.plan.fitting import Plan
from support.engines import (
    last_logits,
    random_engine,
    random_prompt,
    record_steps,
    request_for,
    run_together,
)
from support.graphs import worst_row_error
from support.shapes import RECURRENT, SMALL
from support.variants_vulkan import assert_nothing_invalid, require_vulkan
from support.workers import running_workers

MIXTURE, DENSE = replace(SMALL, experts=4, active_experts=2).config(), SMALL.config()
WINDOWED = replace(MIXTURE, layers=tuple((replace(a, window=70), f) for a, f in MIXTURE.layers))
SLOTTED = replace(RECURRENT["rwkv7"], context=2048)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """Two threads are enough for 1,024 rows, and a step's input is shared among threads."""
    monkeypatch.setattr("dllama.plan.borrowing._STEP_SIZES", (1024,))
    monkeypatch.setattr("dllama.plan.step_sizes._ROWS_A_THREAD", 512)
    monkeypatch.setattr("dllama.backends.bulk.MOST_FOR_ONE_THREAD", 1 << 17)
    monkeypatch.setattr("dllama.backends.bulk._SHARE_BYTES", 1 << 15)


@pytest.fixture
def card(monkeypatch):
    require_vulkan()
    monkeypatch.setattr(Devices, "fills_one_card", property(lambda devices: bool(devices.gpus)))
    monkeypatch.setattr("dllama.backends.vulkan.check.cases_for", lambda spec: [])
    yield {"accelerator": 1}
    assert_nothing_invalid()


def beside_one_thread(config, ask, **options):
    """Both answers, and the rows of the second engine's steps."""
    answers = []
    for own in ({}, options):
        with random_engine(config, max_seq_len=2048, **own) as engine:
            assert (engine.runner.spec.step_rows == 512) == (not own)
            steps = record_steps(engine)
            answers.append(ask(engine))
    return *answers, [len(step.positions) for step in steps]


def after_a_long_prompt(engine):
    return last_logits(engine, random_prompt(1600))


def assert_same_logits(config, **options):
    expected, found, steps = beside_one_thread(config, after_a_long_prompt, **options)
    assert steps == [1024, 576] and worst_row_error(found, expected) < 1e-4


def test_a_card_with_the_whole_model(card):
    assert_same_logits(DENSE, **card)


@pytest.mark.slow
@pytest.mark.parametrize("config", [WINDOWED, SLOTTED], ids=["window", "slots"])
def test_a_card_with_other_state(card, config):
    assert_same_logits(config, **card)


@pytest.mark.parametrize("config", [MIXTURE, WINDOWED], ids=["plain", "window"])
def test_a_mixture_on_many_threads(config):
    assert_same_logits(config, nthreads=2)


@pytest.mark.slow
def test_a_tensor_split_counts_the_threads_of_all_nodes():
    with running_workers(1, "--accelerator", 0) as (worker,):
        assert_same_logits(WINDOWED, workers=(worker.address,), split="tensor")


@pytest.mark.slow
def test_a_node_keeps_its_shard_though_fewer_threads_are_left(monkeypatch):
    def heir_or_equal(planner, split, shares, wished):
        nodes = len(planner._nodes)
        return wished if wished and nodes == 2 else Plan("tensor", (1 / nodes,) * nodes)

    monkeypatch.setattr("dllama.plan.step_sizes._ROWS_A_THREAD", 342)
    monkeypatch.setattr(Planner, "choose", heir_or_equal)
    config = replace(SMALL, dim=192, heads=6, kv_heads=6, hidden=192, vocab=384)
    config = replace(config, experts=4, active_experts=2).config()
    with running_workers(2, "--accelerator", 0) as workers:
        cluster = {"workers": tuple(worker.address for worker in workers), "min_workers": 1}
        with random_engine(config, max_seq_len=2048, timeout=2, **cluster) as engine:
            assert engine.runner.spec.step_rows == 1024
            workers[1].process.kill()
            run_together(engine, [request_for(engine, random_prompt(30), 2)])
            assert len(engine.runner.holdings) == 2 and engine.runner.kept == {"root"}


def test_a_card_that_shares_the_model_after_all_takes_usual_steps(card):
    with random_engine(DENSE, max_seq_len=2048, accelerator="1/2") as engine:
        assert engine.runner.spec.step_rows == 512


def test_whole_images_make_no_larger_step_beside_a_reply():
    tower = SimpleNamespace(both_ways=(0,), has_axes=False)
    sight = SimpleNamespace(tower=tower, encode=lambda tile: np.ones((280, 64), np.float32))
    with random_engine(MIXTURE, max_seq_len=2048, nthreads=2, kv_contexts=2) as engine:
        engine.add(request_for(engine, random_prompt(5), 20))
        engine.step()
        steps = record_steps(engine)
        requests = [request_for(engine, random_prompt(300, seed), 1) for seed in (1, 2, 3)]
        for index, request in enumerate(requests):
            image = SimpleNamespace(digest=bytes([index]))
            request.images = Images([SimpleNamespace(start=5, stop=285, image=image)], sight)
        run_together(engine, requests)
    assert 280 < max(len(step.positions) for step in steps) <= 512


def test_replies_wait_for_no_larger_step_and_prompts_share_a_window_pool():
    prompts = [random_prompt(length, seed=length) for length in (1500, 9, 1300)]

    def ask(engine):
        return run_together(engine, [request_for(engine, prompt, 3) for prompt in prompts])

    expected, found, steps = beside_one_thread(WINDOWED, ask, nthreads=2, kv_contexts=3)
    assert found == expected and steps[0] == 1024 and max(steps[1:3]) <= 512
    assert sum(steps) == sum(map(len, prompts)) + 2 * len(prompts)  # none was evicted


def test_the_plan_counts_what_a_card_takes(card):
    with random_engine(MIXTURE, max_seq_len=2048, **card) as engine:
        after_a_long_prompt(engine)
        spec, program = engine.runner.spec, engine.runner.node._parts[0].program
        taken = sum(b.size for b in program._memory._scratch.values() if not b.on_host)
    assert taken <= Needs.of(spec, spec.whole).buffers(1024) <= 3 * taken


def test_the_summary_names_a_larger_step_and_logits_that_were_cut(capsys):
    with random_engine(MIXTURE, nthreads=2, max_seq_len=1024, parallel=1) as engine:
        spec, holdings = engine.runner.spec, engine.runner.holdings

    def summary(**changes):
        print_summary("m", SimpleNamespace(spec=replace(spec, **changes), holdings=holdings))
        return capsys.readouterr().err

    assert "steps of 1024" in summary() and "logits" not in summary()
    tight = summary(step_rows=512, few_logits=True)
    assert "steps of" not in tight and "the logits of 8 tokens at most" in tight
