"""Embedding models and rerankers through the Python API, judged by sentence-transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dllama
from dllama.families.shared import registry
from dllama.library.open import open_as_stored
from dllama.library.write import write_gguf
from support.encoders import (
    EMBEDDERS,
    EXACT,
    ONE_CORE,
    REAL_EMBEDDERS,
    REAL_RERANKER,
    RERANKERS,
    TINY,
    edited_encoder,
    judged,
    load_real,
    load_tiny,
)
from support.engines import record_steps
from support.graphs import worst_row_error
from support.tiny_models import TinyModel
from support.variants_vulkan import require_vulkan
from support.workers import running_workers

GGUF = "model.gguf"
FILES = [(name, "hf") for name in EMBEDDERS] + [(n, GGUF) for n in EMBEDDERS if n != "roberta"]
POOLING, SETTINGS = "1_Pooling/config.json", "sentence_bert_config.json"


def error(llm, name):
    expected = judged(name)
    vectors = llm.embed(expected["texts"], truncate=True, normalize=False)
    return worst_row_error(vectors, expected["vectors"])


@pytest.fixture(scope="module")
def bert():
    with load_tiny("bert") as llm:
        yield llm


@pytest.mark.parametrize(("name", "file"), FILES)
def test_vectors_are_the_judges(name, file):
    # GGUF does not say for what length a model was tuned.
    with load_tiny(name, file, max_seq_len=1100 if (name, file) == ("nomic", GGUF) else 0) as llm:
        assert error(llm, name) < 1e-4


@pytest.mark.parametrize(("name", "file"), [f for f in FILES if f[0] not in ("qwen3", "roberta")])
def test_word_pieces_and_unigrams_are_the_judges(name, file):
    tokenizer, expected = open_as_stored(str(TINY / name / file)).tokenizer, judged(name)
    assert [i for text in expected["texts"][:-1] for i in tokenizer.encode(text)] == expected["ids"]
    assert tokenizer.decode(tokenizer.encode("the keeper sees ships")) == "the keeper sees ships"


@pytest.mark.parametrize(("name", "file"), [*((n, "hf") for n in RERANKERS), (RERANKERS[1], GGUF)])
def test_scores_are_the_judges(name, file):
    expected = judged(name)
    queries = {"scores": expected["query"], "long_query_scores": expected["texts"][0] * 2}
    with load_tiny(name, file) as llm:
        for key, query in queries.items():
            scores = llm.rerank(query, expected["texts"], truncate=True)
            chances = 1 / (1 + np.exp(-scores)) if file == GGUF else scores
            np.testing.assert_allclose(chances, expected[key], atol=1e-5)
        with pytest.raises(dllama.UsageError, match=r"document 1 with the query has \d+ tokens"):
            llm.rerank("light", ["light", expected["texts"][-1]])


def test_every_encoder_family_has_a_tiny_model():
    opened = {open_as_stored(str(TINY / name / "hf")).config.family for name in EMBEDDERS}
    assert opened == {family.name for family in registry.families() if family.pools} | {"qwen3"}


def test_short_texts_share_steps_and_not_their_words():
    words = judged("bert")["texts"][0].split()
    texts = [" ".join(words[at % 20 :][: 1 + at % 23]) for at in range(300)]
    with load_tiny("bert") as llm:
        steps = record_steps(llm._engine)
        together = llm.embed(texts)
        rows = [len(step.positions) for step in steps]
        assert max(rows) <= 512 and len(rows) <= 12  # 32 texts run at once
        alone = np.array([llm.embed(text) for text in texts[::13]])
    np.testing.assert_allclose(together[::13], alone, atol=1e-6)


def test_a_full_step_and_lone_tokens_wait_for_each_other():
    inputs = [[5], [7] * 512, [6], [8] * 511, [9], [5] * 700, [6]]
    with load_tiny("xlm-roberta") as llm:
        np.testing.assert_allclose(llm.embed(inputs), [*map(llm.embed, inputs)], atol=1e-6)


def test_threads_may_share_a_model(bert):
    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(error, [bert] * 6, ["bert"] * 6)) < 1e-4


def test_inputs_and_dimensions(bert):
    ids, whole = bert.tokenizer.encode("light"), bert.embed("light")
    assert whole.shape == (32,) and whole.dtype == np.float32
    assert np.linalg.norm(whole) == pytest.approx(1)
    for same in (ids, np.array(ids), [ids], iter(["light"])):
        np.testing.assert_array_equal(bert.embed(same).ravel(), whole)
    short = bert.embed("light", dimensions=8)
    np.testing.assert_allclose(short, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)
    assert bert.embed([]).shape == (0, 32)
    long = judged("bert")["texts"][-1]
    cut = bert.embed([long, bert.tokenizer.encode(long)], truncate=True)
    np.testing.assert_allclose(*cut, atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        (["a", "a " * 199], {}, "input 1 has 201 tokens, but the maximum context length is 200"),
        ([[]], {}, "input 0 is empty"),
        ([[2, 192]], {}, "token id 192 of input 0 is outside"),
        ([-1], {}, "token id -1 of input 0 is outside"),
        (["a", None], {}, "input 1 is neither a string nor"),
        (b"a", {}, "input 0 is neither a string nor"),
        ("\ud800", {}, "not valid UTF-8"),
        ("a", {"dimensions": 33}, "dimensions must be from 1 to 32"),
        ("a", {"dimensions": 0}, "dimensions must be from 1 to 32"),
        (5.5, {}, "input 0 is neither"),
        ("a", {"dimensions": "2"}, "dimensions must be"),
    ],
)
def test_bad_input_is_named(bert, inputs, settings, message):
    with pytest.raises(dllama.UsageError, match=message):
        bert.embed(inputs, **settings)
    assert bert.embed("a " * 198).shape == (32,)


def test_the_length_that_a_model_names_can_be_raised():
    with load_tiny("roberta") as llm, pytest.raises(dllama.UsageError, match="seq-len, up to 200"):
        llm.embed([7] * 151)
    with load_tiny("roberta", max_seq_len=200) as llm:
        assert llm.embed([7] * 200).shape == (32,)


def test_a_model_does_only_its_own_work(bert, tmp_path):
    chat = [{"role": "user", "content": "a"}]
    for attempt in (lambda: bert.generate("a"), lambda: bert.chat(chat), lambda: bert.logits([5])):
        with pytest.raises(dllama.UsageError, match="cannot generate text: it is an embedding"):
            attempt()
    with pytest.raises(dllama.UsageError, match="cannot rerank: it is an embedding model"):
        bert.rerank("a", ["b"])
    for path, reason in (
        (TinyModel("qwen3").path, "generates"),
        (TINY / RERANKERS[0] / "hf", "is"),
    ):
        refusal = pytest.raises(dllama.UsageError, match=f"cannot make embeddings: it {reason}")
        with dllama.load(path, **ONE_CORE | EXACT) as llm, refusal:
            llm.embed("a")
    with pytest.raises(dllama.UsageError, match="cannot be converted"):
        write_gguf(open_as_stored(str(TINY / "qwen3" / "hf")), tmp_path / "lossy.gguf")


def test_a_decoder_pools_over_several_steps(tmp_path):
    """A causal model's mean is that of the last vectors of its prefixes."""
    ids = [3 + 7 * at % 300 for at in range(530)]
    folder = edited_encoder("qwen3", tmp_path, POOLING, pooling_mode="mean")
    with dllama.load(folder, **ONE_CORE | EXACT) as llm, load_tiny("qwen3") as last:
        start, whole = llm.embed([ids[:500], ids], normalize=False)
        rest = last.embed([ids[:stop] for stop in range(501, 531)], normalize=False)
    np.testing.assert_allclose(whole, (500 * start + rest.sum(0)) / 530, atol=1e-5)


def test_a_default_prompt_and_lower_case_are_honoured(tmp_path):
    prompts = {"prompts": {"query": "The "}, "default_prompt_name": "query"}
    edited_encoder("roberta", tmp_path, "config_sentence_transformers.json", **prompts)
    folder = tmp_path / "roberta"
    (folder / SETTINGS).write_text('\ufeff{"do_lower_case": true}\r\n')
    with dllama.load(folder, **ONE_CORE | EXACT) as llm, load_tiny("roberta") as plain:
        np.testing.assert_array_equal(llm.embed("LIGHT"), plain.embed("the light"))


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", "config.json", {"is_decoder": True}, "is_decoder"),
        ("bert", "config.json", {"hidden_act": "mish"}, "the activation 'mish'"),
        ("bert", "config.json", {"num_attention_heads": 5}, "5 heads cannot share"),
        ("bert", "config.json", {"architectures": ["BertForTokenClassification"]}, "ForToken"),
        ("bert", POOLING, {"pooling_mode_max_tokens": True}, r"mode 'cls\+max'"),
        ("qwen3", POOLING, {"pooling_mode": "weightedmean"}, "mode 'weightedmean'"),
        ("bert-reranker", "config.json", {"id2label": {"0": "a", "1": "b"}}, "2 labels"),
        ("nomic", "config.json", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("roberta", "config.json", {"pad_token_id": 300}, "invalid model settings"),
    ],
)
def test_settings_that_would_change_the_result_are_refused(name, file, changes, message, tmp_path):
    with pytest.raises(dllama.UsageError, match=message):
        open_as_stored(str(edited_encoder(name, tmp_path, file, **changes)))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ({"type": "sentence_transformers.models.Dense", "path": "2_Dense"}, "module 'Dense'"),
        ({"type": "Pooling", "path": "../1_Pooling"}, "no pooling's file"),
        ({"type": "Pooling", "path": "2_Pooling"}, "2_Pooling/config.json"),
    ],
)
def test_modules_that_cannot_be_run_are_refused(module, message, tmp_path):
    path = edited_encoder("bert", tmp_path, SETTINGS) / "modules.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), module]))
    with pytest.raises(dllama.UsageError, match=message):
        open_as_stored(str(path.parent))


def test_a_reranker_that_lost_its_pooler_is_refused():
    with pytest.raises(dllama.UsageError, match="scores would be wrong; run it from its folder"):
        open_as_stored(str(TINY / "bert-reranker" / GGUF))


def test_workers_share_the_work():
    with running_workers(2, "--accelerator", 0) as workers:
        addresses = [worker.address for worker in workers]
        for name, split, shares in (
            ("nomic", "tensor", "1,1,1"),
            ("bert", "tensor", "0,1,1"),
            ("xlm-roberta", "pipeline", "1,1,0"),
            ("qwen3", "tensor", "1,1,0"),
            ("qwen3", "pipeline", "0,1,1"),
        ):
            with load_tiny(name, workers=addresses, split=split, shares=shares) as llm:
                assert error(llm, name) < 1e-4
                assert len(llm._engine.runner.holdings) == shares.count("1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xlm-roberta", {"accelerator": "1/2"}),
        ("nomic", {"accelerator": "1"}),
        ("qwen3", {"accelerator": None, "gpu_layers": 1}),
    ],
)
def test_a_gpu_shares_the_work(name, options):
    with load_tiny(name, gpu_index=require_vulkan().index, **options) as llm:
        assert any(held.device.startswith("vulkan") for held in llm._engine.runner.node.holdings)
        assert error(llm, name) < 1e-4


@pytest.fixture(scope="module")
def real():
    with np.load(Path(__file__).parents[1] / "expected" / "embeddings.npz") as arrays:
        return {key: a.tolist() if a.dtype.kind in "Ui" else a for key, a in arrays.items()}


@pytest.mark.parametrize(("weights", "cosine"), [("f32", 0.9999), (None, 0.999)])
@pytest.mark.parametrize(
    "name",
    [REAL_EMBEDDERS[0], *(pytest.param(n, marks=pytest.mark.slow) for n in REAL_EMBEDDERS[1:])],
)
def test_real_vectors(real, name, weights, cosine):
    with load_real(name, weights_float_type=weights) as llm:
        ids = [token for text in real["texts"][:-1] for token in llm.tokenizer.encode(text)]
        assert ids == real[f"{name} ids"]
        assert (llm.embed(real["texts"], truncate=True) * real[name]).sum(1).min() > cosine


@pytest.mark.parametrize(("weights", "tolerance"), [("f32", 0.002), (None, 0.1)])
def test_real_scores(real, weights, tolerance):
    with load_real(REAL_RERANKER, weights_float_type=weights) as llm:
        scores = llm.rerank(real["query"], real["texts"], truncate=True)
    np.testing.assert_allclose(scores, real[REAL_RERANKER], atol=tolerance)
