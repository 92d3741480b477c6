"""For a run that asks only for models: which of the project's tests could take one. The others aren't imported."""

import functools
import os
import re
from pathlib import Path

_MENTION = re.compile(rb"\bortperf\b|\bort_(case|inputs|session)\b")


class Relevance:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._mentions_us = functools.cache(_mentions_us)

    def may_use_our_fixtures(self, path: Path) -> bool:
        """Of a module, or of any module in a folder. A conftest above it may use them on its behalf."""
        conftests = (folder / "conftest.py" for folder in path.parents if folder.is_relative_to(self._root))
        if any(map(self._mentions_us, (path, *conftests))):
            return True
        for folder, inner, names in os.walk(path):
            inner[:] = [
                name for name in inner if name[0] != "." and not os.path.exists(Path(folder, name, "pyvenv.cfg"))
            ]
            if any(self._mentions_us(Path(folder, name)) for name in names if name.endswith(".py")):
                return True
        return False


def _mentions_us(path: Path) -> bool:
    return os.path.isfile(path) and _MENTION.search(path.read_bytes()) is not None
