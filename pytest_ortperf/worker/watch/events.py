"""What a watched process is told, and what it logs. Each event is one line of JSON, in a file that all share."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

from .paths import name_among_packages

SETTINGS_VARIABLE = "ORTPERF_WATCH"
"""Holds the path of the settings' file."""
SIDE_MODULE = "pytest_ortperf.plugin.side"
"""What a side's own process runs."""
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")
MODEL_SUFFIXES = (".onnx", ".ort")
# As they are before they are watched, or replaced by a test.
_open = os.open
_dumps = json.dumps


# The settings.


class GuardSettings(TypedDict):
    """Where a side may write."""

    began_ns: int
    """When pytest started, by the calendar."""
    private: list[str]
    """Its own checkout, home folder and temporary folder. They may hold links to the real ones. The last is for
    its files that belong in none of those."""
    writable: list[str]
    """Folders of ours."""
    shared_files: list[str]
    shared_folders: list[str]
    """Today's test writes these files, and makes new ones in these folders."""
    uses_landlock: bool


class WatchSettings(TypedDict):
    log: str
    today: str
    """The top of the user's work tree."""
    tree: str
    """The top of this side's tree. On today's side, the same."""
    not_project: list[str]
    """Folders that may lie in the work tree and are no part of the project, such as a virtual environment."""
    moves: dict[str, str]
    """Files and folders outside the work tree, each with this side's own in its place."""
    guard: GuardSettings | None
    first_paths: list[str]
    """Folders of packages that take the place of the installed ones."""
    last_paths: list[str]
    """Where else to look for an old package, in case that it has moved since."""
    extensions: dict[str, str]
    """For each compiled module that was built for this side, its file."""
    last_sites: list[str]
    """Under another interpreter, today's folders of packages. They serve for those that are pure Python."""
    logs_imports: bool
    """Whether to log who imports what, and what native code holds open."""
    edited: dict[str, list[str]]
    """By file, the functions that get a tripwire."""
    awaited: dict[str, list[str]]
    """The changed files that a later call may open or import, each with the modules that name it."""
    originals: tuple[str, int] | None
    """A folder that gets a copy of each file before it is changed, and the time at which pytest started."""
    hidden: list[str]
    """Top-level modules that weren't there when this side was recorded."""
    old_models: dict[str, str]
    """For a model outside the tree, by its short name, the file to load instead."""
    session: Any
    """A `SessionSpec` that overrides every session, or None."""
    overrides_provider: bool
    engines: str | None
    """A folder for TensorRT's engines, which lasts no longer than the run. None leaves them to the code."""
    samples: str | None
    """A folder for a sample of each model's feeds, and for models that are given as bytes."""
    stacks: str | None
    """A file for samples of every thread's stack."""


def watching_variables(settings_file: str, python_path: str | None) -> dict[str, str]:
    """With these, a Python process and its children are watched. `python_path` is the user's own."""
    paths = [STARTUP_FOLDER, python_path] if python_path else [STARTUP_FOLDER]
    return {"PYTHONPATH": os.pathsep.join(paths), SETTINGS_VARIABLE: settings_file}


def short_name(model_file: str) -> str:
    """Names a model outside the project, without saying where a machine keeps such files."""
    folder, name = os.path.split(model_file)
    return name_among_packages(model_file) or f"{os.path.basename(folder)}/{name}"


def plain_settings(log: str, folder: str) -> WatchSettings:
    """For a program that runs in that folder, and is only logged."""
    return WatchSettings(
        log=log,
        today=folder,
        tree=folder,
        not_project=[],
        moves={},
        guard=None,
        first_paths=[],
        last_paths=[],
        extensions={},
        last_sites=[],
        logs_imports=False,
        edited={},
        awaited={},
        originals=None,
        hidden=[],
        old_models={},
        session=None,
        overrides_provider=False,
        engines=None,
        samples=None,
        stacks=None,
    )


# The events.
#
# An event's `during` is the file of the module that was being imported, or the shared fixture that was being built.
# It is empty for what a test does itself. Its `opener` is the nearest of the project's files on the stack, or empty.


class StageBegan(NamedTuple):
    stage: str
    """A `Stage`, `timing` or `over`."""


class ModuleFound(NamedTuple):
    name: str
    file: str


class ModuleNotFound(NamedTuple):
    name: str
    during: str


class Imported(NamedTuple):
    files: Sequence[str]
    """Of modules. A test's shared fixtures count among them."""
    is_direct: bool
    """Whether the statement is in one of the project's files."""
    during: str


class Reached(NamedTuple):
    """An edited function has run, or a late call has used a changed file."""

    file: str
    function: str
    during: str
    call: int
    """The number of the call in which it first ran. 0 before the first."""


class Armed(NamedTuple):
    """No edited function of this file has run unseen."""

    file: str


class BenchmarkCalled(NamedTuple):
    file: str
    """Where the function that is timed was defined."""


class ChildStarted(NamedTuple):
    command: str
    """Its words, with a zero byte between them. Empty for a fork."""
    opener: str
    during: str


class Connected(NamedTuple):
    during: str


class Touched(NamedTuple):
    file: str
    how: str
    """One of the ways in files.py, or one of the two below."""
    opener: str
    during: str


MAPPED = "mapped"
"""Found in the process's memory, as a library is."""
HELD = "held"
"""Found open, for reading and writing."""


class WroteOutside(NamedTuple):
    """A side in a checkout wrote where today's test does."""

    file: str


class SessionBuilt(NamedTuple):
    session: str
    model_file: str
    """Empty for a model that was given as bytes."""
    model_bytes: int
    requested: list[str]
    provider: str
    threads: int
    options: dict[str, str]
    """Those that aren't onnxruntime's defaults. A provider's own are named like `CUDAExecutionProvider.device_id`."""
    began_ns: int
    build_ns: int
    builders: list[str]
    """The top-level packages among its callers."""
    libraries: list[str]
    """Of custom operators."""
    saved_as: str
    """A copy of a model that was given as bytes, if samples are kept."""


class SessionRan(NamedTuple):
    session: str
    inputs: dict[str, str]
    """Each input's type and shape, such as `int64[1x7]`."""
    began_ns: int
    run_ns: int
    watching_ns: int
    """What it took afterwards to describe the run."""


class FeedSaved(NamedTuple):
    session: str
    inputs: dict[str, str]
    file: str
    size: int


class OverrideFailed(NamedTuple):
    """Logged as well as raised, since code often catches this and goes on with the CPU."""

    error: str


EVENTS = (
    StageBegan,
    ModuleFound,
    ModuleNotFound,
    Imported,
    Reached,
    Armed,
    BenchmarkCalled,
    ChildStarted,
    Connected,
    Touched,
    WroteOutside,
    SessionBuilt,
    SessionRan,
    FeedSaved,
    OverrideFailed,
)


# The log.


class Log:
    """Appends events to the file that a test's processes share.

    State:
        is_on: false while calls are timed. Events are then dropped, unless they are held or written with `write_now`.
            `write_once` always drops them.
        _written: by kind, the events that `write_once` has had.
        _held: the events whose writing is put off. By process, since a forked child must go on writing.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._written: dict[type, set[object]] = {}
        self._held: dict[int, list[tuple[object, ...]]] = {}
        self.is_on = True

    def write(self, event: tuple[object, ...]) -> None:
        if self.is_holding:
            self._held[os.getpid()].append(event)
        elif self.is_on:
            self._append([event])

    def write_once(self, event: tuple[object, ...]) -> None:
        if not self.is_on:
            return
        written = self._written.setdefault(type(event), set())
        if event not in written:
            written.add(event)
            self.write(event)

    def write_now(self, event: tuple[object, ...]) -> None:
        """Even while calls are timed."""
        self._append([event])

    def next_test(self) -> None:
        """Each test's own use of the project is logged, even if an earlier one made the same."""
        for kind in (Touched, Imported, ModuleNotFound, Reached, ChildStarted, Connected):
            self._written.pop(kind, None)

    @property
    def is_holding(self) -> bool:
        return os.getpid() in self._held

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Events are written only at the end, so that writing adds nothing to a call."""
        self._held[os.getpid()] = []
        try:
            yield
        finally:
            self._append(self._held.pop(os.getpid()))

    def flush_and_hold(self) -> None:
        """From now on, events are written only when this is called again."""
        held = self._held.get(os.getpid(), [])
        self._held[os.getpid()] = []
        self._append(held)

    def _append(self, events: list[tuple[object, ...]]) -> None:
        lines = (_dumps([type(event).__name__, event]) + "\n" for event in events)
        # Opened each time, since a child may close the descriptors that it inherited. It may also outlive the file.
        with contextlib.suppress(FileNotFoundError):
            descriptor = _open(self._path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, "".join(lines).encode())
            finally:
                os.close(descriptor)
