"""`dllama doctor`: what would keep a run with these flags from working, and the cure."""

import argparse

from dllama.cli import flags, report
from dllama.errors import DllamaError

HELP = "check the drivers, memory, key and workers, and say what to do"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, required=False)
    flags.add_run_flags(parser)


def run(args: argparse.Namespace) -> None:
    from dllama.cli.checkup import checkup

    findings = list(checkup(args.model, flags.run_options(args)))
    if args.json:
        report.print_json({"checks": [finding._asdict() for finding in findings]})
    else:
        rows: list[tuple[str, str, str]] = []
        for finding in findings:
            rows.append((finding.status, finding.subject, finding.detail))
            rows += [("", "", f"cure: {finding.cure}")] * bool(finding.cure)
        print(report.aligned(rows), flush=True)
    if failed := [finding.subject for finding in findings if finding.status == "fail"]:
        raise DllamaError(f"these checks failed: {', '.join(failed)}")
