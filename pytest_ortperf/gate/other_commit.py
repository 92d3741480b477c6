"""The commit that a run is compared with: how its files differ, and how it configures each case."""

import ast
import contextlib
import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytest_ortperf.config.matrix import Case, Matrix
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.settings import Settings, our_table, read_toml, settings_from
from pytest_ortperf.domain.errors import OldSideFailed, OrtperfError, Unobtainable
from pytest_ortperf.domain.records import RuntimeRecord
from pytest_ortperf.gate.jobs import Job, Lineup
from pytest_ortperf.targets.code import changes
from pytest_ortperf.targets.code.codebase import Codebase, is_a_test_file
from pytest_ortperf.targets.code.collecting import Listing
from pytest_ortperf.targets.code.old_cases import Lister
from pytest_ortperf.versions.diff import Diff
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import Files
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES
from pytest_ortperf.worker.watch.imports import file_of

_SETS_SOMETHING = re.compile(r"\bort_(?!code\b)|--ort-")
_OF_PYTEST = ("conftest.py", "pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg")


class OtherCommit:
    def __init__(
        self,
        version: Version,
        settings: Settings,
        codebase: Codebase,
        lineup: Lineup,
        matrix: Callable[[Settings], Matrix],
    ) -> None:
        self.version, self._settings, self._codebase, self._lineup = version, settings, codebase, lineup
        self._matrix_of, self._work_tree = matrix, codebase.work_tree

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
        return any(name == one or name.startswith(f"{one}/") for one in names for name in self.files)

    def its_own(self, path: Path) -> Path | None:
        """Its version of a file. None if it has none."""
        return self.files.get(self._work_tree.trees.in_today(str(path)) or "", path)

    def has_edited(self, job: Job) -> bool:
        """Whether a test of a model differs, or anything in its module but the other tests, or a conftest."""
        module = self._work_tree.from_top(job.owner) if job.invocation else None
        function = job.id.partition("[")[0].rpartition("::")[2]
        edits = (self.diff.edit(name) for name in self.files if module and name.endswith((module, "conftest.py")))
        return any(
            edit.outline or any(one not in edit.tests or one.rpartition(".")[2] == function for one in edit.functions)
            for edit in edits
        )

    def runtime(self, today: RuntimeRecord) -> RuntimeRecord:
        """The release that its requirements ask for. Raises PackageNotFound."""
        return changes.runtime_at(today, self._codebase.pins(self.diff))

    def case(self, job: Job, former_id: str | None = None) -> Case | None:
        """None if it has no such case, or if that can't be told."""
        with contextlib.suppress(OrtperfError):
            if job.invocation is None and job.case.model:
                return self._without_a_test(job.case, job.case.model)
            return self._of_tests.get(former_id or job.id) if self._may_configure_tests_otherwise else job.case
        return None

    @functools.cached_property
    def _own_settings(self) -> Settings | None:
        """With this run's flags. None if they are as today's."""
        root, settings = self._settings.root, self._settings
        old, new = (
            our_table(read_toml(path), root)
            for path in (self.its_own(root / "pyproject.toml"), root / "pyproject.toml")
        )
        return None if old == new else settings_from(old, settings.flags, root, settings.working_folder)

    def _without_a_test(self, case: Case, model: ModelRef) -> Case | None:
        if (settings := self._own_settings) is None:
            return case
        matrix = self._matrix_of(settings)
        if model.hub and (listed := matrix.default_models):
            model = next((one for one in listed.values if one.name == model.name), model)
        return next((one for one in matrix.for_model(model) if one.label == case.label), None)

    @functools.cached_property
    def _modules(self) -> list[str]:
        owners = {job.owner for job in self._lineup.jobs() if job.invocation}
        return sorted(filter(None, map(self._work_tree.from_top, owners)))

    @functools.cached_property
    def _sources_of_settings(self) -> list[str]:
        """Both versions of each file that may give a test one of our markers or flags."""
        names = {*self._modules, *(name for name in (*self._work_tree.names, *self.files) if name.endswith(_OF_PYTEST))}
        return [text for name in sorted(names) for text in self.diff.texts(name) if _SETS_SOMETHING.search(text)]

    @functools.cached_property
    def _may_configure_tests_otherwise(self) -> bool:
        """Collecting its tests takes a process, which is spared where no marker or flag of ours can differ."""
        if self._own_settings:
            return True
        if not (self.diff.in_substance and self._sources_of_settings):
            return False
        is_edited = any(name in self._modules or name.endswith(_OF_PYTEST) for name in self.diff.in_substance)
        return is_edited or any(map(_computes_a_setting, self._sources_of_settings))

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
        return {one.id: one.case for one in self.listing.tests}

    @functools.cached_property
    def listing(self) -> Listing:
        """Its cases, as pytest collects them in a checkout."""
        return self.lister(self.version).listing()

    def lister(self, version: Version | None, tries: Sequence[str] = ()) -> Lister:
        """None stands for the work tree."""
        return Lister(self._codebase, self._lineup.invocation(), self._settings.rules.timeout, version, tries)

    @property
    def may_have_other_cases(self) -> bool:
        """False if only documents, the bodies of functions, and files that no collection reads differ."""
        read = self._work_tree.start.read_by_collection
        names_read = None if read is None else self._work_tree.names_of(read)

        def may_matter(name: str) -> bool:
            edit = self.diff.edit(name)
            if name.endswith(_OF_PYTEST) or name in self.diff.removed:
                return True
            if name.endswith(".py"):
                return bool(edit.tests or edit.tests_gone or (edit.outline and self._may_shape_the_cases(name)))
            return not name.lower().endswith(MODEL_SUFFIXES) and (names_read is None or name in names_read)

        return any(map(may_matter, self.diff.in_substance)) or self._may_configure_tests_otherwise

    def _may_shape_the_cases(self, name: str) -> bool:
        """Of a module in which what runs on import differs."""
        is_about_tests = any(re.search("pytest|benchmark|ortperf", text) for text in self.diff.texts(name))
        return is_about_tests or is_a_test_file(name) or not self._are_all_cases_written_out

    @functools.cached_property
    def _are_all_cases_written_out(self) -> bool:
        in_use = self._work_tree.names_of(filter(None, map(file_of, list(sys.modules.values()))))
        names = self._codebase.naming(MAY_SHAPE_THE_CASES, ".py")
        # Other code only happens to have these words.
        helpers = in_use & self._codebase.naming("pytest", ".py")
        names = {name for name in names if name in helpers or is_a_test_file(name) or name.endswith("conftest.py")}
        return all(has_its_cases_written_out(self.diff.texts(name)[1]) for name in {*names, *self._modules})


def _computes_a_setting(source: str) -> bool:
    """Whether it may give one of our markers a value that isn't written out on the spot."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):  # it is a file of settings
        return False
    markers = [node for node in ast.walk(module) if isinstance(node, ast.Call) and ".ort_" in ast.unparse(node.func)]
    values = [value for marker in markers for value in (*marker.args, *(keyword.value for keyword in marker.keywords))]
    has_a_hook = re.search(r"\bdef pytest_|\badd_marker\b", source) is not None
    return has_a_hook or any(isinstance(node, ast.Name) for value in values for node in ast.walk(value))


# Whether a module's tests are the same whatever the code that it imports is like.
#
# Listing the cases of two versions takes as long as starting pytest twice. This spares that for the usual module, in
# which every test and every parameter is written out. Whatever isn't recognised here gets the listing.


MAY_SHAPE_THE_CASES = r"benchmark|ortperf|params *=|def pytest_|collect_ignore"
"""What a module must have to matter. Both git and Python understand it."""
_COMPUTES = re.compile(r"def pytest_|collect_ignore|allow_module_level|importorskip|globals\(|setattr\(|__test__")


def has_its_cases_written_out(source: str) -> bool:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    return not _COMPUTES.search(source) and all(map(_is_plain, module.body))


def _is_plain(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import():
            return True
        case ast.ImportFrom(names=names):
            return not any(re.match(r"(?i)\*|test", alias.asname or alias.name) for alias in names)
        case ast.Expr(value=ast.Constant()) | ast.Pass():
            return True
        case ast.Assign(targets=[ast.Name(id="pytestmark")], value=value):
            return _is_written_out(value)
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return not name.lower().startswith(("test", "pytest"))
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return all(map(_is_written_out, statement.decorator_list))
        case ast.ClassDef(bases=[], keywords=[]):
            return all(map(_is_written_out, statement.decorator_list)) and all(map(_is_plain, statement.body))
    return False


def _is_written_out(expression: ast.expr) -> bool:
    """Of a decorator or a marker: whether it has only literals, and names of pytest's."""
    names = (node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
    return all(name in ("pytest", "pytest_asyncio", "range") for name in names)
