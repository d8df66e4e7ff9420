import argparse
import os

from dllama.cli import report
from dllama.cluster.keys import new_key
from dllama.errors import UsageError

HELP = "make a cluster key"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--key-file", metavar="FILE", help="write it there, for your eyes only (default: print it)"
    )


def run(args: argparse.Namespace) -> None:
    key = new_key()
    if args.key_file:
        try:
            descriptor = os.open(args.key_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise UsageError(f"cannot create {args.key_file}: {error.strerror}") from None
        with os.fdopen(descriptor, "w") as file:
            print(key, file=file)
        report.note(f"Copy {args.key_file} to every node, and give it to each as --key-file.")
    if args.json:
        report.print_json({"key_file": args.key_file} if args.key_file else {"key": key})
    elif not args.key_file:
        print(key)
