"""Seeing whether a test reaches what was changed, so that one which doesn't needn't be measured.

Each edited function is compiled with a tripwire: a call to us as its first statement, which sees any thread. The
functions that name an edited one get a tripwire too. If one of them runs and the edited one doesn't, that may still
run in every so many calls, so the test is watched for longer. `Awaited` does the same for whole files.
"""

from __future__ import annotations

import ast
import builtins
import linecache
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import NamedTuple, Union

from .events import Armed, Log, Reached
from .files import Callers
from .paths import resolved

_TRIP = "__ortperf_trip__"
# These turn a function's bytecode into machine code. They would refuse a tripwire, or never run it.
COMPILERS = ("numba", "triton", "taichi", "warp", "torch._dynamo")
_NAMES_A_COMPILER = re.compile(rb"\b(numba|triton|taichi|warp|torch\.compile)\b")

_Definition = Union[ast.FunctionDef, ast.AsyncFunctionDef]


class _Wire(NamedTuple):
    file: str
    edited: str | None
    """The function's qualified name, if it is an edited one."""
    names: frozenset[str]
    """The edited functions that it names."""


class Tripwires:
    """The tripwires of one process.

    1. As a module of the project is loaded, `compiled` adds them.
    2. One that runs calls `_trip` with its number. An edited function's logs a `Reached`.
    3. Between calls, `has_tripped` and `may_trip_later` say whether more calls could show anything.
    4. `end_of_a_test` logs the files whose tripwires can be trusted.

    State:
        calls: how many calls the current test has begun.
        _wires: each tripwire, at its number.
        _tripped: the numbers of those that have run since `rearm`, and now return at once.
        _armed: the files that were compiled with tripwires.

    These hold edited functions, each by the name that other code calls it by:
        _names: all of them.
        _in_a_table: those that a module names outside its functions. Any code may call them from there.
        _nearly_reached: those, and the ones that are named by a function that has run in a call.
        _reached: those that have run in this test.
    """

    def __init__(self, edited: Mapping[str, Sequence[str]], log: Log, callers: Callers) -> None:
        """`edited` has the qualified names of each file's edited functions."""
        self._edited = edited
        self._log = log
        self._callers = callers
        self._names = {_called_as(function) for functions in edited.values() for function in functions}
        self._named = re.compile(rb"\b(%b)\b" % "|".join(map(re.escape, self._names)).encode())
        self._wires: list[_Wire] = []
        self._armed: set[str] = set()
        self._tripped: set[int] = set()
        self._in_a_table: set[str] = set()
        self._nearly_reached: set[str] = set()
        self._reached: set[str] = set()
        self.calls = 0
        setattr(builtins, _TRIP, self._trip)

    def compiled(self, path: str, source: bytes) -> CodeType | None:
        """None for a module that needs no tripwire, or can't have one."""
        file = resolved(path)
        needs_tripwires = file in self._edited or self._named.search(source) is not None
        if not needs_tripwires or _NAMES_A_COMPILER.search(source):
            return None

        module = ast.parse(source, path)
        self._in_a_table |= self._names & _names_outside_functions(module)
        for name, definition in list(_definitions(module)):
            is_edited = name in self._edited.get(file, ())
            names = frozenset(self._names & _names_in(definition))
            if is_edited or names:
                self._wires.append(_Wire(file, name if is_edited else None, names))
                _add_tripwire(definition, len(self._wires) - 1)
        self._armed.add(file)
        return compile(ast.fix_missing_locations(module), path, "exec", dont_inherit=True)

    def _trip(self, number: int) -> None:
        if number in self._tripped:
            return
        self._tripped.add(number)
        wire = self._wires[number]
        if self.calls:
            self._nearly_reached |= wire.names
        if wire.edited:
            self._reached.add(_called_as(wire.edited))
            self._log.write_once(Reached(wire.file, wire.edited, self._callers.during(), self.calls))

    def rearm(self) -> None:
        """Whoever runs a function next is noted too."""
        self._tripped.clear()

    def next_test(self) -> None:
        self.calls = 0
        self._nearly_reached = set(self._in_a_table)
        self._reached.clear()
        self.rearm()

    @property
    def has_tripped(self) -> bool:
        return bool(self._reached)

    @property
    def may_trip_later(self) -> bool:
        return bool(self._nearly_reached - self._reached)

    def end_of_a_test(self) -> None:
        """Log the files whose functions can't have run unseen."""
        # A library that reads a function's source may run that without calling the function.
        read_as_text = set(map(resolved, list(linecache.cache)))
        if not any(name in sys.modules for name in COMPILERS):
            for file in self._armed - read_as_text:
                self._log.write(Armed(file))


def _called_as(function: str) -> str:
    """The name by which other code gets to it. For a method such as `__init__`, that is its class's."""
    *owners, name = function.split(".")
    is_special = name.startswith("__") and name.endswith("__")
    return owners[-1] if is_special and owners else name


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Definition]]:
    """Every function below the node, with its qualified name."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef)):
            yield prefix + child.name, child
            yield from _definitions(child, f"{prefix}{child.name}.<locals>.")
        elif isinstance(child, ast.ClassDef):
            yield from _definitions(child, f"{prefix}{child.name}.")
        else:
            yield from _definitions(child, prefix)


def _names_in(tree: ast.AST) -> set[str]:
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return names | {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}


def _names_outside_functions(scope: ast.Module | ast.ClassDef) -> set[str]:
    names: set[str] = set()
    for statement in scope.body:
        if isinstance(statement, ast.ClassDef):
            names |= _names_outside_functions(statement)
        elif not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
            names |= _names_in(statement)
    return names


def _add_tripwire(definition: _Definition, number: int) -> None:
    call = ast.Expr(ast.Call(ast.Name(_TRIP, ast.Load()), [ast.Constant(number)], []))
    after_the_docstring = 0 if ast.get_docstring(definition, clean=False) is None else 1
    definition.body.insert(after_the_docstring, ast.copy_location(call, definition.body[0]))


class Awaited:
    """Changed files that a loaded module names, and that nothing has used yet. A later call may open or import one."""

    def __init__(self, named_by: Mapping[str, Sequence[str]], opened: set[str], log: Log) -> None:
        """`named_by` has each file with the modules that name it. `opened` grows with the names of opened files."""
        self._named_by = named_by
        self._opened = opened
        self._log = log
        self._modules: set[str] = set()
        """The `_ending_of` the file of each module that is loaded."""
        self._module_count = 0
        self._waiting: list[str] = []

    def begin(self) -> None:
        """Once a test has made its first calls."""
        self._waiting = [file for file in self._named_by if not self._is_used(file)]

    def is_waiting(self, calls: int) -> bool:
        """Log the files that have been used after so many calls. Returns whether another still may be."""
        for file in list(filter(self._is_used, self._waiting)):
            self._waiting.remove(file)
            self._log.write_once(Reached(file, "", "", calls))
        return any(self._is_named_by_a_loaded_module(file) for file in self._waiting)

    def _is_named_by_a_loaded_module(self, file: str) -> bool:
        return any(_ending_of(module) in self._modules for module in self._named_by[file])

    def _is_used(self, file: str) -> bool:
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._modules = {_ending_of(path) for path in _files_of_loaded_modules()}
        return os.path.basename(file) in self._opened or _ending_of(file) in self._modules


def _ending_of(file: str) -> str:
    """As much of a module's path as an installed copy of it has too."""
    folder, name = os.path.split(file)
    return os.path.join(os.path.basename(folder), name) if name == "__init__.py" else name


def _files_of_loaded_modules() -> Iterator[str]:
    for module in list(sys.modules.values()):
        # Asking a lazy module for an attribute would import it.
        if issubclass(type(module), ModuleType):
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str):
                yield file
