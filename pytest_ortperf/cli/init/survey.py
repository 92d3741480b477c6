"""What a project has that could be gated."""

import contextlib
import fnmatch
import os
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.config.model_refs import files_under
from pytest_ortperf.config.written_tests import WrittenTest, read_tests
from pytest_ortperf.system.git import Repository
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

_TEST_FILES = ("test_*.py", "*_test.py")


class Survey(NamedTuple):
    """Paths are from the project's root."""

    models: list[str]
    ignored_models: list[str]
    """git ignores them, so CI wouldn't have them."""
    benchmarks: list[str]
    """The ids of the tests that use pytest-benchmark's fixture."""
    model_tests: list[str]
    """The ids of the tests that use ours."""


def survey(root: Path, repository: Repository) -> Survey:
    names = sorted(path.relative_to(root).as_posix() for path in files_under(root))
    models = [name for name in names if name.lower().endswith(MODEL_SUFFIXES)]
    modules = [name for name in names if any(fnmatch.fnmatch(os.path.basename(name), one) for one in _TEST_FILES)]
    ignored = repository.ignored_among([*models, *modules])
    tests: dict[str, WrittenTest] = {}
    for module in (name for name in modules if name not in ignored):
        with contextlib.suppress(SyntaxError, ValueError, OSError):  # pytest says what is wrong with it
            tests |= {f"{module}::{name}": test for name, test in read_tests((root / module).read_bytes()).items()}
    return Survey(
        models=[name for name in models if name not in ignored],
        ignored_models=[name for name in models if name in ignored],
        benchmarks=[name for name, test in tests.items() if "benchmark" in test.arguments],
        model_tests=[name for name, test in tests.items() if "ortperf" in test.arguments],
    )
