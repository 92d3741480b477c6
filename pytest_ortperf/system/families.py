"""A process together with all that it has started, including those that left its group or outlived their parent."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

import psutil

from pytest_ortperf.system import host
from pytest_ortperf.worker import clocks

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
    def __init__(self, leader: int, earlier: set[int], mark: tuple[str, str]) -> None:
        """`earlier` were running before the leader. `mark` is a variable and its value that only this family has."""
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
            if pid != self._members[0]:
                with contextlib.suppress(psutil.Error):
                    killed.append(psutil.Process(pid))
                    killed[-1].kill()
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
            if not (left := [pid for pid in self._members if pid not in done]):
                return
            yield from left
            done.update(left)

    def _look(self) -> None:
        """Only processes that are new are examined, so this is cheap enough for every turn."""
        running = running_now()
        self._members[1:] = [pid for pid in self._members[1:] if pid in running]
        for pid in sorted(running - self._examined):
            with contextlib.suppress(psutil.Error):
                process, (name, value) = psutil.Process(pid), self._mark
                is_child = process.ppid() in self._members or host.group_of(pid) == self._members[0]
                if is_child or process.environ().get(name) == value:
                    self._members.append(pid)
        self._examined = running | {self._members[0]}
        self._tell_the_guard()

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
