"""Reads `--config`: a TOML file whose keys are flags."""

import argparse
import difflib
import importlib
import tomllib
from pathlib import Path

from dllama.cli.main import COMMANDS
from dllama.errors import UsageError
from dllama.text.files import read_text

_VERSION = 1
_PATH_ENDINGS = ("model", "tokenizer", "file", "template")


def config_flags(path: str, parser: argparse.ArgumentParser) -> list[str]:
    """The file as a command line. Other commands' flags are passed over, so one file serves all."""
    try:
        settings = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    flags: list[str] = []
    for key, value in settings.items():
        flag = "--" + key.strip().lower().replace("_", "-").removeprefix("--")
        action = parser._option_string_actions.get(flag)
        if flag == "--version":
            if str(value).strip() != str(_VERSION):
                raise UsageError(f"{path} has version {value!r}; this dllama reads {_VERSION}")
        elif isinstance(value, dict):
            raise UsageError(f"{path}: [{key}] is a table; write every flag at the top level")
        elif action is None:
            _require_known(path, key, flag)
        elif action.nargs == 0:
            if (switch := str(value).strip().lower()) not in ("true", "false"):
                raise UsageError(f"{path}: {key} must be true or false, not {value!r}")
            flags += [flag] * (switch == "true")
        elif action.nargs == "+":
            items = value if isinstance(value, list) else str(value).split()
            flags += [flag, *map(str, items)] if items else []
        elif flag.endswith(_PATH_ENDINGS):
            beside = Path(path).parent / Path(str(value)).expanduser()
            flags.append(f"{flag}={beside if beside.exists() else value}")
        else:
            flags.append(
                f"{flag}={','.join(map(str, value)) if isinstance(value, list) else value}"
            )
    return flags


def _require_known(path: str, key: str, flag: str) -> None:
    known: set[str] = set()
    for name in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"dllama.cli.{name}").add_arguments(parser)
        known.update(parser._option_string_actions)
        if flag in known:
            return
    hint = "".join(f"; did you mean {m[2:]}?" for m in difflib.get_close_matches(flag, known, 1))
    raise UsageError(f"{path}: {key} is not a flag{hint}")
