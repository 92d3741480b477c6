"""From the turns that two sides took to one log ratio for each metric."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pytest_ortperf.domain.evidence import PairScore, fastest_ns
from pytest_ortperf.domain.metrics import CALLS_TO_GATE, LEAST_MEMORY, MEMORIES, TAILS, Figures, Metric
from pytest_ortperf.domain.statistics import middle_mean, quantile
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.worker.messages import Turn

# Keeps a weight finite when turns agree exactly.
_LEAST_SPREAD = 0.001
# Once others take this share of the time of several threads, the scheduler's ticks set the length of each call.
# Turns can then agree closely on a wrong ratio. The ratio of the means is the better score, and has this error.
# Both figures are from 230 pairs of the same cost, under four loads (benchmarks/crowd.py).
_CROWDED_SHARE = 0.3
_CROWDED_ERROR = 0.11
# A turn's first call refills the core's own caches. For models of a few milliseconds, that adds 1% to 4%.
_FIRST_CALL_IS_AS_FAST = 1.06


@dataclass(frozen=True)
class Sample:
    """What one side of a pair showed."""

    turns: list[Turn]
    figures: Figures
    feed_count: int = 1
    single_threaded: bool = False
    is_crowded: bool = False
    """Its threads lost much of their time to other processes."""

    def _unhindered_ns(self, turn: Turn) -> float:
        """A turn's time, less what another process took. With more threads, that can't be told."""
        total = sum(turn.times_ns)
        return max(total - turn.lost_ns, total / 10) if self.single_threaded else total

    def quartiles_ns(self, turn: Turn) -> tuple[float, float]:
        """A turn's fast call and its slow one. What another process took is charged to the slowest calls."""
        left = self._unhindered_ns(turn)
        if self.feed_count > 1:
            mean = left / len(turn.times_ns)
            return min(fastest_ns(turn.times_ns, self.feed_count), mean), mean
        ordered: list[float] = []
        for time in sorted(turn.times_ns):
            ordered.append(min(time, left / (len(turn.times_ns) - len(ordered))))
            left -= ordered[-1]
        return ordered[len(ordered) // 4], ordered[-1 - len(ordered) // 4]

    @property
    def call_count(self) -> int:
        return sum(len(turn.times_ns) for turn in self.turns)

    def of_feeds(self, indices: Sequence[int]) -> "Sample":
        """Only the calls on these feeds."""
        cycles = (range(0, len(turn.times_ns), self.feed_count) for turn in self.turns)
        turns = [
            Turn([turn.times_ns[start + index] for start in starts for index in indices])
            for turn, starts in zip(self.turns, cycles, strict=True)
        ]
        return Sample(turns, {}, len(indices), is_crowded=self.is_crowded)

    def mean_ns(self) -> float:
        return sum(map(self._unhindered_ns, self.turns)) / self.call_count

    def calls_as_if_alone_ns(self) -> list[int]:
        """All its calls; or none, if the other side or other processes have slowed some."""
        firsts = [turn.times_ns[0] / later[0] for turn in self.turns if (later := turn.times_ns[self.feed_count :])]
        if not firsts or statistics.median(firsts) > _FIRST_CALL_IS_AS_FAST or self.is_crowded:
            return []
        return [time for turn in self.turns for time in turn.times_ns]

    def warm_times_ns(self) -> list[int]:
        return sorted(time for turn in self.turns for time in turn.times_ns[1:] or turn.times_ns)


def samples_of(sides: Sequence[Side], turns: Sequence[list[Turn]], figures: Mapping[Side, Figures]) -> list[Sample]:
    """Waits for a core are taken off both sides or neither, or a busy machine would favour one."""
    single_threaded = all(map(Side.is_single_threaded, sides, turns))
    is_crowded = not single_threaded and statistics.fmean(map(_share_taken, sides, turns)) >= _CROWDED_SHARE
    if single_threaded or is_crowded:
        turns = [[turn.without_waits() for turn in own] for own in turns]
    return [
        Sample(own, figures.get(side, {}), side.feed_count, single_threaded, is_crowded)
        for side, own in zip(sides, turns, strict=True)
    ]


def _share_taken(side: Side, turns: Sequence[Turn]) -> float:
    """Of the calling thread's time. While the process uses all its cores, its threads wait only for each other."""
    all_ns = sum(sum(turn.times_ns) for turn in turns)
    unused_ns = len(side.cores[: side.subject.cores]) * all_ns - sum(turn.cpu_ns for turn in turns)
    return min(sum(sum(turn.waits_ns) for turn in turns), unused_ns) / all_ns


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


def _neighbours(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The typical log ratio, and its weight. Comparing a turn with the one before and after cancels a steady drift."""
    ratios = [math.log(y / x) for x, y in (*zip(first, second, strict=True), *zip(first[1:], second, strict=False))]
    centre = middle_mean(ratios)
    return centre, 1 / (middle_mean([abs(ratio - centre) for ratio in ratios]) ** 2 + _LEAST_SPREAD**2)


def score(old: Sample, new: Sample, new_began: bool, gated: Collection[Metric] = ()) -> PairScore:
    """`new_began` says which side took the first turn of each round."""
    first, second = (new, old) if new_began else (old, new)
    a, b = (zip(*map(sample.quartiles_ns, sample.turns), strict=True) for sample in (first, second))
    # Interruptions spoil the slow calls, and lucky moments the fast ones. Whichever agree better count for more.
    centres, weights = zip(*map(_neighbours, a, b), strict=True)
    second_over_first = statistics.fmean(centres, weights)
    log_ratios = {
        Metric.MEDIAN: -second_over_first if new_began else second_over_first,
        Metric.MEAN: math.log(new.mean_ns() / old.mean_ns()),
    }
    for metric, share in TAILS.items():
        if metric in gated and min(old.call_count, new.call_count) >= CALLS_TO_GATE[metric]:
            log_ratios[metric] = math.log(quantile(new.warm_times_ns(), share) / quantile(old.warm_times_ns(), share))
    for metric in old.figures.keys() & new.figures.keys():
        floor = LEAST_MEMORY if metric in MEMORIES else 0
        log_ratios[metric] = math.log(max(new.figures[metric], floor) / max(old.figures[metric], floor))
    new_ms = quantile(new.warm_times_ns(), 0.5) / 1e6
    if new.is_crowded:
        by_means = log_ratios | {Metric.MEDIAN: log_ratios[Metric.MEAN]}
        return PairScore(by_means, 2 * _CROWDED_ERROR, _CROWDED_ERROR, new_ms=new_ms)
    return PairScore(log_ratios, spread=statistics.fmean(weights) ** -0.5, new_ms=new_ms)


def by_label(old: Sample, new: Sample, new_began: bool, labels: Sequence[str]) -> dict[str, PairScore]:
    """The score of each kind of feed. `labels` has one for each feed."""
    kinds: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        kinds.setdefault(label, []).append(index)
    return {label: score(old.of_feeds(some), new.of_feeds(some), new_began) for label, some in kinds.items()}


def with_error(found: PairScore, rounds: int) -> PairScore:
    """The two halves of a pair's turns were seen to differ by 0.8 to 1.2 times what this error predicts."""
    return found._replace(error=found.error or found.spread / math.sqrt(rounds))
