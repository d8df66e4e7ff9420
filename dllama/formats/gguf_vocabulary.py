"""The tokenizer.* keys of a GGUF file."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import numpy as np

from dllama.errors import UsageError
from dllama.text.pretokenizers import find_pretokenizer, guess_pretokenizer
from dllama.text.vocabulary import CONTROL, NORMAL, UNKNOWN, UNUSED, Vocabulary

if TYPE_CHECKING:
    from gguf import GGUFWriter

T = TypeVar("T")

# GGUF has keys for three end tokens, and converters often fill in one. Our files list them all
# under this key; in any other file the usual ones are known by their text.
_ALL_ENDS = "tokenizer.dllama.end_token_ids"
_STOP_STRINGS = "tokenizer.dllama.stop_strings"
_SPACE_AFTER_CONTROL = "tokenizer.dllama.space_after_control"
_END_KEYS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
_USUAL_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
)
_TURN_TOKENS = {*_USUAL_ENDS, "<start_of_turn>", "<|im_start|>"}
_NO_TOKEN = (-1, 0xFFFFFFFF)


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary | None:
    def get(key: str, kind: type[T]) -> T | None:
        value = metadata.get(key)
        try:
            plain = value.tolist() if isinstance(value, np.ndarray) else value
            return None if value is None else msgspec.convert(plain, kind)
        except msgspec.ValidationError as error:
            raise UsageError(f"the GGUF key {key} is not valid: {error}") from None

    def token_id(key: str) -> int | None:
        return None if (token := get(key, int)) in _NO_TOKEN else token

    model = get("tokenizer.ggml.model", str)
    if model in (None, "none", "no_vocab"):
        return None
    if model not in ("llama", "gpt2"):
        raise UsageError(
            f"the tokenizer model {model!r} is not supported "
            "(these are: llama, which is SentencePiece, and gpt2, which is byte-level BPE)"
        )
    tokens = get("tokenizer.ggml.tokens", list[str]) or []
    types = get("tokenizer.ggml.token_type", list[int]) or [NORMAL] * len(tokens)
    merges = get("tokenizer.ggml.merges", list[str]) or []
    template = get("tokenizer.chat_template", str)
    try:
        "".join([*tokens, template or ""]).encode()
    except UnicodeEncodeError:
        raise UsageError("the tokenizer in the GGUF file is not valid UTF-8") from None

    found = {text: token for token, text in enumerate(tokens[: len(types)]) if text in _TURN_TOKENS}
    for token in found.values():
        types[token] = CONTROL  # early converters left them as ordinary tokens
    ends = get(_ALL_ENDS, list[int])
    if ends is None:
        declared = (end for end in map(token_id, _END_KEYS) if end is not None)
        ends = [*declared, *(found[text] for text in _USUAL_ENDS if text in found)]

    byte_level = model == "gpt2"
    pre = get("tokenizer.ggml.pre", str) if byte_level else None
    if byte_level and pre in (None, "", "default"):  # files from before April 2024 name none
        pre = guess_pretokenizer(set(tokens))
    add_bos = get("tokenizer.ggml.add_bos_token", bool)
    if add_bos is None:
        add_bos = find_pretokenizer(pre).adds_bos if pre else True
    return Vocabulary(
        "gpt2" if byte_level else "llama",
        tokens,
        types,
        scores=() if byte_level else get("tokenizer.ggml.scores", list[float]) or (),
        merges=merges,
        pre=pre,
        bos_id=token_id("tokenizer.ggml.bos_token_id"),
        end_ids=tuple(dict.fromkeys(ends)),
        add_bos=add_bos,
        space_prefix=not byte_level and get("tokenizer.ggml.add_space_prefix", bool) is not False,
        space_after_control=get(_SPACE_AFTER_CONTROL, bool) is not False,
        chat_template=template,
        stop_strings=tuple(get(_STOP_STRINGS, list[str]) or ()),
    )


def write_vocabulary(writer: "GGUFWriter", vocabulary: Vocabulary, rows: int) -> None:
    """Writes one token for each of the embedding's `rows`, as other readers require."""
    kept = min(rows, vocabulary.size)
    padding = range(kept, rows)
    tokens = [text or f"[PAD{i}]" for i, text in enumerate(vocabulary.tokens[:kept])]
    types = list(vocabulary.types[:kept])
    for text, token in vocabulary.control.items():
        if token < kept:
            types[token] = UNKNOWN if text == "<unk>" else CONTROL
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre or "default")
    writer.add_token_list(tokens + [f"[PAD{token}]" for token in padding])
    writer.add_token_types(types + [UNUSED] * len(padding))
    if vocabulary.model == "gpt2":
        writer.add_token_merges(vocabulary.merge_list())
    else:
        writer.add_token_scores([*map(float, vocabulary.scores[:kept]), *[0.0] * len(padding)])
        writer.add_add_space_prefix(vocabulary.space_prefix)
        writer.add_bool(_SPACE_AFTER_CONTROL, vocabulary.space_after_control)
    if "<unk>" in vocabulary.control:
        writer.add_unk_token_id(vocabulary.control["<unk>"])
    if vocabulary.bos_id is not None:
        writer.add_bos_token_id(vocabulary.bos_id)
    writer.add_add_bos_token(vocabulary.add_bos)
    for key, token in zip(_END_KEYS, vocabulary.end_ids, strict=False):
        writer.add_uint32(key, token)
    writer.add_array(_ALL_ENDS, vocabulary.end_ids)
    writer.add_array(_STOP_STRINGS, vocabulary.stop_strings)
    if vocabulary.chat_template:
        writer.add_chat_template(vocabulary.chat_template)
