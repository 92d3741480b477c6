"""The end of a search: fresh heats decide between its pick and the plainer choices."""

import math
from collections.abc import Sequence

from pytest_ortperf.domain.checks import State
from pytest_ortperf.domain.statistics import Interval
from pytest_ortperf.judge import rule
from pytest_ortperf.tune.ranking import TIE, Ranking
from pytest_ortperf.tune.space import Candidate, Space

LEAST_HEATS = 3
# With 3% of noise in each process, the gate's rule needs about so many heats to show a gain of 5%.
MOST_HEATS = 21
# After so many heats, a question is dropped if the estimate itself is against the change.
_HEATS_TO_GIVE_UP = 6
# A pick that takes fewer cores may be slower by this much. Two processes of one model differ by about as much.
_FOR_FEWER_CORES = math.log(1.03)
# Between two changes, only simplicity is at stake. So this much confidence will do.
_BETWEEN_CHANGES = 0.8


class Final:
    """Chooses among the finalists, which stand in the order of how little they change.

    An incumbent is what the user has without the search: the project's settings, the defaults, or the reference file.
    The other finalists are changes.

    1. A change stands only if it replaces every incumbent, by the gate's own rule. If none does, the incumbents stand.
    2. Of those that stand, the first that no later one replaces wins. Between changes, a likely gain is enough.

    So a pick whose lead was luck gives way to the next best change, and not at once to the defaults.

    Attributes:
        heats: how many the final has had.
        _finalists: the incumbents, the plainer changes, and the pick.
        _since: the index of the ranking's first heat that is the final's.
    """

    def __init__(
        self,
        ranking: Ranking,
        space: Space,
        incumbents: Sequence[Candidate],
        plainer: Sequence[Candidate],
        pick: Candidate,
    ) -> None:
        self._ranking = ranking
        self._space = space
        self._incumbents = incumbents
        self._pick = pick
        self._finalists = list(dict.fromkeys([*incumbents, *plainer, pick]))
        self._since = len(ranking.heats)
        self.heats = 0

    def runners(self) -> list[Candidate]:
        """Those for the next heat. It is over when there are fewer than two."""
        if self.heats < LEAST_HEATS:
            return [finalist for finalist in self._finalists if finalist not in self._ranking.failures]
        winner = self.winner()
        if winner is None or self.heats >= MOST_HEATS:
            return []
        runners = {winner}
        for finalist in self._choices():
            if finalist != winner and self._may_yet_win(finalist, winner):
                runners |= {finalist, *self._in_the_way_of(finalist)}
        return [finalist for finalist in self._finalists if finalist in runners]

    def winner(self) -> Candidate | None:
        choices = self._choices()
        changes = [choice for choice in choices if choice not in self._incumbents and not self._in_the_way_of(choice)]
        standing = changes or [choice for choice in choices if choice in self._incumbents]
        for index, finalist in enumerate(standing):
            if not any(self._replaces(later, finalist) for later in standing[index + 1 :]):
                return finalist
        return None

    def gain(self, candidate: Candidate, opponent: Candidate) -> Interval | None:
        return self._ranking.versus(candidate, opponent, self._since)

    def is_surely_faster(self, candidate: Candidate, opponent: Candidate) -> bool:
        return self._by_the_gates_rule(candidate, opponent, -TIE).state is State.PASSED

    def _choices(self) -> list[Candidate]:
        """An incumbent runs for comparison even if the user's flags or the latency limit rule it out."""
        ranking = self._ranking
        return [
            finalist
            for finalist in self._finalists
            if finalist not in ranking.failures
            and ranking.seen(finalist)
            and self._space.allows(finalist)
            and ranking.keeps_the_limit_as_well(finalist, self._pick)
        ]

    def _in_the_way_of(self, finalist: Candidate) -> list[Candidate]:
        """The incumbents that a change hasn't replaced."""
        if finalist in self._incumbents:
            return []
        incumbents = [choice for choice in self._choices() if choice in self._incumbents]
        return [incumbent for incumbent in incumbents if not self._replaces(finalist, incumbent)]

    def _may_yet_win(self, finalist: Candidate, winner: Candidate) -> bool:
        if not all(self._may_yet_replace(finalist, incumbent) for incumbent in self._in_the_way_of(finalist)):
            return False
        if self._finalists.index(finalist) > self._finalists.index(winner):
            return self._may_yet_replace(finalist, winner)
        return finalist not in self._incumbents and not self._replaces(winner, finalist)

    def _limit(self, later: Candidate, earlier: Candidate) -> float:
        """It must be faster. With the same file, as fast will do if it leaves cores or a device free."""
        cores = self._space.cores
        frees_hardware = later.footprint(cores).hardware < earlier.footprint(cores).hardware
        return _FOR_FEWER_CORES if frees_hardware and later.model == earlier.model else -TIE

    def _replaces(self, later: Candidate, earlier: Candidate) -> bool:
        limit = self._limit(later, earlier)
        if earlier in self._incumbents:
            return self._by_the_gates_rule(later, earlier, limit).state is State.PASSED
        likely = self._ranking.versus(later, earlier, self._since, _BETWEEN_CHANGES)
        return likely is not None and likely.high < limit

    def _may_yet_replace(self, later: Candidate, earlier: Candidate) -> bool:
        limit = self._limit(later, earlier)
        gain = self.gain(later, earlier)
        if gain is None:
            return False
        return (gain.low if self.heats < _HEATS_TO_GIVE_UP else gain.estimate) < limit

    def _by_the_gates_rule(self, candidate: Candidate, opponent: Candidate, limit: float) -> rule.Decision:
        return rule.decide_a_gain(self._ranking.scores(candidate, opponent, self._since), limit)
