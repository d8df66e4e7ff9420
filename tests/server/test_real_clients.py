"""Responses, Messages and Ollama's API, each through its official client, on real models."""

import os
from typing import Literal

import anthropic
import ollama
import openai
import pytest
from pydantic import BaseModel

from dllama.graph.pools import PAGE_POSITIONS
from support.api_clients import STRICT, Messages, Ollama, Responses
from support.servers import CONTEXT, Server, user

# Prompts are such that the best token leads by far more than any rounding.
QUESTION, ANSWER = "Name the capital of France.", "The capital of France is Paris."
TOO_LONG = "a" + " a" * 1999
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS, CALL = {"get_weather": CITY}, ("get_weather", {"city": "Paris"})
WEATHER, MEASURED = "What is the weather in {}?", '{"temperature": 17, "sky": "cloudy"}'

each_api = pytest.mark.parametrize("api", [Responses, Messages, Ollama])


class Capital(BaseModel):
    city: Literal["Zürich", "Paris"]


class Forecast(BaseModel):
    degrees: int


def both_ways(talk, limit, shape=None):
    """The whole reply comes first, so its count of cached tokens owes nothing to the other."""
    whole = talk.reply(False, limit, shape)
    assert talk.reply(True, limit, shape) == whole
    return whole


def tokens(server, text):
    return server.answer("/tokenize", {"content": text})["tokens"]


def chatml(**turns):
    closed = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns.items())
    return f"{closed}<|im_start|>assistant\n"


def numbers(first):
    return "Remember these: " + " ".join(map(str, range(first, first + 20)))


def whole_pages(count):
    assert count > PAGE_POSITIONS
    return count // PAGE_POSITIONS * PAGE_POSITIONS


@each_api
def test_a_reply_counts_what_the_tokenizer_counts(smol, api):
    said = both_ways(api(smol, "Help.").say(QUESTION), 12)
    assert (said.text, said.thought, said.calls, said.ending) == (ANSWER, "", [], api.ENDED)
    assert said.prompt_tokens == len(tokens(smol, chatml(system="Help.", user=QUESTION)))
    assert said.generated_tokens == len(tokens(smol, f"{ANSWER}<|im_end|>"))


@pytest.mark.slow
@each_api
def test_a_limit_cuts_the_reply(smol, api):
    said = both_ways(api(smol).say(QUESTION), 3)
    assert (said.text, said.generated_tokens, said.ending) == ("The capital of", 3, api.CUT)


@pytest.mark.slow
@each_api
def test_a_reply_follows_a_pydantic_model(smol, api):
    said = both_ways(api(smol).say(QUESTION), 20, Capital)
    assert (Capital.model_validate_json(said.text).city, said.ending) == ("Paris", api.ENDED)


@pytest.mark.slow
@each_api
def test_a_call_and_its_result_lead_to_an_answer(smol, api):
    """So small a model calls only after examples, which must therefore reach it intact."""
    talk = api(smol, tools=TOOLS)
    for city, sky in {"Rome": "sunny", "Oslo": "foggy", "Lima": "windy"}.items():
        talk.example(
            WEATHER.format(city), f"It is {sky} in {city}.", (CALL[0], {"city": city}), sky
        )
    asked = both_ways(talk.say(WEATHER.format("Paris")), 40)
    assert (asked.text, asked.calls, asked.ending) == ("", [CALL], api.CALLED)
    said = both_ways(talk.keep().result("snowing"), 12)
    assert (said.text, said.calls, said.ending) == ("It is snowing in Paris.", [], api.ENDED)


@pytest.mark.slow
@each_api
def test_the_next_turn_finds_its_history_cached(smol, api):
    talk = api(smol, api.__name__).say(numbers(300))
    first = talk.reply(True, 2)
    second = talk.keep().say("And?").reply(False, 1)
    assert (first.cached_tokens, second.cached_tokens) == (0, whole_pages(first.prompt_tokens))


@pytest.mark.slow
@each_api
def test_thinking_comes_apart_from_the_answer(smol, api):
    talk = api(smol, thinks=True)
    for _ in range(3):
        talk.example("2+2", "<think>Easy.</think>4")
    said = both_ways(talk.say("2+2"), 16)
    assert (said.thought, said.text, said.ending) == ("Easy.", "4", api.ENDED)


def test_a_forced_call_goes_on_from_the_store_and_the_cache(smol):
    create, name = smol.client.responses.create, {"type": "function", "name": CALL[0]}
    settings = {"model": "any", "temperature": 0, "tools": [name | {"parameters": CITY}]}
    first = create(input=WEATHER.format("Paris"), tool_choice=name, **settings)
    (call,) = first.output
    assert call.arguments == '{"city": "Paris"}'
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
    usage = create(
        input=[result], previous_response_id=first.id, max_output_tokens=1, **settings
    ).usage
    assert usage.input_tokens_details.cached_tokens >= whole_pages(first.usage.input_tokens)


def test_messages_find_a_history_cached_behind_a_changing_header(smol):
    header = "x-anthropic-billing-header: cc_version=2.1; cch={};\nBe brief."
    talk = Messages(smol, header.format("1a")).say(numbers(200))
    first, talk.system = talk.reply(False, 2), header.format("2b")
    second = talk.keep().say("And?").reply(False, 1)
    assert (first.cached_tokens, second.cached_tokens) == (0, whole_pages(first.prompt_tokens))


@pytest.mark.slow
def test_a_stored_response_stands_for_its_history(smol):
    responses, settings = smol.client.responses, {"model": "any", "temperature": 0}
    first = responses.create(input=QUESTION, top_logprobs=1, **settings)
    assert "".join(entry.token for entry in first.output[0].content[0].logprobs) == ANSWER
    assert responses.retrieve(first.id) == first
    second = responses.create(input="And of Italy?", previous_response_id=first.id, **settings)
    resent = Responses(smol).example(QUESTION, ANSWER).say("And of Italy?").reply(False, 12)
    assert second.output_text == resent.text == "The capital of Italy is Rome."
    assert second.usage.input_tokens == resent.prompt_tokens


@pytest.mark.slow
def test_messages_force_a_call_continue_a_message_and_stop(smol):
    client = anthropic.Anthropic(base_url=smol.url, api_key="none", **STRICT).messages
    settings = {"model": "any", "max_tokens": 40, "extra_body": {"temperature": 0}}
    (call,) = client.create(
        messages=[user(WEATHER.format("Paris"))],
        tools=[{"name": CALL[0], "input_schema": CITY}],
        tool_choice={"type": "tool", "name": CALL[0]},
        **settings,
    ).content
    assert (call.name, call.input) == CALL
    begun = [user(QUESTION), {"role": "assistant", "content": "The capital of"}]
    message = client.create(messages=begun, stop_sequences=[" Paris"], **settings)
    assert message.content[0].text == " France is"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " Paris")


@pytest.mark.slow
def test_ollama_generates_from_a_template_a_raw_prompt_or_a_context(smol):
    def generate(prompt, **body):
        return smol.ollama.generate("any", prompt, options={"temperature": 0}, **body)

    prompt, first = chatml(system="Help.", user=QUESTION), generate(QUESTION, system="Help.")
    assert first.context == tokens(smol, f"{prompt}{ANSWER}<|im_end|>")
    streamed = "".join(part.response for part in generate(prompt, raw=True, stream=True))
    assert first.response == streamed == ANSWER
    longer = first.context + tokens(smol, prompt)
    assert (
        generate(QUESTION, system="Help.", context=first.context).context[: len(longer)] == longer
    )


@pytest.mark.parametrize("stream", [False, True])
def test_too_long_a_prompt_is_refused_in_each_apis_own_shape(smol, stream):
    def refusal(api, kind):
        with pytest.raises(kind) as caught:
            api(smol).say(TOO_LONG).reply(stream, 1)
        assert caught.value.status_code == 400
        return caught.value

    error = refusal(Responses, openai.BadRequestError)
    assert (error.type, error.code) == ("invalid_request_error", "context_length_exceeded")
    body = refusal(Messages, anthropic.BadRequestError).body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert body["error"]["message"].startswith(f"prompt is too long: 2030 tokens > {CONTEXT} max")
    assert refusal(Ollama, ollama.ResponseError).error == error.body["message"]


@pytest.fixture(scope="module")
def thinker():
    if not (model := os.environ.get("DLLAMA_TEST_REASONING_MODEL")):
        pytest.skip("DLLAMA_TEST_REASONING_MODEL names no model that reasons and calls tools")
    with Server("--model", model, "--max-seq-len", CONTEXT) as server:
        yield server


@pytest.mark.slow
@each_api
def test_a_model_reasons_only_when_asked(thinker, api):
    talk = api(thinker, "Think in one line.", thinks=True).say("What is 2+3? Give only the number.")
    said = both_ways(talk, 200)
    assert said.thought and "5" in said.text and said.ending == api.ENDED
    assert "think>" not in said.thought + said.text
    if api is not Ollama:
        spoken = len(tokens(thinker, said.text))
        assert len(tokens(thinker, said.thought)) <= said.thought_tokens
        assert said.thought_tokens < said.generated_tokens - spoken
    talk.thinks = False
    plain = talk.reply(False, 12)
    assert not plain.thought and "5" in plain.text


@pytest.mark.slow
@each_api
def test_a_model_chooses_a_call_and_answers_from_its_result(thinker, api):
    talk = api(thinker, "Be brief.", TOOLS).say(WEATHER.format("Paris"))
    asked = both_ways(talk, 40)
    assert (asked.calls, asked.ending) == ([CALL], api.CALLED)
    said = both_ways(talk.keep().result(MEASURED), 40)
    assert "17" in said.text and "cloudy" in said.text
    assert (said.calls, said.ending) == ([], api.ENDED)
    assert said.cached_tokens >= whole_pages(asked.prompt_tokens)


@pytest.mark.slow
@each_api
def test_a_model_reasons_before_its_call_and_before_an_answer_in_a_schema(thinker, api):
    """The second request carries the first reply's reasoning, as the client has returned it."""
    talk = api(thinker, "Think in one line.", TOOLS, thinks=True).say(WEATHER.format("Paris"))
    asked = talk.reply(True, 500)
    assert asked.thought and (asked.calls, asked.ending) == ([CALL], api.CALLED)
    said = talk.keep().result(MEASURED).reply(False, 500, Forecast)
    assert said.thought and (said.calls, said.ending) == ([], api.ENDED)
    assert Forecast.model_validate_json(said.text).degrees == 17
