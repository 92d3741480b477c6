"""How one case is fed, measured and judged: what the file, the flags and `ort_gate` can all set.

`PARSERS` reads each setting as the user wrote it. `Rules.updated` lays what one source sets over the rules so far.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_ortperf.config.axes import as_list, assignments
from pytest_ortperf.config.project import absolute
from pytest_ortperf.domain import units
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.metrics import OF_OUTPUTS, Metric, TrackLimit, parse_metric
from pytest_ortperf.domain.verdicts import Method

DEFAULT_TOLERANCE = 0.05
# A queue multiplies every change, and noise too. At 70% load, a call that takes 7% longer adds 20% to the latency.
DEFAULT_TOLERANCE_AT_A_RATE = 0.2
# The mean may get this much slower than the median may. A single hiccup of the machine or of the garbage collector
# moved it by up to 11%, and one call in ten being six times slower moves it by 50%.
_MARGIN_FOR_STALLS = 0.15
# Holding the event loop is a fault of its own kind, which multiplies the figure. Less than a doubling is noise.
_DEFAULT_FOR_BLOCKING = 1.0
_METHODS = ("auto", "replay", "stored")


class OfTheMedian(float):
    """The mean's tolerance, where nobody has named the mean. It is then gated only for stalls."""


def in_effect(tolerance: float) -> float:
    """The limit that a check applies for this tolerance."""
    if isinstance(tolerance, OfTheMedian):
        return units.rounded(tolerance + _MARGIN_FOR_STALLS)
    return tolerance


@dataclass(frozen=True, kw_only=True)
class Rules:
    tolerance: Mapping[Metric, float] = field(default_factory=dict)
    budget: Mapping[Metric, float] = field(default_factory=dict)
    track: Mapping[str, TrackLimit] = field(default_factory=dict)
    stored_tolerance: float = 0.25
    drift: float | None = None
    method: Method | None = None
    """None leaves the choice to the plan."""
    strict: bool = False
    placement: bool = True
    explain: bool = False
    callers: int | None = None
    max_time: float | None = None
    timeout: float = 600.0
    seed: int = 0
    shape: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    inputs: tuple[Path, ...] = ()
    default_tolerance: float = DEFAULT_TOLERANCE
    """For the median, unless `tolerance` names it. It is no setting."""
    only: Metric | None = None
    """Then no other metric is gated, not even the median. A bisection sets this."""

    @property
    def tolerances(self) -> dict[Metric, float]:
        """Every gated metric. The mean follows the median unless it has its own."""
        median = self.tolerance.get(Metric.MEDIAN, self.default_tolerance)
        return {Metric.MEDIAN: median, Metric.MEAN: OfTheMedian(median), **self.tolerance}

    @property
    def with_drift(self) -> "Rules":
        """For a run with no base. Other metrics are noisier than the latency, so they keep a wider limit."""
        if self.drift is None:
            return self
        tolerances = self.tolerances
        limits = dict(tolerances)
        for metric, tolerance in tolerances.items():
            if metric in (*OF_OUTPUTS, Metric.SIZE):
                continue
            drift = OfTheMedian(self.drift) if isinstance(tolerance, OfTheMedian) else self.drift
            follows_the_median = metric is Metric.MEAN and tolerance == tolerances[Metric.MEDIAN]
            if metric is Metric.MEDIAN or follows_the_median:
                limits[metric] = drift
            else:
                limits[metric] = max(tolerance, drift)
        return replace(self, tolerance=limits)

    @property
    def limits(self) -> list[object]:
        """A case is measured when these change, even if nothing else has. How long it may take isn't among them."""
        limits: list[object] = [self.tolerance, self.budget, self.stored_tolerance, self.placement, self.callers]
        limits += self.track.items()
        is_the_mean_named = not isinstance(self.tolerances[Metric.MEAN], OfTheMedian)
        if is_the_mean_named:
            limits.append("mean")
        return limits

    def default_for(self, metric: Metric) -> float:
        """The tolerance of a metric that is gated without being named. It follows the median's."""
        median = self.tolerances[Metric.MEDIAN]
        if metric is Metric.BLOCKING:
            return max(_DEFAULT_FOR_BLOCKING, median)
        # A rate can't fall by 100%. So beyond the default, its tolerance is what allows as much more time.
        if metric.more_is_better and median > DEFAULT_TOLERANCE:
            return max(DEFAULT_TOLERANCE, units.rounded(median / (1 + median)))
        return median

    @property
    def watched(self) -> frozenset[Metric]:
        """Every metric that must be measured."""
        metrics = {*self.tolerances, *self.budget}
        if self.callers:
            metrics.add(Metric.THROUGHPUT)
        return frozenset(metrics)

    @property
    def limits_on_outputs(self) -> dict[Metric, float]:
        """Such a limit means the same whether it is given as a tolerance or as a budget."""
        limits = {}
        for metric in OF_OUTPUTS:
            given = [source[metric] for source in (self.tolerance, self.budget) if metric in source]
            if given:
                limits[metric] = min(given)
        return limits

    def updated(self, parsed: Mapping[str, Any]) -> "Rules":
        """`parsed` has results of `PARSERS`. A table is merged key by key, and anything else is replaced."""
        tables = {key: {**getattr(self, key), **value} for key, value in parsed.items() if isinstance(value, dict)}
        return replace(self, **{**parsed, **tables})


def limit_pairs(value: Any) -> list[tuple[str, Any]]:
    """`5%`, `p99=20%`, `p99=20%, load=50%`, a list of those, or a table. A bare value has no name."""
    pairs: list[tuple[str, Any]] = []
    for item in as_list(value):
        if isinstance(item, Mapping):
            pairs += [(str(name), limit) for name, limit in item.items()]
        else:
            for part in re.split(r",\s*(?=[A-Za-z])", str(item)):
                name, _, limit = part.rpartition("=")
                pairs.append((name.strip(), limit.strip()))
    return pairs


def _tolerances(value: Any, what: str, base: Path) -> dict[Metric, float]:
    parsed = {}
    # A bare value comes first, so that a named median or mean wins over it.
    for name, limit in sorted(limit_pairs(value), key=lambda pair: bool(pair[0])):
        metric = parse_metric(name, what) if name else Metric.MEDIAN
        parsed[metric] = units.parse_fraction(limit, what)
        if not name:
            parsed[Metric.MEAN] = OfTheMedian(parsed[metric])
    return parsed


def _budgets(value: Any, what: str, base: Path) -> dict[Metric, float]:
    parsed: dict[Metric, float] = {}
    for name, limit in limit_pairs(value):
        if not name:
            raise UsageError(f"{what}: {limit!r} needs a metric. Write it like median=20ms.")
        metric = parse_metric(name, what)
        if metric is Metric.FEED:
            raise UsageError(f"{what}: feed takes a tolerance, and no budget. Give the slowest feeds one with p95.")
        parsed[metric] = metric.parse(limit, f"{what} {metric}")
    return parsed


def _tracked(value: Any, what: str, base: Path) -> dict[str, TrackLimit]:
    if not isinstance(value, Mapping):
        raise UsageError(f'{what} takes a table of names and limits, and got {value!r}. Write {{"recall": "-1%"}}.')
    parsed = {}
    for name, limit in value.items():
        text = str(limit).strip().replace("\u2212", "-")
        if not text.startswith(("+", "-")):
            raise UsageError(
                f"{what} {name}: {text!r} needs a sign, which says what is worse. Write -1% if it may fall by so "
                "much, or +1% if it may rise."
            )
        parsed[str(name)] = TrackLimit(units.parse_fraction(text[1:], f"{what} {name}"), text[0] == "-")
    return parsed


def _shapes(value: Any, what: str, base: Path) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, sizes in assignments(value, what, "input=1x3x224x224"):
        text = " ".join(map(str, as_list(sizes)))
        words = re.sub("[xX\u00d7*,()\\[\\]]", " ", text).split()
        shapes[name] = tuple(units.parse_count(word, f"{what} {name}", least=0) for word in words)
    return shapes


def _method(value: Any, what: str, base: Path) -> Method | None:
    text = str(value).strip().lower()
    if text not in _METHODS:
        raise UsageError(f"{what}: unknown method {text!r}.{did_you_mean(text, _METHODS)} Use {', '.join(_METHODS)}.")
    return None if text == "auto" else Method(text)


def _inputs(value: Any, what: str, base: Path) -> tuple[Path, ...]:
    for path in as_list(value):
        if not isinstance(path, str | os.PathLike) or not os.fspath(path).strip() or "\0" in os.fspath(path):
            raise UsageError(f"{what} takes paths, and got {path!r}. Pass arrays as ortperf(inputs=...).")
    return tuple(absolute(path, base) for path in as_list(value))


def _plain(parse: Callable[[object, str], object]) -> Callable[[Any, str, Path], object]:
    """For a value that is no path, and so needs no folder to start from."""
    return lambda value, what, base: parse(value, what)


PARSERS: dict[str, Callable[[Any, str, Path], object]] = {
    "tolerance": _tolerances,
    "budget": _budgets,
    "track": _tracked,
    "stored_tolerance": _plain(units.parse_fraction),
    "drift": _plain(units.parse_fraction),
    "method": _method,
    "strict": _plain(units.parse_switch),
    "placement": _plain(units.parse_switch),
    "explain": _plain(units.parse_switch),
    "callers": _plain(units.parse_thread_count),
    "max_time": _plain(units.parse_seconds),
    "timeout": _plain(units.parse_seconds),
    "seed": lambda value, what, base: units.parse_count(value, what, least=0),
    "shape": _shapes,
    "inputs": _inputs,
}
