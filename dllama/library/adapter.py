"""Finds the adapter that a user names."""

import math
from contextlib import suppress
from pathlib import Path

from dllama.errors import UsageError
from dllama.formats.adapters import CONFIG, WEIGHTS, Adapter, read_gguf_adapter, read_peft
from dllama.formats.mapped import MappedFile, blaming
from dllama.library.hub import is_repository, locate, plain_name
from dllama.library.weights import is_gguf


def open_adapter(name: str, scale: float | None = None) -> Adapter:
    if not math.isfinite(scale := 1.0 if scale is None else scale):
        raise UsageError(f"--lora-scale must be a finite number, not {scale}")
    path = _locate(name)
    with blaming(path):
        if path.is_dir() or path.name in (CONFIG, *WEIGHTS):
            return read_peft(path if path.is_dir() else path.parent, scale)
        if not (path.is_file() and is_gguf(MappedFile(path))):
            raise UsageError(f"an adapter is a GGUF file, or a folder that has {CONFIG}")
        return read_gguf_adapter(path, scale)


def _locate(name: str) -> Path:
    if not name.strip():
        raise UsageError("the name of the adapter is empty")
    if not is_repository(repo := plain_name(name)):
        return locate(name)
    config = locate(f"{repo}:{CONFIG}")
    if not any(config.with_name(weights).exists() for weights in WEIGHTS):
        with suppress(UsageError):
            return locate(f"{repo}:{WEIGHTS[0]}")
        return locate(f"{repo}:{WEIGHTS[1]}")
    return config
