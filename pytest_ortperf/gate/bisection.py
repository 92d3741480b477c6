"""Finding the step, in a row of versions, at which something got slower."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from pytest_ortperf.domain.errors import OrtperfError

T = TypeVar("T")


class Step(NamedTuple):
    ratio: float
    has_regressed: bool


@dataclass(frozen=True)
class Culprit(Generic[T]):
    last_good: T
    first_bad: T
    skipped: list[T]
    """Versions between the two that couldn't be run, and may be to blame instead."""


def bisect(versions: Sequence[T], tolerance: float, compare: Callable[[T, T, float], Step]) -> Culprit[T] | None:
    """None if the last version is not slower than the first. `compare` takes old, new and a tolerance."""
    whole = compare(versions[0], versions[-1], tolerance)
    if not whole.has_regressed:
        return None
    # Halfway, in ratio: far from both ends, so each probe is quick, and a small step doesn't hide a large one.
    threshold = math.sqrt(whole.ratio) - 1
    good, bad, skipped = 0, len(versions) - 1, set()
    while untried := [index for index in range(good + 1, bad) if index not in skipped]:
        middle = untried[len(untried) // 2]
        try:
            is_bad = compare(versions[0], versions[middle], threshold).ratio > 1 + threshold
        except OrtperfError:
            skipped.add(middle)
        else:
            good, bad = (good, middle) if is_bad else (middle, bad)
    return Culprit(versions[good], versions[bad], list(versions[good + 1 : bad]))
