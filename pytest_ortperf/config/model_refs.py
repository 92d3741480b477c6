"""From what the user typed to models, each with the name that it goes by in ids."""

import glob
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortperf.config.project import absolute, relative_name
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.text import without_secrets
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

HUB_PREFIX = "hf://"
WEB_PREFIXES = ("https://", "http://")


@dataclass(frozen=True)
class HubAddress:
    repo: str
    file: str
    revision: str | None

    @property
    def is_pinned(self) -> bool:
        """A commit of the hub never changes, unlike a branch or a tag."""
        return re.fullmatch("[0-9a-f]{40}", self.revision or "") is not None


@dataclass(frozen=True)
class ModelRef:
    name: str
    path: Path | None = None
    hub: HubAddress | None = None
    url: str | None = field(default=None, repr=False)
    """As it was typed, so it may hold a secret. The name doesn't."""


def web_ref(url: str) -> ModelRef:
    """After a `#`, the address may name a file inside an archive."""
    # A password with a slash in it would otherwise be taken for a port and a path.
    host = r"(?:[^/?#@\s:]+|\[[\da-fA-F:]+\])(?::\d+)?"
    match = re.fullmatch(rf"(https?://)(?:[^/]*@)?({host}/[^?#]*[^/?#])(?:\?[^#]*)?(#.+)?", url)
    name = "".join(filter(None, match.groups())) if match else ""
    if not name or {"..", "."} & set(re.split(r"[/#\\]", name)):
        raise UsageError(f"{without_secrets(url)} doesn't name a file. Write https://host/folder/model.onnx.")
    return ModelRef(name, url=url)


def parse_hub(text: str) -> HubAddress:
    # The revision may follow the file, or the repository as the hub's own URLs have it.
    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?/([^@\\]+)(?:@([\w./-]+))?", text)
    if not match or ".." in text.split("/"):
        raise UsageError(f"{text} doesn't name a file on the hub. Write hf://org/repo/file.onnx[@revision].")
    repo, revision_of_repo, file, revision_of_file = match.groups()
    return HubAddress(repo, file, revision_of_file or revision_of_repo)


def file_ref(path: Path, root: Path) -> ModelRef:
    # macOS hands out accents decomposed, and the baseline may be read elsewhere.
    return ModelRef(unicodedata.normalize("NFC", relative_name(path, root) or path.name), path)


def names_many(text: str, base: Path) -> bool:
    """Whether it is a folder or a glob."""
    if text.startswith(WEB_PREFIXES):
        return False
    path = absolute(text, base)
    return os.path.isdir(path) or (not os.path.lexists(path) and any(char in text for char in "*?["))


def expand(text: str, base: Path, root: Path) -> list[ModelRef]:
    """The models that a file, folder, glob or address stands for. A missing file is left for later."""
    if text.startswith(HUB_PREFIX):
        hub = parse_hub(text)
        return [ModelRef(f"{HUB_PREFIX}{hub.repo}/{hub.file}", hub=hub)]
    if text.startswith(WEB_PREFIXES):
        return [web_ref(text)]
    if not text.strip():
        raise UsageError("The model's path is empty. Give a file, a folder, a glob or hf://org/repo/file.")
    path = absolute(text, base)
    if not names_many(text, base):
        return [file_ref(path, root)]

    top = next(folder for folder in (path, *path.parents) if folder.is_dir())
    files = files_under(path) if path.is_dir() else _files_matching(path, top)
    models = sorted({file for file in files if file.suffix.lower() in MODEL_SUFFIXES})
    if not models:
        raise UsageError(f"No .onnx or .ort file matches {text}. Check the path, which starts from {base}.")

    refs = [file_ref(model, root) for model in models]
    uses = Counter(ref.name for ref in refs)
    # Outside the project, a zoo of model.onnx files is told apart by its folders.
    return [
        ref if uses[ref.name] == 1 else ModelRef(model.relative_to(top).as_posix(), model)
        for ref, model in zip(refs, models, strict=True)
    ]


def _files_matching(pattern: Path, top: Path) -> list[Path]:
    """`top` is the part of the pattern that exists. Its folders are plain names, even if they hold brackets."""
    files: list[Path] = []
    for name in glob.glob(pattern.relative_to(top).as_posix(), root_dir=top, recursive=True):
        match = top / name
        files += files_under(match) if match.is_dir() else [match]
    return files


def files_under(top: Path) -> list[Path]:
    """Links to folders are followed, unless they lead to one that is searched anyway."""
    files: list[Path] = []
    searched = [Path(os.path.realpath(top))]

    def is_wanted(folder: Path) -> bool:
        if folder.name.startswith(".") or folder.name in ("node_modules", "site-packages"):
            return False
        if folder.is_symlink():
            target = Path(os.path.realpath(folder))
            # A link to a folder above would be an endless loop.
            if any(target.is_relative_to(earlier) or earlier.is_relative_to(target) for earlier in searched):
                return False
            searched.append(target)
        return not os.path.exists(folder / "pyvenv.cfg")

    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = [name for name in sorted(subfolders) if is_wanted(Path(folder, name))]
        files += [Path(folder, name) for name in names if not name.startswith("._")]
    return files


def distinct(refs: list[ModelRef]) -> list[ModelRef]:
    """Each model once. Two different ones can't share a name."""
    by_name: dict[str, ModelRef] = {}
    for ref in refs:
        first = by_name.setdefault(ref.name, ref)
        if first != ref and ref.url:
            raise UsageError(f"Two addresses would have the same id, {ref.name}, which leaves out the query. Keep one.")
        if first != ref:
            raise UsageError(
                f"Two models would have the same id, {ref.name}: {first.path or first.hub} and "
                f"{ref.path or ref.hub}. Rename one, link both into the project, or name a folder that holds both."
            )
    return list(by_name.values())
