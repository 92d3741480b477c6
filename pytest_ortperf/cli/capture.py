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
from pytest_ortperf.config.settings import toml_lines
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


def define(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--into DIR] -- python app.py ..."
    parser.add_argument("--into", default="ortperf-inputs", metavar="DIR", help="the folder (default: ortperf-inputs)")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="any command that runs Python")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.command
    if command and command[0] == "--":
        command = command[1:]
    if not command:
        raise UsageError("Name the program to run: ortperf capture -- python app.py.")
    with open_project({}) as project:
        folder = absolute(arguments.into, project.settings.working_folder)
        if os.path.lexists(folder) and not folder.is_dir():
            raise UsageError(f"--into: {folder} is a file. Name a folder.")

        status, logged = _run_watched(command, project.machine.scratch)
        if status:
            say(f"note: The program {host.describe_exit(status)}. What it ran until then is saved.")
        if not logged.modules:
            raise OrtperfError("No Python process could be watched. Run Python 3.9 or later, without -E, -I or -S.")
        models = _by_model(logged)
        if not models:
            raise OrtperfError(
                "The program built no InferenceSession in Python. A native library's own onnxruntime can't be seen; "
                "gate that with @pytest.mark.ort_code."
            )

        capture_folder = _CaptureFolder(project, folder, models)
        entries = capture_folder.save_models()
        if not entries:
            raise OrtperfError("No feed was saved. Make the program run its models.")
        settings_file = capture_folder.write_settings()
        say(f"\nTo gate them, add this to pyproject.toml. It is also in {settings_file}.")
        if project.settings.file_axes.models and not project.settings.model_settings:
            say("Move what `models` lists now into such tables too, each with its `path`.")
        say("\n" + "\n".join(entries))
        say("The feeds are real, and may hold private data. Look at them before you commit or share them.")
    return 0


def _run_watched(command: Sequence[str], folder: Path) -> tuple[int, Logged]:
    """The program's exit status, and what it did. It has the terminal, and Ctrl-C ends only it."""
    log = folder / "events"
    log.touch()
    settings = plain_settings(str(log), str(folder))
    settings["samples"] = str(folder)
    (folder / "watch.json").write_text(json.dumps(settings))
    watching = watching_variables(str(folder / "watch.json"), os.environ.get("PYTHONPATH"))
    try:
        process = subprocess.Popen(command, env={"ORT_DISABLE_TELEMETRY": "1", **os.environ, **watching})
    except OSError as error:
        raise UsageError(f"Can't run {command[0]}: {error.strerror}. Write it like: capture -- python app.py") from None

    # The terminal sends Ctrl-C to the program too. A request to terminate comes only to us.
    earlier_handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
    }
    try:
        status = process.wait()
        return status, LogReader(log).take()
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def _by_model(logged: Logged) -> list[Captured]:
    groups: dict[str, list[SeenSession]] = defaultdict(list)
    for session in logged.sessions:
        groups[session.built.model_file or session.built.saved_as].append(session)

    models = []
    for sessions in groups.values():
        runs_by_shape: Counter[str] = Counter()
        for session in sessions:
            runs_by_shape.update(repr(run.inputs) for runs in session.runs.values() for run in runs)
        busiest = max(sessions, key=lambda session: sum(map(len, session.runs.values())))
        saved = {feed.file: feed for session in sessions for feed in session.feeds}
        feeds = _feeds_to_keep(list(saved.values()), runs_by_shape)
        models.append(Captured(busiest.built, runs_by_shape.total(), len(runs_by_shape), feeds))
    return models


def _feeds_to_keep(saved: Sequence[FeedSaved], runs_by_shape: Counter[str]) -> list[FeedSaved]:
    by_digest = {sha256_of(Path(feed.file)): feed for feed in saved}
    feeds = sorted(by_digest.values(), key=lambda feed: feed.size)
    if len(feeds) > MOST_FEEDS:
        feeds = _at_even_steps(feeds, runs_by_shape)

    totals = itertools.accumulate(feed.size for feed in feeds)
    fitting = [feed for feed, total in zip(feeds, totals, strict=True) if total <= _MOST_BYTES]
    return fitting or feeds[:1]


def _at_even_steps(by_size: Sequence[FeedSaved], runs_by_shape: Counter[str]) -> list[FeedSaved]:
    """The feeds at even steps through the runs in order of size, and the largest."""
    # The feeds of one shape share its runs equally.
    shapes = [repr(feed.inputs) for feed in by_size]
    feeds_by_shape = Counter(shapes)
    runs_so_far = list(itertools.accumulate(max(1, runs_by_shape[shape]) / feeds_by_shape[shape] for shape in shapes))

    steps = MOST_FEEDS - 1
    indices = {bisect.bisect_left(runs_so_far, runs_so_far[-1] * (step + 0.5) / steps) for step in range(steps)}
    indices.add(len(by_size) - 1)
    return [by_size[index] for index in sorted(indices)]


class _Ledger(msgspec.Struct):
    """What captures have written in a folder. Only that is ever replaced, and only while nobody has edited it."""

    digests: dict[str, str] = {}
    """Of each file, by its path from the folder."""
    folders: dict[str, str] = {}
    """Each model's."""
    entries: dict[str, str] = {}
    """Each model's settings."""


class _CaptureFolder:
    """The folder of `--into`. It has a subfolder of feeds for each model, a file of settings, and the ledger."""

    def __init__(self, project: Project, folder: Path, models: Sequence[Captured]) -> None:
        self._project = project
        self._folder = folder
        self._models = models
        self._root = project.settings.root
        self._uses_of_id = Counter(file_ref(Path(model.built.model_file), self._root).name for model in models)
        self._ledger = _Ledger()
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            self._ledger = msgspec.json.decode((folder / _LEDGER).read_bytes(), type=_Ledger)

    def save_models(self) -> list[str]:
        """Save each model's feeds. Returns the entries of pyproject.toml that gate them."""
        entries = []
        for model in self._models:
            if model.built.model_file:
                file = Path(model.built.model_file)
                name = key = self._shown(file)
                stem = file.stem
            else:
                file = Path(model.built.saved_as)
                name = "a model in memory"
                key = file.name  # which is a digest of its bytes
                stem = "in-memory"
            if not model.feeds or not file.is_file():
                say(f"{name}: left out, since {_why_left_out(model)}")
                continue

            subfolder = self._empty_subfolder(key, stem)
            for index, feed in enumerate(model.feeds):
                shutil.copyfile(feed.file, subfolder / f"feed_{index}.npz")
            runs = f"{counted(model.runs, 'run')} in {counted(model.shapes, 'shape')}"
            say(f"{name}: {runs}; saved {counted(len(model.feeds), 'feed')} in {self._shown(subfolder)}")

            entry = self._entry(model, self._file_to_gate(model, file, subfolder), subfolder)
            entries.append(entry)
            self._ledger.entries[key] = entry
            self._ledger.folders[key] = subfolder.name
            self._add_to_the_ledger(*subfolder.rglob("*"))
        return entries

    def write_settings(self) -> Path:
        """Write the settings of every model that was captured into this folder. Returns their file."""
        path = next(filter(self._may_replace, self._numbered("settings", ".toml")))
        write_text(path, "\n".join(self._ledger.entries.values()))
        self._add_to_the_ledger(path)
        return path

    def _empty_subfolder(self, key: str, stem: str) -> Path:
        """An earlier capture of the same model makes way."""
        taken = {name.lower() for owner, name in self._ledger.folders.items() if owner != key}
        free = (path for path in self._numbered(re.sub(r"[^\w.-]", "_", stem)) if path.name.lower() not in taken)
        subfolder = next(path for path in free if not path.is_file() and self._may_replace(path))
        shutil.rmtree(subfolder, ignore_errors=True)
        subfolder.mkdir(parents=True, exist_ok=True)
        return subfolder

    def _file_to_gate(self, model: Captured, file: Path, subfolder: Path) -> Path:
        """A model from memory is copied, and so is one that would have the same id as another."""
        if not model.built.model_file:
            return Path(shutil.copyfile(file, subfolder / "model.onnx"))
        if self._uses_of_id[file_ref(file, self._root).name] == 1:
            return file
        files = self._project.models.reader.files(file)
        for name, source in zip([file.name, *files.external], files.paths, strict=True):
            (subfolder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, subfolder / name)
        return subfolder / file.name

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
        return toml_lines("[[tool.ortperf.models]]", settings)

    def _numbered(self, stem: str, suffix: str = "") -> Iterator[Path]:
        yield self._folder / f"{stem}{suffix}"
        for number in itertools.count(2):
            yield self._folder / f"{stem}-{number}{suffix}"

    def _may_replace(self, path: Path) -> bool:
        if path.is_symlink():
            return False
        if path.is_dir():
            return all(map(self._may_replace, path.iterdir()))
        if not path.exists():
            return True
        written = self._ledger.digests.get(path.relative_to(self._folder).as_posix())
        return written == sha256_of(path)

    def _add_to_the_ledger(self, *paths: Path) -> None:
        for path in paths:
            if path.is_file():
                self._ledger.digests[path.relative_to(self._folder).as_posix()] = sha256_of(path)
        write_atomically(self._folder / _LEDGER, msgspec.json.encode(self._ledger))

    def _shown(self, path: Path) -> str:
        return relative_name(path, self._root) or str(path)


def _why_left_out(model: Captured) -> str:
    if not model.runs:
        return "it was loaded and never run"
    if not model.feeds:
        return "its feeds aren't plain tensors, or were bound by address"
    return "the program removed its file"
