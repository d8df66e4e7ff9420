"""Each family's replies under its chat template, which is also the judge of how a call reads."""

import json
import random
from functools import cache

import msgspec
import numpy as np
import pytest

from dllama.chat import guidance
from dllama.chat.messages import Function, Message
from dllama.engine.llm import LLM
from support.scripted import Refused, ScriptedEngine, ScriptedServer, whole_choices
from support.templates import FAMILIES, conversations_of, spelled, tokenizer_of

pytestmark = pytest.mark.parametrize("name", FAMILIES)

THINKING = {"enable_thinking": True}
STEP = {"type": "object", "properties": {"n": {"type": "integer"}, "why": {"type": "string"}}}
EDIT = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer", "minimum": 1},
        "dry": {"type": "boolean"},
        "id": {"type": "string"},
        "mode": {"type": "string", "enum": ["add", "cut"]},
        "steps": {"type": "array", "items": {"$ref": "#/$defs/step"}},
    },
    "required": ["code", "count"],
    "$defs": {"step": STEP},
}
ARGUMENTS = {
    "code": '  if a < b:\n\treturn "é}]\\"\n',
    "count": 12,
    "dry": False,
    "id": "42",
    "mode": "cut",
    "steps": [{"n": -1, "why": "a, b"}, {}],
}
TOOLS = [{"function": {"name": "edit.file", "parameters": EDIT}}, {"function": {"name": "edit"}}]
CALLS = [("edit.file", ARGUMENTS), ("edit", {})]


@pytest.fixture(autouse=True)
def no_trial_process(monkeypatch):
    monkeypatch.setattr(guidance, "is_harmless", lambda _: True)


@cache
def server(name):
    return ScriptedServer(tokenizer_of(name), conversations_of(name))


def reply(name, script, **body):
    return server(name).reply(script, chat_template_kwargs=THINKING, **body)


def history(calls, **fields):
    made = [
        {"id": f"id{index}", "function": {"name": function, "arguments": json.dumps(arguments)}}
        for index, (function, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"Got {c['id']}"} for c in made]
    asked = {"role": "user", "content": "Go"}
    return [asked, {"role": "assistant", "tool_calls": made, **fields}, *results]


def prompt(name, messages, tools=TOOLS):
    functions = msgspec.convert([tool["function"] for tool in tools], list[Function])
    messages = msgspec.convert(messages, list[Message])
    return conversations_of(name).encode(messages, functions, THINKING)


def as_the_template_writes(name, calls):
    text = spelled(name, prompt(name, history(calls), tools=[]))
    opener = (*FAMILIES[name].calls.openers, " to=functions.")[0]
    text = text[text.index(opener, text.rindex("Go", 0, text.index("Got"))) :]
    for end in ("<|call|>", "<|tool_response>", FAMILIES[name].control.split()[0]):
        text = text.partition(end)[0]
    return text.rstrip() if name == "nemotron-2" else text  # its closer ends the reply


def calls_in(choice):
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def thought_of(name):
    return "Hm." if FAMILIES[name].thought else None


def test_the_template_shows_the_format(name):
    assert conversations_of(name).format.calls == FAMILIES[name].calls


def test_reasoning_comes_apart_from_the_answer(name):
    family = FAMILIES[name]
    for body in ({}, {"tools": TOOLS}):
        choice = reply(name, f"{family.thought}{family.answer}Four <b>.", **body)
        message = choice["message"]
        assert (message.get("reasoning_content"), message["content"]) == (
            thought_of(name),
            "Four <b>.",
        )
        assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_calls_as_the_template_writes_them_are_allowed_and_parsed(name, tool_choice):
    calls = CALLS[:1] if name == "gpt-oss" else CALLS
    script = FAMILIES[name].thought + as_the_template_writes(name, calls)
    choice = reply(name, script, tools=TOOLS, tool_choice=tool_choice)
    assert json.dumps(calls_in(choice)) == json.dumps(calls)  # where false is not 0
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert choice["message"].get("reasoning_content") == thought_of(name)
    parts = [f.text for u in server(name).updates for f in u.fragments if f.kind == "arguments"]
    assert max(map(len, parts[:20])) < len(ARGUMENTS["code"]) < len(parts)  # the string streamed


def test_a_default_of_any_type_reaches_the_prompt(name):
    numbers = {"enum": [1, 7351], "default": 7351}
    either = {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None}
    tool = {"name": "f", "parameters": {"properties": {"level": numbers, "either": either}}}
    text = spelled(name, prompt(name, history([])[:1], [{"function": tool}]))
    assert "level" in text and "either" in text
    assert name != "gpt-oss" or ("// default: 7351," in text and "// default: null" in text)


@pytest.mark.slow
def test_a_call_that_is_cut_short_never_looks_whole(name):
    script = FAMILIES[name].thought + as_the_template_writes(name, CALLS[:1] * 2)
    for limit in range(1, len(tokenizer_of(name).encode(script)), 5):
        choice = reply(name, script, tools=TOOLS, max_tokens=limit)
        assert choice["finish_reason"] == "length"
        for call in choice["message"].get("tool_calls", ()):
            begun = call["function"]["arguments"].removesuffix("\ufffd")  # half a character
            assert json.dumps(ARGUMENTS, ensure_ascii=False).startswith(begun)


@pytest.mark.parametrize(
    "call",
    [
        ("other", {}),
        ("edit", {"count": 1}),
        ("edit.file", {"code": "a"}),
        ("edit.file", ARGUMENTS | {"count": 0}),
        ("edit.file", ARGUMENTS | {"count": "many"}),
        ("edit.file", ARGUMENTS | {"mode": "cute"}),
        ("edit.file", ARGUMENTS | {"steps": [{"n": "one"}]}),
    ],
)
def test_a_forced_call_must_follow_its_schema(name, call):
    script = FAMILIES[name].thought + as_the_template_writes(name, [call])
    with pytest.raises(Refused):
        reply(name, script, tools=TOOLS, tool_choice="required")


def test_a_forced_call_leaves_no_room_for_an_answer_or_another_function(name):
    family = FAMILIES[name]
    for rest in (f"{family.answer}No.", as_the_template_writes(name, CALLS[:1])):
        with pytest.raises(Refused):
            reply(name, family.thought + rest, tools=TOOLS, tool_choice=TOOLS[1])


def test_a_schema_applies_after_the_reasoning(name):
    start = FAMILIES[name].thought + FAMILIES[name].answer
    wanted = {"type": "json_schema", "json_schema": {"schema": STEP}}
    message = reply(name, start + '{"n": 4}', response_format=wanted)["message"]
    assert (message.get("reasoning_content"), message["content"]) == (thought_of(name), '{"n": 4}')
    with pytest.raises(Refused):
        reply(name, start + '{"n": "4"}', response_format=wanted)


def test_whatever_the_grammar_allows_is_parsed_as_a_valid_call(name):
    short = {"type": "string", "maxLength": 4}
    properties = {
        "a": short,
        "b": {"enum": [1, "x", None]},
        "c": {"type": "array", "items": short, "minItems": 1, "maxItems": 2},
    }
    tool = {"function": {"name": "f", "parameters": {"properties": properties, "required": ["c"]}}}
    rng = random.Random(0)
    for _ in range(10):
        exchange = server(name).exchange(tools=[tool], tool_choice=tool, reasoning_effort="low")
        (choice,) = exchange.choices
        request, start = choice.request, tokenizer_of(name).encode(FAMILIES[name].thought or " ")
        for token in start if FAMILIES[name].thought else ():
            request._append(token, context=1 << 20)
        while not request.done:
            request._append(int(rng.choice(np.flatnonzero(request.constraint.allowed()))), 1 << 20)
        whole = whole_choices(exchange)[0]
        ((function, arguments),) = calls_in(whole)
        assert (function, whole["message"]["content"]) == ("f", None)
        assert arguments.keys() <= properties.keys() and arguments.get("b") in (1, "x", None)
        strings = [arguments.get("a", ""), *arguments["c"]]
        assert len(strings) in (2, 3) and all(isinstance(s, str) and len(s) <= 4 for s in strings)


def test_a_conversation_keeps_its_tools_calls_results_and_reasoning(name):
    earlier = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "First"},
        {"role": "assistant", "content": "Reply", "reasoning_content": "Old"},
    ]
    calls = [("edit.file", {"code": "alpha"}), ("edit", {"code": "beta"})]
    later = history(calls, content="Wait.", reasoning_content="Plan")
    text = spelled(name, prompt(name, earlier + later))
    assert "steps" in text and "Be brief." in text and "None" not in text
    order = ["First", "Reply", "Go", *["Plan"] * FAMILIES[name].keeps_thought, "alpha"]
    order += ["Got id0", "beta"] if name == "gpt-oss" else ["beta", "Got id0"]
    for part in [*order, "Got id1"]:
        _, found, text = text.partition(part)
        assert found, part
    assert not text.endswith("<turn|>\n")  # Gemma would be left outside any turn


def test_the_python_api_marks_reasoning_and_takes_such_a_reply_back(name):
    family = FAMILIES[name]
    engine = ScriptedEngine(tokenizer_of(name), f"{family.thought}{family.answer}Four.")
    asked = [{"role": "user", "content": "Go"}]
    text = "".join(piece.text for piece in LLM(engine).chat(asked))
    assert text == ("<think>Hm.</think>Four." if name == "gpt-oss" else engine.script)

    def next_prompt(**fields):
        LLM(engine).chat([*asked, {"role": "assistant", **fields}, *asked])
        return spelled(name, engine.prompt)

    assert "Four." in next_prompt(content=text)
    if name not in ("smollm3", "nemotron-2", "deepseek-r1", "deepseek-v3.1"):  # left to templates
        apart = next_prompt(content="Four.", reasoning_content=thought_of(name))
        assert next_prompt(content=text) == apart
