"""Virtual environments for other versions of onnxruntime and of other packages, made with uv and kept in the cache.

`Environments` makes them, and is the one place that runs uv. uv doesn't read pip's configuration, so the last part
points it at the index that the user's pip is set up for.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse

from pytest_ortperf.config.settings import read_pyproject
from pytest_ortperf.domain.errors import (
    DoesNotBuild,
    NoSuchRelease,
    NoWheelForThisPython,
    PythonNotFound,
    RuntimeNotFound,
)
from pytest_ortperf.domain.text import decode, last_lines, read_bytes
from pytest_ortperf.system import files, host

_MANIFEST = "ortperf.json"
TENSORRT_LIBRARIES = ("tensorrt-cu12-libs", "tensorrt-cu13-libs")
"""PyPI has no wheels of these, only NVIDIA's own stubs that fetch one."""
_INSTALL_TIMEOUT_S = 1800
_MOST_RELEASES = 200
_PACKAGES = ("lib/*/site-packages", "Lib/site-packages")
# Without these, uv spends most of a minute on a network that isn't there.
_FAIL_QUICKLY = {"UV_HTTP_RETRIES": "1", "UV_HTTP_CONNECT_TIMEOUT": "4", "UV_PYTHON_DOWNLOADS": "never"}


class Interpreter(NamedTuple):
    path: str
    version: str
    """Such as `3.12`."""

    @classmethod
    def todays(cls) -> "Interpreter":
        return cls(sys.executable, "{}.{}".format(*sys.version_info))

    @property
    def tag(self) -> str:
        """Compiled modules suit every interpreter that has the same."""
        return f"{sys.implementation.name}-{self.version.replace('.', '')}"


class Confinement(NamedTuple):
    """How to run a command of another version, so that it changes none of the user's files."""

    prefix: list[str]
    variables: dict[str, str]


class Environments:
    """Provides environments, each of which is whole or absent.

    1. Its folder is named by a digest of the requirements, the Python and the platform. If that is ready, it is used.
    2. Otherwise it is installed into a hidden draft, under a lock, since other runs share the cache.
    3. The draft is checked against the requirements, gets a manifest, and is renamed into place.

    `_failures` keeps why a folder couldn't be made with some flags of uv, so that a run tries each only once.
    """

    def __init__(self, root: Path, offline: bool, announce: Callable[[str], None]) -> None:
        self._root = root
        self._offline = offline
        self._announce = announce
        self._failures: dict[tuple[Path, tuple[str, ...]], RuntimeNotFound] = {}

    def provide(
        self,
        install: Sequence[str],
        exact: bool = False,
        python: Interpreter | None = None,
        may_be_built: Collection[str] = (),
    ) -> Path:
        """The environment's folder.

        With `exact`, just these packages go in, and nothing that they ask for. Each must then have a wheel, unless
        its name is in `may_be_built`.
        """
        python = python or Interpreter.todays()
        folder = _folder_for(install, exact, python)
        if _is_ready(folder, install):
            return folder
        flags = ("--no-deps", *_only_wheels(install, may_be_built)) if exact else ()
        if (folder, flags) not in self._failures:
            try:
                self._build(folder, install, flags, python)
                return folder
            except (RuntimeNotFound, OSError) as error:
                kind = type(error) if isinstance(error, RuntimeNotFound) else RuntimeNotFound
                others = " with the rest of its environment" if len(install) > 1 else ""
                what = os.path.basename(install[0]) + others
                self._failures[folder, flags] = kind(f"{what} can't be installed: {error}")
        failure = self._failures[folder, flags]
        files.check_space(str(failure))
        raise failure

    def interpreter(self, version: str) -> Interpreter:
        """One that this machine has, or else that uv downloads. Raises PythonNotFound."""
        if version == Interpreter.todays().version:
            return Interpreter.todays()

        # uv doesn't look among the versions that pyenv and GitHub's runners keep off the PATH.
        pyenv = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"), "versions")
        tools = Path(os.environ.get("RUNNER_TOOL_CACHE", os.devnull), "Python")
        folders = [*pyenv.glob(f"{version}.*/bin"), *tools.glob(f"{version}.*/*/bin"), os.environ.get("PATH", "")]
        variables = {"PATH": os.pathsep.join(map(str, folders))}
        find = ["python", "find", "--no-project", "--system", version]
        try:
            with contextlib.suppress(RuntimeNotFound):
                return Interpreter(self._uv(find, variables=variables).strip(), version)
            self._announce(f"installing Python {version}")
            downloads = {"UV_PYTHON_DOWNLOADS": os.environ.get("UV_PYTHON_DOWNLOADS", "manual")}
            self._uv(["python", "install", "--no-bin", version], variables=downloads)
            return Interpreter(self._uv(find).strip(), version)
        except RuntimeNotFound as error:
            raise PythonNotFound(
                f"the old code ran on Python {version}, which uv can't find or get ({error})"
            ) from None

    def newest(self, requirement: str, python: Interpreter) -> str:
        """The newest version that the requirement allows. Raises RuntimeNotFound."""
        with tempfile.TemporaryDirectory() as folder:
            wanted = Path(folder, "wanted.txt")
            resolved = Path(folder, "found.txt")
            wanted.write_text(requirement, "utf-8")
            command = ["pip", "compile", "--python", python.path, "--no-deps", "--output-file", str(resolved)]
            self._uv(command, [str(wanted)])
            versions: list[str] = re.findall(r"(?m)^[\w.-]+==([^\s;]+)", resolved.read_text("utf-8"))
        return versions[0]

    def releases(self, distribution: str, after: str, before: str) -> list[str]:
        """The versions between two that have a wheel for this Python, oldest first.

        uv is asked for the newest, then for the newest below that, and so on.
        """
        versions: list[str] = []
        with tempfile.TemporaryDirectory() as folder:
            wanted = Path(folder, "wanted.txt")
            resolved = Path(folder, "found.txt")
            command = ["pip", "compile", "--python", sys.executable, "--no-deps", "--only-binary", ":all:"]
            command += ["--upgrade", "--output-file", str(resolved)]
            while len(versions) < _MOST_RELEASES:
                below = versions[0] if versions else before
                wanted.write_text(f"{distribution}>{after},<{below}")
                try:
                    self._uv(command, [str(wanted)])
                except NoSuchRelease:
                    break
                versions.insert(0, re.findall(r"(?m)^[\w-]+==(\S+)", resolved.read_text())[0])
        return versions

    def _build(self, folder: Path, install: Sequence[str], flags: Sequence[str], python: Interpreter) -> None:
        if self._offline:
            raise RuntimeNotFound("it isn't in the cache, and the run is offline")
        with files.locked(folder, _INSTALL_TIMEOUT_S):
            if _is_ready(folder, install):  # another run has made it meanwhile
                return
            self._announce(f"installing {os.path.basename(install[0])}")
            draft = folder.with_name(f".{folder.name}")
            for leftover in (draft, folder):
                shutil.rmtree(leftover, ignore_errors=True)
            folder.parent.mkdir(parents=True, exist_ok=True)

            try:
                self._install(draft, install, flags, python)
                (draft / _MANIFEST).write_text(json.dumps({"install": list(install)}))
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def _install(self, draft: Path, install: Sequence[str], flags: Sequence[str], python: Interpreter) -> None:
        self._uv(["venv", "--no-project", "--python", python.path, str(draft)])
        command = ["pip", "install", "--python", str(host.interpreter_of(draft))]
        self._uv([*command, *flags], install)
        if "--no-deps" not in flags and _needs_numpy_1(draft):
            self._uv(command, ["numpy<2"])

        unmet = _unmet(draft, install)
        if unmet:
            raise RuntimeNotFound(f"{unmet}. Check uv's configuration for override-dependencies")

    def build_wheel(self, project: Path, target: Path, python: Interpreter, within: Confinement) -> None:
        """Through the project's own build backend, which works in its folder. Raises RuntimeNotFound."""
        command = ["build", "--wheel", "--python", python.path, "--out-dir", str(target)]
        self._uv(command, ["."], project, within.variables, within.prefix)

    @functools.cached_property
    def _index_settings(self) -> tuple[dict[str, str], list[str]]:
        return uv_settings(self._root)

    def _uv(
        self,
        arguments: list[str],
        install: Sequence[str] = (),
        within: Path | None = None,
        variables: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> str:
        """Returns what it printed. `within` is another version's folder, whose own settings for uv then apply."""
        from uv import find_uv_bin

        index_variables, index_arguments = self._index_settings
        command = []
        if arguments[0] != "python":  # with --quiet, uv wouldn't even print the interpreter that it has found
            command.append("--quiet")
        if self._offline:
            command.append("--offline")
        command += arguments
        if install:
            command += [*index_arguments, "--", *install]

        # The project's own pins describe today's environment, not this one.
        inherited = {name: value for name, value in os.environ.items() if name not in ("UV_CONSTRAINT", "UV_OVERRIDE")}
        working_folder = contextlib.nullcontext(within) if within else folder_for_uv(self._root)
        try:
            with working_folder as folder:
                done = subprocess.run(
                    [*prefix, find_uv_bin(), *command],
                    cwd=folder,
                    env={**_FAIL_QUICKLY, **inherited, **index_variables, **(variables or {})},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=_INSTALL_TIMEOUT_S,
                )
        except subprocess.TimeoutExpired:
            raise RuntimeNotFound(f"uv took more than {_INSTALL_TIMEOUT_S} s") from None

        if done.returncode:
            kind = _kind_of_failure(" ".join(done.stderr.split()))
            raise kind(" ".join(last_lines(done.stderr, 8, 300).split()))
        return done.stdout


def _only_wheels(install: Sequence[str], may_be_built: Collection[str]) -> Iterator[str]:
    """uv's flags that keep the other packages from being built, which would run their code."""
    for text in install:
        name = re.split(r"[^\w.-]", text)[0]
        if name and name not in (*may_be_built, *TENSORRT_LIBRARIES) and not os.path.isfile(text):
            yield f"--only-binary={name}"


def _kind_of_failure(uv_output: str) -> type[RuntimeNotFound]:
    """uv exits with the same status whatever went wrong, so only its output tells."""
    if re.search(r"no wheels with a matching Python (ABI|version|implementation) tag", uv_output):
        return NoWheelForThisPython
    if re.search("Failed to fetch|could not be queried|network was disabled", uv_output):
        return RuntimeNotFound
    if "build backend returned an error" in uv_output:
        return DoesNotBuild
    return NoSuchRelease if "No solution found" in uv_output else RuntimeNotFound


# The environments in the cache.


def home() -> Path:
    return files.cache_folder() / "runtimes"


def _folder_for(install: Sequence[str], exact: bool, python: Interpreter) -> Path:
    """A wheel's file counts by its contents, and not by its path."""
    contents = [files.sha256_of(Path(text)) if os.path.isfile(text) else text for text in install]
    identity = [sorted(contents), exact, python.tag, sysconfig.get_platform()]
    return home() / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def cached() -> list[tuple[Path, list[str]]]:
    """Each finished environment, and what it was asked to hold."""
    environments = []
    for manifest in sorted(home().glob(f"[!.]*/{_MANIFEST}")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            install = list(json.loads(manifest.read_bytes())["install"])
            environments.append((manifest.parent, install))
    return environments


def remove(folder: Path) -> None:
    with files.locked(folder, _INSTALL_TIMEOUT_S):
        with contextlib.suppress(OSError):
            (folder / _MANIFEST).unlink()  # first, so that what is left is never taken for whole
        shutil.rmtree(folder, ignore_errors=True)


def packages_folder(environment: Path) -> Path:
    return next(_packages_folders(environment))


def _packages_folders(environment: Path) -> Iterator[Path]:
    for pattern in _PACKAGES:
        yield from environment.glob(pattern)


def _is_ready(folder: Path, install: Sequence[str]) -> bool:
    return (folder / _MANIFEST).is_file() and host.interpreter_of(folder).exists() and not _unmet(folder, install)


def _unmet(folder: Path, install: Sequence[str]) -> str | None:
    """The first requirement that the environment doesn't meet, with what it has in its place."""
    from importlib.metadata import distributions

    from packaging.requirements import InvalidRequirement, Requirement

    places = [str(path) for path in _packages_folders(folder)]
    for text in install:
        try:
            wanted = Requirement(text)
        except InvalidRequirement:
            continue  # a path
        if os.path.isfile(text) or (wanted.marker and not wanted.marker.evaluate()):
            continue
        installed = next(iter(distributions(name=wanted.name, path=places)), None)
        if installed is None:
            return f"uv was asked for {text}, and installed none of it"
        if not wanted.specifier.contains(installed.version, prereleases=True):
            return f"uv was asked for {text}, and installed version {installed.version}"
    return None


def _needs_numpy_1(folder: Path) -> bool:
    """onnxruntime 1.18 and older were built against numpy 1, and don't all say so."""
    for packages in _packages_folders(folder):
        if any(packages.glob("onnxruntime*-1.1[0-8].*.dist-info")):
            return True
    return False


# Pointing uv at the index that the user's pip is set up for.


_UV_INDEX_VARIABLES = ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX", "UV_CONFIG_FILE")
_PIP_TIMEOUT_S = 60
_PINS = ("override-dependencies", "constraint-dependencies", "exclude-dependencies")
_ABOUT_INDEXES = ("index", "find-links", "keyring-provider", "allow-insecure-host", "native-tls")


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
    not_yet_set = {name: value for name, value in variables.items() if value and name not in os.environ}

    no_index = pip.get("no-index", "").lower() in ("1", "true", "yes", "on")
    arguments = ["--no-index"] if no_index else []
    return not_yet_set, arguments


def _uv_has_an_index(root: Path) -> bool:
    if any(os.environ.get(name) for name in _UV_INDEX_VARIABLES):
        return True
    # uv uses the XDG folders on macOS too.
    user = os.environ.get("APPDATA") or os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    system = os.environ.get("PROGRAMDATA", "/etc")
    for path in (root / "uv.toml", Path(user, "uv/uv.toml"), Path(system, "uv/uv.toml")):
        if os.path.isfile(path) and b"index" in path.read_bytes():
            return True
    table = read_pyproject(root).get("tool", {}).get("uv", {})
    return any("index" in key for key in (*table, *table.get("pip", {})))


def pip_settings() -> dict[str, str]:
    """What `pip install` would use, as pip itself reports it. Empty on a machine with no pip."""
    if importlib.util.find_spec("pip"):
        pip = [sys.executable, "-m", "pip"]
    else:
        pip = [shutil.which("pip") or ""]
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
    settings = {}
    for section in ("global.", "install.", ":env:."):  # weakest first
        for name, value in listed.items():
            if name.startswith(section):
                settings[name.removeprefix(section)] = ast.literal_eval(value)
    return settings


def _reachable(places: str) -> list[str]:
    """pip passes over a local folder that isn't there; uv stops."""
    reachable = []
    for place in places.split():
        if place.startswith("http"):
            reachable.append(place)
            continue
        folder = unquote(urlparse(place).path) if "://" in place else place
        if os.path.exists(folder):
            reachable.append(place)
    return reachable


@contextlib.contextmanager
def folder_for_uv(root: Path) -> Iterator[Path]:
    """Where uv finds the project's indexes, but not its pins, which would replace the versions that we ask for."""
    table = _projects_uv_table(root)
    if not any(key in table for key in _PINS):
        yield root
        return

    kept = _about_indexes(table) | {"pip": _about_indexes(table.get("pip", {}))}
    with tempfile.TemporaryDirectory() as folder:
        import tomlkit

        Path(folder, "uv.toml").write_text(tomlkit.dumps(_with_absolute_paths(kept, root)), "utf-8")
        yield Path(folder)


def _projects_uv_table(root: Path) -> Any:
    path = root / "uv.toml"
    if not path.is_file():
        return read_pyproject(root).get("tool", {}).get("uv", {})
    try:
        return tomllib.loads(decode(read_bytes(path), path, "utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise RuntimeNotFound(f"{path} is not valid TOML: {error}") from None


def _about_indexes(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if any(word in key for word in _ABOUT_INDEXES)}


def _with_absolute_paths(value: Any, root: Path, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _with_absolute_paths(item, root, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_absolute_paths(item, root) for item in value]
    is_a_path = isinstance(value, str) and key != "name" and os.path.exists(root / value)
    return str(root / value) if is_a_path else value
