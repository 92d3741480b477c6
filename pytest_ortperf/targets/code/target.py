"""A benchmark test as something that the gate times: today's side, and the old one."""

import contextlib
import functools
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from pytest_ortperf.config import providers
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.options import TEXT_SIZES
from pytest_ortperf.domain import errors, notes
from pytest_ortperf.domain.changes import Recipe, TestChanged, changes_between, changes_in_code, changes_the_work
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import OrtperfError, RunError, Unobtainable, UsageError, WorkerError
from pytest_ortperf.domain.evidence import Run
from pytest_ortperf.domain.explanations import Explanation, Question
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import FeedShapes, MachineClass, Record, WorkloadRecord
from pytest_ortperf.environments import advice, hardware
from pytest_ortperf.environments.sessions import gpu_for
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.sides import try_once
from pytest_ortperf.measure.subjects import Subject, thread_count
from pytest_ortperf.targets import recipes
from pytest_ortperf.targets.code import leftovers, old_recipes, traces
from pytest_ortperf.targets.code.at_version import AtVersion
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.description import Description, describe, model_name
from pytest_ortperf.targets.code.process import TestEnded
from pytest_ortperf.targets.code.runs import CodeTest
from pytest_ortperf.targets.code.subject import CodeSubject, Place, folders_of
from pytest_ortperf.targets.code.survey import Survey, take_survey
from pytest_ortperf.versions.checkout import Checkout
from pytest_ortperf.versions.version import Version
from pytest_ortperf.worker.watch.paths import name_among_packages

# The test makes its own inputs, and a change to them is a change to the test.
_WORKLOAD = WorkloadRecord({}, [], 0, hashlib.sha256().hexdigest(), feeds=[FeedShapes(1, {})])
# Beside the other side, a step is taken to hang after this many seconds plus so many times the whole test's time.
_CLASH_S, _CLASH_TIMES = 4.0, 3


@dataclass(frozen=True)
class Recorded:
    record: Record
    file: Path
    """The baseline that holds it."""


class CodeTarget:
    def __init__(
        self, codebase: Codebase, case: Case, test: CodeTest, folder: Path, compared_with: Recorded | Version | None
    ) -> None:
        """Runs the test, and raises TestEnded unless it passes. `folder` is for temporary files."""
        self._codebase, self._case, self._test, self._folder = codebase, case, test, folder
        self._recorded = compared_with if isinstance(compared_with, Recorded) else None
        self._version = compared_with if isinstance(compared_with, Version) else None
        self._was = self._recorded.record.recipe.code if self._recorded else None
        self._old: AtVersion | None = None
        self._runtime = codebase.machine.builds.get(case.runtime)

        survey, self._today = self._examine(first := self._first_subject())
        self.ending = survey.finished.ending
        was, code = self._was, self._today.code
        if was and was.untracked is not None and not changes_in_code(was, code):
            # The same code makes the same files, so what was found out about them when it was recorded still holds.
            self._today = replace(self._today, code=msgspec.structs.replace(code, inputs=was.inputs))
        elif code.inputs != (was and was.inputs) and leftovers.doubtful(codebase, survey, self._today):
            survey, self._today = leftovers.without_leftovers(codebase, survey, self._today, self._examine)
        seen, root = survey.finished.seen, Path(survey.subject.trees.moved(str(codebase.work_tree.root)))
        self.runs = [replace(survey.run, seconds=survey.seconds)]
        self.sessions_seen = seen.sessions
        self.sessions = traces.summarised(seen.sessions, lambda path: model_name(Path(path), root))
        self.subject = self._as_it_ran(survey)
        self.machine_class = hardware.machine_class(self.subject.gpu.name if self.subject.gpu else None)
        self.recipe = Recipe(
            code=self._today.code,
            python=Interpreter.todays().version,
            runtime=self._runtime.record(case.provider),
            options=recipes.fixed_options(case),
            variables=recipes.fixed_variables(case, codebase.models.root),
            workload=_WORKLOAD,
        )
        self._notes = list(traces.signs_of_state(seen.sessions, survey.run))
        self._notes += [notes.OpaqueRuntime(opaque)] if (opaque := self._today.packages.opaque) else []
        self._notes += [notes.NotADecoder(name) for name in TEXT_SIZES if name in case.options]
        if first.overrides_sessions:
            self._notes += (
                advice.ineffective_settings(case, self._runtime) if seen.sessions else [notes.NoSessionToOverride()]
            )

    def _first_subject(self) -> CodeSubject:
        case, codebase, test = self._case, self._codebase, self._test
        if (test_file := codebase.work_tree.trees.in_today(str(test.file))) is None:
            raise UsageError(
                f"{test.file} is outside the project {codebase.models.root}, so it has no old version. "
                "Run pytest from there."
            )
        may_be_replayed = self._version or (self._was and not codebase.uses_the_same(self._was))
        return CodeSubject(
            runtime=self._runtime,
            provider=case.provider,
            threads=thread_count(case.threads),
            options=case.options,
            env=case.env,
            timeout_s=case.rules.timeout,
            gpu=gpu_for(codebase.machine.gpus, case.provider, case.options, case.env),
            invocation=test.invocation,
            test_file=test_file,
            test_name=test.name,
            place=Place(codebase.work_tree.trees),
            folder=self._folder,
            originals=self._folder / "originals" if may_be_replayed else None,
            overrides_provider=case.sets_provider,
            overrides_threads=case.sets_threads,
            package_folders=folders_of(self._runtime),
            copied=codebase.packages.copied,
            is_traced=True,
        )

    def _examine(self, subject: CodeSubject) -> tuple[Survey, Description]:
        codebase, work_tree = self._codebase, self._codebase.work_tree
        survey = take_survey(codebase.machine, subject, Needs.of(self._case.rules), work_tree, work_tree.status())
        return survey, describe(codebase, self._test, survey, self._was)

    def _as_it_ran(self, survey: Survey) -> CodeSubject:
        """Code that chooses an accelerator for itself needs that device, and its kind of turns."""
        clash_after_s = _CLASH_S + _CLASH_TIMES * survey.seconds
        subject = replace(survey.subject, is_traced=False, originals=None, clash_after_s=clash_after_s)
        if not subject.overrides_provider:
            got = _first_accelerator([one.provider for one in self.sessions])
            # A GPU that it asked for and didn't get is still part of the machine, whose stored times must apply.
            asked = _first_accelerator([got.full_name, *(name for one in self.sessions for name in one.requested)])
            subject = replace(
                subject, provider=got, gpu=gpu_for(self._codebase.machine.gpus, asked, {}, self._case.env)
            )
        subject.finished[:] = [survey.finished]
        return subject

    @property
    def notes(self) -> Sequence[Note]:
        return [*self._notes, *(self._old.notes if self._old else ())]

    def recipe_in(self, record: Record) -> Recipe:
        codebase, machine_class = self._codebase, self.machine_class
        recipe = recipes.recipe_in(record, self.recipe, self._case, machine_class, codebase.models.root)
        code = old_recipes.as_recorded(codebase, self._today, record, machine_class)
        return msgspec.structs.replace(
            recipe,
            code=code,
            python=old_recipes.python_of(codebase, Interpreter.todays().version, record, machine_class),
            runtime=recipe.runtime
            if code.imports_onnxruntime or self._today.code.imports_onnxruntime
            else self.recipe.runtime,
        )

    def recipe_at(self, version: Version) -> Recipe:
        """Raises Unobtainable."""
        return old_recipes.at(version, self._codebase, self._today, self.recipe)

    @functools.cached_property
    def old_recipe(self) -> Recipe | None:
        if self._recorded:
            return self.recipe_in(self._recorded.record)
        with contextlib.suppress(Unobtainable):  # `old_subjects` raises it again
            return self.recipe_at(self._version) if self._version else None
        return self.recipe

    def old_subjects(self) -> Mapping[Against, Subject | Unobtainable]:
        return self._old_subjects

    @functools.cached_property
    def _old_subjects(self) -> Mapping[Against, Subject | Unobtainable]:
        """They are made once, since a checkout remembers what each has turned out to need."""
        codebase, recipe = self._codebase, self.recipe_at(self._version) if self._version else self.old_recipe
        assert recipe is not None and recipe.code is not None
        version = self._version or Version()
        if self._recorded:
            version = codebase.versions.as_recorded(recipe.code, self._today.code, self._recorded.file)
        old = self._old = self._at(version, recipe, is_recorded=self._recorded is not None)
        new = self._at(Version(), self.recipe)
        new.build_like(old)
        opposite = new.subject(codebase.new_checkout) if new.built.by_backend or new.built.files else None

        old_test = replace(old.subject(codebase.old_checkout), opposite=opposite)
        new_test = replace(old.subject(codebase.old_checkout, test_of=new), opposite=opposite)
        changes = changes_between(recipe, self.recipe)
        if any(map(changes_the_work, changes)) and self._version and self._lacks_the_test(old, old_test):
            self._notes.append(notes.NoOldTest())
            return {Against.OLD_SIDE: new_test}
        if self._today.made:
            self._failure_of(old_test)  # so that no timed process is the one that fills its caches
        if len(set(map(changes_the_work, changes))) < 2:
            return {Against.OLD_SIDE: old_test}

        # The test and the code have both changed, so one of the two tests must also run on both versions.
        new_test = replace(new_test, options=recipes.with_todays_work(old_test.options, self._case))
        if (error := self._failure_of(new_test)) is None:
            return {Against.OLD_SIDE: old_test, Against.SAME_WORK: new_test}
        on_new_code = new.subject(codebase.new_checkout, test_of=old)
        if not (error.was_stopped or self._failure_of(on_new_code)):
            self._notes.append(notes.OldTestOnBoth(error))
            return {
                Against.OLD_SIDE: old_test,
                Against.SAME_WORK: replace(old_test, options=new_test.options, opposite=on_new_code),
            }
        fault = errors.old_side_fault(
            error, "the test has changed, and neither version of it runs on both versions of the code"
        )
        return {Against.OLD_SIDE: old_test, Against.SAME_WORK: fault}

    def _at(self, version: Version, recipe: Recipe, is_recorded: bool = False) -> AtVersion:
        codebase, case, today = self._codebase, self._case, self._today
        record, runtime = self._recorded.record if self._recorded else None, self._runtime
        if recipe.python == self.recipe.python:  # else onnxruntime is installed with that Python's other packages
            runtime = recipes.recorded_runtime(codebase.machine.builds, record, recipe.runtime, self._runtime)
        if runtime.python != self._runtime.python:
            self._notes.append(notes.OldRuntimeUsed(recipe.runtime))
        base = replace(
            self.subject,
            runtime=runtime,
            package_folders=folders_of(runtime) if recipe.python == self.recipe.python else [],
            options=recipes.old_side_options(case, recipe),
            env=recipes.old_side_variables(case, recipe, self.recipe, codebase.models.root),
        )
        copies = {name: self._folder / "originals" / name for name in today.use.changed.intersection(today.inputs)}
        originals = {name: path for name, path in copies.items() if path.is_file() and version != Version()}
        return AtVersion(codebase, today, base, version, recipe, is_recorded, originals)

    def _failure_of(self, subject: CodeSubject) -> WorkerError | None:
        while True:  # which ends, since a checkout is whole after a few rounds
            try:
                with contextlib.suppress(errors.CheckoutCompleted):
                    try_once(self._codebase.machine, subject)
                    return None
            except WorkerError as error:
                return error

    def _lacks_the_test(self, old: AtVersion, subject: CodeSubject) -> bool:
        error = self._failure_of(subject) if old.has_the_test else None
        return not old.has_the_test or (
            isinstance(error, TestEnded) and error.ending is not None and error.ending.is_missing
        )

    def between(self, older: Version, newer: Version) -> "TwoVersions":
        """For a bisection. Raises Unobtainable."""
        old, new = (self._at(version, self.recipe_at(version)) for version in (older, newer))
        old.build_like(new)
        new.build_like(old)
        checkouts = self._codebase.old_checkout, self._codebase.new_checkout
        (old_subject, old_recipe), (subject, recipe) = map(self._with_todays_test, (old, new), checkouts)
        return TwoVersions(self._codebase, old_subject, subject, old_recipe, recipe, self.machine_class)

    def _with_todays_test(self, version: AtVersion, checkout: Checkout) -> tuple[CodeSubject, Recipe]:
        """So that every version does the same work. If today's test fails there, with its own."""
        recipe, today = version.recipe, self._today.code
        assert recipe.code is not None
        if any(isinstance(change, TestChanged) for change in changes_between(recipe, self.recipe)):
            subject = version.subject(checkout, test_of=self._at(Version(), self.recipe))
            if self._failure_of(subject) is None:
                todays = {name: digest for name, digest in today.files.items() if name in today.test_files}
                code = msgspec.structs.replace(recipe.code, files=recipe.code.files | todays)
                return subject, msgspec.structs.replace(recipe, code=code)
        return version.subject(checkout), recipe

    def find_inputs_that_run(self, error: RunError) -> None:
        raise error

    def check_unmodified(self) -> None:
        if self._old and self._old.has_lost_a_file:
            raise errors.CacheRemoved
        work_tree, today = self._codebase.work_tree, self._today
        names = {work_tree.from_top(path): digest for path, digest in today.code.files.items()}
        is_edited = any(work_tree.digest(name) != one for name, one in names.items() if name not in today.use.updated)
        if is_edited or any(model.has_changed() for model in today.models_outside_git):
            raise OrtperfError("The code changed while it was being measured. Run again once it is saved.")

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        from pytest_ortperf.targets.code.why.explain import explain

        new = old.opposite if old and old.opposite else self.subject
        assert isinstance(new, CodeSubject) and (old is None or isinstance(old, CodeSubject))
        return explain(self._codebase, old, new, question)

    def gaps(self, compared: Collection[str]) -> Sequence[Note]:
        """None are looked for: the test decides what runs."""
        return []

    def keep(self) -> Sequence[Note]:
        # A package's model comes with the package, on any machine.
        models = [one for one in self._today.models_outside_git if not name_among_packages(str(one.path))]
        return [
            *self._codebase.keep(self._today.code),
            *(note for one in models for note in self._codebase.models.keep(one)),
        ]

    def keep_for_a_report(self) -> None:
        for model in self._today.models_outside_git:
            self._codebase.models.keep_for_a_report(model)


@dataclass(frozen=True)
class TwoVersions:
    """One comparison of a bisection."""

    codebase: Codebase
    old: CodeSubject
    subject: CodeSubject
    old_recipe: Recipe
    recipe: Recipe
    machine_class: MachineClass
    runs: Sequence[Run] = ()

    def recipe_in(self, record: Record) -> Recipe:
        raise AssertionError("Versions are compared without a baseline.")

    def old_subjects(self) -> Mapping[Against, Subject]:
        return {Against.OLD_SIDE: self.old}

    def find_inputs_that_run(self, error: RunError) -> None:
        raise error

    def check_unmodified(self) -> None:
        """Both sides run in checkouts, and a bisection records nothing."""

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        from pytest_ortperf.targets.code.why.explain import explain

        return explain(self.codebase, self.old, self.subject, question)


def _first_accelerator(names: Sequence[str]) -> providers.Provider:
    found = (providers.lookup(name) for name in names if name != "AzureExecutionProvider")
    return next((provider for provider in found if provider and provider.is_accelerator), providers.CPU)
