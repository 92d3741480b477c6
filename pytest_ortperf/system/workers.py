"""Starting worker processes, talking to them and ending them.

`Launcher` gives a fresh `Worker` for each use. On Linux it forks them from a parent that has imported numpy and
onnxruntime already, and elsewhere it starts each one anew. The other end of the pipes is worker/server.py.
"""

import contextlib
import json
import math
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec

from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.domain.text import last_lines
from pytest_ortperf.system import NOT_INHERITED, host
from pytest_ortperf.worker import clocks, messages
from pytest_ortperf.worker.messages import Request

R = TypeVar("R")
_SCRIPT = Path(__file__).parents[1] / "worker" / "__main__.py"
_STDERR_KEPT = 16 << 10
_PARENTS_KEPT = 4
_LAST_REQUEST_S = 5.0
START_TIMEOUT_S = 120.0


def inherited_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}


def worker_environment(python: str, variables: Mapping[str, str | None]) -> dict[str, str]:
    """All the variables of a model's worker. One that is None in `variables` is left unset."""
    dropped = () if python == sys.executable else ("PYTHONPATH", "PYTHONHOME")
    inherited = {name: value for name, value in inherited_variables().items() if name not in dropped}
    # numpy's own BLAS threads would spin beside the model's.
    merged = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1", **inherited, **variables}
    return {name: value for name, value in merged.items() if value is not None}


class Refusal(WorkerError):
    """The worker is alive, and answered with an error."""

    def __init__(self, failure: messages.Failure, stderr: str) -> None:
        super().__init__(last_lines(failure.error, width=1500))
        self.missing_module = failure.missing_module
        self.is_os_error = failure.is_os_error
        self.stderr = stderr


def _reply_type(request: Request[R]) -> type[R]:
    kind: type[R] = get_args(type(request).__orig_bases__[0])[0]  # type: ignore[attr-defined]
    return kind


class Worker:
    """Our end of one worker process.

    1. `send` writes a request as a line of JSON.
    2. `receive` reads until the reply comes. Each heartbeat before it starts the time limit anew. The worker's stderr
       is read meanwhile too, so that it never blocks on that.
    3. A `Failure` is raised as a `Refusal`, and the worker lives on. If it has ended or takes too long, it is closed,
       and a `WorkerError` gives the end of its stderr.
    4. `close` kills it, after its `last_request` if it has one.

    State:
        working_pid: the process that does the work, and is suspended. On Windows, that may be a child of `pid`.
        last_request: what it gets a moment for, before it is killed.
        longest_wait_s: shortens every time limit.
        time_left_s: no reply is waited for for longer.
        _reap: waits for the process to end, and gives its exit code.
        _open: the pipes that may still give data.
        _received: what has been read of the replies, and not yet returned.
    """

    def __init__(self, pid: int, pipes: tuple[int, int, int], reap: Callable[[], int | None]) -> None:
        self.pid = pid
        self.working_pid = pid
        self._end_family = host.hold_family(pid)
        self._requests, self._replies, self._errors = pipes
        self._reap = reap
        self._open = [self._replies, self._errors]
        self._received = b""
        self._stderr = b""
        self._exit_code: int | None = None
        self.closed = False
        self.last_request: Request[Any] | None = None
        self.longest_wait_s = math.inf
        self.time_left_s: Callable[[], float] = lambda: math.inf

    def ask(self, request: Request[R], timeout_s: float, doing: str = "one call") -> R:
        self.send(request)
        return self.receive(request, timeout_s, doing)

    def send(self, request: Request[Any]) -> None:
        data = messages.encoded(request)
        with contextlib.suppress(OSError):  # a dead worker is reported by `receive`
            while data and not self.closed:
                written = os.write(self._requests, data)
                data = data[written:]

    def receive(self, request: Request[R], timeout_s: float, doing: str = "one call") -> R:
        """The reply. A worker sends heartbeats between calls, so the limit is for each of them."""
        timeout_s = min(timeout_s, self.longest_wait_s)
        while True:
            message = self.poll(request, min(timeout_s, self.time_left_s()))
            if message is None:
                raise self.timed_out(timeout_s, doing)
            if not isinstance(message, messages.Alive):
                return message

    def poll(self, request: Request[R], wait_s: float) -> R | messages.Alive | None:
        """The next message about a request that was sent, if it comes in time."""
        deadline = clocks.now_s() + wait_s
        while b"\n" not in self._received:
            if self.closed or self._replies not in self._open:
                raise self._ended_early()
            self._read(deadline - clocks.now_s())
            if clocks.now_s() >= deadline and b"\n" not in self._received:
                return None

        line, _, self._received = self._received.partition(b"\n")
        name, fields = json.loads(line)
        if name == messages.Failure.__name__:
            self._read(0)
            raise Refusal(msgspec.convert(fields, messages.Failure), self.stderr)
        if name == messages.Alive.__name__:
            return messages.Alive()
        return msgspec.convert(fields, _reply_type(request))

    def _ended_early(self) -> WorkerError:
        self.close()
        error = WorkerError(self._with_stderr(f"The measured process {host.describe_exit(self._exit_code)}."))
        error.was_stopped = host.was_killed(self._exit_code)
        return error

    def timed_out(self, timeout_s: float, doing: str) -> WorkerError:
        self.close()
        error = WorkerError(
            self._with_stderr(
                f"The measured process was stopped: {doing} took longer than the limit of {timeout_s:g} s. "
                "If it needs that long, raise --ort-timeout."
            )
        )
        error.was_stopped = True
        return error

    @property
    def others(self) -> list[int]:
        """The processes that it has started, and that still run."""
        return []

    def suspend(self) -> None:
        host.suspend(self.working_pid)

    def resume(self) -> None:
        host.resume(self.working_pid)

    def close(self) -> None:
        request = self.last_request
        if request and not self.closed:
            self.last_request = None
            self.resume()
            with contextlib.suppress(WorkerError):
                self.ask(request, _LAST_REQUEST_S)
        if self.closed:  # that request may have closed it too
            return

        self.closed = True
        # A worker that is already ending keeps its own exit status.
        host.kill(self.pid)
        self._close_pipes(self._reap())

    def _close_pipes(self, exit_code: int | None) -> None:
        self.closed = True
        self._exit_code = exit_code
        self._end_family()
        for _ in range(4):  # for what is left of its stderr
            self._read(0)
        _close_all((self._requests, self._replies, self._errors))
        self._open.clear()

    @property
    def stderr(self) -> str:
        return last_lines(self._stderr.decode(errors="replace").replace("\0", ""))

    def _with_stderr(self, message: str) -> str:
        return f"{message} The end of its stderr:\n{self.stderr}" if self.stderr else message

    def _read(self, wait_s: float) -> None:
        for descriptor in host.readable(self._open, wait_s):
            data = os.read(descriptor, 1 << 16)
            if not data:
                self._open.remove(descriptor)
            elif descriptor == self._replies:
                self._received += data
            else:
                self._stderr = (self._stderr + data)[-_STDERR_KEPT:]


def _pipes() -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """Our ends and the worker's, for requests, replies and stderr."""
    their_requests, our_requests = os.pipe()
    our_replies, their_replies = os.pipe()
    our_errors, their_errors = os.pipe()
    return (our_requests, our_replies, our_errors), (their_requests, their_replies, their_errors)


def _close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def start_process(
    command: Sequence[str], environment: Mapping[str, str], folder: Path, passed: Sequence[int] = ()
) -> tuple["subprocess.Popen[bytes]", tuple[int, int, int]]:
    """A process that takes requests, and our ends of its pipes. `passed` are other descriptors that it gets."""
    ours, theirs = _pipes()
    try:
        process = subprocess.Popen(
            command,
            stdin=theirs[0],
            stdout=theirs[1],
            stderr=theirs[2],
            pass_fds=passed,
            env=environment,
            cwd=folder,
            **host.own_group(),
        )
    except (OSError, ValueError) as error:
        _close_all(ours)
        raise WorkerError(f"Can't start {command[0]}: {error}. Check that it is a Python interpreter.") from None
    finally:
        _close_all(theirs)
    return process, ours


def _spawn(python: str, environment: Mapping[str, str], folder: Path, fork_socket: int | None = None) -> Worker:
    passed = [] if fork_socket is None else [fork_socket]
    command = [python, str(_SCRIPT), str(os.getpid()), *map(str, passed)]
    process, pipes = start_process(command, environment, folder, passed)
    return Worker(process.pid, pipes, process.wait)


class _Parent:
    """A process that has imported numpy and onnxruntime and made no session, to fork workers from."""

    def __init__(self, python: str, environment: Mapping[str, str], folder: Path) -> None:
        self._fork_socket, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(python, environment, folder, theirs.fileno())
        self.children = 0

    def fork(self) -> Worker:
        ours, theirs = _pipes()
        try:
            with contextlib.suppress(OSError):
                socket.send_fds(self._fork_socket, [b"."], theirs)
            pid = self._ask(messages.Fork()).pid
        except BaseException:
            _close_all(ours)
            raise
        finally:
            _close_all(theirs)
        self.children += 1
        return Worker(pid, ours, lambda: self._reap(pid))

    def _reap(self, pid: int) -> int | None:
        self.children -= 1
        try:
            return self._ask(messages.Reap(pid)).code
        except WorkerError:
            return None

    def _ask(self, request: Request[R]) -> R:
        try:
            return self._process.ask(request, START_TIMEOUT_S)
        except BaseException:
            # After an interruption, the next reply would belong to this request.
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self._process.closed

    def close(self) -> None:
        self._process.close()
        self._fork_socket.close()


class Launcher:
    """Gives fresh workers, keeping one parent for each interpreter and environment."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parents: dict[tuple[str, frozenset[tuple[str, str]]], _Parent] = {}
        """The one that was used last comes last."""

    def start(self, python: str, environment: Mapping[str, str], forkable: bool = True) -> Worker:
        if not (forkable and host.CAN_FORK):
            return _spawn(python, environment, self._folder)
        try:
            return self._parent(python, environment).fork()
        except Refusal:
            raise
        except WorkerError:  # the parent was killed while it idled
            return self._parent(python, environment).fork()

    def warm(self) -> None:
        """Begin to import this environment's onnxruntime now, and don't wait for it."""
        if host.CAN_FORK:
            self._parent(sys.executable, worker_environment(sys.executable, {}))

    def _parent(self, python: str, environment: Mapping[str, str]) -> _Parent:
        key = (python, frozenset(environment.items()))
        parent = self._parents.pop(key, None)
        if parent is None or parent.closed:
            parent = _Parent(python, environment, self._folder)
        self._close_surplus_parents()
        self._parents[key] = parent
        return parent

    def _close_surplus_parents(self) -> None:
        """Of those without children, all but the few that were used last."""
        idle = [key for key, parent in self._parents.items() if not parent.children]
        for key in idle[:-_PARENTS_KEPT]:
            self._parents.pop(key).close()

    def close(self) -> None:
        while self._parents:
            _, parent = self._parents.popitem()
            parent.close()
