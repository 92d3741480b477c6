"""A check is one limit that a case must keep. Every check gets an answer, even if that is "not made"."""

import math
import re
from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from pytest_ortperf.domain.errors import Unobtainable
from pytest_ortperf.domain.metrics import OF_OUTPUTS, Metric, TrackedChange, TrackLimit
from pytest_ortperf.domain.units import format_fraction, rounded


class Against(StrEnum):
    """What a metric is held against."""

    OLD_SIDE = "old_side"
    """The old side as it was recorded, with its workload."""
    SAME_WORK = "old_side_same_work"
    """The old side on today's workload or test. It is checked as well when that and something else have changed."""
    STORED_TIMES = "stored_times"
    CPU = "cpu"
    """The outputs of today's model on the CPU."""
    BUDGET = "budget"

    @property
    def is_absolute(self) -> bool:
        """Whether it has nothing to do with a baseline, so that no update can accept a failure."""
        return self in (Against.CPU, Against.BUDGET)


class Check(Struct, frozen=True):
    metric: Metric
    against: Against
    limit: float
    """A budget is in the metric's unit. A tolerance is the fraction by which the metric may get worse."""
    accepted_limit: float | None = None
    """The wider limit that the branch's own update has accepted, if there is one."""
    is_default: bool = False
    """The user didn't set this limit."""
    is_for_stalls: bool = False
    """It has a wide default limit, as the mean has. It need only show no stall, and not be proved within that."""
    name: str | None = None
    track: TrackLimit | None = None
    accepted_value: float | None = None
    """These three are for a tracked figure. The last is what the branch's own update has recorded."""

    @property
    def is_measured(self) -> bool:
        """False where one look gives the exact answer."""
        return self.metric not in (Metric.SIZE, Metric.PLACEMENT, *OF_OUTPUTS, Metric.TRACKED)


class Reason(Struct, frozen=True):
    """Why a check is undecided, or was not made."""

    @property
    def code(self) -> str:
        """Its name in the JSON report."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()


class NotMeasured(Reason, frozen=True):
    """The case was skipped, or ended in an error."""


class NoBaseline(Reason, frozen=True):
    pass


class NothingChanged(Reason, frozen=True):
    """Nothing is replayed, since nothing recorded has changed; and no stored times apply."""

    inputs_differ: bool = False
    """This machine has times, but for other values or shapes."""
    since_the_base: bool = False
    """A branch isn't judged by stored times."""


class NoOldSide(Reason, frozen=True):
    obstacle: Unobtainable


class NoStoredTimes(Reason, frozen=True):
    """Stored times were asked for, and none apply."""

    inputs_differ: bool


class NotStored(Reason, frozen=True):
    """The stored times lack this metric, since it wasn't gated when they were recorded."""


class NotTrackedBefore(Reason, frozen=True):
    """The old version doesn't report this figure."""


class NeedsReplay(Reason, frozen=True):
    """Stored times can't show this metric."""


class OnlyInputsChanged(Reason, frozen=True):
    """Both sides are the same but for their inputs, so their outputs have no reason to agree."""


class NotMeasurable(Reason, frozen=True):
    """This system doesn't give the metric."""


class NoCpuKernel(Reason, frozen=True):
    """Only an accelerator can run the model, so there are no outputs of the CPU's to compare with."""


class OutOfTime(Reason, frozen=True):
    pass


class NearTheLimit(Reason, frozen=True):
    """It looks no slower, and a change that is well over its limit is ruled out. The rest wasn't worth the time."""


class NoStallSeen(Reason, frozen=True):
    pass


class MachineSlower(Reason, frozen=True):
    slowdown: float
    """Of the reference workload that slowed most, as a ratio."""


class CoresMayDiffer(Reason, frozen=True):
    """It uses several cores, which may lie further apart than when its times were stored."""


class MachineBusy(Reason, frozen=True):
    taken: float
    """The share of the cores' time that went to others."""


class MachineFaster(Reason, frozen=True):
    hidden_slowdown: float
    """The ratio that the machine's gain could be hiding."""


class GeneratorBehind(Reason, frozen=True):
    """The gate couldn't offer the calls when they were due."""

    per_s: float


class NeitherKeepsUp(Reason, frozen=True):
    per_s: float
    served_per_s: float
    """By the new version."""


class Ratio(NamedTuple):
    """New over old. Stored times have no interval."""

    value: float
    low: float | None = None
    high: float | None = None


class TimesCompared(Struct, frozen=True):
    """The two times behind a ratio against stored times, which is `new_ms / old_ms / machine`."""

    of: Literal["fastest call", "typical run"]
    """Only stored reports have a typical run."""
    old_ms: float
    new_ms: float
    machine: float = 1.0
    """How much slower the reference workloads are, where that was allowed for."""

    @property
    def ratio(self) -> float:
        return self.new_ms / self.old_ms / self.machine


class FeedRatio(NamedTuple):
    label: str
    ratio: Ratio
    state: "State"
    new_ms: float | None = None


class State(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"
    NOT_MADE = "not_made"


class OutputDifference(NamedTuple):
    name: str
    """The output that differs most."""
    amount: float

    def describe(self, metric: Metric, whose: str, limit: float) -> str:
        """As a sentence. `whose` are the outputs that were expected."""
        if math.isinf(self.amount):
            return f"The output {self.name!r} is missing, or differs from {whose} in shape or in being finite."
        amount = format_fraction(rounded(self.amount))
        how = {
            Metric.OUTPUTS: f"by {amount}",
            Metric.ARGMAX: f"in the argmax of {amount} of its rows",
            Metric.COSINE: f"by a cosine distance of {amount}",
        }
        return f"The output {self.name!r} differs from {whose} {how[metric]} (limit {format_fraction(limit)})."


OutputDifferences = dict[Metric, OutputDifference]
"""By metric, for those that were worked out."""


class MovedNodes(Struct, frozen=True):
    """Nodes that went from an accelerator to the CPU, counted by operator. For code, whole sessions."""

    counts: dict[str, int]

    @property
    def amount(self) -> int:
        return sum(self.counts.values())


class Answer(Struct, frozen=True):
    check: Check
    state: State
    reason: Reason | None = None
    found: Ratio | OutputDifference | MovedNodes | TrackedChange | float | None = None
    """What was measured. For a budget, it is a figure in the metric's unit."""
    is_improvement: bool = False
    is_accepted: bool = False
    """It failed, but by no more than the branch's update has accepted."""
    times: TimesCompared | None = None
    is_from_bursts: bool = False

    @property
    def telling_rank(self) -> tuple[bool, bool]:
        """Of several that failed, the lowest tells a reader most. The median comes first, and the mean last."""
        return self.check.metric is not Metric.MEDIAN, self.check.metric is Metric.MEAN


def not_made(check: Check, reason: Reason) -> Answer:
    return Answer(check, State.NOT_MADE, reason)
