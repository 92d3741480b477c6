"""Giving an old side the versions of packages that it had."""

import re
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pytest_ortperf.domain.errors import PackageNotAllowed, PackageNotFound, RuntimeNotFound
from pytest_ortperf.domain.records import CodeRecord
from pytest_ortperf.environments.virtualenvs import Environments
from pytest_ortperf.targets.code.packages import installed_version
from pytest_ortperf.targets.code.requirements import Pins, parsed

_RUNTIME = re.compile(r"onnxruntime(-(gpu|openvino|directml|qnn|rocm|migraphx|silicon))?")
_DEEPEST_REQUIREMENT = 4
_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


@dataclass(frozen=True)
class OldPackages:
    versions: dict[str, str]
    """Those that differ from what is installed."""
    folder: Path | None
    """Has just these."""
    left_out: list[str]


def provide(
    old: CodeRecord,
    todays: Mapping[str, str],
    named: Callable[[], Pins],
    environments: Environments,
    is_recorded: bool,
) -> OldPackages:
    """`todays` are the versions that today's side imported. `named` reads the old commit's own requirements.

    `is_recorded` says that `old` comes from a baseline, and not from that commit's pins.
    """
    wanted, left_out = {}, []
    for name, version in old.packages.items():
        if not (_NAME.fullmatch(name) and _is_a_version(version)):
            raise PackageNotAllowed(f"the baseline names {name!r} {version!r}, which is no package and version")
        installed = todays.get(name) or installed_version(name)
        if installed == version:
            continue
        if installed or name in named():
            wanted[name] = version
        elif name in old.direct_packages:
            raise PackageNotAllowed(
                f"the old code imports {name} {version}, which isn't installed now and isn't in the old commit's "
                "requirements, so a baseline can't have it installed"
            )
        else:
            left_out.append(name)
    if not wanted:
        return OldPackages({}, None, left_out)

    def may_add(name: str) -> bool:
        return not is_recorded or (name not in old.packages and bool(installed_version(name) or name in named()))

    return replace(install(wanted, environments, may_add), left_out=left_out)


def install(versions: Mapping[str, str], environments: Environments, may_add: Callable[[str], bool]) -> OldPackages:
    """Those wheels, with what they require and today's environment doesn't have. Raises PackageNotFound."""
    wanted = {name: f"{name}=={version}" for name, version in versions.items()}
    for _ in range(_DEEPEST_REQUIREMENT):
        try:
            environment = environments.provide(list(wanted.values()), exact=True)
        except RuntimeNotFound as error:
            raise PackageNotFound(str(error)) from None
        folder = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
        provided = list(metadata.distributions(path=[str(folder)]))
        more = {name: text for one in provided for name, text in _unmet(one) if name not in wanted and may_add(name)}
        if not more:
            break
        wanted |= more
    return OldPackages({canonicalize_name(one.name): one.version for one in provided}, folder, [])


def _unmet(distribution: metadata.Distribution) -> Iterator[tuple[str, str]]:
    """The name of each requirement, and what to install for it. onnxruntime is chosen apart from these."""
    for requirement in parsed(distribution.requires or ()):
        name = canonicalize_name(requirement.name)
        installed = installed_version(name)
        is_met = installed is not None and requirement.specifier.contains(installed, prereleases=True)
        if not (is_met or requirement.url or is_a_runtime(name)):
            yield name, f"{name}{requirement.specifier}"


def is_a_runtime(name: str) -> bool:
    return _RUNTIME.fullmatch(name) is not None


def _is_a_version(text: str) -> bool:
    try:
        return bool(Version(text)) and text == text.strip()
    except InvalidVersion:
        return False


def as_pinned(installed: Mapping[str, str], then: Pins, now: Pins) -> dict[str, str]:
    """With no baseline, a package had another version only if the project's pins say so."""
    versions = dict(installed)
    for name, version in installed.items():
        pinned = set(filter(_is_a_version, then.get(name, ())))
        if pinned and pinned != now.get(name) and version not in pinned:
            versions[name] = max(pinned, key=Version)
    return versions
