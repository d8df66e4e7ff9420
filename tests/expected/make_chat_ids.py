"""Writes chat_ids.json: what transformers makes of some conversations. It needs no PyTorch."""

import json
from pathlib import Path

from transformers import AutoTokenizer

HERE = Path(__file__).parent

# Uses what real templates do: trimmed blocks, loop controls, namespaces, tojson, a variable,
# a generation block, and a look inside the messages.
DEMANDING = """\
{% set state = namespace(turns=0) %}
{% if tools %}
    {{- '<|im_start|>system\\n' + tools | tojson + tools[0] | tojson(indent=2) + '<|im_end|>' }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}
<|im_start|>{{ message.role }} {{ state.turns }} {{ message.name | default('nobody') }}
{{ message.content.split('</think>')[-1] | trim }}<|im_end|>
    {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}
{{ bos_token }}<|im_start|>assistant{{ '<think></think>' if enable_thinking is false }}
{% endif %}
"""
MESSAGES = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": " naïve 你好 a<b [1] <|x|>\n", "name": None},
    {"role": "assistant", "content": "<think>\nthe one\n</think>\n\nYes <"},
    {"role": "user", "content": "and 12345?"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "é <b> & 'c'"}}]


def case(fixture, template=None, **options):
    tokenizer = AutoTokenizer.from_pretrained(HERE.parent / "fixtures" / fixture / "hf")
    ids = tokenizer.apply_chat_template(
        MESSAGES, chat_template=template, return_dict=False, **options
    )
    return {"fixture": fixture, "template": template, "options": options, "ids": ids}


cases = [
    *(case(name, add_generation_prompt=True) for name in ("llama", "llama-2024", "qwen3")),
    case("qwen3", add_generation_prompt=False),
    case("qwen3", DEMANDING, add_generation_prompt=True, tools=TOOLS, enable_thinking=False),
]
(HERE / "chat_ids.json").write_text(json.dumps({"messages": MESSAGES, "cases": cases}) + "\n")
