"""How much of a slowdown a branch has accepted with --ort-update.

An update writes what it saw into its record's lineage (`next_lineage`). A later run of that branch holds the lineage
against the base's, and gets a wider limit for each check (`accepted_limit`). A failure within that limit is accepted.
"""

import math
from collections.abc import Iterator

from pytest_ortperf.domain.changes import Recipe, RuntimeChanged
from pytest_ortperf.domain.checks import Against, Check, MovedNodes, OutputDifference
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.records import ON_THE_SAME_WORK, Lineage, MachineEntry, Record, SeenRatio, bounded
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Judgement, Plan

# Ratios are stored with five digits. An exact metric at a tolerance of 0% must not fail on the sixth.
_ROUNDING = 2e-4
# No pairs were spent on a metric that the update didn't gate, so its interval may be wide enough to accept anything.
_WIDEST_UNGATED_MARGIN = 1.5
# One slowdown read 7.4 times in one run, and 9.7 times in the next. With these, 7.4 allows 11, and 100 allows 200.
_LARGE_RATIO = 2
_ROOM_GROWS_BY = 0.3
_MOST_ROOM = 2


def accepted_limit(check: Check, base: Record | None, own: Record, stored: MachineEntry | None) -> float | None:
    """The limit up to which the branch's record `own` accepts a failure of this check. None if it accepts none.

    `stored` is the base's entry for this class of machine.
    """
    if check.against.is_absolute:
        return None
    earlier = base.lineage if base else Lineage(origin=own.lineage.origin, level=1.0)
    ratios = [own.lineage.accepted_since(earlier, _key(check.metric, check.against))]
    if check.against is Against.STORED_TIMES and stored:
        ratios.append(_between_stored_times(check.metric, stored, own.entry_for(stored.machine_class)))

    at_the_tolerance = 1 - check.limit if check.metric.more_is_better else 1 + check.limit
    limits = []
    for ratio in ratios:
        if ratio is not None:
            roomy = _with_room(check.metric, ratio)
            limits.append(check.metric.worsening(roomy * at_the_tolerance) + _ROUNDING * roomy)
    return max(check.limit, *limits) if limits else None


def _key(metric: Metric, against: Against) -> str:
    return f"{ON_THE_SAME_WORK}{metric}" if against is Against.SAME_WORK else str(metric)


def _between_stored_times(metric: Metric, base: MachineEntry, own: MachineEntry | None) -> float | None:
    if own is None:
        return None
    if metric is Metric.PLACEMENT:
        return math.inf if own.placement != base.placement else None
    compared = Metric.MIN if metric is Metric.MEDIAN else metric
    if metric is Metric.MEMORY and any(entry.figure(Metric.DEVICE_MEMORY) for entry in (base, own)):
        compared = Metric.DEVICE_MEMORY
    before = base.figure(compared)
    after = own.figure(compared)
    return after / before if before and after else None


def _with_room(metric: Metric, ratio: float) -> float:
    """The two versions behind a large ratio do different work, which each machine and moment slows otherwise."""
    if not metric.is_timed or not ratio:
        return ratio
    times_worse = 1 / ratio if metric.more_is_better else ratio
    room = min(_MOST_ROOM, math.pow(max(1, times_worse / _LARGE_RATIO), _ROOM_GROWS_BY))
    return ratio / room if metric.more_is_better else ratio * room


def next_lineage(today: Recipe, earlier: Record | None, plan: Plan, judgement: Judgement) -> Lineage:
    """Ties today's record to the one that judged it."""
    if earlier and not plan.changes:
        return earlier.lineage
    first_of_a_chain = Lineage(origin=today.fingerprint, level=1.0, levels={}, margins={})
    ratios = judgement.ratios.get(Against.OLD_SIDE) or judgement.ratios.get(Against.STORED_TIMES)
    if ratios is None:
        return first_of_a_chain
    before = earlier.lineage if earlier else first_of_a_chain
    after = before.accepting(_seen_in(judgement), work_has_changed=Against.SAME_WORK in judgement.ratios)

    is_only_the_runtime = all(isinstance(change, RuntimeChanged) for change in plan.changes)
    recorded_runtimes = earlier.recipe.runtimes if earlier else []
    if is_only_the_runtime and any(map(today.runtime.is_same_as, recorded_runtimes)):
        # Another platform has recorded this upgrade, so it is in the level already.
        return after
    ratio = ratios[Metric.MEDIAN]
    return Lineage(
        origin=before.origin,
        level=bounded(before.level * ratio.value),
        method=plan.method.value,
        ratio=rounded(ratio.value),
        ratio_low=ratio.low,
        ratio_high=ratio.high,
        levels=after.levels,
        margins=after.margins,
    )


def _seen_in(judgement: Judgement) -> Iterator[SeenRatio]:
    relative = [answer for answer in judgement.answers if not answer.check.against.is_absolute]
    gated = {answer.check.metric for answer in relative}
    for against, ratios in judgement.ratios.items():
        for metric, ratio in ratios.items():
            worse_end = ratio.low if metric.more_is_better else ratio.high
            margin = (worse_end or ratio.value) / ratio.value
            if metric not in gated:
                margin = max(1 / _WIDEST_UNGATED_MARGIN, min(_WIDEST_UNGATED_MARGIN, margin))
            yield SeenRatio(_key(metric, against), ratio.value, margin)
    for answer in relative:
        if isinstance(answer.found, OutputDifference | MovedNodes):
            yield SeenRatio(_key(answer.check.metric, answer.check.against), None, 1 + answer.found.amount)
