"""From the turns that two sides took to a score for each quantity, with the deviation that is expected of it.

The deviations are those of pairs of the same cost, on a shared machine. benchmarks/simulate.py prints them.
"""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_ortperf.domain.evidence import Quantity, fastest_ns
from pytest_ortperf.domain.metrics import CALLS_TO_GATE, MEMORIES, TAILS, Figures, Metric
from pytest_ortperf.domain.statistics import Score, middle_mean, quantile
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import Steadiness
from pytest_ortperf.worker.messages import FirstResults, Turn

# Each process has a bias of its own, from where it lies in memory, which more turns don't remove.
# The last three are judgements, from the measured ones and from how first calls vary.
_BIASES = {
    Steadiness.SMALL_MODEL: 0.01,
    Steadiness.CODE: 0.015,
    Steadiness.MODEL_IN_THE_SHARED_CACHE: 0.05,
    Steadiness.OTHER_MODEL: 0.025,
    Steadiness.WITHOUT_TURNS: 0.05,
    Steadiness.ONE_CALL: 0.12,
}
# What a metric varies by, on top of the median's deviation.
_FURTHER_DEVIATIONS = {
    Metric.MEAN: 0.012,
    Metric.P90: 0.03,
    Metric.P95: 0.05,
    Metric.P99: 0.10,
    Metric.THROUGHPUT: 0.05,
    Metric.BLOCKING: 0.15,
    Metric.LOAD: 0.15,
    Metric.FIRST_RUN: 0.20,
}
_MEMORY_DEVIATION_BYTES = 1e6
_LEAST_MEMORY_DEVIATION = 0.01
_MOST_WAITED = 0.9
# On a crowded machine, threads that get their cores at different moments stall each other for many calls on end. A
# BLAS call of 0.08 ms took 16 ms so. If the undisturbed calls give a ratio that differs by this much, theirs counts.
# They don't take turns, so the machine's drift is their deviation.
_STALLED_CALL = 0.4
_UNDISTURBED_DEVIATION = 0.15
# A call is undisturbed if it waited for no more than this share of its time. So many of them are needed.
_NO_WAIT = 0.05
_LEAST_UNDISTURBED = 5
# A few turns can agree by luck, so one more that is this far off is assumed.
_ASSUMED_SPREAD = 0.02
# Once threads wait for a core this much of the time, the scheduler's ticks set the length of a call. Turns can then
# agree closely on a wrong ratio, and their spread counts as this much at least.
_CROWDED_SHARE = 0.4
_CROWDED_SPREAD = 0.55
# Fast or slow calls that differ from the middle ones by this much don't show the typical call. On a quiet machine,
# the three agreed within 10%.
_NOT_TYPICAL = 0.15
# A turn's first call refills the core's own caches. For models of a few milliseconds, that adds 1% to 4%.
_FIRST_CALL_IS_AS_FAST = 1.06


@dataclass(frozen=True)
class Sample:
    """What one side of a pair showed."""

    turns: list[list[int]]
    """The nanoseconds of each call in each turn."""
    figures: Figures
    feed_count: int = 1
    waited: float = 0.0
    """The share of the time that the calling thread waited for a core, on the side where it waited most."""
    has_threads: bool = False
    """One of the sides has several."""
    undisturbed_ns: float | None = None
    """Where waits stay in the turns: its usual call among those that didn't wait. None if too few didn't."""
    whole_turns: Sequence[Turn] = ()
    """The turns with all that is known of them, such as the items of streams."""

    @property
    def is_crowded(self) -> bool:
        return self.has_threads and self.waited >= _CROWDED_SHARE

    def quartiles_ns(self, turn: Sequence[int]) -> tuple[float, float, float]:
        """A turn's fast call, its middle one and its slow one. With several feeds, a call is the mean of them all."""
        if self.feed_count > 1:
            return fastest_ns(turn, self.feed_count), statistics.fmean(turn), statistics.fmean(turn)
        ordered = sorted(turn)
        return ordered[len(turn) // 4], quantile(ordered, 0.5), ordered[-1 - len(turn) // 4]

    @property
    def times_ns(self) -> list[int]:
        return [time for turn in self.turns for time in turn]

    def of_feeds(self, indices: Sequence[int]) -> "Sample":
        """Only the calls on these feeds."""
        turns = [
            [turn[start + index] for start in range(0, len(turn), self.feed_count) for index in indices]
            for turn in self.turns
        ]
        return replace(self, turns=turns, feed_count=len(indices))

    def mean_ns(self, without_one_stall: bool) -> float:
        """Without it, the call that is furthest above its feed's median counts as that median."""
        times = self.times_ns
        by_feed = (times[index :: self.feed_count] for index in range(self.feed_count))
        stall = max(max(own) - statistics.median(own) for own in by_feed) if without_one_stall else 0
        return (sum(times) - stall) / len(times)

    def calls_as_if_alone_ns(self) -> list[int]:
        """All its calls; or none, if the other side or other processes have slowed some."""
        firsts = [turn[0] / turn[self.feed_count] for turn in self.turns if len(turn) > self.feed_count]
        is_alike = firsts and statistics.median(firsts) <= _FIRST_CALL_IS_AS_FAST and not self.is_crowded
        return self.times_ns if is_alike else []

    def warm_times_ns(self) -> list[int]:
        return sorted(time for turn in self.turns for time in turn[1:] or turn)


def samples_of(sides: Sequence[Side], turns: Sequence[list[Turn]], figures: Mapping[Side, Figures]) -> list[Sample]:
    """Waits for a core are taken off all the sides or none, or a busy machine would favour one.

    They are taken off only where each thread has a core to itself. Elsewhere a side's own threads may have caused them.
    """
    has_threads = not all(map(Side.is_single_threaded, sides, turns))
    waited = max(sum(sum(turn.waits_ns) for turn in own) / sum(sum(turn.times_ns) for turn in own) for own in turns)
    undisturbed = list(map(_undisturbed_ns, sides, turns))
    if not has_threads or all(side.has_a_core_for_each_thread for side in sides):
        turns = [[turn.without_waits() for turn in own] for own in turns]
        undisturbed = [None] * len(sides)
    return [
        Sample([turn.times_ns for turn in own], figures.get(side, {}), side.feed_count, waited, has_threads, usual, own)
        for side, own, usual in zip(sides, turns, undisturbed, strict=True)
    ]


def _undisturbed_ns(side: Side, turns: Sequence[Turn]) -> float | None:
    """The lower quartile, since its other threads may have waited even in these calls."""
    if side.is_single_threaded(turns):
        times = [time for turn in turns for time in turn.without_waits().times_ns]
    else:
        calls = (call for turn in turns for call in zip(turn.times_ns, turn.waits_ns, strict=False))
        times = [time for time, wait in calls if wait <= time * _NO_WAIT]
    return quantile(sorted(times), 0.25) if len(times) >= _LEAST_UNDISTURBED and side.feed_count == 1 else None


def without_drift(turns: Sequence[Sequence[float]]) -> list[float]:
    """Each side's typical time, from its turns, less what the machine did to a whole round (Tukey's median polish)."""
    logs = [[math.log(time) for time in own] for own in turns]
    levels = [middle_mean(own) for own in logs]
    for _ in range(3):
        shifts = [
            statistics.median(value - level for value, level in zip(one_round, levels, strict=True))
            for one_round in zip(*logs, strict=True)
        ]
        centre = middle_mean(shifts)
        levels = [
            middle_mean([value - shift + centre for value, shift in zip(own, shifts, strict=True)]) for own in logs
        ]
    return [math.exp(level) for level in levels]


def by_neighbours(first: Sequence[float], second: Sequence[float]) -> Score:
    """The typical log ratio of two sides' turns, and its standard error.

    Comparing a turn with the one before and the one after cancels a steady drift.
    """
    ratios = [math.log(y / x) for x, y in (*zip(first, second, strict=True), *zip(first[1:], second, strict=False))]
    centre = middle_mean(ratios)
    spread = middle_mean([abs(ratio - centre) for ratio in ratios])
    return Score(centre, math.sqrt((spread**2 + _ASSUMED_SPREAD**2 / len(first)) / len(first)))


def typical_call(old: Sample, new: Sample, new_began: bool) -> Score:
    """With the error that the turns show, and without the processes' bias. `new_began` says who took the first turn."""
    first, second = (new, old) if new_began else (old, new)
    of_the_first = zip(*map(first.quartiles_ns, first.turns), strict=True)
    of_the_second = zip(*map(second.quartiles_ns, second.turns), strict=True)
    fast, middle, slow = map(by_neighbours, of_the_first, of_the_second)
    # Interruptions spoil the slow calls, and lucky moments the fast ones. Whichever agree better count for more.
    weights = [fast.deviation**-2, slow.deviation**-2]
    found = Score(statistics.fmean([fast.value, slow.value], weights), statistics.fmean(weights) ** -0.5)
    if abs(found.value - middle.value) > _NOT_TYPICAL:
        found = middle
    value = -found.value if new_began else found.value
    if not new.is_crowded:
        return Score(value, found.deviation)
    if old.undisturbed_ns and new.undisturbed_ns:
        undisturbed = math.log(new.undisturbed_ns / old.undisturbed_ns)
        if abs(undisturbed - value) > _STALLED_CALL:
            return Score(undisturbed, _UNDISTURBED_DEVIATION)
    return Score(value, max(found.deviation, _CROWDED_SPREAD / math.sqrt(len(new.turns))))


def _stalling(sample: Sample) -> float:
    """The log of how much longer a crowded side's calls took than its share of a core accounts for."""
    if not (sample.is_crowded and sample.undisturbed_ns):
        return 0
    return max(
        0, math.log(statistics.fmean(sample.times_ns) * (1 - min(sample.waited, _MOST_WAITED)) / sample.undisturbed_ns)
    )


def least_steady(sides: Iterable[Side]) -> Steadiness:
    """The sides start and end paused."""
    found = []
    for side in sides:
        with side.awake():
            found.append(side.steadiness())
    return max(found, key=_BIASES.__getitem__)


def with_bias(score: Score, steadiness: Steadiness) -> Score:
    return Score(score.value, math.hypot(score.deviation, _BIASES[steadiness]))


def deviation_of(metric: Metric, of_the_median: float) -> float:
    return math.hypot(of_the_median, _FURTHER_DEVIATIONS.get(metric, 0))


def scores_of(
    old: Sample,
    new: Sample,
    new_began: bool,
    steadiness: Steadiness,
    gated: Collection[Metric],
    without_one_stall: bool = False,
) -> dict[Quantity, Score]:
    typical = with_bias(typical_call(old, new, new_began), steadiness)
    figures = {metric: (old.figures[metric], new.figures[metric]) for metric in new.figures if metric in old.figures}
    figures[Metric.MEAN] = old.mean_ns(without_one_stall), new.mean_ns(without_one_stall)
    for metric, share in TAILS.items():
        if metric in gated and min(len(old.times_ns), len(new.times_ns)) >= CALLS_TO_GATE[metric]:
            figures[metric] = quantile(old.warm_times_ns(), share), quantile(new.warm_times_ns(), share)
    scores = {Quantity(Metric.MEDIAN): typical}
    for metric, (before, after) in figures.items():
        before, after = max(before, metric.least), max(after, metric.least)
        if metric in MEMORIES:
            deviation = max(_LEAST_MEMORY_DEVIATION, _MEMORY_DEVIATION_BYTES / max(before, after))
        else:
            # A mean's own stalls must not count here. Weighing pairs by them would hide the very stalls that it gates.
            deviation = deviation_of(metric, math.hypot(typical.deviation, _stalling(old), _stalling(new)))
            # Waits aren't taken off these, and make them vary about as much more as they make them longer.
            if metric in new.figures:
                deviation /= 1 - min(new.waited, _MOST_WAITED)
        scores[Quantity(metric)] = Score(math.log(after / before), deviation)
    return scores


# `first_token` and `tokens` of a function that returns a generator.


# A first item that comes sooner counts as coming then. Below this, its time is mostly that of cold caches.
_SOONEST_NS = 100_000
# If the later items take less than this share of a call, they all come at once, and their own pace means nothing.
_AT_ONCE = 0.05

Series = list[list[int]]
"""For each turn, a time in nanoseconds for each of its calls."""


def _are_streams(turns: Sequence[Turn]) -> bool:
    return bool(turns) and all(turn.items for turn in turns)


def _come_at_once(turns: Sequence[Turn]) -> bool:
    later = sum(sum(turn.times_ns) - sum(turn.first_items_ns) for turn in turns)
    return later < _AT_ONCE * sum(sum(turn.times_ns) for turn in turns) or any(1 in turn.items for turn in turns)


def _per_item(turn: Turn, counts_the_first: bool) -> list[int]:
    calls = zip(turn.times_ns, turn.first_items_ns, turn.items, strict=True)
    return [
        max(1, round(whole / items if counts_the_first else (whole - first) / (items - 1)))
        for whole, first, items in calls
    ]


def stream_series(old: Sequence[Turn], new: Sequence[Turn]) -> dict[Metric, tuple[Series, Series]]:
    """For `tokens`, the time of one item. Empty unless both sides return streams."""
    if not (_are_streams(old) and _are_streams(new)):
        return {}
    counts_the_first = _come_at_once(old) or _come_at_once(new)
    firsts = [[[max(_SOONEST_NS, ns) for ns in turn.first_items_ns] for turn in own] for own in (old, new)]
    items = [[_per_item(turn, counts_the_first) for turn in own] for own in (old, new)]
    return {Metric.FIRST_TOKEN: (firsts[0], firsts[1]), Metric.TOKENS: (items[0], items[1])}


def is_stream_regrouped(old: FirstResults, new: FirstResults) -> bool:
    """Whether both gave as much, such as the same text, in another number of items."""
    return bool(old.items and new.items) and old.items != new.items and old.stream_length == new.stream_length


def stream_figures(turns: Sequence[Turn]) -> dict[Metric, float]:
    medians = {
        metric: statistics.median(ns for turn in series for ns in turn)
        for metric, (series, _) in stream_series(turns, turns).items()
    }
    return {metric: 1e9 / ns if metric.more_is_better else ns / 1e6 for metric, ns in medians.items()}
