"""A baseline's history, and the difference between two versions of it, in words and as JSON."""

from collections.abc import Iterator, Mapping, Sequence

from pytest_ortperf.domain.changes import describe_change
from pytest_ortperf.domain.metrics import Metric, show_figures
from pytest_ortperf.domain.records import Record
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import DERIVED, format_change, format_ms, rounded
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.gate.history import Point, measured_ratio, what_changed
from pytest_ortperf.report.terminal import table_text

_LONGEST_BAR = 24


def series_json(series: Mapping[str, Sequence[Point]]) -> list[object]:
    return [{"id": case_id, "points": list(map(_point_json, points))} for case_id, points in series.items()]


def _point_json(point: Point) -> object:
    return {
        "when": point.version.when,
        "source": point.version.source,
        "subject": point.version.subject,
        "changes": list(map(describe_change, point.changes)),
        "ratio": rounded(point.ratio) if point.ratio else point.ratio,
        "relative": rounded(point.relative),
        "latency_ms": rounded(point.latency_ms),
        "measured_ms": point.entry.median_ms,
        "machine": str(point.entry.machine_class),
        "step": point.is_step,
        "tracked": point.entry.tracked or {},
    }


def is_derived(point: Point) -> bool:
    return rounded(point.latency_ms) != rounded(point.entry.median_ms)


def series_text(case_id: str, points: Sequence[Point]) -> str:
    slowest_ms = max(point.latency_ms for point in points)
    rows = [
        (
            "",
            point.version.when[:10],
            point.version.source,
            _latency_text(point, like=points[-1].latency_ms),
            "#" * max(1, round(_LONGEST_BAR * point.latency_ms / slowest_ms)),
            _change_text(point, is_first=index == 0),
            "step" if point.is_step else "",
            _remarks(point),
        )
        for index, point in enumerate(points)
    ]
    return f"{case_id}: {_totals(points)}\n{table_text(rows, right=[3, 5])}"


def _latency_text(point: Point, like: float) -> str:
    mark = DERIVED if is_derived(point) else ""
    return mark + format_ms(point.latency_ms, like=like)


def _change_text(point: Point, is_first: bool) -> str:
    if point.ratio:
        return format_change(point.ratio)
    return "" if is_first else "not compared"


def _remarks(point: Point) -> str:
    remarks = [f"{name} {show_figures(value)[0]}" for name, value in (point.entry.tracked or {}).items()]
    remarks += map(describe_change, point.changes)
    if point.version.subject:
        remarks.append(point.version.subject[:50])
    return "; ".join(remarks)


def _totals(points: Sequence[Point]) -> str:
    compared = sum(point.ratio is not None for point in points)
    not_compared = len(points) - 1 - compared
    totals = []
    if compared:
        totals.append(f"{format_change(points[-1].relative)} over {counted(compared, 'change')}")
    if not_compared:
        totals.append(f"{counted(not_compared, 'change')} not compared")
    return ", and ".join(totals) or "one version"


def diff_lines(case_id: str, old: Record | None, new: Record | None) -> Iterator[str]:
    if old == new:
        return
    if not (old and new):
        yield f"{'+' if new else '-'} {case_id}"
        yield from _changed_times(old, new, ratio=None)
        return

    changes = what_changed(old, new)
    ratio = measured_ratio(old, new)
    if not changes and ratio == 1:
        ratio = None
        yield f"~ {case_id}"
    elif ratio:
        how = "by stored times" if new.lineage.method == Method.STORED else "replayed"
        yield f"~ {case_id}  {format_change(ratio)}, {how}"
    else:
        yield f"~ {case_id}  not compared"

    for change in changes:
        yield f"    {describe_change(change)}"
    yield from _changed_tracked_figures(old, new)
    yield from _changed_times(old, new, ratio)


def _changed_tracked_figures(old: Record, new: Record) -> Iterator[str]:
    if not new.machines:
        return
    machine_class = new.machines[0].machine_class
    before = old.tracked_on(machine_class)
    after = new.tracked_on(machine_class)
    for name in sorted(before.keys() & after.keys()):
        if before[name] != after[name]:
            yield f"    {name}: {' -> '.join(show_figures(before[name], after[name]))}"


def _changed_times(old: Record | None, new: Record | None, ratio: float | None) -> Iterator[str]:
    before = _medians_by_machine_class(old)
    after = _medians_by_machine_class(new)
    for name in before | after:
        old_ms = before.get(name)
        new_ms = after.get(name)
        if old_ms == new_ms:
            continue
        if ratio and new_ms:
            # The old stored time is from another day, and would disagree with the change that was measured.
            yield f"    {name}: {DERIVED}{Metric.MEDIAN.show_both(new_ms / ratio, new_ms)} (the old time is derived)"
        else:
            stored = " -> ".join(format_ms(ms) if ms else "no times" for ms in (old_ms, new_ms))
            caveat = " (as stored, by separate runs)" if old_ms and new_ms else ""
            yield f"    {name}: {stored}{caveat}"


def _medians_by_machine_class(record: Record | None) -> dict[str, float]:
    if not record:
        return {}
    return {str(entry.machine_class): entry.median_ms for entry in record.machines}
