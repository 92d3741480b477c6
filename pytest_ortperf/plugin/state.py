"""The state of a pytest run that uses us."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_ortperf.config.matrix import Matrix
from pytest_ortperf.config.settings import load_settings
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.text import one_line
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.plugin import arguments

if TYPE_CHECKING:
    from pytest_ortperf.gate.workspace import Workspace


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except OrtperfError as error:
        raise pytest.UsageError(str(error)) from None


class Run:
    def __init__(self, config: pytest.Config) -> None:
        from pytest_ortperf.plugin.collection import Collection
        from pytest_ortperf.plugin.execution import Execution
        from pytest_ortperf.plugin.results import Ledger

        self.config = config
        self.is_worker = hasattr(config, "workerinput")
        with as_usage_error():
            self.settings = load_settings(config.invocation_params.dir, arguments.given_flags(config))
        self.notices = list(self.settings.notices)
        self.lab = Lab(self.settings.root, self.settings.offline, self.show_progress)
        config.add_cleanup(self._close)
        self._terminal: int | None = None
        self.collection = Collection(self)
        self.execution = Execution(self)
        self.ledger = None if self.is_worker else Ledger(self)
        """Only the controller has one, since only it writes."""
        for part in filter(None, (self.collection, self.execution, self.ledger)):
            config.pluginmanager.register(part)
        if self.settings.flag_axes.models and getattr(config.option, "dist", "no") == "no":
            self.lab.warm()

    @functools.cached_property
    def workspace(self) -> "Workspace":
        from pytest_ortperf.gate.workspace import Workspace

        return Workspace(self.settings, self.lab, getattr(self.config, "workerinput", {}).get("ortperf"))

    @functools.cached_property
    def matrix(self) -> Matrix:
        return Matrix(self.settings, self.lab.found_providers, lambda model: self.workspace.free_names(model))

    def open_terminal(self) -> None:
        """Call while output isn't being captured."""
        reporter = self.config.pluginmanager.get_plugin("terminalreporter")
        if self._terminal is None and reporter and not self.is_worker and os.isatty(1):
            self._terminal = None if os.environ.get("TERM") == "dumb" or os.name == "nt" else os.dup(1)

    def show_progress(self, text: str) -> None:
        """After the cursor, which is then put back, so that pytest's own output is not disturbed."""
        if self._terminal is not None:
            shown = f" {one_line(text)}" if text else ""
            with contextlib.suppress(OSError):
                os.write(self._terminal, f"\x1b7\x1b[?7l\x1b[K\x1b[2m{shown}\x1b[0m\x1b[?7h\x1b8".encode())

    def _close(self) -> None:
        self.lab.close()
        if self._terminal is not None:
            os.close(self._terminal)
