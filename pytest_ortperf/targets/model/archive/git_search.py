"""Finding the commits that may hold a recorded model. All of history is searched, the likeliest commits first."""

import itertools
import posixpath
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import ModelRecord
from pytest_ortperf.system.files import sha256_of, stays_inside
from pytest_ortperf.system.git import Submodule, literal
from pytest_ortperf.targets.model.archive.git_history import POINTER_BYTES, GitModels
from pytest_ortperf.targets.model.files import graph_of, lfs_pointer

# git is asked about this many commits at once. A partial clone downloads all that it is asked about, so it gets one.
_BATCH = 256


class Version(NamedTuple):
    commit: str
    path: str


class Search:
    def __init__(self, git: GitModels, model: ModelRecord, tips: Sequence[str], baselines: str | None) -> None:
        """`tips` are the commits to begin with. `baselines` is their folder, if git has it."""
        self._git, self._repository = git, git.repository
        self._model, self._tips, self._baselines = model, tips, baselines
        self._seen: set[tuple[object, ...]] = set()
        self._data_files: list[str] | None = None
        """The locations of the model's external data, once its graph has been found."""
        self._graphs: dict[str, bool] = {}

    def versions(self) -> Iterator[Version]:
        """No two of them have the same content."""
        path = self._model.path or ""
        if stays_inside(path) and "\n" not in path:
            if inner := self._repository.submodule_with(path):
                yield from self._in_a_submodule(path, inner)
                return
            yield from self._at(path, self._tips)
            yield from self._at(path, self._recording_commit())
            yield from self._in_the_history_of(path)
        for other in self._other_models(path):  # it was moved before it was committed
            yield from self._in_the_history_of(other)

    def _changing(self, *paths: str) -> list[str]:
        return self._repository.lines("rev-list", "--all", *self._tips, "--full-history", "--", *map(literal, paths))

    def _recording_commit(self) -> list[str]:
        """The last commit that put this digest into a baseline. It nearly always holds the model too."""
        if not (self._baselines and self._tips):
            return []
        search = ("log", "-1", "--format=%H", f"-S{self._model.digest}", self._tips[0], "--", literal(self._baselines))
        return (self._repository.text(*search) or "").split()

    def _in_the_history_of(self, path: str) -> Iterator[Version]:
        yield from self._at(path, self._changing(path))
        if self._data_files:  # new weights may leave the graph's own file as it was
            yield from self._at(path, self._changing(*self._data_beside(path)))

    def _data_beside(self, path: str) -> list[str]:
        return [posixpath.normpath(posixpath.join(posixpath.dirname(path), name)) for name in self._data_files or ()]

    def _in_a_submodule(self, path: str, inner: Submodule) -> Iterator[Version]:
        for commit in itertools.chain(self._tips, self._recording_commit(), self._changing(inner.folder)):
            if (pinned := self._repository.pinned(commit, inner.folder)) and self._is_new(pinned):
                yield Version(commit, path)

    def _other_models(self, path: str) -> list[str]:
        listed = self._repository.lines(
            *("log", "--all", *self._tips, "--relative", "--no-renames", "--diff-filter=A", "--name-only", "--format="),
            *("--", ":(icase)*.onnx", ":(icase)*.ort"),
        )
        return [name for name in dict.fromkeys(listed) if name != path and not name.startswith('"')]

    def _at(self, path: str, commits: Sequence[str]) -> Iterator[Version]:
        step = 1 if self._repository.is_partial else _BATCH
        for start in range(0, len(commits), step):
            batch = commits[start : start + step]
            for commit, blob in zip(batch, self._blobs((commit, path) for commit in batch), strict=True):
                if blob and self._may_be_the_model(Version(commit, path), *blob):
                    yield Version(commit, path)

    def _blobs(self, files: Iterable[tuple[str, str]]) -> list[tuple[str, int] | None]:
        return self._repository.objects([f"{commit}:./{path}" for commit, path in files])

    def _is_new(self, *content: object) -> bool:
        is_new = content not in self._seen
        self._seen.add(content)
        return is_new

    def _may_be_the_model(self, version: Version, blob: str, size: int) -> bool:
        """Sizes and Git LFS's pointers rule out nearly all versions, without their weights being read."""
        model = self._model
        if model.file_digest is None:
            if not self._is_new(blob):
                return False
            pointer = self._pointer(blob, size)
            # A small file may be a link.
            return pointer[0] == model.digest if pointer else size == model.size or size < POINTER_BYTES
        if blob not in self._graphs:
            self._graphs[blob] = size < max(model.size, POINTER_BYTES) and self._is_the_graph(version)
        if not self._graphs[blob]:
            return False
        data = self._blobs((version.commit, name) for name in self._data_beside(version.path))
        if None in data or not self._is_new(blob, *data):
            return False
        sizes = [size, *(found[1] for found in data if found)]
        return sum(sizes) == model.size or min(sizes) < POINTER_BYTES

    def _pointer(self, blob: str, size: int) -> tuple[str, int] | None:
        return lfs_pointer(self._repository.run("cat-file", "blob", blob)) if size < POINTER_BYTES else None

    def _is_the_graph(self, version: Version) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "graph")
            self._git.extract(*version, file, self._model.file_digest or "")
            if sha256_of(file) != self._model.file_digest:
                return False
            try:
                graph = graph_of(file)
            except UsageError:
                return False
        self._data_files = sorted(graph.external_files) if graph else []
        return True
