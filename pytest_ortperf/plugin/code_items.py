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
    """Its fixtures aren't built here: they may be slow, or hold what the sides need."""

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
    case, marker = item.stash[IDENTITY].case, item.get_closest_marker("timeout")
    if not item.config.pluginmanager.has_plugin("timeout"):
        return case
    marked = (*marker.args, marker.kwargs.get("timeout"))[0] if marker else None
    seconds = float((getattr(item.config, "_env_timeout", None) if marked is None else marked) or math.inf)
    timeout = min(case.rules.timeout, max(seconds, _LEAST_TIMEOUT_S))
    return replace(case, rules=replace(case.rules, timeout=timeout))


def show_output(item: pytest.Item, ending: Ending) -> None:
    """As if the test had run here, so that pytest captures it or not as it was told."""
    sys.stdout.write(ending.stdout)
    sys.stderr.write(ending.stderr)
    item.user_properties[:] = ending.properties
    for title, text in ending.logs:
        _, key, when = title.split(" ", 2) if title.count(" ") >= 2 else ("", title, "call")
        item.add_report_section(when, key, text)


def show_failure(item: pytest.Item, report: pytest.TestReport, ending: Ending) -> None:
    """Give the report the side's own traceback, or its reason for skipping."""
    if ending.report is None:
        return
    theirs = item.config.hook.pytest_report_from_serializable(config=item.config, data=dict(ending.report))
    report.outcome = theirs.outcome
    report.longrepr = tuple(theirs.longrepr) if isinstance(theirs.longrepr, list) else theirs.longrepr
    if hasattr(theirs, "wasxfail"):
        report.wasxfail = theirs.wasxfail
    elif hasattr(report, "wasxfail"):
        del report.wasxfail
