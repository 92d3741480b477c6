"""One test at other versions of the project: which test runs on which code, and with which settings."""

import contextlib
import functools
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain import errors
from pytest_ortperf.domain.causes import Explanation, Question
from pytest_ortperf.domain.changes import Change, Recipe, changes_the_work
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import NotKeptApart, RunError, Unobtainable, WorkerError
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import MachineClass
from pytest_ortperf.measure.sides import try_once
from pytest_ortperf.measure.subjects import Subject, lease
from pytest_ortperf.targets import target
from pytest_ortperf.targets.code.built_parts import BuiltPart, built_parts_of
from pytest_ortperf.targets.code.changed_files import Accounting
from pytest_ortperf.targets.code.changed_packages import UsedPackages
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.old_version import BY_RELATIVE_PATHS, OtherVersion, Wanted
from pytest_ortperf.targets.code.process import TestEnded
from pytest_ortperf.targets.code.pytest_runs import TestName
from pytest_ortperf.targets.code.subject import CodeSubject, ComparedPlace, SharedProcess, folders_of
from pytest_ortperf.targets.code.usage import Reads, Usage
from pytest_ortperf.targets.code.watched_run import WatchedRun
from pytest_ortperf.targets.target import AtCommit, Recorded, Reference
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import Files

# Another process may open one of today's files by chance, but hardly in so many tries.
_TRIES_TO_SEE_NO_READ = 3


class Comparisons:
    """What the tests of one watched run share: their accounting for each version, and those versions made ready."""

    def __init__(self, codebase: Codebase, subject: CodeSubject, run: WatchedRun) -> None:
        """`subject` says how the tests are run."""
        self.codebase = codebase
        self.subject = subject
        self.run = run
        self.compared_place = ComparedPlace(codebase.work_tree)
        self.to_be_measured: list[TestName] = []
        self.accounting = functools.cache(self._accounting)
        self.packages_in = functools.cache(self._packages_in)
        self.built_parts_in = functools.cache(self._built_parts_in)
        self._versions: dict[tuple[str, Accounting | None], OtherVersion] = {}
        self._failures: dict[tuple[Hashable, TestName], WorkerError | None] = {}

    def _accounting(self, version: Version) -> Accounting:
        """Raises CodeNotFound."""
        return Accounting(self.codebase, self.run, version, self.codebase.ini_file(self.subject.invocation))

    def _packages_in(self, usage: Usage) -> UsedPackages:
        return self.codebase.distributions.used(usage.modules, usage.direct_modules, self.run.copies)

    def _built_parts_in(self, usage: Usage) -> list[BuiltPart]:
        return list(built_parts_of(self.codebase, self.run, usage))

    def at(self, wanted: Wanted, newer_than: Accounting | None = None) -> OtherVersion:
        """Raises Unobtainable."""
        key = repr(wanted), newer_than  # the record of a model has no hash
        if key not in self._versions or self._versions[key].has_lost_a_file:
            accounting = self.accounting(wanted.version)
            self._versions[key] = OtherVersion(self.codebase, self.run, accounting, wanted, newer_than)
        return self._versions[key]

    def failure_of(self, subject: CodeSubject) -> WorkerError | None:
        """How a test fails there, if it does. The others will be asked about too, so one process tries them all."""
        kind, others = subject.kind_of_process, self.to_be_measured
        is_the_first = all(tried != kind for tried, _ in self._failures)
        if subject.test in others and len(others) > 1 and is_the_first:
            # What one test can't be compared for, its own case will say.
            with contextlib.suppress(Unobtainable), contextlib.closing(SharedProcess(others)) as shared:
                for test in others:
                    error = self.try_once(replace(subject, test=test, shared=shared))
                    # Any other failure may be an earlier test's doing.
                    if error is None or (isinstance(error, TestEnded) and error.is_before_any_test):
                        self._failures[kind, test] = error
                    elif shared.process is None or shared.process.closed:
                        break
        if (kind, subject.test) not in self._failures:
            self._failures[kind, subject.test] = self.try_once(subject)
        return self._failures[kind, subject.test]

    def try_once(self, subject: CodeSubject) -> WorkerError | None:
        try:
            try_once(self.codebase.machine, subject)
        except WorkerError as error:
            return error
        return None


class OldSides:
    """Of one test.

    Where only the code has changed, or only the test, the old version runs its own test. Where both have, one of the
    two tests also runs on both versions of the code, so that a smaller input hides no slowdown.
    """

    def __init__(self, comparisons: Comparisons, case: Case, subject: CodeSubject, recipe: Recipe) -> None:
        """`subject` and `recipe` are today's."""
        self._comparisons = comparisons
        self._codebase = comparisons.codebase
        self._run = comparisons.run
        self._case = case
        self._subject = subject
        self._recipe = recipe
        self.old: OtherVersion | None = None
        """Set once the old sides have been found."""
        self.has_no_old_test = False
        self.notes: list[Note] = []

    def find(
        self, reference: Reference, recipe: Recipe, wanted: Wanted, changes: Sequence[Change], of_the_test: set[str]
    ) -> Mapping[Against, Subject | Unobtainable]:
        """`recipe` is the reference's. `of_the_test` are the test's own changed files. Raises Unobtainable."""
        self._check_nothing_is_lost()
        failure_of, base = self._comparisons.failure_of, self.configured_as(reference, recipe)
        old = self.old = self._comparisons.at(wanted)
        new = self._todays_version(old)
        opposite = self._todays_side(new)
        old_test = replace(old.subject(base), opposite=opposite, test=self._name_in(reference))
        # A package that the old code only tries to import must not be found. One that it needs was merely undeclared.
        hiding = replace(old_test, hidden=self._gained_modules(reference, recipe))
        if hiding.hidden and not failure_of(hiding):
            old_test = hiding
        todays_test = self.tests_of(new, old, of_the_test)
        if any(map(changes_the_work, changes)) and self._lacks_the_test(old, old_test):
            self.has_no_old_test = True
            self.notes.append(Note("The old commit doesn't have this test, so today's test ran on the old code."))
            # It has never been gated, so no baseline can have its built parts.
            old = self.old = self._comparisons.at(wanted._replace(doubts=tuple(old.built.by_backend)))
            return {Against.OLD_SIDE: replace(old.subject(base, others_files=todays_test), opposite=opposite)}
        self._run_once_alone(old, old_test, opposite)
        if len(set(map(changes_the_work, changes))) < 2:
            return {Against.OLD_SIDE: old_test}

        options = target.with_todays_work(old_test.options, self._case)
        new_test = replace(old.subject(base, others_files=todays_test), opposite=opposite, options=options)
        error = failure_of(new_test)
        if error is None:
            return {Against.OLD_SIDE: old_test, Against.SAME_WORK: new_test}
        on_new_code = new.subject(self._subject, is_the_newer=True, others_files=self.tests_of(old, new, of_the_test))
        on_new_code = replace(on_new_code, test=old_test.test)
        if not (error.was_stopped or failure_of(on_new_code)):
            self.notes.append(
                Note(f"The new test doesn't run on the old code ({error}), so the old test ran on both versions.")
            )
            same_work = replace(old_test, options=options, opposite=on_new_code)
            return {Against.OLD_SIDE: old_test, Against.SAME_WORK: same_work}
        if not old.accounting.is_surely_test_and_code(self._subject.test, of_the_test) and old_test.options == options:
            return {Against.OLD_SIDE: old_test}
        what = "the test has changed, and neither version of it runs on both versions of the code"
        return {Against.OLD_SIDE: old_test, Against.SAME_WORK: errors.old_side_fault(error, what)}

    def _check_nothing_is_lost(self) -> None:
        around, work_tree = self._run.surroundings, self._codebase.work_tree
        used = {path for usage in self._run.used_by(self._subject.test) for path in usage.opened}
        for path in sorted(around.lost & used):
            name = work_tree.trees.in_today(path)
            if name is None or self._run.status.is_outside_git(name):
                raise NotKeptApart(
                    f"today's test changed {work_tree.from_root(name) if name else path} through native code or "
                    "another program, so the old version can't get it as it was",
                    "Have the test work on a copy, as in tmp_path.",
                )

    def _todays_version(self, old: OtherVersion) -> OtherVersion:
        assert self._recipe.python is not None
        has_stale_copies = bool(old.accounting.copies.stale)
        new = self._comparisons.at(Wanted(Version(), self._recipe.python), old.accounting if has_stale_copies else None)
        new.build_like(old)
        return new

    def _todays_side(self, new: OtherVersion) -> CodeSubject:
        """In the work tree, unless what is installed, built or cached there is not of today's code."""
        around = self._run.surroundings
        has_an_old_cache = any(around.caches_of(usage) & around.made_earlier for usage in self._run.usages)
        if new.has_its_own_parts or has_an_old_cache:
            return new.subject(self._subject, is_the_newer=True)
        return replace(self._subject, place=self._comparisons.compared_place)

    def tests_of(self, owner: OtherVersion, host: OtherVersion, of_the_test: set[str]) -> Files:
        """The files with which one version's test runs on the other's code. It may need its own settings of pytest."""
        top, files = self._codebase.work_tree.top, owner.accounting.diff.files
        names = set(of_the_test)
        ini = self._codebase.ini_file(self._subject.invocation)
        if ini and ini in (*files, *host.accounting.diff.files) and files.get(ini, top) is not None:
            names.add(ini)
        return {name: files.get(name, top / name if os.path.lexists(top / name) else None) for name in names}

    def _run_once_alone(self, old: OtherVersion, old_test: CodeSubject, opposite: CodeSubject) -> None:
        """Where a side's first process isn't like its others, or must be watched by itself."""
        around, usages = self._run.surroundings, self._run.used_by(self._subject.test)
        # Python reads a module's source past our stand-ins, as for `inspect`, and finds it by the module's own path.
        met = old.accounting.met_by(self._subject.test).difference(*map(old.accounting.modules_of, usages))
        opens_them_natively = any(met & old.accounting.names(path) for usage in usages for path in usage.native)
        if opens_them_natively or any(usage.has_children for usage in usages):
            self._check_native_reads(old, old_test)
        elif any(around.caches_of(usage) or around.has_made_a_cache(usage) for usage in usages):
            self._comparisons.failure_of(old_test)  # so that no timed process is the one that fills its caches
        if opposite.trees.is_a_checkout and around.made_earlier:
            self._comparisons.failure_of(opposite)

    def _check_native_reads(self, old: OtherVersion, old_test: CodeSubject) -> None:
        """Native code, or a Python that ignores our settings, may still open today's form of a changed file."""
        diff, machine = old.accounting.diff, self._codebase.machine
        todays = {str(diff.todays(name)): name for name in diff.in_substance if name not in diff.removed}
        todays |= {path: name for path, name in old.accounting.copies.of_changed_files() if name in diff.in_substance}
        folders = {Path(path).parent for path in todays}
        old_test.place.prepare()
        read: set[str] = set()
        for _ in range(_TRIES_TO_SEE_NO_READ):
            with lease(machine.leases, old_test), Reads([*folders, *(one / "__pycache__" for one in folders)]) as reads:
                self._comparisons.try_once(old_test)
                read = todays.keys() & set(map(_source_of, reads.take().files))
            if not read:
                return
        name = self._codebase.work_tree.from_root(todays[min(read)])
        raise NotKeptApart(
            f"native code or another program of the old version opened today's {name}, at {min(read)}",
            f"{BY_RELATIVE_PATHS} Start Python with its variables, and without -I or -E.",
        )

    def _name_in(self, reference: Reference) -> TestName:
        """A record knows what a test was called before it was renamed."""
        if not (reference.record and (code := reference.record.recipe.code)):
            return self._subject.test
        path, _, name = code.test.partition("::")
        if (file := self._codebase.work_tree.from_top(path)) is None:
            raise errors.CodeNotFound(f"the baseline names {path}, which is outside the repository")
        return self._subject.test._replace(file=file, name=name)

    def _gained_modules(self, reference: Reference, old: Recipe) -> list[str]:
        """A baseline also lacks what libraries didn't happen to import then, so for it only direct imports count."""
        assert old.code is not None
        gained: set[str] = set()
        for used in map(self._comparisons.packages_in, self._run.used_by(self._subject.test)):
            modules = used.direct if isinstance(reference, Recorded) else used.modules
            gained.update(*(modules[package] for package in modules.keys() - old.code.packages.keys()))
        return sorted(gained)

    def _lacks_the_test(self, old: OtherVersion, old_test: CodeSubject) -> bool:
        if old_test.test.file in old.accounting.diff.added:
            return True
        error = self._comparisons.failure_of(old_test)
        return isinstance(error, TestEnded) and error.is_missing

    def configured_as(self, reference: Reference, recipe: Recipe) -> CodeSubject:
        """Today's subject, with that version's runtime, options and variables."""
        codebase, case, runtime = self._codebase, self._case, self._subject.runtime
        has_the_same_python = recipe.python == self._recipe.python
        if has_the_same_python:  # else onnxruntime is installed with that Python's other packages
            runtime = target.recorded_runtime(codebase.machine.builds, reference.record, recipe.runtime, runtime)
        if runtime.python != self._subject.runtime.python:
            self.notes.append(target.note_on_the_old_runtime(recipe.runtime))
        if isinstance(reference, AtCommit):
            variables: Mapping[str, str | None] = target.variables_of(reference.case, case)
        else:
            variables = target.old_side_variables(case, recipe, self._recipe, codebase.models.root)
        return replace(
            self._subject,
            runtime=runtime,
            package_folders=folders_of(runtime) if has_the_same_python else [],
            options=target.old_side_options(case, recipe),
            env=variables,
        )


def _source_of(path: str) -> str:
    """Python opens a module's compiled file in place of its source."""
    folder, name = os.path.split(path)
    if os.path.basename(folder) != "__pycache__":
        return path
    return os.path.join(os.path.dirname(folder), f"{name.partition('.')[0]}.py")


@dataclass(frozen=True)
class TwoVersions:
    """One comparison of two commits."""

    codebase: Codebase
    old: CodeSubject
    subject: CodeSubject
    old_recipe: Recipe
    recipe: Recipe
    changes: tuple[Change, ...]
    machine_class: MachineClass
    obstacle: None = None

    def old_subjects(self) -> Mapping[Against, Subject]:
        return {Against.OLD_SIDE: self.old}

    def find_inputs_that_run(self, error: RunError) -> None:
        raise error

    def check_unmodified(self) -> None:
        """Both sides run in checkouts, and a bisection records nothing."""

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        from pytest_ortperf.targets.code.why.explain import explain

        return explain(self.codebase, self.old, self.subject, question)
