"""This machine's cache of old models, files and builds. They share one limit: what was used longest ago goes first."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pytest_ortperf.system import files

_KINDS = ("models", "code", "builds")
_IN_USE_S = 120

Fill = Callable[[Path], str | None]
"""Writes a file or a folder at the given path, and returns its name in the cache. None discards it."""


class Cache:
    """An entry is a file or a folder with a name such as `models/DIGEST`."""

    def __init__(self, limit_bytes: float, spare_folder: Callable[[], Path]) -> None:
        """`spare_folder` gives a place for what this run needs, where the cache is read-only or full."""
        self._limit_bytes, self._spare_folder = limit_bytes, spare_folder
        self.folder = files.cache_folder()
        self._used: set[Path] = set()
        self._has_grown = False

    def get(self, name: str) -> Path | None:
        """It is spared by this run until `release`."""
        if not os.path.exists(entry := self.folder / name):
            return None
        self._used.add(entry)
        with contextlib.suppress(OSError):  # the cache is read-only
            os.utime(entry)
        return entry

    def keep(self, fill: Fill) -> Path | None:
        """Raises OSError if the cache can't take it."""
        if entry := _add(self.folder, fill):
            self._used.add(entry)
            self._has_grown = True
        return entry

    def fetch(self, fill: Fill) -> Path | None:
        """Like `keep`, for what this run needs whether or not the cache can take it."""
        try:
            return self.keep(fill)
        except OSError:
            return _add(self._spare_folder(), fill)

    def place_for(self, name: str) -> Path:
        """Where to make an entry that can't be moved once it is made."""
        with contextlib.suppress(OSError):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        if (entry := self.get(name)) and os.access(entry, os.W_OK):
            self._has_grown = True
            return entry
        return self._spare_folder() / name

    def release(self) -> None:
        """The entries handed out so far are no longer needed by this run. Those past the limit are removed."""
        used, has_grown = self._used, self._has_grown
        self._used, self._has_grown = set(), False
        with contextlib.suppress(OSError):  # another run is removing entries too
            paths = [path for kind in _KINDS for path in (self.folder / kind).glob("[!.]*")] if has_grown else []
            sizes = {path: files.size_of(path) for path in paths}
            total = sum(sizes.values())
            for used_at, path in sorted((path.stat().st_mtime, path) for path in paths):
                # An entry touched a moment ago may be in another run's hands; it goes only under pressure.
                is_spared = path in used or (time.time() - used_at < _IN_USE_S and total <= 1.25 * self._limit_bytes)
                if total > self._limit_bytes and not is_spared:
                    files.remove(path)
                    total -= sizes[path]


def _add(home: Path, fill: Fill) -> Path | None:
    """An entry appears whole, or not at all."""
    home.mkdir(parents=True, exist_ok=True)
    files.remove_abandoned(home, ".draft-*")
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as folder:
        if (name := fill(draft := Path(folder, "entry"))) is None:
            return None
        (home / name).parent.mkdir(exist_ok=True)
        if not os.path.exists(home / name):
            with contextlib.suppress(OSError):  # another run has just put it there
                draft.rename(home / name)
    return home / name
