"""From markers and flags to test items, each with its case and its id.

Whatever is wrong with the markers, flags or settings is refused here, before anything is measured.
"""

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
from typing import Any, NamedTuple

import pytest

from pytest_ortperf.config import project
from pytest_ortperf.config.matrix import Case, Marked, parse_markers
from pytest_ortperf.config.model_refs import ModelRef, file_ref
from pytest_ortperf.config.settings import check_not_read
from pytest_ortperf.domain.errors import OrtperfError, UsageError, did_you_mean
from pytest_ortperf.domain.text import inert, inert_line, one_line
from pytest_ortperf.plugin import arguments
from pytest_ortperf.plugin.arguments import CASE_FIXTURE, MARKERS
from pytest_ortperf.plugin.items import steady
from pytest_ortperf.plugin.state import PluginState

_NEED_A_VERDICT = ("--ort-budget", "--ort-tolerance", "--ort-against")
_OUR_FIXTURES = re.compile(rb"\bortperf\b|\bort_(case|inputs|session)\b")


@dataclass(frozen=True)
class Identity:
    """Which case an item is."""

    id: str
    owner: str
    """The model or test module in whose baseline file the case is recorded."""
    case: Case
    name_in_a_side: str = ""
    """The test's name as a side collects it. A side has our part of the id only if it needs our fixtures."""


IDENTITY = pytest.StashKey[Identity]()
NO_BENCHMARK = pytest.StashKey[bool]()
"""Set on a test that turned out to have nothing to gate."""
Gate = Callable[[pytest.Item], object]
"""Measures and judges an item's case."""


class _Parameter(str):
    """Other plugins print and save parameters, so ours reads as its label."""

    case: Case


class _NamedCase(NamedTuple):
    """A test's case, and what follows the function's name in its id."""

    case: Case
    brackets: str
    """With the test's own parameters and the case's label, as in `[3-cpu-t1]`."""
    plain_brackets: str
    """With the test's own parameters alone, as in `[3]`. Empty if it has none."""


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
    """Whether the item gets a verdict. A test that only takes `ort_session` has a case, and gets none."""
    if IDENTITY not in item.stash or NO_BENCHMARK in item.stash:
        return False
    return item.stash[IDENTITY].case.is_code or _gates_a_model(item)


def _gates_a_model(item: pytest.Item) -> bool:
    return isinstance(item, ModelItem) or "ortperf" in getattr(item, "fixturenames", ())


def _with_cases(items: Sequence[pytest.Item]) -> list[pytest.Item]:
    return [item for item in items if IDENTITY in item.stash]


def _sets_limits(mark: pytest.Mark) -> bool:
    if mark.name != "ort_gate":
        return False
    tables = [mark.kwargs, *(argument for argument in mark.args if isinstance(argument, dict))]
    return any("budget" in table or "tolerance" in table for table in tables)


class Collection:
    """Gives every item of ours its case, and refuses a run that would not do what was asked.

    1. If the command names only models, files that can't use our fixtures are left out, and never imported.
    2. Each case of a model that is gated without a test becomes a `ModelItem`.
    3. `parametrize` repeats a test of ours for each of its cases. A test whose markers are wrong, or don't go with the
       flags, gets no cases and is noted as refused.
    4. When all is collected, each such item gets its `Identity`, and those that our flags leave out are deselected.
    5. Once pytest and other plugins have made their selection, a refused test that is still in it ends the run as a
       usage error. If there is none, the flags are checked against the cases that are left.
    """

    def __init__(self, state: PluginState, gate: Gate) -> None:
        self._state = state
        self._gate = gate
        self._config = state.config
        self._problem_with_models: str | None = None
        """Why the models that need no test have no cases."""
        self._refusals: dict[tuple[object, str], str] = {}
        """Why a test function can't run, by its module or class and its name. It counts only if it is selected."""
        self._code_tests: set[pytest.Item] = set()
        self._has_cases = False
        """Whether any was collected, selected or not. A refused test counts."""
        self._only_models = arguments.asks_only_for_models(self._config) and not arguments.is_a_side(self._config)
        self._relevance = Relevance(state.settings.root)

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
        if runs_code and not self._relevance.may_use_our_fixtures(collection_path):
            return True
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            try:
                ours = [item for model in self._standalone_models() for item in self._model_items(collector, model)]
                report.result[:0] = ours
            except OrtperfError as error:
                self._problem_with_models = str(error)
        return report

    def _standalone_models(self) -> Sequence[ModelRef]:
        """Those that are gated without a test. The file's are left out when other paths were asked for."""
        settings = self._state.settings
        if settings.flag_axes.models:
            return self._default_models()
        if not settings.file_axes.models:
            return ()
        if self._config.args_source != pytest.Config.ArgsSource.ARGS:
            return self._default_models()

        folders = [project.absolute(word, settings.working_folder) for word in self._config.args if os.path.isdir(word)]
        if not folders:
            return ()
        if settings.root in folders:
            return self._default_models()
        return [
            model
            for model in self._default_models()
            if any((model.path or settings.root).is_relative_to(folder) for folder in folders)
        ]

    def _default_models(self) -> Sequence[ModelRef]:
        """Those that the flags name, or else those of the settings."""
        models = self._state.matrix.default_models
        return models.values if models else ()

    def _model_items(self, session: pytest.Session, model: ModelRef) -> list[ModelItem]:
        path = self._state.settings.root / inert_line(model.name).replace("://", "/")
        items = []
        for case in self._state.matrix.for_model(model):
            identity = Identity(f"{model.name}[{case.label}]", model.name, case)
            name = inert_line(identity.id)
            items.append(ModelItem.from_parent(session, name=name, path=path, gate=self._gate, identity=identity))
        return items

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
        """Empty if the test is refused."""
        try:
            marked = self._read_markers(node)
            if not (is_code or arguments.is_a_side(self._config)):
                _check_that_markers_apply(node, fixtures)
        except OrtperfError as error:
            self._refuse(node, f"{node.nodeid}: {error}")
            return []

        try:
            if is_code and arguments.MODEL_FIXTURES.isdisjoint(fixtures):
                return self._state.matrix.for_code(marked, node.nodeid)
            cases = self._state.matrix.for_test(marked, node.nodeid, _passes_a_model(node.function))
            return [replace(case, is_code=is_code) for case in cases]
        except OrtperfError as error:
            self._refuse(node, str(error))
            return []

    def _read_markers(self, node: pytest.Function) -> Marked:
        ours = []
        for mark in node.iter_markers():
            if not mark.name.startswith("ort_"):
                continue
            if mark.name in MARKERS:
                ours.append((mark.name, mark.args, mark.kwargs))
            elif not self._is_registered(mark.name):
                raise UsageError(
                    f"unknown marker {mark.name}.{did_you_mean(mark.name, MARKERS)} Ours are {', '.join(MARKERS)}."
                )
        return parse_markers(ours, self._state.settings.root, self._state.notices)

    def _is_registered(self, name: str) -> bool:
        return any(re.match(rf"{re.escape(name)}\b", line) for line in self._config.getini("markers"))

    def add_code_test(self, item: pytest.Item) -> None:
        if not self._code_tests and arguments.measures_here(self._config):
            self._state.machine.launcher.warm()
        self._code_tests.add(item)
        item.add_marker("ortperf")

    def refuse_idle_markers(self, metafunc: pytest.Metafunc) -> None:
        """For a test that has our markers, and nothing for them to apply to."""
        definition = metafunc.definition
        if definition.get_closest_marker("ort_code"):
            remedy = "Give it pytest-benchmark's argument `benchmark`, and call it."
        elif "benchmark" in metafunc.fixturenames:
            remedy = "To gate its benchmark, add @pytest.mark.ort_code."
        else:
            remedy = "Give it the argument `ortperf`, and call it."
        self._refuse(
            definition,
            f"{definition.nodeid} has ort_ markers and none of their fixtures, so it would measure nothing. {remedy}",
        )

    def _refuse(self, test: pytest.Function, reason: str) -> None:
        """Not raised here: pytest collects every test of a module, before it selects any."""
        self._refusals.setdefault((test.parent, test.originalname), reason)

    def _refusal_of(self, item: pytest.Item) -> str | None:
        if not isinstance(item, pytest.Function):
            return None
        return self._refusals.get((item.parent, item.originalname))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        for item in items:
            if isinstance(item, pytest.Function):
                self._identify(item)
        if arguments.is_a_side(self._config):  # whose cases the real run has checked and chosen
            return (yield)

        self._state.notices += self._limits_that_nothing_applies(items)
        ids = Counter(item.stash[IDENTITY].id for item in _with_cases(items))
        refused = [item for item in items if self._refusal_of(item)]
        for item in refused:
            item.add_marker("ortperf")  # so that `-m ortperf` doesn't pass over it
        self._has_cases = bool(ids or refused)
        if not self._problem_with_models:
            self._deselect_unwanted(items)
        disguised = self._disguise_as_benchmarks(items)

        yield  # pytest applies -k and -m, and other plugins make their own selection

        for item in disguised:
            item.fixturenames = [name for name in item.fixturenames if name != "benchmark"]
        self._state.items = _with_cases(items)
        try:
            self._check_selection(items, ids, refused)
            self._state.notices += self._missed_by_keywords(refused)
            # A module that failed to import may have held the missing cases.
            if not (session.testsfailed or arguments.only_lists_cases(self._config)):
                self._check(self._state.items)
        except OrtperfError as error:
            items.clear()
            if not self._state.is_xdist_worker:
                raise pytest.UsageError(inert(str(error))) from None
            self._config.workeroutput["ortperf"] = {"error": str(error)}  # type: ignore[attr-defined]

    def _identify(self, item: pytest.Function) -> None:
        """Give it its `Identity`, if it has a case."""
        named = _as_parametrized(item) or self._as_a_plain_code_test(item)
        if named is None:
            return

        owner = file_ref(item.path, self._state.settings.root).name
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        function = "::".join([*classes, item.originalname])
        if arguments.MODEL_FIXTURES.isdisjoint(item.fixturenames):
            name_in_a_side = function + named.plain_brackets
        else:
            name_in_a_side = item.nodeid.partition("::")[2]
        item.stash[IDENTITY] = Identity(
            id=f"{owner}::{function}{steady(named.brackets, item)}",
            owner=owner,
            case=named.case,
            name_in_a_side=one_line(steady(name_in_a_side, item)),
        )

    def _as_a_plain_code_test(self, item: pytest.Function) -> _NamedCase | None:
        """For one that we didn't parametrize: its case has no label, or it is a unittest method."""
        if item not in self._code_tests:
            return None
        cases = self._cases_of(item, item.fixturenames, is_code=True)
        if not cases:
            return None
        if len(cases) > 1:
            self._refuse(
                item, f"{item.nodeid} can't be given several cases. Put its ort_ markers on a plain test function."
            )
            return None

        case = cases[0]
        plain_brackets = item.name.removeprefix(item.originalname)
        if not case.label:
            return _NamedCase(case, plain_brackets, plain_brackets)
        parameters = plain_brackets[1:-1]
        brackets = f"[{parameters}-{case.label}]" if parameters else f"[{case.label}]"
        return _NamedCase(case, brackets, plain_brackets)

    def _limits_that_nothing_applies(self, items: list[pytest.Item]) -> list[str]:
        """On a module or a class. Such a marker may be shared with other modules, so this is no error."""
        if any("::" in word for word in self._config.args):
            return []  # the tests that apply it may just not have been collected
        applied: dict[str, bool] = {}
        for item in items:
            for node, mark in item.iter_markers_with_node("ort_gate"):
                if _sets_limits(mark):
                    may_apply_them = is_gated(item) or self._refusal_of(item) is not None
                    applied[node.nodeid] = applied.get(node.nodeid, False) or may_apply_them
        return [
            f"Nothing applies the limits in the ort_gate of {name}: none of its tests calls ortperf()."
            for name, is_applied in applied.items()
            if not is_applied
        ]

    def _deselect_unwanted(self, items: list[pytest.Item]) -> None:
        unwanted = [item for item in items if not self._is_wanted(item)]
        if unwanted:
            self._config.hook.pytest_deselected(items=unwanted)
            items[:] = [item for item in items if self._is_wanted(item)]

    def _is_wanted(self, item: pytest.Item) -> bool:
        """By our own flags."""
        only_cases = self._state.settings.only_cases
        if IDENTITY not in item.stash:
            if only_cases:
                return False
            may_take_the_model = self._refusal_of(item) is not None and CASE_FIXTURE in getattr(
                item, "fixturenames", ()
            )
            return may_take_the_model or not self._only_models

        identity = item.stash[IDENTITY]
        if only_cases:
            return identity.id in only_cases
        models = self._state.matrix.default_models if self._only_models else None
        if models and identity.case.model not in models.values:
            return False
        return identity.case.selected

    def _disguise_as_benchmarks(self, items: list[pytest.Item]) -> list[Any]:
        """--benchmark-only and --benchmark-skip look for pytest-benchmark's fixture."""
        if not (self._config.getoption("benchmark_only", False) or self._config.getoption("benchmark_skip", False)):
            return []
        of_models: list[Any] = [item for item in _with_cases(items) if _gates_a_model(item)]
        disguised = [item for item in of_models if "benchmark" not in item.fixturenames]
        for item in disguised:
            item.fixturenames = [*item.fixturenames, "benchmark"]
        return disguised

    def _check_selection(self, selected: list[pytest.Item], ids: Counter[str], refused: list[pytest.Item]) -> None:
        """`ids` and `refused` are of all that was collected."""
        if self._problem_with_models:
            raise UsageError(self._problem_with_models)
        self._raise_any_refusal(selected)

        for item in _with_cases(selected):
            case_id = item.stash[IDENTITY].id
            if ids[case_id] > 1:
                raise UsageError(f"Duplicate id {case_id}: two tests would share a baseline. Rename one.")

        for case_id in self._state.settings.only_cases:
            if case_id not in ids:
                self._raise_any_refusal(refused)  # the case may be one that a refused test didn't get
                raise UsageError(
                    f"--ort-case {case_id} matches no case.{did_you_mean(case_id, ids)} "
                    "`pytest --collect-only -q` lists them."
                )

    def _raise_any_refusal(self, items: list[pytest.Item]) -> None:
        for item in items:
            refusal = self._refusal_of(item)
            if refusal:
                raise UsageError(refusal)

    def _missed_by_keywords(self, refused: list[pytest.Item]) -> list[str]:
        """A refused test has no case in its id, so `-k cuda` leaves it out even if it was meant."""
        if not self._config.option.keyword:
            return []
        return [f"Not selected, and would be refused: {self._refusal_of(item)}" for item in refused]

    def _check(self, items: list[pytest.Item]) -> None:
        """Whatever can be refused before anything is measured. `items` are the selected ones that have a case."""
        if arguments.is_under_codspeed(self._config) and not self._has_cases:
            return
        self._check_that_flags_apply(items)
        if not self._has_cases:
            return

        state = self._state
        for item in items:
            case = item.stash[IDENTITY].case
            if isinstance(item, ModelItem) and case.model:
                state.project.check_model(case.model, case.rules.inputs)
        state.matrix.check_flags_matched()

        identities = [item.stash[IDENTITY] for item in items]
        cases = [identity.case for identity in identities]
        models = [case.model.path for case in cases if case.model and case.model.path]
        inputs = [path for case in cases for path in case.rules.inputs]
        check_not_read(state.outputs, [*models, *inputs])
        if not self._config.option.collectonly:
            self._check_baselines_and_runtimes(identities)

    def _check_that_flags_apply(self, items: list[pytest.Item]) -> None:
        typed = arguments.typed_flags(self._config)
        if "--ort-code" in typed and not self._code_tests:
            raise UsageError("--ort-code matches no case: no collected test uses `benchmark`. Check the tests' path.")
        if typed and not self._has_cases:
            raise UsageError(
                f"{typed[0]} matches no case: no model was named, and no collected test uses ortperf or ort_code. "
                "Add --ort-model PATH, or the tests' path."
            )
        limits = [flag for flag in typed if flag.startswith(_NEED_A_VERDICT)]
        if limits and items and not any(map(is_gated, items)):
            raise UsageError(f"{limits[0]} matches no case: no selected test calls ortperf(), so none is judged.")

    def _check_baselines_and_runtimes(self, identities: Sequence[Identity]) -> None:
        state = self._state
        for model in self._standalone_models():
            state.project.baselines.check_name_is_free(model)
        if state.project.other_model and any(identity.case.is_code for identity in identities):
            raise UsageError("--ort-against names a model, and code can only be compared with a commit. Give git:REF.")
        state.project.check(
            {identity.case.runtime for identity in identities if not identity.case.runtime.eps},
            [(identity.owner, identity.id) for identity in identities],
        )


def _as_parametrized(item: pytest.Function) -> _NamedCase | None:
    """For a test that `Collection.parametrize` gave its case."""
    callspec = getattr(item, "callspec", None)
    if callspec is None:
        return None
    parameter = callspec.params.get(CASE_FIXTURE)
    if not isinstance(parameter, _Parameter):
        return None

    # pytest escapes what isn't ASCII in its ids; ours keep it.
    escaped = parameter.encode("unicode_escape").decode()
    before_ours = callspec.id.removesuffix(escaped if callspec.id.endswith(escaped) else parameter)
    plain_brackets = f"[{before_ours.removesuffix('-')}]" if before_ours else ""
    return _NamedCase(parameter.case, f"[{before_ours}{parameter.case.label}]", plain_brackets)


def _check_that_markers_apply(node: pytest.Function, fixtures: Names[str]) -> None:
    """For a test that gates no code."""
    if any(mark.name == "ort_code" for mark in node.own_markers):
        if "ortperf" in fixtures:
            raise UsageError("ort_code gates `benchmark`, and ortperf() gates a model. Give each a test of its own.")
        raise UsageError(
            "ort_code would measure nothing. Give it pytest-benchmark's argument `benchmark`, and call it."
        )
    if any(map(_sets_limits, node.own_markers)) and "ortperf" not in fixtures:
        raise UsageError("nothing would check its ort_gate. Give it the argument `ortperf`, and call it.")


def _passes_a_model(function: Any) -> bool:
    """Whether the test calls `ortperf(model=...)`. If so, it isn't run once for each of the project's models."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return False

    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "ortperf":
            if node.args or any(keyword.arg == "model" for keyword in node.keywords):
                return True
    return False


class Relevance:
    """For a run that asks only for models: which of the project's tests could take one, going by their text."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._mentions_us = functools.cache(_mentions_us)

    def may_use_our_fixtures(self, path: Path) -> bool:
        """Of a module, or of any module in a folder. A conftest above it may use them on its behalf."""
        conftests = (folder / "conftest.py" for folder in path.parents if folder.is_relative_to(self._root))
        if any(map(self._mentions_us, (path, *conftests))):
            return True

        for folder, subfolders, names in os.walk(path):
            subfolders[:] = [name for name in subfolders if _may_hold_tests(Path(folder, name))]
            if any(self._mentions_us(Path(folder, name)) for name in names if name.endswith(".py")):
                return True
        return False


def _may_hold_tests(folder: Path) -> bool:
    """False for a hidden folder, and for a virtual environment."""
    return not folder.name.startswith(".") and not os.path.exists(folder / "pyvenv.cfg")


def _mentions_us(path: Path) -> bool:
    return os.path.isfile(path) and _OUR_FIXTURES.search(path.read_bytes()) is not None
