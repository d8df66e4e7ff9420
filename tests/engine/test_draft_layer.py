"""A model's own draft layer changes no token, and its guesses are accepted. Time is simulated."""

import json
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from dllama.cli import main
from dllama.engine.llm import LLM
from dllama.engine.setup import fitted_alone, model_spec
from dllama.errors import UsageError
from dllama.node.devices import Devices
from dllama.plan.footprint import draft_footprint, footprint
from dllama.plan.survey import Capacity
from support.draft_layers import engine_of, error_of, folder_of, foreseeable, guess_logits
from support.engines import random_prompt, record_steps, request_for, run_together
from support.graphs import worst_row_error
from support.model_files import edit_safetensors
from support.tiny_models import TinyModel, edited_folder
from support.towers import conversation
from support.workers import running_workers

SAMPLINGS = [{"temperature": 0}, {"temperature": 1}, {"repetition_penalty": 1.3}, {"top_k": 5}]
GLM = TinyModel("glm4-moe")


@pytest.fixture(scope="module")
def certain(tmp_path_factory):
    return foreseeable(edited_folder("qwen3.5", tmp_path_factory.mktemp("certain")))


@pytest.fixture(scope="module")
def likely(tmp_path_factory):
    return foreseeable(edited_folder("qwen3.5", tmp_path_factory.mktemp("likely")), 0.05)


@pytest.fixture(scope="module")
def workers():
    with running_workers(2, "--accelerator", 0) as running:
        yield [worker.address for worker in running]


def without_lookup(engine):
    engine._speculation._lookups = None
    return engine


def replies(engine, count=90):
    """Four at once, whose prompts have a page in common."""
    requests = [
        request_for(engine, random_prompt(64) + random_prompt(1 + 20 * seed, seed), count, **how)
        for seed, how in enumerate(SAMPLINGS)
    ]
    run_together(engine, requests)
    return requests


def assert_unchanged(path, requests):
    with engine_of(path, speculate=False, kv_contexts=4) as plain:
        assert not plain.runner.spec.yields_residuals
        assert [r.tokens for r in requests] == [r.tokens for r in replies(plain)]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_layer_that_knows_the_model_is_always_right(certain, temperature, charge):
    with engine_of(certain) as engine:
        charge(without_lookup(engine))
        steps = record_steps(engine)
        request = request_for(engine, random_prompt(70), 150, temperature=temperature)
        run_together(engine, [request])
    assert request.accepted == request.drafted > 100
    assert len(steps) < 50


@pytest.mark.parametrize("kv_contexts", [1, 4])
def test_replies_are_unchanged(likely, kv_contexts, charge):
    """One context has too few pages for all, so replies are preempted."""
    with engine_of(likely, kv_contexts=kv_contexts) as engine:
        charge(without_lookup(engine))
        steps = record_steps(engine)
        first, again = replies(engine), replies(engine)
        assert engine.scheduler.pools.used_share == 0
    assert_unchanged(likely, first)
    assert [r.tokens for r in again] == [r.tokens for r in first]
    assert any(r.reused_tokens for r in again)
    assert all(r.accepted for r in first + again)
    assert sum(r.accepted for r in first) < sum(r.drafted for r in first)
    assert any(np.count_nonzero(np.bincount(s.sequences[s.wanted]) > 1) > 1 for s in steps)


@pytest.mark.parametrize("name", ["glm4-moe", "flash-next", "deepseek-v4"])
def test_its_state_is_right_after_wrong_guesses_pauses_and_other_replies(name, charge, tmp_path):
    """It has plain pages; an indexer's slots too; and a window."""
    folder = folder_of(name, tmp_path)
    with engine_of(folder, kv_contexts=2) as engine:
        charge(engine)
        others = [request_for(engine, random_prompt(50, seed), 9 * seed) for seed in (1, 2, 3)]
        for other in others:
            engine.add(other)
        text, logits = guess_logits(engine, random_prompt(30), generated=120)
        assert sum(r.drafted - r.accepted for r in others) > 0
    with engine_of(folder) as fresh:
        assert worst_row_error(logits, guess_logits(fresh, text[:-1])[1]) < 1e-4


def test_it_backs_off_where_it_is_wrong(charge):
    with engine_of(GLM.path) as engine:
        clock = charge(without_lookup(engine), row_cost=0.3, draft_cost=0.2)
        run_together(engine, [request_for(engine, random_prompt(5), 240)])
        assert clock() / 240 < 1.05


def test_a_layer_full_of_nans_costs_only_speed(tmp_path, charge):
    folder = foreseeable(edited_folder("qwen3.5", tmp_path))
    edit_safetensors(folder, lambda t: t | {"mtp.fc.weight": t["mtp.fc.weight"] * np.nan})
    with engine_of(folder, kv_contexts=4) as engine:
        charge(without_lookup(engine))
        assert_unchanged(folder, replies(engine))


def test_scores_and_echoes_pass_through_it():
    with engine_of(GLM.path) as engine:
        assert GLM.error(np.concatenate(list(engine.score(GLM.ids)))) < 1e-4
        echo = request_for(engine, GLM.ids[:7], 0)
        echo.record_logprobs(1, prompt_too=True)
        run_together(engine, [echo])
        assert len(echo.logprobs) == 6
        assert error_of(engine, GLM.name) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor", "pipeline"])
@pytest.mark.parametrize("shares", ["1,1,1", "0,1,1"])
def test_in_a_cluster_a_guess_sends_nothing(likely, workers, split, shares, charge):
    cluster = {"workers": workers, "split": split, "shares": shares, "kv_contexts": 4}
    with engine_of(GLM.path, **cluster) as engine:
        assert error_of(engine, GLM.name) < 1e-4
    with engine_of(likely, **cluster) as engine:
        charge(without_lookup(engine))
        mesh, layer, sent = engine.runner._mesh, engine._speculation.layer, []

        def watched(most, rounds=layer.rounds):
            before = mesh.bytes_sent, mesh.bytes_received
            for choices in rounds(most):
                sent.append((mesh.bytes_sent, mesh.bytes_received) != before)
                yield choices

        layer.rounds = watched
        requests = replies(engine)
    assert sent and not any(sent)
    assert all(request.accepted for request in requests)
    assert_unchanged(likely, requests)


@pytest.mark.slow
def test_it_goes_on_after_a_worker_is_lost(certain, charge):
    with (
        running_workers(1, "--accelerator", 0) as (worker,),
        engine_of(certain, workers=worker.address, split="pipeline") as engine,
    ):
        charge(without_lookup(engine))
        request = request_for(engine, random_prompt(70), 150, temperature=1)
        for index, _ in enumerate(engine.tokens(request)):
            if index == 10:
                worker.process.kill()
                worker.process.wait()
                engine.restart()
                charge(engine)
        assert list(engine.runner.holdings) == ["root"]
    assert request.accepted == request.drafted > 80


def test_its_memory_is_planned(monkeypatch):
    with engine_of(GLM.path) as engine:
        spec = model_spec(engine.checkpoint, engine.options)
        assert engine._speculation.layer.runner.node.weight_bytes == draft_footprint(spec).weights
        needed = footprint(spec, spec.whole).memory + draft_footprint(spec).memory
        assert engine.health.layout.memory["root"].needed == needed
        devices = Devices.find(engine.options.devices)
    monkeypatch.setattr("dllama.node.automatic.capacity", lambda *_: Capacity(room, room))
    room = needed
    assert fitted_alone(spec, devices, fixed_context=True)[0] == spec
    least = replace(spec, few_logits=True)
    room = footprint(least, least.whole).memory + draft_footprint(least).memory - 1
    with pytest.raises(UsageError, match="the draft layer that --speculate loads takes"):
        fitted_alone(spec, devices, fixed_context=True)


def test_the_commands_report_it(capfd):
    common = ["--model", GLM.path, "--accelerator", "0", "--nthreads", "1"]
    for flags in ([], ["--speculate"]):
        main.run(["inference", *common, "--prompt", "the", "--max-tokens", "2", *flags])
        assert ("draft layer" in capfd.readouterr().err) == bool(flags)


@pytest.mark.slow
def test_plan_counts_it_and_quantises_nothing(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("DLLAMA_CACHE", str(tmp_path))
    main.run(["plan", "--model", GLM.path, "--accelerator", "0", "--speculate", "--json"])
    assert json.loads(capfd.readouterr().out)["draft_layer_bytes"] > 0
    assert not list(tmp_path.glob("weights/*"))


def test_after_an_image(tmp_path, charge):
    def with_a_draft_layer(tensors):
        at = min(key for key in tensors if "self_attn.q_proj" in key).partition("self_attn")[0]
        own = {key.replace(at, "mtp.layers.0."): tensors[key] for key in tensors if at in key}
        norm = own["mtp.layers.0.input_layernorm.weight"]
        return tensors | own | {"mtp.pre_fc_norm_hidden.weight": norm}

    folder = edit_safetensors(edited_folder("qwen3.5-vl", tmp_path), with_a_draft_layer)
    opened = partial(engine_of, foreseeable(folder, 0.05), max_seq_len=512)
    with opened(speculate=False) as plain, opened() as guessing:
        charge(without_lookup(guessing))
        steps, settings = record_steps(guessing), {"max_tokens": 40, "seed": 1}
        replies = [LLM(e).chat(conversation(), **settings).content for e in (plain, guessing)]
    assert replies[0] == replies[1]
    assert any(step.layout and len(step.wanted) > 1 for step in steps)
