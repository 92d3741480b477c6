"""A side is a subject alive in a fresh worker."""

import contextlib
import copy
import random
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pytest_ortperf.config.options import idle_ns
from pytest_ortperf.domain.errors import DeviceFull, RunError, WorkerError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.environments.gpus import Gpus
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.subjects import Part, Steadiness, Subject, lease
from pytest_ortperf.system import host
from pytest_ortperf.system.workers import Launcher, Refusal
from pytest_ortperf.worker.messages import (
    FirstCalls,
    FirstResults,
    Pin,
    ReadMemory,
    Request,
    SwitchBack,
    TimeCalls,
    Turn,
)

R = TypeVar("R")
# How onnxruntime's arena, CUDA and its libraries, TensorRT, HIP, Direct3D and Vulkan say that a device has no room.
# The last is what a second process gets from a GPU in exclusive-process mode.
_DEVICE_IS_FULL = re.compile(
    r"out[ _]?of[ _]?(device[ _])?memory|Failed to allocate memory|ALLOC(ATION)?_FAILED|cudaErrorMemoryAllocation"
    r"|is smaller than requested bytes|insufficient memory|CUBLAS_STATUS_NOT_INITIALIZED|8007000E"
    r"|Not enough memory resources|busy or unavailable",
    re.IGNORECASE,
)
# Windows grants programs about this share of a GPU's memory, and moves the rest to the host.
_FULL_SHARE = 0.9
# An idle GPU runs at a fraction of its clock, and takes some tenths of a second of work to raise it.
_RAISING_CLOCKS_NS = 300_000_000
_MOST_CALLS_TO_RAISE_CLOCKS = 5000
# Warm-up runs batches of about this length, until two in a row are no more than 3% faster than the best so far.
_BATCH_NS = 1_500_000
_STILL_IMPROVING = 0.97
_STEADY_BATCHES = 2
_MOST_BATCHES = 50
# From this length on, one call counts as two batches.
_SLOW_CALL_NS = 3_000_000
# From this length on, a part gets no warm-up. Its session has been warmed up already.
_SLOW_PART_NS = 100_000_000
# A batch of the warm-up that is so many times slower than the best so far starts the warm-up again.
_FAR_SLOWER = 10
# Calls that are far slower than planned, and take this long in all, are no stall or slow moment.
_LONGEST_STALL_NS = 250_000_000
_CALLS_TO_TELL_FROM_A_STALL = 5


@dataclass
class OutputFile:
    """Where a side leaves the outputs of its first calls."""

    path: Path
    most_bytes: int | None = None
    """Larger outputs aren't saved."""
    not_finite: list[str] | None = None
    """None until a side has run."""
    parts: dict[str, "OutputFile"] = field(default_factory=dict)

    def of(self, part: Part) -> "OutputFile":
        path = self.path.with_name(f"{self.path.name}-{len(self.parts)}")
        return self.parts.setdefault(part.label, OutputFile(path, self.most_bytes))


def new_seed() -> int:
    """From the system, since a test suite may have seeded the shared generator."""
    return random.SystemRandom().randrange(1, 2**32)


class Side:
    """One subject in one fresh process, from its start to its end. Use it as a context manager.

    `start` takes it through its imports, its load, its first calls and its warm-up. It then makes calls on request
    (`run`). Between its turns it is paused, so that its idle threads don't slow the other side. Leaving the context
    lets the subject end its process, which may still raise.

    cores: those that it may use. Its calling thread is on the first.
    threads: how many its session has, if that is known.
    call_ns: a warm call's time with its preparation and its pause, roughly. That is enough to size turns by.
    first: what its first call on each feed showed.
    least_calls: fewer would miss some of its work.
    """

    def __init__(self, launcher: Launcher, subject: Subject, cores: list[int], seed: int | None = None) -> None:
        self.subject = subject
        self.cores = cores
        self.feed_count = subject.feed_count
        self.least_calls = subject.least_calls
        self.idle_ns = idle_ns(subject.options)
        self.threads: int | None = None
        self.load_ns = 0
        self.first = FirstResults([], [])
        self.call_ns = 0.0
        self._has_imported = False
        self._is_loading = False
        with self._naming_the_subject():
            self.worker = subject.start(launcher, seed or new_seed())
        self.worker.time_left_s = subject.time_left_s

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            with self._naming_the_subject():
                if kind is None and not self.worker.closed:
                    self.subject.end(self.worker)
        finally:
            self.subject.release(self.worker)

    def await_imports(self) -> None:
        if not self._has_imported:
            with self._naming_the_subject():
                self.subject.await_imports(self.worker)
            self._has_imported = True

    def begin_to_load(self, memory: bool = False) -> None:
        """So that another side can load at the same time."""
        if not self._is_loading:
            self.await_imports()
            self.subject.begin_to_load(self.worker, memory)
            self._is_loading = True

    def load(self, memory: bool = False) -> None:
        if self.load_ns:
            return
        self.begin_to_load(memory)
        cores = self.cores[: self.subject.cores]
        with self._naming_the_subject():
            self.load_ns = self.subject.load(self.worker, cores, memory)
        # A driver's threads are many and mostly idle, so they share the cores.
        pinned = self.ask(Pin(cores, each=not self.subject.provider.is_accelerator))
        self.threads = pinned.threads
        self.worker.working_pid = pinned.pid or self.worker.pid

    def move_to(self, cores: list[int]) -> None:
        """Its calling thread starts each turn on the first of these. The side starts and ends paused."""
        if cores != self.cores:
            self.cores = cores
            self.resume()
            self.ask(Pin(cores, each=True))
            self.pause()

    def first_calls(self, outputs: OutputFile | None = None) -> None:
        results = self.ask(FirstCalls(str(outputs.path), outputs.most_bytes) if outputs else FirstCalls())
        self.first = results
        self.call_ns = statistics.fmean(results.times_ns) + self.idle_ns
        # On the core of a thread that it waits for, a call of MiniLM took twice as long.
        if self.cores[0] in self.first.claimed_cores:
            self.cores = sorted(self.cores, key=self.first.claimed_cores.__contains__)
            self.ask(Pin(self.cores, each=True))
        if outputs:
            outputs.not_finite = results.not_finite

    @property
    def is_very_slow(self) -> bool:
        """Beside such a call, what a first call costs extra on the CPU is lost in the noise."""
        is_long = self.call_ns - self.idle_ns > self.subject.timing.no_warm_up_from_ns
        return is_long and not self.subject.provider.is_accelerator

    def warm_up(self) -> None:
        """Run batches of calls until they stop getting faster."""
        if self.is_very_slow or self.first.is_the_only:
            return
        timing = self.subject.timing
        has_several_feeds = self.feed_count > 1
        best_ns = float(self.first.times_ns[0])
        warm_from_ns = max(timing.warm_from_ns, best_ns * timing.warm_from_share)
        steady_batches = 0
        for _ in range(_MOST_BATCHES):
            if has_several_feeds:
                calls = 1
            else:
                calls = max(1, min(1000, round(_BATCH_NS / (best_ns + self.first.preparation_ns))))
            batch = self.ask(TimeCalls(calls, stop_ns=self._longest_ns(calls * best_ns)))
            typical_ns = statistics.median(batch.times_ns)
            if typical_ns > best_ns * _FAR_SLOWER and calls > 1:  # as after a rate limiter's free calls
                best_ns = typical_ns
                steady_batches = 0
                continue
            if typical_ns < best_ns * _STILL_IMPROVING:
                steady_batches = 0
            else:  # a slow call is itself a long batch: one that is no faster shows as much as two short ones
                steady_batches += 2 if typical_ns > _SLOW_CALL_NS else 1
            best_ns = min(best_ns, typical_ns)
            if steady_batches >= _STEADY_BATCHES or typical_ns > warm_from_ns:
                break
        if has_several_feeds:
            self.call_ns = max(best_ns, statistics.median(self.first.times_ns[1:])) + self.idle_ns
        else:
            self.call_ns = best_ns + self.first.preparation_ns + self.idle_ns

    def start(self, outputs: OutputFile | None = None, memory: bool = False) -> None:
        """Load, try the inputs and warm up. The outputs are saved only by the first side that is given that file."""
        self.load(memory)
        self.first_calls(outputs if outputs and outputs.not_finite is None else None)
        if self.is_on_a_device and not self.first.is_the_only:
            self._raise_clocks()
        self.warm_up()

    @property
    def is_on_a_device(self) -> bool:
        """Whether its calls run on a GPU. For code, that is known only after the first."""
        return self.subject.runs_on_a_device or self.first.uses_a_device

    @property
    def has_memory_on_a_device(self) -> bool:
        """For a side with a process of its own. A call that works in place and then waits shows no sign of a GPU."""
        return self.is_on_a_device or self.first.has_an_open_device

    def _raise_clocks(self) -> None:
        """Calls at a low clock are steady too, so the usual warm-up would end among them."""
        spent_ns, calls = 0, 1
        while spent_ns < _RAISING_CLOCKS_NS and calls <= _MOST_CALLS_TO_RAISE_CLOCKS:
            spent_ns += sum(self.ask(TimeCalls(calls)).times_ns)
            calls *= 2

    def on(self, part: Part, outputs: OutputFile | None = None) -> "Side":
        """The same process, switched to a part and ready to be timed on it. Raises RunError."""
        side = copy.copy(self)
        side.feed_count = 1
        side.least_calls = part.calls
        # A text's tokens follow each other at once.
        side.idle_ns = self.idle_ns if part.metric is not Metric.TOKENS else 0
        side.ask(part.request)
        side.first_calls(outputs if outputs and outputs.not_finite is None else None)
        # The session is warm. A warm-up of steps would leave two sides at different places in the text.
        if part.calls == 1 and side.first.times_ns[0] < _SLOW_PART_NS:
            side.warm_up()
        return side

    def switch_back(self) -> None:
        self.ask(SwitchBack())

    def run(self, calls: int, stop_ns: int | None = None, discard: int = 0) -> Turn:
        """Calls that have become far slower than they were are cut short."""
        stop_ns = stop_ns or self._longest_ns(calls * self.call_ns)
        return self.ask(TimeCalls(calls, discard=discard, stop_ns=stop_ns, idle_ns=self.idle_ns))

    def _longest_ns(self, expected_ns: float) -> int | None:
        far_slower = self.subject.timing.far_slower
        return None if far_slower is None else int(max(_LONGEST_STALL_NS, far_slower * expected_ns))

    def resize_by(self, turn: Turn) -> bool:
        """Returns whether the typical call had become so slow that turns must be sized again."""
        far_slower = self.subject.timing.far_slower
        if far_slower is None or len(turn.times_ns) < _CALLS_TO_TELL_FROM_A_STALL:
            return False
        typical = statistics.median(turn.times_ns)
        is_far_slower = typical > far_slower * self.call_ns
        if is_far_slower and turn.ended_ns - turn.began_ns > _LONGEST_STALL_NS:
            self.call_ns = typical + self.first.preparation_ns + self.idle_ns
            return True
        return False

    def peak_memory(self) -> int | None:
        """With that of the processes that it has started. None where the system doesn't tell."""
        own = self.ask(ReadMemory()).bytes
        if own is None:
            return None
        return own + sum(host.private_bytes(pid, at_the_peak=True) for pid in self.worker.others)

    def steadiness(self) -> Steadiness:
        """The side must be awake."""
        return self.subject.steadiness(self.first, lambda: self.ask(ReadMemory()).bytes)

    def held_memory(self) -> int:
        return host.resident_bytes(self.worker.working_pid) + sum(map(host.private_bytes, self.worker.others))

    @property
    def first_turn(self) -> Turn:
        first = self.first
        return Turn(first.times_ns, waits_ns=first.waits_ns, first_items_ns=first.first_items_ns, items=first.items)

    def is_single_threaded(self, turns: Sequence[Turn]) -> bool:
        """Where the number of threads isn't known, the turns show it. A stray wait in a few of them doesn't count."""
        if self.threads is None:
            return sum(turn.used_one_thread for turn in turns) >= 0.8 * len(turns)
        return self.threads == 1 and not self.subject.provider.is_accelerator

    @property
    def has_a_core_for_each_thread(self) -> bool:
        cores = len(self.cores[: self.subject.cores])
        return self.threads is not None and self.threads <= cores and not self.subject.provider.is_accelerator

    def ask(self, request: Request[R]) -> R:
        with self.running():
            return self.worker.ask(request, self.subject.timeout_s + self.idle_ns / 1e9)

    def pause(self) -> None:
        """An idle session's threads spin, and would slow whoever runs next."""
        if self.threads != 1:
            self.worker.suspend()

    def resume(self) -> None:
        if self.threads != 1:
            self.worker.resume()

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """For a side that is paused, and is to be paused again."""
        self.resume()
        yield
        self.pause()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Turns what a worker refuses during calls into the user's message."""
        with self._naming_the_subject():
            try:
                yield
            except Refusal as refusal:
                if refusal.is_os_error:
                    raise WorkerError(
                        f"The measured process can't write its files: {refusal}. Make room in TMPDIR."
                    ) from None
                raise RunError(f"The model failed on its inputs: {refusal}") from None

    @contextlib.contextmanager
    def _naming_the_subject(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            if self.subject.provider.is_accelerator and _DEVICE_IS_FULL.search(str(error)):
                error = DeviceFull(str(error))
            error.subject = self.subject
            raise error from None


def load_or_wait(sides: Sequence[Side], memory: bool = False, one_by_one: bool = False) -> None:
    """They import at the same time, and load at the same time too if none can be in another's way. They end suspended.

    A fixture may write a file and then read it, for one. Such a side loads when it is started.
    """
    together = not one_by_one and all(side.subject.loads_beside_another and not side.subject.gpu for side in sides)
    for side in sides:
        side.await_imports()
        if together:
            side.begin_to_load(memory)
        else:
            side.worker.suspend()
    if together:
        for side in sides:
            side.load(memory)
            side.worker.suspend()


def check_that_they_fit(gpus: Gpus, sides: Sequence[Side]) -> None:
    """Raises DeviceFull if several warm sides leave their GPU next to no room.

    On Windows and in WSL, what doesn't fit goes into the host's memory with no error, and runs far slower.
    """
    if not host.gpus_spill():
        return
    for gpu, count in Counter(side.subject.gpu for side in sides).items():
        if gpu is None or count < 2:
            continue
        reading = gpus.read(gpu)
        if reading.used_bytes and reading.total_bytes and reading.used_bytes > _FULL_SHARE * reading.total_bytes:
            raise DeviceFull(f"{count} processes fill the memory of the {gpu.name}")


def try_once(machine: Machine, subject: Subject, outputs: OutputFile | None = None) -> FirstResults:
    """Load it and call it once on every feed."""
    with lease(machine.leases, subject) as cores, Side(machine.launcher, subject, cores) as side:
        side.load()
        side.first_calls(outputs)
        return side.first
