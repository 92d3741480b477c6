"""The process of one side of a code case, with everything that it starts.

`TestProcess` drives the pytest that runs there. A test may start servers or a pool, so `Family` keeps track of those,
to suspend, resume and end them together with it.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.domain.text import last_lines
from pytest_ortperf.domain.units import format_bytes
from pytest_ortperf.system import host
from pytest_ortperf.system.workers import Refusal, Worker, start_process
from pytest_ortperf.targets.code.pytest_runs import ENDING_FILE, OUTPUT_FILES, TEARDOWN_FILE, Ending
from pytest_ortperf.targets.code.usage import LogReader
from pytest_ortperf.worker import clocks, messages
from pytest_ortperf.worker.messages import Request
from pytest_ortperf.worker.watch.events import SETTINGS_VARIABLE

R = TypeVar("R")
LOG_FILE = "events"
MOST_OUTPUT_BYTES = 100_000_000
# How often a side that is busy is looked at. A disk takes about 100 MB in this time.
_LOOK_S = 0.1
# A side that is ended early gets this long to leave what it is doing. Its teardown then runs to its end.
_GRACE_S = 5.0
_CRASH_LINES = 6
_STDERR_TAIL_BYTES = 16 << 10


class TestEnded(WorkerError):
    """A side's test failed or skipped, or didn't do what a gated test must."""

    def __init__(self, cause: str, ending: Ending | None, was_stopped: bool = False) -> None:
        super().__init__(cause)
        self.ending = ending
        self.was_stopped = was_stopped

    @property
    def is_missing(self) -> bool:
        return self.ending is not None and self.ending.is_missing

    @property
    def is_before_any_test(self) -> bool:
        return self.is_missing or (self.ending is not None and self.ending.is_of_the_module)


class TestProcess(Worker):
    """A pytest that runs the tests that it is asked for, one after another.

    For each test:

    1. `begin` asks for it, and `await_the_benchmark` waits until it has called `benchmark`.
    2. It takes requests for calls, as any worker does.
    3. `finish` lets the test run to its end, or `abandon` leaves it.

    If a test ends too early, the request that is waiting raises TestEnded. `close` lets the fixtures be torn down, and
    then kills all that is left.

    Its state:

    - `folder` holds its log and output, how its last test ended, and a mark while it tears fixtures down.
    - `log` follows what it logs there.
    - `on_failure` is called before a failure is reported. It may raise a better error than that the test failed.
    """

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], cwd: Path, folder: Path, timeout_s: float
    ) -> None:
        """`folder` holds this side's own files. A teardown may take `timeout_s`."""
        self._teardown_s = timeout_s
        earlier = running_now()
        self._process, pipes = start_process(command, environment, cwd)
        super().__init__(self._process.pid, pipes, self._process.wait)
        self._family = Family(self.pid, earlier, (SETTINGS_VARIABLE, environment[SETTINGS_VARIABLE]))

        self.folder = folder
        self.log = LogReader(folder / LOG_FILE)
        self.on_failure: Callable[[], object] = lambda: None
        self._is_in_a_test = False
        self._was_interrupted = False

    def begin(self, request: messages.RunTest) -> None:
        for name in (ENDING_FILE, TEARDOWN_FILE):
            (self.folder / name).unlink(missing_ok=True)
        self._is_in_a_test = True
        self._request = request
        self.send(request)

    def await_the_benchmark(self, timeout_s: float) -> messages.Loaded:
        return self.receive(self._request, timeout_s, "setting the test up")

    def poll(self, request: Request[R], wait_s: float) -> R | messages.Alive | None:
        began = clocks.now_s()
        try:
            while True:
                message = super().poll(request, min(_LOOK_S, self._time_left(began, wait_s)))
                if message is not None:
                    return message
                self._check_output()
                # A child that it forked may hold its pipes open.
                if self._process.poll() is not None:
                    raise self._ended_early()
                if self._time_left(began, wait_s) <= 0:
                    return None
        except Refusal:
            self._is_in_a_test = False
            raise self._why_the_test_ended() from None

    def _time_left(self, began: float, wait_s: float) -> float:
        """A teardown may remove what killing the process can't, so no shorter limit applies to it."""
        left_s = began + wait_s - clocks.now_s()
        if left_s < _LOOK_S and (self.folder / TEARDOWN_FILE).exists():
            return max(left_s, began + self._teardown_s - clocks.now_s())
        return left_s

    def teardown_error(self) -> str | None:
        """Of the fixtures that outlasted its tests."""
        path = self.folder / TEARDOWN_FILE
        if not path.exists():
            return None
        return path.read_text("utf-8") or None

    def finish(self, timeout_s: float) -> Ending:
        """Let the test run to its end. Raises TestEnded unless it passes."""
        self.resume()
        self.ask(messages.EndTest(), timeout_s, "the rest of the test")
        self._is_in_a_test = False
        ending = self._ending()
        if ending is None or ending.outcome != "passed":
            raise self._why_the_test_ended()
        return ending

    def abandon(self) -> None:
        """Leave the test that is running, and stay ready for the next. If it can't, it is closed."""
        self.resume()
        if self._is_in_a_test and not self.closed:
            self.on_failure = lambda: None
            self._is_in_a_test = False
            try:
                self.ask(messages.AbandonTest(), _GRACE_S)
            except WorkerError:
                self.close()

    def _wait(self, timeout_s: float) -> bool:
        """Returns whether the process has ended."""
        began = clocks.now_s()
        while self._process.poll() is None and self._time_left(began, timeout_s) > 0:
            self._check_output()
            if self._replies in self._open:
                self._read(_LOOK_S)  # which returns as soon as the process has closed its pipes
            else:
                clocks.sleep(0.002)
        return self._process.poll() is not None

    def _check_output(self) -> None:
        paths = [self.folder / name for name in OUTPUT_FILES.values()]
        printed = sum(path.stat().st_size for path in paths if path.exists())
        if printed > MOST_OUTPUT_BYTES:
            self._kill()
            raise TestEnded(
                f"it printed more than the limit of {format_bytes(MOST_OUTPUT_BYTES)}. Make it print less", None
            )

    def _ending(self) -> Ending | None:
        try:
            return msgspec.convert(json.loads((self.folder / ENDING_FILE).read_bytes()), Ending)
        except (OSError, ValueError):
            return None

    def _ended_early(self) -> WorkerError:
        self.close()
        return self._why_the_test_ended()

    def _why_the_test_ended(self) -> WorkerError:
        self.on_failure()
        ending = self._ending()
        if ending is None:
            cause = self._with_stderr(f"its process {host.describe_exit(self._exit_code)}.")
            return TestEnded(cause, None, was_stopped=host.was_killed(self._exit_code))
        if ending.outcome != "passed":
            was_stopped = ending.cause.startswith(("MemoryError", "KeyboardInterrupt"))
            return TestEnded(ending.cause, ending, was_stopped)

        # It passed, and yet made no calls for us.
        if ending.is_unawaited:
            return TestEnded(
                "under uvloop or trio, calls are made only once the test awaits benchmark(...). Await it", ending
            )
        if ending.called_benchmark:
            return TestEnded("the benchmarked function raised an exception, so nothing was measured", ending)
        ending.cause = "it never called benchmark(), so nothing was measured. Call it once"
        return TestEnded(ending.cause, ending)

    def _interrupt(self) -> None:
        self._was_interrupted = True
        host.interrupt(self.pid)

    def timed_out(self, timeout_s: float, doing: str) -> WorkerError:
        self._interrupt()
        self.close()
        self.on_failure()
        if timeout_s == self.longest_wait_s:
            return TestEnded(f"{doing} hung", self._ending(), was_stopped=True)
        return TestEnded(
            f"{doing} took longer than the limit of {timeout_s:g} s. If it needs that long, raise --ort-timeout",
            self._ending(),
            was_stopped=True,
        )

    @property
    def stderr(self) -> str:
        try:
            with (self.folder / OUTPUT_FILES[2]).open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _STDERR_TAIL_BYTES))
                text = file.read().decode(errors="replace")
        except OSError:
            return super().stderr

        # After a crash, Python lists the calls from the innermost on, so the start of that list matters.
        _, title, calls = text.rpartition("Fatal Python error")
        if title:
            text = "\n".join((title + calls).splitlines()[:_CRASH_LINES])
        return last_lines(text)

    @property
    def others(self) -> list[int]:
        return [pid for pid in self._family.all_but_the_leader() if pid != self.working_pid]

    def suspend(self) -> None:
        if not self.closed:
            self._family.suspend()

    def resume(self) -> None:
        if not self.closed:
            self._family.resume()

    def close(self) -> None:
        """A test that is still running is stopped, and torn down."""
        if self.closed:
            return
        try:
            if self._process.poll() is None:
                self._ask_it_to_quit()
        finally:
            self._kill()

    def _ask_it_to_quit(self) -> None:
        self.resume()
        self.send(messages.Quit())
        with contextlib.suppress(TestEnded):  # it printed too much
            has_ended = self._wait(_GRACE_S)
            if not has_ended and self._is_in_a_test and not self._was_interrupted:
                self._interrupt()
                self._wait(_GRACE_S)

    def _kill(self) -> None:
        if not self.closed:
            self._process.kill()
            self._family.kill_the_rest()
            self._close_pipes(self._process.wait())


# A process together with all that it has started, including those that left its group or outlived their parent.


# A family that keeps growing is given up on after this many looks.
_MOST_LOOKS = 20
_DYING_S = 2.0
# A member that started since the last look isn't on the last line. Where there is a /proc, its mark shows it.
_GUARD = """
while read line; do pids=$line; done
kill -s KILL -- $pids
for file in $(grep -lszxF -e "$1" /proc/[0-9]*/environ); do pid=${file#/proc/}; kill -s KILL "${pid%/*}"; done
"""


def running_now() -> set[int]:
    return set(psutil.pids())


class Family:
    """A process, its leader, and all that it has started.

    A new process is a member if its parent is one, or it is in the leader's group, or its variables have the family's
    mark. Members are looked for whenever all of them are to be suspended, listed or killed.

    Its state:

    - `_members` has their ids, with the leader first.
    - `_examined` are the processes that were running at the last look. They aren't examined again.
    - `_guard` is a shell that kills the members if we are killed, and `_guarded` are those that it knows of.
    """

    def __init__(self, leader: int, earlier: set[int], mark: tuple[str, str]) -> None:
        """`earlier` were running before the leader. `mark` is a variable and its value that only this family has."""
        self._leader = leader
        self._mark = mark
        self._examined = earlier | {leader}
        self._members = [leader]
        self._guard = _start_guard(mark)
        self._guarded: list[int] = []
        self._tell_the_guard()

    def all_but_the_leader(self) -> list[int]:
        return list(self._each())[1:]

    def suspend(self) -> None:
        for pid in self._each():
            host.suspend(pid)

    def resume(self) -> None:
        for pid in reversed(self._members):
            host.resume(pid)

    def kill_the_rest(self) -> None:
        """All but the leader, which is its starter's to end and wait for."""
        killed = []
        for pid in self._each():
            if pid != self._leader:
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(pid)
                    killed.append(process)
                    process.kill()

        if self._guard:
            with contextlib.suppress(OSError), self._guard:
                self._guard.kill()

        deadline = clocks.now_s() + _DYING_S
        while any(map(_is_alive, killed)) and clocks.now_s() < deadline:
            clocks.sleep(0.002)

    def _each(self) -> Iterator[int]:
        """Parents first. It looks again afterwards, since one may have started another meanwhile."""
        done: set[int] = set()
        for _ in range(_MOST_LOOKS):
            self._look()
            left = [pid for pid in self._members if pid not in done]
            if not left:
                return
            yield from left
            done.update(left)

    def _look(self) -> None:
        """Only processes that are new are examined, so this is cheap enough for every turn."""
        running = running_now()
        self._members = [pid for pid in self._members if pid == self._leader or pid in running]
        for pid in sorted(running - self._examined):
            with contextlib.suppress(psutil.Error):
                if self._is_a_member(pid):
                    self._members.append(pid)
        self._examined = running | {self._leader}
        self._tell_the_guard()

    def _is_a_member(self, pid: int) -> bool:
        process = psutil.Process(pid)
        if process.ppid() in self._members or host.group_of(pid) == self._leader:
            return True
        name, value = self._mark
        return bool(process.environ().get(name) == value)

    def _tell_the_guard(self) -> None:
        """It hears of a member before that is suspended, and forgets one that has ended, whose id may be reused."""
        if self._guard and self._guard.stdin and self._members != self._guarded:
            self._guarded = list(self._members)
            with contextlib.suppress(OSError):  # something has killed it
                # The leader is named by its group, which has children that haven't been seen yet.
                os.write(self._guard.stdin.fileno(), f"-{' '.join(map(str, self._members))}\n".encode())


def _start_guard(mark: tuple[str, str]) -> "subprocess.Popen[bytes] | None":
    """A shell that kills the processes on the last line of its input when that closes, as it does if we are killed."""
    if sys.platform == "win32":
        return None
    command = ["/bin/sh", "-c", _GUARD, "guard", "=".join(mark)]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, **host.own_group())


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
