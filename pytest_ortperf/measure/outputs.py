"""Comparing results: a faster wrong model is no improvement."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from pytest_ortperf.domain.checks import OutputDifference
from pytest_ortperf.domain.elements import Array, unpack
from pytest_ortperf.worker import values

Outputs = list[dict[str, Any]]
# Models mask logits with -1e4, -65504, -1e9 or the smallest float. A logit added to -1e4 may come out just above it.
_LEAST_MASK = 2.0**13
# Masks are at least 2 to this power times the size of every real value.
_GAP_IN_POWERS_OF_TWO = 6
# Beside masks, values this small are taken for zeros with a rounding error.
_LEAST_SCALE_BESIDE_MASKS = 1e-3


def read_outputs(path: Path) -> Outputs:
    return [{name: unpack(value) for name, value in feed.items()} for feed in values.load(str(path))]


def difference(expected: Any, actual: Any) -> float:
    """For floats, the largest error over the largest expected magnitude, masks aside. Else the share that differ."""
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
    errors, sizes = np.abs(wanted[finite] - got[finite]), np.abs(wanted[finite])
    return float((errors / np.maximum(sizes, _scale(sizes))).max()) if errors.any() else 0.0


def _scale(sizes: Array) -> float:
    """The largest of the real values. Huge values that stand far apart from the rest are masks, and would hide them."""
    powers = np.unique(np.frexp(np.maximum(sizes, _LEAST_SCALE_BESIDE_MASKS))[1])
    for below, above in itertools.pairwise(powers.tolist()):
        if above - below > _GAP_IN_POWERS_OF_TWO and math.ldexp(1, above - 1) >= _LEAST_MASK:
            return max(float(sizes[sizes < math.ldexp(1, below)].max()), _LEAST_SCALE_BESIDE_MASKS)
    return max(float(sizes.max()), 1e-30)


def largest_difference(expected: Outputs, actual: Outputs) -> OutputDifference:
    """Renamed outputs are matched by position."""
    differences = [OutputDifference("", 0.0)]
    for wanted, got in zip(expected, actual, strict=True):
        unclaimed = [name for name in got if name not in wanted]
        for name, value in wanted.items():
            if name in got:
                amount = difference(value, got[name])
            elif unclaimed:
                amount = difference(value, got[unclaimed.pop(0)])
            else:
                amount = math.inf
            differences.append(OutputDifference(name, amount))
    return max(differences, key=lambda output: output.amount)


def difference_between(expected: Path, actual: Path) -> OutputDifference | None:
    """None if either side's outputs were too large to be saved."""
    if not (expected.exists() and actual.exists()):
        return None
    return largest_difference(read_outputs(expected), read_outputs(actual))
