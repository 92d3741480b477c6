"""`ortperf capture`: running a user's program while its feeds are sampled, and saving a few for each model."""

import argparse
import bisect
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pytest_ortperf.cli.context import open_project, say
from pytest_ortperf.config.model_refs import file_ref
from pytest_ortperf.config.options import CUSTOM_OPS
from pytest_ortperf.config.project import absolute, relative_name
from pytest_ortperf.config.settings import lines_of
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.text import counted
from pytest_ortperf.gate.project import Project
from pytest_ortperf.report.document import write_text
from pytest_ortperf.system import host
from pytest_ortperf.system.files import sha256_of, write_atomically
from pytest_ortperf.targets.code.usage import Logged, LogReader, SeenSession
from pytest_ortperf.targets.code.why.models import options_of, provider_of
from pytest_ortperf.worker.watch.events import FeedSaved, SessionBuilt, plain_settings, watching_variables

MOST_FEEDS = 8
# Past this, feeds are left out, the largest first. One is always kept.
_MOST_BYTES = 50_000_000
_LEDGER = ".ortperf-capture"


@dataclass(frozen=True)
class Captured:
    built: SessionBuilt
    """The session of this model that ran most."""
    runs: int
    shapes: int
    feeds: list[FeedSaved]
    """The smallest first."""


def run_watched(command: Sequence[str], folder: Path) -> tuple[int, Logged]:
    """The program's exit status, and what it did. It has the terminal, and Ctrl-C ends only it."""
    (log := folder / "events").touch()
    settings = plain_settings(str(log), str(folder))
    settings["samples"] = str(folder)
    (folder / "watch.json").write_text(json.dumps(settings))
    watching = watching_variables(str(folder / "watch.json"), os.environ.get("PYTHONPATH"))
    try:
        process = subprocess.Popen(command, env={"ORT_DISABLE_TELEMETRY": "1", **os.environ, **watching})
    except OSError as error:
        raise UsageError(f"Can't run {command[0]}: {error.strerror}. Write it like: capture -- python app.py") from None
    # The terminal sends Ctrl-C to the program too. A request to terminate comes only to us.
    earlier = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
    }
    try:
        return process.wait(), LogReader(log).take()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def by_model(seen: Logged) -> list[Captured]:
    groups: dict[str, list[SeenSession]] = defaultdict(list)
    for session in seen.sessions:
        groups[session.built.model_file or session.built.saved_as].append(session)
    found = []
    for sessions in groups.values():
        runs = Counter(repr(run.inputs) for one in sessions for runs in one.runs.values() for run in runs)
        busiest = max(sessions, key=lambda one: sum(map(len, one.runs.values())))
        saved = {feed.file: feed for one in sessions for feed in one.feeds}
        found.append(Captured(busiest.built, runs.total(), len(runs), chosen(list(saved.values()), runs)))
    return found


def chosen(saved: Sequence[FeedSaved], runs: Counter[str]) -> list[FeedSaved]:
    """Feeds at even steps through the runs in order of size, and the largest. `runs` counts each shape's."""
    distinct = sorted({sha256_of(Path(feed.file)): feed for feed in saved}.values(), key=lambda feed: feed.size)
    if len(distinct) > MOST_FEEDS:
        alike = Counter(repr(feed.inputs) for feed in distinct)
        weights = (max(1, runs[repr(feed.inputs)]) / alike[repr(feed.inputs)] for feed in distinct)
        ends, steps = list(itertools.accumulate(weights)), MOST_FEEDS - 1
        indices = {bisect.bisect_left(ends, ends[-1] * (step + 0.5) / steps) for step in range(steps)}
        distinct = [distinct[index] for index in sorted({*indices, len(distinct) - 1})]
    totals = itertools.accumulate(feed.size for feed in distinct)
    return [feed for feed, total in zip(distinct, totals, strict=True) if total <= _MOST_BYTES] or distinct[:1]


class _Ledger(msgspec.Struct):
    """What captures have written in a folder. Only that is ever replaced, and only while nobody has edited it."""

    digests: dict[str, str] = {}
    """Of each file, by its path from the folder."""
    folders: dict[str, str] = {}
    """Each model's."""
    entries: dict[str, str] = {}
    """Each model's settings."""


def define(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--into DIR] -- python app.py ..."
    parser.add_argument("--into", default="ortperf-inputs", metavar="DIR", help="the folder (default: ortperf-inputs)")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="any command that runs Python")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if not (command := arguments.command[arguments.command[:1] == ["--"] :]):
        raise UsageError("Name the program to run: ortperf capture -- python app.py.")
    with open_project({}) as project:
        folder = absolute(arguments.into, project.settings.working_folder)
        if os.path.lexists(folder) and not folder.is_dir():
            raise UsageError(f"--into: {folder} is a file. Name a folder.")
        status, seen = run_watched(command, project.machine.scratch)
        if status:
            say(f"note: The program {host.describe_exit(status)}. What it ran until then is saved.")
        if not seen.modules:
            raise OrtperfError("No Python process could be watched. Run Python 3.9 or later, without -E, -I or -S.")
        if not (models := by_model(seen)):
            raise OrtperfError(
                "The program built no InferenceSession in Python. A native library's own onnxruntime can't be seen; "
                "gate that with @pytest.mark.ort_code."
            )
        saving = _Saving(project, folder, models)
        if not (entries := saving.entries()):
            raise OrtperfError("No feed was saved. Make the program run its models.")
        say(f"\nTo gate them, add this to pyproject.toml. It is also in {saving.finish()}.")
        if project.settings.file_axes.models and not project.settings.model_settings:
            say("Move what `models` lists now into such tables too, each with its `path`.")
        say("\n" + "\n".join(entries))
        say("The feeds are real, and may hold private data. Look at them before you commit or share them.")
    return 0


class _Saving:
    def __init__(self, project: Project, folder: Path, models: Sequence[Captured]) -> None:
        self._project, self._folder, self._models, self._root = project, folder, models, project.settings.root
        self._ids = Counter(file_ref(Path(one.built.model_file), self._root).name for one in models)
        self._ledger = _Ledger()
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            self._ledger = msgspec.json.decode((folder / _LEDGER).read_bytes(), type=_Ledger)

    def entries(self) -> list[str]:
        found = []
        for model in self._models:
            file = Path(model.built.model_file or model.built.saved_as)
            name = self._shown(file) if model.built.model_file else "a model in memory"
            if not model.feeds or not file.is_file():
                say(f"{name}: left out, since {_why_left_out(model)}")
                continue
            key = name if model.built.model_file else file.name  # which is a digest of its bytes
            own = self._own_folder(key, file.stem if model.built.model_file else "in-memory")
            for index, feed in enumerate(model.feeds):
                shutil.copyfile(feed.file, own / f"feed_{index}.npz")
            runs = f"{counted(model.runs, 'run')} in {counted(model.shapes, 'shape')}"
            say(f"{name}: {runs}; saved {counted(len(model.feeds), 'feed')} in {self._shown(own)}")
            found.append(self._entry(model, self._lasting(model, file, own), own))
            self._ledger.entries[key], self._ledger.folders[key] = found[-1], own.name
            self._note(*own.rglob("*"))
        return found

    def finish(self) -> Path:
        """Write the settings of every model that was captured into this folder. Returns their file."""
        path = next(filter(self._may_replace, self._numbered("settings", ".toml")))
        write_text(path, "\n".join(self._ledger.entries.values()))
        self._note(path)
        return path

    def _numbered(self, stem: str, suffix: str = "") -> Iterator[Path]:
        return (self._folder / f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in itertools.count(1))

    def _may_replace(self, path: Path) -> bool:
        if path.is_symlink():
            return False
        if path.is_dir():
            return all(map(self._may_replace, path.iterdir()))
        return not path.exists() or self._ledger.digests.get(path.relative_to(self._folder).as_posix()) == sha256_of(
            path
        )

    def _note(self, *paths: Path) -> None:
        self._ledger.digests |= {
            path.relative_to(self._folder).as_posix(): sha256_of(path) for path in paths if path.is_file()
        }
        write_atomically(self._folder / _LEDGER, msgspec.json.encode(self._ledger))

    def _shown(self, path: Path) -> str:
        return relative_name(path, self._root) or str(path)

    def _own_folder(self, key: str, stem: str) -> Path:
        """An empty one. An earlier capture of the same model makes way."""
        taken = {name.lower() for other, name in self._ledger.folders.items() if other != key}
        free = (path for path in self._numbered(re.sub(r"[^\w.-]", "_", stem)) if path.name.lower() not in taken)
        own = next(path for path in free if not path.is_file() and self._may_replace(path))
        shutil.rmtree(own, ignore_errors=True)
        own.mkdir(parents=True, exist_ok=True)
        return own

    def _lasting(self, model: Captured, file: Path, own: Path) -> Path:
        """A model from memory is copied, and so is one that would have the same id as another."""
        if not model.built.model_file:
            return Path(shutil.copyfile(file, own / "model.onnx"))
        if self._ids[file_ref(file, self._root).name] == 1:
            return file
        files = self._project.models.reader.files(file)
        for inner, source in zip([file.name, *files.external], files.paths, strict=True):
            (own / inner).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, own / inner)
        return own / file.name

    def _entry(self, model: Captured, file: Path, inputs: Path) -> str:
        built = model.built
        options: dict[str, object] = {**options_of(built.options)}
        if built.libraries:
            options[CUSTOM_OPS] = [self._shown(Path(path)) for path in built.libraries]
        settings = {
            "path": self._shown(file),
            "inputs": self._shown(inputs),
            "eps": [provider_of(built).name],
            "threads": [built.threads or "default"],
            "option": options,
        }
        return lines_of("[[tool.ortperf.models]]", settings)


def _why_left_out(model: Captured) -> str:
    if not model.runs:
        return "it was loaded and never run"
    if not model.feeds:
        return "its feeds aren't plain tensors, or were bound by address"
    return "the program removed its file"
