"""Changed files that a loaded module names, and that nothing has opened yet. A later call may open or import one."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from .events import Log, Reached


def ending_of(file: str) -> str:
    """As much of a module's path as an installed copy of it has too."""
    folder, name = os.path.split(file)
    return os.path.join(os.path.basename(folder), name) if name == "__init__.py" else name


class Awaited:
    def __init__(self, named_by: Mapping[str, Sequence[str]], opened: set[str], log: Log) -> None:
        """`named_by` has each file with the modules that name it. `opened` grows with the names of opened files."""
        self._named_by = named_by
        self._opened = opened
        self._log = log
        self._modules: set[str] = set()
        self._module_count = 0
        self._waiting: list[str] = []

    def begin(self) -> None:
        """Once a test has made its first calls."""
        self._waiting = [file for file in self._named_by if not self._is_used(file)]

    def is_waiting(self, calls: int) -> bool:
        """After so many calls."""
        for file in list(filter(self._is_used, self._waiting)):
            self._waiting.remove(file)
            self._log.write_once(Reached(file, "", "", calls))
        return any(ending_of(module) in self._modules for file in self._waiting for module in self._named_by[file])

    def _is_used(self, file: str) -> bool:
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            # Asking a lazy module for an attribute would import it.
            spaces = [object.__getattribute__(module, "__dict__") for module in _modules()]
            self._modules = {ending_of(space["__file__"]) for space in spaces if isinstance(space.get("__file__"), str)}
        return os.path.basename(file) in self._opened or ending_of(file) in self._modules


def _modules() -> list[object]:
    return [module for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]
