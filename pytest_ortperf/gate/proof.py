"""Proving a cause: undoing parts of the diff, and replaying what is left against the old version.

This runs after the verdict, and never changes it.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from pytest_ortperf.domain.causes import CodeExplanation, moved_to_cpu
from pytest_ortperf.domain.changes import Change
from pytest_ortperf.domain.checks import Answer, MovedNodes, Ratio
from pytest_ortperf.domain.errors import OrtperfError, Unobtainable, WorkerError
from pytest_ortperf.domain.evidence import Focus, Quantity, Replay
from pytest_ortperf.domain.metrics import Metric, TrackedChange
from pytest_ortperf.domain.proof import ChangedLines, Proof
from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.proof_search import Edits, NotProved, ProofSearch, Slowdown
from pytest_ortperf.judge.replay import limit_as_a_log
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.measure.sides import try_once
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.target import Comparable, Undoable

# Finding which edits need each other takes time with the square of their number.
_MOST_EDITS = 500
# No trial starts after so many times the time that measuring took, and this much more.
_TIMES_THE_MEASURING = 2
_EXTRA_S = 30.0
# The deviation of a figure that is the same in every process. It is only there to be divided by.
_EXACT = 1e-9
# A tracked figure may fall to zero or below, which has no logarithm.
_LEAST_RATIO = 1e-6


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
        undoable = target.undoable(failure.old, failure.changes, failure.answer.check.metric)
        return _search(machine, undoable, failure, profile)
    except (OrtperfError, OSError) as error:
        raise NotProved(str(error)) from None


def _search(machine: Machine, undoable: Undoable, failure: Failure, profile: CodeExplanation | None) -> Proof:
    check = failure.answer.check
    if undoable.is_complete and undoable.count == 1:
        return Proof(undoable.places_of(0), metric=str(check.metric), tracked=check.name, is_measured=False)

    if undoable.count == 0:
        raise NotProved("what has changed isn't in any line that the test uses")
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
    ratio, low, high = (
        rounded(math.exp(log)) for log in (trial.interval.inverse() if gauge.more_is_better else trial.interval)
    )
    return Proof(places, ratio, low, high, str(check.metric), check.name)


class _Gauge(NamedTuple):
    """How the figure that failed is read from one pair."""

    read: Callable[[Replay, Subject], Score | None]
    """Gives the log of new over old, from the pair and its newer side. None if that side has no such figure."""
    more_is_better: bool
    failed_ratio: float
    tolerance: float
    """As a logarithm, in the direction in which more is worse."""

    @property
    def slowdown(self) -> Slowdown:
        return Slowdown(abs(math.log(self.failed_ratio)), self.tolerance)


def _gauge_of(failure: Failure) -> _Gauge:
    check = failure.answer.check
    tolerance = limit_as_a_log(check.metric, check.limit)

    def measured(replay: Replay, side: Subject) -> Score | None:
        return next(iter(replay.scores.get(Quantity(check.metric), ())), None)

    def size(replay: Replay, side: Subject) -> Score | None:
        old_bytes = failure.replay.old_size_bytes
        return Score(math.log(side.size_seen / old_bytes), _EXACT) if side.size_seen and old_bytes else None

    def moved(replay: Replay, side: Subject) -> Score | None:
        if replay.old_placement is None or side.placement_seen is None:
            return None
        return Score(math.log1p(moved_to_cpu(replay.old_placement, side.placement_seen).amount), _EXACT)

    match failure.answer.found:
        case TrackedChange() as change:
            return _gauge_of_a_tracked_figure(failure, change)
        case MovedNodes() as sessions:
            return _Gauge(moved, False, 1 + sessions.amount, tolerance)
        case Ratio() as ratio:
            read = size if check.metric is Metric.SIZE else measured
            return _Gauge(read, check.metric.more_is_better, ratio.value, tolerance)
    raise NotProved(f"{check.metric} can't be compared with only some of the changed lines undone")


def _gauge_of_a_tracked_figure(failure: Failure, failed: TrackedChange) -> _Gauge:
    """A step is taken as a share of the old figure. Where that is zero, it is a share of the new one."""
    check = failure.answer.check
    assert check.name is not None and check.track is not None
    name = check.name
    scale = abs(failed.old) or abs(failed.new)

    def ratio_of(change: TrackedChange) -> float:
        return max(_LEAST_RATIO, 1 + (change.new - change.old) / scale)

    logs = [math.log(ratio_of(change)) for change in failure.replay.tracked[name]]
    deviation = max(_EXACT, statistics.stdev(logs)) if len(logs) > 1 else _EXACT

    def read(replay: Replay, side: Subject) -> Score | None:
        changes = replay.tracked.get(name)
        return Score(math.log(ratio_of(changes[0])), deviation) if changes else None

    return _Gauge(read, check.track.less_is_worse, ratio_of(failed), math.log1p(check.limit))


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
        return score.inverse() if score and self._gauge.more_is_better else score

    def _score_without(self, edits: Edits) -> Score | None:
        if edits not in self._pairs:
            side = replace(self._undoable.side_without(edits), time_left_s=self._time_left_s)
            self._pairs[edits] = side, Pairs(self._machine, self._old, side, self._needs)
        side, pairs = self._pairs[edits]
        # A checkout's first process fills its caches, and only the latest checkouts are kept.
        if self._undoable.fills_caches and edits != self._latest:
            try_once(self._machine, side)
        self._latest = edits

        replay = Replay()
        # A few slow calls in many make a mean, so its pairs need more turns.
        focus = Focus(suspects={Metric.MEAN}) if self._metric is Metric.MEAN else Focus()
        pairs.replay(replay, focus, lambda pair: None)
        return self._gauge.read(replay, side)
