"""Comparing results: a faster wrong model is no improvement."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from pytest_ortperf.domain.elements import unpack
from pytest_ortperf.worker import values

Outputs = list[dict[str, Any]]


def read_outputs(path: Path) -> Outputs:
    return [{name: unpack(value) for name, value in feed.items()} for feed in values.load(str(path))]


def difference(expected: Any, actual: Any) -> float:
    """For floats, the largest error over the largest expected magnitude; else the share that differ."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        return difference(np.array(list(expected.values())), np.array([actual[key] for key in expected]))
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return max(map(difference, expected, actual), default=0.0)
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray) or expected.shape != actual.shape:
        return 0.0 if expected is None and actual is None else math.inf
    if expected.size == 0:
        return 0.0
    if "O" in (expected.dtype.kind, actual.dtype.kind) or expected.dtype.kind in "iub":
        return float(np.mean(expected != actual))
    wanted, got = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    error = float(np.abs(wanted[finite] - got[finite]).max(initial=0))
    return error and error / max(float(np.abs(wanted[finite]).max()), 1e-30)


def largest_difference(expected: Outputs, actual: Outputs) -> tuple[str, float]:
    """The output that differs most. Renamed outputs are matched by position."""
    found = [("", 0.0)]
    for wanted, got in zip(expected, actual, strict=True):
        unclaimed = [name for name in got if name not in wanted]
        for name, value in wanted.items():
            partner = name if name in got else unclaimed.pop(0) if unclaimed else None
            found.append((name, math.inf if partner is None else difference(value, got[partner])))
    return max(found, key=lambda pair: pair[1])


def describe(name: str, amount: float, reference: str, limit: float) -> str:
    if math.isinf(amount):
        return f"The output {name!r} is missing, or differs from {reference} in shape or in being finite."
    return f"The output {name!r} differs from {reference} by {amount * 100:.3g}% (limit {limit * 100:g}%)."
