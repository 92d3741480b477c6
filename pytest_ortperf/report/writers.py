"""Writing a report of any kind."""

import importlib
from pathlib import Path

from pytest_ortperf.domain.results import Json
from pytest_ortperf.report import document as doc
from pytest_ortperf.system.files import write_atomically

_MODULES = {"markdown": "markdown", "html": "html", "csv": "table"}


def write_text(path: Path, text: str) -> None:
    write_atomically(path, text.encode(errors="backslashreplace"))


def write_report(kind: str, document: Json, path: Path) -> None:
    render = doc.to_text if kind == "json" else importlib.import_module(f"{__package__}.{_MODULES[kind]}").render
    write_text(path, render(document))
