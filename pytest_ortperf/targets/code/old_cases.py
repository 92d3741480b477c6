"""The cases that the user's pytest command has in one version of the project."""

import contextlib
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.targets.code.changed_packages import Copies, CopyFinder
from pytest_ortperf.targets.code.codebase import Codebase, is_a_test_file
from pytest_ortperf.targets.code.collecting import Listing, read_listing
from pytest_ortperf.targets.code.places import InCheckout, Place
from pytest_ortperf.targets.code.pytest_runs import Invocation, TestName
from pytest_ortperf.targets.code.subject import CodeSubject, SharedProcess
from pytest_ortperf.versions.version import Version
from pytest_ortperf.worker.watch.imports import file_of


class Lister:
    """Lists one version's cases. Its process starts at once, so that two versions can collect side by side."""

    def __init__(
        self,
        codebase: Codebase,
        invocation: Invocation,
        timeout_s: float,
        version: Version | None,
        tries: Sequence[str] = (),
    ) -> None:
        """A `version` of None is the work tree itself. The tests in `tries` are run until they would be measured."""
        launcher = codebase.machine.launcher
        self._shared = SharedProcess([])
        self._subject = CodeSubject(
            runtime=codebase.machine.builds.get_any(),
            invocation=invocation,
            test=TestName("", ""),
            shared=self._shared,
            place=_in_a_checkout(codebase, version) if version else Place(codebase.work_tree),
            folder=codebase.machine.scratch,
            tries=list(tries),
            timeout_s=timeout_s,
        )
        self._process = self._subject.start(launcher, seed=1)

    def close(self) -> None:
        self._shared.close()

    def listing(self) -> Listing:
        """Its paths are those of the work tree. If pytest couldn't list them, it isn't whole."""
        try:
            with contextlib.closing(self):
                self._subject.await_imports(self._process)
                listing = read_listing(self._process.folder)
        except (OrtperfError, OSError):
            return Listing()

        trees = self._subject.trees
        tests = [test._replace(case=_moved(test.case, trees.tree, trees.today)) for test in listing.tests]
        return listing._replace(tests=tests)


def _in_a_checkout(codebase: Codebase, version: Version) -> InCheckout:
    """It gets what pytest's own process has imported and read, since no test has been watched."""
    work_tree = codebase.work_tree
    status = codebase.status()
    modules = set(filter(None, map(file_of, list(sys.modules.values()))))

    whole_diff = codebase.diff(version)
    # Without an untracked module of settings, old code might fall back on others.
    untracked = work_tree.names_of(modules) & status.untracked
    needed = {name for name in untracked if not (is_a_test_file(name) or name.endswith("conftest.py"))}
    diff = whole_diff.without(needed & whole_diff.added)
    checkout = codebase.checkout(version.commit, diff.files)

    installed_copies = CopyFinder(work_tree, codebase.distributions, status).among(modules, has_children=True)
    copies = Copies(work_tree, diff, installed_copies, outside_git=())

    def prepare() -> None:
        codebase.fill(checkout)
        for path in modules.union(work_tree.start.read_by_collection or ()):
            names = work_tree.trees.names_in_today(path)
            if names and names.isdisjoint(diff.files) and not work_tree.was_written(path):
                checkout.put_copy(path)

    folder = Path(tempfile.mkdtemp(dir=codebase.machine.scratch))
    return InCheckout(work_tree, checkout, prepare, moves=copies.make_own(diff.files, folder))


def _moved(case: Case, checkout: str, top: str) -> Case:
    """With each path into the checkout led back to the work tree."""

    def moved(text: object) -> str:
        return str(text).replace(checkout, top)

    model = case.model
    if model and model.path:
        model = replace(model, path=Path(moved(model.path)))

    python = Path(moved(case.runtime.python)) if case.runtime.python else None
    runtime = replace(case.runtime, install=tuple(map(moved, case.runtime.install)), python=python)

    return replace(
        case,
        model=model,
        runtime=runtime,
        env={name: None if value is None else moved(value) for name, value in case.env.items()},
        options={key: moved(value) for key, value in case.options.items()},
        rules=replace(case.rules, inputs=tuple(Path(moved(path)) for path in case.rules.inputs)),
    )
