"""A model as something that the gate times: today's side, and the old one that it is compared with."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.causes import Explanation, Question
from pytest_ortperf.domain.changes import Change, Recipe, changes_between, changes_the_work
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import (
    CacheRemoved,
    DifferentWork,
    ModelNotFound,
    OldSideFailed,
    OrtperfError,
    RunError,
    Unobtainable,
    UsageError,
)
from pytest_ortperf.domain.evidence import Evidence, Run
from pytest_ortperf.domain.metrics import DECODING, Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import ModelRecord, Record, RuntimeRecord, WorkloadRecord
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.environments import builds, providers
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.providers import gpu_for
from pytest_ortperf.measure.sides import try_once
from pytest_ortperf.measure.subjects import Part, Subject, thread_count
from pytest_ortperf.targets import target
from pytest_ortperf.targets.model.archive import Archive
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.targets.model.inputs import workloads
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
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
    """One case of a model. It implements `Target`, whose methods are documented there.

    Making one describes today's side, and times nothing:

    1. Read today's graph, and what the user has asked for as its inputs.
    2. Find the old model, if it is another file. What prevents that is kept, and raised only when it is needed.
    3. Build the workload, with sizes that both models can take.
    4. Save the feeds, and from them make `subject` and `recipe`.

    For a replay, `old_subjects` gets the old runtime, and gives the old model today's work in the form that it takes.
    If today's model fails on guessed inputs, `find_inputs_that_run` repeats the last two steps with other guesses.

    State:
        workload, subject, recipe: today's side. `_use` sets them together.
        _feeds: how today's model is run on the workload.
        _recorded, _other: what it is compared with, which is a baseline or another model. At most one is set.
        _record: that baseline's.
        _old_model: the old model, or why it can't be had. None if it is today's file, or if none is needed.
        _old_graph: the old model's graph, if there is an old model.
        _inputs_note: what was decided about the inputs. `_notes` has the other notes.
    """

    runs: Sequence[Run] = ()
    sessions = None

    def __init__(
        self,
        machine: Machine,
        archive: Archive,
        case: Case,
        model: ModelFiles,
        folder: Path,
        compared_with: Recorded | OtherModel | None = None,
        inputs: Any = None,
        rebuild: Callable[[Recorded], ModelFiles | None] | None = None,
    ) -> None:
        """`folder` is for its temporary files. `inputs` is what the test passed to `ortperf`.

        `rebuild` makes a recorded model that nothing has kept.
        """
        self._machine = machine
        self._archive = archive
        self._folder = folder
        self._root = archive.root
        self._inputs = inputs
        self.case = case
        self.model = model
        self._rebuild = rebuild
        self._recorded = compared_with if isinstance(compared_with, Recorded) else None
        self._record = self._recorded.record if self._recorded else None
        self._other = compared_with if isinstance(compared_with, OtherModel) else None
        self._runtime = machine.builds.get(case.runtime)
        self._gpu = gpu_for(machine.gpus, case.provider, case.options, case.env)
        self.machine_class = builds.machine_class(self._gpu.name if self._gpu else None)

        self.graph = self._graph_of(model)
        old = self._record or self._other
        recorded_workload = old.workload if old else None
        request, self._notes = workloads.request_for(case, self.graph, model, inputs, recorded_workload, self._root)
        self._notes += providers.ineffective_settings(case, self._runtime)
        if not decoder_in(self.graph):
            self._notes += target.notes_on_text_sizes(case)

        may_replay = self._other is not None or case.rules.method is not Method.STORED
        self._old_model = self._find_old_model() if may_replay else None
        self._old_graph = self._old_model.graph if isinstance(self._old_model, _OldModel) else None

        # Sizes that nobody set are chosen so that the old model can take them too.
        self._use(workloads.build(self.graph, request, self._old_graph))

    def _graph_of(self, model: ModelFiles) -> Graph:
        return workloads.graph_for(self._machine.launcher, self._archive.reader, model, self._runtime, self.case)

    def _find_old_model(self) -> _OldModel | Unobtainable | None:
        """None if there is no other model than today's."""
        recorded = self._record.recipe.model if self._record else None
        try:
            if self._other:
                files = self._other.files
            elif recorded and recorded.digest != self.model.digest:
                files = self._as_recorded(recorded)
            else:
                return None
            if isinstance(files, Unobtainable):
                return files
            return _OldModel(files, self._graph_of(files))
        except Unobtainable as obstacle:
            return obstacle
        except UsageError as error:
            return OldSideFailed(str(error))

    def _as_recorded(self, recorded: ModelRecord) -> ModelFiles:
        assert self._recorded is not None
        try:
            return self._archive.find(recorded, self.model)
        except ModelNotFound:
            rebuilt = self._rebuild(self._recorded) if self._rebuild else None
            if rebuilt is None:
                raise
        self._notes.append(Note("The old model was built again, by the commit that brought its baseline."))
        return rebuilt

    @property
    def _old_files(self) -> ModelFiles:
        """Today's, where there is no other model at hand."""
        return self._old_model.files if isinstance(self._old_model, _OldModel) else self.model

    def _use(self, workload: Workload) -> None:
        """Make this today's workload."""
        case = self.case
        path = self._folder / "new-feeds"
        feeds_digest = workload.save(path)
        captures = providers.captures_a_graph(case.provider, case.options, case.env)
        self.workload = workload
        self._feeds = ModelFeeds(self.graph, workload, path, has_fixed_buffers=captures)

        graphs = [self.graph, self._old_graph] if self._old_graph else [self.graph]
        size = self._text_size(case.options, graphs)
        parts = _parts_of(self._feeds, size, self._feeds.with_other_flags())
        if captures:
            providers.check_graph_capture(
                case.provider,
                feeds=len(workload.feeds) + len(parts),
                feeds_back=any(part.calls > 1 for part in parts),
                has_callers=Metric.THROUGHPUT in case.rules.watched or "rate" in case.options,
            )
        self._inputs_note = self._feeds.note(parts, size)

        self.subject = ModelSubject(
            runtime=self._runtime,
            model=self.model.path,
            feeds=path,
            feed_count=len(workload.feeds),
            feedback=self._feeds.feedback,
            labels=self._feeds.labels(),
            parts=parts,
            provider=case.provider,
            threads=thread_count(case.threads),
            options=case.options,
            env=case.env,
            seed=case.rules.seed,
            timeout_s=case.rules.timeout,
            root=self._root,
            digests=self.model.digest + feeds_digest,
            gpu=self._gpu,
        )
        self.recipe = Recipe(
            model=self._archive.describe(self.model),
            runtime=self._runtime.record(case.provider),
            options=target.fixed_options(case),
            variables=target.fixed_variables(case, self._root),
            workload=workload.record(feeds_digest),
        )

    def _text_size(self, options: Mapping[str, str], graphs: Sequence[Graph]) -> TextSize | None:
        """For the first of the graphs. None where no text is timed."""
        if not decoder_in(graphs[0]):
            return None
        # Some providers would compile the model again for every step's shapes, so they get a text only on demand.
        case = self.case
        captures = providers.captures_a_graph(case.provider, case.options, case.env)
        has_fixed_shapes = case.provider.builds_engines or captures
        if has_fixed_shapes and case.rules.watched.isdisjoint(DECODING):
            return None
        return text_size(options, graphs)

    @property
    def notes(self) -> Sequence[Note]:
        if self._inputs_note:
            return [self._inputs_note, *self._notes]
        return list(self._notes)

    @property
    def old_recipe(self) -> Recipe | None:
        if self._record:
            return self._recipe_in(self._record)
        if self._other:
            return self._recipe_of(self._other)
        return None

    def _recipe_of(self, other: OtherModel) -> Recipe:
        recipe = msgspec.structs.replace(
            self.recipe, model=self._archive.describe(self._old_files), runtime=other.runtime or self.recipe.runtime
        )
        if other.workload and not self._is_same_work(other.workload, self._old_files.digest):
            recipe = msgspec.structs.replace(recipe, workload=other.workload)
        return target.as_configured(recipe, other.case or self.case, self.case, self._machine.builds, self._root)

    @property
    def changes(self) -> tuple[Change, ...]:
        old = self.old_recipe
        return changes_between(old, self.recipe) if old else ()

    @property
    def obstacle(self) -> Unobtainable | None:
        """A baseline has the old model's digest, and so shows a change without it. A commit doesn't."""
        return self._old_model if self._other and isinstance(self._old_model, Unobtainable) else None

    @property
    def is_surely_the_same(self) -> bool:
        compared_with = self._record or self._other
        if compared_with is None or self.changes or isinstance(self._old_model, Unobtainable):
            return False
        if not self.workload.request.real or compared_with.workload is None:
            return True
        # Other values of the same shapes are no change of work, but may take another time.
        return compared_with.workload.digest == self.recipe.workload.digest

    def is_as(self, recorded: Recorded) -> bool:
        return not changes_between(self._recipe_in(recorded.record), self.recipe)

    def compared_with(self, recorded: Recorded) -> "ModelTarget":
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        return ModelTarget(
            self._machine, self._archive, self.case, self.model, folder, recorded, self._inputs, self._rebuild
        )

    @property
    def files_that_matter(self) -> Sequence[str]:
        names = [self._archive.name_in_git(path) for path in self.model.paths]
        return [name for name in names if name]

    def between(self, older: Version, newer: Version) -> "ModelTarget":
        assert self.case.model is not None
        old = self._archive.at(older, self.case.model)
        new = self._archive.at(newer, self.case.model)
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        return ModelTarget(self._machine, self._archive, self.case, new, folder, OtherModel(old), self._inputs)

    def _recipe_in(self, record: Record) -> Recipe:
        recipe = target.recipe_in(record, self.recipe, self.case, self.machine_class, self._root)
        if self._is_same_work(record.workload, record.recipe.digest):
            return msgspec.structs.replace(recipe, workload=self.recipe.workload)
        return recipe

    def _is_same_work(self, workload: WorkloadRecord, model_digest: str) -> bool:
        """An old model may name, type or lay out its inputs in another way. That is no change of work."""
        if workload.digest == self.recipe.workload.digest:
            return True
        if isinstance(self._old_model, _OldModel) and self._old_model.files.digest == model_digest:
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
        old = self.old_recipe
        assert old is not None
        model = self._old_model or _OldModel(self.model, self.graph)
        env = self._old_variables(old)
        todays_work = self._work_for_the_old_model
        base = replace(self.subject, runtime=self._old_runtime(old), model=model.files.path, env=env)
        changes = changes_between(old, self.recipe)
        options = target.old_side_options(self.case, old)

        # `old_recipe` holds today's very workload where the work is the same.
        if old.workload is self.recipe.workload:
            recorded_work = todays_work
        else:
            recorded_work = workloads.rebuilt(old.workload, model.graph, todays_work)
        subjects = {Against.OLD_SIDE: self._old_subject(base, model, recorded_work, options, Against.OLD_SIDE)}

        of_the_work = [change for change in changes if changes_the_work(change)]
        if of_the_work and len(of_the_work) < len(changes):
            options = target.with_todays_work(options, self.case)
            subjects[Against.SAME_WORK] = self._old_subject(base, model, todays_work, options, Against.SAME_WORK)

        if self._other and not changes:
            self._notes.append(Note("The old and the new model are the same file, byte for byte."))
        return subjects

    def _old_variables(self, old: Recipe) -> Mapping[str, str | None]:
        if self._other:
            return target.variables_of(self._other.case or self.case, self.case)
        return target.old_side_variables(self.case, old, self.recipe, self._root)

    def _old_runtime(self, old: Recipe) -> Runtime:
        runtime = target.recorded_runtime(self._machine.builds, self._record, old.runtime, self._runtime)
        if runtime.python != self._runtime.python:
            self._notes.append(target.note_on_the_old_runtime(old.runtime))
        return runtime

    def _old_subject(
        self, base: ModelSubject, model: _OldModel, workload: Workload, options: Mapping[str, str], against: Against
    ) -> ModelSubject:
        """`base` has the old model, runtime and variables. This adds the feeds and the options."""
        captures = providers.captures_a_graph(self.case.provider, options, self.case.env)
        feeds = ModelFeeds(model.graph, workload, self._folder / f"{against}-feeds", has_fixed_buffers=captures)
        try:
            size = self._text_size(options, [model.graph, self.graph])
        except UsageError as error:
            raise DifferentWork(f"the old model can't write as long a text ({str(error).rstrip('.')})") from None
        flag_feeds = self._feeds.as_taken_by(feeds, self._feeds.with_other_flags())
        return replace(
            base,
            feeds=feeds.path,
            feed_count=len(workload.feeds),
            feedback=feeds.feedback,
            labels=base.labels if workload is self._work_for_the_old_model else (),
            parts=_parts_of(feeds, size, flag_feeds),
            options=options,
            digests=model.files.digest + workload.save(feeds.path),
        )

    def remarks(self, evidence: Evidence) -> Sequence[Note]:
        if self._old_graph is None or not evidence.replays:
            return []
        changed = list(changed_branches(self._old_graph, self.graph))
        if not changed:
            return []
        compared = {label for replay in evidence.replays.values() for label in replay.parts}
        parts = [part for part in self.subject.parts if part.label in compared]
        return list(branches_not_reached(self._machine, self.subject, self.model, changed, parts))

    def find_inputs_that_run(self, error: RunError) -> None:
        if self._record and self._record.workload.feeds:  # a model that no longer runs on those is broken
            raise RunError(f"{error}\n{workloads.advice(self.graph, self.workload)}")

        def run_on(workload: Workload) -> None:
            self._use(workload)
            try_once(self._machine, self.subject)

        self._machine.progress("trying other inputs")
        self.__dict__.pop("_work_for_the_old_model", None)  # which is cached, and follows from the workload
        workloads.guess_again(self.graph, self.workload, error, run_on)

    def runnable_feeds(self) -> list[dict[str, Any]]:
        """The feeds, once the model has been seen to run on them."""
        try:
            try_once(self._machine, self.subject)
        except RunError as error:
            self.find_inputs_that_run(error)
        return self.workload.feeds

    def subject_for(self, model: ModelFiles, feeds: Sequence[Feed]) -> ModelSubject:
        """Today's model or another, on some of today's feeds. Raises DifferentWork."""
        graph = self._graph_of(model)
        workload = replace(self.workload, feeds=list(feeds))
        is_todays = model.path == self.model.path
        if not is_todays:
            workload = workloads.for_old_model(workload, self.graph, graph)
        path = Path(tempfile.mkdtemp(dir=self._folder), "feeds")
        return replace(
            self.subject,
            model=model.path,
            feeds=path,
            feed_count=len(feeds),
            feedback=ModelFeeds(graph, workload, path, has_fixed_buffers=False).feedback,
            labels=(),
            parts=self.subject.parts if is_todays else (),
            digests=model.digest + workload.save(path),
        )

    def check_unmodified(self) -> None:
        old = self._old_files
        if old.has_changed() and self._archive.cache.holds(old):
            raise CacheRemoved
        if self.model.has_changed() or old.has_changed():
            raise OrtperfError("The model changed while it was being measured. Run again once it is written.")

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        assert old is None or isinstance(old, ModelSubject)
        graphs = (self._old_graph or self.graph, self.graph)
        new = self.subject
        if old and question.label:
            old = old.only(question.label)
            new = new.only(question.label)
        return explain(self._machine, old, new, question, graphs)

    def undoable(self, old: Subject, changes: Sequence[Change]) -> NoReturn:
        raise OrtperfError("a model is one file")

    def keep(self) -> Sequence[Note]:
        return self._archive.keep(self.model)

    def keep_for_a_report(self) -> None:
        self._archive.keep_for_a_report(self.model)


def _parts_of(feeds: ModelFeeds, size: TextSize | None, flag_feeds: Mapping[str, Feed]) -> tuple[Part, ...]:
    text_parts = feeds.text_parts(size) if size else ()
    return (*text_parts, *feeds.flag_parts(flag_feeds))
