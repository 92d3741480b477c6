"""A side's sampled stacks, from all its threads and processes, and their sums over some of its calls."""

import bisect
import contextlib
import functools
import json
import os
import re
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf import worker
from pytest_ortperf.worker.watch import sessions, stacks
from pytest_ortperf.worker.watch.paths import Trees, name_among_packages

Span = tuple[int, int]
_OURS = os.path.dirname(worker.__file__) + os.sep
_SESSIONS_FILE = sessions.MODULE.replace(".", "/") + ".py"
_POLLING = ("subprocess.py", "multiprocessing/pool.py", "multiprocessing/connection.py")
_WAITING = (*_POLLING, "threading.py", "queue.py", "selectors.py", "concurrent/futures/_base.py")
_TIMERS = {"sleep", "wait_for"}
# Below this depth, time counts for the function that was reached.
_DEEPEST = 80


class Frame(NamedTuple):
    name: str
    """As Python qualifies it. The code of a module itself is `<module>`."""
    file: str
    """From the project's root, or from the folder of packages. Empty for a native function."""
    first_line: int
    line: int
    """Where it was."""
    path: str | None
    """For the project's own code, its file in this side's tree."""
    is_async: bool = False

    @property
    def source(self) -> str:
        lines = source_lines(self.path) if self.path else []
        return lines[self.line - 1].strip() if 0 < self.line <= len(lines) else ""


def source_lines(path: str) -> list[str]:
    with contextlib.suppress(OSError):
        return _lines(path, os.stat(path).st_mtime_ns)
    return []


@functools.lru_cache(64)
def _lines(path: str, modified_ns: int) -> list[str]:
    return Path(path).read_text(encoding="utf-8-sig", errors="replace").split("\n")


Stack = tuple[Frame, ...]
"""Outermost first."""
Profile = dict[Stack, float]
"""What each stack itself took: the milliseconds in one call, or bytes."""


class Doing(Enum):
    """What a thread did with its time. The likeliest cause of a slowdown comes first."""

    WORK = auto()
    SLEEP = auto()
    WAIT = auto()
    """For a lock, a queue, a pipe, a device, or a core to run on."""


class Sample(NamedTuple):
    stack: Stack
    process: int
    thread: int
    end_ns: int
    wall_ns: int
    cpu_ns: int
    peak_bytes: int
    is_a_task: bool
    is_of_the_caller: bool
    """Its stack begins with the benchmarked function."""
    sampling_ns: int = 0
    """What it then took to take this sample. Known only for the other threads, which are sampled all the time."""

    def ns_of(self, doings: Iterable[Doing]) -> int:
        """Python's own modules sleep only to look again for something that they wait for."""
        *callers, last = self.stack
        is_a_timer = last.name in _TIMERS and (self.is_a_task or not last.file)
        sleeps = is_a_timer and (self.is_a_task or not callers or callers[-1].file not in _POLLING)
        idle = Doing.SLEEP if sleeps else Doing.WAIT
        return self.cpu_ns * (Doing.WORK in doings) + (self.wall_ns - self.cpu_ns) * (idle in doings)

    @property
    def waits_for_others(self) -> bool:
        """For another thread, task or process."""
        return self.is_a_task or any(frame.file in _WAITING for frame in self.stack[-2:])

    @property
    def holds_the_loop(self) -> bool:
        return not self.is_a_task and any(frame.is_async for frame in self.stack)


def is_in_a_session(stack: Stack) -> bool:
    return any(frame.file == _SESSIONS_FILE for frame in stack)


def innermost_own(stack: Stack) -> Frame | None:
    return next((frame for frame in reversed(stack) if frame.path), None)


class Files:
    """Names a side's files as a reader knows them."""

    def __init__(self, trees: Trees, root: Path) -> None:
        """`root` is the project's, in that side's tree."""
        self._trees, self._root = trees, root
        self.of = functools.cache(self._of)

    def _of(self, file: str) -> tuple[str, str | None]:
        """Its name, and for the project's own its path."""
        if installed := name_among_packages(file):
            return installed, None
        if os.path.isabs(file) and not file.startswith(_OURS) and self._trees.is_of_the_project(file):
            path = self._trees.moved(file)
            return os.path.relpath(path, self._root).replace(os.sep, "/"), path
        return file.removeprefix(sysconfig.get_path("stdlib") + os.sep).replace(os.sep, "/"), None


def read_samples(path: Path, files: Files) -> list[Sample]:
    functions: dict[int, stacks.FunctionSeen] = {}
    rows: list[stacks.Sampled] = []
    with path.open("rb") as log:
        for line in log:
            with contextlib.suppress(ValueError):  # a process was killed as it wrote
                kind, fields = json.loads(line)
                if kind == stacks.Sampled.__name__:
                    rows.append(stacks.Sampled(*fields))
                else:
                    functions[fields[0]] = stacks.FunctionSeen(*fields)

    @functools.cache
    def stack_of(numbers: tuple[int, ...]) -> tuple[Stack, bool]:
        seen = [
            (functions[one], line) for one, line in zip(numbers[::2], numbers[1::2], strict=True) if one in functions
        ]
        return _of_the_user(seen, files)

    # A thread's next sample starts once this one has been taken, so the gap between them is the time that took.
    samples = []
    next_start_ns: dict[tuple[int, int], int] = {}
    for row in reversed(rows):
        stack, is_of_the_caller = stack_of(tuple(row.stack))
        sampling_ns = 0
        if not row.is_a_task:
            sampling_ns = max(0, next_start_ns.get((row.process, row.thread), 0) - row.end_ns)
            next_start_ns[row.process, row.thread] = row.end_ns - row.wall_ns
        if stack:
            sampling_ns = 0 if is_of_the_caller else sampling_ns
            samples.append(Sample(stack, row.process, row.thread, *row[3:], is_of_the_caller, sampling_ns))
    return samples[::-1]


def _of_the_user(seen: Sequence[tuple[stacks.FunctionSeen, int]], files: Files) -> tuple[Stack, bool]:
    """Without pytest, our calling and watching, and Python's machinery for imports. Also whether we made the call."""
    # A forked child's stack begins with the one that its parent had as it started it.
    seen = seen[max((at for at, (one, _) in enumerate(seen) if one.name == "BaseProcess._bootstrap"), default=0) :]
    is_watching = [bool(re.match(rf"{re.escape(_OURS)}(watch|startup)", one.file)) for one, _ in seen]
    calling = [at for at, (one, _) in enumerate(seen) if one.file.startswith(_OURS) and not is_watching[at]]
    frames = [
        Frame(one.name, files.of(one.file)[0], one.line, line, files.of(one.file)[1], one.is_async)
        for at, (one, line) in enumerate(seen)
        if at > max(calling, default=-1) and not (is_watching[at] or one.file.startswith("<frozen importlib"))
    ]
    is_of_the_caller = bool(calling) and not seen[calling[-1]][0].file.endswith("loops.py")
    if not is_of_the_caller:
        first_own = next((at for at, frame in enumerate(frames) if frame.path), None)
        is_of_pytest = any(frame.file.startswith("_pytest/") for frame in frames[:first_own])
        frames = frames[first_own:] if first_own is not None else [] if is_of_pytest else frames
    return tuple(frames if len(frames) <= _DEEPEST else [*frames[: _DEEPEST - 1], frames[-1]]), is_of_the_caller


def within(samples: Iterable[Sample], spans: Sequence[Span]) -> Iterator[tuple[Sample, float]]:
    """Each sample that overlaps these spans, with the share of it that does."""
    spans = sorted(spans)
    ends = [end for _, end in spans]
    for sample in samples:
        start, covered = sample.end_ns - sample.wall_ns, 0
        for at in range(bisect.bisect_left(ends, start), len(spans)):
            if spans[at][0] > sample.end_ns:
                break
            covered += min(sample.end_ns, spans[at][1]) - max(start, spans[at][0])
        if covered:
            yield sample, covered / sample.wall_ns


class Calls:
    """The samples of some calls."""

    def __init__(self, samples: Iterable[Sample], spans: Sequence[Span], count: int | None = None) -> None:
        """Without a `count`, each span is one call."""
        self.samples, self.count = list(within(samples, spans)), max(1, len(spans) if count is None else count)

    def profile(self, doings: Iterable[Doing], where: Callable[[Sample], bool] = lambda sample: True) -> Profile:
        found: Profile = defaultdict(float)
        for sample, share in self.samples:
            if where(sample) and (ns := sample.ns_of(doings)):
                found[sample.stack] += ns * share / 1e6 / self.count
        return found

    def sampling_ms(self, where: Callable[[Sample], bool]) -> float:
        """In one call. The profiles leave this time out."""
        return sum(sample.sampling_ns * share for sample, share in self.samples if where(sample)) / 1e6 / self.count
