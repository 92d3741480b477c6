"""GitHub Actions' annotations."""

from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.text import one_line
from pytest_ortperf.report import document as doc

_MOST = 10  # of each level, which is all that GitHub shows for a step


def _data(text: str) -> str:
    return "%0A".join(one_line(line).replace("%", "%25").replace("##[", "## [") for line in text.split("\n"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def annotations(document: Json, root_in_workspace: str = "") -> list[str]:
    lines: dict[str, list[str]] = {"warning": [], "error": []}
    for case in doc.worst_first(document["cases"]):
        if case["failed"] or case["accepted"] or case["verdict"] == "inconclusive":
            level = "error" if case["failed"] else "warning"
            file = root_in_workspace + (case["baseline"] or "").removesuffix(".json")
            heading = f"{doc.title(case)}: {doc.verdict_text(case)}"
            lines[level].append(
                f"::{level} file={_property(file)},title={_property(heading)}::{_data(case['message'])}"
            )
    return [line for found in lines.values() for line in found[:_MOST]]
