"""Noticing that a process is started, and keeping it watched and within its side's tree."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Callable

from .events import SETTINGS_VARIABLE, STARTUP_FOLDER, ChildStarted, Log, watching_variables
from .paths import Trees
from .recorder import Callers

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
