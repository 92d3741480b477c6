"""Making a version's own built parts: by the setting `build`, or through the project's build backend."""

import contextlib
import hashlib
import json
import os
import posixpath
import re
import subprocess
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain.errors import BuildFailed, NotRebuilt, RuntimeNotFound
from pytest_ortperf.domain.text import last_lines
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.virtualenvs import Confinement, Interpreter
from pytest_ortperf.system import files, host
from pytest_ortperf.versions.checkout import Checkout
from pytest_ortperf.versions.history import History
from pytest_ortperf.versions.version import Cache
from pytest_ortperf.versions.work_tree import Files, WorkTree
from pytest_ortperf.worker.watch import landlock
from pytest_ortperf.worker.watch.events import GuardSettings, plain_settings, watching_variables
from pytest_ortperf.worker.watch.paths import Trees

_COMPILED_SUFFIXES = (
    *(".c", ".h", ".cc", ".cpp", ".cxx", ".hh", ".hpp", ".hxx", ".inl", ".inc", ".cu", ".cuh", ".m", ".mm", ".s"),
    *(".asm", ".pyx", ".pxd", ".pxi", ".rs", ".go", ".zig", ".nim", ".f", ".f90", ".i", ".cmake", ".mk"),
)
# A build may write here, besides its own folders. One that needs another place fails, and says so.
_CACHES_OF_TOOLS = (
    *(".cargo", ".rustup", "go", ".npm", ".m2", ".gradle", ".conan2", ".ccache"),
    *(f".cache/{tool}" for tool in ("uv", "pip", "go-build", "ccache", "sccache", "huggingface", "torch")),
)
_VARIABLES_OF_CACHES = (
    *("UV_CACHE_DIR", "PIP_CACHE_DIR", "CARGO_HOME", "RUSTUP_HOME", "GOCACHE", "GOMODCACHE", "CCACHE_DIR"),
    *("SCCACHE_DIR", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME"),
)
_VARIABLES_OF_COMPILERS = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "RUSTFLAGS")
# How ELF, Mach-O (thin and universal) and PE files start.
_BINARY_STARTS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ\x90\x00", b"MZx\x00")
# What compilers leave on the way to a binary. For Rust, it can be gigabytes.
_INTERMEDIATE_SUFFIXES = (".o", ".obj", ".rlib", ".rmeta", ".d", ".pyc")
_INTERMEDIATE_FOLDERS = {"incremental", ".fingerprint"}
_FINISHED = "finished"
_LAYOUT = 2
"""Of an entry in the cache. Those of another layout are never found."""
_APPENDED_TO = re.compile(r">>\s*[\"']?(/[^\s\"';&|)]+)")
_TIMEOUT_S = 3600

Built = dict[str, Path]
"""Each file that a build made, by its name in the project or in the wheel."""


class VersionToBuild(NamedTuple):
    """A version to build."""

    commit: str | None
    files: Files
    identity: object
    """It tells this version from others, in the cache."""
    moves: Mapping[str, str] = {}
    """The installed copies of the project, each with the version's own."""
    packages: Path | None = None
    """A folder with the packages that it has otherwise than today."""


class Builder:
    """Builds a version once, and keeps what that made in the cache.

    1. The build is looked up by the version, the Python, the compilers' flags and the processor.
    2. If it isn't there, the version gets a fresh clone and an empty virtual environment.
    3. The command or the backend runs there. Under Landlock it can write only there, and to the caches of tools.
    4. What a command made or changed is kept, or the files of the backend's wheel.

    A build that failed isn't tried again in the same run. Both ways raise NotRebuilt.
    """

    def __init__(self, machine: Machine, cache: Cache, work_tree: WorkTree, history: History) -> None:
        self._machine = machine
        self._cache = cache
        self._work_tree = work_tree
        self._history = history
        self._failures: dict[str, NotRebuilt] = {}

    def by_command(self, command: str, source: VersionToBuild, python: Interpreter) -> Built:
        """The files that the command makes in the project."""

        def build(tree: Path) -> None:
            logs = self._logs_of(command)
            with self._fresh_clone(source, tree, is_watched=True, logs=logs) as (top, confinement):
                before = {path: files.stamp(path) for path in _files_in(top)}
                root = top / self._work_tree.root.relative_to(self._work_tree.top)
                self._run(command, root, python, confinement)
            files.remove(top / ".git")
            for path in _files_in(top):
                if _is_intermediate(path) or before.get(path) == files.stamp(path):
                    path.unlink()

        built = self._cached([command, source.identity], python, build)
        # Each name starts with the clone's own folder.
        return {name.partition("/")[2]: path for name, path in built.items()}

    def by_backend(self, folder: str, source: VersionToBuild, python: Interpreter) -> Built:
        """The files of the wheel that is built from that folder of the project."""

        def build(tree: Path) -> None:
            work = tree.with_name("work")
            try:
                with self._fresh_clone(source, work, is_watched=False) as (top, confinement):
                    self._machine.builds.environments.build_wheel(top / folder, top / ".wheel", python, confinement)
                for wheel in top.glob(".wheel/*.whl"):
                    with zipfile.ZipFile(wheel) as archive:
                        archive.extractall(tree)
            except RuntimeNotFound as error:
                raise NotRebuilt(f"the project's build backend fails ({error})") from None
            finally:
                files.remove(work)
            for path in filter(is_a_binary, _files_in(tree)):
                path.chmod(0o755)

        return self._cached(["backend", folder, source.identity], python, build)

    def _logs_of(self, command: str) -> list[str]:
        """The files outside the project that it appends to. They are made here: Landlock allows only what exists."""
        logs = [path for path in _APPENDED_TO.findall(command) if not self._work_tree.trees.names_in_today(path)]
        for path in logs:
            with contextlib.suppress(OSError):  # the command will say why
                open(path, "a").close()
        return logs

    @contextlib.contextmanager
    def _fresh_clone(
        self, source: VersionToBuild, folder: Path, is_watched: bool, logs: Iterable[str] = ()
    ) -> Iterator[tuple[Path, Confinement]]:
        """Its top, and how to run a command there."""
        with tempfile.TemporaryDirectory(dir=self._machine.scratch) as short:
            checkout = Checkout(self._work_tree, self._history, source.commit, source.files, folder, Path(short))
            checkout.fill(is_a_fresh_clone=True)
            trees = Trees(checkout.trees.today, checkout.trees.tree, checkout.trees.not_project, source.moves)
            variables = self._variables(checkout, trees, environment=Path(short, "environment"))
            if source.packages:
                paths = [str(source.packages), variables.get("PYTHONPATH")]
                variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            caches = self._caches_of_tools()
            if is_watched:
                variables |= self._watching(checkout, trees, Path(short), caches, variables.get("PYTHONPATH"))
            prefix = landlock.command_prefix([str(checkout.top), short, *caches, *logs])
            yield checkout.top, Confinement(prefix, variables)

    def _variables(self, checkout: Checkout, trees: Trees, environment: Path) -> dict[str, str]:
        """They lead installers to an empty virtual environment, which is made here.

        A command such as `pip install -e .` or `maturin develop` must not change the user's environment.
        """
        venv.create(environment, symlinks=os.name != "nt")
        given = {name: value for name, value in self._work_tree.start.variables.items() if name != "CONDA_PREFIX"}
        variables = checkout.variables(given, trees)
        variables["VIRTUAL_ENV"] = str(environment)
        variables["UV_PROJECT_ENVIRONMENT"] = str(environment)
        variables["PIP_TARGET"] = str(environment / "pip")
        return variables

    def _caches_of_tools(self) -> list[str]:
        given = self._work_tree.start.variables
        usual = [os.path.expanduser(f"~/{cache}") for cache in _CACHES_OF_TOOLS]
        chosen = [given[name] for name in _VARIABLES_OF_CACHES if name in given]
        return [*usual, *chosen]

    def _watching(
        self, checkout: Checkout, trees: Trees, folder: Path, caches: list[str], python_path: str | None
    ) -> dict[str, str]:
        """With these variables, a script imports the version's own code, however the project is installed."""
        settings = plain_settings(os.devnull, trees.today)
        settings |= {"tree": trees.tree, "not_project": list(trees.not_project), "moves": trees.moves}
        settings["guard"] = GuardSettings(
            began_ns=self._work_tree.start.began_ns,
            private=checkout.private_folders,
            writable=[str(folder), *map(os.path.realpath, caches)],
            shared_files=[],
            shared_folders=[],
            uses_landlock=False,
        )
        (folder / "watch.json").write_text(json.dumps(settings))
        return watching_variables(str(folder / "watch.json"), python_path)

    def _run(self, command: str, root: Path, python: Interpreter, confinement: Confinement) -> None:
        prefix, variables = confinement
        search_path = os.pathsep.join([os.path.dirname(python.path), variables.get("PATH", "")])
        with subprocess.Popen(
            [*prefix, "/bin/sh", "-c", command] if prefix else command,
            shell=not prefix,
            cwd=root,
            env=variables | {"PATH": search_path, "PWD": str(root)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **host.own_group(),
        ) as process:
            try:
                output = process.communicate(timeout=_TIMEOUT_S)[0].decode(errors="replace")
            except subprocess.TimeoutExpired:
                raise BuildFailed(f"`{command}` took over an hour in the old checkout", was_stopped=True) from None
            finally:
                host.kill_group(process.pid)
        if process.returncode:
            # A traceback's frames and a compiler's excerpts are indented, and what went wrong is not.
            statements = "\n".join(line for line in output.splitlines() if not line.startswith("  "))
            ending = " ".join(last_lines(statements or output, 4, 300).splitlines())
            raise BuildFailed(
                f"`{command}` {host.describe_exit(process.returncode)} in the old checkout ({ending})",
                was_stopped=host.was_killed(process.returncode),
            )

    def _cached(self, identity: list[object], python: Interpreter, build: Callable[[Path], None]) -> Built:
        """It is built where it stays, since a binary may hold the path of a library that it links to."""
        key = _key_of(identity, python)
        if key in self._failures:
            raise self._failures[key]

        entry = self._cache.place_for(f"builds/{key}")
        tree = entry / "tree"
        with files.locked(entry, _TIMEOUT_S):
            if not (entry / _FINISHED).exists():
                self._machine.progress("building")
                files.remove(entry)
                tree.mkdir(parents=True)
                try:
                    build(tree)
                except BaseException as error:
                    files.remove(entry)
                    if isinstance(error, NotRebuilt):
                        self._failures[key] = error
                    raise
                (entry / _FINISHED).touch()
        return {path.relative_to(tree).as_posix(): path for path in _files_in(tree)}


def _key_of(identity: list[object], python: Interpreter) -> str:
    flags = [os.environ.get(name) for name in _VARIABLES_OF_COMPILERS]
    # A build may be tuned to the processor that made it, and a CI service may restore the cache on another.
    parts = [_LAYOUT, identity, python.tag, sysconfig.get_platform(), flags, sorted(host.processor()[1])]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _is_intermediate(path: Path) -> bool:
    return path.name.endswith(_INTERMEDIATE_SUFFIXES) or not _INTERMEDIATE_FOLDERS.isdisjoint(path.parts)


def _files_in(folder: Path) -> Iterable[Path]:
    return [path for path in folder.rglob("*") if not path.is_dir()]


def is_compiled(name: str) -> bool:
    """Whether it is a source that a compiler reads, or a file that directs one."""
    return name.lower().endswith(_COMPILED_SUFFIXES)


def is_a_binary(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) in _BINARY_STARTS
    return False


def module_in(name: str) -> str | None:
    """The module that a file of a wheel is, if it is a compiled one, for any version of Python."""
    if not name.endswith(tuple(EXTENSION_SUFFIXES)) or ".libs/" in name:
        return None
    folder, last = posixpath.split(name)
    return posixpath.join(folder, last.partition(".")[0]).replace("/", ".")
