"""What is under test, how it differs from a record, and the record that would replace it."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_ortperf.config import options as option_names
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.results import Comparison, Json
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments import builds
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.store import records


@dataclass(frozen=True)
class Recipe:
    model: Json
    options: dict[str, str]
    runtime: Json

    def changes_since(self, old: "Recipe") -> list[str]:
        changes = []
        if old.model["digest"] != self.model["digest"]:
            changes.append(f"model {old.model['digest'][:6]} -> {self.model['digest'][:6]}")
        if builds.describe(old.runtime) != builds.describe(self.runtime):
            changes.append(f"{builds.describe(old.runtime)} -> {builds.describe(self.runtime)}")
        return changes + differences(old.options, self.options)

    @property
    def fingerprint(self) -> str:
        identity = [self.model["digest"], self.options, builds.describe(self.runtime)]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{key} {old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    ]


def fixed_options(case: Case) -> dict[str, str]:
    return {
        key: value
        for key, value in case.options.items()
        if key in case.fixed_options and option_names.is_portable(key, value)
    }


def recorded_recipe(record: Json, today: Recipe, machine_class: Json, case: Case) -> Recipe:
    """The record's recipe, with only the options that a baseline may carry."""
    options = {}
    for key, value in record["recipe"]["options"].items():
        is_axis = key in case.options and key not in case.fixed_options
        if option_names.is_portable(key, value) and not is_axis:
            try:
                name = option_names.parse_key(key, "option")
                if name == key:
                    options[key] = option_names.parse_value(key, value, "option")
            except UsageError as error:
                raise UsageError(
                    f"The baseline holds an {error} Upgrade pytest-ortperf, or correct the file."
                ) from None
    runtime = records.old_runtime(record, today.runtime, machine_class) or today.runtime
    return Recipe(record["recipe"]["model"], options, runtime)


def replay_options(case: Case, old: Recipe) -> dict[str, str]:
    """Axes, paths and libraries are today's on both sides."""
    return {key: value for key, value in case.options.items() if key not in fixed_options(case)} | old.options


def context_of(subject: Subject, case: Case, threads: int | None) -> dict[str, str]:
    facts = subject.runtime.facts
    context = {
        "python": facts["python"],
        "numpy": facts["numpy"],
        "threads": str(threads or subject.threads or "default"),
    }
    if subject.gpu:
        context |= {"driver": subject.gpu.driver, **facts["libraries"]}
    for name, value in case.env.items():
        if name not in case.axes and value is not None:
            # A fixed value may be a path or a secret; a digest still shows that it changed.
            is_plain = len(value) <= 12 and value.isalnum()
            context[f"${name}"] = (
                value if is_plain else "#" + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:6]
            )
    return context


def lineage(today: Recipe, old: Recipe | None, record: Json | None, ratio: Comparison | None, method: str) -> Json:
    """Ties a record to the one that it replaces.

    `level` is the product of all ratios since `origin`, so history survives updates that were never committed.
    """
    if record is None or old is None or "lineage" not in record:
        return {"origin": today.fingerprint, "level": 1.0}
    earlier: Json = record["lineage"]
    known = [builds.describe(runtime) for runtime in record["recipe"]["runtimes"]]
    # An upgrade that another platform has recorded is in the level already.
    if (old.model["digest"], old.options) == (today.model["digest"], today.options) and (
        builds.describe(today.runtime) in known or not today.changes_since(old)
    ):
        return earlier
    if ratio is None or not math.isfinite(level := earlier["level"] * ratio.ratio):
        return {"origin": today.fingerprint, "level": 1.0}
    bounds = {"ratio_low": ratio.low, "ratio_high": ratio.high}
    return {
        "origin": earlier["origin"],
        "level": rounded(level),
        "method": method,
        "ratio": rounded(ratio.ratio),
        **{name: rounded(max(value, 1e-6)) for name, value in bounds.items() if value is not None},
    }
