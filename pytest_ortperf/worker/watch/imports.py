"""Logging what is imported, and giving a side in a checkout its own modules however the project is installed.

No one hook of Python's sees it all, so there are three. `Finder` sees each module that is looked for, and leads it
into the checkout. `ImportStatements` sees who imports what. `watch_source_files` sees each source file that is loaded.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from threading import get_ident
from types import CodeType, FrameType, ModuleType
from typing import Any, Callable

from .events import Imported, Log, ModuleFound, ModuleNotFound, WatchSettings
from .files import Callers
from .paths import Trees

_STANDARD = frozenset(getattr(sys, "stdlib_module_names", ()))
# They run the test, and are no part of what is timed. Nor is what only they import.
TEST_RUNNERS = ("pytest", "_pytest", "pluggy", "xdist")


class Finder:
    """Asks the other finders, so that it also sees what the import hook of an editable install answers."""

    def __init__(self, settings: WatchSettings, trees: Trees, log: Log, callers: Callers) -> None:
        self._settings = settings
        self._trees = trees
        self._log = log
        self._callers = callers

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._settings["extensions"]:
            spec = spec_from_file_location(name, self._settings["extensions"][name])
        else:
            spec = self._as_others_find(name, path, target)
            if spec and self._trees.is_a_checkout:
                spec = self._in_the_checkout(spec)
        if spec is None:
            self._log.write_once(ModuleNotFound(name, self._callers.during()))
        elif spec.has_location and spec.origin:
            self._log.write_once(ModuleFound(name, spec.origin))
        return spec

    def _as_others_find(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        for finder in later:
            spec = finder.find_spec(name, path, target)
            if spec:
                return spec
        return None

    def _in_the_checkout(self, spec: ModuleSpec) -> ModuleSpec:
        """With the module's file, and a package's folders, moved out of the work tree."""
        folders = list(spec.submodule_search_locations or ())
        moved_folders = [self._trees.moved(folder) for folder in folders]
        origin = spec.origin
        if spec.has_location and origin:
            origin = self._trees.moved(origin)

        if origin and origin != spec.origin:
            if os.path.exists(origin):
                old_spec = spec_from_file_location(spec.name, origin)
            else:
                old_spec = self._where_it_used_to_be(spec.name, origin)
                moved_folders = []
            if old_spec is None:
                raise ModuleNotFoundError(f"No module named {spec.name!r} in the old code", name=spec.name)
            spec = old_spec

        if moved_folders and moved_folders != folders:
            beside_its_file = list(spec.submodule_search_locations or ()) if spec.has_location else []
            spec.submodule_search_locations = list(dict.fromkeys(beside_its_file + moved_folders))
        return spec

    def _where_it_used_to_be(self, name: str, origin: str) -> ModuleSpec | None:
        """A module may have become a package since, or a package may have moved into src/."""
        if "." in name:
            return None
        folder = os.path.dirname(origin)
        beside = os.path.dirname(folder) if os.path.basename(origin) == "__init__.py" else folder
        return PathFinder.find_spec(name, [beside, *self._settings["last_paths"]])


class _ImportStandIn(functools.partial[Any]):
    """It travels to another process by name, as the function that it stands in for would.

    As a partial, it adds no frame to the stack.
    """

    def __new__(cls, function: Callable[..., Any], name: str) -> _ImportStandIn:
        self = super().__new__(cls, function)
        self.__dict__.update(place=name, __name__=name.partition(":")[2])
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self.__dict__["place"],)


class ImportStatements:
    """Sees who imports what. A finder can't, since it isn't asked about a module that is loaded already.

    It stands in for `__import__` and `import_module`. A statement in a function may run 100,000 times, so each is
    noted only once, until another module has been loaded.

    State:
        _noted: the statements that needn't be noted again.
        _module_count: how many modules were loaded when `_noted` was emptied.
        _after_each: called for every statement that is noted, also if `_logs_each` is false.
    """

    def __init__(self, log: Log, callers: Callers, logs_each: bool, after_each: Callable[[], None]) -> None:
        self._log = log
        self._callers = callers
        self._logs_each = logs_each
        self._after_each = after_each
        self._noted: set[object] = set()
        self._module_count = 0
        self._import = builtins.__import__
        self._import_module = importlib.import_module
        self._watched_import = _ImportStandIn(self._noting_import, "builtins:__import__")
        self._watched_import_module = _ImportStandIn(self._noting_import_module, "importlib:import_module")

    def note_anew(self) -> None:
        """Another module, fixture or test is now the one that imports."""
        self._noted.clear()
        self._module_count = len(sys.modules)

    def watch(self, is_on: bool) -> None:
        self.note_anew()
        if builtins.__import__ in (self._import, self._watched_import):  # else the test has replaced it
            builtins.__import__ = self._watched_import if is_on else self._import
        importlib.import_module = self._watched_import_module if is_on else self._import_module

    def _noting_import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        __tracebackhide__ = True
        count = len(sys.modules)
        module = self._import(name, globals, locals, fromlist, level)
        if count != self._module_count or len(sys.modules) != count:
            self.note_anew()

        importer = str(globals.get("__name__")) if isinstance(globals, dict) else ""
        statement = (id(globals), name, level, tuple(fromlist or ()), get_ident())
        if statement not in self._noted:
            if importer and importer.partition(".")[0] not in _STANDARD:  # which imports on any caller's behalf
                self._noted.add(statement)
            self._note(name if level == 0 else None, module, fromlist or ())
        return module

    def _noting_import_module(self, name: str, package: str | None = None) -> Any:
        __tracebackhide__ = True
        module = self._import_module(name, package)
        self.note_anew()
        self._note(None, module, ())
        return module

    def _note(self, absolute_name: str | None, module: Any, members: Any) -> None:
        # No fault here may reach the importer. A thread of a native library has no frame to look at, for one.
        with contextlib.suppress(Exception):
            self._after_each()
            name = absolute_name or module.__name__
            if not self._logs_each or name.partition(".")[0] in _STANDARD:
                return

            frame = sys._getframe(2)  # past this method and the stand-in
            # Python's own modules import on a caller's behalf, as pickle does.
            while frame.f_back and _package_of(frame) in _STANDARD:
                frame = frame.f_back
            importer = str(frame.f_globals.get("__file__") or "")
            is_direct = bool(importer) and self._callers.is_of_the_project(importer)

            files = tuple(_files_behind(name, members))
            if _package_of(frame).startswith(TEST_RUNNERS) and not is_direct:
                files = tuple(filter(self._callers.is_of_the_project, files))
            if files:
                self._log.write_once(Imported(files, is_direct, self._callers.during()))


def _files_behind(name: str, members: Any) -> Iterator[str]:
    """Of a module, of the packages above it, and of those members that are modules."""
    parts = name.split(".")
    modules = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
    modules += [f"{name}.{member}" for member in members]
    for module in modules:
        file = file_of(sys.modules.get(module))
        if file:
            yield file


def file_of(module: object) -> str | None:
    """Without getattr, which would wake a lazy module."""
    if not isinstance(module, ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def watch_source_files(trees: Trees, log: Log, callers: Callers, compiled: Callable[[str], CodeType | None]) -> None:
    """Every module passes here, also one that asks no finder. `compiled` may give a file's code in Python's place."""
    get_code = SourceFileLoader.get_code

    def watched(loader: SourceFileLoader, fullname: str) -> Any:
        __tracebackhide__ = True
        given_path = os.path.abspath(loader.path)
        path = trees.moved_as_written(given_path)
        log.write_once(ModuleFound(fullname, path))
        if callers.is_of_the_project(path):
            if callers.opener():
                log.write_once(Imported((loader.path,), True, callers.during()))
            code = compiled(path)
            if code:
                return code
        if path != given_path:
            loader = SourceFileLoader(fullname, path)
        return get_code(loader, fullname)

    SourceFileLoader.get_code = watched  # type: ignore[method-assign, assignment]
