"""What is under test, and how two versions of it differ."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from pytest_ortperf.domain.records import (
    CodeRecord,
    LoadedModel,
    MachineEntry,
    ModelRecord,
    RuntimeRecord,
    WorkloadRecord,
)
from pytest_ortperf.domain.text import MOST_LISTED, counted, listed

WORK_OPTIONS = ("idle", "rate", "prompt_tokens", "new_tokens")
"""These options say what work is timed. The others say how a session does it."""


class Recipe(Struct, frozen=True, kw_only=True):
    """All that one side of a comparison is made from."""

    model: ModelRecord | None = None
    code: CodeRecord | None = None
    """A recipe has either a model or code."""
    python: str | None = None
    """For code, such as `3.12`."""
    runtime: RuntimeRecord
    options: Mapping[str, str]
    """The fixed options that a baseline may hold."""
    variables: Mapping[str, str]
    """The fixed environment variables, in their recorded form."""
    workload: WorkloadRecord

    @property
    def fingerprint(self) -> str:
        tested = self.code.version if self.code else self.model and self.model.digest
        parts = [tested, self.runtime.identity, self.options, self.variables, self.workload.digest]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def size_bytes(self) -> int | None:
        """None for code that loads no model."""
        return self.model.size if self.model else (self.code.model_bytes if self.code else 0) or None


class ModelChanged(Struct, frozen=True):
    old: ModelRecord
    new: ModelRecord


class RuntimeChanged(Struct, frozen=True):
    old: RuntimeRecord
    new: RuntimeRecord


class OptionChanged(Struct, frozen=True):
    name: str
    old: str | None
    new: str | None


class VariableChanged(Struct, frozen=True):
    name: str
    old: str | None
    new: str | None


class WorkloadChanged(Struct, frozen=True):
    old: WorkloadRecord
    new: WorkloadRecord


class CodeChanged(Struct, frozen=True):
    paths: tuple[str, ...]
    """The files that were edited, or that only one side has. Empty if it isn't known which."""


class TestChanged(Struct, frozen=True):
    """The test or its inputs changed, so the two sides may not do the same work."""

    paths: tuple[str, ...]


class LoadedModelsChanged(Struct, frozen=True):
    """Of the models that git doesn't keep, those that only the old code loads, and those that only the new does."""

    old: tuple[LoadedModel, ...]
    new: tuple[LoadedModel, ...]


class PackageChanged(Struct, frozen=True):
    name: str
    old: str | None
    new: str | None


class PythonChanged(Struct, frozen=True):
    old: str
    new: str


class SourcesChanged(Struct, frozen=True):
    """Files that the test doesn't use, though something that it uses may be made from them."""

    made: tuple[str, ...] = ()
    """What may be made from them. Empty if that is whatever the setting `build` makes."""


Change = (ModelChanged | RuntimeChanged | OptionChanged | VariableChanged | WorkloadChanged) | (
    CodeChanged | TestChanged | LoadedModelsChanged | PackageChanged | PythonChanged | SourcesChanged
)


def changes_between(old: Recipe, new: Recipe) -> tuple[Change, ...]:
    """A recipe doesn't say which of the project's files a test uses, so changes to those aren't among them."""
    changes: list[Change] = []
    if old.model and new.model and old.model.digest != new.model.digest:
        changes.append(ModelChanged(old.model, new.model))
    if old.code and new.code:
        changes += changes_outside_git(old.code, new.code)
    if old.python and new.python and old.python != new.python:
        changes.append(PythonChanged(old.python, new.python))
    if not old.runtime.is_same_as(new.runtime):
        changes.append(RuntimeChanged(old.runtime, new.runtime))
    changes += [OptionChanged(*difference) for difference in differences(old.options, new.options)]
    changes += [VariableChanged(*difference) for difference in differences(old.variables, new.variables)]
    if not old.workload.is_same_work(new.workload):
        changes.append(WorkloadChanged(old.workload, new.workload))
    return tuple(changes)


def changes_outside_git(old: CodeRecord, new: CodeRecord) -> list[Change]:
    changes: list[Change] = []
    gone = old.models_not_in(new)
    added = new.models_not_in(old)
    if gone or added:
        changes.append(LoadedModelsChanged(gone, added))
    changes += [PackageChanged(*difference) for difference in differences(old.packages, new.packages)]
    return changes


def changes_the_work(change: Change) -> bool:
    if isinstance(change, OptionChanged):
        return change.name in WORK_OPTIONS
    return isinstance(change, WorkloadChanged | TestChanged)


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[tuple[str, str | None, str | None]]:
    """Each name whose value differs, with the old and the new value. An empty value counts as none."""
    for name in sorted({*old, *new}):
        before, after = old.get(name) or None, new.get(name) or None
        if before != after:
            yield name, before, after


# Changes, in words.


_OF_A_MODEL = (".onnx", ".ort", ".onnx.data", ".onnx_data")


def describe_change(change: Change) -> str:
    match change:
        case ModelChanged(old, new):
            return f"model {old.digest[:6]} -> {new.digest[:6]}"
        case RuntimeChanged(old, new):
            return f"{old} -> {new}"
        case OptionChanged(name, old, new):
            return describe_difference(name, old, new)
        case VariableChanged(name, old, new):
            shown = (value and ("(not shown)" if is_digest(value) else value) for value in (old, new))
            return describe_difference(name, *shown)
        case WorkloadChanged(old, new):
            return f"inputs {describe_workloads(old, new)}"
        case CodeChanged(()):
            return "code"
        case CodeChanged(paths):
            return _describe_files(paths)
        case TestChanged(paths):
            return f"test in {listed(paths)}"
        case LoadedModelsChanged(old, new):
            return f"model {_describe_models(old)} -> {_describe_models(new)}"
        case PythonChanged(old, new):
            return f"Python {old} -> {new}"
        case SourcesChanged(made):
            return f"files that {listed(made)} may be made from" if made else "files that `build` may read"
        case PackageChanged(name, old, new):
            return f"{name} {old or 'not imported'} -> {new or 'not imported'}"


def describe_changes(changes: Iterable[Change]) -> str:
    return "; ".join(map(describe_change, changes))


def describe_difference(name: str, old: str | None, new: str | None) -> str:
    return f"{name} {old or 'unset'} -> {new or 'unset'}"


def describe_workloads(old: WorkloadRecord, new: WorkloadRecord) -> str:
    """By the dimensions' names where those tell the whole change, and else by the inputs' shapes."""
    if len(old.feeds or ()) > 1 or len(new.feeds or ()) > 1:
        return f"{_mix(old)} -> {_mix(new)}"
    shared = old.dims.keys() & new.dims.keys()
    old_sizes = {name: str(old.dims[name]) for name in shared}
    new_sizes = {name: str(new.dims[name]) for name in shared}
    changed = list(differences(old_sizes, new_sizes))
    if not changed and old.feeds and new.feeds:
        changed = list(differences(old.feeds[0].inputs, new.feeds[0].inputs))
    return ", ".join(describe_difference(*difference) for difference in changed[:MOST_LISTED]) or "of other sizes"


def _describe_files(paths: Sequence[str]) -> str:
    """Code comes first, and has a list of its own. Only a few names are listed, and models would crowd it out."""
    models = [path for path in paths if path.lower().endswith(_OF_A_MODEL)]
    code = [path for path in paths if not path.lower().endswith(_OF_A_MODEL)]
    code.sort(key=lambda path: not path.endswith(".py"))  # before the data that it reads
    return "; ".join(f"{kind} in {listed(names)}" for kind, names in (("code", code), ("model", models)) if names)


def _describe_models(models: Iterable[LoadedModel]) -> str:
    return listed([f"{loaded.name} ({loaded.model.digest[:6]})" for loaded in models]) or "none"


def _mix(workload: WorkloadRecord) -> str:
    """The first input stands for each kind of feed."""
    if not workload.feeds:
        return ", ".join(f"{name} {size}" for name, size in workload.dims.items())
    kinds = [f"{kind.count} of {min(kind.inputs.items(), default=('', 'nothing'))[1]}" for kind in workload.feeds]
    more = f" and {counted(len(kinds) - MOST_LISTED, 'other shape')}" if len(kinds) > MOST_LISTED else ""
    return f"({', '.join(kinds[:MOST_LISTED])}{more})"


# Fixed environment variables in a baseline.
#
# A baseline is committed, so it must hold no secret. It is not trusted, so it must not make us load or run anything.


UNSET = ""
"""The recorded value of a variable that the case removes from its environment."""

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASS|PASSWD|PASSWORD|PWD|KEY|CREDENTIALS?|AUTH)(_|$)", re.IGNORECASE)
_WORD_OR_NUMBERS = re.compile(r"[A-Za-z0-9]{1,12}|-?[0-9]{1,6}([.,][0-9]{1,6}){0,8}")
# The settings of numerical libraries have longer values, such as KMP_AFFINITY=granularity=fine,compact.
_TUNING_NAME = re.compile(r"(ORT|OMP|GOMP|KMP|MKL|OPENBLAS|DNNL|ONEDNN|MALLOC|CUDA|CUDNN|CUBLAS|TRT|NVIDIA)_\w+")
_TUNING_VALUE = re.compile(r"[\w,:={}() -]{1,64}", re.ASCII)
_LOADS_CODE = re.compile(
    r"^(LD|DYLD|GLIBC|VK|OCL)_|^PYTHON(?!(HASHSEED|MALLOC|OPTIMIZE)$)|^PYTEST|^COV|TELEMETRY"
    r"|PATH|HOME|DIR|FILE|CONF|LIB|PRELOAD|PLUGIN|MODULES|LAYER|DRIVER|TOOL|INJECT|SHELL|COMSPEC|COMMAND|BROWSER",
    re.IGNORECASE,
)
# These choose the hardware. Like a device id, they come from today's configuration on both sides.
_CHOOSES_A_DEVICE = re.compile(r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER")


def _digest(value: str) -> str:
    return "#" + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:6]


def is_digest(recorded: str) -> bool:
    return recorded.startswith("#")


def _is_plain(name: str, value: str) -> bool:
    return bool(_WORD_OR_NUMBERS.fullmatch(value) or (_TUNING_NAME.fullmatch(name) and _TUNING_VALUE.fullmatch(value)))


def recorded_form(name: str, value: str | None, root: Path) -> str:
    """The value itself if it can't be a path or a secret. Else a digest, which still shows a change."""
    if value is None:
        return UNSET
    if _is_plain(name, value) and not _SECRET_NAME.search(name):
        return value
    # A path inside the project must read the same in every checkout.
    return _digest(value.replace(str(root), "<root>"))


def is_replayed(name: str) -> bool:
    return not _CHOOSES_A_DEVICE.fullmatch(name)


def may_come_from_a_baseline(name: str, recorded: str, root: Path) -> bool:
    """Whether the old side may be started with this recorded value."""
    if not re.fullmatch(r"\w+", name, re.ASCII) or _LOADS_CODE.search(name):
        return False
    # Workers start in the project's root, where even a plain word can name a file.
    return recorded == UNSET or (_is_plain(name, recorded) and not (root / recorded).exists())


def recorded_in(entry: MachineEntry) -> dict[str, str]:
    return {key[1:]: value for key, value in entry.context.items() if key.startswith("$") and is_replayed(key[1:])}
