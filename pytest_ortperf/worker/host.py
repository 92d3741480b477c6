"""What differs by operating system, on the worker's side."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import sys
import threading
from pathlib import Path

from . import clocks

if sys.platform == "win32":
    from . import windows

_open = open  # as it is before it is watched
_PR_SET_PDEATHSIG = 1
_SYNCHRONIZE = 0x00100000


def die_with(parent: int) -> None:
    """End this process when its parent ends, even in the middle of a call."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if not os.path.exists(f"/proc/{parent}") or os.getppid() == 1 != parent:
            os._exit(1)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: int) -> None:
    if sys.platform == "win32":
        import _winapi

        _winapi.WaitForSingleObject(_winapi.OpenProcess(_SYNCHRONIZE, False, parent), _winapi.INFINITE)
    else:
        while os.getppid() == parent:
            clocks.sleep(1)
    os._exit(1)


def take_pipes() -> tuple[int, int]:
    """The descriptors of requests and replies. Libraries print banners on stdout, so these get numbers of their own."""
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def thread_ids() -> list[int]:
    if sys.platform == "win32":
        return windows.thread_ids()
    try:
        return sorted(int(name) for name in os.listdir("/proc/self/task"))
    except OSError:
        return []


def confine(cores: list[int], thread: int = 0) -> None:
    if cores and sys.platform == "win32":
        windows.confine(cores, thread or threading.get_native_id())
    elif cores and hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # the thread has ended, or a sandbox forbids it
            os.sched_setaffinity(thread, cores)


def move_to(core: int) -> None:
    """Put this thread on that core, and leave it as free as it was. Threads that it starts inherit its freedom."""
    if hasattr(os, "sched_getaffinity") and core in (allowed := os.sched_getaffinity(0)):
        confine([core])
        confine(sorted(allowed))


def claimed_cores() -> list[int]:
    """Those to which another thread of this process is pinned, as each of onnxruntime's default pool is."""
    claimed = set()
    for thread in thread_ids() if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):  # the thread has ended
            if thread != threading.get_native_id() and len(cores := os.sched_getaffinity(thread)) == 1:
                claimed |= cores
    return sorted(claimed)


def pin_new_threads(earlier: set[int], cores: list[int], each: bool = True) -> int:
    """Give this thread and every new one a core of its own, where there are enough. Returns their number."""
    threads = [threading.get_native_id(), *(thread for thread in thread_ids() if thread not in earlier)]
    own_core = each and len(threads) <= len(cores)
    for index, thread in enumerate(threads):
        confine([cores[index]] if own_core else cores, thread)
    return len(threads)


def read(path: str | Path) -> str:
    """Empty if it can't be read."""
    try:
        with _open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def cgroup_folders(controller: str, root: Path) -> list[Path]:
    """This process's control groups and their ancestors: a limit on any of them binds."""
    folders = []
    for line in read(root / "proc/self/cgroup").splitlines() if sys.platform != "win32" else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents)]
    return folders


def sleeps() -> int | None:
    """How often this thread has given up its core by choice; None where that isn't known."""
    if sys.platform != "linux":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def highest_memory() -> int:
    """Peak resident bytes, read quickly. 0 where that isn't known."""
    if sys.platform != "linux":
        return peak_memory() or 0
    peak = re.search(r"VmHWM:\s+(\d+)", read("/proc/self/status"))
    return int(peak[1]) * 1024 if peak else 0


def memory_of_ended_children() -> int:
    """What the largest child that has ended took beyond this process's own peak.

    The system's figure for a child is never less than its parent held when it began, so only the excess is its own.
    """
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    own, child = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return max(0, child * unit - (highest_memory() or own * unit))


def peak_memory(reset: bool = False) -> int | None:
    """Peak resident bytes, less the code of shared libraries."""
    if sys.platform == "win32":
        return windows.peak_memory()
    if reset:
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
            file.write("5")
    peak = re.search(r"VmHWM:\s+(\d+)", read("/proc/self/status"))
    if peak:
        code = re.findall(r"\.so[.\d]*\n(?:.*\n){1,4}?Rss:\s+(\d+)", read("/proc/self/smaps"))
        return (int(peak[1]) - sum(map(int, code))) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes there, and in KiB on Linux
    return None


# How long a thread waited for a core. Only Linux tells.


IS_KNOWN = sys.platform == "linux"
_clock = clocks.now_ns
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
