"""What the system knows of time that this process wanted, and that went to others. Only Linux tells."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from pathlib import Path

from . import host

IS_KNOWN = sys.platform == "linux"
_clock = time.perf_counter_ns
# Another process keeps a core for longer than this, so a shorter call wasn't interrupted.
_SHORTEST_INTERRUPTED_NS = 100_000


def _queued_ns(schedstat: str | bytes) -> int:
    """The file's second figure is how long a thread was ready to run and had no core."""
    return int(schedstat.split()[1]) if schedstat else 0


class CallWaits:
    """How long the calling thread waited for a core in each call."""

    def __init__(self) -> None:
        self.waits_ns: list[int] = []
        # It stays open, since opening it between calls would push their data out of the cache.
        self._file: int | None = None

    def __enter__(self) -> CallWaits:
        if not IS_KNOWN:
            return self
        with contextlib.suppress(OSError):
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            self._read_at, self._queued_ns = _clock(), _queued_ns(os.pread(self._file, 128, 0))
        return self

    def __exit__(self, *details: object) -> None:
        if self._file is not None:
            os.close(self._file)

    def after(self, call_ns: int) -> None:
        if self._file is None or call_ns < _SHORTEST_INTERRUPTED_NS:
            self.waits_ns.append(0)
            return
        read_at, queued_ns = _clock(), _queued_ns(os.pread(self._file, 128, 0))
        # A wait may have fallen just outside the call. The span around both readings holds it for certain.
        running_ns = _clock() - self._read_at - (queued_ns - self._queued_ns)
        self.waits_ns.append(max(0, call_ns - running_ns) if running_ns > 0 else 0)
        self._read_at, self._queued_ns = read_at, queued_ns


class Taken:
    """Time that all the threads lose, from now on, to other processes, to a CPU quota and to the hypervisor."""

    def __init__(self, cores: list[int], root: Path = Path("/")) -> None:
        self._cores, self._root = cores, root
        self._quota_files = [folder / "cpu.stat" for folder in host.cgroup_folders("cpu", root)]
        self._began = self._queued(), self._throttled_ns(), self._stolen_ns()

    def so_far_ns(self, wall_ns: int, cpu_ns: int) -> int:
        queued_before, throttled_before, stolen_before = self._began
        queued = sum(now - queued_before.get(thread, 0) for thread, now in self._queued().items())
        # Most kernels count a throttled thread as queued too.
        waited = max(queued, self._throttled_ns() - throttled_before)
        # Threads that outnumber the cores wait for each other, and that is the process's own doing.
        unused = max(0, len(self._cores) * wall_ns - cpu_ns)
        return min(waited, unused) + self._stolen_ns() - stolen_before

    def _queued(self) -> dict[str, int]:
        files = (self._root / "proc/self/task").glob("*/schedstat")
        return {file.parent.name: _queued_ns(host.read(file)) for file in files}

    def _throttled_ns(self) -> int:
        found = re.findall(r"throttled_(usec|time) (\d+)", "".join(map(host.read, self._quota_files)))
        return sum(int(amount) * (1000 if unit == "usec" else 1) for unit, amount in found)

    def _stolen_ns(self) -> int:
        steal = re.findall(r"(?m)^cpu(\d+)(?: \d+){7} (\d+)", host.read(self._root / "proc/stat"))
        ticks = sum(int(amount) for core, amount in steal if int(core) in self._cores)
        return ticks * 10**9 // os.sysconf("SC_CLK_TCK") if ticks else 0
