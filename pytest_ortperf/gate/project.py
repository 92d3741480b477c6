"""What all the cases of a run share: the settings, the machine, the baselines, the models and the code."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_ortperf.config import model_refs
from pytest_ortperf.config.axes import RuntimeSpec
from pytest_ortperf.config.matrix import FreeNames, Matrix
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import absolute, relative_name
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.documents import Document
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import RecipeRecord, Record
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.jobs import Lineup
from pytest_ortperf.gate.successors import missing_models
from pytest_ortperf.store import baselines
from pytest_ortperf.store.lookup import BaselineLookup, SentBaselines
from pytest_ortperf.system import ci
from pytest_ortperf.system.git import Repository
from pytest_ortperf.system.start import Start
from pytest_ortperf.targets.model.archive import Archive
from pytest_ortperf.targets.model.files import head_of
from pytest_ortperf.targets.target import Recorded
from pytest_ortperf.versions.version import Version, Versions

if TYPE_CHECKING:
    from pytest_ortperf.gate.other_commit import OtherCommit
    from pytest_ortperf.targets.code.codebase import Codebase


class SentProject(Document, frozen=True):
    """What the pytest-xdist controller tells its workers."""

    in_ci: bool
    baselines: SentBaselines


class Project:
    """One user's project during one run. Every case of the run shares it.

    lineup: all the cases of the run, and how many workers run them.
    baselines: finds a case's record, at the base or in the work tree.
    versions: the work tree, and other versions of the project from git or the cache.
    models: today's models, and old ones.
    codebase: what the cases of code share. It is made only if one needs it.
    other_commit, other_model: what the run is compared with, if that isn't its baselines.
    """

    def __init__(
        self,
        settings: Settings,
        machine: Machine,
        sent: SentProject | None = None,
        start: Start | None = None,
        lineup: Lineup = Lineup(),  # noqa: B008 (it is immutable)
    ) -> None:
        self.lineup = lineup
        self.settings = settings
        self.machine = machine
        self.in_ci = sent.in_ci if sent else ci.in_ci()
        self.repository = Repository(settings.root, settings.offline)
        self.baselines = BaselineLookup(settings, self.repository, sent.baselines if sent else None)
        self._start = start or Start()
        self.versions = Versions(settings, machine, self._base_commit, self._start)
        self.recorded_parts = functools.cache(self._recorded_parts)
        self.models = Archive(settings, machine, self.repository, self.versions)

    def close(self) -> None:
        self.versions.cache.release()
        self._start.close()

    def _recorded_parts(self) -> set[str]:
        """The digests of the models and other built parts that the other commit is known to have had."""
        assert self.other_commit is not None and self.other_commit.version.commit is not None
        commit = self.other_commit.version.commit
        folder = relative_name(self.settings.baselines, self.settings.root)
        recipes = _recipes_in(self.baselines.at_commit(commit, folder)) if folder else []
        # A baseline that isn't committed there counts if it was recorded on that very commit.
        for recipe in _recipes_in(self.baselines.own):
            if recipe.code and recipe.code.commit == commit and not recipe.code.files:
                recipes.append(recipe)
        return {digest for recipe in recipes for digest in recipe.digests_outside_git}

    def _base_commit(self) -> str | None:
        return self.baselines.base.commit if self.baselines.base else None

    @functools.cached_property
    def codebase(self) -> "Codebase":
        from pytest_ortperf.targets.code.codebase import Codebase

        return Codebase(self.machine, self.versions, self.models, self.settings.build, self.lineup.workers > 1)

    def keep_recorded(self, recipe: RecipeRecord) -> list[Note]:
        """Save what a replay needs of a record that was measured elsewhere."""
        if recipe.code is None:
            return list(self.models.keep_recorded(recipe.model)) if recipe.model else []
        models = (note for loaded in recipe.code.models for note in self.models.keep_recorded(loaded.model))
        return [*self.codebase.keep(recipe.code), *models]

    def is_in_the_work_tree(self, recipe: RecipeRecord) -> bool:
        return bool(recipe.model and self.models.in_work_tree(recipe.model))

    def to_send(self, with_files: bool) -> SentProject:
        return SentProject(self.in_ci, self.baselines.to_send(with_files))

    @functools.cached_property
    def _against(self) -> ModelRef | Version | None:
        """The model, or the commit, that --ort-against names."""
        settings = self.settings
        if not settings.against:
            return None
        if settings.against.startswith("git:"):
            ref = settings.against.removeprefix("git:")
            return Version(ref, baselines.resolve_ref(self.repository, ref, "--ort-against"))
        found = model_refs.expand(settings.against, settings.root, settings.root)
        if len(found) > 1:
            raise UsageError(f"--ort-against takes one model, and {settings.against} holds {len(found)}. Name one.")
        self.models.reader.check(self.models.path_of(found[0]))
        return found[0]

    @property
    def other_model(self) -> ModelRef | None:
        """The one that --ort-against names."""
        return self._against if isinstance(self._against, ModelRef) else None

    @functools.cached_property
    def other_commit(self) -> "OtherCommit | None":
        """The base, or the one that --ort-against names."""
        base = self.baselines.base
        version = Version(base.ref, base.commit) if base else self._against
        return self.commit_of(version) if isinstance(version, Version) else None

    def commit_of(self, version: Version) -> "OtherCommit":
        from pytest_ortperf.gate.other_commit import OtherCommit

        return OtherCommit(version, self.settings, self.codebase, self.lineup, self.matrix_of)

    def matrix_of(self, settings: Settings) -> Matrix:
        return Matrix(settings, self.machine.found_providers, self.free_names, self.takes_inputs)

    def recorded(self, owner: str, case_id: str, record: Record) -> Recorded:
        return Recorded(record, functools.cache(lambda: self.baselines.commit_that_brought(owner, case_id, record)))

    def check_model(self, ref: ModelRef, inputs: Sequence[Path]) -> None:
        if ref.path and not os.path.lexists(ref.path) and self._is_listed_and_gone(ref):
            raise UsageError(
                f"The model {ref.path} doesn't exist, though pyproject.toml lists it. Restore it, or run "
                "`ortperf init`, which brings that list up to date."
            )
        if not self.settings.changed:
            self.models.reader.check(self.models.path_of(ref))
        elif not (ref.hub and ref.hub.is_pinned):  # a model that isn't whole has changed, and fails in its own case
            head_of(self.models.path_of(ref), "The model")
        for path in inputs:
            if not path.exists():
                near = did_you_mean(path.name, [other.name for other in path.parent.glob("*")])
                raise UsageError(f"The inputs {path} don't exist.{near} Check the path.")

    def _is_listed_and_gone(self, ref: ModelRef) -> bool:
        """Git has had it, so it is no misspelling, and no file that has yet to be built."""
        paths = [absolute(text, self.settings.root) for text in missing_models(self.settings)]
        return ref.path in paths and self.repository.has_had(ref.name)

    def check(self, runtimes: Iterable[RuntimeSpec], cases: Iterable[tuple[str, str]]) -> None:
        """Refuse, before anything is measured, what would fail every case. `cases` are owners and ids."""
        self.baselines.check_readable(cases)
        _ = self._against, self.models.store
        for spec in runtimes:
            self.machine.builds.get(spec)

    def free_names(self, ref: ModelRef) -> FreeNames | None:
        from pytest_ortperf.targets.model.inputs import shapes

        try:
            graph = self.models.reader.graph(self.models.path_of(ref))
        except UsageError:
            return None  # reported when the model is checked or run
        if graph is None:
            return None
        return FreeNames(frozenset(shapes.free_dims(graph)), frozenset(item.name for item in graph.inputs))

    def takes_inputs(self, ref: ModelRef, path: Path) -> bool:
        from pytest_ortperf.targets.model.inputs import real_inputs

        try:
            graph = self.models.reader.graph(self.models.path_of(ref))
            return graph is None or bool(real_inputs.from_files([path], graph))
        except UsageError:
            return False


def _recipes_in(source: baselines.Baselines) -> list[RecipeRecord]:
    files, _ = source.readable()
    return [record.recipe for file in files.values() for record in file.all().values()]
