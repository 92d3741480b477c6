"""A benchmark test as something that the gate times: today's side, what has changed for it, and the old side."""

import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.config import providers
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain import errors
from pytest_ortperf.domain.causes import Explanation, Question
from pytest_ortperf.domain.changes import Change, CodeChanged, Recipe, TestChanged, changes_between, changes_the_work
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import OrtperfError, RunError, Unobtainable, UsageError
from pytest_ortperf.domain.evidence import Evidence
from pytest_ortperf.domain.notes import Note, NoteKind
from pytest_ortperf.domain.records import FeedShapes, WorkloadRecord
from pytest_ortperf.domain.text import listed
from pytest_ortperf.environments import builds
from pytest_ortperf.environments.providers import gpu_for, ineffective_settings
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets import target
from pytest_ortperf.targets.code.changes import Difference, TestAndVersions
from pytest_ortperf.targets.code.codebase import Codebase, model_name
from pytest_ortperf.targets.code.data_files import repository_in_a_hub_cache
from pytest_ortperf.targets.code.old_sides import Comparisons, OldSides, TwoVersions
from pytest_ortperf.targets.code.old_version import OtherVersion, Wanted
from pytest_ortperf.targets.code.pytest_runs import CodeTest, TestName
from pytest_ortperf.targets.code.subject import CodeSubject, model_bytes, signs_of_state, summarised
from pytest_ortperf.targets.code.undoing import Undoing
from pytest_ortperf.targets.code.watched_run import Passed
from pytest_ortperf.targets.target import AtCommit, Recorded, Reference
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import Files
from pytest_ortperf.worker.watch.paths import name_among_packages

# The test makes its own inputs, and a change to them is a change to the test.
_WORKLOAD = WorkloadRecord({}, [], 0, hashlib.sha256().hexdigest(), feeds=[FeedShapes(1, {})])
# Beside the other side, a step is taken to hang after this many seconds plus so many times the whole test's time.
_CLASH_S = 4.0
_CLASH_TIMES = 3
# An edited function that runs only now and then must run so often in each process, to show that it recurs.
_TIMES_MET = 3
_NO_SESSION = Note(
    "The test built no InferenceSession in Python, so its provider, threads and options changed nothing."
)


class CodeTarget:
    """One test that has passed in a watched run. Making it runs nothing.

    1. As it is made, it describes today's side from what the watched run showed: `subject` and `recipe`.
    2. When first asked for `changes`, `old_recipe` or `obstacle`, it works out how the reference differs for this
       test. `TestAndVersions` does that.
    3. When first asked for `old_subjects`, it has `OldSides` make the old version ready. That may install packages,
       build, and run the test there.
    4. After the measuring, `check_unmodified` makes sure that the code is still what was described. `keep` saves what
       a later run needs to replay it.

    Its state:

    - `reference` is the baseline or the commit that it is compared with. None if there is neither.
    - `ending` is how the test ended in the watched run, and `runs` has its times there, if it was timed.
    - `sessions_seen` are the sessions that it built or ran there. `sessions` sums them up for the report.
    - `_comparisons` is shared with the other tests of the watched run, so that each version is made ready once.
    - `_code` is the part of `recipe` that describes the test's files, packages and models.
    - `_old_subjects` is None until step 3.
    """

    def __init__(
        self, comparisons: Comparisons, case: Case, test: CodeTest, reference: Reference | None = None
    ) -> None:
        codebase = comparisons.codebase
        self._codebase = codebase
        self._comparisons = comparisons
        self._run = comparisons.run
        self._case = case
        self._test = test
        self._name = name_of(test, codebase)
        self.reference = reference

        passed = self._run.passed[self._name]
        logged = passed.finished.logged
        self.ending = passed.finished.ending
        self.sessions_seen = logged.sessions
        self.sessions = summarised(logged.sessions, lambda path: model_name(Path(path), codebase.work_tree.root))
        self.subject = self._as_it_ran(passed)
        # The watched run didn't hold or read a GPU that the code picked by itself.
        watched = comparisons.subject
        was_timed_rightly = (self.subject.gpu, self.subject.runs_on_a_device) == (watched.gpu, watched.runs_on_a_device)
        self.runs = [replace(passed.run, seconds=passed.seconds)] if passed.run and was_timed_rightly else []
        self.machine_class = builds.machine_class(self.subject.gpu.name if self.subject.gpu else None)

        self._versions = TestAndVersions(comparisons, case, self._name, self.machine_class)
        self._code = self._versions.todays_record(test, model_bytes(logged) or 0)
        self.recipe = Recipe(
            code=self._code,
            python=Interpreter.todays().version,
            runtime=self.subject.runtime.record(case.provider),
            options=target.fixed_options(case),
            variables=target.fixed_variables(case, codebase.models.root),
            workload=_WORKLOAD,
        )

        self._old_sides = OldSides(comparisons, case, self.subject, self.recipe)
        self._old_subjects: Mapping[Against, Subject | Unobtainable] | None = None
        self._notes = self._notes_on_today()

    def _as_it_ran(self, passed: Passed) -> CodeSubject:
        """Today's side, with what the watched run has shown of how the test must be timed."""
        # The first test's time includes starting the process, and perhaps this one's fixtures.
        earlier_tests = itertools.takewhile(lambda earlier: earlier is not passed, self._run.passed.values())
        seconds = passed.seconds + max((earlier.seconds for earlier in earlier_tests), default=0)
        # The number of the call by which all the edited functions that it reaches had run.
        latest_call = max((reached.call for reached in self._run.of_tests[self._name].reached), default=0)
        reaches_out = any(usage.has_children or usage.has_connected for usage in self._run.usages)

        subject = replace(
            self._comparisons.subject,
            test=self._name,
            timeout_s=self._case.rules.timeout,
            clash_after_s=_CLASH_S + _CLASH_TIMES * seconds,
            is_single_threaded=passed.is_single_threaded and self._codebase.runs_beside_others,
            loads_beside_another=not (self._run.surroundings.changed or reaches_out),
            is_called_once=passed.first_call.is_the_only,
            returns_a_stream=bool(passed.first_call.items),
            uses_an_event_loop=passed.first_call.can_block,
            least_calls=max(1, _TIMES_MET * latest_call),
        )
        subject = self._on_the_device_it_chose(subject, passed)
        subject.last_passed.finished = passed.finished
        return subject

    def _on_the_device_it_chose(self, subject: CodeSubject, passed: Passed) -> CodeSubject:
        """Code that chooses an accelerator for itself needs that device, and its kind of turns."""
        gpus = self._codebase.machine.gpus
        env = self._case.env

        if not subject.overrides_provider:
            got = _first_accelerator([session.provider for session in self.sessions])
            # A GPU that it asked for and didn't get is still part of the machine, whose stored times must apply.
            requested = [name for session in self.sessions for name in session.requested]
            asked = _first_accelerator([got.full_name, *requested])
            numbers = [session.built.options.get(f"{asked.full_name}.device_id") for session in self.sessions_seen]
            device = {f"{asked.name}.device_id": number for number in numbers if number and number.isdigit()}
            subject = replace(subject, provider=got, gpu=gpu_for(gpus, asked, device, env))

        # It may have used a GPU without a session.
        if subject.gpu is None and passed.first_call.gpu is not None:
            device = {"cuda.device_id": str(passed.first_call.gpu)}
            subject = replace(subject, gpu=gpu_for(gpus, providers.CUDA, device, env))
        return subject

    def _notes_on_today(self) -> list[Note]:
        notes = target.notes_on_text_sizes(self._case)
        opaque = self._versions.packages().opaque
        if opaque:
            notes.append(
                Note(
                    f"{listed(sorted(opaque))} carries its own onnxruntime, and is timed as a whole. "
                    "The gate can't see inside it, or set its providers, threads and options."
                )
            )
        if self._comparisons.subject.overrides_sessions:
            ineffective = ineffective_settings(self._case, self.subject.runtime)
            notes += ineffective if self.sessions_seen else [_NO_SESSION]
        return notes

    def compared_with(self, reference: Reference | None) -> "CodeTarget":
        return CodeTarget(self._comparisons, self._case, self._test, reference)

    def expect_to_be_measured(self) -> None:
        """Then it is tried on other versions together with the other tests of its watched run."""
        self._comparisons.to_be_measured.append(self._name)

    @property
    def notes(self) -> Sequence[Note]:
        notes = [*self._notes, *self._old_sides.notes]
        if self._old_sides.old:
            notes += self._old_sides.old.notes
        return notes

    def changes_since(self, reference: Reference) -> tuple[Change, ...]:
        """Raises Unobtainable."""
        return self._versions.difference(reference, self.recipe).changes

    def has_changed(self, with_earlier_tests: bool) -> bool:
        """Also true where that can't be told.

        `with_earlier_tests`, what the tests before it in the watched run used counts as its own.
        """
        if self.reference is None or self.obstacle:
            return True
        if not self.changes:
            return False
        if with_earlier_tests:
            return True
        return bool(self._versions.difference(self.reference, self.recipe, with_earlier_tests=False).changes)

    @functools.cached_property
    def _difference(self) -> Difference | Unobtainable | None:
        """How the reference differs, or why that can't be told. None if there is no reference."""
        if self.reference is None:
            return None
        try:
            return self._versions.difference(self.reference, self.recipe)
        except Unobtainable as obstacle:
            return obstacle

    @property
    def old_recipe(self) -> Recipe | None:
        if isinstance(self._difference, Difference):
            return self._difference.recipe
        return self.recipe if self.obstacle else None

    @property
    def changes(self) -> tuple[Change, ...]:
        return self._difference.changes if isinstance(self._difference, Difference) else ()

    @property
    def obstacle(self) -> Unobtainable | None:
        return self._difference if isinstance(self._difference, Unobtainable) else None

    @property
    def is_surely_the_same(self) -> bool:
        if self.reference is None or self.changes or self.obstacle:
            return False
        # Nothing says what an untracked file was like before.
        return not self._versions.untracked_files()

    def is_as(self, recorded: Recorded) -> bool:
        try:
            return not self.changes_since(recorded)
        except Unobtainable:
            return False

    def old_subjects(self) -> Mapping[Against, Subject | Unobtainable]:
        difference = self._difference
        if self._old_subjects is None or self._old_version_has_lost_a_file:
            assert self.reference is not None and isinstance(difference, Difference)
            self._old_subjects = self._old_sides.find(
                self.reference, difference.recipe, difference.wanted, difference.changes, difference.of_the_test
            )
        return self._old_subjects

    @property
    def _old_version_has_lost_a_file(self) -> bool:
        old = self._old_sides.old
        return old is not None and old.has_lost_a_file

    @property
    def is_new(self) -> bool:
        """The old version has no such test, and can't run today's."""
        if not any(map(changes_the_work, self.changes)):
            return False
        try:
            old_side = self.old_subjects()[Against.OLD_SIDE]
            assert isinstance(old_side, CodeSubject)
            if not self._old_sides.has_no_old_test:
                return False
            error = self._comparisons.failure_of(old_side)
        except Unobtainable:
            return False
        return error is not None and not error.was_stopped

    @property
    def files_that_matter(self) -> list[str]:
        """Those that differ from the old version's, and that the test meets. Empty if any commit may matter."""
        is_only_files = all(isinstance(change, CodeChanged | TestChanged) for change in self.changes)
        if is_only_files and isinstance(self._difference, Difference):
            return sorted(self._difference.met)
        return []

    def between(self, older: Version, newer: Version) -> TwoVersions:
        """The same test at two other versions, as a bisection compares them. Raises Unobtainable."""
        old = self._at(older)
        new = self._at(newer)
        old.version.build_like(new.version)
        new.version.build_like(old.version)
        old_side, old_has_todays_test = self._with_todays_test(old, is_the_newer=False)
        new_side, new_has_todays_test = self._with_todays_test(new, is_the_newer=True)

        differing = self._files_that_differ(old, new)
        of_the_test = old.difference.of_the_test | new.difference.of_the_test
        if old_has_todays_test and new_has_todays_test:
            differing -= of_the_test

        old_recipe = old.difference.recipe
        new_recipe = new.difference.recipe
        changes = (*self._versions.changes_in(differing, of_the_test), *changes_between(old_recipe, new_recipe))
        side_with = functools.partial(self._side_with, built_like=old.version, release=newer.release)
        undoing = functools.partial(
            Undoing,
            self._codebase,
            (old_side, new_side),
            differing,
            side_with,
            fills_caches=self._old_sides.fills_caches,
        )
        return TwoVersions(
            self._codebase, old_side, new_side, old_recipe, new_recipe, changes, self.machine_class, undoing
        )

    def _at(self, version: Version) -> "_Step":
        reference = AtCommit(version, self._case)
        difference = self._versions.difference(reference, self.recipe)
        return _Step(reference, difference, self._comparisons.at(difference.wanted))

    def _with_todays_test(self, step: "_Step", is_the_newer: bool) -> tuple[CodeSubject, bool]:
        """The version's side, and whether that runs today's test.

        It does if it can, so that every version does the same work. If today's test fails there, it runs its own.
        """
        base = self._old_sides.configured_as(step.reference, step.difference.recipe)
        with_its_own = step.version.subject(base, is_the_newer)
        if not any(isinstance(change, TestChanged) for change in step.difference.changes):
            return with_its_own, True

        today = self._comparisons.at(Wanted(Version(), Interpreter.todays().version))
        todays_test_files = self._old_sides.tests_of(today, step.version, step.difference.of_the_test)
        with_todays = step.version.subject(base, is_the_newer, todays_test_files)
        if self._comparisons.failure_of(with_todays):
            return with_its_own, False
        return with_todays, True

    def _files_that_differ(self, old: "_Step", new: "_Step") -> set[str]:
        """Of those that the test meets. Each version's diff is from today, so both may have the same form of a file."""
        work_tree = self._codebase.work_tree
        old_files = old.version.accounting.diff.files
        new_files = new.version.accounting.diff.files
        met = old.difference.met | new.difference.met
        edited = {name for name in met if work_tree.digest_in(old_files, name) != work_tree.digest_in(new_files, name)}
        return edited | {name for name in met if work_tree.differ_in_mode(old_files, new_files, name)}

    def find_inputs_that_run(self, error: RunError) -> None:
        raise error

    def check_unmodified(self) -> None:
        if self._old_version_has_lost_a_file:
            raise errors.CacheRemoved
        is_edited = any(self._codebase.work_tree.digest(name) != digest for name, digest in self._run.digests.items())
        if is_edited or any(model.has_changed() for model in self._versions.models()):
            raise OrtperfError("The code changed while it was being measured. Run again once it is saved.")

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        from pytest_ortperf.targets.code.why.explain import explain

        new = old.opposite if old and old.opposite else self.subject
        assert isinstance(new, CodeSubject) and (old is None or isinstance(old, CodeSubject))
        return explain(self._codebase, old, new, question)

    def undoable(self, old: Subject, changes: Sequence[Change]) -> Undoing:
        new = old.opposite or self.subject
        assert isinstance(old, CodeSubject) and isinstance(new, CodeSubject)
        assert isinstance(self._difference, Difference) and self._old_sides.old is not None
        side_with = functools.partial(self._side_with, built_like=self._old_sides.old)
        wanted = self._difference.wanted
        uses_what_is_made = bool(wanted.doubts or wanted.may_be_built) or self._versions.uses_a_cache
        return Undoing(
            self._codebase,
            (old, new),
            self._difference.met | self._versions.may_meet(self._old_sides.old.accounting),
            side_with,
            changes,
            only_those_matter=not uses_what_is_made,
            fills_caches=self._old_sides.fills_caches,
        )

    def _side_with(self, files: Files, built_like: OtherVersion, release: tuple[str, str] | None = None) -> CodeSubject:
        """A side of the version that has these files, with the packages that they pin. Raises Unobtainable."""
        step = self._at(Version("a version with some changes undone", recorded=files, release=release))
        step.version.build_like(built_like)
        sides = OldSides(self._comparisons, self._case, self.subject, self.recipe)  # whose notes aren't the case's
        return step.version.subject(sides.configured_as(step.reference, step.difference.recipe), is_the_newer=True)

    def remarks(self, evidence: Evidence) -> Sequence[Note]:
        return list(signs_of_state(self.sessions_seen, evidence.runs[0]))

    def keep(self) -> Sequence[Note]:
        notes = list(self._codebase.keep(self._code))

        untracked_modules = sorted(name for name in self._versions.untracked_files() if name.endswith(".py"))
        if untracked_modules:
            paths = listed([self._codebase.work_tree.from_root(name) for name in untracked_modules])
            notes.append(
                Note(f"git doesn't have {paths} yet. Commit that with the baseline, so that edits can be replayed.")
            )

        for model in self._versions.models():
            if name_among_packages(str(model.path)):  # it comes with its package, on any machine
                continue
            on_the_model = self._codebase.models.keep(model)
            if repository_in_a_hub_cache(str(model.path)):  # the old code downloads it for itself, on any machine
                on_the_model = [note for note in on_the_model if note.kind is not NoteKind.MODEL_OUTSIDE_GIT]
            notes += on_the_model
        return notes

    def keep_for_a_report(self) -> None:
        for model in self._versions.models():
            self._codebase.models.keep_for_a_report(model)


class _Step(NamedTuple):
    """One version among those of a history."""

    reference: AtCommit
    difference: Difference
    version: OtherVersion


def name_of(test: CodeTest, codebase: Codebase) -> TestName:
    """What finds the test in any version's tree."""
    file = codebase.work_tree.trees.in_today(str(test.file))
    if file is None:
        raise UsageError(
            f"{test.file} is outside the project {codebase.models.root}, so it has no old version. "
            "Run pytest from there."
        )
    return TestName(file, test.name, test.parameters)


def _first_accelerator(names: Sequence[str]) -> providers.Provider:
    """The CPU if there is none."""
    for name in names:
        if name == "AzureExecutionProvider":
            continue
        provider = providers.lookup(name)
        if provider and provider.is_accelerator:
            return provider
    return providers.CPU
