"""The search, given a way to measure: explore, race the contenders, then confirm the pick afresh."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.statistics import Interval
from pytest_ortperf.tune.final import LEAST_HEATS, MOST_HEATS, Final
from pytest_ortperf.tune.ranking import TIE, Observation, Ranking
from pytest_ortperf.tune.space import REFERENCE, Candidate, Footprint, Space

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

# A file that doesn't lead has each setting varied once, if its best candidate is within this. All borrow the leader's.
_FILE_CONTENDING_WITHIN = 1.5

_MOST_EXPANSIONS = 12
# Heats of each file's best candidate, which give the table of files its intervals.
_HEATS_OF_THE_FILES = 3
# Heats of a configuration that is only measured again.
_HEATS_TO_MEASURE = 5
# The race has the least number of heats, and up to the most while it has time. That is a share of the time that
# exploring took but at least some seconds, or what a time budget leaves.
_LEAST_RACES = 2
_MOST_RACES = 40
_RACE_SHARE = 0.4
_LEAST_RACE_S = 5.0
# The shares of a time budget at which exploring and racing stop.
_EXPLORE_UNTIL = 0.55
_RACE_UNTIL = 0.8

Effort = Literal["glance", "thorough", "fixed"]
"""A short heat, a full one, or the number of calls or seconds that the user has fixed."""


class Measurer(Protocol):
    most_at_once: int
    """How many candidates can be alive at once."""

    def heat(self, candidates: Sequence[Candidate], effort: Effort) -> Mapping[Candidate, Observation | OrtperfError]:
        """Each in a fresh process, taking turns. An error says why a candidate is out."""

    def last_fault(self, candidate: Candidate) -> OrtperfError | None:
        """Judge its own quality, if it has only had that of a like candidate so far."""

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
    best_of_files: dict[str, Candidate] = field(default_factory=dict)
    """For each file that ran, whatever its quality."""
    gain_over_reference: Interval | None = None
    """Over the reference's best, if the pick is of another file."""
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
       every candidate is measured alone instead. With several files, `more_models` may add some after the first
       glance, and each file's best then runs against the others'.
    2. Race. The leader and those that may still beat it run in thorough heats, until they are told apart or the time
       is up. Of those that then equal the leader, the one with the smallest footprint is the pick.
    3. Confirm. The pick runs in fresh heats against plainer candidates, the defaults, the project's settings and the
       reference's best. `Final` says which of them is recommended.

    Exploring and racing each stop at their share of a time budget. Ctrl-C ends the search with the best so far.

    Attributes:
        _defaults: the candidate that sets nothing.
        _current: the candidates that the project's settings run today.
        _more_models: given the ranking, makes further files. It returns them as `Space.models` has them.
        _progress: takes the share of the search that is done, and a few words.
        _ranking: what the heats so far say.
        _tuning: the result, as far as it is known.
        _tried: every candidate that has been put in a heat, including those that failed.
        _expanded: the centres whose neighbours have been tried.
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
        more_models: Callable[[Ranking], Mapping[str, bool]] = lambda ranking: {},
        progress: Callable[[float, str], None] = lambda share, text: None,
    ) -> None:
        self._space = space
        self._measurer = measurer
        self._defaults = defaults
        self._current = current
        self._fixed = fixed
        self._budget_s = budget_s
        self._more_models = more_models
        self._making_s = 0.0
        self._progress = progress
        self._ranking = Ranking(latency_limit_ms)
        self._tuning = Tuning(self._ranking, defaults)
        self._tried: list[Candidate] = []
        self._expanded: set[Candidate] = set()
        self._began = measurer.now()

    def run(self) -> Tuning:
        tuning = self._tuning
        first_phase = self._measure_all if self._fixed else self._explore
        try:
            for phase in (first_phase, self._compare_the_files, self._race, self._confirm):
                try:
                    phase()
                except _OutOfTime:
                    tuning.out_of_time = True
        except KeyboardInterrupt:
            tuning.interrupted = True

        # A search that ended early hasn't checked its pick.
        while self._leader() and not (tuning.pick in self._eligible() and tuning.pick and self._is_sound(tuning.pick)):
            tuning.pick = self._leader()
            tuning.gain = None
            tuning.gain_over_reference = None
            tuning.beats_defaults = False
        if tuning.pick in self._ranking.failures:
            tuning.pick = None
        tuning.best_of_files = self._best_of_files()
        if tuning.pick:
            tuning.best_of_files[tuning.pick.model] = tuning.pick
        return tuning

    def measure_only(self) -> Tuning:
        """Time the candidates that the flags name, beside the defaults. Nothing is picked."""
        candidates = self._space.named()
        self._tuning.defaults = replace(self._defaults, callers=min(self._space.callers))
        try:
            for _ in range(_HEATS_TO_MEASURE):
                self._against(self._tuning.defaults, candidates, math.inf)
        except KeyboardInterrupt:
            self._tuning.interrupted = True
        return self._tuning

    # 1. Explore

    def _measure_all(self) -> None:
        candidates = _distinct([self._defaults, *self._current, *self._space.everything()])
        for index, candidate in enumerate(candidates):
            self._say(0.7 * index / len(candidates), "measuring")
            self._heat([candidate], "fixed", _RACE_UNTIL)
        for candidate in self._add_models():
            self._heat([candidate], "fixed", _RACE_UNTIL)

    def _explore(self) -> None:
        self._glance_at_seeds([self._defaults, *self._current], self._space.seeds(), share_done=0.05)
        self._glance_at_seeds([], self._add_models(), share_done=0.1)
        for step in range(_MOST_EXPANSIONS):
            self._glance_at(self._second_looks(), share_done=0.6 - 0.5 / (step + 1))

            untried = []
            for centre in self._centres():
                self._expanded.add(centre)
                untried += self._space.neighbours(centre, self._tried)
            if not untried:
                borrowed = [*self._with_the_leaders_knobs(), *self._with_the_leaders_settings()]
                untried = [candidate for candidate in borrowed if candidate not in self._tried]
            if not untried:
                return
            self._glance_at(untried, share_done=0.6 - 0.5 / (step + 1.5))

    def _glance_at_seeds(self, first: Sequence[Candidate], seeds: Sequence[Candidate], share_done: float) -> None:
        """Of several files, each is timed once on each provider, however short a time budget is."""
        if len(self._space.models) > 1:
            with_most_threads = {seed.runs_on: seed for seed in seeds if not seed.inter_threads}
            self._glance_at([*first, *with_most_threads.values()], share_done, until=math.inf)
        self._glance_at([candidate for candidate in (*first, *seeds) if candidate not in self._tried], share_done)

    def _add_models(self) -> list[Candidate]:
        """Returns the candidates to start the new ones from."""
        began = self._measurer.now()
        added = self._more_models(self._ranking)
        self._making_s = self._measurer.now() - began
        self._space = replace(self._space, models={**self._space.models, **added})
        return [candidate for candidate in self._space.seeds() if candidate.model in added]

    def _glance_at(self, candidates: Sequence[Candidate], share_done: float, until: float = _EXPLORE_UNTIL) -> None:
        """The best so far runs in every heat, which ties the heats together."""
        waiting = _distinct(candidates)
        while waiting:
            self._say(share_done, "exploring")
            anchor = self._good_enough()[:1]
            room = self._measurer.most_at_once - len(anchor)
            self._heat([*anchor, *waiting[:room]], "glance", until)
            waiting = waiting[room:]

    def _second_looks(self) -> list[Candidate]:
        """Those near the best that ran only once. One look can be unlucky, and a wrong centre wastes an expansion."""
        ranking = self._ranking
        ranked = self._good_enough()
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
        contending_files = {
            candidate.model
            for candidate in ranked
            if self._ranking.is_within(_FILE_CONTENDING_WITHIN, candidate, ranked[0])
        }
        # Most settings do the same for every file. Following each up took five times as long where the files tied.
        varied = {centre.runs_on for centre in self._expanded}
        centres: list[Candidate] = []
        for candidate in ranked:
            is_of_the_leading_file = candidate.model == ranked[0].model
            if not is_of_the_leading_file and (candidate.model not in contending_files or candidate.runs_on in varied):
                continue
            if is_of_the_leading_file and self._ranking.is_within(_EXPANDED_WITHIN, candidate, ranked[0]):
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

    def _with_the_leaders_settings(self) -> list[Candidate]:
        """Every file, set as the leader is."""
        ranked = self._eligible()
        if not ranked or len(self._space.models) == 1:
            return []
        leader = self._plainest_equal(ranked[0], ranked)
        return [replace(leader, model=model) for model in self._space.models]

    def _compare_the_files(self) -> None:
        leader = self._leader()
        if leader and len(self._space.models) > 1:
            self._say(0.65, "comparing the files")
            best = [self._best_of(model, least_heats=1) for model in self._space.models if model != leader.model]
            for _ in range(_HEATS_OF_THE_FILES):
                self._against(leader, list(filter(None, best)), _RACE_UNTIL)

    def _against(self, anchor: Candidate, candidates: Sequence[Candidate], until: float) -> None:
        """Each runs beside the anchor once, in as few thorough heats as there is room for."""
        heats = math.ceil(len(candidates) / (self._measurer.most_at_once - 1))
        for index in range(heats):
            self._heat([anchor, *candidates[index::heats]], "thorough", until)

    def _best_of_files(self) -> dict[str, Candidate]:
        """One that ran only once may have been lucky, so it counts only if its file has no other."""
        best = {model: self._best_of(model, 2) or self._best_of(model, 1) for model in self._space.models}
        return {model: candidate for model, candidate in best.items() if candidate}

    def _best_of(self, model: str, least_heats: int) -> Candidate | None:
        ranked = [
            candidate
            for candidate in self._ranking.ranked()
            if candidate.model == model
            and self._space.allows(candidate)
            and len(self._ranking.seen(candidate)) >= least_heats
        ]
        return self._plainest_equal(ranked[0], ranked) if ranked else None

    # 2. Race

    def _race(self) -> None:
        try:
            began = self._measurer.now()
            explored_s = began - self._began
            if self._budget_s:
                race_s = self._budget_s * _RACE_UNTIL - explored_s
            else:
                race_s = max(_LEAST_RACE_S, (explored_s - self._making_s) * _RACE_SHARE)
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
        may_be_faster = behind.low <= -2 * TIE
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
            if gap < TIE:
                equal.append(candidate)
                tied.append(candidate)
            elif may_be_as_fast and gap < 5 * TIE:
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
        pick = self._sound_pick()
        if pick is None:
            return

        # Throughput is compared at the same number of callers, which is the application's choice and no setting.
        tuning.defaults = replace(self._defaults, callers=pick.callers)
        best_current = next((candidate for candidate in ranking.ranked() if candidate in self._current), None)
        if best_current:
            tuning.current = replace(best_current, callers=pick.callers)
        best_reference = self._best_of_files().get(REFERENCE) if pick.model != REFERENCE else None
        if best_reference:
            best_reference = replace(best_reference, callers=pick.callers)
        incumbents = _distinct(list(filter(None, [tuning.current, tuning.defaults, best_reference])))

        # A plainer one is of use only if it can run beside all the others.
        room = max(0, self._measurer.most_at_once - len(incumbents) - 1)
        final = Final(ranking, self._space, incumbents, self._plainer_than(pick)[:room], pick)
        self._run_the_final(final)
        best = final.winner()
        while best and not self._is_sound(best):
            best = final.winner()
        if best is None:
            return
        if best != pick:
            tuning.pick = best
            tuning.unconfirmed = pick
            tuning.ties = []

        if best != tuning.defaults:
            tuning.gain = final.gain(best, tuning.defaults)
            tuning.beats_defaults = final.is_surely_faster(best, tuning.defaults)
        if tuning.current and tuning.current != best:
            tuning.gain_over_current = final.gain(best, tuning.current)
        if best_reference and best.model != REFERENCE:
            tuning.gain_over_reference = final.gain(best, best_reference)

    def _plainer_than(self, pick: Candidate) -> list[Candidate]:
        """What to fall back on if the pick's lead was luck: the best on fewer cores, and the pick without its knobs."""
        without_knobs = [candidate for candidate in self._eligible() if not self._space.turned_knobs(candidate)]
        hardware = min(self._footprint(pick).hardware, self._footprint(self._tuning.defaults).hardware)
        lighter = [
            candidate
            for candidate in without_knobs
            if (candidate.runs_on, candidate.callers) == (pick.runs_on, pick.callers)
            and self._footprint(candidate).hardware < hardware
            and self._ranking.is_within(_CONTENDING_WITHIN, candidate, pick)
        ]
        plain = pick
        for knob in self._space.turned_knobs(pick):
            plain = plain.with_knob(knob, None)
        return [*lighter[:1], plain]

    def _run_the_final(self, final: Final) -> None:
        """The least number of heats run even past a time budget."""
        runners = final.runners()
        while len(runners) > 1:
            self._say(0.85 + 0.15 * final.heats / MOST_HEATS, "confirming")
            try:
                self._against(runners[-1], runners[:-1], math.inf if final.heats < LEAST_HEATS else 1.0)
            except _OutOfTime:
                self._tuning.out_of_time = True
                return
            final.heats += 1
            runners = final.runners()

    def _sound_pick(self) -> Candidate | None:
        """Choose again for as long as the pick's own quality turns out to break a limit."""
        tuning = self._tuning
        while tuning.pick and not self._is_sound(tuning.pick):
            tuning.pick = None
            self._choose()
        return tuning.pick

    def _is_sound(self, candidate: Candidate) -> bool:
        fault = self._measurer.last_fault(candidate)
        if fault:
            self._ranking.failures[candidate] = fault
        return fault is None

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
        return [candidate for candidate in self._good_enough() if self._space.allows(candidate)]

    def _good_enough(self) -> list[Candidate]:
        """Those whose files keep the limits on quality, best first."""
        return [candidate for candidate in self._ranking.ranked() if self._space.models[candidate.model]]

    def _leader(self) -> Candidate | None:
        return next(iter(self._eligible()), None)

    def _plainest_equal(self, centre: Candidate, ranked: Sequence[Candidate]) -> Candidate:
        """Of those that use the cores as it does and are about as fast, the one with the fewest knobs."""
        equals = [
            candidate
            for candidate in ranked
            if candidate.use_of_cores == centre.use_of_cores
            and self._ranking.keeps_the_limit_as_well(candidate, centre)
            and self._ranking.gap(candidate, centre) < 2 * TIE
        ]
        return min(equals, key=lambda candidate: len(candidate.knobs))

    def _footprint(self, candidate: Candidate) -> Footprint:
        return candidate.footprint(self._space.cores)

    def _say(self, share_done: float, doing: str) -> None:
        text = f"{doing}, {len(self._tried)} tried"
        leader = self._leader()
        if leader:
            text += f", best {leader.title}"
        self._progress(share_done, text)


def _distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    return list(dict.fromkeys(candidates))
