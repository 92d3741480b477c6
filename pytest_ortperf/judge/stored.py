"""Judging against recorded times. docs/method.md explains the rule.

Noise only ever adds time. So the fastest call is compared, and only a case that looks slow is watched for
long. Times recorded while the machine was slow would hide a slowdown from that, so the typical run is compared too.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from pytest_ortperf.domain import checks
from pytest_ortperf.domain.checks import Against, Answer, Check, Ratio, Reason, State, TimesCompared, not_made
from pytest_ortperf.domain.evidence import (
    RUNS_FOR_A_TYPICAL_ONE,
    Contention,
    Evidence,
    ReferenceReading,
    best_of,
    summarise,
    typical_run,
    usual_contention,
)
from pytest_ortperf.domain.metrics import DECODING, LEAST_MEMORY, MEMORIES, TAILS, Metric
from pytest_ortperf.domain.records import MachineEntry, ReferenceTimes, TypicalRun
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Plan
from pytest_ortperf.judge.replay import DEFAULT_MAX_TIME_S

# A shared machine is often slow for seconds at a time, so a case that looks slow is watched for this long.
WATCH_S = 12.0
_WATCH_RUNS = 8
_LEAST_RUNS = 3
# One run is sure only within this share of the tolerance, in logs. The rest is approached as runs add up.
# In recorded runs of a noisy machine, waiting to be sure cut the misses of +50% from 15% to 5%.
_SURE_AT_ONCE = 0.6
# Others delay a run by this much or more only on a host that is overloaded. Waiting rarely ends that.
_OVERLOADED = 2.0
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
    steady: float | None = None
    """As `at_most`, but a run counts as no faster than its median suggests. Its fastest call may have met a faster
    moment than the references did."""
    runs: int = 0

    def is_surely_within(self, limit: float) -> bool:
        if self.steady is None:
            return False
        return bool(self.steady <= limit ** (1 - (1 - _SURE_AT_ONCE) / math.sqrt(self.runs)))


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


def _typical(evidence: Evidence, stored: TypicalRun, stored_median_ms: float) -> _Typical:
    def by_references(some: Sequence[ReferenceReading]) -> list[float]:
        now = typical_run(some)
        return sorted([now.over_compute / stored.over_compute, now.over_memory / stored.over_memory])

    readings, usual_gap = evidence.readings, max(1, stored_median_ms / stored.min_ms)
    steady = [
        reading._replace(fastest_ms=max(reading.fastest_ms, statistics.median(run.times_ns) / 1e6 / usual_gap))
        for reading, run in zip(readings, evidence.runs, strict=True)
    ]
    undelayed = [one._replace(fastest_ms=one.fastest_ms / one.delay) for one in readings]
    # Something that the references can't feel may have slowed most of the runs, and be over now.
    lately = max(by_references([one])[0] for one in undelayed[-RUNS_FOR_A_TYPICAL_ONE:])
    return _Typical(
        by_clock=typical_run(undelayed).min_ms / stored.min_ms,
        at_least=min(by_references(undelayed)[0], lately),
        at_most=by_references(readings)[1],
        steady=by_references(steady)[1],
        runs=len(readings),
    )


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
    contention: Contention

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
        typical = _Typical()
        if reference and reference.typical:
            typical = _typical(evidence, reference.typical, entry.metrics[Metric.MEDIAN.field])
        contention = usual_contention(evidence.runs)
        return cls(ratios, tolerances, over_limit, shifts, typical, len(evidence.runs), evidence.watched_s, contention)

    @property
    def limit(self) -> float:
        """The largest ratio of latencies that passes."""
        return 1 + self.tolerances[Metric.MEDIAN]

    @property
    def machine_slowdown(self) -> float:
        return max(1, *self.machine_shifts)

    def excuse(self, metric: Metric) -> float:
        """How many times worse the machine's speed and its other work can have made the metric."""
        return 1 if metric in MEMORIES else self.machine_slowdown * self.contention.delay(metric)

    @property
    def looks_fine(self) -> bool:
        return not self.over_limit and self.typical.at_least <= self.limit

    @property
    def is_too_busy_to_tell(self) -> bool:
        return (
            self.runs >= _LEAST_RUNS
            and self.contention.delay(Metric.MEDIAN) >= _OVERLOADED
            and not any(map(self.is_beyond_the_machine, self.over_limit))
        )

    @property
    def slowed_only_with_the_machine(self) -> bool:
        is_sure = self.runs >= _LEAST_RUNS or self.typical.is_surely_within(self.limit)
        return is_sure and self.over_limit == {Metric.MEDIAN} and self.typical.at_most <= self.limit

    @property
    def is_watched_enough(self) -> bool:
        far_over = self.ratios[Metric.MEDIAN] > self.limit * self.excuse(Metric.MEDIAN) * _BEYOND_NOISE
        if far_over or (self.over_limit and self.over_limit <= set(MEMORIES)):
            return self.runs >= _LEAST_RUNS
        least_runs = _WATCH_RUNS if self.watched_s < DEFAULT_MAX_TIME_S else _LEAST_RUNS
        return self.watched_s >= WATCH_S and self.runs >= least_runs

    def is_beyond_the_machine(self, metric: Metric) -> bool:
        """Whether the metric is worse than its tolerance by more than the machine has slowed."""
        ratio = self.ratios[metric]
        return metric in self.over_limit and max(ratio, 1 / ratio) / self.excuse(metric) > 1 + self.tolerances[metric]


def is_settled(plan: Plan, evidence: Evidence) -> bool:
    if not evidence.runs:
        return False
    found = _Comparison.of(plan, evidence)
    out_of_time = plan.max_time_s is not None and found.watched_s >= plan.max_time_s and found.runs >= _LEAST_RUNS
    if out_of_time:
        return True
    if found.is_watched_enough:
        may_wait = bool(plan.changes) and found.watched_s < DEFAULT_MAX_TIME_S
        return not (may_wait and _is_in_doubt(plan, evidence, found))
    passes = found.looks_fine or found.slowed_only_with_the_machine
    # Where something has changed, a slowdown is likely enough to be worth further runs, and a wait for a quiet moment.
    if plan.changes:
        return passes and (found.typical.is_surely_within(found.limit) or found.typical.steady is None)
    return passes or found.is_too_busy_to_tell


def _is_in_doubt(plan: Plan, evidence: Evidence, found: _Comparison) -> bool:
    """Then the machine may yet come back to the speed that it had for the recorded times, which would decide it."""
    latency = next(check for check in plan.checks_against(Against.STORED_TIMES) if check.metric is Metric.MEDIAN)
    state = answer(latency, plan, evidence).state
    return state is State.UNDECIDED or (state is State.PASSED and (found.typical.steady or 1) > found.limit)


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
        assert plan.stored is not None
        return _answer_for_latency(check, found, evidence, plan.stored)
    ratio = found.ratios[metric]
    if found.is_beyond_the_machine(metric):
        return _slower(check, ratio, found)
    if metric in found.over_limit:
        return _undecided(check, ratio, _what_could_explain(metric, found))
    return Answer(check, State.PASSED, found=Ratio(ratio))


def _answer_for_latency(check: Check, found: _Comparison, evidence: Evidence, entry: MachineEntry) -> Answer:
    fastest, typical = found.ratios[Metric.MEDIAN], found.typical
    was_fastest_ms = entry.metrics[Metric.MIN.field]
    fastest_calls = TimesCompared("fastest call", was_fastest_ms, rounded(was_fastest_ms * fastest))

    def typical_runs(ratio: float) -> TimesCompared:
        assert entry.reference and entry.reference.typical
        old_ms, new_ms = entry.reference.typical.min_ms, typical_run(evidence.readings).min_ms
        return TimesCompared("typical run", old_ms, rounded(new_ms), rounded(new_ms / old_ms / ratio))

    if found.slowed_only_with_the_machine:
        return Answer(check, State.PASSED, found=Ratio(typical.at_most), times=typical_runs(typical.at_most))
    if found.is_beyond_the_machine(Metric.MEDIAN):
        return replace(_slower(check, fastest, found), times=fastest_calls)
    if (by_typical_run := min(typical.by_clock, typical.at_least)) > found.limit:
        return replace(_slower(check, by_typical_run, found), times=typical_runs(by_typical_run))
    if Metric.MEDIAN in found.over_limit:
        return replace(_undecided(check, fastest, _what_could_explain(Metric.MEDIAN, found)), times=fastest_calls)
    if typical.at_least > found.limit:
        return replace(_undecided(check, fastest, checks.MachineFaster(typical.at_least)), times=fastest_calls)
    is_improvement = fastest < min(1, *found.machine_shifts) / found.limit
    return Answer(check, State.PASSED, found=Ratio(fastest), is_improvement=is_improvement, times=fastest_calls)


def _what_could_explain(metric: Metric, found: _Comparison) -> Reason:
    if found.contention.delay(metric) > found.machine_slowdown:
        return checks.MachineBusy(found.contention.share)
    return checks.MachineSlower(found.machine_slowdown)


def _slower(check: Check, ratio: float, found: _Comparison) -> Answer:
    if not found.is_watched_enough:
        return _undecided(check, ratio, checks.OutOfTime())
    excused = found.excuse(check.metric)
    own_ratio = ratio * excused if check.metric.more_is_better else ratio / excused
    is_allowed = check.allowance is not None and check.metric.worsening(own_ratio) <= check.allowance
    return Answer(check, State.FAILED, found=Ratio(ratio), is_allowed=is_allowed)


def _undecided(check: Check, ratio: float, reason: Reason) -> Answer:
    return Answer(check, State.UNDECIDED, reason, Ratio(ratio))
