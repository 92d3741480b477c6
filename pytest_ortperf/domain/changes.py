"""What is under test, and how two versions of it differ."""

import hashlib
import json
from collections.abc import Iterator, Mapping

from msgspec import Struct

from pytest_ortperf.domain.records import CodeRecord, LoadedModel, ModelRecord, RuntimeRecord, WorkloadRecord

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
    if old.runtime.identity != new.runtime.identity:
        changes.append(RuntimeChanged(old.runtime, new.runtime))
    changes += [OptionChanged(*difference) for difference in differences(old.options, new.options)]
    changes += [VariableChanged(*difference) for difference in differences(old.variables, new.variables)]
    if not old.workload.is_same_work(new.workload):
        changes.append(WorkloadChanged(old.workload, new.workload))
    return tuple(changes)


def changes_outside_git(old: CodeRecord, new: CodeRecord) -> list[Change]:
    models = _models_only_in(old, new), _models_only_in(new, old)
    packages = [PackageChanged(*difference) for difference in differences(old.packages, new.packages)]
    return [*[LoadedModelsChanged(*models)] * any(models), *packages]


def _models_only_in(one: CodeRecord, other: CodeRecord) -> tuple[LoadedModel, ...]:
    shared = {loaded.model.digest for loaded in other.models}
    return tuple(loaded for loaded in one.models if loaded.model.digest not in shared)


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
