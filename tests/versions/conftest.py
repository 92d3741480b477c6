"""A project in real git, opened as a run opens it, with no pytest of its own."""

import contextlib

import pytest


@pytest.fixture
def open_codebase(project):
    """Call it once the files are as the run is to find them. `folder` is where pytest would be started."""
    from pytest_ortperf.config.settings import load_settings
    from pytest_ortperf.environments.machine import Machine
    from pytest_ortperf.system.start import Start
    from pytest_ortperf.targets.code.codebase import Codebase
    from pytest_ortperf.versions.version import Versions

    with contextlib.ExitStack() as stack:

        def opened(folder=""):
            settings = load_settings(project.root / folder, {})
            machine = stack.enter_context(contextlib.closing(Machine(settings.root, offline=True)))
            versions = Versions(settings, machine, base_commit=lambda: None, start=Start())
            return Codebase(machine, versions, models=None, build_command=None, runs_beside_others=False)

        yield opened


@pytest.fixture
def diff_of(project, open_codebase):
    """Commits the files `old`, writes `new` over them, and gives the difference. See trees.py for their form."""
    from pytest_ortperf.versions.version import Version
    from tests.versions.trees import commit_then_edit

    def diff(old, new):
        commit = commit_then_edit(project, old, new)
        return open_codebase().diff(Version(commit=commit))

    return diff
