"""One fresh process for each of two subjects, scored as a pair.

Each process has a bias of its own that more calls don't remove, so the pair is the unit of evidence.
"""

import contextlib
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.core.errors import DeviceFull
from pytest_ortperf.core.metrics import TAILS
from pytest_ortperf.measure import alone
from pytest_ortperf.measure.alone import Needs, Run
from pytest_ortperf.measure.sides import OutputFile, Side, Turn
from pytest_ortperf.measure.subjects import Subject, lease
from pytest_ortperf.measure.turns import take_turns
from pytest_ortperf.runtimes.lab import Lab

SPREAD = "spread"
"""Among a pair's scores: how much its turns disagreed, and so how little it is to be trusted."""
_LEAST_MEMORY = 4e6  # below this, differences are the allocator's


@dataclass(frozen=True)
class Sample:
    """What one side of a pair showed."""

    turns: list[Turn]
    figures: dict[str, float]
    feed_count: int = 1
    single_threaded: bool = False

    def _unhindered_ns(self, turn: Turn) -> float:
        """A turn's time, less what another process took. With more threads, that can't be told."""
        total = sum(turn.times_ns)
        return max(total - turn.lost_ns, total / 10) if self.single_threaded else total

    def typical_ns(self) -> list[float]:
        """Each turn's fastest call: the one with warm caches that nothing interrupted."""
        return [
            min(
                alone.fastest_ns(turn.times_ns, self.feed_count),
                self._unhindered_ns(turn) / len(turn.times_ns),
            )
            for turn in self.turns
        ]

    def mean_ns(self) -> float:
        return sum(map(self._unhindered_ns, self.turns)) / sum(len(turn.times_ns) for turn in self.turns)

    def warm_times_ns(self) -> list[int]:
        return sorted(time for turn in self.turns for time in turn.times_ns[1:] or turn.times_ns)


def middle_mean(values: Sequence[float]) -> float:
    ordered, cut = sorted(values), len(values) // 4
    return statistics.fmean(ordered[cut : len(ordered) - cut])


def score(first: Sample, second: Sample, needs: Needs) -> dict[str, float]:
    """Log ratios, second over first, where `first` is the side that began each round."""
    a, b = first.typical_ns(), second.typical_ns()
    # A turn is compared with the one before and the one after, which cancels a steady drift.
    neighbours = [*zip(a, b, strict=True), *zip(a[1:], b, strict=False)]
    ratios = [math.log(y / x) for x, y in neighbours]
    scores = {"median": middle_mean(ratios), "mean": math.log(second.mean_ns() / first.mean_ns())}
    scores[SPREAD] = middle_mean([abs(ratio - scores["median"]) for ratio in ratios])
    for name, share in TAILS.items():
        if name in needs.metrics:
            tails = [alone.quantile(sample.warm_times_ns(), share) for sample in (first, second)]
            scores[name] = math.log(tails[1] / tails[0])
    for name in first.figures.keys() & second.figures.keys():
        floor = _LEAST_MEMORY if name == "memory" else 0
        scores[name] = math.log(max(second.figures[name], floor) / max(first.figures[name], floor))
    return scores


class Pair:
    def __init__(
        self,
        lab: Lab,
        old: Sample,
        new: Sample,
        scores: dict[str, float],
        live: Sequence[Side],
        needs: Needs,
        run: Run | None = None,
    ) -> None:
        self.old, self.new, self.scores = old, new, scores
        self._lab, self._live, self._needs, self._run = lab, live, needs, run

    def new_side_alone(self) -> Run:
        if self._run is None:
            self._live[0].worker.close()
            self._live[1].resume()
            self._run = alone.finish_alone(self._lab, self._live[1], self._needs)
        return self._run


class Pairs:
    def __init__(
        self, lab: Lab, old: Subject, new: Subject, needs: Needs, outputs: Mapping[Subject, OutputFile]
    ) -> None:
        self._lab, self._old, self._new, self._needs, self._outputs = lab, old, new, needs, outputs
        self._opened = 0
        self._very_slow: dict[Subject, Side] = {}
        # Device memory is counted by the device, so it needs one side at a time.
        self.apart = new.gpu is not None and "memory" in needs.metrics

    @contextlib.contextmanager
    def open(self) -> Iterator[Pair]:
        # Whoever loads first gets other pages of memory, and with them a bias of a percent or two.
        step = 1 if self._opened % 2 == 0 else -1
        self._opened += 1
        order = [self._new, self._old][::step]
        with contextlib.ExitStack() as stack:
            if not self.apart:
                try:
                    pair = self._together(stack, order, step)
                except DeviceFull:
                    stack.close()
                    self.apart = True
            yield self._one_at_a_time(order, step) if self.apart else pair

    def _together(self, stack: contextlib.ExitStack, order: list[Subject], step: int) -> Pair:
        callers = self._needs.caller_count(self._new)
        cores = stack.enter_context(lease(self._lab, *order, callers=callers))
        sides = []
        for subject in order:
            sides.append(stack.enter_context(Side(self._lab, subject, cores)))
            self._start(sides[-1])
            sides[-1].pause()
        figures: list[dict[str, float]] = [{"load": side.load_ns} for side in sides]
        turns = take_turns(sides, self._needs.least_calls)
        for side, own in zip(sides, figures, strict=True):
            if side.first_ns and (side not in self._very_slow.values() or "first_run" in self._needs.metrics):
                own["first_run"] = side.first_ns[0]
            if "memory" in self._needs.metrics:
                side.resume()
                own |= {"memory": peak} if (peak := side.ask("memory")["bytes"]) is not None else {}
                side.pause()
        for index in (0, 1, 1, 0) if "throughput" in self._needs.metrics else ():
            sides[index].resume()
            figures[index]["throughput"] = figures[index].get("throughput", 0) + alone.serve(sides[index], callers)[0]
            sides[index].pause()
        samples = [
            Sample(own_turns, own, side.subject.feed_count, side.threads == 1 and side.subject.provider == CPU)
            for own_turns, own, side in zip(turns, figures, sides, strict=True)
        ]
        return self._pair(samples, step, sides[::-step])

    def _start(self, side: Side) -> None:
        subject = side.subject
        memory = subject is self._new or "memory" in self._needs.metrics
        if subject in self._very_slow and "first_run" not in self._needs.metrics:
            # Its first call is as good as any, so it is kept for the turns.
            side.load(memory)
            side.call_ns, side.first_ns = self._very_slow[subject].call_ns, self._very_slow[subject].first_ns
        else:
            side.start(self._outputs.get(subject), memory)
        if side.is_very_slow:
            self._very_slow[subject] = side

    def _one_at_a_time(self, order: list[Subject], step: int) -> Pair:
        runs = [alone.run_alone(self._lab, subject, self._needs, self._outputs.get(subject)) for subject in order]
        memory = "device_memory_bytes" if all("device_memory_bytes" in run.figures for run in runs) else "memory_bytes"
        names = {
            "load": "load_ms",
            "first_run": "first_run_ms",
            "memory": memory,
            "throughput": "throughput_per_s",
        }
        samples = [
            Sample(
                [Turn(run.times_ns)],
                {name: run.figures[key] for name, key in names.items() if key in run.figures},
                run.feed_count,
            )
            for run in runs
        ]
        return self._pair(samples, step, [], runs[::-step][1])

    def _pair(self, samples: list[Sample], step: int, live: Sequence[Side], run: Run | None = None) -> Pair:
        scores = score(samples[0], samples[1], self._needs)
        scores = {name: value if name == SPREAD else -step * value for name, value in scores.items()}
        old, new = samples[::-step]
        return Pair(self._lab, old, new, scores, live, self._needs, run)
