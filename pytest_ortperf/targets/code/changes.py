"""What one test is made of today, and what has changed for it since another version."""

import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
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
from pytest_ortperf.versions.packages import Installed, Pins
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


class TestAndVersions:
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
        """Only the test's own imports count as direct ones."""
        used = UsedPackages()
        for usage in self._run.used_by(self._test, with_earlier_tests):
            used.add(self._comparisons.packages_in(usage))
        for usage in self._run.used_by(self._test, with_earlier_tests=False):
            used.direct |= self._comparisons.packages_in(usage).direct
        return used

    def _models(self, with_earlier_tests: bool = True) -> list[ModelFiles]:
        """Those that git doesn't hold, and that the test doesn't make."""
        around, status = self._run.surroundings, self._run.status
        paths = (path for usage in self._run.used_by(self._test, with_earlier_tests) for path in usage.models)
        own = [path for path in dict.fromkeys(paths) if path not in around.made and path not in around.made_earlier]
        as_today = self._comparisons.accounting(self._codebase.head)

        def is_in_git(path: object) -> bool:
            return any(not status.is_outside_git(name) for name in as_today.names(str(path)))

        return [model for model in self._codebase.models_at(own).values() if not all(map(is_in_git, model.paths))]

    def _built_parts(self, with_earlier_tests: bool = True) -> set[BuiltPart]:
        usages = self._run.used_by(self._test, with_earlier_tests)
        return {part for usage in usages for part in self._comparisons.built_parts_in(usage)}

    def _used_outside_git(self, with_earlier_tests: bool = True) -> set[str]:
        """The files of the project that it needs, and that neither git holds nor the test makes."""
        around, status = self._run.surroundings, self._run.status
        usages = self._run.used_by(self._test, with_earlier_tests)
        used = {path for usage in usages for path in around.in_the_project & (usage.opened | usage.looked_at)}
        return {
            path
            for path in filter(os.path.isfile, used - around.made - around.made_earlier)
            if all(map(status.is_outside_git, self._work_tree.trees.names_in_today(path)))
        }

    def untracked_files(self) -> set[str]:
        """Those that it opens, and that git neither has nor ignores."""
        if not self._run.status.untracked:
            return set()
        opened = {path for usage in self._run.used_by(self._test) for path in usage.opened}
        return self._work_tree.names_of(opened & self._used_outside_git()) & self._run.status.untracked

    def todays_record(self, test: CodeTest, model_bytes: int) -> CodeRecord:
        work_tree, codebase, around = self._work_tree, self._codebase, self._run.surroundings
        accounting = self._comparisons.accounting(codebase.head)
        edited = accounting.to_run(self._test)
        parts = self._built_parts()
        if any(part.kind is not PartKind.DATA for part in parts) or (
            codebase.build_command and self._used_outside_git()
        ):
            edited |= set(accounting.diff.in_substance)
        # A tracked file that the test rewrites would never have its recorded digest again.
        edited -= work_tree.names_of(around.made | around.changed)
        # What git doesn't have may be secret, so it is neither digested nor cached.
        files: dict[str, str | None] = dict.fromkeys(self.untracked_files())
        for name in edited:
            if work_tree.is_in_git or not is_a_secret(name):
                files[name] = None if self._run.status.is_outside_git(name) else work_tree.digest(name)
        sources = Sources(codebase, self._run, accounting, self._run.used_by(self._test))
        built = {
            part.label: digest
            for part in sorted(parts, key=lambda part: part.label)
            if part.kind is not PartKind.MODEL
            and sources.may_have_any(part)
            and (digest := digest_of_part(codebase, part))
        }
        return CodeRecord(
            test=f"{work_tree.from_root(self._test.file)}::{test.name}",
            body=test.body,
            commit=codebase.head.commit,
            files={work_tree.from_root(name): files[name] for name in sorted(files) if "\n" not in name},
            models=list(map(self._as_loaded, self.models())),
            model_bytes=model_bytes,
            packages=self.packages().versions,
            direct_packages=sorted(self.packages().direct),
            imports_onnxruntime=self.packages().imports_onnxruntime,
            built=built or None,
        )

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
        met = accounting.met_by(self._test, with_earlier_tests, self._runs_otherwise_when_timed)
        accounting.check_rewritten_files(self._test)
        doubts = tuple(self._doubts(reference, accounting, recipe, with_earlier_tests))
        if any(doubt.part.kind is PartKind.BINARY for doubt in doubts):
            met |= set(filter(building.is_compiled, accounting.diff.files))
        may_be_built = self._may_be_built(accounting, with_earlier_tests)
        of_the_test = accounting.of_the_test(self._test, met) if met else set()
        changes = self.changes_in(met, of_the_test)
        if not any(isinstance(change, CodeChanged) for change in changes):
            made = {doubt.part.label for doubt in doubts if doubt.source} | self._caches(accounting, with_earlier_tests)
            if may_be_built:
                changes.append(SourcesChanged())
            elif made:
                changes.append(SourcesChanged(tuple(sorted(made))))
        changes += self._in_the_recipe(recipe, today, reference, with_earlier_tests)
        wanted = _wanted(Wanted(version, "", doubts=doubts, may_be_built=may_be_built), recipe, today, reference)
        return Difference(recipe, tuple(changes), met, of_the_test, wanted)

    @property
    def _runs_otherwise_when_timed(self) -> bool:
        """The watched run makes its calls one after another, and too few for a percentile."""
        rules, options = self._case.rules, self._case.options
        return bool(
            "rate" in options or "idle" in options or rules.callers or not rules.watched.isdisjoint(_UNDER_LOAD)
        )

    def changes_in(self, names: Collection[str], of_the_test: Collection[str]) -> list[Change]:
        changes: list[Change] = []
        if code := sorted(self._work_tree.from_root(name) for name in names if name not in of_the_test):
            changes.append(CodeChanged(tuple(code)))
        if test := sorted(self._work_tree.from_root(name) for name in names if name in of_the_test):
            changes.append(TestChanged(tuple(test)))
        return changes

    def _recipe_of(self, reference: Reference, accounting: Accounting, today: Recipe) -> Recipe:
        codebase, used, root = self._codebase, self.packages().installed, self._codebase.models.root
        pins = codebase.pins(accounting.diff)
        if isinstance(reference, AtCommit):
            recipe = at_a_commit(reference.version, pins, today, used, reference.record)
            # Each export may have other bytes, and `build` says what the old version's model is.
            if codebase.build_command and not accounting.diff.in_substance and recipe.code and today.code:
                recipe = replace(recipe, code=replace(recipe.code, models=today.code.models))
            return target.as_configured(recipe, reference.case, self._case, codebase.machine.builds, root)
        assert today.code is not None and today.python is not None
        record, pins_if_edited = reference.record, pins if accounting.diff.files else None
        recipe = target.recipe_in(record, today, self._case, self._machine, root)
        code = code_as_recorded(today.code, used, record, self._machine, pins_if_edited)
        needs_the_runtime = today.code.imports_onnxruntime or (
            code.imports_onnxruntime and accounting.diff.in_substance
        )
        return replace(
            recipe,
            code=code,
            python=python_as_recorded(today.python, record, self._machine, pins_if_edited),
            runtime=recipe.runtime if needs_the_runtime else today.runtime,
        )

    def _in_the_recipe(
        self, old: Recipe, today: Recipe, reference: Reference, with_earlier_tests: bool
    ) -> Iterator[Change]:
        """Without the packages and models that only other tests use."""
        used, models = self.packages(with_earlier_tests), {model.digest for model in self.models(with_earlier_tests)}
        recorded = reference.record.recipe.code if isinstance(reference, Recorded) else None
        for change in changes_between(old, today):
            match change:
                case LoadedModelsChanged(_, new) if models.isdisjoint(loaded.model.digest for loaded in new):
                    continue
                case RuntimeChanged() if today.code and today.code.imports_onnxruntime and not used.imports_onnxruntime:
                    continue
                case PackageChanged(name) if name not in used.installed and packages.installed_version(name):
                    if not (recorded and name in recorded.direct_packages):
                        continue
                case PackageChanged(name, was) if (was or "").startswith("@") and name in used.installed:
                    package = used.installed[name]
                    yield PackageChanged(name, _in_short(was or ""), package.commit[:9] or package.version)
                    continue
            yield change

    def _doubts(
        self, reference: Reference, accounting: Accounting, old: Recipe, with_earlier_tests: bool
    ) -> Iterator[Doubt]:
        assert old.code is not None and old.python is not None
        parts = self._built_parts(with_earlier_tests)
        if not parts:
            return
        sources = Sources(self._codebase, self._run, accounting, self._run.used_by(self._test, with_earlier_tests))
        todays_models = {model.digest for model in self.models()}
        # These are put back as they were, from where old models are kept.
        replaced = {loaded.name for loaded in old.code.models if loaded.model.digest not in todays_models}
        parts = {part for part in parts if part.label not in replaced}
        recorded = reference.recorded_parts
        for doubt in doubts_about(self._codebase, parts, sources, recorded or set, old.python):
            # Between two commits of a history, only what can be built again is.
            if recorded or (
                doubt.part.kind is PartKind.BINARY and (building.is_compiled(doubt.source) or not doubt.source)
            ):
                yield doubt

    def _may_be_built(self, accounting: Accounting, with_earlier_tests: bool) -> tuple[str, ...]:
        """The setting `build` may read any file, and what it makes is outside git."""
        if not (self._codebase.build_command and accounting.diff.in_substance):
            return ()
        parts = {
            part.path
            for part in self._built_parts(with_earlier_tests)
            if part.project is not None or accounting.copies.name_of(part.path)
        }
        return tuple(sorted(parts | self._used_outside_git(with_earlier_tests)))

    def _caches(self, accounting: Accounting, with_earlier_tests: bool) -> set[str]:
        """The test didn't run the code that made these, so any change may be in that code."""
        usages = self._run.used_by(self._test, with_earlier_tests) if accounting.diff.in_substance else []
        caches = set().union(*map(self._run.surroundings.caches_of, usages))
        return {model_name(Path(path), self._work_tree.root) for path in caches}


def _wanted(wanted: Wanted, old: Recipe, today: Recipe, reference: Reference) -> Wanted:
    """With what the two recipes have otherwise."""
    assert old.code and old.python and today.code
    differing = {name: form for name, form in old.code.packages.items() if packages.installed_version(name) != form}
    was, now = ({loaded.model.digest for loaded in code.models} for code in (old.code, today.code))
    return wanted._replace(
        python=old.python,
        runtime=old.runtime if old.python != today.python and old.code.imports_onnxruntime else None,
        packages=tuple(sorted(differing.items())),
        direct_packages=tuple(sorted(differing.keys() & old.code.direct_packages)),
        from_a_baseline=tuple(sorted(differing.items() & _recorded_packages(reference).items())),
        old_models=tuple(loaded for loaded in old.code.models if loaded.model.digest not in now),
        new_models=tuple(sorted(now - was)),
    )


def _in_short(address: str) -> str:
    """Its commit, its tag or its file."""
    last = re.split("[@/]", address.partition("#")[0])[-1]
    return last[:9] if re.fullmatch("[0-9a-f]{10,}", last) else last


def _recorded_packages(reference: Reference) -> dict[str, str]:
    code = reference.record.recipe.code if isinstance(reference, Recorded) else None
    return code.packages if code else {}


# The recipe of a test at another version: as a baseline has it, or as a commit's own files tell.


def code_as_recorded(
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
    for package in used.values() if pins else ():
        if pins and (address := pins.old_address(package)):
            versions[package.name] = address
    return replace(with_the_models_of(old, today, old), packages=versions)


def with_the_models_of(recorded: CodeRecord, today: CodeRecord, code: CodeRecord) -> CodeRecord:
    """Those outside git. They count as changed only if today's test loads one that the record doesn't have."""
    is_known = {loaded.model.digest for loaded in today.models} <= {loaded.model.digest for loaded in recorded.models}
    return replace(code, models=today.models if is_known else recorded.models)


def python_as_recorded(python: str, record: Record, machine: MachineClass, pins: Pins | None) -> str:
    """The Python that the old code ran on here. `python` is today's.

    That a laptop and a runner have different ones is no change. So it takes this kind of machine's own record, or an
    edit to the version that the project names.
    """
    if python in record.pythons:
        return python
    if entry := record.entry_for(machine):
        return entry.python or python
    return (pins and pins.python_instead_of(python, record.pythons)) or python


def runtime_at(today: RuntimeRecord, pins: Pins, record: Record | None = None) -> RuntimeRecord:
    """The release that another commit asks for. Raises PackageNotFound."""
    if today.build:
        return today
    recorded = [runtime.version for runtime in record.recipe.runtimes if runtime.wheel == today.wheel] if record else []
    version = pins.old_release(Installed(today.distribution, today.version), next(iter(recorded), None))
    return replace(today, version=version or today.version)


def at_a_commit(
    version: Version, pins: Pins, today: Recipe, used: Mapping[str, Installed], record: Record | None
) -> Recipe:
    """As today's, but for what that commit asks for otherwise. `record` is its baseline. Raises Unobtainable."""
    code, recorded = today.code, record.recipe.code if record else None
    assert code is not None and today.python is not None
    versions = {}
    for name, package in used.items():
        old_form = pins.old_address(package) or pins.old_release(
            package, recorded.packages.get(name) if recorded else None
        )
        if old_form or not pins.is_newly_required(name):
            versions[name] = old_form or package.version
    # Code may have tried to import what is no longer required, and gone another way without it.
    for name, ranges in pins.no_longer_required().items():
        if not (packages.installed_version(name) or packages.is_a_runtime(name)):
            newest = pins.newest_of(name, ranges)
            versions |= {name: newest} if newest else {}
    runtime = runtime_at(today.runtime, pins, record) if code.imports_onnxruntime else today.runtime
    if version.release and packages.is_a_runtime(version.release[0]):
        runtime = replace(runtime, distribution=version.release[0], version=version.release[1], build=None)
    elif version.release:
        versions[version.release[0]] = version.release[1]
    python = pins.python_instead_of(today.python, record.pythons if record else set()) or today.python
    code = replace(with_the_models_of(recorded or code, code, code), packages=versions, model_bytes=0)
    return replace(today, code=code, runtime=runtime, python=python)
