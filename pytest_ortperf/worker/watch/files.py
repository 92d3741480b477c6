"""Standing in for Python's functions that take paths, so that each use of a file can be seen, moved or refused.

`FileFunctions` replaces `open`, `os.stat` and their like with stand-ins. A stand-in works out how its call uses each
path, and tells an `Observer` before and after it calls Python's own function. `Recorder` is the observer that logs
the uses, and those in guard.py move or refuse them.

An audit hook could only watch, and could never be taken off for timing.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Collection, Sequence
from types import FrameType
from typing import Any, Callable, NamedTuple

from .events import HELD, MAPPED, MODEL_SUFFIXES, Log, Touched
from .paths import STANDARD_LIBRARY, Trees, is_inside, name_among_packages

# The ways in which a file can be used. One of these is called a `how`.
READ = "read"
APPEND = "append"
UPDATE = "update"
"""Opened to be read and changed in place, as a database is."""
WRITE = "write"
"""Opened to be written anew."""
CREATE = "create"
"""A folder or a link is made there, or a file is moved there."""
REMOVE = "remove"
REMOVE_FOLDER = "remove_folder"
LIST = "list"
STAT = "stat"
STAT_A_LINK = "stat_a_link"
"""It says nothing about a test's inputs, since resolving any path asks it of every folder on the way."""
MISSING = "missing"
"""Any of the others, where there was no such file."""
CHANGES_CONTENT = (APPEND, UPDATE, WRITE)
CHANGES = (*CHANGES_CONTENT, CREATE, REMOVE, REMOVE_FOLDER)
# The hows of a call that changes nothing.
_ONLY_READING = ((READ,), (LIST,), (STAT,), (STAT_A_LINK,))

_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")
_open = os.open  # as it is before it is watched


class Use(NamedTuple):
    path: str
    """Absolute."""
    how: str


class Observer:
    """What is done about each use of a file. Meanwhile, the functions on files are Python's own."""

    def ignores_reading(self, path: str) -> bool:
        """A quick answer for a path as it was given, so that a timed call pays next to nothing."""
        return False

    def before(self, use: Use) -> str:
        """The path to use in its place. It may raise OSError."""
        return use.path

    def after(self, use: Use) -> None:
        """No error here reaches the user's code."""


# How each function uses its paths. These take the function's own arguments, and give a how for each of the first ones.


def _by_mode(file: Any = None, mode: str = "r", *others: Any, **keywords: Any) -> Sequence[str]:
    if "w" in mode or "x" in mode:
        return (WRITE,)
    if "+" in mode:
        return (UPDATE,)
    return (APPEND if "a" in mode else READ,)


def _by_flags(path: Any = None, flags: int = 0, *others: Any, **keywords: Any) -> Sequence[str]:
    if flags & (os.O_TRUNC | os.O_EXCL):
        return (WRITE,)
    if flags & os.O_WRONLY:
        return (APPEND,)
    return (UPDATE if flags & (os.O_RDWR | os.O_CREAT) else READ,)


def _of_a_database(database: Any = None, *others: Any, **keywords: Any) -> Sequence[str]:
    name = os.fsdecode(database)
    if name in ("", ":memory:") or name.startswith("file::memory:") or "mode=memory" in name:
        return []
    return [READ if "mode=ro" in name else UPDATE]


def _always(*hows: str) -> Callable[..., Sequence[str]]:
    return lambda *arguments, **keywords: hows


# By module and name. An empty how is for an argument that is only text, as a link's target is.
_FUNCTIONS: dict[str, dict[str, Callable[..., Sequence[str]]]] = {
    "builtins": {"open": _by_mode},
    "io": {"open": _by_mode, "open_code": _always(READ)},
    "os": {
        "open": _by_flags,
        "stat": _always(STAT),
        "lstat": _always(STAT_A_LINK),
        "access": _always(STAT),
        "chdir": _always(STAT),
        "listdir": _always(LIST),
        "scandir": _always(LIST),
        "remove": _always(REMOVE),
        "unlink": _always(REMOVE),
        "rmdir": _always(REMOVE_FOLDER),
        "mkdir": _always(CREATE),
        "truncate": _always(UPDATE),
        "chmod": _always(APPEND),
        "utime": _always(APPEND),
        "rename": _always(REMOVE, CREATE),
        "replace": _always(REMOVE, CREATE),
        "link": _always(UPDATE, CREATE),
        "symlink": _always("", CREATE),
    },
    "shutil": {"rmtree": _always(REMOVE_FOLDER)},  # whose own calls name files relative to an open folder
    "ctypes": {"_dlopen": _always(READ)},
    "sqlite3": {"connect": _of_a_database},
    "sqlite3.dbapi2": {"connect": _of_a_database},
}
ONLY_LOOKING = ("stat", "lstat", "access")
# The keywords by which a first path may be given, and a second.
_PATH_KEYWORDS = (("file", "path", "src", "database"), ("dst",))
# With one of these, a path is relative to an open folder, so we can't tell which file it is.
_FOLDER_KEYWORDS = ("dir_fd", "src_dir_fd", "dst_dir_fd")


# The stand-ins.


class FileFunctions:
    """Puts the stand-ins in place, and takes them off again.

    State:
        observer: who is told of each use. With None, a stand-in that some code still holds only passes its call on.
        busy_threads: those that are inside the observer, whose own uses of files don't count.
        _left_alone: the names of the functions that stay Python's own even while there is an observer.
        _waiting: the modules that haven't been imported yet, and so have no stand-ins.
    """

    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.busy_threads: set[int] = set()
        self._left_alone: Collection[str] = ()
        self._waiting = dict(_FUNCTIONS)
        self._stand_ins: list[_StandIn] = []
        self.wrap_once_imported()

    def wrap_once_imported(self) -> None:
        """Make the stand-ins of each module that has been imported since this was last called."""
        for module_name, functions in list(self._waiting.items()):
            module = sys.modules.get(module_name)
            if module is None or not all(hasattr(module, name) for name in functions):
                continue
            if self._waiting.pop(module_name, None) is None:  # another thread came first
                continue
            for name, hows in functions.items():
                self._add(_StandIn(module, name, hows, self))
            self.observe(self.observer, self._left_alone)

    def _add(self, stand_in: _StandIn) -> None:
        self._stand_ins.append(stand_in)
        # Python's own modules look in these sets to learn what a function can do.
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_effective_ids, os.supports_follow_symlinks):
            if stand_in.plain in able:
                able.add(stand_in)

    def observe(self, observer: Observer | None, left_alone: Collection[str] = ("lstat",)) -> None:
        """With None, Python's own functions are back. So are those named in `left_alone`."""
        self.observer = observer
        self._left_alone = left_alone
        for stand_in in self._stand_ins:
            is_wanted = observer is not None and stand_in.name not in left_alone
            was_replaced = getattr(stand_in.module, stand_in.name, None) not in (stand_in.plain, stand_in)
            if not was_replaced:
                setattr(stand_in.module, stand_in.name, stand_in if is_wanted else stand_in.plain)


class _StandIn:
    """Takes the place of one function, which it keeps as `plain`.

    It is an object, since a Python function would become a method when a class holds it, and a built-in one doesn't.
    Under a guard it stays in place while calls are timed, so whatever it does adds to their times.
    """

    def __init__(self, module: Any, name: str, hows: Callable[..., Sequence[str]], functions: FileFunctions) -> None:
        self.module = module
        self.plain = getattr(module, name)
        functools.update_wrapper(self, self.plain)
        self.name = name
        self._hows = hows
        self._functions = functions

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels to another process by name, as the function itself would."""
        import pkgutil

        return pkgutil.resolve_name, (f"{self.module.__name__}:{self.name}",)

    def __call__(self, /, *given: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        observer = self._functions.observer
        busy = self._functions.busy_threads
        thread = threading.get_ident()
        if observer is None or thread in busy:
            return self.plain(*given, **keywords)

        is_a_path = bool(given) and isinstance(given[0], (str, os.PathLike))
        if is_a_path and observer.ignores_reading(str(given[0])):
            if self._hows(*given, **keywords) in _ONLY_READING:
                return self.plain(*given, **keywords)

        arguments = list(given)
        busy.add(thread)
        try:
            uses = self._before(observer, arguments, keywords)
        finally:
            busy.discard(thread)

        try:
            result = self.plain(*arguments, **keywords)
        except FileNotFoundError:
            # Of two paths, the first is the one that had to be there.
            if uses and uses[0].how != STAT_A_LINK:
                self._after(observer, [Use(uses[0].path, MISSING)])
            raise
        self._after(observer, uses)
        return result

    def _before(self, observer: Observer, arguments: list[Any], keywords: dict[str, Any]) -> list[Use]:
        """Each path among the arguments is replaced by the one that the observer gives."""
        __tracebackhide__ = True
        if keywords and any(keywords.get(name) is not None for name in _FOLDER_KEYWORDS):
            return []
        if self.name in ("listdir", "scandir") and not (arguments or keywords):
            arguments.append(".")
        uses = []
        for holder, key, use in self._uses(arguments, keywords):
            path = observer.before(use)
            if path != use.path:
                holder[key] = _written_like(holder[key], path)
            uses.append(Use(path, use.how))
        return uses

    def _uses(self, arguments: list[Any], keywords: dict[str, Any]) -> list[tuple[Any, Any, Use]]:
        """Each with the list or the dict that holds its argument, and its place there."""
        uses: list[tuple[Any, Any, Use]] = []
        holder: Any
        key: int | str
        try:
            for index, how in enumerate(self._hows(*arguments, **keywords)):
                if index < len(arguments):
                    holder = arguments
                    key = index
                else:
                    holder = keywords
                    key = next(name for name in _PATH_KEYWORDS[index] if name in keywords)
                if how:
                    uses.append((holder, key, Use(_path_in(holder[key]), how)))
        except Exception:  # a descriptor, or a call that the function itself will refuse
            return []
        return uses

    def _after(self, observer: Observer, uses: list[Use]) -> None:
        thread = threading.get_ident()
        self._functions.busy_threads.add(thread)
        try:
            for use in uses:
                observer.after(use)
        except Exception:
            return
        finally:
            self._functions.busy_threads.discard(thread)


def _path_in(argument: Any) -> str:
    text = os.fsdecode(argument)
    if text.startswith("file:"):  # as SQLite takes it
        from urllib.parse import urlsplit
        from urllib.request import url2pathname

        text = url2pathname(urlsplit(text).path)
    if "\0" in text:
        raise ValueError(text)
    return os.path.abspath(text)


def _written_like(argument: Any, path: str) -> Any:
    """The path in the form of the argument that it replaces."""
    if isinstance(argument, bytes):
        return os.fsencode(path)
    if isinstance(argument, str) and argument.startswith("file:"):
        from urllib.request import pathname2url

        query = argument.partition("?")[2]
        return f"file:{pathname2url(path)}?{query}"
    return path


# Logging the files that a test uses, each with the part of the test that used it.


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
    """Logs a `Touched` event for each use of a file that may matter to the test."""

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
        """Of the files that the project's code has read, without their folders."""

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

        # It lies outside the project.
        if how in (STAT, MISSING) or path.startswith(_OF_THE_SYSTEM):
            return False
        if name_among_packages(path) is None:
            return how != LIST and not is_inside(path, STANDARD_LIBRARY)

        # It lies among the installed packages.
        if how in CHANGES or path.lower().endswith(MODEL_SUFFIXES):
            return True
        is_metadata = "-info" + os.sep in path
        return not is_metadata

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
