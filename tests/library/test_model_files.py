"""GGUF and .m files of every kind open as they are."""

import builtins
import io
import itertools
import json
import random
import struct
import subprocess
import sys

import gguf
import numpy as np
import psutil
import pytest

from dllama.formats.gguf_file import read_part
from dllama.formats.mapped import MappedFile, MappedTensor
from dllama.formats.tensor import Shape
from dllama.graph.weight_formats import FORMATS
from dllama.library import open as library_open
from dllama.library.open import open_checkpoint, open_tokenizer
from dllama.library.write import write_gguf
from dllama.models import names
from dllama.models.decoder import Decoder
from dllama.models.rope import RopeConfig
from dllama.models.synthetic import random_checkpoint
from support.graphs import relative_error
from support.model_files import edit_safetensors, edited_gguf, join_m, split_m
from support.tiny_models import FIXTURES, TinyModel, edited_folder, reference_logits, values

M_MODELS = ["llama", "llama-2024", "mixtral-2024", "qwen3", "qwen3-moe"]


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def assert_last_logits(checkpoint, name, key="last_logits"):
    known = expected(name)
    logits = reference_logits(checkpoint, known["prompt_ids"])
    assert relative_error(logits[-1], np.array(known[key])) < 1e-4


@pytest.mark.parametrize("file", ["model_f32.m", "hf"])
@pytest.mark.parametrize("name", M_MODELS)
def test_f32_matches_expected(name, file):
    tokenizer = str(FIXTURES / name / "tokenizer.t") if file != "hf" else None
    checkpoint = open_checkpoint(str(FIXTURES / name / file), tokenizer, "f32")
    known = expected(name)
    prompt = checkpoint.load_tokenizer().encode(known["prompt"])
    assert prompt == known["prompt_ids"]
    logits = reference_logits(checkpoint, prompt + known["greedy_ids"][:-1])
    last = len(prompt) - 1
    assert relative_error(logits[last], np.array(known["last_logits"])) < 1e-4
    assert logits[last:].argmax(-1).tolist() == known["greedy_ids"]
    chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    following = chances[np.arange(last), prompt[1:]]
    np.testing.assert_allclose(following, known["prompt_next_token_probs"], rtol=1e-3)


def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path):
    folder = edited_folder("llama", tmp_path, tie_word_embeddings=True)
    for _ in range(2):  # the second time, the comparison is recalled
        checkpoint = open_checkpoint(str(folder), None, "f32")
        assert not checkpoint.config.tied_embeddings
        assert_last_logits(checkpoint, "llama")
    edit_safetensors(folder, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"]})
    equal = open_checkpoint(str(folder))
    assert equal.config.tied_embeddings
    assert equal.tensors[names.HEAD] is equal.tensors[names.EMBEDDING]


@pytest.mark.parametrize("flag", [None, "q40"])
@pytest.mark.parametrize("name", M_MODELS)
def test_q40_matches_expected(name, flag):
    checkpoint = open_checkpoint(str(FIXTURES / name / "model_q40.m"), None, flag)
    assert checkpoint.tensors["blk.0.attn_q.weight"].format == "q4_0"
    assert_last_logits(checkpoint, name, "q40_last_logits")


@pytest.mark.parametrize(("kind", "key"), [("f32", "last_logits"), ("q40", "q40_last_logits")])
@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3"])
def test_old_m_headers(release, kind, key, tmp_path):
    header, body = split_m(FIXTURES / "llama-2024" / f"model_{kind}.m")
    path = tmp_path / "old.bin"
    if release == "0.3":
        join_m(path, {key: value for key, value in header.items() if key != 13}, body)
    elif release == "0.2":
        path.write_bytes(struct.pack("<10i", *(header[key] for key in range(1, 11))) + body)
    else:
        matrices = FORMATS["f32" if kind == "f32" else "q4_0"].row_bytes(64 * (192 + 3 * 128))
        start, layer = 384 * 64 * 4, matrices + 2 * 256
        layers = [body[start + i * layer :][:layer] for i in range(2)]
        rest = body[start + 2 * layer :]
        parts = [struct.pack("<7i", 64, 128, 2, 4, 2, -384, 256), body[:start]]
        parts += [layer[matrices:] + layer[:matrices] for layer in layers]
        path.write_bytes(b"".join([*parts, rest[:256], b"\xff" * (256 * 16 * 4), rest[256:]]))
    assert_last_logits(open_checkpoint(str(path)), "llama-2024", key)


def test_m_keys_for_gelu_and_rope_by_halves(tmp_path):
    header, body = split_m(FIXTURES / "llama-2024/model_q40.m")
    config = open_checkpoint(str(join_m(tmp_path / "a.m", header | {11: 0, 18: 1}, body))).config
    decoder = Decoder.of(config)
    assert (decoder.activation, decoder.rope.interleaved) == ("gelu_tanh", False)


def test_every_block_format_in_one_file_stays_as_it_is(tmp_path):
    shape = {"dim": 256, "hidden": 256, "heads": 4, "kv_heads": 1, "head_dim": 64, "vocab": 32}
    rope = RopeConfig(dims=64, interleaved=True)
    config = Decoder(family="llama", layers=4, context=64, rope=rope, **shape).config()
    kinds = itertools.cycle(FORMATS)
    source = random_checkpoint("mixed", config, lambda _: next(kinds))
    write_gguf(source, tmp_path / "mixed.gguf", None)
    checkpoint = open_checkpoint(str(tmp_path / "mixed.gguf"))
    assert checkpoint.load_tokenizer is None
    assert {tensor.format for tensor in checkpoint.tensors.values()} == set(FORMATS)
    judged = gguf.GGUFReader(tmp_path / "mixed.gguf").tensors
    assert {tensor.name for tensor in judged} == set(checkpoint.tensors)
    for tensor in judged:
        truth = gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
        np.testing.assert_array_equal(values(checkpoint.tensors[tensor.name]).ravel(), truth)
        np.testing.assert_array_equal(values(source.tensors[tensor.name]).ravel(), truth)


@pytest.mark.parametrize("name", ["gemma3", "qwen3-moe"])
def test_metadata_equals_what_the_gguf_package_reads(name):
    path = FIXTURES / name / "model.gguf"
    fields = gguf.GGUFReader(path).fields
    theirs = {key: field.contents() for key, field in fields.items() if key[:5] != "GGUF."}
    ours = read_part(path).metadata.items()
    assert {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in ours} == theirs


@pytest.mark.parametrize("named", [0, -1])
@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_names_a_multi_part_gguf(named, small_first_shard, tmp_path):
    edited_gguf(
        "qwen3", tmp_path / "m.gguf", split_max_tensors=9, small_first_shard=small_first_shard
    )
    parts, model = sorted(tmp_path.iterdir()), TinyModel("qwen3")
    assert len(parts) >= 3
    checkpoint = open_checkpoint(str(parts[named]))
    assert model.error(reference_logits(checkpoint, model.ids)) < 1e-4
    assert open_tokenizer(str(parts[named])).size == checkpoint.choosable


def test_custom_alignment(tmp_path):
    path = edited_gguf("qwen3", tmp_path / "m.gguf", {"general.alignment": 4096})
    model = TinyModel("qwen3")
    assert model.error(reference_logits(open_checkpoint(str(path)), model.ids)) < 1e-4


def test_a_gguf_of_a_vocabulary_alone_gives_a_tokenizer(tmp_path):
    path = edited_gguf("llama", tmp_path / "vocabulary.gguf", edit=dict.clear)
    known = expected("llama")
    assert open_tokenizer(str(path)).encode(known["prompt"]) == known["prompt_ids"]


@pytest.mark.parametrize("odd_share", [0, 0.0005, 0.01, 0.5])
def test_long_lists_of_strings(odd_share, tmp_path):
    rng = random.Random(0)
    odd = [
        b"",
        b"\0",
        b"a\0",
        b"\0" * 7,
        b"\1" + b"\0" * 7 + b"a",
        b"\xe4\xbd",
        b"x" * 256,
        b"y" * 257,
    ]
    usual = [b"a", "Ġé".encode(), b"\n", b"z" * 255]
    words = [rng.choice(odd if rng.random() < odd_share else usual) for _ in range(20000)]
    strings = b"".join(struct.pack("<Q", len(word)) + word for word in words)
    entries = (struct.pack("<QcIIQ", 1, key, 9, 8, len(words)) + strings for key in (b"a", b"b"))
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + b"".join(entries))
    texts = [word.decode(errors="surrogateescape") for word in words]
    assert read_part(tmp_path / "a.gguf").metadata == {"a": texts, "b": texts}


def test_padding_rows_cannot_be_chosen(tmp_path):
    folder = edited_folder("qwen3", tmp_path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    del tokenizer["added_tokens"][-2:]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    checkpoint = open_checkpoint(str(folder))
    assert (checkpoint.choosable, checkpoint.config.vocab) == (382, 384)
    write_gguf(checkpoint, tmp_path / "padded.gguf", None)
    assert open_checkpoint(str(tmp_path / "padded.gguf")).choosable == 382


def test_a_config_as_windows_saves_it(tmp_path):
    folder = edited_folder("mistral", tmp_path / "my models")
    for path in (folder / "config.json", folder / "model.safetensors.index.json"):
        text = json.dumps(json.loads(path.read_text()), indent="\t")
        path.write_text(text, "utf-8-sig", newline="\r\n")
    assert open_checkpoint(str(folder)).config == open_checkpoint(TinyModel("mistral").path).config


@pytest.mark.parametrize("member", ["config.json", "model.safetensors"])
def test_a_file_in_a_folder_names_the_folder(member):
    folder = FIXTURES / "qwen3/hf"
    assert open_checkpoint(str(folder / member)).files == (folder / "model.safetensors",)


@pytest.mark.skipif(sys.platform != "linux", reason="measures Linux's resident pages")
def test_released_rows_leave_memory(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"\1" * (32 << 20))
    tensor = MappedTensor(MappedFile(path), 0, "f32", Shape(1024, 8192))

    def resident():
        return sum(area.rss for area in psutil.Process().memory_maps() if area.path == str(path))

    assert tensor.read(0, 0, 1024).min() == 1
    assert resident() == 32 << 20
    tensor.release(0, 0, 1024)
    assert resident() == 0


def test_a_warm_start_imports_nothing_slow():
    paths = [str(FIXTURES / "gemma3" / file) for file in ("hf", "model.gguf")]
    open_checkpoint(paths[0])
    script = """if True:
        import sys
        from dllama.cli.main import run
        for path in sys.argv[1:]:
            run(["inference", path, "--prompt", "a", "--max-tokens", "1", "--accelerator", "0"])
        ours = "library.amend", "formats.adapters", "formats.t_file", "models.synthetic"
        slow = {"gguf", "huggingface_hub", "rich", "jinja2", *(f"dllama.{name}" for name in ours)}
        assert not (imported := slow & sys.modules.keys()), imported
    """
    subprocess.run([sys.executable, "-c", script, *paths], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("name", ["llama", "llama-2024"])
def test_a_start_reads_each_of_a_tokenizers_files_once(name, tmp_path, monkeypatch):
    folder, opened = edited_folder(name, tmp_path), []

    def noting(file, *args, real=io.open, **kwargs):
        opened.append(str(file))
        return real(file, *args, **kwargs)

    for module in (io, builtins):
        monkeypatch.setattr(module, "open", noting)
    monkeypatch.setattr(library_open, "MappedFile", lambda _: None)  # which reads 64 bytes
    assert open_checkpoint(str(folder)).tokenizer.encode("a")
    files = [str(path) for path in folder.glob("tokenizer*")]
    assert len(files) == 2 and [*map(opened.count, files)] == [1, 1]
