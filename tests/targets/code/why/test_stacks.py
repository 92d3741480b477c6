"""Which frames of a sampled stack are the user's, and whether the benchmarked function begins it."""

import json
from pathlib import Path

import pytest

from pytest_ortperf.targets.code.why.profiles import FileNames, read_samples
from pytest_ortperf.worker import promises
from pytest_ortperf.worker.watch.paths import Trees
from pytest_ortperf.worker.watch.stacks import FunctionSeen, Sampled


@pytest.mark.parametrize(
    ("ours", "expected", "is_of_the_caller"),
    [
        pytest.param(promises.Finishing.finish, ["library", "own"], True, id="what the call returned"),
        pytest.param(promises.Runner.run, ["own"], False, id="another task of the loop"),
        pytest.param(promises._run_nested, ["own"], False, id="another task of the test's own loop"),
    ],
)
def test_a_task_that_our_loop_runs_is_not_the_call(tmp_path, ours, expected, is_of_the_caller):
    functions = [
        FunctionSeen(0, "runtest", "/env/site-packages/_pytest/runner.py", 1, False),
        FunctionSeen(1, ours.__qualname__, ours.__code__.co_filename, 1, False),
        FunctionSeen(2, "library", "/env/site-packages/library.py", 1, False),
        FunctionSeen(3, "own", "/project/app.py", 1, False),
    ]
    sample = Sampled(1, 1, [0, 1, 1, 1, 2, 1, 3, 1], 10, 10, 10, False)
    log = tmp_path / "stacks"
    log.write_text("".join(json.dumps([type(event).__name__, event]) + "\n" for event in [*functions, sample]))

    (read,) = read_samples(log, FileNames(Trees("/project", "/project", []), Path("/project")))
    assert ([frame.name for frame in read.stack], read.is_of_the_caller) == (expected, is_of_the_caller)
