"""Damaged and mistaken model files get one line that names the cause."""

import json
import os
import shutil
import struct

import gguf
import numpy as np
import pytest

from support.model_files import edit_safetensors, edited_gguf, join_m, refusal, split_m
from support.tiny_models import FIXTURES, edited_folder

FILES = ["model.gguf", "model_q40.m", "hf/model.safetensors"]
DOWNLOADS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 123\n",
    "HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "empty": b"",
}


@pytest.fixture
def llama(tmp_path):
    return shutil.copytree(FIXTURES / "llama", tmp_path / "llama")


@pytest.mark.parametrize("size", [6, 30, 1000, 30000, -1])
@pytest.mark.parametrize("file", FILES)
def test_truncated(file, size, llama):
    (llama / file).write_bytes((llama / file).read_bytes()[:size])
    message = refusal(llama / file)
    assert "truncated" in message and message.count(str(llama)) == 1 and file in message


@pytest.mark.parametrize("cause", DOWNLOADS)
@pytest.mark.parametrize("file", [*FILES, "hf/config.json", "hf/tokenizer.json", "tokenizer.t"])
def test_failed_download(file, cause, llama):
    (llama / file).write_bytes(DOWNLOADS[cause])
    names = ("model_q40.m", file) if file == "tokenizer.t" else (file,)
    before, _, after = refusal(*(llama / name for name in names)).partition(str(llama / file))
    assert not before and cause in after


@pytest.mark.parametrize(
    "name", ["absent.gguf", "models/absent.gguf", "./a/b", "a/b/c", "a b/c", "~no one/a"]
)
def test_missing_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert refusal(name) == f"{name}: no such file or folder"


def test_an_unknown_name_of_ollamas_kind_says_where_names_come_from():
    assert "`dllama list`" in refusal("absent3.2:1b")


def test_what_is_no_model(tmp_path):
    (tmp_path / "notes.txt").write_text("These are some notes about a model, and not the model.")
    assert "not a model" in refusal(tmp_path / "notes.txt")
    assert "not a model" in refusal(FIXTURES / "llama/tokenizer.t")
    assert "config.json" in refusal(tmp_path)
    assert "empty" in refusal("")
    assert "regular file" in refusal(os.devnull)
    assert "one of f32, f16, q80, q40, q4_k_m" in refusal(FIXTURES / "llama/hf", None, "q4")


def test_a_folder_of_ggufs_names_them(llama):
    assert "model.gguf" in refusal(llama)


def test_other_safetensors_do_not_stand_for_their_folder(llama):
    other = shutil.copyfile(llama / "hf/model.safetensors", llama / "hf/tuned.safetensors")
    assert "not a model by itself" in refusal(other)


def test_missing_gguf_part(tmp_path):
    edited_gguf("qwen3", tmp_path / "m.gguf", split_max_tensors=9)
    first, second, _ = sorted(tmp_path.iterdir())
    second.unlink()
    assert f"{second.name} is missing" in refusal(first)
    assert "missing or renamed" in refusal(first.rename(tmp_path / "renamed.gguf"))


def test_missing_safetensors(tmp_path):
    folder = edited_folder("mistral", tmp_path)
    (folder / "model-00002-of-00003.safetensors").unlink()
    assert "model-00002-of-00003.safetensors is missing" in refusal(folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../elsewhere.safetensors"}}))
    assert "not the name of a file in this folder" in refusal(folder)
    index.rename(folder / "pytorch_model.bin")
    assert "pytorch_model.bin: this is not a PyTorch checkpoint" in refusal(folder)


def test_unsupported_tensor_types(tmp_path):
    strange = {"extra.weight": (np.zeros((1, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)}
    path = edited_gguf("qwen3", tmp_path / "m.gguf", edit=lambda tensors: tensors.update(strange))
    assert "tensor type Q8_K" in refusal(path)
    folder = edited_folder("qwen3", tmp_path)
    edit_safetensors(folder, lambda tensors: tensors | {"model.norm.weight": np.ones(64, np.int8)})
    assert "tensor type 'I8'" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 3}, "is missing"),
        ({"intermediate_size": 96}, "'model.layers.0.mlp.gate_proj.weight' is 128 x 64"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3 KV heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"rms_norm_eps": float("nan")}, "norm_eps"),
        ({"rope_scaling": {"factor": 2}}, "no rope_type"),
        ({"rope_scaling": {"type": "linear"}}, "lacks its factor"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1.0]}}, "needs 8 factors"),
    ],
)
def test_config_of_another_model(changes, cause, tmp_path):
    assert cause in refusal(edited_folder("llama", tmp_path, **changes))


@pytest.mark.parametrize("tokens", [300, 500])
def test_tokenizer_of_another_model(tokens, tmp_path):
    records = b"".join(struct.pack("<fI", 0, 4) + b"%04d" % token for token in range(tokens))
    (tmp_path / "other.t").write_bytes(struct.pack("<6i", 0x567123, tokens, 4, 1, 2, -1) + records)
    message = refusal(FIXTURES / "llama/model_q40.m", tmp_path / "other.t")
    assert f"belongs to another model: it has {tokens} tokens" in message


def test_model_given_as_its_tokenizer():
    model = FIXTURES / "llama/model_q40.m"
    assert "holds no tokenizer" in refusal(model, model)


@pytest.mark.parametrize("count", [10**6, 2**63, 2**64 - 1])
@pytest.mark.parametrize("what", ["tensors", "metadata keys", "strings", "array items"])
def test_gguf_counts_past_the_file(what, count, llama):
    data = bytearray((llama / "model.gguf").read_bytes())
    keys = {"strings": b"tokenizer.ggml.tokens", "array items": b"tokenizer.ggml.token_type"}
    offsets = {name: data.index(key) + len(key) + 8 for name, key in keys.items()}
    struct.pack_into("<Q", data, (offsets | {"tensors": 8, "metadata keys": 16})[what], count)
    (llama / "model.gguf").write_bytes(data)
    assert f"counts {count:,} {what}" in refusal(llama / "model.gguf")


@pytest.mark.parametrize(("version", "named"), [(1, "version 1"), (3 << 24, "big-endian")])
def test_gguf_versions(version, named, tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + struct.pack("<I", version) + bytes(64))
    assert named in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral-2024", {1: 0xABCD00}, "0xabcd00 with experts is not implemented"),
        ("llama", {1: 0xABCD07}, "0xabcd07 is not implemented"),
        ("llama", {22: 1}, "key 22 is not implemented"),
        ("llama", {13: 4}, "weight type 4"),
        ("llama", {20: 7}, "epsilon"),
        ("llama", {5: 0}, "heads"),
        ("llama", {4: 2**31 - 1}, "layers"),
        ("llama", {4: 1}, "calls for"),
        ("qwen3-moe", {4: 1024, 7: 1024}, "truncated"),
        ("qwen3-moe", {8: 5}, "5 of 4 experts"),
    ],
)
def test_m_headers(name, changes, cause, tmp_path):
    header, body = split_m(FIXTURES / name / "model_q40.m")
    assert cause in refusal(join_m(tmp_path / "m.m", header | changes, body))


def test_mixtral_without_routers():
    assert "routers are missing" in refusal(FIXTURES / "mixtral-2024/broken_no_router_q40.m")
