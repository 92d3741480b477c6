"""One fresh process for each of two subjects, scored as a pair.

Each process has a bias of its own that more calls don't remove, so the pair is the unit of evidence.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_ortperf.domain import notes
from pytest_ortperf.domain.errors import DeviceFull, DifferentWork, RunError, WorkerError
from pytest_ortperf.domain.evidence import PairScore, Run
from pytest_ortperf.domain.metrics import MEMORIES, Figures, Metric
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure import alone
from pytest_ortperf.measure.alone import Needs, memory_growth
from pytest_ortperf.measure.scores import Sample, by_label, samples_of, score, with_error
from pytest_ortperf.measure.sides import OutputFile, Side, new_seed
from pytest_ortperf.measure.subjects import Part, Subject, lease
from pytest_ortperf.measure.turns import LONG_TURNS, MANY_TURNS, SHORT_TURNS, Pace, take_turns
from pytest_ortperf.worker.messages import ReadMemory, Turn

# Processes that start slowly go on taking turns until their score has this standard error. Below it, the bias of
# each process matters more, and only another pair helps with that.
_WANTED_ERROR = 0.0125
# The same, as a share of the score: a large difference needs less precision.
_WANTED_SHARE = 0.1
# They take turns for as long as they took to start, or for this long.
_LEAST_TURNS_S = 0.75
# With fewer rounds, a pair's turns say too little about its error. A model's calls vary less than code's.
_LEAST_ROUNDS_FOR_AN_ERROR = 8
_LEAST_ROUNDS_OF_A_MODEL = 6
# With a start this long and parts to time, the usual five pairs or more would take most of the default time.
_COSTLY_START_S = 2.0
# A prompt is a long call, which gets few turns. Each is cut into slices, so they agree well.
_LEAST_ROUNDS_OF_A_PART = 3


@dataclass(frozen=True)
class Pair:
    old: Sample
    new: Sample
    new_began: bool
    score: PairScore
    new_side_alone: Callable[[Needs], Run]
    """Ends the old side, and measures the new one by itself. Call it at most once, while the pair is open."""


class Pairs:
    def __init__(
        self, machine: Machine, old: Subject, new: Subject, needs: Needs, outputs: Mapping[Subject, OutputFile]
    ) -> None:
        self._machine, self._old, self._new, self._needs, self._outputs = machine, old, new, needs, outputs
        self._opened = 0
        self._are_costly = new.starts_slowly
        """Then each part of a pair also works out its own error, so that fewer pairs are needed."""
        self._are_small_models_on_the_cpu = False
        """Two processes of such a model run at nearly the same speed, so a few pairs can decide.
        With 20 MB of weights, some pairs were wrong by over 20%."""
        self.parts = Parts(old, new, needs.metrics, outputs)
        self._very_slow: dict[Subject, Side] = {}
        self._new_calls_ns: list[int] = []
        """From the turns so far, where they were like calls of a run alone."""
        self.one_at_a_time = new.gpu is not None and (new.gpu.is_exclusive or Metric.MEMORY in needs.metrics)
        """A device counts its memory as a whole, and may be too small for both sides, or admit only one."""
        self.clash: WorkerError | None = None
        """How a side failed beside the other, if that is why they take turns alone."""

    @contextlib.contextmanager
    def open(self) -> Iterator[Pair]:
        # Whoever loads first gets other pages of memory, and with them a bias of a percent or two.
        order = [self._new, self._old] if self._opened % 2 == 0 else [self._old, self._new]
        self._opened += 1
        seed = new_seed()
        with contextlib.ExitStack() as stack:
            if not self.one_at_a_time:
                try:
                    with contextlib.ExitStack() as sides:
                        pair = self._together(sides, order, seed)
                        # A clash may show only as they end, and must be known before the pair counts.
                        if not self._new.may_clash:
                            stack.push(sides.pop_all())
                except DeviceFull:
                    self.one_at_a_time = True
                except WorkerError as error:
                    if not self._new.may_clash:
                        raise
                    self.one_at_a_time, self.clash = True, error
            yield self._one_after_the_other(order, seed) if self.one_at_a_time else pair

    def _together(self, stack: contextlib.ExitStack, order: list[Subject], seed: int) -> Pair:
        machine, needs = self._machine, self._needs
        cores = stack.enter_context(lease(machine.leases, *order, callers=needs.caller_count(self._new)))
        began = machine.now()
        # Both import at the same time. They load one by one, since a fixture may write a file and then read it.
        sides = {subject: stack.enter_context(Side(machine.launcher, subject, cores, seed)) for subject in order}
        for side in sides.values():
            side.worker.longest_wait_s = self._new.clash_after_s
            side.await_imports()
            side.worker.suspend()
        for side in sides.values():
            side.worker.resume()
            self._start(side)
            side.pause()
        start_s = machine.now() - began
        self._are_costly |= self._opened == 1 and bool(self.parts.labels) and start_s > _COSTLY_START_S
        turns = self._take_turns(list(sides.values()), start_s)
        figures = self._other_figures(list(sides.values()))
        if self._opened == 1 and not (self._are_costly or self._new.provider.is_accelerator):
            self._are_small_models_on_the_cpu = all(map(_is_small, sides.values()))
        samples = _samples(list(sides.values()), turns, figures)
        self._new_calls_ns += samples[self._new].calls_as_if_alone_ns()

        def new_side_alone(needs: Needs) -> Run:
            if self._new.may_clash:  # both have ended
                return alone.run_alone(machine, self._new, needs)
            sides[self._old].worker.close()
            sides[self._new].resume()
            if self._new.parts:
                sides[self._new].switch_back()
            return alone.finish_alone(machine.gpus, sides[self._new], needs, in_turns_ns=self._new_calls_ns)

        pace = LONG_TURNS if self._new.provider.is_accelerator else SHORT_TURNS
        return self._pair(samples, self.parts.in_turns(list(sides.values()), pace, self._are_costly), new_side_alone)

    def _take_turns(self, sides: list[Side], start_s: float) -> list[list[Turn]]:
        pace = MANY_TURNS if self._new.starts_slowly else SHORT_TURNS
        least_calls = self._needs.least_calls(sum(side.call_ns for side in sides))
        if self._new.provider.is_accelerator or least_calls:
            pace = LONG_TURNS
        deadline = self._machine.now() + max(start_s, _LEAST_TURNS_S)
        turns = take_turns(sides, pace, least_calls)
        while self._new.starts_slowly and self._machine.now() < deadline:
            so_far = self._score(_samples(sides, turns, {}))
            wanted = max(_WANTED_ERROR, _WANTED_SHARE * abs(so_far.log_ratios[Metric.MEDIAN]))
            if so_far.error is not None and so_far.error <= wanted:
                break
            turns = [earlier + more for earlier, more in zip(turns, take_turns(sides, pace), strict=True)]
        return turns

    def _start(self, side: Side) -> None:
        subject = side.subject
        # Only the new side's memory is always wanted. But reading it speeds up the load that follows, so both do.
        if subject in self._very_slow and Metric.FIRST_RUN not in self._needs.metrics:
            # Its first call is as good as any, so it is kept for the turns.
            side.load(memory=True)
            side.call_ns, side.first_ns = self._very_slow[subject].call_ns, self._very_slow[subject].first_ns
        else:
            side.start(self._outputs.get(subject), memory=True)
        if side.is_very_slow:
            self._very_slow[subject] = side

    def _other_figures(self, sides: list[Side]) -> dict[Side, dict[Metric, float]]:
        """What each side shows besides its turns."""
        needed = self._needs.metrics
        figures: dict[Side, dict[Metric, float]] = {side: {Metric.LOAD: side.load_ns} for side in sides}
        for side in sides:
            if side not in self._very_slow.values() or Metric.FIRST_RUN in needed:
                figures[side][Metric.FIRST_RUN] = side.first_ns[0]
            if Metric.MEMORY in needed:
                side.resume()
                if (peak := side.ask(ReadMemory()).bytes) is not None:
                    figures[side][Metric.MEMORY] = peak
                side.pause()
            if Metric.MEMORY_GROWTH in needed:
                side.resume()
                figures[side][Metric.MEMORY_GROWTH] = memory_growth(side)
                side.pause()
        # In the order A, B, B, A, a steady drift favours neither.
        for side in (*sides, *reversed(sides)) if Metric.THROUGHPUT in needed else ():
            side.resume()
            served = alone.serve(side, self._needs.caller_count(self._new))
            figures[side][Metric.THROUGHPUT] = figures[side].get(Metric.THROUGHPUT, 0) + served.per_s
            side.pause()
        return figures

    def _one_after_the_other(self, order: list[Subject], seed: int) -> Pair:
        runs = {
            subject: alone.run_alone(self._machine, subject, self._needs, self._outputs.get(subject), seed=seed)
            for subject in order
        }
        on_device = all(Metric.DEVICE_MEMORY in run.figures for run in runs.values())
        samples = {}
        for subject, run in runs.items():
            compared = (Metric.LOAD, Metric.FIRST_RUN, *MEMORIES, Metric.THROUGHPUT)
            figures = {metric: run.figures[metric] for metric in compared if metric in run.figures}
            if on_device:
                figures[Metric.MEMORY] = run.figures[Metric.DEVICE_MEMORY]
            samples[subject] = Sample([Turn(run.times_ns)], figures, run.feed_count)

        def new_side_alone(needs: Needs) -> Run:
            has_it_all = set(needs.metrics) <= set(self._needs.metrics)
            return runs[self._new] if has_it_all else alone.run_alone(self._machine, self._new, needs)

        return self._pair(samples, self.parts.from_runs(runs), new_side_alone)

    def _pair(
        self,
        samples: dict[Subject, Sample],
        parts: Iterator[tuple[Part, PairScore]],
        new_side_alone: Callable[[Needs], Run],
    ) -> Pair:
        old, new, new_began = samples[self._old], samples[self._new], next(iter(samples)) is self._new
        found = self._score(samples)
        if Metric.FEED in self._needs.metrics and self._old.labels == self._new.labels:
            found = found._replace(feeds=by_label(old, new, new_began, self._new.labels))
        return Pair(old, new, new_began, with_parts(found, parts), new_side_alone)

    def _score(self, samples: dict[Subject, Sample]) -> PairScore:
        """`samples` is in the order of the turns."""
        new = samples[self._new]
        found = score(samples[self._old], new, next(iter(samples)) is self._new, self._needs.metrics)
        has_usual_bias = self._are_costly or self._are_small_models_on_the_cpu
        least_rounds = _LEAST_ROUNDS_FOR_AN_ERROR if self._are_costly else _LEAST_ROUNDS_OF_A_MODEL
        is_known = has_usual_bias and len(new.turns) >= least_rounds
        return with_error(found, len(new.turns)) if is_known else found


def _is_small(side: Side) -> bool:
    side.resume()
    fits = alone.fits_in_the_cache_twice(side)
    side.pause()
    return fits


def _samples(sides: list[Side], turns: list[list[Turn]], figures: Mapping[Side, Figures]) -> dict[Subject, Sample]:
    return dict(zip((side.subject for side in sides), samples_of(sides, turns, figures), strict=True))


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
        self.failures: list[notes.PartFailed] = []
        self.settled: Collection[Metric] = ()
        """The parts of these metrics are no longer timed, which leaves more pairs for the others."""

    @property
    def labels(self) -> set[str]:
        """Of those that haven't failed."""
        return set(self._shared)

    def in_turns(self, sides: Sequence[Side], pace: Pace, knows_errors: bool) -> Iterator[tuple[Part, PairScore]]:
        """Each part, with its score. The sides start and end paused."""
        for label, parts in list(self._shared.items()):
            if parts[self._new].metric in self.settled:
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
            found = score(samples[self._old], samples[self._new], new_began=sides[0].subject is self._new)
            is_known = knows_errors and len(turns[0]) >= _LEAST_ROUNDS_OF_A_PART
            yield parts[self._new], with_error(found, len(turns[0])) if is_known else found

    def from_runs(self, runs: Mapping[Subject, Run]) -> Iterator[tuple[Part, PairScore]]:
        """The same, for sides that ran alone."""
        for label, parts in list(self._shared.items()):
            errors = {
                subject: note.error
                for subject, run in runs.items()
                for note in run.notes
                if isinstance(note, notes.PartFailed) and note.label == label
            }
            if errors:
                self._drop(label, errors)
            else:
                old_ms, new_ms = (runs[subject].parts_ms[label] for subject in (self._old, self._new))
                yield parts[self._new], PairScore({Metric.MEDIAN: math.log(new_ms / old_ms)}, new_ms=new_ms)

    def _drop(self, label: str, errors: Mapping[Subject, RunError]) -> None:
        if self._old not in errors:
            raise DifferentWork(f"the old model runs on {label}, and the new one doesn't ({errors[self._new]})")
        del self._shared[label]
        is_only_the_old = self._new not in errors
        self.failures.append(notes.PartFailed(label, errors.get(self._new, errors[self._old]), is_only_the_old))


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


def with_parts(usual: PairScore, parts: Iterator[tuple[Part, PairScore]]) -> PairScore:
    feeds = dict(usual.feeds)
    decoding: dict[Metric, PairScore] = {}
    for part, found in parts:
        if part.metric is Metric.FEED:
            feeds[part.label] = found
        else:
            decoding[part.metric] = found
    return usual._replace(feeds=feeds, decoding=decoding)
