"""Which paths are the project's, and where each lies in an old side's tree."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence


def name_among_packages(file: str) -> str | None:
    """The path from the folder of installed packages, if the file is in one."""
    *before, inside = re.split(r"/(?:site|dist)-packages/", file.replace(os.sep, "/"))
    return inside if before else None


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


class Trees:
    def __init__(self, today: str, tree: str, not_project: Sequence[str]) -> None:
        """The arguments are those of `WatchSettings`."""
        self.today, self.tree, self.not_project = today, tree, not_project
        self.is_old = tree != today

    def in_today(self, path: str) -> str | None:
        """Where a file of the project lies in the work tree, from its top. None for any other file."""
        if name_among_packages(path + os.sep) is not None:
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
