"""Putting live sides under load, one at a time, and scoring two of them against each other.

There are three kinds of load: a number of callers that each call again at once, calls that arrive at a rate, and short
bursts that show how much a side can serve.
"""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import BothLoaded, Rate, Traffic, figure_of
from pytest_ortperf.domain.metrics import CALLS_TO_GATE, CALLS_TO_REPORT, DECODING, TAILS, Metric
from pytest_ortperf.domain.statistics import Score, middle_mean
from pytest_ortperf.measure.scores import Series, by_neighbours, stream_series, with_bias
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import Steadiness
from pytest_ortperf.worker.messages import Arrive, Arrived, Serve, Served, Turn

_SERVE_NS = 100_000_000
# What a version can serve is what so many callers get from it, in the worst of three tries of this length. A
# shared machine is slow for seconds at a time, and a rate that is set in a fast moment then overloads both versions.
CALLERS_FOR_CAPACITY = 16
_CAPACITY_NS = 150_000_000
# A side gets the arrivals of this many seconds in each pair, within these bounds. At 70% load on two shared cores,
# a second of MiniLM gives a p90 to about 15%. That shows a fault, and bursts show that there is none.
_LOAD_S = 1.0
_LEAST_CALLS = 10
_MOST_CALLS = 3000
# A shared machine changes speed within a second, so the sides take turns in blocks.
_BLOCKS = 10
_LEAST_IN_A_BLOCK = 3
_ROUNDS_OF_CALLERS = 4
# A share of the capacity that the old version can't keep up with is lowered, within so many tries.
_TRIES = 3
# So many calls may run at once: three times what the old version needs, within these bounds. The others queue.
_HEADROOM = 3
_LEAST_AT_ONCE = 32
_MOST_AT_ONCE = 1024
# The generator is behind if it needs this share of a core. It also is if it offers calls to an idle side later than
# this, and by more than this share of their latency.
_MOST_OFFERING_SHARE = 0.5
_LATE_NS = 1e6
_LATE_SHARE = 1 / 3
# At 70% load a queue triples the 1.5% by which two processes differ.
_BIAS = 0.045
# For normal values, the standard error of a middle mean is this many middle absolute deviations, over the root of n.
_SPREAD_OF_A_MIDDLE_MEAN = 1.6
# A side that has fallen behind has no blocks to estimate a deviation from. Nor does any estimate count as more, or a
# stall that recurs in every pair would hide itself.
_LARGEST_DEVIATION = 0.3
# For the report's chart, the sides also get these multiples of the rate, each for this long.
_CURVE = (0.3, 0.65, 1.2)
_CURVE_S = 0.4


class Schedule(NamedTuple):
    per_s: float
    call_ns: float
    """Of the version that sets the pace, called by itself."""
    seed: int
    callers: int | None = None


def serve(side: Side, callers: int, duration_ns: int = _SERVE_NS, least_calls: int = 0) -> Served:
    served = side.ask(Serve(callers, max(duration_ns, int(3 * side.call_ns)), side.cores, least_calls))
    if served.callers_started is not None:
        raise OrtperfError(
            f"This machine could start threads for only {served.callers_started:,} of {callers:,} callers. "
            "Lower --ort-callers, or raise the limit on processes or memory."
        )
    return served


def schedule_for(side: Side, rate: Rate, seed: int, callers: int | None) -> Schedule:
    """`side` is the old version's, if there is one. It starts and ends paused."""
    if rate.per_s:
        return Schedule(rate.per_s, side.call_ns, seed, callers)
    with side.awake():
        tries = [serve(side, callers or CALLERS_FOR_CAPACITY, _CAPACITY_NS).per_s for _ in range(3)]
    return Schedule(min(tries) * (rate.share or 1), side.call_ns, seed, callers)


def with_callers(sides: Sequence[Side], callers: int, least_calls: int) -> list[Traffic]:
    """The sides start and end paused."""
    rounds = _ROUNDS_OF_CALLERS if least_calls else len(sides)
    served: dict[Side, list[Served]] = {side: [] for side in sides}
    for number in range(rounds):
        for side in _in_round(number, sides):
            with side.awake():
                served[side].append(serve(side, callers, least_calls=math.ceil(least_calls / rounds)))
    loads = []
    for replies in served.values():
        blocks = [Turn(reply.times_ns) for reply in replies]
        loads.append(Traffic(blocks, statistics.fmean(reply.per_s for reply in replies), callers))
    return loads


def _in_round(number: int, sides: Sequence[Side]) -> Sequence[Side]:
    """In the order A, B, B, A, a steady drift favours neither."""
    return sides[::-1] if number % 2 else sides


def at_a_rate(
    sides: Sequence[Side], schedule: Schedule, least_calls: int = 0, seconds: float = _LOAD_S
) -> list[Traffic]:
    """The sides start and end paused. One that falls behind gets no more calls, and then two sides both stop."""
    planned = max(least_calls, _LEAST_CALLS, min(_MOST_CALLS, round(schedule.per_s * seconds)))
    blocks = math.ceil(_BLOCKS * seconds / _LOAD_S)
    block_size = max(_LEAST_IN_A_BLOCK, math.ceil(planned / blocks))
    needed = math.ceil(_HEADROOM * schedule.per_s * schedule.call_ns / 1e9)
    at_once = schedule.callers or max(_LEAST_AT_ONCE, min(_MOST_AT_ONCE, needed))
    replies: dict[Side, list[Arrived]] = {side: [] for side in sides}
    done = dict.fromkeys(sides, 0)

    def go_on(side: Side, until: int) -> None:
        if done[side] < until and all(reply.kept_up for reply in replies[side]):
            request = Arrive(
                schedule.per_s, schedule.seed, planned, done[side], until, schedule.call_ns, at_once, side.cores
            )
            with side.awake():
                replies[side].append(side.ask(request))
            done[side] += len(replies[side][-1].times_ns)

    for number, start in enumerate(range(0, planned, block_size)):
        for side in _in_round(number, sides):
            go_on(side, min(planned, start + block_size))
        if len(sides) == 2 and not all(replies[side][-1].kept_up for side in sides):
            for side in sides:  # so that both have met the arrivals that one of them couldn't serve
                go_on(side, max(done.values()))
            break
    return [_traffic(replies[side], schedule.per_s, planned, block_size) for side in sides]


def compared_at(
    rate: Rate, old: Side, order: Sequence[Side], schedule: Schedule, least_calls: Callable[[float], int]
) -> tuple[Schedule, list[Traffic]]:
    """A share is of what the old version can serve. If that falls behind, the rate is lowered to suit."""
    for tries_left in reversed(range(_TRIES)):
        loads = at_a_rate(order, schedule, least_calls(schedule.per_s))
        of_the_old = loads[order.index(old)]
        if of_the_old.kept_up or not (rate.share and tries_left):
            break
        schedule = schedule._replace(per_s=rate.share * of_the_old.served_per_s)
    return schedule, loads


def _traffic(replies: Sequence[Arrived], per_s: float, planned: int, block_size: int) -> Traffic:
    times = [ns for reply in replies for ns in reply.times_ns]
    first_items = [ns for reply in replies for ns in reply.first_items_ns]
    items = [count for reply in replies for count in reply.items]
    if len(items) < len(times):  # not every call gave a stream
        first_items = []
        items = []
    last = replies[-1]
    end = min(planned, len(times)) if last.kept_up else len(times)
    cuts = [slice(start, min(end, start + block_size)) for start in range(0, end, block_size)]
    late_ns = statistics.median(reply.late_ns for reply in replies)
    is_late = late_ns > max(_LATE_NS, _LATE_SHARE * statistics.median(times))
    offering_share = statistics.median(reply.offering_share for reply in replies)
    return Traffic(
        [Turn(times[cut], first_items_ns=first_items[cut], items=items[cut]) for cut in cuts],
        served_per_s=per_s if last.kept_up else last.served_per_s,
        per_s=per_s,
        kept_up=last.kept_up,
        was_offered_in_time=not is_late and offering_share < _MOST_OFFERING_SHARE,
    )


def curve(sides: Sequence[Side], schedule: Schedule, may_go_higher: bool) -> list[list[Traffic]]:
    """The sides at a few other rates. Where that would take long, fewer."""
    calls = CALLS_TO_REPORT[Metric.P90]
    points = []
    for factor in _CURVE:
        per_s = schedule.per_s * factor
        if (factor < 1 or may_go_higher) and calls / per_s <= _LOAD_S:
            loads = at_a_rate(sides, schedule._replace(per_s=per_s), calls, _CURVE_S)
            points.append(loads)
            if not all(load.kept_up for load in loads):
                break
    return points


def _score(metric: Metric, old: Series, new: Series, is_paired: bool) -> Score:
    def log_ratio(without_block: int | None = None) -> float:
        before = [ns for index, block in enumerate(old) if index != without_block for ns in block]
        after = [ns for index, block in enumerate(new) if index != without_block for ns in block]
        return math.log(figure_of(metric, after) / figure_of(metric, before))

    if not is_paired or len(old) != len(new) or len(old) < 2:
        return Score(log_ratio(), _LARGEST_DEVIATION)
    if metric in (Metric.MEAN, *TAILS):  # the deviation comes from leaving out one block at a time (the jackknife)
        value = log_ratio()
        spread = statistics.pstdev(map(log_ratio, range(len(old)))) * math.sqrt(len(old) - 1)
    else:  # a slow moment of the machine queues a block or two of one side, and the middle ones leave that out
        logs = [math.log(figure_of(metric, now) / figure_of(metric, was)) for was, now in zip(old, new, strict=True)]
        value = middle_mean(logs)
        spread = _SPREAD_OF_A_MIDDLE_MEAN * middle_mean([abs(log - value) for log in logs]) / math.sqrt(len(logs))
    return Score(value, min(_LARGEST_DEVIATION, math.hypot(spread, _BIAS)))


def deviation(both: BothLoaded, metric: Metric) -> float:
    """Of the log of one side's figure over the other's."""
    return scores(both, [metric]).get(metric, Score(0, _LARGEST_DEVIATION)).deviation


def scores(both: BothLoaded, gated: Collection[Metric]) -> dict[Metric, Score]:
    """A rate's score is that of its time for each item."""
    old, new = both
    calls = min(len(old.times_ns), len(new.times_ns))
    is_cut_short = not (old.kept_up and new.kept_up)
    metrics = [
        metric
        for metric in new.metrics.difference(DECODING)
        if metric not in TAILS or (metric in gated and (calls >= CALLS_TO_GATE[metric] or is_cut_short))
    ]
    if not (old.kept_up or new.kept_up):  # both queues grow without end, so only what they serve can be compared
        return dict.fromkeys(metrics, Score(math.log(old.served_per_s / new.served_per_s), 2 * _BIAS))
    whole_calls = [block.times_ns for block in old.blocks], [block.times_ns for block in new.blocks]
    series = dict.fromkeys(metrics, whole_calls) | stream_series(old.blocks, new.blocks)
    is_paired = not is_cut_short and old.was_offered_in_time and new.was_offered_in_time
    return {metric: _score(metric, before, after, is_paired) for metric, (before, after) in series.items()}


# What two sides can serve, from short bursts of calls that they take turns on.
#
# A queue multiplies noise, so latency at a rate takes minutes to pin down. Capacity takes a second, and says how much
# longer the queue gets.


# A burst lasts this long, and until the calls that have begun have ended.
_BURST_NS = 30_000_000
# There are so many rounds, or as many as fit into this time.
_ROUNDS = 12
_LEAST_ROUNDS = 3
_ALL_BURSTS_NS = 1.6e9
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
                served = serve(side, callers or CALLERS_FOR_CAPACITY, _BURST_NS)
            call_ns[side].append(served.elapsed_ns / len(served.times_ns))
            spent_ns += served.elapsed_ns
    loss = by_neighbours(*call_ns.values())
    if order[0] is not old:
        loss = loss._replace(value=-loss.value)
    own = call_ns[old]
    third = math.ceil(len(own) / 3)
    slowest_ns = max(statistics.fmean(own[start : start + third]) for start in range(0, len(own) - third + 1, third))
    return Capacity(1e9 / statistics.median(own), 1e9 / slowest_ns, with_bias(loss, Steadiness.CODE))
