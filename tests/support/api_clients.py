"""Conversations through each API's official client, kept in that API's own form."""

import json
from dataclasses import dataclass, field

import anthropic
import ollama
import openai

from support.servers import user

STRICT = {"max_retries": 0, "_strict_response_validation": True}


@dataclass
class Said:
    """All that must be the same in a whole reply and a streamed one."""

    text: str
    thought: str
    calls: list[tuple[str, dict]]
    ending: str
    prompt_tokens: int
    generated_tokens: int
    thought_tokens: int | None  # None where the API has no such count
    cached_tokens: int | None = field(compare=False)


class Talk:
    """`tools` maps names to schemas. `reply` leaves the history as it is, and `keep` adds to it."""

    def __init__(self, server, system=None, tools=None, thinks=False):
        self.server, self.system, self.tools, self.thinks = server, system, tools or {}, thinks
        self.history, self._last = [], []

    def say(self, text):
        self.history.append(user(text))
        return self

    def keep(self):
        """The last reply, as the client has returned it."""
        self.history += self._last
        return self

    def example(self, question, answer, call=None, result=None):
        self.say(question)
        if call:
            self.history.append(self._call(f"call_{len(self.history)}", *call))
            self.result(result)
        self.history.append({"role": "assistant", "content": answer})
        return self


class Responses(Talk):
    ENDED, CALLED, CUT = "completed", "completed", "max_output_tokens"

    def reply(self, stream, limit, shape=None):
        client = openai.OpenAI(base_url=f"{self.server.url}/v1", api_key="none", **STRICT).responses
        tools = [{"type": "function", "name": n, "parameters": s} for n, s in self.tools.items()]
        prompt = {"model": "any", "input": self.history, "instructions": self.system}
        prompt |= {"tools": tools, "reasoning": {"effort": "low" if self.thinks else "none"}}
        body = prompt | {"max_output_tokens": limit, "temperature": 0}
        body |= {"text_format": shape} if shape else {}
        if stream:
            with client.stream(**body) as events:
                events = list(events)
            response = events[-1].response
        else:
            response = (client.parse if shape else client.create)(**body)
        self._last, usage = response.output, response.usage
        called = [item for item in self._last if item.type == "function_call"]
        text, arguments = response.output_text, "".join(call.arguments for call in called)
        thought = "".join(item.content[0].text for item in self._last if item.type == "reasoning")
        if stream:
            assert [text, thought, arguments] == [
                "".join(e.delta for e in events if e.type == f"response.{kind}.delta")
                for kind in ("output_text", "reasoning_text", "function_call_arguments")
            ]
        assert client.input_tokens.count(**prompt).input_tokens == usage.input_tokens
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        return Said(
            text,
            thought,
            [(call.name, json.loads(call.arguments)) for call in called],
            response.incomplete_details.reason if response.incomplete_details else response.status,
            usage.input_tokens,
            usage.output_tokens,
            usage.output_tokens_details.reasoning_tokens,
            usage.input_tokens_details.cached_tokens,
        )

    def result(self, text):
        call_id = dict(self.history[-1])["call_id"]
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})
        return self

    def _call(self, call_id, name, arguments):
        call = {"call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
        return {"type": "function_call", **call}


class Messages(Talk):
    ENDED, CALLED, CUT = "end_turn", "tool_use", "max_tokens"

    def reply(self, stream, limit, shape=None):
        client = anthropic.Anthropic(base_url=self.server.url, api_key="none", **STRICT).messages
        prompt = {"model": "any", "messages": self.history, "system": self.system}
        prompt["tools"] = [{"name": n, "input_schema": s} for n, s in self.tools.items()]
        prompt["thinking"] = {"type": "adaptive" if self.thinks else "disabled"}
        body = prompt | {"max_tokens": limit, "extra_body": {"temperature": 0}}
        body |= {"output_format": shape} if shape else {}
        if stream:
            with client.stream(**body) as events:
                message = events.get_final_message()  # which the client builds from the deltas
        else:
            message = (client.parse if shape else client.create)(**body)
        blocks, usage = message.content, message.usage
        self._last = [{"role": "assistant", "content": blocks}]
        prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
        assert client.count_tokens(**prompt).input_tokens == prompt_tokens
        return Said(
            "".join(block.text for block in blocks if block.type == "text"),
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            [(block.name, block.input) for block in blocks if block.type == "tool_use"],
            message.stop_reason,
            prompt_tokens,
            usage.output_tokens,
            usage.output_tokens_details.thinking_tokens,
            usage.cache_read_input_tokens,
        )

    def result(self, text):
        call_id = dict(self.history[-1]["content"][-1])["id"]
        return self.say([{"type": "tool_result", "tool_use_id": call_id, "content": text}])

    def _call(self, call_id, name, arguments):
        call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        return {"role": "assistant", "content": [call]}


class Ollama(Talk):
    ENDED, CALLED, CUT = "stop", "stop", "length"

    def reply(self, stream, limit, shape=None):
        functions = [{"name": name, "parameters": schema} for name, schema in self.tools.items()]
        cached_before = self._cached_so_far()
        reply = self.server.ollama.chat(
            "any",
            [{"role": "system", "content": self.system}] * bool(self.system) + self.history,
            tools=[{"type": "function", "function": function} for function in functions],
            think=self.thinks,
            format=shape and shape.model_json_schema(),
            options={"temperature": 0, "num_predict": limit},
            stream=stream,
        )
        parts = list(reply) if stream else [reply]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        last, pieces = parts[-1], [part.message for part in parts]
        phases = last.load_duration, last.prompt_eval_duration, last.eval_duration
        assert sum(phases) <= last.total_duration
        message = ollama.Message(
            role="assistant",
            content="".join(piece.content for piece in pieces),
            thinking="".join(piece.thinking or "" for piece in pieces),
            tool_calls=[call for piece in pieces for call in piece.tool_calls or ()],
        )
        self._last = [message]
        return Said(
            message.content,
            message.thinking,
            [(call.function.name, call.function.arguments) for call in message.tool_calls],
            last.done_reason,
            last.prompt_eval_count,
            last.eval_count,
            None,
            self._cached_so_far() - cached_before,
        )

    def result(self, text):
        self.history.append({"role": "tool", "content": text})
        return self

    def _call(self, _, name, arguments):
        call = {"function": {"name": name, "arguments": arguments}}
        return {"role": "assistant", "tool_calls": [call]}

    def _cached_so_far(self):
        """This API has no field for it. The engine counts a request before it takes the next."""
        self.server.complete("a", max_tokens=0)
        return self.server.metric("cached_tokens_total")
