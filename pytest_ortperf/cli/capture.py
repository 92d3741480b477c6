"""`ortperf capture`"""

import argparse
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pytest_ortperf.cli.context import open_project, say
from pytest_ortperf.config.model_refs import file_ref
from pytest_ortperf.config.options import CUSTOM_OPS
from pytest_ortperf.config.project import absolute, relative_name
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.text import counted
from pytest_ortperf.gate.project import Project
from pytest_ortperf.report.writers import write_text
from pytest_ortperf.system import host
from pytest_ortperf.targets.code import bare, capturing
from pytest_ortperf.targets.code.capturing import Captured

_FEED_NAMES = "feed_[0-9]*.npz"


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
        status, seen = capturing.run_watched(command, project.machine.scratch)
        if status:
            say(f"note: The program {host.describe_exit(status)}. What it ran until then is saved.")
        if not seen.modules:
            raise OrtperfError("No Python process could be watched. Run Python 3.9 or later, without -E, -I or -S.")
        if not (models := capturing.by_model(seen)):
            raise OrtperfError(
                "The program built no InferenceSession in Python. A native library's own onnxruntime can't be seen; "
                "gate that with @pytest.mark.ort_code."
            )
        entries = _Saving(project, folder, models).entries()
        if not entries:
            raise OrtperfError("No feed was saved. Make the program run its models.")
        write_text(folder / "settings.toml", "\n".join(entries))
        say(f"\nTo gate them, add this to pyproject.toml. It is also in {folder / 'settings.toml'}.")
        if project.settings.file_axes.models and not project.settings.model_settings:
            say("Move what `models` lists now into such tables too, each with its `path`.")
        say("\n" + "\n".join(entries))
        say("The feeds are real, and may hold private data. Look at them before you commit or share them.")
    return 0


class _Saving:
    def __init__(self, project: Project, folder: Path, models: Sequence[Captured]) -> None:
        self._project, self._folder, self._models, self._root = project, folder, models, project.settings.root
        self._ids = Counter(file_ref(Path(one.built.model_file), self._root).name for one in models)
        self._taken: Counter[str] = Counter()

    def entries(self) -> list[str]:
        found = []
        for model in self._models:
            file = Path(model.built.model_file or model.built.saved_as)
            name = self._shown(file) if model.built.model_file else "a model in memory"
            if not model.feeds or not file.is_file():
                say(f"{name}: left out, since {_why_left_out(model)}")
                continue
            own = self._own_folder(file.stem if model.built.model_file else "in-memory")
            for index, feed in enumerate(model.feeds):
                shutil.copyfile(feed.file, own / f"feed_{index}.npz")
            runs = f"{counted(model.runs, 'run')} in {counted(model.shapes, 'shape')}"
            say(f"{name}: {runs}; saved {counted(len(model.feeds), 'feed')} in {self._shown(own)}")
            found.append(self._entry(model, self._lasting(model, file, own), own))
        return found

    def _shown(self, path: Path) -> str:
        return relative_name(path, self._root) or str(path)

    def _own_folder(self, stem: str) -> Path:
        """Of what an earlier capture left there, only the feeds are removed."""
        name = re.sub(r"[^\w.-]", "_", stem)
        self._taken[name.lower()] += 1
        own = self._folder / (name if (number := self._taken[name.lower()]) == 1 else f"{name}-{number}")
        own.mkdir(parents=True, exist_ok=True)
        for earlier in own.glob(_FEED_NAMES):
            earlier.unlink()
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
        def text(value: object) -> str:
            return json.dumps(value, ensure_ascii=False)

        built = model.built
        lines = [
            "[[tool.ortperf.models]]",
            f"path = {text(self._shown(file))}",
            f"inputs = {text(self._shown(inputs))}",
            f"eps = [{text(bare.provider_of(built).name)}]",
            f"threads = [{text(built.threads or 'default')}]",
        ]
        options: dict[str, object] = {**bare.options_of(built.options)}
        if built.libraries:
            options[CUSTOM_OPS] = [self._shown(Path(path)) for path in built.libraries]
        if options:
            lines.append("option = { " + ", ".join(f"{text(key)} = {text(one)}" for key, one in options.items()) + " }")
        return "\n".join(lines) + "\n"


def _why_left_out(model: Captured) -> str:
    if not model.runs:
        return "it was loaded and never run"
    if not model.feeds:
        return "its feeds aren't plain tensors, or were bound by address"
    return "the program removed its file"
