"""Models in git history and Git LFS."""

import contextlib
import functools
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.records import ModelRecord
from pytest_ortperf.system.files import sha256_of
from pytest_ortperf.system.git import POINTER_BYTES
from pytest_ortperf.targets.model.archive.cache import ModelCache
from pytest_ortperf.targets.model.files import ModelFiles, graph_of
from pytest_ortperf.versions.history import FileNotInCommit, History


def write_model(history: History, commit: str, name: str, target: Path, file_digest: str = "") -> None:
    """As it was at a commit. From Git LFS, it is fetched only if its own file has that digest."""
    history.extract(commit, name, target, file_digest)
    for location in _data_files(target):
        history.extract(commit, posixpath.join(posixpath.dirname(name), location), target.parent / location)


def _data_files(path: Path) -> list[str]:
    graph = graph_of(path)
    return sorted(graph.external_files) if graph else []


class Search:
    """For one recorded model, through all of history. It can be run again when a clone has been deepened."""

    def __init__(
        self, history: History, cache: ModelCache, model: ModelRecord, name: str | None, baselines: str | None
    ) -> None:
        """`name` is the model's in the repository, and `baselines` that of their folder."""
        self._history, self._cache, self._model, self._name, self._baselines = history, cache, model, name, baselines
        self._tried: set[tuple[str, str]] = set()

    def run(self) -> ModelFiles | None:
        """Raises OrtperfError if it wasn't found, and a commit that may have it couldn't be read."""
        model, obstacle = self._model, None
        for commit, name in (one for one in self._candidates() if one not in self._tried):
            self._tried.add((commit, name))
            fill = functools.partial(
                write_model, self._history, commit, name, file_digest=model.file_digest or model.digest
            )
            try:
                if found := self._cache.fetch(fill, model.digest):
                    return found
            except (FileNotInCommit, UsageError):  # not a whole model, so not the one that was recorded
                continue
            except OrtperfError as error:  # another commit may still have it
                obstacle = obstacle or error
        if obstacle:
            raise obstacle
        return None

    def _candidates(self) -> Iterator[tuple[str, str]]:
        # The last commit that put this digest into a baseline nearly always holds the model too.
        likely = functools.cache(
            lambda: self._history.bringing(self._baselines, self._model.digest)[:1] if self._baselines else []
        )
        if self._name and "\n" not in self._name:
            yield from self._versions_of(self._name, likely)
        for name in self._history.ever_added(":(icase)*.onnx", ":(icase)*.ort"):
            if name != self._name:  # it was moved before it was committed
                yield from self._versions_of(name, likely)

    def _versions_of(self, name: str, likely: Callable[[], list[str]]) -> Iterator[tuple[str, str]]:
        """Sizes rule out nearly all of them, without their weights being read."""
        names, model = [name], self._model
        if model.file_digest:  # new weights may leave the graph's own file as it was
            graphs = (
                one for one in self._history.search(names, likely) if one.sizes[0] < max(model.size, POINTER_BYTES)
            )
            if not (data := next(filter(None, (self._data_if_the_graph(one.commit, name) for one in graphs)), None)):
                return
            names += [posixpath.normpath(posixpath.join(posixpath.dirname(name), location)) for location in data]
        yield from ((one.commit, name) for one in self._history.search(names, likely) if one.may_hold(model.size))

    def _data_if_the_graph(self, commit: str, name: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(FileNotInCommit, UsageError):
            self._history.extract(commit, name, file := Path(folder, "graph"), self._model.file_digest or "")
            return _data_files(file) if sha256_of(file) == self._model.file_digest else []
        return []
