"""A version of the project, and finding its files: at a commit, or as a baseline recorded it.

A baseline has only the digests of files that weren't committed. This machine's cache keeps the files themselves.
"""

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
from pytest_ortperf.versions.history import FileNotInCommit, History, pointer_in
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
    """Finds old versions. All the cases of a run share one, and it asks git nothing until an old version is needed.

    A baseline names a commit, and the digest of each file that differed from that commit. `as_recorded` makes a
    version of them:

    1. It takes the recorded commit. If a rebase or a squash has replaced that, it takes the one that brought the
       record into its baseline.
    2. It looks for each recorded file by its digest: in the work tree, then the cache, then all of git's history.
    3. If a file is nowhere, the version is the commit that brought the record.

    base_commit: gives the commit that the run is judged against, if there is one.
    """

    def __init__(
        self, settings: Settings, machine: Machine, base_commit: Callable[[], str | None], start: Start
    ) -> None:
        self._settings = settings
        self._machine = machine
        self.base_commit = base_commit
        self._start = start
        self.cache = Cache(settings.cache_limit, lambda: machine.scratch)
        self._ancestors_of_head: set[str] = set()
        self._files_at = functools.cache(lambda commit: self.files_of(Version(commit=commit)))
        """The files of a commit, as they were when that was first asked."""
        self._extracted: dict[str, Path] = {}
        """Files from git, by digest."""
        self._lost_submodules: dict[str, list[str]] = {}
        """By commit."""

    @functools.cached_property
    def work_tree(self) -> WorkTree:
        settings = self._settings
        return WorkTree(settings.root, settings.baselines, self._machine.scratch, settings.offline, self._start)

    @functools.cached_property
    def history(self) -> History:
        return History(self.work_tree.repository, self.base_commit)

    def between(self, first: str, last: str, names: Iterable[str] = ()) -> list[Version]:
        """The commits from one to the other, along first parents. With `names`, only those that changed one."""
        repository = self.history.repository
        log = ("log", "--format=%H %h %s")
        later = repository.lines(*log, "--first-parent", "--reverse", f"{first}..{last}", "--", *map(literal, names))
        versions = []
        for line in [*repository.lines(*log, "-1", first), *later]:
            commit, _, label = line.partition(" ")
            versions.append(Version(label, commit))
        return versions

    def files_of(self, version: Version) -> dict[str, Path | None]:
        """How it may differ from the work tree. Untracked files aren't among them. Raises CodeNotFound."""
        if version.commit is None:
            return dict(version.recorded)
        try:
            folder = self._machine.scratch / "commits" / version.commit
            old = self.history.differences(version.commit, folder)
        except GitError as error:
            raise CodeNotFound(f"the commit {version.commit[:9]} can't be checked out: {error}") from None
        self._lost_submodules[version.commit] = old.lost_submodules
        return {**old.files, **version.recorded}

    def lost_submodules(self, version: Version) -> list[str]:
        """The folders of its submodules that have been removed, and that git doesn't have. Raises CodeNotFound."""
        if version.commit is None:
            return []
        if version.commit not in self._lost_submodules:
            self.files_of(version)
        return self._lost_submodules[version.commit]

    def as_recorded(self, code: CodeRecord, brought_by: Callable[[], str | None]) -> Version:
        """`brought_by` finds the commit that put the record into its baseline. Raises CodeNotFound."""
        work_tree = self.work_tree
        try:
            commit = self._commit_of(code, brought_by)
        except GitError as error:
            if code.also_read is None:
                raise CodeNotFound(f"the recorded code couldn't be fetched: {error}") from None
            commit = work_tree.repository.commit("HEAD")  # format 2 lists every file that matters
        in_commit = self._files_at(commit)

        recorded: dict[str, Path | None] = {}
        if code.files and not commit:
            # Without a commit, the version has only the files that were recorded.
            recorded = {name: None for name in work_tree.names if not is_a_secret(name)}

        digests = (code.also_read or {}) | code.files
        for written, digest in digests.items():
            name = work_tree.from_top(written)
            if name is None:
                raise CodeNotFound(f"the baseline names {written}, which is outside the repository")
            try:
                if digest is None:
                    recorded[name] = self._as_next_committed(name, commit)
                elif not commit or work_tree.digest_in(in_commit, name) != digest:
                    recorded[name] = self._file_with(name, digest)
                elif commit == code.commit and code.also_read is None:
                    # It was recorded because it differed from that commit, and its content doesn't.
                    recorded[name] = self._with_the_other_mode(commit, name)
            except CodeNotFound:
                # It was edited again before it was committed, as a formatter does, or merged with another's edit.
                later = brought_by() if work_tree.is_in_git else None
                if later:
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
        if code.commit and self._is_in_history(code.commit):
            return code.commit
        later = brought_by()
        if later:
            return later
        if not code.commit:
            return None
        return repository.commit(code.commit) or repository.commit("HEAD")

    def _is_in_history(self, commit: str) -> bool:
        """Whether HEAD descends from it. A shallow clone is deepened to find out."""
        repository = self.history.repository
        with contextlib.suppress(TooShallow):
            for _ in repository.deepening():
                if commit in self._ancestors_of_head or repository.is_ancestor(commit, "HEAD"):
                    self._ancestors_of_head.add(commit)
                    return True
        return False

    def _as_next_committed(self, name: str, commit: str | None) -> Path | None:
        """The file as the first commit after that one changed it. Until there is such a commit, it is today's."""
        next_commit = None
        if self.work_tree.is_in_git:
            since = f"{commit}..HEAD" if commit else "HEAD"
            commits = self.history.repository.text("log", "--reverse", "--format=%H", since, "--", literal(name))
            if commits:
                next_commit = commits.partition("\n")[0]

        committed = self._files_at(next_commit)
        if name in committed:
            return committed[name]
        todays = self.work_tree.top / name
        return todays if os.path.lexists(todays) else None

    def _with_the_other_mode(self, commit: str, name: str) -> Path:
        """The commit's file, with its executable bit turned round."""
        committed = self._files_at(commit).get(name) or self.work_tree.top / name
        if committed.is_symlink() or pointer_in(committed):  # these have only the digest of the file they stand for
            return committed
        path = self._machine.scratch / "modes" / commit / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(committed, path)
            path.chmod(0o644 if files.is_executable(committed) else 0o755)
        return path

    def _file_with(self, name: str, digest: str) -> Path:
        """The form of a file that has this digest: from the work tree, the cache or git. Raises CodeNotFound."""
        if self.work_tree.digest(name) == digest:
            return self.work_tree.top / name
        cached = self.cache.get(f"code/{digest}")
        if cached and digest_of(cached) == digest:
            return cached

        obstacle = self.history.repository.obstacle
        what = f"the recorded version of {self.work_tree.from_root(name)}"
        if obstacle:
            raise CodeNotFound(f"{what} couldn't be fetched: {obstacle}")
        if not self.work_tree.is_in_git:
            raise CodeNotFound(f"{what} isn't in the cache, and the project isn't in git")
        if digest not in self._extracted:
            try:
                extracted = self._extract_from_history(name, digest)
            except GitError as error:
                raise CodeNotFound(f"{what} couldn't be fetched: {error}") from None
            if extracted is None:
                raise CodeNotFound(f"{what} isn't in the cache or git history")
            self._extracted[digest] = extracted
        return self._extracted[digest]

    def _extract_from_history(self, name: str, digest: str) -> Path | None:
        for _ in self.history.repository.deepening():
            for commit, _ in self.history.search([name]):
                path = Path(tempfile.mkdtemp(dir=self._machine.scratch), "file")
                with contextlib.suppress(FileNotInCommit):
                    self.history.extract(commit, name, path, digest)
                if digest_of(path) == digest:
                    return path
                files.remove(path.parent)
        return None

    def keep(self, digests: Mapping[str, str]) -> None:
        """Save these files of the work tree, for a replay on this machine. Raises OSError."""
        for name, digest in digests.items():
            if self.work_tree.digest(name) == digest and not self.cache.get(f"code/{digest}"):
                self.cache.keep(functools.partial(_copy, self.work_tree.top / name, f"code/{digest}"))


def _copy(source: Path, entry: str, target: Path) -> str:
    shutil.copy(source, target)
    return entry


# This machine's cache.

_KINDS = ("models", "code", "builds")
# An entry that was touched so recently may be in another run's hands. It goes only if the cache is this far too full.
_IN_USE_S = 120
_FAR_TOO_FULL = 1.25

Fill = Callable[[Path], str | None]
"""Writes a file or a folder at the given path, and returns its name in the cache. None discards it."""


class Cache:
    """Old models, files and builds. They share one limit, and what was used longest ago goes first.

    An entry is a file or a folder with a name such as `models/DIGEST`. Only `release` trims the cache, and only
    if this run has added one.
    """

    def __init__(self, limit_bytes: float, spare_folder: Callable[[], Path]) -> None:
        """`spare_folder` gives a place for what this run needs, where the cache is read-only or full."""
        self._limit_bytes = limit_bytes
        self._spare_folder = spare_folder
        self.folder = files.cache_folder()
        self._used: set[Path] = set()
        self._has_grown = False

    def get(self, name: str) -> Path | None:
        """The next `release` spares the entry."""
        entry = self.folder / name
        if not os.path.exists(entry):
            return None
        self._used.add(entry)
        with contextlib.suppress(OSError):  # the cache is read-only
            os.utime(entry)
        return entry

    def keep(self, fill: Fill) -> Path | None:
        """Raises OSError if the cache can't take it."""
        entry = _add(self.folder, fill)
        if entry:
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
        entry = self.get(name)
        if entry and os.access(entry, os.W_OK):
            self._has_grown = True
            return entry
        return self._spare_folder() / name

    def release(self) -> None:
        """The entries handed out so far are no longer needed by this run. Those past the limit are removed."""
        used = self._used
        has_grown = self._has_grown
        self._used = set()
        self._has_grown = False
        if has_grown:
            with contextlib.suppress(OSError):  # another run is removing entries too
                self._trim(spared=used)

    def _trim(self, spared: set[Path]) -> None:
        entries = [entry for kind in _KINDS for entry in (self.folder / kind).glob("[!.]*")]
        sizes = {entry: files.size_of(entry) for entry in entries}
        total = sum(sizes.values())
        for used_at, entry in sorted((entry.stat().st_mtime, entry) for entry in entries):
            may_be_in_use = time.time() - used_at < _IN_USE_S
            limit = _FAR_TOO_FULL * self._limit_bytes if may_be_in_use else self._limit_bytes
            if total > limit and entry not in spared:
                files.remove(entry)
                total -= sizes[entry]


def _add(home: Path, fill: Fill) -> Path | None:
    """An entry appears whole, or not at all."""
    home.mkdir(parents=True, exist_ok=True)
    files.remove_abandoned(home, ".draft-*")
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as folder:
        draft = Path(folder, "entry")
        name = fill(draft)
        if name is None:
            return None
        (home / name).parent.mkdir(exist_ok=True)
        if not os.path.exists(home / name):
            with contextlib.suppress(OSError):  # another run has just put it there
                draft.rename(home / name)
    return home / name
