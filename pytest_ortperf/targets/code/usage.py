"""What each test uses, worked out from the log of a process that ran several.

1. `LogReader` reads what a side's Python logged, one test at a time.
2. `Reads` watches from outside which files are opened, and so also sees native code and other programs.
3. `Usages` puts the two together, into a `Usage` for each test and for the import of each test's module.
"""

import contextlib
import ctypes
import functools
import json
import os
import posixpath
import re
import shutil
import struct
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain.causes import Stage
from pytest_ortperf.versions.work_tree import folders_above
from pytest_ortperf.worker.watch import events
from pytest_ortperf.worker.watch.files import CHANGES, LIST, MISSING, READ, STAT, UPDATE
from pytest_ortperf.worker.watch.paths import Trees

# What the processes of one side did, read from their log.


_KINDS = {kind.__name__: kind for kind in events.EVENTS}

Deed = (
    events.Imported | events.ModuleNotFound | events.Touched | events.Reached | events.ChildStarted | events.Connected
)
"""Something that the code did, and that counts as use. Its `during` is the import or shared fixture that did it."""


@dataclass
class SeenSession:
    """An InferenceSession, with the stage in which it was built, and its runs in each stage."""

    built: events.SessionBuilt
    stage: Stage
    runs: dict[Stage, list[events.SessionRan]] = field(default_factory=lambda: defaultdict(list))
    feeds: list[events.FeedSaved] = field(default_factory=list)


@dataclass
class Logged:
    """What a side's processes logged, in one test or in all."""

    modules: set[events.ModuleFound] = field(default_factory=set)
    deeds: list[Deed] = field(default_factory=list)
    armed: set[str] = field(default_factory=set)
    """The files whose tripwires were in place in time, so that their edited functions can't have run unseen."""
    benchmarked: str = ""
    """The file that defines the function that is timed."""
    sessions: list[SeenSession] = field(default_factory=list)
    """Those that were built or run."""
    failed_overrides: list[str] = field(default_factory=list)
    """The errors of sessions that couldn't be built with the case's settings."""
    wrote_outside: set[str] = field(default_factory=set)
    """The real files that a side in a checkout wrote, as today's test does."""

    def paths(self, *hows: str) -> list[str]:
        """The files that were used in one of these ways, in order."""
        touched = (deed for deed in self.deeds if isinstance(deed, events.Touched))
        return list(dict.fromkeys(deed.file for deed in touched if deed.how in hows))

    @property
    def has_children(self) -> bool:
        return any(isinstance(deed, events.ChildStarted) for deed in self.deeds)

    @property
    def model_files(self) -> list[str]:
        """In the order of their first use."""
        opened = [path for path in self.paths(READ, UPDATE) if path.lower().endswith(events.MODEL_SUFFIXES)]
        of_sessions = [session.built.model_file for session in self.sessions if session.built.model_file]
        return list(dict.fromkeys([*of_sessions, *opened]))


class LogReader:
    """Follows a side's log from one test to the next."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._stage: Stage | None = Stage.IMPORT
        """None while calls are timed, and between tests."""
        self._is_in_a_test = False
        self._sessions: dict[str, SeenSession] = {}
        self.whole = Logged()
        """All that has been taken so far."""
        self.last = Logged()
        """What was taken last."""

    def take(self) -> Logged:
        """What has been logged since this was last asked."""
        part = self.last = Logged()
        sessions: dict[str, SeenSession] = {}
        for event in self._events():
            if isinstance(event, events.StageBegan):
                self._stage = Stage(event.stage) if event.stage in list(Stage) else None
                self._is_in_a_test = event.stage != "over"
                continue
            if isinstance(event, events.SessionRan) and event.session in self._sessions:
                # It may have been built before this part began.
                known = self._sessions[event.session]
                sessions.setdefault(event.session, SeenSession(known.built, known.stage))
            self._add(event, part, sessions)
            self._add(event, self.whole, self._sessions)

        part.sessions = list(sessions.values())
        self.whole.sessions = list(self._sessions.values())
        return part

    def _events(self) -> Iterator[object]:
        with self._path.open("rb") as log:
            log.seek(self._offset)
            for line in log:
                if not line.endswith(b"\n"):  # it is still being written
                    break
                self._offset += len(line)
                with contextlib.suppress(ValueError):  # a process was killed as it wrote
                    name, fields = json.loads(line)
                    yield _KINDS[name](*fields)

    def _add(self, event: object, logged: Logged, by_id: dict[str, SeenSession]) -> None:
        stage = self._stage
        match event:
            case events.ModuleFound():
                logged.modules.add(event)
            case events.Imported() | events.ModuleNotFound() | events.Reached() | events.Connected():
                logged.deeds.append(event)
            # Before and after a test, pytest and its plugins start programs and read caches of their own.
            case events.ChildStarted() | events.Touched() if event.opener or self._is_in_a_test:
                logged.deeds.append(event)
            case events.Armed(file):
                logged.armed.add(file)
            case events.BenchmarkCalled(file):
                logged.benchmarked = file
            case events.WroteOutside(file):
                logged.wrote_outside.add(file)
            case events.OverrideFailed(error):
                logged.failed_overrides.append(error)
            # While calls are timed, only children log, and only what they have logged before.
            case events.SessionBuilt() if stage and event.session in by_id:  # it was given other providers
                first = by_id[event.session].built
                took_ns = first.build_ns + event.build_ns
                by_id[event.session].built = event._replace(began_ns=first.began_ns, build_ns=took_ns)
            case events.SessionBuilt() if stage:
                by_id[event.session] = SeenSession(event, stage)
            case events.SessionRan() if stage and event.session in by_id:
                by_id[event.session].runs[stage].append(event)
            case events.FeedSaved() if event.session in by_id:
                by_id[event.session].feeds.append(event)


# Seeing which files are read in some folders, by any process and in any language. Only Linux can show that.


# From <sys/inotify.h>.
_READ = 0x1
_OPENED = 0x20
_OVERFLOW = 0x4000
_IS_FOLDER = 0x40000000
_EVENT = struct.Struct("iIII")
_POLL_S = 0.25


class OpenedFiles(NamedTuple):
    """What any process opened in the folders that are watched."""

    files: set[str]
    read: set[str]
    """Those of them whose content was read. A file that is only mapped into memory isn't among these."""
    folders: set[str]


class Reads:
    """A context manager that notes, through inotify, what is opened directly in some folders."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = folders
        self._watches: dict[int, Path] = {}
        self._events: dict[Path, int] = {}
        self._descriptor = -1
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._reader = threading.Thread(target=self._read_until_ended, daemon=True)
        self.is_complete = False
        """False if the system can't show reads, or has missed some."""

    def __enter__(self) -> "Reads":
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            self.is_complete = True
            for folder in filter(os.path.isdir, self._folders):
                watch = libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _OPENED | _READ)
                self._watches[watch] = folder
                if watch < 0:
                    self.is_complete = False
            self._reader.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._descriptor >= 0:
            self._ended.set()
            self._reader.join()
            # Closing waits for the kernel to forget the watches, which takes tens of milliseconds.
            threading.Thread(target=os.close, args=(self._descriptor,), daemon=True).start()

    def take(self) -> OpenedFiles:
        """What has happened since this was last asked."""
        with self._lock:
            while self._descriptor >= 0 and self._read():
                continue
            kinds_by_path = self._events
            self._events = {}

        opened = OpenedFiles(files=set(), read=set(), folders=set())
        for path, kinds in kinds_by_path.items():
            if kinds & _IS_FOLDER:
                opened.folders.add(str(path))
                continue
            opened.files.add(str(path))
            if kinds & _READ:
                opened.read.add(str(path))
        return opened

    def _read_until_ended(self) -> None:
        """The kernel's queue holds some thousands of events. It is emptied seldom, so as not to disturb a timing."""
        while not self._ended.wait(_POLL_S):
            with self._lock:
                self._read()

    def _read(self) -> bool:
        """Returns whether there was anything."""
        try:
            data = os.read(self._descriptor, 1 << 22)
        except BlockingIOError:
            return False

        offset = 0
        while offset < len(data):
            watch, kinds, _, name_length = _EVENT.unpack_from(data, offset)
            name_offset = offset + _EVENT.size
            offset = name_offset + name_length
            name = data[name_offset:offset].rstrip(b"\0")

            if kinds & _OVERFLOW:
                self.is_complete = False
            if name and watch in self._watches:
                path = self._watches[watch] / os.fsdecode(name)
                self._events[path] = self._events.get(path, 0) | kinds
        return True


# What each test uses.


_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/-])/[^\s'\";:&|<>\0]+")
# Python, pytest and git read and write these for themselves.
_OF_TOOLS = re.compile(
    r"[/\\](__pycache__|\.git|\.pytest_cache|\.hypothesis|\.benchmarks|[^/\\]+\.(egg|dist)-info)([/\\]|$)"
)


@dataclass(eq=False)
class Usage:
    """What one test uses by itself, or what importing one test's module does. Its paths are absolute."""

    modules: set[str] = field(default_factory=set)
    direct_modules: set[str] = field(default_factory=set)
    """Those that the project's own files import."""
    importers: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each module, those that import it as they are imported."""
    not_found: set[str] = field(default_factory=set)
    """The names of modules that were looked for in vain."""
    read: dict[str, str] = field(default_factory=dict)
    """What Python or onnxruntime read, each with the project's file that did it."""
    read_by_libraries: set[str] = field(default_factory=set)
    """Those of them that a library read for itself, as it was imported."""
    changed: set[str] = field(default_factory=set)
    """What it wrote, made or removed."""
    read_first: set[str] = field(default_factory=set)
    """What it read before it changed that, if it did."""
    looked_at: set[str] = field(default_factory=set)
    """Files and folders of which it asked whether they are there, or how large."""
    missing: set[str] = field(default_factory=set)
    """What it looked for in vain."""
    listed: set[str] = field(default_factory=set)
    """The folders whose entries it asked for."""
    walked: set[str] = field(default_factory=set)
    """The folders that another program opened, and may have gone through to any depth."""
    native: set[str] = field(default_factory=set)
    """What native code or another program opened, or was given."""
    natively_read: set[str] = field(default_factory=set)
    """Those of them whose content was read."""
    sees_native_reads: bool = True
    """False if the system couldn't show them. Native code may then have opened any file."""
    models: list[str] = field(default_factory=list)
    reached: list[events.Reached] = field(default_factory=list)
    """The tripwires that it set off, and the changed files that a late call used."""
    has_children: bool = False
    has_connected: bool = False

    @property
    def opened(self) -> set[str]:
        return {*self.modules, *self.read, *self.native}

    def add(self, deed: Deed, is_of_the_project: Callable[[str], bool]) -> None:
        match deed:
            case events.ModuleNotFound(name):
                self.not_found.add(name)
            case events.Reached():
                self.reached.append(deed)
            case events.Connected():
                self.has_connected = True
            case events.ChildStarted(command):
                self.has_children = True
                self.native.update(_files_named_in(command))
            case events.Touched(file, _, _, during) if not _OF_TOOLS.search(file):
                self._add_file(deed)
                if os.path.isabs(during) and not is_of_the_project(during):
                    self.read_by_libraries.add(file)

    def _add_file(self, touched: events.Touched) -> None:
        file = touched.file
        how = touched.how

        if how in (READ, UPDATE):
            self.read.setdefault(file, touched.opener)
        if how == READ and file not in self.changed:
            self.read_first.add(file)

        if how in CHANGES:
            self.changed.add(file)
        elif how == events.HELD:  # native code has it open, for reading and writing
            self.native.add(file)
            self.natively_read.add(file)
            self.changed.add(file)
        elif how == events.MAPPED:
            self.native.add(file)
        elif how == STAT:
            self.looked_at.add(file)
        elif how == MISSING:
            self.missing.add(file)
        elif how == LIST:
            self.listed.add(file)


def _files_named_in(command: str) -> Iterator[str]:
    """Its program, and each file whose absolute path it has."""
    words = command.split("\0")
    program = shutil.which(words[0]) if words[0] and "\n" not in words[0] else None
    for path in (program or "", *words, *_ABSOLUTE_PATH.findall(command)):
        if os.path.isabs(path) and os.path.isfile(path):
            yield path


@dataclass(frozen=True)
class Step:
    """The collection, or one test."""

    logged: Logged
    opened: OpenedFiles | None
    """What any process opened in the project meanwhile. None if this system can't show that."""


class Usages:
    """Shares out what one process did among its tests.

    A module is imported once, and a shared fixture is built once. So whatever happens during an import or in such a
    fixture counts for every test that imports that module or has that fixture, and for no other. For one step:

    1. Begin with the project's modules that the step loaded, and with what it did outside any import or fixture.
    2. For each module or fixture that it comes to, add what was done as that was imported or built, in whichever step.
    3. Add the files that were opened during the step, and that Python's own log doesn't explain.

    Its state:

    - `_collection` is the first step, in which pytest imported the tests' modules.
    - `_done_during` has, for each module or shared fixture, what was done as it was imported or built.
    - `_sessions` are those of all the steps.
    """

    def __init__(self, trees: Trees, steps: Sequence[Step], test_files: Collection[str]) -> None:
        self._trees = trees
        self._collection = steps[0]
        self._test_files = test_files
        self._is_of_the_project = functools.cache(trees.is_of_the_project)
        self._sessions = [session.built for step in steps for session in step.logged.sessions]

        self._done_during: dict[str, list[Deed]] = defaultdict(list)
        for step in steps:
            for deed in step.logged.deeds:
                if deed.during:
                    self._done_during[deed.during].append(deed)

    def of_importing(self, test_file: str) -> Usage:
        """With its conftests, and with what pytest itself imported of the project, such as a plugin."""
        logged = self._collection.logged
        imported_by_modules = {
            file for deed in logged.deeds if isinstance(deed, events.Imported) and deed.during for file in deed.files
        }
        conftests = {posixpath.join(folder, "conftest.py") for folder in folders_above(test_file)}

        first_modules = []
        for file in self._modules_of_the_project(logged):
            name = self._trees.in_today(file) or ""
            if name == test_file or name in conftests:
                first_modules.append(file)
                continue
            is_for_other_tests = name in self._test_files or posixpath.basename(name) == "conftest.py"
            if not is_for_other_tests and file not in imported_by_modules:
                first_modules.append(file)

        deeds = [deed for deed in logged.deeds if not (deed.during or isinstance(deed, events.Imported))]
        return self._usage(self._collection, first_modules, deeds)

    def of_a_test(self, step: Step) -> Usage:
        """Each of the project's modules that was loaded counts, since nothing imports a script that a child runs."""
        deeds = [deed for deed in step.logged.deeds if not deed.during]
        return self._usage(step, self._modules_of_the_project(step.logged), deeds)

    def _modules_of_the_project(self, logged: Logged) -> list[str]:
        return list(filter(self._is_of_the_project, {module.file for module in logged.modules}))

    def _usage(self, step: Step, first_modules: Iterable[str], deeds: Sequence[Deed]) -> Usage:
        usage = Usage(sees_native_reads=step.opened is not None)
        waiting: deque[Deed] = deque([events.Imported(tuple(first_modules), is_direct=False, during=""), *deeds])
        followed: set[str] = set()
        while waiting:
            deed = waiting.popleft()
            if not isinstance(deed, events.Imported):
                usage.add(deed, self._is_of_the_project)
                continue
            for file in deed.files:
                usage.importers[file].add(deed.during)
                if deed.is_direct:
                    usage.direct_modules.add(file)
                if file not in followed:
                    followed.add(file)
                    waiting.extend(self._done_during.get(file, ()))

        usage.modules = set(filter(os.path.isabs, followed))  # a fixture's name is no path
        self._add_native_files(usage, step)
        usage.models = self._models_among([*usage.read, *sorted(usage.native)])
        return usage

    def _add_native_files(self, usage: Usage, step: Step) -> None:
        """What Python's own log doesn't explain."""
        if step.opened is None:
            return
        by_python = {*step.logged.paths(READ, *CHANGES), *(module.file for module in step.logged.modules)}
        explained = {os.path.realpath(file) for file in by_python if self._is_of_the_project(file)}
        native = {file for file in step.opened.files - explained if not _OF_TOOLS.search(file)}
        usage.native |= native
        if usage.has_children:
            usage.walked = {folder for folder in step.opened.folders if not _OF_TOOLS.search(folder)}
        usage.natively_read |= native & step.opened.read

    def _models_among(self, files: Iterable[str]) -> list[str]:
        """A session may be given a file of any name, or the bytes of one."""
        of_sessions = {built.model_file for built in self._sessions}
        sizes = {built.model_bytes for built in self._sessions if built.model_bytes}

        def is_a_model(file: str) -> bool:
            if file in of_sessions or file.lower().endswith(events.MODEL_SUFFIXES):
                return True
            return bool(sizes) and os.path.isfile(file) and os.path.getsize(file) in sizes

        return list(dict.fromkeys(filter(is_a_model, files)))
