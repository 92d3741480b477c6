"""Finishing the work that a call only promised: awaiting, resolving or exhausting what it returned."""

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
from typing import Any, Callable, NamedTuple

from . import clocks

# Running our own coroutine inside a user's test, which may or may not have an event loop.
#
# `benchmark(...)` is a plain function, and most tests never need a loop. So the coroutine is first stepped by hand. It
# moves to a loop when it meets the first thing that must be awaited.


@types.coroutine
def _pause(awaitable: object) -> Generator[object, None, None]:
    yield awaitable


class Runner:
    def __init__(self, is_on_a_loop: bool = False) -> None:
        self.is_on_a_loop = is_on_a_loop
        self.waits_for_the_test = False
        """`run` has returned a coroutine, and the test has yet to await it."""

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
            return (self._when_iterated if hasattr(awaitable, "__anext__") else self._when_awaited)(coroutine)
        loop = awaitable.get_loop() if asyncio.isfuture(awaitable) else _loop_of_this_thread()
        return loop.run_until_complete(coroutine)

    async def _when_awaited(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        __tracebackhide__ = True
        self.waits_for_the_test = False
        result = await _resumed(coroutine)
        return await result if isinstance(result, Awaitable) else result

    async def _when_iterated(self, coroutine: Coroutine[Any, Any, Any]) -> AsyncIterator[Any]:
        __tracebackhide__ = True
        async for item in await self._when_awaited(coroutine):
            yield item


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
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop


def _run_nested(loop: Any, coroutine: Coroutine[Any, Any, Any]) -> Any:
    """An async test needn't await what `benchmark` returns. So its own loop is stepped from here until we are done."""
    __tracebackhide__ = True
    import asyncio

    test, pending = asyncio.current_task(), len(loop._ready)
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
        for _ in range(pending):
            loop.call_soon(int)
    return task.result()


# Finishing the work that a call only promised: awaiting, resolving or exhausting what it returned.


MOST_ITEMS = 10_000_000
# A list or a tuple holds promises if one of its first items is one. Looking at them all would cost time in every call.
_ITEMS_LOOKED_AT = 4
# A stream's items are taken in ever larger runs, until a run takes this long. The clock is read between runs.
_RUN_NS = 200_000
_clock = clocks.now_ns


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
def _kind_of(kind: type) -> PromiseKind:
    """Other iterators are plain values. A file or a cursor is one, and reading it to its end is not the call's work."""
    for base in kind.__mro__:
        if known := _BY_BASE.get(f"{base.__module__}.{base.__name__}"):
            return known
    if hasattr(kind, "__await__"):
        return PromiseKind.AWAITABLE
    if hasattr(kind, "__anext__"):
        return PromiseKind.ASYNC_STREAM
    if issubclass(kind, (Generator, map, filter, zip, enumerate)) or kind.__module__ == "itertools":
        return PromiseKind.STREAM
    return PromiseKind.SEQUENCE if kind in (list, tuple) else PromiseKind.PLAIN


def is_a_promise(value: Any) -> bool:
    kind = _kind_of(type(value))  # type: ignore[arg-type]
    return (
        any(map(_is_pending, value[:_ITEMS_LOOKED_AT]))
        if kind is PromiseKind.SEQUENCE
        else kind is not PromiseKind.PLAIN
    )


def _is_pending(value: Any) -> bool:
    """For what lies inside a result. An object that merely can be awaited, such as a client, isn't work."""
    kind = _kind_of(type(value))  # type: ignore[arg-type]
    if kind is PromiseKind.AWAITABLE:
        return isinstance(value, Coroutine) or hasattr(value, "add_done_callback")
    return kind not in (PromiseKind.PLAIN, PromiseKind.SEQUENCE)


def needs_a_loop(value: Any) -> bool:
    return _kind_of(type(value)) in (PromiseKind.AWAITABLE, PromiseKind.ASYNC_STREAM)  # type: ignore[arg-type]


class EndlessStream(Exception):
    pass


class Finishing:
    """Finishes what one call returned, and counts the items if that was a stream."""

    def __init__(
        self, runner: Runner, longest_stream_s: float, keeps: bool = False, notes_length: bool = False
    ) -> None:
        """With `keeps`, the items are held, so that they can be handed to the test afterwards."""
        self._runner, self._longest_stream_s, self._keeps = runner, longest_stream_s, keeps
        self._notes_length = notes_length
        self.length = 0
        """Of all the items together, such as the characters of a text. Counting takes time, so it must be asked for."""
        self.first_item_at = 0
        self.items = 0
        self.has_awaited = False
        self.result: Any = None
        """What came of it in the end. For a stream it is a list, which is empty unless items are kept."""

    async def finish(self, value: Any) -> Any:
        """Returns a value of the same kind. With `keeps`, that gives the same results without doing the work again."""
        __tracebackhide__ = True
        kind = _kind_of(type(value))  # type: ignore[arg-type]
        if needs_a_loop(value):
            await self._runner.move_to_a_loop(value)
            self.has_awaited = True
        if kind is PromiseKind.SEQUENCE:
            return await self._each(value)
        if kind is PromiseKind.STREAM:
            items = await self._exhaust(value)
            return (item for item in items)
        if kind is PromiseKind.ASYNC_STREAM:
            return _async_stream_of(await self._exhaust_async(value))
        if kind is PromiseKind.AWAITABLE:
            result = await self._within(await value)
            # A coroutine can be awaited only once. One that is made and then dropped would warn.
            return _giving(result) if self._keeps and isinstance(value, CoroutineType) else value
        await self._within(value.get() if kind is PromiseKind.RESULT_OF_A_POOL else await self._resolved(value))
        return value

    async def _within(self, result: Any) -> Any:
        __tracebackhide__ = True
        self.result = result
        is_pending = is_a_promise(result) if type(result) in (list, tuple) else _is_pending(result)
        return await self.finish(result) if is_pending else result

    async def _each(self, values: Any) -> Any:
        __tracebackhide__ = True
        again, results = [], []
        for value in values:
            again.append(await self._within(value))
            results.append(self.result)
        self.result = results
        return type(values)(again)

    async def _resolved(self, future: Any) -> Any:
        __tracebackhide__ = True
        if not self._runner.is_on_a_loop or is_under_trio():
            return future.result()
        import asyncio

        return await asyncio.wrap_future(future)

    async def _exhaust(self, stream: Iterator[Any]) -> list[Any]:
        __tracebackhide__ = True
        began, kept = _clock(), list(itertools.islice(stream, 1))
        self._count(kept, began)
        holds_promises, run, size, took_ns = bool(kept) and _is_pending(kept[0]), kept, 1, _RUN_NS
        while len(run) == size:
            size, before = size * 2 if took_ns < _RUN_NS else size, _clock()
            run = list(itertools.islice(stream, size))
            took_ns = _clock() - before
            self._count(run, began)
            kept += run if self._keeps or holds_promises else ()
        self.result = kept
        return await self._each(kept) if holds_promises else kept

    async def _exhaust_async(self, stream: AsyncIterator[Any]) -> list[Any]:
        __tracebackhide__ = True
        began, kept = _clock(), []
        async for item in stream:
            self._count((item,), began)
            if self._keeps:
                kept.append(item)
        self.result = kept
        return kept

    def _count(self, items: Sequence[Any], began: int) -> None:
        __tracebackhide__ = True
        now = _clock()
        if items and not self.items:
            self.first_item_at = now
        self.items += len(items)
        if self._notes_length:
            self.length += sum(map(_length_of, items))
        is_too_long = now - began > self._longest_stream_s * 1e9
        if self.items > MOST_ITEMS or is_too_long:
            otherwise = " If it does end, raise --ort-timeout." * is_too_long
            raise EndlessStream(
                f"The function returned a generator that seems endless: it gave {self.items:,} items in "
                f"{(now - began) / 1e9:.1f} s. A call is timed to its last item, so take only some of them, as with "
                f"itertools.islice.{otherwise}"
            )


def _length_of(item: Any) -> int:
    is_an_array = type(item).__name__ == "ndarray" and item.ndim
    return len(item) if is_an_array or isinstance(item, (str, bytes, bytearray, list, tuple)) else 1


async def _giving(result: Any) -> Any:
    return result


async def _async_stream_of(items: list[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


# The GPUs on which a user's code queues work through torch or CuPy. Such a call returns before its work is done.


class Device(NamedTuple):
    number: int
    """As CUDA counts them."""
    wait: Callable[[], object]


def in_use() -> list[Device]:
    found = []
    # Either library may be installed on a machine with no driver, and then raises errors of its own.
    with contextlib.suppress(Exception):
        if (torch := sys.modules.get("torch")) and (cuda := torch.cuda).is_initialized():
            found.append(Device(current := cuda.current_device(), cuda.synchronize))
            for number in range(cuda.device_count()):
                if number != current and cuda.memory_reserved(number):
                    found.insert(0, Device(number, functools.partial(cuda.synchronize, number)))
    with contextlib.suppress(Exception):
        if cupy := sys.modules.get("cupy"):
            device = cupy.cuda.Device()
            device.synchronize()
            found.append(Device(device.id, device.synchronize))
    return found
