"""A benchmark test as something that the gate times: today's side, and finding the old one."""

import functools
import hashlib
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from pytest_ortperf.config import providers
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.options import TEXT_SIZES
from pytest_ortperf.domain import notes
from pytest_ortperf.domain.changes import Recipe, changes_between, changes_the_work
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import CacheRemoved, OrtperfError, RunError, Unobtainable, UsageError, WorkerError
from pytest_ortperf.domain.explanations import Explanation, Question
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import CodeRecord, FeedShapes, Record, WorkloadRecord
from pytest_ortperf.environments import advice, hardware
from pytest_ortperf.environments.devices import gpu_for
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.sides import try_once
from pytest_ortperf.measure.subjects import Subject, thread_count
from pytest_ortperf.targets import recipes
from pytest_ortperf.targets.code import old_packages, traces
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.description import describe, model_name
from pytest_ortperf.targets.code.old_sides import OldSides, requirements_in
from pytest_ortperf.targets.code.old_tree import OldTree
from pytest_ortperf.targets.code.process import TestEnded
from pytest_ortperf.targets.code.runs import CodeTest
from pytest_ortperf.targets.code.subject import CodeSubject, folders_of
from pytest_ortperf.targets.code.survey import take_survey
from pytest_ortperf.worker.watch.paths import name_among_packages

# The test makes its own inputs, and a change to them is a change to the test.
_WORKLOAD = WorkloadRecord({}, [], 0, hashlib.sha256().hexdigest(), feeds=[FeedShapes(1, {})])
# Beside the other side, a step is taken to hang after this many seconds plus so many times the whole test's time.
_CLASH_S, _CLASH_TIMES = 4.0, 3
_MOST_SHARED_IN_CONTEXT = 20


@dataclass(frozen=True)
class Recorded:
    record: Record
    file: Path
    """The baseline that holds it."""


@dataclass(frozen=True)
class _AtCommit:
    recipe: Recipe
    tree: OldTree


class CodeTarget:
    def __init__(
        self, codebase: Codebase, case: Case, test: CodeTest, folder: Path, compared_with: Recorded | str | None
    ) -> None:
        """Runs the test once, and raises TestEnded unless it passes.

        `folder` is for temporary files. It is compared with a baseline's record, with a commit, or with nothing.
        """
        self._codebase, self._case, self._folder = codebase, case, folder
        self._recorded = compared_with if isinstance(compared_with, Recorded) else None
        self._commit = compared_with if isinstance(compared_with, str) else None
        self._old_sides: OldSides | None = None
        machine, work_tree, root = codebase.machine, codebase.work_tree, codebase.models.root
        if work_tree.name_of(test.file) is None:
            raise UsageError(
                f"{test.file} is outside the project {root}, so it has no old version. Run pytest from there."
            )
        self._runtime = machine.builds.get(case.runtime)
        first = self._first_subject(test)
        survey = take_survey(machine, first, Needs.of(case.rules), work_tree)
        self.ending, seen = survey.finished
        self.runs = [survey.run]
        self.sessions_seen = seen.sessions
        self.sessions = traces.summarised(seen.sessions, lambda path: model_name(Path(path), root))
        self.subject = self._as_it_ran(first, survey.seconds)
        self.machine_class = hardware.machine_class(self.subject.gpu.name if self.subject.gpu else None)
        was = self._recorded.record.recipe.code if self._recorded else None
        used = codebase.packages.used(seen, work_tree.trees)
        self._today = describe(test, survey, used, work_tree, codebase.models, was.also_read if was else ())
        self.context = {name: digest[:6] for name, digest in list(self._today.shared.items())[:_MOST_SHARED_IN_CONTEXT]}
        self.recipe = Recipe(
            code=self._today.code,
            runtime=self._runtime.record(case.provider),
            options=recipes.fixed_options(case),
            variables=recipes.fixed_variables(case, root),
            workload=_WORKLOAD,
        )
        self._notes = list(traces.signs_of_state(seen.sessions, survey.run))
        self._notes += [notes.OpaqueRuntime(used.opaque)] if used.opaque else []
        self._notes += [notes.NotADecoder(name) for name in TEXT_SIZES if name in case.options]
        if first.overrides_sessions:
            self._notes += (
                advice.ineffective_settings(case, self._runtime) if seen.sessions else [notes.NoSessionToOverride()]
            )

    def _first_subject(self, test: CodeTest) -> CodeSubject:
        case, codebase = self._case, self._codebase
        return CodeSubject(
            runtime=self._runtime,
            provider=case.provider,
            threads=thread_count(case.threads),
            options=case.options,
            env=case.env,
            timeout_s=case.rules.timeout,
            gpu=gpu_for(codebase.machine.gpus, case.provider, case.options, case.env),
            invocation=test.invocation,
            test_file=test.file,
            test_name=test.name,
            trees=codebase.work_tree.trees,
            folder=self._folder,
            overrides_provider=case.sets_provider,
            overrides_threads=case.sets_threads,
            package_folders=folders_of(self._runtime),
            copied=codebase.packages.copied,
            is_traced=True,
        )

    def _as_it_ran(self, first: CodeSubject, seconds: float) -> CodeSubject:
        """Code that chooses an accelerator for itself needs that device, and its kind of turns."""
        subject = replace(first, is_traced=False, clash_after_s=_CLASH_S + _CLASH_TIMES * seconds)
        if not first.overrides_provider:
            got = _first_accelerator([one.provider for one in self.sessions])
            # A GPU that it asked for and didn't get is still part of the machine, whose stored times must apply.
            asked = _first_accelerator([got.full_name, *(name for one in self.sessions for name in one.requested)])
            subject = replace(
                subject, provider=got, gpu=gpu_for(self._codebase.machine.gpus, asked, {}, self._case.env)
            )
        subject.finished[:] = first.finished
        return subject

    @property
    def notes(self) -> Sequence[Note]:
        return [*self._notes, *(self._old_sides.notes if self._old_sides else ())]

    def recipe_in(self, record: Record) -> Recipe:
        recipe = recipes.recipe_in(record, self.recipe, self._case, self.machine_class, self._codebase.models.root)
        old, today = recipe.code, self._today.code
        assert old is not None
        if not (old.imports_onnxruntime or today.imports_onnxruntime):
            recipe = msgspec.structs.replace(recipe, runtime=self.recipe.runtime)
        if all(entry.machine_class.platform != self.machine_class.platform for entry in record.machines):
            # Each platform has packages of its own, so only those that both have can be compared.
            # An edit may have dropped an import, and the old code still needs that package.
            needed = () if self._codebase.is_as_recorded(old) else old.direct_packages
            kept = {name: old.packages[name] for name in needed if name in old.packages}
            versions = kept | {name: old.packages.get(name, version) for name, version in today.packages.items()}
            recipe = msgspec.structs.replace(recipe, code=msgspec.structs.replace(old, packages=versions))
        return recipe

    @property
    def old_recipe(self) -> Recipe | None:
        if self._recorded:
            return self.recipe_in(self._recorded.record)
        if self._commit is None:
            return None
        return self.recipe if isinstance(self._at_commit, Unobtainable) else self._at_commit.recipe

    @functools.cached_property
    def _at_commit(self) -> _AtCommit | Unobtainable:
        assert self._commit is not None
        try:
            return self._described_at(self._commit)
        except Unobtainable as obstacle:
            return obstacle

    def _described_at(self, commit: str) -> _AtCommit:
        """Nothing recorded what the old test used. So it is described by what today's uses, as the commit has that."""
        work_tree, today, runtime = self._codebase.work_tree, self._today.code, self.recipe.runtime
        tree = self._codebase.history.at_commit(commit, today, self._new_folder())
        then, now = requirements_in(tree.root, tree.top), requirements_in(work_tree.root, work_tree.top)

        def digests(names: Mapping[str, str]) -> dict[str, str]:
            return {name: one for name in names if (path := work_tree.from_top(name)) and (one := tree.digest(path))}

        packages = old_packages.as_pinned(today.packages, then, now)
        code = msgspec.structs.replace(
            today, files=digests(today.files), also_read=digests(today.also_read), packages=packages
        )
        if today.imports_onnxruntime and not runtime.build:
            (version,) = old_packages.as_pinned({runtime.distribution: runtime.version}, then, now).values()
            runtime = msgspec.structs.replace(runtime, version=version)
        return _AtCommit(msgspec.structs.replace(self.recipe, code=code, runtime=runtime), tree)

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def old_subjects(self) -> Mapping[Against, Subject]:
        old = self.old_recipe
        assert old is not None and old.code is not None
        sides = self._old_sides = self._sides_in(self._old_tree(old.code), old)
        changes, old_test = changes_between(old, self.recipe), sides.old_test()
        if not any(map(changes_the_work, changes)):
            return {Against.OLD_SIDE: old_test}
        if self._commit and self._is_missing(old_test):
            self._notes.append(notes.NoOldTest())
            return {Against.OLD_SIDE: sides.new_test()}
        if all(map(changes_the_work, changes)):
            return {Against.OLD_SIDE: old_test}
        new_test = replace(sides.new_test(), options=recipes.with_todays_work(old_test.options, self._case))
        if error := self._failure_of(new_test):
            self._notes.append(notes.NewTestFailsOnOldCode(error))
            return {Against.OLD_SIDE: old_test}
        return {Against.OLD_SIDE: old_test, Against.SAME_WORK: new_test}

    def _sides_in(self, tree: OldTree, old: Recipe) -> OldSides:
        assert old.code is not None
        base = self._configured_as(old)
        return OldSides(self._codebase, self._today, old.code, tree, base, is_recorded=self._recorded is not None)

    def _old_tree(self, old: CodeRecord) -> OldTree:
        if self._recorded:
            return self._codebase.history.as_recorded(old, self._today.code, self._recorded.file, self._new_folder())
        if isinstance(self._at_commit, Unobtainable):
            raise self._at_commit
        return self._at_commit.tree

    def _configured_as(self, old: Recipe) -> CodeSubject:
        record, root = self._recorded.record if self._recorded else None, self._codebase.models.root
        env = recipes.old_side_variables(self._case, old, self.recipe, root)
        runtime = recipes.recorded_runtime(self._codebase.machine.builds, record, old.runtime, self._runtime)
        if runtime.python != self._runtime.python:
            self._notes.append(notes.OldRuntimeUsed(old.runtime))
        options = recipes.old_side_options(self._case, old)
        return replace(self.subject, runtime=runtime, package_folders=folders_of(runtime), options=options, env=env)

    def _failure_of(self, subject: CodeSubject) -> WorkerError | None:
        try:
            try_once(self._codebase.machine, subject)
        except WorkerError as error:
            return error
        return None

    def _is_missing(self, subject: CodeSubject) -> bool:
        if not subject.test_file.is_file():
            return True
        error = self._failure_of(subject)
        return isinstance(error, TestEnded) and error.ending is not None and error.ending.is_missing

    def find_inputs_that_run(self, error: RunError) -> None:
        raise error

    def check_unmodified(self) -> None:
        if self._old_sides and self._old_sides.has_lost_a_model:
            raise CacheRemoved
        models_changed = any(model.has_changed() for model in self._today.models_outside_git)
        work_tree = self._codebase.work_tree
        if models_changed or any(work_tree.digest(name) != digest for name, digest in self._today.code.files.items()):
            raise OrtperfError("The code changed while it was being measured. Run again once it is saved.")

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        from pytest_ortperf.targets.code.why.explain import explain

        assert old is None or isinstance(old, CodeSubject)
        return explain(self._codebase, old, self.subject, question)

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


def _first_accelerator(names: Sequence[str]) -> providers.Provider:
    found = (providers.lookup(name) for name in names if name != "AzureExecutionProvider")
    return next((provider for provider in found if provider and provider.is_accelerator), providers.CPU)
