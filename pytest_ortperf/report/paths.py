"""Taking this machine's folders out of text that is read elsewhere."""

import os
import re
import tempfile
from pathlib import Path

from pytest_ortperf.config.project import find_root

# Nothing before it may make it part of a word, a URL or a relative path.
_START = r"(?<![\w./\\:~*)\]-])"
_ABSOLUTE = re.compile(_START + r"""(?:[A-Za-z]:\\|/)[^\s'"`,;:()\[\]]+""")


class LocalFolders:
    def __init__(self) -> None:
        here = Path.cwd()
        root = find_root(here)
        # These are matched as text, since their names may hold spaces.
        self._own = {
            re.compile(_START + re.escape(f"{folder}{os.sep}")): "../" * len(here.relative_to(folder).parts)
            for folder in (here, root)
            if folder.name
        }

    def removed_from(self, text: str) -> str:
        """A path in the project becomes relative, and any other visibly loses its folders."""
        for pattern, relative in self._own.items():
            text = pattern.sub(relative, text)
        return _ABSOLUTE.sub(_last_name, text)


def _last_name(found: re.Match[str]) -> str:
    """Nodes have names such as /media/layer.0/MatMul, which lead nowhere. A temporary file may be gone by now."""
    path = Path(found[0])
    is_a_path = os.path.exists(Path(*path.parts[:3])) or path.is_relative_to(tempfile.gettempdir())
    return f".../{path.name}" if is_a_path and len(path.parts) > 2 else found[0]
