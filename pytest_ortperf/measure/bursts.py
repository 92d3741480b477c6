"""What two sides can serve, from short bursts of calls that they take turns on.

A queue multiplies noise, so latency at a rate takes minutes to pin down. Capacity takes a second, and says how much
longer the queue gets.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.measure import traffic
from pytest_ortperf.measure.scores import Kind, by_neighbours, with_bias
from pytest_ortperf.measure.sides import Side

# A burst lasts this long, and until the calls that have begun have ended.
_BURST_NS = 30_000_000
# There are so many rounds, or as many as fit into this time.
_ROUNDS, _LEAST_ROUNDS, _ALL_BURSTS_NS = 12, 3, 1.6e9
# Closer to its capacity, a queue no longer settles within a pair's time.
_FULLEST = 0.9


class Capacity(NamedTuple):
    usual_per_s: float
    slowest_per_s: float
    """These two are the old side's. A rate that is set in a fast moment of the machine would overload both sides."""
    loss: Score
    """Of the time that a call takes at full load."""

    def latency_at(self, per_s: float, single_call: Score) -> Score:
        """A latency is a call's own time, and a wait that grows by u / (1 - u) times the loss of capacity.

        That is so for one server with random arrivals and times (M/M/1) at a utilisation of u.
        Steadier calls wait less.
        """
        utilisation = min(_FULLEST, per_s / self.usual_per_s)
        factor = utilisation / (1 - utilisation)
        # Both scores have the bias of the same two processes, so their deviations add up in full.
        return Score(single_call.value + factor * self.loss.value, single_call.deviation + factor * self.loss.deviation)


def capacity_of(order: Sequence[Side], old: Side, callers: int | None) -> Capacity:
    """The two sides start and end paused."""
    call_ns: dict[Side, list[float]] = {side: [] for side in order}
    spent_ns = 0
    while len(call_ns[old]) < _LEAST_ROUNDS or (len(call_ns[old]) < _ROUNDS and spent_ns < _ALL_BURSTS_NS):
        for side in order:
            with side.awake():
                served = traffic.serve(side, callers or traffic.CALLERS_FOR_CAPACITY, _BURST_NS)
            call_ns[side].append(served.elapsed_ns / len(served.times_ns))
            spent_ns += served.elapsed_ns
    loss = by_neighbours(*call_ns.values())
    if order[0] is not old:
        loss = loss._replace(value=-loss.value)
    own, third = call_ns[old], math.ceil(len(call_ns[old]) / 3)
    slowest_ns = max(statistics.fmean(own[start : start + third]) for start in range(0, len(own) - third + 1, third))
    return Capacity(1e9 / statistics.median(own), 1e9 / slowest_ns, with_bias(loss, Kind.CODE))
