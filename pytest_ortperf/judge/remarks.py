"""What the evidence shows that no check fails on, and that the user should still hear."""

from collections.abc import Iterator, Mapping, Sequence

from pytest_ortperf.domain import checks
from pytest_ortperf.domain import notes as note
from pytest_ortperf.domain.checks import Against, Answer, Ratio, State
from pytest_ortperf.domain.evidence import Evidence, best_of
from pytest_ortperf.domain.metrics import MEMORIES, Metric
from pytest_ortperf.domain.placement import moved_to_cpu
from pytest_ortperf.domain.records import MachineEntry
from pytest_ortperf.domain.verdicts import Method, Plan, Verdict
from pytest_ortperf.judge import exact, stored

# A change by this factor is worth a note in any metric.
_LARGE = 2.0
# So is this much memory, if it surely is this factor at least. A large model would hide it from the factor above.
_MUCH_MEMORY, _SURE_MEMORY = 100e6, 1.1
# One run against stored times has no interval, and a cold disk cache alone can slow a load several times.
_LARGE_AGAINST_STORED = {Metric.LOAD: 10.0, Metric.FIRST_RUN: 10.0, Metric.MEMORY: 3.0, Metric.THROUGHPUT: 5.0}
# Below these, a stored figure is mostly the cost of starting onnxruntime, and its ratios mean little.
_SMALL = {Metric.LOAD: 50.0, Metric.FIRST_RUN: 10.0, Metric.MEMORY: 10e6}


def notes(
    plan: Plan,
    evidence: Evidence,
    answers: Sequence[Answer],
    ratios: Mapping[Against, Mapping[Metric, Ratio]],
    verdict: Verdict,
) -> Iterator[note.Note]:
    if plan.method is Method.STORED:
        yield from _about_stored_times(plan, verdict)
    if plan.why_not_compared == checks.NothingChanged(inputs_differ=True):
        yield note.StoredForOtherValues()
    for answer in answers:
        # The mean follows the median unless it has a limit of its own, and stored times never show it.
        is_unasked = answer.check.is_default and (not plan.changes or answer.check.metric is Metric.MEAN)
        is_expected = is_unasked or answer.check.against in plan.not_run or answer.reason == checks.NothingChanged()
        if answer.state is State.NOT_MADE and answer.reason and plan.method is not Method.NONE and not is_expected:
            yield note.CheckNotMade(answer.check, answer.reason)
    if (
        not evidence.replays
        and (load := next((run.traffic for run in evidence.runs), None))
        and load.per_s
        and not load.kept_up
    ):
        yield note.FallsBehind(load.per_s, load.served_per_s)
    if verdict is not Verdict.REGRESSED:  # whose explanation says more
        yield from filter(None, (one.more_work for one in evidence.replays.values()))
    if any(answer.is_from_bursts for answer in answers):
        yield note.JudgedByBursts()
    gated = {answer.check.metric for answer in answers if not answer.check.against.is_absolute}
    for against, by_metric in list(ratios.items())[:1]:
        for metric, ratio in _large_changes(plan, evidence, against, by_metric):
            if metric not in gated and not _follows_latency(metric, ratio, by_metric[Metric.MEDIAN]):
                yield from _large_change(metric, ratio, plan, evidence)
    old_placement = exact.old_placement(plan, evidence, Against.OLD_SIDE)
    if Metric.PLACEMENT not in gated and old_placement and evidence.placement:
        moved = moved_to_cpu(old_placement, evidence.placement)
        yield from [note.NodesMoved(moved)] if moved.amount else []


def _about_stored_times(plan: Plan, verdict: Verdict) -> Iterator[note.Note]:
    if plan.obstacle:
        yield note.FellBackToStoredTimes(plan.obstacle)
    if verdict is Verdict.IMPROVED and not plan.changes:
        yield note.FasterThanStored()


def _large_change(metric: Metric, ratio: Ratio, plan: Plan, evidence: Evidence) -> Iterator[note.Note]:
    replay = next(iter(evidence.replays.values()), None)
    if metric is Metric.MEMORY and replay and replay.memory_bytes:
        before, after_all = replay.memory_bytes
        if abs(after_all - before) >= _SMALL[metric]:
            yield note.LargeChange(metric, Ratio(after_all / max(1, before)), max(1, before), after_all)
    elif after := plan.size_bytes if metric is Metric.SIZE else best_of(evidence.runs, metric):
        is_exact = metric is Metric.SIZE or plan.method is Method.STORED
        yield note.LargeChange(metric, ratio, after / ratio.value if is_exact else None, after)


def _factor(ratio: float) -> float:
    return max(ratio, 1 / ratio)


def _large_changes(
    plan: Plan, evidence: Evidence, against: Against, ratios: Mapping[Metric, Ratio]
) -> Iterator[tuple[Metric, Ratio]]:
    for metric, ratio in ratios.items():
        large = _LARGE
        if metric is Metric.MEMORY and against in evidence.replays and (both := evidence.replays[against].memory_bytes):
            large = _SURE_MEMORY if abs(both[1] - both[0]) >= _MUCH_MEMORY else large
        if ratio.low and ratio.high and (ratio.low >= large or ratio.high <= 1 / large):
            yield metric, ratio
    if against is Against.STORED_TIMES and plan.stored:
        yield from _large_against_stored(plan.stored, evidence)


def _large_against_stored(entry: MachineEntry, evidence: Evidence) -> Iterator[tuple[Metric, Ratio]]:
    for metric, large in _LARGE_AGAINST_STORED.items():
        ratio, then = stored.ratio_to_stored(metric, evidence, entry), stored.stored_figure(metric, entry)
        if ratio and then and _factor(ratio) >= large and max(then, then * ratio) > _SMALL.get(metric, 0):
            yield metric, Ratio(ratio)


def _follows_latency(metric: Metric, ratio: Ratio, latency: Ratio) -> bool:
    """A first call and a throughput change with every call's time. That is no news."""
    expected = 1 / latency.value if metric.more_is_better else latency.value
    follows = metric not in (Metric.LOAD, *MEMORIES, Metric.SIZE)
    return follows and min(1, expected) / _LARGE < ratio.value < max(1, expected) * _LARGE
