"""Keeping this process and its children from writing outside some folders, with Linux's Landlock.

As a script, it runs a command in that way: `python landlock.py FOLDER... -- COMMAND...`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterable

# From <linux/landlock.h>, <asm-generic/unistd.h> and <linux/prctl.h>.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_THE_VERSION = 1
_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14
_PR_SET_NO_NEW_PRIVS = 38

# Devices, shared memory and a process's own settings hold no files of the user's.
ALWAYS_WRITABLE = ("/dev", "/proc")


def is_available() -> bool:
    """The first version, before Linux 5.19, refuses every move from one folder to another."""
    return _version() >= 2


def write_only_to(paths: Iterable[str]) -> None:
    """From now on, for this thread and all that it starts. Each path is a file, or a folder with all that is in it."""
    on_a_file = _WRITE_FILE
    if _version() >= 3:
        on_a_file |= _TRUNCATE
    on_a_folder = on_a_file | _REMOVE_AND_MAKE | _MOVE_BETWEEN_FOLDERS

    ruleset = _system_call(_CREATE_RULESET, struct.pack("Q", on_a_folder), 8, 0)
    for path in filter(os.path.exists, [*ALWAYS_WRITABLE, *paths]):
        descriptor = os.open(path, os.O_PATH)
        rights = on_a_folder if os.path.isdir(path) else on_a_file
        _system_call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)

    try:
        _system_call(_RESTRICT_SELF, ruleset, 0)
    except PermissionError:  # an ordinary user must first give up sudo and its like
        ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _system_call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def command_prefix(paths: Iterable[str]) -> list[str]:
    """The start of a command that can write only there. Empty where there is no Landlock."""
    if not is_available():
        return []
    return [sys.executable, "-I", "-S", __file__, *paths, "--"]


@functools.cache
def _version() -> int:
    """0 where there is no Landlock."""
    if sys.platform != "linux":
        return 0
    try:
        return _system_call(_CREATE_RULESET, None, 0, _ASK_FOR_THE_VERSION)
    except OSError:
        return 0


def _system_call(number: int, *arguments: object) -> int:
    wide = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result = int(ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), *wide))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


if __name__ == "__main__":
    _end = sys.argv.index("--")
    _command = sys.argv[_end + 1 :]
    write_only_to(sys.argv[1:_end])
    os.execvp(_command[0], _command)
