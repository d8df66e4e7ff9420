import argparse
import sys

from dllama.cli import flags, report
from dllama.errors import UsageError
from dllama.library import disk
from dllama.library.local import HUB_CACHE
from dllama.plan.options import format_size

HELP = "delete a downloaded model and its converted copies"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_name(parser)
    parser.add_argument("--converted", action="store_true", help="only the converted copies")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")


def run(args: argparse.Namespace) -> None:
    item = disk.item_named(args.model)
    paths = item.copies if args.converted else disk.removable(item)
    if item.model and item.model.store != HUB_CACHE and not args.converted:
        foreign = f"{item.name} belongs to {item.model.store}, so delete it there"
        if not paths:
            raise UsageError(foreign)
        report.note(f"{foreign}; only its converted copies are dllama's.")
    if not paths:
        own = "" if item.model else ", and what was named by a path is never deleted"
        raise UsageError(f"{item.name} has no converted copy{own}")
    freed = disk.bytes_in(paths)
    report.note("\n  ".join([f"This deletes {format_size(freed)}:", *map(str, paths)]))
    if not (args.yes or _confirmed()):
        raise UsageError("nothing was deleted; answer y, or pass --yes")
    disk.remove(paths)
    if args.json:
        report.print_json({"deleted": [str(path) for path in paths], "bytes": freed})


def _confirmed() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return flags.word(sys.stdin.readline()) in ("y", "yes")
