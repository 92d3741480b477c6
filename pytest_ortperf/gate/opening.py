"""From a job to its target and its records, if its case can run on this machine at all."""

import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_ortperf.config.axes import CURRENT
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.domain.errors import (
    Absent,
    ModelNotFound,
    OldSideFailed,
    OrtperfError,
    TooFewCores,
    Unobtainable,
    UsageError,
)
from pytest_ortperf.gate import built_models
from pytest_ortperf.gate.compared_with import ComparedWith
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.project import Project
from pytest_ortperf.measure.subjects import thread_count
from pytest_ortperf.store.lookup import Baseline
from pytest_ortperf.system import files, host
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.target import AtCommit, Target

if TYPE_CHECKING:
    from pytest_ortperf.gate.other_commit import OtherCommit
    from pytest_ortperf.targets.model.target import ModelTarget, OtherModel


def admit(project: Project, case: Case, owner: str, case_id: str) -> None:
    """Raises Absent for a case that is to be skipped, and another OrtperfError for one that must fail."""
    machine = project.machine
    settings = project.settings
    name = case.provider.name
    status = machine.availability.status(machine.builds.get(case.runtime), case.provider, case.options, case.env)
    if status.state == "absent":
        if case.required:
            raise OrtperfError(f"{name} was asked for, but {status.reason}.")
        raise Absent(status.reason)
    # A provider that is here only because it was found is held to its baseline, if it has one.
    if not case.named and (status.state == "broken" or project.in_ci or case.provider.is_opt_in):
        gated = project.baselines.providers_with_records(owner, case_id.removesuffix(f"{case.configuration}]"))
        if name not in gated and status.state == "broken":
            raise Absent(status.reason)
        ci_gates_others = project.in_ci and gated and not (settings.update or settings.against)
        if name not in gated and (ci_gates_others or case.provider.is_opt_in):
            raise Absent(f"{name} has no baseline, and nobody named it. Add it to eps to gate it")
    if status.state == "broken":
        raise OrtperfError(status.reason)
    if (thread_count(case.threads) or 1) > host.usable_cores():
        raise TooFewCores(f"{case.threads} threads need as many cores, and {host.usable_cores()} are usable here")


@dataclass(frozen=True)
class Opened:
    """A case that is ready to be planned."""

    job: Job
    target: Target
    baseline: Baseline
    is_at_a_commit: bool = False
    """Whether the old version is a commit's. If not, it is the baseline's."""
    then: Case | None = None
    """As that commit configures it. None for a case that is new there."""
    is_built: bool = False
    """It is a model that the setting `build` makes."""

    @property
    def is_kept_by_git(self) -> bool:
        """Whether every version of it can be had from its commit, with no record."""
        return self.job.case.is_code or self.is_built

    @classmethod
    def at_the_commit(cls, job: Job, target: Target, compared_with: ComparedWith) -> "Opened":
        return cls(job, target, compared_with.baseline, is_at_a_commit=True, then=compared_with.case_then)

    @classmethod
    def by_its_baseline(cls, job: Job, target: Target, compared_with: ComparedWith) -> "Opened":
        return cls(job, target, compared_with.baseline_without_the_commit)


def open_model(project: Project, job: Job, folder: Path) -> "tuple[ModelTarget, Opened]":
    from pytest_ortperf.targets.model.target import ModelTarget, OtherModel  # which takes numpy's time to import

    case = job.case
    archive = project.models
    if case.model is None:
        raise OrtperfError(
            "This test has no model. Name one with @pytest.mark.ort_model(PATH), "
            "--ort-model PATH or ortperf(model=...)."
        )
    model = archive.today(case.model)
    graph = archive.reader.graph(model.path) if model.external else None
    compiled = archive.describe(model) if graph and graph.compiled_files else None
    compared_with = ComparedWith(project, job, model.digest, compiled)

    if project.other_model:
        named = OtherModel(archive.today(project.other_model))
        target = ModelTarget(project.machine, archive, case, model, folder, named, job.inputs)
        return target, Opened(job, target, compared_with.baseline)
    is_built = archive.may_be_built(model)
    rebuild = functools.partial(built_models.built_as_recorded, project, model) if is_built else None
    at_the_commit = _model_at_the_commit(project, job, compared_with, model, folder)
    old = at_the_commit or compared_with.recorded
    target = ModelTarget(project.machine, archive, case, model, folder, old, job.inputs, rebuild)
    opening = Opened.at_the_commit if at_the_commit else Opened.by_its_baseline
    return target, dataclasses.replace(opening(job, target, compared_with), is_built=is_built)


def _model_at_the_commit(
    project: Project, job: Job, compared_with: ComparedWith, model: ModelFiles, folder: Path
) -> "OtherModel | None":
    """None where no commit can say what the case was, so that its baseline must."""
    from pytest_ortperf.targets.model.target import OtherModel

    case = job.case
    commit = compared_with.commit
    reference = compared_with.at_commit
    if commit is None or reference is None:
        return None
    if reference.obstacle:
        return OtherModel(reference.obstacle)
    assert case.model is not None
    is_built = project.models.may_be_built(model)
    if project.settings.against:
        as_built = _as_built(project, commit, reference, model) if is_built else None
        return OtherModel(as_built or _files_at(project, commit, case.model, compared_with.case_then, model))

    if is_built:
        files = _as_built(project, commit, reference, model)
    else:
        files = _as_kept(project, commit, reference, case.model, model)
    if files is None:
        return None
    runtime = project.machine.builds.get(case.runtime).record(case.provider)
    if case.runtime == CURRENT:
        try:
            runtime = commit.runtime(runtime)
        except Unobtainable as obstacle:
            return None if reference.record else OtherModel(obstacle)
    other = OtherModel(files, runtime, reference.case)
    return _with_its_inputs(project, job, commit, reference, other, model, folder)


def _as_built(
    project: Project, commit: "OtherCommit", reference: AtCommit, model: ModelFiles
) -> ModelFiles | Unobtainable | None:
    """None where a baseline says as much, or must."""
    record = reference.record
    if record and record.recipe.digest == model.digest:
        return None
    try:
        return built_models.built_at(project, commit, model)
    except Unobtainable as obstacle:
        # A commit that has no `build` of its own may be from before there was anything to build.
        return obstacle if commit.settings.build else None


def _as_kept(
    project: Project, commit: "OtherCommit", reference: AtCommit, today: ModelRef, model: ModelFiles
) -> ModelFiles | Unobtainable | None:
    """In git, or at the address that the commit names. None where only a baseline can say which model it had."""
    has_a_record = reference.record is not None
    if today.hub:
        needs_baseline = has_a_record
    elif today.url:
        needs_baseline = has_a_record and reference.case.model == today
    else:
        needs_baseline = not _is_in_git(project, model)
    if needs_baseline:
        return None
    files = _files_at(project, commit, today, reference.case, model)
    if today.url and reference.record:
        # Its address may give another file by now, or none.
        is_as_recorded = isinstance(files, ModelFiles) and files.digest == reference.record.recipe.digest
        return files if is_as_recorded else None
    return None if type(files) is ModelNotFound else files


def _files_at(
    project: Project, commit: "OtherCommit", today: ModelRef, then: Case | None, model: ModelFiles
) -> ModelFiles | Unobtainable:
    ref = then.model if then and then.model else today
    try:
        if ref.hub and ref.hub.is_pinned:
            return project.models.today(ref)
        if ref.url:
            return project.models.at_an_old_address(ref.url)
        if ref == today and _is_in_git(project, model) and not any(map(commit.differs_in, model.paths)):
            return model
        return project.models.at(commit.version, ref)
    except Unobtainable as obstacle:
        return obstacle


def _is_in_git(project: Project, model: ModelFiles) -> bool:
    return all(project.models.name_in_git(path.resolve()) for path in model.paths)


def _with_its_inputs(
    project: Project,
    job: Job,
    commit: "OtherCommit",
    reference: AtCommit,
    other: "OtherModel",
    model: ModelFiles,
    folder: Path,
) -> "OtherModel | None":
    """The base's model, with what the base fed it if that isn't as today. None where only a baseline could say."""
    from pytest_ortperf.targets.model.target import ModelTarget, OtherModel

    then = reference.case
    record = reference.record
    input_files = [commit.its_own(path) for path in then.rules.inputs]
    input_folders = [*filter(os.path.isdir, then.rules.inputs), *model.path.parent.glob("test_data_set_*")]
    # What a folder held isn't known.
    are_unknown = None in input_files or any(map(commit.differs_in, input_folders))
    test_may_pass_others = job.inputs is not None and bool(commit.diff.in_substance)
    # A baseline spares running the base's test to see what that passes.
    if record and (are_unknown or test_may_pass_others):
        return dataclasses.replace(other, workload=record.workload)
    if are_unknown:
        return None

    passed: object = job.inputs
    if test_may_pass_others:
        if job.id in commit.inputs_of_tests:
            passed = commit.inputs_of_tests[job.id]
        elif commit.has_edited(job):
            return None
        else:
            return OtherModel(OldSideFailed("the old version's test doesn't get as far as ortperf(), with its inputs"))
    rules = dataclasses.replace(then.rules, inputs=tuple(filter(None, input_files)))
    as_fed_then = dataclasses.replace(then, rules=rules)
    is_fed_as_today = what_is_fed(as_fed_then) == what_is_fed(job.case) and not test_may_pass_others
    if is_fed_as_today or isinstance(other.files, Unobtainable):
        return other
    its_folder = Path(tempfile.mkdtemp(dir=folder))
    try:
        target = ModelTarget(project.machine, project.models, as_fed_then, other.files, its_folder, None, passed)
    except UsageError:  # the case didn't run at the base
        return None
    return dataclasses.replace(other, workload=target.recipe.workload)


def what_is_fed(case: Case) -> list[object]:
    return [case.dims, case.rules.shape, case.rules.seed, case.rules.inputs]


@contextlib.contextmanager
def temporary_folder(project: Project) -> Iterator[Path]:
    """Also turns what the machine runs out of into the user's message."""
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix="", dir=project.machine.scratch))
        try:
            yield folder
        except OrtperfError as error:  # on a full disk, that is the cause of whatever failed
            files.check_space(str(error), folder)
            raise
    except MemoryError:
        raise OrtperfError("This machine ran out of memory. Free some, or give the case smaller inputs.") from None
    except OSError as error:
        files.check_space(str(error))
        raise OrtperfError(
            f"Can't use {error.filename or 'the temporary folder'}: {error.strerror or error}. "
            "Check its space and permissions, or set TMPDIR."
        ) from None
    finally:
        project.versions.cache.release()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
