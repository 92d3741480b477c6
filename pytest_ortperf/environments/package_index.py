"""Pointing uv at the index that the user's pip is set up for."""

import ast
import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from pytest_ortperf.config.settings import read_pyproject
from pytest_ortperf.domain.errors import RuntimeNotFound
from pytest_ortperf.domain.text import decode, last_lines, read_bytes

_UV_INDEX_VARIABLES = ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX", "UV_CONFIG_FILE")
_PIP_TIMEOUT_S = 60
_PINS = ("override-dependencies", "constraint-dependencies", "exclude-dependencies")
_ABOUT_INDEXES = ("index", "find-links", "keyring-provider", "allow-insecure-host", "native-tls")


def pip_settings() -> dict[str, str]:
    """What `pip install` would use, as pip itself reports it. Empty on a machine with no pip."""
    pip = [sys.executable, "-m", "pip"] if importlib.util.find_spec("pip") else [shutil.which("pip") or ""]
    if not pip[0]:
        return {}
    try:
        done = subprocess.run(
            [*pip, "config", "list"], capture_output=True, text=True, errors="replace", timeout=_PIP_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise RuntimeNotFound(f"`pip config list` took more than {_PIP_TIMEOUT_S} s") from None
    if done.returncode:
        raise RuntimeNotFound(f"pip can't read its configuration: {last_lines(done.stderr + done.stdout, 2)}")
    listed = dict(line.split("=", 1) for line in done.stdout.splitlines() if "=" in line)
    return {
        name.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # weakest first
        for name, value in listed.items()
        if name.startswith(section)
    }


def _uv_has_an_index(root: Path) -> bool:
    if any(os.environ.get(name) for name in _UV_INDEX_VARIABLES):
        return True
    # uv uses the XDG folders on macOS too.
    user = os.environ.get("APPDATA") or os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for path in (root / "uv.toml", Path(user, "uv/uv.toml"), Path(os.environ.get("PROGRAMDATA", "/etc"), "uv/uv.toml")):
        if os.path.isfile(path) and b"index" in path.read_bytes():
            return True
    table = read_pyproject(root).get("tool", {}).get("uv", {})
    return any("index" in key for key in (*table, *table.get("pip", {})))


def _reachable(places: str) -> list[str]:
    """pip passes over a local folder that isn't there; uv stops."""
    return [
        place
        for place in places.split()
        if place.startswith("http") or os.path.exists(unquote(urlparse(place).path) if "://" in place else place)
    ]


def uv_settings(root: Path) -> tuple[dict[str, str], list[str]]:
    """Variables and arguments for `uv pip`. Addresses go in variables, since they may hold passwords."""
    if _uv_has_an_index(root):
        return {}, []
    pip = pip_settings()
    variables = {
        "UV_DEFAULT_INDEX": pip.get("index-url", ""),
        "UV_EXTRA_INDEX_URL": " ".join(_reachable(pip.get("extra-index-url", ""))),
        "UV_FIND_LINKS": ",".join(_reachable(pip.get("find-links", ""))),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
        "SSL_CERT_FILE": pip.get("cert", ""),
        "SSL_CLIENT_CERT": pip.get("client-cert", ""),
        "HTTPS_PROXY": pip.get("proxy", ""),
    }
    if variables["UV_EXTRA_INDEX_URL"]:
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # which is how pip treats extra indexes
    no_index = pip.get("no-index", "").lower() in ("1", "true", "yes", "on")
    return (
        {name: value for name, value in variables.items() if value and name not in os.environ},
        ["--no-index"] if no_index else [],
    )


@contextlib.contextmanager
def folder_for_uv(root: Path) -> Iterator[Path]:
    """Where uv finds the project's indexes, but not its pins, which would replace the versions that we ask for."""
    own = root / "uv.toml"
    if own.is_file():
        try:
            table = tomllib.loads(decode(read_bytes(own), own, "utf-8-sig"))
        except tomllib.TOMLDecodeError as error:
            raise RuntimeNotFound(f"{own} is not valid TOML: {error}") from None
    else:
        table = read_pyproject(root).get("tool", {}).get("uv", {})
    if not any(key in table for key in _PINS):
        yield root
        return
    kept = _about_indexes(table) | {"pip": _about_indexes(table.get("pip", {}))}
    with tempfile.TemporaryDirectory() as folder:
        import tomlkit

        Path(folder, "uv.toml").write_text(tomlkit.dumps(_with_absolute_paths(kept, root)), "utf-8")
        yield Path(folder)


def _about_indexes(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if any(word in key for word in _ABOUT_INDEXES)}


def _with_absolute_paths(value: Any, root: Path, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _with_absolute_paths(item, root, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_absolute_paths(item, root) for item in value]
    return str(root / value) if isinstance(value, str) and key != "name" and os.path.exists(root / value) else value
