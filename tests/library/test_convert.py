"""dllama convert, and quantising on load into the cache."""

import json
import os
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest

import benchmarks.models
from dllama.cli.main import run
from dllama.errors import UsageError
from dllama.families.shared import registry
from dllama.families.shared.family import Model
from dllama.formats.encoding import FLOAT_TYPES, encode
from dllama.formats.output import writing
from dllama.graph.weight_formats import dequantize
from dllama.library.open import open_checkpoint
from dllama.models import names
from dllama.models.synthetic import random_checkpoint
from support.graphs import relative_error
from support.model_files import edit_safetensors, refusal, split_m
from support.tiny_models import FIXTURES, NAMES, TinyModel, edited_folder, reference_logits, values

QUERIES = "blk.0.attn_q.weight"


def convert(model, output, kind=None, *flags):
    typed = ["--weights-float-type", kind] if kind else []
    run(["convert", "--model", str(model), "--output", str(output), *typed, *map(str, flags)])
    tokenizer = str(output.with_suffix(".t")) if output.suffix == ".m" else None
    return open_checkpoint(str(output), tokenizer)


def assert_same_tokens(checkpoint, name):
    text, source = "Hello,  world! 12345 naïve\n", open_checkpoint(TinyModel(name).path)
    assert checkpoint.load_tokenizer().encode(text) == source.load_tokenizer().encode(text)


@pytest.mark.parametrize("name", NAMES)
def test_folder_to_gguf(name, tmp_path):
    model = TinyModel(name)
    checkpoint = convert(model.path, tmp_path / "out.gguf")
    assert model.error(reference_logits(checkpoint, model.ids)) < 1e-4
    assert_same_tokens(checkpoint, name)

    ours, theirs = map(gguf.GGUFReader, (tmp_path / "out.gguf", FIXTURES / name / "model.gguf"))
    written = {tensor.name: tensor for tensor in ours.tensors}
    assert written.keys() == {tensor.name for tensor in theirs.tensors}
    for tensor in theirs.tensors:  # llama.cpp's converter made these
        both = [gguf.dequantize(t.data, t.tensor_type) for t in (written[tensor.name], tensor)]
        assert both[0].shape == both[1].shape
        np.testing.assert_allclose(*both, rtol=1e-5)


@pytest.mark.parametrize("kind", ["f32", "q40"])
@pytest.mark.parametrize("name", ["llama", "llama-2024", "mixtral-2024", "qwen3", "qwen3-moe"])
def test_m_tensors_equal_distributed_llamas_byte_for_byte(name, kind, tmp_path):
    theirs = FIXTURES / name / f"model_{kind}.m"
    checkpoint = convert(FIXTURES / name / "hf", tmp_path / "out.m", kind)
    assert split_m(tmp_path / "out.m")[1] == split_m(theirs)[1]
    assert checkpoint.config == open_checkpoint(str(theirs)).config
    assert_same_tokens(checkpoint, name)


@pytest.mark.parametrize("name", ["llama", "mixtral-2024", "qwen3", "qwen3-moe"])
def test_gguf_to_m_and_back(name, tmp_path):
    model, flags = TinyModel(name), ("--tokenizer", tmp_path / "a.t")
    there = convert(FIXTURES / name / "model.gguf", tmp_path / "a.m", "f32")
    back = convert(tmp_path / "a.m", tmp_path / "b.gguf", None, *flags)
    for checkpoint in (there, back):
        assert model.error(reference_logits(checkpoint, model.ids)) < 1e-4
        assert_same_tokens(checkpoint, name)


@pytest.mark.parametrize("suffix", [".gguf", ".m"])
@pytest.mark.parametrize(("kind", "error"), [("f16", 1e-4), ("q80", 0.007), ("q40", 0.1)])
def test_each_type(kind, error, suffix, tmp_path):
    source = FIXTURES / "qwen3/model.gguf"
    tensor = convert(source, tmp_path / f"out{suffix}", kind).tensors[QUERIES]
    assert tensor.format == FLOAT_TYPES[kind]
    assert (
        relative_error(values(tensor), values(open_checkpoint(str(source)).tensors[QUERIES]))
        < error
    )


def test_a_window_ends_the_context_of_a_m_file(tmp_path):
    model = TinyModel("mistral", length=24)
    checkpoint = convert(model.path, tmp_path / "out.m", "f32")
    assert checkpoint.config.context == 24
    assert model.error(reference_logits(checkpoint, model.ids)) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"query_pre_attn_scalar": 16}),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"] * 3}),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("llama-2024", {"hidden_act": "gelu_pytorch_tanh", "partial_rotary_factor": 0.5}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 1.5}}),
    ],
)
def test_gguf_keeps_rare_settings(name, changes, tmp_path):
    folder, model = edited_folder(name, tmp_path, **changes), TinyModel("llama", length=40)
    plain, changed = (open_checkpoint(str(f), None, "f32") for f in (TinyModel(name).path, folder))
    expected = reference_logits(changed, model.ids)
    assert relative_error(reference_logits(plain, model.ids), expected) > 0.01
    written = convert(folder, tmp_path / "out.gguf")
    assert relative_error(reference_logits(written, model.ids), expected) < 1e-4


@pytest.mark.parametrize(
    ("model", "output", "kind", "cause"),
    [
        ("qwen2-yarn/hf", "out.m", "q40", "cannot hold a qwen2 model"),
        ("gemma3/hf", "out.m", "q40", "cannot hold a gemma3 model"),
        ("llama-linear/hf", "out.m", "q40", "cannot hold this model's qkv_bias"),
        ("phi3-longrope/hf", "out.m", "q40", "cannot hold this model's rope"),
        ("llama/hf", "out.m", None, "--weights-float-type"),
        ("llama/hf", "out.m", "Q4_K_M", "a .m file cannot hold q4_k_m; write GGUF"),
        ("llama/hf", "out.bin", "q40", ".gguf or .m"),
        ("llama/model_q40.m", "out.gguf", None, "--tokenizer"),
    ],
)
def test_what_cannot_be_written(model, output, kind, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        convert(FIXTURES / model, tmp_path / output, kind)
    assert not list(tmp_path.iterdir())


def test_nothing_is_replaced_unasked(tmp_path, capsys):
    model, output = FIXTURES / "llama/hf", tmp_path / "out.gguf"
    output.write_text("precious")
    with pytest.raises(UsageError, match="--force"):
        convert(model, output)
    assert output.read_text() == "precious"
    convert(model, output, None, "--force", "--json")
    assert json.loads(capsys.readouterr().out) == {"files": [str(output)]}
    with pytest.raises(UsageError, match="the model being read"):
        convert(output, output, "q40", "--force")


@pytest.mark.parametrize("kind", ["q4_0", "q5_0", "q5_1", "q8_0"])
def test_quantising_equals_the_gguf_package_away_from_ties(kind):
    rows = np.random.default_rng(0).standard_normal((33, 96), np.float32)
    rows[0], rows[1, :32] = 0, 1e-42
    with np.errstate(all="ignore"):
        theirs = gguf.quantize(rows, gguf.GGMLQuantizationType[kind.upper()]).view(np.uint8)
    np.testing.assert_array_equal(dequantize(encode(rows, kind), kind), dequantize(theirs, kind))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DLLAMA_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache").glob("weights/*"))


def test_safetensors_are_quantised_once(cache):
    first = open_checkpoint(TinyModel("qwen3-moe").path)
    (entry,) = cache()
    written = entry.stat()
    second = open_checkpoint(TinyModel("qwen3-moe").path)
    assert cache() == [entry] and os.path.samestat(entry.stat(), written)
    assert first.fingerprint == second.fingerprint
    exact = open_checkpoint(TinyModel("qwen3-moe").path, None, "f32")
    assert exact.fingerprint != first.fingerprint
    for name, tensor in second.tensors.items():
        unquantised = "norm" in name or "gate_inp" in name or name == names.EMBEDDING
        assert (tensor.format != "q8_0") == unquantised
        assert relative_error(values(tensor), values(exact.tensors[name])) < 0.007


@pytest.mark.parametrize("file", ["hf", "model.gguf", "model_f32.m"])
def test_q40_on_load_equals_a_q40_file(file):
    known = json.loads((FIXTURES / "llama/expected.json").read_text())
    checkpoint = open_checkpoint(str(FIXTURES / "llama" / file), None, "q40")
    logits = reference_logits(checkpoint, known["prompt_ids"])
    assert relative_error(logits[-1], np.array(known["q40_last_logits"])) < 1e-4


def test_tied_embeddings_stay_one_tensor():
    tensors = open_checkpoint(TinyModel("qwen3").path).tensors
    assert tensors[names.HEAD] is tensors[names.EMBEDDING]
    assert tensors[names.HEAD].format == "q8_0"


def test_columns_that_fill_no_blocks_stay_float(tmp_path):
    def narrow(tensors):
        rows = {n: t[:40] for n, t in tensors.items() if "gate_proj" in n or "up_proj" in n}
        return tensors | rows | {n: t[:, :40] for n, t in tensors.items() if "down_proj" in n}

    folder = edit_safetensors(edited_folder("qwen3", tmp_path, intermediate_size=40), narrow)
    for checkpoint in (open_checkpoint(str(folder)), convert(folder, tmp_path / "a.gguf", "q80")):
        formats = [checkpoint.tensors[f"blk.0.ffn_{role}.weight"].format for role in ("up", "down")]
        assert formats == ["q8_0", "bf16"]
    with pytest.raises(UsageError, match="use f16 or f32"):
        convert(folder, tmp_path / "a.m", "q80")


def test_changed_weights_replace_their_entry(cache, tmp_path):
    folder = edited_folder("qwen3", tmp_path)
    before = open_checkpoint(str(folder))
    fingerprint, expected = before.fingerprint, 2 * values(before.tensors[QUERIES])
    edit_safetensors(folder, lambda tensors: {name: t + t for name, t in tensors.items()})
    after = open_checkpoint(str(folder))
    np.testing.assert_array_equal(values(after.tensors[QUERIES]), expected)
    assert len(cache()) == 1 and after.fingerprint != fingerprint


def test_fingerprints_tell_random_models_apart():
    config = open_checkpoint(TinyModel("qwen3").path).config
    kinds = ("q4_0", "q4_0", "q8_0")
    assert len({random_checkpoint("a", config, kind).fingerprint for kind in kinds}) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-64], lambda b: b"x" + b[1:]])
def test_a_damaged_entry_is_made_again(damage, cache):
    open_checkpoint(TinyModel("qwen3").path)
    (entry,) = cache()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    open_checkpoint(TinyModel("qwen3").path)
    assert entry.read_bytes() == whole


def test_a_nan_weight_is_not_quantised(cache, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
        return tensors

    assert "NaN" in refusal(edit_safetensors(edited_folder("qwen3", tmp_path), spoil))
    assert not cache()


def test_writing_where_every_file_needs_a_name(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with writing(tmp_path / "a") as file:
        file.write(b"whole")
    with pytest.raises(KeyboardInterrupt), writing(tmp_path / "a") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]


def run_with(prelude, *arguments):
    script = f"{prelude}\nfrom dllama.cli.main import main\nmain()"
    command = [sys.executable, "-B", "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
@pytest.mark.parametrize("output", [None, "out.gguf", "out.m"])
def test_a_full_disk_leaves_nothing(output, cache, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30000, 30000))"
    command = (
        ["convert", "--output", tmp_path / output] if output else ["inference", "--prompt", "a"]
    )
    done = run_with(
        limit, *command, "--model", FIXTURES / "llama/hf", "--weights-float-type", "q80"
    )
    assert done.returncode == 1 and "cannot write" in done.stderr.splitlines()[-1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without a name")
@pytest.mark.parametrize("stop", [signal.SIGINT, 9])
def test_an_interrupted_run_leaves_nothing(stop, cache):
    before_the_end = f"import os, signal; os.fsync = lambda _: signal.raise_signal({int(stop)})"
    done = run_with(before_the_end, "inference", "--prompt", "a", "--model", FIXTURES / "llama/hf")
    assert done.returncode == (130 if stop == signal.SIGINT else -9)
    assert not cache()


@pytest.mark.parametrize("shape", benchmarks.models.SHAPES)
def test_gguf_can_hold_each_shape_that_the_benchmarks_write(shape):
    config = benchmarks.models.SHAPES[shape]
    tensors = random_checkpoint(shape, config, "q8_0").tensors
    settings, _ = registry.named(config.family).to_gguf(Model(config, tensors))
    assert settings["block_count"] == len(config.layers)
