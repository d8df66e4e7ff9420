"""Finds the model and the prompt among the flags, wherever they stand."""

import argparse
import re
from collections.abc import Sequence

_FLAG = re.compile(r"(--?[a-z][\w-]*)(=.*)?", re.IGNORECASE | re.DOTALL)


def sort_words(
    parser: argparse.ArgumentParser, words: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The flags, with the model as --model; and the other words, which must follow all flags."""
    flags, free = _split(parser, words)
    given = {word.partition("=")[0] for word in flags}
    takes_text = bool(parser._get_positional_actions())
    # Then a later word is a prompt, or the rest of one that lacks its quotes.
    needs_none = takes_text and "--config" in given
    needs_none |= parser.prog.endswith("tokenize") and bool(given & {"--config", "--tokenizer"})
    if free and "--model" not in given and (words[0] == free[0] or not needs_none):
        flags.insert(0, f"--model={free.pop(0)}")
    if free and not takes_text:
        parser.error(f"unrecognized arguments: {' '.join(free)}")
    return flags, ["--", *free] if free else []


def _split(parser: argparse.ArgumentParser, words: Sequence[str]) -> tuple[list[str], list[str]]:
    flags, free, room = list[str](), list[str](), 0  # for values of the last flag
    for at, word in enumerate(words):
        if word == "--":
            return flags, [*free, *words[at + 1 :]]
        if match := _FLAG.fullmatch(word):
            flag, value = "--model" if match[1] == "-m" else match[1], match[2] or ""
            action = parser._option_string_actions.get(flag)
            count = action.nargs if action else None
            room = 0 if value or count == 0 else len(words) if count == "+" else 1
            flags.append(flag + value)
        elif room:
            flags.append(word)
            room -= 1
        else:
            free.append(word)
    return flags, free
