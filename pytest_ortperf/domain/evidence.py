"""What was measured for a case, before any of it is judged."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_ortperf.domain.checks import Against, OutputDifferences
from pytest_ortperf.domain.errors import RunError
from pytest_ortperf.domain.metrics import (
    CALLS_TO_GATE,
    CALLS_TO_REPORT,
    DECODING,
    TAILS,
    WITHOUT_WAITS,
    Figures,
    Metric,
    TrackedChange,
)
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import Placement
from pytest_ortperf.domain.statistics import Score, quantile
from pytest_ortperf.worker.messages import FirstResults, Turn

# Calls under load: from several callers at once, or arriving at a rate.


UNDER_CALLERS = frozenset(TAILS)
# Noise slows a shared machine up to twofold. A figure that is off by this many times has another cause.
BEYOND_NOISE = 3.0
UNDER_A_RATE = frozenset({Metric.MEDIAN, Metric.MEAN, *TAILS, *DECODING})
"""These are the metrics that each kind of load gives."""


class Rate(NamedTuple):
    """The option `rate`. It has one of these."""

    per_s: float | None = None
    share: float | None = None
    """Of what the old version can serve."""


@dataclass(frozen=True)
class Traffic:
    """What one process showed under one load."""

    blocks: Sequence[Turn]
    """Its calls, in stretches. Another side's stretches have the same arrivals."""
    served_per_s: float
    """If it didn't keep up, this is from the stretch in which it fell behind."""
    callers: int | None = None
    per_s: float | None = None
    """Either this or `callers` is set."""
    kept_up: bool = True
    was_offered_in_time: bool = True
    """If not, its latencies say more about the gate's own generator of load than about the code."""

    @property
    def metrics(self) -> frozenset[Metric]:
        return UNDER_A_RATE if self.per_s else UNDER_CALLERS

    @property
    def is_far_behind(self) -> bool:
        """Whether it served so little of its rate that no noise explains it."""
        return (self.per_s or 0) > BEYOND_NOISE * self.served_per_s

    @property
    def times_ns(self) -> list[int]:
        return [time for block in self.blocks for time in block.times_ns]


class BothLoaded(NamedTuple):
    old: Traffic
    new: Traffic


def figure_of(metric: Metric, times: Sequence[int]) -> float:
    """The mean, a percentile, or else the median."""
    return statistics.fmean(times) if metric is Metric.MEAN else quantile(sorted(times), TAILS.get(metric, 0.5))


def as_a_rule(of_each_pair: Sequence[bool]) -> bool:
    """Whether something held in at least half of the pairs. In one pair it may be the machine's doing."""
    return bool(of_each_pair) and statistics.fmean(of_each_pair) >= 0.5


def served_when_behind(loads: Sequence[Traffic]) -> float | None:
    """The calls a second that a version served. None if it kept up as a rule."""
    if not as_a_rule([not load.kept_up for load in loads]):
        return None
    return statistics.median(load.served_per_s for load in loads if not load.kept_up)


# Runs alone, and replays.


# On a quiet shared machine, others took under 5% of a core. One rival on a core takes half of it.
_BUSY_FROM = 0.15
# The mean of steady calls was within 1.1 times their median.
_STALLING_FROM = 1.5


@dataclass(frozen=True)
class Run:
    """One process running by itself. Every absolute figure that is reported, stored or budgeted comes from these."""

    times_ns: list[int]
    feed_count: int = 1
    threads: int | None = None
    cores: Sequence[int] = ()
    figures: Figures = field(default_factory=dict)
    """What was measured besides the calls' times."""
    notes: Sequence[Note] = ()
    parts_ms: Mapping[str, float] = field(default_factory=dict)
    """The time of a call in each part that it ran, by its label."""
    failed_parts: Mapping[str, RunError] = field(default_factory=dict)
    is_without_waits: bool = False
    """The time that it waited for a core has been taken out of its calls."""
    seconds: float = 0.0
    """How long its process took, if that was before the case was planned."""
    traffic: Traffic | None = None
    first: FirstResults = field(default_factory=lambda: FirstResults([], []))
    uses_several_cores: bool = False
    is_on_a_device: bool = False
    """Its work ran on a GPU."""

    @property
    def has_stalls(self) -> bool:
        is_of_one_feed = self.feed_count == 1
        return is_of_one_feed and statistics.fmean(self.times_ns) > _STALLING_FROM * statistics.median(self.times_ns)

    def times_for(self, metric: Metric) -> list[int]:
        """The calls that this metric is of: those under load, or those that followed each other."""
        return self.traffic.times_ns if self.traffic and metric in self.traffic.metrics else self.times_ns


class ReferenceReading(NamedTuple):
    """The times of the two reference workloads just after a run."""

    compute_ms: float
    memory_ms: float


class Quantity(NamedTuple):
    """What a pair gives a score for: a metric, or the latency of one shape or branch."""

    metric: Metric
    feed: str | None = None


class Focus(NamedTuple):
    """What the pairs so far have shown, as far as the next one needs to know."""

    settled: Collection[Metric] = ()
    """These need no more measuring."""
    suspects: Collection[Metric] = ()


@dataclass
class Replay:
    """All that the pairs of today's side and one old side have shown.

    `Pairs.replay` adds each pair's scores. Whoever runs the replay keeps its time: `seconds`, `pairs_left` and
    `pairs_in_its_time`. The judge only reads it.
    """

    pairs: int = 0
    pairs_left: float = math.inf
    """So many more would fit into the case's time."""
    pairs_in_its_time: float = math.inf
    """So many would fit into the whole of that time, if all took as long as the latest ones."""
    scores: dict[Quantity, list[Score]] = field(default_factory=dict)
    """In the order of the pairs."""
    shared_scores: dict[Quantity, list[Score]] = field(default_factory=dict)
    """Those of the first pairs, if other tests ran in their processes too."""
    seconds: float = 0.0
    """What all its pairs took. Of starting shared processes, each test bears its share."""
    from_bursts: list[Score] = field(default_factory=list)
    """Under a rate: the change in latency that follows from each pair's single calls and its capacity."""
    has_stalls: bool = False
    """Today's side had some as it ran alone. The next pair then takes enough turns to meet them."""
    more_work: Note | None = None
    """Set if a call of the new version was seen to do more with its models."""
    feed_ms: dict[str, list[float]] = field(default_factory=dict)
    """The new side's median call on each feed, which no run alone times by itself."""
    old_times_ns: list[int] = field(default_factory=list)
    new_times_ns: list[int] = field(default_factory=list)
    old_placement: Placement | None = None
    old_size_bytes: int | None = None
    """Of the models that old code was seen to load."""
    outputs: OutputDifferences = field(default_factory=dict)
    parts: set[str] = field(default_factory=set)
    """The labels of those that both sides ran."""
    loads: list[BothLoaded] = field(default_factory=list)
    """What each pair showed under load."""
    curve: list[BothLoaded] = field(default_factory=list)
    """The same at a few other rates, from one pair."""
    tracked: dict[str, list[TrackedChange]] = field(default_factory=dict)
    """The numbers that both sides' tests reported, in each pair."""
    memory_bytes: tuple[float, float] | None = None
    """The old and the new side's peak in the last pair."""


class Screened(NamedTuple):
    """What was measured of a case in processes that it shared with others."""

    replays: Mapping[Against, Replay] = {}
    runs: Sequence[Run] = ()


@dataclass
class Evidence:
    runs: list[Run] = field(default_factory=list)
    """Today's side, alone."""
    readings: list[ReferenceReading] = field(default_factory=list)
    taken: list[float] = field(default_factory=list)
    """The share of the cores that others took, just after each run that left a check unsettled."""
    watched_s: float = 0.0
    """How long the runs alone took, with the pauses between them."""
    replays: dict[Against, Replay] = field(default_factory=dict)
    placement: Placement | None = None
    build_ms: float | None = None
    cpu_outputs: OutputDifferences | None = field(default_factory=dict)
    """How far its outputs are from the CPU's. None if the CPU can't run the model."""
    tracked: dict[str, float] = field(default_factory=dict)
    """As today's test reported them."""
    notes: list[Note] = field(default_factory=list)

    def taken_by_others(self, metric: Metric) -> float | None:
        """The share that they usually took, if that may have made this metric worse."""
        is_corrected = metric in WITHOUT_WAITS and all(
            run.is_without_waits and not (run.traffic and metric in run.traffic.metrics) for run in self.runs
        )
        if is_corrected or not metric.is_timed:
            return None
        return usually_taken(self.taken)


def usually_taken(shares: Sequence[float]) -> float | None:
    """From probes of what others took of the cores. None unless the machine was busy."""
    usual = statistics.median_low(shares) if shares else 0
    return usual if usual >= _BUSY_FROM else None


def fastest_ns(times_ns: Sequence[int], feed_count: int) -> float:
    """The fastest call; with several feeds, the mean of each one's fastest."""
    return statistics.fmean(min(times_ns[index::feed_count]) for index in range(feed_count))


def summarise(runs: Sequence[Run]) -> dict[Metric, float]:
    """Every metric that these runs support."""

    def pooled(metric: Metric) -> list[int]:
        return [time for run in runs for time in run.times_for(metric)]

    usual = sorted(pooled(Metric.MEDIAN))
    tails = sorted(pooled(Metric.P90))
    figures = {
        Metric.MIN: fastest_ns(pooled(Metric.MIN), runs[0].feed_count) / 1e6,
        Metric.MEDIAN: quantile(usual, 0.5) / 1e6,
        Metric.MEAN: statistics.fmean(usual) / 1e6,
        Metric.CALLS: len(usual),
    }
    for metric, share in TAILS.items():
        if len(tails) >= CALLS_TO_REPORT[metric]:
            figures[metric] = quantile(tails, share) / 1e6
    for metric in {metric for run in runs for metric in run.figures}:
        figures[metric] = statistics.median(run.figures[metric] for run in runs if metric in run.figures)
    return figures


def can_gate(metric: Metric, run: Run) -> bool:
    """False for a percentile that the run made too few calls for."""
    return len(run.times_for(metric)) >= CALLS_TO_GATE.get(metric, 0) or bool(run.traffic and not run.traffic.kept_up)


def figure_behind(metric: Metric, runs: Iterable[Run]) -> Metric:
    """On a GPU, `memory` means the device's. Where that can't be read, the host's doesn't take its place."""
    if metric is Metric.MEMORY and any(run.is_on_a_device for run in runs):
        return Metric.DEVICE_MEMORY
    return metric


def best_of(runs: Sequence[Run], metric: Metric) -> float | None:
    """The best that any one process showed."""
    metric = figure_behind(metric, runs)
    runs = [run for run in runs if can_gate(metric, run)]
    summaries = [summarise([run]) for run in runs]
    values = [figures[metric] for figures in summaries if metric in figures]
    return max(values, default=None) if metric.more_is_better else min(values, default=None)
