"""A pass that isn't timed for the verdict: both sides are traced and sampled.

A traced call records when each session was built and run, which costs little. A sampled call also records the stack of
every thread and process, which can cost a lot. So `observe` makes calls of both kinds. `read_samples` reads a side's
stacks back, and `SampledCalls` sums those of some calls into a profile.
"""

import bisect
import contextlib
import functools
import json
import os
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf import worker
from pytest_ortperf.domain.causes import Question
from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.domain.metrics import MEMORIES, OF_A_PROCESS, TAILS, Metric
from pytest_ortperf.measure.sides import Side, load_or_wait, new_seed
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.targets.code.usage import Logged
from pytest_ortperf.worker import clocks
from pytest_ortperf.worker.messages import SampleStacks, TraceCalls
from pytest_ortperf.worker.watch import sessions, stacks
from pytest_ortperf.worker.watch.paths import Trees, name_among_packages

# Samples, and the profiles that they add up to.

Span = tuple[int, int]
"""When something began and ended, in nanoseconds."""
_OURS = os.path.dirname(worker.__file__) + os.sep
_WATCHING = (f"{_OURS}watch", f"{_OURS}startup")
# These of `worker/promises.py` run an event loop. What lies below them may be any task of it, and not the call.
_RUNS_THE_LOOP = ("Runner.", "_run_nested", "_resumed", "_loop_of_this_thread")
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
    """`modified_ns` is only part of the cache's key."""
    return Path(path).read_text(encoding="utf-8-sig", errors="replace").split("\n")


Stack = tuple[Frame, ...]
"""Outermost first."""
Profile = dict[Stack, float]
"""What each stack itself took: the milliseconds in one call."""


class Doing(Enum):
    """What a thread did with its time. The likeliest cause of a slowdown comes first."""

    WORK = auto()
    SLEEP = auto()
    WAIT = auto()
    """For a lock, a queue, a pipe, a device, or a core to run on."""


class StackSample(NamedTuple):
    """Where one thread was, for the `wall_ns` up to `end_ns`."""

    stack: Stack
    process: int
    thread: int
    end_ns: int
    wall_ns: int
    cpu_ns: int
    is_a_task: bool
    """The stack is that of an async task that was suspended, and not of a thread."""
    is_of_the_caller: bool
    """Its stack begins with the benchmarked function."""
    sampling_ns: int = 0
    """What it then took to take this sample. Known only for the other threads, which are sampled all the time."""

    def ns_of(self, doings: Iterable[Doing]) -> int:
        """How much of its time went on these."""
        ns = 0
        if Doing.WORK in doings:
            ns += self.cpu_ns
        off_the_core = Doing.SLEEP if self._sleeps else Doing.WAIT
        if off_the_core in doings:
            ns += self.wall_ns - self.cpu_ns
        return ns

    @property
    def _sleeps(self) -> bool:
        *callers, last = self.stack
        if last.name not in _TIMERS:
            return False
        if self.is_a_task:
            return True
        is_native = not last.file
        # Python's own modules sleep only to look again for something that they wait for.
        is_polling = bool(callers) and callers[-1].file in _POLLING
        return is_native and not is_polling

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
    """The last frame that is the project's own code."""
    return next((frame for frame in reversed(stack) if frame.path), None)


class FileNames:
    """Names a side's files as a reader knows them."""

    def __init__(self, trees: Trees, root: Path) -> None:
        """`root` is the project's, in that side's tree."""
        self._trees = trees
        self._root = root
        self.of = functools.cache(self._of)

    def _of(self, file: str) -> tuple[str, str | None]:
        """Its name, and for the project's own its path."""
        installed = name_among_packages(file)
        if installed:
            return installed, None
        if os.path.isabs(file) and not file.startswith(_OURS) and self._trees.is_of_the_project(file):
            path = self._trees.moved(file)
            return os.path.relpath(path, self._root).replace(os.sep, "/"), path
        return file.removeprefix(sysconfig.get_path("stdlib") + os.sep).replace(os.sep, "/"), None


def read_samples(path: Path, names: FileNames) -> list[StackSample]:
    """Those that have any of the user's code or its libraries, in the order of the log."""
    functions, rows = _read_log(path)

    @functools.cache
    def stack_of(numbers: tuple[int, ...]) -> tuple[Stack, bool]:
        places = zip(numbers[::2], numbers[1::2], strict=True)
        return _users_stack([(functions[number], line) for number, line in places if number in functions], names)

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
            samples.append(StackSample(stack, row.process, row.thread, *row[3:], is_of_the_caller, sampling_ns))
    return samples[::-1]


def _read_log(path: Path) -> tuple[dict[int, stacks.FunctionSeen], list[stacks.Sampled]]:
    """The functions by their numbers, and the samples."""
    functions = {}
    rows = []
    with path.open("rb") as log:
        for line in log:
            with contextlib.suppress(ValueError):  # a process was killed as it wrote
                kind, fields = json.loads(line)
                if kind == stacks.Sampled.__name__:
                    rows.append(stacks.Sampled(*fields))
                else:
                    functions[fields[0]] = stacks.FunctionSeen(*fields)
    return functions, rows


def _users_stack(seen: Sequence[tuple[stacks.FunctionSeen, int]], names: FileNames) -> tuple[Stack, bool]:
    """Without pytest, our calling and watching, and Python's machinery for imports. Also whether we made the call.

    `seen` has each function with the line that it was at, the outermost first.
    """
    frames: list[Frame] = []
    is_of_the_caller = False
    for function, line in seen:
        if function.name == "BaseProcess._bootstrap":
            # A forked child's stack begins with the one that its parent had as it started it.
            frames = []
            is_of_the_caller = False
        if function.file.startswith((*_WATCHING, "<frozen importlib")):
            continue
        if function.file.startswith(_OURS):
            frames = []
            is_of_the_caller = not function.name.startswith(_RUNS_THE_LOOP)
        else:
            file, path = names.of(function.file)
            frames.append(Frame(function.name, file, function.line, line, path, function.is_async))

    if not is_of_the_caller:
        frames = _from_the_first_own(frames)
    if len(frames) > _DEEPEST:
        frames = [*frames[: _DEEPEST - 1], frames[-1]]
    return tuple(frames), is_of_the_caller


def _from_the_first_own(frames: list[Frame]) -> list[Frame]:
    """A stack with none of the project's code stays whole, unless it is pytest's."""
    for index, frame in enumerate(frames):
        if frame.path:
            return frames[index:]
    is_of_pytest = any(frame.file.startswith("_pytest/") for frame in frames)
    return [] if is_of_pytest else frames


def within(samples: Iterable[StackSample], spans: Sequence[Span]) -> Iterator[tuple[StackSample, float]]:
    """Each sample that overlaps these spans, with the share of it that does."""
    spans = sorted(spans)
    ends = [end for _, end in spans]
    for sample in samples:
        start_ns = sample.end_ns - sample.wall_ns
        covered_ns = 0
        for index in range(bisect.bisect_left(ends, start_ns), len(spans)):
            span_start, span_end = spans[index]
            if span_start > sample.end_ns:
                break
            covered_ns += min(sample.end_ns, span_end) - max(start_ns, span_start)
        if covered_ns:
            yield sample, covered_ns / sample.wall_ns


class SampledCalls:
    """The samples of some calls."""

    def __init__(self, samples: Iterable[StackSample], spans: Sequence[Span]) -> None:
        """Each span is one call."""
        self.samples = list(within(samples, spans))
        """Each with the share of it that lies in these calls."""
        self.count = max(1, len(spans))

    def profile(self, doings: Iterable[Doing], where: Callable[[StackSample], bool] = lambda sample: True) -> Profile:
        profile: Profile = defaultdict(float)
        for sample, share in self.samples:
            ns = sample.ns_of(doings) if where(sample) else 0
            if ns:
                profile[sample.stack] += ns * share / 1e6 / self.count
        return profile

    def sampling_ms(self, where: Callable[[StackSample], bool]) -> float:
        """In one call. The profiles leave this time out."""
        return sum(sample.sampling_ns * share for sample, share in self.samples if where(sample)) / 1e6 / self.count


# Running the pass.

# A side's turn lasts this long, or one call. A profile needs some tens of samples in each.
_TRACED_TURN_NS = 6e6
_SAMPLED_TURN_NS = 15e6
# All the turns of one kind take about this long, or longer when the slowdown is small and needs more of them.
_ALL_TURNS_NS = 4e8
_SMALL_RATIO = 1.5
_TIMES_LONGER = 3
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 60
_MOST_CALLS_IN_A_TURN = 200
# To meet a few of the calls behind a p99, each side is sampled for so many calls, if they take no longer than this.
_CALLS_FOR_A_TAIL = 400
_TAIL_NS = 2e9
# Otherwise a kernel's time goes to whatever waits next, which is usually the copy to the host.
_WAITING_FOR_EACH_KERNEL = {"CUDA_LAUNCH_BLOCKING": "1"}
_PARTS = {Metric.FIRST_TOKEN: "first_item", Metric.TOKENS: "later_items"}


@dataclass
class Observed:
    """What one side showed."""

    subject: CodeSubject
    root: Path
    """The project's, in this side's tree."""
    process: int = 0
    first: Span = (0, 0)
    """When its first call began and ended."""
    turns: list[list[Span]] = field(default_factory=list)
    """The same for each traced call, turn by turn."""
    sampled: list[Span] = field(default_factory=list)
    """And for each sampled call."""
    sampled_by_line: list[Span] = field(default_factory=list)

    @property
    def seen(self) -> Logged:
        finished = self.subject.last_passed.finished
        assert finished is not None
        return finished.logged

    @functools.cached_property
    def samples(self) -> list[StackSample]:
        assert self.subject.stacks is not None
        return read_samples(self.subject.stacks, FileNames(self.subject.trees, self.root))

    @functools.cached_property
    def calls(self) -> SampledCalls:
        return SampledCalls(self.samples, self.sampled)


def is_about_the_start(subjects: Sequence[CodeSubject], question: Question) -> bool:
    """Whether what matters happens by the end of a process's first call."""
    return question.metric in OF_A_PROCESS or any(subject.is_called_once for subject in subjects)


def observe(codebase: Codebase, subjects: Sequence[CodeSubject], question: Question) -> list[Observed]:
    """Two sides take turns if they can. Otherwise they run one after the other."""
    is_of_the_start = is_about_the_start(subjects, question)

    def watched(subject: CodeSubject) -> Observed:
        folder = Path(tempfile.mkdtemp(dir=subject.folder))
        (folder / "stacks").touch()
        if subject.gpu:
            subject = replace(subject, env={**subject.env, **_WAITING_FOR_EACH_KERNEL})
        subject = replace(
            subject,
            is_traced=True,
            samples=folder,
            stacks=folder / "stacks",
            samples_its_start=is_of_the_start and question.metric not in MEMORIES,
            time_left_s=question.time_left_s,
        )
        return Observed(subject, Path(subject.trees.moved(str(codebase.work_tree.root))))

    if not is_of_the_start and len(subjects) > 1:
        with contextlib.suppress(WorkerError):  # they may have got in each other's way
            return _run(codebase, list(map(watched, subjects)), question, is_of_the_start)
    return [_run(codebase, [watched(subject)], question, is_of_the_start)[0] for subject in subjects]


def _run(codebase: Codebase, observations: list[Observed], question: Question, is_of_the_start: bool) -> list[Observed]:
    """Start a side for each, and record in them what the sides show."""
    machine = codebase.machine
    seed = new_seed()
    subjects = [observed.subject for observed in observations]
    with lease(machine.leases, *subjects) as cores, contextlib.ExitStack() as stack:
        sides = {}
        for observed in observations:
            side = stack.enter_context(Side(machine.launcher, observed.subject, cores, seed))
            sides[side] = observed
        if len(sides) > 1:
            for side in sides:
                side.worker.longest_wait_s = side.subject.clash_after_s * _TIMES_LONGER
        load_or_wait(list(sides))

        for side, observed in sides.items():
            side.worker.resume()
            side.start()
            observed.process = side.worker.working_pid
            observed.first = side.first.span
            side.pause()
        if not is_of_the_start:
            _in_turns(sides, question)
    return observations


@contextlib.contextmanager
def _sampling(sides: Sequence[Side], by_line: bool = False) -> Iterator[None]:
    """After an error it stays on, since the sides may be unable to answer."""

    def switch(is_on: bool) -> None:
        for side in sides:
            with side.awake():
                side.ask(SampleStacks(is_on, is_on and by_line))

    switch(is_on=True)
    yield
    switch(is_on=False)


def _in_turns(sides: dict[Side, Observed], question: Question) -> None:
    """Traced calls, then sampled ones with those that a tail needs, and then a few that are sampled by line."""
    allowance_ns = _ALL_TURNS_NS * len(sides) / 2
    if question.ratio < _SMALL_RATIO:
        allowance_ns *= _TIMES_LONGER
    part = _PARTS.get(question.metric, "whole")
    for side, turns in _take_turns(list(sides), _TRACED_TURN_NS, allowance_ns, part).items():
        sides[side].turns = turns

    with _sampling(list(sides)):
        sampled_turns = _take_turns(list(sides), _SAMPLED_TURN_NS, allowance_ns, part)
        for side, turns in sampled_turns.items():
            sides[side].sampled = [span for turn in turns for span in turn]
        if question.metric in (Metric.MEAN, *TAILS):
            for side, observed in sides.items():
                with side.awake():
                    calls = min(_CALLS_FOR_A_TAIL, round(_TAIL_NS / side.call_ns))
                    observed.sampled += side.ask(TraceCalls(calls, side.idle_ns)).spans

    if question.ratio >= _SMALL_RATIO:  # one turn is too noisy to show less
        with _sampling(list(sides), by_line=True):
            for side, observed in sides.items():
                with side.awake():
                    calls = len(sampled_turns[side][-1])  # which allows for what sampling costs
                    observed.sampled_by_line = side.ask(TraceCalls(calls, side.idle_ns, part)).spans


def _take_turns(sides: Sequence[Side], turn_ns: float, allowance_ns: float, part: str) -> dict[Side, list[list[Span]]]:
    """Sampling can make a call ten times as slow, so each turn is sized by the one before."""
    call_ns = {side: side.call_ns for side in sides}
    turns: dict[Side, list[list[Span]]] = {side: [] for side in sides}
    began = clocks.now_ns()
    for number in range(_MOST_ROUNDS):
        if number >= _LEAST_ROUNDS and clocks.now_ns() - began > allowance_ns:
            break
        for side in sides:
            calls = max(1, min(_MOST_CALLS_IN_A_TURN, round(turn_ns / call_ns[side])))
            with side.awake():
                asked_at = clocks.now_ns()
                turns[side].append(side.ask(TraceCalls(calls, side.idle_ns, part)).spans)
                call_ns[side] = (clocks.now_ns() - asked_at) / calls
    return turns
