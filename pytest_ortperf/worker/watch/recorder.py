"""Logging the files that a test uses, each with the part of the test that used it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from types import FrameType

from .events import HELD, MAPPED, MODEL_SUFFIXES, Log, Touched
from .files import APPEND, CHANGES, LIST, MISSING, READ, STAT, STAT_A_LINK, Observer, Use
from .paths import STANDARD_LIBRARY, Trees, is_inside, name_among_packages

_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")
_open = os.open  # as it is before it is watched


class Callers:
    """Who is running the current code."""

    def __init__(self, trees: Trees) -> None:
        self.is_of_the_project = functools.lru_cache(maxsize=None)(trees.is_of_the_project)
        self.fixture = ""
        """The one that is being built, if several tests may share it."""

    def opener(self) -> str:
        """The nearest of the project's files on the stack. Empty if there is none."""
        frame: FrameType | None = sys._getframe()
        while frame:
            file = frame.f_globals.get("__file__")
            if isinstance(file, str) and self.is_of_the_project(file):
                return file
            frame = frame.f_back
        return ""

    def during(self) -> str:
        """The file of the module that is being imported, or else the fixture. What these do, they do only once."""
        frame: FrameType | None = sys._getframe()
        while frame:
            code = frame.f_code
            if code.co_name == "<module>" and not code.co_filename.startswith("<"):
                file = frame.f_globals.get("__file__")
                if isinstance(file, str) and frame.f_globals.get("__name__") not in ("__main__", "__mp_main__"):
                    return file
            frame = frame.f_back
        return self.fixture


class Recorder(Observer):
    def __init__(self, trees: Trees, log: Log, callers: Callers, first: Observer) -> None:
        """`first` decides which path is used."""
        self._trees = trees
        self._log = log
        self._callers = callers
        self._first = first
        self._is_logged = functools.lru_cache(maxsize=4096)(self._matters)
        self._by_the_test: set[Use] = set()
        """Uses that needn't be looked at again, which spares two walks of the stack."""
        self.names_read: set[str] = set()
        """Without their folders."""

    def before(self, use: Use) -> str:
        __tracebackhide__ = True
        return self._first.before(use)

    def after(self, use: Use) -> None:
        if use in self._by_the_test or not self._is_logged(use):
            return
        event = Touched(use.path, use.how, self._callers.opener(), self._callers.during())
        self._log.write_once(event)
        if use.how == READ and event.opener:
            self.names_read.add(os.path.basename(use.path))
        if event.opener and not event.during:
            self._by_the_test.add(use)

    def next_test(self) -> None:
        self._by_the_test.clear()

    def _matters(self, use: Use) -> bool:
        path, how = use
        if "__pycache__" in path or how == STAT_A_LINK:
            return False
        if self._callers.is_of_the_project(path) or self._trees.names_in_today(path):
            return True
        if how in (STAT, MISSING) or path.startswith(_OF_THE_SYSTEM):
            return False
        if name_among_packages(path) is None:
            return how != LIST and not is_inside(path, STANDARD_LIBRARY)
        return how in CHANGES or path.lower().endswith(MODEL_SUFFIXES) or "-info" + os.sep not in path

    def note_native_files(self) -> None:
        """Native code tells us nothing, but Linux shows the libraries and the files that it holds."""
        if sys.platform != "linux":
            return
        with contextlib.suppress(OSError):
            with os.fdopen(_open("/proc/self/maps", os.O_RDONLY), errors="surrogateescape") as maps:
                mapped = {line[line.index("/") : -1] for line in maps if "/" in line}
            for path in mapped:
                if name_among_packages(path) is None and self._is_logged(Use(path, READ)):
                    self._log.write_once(Touched(path, MAPPED, "", ""))
            for descriptor in os.listdir("/proc/self/fd"):
                self._note_descriptor(int(descriptor))

    def _note_descriptor(self, descriptor: int) -> None:
        import fcntl

        with contextlib.suppress(OSError):  # it has been closed
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if mode != os.O_RDONLY and os.path.isfile(path) and self._is_logged(Use(path, APPEND)):
                self._log.write_once(Touched(path, APPEND if mode == os.O_WRONLY else HELD, "", ""))
