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
        "ratio": point.ratio and rounded(point.ratio),
        "relative": rounded(point.relative),
        "latency_ms": rounded(point.latency_ms),
        "measured_ms": point.entry.median_ms,
        "machine": str(point.entry.machine_class),
        "step": point.is_step,
        "tracked": point.entry.tracked or {},
    }


def _tracked(point: Point) -> list[str]:
    return [f"{name} {show_figures(value)[0]}" for name, value in (point.entry.tracked or {}).items()]


def is_derived(point: Point) -> bool:
    return rounded(point.latency_ms) != rounded(point.entry.median_ms)


def series_text(case_id: str, points: Sequence[Point]) -> str:
    slowest = max(point.latency_ms for point in points)
    rows = [
        (
            "",
            point.version.when[:10],
            point.version.source,
            DERIVED * is_derived(point) + format_ms(point.latency_ms, like=points[-1].latency_ms),
            "#" * max(1, round(_LONGEST_BAR * point.latency_ms / slowest)),
            format_change(point.ratio) if point.ratio else "not compared" if index else "",
            "step" if point.is_step else "",
            "; ".join(
                [*_tracked(point), *map(describe_change, point.changes), *filter(None, [point.version.subject[:50]])]
            ),
        )
        for index, point in enumerate(points)
    ]
    compared = sum(point.ratio is not None for point in points)
    totals = [f"{format_change(points[-1].relative)} over {counted(compared, 'change')}"] if compared else []
    if not_compared := len(points) - 1 - compared:
        totals.append(f"{counted(not_compared, 'change')} not compared")
    return f"{case_id}: {', and '.join(totals) or 'one version'}\n{table_text(rows, right=[3, 5])}"


def diff_lines(case_id: str, old: Record | None, new: Record | None) -> Iterator[str]:
    if old == new:
        return
    ratio = None
    if old and new:
        changes, ratio = what_changed(old, new), measured_ratio(old, new)
        how = "by stored times" if new.lineage.method == Method.STORED else "replayed"
        measured = f"  {format_change(ratio)}, {how}" if ratio else "  not compared"
        if not changes and ratio == 1:
            measured, ratio = "", None
        yield f"~ {case_id}{measured}"
        yield from (f"    {describe_change(change)}" for change in changes)
        figures = [record.tracked_on(new.machines[0].machine_class) for record in (old, new) if new.machines]
        for name in sorted(figures[0].keys() & figures[1].keys()) if figures else ():
            if figures[0][name] != figures[1][name]:
                yield f"    {name}: {' -> '.join(show_figures(figures[0][name], figures[1][name]))}"
    else:
        yield f"{'+' if new else '-'} {case_id}"
    before, after = (
        {str(entry.machine_class): entry.median_ms for entry in (record.machines if record else ())}
        for record in (old, new)
    )
    for name in before | after:
        was, now = before.get(name), after.get(name)
        if ratio and now and was != now:
            # The old stored time is from another day, and would disagree with the change that was measured.
            yield f"    {name}: {DERIVED}{Metric.MEDIAN.show_both(now / ratio, now)} (the old time is derived)"
        elif was != now:
            stored = " -> ".join(format_ms(ms) if ms else "no times" for ms in (was, now))
            yield f"    {name}: {stored}" + " (as stored, by separate runs)" * bool(was and now)
