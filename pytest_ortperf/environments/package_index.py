"""Pointing uv at the index that the user's pip is set up for."""

import configparser
import contextlib
import os
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse

from pytest_ortperf.config.settings import read_pyproject
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.text import read_text

_UV_INDEX_VARIABLES = ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX", "UV_CONFIG_FILE")


def _config_folders() -> list[Path]:
    """Weakest first."""
    home = Path(os.path.expanduser("~"))
    system = [*os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep), os.environ.get("PROGRAMDATA")]
    user = [home / "Library/Application Support", os.environ.get("XDG_CONFIG_HOME") or home / ".config"]
    return [Path(folder) for folder in (*system, *user, os.environ.get("APPDATA")) if folder]


def pip_settings() -> dict[str, str]:
    name = "pip.ini" if os.name == "nt" else "pip.conf"
    chosen = os.environ.get("PIP_CONFIG_FILE")
    paths = [Path("/etc", name), Path(os.path.expanduser("~"), ".pip", name)]
    paths += [*(folder / "pip" / name for folder in _config_folders()), Path(sys.prefix, name)]
    parser = configparser.RawConfigParser(strict=False)
    for path in [] if chosen == os.devnull else [*paths, *([Path(chosen)] if chosen else [])]:
        with contextlib.suppress(UsageError, configparser.Error):
            parser.read_string(read_text(path))
    found = [item for section in ("global", "install") if section in parser for item in parser[section].items()]
    found += [(key[4:].lower(), value) for key, value in os.environ.items() if key.startswith("PIP_") and value]
    return {key.replace("_", "-"): value for key, value in found}


def _uv_has_an_index(root: Path) -> bool:
    if any(os.environ.get(name) for name in _UV_INDEX_VARIABLES):
        return True
    for path in (root / "uv.toml", Path("/etc/uv/uv.toml"), *(f / "uv/uv.toml" for f in _config_folders())):
        if os.path.isfile(path) and "index" in read_text(path):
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
