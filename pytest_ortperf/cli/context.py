"""What the commands share: the gate's flags without their prefix, the project, and the terminal."""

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
from pytest_ortperf.domain.text import inert
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.project import Project
from pytest_ortperf.report.terminal import Progress, table_text

_STDERR = 2
# It marks the gate's flags among a command's own arguments.
_FLAG_PREFIX = "flag:"
_progress = Progress()


def add_flags(parser: argparse.ArgumentParser, *names: str, **other_help: str) -> None:
    """Add flags of the gate. One that is given as a keyword gets that text as its help."""
    help_texts = {keyword.replace("_", "-"): text for keyword, text in other_help.items()}
    for name in (*names, *help_texts):
        metavar, is_repeatable, usual_help = FLAGS[name]
        text = help_texts.get(name, usual_help)
        kind: dict[str, Any] = {"action": "store_true"} if metavar is None else {"metavar": metavar}
        if is_repeatable:
            kind["action"] = "append"
        parser.add_argument(f"--{name}", dest=_FLAG_PREFIX + name, default=None, help=text.replace("%", "%%"), **kind)


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of the gate that were typed, by their names in `FLAGS`."""
    return {
        key.removeprefix(_FLAG_PREFIX): value
        for key, value in vars(arguments).items()
        if key.startswith(_FLAG_PREFIX) and value is not None
    }


@contextlib.contextmanager
def open_project(flags: dict[str, Any]) -> Iterator[Project]:
    settings = load_settings(Path.cwd(), flags, prefix="--")
    for notice in settings.notices:
        say(f"note: {notice}")
    _progress.open(_STDERR)
    with (
        contextlib.closing(_progress),
        contextlib.closing(Machine(settings.root, settings.offline, _progress.show, _warn)) as machine,
        contextlib.closing(Project(settings, machine)) as project,
    ):
        yield project


def one_model(text: str, settings: Settings) -> ModelRef:
    models = model_refs.expand(text, settings.working_folder, settings.root)
    if len(models) > 1:
        raise UsageError(f"{text} holds {len(models)} models, and this command takes one. Name it.")
    return models[0]


def say(text: str = "") -> None:
    _progress.show("")
    print(inert(text), flush=True)


def _warn(text: str) -> None:
    _progress.show("")
    print(f"ortperf: {text}", file=sys.stderr, flush=True)


def say_table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    say(table_text(rows, right))
