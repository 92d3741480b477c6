"""What was measured for a case, before any of it is judged."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_ortperf.domain.checks import Against, OutputDifference
from pytest_ortperf.domain.metrics import CALLS_TO_GATE, CALLS_TO_REPORT, LATENCIES, MEMORIES, TAILS, Figures, Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import Placement, TypicalRun
from pytest_ortperf.domain.statistics import quantile

# These keep a delay finite.
_LARGEST_SHARE = 0.95
_MOST_CORES_COUNTED = 64


class Contention(NamedTuple):
    """Time that a run's threads wanted, and that went to other processes, a CPU quota or the hypervisor."""

    share: float = 0.0
    """Of the time of the run's cores."""
    share_in_calls: float = 0.0
    """The part of that which couldn't be taken out of the calls' times."""
    cores: int = 1

    def delay(self, metric: Metric) -> float:
        """How many times worse this can have made the metric.

        Threads wait for each other, so at worst they get on only while every one of them has its core. For two
        threads that each lost 75%, that gives 16. The largest delay seen under such a load was 10.
        """
        if metric in (*MEMORIES, Metric.SIZE):
            return 1.0
        share = self.share_in_calls if metric in LATENCIES else self.share
        return (1 - min(share, _LARGEST_SHARE)) ** -min(self.cores, _MOST_CORES_COUNTED)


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
    contention: Contention = Contention()  # noqa: RUF009 (it is immutable)

    @property
    def fastest_ms(self) -> float:
        return fastest_ns(self.times_ns, self.feed_count) / 1e6


class ReferenceReading(NamedTuple):
    """A run's fastest call, and the times of the two reference workloads just after it."""

    fastest_ms: float
    compute_ms: float
    memory_ms: float
    delay: float = 1.0
    """How many times longer others can have made that call."""


class PairScore(NamedTuple):
    """What one process of each side showed."""

    log_ratios: Figures
    """New over old."""
    spread: float = 0.0
    """How much the pair's turns disagreed about the median's log ratio."""
    error: float | None = None
    """The standard error of that log ratio, if the pair went on until its turns could show it."""
    feeds: Mapping[str, "PairScore"] = {}
    """Each shape and each branch by itself, under its label."""
    decoding: Mapping[Metric, "PairScore"] = {}
    """A decoder's prompt and its steps. Their scores are of times, so that of `tokens` is the rate's inverse."""
    new_ms: float | None = None
    """The new side's median call. It is reported for a feed, which no run alone times by itself."""


@dataclass
class Replay:
    """Today's side and one old side, taking turns."""

    pairs: list[PairScore] = field(default_factory=list)
    elapsed_s: float = 0.0
    old_times_ns: list[int] = field(default_factory=list)
    new_times_ns: list[int] = field(default_factory=list)
    old_placement: Placement | None = None
    outputs: OutputDifference | None = None
    parts: set[str] = field(default_factory=set)
    """The labels of those that both sides ran."""


@dataclass
class Evidence:
    runs: list[Run] = field(default_factory=list)
    """Today's side, alone."""
    readings: list[ReferenceReading] = field(default_factory=list)
    watched_s: float = 0.0
    """How long the runs alone took, with the pauses between them."""
    replays: dict[Against, Replay] = field(default_factory=dict)
    placement: Placement | None = None
    build_ms: float | None = None
    cpu_outputs: OutputDifference | None = None
    notes: list[Note] = field(default_factory=list)


def fastest_ns(times_ns: Sequence[int], feed_count: int) -> float:
    """The fastest call; with several feeds, the mean of each one's fastest."""
    return statistics.fmean(min(times_ns[index::feed_count]) for index in range(feed_count))


def summarise(runs: Sequence[Run]) -> dict[Metric, float]:
    """Every metric that these runs support."""
    pooled = [time for run in runs for time in run.times_ns]
    ordered = sorted(pooled)
    figures = {
        Metric.MIN: fastest_ns(pooled, runs[0].feed_count) / 1e6,
        Metric.MEDIAN: quantile(ordered, 0.5) / 1e6,
        Metric.MEAN: statistics.fmean(ordered) / 1e6,
        Metric.CALLS: len(ordered),
    }
    for metric, share in TAILS.items():
        if len(ordered) >= CALLS_TO_REPORT[metric]:
            figures[metric] = quantile(ordered, share) / 1e6
    for metric in {metric for run in runs for metric in run.figures}:
        figures[metric] = statistics.median(run.figures[metric] for run in runs if metric in run.figures)
    return figures


def can_gate(metric: Metric, run: Run) -> bool:
    """False for a percentile that the run made too few calls for."""
    return len(run.times_ns) >= CALLS_TO_GATE.get(metric, 0)


def best_of(runs: Sequence[Run], metric: Metric) -> float | None:
    """The best that any one process showed. On a GPU that reports it, `memory` means the device's."""
    if metric is Metric.MEMORY and any(Metric.DEVICE_MEMORY in run.figures for run in runs):
        metric = Metric.DEVICE_MEMORY
    runs = [run for run in runs if can_gate(metric, run)]
    values = [figures[metric] for run in runs if metric in (figures := summarise([run]))]
    return max(values, default=None) if metric.more_is_better else min(values, default=None)


def usual_contention(runs: Sequence[Run]) -> Contention:
    """That of the middle run. So where it is small, most of the runs were undisturbed."""
    return sorted(run.contention for run in runs)[len(runs) // 2]


RUNS_FOR_A_TYPICAL_ONE = 3
"""With fewer, one odd process would be the median."""


def typical_run(readings: Sequence[ReferenceReading]) -> TypicalRun:
    return TypicalRun(
        min_ms=statistics.median(one.fastest_ms for one in readings),
        over_compute=statistics.median(one.fastest_ms / one.compute_ms for one in readings),
        over_memory=statistics.median(one.fastest_ms / one.memory_ms for one in readings),
    )
