"""The memory that a warm process gains while it goes on making calls."""

import itertools
from collections.abc import Sequence

from pytest_ortperf.domain.statistics import middle_mean
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.system import host
from pytest_ortperf.worker.messages import TimeCalls

CALLS = 1000
"""The figure is for this many calls. Fewer are made, and scaled up, if they take too long or gain too much."""
_LONGEST_NS = 5e9
_MOST_GAINED = 512 << 20
_WINDOWS = 9
_READINGS_IN_A_WINDOW = 4


def memory_growth(side: Side) -> float:
    """In bytes. No pause is made between the calls."""
    readings, made, elapsed_ns = [(0, host.resident_bytes(side.worker.pid))], 0, 0
    while (made < CALLS and elapsed_ns < _LONGEST_NS) or len(readings) < _WINDOWS:
        gained = readings[-1][1] - readings[0][1]
        if gained > _MOST_GAINED and len(readings) > 3:
            break
        # The first reading shows how fast it gains, and the batches then leave room for all the others.
        affordable = min(CALLS, _LONGEST_NS * made / max(1, elapsed_ns), _MOST_GAINED * made / max(1, gained))
        calls = side.feed_count * max(1, int(affordable / (_WINDOWS * _READINGS_IN_A_WINDOW) / side.feed_count))
        turn = side.ask(TimeCalls(calls))
        made, elapsed_ns = made + calls, elapsed_ns + turn.ended_ns - turn.began_ns
        readings.append((made, host.resident_bytes(side.worker.pid)))
    return max(1, gain_per_call(readings) * CALLS)


def gain_per_call(readings: Sequence[tuple[int, int]]) -> float:
    """From pairs of a number of calls and the bytes held after them.

    Each window counts by its least, which leaves out garbage that awaits collection. The middle of the gains between
    windows leaves out a buffer that grew once.
    """
    size = max(1, len(readings) // _WINDOWS)
    windows = [readings[start : start + size] for start in range(0, len(readings) - size + 1, size)]
    least = [(window[0][0], min(held for _, held in window)) for window in windows]
    return middle_mean([(b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(least)])
