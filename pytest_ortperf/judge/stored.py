"""Judging against recorded times. docs/method.md explains the rule.

Noise only ever adds time. So the fastest call is compared, and only a case that looks slow is watched for
long. Times recorded while the machine was slow would hide a slowdown from that, so the typical run is compared too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_ortperf.domain import checks
from pytest_ortperf.domain.checks import Against, Answer, Check, Ratio, Reason, State, not_made
from pytest_ortperf.domain.evidence import (
    RUNS_FOR_A_TYPICAL_ONE,
    Evidence,
    ReferenceReading,
    best_of,
    summarise,
    typical_run,
)
from pytest_ortperf.domain.metrics import DECODING, LEAST_MEMORY, MEMORIES, TAILS, Metric
from pytest_ortperf.domain.records import MachineEntry, ReferenceTimes, TypicalRun
from pytest_ortperf.domain.verdicts import Plan
from pytest_ortperf.judge.replay import DEFAULT_MAX_TIME_S

# A shared machine is often slow for seconds at a time, so a case that looks slow is watched for this long.
WATCH_S = 12.0
_WATCH_RUNS = 8
_LEAST_RUNS = 3
# Noise slows a shared machine up to twofold. A case that is this many times over its limit needs no long watch.
_BEYOND_NOISE = 3.0
# The shared cache is free only for moments. A long watch meets one that the model's own runs may have missed,
# so this share of the memory reference's fastest readings is left out.
_LUCKY_SHARE = 0.1
# Peak memory varies by up to this much between two processes of one model.
_ALLOCATOR_BYTES = 2e6
_NEVER_STORED = (Metric.MEAN, Metric.OUTPUTS, Metric.FEED)
"""A stall of the machine moves a mean, and no reference can tell by how much. The other two aren't kept."""


class _Typical(NamedTuple):
    """How much slower the typical run is than the recorded one."""

    by_clock: float = 1.0
    at_least: float = 1.0
    """After allowing for the reference workload that slowed more."""
    at_most: float = math.inf
    """After allowing for the one that slowed less."""


def _needs_a_replay(check: Check) -> bool:
    """A decoder's metrics would cost every run of a watch seconds, so they are compared only if asked for."""
    return check.metric in _NEVER_STORED or (check.is_default and check.metric in DECODING)


def ratio_to_stored(metric: Metric, evidence: Evidence, entry: MachineEntry) -> float | None:
    """None if the metric is missing on either side. For the median, the fastest calls are compared."""
    if metric is Metric.MEDIAN:
        return summarise(evidence.runs)[Metric.MIN] / entry.metrics[Metric.MIN.field]
    now, then = best_of(evidence.runs, metric), stored_figure(metric, entry)
    floor = LEAST_MEMORY if metric is Metric.MEMORY_GROWTH else 0
    return max(now, floor) / max(then, floor) if now and then else None


def stored_figure(metric: Metric, entry: MachineEntry) -> float | None:
    return (metric is Metric.MEMORY and entry.figure(Metric.DEVICE_MEMORY)) or entry.figure(metric)


def _machine_shifts(readings: Sequence[ReferenceReading], stored: ReferenceTimes) -> tuple[float, float]:
    """How much slower each reference workload is than it was."""
    memory = sorted(one.memory_ms for one in readings)[int(len(readings) * _LUCKY_SHARE)]
    return min(one.compute_ms for one in readings) / stored.compute_ms, memory / stored.memory_ms


def _typical(readings: Sequence[ReferenceReading], stored: TypicalRun) -> _Typical:
    def by_references(some: Sequence[ReferenceReading]) -> list[float]:
        now = typical_run(some)
        return sorted([now.over_compute / stored.over_compute, now.over_memory / stored.over_memory])

    least, most = by_references(readings)
    # Something that the references can't feel may have slowed most of the runs, and be over now.
    lately = max(by_references([one])[0] for one in readings[-RUNS_FOR_A_TYPICAL_ONE:])
    return _Typical(typical_run(readings).min_ms / stored.min_ms, min(least, lately), most)


@dataclass(frozen=True)
class _Comparison:
    """The runs so far, beside the stored ones."""

    ratios: dict[Metric, float]
    tolerances: dict[Metric, float]
    over_limit: set[Metric]
    machine_shifts: tuple[float, ...]
    typical: _Typical
    runs: int
    watched_s: float

    @classmethod
    def of(cls, plan: Plan, evidence: Evidence) -> "_Comparison":
        assert plan.stored is not None
        entry, reference = plan.stored, plan.stored.reference
        tolerances: dict[Metric, float] = {
            check.metric: check.limit
            for check in plan.checks_against(Against.STORED_TIMES)
            if not _needs_a_replay(check) and check.metric is not Metric.SIZE
        }
        ratios = {metric: ratio for metric in tolerances if (ratio := ratio_to_stored(metric, evidence, entry))}
        over_limit = {metric for metric, ratio in ratios.items() if metric.worsening(ratio) > tolerances[metric]}
        if (ratios.get(Metric.MEMORY, 1) - 1) * (stored_figure(Metric.MEMORY, entry) or 0) < _ALLOCATOR_BYTES:
            over_limit.discard(Metric.MEMORY)
        shifts = _machine_shifts(evidence.readings, reference) if reference else (1.0,)
        typical = _typical(evidence.readings, reference.typical) if reference and reference.typical else _Typical()
        return cls(ratios, tolerances, over_limit, shifts, typical, len(evidence.runs), evidence.watched_s)

    @property
    def limit(self) -> float:
        """The largest ratio of latencies that passes."""
        return 1 + self.tolerances[Metric.MEDIAN]

    @property
    def machine_slowdown(self) -> float:
        return max(1, *self.machine_shifts)

    @property
    def looks_fine(self) -> bool:
        return not self.over_limit and self.typical.at_least <= self.limit

    @property
    def slowed_only_with_the_machine(self) -> bool:
        return self.runs >= _LEAST_RUNS and self.over_limit == {Metric.MEDIAN} and self.typical.at_most <= self.limit

    @property
    def is_watched_enough(self) -> bool:
        far_over = self.ratios[Metric.MEDIAN] > self.limit * self.machine_slowdown * _BEYOND_NOISE
        if far_over or (self.over_limit and self.over_limit <= set(MEMORIES)):
            return self.runs >= _LEAST_RUNS
        least_runs = _WATCH_RUNS if self.watched_s < DEFAULT_MAX_TIME_S else _LEAST_RUNS
        return self.watched_s >= WATCH_S and self.runs >= least_runs

    def is_beyond_the_machine(self, metric: Metric) -> bool:
        """Whether the metric is worse than its tolerance by more than the machine has slowed."""
        ratio = self.ratios[metric]
        excused = 1 if metric in MEMORIES else self.machine_slowdown
        return metric in self.over_limit and max(ratio, 1 / ratio) / excused > 1 + self.tolerances[metric]


def is_settled(plan: Plan, evidence: Evidence) -> bool:
    if not evidence.runs:
        return False
    found = _Comparison.of(plan, evidence)
    out_of_time = plan.max_time_s is not None and found.watched_s >= plan.max_time_s and found.runs >= _LEAST_RUNS
    return found.looks_fine or found.slowed_only_with_the_machine or found.is_watched_enough or out_of_time


def slowed_only_with_the_machine(plan: Plan, evidence: Evidence) -> bool:
    return _Comparison.of(plan, evidence).slowed_only_with_the_machine


def answer(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    metric, found = check.metric, _Comparison.of(plan, evidence)
    if _needs_a_replay(check):
        return not_made(check, checks.NeedsReplay())
    if metric in TAILS and best_of(evidence.runs, metric) is None:
        return Answer(check, State.UNDECIDED, checks.OutOfTime())
    if metric not in found.ratios:
        return not_made(check, checks.NotStored() if best_of(evidence.runs, metric) else checks.NotMeasurable())
    if metric is Metric.MEDIAN:
        return _answer_for_latency(check, found)
    ratio = found.ratios[metric]
    if found.is_beyond_the_machine(metric):
        return _slower(check, ratio, found)
    if metric in found.over_limit:
        return _undecided(check, ratio, checks.MachineSlower(found.machine_slowdown))
    return Answer(check, State.PASSED, found=Ratio(ratio))


def _answer_for_latency(check: Check, found: _Comparison) -> Answer:
    fastest, typical = found.ratios[Metric.MEDIAN], found.typical
    if found.slowed_only_with_the_machine:
        return Answer(check, State.PASSED, found=Ratio(typical.at_most))
    if found.is_beyond_the_machine(Metric.MEDIAN):
        return _slower(check, fastest, found)
    if (by_typical_run := min(typical.by_clock, typical.at_least)) > found.limit:
        return _slower(check, by_typical_run, found)
    if Metric.MEDIAN in found.over_limit:
        return _undecided(check, fastest, checks.MachineSlower(found.machine_slowdown))
    if typical.at_least > found.limit:
        return _undecided(check, fastest, checks.MachineFaster(typical.at_least))
    is_improvement = fastest < min(1, *found.machine_shifts) / found.limit
    return Answer(check, State.PASSED, found=Ratio(fastest), is_improvement=is_improvement)


def _slower(check: Check, ratio: float, found: _Comparison) -> Answer:
    if not found.is_watched_enough:
        return _undecided(check, ratio, checks.OutOfTime())
    excused = 1 if check.metric in MEMORIES else found.machine_slowdown
    own_ratio = ratio * excused if check.metric.more_is_better else ratio / excused
    is_allowed = check.allowance is not None and check.metric.worsening(own_ratio) <= check.allowance
    return Answer(check, State.FAILED, found=Ratio(ratio), is_allowed=is_allowed)


def _undecided(check: Check, ratio: float, reason: Reason) -> Answer:
    return Answer(check, State.UNDECIDED, reason, Ratio(ratio))
