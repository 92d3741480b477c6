"""The environment of another version, where its packages or its Python aren't those that are installed.

`allowed_by_a_baseline` checks what a baseline asks for. `install` makes an environment with only the packages that
differ, which lies over today's.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging import version as versioning
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_ortperf.domain.errors import (
    DoesNotBuild,
    NoSuchRelease,
    PackageGone,
    PackageNotAllowed,
    PackageNotFound,
    PythonNotFound,
    RuntimeNotFound,
)
from pytest_ortperf.environments.virtualenvs import Environments, Interpreter, packages_folder
from pytest_ortperf.system import host
from pytest_ortperf.versions.pins import Pins

_RUNTIME = re.compile(r"onnxruntime(-(gpu|openvino|directml|qnn|rocm|migraphx|silicon))?")
_DEEPEST_REQUIREMENT = 4
_CANONICAL_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_OLDEST_MINOR_PYTHON = 11
# A side imports these of our own requirements, some only when it is asked to, and each has compiled parts.
_OURS = ("msgspec", "numpy", "psutil", "pyinstrument")


@dataclass(frozen=True)
class Environment:
    """A version's interpreter and packages. It lies over today's, which has all else that a test needs."""

    python: Interpreter = field(default_factory=Interpreter.todays)
    versions: Mapping[str, str] = field(default_factory=dict)
    """Those that differ from what is installed."""
    folder: Path | None = None
    """Has just these packages, and under another interpreter those that today's can't lend it."""
    left_out: tuple[str, ...] = ()
    """The packages that the version asks for and doesn't get."""


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def is_a_runtime(name: str) -> bool:
    return _RUNTIME.fullmatch(name) is not None


def allowed_by_a_baseline(
    versions: Mapping[str, str], direct: Collection[str], is_named: Callable[[str], bool]
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Of a baseline's packages, those to install and those that may not be. Raises PackageNotAllowed.

    `direct` are those that the project's own files import. `is_named` asks the old commit's requirements.
    """
    wanted = {}
    left_out = []
    for name, version in versions.items():
        if not (_CANONICAL_NAME.fullmatch(name) and _is_a_version(version)):
            raise PackageNotAllowed(f"the baseline names {name!r} {version!r}, which is no package and version")
        if installed_version(name) or is_named(name):
            wanted[name] = version
        elif name in direct:
            raise PackageNotAllowed(
                f"the old code imports {name} {version}, which isn't installed now and isn't in the old commit's "
                "requirements, so a baseline can't have it installed"
            )
        else:
            left_out.append(name)
    return wanted, tuple(left_out)


def _is_a_version(text: str) -> bool:
    try:
        return bool(versioning.Version(text)) and text == text.strip()
    except versioning.InvalidVersion:
        return False


def install(
    versions: Mapping[str, str],
    environments: Environments,
    may_add: Callable[[str], bool],
    python: Interpreter,
    in_use: Iterable[str] = (),
    may_build: Callable[[str], bool] = lambda name: False,
) -> Environment:
    """Those packages, with what they require and today's environment doesn't have. Raises Unobtainable.

    One that has no wheel is built from its source, if `may_build` allows that for its name.
    `in_use` are the packages that a test's process loads. Another interpreter needs its own wheels of some.
    """
    wanted = {name: _requirement(name, version) for name, version in versions.items()}
    is_another_python = python != Interpreter.todays()
    if is_another_python:
        if int(python.version.partition(".")[2]) < _OLDEST_MINOR_PYTHON:
            raise PythonNotFound(f"the old code ran on Python {python.version}, and a gated test needs 3.11 or later")
        # The installed version may be too new for that Python. Those that the old code had are in `wanted` already.
        for name in _compiled({*in_use, *_OURS} - wanted.keys()):
            wanted[name] = f"{name}<={installed_version(name)}"
    if not wanted:
        return Environment()

    # Each round adds what the packages of the one before require.
    for _ in range(_DEEPEST_REQUIREMENT):
        try:
            may_be_built = list(filter(may_build, wanted))
            environment = environments.provide(list(wanted.values()), True, python, may_be_built)
        except RuntimeNotFound as error:
            if is_another_python and error.is_lasting:
                raise PythonNotFound(str(error)) from None
            raise obstacle_from(error, str(error)) from None
        provided = list(metadata.distributions(path=[str(packages_folder(environment))]))
        more = {}
        for distribution in provided:
            for name, requirement in _unmet(distribution, python):
                if name not in wanted and may_add(name):
                    more[name] = requirement
        if not more:
            break
        wanted |= more

    if is_another_python:
        python = python._replace(path=str(host.interpreter_of(environment)))
    got = {canonicalize_name(distribution.name): distribution.version for distribution in provided}
    differing: dict[str, str] = {
        name: version for name, version in got.items() if versions.get(name, version) != installed_version(name)
    }
    return Environment(python, differing, packages_folder(environment))


def install_as_required(
    versions: Mapping[str, str], environments: Environments, python: Interpreter, in_use: Iterable[str] = ()
) -> Environment:
    """Like `install`, for what a commit itself requires. Its code is run anyway, so it is trusted with any package."""
    return install(versions, environments, lambda name: True, python, in_use, may_build=lambda name: True)


def dropped_since(pins: Pins) -> dict[str, str]:
    """The packages that the old commit requires and that are gone today, each with its newest release that fits."""
    versions = {}
    for name, ranges in pins.no_longer_required().items():
        if installed_version(name) or is_a_runtime(name):
            continue
        newest = pins.newest_of(name, ranges)
        if newest:
            versions[name] = newest
    return versions


def obstacle_from(error: RuntimeNotFound, text: str) -> PackageNotFound:
    """It is lasting only if the package index has answered."""
    return PackageGone(text) if isinstance(error, NoSuchRelease | DoesNotBuild) else PackageNotFound(text)


def _requirement(name: str, version: str) -> str:
    """In place of a version, there may be `@` and an address or a wheel's file."""
    if not version.startswith("@ "):
        return f"{name}=={version}"
    address = version.removeprefix("@ ")
    return address if os.path.isfile(address) else f"{name} @ {address}"


def _compiled(names: Iterable[str]) -> Iterator[str]:
    """Those whose installed wheel is for one version of Python alone."""
    for name in sorted(filter(installed_version, names)):
        tags = metadata.distribution(name).read_text("WHEEL") or ""
        if re.search(r"(?m)^Tag: \w+-(?!none|abi3)", tags):
            yield name


def _unmet(distribution: metadata.Distribution, python: Interpreter) -> Iterator[tuple[str, str]]:
    """The name of each requirement, and what to install for it. onnxruntime is chosen apart from these."""
    facts = {"extra": "", "python_version": python.version}
    if python != Interpreter.todays():
        facts["python_full_version"] = f"{python.version}.0"
    for text in distribution.requires or ():
        with contextlib.suppress(ValueError):
            requirement = Requirement(text)
            name = canonicalize_name(requirement.name)
            installed = installed_version(name)
            is_met = installed is not None and requirement.specifier.contains(installed, prereleases=True)
            applies = requirement.marker is None or requirement.marker.evaluate(facts)
            if applies and not (is_met or requirement.url or is_a_runtime(name)):
                yield name, f"{name}{requirement.specifier}"
