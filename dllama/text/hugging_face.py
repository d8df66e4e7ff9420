"""A Hugging Face folder's tokenizer.json or tokenizer.model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from dllama.errors import UsageError
from dllama.text.encoders import BytePairs, Merge, SentencePieces, joined
from dllama.text.files import read_text
from dllama.text.frames import frame_of
from dllama.text.pretokenizers import Json, Pretokenizer, steps_of
from dllama.text.side_files import AddedToken, Id, SideFiles, decode_json
from dllama.text.subwords import Subwords, marking_starts
from dllama.text.tokenizer import Tokenizer
from dllama.text.vocabulary import (
    BYTE,
    BYTE_TOKENS,
    CONTROL,
    NORMAL,
    SPACE,
    UNUSED,
    USER_DEFINED,
    Strips,
    Vocabulary,
    refuse_long_tokens,
    usual_ends,
)

_WIDEST_GAP = 1 << 16  # of unused ids. Real ones have hundreds; millions take seconds to fill.


class _Model(msgspec.Struct):
    type: str = "BPE"
    vocab: dict[str, Id] | list[tuple[str, float]] = {}
    merges: msgspec.Raw = msgspec.Raw(b"[]")  # most of the file, and not needed to count tokens
    unk_token: str | None = None
    fuse_unk: bool = False
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    max_input_chars_per_word: int | None = None

    @property
    def kind(self) -> str:
        """Early files name no type."""
        if isinstance(self.vocab, list):
            return "Unigram"
        return "WordPiece" if self.max_input_chars_per_word else self.type


class _TokenizerJson(msgspec.Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: Json | None = None
    pre_tokenizer: Json | None = None
    post_processor: Json | None = None


class Counted:
    """A tokenizer whose sizes are known before it is built, which some commands never need."""

    def __init__(
        self, own_size: int, size: int, source: Tokenizer | Callable[[], Tokenizer]
    ) -> None:
        self.own_size, self.size = own_size, size  # without and with what the side files add
        self._source = source

    def tokenizer(self) -> Tokenizer:
        if not isinstance(source := self._source, Tokenizer):
            source = self._source = source()  # which frees the parsed file
        return source


def read_tokenizer_json(path: Path, folder: Path | None) -> Counted:
    """`folder` has the files that name its special tokens and its chat template."""
    file, ids = _open_tokenizer_json(path)
    own = 1 + max([*ids.values(), *(token.id for token in file.added_tokens)], default=-1)
    side = SideFiles(folder) if folder else None
    if side:
        file.added_tokens = side.added_to(ids, file.added_tokens)
    size = max([own, *(token.id + 1 for token in file.added_tokens)])
    return Counted(own, size, partial(_from_json, file, ids, side, path))


def _from_json(
    file: _TokenizerJson, ids: dict[str, int], side: SideFiles | None, path: Path
) -> Tokenizer:
    merges = decode_json(file.model.merges, list[str | tuple[str, str]], path)
    try:
        normalisers, cutters = steps_of(file.normalizer), steps_of(file.pre_tokenizer)
        first = _first_of_template(file.post_processor)
    except (KeyError, IndexError, TypeError, StopIteration):
        raise UsageError(f"{path} has a malformed normaliser, pre-tokeniser or processor") from None
    if file.model.kind != "BPE":
        return _read_subwords(file, ids, first, path)
    steps = [*normalisers, *cutters]
    byte_level = any(step["type"] == "ByteLevel" for step in steps)
    schemes = {_prepend_scheme(step) for step in steps}
    for step in steps:
        if step.get("prepend_scheme") == "first":  # the encoder knows which text comes first
            step.update(prepend_scheme="never", add_prefix_space=False)

    tokens = [""] * _size_for(max(ids.values(), default=-1), len(ids))
    for text, token in ids.items():
        tokens[token] = text
    types = [NORMAL if text else UNUSED for text in tokens]
    if file.model.byte_fallback:
        for text in BYTE_TOKENS.keys() & ids.keys():
            types[ids[text]] = BYTE
    add_tokens(file.added_tokens, tokens, types)
    space_prefix = bool(schemes & {"first", "always"})
    keeps_merges = byte_level or ("<|turn>" in tokens and not space_prefix)  # GGUF does for Gemma 4
    vocabulary = Vocabulary(
        "gpt2" if byte_level else "llama",
        tokens,
        types,
        scores=() if keeps_merges else _scores_from_merges(tokens, merges),
        merges=[m if isinstance(m, str) else " ".join(m) for m in merges] if keeps_merges else (),
        bos_id=first,
        add_bos=first is not None,
        space_prefix=space_prefix,
        space_after_control="first" not in schemes,
        frame=frame_of(file.post_processor),
        strips=_strips(file.added_tokens),
    )
    if all(step["type"] == "NFC" for step in normalisers):
        cutting = Pretokenizer(tuple(cutters), bool(normalisers), file.model.ignore_merges)
        vocabulary = vocabulary.cut_by(cutting)
    if side:
        vocabulary = side.applied(vocabulary, sets_frame=False)
    else:
        ends = map(vocabulary.control.get, (*usual_ends(vocabulary.added), "</s>"))
        vocabulary = replace(vocabulary, end_ids=tuple(end for end in ends if end is not None))
    options = ("type", "unk_token", "fuse_unk", "byte_fallback", "ignore_merges")
    pipeline = {
        "normalizer": file.normalizer,
        "pre_tokenizer": file.pre_tokenizer,
        "model": {name: getattr(file.model, name) for name in options},
    }
    encoder = BytePairs(vocabulary, pipeline, merges, space_at_start="first" in schemes)
    return Tokenizer(vocabulary, encoder)


def _read_subwords(
    file: _TokenizerJson, ids: dict[str, int], first: int | None, path: Path
) -> Tokenizer:
    # The library reads the file itself, and so tokens that the vocabulary below will not have.
    affixes = file.model.continuing_subword_prefix or "", file.model.unk_token or ""
    added = (token.content for token in file.added_tokens)
    refuse_long_tokens([*ids, *added, *affixes], are_subwords=True)
    is_unigram = file.model.kind == "Unigram"
    tokens = [""] * _size_for(max(ids.values(), default=-1), len(ids))
    for text, token in ids.items():
        tokens[token] = text if is_unigram else marking_starts(text)
    types = [NORMAL if text else UNUSED for text in tokens]
    add_tokens(file.added_tokens, tokens, types)
    vocabulary = Vocabulary(
        "t5" if is_unigram else "bert",
        tokens,
        types,
        scores=[0.0] * len(tokens),  # the library reads the file's own
        bos_id=first,
        add_bos=first is not None,
        space_prefix=True,
        frame=frame_of(file.post_processor),
        strips=_strips(file.added_tokens),
    )
    return Tokenizer(vocabulary, Subwords(partial(read_text, path)))


def read_tokenizer_model(folder: Path) -> Counted:
    model = _open_tokenizer_model(folder / "tokenizer.model")
    side = SideFiles(folder)
    tokens, types = [p.piece for p in model.pieces], [p.type for p in model.pieces]
    settings, listed = side.settings, side.listed()
    added = side.added_to({text: token for token, text in enumerate(tokens)}, listed)
    add_tokens(added, tokens, types)
    trained = model.trainer_spec
    vocabulary = Vocabulary(
        "llama",
        tokens,
        types,
        scores=[p.score for p in model.pieces] + [0.0] * (len(tokens) - len(model.pieces)),
        bos_id=trained.bos_id if trained.bos_id >= 0 else None,
        end_ids=(trained.eos_id,) if trained.eos_id >= 0 else (),
        add_bos=True,
        space_prefix=model.normalizer_spec.add_dummy_prefix
        and settings.add_prefix_space is not False,
        space_after_control=bool(settings.legacy),
        strips=_strips(added),
    )
    vocabulary = side.applied(vocabulary)
    tokenizer = Tokenizer(vocabulary, SentencePieces(vocabulary))
    return Counted(len(model.pieces), tokenizer.size, tokenizer)


def storable(vocabulary: Vocabulary, path: Path) -> Vocabulary:
    """Refuses what a name cannot describe, and prefers trained scores to derived ones."""
    if vocabulary.model == "gpt2":
        if vocabulary.pre is None:
            raise UsageError(
                f"the pre-tokeniser or normaliser in {path} is none that GGUF or .t files "
                "can record; run the model from its folder"
            )
    elif path.name == "tokenizer.json" and path.with_suffix(".model").is_file():
        pieces = _open_tokenizer_model(path.with_suffix(".model")).pieces
        trained = {piece.piece: piece.score for piece in pieces}
        return replace(vocabulary, scores=[trained.get(text, 0.0) for text in vocabulary.tokens])
    return vocabulary


def _open_tokenizer_json(path: Path) -> tuple[_TokenizerJson, dict[str, int]]:
    file = decode_json(read_text(path), _TokenizerJson, path)
    model = file.model
    if isinstance(model.vocab, list):
        return file, {text: token for token, (text, _) in enumerate(model.vocab)}
    if model.kind == "WordPiece":
        return file, model.vocab
    if model.kind != "BPE":
        raise UsageError(
            f"{path} holds a {model.kind!r:.40} tokenizer; BPE, WordPiece and Unigram are supported"
        )
    for feature in ("continuing_subword_prefix", "end_of_word_suffix"):
        if getattr(model, feature):
            raise UsageError(f"{path} uses {feature}, which is not supported")
    return file, model.vocab


def _open_tokenizer_model(path: Path) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        model.Clear()
    # The specs follow the pieces, so a file that was cut between two pieces lacks them.
    if not model.HasField("normalizer_spec") or any(type(p.piece) is bytes for p in model.pieces):
        raise UsageError(f"{path} is not a complete SentencePiece model; download it again")
    unsupported = {
        "a model type other than BPE": model.trainer_spec.model_type != model.trainer_spec.BPE,
        "normalisation rules": model.normalizer_spec.precompiled_charsmap,
        "remove_extra_whitespaces": model.normalizer_spec.remove_extra_whitespaces,
    }
    for feature, used in unsupported.items():
        if used:
            raise UsageError(f"{path} uses {feature}, which is not supported")
    return model


def add_tokens(added: Iterable[AddedToken], tokens: list[str], types: list[int]) -> None:
    for token in added:
        if token.single_word and not token.special:
            raise UsageError(
                f"the added token {token.content!r:.80} uses single_word: not supported"
            )
        missing = _size_for(token.id, len(tokens)) - len(tokens)
        tokens += [""] * missing
        types += [UNUSED] * missing
        tokens[token.id] = token.content
        if types[token.id] in (NORMAL, UNUSED, USER_DEFINED):
            types[token.id] = CONTROL if token.special else USER_DEFINED


def _size_for(token: int, count: int) -> int:
    """Of a list that has a place for that id, where there are `count` tokens."""
    if token > count + _WIDEST_GAP:
        raise UsageError(f"the tokenizer has {count} tokens but names token {token}")
    return token + 1


def _strips(added: Sequence[AddedToken]) -> Strips:
    left, right = (t.id for t in added if t.lstrip), (t.id for t in added if t.rstrip)
    return Strips(frozenset(left), frozenset(right))


def _first_of_template(post_processor: Json | None) -> int | None:
    """The token that a post-processor puts before every text."""
    for step in steps_of(post_processor):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            return token if isinstance(token := step["cls"][1], int) else None
        if step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]:
            token = step["special_tokens"][step["single"][0]["SpecialToken"]["id"]]["ids"][0]
            return token if isinstance(token, int) else None
    return None


def _prepend_scheme(step: Json) -> str:
    if step["type"] == "Metaspace" and step.get("add_prefix_space", True):
        return str(step.get("prepend_scheme", "always"))
    return "always" if step.get("prepend") == SPACE else "never"


def _scores_from_merges(tokens: list[str], merges: Sequence[Merge]) -> list[float]:
    ranks = {text: rank for rank, text in enumerate(dict.fromkeys(map(joined, merges)), start=1)}
    return [-float(ranks.get(text, len(ranks) + 1)) for text in tokens]
