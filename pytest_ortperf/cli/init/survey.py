"""What a project has that could be gated."""

import contextlib
import fnmatch
import os
import re
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.config.model_refs import files_under
from pytest_ortperf.config.written_tests import WrittenTest, read_tests
from pytest_ortperf.domain.text import read_bytes
from pytest_ortperf.system.git import Repository
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

_TEST_FILES = ("test_*.py", "*_test.py")
_PYTEST_FILES = ("pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg")


class Survey(NamedTuple):
    """Paths are from the project's root."""

    models: list[str]
    ignored_models: list[str]
    """git ignores them, so CI wouldn't have them."""
    benchmarks: list[str]
    """The ids of the tests that use pytest-benchmark's fixture."""
    model_tests: list[str]
    """The ids of the tests that use ours."""
    marks_code: bool
    """Whether any test has the marker ort_code."""
    pytest_settings: str
    """The text of every file that may configure pytest."""


def survey(root: Path, repository: Repository) -> Survey:
    names = sorted(path.relative_to(root).as_posix() for path in files_under(root))
    files = (read_bytes(root / name) for name in _PYTEST_FILES if (root / name).is_file())
    settings = b"\n".join(files).decode(errors="replace")
    own_names = "".join(re.findall(r"python_files\s*=(.*(?:\n[ \t]+.*)*)", settings))
    patterns = re.findall(r"[\w*?-]+\.py", own_names) or _TEST_FILES
    models = [name for name in names if name.lower().endswith(MODEL_SUFFIXES)]
    modules = [name for name in names if any(fnmatch.fnmatch(os.path.basename(name), one) for one in patterns)]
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
        marks_code=any(test.has("ort_code") for test in tests.values()),
        pytest_settings=settings,
    )
