"""One test at other versions of the project: which test runs on which code, and with which settings.

`Comparisons` holds what the tests of one watched run share. `OldSides` uses that to make the old sides of one of them.
`TwoVersions` is a comparison in which neither side is today's.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from pytest_ortperf.targets.code.places import ComparedPlace
from pytest_ortperf.targets.code.process import TestEnded
from pytest_ortperf.targets.code.pytest_runs import TestName
from pytest_ortperf.targets.code.subject import CodeSubject, SharedProcess, folders_of
from pytest_ortperf.targets.code.undoing import Undoing
from pytest_ortperf.targets.code.usage import Reads, Usage
from pytest_ortperf.targets.code.watched_run import WatchedRun
from pytest_ortperf.targets.target import AtCommit, Recorded, Reference
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import Files

# Another process may open one of today's files by chance, but hardly in so many tries.
_TRIES_TO_SEE_NO_READ = 3


class Comparisons:
    """What the tests of one watched run share, so that nothing is worked out, installed or tried twice.

    Each of these is done when it is first asked for, and then remembered:

    - `accounting(version)` holds that version's changed files against what the tests did.
    - `packages_in(usage)` and `built_parts_in(usage)` say what one test, or the import of its module, uses.
    - `at` makes a version ready to run.
    - `failure_of` runs a test on one side, to see whether it passes there.

    Its state:

    - `subject` says how the tests are run, and `run` is their watched run.
    - `compared_place` is the work tree, for today's side beside an old one. All the tests have the same one, since only
      subjects in the same place can share a process.
    - `to_be_measured` are the tests that are known to need an old side. `failure_of` tries them together.
    - `_failures` has an entry for each kind of process and test that has been tried. It is None if the test passed.
    """

    def __init__(self, codebase: Codebase, subject: CodeSubject, run: WatchedRun) -> None:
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
        """That version, ready to run. It is made again if the cache has lost a part of it. Raises Unobtainable."""
        key = repr(wanted), newer_than  # the record of a model has no hash
        if key not in self._versions or self._versions[key].has_lost_a_file:
            accounting = self.accounting(wanted.version)
            self._versions[key] = OtherVersion(self.codebase, self.run, accounting, wanted, newer_than)
        return self._versions[key]

    def failure_of(self, subject: CodeSubject) -> WorkerError | None:
        """How the subject's test fails, if it does. Raises Unobtainable."""
        kind = subject.kind_of_process
        is_the_first_of_its_kind = all(tried != kind for tried, _ in self._failures)
        is_one_of_several = subject.test in self.to_be_measured and len(self.to_be_measured) > 1
        if is_the_first_of_its_kind and is_one_of_several:
            self._try_together(subject, self.to_be_measured)

        if (kind, subject.test) not in self._failures:
            self._failures[kind, subject.test] = self.try_once(subject)
        return self._failures[kind, subject.test]

    def _try_together(self, subject: CodeSubject, tests: Sequence[TestName]) -> None:
        """Each of these tests will be asked about, so one process tries them all."""
        kind = subject.kind_of_process
        # What one test can't be compared for, its own case will say.
        with contextlib.suppress(Unobtainable), contextlib.closing(SharedProcess(tests)) as shared:
            for test in tests:
                error = self.try_once(replace(subject, test=test, shared=shared))
                # Any other failure may be an earlier test's doing.
                is_certain = error is None or (isinstance(error, TestEnded) and error.is_before_any_test)
                if is_certain:
                    self._failures[kind, test] = error
                elif shared.process is None or shared.process.closed:
                    break

    def try_once(self, subject: CodeSubject) -> WorkerError | None:
        """Runs the test even if it has been tried before."""
        try:
            try_once(self.codebase.machine, subject)
        except WorkerError as error:
            return error
        return None


class OldSides:
    """Chooses what today's side of one test is compared with.

    A change is either one of the work, such as an edit to the test or its data, or any other, such as an edit to the
    code or a new package. Where both kinds have changed, a smaller input could hide a slowdown. So one of the two tests
    then also runs on both versions of the code:

    | what has changed | `Against.OLD_SIDE` | `Against.SAME_WORK` |
    |---|---|---|
    | only one kind | the old test on the old code | |
    | the test is new | today's test on the old code | |
    | both kinds | the old test on the old code | today's test on the old code |
    | both, and today's test fails on the old code | the same | the old test on both versions of the code |
    | both, and neither test runs on both | the same | the reason why it can't be had |

    Each old side carries its `opposite`: the form of today's side that it takes turns with.

    `find` sets its state:

    - `old` is the old version, made ready. It is None until then.
    - `has_no_old_test` is whether the test is new.
    - `notes` say what was unusual about the choice.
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
        self.has_no_old_test = False
        self.notes: list[Note] = []

    def find(
        self, reference: Reference, recipe: Recipe, wanted: Wanted, changes: Sequence[Change], of_the_test: set[str]
    ) -> Mapping[Against, Subject | Unobtainable]:
        """`recipe` is the reference's. `of_the_test` are the test's own changed files. Raises Unobtainable."""
        self._check_nothing_is_lost()
        base = self.configured_as(reference, recipe)
        old = self.old = self._comparisons.at(wanted)
        new = self._todays_version(old)
        opposite = self._todays_side(new)

        old_test = replace(old.subject(base), opposite=opposite, test=self._name_in(reference))
        old_test = self._without_gained_modules(old_test, reference, recipe)
        todays_test_files = self.tests_of(new, old, of_the_test)
        work_has_changed = any(map(changes_the_work, changes))
        more_has_changed = not all(map(changes_the_work, changes))

        if work_has_changed and self._lacks_the_test(old, old_test):
            self.has_no_old_test = True
            self.notes.append(Note("The old commit doesn't have this test, so today's test ran on the old code."))
            # It has never been gated, so no baseline can have its built parts.
            old = self.old = self._comparisons.at(wanted._replace(doubts=tuple(old.built.by_backend)))
            return {Against.OLD_SIDE: replace(old.subject(base, others_files=todays_test_files), opposite=opposite)}

        self._run_once_alone(old, old_test, opposite)
        if not (work_has_changed and more_has_changed):
            return {Against.OLD_SIDE: old_test}

        options = target.with_todays_work(old_test.options, self._case)
        new_test = replace(old.subject(base, others_files=todays_test_files), opposite=opposite, options=options)
        same_work = self._same_work(old, new, old_test, new_test, of_the_test)
        if same_work is None:
            return {Against.OLD_SIDE: old_test}
        return {Against.OLD_SIDE: old_test, Against.SAME_WORK: same_work}

    def _check_nothing_is_lost(self) -> None:
        """Raises NotKeptApart if the test uses a file that neither git nor a copy has as it was at the start."""
        work_tree = self._codebase.work_tree
        used = {path for usage in self._run.used_by(self._subject.test) for path in usage.opened}
        for path in sorted(self._run.surroundings.lost & used):
            name = work_tree.trees.in_today(path)
            if name is None or self._run.status.is_outside_git(name):
                raise NotKeptApart(
                    f"today's test changed {work_tree.from_root(name) if name else path} through native code or "
                    "another program, so the old version can't get it as it was",
                    "Have the test work on a copy, as in tmp_path.",
                )

    def configured_as(self, reference: Reference, recipe: Recipe) -> CodeSubject:
        """Today's subject, with that version's runtime, options and variables."""
        codebase = self._codebase
        case = self._case

        runtime = self._subject.runtime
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

    def _todays_version(self, old: OtherVersion) -> OtherVersion:
        """Today's code, ready to run in a checkout, and built in the same way as the old."""
        assert self._recipe.python is not None
        newer_than = old.accounting if old.accounting.copies.stale else None
        new = self._comparisons.at(Wanted(Version(), self._recipe.python), newer_than)
        new.build_like(old)
        return new

    def _todays_side(self, new: OtherVersion) -> CodeSubject:
        """In the work tree, unless what is installed, built or cached there is not of today's code."""
        surroundings = self._run.surroundings
        has_an_old_cache = any(surroundings.caches_of(usage) & surroundings.made_earlier for usage in self._run.usages)
        if new.has_its_own_parts or has_an_old_cache:
            return new.subject(self._subject, is_the_newer=True)
        return replace(self._subject, place=self._comparisons.compared_place)

    def _name_in(self, reference: Reference) -> TestName:
        """A record knows what a test was called before it was renamed."""
        code = reference.record.recipe.code if reference.record else None
        if code is None:
            return self._subject.test

        path, _, name = code.test.partition("::")
        file = self._codebase.work_tree.from_top(path)
        if file is None:
            raise errors.CodeNotFound(f"the baseline names {path}, which is outside the repository")
        return self._subject.test._replace(file=file, name=name)

    def _without_gained_modules(self, old_test: CodeSubject, reference: Reference, recipe: Recipe) -> CodeSubject:
        """A package that the old code only tries to import must not be found. One that it needs was just undeclared."""
        hiding = replace(old_test, hidden=self._gained_modules(reference, recipe))
        if hiding.hidden and not self._comparisons.failure_of(hiding):
            return hiding
        return old_test

    def _gained_modules(self, reference: Reference, old: Recipe) -> list[str]:
        """The top-level modules of the packages that today's test uses, and that the old recipe doesn't have."""
        assert old.code is not None
        gained: set[str] = set()
        for usage in self._run.used_by(self._subject.test):
            used = self._comparisons.packages_in(usage)
            # A baseline also lacks what libraries didn't happen to import then, so for it only direct imports count.
            modules_by_package = used.direct if isinstance(reference, Recorded) else used.modules
            for package, modules in modules_by_package.items():
                if package not in old.code.packages:
                    gained |= modules
        return sorted(gained)

    def tests_of(self, owner: OtherVersion, host: OtherVersion, of_the_test: set[str]) -> Files:
        """The files with which the owner's test runs on the host's code. It may need its own settings of pytest."""
        owners_diff = owner.accounting.diff
        names = set(of_the_test)
        ini_file = self._codebase.ini_file(self._subject.invocation)
        if ini_file:
            may_differ = ini_file in owners_diff.files or ini_file in host.accounting.diff.files
            if may_differ and ini_file not in owners_diff.added:
                names.add(ini_file)

        def owners_file(name: str) -> Path | None:
            if name in owners_diff.files:
                return owners_diff.files[name]
            todays = owners_diff.todays(name)
            return todays if os.path.lexists(todays) else None

        return {name: owners_file(name) for name in names}

    def _lacks_the_test(self, old: OtherVersion, old_test: CodeSubject) -> bool:
        if old_test.test.file in old.accounting.diff.added:
            return True
        error = self._comparisons.failure_of(old_test)
        return isinstance(error, TestEnded) and error.is_missing

    @property
    def fills_caches(self) -> bool:
        surroundings = self._run.surroundings
        usages = self._run.used_by(self._subject.test)
        return any(surroundings.caches_of(usage) or surroundings.has_made_a_cache(usage) for usage in usages)

    def _run_once_alone(self, old: OtherVersion, old_test: CodeSubject, opposite: CodeSubject) -> None:
        """Runs a side before it is timed, if its first process isn't like its others or must be watched by itself."""
        surroundings = self._run.surroundings
        usages = self._run.used_by(self._subject.test)
        accounting = old.accounting

        # Python reads a module's source past our stand-ins, as for `inspect`, and finds it by the module's own path.
        met = accounting.met_by(self._subject.test) - accounting.modules_in(usages)
        opens_them_natively = any(met & accounting.names(path) for usage in usages for path in usage.native)
        if opens_them_natively or any(usage.has_children for usage in usages):
            self._check_native_reads(old, old_test)
        elif self.fills_caches:
            self._comparisons.failure_of(old_test)  # so that no timed process is the one that fills its caches

        if opposite.trees.is_a_checkout and surroundings.made_earlier:
            self._comparisons.failure_of(opposite)

    def _check_native_reads(self, old: OtherVersion, old_test: CodeSubject) -> None:
        """Native code, or a Python that ignores our settings, may still open today's form of a changed file."""
        diff = old.accounting.diff
        names_by_path = {str(diff.todays(name)): name for name in diff.in_substance if name not in diff.removed}
        for path, name in old.accounting.copies.of_changed_files():
            if name in diff.in_substance:
                names_by_path[path] = name
        folders = {Path(path).parent for path in names_by_path}
        watched = [*folders, *(folder / "__pycache__" for folder in folders)]

        old_test.place.prepare()
        read: set[str] = set()
        for _ in range(_TRIES_TO_SEE_NO_READ):
            with lease(self._codebase.machine.leases, old_test), Reads(watched) as reads:
                self._comparisons.try_once(old_test)
                read = names_by_path.keys() & set(map(_source_of, reads.take().files))
            if not read:
                return

        path = min(read)
        name = self._codebase.work_tree.from_root(names_by_path[path])
        raise NotKeptApart(
            f"native code or another program of the old version opened today's {name}, at {path}",
            f"{BY_RELATIVE_PATHS} Start Python with its variables, and without -I or -E.",
        )

    def _same_work(
        self, old: OtherVersion, new: OtherVersion, old_test: CodeSubject, new_test: CodeSubject, of_the_test: set[str]
    ) -> CodeSubject | Unobtainable | None:
        """An old side that does the same work as its opposite, or why there is none.

        Both tests are given on the old code. None if it can't be had, and may not be needed.
        """
        error = self._comparisons.failure_of(new_test)
        if error is None:
            return new_test

        old_test_files = self.tests_of(old, new, of_the_test)
        old_test_on_new_code = new.subject(self._subject, is_the_newer=True, others_files=old_test_files)
        old_test_on_new_code = replace(old_test_on_new_code, test=old_test.test)
        if not error.was_stopped and not self._comparisons.failure_of(old_test_on_new_code):
            self.notes.append(
                Note(f"The new test doesn't run on the old code ({error}), so the old test ran on both versions.")
            )
            return replace(old_test, options=new_test.options, opposite=old_test_on_new_code)

        # Files that belong together may have been split between the test and the code, and so fail apart.
        has_both_kinds = old.accounting.is_surely_test_and_code(self._subject.test, of_the_test)
        if not has_both_kinds and old_test.options == new_test.options:
            return None
        what = "the test has changed, and neither version of it runs on both versions of the code"
        return errors.old_side_fault(error, what)


def _source_of(path: str) -> str:
    """Python opens a module's compiled file in place of its source."""
    folder, name = os.path.split(path)
    if os.path.basename(folder) != "__pycache__":
        return path
    return os.path.join(os.path.dirname(folder), f"{name.partition('.')[0]}.py")


@dataclass(frozen=True)
class TwoVersions:
    """One comparison of two commits, as a `Comparable`. `subject` and `recipe` are the newer one's."""

    codebase: Codebase
    old: CodeSubject
    subject: CodeSubject
    old_recipe: Recipe
    recipe: Recipe
    changes: tuple[Change, ...]
    machine_class: MachineClass
    undoing: Callable[[Sequence[Change]], Undoing]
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

    def undoable(self, old: Subject, changes: Sequence[Change]) -> Undoing:
        return self.undoing(changes)
