"""The user's files as they are today. Nothing here changes them.

git says which files are the project's. Without git, all those below the project's root are.
"""

import codecs
import functools
import hashlib
import os
import posixpath
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import pytest_ortperf
from pytest_ortperf.system import files
from pytest_ortperf.system.git import GitError, Repository
from pytest_ortperf.system.start import Start
from pytest_ortperf.versions.history import pointer_in
from pytest_ortperf.worker.watch.paths import Trees, is_inside, name_below, written_ns

# As git does, a file counts as binary if its start has a zero byte.
_SNIFFED_BYTES = 8000
_LARGEST_TEXT = 64 << 20
_DIGEST_LENGTH = 16
_NEVER_SOURCE = ("__pycache__", "node_modules", "site-packages")
_STATUS_FLAGS = (
    "--porcelain",
    "-z",
    "--no-renames",
    "--ignore-submodules",
    "--untracked-files=all",
    "--ignored=matching",
)


Files = Mapping[str, Path | None]
"""How a version differs from the work tree: each name, with a file that has its bytes. None if it has no such file."""


@dataclass(frozen=True)
class Status:
    """What git doesn't have of the work tree, at one moment."""

    ignored: frozenset[str] = frozenset()
    """A folder stands for all that is in it."""
    untracked: frozenset[str] = frozenset()
    edited: frozenset[str] = frozenset()
    """Tracked files that differ from HEAD's."""

    def ignores(self, name: str) -> bool:
        return name in self.ignored or not self.ignored.isdisjoint(folders_above(name))

    def is_outside_git(self, name: str) -> bool:
        # A link to a folder is listed as one file, and so is a repository of its own.
        return self.ignores(name) or name in self.untracked or not self.untracked.isdisjoint(folders_above(name))


class WorkTree:
    """The project's files: their names, their digests, and which of them git has.

    root: the project's root, from which records and messages name a file.
    top: the top of the repository, or without git the root. The whole repository counts, since a project may import
        from another folder of it.
    trees: tells which absolute paths are the project's, and gives their names.
    start: the variables and the time at which pytest started.
    """

    def __init__(self, root: Path, baselines: Path, scratch: Path, offline: bool, start: Start) -> None:
        self.root = Path(os.path.realpath(root))
        self.baselines = Path(os.path.realpath(baselines))
        self.start = start
        top = _top_of_the_repository(self.root)
        self.is_in_git = top is not None
        self.top = top or self.root
        self.repository = Repository(self.top, offline)
        self.trees = Trees(str(self.top), str(self.top), self._folders_of_no_project(scratch))
        self._digests: dict[tuple[Path, int, int, int], str | None] = {}

    def _folders_of_no_project(self, scratch: Path) -> list[str]:
        """Ours and Python's. A subproject may be a virtual environment itself, and git then tracks files in it."""
        ours = (scratch, files.cache_folder(), pytest_ortperf.__path__[0])
        folders = [os.path.realpath(folder) for folder in ours]
        pythons = [sys.prefix, sysconfig.get_path("scripts"), sysconfig.get_path("stdlib"), site.getuserbase()]
        for folder in map(os.path.realpath, pythons):
            name = name_below(folder, str(self.top))
            is_tracked = name and self.is_in_git and self.repository.tracks(name)
            if not is_tracked:
                folders.append(folder)
        return [folder for folder in folders if not is_inside(str(self.root), folder)]

    def names_of(self, paths: Iterable[str]) -> set[str]:
        """Of those absolute paths that lie in the project."""
        return {name for path in paths for name in self.trees.names_in_today(path)}

    def is_no_part(self, name: str) -> bool:
        """Whether it lies in one of our folders or Python's, such as a virtual environment inside the project."""
        return any(is_inside(str(self.top / name), folder) for folder in self.trees.not_project)

    def from_root(self, name: str) -> str:
        """As records and messages name a file: from the project's root."""
        return Path(os.path.relpath(self.top / name, self.root)).as_posix()

    def from_top(self, recorded: str) -> str | None:
        """The name of a record's file. None if it would be outside the repository: a record isn't trusted."""
        inside = Path(os.path.relpath(self.root / recorded, self.top))
        is_safe = files.stays_inside(str(inside)) and ".git" not in map(str.lower, inside.parts)
        return inside.as_posix() if is_safe else None

    def digest(self, name: str | None) -> str | None:
        """None unless it is a file of the project, and no link leads to it."""
        if name is None or os.path.realpath(self.top / name) != str(self.top / name):
            return None
        return self.digest_at(self.top / name)

    def digest_at(self, path: Path) -> str | None:
        """Of any file, which is read only once."""
        if not os.path.isfile(path):
            return None
        facts = path.stat()
        key = (path, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
        if key not in self._digests:
            self._digests[key] = digest_of(path)
        return self._digests[key]

    def digest_in(self, version: Files, name: str) -> str | None:
        """Of a file in the version that has these files."""
        if name not in version:
            return self.digest(name)
        path = version[name]
        if path is None:
            return None
        lfs_digest = pointer_in(path)
        if lfs_digest:
            return lfs_digest[:_DIGEST_LENGTH]
        return self.digest_at(path)

    def differ_in_mode(self, first: Files, second: Files, name: str) -> bool:
        """Whether a file that two versions have is executable in only one."""
        ours, theirs = (version.get(name, self.top / name) for version in (first, second))
        if ours is None or theirs is None:
            return False
        return files.is_executable(ours) != files.is_executable(theirs) and self._has_modes

    @functools.cached_property
    def _has_modes(self) -> bool:
        """git says no on a file system that makes them up."""
        return self.repository.text("config", "--type=bool", "core.fileMode") != "false"

    def was_written(self, path: str | Path) -> bool:
        """Since pytest started."""
        return written_ns(path) >= self.start.began_ns

    def naming(self, pattern: str, suffix: str = "") -> set[str]:
        """The files of text that have a match for this extended regular expression."""
        if not self.is_in_git:
            texts = (name for name in self.names if name.endswith(suffix) and is_text(self.top / name))
            return {name for name in texts if re.search(pattern.encode(), (self.top / name).read_bytes())}
        try:
            search = ("grep", "-lIzE", "--recurse-submodules", "-e", pattern, "--", f"*{suffix}")
            return set(self.repository.lines(*search, separator="\0"))
        except GitError as error:
            if "exited with status 1" not in str(error):  # which is how it says "none"
                raise
        return set()

    def status(self) -> Status:
        """Asked anew each time, since tests write files."""
        if not self.is_in_git:
            return Status()
        ignored, untracked, edited = set(), set(), set()
        for folder in self._repositories:
            for entry in Repository(self.top / folder).lines("status", *_STATUS_FLAGS, separator="\0"):
                name = posixpath.join(folder, entry[3:].removesuffix("/"))
                if entry.startswith("!!"):
                    ignored.add(name)
                elif entry.startswith("??"):
                    untracked.add(name)
                else:
                    edited.add(name)
        return Status(frozenset(ignored), frozenset(untracked), frozenset(edited))

    @functools.cached_property
    def tracked(self) -> list[str]:
        """Without git, every file counts as tracked but for secrets."""
        if self.is_in_git:
            return self._listed("--cached")
        return [name for name in self.names if not (is_a_secret(name) or self.is_no_part(name))]

    @functools.cached_property
    def names(self) -> list[str]:
        """Of the files that git has, or would add."""
        if self.is_in_git:
            return [*self.tracked, *self._listed("--others", "--exclude-standard")]
        names = []
        for folder, subfolders, file_names in os.walk(self.root):
            subfolders[:] = [name for name in subfolders if not name.startswith(".") and name not in _NEVER_SOURCE]
            names += [Path(folder, name).relative_to(self.top).as_posix() for name in file_names]
        return names

    def _listed(self, *flags: str) -> list[str]:
        """What `git ls-files` lists, with each submodule's files in place of the submodule."""
        names = []
        for folder in self._repositories:
            for name in Repository(self.top / folder).lines("ls-files", "-z", *flags, separator="\0"):
                if name not in self._repositories:
                    names.append(f"{folder}/{name}" if folder else name)
        return names

    @functools.cached_property
    def _repositories(self) -> list[str]:
        """The top, and each submodule."""
        if not (self.top / ".gitmodules").is_file():
            return [""]
        listed = self.repository.text("submodule", "--quiet", "foreach", "--recursive", 'echo "$displaypath"')
        return ["", *(listed or "").splitlines()]


def _top_of_the_repository(root: Path) -> Path | None:
    """None if the project isn't in git. A folder that a repository ignores only happens to lie in it."""
    repository = Repository(root)
    top = repository.text("rev-parse", "--show-toplevel")
    if not top:
        return None
    if Path(top) != root and repository.ignores(""):
        return None
    return Path(os.path.realpath(top))


def is_text(path: Path) -> bool:
    if not os.path.isfile(path) or path.stat().st_size > _LARGEST_TEXT:
        return False
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    return b"\0" not in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def digest_of(path: Path) -> str | None:
    """None if there is no such file. Line ends don't count, since a checkout on Windows changes them."""
    if not os.path.isfile(path):
        return None
    with path.open("rb") as file:
        is_binary = b"\0" in file.read(_SNIFFED_BYTES)
    if is_binary or path.stat().st_size > _LARGEST_TEXT:
        return files.sha256_of(path)[:_DIGEST_LENGTH]
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:_DIGEST_LENGTH]


def folders_above(name: str) -> Iterator[str]:
    """The nearest first. The last is the top, whose name is empty."""
    while name:
        name = posixpath.dirname(name)
        yield name


def is_a_secret(name: str) -> bool:
    """For a project without git, where nothing else says which files are the user's own."""
    return posixpath.basename(name).startswith(".env")


def is_an_environment(folder: str | Path) -> bool:
    return any(os.path.lexists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
