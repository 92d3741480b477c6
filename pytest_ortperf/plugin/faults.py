"""Why a phase of a test didn't pass, in one line."""

from typing import NamedTuple

import pytest

_LONGEST_CAUSE = 300


class Fault(NamedTuple):
    """How the test itself, and not its gate, ended."""

    is_skip: bool
    cause: str


def fault_of(report: pytest.TestReport, call: pytest.CallInfo[None]) -> Fault:
    if call.excinfo is None:
        return Fault(report.skipped, "it was expected to fail")
    if isinstance(call.excinfo.value, pytest.skip.Exception):
        return Fault(True, call.excinfo.value.msg or "skipped")
    return Fault(report.skipped, first_line(call.excinfo.exconly()))


def first_line(text: str) -> str:
    return next(iter(text.strip().splitlines()), "")[:_LONGEST_CAUSE]
