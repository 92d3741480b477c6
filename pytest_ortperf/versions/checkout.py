"""A private copy of one version of the project, with a home folder and a temporary folder of its own.

Each of the three starts as links to what the real one held when pytest started. The version's own files are then put
in, with copies of the other tracked files and of what the test opens. Landlock keeps every process from writing
through a link, and Python gets a copy as it is about to write. Where there is no Landlock there are no links: every
tracked file is copied, and the home folder stays the real one.
"""

import contextlib
import importlib.util
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pytest_ortperf.domain.errors import CodeNotFound
from pytest_ortperf.system import files
from pytest_ortperf.system.git import LOCATING_VARIABLES, GitError
from pytest_ortperf.versions.history import History, pointer_in
from pytest_ortperf.versions.work_tree import Files, WorkTree, is_an_environment
from pytest_ortperf.worker.watch import landlock
from pytest_ortperf.worker.watch.guard import Links, place_among
from pytest_ortperf.worker.watch.paths import Trees, name_below

# Tracked files that the test doesn't open are copied up to these amounts, which take about a quarter of a second.
# A program can write to a copy, and not to a link.
_MOST_SPARE_FILES = 1500
_MOST_SPARE_BYTES = 50 << 20
# Making so many links takes a few hundredths of a second.
_MOST_SPARE_LINKS = 1000
_ANY_NUMBER_OF_LINKS = sys.maxsize - 1  # `islice` is asked for one more, and takes no more than `sys.maxsize`


class Checkout:
    """Where one version runs. The tests of a run use it one after another, as they use the work tree.

    It is filled when it is first needed:

    1. Each entry of the work tree, the temporary folder and the home folder gets a link.
    2. The tracked files are copied over their links, as far as that is quick.
    3. The files that differ become the version's own, or are removed.
    4. Links to small folders become real folders, with links in them.
    5. It gets a `.git` of its own, at the version's commit.

    The caller then adds what a test is known to use, with `put`, `put_copy` and `link`. A parameter called `real` is
    an absolute path as today's test knows it.

    top, temporary, home: its own form of the work tree, the temporary folder and the home folder.
    elsewhere: has its own copies of files that lie in none of those three.
    has_links: whether Landlock is there to keep a process from writing through a link.
    unfetched: the files that Git LFS couldn't give, each with the cause.
    """

    def __init__(
        self, work_tree: WorkTree, history: History, commit: str | None, own_files: Files, folder: Path, short: Path
    ) -> None:
        """`folder` is on the work tree's file system. `short` is in the temporary folder, where sockets' paths fit."""
        self._work_tree = work_tree
        self._history = history
        self._commit = commit
        self.own_files = own_files
        self.has_links = landlock.is_available()
        self.top = folder / (work_tree.top.name or "top")  # code may look at that name
        self.temporary = short / "t"
        self.home = short / "h" if self.has_links else None
        self.elsewhere = short / "e"
        self.trees = Trees(str(work_tree.top), str(self.top), work_tree.trees.not_project)
        self._real_folders = {self.top: work_tree.top, self.temporary: Path(os.path.realpath(tempfile.gettempdir()))}
        if self.home:
            self._real_folders[self.home] = Path(os.path.realpath(os.path.expanduser("~")))
        self._links: Links | None = None
        """None while it is empty."""
        self._placed: dict[Path, object] = {}
        """For each path that was given something, what tells that source from another."""
        self.unfetched: dict[str, str] = {}

    @property
    def private_folders(self) -> list[str]:
        return [str(folder) for folder in (*self._real_folders, self.elsewhere)]

    def variables(self, given: dict[str, str], trees: Trees) -> dict[str, str]:
        """For a process that runs here."""
        variables = {name: trees.moved_in(value) for name, value in given.items() if name not in LOCATING_VARIABLES}
        variables |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.temporary))
        if self.home:
            variables["HOME"] = str(self.home)
        return variables

    def place_of(self, real: str) -> Path:
        """Where this version has its own form of any absolute path."""
        names = self.trees.names_in_today(real)
        if names:
            return self.top / min(names)
        deepest_first = sorted(self._real_folders, key=lambda private: -len(self._real_folders[private].parts))
        for private in deepest_first:
            if private == self.top:
                continue
            name = name_below(real, str(self._real_folders[private]))
            if name:
                return private / name
        return Path(place_among(str(self.elsewhere), real))

    def fill(self, is_a_fresh_clone: bool = False) -> None:
        """A fresh clone has a copy of every tracked file, and nothing else of the work tree. Raises CodeNotFound."""
        if self._links:
            return
        self._links = Links(self.trees, self.private_folders, self._work_tree.start.began_ns)
        try:
            for folder in self.private_folders:
                os.makedirs(folder)
            if self.has_links:
                self._link_real_folders(is_a_fresh_clone)
            self._copy_tracked_files(every_one=is_a_fresh_clone or not self.has_links)
            self._put_own_files()
            self._make_small_folders_real()
            if self._work_tree.is_in_git and self._commit:
                self._history.share_with(self.top, self._commit)
        except BaseException as error:
            self.empty()
            if isinstance(error, GitError):
                raise CodeNotFound(f"the old version can't be checked out: {error}") from None
            raise

    def empty(self) -> None:
        for folder in self.private_folders:
            files.remove(Path(folder))
        self._links = None
        self._placed.clear()

    def _link_real_folders(self, is_a_fresh_clone: bool) -> None:
        assert self._links is not None
        for private, real in self._real_folders.items():
            if not (is_a_fresh_clone and private == self.top):
                self._links.fill(str(private), str(real))
        if self.home:
            self._links.own_folder(str(self.home / ".cache"))  # where programs of any language make folders

    def _copy_tracked_files(self, every_one: bool) -> None:
        names = [name for name in self._work_tree.tracked if name not in self.own_files]
        to_copy = names if every_one else self._quick_to_copy(names)
        for name in to_copy:
            self.put(self.top / name, self._work_tree.top / name)

    def _quick_to_copy(self, names: list[str]) -> Iterable[str]:
        """Python comes first, and then what is nearest to the top."""
        bytes_left = _MOST_SPARE_BYTES
        ranked = sorted(names, key=lambda name: (not name.endswith(".py"), name.count("/")))
        for name in ranked[:_MOST_SPARE_FILES]:
            with contextlib.suppress(OSError):  # a sparse checkout lacks it
                size = os.lstat(self._work_tree.top / name).st_size
                if size <= bytes_left:
                    bytes_left -= size
                    yield name

    def _put_own_files(self) -> None:
        # What is to go comes first, since a folder may have become a file.
        for name, source in self.own_files.items():
            if source is None:
                self._remove_with_empty_folders(self.top / name)
        for name, source in self.own_files.items():
            if source is None:
                continue
            try:
                if pointer_in(source) and not source.is_relative_to(self._work_tree.top):
                    self._history.fetch_from_lfs(name, source)
            except GitError as error:
                self.unfetched[name] = str(error)
            self.put(self.top / name, source)

    def _remove_with_empty_folders(self, path: Path) -> None:
        self.put(path, None)
        with contextlib.suppress(OSError):  # the folder has other entries
            for folder in path.relative_to(self.top).parents[:-1]:
                os.rmdir(self.top / folder)

    def _make_small_folders_real(self) -> None:
        """`os.walk` and `find` don't go through a link. The nearest to the top come first."""
        folders = [Path(folder, name) for folder, names, _ in os.walk(self.top) for name in sorted(names)]
        self._make_real(sorted(folders, key=lambda folder: len(folder.parts)), _MOST_SPARE_LINKS)

    def make_real_folders_below(self, reals: Iterable[str]) -> None:
        """In place of every link to a folder, in and below these folders of today's."""
        assert self._links is not None
        if not self.has_links:
            return
        waiting = []
        for real in reals:
            if not self.trees.names_in_today(real):
                continue
            top = self.place_of(real)
            self._links.own_folder(str(top.parent))
            waiting.append(top)
            if not top.is_symlink():
                waiting += [Path(folder, name) for folder, names, _ in os.walk(top) for name in names]
        self._make_real(waiting, _ANY_NUMBER_OF_LINKS)

    def _make_real(self, waiting: list[Path], links_left: int) -> None:
        """Turn each link to a folder into a folder of links, and so on below it, until that many links are made."""
        assert self._links is not None
        for folder in waiting:  # which grows meanwhile
            todays = self._work_tree.top / folder.relative_to(self.top)
            if not folder.is_symlink() or todays.is_symlink() or is_an_environment(todays):
                continue
            with contextlib.suppress(OSError), os.scandir(todays) as listing:
                entries = list(itertools.islice(listing, links_left + 1))
                if len(entries) <= links_left:
                    links_left -= len(entries)
                    self._links.own_folder(str(folder))
                    waiting += [folder / entry.name for entry in entries if entry.is_dir()]

    def make_a_real_folder(self, real: str) -> None:
        """In place of a link to that folder of today's, unless it is a link there too."""
        assert self._links is not None
        if not os.path.islink(real):
            self._links.own_folder(str(self.place_of(real)))

    def put(self, path: Path, source: Path | None) -> None:
        """Give it a copy of a file, or an empty folder for a folder. With None, it is to have nothing there.

        That is done once for each source. What the version's own tests then do to the file stays.
        """
        assert self._links is not None
        stamp = (source, files.stamp(source) if source else None)
        if self._placed.get(path) == stamp:
            return
        self._placed[path] = stamp

        self._links.own_folder(str(path.parent))
        if os.path.lexists(path):
            files.remove(path)
            # Python takes a compiled file for current if its source has the same size and second.
            if path.suffix == ".py":
                files.remove(path.with_name("__pycache__"))

        if source is None or not os.path.lexists(source):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink() and path.is_relative_to(self.top):
            self._put_link(path, os.readlink(source))
        elif source.is_dir():
            path.mkdir()
        else:
            with contextlib.suppress(PermissionError, FileNotFoundError):  # today's test can't read it either
                files.clone(source, path)

    def _put_link(self, path: Path, written: str) -> None:
        """`written` is the link's target. One that leads into the project must lead into the checkout."""
        todays = self._work_tree.top / path.relative_to(self.top)
        target = os.path.normpath(todays.parent / written)
        moved = self.trees.moved_as_written(target)
        if moved != target:
            path.symlink_to(os.path.relpath(moved, path.parent), os.path.isdir(target))
        elif self.has_links:
            path.symlink_to(target)
        elif os.path.isfile(target):
            files.clone(Path(target), path)

    def link(self, real: str, target: str | None = None) -> None:
        """Link today's folder, even if it was made since pytest started. With a `target`, link that in its place.

        A checkout without links gets a copy of the target. On Windows, ordinary users may make no link.
        """
        assert self._links is not None
        path = self.place_of(real)
        self._links.own_folder(str(path.parent))
        if target and self._placed.get(path) != target:
            self._placed[path] = target
            files.remove(path)
        if os.path.lexists(path) or not (target or self.has_links):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        destination = Path(target or real)
        if self.has_links:
            path.symlink_to(destination, destination.is_dir())
        elif destination.is_dir():
            shutil.copytree(destination, path)
        elif destination.exists():
            files.clone(destination, path)

    def put_copy(self, real: str, is_always_todays: bool = False) -> None:
        """Copy a file of today's, unless this version has one of its own, or is to have none."""
        assert self._links is not None
        path = self.place_of(real)
        if is_always_todays:
            self.put(path, Path(os.path.realpath(real)))
        if path in self._placed and not path.is_symlink():
            return
        if self.has_links:
            self._links.own_file(str(path))
        elif os.path.isdir(real):
            path.mkdir(parents=True, exist_ok=True)
        elif not os.path.lexists(path):
            self.put(path, Path(os.path.realpath(real)))

    def put_compiled(self, real: str) -> None:
        """Copy the bytecode of a module that is the same in both versions. Python checks that it is current."""
        compiled = Path(importlib.util.cache_from_source(real))
        path = self.place_of(real)
        copy = path.with_name("__pycache__") / compiled.name
        if compiled.parent.name == "__pycache__" and path.is_file() and not os.path.lexists(copy):
            with contextlib.suppress(OSError):  # there is none
                copy.parent.mkdir(exist_ok=True)
                files.clone(compiled, copy)

    def withhold(self, real: str) -> None:
        """Remove the link to this file of today's. A file that the version's own tests have made stays."""
        assert self._links is not None
        path = self.place_of(real)
        self._links.own_folder(str(path.parent))
        if path.is_symlink() and not self._links.top_of(os.path.realpath(path)):
            path.unlink()
