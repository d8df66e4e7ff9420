"""What a reply may look like, as a grammar in llguidance's Lark."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from dllama.chat.argument_grammars import Rules, argument_rule
from dllama.chat.messages import Function, JsonSchema, ResponseFormat
from dllama.chat.reply_format import CallFormat, Channels, JsonArguments, ReplyFormat, Thinking
from dllama.chat.schema_faults import enforceable, fault_in
from dllama.chat.schemas import SchemaTree, Unenforceable, json_expression
from dllama.chat.spellings import SPACE, Spelling, literal, terminal
from dllama.errors import InvalidField
from dllama.text.templates import BLANK_LINE

Reasoning = Literal["none", "optional", "open"]  # open: the prompt has begun it

_MOST_FORCED_CALLS = 8  # a small model would otherwise repeat itself to the end of the context
_OBJECT = {"type": "object"}
# Without forcing, the model spells fixed text in the tokens that it was trained on.
_COMMON = r"""%llguidance {"no_forcing": true}
TEXT: /(.|\n)*/
"""
_SPACE_WITHIN_A_TURN = r"/ [ \n]?|\n ?/"


@dataclass(frozen=True)
class Calls:
    format: CallFormat
    functions: Sequence[Function]
    forced: bool = False
    several: bool = True

    def holds(self, function: Function) -> bool:
        """A schema fixes the order of keys, so a call that the model chose is not held to it."""
        return self.forced or bool(function.strict)


def chosen_calls(
    shape: CallFormat,
    functions: Sequence[Function],
    choice: str,
    allowed: Sequence[str] | None = None,
    several: bool = True,
) -> Calls | None:
    """`choice` is "none", "auto" or "required", among the functions that are `allowed`."""
    if allowed is not None:
        by_name = {function.name: function for function in reversed(functions)}
        if unknown := [name for name in allowed if name not in by_name]:
            problem = f"tool_choice names {unknown[0][:128]}, which is not among the tools"
            raise InvalidField("tool_choice", problem)
        functions = [by_name[name] for name in dict.fromkeys(allowed)]
    if choice == "required" and not functions:
        raise InvalidField("tool_choice", "tool_choice asks for a call, but there are no tools")
    if choice == "none" or not functions:
        return None
    return Calls(shape, functions, choice == "required", several)


def json_rule(response_format: ResponseFormat | None) -> str | None:
    if not response_format or (schema := response_format.wanted) is None:
        return None
    with blaming(response_format):
        return json_expression(enforceable(schema, response_format.strict), response_format.strict)


@contextmanager
def blaming(asker: Function | ResponseFormat) -> Iterator[None]:
    """Names whose schema a fault is in."""
    try:
        yield
    except Unenforceable as fault:
        if isinstance(asker, Function):
            raise InvalidField("tools", f"the tool {asker.name}: {fault}") from None
        raise InvalidField(asker.field, f"{asker.field}: {fault}") from None


@contextmanager
def locating_faults(response_format: ResponseFormat | None, calls: Calls | None) -> Iterator[None]:
    """Around the compilation of their grammar."""
    try:
        yield
    except Unenforceable:
        held = [function for function in calls.functions if calls.holds(function)] if calls else []
        askers: list[tuple[Function | ResponseFormat, JsonSchema]]
        askers = [(function, function.parameters or {}) for function in held]
        if response_format and (wanted := response_format.wanted) is not None:
            askers.append((response_format, wanted))
        for asker, schema in askers:
            with blaming(asker):
                if fault := fault_in(schema, bool(asker.strict)):
                    raise fault from None
                if len(askers) == 1:
                    raise
        raise


def reply_grammar(
    reply_format: ReplyFormat,
    reasoning: Reasoning,
    answer: str | None,
    calls: Calls | None,
    stop_strings: Collection[str] = (),
) -> str | None:
    """`answer` is the rule for a reply that calls nothing. None: any text will do."""
    if not answer and not calls:
        return None
    rules = Rules()
    if calls:
        _add_calls(rules, calls)
    if answer:
        rules.lines.append(f"answer: {answer}")
    if channels := reply_format.channels:
        start = _messages(rules, reply_format.marks, channels, reasoning, bool(answer), calls)
    else:
        start = _one_message(rules, reply_format.marks, reasoning, bool(answer), calls)
    # Where a blank line ends the reply, one may follow a call, but must not break into it.
    space = _SPACE_WITHIN_A_TURN if BLANK_LINE in stop_strings else SPACE
    return _COMMON + "\n".join([f"start: {start}", f"SPACE: {space}", *rules.lines])


def _one_message(
    rules: Rules, marks: Thinking, reasoning: Reasoning, has_answer: bool, calls: Calls | None
) -> str:
    opening = f"SPACE? {literal(marks.opener)}"
    if calls and calls.forced:
        first = later = "calls"
    elif has_answer or not calls:
        first = later = "answer | calls" if calls else "answer"
    elif calls.format.whole_reply:
        first = later = "TEXT | calls"
    else:
        # Free text up to where a call begins. Before any reasoning has ended, none can.
        opener = f"({' | '.join(map(literal, calls.format.openers))})"
        first = f"TEXT | {rules.lazy(f'(TEXT & ~({opening} TEXT)) {opener}')} opened"
        later = f"TEXT | {rules.lazy(f'TEXT {opener}')} opened"
    thought = "TEXT" if reasoning == "open" else f"{opening} TEXT"
    reasoned = f"{rules.lazy(f'{thought} {literal(marks.closer)}')} SPACE? ({later})"
    for ender in calls.format.thought_enders if calls else ():
        reasoned += f" | {rules.lazy(f'{thought} {literal(ender)}')} opened"
    return {"none": later, "optional": f"{first} | {reasoned}", "open": reasoned}[reasoning]


def _messages(
    rules: Rules,
    marks: Thinking,
    channels: Channels,
    reasoning: Reasoning,
    has_answer: bool,
    calls: Calls | None,
) -> str:
    """Without reasoning, the prompt has written the header of the answer."""
    header, restart = rules.token(terminal(channels.answer)), literal(channels.restart)
    ended = f"{rules.lazy(f'TEXT {literal(marks.closer)}')} {restart}"
    thought = f"{literal(marks.opener)} {ended}"
    if calls and calls.forced:
        later, answering = "calls", f"{literal(marks.closer)} {restart} calls"
    elif has_answer:
        later, answering = f"{header} answer{' | calls' if calls else ''}", "answer"
    else:
        answering = f"TEXT | {ended} later"
        later = f"{header} ({answering}) | calls | {thought} later"
    rules.lines.append(f"later: {later}")
    starts = {"none": answering, "optional": f"({thought})? later", "open": f"{ended} later"}
    return starts[reasoning]


def _add_calls(rules: Rules, calls: Calls) -> None:
    """`calls` starts at the opener, and `opened` after it."""
    shape = calls.format

    def spelled(spelling: Spelling) -> str:
        return rules.token(terminal(spelling)) if spelling else ""

    each = []
    for function in calls.functions:
        head = terminal(shape.head, literal(function.name))
        # Where a call has no opener, only a lazy lexeme takes over from free text.
        head = rules.lazy(head) if shape.whole_reply else rules.token(head)
        with blaming(function):
            each.append(f"{head} {_arguments(rules, function, calls)}")
    call = rules.rule(f"({' | '.join(each)}) {spelled(shape.object_end)} {spelled(shape.tail)}")
    others = ""
    if calls.several and shape.separator is not None:
        count = f"{{0,{_MOST_FORCED_CALLS - 1}}}" if calls.forced else "*"
        others = f"({spelled(shape.separator)} {call}){count}"
    opener = "" if shape.whole_reply else spelled(shape.openers[:1])
    rules.lines.append(f"opened: {spelled(shape.lead_in)} {call} {others} {spelled(shape.closer)}")
    rules.lines.append(f"calls: {opener} opened")


def _arguments(rules: Rules, function: Function, calls: Calls) -> str:
    held, strict, notation = calls.holds(function), bool(function.strict), calls.format.arguments
    schema: JsonSchema = _OBJECT | (function.parameters or {"properties": {}})
    schema = enforceable(schema, strict) if held else _OBJECT
    if isinstance(notation, JsonArguments):
        return rules.rule(json_expression(schema, strict))
    return argument_rule(rules, notation, SchemaTree(schema, strict), held)
