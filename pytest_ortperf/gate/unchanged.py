"""For --ort-changed: whether a case may be left out. Its target says whether anything that it uses differs."""

import hashlib
import json
import os
from pathlib import Path

from pytest_ortperf.config import options as option_names
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.domain.changes import Recipe, changes_between
from pytest_ortperf.domain.errors import Unobtainable
from pytest_ortperf.domain.records import HubFile, MachineClass, ModelRecord, RuntimeRecord
from pytest_ortperf.environments import builds
from pytest_ortperf.environments.providers import gpu_for
from pytest_ortperf.gate.compared_with import ComparedWith
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.opening import Opened, what_is_fed
from pytest_ortperf.gate.project import Project
from pytest_ortperf.store.lookup import Baseline
from pytest_ortperf.system.files import sha256_of
from pytest_ortperf.targets.target import fixed_options, fixed_variables, recipe_in


def definition_of(job: Job) -> str:
    """A digest of what makes the case, apart from its recipe. A test of code is part of that already."""
    case = job.case
    rules = case.rules
    files = {
        key: [sha256_of(Path(line)) if os.path.isfile(line) else line for line in value.splitlines()]
        for key, value in case.options.items()
        if not option_names.is_portable(key, value)
    }
    inputs = [case.dims, rules.shape, rules.seed, job.inputs is not None or bool(rules.inputs)]
    parts = [rules.limits, inputs, files, "" if case.is_code else job.test_digest, None]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def is_left_out(project: Project, opened: Opened) -> bool:
    job = opened.job
    if not _may_be_left_out(project, job, opened.baseline, opened.target.machine_class):
        return False
    if not opened.target.is_surely_the_same:
        return False
    if not (opened.is_at_a_commit and project.other_commit):
        return _is_defined_as_recorded(job, opened.baseline)
    # The test of a model is no part of its target, so an edit to it must be looked for here.
    is_edited = not job.case.is_code and project.other_commit.has_edited(job)
    return opened.then is not None and opened.then.rules.limits == job.case.rules.limits and not is_edited


def _may_be_left_out(project: Project, job: Job, baseline: Baseline, machine_class: MachineClass) -> bool:
    """An update is also to record a case that has no baseline, or no times for this machine."""
    has_times = baseline.own is not None and baseline.own.entry_for(machine_class) is not None
    return project.settings.changed and not job.case.rules.explain and (has_times or not project.settings.update)


def _is_defined_as_recorded(job: Job, baseline: Baseline) -> bool:
    return bool(baseline.record and baseline.own and baseline.record.definition == definition_of(job))


def is_left_out_unopened(project: Project, job: Job) -> bool:
    """A quick way to the answer of `is_left_out`, for a model whose address or digest shows that it is the same.

    It spares downloading the model, reading its graph and making its inputs. In any doubt the case is opened.
    """
    case = job.case
    model = case.model
    has_real_inputs = job.inputs is not None or bool(case.rules.inputs)
    if not project.settings.changed or model is None or job.test or has_real_inputs:
        return False
    if model.url or (model.hub and not model.hub.is_pinned):
        return False
    if not model.hub and (job.invocation or project.settings.against):
        return False

    compared_with = ComparedWith(project, job)
    baseline = compared_with.baseline
    gpu = gpu_for(project.machine.gpus, case.provider, case.options, case.env)
    machine_class = builds.machine_class(gpu.name if gpu else None)
    if not _may_be_left_out(project, job, baseline, machine_class):
        return False
    runtime = project.machine.builds.get(case.runtime).record(case.provider)
    if model.hub and baseline.record is None:
        return _is_as_at_the_commit(compared_with, job, runtime)
    if not model.hub and compared_with.commit and not _is_as_at_the_commit(compared_with, job, runtime):
        return False
    return _is_as_recorded(project, job, baseline, runtime, machine_class)


def _is_as_at_the_commit(compared_with: ComparedWith, job: Job, runtime: RuntimeRecord) -> bool:
    commit = compared_with.commit
    then = compared_with.case_then
    if commit is None or then is None or commit.has_edited(job):
        return False
    if _settings_that_matter(then) != _settings_that_matter(job.case):
        return False
    model = job.case.model
    try:
        is_edited = model and model.path and commit.differs_in(model.path)
        return not is_edited and commit.runtime(runtime) == runtime
    except Unobtainable:
        return False


def _settings_that_matter(case: Case) -> list[object]:
    return [case.model, case.runtime, case.options, case.env, case.rules.limits, what_is_fed(case)]


def _is_as_recorded(
    project: Project, job: Job, baseline: Baseline, runtime: RuntimeRecord, machine_class: MachineClass
) -> bool:
    case = job.case
    root = project.settings.root
    record = baseline.record
    if record is None or record.recipe.model is None or not _is_the_model(project, case.model, record.recipe.model):
        return False
    today = Recipe(
        model=record.recipe.model,
        runtime=runtime,
        options=fixed_options(case),
        variables=fixed_variables(case, root),
        workload=record.workload,
    )
    has_changed = changes_between(recipe_in(record, today, case, machine_class, root), today)
    return not has_changed and _is_defined_as_recorded(job, baseline)


def _is_the_model(project: Project, model: ModelRef | None, recorded: ModelRecord) -> bool:
    """The digest of a model with external data is of several files, so its own file never has that."""
    if model and model.hub:
        return recorded.hub == HubFile(model.hub.repo, model.hub.file, model.hub.revision or "")
    if not (model and model.path and os.access(model.path, os.R_OK)):
        return False
    return project.models.reader.file_digest(model.path) == recorded.digest
