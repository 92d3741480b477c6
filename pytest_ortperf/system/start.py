"""The world as it was when pytest started. Both versions of the code begin from that."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping

from pytest_ortperf.system import NOT_INHERITED
from pytest_ortperf.worker.watch.files import ONLY_LOOKING, READ, UPDATE, FileFunctions, Use
from pytest_ortperf.worker.watch.guard import Originals
from pytest_ortperf.worker.watch.watcher import note_connections

# pytest-xdist's variables belong to one of its workers.
_LEFT_OUT = (*NOT_INHERITED, "PYTEST_XDIST")


class Start:
    """What pytest began with, and what its collection did.

    Collecting imports today's code, which may change files. So from `watch_collection` to `end_collection`, each file
    is copied before it is changed, and the old version is given those originals.

    State:
        variables: those that pytest was started with, as far as a test's process inherits them.
        began_ns: by the calendar. Files that were written since are the doing of today's code.
        collected_ns: when the collection ended.
        read_by_collection: the files that Python read while pytest collected. None if that wasn't watched.
        has_connected: whether the collection looked a server up.
        originals: the folder that keeps files as they were. None until it is needed.
    """

    def __init__(self, variables: Mapping[str, str] | None = None, began_ns: int | None = None) -> None:
        """Without arguments, it is now."""
        given = os.environ if variables is None else variables
        self.variables = {name: value for name, value in given.items() if not name.startswith(_LEFT_OUT)}
        self.began_ns = began_ns or time.time_ns()
        self.collected_ns = self.began_ns
        self.read_by_collection: set[str] | None = None
        self.has_connected = False
        self.originals: str | None = None
        self._watching = contextlib.ExitStack()
        self._closing = contextlib.ExitStack()

    def to_send(self) -> tuple[dict[str, str], int, str]:
        """The arguments for `join` in another process."""
        return self.variables, self.began_ns, self.folder_of_originals()

    def join(self, variables: dict[str, str], began_ns: int, originals: str) -> None:
        """Go by what another process of the same run has sent."""
        if self.originals:
            import shutil

            shutil.copytree(self.originals, originals, dirs_exist_ok=True)
        self.variables = variables
        self.began_ns = began_ns
        self.originals = originals

    def folder_of_originals(self) -> str:
        from pytest_ortperf.system import files

        if self.originals is None:
            self.originals = str(self._closing.enter_context(files.scratch_folder()) / "originals")
            os.mkdir(self.originals)
        return self.originals

    def watch_collection(self) -> None:
        with contextlib.suppress(ImportError):
            import sqlite3  # noqa: F401 (so that it is watched too)
        self.read_by_collection = set()
        functions = FileFunctions()
        functions.observe(_Collecting(self, self.read_by_collection), left_alone=ONLY_LOOKING)
        self._watching.callback(functions.observe, None)
        stop_noting = note_connections(self._note_a_connection)
        self._watching.callback(stop_noting)

    def _note_a_connection(self) -> None:
        self.has_connected = True

    def end_collection(self) -> None:
        self.collected_ns = time.time_ns()
        self._watching.close()

    def at_the_end(self, callback: Callable[[], object]) -> None:
        self._closing.callback(callback)

    def close(self) -> None:
        self.end_collection()
        self._closing.close()


class _Collecting(Originals):
    """Besides keeping the originals, it notes which files are read."""

    def __init__(self, start: Start, read: set[str]) -> None:
        super().__init__(start.folder_of_originals, start.began_ns)
        self._read = read

    def after(self, use: Use) -> None:
        if use.how in (READ, UPDATE):
            self._read.add(use.path)
