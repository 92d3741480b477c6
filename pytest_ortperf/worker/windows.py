"""Threads and memory on Windows. The worker may run where psutil isn't installed."""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import wintypes

assert sys.platform == "win32"

# From tlhelp32.h and winnt.h.
_SNAPSHOT_THREADS = 0x4
_SET_AND_QUERY = 0x60
# A thread's mask names cores of one processor group.
_CORES_IN_A_GROUP = 64

_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateToolhelp32Snapshot.restype = wintypes.HANDLE
_kernel.OpenThread.restype = wintypes.HANDLE
_kernel.GetCurrentProcess.restype = wintypes.HANDLE


class _ThreadEntry(ctypes.Structure):
    """THREADENTRY32."""

    _fields_ = tuple((name, wintypes.DWORD) for name in ("size", "usage", "id", "process", "base", "delta", "flags"))


class _MemoryCounters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS."""

    _fields_ = (
        ("size", wintypes.DWORD),
        ("faults", wintypes.DWORD),
        ("peak", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 7),
    )


def thread_ids() -> list[int]:
    snapshot = wintypes.HANDLE(_kernel.CreateToolhelp32Snapshot(_SNAPSHOT_THREADS, 0))
    thread = _ThreadEntry(size=ctypes.sizeof(_ThreadEntry))
    ids = []
    has_a_thread = _kernel.Thread32First(snapshot, ctypes.byref(thread))
    while has_a_thread:
        if thread.process == os.getpid():
            ids.append(thread.id)
        has_a_thread = _kernel.Thread32Next(snapshot, ctypes.byref(thread))
    _kernel.CloseHandle(snapshot)
    return ids


def confine(cores: list[int], thread: int) -> None:
    if max(cores) < _CORES_IN_A_GROUP:
        handle = wintypes.HANDLE(_kernel.OpenThread(_SET_AND_QUERY, False, thread))
        _kernel.SetThreadAffinityMask(handle, ctypes.c_size_t(sum(1 << core for core in cores)))
        _kernel.CloseHandle(handle)


def peak_memory() -> int | None:
    memory = _MemoryCounters(size=ctypes.sizeof(_MemoryCounters))
    process = wintypes.HANDLE(_kernel.GetCurrentProcess())
    if not _kernel.K32GetProcessMemoryInfo(process, ctypes.byref(memory), memory.size):
        return None
    return int(memory.peak)
