"""The user's files as they are today. Nothing here changes them."""

import functools
import hashlib
import os
import site
import sys
import sysconfig
from pathlib import Path

import pytest_ortperf
from pytest_ortperf.system import files
from pytest_ortperf.system.git import Repository
from pytest_ortperf.worker.watch.paths import Trees, is_inside

# As git does, a file counts as binary if its start has a zero byte.
_SNIFFED_BYTES = 8000
_LARGEST_TEXT = 64 << 20
_NEVER_SOURCE = ("__pycache__", "node_modules", "site-packages")


def digest_of(path: Path) -> str | None:
    """None if there is no such file. Line ends don't count, since a checkout on Windows changes them."""
    if not os.path.isfile(path):
        return None
    with path.open("rb") as file:
        if b"\0" in file.read(_SNIFFED_BYTES) or path.stat().st_size > _LARGEST_TEXT:
            return files.sha256_of(path)[:16]
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


class WorkTree:
    def __init__(self, root: Path, others: list[Path], offline: bool = False) -> None:
        """`others` are folders of our own that may lie in it."""
        self.root = Path(os.path.realpath(root))
        here = Repository(self.root)
        top = here.text("rev-parse", "--show-toplevel")
        # A folder that a repository ignores only happens to lie in it.
        self.is_in_git = bool(top) and (Path(top or "") == self.root or not here.ignores(""))
        self.top = Path(os.path.realpath(top)) if top and self.is_in_git else self.root
        """The whole repository counts, since a project may import from another folder of it."""
        self.repository = Repository(self.top, offline)
        ours = [*others, files.cache_folder(), Path(pytest_ortperf.__file__).parent]
        pythons = [sys.prefix, sysconfig.get_path("stdlib"), site.getuserbase()]
        folders = [os.path.realpath(folder) for folder in (*map(str, ours), *pythons)]
        not_project = [folder for folder in folders if not is_inside(str(self.root), folder)]
        self.trees = Trees(str(self.top), str(self.top), not_project)
        self._digests: dict[tuple[Path, int, int, int], str | None] = {}

    def name_of(self, path: str | Path) -> str | None:
        """A file's name in a record. None if it isn't the project's."""
        inside = self.trees.in_today(str(path))
        return None if inside is None else Path(os.path.relpath(self.top / inside, self.root)).as_posix()

    def from_top(self, name: str) -> Path | None:
        """Where a record's file lies in any tree. None if that would be outside it: a record isn't trusted."""
        inside = Path(os.path.relpath(self.root / name, self.top))
        return inside if files.stays_inside(str(inside)) and ".git" not in map(str.lower, inside.parts) else None

    def digest(self, name: str) -> str | None:
        path = self.root / name
        if self.name_of(path) != name or not os.path.isfile(path):
            return None
        facts = path.stat()
        key = (path, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
        if key not in self._digests:
            self._digests[key] = digest_of(path)
        return self._digests[key]

    def ignored(self) -> "Ignored":
        """Asked anew each time, since a test may download into an ignored folder."""
        return Ignored(self._listed("--others", "--ignored", "--directory") if self.is_in_git else [])

    @functools.cached_property
    def files(self) -> list[Path]:
        """Those that git has, or would add."""
        if self.is_in_git:
            return [self.top / name for name in self._listed("--cached", "--others")]
        found = []
        for folder, inner, names in os.walk(self.root):
            inner[:] = [name for name in inner if not name.startswith(".") and name not in _NEVER_SOURCE]
            found += [Path(folder, name) for name in names]
        return found

    @functools.cached_property
    def _submodules(self) -> list[str]:
        if not (self.top / ".gitmodules").is_file():
            return []
        listed = self.repository.text("submodule", "--quiet", "foreach", "--recursive", 'echo "$displaypath"')
        return (listed or "").splitlines()

    def _listed(self, *which: str) -> list[str]:
        found = []
        for folder in ("", *self._submodules):
            listing = Repository(self.top / folder).run("ls-files", "-z", "--exclude-standard", *which)
            found += [os.path.join(folder, name) for name in os.fsdecode(listing).split("\0") if name]
        return found


class Ignored:
    """The files and folders that git ignores, from the top of the work tree."""

    def __init__(self, listed: list[str]) -> None:
        every = {Path(name) for name in listed}
        # git also lists a folder that it doesn't ignore, if all that is in it is ignored.
        self.paths = every - {parent for path in every for parent in path.parents}

    def holds(self, path: Path) -> bool:
        return path in self.paths or any(parent in self.paths for parent in path.parents)
