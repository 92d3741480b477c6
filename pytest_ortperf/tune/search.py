"""The search, given a way to measure: explore, race the contenders, then confirm the pick afresh.

Candidates are measured in heats. In a heat a few of them take turns, each in a fresh process, so that all meet the
same machine.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from pytest_ortperf.domain.checks import State
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.statistics import Interval, Score, middle_mean
from pytest_ortperf.judge import rule
from pytest_ortperf.tune.space import Candidate, Space

# What the heats so far say about each candidate.


# Rounds of the alternating fit in `add`.
_SWEEPS = 8


@dataclass(frozen=True)
class Observation:
    cost_ms: float
    """The objective, as a time: less is better."""
    times_ms: list[float] = field(default_factory=list)
    tail_ms: float = 0.0
    """What is held against the latency limit."""
    deviation: float = 0.02
    """What is expected of the log of its cost over another's in the same heat."""


Heat = Mapping[Candidate, Observation]


class Ranking:
    """Candidates in one heat met the same machine, so only differences within a heat count."""

    def __init__(self, latency_limit_ms: float | None = None) -> None:
        self.heats: list[Heat] = []
        self.failures: dict[Candidate, OrtperfError] = {}
        self._limit_ms = latency_limit_ms
        self._levels: dict[Candidate, float] = {}

    def add(self, heat: Heat) -> None:
        """Fits log cost = the candidate's level + the heat's, by alternating robust means."""
        self.heats.append(heat)
        logs = [{candidate: math.log(seen.cost_ms) for candidate, seen in one.items()} for one in self.heats]
        known = [logs[-1][candidate] - self._levels[candidate] for candidate in heat if candidate in self._levels]
        offset = statistics.fmean(known) if known else 0.0
        levels = {candidate: value - offset for candidate, value in logs[-1].items()} | self._levels
        # Heats of one are fixed measurements, with nothing to be compared to.
        for _ in range(_SWEEPS if len(heat) > 1 else 0):
            offsets = [statistics.fmean(value - levels[candidate] for candidate, value in one.items()) for one in logs]
            centre = statistics.median(offsets)
            residuals: dict[Candidate, list[float]] = {}
            for one, offset in zip(logs, offsets, strict=True):
                for candidate, value in one.items():
                    residuals.setdefault(candidate, []).append(value - offset + centre)
            levels = {candidate: middle_mean(values) for candidate, values in residuals.items()}
        self._levels = levels

    def seen(self, candidate: Candidate) -> list[Observation]:
        return [heat[candidate] for heat in self.heats if candidate in heat]

    def cost_ms(self, candidate: Candidate) -> float:
        return math.exp(self._levels[candidate])

    def margin(self, candidate: Candidate) -> float:
        """Half the 95% interval of the log of its cost, beside the others'. The machine's own drift isn't in it."""
        scores = []
        for heat in (heat for heat in self.heats if candidate in heat):
            off = {one: math.log(seen.cost_ms) - self._levels[one] for one, seen in heat.items()}
            scores.append(Score(off.pop(candidate) - statistics.fmean(off.values() or [0]), heat[candidate].deviation))
        found = rule.interval(scores)
        return found.high - found.estimate

    def overshoot(self, candidate: Candidate) -> float:
        """How many times the latency limit its tail is; 1 when it is within."""
        if self._limit_ms is None:
            return 1.0
        return max(1.0, statistics.median_low(seen.tail_ms for seen in self.seen(candidate)) / self._limit_ms)

    def ranked(self) -> list[Candidate]:
        alive = [candidate for candidate in self._levels if candidate not in self.failures]
        return sorted(alive, key=lambda candidate: (self.overshoot(candidate), self._levels[candidate]))

    def scores(self, one: Candidate, other: Candidate, since: int = 0) -> list[Score]:
        """The log of `one`'s cost over `other`'s, in each heat that held both."""
        return [
            Score(math.log(heat[one].cost_ms / heat[other].cost_ms), max(heat[one].deviation, heat[other].deviation))
            for heat in self.heats[since:]
            if one in heat and other in heat
        ]

    def versus(self, one: Candidate, other: Candidate, since: int = 0, confidence: float = 0.95) -> Interval | None:
        """None with fewer than two such heats."""
        scores = self.scores(one, other, since)
        return rule.interval(scores, (1 - confidence) / 2) if len(scores) > 1 else None


# The search, given a way to measure: explore, race the contenders, then confirm the pick afresh.
#
# Candidates are measured in heats. In a heat a few of them take turns, each in a fresh process, so that all meet the
# same machine.


Effort = Literal["glance", "thorough", "fixed"]
# An executor's best candidate has its settings varied if its cost is within this ratio of the leader's.
_EXPANDED_WITHIN = 1.25
# One short measurement can be off by this ratio, so candidates within it are measured again.
_CONTENDING_WITHIN = 1.15
# Costs within one percent count as equal.
_TIE = math.log(1.01)
_MOST_EXPANSIONS = 12
# The best of each other thread count or executor stays in the race from this far behind, for so many heats.
_RIVAL_WITHIN = 1.35
_HEATS_TO_DISMISS_A_RIVAL = 6
# The race has the first number of heats, and up to the second while it has time. That is a share of the time that
# exploring took, or what a time budget leaves.
_RACES = (2, 40)
_RACE_SHARE = 0.4
# The least and the most heats of the pick against the defaults. The least run even past a time budget.
_CONFIRMATIONS = (3, 9)
# A pick that takes fewer cores may be slower by this much. Two processes of one model differ by about as much.
_FOR_FEWER_CORES = math.log(1.03)
# The shares of a time budget at which exploring and racing stop.
_EXPLORE_UNTIL, _RACE_UNTIL = 0.55, 0.8


class Measurer(Protocol):
    most_at_once: int
    """How many candidates can be alive at once."""

    def heat(self, candidates: Sequence[Candidate], effort: Effort) -> Mapping[Candidate, Observation | OrtperfError]:
        """Each in a fresh process, taking turns. An error says why a candidate is out."""

    def now(self) -> float: ...


@dataclass
class Tuning:
    ranking: Ranking
    defaults: Candidate
    pick: Candidate | None = None
    ties: list[Candidate] = field(default_factory=list)
    gain: Interval | None = None
    """The log of the pick's cost over the defaults', from heats that had no part in picking it."""
    beats_defaults: bool = False
    """The gate's rule has confirmed that gain."""
    current: Candidate | None = None
    """The best of what the project's settings run today."""
    gain_over_current: Interval | None = None
    unconfirmed: Candidate | None = None
    """It led the search, and fresh heats didn't show that it is worth a change."""
    out_of_time: bool = False
    interrupted: bool = False


class _OutOfTime(Exception):
    pass


class Search:
    def __init__(
        self,
        space: Space,
        measurer: Measurer,
        defaults: Candidate,
        *,
        current: Sequence[Candidate] = (),
        fixed: bool = False,
        budget_s: float | None = None,
        latency_limit_ms: float | None = None,
        progress: Callable[[float, str], None] = lambda share, text: None,
    ) -> None:
        self._space, self._measurer, self._defaults = space, measurer, defaults
        self._current, self._fixed, self._budget_s, self._progress = current, fixed, budget_s, progress
        self._ranking = Ranking(latency_limit_ms)
        self._tuning = Tuning(self._ranking, defaults)
        self._tried: list[Candidate] = []
        self._began = measurer.now()

    def run(self) -> Tuning:
        tuning = self._tuning
        try:
            for phase in (self._measure_all if self._fixed else self._explore, self._race, self._confirm):
                try:
                    phase()
                except _OutOfTime:
                    tuning.out_of_time = True
        except KeyboardInterrupt:
            tuning.interrupted = True
        if tuning.pick is None or tuning.pick in self._ranking.failures:
            tuning.pick, tuning.gain, tuning.beats_defaults = next(iter(self._eligible()), None), None, False
        return tuning

    def _eligible(self) -> list[Candidate]:
        return [one for one in self._ranking.ranked() if self._space.allows(one)]

    def _heat(self, candidates: Sequence[Candidate], effort: Effort, until: float) -> None:
        if self._budget_s and self._eligible() and self._measurer.now() - self._began > self._budget_s * until:
            raise _OutOfTime
        alive = [one for one in dict.fromkeys(candidates) if one not in self._ranking.failures]
        self._tried += [one for one in alive if one not in self._tried]
        results = self._measurer.heat(alive, effort)
        self._ranking.failures |= {one: result for one, result in results.items() if isinstance(result, OrtperfError)}
        if observed := {one: result for one, result in results.items() if not isinstance(result, OrtperfError)}:
            self._ranking.add(observed)

    def _say(self, share: float, doing: str) -> None:
        leader = next(iter(self._eligible()), None)
        self._progress(share, f"{doing}, {len(self._tried)} tried" + (f", best {leader.name}" if leader else ""))

    def _glance_at(self, newcomers: Sequence[Candidate], share: float, until: float = _EXPLORE_UNTIL) -> None:
        """The leader runs in every heat, which ties the heats together."""
        waiting = list(newcomers)
        while waiting:
            self._say(share, "exploring")
            anchor = self._ranking.ranked()[:1]
            room = self._measurer.most_at_once - len(anchor)
            self._heat([*anchor, *waiting[:room]], "glance", until)
            waiting = waiting[room:]

    def _measure_all(self) -> None:
        candidates = list(dict.fromkeys([self._defaults, *self._current, *self._space.everything()]))
        for index, candidate in enumerate(candidates):
            self._say(0.7 * index / len(candidates), "measuring")
            self._heat([candidate], "fixed", _RACE_UNTIL)

    def _explore(self) -> None:
        self._glance_at(list(dict.fromkeys([self._defaults, *self._current, *self._space.seeds()])), 0.05)
        for step in range(_MOST_EXPANSIONS):
            # One look can be unlucky, and a wrong centre would waste a whole expansion.
            self._glance_at(
                [one for one in self._second_looks() if len(self._ranking.seen(one)) < 2], 0.6 - 0.5 / (step + 1)
            )
            fresh = [one for centre in self._centres() for one in self._space.neighbours(centre, self._tried)]
            fresh = fresh or [one for one in self._transplants() if one not in self._tried]
            if not fresh:
                return
            self._glance_at(list(dict.fromkeys(fresh)), 0.6 - 0.5 / (step + 1.5))

    def _transplants(self) -> list[Candidate]:
        """The best knobs, on the thread counts that ran as well as the best before its knobs were turned."""
        ranking, ranked = self._ranking, self._eligible()
        leader = self._plainest_equal(ranked[0], ranked) if ranked else self._defaults
        plain = [one for one in ranked if one.family == leader.family and len(one.knobs) < len(leader.knobs)]
        plain = [one for one in plain if one != self._defaults]
        plain = [one for one in plain if len(one.knobs) == min(len(other.knobs) for other in plain)]
        near = [one for one in plain[:3] if ranking.cost_ms(one) < ranking.cost_ms(plain[0]) * 1.05]
        return list(filter(self._space.applies, (replace(one, knobs=leader.knobs) for one in near)))

    def _second_looks(self) -> list[Candidate]:
        ranking, ranked = self._ranking, self._ranking.ranked()
        near = [one for one in ranked[1:] if ranking.cost_ms(one) < ranking.cost_ms(ranked[0]) * _CONTENDING_WITHIN]
        return [one for one in near if ranking.overshoot(one) < 2][: self._measurer.most_at_once - 1]

    def _centres(self) -> list[Candidate]:
        """Each provider's best, since one option can double its speed; and each executor's, if it is close."""
        ranking = self._ranking
        ranked = [one for one in self._eligible() if one != self._defaults]
        centres: list[Candidate] = []
        for candidate in ranked:
            is_close = ranking.cost_ms(candidate) < ranking.cost_ms(ranked[0]) * _EXPANDED_WITHIN
            scope = 3 if is_close else 2
            if all(candidate.family[:scope] != centre.family[:scope] for centre in centres):
                centres.append(candidate)
        # Don't chase a twin that leads by less than the noise: its neighbours are the last centre's over again.
        return [self._plainest_equal(centre, ranked) for centre in centres]

    def _plainest_equal(self, centre: Candidate, ranked: Sequence[Candidate]) -> Candidate:
        ranking = self._ranking
        equals = [
            one
            for one in ranked
            if (one.family, one.threads, one.callers) == (centre.family, centre.threads, centre.callers)
            and ranking.overshoot(one) <= ranking.overshoot(centre)
            and math.log(ranking.cost_ms(one) / ranking.cost_ms(centre)) < 2 * _TIE
        ]
        return min(equals, key=lambda one: len(one.knobs))

    def _contenders(self) -> list[Candidate]:
        """The leader, and those not yet shown to be slower, or to be no faster by enough to matter."""
        ranking, ranked = self._ranking, self._eligible()
        contenders = ranked[:1]
        for one in ranked[1:]:
            behind = ranking.versus(one, ranked[0], confidence=0.9)
            is_near = ranking.cost_ms(one) < ranking.cost_ms(ranked[0]) * _CONTENDING_WITHIN
            is_cheaper = one.cost(self._space.cores) < ranked[0].cost(self._space.cores)
            is_settled = behind is not None and (behind.low > 0 or (behind.low > -2 * _TIE and not is_cheaper))
            if is_near and not is_settled and ranking.overshoot(one) <= ranking.overshoot(ranked[0]):
                contenders.append(one)
        # The cheapest that may tie gets a place before the rest, or it could never show that it does.
        close = [one for one in contenders if ranking.cost_ms(one) < ranking.cost_ms(ranked[0]) * 1.03]
        cheapest = sorted(close, key=lambda one: one.cost(self._space.cores))[:1]
        return list(dict.fromkeys([*contenders[:1], *self._rivals()[:2], *cheapest, *contenders]))

    def _rivals(self) -> list[Candidate]:
        """The best of each other way to use the cores. Which way wins can change with the machine's load."""
        ranking, ranked = self._ranking, self._eligible()
        best = {(one.family, one.threads, one.callers): one for one in reversed(ranked) if one != self._defaults}
        return [
            one
            for one in ranked[1:]
            if one in best.values()
            and ranking.cost_ms(one) < ranking.cost_ms(ranked[0]) * _RIVAL_WITHIN
            and ranking.overshoot(one) <= ranking.overshoot(ranked[0])
            and len(ranking.seen(one)) < _HEATS_TO_DISMISS_A_RIVAL
            and not ((behind := ranking.versus(one, ranked[0], confidence=0.99)) and behind.low > 0)
        ]

    def _race(self) -> None:
        try:
            began = self._measurer.now()
            explored_s = began - self._began
            race_s = self._budget_s * _RACE_UNTIL - explored_s if self._budget_s else explored_s * _RACE_SHARE
            for step in range(_RACES[1]):
                spent = (self._measurer.now() - began) / race_s if race_s > 0 else 1
                done = min(step / _RACES[0], max(step / _RACES[1], spent))
                if (
                    step
                    and not self._fixed
                    and (leader := next(iter(self._eligible()), self._defaults)) != self._defaults
                ):
                    # A new leader may have settings that nobody has turned.
                    centre = self._plainest_equal(leader, self._eligible())
                    self._glance_at(self._space.neighbours(centre, self._tried), 0.7 + 0.15 * done, _RACE_UNTIL)
                # The field narrows as the race goes on.
                contenders = self._contenders()[: max(3, self._measurer.most_at_once - int(4 * done))][
                    : self._measurer.most_at_once
                ]
                if len(contenders) < 2 or done >= 1:
                    break
                self._say(0.7 + 0.15 * done, f"racing {len(contenders)}")
                self._heat(contenders, "thorough", _RACE_UNTIL)
        finally:
            self._choose()

    def _choose(self) -> None:
        ranking, ranked = self._ranking, self._eligible()
        tied, equal = ranked[:1], ranked[:1]
        for one in ranked[1:]:
            behind = ranking.versus(one, ranked[0])
            if len(ranking.seen(one)) > 1 and ranking.overshoot(one) <= ranking.overshoot(ranked[0]):
                gap = math.log(ranking.cost_ms(one) / ranking.cost_ms(ranked[0]))
                tied += [one] if (behind and behind.low <= 0 and gap < 5 * _TIE) or gap < _TIE else []
                equal += [one] if gap < _TIE else []
        pick = min(equal, key=lambda one: one.cost(self._space.cores), default=None)
        # A setting that leads by less than the noise hasn't earned its place.
        pick = pick and self._plainest_equal(pick, ranked)
        self._tuning.pick, self._tuning.ties = pick, [one for one in tied if one != pick]

    def _confirm(self) -> None:
        """The pick was picked for having done well, so only fresh heats can show that it is worth a change."""
        tuning, ranking, since = self._tuning, self._ranking, len(self._ranking.heats)
        if (pick := tuning.pick) is None:
            return
        # Throughput is compared at the same number of callers, which is the application's choice and no setting.
        defaults = tuning.defaults = replace(self._defaults, callers=pick.callers)
        current = next((replace(one, callers=pick.callers) for one in ranking.ranked() if one in self._current), None)
        tuning.current = current
        others = [one for one in dict.fromkeys((defaults, current)) if one and one != pick]
        for step in range(1, _CONFIRMATIONS[1] + 1) if others else ():
            self._say(0.85 + 0.15 * step / _CONFIRMATIONS[1], "confirming")
            try:
                self._heat([pick, *others], "thorough", math.inf if step <= _CONFIRMATIONS[0] else 1.0)
            except _OutOfTime:
                tuning.out_of_time = True
                break
            is_open = any(self._replaces(pick, one, since).pairs_to_go for one in others if one not in ranking.failures)
            if pick in ranking.failures or (step >= _CONFIRMATIONS[0] and not is_open):
                break
        best = pick
        for other in others:
            will_do = other in self._eligible() and ranking.overshoot(other) <= ranking.overshoot(best)
            if will_do and self._replaces(best, other, since).state is not State.PASSED:
                best = other
        if best != pick:
            tuning.pick, tuning.unconfirmed, tuning.ties = best, pick, []
        if best != defaults:
            tuning.gain = ranking.versus(best, defaults, since)
            tuning.beats_defaults = (
                rule.decide_a_gain(ranking.scores(best, defaults, since), -_TIE).state is State.PASSED
            )
        if current and current != best:
            tuning.gain_over_current = ranking.versus(best, current, since)

    def _replaces(self, one: Candidate, other: Candidate, since: int) -> rule.Decision:
        """It must be faster; or as fast, if it leaves cores or a device free."""
        is_lighter = one.cost(self._space.cores)[:2] < other.cost(self._space.cores)[:2]
        return rule.decide_a_gain(self._ranking.scores(one, other, since), _FOR_FEWER_CORES if is_lighter else -_TIE)
