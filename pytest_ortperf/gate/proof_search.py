"""Choosing which edits to undo, until a small set of them is found without which the slowdown is gone.

It knows edits only by their numbers. gate/proof.py makes each version and measures it.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from pytest_ortperf.domain.statistics import Interval, Score
from pytest_ortperf.judge import rule

# More causes than this are no longer a few lines to look at.
_MOST_CAUSES = 3
# Two edits count as one cause if the version with only the first undone doesn't run. Of three, one may be harmless.
_MOST_INSEPARABLE = 2
# A step of the search gives up after so many versions that don't run.
_MOST_BROKEN = 3
# One pair steers the search. What is reported rests on at least two, since one process may be unlucky.
_PAIRS_TO_PROVE = 2
_MOST_PAIRS = 6
# These are shares of the whole slowdown, in logarithms. A version is as fast as the old one if it seems to have less
# than the first, and surely has less than the second. It is still slow if it surely has more than the third.
_SEEMS_GONE = 0.25
_SURELY_GONE = 0.6
_SURELY_THERE = 0.5

_DOES_NOT_PASS = "the code can't be run, or fails its test, with only some of the changed lines undone"

Edits = frozenset[int]


class Slowdown(NamedTuple):
    """Both are logarithms, in the direction in which more is worse."""

    whole: float
    limit: float


class Speed(Enum):
    RESTORED = auto()
    STILL_SLOW = auto()
    UNCLEAR = auto()
    BROKEN = auto()


@dataclass
class Trial:
    """The newer version with some edits undone, against the old version."""

    edits: Edits
    scores: list[Score] = field(default_factory=list)
    is_broken: bool = False
    """It didn't run, or failed its test. That proves nothing."""

    @property
    def interval(self) -> Interval:
        return rule.interval(self.scores)

    def speed(self, slowdown: Slowdown) -> Speed:
        if self.is_broken:
            return Speed.BROKEN
        if not self.scores:
            return Speed.UNCLEAR
        estimate, low, high = self.interval
        if low > min(slowdown.limit, _SURELY_THERE * slowdown.whole):
            return Speed.STILL_SLOW
        seems_gone = estimate <= max(slowdown.limit, _SEEMS_GONE * slowdown.whole)
        return Speed.RESTORED if seems_gone and high <= _SURELY_GONE * slowdown.whole else Speed.UNCLEAR


class Proved(NamedTuple):
    causes: list[tuple[Edits, float | None]]
    """Each with its share of the slowdown, the largest first. One cause by itself has no share."""
    trial: Trial
    """With them all undone."""


class NotProved(Exception):
    """Its text says why."""


class ProofSearch:
    """Finds the fewest edits whose undoing brings the speed back.

    1. The edits are put in a row: the profile's suspects first, and each after those that it needs.
    2. It looks for the shortest start of that row whose undoing restores the speed. It tries the first suspect, and
       then halves. The last edit of that start is a cause.
    3. If undoing the causes so far doesn't restore the speed by itself, there is another among the edits before. Step 2
       is repeated on those, with the causes undone as well.
    4. Each cause must be needed: with all the others undone, the code must still be slow. That also gives its share.
    5. If the code is now faster than the old version, another edit gains time. Undoing that too may bring the slowdown
       back, as when work has only moved from one edit to the other. Those two then go together, and it starts again.

    So nothing is reported that wasn't measured. An edit is always undone together with those that it needs.
    """

    def __init__(
        self,
        needs: Mapping[int, Collection[int]],
        measure: Callable[[Edits], Score | None],
        slowdown: Slowdown,
    ) -> None:
        """`measure` runs one pair, and gives None if the version is broken."""
        self._needs = {edit: set(needed) for edit, needed in needs.items()}
        self._measure = measure
        self._slowdown = slowdown
        self._trials: dict[Edits, Trial] = {}

    def run(self, suspects: Sequence[int], is_complete: bool) -> Proved:
        """With `is_complete`, undoing every edit is known to give the old version. Raises NotProved."""
        if not is_complete:
            everything = self._trial(self._needs)
            if everything.is_broken:
                raise NotProved(_DOES_NOT_PASS)
            if not self._restores(everything):
                raise NotProved("undoing every changed line doesn't bring the speed back")

        while True:
            proved = self._find(suspects)
            making_up = self._making_up_for(proved.trial)
            if not making_up:
                return proved
            for edit in proved.trial.edits:
                self._needs[edit].update(making_up)
            for edit in making_up:
                self._needs[edit].update(proved.trial.edits)

    def _making_up_for(self, proved: Trial) -> Sequence[int]:
        """The edits that gain what those of the trial lose. Empty if there are none."""
        if proved.interval.high >= -self._slowdown.limit:
            return []

        def has_lost_the_gain(trial: Trial) -> bool:
            return trial.interval.estimate > proved.interval.estimate / 2

        others = [edit for edit in self._in_a_row(list(self._needs)) if edit not in proved.edits]
        start, end = self._narrow(proved.edits, others, has_lost_the_gain)
        without_both = self._trial([*proved.edits, *others[start:end]])
        return others[start:end] if without_both.speed(self._slowdown) is Speed.STILL_SLOW else []

    def _find(self, suspects: Sequence[int]) -> Proved:
        row = self._in_a_row([*suspects, *self._needs])
        first_try = len(self._in_a_row(suspects[:1]))
        causes: list[Edits] = []
        while row and len(causes) < _MOST_CAUSES:
            start, end = self._narrow(_union(causes), row, self._restores, first_try)
            cause = row[start:end]
            # The first of two can't be undone alone, but the second may not need it.
            if len(cause) > 1 and self._restores(self._trial([*_union(causes), *row[:start], cause[-1]])):
                cause = cause[-1:]
            causes.append(frozenset(cause))
            row = row[:start]
            speed = self._confirming(_union(causes)).speed(self._slowdown)
            if speed is Speed.BROKEN:
                raise NotProved(_DOES_NOT_PASS)
            if speed is Speed.RESTORED:
                return self._with_shares(causes)
        raise NotProved("no small set of the changed lines brings the speed back")

    def _in_a_row(self, edits: Sequence[int]) -> list[int]:
        """Each comes after those that it needs, so that undoing one more edit of the row adds only that one."""
        size_of = functools.cache(lambda edit: len(_closure([edit], self._needs)))
        row: dict[int, None] = {}
        for edit in edits:
            if edit not in row:
                needed = _closure([edit], self._needs)
                row |= dict.fromkeys(sorted(needed, key=lambda other: (size_of(other), other)))
        return list(row)

    def _narrow(
        self, undone: Edits, row: Sequence[int], is_enough: Callable[[Trial], bool], first_try: int = 0
    ) -> tuple[int, int]:
        """The stretch of the row up to whose end it must be undone. Undoing all of it is taken to be enough."""
        too_few = 0
        enough = len(row)
        broken: set[int] = set()
        while lengths := [length for length in range(too_few + 1, enough) if length not in broken]:
            middle = min(lengths, key=lambda length: abs(2 * length - too_few - enough))
            length = first_try if first_try in lengths else middle
            trial = self._trial([*undone, *row[:length]])
            if trial.is_broken:
                broken.add(length)
                if len(broken) > _MOST_BROKEN:
                    break
            elif is_enough(trial):
                enough = length
            else:
                too_few = length
        if enough - too_few > _MOST_INSEPARABLE:
            raise NotProved(_DOES_NOT_PASS)
        return too_few, enough

    def _restores(self, trial: Trial) -> bool:
        """For steering, an unclear trial counts as what it is nearer to."""
        speed = trial.speed(self._slowdown)
        if speed is Speed.UNCLEAR:
            return trial.interval.estimate < self._slowdown.whole / 2
        return speed is Speed.RESTORED

    def _trial(self, chosen: Collection[int], least_pairs: int = 1) -> Trial:
        edits = _closure(chosen, self._needs)
        trial = self._trials.setdefault(edits, Trial(edits))
        while not trial.is_broken and len(trial.scores) < _MOST_PAIRS:
            if len(trial.scores) >= least_pairs and trial.speed(self._slowdown) is not Speed.UNCLEAR:
                break
            score = self._measure(edits)
            if score is None:
                trial.is_broken = True
            else:
                trial.scores.append(score)
        return trial

    def _confirming(self, chosen: Edits) -> Trial:
        """The trial of just these edits, with as many pairs as a proof needs.

        Two earlier trials count as one of those pairs, if one was slow, and the other was fast with only these edits
        undone as well.
        """
        edits = _closure(chosen, self._needs)
        speeds = {trial.edits: trial.speed(self._slowdown) for trial in self._trials.values()}
        speeds[frozenset(self._needs)] = Speed.RESTORED  # the search starts from that
        slow = [undone for undone, speed in speeds.items() if speed is Speed.STILL_SLOW and not undone <= edits]
        has_been_seen = any(speeds.get(undone | edits) is Speed.RESTORED for undone in slow)
        return self._trial(edits, _PAIRS_TO_PROVE - has_been_seen)

    def _with_shares(self, causes: list[Edits]) -> Proved:
        together = self._confirming(_union(causes))
        if len(causes) == 1:
            self._check_that_a_checkout_is_slow()
            return Proved([(together.edits, None)], together)

        costs = []
        for cause in causes:
            others = [other for other in causes if other is not cause]
            with_only_it = self._trial(_union(others), _PAIRS_TO_PROVE)
            speed = with_only_it.speed(self._slowdown)
            if speed is Speed.RESTORED:  # noise has misled the search
                return self._with_shares(others)
            if speed is not Speed.STILL_SLOW:
                raise NotProved("the timings were too noisy to tell the changed lines apart")
            cost = math.exp(with_only_it.interval.estimate) - math.exp(together.interval.estimate)
            costs.append((together.edits - with_only_it.edits, max(cost, 1e-9)))
        whole = sum(cost for _, cost in costs)
        shares: list[tuple[Edits, float | None]] = [
            (edits, cost / whole) for edits, cost in sorted(costs, key=lambda cause: -cause[1])
        ]
        # What several causes need, such as an import, goes with the first.
        shares[0] = (shares[0][0] | (together.edits - _union([edits for edits, _ in shares])), shares[0][1])
        return Proved(shares, together)

    def _check_that_a_checkout_is_slow(self) -> None:
        """A trial runs in a checkout. If the slowdown is only in the work tree, every trial is fast."""
        has_seen_it = any(trial.speed(self._slowdown) is Speed.STILL_SLOW for trial in self._trials.values())
        if not has_seen_it and self._trial([]).speed(self._slowdown) is not Speed.STILL_SLOW:
            raise NotProved("a fresh copy of the new version didn't show the slowdown")


def _union(causes: Sequence[Edits]) -> Edits:
    return frozenset().union(*causes)


def _closure(edits: Collection[int], needs: Mapping[int, Collection[int]]) -> Edits:
    reached = set(edits)
    waiting = list(edits)
    while waiting:
        new = set(needs[waiting.pop()]) - reached
        reached |= new
        waiting += new
    return frozenset(reached)
