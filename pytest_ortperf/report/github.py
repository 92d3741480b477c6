"""GitHub Actions' annotations."""

from pytest_ortperf.domain.results import Report
from pytest_ortperf.domain.text import one_line
from pytest_ortperf.domain.verdicts import Verdict
from pytest_ortperf.report import phrases

_MOST = 10  # of each level, which is all that GitHub shows for a step


def _data(text: str) -> str:
    return "%0A".join(one_line(line).replace("%", "%25").replace("##[", "## [") for line in text.split("\n"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def annotations(report: Report, root_in_workspace: str = "") -> list[str]:
    lines: dict[str, list[str]] = {"warning": [], "error": []}
    for case in phrases.worst_first(report.cases):
        if case.failed or case.accepted or case.verdict is Verdict.INCONCLUSIVE:
            level = "error" if case.failed else "warning"
            file = root_in_workspace + (case.baseline or "").removesuffix(".json")
            heading = f"{phrases.title(case)}: {phrases.verdict_text(case)}"
            lines[level].append(f"::{level} file={_property(file)},title={_property(heading)}::{_data(case.message)}")
    return [line for found in lines.values() for line in found[:_MOST]]
