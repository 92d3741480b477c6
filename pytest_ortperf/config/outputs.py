"""Refusing, before anything is measured, to write a result over something that isn't one."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from pytest_ortperf.domain.errors import UsageError

_NEVER_REPORTS = (".onnx", ".ort", ".data", ".onnx_data", ".py", ".toml", ".npz", ".npy", ".pb")
_READ_FROM_A_FOLDER = (".json", ".npz", ".npy", ".pb")

Output = tuple[str, Path]
"""The flag or setting that names a file to be written, and that file."""


def check_reports(reports: Iterable[Output]) -> None:
    """Each needs a file of its own, which holds nothing else."""
    earlier: list[Output] = []
    for what, path in reports:
        if path.is_dir():
            raise UsageError(f"{what}: {path} is a folder. Give the name of a file.")
        if path.exists() and not path.is_file():
            continue  # a device or a pipe, which takes one report after another
        if path.is_file() and (path.suffix.lower() in _NEVER_REPORTS or _is_a_baseline(path)):
            raise UsageError(f"{what} would overwrite {path}, which is no report. Give another name.")
        if other := next((name for name, taken in earlier if _is_the_same(path, taken)), None):
            raise UsageError(f"{other} and {what} would both write {path}. Give each a name of its own.")
        earlier.append((what, path))


def check_not_read(outputs: Iterable[Output], inputs: Iterable[Path]) -> None:
    """`inputs` are the files and the folders of files that the run reads."""
    read = list(dict.fromkeys(inputs))
    for what, path in outputs:
        for one in read:
            if _is_the_same(path, one):
                raise UsageError(f"{what} would overwrite {path}, which this run reads. Give another name.")
            if path.suffix.lower() in _READ_FROM_A_FOLDER and _is_the_same(path.parent, one):
                raise UsageError(f"{what} would write {path.name} among the inputs in {one}. Give another folder.")


def _is_the_same(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return os.path.normcase(os.path.realpath(one)) == os.path.normcase(os.path.realpath(other))


def _is_a_baseline(path: Path) -> bool:
    """A baseline's cases are a mapping, and a report's a list."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(4096)
        return re.search(r'"cases"\s*:\s*{', start.decode(json.detect_encoding(start), "replace")) is not None
    return False
