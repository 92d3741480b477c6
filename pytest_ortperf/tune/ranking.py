"""What a search's measurements say about each candidate.

Candidates are measured in heats. In a heat a few of them take turns, each in a fresh process, so that all meet the
same machine.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.statistics import Interval, Score
from pytest_ortperf.judge import rule
from pytest_ortperf.tune.space import Candidate

TIE = math.log(1.01)
"""Costs within one percent count as equal."""
# Two processes of one model differ by about this much. A measurement that is further off counts for less (Huber).
_USUAL_ERROR = 0.03
# Enough for three heats to overrule one that was off by a factor of two.
_REWEIGHINGS = 8
# Only differences between offsets can be known. This picks one solution, and is too small to change those.
_PULL_TO_ZERO = 1e-6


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
        # A heat of one is a fixed measurement, with nothing to be compared to.
        alone = [past_heat for past_heat in self.heats if len(past_heat) == 1]
        together = [past_heat for past_heat in self.heats if len(past_heat) > 1]
        self._levels = {candidate: level for past_heat in alone for candidate, level in _log_costs(past_heat).items()}
        if together:
            fitted = _fitted(together)
            # The machine may have changed speed since. Those that were measured both ways show by how much.
            gaps = [self._levels[candidate] - level for candidate, level in fitted.items() if candidate in self._levels]
            shift = statistics.median(gaps) if gaps else 0.0
            self._levels |= {candidate: level + shift for candidate, level in fitted.items()}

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


def _fitted(heats: Sequence[Heat]) -> dict[Candidate, float]:
    """Each candidate's level, by least squares in which a measurement that disagrees with the rest counts for less.

    One heat may be all that ties the early candidates to the later ones. If a process in it was unlucky, the early
    ones must all move together once other heats show that. So the offsets are solved for at once, and not by steps.
    """
    rows: dict[Candidate, int] = {}
    cells = [
        (rows.setdefault(candidate, len(rows)), column, log_cost)
        for column, heat in enumerate(heats)
        for candidate, log_cost in _log_costs(heat).items()
    ]
    row_of, column_of, log_costs = map(np.array, zip(*cells, strict=True))

    weights = np.ones(len(cells))
    table = np.zeros((len(rows), len(heats)))
    for _ in range(_REWEIGHINGS):
        table[row_of, column_of] = weights
        totals = table.sum(axis=1)
        means = np.bincount(row_of, weights * log_costs) / totals
        ties = np.diag(table.sum(axis=0) + _PULL_TO_ZERO) - table.T @ (table / totals[:, None])
        offsets = np.linalg.solve(ties, np.bincount(column_of, weights * (log_costs - means[row_of])))
        offsets -= np.median(offsets)
        corrected = log_costs - offsets[column_of]
        levels = np.bincount(row_of, weights * corrected) / totals
        weights = _USUAL_ERROR / np.maximum(_USUAL_ERROR, abs(corrected - levels[row_of]))
    return dict(zip(rows, levels.tolist(), strict=True))
