"""How much of a slowdown a branch's update has accepted, and the lineage that records it.

Each update multiplies a record's `levels` by the ratios that it measured. So the levels of a branch's record, over
those of the base's, are the slowdowns that the branch's updates saw, however many there were.
"""

import math
from collections.abc import Iterator

from pytest_ortperf.domain.checks import Against, Check, MovedNodes, OutputDifference, Ratio
from pytest_ortperf.domain.metrics import MEMORIES, Metric
from pytest_ortperf.domain.records import LARGEST_RATIO, Lineage, MachineEntry, Record, bounded
from pytest_ortperf.domain.verdicts import Judgement
from pytest_ortperf.judge.stored import stored_figure

_SAME_WORK = "same_work."
# Levels are stored with five digits. An exact metric at a tolerance of 0% must not fail on the sixth.
_ROUNDING = 2e-4
# No pairs were spent on a metric that the update didn't gate, so its interval may be wide enough to accept anything.
_WIDEST_UNGATED_MARGIN = 1.5
# One slowdown read 7.4 times in one run, and 9.7 times in the next. With these, 7.4 allows 11, and 100 allows 200.
_LARGE_RATIO = 2
_ROOM_GROWS_BY = 0.3
_MOST_ROOM = 2
_NOT_TIMED = (*MEMORIES, Metric.SIZE, Metric.OUTPUTS, Metric.PLACEMENT, Metric.TRACKED)


def _key(metric: Metric, against: Against) -> str:
    return f"{_SAME_WORK if against is Against.SAME_WORK else ''}{metric}"


def _lookup(table: dict[str, float], key: str) -> float | None:
    """Until a workload has changed, a ratio on the same work is the plain ratio, and isn't stored twice."""
    return table.get(key, table.get(key.removeprefix(_SAME_WORK)))


def allowance(check: Check, base: Record | None, own: Record, stored: MachineEntry | None) -> float | None:
    """The limit up to which the branch's record `own` accepts a failure of this check. None if it accepts none.

    `stored` is the base's entry for this class of machine.
    """
    if check.against.is_absolute:
        return None
    earlier = base.lineage if base else Lineage(origin=own.lineage.origin, level=1.0)
    seen = [_seen_by_updates(check, earlier, own.lineage)]
    if check.against is Against.STORED_TIMES and stored and (updated := own.entry_for(stored.machine_class)):
        seen.append(_seen_in_stored_times(check.metric, stored, updated))
    widened = 1 - check.limit if check.metric.more_is_better else 1 + check.limit
    ratios = [_with_room(check.metric, ratio) for ratio in seen if ratio is not None]
    limits = [check.metric.worsening(ratio * widened) + _ROUNDING * ratio for ratio in ratios]
    return max(check.limit, *limits) if limits else None


def _with_room(metric: Metric, ratio: float) -> float:
    """The two versions behind a large ratio do different work, which each machine and moment slows otherwise."""
    if metric in _NOT_TIMED or not ratio:
        return ratio
    times_worse = 1 / ratio if metric.more_is_better else ratio
    room = min(_MOST_ROOM, math.pow(max(1, times_worse / _LARGE_RATIO), _ROOM_GROWS_BY))
    return ratio / room if metric.more_is_better else ratio * room


def _seen_by_updates(check: Check, base: Lineage, own: Lineage) -> float | None:
    """The worse end of the ratio that the branch's updates measured."""
    if own.origin != base.origin or own == base:
        return None
    key = _key(check.metric, check.against)
    if (margin := _lookup(own.margins or {}, key)) is None:
        return None
    if margin >= LARGEST_RATIO:
        return math.inf
    return (_lookup(own.levels or {}, key) or 1) / (_lookup(base.levels or {}, key) or 1) * margin


def _seen_in_stored_times(metric: Metric, base: MachineEntry, own: MachineEntry) -> float | None:
    if metric is Metric.PLACEMENT:
        return math.inf if own.placement != base.placement else None
    compared = Metric.MIN if metric is Metric.MEDIAN else metric
    before, after = stored_figure(compared, base), stored_figure(compared, own)
    return after / before if before and after else None


def levels_and_margins(earlier: Lineage, judgement: Judgement) -> tuple[dict[str, float], dict[str, float]]:
    """What a lineage holds once this judgement has been accepted."""
    before = earlier.levels or {}
    levels, margins = dict(before), {}
    for key, ratio, margin in _steps(judgement):
        margins[key] = bounded(margin)
        if ratio is None:
            continue
        levels[key] = bounded((_lookup(before, key) or 1) * ratio)
        if Against.SAME_WORK not in judgement.ratios and _SAME_WORK + key in before:
            levels[_SAME_WORK + key] = bounded(before[_SAME_WORK + key] * ratio)
    return levels, margins


def _steps(judgement: Judgement) -> Iterator[tuple[str, float | None, float]]:
    """For each compared metric: its key, its ratio, and the worse end of its interval over that ratio."""
    gated = {answer.check.metric for answer in judgement.answers if not answer.check.against.is_absolute}
    for against, ratios in judgement.ratios.items():
        for metric, ratio in ratios.items():
            margin = _worse_end(metric, ratio) / ratio.value
            if metric not in gated:
                margin = max(1 / _WIDEST_UNGATED_MARGIN, min(_WIDEST_UNGATED_MARGIN, margin))
            yield _key(metric, against), ratio.value, margin
    for answer in judgement.answers:
        # These are amounts and not ratios, so they don't multiply from one update to the next.
        if isinstance(answer.found, OutputDifference | MovedNodes) and not answer.check.against.is_absolute:
            yield _key(answer.check.metric, answer.check.against), None, 1 + answer.found.amount


def _worse_end(metric: Metric, ratio: Ratio) -> float:
    return (ratio.low if metric.more_is_better else ratio.high) or ratio.value
