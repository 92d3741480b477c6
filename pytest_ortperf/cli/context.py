"""What the commands share: the gate's flags without their prefix, a workspace, and the terminal."""

import argparse
import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_ortperf.config import model_refs
from pytest_ortperf.config.flags import FLAGS
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.settings import Settings, load_settings
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.text import one_line
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.gate.workspace import Workspace
from pytest_ortperf.report.terminal import inert


def add_flags(parser: argparse.ArgumentParser, *names: str, **other_help: str) -> None:
    for name in (*names, *(key.replace("_", "-") for key in other_help)):
        metavar, repeatable, text = FLAGS[name]
        kind: dict[str, Any] = {"action": "store_true"} if metavar is None else {"metavar": metavar}
        kind |= {"action": "append"} if repeatable else {}
        text = other_help.get(name.replace("-", "_"), text)
        parser.add_argument(f"--{name}", dest=f"flag:{name}", default=None, help=text.replace("%", "%%"), **kind)


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return {key[5:]: value for key, value in vars(arguments).items() if key.startswith("flag:") and value is not None}


@contextlib.contextmanager
def open_workspace(flags: dict[str, Any]) -> Iterator[Workspace]:
    settings = load_settings(Path.cwd(), flags, prefix="--")
    for notice in settings.notices:
        say(f"note: {notice}")
    with contextlib.closing(Lab(settings.root, settings.offline, _progress)) as lab:
        yield Workspace(settings, lab)
    _progress("")


def one_model(text: str, settings: Settings) -> ModelRef:
    found = model_refs.expand(text, settings.working_folder, settings.root)
    if len(found) > 1:
        raise UsageError(f"{text} holds {len(found)} models, and this command takes one. Name it.")
    return found[0]


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{one_line(text)[:78]}\r", end="", file=sys.stderr, flush=True)


def say(text: str = "") -> None:
    _progress("")
    print(inert("\n".join(map(one_line, text.split("\n")))), flush=True)


def say_table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    say(table_text(rows, right))


def table_text(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> str:
    """`right` are the columns of figures."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[index]) if index in right else cell.ljust(widths[index]) for index, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )
