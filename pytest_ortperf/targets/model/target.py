"""A model as something that the gate times: today's side, and finding the old one."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.causes import Explanation, Question
from pytest_ortperf.domain.changes import Change, Recipe, changes_between, changes_the_work
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import (
    CacheRemoved,
    DifferentWork,
    OldSideFailed,
    OrtperfError,
    RunError,
    Unobtainable,
    UsageError,
)
from pytest_ortperf.domain.evidence import Evidence, Run
from pytest_ortperf.domain.metrics import DECODING, Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import Record, RuntimeRecord, WorkloadRecord
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.environments import builds, providers
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.providers import gpu_for
from pytest_ortperf.measure.sides import try_once
from pytest_ortperf.measure.subjects import Subject, thread_count
from pytest_ortperf.targets import target
from pytest_ortperf.targets.model.archive import Archive
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.targets.model.inputs import workloads
from pytest_ortperf.targets.model.inputs.workloads import Workload
from pytest_ortperf.targets.model.parts import (
    ModelFeeds,
    TextSize,
    branches_not_reached,
    changed_branches,
    decoder_in,
    text_size,
)
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.targets.model.why import explain
from pytest_ortperf.targets.target import Recorded
from pytest_ortperf.versions.version import Version


@dataclass(frozen=True)
class OtherModel:
    """What to compare with in place of a baseline. Whatever isn't set is as today."""

    files: ModelFiles | Unobtainable
    runtime: RuntimeRecord | None = None
    case: Case | None = None
    workload: WorkloadRecord | None = None


@dataclass(frozen=True)
class _OldModel:
    files: ModelFiles
    graph: Graph


class ModelTarget:
    runs: Sequence[Run] = ()
    sessions = None
    obstacle = None

    def __init__(
        self,
        machine: Machine,
        archive: Archive,
        case: Case,
        model: ModelFiles,
        folder: Path,
        compared_with: Record | OtherModel | None = None,
        inputs: Any = None,
    ) -> None:
        """`folder` is for its temporary files. `inputs` is what the test passed to `ortperf`."""
        self._machine, self._archive, self._folder, self._root = machine, archive, folder, archive.root
        self.case, self.model, self._inputs = case, model, inputs
        self._record = compared_with if isinstance(compared_with, Record) else None
        self._other = compared_with if isinstance(compared_with, OtherModel) else None
        self._runtime = machine.builds.get(case.runtime)
        self._gpu = gpu_for(machine.gpus, case.provider, case.options, case.env)
        self.machine_class = builds.machine_class(self._gpu.name if self._gpu else None)
        self.graph = self._graph_of(model)
        stored = compared_with.workload if compared_with else None
        request, self._notes = workloads.request_for(case, self.graph, model, inputs, stored, self._root)
        self._notes += providers.ineffective_settings(case, self._runtime)
        # Sizes that nobody set are chosen so that the old model can take them too.
        self._old_model = self._find_old_model() if self._other or case.rules.method is not Method.STORED else None
        old_graph = self._old_model.graph if isinstance(self._old_model, _OldModel) else None
        self._graphs = [self.graph, *filter(None, [old_graph])]
        if not decoder_in(self.graph):
            self._notes += target.notes_on_text_sizes(case)
        self._use(workloads.build(self.graph, request, old_graph))

    def _graph_of(self, model: ModelFiles) -> Graph:
        return workloads.graph_for(self._machine.launcher, self._archive.reader, model, self._runtime, self.case)

    def _use(self, workload: Workload) -> None:
        case, digest = self.case, workload.save(self._folder / "new-feeds")
        self.workload, captures = workload, providers.captures_a_graph(case.provider, case.options, case.env)
        usage = self._usage = ModelFeeds(self.graph, workload, self._folder / "new-feeds", captures)
        size = self._text_size(case.options, self._graphs)
        parts = (*(usage.text_parts(size) if size else ()), *usage.flag_parts(usage.with_other_flags()))
        if captures:
            has_steps, has_callers = any(part.calls > 1 for part in parts), Metric.THROUGHPUT in case.rules.watched
            has_callers = has_callers or "rate" in case.options
            providers.check_graph_capture(case.provider, len(workload.feeds) + len(parts), has_steps, has_callers)
        self._inputs_note = usage.note(parts, size)
        self.subject = ModelSubject(
            runtime=self._runtime,
            model=self.model.path,
            feeds=self._folder / "new-feeds",
            feed_count=len(workload.feeds),
            feedback=usage.feedback,
            labels=usage.labels(),
            parts=parts,
            provider=case.provider,
            threads=thread_count(case.threads),
            options=case.options,
            env=case.env,
            seed=case.rules.seed,
            timeout_s=case.rules.timeout,
            root=self._root,
            digests=self.model.digest + digest,
            gpu=self._gpu,
        )
        self.recipe = Recipe(
            model=self._archive.describe(self.model),
            runtime=self._runtime.record(case.provider),
            options=target.fixed_options(case),
            variables=target.fixed_variables(case, self._root),
            workload=workload.record(digest),
        )

    def _text_size(self, options: Mapping[str, str], graphs: Sequence[Graph]) -> TextSize | None:
        """None where no text is timed. Some providers would compile the model again for every step's shapes."""
        case = self.case
        has_fixed_shapes = case.provider.builds_engines or providers.captures_a_graph(
            case.provider, case.options, case.env
        )
        if not decoder_in(graphs[0]) or (has_fixed_shapes and case.rules.watched.isdisjoint(DECODING)):
            return None
        return text_size(options, graphs)

    @property
    def notes(self) -> Sequence[Note]:
        return [*filter(None, [self._inputs_note]), *self._notes]

    def _find_old_model(self) -> _OldModel | Unobtainable | None:
        """None if there is no other model than today's."""
        try:
            if self._other:
                files = self._other.files
            elif self._record and (stored := self._record.recipe.model) and self.model.digest != stored.digest:
                files = self._archive.find(stored, self.model.hub.repo if self.model.hub else None)
            else:
                return None
            return files if isinstance(files, Unobtainable) else _OldModel(files, self._graph_of(files))
        except Unobtainable as obstacle:
            return obstacle
        except UsageError as error:
            return OldSideFailed(str(error))

    @property
    def old_recipe(self) -> Recipe | None:
        if self._record:
            return self._recipe_in(self._record)
        if not self._other:
            return None
        model = self._old_model.files if isinstance(self._old_model, _OldModel) else self.model
        other, recipe = self._other, msgspec.structs.replace(self.recipe, model=self._archive.describe(model))
        recipe = msgspec.structs.replace(recipe, runtime=other.runtime or recipe.runtime)
        if other.workload and not self._is_same_work(other.workload, model.digest):
            recipe = msgspec.structs.replace(recipe, workload=other.workload)
        return target.as_configured(recipe, other.case or self.case, self.case, self._machine.builds, self._root)

    @property
    def changes(self) -> tuple[Change, ...]:
        return changes_between(old, self.recipe) if (old := self.old_recipe) else ()

    @property
    def is_surely_the_same(self) -> bool:
        """Other values of the same shapes are no change of work, but may take another time."""
        compared_with = self._record or self._other
        if compared_with is None or self.changes or isinstance(self._old_model, Unobtainable):
            return False
        old = compared_with.workload if self.workload.request.real else None
        return old is None or old.digest == self.recipe.workload.digest

    def is_as(self, recorded: Recorded) -> bool:
        return not changes_between(self._recipe_in(recorded.record), self.recipe)

    @property
    def files_that_matter(self) -> Sequence[str]:
        return list(filter(None, map(self._archive.name_in_git, self.model.paths)))

    def between(self, older: Version, newer: Version) -> "ModelTarget":
        assert self.case.model is not None
        old, new = (self._archive.at(version, self.case.model) for version in (older, newer))
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        return ModelTarget(self._machine, self._archive, self.case, new, folder, OtherModel(old), self._inputs)

    def _recipe_in(self, record: Record) -> Recipe:
        recipe = target.recipe_in(record, self.recipe, self.case, self.machine_class, self._root)
        is_same_work = self._is_same_work(record.workload, record.recipe.digest)
        return msgspec.structs.replace(recipe, workload=self.recipe.workload) if is_same_work else recipe

    def _is_same_work(self, workload: WorkloadRecord, model_digest: str) -> bool:
        """An old model may name, type or lay out its inputs in another way. That is no change of work."""
        if workload.digest == self.recipe.workload.digest:
            return True
        if isinstance(old := self._old_model, _OldModel) and old.files.digest == model_digest:
            try:
                return workloads.is_as_recorded(self._work_for_the_old_model, workload)
            except DifferentWork:
                return False
        return workloads.is_as_recorded(self.workload, workload)

    @functools.cached_property
    def _work_for_the_old_model(self) -> Workload:
        """Today's workload, as the old model takes it."""
        old = self._old_model
        if not isinstance(old, _OldModel) or old.files.digest == self.model.digest:
            return self.workload
        return workloads.for_old_model(self.workload, self.graph, old.graph)

    def old_subjects(self) -> Mapping[Against, Subject]:
        if isinstance(self._old_model, Unobtainable):
            raise self._old_model
        old, model = self.old_recipe, self._old_model or _OldModel(self.model, self.graph)
        assert old is not None
        if self._other:
            env: Mapping[str, str | None] = target.variables_of(self._other.case or self.case, self.case)
        else:
            env = target.old_side_variables(self.case, old, self.recipe, self._root)
        todays_work, runtime = self._work_for_the_old_model, self._old_runtime(old)
        changes, options = changes_between(old, self.recipe), target.old_side_options(self.case, old)
        is_recorded_work = old.workload is self.recipe.workload
        as_recorded = todays_work if is_recorded_work else workloads.rebuilt(old.workload, model.graph, todays_work)
        base = replace(self.subject, runtime=runtime, model=model.files.path, env=env)
        subjects = {Against.OLD_SIDE: self._old_subject(base, model, as_recorded, options, Against.OLD_SIDE)}
        if any(map(changes_the_work, changes)) and not all(map(changes_the_work, changes)):
            options = target.with_todays_work(options, self.case)
            subjects[Against.SAME_WORK] = self._old_subject(base, model, todays_work, options, Against.SAME_WORK)
        if self._other and not changes:
            self._notes.append(Note("The old and the new model are the same file, byte for byte."))
        return subjects

    def _old_subject(
        self, base: ModelSubject, model: _OldModel, workload: Workload, options: Mapping[str, str], against: Against
    ) -> ModelSubject:
        captures = providers.captures_a_graph(self.case.provider, options, self.case.env)
        usage = ModelFeeds(model.graph, workload, self._folder / f"{against}-feeds", captures)
        try:
            size = self._text_size(options, [model.graph, self.graph])
        except UsageError as error:
            raise DifferentWork(f"the old model can't write as long a text ({str(error).rstrip('.')})") from None
        flags = self._usage.as_taken_by(usage, self._usage.with_other_flags())
        return replace(
            base,
            feeds=usage.path,
            feed_count=len(workload.feeds),
            feedback=usage.feedback,
            labels=base.labels if workload is self._work_for_the_old_model else (),
            parts=(*(usage.text_parts(size) if size else ()), *usage.flag_parts(flags)),
            options=options,
            digests=model.files.digest + workload.save(usage.path),
        )

    def remarks(self, evidence: Evidence) -> Sequence[Note]:
        compared = {label for replay in evidence.replays.values() for label in replay.parts}
        if (
            len(self._graphs) == 1
            or not evidence.replays
            or not (changed := list(changed_branches(self._graphs[1], self.graph)))
        ):
            return []
        parts = [part for part in self.subject.parts if part.label in compared]
        return list(branches_not_reached(self._machine, self.subject, self.model, changed, parts))

    def _old_runtime(self, old: Recipe) -> Runtime:
        runtime = target.recorded_runtime(self._machine.builds, self._record, old.runtime, self._runtime)
        if runtime.python != self._runtime.python:
            self._notes.append(target.note_on_the_old_runtime(old.runtime))
        return runtime

    def find_inputs_that_run(self, error: RunError) -> None:
        if self._record and self._record.workload.feeds:  # a model that no longer runs on those is broken
            raise RunError(f"{error}\n{workloads.advice(self.graph, self.workload)}")

        def run_on(workload: Workload) -> None:
            self._use(workload)
            try_once(self._machine, self.subject)

        self._machine.progress("trying other inputs")
        self.__dict__.pop("_work_for_the_old_model", None)
        workloads.guess_again(self.graph, self.workload, error, run_on)

    def runnable_feeds(self) -> list[dict[str, Any]]:
        """The feeds, once the model has been seen to run on them."""
        try:
            try_once(self._machine, self.subject)
        except RunError as error:
            self.find_inputs_that_run(error)
        return self.workload.feeds

    def check_unmodified(self) -> None:
        old = self._old_model.files if isinstance(self._old_model, _OldModel) else self.model
        if old.has_changed() and self._archive.cache.holds(old):
            raise CacheRemoved
        if self.model.has_changed() or old.has_changed():
            raise OrtperfError("The model changed while it was being measured. Run again once it is written.")

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        assert old is None or isinstance(old, ModelSubject)
        graphs = (self._old_model.graph, self.graph) if isinstance(self._old_model, _OldModel) else None
        new = self.subject
        if old and question.label:
            old, new = old.only(question.label), new.only(question.label)
        return explain(self._machine, old, new, question, graphs)

    def keep(self) -> Sequence[Note]:
        return self._archive.keep(self.model)

    def keep_for_a_report(self) -> None:
        self._archive.keep_for_a_report(self.model)
