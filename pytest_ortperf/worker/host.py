"""What differs by operating system, in a worker: its parent and pipes, its cores, its memory and its waits for a core.

What a system can't do is left undone, and what it can't tell is None, 0 or empty. system/host.py is the counterpart
in the gate's own process.
"""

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
from .clocks import now_ns

if sys.platform == "win32":
    from . import windows

_open = open  # as it is before it is watched
_PR_SET_PDEATHSIG = 1
_SYNCHRONIZE = 0x00100000


def read(path: str | Path) -> str:
    """Empty if it can't be read."""
    try:
        with _open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def cgroup_folders(controller: str, root: Path) -> list[Path]:
    """This process's control groups and their ancestors: a limit on any of them binds."""
    if sys.platform == "win32":
        return []
    folders = []
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents)]
    return folders


# The parent and the pipes.


def die_with(parent: int) -> None:
    """End this process when its parent ends, even in the middle of a call."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # The parent may have ended before that took effect.
        is_orphaned = os.getppid() == 1 and parent != 1
        if is_orphaned or not os.path.exists(f"/proc/{parent}"):
            os._exit(1)
    else:
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()


def _exit_after(parent: int) -> None:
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


# Threads and their cores.


def thread_ids() -> list[int]:
    if sys.platform == "win32":
        return windows.thread_ids()
    try:
        return sorted(int(name) for name in os.listdir("/proc/self/task"))
    except OSError:
        return []


def confine(cores: list[int], thread: int = 0) -> None:
    """Keep a thread, by default this one, to these cores. With no cores, it stays as it is."""
    if not cores:
        return
    if sys.platform == "win32":
        windows.confine(cores, thread or threading.get_native_id())
    elif hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # the thread has ended, or a sandbox forbids it
            os.sched_setaffinity(thread, cores)


def move_to(core: int) -> None:
    """Put this thread on that core, and leave it as free as it was. Threads that it starts inherit its freedom."""
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        if core in allowed:
            confine([core])
            confine(sorted(allowed))


def claimed_cores() -> list[int]:
    """Those to which another thread of this process is pinned, as each of onnxruntime's default pool is."""
    if sys.platform != "linux":
        return []
    claimed = set()
    for thread in thread_ids():
        if thread == threading.get_native_id():
            continue
        with contextlib.suppress(OSError):  # the thread has ended
            cores = os.sched_getaffinity(thread)
            if len(cores) == 1:
                claimed |= cores
    return sorted(claimed)


def pin_new_threads(earlier: set[int], cores: list[int], each: bool = True) -> int:
    """Give this thread and every new one a core of its own, where there are enough. Returns their number."""
    new_threads = [thread for thread in thread_ids() if thread not in earlier]
    threads = [threading.get_native_id(), *new_threads]
    each_gets_a_core = each and len(threads) <= len(cores)
    for index, thread in enumerate(threads):
        confine([cores[index]] if each_gets_a_core else cores, thread)
    return len(threads)


def sleeps() -> int | None:
    """How often this thread has given up its core by choice; None where that isn't known."""
    if sys.platform != "linux":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


# Memory.


def peak_memory(reset: bool = False) -> int | None:
    """Peak resident bytes, less the code of shared libraries."""
    if sys.platform == "win32":
        return windows.peak_memory()
    if reset:
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
            file.write("5")
    peak = peak_resident_bytes("self")
    if peak is not None:
        libraries_kib = re.findall(r"\.so[.\d]*\n(?:.*\n){1,4}?Rss:\s+(\d+)", read("/proc/self/smaps"))
        return peak - sum(map(int, libraries_kib)) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes there, and in KiB on Linux
    return None


def peak_resident_bytes(process: int | str) -> int | None:
    """As Linux gives it for a pid, or for `self`. None elsewhere."""
    peak = re.search(r"VmHWM:\s+(\d+)", read(f"/proc/{process}/status"))
    return int(peak[1]) * 1024 if peak else None


def memory_of_ended_children() -> int:
    """What the largest child that has ended took beyond this process's own peak.

    The system's figure for a child is never less than its parent held when it began, so only the excess is its own.
    """
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    child_peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    return max(0, child_peak - (peak_resident_bytes("self") or own_peak))


# Waits for a core.

WAITS_ARE_KNOWN = sys.platform == "linux"
"""Only Linux tells how long a thread waited for a core."""
# Another process keeps a core for longer than this, so a shorter call wasn't interrupted.
_SHORTEST_INTERRUPTED_NS = 100_000


class CallWaits:
    """How long the calling thread waited for a core in each call. Enter it, and call `after` as each call ends."""

    def __init__(self) -> None:
        self.waits_ns: list[int] = []
        # It stays open, since opening it between calls would push their data out of the cache.
        self._file: int | None = None

    def __enter__(self) -> CallWaits:
        if not WAITS_ARE_KNOWN:
            return self
        with contextlib.suppress(OSError):
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            self._read_at = now_ns()
            self._queued_ns = _queued_ns(os.pread(self._file, 128, 0))
        return self

    def __exit__(self, *details: object) -> None:
        if self._file is not None:
            os.close(self._file)

    def after(self, call_ns: int) -> None:
        if self._file is None or call_ns < _SHORTEST_INTERRUPTED_NS:
            self.waits_ns.append(0)
            return
        read_at = now_ns()
        queued_ns = _queued_ns(os.pread(self._file, 128, 0))
        # A wait may have fallen just outside the call. The span around both readings holds it for certain.
        running_ns = now_ns() - self._read_at - (queued_ns - self._queued_ns)
        self.waits_ns.append(max(0, call_ns - running_ns) if running_ns > 0 else 0)
        self._read_at = read_at
        self._queued_ns = queued_ns


def _queued_ns(schedstat: bytes) -> int:
    """The file's second figure is how long a thread was ready to run and had no core."""
    return int(schedstat.split()[1]) if schedstat else 0
