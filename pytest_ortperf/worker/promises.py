"""Finishing the work that a call only promised.

A promise is a result whose work is still to be done: a coroutine, a future, a generator (here called a stream), or a
list of those. `is_a_promise` recognises one, and `Finishing` awaits, resolves or exhausts it. `Runner` supplies an
event loop where that takes one. Work that is queued on a GPU shows in no result: queued_work.py looks for that.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import types
import warnings
from collections.abc import AsyncIterator, Awaitable, Coroutine, Generator, Iterator, Sequence
from enum import Enum, auto
from types import CoroutineType
from typing import Any

from .clocks import now_ns

MOST_ITEMS = 10_000_000
"""A stream that gives more is taken to be endless."""
# A list or a tuple holds promises if one of its first items is one. Looking at them all would cost time in every call.
_ITEMS_LOOKED_AT = 4
# A stream's items are taken in ever larger runs, until a run takes this long. The clock is read between runs.
_RUN_NS = 200_000


# Recognising a promise.


class PromiseKind(Enum):
    PLAIN = auto()
    AWAITABLE = auto()
    FUTURE = auto()
    RESULT_OF_A_POOL = auto()
    STREAM = auto()
    ASYNC_STREAM = auto()
    SEQUENCE = auto()


# By name, so that their modules needn't be imported.
_BY_BASE = {
    "concurrent.futures._base.Future": PromiseKind.FUTURE,
    "multiprocessing.pool.ApplyResult": PromiseKind.RESULT_OF_A_POOL,
    "multiprocessing.pool.IMapIterator": PromiseKind.STREAM,
    "unittest.mock.NonCallableMock": PromiseKind.PLAIN,  # a MagicMock has every special method
}


@functools.lru_cache(maxsize=256)
def _kind_of(cls: type) -> PromiseKind:
    """Other iterators are plain values. A file or a cursor is one, and reading it to its end is not the call's work."""
    for base in cls.__mro__:
        name = f"{base.__module__}.{base.__name__}"
        if name in _BY_BASE:
            return _BY_BASE[name]
    if hasattr(cls, "__await__"):
        return PromiseKind.AWAITABLE
    if hasattr(cls, "__anext__"):
        return PromiseKind.ASYNC_STREAM
    if issubclass(cls, (Generator, map, filter, zip, enumerate)) or cls.__module__ == "itertools":
        return PromiseKind.STREAM
    if cls in (list, tuple):
        return PromiseKind.SEQUENCE
    return PromiseKind.PLAIN


def is_a_promise(value: Any) -> bool:
    kind = _kind_of(type(value))  # type: ignore[arg-type]
    if kind is PromiseKind.SEQUENCE:
        return any(map(_is_pending, value[:_ITEMS_LOOKED_AT]))
    return kind is not PromiseKind.PLAIN


def _is_pending(value: Any) -> bool:
    """For what lies inside a result. An object that merely can be awaited, such as a client, isn't work."""
    kind = _kind_of(type(value))  # type: ignore[arg-type]
    if kind is PromiseKind.AWAITABLE:
        return isinstance(value, Coroutine) or hasattr(value, "add_done_callback")
    return kind not in (PromiseKind.PLAIN, PromiseKind.SEQUENCE)


# Finishing it.


class EndlessStream(Exception):
    pass


class Finishing:
    """Finishes what one call returned, and counts the items if that was a stream.

    A promise may give another, as a coroutine that returns a generator does. That one is finished too.

    State:
        result: what came of it in the end. For a stream it is a list, which lacks items unless they are kept.
        items: how many items the stream gave.
        first_item_at: when the first of them came.
        length: of all the items together, such as the characters of a text. It stays 0 without `notes_length`.
        has_awaited: it took an event loop.
    """

    def __init__(
        self, runner: Runner, longest_stream_s: float, keeps: bool = False, notes_length: bool = False
    ) -> None:
        """With `keeps`, the items are held, so that they can be handed to the test afterwards.

        Counting their length takes time, so it must be asked for with `notes_length`.
        """
        self._runner = runner
        self._longest_stream_s = longest_stream_s
        self._keeps = keeps
        self._notes_length = notes_length
        self.result: Any = None
        self.items = 0
        self.first_item_at = 0
        self.length = 0
        self.has_awaited = False

    async def finish(self, value: Any) -> Any:
        """Returns a value of the same kind. With `keeps`, that gives the same results without doing the work again."""
        __tracebackhide__ = True
        kind = _kind_of(type(value))  # type: ignore[arg-type]
        if kind in (PromiseKind.AWAITABLE, PromiseKind.ASYNC_STREAM):
            await self._runner.move_to_a_loop(value)
            self.has_awaited = True

        if kind is PromiseKind.SEQUENCE:
            return await self._finish_each(value)
        if kind is PromiseKind.STREAM:
            items = await self._exhaust(value)
            return (item for item in items)
        if kind is PromiseKind.ASYNC_STREAM:
            return _async_stream_of(await self._exhaust_async(value))
        if kind is PromiseKind.AWAITABLE:
            result = await self._finish_inner(await value)
            # A coroutine can be awaited only once. One that is made and then dropped would warn.
            if self._keeps and isinstance(value, CoroutineType):
                return _coroutine_of(result)
            return value

        if kind is PromiseKind.RESULT_OF_A_POOL:
            await self._finish_inner(value.get())
        else:
            await self._finish_inner(await self._resolved(value))
        return value

    async def _finish_inner(self, result: Any) -> Any:
        """Note what a promise gave, and finish that if it is a promise too."""
        __tracebackhide__ = True
        self.result = result
        is_pending = is_a_promise(result) if type(result) in (list, tuple) else _is_pending(result)
        if is_pending:
            return await self.finish(result)
        return result

    async def _finish_each(self, values: Any) -> Any:
        __tracebackhide__ = True
        replacements = []
        results = []
        for value in values:
            replacements.append(await self._finish_inner(value))
            results.append(self.result)
        self.result = results
        return type(values)(replacements)

    async def _resolved(self, future: Any) -> Any:
        __tracebackhide__ = True
        if not self._runner.is_on_a_loop or is_under_trio():
            return future.result()
        import asyncio

        return await asyncio.wrap_future(future)

    async def _exhaust(self, stream: Iterator[Any]) -> list[Any]:
        __tracebackhide__ = True
        began = now_ns()
        kept = list(itertools.islice(stream, 1))
        self._count(kept, began)
        holds_promises = bool(kept) and _is_pending(kept[0])

        run = kept
        run_size = 1
        run_ns = _RUN_NS
        while len(run) == run_size:  # a shorter run was the last
            if run_ns < _RUN_NS:
                run_size *= 2
            run_began = now_ns()
            run = list(itertools.islice(stream, run_size))
            run_ns = now_ns() - run_began
            self._count(run, began)
            if self._keeps or holds_promises:
                kept += run

        self.result = kept
        if holds_promises:
            finished: list[Any] = await self._finish_each(kept)
            return finished
        return kept

    async def _exhaust_async(self, stream: AsyncIterator[Any]) -> list[Any]:
        __tracebackhide__ = True
        began = now_ns()
        kept = []
        async for item in stream:
            self._count((item,), began)
            if self._keeps:
                kept.append(item)
        self.result = kept
        return kept

    def _count(self, items: Sequence[Any], began: int) -> None:
        __tracebackhide__ = True
        now = now_ns()
        if items and not self.items:
            self.first_item_at = now
        self.items += len(items)
        if self._notes_length:
            self.length += sum(map(_length_of, items))

        is_too_long = now - began > self._longest_stream_s * 1e9
        if self.items > MOST_ITEMS or is_too_long:
            otherwise = " If it does end, raise --ort-timeout." if is_too_long else ""
            raise EndlessStream(
                f"The function returned a generator that seems endless: it gave {self.items:,} items in "
                f"{(now - began) / 1e9:.1f} s. A call is timed to its last item, so take only some of them, as with "
                f"itertools.islice.{otherwise}"
            )


def _length_of(item: Any) -> int:
    is_an_array = type(item).__name__ == "ndarray" and item.ndim > 0
    if is_an_array or isinstance(item, (str, bytes, bytearray, list, tuple)):
        return len(item)
    return 1


async def _coroutine_of(result: Any) -> Any:
    return result


async def _async_stream_of(items: list[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


# Event loops.


class Runner:
    """Runs our own coroutine inside a user's test, which may or may not have an event loop.

    `benchmark(...)` is a plain function, and most tests never need a loop. So:

    1. `run` steps the coroutine by hand. If nothing must be awaited, it ends in that one step.
    2. Otherwise the coroutine calls `move_to_a_loop`, which suspends it.
    3. `run` lets it go on in the test's running loop, or else in this thread's. A running loop that we can't step,
       such as trio's or uvloop's, leaves only one way: `run` returns something for the test to await.

    State:
        is_on_a_loop: the coroutine has passed step 2.
        waits_for_the_test: `run` has returned something that the test has yet to await.
    """

    def __init__(self) -> None:
        self.is_on_a_loop = False
        self.waits_for_the_test = False

    async def move_to_a_loop(self, awaitable: object) -> None:
        """The coroutine calls this before it awaits anything of the user's."""
        if not self.is_on_a_loop:
            self.is_on_a_loop = True
            await _pause(awaitable)

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Its result. Inside a loop that can't be entered twice, something that goes on when it is awaited."""
        __tracebackhide__ = True
        try:
            awaitable = coroutine.send(None)
        except StopIteration as finished:
            return finished.value
        import asyncio

        running = asyncio._get_running_loop()
        if isinstance(running, asyncio.BaseEventLoop):
            return _run_nested(running, coroutine)
        if running or is_under_trio():
            self.waits_for_the_test = True
            if hasattr(awaitable, "__anext__"):
                return self._when_iterated(coroutine)
            return self._when_awaited(coroutine)
        loop = awaitable.get_loop() if asyncio.isfuture(awaitable) else _loop_of_this_thread()
        return loop.run_until_complete(coroutine)

    async def _when_awaited(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        __tracebackhide__ = True
        self.waits_for_the_test = False
        result = await _resumed(coroutine)
        if isinstance(result, Awaitable):
            return await result
        return result

    async def _when_iterated(self, coroutine: Coroutine[Any, Any, Any]) -> AsyncIterator[Any]:
        __tracebackhide__ = True
        async for item in await self._when_awaited(coroutine):
            yield item


@types.coroutine
def _pause(awaitable: object) -> Generator[object, None, None]:
    """Suspend the coroutine, and show `Runner.run` what it is about to await."""
    yield awaitable


@types.coroutine
def _resumed(coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Python refuses to await a coroutine that has already begun, but it can be delegated to."""
    __tracebackhide__ = True
    return (yield from coroutine)


def is_under_trio() -> bool:
    with contextlib.suppress(KeyError, RuntimeError):
        return bool(sys.modules["trio"].lowlevel.current_task())
    return False


def _loop_of_this_thread() -> Any:
    """A fixture may have set one. A new one stays open, since the code may keep queues and tasks that belong to it."""
    import asyncio

    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.simplefilter("ignore", DeprecationWarning)
        loop = asyncio.get_event_loop()
        if not loop.is_closed():
            return loop
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _run_nested(loop: Any, coroutine: Coroutine[Any, Any, Any]) -> Any:
    """An async test needn't await what `benchmark` returns. So its own loop is stepped from here until we are done."""
    __tracebackhide__ = True
    import asyncio

    test = asyncio.current_task()
    pending_callbacks = len(loop._ready)
    task = loop.create_task(coroutine)
    if test:
        asyncio._leave_task(loop, test)
    try:
        while not task.done():
            loop._run_once()
    finally:
        if test:
            asyncio._enter_task(loop, test)
        # The step that called the test goes on to take as many callbacks as it counted, and ours have run them.
        for _ in range(pending_callbacks):
            loop.call_soon(lambda: None)
    return task.result()
