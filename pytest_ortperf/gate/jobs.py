"""A case that is to be run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.targets.code.runs import CodeTest, Ending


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
    on_test_passed: Callable[[Ending], None] = lambda ending: None
    """Told what that test printed and reported when it first ran."""
