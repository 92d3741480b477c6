"""`ortperf history`"""

import argparse
import datetime
import json
from pathlib import Path

from pytest_ortperf.cli.context import add_flags, given_flags, open_workspace, say, table_text
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import format_change, format_ms
from pytest_ortperf.gate import history
from pytest_ortperf.gate.history import Version
from pytest_ortperf.report import document as doc
from pytest_ortperf.report.writers import write_text
from pytest_ortperf.store import records

_BAR = 24


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="TEXT|REPORT.json", help="part of a case's id, or a saved report to include"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the chart")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the points")
    add_flags(parser, "baselines")
    parser.set_defaults(run=_run)


def _moment(version: Version) -> float:
    try:
        return datetime.datetime.fromisoformat(version.when).timestamp()
    except ValueError:
        return float("inf")  # the work tree


def _run(arguments: argparse.Namespace) -> None:
    versions: dict[str, list[Version]] = {}
    with open_workspace(given_flags(arguments)) as workspace:
        for case_id, version in history.recorded_versions(workspace):
            own = versions.setdefault(case_id, [])
            own += [] if own and own[-1].record == version.record else [version]
        if workspace.archive.repository.is_shallow():
            say("note: this clone is shallow, so the history is cut short. Run `git fetch --unshallow`.")
    for path in (Path(word) for word in arguments.words if word.endswith(".json")):
        document = doc.read(path)
        for case in document["cases"]:
            if case["record"] and not records.fault_in(case["record"]):
                version, own = (
                    Version(document["created"], path.name, "", case["record"]),
                    versions.setdefault(case["id"], []),
                )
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
    say("\n\n".join(_text(case_id, points) for case_id, points in series.items()))
    if arguments.json:
        write_text(
            arguments.json,
            json.dumps(
                {"format": 1, "cases": [{"id": key, "points": points} for key, points in series.items()]}, indent=1
            ),
        )
    if arguments.html:
        from pytest_ortperf.report import html

        write_text(arguments.html, html.render_history(series))


def _text(case_id: str, points: list[Json]) -> str:
    top = max(point["relative"] for point in points)
    rows = [
        (
            "",
            point["when"][:10],
            point["source"],
            format_ms(point["latency_ms"], like=points[-1]["latency_ms"]),
            "#" * max(1, round(_BAR * point["relative"] / top)),
            format_change(point["ratio"]) if point["ratio"] else "not compared" if index else "",
            "step" if point["step"] else "",
            "; ".join([*point["changes"], *filter(None, [point["subject"][:50]])]),
        )
        for index, point in enumerate(points)
    ]
    total = (
        f"{format_change(points[-1]['relative'])} over {counted(len(points) - 1, 'change')}"
        if points[1:]
        else "one record"
    )
    return f"{case_id}: {total}\n{table_text(rows, right=[3, 5])}"
