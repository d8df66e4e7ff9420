"""Qwen3-Next, Qwen3.5 and Nemotron-H, against transformers and llama.cpp's converter."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from dllama.backends.check import Case, find_fault
from dllama.errors import UsageError
from dllama.families.shared import registry
from dllama.formats.views import in_format
from dllama.library.open import open_as_stored
from dllama.library.write import write_gguf
from dllama.models.blocks.delta_net import DeltaNet
from dllama.models.samples import sample_of
from dllama.models.synthetic import SHAPES, random_checkpoint
from support.backend_variants import VARIANTS as BACKENDS
from support.family_checks import assert_matches, checked_variant, converted, opened
from support.model_files import edit_safetensors, edited_gguf, refusal
from support.tiny_models import (
    FIXTURES,
    HYBRID_NAMES,
    TinyModel,
    edited_folder,
    values,
)

VARIANTS = {n: json.loads((FIXTURES / n / "variants.json").read_text()) for n in HYBRID_NAMES}
WITHOUT_EFFECT = "interval", "always normalised", "least step"
F32 = gguf.GGMLQuantizationType.F32
every_model = pytest.mark.parametrize("name", HYBRID_NAMES)


def fields_of(name):
    return json.loads((FIXTURES / name / "hf/config.json").read_text())


def saved(name):
    """A folder's tensors."""
    return load_file(FIXTURES / name / "hf/model.safetensors")


@pytest.mark.parametrize("file", ["hf", "model.gguf"])
@every_model
def test_logits_match_transformers(name, file):
    assert_matches(FIXTURES / name / file, name)


@pytest.mark.parametrize(("name", "label"), [(n, label) for n in VARIANTS for label in VARIANTS[n]])
def test_other_settings_match_transformers_and_survive_gguf(name, label, tmp_path):
    effect = checked_variant(name, label, VARIANTS[name][label], tmp_path)
    assert (effect > 1e-3) != (label in WITHOUT_EFFECT)


@every_model
def test_keys_of_transformers_5_equal_the_released_ones(name, tmp_path):
    folder = edited_folder(name, tmp_path)
    shutil.copyfile(FIXTURES / name / "config.transformers5.json", folder / "config.json")
    assert opened(folder).config == opened(FIXTURES / name / "hf").config


def floats(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}


@pytest.mark.parametrize("file", ["hf", "model.gguf"])
@every_model
def test_written_tensors_equal_those_of_llama_cpps_converter(name, file, tmp_path):
    ours = floats(converted(FIXTURES / name / file, tmp_path))
    theirs, layers = (
        floats(FIXTURES / name / "model.gguf"),
        len(opened(TinyModel(name).path).config.layers),
    )
    if "nemotron" in name:  # whose draft layer is dropped
        theirs = {k: value for k, value in theirs.items() if not k.startswith(f"blk.{layers}.")}
    fused = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for key in theirs:
        if parts := fused.get(role := key.split(".")[-2]):
            ours[key] = np.concatenate([ours.pop(key.replace(role, part)) for part in parts])
    assert ours.keys() == theirs.keys()
    for key in ours:
        both = [ours[key], theirs[key]]
        if "nemotron" in name and re.search(r"attn_[qk]\.", key):  # it reorders both, to no effect
            both = [np.sort(rows, axis=0) for rows in both]
        np.testing.assert_allclose(*map(np.squeeze, both), rtol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_qwen35_without_its_vision_part(name, tmp_path):
    folder = edited_folder(name, tmp_path)
    (folder / "config.json").write_text(json.dumps(fields_of(name)["text_config"]))
    edit_safetensors(
        folder, lambda t: {n.replace("language_model.", ""): t[n] for n in t if "visual" not in n}
    )
    assert_matches(folder, name)


@pytest.mark.parametrize("name", ["nemotron-h", "nemotron-h-latent"])
def test_the_text_part_of_a_nemotron_that_sees_and_hears(name, tmp_path):
    kind, folder = "NemotronH_Nano_Omni_Reasoning_V3", edited_folder(name, tmp_path)
    fields = {"model_type": kind, "architectures": [kind], "llm_config": fields_of(name)}
    (folder / "config.json").write_text(json.dumps(fields))
    others = "vision_model.radio_model.model.norm.weight", "mlp1.0.weight", "sound_encoder.fb"
    senses = dict.fromkeys(others, np.zeros(4, np.float32))
    edit_safetensors(folder, lambda t: {f"language_model.{n}": t[n] for n in t} | senses)
    assert_matches(folder, name)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "nemotron-h-latent"])
def test_experts_in_one_tensor(name, tmp_path):
    def stacked(tensors):
        stacks = {}
        for key in sorted(key for key in tensors if re.search(r"\.experts\.\d\.", key)):
            stack = re.sub(r"\.\d(\.\w+)\.weight", r"\1", key)
            stacks.setdefault(stack, []).append(tensors.pop(key))
        assert stacks
        tensors |= {key: np.stack(experts) for key, experts in stacks.items()}
        for key in [key for key in stacks if "gate_proj" in key]:
            halves = [tensors.pop(key), tensors.pop(key.replace("gate_", "up_"))]
            tensors[key.replace("gate_", "gate_up_")] = np.concatenate(halves, axis=1)
        return tensors

    assert_matches(edit_safetensors(edited_folder(name, tmp_path), stacked), name)


def test_early_qwen3_next_files_keep_the_folders_fused_projection(tmp_path):
    def fuse(tensors):
        for layer in range(2):
            del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
            fused = saved("qwen3-next")[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
            tensors[f"blk.{layer}.ssm_in.weight"] = fused.astype(np.float32), F32

    keys = {"qwen3next.attention.recurrent_layers": None, "qwen3next.full_attention_interval": 3}
    assert_matches(edited_gguf("qwen3-next", tmp_path / "m.gguf", keys, fuse), "qwen3-next")


def test_queries_gates_keys_and_values_in_one_tensor(tmp_path):
    def fuse(tensors):
        parts, kinds = zip(*(tensors.pop(f"blk.3.attn_{n}.weight") for n in "qkv"), strict=True)
        tensors["blk.3.attn_qkv.weight"] = np.concatenate(parts), kinds[0]

    assert_matches(edited_gguf("qwen3.5", tmp_path / "m.gguf", edit=fuse), "qwen3.5")


def as_ollama_writes(tensors):
    names = {"ssm_dt.bias": "ssm_dt", "latent_down": "latent_in", "latent_up": "latent_out"}
    for key in list(tensors):
        tensors[re.sub("|".join(names), lambda found: names[found[0]], key)] = tensors.pop(key)
    for key in ("mtp.fc.weight", "v.patch_embed.bias"):
        tensors[key] = np.zeros(4, np.float32), F32


def test_ollamas_qwen35(tmp_path):
    keys = {
        "attention.recurrent_layers": None,
        "full_attention_interval": None,
        "attention.head_count_kv": [0, 2, 0, 2],
        "rope.dimension_sections": [2, 1, 1],
        "rope.mrope_interleaved": True,
        "ssm.v_head_reordered": True,
    }
    keys = {f"qwen35moe.{key}": value for key, value in keys.items()}
    path = edited_gguf("qwen3.5-moe", tmp_path / "m.gguf", keys, as_ollama_writes)
    assert_matches(path, "qwen3.5-moe")


def test_ollamas_qwen3_next_has_the_architecture_of_qwen35_but_not_its_order(tmp_path):
    fields = gguf.GGUFReader(FIXTURES / "qwen3-next/model.gguf").fields
    own = {key: field.contents() for key, field in fields.items() if key.startswith("qwen3next.")}
    keys = {key.replace("qwen3next", "qwen35moe"): value for key, value in own.items()}
    keys |= dict.fromkeys(own) | {"general.architecture": "qwen35moe"}
    path = edited_gguf("qwen3-next", tmp_path / "m.gguf", keys, as_ollama_writes)
    assert_matches(path, "qwen3-next")
    keys["qwen35moe.norm_top_k_prob"] = False
    path = edited_gguf("qwen3-next", tmp_path / "other.gguf", keys)
    assert not opened(path).config.layers[0][1].normalize


def test_a_dense_nemotron_has_its_own_architecture_again_once_converted(tmp_path):
    path = converted(FIXTURES / "nemotron-h/model.gguf", tmp_path)
    fields = gguf.GGUFReader(path).fields
    assert fields["nemotron_h.feed_forward_length"].contents() == [0, 96, 0, 0, 96]
    assert_matches(path, "nemotron-h")


def test_ollamas_nemotron(tmp_path):
    name, keys = "nemotron-h-latent", {"nemotron_h_moe.moe_latent_size": None}
    assert_matches(edited_gguf(name, tmp_path / "m.gguf", keys, as_ollama_writes), name)


def test_a_quantised_output_matrix_is_written_in_the_other_order_bit_for_bit(tmp_path):
    name = "blk.0.ssm_out.weight"
    ours = open_as_stored(str(converted(FIXTURES / "qwen3.5-moe/hf", tmp_path, "q40")))
    theirs = in_format(opened(FIXTURES / "qwen3.5-moe/model.gguf").tensors[name], "q4_0")
    assert ours.formats[name] == "q4_0"
    np.testing.assert_array_equal(values(ours.tensors[name]), values(theirs))


def test_heads_that_share_a_quantisation_block_are_not_reordered(tmp_path):
    fields = fields_of("qwen3.5-moe")["text_config"] | {"linear_num_value_heads": 8}
    config = registry.folder_config(fields)
    checkpoint = random_checkpoint("m", config, lambda n: "q4_k" if "ssm_out" in n else "f32")
    with pytest.raises(UsageError, match=r"ssm_out\.weight in another order"):
        write_gguf(checkpoint, tmp_path / "m.gguf")


def test_only_the_files_of_qwen35_are_tiled():
    def is_tiled(name, file):
        block = opened(FIXTURES / name / file).config.layers[0][0]
        return isinstance(block, DeltaNet) and block.tiled

    found = [(n, file) for n in HYBRID_NAMES for file in ("hf", "model.gguf") if is_tiled(n, file)]
    assert found == [("qwen3.5", "model.gguf"), ("qwen3.5-moe", "model.gguf")]


def test_the_shape_of_qwen35_35b_is_what_its_config_gives():
    text = {"hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16}
    text |= {"vocab_size": 248320, "max_position_embeddings": 262144, "rope_theta": 1e7}
    config = registry.folder_config({"model_type": "qwen3_5_moe", "text_config": text})
    shape = SHAPES["qwen3.5-35b-a3b"]
    assert shape.layers[0][0].tiled
    assert config.tensors == shape.tensors
    attention, mixture = config.layers[3]
    assert (attention, mixture) == shape.layers[3]
    assert attention.axes == (0, 1, 2) * 10 + (0, 1)
    assert round(sum(tensor.shape.values for tensor in config.tensors.values()), -7) == 34.66e9


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3-next", {"attention_bias": True}, "attention_bias"),
        ("qwen3-next", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("qwen3-next", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3-next", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3-next", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3-next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3-next", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3-next", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3-next", {"layer_types": ["full_attention"]}, "one entry a layer"),
        ("qwen3-next", {"linear_num_key_heads": 3}, "8 heads cannot form 3"),
        ("qwen3-next", {"linear_key_head_dim": 256}, "a state of 256 x 12"),
        ("qwen3-next", {"linear_conv_kernel_dim": 5}, "a convolution over 5"),
        ("qwen3-next", {"linear_conv_kernel_dim": 4}, "ssm_conv1d"),
        ("qwen3-next", {"head_dim": 16}, "attn_q.weight' is 256 x 32"),
        ("nemotron-h", {"hybrid_override_pattern": "M-M?-"}, "layer type '?'"),
        ("nemotron-h", {"hybrid_override_pattern": ""}, "hybrid_override_pattern"),
        ("nemotron-h", {"hybrid_override_pattern": "M-M-*"}, "is missing"),
        ("nemotron-h", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron-h", {"mamba_dt_limit": [0.01, float("inf")]}, "time_step_limit"),
        ("nemotron-h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron-h", {"mamba_hidden_act": "relu"}, "mamba_hidden_act"),
        ("nemotron-h", {"sliding_window": 24}, "sliding_window"),
        *(
            ("nemotron-h", {key: True}, key)
            for key in ("use_bias", "mlp_bias", "attention_bias", "mamba_proj_bias")
        ),
    ],
)
def test_settings_that_are_refused(name, changes, cause, tmp_path):
    assert cause in refusal(edited_folder(name, tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("qwen3.5", "qwen35.ssm.inner_size", 100, "100 values are not 9"),
        ("qwen3.5", "qwen35.ssm.state_size", None, "ssm.state_size"),
        ("qwen3.5", "qwen35.attention.recurrent_layers", [True], "one entry a layer"),
        ("nemotron-h", "nemotron_h_moe.feed_forward_length", [0, 96], "one entry a layer"),
        ("nemotron-h", "nemotron_h_moe.residual_scale", 0.5, "residual_scale"),
        ("nemotron-h-moe", "nemotron_h_moe.expert_used_count", [3] * 5, "for each layer"),
    ],
)
def test_gguf_keys_that_are_refused(name, key, value, cause, tmp_path):
    assert cause in refusal(edited_gguf(name, tmp_path / "m.gguf", {key: value}))


def test_gguf_cannot_hold_experts_beside_dense_feed_forwards(tmp_path):
    config = registry.folder_config(
        fields_of("nemotron-h-moe") | {"hybrid_override_pattern": "M*E-"}
    )
    with pytest.raises(UsageError, match="dense feed-forwards"):
        write_gguf(random_checkpoint("m", config, "f32"), tmp_path / "m.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["vulkan-dot", "vulkan-portable", "vulkan-matrix"])
@pytest.mark.parametrize("name", ["qwen3.5-35b-a3b", "nemotron-h-latent"])
def test_a_sound_gpu_passes_the_check_at_its_first_use(name, backend):
    config = SHAPES.get(name) or registry.folder_config(fields_of(name))
    assert find_fault(BACKENDS[backend], [Case(sample_of(config), "q4_k")]) is None
