"""The commands that messages tell the user to type."""

from pathlib import Path

import pytest

from pytest_ortperf.config.settings import REPORTS, Settings
from pytest_ortperf.domain.text import shell_command
from pytest_ortperf.plugin import arguments
from pytest_ortperf.plugin.collection import IDENTITY, ModelItem

_NOT_IN_A_RERUN = ("update", "case", "report-only", *REPORTS)
_TAKING_PATHS = ("model", "against", "inputs", "baselines", "store")


def rerun(item: pytest.Item, settings: Settings) -> str:
    """Runs this item's case, and no other."""
    flags = [_portable(flag, settings) for flag in arguments.typed_flags(item.config, _NOT_IN_A_RERUN)]
    only_this = f"--ort-case={item.stash[IDENTITY].id}"
    if isinstance(item, ModelItem):
        return shell_command(["pytest", *(flag for flag in flags if flag != "--ort-code"), only_this])
    test = f"{_typed_path(item.path, settings)}::{item.nodeid.partition('::')[2]}"
    # A model that a flag names has cases of its own, besides the tests that take it.
    return shell_command(["pytest", test, *flags, *([only_this] if settings.flag_axes.models else [])])


def accept_report(config: pytest.Config, settings: Settings) -> str | None:
    """Records what this very run measured. None if the run writes no JSON report."""
    if (report := settings.reports.get("json")) is None:
        return None
    given = arguments.given_flags(config)
    places = [_portable(f"--{name}={given[name]}", settings) for name in ("baselines", "store") if name in given]
    return shell_command(["ortperf", "baselines", "accept", _typed_path(report, settings), *places])


def _portable(flag: str, settings: Settings) -> str:
    """With a path inside the working folder made relative, so that the command works in another clone."""
    name, _, value = flag.partition("=")
    is_a_path = name.removeprefix("--").removeprefix("ort-") in _TAKING_PATHS and Path(value).is_absolute()
    return (
        f"{name}={_typed_path(Path(value), settings)}"
        if is_a_path and Path(value).is_relative_to(settings.working_folder)
        else flag
    )


def _typed_path(path: Path, settings: Settings) -> str:
    here = settings.working_folder
    return path.relative_to(here).as_posix() if path.is_relative_to(here) else str(path)
