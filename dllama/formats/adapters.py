"""LoRA adapters, as PEFT's folders and llama.cpp's GGUF files hold them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from dllama.errors import UsageError, not_implemented
from dllama.formats import gguf_file
from dllama.formats.fields import keyword, parsed
from dllama.formats.hf_folder import read_json
from dllama.formats.low_rank import DealtColumns, LowRank
from dllama.formats.mapped import FP8, RAW, MappedFile, blaming
from dllama.formats.safetensors_file import read_safetensors
from dllama.formats.tensor import Tensor
from dllama.formats.views import HeadRows, Transposed, in_format

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")

_PEFT_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_GGUF_FACTOR = re.compile(r"(.+)\.lora_([ab])")
_EXPERTS_WRAPPER = re.compile(r"(.+\.experts)(?:\.base_layer)*\.weight")
_EXPERTS_PARAMETERS = "down_proj", "up_proj", "gate_up_proj"  # as PEFT nests them, outermost first
_FLOATS = "f32", "f16", "bf16"
# PEFT names its variants of LoRA use_* or *_config. These only concern training, or are read here.
_HARMLESS = "use_rslora", "eva_config", "velora_config", "runtime_config", "megatron_config"
_REFUSED = (
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "invocation_string",
)
_PLAIN_STARTS = "true", "false", "none", "gaussian", "eva", "orthogonal", "nora"


@dataclass(frozen=True)
class Adapter:
    """Its tensors go by the names that a model's would have in the same kind of file."""

    path: Path
    files: tuple[Path, ...]
    scale: float  # the user's, which the changes include
    changes: dict[str, LowRank]
    architecture: str | None = None  # of a GGUF
    copies: dict[str, Tensor] = field(default_factory=dict)  # trained whole, in place of a tensor
    originals: dict[str, Tensor] = field(default_factory=dict)  # saved beside their changes


class _PeftKeys(Struct):
    r: int = 8
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []

    def rank(self, module: str) -> int:
        return int(_by_pattern("rank_pattern", self.rank_pattern, module, self.r))

    def scale(self, module: str, rank: int) -> float:
        alpha = _by_pattern("alpha_pattern", self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{end}") for end in self.target_parameters)


def _by_pattern(setting: str, values: Mapping[str, float], module: str, usual: float) -> float:
    own = (value for key, value in values.items() if _pattern(key).fullmatch(module))
    try:
        return next(own, usual)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"{setting} has a bad regular expression: {error}") from None


@cache
def _pattern(key: str) -> re.Pattern[str]:
    """EVA writes a key for each module, which in a large model are more than `re` remembers."""
    return re.compile(rf"(.*\.)?({key})")


def read_peft(folder: Path, scale: float) -> Adapter:
    if not (folder / CONFIG).is_file():
        raise UsageError(f"the folder has no {CONFIG}, so it is not a PEFT adapter")
    with blaming(folder / CONFIG):
        keys = _peft_keys(read_json(folder / CONFIG))
    if not (path := next((folder / name for name in WEIGHTS if (folder / name).exists()), None)):
        raise UsageError(f"{WEIGHTS[0]} is missing")
    factors: dict[str, dict[str, Tensor]] = {}
    tables, copies, originals = set(), {}, {}
    for saved, tensor in _peft_tensors(path).items():
        name = saved.removeprefix("base_model.model.")
        if match := _PEFT_FACTOR.fullmatch(name):
            factors.setdefault(f"{match[1]}.weight", {})[(match[2] or match[3]).lower()] = tensor
            tables |= {f"{match[1]}.weight"} if match[3] else set()
        elif ".base_layer." in name:
            originals[name.replace(".base_layer.", ".")] = tensor
        else:
            copies[name] = tensor
    for name in tables:  # the transposed product
        factors[name] = {
            letter: Transposed(_in_floats(factors[name][other]))
            for letter, other in ("ab", "ba")
            if other in factors[name]
        }
    for wrapper, parameter in _wrapped_parameters(factors, keys).items():
        factors[f"{parameter}.weight"] = _by_expert(factors.pop(wrapper), parameter, keys)
    changes = _paired(factors, lambda name, r: scale * keys.scale(name.removesuffix(".weight"), r))
    return Adapter(folder, (folder / CONFIG, path), scale, changes, None, copies, originals)


def _wrapped_parameters(names: Iterable[str], keys: _PeftKeys) -> dict[str, str]:
    """PEFT wraps a module of experts once for each parameter, and saves no parameter's name."""
    wrappers: dict[str, list[str]] = {}
    for name in sorted(names, key=len):
        if match := _EXPERTS_WRAPPER.fullmatch(name):
            wrappers.setdefault(match[1], []).append(name)
    found: dict[str, str] = {}
    for module, nested in wrappers.items():
        parameters = [*filter(keys.targets, (f"{module}.{name}" for name in _EXPERTS_PARAMETERS))]
        if len(parameters) != len(nested):
            raise UsageError(
                f"target_parameters does not say which matrices of {module!r} the adapter changes; "
                f"only {', '.join(_EXPERTS_PARAMETERS)} are implemented"
            )
        found |= zip(nested, parameters, strict=True)
    return found


def _by_expert(pair: Mapping[str, Tensor], parameter: str, keys: _PeftKeys) -> dict[str, Tensor]:
    """One A has all experts' rows, expert after expert. In B, their columns take turns."""
    a, b = _both(pair, parameter)
    if (rank := keys.rank(parameter)) < 1 or a.shape.rows % rank:
        raise UsageError(f"the adapter's matrices for {parameter!r} do not have its rank, {rank}")
    experts = a.shape.rows // rank
    return {"a": HeadRows(a, experts, 0, rank), "b": DealtColumns(b, experts)}


def _peft_keys(fields: Mapping[str, Any]) -> _PeftKeys:
    if (kind := keyword(fields.get("peft_type") or "lora")) != "lora":
        raise not_implemented(f"the peft_type {kind.upper()!r}")
    if keyword(start := fields.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise UsageError(
            f"init_lora_weights = {start!r} is not implemented; if it changed the model's own "
            "weights, save the adapter with PEFT's path_initial_model_for_weight_conversion"
        )
    for key, value in fields.items():
        is_variant = key.startswith("use_") or key.endswith("_config")
        if value and (key in _REFUSED or (is_variant and key not in _HARMLESS)):
            raise not_implemented(f"an adapter with the setting {key!r}")
    return parsed({key: value for key, value in fields.items() if value is not None}, _PeftKeys)


def _peft_tensors(path: Path) -> Mapping[str, Tensor]:
    with blaming(path):
        if path.suffix == ".bin":
            from dllama.formats.pth_file import read_pth  # zipfile is slow to import

            return read_pth(MappedFile(path))
        return read_safetensors(MappedFile(path), bool)


def read_gguf_adapter(path: Path, scale: float) -> Adapter:
    metadata, stored = gguf_file.read_part(path)
    if str(metadata.get("general.type")) != "adapter":
        raise UsageError("this GGUF file is not an adapter; give a model with --model")
    if (kind := str(metadata.get("adapter.type"))) != "lora":
        raise not_implemented(f"the adapter.type {kind!r}")
    if key := next((key for key in metadata if key.startswith("adapter.alora.")), None):
        raise not_implemented(f"an adapter with the setting {key!r}")
    alpha = parsed(metadata.get("adapter.lora.alpha", 0.0), float)
    factors: dict[str, dict[str, Tensor]] = {}
    copies: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        if match := _GGUF_FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2]] = tensor
        else:
            copies[name] = tensor
    if len(table := factors.get("token_embd.weight", {})) == 2:  # [tokens, rank] and [width, rank]
        table["a"], table["b"] = Transposed(_in_floats(table["b"])), table["a"]
    changes = _paired(factors, lambda _, rank: scale * (alpha / rank if alpha else 1))
    architecture = str(metadata.get("general.architecture"))
    return Adapter(path, (path,), scale, changes, architecture, copies)


def _paired(
    factors: Mapping[str, Mapping[str, Tensor]], scale_of: Callable[[str, int], float]
) -> dict[str, LowRank]:
    if not factors:
        raise UsageError("the adapter holds no LoRA matrices")
    changes = {}
    for name, pair in factors.items():
        a, b = _both(pair, name)
        if not abs(scale := scale_of(name, a.shape.rows)) < 1e9:
            raise UsageError(f"the adapter's alpha gives {name!r} the impossible scale {scale}")
        changes[name] = LowRank(a, b, scale)
    return changes


def _both(pair: Mapping[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    if len(pair) < 2:
        raise UsageError(f"the adapter has only one of the two matrices for {name!r}")
    a, b = _in_floats(pair["a"]), _in_floats(pair["b"])
    if (a.shape.rows, a.shape.experts) != (b.shape.columns, b.shape.experts):
        raise UsageError(f"the adapter's two matrices for {name!r} differ in rank or in experts")
    return a, b


def _in_floats(tensor: Tensor) -> Tensor:
    if tensor.format in (FP8, RAW):
        raise not_implemented(f"an adapter in {tensor.format}")
    return tensor if tensor.format in _FLOATS else in_format(tensor, "f32")
