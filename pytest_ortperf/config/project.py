"""The project's root, and what a quick look at it shows: whether it has settings, and where its baselines are.

The root never depends on pytest's rootdir, which a path among the flags can move. Every pytest run imports this
module, so it imports next to nothing.
"""

import os
import re
from pathlib import Path

_OUR_NAME = r"(?i)(tool[.:])?(pytest[-_.:])?ort[-_]?perf"
_OTHER_FILES = ("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg")


def find_root(working_folder: Path) -> Path:
    for folder in (working_folder, *working_folder.parents):
        if os.path.isfile(folder / "pyproject.toml") or os.path.exists(folder / ".git"):
            return folder
    return working_folder


def _text_of(path: Path) -> str:
    return path.read_bytes().decode("utf-8-sig") if os.path.isfile(path) else ""


def _tables_named_like_us(root: Path) -> list[str]:
    """The dotted names of such tables in pyproject.toml."""
    text = _text_of(root / "pyproject.toml")
    if not re.search("ort.?perf", text, re.IGNORECASE):
        return []
    import tomllib

    top = tomllib.loads(text)
    tool_table = top["tool"] if isinstance(top.get("tool"), dict) else {}
    pytest_table = tool_table["pytest"] if isinstance(tool_table.get("pytest"), dict) else {}
    by_prefix = {"": top, "tool.": tool_table, "tool.pytest.": pytest_table}
    return [prefix + key for prefix, table in by_prefix.items() for key in table if re.fullmatch(_OUR_NAME, key)]


def misplaced_settings(root: Path) -> list[str]:
    """Each place that seems to hold our settings, and that we don't read."""
    places = [f"[{name}] of pyproject.toml" for name in _tables_named_like_us(root) if name != "tool.ortperf"]
    for name in _OTHER_FILES:
        if os.path.isfile(root / name):
            sections = re.findall(r"(?m)^\s*\[(.*)\]", (root / name).read_text("utf-8-sig", "replace"))
            places += [f"[{section}] of {name}" for section in sections if re.fullmatch(_OUR_NAME, section)]
    return places + [name for name in ("ortperf.toml", ".ortperf.toml") if os.path.isfile(root / name)]


def may_have_settings(root: Path) -> bool:
    """A quick look, for runs that may have nothing to do with us."""
    try:
        return bool(_tables_named_like_us(root) or misplaced_settings(root))
    except (OSError, ValueError, RecursionError):
        return True  # a file that can't be read may hold them, and loading it will say what is wrong


def has_baselines(root: Path) -> bool:
    return (root / "baselines").is_dir() or (root / "ortperf-baselines").is_dir()


def default_baselines(root: Path) -> Path:
    """The folder that is there. If neither is, one that setuptools won't take for a package of the project."""
    usual = root / "baselines"
    safe = root / "ortperf-baselines"
    if safe.is_dir():
        return safe
    if usual.exists():
        return usual
    return safe if _is_built_from_every_folder(root) else usual


def _is_built_from_every_folder(root: Path) -> bool:
    """setuptools finds the packages by itself, unless they are named or lie in src/."""
    import tomllib

    try:
        pyproject = tomllib.loads(_text_of(root / "pyproject.toml"))
        scripts = _text_of(root / "setup.py") + _text_of(root / "setup.cfg")
        backend = pyproject.get("build-system", {}).get("build-backend", "setuptools")
        setuptools_table = pyproject.get("tool", {}).get("setuptools", {})
    except (OSError, ValueError, AttributeError):
        return True  # the safe folder does no harm

    is_built = {"project", "build-system"} & pyproject.keys() or re.search(r"setup\(|\[metadata\]", scripts)
    named_in_pyproject = {"packages", "py-modules", "package-dir"} & set(setuptools_table)
    named_in_scripts = re.search(r"\b(packages|py_modules)\s*=", scripts)
    if not is_built or "setuptools" not in str(backend):
        return False
    return not (named_in_pyproject or named_in_scripts or (root / "src").is_dir())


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
