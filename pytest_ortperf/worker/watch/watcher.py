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
from typing import TYPE_CHECKING, Any, Callable

from .events import (
    SETTINGS_VARIABLE,
    SIDE_MODULE,
    STARTUP_FOLDER,
    ChildStarted,
    Connected,
    Log,
    ModuleFound,
    StageBegan,
    WatchSettings,
    watching_variables,
)
from .files import ONLY_LOOKING, Callers, FileFunctions, Observer, Recorder
from .imports import Finder, ImportStatements, file_of, watch_source_files
from .paths import Trees
from .sessions import Sessions

if TYPE_CHECKING:
    from .guard import Guard
    from .stacks import Sampler
    from .tripwires import Awaited, Tripwires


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
            from .guard import Originals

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
            from .tripwires import Awaited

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


# Noticing that a process is started, and keeping it watched and within its side's tree.


# Libraries run these to learn about the machine. They use nothing of the project.
_PROBES = {"uname", "ldconfig", "lscpu", "sysctl", "nvidia-smi"}
# The places of these among the arguments of `Popen._execute_child`, on every system.
_COMMAND = 0
_WORKING_FOLDER = 5
_VARIABLES = 6


class Children:
    def __init__(self, trees: Trees, log: Log, callers: Callers, on_a_start: Callable[[], None]) -> None:
        self._trees = trees
        self._log = log
        self._callers = callers
        self._on_a_start = on_a_start
        self._settings_file = os.environ[SETTINGS_VARIABLE]
        self._has_wrapped = False
        self._moved = trees.moved_in
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_parent=lambda: self._note([]))
        os.system = self._noting(os.system)

    def _note(self, command: list[str]) -> None:
        self._on_a_start()
        if self._log.is_on:
            self._log.write_once(ChildStarted("\0".join(command), self._callers.opener(), self._callers.during()))

    def _noting(self, plain: Any) -> Any:
        @functools.wraps(plain)
        def system(command: Any) -> Any:
            self._note([os.fsdecode(command)])
            return plain(self._moved(os.fsdecode(command)))

        system.__module__ = "os"  # where pickle then finds it
        return system

    def wrap_once_imported(self) -> None:
        """This stays on while calls are timed, or a child of the old version could import today's code."""
        popen = getattr(sys.modules.get("subprocess"), "Popen", None)
        if self._has_wrapped or popen is None:
            return
        self._has_wrapped = True
        plain = popen._execute_child

        def execute_child(process: Any, *given: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            arguments = list(given)
            with contextlib.suppress(Exception):  # Popen itself says what is wrong with its arguments
                self._prepare(arguments)
            return plain(process, *arguments, **keywords)

        popen._execute_child = execute_child

    def _prepare(self, arguments: list[Any]) -> None:
        is_one_text = isinstance(arguments[_COMMAND], (str, bytes, os.PathLike))
        command = list(map(os.fsdecode, [arguments[_COMMAND]] if is_one_text else arguments[_COMMAND]))
        moved = list(map(self._moved, command))
        arguments[_COMMAND] = moved[0] if is_one_text else moved
        if os.path.basename(command[0]) in _PROBES:
            return
        self._note(command)
        if arguments[_WORKING_FOLDER] is not None:
            arguments[_WORKING_FOLDER] = self._moved(os.fsdecode(arguments[_WORKING_FOLDER]))
        arguments[_VARIABLES] = self._watched(arguments[_VARIABLES])

    def _watched(self, given: Any) -> Any:
        """Any program may be written in Python, or start one that is."""
        variables = os.environ if given is None else given
        paths = os.fsdecode(variables.get("PYTHONPATH", ""))
        if STARTUP_FOLDER in paths and SETTINGS_VARIABLE in variables:
            return given
        return {**variables, **watching_variables(self._settings_file, paths)}


def note_connections(note: Callable[[], None]) -> Callable[[], None]:
    """A file that is made after a connection to a server may be a download. Returns what ends the noting."""
    import socket

    plain = socket.getaddrinfo

    @functools.wraps(plain)
    def getaddrinfo(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        note()
        return plain(*arguments, **keywords)

    def end() -> None:
        if socket.getaddrinfo is getaddrinfo:  # else the test has replaced it
            socket.getaddrinfo = plain

    socket.getaddrinfo = getaddrinfo
    return end
