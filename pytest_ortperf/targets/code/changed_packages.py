"""The installed code that a test loads: packages of others, and copies of the project's own.

A copy is known by its content and its origin, wherever it lies. Today's test runs it as it is installed. Another
version gets a copy of that copy, with its own files in it.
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

from packaging.utils import canonicalize_name

from pytest_ortperf.config.settings import read_pyproject
from pytest_ortperf.system import files
from pytest_ortperf.versions.diff import Diff
from pytest_ortperf.versions.packages import Installed, is_a_runtime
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
        name, owners = name_below(file, folder) or "", self._in_folder(folder)
        return owners.get(name) or owners.get(re.split("[/.]", name)[0])

    def _installation_folder(self, folder: str) -> str | None:
        """The nearest that has the metadata of some distribution."""
        if next(Path(folder).glob("*.*-info"), None):
            return folder
        parent = os.path.dirname(folder)
        return None if parent == folder or folder == STANDARD_LIBRARY else self._folder_of(parent)

    def _owners_in(self, folder: str) -> dict[str, _Owner]:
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
        """The name of the project's folder that it was installed from, going by its metadata."""
        if owner.built_from and (name := self._work_tree.trees.in_today(str(owner.built_from))) is not None:
            is_a_wheel = owner.built_from.suffix in (".whl", ".gz")
            if not is_a_wheel:
                return name
            if not self._work_tree.repository.tracks(name):  # one that git holds is another's package
                return posixpath.dirname(posixpath.dirname(name))
        is_named_alike = self._own_name and owner.name == self._own_name
        return self._work_tree.from_top(".") if is_named_alike else None

    def used(self, modules: Iterable[str], direct: Collection[str] = (), copies: Collection[str] = ()) -> UsedPackages:
        """The packages of these modules. `copies` are the folders and files that are copies of the project."""
        used = UsedPackages()
        for file in modules:
            owner = self.owner(file)
            top = re.split("[/.]", name_below(file, owner.folder) or "")[0] if owner else ""
            if top == "onnxruntime" or f"{os.sep}onnxruntime{os.sep}capi{os.sep}" in file:
                used.imports_onnxruntime = True
            elif owner and not (top.startswith(TEST_RUNNERS) or is_a_runtime(owner.package.name)):
                if any(is_inside(file, copy) for copy in copies):
                    continue
                name = owner.package.name
                used.installed[name] = owner.package
                used.modules[name].add(top)
                if file in direct:
                    used.direct[name].add(top)
                if top in _WITH_A_RUNTIME or owner.has_a_runtime:
                    used.opaque.add(name)
        return used


class CopyFinder:
    """Finds the installed packages and modules that are copies of the project's."""

    def __init__(self, work_tree: WorkTree, distributions: Distributions, status: Status) -> None:
        self._work_tree = work_tree
        self._distributions = distributions
        self._status = status
        self._modules_in: dict[str, list[str]] = defaultdict(list)
        """For each folder of the project, the names of the modules directly in it."""
        self._by_last_name: dict[str, set[str]] = defaultdict(set)
        for name in [*work_tree.tracked, *status.untracked]:
            if name.endswith(".py"):
                folder = posixpath.dirname(name)
                self._modules_in[folder].append(name)
                self._by_last_name[posixpath.basename(name)].add(name)
                self._by_last_name[posixpath.basename(folder)].add(folder)
        self._top_of = functools.cache(self._top_package)

    def among(self, modules: Iterable[str], has_children: bool) -> dict[str, str]:
        """Each installed folder or file, with the name of its source."""
        roots = {self._top_of(os.path.dirname(file)) or file for file in modules if self._is_outside_git(file)}
        if has_children:  # which may import anything, unwatched
            folders = [folder for folder in sys.path if name_among_packages(folder + os.sep) == ""]
            roots |= {
                os.path.join(folder, name) for folder in filter(os.path.isdir, folders) for name in os.listdir(folder)
            }
        return {root: source for root in sorted(roots) if (source := self._source_of(root))}

    def _is_outside_git(self, file: str) -> bool:
        if name_among_packages(file) is not None:
            return True
        name = self._work_tree.trees.in_today(file)
        return not is_inside(file, STANDARD_LIBRARY) if name is None else self._status.ignores(name)

    def _top_package(self, folder: str) -> str | None:
        """The outermost folder with an `__init__.py` that holds this one. A namespace is shared, so it is none."""
        if not os.path.isfile(os.path.join(folder, "__init__.py")) or folder == os.path.dirname(folder):
            return None
        return self._top_of(os.path.dirname(folder)) or folder

    def _source_of(self, root: str) -> str | None:
        is_a_package = os.path.isdir(root)
        if root.endswith("pytest_ortperf") or not (is_a_package or root.endswith(".py")):
            return None
        namesakes = self._by_last_name.get(os.path.basename(root), set())
        namesakes = {name for name in namesakes if name and str(self._work_tree.top / name) != root}
        owner = self._distributions.owner(os.path.join(root, "__init__.py") if is_a_package else root)
        is_own = owner is not None and self._distributions.project_of(owner) is not None
        # A build may install a folder under another name.
        candidates = namesakes or (set(filter(None, self._modules_in)) if is_own and is_a_package else set())
        likeness = {name: self._likeness(root, name) for name in sorted(candidates)}
        best = max(likeness, key=likeness.__getitem__, default=None)
        if best is None:
            return None
        same, present = likeness[best]
        if is_own and present and (namesakes or same or present > 1):
            return best
        # An unrelated package may have one file like ours, such as a vendored one. It doesn't have most of them.
        return best if same and 2 * same >= present else None

    def _likeness(self, root: str, source: str) -> tuple[int, int]:
        """How many of the source's modules it has with the same bytes, and how many it has at all."""
        below = sorted((folder for folder in self._modules_in if f"{folder}/".startswith(f"{source}/")), key=len)
        names = [name for folder in below for name in self._modules_in[folder]][:_MODULES_COMPARED] or [source]
        pairs = [(Path(root + name[len(source) :]), self._work_tree.top / name) for name in names]
        present = [(copy, own) for copy, own in pairs if copy.is_file() and own.is_file()]
        digest = self._work_tree.digest_at
        same = [own for copy, own in present if own.stat().st_size > 1 and digest(copy) == digest(own)]
        return len(same), len([own for _, own in present if own.stat().st_size > 1]) or len(present)


class Copies:
    """The copies that some tests use, held against one diff."""

    def __init__(
        self, work_tree: WorkTree, diff: Diff, packages: Mapping[str, str], outside_git: Iterable[str]
    ) -> None:
        """`packages` are those that `CopyFinder` found. `outside_git` are all the other files that were opened."""
        self._work_tree = work_tree
        self._diff = diff
        self._by_size: dict[int, list[str]] = defaultdict(list)
        for name, old in diff.files.items():
            for stamp in {files.stamp(diff.todays(name)), old and files.stamp(old)}:
                if stamp and stamp[0] > (1 if name.endswith(".py") else 0):  # empty modules are all alike
                    self._by_size[stamp[0]].append(name)
        self.sources = dict(packages)
        """Each folder or file, with the name of what it is a copy of."""
        for file in outside_git if diff.files else ():
            if self.name_of(file) is None and (source := self.changed_file_like(file)):
                self.sources[file] = source

    def name_of(self, file: str) -> str | None:
        """Of the project's file that it is a copy of."""
        for copy, source in self.sources.items():
            if is_inside(file, copy):
                return source + file[len(copy) :].replace(os.sep, "/")
        return None

    def changed_file_like(self, file: str, only_as_today: bool = False) -> str | None:
        """The changed file whose bytes it has, of either version."""
        size = os.path.getsize(file) if os.path.isfile(file) else 0
        among_packages = name_among_packages(file)
        for name in self._by_size.get(size, ()):
            if among_packages is not None:
                # A project may take a file from a package as it is, and the package is then no copy of the project.
                has_its_path = f"/{name}".endswith(f"/{among_packages}")
                is_plausible = name not in self._diff.added and (has_its_path or size >= _TELLING_BYTES)
            else:
                # As after `cp .env.example .env`.
                stems = {os.path.basename(one).lstrip(".").partition(".")[0] for one in (name, file)}
                is_plausible = len(stems) == 1 or size >= _TELLING_BYTES
            if not is_plausible:
                continue
            digest = self._work_tree.digest_at(Path(file))
            if digest == self._work_tree.digest(name):
                return name
            has_its_name = f"/{name}".endswith(f"/{among_packages or os.path.basename(file)}")
            if has_its_name and not only_as_today and digest == self._work_tree.digest_in(self._diff.files, name):
                return name
        return None

    def of_changed_files(self) -> Iterator[tuple[str, str]]:
        """The path that each changed file has in a copy, whether or not it is there, with its name."""
        for copy, source in self.sources.items():
            for name in self._diff.files:
                if name == source or name.startswith(f"{source}/"):
                    yield os.path.normpath(copy + name[len(source) :]), name

    @functools.cached_property
    def stale(self) -> set[str]:
        """The changed files that weren't installed again."""
        digest_at, digest = self._work_tree.digest_at, self._work_tree.digest
        return {
            name
            for path, name in self.of_changed_files()
            if digest_at(Path(path)) != digest(name) and (os.path.isfile(path) or name in self._diff.added)
        }

    def make_own(self, version: Files, folder: Path) -> dict[str, str]:
        """Copy each copy that differs into that folder, with the version's files. Returns where each now lies."""
        moves: dict[str, str] = {}
        for path, name in self.of_changed_files():
            copy = next(copy for copy in self.sources if is_inside(path, copy))
            if copy not in moves:
                # With the folders above it, since code may work out its import path from `__file__`, past a namespace.
                moves[copy] = place_among(str(folder), name_among_packages(copy) or copy)
                os.makedirs(os.path.dirname(moves[copy]), exist_ok=True)
                if os.path.isdir(copy):
                    ignored = shutil.ignore_patterns("__pycache__")
                    shutil.copytree(
                        copy, moves[copy], ignore=ignored, copy_function=_clone, ignore_dangling_symlinks=True
                    )
            own, source = Path(moves[copy] + path[len(copy) :]), version.get(name, self._diff.todays(name))
            files.remove(own)
            if source and source.is_file():
                own.parent.mkdir(parents=True, exist_ok=True)
                files.clone(source, own)
        return moves


def _clone(source: str, target: str) -> None:
    files.clone(Path(source), Path(target))
