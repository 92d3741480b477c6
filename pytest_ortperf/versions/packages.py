"""The environment of a version: its interpreter, and the packages that it has otherwise than today's."""

import contextlib
import difflib
import fnmatch
import functools
import json
import os
import posixpath
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from packaging import version as versioning
from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import parse

from pytest_ortperf.domain.errors import PackageNotAllowed, PackageNotFound, PythonNotFound, RuntimeNotFound
from pytest_ortperf.environments.virtualenvs import Environments, Interpreter, packages_folder
from pytest_ortperf.system import host
from pytest_ortperf.versions.diff import Diff, configures_ci, is_a_document

_RUNTIME = re.compile(r"onnxruntime(-(gpu|openvino|directml|qnn|rocm|migraphx|silicon))?")
_DEEPEST_REQUIREMENT = 4
_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_OLDEST_PYTHON = 11
# A side imports these of our own requirements, some only when it is asked to, and each has compiled parts.
_OURS = ("msgspec", "numpy", "psutil", "pyinstrument")


@dataclass(frozen=True)
class Environment:
    """It lies over today's, which has pytest and all else that a test needs."""

    python: Interpreter = field(default_factory=Interpreter.todays)
    versions: Mapping[str, str] = field(default_factory=dict)
    """Those that differ from what is installed."""
    folder: Path | None = None
    """Has just these packages, and under another interpreter those that today's can't lend it."""
    left_out: tuple[str, ...] = ()


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def is_a_runtime(name: str) -> bool:
    return _RUNTIME.fullmatch(name) is not None


def allowed(
    versions: Mapping[str, str], direct: Collection[str], is_named: Callable[[str], bool]
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Those to install, and those that may not be. `is_named` asks the old commit's requirements."""
    wanted, left_out = {}, []
    for name, version in versions.items():
        if not (_NAME.fullmatch(name) and _is_a_version(version)):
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


def install(
    versions: Mapping[str, str],
    environments: Environments,
    may_add: Callable[[str], bool],
    python: Interpreter,
    in_use: Iterable[str] = (),
) -> Environment:
    """Those wheels, with what they require and today's environment doesn't have. Raises Unobtainable.

    `in_use` are the packages that a test's process loads. Another interpreter needs its own wheels of some.
    """
    wanted = {name: _requirement(name, version) for name, version in versions.items()}
    is_another_python = python != Interpreter.todays()
    if is_another_python:
        if int(python.version.partition(".")[2]) < _OLDEST_PYTHON:
            raise PythonNotFound(f"the old code ran on Python {python.version}, and a gated test needs 3.11 or later")
        # The installed version may be too new for that Python. Those that the old code had are in `wanted` already.
        wanted |= {name: f"{name}<={installed_version(name)}" for name in _compiled({*in_use, *_OURS} - wanted.keys())}
    if not wanted:
        return Environment()
    for _ in range(_DEEPEST_REQUIREMENT):
        try:
            environment = environments.provide(list(wanted.values()), exact=True, python=python)
        except RuntimeNotFound as error:
            raise (PythonNotFound if is_another_python and error.is_lasting else PackageNotFound)(str(error)) from None
        provided = list(metadata.distributions(path=[str(packages_folder(environment))]))
        unmet = (pair for one in provided for pair in _unmet(one, python))
        if not (more := {name: text for name, text in unmet if name not in wanted and may_add(name)}):
            break
        wanted |= more
    got = {canonicalize_name(one.name): one.version for one in provided}
    return Environment(
        python._replace(path=str(host.interpreter_of(environment))) if is_another_python else python,
        {name: version for name, version in got.items() if versions.get(name, version) != installed_version(name)},
        packages_folder(environment),
    )


def _requirement(name: str, version: str) -> str:
    """In place of a version, there may be `@` and an address or a wheel's file."""
    if not version.startswith("@ "):
        return f"{name}=={version}"
    return version[2:] if os.path.isfile(version[2:]) else f"{name} {version}"


def _compiled(names: Iterable[str]) -> Iterator[str]:
    """Those whose installed wheel is for one version of Python alone."""
    for name in sorted(filter(installed_version, names)):
        tags = metadata.distribution(name).read_text("WHEEL") or ""
        if re.search(r"(?m)^Tag: \w+-(?!none|abi3)", tags):
            yield name


def _unmet(distribution: metadata.Distribution, python: Interpreter) -> Iterator[tuple[str, str]]:
    """The name of each requirement, and what to install for it. onnxruntime is chosen apart from these."""
    facts = {"extra": "", "python_version": python.version}
    facts |= {} if python == Interpreter.todays() else {"python_full_version": f"{python.version}.0"}
    for text in distribution.requires or ():
        with contextlib.suppress(ValueError):
            requirement = Requirement(text)
            installed = installed_version(name := canonicalize_name(requirement.name))
            is_met = installed is not None and requirement.specifier.contains(installed, prereleases=True)
            applies = requirement.marker is None or requirement.marker.evaluate(facts)
            if applies and not (is_met or requirement.url or is_a_runtime(name)):
                yield name, f"{name}{requirement.specifier}"


def _is_a_version(text: str) -> bool:
    try:
        return bool(versioning.Version(text)) and text == text.strip()
    except versioning.InvalidVersion:
        return False


# Which packages and which Python another version of the project asks for, where that isn't what is installed.
#
# Any file of the diff may hold a pin, wherever it lies and whatever it is called. A package has changed if the old text
# asks for something that the installed one isn't, and today's text doesn't.


_VERSION = r"\d[\w.*+!]*"
_CLAUSE = rf"(?:===|==|~=|!=|<=|>=|<|>)[ \t]*{_VERSION}"
_CLAUSES = rf"{_CLAUSE}(?:[ \t]*,[ \t]*{_CLAUSE})*"
_COMMIT = re.compile(r"\b[0-9a-f]{7,64}\b")
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_QUOTED = re.compile(r'"([^"\n]*)"|\'([^\'\n]*)\'')
# Only these may name a package that isn't installed. A word of any other file could be taken for a stranger's package.
_DECLARING = (
    *("*requirements*.txt", "*requirements*.in", "*requirements/*.txt", "*constraints*.txt"),
    *("*pyproject.toml", "*setup.py", "*setup.cfg", "*.lock", "*pylock*.toml"),
)
# They spell their pins as Python's files do, and their packages have namesakes on PyPI.
_OF_OTHER_LANGUAGES = ("Cargo.", "Gemfile")
_ONLY_FOR_PYTHON = ("*.python-version", "*.tool-versions", "*runtime.txt", "*Dockerfile*")
_RUNS_TESTS = re.compile(r"pytest|ortperf|\btox\b|\bnox\b|\b(make|just|run) test|^dependencies:", re.MULTILINE)
_DOES_OTHER_WORK = re.compile(r"(?i)docs?\b|sphinx|pages|publish|release|deploy|lint|pre-commit")
_PYTHON = re.compile(r"(?im)(?:python|^)[\w\"' \t=:@\[-]{0,14}?(?<![\d.])(3\.\d{1,2})(?!\d)")


class Installed(NamedTuple):
    name: str
    version: str
    url: str = ""
    """Such as `git+https://host/repo`, if it came from version control."""
    commit: str = ""
    revision: str = ""
    """The tag, branch or commit that was asked for."""
    subdirectory: str = ""

    @classmethod
    def of(cls, distribution: metadata.Distribution) -> "Installed":
        name = canonicalize_name(distribution.name)
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if not (vcs := origin.get("vcs_info")):
            return cls(name, distribution.version)
        url = f"{vcs['vcs']}+{origin['url']}"
        revision, subdirectory = vcs.get("requested_revision", ""), origin.get("subdirectory", "")
        return cls(name, distribution.version, url, vcs["commit_id"], revision, subdirectory)


Resolve = Callable[[str], str]
"""Gives the newest version that a requirement allows. Raises PackageNotFound."""


class Pins:
    def __init__(self, diff: Diff, resolve: Resolve) -> None:
        self._diff = diff
        self._resolve = resolve

    @functools.cached_property
    def _changed(self) -> list[tuple["_Text", "_Text"]]:
        """The old and today's text of each file that may hold a pin."""
        names = [name for name in sorted(self._diff.files) if name.endswith(".txt") or not is_a_document(name)]
        names = [name for name in names if not posixpath.basename(name).startswith(_OF_OTHER_LANGUAGES)]
        return [(_Text(name, old), _Text(name, new)) for name in names for old, new in [self._diff.texts(name)]]

    def old_address(self, package: Installed) -> str | None:
        """If the two versions have it from different places, such as two commits of a repository.

        It is `@` and where the old version had it from, or else the old version's release. Raises PackageNotFound.
        """
        if wheel := self._old_wheel(package):
            return f"@ {wheel}"
        found = (self._from_elsewhere(package, old, new) for old, new in self._changed if not is_a_document(old.name))
        return next(filter(None, found), None)

    def old_release(self, package: Installed, recorded: str | None) -> str | None:
        """None if it is as installed. `recorded` is the version in the old baseline. Raises PackageNotFound."""
        for old, new in self._changed:
            # Documents are built elsewhere, so their pins count only if the test is known to have had another version.
            is_irrelevant = is_a_document(old.name) and recorded in (None, package.version)
            if not is_irrelevant and (release := self._release(package, old, new)):
                return release
        return self._through_a_variable(package, recorded)

    def _old_wheel(self, package: Installed) -> str | None:
        """A project may keep a wheel in git."""
        wheels = {
            name: old
            for name, old in self._diff.files.items()
            if name.endswith(".whl") and canonicalize_name(posixpath.basename(name).partition("-")[0]) == package.name
        }
        is_installed = any(f"-{package.version}-" in name and name not in self._diff.removed for name in wheels)
        return next((str(old) for old in wheels.values() if old and is_installed), None)

    def _from_elsewhere(self, package: Installed, old: "_Text", new: "_Text") -> str | None:
        gone = sorted(old.addresses(package.name) - new.addresses(package.name))
        if not package.commit:
            return f"@ {gone[0]}" if gone else None
        lines = new.lines_naming(package)
        if not lines or old.lines_naming(package):
            return None
        if gone:
            return f"@ {gone[0]}"
        if revision := _revision_in_place_of(package, lines, old.lines_not_in(new)):
            return f"@ {package.url}@{revision}" + (
                f"#subdirectory={package.subdirectory}" if package.subdirectory else ""
            )
        ranges = old.ranges(package.name)
        return self._newest(package.name, ranges) if ranges else None

    def _release(self, package: Installed, old: "_Text", new: "_Text") -> str | None:
        was, now = old.ranges(package.name), new.ranges(package.name)

        def allows(allowed: SpecifierSet) -> bool:
            return allowed.contains(package.version, prereleases=True)

        gone = [allowed for allowed in was if allowed not in now]
        # A lock file may have several versions, for other platforms. Then the installed one is the one that counts.
        had_it = any(allows(allowed) for allowed in was if _exact(allowed))
        if had_it or all(map(allows, gone)) or (now and not any(map(allows, now))):
            return None
        if not now and (self._has_only_moved(package, old) or self._is_pinned_in_both(package)):
            return None
        return self._newest(package.name, [allowed for allowed in gone if not allows(allowed)])

    def _has_only_moved(self, package: Installed, old: "_Text") -> bool:
        """Whether another file has the same pins today."""
        return any(new.ranges(package.name) == old.ranges(package.name) for _, new in self._changed)

    def _is_pinned_in_both(self, package: Installed) -> bool:
        """Whether a file that hasn't changed asks for exactly the installed version."""
        names = [name for name in self._diff.unchanged if _is_declaring(name) and not is_a_document(name)]
        pins = (allowed for name in names for allowed in _Text(name, self._diff.texts(name)[1]).ranges(package.name))
        return any(_exact(allowed) and allowed.contains(package.version, prereleases=True) for allowed in pins)

    def _newest(self, name: str, ranges: list[SpecifierSet]) -> str:
        exact = list(filter(None, map(_exact, ranges)))
        return max(exact, key=parse) if exact else self._resolve(f"{name}{ranges[0]}")

    def _through_a_variable(self, package: Installed, recorded: str | None) -> str | None:
        """As in `ARG ORT=1.20.0`, where another line has `onnxruntime==${ORT}`."""
        installed = re.compile(rf"(?<![\w.]){re.escape(package.version)}(?![\w.])")
        with_a_variable = re.compile(rf"(?i){_pattern_of(package.name)}(\[[\w, -]*\])?==[\"']?\s*[$+{{%]")
        for old, new in self._changed:
            for line in filter(installed.search, new.lines_not_in(old)):
                before, after = map(re.escape, installed.split(line, maxsplit=1))
                places = (re.fullmatch(rf"{before}({_VERSION}){after}", gone) for gone in old.lines_not_in(new))
                for version in (place[1] for place in places if place):
                    is_named = re.search(rf"(?i)\b{_pattern_of(package.name)}[-_]?v(er|ersion)\b", line)
                    if version == recorded or is_named or with_a_variable.search(new.text):
                        return version
        return None

    def is_newly_required(self, name: str) -> bool:
        was_named = any(old.names(name) for old, _ in self._changed)
        return not was_named and any(new.names(name) for _, new in self._changed)

    def no_longer_required(self) -> dict[str, list[SpecifierSet]]:
        """Old code may have needed these, or have tried to import them."""
        was: dict[str, list[SpecifierSet]] = {}
        for old, _ in self._changed:
            was |= {} if is_a_document(old.name) else old.declared
        return {name: ranges for name, ranges in was.items() if not any(new.names(name) for _, new in self._changed)}

    def newest_of(self, name: str, ranges: list[SpecifierSet]) -> str | None:
        """None if the package index has none that fits."""
        with contextlib.suppress(PackageNotFound):
            return self._newest(name, ranges)
        return None

    def python_instead_of(self, version: str, recorded: set[str]) -> str | None:
        """The Python that the old version names in a file where today's has come to name `version`.

        `recorded` are those of its baseline. Without one, the file must be one that sets the tests up.
        """
        if version in recorded:
            return None
        for old, new in self._changed:
            is_for_python = any(fnmatch.fnmatch(old.name, pattern) for pattern in _ONLY_FOR_PYTHON)
            if not (is_for_python or old.name.endswith((".yml", ".yaml"))):
                continue
            was, now = (set(_PYTHON.findall(text.text)) for text in (old, new))
            may_run_them = configures_ci(new.name) and not _DOES_OTHER_WORK.search(f"{new.name} {new.text}")
            sets_the_tests_up = is_for_python or may_run_them or _RUNS_TESTS.search(new.text)
            candidates = was - now if sets_the_tests_up else (was - now) & recorded
            if version in now - was and candidates:
                return str(max(candidates, key=parse))
        return None


def declares(file_name: str, text: Callable[[], str], package: str) -> bool:
    """Whether this is a file of requirements that asks for the package."""
    return _is_declaring(file_name) and package in _Text(file_name, text()).declared


def _is_declaring(file_name: str) -> bool:
    is_for_python = not posixpath.basename(file_name).startswith(_OF_OTHER_LANGUAGES)
    return is_for_python and any(fnmatch.fnmatch(file_name, pattern) for pattern in _DECLARING)


class _Text:
    """One version of one file."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self._whole = "".join(f"{line}\n" for line in text.splitlines())
        self.text = _COMMENT.sub("", self._whole)
        if name.endswith(".py"):
            # Only a string can be a requirement, or a command that installs one.
            strings = ("".join(groups) for groups in _QUOTED.findall(self.text))
            self._pinning = "\n".join(
                string for string in strings if "install " in string or _parsed_requirement(string)
            )
        else:
            self._pinning = self.text
        self._folded = self._pinning.lower().replace("_", "-").replace(".", "-")

    @functools.cached_property
    def _locked(self) -> dict[str, list[SpecifierSet]] | None:
        """None unless it is a lock file. uv, Poetry, PDM and pylock.toml all hold their packages alike."""
        entries: list[Any] = []
        try:
            if re.search(r"(?m)^\[\[packages?\]\]", self.text):
                lock = tomllib.loads(self._whole)
                entries = lock.get("package") or lock.get("packages") or []
            elif self.name.endswith("Pipfile.lock") and self.text:
                groups = [group for key, group in json.loads(self._whole).items() if key != "_meta"]
                entries = [{"name": name, **entry} for group in groups for name, entry in group.items()]
        except ValueError as error:
            raise PackageNotFound(f"the requirements can't be read: {self.name} is damaged ({error})") from None
        found: dict[str, list[SpecifierSet]] = {}
        for entry in entries:
            is_local = {"editable", "virtual", "directory", "path"} & {*entry, *entry.get("source", {})}
            allowed = _range(f"=={str(entry.get('version')).lstrip('=')}")
            if allowed is not None and not is_local:
                found.setdefault(canonicalize_name(str(entry.get("name"))), []).append(allowed)
        return found if entries else None

    def ranges(self, package: str) -> list[SpecifierSet]:
        """Each range of versions that it asks for on this platform."""
        if package not in self._folded:
            return []
        if self._locked is not None:
            return self._locked.get(package, [])
        name = rf"(?i)(?<![\w.-]){_pattern_of(package)}"
        written = [
            match[1]
            for match in re.finditer(rf"{name}(?:\[[\w, -]*\])?[ \t]*\(?({_CLAUSES})\)?([ \t]*;.*)?", self._pinning)
            if _applies(match[2])
        ]
        # As conda, Poetry and the name of a wheel spell it.
        written += [f"=={version}.*" for version in re.findall(rf"{name}=(\d[\d.]*\d)\b", self._pinning)]
        poetrys = re.findall(rf"{name}\"? *= *(?:{{[^}}\n]*?version *= *)?[\"']([^\"'\n]+)[\"']", self._pinning)
        written += map(_from_poetry, poetrys)
        written += [f"=={version}" for version in re.findall(rf"{name}-(\d[\w.]*)-\S*\.(?:whl|conda)", self._pinning)]
        return [allowed for allowed in map(_range, written) if allowed is not None]

    def addresses(self, package: str) -> set[str]:
        if package not in self._folded or self._locked is not None:
            return set()
        name, address = _pattern_of(package), r"\w[\w+]*://[^\s\"',;]+"
        named = re.findall(rf"(?i)(?<![\w.-]){name}(?:\[[\w, -]*\])? *@ *({address})", self._pinning)
        eggs = re.findall(rf"(?i)({address})#egg={name}(?![\w.-])", self._pinning)
        return {url for url in (*named, *eggs) if not url.startswith("file:")}

    def names(self, package: str) -> bool:
        if self.name.endswith(".py") and not self.name.endswith(("setup.py", "noxfile.py")):
            return False
        named = rf"(?i)(?<![\w./-]){_pattern_of(package)}(?![\w./-])"
        return package in self._folded and re.search(named, self._pinning) is not None

    @functools.cached_property
    def declared(self) -> dict[str, list[SpecifierSet]]:
        """Every package that it asks for on this platform, if it is a file of requirements."""
        if not _is_declaring(self.name):
            return {}
        if self._locked is not None:
            return self._locked
        found: dict[str, list[SpecifierSet]] = {}
        for requirement in filter(None, map(_parsed_requirement, self._lists_of_requirements())):
            if not requirement.url and (not requirement.marker or _applies(f";{requirement.marker}")):
                found.setdefault(canonicalize_name(requirement.name), []).append(requirement.specifier)
        return found

    def _lists_of_requirements(self) -> Iterator[str]:
        if self.name.endswith(".toml"):
            with contextlib.suppress(ValueError):
                document = tomllib.loads(self._whole)
                project = document.get("project", {})
                groups = [*project.get("optional-dependencies", {}).values(), project.get("dependencies", [])]
                for group in [*groups, *document.get("dependency-groups", {}).values()]:
                    yield from (line for line in group if isinstance(line, str))
        elif self.name.endswith(".py"):
            for listed in re.findall(r"(?is)require\w*\s*=\s*\[(.*?)\]\s*[,)\n]", self.text):
                yield from ("".join(groups) for groups in _QUOTED.findall(listed))
        elif self.name.endswith(".cfg"):
            for listed in re.findall(r"(?m)^install_requires *=(.*(?:\n[ \t]+.*)*)", self.text):
                yield from listed.splitlines()
        elif not self.name.endswith(".lock") or "requirements" in self.name:
            yield from (line.partition(" --")[0].rstrip("\\ ") for line in self.text.splitlines())

    @functools.cached_property
    def _lines(self) -> list[str]:
        return [line.strip() for line in self._whole.splitlines()]

    def lines_not_in(self, other: "_Text") -> list[str]:
        theirs = set(other._lines)
        return [line for line in self._lines if line not in theirs]

    def lines_naming(self, package: Installed) -> list[str]:
        """Those that name its commit, or else its repository with the tag or the branch that it was installed from."""
        if package.commit[:7] in self._whole:
            return [line for line in self._lines if any(map(package.commit.startswith, _COMMIT.findall(line)))]
        repository = posixpath.basename(package.url).removesuffix(".git")
        if not package.revision or repository not in self._whole:
            return []
        revision = re.compile(rf"(?<![\w.-]){re.escape(package.revision)}(?![\w.-])")
        return [line for line in self._lines if repository in line and revision.search(line)]


def _revision_in_place_of(package: Installed, lines: list[str], gone: list[str]) -> str | None:
    """What the old text has where today's `lines` name the installed commit or tag."""
    for line in lines:
        for old_line in difflib.get_close_matches(_COMMIT.sub("", line), gone, n=1, cutoff=0.3):
            commits = set(_COMMIT.findall(old_line)) - set(_COMMIT.findall(line))
            if commits:
                return str(max(commits, key=len))
            before, _, after = map(re.escape, line.rpartition(package.revision or line))
            if place := re.fullmatch(rf"{before}([\w./-]+){after}", old_line):
                return place[1]
    return None


def _pattern_of(package: str) -> str:
    return re.escape(package).replace(r"\-", "[-_.]")


def _parsed_requirement(text: str) -> Requirement | None:
    with contextlib.suppress(ValueError):
        return Requirement(text.strip())
    return None


def _range(text: str) -> SpecifierSet | None:
    with contextlib.suppress(ValueError):
        return SpecifierSet(text)
    return None


def _exact(allowed: SpecifierSet) -> str | None:
    versions = (clause.version for clause in allowed if clause.operator in ("==", "==="))
    return next((version for version in versions if "*" not in version), None)


def _applies(marker: str | None) -> bool:
    """`marker` is the rest of a line, from its semicolon on. It may end in a string's quote, or in a hash."""
    text = (marker or "").strip(" \t;").partition(" --")[0].replace('\\"', '"').rstrip("\\ ,]")
    for candidate in (text, text[:-1]):
        with contextlib.suppress(ValueError):
            return Marker(candidate).evaluate() or "extra" in candidate
    return True


def _from_poetry(written: str) -> str:
    caret = re.fullmatch(r"\^((0\.)*)(\d+)[\w.]*", written)
    if caret:
        return f">={written[1:]},<{caret[1]}{int(caret[3]) + 1}"
    tilde = re.fullmatch(r"~(\d+\.\d+)[\w.]*", written)
    if tilde:
        return f">={written[1:]},=={tilde[1]}.*"
    return f"=={written}" if written[0].isdigit() else written
