"""The sessions that code built and the runs that it made, as seen in a call that isn't timed."""

import math
import re
from enum import StrEnum
from typing import ClassVar

from pytest_ortperf.domain.documents import Document


class Stage(StrEnum):
    """How far a test has come."""

    IMPORT = "import"
    SETUP = "setup"
    FIRST_CALL = "first_call"
    CALL = "call"
    """The second call, which stands for those that are timed."""
    AFTER = "after"


def element_count(described: str) -> int:
    """Of an input that is described like `int64[1x7]`."""
    return math.prod(map(int, re.findall(r"\d+", described.partition("[")[2])))


class TracedRuns(Document, frozen=True):
    """The runs of one call that were fed alike."""

    inputs: dict[str, str]
    """Each input's type and shape, such as `int64[1x7]`."""
    count: int | float
    """A mean, where several calls were traced."""
    total_ms: float


class SessionTrace(Document, frozen=True, kw_only=True):
    """Sessions of one model that were built alike, at one stage."""

    writes_nulls: ClassVar[bool] = True
    model: str
    provider: str
    """The first provider that it got, and that took nodes as far as that is known."""
    requested: list[str]
    threads: int | None
    options: dict[str, str]
    built: Stage
    count: int
    build_ms: float
    runs: list[TracedRuns]
