"""Writing `[tool.ortperf]` into pyproject.toml, and bringing its list of models up to date. All else stays as it is."""

import codecs
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from pytest_ortperf.config.settings import toml_lines
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.text import decode, read_bytes
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.successors import missing_models, successors_in
from pytest_ortperf.system.files import write_atomically
from pytest_ortperf.system.git import literal

_KEYS = ("model", "models")


def text_of(models: Sequence[str], gates_code: bool) -> str:
    return toml_lines("[tool.ortperf]", {"models": tomlkit.item(list(models)).multiline(True), "code": gates_code})


def add(path: Path, table: str) -> None:
    old = read_bytes(path) if path.exists() else b""
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    if not old.strip():
        gap = b""
    elif old.endswith(b"\n"):
        gap = newline
    else:
        gap = newline * 2
    new = old + gap + table.encode().replace(b"\n", newline)
    try:
        tomllib.loads(new.decode("utf-8-sig"))
    except tomllib.TOMLDecodeError as error:  # as when `tool` is an inline table
        raise UsageError(f"The table can't be added to the end of {path} ({error}). Add it by hand.") from None
    write_atomically(path, new)


def gone_models(project: Project) -> dict[str, str | None]:
    """Each listed file that has left the project, with its successor if it has one."""
    successors = successors_in(project.settings)
    missing = missing_models(project.settings)
    return {text: successors.get(text) for text in missing if text in successors or project.repository.has_had(text)}


def new_models(project: Project, models: Sequence[str]) -> list[str]:
    """Those that have come since the list was last edited. Any other that it lacks was left out on purpose."""
    settings = project.settings
    repository = project.repository
    path = settings.root / "pyproject.toml"
    if _plain_list(_document(path)) is None:
        return []
    listed = {model.name for model in settings.listed_models()}
    lacking = [name for name in models if name not in listed]

    is_committed = repository.text("status", "--porcelain", "--", path.name) == ""
    edit = repository.text("log", "-1", "--format=%H", "-G", r"ortperf\]|\.(onnx|ort)", "--", literal(path.name))
    if is_committed and edit:
        blobs = repository.objects([f"{edit}:./{name}" for name in lacking])
        new = [name for name, blob in zip(lacking, blobs, strict=True) if blob is None]
        return [name for name in new if not repository.submodule_with(name)]  # whose files no commit here lists
    return [name for name in lacking if (settings.root / name).lstat().st_mtime > path.stat().st_mtime]


def update(path: Path, gone: Mapping[str, str | None], new: Sequence[str]) -> None:
    """An entry with settings of its own keeps them for its successor."""
    document = _document(path)
    table = document["tool"]["ortperf"]
    for key in _KEYS:
        entries = table.get(key)
        if isinstance(entries, list):
            _update_entries(entries, gone)
        elif gone.get(entries):
            table[key] = gone[entries]
        elif entries in gone:
            del table[key]
    for name in new:
        _plain_list(document).append(name)

    old = read_bytes(path)
    text = tomlkit.dumps(document).replace("\n", "\r\n" if b"\r\n" in old else "\n")
    write_atomically(path, text.encode("utf-8-sig" if old.startswith(codecs.BOM_UTF8) else "utf-8"))


def _update_entries(entries: list[Any], gone: Mapping[str, str | None]) -> None:
    for index, entry in reversed(list(enumerate(entries))):
        has_settings = isinstance(entry, dict)
        listed = (entry["path"] if has_settings else entry).strip()
        if listed not in gone:
            continue
        if gone[listed] is None:
            del entries[index]
        elif has_settings:
            entry["path"] = gone[listed]
        else:
            entries[index] = gone[listed]


def _document(path: Path) -> Any:
    return tomlkit.parse(decode(read_bytes(path), path, "utf-8-sig").replace("\r\n", "\n"))


def _plain_list(document: Any) -> Any:
    """The list in brackets, to which a path can be added. None if the table has none."""
    table = document["tool"]["ortperf"]
    return next((table[key] for key in _KEYS if isinstance(table.get(key), tomlkit.items.Array)), None)
