"""What passes between the steps of a case: its plan, its judgement and its outcome."""

from collections.abc import Mapping, Sequence
from enum import Enum, StrEnum, auto

from msgspec import Struct

from pytest_ortperf.domain.changes import Change, changes_the_work
from pytest_ortperf.domain.checks import Against, Answer, Check, FeedRatio, Ratio, Reason, State
from pytest_ortperf.domain.errors import Unobtainable
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import MachineEntry

DEFAULT_MAX_TIME_S = 30.0


class Method(StrEnum):
    REPLAY = "replay"
    STORED = "stored"
    NONE = "none"


class Verdict(StrEnum):
    """In the order that reports list them: what most needs a reader comes first."""

    ERROR = "error"
    OVER_BUDGET = "over_budget"
    REGRESSED = "regressed"
    INCOMPARABLE = "incomparable"
    INCONCLUSIVE = "inconclusive"
    NEW = "new"
    IMPROVED = "improved"
    OK = "ok"
    UNCHANGED = "unchanged"
    SKIPPED = "skipped"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)


class Plan(Struct, frozen=True, kw_only=True):
    method: Method
    checks: tuple[Check, ...]
    changes: tuple[Change, ...] = ()
    why_not_compared: Reason | None = None
    """Set when the method is `none`."""
    obstacle: Unobtainable | None = None
    """Why there is no replay, though one was wanted."""
    not_run: Mapping[Against, Unobtainable] = {}
    """Why one comparison of a replay can't be made, though another can."""
    stored: MachineEntry | None = None
    """What this class of machine measured when the baseline was recorded."""
    size_bytes: int | None = 1
    """None for code that loads no model."""
    old_size_bytes: int | None = None
    time_limit_s: float = DEFAULT_MAX_TIME_S
    is_strict: bool = False
    """Then no check stops before it is decided, while there is time."""
    cases_in_run: int = 1
    """They share the chance of a false alarm."""
    under_load: frozenset[Metric] = frozenset()
    """The metrics that are measured at a rate, or with several callers."""

    def checks_against(self, against: Against) -> list[Check]:
        return [check for check in self.checks if check.against is against]

    def is_on_the_same_work(self, against: Against) -> bool:
        """Whether both sides of that comparison are fed alike."""
        return against is Against.SAME_WORK or not any(map(changes_the_work, self.changes))


class Judgement(Struct, frozen=True):
    verdict: Verdict
    answers: tuple[Answer, ...]
    """One for each of the plan's checks, in their order."""
    ratios: Mapping[Against, Mapping[Metric, Ratio]]
    """Every metric that was compared, gated or not."""
    reported: Against | None
    """Which of those comparisons the case's ratio comes from: the one with the worst verdict."""
    notes: tuple[Note, ...] = ()
    feeds: Mapping[Against, Sequence[FeedRatio]] = {}
    """Each shape and each branch, the worst first."""

    def failed(self, against: Against) -> list[Answer]:
        return [answer for answer in self.answers if answer.state is State.FAILED and answer.check.against is against]


class Policy(Struct, frozen=True, kw_only=True):
    """What the run was asked to do, and where it runs."""

    update: bool = False
    strict: bool = False
    report_only: bool = False
    in_ci: bool = False
    uses_baselines: bool = True
    """False under --ort-against."""
    judged_by_base: bool = False
    """The record comes from the base of a branch, so the branch can't replace it."""
    is_for_a_pull_request: bool = False
    """It updates the baselines of another branch than main, so a base will judge them later."""
    branch_updated: bool = False
    """The branch has a record of its own that describes what is under test today."""


class Remedy(Enum):
    """What would make a failed case pass, other than making it faster."""

    UPDATE = auto()
    ACCEPT_THIS_RUN = auto()
    """The branch's update recorded a smaller slowdown than this run found."""
    DROP_THE_BASE = auto()
    """No update excuses it while the base is the judge."""


class Outcome(Struct, frozen=True):
    failed: bool = False
    accepted: bool = False
    write: bool = False
    """The case's record may be written."""
    remedy: Remedy | None = None
    report_only: bool = False
    """It passes only because the run is report-only."""

    @property
    def would_fail(self) -> bool:
        return self.failed or self.report_only
