"""Comparing results: a faster wrong model is no improvement.

There are three metrics. `outputs` is the worst error of any one value, in any feed. `argmax` and `cosine` look at each
row of an output, and take the mean over the rows of all feeds. In each metric, the output that differs most counts.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pytest_ortperf.domain.checks import OutputDifference, OutputDifferences
from pytest_ortperf.domain.elements import Array, unpack
from pytest_ortperf.domain.metrics import Metric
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


def differences_between(
    expected: Path, actual: Path, metrics: Iterable[Metric], states: Collection[str] = ()
) -> OutputDifferences:
    """Empty if either side's outputs were too large to be saved."""
    if not (expected.exists() and actual.exists()):
        return {}
    wanted = read_outputs(expected)
    got = read_outputs(actual)
    return {metric: largest_difference(wanted, got, metric, states) for metric in metrics}


def largest_of(found: Iterable[OutputDifferences]) -> OutputDifferences:
    largest: OutputDifferences = {}
    for differences in found:
        for metric, candidate in differences.items():
            if metric not in largest or candidate.amount > largest[metric].amount:
                largest[metric] = candidate
    return largest


def largest_difference(
    expected: Outputs, actual: Outputs, metric: Metric = Metric.OUTPUTS, states: Collection[str] = ()
) -> OutputDifference:
    """`states` are outputs that only go into the next call. Their rows mean nothing, so only `outputs` has them."""
    pairs_by_name = _paired(expected, actual)
    has_other_outputs = any(name not in states for name in pairs_by_name)
    differences = [OutputDifference("", 0.0)]
    for name, pairs in pairs_by_name.items():
        if metric is Metric.OUTPUTS:
            differences.append(OutputDifference(name, max(difference(wanted, got) for wanted, got in pairs)))
        elif not (name in states and has_other_outputs):
            differences.append(OutputDifference(name, _mean_over_rows(pairs, _OF_ROWS[metric])))
    return max(differences, key=lambda output: output.amount)


_MISSING = object()


def _paired(expected: Outputs, actual: Outputs) -> dict[str, list[tuple[Any, Any]]]:
    """For each output, its two values in every feed. Renamed outputs are matched by position."""
    pairs = defaultdict(list)
    for wanted, got in zip(expected, actual, strict=True):
        unclaimed = (value for name, value in got.items() if name not in wanted)
        for name, value in wanted.items():
            pairs[name].append((value, got[name] if name in got else next(unclaimed, _MISSING)))
    return pairs


def _tensors(expected: Any, actual: Any) -> Iterator[tuple[Any, Any]]:
    """The items of a sequence, pair by pair. A map is a tensor of its values."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        yield np.array(list(expected.values())), np.array([actual[key] for key in expected])
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for wanted, got in zip(expected, actual, strict=True):
            yield from _tensors(wanted, got)
    else:
        yield expected, actual


# The metric `outputs`


def difference(expected: Any, actual: Any) -> float:
    """For floats, the largest error over the largest expected magnitude, masks aside. Else the share that differ."""
    return max(itertools.starmap(_difference_of_tensors, _tensors(expected, actual)), default=0.0)


def _difference_of_tensors(expected: Any, actual: Any) -> float:
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray) or expected.shape != actual.shape:
        return 0.0 if expected is None and actual is None else math.inf
    if expected.size == 0:
        return 0.0
    if _are_labels(expected, actual):
        return float(np.mean(expected != actual))
    wanted, got = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    errors, sizes = np.abs(wanted[finite] - got[finite]), np.abs(wanted[finite])
    return float((errors / np.maximum(sizes, _scale(sizes))).max()) if errors.any() else 0.0


def _are_labels(expected: Array, actual: Array) -> bool:
    return "O" in (expected.dtype.kind, actual.dtype.kind) or expected.dtype.kind in "iub"


def _scale(sizes: Array) -> float:
    """The largest of the real values. Huge values that stand far apart from the rest are masks, and would hide them."""
    powers = np.unique(np.frexp(np.maximum(sizes, _LEAST_SCALE_BESIDE_MASKS))[1])
    for below, above in itertools.pairwise(powers.tolist()):
        if above - below > _GAP_IN_POWERS_OF_TWO and math.ldexp(1, above - 1) >= _LEAST_MASK:
            return max(float(sizes[sizes < math.ldexp(1, below)].max()), _LEAST_SCALE_BESIDE_MASKS)
    return max(float(sizes.max()), 1e-30)


# The metrics `argmax` and `cosine`


def _mean_over_rows(pairs: Iterable[tuple[Any, Any]], of_rows: Callable[[Array, Array], Array]) -> float:
    """Labels and single numbers have no rows. Each such value counts as one, with its error as `outputs` has it."""
    total = 0.0
    count = 0
    for expected, actual in pairs:
        for wanted, got in _tensors(expected, actual):
            error = _difference_of_tensors(wanted, got)
            if math.isinf(error):
                return math.inf
            if wanted is None:
                continue
            if _are_single_numbers(wanted) or _are_labels(wanted, got):
                total += error * wanted.size
                count += wanted.size
            else:
                by_row = of_rows(_rows(wanted), _rows(got))
                total += float(by_row.sum())
                count += len(by_row)
    return total / max(1, count)


def _are_single_numbers(tensor: Array) -> bool:
    """In Nx1, the only long axis is the batch."""
    return tensor.size < 2 or (tensor.ndim > 1 and tensor.size == len(tensor))


def _rows(tensor: Array) -> Array:
    """Along a picture's channels, or else the last axis that is longer than one. Some classifiers give 1x1000x1x1."""
    if tensor.ndim == 4:
        _, channels, height, width = tensor.shape
        if channels > 1 and (height == width or (channels < width and channels != height)):
            tensor = np.moveaxis(tensor, 1, -1)
    return tensor.astype(np.float64).reshape(-1, np.squeeze(tensor).shape[-1])


def _have_moved(expected: Array, actual: Array) -> Array:
    """Where several elements were the largest, any of them may be now."""
    wanted = np.nan_to_num(expected, nan=-np.inf)
    places = np.nan_to_num(actual, nan=-np.inf).argmax(axis=1)
    moved: Array = wanted[np.arange(len(wanted)), places] < wanted.max(axis=1)
    return moved


def _cosine_distances(expected: Array, actual: Array) -> Array:
    """Masks would make any two rows look alike, so those that both have count as zero."""
    wanted = np.nan_to_num(expected, nan=0, posinf=0, neginf=0)
    got = np.nan_to_num(actual, nan=0, posinf=0, neginf=0)
    scale = _scale(np.abs(wanted))
    is_masked = (wanted < -scale) & (got <= -_LEAST_MASK)
    wanted[is_masked] = 0
    got[is_masked] = 0

    lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(got, axis=1)
    similarities = np.sum(wanted * got, axis=1) / np.where(lengths > 0, lengths, 1)
    are_equal = np.all(wanted == got, axis=1)  # which rounding could make look different, and which may be all zeros
    distances: Array = np.where(are_equal, 0, np.maximum(0, 1 - similarities))
    return distances


_OF_ROWS = {Metric.ARGMAX: _have_moved, Metric.COSINE: _cosine_distances}
