"""The entry point. Every pytest run loads this, so the rest is imported only when a run needs it."""

import os
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_ortperf.config import project
from pytest_ortperf.config.flags import FLAGS
from pytest_ortperf.plugin import arguments
from pytest_ortperf.plugin.arguments import CASE_FIXTURE, IMPORT_PATHS, MARKERS

if TYPE_CHECKING:
    from pytest_ortperf.plugin.collection import Collection
    from pytest_ortperf.plugin.execution import Execution
    from pytest_ortperf.plugin.fixtures import CaseValues
    from pytest_ortperf.plugin.results import Results
    from pytest_ortperf.plugin.state import PluginState
    from pytest_ortperf.system.workers import Launcher


class _Parts(NamedTuple):
    """They are made when a run first needs the plugin."""

    state: "PluginState"
    collection: "Collection"
    execution: "Execution"
    results: "Results | None"
    """Only the controller gathers results, since only it writes files."""


_PARTS = pytest.StashKey[_Parts]()
_LEFT_TO_CODSPEED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ortperf", "ONNX model latency gate (pytest-ortperf)")
    for name, (metavar, repeatable, text) in FLAGS.items():
        kind: dict[str, Any] = {"action": "store_true"} if metavar is None else {"metavar": metavar}
        kind |= {"action": "append"} if repeatable else {}
        group.addoption(f"--ort-{name}", default=None, help=text.replace("%", "%%"), **kind)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None, object, object]:
    early_config.stash[IMPORT_PATHS] = list(sys.path)
    early_config.stash[arguments.BEGINNING] = dict(os.environ), time.time_ns()
    if arguments.must_restart(early_config):
        # Nothing that was found from the wrong rootdir may take effect.
        early_config.known_args_namespace.noconftest = True
        args.clear()
    elif _may_gate(early_config):
        arguments.start_of(early_config).watch_collection()
    try:
        return (yield)
    except Exception as error:  # pytest has no public name for a conftest's failure
        if not _is_from_an_unrelated_conftest(error, early_config):
            raise
        return []


def _may_gate(config: pytest.Config) -> bool:
    """As far as can be told before any of the user's code is imported."""
    if arguments.is_a_side(config) or arguments.only_lists_cases(config):
        return False
    has_flags = any(name.startswith("ort_") and value for name, value in vars(config.known_args_namespace).items())
    root = project.find_root(config.invocation_params.dir)
    return has_flags or project.may_have_settings(root) or project.has_baselines(root)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    if arguments.START in config.stash:
        arguments.start_of(config)  # a worker of pytest-xdist has heard from its controller by now
    try:
        return (yield)
    finally:
        if arguments.START in config.stash:
            config.stash[arguments.START].end_collection()


def _is_from_an_unrelated_conftest(error: Exception, config: pytest.Config) -> bool:
    """pytest imports the conftest of every folder named test*, before anything can be left out."""
    from pytest_ortperf.plugin.collection import Relevance

    path, here = getattr(error, "path", None), config.invocation_params.dir
    if not (isinstance(path, Path) and path.name == "conftest.py" and arguments.asks_only_for_models(config)):
        return False
    return not (
        here.is_relative_to(path.parent) or Relevance(project.find_root(here)).may_use_our_fixtures(path.parent)
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not arguments.must_restart(config):
        return None
    invocation = config.invocation_params
    return pytest.main(arguments.joined(invocation.args), invocation.plugins)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for name, text in MARKERS.items():
        config.addinivalue_line("markers", name + text)
    if arguments.is_a_side(config):
        return
    is_wanted = arguments.given_flags(config) or project.may_have_settings(
        project.find_root(config.invocation_params.dir)
    )
    if is_wanted and not config.option.help:
        _active(config)
    elif getattr(config.option, "dist", "no") != "no":
        config.pluginmanager.register(_Listener(config))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """With --dist=each, every worker measures every case for itself."""
    node.workerinput["ortperf_repeats"] = node.config.option.dist == "each"
    if arguments.START in node.config.stash and not arguments.is_remote(node):
        node.workerinput["ortperf_start"] = node.config.stash[arguments.START].to_send()


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if _LEFT_TO_CODSPEED in config.stash:
        terminalreporter.write_line("ortperf: CodSpeed measures the benchmarks in this run, so no code was gated.")
    theirs = config.rootpath
    if (
        not arguments.is_a_side(config)
        and theirs != project.find_root(config.invocation_params.dir)
        and project.may_have_settings(theirs)
    ):
        terminalreporter.write_line(
            f"ortperf: [tool.ortperf] in {theirs} was not read, and its models were not gated. Run pytest from there.",
            yellow=True,
        )


class _Listener:
    """The xdist controller collects nothing, so only what its workers send shows that we are in use."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "ortperf") and (results := _active(self._config).results):
            results.pytest_runtest_logreport(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if "ortperf" in getattr(node, "workeroutput", {}) and (results := _active(self._config).results):
            results.pytest_testnodedown(node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        has_baselines = project.has_baselines(project.find_root(self._config.invocation_params.dir))
        if has_baselines and arguments.is_remote(node) and (results := _active(self._config).results):
            results.pytest_configure_node(node)


def _launcher_for(config: pytest.Config) -> "Launcher":
    """If the flags say that a case is coming, a worker imports onnxruntime while we import the rest of ourselves."""
    from pytest_ortperf.system.workers import Launcher

    launcher = Launcher(project.find_root(config.invocation_params.dir))
    config.add_cleanup(launcher.close)
    flags = arguments.given_flags(config)
    has_a_case = "model" in flags or "changed" in flags or "--ort-code" in arguments.typed_flags(config)
    if has_a_case and arguments.measures_here(config):
        launcher.warm()
    return launcher


def _active(config: pytest.Config) -> _Parts:
    if _PARTS not in config.stash:
        launcher = _launcher_for(config)
        from pytest_ortperf.plugin.collection import Collection
        from pytest_ortperf.plugin.execution import Execution
        from pytest_ortperf.plugin.results import Results
        from pytest_ortperf.plugin.state import PluginState

        execution = Execution(state := PluginState(config, launcher))
        is_ours = arguments.is_a_side(config) or arguments.only_lists_cases(config)
        results = None if state.is_xdist_worker or is_ours else Results(state)
        parts = config.stash[_PARTS] = _Parts(state, Collection(state, execution.gate), execution, results)
        for part in filter(None, (parts.collection, execution, results)):
            config.pluginmanager.register(part)
    return config.stash[_PARTS]


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, None, None]:
    yield  # pytest's own parameters come first in an id
    config, definition = metafunc.config, metafunc.definition
    is_code = _gates_code(definition, metafunc.fixturenames)
    if is_code or CASE_FIXTURE in metafunc.fixturenames:
        _active(config).collection.parametrize(metafunc, is_code)
    elif arguments.is_a_side(config) or ("benchmark" in metafunc.fixturenames and arguments.is_under_codspeed(config)):
        return
    elif any(mark.name in MARKERS and mark.name != "ortperf" for mark in definition.own_markers):
        _active(config).collection.refuse_idle_markers(metafunc)
    elif definition.get_closest_marker("ort_gate"):
        _active(config)  # which says so if no test applies it


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem() -> Generator[None, Any, Any]:
    made = yield
    for item in made if isinstance(made, list) else ():
        if hasattr(item, "callspec"):
            item.stash[arguments.SIBLINGS] = made
    return made


def pytest_itemcollected(item: pytest.Item) -> None:
    """A unittest method is never parametrized, so this is the first that we see of it."""
    if _gates_code(item, getattr(item, "fixturenames", ())):
        _active(item.config).collection.add_code_test(item)


def _gates_code(node: pytest.Item, fixtures: Sequence[str]) -> bool:
    if "benchmark" not in fixtures or "ortperf" in fixtures or arguments.is_a_side(node.config):
        return False
    parts = node.config.stash.get(_PARTS, None)
    is_wanted = bool(node.get_closest_marker("ort_code") or (parts and parts.state.settings.code))
    if is_wanted and arguments.is_under_codspeed(node.config):
        node.config.stash[_LEFT_TO_CODSPEED] = True
        return False
    return is_wanted


@pytest.fixture(name=CASE_FIXTURE)
def case_fixture(request: pytest.FixtureRequest) -> Any:
    """Internal: ties a test to its case."""
    if not hasattr(request, "param"):
        pytest.fail("The ortperf fixtures must be arguments of a pytest test function, to be parametrized.", False)
    from pytest_ortperf.plugin.fixtures import Fixtures

    parts = _active(request.config)
    return Fixtures(parts.state, parts.execution, request.node)


@pytest.fixture
def ortperf(_ortperf_case: Any) -> Any:
    """Call once, as ortperf(model=None, inputs=None): measures, judges, and fails the test on a regression."""
    return _ortperf_case.gate()


@pytest.fixture
def ort_case(_ortperf_case: Any) -> "CaseValues":
    """This case's model, provider, threads, variables, options and dimensions."""
    values: CaseValues = _ortperf_case.values()
    return values


@pytest.fixture
def ort_inputs(_ortperf_case: Any) -> dict[str, Any]:
    """The feed that this case is timed on."""
    return dict(_ortperf_case.inputs())


@pytest.fixture
def ort_session(_ortperf_case: Any) -> Iterator[Any]:
    """An InferenceSession for this case, in the test's own process."""
    yield from _ortperf_case.session()
