"""The quantities that are measured, with their units."""

import math
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from pytest_ortperf.domain import units
from pytest_ortperf.domain.errors import OrtperfError, UsageError, did_you_mean


class Metric(StrEnum):
    MEDIAN = "median"
    MEAN = "mean"
    P90 = "p90"
    P95 = "p95"
    P99 = "p99"
    LOAD = "load"
    FIRST_RUN = "first_run"
    MEMORY = "memory"
    SIZE = "size"
    THROUGHPUT = "throughput"
    FIRST_TOKEN = "first_token"
    TOKENS = "tokens"
    MEMORY_GROWTH = "memory_growth"
    BLOCKING = "blocking"
    """The longest time for which a call holds the event loop."""
    FEED = "feed"
    """The latency of each shape and each branch by itself. The worst counts."""
    OUTPUTS = "outputs"
    ARGMAX = "argmax"
    """The share of the outputs' rows whose largest element has moved."""
    COSINE = "cosine"
    """One minus the cosine similarity of the outputs' rows, on average."""
    PLACEMENT = "placement"
    TRACKED = "tracked"
    """A figure that the test reports. Its check has the name."""
    MIN = "min"
    BUILD = "build"
    DEVICE_MEMORY = "device_memory"
    CPU = "cpu"
    GPU = "gpu"
    CALLS = "calls"
    PAIRS = "pairs"

    @property
    def field(self) -> str:
        """Its name, with the unit, in reports and baselines."""
        return self.value + _UNITS[self].suffix

    @property
    def more_is_better(self) -> bool:
        return _UNITS[self] is _RATE

    @property
    def is_timed(self) -> bool:
        """Whether it comes from a clock, so that a slow or busy machine makes it worse."""
        return _UNITS[self] in (_TIME, _RATE)

    @property
    def least(self) -> float:
        """In a ratio, a smaller figure counts as this much."""
        if self is Metric.BLOCKING:
            return LEAST_BLOCKING_MS
        return LEAST_MEMORY if self in MEMORIES else 0

    def parse(self, value: object, what: str) -> float:
        return _UNITS[self].parse(value, what)

    def show(self, value: float) -> str:
        return _UNITS[self].show(value)

    def show_both(self, old: float, new: float, like: float | None = None) -> str:
        """Two times share a unit, unless they are far apart. `like` picks it."""
        if _UNITS[self] is not _TIME:
            return f"{self.show(old)} -> {self.show(new)}"
        if like is None and max(old, new) < 100 * min(old, new):
            like = min(old, new)
        return f"{units.format_ms(old, like)} -> {units.format_ms(new, like)}"

    def rounded(self, value: float) -> float:
        return int(value) if _UNITS[self] in (_BYTES, _COUNT) else units.rounded(value)

    def worsening(self, ratio: float) -> float:
        """By what fraction a ratio of new over old is worse. It is negative for an improvement."""
        return 1 - ratio if self.more_is_better else ratio - 1


class _Unit(NamedTuple):
    suffix: str
    parse: Callable[[object, str], float]
    show: Callable[[float], str]


_TIME = _Unit("_ms", units.parse_ms, units.format_ms)
_BYTES = _Unit("_bytes", units.parse_bytes, units.format_bytes)
_RATE = _Unit("_per_s", units.parse_rate, units.format_rate)
_DIFFERENCE = _Unit("_difference", units.parse_fraction, units.format_fraction)
_PERCENT = _Unit("_percent", units.parse_count, "{:.0f}%".format)
_COUNT = _Unit("", units.parse_count, "{:,.0f}".format)

LATENCIES = (Metric.MEDIAN, Metric.MEAN, Metric.P90, Metric.P95, Metric.P99, Metric.MIN)
OF_OUTPUTS = (Metric.OUTPUTS, Metric.ARGMAX, Metric.COSINE)
"""The ways to say how far one version's outputs are from another's."""
_UNITS = {
    **dict.fromkeys((*LATENCIES, Metric.LOAD, Metric.FIRST_RUN, Metric.BUILD, Metric.FIRST_TOKEN, Metric.FEED), _TIME),
    Metric.BLOCKING: _TIME,
    **dict.fromkeys((Metric.MEMORY, Metric.MEMORY_GROWTH, Metric.DEVICE_MEMORY, Metric.SIZE), _BYTES),
    **dict.fromkeys((Metric.CPU, Metric.GPU), _PERCENT),
    **dict.fromkeys((Metric.PLACEMENT, Metric.TRACKED, Metric.CALLS, Metric.PAIRS), _COUNT),
    **dict.fromkeys((Metric.THROUGHPUT, Metric.TOKENS), _RATE),
    **dict.fromkeys(OF_OUTPUTS, _DIFFERENCE),
}

Figures = Mapping[Metric, float]

GATEABLE = (
    *(Metric.MEDIAN, Metric.MEAN, Metric.P90, Metric.P95, Metric.P99, Metric.LOAD, Metric.FIRST_RUN),
    *(Metric.MEMORY, Metric.SIZE, Metric.THROUGHPUT, Metric.OUTPUTS),
    *(Metric.FIRST_TOKEN, Metric.TOKENS, Metric.MEMORY_GROWTH, Metric.FEED),
    *(Metric.ARGMAX, Metric.COSINE, Metric.BLOCKING),
)
"""The metrics that take a tolerance or a budget."""
DECODING = (Metric.FIRST_TOKEN, Metric.TOKENS)
GATED_WHERE_FOUND = (*DECODING, Metric.FEED, Metric.BLOCKING)
"""A replay gates these by default, for the models and tests that have them."""
WITHOUT_WAITS = (*LATENCIES, Metric.BLOCKING)
"""With one thread, the waits for a core are taken out of these. So a busy machine is no excuse for them."""
MEMORIES = (Metric.MEMORY, Metric.MEMORY_GROWTH)
OF_A_PROCESS = (Metric.LOAD, Metric.FIRST_RUN, *MEMORIES, Metric.SIZE)
"""These depend on all that a process has done, so a test shows them only in one of its own."""

LEAST_MEMORY = 4e6
"""In a ratio, fewer bytes count as this many: below it, differences are the allocator's."""
LEAST_BLOCKING_MS = 3.0
"""The same for `blocking`. An idle loop's timer is already up to 2 ms late."""

TAILS = {Metric.P90: 0.90, Metric.P95: 0.95, Metric.P99: 0.99}
# A percentile is reported once at least one call lies beyond it.
CALLS_TO_REPORT = {Metric.P90: 20, Metric.P95: 40, Metric.P99: 100}
# To gate it, five calls must lie beyond it in every process, so that one stall doesn't decide it.
CALLS_TO_GATE = {Metric.P90: 50, Metric.P95: 100, Metric.P99: 500}

_OTHER_NAMES = {"p50": "median", "latency": "median", "avg": "mean"}


def parse_metric(text: str, what: str) -> Metric:
    name = text.strip().lower().replace("-", "_")
    name = _OTHER_NAMES.get(name, name)
    if name not in GATEABLE:
        names = [metric.value for metric in GATEABLE]
        raise UsageError(f"{what}: unknown metric {text!r}.{did_you_mean(name, names)} Metrics: {', '.join(names)}.")
    return Metric(name)


# Figures of a team's own, which a test puts in `benchmark.extra_info`: recall, queries made, bytes sent.


class TrackLimit(NamedTuple):
    share: float
    less_is_worse: bool

    def __str__(self) -> str:
        sign = "-" if self.less_is_worse else "+"
        return sign + units.format_fraction(self.share, digits=6)

    def worsening(self, old: float, new: float) -> float:
        """As a share of the old figure. Any step away from zero is without bound."""
        step = old - new if self.less_is_worse else new - old
        if old:
            return step / abs(old)
        return math.copysign(math.inf, step) if step else 0.0


class TrackedChange(NamedTuple):
    old: float
    new: float


def numbers_in(reported: Mapping[str, object]) -> dict[str, float]:
    """numpy's numbers arrive as text."""
    found = {}
    for name, value in reported.items():
        try:
            found[name] = float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            continue
    return {name: value for name, value in found.items() if math.isfinite(value)}


def required(reported: Mapping[str, object], names: Iterable[str]) -> dict[str, float]:
    numbers = numbers_in(reported)
    for name in names:
        if name in numbers:
            continue
        if name in reported:
            raise OrtperfError(
                f"{name} is tracked, and the test set it to {reported[name]!r:.80}. Set a finite number."
            )
        raise OrtperfError(
            f"{name} is tracked, and the test didn't set it.{did_you_mean(name, reported)} "
            f"In a test of code, set benchmark.extra_info[{name!r}]."
        )
    return {name: numbers[name] for name in names}


def show_figures(*figures: float) -> list[str]:
    """With one number of decimals for all: the fewest that keep four digits of each, and that tell them apart."""
    for decimals in range(13):
        shown = [round(figure, decimals) for figure in figures]
        is_close = all(math.isclose(short, figure, rel_tol=5e-4) for short, figure in zip(shown, figures, strict=True))
        if is_close and len(set(shown)) == len(set(figures)):
            break
    return [f"{figure:,.{decimals}f}" for figure in figures]
