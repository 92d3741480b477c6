"""The packages that a project's own files name, and the versions that they pin."""

import contextlib
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.text import json_text, read_bytes

_LISTS = ("*requirements*.txt", "*requirements*.in", "requirements/*.txt", "constraints*.txt", "setup.cfg")
_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pylock*.toml")

Pins = dict[str, set[str]]
"""Every name, with the exact versions that are given for it. A lock file may have several, for other platforms."""


def read_requirements(folders: Iterable[Path]) -> Pins:
    """Raises UsageError for a file that can't be read."""
    pins: Pins = defaultdict(set)
    for folder in folders:
        lines = [line for pattern in _LISTS for path in folder.glob(pattern) for line in _text(path).splitlines()]
        for path in folder.glob("pyproject.toml"):
            lines += _in_pyproject(_toml(path))
        for requirement in parsed(lines):
            exact = (one.version for one in requirement.specifier if one.operator == "==" and "*" not in one.version)
            pins[canonicalize_name(requirement.name)].update(exact)
        for lock in (_toml(path) for pattern in _LOCKS for path in folder.glob(pattern)):
            for entry in (*_items(lock.get("package")), *_items(lock.get("packages"))):
                if isinstance(entry, dict) and "name" in entry and "version" in entry:
                    pins[canonicalize_name(str(entry["name"]))].add(str(entry["version"]))
    return dict(pins)


def _text(path: Path) -> str:
    """PowerShell saves `pip freeze` as UTF-16, which is recognised as it is in JSON."""
    return json_text(read_bytes(path), path.name)


def _toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path.name} is not valid TOML: {error}.") from None


def _items(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _in_pyproject(document: dict[str, Any]) -> list[str]:
    project = document["project"] if isinstance(document.get("project"), dict) else {}
    groups = [project.get("dependencies"), *_items(project.get("optional-dependencies"))]
    groups += _items(document.get("dependency-groups"))
    return [line for group in groups for line in _items(group) if isinstance(line, str)]


def parsed(lines: Iterable[str]) -> Iterator[Requirement]:
    for line in lines:
        # Comments, hashes and the options of pip aren't requirements.
        with contextlib.suppress(ValueError):
            requirement = Requirement(re.split(r"(?:^|\s)(?:#|--)|\\$", line)[0].strip())
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                yield requirement
