"""This machine's copies of recorded files, by digest. They serve where git has none, as for uncommitted edits."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pytest_ortperf.system import files
from pytest_ortperf.targets.code.work_tree import digest_of


class FileCache:
    def __init__(self, limit_bytes: float) -> None:
        self._folder = files.cache_folder() / "code"
        self._limit_bytes = limit_bytes
        self._used: set[str] = set()

    def get(self, digest: str) -> Path | None:
        path = self._folder / digest
        with contextlib.suppress(OSError):
            if digest_of(path) == digest:
                self._use(path)
                return path
        return None

    def keep(self, digests: Mapping[Path, str]) -> None:
        """Raises OSError."""
        self._folder.mkdir(parents=True, exist_ok=True)
        has_grown = False
        for source, digest in digests.items():
            if digest not in self._used and not self.get(digest):
                with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._folder) as folder:
                    os.replace(shutil.copy(source, folder), self._folder / digest)
                self._used.add(digest)
                has_grown = True
        if has_grown:
            self._evict()

    def _use(self, path: Path) -> None:
        self._used.add(path.name)
        with contextlib.suppress(OSError):  # the cache is read-only
            os.utime(path)

    def _evict(self) -> None:
        files.remove_abandoned(self._folder, ".draft-*")
        with contextlib.suppress(OSError):  # another run is evicting too
            entries = sorted(
                ((path.stat(), path) for path in self._folder.glob("[!.]*")), key=lambda one: one[0].st_mtime
            )
            total = sum(facts.st_size for facts, _ in entries)
            for facts, path in entries:
                if total > self._limit_bytes and path.name not in self._used:
                    path.unlink()
                    total -= facts.st_size
