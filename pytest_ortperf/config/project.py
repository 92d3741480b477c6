"""The project root. It never depends on pytest's rootdir, which a path among the flags can move."""

import os
from pathlib import Path


def find_root(working_folder: Path) -> Path:
    for folder in (working_folder, *working_folder.parents):
        if os.path.isfile(folder / "pyproject.toml") or os.path.exists(folder / ".git"):
            return folder
    return working_folder


def may_have_settings(root: Path) -> bool:
    """A quick look, for runs that may have nothing to do with us."""
    try:
        return b"tool.ortperf" in (root / "pyproject.toml").read_bytes().replace(b"\0", b"")
    except OSError:
        return False


def absolute(text: object, base: Path) -> Path:
    """A typed path. Symlinks stay, since onnxruntime looks for external data beside the link."""
    path = os.path.expanduser(str(text))
    if os.sep == "/" and "\\" in path and not os.path.lexists(base / path):
        path = path.replace("\\", "/")  # written on Windows
    return Path(os.path.abspath(base / path))


def relative_name(path: Path, root: Path) -> str | None:
    """The root-relative path with forward slashes; None for one outside the project."""
    for candidate in (path, Path(os.path.realpath(path.parent), path.name)):
        if candidate.is_relative_to(root):
            return candidate.relative_to(root).as_posix()
    return None


def in_ci() -> bool:
    return os.environ.get("CI", "").strip().lower() not in ("", "0", "false")
