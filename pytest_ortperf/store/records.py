"""The record of one case in a baseline file: its shape, what it says about this machine, and merging.

Records stay plain JSON, so that keys from a later release survive an update.
"""

import json
import math
import re
from numbers import Real
from typing import Any

from pytest_ortperf.domain.results import Json
from pytest_ortperf.environments import builds

_SHA256 = re.compile(r"[0-9a-f]{64}")
_RUNTIME = {
    "platform": str,
    "distribution": str,
    "version": str,
    "build?": str,
    "plugin?": {"distribution": str, "version": str},
    "libraries?": {"*": str},
}
_MODEL = {
    "digest": _SHA256,
    "file_digest?": _SHA256,
    "size": int,
    "path?": str,
    "hub?": {"repo": str, "file": str, "revision": str},
}
_SHAPE = {
    "recipe": {"model": _MODEL, "options": {"*": str}, "runtimes": [_RUNTIME]},
    "workload": {"dims": {"*": int}, "chosen": [str], "seed": int, "inputs": _SHA256, "integers?": int},
    "lineage?": {"origin": str, "level": float, "ratio?": float, "ratio_low?": float, "ratio_high?": float},
    "machines": [
        {
            "class": {"cpu": str, "cores": int, "platform": str},
            "runtime": _RUNTIME,
            "context": {"*": str},
            "placement?": {"*": {"*": int}},
            "metrics": {"median_ms": float, "min_ms": float, "*": float},
            "reference?": {
                "compute_ms": float,
                "memory_ms": float,
                "window_ms": float,
                "working_bytes": int,
                "typical?": {"min_ms": float, "over_compute": float, "over_memory": float},
            },
        }
    ],
}


def fault_in(value: Any, shape: Any = _SHAPE, where: str = "") -> str | None:
    """What is wrong with a record, or None. A key ending in `?` is optional, and `*` is any other."""
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            return f"{where or 'it'} is not an object"
        for key in shape:
            if key[-1] not in "?*" and key not in value:
                return f"{where}.{key} is missing".lstrip(".")
        parts = [(item, shape.get(key, shape.get(f"{key}?", shape.get("*"))), key) for key, item in value.items()]
        faults = (
            fault_in(item, inner, f"{where}.{key}".lstrip(".")) for item, inner, key in parts if inner is not None
        )
        return next(filter(None, faults), None)
    if isinstance(shape, list):
        if not isinstance(value, list):
            return f"{where} is not a list"
        return next(filter(None, (fault_in(item, shape[0], where) for item in value)), None)
    if shape is float:
        right = type(value) in (int, float) and 0 <= value < 1e30 and (value > 1e-9 or "_percent" in where)
    elif shape in (bool, Real):
        right = isinstance(value, shape) and abs(value) < 1e30
    elif shape is int:
        right = type(value) is int and 0 <= value < 2**63
    else:
        right = isinstance(value, str) and (shape is str or shape.fullmatch(value) is not None)
    return None if right else f"{where} has the value {json.dumps(value)[:60]}"


def _slot(runtime: Json) -> tuple[str, str]:
    return runtime["platform"], runtime["distribution"]


def _class_key(entry: Json) -> str:
    return json.dumps(entry["class"], sort_keys=True)


def old_runtime(record: Json, today: Json, machine_class: Json) -> Json | None:
    """The recorded runtime that today's is to be judged against; None if none is of its kind."""
    runtimes: list[Json] = record["recipe"]["runtimes"]
    here = next((entry for entry in record["machines"] if entry["class"] == machine_class), None)
    # Another wheel on a known machine is a swap. On an unknown one, it is just that machine's wheel.
    for slot in (*([_slot(here["runtime"])] if here else []), _slot(today)):
        if found := next((runtime for runtime in runtimes if _slot(runtime) == slot), None):
            return found
    elsewhere = [item for item in runtimes if item["distribution"] == today["distribution"] and "build" not in item]
    if not elsewhere or any(item["version"] == today["version"] for item in elsewhere):
        return next((today for item in elsewhere), None)
    return max(elsewhere, key=lambda item: [int(part[:9]) for part in re.findall(r"[0-9]+", item["version"])])


def machine_entry(record: Json, machine_class: Json) -> Json | None:
    return next((entry for entry in record["machines"] if entry["class"] == machine_class), None)


def same_subject(one: Json, other: Json) -> bool:
    """Whether times taken for one record hold for the other, runtimes aside."""
    return all(
        (
            one["recipe"]["model"]["digest"] == other["recipe"]["model"]["digest"],
            one["recipe"]["options"] == other["recipe"]["options"],
            one["workload"]["inputs"] == other["workload"]["inputs"],
        )
    )


def _overlaid(old: Json, new: Json, shape: Json) -> Json:
    """`new`, and those of `old`'s keys that this release doesn't know."""
    merged = {key: value for key, value in old.items() if not {key, f"{key}?", "*"} & shape.keys()} | new
    for key, inner in shape.items():
        if isinstance(inner, dict) and (name := key.rstrip("?")) in old and name in new:
            merged[name] = _overlaid(old[name], new[name], inner)
    return merged


def merged(stored: Json | None, incoming: Json) -> Json:
    """What a record becomes when a result is accepted. Other machines' times stay while they still hold."""
    if stored is None:
        return incoming
    shape: Json = _SHAPE
    result = _overlaid(stored, incoming, shape)
    runtimes = {_slot(runtime): runtime for runtime in stored["recipe"]["runtimes"]}
    for runtime in incoming["recipe"]["runtimes"]:
        runtimes[_slot(runtime)] = _overlaid(runtimes.get(_slot(runtime), {}), runtime, _RUNTIME)
    earlier = {_class_key(entry): entry for entry in stored["machines"]}
    machines = {
        key: entry
        for key, entry in earlier.items()
        if same_subject(stored, incoming)
        and builds.describe(runtimes.get(_slot(entry["runtime"]), entry["runtime"]))
        == builds.describe(entry["runtime"])
    }
    for entry in incoming["machines"]:
        machines[_class_key(entry)] = _overlaid(earlier.get(_class_key(entry), {}), entry, shape["machines"][0])
    result["recipe"] = result["recipe"] | {"runtimes": [runtimes[slot] for slot in sorted(runtimes)]}
    return result | {"machines": [machines[key] for key in sorted(machines)]}


def level(record: Json) -> tuple[str | None, float]:
    """The chain of comparisons that a record belongs to, and its latency relative to that chain's first."""
    lineage = record.get("lineage")
    return (lineage["origin"], lineage["level"]) if lineage else (None, math.nan)
