"""Models in git history and Git LFS."""

import contextlib
import functools
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_ortperf.domain.errors import (
    OrtperfError,
    UsageError,
)
from pytest_ortperf.domain.records import ModelRecord
from pytest_ortperf.system.files import sha256_of
from pytest_ortperf.system.git import POINTER_BYTES
from pytest_ortperf.targets.model.files import ModelFiles, graph_of
from pytest_ortperf.targets.model.places.cache import ModelCache
from pytest_ortperf.versions.history import FileNotInCommit, History


class GitSearch:
    """Looks for one recorded model through all of history. It can be run again when a clone has been deepened.

    Versions of the recorded path come first, and then those of every other model file. A version whose size fits is
    written to the cache, and its digest decides. `_tried` has each commit and name that has been written.
    """

    def __init__(
        self, history: History, cache: ModelCache, model: ModelRecord, name: str | None, baselines: str | None
    ) -> None:
        """`name` is the model's in the repository, and `baselines` that of their folder."""
        self._history = history
        self._cache = cache
        self._model = model
        self._name = name
        self._baselines = baselines
        self._tried: set[tuple[str, str]] = set()

    def run(self) -> ModelFiles | None:
        """Raises OrtperfError if it wasn't found, and a commit that may have it couldn't be read."""
        file_digest = self._model.file_digest or self._model.digest
        obstacle = None
        for commit, name in self._candidates():
            if (commit, name) in self._tried:
                continue
            self._tried.add((commit, name))
            fill = functools.partial(write_model, self._history, commit, name, file_digest=file_digest)
            try:
                model = self._cache.fetch(fill, self._model.digest)
            except (FileNotInCommit, UsageError):  # not a whole model, so not the one that was recorded
                continue
            except OrtperfError as error:  # another commit may still have it
                obstacle = obstacle or error
                continue
            if model:
                return model
        if obstacle:
            raise obstacle
        return None

    def _candidates(self) -> Iterator[tuple[str, str]]:
        likely = functools.cache(self._likely_commits)
        if self._name and "\n" not in self._name:
            yield from self._versions_of(self._name, likely)
        for name in self._history.ever_added(":(icase)*.onnx", ":(icase)*.ort"):
            if name != self._name:  # it was moved before it was committed
                yield from self._versions_of(name, likely)

    def _likely_commits(self) -> list[str]:
        """The last commit that put this digest into a baseline nearly always holds the model too."""
        if not self._baselines:
            return []
        return self._history.bringing(self._baselines, self._model.digest)[:1]

    def _versions_of(self, name: str, likely: Callable[[], list[str]]) -> Iterator[tuple[str, str]]:
        """Sizes rule out nearly all of them, without their weights being read."""
        names = [name]
        has_external_data = bool(self._model.file_digest)
        if has_external_data:  # new weights may leave the graph's own file as it was, so their files are searched too
            locations = self._recorded_data_files(name, likely)
            if not locations:
                return
            folder = posixpath.dirname(name)
            names += [posixpath.normpath(posixpath.join(folder, location)) for location in locations]

        for version in self._history.search(names, likely):
            if version.may_hold(self._model.size):
                yield version.commit, name

    def _recorded_data_files(self, name: str, likely: Callable[[], list[str]]) -> list[str]:
        """The locations of external data in the recorded graph. Empty if no version of this file is that graph."""
        for version in self._history.search([name], likely):
            if version.sizes[0] < max(self._model.size, POINTER_BYTES):
                locations = self._data_files_if_recorded(version.commit, name)
                if locations:
                    return locations
        return []

    def _data_files_if_recorded(self, commit: str, name: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(FileNotInCommit, UsageError):
            path = Path(folder, "graph")
            self._history.extract(commit, name, path, self._model.file_digest or "")
            if sha256_of(path) == self._model.file_digest:
                return _data_files(path)
        return []


def write_model(history: History, commit: str, name: str, target: Path, file_digest: str = "") -> None:
    """As it was at a commit. From Git LFS, it is fetched only if its own file has that digest."""
    history.extract(commit, name, target, file_digest)
    for location in _data_files(target):
        history.extract(commit, posixpath.join(posixpath.dirname(name), location), target.parent / location)


def _data_files(path: Path) -> list[str]:
    graph = graph_of(path)
    return sorted(graph.external_files) if graph else []
