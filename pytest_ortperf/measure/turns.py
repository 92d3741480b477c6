"""Live sides taking short turns, so that whatever the machine does, it does to all of them."""

import contextlib
import math
import statistics
import sys
from collections.abc import Sequence

from pytest_ortperf.domain.errors import RunError
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import MANY_TURNS, SHORT_TURNS, Pace
from pytest_ortperf.worker import clocks
from pytest_ortperf.worker.messages import Alive, TimeCalls, Turn

# The time that two sides spend on all their turns, unless one round takes longer.
_ALL_TURNS_NS = 500_000_000
# Rounds beyond the first few are made only within this time. Six rounds give a pair's score a deviation of 1% to
# 2.7%, and ten give 0.7% to 2.3%. Short calls get more rounds all the same, since those show a rare stall.
_FIRST_ROUNDS = 6
_FURTHER_ROUNDS_NS = 200_000_000
# The same for a test's processes. Their further rounds add little precision, and are made to meet a rare stall.
_FIRST_OF_MANY_ROUNDS = 12
_MANY_ROUNDS_NS = 150_000_000
# Calls after a pause vary far more, so each side may then take this long.
_ALL_IDLE_TURNS_NS = 1_000_000_000
# A shared core changes speed within a call that is this long.
_SLICED_FROM_NS = 100_000_000
_SLICE_S = 0.025
# Sides within this ratio of each other make the same number of calls in a turn.
_ALIKE = 1.5
# Beyond this ratio, one round shows the difference, and more would only spend the slow side's time.
_FAR_APART = 4
# A warm-up whose calls took so many times as long as the later ones had stalled.
_STALLED = 2.5


def take_turns(
    sides: Sequence[Side], pace: Pace, least_calls: int = 0, share: float = 1, may_start_again: bool = True
) -> list[list[Turn]]:
    """Each side's turns, taken in the order given, round after round. The sides start and end paused.

    A side always follows another, so every turn starts with caches equally cold. Where the same processes take
    turns on several kinds of call, each kind gets a `share` of the time that their slow start has earned.
    If the calls turn out to take quite another time than was planned, the turns start again, once.
    """
    if any(side.first.is_the_only for side in sides):
        return [[side.first_turn] for side in sides]
    calls, rounds = _calls_and_rounds(sides, pace, least_calls, share)
    is_sliced = _can_be_sliced(sides) and len(set(calls)) == 1
    turns: list[list[Turn]] = [[] for _ in sides]
    for _ in range(rounds):
        if is_sliced:
            taken = _sliced(sides, calls[0])
        else:
            taken = [_whole(side, count) for side, count in zip(sides, calls, strict=True)]
        were_resized = [side.resize_by(turn) for side, turn in zip(sides, taken, strict=True)]
        if may_start_again and any(were_resized):
            return take_turns(sides, pace, least_calls, share, may_start_again=False)
        for own, turn in zip(turns, taken, strict=True):
            own.append(turn)
    if may_start_again and rounds < _FIRST_ROUNDS and not is_sliced and _were_sized_by_a_stall(sides, turns):
        return take_turns(sides, pace, least_calls, share, may_start_again=False)
    return turns


def _calls_and_rounds(sides: Sequence[Side], pace: Pace, least_calls: int, share: float) -> tuple[list[int], int]:
    """The calls in each side's turn, and the number of rounds."""
    slowest = max(side.call_ns for side in sides)
    fastest = min(side.call_ns for side in sides)
    feeds = [side.feed_count for side in sides]
    have_the_same_feeds = len(set(feeds)) == 1 and feeds[0] > 1
    are_alike = slowest < fastest * _ALIKE or have_the_same_feeds
    calls = [pace.calls(fastest if are_alike else side.call_ns) for side in sides]
    round_ns = sum(count * side.call_ns for count, side in zip(calls, sides, strict=True))

    # First, as many rounds as there is time for. Processes that were slow to start are worth keeping for longer.
    loading_ns = share * sum(side.load_ns for side in sides)
    affordable_ns = max(_ALL_TURNS_NS * len(sides) / 2, loading_ns)
    rounds = max(1, min(pace.rounds, round(affordable_ns / round_ns)))
    if pace is SHORT_TURNS:
        rounds = min(rounds, max(_FIRST_ROUNDS, round(max(_FURTHER_ROUNDS_NS, loading_ns) / round_ns)))
    if pace is MANY_TURNS:
        rounds = min(rounds, max(_FIRST_OF_MANY_ROUNDS, round(_MANY_ROUNDS_NS / round_ns)))
    if slowest > fastest * _FAR_APART and len(sides) == 2:
        rounds = min(rounds, pace.rounds_far_apart)

    # Then, what must be had whatever it costs. Every feed must be met in every turn.
    calls = [feed_count * math.ceil(count / feed_count) for count, feed_count in zip(calls, feeds, strict=True)]
    warm_calls = max(1, min(calls) - 1)
    rounds = max(rounds, math.ceil(least_calls / warm_calls))
    for side, count in zip(sides, calls, strict=True):
        rounds = max(rounds, math.ceil(side.least_calls / count))
    if any(side.idle_ns for side in sides):
        rounds = max(rounds, min(pace.rounds, int(_ALL_IDLE_TURNS_NS * len(sides) / round_ns)))
    return calls, rounds


def _can_be_sliced(sides: Sequence[Side]) -> bool:
    for side in sides:
        # A device goes on working while its process is suspended.
        if not side.subject.timing.may_suspend_a_call or side.subject.provider.is_accelerator:
            return False
        if side.idle_ns or side.call_ns <= _SLICED_FROM_NS or not _shares_our_clock(side):
            return False
    return True


def _were_sized_by_a_stall(sides: Sequence[Side], turns: list[list[Turn]]) -> bool:
    """A crowded machine may have stalled a warm-up. A round or two of quick calls would then pass for a precise score.

    Such a side's `call_ns` is corrected.
    """
    stalled = False
    for side, own in zip(sides, turns, strict=True):
        seen_ns = (
            statistics.fmean(ns for turn in own for ns in turn.times_ns) + side.first.preparation_ns + side.idle_ns
        )
        if seen_ns * _STALLED < side.call_ns:
            side.call_ns = seen_ns
            stalled = True
    return stalled


def _shares_our_clock(side: Side) -> bool:
    """Outside Linux, Python 3.9 starts `perf_counter` anew in every process."""
    return sys.platform == "linux" or not side.subject.runtime.facts.python.startswith("3.9.")


def _whole(side: Side, calls: int) -> Turn:
    with side.awake():
        return side.run(calls)


def _sliced(sides: Sequence[Side], calls: int) -> list[Turn]:
    """The machine's speed changes during a long call, so the sides take turns within it.

    Its time is that of the slices in which it ran.
    """
    turns = [Turn([]) for _ in sides]
    for offset in range(calls):
        slices: dict[int, list[tuple[int, int]]] = {index: [] for index in range(len(sides))}
        request = TimeCalls(1, offset)
        for side in sides:
            side.worker.suspend()
            side.worker.send(request)
        while slices:
            for index in list(slices):
                try:
                    reply = _one_slice(sides[index], request, slices[index])
                except RunError:
                    _await_calls([sides[other] for other in slices if other != index], request)
                    raise
                if reply:
                    _add_call(turns[index], reply, slices.pop(index))
    for side in sides:
        side.worker.resume()
        side.pause()
    return turns


def _await_calls(sides: Sequence[Side], request: TimeCalls) -> None:
    """Let the calls that have begun end, so that their replies aren't taken for those to later requests."""
    for side in sides:
        side.worker.resume()
        with contextlib.suppress(RunError), side.running():
            side.worker.receive(request, side.subject.timeout_s)


def _one_slice(side: Side, request: TimeCalls, slices: list[tuple[int, int]]) -> Turn | None:
    """Let the side run for a moment. Returns its reply once the call has ended."""
    with side.running():
        if sum(end - start for start, end in slices) > side.subject.timeout_s * 1e9:
            raise side.worker.timed_out(side.subject.timeout_s, "one call")
        side.worker.resume()
        began = clocks.now_ns()
        reply = side.worker.poll(request, _SLICE_S)
        slices.append((began, clocks.now_ns()))
        if isinstance(reply, Alive):
            reply = side.worker.receive(request, side.subject.timeout_s)
        side.worker.suspend()
    return reply


def _add_call(turn: Turn, reply: Turn, slices: list[tuple[int, int]]) -> None:
    elapsed = max(1, sum(max(0, min(end, reply.ended_ns) - max(start, reply.began_ns)) for start, end in slices))
    turn.times_ns.append(elapsed)
    # Some of its waits fell between the slices. It can't have lost more in them than it didn't compute.
    turn.waits_ns.append(max(0, min(sum(reply.waits_ns), elapsed - max(1, reply.cpu_ns))))
