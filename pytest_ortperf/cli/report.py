"""`ortperf report`: joining JSON reports, and writing them in other formats or to the terminal."""

import argparse
from pathlib import Path

from pytest_ortperf.cli.context import say
from pytest_ortperf.config.settings import REPORTS, check_not_read, check_reports
from pytest_ortperf.report import document, figures, terminal
from pytest_ortperf.report.document import write_report


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json", help="several are joined")
    for kind in REPORTS:
        parser.add_argument(f"--{kind}", type=Path, metavar="FILE")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    report = document.joined([document.read(path) for path in arguments.reports])
    wanted = {kind: getattr(arguments, kind) for kind in REPORTS if getattr(arguments, kind)}
    check_reports((f"--{kind}", path) for kind, path in wanted.items())
    # A joined JSON report holds all that it was made from.
    check_not_read([(f"--{kind}", path) for kind, path in wanted.items() if kind != "json"], arguments.reports)

    for kind, path in wanted.items():
        write_report(kind, report, path)
    if not wanted:
        lines = [text for text, _ in terminal.summary(report, verbose=True)]
        say("\n".join([*lines, f"{figures.tally(report.cases)}. {figures.coverage(report.cases)}."]))
