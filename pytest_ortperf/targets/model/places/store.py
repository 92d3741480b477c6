"""The team's store of models that git doesn't keep: a folder or an fsspec URL, laid out by digest."""

import contextlib
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_ortperf.domain.errors import (
    ModelNotFound,
    OrtperfError,
    UsageError,
)
from pytest_ortperf.domain.text import last_lines, without_secrets
from pytest_ortperf.targets.model.files import ModelFiles, graph_of


class TeamStore:
    """A model is at `DIGEST/model`, and its external data under `DIGEST/data/`."""

    def __init__(self, place: str) -> None:
        import fsspec

        self.name = re.sub(r"(?<=//).*@|\?.*", "", place)  # without credentials
        self.is_remote = "://" in place and not place.startswith("file:")
        try:
            self._system: Any
            self._system, self._top = fsspec.core.url_to_fs(place, skip_instance_cache=True)
        except (ImportError, ValueError, OSError) as error:
            raise UsageError(
                f"The store {self.name} can't be opened: {without_secrets(str(error))}. Give a folder, or a URL whose "
                "fsspec package (s3fs, gcsfs, adlfs) is installed."
            ) from None

    def put(self, model: ModelFiles) -> None:
        graph = f"{self._top}/{model.digest}/model"
        targets = [graph, *(f"{self._top}/{model.digest}/data/{location}" for location in model.external)]
        with self._failing(OrtperfError, "written"):
            # The graph goes last, so that an entry that has one is whole.
            for source, target in reversed(list(zip(model.paths, targets, strict=True))):
                if self._system.exists(target) and self._system.size(target) == source.stat().st_size:
                    continue
                is_object_storage = self.is_remote and not self.name.startswith(("sftp:", "ssh:", "ftp:", "smb:"))
                if is_object_storage:  # where an object appears whole
                    self._system.put_file(str(source), target)
                else:
                    draft = f"{target}.{uuid.uuid4().hex}.tmp"
                    self._system.makedirs(target.rpartition("/")[0], exist_ok=True)
                    self._system.put_file(str(source), draft)
                    self._system.mv(draft, target)

    def has(self, digest: str) -> bool:
        """fsspec's own `exists` answers False to any error, so this reads a byte."""
        with self._failing(ModelNotFound, "read"):
            try:
                self._system.cat_file(f"{self._top}/{digest}/model", start=0, end=1)
            except FileNotFoundError:
                # A folder that isn't mounted, or a misspelled bucket, answers the same. A web server needn't list.
                if not self.name.startswith(("http:", "https:")):
                    self._system.info(self._top)
                return False
        return True

    def fill(self, digest: str, path: Path) -> None:
        with self._failing(ModelNotFound, "read"):
            self._system.get_file(f"{self._top}/{digest}/model", str(path))
            graph = graph_of(path)
            locations = graph.external_files if graph else {}
            for location in locations:
                (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
                self._system.get_file(f"{self._top}/{digest}/data/{location}", str(path.parent / location))

    @contextlib.contextmanager
    def _failing(self, kind: type[OrtperfError], verb: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # each file system has exceptions of its own
            cause = "not found" if type(error) is FileNotFoundError else last_lines(str(error), 1, 300)
            cause = cause or type(error).__name__
            raise kind(f"the store {self.name} can't be {verb} ({cause}); check its address and credentials") from None
