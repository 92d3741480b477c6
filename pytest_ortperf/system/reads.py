"""Seeing which files are read in some folders, by any process and in any language. Only Linux can show that."""

import contextlib
import ctypes
import os
import struct
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# From <sys/inotify.h>.
_READ = 0x1
_OPENED = 0x20
_OVERFLOW = 0x4000
_IS_FOLDER = 0x40000000
_EVENT = struct.Struct("iIII")
_POLL_S = 0.25


class Opened(NamedTuple):
    files: set[str]
    read: set[str]
    """Those of them whose content was read. A file that is only mapped into memory isn't among these."""
    folders: set[str]


class Reads:
    """A context manager."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = folders
        self._watches: dict[int, Path] = {}
        self._events: dict[Path, int] = {}
        self._descriptor = -1
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._reader = threading.Thread(target=self._read_until_ended, daemon=True)
        self.is_complete = False
        """False if the system can't show reads, or has missed some."""

    def __enter__(self) -> "Reads":
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            self.is_complete = True
            for folder in filter(os.path.isdir, self._folders):
                watch = libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _OPENED | _READ)
                self._watches[watch] = folder
                self.is_complete &= watch >= 0
            self._reader.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._descriptor >= 0:
            self._ended.set()
            self._reader.join()
            # Closing waits for the kernel to forget the watches, which takes tens of milliseconds.
            threading.Thread(target=os.close, args=(self._descriptor,), daemon=True).start()

    def take(self) -> Opened:
        """What has happened since this was last asked."""
        with self._lock:
            while self._descriptor >= 0 and self._read():
                continue
            events, self._events = self._events, {}
        files = {str(path): kinds for path, kinds in events.items() if not kinds & _IS_FOLDER}
        folders = {str(path) for path, kinds in events.items() if kinds & _IS_FOLDER}
        return Opened(set(files), {path for path, kinds in files.items() if kinds & _READ}, folders)

    def _read_until_ended(self) -> None:
        """The kernel's queue holds some thousands of events. It is emptied seldom, so as not to disturb a timing."""
        while not self._ended.wait(_POLL_S):
            with self._lock:
                self._read()

    def _read(self) -> bool:
        """Returns whether there was anything."""
        with contextlib.suppress(BlockingIOError):
            data, offset = os.read(self._descriptor, 1 << 22), 0
            while offset < len(data):
                watch, kinds, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                self.is_complete &= not kinds & _OVERFLOW
                if watch in self._watches and (name := data[offset - length : offset].rstrip(b"\0")):
                    path = self._watches[watch] / os.fsdecode(name)
                    self._events[path] = self._events.get(path, 0) | kinds
            return True
        return False
