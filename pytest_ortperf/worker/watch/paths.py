"""Which paths are the project's, and where each lies in a checkout."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence


def name_among_packages(file: str) -> str | None:
    """The path from the folder of installed packages, if the file is in one."""
    *before, inside = re.split(r"/(?:site|dist)-packages/", file.replace(os.sep, "/"))
    return inside if before else None


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


_resolved_once = functools.lru_cache(maxsize=None)(os.path.realpath)


def _resolved(path: str) -> str:
    """A test loads hundreds of installed files, and their links don't change during a run."""
    is_installed = name_among_packages(path) is not None or is_inside(path, os.path.dirname(os.__file__))
    return _resolved_once(path) if is_installed else os.path.realpath(path)


def _name_below(path: str, top: str) -> str | None:
    return path[len(top) :].strip(os.sep).replace(os.sep, "/") if is_inside(path, top) else None


class Trees:
    """A file's name is its path from the top of a tree, with forward slashes."""

    def __init__(self, today: str, tree: str, not_project: Sequence[str]) -> None:
        """The arguments are those of `WatchSettings`."""
        self.today, self.tree, self.not_project = today, tree, not_project
        self.is_old = tree != today

    def in_today(self, path: str) -> str | None:
        """The name of a file of the project that lies in the work tree, once links are followed. Else None."""
        return self._of_the_project(_resolved(path))

    def name_as_written(self, path: str) -> str | None:
        """The name of an absolute path in the work tree, whatever it is and wherever its links lead."""
        return _name_below(path, self.today)

    def _of_the_project(self, path: str) -> str | None:
        if name_among_packages(path + os.sep) is not None or (self.is_old and is_inside(path, self.tree)):
            return None
        return None if any(is_inside(path, folder) for folder in self.not_project) else _name_below(path, self.today)

    def names_in_today(self, path: str) -> set[str]:
        """As it is written and once links are followed, as far as each is the project's."""
        return {name for name in (self._of_the_project(path), self.in_today(path)) if name is not None}

    def names_here(self, path: str) -> set[str]:
        """The same, in this side's tree."""
        if not self.is_old:
            return self.names_in_today(path)
        return {name for one in (path, _resolved(path)) if (name := _name_below(one, self.tree)) is not None}

    def is_of_the_project(self, path: str) -> bool:
        if self.is_old and is_inside(path, self.tree):
            return name_among_packages(path[len(self.tree) :]) is None
        return self.in_today(path) is not None

    def moved(self, path: str) -> str:
        """The same file in this side's tree. Any other path stays as it is."""
        if not self.is_old or (inside := self._of_the_project(os.path.normpath(path)) or self.in_today(path)) is None:
            return path
        return os.path.normpath(os.path.join(self.tree, inside))
