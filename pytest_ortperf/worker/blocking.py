"""How long a call holds the event loop: the longest time in which a timer on that loop couldn't fire."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable
from typing import Callable

from . import host
from .clocks import now_ns
from .promises import is_under_trio

# The shortest timeout of epoll. A loop that was kept spinning would take the core and the GIL from the code's threads.
_TICK_S = 0.001


class _Gaps:
    """The times between ticks. A wait for a core is the machine's doing, so it is taken off."""

    def __init__(self, waits: host.CallWaits) -> None:
        self._waits = waits
        self._last_tick_ns = now_ns()
        self.longest_ns = 0

    def tick(self) -> None:
        now = now_ns()
        gap_ns = now - self._last_tick_ns
        self._last_tick_ns = now
        self._waits.after(gap_ns)
        waited_ns = self._waits.waits_ns.pop() if self._waits.waits_ns else 0
        self.longest_ns = max(self.longest_ns, gap_ns - waited_ns)


async def longest_hold_ns(call: Callable[[], Awaitable[object]]) -> int:
    """Make the call on the running loop."""
    __tracebackhide__ = True
    with host.CallWaits() as waits:
        gaps = _Gaps(waits)
        if is_under_trio():
            await _ticking_under_trio(call, gaps)
        else:
            await _ticking_under_asyncio(call, gaps)
        gaps.tick()  # a call may never have let the timer fire
    return gaps.longest_ns


async def _ticking_under_asyncio(call: Callable[[], Awaitable[object]], gaps: _Gaps) -> None:
    __tracebackhide__ = True
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick() -> None:
        nonlocal timer
        gaps.tick()
        timer = loop.call_later(_TICK_S, tick)

    timer = loop.call_later(_TICK_S, tick)
    try:
        await call()
    finally:
        timer.cancel()


async def _ticking_under_trio(call: Callable[[], Awaitable[object]], gaps: _Gaps) -> None:
    __tracebackhide__ = True
    trio = sys.modules["trio"]
    ticking = trio.CancelScope()

    async def keep_ticking() -> None:
        with ticking:
            while True:
                await trio.sleep(_TICK_S)
                gaps.tick()

    # A nursery would wrap the test's own exception in a group.
    trio.lowlevel.spawn_system_task(keep_ticking)
    try:
        await call()
    finally:
        ticking.cancel()
