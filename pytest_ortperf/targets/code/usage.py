"""What each test uses, worked out from the log of a process that ran several.

A module is imported once, and a shared fixture is built once. So whatever happens during an import or in such a fixture
counts for every test that imports that module or has that fixture, and for no other.
"""

import os
import posixpath
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_ortperf.system.reads import Opened
from pytest_ortperf.targets.code.log import Deed, Logged
from pytest_ortperf.versions.work_tree import folders_above
from pytest_ortperf.worker.watch import events
from pytest_ortperf.worker.watch.files import CHANGES, LIST, MISSING, READ, STAT, UPDATE
from pytest_ortperf.worker.watch.paths import Trees

_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/-])/[^\s'\";:&|<>\0]+")
# Python, pytest and git read and write these for themselves.
_OF_TOOLS = re.compile(
    r"[/\\](__pycache__|\.git|\.pytest_cache|\.hypothesis|\.benchmarks|[^/\\]+\.(egg|dist)-info)([/\\]|$)"
)


@dataclass(eq=False)
class Usage:
    """Of one test by itself, or of importing one test's module. Its paths are absolute."""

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
    read_first: set[str] = field(default_factory=set)
    """What it read before it changed that, if it did."""
    looked_at: set[str] = field(default_factory=set)
    """Files and folders of which it asked whether they are there, or how large."""
    missing: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    walked: set[str] = field(default_factory=set)
    """The folders that another program opened, and may have gone through to any depth."""
    native: set[str] = field(default_factory=set)
    """What native code or another program opened, or was given."""
    natively_read: set[str] = field(default_factory=set)
    sees_native_reads: bool = True
    models: list[str] = field(default_factory=list)
    reached: list[events.Reached] = field(default_factory=list)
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
        file, how = touched.file, touched.how
        if how in (READ, UPDATE):
            self.read.setdefault(file, touched.opener)
        if how == READ and file not in self.changed:
            self.read_first.add(file)
        if how in (*CHANGES, events.HELD):
            self.changed.add(file)
        if how in (events.MAPPED, events.HELD):
            self.native.add(file)
        by_way = {STAT: self.looked_at, MISSING: self.missing, LIST: self.listed, events.HELD: self.natively_read}
        by_way.get(how, set()).add(file)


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
    opened: Opened | None
    """What any process opened in the project meanwhile. None if this system can't show that."""


class Usages:
    """The first step is the collection."""

    def __init__(self, trees: Trees, steps: Sequence[Step], test_files: Collection[str]) -> None:
        self._trees = trees
        self._collection = steps[0]
        self._test_files = test_files
        self._once: dict[str, list[Deed]] = defaultdict(list)
        """By module or fixture, what was done as it was imported or built."""
        self._of_the_project: dict[str, bool] = {}
        self._sessions = [session.built for step in steps for session in step.logged.sessions]
        for deed in (deed for step in steps for deed in step.logged.deeds if deed.during):
            self._once[deed.during].append(deed)

    def _is_of_the_project(self, file: str) -> bool:
        if file not in self._of_the_project:
            self._of_the_project[file] = self._trees.is_of_the_project(file)
        return self._of_the_project[file]

    def of_importing(self, test_file: str) -> Usage:
        """With its conftests, and with what pytest itself imported of the project, such as a plugin."""
        logged = self._collection.logged
        imported_by_modules = {
            file for deed in logged.deeds if isinstance(deed, events.Imported) and deed.during for file in deed.files
        }
        conftests = {posixpath.join(folder, "conftest.py") for folder in folders_above(test_file)}
        first = []
        for file in filter(self._is_of_the_project, {module.file for module in logged.modules}):
            name = self._trees.in_today(file) or ""
            is_for_other_tests = name in self._test_files or posixpath.basename(name) == "conftest.py"
            if name == test_file or name in conftests or not (is_for_other_tests or file in imported_by_modules):
                first.append(file)
        deeds = [deed for deed in logged.deeds if not (deed.during or isinstance(deed, events.Imported))]
        return self._usage(self._collection, first, deeds)

    def of_a_test(self, step: Step) -> Usage:
        """A script that a child runs is imported by nothing."""
        first = filter(self._is_of_the_project, {module.file for module in step.logged.modules})
        return self._usage(step, first, [deed for deed in step.logged.deeds if not deed.during])

    def _usage(self, step: Step, first: Iterable[str], deeds: Sequence[Deed]) -> Usage:
        usage = Usage(sees_native_reads=step.opened is not None)
        waiting: list[Deed] = [events.Imported(tuple(first), False, ""), *deeds]
        followed: set[str] = set()
        for deed in waiting:  # which grows meanwhile
            if not isinstance(deed, events.Imported):
                usage.add(deed, self._is_of_the_project)
                continue
            for file in deed.files:
                usage.importers[file].add(deed.during)
                if deed.is_direct:
                    usage.direct_modules.add(file)
                if file not in followed:
                    followed.add(file)
                    waiting += self._once.get(file, ())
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
