"""`ortperf history`"""

import argparse
import datetime
import json
from pathlib import Path

from pytest_ortperf.cli.context import add_flags, given_flags, open_project, say
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.settings import check_not_read, check_reports
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.units import DERIVED
from pytest_ortperf.gate import history
from pytest_ortperf.gate.history import Snapshot
from pytest_ortperf.report import document
from pytest_ortperf.report.document import write_text
from pytest_ortperf.report.history import is_derived, series_json, series_text


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="TEXT|REPORT.json", help="part of a case's id, or a saved report to include"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the chart")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the points")
    add_flags(parser, "baselines")
    parser.set_defaults(run=_run)


def _moment(version: Snapshot) -> float:
    try:
        return datetime.datetime.fromisoformat(version.when).timestamp()
    except ValueError:
        return float("inf")  # the work tree


def _run(arguments: argparse.Namespace) -> None:
    reports = [Path(word) for word in arguments.words if word.endswith(".json")]
    outputs = [(f"--{kind}", path) for kind in ("json", "html") if (path := getattr(arguments, kind))]
    check_reports(outputs)
    check_not_read(outputs, reports)
    versions: dict[str, list[Snapshot]] = {}
    with open_project(given_flags(arguments)) as project:
        project.repository.check_readable("The history")
        folder = relative_name(project.settings.baselines, project.settings.root)
        committed = history.committed_versions(project.repository, folder) if folder else ()
        current = [
            (key, Snapshot("", "work tree", "", record)) for key, record in project.baselines.own.records().items()
        ]
        for case_id, version in (*committed, *current):
            own = versions.setdefault(case_id, [])
            own += [] if own and own[-1].record == version.record else [version]
        if project.repository.is_shallow():
            say("note: this clone is shallow, so the history is cut short. Run `git fetch --unshallow`.")
    for path in reports:
        report = document.read(path)
        for case in report.cases:
            if case.record:
                version, own = Snapshot(report.created, path.name, "", case.record), versions.setdefault(case.id, [])
                # Commits keep git's order, whatever their dates say.
                own.insert(sum(_moment(other) <= _moment(version) for other in own), version)
    filters = [word for word in arguments.words if not word.endswith(".json")]
    wanted = [case_id for case_id in sorted(versions) if not filters or any(text in case_id for text in filters)]
    if not wanted:
        raise UsageError(
            f"No case matches {' or '.join(filters)}.{did_you_mean(filters[0], versions)} See `ortperf baselines list`."
            if filters
            else "There are no baselines yet. Record some with pytest --ort-model PATH."
        )
    series = {case_id: points for case_id in wanted if (points := history.chain(versions[case_id]))}
    say("\n\n".join(series_text(case_id, points) for case_id, points in series.items()))
    if any(is_derived(point) for points in series.values() for point in points):
        say(f"\n{DERIVED} marks a time that is derived from the latest one and the measured changes.")
    if arguments.json:
        write_text(
            arguments.json,
            json.dumps({"format": 1, "cases": series_json(series)}, indent=1),
        )
    if arguments.html:
        from pytest_ortperf.report import html

        write_text(arguments.html, html.render_history(series_json(series)))
