"""Which paths are the project's, and where each lies in an old side's tree."""

from __future__ import annotations

import os
from collections.abc import Sequence

_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


class Trees:
    def __init__(self, today: str, tree: str, not_project: Sequence[str]) -> None:
        """The arguments are those of `WatchSettings`."""
        self.today, self.tree, self.not_project = today, tree, not_project
        self.is_old = tree != today

    def in_today(self, path: str) -> str | None:
        """Where a file of the project lies in the work tree, from its top. None for any other file."""
        if any(mark in path + os.sep for mark in _INSTALLED):
            return None
        real = os.path.realpath(path)
        if not is_inside(real, self.today) or (self.is_old and is_inside(real, self.tree)):
            return None
        if any(is_inside(real, folder) for folder in self.not_project):
            return None
        return os.path.relpath(real, self.today)

    def is_of_the_project(self, path: str) -> bool:
        return (self.is_old and is_inside(path, self.tree)) or self.in_today(path) is not None

    def moved(self, path: str) -> str:
        """The same file in this side's tree. Any other path stays as it is."""
        inside = self.in_today(path) if self.is_old else None
        return path if inside is None else os.path.normpath(os.path.join(self.tree, inside))
