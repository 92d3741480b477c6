"""A replay: an old and a new subject in one fresh pair of processes after another.

Each process has a bias of its own that more calls don't remove, so the pair is the unit of evidence.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_ortperf.domain.errors import DeviceFull, WorkerError
from pytest_ortperf.domain.evidence import (
    UNDER_CALLERS,
    BothLoaded,
    Focus,
    Quantity,
    Replay,
    Run,
    Traffic,
    figure_behind,
)
from pytest_ortperf.domain.metrics import DECODING, TAILS, Metric, TrackedChange, numbers_in
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.statistics import Score, quantile
from pytest_ortperf.environments.gpus import GpuReading
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure import alone, traffic
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.parts import Parts, TimedPart
from pytest_ortperf.measure.scores import (
    Sample,
    is_stream_regrouped,
    least_steady,
    samples_of,
    scores_of,
    stream_series,
    typical_call,
    with_bias,
)
from pytest_ortperf.measure.sides import OutputFile, Side, check_that_they_fit, load_or_wait, new_seed
from pytest_ortperf.measure.subjects import LONG_TURNS, SHORT_TURNS, Steadiness, Subject, lease
from pytest_ortperf.measure.traffic import Capacity, Schedule
from pytest_ortperf.measure.turns import take_turns
from pytest_ortperf.worker.messages import Turn

# A pair that takes turns until it is precise stops when its score has this standard error. Below it, the bias of
# each process matters more, and only another pair helps with that.
_WANTED_ERROR = 0.0125
# The same, as a share of the score: a large difference needs less precision.
_WANTED_SHARE = 0.1
# It takes turns for at most as long as it took to start, or for this long.
_LEAST_TURNS_S = 0.75
_FURTHER_ROUNDS = 6
# To see whether a stall recurs, a pair takes so many times its usual turns, within this time. A stall of one call in
# ten then shows about ten times, of which one doesn't count.
_TURNS_FOR_STALLS = 5
_STALLS_S = 2.0
# Calls of each pair that are kept for the report's chart.
_CALLS_KEPT = 500


@dataclass(frozen=True)
class Pair:
    """What one pair of processes showed."""

    old: Sample
    new: Sample
    new_began: bool
    """Whether the new side took the first turn."""
    steadiness: Steadiness
    scores: Mapping[Quantity, Score]
    feed_ms: Mapping[str, float]
    """The new side's median call on each shape and branch."""
    new_side_alone: Callable[[Needs], Run]
    """Measures the new side by itself. Call it at most once, before the next pair is asked for."""
    loaded: BothLoaded | None = None
    curve: Sequence[BothLoaded] = ()
    from_bursts: Score | None = None


class _UnderLoad(NamedTuple):
    loaded: BothLoaded | None = None
    """What the percentiles are taken from."""
    curve: Sequence[BothLoaded] = ()
    """The same at other rates."""
    capacity: Capacity | None = None


def must_run_one_at_a_time(subject: Subject, needs: Needs) -> bool:
    """A device counts its memory as a whole, and may admit only one process."""
    return subject.gpu is not None and (subject.gpu.is_exclusive or Metric.MEMORY in needs.metrics)


class Pairs:
    """Replays two subjects, one fresh pair of processes after another, until the caller says to stop.

    In each pair:

    1. Both processes import and load. Then they warm up, one by one.
    2. They take turns on the usual calls. While one runs, the other is suspended.
    3. Each shows its other figures, such as its memory. Then they are put under load, if that is gated.
    4. They take turns on each part that both have.
    5. All that is turned into one score for each quantity, and added to a `Replay`.

    If the two can't be alive together, this pair and every later one run them one after the other.

    After a replay, these attributes say how it went:

    one_at_a_time: the sides didn't take turns.
    clash: how a side failed beside the other, if that is why.
    schedule: the arrivals of the last pair, if today's rate gave them.
    run_alone: the new side by itself, if `alone_needs` asked for that.
    start_s: how long the last pair took to be ready for its turns.
    parts: the parts that both sides ran, and those that failed.
    """

    def __init__(
        self,
        machine: Machine,
        old: Subject,
        new: Subject,
        needs: Needs,
        outputs: Mapping[Subject, OutputFile] | None = None,
        alone_needs: Needs | None = None,
        opened: int = 0,
        start_shared_by: int = 1,
    ) -> None:
        """`opened` pairs of these two have run already. `start_shared_by` tests bear the cost of starting a process.

        A side that ends before its pair counts can't run alone afterwards. With `alone_needs`, the first one does so
        before it ends.
        """
        self._machine = machine
        self._old = old
        self._new = new
        self._needs = needs
        self._outputs = outputs or {}
        self._alone_needs = alone_needs
        self._opened = opened
        self._start_shared_by = start_shared_by
        self._focus = Focus()
        self._steadiness: Steadiness | None = None
        # If the rate has changed, both get the old one. The case's other comparison is at today's.
        self._rate = old.rate or new.rate
        self._very_slow: dict[Subject, Side] = {}
        # The calls of the turns so far, where they were like calls of a run alone.
        self._new_calls_ns: list[int] = []
        self._idle_gpu: GpuReading | None = None
        self.one_at_a_time = must_run_one_at_a_time(new, needs)
        self.clash: WorkerError | None = None
        self.schedule: Schedule | None = None
        self.run_alone: Run | None = None
        self.start_s = 0.0
        self.parts = Parts(old, new, needs.metrics, self._outputs)

    def replay(self, so_far: Replay, first: Focus, after_each: Callable[[Pair], Focus | None]) -> None:
        """Add pairs to `so_far`. After each one, the caller says what the next should measure, or None to stop."""
        focus: Focus | None = first
        while focus is not None:
            with self._open(focus) as pair:
                self._add(pair, so_far)
                focus = after_each(pair)

    def replay_times(self, count: int) -> Replay:
        replay = Replay()
        self.replay(replay, Focus(), lambda pair: Focus() if replay.pairs < count else None)
        return replay

    def _add(self, pair: Pair, replay: Replay) -> None:
        replay.pairs += 1
        for quantity, score in pair.scores.items():
            replay.scores.setdefault(quantity, []).append(score)
        for label, ms in pair.feed_ms.items():
            replay.feed_ms.setdefault(label, []).append(ms)
        if pair.loaded:
            replay.loads.append(pair.loaded)
        if pair.from_bursts:
            replay.from_bursts.append(pair.from_bursts)
        replay.curve += pair.curve
        if Metric.MEMORY in pair.old.figures and Metric.MEMORY in pair.new.figures:
            replay.memory_bytes = pair.old.figures[Metric.MEMORY], pair.new.figures[Metric.MEMORY]

        replay.old_times_ns += _thinned(pair.old.warm_times_ns())
        replay.new_times_ns += _thinned(pair.new.warm_times_ns())

        was = numbers_in(self._old.reported)
        now = numbers_in(self._new.reported)
        for name in was.keys() & now.keys():
            replay.tracked.setdefault(name, []).append(TrackedChange(was[name], now[name]))
        if self.run_alone and self.run_alone.has_stalls:
            replay.has_stalls = True
        replay.more_work = replay.more_work or _more_work(self._old, self._new)
        replay.old_placement = self._old.placement_seen

    @contextlib.contextmanager
    def _open(self, focus: Focus) -> Iterator[Pair]:
        # Whoever loads first gets other pages of memory, and with them a bias of a percent or two.
        order = [self._new, self._old] if self._opened % 2 == 0 else [self._old, self._new]
        self._opened += 1
        self._focus = focus
        self._needs = replace(self._needs, metrics=set(self._needs.metrics).difference(focus.settled))
        seed = new_seed()
        with contextlib.ExitStack() as still_alive:
            if not self.one_at_a_time:
                try:
                    with contextlib.ExitStack() as sides:
                        pair = self._together(sides, order, seed)
                        if not self._new.timing.ends_before_it_counts:
                            still_alive.push(sides.pop_all())
                except WorkerError as error:
                    if not self._new.might_run_by_itself(error):
                        raise
                    self.one_at_a_time = True
                    self.clash = None if isinstance(error, DeviceFull) else error
            if self.one_at_a_time:
                pair = self._one_after_the_other(order, seed)
            yield pair

    def _together(self, stack: contextlib.ExitStack, order: list[Subject], seed: int) -> Pair:
        sides = self._start_both(stack, order, seed)
        in_order = list(sides.values())
        turns = self._take_turns(in_order)
        figures = {side: self._other_figures(side) for side in in_order}
        loaded, curve, capacity = self._under_load(sides, figures)
        self._steadiness = self._steadiness or least_steady(in_order)
        samples = dict(zip(order, samples_of(in_order, turns, figures), strict=True))
        self._new_calls_ns += samples[self._new].calls_as_if_alone_ns()

        new_side_alone = functools.partial(self._new_side_alone, sides, loaded)
        if self._new.timing.ends_before_it_counts and self._alone_needs and not self.run_alone:
            self.run_alone = new_side_alone(self._alone_needs)
        pace = LONG_TURNS if self._new.provider.is_accelerator else SHORT_TURNS
        parts = self.parts.in_turns(in_order, pace, self._focus.settled)
        is_regrouped = is_stream_regrouped(sides[self._old].first, sides[self._new].first)
        pair = self._scored(samples, self._steadiness, parts, new_side_alone, loaded, is_regrouped)
        if capacity and loaded and loaded.new.per_s:
            single_call = with_bias(typical_call(pair.old, pair.new, pair.new_began), pair.steadiness)
            pair = replace(pair, from_bursts=capacity.latency_at(loaded.new.per_s, single_call))
        return replace(pair, curve=curve)

    def _start_both(self, stack: contextlib.ExitStack, order: list[Subject], seed: int) -> dict[Subject, Side]:
        """The sides are in that order. They are warm and paused, and they end with the stack."""
        machine = self._machine
        cores = stack.enter_context(lease(machine.leases, *order, callers=self._needs.caller_count(self._new)))
        began = machine.now()
        self._idle_gpu = machine.gpus.read(self._new.gpu) if self._new.gpu else None
        sides = {subject: stack.enter_context(Side(machine.launcher, subject, cores, seed)) for subject in order}
        for side in sides.values():
            side.worker.longest_wait_s = self._new.clash_after_s
        is_load_gated = not {Metric.LOAD, Metric.FIRST_RUN}.isdisjoint(self._needs.metrics)
        load_or_wait(list(sides.values()), self._needs.process_figures, one_by_one=is_load_gated)
        for side in sides.values():
            side.worker.resume()
            self._warm_up(side)
            side.pause()
        check_that_they_fit(machine.gpus, list(sides.values()))
        claimed = {core for side in sides.values() for core in side.first.claimed_cores}
        unclaimed_first = sorted(cores, key=lambda core: core in claimed)
        for side in sides.values():  # each core drifts by itself, so both call from the same one
            side.move_to(unclaimed_first)
        self.start_s = machine.now() - began
        return sides

    def _warm_up(self, side: Side) -> None:
        # Only the new side's memory is always wanted. But reading it speeds up the load that follows, so both do.
        reads_memory = self._needs.process_figures
        earlier = self._very_slow.get(side.subject)
        if earlier and Metric.FIRST_RUN not in self._needs.metrics:
            # Its first call is as good as any, so it is kept for the turns.
            side.load(reads_memory)
            side.call_ns = earlier.call_ns
            side.first = earlier.first
        else:
            side.start(self._outputs.get(side.subject), reads_memory)
        if side.is_very_slow:
            self._very_slow[side.subject] = side

    def _take_turns(self, sides: list[Side]) -> list[list[Turn]]:
        least_calls = self._needs.least_calls_in_a_row(self._new, sum(side.call_ns for side in sides))
        if self._new.provider.is_accelerator or least_calls:
            pace = LONG_TURNS
        elif self._rate:
            pace = SHORT_TURNS
        else:
            pace = self._new.timing.pace
        began = self._machine.now()
        turns = take_turns(sides, pace, least_calls)
        if self._rate or any(side.first.is_the_only for side in sides):  # the latency comes from other calls
            return turns

        suspects = self._focus.suspects
        looks_for_stalls = Metric.MEAN in suspects and Metric.MEDIAN not in suspects
        wanted_rounds = len(turns[0]) * (_TURNS_FOR_STALLS if looks_for_stalls else 1)
        while True:
            spent_s = self._machine.now() - began
            lacks_rounds = len(turns[0]) < wanted_rounds and spent_s < _STALLS_S
            if not lacks_rounds and not self._goes_on_for_precision(sides, turns, spent_s):
                return turns
            further = take_turns(sides, pace._replace(rounds=_FURTHER_ROUNDS))
            turns = [earlier + more for earlier, more in zip(turns, further, strict=True)]

    def _goes_on_for_precision(self, sides: list[Side], turns: list[list[Turn]], spent_s: float) -> bool:
        """Sides that are crowded are also moved to other cores."""
        affordable_s = max(self.start_s, _LEAST_TURNS_S) / self._start_shared_by
        if not self._new.timing.takes_turns_until_precise or spent_s >= affordable_s:
            return False
        first, second = samples_of(sides, turns, {})
        if first.is_crowded and not (first.undisturbed_ns and second.undisturbed_ns):
            # A calling thread may be sharing its core with a thread that it waits for.
            for side in sides:
                side.move_to([*side.cores[1:], side.cores[0]])
            return True
        so_far = typical_call(first, second, new_began=False)
        return so_far.deviation > max(_WANTED_ERROR, _WANTED_SHARE * abs(so_far.value))

    def _other_figures(self, side: Side) -> dict[Metric, float]:
        """What a side shows besides its turns. Any metric that both sides have here gets a score."""
        needed = self._needs.metrics
        figures: dict[Metric, float] = {Metric.LOAD: side.load_ns}
        if side not in self._very_slow.values() or Metric.FIRST_RUN in needed:
            figures[Metric.FIRST_RUN] = side.first.times_ns[0]
        with side.awake():
            # It is compared even if it isn't gated, so that a large change gets a note. A device's isn't seen here.
            wants_memory = Metric.MEMORY in needed or not side.subject.provider.is_accelerator
            can_see_it = self._needs.process_figures and not side.has_memory_on_a_device
            peak = side.peak_memory() if wants_memory and can_see_it else None
            if peak is not None:
                figures[Metric.MEMORY] = peak
            figures |= alone.figures_on_request(side, needed)
        return figures

    def _under_load(self, sides: Mapping[Subject, Side], figures: dict[Side, dict[Metric, float]]) -> _UnderLoad:
        """It also adds the throughput to `figures`."""
        needs = self._needs
        in_order = list(sides.values())

        def old_and_new(loads: Sequence[Traffic]) -> BothLoaded:
            by_subject = dict(zip(sides, loads, strict=True))
            return BothLoaded(by_subject[self._old], by_subject[self._new])

        loaded = None
        has_tails_under_callers = needs.callers and not UNDER_CALLERS.isdisjoint(needs.metrics)
        if Metric.THROUGHPUT in needs.metrics or has_tails_under_callers:
            loads = alone.under_callers(in_order, needs)
            for side, load in zip(in_order, loads, strict=True):
                figures[side][Metric.THROUGHPUT] = load.served_per_s
            loaded = old_and_new(loads) if needs.callers else None
        if not self._rate:
            return _UnderLoad(loaded)

        old = sides[self._old]
        capacity = traffic.capacity_of(in_order, old, needs.callers)
        per_s = self._rate.per_s or capacity.slowest_per_s * (self._rate.share or 1)
        schedule = Schedule(per_s, old.call_ns, needs.seed + self._opened, needs.callers)
        schedule, loads = traffic.compared_at(
            self._rate, old, in_order, schedule, lambda per_s: needs.least_calls(2e9 / per_s)
        )
        self.schedule = schedule if self._rate == self._new.rate else None
        loaded = old_and_new(loads)
        curve = []
        if self._opened == 1 and needs.draws_a_curve and loaded.new.was_offered_in_time and loaded.old.kept_up:
            curve = [old_and_new(point) for point in traffic.curve(in_order, schedule, loaded.new.kept_up)]
        return _UnderLoad(loaded, curve, capacity)

    def _new_side_alone(self, sides: Mapping[Subject, Side], loaded: BothLoaded | None, needs: Needs) -> Run:
        needs = replace(needs, schedule=self.schedule)
        side = sides[self._new]
        if side.worker.closed:
            return self.run_alone or alone.run_alone(self._machine, self._new, needs)
        idle_gpu = None
        if not self._old.timing.ends_before_it_counts:  # otherwise it stays suspended, and runs to its end later
            sides[self._old].worker.close()
            idle_gpu = self._idle_gpu
        side.resume()
        if self._new.parts:
            side.switch_back()
        at_a_rate = loaded.new if loaded and self.schedule else None
        return alone.finish_alone(
            self._machine.gpus, side, needs, idle_gpu, in_turns_ns=self._new_calls_ns, in_turns_at_a_rate=at_a_rate
        )

    def _one_after_the_other(self, order: list[Subject], seed: int) -> Pair:
        runs: dict[Subject, Run] = {}
        needs = replace(self._needs, seed=self._needs.seed + self._opened)
        if self._rate:  # the old version sets the rate
            order = [self._old, self._new]
        for subject in order:
            run = alone.run_alone(self._machine, subject, needs, self._outputs.get(subject), seed=seed)
            runs[subject] = run
            if run.traffic and run.traffic.per_s and not needs.schedule:
                schedule = Schedule(run.traffic.per_s, statistics.median(run.times_ns), needs.seed, needs.callers)
                needs = replace(needs, schedule=schedule)
        old = runs[self._old]
        new = runs[self._new]
        is_at_todays_rate = self._rate == self._new.rate
        self.schedule = needs.schedule if is_at_todays_rate else None

        def new_side_alone(needs: Needs) -> Run:
            if set(needs.metrics) <= set(self._needs.metrics) and is_at_todays_rate:
                return new
            return alone.run_alone(self._machine, self._new, replace(needs, schedule=self.schedule))

        memory = figure_behind(Metric.MEMORY, runs.values())
        samples = {subject: _sample_of(run, subject, memory) for subject, run in runs.items()}
        steadiness = self._new.timing.one_call if len(new.times_ns) == 1 else Steadiness.WITHOUT_TURNS
        loaded = BothLoaded(old.traffic, new.traffic) if old.traffic and new.traffic else None
        parts = self.parts.from_runs(runs, self._focus.settled)
        is_regrouped = is_stream_regrouped(old.first, new.first)
        return self._scored(samples, steadiness, parts, new_side_alone, loaded, is_regrouped)

    def _scored(
        self,
        samples: dict[Subject, Sample],
        steadiness: Steadiness,
        parts: Iterable[TimedPart],
        new_side_alone: Callable[[Needs], Run],
        loaded: BothLoaded | None,
        is_regrouped: bool,
    ) -> Pair:
        """`samples` is in the order of the turns."""
        old = samples[self._old]
        new = samples[self._new]
        new_began = next(iter(samples)) is self._new
        # What happens once in a process is no slower call. It counts until the mean is a suspect, since a few calls may
        # show a recurring stall only once.
        without_one_stall = Metric.MEAN in self._focus.suspects
        scores = scores_of(old, new, new_began, steadiness, self._needs.metrics, without_one_stall)
        feed_ms = {}
        for part in [*parts, *self._parts_within_the_turns(old, new)]:
            score = with_bias(typical_call(part.old, part.new, new_began), steadiness)
            if part.metric is Metric.FEED:
                scores[Quantity(part.metric, part.label)] = score
                feed_ms[part.label] = quantile(part.new.warm_times_ns(), 0.5) / 1e6
            else:
                scores[Quantity(part.metric)] = _of_a_time(part.metric, score)
        if loaded:
            scores = {quantity: score for quantity, score in scores.items() if quantity.metric not in TAILS}
            for metric, score in traffic.scores(loaded, self._needs.metrics).items():
                scores[Quantity(metric)] = _of_a_time(metric, score)
        if is_regrouped and Quantity(Metric.TOKENS) in scores:  # so the pace is that of the whole stream
            scores[Quantity(Metric.TOKENS)] = _of_a_time(Metric.TOKENS, scores[Quantity(Metric.MEDIAN)])
        return Pair(old, new, new_began, steadiness, scores, feed_ms, new_side_alone, loaded)

    def _parts_within_the_turns(self, old: Sample, new: Sample) -> Iterator[TimedPart]:
        """Each shape of feed, and the items of a stream."""
        labels = self._new.labels
        if Metric.FEED in self._needs.metrics and self._old.labels == labels:
            for label in dict.fromkeys(labels):
                feeds = [index for index, its_label in enumerate(labels) if its_label == label]
                yield TimedPart(label, Metric.FEED, old.of_feeds(feeds), new.of_feeds(feeds))
        for metric, (was, now) in stream_series(old.whole_turns, new.whole_turns).items():
            yield TimedPart("", metric, replace(old, turns=was), replace(new, turns=now))


def _sample_of(run: Run, subject: Subject, memory: Metric) -> Sample:
    """`memory` is the figure that counts as that."""
    compared = [Metric.LOAD, Metric.FIRST_RUN, Metric.THROUGHPUT, *alone.ON_REQUEST]
    if not subject.parts:  # which would give these
        compared += DECODING
    figures = {metric: run.figures[metric] for metric in compared if metric in run.figures}
    if memory in run.figures:
        figures[Metric.MEMORY] = run.figures[memory]
    return Sample([run.times_ns], figures, run.feed_count)


def _of_a_time(metric: Metric, score: Score) -> Score:
    """From a score of the time that one item takes. A rate's is the opposite."""
    return score.inverse() if metric.more_is_better else score


def _thinned(times_ns: list[int]) -> list[int]:
    return times_ns[:: len(times_ns) // _CALLS_KEPT + 1]


def _more_work(old: Subject, new: Subject) -> Note | None:
    now = new.work_seen
    for what, before in old.work_seen.items():
        if now.get(what, 0) > before:
            return Note(f"A call now does more work: its {what} went from {before:,} to {now[what]:,}.")
    return None
