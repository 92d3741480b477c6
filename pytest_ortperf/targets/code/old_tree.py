"""A folder that holds an old side's files. Nothing that is written here may reach the user's own."""

import os
import shutil
from pathlib import Path

from pytest_ortperf.targets.code.work_tree import Ignored, WorkTree, digest_of


class OldTree:
    """Paths are from its top."""

    def __init__(self, top: Path, work_tree: WorkTree) -> None:
        self.top, self._work_tree = top, work_tree
        self.root = top / work_tree.root.relative_to(work_tree.top)
        self.root.mkdir(parents=True, exist_ok=True)
        self.is_a_commit = True
        """False if it had to be put together from several, or from the cache."""

    @classmethod
    def copy_of(cls, source: Path | None, parent: Path, work_tree: WorkTree) -> "OldTree":
        """It has the work tree's name, since code may look at that. Its files are links to the source's."""
        top = Path(os.path.realpath(parent), work_tree.top.name or "top")
        if source:
            shutil.copytree(source, top, symlinks=True, copy_function=_link_or_copy)
        return cls(top, work_tree)

    def digest(self, path: Path) -> str | None:
        return digest_of(self.top / path)

    def put(self, path: Path, source: Path) -> None:
        self.remove(path)
        shutil.copy(source, self.top / path)

    def remove(self, path: Path) -> None:
        self._make_own_folder(path.parent)
        target = self.top / path
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        target.unlink(missing_ok=True)

    def share(self, ignored: Ignored) -> None:
        """Link to what git ignores, since no commit has it."""
        for path in sorted(ignored.paths):
            self._share(path)

    def _share(self, path: Path) -> None:
        source, target = self._work_tree.top / path, self.top / path
        # Compiled files are today's code.
        if "__pycache__" in path.parts or path.suffix == ".pyc":
            return
        if not os.path.lexists(target):
            self._make_own_folder(path.parent)
            target.symlink_to(source, target_is_directory=source.is_dir())
        elif source.is_dir() and target.is_dir() and not target.is_symlink():
            for name in os.listdir(source):
                self._share(path / name)

    def _make_own_folder(self, path: Path) -> None:
        """A link to a folder becomes a folder of links, so that one file in it can be replaced."""
        for part in (*reversed(path.parents), path):
            folder = self.top / part
            linked = Path(os.path.realpath(folder)) if folder.is_symlink() else None
            if linked or folder.is_file():
                folder.unlink()
            folder.mkdir(exist_ok=True)
            for inner in linked.iterdir() if linked and linked.is_dir() else ():
                (folder / inner.name).symlink_to(inner, target_is_directory=inner.is_dir())


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links
        shutil.copy(source, target)
