"""The JSON report, field for field. docs/reference.md describes each."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from pytest_ortperf.domain.causes import (
    FunctionTimes,
    NodeTimes,
    OperatorTimes,
    PartTimes,
    RestoringOption,
    SessionTrace,
)
from pytest_ortperf.domain.checks import TimesCompared
from pytest_ortperf.domain.documents import Document
from pytest_ortperf.domain.proof import Proof
from pytest_ortperf.domain.records import Figure, Positive, Record
from pytest_ortperf.domain.verdicts import Method, Verdict

LARGEST_DIFFERENCE = 1e9
"""Stands for outputs that are missing or of another shape, since JSON has no infinity."""
Number = Annotated[float, Meta(gt=-1e300, lt=1e300)]


class _Reported(Document, frozen=True, kw_only=True):
    """Programs read reports, so every field is always there."""

    writes_nulls: ClassVar[bool] = True


class Comparison(_Reported, frozen=True, kw_only=True):
    """New over old, for one metric."""

    ratio: Positive
    low: Positive | None = None
    high: Positive | None = None
    tolerance: Annotated[float, Meta(ge=0, lt=1e30)] | None = None
    verdict: Verdict | None = None
    """None for a metric that isn't gated."""
    times: TimesCompared | None = None


class FeedResult(_Reported, frozen=True, kw_only=True):
    """New over old, for one shape or one branch."""

    feed: str
    ratio: Positive
    low: Positive | None = None
    high: Positive | None = None
    verdict: Verdict


class CheckResult(_Reported, frozen=True, kw_only=True):
    metric: str
    against: str
    limit: float
    answer: str
    reason: str | None = None


class Reading(_Reported, frozen=True, kw_only=True):
    """The figures behind one check, in its metric's unit. `after / before` is `ratio`."""

    metric: str
    against: str
    limit: float | None = None
    decides: bool = False
    """The case's verdict comes from this check."""
    before: Number | None = None
    after: Number | None = None
    derived: bool = False
    """`before` was not measured as such: it is `after / ratio`."""
    ratio: Positive | None = None
    low: Positive | None = None
    high: Positive | None = None
    feed: str | None = None
    runs: int = 1
    """`after` is the best of this many runs."""
    load: str | None = None
    """Such as `at 80.0/s` or `with 16 callers`."""
    track: str | None = None
    """Set for a figure that the test reports: its limit with the sign, such as `-1%`. Then `metric` is its name."""


class ExplanationResult(_Reported, frozen=True, kw_only=True):
    cause: str | None = None
    shares: dict[str, Positive] | None = None
    operators: list[OperatorTimes]
    nodes: list[NodeTimes]
    graph: list[str]
    profiles: dict[str, str]
    parts: list[PartTimes] = []
    sessions: dict[str, list[SessionTrace]] = {}
    functions: list[FunctionTimes] = []
    proof: Proof | None = None
    option: RestoringOption | None = None


class CommitShare(_Reported, frozen=True, kw_only=True):
    """The part of a slowdown since the baseline that came with one commit, or with several in a row."""

    commit: str | None
    """The last of them. None for what isn't committed."""
    label: str
    count: int
    ratio: Positive
    share: float
    branch: str | None = None
    """The main branch, if that has them."""
    proof: Proof | None = None
    """Its places are lines of that commit."""


class Latencies(_Reported, frozen=True, kw_only=True):
    median: Positive
    mean: Positive | None = None
    p90: Positive | None = None
    p95: Positive | None = None
    p99: Positive | None = None
    min: Positive | None = None


class LoadPoint(_Reported, frozen=True, kw_only=True):
    per_s: Positive
    median_ms: Positive
    p90_ms: Positive
    kept_up: bool


class LoadResult(_Reported, frozen=True, kw_only=True):
    """It has either a rate or callers."""

    per_s: Positive | None = None
    callers: int | None = None
    served_per_s: Positive
    curve: dict[str, list[LoadPoint]] = {}
    """For the `old` and the `new` version, by rising rate."""


class CaseResult(_Reported, frozen=True, kw_only=True):
    id: str
    verdict: Verdict
    method: Method = Method.NONE
    accepted: bool = False
    failed: bool = False
    report_only: bool = False
    """It would have failed, but for --ort-report-only."""
    provider: str
    ratio: Positive | None = None
    ratio_low: Positive | None = None
    ratio_high: Positive | None = None
    latency_ms: Latencies | None = None
    message: str = ""
    notes: list[str] = []
    changes: list[str] = []
    checks: list[CheckResult] = []
    readings: list[Reading] = []
    model: str | None = None
    threads: str = "default"
    thread_count: int | None = None
    axes: dict[str, str] = {}
    runtime: str | None = None
    metrics: dict[str, Figure] = {}
    tracked: dict[str, Number] = {}
    comparisons: dict[str, Comparison] = {}
    feeds: list[FeedResult] = []
    distribution_ms: dict[str, list[Positive]] = {}
    load: LoadResult | None = None
    explanation: ExplanationResult | None = None
    commits: list[CommitShare] = []
    sessions: list[SessionTrace] | None = None
    command: str | None = None
    worker: str | None = None
    baseline: str | None = None
    record: Record | None = None

    @property
    def is_left_out(self) -> bool:
        """By --ort-changed. Any other unchanged case has been run."""
        return self.verdict is Verdict.UNCHANGED and self.latency_ms is None


class Base(_Reported, frozen=True, kw_only=True):
    """The commit whose baselines a branch is judged by."""

    ref: str
    commit: str


class Weakening(_Reported, frozen=True, kw_only=True):
    """One way in which a branch asks less of the gate than its base does."""

    kind: Literal["limit", "setting", "removed", "not_checked"]
    what: str
    """The limit, the setting, or the id of the case."""
    where: str | None = None
    """The file, model or test that it is set for."""
    before: str | None = None
    after: str | None = None
    old_limit: float | None = None
    new_limit: float | None = None
    """Those two as numbers, for a tolerance or a budget that both have."""


class Report(_Reported, frozen=True, kw_only=True):
    format: int
    incomplete: bool = False
    """The run didn't get to its end, so its cases aren't all here."""
    unfinished: list[str] = []
    """The ids of those that are known to be missing."""
    created: str = ""
    commit: str | None = None
    base: Base | None = None
    weakened: list[Weakening] = []
    notices: list[str] = []
    not_run: list[str] = []
    cases: list[CaseResult]
