"""Making many calls at once, in either of two ways. Each has a form for threads, and one for asyncio's tasks.

Callers (`Serve`): a fixed number of them, each of which calls again as soon as it has its answer.

Arrivals (`Arrive`): calls come on a schedule, whether or not the earlier ones have ended. A call's latency runs from
when it was due, so a stall counts against every call that waited for it.
"""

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
from .clocks import now_ns
from .promises import Finishing

_HEARTBEAT_NS = 200_000_000


class Heartbeat:
    """Call it after every call. It tells the gate now and then that calls still end."""

    def __init__(self, send: Callable[[], None]) -> None:
        self._send = send
        self._sent_at = now_ns()

    def __call__(self) -> None:
        now = now_ns()
        if now - self._sent_at > _HEARTBEAT_NS:
            self._sent_at = now
            self._send()


# Callers.


class _Callers:
    """What the callers of one request share: when to stop, and the times of their calls."""

    def __init__(self, request: messages.Serve, heartbeat: Callable[[], None]) -> None:
        self._request = request
        self._heartbeat = Heartbeat(heartbeat)
        self._times: list[int] = []
        # For each caller, how many calls it has made, and when its last one ended.
        self._counts = [0] * request.callers
        self._ends = [0] * request.callers
        self.errors: list[BaseException] = []
        self.begin()

    def begin(self) -> None:
        self._began = now_ns()

    def goes_on(self, caller: int) -> bool:
        if self.errors:
            return False
        is_early = self._ends[caller] - self._began < self._request.duration_ns
        return is_early or len(self._times) < self._request.least_calls

    def add(self, caller: int, start: int) -> None:
        self._ends[caller] = now_ns()
        self._times.append(self._ends[caller] - start)
        self._counts[caller] += 1
        self._heartbeat()

    def served(self) -> messages.Served:
        __tracebackhide__ = True
        if self.errors:
            raise self.errors[0]
        rates = (count * 1e9 / (end - self._began) for count, end in zip(self._counts, self._ends))
        return messages.Served(sum(rates), self._times, elapsed_ns=max(self._ends) - self._began)


def serve_callers(
    calls: Sequence[Callable[[], object]], request: messages.Serve, heartbeat: Callable[[], None]
) -> messages.Served:
    """Each caller is a thread. They all begin at the same moment."""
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
                    start = now_ns()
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
                start = now_ns()
                # A request waits until the loop gets to it. Without this, a function that never yields would have one
                # caller make all the calls.
                await asyncio.sleep(0)
                await call()
                callers.add(number, start)
        except BaseException as error:
            callers.errors.append(error)

    await asyncio.gather(*map(caller, range(request.callers)))
    return callers.served()


# Arrivals.

MOST_WAITING = 5000
# A queue that has been growing for this long, or over so many arrivals if that is longer, isn't waited out.
_LONGEST_NS = 2e9
_LEAST_ARRIVALS = 60
# It hasn't kept up if its oldest call has by then waited for this share of the time. At 70% load, the longest wait is
# some ten calls, and the queue is empty again within a hundred.
_BEHIND_SHARE = 0.1
# Nor has it once a call has waited for this long, or for so many times as long as a call takes alone.
_PATIENCE_NS = 2e9
_PATIENCE_IN_CALLS = 10


def gaps_ns(request: messages.Arrive) -> Iterator[int]:
    """Random arrivals (a Poisson process), stretched so that the planned calls come at exactly the rate."""
    draws = random.Random(request.seed)
    planned = [draws.expovariate(1) for _ in range(request.planned)]
    scale = 1e9 / request.per_s / statistics.fmean(planned)
    further = (draws.expovariate(1) for _ in itertools.count())
    gaps = itertools.chain(planned, further)
    return (round(gap * scale) for gap in itertools.islice(gaps, request.start, None))


class _Block:
    """The calls of one `Arrive` request, which are a stretch of its schedule. They are numbered from 0.

    1. One thread runs `offer`. It sleeps until each call is due, and starts it without waiting for it.
    2. The thread or task that made a call reports to `end`.
    3. The offering stops when the calls that were asked for are made and the queue is as good as empty, or when it
       is plain that the code can't keep up.
    4. Once every call has ended or been dropped, `reply` gives their latencies.

    State:
        _due: when each call that was offered was due.
        _ended: by a call's number, when it ended.
        _streams: by a call's number, its `Finishing`, if it returned a stream.
        _late_ns: how late each call was offered that found no other waiting.
        _oldest: the number of the oldest call that hadn't ended when that was last looked at.
        _served: how many calls were made, and not dropped.
    """

    def __init__(self, request: messages.Arrive, heartbeat: Callable[[], None]) -> None:
        self._request = request
        self._heartbeat = Heartbeat(heartbeat)
        self._due: list[int] = []
        self._ended: dict[int, int] = {}
        self._streams: dict[int, Finishing] = {}
        self._late_ns: list[int] = []
        self._oldest = 0
        self._served = 0
        self._kept_up = True
        self.errors: list[BaseException] = []

    @property
    def is_wanted(self) -> bool:
        """If not, the calls that are still queued are dropped. Those that have begun run to their end."""
        return self._kept_up and not self.errors

    def offer(self, start: Callable[[int], object]) -> None:
        gaps = gaps_ns(self._request)
        host.confine(self._request.cores)
        first_gap = next(gaps)  # which skips the schedule's earlier calls, and must not count as a delay
        self._began = now_ns()
        cpu_began = clocks.thread_ns()

        due = self._began
        for number, gap in enumerate(itertools.chain([first_gap], gaps)):
            due += gap
            early_ns = due - now_ns()
            if early_ns > 0:
                clocks.sleep(early_ns / 1e9)
            waiting = number - len(self._ended)
            if not waiting:
                self._late_ns.append(now_ns() - due)
            if self.errors or self._is_over(number, waiting):
                break
            self._due.append(due)
            start(number)
        self._offering_share = (clocks.thread_ns() - cpu_began) / (now_ns() - self._began)

    def _is_over(self, offered: int, waiting: int) -> bool:
        """It ends as the queue empties, so that the next block goes on as if there had been no pause.

        If it ends for another reason, this also settles whether the code has kept up.
        """
        request = self._request
        now = now_ns()
        asked_for = request.until - request.start
        # Even with no queue, as many calls are running as arrive during one call.
        if offered >= asked_for and waiting <= request.per_s * request.call_ns / 1e9:
            return True

        while self._oldest in self._ended:
            self._oldest += 1
        waited_ns = 0.0
        if self._oldest < offered:
            waited_ns = now - self._due[self._oldest] - request.call_ns

        if waiting > MOST_WAITING or waited_ns > max(_PATIENCE_NS, _PATIENCE_IN_CALLS * request.call_ns):
            self._kept_up = False
            return True
        if offered >= max(_LEAST_ARRIVALS, asked_for) and now - self._began > _LONGEST_NS:
            self._kept_up = waited_ns < _BEHIND_SHARE * (now - self._began)
            return True
        return False

    def end(self, number: int, was_served: bool, result: object) -> None:
        self._ended[number] = now_ns()
        if was_served:
            self._served += 1
        if isinstance(result, Finishing) and result.items:
            result.result = None  # only its counts are needed
            self._streams[number] = result
        self._heartbeat()

    def reply(self) -> messages.Arrived:
        __tracebackhide__ = True
        if self.errors:
            raise self.errors[0]
        all_are_streams = len(self._streams) == len(self._due)
        streams = sorted(self._streams.items()) if all_are_streams else []
        return messages.Arrived(
            times_ns=[self._ended[number] - due for number, due in enumerate(self._due)],
            served_per_s=self._served * 1e9 / (max(self._ended.values()) - self._began),
            kept_up=self._kept_up,
            late_ns=round(statistics.median(self._late_ns)),
            offering_share=self._offering_share,
            first_items_ns=[stream.first_item_at - self._due[number] for number, stream in streams],
            items=[stream.items for _, stream in streams],
        )


class Threads:
    """The threads that serve arrivals. They last from one block to the next, as a library may set itself up in each."""

    def __init__(self) -> None:
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def serve(
        self, calls: Sequence[Callable[[], object]], request: messages.Arrive, heartbeat: Callable[[], None]
    ) -> messages.Arrived:
        __tracebackhide__ = True
        block = _Block(request, heartbeat)
        size = request.most_at_once
        if size not in self._pools:
            self._pools[size] = ThreadPoolExecutor(size, initializer=host.confine, initargs=(request.cores,))
        pool = self._pools[size]
        futures = []

        def make_call(number: int) -> None:
            __tracebackhide__ = True
            is_wanted = block.is_wanted
            result = None
            try:
                if is_wanted:
                    call = calls[(request.start + number) % len(calls)]
                    result = call()
            except BaseException as error:  # pytest.fail raises no Exception
                block.errors.append(error)
            block.end(number, is_wanted, result)

        def start(number: int) -> None:
            futures.append(pool.submit(make_call, number))

        with ThreadPoolExecutor(1) as offering:  # the calling thread may be pinned to a core
            offering.submit(block.offer, start).result()
        for future in futures:
            future.result()
        return block.reply()

    def close(self) -> None:
        while self._pools:
            _, pool = self._pools.popitem()
            pool.shutdown(wait=False)


async def serve_arrivals_as_tasks(
    call: Callable[[], Awaitable[object]], request: messages.Arrive, heartbeat: Callable[[], None]
) -> messages.Arrived:
    __tracebackhide__ = True
    import asyncio

    block = _Block(request, heartbeat)
    room = asyncio.Semaphore(request.most_at_once)
    loop = asyncio.get_running_loop()
    context = contextvars.copy_context()
    tasks: list[Any] = []

    async def make_call(number: int) -> None:
        __tracebackhide__ = True
        async with room:
            is_wanted = block.is_wanted
            result = None
            try:
                if is_wanted:
                    result = await call()
            except BaseException as error:
                block.errors.append(error)
            block.end(number, is_wanted, result)

    def add_task(number: int) -> None:
        tasks.append(loop.create_task(make_call(number)))

    def start(number: int) -> None:
        loop.call_soon_threadsafe(add_task, number, context=context)

    # A thread keeps the schedule, since the loop's own timers are up to a millisecond late and stop when it is blocked.
    with ThreadPoolExecutor(1) as offering:
        await asyncio.wrap_future(offering.submit(block.offer, start))
    await asyncio.gather(*tasks)
    return block.reply()
