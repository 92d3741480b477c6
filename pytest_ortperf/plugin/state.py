"""What the parts of the plugin share during a pytest run that uses it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ortperf.config import settings
from pytest_ortperf.config.matrix import Matrix
from pytest_ortperf.config.project import absolute
from pytest_ortperf.config.settings import load_settings
from pytest_ortperf.domain.documents import from_json
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.text import inert
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.successors import with_successors
from pytest_ortperf.plugin import arguments
from pytest_ortperf.report.terminal import Progress
from pytest_ortperf.system.workers import Launcher

if TYPE_CHECKING:
    from pytest_ortperf.gate.jobs import Job, Lineup
    from pytest_ortperf.gate.project import Project


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except OrtperfError as error:
        raise pytest.UsageError(inert(str(error))) from None


class PluginState:
    """The run's settings, machine and project.

    Making it reads the settings, and refuses bad ones. The project and the matrix are made when first used.
    """

    def __init__(self, config: pytest.Config, launcher: Launcher) -> None:
        self.config = config
        self.is_xdist_worker = hasattr(config, "workerinput")
        with as_usage_error():
            self.settings = with_successors(load_settings(config.invocation_params.dir, arguments.given_flags(config)))
            if not arguments.is_a_side(config):
                settings.check_reports(self.outputs)
                settings.check_not_read(self.outputs, self.settings.input_paths)

        self.notices = list(self.settings.notices)
        """Remarks on the run as a whole, for its summary and reports."""
        self.items: list[pytest.Item] = []
        """Those of this run that have a case."""
        self.jobs: Callable[[], Sequence[Job]] = list
        """Gives the jobs of those items. `Execution` sets it."""
        self.progress = Progress()
        self.machine = Machine(self.settings.root, self.settings.offline, self.progress.show, self._warn, launcher)
        config.add_cleanup(self.machine.close)
        config.add_cleanup(self.progress.close)

    @property
    def outputs(self) -> list[settings.OutputPath]:
        """Our reports, and pytest's own JUnit file beside them."""
        ours = [(f"--ort-{kind}", path) for kind, path in self.settings.reports.items()]
        junit = getattr(self.config.option, "xmlpath", None)
        if ours and junit:
            return [*ours, ("--junitxml", absolute(junit, self.settings.working_folder))]
        return ours

    def _warn(self, text: str) -> None:
        self.progress.show("")
        capture: Any = self.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            print(f"\nortperf: {text}", file=sys.stderr, flush=True)

    @functools.cached_property
    def project(self) -> "Project":
        from pytest_ortperf.gate.project import Project, SentProject

        sent = getattr(self.config, "workerinput", {}).get("ortperf")
        start = arguments.start_of(self.config)
        from_the_controller = from_json(sent, SentProject) if sent else None
        project = Project(self.settings, self.machine, from_the_controller, start, self._lineup())
        self.config.add_cleanup(project.close)
        return project

    def _lineup(self) -> "Lineup":
        """pytest-xdist gives its local workers temporary folders side by side, in one that is private to the run."""
        from pytest_ortperf.gate.jobs import Lineup

        invocation = functools.partial(arguments.invocation_of, self.config)
        worker_input = getattr(self.config, "workerinput", {})
        basetemp = Path(self.config.option.basetemp or "")
        is_a_local_worker = basetemp.name.startswith("popen-")
        if not is_a_local_worker or worker_input.get("ortperf_repeats"):
            return Lineup(lambda: self.jobs(), invocation)

        shared_folder = basetemp.with_name(f"ortperf-{worker_input['testrunuid']}")
        shared_folder.mkdir(exist_ok=True)
        return Lineup(lambda: self.jobs(), invocation, worker_input["workercount"], shared_folder)

    @functools.cached_property
    def matrix(self) -> Matrix:
        return Matrix(
            self.settings,
            self.machine.found_providers,
            lambda model: self.project.free_names(model),
            lambda model, path: self.project.takes_inputs(model, path),
        )
