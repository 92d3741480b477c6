"""What differs by operating system, in the gate's own process: facts about the machine, and control of other processes.

Each call has a fallback for macOS and Windows. worker/host.py is the counterpart inside a worker.
"""

import contextlib
import functools
import os
import platform
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_ortperf.worker import clocks
from pytest_ortperf.worker.host import cgroup_folders, peak_resident_bytes, read

if sys.platform == "win32":
    from pytest_ortperf.system import windows

CAN_FORK = sys.platform == "linux"
"""macOS's frameworks don't survive a fork, and Windows has none."""
_STOP_POLLS = 2000
# Windows ends a process that crashes with the code of its exception, such as 0xC0000005 for a bad address.
_FIRST_CRASH_STATUS = 0xC0000000


# The machine: its cores, memory and devices.


def allowed_cores() -> list[int]:
    if sys.platform == "win32":
        import psutil

        return sorted(psutil.Process().cpu_affinity())
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """How many cores' worth of time the control groups allow. None if they set no limit."""
    quotas = []
    for folder in cgroup_folders("cpu", root):
        quota_and_period = read(folder / "cpu.max")
        if not quota_and_period:  # the first version of control groups has a file for each
            quota_and_period = read(folder / "cpu.cfs_quota_us") + read(folder / "cpu.cfs_period_us")
        words = quota_and_period.split()
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


@functools.cache
def _own_quota() -> float | None:
    """Every case asks for it several times, and reading it takes a millisecond."""
    return cpu_quota()


def usable_cores() -> int:
    quota = _own_quota()
    allowed = len(allowed_cores())
    return allowed if quota is None else max(1, min(allowed, int(quota)))


def gpus_spill() -> bool:
    """Whether Windows drives them, as it does for WSL too."""
    return sys.platform == "win32" or os.path.exists("/dev/dxg")


def resident_bytes(pid: int) -> int:
    import psutil

    return int(psutil.Process(pid).memory_info().rss)


def private_bytes(pid: int, at_the_peak: bool = False) -> int:
    """What a process shares with no other, as a forked child shares much with its parent. 0 once it has ended."""
    import psutil

    try:
        process = psutil.Process(pid)
        try:
            held = process.memory_full_info()
        except psutil.AccessDenied:  # as macOS does to all but root. All that is resident then counts.
            return int(process.memory_info().rss)
    except psutil.Error:
        return 0
    peak = peak_resident_bytes(pid) if at_the_peak else None
    freed_since = max(0, peak - held.rss) if peak else 0
    return int(held.uss + freed_since)


@functools.cache
def total_memory() -> int:
    if hasattr(os, "sysconf"):
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        import psutil

        physical = int(psutil.virtual_memory().total)
    limits = [
        read(folder / name).strip()
        for folder in cgroup_folders("memory", Path("/"))
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


@functools.cache
def processor() -> tuple[str, frozenset[str]]:
    """The CPU's model and feature flags."""
    facts = {}
    if sys.platform == "linux":
        first_core = read("/proc/cpuinfo").split("\n\n")[0]
        for line in first_core.splitlines():
            key, _, value = line.partition(":")
            facts[key.strip()] = value.strip()
    flags = frozenset((facts.get("flags") or facts.get("Features") or "").split())

    if "model name" in facts and "cpu family" in facts:
        # Hypervisors give several generations one name.
        return f"{facts['model name']} ({facts['cpu family']}/{facts.get('model')})", flags
    if "CPU part" in facts:
        return f"Arm {facts.get('CPU implementer')}/{facts['CPU part']}", flags
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True, timeout=5).strip(), flags
    return platform.processor() or platform.machine(), flags


def has_device_file(vendor: str) -> bool:
    """Whether the vendor's kernel driver shows a device, for when its management library is missing."""
    paths = {"nvidia": ["/dev/nvidiactl", "/dev/dxg", "C:/Windows/System32/nvcuda.dll"], "amd": ["/dev/kfd"]}
    return any(os.path.exists(path) for path in paths[vendor])


# Starting, suspending and ending other processes.


def interpreter_of(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def own_group() -> dict[str, Any]:
    """Popen arguments that keep the terminal's Ctrl-C from a child.

    A stopped process in an orphaned group is also hung up by the kernel, so none stays suspended.
    """
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"process_group": 0}


def hold_family(pid: int) -> Callable[[], None]:
    """Returns what ends every process that this one starts. Only Windows needs it: elsewhere they die with us."""
    if sys.platform == "win32":
        return windows.JobObject(pid).close
    return lambda: None


def group_of(pid: int) -> int | None:
    if hasattr(os, "getpgid"):
        with contextlib.suppress(OSError):
            return os.getpgid(pid)
    return None


def readable(descriptors: Sequence[int], timeout_s: float) -> list[int]:
    """The pipes that have data or have been closed."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        def is_ready(descriptor: int) -> bool:
            try:
                return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0])
            except OSError:
                return True

        deadline = clocks.now_s() + timeout_s
        while True:
            ready = [descriptor for descriptor in descriptors if is_ready(descriptor)]
            if ready or clocks.now_s() >= deadline:
                return ready
            clocks.sleep(0.001)

    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    timeout_ms = min(max(timeout_s, 0), 3600) * 1000
    return [descriptor for descriptor, _ in poll.poll(timeout_ms)]


def suspend(pid: int) -> None:
    """Stop a process, and return only when all of its threads have stopped."""
    if sys.platform == "win32":
        windows.suspend(pid)
        return
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGSTOP)
        for _ in range(_STOP_POLLS):
            if _has_stopped(pid):
                return
            clocks.sleep(0.00005)


def _has_stopped(pid: int) -> bool:
    if not os.path.isdir("/proc/self/task"):
        clocks.sleep(0.001)
        return True
    tasks = f"/proc/{pid}/task"
    for task in os.listdir(tasks):
        # The state's letter follows the name, which is in brackets. These say stopped, or ended.
        state = read(f"{tasks}/{task}/stat").rpartition(") ")[2][:1]
        if state not in ("T", "t", "Z", "X", ""):
            return False
    return True


def resume(pid: int) -> None:
    if sys.platform == "win32":
        windows.resume(pid)
    else:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGCONT)


def interrupt(pid: int) -> None:
    """As Ctrl-C would, for a process in a group of its own."""
    if sys.platform == "win32":
        windows.interrupt(pid)
    else:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGINT)


def kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def kill_group(pid: int) -> None:
    """A process that was started with `own_group`, and what is left of its children."""
    if sys.platform != "win32":
        pid = -pid
    kill(pid)


def was_killed(code: int | None) -> bool:
    """Whether something else ended the process. A crash is its own doing."""
    if code is None or code >= 0:
        return False
    return -code not in (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "ended"
    if code >= _FIRST_CRASH_STATUS:
        return f"crashed with status 0x{code:X}"
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in signal.valid_signals() else f"signal {-code}"
    usual_causes = {
        "SIGKILL": " (usually the out-of-memory killer)",
        "SIGXFSZ": " (a file passed this process's size limit: raise `ulimit -f`)",
    }
    return f"was killed by {name}{usual_causes.get(name, '')}"


@contextlib.contextmanager
def interrupted_by_termination() -> Iterator[None]:
    """Meanwhile SIGTERM and SIGHUP act as Ctrl-C does, so that processes and temporary files are cleaned up."""
    pid = os.getpid()

    def interrupt_this_process(number: int, frame: object) -> None:
        if os.getpid() == pid:
            raise KeyboardInterrupt
        # A test has forked, and its child must end as it would without us.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    numbers = [signal.SIGTERM]
    if hasattr(signal, "SIGHUP"):
        numbers.append(signal.SIGHUP)
    may_set_handlers = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as restoring:
        for number in numbers:
            if may_set_handlers and signal.getsignal(number) == signal.SIG_DFL:
                previous = signal.signal(number, interrupt_this_process)
                restoring.callback(signal.signal, number, previous)
        yield
