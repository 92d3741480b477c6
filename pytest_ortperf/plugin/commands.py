"""The commands that messages tell the user to type."""

from pathlib import Path

import pytest

from pytest_ortperf.config.settings import REPORTS, Settings
from pytest_ortperf.domain.text import shell_command
from pytest_ortperf.plugin import arguments
from pytest_ortperf.plugin.collection import IDENTITY, ModelItem


def rerun(item: pytest.Item, settings: Settings) -> str:
    """Runs this item's case, and no other."""
    flags = arguments.typed_flags(item.config, ("update", "case", *REPORTS))
    only_this = f"--ort-case={item.stash[IDENTITY].id}"
    if isinstance(item, ModelItem):
        return shell_command(["pytest", *(flag for flag in flags if flag != "--ort-code"), only_this])
    test = f"{_typed_path(item.path, settings)}::{item.nodeid.partition('::')[2]}"
    # A model that a flag names has cases of its own, besides the tests that take it.
    return shell_command(["pytest", test, *flags, *([only_this] if settings.flag_axes.models else [])])


def accept_report(config: pytest.Config, settings: Settings) -> str:
    """Records what this very run measured."""
    report, given = settings.reports.get("json"), arguments.given_flags(config)
    places = [f"--{name}={given[name]}" for name in ("baselines", "store") if name in given]
    typed = _typed_path(report, settings) if report else "REPORT.json"
    source = "with this job's report" if report else "with a report from --ort-json=REPORT.json"
    return f"{shell_command(['ortperf', 'baselines', 'accept', typed, *places])} ({source})"


def accept(command: str, config: pytest.Config, settings: Settings, in_ci: bool) -> str:
    """`command` runs the cases that are to be accepted."""
    if not in_ci:
        return f"{command} --ort-update"
    return f"{accept_report(config, settings)}, or {command} --ort-update; then commit the baseline"


def _typed_path(path: Path, settings: Settings) -> str:
    here = settings.working_folder
    return path.relative_to(here).as_posix() if path.is_relative_to(here) else str(path)
