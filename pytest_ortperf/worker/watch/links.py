"""A private folder that shows a real one through links, and gets its own copy of whatever is to be written.

Links cost nothing however large the real folder is, and copy nothing that a test doesn't use. They are made only where
Landlock keeps a process from writing through them.
"""

from __future__ import annotations

import contextlib
import os

from .paths import Trees, is_inside, name_below, realpath
from .times import was_made_since

# Compiled modules are today's code, and a repository is the user's own.
_NEVER_LINKED = ("__pycache__", ".git")


class Links:
    def __init__(self, trees: Trees, tops: list[str], began_ns: int) -> None:
        """`tops` are the private folders. What was made after `began_ns` is today's doing, and gets no link."""
        self._trees = trees
        self._tops = tops
        self._began_ns = began_ns
        self._private_folders = set(tops)

    def top_of(self, path: str) -> str | None:
        return next((top for top in self._tops if is_inside(path, top)), None)

    def fill(self, folder: str, real: str) -> None:
        """Link each entry of the real folder."""
        with contextlib.suppress(PermissionError, FileNotFoundError):  # today's test can't list it either
            for name in os.listdir(real):
                entry = os.path.join(real, name)
                if name not in _NEVER_LINKED and not was_made_since(entry, self._began_ns):
                    os.symlink(self.target_for(entry), os.path.join(folder, name))

    def target_for(self, entry: str) -> str:
        """A link of the user's that leads into the project must lead into the checkout."""
        if not os.path.islink(entry):
            return entry
        target = os.path.normpath(os.path.join(os.path.dirname(entry), os.readlink(entry)))
        return self._trees.moved_as_written(target)

    def own_folder(self, folder: str) -> None:
        """Replace each link on the way to this folder, so that entries can be made and removed in it."""
        if folder in self._private_folders or (top := self.top_of(folder)) is None:
            return
        path = top
        for part in (name_below(folder, top) or "").split("/"):
            path = os.path.join(path, part)
            target = os.readlink(path) if os.path.islink(path) else None
            if target and self.top_of(os.path.normpath(os.path.join(os.path.dirname(path), target))):
                self.own_folder(os.path.normpath(os.path.join(os.path.dirname(path), target)))
            elif target and os.path.isdir(path):
                real = realpath(path)
                # Another process of the same test may be doing the same.
                with contextlib.suppress(FileExistsError, FileNotFoundError, IsADirectoryError):
                    os.unlink(path)
                    os.mkdir(path)
                    self.fill(path, real)
        if os.path.isdir(folder):
            self._private_folders.add(folder)

    def own_file(self, path: str) -> None:
        """Replace a link with a copy of what it leads to, so that it can be written."""
        self.own_folder(os.path.dirname(path))
        if not (os.path.islink(path) and os.path.isfile(path)):
            return
        target = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        if self.top_of(target):
            self.own_file(target)
            return
        import shutil

        draft = f"{path}.{os.getpid()}.copy"
        shutil.copy2(path, draft)
        os.replace(draft, path)
