"""Models in git history and Git LFS."""

import itertools
import posixpath
from collections.abc import Iterator
from pathlib import Path

from pytest_ortperf.domain.errors import ModelNotFound
from pytest_ortperf.domain.records import ModelRecord
from pytest_ortperf.system.files import stays_inside
from pytest_ortperf.system.git import GitError, Repository, literal
from pytest_ortperf.targets.model.files import graph_of, lfs_pointer

# Git LFS allows a pointer no more than this.
POINTER_BYTES = 1024
_MOST_COMMITS = 2000
_MOST_CANDIDATES = 200


class GitModels:
    def __init__(self, repository: Repository, offline: bool) -> None:
        self.repository = repository
        self._offline = offline

    def fill(self, commit: str, path: str, target: Path) -> None:
        """Write the model as it was at a commit."""
        self.extract(commit, path, target)
        graph = graph_of(target)
        for location in graph.external_files if graph else ():
            self.extract(commit, posixpath.join(posixpath.dirname(path), location), target.parent / location)

    def extract(self, commit: str, path: str, target: Path, digest: str = "") -> None:
        """Write one file. One in Git LFS stays a pointer unless its digest starts with `digest`."""
        path = posixpath.normpath(path)
        found = self.repository.objects([f"{commit}:./{path}"])[0]
        if found is None:
            raise ModelNotFound(f"{path} isn't in git at {commit[:9]}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            self.repository.run("cat-file", "blob", found[0], stdout=file)
        if found[1] < POINTER_BYTES and (stands_for := lfs_pointer(pointer := target.read_bytes())):
            if stands_for[0].startswith(digest):
                self._smudge(pointer, path, target)
        elif (self.repository.text("ls-tree", commit, "--", literal(path)) or "").startswith("120000"):
            linked = posixpath.normpath(posixpath.join(posixpath.dirname(path), target.read_text(errors="replace")))
            if not stays_inside(linked) or (
                self.repository.text("ls-tree", commit, "--", literal(linked)) or ""
            ).startswith("120000"):
                raise ModelNotFound(f"git keeps only a link at {path}")
            self.extract(commit, linked, target, digest)

    def _smudge(self, pointer: bytes, path: str, target: Path) -> None:
        if self.repository.text("lfs", "version") is None:
            raise ModelNotFound(f"{path} is in Git LFS, and git-lfs isn't installed")
        try:
            with target.open("wb") as file:
                # Runners that skip LFS on checkout set this, which would leave us the pointer.
                skip = {
                    "GIT_LFS_SKIP_SMUDGE": "0",
                    **({"GIT_ALLOW_PROTOCOL": "none"} if self._offline else {}),
                }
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

    def candidates(self, model: ModelRecord, first: list[str]) -> Iterator[tuple[str, str]]:
        """Commits and paths that may hold the recorded model, likeliest first; `first` are commits to begin with."""
        seen: set[tuple[str, str]] = set()
        plausible = (place for places in self._places(model, first) for place in self._plausible(model, places, seen))
        return itertools.islice(plausible, _MOST_CANDIDATES)

    def _places(self, model: ModelRecord, first: list[str]) -> Iterator[list[tuple[str, str]]]:
        path = model.path or ""
        if stays_inside(path) and "\n" not in path:
            yield [(commit, path) for commit in first]
            # With external data, a commit that changed only the weights counts too.
            watched = posixpath.dirname(path) or "." if model.file_digest else path
            commits = self.repository.text(
                "rev-list", f"-{_MOST_COMMITS}", "--all", *first, "--full-history", "--", literal(watched)
            )
            yield [(commit, path) for commit in (commits or "").split()]
        # It was moved before it was committed.
        log = self.repository.text(
            *("log", f"-{_MOST_COMMITS}", "--all", *first, "--relative", "--no-renames", "--diff-filter=AM"),
            *("--name-only", "--format=%x00%H", "--", ":(icase)*.onnx", ":(icase)*.ort"),
        )
        entries = [entry.split("\n") for entry in (log or "").split("\0")[1:]]
        yield [(lines[0], name) for lines in entries for name in lines[1:] if name and not name.startswith('"')]

    def _plausible(
        self, model: ModelRecord, places: list[tuple[str, str]], seen: set[tuple[str, str]]
    ) -> Iterator[tuple[str, str]]:
        """Sizes and LFS pointers rule out nearly all, without a model being read."""
        whole = model.file_digest is None
        for (commit, path), found in zip(
            places, self.repository.objects([f"{c}:./{p}" for c, p in places]), strict=True
        ):
            if found is None or (key := (found[0], "" if whole else commit)) in seen:
                continue
            seen.add(key)
            pointer = (
                lfs_pointer(self.repository.run("cat-file", "blob", found[0])) if found[1] < POINTER_BYTES else None
            )
            if pointer:
                if pointer[0] == (model.file_digest or model.digest):
                    yield commit, path
            elif found[1] == model.size or found[1] < POINTER_BYTES or (not whole and found[1] < model.size):
                yield commit, path

    def deepen(self, commits: int) -> None:
        if self._offline or not (remote := self.repository.remote()):
            raise GitError("the run is offline" if self._offline else "there is no remote")
        self.repository.deepen(remote, commits)
