"""`ortperf report`"""

import argparse
from pathlib import Path

from pytest_ortperf.cli.context import say
from pytest_ortperf.config.settings import REPORTS, check_report_path
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.report import document as doc
from pytest_ortperf.report import terminal
from pytest_ortperf.report.writers import write_report


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json", help="several are joined")
    for kind in REPORTS:
        parser.add_argument(f"--{kind}", type=Path, metavar="FILE")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    document = doc.joined([doc.read(path) for path in arguments.reports])
    wanted = {kind: path for kind in REPORTS if (path := getattr(arguments, kind))}
    for kind, path in wanted.items():
        check_report_path(path, f"--{kind}")
        if kind != "json" and path.exists() and any(map(path.samefile, arguments.reports)):
            raise UsageError(f"--{kind} would overwrite {path}, which it reads. Give another name.")
    for kind, path in wanted.items():
        write_report(kind, document, path)
    if not wanted:
        say(
            "\n".join(
                [*(text for text, _ in terminal.summary(document, verbose=True)), f"{doc.tally(document['cases'])}."]
            )
        )
