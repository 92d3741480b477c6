"""The commit that a run is compared with: how its files differ, and how it configures each case."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytest_ortperf.config.matrix import Case, Matrix
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.settings import Settings, our_table, read_toml, settings_from
from pytest_ortperf.domain.errors import OldSideFailed, OrtperfError, Unobtainable
from pytest_ortperf.domain.records import RuntimeRecord
from pytest_ortperf.gate.jobs import Job, Lineup
from pytest_ortperf.gate.successors import with_successors
from pytest_ortperf.gate.when_to_collect import WhenToCollect
from pytest_ortperf.targets.code import changes
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.collecting import Listing
from pytest_ortperf.targets.code.old_cases import Lister
from pytest_ortperf.versions.diff import Diff
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import Files


class OtherCommit:
    """The base of a pull request, or the commit that --ort-against names.

    Its files come from git's diff. Its settings come from its own pyproject.toml. Its markers are known only by
    collecting its tests in a checkout, which is done only where they may differ.
    """

    def __init__(
        self,
        version: Version,
        settings: Settings,
        codebase: Codebase,
        lineup: Lineup,
        matrix: Callable[[Settings], Matrix],
    ) -> None:
        self.version = version
        self._settings = settings
        self._codebase = codebase
        self._work_tree = codebase.work_tree
        self._lineup = lineup
        self._matrix_of = matrix

    @property
    def diff(self) -> Diff:
        """Raises CodeNotFound."""
        return self._codebase.diff(self.version)

    @property
    def files(self) -> Files:
        """Those that it has otherwise than the work tree. Raises CodeNotFound."""
        return self.diff.files

    def differs_in(self, path: Path) -> bool:
        """In a file, or in anything below a folder."""
        names = self._work_tree.trees.names_in_today(str(path))
        return any(name == its_name or name.startswith(f"{its_name}/") for its_name in names for name in self.files)

    def its_own(self, path: Path) -> Path | None:
        """Its version of a file. None if it has none."""
        return self.files.get(self._work_tree.trees.in_today(str(path)) or "", path)

    def has_edited(self, job: Job) -> bool:
        """Whether a test of a model differs, or anything in its module but the other tests, or a conftest."""
        module = self._work_tree.from_top(job.owner) if job.invocation else None
        test = job.id.partition("[")[0].rpartition("::")[2]
        for name in self.files:
            if module and name.endswith((module, "conftest.py")):
                edit = self.diff.edit(name)
                if edit.outline:
                    return True
                for function in edit.functions:
                    is_another_test = function in edit.tests and function.rpartition(".")[2] != test
                    if not is_another_test:
                        return True
        return False

    def runtime(self, today: RuntimeRecord) -> RuntimeRecord:
        """The release that its requirements ask for. Raises PackageNotFound."""
        return changes.runtime_at(today, self._codebase.pins(self.diff))

    def case(self, job: Job, former_id: str | None = None) -> Case | None:
        """As this commit configures it. None if it has no such case, or if that can't be told."""
        with contextlib.suppress(OrtperfError):
            if job.invocation is None and job.case.model:
                return self._without_a_test(job.case, job.case.model)
            if self._may_configure_tests_otherwise:
                return self._of_tests.get(former_id or job.id)
            return job.case
        return None

    @functools.cached_property
    def _own_settings(self) -> Settings | None:
        """With this run's flags. None if they are as today's."""
        root = self._settings.root
        old = our_table(read_toml(self.its_own(root / "pyproject.toml")), root)
        new = our_table(read_toml(root / "pyproject.toml"), root)
        if old == new:
            return None
        settings = settings_from(old, self._settings.flags, root, self._settings.working_folder)
        return with_successors(settings, self.version.commit)

    @property
    def settings(self) -> Settings:
        """Raises UsageError."""
        return self._own_settings or self._settings

    def _without_a_test(self, case: Case, model: ModelRef) -> Case | None:
        if self._own_settings is None:
            return case
        matrix = self._matrix_of(self._own_settings)
        if not model.path and matrix.default_models:  # it may have had another revision, or another address
            listed = {ref.name: ref for ref in matrix.default_models.values}
            former_name = self._settings.former_address(model.name, listed)
            model = listed.get(model.name) or listed.get(former_name or "", model)
        return next((then for then in matrix.for_model(model) if then.label == case.label), None)

    @functools.cached_property
    def _when_to_collect(self) -> WhenToCollect:
        return WhenToCollect(self._codebase, self.diff, self._lineup)

    @property
    def _may_configure_tests_otherwise(self) -> bool:
        return self._own_settings is not None or self._when_to_collect.markers_may_differ

    @property
    def may_have_other_cases(self) -> bool:
        return self._when_to_collect.cases_may_differ or self._may_configure_tests_otherwise

    def why_unknown(self, job: Job) -> Unobtainable | None:
        """For a case that it wasn't found to have: why it may have it all the same."""
        module = self._work_tree.from_top(job.owner)
        if job.invocation is None or module is None or module in self.diff.added:
            return None
        if not self._may_configure_tests_otherwise or self.listing.is_whole:
            return None
        if any(test.owner == job.owner for test in self.listing.tests):
            return None
        return OldSideFailed(f"pytest can't collect {job.owner} at {self.version.label}, so its settings are unknown")

    @functools.cached_property
    def inputs_of_tests(self) -> Mapping[str, object]:
        """What each of its tests of a model passes to `ortperf`. One that doesn't get that far isn't among them."""
        ids = [job.id for job in self._lineup.jobs() if job.invocation and not job.case.is_code]
        return self.lister(self.version, ids).listing().inputs

    @functools.cached_property
    def _of_tests(self) -> Mapping[str, Case]:
        return {test.id: test.case for test in self.listing.tests}

    @functools.cached_property
    def listing(self) -> Listing:
        """Its cases, as pytest collects them in a checkout."""
        return self.lister(self.version).listing()

    def lister(self, version: Version | None, tries: Sequence[str] = ()) -> Lister:
        """None stands for the work tree."""
        return Lister(self._codebase, self._lineup.invocation(), self._settings.rules.timeout, version, tries)
