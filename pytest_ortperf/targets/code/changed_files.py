"""Accounting for every file that differs between two versions, for one test.

Each file ends in one of three states:

- The test meets it. The old version then gets its own, and the two are compared.
- The test doesn't meet it, but something that it uses may be made from it. `built_parts` settles that.
- The test was seen not to use it.

It goes by what today's test did. If none of that meets a difference, the old version would have done the very same.
Whatever can't be seen to be irrelevant counts.
"""

import functools
import os
import posixpath
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pytest_ortperf.domain.errors import NotKeptApart
from pytest_ortperf.targets.code.changed_packages import Copies
from pytest_ortperf.targets.code.codebase import Codebase, is_a_test_file, is_source_code
from pytest_ortperf.targets.code.pytest_runs import TestName
from pytest_ortperf.targets.code.usage import Usage
from pytest_ortperf.targets.code.watched_run import WatchedRun
from pytest_ortperf.versions.diff import Diff, configures_ci, is_a_document
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import folders_above
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES
from pytest_ortperf.worker.watch.paths import STANDARD_LIBRARY, is_inside, name_among_packages

# pytest, git and the gate read these for themselves. They count only if the test's own Python opens them.
TOOLS_FILES = {
    *("pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg"),
    *(".gitignore", ".gitattributes", ".gitmodules"),
}
_READS_DOCSTRINGS = re.compile(r"__doc__|getdoc")
_LISTS_FUNCTIONS = re.compile(r"\b(dir|vars|globals|locals|getmembers)\(|__dict__")
_FOLDER_OF_TESTS = re.compile(r"tests?|testing|bench(es|marks?)?|perf")


class Accounting:
    """Of one version, for all the tests of one watched run. Files go by their names from the top of the repository."""

    def __init__(self, codebase: Codebase, run: WatchedRun, version: Version, ini_file: str | None) -> None:
        """`ini_file` is the name of the one that configures pytest today. Raises CodeNotFound."""
        self._work_tree = codebase.work_tree
        self._run = run
        self._ini_file = ini_file
        whole = codebase.diff(version)
        self.shared_modules = self._untracked_modules_of_both(whole)
        """Untracked modules that the old version needs too, such as local settings. Both get today's."""
        self.rewritten = self._rewritten_by_other_tests(whole, version)
        """Tracked data that other tests have rewritten in this run. Both versions get it as it is now."""
        left_out = self.shared_modules | self.rewritten
        self.diff = whole.without(left_out)
        self.copies = Copies(self._work_tree, self.diff, run.copies, self._opened_outside_git())
        self.names = functools.cache(self._names)
        self.modules_of = functools.cache(lambda usage: self._names_of(usage.modules))
        self._files_met = functools.cache(self._files_met_in)

    def _untracked_modules_of_both(self, diff: Diff) -> set[str]:
        """Without such a module, old code might fall back on other settings, such as those of a real database."""
        if not (untracked := diff.added & self._run.status.untracked):
            return set()
        loaded = self._work_tree.names_of(file for usage in self._run.usages for file in usage.modules)
        waiting = loaded & untracked - self._run.of_importing.keys()
        old_text = "\n".join(diff.texts(name)[0] for name in loaded - untracked)
        has_the_same_tests = diff.files.keys().isdisjoint(self._run.of_importing)

        def is_needed(name: str) -> bool:
            module = name.removesuffix(".py").removesuffix("/__init__")
            if posixpath.basename(module) == "conftest":
                return has_the_same_tests
            namesakes = {f"{module}.py", f"{module}/__init__.py"} - untracked
            has_its_own = any(diff.texts(other)[0] for other in namesakes)
            imports_it = (
                rf"(?m)^.*\b(import|import_module|pytest_plugins)\b.*\b{re.escape(posixpath.basename(module))}\b"
            )
            takes_from_it = rf"\bfrom [\w.]*\b{re.escape(posixpath.basename(module))}\b"
            return not has_its_own and re.search(f"{imports_it}|{takes_from_it}", old_text) is not None

        shared: set[str] = set()
        while needed := set(filter(is_needed, waiting - shared)):
            shared |= needed
            old_text = "\n".join(diff.texts(name)[1] for name in needed)
        return shared

    def _rewritten_by_other_tests(self, diff: Diff, version: Version) -> set[str]:
        """If the commits differ in such a file too, each version must get its own."""
        work_tree, around = self._work_tree, self._run.surroundings
        written = {
            name
            for name in diff.files.keys() - work_tree.names_of(around.changed)
            if work_tree.was_written(diff.todays(name))
            and not (is_source_code(name) or name.lower().endswith(MODEL_SUFFIXES))
        }
        if written and version.commit:
            written -= set(
                work_tree.repository.lines("diff", "--name-only", "-z", version.commit, "HEAD", separator="\0")
            )
        return written

    def check_rewritten_files(self, test: TestName) -> None:
        """Raises NotKeptApart if it reads one that changed code may have written, which it doesn't run itself."""
        usages = self._run.used_by(test) if self.rewritten else []
        read = self.rewritten & self._names_of(path for usage in usages for path in usage.opened)
        if not read:
            return
        own = set().union(*map(self.modules_of, usages))
        for name in self.diff.in_substance:
            if name.endswith(".py") and name not in own and not is_a_test_file(name):
                file, source = map(self._work_tree.from_root, (min(read), name))
                raise NotKeptApart(
                    f"another test rewrote {file} in this run, perhaps with the changed {source}",
                    f"Commit {file} as it is now, or have that test write to tmp_path.",
                )

    def _opened_outside_git(self) -> Iterator[str]:
        around = self._run.surroundings
        for file in around.opened - around.made - around.changed:
            if name_among_packages(file) is not None:
                yield file
            elif (name := self._work_tree.trees.in_today(file)) is not None:
                if self._run.status.ignores(name):
                    yield file
            elif not is_inside(file, STANDARD_LIBRARY):
                yield file

    def _names(self, path: str) -> frozenset[str]:
        """Of the project's files that this one is, or is a copy of."""
        names = self._work_tree.trees.names_in_today(path)
        return frozenset({*names, *filter(None, [self.copies.name_of(path)])})

    def _names_of(self, paths: Iterable[str]) -> set[str]:
        return {name for path in paths for name in self.names(path)}

    def met_by(self, test: TestName, with_earlier_tests: bool = True, counts_every_function: bool = False) -> set[str]:
        """The changed files that the test meets."""
        if not self.diff.files:
            return set()
        usages = self._run.used_by(test, with_earlier_tests)
        met = set(self._always_met).union(*map(self._files_met, usages))
        if counts_every_function:
            # A function that the watched run didn't get to may open or import these.
            loaded = set().union(*map(self.modules_of, usages))
            met |= {name for name, modules in self.diff.named_by.items() if modules & loaded and name not in loaded}
        if any(usage.has_children for usage in usages):
            # Which modules and functions another program runs isn't always seen, nor which files it looks for.
            other_tests = self._run.of_importing.keys() - {test.file}
            modules = {name for name in self.diff.files if name.endswith(".py")} - other_tests
            met |= {name for name in self.diff.added if not (name.endswith(".py") or is_a_document(name))}
            counts_every_function = True
        else:
            modules = self.diff.files.keys() & set().union(*map(self.modules_of, usages))
        armed = set() if counts_every_function else self._run.passed[test].finished.logged.armed
        reached = self._names_of(reached.file for usage in usages for reached in usage.reached)
        for name in modules:
            is_armed = str(self.diff.todays(name)) in armed
            if name in reached or self._meets_module(name, test, is_armed):
                met.add(name)
        return met

    def _meets_module(self, name: str, test: TestName, is_armed: bool) -> bool:
        """Whether importing it is enough. With tripwires, its functions count only if they run."""
        edit = self.diff.edit(name)
        if edit.outline or self._shows_without_running(name):
            return True
        if is_armed:
            return False
        if name not in self._run.of_importing:
            return bool(edit.functions)
        # A new helper is called only by code that is edited too. A method may be inherited, so its last name tells.
        own = test.name.partition("[")[0].rpartition("::")[2]
        for function in edit.functions - (edit.added - edit.tests):
            last = function.partition(".<locals>")[0].rpartition(".")[2]
            is_a_test = last.startswith("test") and not re.search(rf"(?<!def )\b{last}\b", self.diff.texts(name)[1])
            if last == own or not is_a_test:
                return True
        return False

    def _shows_without_running(self, name: str) -> bool:
        """Code can read a docstring, or notice that a function is there."""
        edit = self.diff.edit(name)
        if edit.docstrings and _READS_DOCSTRINGS.search(self._old_sources):
            return True
        new_names = [re.escape(function.rpartition(".")[2]) for function in edit.added - edit.tests]
        if not new_names:
            return False
        is_named = re.search(rf"\b({'|'.join(new_names)})\b", self._old_sources)
        return bool(is_named or _LISTS_FUNCTIONS.search(self._old_sources))

    @functools.cached_property
    def _all_modules(self) -> set[str]:
        return set().union(*map(self.modules_of, self._run.usages))

    @functools.cached_property
    def _old_sources(self) -> str:
        return "\n".join(self.diff.texts(name)[0] for name in self._all_modules if name.endswith(".py"))

    def _files_met_in(self, usage: Usage) -> set[str]:
        """Apart from the modules that it imports, which count by their edits."""
        changed = self.diff.files.keys()
        met = changed & self._names_of(usage.read)
        met |= (changed & self._names_of(usage.looked_at)) - self._all_modules
        if usage.sees_native_reads:
            native = changed & self._names_of(usage.native)
        else:
            native = {name for name in self.diff.in_substance if not (name.endswith(".py") or configures_ci(name))}
        met |= {name for name in native - self._all_modules if posixpath.basename(name) not in TOOLS_FILES}
        listed = self._names_of(usage.listed)
        asked_for = listed | self._names_of(usage.looked_at | usage.missing)
        for name, entry in self.diff.entries:
            if entry in asked_for or posixpath.dirname(entry) in listed:
                met.add(name)
        return met

    @functools.cached_property
    def _always_met(self) -> set[str]:
        """Those that may matter to any test, though nothing that it does today would show that."""
        diff = self.diff
        looked_for = {part for usage in self._run.usages for name in usage.not_found for part in name.split(".")}
        looked_for |= {part.partition(".")[0] for file in self._run.all_modules for part in Path(file).parts[-2:]}

        def may_have_been_used(name: str) -> bool:
            if not name.endswith(".py"):
                return not (is_a_document(name) or configures_ci(name)) and name in diff.in_substance
            return posixpath.basename(name.removesuffix(".py").removesuffix("/__init__")) in (*looked_for, "conftest")

        links = {
            name for name, old in diff.files.items() if diff.todays(name).is_symlink() or (old and old.is_symlink())
        }
        found = {*filter(may_have_been_used, diff.removed), *links}
        if self._ini_file in diff.files:
            old, new = (_settings_of_pytest(self._ini_file, text) for text in diff.texts(self._ini_file))
            if old != new:
                found.add(self._ini_file)
        return found

    def to_run(self, test: TestName) -> set[str]:
        """What it takes to run today's test on the old version's other files. A module may name what it never calls."""
        modules = set().union(*map(self.modules_of, self._run.used_by(test)))
        return self.met_by(test) | (modules & self.diff.files.keys())

    def of_the_test(self, test: TestName, met: Collection[str]) -> set[str]:
        """Which of the changed files belong to the test, and so may change its work. The others are the code.

        The test's module, its conftests and the data that they open always do. So do its helpers, if the diff has
        other code too. If it hasn't, they may be the very code that is gated.
        """
        usages = self._run.used_by(test)
        test_files = {name for name in self._all_modules | self.diff.files.keys() if self._is_a_test_file(name)}
        openers = {
            name: self.names(opener)
            for usage in usages
            for path, opener in usage.read.items()
            if opener
            for name in self.names(path)
        }
        no_models = [name for name in self.diff.files if not name.lower().endswith(MODEL_SUFFIXES)]
        surely = {
            name
            for name in no_models
            if name in test_files or (not name.endswith(".py") and not test_files.isdisjoint(openers.get(name, ())))
        }
        helpers = self._helpers(test, usages, test_files)
        folders = self._folders_of_tests(test)
        probably = {
            name
            for name in no_models
            if name.startswith(folders) or name in helpers or not helpers.isdisjoint(openers.get(name, ()))
        }
        probably -= self._timed(test) - test_files
        has_other_code = any(name not in surely and name not in probably for name in met)
        if has_other_code:
            return surely | probably
        if surely.isdisjoint(met):
            return probably if all(name.startswith(folders) for name in met) else set()
        return surely

    def is_surely_test_and_code(self, test: TestName, of_the_test: set[str]) -> bool:
        """Whether the diff has both. It may instead have been split within the test, or within the code."""
        met = self.met_by(test)
        folders = self._folders_of_tests(test)
        has_the_test = any(
            self._is_a_test_file(name) or name.startswith(folders) or not name.endswith(".py")
            for name in of_the_test & met
        )
        code = met - of_the_test
        return has_the_test and not (
            code and all(name.startswith(folders) and name not in self._timed(test) for name in code)
        )

    def _timed(self, test: TestName) -> frozenset[str]:
        """The module that defines the function that is timed. Empty if that isn't the project's."""
        return self.names(self._run.passed[test].finished.logged.benchmarked or os.devnull)

    def _folders_of_tests(self, test: TestName) -> tuple[str, ...]:
        return tuple(f"{folder}/" for folder in folders_above(test.file) if self._holds_tests(folder))

    def _is_a_test_file(self, name: str) -> bool:
        return name in self._run.of_importing or posixpath.basename(name) == "conftest.py"

    def _holds_tests(self, folder: str) -> bool:
        """Of a folder above the test's module."""
        is_in_the_project = not self._work_tree.root.is_relative_to(self._work_tree.top / folder)
        return is_in_the_project and _FOLDER_OF_TESTS.fullmatch(posixpath.basename(folder)) is not None

    def _helpers(self, test: TestName, usages: list[Usage], test_files: set[str]) -> set[str]:
        """The modules that only tests import, where the function that is timed is known to be another module's."""
        timed = self._timed(test)
        if not timed or not timed.isdisjoint(test_files):
            return set()
        importers: dict[str, set[str]] = {}
        for usage in usages:
            for file in usage.modules:
                for name in self.names(file):
                    # What is imported within a function has no module as its importer, and may be anyone's.
                    by = (min(self.names(by), default=name if by else "") for by in usage.importers[file])
                    importers.setdefault(name, set()).update(by)
        packages = {f"{folder}/__init__.py" for name in timed for folder in folders_above(name)}
        return {name for name, by in importers.items() if by - {name} <= test_files} - timed - packages


def _settings_of_pytest(name: str, text: str) -> object:
    if posixpath.basename(name) != "pyproject.toml":
        return text.split() or None
    try:
        return tomllib.loads(text).get("tool", {}).get("pytest")
    except tomllib.TOMLDecodeError:
        return text
