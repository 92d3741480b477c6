"""What one test is made of today, and what has changed for it since another version.

`TestAndVersions` works both out. The functions after it give the test's recipe at another version, either as a baseline
has it or as a commit's own files tell.
"""

import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.changes import (
    Change,
    CodeChanged,
    LoadedModelsChanged,
    PackageChanged,
    Recipe,
    RuntimeChanged,
    SourcesChanged,
    TestChanged,
    changes_between,
)
from pytest_ortperf.domain.metrics import TAILS, Metric
from pytest_ortperf.domain.records import CodeRecord, LoadedModel, MachineClass, Record, RuntimeRecord
from pytest_ortperf.targets import target
from pytest_ortperf.targets.code.built_parts import BuiltPart, Doubt, PartKind, Sources, digest_of_part, doubts_about
from pytest_ortperf.targets.code.changed_files import Accounting
from pytest_ortperf.targets.code.changed_packages import UsedPackages
from pytest_ortperf.targets.code.codebase import model_name
from pytest_ortperf.targets.code.old_sides import Comparisons
from pytest_ortperf.targets.code.old_version import Wanted
from pytest_ortperf.targets.code.pytest_runs import CodeTest, TestName
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.target import AtCommit, Recorded, Reference
from pytest_ortperf.versions import building, packages
from pytest_ortperf.versions.diff import Diff
from pytest_ortperf.versions.pins import Installed, Pins
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import is_a_secret
from pytest_ortperf.worker.watch.paths import name_among_packages

_UNDER_LOAD = (*TAILS, Metric.THROUGHPUT)


class Difference(NamedTuple):
    """Between another version and today's, for one test."""

    recipe: Recipe
    """The other version's."""
    changes: tuple[Change, ...]
    met: set[str]
    """The names of the changed files that count."""
    of_the_test: set[str]
    """The changed files that belong to the test, and not to the code."""
    wanted: Wanted
    """What the other version needs to run the test."""


class TestAndVersions:
    """One test of a watched run, held against any version.

    `todays_record` describes the test as it is today, for a baseline. `difference` compares it with a reference:

    1. Find the reference's version, and its recipe: which packages, Python, runtime and models the test had there.
    2. Ask that version's `Accounting` which of the changed files the test meets.
    3. Find the built parts that may be made from a changed file. If one is a binary, the test meets every changed file
       that gets compiled.
    4. Sort the files that it meets into the test's and the code's.
    5. If none is the code's, a change may still reach the test through a built part, the setting `build`, or a cache.
    6. Add the differences between the two recipes.

    Where a method has `with_earlier_tests`, what the tests before it in the watched run used counts as its own.
    `WatchedRun.used_by` says why.

    Its state is only what `packages()` and `models()` remember of their answers.
    """

    def __init__(self, comparisons: Comparisons, case: Case, test: TestName, machine: MachineClass) -> None:
        self._comparisons = comparisons
        self._codebase = comparisons.codebase
        self._work_tree = comparisons.codebase.work_tree
        self._run = comparisons.run
        self._case = case
        self._test = test
        self._machine = machine
        self.packages = functools.cache(self._packages)
        self.models = functools.cache(self._models)

    def _packages(self, with_earlier_tests: bool = True) -> UsedPackages:
        """The installed packages that it uses. Only the test's own imports count as direct ones."""
        used = UsedPackages()
        for usage in self._run.used_by(self._test, with_earlier_tests):
            used.add(self._comparisons.packages_in(usage))
        for usage in self._run.used_by(self._test, with_earlier_tests=False):
            used.direct |= self._comparisons.packages_in(usage).direct
        return used

    def _models(self, with_earlier_tests: bool = True) -> list[ModelFiles]:
        """The models that it loads, which git doesn't hold and which the tests don't make."""
        surroundings = self._run.surroundings
        usages = self._run.used_by(self._test, with_earlier_tests)
        loaded = dict.fromkeys(path for usage in usages for path in usage.models)
        not_made = [path for path in loaded if path not in surroundings.made and path not in surroundings.made_earlier]
        accounting = self._comparisons.accounting(self._codebase.head)

        def is_in_git(path: Path) -> bool:
            return any(not self._run.status.is_outside_git(name) for name in accounting.names(str(path)))

        models = self._codebase.models_at(not_made).values()
        return [model for model in models if not all(map(is_in_git, model.paths))]

    def _built_parts(self, with_earlier_tests: bool = True) -> set[BuiltPart]:
        usages = self._run.used_by(self._test, with_earlier_tests)
        return {part for usage in usages for part in self._comparisons.built_parts_in(usage)}

    def _used_outside_git(self, with_earlier_tests: bool = True) -> set[str]:
        """The paths of the project's files that it needs, and that neither git holds nor the tests make."""
        surroundings = self._run.surroundings
        used: set[str] = set()
        for usage in self._run.used_by(self._test, with_earlier_tests):
            used |= surroundings.in_the_project & (usage.opened | usage.looked_at)

        def is_outside_git(path: str) -> bool:
            return all(map(self._run.status.is_outside_git, self._work_tree.trees.names_in_today(path)))

        not_made = used - surroundings.made - surroundings.made_earlier
        return {path for path in not_made if os.path.isfile(path) and is_outside_git(path)}

    def untracked_files(self) -> set[str]:
        """The names of the files that it opens, and that git neither has nor ignores."""
        if not self._run.status.untracked:
            return set()
        opened = {path for usage in self._run.used_by(self._test) for path in usage.opened}
        return self._work_tree.names_of(opened & self._used_outside_git()) & self._run.status.untracked

    def todays_record(self, test: CodeTest, model_bytes: int) -> CodeRecord:
        """Today's code, as the commit that is checked out and the files that differ from it."""
        accounting = self._comparisons.accounting(self._codebase.head)
        files = self._files_to_record(accounting)
        built = self._built_parts_to_record(accounting)
        return CodeRecord(
            test=f"{self._work_tree.from_root(self._test.file)}::{test.name}",
            body=test.body,
            commit=self._codebase.head.commit,
            files=files,
            models=list(map(self._as_loaded, self.models())),
            model_bytes=model_bytes,
            packages=self.packages().versions,
            direct_packages=sorted(self.packages().direct),
            imports_onnxruntime=self.packages().imports_onnxruntime,
            built=built or None,
        )

    def _files_to_record(self, accounting: Accounting) -> dict[str, str | None]:
        """Those that it needs and that differ from the commit, by their paths from the root, with their digests."""
        work_tree = self._work_tree
        surroundings = self._run.surroundings

        edited = accounting.to_run(self._test)
        # Any edit may be a source of what is built.
        has_built_parts = any(part.kind is not PartKind.DATA for part in self._built_parts())
        if has_built_parts or (self._codebase.build_command and self._used_outside_git()):
            edited |= set(accounting.diff.in_substance)
        # A tracked file that the test rewrites would never have its recorded digest again.
        edited -= work_tree.names_of(surroundings.made | surroundings.changed)

        # What git doesn't have may be secret, so it is neither digested nor cached.
        digests: dict[str, str | None] = dict.fromkeys(self.untracked_files())
        for name in edited:
            if work_tree.is_in_git or not is_a_secret(name):
                digests[name] = None if self._run.status.is_outside_git(name) else work_tree.digest(name)
        return {work_tree.from_root(name): digests[name] for name in sorted(digests) if "\n" not in name}

    def _built_parts_to_record(self, accounting: Accounting) -> dict[str, str]:
        """Their digests, by their labels. Models have a list of their own."""
        sources = Sources(self._codebase, self._run, accounting, self._run.used_by(self._test))
        digests = {}
        for part in sorted(self._built_parts(), key=lambda part: part.label):
            if part.kind is PartKind.MODEL or not sources.may_have_any(part):
                continue
            digest = digest_of_part(self._codebase, part)
            if digest:
                digests[part.label] = digest
        return digests

    def _as_loaded(self, model: ModelFiles) -> LoadedModel:
        """A package's model has no place in the project, even if the environment's folder is inside it."""
        archive = self._codebase.models
        record = archive.describe(model)
        if name_among_packages(str(model.path)):
            record = replace(record, path=None)
        return LoadedModel(model_name(model.path, archive.root), record)

    def difference(self, reference: Reference, today: Recipe, with_earlier_tests: bool = True) -> Difference:
        """Raises Unobtainable."""
        if isinstance(reference, AtCommit) and reference.obstacle:
            raise reference.obstacle
        version = self._codebase.version_of(reference)
        accounting = self._comparisons.accounting(version)
        recipe = self._recipe_of(reference, accounting, today)
        assert today.code is not None

        met = accounting.met_by(self._test, with_earlier_tests, counts_every_function=self._runs_otherwise_when_timed)
        accounting.check_rewritten_files(self._test)
        accounting.check_lost_submodules(self._test)

        doubts = tuple(self._doubts(reference, accounting, recipe, today.code, with_earlier_tests))
        if any(doubt.part.kind is PartKind.BINARY for doubt in doubts):
            met |= set(filter(building.is_compiled, accounting.diff.files))
        may_be_built = self._may_be_built(accounting, with_earlier_tests)

        of_the_test = accounting.of_the_test(self._test, met) if met else set()
        changes = self.changes_in(met, of_the_test)

        if not any(isinstance(change, CodeChanged) for change in changes):
            made_from_changes = {doubt.part.label for doubt in doubts if doubt.source}
            made_from_changes |= self._caches(accounting, with_earlier_tests)
            if may_be_built:
                changes.append(SourcesChanged())
            elif made_from_changes:
                changes.append(SourcesChanged(tuple(sorted(made_from_changes))))

        changes += self._changes_in_the_recipe(recipe, today, reference, with_earlier_tests)
        wanted = _wanted(version, recipe, today, reference)._replace(doubts=doubts, may_be_built=may_be_built)
        return Difference(recipe, tuple(changes), met, of_the_test, wanted)

    @property
    def uses_a_cache(self) -> bool:
        """Whether it reads a file that a test has made, perhaps with code that it doesn't run itself."""
        return any(self._run.surroundings.caches_of(usage) for usage in self._run.used_by(self._test))

    def may_meet(self, accounting: Accounting) -> set[str]:
        """The watched run ends once any edited function has run, so it doesn't show that the others never do."""
        return accounting.met_by(self._test, counts_every_function=True)

    def _recipe_of(self, reference: Reference, accounting: Accounting, today: Recipe) -> Recipe:
        used = self.packages().installed
        pins = self._codebase.pins(accounting.diff)
        if isinstance(reference, AtCommit):
            return self._recipe_at_a_commit(reference, accounting.diff, today, used, pins)
        return self._recipe_as_recorded(reference.record, accounting.diff, today, used, pins)

    def _recipe_at_a_commit(
        self, reference: AtCommit, diff: Diff, today: Recipe, used: Mapping[str, Installed], pins: Pins
    ) -> Recipe:
        codebase = self._codebase
        recipe = _as_the_commit_asks(reference.version, pins, today, used, reference.record)
        # Each export may have other bytes, and `build` says what the old version's model is.
        if codebase.build_command and not diff.in_substance:
            assert recipe.code is not None and today.code is not None
            recipe = replace(recipe, code=replace(recipe.code, models=today.code.models))
        return target.as_configured(recipe, reference.case, self._case, codebase.machine.builds, codebase.models.root)

    def _recipe_as_recorded(
        self, record: Record, diff: Diff, today: Recipe, used: Mapping[str, Installed], pins: Pins
    ) -> Recipe:
        assert today.code is not None and today.python is not None
        pins_if_edited = pins if diff.files else None
        recipe = target.recipe_in(record, today, self._case, self._machine, self._codebase.models.root)
        code = _code_as_recorded(today.code, used, record, self._machine, pins_if_edited)

        needs_the_runtime = today.code.imports_onnxruntime
        if code.imports_onnxruntime and not needs_the_runtime:  # an edit may have dropped the import
            needs_the_runtime = bool(diff.in_substance)

        return replace(
            recipe,
            code=code,
            python=_python_as_recorded(today.python, record, self._machine, pins_if_edited),
            runtime=recipe.runtime if needs_the_runtime else today.runtime,
        )

    @property
    def _runs_otherwise_when_timed(self) -> bool:
        """The watched run makes its calls one after another, and too few for a percentile."""
        rules = self._case.rules
        is_paced = "rate" in self._case.options or "idle" in self._case.options
        if is_paced or rules.callers:
            return True
        return not rules.watched.isdisjoint(_UNDER_LOAD)

    def _doubts(
        self, reference: Reference, accounting: Accounting, old: Recipe, today: CodeRecord, with_earlier_tests: bool
    ) -> list[Doubt]:
        """Its built parts that the reference may have had otherwise."""
        assert old.code is not None and old.python is not None
        parts = self._built_parts(with_earlier_tests)
        if not parts:
            return []

        sources = Sources(self._codebase, self._run, accounting, self._run.used_by(self._test, with_earlier_tests))
        # These are put back as they were, from where old models are kept.
        replaced = {loaded.name for loaded in old.code.models_not_in(today)}
        parts = {part for part in parts if part.label not in replaced}

        if reference.recorded_parts is not None:
            return list(doubts_about(self._codebase, parts, sources, reference.recorded_parts, old.python))
        # A commit of a history has no baselines to ask. Only what can be built again counts there.
        doubts = doubts_about(self._codebase, parts, sources, lambda: (), old.python)
        return [doubt for doubt in doubts if doubt.needs_compiling]

    def _may_be_built(self, accounting: Accounting, with_earlier_tests: bool) -> tuple[str, ...]:
        """The paths that it uses, and that the setting `build` may make. Empty if that needn't run.

        `build` may read any file, and what it makes is outside git.
        """
        if not (self._codebase.build_command and accounting.diff.in_substance):
            return ()
        installed = {
            part.path
            for part in self._built_parts(with_earlier_tests)
            if part.project is not None or accounting.copies.name_of(part.path)
        }
        return tuple(sorted(installed | self._used_outside_git(with_earlier_tests)))

    def changes_in(self, names: Collection[str], of_the_test: Collection[str]) -> list[Change]:
        """One change for those of the files that are the code's, and one for the test's."""
        code_files = sorted(self._work_tree.from_root(name) for name in names if name not in of_the_test)
        test_files = sorted(self._work_tree.from_root(name) for name in names if name in of_the_test)

        changes: list[Change] = []
        if code_files:
            changes.append(CodeChanged(tuple(code_files)))
        if test_files:
            changes.append(TestChanged(tuple(test_files)))
        return changes

    def _caches(self, accounting: Accounting, with_earlier_tests: bool) -> set[str]:
        """The caches that it reads. It didn't run the code that made them, so any change may be in that code."""
        if not accounting.diff.in_substance:
            return set()
        usages = self._run.used_by(self._test, with_earlier_tests)
        caches = set().union(*map(self._run.surroundings.caches_of, usages))
        return {model_name(Path(path), self._work_tree.root) for path in caches}

    def _changes_in_the_recipe(
        self, old: Recipe, today: Recipe, reference: Reference, with_earlier_tests: bool
    ) -> Iterator[Change]:
        """Without those of packages and models that only other tests use."""
        used = self.packages(with_earlier_tests)
        used_models = {model.digest for model in self.models(with_earlier_tests)}
        recorded = _code_of_the_baseline(reference)

        def is_only_for_other_tests(change: Change) -> bool:
            match change:
                case LoadedModelsChanged(_, new):
                    return used_models.isdisjoint(loaded.model.digest for loaded in new)
                case RuntimeChanged():
                    return today.code is not None and today.code.imports_onnxruntime and not used.imports_onnxruntime
                case PackageChanged(name) if name not in used.installed and packages.installed_version(name):
                    was_imported_directly = recorded is not None and name in recorded.direct_packages
                    return not was_imported_directly
            return False

        for change in changes_between(old, today):
            if is_only_for_other_tests(change):
                continue
            match change:
                # The old one was installed from an address, such as a commit of a repository.
                case PackageChanged(name, str(was)) if was.startswith("@") and name in used.installed:
                    package = used.installed[name]
                    yield PackageChanged(name, _in_short(was), package.commit[:9] or package.version)
                case _:
                    yield change


def _code_of_the_baseline(reference: Reference) -> CodeRecord | None:
    """None for a commit, even if that has a baseline."""
    return reference.record.recipe.code if isinstance(reference, Recorded) else None


def _in_short(address: str) -> str:
    """Its commit, its tag or its file."""
    last = re.split("[@/]", address.partition("#")[0])[-1]
    return last[:9] if re.fullmatch("[0-9a-f]{10,}", last) else last


def _wanted(version: Version, old: Recipe, today: Recipe, reference: Reference) -> Wanted:
    """The Python, packages and models that the old recipe has otherwise than today."""
    assert old.code and old.python and today.code
    differing = {name: form for name, form in old.code.packages.items() if packages.installed_version(name) != form}
    recorded = _code_of_the_baseline(reference)
    recorded_packages = recorded.packages if recorded else {}
    must_install_the_runtime = old.python != today.python and old.code.imports_onnxruntime

    return Wanted(
        version=version,
        python=old.python,
        runtime=old.runtime if must_install_the_runtime else None,
        packages=tuple(sorted(differing.items())),
        direct_packages=tuple(sorted(differing.keys() & old.code.direct_packages)),
        from_a_baseline=tuple(sorted(differing.items() & recorded_packages.items())),
        old_models=old.code.models_not_in(today.code),
        new_models=tuple(sorted(loaded.model.digest for loaded in today.code.models_not_in(old.code))),
    )


# The recipe of a test as a baseline has it.


def _code_as_recorded(
    today: CodeRecord, used: Mapping[str, Installed], record: Record, machine: MachineClass, pins: Pins | None
) -> CodeRecord:
    """The record's code, without the differences from today's that are no change of the project.

    `pins` is None if no file differs.
    """
    old = record.recipe.code
    assert old is not None

    if any(runtime.platform == machine.platform for runtime in record.recipe.runtimes):
        versions = dict(old.packages)
    else:
        # Each platform has packages of its own, so only those that both have can be compared.
        versions = {name: old.packages.get(name, version) for name, version in today.packages.items()}
        if pins:  # an edit may have dropped an import, and the old code still needs that package
            versions |= {name: old.packages[name] for name in old.packages.keys() & old.direct_packages}

    # A record also has what the tests before it used, and they needn't have run today.
    versions = {
        name: version
        for name, version in versions.items()
        if name in today.packages or packages.installed_version(name) != version
    }

    # A record has only a package's version, which stays the same when its commit moves.
    if pins:
        for package in used.values():
            address = pins.old_address(package)
            if address:
                versions[package.name] = address

    return replace(old, models=_old_models(old, today), packages=versions)


def _old_models(recorded: CodeRecord, today: CodeRecord) -> Sequence[LoadedModel]:
    """Those outside git. They count as changed only if today's test loads one that the record doesn't have."""
    return recorded.models if today.models_not_in(recorded) else today.models


def _python_as_recorded(python: str, record: Record, machine: MachineClass, pins: Pins | None) -> str:
    """The Python that the old code ran on here. `python` is today's.

    That a laptop and a runner have different ones is no change. So it takes this machine class's own record, or an
    edit to the version that the project names.
    """
    if python in record.pythons:
        return python
    entry = record.entry_for(machine)
    if entry:
        return entry.python or python
    if pins:
        return pins.python_instead_of(python, record.pythons) or python
    return python


# The recipe of a test as a commit's own files tell it.


def _as_the_commit_asks(
    version: Version, pins: Pins, today: Recipe, used: Mapping[str, Installed], record: Record | None
) -> Recipe:
    """As today's, but for what that commit asks for otherwise. `record` is its baseline. Raises Unobtainable."""
    assert today.code is not None and today.python is not None
    recorded = record.recipe.code if record else None
    versions = _packages_at(pins, used, recorded)
    runtime = runtime_at(today.runtime, pins, record) if today.code.imports_onnxruntime else today.runtime

    if version.release:  # a step in the history of one package
        name, release = version.release
        if packages.is_a_runtime(name):
            runtime = replace(runtime, distribution=name, version=release, build=None)
        else:
            versions[name] = release

    python = pins.python_instead_of(today.python, record.pythons if record else set()) or today.python
    models = _old_models(recorded, today.code) if recorded else today.code.models
    code = replace(today.code, models=models, packages=versions, model_bytes=0)
    return replace(today, code=code, runtime=runtime, python=python)


def _packages_at(pins: Pins, used: Mapping[str, Installed], recorded: CodeRecord | None) -> dict[str, str]:
    """The version or the address of each package that the test would use at that commit."""
    versions = {}
    for name, package in used.items():
        recorded_version = recorded.packages.get(name) if recorded else None
        old_form = pins.old_address(package) or pins.old_release(package, recorded_version)
        if old_form:
            versions[name] = old_form
        elif not pins.is_newly_required(name):
            versions[name] = package.version

    # Code may have tried to import what is no longer required, and gone another way without it.
    return versions | packages.dropped_since(pins)


def runtime_at(today: RuntimeRecord, pins: Pins, record: Record | None = None) -> RuntimeRecord:
    """The release that another commit asks for. Raises PackageNotFound."""
    if today.build:
        return today
    recorded_runtimes = record.recipe.runtimes if record else ()
    recorded_version = next((runtime.version for runtime in recorded_runtimes if runtime.wheel == today.wheel), None)
    version = pins.old_release(Installed(today.distribution, today.version), recorded_version)
    return replace(today, version=version or today.version)
