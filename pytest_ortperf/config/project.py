"""The project root. It never depends on pytest's rootdir, which a path among the flags can move."""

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


def _tables(root: Path) -> list[str]:
    """The dotted names of the tables in pyproject.toml that are named like us."""
    text = _text_of(root / "pyproject.toml")
    if not re.search("ort.?perf", text, re.IGNORECASE):
        return []
    import tomllib

    top = tomllib.loads(text)
    tools = top["tool"] if isinstance(top.get("tool"), dict) else {}
    pytests = tools["pytest"] if isinstance(tools.get("pytest"), dict) else {}
    holders = {"": top, "tool.": tools, "tool.pytest.": pytests}
    return [prefix + key for prefix, table in holders.items() for key in table if re.fullmatch(_OUR_NAME, key)]


def misplaced_settings(root: Path) -> list[str]:
    """Each place that seems to hold our settings, and that we don't read."""
    places = [f"[{name}] of pyproject.toml" for name in _tables(root) if name != "tool.ortperf"]
    for name in _OTHER_FILES:
        if os.path.isfile(root / name):
            sections = re.findall(r"(?m)^\s*\[(.*)\]", (root / name).read_text("utf-8-sig", "replace"))
            places += [f"[{section}] of {name}" for section in sections if re.fullmatch(_OUR_NAME, section)]
    return places + [name for name in ("ortperf.toml", ".ortperf.toml") if os.path.isfile(root / name)]


def may_have_settings(root: Path) -> bool:
    """A quick look, for runs that may have nothing to do with us."""
    try:
        return bool(_tables(root) or misplaced_settings(root))
    except (OSError, ValueError, RecursionError):
        return True  # a file that can't be read may hold them, and loading it will say what is wrong


def has_baselines(root: Path) -> bool:
    return (root / "baselines").is_dir() or (root / "ortperf-baselines").is_dir()


def default_baselines(root: Path) -> Path:
    """The folder that is there. If neither is, one that setuptools won't take for a package of the project."""
    usual, safe = root / "baselines", root / "ortperf-baselines"
    return safe if safe.is_dir() or (not usual.exists() and _is_built_from_every_folder(root)) else usual


def _is_built_from_every_folder(root: Path) -> bool:
    """setuptools finds the packages by itself, unless they are named or lie in src/."""
    import tomllib

    try:
        pyproject = tomllib.loads(_text_of(root / "pyproject.toml"))
        scripts = _text_of(root / "setup.py") + _text_of(root / "setup.cfg")
        backend = pyproject.get("build-system", {}).get("build-backend", "setuptools")
        own = pyproject.get("tool", {}).get("setuptools", {})
    except (OSError, ValueError, AttributeError):
        return True  # the safe folder does no harm
    is_built = bool({"project", "build-system"} & pyproject.keys() or re.search(r"setup\(|\[metadata\]", scripts))
    are_named = {"packages", "py-modules", "package-dir"} & set(own) or re.search(
        r"\b(packages|py_modules)\s*=", scripts
    )
    return is_built and "setuptools" in str(backend) and not (are_named or (root / "src").is_dir())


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
