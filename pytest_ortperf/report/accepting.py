"""One command that accepts a job's failures. It holds their records, so nothing has to be downloaded."""

import base64
import json
import re
import zlib
from typing import NamedTuple

from pytest_ortperf.domain.documents import from_json, to_json
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.report import document

PREFIX = "ortperf:"
# cmd.exe takes 8,191 characters, which is enough for some dozens of cases.
_LONGEST = 8000
_MOST_UNPACKED_BYTES = 16 << 20
# The row of a message that accepts its case from the job's JSON report, and the one that follows it.
_ACCEPTING_ROW = re.compile(r"accept: +ortperf baselines accept .*?( --(baselines|store)=.*)?$", re.MULTILINE)
_ROWS_OF_THE_REPORT = re.compile(r"\n(accept: +ortperf baselines accept|then: +commit the baseline\.).*")


class Accepting(NamedTuple):
    cases: list[CaseResult]
    command: str | None
    """None if it would be too long."""


def accepting(report: Report) -> Accepting:
    """For the cases that accepting this run would make pass."""
    cases = []
    flags = ""
    for case in report.cases:
        row = _ACCEPTING_ROW.search(case.message)
        if row and case.record:
            cases.append(case)
            flags = row[1] or ""
    fields = ("id", "verdict", "provider", "baseline", "record")
    entries = [{name: to_json(getattr(case, name)) for name in fields} for case in cases]
    text = json.dumps({"format": report.format, "cases": entries}, separators=(",", ":"))
    packed = base64.urlsafe_b64encode(zlib.compress(text.encode(), 9)).decode()
    command = f"ortperf baselines accept {PREFIX}{packed}{flags}"
    return Accepting(cases, command if cases and len(command) <= _LONGEST else None)


def without_the_report(message: str) -> str:
    """Without the rows that the one command makes needless."""
    return _ROWS_OF_THE_REPORT.sub("", message).replace("\nor:     ", "\naccept: ")


def unpacked(word: str) -> Report:
    """The report in a word of such a command."""
    remedy = "Copy the whole command again."
    try:
        unpacking = zlib.decompressobj()
        text = unpacking.decompress(base64.urlsafe_b64decode(word.removeprefix(PREFIX)), _MOST_UNPACKED_BYTES)
        if not unpacking.eof:
            raise UsageError(f"The results in this command are cut short. {remedy}")
        report = from_json(json.loads(text), Report)
    except (ValueError, zlib.error):
        raise UsageError(f"The results in this command are damaged. {remedy}") from None
    if report.format > document.FORMAT:
        raise UsageError("The results in this command are from a later release. Upgrade pytest-ortperf.")
    return report
