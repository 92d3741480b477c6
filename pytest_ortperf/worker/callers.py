"""Calling from several threads at once, as a server does."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Callable

from . import host, messages

HEARTBEAT_NS = 200_000_000
_clock = time.perf_counter_ns


def serve(
    calls: Sequence[Callable[[], object]], request: messages.Serve, heartbeat: Callable[[], None]
) -> messages.Served:
    callers, duration_ns, cores = request.callers, request.duration_ns, request.cores
    times: list[list[int]] = [[] for _ in range(callers)]
    rates = [0.0] * callers
    errors: list[Exception] = []
    ready = threading.Barrier(callers)

    def caller(index: int) -> None:
        host.confine(cores)
        try:
            ready.wait()
            began = end = _clock()
            # Whole cycles of feeds, so that both sides do the same work.
            while end - began < duration_ns:
                for call in calls:
                    start = _clock()
                    call()
                    end = _clock()
                    times[index].append(end - start)
            rates[index] = len(times[index]) / (end - began) * 1e9
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=caller, args=(index,)) for index in range(callers)]
    for started, thread in enumerate(threads):
        try:
            thread.start()
        except RuntimeError:
            ready.abort()
            return messages.Served(0.0, [], callers_started=started)
    done = 0
    for thread in threads:
        while thread.is_alive():
            thread.join(HEARTBEAT_NS / 1e9)
            if sum(map(len, times)) > done:
                done = sum(map(len, times))
                heartbeat()
    if errors:
        raise errors[0]
    return messages.Served(sum(rates), [value for own in times for value in own])
