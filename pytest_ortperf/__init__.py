"""A pytest plugin that fails when an ONNX model gets slower. Every module here is private.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations  # a watched child of a test may be Python 3.9

import atexit
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _PlainImports:
    """Keeps our modules from pytest's assertion rewriter.

    It claims every module of a plugin's package, ignores their compiled files, and where bytecode
    can't be written (as in most containers) compiles them again in every run: about a second.
    """

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("pytest_ortperf.") else None


sys.meta_path.insert(0, _PlainImports)


@atexit.register
def _remove_finder() -> None:
    """Left there, it keeps all of pytest alive into shutdown, which costs every run one more full collection."""
    if _PlainImports in sys.meta_path:
        sys.meta_path.remove(_PlainImports)
