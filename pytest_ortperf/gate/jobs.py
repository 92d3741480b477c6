"""A case that is to be run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.targets.code.pytest_runs import CodeTest, Ending, Invocation


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    owner: str
    """The model or test module whose baseline file holds this case."""
    case: Case
    cases_in_run: int = 1
    inputs: Any = None
    keep_outputs: bool = False
    test_digest: str = ""
    """Of the test's source. Empty for a model that is gated without a test."""
    test: CodeTest | None = None
    """Set for a case of code."""
    invocation: Invocation | None = None
    """Set for every case that a test has."""
    on_test_passed: Callable[[Ending], None] = lambda ending: None
    """Told what that test printed and reported when it first ran."""


def _outside_pytest() -> Invocation:
    raise OrtperfError("Only a pytest run can list another commit's tests.")


@dataclass(frozen=True)
class Lineup:
    """All the cases of a run, and who runs them."""

    jobs: Callable[[], Sequence[Job]] = list
    invocation: Callable[[], Invocation] = _outside_pytest
    workers: int = 1
    shared_folder: Path | None = None
    """One that all the workers on this machine see. None if there is only one."""
