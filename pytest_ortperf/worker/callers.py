"""Several callers at once, each of which calls again as soon as it has its answer. They are threads, or tasks."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Sequence
from typing import Callable

from . import clocks, host, messages

_HEARTBEAT_NS = 200_000_000
_clock = clocks.now_ns


class Heartbeat:
    """Call it after every call. It says now and then that calls still end."""

    def __init__(self, send: Callable[[], None]) -> None:
        self._send, self._sent_at = send, _clock()

    def __call__(self) -> None:
        if (now := _clock()) - self._sent_at > _HEARTBEAT_NS:
            self._sent_at = now
            self._send()


class _Callers:
    def __init__(self, request: messages.Serve, heartbeat: Callable[[], None]) -> None:
        self._request, self._heartbeat = request, Heartbeat(heartbeat)
        self._times: list[int] = []
        self._counts, self._ends = [0] * request.callers, [0] * request.callers
        self.errors: list[BaseException] = []
        self.begin()

    def begin(self) -> None:
        self._began = _clock()

    def goes_on(self, caller: int) -> bool:
        is_early = self._ends[caller] - self._began < self._request.duration_ns
        return (is_early or len(self._times) < self._request.least_calls) and not self.errors

    def add(self, caller: int, start: int) -> None:
        self._ends[caller] = _clock()
        self._times.append(self._ends[caller] - start)
        self._counts[caller] += 1
        self._heartbeat()

    def served(self) -> messages.Served:
        __tracebackhide__ = True
        if self.errors:
            raise self.errors[0]
        rates = (count * 1e9 / (end - self._began) for count, end in zip(self._counts, self._ends))
        return messages.Served(sum(rates), self._times, elapsed_ns=max(self._ends) - self._began)


def serve(
    calls: Sequence[Callable[[], object]], request: messages.Serve, heartbeat: Callable[[], None]
) -> messages.Served:
    __tracebackhide__ = True
    callers = _Callers(request, heartbeat)
    ready = threading.Barrier(request.callers, callers.begin)

    def caller(number: int) -> None:
        __tracebackhide__ = True
        host.confine(request.cores)
        try:
            ready.wait()
            while callers.goes_on(number):
                for call in calls:  # whole cycles of feeds, so that both sides do the same work
                    start = _clock()
                    call()
                    callers.add(number, start)
        except BaseException as error:  # pytest.fail raises no Exception
            callers.errors.append(error)

    threads = [threading.Thread(target=caller, args=(number,)) for number in range(request.callers)]
    for started, thread in enumerate(threads):
        try:
            thread.start()
        except RuntimeError:
            ready.abort()
            return messages.Served(0.0, [], callers_started=started)
    for thread in threads:
        thread.join()
    return callers.served()


async def serve_as_tasks(
    call: Callable[[], Awaitable[object]], request: messages.Serve, heartbeat: Callable[[], None]
) -> messages.Served:
    __tracebackhide__ = True
    import asyncio

    callers = _Callers(request, heartbeat)

    async def caller(number: int) -> None:
        __tracebackhide__ = True
        try:
            while callers.goes_on(number):
                start = _clock()
                # A request waits until the loop gets to it. Without this, a function that never yields would have one
                # caller make all the calls.
                await asyncio.sleep(0)
                await call()
                callers.add(number, start)
        except BaseException as error:
            callers.errors.append(error)

    await asyncio.gather(*map(caller, range(request.callers)))
    return callers.served()
