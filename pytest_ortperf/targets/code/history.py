"""Getting old code back: from this repository's history, or from this machine's cache. It comes from nowhere else."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from pytest_ortperf.domain.changes import changed_files
from pytest_ortperf.domain.errors import CodeNotFound, ModelNotFound
from pytest_ortperf.domain.records import CodeRecord
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.store.base_ref import FULL_HISTORY
from pytest_ortperf.system.checkouts import check_out
from pytest_ortperf.system.git import GitError, literal
from pytest_ortperf.targets.code.file_cache import FileCache
from pytest_ortperf.targets.code.old_tree import OldTree
from pytest_ortperf.targets.code.work_tree import WorkTree, digest_of
from pytest_ortperf.targets.model.archive.git_history import POINTER_BYTES, GitModels
from pytest_ortperf.targets.model.files import lfs_pointer
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

# A shallow clone is deepened by these many commits in turn. The old code is usually in the first few.
_DEEPENINGS = (2, 8, 64, 512, 4096)
_CHECKOUTS_KEPT = 3


class History:
    def __init__(
        self,
        work_tree: WorkTree,
        machine: Machine,
        cache: FileCache,
        base_commit: Callable[[], str | None],
    ) -> None:
        self._work_tree, self._machine, self._cache, self._base_commit = work_tree, machine, cache, base_commit
        self._repository = work_tree.repository
        self._git = GitModels(self._repository)
        self._checkouts: dict[str, Path] = {}
        self._found: dict[str, Path] = {}
        self._deepenings = iter(_DEEPENINGS)
        self._why_not_deeper = ""

    def at_commit(self, commit: str, today: CodeRecord, parent: Path) -> OldTree:
        """With Git LFS's files, as far as today's test uses them or they are models."""
        tree = OldTree.copy_of(self._checkout(commit), parent, self._work_tree)
        wanted = {path: digest for name, digest in today.all_files.items() if (path := self._work_tree.from_top(name))}
        gone = [path.relative_to(tree.top) for suffix in MODEL_SUFFIXES for path in tree.root.rglob(f"*{suffix}")]
        gone = [path for path in gone if not (self._work_tree.top / path).exists()]
        for path in (*wanted, *gone):
            if pointer := _pointer_in(tree.top / path):
                is_todays = pointer.startswith(wanted.get(path, "-"))
                tree.put(path, self._work_tree.top / path if is_todays else self._extract(commit, path))
        return tree

    def as_recorded(self, old: CodeRecord, today: CodeRecord, baseline: Path, parent: Path) -> OldTree:
        """A tree in which every recorded file has its recorded digest."""
        changed = changed_files(old, today)
        added = [name for name in changed if name not in old.all_files]
        commit = self._commit_of(old, baseline)
        # Only the right commit can tell a new file from one that the test didn't use before.
        while commit is None and added and self._deepen():
            commit = self._commit_of(old, baseline)
        nearest = commit or next(iter(self._tips()), None)
        tree = OldTree.copy_of(self._checkout(nearest) if nearest else None, parent, self._work_tree)
        tree.is_a_commit = commit is not None
        for name, digest in old.all_files.items():
            if (path := self._work_tree.from_top(name)) is None:
                raise CodeNotFound(f"the baseline names {name}, which is outside the repository")
            if tree.digest(path) != digest:
                tree.is_a_commit &= _pointer_in(tree.top / path) is not None
                if source := self._file(name, path, digest, is_needed=name in changed):
                    tree.put(path, source)
        for path in filter(None, map(self._work_tree.from_top, () if commit else added)):
            tree.remove(path)
        return tree

    def _tips(self) -> list[str]:
        if not self._work_tree.is_in_git:
            return []
        return list(filter(None, (self._base_commit(), self._repository.commit("HEAD"))))

    def _commit_of(self, old: CodeRecord, baseline: Path) -> str | None:
        """The commit that was recorded. A rebase or a squash replaces it with the one that brought the record."""
        if not (old.commit and self._tips()):
            return None
        if self._repository.commit(old.commit):
            return old.commit
        if not baseline.is_relative_to(self._work_tree.top):
            return None
        search = ("log", "--format=%H %P", f"-S{old.commit}", self._tips()[0], "--", literal(str(baseline)))
        bringing = (self._repository.text(*search) or "").rpartition("\n")[2].split()
        # The oldest commit of a shallow clone only seems to bring everything.
        return bringing[0] if len(bringing) > 1 or (bringing and not self._repository.is_shallow()) else None

    def _file(self, name: str, path: Path, digest: str, is_needed: bool) -> Path | None:
        if self._work_tree.digest(name) == digest:
            return self._work_tree.top / path
        found = self._cache.get(digest) or self._in_git(path, digest)
        while found is None and is_needed and self._deepen():
            found = self._in_git(path, digest)
        if found or not is_needed:
            return found
        if obstacle := self._repository.obstacle:
            raise CodeNotFound(f"the recorded version of {name} couldn't be fetched: {obstacle}")
        where = "the cache or git history" if self._work_tree.is_in_git else "the cache, and the project isn't in git"
        raise CodeNotFound(f"the recorded version of {name} isn't in {where}{self._why_not_deeper}")

    def _in_git(self, path: Path, digest: str) -> Path | None:
        for commit in self._versions(path) if digest not in self._found else ():
            source = self._extract(commit, path, digest)
            if digest_of(source) == digest:
                self._found[digest] = source
                break
            source.unlink()
        return self._found.get(digest)

    def _versions(self, path: Path) -> Iterable[str]:
        """A commit for each version of the file, the likeliest first."""
        if not (tips := self._tips()):
            return []
        search = ("rev-list", "--all", *tips, "--full-history", "--", literal(path.as_posix()))
        try:
            commits = [*tips, *self._repository.lines(*search)]
            blobs = self._repository.objects([f"{commit}:./{path.as_posix()}" for commit in commits])
        except GitError as error:
            raise CodeNotFound(f"the recorded version of {path.as_posix()} couldn't be fetched: {error}") from None
        return {blob: commit for blob, commit in zip(blobs, commits, strict=True) if blob}.values()

    def _extract(self, commit: str, path: Path, digest: str = "") -> Path:
        """A file in Git LFS is fetched only if its digest starts so. Else this gives its pointer."""
        target = Path(tempfile.mkdtemp(dir=self._machine.scratch), "file")
        try:
            self._git.extract(commit, path.as_posix(), target, digest)
        except (GitError, ModelNotFound) as error:
            raise CodeNotFound(str(error)) from None
        return target

    def _checkout(self, commit: str) -> Path:
        """One serves all the cases of a run."""
        if commit not in self._checkouts:
            self._machine.progress("getting the old code")
            for unused in list(self._checkouts)[:-_CHECKOUTS_KEPT]:
                shutil.rmtree(self._checkouts.pop(unused), ignore_errors=True)
            folder = Path(tempfile.mkdtemp(dir=self._machine.scratch))
            try:
                check_out(self._repository, commit, folder)
            except GitError as error:
                raise CodeNotFound(f"the commit {commit[:9]} can't be checked out: {error}") from None
            self._checkouts[commit] = folder
        return self._checkouts[commit]

    def _deepen(self) -> bool:
        """Whether more history was fetched."""
        if not (self._work_tree.is_in_git and self._repository.is_shallow()):
            self._why_not_deeper = ""
            return False
        cause = ""
        try:
            if commits := next(self._deepenings, None):
                self._machine.progress("fetching git history")
                self._git.deepen(commits)
                return True
        except GitError as error:
            cause = f"more history can't be fetched ({error}); "
            self._deepenings = iter(())
        self._why_not_deeper = self._why_not_deeper or f"; {cause}this clone is shallow: set {FULL_HISTORY}"
        return False


def _pointer_in(path: Path) -> str | None:
    """The digest of the file that this one stands for, if it is a pointer of Git LFS."""
    if not path.is_file() or path.stat().st_size >= POINTER_BYTES:
        return None
    pointer = lfs_pointer(path.read_bytes())
    return pointer[0] if pointer else None
