"""`benchmark(...)` inside a side: it makes the calls that the gate asks for, and then lets the test go on.

pytest-benchmark has no public way to hand its timing to another, so three methods of its fixture are replaced.
"""

import contextlib
import functools
import gc
import inspect
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_ortperf.targets.code.pytest_runs import OUTPUT_FILES, Ending, Orders
from pytest_ortperf.worker import clocks, host, messages
from pytest_ortperf.worker.calls import Benchmarked, Calls
from pytest_ortperf.worker.promises import Runner
from pytest_ortperf.worker.watch import events
from pytest_ortperf.worker.watch.watcher import Watcher

if TYPE_CHECKING:
    from pytest_ortperf.worker.watch.tripwires import Awaited, Tripwires


# Enough for a test that looks at `benchmark.stats`.
_MOST_SAMPLES = 1000
# Other threads count as idle if they computed for less than this share of a call.
_BUSY = 0.1
# How many calls are watched for an edited function, and in how many seconds at most. A process of a replay makes
# the first number. The second is for a function or a file that is named by code that runs.
_AS_A_REPLAY = (30, 0.6)
_WHEN_NEAR = (500, 2.0)
# Fast calls go on for this long.
_SHORTEST_WATCH_S = 0.05
# A generator that hasn't ended after this long is taken to be endless. --ort-timeout scales it.
_LONGEST_STREAM_S = 60.0
# Of the end of what a test prints, on each stream.
_KEPT_BYTES = 256 << 10


class Turns:
    """A side's end of the pipes to the gate. It answers one request at a time.

    1. `begin` replaces the methods of pytest-benchmark's fixture, before the user's code is imported.
    2. `await_a_test` waits until the gate names a test, which `SidePlugin` then runs.
    3. When the test calls `benchmark`, the side says that it has loaded. It then answers requests, such as for the
       first calls or for a turn of timed ones, until the gate ends the test.
    4. `benchmark` returns, and the rest of the test runs. `report_the_end` tells the gate, and step 2 follows again.
    """

    def __init__(self, pipes: tuple[int, int], orders: Orders, output: "Output", watching: Watcher) -> None:
        self._requests = open(pipes[0], "rb")  # noqa: SIM115
        self._replies = open(pipes[1], "wb", buffering=0)  # noqa: SIM115
        self._orders = orders
        self._output = output
        self._watching = watching
        self.was_told_to_quit = False
        self._is_end_expected = False
        """The gate has asked for the test's end."""
        self._fixture: Any = None
        """pytest-benchmark's, once the current test has called it."""
        self._runner = Runner()
        self._timeout_s = 0.0
        self._core: int | None = None
        """The one on which each turn starts."""
        self._began_ns = 0
        """When the imports began, and later the current test."""
        self._import_ns = 0
        """How long the imports took. That counts for the load time of every test."""
        self._samples_ns: list[int] = []
        """The times of the latest calls, for `benchmark.stats`."""
        self._has_collected_garbage = False

    def begin(self) -> None:
        """pytest has started, and the user's own code is about to be imported."""
        from pytest_benchmark.fixture import BenchmarkFixture

        if not (hasattr(BenchmarkFixture, "_raw") and hasattr(BenchmarkFixture, "_raw_pedantic")):
            raise pytest.UsageError("This version of pytest-benchmark can't be gated. Upgrade pytest-ortperf.")
        replacements = {
            "_raw": _as_method(self._plain),
            "_raw_pedantic": _as_method(self._pedantic),
            "pedantic": _noting_rounds(BenchmarkFixture.pedantic),
        }
        for name, method in replacements.items():
            setattr(BenchmarkFixture, name, method)

        self._padding = _padding()  # kept only so that it stays allocated
        self._memory = _Memory()
        self._watching.begin()
        self._watching.sample_stacks(self._orders.samples_its_start)
        self._began_ns = clocks.now_ns()

    def await_a_test(self) -> messages.RunTest | None:
        """None if there will be no other. Fixtures wait until then, since they may not run beside the other side's."""
        if not self._import_ns:
            self._import_ns = clocks.now_ns() - self._began_ns
        self._fixture = None
        self._is_end_expected = False

        while not self.was_told_to_quit:
            match self._receive():
                case messages.RunTest() as request:
                    self._runner = Runner()
                    self._timeout_s = request.timeout_s
                    self._memory.next_test(request.notes_memory)
                    return request
                case messages.Ready():
                    self._watching.note_modules()
                    self._send(messages.Done())
                case messages.Quit():
                    self.was_told_to_quit = True
        return None

    def begin_a_test(self, fixtures: list[str]) -> None:
        self._watching.next_test()
        self._watching.stage("setup")
        self._watching.log.write(events.Imported(fixtures, False, ""))
        self._began_ns = clocks.now_ns()

    def report_the_end(self) -> None:
        self._send(messages.Done() if self._is_end_expected else messages.Failure("The test has ended."))

    def describe(self, ending: Ending) -> None:
        """Add what the test did with `benchmark`."""
        if self._fixture:
            ending.called_benchmark = True
            ending.is_unawaited = self._runner.waits_for_the_test
            ending.extra_info = dict(self._fixture.extra_info)
            group = self._fixture.group
            ending.group = str(group) if group else group

    def _receive(self) -> object:
        line = self._requests.readline()
        return messages.decoded_request(line) if line else messages.Quit()

    def _send(self, message: object) -> None:
        data = messages.encoded(message)
        with contextlib.suppress(BrokenPipeError):  # the next request will be missing too
            while data:
                data = data[self._replies.write(data) :]

    def _heartbeat(self) -> None:
        self._send(messages.Alive())

    def _plain(self, fixture: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._benchmark(fixture, Benchmarked(function, args, kwargs))

    def _pedantic(
        self,
        fixture: Any,
        target: Callable[..., Any],
        args: Any = (),
        kwargs: Any = None,
        setup: Callable[[], Any] | None = None,
        teardown: Callable[..., Any] | None = None,
        **counts: int,
    ) -> Any:
        """The gate decides how many calls it needs, unless the test asks for just one."""
        __tracebackhide__ = True
        is_one_call = (counts["rounds"], counts["iterations"], counts["warmup_rounds"]) == (1, 1, 0)
        # One round is also the default. With a setup that makes each call's state, that alone asks for nothing.
        is_called_once = is_one_call and (fixture.names_its_rounds or not (setup or teardown))
        return self._benchmark(fixture, Benchmarked(target, args, kwargs or {}, setup, teardown, is_called_once))

    def _benchmark(self, fixture: Any, benchmarked: Benchmarked) -> Any:
        __tracebackhide__ = True
        longest_stream_s = min(self._timeout_s / 2, max(_LONGEST_STREAM_S, self._timeout_s / 10))
        self._watching.log.write(events.BenchmarkCalled(_file_defining(benchmarked.target)))
        calls = Calls(benchmarked, self._runner, self._heartbeat, longest_stream_s)
        return self._runner.run(self._take_turns(fixture, calls))

    async def _take_turns(self, fixture: Any, calls: Calls) -> Any:
        __tracebackhide__ = True
        self._fixture = fixture
        self._send(messages.Loaded(self._import_ns + clocks.now_ns() - self._began_ns))
        try:
            while not isinstance(request := self._receive(), messages.EndTest):
                if isinstance(request, messages.AbandonTest | messages.Quit):
                    self._is_end_expected = True
                    self.was_told_to_quit = isinstance(request, messages.Quit)
                    pytest.skip("The gate no longer needs this test.")
                with _collector_off(fixture._disable_gc):
                    reply = await self._answer(request, calls)
                self._send(reply)
        finally:
            self._watching.watch(True)
            self._watching.stage("after")

        self._is_end_expected = True
        stats = fixture._make_stats(1)
        for sample in self._samples_ns:
            stats.update(sample / 1e9)
        return await calls.for_the_test()

    async def _answer(self, request: object, calls: Calls) -> object:
        __tracebackhide__ = True
        match request:
            case messages.Pin(cores):
                self._core = cores[0]
                return messages.Pinned(None, os.getpid())
            case messages.FirstCalls():
                return await self._first_calls(request, calls)
            case messages.TimeCalls():
                self._move_to_the_core()
                with self._dropping_output():
                    turn = await calls.time(request)
                self._samples_ns = turn.times_ns[:_MOST_SAMPLES]
                return turn
            case messages.TraceCalls():
                self._move_to_the_core()
                with self._dropping_output(), self._watching.tracing():
                    return await calls.trace(request)
            case messages.WatchTheLoop():
                with self._dropping_output():
                    return await calls.watch_the_loop(request)
            case messages.SampleStacks(is_on, by_line):
                self._watching.sample_stacks(is_on, by_line)
                return messages.Done()
            case messages.Serve() | messages.Arrive():
                with self._dropping_output():
                    return await calls.serve(request)
            case messages.ReadMemory():
                return messages.PeakMemory(self._memory.peak())
        raise AssertionError(request)

    def _move_to_the_core(self) -> None:
        """Each core of a shared machine drifts by itself, so both sides start their turns on one."""
        if self._core is not None:
            host.move_to(self._core)

    async def _first_calls(self, request: messages.FirstCalls, calls: Calls) -> messages.FirstResults:
        """The calls that are watched, to see what the test uses. Timed calls come after them, and are not."""
        __tracebackhide__ = True
        self._watching.stage("call" if calls.is_called_once else "first_call")
        tripwires = self._watching.tripwires
        if tripwires:
            tripwires.calls = 1
        results = await calls.first(request)
        self._watching.sample_stacks(False)
        self._samples_ns = results.times_ns
        results.claimed_cores = host.claimed_cores()

        if self._orders.is_traced and not calls.is_called_once:
            results.used_other_threads = await self._watch_a_second_call(calls)

        self._watching.stage("timing")
        awaited = self._watching.awaited
        if (tripwires or awaited) and not calls.is_called_once:
            with self._dropping_output():
                await self._call_until_the_edits_show(calls, tripwires, awaited)
        self._watching.note_native_files()
        self._watching.watch(False)

        takes_turns = not (self._orders.is_traced or calls.is_called_once)
        if takes_turns and not self._has_collected_garbage:
            # Starting may have made a full collection nearly due, and on one side only. It would be taken for a stall.
            gc.collect()
            self._has_collected_garbage = True
        return results

    async def _watch_a_second_call(self, calls: Calls) -> bool:
        """Returns whether other threads computed during it."""
        __tracebackhide__ = True
        self._heartbeat()
        self._watching.stage("call")
        before_ns = _cpu_of_other_threads_ns()
        with self._dropping_output():
            call_ns = await calls.once()
        return _cpu_of_other_threads_ns() - before_ns > call_ns * _BUSY

    async def _call_until_the_edits_show(
        self, calls: Calls, tripwires: "Tripwires | None", awaited: "Awaited | None"
    ) -> None:
        """Some code runs only in every so many calls. Skipping a test must miss none that measuring would meet."""
        __tracebackhide__ = True
        began = clocks.now_s()
        if awaited:
            awaited.begin()
        for made in itertools.count(2):
            is_near = (awaited and awaited.is_waiting(made)) or (tripwires and tripwires.may_trip_later)
            if is_near:
                calls_wanted, longest_s = _WHEN_NEAR
            elif tripwires is None or tripwires.has_tripped or self._orders.was_watched_before:
                return
            else:
                calls_wanted, longest_s = _AS_A_REPLAY

            allowed_s = longest_s if made < calls_wanted else _SHORTEST_WATCH_S
            if clocks.now_s() - began > allowed_s:
                return
            if tripwires:
                tripwires.calls = made + 1
            await calls.once()

    @contextlib.contextmanager
    def _dropping_output(self) -> Iterator[None]:
        """Unless a call fails: then it may say why."""
        sizes = self._output.sizes()
        yield
        self._output.drop_since(sizes)


class _Memory:
    """What the imports hold, and on top of that what one test takes at its peak. Earlier tests don't count."""

    def __init__(self) -> None:
        self._not_its_own = host.peak_memory(reset=True)
        """What Python, pytest and earlier tests hold. None where the system doesn't say."""
        self._of_earlier_children = host.memory_of_ended_children()
        self._of_imports: int | None = None

    def next_test(self, is_wanted: bool) -> None:
        """Reading it takes some milliseconds."""
        if self._not_its_own is None or not is_wanted:
            return
        if self._of_imports is None:
            self._of_imports = (host.peak_memory() or 0) - self._not_its_own
        else:
            self._not_its_own = (host.peak_memory(reset=True) or 0) - self._of_imports
            self._of_earlier_children = host.memory_of_ended_children()

    def peak(self) -> int | None:
        if self._not_its_own is None:
            return None
        peak = host.peak_memory()
        if peak is None:
            return None
        of_its_children = max(0, host.memory_of_ended_children() - self._of_earlier_children)
        return peak - self._not_its_own + of_its_children


def _cpu_of_other_threads_ns() -> int:
    return clocks.process_ns() - clocks.thread_ns()


def _file_defining(function: Any) -> str:
    """Empty for one that is built in."""
    while isinstance(function, functools.partial):
        function = function.func
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    return str(getattr(module, "__file__", None) or "")


def _padding() -> list[bytes]:
    """A random number of objects of many sizes, which moves what the test allocates afterwards.

    Otherwise every process of one version would lie in memory alike, and share one bias.
    """
    sizes = [*range(2, 480, 16), *(2**power for power in range(10, 15))]
    return [
        bytes(size)
        for size, count in zip(sizes, os.urandom(len(sizes)), strict=True)
        for _ in range(count * 256 // (size + 32))
    ]


def _noting_rounds(pedantic: Callable[..., Any]) -> Callable[..., Any]:
    """Only the public method sees whether the test passed `rounds`, or left it at its default."""

    @functools.wraps(pedantic)
    def method(fixture: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        passed = inspect.signature(pedantic).bind(fixture, *arguments, **keywords).arguments
        fixture.names_its_rounds = "rounds" in passed
        return pedantic(fixture, *arguments, **keywords)

    return method


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """A bound method that is set on another class wouldn't be given that class's instance. A function is."""

    def method(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return function(*arguments, **keywords)

    return method


@contextlib.contextmanager
def _collector_off(is_wanted: bool) -> Iterator[None]:
    """For pytest-benchmark's own `disable_gc`. Without it, the collector stays as the test has it."""
    was_on = gc.isenabled()
    if is_wanted:
        gc.disable()
    try:
        yield
    finally:
        if is_wanted and was_on:
            gc.enable()


class Output:
    """What a side's test prints. It goes to files, so that the gate can see them grow and no side's memory does."""

    def __init__(self, folder: Path) -> None:
        self._paths = {descriptor: folder / name for descriptor, name in OUTPUT_FILES.items()}
        self._kept = dict.fromkeys(self._paths, b"")
        # Descriptors of our own, since a test's `capfd` points the usual ones elsewhere.
        self._files = {descriptor: path.open("a+b", buffering=0) for descriptor, path in self._paths.items()}
        for descriptor, file in self._files.items():
            os.dup2(file.fileno(), descriptor)
        sys.stdin = _NoInput()

    def sizes(self) -> dict[int, int]:
        """Of the files, by descriptor."""
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream:
                with contextlib.suppress(ValueError, OSError):  # the test closed it
                    stream.flush()
        return {descriptor: os.fstat(file.fileno()).st_size for descriptor, file in self._files.items()}

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """What is printed meanwhile is the test's. What pytest prints between its phases is not."""
        before = self.sizes()
        try:
            yield
        finally:
            for descriptor, size in self.sizes().items():
                printed = self._kept[descriptor] + self._read(descriptor, before[descriptor], size)
                self._kept[descriptor] = printed[-_KEPT_BYTES:]

    def drop_since(self, sizes: dict[int, int]) -> None:
        """Timed calls only repeat what the first one printed."""
        for descriptor, size in self.sizes().items():
            if size > sizes[descriptor]:
                self._files[descriptor].truncate(sizes[descriptor])

    def _read(self, descriptor: int, start: int, end: int) -> bytes:
        self._files[descriptor].seek(max(start, end - _KEPT_BYTES))
        return self._files[descriptor].read(_KEPT_BYTES)

    def take_texts(self) -> list[str]:
        """What has been kept since this was last asked. The next test starts with empty files."""
        kept = self._kept
        self._kept = dict.fromkeys(self._paths, b"")
        self.drop_since(dict.fromkeys(self._paths, 0))
        return [data.decode(errors="replace") for data in kept.values()]

    def last_error(self) -> str:
        """pytest's own word on why it couldn't start."""
        lines = self._read(2, 0, self.sizes()[2]).decode(errors="replace").splitlines()
        if not lines:
            return ""
        errors = [line for line in lines if line.startswith(("E ", "ERROR: ")) or ": error: " in line]
        return (errors or lines)[-1].removeprefix("E ").strip()


class _NoInput(io.TextIOBase):
    def read(self, *size: object) -> NoReturn:
        __tracebackhide__ = True
        raise OSError("A gated test can't read from stdin: nobody is there to answer it.")

    readline = read

    @property
    def buffer(self) -> "_NoInput":
        return self

    def close(self) -> None:
        pass
