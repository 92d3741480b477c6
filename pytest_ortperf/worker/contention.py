"""How long a thread waited for a core. Only Linux tells."""

from __future__ import annotations

import contextlib
import os
import sys

from . import clocks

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
