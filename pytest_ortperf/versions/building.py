"""Building a version's own compiled parts: by the setting `build`, or through the project's build backend."""

import contextlib
import hashlib
import json
import os
import posixpath
import subprocess
import sysconfig
import venv
import zipfile
from collections.abc import Callable, Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from pytest_ortperf.domain.errors import NotRebuilt, RuntimeNotFound
from pytest_ortperf.domain.text import last_lines
from pytest_ortperf.environments.builds import inherited_variables
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.system import files, host
from pytest_ortperf.versions.cache import Cache

_SOURCE_SUFFIXES = (
    *(".c", ".h", ".cc", ".cpp", ".cxx", ".hh", ".hpp", ".hxx", ".inl", ".inc", ".cu", ".cuh", ".m", ".mm", ".s"),
    *(".asm", ".pyx", ".pxd", ".pxi", ".rs", ".go", ".zig", ".nim", ".f", ".f90", ".i", ".cmake", ".mk"),
)
_BUILD_FILES = ("setup.py", "makefile", "cmakelists.txt", "meson.build", "cargo.toml", "cargo.lock", "go.mod")
# How ELF, Mach-O (thin and universal) and PE files start.
_BINARY_STARTS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ\x90\x00", b"MZx\x00")
# What compilers leave on the way to a binary. For Rust, it can be gigabytes.
_INTERMEDIATE_SUFFIXES = (".o", ".obj", ".rlib", ".rmeta", ".d", ".pyc")
_INTERMEDIATE_FOLDERS = {"incremental", ".fingerprint"}
_FINISHED = "finished"
_TIMEOUT_S = 3600

Built = dict[str, Path]
"""Each file that a build made, by its name in the project or in the wheel."""


def is_compiled(name: str) -> bool:
    return name.lower().endswith(_SOURCE_SUFFIXES)


def is_a_source(name: str) -> bool:
    """Whether a binary may be built from it."""
    return is_compiled(name) or posixpath.basename(name).lower() in _BUILD_FILES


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


class Builder:
    """Each build is made once, and kept in the cache."""

    def __init__(self, machine: Machine, cache: Cache) -> None:
        self._machine, self._cache = machine, cache
        self._failures: dict[str, NotRebuilt] = {}

    def by_command(
        self, command: str, sources: object, python: Interpreter, check_out: Callable[[Path], Path], guard: list[str]
    ) -> Built:
        """`check_out` writes the version's files at a path, and returns the project's root there.

        `sources` tells them from other versions'. `guard` starts a command that can't change the work tree.
        """

        def build(tree: Path) -> None:
            root = check_out(tree)
            before = {path: path.lstat().st_mtime_ns for path in tree.rglob("*") if not path.is_dir()}
            self._run(command, root, python, guard)
            for path in [path for path in tree.rglob("*") if not path.is_dir()]:
                is_left_over = path.name.endswith(_INTERMEDIATE_SUFFIXES) or _INTERMEDIATE_FOLDERS & {
                    *path.relative_to(tree).parts
                }
                if is_left_over or before.get(path) == path.lstat().st_mtime_ns:
                    path.unlink()

        return self._cached([command, sources], python, build)

    def _run(self, command: str, root: Path, python: Interpreter, guard: list[str]) -> None:
        # A command such as `pip install -e .` or `maturin develop` must not change the user's environment.
        if not (private := self._machine.scratch / "environment-of-builds").exists():
            venv.create(private, symlinks=os.name != "nt")
        variables = {name: value for name, value in inherited_variables().items() if name != "CONDA_PREFIX"}
        variables |= dict.fromkeys(("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"), str(private))
        variables |= {"PIP_TARGET": str(private / "pip"), "PWD": str(root)}
        variables["PATH"] = os.pathsep.join([os.path.dirname(python.path), os.environ.get("PATH", "")])
        with subprocess.Popen(
            [*guard, "/bin/sh", "-c", command] if guard else command,
            shell=not guard,
            cwd=root,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **host.own_group(),
        ) as process:
            try:
                output = process.communicate(timeout=_TIMEOUT_S)[0].decode(errors="replace")
            except subprocess.TimeoutExpired:
                raise NotRebuilt(f"`{command}` took over an hour in the old checkout") from None
            finally:
                host.kill_group(process.pid)
        if process.returncode:
            ending = " ".join(last_lines(output, 4, 300).splitlines())
            raise NotRebuilt(f"`{command}` {host.describe_exit(process.returncode)} in the old checkout ({ending})")

    def by_backend(self, sources: object, python: Interpreter, check_out: Callable[[Path], Path]) -> Built:
        """The binaries of a wheel. `check_out` writes the version's files at a path, and gives the folder to build."""

        def build(tree: Path) -> None:
            try:
                self._machine.builds.environments.build_wheel(check_out(work := tree.with_name("work")), work, python)
                for wheel in work.glob("*.whl"):
                    with zipfile.ZipFile(wheel) as archive:
                        archive.extractall(tree)
            except RuntimeNotFound as error:
                raise NotRebuilt(f"the project's build backend fails ({error})") from None
            finally:
                files.remove(tree.with_name("work"))
            for path in _files_in(tree):
                path.chmod(0o755) if is_a_binary(path) else path.unlink()

        return self._cached(["backend", sources], python, build)

    def _cached(self, identity: list[object], python: Interpreter, build: Callable[[Path], None]) -> Built:
        """It is built where it stays, since a binary may hold the path of a library that it links to."""
        flags = [os.environ.get(name) for name in ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "RUSTFLAGS")]
        # A build may be tuned to the processor that made it, and a CI service may restore the cache on another.
        parts = [identity, python.tag, sysconfig.get_platform(), flags, sorted(host.processor()[1])]
        key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
        if key in self._failures:
            raise self._failures[key]
        entry = self._cache.place_for(f"builds/{key}")
        with files.locked(entry, _TIMEOUT_S):
            if not (entry / _FINISHED).exists():
                self._machine.progress("building")
                files.remove(entry)
                (entry / "tree").mkdir(parents=True)
                try:
                    build(entry / "tree")
                except BaseException as error:
                    files.remove(entry)
                    self._failures |= {key: error} if isinstance(error, NotRebuilt) else {}
                    raise
                (entry / _FINISHED).touch()
        return {path.relative_to(entry / "tree").as_posix(): path for path in _files_in(entry / "tree")}


def _files_in(folder: Path) -> Iterable[Path]:
    return [path for path in folder.rglob("*") if not path.is_dir()]
