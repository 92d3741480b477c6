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
from pytest_ortperf.targets.code.changed_packages import Copies, may_be_a_copy
from pytest_ortperf.targets.code.codebase import Codebase, is_a_test_file, is_data, module_name
from pytest_ortperf.targets.code.pytest_runs import TestName
from pytest_ortperf.targets.code.usage import Usage
from pytest_ortperf.targets.code.watched_run import WatchedRun
from pytest_ortperf.versions.diff import Diff, configures_ci, is_a_document
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import folders_above
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

# pytest, git and the gate read these for themselves. They count only if the test's own Python opens them.
TOOLS_FILES = {
    "pyproject.toml",
    "pytest.ini",
    "pytest.toml",
    "tox.ini",
    "setup.cfg",
    ".gitignore",
    ".gitattributes",
    ".gitmodules",
}
_READS_DOCSTRINGS = re.compile(r"__doc__|getdoc")
_LISTS_FUNCTIONS = re.compile(r"\b(dir|vars|globals|locals|getmembers)\(|__dict__")
_FOLDER_OF_TESTS = re.compile(r"tests?|testing|bench(es|marks?)?|perf")


class Accounting:
    """One version's changed files, held against all the tests of one watched run.

    As it is made, it takes out of the diff the files that both versions get as they are today. It then answers two
    questions for any of the tests.

    `met_by` says which changed files the test meets. Those are:

    1. the ones that may matter to any test, such as links, pytest's settings and removed data;
    2. the ones that it read or looked for, and those that came or went in a folder that it listed;
    3. the modules that it imports, if the edit shows on import or is in a function that it may have run;
    4. if it starts another program, all new data, and every module but the other tests' as if it imported that.

    `of_the_test` says which changed files are the test's own. The rest are the code's.

    Files go by their names, so an installed copy counts as the file that it is a copy of. Its state:

    - `diff` is how the version differs from today, without `shared_modules` and `rewritten`.
    - `shared_modules` are untracked modules that the old version needs too, such as local settings.
    - `rewritten` is tracked data that other tests have rewritten in this run.
    - `copies` knows which of the files outside git that the tests used are copies of the project's.
    - `names(path)` gives the names of the project's files that a path is, or is a copy of. It remembers its answers.
    """

    def __init__(self, codebase: Codebase, run: WatchedRun, version: Version, ini_file: str | None) -> None:
        """`ini_file` is the name of the one that configures pytest today. Raises CodeNotFound."""
        self._work_tree = codebase.work_tree
        self._run = run
        self._ini_file = ini_file
        self._codebase = codebase
        self._version = version

        whole_diff = codebase.diff(version)
        self.shared_modules = self._untracked_modules_of_both(whole_diff)
        self.rewritten = self._rewritten_by_other_tests(whole_diff, version)
        self.diff = whole_diff.without(self.shared_modules | self.rewritten)
        self.copies = Copies(self._work_tree, self.diff, run.copies, self._opened_outside_git())

        self.names = functools.cache(self._names)
        self._modules_of = functools.cache(lambda usage: self._names_of(usage.modules))
        self._files_met = functools.cache(self._files_met_in)

    def _untracked_modules_of_both(self, diff: Diff) -> set[str]:
        """Those that the old code imports, directly or through each other.

        Without such a module, old code might fall back on other settings, such as those of a real database.
        """
        untracked = diff.added & self._run.status.untracked
        if not untracked:
            return set()

        loaded = self._work_tree.names_of(file for usage in self._run.usages for file in usage.modules)
        candidates = (loaded & untracked) - self._run.of_importing.keys()
        has_the_same_tests = diff.files.keys().isdisjoint(self._run.of_importing)

        def is_needed_by(source: str, name: str) -> bool:
            if module_name(name) == "conftest":
                return has_the_same_tests
            stem = name.removesuffix(".py").removesuffix("/__init__")
            namesakes = {f"{stem}.py", f"{stem}/__init__.py"} - untracked
            old_version_has_its_own = any(diff.texts(namesake)[0] for namesake in namesakes)
            return not old_version_has_its_own and _imports(source, module_name(name))

        # First those that the old modules import, then those that these import, and so on.
        shared: set[str] = set()
        source = "\n".join(diff.texts(name)[0] for name in loaded - untracked)
        while needed := {name for name in candidates - shared if is_needed_by(source, name)}:
            shared |= needed
            source = "\n".join(diff.texts(name)[1] for name in needed)
        return shared

    def _rewritten_by_other_tests(self, diff: Diff, version: Version) -> set[str]:
        work_tree = self._work_tree
        not_by_these_tests = diff.files.keys() - work_tree.names_of(self._run.surroundings.changed)
        written = {name for name in not_by_these_tests if work_tree.was_written(diff.todays(name)) and is_data(name)}
        # If the commits differ in such a file too, each version must get its own.
        if written and version.commit:
            committed = work_tree.repository.lines("diff", "--name-only", "-z", version.commit, "HEAD", separator="\0")
            written -= set(committed)
        return written

    def _opened_outside_git(self) -> Iterator[str]:
        """The paths that may be copies of the project's files: installed, ignored, or outside the project."""
        surroundings = self._run.surroundings
        for file in surroundings.opened - surroundings.made - surroundings.changed:
            if may_be_a_copy(file, self._work_tree, self._run.status):
                yield file

    def _names(self, path: str) -> frozenset[str]:
        names = set(self._work_tree.trees.names_in_today(path))
        source = self.copies.name_of(path)
        if source:
            names.add(source)
        return frozenset(names)

    def _names_of(self, paths: Iterable[str]) -> set[str]:
        return {name for path in paths for name in self.names(path)}

    def modules_in(self, usages: Iterable[Usage]) -> set[str]:
        """The names of the project's modules that were imported."""
        return set().union(*map(self._modules_of, usages))

    @functools.cached_property
    def _all_modules(self) -> set[str]:
        return self.modules_in(self._run.usages)

    def check_rewritten_files(self, test: TestName) -> None:
        """Raises NotKeptApart if it reads one that changed code may have written, which it doesn't run itself."""
        if not self.rewritten:
            return
        usages = self._run.used_by(test)
        read = self.rewritten & self._names_of(path for usage in usages for path in usage.opened)
        if not read:
            return

        imported = self.modules_in(usages)
        for name in self.diff.in_substance:
            if name.endswith(".py") and name not in imported and not is_a_test_file(name):
                file = self._work_tree.from_root(min(read))
                source = self._work_tree.from_root(name)
                raise NotKeptApart(
                    f"another test rewrote {file} in this run, perhaps with the changed {source}",
                    f"Commit {file} as it is now, or have that test write to tmp_path.",
                )

    def check_lost_submodules(self, test: TestName) -> None:
        """Raises NotKeptApart if the old test may need one. Without it, old code may fall back on something slower."""
        for folder in self._codebase.versions.lost_submodules(self._version):
            if self._looks_into(test, folder) or self._is_named(folder):
                assert self._version.commit is not None
                raise NotKeptApart(
                    f"the old version may need the submodule {self._work_tree.from_root(folder)}, which has been "
                    "removed, and this clone doesn't have its files",
                    f"Fetch them first: run `git checkout {self._version.commit[:9]}`, "
                    "`git submodule update --init --recursive` and `git checkout --recurse-submodules -`.",
                )

    def _looks_into(self, test: TestName, folder: str) -> bool:
        """Whether today's test looks for the folder or for something in it, or lists a folder above it."""
        usages = self._run.used_by(test)
        listed = self._names_of(path for usage in usages for path in usage.listed)
        looked_for = self._names_of(path for usage in usages for path in usage.looked_at | usage.missing)
        if not listed.isdisjoint(folders_above(folder)):
            return True
        return any(f"{name}/".startswith(f"{folder}/") for name in looked_for)

    def _is_named(self, folder: str) -> bool:
        """Whether the old version's code or settings have the folder's name, or its changed files that of one above."""

        def may_use_it(name: str) -> bool:
            return not (is_a_document(name) or name.startswith("docs/") or name.endswith(".gitmodules"))

        words = [re.sub(r"[^\w -]", ".", part) for part in folder.split("/")]
        unchanged = self._codebase.naming(words[-1]) - self.diff.files.keys()
        if any(map(may_use_it, unchanged)):
            return True
        old_texts = (self.diff.texts(name)[0] for name in self.diff.files if may_use_it(name))
        return any(re.search("|".join(words), text) for text in old_texts)

    # Which changed files a test meets.

    def met_by(self, test: TestName, with_earlier_tests: bool = True, counts_every_function: bool = False) -> set[str]:
        """With `counts_every_function`, a function counts even if the watched run saw that it didn't run."""
        if not self.diff.files:
            return set()
        usages = self._run.used_by(test, with_earlier_tests)
        met = self._always_met.union(*map(self._files_met, usages))

        imported = self.modules_in(usages)
        if counts_every_function:
            # A function that the watched run didn't get to may open or import these.
            for name, named_by in self.diff.named_by.items():
                if name not in imported and not named_by.isdisjoint(imported):
                    met.add(name)

        has_children = any(usage.has_children for usage in usages)
        if has_children:
            # Which modules and functions another program runs isn't always seen, nor which files it looks for.
            other_tests = self._run.of_importing.keys() - {test.file}
            changed_modules = {name for name in self.diff.files if name.endswith(".py")} - other_tests
            met |= {name for name in self.diff.added if not (name.endswith(".py") or is_a_document(name))}
        else:
            changed_modules = self.diff.files.keys() & imported

        trusts_tripwires = not (counts_every_function or has_children)
        armed = self._run.passed[test].finished.logged.armed if trusts_tripwires else set()
        reached = self._names_of(event.file for usage in usages for event in usage.reached)
        for name in changed_modules:
            has_tripwires = str(self.diff.todays(name)) in armed
            if name in reached or self._meets_module(name, test, has_tripwires):
                met.add(name)
        return met

    @functools.cached_property
    def _always_met(self) -> set[str]:
        """Those that may matter to any test, though nothing that it does today would show that."""
        diff = self.diff
        # The old code may have found a removed module under a name that today's looked for in vain, or found elsewhere.
        looked_for = {part for usage in self._run.usages for name in usage.not_found for part in name.split(".")}
        looked_for |= {part.partition(".")[0] for file in self._run.all_modules for part in Path(file).parts[-2:]}
        looked_for.add("conftest")

        def may_have_been_used(name: str) -> bool:
            if name.endswith(".py"):
                return module_name(name) in looked_for
            return not (is_a_document(name) or configures_ci(name)) and name in diff.in_substance

        met = set(filter(may_have_been_used, diff.removed))

        for name, old in diff.files.items():
            if diff.todays(name).is_symlink() or (old and old.is_symlink()):
                met.add(name)

        if self._ini_file in diff.files:
            old_text, todays_text = diff.texts(self._ini_file)
            if _settings_of_pytest(self._ini_file, old_text) != _settings_of_pytest(self._ini_file, todays_text):
                met.add(self._ini_file)
        return met

    def _files_met_in(self, usage: Usage) -> set[str]:
        """Apart from the modules that it imports, which count by their edits."""
        changed = self.diff.files.keys()
        met = changed & self._names_of(usage.read)
        met |= (changed & self._names_of(usage.looked_at)) - self._all_modules

        if usage.sees_native_reads:
            native = changed & self._names_of(usage.native)
        else:  # native code may have read any of these
            native = {name for name in self.diff.in_substance if not (name.endswith(".py") or configures_ci(name))}
        met |= {name for name in native - self._all_modules if posixpath.basename(name) not in TOOLS_FILES}

        # A file that only one version has shows when it is looked for, or its folder is listed.
        listed = self._names_of(usage.listed)
        asked_for = listed | self._names_of(usage.looked_at | usage.missing)
        for name, entry in self.diff.entries:
            if entry in asked_for or posixpath.dirname(entry) in listed:
                met.add(name)
        return met

    def _meets_module(self, name: str, test: TestName, has_tripwires: bool) -> bool:
        """Whether importing it is enough. With tripwires, its functions count only if they run."""
        edit = self.diff.edit(name)
        if edit.outline or self._shows_without_running(name):
            return True
        if has_tripwires:
            return False
        if name in self._run.of_importing:
            return self._may_run_an_edit_among_tests(name, test)
        return bool(edit.functions)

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
    def _old_sources(self) -> str:
        """The old text of all the project's modules that the tests import."""
        return "\n".join(self.diff.texts(name)[0] for name in self._all_modules if name.endswith(".py"))

    def _may_run_an_edit_among_tests(self, name: str, test: TestName) -> bool:
        """Of a module of tests. Any edited function counts, but for another test that nothing calls."""
        edit = self.diff.edit(name)
        # A method may be inherited, so its last name tells.
        this_test = test.name.partition("[")[0].rpartition("::")[2]
        # A new helper is called only by code that is edited too.
        new_helpers = edit.added - edit.tests

        for function in edit.functions - new_helpers:
            last_name = function.partition(".<locals>")[0].rpartition(".")[2]
            if last_name == this_test or not last_name.startswith("test"):
                return True
            is_named_elsewhere = re.search(rf"(?<!def )\b{last_name}\b", self.diff.texts(name)[1])
            if is_named_elsewhere:
                return True
        return False

    def to_run(self, test: TestName) -> set[str]:
        """What it takes to run today's test on the old version's other files. A module may name what it never calls."""
        imported = self.modules_in(self._run.used_by(test))
        return self.met_by(test) | (imported & self.diff.files.keys())

    # Which changed files are the test's, and which the code's.

    def of_the_test(self, test: TestName, met: Collection[str]) -> set[str]:
        """Which of the changed files belong to the test, and so may change its work. The others are the code.

        The test's module, its conftests and the data that they open always do. So do its helpers, if the diff has
        other code too. If it hasn't, they may be the very code that is gated.
        """
        usages = self._run.used_by(test)
        test_files = set(filter(self._is_a_test_file, self._all_modules | self.diff.files.keys()))
        openers = self._openers(usages)
        helpers = self._helpers(test, usages, test_files)
        folders = self._folders_of_tests(test)

        surely: set[str] = set()
        probably: set[str] = set()
        for name in self.diff.files:
            if name.lower().endswith(MODEL_SUFFIXES):
                continue
            opened_by = openers.get(name, frozenset())
            is_data_of_a_test = not name.endswith(".py") and not opened_by.isdisjoint(test_files)
            if name in test_files or is_data_of_a_test:
                surely.add(name)
            if name.startswith(folders) or name in helpers or not opened_by.isdisjoint(helpers):
                probably.add(name)
        probably -= self._timed_module(test) - test_files

        has_other_code = any(name not in surely and name not in probably for name in met)
        if has_other_code:
            return surely | probably
        if not surely.isdisjoint(met):
            return surely
        is_all_among_tests = all(name.startswith(folders) for name in met)
        return probably if is_all_among_tests else set()

    def is_surely_test_and_code(self, test: TestName, of_the_test: set[str]) -> bool:
        """Whether the diff has both. It may instead have been split within the test, or within the code."""
        met = self.met_by(test)
        folders = self._folders_of_tests(test)

        def is_surely_of_the_test(name: str) -> bool:
            return self._is_a_test_file(name) or name.startswith(folders) or not name.endswith(".py")

        def may_be_a_helper(name: str) -> bool:
            return name.startswith(folders) and name not in self._timed_module(test)

        if not any(map(is_surely_of_the_test, of_the_test & met)):
            return False
        code = met - of_the_test
        is_only_helpers = bool(code) and all(map(may_be_a_helper, code))
        return not is_only_helpers

    def _is_a_test_file(self, name: str) -> bool:
        return name in self._run.of_importing or posixpath.basename(name) == "conftest.py"

    def _openers(self, usages: Iterable[Usage]) -> dict[str, frozenset[str]]:
        """For each file that was read, the names of the project's module that opened it. The last usage decides."""
        openers = {}
        for usage in usages:
            for path, opener in usage.read.items():
                if opener:
                    for name in self.names(path):
                        openers[name] = self.names(opener)
        return openers

    def _helpers(self, test: TestName, usages: list[Usage], test_files: set[str]) -> set[str]:
        """The modules that only tests import, where the function that is timed is known to be another module's."""
        timed = self._timed_module(test)
        if not timed or not timed.isdisjoint(test_files):
            return set()

        importers: dict[str, set[str]] = {}
        for usage in usages:
            for file in usage.modules:
                for name in self.names(file):
                    of_this_module = importers.setdefault(name, set())
                    for importer in usage.importers[file]:
                        importer_names = self.names(importer)
                        if importer_names:
                            of_this_module.add(min(importer_names))
                        elif not importer:
                            # What is imported within a function has no module as its importer, and may be anyone's.
                            of_this_module.add("")

        only_for_tests = {name for name, imported_by in importers.items() if imported_by - {name} <= test_files}
        packages_of_the_timed = {f"{folder}/__init__.py" for name in timed for folder in folders_above(name)}
        return only_for_tests - timed - packages_of_the_timed

    def _timed_module(self, test: TestName) -> frozenset[str]:
        """The names of the module that defines the function that is timed. Empty if that isn't the project's."""
        return self.names(self._run.passed[test].finished.logged.benchmarked or os.devnull)

    def _folders_of_tests(self, test: TestName) -> tuple[str, ...]:
        """The folders above the test's module that are named like `tests`, each with a slash at its end."""
        return tuple(f"{folder}/" for folder in folders_above(test.file) if self._holds_tests(folder))

    def _holds_tests(self, folder: str) -> bool:
        is_in_the_project = not self._work_tree.root.is_relative_to(self._work_tree.top / folder)
        return is_in_the_project and _FOLDER_OF_TESTS.fullmatch(posixpath.basename(folder)) is not None


def _imports(source: str, module: str) -> bool:
    """Whether the text of some Python seems to import a module of that last name."""
    imports_it = rf"(?m)^.*\b(import|import_module|pytest_plugins)\b.*\b{re.escape(module)}\b"
    takes_from_it = rf"\bfrom [\w.]*\b{re.escape(module)}\b"
    return re.search(f"{imports_it}|{takes_from_it}", source) is not None


def _settings_of_pytest(name: str, text: str) -> object:
    """In a form that is equal for two texts that configure pytest alike."""
    if posixpath.basename(name) != "pyproject.toml":
        return text.split() or None
    try:
        return tomllib.loads(text).get("tool", {}).get("pytest")
    except tomllib.TOMLDecodeError:
        return text
