"""Making the calls of a user's `benchmark(...)`, as they are asked for."""

from __future__ import annotations

import time
from types import CodeType
from typing import Any, Callable

from . import callers, contention, host, messages
from .messages import Frame

_clock = time.perf_counter_ns
# Reading the clock takes about 50 ns. Calls shorter than this are timed in batches of this length, to hide that.
_LEAST_TIMED_NS = 10_000
# Other threads count as idle if they used less than this share of the calling thread's time.
_IDLE_SHARE = 0.02
# A sample costs some tens of microseconds.
_INTERVAL_S = 0.0003
# Below this depth, time counts for the function that was reached.
_DEEPEST = 60


class Calls:
    def __init__(
        self,
        prepare: Callable[[], Callable[[], Any]],
        finish: Callable[[], None],
        is_plain: bool,
        heartbeat: Callable[[], None],
    ) -> None:
        """`prepare` runs before each call and gives it, and `finish` after. With `is_plain`, neither does any work."""
        self._prepare, self._finish, self._is_plain, self._heartbeat = prepare, finish, is_plain, heartbeat
        self._fastest_ns = _LEAST_TIMED_NS
        self._idle_ns = 0
        self.result: Any = None
        """Of the last call."""

    def first(self, request: messages.FirstCalls) -> messages.FirstResults:
        __tracebackhide__ = True
        began = _clock()
        elapsed = self.once()
        preparation_ns = 0 if self._is_plain else _clock() - began - elapsed
        # Only if outputs are gated, which is when their size has no limit. A result may be costly to walk.
        if request.outputs and request.most_bytes is None:
            _save(self.result, request.outputs)
        return messages.FirstResults([elapsed], [], preparation_ns)

    def once(self, batch: int = 1) -> int:
        """The time of a call, or the mean of a batch. It includes freeing the result before, as a caller must."""
        __tracebackhide__ = True
        start, end = self._span(batch)
        return max(1, round((end - start) / batch))

    def _span(self, batch: int = 1) -> tuple[int, int]:
        __tracebackhide__ = True
        call = self._prepare()
        if self._idle_ns:
            time.sleep(self._idle_ns / 1e9)
        span = self._timed(call, range(batch))
        self._finish()
        return span

    def _timed(self, call: Callable[[], Any], repeats: range) -> tuple[int, int]:
        __tracebackhide__ = True
        start = _clock()
        for _ in repeats:
            self.result = call()
        return start, _clock()

    def trace(self, request: messages.TraceCalls) -> messages.CallSpans:
        __tracebackhide__ = True
        self._idle_ns = request.idle_ns
        return messages.CallSpans([self._span() for _ in range(request.calls)])

    def profile(self, request: messages.ProfileCalls) -> messages.Stacks:
        __tracebackhide__ = True

        self._idle_ns = request.idle_ns
        return messages.Stacks(sampled(lambda: self._times(request.calls, 1), self._timed.__code__))

    def time(self, request: messages.TimeCalls) -> messages.Turn:
        __tracebackhide__ = True
        self._idle_ns = request.idle_ns
        can_batch = self._is_plain and not request.idle_ns
        batch = max(1, min(request.calls, _LEAST_TIMED_NS // self._fastest_ns)) if can_batch else 1
        self._times(request.discard // batch, batch)
        sleeps = host.sleeps()
        with contention.CallWaits() as waits:
            began, cpu_began, own_began = _clock(), time.process_time_ns(), time.thread_time_ns()
            times = self._times(request.calls // batch, batch, waits)
            own_ns, cpu_ns, ended = time.thread_time_ns() - own_began, time.process_time_ns() - cpu_began, _clock()
        never_slept = sleeps is not None and sleeps == host.sleeps()
        one_thread = never_slept and cpu_ns - own_ns <= own_ns * _IDLE_SHARE
        self._fastest_ns = min(times)
        return messages.Turn(times, cpu_ns, began, ended, one_thread, [wait // batch for wait in waits.waits_ns])

    def _times(self, count: int, batch: int, waits: contention.CallWaits | None = None) -> list[int]:
        __tracebackhide__ = True
        times, beat = [], _clock()
        for _ in range(count):
            times.append(self.once(batch))
            if waits:
                waits.after(times[-1] * batch)
            if _clock() - beat > callers.HEARTBEAT_NS:
                self._heartbeat()
                beat = _clock()
        return times

    def serve(self, request: messages.Serve) -> messages.Served:
        __tracebackhide__ = True
        if not self._is_plain:
            raise ValueError("Throughput can't be measured with pedantic's setup or teardown. Drop one or the other.")
        return callers.serve([self._prepare()], request, self._heartbeat)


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


def sampled(work: Callable[[], object], outermost: CodeType) -> list[tuple[list[Frame], float]]:
    """The stacks below the function `outermost`, each with the seconds spent in its last function itself."""
    from pyinstrument import Profiler

    profiler = Profiler(interval=_INTERVAL_S, async_mode="disabled")
    profiler.start()
    try:
        work()
    finally:
        root = profiler.stop().root_frame(trim_stem=False)
    found = []
    waiting: list[tuple[Any, list[Frame] | None]] = [(root, None)] if root else []
    while waiting:
        frame, stack = waiting.pop()
        if stack is not None:
            name = f"{frame.class_name}.{frame.function}" if frame.class_name else frame.function
            stack = [*stack, (name, frame.file_path or "", frame.line_no or 0)]
        elif (frame.function, frame.file_path) == (outermost.co_name, outermost.co_filename):
            stack = []
        is_deepest = stack is not None and len(stack) >= _DEEPEST
        if stack is not None and (seconds := frame.time if is_deepest else frame.total_self_time) > 1e-9:
            found.append((stack, seconds))
        waiting += [(child, stack) for child in frame.children if not (child.is_synthetic or is_deepest)]
    return found
