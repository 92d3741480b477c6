"""Starting to watch this process, and pausing while calls are timed.

`start` makes the one `Watcher`, which holds the parts from the other modules. Two small parts are here: `Children`
sees the processes that this one starts, and `note_connections` its look-ups of servers.
"""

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

_open = open  # as it is before it is watched

current: Watcher | None = None
"""None in a process that isn't watched."""


def start() -> None:
    """startup/sitecustomize.py calls this as Python starts."""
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


class Watcher:
    """Logs the process's imports, files, children and sessions.

    In a side's own process:

    1. `__init__` and `begin_as_a_side` run before pytest is imported. From then on, imports are seen and moved.
    2. `begin` is called once pytest has started. Uses of files are logged from here on.
    3. Each test begins with `next_test`, and marks its progress with `stage`.
    4. While calls are timed, `watch(False)` stops the logging and puts Python's own functions back. Only what keeps
       the side to its own files and options stays on.
    5. `end_of_a_test` turns it on again.

    Any other process, such as a child of the test, runs `begin_as_a_child` and is watched until it ends.

    State:
        callers: tells which of the project's files, imports or fixtures is running.
        has_other_packages: this side has packages in place of the installed ones.
        tripwires, awaited: see whether a change is reached. None unless the settings name such changes.
        _guard: keeps the side to its own files. None unless the settings ask for one.
        _sampler: None unless stacks are sampled.
        _noted: the modules' files that `note_modules` has logged.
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
        self._children = Children(self._trees, self.log, self.callers)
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
        """The one that acts on each use of a file before the recorder logs it."""
        guard = self._settings["guard"]
        if guard:
            from .guard import Guard

            self._guard = Guard(guard, self._trees, self.log, lambda: self.watch(self.log.is_on))
            self._guard.keep_resolved_paths_inside()
            return self._guard
        originals = self._settings["originals"]
        if originals:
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

    def begin_as_a_child(self, settings_file: str) -> None:
        self.begin()
        self.log.write(ChildStarted("", settings_file, ""))
        if self._sampler:
            self._sampler.watch(True)

    def begin(self) -> None:
        """From here on, it is the user's code that runs."""
        gc.enable()
        for name in self._settings["hidden"]:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        stacks_file = self._settings["stacks"]
        if stacks_file:
            from .stacks import Sampler

            @functools.cache
            def is_of_the_project(file: str) -> bool:
                return not file.startswith("<") and self._trees.is_of_the_project(file)

            with contextlib.suppress(ImportError):  # a child may be another interpreter
                self._sampler = Sampler(stacks_file, is_of_the_project)
        self.watch(True)

    def use_paths(self, todays: list[str]) -> None:
        """Set the module search path to what today's is, in this side's tree."""
        settings = self._settings
        if settings["last_sites"]:  # another interpreter has a standard library of its own
            todays = [*todays, *sys.path]
        moved = [self._trees.moved(entry) if os.path.isabs(entry) else entry for entry in todays]
        # The project's own folders keep their place ahead of every package.
        of_the_project = [entry for entry in moved if not entry or self._trees.is_of_the_project(entry)]
        front = [*of_the_project, *settings["first_paths"]] if settings["first_paths"] else []
        sys.path[:] = dict.fromkeys([*front, *moved, *settings["last_paths"]])

    # The course of a test.

    def next_test(self) -> None:
        self.log.next_test()
        self._recorder.next_test()
        if self.tripwires:
            self.tripwires.next_test()
        self.watch(True)

    def stage(self, name: str) -> None:
        self.log.write(StageBegan(name))

    @contextlib.contextmanager
    def building(self, fixture: str) -> Iterator[None]:
        """What is done meanwhile counts for every test that has this fixture."""
        outer = self.callers.fixture
        self._set_fixture(fixture)
        try:
            yield
        finally:
            self._set_fixture(outer)

    def _set_fixture(self, fixture: str) -> None:
        self.callers.fixture = fixture
        self._statements.note_anew()
        if self.tripwires:
            self.tripwires.rearm()

    def watch(self, is_on: bool) -> None:
        self.log.is_on = is_on
        self._statements.watch(is_on)
        self._sessions.watch(is_on)

        observer = self._recorder if is_on else self._guard
        # A stand-in takes longer than `stat` itself, so it stays only for code whose paths are moved.
        if self._guard and (self._guard.has_moved_a_path or (is_on and self._trees.moves)):
            self._files.observe(observer, left_alone=())
        elif is_on:
            self._files.observe(observer)
        else:
            self._files.observe(observer, left_alone=ONLY_LOOKING)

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

    def sample_stacks(self, is_on: bool, by_line: bool = False) -> None:
        """Of the calling thread, in a side's own process. Its samples are written now, and not during calls."""
        if self._sampler:
            self._sampler.watch(False)
            self._sampler.by_line = by_line
            self._sampler.log.flush_and_hold()
            self._sampler.watch(is_on)

    def note_native_files(self) -> None:
        if self._settings["logs_imports"]:
            self._files.observe(None)
            self._recorder.note_native_files()
            self._files.observe(self._recorder)

    def note_modules(self) -> None:
        """Those that came past our finder: pytest's own goes ahead of it, and a script is never looked for."""
        for name, module in list(sys.modules.items()):
            file = file_of(module)
            if file and file not in self._noted and self.log.is_on:
                self._noted.add(file)
                self.log.write_once(ModuleFound(name, file))

    def end_of_a_test(self) -> None:
        self.watch(True)
        self.note_modules()
        if self.tripwires:
            self.tripwires.end_of_a_test()
        self.stage("over")

    # What the parts call back.

    def _after_an_import(self) -> None:
        self._sessions.wrap_once_imported()
        self._files.wrap_once_imported()
        self._children.wrap_once_imported()
        if self.tripwires and not self.tripwires.calls:
            self.tripwires.rearm()

    def _with_tripwires(self, path: str) -> CodeType | None:
        if self.tripwires is None:
            return None
        with _open(path, "rb") as source:
            return self.tripwires.compiled(path, source.read())

    def _note_a_connection(self) -> None:
        if self.log.is_on:
            self.log.write_once(Connected(self.callers.during()))


# Child processes and connections.

# Libraries run these to learn about the machine. They use nothing of the project.
_PROBES = {"uname", "ldconfig", "lscpu", "sysctl", "nvidia-smi"}
# The places of these among the arguments of `Popen._execute_child`, on every system.
_COMMAND = 0
_WORKING_FOLDER = 5
_VARIABLES = 6


class Children:
    """Notices that a process is started, and keeps it watched and within this side's tree."""

    def __init__(self, trees: Trees, log: Log, callers: Callers) -> None:
        self._trees = trees
        self._log = log
        self._callers = callers
        self._settings_file = os.environ[SETTINGS_VARIABLE]
        self._has_wrapped = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_parent=lambda: self._note([]))
        os.system = self._wrapped_system(os.system)

    def _note(self, command: list[str]) -> None:
        if self._log.is_on:
            self._log.write_once(ChildStarted("\0".join(command), self._callers.opener(), self._callers.during()))

    def _wrapped_system(self, plain: Any) -> Any:
        @functools.wraps(plain)
        def system(command: Any) -> Any:
            text = os.fsdecode(command)
            self._note([text])
            return plain(self._trees.moved_in(text))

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
        """Change the arguments of `_execute_child` in place."""
        is_one_text = isinstance(arguments[_COMMAND], (str, bytes, os.PathLike))
        words = [arguments[_COMMAND]] if is_one_text else arguments[_COMMAND]
        command = [os.fsdecode(word) for word in words]
        moved = [self._trees.moved_in(word) for word in command]
        arguments[_COMMAND] = moved[0] if is_one_text else moved
        if os.path.basename(command[0]) in _PROBES:
            return

        self._note(command)
        if arguments[_WORKING_FOLDER] is not None:
            arguments[_WORKING_FOLDER] = self._trees.moved_in(os.fsdecode(arguments[_WORKING_FOLDER]))
        arguments[_VARIABLES] = self._with_watching(arguments[_VARIABLES])

    def _with_watching(self, given: Any) -> Any:
        """The child's variables, with ours among them. Any program may be written in Python, or start one that is."""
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
