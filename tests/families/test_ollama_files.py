"""The tiny models, with the keys and tensor names that Ollama 0.6 to 0.24 gives them."""

import gguf
import numpy as np
import pytest

from dllama.families.shared import registry
from dllama.library.open import open_checkpoint
from dllama.text.chat import ChatTemplate
from support.model_files import edited_gguf, refusal
from support.tiny_models import FIXTURES, TinyModel, reference_logits

EPSILON = "attention.layer_norm_rms_epsilon"
EYES = {
    "v.patch_embedding.weight": (np.zeros((8, 3, 2, 2), np.float32), None),
    "mm.mm_input_projection.weight": (np.zeros((8, 8), np.float32), None),
    "a.conv1d.0.weight": (np.zeros((2, 2, 3, 3), np.float32), None),
}


def fields(name):
    found = gguf.GGUFReader(FIXTURES / name / "model.gguf").fields
    return {key: field.contents() for key, field in found.items()}


def settings(name):
    found = fields(name)
    prefix = f"{found['general.architecture']}."
    return {key.removeprefix(prefix): found[key] for key in found if key.startswith(prefix)}


def ollamas(name, parent, architecture, changes, rename=str, tokenizer=None, change=len):
    def edit(tensors):
        renamed = {rename(tensor): tensors.pop(tensor) for tensor in list(tensors)}
        tensors |= renamed | EYES
        change(tensors)

    old = fields(name)["general.architecture"]
    keys = {f"{old}.{key}": None for key in settings(name)} | {"general.architecture": architecture}
    keys |= {f"{architecture}.{key}": value for key, value in (settings(name) | changes).items()}
    keys |= {f"tokenizer.{key}": value for key, value in (tokenizer or {}).items()}
    return edited_gguf(name, parent / "blob", keys, edit)


def moved(name, spellings):
    """From llama.cpp's keys to Ollama's."""
    return dict.fromkeys(spellings) | {spellings[key]: settings(name)[key] for key in spellings}


def assert_matches(path, name):
    model, checkpoint = TinyModel(name), open_checkpoint(str(path), weights_float_type="f32")
    assert model.error(reference_logits(checkpoint, model.ids)) < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {
            "rope.global.freq_base": 1e6,
            "rope.local.freq_base": 1e4,
            "final_logit_softcapping": 30.0,
        },
        {EPSILON: None, "vision.block_count": 27, "mm.tokens_per_image": 256},
    ],
    ids=["text", "vision"],
)
def test_gemma_3(changes, tmp_path):
    bases = {"rope.freq_base": None, "rope.freq_base_swa": None}
    assert_matches(ollamas("gemma3", tmp_path, "gemma3", bases | changes), "gemma3")


def test_gemma_3s_bases_are_read_and_its_larger_sizes_are_stretched():
    keys = {key: value for key, value in settings("gemma3").items() if not key.startswith("rope.")}
    keys |= {"rope.global.freq_base": 5e5, "rope.local.freq_base": 2e4}
    keys.pop("attention.sliding_window_pattern", None)
    stored = open_checkpoint(str(FIXTURES / "gemma3/model.gguf")).tensors
    for layers, factor in ((26, 1), (34, 8), (48, 8), (62, 8)):
        config = registry.named("gemma3").gguf_config(keys | {"block_count": layers}, stored)
        ropes = [config.layers[layer][0].rope for layer in (0, 5)]
        assert [(rope.theta, rope.factor) for rope in ropes] == [(2e4, 1), (5e5, factor)]


def test_gemma_3s_tokenizer_has_a_spare_token_and_no_template(tmp_path):
    old = {key: fields("gemma3")[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type")}
    added = ["<bos>", "<start_of_turn>", "<end_of_turn>", "<image_soft_token>"]
    tokenizer = {
        "ggml.tokens": old["tokens"][:381] + added,
        "ggml.token_type": [*old["token_type"][:381], 3, 1, 1, 4],
        "ggml.scores": [*fields("gemma3")["tokenizer.ggml.scores"], -1000.0],
        "ggml.bos_token_id": 381,
        "ggml.eos_token_ids": [2, 0],
        "ggml.add_space_prefix": None,
        "chat_template": None,
    }
    checkpoint = open_checkpoint(str(ollamas("gemma3", tmp_path, "gemma3", {}, str, tokenizer)))
    vocabulary = checkpoint.tokenizer.vocabulary
    assert (checkpoint.choosable, vocabulary.end_ids) == (384, (2, 0, 383))
    assert not vocabulary.space_prefix
    turns = {"system": "Be brief.", "user": "Hi ", "assistant": "Yes?"}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    assert ChatTemplate(checkpoint.tokenizer).encode(messages) == checkpoint.tokenizer.encode(
        "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n"
        "<start_of_turn>model\nYes?<end_of_turn>\n<start_of_turn>model\n"
    )


def as_ollama_names_gpt_oss(tensor):
    tensor = tensor.replace("attn_output", "attn_out").replace("sinks.weight", "sinks")
    return tensor.replace("post_attention_norm", "ffn_norm")


def test_gpt_oss(tmp_path):
    lacking = "rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length"
    path = ollamas("gpt-oss", tmp_path, "gptoss", dict.fromkeys(lacking), as_ollama_names_gpt_oss)
    assert_matches(path, "gpt-oss")


def as_ollama_first_wrote_experts(tensors):
    """Gate and up take turns, and a block's codes are in their own order, two to a byte."""
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        (gate, kind), (up, _) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        both = np.stack([gate, up], 2).reshape(len(gate), -1, *gate.shape[2:])
        tensors[name.replace("gate", "gate_up")] = both, kind
    for data, kind in tensors.values():
        if kind == gguf.GGMLQuantizationType.MXFP4:
            blocks = data.reshape(-1, 17)
            codes = np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])
            blocks[:, 1:] = codes[:, ::2] | codes[:, 1::2] << 4


def test_gpt_oss_in_ollamas_first_layout(tmp_path):
    rename, change = as_ollama_names_gpt_oss, as_ollama_first_wrote_experts
    path = ollamas("gpt-oss", tmp_path, "gptoss", {}, rename, change=change)
    tensors = gguf.GGUFReader(path, "r+").tensors
    experts = [each for each in tensors if each.tensor_type == gguf.GGMLQuantizationType.MXFP4]
    for tensor in experts:
        tensor.field.parts[4][0] = 4  # the number that Ollama gave this type
    assert experts
    assert_matches(path, "gpt-oss")


def test_ministral_3(tmp_path):
    spellings = {
        "attention.temperature_scale": "rope.scaling_beta",
        "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
        "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
        "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    }
    changes = moved("ministral3", spellings) | {"rope.scaling.mscale": 1.0}
    assert_matches(ollamas("ministral3", tmp_path, "mistral3", changes), "ministral3")
    changes["rope.scaling.mscale"] = 0.5
    assert "rope.scaling.mscale" in refusal(ollamas("ministral3", tmp_path, "mistral3", changes))


def test_glm_flash_has_its_head_sizes_the_other_way_round(tmp_path):
    sizes = {"key_length": 20, "value_length": 32, "key_length_mla": 40, "value_length_mla": 32}
    changes = {f"attention.{key}": size for key, size in (sizes | {"head_count_kv": 5}).items()}
    assert_matches(ollamas("glm4-moe-lite", tmp_path, "glm4moelite", changes), "glm4-moe-lite")


def test_nemotron_omni(tmp_path):
    changes = {"vision.block_count": 32, "audio.block_count": 24}
    assert_matches(
        ollamas("nemotron-h-moe", tmp_path, "nemotron_h_omni", changes), "nemotron-h-moe"
    )
