"""The search, given a way to measure: explore, race the contenders, then confirm the pick afresh.

Candidates are measured in heats. In a heat a few of them take turns, each in a fresh process, so that all meet the
same machine. `Ranking` holds what the heats so far say, and `Search` chooses the next heat from it.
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
from pytest_ortperf.tune.space import Candidate, Footprint, Space

# Rounds of the alternating fit in `Ranking.add`.
_SWEEPS = 8

# Costs within one percent count as equal.
_TIE = math.log(1.01)
# A pick that takes fewer cores may be slower by this much. Two processes of one model differ by about as much.
_FOR_FEWER_CORES = math.log(1.03)

# The next five are ratios of a candidate's cost to the leader's.
# An executor's best candidate has its settings varied if it is within this.
_EXPANDED_WITHIN = 1.25
# A thread count that was within this of the best one is also tried with the leader's knobs.
_RETRIED_WITHIN = 1.05
# One short measurement can be off by this, so candidates within it are measured again.
_CONTENDING_WITHIN = 1.15
# A contender within this may yet tie.
_MAY_TIE_WITHIN = 1.03
# The best of each other thread count or executor stays in the race from this far behind, for so many heats.
_RIVAL_WITHIN = 1.35
_HEATS_TO_DISMISS_A_RIVAL = 6

_MOST_EXPANSIONS = 12
# The race has the least number of heats, and up to the most while it has time. That is a share of the time that
# exploring took, or what a time budget leaves.
_LEAST_RACES = 2
_MOST_RACES = 40
_RACE_SHARE = 0.4
# Heats of the pick against the defaults. The least number run even past a time budget.
_LEAST_CONFIRMATIONS = 3
_MOST_CONFIRMATIONS = 9
# The shares of a time budget at which exploring and racing stop.
_EXPLORE_UNTIL = 0.55
_RACE_UNTIL = 0.8

Effort = Literal["glance", "thorough", "fixed"]
"""A short heat, a full one, or the number of calls or seconds that the user has fixed."""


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
    """What the heats so far say about each candidate.

    The machine's speed drifts from heat to heat, so only differences within a heat count. The log of each measured
    cost is taken as the sum of the candidate's level and the heat's offset. Candidates that ran in several heats tie
    those heats together.

    Attributes:
        heats: every heat so far, in order, without the candidates that failed in it.
        failures: why each candidate is out.
        _levels: the log of each candidate's cost, in a heat of the usual speed.
    """

    def __init__(self, latency_limit_ms: float | None = None) -> None:
        self.heats: list[Heat] = []
        self.failures: dict[Candidate, OrtperfError] = {}
        self._limit_ms = latency_limit_ms
        self._levels: dict[Candidate, float] = {}

    def add(self, heat: Heat) -> None:
        """Fit the levels again, with this heat."""
        self.heats.append(heat)
        log_costs = [_log_costs(past_heat) for past_heat in self.heats]

        # A newcomer's first level is set by the known candidates that it ran beside.
        latest = log_costs[-1]
        offsets = [latest[candidate] - self._levels[candidate] for candidate in heat if candidate in self._levels]
        offset = statistics.fmean(offsets) if offsets else 0.0
        levels = {candidate: log_cost - offset for candidate, log_cost in latest.items()} | self._levels

        if len(heat) > 1:  # a heat of one is a fixed measurement, with nothing to be compared to
            for _ in range(_SWEEPS):
                levels = _refitted(levels, log_costs)
        self._levels = levels

    def ranked(self) -> list[Candidate]:
        """Best first. Keeping within the latency limit counts before the cost."""
        alive = [candidate for candidate in self._levels if candidate not in self.failures]
        return sorted(alive, key=lambda candidate: (self.overshoot(candidate), self._levels[candidate]))

    def seen(self, candidate: Candidate) -> list[Observation]:
        return [heat[candidate] for heat in self.heats if candidate in heat]

    def cost_ms(self, candidate: Candidate) -> float:
        return math.exp(self._levels[candidate])

    def is_within(self, ratio: float, candidate: Candidate, leader: Candidate) -> bool:
        return self.cost_ms(candidate) < self.cost_ms(leader) * ratio

    def gap(self, candidate: Candidate, leader: Candidate) -> float:
        """The log of its cost over the leader's."""
        return math.log(self.cost_ms(candidate) / self.cost_ms(leader))

    def margin(self, candidate: Candidate) -> float:
        """Half the 95% interval of the log of its cost, beside the others'. The machine's own drift isn't in it."""
        scores = []
        for heat in self.heats:
            if candidate not in heat:
                continue
            offsets = {runner: log_cost - self._levels[runner] for runner, log_cost in _log_costs(heat).items()}
            own_offset = offsets.pop(candidate)
            offset_of_the_rest = statistics.fmean(offsets.values()) if offsets else 0.0
            scores.append(Score(own_offset - offset_of_the_rest, heat[candidate].deviation))
        interval = rule.interval(scores)
        return interval.high - interval.estimate

    def overshoot(self, candidate: Candidate) -> float:
        """How many times the latency limit its tail is; 1 when it is within."""
        if self._limit_ms is None:
            return 1.0
        return max(1.0, statistics.median_low(seen.tail_ms for seen in self.seen(candidate)) / self._limit_ms)

    def keeps_the_limit_as_well(self, candidate: Candidate, leader: Candidate) -> bool:
        return self.overshoot(candidate) <= self.overshoot(leader)

    def scores(self, candidate: Candidate, opponent: Candidate, since: int = 0) -> list[Score]:
        """The log of its cost over the opponent's, in each heat that held both. `since` is an index of `heats`."""
        scores = []
        for heat in self.heats[since:]:
            if candidate in heat and opponent in heat:
                log_ratio = math.log(heat[candidate].cost_ms / heat[opponent].cost_ms)
                scores.append(Score(log_ratio, max(heat[candidate].deviation, heat[opponent].deviation)))
        return scores

    def versus(
        self, candidate: Candidate, opponent: Candidate, since: int = 0, confidence: float = 0.95
    ) -> Interval | None:
        """The interval of those scores. None with fewer than two."""
        scores = self.scores(candidate, opponent, since)
        return rule.interval(scores, (1 - confidence) / 2) if len(scores) > 1 else None


def _log_costs(heat: Heat) -> dict[Candidate, float]:
    return {candidate: math.log(seen.cost_ms) for candidate, seen in heat.items()}


def _refitted(
    levels: Mapping[Candidate, float], log_costs: Sequence[Mapping[Candidate, float]]
) -> dict[Candidate, float]:
    """One round of the fit: each heat's offset from the levels, and then each level from the offsets."""
    offsets = [
        statistics.fmean(log_cost - levels[candidate] for candidate, log_cost in heat.items()) for heat in log_costs
    ]
    usual_offset = statistics.median(offsets)
    corrected: dict[Candidate, list[float]] = {}
    for heat, offset in zip(log_costs, offsets, strict=True):
        for candidate, log_cost in heat.items():
            corrected.setdefault(candidate, []).append(log_cost - offset + usual_offset)
    return {candidate: middle_mean(values) for candidate, values in corrected.items()}


class Measurer(Protocol):
    most_at_once: int
    """How many candidates can be alive at once."""

    def heat(self, candidates: Sequence[Candidate], effort: Effort) -> Mapping[Candidate, Observation | OrtperfError]:
        """Each in a fresh process, taking turns. An error says why a candidate is out."""

    def now(self) -> float: ...


@dataclass
class Tuning:
    """The result of a search."""

    ranking: Ranking
    defaults: Candidate
    pick: Candidate | None = None
    """What is recommended."""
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
    """Finds the fastest candidate in a space, without measuring all of them.

    1. Explore. Glance at the defaults, the project's settings and a ladder of thread counts. Then, until nothing new
       turns up, take the best of each provider and executor as a centre, and glance at its neighbours. With `fixed`,
       every candidate is measured alone instead.
    2. Race. The leader and those that may still beat it run in thorough heats, until they are told apart or the time
       is up. Of those that then equal the leader, the one with the smallest footprint is the pick.
    3. Confirm. The pick runs against the defaults and the project's settings in fresh heats. It stays the pick only
       if the gate's rule shows that it is worth the change.

    Exploring and racing each stop at their share of a time budget. Ctrl-C ends the search with the best so far.

    Attributes:
        _defaults: the candidate that sets nothing.
        _current: the candidates that the project's settings run today.
        _progress: takes the share of the search that is done, and a few words.
        _ranking: what the heats so far say.
        _tuning: the result, as far as it is known.
        _tried: every candidate that has been put in a heat, including those that failed.
    """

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
        self._space = space
        self._measurer = measurer
        self._defaults = defaults
        self._current = current
        self._fixed = fixed
        self._budget_s = budget_s
        self._progress = progress
        self._ranking = Ranking(latency_limit_ms)
        self._tuning = Tuning(self._ranking, defaults)
        self._tried: list[Candidate] = []
        self._began = measurer.now()

    def run(self) -> Tuning:
        tuning = self._tuning
        first_phase = self._measure_all if self._fixed else self._explore
        try:
            for phase in (first_phase, self._race, self._confirm):
                try:
                    phase()
                except _OutOfTime:
                    tuning.out_of_time = True
        except KeyboardInterrupt:
            tuning.interrupted = True

        if tuning.pick is None or tuning.pick in self._ranking.failures:
            tuning.pick = self._leader()
            tuning.gain = None
            tuning.beats_defaults = False
        return tuning

    # 1. Explore

    def _measure_all(self) -> None:
        candidates = _distinct([self._defaults, *self._current, *self._space.everything()])
        for index, candidate in enumerate(candidates):
            self._say(0.7 * index / len(candidates), "measuring")
            self._heat([candidate], "fixed", _RACE_UNTIL)

    def _explore(self) -> None:
        self._glance_at([self._defaults, *self._current, *self._space.seeds()], share_done=0.05)
        for step in range(_MOST_EXPANSIONS):
            self._glance_at(self._second_looks(), share_done=0.6 - 0.5 / (step + 1))

            untried = []
            for centre in self._centres():
                untried += self._space.neighbours(centre, self._tried)
            if not untried:
                untried = [candidate for candidate in self._with_the_leaders_knobs() if candidate not in self._tried]
            if not untried:
                return
            self._glance_at(untried, share_done=0.6 - 0.5 / (step + 1.5))

    def _glance_at(self, candidates: Sequence[Candidate], share_done: float, until: float = _EXPLORE_UNTIL) -> None:
        """The best so far runs in every heat, which ties the heats together."""
        waiting = _distinct(candidates)
        while waiting:
            self._say(share_done, "exploring")
            anchor = self._ranking.ranked()[:1]
            room = self._measurer.most_at_once - len(anchor)
            self._heat([*anchor, *waiting[:room]], "glance", until)
            waiting = waiting[room:]

    def _second_looks(self) -> list[Candidate]:
        """Those near the best that ran only once. One look can be unlucky, and a wrong centre wastes an expansion."""
        ranking = self._ranking
        ranked = ranking.ranked()
        near = [
            candidate
            for candidate in ranked[1:]
            if ranking.is_within(_CONTENDING_WITHIN, candidate, ranked[0]) and ranking.overshoot(candidate) < 2
        ]
        room = self._measurer.most_at_once - 1
        return [candidate for candidate in near[:room] if len(ranking.seen(candidate)) < 2]

    def _centres(self) -> list[Candidate]:
        """Each provider's best, since one option can double its speed; and each executor's, if it is close."""
        ranked = [candidate for candidate in self._eligible() if candidate != self._defaults]
        centres: list[Candidate] = []
        for candidate in ranked:
            if self._ranking.is_within(_EXPANDED_WITHIN, candidate, ranked[0]):
                has_a_centre = any(centre.family == candidate.family for centre in centres)
            else:
                has_a_centre = any(centre.runs_on == candidate.runs_on for centre in centres)
            if not has_a_centre:
                centres.append(candidate)
        # Don't chase a twin that leads by less than the noise: its neighbours are the last centre's over again.
        return [self._plainest_equal(centre, ranked) for centre in centres]

    def _with_the_leaders_knobs(self) -> list[Candidate]:
        """The thread counts that ran as well as the best before any knob was turned, with the leader's knobs."""
        ranked = self._eligible()
        if not ranked:
            return []
        leader = self._plainest_equal(ranked[0], ranked)
        plainer = [
            candidate
            for candidate in ranked
            if candidate != self._defaults
            and candidate.family == leader.family
            and len(candidate.knobs) < len(leader.knobs)
        ]
        if not plainer:
            return []

        fewest_knobs = min(len(candidate.knobs) for candidate in plainer)
        plainest = [candidate for candidate in plainer if len(candidate.knobs) == fewest_knobs]
        with_knobs = [
            replace(candidate, knobs=leader.knobs)
            for candidate in plainest[:3]
            if self._ranking.is_within(_RETRIED_WITHIN, candidate, plainest[0])
        ]
        return list(filter(self._space.applies, with_knobs))

    # 2. Race

    def _race(self) -> None:
        try:
            began = self._measurer.now()
            explored_s = began - self._began
            race_s = self._budget_s * _RACE_UNTIL - explored_s if self._budget_s else explored_s * _RACE_SHARE
            for step in range(_MOST_RACES):
                # The race is run when its heats or its time are used up, but not before the least number of heats.
                time_used = (self._measurer.now() - began) / race_s if race_s > 0 else 1
                race_run = min(step / _LEAST_RACES, max(step / _MOST_RACES, time_used))
                share_done = 0.7 + 0.15 * race_run
                if step > 0 and not self._fixed:
                    self._explore_around_the_leader(share_done)

                # The field narrows as the race goes on.
                most_at_once = self._measurer.most_at_once
                places = min(most_at_once, max(3, most_at_once - int(4 * race_run)))
                contenders = self._contenders()[:places]
                if len(contenders) < 2 or race_run >= 1:
                    break
                self._say(share_done, f"racing {len(contenders)}")
                self._heat(contenders, "thorough", _RACE_UNTIL)
        finally:
            self._choose()

    def _explore_around_the_leader(self, share_done: float) -> None:
        """A new leader may have settings that nobody has turned."""
        ranked = self._eligible()
        if ranked and ranked[0] != self._defaults:
            centre = self._plainest_equal(ranked[0], ranked)
            self._glance_at(self._space.neighbours(centre, self._tried), share_done, _RACE_UNTIL)

    def _contenders(self) -> list[Candidate]:
        """Those that deserve a place in the next heat, the most deserving first."""
        ranked = self._eligible()
        if not ranked:
            return []
        leader, *behind = ranked
        contenders = [leader, *(candidate for candidate in behind if self._may_still_win(candidate, leader))]

        # The lightest that may tie gets a place before the rest, or it could never show that it does.
        may_tie = [candidate for candidate in contenders if self._ranking.is_within(_MAY_TIE_WITHIN, candidate, leader)]
        lightest = min(may_tie, key=self._footprint)
        return _distinct([leader, *self._rivals(ranked)[:2], lightest, *contenders])

    def _may_still_win(self, candidate: Candidate, leader: Candidate) -> bool:
        """It is near, and not yet shown to be slower, or to be no faster by enough to matter."""
        ranking = self._ranking
        if not ranking.is_within(_CONTENDING_WITHIN, candidate, leader):
            return False
        if not ranking.keeps_the_limit_as_well(candidate, leader):
            return False
        behind = ranking.versus(candidate, leader, confidence=0.9)
        if behind is None:
            return True
        if behind.low > 0:
            return False
        may_be_faster = behind.low <= -2 * _TIE
        return may_be_faster or self._footprint(candidate) < self._footprint(leader)

    def _rivals(self, ranked: Sequence[Candidate]) -> list[Candidate]:
        """The best of each other way to use the cores. Which way wins can change with the machine's load."""
        ranking = self._ranking
        leader = ranked[0]
        best_of_each_way: dict[object, Candidate] = {}
        for candidate in ranked:
            if candidate != self._defaults:
                best_of_each_way.setdefault(candidate.use_of_cores, candidate)

        rivals = []
        for candidate in best_of_each_way.values():
            if candidate == leader or len(ranking.seen(candidate)) >= _HEATS_TO_DISMISS_A_RIVAL:
                continue
            is_near = ranking.is_within(_RIVAL_WITHIN, candidate, leader)
            if is_near and ranking.keeps_the_limit_as_well(candidate, leader):
                behind = ranking.versus(candidate, leader, confidence=0.99)
                is_surely_slower = behind is not None and behind.low > 0
                if not is_surely_slower:
                    rivals.append(candidate)
        return rivals

    def _choose(self) -> None:
        """Set the pick, and those that tie with it."""
        ranking = self._ranking
        ranked = self._eligible()
        if not ranked:
            return
        leader = ranked[0]
        equal = [leader]
        tied = [leader]  # the equal, and those near that can't be told from the leader
        for candidate in ranked[1:]:
            if len(ranking.seen(candidate)) < 2 or not ranking.keeps_the_limit_as_well(candidate, leader):
                continue
            gap = ranking.gap(candidate, leader)
            behind = ranking.versus(candidate, leader)
            may_be_as_fast = behind is not None and behind.low <= 0
            if gap < _TIE:
                equal.append(candidate)
                tied.append(candidate)
            elif may_be_as_fast and gap < 5 * _TIE:
                tied.append(candidate)

        # A setting that leads by less than the noise hasn't earned its place.
        pick = self._plainest_equal(min(equal, key=self._footprint), ranked)
        self._tuning.pick = pick
        self._tuning.ties = [candidate for candidate in tied if candidate != pick]

    # 3. Confirm

    def _confirm(self) -> None:
        """The pick was picked for having done well, so only fresh heats can show that it is worth a change."""
        tuning = self._tuning
        ranking = self._ranking
        pick = tuning.pick
        if pick is None:
            return

        # Throughput is compared at the same number of callers, which is the application's choice and no setting.
        tuning.defaults = replace(self._defaults, callers=pick.callers)
        incumbents = [tuning.defaults]
        best_current = next((candidate for candidate in ranking.ranked() if candidate in self._current), None)
        if best_current:
            tuning.current = replace(best_current, callers=pick.callers)
            incumbents.append(tuning.current)
        incumbents = [incumbent for incumbent in _distinct(incumbents) if incumbent != pick]

        since = len(ranking.heats)
        if incumbents:
            self._run_confirmations(pick, incumbents, since)

        best = pick
        for incumbent in incumbents:
            will_do = incumbent in self._eligible() and ranking.keeps_the_limit_as_well(incumbent, best)
            if will_do and self._replaces(best, incumbent, since).state is not State.PASSED:
                best = incumbent
        if best != pick:
            tuning.pick = best
            tuning.unconfirmed = pick
            tuning.ties = []

        if best != tuning.defaults:
            tuning.gain = ranking.versus(best, tuning.defaults, since)
            decision = rule.decide_a_gain(ranking.scores(best, tuning.defaults, since), -_TIE)
            tuning.beats_defaults = decision.state is State.PASSED
        if tuning.current and tuning.current != best:
            tuning.gain_over_current = ranking.versus(best, tuning.current, since)

    def _run_confirmations(self, pick: Candidate, incumbents: Sequence[Candidate], since: int) -> None:
        """Run heats until the rule has decided about each incumbent."""
        failures = self._ranking.failures
        for step in range(1, _MOST_CONFIRMATIONS + 1):
            self._say(0.85 + 0.15 * step / _MOST_CONFIRMATIONS, "confirming")
            until = math.inf if step <= _LEAST_CONFIRMATIONS else 1.0
            try:
                self._heat([pick, *incumbents], "thorough", until)
            except _OutOfTime:
                self._tuning.out_of_time = True
                return
            if pick in failures:
                return
            alive = [incumbent for incumbent in incumbents if incumbent not in failures]
            is_open = any(self._replaces(pick, incumbent, since).pairs_to_go for incumbent in alive)
            if step >= _LEAST_CONFIRMATIONS and not is_open:
                return

    def _replaces(self, candidate: Candidate, incumbent: Candidate, since: int) -> rule.Decision:
        """It must be faster; or as fast, if it leaves cores or a device free."""
        is_lighter = self._footprint(candidate).hardware < self._footprint(incumbent).hardware
        limit = _FOR_FEWER_CORES if is_lighter else -_TIE
        return rule.decide_a_gain(self._ranking.scores(candidate, incumbent, since), limit)

    # For every phase

    def _heat(self, candidates: Sequence[Candidate], effort: Effort, until: float) -> None:
        """Raises _OutOfTime once the share `until` of the time budget is spent, if there is something to recommend."""
        if self._budget_s and self._eligible():
            if self._measurer.now() - self._began > self._budget_s * until:
                raise _OutOfTime
        alive = [candidate for candidate in _distinct(candidates) if candidate not in self._ranking.failures]
        self._tried += [candidate for candidate in alive if candidate not in self._tried]

        observed = {}
        for candidate, result in self._measurer.heat(alive, effort).items():
            if isinstance(result, OrtperfError):
                self._ranking.failures[candidate] = result
            else:
                observed[candidate] = result
        if observed:
            self._ranking.add(observed)

    def _eligible(self) -> list[Candidate]:
        """Those that may be recommended, best first."""
        return [candidate for candidate in self._ranking.ranked() if self._space.allows(candidate)]

    def _leader(self) -> Candidate | None:
        return next(iter(self._eligible()), None)

    def _plainest_equal(self, centre: Candidate, ranked: Sequence[Candidate]) -> Candidate:
        """Of those that use the cores as it does and are about as fast, the one with the fewest knobs."""
        equals = [
            candidate
            for candidate in ranked
            if candidate.use_of_cores == centre.use_of_cores
            and self._ranking.keeps_the_limit_as_well(candidate, centre)
            and self._ranking.gap(candidate, centre) < 2 * _TIE
        ]
        return min(equals, key=lambda candidate: len(candidate.knobs))

    def _footprint(self, candidate: Candidate) -> Footprint:
        return candidate.footprint(self._space.cores)

    def _say(self, share_done: float, doing: str) -> None:
        text = f"{doing}, {len(self._tried)} tried"
        leader = self._leader()
        if leader:
            text += f", best {leader.name}"
        self._progress(share_done, text)


def _distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    return list(dict.fromkeys(candidates))
