"""Sampling the call stack of a user's code, with pyinstrument."""

from __future__ import annotations

from types import CodeType
from typing import Any, Callable

from .messages import Frame

# A sample costs some tens of microseconds.
_INTERVAL_S = 0.0003
# Below this depth, time counts for the function that was reached.
_DEEPEST = 60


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
