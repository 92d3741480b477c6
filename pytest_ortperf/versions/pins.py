"""Which packages and which Python another version asks for. `Pins` reads that from the files that differ."""

import contextlib
import difflib
import fnmatch
import functools
import json
import posixpath
import re
import tomllib
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import parse

from pytest_ortperf.domain.errors import PackageNotFound
from pytest_ortperf.versions.diff import Diff, configures_ci, is_a_document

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
# In a lock file, these keys mark a package that lies on the disk and has no release.
_LOCAL_SOURCES = {"editable", "virtual", "directory", "path"}
_ONLY_FOR_PYTHON = ("*.python-version", "*.tool-versions", "*runtime.txt", "*Dockerfile*")
_RUNS_TESTS = re.compile(r"pytest|ortperf|\btox\b|\bnox\b|\b(make|just|run) test|^dependencies:", re.MULTILINE)
_DOES_OTHER_WORK = re.compile(r"(?i)docs?\b|sphinx|pages|publish|release|deploy|lint|pre-commit")
# A minor version of Python, soon after the word or at the start of a line.
_PYTHON = re.compile(r"(?im)(?:python|^)[\w\"' \t=:@\[-]{0,14}?(?<![\d.])(3\.\d{1,2})(?!\d)")


class Installed(NamedTuple):
    """A package as today's environment has it."""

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
        vcs = origin.get("vcs_info")
        if not vcs:
            return cls(name, distribution.version)
        return cls(
            name,
            distribution.version,
            url=f"{vcs['vcs']}+{origin['url']}",
            commit=vcs["commit_id"],
            revision=vcs.get("requested_revision", ""),
            subdirectory=origin.get("subdirectory", ""),
        )

    def fits(self, allowed: SpecifierSet) -> bool:
        return allowed.contains(self.version, prereleases=True)


Resolve = Callable[[str], str]
"""Gives the newest version that a requirement allows. Raises PackageNotFound."""


class Pins:
    """What the old version asks for, where that isn't what is installed.

    Any file of the diff may hold a pin, wherever it lies and whatever it is called. A package has changed if the old
    text asks for something that the installed one isn't, and today's text doesn't. Its old form is the first of these:

    1. a wheel that git held, or another address, such as another commit of its repository (`old_address`);
    2. the version that the old text pins, or else the newest in the old text's range (`old_release`);
    3. the version that stood where a variable has the installed one today (`old_release` too).
    """

    def __init__(self, diff: Diff, resolve: Resolve) -> None:
        self._diff = diff
        self._resolve = resolve

    @functools.cached_property
    def _changed(self) -> list[tuple["_Text", "_Text"]]:
        """The old and today's text of each file that may hold a pin."""
        changed = []
        for name in sorted(self._diff.files):
            is_prose = is_a_document(name) and not name.endswith(".txt")
            if not (is_prose or _is_of_another_language(name)):
                old, new = self._diff.texts(name)
                changed.append((_Text(name, old), _Text(name, new)))
        return changed

    def old_address(self, package: Installed) -> str | None:
        """None unless the two versions have it from different places, such as two commits of a repository.

        It is `@` and where the old version had it from, or else the old version's release. Raises PackageNotFound.
        """
        wheel = self._old_wheel(package)
        if wheel:
            return f"@ {wheel}"
        for old, new in self._changed:
            if is_a_document(old.name):
                continue
            address = self._from_elsewhere(package, old, new)
            if address:
                return address
        return None

    def _old_wheel(self, package: Installed) -> Path | None:
        """A project may keep a wheel in git. The old one counts only if today's is the one that is installed."""
        wheels = {name: old for name, old in self._diff.files.items() if _is_a_wheel_of(package.name, name)}
        is_installed = any(f"-{package.version}-" in name and name not in self._diff.removed for name in wheels)
        if not is_installed:
            return None
        return next((old for old in wheels.values() if old), None)

    def _from_elsewhere(self, package: Installed, old: "_Text", new: "_Text") -> str | None:
        gone = sorted(old.addresses(package.name) - new.addresses(package.name))
        if not package.commit:
            return f"@ {gone[0]}" if gone else None

        # It was installed from version control. This file counts if only its new text asks for that.
        lines = new.lines_naming(package)
        if not lines or old.lines_naming(package):
            return None
        if gone:
            return f"@ {gone[0]}"
        revision = _revision_in_place_of(package, lines, old.lines_not_in(new))
        if revision:
            fragment = f"#subdirectory={package.subdirectory}" if package.subdirectory else ""
            return f"@ {package.url}@{revision}{fragment}"
        ranges = old.ranges(package.name)
        return self._newest(package.name, ranges) if ranges else None

    def old_release(self, package: Installed, recorded: str | None) -> str | None:
        """None if it is as installed. `recorded` is the version in the old baseline. Raises PackageNotFound."""
        for old, new in self._changed:
            # Documents are built elsewhere, so their pins count only if the test is known to have had another version.
            if is_a_document(old.name) and recorded in (None, package.version):
                continue
            release = self._release(package, old, new)
            if release:
                return release
        return self._through_a_variable(package, recorded)

    def _release(self, package: Installed, old: "_Text", new: "_Text") -> str | None:
        old_ranges = old.ranges(package.name)
        new_ranges = new.ranges(package.name)
        # A lock file may have several versions, for other platforms. Then the installed one is the one that counts.
        if _pins_exactly(old_ranges, package):
            return None
        excluding = [allowed for allowed in old_ranges if allowed not in new_ranges and not package.fits(allowed)]
        if not excluding:
            return None
        if new_ranges and not any(map(package.fits, new_ranges)):  # this file isn't what the environment follows
            return None
        if not new_ranges and (self._has_only_moved(package, old) or self._is_pinned_in_both(package)):
            return None
        return self._newest(package.name, excluding)

    def _has_only_moved(self, package: Installed, old: "_Text") -> bool:
        """Whether another file has the same pins today."""
        return any(new.ranges(package.name) == old.ranges(package.name) for _, new in self._changed)

    def _is_pinned_in_both(self, package: Installed) -> bool:
        """Whether a file that hasn't changed asks for exactly the installed version."""
        for name in self._diff.unchanged:
            if _is_declaring(name) and not is_a_document(name):
                _, text = self._diff.texts(name)
                if _pins_exactly(_Text(name, text).ranges(package.name), package):
                    return True
        return False

    def _newest(self, name: str, ranges: list[SpecifierSet]) -> str:
        exact = [version for version in map(_exact, ranges) if version]
        if exact:
            return max(exact, key=parse)
        return self._resolve(f"{name}{ranges[0]}")

    def _through_a_variable(self, package: Installed, recorded: str | None) -> str | None:
        """As in `ARG ORT=1.20.0`, where another line has `onnxruntime==${ORT}`."""
        name = _pattern_of(package.name)
        installed = re.compile(rf"(?<![\w.]){re.escape(package.version)}(?![\w.])")
        pinned_by_a_variable = re.compile(rf"(?i){name}(\[[\w, -]*\])?==[\"']?\s*[$+{{%]")
        for old, new in self._changed:
            for line in filter(installed.search, new.lines_not_in(old)):
                before, after = installed.split(line, maxsplit=1)
                for version in _versions_between(before, after, old.lines_not_in(new)):
                    is_named_for_it = re.search(rf"(?i)\b{name}[-_]?v(er|ersion)\b", line)
                    if version == recorded or is_named_for_it or pinned_by_a_variable.search(new.text):
                        return version
        return None

    def is_newly_required(self, name: str) -> bool:
        was_named = any(old.names(name) for old, _ in self._changed)
        is_named = any(new.names(name) for _, new in self._changed if not self._diff.is_a_baseline(new.name))
        return is_named and not was_named

    def no_longer_required(self) -> dict[str, list[SpecifierSet]]:
        """Each such package, with its old ranges. Old code may have needed it, or have tried to import it."""
        declared: dict[str, list[SpecifierSet]] = {}
        for old, _ in self._changed:
            if not is_a_document(old.name):
                declared |= old.declared
        return {name: ranges for name, ranges in declared.items() if not self._is_named_today(name)}

    def _is_named_today(self, name: str) -> bool:
        return any(new.names(name) for _, new in self._changed)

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
            old_pythons = set(_PYTHON.findall(old.text))
            new_pythons = set(_PYTHON.findall(new.text))
            candidates = old_pythons - new_pythons
            if not (is_for_python or _may_run_tests(new)):
                candidates &= recorded
            if candidates and version in new_pythons - old_pythons:
                return str(max(candidates, key=parse))
        return None


def _is_a_wheel_of(package: str, file_name: str) -> bool:
    distribution = posixpath.basename(file_name).partition("-")[0]
    return file_name.endswith(".whl") and canonicalize_name(distribution) == package


def _revision_in_place_of(package: Installed, lines: list[str], old_lines: list[str]) -> str | None:
    """What the old text has where today's `lines` name the installed commit or tag."""
    for line in lines:
        for old_line in difflib.get_close_matches(_COMMIT.sub("", line), old_lines, n=1, cutoff=0.3):
            commits = set(_COMMIT.findall(old_line)) - set(_COMMIT.findall(line))
            if commits:
                return str(max(commits, key=len))
            before, _, after = line.rpartition(package.revision or line)
            match = re.fullmatch(rf"{re.escape(before)}([\w./-]+){re.escape(after)}", old_line)
            if match:
                return match[1]
    return None


def _pins_exactly(ranges: list[SpecifierSet], package: Installed) -> bool:
    return any(_exact(allowed) and package.fits(allowed) for allowed in ranges)


def _versions_between(before: str, after: str, lines: list[str]) -> Iterator[str]:
    """Of each line that is these two texts with a version between them."""
    for line in lines:
        match = re.fullmatch(rf"{re.escape(before)}({_VERSION}){re.escape(after)}", line)
        if match:
            yield match[1]


def _may_run_tests(file: "_Text") -> bool:
    """A workflow is taken to run them, unless it shows that it is for something else."""
    if configures_ci(file.name) and not _DOES_OTHER_WORK.search(f"{file.name} {file.text}"):
        return True
    return _RUNS_TESTS.search(file.text) is not None


def declares(file_name: str, text: Callable[[], str], package: str, release: str | None = None) -> bool:
    """Whether this is a file of requirements that asks for the package, and allows that release of it."""
    if not _is_declaring(file_name):
        return False
    ranges = _Text(file_name, text()).declared.get(package)
    if ranges is None:
        return False
    return release is None or any(map(Installed(package, release).fits, ranges))


def _is_declaring(file_name: str) -> bool:
    if _is_of_another_language(file_name):
        return False
    return any(fnmatch.fnmatch(file_name, pattern) for pattern in _DECLARING)


def _is_of_another_language(file_name: str) -> bool:
    return posixpath.basename(file_name).startswith(_OF_OTHER_LANGUAGES)


class _Text:
    """One version of one file, read for what it asks for.

    A lock file is parsed. Any other is searched for a package's name with a version after it, whatever its format.

    text: without comments.
    _whole: with them.
    _pinning: the part of `text` in which a pin may stand.
    _folded: the same, spelled as canonical names are. It shows quickly that a package isn't named at all.
    """

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self._whole = "".join(f"{line}\n" for line in text.splitlines())
        self.text = _COMMENT.sub("", self._whole)
        if name.endswith(".py"):
            # Only a string can be a requirement, or a command that installs one.
            pins = [string for string in _strings_in(self.text) if "install " in string or _parsed_requirement(string)]
            self._pinning = "\n".join(pins)
        else:
            self._pinning = self.text
        self._folded = self._pinning.lower().replace("_", "-").replace(".", "-")

    @functools.cached_property
    def _locked(self) -> dict[str, list[SpecifierSet]] | None:
        """The versions of each package. None unless it is a lock file."""
        try:
            entries = self._lock_entries()
        except ValueError as error:
            raise PackageNotFound(f"the requirements can't be read: {self.name} is damaged ({error})") from None
        if not entries:
            return None

        locked: dict[str, list[SpecifierSet]] = {}
        for entry in entries:
            is_local = not _LOCAL_SOURCES.isdisjoint([*entry, *entry.get("source", {})])
            version = str(entry.get("version")).lstrip("=")
            allowed = _range(f"=={version}")
            if allowed is not None and not is_local:
                locked.setdefault(canonicalize_name(str(entry.get("name"))), []).append(allowed)
        return locked

    def _lock_entries(self) -> list[Any]:
        """uv, Poetry, PDM and pylock.toml all hold their packages alike."""
        if re.search(r"(?m)^\[\[packages?\]\]", self.text):
            lock = tomllib.loads(self._whole)
            return lock.get("package") or lock.get("packages") or []
        if self.name.endswith("Pipfile.lock") and self.text:
            groups = [group for key, group in json.loads(self._whole).items() if key != "_meta"]
            return [{"name": name, **entry} for group in groups for name, entry in group.items()]
        return []

    def ranges(self, package: str) -> list[SpecifierSet]:
        """Each range of versions that it asks for on this platform."""
        if package not in self._folded:
            return []
        if self._locked is not None:
            return self._locked.get(package, [])
        return [allowed for allowed in map(_range, self._written_ranges(package)) if allowed is not None]

    def _written_ranges(self, package: str) -> Iterator[str]:
        """Each as pip would spell it."""
        name = rf"(?i)(?<![\w.-]){_pattern_of(package)}"
        # name[extra]>=1,<2 ; marker
        for match in re.finditer(rf"{name}(?:\[[\w, -]*\])?[ \t]*\(?({_CLAUSES})\)?([ \t]*;.*)?", self._pinning):
            if _applies(match[2]):
                yield match[1]
        # conda's name=1.2
        for version in re.findall(rf"{name}=(\d[\d.]*\d)\b", self._pinning):
            yield f"=={version}.*"
        # Poetry's name = "^1.2", or name = { version = "^1.2" }
        for written in re.findall(rf"{name}\"? *= *(?:{{[^}}\n]*?version *= *)?[\"']([^\"'\n]+)[\"']", self._pinning):
            yield _from_poetry(written)
        # name-1.2-py3-none-any.whl
        for version in re.findall(rf"{name}-(\d[\w.]*)-\S*\.(?:whl|conda)", self._pinning):
            yield f"=={version}"

    def addresses(self, package: str) -> set[str]:
        """Each address that it has the package from, but for those of local files."""
        if package not in self._folded or self._locked is not None:
            return set()
        name = _pattern_of(package)
        address = r"\w[\w+]*://[^\s\"',;]+"
        named = re.findall(rf"(?i)(?<![\w.-]){name}(?:\[[\w, -]*\])? *@ *({address})", self._pinning)
        eggs = re.findall(rf"(?i)({address})#egg={name}(?![\w.-])", self._pinning)
        return {url for url in (*named, *eggs) if not url.startswith("file:")}

    def names(self, package: str) -> bool:
        """Whether it has the package's name at all, with a version or without."""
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
        declared: dict[str, list[SpecifierSet]] = {}
        for line in self._listed_requirements():
            requirement = _parsed_requirement(line)
            if requirement is None or requirement.url:
                continue
            if not requirement.marker or _applies(f";{requirement.marker}"):
                declared.setdefault(canonicalize_name(requirement.name), []).append(requirement.specifier)
        return declared

    def _listed_requirements(self) -> Iterator[str]:
        """Each item of its lists of requirements. Some may be no requirement, such as `-r base.txt`."""
        if self.name.endswith(".toml"):
            with contextlib.suppress(ValueError):
                document = tomllib.loads(self._whole)
                project = document.get("project", {})
                groups = [
                    *project.get("optional-dependencies", {}).values(),
                    project.get("dependencies", []),
                    *document.get("dependency-groups", {}).values(),
                ]
                for group in groups:
                    yield from (line for line in group if isinstance(line, str))
        elif self.name.endswith(".py"):
            for listed in re.findall(r"(?is)require\w*\s*=\s*\[(.*?)\]\s*[,)\n]", self.text):
                yield from _strings_in(listed)
        elif self.name.endswith(".cfg"):
            for listed in re.findall(r"(?m)^install_requires *=(.*(?:\n[ \t]+.*)*)", self.text):
                yield from listed.splitlines()
        elif not self.name.endswith(".lock") or "requirements" in self.name:
            for line in self.text.splitlines():
                yield line.partition(" --")[0].rstrip("\\ ")  # without its hashes

    @functools.cached_property
    def _lines(self) -> list[str]:
        return [line.strip() for line in self._whole.splitlines()]

    def lines_not_in(self, other: "_Text") -> list[str]:
        theirs = set(other._lines)
        return [line for line in self._lines if line not in theirs]

    def lines_naming(self, package: Installed) -> list[str]:
        """Those that name its commit, or else its repository with the tag or the branch that it was installed from."""
        if package.commit[:7] in self._whole:
            return [line for line in self._lines if _names_commit(line, package.commit)]
        repository = posixpath.basename(package.url).removesuffix(".git")
        if not package.revision or repository not in self._whole:
            return []
        revision = re.compile(rf"(?<![\w.-]){re.escape(package.revision)}(?![\w.-])")
        return [line for line in self._lines if repository in line and revision.search(line)]


def _names_commit(line: str, commit: str) -> bool:
    return any(commit.startswith(written) for written in _COMMIT.findall(line))


def _strings_in(source: str) -> list[str]:
    return [in_double_quotes or in_single_quotes for in_double_quotes, in_single_quotes in _QUOTED.findall(source)]


def _pattern_of(package: str) -> str:
    """It matches each spelling of a canonical name, if case is ignored."""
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
    """The one version that it allows, if it is a pin."""
    versions = (clause.version for clause in allowed if clause.operator in ("==", "==="))
    return next((version for version in versions if "*" not in version), None)


def _applies(marker: str | None) -> bool:
    """Whether a requirement holds on this platform. One for an extra does, and so does one that can't be read.

    `marker` is the rest of a line, from its semicolon on. It may end in a string's quote, or in a hash.
    """
    text = (marker or "").strip(" \t;").partition(" --")[0].replace('\\"', '"').rstrip("\\ ,]")
    for candidate in (text, text[:-1]):
        with contextlib.suppress(ValueError):
            return Marker(candidate).evaluate() or "extra" in candidate
    return True


def _from_poetry(written: str) -> str:
    """`^1.2` is `>=1.2,<2`, `^0.3` is `>=0.3,<0.4`, `~1.2.3` is `>=1.2.3,==1.2.*`, and a bare version is a pin."""
    caret = re.fullmatch(r"\^((0\.)*)(\d+)[\w.]*", written)
    if caret:
        return f">={written[1:]},<{caret[1]}{int(caret[3]) + 1}"
    tilde = re.fullmatch(r"~(\d+\.\d+)[\w.]*", written)
    if tilde:
        return f">={written[1:]},=={tilde[1]}.*"
    return f"=={written}" if written[0].isdigit() else written
