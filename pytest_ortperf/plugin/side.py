"""A side of a code case: a pytest run of the tests that it is asked for, which take their turns inside `benchmark`.

This is the main module of that process. Every measured test pays for what it imports, so that is kept small.
"""

import atexit
import contextlib
import dataclasses
import gc
import json
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn

import pytest

from pytest_ortperf.domain.text import one_line
from pytest_ortperf.plugin.arguments import SIDE_PLUGIN
from pytest_ortperf.plugin.items import fault_of, find, first_line, steady
from pytest_ortperf.plugin.side_benchmark import Output, Turns
from pytest_ortperf.plugin.side_options import SideOptions
from pytest_ortperf.targets.code.pytest_runs import ENDING_FILE, TEARDOWN_FILE, Ending, Invocation, Orders, Parameters
from pytest_ortperf.worker import host
from pytest_ortperf.worker.watch import watcher
from pytest_ortperf.worker.watch.events import ModuleFound

# A side runs the tests that it is asked for, whichever the user's command chose.
_NO_SELECTION = {"pyargs": False, "deselect": None, "ignore": None, "ignore_glob": None, "keyword": "", "markexpr": ""}
_IGNORED_MARKERS = ("timeout", "flaky", "forked")


class SidePlugin:
    """Makes pytest run the tests that the gate asks for, one at a time.

    1. pytest collects only the files in the orders, with their conftests.
    2. In place of pytest's own loop, the side waits for the gate to name a test.
    3. It tears down the fixtures that this test doesn't share with the last, and runs it. Inside `benchmark`, `Turns`
       makes the calls that the gate asks for.
    4. It writes how the test ended to a file, tells the gate, and goes back to step 2 until it is told to quit.
    """

    __name__ = SIDE_PLUGIN

    def __init__(self, orders: Orders, turns: Turns, output: Output, watching: watcher.Watcher) -> None:
        self._orders = orders
        self._turns = turns
        self._output = output
        self._watching = watching
        self._files = list(filter(os.path.isfile, orders.test_files)) or orders.test_files
        """Those that this version has. With none at all, pytest would collect the whole project."""
        self._ending = Ending()
        """How the current test has gone so far."""
        self._teardown_file = Path(orders.folder, TEARDOWN_FILE)
        self._teardown_error = ""
        """The first error of a fixture that outlasts its test."""
        self._uncollected: dict[str, Ending] = {}
        """By file, why a module has no tests."""
        self._items: dict[tuple[str, str], dict[str, pytest.Item]] = defaultdict(dict)
        """By file and function, and then by the whole name."""
        # As it loads, pytest-benchmark runs `git describe --dirty`, which reads files that the test doesn't.
        self._until_loaded = pytest.MonkeyPatch()
        self._until_loaded.setenv("GIT_DIR", os.devnull)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        # Only these tests' conftests, so that what they use doesn't depend on what else the command ran.
        early_config.known_args_namespace.file_or_dir = self._files
        self._until_loaded.undo()
        self._turns.begin()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        config.args = self._files
        return (yield)

    def pytest_plugin_registered(self, plugin: object) -> None:
        """pytest drops a conftest from `sys.modules` when it meets another of that name."""
        if not isinstance(plugin, ModuleType):
            return
        file = getattr(plugin, "__file__", None)
        if file:
            self._watching.log.write_once(ModuleFound(plugin.__name__, file))

    def pytest_exception_interact(self, node: Any, call: pytest.CallInfo[Any], report: Any) -> None:
        if isinstance(report, pytest.CollectReport) and call.excinfo:
            error = call.excinfo.value.__cause__ or call.excinfo.value
            self._uncollected[str(node.path)] = Ending(outcome="failed", cause=_cause_of(error), is_of_the_module=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if report.skipped:
            self._uncollected[str(collector.path)] = Ending(outcome="skipped", cause=first_line(report.longreprtext))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        for item in items:
            # The gate has time limits of its own, and a side spends much of its life suspended.
            for node in item.listchain():
                node.own_markers[:] = [mark for mark in node.own_markers if mark.name not in _IGNORED_MARKERS]
        yield
        for item in items:
            name = one_line(steady(item.nodeid.partition("::")[2], item))
            self._tests_of_function(item.path, name).setdefault(name, item)

    def _tests_of_function(self, file: str | Path, test_name: str) -> dict[str, pytest.Item]:
        return self._items[os.path.realpath(file), test_name.partition("[")[0]]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        while request := self._turns.await_a_test():
            self._ending = Ending()
            parameters = Parameters(*request.parameters) if request.parameters else None
            item = find(self._tests_of_function(request.file, request.name), request.name, parameters)
            if item:
                # pytest tears down what the next test doesn't share. Which test that is was not known until now.
                self._tear_down_for(session, item)
                self._teardown_file.unlink(missing_ok=True)
                self._turns.begin_a_test(_shared_fixtures(item))
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None if request.is_the_last else item.parent)
            else:
                self._ending = self._why_uncollected(request.file)
            self._watching.end_of_a_test()
            self._write_ending()
            self._turns.report_the_end()
        self._tear_down_for(session, None)
        return True

    def _tear_down_for(self, session: pytest.Session, item: pytest.Item | None) -> None:
        """The fixtures that the next test doesn't share. The gate reports their errors once the process has ended."""
        self._teardown_file.touch()
        try:
            session._setupstate.teardown_exact(item)
        except (Exception, pytest.fail.Exception) as error:
            self._teardown_error = self._teardown_error or _cause_of(error)
        if item is None:
            self._teardown_file.write_text(self._teardown_error, "utf-8")

    def _why_uncollected(self, file: str) -> Ending:
        for path, ending in self._uncollected.items():
            if Path(file).is_relative_to(path):
                return ending
        return Ending(outcome="failed", cause="there is no such test", is_missing=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        with self._watching.building(_as_logged(fixturedef.argname)):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        with self._output.kept():
            return (yield)

    pytest_runtest_call = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self._teardown_file.touch()
        with self._output.kept():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        self._ending.logs = list(report.sections)
        self._ending.properties = list(item.user_properties)
        if not report.passed and self._ending.outcome == "passed":
            self._end(report.outcome, fault_of(report, call).cause)
            self._ending.report = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._watching.stage("over")
        gc.freeze()  # pytest's last collections of garbage then have nothing to walk
        # With results to show, pytest-benchmark would spend a second on describing the machine.
        session.config._benchmarksession.benchmarks.clear()  # type: ignore[attr-defined]
        return (yield)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._end("failed", excinfo.exconly())

    def _end(self, outcome: str, cause: str) -> None:
        """The first thing that goes wrong decides how the test ended."""
        if self._ending.outcome == "passed":
            self._ending.outcome = outcome
            self._ending.cause = first_line(cause)

    def after_pytest(self) -> None:
        """pytest may have ended before there was a test to report on, or in the middle of one."""
        if not self._turns.was_told_to_quit:
            self._end("failed", self._output.last_error())
            self._write_ending()

    def _write_ending(self) -> None:
        self._ending.stdout, self._ending.stderr = self._output.take_texts()
        self._turns.describe(self._ending)
        text = json.dumps(dataclasses.asdict(self._ending), default=str, skipkeys=True)
        Path(self._orders.folder, ENDING_FILE).write_text(text)


def _shared_fixtures(item: pytest.Item) -> list[str]:
    return list(map(_as_logged, getattr(item, "fixturenames", ())))


def _as_logged(fixture: str) -> str:
    return f"fixture {fixture}"


def _cause_of(error: BaseException) -> str:
    return first_line(f"{type(error).__name__}: {error}")


def main(orders_file: str) -> NoReturn:
    fields = json.loads(Path(orders_file).read_bytes())
    fields["invocation"] = Invocation(**fields["invocation"])
    orders = Orders(**fields)
    host.die_with(orders.parent)

    pipes = host.take_pipes()
    output = Output(Path(orders.folder))
    watching = watcher.current
    if watching is None:
        sys.exit("Python didn't run our sitecustomize module. Check that nothing makes it ignore PYTHONPATH.")
    watching.use_paths(orders.invocation.import_paths)
    signal.signal(getattr(signal, "SIGBREAK", signal.SIGINT), _stop_the_test)

    arguments = _arguments(orders, watching.has_other_packages)
    turns = Turns(pipes, orders, output, watching)
    if orders.tries is not None:
        from pytest_ortperf.plugin import finder
        from pytest_ortperf.targets.code.collecting import Scope

        watching.begin()
        finder.find(arguments, Path(orders.folder), Scope.WHOLE_COMMAND, orders.tries)
        turns.await_a_test()
    else:
        side = SidePlugin(orders, turns, output, watching)
        pytest.main(arguments, [side, SideOptions(orders.folder, **_NO_SELECTION)])
        side.after_pytest()

    Path(orders.folder, TEARDOWN_FILE).touch()  # what runs at exit may remove things too
    watching.watch(False)
    _exit_quickly()


def _stop_the_test(number: int, frame: FrameType | None) -> NoReturn:
    """As a failure and not an interruption, so that the traceback shows where it hung, and its teardown runs."""
    __tracebackhide__ = True
    pytest.fail("The test was stopped here, since it took longer than its time limit.")


def _arguments(orders: Orders, has_old_packages: bool) -> list[str]:
    invocation = orders.invocation
    # pytest expands the variables in this one path, once. So a folder named `$HOME` must come in a variable itself.
    os.environ["ORTPERF_ROOTDIR"] = invocation.rootdir
    ours = ["--rootdir=${ORTPERF_ROOTDIR}", "-o", "log_cli=false"]
    if orders.tries is None:  # to list its cases, a version finds its own configuration
        ours += ["-c", invocation.ini_file or os.devnull]
    if has_old_packages:
        ours += [f"-pno:{name}" for name in _plugins_of_replaced_packages()]
    if invocation.ini_file is None:
        ours.append(f"--confcutdir={invocation.rootdir}")
    end = invocation.arguments.index("--") if "--" in invocation.arguments else None
    return [*invocation.arguments[:end], *ours]


def _plugins_of_replaced_packages() -> set[str]:
    """pytest looks at every installed release, and would ask an old one for a plugin that only the new one has."""
    from importlib import metadata

    in_use = {entry.name for entry in metadata.entry_points(group="pytest11")}
    installed = {
        entry.name for release in metadata.distributions() for entry in release.entry_points.select(group="pytest11")
    }
    return installed - in_use


def _exit_quickly() -> NoReturn:
    """An ordinary exit would spend a tenth of a second on freeing memory, and wait for threads that never end."""
    with contextlib.suppress(Exception):
        # As in an ordinary exit, these tell the workers of executors to end, before `atexit` waits for them.
        for shut_down in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
            shut_down()
    with contextlib.suppress(Exception):
        atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
