"""OpenAI's Responses API, through the official client, before a scripted model."""

import json

import openai
import pytest
from pydantic import BaseModel

from dllama.server.apis.responses_store import ResponseStore
from support.scripted_http import BREAKS, MODEL_SAMPLING, hermes_call
from support.servers import user

THOUGHT = "<think>\nHm.\n</think>\n\n"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": name, "parameters": CITY} for name in ("sky", "time")]
ARGUMENTS = '{"city": "Zürich"}'
SKY, TIME = (hermes_call(name, ARGUMENTS) for name in ("sky", "time"))
IMAGE = {"type": "input_image", "image_url": "data:,"}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, scripted):
    def ask(script, **body):
        scripted.script, body = script, {"model": "qwen3", "input": "Go"} | body
        if request.param == "whole":
            return scripted.openai.responses.create(**body)
        events = list(scripted.openai.responses.create(**body, stream=True))
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == (
            "response.created",
            f"response.{response.status}",
        )
        if response.error:
            raise openai.OpenAIError(response.error.message)
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
        for item in response.output:
            own = [e for e in events if getattr(e, "item_id", None) == item.id]
            deltas = "".join(event.delta for event in own if event.type.endswith(".delta"))
            assert item.type == "tool_search_call" or deltas == text_of(item)
        return response

    return ask


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.input if item.type == "custom_tool_call" else item.arguments


def items(response):
    return [(item.type, text_of(item)) for item in response.output]


def result(call, output):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": output}


def test_a_response_has_its_text_its_settings_and_the_counted_prompt(ask, scripted):
    body = {"instructions": "Be brief.", "reasoning": {"effort": "none"}}
    response = ask("Four.", metadata={"a": "b"}, top_p=0.5, **body)
    assert (response.output_text, response.status) == ("Four.", "completed")
    assert scripted.prompt == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nGo<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert (response.temperature, response.top_p) == (MODEL_SAMPLING.temperature, 0.5)
    assert (scripted.sampling.top_k, response.metadata) == (MODEL_SAMPLING.top_k, {"a": "b"})
    count = scripted.openai.responses.input_tokens.count(model="qwen3", input="Go", **body)
    usage = response.usage
    assert usage.total_tokens - usage.output_tokens == usage.input_tokens == count.input_tokens


@pytest.mark.parametrize("way", ["resent", "previous", "references", "encrypted", "summary"])
def test_reasoning_text_and_calls_go_round_however_the_history_comes(ask, scripted, way):
    reasoning = {"summary": "auto"} if way == "summary" else {}
    body = {"tools": TOOLS, "include": ["reasoning.encrypted_content"], "reasoning": reasoning}
    first = ask(f"{THOUGHT}Wait.\n{SKY}\n{TIME}", **body)
    calls = [("function_call", ARGUMENTS)] * 2
    assert items(first) == [("reasoning", "Hm."), ("message", "Wait."), *calls]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    before, (thought, *others) = scripted.prompt, first.output
    results = [result(others[1], "Sun"), result(others[2], [{"type": "input_text", "text": "1"}])]
    bare = {"type": "reasoning", "summary": []}
    earlier = {
        "resent": first.output,
        "references": [{"type": "item_reference", "id": item.id} for item in first.output],
        "encrypted": [bare | {"encrypted_content": thought.encrypted_content}, *others],
        "summary": [bare | {"summary": [part.to_dict() for part in thought.summary]}, *others],
    }
    if way == "previous":
        second = ask("Sunny.", input=results, previous_response_id=first.id, **body)
    else:
        second = ask("Sunny.", input=[user("Go"), *earlier[way], *results], **body)
    assert second.output_text == "Sunny."
    assert scripted.prompt == (
        f"{before}{THOUGHT}Wait.\n{SKY}\n{TIME}<|im_end|>\n<|im_start|>user\n"
        "<tool_response>\nSun\n</tool_response>\n<tool_response>\n1\n</tool_response>"
        "<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_chain_keeps_its_turns_but_not_their_instructions(ask, scripted):
    stored = scripted.openai.responses
    first = ask("One.", instructions="Old")
    second = ask("Two.", input="On", previous_response_id=first.id)
    assert stored.retrieve(second.id) == second
    with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
        stored.retrieve(second.id, stream=True)
    stored.delete(first.id)
    unstored = ask(
        "", input="More", instructions="New", previous_response_id=second.id, store=False
    )
    turns = [turn.partition("\n")[2] for turn in scripted.prompt.split("<|im_end|>\n")[:-1]]
    assert turns == ["New", "Go", "One.", "On", "Two.", "More"]
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            stored.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            ask("", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


def test_the_store_forgets_what_has_gone_unused_for_longest():
    def kept(store, size):
        for name in "abcd":
            store.put({"id": name, "output": [{"id": f"of {name}"}]}, [{"text": "x" * size}])
            if "a" in store:
                store.response("a")
        assert all(bool(store.item(f"of {name}")) == (name in store) for name in "abcd")
        return [name for name in "abcd" if name in store]

    assert kept(ResponseStore(2500, 99), 1000) == kept(ResponseStore(2500, 2), 1) == ["a", "d"]
    assert kept(ResponseStore(2500, 99), 2500) == []


def test_a_limit_leaves_the_response_and_its_last_item_incomplete(ask):
    response = ask(f"{THOUGHT}{SKY}", tools=TOOLS, max_output_tokens=50)
    assert (response.status, response.usage.output_tokens) == ("incomplete", 50)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in response.output] == ["completed", "incomplete"]


@pytest.mark.parametrize(
    ("choice", "refused"),
    [
        ("required", "No."),
        ({"type": "function", "name": "time"}, SKY),
        ({"type": "allowed_tools", "mode": "auto", "tools": [{"name": "time"}]}, SKY),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"name": "time"}]}, "No."),
    ],
    ids=range(4),
)
def test_a_tool_choice_is_enforced_and_all_tools_stay_in_the_prompt(ask, scripted, choice, refused):
    assert ask(TIME, tools=TOOLS, tool_choice=choice).output[0].name == "time"
    assert '"sky"' in scripted.prompt
    with pytest.raises(openai.OpenAIError, match="refuses the script"):
        ask(refused, tools=TOOLS, tool_choice=choice)


def test_the_client_streams_a_reply_into_a_pydantic_model(scripted):
    class Sum(BaseModel):
        total: int

    def parse(script):
        scripted.script = THOUGHT + script
        with scripted.openai.responses.stream(model="qwen3", input="Go", text_format=Sum) as stream:
            return stream.get_final_response()

    assert parse('{"total": 4}').output_parsed == Sum(total=4)
    with pytest.raises(RuntimeError, match=r"response\.completed"):
        parse('{"total": "4"}')


def test_a_coding_agent_gets_each_kind_of_call_as_it_offered_the_tool(ask, scripted):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
        {"type": "namespace", "name": "mcp__far__", "description": "Far.", "tools": TOOLS[:1]},
        {"type": "tool_search", "execution": "client", "parameters": CITY},
        {"type": "web_search", "external_web_access": False},
    ]
    noise = {"prompt_cache_key": "1", "store": False, "extra_body": {"client_metadata": {"a": "1"}}}
    history = [{"type": "message", "role": "developer", "content": "Rules"}, user("Go")]
    patch = '*** Begin "Patch"\n'
    names = {"apply_patch": json.dumps({"input": patch}), "mcp__far__sky": ARGUMENTS}
    script = "\n".join(hermes_call(*call) for call in (names | {"tool_search": ARGUMENTS}).items())
    custom, far, search = ask(script, model="qwen3", input=history, tools=tools, **noise).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (far.namespace, far.name, far.arguments) == ("mcp__far__", "sky", ARGUMENTS)
    assert (search.type, search.arguments) == ("tool_search_call", {"city": "Zürich"})
    assert "start: PATCH" in scripted.prompt and "web_search" not in scripted.prompt

    history += [
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        *(custom, far, search, result(custom, "Done"), result(far, [IMAGE])),
        {"type": "tool_search_output", "call_id": search.call_id, "tools": TOOLS[1:]},
        {"type": "local_shell_call", "call_id": "1", "action": {"command": ["pwd"]}},
        {"type": "function_call_output", "call_id": "1", "output": "/home"},
        {"role": "developer", "content": [{"type": "input_text", "text": "New rules"}]},
    ]
    assert ask(TIME, input=history, tools=tools, **noise).output[0].name == "time"
    text = scripted.prompt
    for part in ("Rules", '"time"', script, "Done", "left out", "pwd", "/home", "user\nNew rules"):
        _, found, text = text.partition(part)
        assert found, part


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [user([IMAGE])]}, "input[0].content"),
        ({"input": [user("a"), {"role": "robot"}]}, "input[1].role"),
        ({"input": [{"type": "function_call"}]}, "input[0].name"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0]"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        ({"tools": [{"name": "a b"}]}, "tools[0].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
    ids=range(11),
)
def test_a_mistake_names_its_field(ask, body, param):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as refusal:
        ask("", extra_body=body)
    assert refusal.value.param == param


def test_a_failure_of_the_engine_reaches_the_client(ask):
    with pytest.raises(openai.OpenAIError, match="the engine broke"):
        ask(BREAKS)
