"""From a job to its target and its records, if its case can run on this machine at all."""

import contextlib
import dataclasses
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_ortperf.config.axes import CURRENT
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.domain import changes
from pytest_ortperf.domain.errors import (
    Absent,
    ModelNotFound,
    OldSideFailed,
    OrtperfError,
    TooFewCores,
    Unobtainable,
    UsageError,
)
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.records import Lineage, MachineEntry, ModelRecord, Record
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.project import Project
from pytest_ortperf.measure.subjects import thread_count
from pytest_ortperf.store.lookup import Baseline
from pytest_ortperf.system import files, host
from pytest_ortperf.targets import target
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.target import Target

if TYPE_CHECKING:
    from pytest_ortperf.gate.other_commit import OtherCommit
    from pytest_ortperf.targets.model.target import ModelTarget, OtherModel


def admit(project: Project, case: Case, owner: str, case_id: str) -> None:
    """Raises Absent for a case that is to be skipped, and another OrtperfError for one that must fail."""
    machine, settings, name = project.machine, project.settings, case.provider.name
    status = machine.availability.status(machine.builds.get(case.runtime), case.provider, case.options, case.env)
    if status.state == "absent":
        raise OrtperfError(f"{name} was asked for, but {status.reason}.") if case.required else Absent(status.reason)
    # A provider that is here only because it was found is held to its baseline, if it has one.
    if not case.named and (status.state == "broken" or project.in_ci or case.provider.is_opt_in):
        gated = project.baselines.providers_with_records(owner, case_id.removesuffix(f"{case.configuration}]"))
        if name not in gated and status.state == "broken":
            raise Absent(status.reason)
        is_left_out = gated and not (settings.update or settings.against) and project.in_ci
        if name not in gated and (is_left_out or case.provider.is_opt_in):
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
    then: Case | None = None
    """If it is compared with a commit, as that commit configures it. None for a case that is new there."""
    is_at_a_commit: bool = False


def baseline_of(project: Project, job: Job, digest: str, compiled: ModelRecord | None = None) -> Baseline:
    found = project.baselines.find(job.owner, job.id, job.case, digest)
    return migrated(found, job.case, project.settings.root, compiled)


def commit_for(project: Project, case: Case) -> "OtherCommit | None":
    """Stored times are in the baseline, so a case that asks for those is compared with no commit."""
    return None if case.rules.method is Method.STORED else project.other_commit


def open_model(project: Project, job: Job, folder: Path) -> "tuple[ModelTarget, Opened]":
    from pytest_ortperf.targets.model.target import ModelTarget, OtherModel  # which takes numpy's time to import

    case, archive = job.case, project.models
    if case.model is None:
        raise OrtperfError(
            "This test has no model. Name one with @pytest.mark.ort_model(PATH), "
            "--ort-model PATH or ortperf(model=...)."
        )
    model = archive.today(case.model)
    graph = archive.reader.graph(model.path) if model.external else None
    baseline = baseline_of(
        project, job, model.digest, archive.describe(model) if graph and graph.compiled_files else None
    )
    commit = commit_for(project, case)
    then = commit.case(job, baseline.former_id) if commit else None
    other = OtherModel(archive.today(project.other_model)) if project.other_model else None
    if commit and project.settings.against:
        other = OtherModel(_model_at(project, commit, case.model, then, model))
    elif commit and not (then or baseline.record) and (obstacle := commit.why_unknown(job)):
        other = OtherModel(obstacle)
    elif commit and (then or not baseline.record):
        other = _at_the_base(project, commit, job, then or case, model, baseline.record, folder)
    if other is None:
        baseline = baseline.or_its_own(project.baselines.base)
    target = ModelTarget(project.machine, archive, case, model, folder, other or baseline.record, job.inputs)
    return target, Opened(job, target, baseline, then, is_at_a_commit=bool(commit and other))


def _model_at(
    project: Project, commit: "OtherCommit", today: ModelRef, then: Case | None, model: ModelFiles
) -> ModelFiles | Unobtainable:
    archive, ref = project.models, (then and then.model) or today
    try:
        if ref.hub and ref.hub.is_pinned:
            return archive.today(ref)
        is_the_same = ref == today and _is_in_git(project, model) and not any(map(commit.differs_in, model.paths))
        return model if is_the_same else archive.at(commit.version, ref)
    except Unobtainable as obstacle:
        return obstacle


def _is_in_git(project: Project, model: ModelFiles) -> bool:
    return all(project.models.name_in_git(path.resolve()) for path in model.paths)


def _at_the_base(
    project: Project,
    commit: "OtherCommit",
    job: Job,
    then: Case,
    model: ModelFiles,
    record: Record | None,
    folder: Path,
) -> "OtherModel | None":
    """None where the base can't say what the case was, so that its baseline must."""
    from pytest_ortperf.targets.model.target import ModelTarget, OtherModel

    case = job.case
    assert case.model is not None
    if record is not None if case.model.hub else not _is_in_git(project, model):
        return None
    old = _model_at(project, commit, case.model, then, model)
    if type(old) is ModelNotFound:
        return None
    runtime = project.machine.builds.get(case.runtime).record(case.provider)
    try:
        runtime = commit.runtime(runtime) if case.runtime == CURRENT else runtime
    except Unobtainable as obstacle:
        return None if record else OtherModel(obstacle)
    other, inputs = OtherModel(old, runtime, then), [commit.its_own(path) for path in then.rules.inputs]
    # What a folder held isn't known, and a baseline spares running the base's test to see what that passes.
    folders = [*filter(os.path.isdir, then.rules.inputs), *model.path.parent.glob("test_data_set_*")]
    may_pass_others = job.inputs is not None and bool(commit.diff.in_substance)
    if None in inputs or any(map(commit.differs_in, folders)) or (may_pass_others and record):
        return dataclasses.replace(other, workload=record.workload) if record else None
    passed: object = job.inputs
    if may_pass_others:
        if job.id in commit.inputs_of_tests:
            passed = commit.inputs_of_tests[job.id]
        elif commit.has_edited(job):
            return None
        else:
            return OtherModel(OldSideFailed("the old version's test doesn't get as far as ortperf(), with its inputs"))
    fed = dataclasses.replace(then, rules=dataclasses.replace(then.rules, inputs=tuple(filter(None, inputs))))
    if isinstance(old, Unobtainable) or (what_is_fed(fed) == what_is_fed(case) and not may_pass_others):
        return other
    try:
        as_then = ModelTarget(
            project.machine, project.models, fed, old, Path(tempfile.mkdtemp(dir=folder)), None, passed
        )
    except UsageError:  # the case didn't run at the base
        return None
    return dataclasses.replace(other, workload=as_then.recipe.workload)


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


# A record that an earlier release wrote, in today's terms.
#
# What can't be carried over is set to None: its feeds, or its reference times. The file isn't changed. An update
# replaces the record.


# Release 1.0 didn't record these options, so its silence doesn't mean that they were unset.
_UNRECORDED_OPTIONS = re.compile(
    r"path|file|dir|folder|librar|_lib|dump|debug|context_enable|prefix|config|table_name|stream$|device_id"
)
_CONTEXT = re.compile(r"python|numpy|threads|driver|\$.*|nvidia-.*|tensorrt.*")


def migrated(baseline: Baseline, case: Case, root: Path, compiled: ModelRecord | None = None) -> Baseline:
    """`compiled` is today's model, if it has compiled files beside it."""
    record, own = (one and _record(one, case, root, compiled) for one in (baseline.record, baseline.own))
    return replace(baseline, record=record, own=own)


def _record(record: Record, case: Case, root: Path, compiled: ModelRecord | None) -> Record:
    recipe, workload = record.recipe, record.workload
    if workload.feeds is None:
        unrecorded = {
            key: one for key, one in target.fixed_options(case).items() if _UNRECORDED_OPTIONS.search(key.lower())
        }
        recipe = replace(recipe, options=unrecorded | recipe.options)
        # Its digest of a model left the compiled files out.
        if compiled and recipe.model and (recipe.model.file_digest or recipe.model.digest) == compiled.file_digest:
            recipe = replace(recipe, model=compiled)
    if recipe.model and workload.generator is None:
        # Its inputs followed other rules, so they can't be made again.
        workload = replace(workload, feeds=None)
    machines = [_entry(entry, case, root) for entry in record.machines]
    return replace(record, recipe=recipe, workload=workload, machines=machines, lineage=_lineage(record.lineage))


def _entry(entry: MachineEntry, case: Case, root: Path) -> MachineEntry:
    # Release 1.1 noted how a model's calls were timed, and a digest of each ignored file that code read.
    context = {key: value for key, value in entry.context.items() if _CONTEXT.fullmatch(key)}
    # Release 1.0 chose differently which values of variables to keep, and which to digest.
    for name, value in case.env.items():
        if value and context.get(f"${name}") in (
            value,
            "#" + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:6],
        ):
            context[f"${name}"] = changes.recorded_form(name, value, root)
    # Its reference workloads ran on onnxruntime, so its times can't tell a slower build from a slower machine.
    return replace(
        entry, context=context, reference=entry.reference if entry.reference and entry.reference.library else None
    )


def _lineage(lineage: Lineage) -> Lineage:
    """Release 1.0 recorded what an update accepted for the latency alone."""
    if lineage.levels is not None and lineage.margins is not None:
        return lineage
    margin = lineage.ratio_high / lineage.ratio if lineage.ratio and lineage.ratio_high else 1.0
    latencies = (str(Metric.MEDIAN), str(Metric.MEAN))
    return replace(lineage, levels=dict.fromkeys(latencies, lineage.level), margins=dict.fromkeys(latencies, margin))
