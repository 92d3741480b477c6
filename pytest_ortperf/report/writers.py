"""Writing a report of any kind."""

import importlib
from pathlib import Path

from pytest_ortperf.domain.results import Report
from pytest_ortperf.system.files import write_atomically

_MODULES = {"json": "document", "markdown": "markdown", "html": "html", "csv": "table"}


def write_text(path: Path, text: str) -> None:
    write_atomically(path, text.encode(errors="backslashreplace"))


def write_report(kind: str, report: Report, path: Path) -> None:
    write_text(path, importlib.import_module(f"{__package__}.{_MODULES[kind]}").render(report))
