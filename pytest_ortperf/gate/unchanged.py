"""For --ort-changed: whether a case is just as it was recorded, found without running anything.

Whatever can't be seen to be the same counts as changed.
"""

import hashlib
import json
import os
from pathlib import Path

from pytest_ortperf.config import options as option_names
from pytest_ortperf.domain.changes import Recipe, changes_between
from pytest_ortperf.domain.records import CodeRecord, Record
from pytest_ortperf.environments import hardware
from pytest_ortperf.environments.sessions import gpu_for
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.project import Project
from pytest_ortperf.system.files import sha256_of
from pytest_ortperf.targets import recipes


def definition_of(project: Project, job: Job, code: CodeRecord | None) -> str:
    """A digest of what makes the case, apart from its recipe. How long it may take is no part of that."""
    case, rules = job.case, job.case.rules
    files = {
        key: [sha256_of(Path(line)) if os.path.isfile(line) else line for line in value.splitlines()]
        for key, value in case.options.items()
        if not option_names.is_portable(key, value)
    }
    limits = [rules.tolerance, rules.budget, rules.stored_tolerance, rules.placement, rules.callers]
    inputs = [case.dims, rules.shape, rules.seed, _has_real_inputs(project, job)]
    parts = [limits, inputs, files, job.test_digest, code and project.codebase.files_beside(code)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _has_real_inputs(project: Project, job: Job) -> bool:
    if job.case.is_code or job.case.model is None:
        return False
    is_given = job.inputs is not None or bool(job.case.rules.inputs)
    return is_given or project.models.has_test_data(job.case.model)


def is_unchanged(project: Project, job: Job) -> bool:
    case, machine = job.case, project.machine
    record = project.baselines.as_recorded(job.owner, job.id)
    if record is None or case.rules.explain or (record.recipe.code is not None) != case.is_code:
        return False
    if record.definition != definition_of(project, job, record.recipe.code):
        return False
    gpu = gpu_for(machine.gpus, case.provider, case.options, case.env)
    machine_class = hardware.machine_class(gpu.name if gpu else None)
    if project.settings.update and record.entry_for(machine_class) is None:
        return False  # the update is to record this machine's times
    today = Recipe(
        model=record.recipe.model,
        code=record.recipe.code,
        runtime=machine.builds.get(case.runtime).record(case.provider),
        options=recipes.fixed_options(case),
        variables=recipes.fixed_variables(case, project.settings.root),
        workload=record.workload,
    )
    if recipes.old_runtime(record, today.runtime, machine_class) is None:
        return False
    if changes_between(recipes.recipe_in(record, today, case, machine_class, project.settings.root), today):
        return False
    if record.recipe.code:
        is_same_python = Interpreter.todays().version in record.pythons
        return is_same_python and project.codebase.uses_the_same(record.recipe.code)
    return _has_the_same_model_and_inputs(project, job, record)


def _has_the_same_model_and_inputs(project: Project, job: Job, record: Record) -> bool:
    if not (job.case.model and record.recipe.model and project.models.is_the_same(job.case.model, record.recipe.model)):
        return False
    if not _has_real_inputs(project, job):
        return True  # generated inputs follow from the model and the definition
    from pytest_ortperf.gate.opening import open_model

    with open_model(project, job) as (target, _, _):
        return target.recipe.workload.digest == record.workload.digest
