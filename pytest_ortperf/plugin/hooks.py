"""The entry point: the hooks and fixtures that every pytest run has.

They only watch for a sign that the run uses the gate: a flag, settings, a marker or a fixture. At the first one,
`_active` imports the rest of the plugin and registers its three parts:

1. `Collection` gives tests their cases, and adds an item for each case of a model that has no test.
2. `Execution` runs each case, and puts its result on pytest's report.
3. `Results` gathers those, and writes the baselines, the reports and the summary.

Every pytest run loads this module, so all else is imported only when a run needs it.
"""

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
    """The plugin's parts, which are made when a run first needs them."""

    state: "PluginState"
    collection: "Collection"
    execution: "Execution"
    results: "Results | None"
    """Only the controller gathers results, since only it writes files."""


_PARTS = pytest.StashKey[_Parts]()
_LEFT_TO_CODSPEED = pytest.StashKey[bool]()


def _active(config: pytest.Config) -> _Parts:
    """The plugin's parts. The first call makes and registers them."""
    if _PARTS in config.stash:
        return config.stash[_PARTS]

    launcher = _launcher_for(config)
    from pytest_ortperf.plugin.collection import Collection
    from pytest_ortperf.plugin.execution import Execution
    from pytest_ortperf.plugin.results import Results
    from pytest_ortperf.plugin.state import PluginState

    state = PluginState(config, launcher)
    execution = Execution(state)
    writes_files = not (state.is_xdist_worker or arguments.is_started_by_the_gate(config))
    results = Results(state) if writes_files else None
    collection = Collection(state, execution.gate)
    config.stash[_PARTS] = _Parts(state, collection, execution, results)

    config.pluginmanager.register(collection)
    config.pluginmanager.register(execution)
    if results:
        config.pluginmanager.register(results)
    return config.stash[_PARTS]


def _launcher_for(config: pytest.Config) -> "Launcher":
    """If the flags say that a case is coming, a worker imports onnxruntime while we import the rest of ourselves."""
    from pytest_ortperf.system.workers import Launcher

    launcher = Launcher(_root_of(config))
    config.add_cleanup(launcher.close)
    flags = arguments.given_flags(config)
    has_a_case = "model" in flags or "changed" in flags or "--ort-code" in arguments.typed_flags(config)
    if has_a_case and arguments.measures_here(config):
        launcher.warm()
    return launcher


def _root_of(config: pytest.Config) -> Path:
    """The project's root, which need not be pytest's rootdir."""
    return project.find_root(config.invocation_params.dir)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ortperf", "ONNX model latency gate (pytest-ortperf)")
    for name, (metavar, repeatable, text) in FLAGS.items():
        kind: dict[str, Any] = {"action": "store_true"} if metavar is None else {"metavar": metavar}
        if repeatable:
            kind["action"] = "append"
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
    if arguments.is_started_by_the_gate(config):
        return False
    has_flags = any(name.startswith("ort_") and value for name, value in vars(config.known_args_namespace).items())
    root = _root_of(config)
    return has_flags or project.may_have_settings(root) or project.has_baselines(root)


def _is_from_an_unrelated_conftest(error: Exception, config: pytest.Config) -> bool:
    """pytest imports the conftest of every folder named test*, before anything can be left out."""
    from pytest_ortperf.plugin.collection import Relevance

    path = getattr(error, "path", None)
    if not (isinstance(path, Path) and path.name == "conftest.py" and arguments.asks_only_for_models(config)):
        return False

    here = config.invocation_params.dir
    if here.is_relative_to(path.parent):
        return False
    return not Relevance(project.find_root(here)).may_use_our_fixtures(path.parent)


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

    is_wanted = arguments.given_flags(config) or project.may_have_settings(_root_of(config))
    if is_wanted and not config.option.help:
        _active(config)
    elif arguments.is_distributed(config):
        config.pluginmanager.register(_Listener(config))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """With --dist=each, every worker measures every case for itself."""
    node.workerinput["ortperf_repeats"] = node.config.option.dist == "each"
    if arguments.START in node.config.stash and not arguments.is_remote(node):
        node.workerinput["ortperf_start"] = node.config.stash[arguments.START].to_send()


class _Listener:
    """The xdist controller collects nothing, so only what its workers send shows that we are in use.

    A hook that starts the plugin passes its call on, since `Results` is registered too late to get it.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, "ortperf"):
            return
        results = _active(self._config).results
        if results:
            results.pytest_runtest_logreport(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if "ortperf" not in getattr(node, "workeroutput", {}):
            return
        results = _active(self._config).results
        if results:
            results.pytest_testnodedown(node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        needs_the_baselines = project.has_baselines(_root_of(self._config)) and arguments.is_remote(node)
        if not needs_the_baselines:
            return
        results = _active(self._config).results
        if results:
            results.pytest_configure_node(node)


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


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, None, None]:
    yield  # pytest's own parameters come first in an id
    config = metafunc.config
    definition = metafunc.definition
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
    if isinstance(made, list):
        for item in made:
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


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if _LEFT_TO_CODSPEED in config.stash:
        terminalreporter.write_line("ortperf: CodSpeed measures the benchmarks in this run, so no code was gated.")
    if arguments.is_a_side(config):
        return

    rootdir = config.rootpath
    if rootdir != _root_of(config) and project.may_have_settings(rootdir):
        terminalreporter.write_line(
            f"ortperf: [tool.ortperf] in {rootdir} was not read, and its models were not gated. Run pytest from there.",
            yellow=True,
        )


@pytest.fixture(name=CASE_FIXTURE)
def case_fixture(request: pytest.FixtureRequest) -> Any:
    """Internal: ties a test to its case."""
    if not hasattr(request, "param"):
        pytest.fail(
            "The ortperf fixtures must be arguments of a pytest test function, to be parametrized.", pytrace=False
        )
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
