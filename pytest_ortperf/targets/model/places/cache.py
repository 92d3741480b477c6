"""Models in this machine's cache, by digest."""

import contextlib
import functools
import shutil
from collections.abc import Callable
from pathlib import Path

from pytest_ortperf.domain.errors import (
    UsageError,
)
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.system import files
from pytest_ortperf.targets.model.files import ModelFiles, ModelReader, is_ort_format
from pytest_ortperf.versions.version import Cache

_CACHED_NAME = "ortperf-model"
Fill = Callable[[Path], None]
"""Writes a model at the given path, and its external data beside it."""


class ModelCache:
    """Each entry is a folder that holds a model and its external data, and is named by their digest."""

    def __init__(self, reader: ModelReader, cache: Cache) -> None:
        self._reader = reader
        self._cache = cache

    def get(self, digest: str) -> ModelFiles | None:
        return self._model_in(self._cache.get(f"models/{digest}"))

    def _model_in(self, entry: Path | None) -> ModelFiles | None:
        """An entry that no longer matches its digest is dropped."""
        if entry is None:
            return None
        with contextlib.suppress(UsageError, OSError):
            for path in (entry / f"{_CACHED_NAME}.onnx", entry / f"{_CACHED_NAME}.ort"):
                if path.exists():
                    model = self._reader.files(path)
                    if model.digest == entry.name:
                        return model
        files.remove(entry)
        return None

    def holds(self, model: ModelFiles) -> bool:
        return model.path.is_relative_to(self._cache.folder)

    def keep(self, model: ModelFiles) -> None:
        """Raises OSError."""
        if not self.get(model.digest):
            fill = functools.partial(copy_model, model)
            self._cache.keep(functools.partial(self._write, fill, model.digest))

    def fetch(self, fill: Fill, digest: str | None) -> ModelFiles | None:
        """Have `fill` write a model, and keep it if it has the digest wanted."""
        return self._model_in(self._cache.fetch(functools.partial(self._write, fill, digest)))

    def _write(self, fill: Fill, digest: str | None, folder: Path) -> str | None:
        """Returns the name to keep the folder under. None if the model isn't the one wanted."""
        folder.mkdir()
        path = folder / f"{_CACHED_NAME}.onnx"
        fill(path)
        with path.open("rb") as file:
            head = file.read(8)
        if is_ort_format(head):  # only once it is closed, since Windows can't rename an open file
            path = path.rename(path.with_suffix(".ort"))

        actual_digest = self._reader.files(path).digest
        if digest is not None and actual_digest != digest:
            return None
        self.get(actual_digest)  # which drops a damaged entry of that name
        return f"models/{actual_digest}"


def copy_model(model: ModelFiles, path: Path) -> None:
    """A copy, never a link: exporters overwrite files in place."""
    targets = [path, *(path.parent / location for location in model.external)]
    for source, target in zip(model.paths, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def note_on_a_failed_cache(error: OSError) -> Note:
    return Note(f"What was recorded couldn't be cached ({error.strerror}). Set ORTPERF_CACHE to a writable folder.")
