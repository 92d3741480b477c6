"""Asking why a case got slower, and the answer for either kind of target."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from pytest_ortperf.domain.changes import Change
from pytest_ortperf.domain.code_causes import CodeCause, CodeExplanation
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.model_causes import ModelCause, ModelExplanation

Cause = ModelCause | CodeCause
Explanation = ModelExplanation | CodeExplanation


class Question(Struct, frozen=True, kw_only=True):
    """Why is today's side `ratio` times worse in this metric?"""

    key: str
    """Names the files that the answer leaves."""
    changes: Sequence[Change]
    ratio: float
    metric: Metric = Metric.MEDIAN
    per_s: float | None = None
    callers: int | None = None
    """The load under which it was measured."""
    label: str | None = None
    """Of the one part or feed that is asked about. None for the usual calls."""
    time_left_s: Callable[[], float]
    """Waiting for another run's cores takes none of it."""
