"""The metrics that can be gated, and their units."""

from collections.abc import Callable
from typing import NamedTuple

from pytest_ortperf.domain import units
from pytest_ortperf.domain.errors import UsageError, did_you_mean


class Metric(NamedTuple):
    field: str
    """Its name, with the unit, in reports and baselines."""
    parse: Callable[[object, str], float]
    show: Callable[[float], str]
    more_is_better: bool = False


def _time(name: str) -> Metric:
    return Metric(f"{name}_ms", units.parse_ms, units.format_ms)


def _size(name: str) -> Metric:
    return Metric(f"{name}_bytes", units.parse_bytes, units.format_bytes)


METRICS = {
    **{name: _time(name) for name in ("median", "mean", "p90", "p95", "p99", "load", "first_run")},
    "memory": _size("memory"),
    "size": _size("size"),
    "throughput": Metric("throughput_per_s", units.parse_rate, lambda rate: f"{rate:,.1f}/s", True),
    "outputs": Metric("outputs_difference", units.parse_fraction, units.format_fraction),
}

TAILS = {"p90": 0.90, "p95": 0.95, "p99": 0.99}
CALLS_TO_REPORT = {"p90": 20, "p95": 40, "p99": 100}
# Five calls beyond the percentile, in every process, so that one stall doesn't decide it.
CALLS_TO_GATE = {"p90": 50, "p95": 100, "p99": 500}

_OTHER_NAMES = {"p50": "median", "latency": "median", "avg": "mean"}


def metric_name(text: str, what: str) -> str:
    name = text.strip().lower().replace("-", "_")
    name = _OTHER_NAMES.get(name, name)
    if name not in METRICS:
        raise UsageError(
            f"{what}: unknown metric {text!r}.{did_you_mean(name, METRICS)} Metrics: {', '.join(METRICS)}."
        )
    return name
