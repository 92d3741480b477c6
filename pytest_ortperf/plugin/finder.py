"""A pytest run that measures nothing, and saves the cases that it collects. It also runs as a main module."""

import os
import pickle
import sys
from collections.abc import Collection, Generator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_ortperf.plugin.arguments import FINDER_PLUGIN
from pytest_ortperf.plugin.side_options import SideOptions
from pytest_ortperf.targets.code.collecting import LISTING_FILE, FoundTest, Listing, Scope, may_have_gated_tests

_FOLDERS_NOT_SEARCHED = ("doc", "docs", "example", "examples", "samples", "third_party", "vendor")


class _Reached(BaseException):
    """Ends a test at the point where it would be measured. Its argument is what `ortperf` got as inputs."""


class _Stop:
    """Stands in for `ortperf` and for `benchmark`."""

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        by_position = arguments[1] if len(arguments) > 1 else None
        raise _Reached(keywords.get("inputs", by_position))

    def __getattr__(self, name: str) -> NoReturn:
        raise _Reached(None)


class _Finder:
    """Notes each gated test that pytest collects, and then runs those in `tries` until they would be measured."""

    __name__ = FINDER_PLUGIN

    def __init__(self, scope: Scope, tries: Collection[str]) -> None:
        self._scope = scope
        self._tries = tries
        self._to_try: list[pytest.Item] = []
        self.tests: list[FoundTest] = []
        self.reached: dict[str, object] = {}
        """By node id, the inputs of each test that was tried and got as far as being measured."""
        self.broken: list[Path] = []
        self.skips_benchmarks = False
        self.testpaths: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        option = config.option
        option.collectonly = True  # and not as an argument, since the sides get the same ones
        self.skips_benchmarks = getattr(option, "benchmark_skip", False)
        self.testpaths = config.getini("testpaths")
        if self._scope is Scope.EVERYWHERE:
            config.args = ["."]
        if self._scope is Scope.WHOLE_COMMAND:
            option.ort_case = None
            if any(word.startswith("-k") for word in config.invocation_params.args):
                option.keyword = ""
            if not option.pyargs:  # another version may lack a test or a file that the command names
                paths = [word.partition("::")[0] for word in config.args]
                config.args = [path for path in paths if os.path.exists(path)]
        return (yield)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Outside its test paths, a project may have scripts that do their work as they are imported."""
        if self._scope is not Scope.EVERYWHERE:
            return None
        if collection_path.suffix == ".py" and collection_path.is_file():
            return None if may_have_gated_tests(collection_path) else True
        return True if collection_path.name in _FOLDERS_NOT_SEARCHED else None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        try:
            report = yield
        except Exception:  # a folder's conftest.py is imported before there is a report to fail
            self.broken.append(collector.path)
            raise
        if report.failed:
            self.broken.append(collector.path)
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        from pytest_ortperf.plugin.code_items import test_of
        from pytest_ortperf.plugin.collection import IDENTITY, is_gated
        from pytest_ortperf.plugin.items import body_digest

        for item in filter(is_gated, session.items):
            identity = item.stash[IDENTITY]
            test = FoundTest(
                node_id=item.nodeid,
                id=identity.id,
                owner=identity.owner,
                case=identity.case,
                test=test_of(item) if identity.case.is_code else None,
                body=body_digest(item.function, item.originalname) if isinstance(item, pytest.Function) else "",
                markers=frozenset(mark.name for mark in item.iter_markers()),
            )
            self.tests.append(test)
            if test.id in self._tries:
                self._to_try.append(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from pytest_ortperf.plugin.execution import Execution

        plugins = session.config.pluginmanager
        for plugin in list(plugins.get_plugins()):
            if isinstance(plugin, Execution):
                plugins.unregister(plugin)

        for item, following in zip(self._to_try, [*self._to_try[1:], None], strict=False):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, None, None]:
        # The fixtures are put back, since pytest-benchmark stops the run if it finds another under its name.
        with pytest.MonkeyPatch.context() as patch:
            if isinstance(item, pytest.Function):
                for name in item.funcargs.keys() & {"ortperf", "benchmark"}:
                    patch.setitem(item.funcargs, name, _Stop())
            else:
                patch.setattr(item, "runtest", _Stop())
            try:
                yield
            except _Reached as reached:
                self.reached[item.nodeid] = reached.args[0]


def find(arguments: Sequence[str], folder: Path, scope: Scope, tries: Collection[str] = ()) -> None:
    """Saves the listing in `folder`. The tests whose ids are in `tries` are run until they would be measured."""
    finder = _Finder(scope, tries)
    options = SideOptions(str(folder))
    status = pytest.main(list(arguments), [finder, options])

    reached = [test for test in finder.tests if test.node_id in finder.reached]
    listing = Listing(
        tests=finder.tests,
        is_whole=status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED),
        broken=finder.broken,
        reached=[test.id for test in reached],
        inputs={test.id: finder.reached[test.node_id] for test in reached if not test.case.is_code},
        skips_benchmarks=finder.skips_benchmarks,
        has_coverage=options.had_coverage,
        testpaths=finder.testpaths,
    )
    (folder / LISTING_FILE).write_bytes(pickle.dumps(listing))


if __name__ == "__main__":
    find(sys.argv[3:], Path(sys.argv[1]), Scope[sys.argv[2]])
