"""From a job to its target and its records."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.migration import migrated
from pytest_ortperf.gate.project import Project
from pytest_ortperf.store import baselines
from pytest_ortperf.store.lookup import Baseline
from pytest_ortperf.system import files
from pytest_ortperf.targets.code.runs import CodeTest
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.targets.target import Target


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
