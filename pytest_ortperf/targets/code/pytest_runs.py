"""What a side's pytest is told to run, and what it says at its end. Both travel as files of JSON."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

# In the folder of a side's process.
ENDING_FILE = "ending.json"
TEARDOWN_FILE = "teardown"
"""It is there while a side tears fixtures down. If those that outlast the tests fail, it says how."""
OUTPUT_FILES = {1: "stdout", 2: "stderr"}
"""By descriptor."""


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """How pytest was started. Paths are absolute."""

    arguments: list[str]
    working_folder: str
    rootdir: str
    ini_file: str | None
    import_paths: list[str]


class Parameters(NamedTuple):
    """What finds one of a function's tests in another process, where its id may be another."""

    digest: str
    """Of their values."""
    position: int
    siblings: int
    """How many tests the function has."""
    is_numbered: bool
    """Its id says only where it stands in the list, as `texts0` does."""
    module: str
    """A digest of the test's file."""


@dataclass(frozen=True, kw_only=True)
class CodeTest:
    """A test that pytest has collected."""

    invocation: Invocation
    file: Path
    name: str
    """With its classes and its own parameters, as in `TestA::test_b[1]`."""
    body: str
    """A digest of the function's statements."""
    parameters: Parameters | None = None


class TestName(NamedTuple):
    """What finds a test in any version's tree."""

    file: str
    """From the top of a side's tree."""
    name: str
    parameters: Parameters | None = None


@dataclass(frozen=True, kw_only=True)
class Orders:
    """What a side's process is told as it starts. It is asked for each test later, through its pipe."""

    invocation: Invocation
    test_files: list[str]
    folder: str
    """For this side's own files."""
    parent: int
    """The id of the process that started it."""
    was_watched_before: bool
    """The tests have been watched in another order. That run made the many calls which show a rarely run function."""
    is_traced: bool
    """Whether a second call is watched as well as the first."""
    samples_its_start: bool
    """Whether its stack is sampled from its imports to the end of its first call."""
    tries: list[str] | None
    """If set, it times nothing. It lists the cases of the user's own command, and tries whether these ones skip."""


@dataclass(kw_only=True)
class Ending:
    """How one test ended in a side's process."""

    outcome: str = "passed"
    """As pytest words it: `passed`, `failed` or `skipped`."""
    cause: str = ""
    """One line on why it didn't pass."""
    report: dict[str, Any] | None = None
    """pytest's own, serialized, of the first phase that didn't pass."""
    is_missing: bool = False
    """This side's tree has no such test."""
    is_of_the_module: bool = False
    """Its module couldn't be imported."""
    called_benchmark: bool = False
    is_unawaited: bool = False
    """`benchmark` could only go on once the test awaited its result, and the test never did."""
    stdout: str = ""
    stderr: str = ""
    logs: list[tuple[str, str]] = field(default_factory=list)
    """The sections of its reports."""
    properties: list[tuple[str, Any]] = field(default_factory=list)
    extra_info: dict[str, Any] = field(default_factory=dict)
    group: str | None = None

    @property
    def is_no_benchmark(self) -> bool:
        """It passed without a call of `benchmark`."""
        return self.outcome == "passed" and not self.called_benchmark
