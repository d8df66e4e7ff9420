"""Q4_K_M, Q5_K_M and Q6_K: their blocks, and which tensor gets which."""

import json

import gguf
import numpy as np
import pytest
from msgspec.structs import replace

from dllama.errors import UsageError
from dllama.families.shared import registry
from dllama.formats.encoding import MIXES, encode
from dllama.graph.weight_formats import dequantize
from dllama.library.mixes import formats_under
from dllama.library.open import open_as_stored, open_checkpoint
from dllama.library.write import write_gguf
from dllama.models import names
from dllama.models.synthetic import random_checkpoint
from support.graphs import relative_error
from support.mixes import MODELS, RECORD, model, types_in, weighted_error, weights_like
from support.shapes import LLAMA
from support.tiny_models import FIXTURES, values

RECORDED = json.loads(RECORD.read_text())
K_FORMATS = list(MIXES.values())


def round_trip(rows, kind):
    return gguf.dequantize(encode(rows, kind), gguf.GGMLQuantizationType[kind.upper()])


@pytest.mark.parametrize("kind", K_FORMATS)
def test_the_error_is_no_larger_than_llama_quantizes(kind):
    rows = weights_like()
    assert weighted_error(round_trip(rows, kind), rows, kind) <= RECORDED[f"error {kind}"]


@pytest.mark.parametrize(("kind", "bits"), [("q4_k", 4), ("q5_k", 5), ("q6_k", 6)])
def test_odd_blocks_keep_their_values(kind, bits):
    noise = np.random.default_rng(0).uniform(-1, 1, 256).astype(np.float32)
    spike, constant = np.where(np.arange(256) == 77, 1, noise / 999), np.ones(256)
    rows = [noise * 65000, noise / 5000, abs(noise), -abs(noise), constant, -constant, spike]
    rows = np.array([*rows, noise * 0, noise * 1e-30], np.float32)
    with np.errstate(divide="raise", over="raise", invalid="raise"):
        errors = abs(round_trip(rows, kind) - rows).max(axis=1)
    assert (errors[:-2] <= abs(rows[:-2]).max(axis=1) * 4 / 2**bits).all()
    assert errors[-2] == 0 and errors[-1] < 1e-7


@pytest.mark.parametrize("kind", K_FORMATS)
def test_a_row_does_not_depend_on_its_neighbours(kind):
    """A damaged part of the cache is made again by itself, and must match its checksum."""
    rows = weights_like()[:37, :256].copy()
    apart = np.concatenate([encode(rows[at : at + 1], kind) for at in range(len(rows))])
    np.testing.assert_array_equal(apart, encode(rows, kind))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9])
def test_a_weight_that_no_block_can_hold_is_refused(value):
    with pytest.raises(UsageError, match="NaN or too large"):
        encode(np.full((1, 256), value, np.float32), "q4_k")


@pytest.mark.parametrize("name", MODELS)
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(name, tmp_path):
    source = model(name)
    for mix in MIXES:
        # Written with these types already, since quantising them would take seconds.
        formats = source.formats | formats_under(source.config, mix)
        typed = random_checkpoint(name, source.config, formats.get)
        write_gguf(typed, tmp_path / "m.gguf", mix)
        ours, theirs = types_in(tmp_path / "m.gguf"), RECORDED[f"{name} {mix}"]
        factors = dict.fromkeys(("ssm_alpha", "ssm_beta"))  # which we never quantise
        assert ours | factors == theirs | factors


@pytest.mark.parametrize(("mix", "error"), [("q4_k_m", 0.08), ("q5_k_m", 0.04), ("q6_k", 0.02)])
def test_a_file_and_the_cache_hold_the_same_blocks(mix, error, tmp_path, monkeypatch):
    monkeypatch.setenv("DLLAMA_CACHE", str(tmp_path / "cache"))
    floats, mixed = tmp_path / "floats.gguf", tmp_path / "mixed.gguf"
    write_gguf(random_checkpoint("m", replace(LLAMA, dim=256, layers=1).config(), "f16"), floats)
    source = open_as_stored(str(floats))
    write_gguf(source, mixed, mix)
    reader = gguf.GGUFReader(mixed)
    label = gguf.LlamaFileType(reader.fields["general.file_type"].contents())
    assert label.name == f"MOSTLY_{mix.upper()}"
    assert {MIXES[mix].upper(), "Q6_K", "Q8_0"} <= {t.tensor_type.name for t in reader.tensors}
    for _ in ("made", "found"):
        cached = open_checkpoint(str(floats), None, mix).tensors
        for tensor in reader.tensors:
            written = gguf.dequantize(tensor.data, tensor.tensor_type)
            original = values(source.tensors[tensor.name]).reshape(written.shape)
            assert relative_error(written, original) < error
            if tensor.name != names.EMBEDDING:
                np.testing.assert_array_equal(values(cached[tensor.name]).ravel(), written.ravel())
    assert len(list(tmp_path.glob(f"cache/weights/*-{mix}-*"))) == 1


def test_heads_that_will_share_a_block_are_reordered_first(tmp_path):
    fields = json.loads((FIXTURES / "qwen3.5-moe/hf/config.json").read_text())["text_config"]
    config = registry.folder_config(fields | {"linear_num_value_heads": 8})
    source, name = random_checkpoint("m", config, "f32"), "blk.0.ssm_out.weight"
    for kind in ("f32", "q6_k"):
        write_gguf(source, tmp_path / f"{kind}.gguf", kind)
    exact, mixed = (open_as_stored(str(tmp_path / f"{k}.gguf")).tensors for k in ("f32", "q6_k"))
    rows = values(exact[name]).reshape(-1, exact[name].shape.columns)
    assert mixed[name].format == "q6_k"
    expected = dequantize(encode(rows, "q6_k"), "q6_k")
    np.testing.assert_array_equal(values(mixed[name]).ravel(), expected.ravel())
