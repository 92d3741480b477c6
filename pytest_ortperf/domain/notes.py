"""What a user should know about a case, though it changes no verdict. report/notes.py puts each into words."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from pytest_ortperf.domain.changes import Change
from pytest_ortperf.domain.checks import Check, MovedNodes, Ratio, Reason
from pytest_ortperf.domain.errors import OrtperfError, RunError, Unobtainable
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.records import RuntimeRecord


class Note(Struct, frozen=True):
    pass


# About the inputs


class AlsoFed(NamedTuple):
    """What is timed besides one call on each feed."""

    prompt_tokens: int
    has_prompt: bool
    """False where the steps start from a generated cache of that many tokens."""
    new_tokens: int
    flags: Sequence[str]
    states: Sequence[str]


class InputsChosen(Note, frozen=True):
    source: str | None
    """Where real inputs came from, if there are any."""
    feed_count: int
    generated: Sequence[str]
    ignored: Sequence[str]
    """Values that were given for initializers."""
    sizes: Mapping[str, int]
    usual_sizes_failed: bool
    integers: int | None
    also: AlsoFed | None = None


class PartFailed(Note, frozen=True):
    label: str
    error: RunError
    on_the_old_side: bool = False


class BranchNotReached(Note, frozen=True):
    node_name: str
    condition: str
    is_then: bool


class BranchesNotTraced(Note, frozen=True):
    count: int
    error: Exception


class TestDataUnused(Note, frozen=True):
    error: OrtperfError


class OutputsNotFinite(Note, frozen=True):
    names: Sequence[str]


# About settings that have no effect


class NoOpenMp(Note, frozen=True):
    variable: str
    runtime: str


class ThreadVariableIgnored(Note, frozen=True):
    variable: str


class UnknownOption(Note, frozen=True):
    key: str
    runtime: str
    known: Sequence[str]


class CpuOptionIgnored(Note, frozen=True):
    key: str


class NotADecoder(Note, frozen=True):
    option: str


class InterThreadsIgnored(Note, frozen=True):
    pass


# About which baseline was used


class FormerId(Note, frozen=True):
    id: str


class NamesakeGone(Note, frozen=True):
    """A file of the same name had a baseline, and nothing shows that this one is that file."""

    path: str


class NotInTheBase(Note, frozen=True):
    ref: str


class BaselineBehind(Note, frozen=True):
    changes: Sequence[Change]
    improved: bool


class ContextChanged(Note, frozen=True):
    differences: Sequence[tuple[str, str | None, str | None]]


class WheelNotRecorded(Note, frozen=True):
    runtime: RuntimeRecord


# About the comparison


class SameFile(Note, frozen=True):
    pass


class OldRuntimeUsed(Note, frozen=True):
    runtime: RuntimeRecord


class FellBackToStoredTimes(Note, frozen=True):
    obstacle: Unobtainable


class StoredForOtherValues(Note, frozen=True):
    pass


class CheckNotMade(Note, frozen=True):
    check: Check
    reason: Reason


class FasterThanStored(Note, frozen=True):
    pass


class RecordedWhileBusy(Note, frozen=True):
    taken: float
    """The share of the cores' time that went to others."""


class OverTime(Note, frozen=True):
    seconds: float
    limit_s: float
    went_on: bool
    """It seemed slower. If not, the fewest processes that can judge it took this long."""
    tail: Metric | None
    """The highest percentile that is gated."""


class TimesOutdated(Note, frozen=True):
    pass


class LargeChange(Note, frozen=True):
    """In a metric that isn't gated."""

    metric: Metric
    ratio: Ratio
    before: float | None
    """None after a replay, which measures the ratio."""
    after: float


class NodesMoved(Note, frozen=True):
    nodes: MovedNodes


class TurnsAlone(Note, frozen=True):
    """The two sides weren't alive at the same time."""

    clash: OrtperfError | None = None
    """How a test failed beside its other side. None if the reason is the device's memory."""


class MoreWork(Note, frozen=True):
    """A call of the new version was seen to do more with its models."""

    what: str
    before: int
    after: int


class JudgedByBursts(Note, frozen=True):
    pass


class FallsBehind(Note, frozen=True):
    per_s: float
    served_per_s: float


class EngineRebuilt(Note, frozen=True):
    pass


class GpuThrottled(Note, frozen=True):
    causes: Sequence[str]


class GpuShared(Note, frozen=True):
    pass


class ProfilingFailed(Note, frozen=True):
    error: Exception


# About code


class FilesShared(Note, frozen=True):
    """Git doesn't have them, so the old side got a copy of today's."""

    paths: Sequence[str]


class FilesRewritten(Note, frozen=True):
    """Other tests wrote these tracked files in this run."""

    paths: Sequence[str]


class WroteOutside(Note, frozen=True):
    """The old version wrote where today's test does."""

    paths: Sequence[str]


class BinaryOutOfDate(Note, frozen=True):
    binary: str
    source: str


class OldPackagesUsed(Note, frozen=True):
    versions: Mapping[str, str]


class OldPackagesLeftOut(Note, frozen=True):
    """Other packages imported them then. Nothing allows a baseline to have them installed."""

    names: Sequence[str]


class OldTestOnBoth(Note, frozen=True):
    """`error` is how today's test fails on the old code."""

    error: OrtperfError


class NoOldTest(Note, frozen=True):
    pass


class NoSessionToOverride(Note, frozen=True):
    pass


class LaterCallsAreCheaper(Note, frozen=True):
    first_ms: float
    later_ms: float
    skip_the_model: bool


class CallsKeepGrowing(Note, frozen=True):
    early_ms: float
    late_ms: float


class OpaqueRuntime(Note, frozen=True):
    """Packages that carry an onnxruntime of their own."""

    packages: Sequence[str]


class CodeNotAdded(Note, frozen=True):
    paths: Sequence[str]


class CodeNotInGit(Note, frozen=True):
    pass


# About keeping a model, so that it can be replayed later


class NotCached(Note, frozen=True):
    error: OSError


class StoreOffline(Note, frozen=True):
    pass


class OutsideGit(Enum):
    OUTSIDE_THE_PROJECT = auto()
    NO_REPOSITORY = auto()
    IGNORED = auto()
    NOT_ADDED = auto()


class NotInGit(Note, frozen=True):
    why: OutsideGit


class GitUnreadable(Note, frozen=True):
    error: OrtperfError


class BaselineIgnored(Note, frozen=True):
    paths: Sequence[str]


class BaselineInLfs(Note, frozen=True):
    paths: Sequence[str]


class AnotherModelHere(Note, frozen=True):
    path: str
    measured_digest: str


class NotReplayableHere(Note, frozen=True):
    obstacle: Unobtainable
