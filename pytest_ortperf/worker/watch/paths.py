"""Questions about paths: which are the project's, where each lies for a side in a checkout, and how old a file is."""

from __future__ import annotations

import functools
import os
import re
import struct
import sys
from collections.abc import Mapping, Sequence

STANDARD_LIBRARY = os.path.dirname(os.__file__)
# As they are before they get stand-ins.
realpath = os.path.realpath
_stat = os.stat

_resolved_once = functools.lru_cache(maxsize=None)(realpath)


def name_among_packages(file: str) -> str | None:
    """The path from the folder of installed packages, if the file is in one."""
    *before, inside = re.split(r"/(?:site|dist)-packages/", file.replace(os.sep, "/"))
    return inside if before else None


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def name_below(path: str, top: str) -> str | None:
    """With forward slashes. None if the path doesn't lie there."""
    if not is_inside(path, top):
        return None
    return path[len(top) :].strip(os.sep).replace(os.sep, "/")


def resolved(path: str) -> str:
    """With its links followed. A test loads hundreds of installed files, whose links don't change during a run."""
    is_installed = name_among_packages(path) is not None or is_inside(path, STANDARD_LIBRARY)
    return _resolved_once(path) if is_installed else realpath(path)


class Trees:
    """The work tree, and the tree that one side runs in. A file's name is its path from the top of either.

    To move a path is to give this side's own file in its place. On today's side, nothing moves.

    State:
        today: the top of the user's work tree.
        tree: the top of this side's tree, which is a checkout unless it is `today`.
        not_project: folders in the work tree that are no part of the project, such as a virtual environment.
        moves: files and folders outside the work tree, each with this side's own. The guard adds to them.
    """

    def __init__(
        self, today: str, tree: str, not_project: Sequence[str], moves: Mapping[str, str] | None = None
    ) -> None:
        self.today = today
        self.tree = tree
        self.not_project = not_project
        self.moves = dict(moves or {})
        self.is_a_checkout = tree != today

    def in_today(self, path: str) -> str | None:
        """The name of a file of the project that lies in the work tree, once links are followed. Else None."""
        return self._name_as_written(resolved(path))

    def _name_as_written(self, path: str) -> str | None:
        """The same, without following links."""
        if not is_inside(path, self.today) or name_among_packages(path + os.sep) is not None:
            return None
        if self.is_a_checkout and is_inside(path, self.tree):
            return None
        if any(is_inside(path, folder) for folder in self.not_project):
            return None
        return name_below(path, self.today)

    def names_in_today(self, path: str) -> set[str]:
        """As it is written and once links are followed, as far as each is the project's."""
        return {name for name in (self._name_as_written(path), self.in_today(path)) if name is not None}

    def is_of_the_project(self, path: str) -> bool:
        if self.is_a_checkout and is_inside(path, self.tree):
            return name_among_packages(path[len(self.tree) :]) is None
        return self.in_today(path) is not None

    def moved_as_written(self, path: str) -> str:
        """This side's own file in place of an absolute path. It is quick, since it follows no link."""
        if not self.is_a_checkout:
            return path
        if self.moves:
            ancestor = path
            while ancestor:
                if ancestor in self.moves:
                    return self.moves[ancestor] + path[len(ancestor) :]
                ancestor = ancestor.rpartition(os.sep)[0]

        name = self._name_as_written(path)
        if name is None:
            return path
        return os.path.normpath(os.path.join(self.tree, name))

    def moved(self, path: str) -> str:
        """The same file in this side's tree. Any other path stays as it is."""
        if not self.is_a_checkout or is_inside(path, self.tree):
            return path
        written = os.path.normpath(path)
        for candidate in (written, resolved(written)):
            moved = self.moved_as_written(candidate)
            if moved != candidate:
                return moved
        return path

    def moved_in(self, text: str) -> str:
        """With each path into the work tree led into this side's tree, also within a list, a URL or a command."""
        if not self.is_a_checkout or "\0" in text:
            return text
        if os.path.isabs(text) and os.pathsep not in text:
            moved = self.moved(text)
            if moved != text:
                return moved
        # The work tree's own path may have spaces in it.
        paths = rf"(?<![\w.-])(?:{re.escape(self.today)}|/(?!/))[^{os.pathsep}\s'\";]*"
        return re.sub(paths, lambda match: self.moved_as_written(match[0]), text)


# When a file was made, and when it was last written.

# From <fcntl.h> and <linux/stat.h>.
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STATX_BYTES = 256
_MASK_AND_BTIME = struct.Struct("I76xqI")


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
        if not os.path.lexists(path):
            return None
        facts = os.lstat(path)
        return int(getattr(facts, "st_birthtime", facts.st_ctime) * 1e9)

    import ctypes  # Python's own `stat` doesn't give it on Linux

    statx = getattr(ctypes.CDLL(None), "statx", None)
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer) != 0:
        return None
    known, seconds, nanoseconds = _MASK_AND_BTIME.unpack_from(answer)
    return int(seconds * 10**9 + nanoseconds) if known & _STATX_BTIME else None
