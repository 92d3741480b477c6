"""Keeping each file as it was when pytest started, before today's code changes it. The old version gets these."""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from .files import CHANGES, REMOVE_FOLDER, Observer, Use
from .landlock import ALWAYS_WRITABLE
from .times import made_ns, was_made_since, written_ns


def place_among(originals: str, path: str) -> str:
    """Where that folder keeps the original of an absolute path."""
    return os.path.join(originals, path.replace(":", "").lstrip(os.sep))


class Originals(Observer):
    def __init__(self, folder: Callable[[], str], began_ns: int) -> None:
        """`folder` is called only once there is something to keep."""
        self._folder = folder
        self._began_ns = began_ns
        self._kept: set[str] = set()

    def before(self, use: Use) -> str:
        path = use.path
        if use.how in CHANGES and path not in self._kept and "__pycache__" not in path:
            self._kept.add(path)
            if use.how == REMOVE_FOLDER:
                self._keep_folder(path)
            # SQLite may hold a database's latest changes in a log beside it.
            for file in (path, f"{path}-wal"):
                self._keep_file(file)
        return path

    def _keep_folder(self, path: str) -> None:
        """Only that it was there. What the test needed of it, it couldn't have removed."""
        if os.path.isdir(path) and not was_made_since(path, self._began_ns):
            with contextlib.suppress(OSError):
                os.makedirs(place_among(self._folder(), path), exist_ok=True)

    def _keep_file(self, path: str) -> None:
        if not os.path.isfile(path) or path.startswith(ALWAYS_WRITABLE):
            return
        if (made_ns(path) or written_ns(path)) >= self._began_ns:  # it wasn't there at the start
            return
        import shutil

        original = place_among(self._folder(), path)
        draft = f"{original}.{os.getpid()}.copy"
        if os.path.lexists(original):
            return
        try:
            os.makedirs(os.path.dirname(original), exist_ok=True)
            shutil.copy2(path, draft)
            os.replace(draft, original)
        except OSError:  # as on a full disk; a case that needs it will say that it is lost
            with contextlib.suppress(OSError):
                os.unlink(draft)
