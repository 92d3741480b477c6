"""CSV, one row a case. A run that stopped early says so in a first row with no id."""

import csv
import io

from pytest_ortperf.domain.metrics import GATEABLE, LATENCIES, Metric
from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.text import inert, inert_line
from pytest_ortperf.report import figures, weakening

_FIELDS = ("id", "verdict", "accepted", "failed", "method", "model", "provider", "threads", "runtime", "worker")
_RATIOS = ("ratio", "ratio_low", "ratio_high")
_LATENCIES = ("median", "mean", "p90", "p95", "p99", "min")
_METRICS = (
    *("load_ms", "first_run_ms", "build_ms", "memory_bytes", "device_memory_bytes", "size_bytes"),
    *("throughput_per_s", "cpu_percent", "gpu_percent", "outputs_difference", "calls"),
)
# A program may read the columns by their position, so those of each release follow those of the one before.
_LATER_METRICS = ("first_token_ms", "tokens_per_s", "memory_growth_bytes")
_DECIDING = ("deciding_metric", "before", "after", "derived")
# Any further metric gets its column at the end. `feed` has no figure of its own.
_NEWER_METRICS = [
    metric.field
    for metric in GATEABLE
    if metric not in (*LATENCIES, Metric.FEED) and metric.field not in (*_METRICS, *_LATER_METRICS)
]


def render(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    latencies = [f"{name}_ms" for name in _LATENCIES]
    later_names = [*_LATER_METRICS, "report_only", "weakened", *_DECIDING, *_NEWER_METRICS]
    columns = [*_FIELDS, *_RATIOS, *latencies, *_METRICS, "message", *later_names]
    writer.writerow(columns)

    if report.incomplete:
        first = {"verdict": "incomplete", "failed": "true", "message": as_text(figures.why_incomplete(report))}
        writer.writerow([first.get(column) for column in columns])

    weakened = "; ".join(map(str.strip, weakening.lines(report)))
    for index, case in enumerate(figures.worst_first(report.cases)):
        # It is said of the whole run, so only the first row has it.
        writer.writerow(_row(case, weakened if index == 0 else ""))
    return text.getvalue()


def _row(case: CaseResult, weakened: str) -> list[object]:
    first = [getattr(case, name) for name in (*_FIELDS, *_RATIOS)]
    first += [getattr(case.latency_ms, name, None) for name in _LATENCIES]
    first += [case.metrics.get(name) for name in _METRICS]

    later: list[object] = [*map(case.metrics.get, _LATER_METRICS), case.report_only, weakened]
    reading = figures.main_reading(case)
    if reading:
        later += [reading.metric, reading.before, reading.after, reading.derived]
    else:
        later += [None] * len(_DECIDING)
    later += [case.metrics.get(name) for name in _NEWER_METRICS]
    return [*map(as_text, first), as_text(case.message, keep_lines=True), *map(as_text, later)]


def as_text(value: object, keep_lines: bool = False) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = inert(value) if keep_lines else inert_line(value)
    return f"'{text}" if value.lstrip().startswith(("=", "+", "-", "@")) else text
