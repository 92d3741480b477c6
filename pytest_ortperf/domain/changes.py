"""What is under test, and how two versions of it differ."""

import hashlib
import json
from collections.abc import Iterator, Mapping

from msgspec import Struct

from pytest_ortperf.domain.records import ModelRecord, RuntimeRecord, WorkloadRecord


class Recipe(Struct, frozen=True, kw_only=True):
    """All that one side of a comparison is made from."""

    model: ModelRecord
    runtime: RuntimeRecord
    options: Mapping[str, str]
    """The fixed options that a baseline may hold."""
    variables: Mapping[str, str]
    """The fixed environment variables, in their recorded form."""
    workload: WorkloadRecord

    @property
    def fingerprint(self) -> str:
        parts = [self.model.digest, self.runtime.identity, self.options, self.variables, self.workload.digest]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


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


Change = ModelChanged | RuntimeChanged | OptionChanged | VariableChanged | WorkloadChanged


def changes_between(old: Recipe, new: Recipe) -> tuple[Change, ...]:
    changes: list[Change] = []
    if old.model.digest != new.model.digest:
        changes.append(ModelChanged(old.model, new.model))
    if old.runtime.identity != new.runtime.identity:
        changes.append(RuntimeChanged(old.runtime, new.runtime))
    changes += [OptionChanged(*difference) for difference in differences(old.options, new.options)]
    changes += [VariableChanged(*difference) for difference in differences(old.variables, new.variables)]
    if not old.workload.is_same_work(new.workload):
        changes.append(WorkloadChanged(old.workload, new.workload))
    return tuple(changes)


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[tuple[str, str | None, str | None]]:
    """Each name whose value differs, with the old and the new value. An empty value counts as none."""
    for name in sorted({*old, *new}):
        before, after = old.get(name) or None, new.get(name) or None
        if before != after:
            yield name, before, after
