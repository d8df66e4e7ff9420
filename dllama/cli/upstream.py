"""distributed-llama takes all of its flags in every mode, so its users' scripts pass spare ones."""

import argparse

_MODES = ("inference", "chat", "perplexity", "worker", "serve")
_FLAGS = (
    "--model",
    "--tokenizer",
    "--prompt",
    "--steps",
    "--buffer-float-type",
    "--weights-float-type",
    "--host",
    "--port",
    "--temperature",
    "--topp",
    "--seed",
    "--chat-template",
    "--max-seq-len",
    "--net-turbo",
    "--kv-cache-storage",
    "--packet-alignment",
)


class _Ignore(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from dllama.cli.report import note

        note(f"{self.option_strings[0]} has no effect on `{parser.prog}`.")


def accept_spare_flags(command: str, parser: argparse.ArgumentParser) -> None:
    for flag in _FLAGS if command in _MODES else ():
        if flag not in parser._option_string_actions:
            parser.add_argument(flag, action=_Ignore, dest="spare", help=argparse.SUPPRESS)
