"""What a project has that could be gated, and the arguments with which pytest reaches it."""

import os
import posixpath
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.config.model_refs import files_under
from pytest_ortperf.config.project import absolute, relative_name
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.text import listed, shell_command
from pytest_ortperf.gate.project import Project
from pytest_ortperf.targets.code.collecting import FoundTest, Listing, Scope, collect, may_have_gated_tests
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

_OUR_TESTS = ("-m", "ortperf")


class Survey(NamedTuple):
    """Paths are from the project's root."""

    models: list[str]
    ignored_models: list[str]
    """git ignores them, so CI wouldn't have them."""
    tests: Sequence[FoundTest]
    broken: list[str]
    """The modules that can't be imported, and that have nothing to do with the gate."""
    arguments: list[str]
    """pytest's, here and in CI."""

    @property
    def benchmarks(self) -> list[str]:
        """The ids of the tests that use pytest-benchmark's fixture."""
        return _ids_without_parameters(test for test in self.tests if test.test)

    @property
    def model_tests(self) -> list[str]:
        """The ids of the tests that use ours."""
        return _ids_without_parameters(test for test in self.tests if not test.test)

    @property
    def marks_code(self) -> bool:
        return any("ort_code" in test.markers for test in self.tests)


def _ids_without_parameters(tests: Iterable[FoundTest]) -> list[str]:
    return list(dict.fromkeys(test.id.partition("[")[0] for test in tests))


def paths_of_tests(project: Project, typed: Sequence[str]) -> list[str]:
    """From the project's root."""
    settings = project.settings
    names = []
    for text in typed:
        path = absolute(text, settings.working_folder)
        name = "." if path == settings.root else relative_name(path, settings.root)
        if name is None or not path.exists():
            raise UsageError(f"{text} is no file or folder of the project {settings.root}. Give the path of its tests.")
        names.append(name)
    return names


def survey_of(project: Project, paths: Sequence[str]) -> Survey:
    """With `paths`, only the tests there count."""
    root = project.settings.root
    arguments = [*_OUR_TESTS, *(_with_testpaths(paths) if paths else ())]
    listing, broken = _collect(project, arguments)
    tests = _tests_in(project, listing)
    if paths and not tests:
        raise UsageError(f"No test in {listed(paths)} uses `benchmark` or `ortperf`. Check the path, or leave it out.")

    # Projects often keep their benchmarks out of a plain run, with `testpaths` or with a flag in `addopts`.
    if listing.testpaths and not tests:
        tests = _tests_in(project, collect(_OUR_TESTS, project.machine.scratch, Scope.EVERYWHERE, root))
        if tests:
            places = sorted({posixpath.dirname(test.owner) or test.owner for test in tests})
            arguments += _with_testpaths([*listing.testpaths, *places])
            _, broken = _collect(project, arguments)
    arguments += _ignoring(broken)
    if listing.skips_benchmarks:
        arguments += ["--benchmark-only", "--benchmark-enable"]
    if listing.has_coverage:  # the gate's tests alone wouldn't reach the project's least coverage
        arguments.append("--no-cov")

    names = sorted(path.relative_to(root).as_posix() for path in files_under(root))
    models = [name for name in names if name.lower().endswith(MODEL_SUFFIXES)]
    ignored = project.repository.ignored_among(models)
    return Survey([name for name in models if name not in ignored], sorted(ignored), tests, broken, arguments)


def _with_testpaths(paths: Sequence[str]) -> list[str]:
    """As plain arguments, they would leave out the models that pyproject.toml lists."""
    return ["-o", f"testpaths={shell_command(paths)}"]


def _ignoring(names: Sequence[str]) -> list[str]:
    return [f"--ignore={name}" for name in names]


def _collect(project: Project, arguments: Sequence[str]) -> tuple[Listing, list[str]]:
    """Also returns what had to be ignored."""
    root = project.settings.root
    listing = collect(arguments, project.machine.scratch, cwd=root)
    broken = sorted({relative_name(path, root) or "" for path in listing.broken if _is_unrelated(path)} - {""})
    if broken:
        listing = collect([*arguments, *_ignoring(broken)], project.machine.scratch, cwd=root)
    if not listing.is_whole:
        raise UsageError(
            "pytest can't collect tests that may be gated. Fix that, or give init the paths of the tests that it "
            f"should gate. pytest says:\n{listing.output}"
        )
    return listing, broken


def _is_unrelated(path: Path) -> bool:
    modules = [file for file in files_under(path) if file.suffix == ".py"] if os.path.isdir(path) else [path]
    return not any(map(may_have_gated_tests, modules))


def _tests_in(project: Project, listing: Listing) -> list[FoundTest]:
    tests = [test for test in listing.tests if test.body]
    ignored = project.repository.ignored_among(list({test.owner for test in tests}))
    return [test for test in tests if test.owner not in ignored]
