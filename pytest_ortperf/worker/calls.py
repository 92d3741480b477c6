"""Making and timing the calls of a user's `benchmark(...)`, as the gate asks for them.

A call ends when its work has ended. If it returned a promise, such as a coroutine or a generator, that is finished
first, and work that it queued on a GPU is waited for. promises.py and queued_work.py do those.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Awaitable, Coroutine
from typing import Any, Callable, NamedTuple

from . import clocks, host, messages, promises, traffic
from .clocks import now_ns
from .promises import Finishing, Runner, is_under_trio
from .queued_work import QueuedWork

# Reading the clock takes about 50 ns. Calls shorter than this are timed in batches of this length, to hide that.
_LEAST_TIMED_NS = 10_000
# Other threads count as idle if they used less than this share of the calling thread's time.
_IDLE_SHARE = 0.02


class Benchmarked(NamedTuple):
    """What the test gave to `benchmark`."""

    target: Callable[..., Any]
    args: Any
    kwargs: Any
    setup: Callable[[], Any] | None = None
    teardown: Callable[..., Any] | None = None
    is_called_once: bool = False


class _Span(NamedTuple):
    """When a call, or a batch of calls, began and ended. The last two are 0 unless it returned a stream."""

    start: int
    end: int
    first_item_at: int = 0
    items: int = 0

    def of(self, part: str) -> tuple[int, int]:
        """`part` is as in `TraceCalls`."""
        if part == "whole" or not self.first_item_at:
            return self.start, self.end
        if part == "first_item":
            return self.start, self.first_item_at
        return self.first_item_at, self.end


class Calls:
    """The calls of one `benchmark(...)`. `first` comes first, `for_the_test` last, and any others between them.

    One timed call, in `_span`, goes like this:

    1. Run the test's `setup`, wait until the GPUs are idle, and pause if the request asks for that.
    2. Read the clock, and call the function. A very short one is called in a batch.
    3. If it returned a promise, finish that. Wait for the GPUs again, and read the clock.
    4. Run the test's `teardown`.

    The methods are coroutines since any of those steps may have to await something. They need no event loop until
    one does: see `Runner`.

    State:
        _has_no_hooks: the test gave neither a `setup` nor a `teardown`.
        _arguments: the `args` and `kwargs` of the next call, which `setup` may replace.
        _usual_ns: the median time of the last turn. It decides the size of a batch.
        _idle_ns: the pause before each call.
        _queued: waits for the GPUs.
        _has_made_a_call: the first one has ended.
        _returned: what the last call returned.
        _finished: the `Finishing` of the last call that returned a promise. None if no call has.
    """

    def __init__(
        self, benchmarked: Benchmarked, runner: Runner, heartbeat: Callable[[], None], longest_stream_s: float
    ) -> None:
        self._benchmarked = benchmarked
        self._runner = runner
        self._heartbeat = heartbeat
        self._longest_stream_s = longest_stream_s
        self.is_called_once = benchmarked.is_called_once
        self._has_no_hooks = not (benchmarked.setup or benchmarked.teardown)
        self._arguments = benchmarked.args, benchmarked.kwargs
        self._threads = traffic.Threads()
        self._usual_ns = _LEAST_TIMED_NS
        self._idle_ns = 0
        self._has_served = False
        self._queued = QueuedWork()
        self._has_made_a_call = False
        self._returned: Any = None
        self._finished: Finishing | None = None

    async def first(self, request: messages.FirstCalls) -> messages.FirstResults:
        __tracebackhide__ = True
        # Only if outputs are gated, which is when their size has no limit. A result may be costly to walk.
        outputs = request.outputs if request.most_bytes is None else None

        began = now_ns()
        with self._queued.watching_the_first_call():
            span = await self._span(keeps=self.is_called_once or bool(outputs))
        self._has_made_a_call = True
        call_ns = span.end - span.start
        stream_length = self._finished.length if self._finished else 0
        preparation_ns = 0 if self._has_no_hooks else now_ns() - began - call_ns

        if outputs:
            _save(self._finished.result if self._finished else self._returned, outputs)
        if not self.is_called_once:
            _discard(self._returned)
        return messages.FirstResults(
            times_ns=[max(1, call_ns)],
            not_finite=[],
            preparation_ns=preparation_ns,
            is_the_only=self.is_called_once,
            span=(span.start, span.end),
            first_items_ns=[span.first_item_at - span.start] if span.items else [],
            items=[span.items] if span.items else [],
            stream_length=stream_length,
            gpu=self._queued.gpu,
            uses_a_device=bool(self._queued.used),
            has_an_open_device=self._queued.has_devices,
            can_block=self._has_awaited and not self.is_called_once,
        )

    @property
    def _has_awaited(self) -> bool:
        return self._finished is not None and self._finished.has_awaited

    async def once(self) -> int:
        """Make one call, and return its time."""
        __tracebackhide__ = True
        span = await self._span()
        return span.end - span.start

    async def time(self, request: messages.TimeCalls) -> messages.Turn:
        __tracebackhide__ = True
        if self.is_called_once:
            raise ValueError("This needs many calls in one process, and the test asks for one round. Raise `rounds`.")
        self._idle_ns = request.idle_ns
        batch = self._batch_size(request)
        await self._spans(request.discard // batch, batch, stop_ns=request.stop_ns)

        sleeps = host.sleeps()
        with host.CallWaits() as waits:
            began = now_ns()
            cpu_began = clocks.process_ns()
            thread_began = clocks.thread_ns()
            spans = await self._spans(request.calls // batch, batch, waits, request.stop_ns)
            thread_ns = clocks.thread_ns() - thread_began
            cpu_ns = clocks.process_ns() - cpu_began
            ended = now_ns()
        never_slept = sleeps is not None and sleeps == host.sleeps()
        other_threads_idled = cpu_ns - thread_ns <= thread_ns * _IDLE_SHARE

        times = [max(1, round((span.end - span.start) / batch)) for span in spans]
        streams = spans if all(span.items for span in spans) else []
        self._usual_ns = sorted(times)[len(times) // 2]
        return messages.Turn(
            times,
            cpu_ns,
            began,
            ended,
            used_one_thread=never_slept and other_threads_idled and not self._queued.used,
            waits_ns=[wait // batch for wait in waits.waits_ns],
            first_items_ns=[span.first_item_at - span.start for span in streams],
            items=[span.items for span in streams],
        )

    def _batch_size(self, request: messages.TimeCalls) -> int:
        """How many calls are timed as one. Only calls with nothing to be done between them can be."""
        if not self._has_no_hooks or request.idle_ns or self._finished or self._queued.used:
            return 1
        return max(1, min(request.calls, _LEAST_TIMED_NS // self._usual_ns))

    async def serve(self, request: messages.Serve | messages.Arrive) -> messages.Served | messages.Arrived:
        """Make many calls at once: as tasks if the function needs an event loop, and on threads otherwise."""
        __tracebackhide__ = True
        as_tasks = self._has_awaited
        if not self._has_no_hooks or self.is_called_once:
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

        call = self._call()

        async def call_and_finish(runner: Runner) -> Finishing:
            __tracebackhide__ = True
            finishing = Finishing(runner, self._longest_stream_s)
            returned = call()
            if promises.is_a_promise(returned):
                await finishing.finish(returned)
            self._queued.wait()
            return finishing

        def in_a_task() -> Awaitable[Finishing]:
            return call_and_finish(self._runner)

        def in_a_thread() -> object:
            __tracebackhide__ = True
            runner = Runner()
            return runner.run(call_and_finish(runner))

        if as_tasks:
            if isinstance(request, messages.Serve):
                return await traffic.serve_callers_as_tasks(in_a_task, request, self._heartbeat)
            return await traffic.serve_arrivals_as_tasks(in_a_task, request, self._heartbeat)

        calls = [in_a_thread if self._finished or self._queued.has_devices else call]
        if isinstance(request, messages.Serve):
            return traffic.serve_callers(calls, request, self._heartbeat)
        return self._threads.serve(calls, request, self._heartbeat)

    async def watch_the_loop(self, request: messages.WatchTheLoop) -> messages.LoopHeld:
        """These calls aren't timed, since watching them takes time."""
        __tracebackhide__ = True
        from . import blocking

        longest_ns = []
        for _ in range(request.calls):
            await self._prepare()
            longest_ns.append(await blocking.longest_hold_ns(lambda: self._timed(range(1), keeps=False)))
            await self._tear_down()
            self._heartbeat()
        return messages.LoopHeld(longest_ns)

    async def trace(self, request: messages.TraceCalls) -> messages.CallSpans:
        __tracebackhide__ = True
        self._idle_ns = request.idle_ns
        spans = await self._spans(request.calls, batch=1)
        return messages.CallSpans([span.of(request.part) for span in spans])

    async def for_the_test(self) -> Any:
        """What `benchmark` returns: the kind of thing that the function does. A spent promise would be of no use."""
        __tracebackhide__ = True
        self._threads.close()
        if self._finished is None or self.is_called_once:
            return self._returned

        await self._prepare()
        call = self._call()
        returned = call()
        # The test may go on in another loop than ours, to which the code's queues and clients now belong.
        if isinstance(returned, Coroutine) or type(returned).__name__ == "async_generator":
            returned = await self._finishing(keeps=True).finish(returned)
        await self._tear_down()
        return returned

    async def _spans(
        self, count: int, batch: int, waits: host.CallWaits | None = None, stop_ns: int | None = None
    ) -> list[_Span]:
        """Time `count` batches, or as many as begin within `stop_ns`."""
        __tracebackhide__ = True
        # Plain numbers until the end, since the garbage collector would count a growing list of tuples as the test's.
        numbers: list[int] = []
        heartbeat = traffic.Heartbeat(self._heartbeat)
        for _ in range(count):
            span = await self._span(batch)
            numbers.extend(span)
            if waits:
                waits.after(span.end - span.start)
            heartbeat()
            if stop_ns and span.end - numbers[0] > stop_ns:  # the first number is the first call's start
                break
        size = len(_Span._fields)
        return [_Span(*numbers[at : at + size]) for at in range(0, len(numbers), size)]

    async def _span(self, batch: int = 1, keeps: bool = False) -> _Span:
        """`keeps` is as for `Finishing`."""
        __tracebackhide__ = True
        await self._prepare()
        if self._idle_ns:
            await self._pause(self._idle_ns / 1e9)
        span = await self._timed(range(batch), keeps)
        await self._tear_down()
        return span

    async def _prepare(self) -> None:
        __tracebackhide__ = True
        benchmarked = self._benchmarked
        if benchmarked.setup:
            arguments = await self._awaited(benchmarked.setup())
            if arguments:
                if benchmarked.args or benchmarked.kwargs:
                    raise TypeError("benchmark.pedantic got arguments from `setup`, and `args` or `kwargs` as well.")
                self._arguments = arguments
        self._queued.wait()

    async def _pause(self, seconds: float) -> None:
        """An async service's own tasks go on meanwhile."""
        if not self._runner.is_on_a_loop or is_under_trio():
            clocks.sleep(seconds)
            return
        import asyncio

        await asyncio.sleep(seconds)

    async def _timed(self, repeats: range, keeps: bool) -> _Span:
        """The time includes freeing the result of the call before, as any caller must."""
        __tracebackhide__ = True
        call = self._call()
        first_item_at = 0
        items = 0

        start = now_ns()
        for _ in repeats:
            self._returned = call()
        end = now_ns()

        if promises.is_a_promise(self._returned):
            self._finished = self._finishing(keeps)
            self._returned = await self._finished.finish(self._returned)
            end = now_ns()
            first_item_at = self._finished.first_item_at
            items = self._finished.items

        return _Span(start, self._queued.after_a_call(end), first_item_at, items)

    async def _tear_down(self) -> None:
        __tracebackhide__ = True
        teardown = self._benchmarked.teardown
        if teardown:
            await self._awaited(teardown(*self._arguments[0], **self._arguments[1]))

    def _call(self) -> Callable[[], Any]:
        return functools.partial(self._benchmarked.target, *self._arguments[0], **self._arguments[1])

    def _finishing(self, keeps: bool) -> Finishing:
        return Finishing(self._runner, self._longest_stream_s, keeps, notes_length=not self._has_made_a_call)

    async def _awaited(self, value: Any) -> Any:
        __tracebackhide__ = True
        if not isinstance(value, Awaitable):
            return value
        await self._runner.move_to_a_loop(value)
        return await value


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
        """Put the value's parts into `arrays`. Returns whether they all can be compared."""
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
