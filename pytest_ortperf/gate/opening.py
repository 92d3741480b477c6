"""From a job to its target and its records, if its case can run on this machine at all."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import Absent, OrtperfError, TooFewCores
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.migration import migrated
from pytest_ortperf.gate.project import Project
from pytest_ortperf.measure.subjects import thread_count
from pytest_ortperf.store import baselines
from pytest_ortperf.store.lookup import Baseline
from pytest_ortperf.system import files, host
from pytest_ortperf.targets.code.runs import CodeTest
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.targets.target import Target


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


@contextlib.contextmanager
def open_model(project: Project, job: Job) -> Iterator[tuple[ModelTarget, Baseline, Path]]:
    """The job's model as a target, its records, and a folder for temporary files."""
    case, archive = job.case, project.models
    if case.model is None:
        raise OrtperfError(
            "This test has no model. Name one with @pytest.mark.ort_model(PATH), "
            "--ort-model PATH or ortperf(model=...)."
        )
    with _temporary_folder(project) as folder:
        model = archive.today(case.model)
        graph = archive.reader.graph(model.path) if model.external else None
        compiled = archive.describe(model) if graph and graph.compiled_files else None
        baseline = migrated(project.baselines.find(job.owner, job.id, case, model.digest), case, archive.root, compiled)
        compared_with = project.other_model(case.model) or baseline.record
        target = ModelTarget(project.machine, archive, case, model, folder, compared_with, job.inputs)
        yield target, baseline, folder


@contextlib.contextmanager
def open_code(project: Project, job: Job, test: CodeTest) -> Iterator[tuple[Target, Baseline, Path]]:
    """Like `open_model`. This runs the test once."""
    from pytest_ortperf.targets.code.target import CodeTarget, Recorded

    with _temporary_folder(project) as folder:
        baseline = migrated(
            project.baselines.find(job.owner, job.id, job.case, test.body), job.case, project.settings.root
        )
        owner = baseline.former_id.partition("::")[0] if baseline.former_id else job.owner
        file = project.settings.baselines / baselines.file_name(owner)
        recorded = Recorded(baseline.record, file) if baseline.record else None
        target = CodeTarget(project.codebase, job.case, test, folder, project.other_version() or recorded)
        job.on_test_passed(target.ending)
        yield target, baseline, folder


@contextlib.contextmanager
def _temporary_folder(project: Project) -> Iterator[Path]:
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
