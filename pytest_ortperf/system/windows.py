"""Suspending and ending processes on Windows, which has no signals for that."""

import contextlib
import ctypes
import signal
import sys
from ctypes import wintypes

import psutil

assert sys.platform == "win32"

# From winnt.h.
_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE = 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101

_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateJobObjectW.restype = wintypes.HANDLE
_kernel.OpenProcess.restype = wintypes.HANDLE
# Windows counts suspensions, and takes as many resumptions.
_suspended: dict[int, psutil.Process] = {}


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64 bits, of which only the flags are set."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", wintypes.DWORD), ("rest", ctypes.c_byte * 124))


class JobObject:
    """Ends a process and all that it starts, when this is closed or when we die."""

    def __init__(self, pid: int) -> None:
        self._handle: wintypes.HANDLE | None = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        limits = _Limits(flags=_KILL_ON_CLOSE)
        _kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        process = wintypes.HANDLE(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        _kernel.AssignProcessToJobObject(self._handle, process)
        _kernel.CloseHandle(process)

    def close(self) -> None:
        if self._handle:
            _kernel.CloseHandle(self._handle)
            self._handle = None


def suspend(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        is_suspended = pid in _suspended and _suspended[pid].is_running()  # else the pid is a new process's
        if not is_suspended:
            process = psutil.Process(pid)
            process.suspend()
            _suspended[pid] = process


def resume(pid: int) -> None:
    process = _suspended.pop(pid, None)
    if process:
        with contextlib.suppress(psutil.Error):
            process.resume()


def interrupt(pid: int) -> None:
    """Does nothing where there is no console. `os.kill` would raise a SystemError there."""
    _kernel.GenerateConsoleCtrlEvent(signal.CTRL_BREAK_EVENT, pid)
