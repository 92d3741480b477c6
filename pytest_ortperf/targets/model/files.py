"""A model on disk: its files, their digest, and what is wrong with them.

A model is its own file, and any files of external data beside it. `ModelReader` checks and hashes them. It tells by
their stamps whether they have changed since.
"""

import hashlib
import os
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from pytest_ortperf.config.model_refs import HubAddress
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.system.files import sha256_of, stays_inside
from pytest_ortperf.system.git import lfs_digest
from pytest_ortperf.targets.model.graph import Graph, Malformed, read_graph

_GRAPHS_KEPT = 8
_ZIP_OR_PICKLE = (b"PK\x03\x04", b"\x80\x02", b"\x80\x04")
Stamp = tuple[tuple[int, ...], ...]
"""For each file, its size, times and inode: a cheap way to see that it has changed. Empty if one is missing."""


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    external: tuple[str, ...]
    """Locations of external data, relative to the model's folder."""
    digest: str
    """SHA-256 of the file; with external data, of every file's SHA-256."""
    file_digest: str
    """SHA-256 of the model's own file, without its external data."""
    size: int
    stamp: Stamp
    hub: HubAddress | None = None
    url: str | None = None
    """The name of the address that it was downloaded from."""

    @property
    def paths(self) -> list[Path]:
        return [self.path, *(self.path.parent / location for location in self.external)]

    def has_changed(self) -> bool:
        return _stamp(self.paths) != self.stamp


class ModelReader:
    """Reads and hashes each model once, unless it changes."""

    def __init__(self) -> None:
        self._files: dict[Path, ModelFiles] = {}
        self._digests: dict[tuple[Path, Stamp], str] = {}
        self._graphs: OrderedDict[tuple[Path, Stamp], Graph | None] = OrderedDict()

    def graph(self, path: Path) -> Graph | None:
        key = (path, _stamp([path]))
        if key not in self._graphs:
            self._graphs[key] = graph_of(path)
            if len(self._graphs) > _GRAPHS_KEPT:
                self._graphs.popitem(last=False)
        return self._graphs[key]

    def check(self, path: Path) -> tuple[str, ...]:
        """Refuse a model that isn't whole. Returns the locations of its external data."""
        graph = self.graph(path)
        needed = graph.external_files if graph else {}
        for location, least in needed.items():
            data = path.parent / location
            head_of(data, f"{path.name}'s external data")
            if data.stat().st_size < least:
                raise UsageError(
                    f"{path.name}'s external data {data} is truncated: it has {data.stat().st_size:,} "
                    f"of {least:,} bytes. Export or download it again."
                )
        return tuple(sorted(needed))

    def file_digest(self, path: Path) -> str:
        key = (path, _stamp([path]))
        if key not in self._digests:
            self._digests[key] = sha256_of(path)
        return self._digests[key]

    def files(self, path: Path) -> ModelFiles:
        if path not in self._files or self._files[path].has_changed():
            external = self.check(path)
            paths = [path, *(path.parent / location for location in external)]
            stamp = _stamp(paths)
            digests = [self.file_digest(file) for file in paths]
            size = sum(file_size for file_size, *_ in stamp)
            self._files[path] = ModelFiles(path, external, _joined(digests), digests[0], size, stamp)
        return self._files[path]


def _joined(digests: list[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest() if len(digests) > 1 else digests[0]


def _stamp(paths: list[Path]) -> Stamp:
    try:
        statuses = [os.stat(path) for path in paths]
    except OSError:
        return ()
    return tuple((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino) for status in statuses)


def graph_of(path: Path) -> Graph | None:
    """None for onnxruntime's own .ort format, which only onnxruntime reads."""
    head = head_of(path, "The model")
    if not head:
        raise UsageError(f"The model {path} is empty. Export or download it again.")
    if is_ort_format(head):
        return None

    try:
        with path.open("rb") as file:
            graph = read_graph(file)
    except Malformed as error:
        if head.startswith(_ZIP_OR_PICKLE):
            raise UsageError(f"{path} is an archive or a checkpoint, not an ONNX model. Export it to ONNX.") from None
        raise UsageError(
            f"The model {path} is truncated, or is not ONNX: {error}. Export or download it again."
        ) from None

    for location in graph.external_files:
        if not stays_inside(location):
            raise UsageError(
                f"The model {path} keeps data at {location!r}, outside its folder. "
                "Save it again with the data beside it."
            )
    return graph


def head_of(path: Path, what: str) -> bytes:
    """A file's first bytes. Raises UsageError, which calls the file `what`, if it can't be used."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{what} {path} is not a file. Give the path of a model.")
        with path.open("rb") as file:
            head = file.read(1024)
    except FileNotFoundError:
        neighbours = [file.name for file in path.parent.glob("*") if file.suffix.lower() in (path.suffix, ".onnx")]
        raise UsageError(
            f"{what} {path} doesn't exist.{did_you_mean(path.name, neighbours)} "
            "Check the path, or build or download it first."
        ) from None
    except OSError as error:
        raise UsageError(f"{what} {path} can't be read: {error.strerror}. Check its permissions.") from None
    if lfs_digest(head):
        raise UsageError(
            f"{what} {path} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull`; with actions/checkout, set `lfs: true`."
        )
    return head


def is_ort_format(head: bytes) -> bool:
    return head[4:8] == b"ORTM"
