"""Starting to watch this process, and pausing while calls are timed."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import json
import os
import site
import sys
from collections.abc import Iterator
from types import CodeType
from typing import TYPE_CHECKING

from .children import Children, note_connections
from .events import SETTINGS_VARIABLE, SIDE_MODULE, ChildStarted, Connected, Log, ModuleFound, StageBegan, WatchSettings
from .files import ONLY_LOOKING, FileFunctions, Observer
from .imports import Finder, ImportStatements, file_of, watch_source_files
from .paths import Trees
from .recorder import Callers, Recorder
from .sessions import Sessions

if TYPE_CHECKING:
    from .awaited import Awaited
    from .guard import Guard
    from .stacks import Sampler
    from .tripwires import Tripwires

current: Watcher | None = None


class Watcher:
    """It logs the process's imports, files, children and sessions.

    While calls are timed, nothing is logged and Python's own functions are back. Only the guard stays on.
    """

    def __init__(self, settings: WatchSettings) -> None:
        self._settings = settings
        self._trees = Trees(settings["today"], settings["tree"], settings["not_project"], settings["moves"])
        self.log = Log(settings["log"])
        self.callers = Callers(self._trees)
        self.has_other_packages = bool(settings["first_paths"])
        self.tripwires: Tripwires | None = None
        self.awaited: Awaited | None = None
        self._guard: Guard | None = None
        self._sampler: Sampler | None = None
        self._noted: set[str] = set()
        self._recorder = Recorder(self._trees, self.log, self.callers, self._first_observer())
        self._files = FileFunctions()
        self._sessions = Sessions(settings, self._trees, self.log, self._recorder)
        self._children = Children(self._trees, self.log, self.callers, self._note_a_start)
        self._statements = ImportStatements(self.log, self.callers, settings["logs_imports"], self._after_an_import)
        for folder in settings["last_sites"]:
            site.addsitedir(folder)
        self.use_paths(sys.path)
        sys.meta_path.insert(0, Finder(settings, self._trees, self.log, self.callers))
        watch_source_files(self._trees, self.log, self.callers, self._with_tripwires)
        self._statements.watch(True)
        self._files.observe(self._guard)
        atexit.register(self.note_modules)

    def _first_observer(self) -> Observer:
        if guard := self._settings["guard"]:
            from .guard import Guard

            self._guard = Guard(guard, self._trees, self.log, lambda: self.watch(self.log.is_on))
            self._guard.keep_resolved_paths_inside()
            return self._guard
        if originals := self._settings["originals"]:
            from .originals import Originals

            folder, began_ns = originals
            return Originals(lambda: folder, began_ns)
        return Observer()

    def begin_as_a_side(self) -> None:
        """Before pytest loads anything. Children inherit Landlock, and their edited functions all count."""
        gc.disable()  # pytest's own start leaves next to no garbage to look for
        guard = self._settings["guard"]
        if guard and guard["uses_landlock"]:
            from . import landlock

            landlock.write_only_to(
                [*guard["private"], *guard["writable"], *guard["shared_files"], *guard["shared_folders"]]
            )
        if self._settings["edited"]:
            from .tripwires import Tripwires

            self.tripwires = Tripwires(self._settings["edited"], self.log, self.callers)
        if self._settings["awaited"]:
            from .awaited import Awaited

            self.awaited = Awaited(self._settings["awaited"], self._recorder.names_read, self.log)
        if self._settings["logs_imports"]:
            note_connections(self._note_a_connection)

    def _note_a_connection(self) -> None:
        if self.log.is_on:
            self.log.write_once(Connected(self.callers.during()))

    def _with_tripwires(self, path: str) -> CodeType | None:
        if self.tripwires is None:
            return None
        with _open(path, "rb") as source:
            return self.tripwires.compiled(path, source.read())

    def _after_an_import(self) -> None:
        self._sessions.wrap_once_imported()
        self._files.wrap_once_imported()
        self._children.wrap_once_imported()
        if self.tripwires and not self.tripwires.calls:
            self.tripwires.rearm()

    def _note_a_start(self) -> None:
        if self._sampler:
            self._sampler.note_a_start()

    def sample_stacks(self, is_on: bool) -> None:
        """Of the calling thread, in a side's own process. Its samples are written now, and not during calls."""
        if self._sampler:
            self._sampler.watch(False)
            self._sampler.log.flush_and_hold()
            self._sampler.watch(is_on)

    def next_test(self) -> None:
        self.log.next_test()
        self._recorder.next_test()
        if self.tripwires:
            self.tripwires.next_test()
        self.watch(True)

    @contextlib.contextmanager
    def building(self, fixture: str) -> Iterator[None]:
        """What is done meanwhile counts for every test that has this fixture."""
        outer, self.callers.fixture = self.callers.fixture, fixture
        self._statements.note_anew()
        if self.tripwires:
            self.tripwires.rearm()
        try:
            yield
        finally:
            self.callers.fixture = outer
            self._statements.note_anew()
            if self.tripwires:
                self.tripwires.rearm()

    def note_native_files(self) -> None:
        if self._settings["logs_imports"]:
            self._files.observe(None)
            self._recorder.note_native_files()
            self._files.observe(self._recorder)

    def end_of_a_test(self) -> None:
        self.watch(True)
        self.note_modules()
        if self.tripwires:
            self.tripwires.end_of_a_test()
        self.stage("over")

    def use_paths(self, todays: list[str]) -> None:
        """Set the module search path to what today's is, in this side's tree."""
        settings = self._settings
        # Another interpreter has a standard library of its own.
        todays = [*todays, *sys.path] if settings["last_sites"] else todays
        moved = [self._trees.moved(entry) if os.path.isabs(entry) else entry for entry in todays]
        # The project's own folders keep their place ahead of every package.
        own = [entry for entry in moved if not entry or self._trees.is_of_the_project(entry)]
        front = [*own, *settings["first_paths"]] if settings["first_paths"] else []
        sys.path[:] = dict.fromkeys([*front, *moved, *settings["last_paths"]])

    def begin(self) -> None:
        """From here on, it is the user's code that runs."""
        gc.enable()
        for name in self._settings["hidden"]:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        if path := self._settings["stacks"]:
            from .stacks import Sampler

            is_own = functools.lru_cache(maxsize=None)(
                lambda file: file[:1] != "<" and self._trees.is_of_the_project(file)
            )
            with contextlib.suppress(ImportError):  # a child may be another interpreter
                self._sampler = Sampler(path, is_own, self._settings["samples_memory"])
        self.watch(True)

    def begin_as_a_child(self, settings_file: str) -> None:
        self.begin()
        self.log.write(ChildStarted("", settings_file, ""))
        if self._sampler:
            self._sampler.watch(True)

    def watch(self, is_on: bool) -> None:
        self.log.is_on = is_on
        self._statements.watch(is_on)
        self._sessions.watch(is_on)
        # A stand-in takes longer than `stat` itself, so it stays only for code whose paths are moved.
        if self._guard and (self._guard.has_moved_a_path or (is_on and self._trees.moves)):
            self._files.observe(self._recorder if is_on else self._guard, left_alone=())
        elif is_on:
            self._files.observe(self._recorder)
        else:
            self._files.observe(self._guard, left_alone=ONLY_LOOKING)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """While all else is off, watch the sessions as lightly as can be."""
        with self.log.holding():
            self.stage("call")
            self._sessions.watch(True)
            try:
                yield
            finally:
                self._sessions.watch(False)

    def stage(self, name: str) -> None:
        self.log.write(StageBegan(name))

    def note_modules(self) -> None:
        """Those that came past our finder: pytest's own goes ahead of it, and a script is never looked for."""
        for name, module in list(sys.modules.items()):
            if (file := file_of(module)) and file not in self._noted and self.log.is_on:
                self._noted.add(file)
                self.log.write_once(ModuleFound(name, file))


_open = open  # as it is before it is watched


def start() -> None:
    global current
    path = os.environ.get(SETTINGS_VARIABLE, "")
    if not os.path.isfile(path):
        return
    with open(path, "rb") as file:
        current = Watcher(json.load(file))
    # A side's own process says when pytest has finished starting.
    if SIDE_MODULE in getattr(sys, "orig_argv", ()):
        current.begin_as_a_side()
    else:
        current.begin_as_a_child(path)
