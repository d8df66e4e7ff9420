"""A request's fields mean what they mean to other servers."""

import json
from functools import cache

import pytest

from dllama.chat import guidance
from dllama.chat.messages import Function, Message, ResponseFormat
from dllama.engine.sampling import Sampling
from dllama.errors import DllamaError, InvalidField, UsageError
from dllama.server.events import Outcome
from dllama.server.generation import Chat, Generation, SamplingFields
from dllama.server.intake import Intake
from dllama.text.stream import TextStream
from support.scripted import Refused, ScriptedEngine, ScriptedServer
from support.scripted_http import hermes_call
from support.servers import user
from support.templates import FAMILIES, conversations_of, spelled, tokenizer_of

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.fixture(autouse=True)
def no_trial_process(monkeypatch):
    monkeypatch.setattr(guidance, "is_harmless", lambda _: True)


@cache
def server(name):
    return ScriptedServer(tokenizer_of(name), conversations_of(name))


def message(script, name="qwen3", **body):
    return server(name).reply(script, **body)["message"]


def prompt(name, messages, **body):
    server(name).exchange(messages=messages, **body)
    return spelled(name, server(name).engine.prompt)


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool(name="f", strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"function": {"name": name, "parameters": parameters, "strict": strict}}


@pytest.mark.parametrize(("seed", "meant"), [(-1, None), (2**32 - 1, None), (0, 1), (None, 6)])
def test_a_seed_of_minus_one_is_random_whatever_the_server_has(seed, meant):
    assert SamplingFields(seed=seed).over(Sampling(seed=5), choice=1).seed == meant


@pytest.mark.parametrize(
    ("script", "stop", "reasoning", "content"),
    [
        ("Done.<|im_start|> More.", "<|im_start|>", None, "Done."),
        ("Done.\n<|im_start|>user", "\n<|im_start|>user", None, "Done."),
        ("A<|im_start|>B", ["<|im_start|>user", "_"], None, "AB"),
        ("<think>A\n\nB</think>\n\nFour.\n\nFive.", "\n\n", "A\n\nB", "Four."),
        ("<think>Four?</think>Four.", ".", "Four?", "Four"),
        ("<think>A</think>Four.", "</think>", "A", ""),
        ("A <b", "<br>", None, "A <b"),
    ],
)
def test_a_stop_string_cuts_the_answer_or_names_a_token(script, stop, reasoning, content):
    reply = message(script, stop=stop)
    assert (reply.get("reasoning_content"), reply["content"]) == (reasoning, content)


@pytest.mark.parametrize("name", ["qwen3", "smollm3"])
def test_a_stop_string_cuts_no_call_unless_it_has_its_tag(name):
    script = "\n".join([hermes_call("f", '{"a": "1. 2"}')] * 2)

    def calls(stop):
        made = message(script, name, tools=[tool()], stop=stop)["tool_calls"]
        return [json.loads(call["function"]["arguments"]) for call in made]

    assert calls(["\n", ". "]) == calls("</tool_call>") * 2 == [{"a": "1. 2"}] * 2


def test_a_control_token_stops_a_plain_completion_as_a_token_or_as_text():
    tokenizer = tokenizer_of("qwen3")
    for special in (True, False):
        stream = TextStream(tokenizer, ["<|im_start|>"])
        tokens = tokenizer.encode("Done.<|im_start|> More.", special=special)
        assert "".join(map(stream.push, tokens)) == "Done." and stream.stop_string == "<|im_start|>"


BEYOND = [
    {"type": "string", "pattern": "^(?!x)[a-z]{3}$"},
    {"type": "string", "pattern": r"^(.)\1"},
    {"allOf": [{"type": "string", "pattern": r"\bx\Z"}]},
    {"type": ["string", "object"], "patternProperties": {"(?<=a)b": {}}},
    {"type": ["string", "number"], "multipleOf": 1e-12},
]


@pytest.mark.parametrize("schema", BEYOND, ids=range(len(BEYOND)))
@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "gemma-4"])
def test_what_cannot_be_enforced_is_passed_over_or_named(name, schema):
    def call(strict, **arguments):
        tools = [
            tool("g"),
            tool("f", strict, code=schema, other={"type": "string", "pattern": "^a"}),
        ]
        script = FAMILIES[name].calls.write([("f", arguments)])
        return message(script, name, tools=tools, tool_choice="required")["tool_calls"][0]

    assert (
        json.loads(call(False, code="xyzw", other="a")["function"]["arguments"])["code"] == "xyzw"
    )
    with pytest.raises(Refused):
        call(False, code="abc", other="b")
    with pytest.raises(InvalidField, match=r"the tool f: .* at code: its \w+ is not supported"):
        call(True)


def test_so_it_is_in_a_response_format():
    def wanted(strict):
        schema = tool(a={"items": tool(b=BEYOND[0])["function"]["parameters"]})["function"]
        named = {"schema": schema["parameters"], "strict": strict}
        return {"response_format": {"type": "json_schema", "json_schema": named}}

    assert message('{"a": [{"b": "x"}]}', **wanted(False))["content"] == '{"a": [{"b": "x"}]}'
    with pytest.raises(InvalidField, match=r"response_format: .* at a\.b: .*look-around"):
        message("", **wanted(True))


@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "gemma-4"])
@pytest.mark.parametrize(
    "schema", [{"type": "colour"}, {"$ref": "#/nowhere"}, {"type": "array", "uniqueItems": True}]
)
def test_any_other_fault_of_a_schema_names_its_tool_and_field(name, schema):
    with pytest.raises(InvalidField, match=r"the tool f: .* at code: "):
        message("", name, tools=[tool("g", True), tool("f", True, code=schema)])


CALL = assistant(None, tool_calls=[{"id": "1", "function": {"name": "f", "arguments": "{}"}}])
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Third"}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_template_takes_the_orders_of_roles_that_agents_send(name):
    start = [{"role": "system", "content": "First"}, user("Second")]
    beginning = prompt(name, start, tools=[tool()]).partition("Second")[0]
    for between in (
        [CALL, RESULT],
        [CALL, user("Third")],
        [assistant(""), user("Third")],
        [assistant("Hm"), {"role": "system", "content": "Third"}],
    ):
        text = prompt(name, [*start, *between, user("Fourth")], tools=[tool()])
        assert all(word in text for word in ("First", "Second", "Third", "Fourth")), text
        assert text.startswith(beginning) or between[-1]["role"] == "system"


def test_allowed_tools_limit_the_calls_but_not_the_prompt():
    def ask(script, mode):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "g"}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return message(script, tools=[tool("f"), tool("g")], tool_choice=choice)

    assert (
        ask("No.", "auto")["content"] == "No." and ask(hermes_call("g", {}), "auto")["tool_calls"]
    )
    assert '"name": "f"' in spelled("qwen3", server("qwen3").engine.prompt)
    for refused in ((hermes_call("f", {}), "auto"), ("No.", "required")):
        with pytest.raises(Refused):
            ask(*refused)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_final_message_is_continued_in_its_answer_or_its_reasoning(name):
    family, forged = FAMILIES[name], spelled(name, [min(conversations_of(name).tokens.ends)])
    body = {"messages": [user("Go"), assistant("It is")], **CONTINUED, **THINKING}
    assert message(" <think>4", name, **body) == assistant(" <think>4")
    assert spelled(name, server(name).engine.prompt).endswith("It is")
    if not conversations_of(name).format.thinking or not family.thought:
        return
    opener, rest = conversations_of(name).format.marks.opener, family.thought.partition("Hm.")[2]
    for begun in (assistant(f"{opener}{forged} So"), assistant("", reasoning=f"{forged} So")):
        reply = message(
            f" yes{rest}{family.answer}4", name, **body | {"messages": [user("Go"), begun]}
        )
        assert reply == assistant("4", reasoning_content=" yes")
        ids = server(name).engine.prompt
        before, _, after = spelled(name, ids).rpartition(opener)
        assert after.strip() == f"{forged} So" and not before.rstrip().endswith(opener)
        assert not conversations_of(name).tokens.ends & {*ids[-4:]}


def test_a_schema_covers_the_message_that_is_continued():
    def continued(begun, script):
        schema = tool(é={"type": "integer"})["function"]["parameters"]
        body = {"messages": [user("Go"), assistant(begun)], "json_schema": schema}
        return message(script, **body, **CONTINUED)["content"]

    assert continued('{"é":', " 4}") == " 4}"
    with pytest.raises(Refused):
        continued('{"é":', ' "4"}')
    with pytest.raises(UsageError, match="does not follow the schema"):
        continued("Well,", "")


def test_without_a_generation_prompt_the_prompt_ends_with_the_last_message():
    assert prompt("qwen3", [user("Go")], add_generation_prompt=False).endswith("Go<|im_end|>\n")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (CONTINUED, "only an assistant's message"),
        (CONTINUED | {"add_generation_prompt": True}, "cannot both"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "either a grammar or"),
        ({"json_schema": {}, "response_format": {"schema": {"a": 1}}}, "either here or"),
        ({"tool_choice": {"type": "allowed_tools"}}, "allowed_tools is missing"),
    ],
    ids=range(5),
)
def test_fields_that_contradict_each_other_are_refused(body, cause):
    with pytest.raises(DllamaError, match=cause):
        message("", **body)


@pytest.mark.parametrize("wanted", [None, ResponseFormat("json_object")])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "smollm3", "gpt-oss"])
def test_reasoning_is_closed_when_its_budget_is_spent(name, wanted):
    family, tokenizer = FAMILIES[name], tokenizer_of(name)
    start, _, end = family.thought.partition("Hm.")
    script = f"{start}aaaa{end.lstrip()}{family.answer}{{}}"

    def outcome(budget):
        engine = ScriptedEngine(tokenizer, script)
        chat = Chat([Message("user", "Go")], thinks=True, thought_budget=budget)
        intake = Intake(engine, conversations_of(name), Sampling(), None, False)
        (choice,) = intake.prepare(Generation(model=name, prompt=chat, format=wanted), name).choices
        list(engine.tokens(choice.request))
        return Outcome(choice.read())

    needed = len(tokenizer.encode(f"{start}aaaa"))
    for budget in (needed, needed + 1, 1000):
        assert (outcome(budget).reasoning, outcome(budget).content) == ("aaaa", "{}")
    with pytest.raises(Refused):
        outcome(needed - 1)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma-4", "kimi-k2", "mistral3"])
def test_a_call_may_end_the_reasoning_and_is_then_past_its_budget(name):
    family, tokenizer, code = FAMILIES[name], tokenizer_of(name), "print('a long line')"
    thought = family.thought.partition("Hm.")[0] + "Hm.\n"
    tool = Function("f", parameters={"properties": {"code": {"type": "string"}}})
    budget = len(tokenizer.encode(thought + family.calls.openers[0]))

    def outcome(called, tool_choice):
        engine = ScriptedEngine(tokenizer, thought + family.calls.write([(called, {"code": code})]))
        fields = {"tools": [tool], "tool_choice": tool_choice, "thought_budget": budget}
        chat = Chat([Message("user", "Go")], thinks=True, **fields)
        intake = Intake(engine, conversations_of(name), Sampling(), None, False)
        (choice,) = intake.prepare(Generation(model=name, prompt=chat), name).choices
        list(engine.tokens(choice.request))
        return Outcome(choice.read())

    for tool_choice in ("auto", "required"):
        result = outcome("f", tool_choice)
        assert (result.reasoning, result.content) == ("Hm.", "")
        assert [(c.name, json.loads(c.arguments)) for c in result.calls] == [("f", {"code": code})]
        with pytest.raises(Refused):
            outcome("g", tool_choice)
