"""What `LLM.chat` asks of a reply, as a prompt, a grammar and a reader."""

import json
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from dllama.chat.conversation import Conversations
from dllama.chat.grammars import Calls, json_rule, locating_faults, reply_grammar
from dllama.chat.messages import Function, JsonSchema, Message, NamedSchema, ResponseFormat
from dllama.chat.parser import ReplyParser
from dllama.chat.reader import ReplyReader
from dllama.engine.requests import Continuation
from dllama.errors import InvalidField, UsageError
from dllama.models.checkpoint import Checkpoint
from dllama.text.stream import TextStream

if TYPE_CHECKING:
    from dllama.chat.guidance import Guidance

T = TypeVar("T")
_MODES = ("auto", "none", "required")


class Wishes(Struct):
    tools: list[dict[str, Any]] | None
    tool_choice: str
    schema: JsonSchema | None
    reasoning: bool | Annotated[str, Meta(min_length=1)] | None
    logprobs: bool | Annotated[int, Meta(ge=0, le=20)] | None
    variables: dict[str, Any] | None

    @classmethod
    def checked(cls, **given: Any) -> "Wishes":
        wishes = _converted(given, cls, "")
        for name in ("tools", "schema"):
            try:
                json.dumps(getattr(wishes, name), allow_nan=False, ensure_ascii=False).encode()
            except (TypeError, ValueError) as error:
                raise UsageError(f"{name} must be JSON: {error}") from None
        return wishes

    @property
    def functions(self) -> list[Function]:
        """A tool is OpenAI's wrapper, or the function within it."""
        tools = enumerate(self.tools or ())
        return [_converted(t.get("function", t), Function, f"tools[{i}]") for i, t in tools]


class _Schema(ResponseFormat):
    field: ClassVar[str] = "schema"


class Chatting:
    def __init__(self, checkpoint: Checkpoint, conversations: Conversations) -> None:
        self._checkpoint, self._conversations = checkpoint, conversations
        self._guidances: dict[bool, Guidance] = {}
        self._lock = threading.Lock()

    def prompt(self, messages: Sequence[Mapping[str, Any]], wishes: Wishes) -> list[int]:
        """Without tools, the template gets the messages as they are."""
        if not isinstance(messages, Sequence):
            raise UsageError("messages must be a list of at least one message")
        variables = self._switches(wishes.reasoning) | (wishes.variables or {})
        try:
            if not (functions := wishes.functions):
                return self._conversations.encode_as_given(messages, variables)
            if not (known := _converted(list(messages), list[Message], "messages")):
                raise UsageError("messages must be a list of at least one message")
            offered = () if wishes.tool_choice == "none" else functions
            return self._conversations.encode(known, offered, variables)
        except InvalidField as error:
            raise UsageError(str(error).replace("chat_template_kwargs", "variables")) from None

    def attach(
        self, request: Continuation, wishes: Wishes, stop: Sequence[str], ignore_eos: bool
    ) -> tuple[TextStream, ReplyReader]:
        """Holds the request to the wishes, and returns what reads its tokens."""
        conversations, calls = self._conversations, self._calls(wishes)
        known, tokens = conversations.format, conversations.tokens
        reasoning, schema = tokens.reasoning_after(request.tokens), None
        if wishes.schema is not None:
            schema = _Schema("json_schema", NamedSchema(wishes.schema, strict=True))
        answer = json_rule(schema)
        if grammar := reply_grammar(known, reasoning, answer, calls, conversations.stop_strings):
            if ignore_eos:
                raise UsageError("ignore_eos cannot go with tools or a schema, which end a reply")
            with locating_faults(schema, calls):
                request.constraint = self._guidance(bool(calls)).constraint(grammar)
        if not ignore_eos:
            request.end_ids = tokens.ends
        if wishes.logprobs is not None and wishes.logprobs is not False:
            request.record_logprobs(0 if wishes.logprobs is True else wishes.logprobs)
        stream = tokens.marked_stream([*stop, *conversations.stop_strings], bool(calls))
        return stream, ReplyReader(ReplyParser(known, reasoning, calls), bool(known.channels))

    def _switches(self, reasoning: bool | str | None) -> dict[str, Any]:
        if reasoning is None:
            return {}
        known, thinks = self._conversations.format, reasoning not in (False, "none")
        if thinks and not (known.thinking or known.channels):
            name = self._checkpoint.name
            raise UsageError(f"the chat template of {name} has no reasoning; leave that out")
        effort = {"reasoning_effort": reasoning} if isinstance(reasoning, str) else {}
        return {"enable_thinking": thinks, **effort}

    def _calls(self, wishes: Wishes) -> Calls | None:
        functions, choice, shape = wishes.functions, wishes.tool_choice, self._conversations.calls
        if choice not in _MODES:
            if not (named := [function for function in functions if function.name == choice]):
                raise UsageError(f"tool_choice is {', '.join(_MODES)} or a tool's name: {choice!r}")
            return Calls(shape, named[:1], forced=True, several=False)
        if choice == "required" and not functions:
            raise UsageError("tool_choice asks for a call, but there are no tools")
        is_offered = functions and choice != "none"
        return Calls(shape, functions, forced=choice == "required") if is_offered else None

    def _guidance(self, with_calls: bool) -> "Guidance":
        """Made on first use, since it indexes the whole vocabulary."""
        from dllama.chat.guidance import Guidance

        checkpoint, tokens = self._checkpoint, self._conversations.tokens
        with self._lock:
            if with_calls not in self._guidances:
                self._guidances[with_calls] = Guidance(
                    checkpoint.tokenizer,
                    checkpoint.choosable,
                    tokens.markers(with_calls),
                    tokens.ends,
                )
            return self._guidances[with_calls]


def _converted(value: object, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `")
        place = name + place.rpartition("$")[2].rstrip("`")
        raise UsageError(f"{place.lstrip('.')}: {problem}") from None
