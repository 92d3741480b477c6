"""When a file was made, and when it was last written."""

from __future__ import annotations

import os
import struct
import sys

# From <fcntl.h> and <linux/stat.h>.
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STATX_BYTES = 256
_MASK_AND_BTIME = struct.Struct("I76xqI")

_stat = os.stat  # as it is before it is watched


def written_ns(path: str | os.PathLike[str]) -> int:
    """By the calendar. 0 if there is no such file."""
    try:
        facts = _stat(path)
    except (OSError, ValueError):
        return 0
    # A file that was moved into place keeps the time of its contents. Windows has no time of the last change.
    return facts.st_mtime_ns if os.name == "nt" else facts.st_ctime_ns


def was_made_since(path: str, time_ns: int) -> bool:
    """False where the file system doesn't record when a file was made."""
    try:
        was_touched = os.lstat(path).st_ctime_ns >= time_ns
    except OSError:
        return False
    return was_touched and (made_ns(path) or 0) >= time_ns


def made_ns(path: str) -> int | None:
    """By the calendar. None if the file system doesn't record that, or there is no such file."""
    if sys.platform != "linux":
        facts = os.lstat(path) if os.path.lexists(path) else None
        return facts and int(getattr(facts, "st_birthtime", facts.st_ctime) * 1e9)
    import ctypes  # Python's own `stat` doesn't give it on Linux

    statx = getattr(ctypes.CDLL(None), "statx", None)
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer) != 0:
        return None
    known, seconds, nanoseconds = _MASK_AND_BTIME.unpack_from(answer)
    return int(seconds * 10**9 + nanoseconds) if known & _STATX_BTIME else None
