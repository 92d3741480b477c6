"""What a case is compared with: a commit or a baseline. This is found here, for models and for code alike.

Opening may still fall back on the baseline, if the commit turns out not to have the model or the test.
"""

import functools
from typing import TYPE_CHECKING

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.records import ModelRecord
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.migration import migrated
from pytest_ortperf.gate.project import Project
from pytest_ortperf.store.lookup import Baseline
from pytest_ortperf.targets.target import AtCommit, Recorded

if TYPE_CHECKING:
    from pytest_ortperf.gate.other_commit import OtherCommit


class ComparedWith:
    """Finds the old version of one case.

    A pull request is compared with its base, and --ort-against may name another commit. In both cases the old version
    is `at_commit`. If there is no such commit, or it can't say what the case was, the old version is `recorded`.

    Everything but the baseline is found only when it is asked for, since that may take a pytest run at the commit.

    baseline: the case's record at the base, and in the work tree.
    commit: the commit that the run is compared with, if it applies to this case.
    """

    def __init__(self, project: Project, job: Job, digest: str = "", compiled: ModelRecord | None = None) -> None:
        """`digest` is of the model or the test, to follow a rename. `compiled` is a model that has compiled files."""
        self._project = project
        self._job = job
        found = project.baselines.find(job.owner, job.id, job.case, digest)
        self.baseline = migrated(found, job.case, project.settings.root, compiled)

    @property
    def commit(self) -> "OtherCommit | None":
        # Stored times are in the baseline, so a case that asks for those is compared with no commit.
        return None if self._job.case.rules.method is Method.STORED else self._project.other_commit

    @functools.cached_property
    def case_then(self) -> Case | None:
        """As the commit configures it. None if the commit has no such case, or if that can't be told."""
        return self.commit.case(self._job, self.baseline.former_id) if self.commit else None

    @functools.cached_property
    def at_commit(self) -> AtCommit | None:
        commit = self.commit
        if commit is None:
            return None
        today = self._job.case
        record = self.baseline.record
        parts = self._project.recorded_parts
        if self._project.settings.against:  # it names other files, and leaves the settings as they are today
            return AtCommit(commit.version, today, record, parts)
        if self.case_then:
            return AtCommit(commit.version, self.case_then, record, parts)
        if record and not today.is_code:  # a model's record says all that the commit could
            return None
        obstacle = commit.why_unknown(self._job)
        if record and obstacle:  # a baseline knows the settings too
            return None
        return AtCommit(commit.version, today, record, parts, obstacle)

    @property
    def baseline_without_the_commit(self) -> Baseline:
        """If the base has no record of the case, the branch's own judges it."""
        return self.baseline.or_its_own(self._project.baselines.base)

    @property
    def recorded(self) -> Recorded | None:
        baseline = self.baseline_without_the_commit
        if baseline.record is None:
            return None
        case_id = baseline.former_id or self._job.id
        is_of_a_test = self._job.id.startswith(f"{self._job.owner}::")
        owner = case_id.partition("::")[0] if is_of_a_test else case_id.removesuffix(f"[{self._job.case.label}]")
        return self._project.recorded(owner, case_id, baseline.record)
