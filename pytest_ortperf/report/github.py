"""GitHub Actions' annotations and job summary."""

import os

from pytest_ortperf.domain.results import Report
from pytest_ortperf.domain.text import inert
from pytest_ortperf.report import phrases, weakening

_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"
_MOST = 10  # of each level, which is all that GitHub shows for a step


def _data(text: str) -> str:
    return "%0A".join(inert(text).replace("%", "%25").split("\n"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def annotations(report: Report, root_in_workspace: str = "") -> list[str]:
    lines: dict[str, list[str]] = {"warning": [], "error": []}
    if report.weakened:
        listed = _data("\n".join(weakening.lines(report)))
        lines["warning"].append(f"::warning title={_property(weakening.heading(report))}::{listed}")
    for case in phrases.worst_first(report.cases):
        if phrases.is_flagged(case):
            level = "error" if case.failed else "warning"
            file = root_in_workspace + (case.baseline or "").removesuffix(".json")
            heading = f"{phrases.title(case)}: {phrases.verdict_text(case)}"
            text = _data(phrases.shared_message(case))
            lines[level].append(f"::{level} file={_property(file)},title={_property(heading)}::{text}")
    return [line for found in lines.values() for line in found[:_MOST]]


def has_a_job_summary() -> bool:
    return bool(os.environ.get(_SUMMARY_VARIABLE))


def add_to_the_job_summary(text: str) -> None:
    """Raises OSError."""
    with open(os.environ[_SUMMARY_VARIABLE], "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
