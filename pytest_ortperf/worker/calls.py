"""Making the calls of a user's `benchmark(...)`, as they are asked for. Each ends when its work has ended."""

from __future__ import annotations

import functools
import gc
from collections.abc import Awaitable, Coroutine
from typing import Any, Callable, NamedTuple

from . import clocks, host, messages, promises, traffic
from .promises import Finishing, Runner, is_under_trio

_clock = clocks.now_ns
# Reading the clock takes about 50 ns. Calls shorter than this are timed in batches of this length, to hide that.
_LEAST_TIMED_NS = 10_000
# Other threads count as idle if they used less than this share of the calling thread's time.
_IDLE_SHARE = 0.02
_FRAMES_OF_AN_ALLOCATION, _LARGEST_SITES = 25, 200


class Benchmarked(NamedTuple):
    """What the test gave to `benchmark`."""

    target: Callable[..., Any]
    args: Any
    kwargs: Any
    setup: Callable[[], Any] | None = None
    teardown: Callable[..., Any] | None = None
    is_called_once: bool = False


class _Span(NamedTuple):
    start: int
    end: int
    first_item_at: int = 0
    items: int = 0

    def of(self, part: str) -> tuple[int, int]:
        middle = self.first_item_at
        if part == "whole" or not middle:
            return self.start, self.end
        return (self.start, middle) if part == "first_item" else (middle, self.end)


class Calls:
    def __init__(
        self, benchmarked: Benchmarked, runner: Runner, heartbeat: Callable[[], None], longest_stream_s: float
    ) -> None:
        self._benchmarked, self._runner, self._heartbeat = benchmarked, runner, heartbeat
        self._longest_stream_s = longest_stream_s
        self.is_called_once = benchmarked.is_called_once
        self._is_plain = not (benchmarked.setup or benchmarked.teardown)
        self._given = benchmarked.args, benchmarked.kwargs
        self._threads = traffic.Threads()
        self._usual_ns = _LEAST_TIMED_NS
        self._idle_ns = 0
        self._has_served = False
        self._devices: list[promises.Device] | None = None
        """None until the first call has returned."""
        self._returned: Any = None
        self._finished: Finishing | None = None
        """Of the last call that returned a promise."""

    async def first(self, request: messages.FirstCalls) -> messages.FirstResults:
        __tracebackhide__ = True
        # Only if outputs are gated, which is when their size has no limit. A result may be costly to walk.
        outputs, is_the_only = request.outputs if request.most_bytes is None else None, self.is_called_once
        began = _clock()
        span = await self._span(keeps=is_the_only or bool(outputs))
        length = self._finished.length if self._finished else 0
        preparation_ns = 0 if self._is_plain else _clock() - began - (span.end - span.start)
        if outputs:
            _save(self._finished.result if self._finished else self._returned, outputs)
        if not is_the_only:
            _discard(self._returned)
        return messages.FirstResults(
            [max(1, span.end - span.start)],
            [],
            preparation_ns,
            is_the_only=is_the_only,
            span=(span.start, span.end),
            first_items_ns=[span.first_item_at - span.start] if span.items else [],
            items=[span.items] if span.items else [],
            stream_length=length,
            gpu=self._devices[0].number if self._devices else None,
        )

    async def once(self) -> int:
        __tracebackhide__ = True
        span = await self._span()
        return span.end - span.start

    async def for_the_test(self) -> Any:
        """What `benchmark` returns: the kind of thing that the function does. A spent promise would be of no use."""
        __tracebackhide__ = True
        self._threads.close()
        if self._finished is None or self.is_called_once:
            return self._returned
        await self._prepare()
        returned = self._call()()
        # The test may go on in another loop than ours, to which the code's queues and clients now belong.
        if isinstance(returned, Coroutine) or type(returned).__name__ == "async_generator":
            returned = await self._finishing(keeps=True).finish(returned)
        await self._tear_down()
        return returned

    def _call(self) -> Callable[[], Any]:
        return functools.partial(self._benchmarked.target, *self._given[0], **self._given[1])

    def _finishing(self, keeps: bool = False) -> Finishing:
        return Finishing(self._runner, self._longest_stream_s, keeps, notes_length=self._devices is None)

    async def _awaited(self, value: Any) -> Any:
        __tracebackhide__ = True
        if not isinstance(value, Awaitable):
            return value
        await self._runner.move_to_a_loop(value)
        return await value

    async def _prepare(self) -> None:
        __tracebackhide__ = True
        _, args, kwargs, setup, *_ = self._benchmarked
        if setup and (made := await self._awaited(setup())):
            if args or kwargs:
                raise TypeError("benchmark.pedantic got arguments from `setup`, and `args` or `kwargs` as well.")
            self._given = made
        for device in self._devices or ():
            device.wait()

    async def _tear_down(self) -> None:
        __tracebackhide__ = True
        if teardown := self._benchmarked.teardown:
            await self._awaited(teardown(*self._given[0], **self._given[1]))

    async def _span(self, batch: int = 1, keeps: bool = False) -> _Span:
        __tracebackhide__ = True
        await self._prepare()
        if self._idle_ns:
            await self._pause(self._idle_ns / 1e9)
        span = await self._timed(range(batch), keeps)
        await self._tear_down()
        return span

    async def _pause(self, seconds: float) -> None:
        """An async service's own tasks go on meanwhile."""
        if not self._runner.is_on_a_loop or is_under_trio():
            return clocks.sleep(seconds)
        import asyncio

        return await asyncio.sleep(seconds)

    async def _timed(self, repeats: range, keeps: bool) -> _Span:
        """It includes freeing the result before, as a caller must."""
        __tracebackhide__ = True
        call, stream = self._call(), (0, 0)
        start = _clock()
        for _ in repeats:
            self._returned = call()
        end = _clock()
        if promises.is_a_promise(self._returned):
            finished = self._finished = self._finishing(keeps)
            self._returned = await finished.finish(self._returned)
            end, stream = _clock(), (finished.first_item_at, finished.items)
        if self._devices is None:
            self._devices = promises.in_use()
        for device in self._devices:
            device.wait()
            end = _clock()
        return _Span(start, end, *stream)

    async def trace(self, request: messages.TraceCalls) -> messages.CallSpans:
        __tracebackhide__ = True
        self._idle_ns = request.idle_ns
        return messages.CallSpans([span.of(request.part) for span in await self._spans(request.calls, 1)])

    async def trace_allocations(self, request: messages.TraceAllocations) -> messages.Allocations:
        __tracebackhide__ = True
        import tracemalloc

        tracemalloc.start(_FRAMES_OF_AN_ALLOCATION)
        await self._spans(request.calls, 1)
        gc.collect()
        held = tracemalloc.take_snapshot().statistics("traceback")
        tracemalloc.stop()
        return messages.Allocations(
            [([(frame.filename, frame.lineno) for frame in one.traceback], one.size) for one in held[:_LARGEST_SITES]]
        )

    async def time(self, request: messages.TimeCalls) -> messages.Turn:
        __tracebackhide__ = True
        if self.is_called_once:
            raise ValueError("This needs many calls in one process, and the test asks for one round. Raise `rounds`.")
        self._idle_ns = request.idle_ns
        can_batch = self._is_plain and not (request.idle_ns or self._finished or self._devices)
        batch = max(1, min(request.calls, _LEAST_TIMED_NS // self._usual_ns)) if can_batch else 1
        await self._spans(request.discard // batch, batch, stop_ns=request.stop_ns)
        sleeps = host.sleeps()
        with host.CallWaits() as waits:
            began, cpu_began, own_began = _clock(), clocks.process_ns(), clocks.thread_ns()
            spans = await self._spans(request.calls // batch, batch, waits, request.stop_ns)
            own_ns, cpu_ns, ended = clocks.thread_ns() - own_began, clocks.process_ns() - cpu_began, _clock()
        never_slept = sleeps is not None and sleeps == host.sleeps()
        times = [max(1, round((span.end - span.start) / batch)) for span in spans]
        streams = spans if all(span.items for span in spans) else []
        self._usual_ns = sorted(times)[len(times) // 2]
        return messages.Turn(
            times,
            cpu_ns,
            began,
            ended,
            used_one_thread=never_slept and cpu_ns - own_ns <= own_ns * _IDLE_SHARE and not self._devices,
            waits_ns=[wait // batch for wait in waits.waits_ns],
            first_items_ns=[span.first_item_at - span.start for span in streams],
            items=[span.items for span in streams],
        )

    async def _spans(
        self, count: int, batch: int, waits: host.CallWaits | None = None, stop_ns: int | None = None
    ) -> list[_Span]:
        __tracebackhide__ = True
        # Plain numbers until the end, since the garbage collector would count a growing list of tuples as the test's.
        numbers: list[int] = []
        heartbeat = traffic.Heartbeat(self._heartbeat)
        for _ in range(count):
            numbers += (span := await self._span(batch))
            if waits:
                waits.after(span.end - span.start)
            heartbeat()
            if stop_ns and span.end - numbers[0] > stop_ns:
                break
        size = len(_Span._fields)
        return [_Span(*numbers[at : at + size]) for at in range(0, len(numbers), size)]

    async def serve(self, request: messages.Serve | messages.Arrive) -> messages.Served | messages.Arrived:
        """As tasks if the function needs an event loop, and on threads otherwise."""
        __tracebackhide__ = True
        as_tasks = self._finished is not None and self._finished.has_awaited
        if not self._is_plain or self.is_called_once:
            raise ValueError(
                "Throughput, callers and rate make many calls at once, so they can't be used with pedantic's setup or "
                "teardown, or with one round. Use benchmark(function)."
            )
        if as_tasks and is_under_trio():
            raise ValueError("Throughput, callers and rate need asyncio, and this test runs under trio. Use asyncio.")
        if not self._has_served:
            # Starting the process has made a full collection due. That one stall, of some 90 ms, would be the tail.
            gc.collect()
            self._has_served = True
        call, waits = self._call(), [device.wait for device in self._devices or ()]

        async def whole(runner: Runner) -> Finishing:
            __tracebackhide__ = True
            finishing = Finishing(runner, self._longest_stream_s)
            if promises.is_a_promise(returned := call()):
                await finishing.finish(returned)
            for wait in waits:
                wait()
            return finishing

        def in_a_thread() -> object:
            __tracebackhide__ = True
            return (runner := Runner()).run(whole(runner))

        in_threads = [in_a_thread if self._finished or waits else call]
        if isinstance(request, messages.Serve):
            if as_tasks:
                return await traffic.serve_callers_as_tasks(lambda: whole(self._runner), request, self._heartbeat)
            return traffic.serve(in_threads, request, self._heartbeat)
        if as_tasks:
            return await traffic.serve_arrivals_as_tasks(lambda: whole(self._runner), request, self._heartbeat)
        return self._threads.serve(in_threads, request, self._heartbeat)


def _discard(value: Any) -> None:
    """Python warns of a coroutine that is dropped before it has begun."""
    if isinstance(value, Coroutine):
        value.close()


def _save(result: Any, path: str) -> None:
    """A result that isn't numbers, text, arrays or containers of these can't be compared, and isn't saved."""
    import numpy as np

    from . import values

    arrays: dict[str, Any] = {}

    def add(name: str, value: Any) -> bool:
        if isinstance(value, dict):
            return all(add(f"{name}[{key!r}]", item) for key, item in value.items())
        if isinstance(value, (list, tuple)) and not all(isinstance(item, (int, float, str)) for item in value):
            return all(add(f"{name}[{index}]", item) for index, item in enumerate(value))
        if not isinstance(value, (np.ndarray, np.generic, list, tuple, int, float, str)):
            return False
        arrays[name] = np.asarray(value)
        return bool(arrays[name].dtype.kind in "biufU")

    if add("result", result):
        values.save(path, [arrays])
