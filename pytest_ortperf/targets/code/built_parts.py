"""Built parts: the models, modules and binaries that a test uses and that git doesn't hold.

One may have been made from a file that has changed. The old version can use today's only if it can't have been, or if
a baseline shows that it was the same then. Otherwise the old version makes its own, with the setting `build` or with
the project's build backend. If neither makes it, and the old version turns out to use it, nothing is compared.

Data is an input of both versions, unless a changed script writes it.
"""

import ast
import contextlib
import functools
import hashlib
import os
import posixpath
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain.errors import DataNotRebuilt, NotRebuilt, NoWayToBuild
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.targets.code.changed_files import Accounting
from pytest_ortperf.targets.code.codebase import Codebase, is_a_test_file, is_source_code, model_name
from pytest_ortperf.targets.code.data_files import repository_in_a_hub_cache
from pytest_ortperf.targets.code.usage import Usage
from pytest_ortperf.targets.code.watched_run import WatchedRun
from pytest_ortperf.versions import building
from pytest_ortperf.versions.building import Built, Source, module_in
from pytest_ortperf.versions.diff import Diff, configures_ci, is_a_document, text_of
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import folders_above, is_a_secret
from pytest_ortperf.worker.watch.paths import STANDARD_LIBRARY, is_inside, name_among_packages

_OF_THE_SYSTEM = ("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/bin", "/sbin", "/lib", "/lib64")
_VALUE = re.compile(r"\d[\d.]*\d|\d|(?<=[\"'])[^\"'\s]+(?=[\"'])")
_READS = re.compile(r"(?i)(open|load|read|from)\w*\(")
_WRITES = re.compile(r"(?i)(save|dump|write|\.to_?[a-z])\w*\(|[\"'][wx]b?[\"']")
_STRING = re.compile(r"\"[^\"]*\"|'[^']*'")
_OF_GIT = (".gitignore", ".gitattributes")
# A module that is shorter may be little more than a password, so its digest is made slow to guess from.
_GUESSABLE_BYTES = 4096


class PartKind(Enum):
    MODEL = auto()
    MODULE = auto()
    BINARY = auto()
    DATA = auto()


class BuiltPart(NamedTuple):
    kind: PartKind
    path: str
    label: str
    """As records and messages name it."""
    project: str | None = None
    """For one that is installed, the name of the project's folder that it was built from."""
    is_opened_natively: bool = False
    """Then Python's log doesn't show whether the old version uses it."""


class Doubt(NamedTuple):
    """A built part that the old version may have had otherwise."""

    part: BuiltPart
    source: str
    """The changed file that it is likeliest to be made from. Empty if only Python has changed."""
    is_as_recorded: bool = False


def built_parts_of(codebase: Codebase, run: WatchedRun, usage: Usage) -> Iterator[BuiltPart]:
    around, trees = run.surroundings, codebase.work_tree.trees
    for path in sorted(usage.opened - around.made - around.made_earlier):
        kind = _kind_of(path, usage)
        if kind is PartKind.DATA and not (path in around.in_the_project and os.path.isfile(path)):
            continue
        if repository_in_a_hub_cache(path) or is_inside(path, str(codebase.machine.scratch)):
            continue
        label = model_name(Path(path), codebase.work_tree.root)
        is_native = path in usage.native and path not in usage.read and path not in usage.modules
        copy = next((copy for copy in run.copies if is_inside(path, copy)), None)
        owner = codebase.distributions.owner(path)
        project = codebase.distributions.project_of(owner) if owner else None
        if copy and os.path.exists(codebase.work_tree.top / (run.copies[copy] + path[len(copy) :])):
            source = run.copies[copy] + path[len(copy) :].replace(os.sep, "/")
            if not run.status.ignores(source):
                continue
        if copy or project is not None:
            yield BuiltPart(kind, path, label, project, is_native)
        elif owner or name_among_packages(path) is not None:
            continue
        elif names := trees.names_in_today(path):
            # Untracked source code is part of today's version.
            is_outside = run.status.ignores if kind is PartKind.MODULE else run.status.is_outside_git
            if all(map(is_outside, names)) or trees.in_today(path) is None:
                yield BuiltPart(kind, path, label, None, is_native)
        elif not _belongs_to_others(path, kind):
            yield BuiltPart(kind, path, label, None, is_native)


def _kind_of(path: str, usage: Usage) -> PartKind:
    if path in usage.models:
        return PartKind.MODEL
    if path in usage.modules:
        return PartKind.BINARY if module_in(path) else PartKind.MODULE
    return PartKind.BINARY if building.is_a_binary(Path(path)) else PartKind.DATA


def _belongs_to_others(path: str, kind: PartKind) -> bool:
    """Of a file outside the project: whether it is Python's, the system's or another repository's."""
    folders = (STANDARD_LIBRARY, sys.base_prefix, sys.prefix, *_OF_THE_SYSTEM)
    if kind is not PartKind.MODEL and any(is_inside(os.path.realpath(path), os.path.realpath(one)) for one in folders):
        return True
    return any(os.path.exists(folder / ".git") for folder in Path(path).parents if folder != Path.home())


def digest_of_part(codebase: Codebase, part: BuiltPart) -> str | None:
    """None if its files can't be read."""
    if part.kind is PartKind.MODEL and (model := codebase.models_at([part.path]).get(part.path)):
        return model.digest
    digest = codebase.work_tree.digest_at(Path(part.path))
    is_guessable = digest and part.kind is PartKind.MODULE and os.path.getsize(part.path) < _GUESSABLE_BYTES
    return _slow_digest(digest, part.label) if is_guessable else digest


@functools.cache
def _slow_digest(digest: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", digest.encode(), os.fsencode(salt), 100_000).hex()[:16]


class Sources:
    """Which of the changed files a built part may be made from. It is for one test."""

    def __init__(self, codebase: Codebase, run: WatchedRun, accounting: Accounting, usages: Sequence[Usage]) -> None:
        self._codebase = codebase
        self._work_tree = codebase.work_tree
        self._accounting = accounting
        self._diff = accounting.diff
        self._usages = usages
        self._test_files = run.of_importing.keys()
        self._todays_text = functools.cache(lambda name: text_of(self._diff.todays(name)))
        self._imported = set().union(*map(accounting.modules_of, usages))

    def of(self, part: BuiltPart) -> list[str]:
        """The likeliest comes first."""
        changed = [name for name in self._diff.in_substance if not self._is_a_test_file(name)]
        changed = [name for name in changed if posixpath.basename(name) not in _OF_GIT]
        if not changed or self._accounting.copies.name_of(part.path) in self._diff.files:
            return []
        if part.kind is PartKind.MODEL:
            sources = [name for name in changed if not self._only_the_test_runs(name)]
        elif part.kind is PartKind.DATA:
            sources = [name for name in changed if self._writes(name, part)]
        elif part.kind is PartKind.MODULE and self._is_no_code(part):
            sources = [
                name for name in changed if self._shows_in(name, part) and not self._is_used_as_it_is(name, part)
            ]
        elif self._is_of_this_machine(part):
            sources = list(filter(building.is_compiled, changed))  # it may be any program of this machine
        else:
            sources = [name for name in changed if not (configures_ci(name) or self._is_used_as_it_is(name, part))]
        stem = _stem(part.path)
        return sorted(sources, key=lambda name: (not building.is_compiled(name), stem not in self._diff.texts(name)[1]))

    def may_have_any(self, part: BuiltPart) -> bool:
        """Whether a baseline should have its digest, for a later diff."""
        may_be_secret = part.kind is PartKind.DATA or (part.kind is PartKind.MODULE and self._is_no_code(part))
        return not (may_be_secret or self._is_of_this_machine(part))

    def _writes(self, name: str, part: BuiltPart) -> bool:
        """Whether it is a script that the test doesn't run, and a line of it writes the file."""
        if name in self._imported or configures_ci(name) or is_a_secret(os.path.basename(part.path)):
            return False
        file_name, text = os.path.basename(part.path), self._todays_text(name)
        if file_name not in text:
            return False
        assigned = re.findall(rf"(?m)^\W*(\w+) *[:?]?=(.*\b{re.escape(file_name)}\b.*)", text)
        variables = [variable for variable, value in assigned if not _READS.search(_STRING.sub("", value))]
        names_it = "|".join(rf"\b{re.escape(word)}\b" for word in (file_name, *variables))
        if name.endswith(".py"):
            return any(_WRITES.search(line) for line in text.splitlines() if re.search(names_it, line))
        # As a shell or a Makefile says where its result goes.
        return re.search(rf"(?m)(>|\s-o|\s--out\w*)[ =]*\S*({names_it})|^\S*({names_it})\S* *:", text) is not None

    def _is_of_this_machine(self, part: BuiltPart) -> bool:
        is_outside = not (name_among_packages(part.path) or self._work_tree.names_of([part.path]))
        return part.kind is PartKind.BINARY and is_outside

    def _is_a_test_file(self, name: str) -> bool:
        return name in self._test_files or is_a_test_file(name)

    def _only_the_test_runs(self, name: str) -> bool:
        """Whether it is a module of the test's, and no script of the project can import it or one that leads to it."""
        if name not in self._imported:
            return False
        leading_to_it = self._importers_of(name)
        if any("__main__" in text for module in leading_to_it for text in self._diff.texts(module)):
            return False
        stems = {posixpath.basename(module.removesuffix(".py").removesuffix("/__init__")) for module in leading_to_it}
        named = "|".join(sorted(map(re.escape, stems)))
        pattern = rf"(import|from|-m) ([^#]*[ .,])?({named})([^A-Za-z0-9_]|$)|(^|[^A-Za-z0-9_])({named})\.py"
        return not self._named_by_others(pattern)

    def _importers_of(self, name: str) -> set[str]:
        """Itself, and each of the project's modules that imports it, directly or not. Tests don't count."""
        names, found = self._accounting.names, {name}
        edges = [
            (file, by)
            for usage in self._usages
            for file in usage.modules
            if names(file)
            for by in usage.importers[file]
        ]
        while more := {one for file, by in edges if by and names(file) & found for one in names(by)} - found:
            found |= more
        return {module for module in found if module == name or not self._is_a_test_file(module)}

    def _named_by_others(self, pattern: str) -> bool:
        """By a tracked file that the test doesn't import, and that is no test and no document."""
        others = self._codebase.naming(pattern) - self._imported
        return any(
            not (self._is_a_test_file(name) or is_a_document(name) or name.endswith((".json", "ignore", *_OF_GIT)))
            for name in others
        )

    def _is_used_as_it_is(self, name: str, part: BuiltPart) -> bool:
        """Whether it is a module of a package that the test imports, or data that the test reads."""
        if not name.endswith(".py"):
            return any(name in self._accounting.names(path) for usage in self._usages for path in usage.read)
        # mypyc and Cython compile a Python file into a binary of the same name.
        if _stem(name) == _stem(part.path):
            return False
        if self._is_imported_by_a_maker(name, part):
            return False
        if name in self._imported:
            return True
        is_in_a_package = any(f"{folder}/__init__.py" in self._imported for folder in folders_above(name))
        names_it = rf"\b{re.escape(_stem(part.path))}\b"
        lines = (line for text in self._diff.texts(name) for line in text.splitlines() if "import " not in line)
        return is_in_a_package and not any(re.search(names_it, line) for line in lines)

    def _is_imported_by_a_maker(self, name: str, part: BuiltPart) -> bool:
        """A maker is a script that the test doesn't run, and that has the name of the part's file."""
        makers = self._codebase.naming(re.escape(os.path.basename(part.path)), ".py") - self._imported
        module = re.escape(posixpath.basename(name.removesuffix(".py").removesuffix("/__init__")))
        imports_it = rf"(?m)^\s*(import|from) .*\b{module}\b"
        return any(re.search(imports_it, self._todays_text(maker)) for maker in makers if not is_a_test_file(maker))

    def _shows_in(self, name: str, part: BuiltPart) -> bool:
        """Whether a module of settings is newer than this changed file, and has a like name or a new value of it."""
        text = text_of(Path(part.path))
        is_older = _modified_ns(Path(part.path)) < _modified_ns(self._diff.todays(name))
        if is_older or _states_only_a_version(ast.parse(text)):
            return False
        old, new = (set(_VALUE.findall(text)) for text in self._diff.texts(name))
        has_a_like_name = bool(set(_stem(part.path).split("_")) & set(re.split("[_-]", _stem(name))))
        return has_a_like_name or bool((new - old) & set(_VALUE.findall(text)))

    def _is_no_code(self, part: BuiltPart) -> bool:
        """Whether a module only states the project's version, or holds settings that nothing in the project writes."""
        try:
            module = ast.parse(text_of(Path(part.path)))
        except (SyntaxError, ValueError):
            return False
        if not os.path.isfile(part.path) or not _has_only_settings(module):
            return False
        return _states_only_a_version(module) or not self._named_by_others(re.escape(_stem(part.path)))


def _has_only_settings(module: ast.Module) -> bool:
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            return False
        imported = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            imported = ["" if node.level else node.module or ""]
        if any(name.partition(".")[0] not in sys.stdlib_module_names for name in imported):
            return False
    return True


def _states_only_a_version(module: ast.Module) -> bool:
    """Build backends write such a module from git's tags, so it differs at every commit."""
    names: list[str] = []
    for node in ast.walk(module):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            values = [one.value for one in ast.walk(node.value) if isinstance(one, ast.Constant)]
            if any(type(value) in (str, int, float) for value in values):
                names += map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target])
    return bool(names) and all(re.search("(?i)version|commit|__all__", name) for name in names)


def _stem(name: str) -> str:
    return os.path.basename(name).partition(".")[0].removeprefix("lib")


def doubts_about(
    codebase: Codebase,
    parts: Collection[BuiltPart],
    sources: Sources,
    recorded: Callable[[], Collection[str]],
    python: str,
) -> Iterator[Doubt]:
    """`recorded` gives the digests that the old version's baselines have. `python` is the old version's."""
    for part in sorted(parts, key=lambda part: part.path):
        # Searching the project for a model's sources takes longer than asking the baselines.
        if part.kind is PartKind.MODEL and digest_of_part(codebase, part) in recorded():
            continue
        made_from = sources.of(part)
        # A binary that wasn't built again is as recorded, and doesn't show the change.
        must_be_built = part.kind is PartKind.BINARY and any(map(building.is_compiled, made_from))
        is_as_recorded = (
            bool(made_from) and part.kind is not PartKind.DATA and digest_of_part(codebase, part) in recorded()
        )
        if made_from and (must_be_built or not is_as_recorded):
            yield Doubt(part, made_from[0], is_as_recorded)
        elif module_in(part.path) and python != Interpreter.todays().version:
            yield Doubt(part, "")


@dataclass
class OwnBuilds:
    """What one version has built for itself."""

    files: dict[str, Path | None] = field(default_factory=dict)
    """By the absolute path of today's. None where the version has no such file."""
    extensions: dict[str, Path] = field(default_factory=dict)
    by_backend: list[Doubt] = field(default_factory=list)
    """The other side must then be built in the same way, since the user's own build may have other flags."""
    out_of_date: list[Note] = field(default_factory=list)
    """Today's files that are older than their sources. Today's side must then be built too."""
    not_made: dict[BuiltPart, NotRebuilt] = field(default_factory=dict)


class Building:
    """Making one version's own built parts."""

    def __init__(
        self,
        codebase: Codebase,
        version: Version,
        accounting: Accounting,
        python: Interpreter,
        moves: Mapping[str, str],
    ) -> None:
        """`moves` lead to the version's own copies of the installed project, which a build may import."""
        self._codebase = codebase
        self._work_tree = codebase.work_tree
        self._diff = accounting.diff
        self._copies = accounting.copies
        self._python = python
        self._source = self._source_of(version, accounting.diff)._replace(moves=moves)
        self.own = OwnBuilds()

    def _source_of(self, version: Version, diff: Diff) -> Source:
        """It is known by a commit, and by the files that it has otherwise."""
        codebase, work_tree = self._codebase, self._work_tree
        commit = version.commit or codebase.head.commit
        names = set(version.recorded)
        if not version.commit:
            names |= set(codebase.diff(codebase.head).in_substance)
        untracked = {name: work_tree.top / name for name in codebase.status().untracked if is_source_code(name)}
        digests = [(name, work_tree.digest_in(diff.files, name)) for name in sorted(names)]
        return Source(commit, {**untracked, **diff.files}, [commit, digests])

    def make(self, doubts: Sequence[Doubt], used_outside_git: Collection[str]) -> None:
        """`used_outside_git` are the files that `build` may make, if it is to run. Raises NotRebuilt."""
        if used_outside_git:
            self.by_command(used_outside_git)
        for doubt in doubts:
            if doubt.part.path in self.own.files:
                continue
            try:
                self.by_backend(doubt)
            except NotRebuilt as error:
                is_downloaded = doubt.is_as_recorded and not module_in(doubt.part.path)
                if not is_downloaded or _stem(doubt.source) == _stem(doubt.part.path):
                    self.own.not_made[doubt.part] = error

    def by_command(self, used: Collection[str]) -> None:
        command, top = self._codebase.build_command, self._work_tree.top
        assert command is not None
        built = self._codebase.builder.by_command(command, self._source, self._python)
        self.own.files |= {str(top / name): path for name, path in built.items()}
        for path in used:
            if module_in(path) and (own := _counterpart(path, built)):
                self._use_extension(path, own)
            elif own := built.get(self._copies.name_of(path) or ""):  # it was built, and then installed
                self.own.files[path] = own
        newest = max(self._diff.in_substance, key=lambda name: _modified_ns(top / name), default=None)
        for path in sorted(self.own.files.keys() & used):
            if newest and _modified_ns(top / newest) > _modified_ns(Path(path)):
                binary = model_name(Path(path), self._work_tree.root)
                source = self._work_tree.from_root(newest)
                text = f"{binary} is older than {source}, so the new code was compared in a build of its own."
                self.own.out_of_date.append(Note(f"{text} Build it again."))

    def by_backend(self, doubt: Doubt) -> None:
        """Raises NotRebuilt."""
        part, codebase = doubt.part, self._codebase
        folder = self._project_of(part) if part.kind is PartKind.BINARY or name_among_packages(part.path) else None
        todays = self._source_of(Version(), codebase.diff(Version()))
        # Today's wheel shows whether the backend makes this part. An old one may rightly lack it.
        if folder is None or not _counterpart(
            part.path, codebase.builder.by_backend(folder, todays, Interpreter.todays())
        ):
            raise self._no_way_to_build(doubt)
        is_new = doubt.source and all(name in self._diff.added for name in self._compiled_sources())
        built = (
            {}
            if is_new and self._compiled_sources()
            else codebase.builder.by_backend(folder, self._source, self._python)
        )
        own = _counterpart(part.path, built)
        self.own.files[part.path] = own
        if own and module_in(part.path):
            self._use_extension(part.path, own)
        self.own.by_backend.append(doubt)

    def _compiled_sources(self) -> list[str]:
        return [name for name in {*self._work_tree.names, *self._diff.files} if building.is_compiled(name)]

    def _use_extension(self, todays: str, own: Path) -> None:
        """It is loaded where it was built, since it may hold the path of a library that it links to."""
        self.own.files.setdefault(todays, own)
        self.own.extensions[_module_at(todays)] = own

    def _project_of(self, part: BuiltPart) -> str | None:
        """The nearest folder above it that has a build backend."""
        name = (
            f"{part.project}/." if part.project is not None else min(self._work_tree.names_of([part.path]), default=".")
        )
        for folder in folders_above(name.removeprefix("/")):
            path = self._work_tree.top / folder
            if (path / "setup.py").is_file() or "build-system" in text_of(path / "pyproject.toml"):
                return folder
        return None

    def _no_way_to_build(self, doubt: Doubt) -> NoWayToBuild:
        command, label = self._codebase.build_command, doubt.part.label
        source = self._work_tree.from_root(doubt.source) if doubt.source else "Python"
        if doubt.part.kind is PartKind.BINARY and (building.is_compiled(doubt.source) or not doubt.source):
            maker = f"neither `{command}` nor a" if command else "no"
            return NoWayToBuild(
                f"{source} has changed, so the old code needs its own build of {label}, "
                f"and {maker} build backend makes that"
            )
        unmade = f", and `{command}` doesn't make it" if command else ""
        if doubt.part.kind is PartKind.DATA:
            return DataNotRebuilt(f"git doesn't hold {label}, which the changed {source} writes{unmade}")
        return NoWayToBuild(
            f"git doesn't hold {label}, which may be made from the changed {source}. "
            f"No baseline of the old version has it as it is today{unmade}"
        )


def _module_at(path: str) -> str:
    """The name under which a compiled file is imported."""
    parts = [os.path.basename(path).partition(".")[0]]
    if (installed := name_among_packages(path)) is not None:
        return module_in(installed) or parts[0]
    for folder in Path(path).parents:
        if not (folder / "__init__.py").is_file():
            break
        parts.insert(0, folder.name)
    return ".".join(parts)


def _counterpart(path: str, built: Built) -> Path | None:
    """A wheel lays its files out otherwise than the project, and their names hold the version of Python."""
    if module_in(path):
        module = _module_at(path)
        return next((own for name, own in built.items() if f".{module_in(name)}".endswith(f".{module}")), None)
    return next((own for name, own in built.items() if Path(path).as_posix().endswith(f"/{name}")), None)


def _modified_ns(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return 0
