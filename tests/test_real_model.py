"""SmolLM2-135M-Instruct, against values that expected/make_smollm2.py took from transformers."""

from pathlib import Path

import numpy as np
import pytest
from graphs import worst_row_error
from real_model import NAME, real_model_folder
from variants_vulkan import require_vulkan
from workers import Worker, dllama_json, running_workers

import dllama

EXPECTED = dict(np.load(Path(__file__).parent / "expected/smollm2.npz"))
IDS = EXPECTED["ids"].tolist()
EXACT = dict.fromkeys(("weights_float_type", "buffer_float_type", "kv_type"), "f32")
TEXT = (Path(__file__).parent.parent / "LICENSE").read_text() + str(EXPECTED["prompt"])


def perplexity(**options):
    with dllama.load(real_model_folder(), **options) as llm:
        ids = llm.tokenizer.encode(TEXT)
        logits = llm.logits(ids[:-1])
    logits -= logits.max(1, keepdims=True)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]]
    return np.exp(losses.mean())


@pytest.mark.parametrize("accelerator", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_logits_and_greedy_tokens_equal_transformers(accelerator):
    if accelerator:
        require_vulkan()
    with dllama.load(real_model_folder(), accelerator=accelerator, **EXACT) as llm:
        assert llm.tokenizer.encode(str(EXPECTED["prompt"])) == IDS
        assert worst_row_error(llm.logits(IDS)[EXPECTED["positions"]], EXPECTED["logits"]) < 1e-3
        pieces = llm.generate(str(EXPECTED["prompt"]), max_tokens=24, temperature=0)
        assert [piece.id for piece in pieces] == EXPECTED["greedy"].tolist()


@pytest.mark.parametrize("weights", ["f16", "q80"])
def test_narrow_weights_keep_the_perplexity(weights):
    narrow = perplexity(accelerator=0, weights_float_type=weights)
    assert narrow == pytest.approx(perplexity(accelerator=0, **EXACT), rel=0.02)


@pytest.mark.parametrize("weights", ["q80", "q40"])
def test_quantised_splits_between_nodes_keep_the_perplexity(weights):
    options = {"accelerator": 0, "nthreads": 1, "weights_float_type": weights}
    whole = perplexity(**options)
    with running_workers(2, "--accelerator", 0, "--cache-size", 0) as workers:
        addresses = [worker.address for worker in workers]
        for split in ("tensor", "pipeline"):
            cut = perplexity(workers=addresses, split=split, **options)
            assert cut == pytest.approx(whole, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["q80", "q40"])
def test_a_quantised_split_between_devices_keeps_the_perplexity(weights):
    require_vulkan()
    whole, cut = (perplexity(accelerator=a, weights_float_type=weights) for a in (0, "1/3"))
    assert cut == pytest.approx(whole, rel=0.01)


def test_four_shards_answer_a_prompt():
    require_vulkan()
    real_model_folder()
    with Worker("--accelerator", "1/2") as worker:
        result = dllama_json(
            *("inference", "--model", NAME, "--workers", worker.address, "--accelerator", "1/3"),
            *("--buffer-float-type", "q80", "--nthreads", 1, "--temperature", 0),
            *("--prompt", "The capital of France is", "--steps", 6),
        )
    assert result["text"] == " Paris."
    places = [(shard["node"], shard["device"][:3]) for shard in result["shards"]]
    assert places == [(node, kind) for node in ("root", worker.address) for kind in ("vul", "cpu")]
    assert all(shard["weight_bytes"] > 0 for shard in result["shards"])
