"""Built parts: the models, modules and binaries that a test uses and that git doesn't hold.

One may have been made from a file that has changed. The old version can use today's only if it can't have been, or if
a baseline shows that it was the same then. Otherwise the old version makes its own, with the setting `build` or with
the project's build backend. If neither makes it, and the old version turns out to use it, nothing is compared.

Data is an input of both versions, unless a changed script writes it.

1. `built_parts_of` finds the parts among the files that a test opened.
2. `Sources` guesses which of the changed files each may be made from.
3. `doubts_about` picks the parts that the old version may have had otherwise.
4. `Building` makes that version's own.
"""

import ast
import functools
import hashlib
import os
import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain.errors import DataNotRebuilt, NotRebuilt, NoWayToBuild
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.targets.code.changed_files import Accounting
from pytest_ortperf.targets.code.codebase import Codebase, is_a_test_file, model_name, module_name
from pytest_ortperf.targets.code.data_files import repository_in_a_hub_cache
from pytest_ortperf.targets.code.usage import Usage
from pytest_ortperf.targets.code.watched_run import WatchedRun
from pytest_ortperf.versions import building
from pytest_ortperf.versions.building import Built, module_in
from pytest_ortperf.versions.diff import configures_ci, is_a_document, text_of
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import folders_above, is_a_secret
from pytest_ortperf.worker.watch.paths import STANDARD_LIBRARY, is_inside, name_among_packages

_OF_THE_SYSTEM = ("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/bin", "/sbin", "/lib", "/lib64")
# A number, or one word in quotes.
_VALUE = re.compile(r"\d[\d.]*\d|\d|(?<=[\"'])[^\"'\s]+(?=[\"'])")
# Python that seems to read a file, or to write one.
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
    """A baseline of the old version has its digest, though it is a binary and a compiled source has changed."""

    @property
    def needs_compiling(self) -> bool:
        """It is a binary, and what has changed is a compiled source or Python itself."""
        if self.part.kind is not PartKind.BINARY:
            return False
        return not self.source or building.is_compiled(self.source)


def built_parts_of(codebase: Codebase, run: WatchedRun, usage: Usage) -> Iterator[BuiltPart]:
    surroundings = run.surroundings
    for path in sorted(usage.opened - surroundings.made - surroundings.made_earlier):
        kind = _kind_of(path, usage)
        if kind is PartKind.DATA and not (path in surroundings.in_the_project and os.path.isfile(path)):
            continue
        if repository_in_a_hub_cache(path) or is_inside(path, str(codebase.machine.scratch)):
            continue

        owner = codebase.distributions.owner(path)
        project = codebase.distributions.project_of(owner) if owner else None
        copy = next((copy for copy in run.copies if is_inside(path, copy)), None)
        if copy:
            is_built = not _is_copied_from_a_source(codebase, run, path, copy)
        elif owner or name_among_packages(path) is not None:  # it is installed
            is_built = project is not None
        else:
            is_built = _is_outside_git(codebase, run, path, kind)

        if is_built:
            label = model_name(Path(path), codebase.work_tree.root)
            is_opened_natively = path in usage.native and path not in usage.read and path not in usage.modules
            yield BuiltPart(kind, path, label, project, is_opened_natively)


def _kind_of(path: str, usage: Usage) -> PartKind:
    if path in usage.models:
        return PartKind.MODEL
    if path in usage.modules:
        return PartKind.BINARY if module_in(path) else PartKind.MODULE
    return PartKind.BINARY if building.is_a_binary(Path(path)) else PartKind.DATA


def _is_copied_from_a_source(codebase: Codebase, run: WatchedRun, path: str, copy: str) -> bool:
    """Of a file in an installed copy of the project: whether the project has it too, and git doesn't ignore it."""
    source = run.copies[copy] + path[len(copy) :].replace(os.sep, "/")
    return os.path.exists(codebase.work_tree.top / source) and not run.status.ignores(source)


def _is_outside_git(codebase: Codebase, run: WatchedRun, path: str, kind: PartKind) -> bool:
    """Of a file that isn't installed. What belongs to others doesn't count."""
    trees = codebase.work_tree.trees
    names = trees.names_in_today(path)
    if not names:
        return not _belongs_to_others(path, kind)

    # Untracked source code is part of today's version.
    is_outside = run.status.ignores if kind is PartKind.MODULE else run.status.is_outside_git
    if all(map(is_outside, names)):
        return True
    return trees.in_today(path) is None  # a link leads out of the project


def _belongs_to_others(path: str, kind: PartKind) -> bool:
    """Of a file outside the project: whether it is Python's, the system's or another repository's."""
    if kind is not PartKind.MODEL:
        real = os.path.realpath(path)
        folders = (STANDARD_LIBRARY, sys.base_prefix, sys.prefix, *_OF_THE_SYSTEM)
        if any(is_inside(real, os.path.realpath(folder)) for folder in folders):
            return True
    return any(os.path.exists(folder / ".git") for folder in Path(path).parents if folder != Path.home())


def digest_of_part(codebase: Codebase, part: BuiltPart) -> str | None:
    """None if its files can't be read."""
    if part.kind is PartKind.MODEL:
        model = codebase.models_at([part.path]).get(part.path)
        if model:
            return model.digest

    digest = codebase.work_tree.digest_at(Path(part.path))
    if digest and part.kind is PartKind.MODULE and os.path.getsize(part.path) < _GUESSABLE_BYTES:
        return _slow_digest(digest, part.label)
    return digest


@functools.cache
def _slow_digest(digest: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", digest.encode(), os.fsencode(salt), 100_000).hex()[:16]


class Sources:
    """Which of the changed files a built part may be made from. It is for one test.

    Nothing records how a part was made, so this guesses from the texts of the files. Tests never count. Of the others:

    | the part | may be made from |
    |---|---|
    | a copy of a changed file | nothing, since the old version gets its own copy |
    | a model | any, but for modules that only the test runs |
    | data | a script that writes it |
    | a module of settings | a file that it is newer than, and that shows in it |
    | a binary that is neither in the project nor in a package | compiled sources |
    | any other module or binary | any, but for CI's files and those that the test uses as they are |
    """

    def __init__(self, codebase: Codebase, run: WatchedRun, accounting: Accounting, usages: Sequence[Usage]) -> None:
        self._codebase = codebase
        self._work_tree = codebase.work_tree
        self._accounting = accounting
        self._diff = accounting.diff
        self._usages = usages
        self._test_files = run.of_importing.keys()
        self._todays_text = functools.cache(lambda name: text_of(self._diff.todays(name)))
        self._imported = accounting.modules_in(usages)

    def of(self, part: BuiltPart) -> list[str]:
        """The likeliest come first: compiled sources, and then files that name the part."""
        changed = [name for name in self._diff.in_substance if not self._is_a_test_file(name)]
        changed = [name for name in changed if posixpath.basename(name) not in _OF_GIT]
        if not changed or self._accounting.copies.name_of(part.path) in self._diff.files:
            return []

        if part.kind is PartKind.MODEL:
            sources = [name for name in changed if not self._only_the_test_runs(name)]
        elif part.kind is PartKind.DATA:
            sources = [name for name in changed if self._writes(name, part)]
        elif self._is_only_settings(part):
            shown = [name for name in changed if self._shows_in(name, part)]
            sources = [name for name in shown if not self._is_used_as_it_is(name, part)]
        elif self._is_of_this_machine(part):
            sources = list(filter(building.is_compiled, changed))  # it may be any program of this machine
        else:
            sources = [name for name in changed if not (configures_ci(name) or self._is_used_as_it_is(name, part))]

        def unlikeliness(name: str) -> tuple[bool, bool]:
            names_the_part = _stem(part.path) in self._diff.texts(name)[1]
            return not building.is_compiled(name), not names_the_part

        return sorted(sources, key=unlikeliness)

    def may_have_any(self, part: BuiltPart) -> bool:
        """Whether a baseline should have its digest, for a later diff."""
        may_be_secret = part.kind is PartKind.DATA or self._is_only_settings(part)
        return not (may_be_secret or self._is_of_this_machine(part))

    def _writes(self, name: str, part: BuiltPart) -> bool:
        """Whether it is a script that the test doesn't run, and a line of it writes the file."""
        file_name = os.path.basename(part.path)
        if name in self._imported or configures_ci(name) or is_a_secret(file_name):
            return False
        text = self._todays_text(name)
        if file_name not in text:
            return False

        # A line may name the file through a variable, unless that holds what was read from it.
        assigned = re.findall(rf"(?m)^\W*(\w+) *[:?]?=(.*\b{re.escape(file_name)}\b.*)", text)
        variables = [variable for variable, value in assigned if not _READS.search(_STRING.sub("", value))]
        names_it = "|".join(rf"\b{re.escape(word)}\b" for word in (file_name, *variables))

        if name.endswith(".py"):
            return any(_WRITES.search(line) for line in text.splitlines() if re.search(names_it, line))
        # As a shell or a Makefile says where its result goes.
        as_an_output = rf"(>|\s-o|\s--out\w*)[ =]*\S*({names_it})"
        as_a_target = rf"^\S*({names_it})\S* *:"
        return re.search(f"(?m){as_an_output}|{as_a_target}", text) is not None

    def _is_of_this_machine(self, part: BuiltPart) -> bool:
        """Whether it is a binary that lies neither in a package nor in the project."""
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

        modules = set(map(module_name, leading_to_it))
        any_of_them = "|".join(sorted(map(re.escape, modules)))
        as_a_module = rf"(import|from|-m) ([^#]*[ .,])?({any_of_them})([^A-Za-z0-9_]|$)"
        as_a_script = rf"(^|[^A-Za-z0-9_])({any_of_them})\.py"
        return not self._named_by_others(f"{as_a_module}|{as_a_script}")

    def _importers_of(self, name: str) -> set[str]:
        """Itself, and each of the project's modules that imports it, directly or not. Tests don't count."""
        names = self._accounting.names
        direct_importers: dict[str, set[str]] = defaultdict(set)
        for usage in self._usages:
            for file in usage.modules:
                for module in names(file):
                    for importer in filter(None, usage.importers[file]):
                        direct_importers[module] |= names(importer)

        importers = {name}
        waiting = [name]
        while waiting:
            further = direct_importers[waiting.pop()] - importers
            importers |= further
            waiting += further
        return {module for module in importers if module == name or not self._is_a_test_file(module)}

    def _named_by_others(self, pattern: str) -> bool:
        """Whether it matches in a tracked file that the test doesn't import, and that is no test and no document."""
        for name in self._codebase.naming(pattern) - self._imported:
            runs_nothing = is_a_document(name) or name.endswith((".json", "ignore", *_OF_GIT))
            if not (runs_nothing or self._is_a_test_file(name)):
                return True
        return False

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

        # A module of such a package may still make the part, if it names that other than in an import.
        is_in_a_package = any(f"{folder}/__init__.py" in self._imported for folder in folders_above(name))
        names_it = rf"\b{re.escape(_stem(part.path))}\b"
        lines = (line for text in self._diff.texts(name) for line in text.splitlines() if "import " not in line)
        return is_in_a_package and not any(re.search(names_it, line) for line in lines)

    def _is_imported_by_a_maker(self, name: str, part: BuiltPart) -> bool:
        """A maker is a script that the test doesn't run, and that has the name of the part's file."""
        makers = self._codebase.naming(re.escape(os.path.basename(part.path)), ".py") - self._imported
        imports_it = rf"(?m)^\s*(import|from) .*\b{re.escape(module_name(name))}\b"
        return any(re.search(imports_it, self._todays_text(maker)) for maker in makers if not is_a_test_file(maker))

    def _shows_in(self, name: str, part: BuiltPart) -> bool:
        """Whether a module of settings is newer than this changed file, and has a like name or a new value of it."""
        settings = text_of(Path(part.path))
        is_older = _modified_ns(Path(part.path)) < _modified_ns(self._diff.todays(name))
        if is_older or _states_only_a_version(ast.parse(settings)):
            return False

        old_text, todays_text = self._diff.texts(name)
        new_values = set(_VALUE.findall(todays_text)) - set(_VALUE.findall(old_text))
        has_a_new_value = not new_values.isdisjoint(_VALUE.findall(settings))
        words_of_its_name = set(_stem(part.path).split("_"))
        has_a_like_name = not words_of_its_name.isdisjoint(re.split("[_-]", _stem(name)))
        return has_a_like_name or has_a_new_value

    def _is_only_settings(self, part: BuiltPart) -> bool:
        """Whether it is a module that only states the project's version, or has settings that nothing there writes."""
        if part.kind is not PartKind.MODULE:
            return False
        try:
            module = ast.parse(text_of(Path(part.path)))
        except (SyntaxError, ValueError):
            return False
        if not os.path.isfile(part.path) or _has_code(module):
            return False
        return _states_only_a_version(module) or not self._named_by_others(re.escape(_stem(part.path)))


def _has_code(module: ast.Module) -> bool:
    """Whether it defines a function or a class, or imports more than the standard library."""

    def is_standard(name: str) -> bool:
        return name.partition(".")[0] in sys.stdlib_module_names

    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            return True
        if isinstance(node, ast.Import) and not all(is_standard(alias.name) for alias in node.names):
            return True
        if isinstance(node, ast.ImportFrom) and (node.level or not is_standard(node.module or "")):
            return True
    return False


def _states_only_a_version(module: ast.Module) -> bool:
    """Build backends write such a module from git's tags, so it differs at every commit."""
    names: list[str] = []
    for node in ast.walk(module):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            constants = [inner.value for inner in ast.walk(node.value) if isinstance(inner, ast.Constant)]
            if any(type(constant) in (str, int, float) for constant in constants):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                names += map(ast.unparse, targets)
    return bool(names) and all(re.search("(?i)version|commit|__all__", name) for name in names)


def _stem(name: str) -> str:
    """`fast`, for both `src/fast.c` and `libfast.so.1`."""
    return os.path.basename(name).partition(".")[0].removeprefix("lib")


def doubts_about(
    codebase: Codebase,
    parts: Collection[BuiltPart],
    sources: Sources,
    recorded: Callable[[], Collection[str]],
    python: str,
) -> Iterator[Doubt]:
    """`recorded` gives the digests that the old version's baselines have. `python` is the old version's."""

    def is_recorded(part: BuiltPart) -> bool:
        return part.kind is not PartKind.DATA and digest_of_part(codebase, part) in recorded()

    for part in sorted(parts, key=lambda part: part.path):
        # Searching the project for a model's sources takes longer than asking the baselines.
        if part.kind is PartKind.MODEL and is_recorded(part):
            continue

        made_from = sources.of(part)
        if made_from:
            is_as_recorded = is_recorded(part)
            # A binary that wasn't built again is as recorded, and doesn't show the change.
            must_be_built = part.kind is PartKind.BINARY and any(map(building.is_compiled, made_from))
            if must_be_built or not is_as_recorded:
                yield Doubt(part, made_from[0], is_as_recorded)
                continue

        # A compiled module serves only the Python that it was built for.
        if module_in(part.path) and python != Interpreter.todays().version:
            yield Doubt(part, "")


@dataclass
class OwnBuilds:
    """What one version has built for itself."""

    files: dict[str, Path | None] = field(default_factory=dict)
    """By the absolute path of today's. None where the version has no such file."""
    extensions: dict[str, Path] = field(default_factory=dict)
    """Its compiled modules, by the names under which they are imported."""
    by_backend: list[Doubt] = field(default_factory=list)
    """The other side must then be built in the same way, since the user's own build may have other flags."""
    out_of_date: list[Note] = field(default_factory=list)
    """Today's files that are older than their sources. Today's side must then be built too."""
    not_made: dict[BuiltPart, NotRebuilt] = field(default_factory=dict)
    """The parts that nothing makes, each with the error to raise if the version turns out to use today's."""


class Building:
    """Makes one version's own built parts, and gathers them in `own`.

    The setting `build` runs first, if it is to. The project's build backend is then asked for each part in doubt that
    is still lacking.
    """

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
        self._source = codebase.to_build(version, accounting.diff)._replace(moves=moves)
        self.own = OwnBuilds()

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
                # A library or a program that is as recorded is taken for a download, unless the source has its name.
                may_be_downloaded = doubt.is_as_recorded and not module_in(doubt.part.path)
                if not may_be_downloaded or _stem(doubt.source) == _stem(doubt.part.path):
                    self.own.not_made[doubt.part] = error

    def by_command(self, used: Collection[str]) -> None:
        """Run the setting `build`. `used` are the paths of today's files that it may make."""
        command = self._codebase.build_command
        assert command is not None
        built = self._codebase.builder.by_command(command, self._source, self._python)
        self.own.files |= {str(self._work_tree.top / name): path for name, path in built.items()}

        for path in used:
            extension = _counterpart(path, built) if module_in(path) else None
            if extension:
                self._use_extension(path, extension)
                continue
            source = self._copies.name_of(path)
            if source and built.get(source):  # it was built, and then installed
                self.own.files[path] = built[source]

        self._note_those_out_of_date(sorted(self.own.files.keys() & used))

    def _note_those_out_of_date(self, todays: Sequence[str]) -> None:
        top = self._work_tree.top
        newest = max(self._diff.in_substance, key=lambda name: _modified_ns(top / name), default=None)
        if not newest:
            return
        for path in todays:
            if _modified_ns(top / newest) > _modified_ns(Path(path)):
                binary = model_name(Path(path), self._work_tree.root)
                source = self._work_tree.from_root(newest)
                text = f"{binary} is older than {source}, so the new code was compared in a build of its own."
                self.own.out_of_date.append(Note(f"{text} Build it again."))

    def by_backend(self, doubt: Doubt) -> None:
        """Take the part from a wheel of this version. Raises NotRebuilt."""
        part = doubt.part
        builder = self._codebase.builder
        may_be_in_a_wheel = part.kind is PartKind.BINARY or bool(name_among_packages(part.path))
        folder = self._project_of(part) if may_be_in_a_wheel else None
        todays_source = self._codebase.to_build(Version(), self._codebase.diff(Version()))
        if folder is None:
            raise self._no_way_to_build(doubt)

        # Today's wheel shows whether the backend makes this part. An old one may rightly lack it.
        todays_wheel = builder.by_backend(folder, todays_source, Interpreter.todays())
        if not _counterpart(part.path, todays_wheel):
            raise self._no_way_to_build(doubt)

        if doubt.source and self._has_nothing_to_compile():
            own_file = None
        else:
            own_file = _counterpart(part.path, builder.by_backend(folder, self._source, self._python))

        self.own.files[part.path] = own_file
        if own_file and module_in(part.path):
            self._use_extension(part.path, own_file)
        self.own.by_backend.append(doubt)

    def _has_nothing_to_compile(self) -> bool:
        """Whether today's version has compiled sources, and all of them are new."""
        compiled = set(filter(building.is_compiled, {*self._work_tree.names, *self._diff.files}))
        return bool(compiled) and compiled <= self._diff.added

    def _use_extension(self, todays: str, own_file: Path) -> None:
        """It is loaded where it was built, since it may hold the path of a library that it links to."""
        self.own.files.setdefault(todays, own_file)
        self.own.extensions[_module_at(todays)] = own_file

    def _project_of(self, part: BuiltPart) -> str | None:
        """The nearest folder above it that has a build backend."""
        if part.project is not None:
            name = f"{part.project}/."  # so that the folder itself is the first
        else:
            name = min(self._work_tree.names_of([part.path]), default=".")

        for folder in folders_above(name.removeprefix("/")):
            path = self._work_tree.top / folder
            if (path / "setup.py").is_file() or "build-system" in text_of(path / "pyproject.toml"):
                return folder
        return None

    def _no_way_to_build(self, doubt: Doubt) -> NoWayToBuild:
        command = self._codebase.build_command
        label = doubt.part.label
        source = self._work_tree.from_root(doubt.source) if doubt.source else "Python"

        if doubt.needs_compiling:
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
    installed = name_among_packages(path)
    if installed is not None:
        return module_in(installed) or parts[0]
    for folder in Path(path).parents:
        if not (folder / "__init__.py").is_file():
            break
        parts.insert(0, folder.name)
    return ".".join(parts)


def _counterpart(path: str, built: Built) -> Path | None:
    """The file of a build that stands for today's at that path.

    A wheel lays its files out otherwise than the project, and their names hold the version of Python.
    """
    if module_in(path):
        module = _module_at(path)
        return next((file for name, file in built.items() if f".{module_in(name)}".endswith(f".{module}")), None)
    return next((file for name, file in built.items() if Path(path).as_posix().endswith(f"/{name}")), None)


def _modified_ns(path: Path) -> int:
    """0 if there is no such file."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
