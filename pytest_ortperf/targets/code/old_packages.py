"""Giving an old side the versions of packages that it had."""

import re
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from pytest_ortperf.domain.errors import PackageNotAllowed, PackageNotFound, RuntimeNotFound
from pytest_ortperf.domain.records import CodeRecord
from pytest_ortperf.environments.virtualenvs import Environments
from pytest_ortperf.targets.code.packages import installed_version
from pytest_ortperf.targets.code.requirements import Pins

_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


@dataclass(frozen=True)
class OldPackages:
    versions: dict[str, str]
    """Those that differ from what is installed."""
    folder: Path | None
    """Has just these."""
    left_out: list[str]


def provide(
    old: CodeRecord, todays: Mapping[str, str], named: Callable[[], Pins], environments: Environments
) -> OldPackages:
    """`todays` are the versions that today's side imported. `named` reads the old commit's own requirements."""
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
    try:
        environment = environments.provide([f"{name}=={version}" for name, version in wanted.items()], exact=True)
    except RuntimeNotFound as error:
        raise PackageNotFound(str(error)) from None
    return OldPackages(wanted, Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)})), left_out)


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
