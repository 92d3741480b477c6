"""Asking pytest which cases a project has, from a command that doesn't run inside pytest.

pytest collects in a process of its own, where plugin/finder.py writes a `Listing` to a file.
"""

import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.text import last_lines
from pytest_ortperf.system.workers import inherited_variables
from pytest_ortperf.targets.code.pytest_runs import CodeTest

LISTING_FILE = "listing"
_OUR_FIXTURES = re.compile(rb"\b(benchmark|ortperf)\b")
_FINDER_MODULE = "pytest_ortperf.plugin.finder"
_COLLECTING_S = 600


class Scope(Enum):
    """How far to look for cases."""

    AS_TYPED = auto()
    WHOLE_COMMAND = auto()
    """Without what picks single tests for one run: `-k`, `--ort-case` and the names after `::`."""
    EVERYWHERE = auto()
    """The whole project, whatever its `testpaths` are."""


class FoundTest(NamedTuple):
    node_id: str
    id: str
    owner: str
    case: Case
    test: CodeTest | None
    """None for a case of a model."""
    body: str
    """A digest of its function's statements. Empty for a model that is gated without a test."""
    markers: frozenset[str]


class Listing(NamedTuple):
    tests: Sequence[FoundTest] = ()
    is_whole: bool = False
    """If not, pytest met an error, and there may be more."""
    broken: Sequence[Path] = ()
    """The modules and folders that it couldn't collect."""
    reached: Sequence[str] = ()
    """Of the ids that were tried, those whose tests got as far as being measured."""
    inputs: Mapping[str, object] = {}
    """What each of those that are tests of a model passed to `ortperf`."""

    # What the project's own settings ask of pytest.
    skips_benchmarks: bool = False
    has_coverage: bool = False
    testpaths: Sequence[str] = ()

    output: str = ""
    """The end of what pytest printed."""


def read_listing(folder: Path) -> Listing:
    path = folder / LISTING_FILE
    if not path.exists():
        return Listing()
    # Our own process has just written this file, in a folder that is ours alone.
    listing: Listing = pickle.loads(path.read_bytes())
    return listing


def collect(arguments: Sequence[str], scratch: Path, scope: Scope = Scope.AS_TYPED, cwd: Path | None = None) -> Listing:
    """Every test that uses `benchmark` counts as a case. Nothing is written into the project."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        done = subprocess.run(
            [sys.executable, "-B", "-m", _FINDER_MODULE, str(folder), scope.name, "-qq", "--ort-code", *arguments],
            env={"ORT_DISABLE_TELEMETRY": "1", **inherited_variables()},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COLLECTING_S,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"pytest took over {_COLLECTING_S} s to collect the tests. Check their imports.") from None
    return read_listing(folder)._replace(output=last_lines(done.stderr.strip() or done.stdout, count=12))


def may_have_gated_tests(module: Path) -> bool:
    """Going by its text alone."""
    return _OUR_FIXTURES.search(module.read_bytes()) is not None


def is_a_test_id(text: str) -> bool:
    return text.partition("::")[0].endswith(".py")


def find_test(test_id: str, flags: Mapping[str, Any], scratch: Path) -> FoundTest:
    """`flags` are the gate's, by their names. Raises UsageError unless there is exactly one such case."""
    listing = collect([test_id, *_as_arguments(flags)], scratch)
    cases = [case for case in listing.tests if case.test]
    if not (cases and listing.is_whole):
        raise UsageError(f"{test_id} names no test that uses `benchmark`. pytest says:\n{listing.output}")
    if len(cases) > 1:
        raise UsageError(f"{test_id} has {len(cases)} cases, and this takes one. Name it, as in {cases[0].node_id}.")
    return cases[0]


def _as_arguments(flags: Mapping[str, Any]) -> list[str]:
    arguments = []
    for name, given in flags.items():
        values = given if isinstance(given, list) else [given]
        for value in values:
            arguments.append(f"--ort-{name}" if value is True else f"--ort-{name}={value}")
    return arguments
