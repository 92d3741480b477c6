"""From markers and flags to test items."""

import ast
import functools
import inspect
import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from collections.abc import Collection as Names
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from pytest_ortperf.config import project
from pytest_ortperf.config.matrix import Case, parse_markers
from pytest_ortperf.config.model_refs import ModelRef, file_ref
from pytest_ortperf.config.settings import check_not_read
from pytest_ortperf.domain.errors import OrtperfError, UsageError, did_you_mean
from pytest_ortperf.domain.text import inert, inert_line, one_line
from pytest_ortperf.plugin import arguments
from pytest_ortperf.plugin.arguments import CASE_FIXTURE, MARKERS
from pytest_ortperf.plugin.items import steady
from pytest_ortperf.plugin.state import PluginState

_NEED_A_VERDICT = ("--ort-budget", "--ort-tolerance", "--ort-against")


@dataclass(frozen=True)
class Identity:
    id: str
    owner: str
    case: Case
    name_in_a_side: str = ""
    """A side has our part of the id only if it needs our fixtures."""


IDENTITY = pytest.StashKey[Identity]()
NO_BENCHMARK = pytest.StashKey[bool]()
"""Set on a test that turned out to have nothing to gate."""
Gate = Callable[[pytest.Item], object]
"""Measures and judges an item's case."""


class _Parameter(str):
    """Other plugins print and save parameters, so ours reads as its label."""

    case: Case


class ModelItem(pytest.Item):
    """A case that needs no test file."""

    def __init__(self, *, gate: Gate, identity: Identity, **keywords: Any) -> None:
        super().__init__(nodeid=inert_line(identity.id), **keywords)
        self._gate = gate
        self.stash[IDENTITY] = identity
        self.fixturenames: list[str] = []
        self.add_marker("ortperf")

    def runtest(self) -> None:
        self._gate(self)

    def reportinfo(self) -> tuple[Path, int, str]:
        # Where this ends the id, pytest takes it for a dotted name, and prints a.onnx as a::onnx.
        return self.path, 0, f"{self.name} "


def is_gated(item: pytest.Item) -> bool:
    if IDENTITY not in item.stash or NO_BENCHMARK in item.stash:
        return False
    return (
        item.stash[IDENTITY].case.is_code
        or isinstance(item, ModelItem)
        or "ortperf" in getattr(item, "fixturenames", ())
    )


def sets_limits(mark: pytest.Mark) -> bool:
    keys = {*mark.kwargs, *(key for table in mark.args if isinstance(table, dict) for key in table)}
    return mark.name == "ort_gate" and bool(keys & {"budget", "tolerance"})


class Collection:
    def __init__(self, state: PluginState, gate: Gate) -> None:
        self._state, self._gate = state, gate
        self._config = state.config
        self._problems: list[str] = []
        self._code_tests: set[pytest.Item] = set()
        self._has_cases = False
        self._only_models = arguments.asks_only_for_models(self._config) and not arguments.is_a_side(self._config)
        self._relevance = Relevance(state.settings.root)

    @property
    def _has_path_arguments(self) -> bool:
        return self._config.args_source == pytest.Config.ArgsSource.ARGS

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        """pytest never ignores a folder that `testpaths` names."""
        if self._only_models and self._config.args_source is pytest.Config.ArgsSource.TESTPATHS:
            folder = self._config.invocation_params.dir
            self._config.args = [
                word for word in self._config.args if self._relevance.may_use_our_fixtures(folder / word)
            ]

    @pytest.hookimpl(trylast=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        if not self._only_models or collection_path.name == "__init__.py":
            return None
        runs_code = collection_path.suffix == ".py" or os.path.isfile(collection_path / "conftest.py")
        return True if runs_code and not self._relevance.may_use_our_fixtures(collection_path) else None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            try:
                report.result[:0] = [
                    item for model in self.standalone_models() for item in self._items(collector, model)
                ]
            except OrtperfError as error:
                self._problems.append(str(error))
        return report

    def standalone_models(self) -> Sequence[ModelRef]:
        """Those that are gated without a test. The file's are left out when other paths were asked for."""
        settings = self._state.settings
        if settings.flag_axes.models and (models := self._state.matrix.default_models):
            return models.values
        folders = [project.absolute(word, settings.working_folder) for word in self._config.args if os.path.isdir(word)]
        if (self._has_path_arguments and not folders) or not settings.file_axes.models:
            return ()
        return [
            model
            for model in (self._state.matrix.default_models.values if self._state.matrix.default_models else ())
            if not self._has_path_arguments
            or any(
                (model.path or settings.root).is_relative_to(folder) or folder == settings.root for folder in folders
            )
        ]

    def _items(self, session: pytest.Session, model: ModelRef) -> list[ModelItem]:
        cases = self._state.matrix.for_model(model)
        ids = tuple(f"{model.name}[{case.label}]" for case in cases)
        path = self._state.settings.root / inert_line(model.name).replace("://", "/")
        return [
            ModelItem.from_parent(
                session,
                name=inert_line(case_id),
                path=path,
                gate=self._gate,
                identity=Identity(case_id, model.name, case),
            )
            for case_id, case in zip(ids, cases, strict=True)
        ]

    def parametrize(self, metafunc: pytest.Metafunc, is_code: bool) -> None:
        cases = self._cases_of(metafunc.definition, metafunc.fixturenames, is_code)
        if not any(case.label for case in cases):
            return  # code that is left to its own choices keeps pytest's own id
        if CASE_FIXTURE not in metafunc.fixturenames:
            metafunc.fixturenames.append(CASE_FIXTURE)
        parameters = []
        for case in cases:
            parameter = _Parameter(inert_line(case.label))
            parameter.case = case
            parameters.append(pytest.param(parameter, id=str(parameter), marks=pytest.mark.ortperf))
        metafunc.parametrize(CASE_FIXTURE, parameters, indirect=True)

    def _cases_of(self, node: pytest.Function, fixtures: Names[str], is_code: bool) -> list[Case]:
        """Empty if its markers are wrong. That is reported when all is collected."""
        try:
            marks = [mark for mark in node.iter_markers() if mark.name.startswith("ort_")]
            for mark in marks:
                if mark.name not in MARKERS and not self._is_registered(mark.name):
                    raise UsageError(
                        f"unknown marker {mark.name}.{did_you_mean(mark.name, MARKERS)} Ours are {', '.join(MARKERS)}."
                    )
            ours = [(mark.name, mark.args, mark.kwargs) for mark in marks if mark.name in MARKERS]
            marked = parse_markers(ours, self._state.settings.root, self._state.notices)
            if not (is_code or arguments.is_a_side(self._config)):
                _check_that_markers_apply(node, fixtures)
        except OrtperfError as error:
            self._problems.append(f"{node.nodeid}: {error}")
            return []
        try:
            if is_code and arguments.MODEL_FIXTURES.isdisjoint(fixtures):
                return self._state.matrix.for_code(marked, node.nodeid)
            cases = self._state.matrix.for_test(marked, node.nodeid, _passes_a_model(node.function))
            return [replace(case, is_code=is_code) for case in cases]
        except OrtperfError as error:
            self._problems.append(str(error))
            return []

    def add_code_test(self, item: pytest.Item) -> None:
        if not self._code_tests and arguments.measures_here(self._config):
            self._state.machine.launcher.warm()
        self._code_tests.add(item)
        item.add_marker("ortperf")

    def _is_registered(self, name: str) -> bool:
        return any(re.match(rf"{re.escape(name)}\b", line) for line in self._config.getini("markers"))

    def refuse_idle_markers(self, metafunc: pytest.Metafunc) -> None:
        definition, remedy = metafunc.definition, "Give it the argument `ortperf`, and call it."
        if definition.get_closest_marker("ort_code"):
            remedy = "Give it pytest-benchmark's argument `benchmark`, and call it."
        elif "benchmark" in metafunc.fixturenames:
            remedy = "To gate its benchmark, add @pytest.mark.ort_code."
        self._problems.append(
            f"{definition.nodeid} has ort_ markers and none of their fixtures, so it would measure nothing. {remedy}"
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        for item in items:
            self._identify(item)
        if arguments.is_a_side(self._config):  # whose cases the real run has checked and chosen
            return (yield)
        self._state.notices += self._limits_that_nothing_applies(items)
        self._has_cases = any(IDENTITY in item.stash for item in items)
        ids = Counter(item.stash[IDENTITY].id for item in items if IDENTITY in item.stash)
        self._problems += [
            f"Duplicate id {name}: two tests would share a baseline. Rename one."
            for name, uses in ids.items()
            if uses > 1
        ]
        self._problems += [
            f"--ort-case {name} matches no case.{did_you_mean(name, ids)} `pytest --collect-only -q` lists them."
            for name in self._state.settings.only_cases
            if name not in ids
        ]
        if not self._problems and (dropped := [item for item in items if not self._is_wanted(item)]):
            self._config.hook.pytest_deselected(items=dropped)
            items[:] = filter(self._is_wanted, items)
        disguised = self._disguise_as_benchmarks(items)
        yield
        self._state.items = [item for item in items if IDENTITY in item.stash]
        for item in disguised:
            item.fixturenames = [name for name in item.fixturenames if name != "benchmark"]
        try:
            if self._problems:
                raise UsageError(self._problems[0])
            # A module that failed to import may have held the missing cases.
            if not (session.testsfailed or arguments.only_lists_cases(self._config)):
                self._check([item for item in items if IDENTITY in item.stash])
        except OrtperfError as error:
            items.clear()
            if not self._state.is_xdist_worker:
                raise pytest.UsageError(inert(str(error))) from None
            self._config.workeroutput["ortperf"] = {"error": str(error)}  # type: ignore[attr-defined]

    def _limits_that_nothing_applies(self, items: list[pytest.Item]) -> list[str]:
        """On a module or a class. Such a marker may be shared with other modules, so this is no error."""
        if any("::" in word for word in self._config.args):
            return []  # the tests that apply it may just not have been collected
        applied: dict[str, bool] = {}
        for item in items:
            for node, mark in item.iter_markers_with_node("ort_gate"):
                if sets_limits(mark):
                    applied[node.nodeid] = applied.get(node.nodeid, False) or is_gated(item)
        return [
            f"Nothing applies the limits in the ort_gate of {name}: none of its tests calls ortperf()."
            for name, is_applied in applied.items()
            if not is_applied
        ]

    def _identify(self, item: pytest.Item) -> None:
        if not isinstance(item, pytest.Function):
            return
        callspec = getattr(item, "callspec", None)
        parameter = callspec.params.get(CASE_FIXTURE) if callspec else None
        if callspec and isinstance(parameter, _Parameter):
            # pytest escapes what isn't ASCII in its ids; ours keep it.
            escaped = parameter.encode("unicode_escape").decode()
            theirs = callspec.id.removesuffix(escaped if callspec.id.endswith(escaped) else parameter)
            case, ending = parameter.case, f"[{theirs}{parameter.case.label}]"
            plain_ending = f"[{theirs.removesuffix('-')}]" if theirs else ""
        elif item in self._code_tests and (cases := self._cases_of(item, item.fixturenames, is_code=True)):
            if len(cases) > 1:
                self._problems.append(
                    f"{item.nodeid} can't be given several cases. Put its ort_ markers on a plain test function."
                )
            case = cases[0]
            plain_ending = item.name.removeprefix(item.originalname)
            ending = f"[{'-'.join(filter(None, [plain_ending[1:-1], case.label]))}]" if case.label else plain_ending
        else:
            return
        owner = file_ref(item.path, self._state.settings.root).name
        names = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        start = "::".join([*names, item.originalname])
        in_a_side = item.nodeid.partition("::")[2]
        if arguments.MODEL_FIXTURES.isdisjoint(item.fixturenames):
            in_a_side = start + plain_ending
        item.stash[IDENTITY] = Identity(
            f"{owner}::{start}{steady(ending, item)}", owner, case, one_line(steady(in_a_side, item))
        )

    def _is_wanted(self, item: pytest.Item) -> bool:
        only_cases = self._state.settings.only_cases
        if IDENTITY not in item.stash:
            return not (self._only_models or only_cases)
        identity, models = item.stash[IDENTITY], self._only_models and self._state.matrix.default_models
        if only_cases:
            return identity.id in only_cases
        return identity.case.selected and (not models or identity.case.model in models.values)

    def _disguise_as_benchmarks(self, items: list[pytest.Item]) -> list[Any]:
        """--benchmark-only and --benchmark-skip look for pytest-benchmark's fixture."""
        if not (self._config.getoption("benchmark_only", False) or self._config.getoption("benchmark_skip", False)):
            return []
        ours: list[Any] = [item for item in items if IDENTITY in item.stash]
        ours = [
            item
            for item in ours
            if "benchmark" not in item.fixturenames and (isinstance(item, ModelItem) or "ortperf" in item.fixturenames)
        ]
        for item in ours:
            item.fixturenames = [*item.fixturenames, "benchmark"]
        return ours

    def _check(self, items: list[pytest.Item]) -> None:
        """Whatever can be refused before anything is measured."""
        state = self._state
        if arguments.is_under_codspeed(self._config) and not self._has_cases:
            return
        if "--ort-code" in arguments.typed_flags(self._config) and not self._code_tests:
            raise UsageError("--ort-code matches no case: no collected test uses `benchmark`. Check the tests' path.")
        if not self._has_cases:
            if typed := arguments.typed_flags(self._config):
                raise UsageError(
                    f"{typed[0]} matches no case: no model was named, and no collected test uses ortperf or ort_code. "
                    "Add --ort-model PATH, or the tests' path."
                )
            return
        limits = [flag for flag in arguments.typed_flags(self._config) if flag.startswith(_NEED_A_VERDICT)]
        if limits and items and not any(map(is_gated, items)):
            raise UsageError(f"{limits[0]} matches no case: no selected test calls ortperf(), so none is judged.")
        identities = [item.stash[IDENTITY] for item in items]
        for item, identity in zip(items, identities, strict=True):
            if isinstance(item, ModelItem) and identity.case.model:
                state.project.check_model(identity.case.model, identity.case.rules.inputs)
        state.matrix.check_flags_matched()
        models = [one.case.model.path for one in identities if one.case.model and one.case.model.path]
        check_not_read(state.outputs, [*models, *(path for one in identities for path in one.case.rules.inputs)])
        if not self._config.option.collectonly:
            for model in self.standalone_models():
                state.project.baselines.check_name_is_free(model)
            if state.project.other_model and any(identity.case.is_code for identity in identities):
                raise UsageError(
                    "--ort-against names a model, and code can only be compared with a commit. Give git:REF."
                )
            state.project.check(
                {identity.case.runtime for identity in identities if not identity.case.runtime.eps},
                [(identity.owner, identity.id) for identity in identities],
            )


def _check_that_markers_apply(node: pytest.Function, fixtures: Names[str]) -> None:
    if any(mark.name == "ort_code" for mark in node.own_markers):
        raise UsageError(
            "ort_code gates `benchmark`, and ortperf() gates a model. Give each a test of its own."
            if "ortperf" in fixtures
            else "ort_code would measure nothing. Give it pytest-benchmark's argument `benchmark`, and call it."
        )
    if any(map(sets_limits, node.own_markers)) and "ortperf" not in fixtures:
        raise UsageError("nothing would check its ort_gate. Give it the argument `ortperf`, and call it.")


def _passes_a_model(function: Any) -> bool:
    """Whether the test calls `ortperf(model=...)`. If so, it isn't run once for each of the project's models."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return False
    return any(
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and node.func.id == "ortperf"
        and (node.args or any(keyword.arg == "model" for keyword in node.keywords))
        for node in ast.walk(tree)
    )


# For a run that asks only for models: which of the project's tests could take one. The others aren't imported.


_MENTION = re.compile(rb"\bortperf\b|\bort_(case|inputs|session)\b")


class Relevance:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._mentions_us = functools.cache(_mentions_us)

    def may_use_our_fixtures(self, path: Path) -> bool:
        """Of a module, or of any module in a folder. A conftest above it may use them on its behalf."""
        conftests = (folder / "conftest.py" for folder in path.parents if folder.is_relative_to(self._root))
        if any(map(self._mentions_us, (path, *conftests))):
            return True
        for folder, inner, names in os.walk(path):
            inner[:] = [
                name for name in inner if name[0] != "." and not os.path.exists(Path(folder, name, "pyvenv.cfg"))
            ]
            if any(self._mentions_us(Path(folder, name)) for name in names if name.endswith(".py")):
                return True
        return False


def _mentions_us(path: Path) -> bool:
    return os.path.isfile(path) and _MENTION.search(path.read_bytes()) is not None
