"""Models that between them meet every rule of the K mixes, and the types that a GGUF has."""

import numpy as np
from msgspec.structs import replace

from dllama.formats.gguf_file import read_part
from dllama.library.open import open_as_stored
from dllama.models.synthetic import random_checkpoint
from support.shapes import LLAMA
from support.tiny_models import FIXTURES

RECORD = FIXTURES / "mixes.json"
_SMALL = replace(LLAMA, dim=256, heads=2, kv_heads=1, hidden=32, vocab=32)
_DECODERS = {
    "wide": replace(_SMALL, layers=19, hidden=256, heads=16),
    "tied": replace(_SMALL, layers=9, hidden=40, tied_embeddings=True),
    "70b": replace(_SMALL, layers=80),
    "8 experts": replace(_SMALL, family="mixtral", experts=8, active_experts=2),
}
_FILES = "phi3-longrope", "qwen3.5-moe", "glm4-moe-lite", "nemotron-h", "gemma4-e", "rwkv7"
MODELS = *_DECODERS, *_FILES


def model(name):
    if name in _DECODERS:
        return random_checkpoint(name, _DECODERS[name].config(), "f16")
    return open_as_stored(str(FIXTURES / name / "model.gguf"))


def types_in(path):
    """For each role, its quantised tensors' types from layer to layer."""
    roles = {}
    tensors = read_part(path).tensors
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        role = name.split(".")[-2] if name.endswith(".weight") else ""
        if role and tensors[name].format != "f32":
            roles.setdefault(role, []).append(tensors[name].format)
    return {role: " ".join(kinds) for role, kinds in sorted(roles.items())}


def weights_like():
    """Rows of a trained matrix's size, with heavy tails."""
    return (np.random.RandomState(0).standard_t(8, (256, 1024)) * 0.03).astype(np.float32)


def weighted_error(found, rows, kind):
    """What both quantisers minimise."""
    groups = rows.reshape(-1, 32).astype(np.float64)
    typical = np.sqrt(np.square(groups).mean(axis=1, keepdims=True))
    weights = groups**2 if kind == "q6_k" else abs(groups) + typical
    return float(np.average((found.reshape(-1, 32) - groups) ** 2, weights=weights))
