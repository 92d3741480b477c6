"""Proving a cause: undoing parts of the diff, and replaying what is left against the old version.

This runs after the verdict, and never changes it.
"""

import math
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from pytest_ortperf.domain.causes import CodeExplanation, moved_to_cpu
from pytest_ortperf.domain.changes import Change
from pytest_ortperf.domain.checks import Answer, MovedNodes, OutputDifference, Ratio
from pytest_ortperf.domain.errors import OrtperfError, Unobtainable, WorkerError
from pytest_ortperf.domain.evidence import Focus, Quantity, Replay
from pytest_ortperf.domain.metrics import OF_OUTPUTS, Metric, TrackedChange
from pytest_ortperf.domain.proof import ChangedLines, Proof
from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.proof_search import Edits, NotProved, ProofSearch, Slowdown
from pytest_ortperf.judge.replay import limit_as_a_log
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.outputs import differences_between
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.measure.sides import OutputFile, try_once
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.target import Comparable, Undoable

# Finding which edits need each other takes time with the square of their number.
_MOST_EDITS = 500
# No trial starts after so many times the time that measuring took, and this much more.
_TIMES_THE_MEASURING = 2
_EXTRA_S = 30.0
# The deviation of a figure that is the same in every process. It is only there to be divided by.
_EXACT = 1e-9
# Outputs of another shape differ without bound. They count as differing by this share.
_WHOLLY_DIFFERENT = 1.0


class Failure(NamedTuple):
    """A check that failed in a replay, and what it takes to make that check again."""

    answer: Answer
    old: Subject
    changes: Sequence[Change]
    needs: Needs
    """Those of the replay's pairs."""
    replay: Replay
    seconds: float
    """What that replay took, with making its old side ready."""


def prove(machine: Machine, target: Comparable, failure: Failure, profile: CodeExplanation | None = None) -> Proof:
    """`profile` says where to start. Raises NotProved."""
    try:
        undoable = target.undoable(failure.old, failure.changes)
        return _search(machine, undoable, failure, profile)
    except (OrtperfError, OSError) as error:
        raise NotProved(str(error)) from None


def _search(machine: Machine, undoable: Undoable, failure: Failure, profile: CodeExplanation | None) -> Proof:
    check = failure.answer.check
    if undoable.is_complete and undoable.count == 1:
        return Proof(undoable.places_of(0), metric=str(check.metric), tracked=check.name, is_measured=False)

    if undoable.count == 0:
        raise NotProved("what has changed can't be undone line by line")
    if undoable.count > _MOST_EDITS:
        raise NotProved(f"the test uses {undoable.count:,} changed places, and at most {_MOST_EDITS} are searched")

    gauge = _gauge_of(failure)
    search = ProofSearch(undoable.needs(), _Trials(machine, undoable, failure, gauge).one_pair, gauge.slowdown)
    causes, trial = search.run(undoable.suspects(profile) if profile else [], undoable.is_complete)

    places: list[ChangedLines] = []
    for number, (edits, share) in enumerate(causes):
        for edit in sorted(edits):
            places += [
                msgspec.structs.replace(place, cause=number, share=None if share is None else round(share, 2))
                for place in undoable.places_of(edit)
            ]
    ratio, *ends = (rounded(gauge.ratio_of(score)) for score in trial.interval)
    return Proof(places, ratio, min(ends), max(ends), str(check.metric), check.name)


class _Gauge(NamedTuple):
    """How the figure that failed is read from one pair. A score is the log of how many times as bad it has got."""

    read: Callable[[Replay, Subject], Score | None]
    """From the pair and its newer side. None if that side has no such figure."""
    slowdown: Slowdown
    ratio_of: Callable[[float], float] = math.exp
    """Turns a score into new over old."""


def _gauge_of(failure: Failure) -> _Gauge:
    check = failure.answer.check
    limit = limit_as_a_log(check.metric, check.limit)
    sign = -1 if check.metric.more_is_better else 1

    def measured(replay: Replay, side: Subject) -> Score | None:
        scores = replay.scores.get(Quantity(check.metric))
        return Score(sign * scores[0].value, scores[0].deviation) if scores else None

    def size(replay: Replay, side: Subject) -> Score | None:
        old_bytes = failure.replay.old_size_bytes
        return Score(math.log(side.size_seen / old_bytes), _EXACT) if side.size_seen and old_bytes else None

    def moved(replay: Replay, side: Subject) -> Score | None:
        if replay.old_placement is None or side.placement_seen is None:
            return None
        return Score(math.log1p(moved_to_cpu(replay.old_placement, side.placement_seen).amount), _EXACT)

    def outputs(replay: Replay, side: Subject) -> Score | None:
        return Score(_score_of_outputs(replay.outputs[check.metric]), _EXACT) if replay.outputs else None

    match failure.answer.found:
        case Ratio() as ratio:
            read = size if check.metric is Metric.SIZE else measured
            return _Gauge(read, Slowdown(sign * math.log(ratio.value), limit), lambda score: math.exp(sign * score))
        case MovedNodes() as sessions:
            return _Gauge(moved, Slowdown(math.log1p(sessions.amount), limit))
        case OutputDifference() as difference:
            return _Gauge(outputs, Slowdown(_score_of_outputs(difference), limit))
        case found:
            assert isinstance(found, TrackedChange)
            return _gauge_of_a_tracked_figure(failure, found)


def _score_of_outputs(difference: OutputDifference) -> float:
    return math.log1p(min(difference.amount, _WHOLLY_DIFFERENT))


def _gauge_of_a_tracked_figure(failure: Failure, failed: TrackedChange) -> _Gauge:
    """It may be zero or below, so it is its step that counts: as a share of the old figure, or else of the new."""
    check = failure.answer.check
    assert check.name is not None and check.track is not None
    name = check.name
    sign = -1 if check.track.less_is_worse else 1
    scale = abs(failed.old) or abs(failed.new)

    def step_of(change: TrackedChange) -> float:
        return sign * (change.new - change.old) / scale

    steps = list(map(step_of, failure.replay.tracked[name]))
    deviation = max(_EXACT, statistics.stdev(steps)) if len(steps) > 1 else _EXACT

    def read(replay: Replay, side: Subject) -> Score | None:
        if name not in replay.tracked:
            return None
        step = step_of(replay.tracked[name][0])
        return Score(math.copysign(math.log1p(abs(step)), step), deviation)

    def ratio_of(score: float) -> float:
        return 1 + sign * math.copysign(math.expm1(abs(score)), score)

    return _Gauge(read, Slowdown(math.log1p(step_of(failed)), math.log1p(check.limit)), ratio_of)


class _Trials:
    """Measures versions that have some edits undone against the old side, one pair at a time."""

    def __init__(self, machine: Machine, undoable: Undoable, failure: Failure, gauge: _Gauge) -> None:
        self._machine = machine
        self._undoable = undoable
        self._gauge = gauge
        self._metric = failure.answer.check.metric
        self._needs = replace(failure.needs, metrics=[self._metric], draws_a_curve=False)
        self._seconds = _TIMES_THE_MEASURING * failure.seconds + _EXTRA_S
        self._not_after = machine.now() + self._seconds
        self._old = replace(failure.old, time_left_s=self._time_left_s)
        self._pairs: dict[Edits, tuple[Subject, Pairs]] = {}
        self._outputs: dict[Subject, OutputFile] = {}
        self._latest: Edits | None = None

    def _time_left_s(self) -> float:
        return self._not_after - self._machine.now()

    def one_pair(self, edits: Edits) -> Score | None:
        """More is worse. None if that version doesn't run. Raises NotProved."""
        self._machine.progress(f"undoing {len(edits)} of {self._undoable.count} changes")
        score = None
        try:
            if self._time_left_s() > 0:
                score = self._score_without(edits)
        except WorkerError as error:
            if error.subject is self._old and self._time_left_s() > 0:
                raise NotProved(f"the old version failed meanwhile: {error}") from None
        except (Unobtainable, TimeoutError):
            pass
        if self._time_left_s() <= 0:
            raise NotProved(f"undoing parts of the diff was stopped after {self._seconds:.0f} s")
        return score

    def _score_without(self, edits: Edits) -> Score | None:
        if edits not in self._pairs:
            side = replace(self._undoable.side_without(edits), time_left_s=self._time_left_s)
            self._pairs[edits] = (
                side,
                Pairs(self._machine, self._old, side, self._needs, self._outputs_of(self._old, side)),
            )
        side, pairs = self._pairs[edits]
        # A checkout's first process fills its caches, and only the latest checkouts are kept.
        if self._undoable.fills_caches and edits != self._latest:
            try_once(self._machine, side)
        self._latest = edits

        replay = Replay()
        # A few slow calls in many make a mean, so its pairs need more turns.
        focus = Focus(suspects={Metric.MEAN}) if self._metric is Metric.MEAN else Focus()
        pairs.replay(replay, focus, lambda pair: None)
        if self._outputs:
            replay.outputs = differences_between(
                self._outputs[self._old].path, self._outputs[side].path, [self._metric]
            )
        return self._gauge.read(replay, side)

    def _outputs_of(self, *sides: Subject) -> dict[Subject, OutputFile]:
        """Empty unless it is the outputs that have failed."""
        for side in sides:
            if self._metric in OF_OUTPUTS and side not in self._outputs:
                self._outputs[side] = OutputFile(Path(tempfile.mkdtemp(dir=self._machine.scratch), "outputs"))
        return self._outputs
