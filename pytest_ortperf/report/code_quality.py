"""GitLab's code quality report: a finding for each of the annotations that GitHub would get."""

import hashlib
import json

from pytest_ortperf.domain.proof import ChangedLines
from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.text import inert_line
from pytest_ortperf.report import figures
from pytest_ortperf.report.markdown import LocalFolders
from pytest_ortperf.report.places import Locator, annotations_of


def render(report: Report) -> str:
    locator = Locator(report.commit)
    folders = LocalFolders()
    findings = [_incomplete(report, locator)] if report.incomplete else []
    for case in figures.worst_first(report.cases):
        if figures.is_flagged(case):
            findings += _findings(case, locator, folders)
    return json.dumps(findings, indent=1) + "\n"


def _incomplete(report: Report, locator: Locator) -> dict[str, object]:
    return {
        "description": inert_line(f"ortperf: incomplete. {figures.why_incomplete(report)}"),
        "check_name": "ortperf/incomplete",
        "fingerprint": hashlib.sha256(b"incomplete").hexdigest(),
        "severity": "major",
        "location": {"path": locator.path(ChangedLines("pyproject.toml", 1, 1)), "lines": {"begin": 1, "end": 1}},
    }


def _findings(case: CaseResult, locator: Locator, folders: LocalFolders) -> list[dict[str, object]]:
    headline = folders.removed_from(figures.shared_message(case)).partition("\n")[0]
    findings: list[dict[str, object]] = []
    for number, (place, title) in enumerate(annotations_of(case)):
        path = locator.path(place)
        # GitLab shows one finding for each fingerprint, and follows it between pipelines. So no figure is part of it.
        identity = json.dumps([figures.title(case), path, number])
        findings.append(
            {
                "description": inert_line(f"{title}. {headline}"),
                "check_name": f"ortperf/{case.verdict}",
                "fingerprint": hashlib.sha256(identity.encode()).hexdigest(),
                "severity": "major" if case.failed else "minor",
                "location": {"path": path, "lines": {"begin": place.first, "end": place.last}},
            }
        )
    return findings
