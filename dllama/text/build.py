"""The ways to get a tokenizer."""

import re
from collections.abc import Container
from dataclasses import replace
from functools import partial
from pathlib import Path

from dllama.errors import UsageError
from dllama.text import hugging_face, rank_files, side_files, world_file
from dllama.text.encoders import BytePairs, SentencePieces
from dllama.text.subwords import Subwords, as_document
from dllama.text.tokenizer import Tokenizer
from dllama.text.vocabulary import SPACE, Strips, Vocabulary
from dllama.text.world import LongestMatch

# A folder's vocabulary is in the first of these that it has.
_OWN_FILES = ("tokenizer.json", "tokenizer.model")
_VOCABULARY_FILES = (*_OWN_FILES, rank_files.TEKKEN, rank_files.TIKTOKEN)
_FOLDER_FILES = (*_OWN_FILES, *side_files.NAMES)
_GEMMA4 = {
    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    "model": {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True},
}
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_JSON_MODEL = re.compile(rb'"model"\s*:\s*\{')
_JSON_RANK = re.compile(rb'"token_bytes"\s*:\s*"')


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """Cheap: the libraries are loaded by the first text to encode."""
    if vocabulary.model == "rwkv":
        return Tokenizer(vocabulary, LongestMatch(vocabulary))
    if vocabulary.is_for_encoders:
        return Tokenizer(vocabulary, Subwords(partial(as_document, vocabulary)))
    if vocabulary.model == "gpt2":
        pipeline = vocabulary.pretokenizer.pipeline()
        return Tokenizer(vocabulary, BytePairs(vocabulary, pipeline, vocabulary.merges or None))
    if vocabulary.merges:
        return Tokenizer(vocabulary, BytePairs(vocabulary, _GEMMA4, vocabulary.merges))
    # Phi-3's turn markers swallow the white space after them, which most files do not record.
    control = vocabulary.control
    if {"<|placeholder1|>", "<|end|>"} <= control.keys() and not any(vocabulary.strips):
        right = (i for text, i in control.items() if text not in ("<unk>", "<s>", "<|endoftext|>"))
        vocabulary = replace(vocabulary, strips=Strips(right=frozenset(right)))
    return Tokenizer(vocabulary, SentencePieces(vocabulary))


def vocabulary_file(folder: Path) -> Path | None:
    return next((folder / name for name in _VOCABULARY_FILES if (folder / name).is_file()), None)


def files_to_read(names: Container[str]) -> list[str]:
    """What a tokenizer needs of a folder's files. Its vocabulary comes last."""
    used = [name for name in _VOCABULARY_FILES if name in names][:1]
    return [name for name in _FOLDER_FILES if name in names and name not in used] + used


def is_lone_tokenizer(path: Path) -> bool:
    """Whether naming a file names that tokenizer, and not whichever its folder has."""
    if path.name == "tokenizer.json":
        others = set(_FOLDER_FILES) - {path.name}
        return not any((path.parent / name).exists() for name in others)
    if _is_tekken(path) or _is_tiktoken(path):
        return True
    return _json_has(path, _JSON_MODEL) or _is_world_file(path)


def lone_tokenizer(path: Path) -> Tokenizer:
    """A tekken.json or tiktoken.model still takes the settings that lie beside it."""
    if _is_tekken(path):
        return rank_files.read_tekken(path, path.parent if path.name == rank_files.TEKKEN else None)
    if _is_tiktoken(path):
        folder = path.parent if path.name == rank_files.TIKTOKEN else None
        return rank_files.read_tiktoken(path, folder)
    if _is_world_file(path):
        return build_tokenizer(world_file.read_world_file(path))
    return hugging_face.read_tokenizer_json(path, None).tokenizer()


def lone_vocabulary(tokenizer: Tokenizer, path: Path) -> Vocabulary:
    """In the form that GGUF and .t files store."""
    return hugging_face.storable(tokenizer.vocabulary, path)


def _is_tekken(path: Path) -> bool:
    return path.name == rank_files.TEKKEN or _json_has(path, _JSON_RANK)


def _is_tiktoken(path: Path) -> bool:
    by_content = path.name not in _FOLDER_FILES and rank_files.FIRST_LINE.match(_start(path))
    return path.name == rank_files.TIKTOKEN or bool(by_content)


def _json_has(path: Path, key: re.Pattern[bytes]) -> bool:
    """Tells a vocabulary under another name from a folder's other JSON files."""
    is_json = path.name not in _FOLDER_FILES and _JSON_START.match(_start(path))
    return bool(is_json and key.search(path.read_bytes()))


def _is_world_file(path: Path) -> bool:
    start = _start(path)
    by_name = path.suffix.lower() == ".txt" and not _JSON_START.match(start)
    return by_name or bool(world_file.FIRST_LINE.match(start))


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def counted_tokenizer(folder: Path) -> hugging_face.Counted:
    """That of a Hugging Face folder."""
    if (path := vocabulary_file(folder)) is None:
        raise UsageError(f"{folder} has none of {', '.join(_VOCABULARY_FILES)}")
    if path.name == "tokenizer.json":
        return hugging_face.read_tokenizer_json(path, folder)
    if path.name == "tokenizer.model":
        return hugging_face.read_tokenizer_model(folder)
    lone = lone_tokenizer(path)
    return hugging_face.Counted(lone.size, lone.size, lone)


def folder_tokenizer(folder: Path) -> Tokenizer:
    return counted_tokenizer(folder).tokenizer()


def folder_vocabulary(folder: Path) -> Vocabulary:
    """A folder's tokenizer in the form that GGUF and .t files store."""
    vocabulary = folder_tokenizer(folder).vocabulary
    return hugging_face.storable(vocabulary, vocabulary_file(folder) or folder)
