"""The JSON report, from which every other report is made: making, reading and joining it, and writing any of them."""

import datetime
import importlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from pytest_ortperf.domain.documents import Invalid, from_json, to_json
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.results import Base, CaseResult, Report, Weakening
from pytest_ortperf.domain.text import read_json
from pytest_ortperf.system.files import write_atomically

FORMAT = 3
"""The newest that is read. A report has it only if it holds a record of code, which format 1 lacks."""
# Each has a `render(report)`, and is imported only when its kind of report is asked for.
_MODULES = {"json": "document", "markdown": "markdown", "html": "html", "csv": "table", "codequality": "code_quality"}


def make(
    cases: Sequence[CaseResult],
    notices: Iterable[str],
    not_run: Sequence[str],
    commit: str | None,
    base: Base | None,
    weakened: Sequence[Weakening] = (),
) -> Report:
    return Report(
        format=FORMAT if any(case.record and case.record.recipe.code for case in cases) else 1,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        commit=commit,
        base=base,
        weakened=list(weakened),
        notices=list(dict.fromkeys(notices)),
        not_run=list(not_run),
        cases=list(cases),
    )


def render(report: Report) -> str:
    return json.dumps(to_json(report), indent=1) + "\n"


def read(path: Path) -> Report:
    remedy = "Give a file that --ort-json wrote."
    raw = read_json(path, remedy)
    if not isinstance(raw, dict) or type(raw.get("format")) is not int:
        raise UsageError(f"{path} is not a report: it has no format number. {remedy}")
    if raw["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {raw['format']}, and this release reads up to {FORMAT}. Upgrade pytest-ortperf."
        )
    try:
        return from_json(raw, Report)
    except Invalid as error:
        raise UsageError(f"{path} is not a report: {error}. {remedy}") from None


def joined(reports: Sequence[Report]) -> Report:
    """The reports of several shards as one."""
    cases = [case for report in reports for case in report.cases]
    ran = {case.id for case in cases if case.latency_ms or case.is_left_out}
    weakened = {}
    for report in reports:
        for weakening in report.weakened:
            if weakening.what not in ran:  # a case that one shard missed may have run in another
                weakened[weakening.what, weakening.where, weakening.after] = weakening

    return replace(
        reports[-1],
        incomplete=any(report.incomplete for report in reports),
        unfinished=[case_id for report in reports for case_id in report.unfinished],
        weakened=list(weakened.values()),
        format=max(report.format for report in reports),
        cases=cases,
        notices=list(dict.fromkeys(notice for report in reports for notice in report.notices)),
        not_run=sorted({case_id for report in reports for case_id in report.not_run} - ran),
    )


def write_report(kind: str, report: Report, path: Path) -> None:
    module = importlib.import_module(f"{__package__}.{_MODULES[kind]}")
    write_text(path, module.render(report))


def write_text(path: Path, text: str) -> None:
    write_atomically(path, text.encode(errors="backslashreplace"))
