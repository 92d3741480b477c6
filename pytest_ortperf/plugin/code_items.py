"""A test whose code is gated. It runs in its sides, and this process only shows what happened there."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace

import pytest

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.plugin import arguments
from pytest_ortperf.plugin.collection import IDENTITY
from pytest_ortperf.plugin.items import body_digest, parameters_of
from pytest_ortperf.targets.code.pytest_runs import CodeTest, Ending

# A step may also be the imports, or fixtures that an earlier test would have built under plain pytest.
_LEAST_TIMEOUT_S = 30.0


def take_over(item: pytest.Item, gate: Callable[[], object]) -> None:
    """Make the item call `gate` in place of its test.

    Its fixtures aren't built here: they may be slow, or hold what the sides need.
    """

    def runtest() -> None:
        __tracebackhide__ = True
        gate()

    for name, method in (("setup", lambda: None), ("runtest", runtest), ("teardown", lambda: None)):
        setattr(item, name, method)


def test_of(item: pytest.Item) -> CodeTest:
    name = item.stash[IDENTITY].name_in_a_side
    body = body_digest(getattr(item, "function", None), name)
    return CodeTest(
        invocation=arguments.invocation_of(item.config),
        file=item.path,
        name=name,
        body=body,
        parameters=parameters_of(item),
    )


def within_its_timeout(item: pytest.Item) -> Case:
    """Its case. A limit of pytest-timeout's shortens the one for each step, so that a test that hangs still ends."""
    case = item.stash[IDENTITY].case
    if not item.config.pluginmanager.has_plugin("timeout"):
        return case
    timeout = min(case.rules.timeout, max(_limit_of_pytest_timeout(item), _LEAST_TIMEOUT_S))
    return replace(case, rules=replace(case.rules, timeout=timeout))


def _limit_of_pytest_timeout(item: pytest.Item) -> float:
    """In seconds: the marker's, or else the run's. Zero means no limit."""
    seconds = None
    marker = item.get_closest_marker("timeout")
    if marker:
        seconds = marker.args[0] if marker.args else marker.kwargs.get("timeout")
    if seconds is None:
        seconds = getattr(item.config, "_env_timeout", None)
    return float(seconds or math.inf)


def show_output(item: pytest.Item, ending: Ending) -> None:
    """As if the test had run here, so that pytest captures it or not as it was told."""
    sys.stdout.write(ending.stdout)
    sys.stderr.write(ending.stderr)
    item.user_properties[:] = ending.properties
    for title, text in ending.logs:
        if title.count(" ") >= 2:  # as in "Captured log call"
            _, key, when = title.split(" ", 2)
            item.add_report_section(when, key, text)
        else:
            item.add_report_section("call", title, text)


def show_failure(item: pytest.Item, report: pytest.TestReport, ending: Ending) -> None:
    """Give the report the side's own traceback, or its reason for skipping."""
    if ending.report is None:
        return
    sides_report = item.config.hook.pytest_report_from_serializable(config=item.config, data=dict(ending.report))
    report.outcome = sides_report.outcome
    report.longrepr = tuple(sides_report.longrepr) if isinstance(sides_report.longrepr, list) else sides_report.longrepr
    if hasattr(sides_report, "wasxfail"):
        report.wasxfail = sides_report.wasxfail
    elif hasattr(report, "wasxfail"):
        del report.wasxfail
