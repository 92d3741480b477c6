"""Live sides taking short turns, so that whatever the machine does, it does to all of them."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.measure.sides import Side, Turn
from pytest_ortperf.system import host

_ALL_TURNS_NS = 500_000_000
_SLICED_FROM_NS = 100_000_000
_SLICE_S = 0.025
_ALIKE = 1.5
_FAR_APART = 4


class Pace(NamedTuple):
    turn_ns: int
    least_calls: int
    rounds: int

    def calls(self, call_ns: float) -> int:
        # The longer a call, the less of it goes to refilling caches.
        enough = 4 if call_ns < 6e6 else 3 if call_ns < 12e6 else 2 if call_ns < 40e6 else 1
        return max(min(self.least_calls, enough), round(self.turn_ns / call_ns))


BRISK = Pace(3_000_000, 2, 10)
"""A shared core changes speed within milliseconds, so the shortest turns give the steadiest ratio."""
SETTLED = Pace(12_000_000, 4, 6)
"""Caches and devices recover from the other side, so that the times mean something by themselves."""


def take_turns(sides: Sequence[Side], pace: Pace, least_calls: int = 0) -> list[list[Turn]]:
    """Each side's turns, taken in the order given, round after round. The sides start and end paused.

    A side always follows another, so every turn starts with caches equally cold.
    """
    slowest, fastest = max(side.call_ns for side in sides), min(side.call_ns for side in sides)
    feeds = sides[0].subject.feed_count
    alike = slowest < fastest * _ALIKE or feeds > 1
    calls = [pace.calls(fastest if alike else side.call_ns) for side in sides]
    round_ns = sum(count * side.call_ns for count, side in zip(calls, sides, strict=True))
    # Processes that were dear to start are worth keeping for longer.
    allowance_ns = max(_ALL_TURNS_NS * len(sides) / 2, sum(side.load_ns for side in sides))
    rounds = max(1, min(pace.rounds, round(allowance_ns / round_ns)))
    if slowest > fastest * _FAR_APART and len(sides) == 2:
        rounds = 1
    if feeds > 1:
        # Every feed must be met, and as often on each side.
        calls = [feeds * math.ceil(calls[0] / feeds)] * len(sides)
    rounds = max(rounds, math.ceil(least_calls / max(1, min(calls) - 1)))
    sliced = host.CAN_SUSPEND and fastest > _SLICED_FROM_NS and all(side.subject.provider == CPU for side in sides)
    turns: list[list[Turn]] = [[] for _ in sides]
    for _ in range(rounds):
        taken = _sliced(sides, calls[0]) if sliced else [_whole(*pair) for pair in zip(sides, calls, strict=True)]
        for own, turn in zip(turns, taken, strict=True):
            own.append(turn)
    return turns


def _whole(side: Side, calls: int) -> Turn:
    side.resume()
    turn = side.run(calls)
    side.pause()
    return turn


def _sliced(sides: Sequence[Side], calls: int) -> list[Turn]:
    """A long call outlasts the machine's moods, so the sides take turns within it.

    Its time is that of the slices in which it ran.
    """
    times: list[list[int]] = [[] for _ in sides]
    for offset in range(calls):
        slices: dict[int, list[tuple[int, int]]] = {index: [] for index in range(len(sides))}
        for side in sides:
            side.worker.suspend()
            side.worker.send("run", calls=1, offset=offset)
        while slices:
            for index in list(slices):
                if (elapsed := _one_slice(sides[index], slices[index])) is not None:
                    times[index].append(elapsed)
                    del slices[index]
    for side in sides:
        side.worker.resume()
        side.pause()
    return [Turn(own) for own in times]


def _one_slice(side: Side, slices: list[tuple[int, int]]) -> int | None:
    with side.running():
        if sum(end - start for start, end in slices) > side.subject.timeout_s * 1e9:
            raise side.worker.timed_out(side.subject.timeout_s, "one call")
        side.worker.resume()
        began = time.perf_counter_ns()
        reply = side.worker.poll(_SLICE_S)
        slices.append((began, time.perf_counter_ns()))
        if reply is not None and "alive" in reply:
            reply = side.worker.receive(side.subject.timeout_s)
        side.worker.suspend()
    if reply is None:
        return None
    return max(1, sum(max(0, min(end, reply["ended_ns"]) - max(start, reply["began_ns"])) for start, end in slices))
