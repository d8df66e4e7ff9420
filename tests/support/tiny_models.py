"""The tiny model of each family, in each kind of file, with the logits that its judge gives.

with dllama.load(model.path, **model.options) as llm:
    assert model.error(llm.logits(model.ids)) < 1e-4
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from dllama.backends.program import PIECE_ROWS
from dllama.backends.reference import ReferenceProgram
from dllama.engine.steps import Embeddings, Run
from dllama.graph.weight_formats import dequantize
from dllama.models.spec import ModelSpec
from dllama.models.stack import build_shard
from support.graphs import make_step, worst_row_error
from support.paths import FIXTURES

NAMES = (
    "llama",  # with Llama 3's RoPE scaling
    "llama-linear",
    "mistral",
    "qwen2-yarn",
    "qwen3",
    "gemma3",
    "phi3-longrope",
    "mixtral-2024",
    "qwen3-moe",
)
HYBRID_NAMES = (
    "qwen3.5",
    "qwen3.5-moe",
    "qwen3-next",
    "nemotron-h",
    "nemotron-h-moe",
    "nemotron-h-latent",
)
GEMMA4_NAMES = "gemma4", "gemma4-moe", "gemma4-e"
STREAM_NAMES = "flash-next", "qwen4", "deepseek-v4", "glm5.3"
# Mixtures that have a shared expert.
SHARING_NAMES = (
    "qwen3.5-moe",
    "deepseek-v3",
    "nemotron-h-moe",
    "nemotron-h-latent",
    "gemma4-moe",
    "flash-next",
    "deepseek-v4",
    "glm5.3",
)
# Of these, `make test` runs one case on the CPU and one on workers. The other cases are `slow`.
LATER_NAMES = (
    "smollm3",
    "gpt-oss",
    "glm4-moe",
    "ministral3",
    "gemma2",
    "minimax-m2",
    "deepseek-v3",
    "glm4-moe-lite",
    *HYBRID_NAMES,
    *GEMMA4_NAMES,
    *STREAM_NAMES,
)
# These families have no folders.
_USUAL_FILES = dict.fromkeys(("rwkv6", "rwkv7", "grok"), "model.gguf")
_USUAL_FILES |= dict.fromkeys(("rwkv5.1", "rwkv5.2"), "model.pth")
_WORLD = "world/vocabulary.txt"
_TOKENIZERS = {"model.pth": _WORLD, "model.bin": _WORLD, "model_f16.m": "llama-2024/tokenizer.t"}


@dataclass(frozen=True)
class TinyModel:
    name: str
    file: str = ""  # by default its folder, if it has one
    length: int = 100  # tokens to run
    context: int = 256
    expected: str = "logits"  # which array of logits.npz

    def __post_init__(self):
        object.__setattr__(self, "file", self.file or _USUAL_FILES.get(self.name, "hf"))

    def __str__(self):
        return f"{self.name}/{self.file}:{self.length}"

    @property
    def path(self):
        return str(FIXTURES / self.name / self.file)

    @property
    def options(self):
        exact = dict.fromkeys(("weights_float_type", "buffer_float_type", "kv_type"), "f32")
        options = exact | {"max_seq_len": self.context}
        if tokenizer := _TOKENIZERS.get(self.file):
            options["tokenizer"] = str(FIXTURES / tokenizer)
        return options

    @property
    def ids(self):
        return self._stored("ids")[: self.length].tolist()

    def error(self, logits):
        """The worst relative (L2) error of any stored position, given the logits of all."""
        positions = [position for position in self._stored("positions") if position < self.length]
        return worst_row_error(logits[positions], self._stored(self.expected)[: len(positions)])

    def _stored(self, key):
        with np.load(FIXTURES / self.name / "logits.npz") as arrays:
            return arrays[key]


FOLDERS = [*map(TinyModel, NAMES), TinyModel("rwkv4", expected="folder_logits")]
GGUFS = [
    # llama.cpp's converter drops Mistral's window, so that file is right only until it fills.
    TinyModel(name, "model.gguf", length=24 if name == "mistral" else 100)
    for name in (*NAMES, "rwkv6", "rwkv7", "grok")
]
SHORT_LONGROPE = [
    TinyModel("phi3-longrope", file, length=48, context=48, expected="short_logits")
    for file in ("hf", "model.gguf")
]
RWKV_NAMES = "rwkv4", "rwkv5.1", "rwkv5.2", "rwkv6", "rwkv7"
OTHER_FILES = [
    *(TinyModel(name, "model.pth") for name in RWKV_NAMES),
    *(
        TinyModel(name, "model.bin", expected="bin_logits" if "rwkv5" in name else "logits")
        for name in RWKV_NAMES
    ),
    TinyModel("grok", "model_f16.m"),
]
TINY_MODELS = FOLDERS + GGUFS + SHORT_LONGROPE + OTHER_FILES
ONE_OF_EACH = FOLDERS + [TinyModel(name) for name in _USUAL_FILES]
LATER_FOLDERS = [TinyModel(name) for name in LATER_NAMES]
LATER_GGUFS = [TinyModel(name, "model.gguf") for name in LATER_NAMES if name != "qwen4"]


def slow(models):
    return [pytest.param(model, marks=pytest.mark.slow) for model in models]


def reference_logits(checkpoint, ids, context=256):
    """[positions, vocab] in f32, through the reference backend alone."""
    config = checkpoint.config
    spec = ModelSpec(config, checkpoint.formats, context, config.vocab, "f32", "f32")
    program = loaded(ReferenceProgram, spec, checkpoint)
    program.begin(make_step({0: (0, len(ids))}, range(len(ids)), 0, of_pools=spec.pools))
    program.submit(0, embedded(checkpoint, ids))
    program.collect_candidates()
    return program.logits().copy()


def loaded(compile_graph, spec, checkpoint):
    """A program that holds the whole model."""
    graph = build_shard(spec, spec.whole).graph
    program = compile_graph(graph)
    for name, weight in graph.weights.items():
        for piece in checkpoint.pieces(weight, 16 * PIECE_ROWS):
            program.load(name, *piece)
    return program


def embedded(checkpoint, ids):
    config = checkpoint.config
    x = Embeddings(checkpoint).of([Run(None, 0, list(ids), 0, 1.0, 0)]).values()
    return np.pad(x, ((0, 0), (0, config.residual_width - config.input_width)))


def values(tensor):
    """[experts, rows, columns]."""
    rows, _, experts = tensor.shape
    return np.stack([dequantize(tensor.read(e, 0, rows), tensor.format) for e in range(experts)])


def edited_folder(name, parent, without=(), **changes):
    """A copy of a tiny model's folder, with other keys in its config."""
    folder = Path(shutil.copytree(FIXTURES / name / "hf", parent / name, dirs_exist_ok=True))
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder
