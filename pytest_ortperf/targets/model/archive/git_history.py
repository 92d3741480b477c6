"""Models in git history and Git LFS."""

import posixpath
from pathlib import Path

from pytest_ortperf.domain.errors import ModelNotFound
from pytest_ortperf.system.files import stays_inside
from pytest_ortperf.system.git import GitError, Repository
from pytest_ortperf.targets.model.files import graph_of, lfs_pointer

# Git LFS allows a pointer no more than this.
POINTER_BYTES = 1024


class FileNotInCommit(ModelNotFound):
    pass


class GitModels:
    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._offline = repository.offline

    def fill(self, commit: str, path: str, target: Path) -> None:
        """Write the model as it was at a commit."""
        self.extract(commit, path, target)
        graph = graph_of(target)
        for location in graph.external_files if graph else ():
            self.extract(commit, posixpath.join(posixpath.dirname(path), location), target.parent / location)

    def extract(self, commit: str, path: str, target: Path, digest: str = "") -> None:
        """Write one file. One in Git LFS stays a pointer unless its digest starts with `digest`."""
        path = posixpath.normpath(path)
        if (inner := self.repository.submodule_with(path)) and (pinned := self.repository.pinned(commit, inner.folder)):
            inner.repository.fetch_commit(pinned)
            GitModels(inner.repository).extract(pinned, inner.path, target, digest)
            return
        found = self.repository.objects([f"{commit}:./{path}"])[0]
        if found is None:
            raise FileNotInCommit(f"{path} isn't in git at {commit[:9]}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            self.repository.run("cat-file", "blob", found[0], stdout=file)
        if found[1] < POINTER_BYTES and (stands_for := lfs_pointer(pointer := target.read_bytes())):
            if stands_for[0].startswith(digest):
                self._smudge(pointer, path, target)
        elif self.repository.is_link(commit, path):
            linked = posixpath.normpath(posixpath.join(posixpath.dirname(path), target.read_text(errors="replace")))
            if not stays_inside(linked) or self.repository.is_link(commit, linked):
                raise ModelNotFound(f"git keeps only a link at {path}")
            self.extract(commit, linked, target, digest)

    def _smudge(self, pointer: bytes, path: str, target: Path) -> None:
        if self.repository.text("lfs", "version") is None:
            raise ModelNotFound(f"{path} is in Git LFS, and git-lfs isn't installed: install it")
        try:
            with target.open("wb") as file:
                # Runners that skip LFS on checkout set this, which would leave us the pointer.
                skip = {"GIT_LFS_SKIP_SMUDGE": "0"}
                settings = [
                    "-c",
                    "lfs.fetchexclude=",
                    "-c",
                    "lfs.fetchinclude=",
                    "-c",
                    "lfs.transfer.maxretries=2",
                ]
                settings += ["-c", "lfs.url=file:///offline"] if self._offline else []
                self.repository.run(
                    *settings, "lfs", "smudge", "--", f"./{path}", stdin=pointer, stdout=file, variables=skip
                )
        except GitError as error:
            raise ModelNotFound(
                f"Git LFS can't fetch {path}" + (" offline" if self._offline else f": {error}")
            ) from None

    def deepen(self, commits: int) -> None:
        if self._offline or not (remote := self.repository.remote()):
            raise GitError("the run is offline" if self._offline else "there is no remote")
        self.repository.deepen(remote, commits)
