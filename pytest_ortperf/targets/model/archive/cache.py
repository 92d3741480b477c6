"""This machine's cache of old models, by digest. What was used least recently goes first."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.system import files
from pytest_ortperf.targets.model.files import ModelFiles, ModelReader, is_ort_format

_GRAPH = "ortperf-model"
_IN_USE_S = 120
Fill = Callable[[Path], None]
"""Writes a model at the given path, and its external data beside it."""


class ModelCache:
    def __init__(self, reader: ModelReader, limit_bytes: float, spare_folder: Callable[[], Path]) -> None:
        """`spare_folder` gives a place for old models where the cache is read-only or full."""
        self._spare_folder = spare_folder
        self._reader = reader
        self._limit_bytes = limit_bytes
        self._folder = files.cache_folder() / "models"
        self._used: set[str] = set()

    def get(self, digest: str) -> ModelFiles | None:
        """An entry that no longer matches its digest is dropped."""
        entry = self._folder / digest
        if not os.path.isdir(entry):
            return None
        with contextlib.suppress(UsageError, OSError):
            for path in (entry / f"{_GRAPH}.onnx", entry / f"{_GRAPH}.ort"):
                if path.exists() and (model := self._reader.files(path)).digest == digest:
                    self._used.add(digest)
                    with contextlib.suppress(OSError):
                        os.utime(entry)
                    return model
        shutil.rmtree(entry, ignore_errors=True)
        return None

    def holds(self, model: ModelFiles) -> bool:
        return model.path.is_relative_to(self._folder)

    def keep(self, model: ModelFiles) -> None:
        """A copy, never a link: exporters overwrite files in place."""

        def copy(path: Path) -> None:
            for source, target in zip(
                model.paths, [path, *(path.parent / name for name in model.external)], strict=True
            ):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)

        if not self.get(model.digest):
            self._publish(self._draft(self._folder, copy, model.digest))

    def fetch(self, fill: Fill, digest: str | None) -> ModelFiles | None:
        """Have `fill` write a model, and keep it if it has the digest wanted."""
        try:
            return self._publish(self._draft(self._folder, fill, digest))
        except OSError:
            return self._draft(self._spare_folder(), fill, digest)

    def _draft(self, parent: Path, fill: Fill, digest: str | None) -> ModelFiles | None:
        parent.mkdir(parents=True, exist_ok=True)
        files.remove_abandoned(parent, ".draft-*")
        path = Path(tempfile.mkdtemp(prefix=".draft-", dir=parent), f"{_GRAPH}.onnx")
        model = None
        try:
            fill(path)
            with path.open("rb") as file:
                head = file.read(8)
            if is_ort_format(head):  # only now, since Windows can't rename an open file
                path = path.rename(path.with_suffix(".ort"))
            found = self._reader.files(path)
            model = found if digest is None or found.has_digest(digest) else None
        finally:
            if model is None:
                shutil.rmtree(path.parent, ignore_errors=True)
        return model

    def _publish(self, draft: ModelFiles | None) -> ModelFiles | None:
        if draft is None:
            return None
        draft.path.parent.chmod(0o755)
        try:
            draft.path.parent.rename(self._folder / draft.digest)
        except OSError:  # another run has put it there
            shutil.rmtree(draft.path.parent, ignore_errors=True)
        model = self.get(draft.digest)
        self._evict()
        return model

    def _evict(self) -> None:
        with contextlib.suppress(OSError):  # another run is evicting too
            entries = sorted((path.stat().st_mtime, path) for path in self._folder.glob("[!.]*"))
            sizes = {path: files.size_of(path) for _, path in entries}
            total = sum(sizes.values())
            for used, path in entries:
                # An entry touched a moment ago may be in another run's hands; it goes only under pressure.
                spared = path.name in self._used or (
                    time.time() - used < _IN_USE_S and total <= 1.25 * self._limit_bytes
                )
                if total > self._limit_bytes and not spared:
                    shutil.rmtree(path, ignore_errors=True)
                    total -= sizes[path]

    def release(self) -> None:
        """The models handed out so far are no longer needed by this run."""
        self._used.clear()
