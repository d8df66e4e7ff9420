"""`dllama completion`: the shell asks dllama at each Tab, and the command's own parser answers."""

import argparse
import os
import sys
from contextlib import suppress

from dllama.cli import report
from dllama.cli.main import COMMANDS, command_named, parser_of
from dllama.errors import UsageError

HELP = "print the script that completes dllama's commands in a shell"
_SHELLS = ("bash", "zsh", "fish", "powershell")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", type=str.lower, choices=_SHELLS)
    parser.epilog = (
        'Put eval "$(dllama completion bash)" in ~/.bashrc, the same with zsh in ~/.zshrc, or '
        "dllama completion fish | source in fish's config.fish."
    )


def run(args: argparse.Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    script = shellcode(["dllama"], shell=args.shell)
    if args.json:
        report.print_json({"script": script})
    else:
        sys.stdout.write(script)


def complete() -> None:
    """Answers the shell, and exits. Only the command on the line is imported."""
    import argcomplete

    top = argparse.ArgumentParser("dllama")
    top.add_argument("--version", action="store_true")
    commands = top.add_subparsers()
    with suppress(IndexError, UsageError):
        word = os.environ["COMP_LINE"].split()[1]
        parser = parser_of(command_named(word))
        _offer_models(commands.add_parser(word, parents=[parser], add_help=False))
    for name in COMMANDS:
        if name not in commands.choices:
            commands.add_parser(name)
    argcomplete.autocomplete(top, always_complete_options=False)


def _offer_models(parser: argparse.ArgumentParser) -> None:
    if flag := parser._option_string_actions.get("--model"):
        first = parser.add_argument("first", nargs="?")
        parser._actions.insert(0, parser._actions.pop())  # before a prompt
        for action in (flag, first, parser.add_argument("-m")):
            action.completer = _models  # type: ignore[attr-defined]


def _models(prefix: str, **_: object) -> list[str]:
    """Without opening them, as `dllama list` does. With no match, the shell offers files."""
    from dllama.library import stores

    found = (*stores.in_hub_cache(), *stores.in_ollama(), *stores.in_lm_studio())
    return sorted({name for name, *_ in found if name.startswith(prefix)})
