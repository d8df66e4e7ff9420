"""Which replies a grammar admits."""

from functools import cache

import pytest

from dllama.chat.gbnf import gbnf_rule
from dllama.chat.grammars import Calls, json_rule, reply_grammar
from dllama.chat.guidance import Guidance
from dllama.chat.messages import ResponseFormat
from dllama.chat.reply_format import THINK, ReplyFormat
from dllama.errors import InvalidField
from support.tool_calls import FUNCTIONS, HERMES, TWO_CALLS, G, tokenizer_with

THINKS = ReplyFormat(thinking=THINK)


@cache
def guidance():
    tokenizer = tokenizer_with()
    return tokenizer, Guidance(tokenizer, tokenizer.size, {}, tokenizer.end_ids)


def follows(grammar, text):
    """Whether the text may be a whole reply."""
    tokenizer, guide = guidance()
    constraint = guide.constraint(grammar)
    for token in tokenizer.encode(text, special=False):
        if not constraint.allows(token):
            return False
        constraint.push(token)
    return constraint.complete or constraint.allows(min(tokenizer.end_ids))


@pytest.mark.parametrize("style", TWO_CALLS)
def test_a_forced_call_is_well_formed_and_names_a_tool(style):
    grammar = reply_grammar(
        THINKS, "optional", None, Calls(style, FUNCTIONS, forced=True, several=True)
    )
    text = TWO_CALLS[style]
    assert follows(grammar, text) and follows(grammar, f"<think>\nHm\n</think>\n\n{text}")
    other_name = text.replace('"f"', '"h"').replace("]f[", "]h[")
    with_argument = '{"a": 1}'.join(text.rsplit("{}", 1))
    for wrong in ("Hello", "", text[:-1], other_name, with_argument):
        assert not follows(grammar, wrong), wrong


@pytest.mark.parametrize("style", TWO_CALLS)
def test_a_model_that_may_choose_writes_text_or_a_well_formed_call(style):
    grammar = reply_grammar(
        THINKS, "optional", None, Calls(style, FUNCTIONS, forced=False, several=True)
    )
    text = TWO_CALLS[style]
    for right in ("Hello", '{"a": 1}', text):
        assert follows(grammar, right), right
    assert follows(grammar, f"<think>{style.openers[0]}?</think>No.") != style.cuts_thought
    assert not follows(grammar, text.replace('"n"', "n"))


def test_without_parallel_calls_there_is_one():
    grammar = reply_grammar(
        THINKS, "none", None, Calls(HERMES, FUNCTIONS, forced=True, several=False)
    )
    assert follows(grammar, f"<tool_call>\n{G}\n</tool_call>")
    assert not follows(grammar, TWO_CALLS[HERMES])


def schema_grammar(schema, reasoning="none"):
    return reply_grammar(
        THINKS, reasoning, json_rule(ResponseFormat("json_schema", schema=schema)), None
    )


def test_a_schema_applies_after_the_reasoning():
    grammar = schema_grammar({"type": "integer"}, "open")
    assert follows(grammar, "Hm.\n</think>\n\n12") and not follows(grammar, "Hm.</think>twelve")


A, B = ({"type": "object", "properties": {key: {}}, "required": [key]} for key in "ab")


@pytest.mark.parametrize(
    ("schema", "admitted"),
    [
        (A, False),
        ({"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": A}}, False),
        (A | {"additionalProperties": True}, True),
        (A | {"required": ["a", "b"]}, True),
        ({"allOf": [{"$ref": "#/$defs/a"}, B], "$defs": {"a": A}}, True),
        (A | {"anyOf": [B]}, True),
    ],
)
def test_an_object_gets_more_keys_only_if_its_schema_asks(schema, admitted):
    assert follows(schema_grammar(schema), '{"a": 1, "b": 2}') == admitted


LIST = r"""
# A comment, and a rule that goes on in the next line.
root ::= ws item-list ws  # another
item-list ::=
    "[" ws ( item ws ( "," ws item ws )* )? "]"
item ::= [a-z]+ "ing" | "a" "bc" | "ab" "d" | item-list
ws ::= | " " | "\n" [ \t]{0,2}
""".replace("\n", "\r\n")


@pytest.mark.parametrize(
    ("gbnf", "right", "wrong"),
    [
        ('root ::= [a-z]+ "ing"', ["singing"], ["ing", "sings"]),
        (LIST, ["[]", " [singing, [abc,abd]\n\t]"], ["[ab]", "[abc,]", "[[]", "[\n   ]"]),
        (r'root ::= "\u00e9\x41\[\"/" [\]\\^-] [^a-c#] .', ['éA["/-d\n'], ['éA["/-#a']),
        ('root ::= A{2} a{1,} "c"{0}\nA ::= "x"\na ::= "y"?"z"', ["xxzyz"], ["xz", "xxzc"]),
        ('root ::= "a"*', ["", "aa"], ["b"]),
    ],
    ids=range(5),
)
def test_a_gbnf_grammar_admits_exactly_its_language(gbnf, right, wrong):
    grammar = reply_grammar(THINKS, "optional", gbnf_rule(gbnf), None)
    assert [text for text in right + wrong if follows(grammar, text)] == right
    assert follows(grammar, f"<think>Hm</think>{right[-1].lstrip()}")


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ('start ::= "a"', "no rule named root"),
        ('root ::= "a"\n  other', "line 2, at 'other': there is no such rule"),
        ('root ::= "a', "no GBNF"),
        ('root ::= ("a"', r"\) is missing"),
        ("root ::= *", "cannot stand here"),
        ("root ::= " + "(" * 1000, "cannot stand here"),
        (r'root ::= "\q"', "no escape"),
        ('root ::= "a"{2,1}', "wrong order"),
        ("root ::= <think>", "tokens are not supported"),
        ("#" * 300_000, "262144 characters"),
        ('root ::= "a"' + "*" * 250_000, "cannot stand here"),
        ("root ::= [z-a]", "ends before it begins"),
        (r'root ::= "\ud800"', "no character"),
        (r"root ::= [\U00110000]", "no character"),
    ],
    ids=range(14),
)
def test_a_mistake_in_gbnf_is_named(gbnf, cause):
    with pytest.raises(InvalidField, match=cause):
        gbnf_rule(gbnf)
