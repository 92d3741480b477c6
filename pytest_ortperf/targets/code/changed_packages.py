"""The installed code that a test loads: packages of others, and copies of the project's own.

`Distributions` says which package each file belongs to.

A copy is known by its content and its origin, wherever it lies. `CopyFinder` finds the copies among the installed
packages. Today's test runs a copy as it is installed. `Copies` gives another version a copy of that copy, with its own
files in it.
"""

import functools
import json
import os
import posixpath
import re
import shutil
import sys
import urllib.parse
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from pytest_ortperf.config.settings import read_pyproject
from pytest_ortperf.system import files
from pytest_ortperf.versions.diff import Diff
from pytest_ortperf.versions.packages import is_a_runtime
from pytest_ortperf.versions.pins import Installed
from pytest_ortperf.versions.work_tree import Files, Status, WorkTree
from pytest_ortperf.worker.watch.guard import place_among
from pytest_ortperf.worker.watch.imports import TEST_RUNNERS
from pytest_ortperf.worker.watch.paths import STANDARD_LIBRARY, is_inside, name_among_packages, name_below

# These link onnxruntime in, or get its library from another package, so their files don't show it.
_WITH_A_RUNTIME = ("onnxruntime_genai", "sherpa_onnx")
_RUNTIME_LIBRARY = re.compile(r"(?:libonnxruntime[\w.-]*\.(?:so|dylib)|/onnxruntime\.dll)")
# So many of a folder's modules are compared, to see whether it is the source of an installed one.
_MODULES_COMPARED = 20
# Unrelated files that are shorter than this may well have the same bytes.
_TELLING_BYTES = 64


@dataclass
class UsedPackages:
    """The packages of others that some modules belong to. Each goes by its name."""

    installed: dict[str, Installed] = field(default_factory=dict)
    modules: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each, its top-level modules that were imported."""
    direct: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The same, for those that the project's own files import."""
    imports_onnxruntime: bool = False
    opaque: set[str] = field(default_factory=set)
    """Those that carry an onnxruntime of their own."""

    @property
    def versions(self) -> dict[str, str]:
        return {name: package.version for name, package in sorted(self.installed.items())}

    def add(self, other: "UsedPackages") -> None:
        """All but its direct imports."""
        self.installed |= other.installed
        for name, modules in other.modules.items():
            self.modules[name] |= modules
        self.imports_onnxruntime |= other.imports_onnxruntime
        self.opaque |= other.opaque


class _Owner:
    """A distribution. Its metadata is parsed only if a test uses one of its files."""

    def __init__(self, distribution: metadata.Distribution, folder: str) -> None:
        self._distribution = distribution
        self.folder = folder
        """The one that it is installed in."""

    @functools.cached_property
    def package(self) -> Installed:
        return Installed.of(self._distribution)

    @functools.cached_property
    def name(self) -> str:
        """Parsing all of its metadata takes some milliseconds, and this is asked of every package."""
        header = re.search(r"(?m)^Name: *(\S+)", self._distribution.read_text("METADATA") or "")
        return canonicalize_name(header[1]) if header else self.package.name

    @functools.cached_property
    def built_from(self) -> Path | None:
        """The folder or the wheel that it was installed from, if that is on this machine."""
        origin = json.loads(self._distribution.read_text("direct_url.json") or "{}")
        if "vcs_info" in origin or not origin.get("url", "").startswith("file:"):
            return None
        path = urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path)
        return Path(path.lstrip("/") if os.name == "nt" else path, origin.get("subdirectory", ""))

    @functools.cached_property
    def has_a_runtime(self) -> bool:
        return _RUNTIME_LIBRARY.search(self._distribution.read_text("RECORD") or "") is not None


class Distributions:
    """Which distribution each file belongs to."""

    def __init__(self, work_tree: WorkTree) -> None:
        self._work_tree = work_tree
        self._in_folder = functools.cache(self._owners_in)
        self._folder_of = functools.cache(self._installation_folder)
        project = read_pyproject(work_tree.root).get("project")
        self._own_name = canonicalize_name(str(project.get("name", ""))) if isinstance(project, dict) else ""

    def owner(self, file: str) -> _Owner | None:
        folder = self._folder_of(os.path.dirname(file))
        if folder is None:
            return None
        name = name_below(file, folder) or ""
        owners = self._in_folder(folder)
        return owners.get(name) or owners.get(_top_module(name))

    def _installation_folder(self, folder: str) -> str | None:
        """The nearest, from this one up, that has the metadata of some distribution."""
        if any(Path(folder).glob("*.*-info")):
            return folder
        parent = os.path.dirname(folder)
        if parent == folder or folder == STANDARD_LIBRARY:
            return None
        return self._folder_of(parent)

    def _owners_in(self, folder: str) -> dict[str, _Owner]:
        """By the name of each file below that folder, or of each top-level module."""
        owners: dict[str, _Owner] = {}
        for distribution in metadata.distributions(path=[folder]):
            record = distribution.read_text("RECORD")
            if record:
                names = [line.partition(",")[0] for line in record.splitlines()]
            elif distribution.read_text("SOURCES.txt"):  # the project's own `.egg-info`, beside its sources
                continue
            else:  # Debian's packages list only their top-level modules
                names = (distribution.read_text("top_level.txt") or "").split()
            owners |= dict.fromkeys(names, _Owner(distribution, folder))
        return owners

    def names_of(self, modules: Iterable[str]) -> set[str]:
        """Of every distribution that has one of these modules, but for the project's own."""
        owners = set(filter(None, map(self.owner, modules)))
        return {owner.package.name for owner in owners if self.project_of(owner) is None}

    def project_of(self, owner: _Owner) -> str | None:
        """The name of the project's folder that it was installed from, going by its metadata. None for another's."""
        built_from = owner.built_from
        name = self._work_tree.trees.in_today(str(built_from)) if built_from else None
        if built_from and name is not None:
            is_a_wheel = built_from.suffix in (".whl", ".gz")
            if not is_a_wheel:
                return name
            if not self._work_tree.repository.tracks(name):  # one that git holds is another's package
                return posixpath.dirname(posixpath.dirname(name))  # as from `dist/`

        if self._own_name and owner.name == self._own_name:
            return self._work_tree.from_top(".")
        return None

    def used(self, modules: Iterable[str], direct: Collection[str] = (), copies: Collection[str] = ()) -> UsedPackages:
        """The packages of these modules. `copies` are the folders and files that are copies of the project."""
        used = UsedPackages()
        for file in modules:
            owner = self.owner(file)
            top = _top_module(name_below(file, owner.folder) or "") if owner else ""
            if top == "onnxruntime" or f"{os.sep}onnxruntime{os.sep}capi{os.sep}" in file:
                used.imports_onnxruntime = True
                continue
            if owner is None or top.startswith(TEST_RUNNERS):
                continue
            name = owner.package.name
            if is_a_runtime(name) or any(is_inside(file, copy) for copy in copies):
                continue

            used.installed[name] = owner.package
            used.modules[name].add(top)
            if file in direct:
                used.direct[name].add(top)
            if top in _WITH_A_RUNTIME or owner.has_a_runtime:
                used.opaque.add(name)
        return used


def _top_module(name: str) -> str:
    """`a`, for both `a/b.py` and `a.py`."""
    return re.split("[/.]", name)[0]


def is_a_site(folder: str) -> bool:
    """Whether packages are installed there, as in `site-packages`."""
    return name_among_packages(folder + os.sep) == ""


def may_be_a_copy(file: str, work_tree: WorkTree, status: Status) -> bool:
    """Whether it is installed, or ignored by git, or lies outside both the project and the standard library."""
    if name_among_packages(file) is not None:
        return True
    name = work_tree.trees.in_today(file)
    if name is None:
        return not is_inside(file, STANDARD_LIBRARY)
    return status.ignores(name)


class _Likeness(NamedTuple):
    """Of an installed package to one of the project's folders. The greater is the more alike."""

    same: int
    """How many of the folder's modules it has with the same bytes."""
    present: int
    """How many it has at all."""


class CopyFinder:
    """Finds the installed packages and modules that are copies of the project's."""

    def __init__(self, work_tree: WorkTree, distributions: Distributions, status: Status) -> None:
        self._work_tree = work_tree
        self._distributions = distributions
        self._status = status
        self._modules_in: dict[str, list[str]] = defaultdict(list)
        """For each folder of the project, the names of the modules directly in it."""
        self._by_last_name: dict[str, set[str]] = defaultdict(set)
        """Those modules and folders, by the last part of their names."""
        for name in [*work_tree.tracked, *status.untracked]:
            if name.endswith(".py"):
                folder = posixpath.dirname(name)
                self._modules_in[folder].append(name)
                self._by_last_name[posixpath.basename(name)].add(name)
                self._by_last_name[posixpath.basename(folder)].add(folder)
        self._top_of = functools.cache(self._top_package)

    def among(self, modules: Iterable[str], has_children: bool) -> dict[str, str]:
        """Each installed folder or file that is a copy, with the name of its source."""
        # A root is a top-level package, or a module that is in none.
        roots = {
            self._top_of(os.path.dirname(file)) or file
            for file in modules
            if may_be_a_copy(file, self._work_tree, self._status)
        }
        if has_children:  # which may import anything, unwatched
            for folder in sys.path:
                if is_a_site(folder) and os.path.isdir(folder):
                    roots.update(os.path.join(folder, name) for name in os.listdir(folder))

        copies = {}
        for root in sorted(roots):
            source = self._source_of(root)
            if source:
                copies[root] = source
        return copies

    def _top_package(self, folder: str) -> str | None:
        """The outermost folder with an `__init__.py` that holds this one. A namespace is shared, so it is none."""
        if not os.path.isfile(os.path.join(folder, "__init__.py")) or folder == os.path.dirname(folder):
            return None
        return self._top_of(os.path.dirname(folder)) or folder

    def _source_of(self, root: str) -> str | None:
        """The name of the project's folder or module that it is a copy of, if it is one."""
        is_a_package = os.path.isdir(root)
        if root.endswith("pytest_ortperf") or not (is_a_package or root.endswith(".py")):
            return None

        namesakes = self._by_last_name.get(os.path.basename(root), set())
        namesakes = {name for name in namesakes if name and str(self._work_tree.top / name) != root}
        owner = self._distributions.owner(os.path.join(root, "__init__.py") if is_a_package else root)
        is_from_the_project = owner is not None and self._distributions.project_of(owner) is not None
        if namesakes:
            candidates = namesakes
        elif is_from_the_project and is_a_package:  # a build may install a folder under another name
            candidates = {folder for folder in self._modules_in if folder}
        else:
            return None
        if not candidates:
            return None

        likeness = {name: self._likeness(root, name) for name in sorted(candidates)}
        best = max(likeness, key=lambda name: likeness[name])
        same, present = likeness[best]
        if is_from_the_project and present and (namesakes or same or present > 1):
            return best
        # An unrelated package may have one file like ours, such as a vendored one. It doesn't have most of them.
        return best if same and 2 * same >= present else None

    def _likeness(self, root: str, source: str) -> _Likeness:
        folders = sorted((folder for folder in self._modules_in if f"{folder}/".startswith(f"{source}/")), key=len)
        modules = [name for folder in folders for name in self._modules_in[folder]]
        names = modules[:_MODULES_COMPARED] if modules else [source]

        pairs = [(Path(root + name[len(source) :]), self._work_tree.top / name) for name in names]
        present = [(copy, original) for copy, original in pairs if copy.is_file() and original.is_file()]
        # Empty modules are all alike, so they count only where there are no others.
        not_empty = [(copy, original) for copy, original in present if original.stat().st_size > 1]
        digest_at = self._work_tree.digest_at
        same = sum(digest_at(copy) == digest_at(original) for copy, original in not_empty)
        return _Likeness(same, len(not_empty or present))


class Copies:
    """The copies that some tests use, held against one diff."""

    def __init__(
        self, work_tree: WorkTree, diff: Diff, packages: Mapping[str, str], outside_git: Iterable[str]
    ) -> None:
        """`packages` are those that `CopyFinder` found. `outside_git` are all the other files that were opened."""
        self._work_tree = work_tree
        self._diff = diff
        self._by_size = _names_by_size(diff)
        self.sources = dict(packages)
        """Each folder or file, with the name of what it is a copy of."""

        if not diff.files:
            return
        for file in outside_git:
            if self.name_of(file) is None:
                source = self.changed_file_like(file)
                if source:
                    self.sources[file] = source

    def name_of(self, file: str) -> str | None:
        """The name of the project's file that it is a copy of."""
        for copy, source in self.sources.items():
            if is_inside(file, copy):
                return source + file[len(copy) :].replace(os.sep, "/")
        return None

    def changed_file_like(self, file: str, only_as_today: bool = False) -> str | None:
        """The changed file whose bytes it has: today's, or unless `only_as_today`, the other version's."""
        size = os.path.getsize(file) if os.path.isfile(file) else 0
        among_packages = name_among_packages(file)
        for name in self._by_size.get(size, ()):
            if not self._may_be_copied(name, file, size):
                continue
            digest = self._work_tree.digest_at(Path(file))
            if digest == self._work_tree.digest(name):
                return name
            has_its_name = f"/{name}".endswith(f"/{among_packages or os.path.basename(file)}")
            if has_its_name and not only_as_today and digest == self._work_tree.digest_in(self._diff.files, name):
                return name
        return None

    def _may_be_copied(self, name: str, file: str, size: int) -> bool:
        """Whether the same bytes in that file would be more than chance."""
        among_packages = name_among_packages(file)
        if among_packages is None:
            # As after `cp .env.example .env`.
            is_named_alike = _first_word(name) == _first_word(file)
        elif name in self._diff.added:
            # A project may take a file from a package as it is, and the package is then no copy of the project.
            return False
        else:
            is_named_alike = f"/{name}".endswith(f"/{among_packages}")
        return is_named_alike or size >= _TELLING_BYTES

    def of_changed_files(self) -> Iterator[tuple[str, str]]:
        """The path that each changed file has in a copy, whether or not it is there, with its name."""
        for copy, source in self.sources.items():
            for name in self._diff.files:
                if name == source or name.startswith(f"{source}/"):
                    yield os.path.normpath(copy + name[len(source) :]), name

    @functools.cached_property
    def stale(self) -> set[str]:
        """The changed files that weren't installed again."""
        stale = set()
        for path, name in self.of_changed_files():
            differs = self._work_tree.digest_at(Path(path)) != self._work_tree.digest(name)
            if differs and (os.path.isfile(path) or name in self._diff.added):
                stale.add(name)
        return stale

    def make_own(self, version: Files, folder: Path) -> dict[str, str]:
        """Copy each copy that differs into that folder, with the version's files. Returns where each now lies."""
        moves: dict[str, str] = {}
        for path, name in self.of_changed_files():
            copy = next(copy for copy in self.sources if is_inside(path, copy))
            if copy not in moves:
                moves[copy] = _copy_into(folder, copy)

            in_its_copy = Path(moves[copy] + path[len(copy) :])
            source = version.get(name, self._diff.todays(name))
            files.remove(in_its_copy)
            if source and source.is_file():
                in_its_copy.parent.mkdir(parents=True, exist_ok=True)
                files.clone(source, in_its_copy)
        return moves


def _names_by_size(diff: Diff) -> dict[int, list[str]]:
    """The changed files, under the size that each has in either version."""
    by_size: dict[int, list[str]] = defaultdict(list)
    for name, old in diff.files.items():
        stamps = {files.stamp(diff.todays(name)), files.stamp(old) if old else None}
        most_bytes_if_empty = 1 if name.endswith(".py") else 0  # empty modules are all alike
        for size, _ in filter(None, stamps):
            if size > most_bytes_if_empty:
                by_size[size].append(name)
    return by_size


def _first_word(path: str) -> str:
    """`env`, for both `.env` and `.env.example`."""
    return os.path.basename(path).lstrip(".").partition(".")[0]


def _copy_into(folder: Path, copy: str) -> str:
    """Returns its place there. A folder is copied, and a single file only gets its place."""
    # With the folders above it, since code may work out its import path from `__file__`, past a namespace.
    place = place_among(str(folder), name_among_packages(copy) or copy)
    os.makedirs(os.path.dirname(place), exist_ok=True)
    if os.path.isdir(copy):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(copy, place, ignore=ignored, copy_function=_clone, ignore_dangling_symlinks=True)
    return place


def _clone(source: str, target: str) -> None:
    files.clone(Path(source), Path(target))
