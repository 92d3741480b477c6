"""A version of the project, and finding one: at a commit, or as a baseline recorded it."""

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.errors import CodeNotFound
from pytest_ortperf.domain.records import CodeRecord
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system import files
from pytest_ortperf.system.git import GitError, TooShallow, literal
from pytest_ortperf.system.start import Start
from pytest_ortperf.versions.history import FileNotInCommit, History
from pytest_ortperf.versions.work_tree import Files, WorkTree, digest_of, is_a_secret


@dataclass(frozen=True)
class Version:
    """What a case is compared with, or one step of a bisection. With no field set, it is today's work tree."""

    label: str = field(default="the work tree", compare=False)
    commit: str | None = None
    recorded: Files = field(default_factory=dict)
    """The files that a baseline recorded otherwise than the commit has them."""
    release: tuple[str, str] | None = None
    """A package and its version, in place of the installed one."""

    def __hash__(self) -> int:
        return hash((self.commit, frozenset(self.recorded.items()), self.release))


class Versions:
    """All the cases of a run share one. It asks git nothing until an old version is needed."""

    def __init__(
        self, settings: Settings, machine: Machine, base_commit: Callable[[], str | None], start: Start
    ) -> None:
        self._settings = settings
        self._machine = machine
        self.base_commit = base_commit
        self._start = start
        self.cache = Cache(settings.cache_limit, lambda: machine.scratch)
        self._in_history: set[str] = set()
        self._at = functools.cache(lambda commit: self.files_of(Version(commit=commit)))
        """The files of a commit, as they were when that was first asked."""
        self._found: dict[str, Path] = {}
        """Files from git, by digest."""

    @functools.cached_property
    def work_tree(self) -> WorkTree:
        settings = self._settings
        return WorkTree(settings.root, settings.baselines, self._machine.scratch, settings.offline, self._start)

    @functools.cached_property
    def history(self) -> History:
        return History(self.work_tree.repository, self.base_commit)

    def between(self, first: str, last: str, names: Iterable[str] = ()) -> list[Version]:
        """The commits from one to the other, along first parents. With `names`, only those that changed one."""
        log, repository = ("log", "--format=%H %h %s"), self.history.repository
        later = repository.lines(*log, "--first-parent", "--reverse", f"{first}..{last}", "--", *map(literal, names))
        rows = (line.partition(" ") for line in (*repository.lines(*log, "-1", first), *later))
        return [Version(label, commit) for commit, _, label in rows]

    def files_of(self, version: Version) -> dict[str, Path | None]:
        """Untracked files aren't among them. Raises CodeNotFound."""
        if version.commit is None:
            return dict(version.recorded)
        try:
            return {**self.history.differences(version.commit, self._folder_of(version.commit)), **version.recorded}
        except GitError as error:
            raise CodeNotFound(f"the commit {version.commit[:9]} can't be checked out: {error}") from None

    def _folder_of(self, commit: str) -> Path:
        return self._machine.scratch / "commits" / commit

    def as_recorded(self, code: CodeRecord, brought_by: Callable[[], str | None]) -> Version:
        """`brought_by` finds the commit that put the record into its baseline. Raises CodeNotFound."""
        work_tree = self.work_tree
        try:
            commit = self._commit_of(code, brought_by)
        except GitError as error:
            if code.also_read is None:
                raise CodeNotFound(f"the recorded code couldn't be fetched: {error}") from None
            commit = work_tree.repository.commit("HEAD")  # format 2 lists every file that matters
        in_commit = self._at(commit)
        # Without a commit, the version has only the files that were recorded.
        unrecorded = work_tree.names if code.files and not commit else ()
        recorded: dict[str, Path | None] = {name: None for name in unrecorded if not is_a_secret(name)}
        for written, digest in ((code.also_read or {}) | code.files).items():
            if (name := work_tree.from_top(written)) is None:
                raise CodeNotFound(f"the baseline names {written}, which is outside the repository")
            try:
                if digest is None:
                    recorded[name] = self._as_next_committed(name, commit)
                elif not commit or work_tree.digest_in(in_commit, name) != digest:
                    recorded[name] = self._file(name, digest)
            except CodeNotFound:
                # It was edited again before it was committed, as a formatter does, or merged with another's edit.
                if work_tree.is_in_git and (later := brought_by()):
                    return Version("the baseline", later)
                if written in code.files:
                    raise
        return Version("the baseline", commit, recorded)

    def _commit_of(self, code: CodeRecord, brought_by: Callable[[], str | None]) -> str | None:
        """The commit that was recorded. A rebase or a squash replaces it with the one that brought the record."""
        if code.files and not code.commit:
            return None
        repository = self.history.repository
        if not self.work_tree.is_in_git:
            raise repository.obstacle or GitError("the project isn't in git")
        with contextlib.suppress(TooShallow):
            for _ in repository.deepening() if code.commit else ():
                if self._is_in_history(code.commit):
                    return code.commit
        return brought_by() or (code.commit and (repository.commit(code.commit) or repository.commit("HEAD")))

    def _is_in_history(self, commit: str | None) -> bool:
        if commit and commit not in self._in_history and self.history.repository.is_ancestor(commit, "HEAD"):
            self._in_history.add(commit)
        return commit in self._in_history

    def _as_next_committed(self, name: str, commit: str | None) -> Path | None:
        """As it is in the work tree, until a commit after that one changes it."""
        log = ("log", "--reverse", "--format=%H", f"{commit}..HEAD" if commit else "HEAD", "--", literal(name))
        first = (self.history.repository.text(*log) or "").partition("\n")[0] if self.work_tree.is_in_git else ""
        todays = self.work_tree.top / name
        return self._at(first or None).get(name, todays if os.path.lexists(todays) else None)

    def _file(self, name: str, digest: str) -> Path:
        """From the work tree, the cache or git. Raises CodeNotFound."""
        if self.work_tree.digest(name) == digest:
            return self.work_tree.top / name
        if (cached := self.cache.get(f"code/{digest}")) and digest_of(cached) == digest:
            return cached
        repository, what = self.history.repository, f"the recorded version of {self.work_tree.from_root(name)}"
        if repository.obstacle:
            raise CodeNotFound(f"{what} couldn't be fetched: {repository.obstacle}")
        if not self.work_tree.is_in_git:
            raise CodeNotFound(f"{what} isn't in the cache, and the project isn't in git")
        try:
            for _ in () if digest in self._found else repository.deepening():
                if any(self._has(commit, name, digest) for commit, _ in self.history.search([name])):
                    break
        except GitError as error:
            raise CodeNotFound(f"{what} couldn't be fetched: {error}") from None
        if digest not in self._found:
            raise CodeNotFound(f"{what} isn't in the cache or git history")
        return self._found[digest]

    def _has(self, commit: str, name: str, digest: str) -> bool:
        path = Path(tempfile.mkdtemp(dir=self._machine.scratch), "file")
        with contextlib.suppress(FileNotInCommit):
            self.history.extract(commit, name, path, digest)
        if digest_of(path) == digest:
            self._found[digest] = path
        else:
            files.remove(path.parent)
        return digest in self._found

    def keep(self, digests: Mapping[str, str]) -> None:
        """Save these files of the work tree, for a replay on this machine. Raises OSError."""
        for name, digest in digests.items():
            if self.work_tree.digest(name) == digest and not self.cache.get(f"code/{digest}"):
                self.cache.keep(functools.partial(_copy, self.work_tree.top / name, f"code/{digest}"))


def _copy(source: Path, entry: str, target: Path) -> str:
    shutil.copy(source, target)
    return entry


# This machine's cache of old models, files and builds. They share one limit: what was used longest ago goes first.


_KINDS = ("models", "code", "builds")
_IN_USE_S = 120

Fill = Callable[[Path], str | None]
"""Writes a file or a folder at the given path, and returns its name in the cache. None discards it."""


class Cache:
    """An entry is a file or a folder with a name such as `models/DIGEST`."""

    def __init__(self, limit_bytes: float, spare_folder: Callable[[], Path]) -> None:
        """`spare_folder` gives a place for what this run needs, where the cache is read-only or full."""
        self._limit_bytes, self._spare_folder = limit_bytes, spare_folder
        self.folder = files.cache_folder()
        self._used: set[Path] = set()
        self._has_grown = False

    def get(self, name: str) -> Path | None:
        """It is spared by this run until `release`."""
        if not os.path.exists(entry := self.folder / name):
            return None
        self._used.add(entry)
        with contextlib.suppress(OSError):  # the cache is read-only
            os.utime(entry)
        return entry

    def keep(self, fill: Fill) -> Path | None:
        """Raises OSError if the cache can't take it."""
        if entry := _add(self.folder, fill):
            self._used.add(entry)
            self._has_grown = True
        return entry

    def fetch(self, fill: Fill) -> Path | None:
        """Like `keep`, for what this run needs whether or not the cache can take it."""
        try:
            return self.keep(fill)
        except OSError:
            return _add(self._spare_folder(), fill)

    def place_for(self, name: str) -> Path:
        """Where to make an entry that can't be moved once it is made."""
        with contextlib.suppress(OSError):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        if (entry := self.get(name)) and os.access(entry, os.W_OK):
            self._has_grown = True
            return entry
        return self._spare_folder() / name

    def release(self) -> None:
        """The entries handed out so far are no longer needed by this run. Those past the limit are removed."""
        used, has_grown = self._used, self._has_grown
        self._used, self._has_grown = set(), False
        with contextlib.suppress(OSError):  # another run is removing entries too
            paths = [path for kind in _KINDS for path in (self.folder / kind).glob("[!.]*")] if has_grown else []
            sizes = {path: files.size_of(path) for path in paths}
            total = sum(sizes.values())
            for used_at, path in sorted((path.stat().st_mtime, path) for path in paths):
                # An entry touched a moment ago may be in another run's hands; it goes only under pressure.
                is_spared = path in used or (time.time() - used_at < _IN_USE_S and total <= 1.25 * self._limit_bytes)
                if total > self._limit_bytes and not is_spared:
                    files.remove(path)
                    total -= sizes[path]


def _add(home: Path, fill: Fill) -> Path | None:
    """An entry appears whole, or not at all."""
    home.mkdir(parents=True, exist_ok=True)
    files.remove_abandoned(home, ".draft-*")
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as folder:
        if (name := fill(draft := Path(folder, "entry"))) is None:
            return None
        (home / name).parent.mkdir(exist_ok=True)
        if not os.path.exists(home / name):
            with contextlib.suppress(OSError):  # another run has just put it there
                draft.rename(home / name)
    return home / name
