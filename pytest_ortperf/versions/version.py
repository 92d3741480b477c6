"""A version of the project, and finding one: at a commit, or as a baseline recorded it."""

import contextlib
import functools
import os
import shutil
import tempfile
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
from pytest_ortperf.versions.cache import Cache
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
