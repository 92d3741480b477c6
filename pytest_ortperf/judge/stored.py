"""Judging against recorded times, which notices a slower driver or system. docs/method.md states the rule.

Noise only adds time, so the best that any process showed is compared. That is read three ways: by the clock, and
relative to each of two reference workloads. A check passes if two readings are within its limit, and fails if
none is.
"""

import math

from msgspec.structs import replace

from pytest_ortperf.domain import checks
from pytest_ortperf.domain.checks import Against, Answer, Check, Ratio, State, TimesCompared, not_made
from pytest_ortperf.domain.evidence import BEYOND_NOISE, Evidence, best_of, figure_behind
from pytest_ortperf.domain.metrics import GATED_WHERE_FOUND, OF_OUTPUTS, TAILS, Metric
from pytest_ortperf.domain.records import MachineEntry
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Plan
from pytest_ortperf.judge.rule import LARGE

WATCH_S = 12.0
"""A shared machine is often slow for seconds at a time, so a case that looks slow is watched for this long."""
_LEAST_RUNS = 3
# For a minute at a time, models on two threads ran 30% to 47% slower, while one thread and both references stayed the
# same. The likely cause is a host that moves a virtual machine's cores apart, so that they take longer to share data.
# So several threads fail only when they are this many times over their limit, which is +75% by default.
_CORES_FAR_APART = 1.4
# The shared cache is free only for moments. A long watch meets one that the case's own runs may have missed, so this
# share of the memory reference's fastest readings is left out.
_LUCKY_SHARE = 0.1
# Peak memory varies by up to this much between two processes of one model.
_ALLOCATOR_BYTES = 2e6


def _needs_a_replay(check: Check) -> bool:
    """No reference can tell what a stall did to a mean. A decoder's metrics would cost every run seconds."""
    is_never_stored = check.metric in (Metric.MEAN, *OF_OUTPUTS, Metric.FEED)
    return is_never_stored or (check.is_default and check.metric in GATED_WHERE_FOUND)


def stored_figure(metric: Metric, evidence: Evidence, entry: MachineEntry) -> float | None:
    """Of the same kind as today's."""
    return entry.figure(figure_behind(metric, evidence.runs))


def least_against_stored(metric: Metric) -> float:
    """`memory` has an allowance in bytes instead."""
    return 0 if metric is Metric.MEMORY else metric.least


def ratio_to_stored(metric: Metric, evidence: Evidence, entry: MachineEntry) -> float | None:
    """None if the metric is missing on either side. For the median, the fastest calls are compared."""
    compared = Metric.MIN if metric is Metric.MEDIAN else metric
    now = best_of(evidence.runs, compared)
    then = stored_figure(compared, evidence, entry)
    floor = least_against_stored(metric)
    return max(now, floor) / max(then, floor) if now and then else None


def _machine_slowdowns(metric: Metric, evidence: Evidence, entry: MachineEntry) -> list[float]:
    """How many times slower the machine is, by the clock and by each reference workload, in rising order."""
    if not metric.is_timed or entry.reference is None:
        return [1.0] * 3
    compute = min(reading.compute_ms for reading in evidence.readings) / entry.reference.compute_ms
    memory = sorted(reading.memory_ms for reading in evidence.readings)[int(len(evidence.readings) * _LUCKY_SHARE)]
    return sorted([1.0, compute, memory / entry.reference.memory_ms])


def answer(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    metric = check.metric
    entry = plan.stored
    assert entry is not None
    is_latency = metric is Metric.MEDIAN
    # A queue multiplies the machine's own changes of speed. Of a loaded case, only the fastest call is compared.
    if _needs_a_replay(check) or (metric in plan.under_load and not is_latency):
        return not_made(check, checks.NeedsReplay())
    if metric in TAILS and best_of(evidence.runs, metric) is None:
        return Answer(check, State.UNDECIDED, checks.OutOfTime())
    ratio = ratio_to_stored(metric, evidence, entry)
    if ratio is None:
        return not_made(check, checks.NotStored() if best_of(evidence.runs, metric) else checks.NotMeasurable())

    slowdowns = _machine_slowdowns(metric, evidence, entry)
    if metric.more_is_better:
        worst, middle, best = (ratio * slowdown for slowdown in slowdowns)
    else:
        worst, middle, best = (ratio / slowdown for slowdown in slowdowns)
    was_ms = entry.metrics[Metric.MIN.field]
    times = TimesCompared("fastest call", was_ms, rounded(was_ms * ratio)) if is_latency else None
    passed = Answer(check, State.PASSED, found=Ratio(ratio), times=times)

    if metric is Metric.MEMORY and (ratio - 1) * (stored_figure(metric, evidence, entry) or 0) < _ALLOCATOR_BYTES:
        return passed
    if metric.worsening(middle) <= check.limit:
        if times and ratio > 1 + check.limit:  # it passes only because the machine is slower, and the report shows that
            return replace(passed, found=Ratio(middle), times=replace(times, machine=rounded(slowdowns[1])))
        is_surely_faster = worst * _leeway(metric, evidence) < 1 / (1 + check.limit)
        return replace(passed, is_improvement=is_latency and is_surely_faster)
    reason = _why_not_failed(check, evidence, ratio, best, slowdowns)
    if reason:
        return replace(passed, state=State.UNDECIDED, reason=reason)
    is_accepted = check.accepted_limit is not None and metric.worsening(best) <= check.accepted_limit
    return replace(passed, state=State.FAILED, is_accepted=is_accepted)


def _why_not_failed(
    check: Check, evidence: Evidence, ratio: float, best: float, slowdowns: list[float]
) -> checks.Reason | None:
    """`best` is the most favourable reading of `ratio`."""
    metric = check.metric
    if metric.worsening(ratio) <= check.limit:
        return checks.MachineFaster(ratio / slowdowns[1])
    taken = evidence.taken_by_others(metric)
    if taken:
        return checks.MachineBusy(taken)
    if metric.worsening(best) <= check.limit:
        return checks.MachineSlower(slowdowns[-1])
    is_watched = evidence.watched_s >= WATCH_S or not metric.is_timed or _times_over(check, best) > BEYOND_NOISE
    if not is_watched or len(evidence.runs) < _LEAST_RUNS:
        return checks.OutOfTime()
    return checks.CoresMayDiffer() if _times_over(check, best) <= _leeway(metric, evidence) else None


def _leeway(metric: Metric, evidence: Evidence) -> float:
    """How many times beyond its limit a change may be, in either direction, and still come from the machine."""
    depends_on_the_cores = metric.is_timed and any(run.uses_several_cores for run in evidence.runs)
    return _CORES_FAR_APART if depends_on_the_cores else 1


def _times_over(check: Check, ratio: float) -> float:
    return (1 / ratio if check.metric.more_is_better else ratio) / (1 + check.limit)


def is_settled(plan: Plan, evidence: Evidence) -> bool:
    if not evidence.runs:
        return False
    is_open = False
    is_large = False
    waiting_may_help = False
    for check in plan.checks_against(Against.STORED_TIMES):
        if not check.is_measured:
            continue
        so_far = answer(check, plan, evidence)
        if so_far.state is State.FAILED:
            return True
        if so_far.state is State.UNDECIDED and isinstance(so_far.found, Ratio):
            is_open = True
            is_large |= math.log(_times_over(check, so_far.found.value)) > LARGE
            # It helps with a slow spell. It rarely makes a busy machine quiet, and it can't correct the stored times.
            waiting_may_help |= isinstance(so_far.reason, checks.MachineSlower | checks.OutOfTime)
    if not is_open:
        return True
    watch_s = WATCH_S if is_large else min(WATCH_S, plan.time_limit_s)
    return len(evidence.runs) >= _LEAST_RUNS and (evidence.watched_s >= watch_s or not waiting_may_help)
