"""`ortperf history`: each case's latency over the git history of its baseline, and over saved reports."""

import argparse
import datetime
import json
from collections.abc import Collection
from pathlib import Path

from pytest_ortperf.cli.context import add_flags, given_flags, open_project, say
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.settings import check_not_read, check_reports
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.units import DERIVED
from pytest_ortperf.gate import history
from pytest_ortperf.gate.history import Snapshot
from pytest_ortperf.gate.project import Project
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


def _run(arguments: argparse.Namespace) -> None:
    reports = [Path(word) for word in arguments.words if word.endswith(".json")]
    filters = [word for word in arguments.words if not word.endswith(".json")]
    paths = {"--json": arguments.json, "--html": arguments.html}
    outputs = [(flag, path) for flag, path in paths.items() if path]
    check_reports(outputs)
    check_not_read(outputs, reports)

    with open_project(given_flags(arguments)) as project:
        snapshots = _from_git(project)
    for path in reports:
        _add_report(snapshots, path)

    series = {}
    for case_id in _wanted_cases(snapshots, filters):
        points = history.chain(snapshots[case_id])
        if points:
            series[case_id] = points
    say("\n\n".join(series_text(case_id, points) for case_id, points in series.items()))
    if any(is_derived(point) for points in series.values() for point in points):
        say(f"\n{DERIVED} marks a time that is derived from the latest one and the measured changes.")

    if arguments.json:
        write_text(arguments.json, json.dumps({"format": 1, "cases": series_json(series)}, indent=1))
    if arguments.html:
        from pytest_ortperf.report import html

        write_text(arguments.html, html.render_history(series_json(series)))


def _from_git(project: Project) -> dict[str, list[Snapshot]]:
    """Each case's distinct records, from its first commit to the work tree."""
    project.repository.check_readable("The history")
    folder = relative_name(project.settings.baselines, project.settings.root)
    committed = history.committed_versions(project.repository, folder) if folder else ()
    records = project.baselines.own.records()
    in_the_work_tree = [(case_id, Snapshot("", "work tree", "", record)) for case_id, record in records.items()]

    snapshots: dict[str, list[Snapshot]] = {}
    for case_id, snapshot in (*committed, *in_the_work_tree):
        earlier = snapshots.setdefault(case_id, [])
        if not earlier or earlier[-1].record != snapshot.record:
            earlier.append(snapshot)
    if project.repository.is_shallow():
        say("note: this clone is shallow, so the history is cut short. Run `git fetch --unshallow`.")
    return snapshots


def _add_report(snapshots: dict[str, list[Snapshot]], path: Path) -> None:
    report = document.read(path)
    for case in report.cases:
        if case.record:
            snapshot = Snapshot(report.created, path.name, "", case.record)
            of_the_case = snapshots.setdefault(case.id, [])
            # Commits keep git's order, whatever their dates say.
            position = sum(_moment(known) <= _moment(snapshot) for known in of_the_case)
            of_the_case.insert(position, snapshot)


def _moment(snapshot: Snapshot) -> float:
    try:
        return datetime.datetime.fromisoformat(snapshot.when).timestamp()
    except ValueError:
        return float("inf")  # the work tree


def _wanted_cases(case_ids: Collection[str], filters: list[str]) -> list[str]:
    if not filters:
        if not case_ids:
            raise UsageError("There are no baselines yet. Record some with pytest --ort-model PATH.")
        return sorted(case_ids)
    wanted = sorted(case_id for case_id in case_ids if any(text in case_id for text in filters))
    if not wanted:
        raise UsageError(
            f"No case matches {' or '.join(filters)}.{did_you_mean(filters[0], case_ids)} See `ortperf baselines list`."
        )
    return wanted
