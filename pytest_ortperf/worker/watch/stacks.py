"""Sampling the stacks of every thread, with pyinstrument's sampler. Only a process that explains a slowdown does it.

A sample is taken at the first call or return after an interval, and stands for the time since its thread's last.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import os
import sys
import threading
import zlib
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Callable, NamedTuple

from .. import clocks
from ..clocks import now_ns
from .events import Log

# A sample costs some tens of microseconds.
_INTERVAL_NS = 300_000
_MOST_TASKS = 64
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# It stands in a stack as a native function does.
GARBAGE_COLLECTION = "garbage collection"


class FunctionSeen(NamedTuple):
    number: int
    name: str
    file: str
    """Empty for a native function."""
    line: int
    is_async: bool


class Sampled(NamedTuple):
    process: int
    thread: int
    stack: list[int]
    """Outermost first: for each function its number, and then the line that it was at."""
    end_ns: int
    wall_ns: int
    cpu_ns: int
    is_a_task: bool
    """The stack is that of a task that was suspended while its event loop had nothing to do."""


class _Thread(threading.local):
    """A thread's clocks at its last sample, and whether it is collecting garbage."""

    is_collecting = False

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.wall_ns = now_ns()
        self.cpu_ns = clocks.thread_ns()


class Sampler:
    """Writes a `Sampled` for each sample to a log of its own, and a `FunctionSeen` for each function in them.

    Two things take a sample: pyinstrument's hook at a call or a return, and a trace function at the lines that the
    project's modules run as they are imported.

    State:
        by_line: whether the lines of the project's functions take samples too.
        _numbers: for each function that has been logged, the number that stands for it in a stack.
    """

    def __init__(self, path: str, is_of_the_project: Callable[[str], bool]) -> None:
        from pyinstrument.low_level.stat_profile import setstatprofile

        self.log = Log(path)
        self.by_line = False
        self._set_profile = setstatprofile
        self._is_of_the_project = is_of_the_project
        self._numbers: dict[object, int] = {}
        self._thread = _Thread()

        threading.setprofile(lambda *event: self.watch(True))
        gc.callbacks.append(self._on_collection)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self.watch(True))

    def watch(self, is_on: bool) -> None:
        """For the calling thread. Every later thread and every forked child is sampled all the time."""
        self._thread.restart()
        self._set_profile(self._on_event if is_on else None, _INTERVAL_NS / 1e9)
        sys.settrace(self._on_call if is_on else None)

    def _on_collection(self, phase: str, details: object) -> None:
        self._thread.is_collecting = phase == "start"

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._thread.is_collecting:
            self._take(frame.f_back, GARBAGE_COLLECTION)
        elif event in ("c_return", "c_exception"):
            self._take(frame, _native_name(argument))
        elif event == "call":  # the time until now was the caller's
            self._take(frame.f_back)
        else:
            self._take(frame)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """A line that builds a table or calls numpy may give the hook no event. So such lines end a sample too."""
        code = frame.f_code
        lines_matter = self.by_line or code.co_name == "<module>"
        if not lines_matter or not self._is_of_the_project(code.co_filename):
            return None
        line = frame.f_lineno

        def on_line(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal line
            if now_ns() - self._thread.wall_ns > _INTERVAL_NS:
                self._take(frame, line=line)
            line = frame.f_lineno
            return on_line

        return on_line

    def _take(self, frame: FrameType | None, native: str = "", line: int = 0) -> None:
        """`native` names a function that `frame` has called and that has no frame. `line` replaces the frame's own."""
        thread = self._thread
        end_ns = now_ns()
        wall_ns = end_ns - thread.wall_ns
        cpu_ns = clocks.thread_ns() - thread.cpu_ns
        with contextlib.suppress(Exception):  # no fault in the watching may reach the user's code
            frames = _outermost_first(frame)
            stack = self._stack(frames, native)
            if line:
                stack[-1] = line

            place = os.getpid(), threading.get_ident()
            self.log.write(Sampled(*place, stack, end_ns, wall_ns, min(cpu_ns, wall_ns), is_a_task=False))
            idle_ns = wall_ns - cpu_ns
            if idle_ns > _INTERVAL_NS:
                for awaiting in _suspended_tasks(frames):
                    self.log.write(Sampled(*place, self._stack(awaiting), end_ns, idle_ns, 0, is_a_task=True))
        thread.restart()

    def _stack(self, frames: list[FrameType], native: str = "") -> list[int]:
        stack: list[int] = []
        for frame in frames:
            stack += (self._number(frame.f_code), frame.f_lineno or 0)
        if native:
            stack += (self._number(native), 0)
        return stack

    def _number(self, function: CodeType | str) -> int:
        """The same in every process, since a forked child goes on with its parent's table."""
        key: object
        if isinstance(function, str):
            key = function
        else:
            key = (function.co_filename, function.co_name, function.co_firstlineno)
        if key not in self._numbers:
            facts = _facts_of(function)
            self._numbers[key] = zlib.crc32(ascii(facts).encode())
            self.log.write(FunctionSeen(self._numbers[key], *facts))
        return self._numbers[key]


def _facts_of(function: CodeType | str) -> tuple[str, str, int, bool]:
    """The fields of its `FunctionSeen`, but for the number."""
    if isinstance(function, str):
        return function, "", 0, False
    name = getattr(function, "co_qualname", function.co_name)
    return name, function.co_filename, function.co_firstlineno, bool(function.co_flags & _ASYNC)


def _outermost_first(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    frames.reverse()
    return frames


def _suspended_tasks(frames: list[FrameType]) -> Iterator[list[FrameType]]:
    """If these are the frames of an idle event loop, what each of its tasks is awaiting."""
    asyncio = sys.modules.get("asyncio")
    if not asyncio or not frames:
        return
    loop = asyncio._get_running_loop()
    if not loop:
        return
    # Under a test that has a loop of its own, the outer frames are the test's coroutine even while the loop is idle.
    inner = itertools.takewhile(lambda frame: frame.f_code.co_name != "_run_once", reversed(frames))
    if any(frame.f_code.co_flags & _ASYNC for frame in inner):
        return

    for task in itertools.islice(asyncio.all_tasks(loop), _MOST_TASKS):
        chain = []
        awaited = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            chain.append(frame)
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
        yield chain


def _native_name(function: object) -> str:
    """pybind11 qualifies every function with a long name of its own, which says nothing."""
    name: str = getattr(function, "__qualname__", "a native function")
    return name.rpartition(".")[2] if name.startswith("pybind11_") else name
