"""The files beside a folder's vocabulary, resolved as transformers 5 resolves them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import structs

from dllama.errors import UsageError
from dllama.text.files import read_text
from dllama.text.templates import with_tool_use
from dllama.text.vocabulary import MAX_TOKENS, Vocabulary

T = TypeVar("T")
Id = Annotated[int, msgspec.Meta(ge=0, lt=MAX_TOKENS)]

_SETTINGS, _SPECIAL, _ADDED = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
_PROCESSOR_TEMPLATE = "chat_template.json"
_CONFIGS = ("generation_config.json", "config.json")
NAMES = (_SETTINGS, _SPECIAL, _ADDED, *_TEMPLATE_FILES, _PROCESSOR_TEMPLATE, *_CONFIGS)
# The order in which those that a vocabulary lacks get their ids.
_USUAL_NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
# What a tokenizer_class names where the settings do not.
_CLASS_TOKENS = {
    "Llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "Gemma": {name: f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "Qwen2": dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"),
    "GPT2": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
}


class AddedToken(msgspec.Struct):
    content: str
    id: Id = 0
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    split_special_tokens: bool | None = None
    added_tokens_decoder: dict[Id, AddedToken] | None = None
    additional_special_tokens: list[str | AddedToken] | None = None
    extra_special_tokens: list[str | AddedToken] | dict[str, str | AddedToken] | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


class _Ids(msgspec.Struct):
    """What config.json and generation_config.json say of tokens."""

    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    suppress_tokens: list[int] | None = None
    text_config: "_Ids | None" = None


class SideFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.settings, given = self._read_settings(_SETTINGS)
        if self.settings.split_special_tokens:
            raise UsageError(f"{folder / _SETTINGS} sets split_special_tokens: not supported")
        # The two older files count only where the settings are too old to list the added tokens.
        self._is_old = self.settings.added_tokens_decoder is None
        usual = _CLASS_TOKENS.get((self.settings.tokenizer_class or "").split("Tokenizer")[0], {})
        self._named: dict[str, AddedToken | None] = {
            f"{name}_token": _as_special(text) for name, text in usual.items()
        }
        self._unnamed: list[AddedToken] = []
        self._note_special(_SETTINGS, self.settings, given)
        if self._is_old:
            self._note_special(_SPECIAL, *self._read_settings(_SPECIAL))

    def listed(self) -> list[AddedToken]:
        """The added tokens, in the order of the ids that they claim."""
        entries = self.settings.added_tokens_decoder or {}
        if self._is_old:
            special = {token.content for token in self._special()}
            older = self._read(_ADDED, dict[str, Id]).items()
            entries = {i: AddedToken(text, special=text in special) for text, i in older}
        return [structs.replace(entries[token], id=token) for token in sorted(entries)]

    def added_to(self, ids: Mapping[str, int], own: Sequence[AddedToken]) -> list[AddedToken]:
        """With a vocabulary's own. A new token takes the next id, whichever it claims."""
        added = {token.content: token for token in own}
        size = 1 + max([*ids.values(), *(token.id for token in own)], default=-1)
        listed = [t for t in self.listed() if not (self._is_old and t.content in added)]
        known = {*added, *(token.content for token in listed)}
        names = {token.content for token in self._named.values() if token}
        for token in (*listed, *(t for t in self._special() if t.content not in known)):
            if not (text := token.content):
                continue
            place = added[text].id if text in added else ids.get(text, size)
            size = max(size, place + 1)
            # Ordinary text that serves as a special token, such as "!" for padding, still prints.
            special = token.special or text in names
            special &= text in known or text not in ids or text.startswith(("<", "["))
            added[text] = structs.replace(token, id=place, special=special)
        return list(added.values())

    def applied(self, vocabulary: Vocabulary, *, sets_frame: bool = True) -> Vocabulary:
        """Adds BOS, every end token and the chat template. A tokenizer.json sets its own frame."""
        tokens = vocabulary.tokens

        def find(name: str) -> int | None:
            token = self._named.get(name)
            return tokens.index(token.content) if token and token.content in tokens else None

        def valid(ids: Iterable[int | None]) -> list[int]:
            return [i for i in dict.fromkeys(ids) if i is not None and 0 <= i < len(tokens)]

        settings = self.settings if sets_frame else _Settings()
        configs = [self._read(name, _Ids) for name in _CONFIGS]
        configs += [config.text_config for config in configs if config.text_config]
        starts = [find("bos_token"), vocabulary.bos_id]
        add_bos = vocabulary.add_bos if settings.add_bos_token is None else settings.add_bos_token
        if add_bos:  # Qwen's config names a BOS that its tokenizer does not have
            starts += [config.bos_token_id for config in configs]
        ends = [find("eos_token")]
        for declared in (config.eos_token_id for config in configs):
            ends += declared if isinstance(declared, list) else [declared]
        frame = vocabulary.frame
        if settings.add_eos_token and not frame.after:
            frame = frame._replace(after=tuple(valid(ends)[:1]))
        return replace(
            vocabulary,
            frame=frame,
            bos_id=next(iter(valid(starts)), None),
            end_ids=tuple(valid([*ends, *vocabulary.end_ids])),
            add_bos=add_bos,
            chat_template=self._chat_template(),
            named_tokens={name: token.content for name, token in self._named.items() if token},
            suppressed_ids=tuple(valid(configs[0].suppress_tokens or ())),
        )

    def _read_settings(self, name: str) -> tuple[_Settings, dict[str, msgspec.Raw]]:
        """Also every key, unparsed: any may name a special token."""
        text, path = self._text(name), self._folder / name
        return decode_json(text, _Settings, path), decode_json(text, dict[str, msgspec.Raw], path)

    def _note_special(self, file: str, settings: _Settings, given: dict[str, msgspec.Raw]) -> None:
        kind: Any = str | AddedToken | bool | int | list[Any] | None
        for name in (name for name in given if name.endswith("_token")):
            token = decode_json(given[name], kind, self._folder / file)
            if not isinstance(token, int | list):  # settings such as add_bos_token end alike
                self._named[name] = _as_special(token) if token else None
        if isinstance(extra := settings.extra_special_tokens, dict):
            self._named |= {name: _as_special(token) for name, token in extra.items()}
            extra = None
        self._unnamed += map(_as_special, extra or settings.additional_special_tokens or ())

    def _special(self) -> list[AddedToken]:
        named = (self._named.get(name) for name in dict.fromkeys((*_USUAL_NAMES, *self._named)))
        return [*filter(None, named), *self._unnamed]

    def _chat_template(self) -> str | None:
        paths = {self._folder / file: name for file, name in _TEMPLATE_FILES.items()}
        found = (
            {name: read_text(path) for path, name in paths.items() if path.is_file()}
            or self.settings.chat_template
            or self._read(_PROCESSOR_TEMPLATE, _Settings).chat_template
        )
        if isinstance(found, list):
            found = {entry.name: entry.template for entry in found}
        if isinstance(found, dict):
            return with_tool_use(found.get("default"), found.get("tool_use"))
        return found

    def _read(self, name: str, kind: type[T]) -> T:
        return decode_json(self._text(name), kind, self._folder / name)

    def _text(self, name: str) -> str:
        """Of an optional JSON file."""
        path = self._folder / name
        return read_text(path) if path.is_file() else "{}"


def _as_special(token: str | AddedToken) -> AddedToken:
    return structs.replace(AddedToken(token) if isinstance(token, str) else token, special=True)


def decode_json(data: str | bytes | msgspec.Raw, kind: type[T], path: Path) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid: {error}") from None
