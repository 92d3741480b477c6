"""Logging the files that Python opens. An audit hook could do that too, but could never be taken off for timing."""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
from types import FrameType
from typing import Any, Callable

from .events import MODEL_SUFFIXES, Log, Opened
from .paths import Trees

_WRITE_FLAGS = os.O_TRUNC | os.O_APPEND | os.O_EXCL | os.O_WRONLY


class _Watched:
    """Stands in for a built-in function. Unlike a Python function, it doesn't become a method when a class holds it."""

    def __init__(self, function: Callable[..., Any], note: Callable[..., None]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._note = function, note

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        opened = self._function(*arguments, **keywords)
        self._note(*arguments, **keywords)
        return opened


class Opens:
    def __init__(self, trees: Trees, log: Log) -> None:
        self._trees, self._log = trees, log
        self._seen: set[tuple[str, bool]] = set()
        self._is_of_the_project = functools.lru_cache(maxsize=None)(trees.is_of_the_project)
        by_mode, by_flags = _Watched(io.open, self._note_mode), _Watched(os.open, self._note_flags)
        self._patches = [
            (builtins, "open", builtins.open, by_mode),
            (io, "open", io.open, by_mode),
            (io, "open_code", io.open_code, _Watched(io.open_code, self._note_flags)),
            (os, "open", os.open, by_flags),
        ]
        # Python's own modules look here to learn what a function can do.
        if os.open in os.supports_dir_fd:
            os.supports_dir_fd.add(by_flags)

    def watch(self, is_on: bool) -> None:
        for module, name, plain, watched in self._patches:
            if getattr(module, name) in (plain, watched):  # else the test has replaced it
                setattr(module, name, watched if is_on else plain)

    def _note_mode(self, file: Any, mode: str = "r", *others: Any, **keywords: Any) -> None:
        self._note(file, bool(set(mode) & set("wax")))

    def _note_flags(self, path: Any, flags: int = 0, *others: Any, dir_fd: int | None = None, **keywords: Any) -> None:
        if dir_fd is None:
            self._note(path, bool(flags & _WRITE_FLAGS))

    def _note(self, file: Any, to_write: bool) -> None:
        if isinstance(file, int) or not self._log.is_on:
            return
        path = os.path.abspath(os.fsdecode(file))
        if (path, to_write) not in self._seen:
            self._seen.add((path, to_write))
            if path.lower().endswith(MODEL_SUFFIXES) or self._trees.is_of_the_project(path):
                self._log.write(Opened(path, to_write, self._opener()))

    def _opener(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame:
            file = frame.f_globals.get("__file__")
            if isinstance(file, str) and self._is_of_the_project(file):
                return file
            frame = frame.f_back
        return ""
