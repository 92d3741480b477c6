"""One fresh process for each of two subjects, scored as a pair.

Each process has a bias of its own that more calls don't remove, so the pair is the unit of evidence.
"""

import contextlib
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_ortperf.domain.errors import DeviceFull, DifferentWork, RunError, WorkerError
from pytest_ortperf.domain.evidence import UNDER_CALLERS, BothLoaded, Focus, Quantity, Replay, Run, Traffic
from pytest_ortperf.domain.metrics import DECODING, MEMORIES, TAILS, Figures, Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.statistics import Score, quantile
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure import alone, traffic
from pytest_ortperf.measure.alone import Needs, memory_growth
from pytest_ortperf.measure.sides import OutputFile, Side, load_or_wait, new_seed
from pytest_ortperf.measure.subjects import Part, Subject, lease
from pytest_ortperf.measure.traffic import Capacity, Schedule
from pytest_ortperf.measure.turns import (
    LONG_TURNS,
    MANY_TURNS,
    SHORT_TURNS,
    Pace,
    Sample,
    Steadiness,
    is_stream_regrouped,
    least_steady,
    samples_of,
    scores_of,
    stream_series,
    take_turns,
    typical_call,
    with_bias,
)
from pytest_ortperf.worker.messages import Turn

# Timing the parts that two sides share: a decoder's prompt and steps, and a model's other branches.


class TimedPart(NamedTuple):
    label: str
    metric: Metric
    old: Sample
    new: Sample


class Parts:
    def __init__(
        self, old: Subject, new: Subject, gated: Collection[Metric], outputs: Mapping[Subject, OutputFile]
    ) -> None:
        self._old, self._new, self._outputs = old, new, outputs
        of_the_old = {part.label: part for part in old.parts}
        self._shared = {
            part.label: {new: part, old: of_the_old[part.label]}
            for part in new.parts
            if part.metric in gated and part.label in of_the_old
        }
        self.failures: list[Note] = []

    @property
    def labels(self) -> set[str]:
        """Of those that haven't failed."""
        return set(self._shared)

    def in_turns(self, sides: Sequence[Side], pace: Pace, settled: Collection[Metric]) -> Iterator[TimedPart]:
        """Those of `settled` metrics are left out. The sides start and end paused."""
        for label, parts in list(self._shared.items()):
            if parts[self._new].metric in settled:
                continue
            errors: dict[Subject, RunError] = {}
            switched = []
            for side in sides:
                side.resume()
                part, outputs = parts[side.subject], self._outputs.get(side.subject)
                try:
                    switched.append(side.on(part, outputs.of(part) if outputs and part.metric is Metric.FEED else None))
                except RunError as error:
                    errors[side.subject] = error
                side.pause()
            try:
                turns = [] if errors else take_turns(switched, pace, share=1 / (1 + len(self._shared)))
            except RunError as error:
                errors = _each_to_its_end(sides, parts, error)
            if errors:
                self._drop(label, errors)
                continue
            samples = dict(zip((side.subject for side in sides), samples_of(switched, turns, {}), strict=True))
            yield TimedPart(label, parts[self._new].metric, samples[self._old], samples[self._new])

    def from_runs(self, runs: Mapping[Subject, Run], settled: Collection[Metric]) -> Iterator[TimedPart]:
        """The same, for sides that ran alone."""
        for label, parts in list(self._shared.items()):
            if parts[self._new].metric in settled:
                continue
            errors = {subject: run.failed_parts[label] for subject, run in runs.items() if label in run.failed_parts}
            if errors:
                self._drop(label, errors)
            else:
                old, new = (Sample([[round(runs[one].parts_ms[label] * 1e6)]], {}) for one in (self._old, self._new))
                yield TimedPart(label, parts[self._new].metric, old, new)

    def _drop(self, label: str, errors: Mapping[Subject, RunError]) -> None:
        if self._old not in errors:
            raise DifferentWork(f"the old model runs on {label}, and the new one doesn't ({errors[self._new]})")
        del self._shared[label]
        if self._new in errors:
            self.failures.append(alone.note_on_a_failed_part(label, errors[self._new]))
        else:
            self.failures.append(alone.note_on_a_failed_part(label, errors[self._old], "the old model"))


def _each_to_its_end(sides: Sequence[Side], parts: Mapping[Subject, Part], first: RunError) -> dict[Subject, RunError]:
    """The error of each side that fails. One has failed at a later step, which the other may not have reached."""
    errors: dict[Subject, RunError] = {}
    for side in sides:
        side.worker.resume()
        try:
            if side.subject is first.subject:
                errors[side.subject] = first
            else:
                side.on(parts[side.subject]).run(parts[side.subject].calls)
        except RunError as error:
            errors[side.subject] = error
        side.pause()
    return errors


# One fresh process for each of two subjects, scored as a pair.
#
# Each process has a bias of its own that more calls don't remove, so the pair is the unit of evidence.


# Processes that start slowly go on taking turns until their score has this standard error. Below it, the bias of
# each process matters more, and only another pair helps with that.
_WANTED_ERROR = 0.0125
# The same, as a share of the score: a large difference needs less precision.
_WANTED_SHARE = 0.1
# They take turns for as long as they took to start, or for this long.
_LEAST_TURNS_S = 0.75
_FURTHER_ROUNDS = 6
# To see whether a stall recurs, a pair takes so many times its usual turns, within this time. A stall of one call in
# ten then shows about ten times, of which one doesn't count.
_TURNS_FOR_STALLS, _STALLS_S = 5, 2.0
# Calls of each pair that are kept for the report's chart.
_CALLS_KEPT = 500


@dataclass(frozen=True)
class Pair:
    old: Sample
    new: Sample
    new_began: bool
    kind: Steadiness
    scores: Mapping[Quantity, Score]
    feed_ms: Mapping[str, float]
    """The new side's median call on each shape and branch."""
    new_side_alone: Callable[[Needs], Run]
    """Measures the new side by itself. Call it at most once, while the pair is open."""
    loaded: BothLoaded | None = None
    curve: Sequence[BothLoaded] = ()
    from_bursts: Score | None = None

    def add_to(self, replay: Replay, is_shared: bool = False) -> None:
        replay.pairs += 1
        for quantity, score in self.scores.items():
            (replay.shared_scores if is_shared else replay.scores).setdefault(quantity, []).append(score)
        for label, ms in self.feed_ms.items():
            replay.feed_ms.setdefault(label, []).append(ms)
        replay.loads += [self.loaded] if self.loaded else []
        replay.curve += self.curve
        replay.from_bursts += [self.from_bursts] if self.from_bursts else []
        if Metric.MEMORY in self.old.figures and Metric.MEMORY in self.new.figures:
            replay.memory_bytes = self.old.figures[Metric.MEMORY], self.new.figures[Metric.MEMORY]
        at_a_rate = self.loaded if self.loaded and self.loaded.new.per_s else None
        for index, kept in enumerate((replay.old_times_ns, replay.new_times_ns)):
            times = sorted(at_a_rate[index].times_ns) if at_a_rate else (self.old, self.new)[index].warm_times_ns()
            kept += times[:: len(times) // _CALLS_KEPT + 1]


def must_run_one_at_a_time(subject: Subject, needs: Needs) -> bool:
    """A device counts its memory as a whole, and may admit only one process."""
    return subject.gpu is not None and (subject.gpu.is_exclusive or Metric.MEMORY in needs.metrics)


class Pairs:
    """Opens one fresh pair after another.

    Both processes import and load, and then warm up one by one. They take turns on the usual calls, show their other
    figures, and take turns on each part. If the two can't be alive together, this and every later pair runs them one
    after the other.
    """

    def __init__(
        self,
        machine: Machine,
        old: Subject,
        new: Subject,
        needs: Needs,
        outputs: Mapping[Subject, OutputFile],
        opened: int = 0,
        sharing: int = 1,
    ) -> None:
        """`opened` pairs of these two have run already. `sharing` tests bear the cost of starting each process."""
        self._machine, self._old, self._new, self._needs, self._outputs = machine, old, new, needs, outputs
        self._opened, self._sharing = opened, sharing
        self._focus = Focus()
        self._kind: Steadiness | None = None
        # If the rate has changed, both get the old one. The case's other comparison is at today's.
        self._rate = old.rate or new.rate
        self.schedule: Schedule | None = None
        """The last pair's, if today's rate gave it."""
        self.early_needs: Needs | None = None
        """Sides that may clash have ended by the time that a pair counts. With this, the first also runs alone."""
        self.early_run: Run | None = None
        self.start_s = 0.0
        """How long the last pair took to be ready for its turns."""
        self.parts = Parts(old, new, needs.metrics, outputs)
        self._very_slow: dict[Subject, Side] = {}
        self._new_calls_ns: list[int] = []
        """From the turns so far, where they were like calls of a run alone."""
        self.one_at_a_time = must_run_one_at_a_time(new, needs)
        self.clash: WorkerError | None = None
        """How a side failed beside the other, if that is why they take turns alone."""

    @contextlib.contextmanager
    def open(self, focus: Focus = Focus()) -> Iterator[Pair]:  # noqa: B008 (it is immutable)
        # Whoever loads first gets other pages of memory, and with them a bias of a percent or two.
        order = [self._new, self._old] if self._opened % 2 == 0 else [self._old, self._new]
        self._opened += 1
        self._focus = focus
        self._needs = replace(self._needs, metrics=set(self._needs.metrics).difference(focus.settled))
        seed = new_seed()
        with contextlib.ExitStack() as stack:
            if not self.one_at_a_time:
                try:
                    with contextlib.ExitStack() as sides:
                        pair = self._together(sides, order, seed)
                        # A clash may show only as they end, and must be known before the pair counts.
                        if not self._new.may_clash:
                            stack.push(sides.pop_all())
                except WorkerError as error:
                    is_full = isinstance(error, DeviceFull)
                    if self._new.is_shared or not (is_full or self._new.may_clash):
                        raise
                    self.one_at_a_time, self.clash = True, None if is_full else error
            yield self._one_after_the_other(order, seed) if self.one_at_a_time else pair

    def _together(self, stack: contextlib.ExitStack, order: list[Subject], seed: int) -> Pair:
        machine, needs = self._machine, self._needs
        cores = stack.enter_context(lease(machine.leases, *order, callers=needs.caller_count(self._new)))
        began = machine.now()
        sides = {subject: stack.enter_context(Side(machine.launcher, subject, cores, seed)) for subject in order}
        for side in sides.values():
            side.worker.longest_wait_s = self._new.clash_after_s
        is_load_gated = not {Metric.LOAD, Metric.FIRST_RUN}.isdisjoint(needs.metrics)
        load_or_wait(list(sides.values()), self._reads_memory, one_by_one=is_load_gated)
        for side in sides.values():
            side.worker.resume()
            self._start(side)
            side.pause()
        claimed = {core for side in sides.values() for core in side.first.claimed_cores}
        for side in sides.values():  # each core drifts by itself, so both call from the same one
            side.move_to(sorted(cores, key=claimed.__contains__))
        self.start_s = machine.now() - began
        turns = self._take_turns(list(sides.values()))
        figures = self._other_figures(list(sides.values()))
        loaded, curve, capacity = self._under_load(sides, figures)
        self._kind = self._kind or least_steady(map(alone.kind_of_paused, sides.values()))
        samples = _samples(list(sides.values()), turns, figures)
        self._new_calls_ns += samples[self._new].calls_as_if_alone_ns()

        def new_side_alone(needs: Needs) -> Run:
            needs = replace(needs, schedule=self.schedule)
            if sides[self._new].worker.closed:
                return self.early_run or alone.run_alone(machine, self._new, needs)
            if self._old.only_computes:  # a test has yet to run to its end, and stays suspended until then
                sides[self._old].worker.close()
            sides[self._new].resume()
            if self._new.parts:
                sides[self._new].switch_back()
            return alone.finish_alone(
                machine.gpus,
                sides[self._new],
                needs,
                long=not self._new.is_shared,
                in_turns_ns=self._new_calls_ns,
                in_turns_at_a_rate=loaded.new if loaded and self.schedule else None,
            )

        pace = LONG_TURNS if self._new.provider.is_accelerator else SHORT_TURNS
        parts = self.parts.in_turns(list(sides.values()), pace, self._focus.settled)
        if self._new.may_clash and self.early_needs and not self.early_run:
            self.early_run = new_side_alone(self.early_needs)
        is_regrouped = is_stream_regrouped(sides[self._old].first, sides[self._new].first)
        pair = self._pair(samples, self._kind, parts, new_side_alone, loaded, is_regrouped)
        if capacity and loaded and loaded.new.per_s:
            single_call = with_bias(typical_call(pair.old, pair.new, pair.new_began), pair.kind)
            pair = replace(pair, from_bursts=capacity.latency_at(loaded.new.per_s, single_call))
        return replace(pair, curve=curve)

    @property
    def _reads_memory(self) -> bool:
        """In shared processes it is only for a note, which one pair gives."""
        return not self._new.is_shared or self._opened == 1

    def _under_load(
        self, sides: Mapping[Subject, Side], figures: dict[Side, dict[Metric, float]]
    ) -> tuple[BothLoaded | None, list[BothLoaded], Capacity | None]:
        """What the percentiles are taken from, and the same at other rates. It adds the throughput to `figures`."""
        needs, order = self._needs, list(sides.values())

        def both(found: Sequence[Traffic]) -> BothLoaded:
            return BothLoaded(*found[:: 1 if order[0].subject is self._old else -1])

        loaded, curve, capacity = None, [], None
        if Metric.THROUGHPUT in needs.metrics or (needs.callers and not UNDER_CALLERS.isdisjoint(needs.metrics)):
            crowded = alone.under_callers(order, needs)
            for side, own in zip(order, crowded, strict=True):
                figures[side][Metric.THROUGHPUT] = own.served_per_s
            loaded = both(crowded) if needs.callers else None
        if self._rate:
            old = sides[self._old]
            capacity = traffic.capacity_of(order, old, needs.callers)
            per_s = self._rate.per_s or capacity.slowest_per_s * (self._rate.share or 1)
            schedule = Schedule(per_s, old.call_ns, needs.seed + self._opened, needs.callers)
            schedule, loads = traffic.compared_at(
                self._rate, sides[self._old], order, schedule, lambda per_s: needs.least_calls(2e9 / per_s)
            )
            self.schedule, loaded = schedule if self._rate == self._new.rate else None, both(loads)
            if self._opened == 1 and needs.draws_a_curve and loaded.new.was_offered_in_time and loaded.old.kept_up:
                curve = list(map(both, traffic.curve(order, schedule, loaded.new.kept_up)))
        return loaded, curve, capacity

    def _take_turns(self, sides: list[Side]) -> list[list[Turn]]:
        pace = MANY_TURNS if self._new.starts_slowly and not self._rate else SHORT_TURNS
        least_calls = self._needs.least_calls_in_a_row(self._new, sum(side.call_ns for side in sides))
        if self._new.provider.is_accelerator or least_calls:
            pace = LONG_TURNS
        began, suspects = self._machine.now(), self._focus.suspects
        turns = take_turns(sides, pace, least_calls)
        looks_for_stalls = Metric.MEAN in suspects and Metric.MEDIAN not in suspects
        wanted_rounds = len(turns[0]) * (_TURNS_FOR_STALLS if looks_for_stalls else 1)

        def needs_more() -> bool:
            if self._rate or any(side.first.is_the_only for side in sides):  # the latency comes from other calls
                return False
            spent_s = self._machine.now() - began
            if len(turns[0]) < wanted_rounds and spent_s < _STALLS_S:
                return True
            if not self._new.starts_slowly or spent_s >= max(self.start_s, _LEAST_TURNS_S) / self._sharing:
                return False
            first, second = samples_of(sides, turns, {})
            so_far = typical_call(first, second, new_began=False)
            if first.is_crowded and not (first.undisturbed_ns and second.undisturbed_ns):
                # A calling thread may be sharing its core with a thread that it waits for.
                for side in sides:
                    side.move_to([*side.cores[1:], side.cores[0]])
                return True
            return so_far.deviation > max(_WANTED_ERROR, _WANTED_SHARE * abs(so_far.value))

        while needs_more():
            turns = [
                earlier + more
                for earlier, more in zip(turns, take_turns(sides, pace._replace(rounds=_FURTHER_ROUNDS)), strict=True)
            ]
        return turns

    def _start(self, side: Side) -> None:
        subject = side.subject
        # Only the new side's memory is always wanted. But reading it speeds up the load that follows, so both do.
        if subject in self._very_slow and Metric.FIRST_RUN not in self._needs.metrics:
            # Its first call is as good as any, so it is kept for the turns.
            side.load(self._reads_memory)
            side.call_ns, side.first = self._very_slow[subject].call_ns, self._very_slow[subject].first
        else:
            side.start(self._outputs.get(subject), self._reads_memory)
        if side.is_very_slow:
            self._very_slow[subject] = side

    def _other_figures(self, sides: list[Side]) -> dict[Side, dict[Metric, float]]:
        """What each side shows besides its turns."""
        needed = self._needs.metrics
        figures: dict[Side, dict[Metric, float]] = {side: {Metric.LOAD: side.load_ns} for side in sides}
        for side in sides:
            if side not in self._very_slow.values() or Metric.FIRST_RUN in needed:
                figures[side][Metric.FIRST_RUN] = side.first.times_ns[0]
            with side.awake():
                # It is compared even if it isn't gated, so that a large change gets a note. A device's isn't seen here.
                is_wanted = Metric.MEMORY in needed or not side.subject.provider.is_accelerator
                if is_wanted and self._reads_memory and (peak := side.peak_memory()) is not None:
                    figures[side][Metric.MEMORY] = peak
                if Metric.MEMORY_GROWTH in needed:
                    figures[side][Metric.MEMORY_GROWTH] = memory_growth(side)
        return figures

    def _one_after_the_other(self, order: list[Subject], seed: int) -> Pair:
        runs, needs = {}, replace(self._needs, seed=self._needs.seed + self._opened)
        for subject in [self._old, self._new] if self._rate else order:  # the old version sets the rate
            run = runs[subject] = alone.run_alone(self._machine, subject, needs, self._outputs.get(subject), seed=seed)
            if run.traffic and run.traffic.per_s and not needs.schedule:
                schedule = Schedule(run.traffic.per_s, statistics.median(run.times_ns), needs.seed, needs.callers)
                needs = replace(needs, schedule=schedule)
        self.schedule = needs.schedule if self._rate == self._new.rate else None
        was, now = runs[self._old].traffic, runs[self._new].traffic
        on_device = all(Metric.DEVICE_MEMORY in run.figures for run in runs.values())
        samples = {}
        for subject, run in runs.items():
            compared = (Metric.LOAD, Metric.FIRST_RUN, *MEMORIES, Metric.THROUGHPUT, *[*DECODING] * (not subject.parts))
            figures = {metric: run.figures[metric] for metric in compared if metric in run.figures}
            if on_device:
                figures[Metric.MEMORY] = run.figures[Metric.DEVICE_MEMORY]
            samples[subject] = Sample([run.times_ns], figures, run.feed_count)

        def new_side_alone(needs: Needs) -> Run:
            if set(needs.metrics) <= set(self._needs.metrics) and self._rate == self._new.rate:
                return runs[self._new]
            return alone.run_alone(self._machine, self._new, replace(needs, schedule=self.schedule))

        kind = (
            Steadiness.ONE_CALL
            if len(runs[self._new].times_ns) == 1 and not self._new.only_computes
            else Steadiness.WITHOUT_TURNS
        )
        loaded = BothLoaded(was, now) if was and now else None
        is_regrouped = is_stream_regrouped(runs[self._old].first, runs[self._new].first)
        parts = self.parts.from_runs(runs, self._focus.settled)
        return self._pair(samples, kind, parts, new_side_alone, loaded, is_regrouped)

    def _pair(
        self,
        samples: dict[Subject, Sample],
        kind: Steadiness,
        parts: Iterable[TimedPart],
        new_side_alone: Callable[[Needs], Run],
        loaded: BothLoaded | None,
        is_regrouped: bool,
    ) -> Pair:
        """`samples` is in the order of the turns."""
        old, new, new_began = samples[self._old], samples[self._new], next(iter(samples)) is self._new
        # What happens once in a process is no slower call. Screening counts it, since a few calls may show a recurring
        # stall only once.
        scores = scores_of(old, new, new_began, kind, self._needs.metrics, Metric.MEAN in self._focus.suspects)
        timed, feed_ms = list(parts), {}
        if Metric.FEED in self._needs.metrics and self._old.labels == self._new.labels:
            for label in dict.fromkeys(self._new.labels):
                own = [index for index, one in enumerate(self._new.labels) if one == label]
                timed.append(TimedPart(label, Metric.FEED, old.of_feeds(own), new.of_feeds(own)))
        for metric, (was, now) in stream_series(old.whole_turns, new.whole_turns).items():
            timed.append(TimedPart("", metric, replace(old, turns=was), replace(new, turns=now)))
        for label, metric, before, after in timed:
            score = with_bias(typical_call(before, after, new_began), kind)
            if metric is Metric.FEED:
                scores[Quantity(metric, label)], feed_ms[label] = score, quantile(after.warm_times_ns(), 0.5) / 1e6
            else:
                scores[Quantity(metric)] = _of_a_time(metric, score)
        if loaded:
            scores = {quantity: score for quantity, score in scores.items() if quantity.metric not in TAILS}
            for metric, score in traffic.scores(loaded, self._needs.metrics).items():
                scores[Quantity(metric)] = _of_a_time(metric, score)
        if is_regrouped and Quantity(Metric.TOKENS) in scores:  # so the pace is that of the whole stream
            scores[Quantity(Metric.TOKENS)] = _of_a_time(Metric.TOKENS, scores[Quantity(Metric.MEDIAN)])
        return Pair(old, new, new_began, kind, scores, feed_ms, new_side_alone, loaded)


def _of_a_time(metric: Metric, score: Score) -> Score:
    """From a score of the time that one item takes. A rate's is the opposite."""
    return Score(-score.value, score.deviation) if metric.more_is_better else score


def _samples(sides: list[Side], turns: list[list[Turn]], figures: Mapping[Side, Figures]) -> dict[Subject, Sample]:
    return dict(zip((side.subject for side in sides), samples_of(sides, turns, figures), strict=True))
