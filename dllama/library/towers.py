"""Finds a model's vision tower: in its folder, or in an mmproj file beside its GGUF."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dllama.errors import TextOnly, UsageError, not_implemented
from dllama.families.shared import registry
from dllama.families.shared.family import Family, Fields
from dllama.families.shared.towers import TowerSource
from dllama.formats import gguf_file, hf_folder
from dllama.formats.fields import parsed
from dllama.formats.mapped import blaming
from dllama.formats.views import in_format
from dllama.graph.weight_formats import FORMATS
from dllama.library.cache import cached
from dllama.library.stores import in_ollama
from dllama.models.checkpoint import Checkpoint
from dllama.models.config import ModelConfig
from dllama.models.vision.tower import Tower

log = logging.getLogger(__name__)


def open_tower(config: ModelConfig, model: Path, mmproj: Path | None, title: object) -> Tower:
    """It reads no weights. `title` is the `general.name` of the model's GGUF."""
    if config.kind != "chat":
        raise TextOnly
    if model.is_dir() and not mmproj:
        with blaming(model):
            tower = _of_folder(config, model)
            if tower:
                tower.build()
        if not tower:
            raise TextOnly
        return tower
    with blaming(mmproj := mmproj or _beside(config, model, title)):
        tower = _of_mmproj(config, mmproj)
        tower.build()
    return tower


def in_eight_bits(tower: Tower, checkpoint: Checkpoint, keeps: bool = True) -> Tower:
    """Its layers' float matrices become Q8_0. If it `keeps` them, once: in the cache folder."""
    converted = {
        name: result
        for name, tensor in tower.tensors.items()
        if name.startswith("v.blk.") and tensor.shape.rows > 1
        if not FORMATS[tensor.format].quantized
        if (result := in_format(tensor, "q8_0")) is not tensor
    }
    if not (converted and keeps):
        return replace(tower, tensors=tower.tensors | converted)
    files = (tower.file,) if tower.file else checkpoint.files
    origin = replace(checkpoint, name=f"{checkpoint.name} vision", files=files)
    return replace(tower, tensors=tower.tensors | cached(origin, converted, "q8_0")[0])


def _of_folder(config: ModelConfig, folder: Path) -> Tower | None:
    family, fields = registry.named(config.family), hf_folder.read_json(folder / hf_folder.CONFIG)
    if not (vision := parsed(fields.get("vision_config") or {}, dict[str, Any])):
        return None
    if not family.projectors:
        raise not_implemented(f"the vision tower of {family.name}")
    tensors = hf_folder.read_tensors(folder, family.is_of_tower)
    if not tensors:
        return None
    return family.tower(TowerSource(config, fields, vision, _image_processor(folder), tensors))


def _image_processor(folder: Path) -> Fields:
    whole, own = (folder / name for name in hf_folder.PROCESSORS)
    if whole.exists() and (nested := hf_folder.read_json(whole).get("image_processor")):
        return parsed(nested, dict[str, Any])
    if not own.exists():
        raise UsageError(f"images need the model's {own.name}; download it into this folder")
    return hf_folder.read_json(own)


def _of_mmproj(config: ModelConfig, path: Path) -> Tower:
    metadata, tensors = gguf_file.read_mmproj(path)
    keys = _keys(metadata)
    projector, width = keys.get("projector_type"), keys.get("projection_dim")
    if not isinstance(projector, str):
        raise UsageError("this is no mmproj file of a vision tower")
    if not (family := _readers(config).get(projector)):
        if any(projector in each.projectors for each in registry.families()):
            raise UsageError(f"this {projector} tower does not go with a {config.family} model")
        raise not_implemented(f"the projector type {projector[:40]!r}")
    if width not in (None, 0, config.dim):
        raise UsageError(f"it belongs to a model {width} wide, and this one is {config.dim}")
    tower = family.tower(TowerSource.of_mmproj(config, keys, tensors, projector))
    return replace(tower, file=path)


def _keys(metadata: dict[str, Any]) -> Fields:
    """Those of the vision part win over the file's."""
    return {
        key.removeprefix(prefix): value[:4096].tolist() if isinstance(value, np.ndarray) else value
        for prefix in ("clip.", "clip.vision.")
        for key, value in metadata.items()
        if key.startswith(prefix)
    }


def _readers(config: ModelConfig) -> dict[str, Family]:
    """By the type of mmproj file. Several families may be one architecture in GGUF."""
    architecture = registry.named(config.family).architecture
    kin = (family for family in registry.families() if family.architecture == architecture)
    return {projector: family for family in kin for projector in family.projectors}


def _beside(config: ModelConfig, model: Path, title: object) -> Path:
    """The smallest that fits. A folder may hold those of several models."""
    if not (readers := _readers(config)):
        raise TextOnly
    if listed := next((m.mmproj for m in in_ollama() if m.path == model and m.mmproj), None):
        return listed
    with blaming(model.parent):
        named = [p for p in model.parent.iterdir() if "mmproj" in p.name.lower() and p.is_file()]
    titles: dict[Path, str] = {}
    for path in sorted(named, key=lambda path: (path.stat().st_size, path)):
        with suppress(UsageError):
            keys = _keys(metadata := gguf_file.read_part(path).metadata)
            width = keys.get("projection_dim") or config.dim
            if str(keys.get("projector_type")) in readers and width == config.dim:
                titles[path] = str(metadata.get("general.name"))
    if len(set(titles.values())) > 1:
        titles = {path: name for path, name in titles.items() if name == str(title)}
    if not titles:
        found = "it is unclear which, if any, is its own" if named else "none lies beside it"
        raise TextOnly(f" without an mmproj file, and {found}; name one with --mmproj")
    log.info("Images go through %s.", (chosen := next(iter(titles))).name)
    return chosen
