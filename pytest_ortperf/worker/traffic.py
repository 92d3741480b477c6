"""Several callers at once, each of which calls again as soon as it has its answer. They are threads, or tasks."""

from __future__ import annotations

import contextvars
import itertools
import random
import statistics
import threading
from collections.abc import Awaitable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

from . import clocks, host, messages
from .promises import Finishing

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


async def serve_callers_as_tasks(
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


# Calls that arrive on a schedule, whether or not the earlier ones have ended. They run on threads, or as tasks.
#
# A call's latency runs from when it was due. So a stall counts against every call that waited for it.


MOST_WAITING = 5000
# A queue that has been growing for this long, or over so many arrivals if that is longer, isn't waited out.
_LONGEST_NS, _LEAST_ARRIVALS = 2e9, 60
# It hasn't kept up if its oldest call has by then waited for this share of the time. At 70% load, the longest wait is
# some ten calls, and the queue is empty again within a hundred.
_BEHIND_SHARE = 0.1
# Nor has it once a call has waited for this long, or for so many times as long as a call takes alone.
_PATIENCE_NS, _PATIENCE_IN_CALLS = 2e9, 10


def gaps_ns(request: messages.Arrive) -> Iterator[int]:
    """Random arrivals (a Poisson process), stretched so that the planned calls come at exactly the rate."""
    draws = random.Random(request.seed)
    planned = [draws.expovariate(1) for _ in range(request.planned)]
    scale = 1e9 / request.per_s / statistics.fmean(planned)
    gaps = itertools.chain(planned, iter(lambda: draws.expovariate(1), None))
    return (round(gap * scale) for gap in itertools.islice(gaps, request.start, None))


class _Block:
    """The calls of one request. One thread offers them, and others say when each has ended."""

    def __init__(self, request: messages.Arrive, heartbeat: Callable[[], None]) -> None:
        self._request, self._heartbeat = request, Heartbeat(heartbeat)
        self._due: list[int] = []
        self._ended: dict[int, int] = {}
        self._streams: dict[int, Finishing] = {}
        self._late_ns: list[int] = []
        self._oldest = self._served = 0
        self._kept_up = True
        self.errors: list[BaseException] = []

    @property
    def is_wanted(self) -> bool:
        """If not, the calls that are still queued are dropped. Those that have begun run to their end."""
        return self._kept_up and not self.errors

    def offer(self, start: Callable[[int], object]) -> None:
        request, gaps = self._request, gaps_ns(self._request)
        host.confine(request.cores)
        first_gap = next(gaps)
        self._began = due = _clock()
        cpu_began = clocks.thread_ns()
        for number, gap in enumerate(itertools.chain([first_gap], gaps)):
            due += gap
            if (early_ns := due - _clock()) > 0:
                clocks.sleep(early_ns / 1e9)
            if not (waiting := number - len(self._ended)):
                self._late_ns.append(_clock() - due)
            if self.errors or self._is_over(number, waiting):
                break
            self._due.append(due)
            start(number)
        self._offering_share = (clocks.thread_ns() - cpu_began) / (_clock() - self._began)

    def _is_over(self, offered: int, waiting: int) -> bool:
        """It ends as the queue empties, so that the next block goes on as if there had been no pause."""
        request, now = self._request, _clock()
        if request.start + offered >= request.until and waiting <= request.per_s * request.call_ns / 1e9:
            return True
        while self._oldest in self._ended:
            self._oldest += 1
        waited_ns = now - self._due[self._oldest] - request.call_ns if self._oldest < offered else 0
        if waiting > MOST_WAITING or waited_ns > max(_PATIENCE_NS, _PATIENCE_IN_CALLS * request.call_ns):
            self._kept_up = False
            return True
        if offered >= max(_LEAST_ARRIVALS, request.until - request.start) and now - self._began > _LONGEST_NS:
            self._kept_up = waited_ns < _BEHIND_SHARE * (now - self._began)
            return True
        return False

    def end(self, number: int, was_served: bool, result: object) -> None:
        self._ended[number] = _clock()
        self._served += was_served
        if isinstance(result, Finishing) and result.items:
            result.result, self._streams[number] = None, result
        self._heartbeat()

    def reply(self) -> messages.Arrived:
        __tracebackhide__ = True
        if self.errors:
            raise self.errors[0]
        streams = sorted(self._streams.items()) if len(self._streams) == len(self._due) else []
        return messages.Arrived(
            times_ns=[self._ended[number] - due for number, due in enumerate(self._due)],
            served_per_s=self._served * 1e9 / (max(self._ended.values()) - self._began),
            kept_up=self._kept_up,
            late_ns=round(statistics.median(self._late_ns)),
            offering_share=self._offering_share,
            first_items_ns=[one.first_item_at - self._due[number] for number, one in streams],
            items=[one.items for _, one in streams],
        )


class Threads:
    """They last from one block to the next, since a library may set itself up once in each thread."""

    def __init__(self) -> None:
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def serve(
        self, calls: Sequence[Callable[[], object]], request: messages.Arrive, heartbeat: Callable[[], None]
    ) -> messages.Arrived:
        __tracebackhide__ = True
        block, size = _Block(request, heartbeat), request.most_at_once
        if size not in self._pools:
            self._pools[size] = ThreadPoolExecutor(size, initializer=host.confine, initargs=(request.cores,))

        def one(number: int) -> None:
            __tracebackhide__ = True
            is_wanted, result = block.is_wanted, None
            try:
                result = calls[(request.start + number) % len(calls)]() if is_wanted else None
            except BaseException as error:  # pytest.fail raises no Exception
                block.errors.append(error)
            block.end(number, is_wanted, result)

        begun = []
        with ThreadPoolExecutor(1) as offering:  # the calling thread may be pinned to a core
            offering.submit(block.offer, lambda number: begun.append(self._pools[size].submit(one, number))).result()
        for future in begun:
            future.result()
        return block.reply()

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].shutdown(wait=False)


async def serve_arrivals_as_tasks(
    call: Callable[[], Awaitable[object]], request: messages.Arrive, heartbeat: Callable[[], None]
) -> messages.Arrived:
    __tracebackhide__ = True
    import asyncio

    block, room = _Block(request, heartbeat), asyncio.Semaphore(request.most_at_once)
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    tasks: list[Any] = []

    async def one(number: int) -> None:
        __tracebackhide__ = True
        async with room:
            is_wanted, result = block.is_wanted, None
            try:
                result = await call() if is_wanted else None
            except BaseException as error:
                block.errors.append(error)
            block.end(number, is_wanted, result)

    def start(number: int) -> None:
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(one(number))), context=context)

    # A thread keeps the schedule, since the loop's own timers are up to a millisecond late and stop when it is blocked.
    with ThreadPoolExecutor(1) as offering:
        await asyncio.wrap_future(offering.submit(block.offer, start))
    await asyncio.gather(*tasks)
    return block.reply()
