"""`first_token` and `tokens` of a function that returns a generator."""

import statistics
from collections.abc import Sequence

from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.worker.messages import FirstResults, Turn

# A first item that comes sooner counts as coming then. Below this, its time is mostly that of cold caches.
_SOONEST_NS = 100_000
# If the later items take less than this share of a call, they all come at once, and their own pace means nothing.
_AT_ONCE = 0.05

Series = list[list[int]]
"""For each turn, a time in nanoseconds for each of its calls."""


def _are_streams(turns: Sequence[Turn]) -> bool:
    return bool(turns) and all(turn.items for turn in turns)


def _come_at_once(turns: Sequence[Turn]) -> bool:
    later = sum(sum(turn.times_ns) - sum(turn.first_items_ns) for turn in turns)
    return later < _AT_ONCE * sum(sum(turn.times_ns) for turn in turns) or any(1 in turn.items for turn in turns)


def _per_item(turn: Turn, counts_the_first: bool) -> list[int]:
    calls = zip(turn.times_ns, turn.first_items_ns, turn.items, strict=True)
    return [
        max(1, round(whole / items if counts_the_first else (whole - first) / (items - 1)))
        for whole, first, items in calls
    ]


def compared(old: Sequence[Turn], new: Sequence[Turn]) -> dict[Metric, tuple[Series, Series]]:
    """For `tokens`, the time of one item. Empty unless both sides return streams."""
    if not (_are_streams(old) and _are_streams(new)):
        return {}
    counts_the_first = _come_at_once(old) or _come_at_once(new)
    firsts = [[[max(_SOONEST_NS, ns) for ns in turn.first_items_ns] for turn in own] for own in (old, new)]
    items = [[_per_item(turn, counts_the_first) for turn in own] for own in (old, new)]
    return {Metric.FIRST_TOKEN: (firsts[0], firsts[1]), Metric.TOKENS: (items[0], items[1])}


def is_regrouped(old: FirstResults, new: FirstResults) -> bool:
    """Whether both gave as much, such as the same text, in another number of items."""
    return bool(old.items and new.items) and old.items != new.items and old.stream_length == new.stream_length


def figures(turns: Sequence[Turn]) -> dict[Metric, float]:
    medians = {
        metric: statistics.median(ns for turn in series for ns in turn)
        for metric, (series, _) in compared(turns, turns).items()
    }
    return {metric: 1e9 / ns if metric.more_is_better else ns / 1e6 for metric, ns in medians.items()}
