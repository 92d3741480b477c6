"""A case's figures as text: the old and the new one, the change, and the limit. Every format shows these."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_ortperf.domain.checks import Against, TimesCompared
from pytest_ortperf.domain.evidence import (
    UNDER_A_RATE,
    UNDER_CALLERS,
    BothLoaded,
    Evidence,
    Traffic,
    served_when_behind,
)
from pytest_ortperf.domain.metrics import DECODING, LATENCIES, MEMORIES, TAILS, Metric, show_figures
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE, CaseResult, LoadPoint, LoadResult, Reading, Report
from pytest_ortperf.domain.statistics import quantile
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import DERIVED, format_change, format_fraction, format_ms, format_rate, rounded
from pytest_ortperf.domain.verdicts import Method, Verdict

DERIVED_KEY = "marks an old figure that is derived from the new one and the measured change"
INTERVAL_KEY = "is the range that holds the true change, with 95% confidence"

_FEEDS_LISTED = 8
_BY_NAME = {metric.value: metric for metric in Metric}
# These are in a case's row when they decide it, and tell little otherwise.
_ONLY_IF_DECIDING = (Metric.MEDIAN, Metric.MEAN, Metric.FEED, Metric.PLACEMENT, Metric.OUTPUTS)
_TITLES = {
    Metric.P90: "90th percentile",
    Metric.P95: "95th percentile",
    Metric.P99: "99th percentile",
    Metric.MIN: "Fastest call",
    Metric.LOAD: "Load time",
    Metric.BUILD: "Engine build",
    Metric.SIZE: "Model size",
    Metric.CPU: "CPU use",
    Metric.GPU: "GPU use",
    Metric.OUTPUTS: "Outputs differ by",
    Metric.CALLS: "Calls timed",
    Metric.PAIRS: "Processes of each version",
}


class Row(NamedTuple):
    """What a table says of one reading. Each part may be empty."""

    label: str = ""
    figures: str = ""
    change: str = ""
    limit: str = ""

    def __str__(self) -> str:
        text = " ".join(filter(None, [self.label, ", ".join(filter(None, [self.figures, self.change]))]))
        return f"{text} ({self.limit})" if self.limit else text


def label_of(metric: str) -> str:
    """Other metrics keep the names that limits are set by."""
    return {"median": "latency", "mean": "mean latency"}.get(metric, metric)


def row_of(reading: Reading, like: float | None = None) -> Row:
    """`like` picks the unit of latencies, so that a table can keep to one."""
    if reading.track:
        both = " -> ".join(show_figures(reading.before or 0, reading.after or 0))
        return Row(
            reading.metric, both, format_change(reading.ratio) if reading.ratio else "", f"limit {reading.track}"
        )
    metric = _BY_NAME.get(reading.metric)
    if metric is None:
        return Row("a metric that this release doesn't know")
    if metric is Metric.PLACEMENT:
        return Row("placement", f"{reading.after or 0:,.0f} moved to the CPU")

    like = like if metric in LATENCIES else None
    if reading.after is None:
        figures = ""
    elif reading.before:
        figures = DERIVED * reading.derived + metric.show_both(reading.before, reading.after, like)
    else:
        figures = format_ms(reading.after, like) if like else _shown(metric, reading.after)
    if metric is Metric.OUTPUTS and figures:
        figures = f"differ by {figures}"
    limits = []
    if reading.limit is not None and reading.against == Against.BUDGET:
        limits.append(f"budget {'at least ' * metric.more_is_better}{metric.show(reading.limit)}")
    elif reading.limit is not None:
        limits.append(f"limit {format_fraction(reading.limit)}")
    if reading.runs > 1:
        limits.append(f"best of {reading.runs} runs")
    return Row(
        f"latency with {reading.feed}" if reading.feed else f"{label_of(metric)} {reading.load or ''}".strip(),
        figures,
        format_change(reading.ratio, reading.low, reading.high) if reading.ratio else "",
        ", ".join(limits),
    )


def _shown(metric: Metric, figure: float) -> str:
    if metric is Metric.MEMORY_GROWTH and figure <= 1:  # stored figures are positive, so no growth is kept as one byte
        return "none"
    return (
        "more than can be measured"
        if metric is Metric.OUTPUTS and figure >= LARGEST_DIFFERENCE
        else metric.show(figure)
    )


def _readings(case: CaseResult) -> list[Reading]:
    return case.readings or list(_from_comparisons(case))


def _from_comparisons(case: CaseResult) -> Iterator[Reading]:
    """For a report that was written before there were readings."""
    gated = {name: one for name, one in case.comparisons.items() if one.verdict and name in _BY_NAME}
    deciding = [name for name, one in gated.items() if one.verdict is case.verdict]
    for name, one in gated.items():
        after = one.times.new_ms if one.times else figure_of(case, _BY_NAME[name])
        yield Reading(
            metric=name,
            against=Against.STORED_TIMES if case.method is Method.STORED else Against.OLD_SIDE,
            limit=one.tolerance,
            decides=name == (Metric.MEDIAN if Metric.MEDIAN in deciding else next(iter(deciding), None)),
            before=after and after / one.ratio,
            after=after,
            derived=True,
            ratio=one.ratio,
            low=one.low,
            high=one.high,
        )


def figure_of(case: CaseResult, metric: Metric) -> float | None:
    return getattr(case.latency_ms, metric.value, None) if metric in LATENCIES else case.metrics.get(metric.field)


def main_reading(case: CaseResult) -> Reading | None:
    """The one that decided the case; or else its latency, if that was measured."""
    readings = _readings(case)
    if deciding := next((one for one in readings if one.decides), None):
        return deciding
    if case.verdict is Verdict.OVER_BUDGET or case.latency_ms is None:
        return None  # an older report doesn't have the figure that broke the budget
    of_the_latency = (one for one in readings if one.metric == Metric.MEDIAN)
    return next(of_the_latency, Reading(metric=Metric.MEDIAN, against="", after=case.latency_ms.median))


def main_row(case: CaseResult, like: float | None = None) -> Row:
    """Its `limit` also says how the case was compared."""
    if (reading := main_reading(case)) is None:
        return Row()
    row = row_of(reading, like)
    return row._replace(limit=", ".join(filter(None, [row.limit, _method_text(case, reading)])))


def _method_text(case: CaseResult, reading: Reading) -> str:
    if case.method is Method.NONE:
        return "" if reading.decides else "nothing compared"
    if reading.against in (Against.BUDGET, Against.CPU):
        return ""
    if case.method is Method.REPLAY:
        is_open = case.verdict is Verdict.INCONCLUSIVE and reading.decides and reading.high
        return f"replayed, {ruled_out(reading)}" if is_open else "replayed"
    latency = case.comparisons.get(Metric.MEDIAN) if reading.metric == Metric.MEDIAN else None
    return stored_times_text(latency.times) if latency and latency.times else "against stored times"


def ruled_out(reading: Reading) -> str:
    """What an undecided replay has shown. It is rounded outwards."""
    metric = _BY_NAME.get(reading.metric)
    if metric and metric.more_is_better:
        return f"no loss above {math.ceil(round(100 - 100 * (reading.low or 0), 1))}%"
    kind = "growth" if metric in MEMORIES else "slowdown"
    return f"no {kind} above {math.ceil(round(100 * (reading.high or 1) - 100, 1)):,}%"


def stored_times_text(times: TimesCompared) -> str:
    pace = f"{times.machine:.2f} times faster" if times.machine > 1 else f"{1 / times.machine:.2f} times slower"
    then = f": it was {format_ms(times.old_ms)} when the machine was {pace}" if times.machine != 1 else ""
    return f"{times.of}, against stored times{then}"


def _other_readings(case: CaseResult) -> list[Reading]:
    main, readings = main_reading(case), _readings(case)
    # With two comparisons, the case's own is the one that its main reading or its latency comes from.
    own = next((one.against for one in (main, *readings) if one and one.ratio), None)
    unlisted = [one for one in _ONLY_IF_DECIDING if not (one is Metric.MEDIAN and main and main.track)]
    return [
        one
        for one in readings
        if one != main
        and (one.against == Against.BUDGET or (one.against == own and (one.track or one.metric not in unlisted)))
    ]


def other_figures(case: CaseResult) -> str:
    """What else has a limit or was measured apart from the usual calls. Empty for most cases."""
    texts = [str(row_of(one)) for one in _other_readings(case)]
    has_a_reading = {one.metric for one in _readings(case)}
    for metric in (*DECODING, Metric.MEMORY_GROWTH):
        if metric not in has_a_reading and (figure := figure_of(case, metric)) is not None:
            texts.append(f"{metric} {_shown(metric, figure)}")
    texts += [f"{name} {show_figures(value)[0]}" for name, value in case.tracked.items() if name not in has_a_reading]
    in_the_row = main.feed if (main := main_reading(case)) else None
    texts += [f"{one.feed}: {format_change(one.ratio)}" for one in case.feeds[:_FEEDS_LISTED] if one.feed != in_the_row]
    if len(case.feeds) > _FEEDS_LISTED:
        texts.append(f"{len(case.feeds) - _FEEDS_LISTED:,} more in the JSON report")
    return "; ".join(texts)


def all_figures(case: CaseResult) -> list[tuple[str, str]]:
    """Everything that was measured of the new version, each with a title."""
    titled = (
        (_TITLES.get(metric, metric.replace("_", " ").capitalize()), metric)
        for metric in (*LATENCIES, *(one for one in Metric if one not in LATENCIES))
    )
    return [
        (title + _load_of(case, metric), _shown(metric, figure))
        for title, metric in titled
        if (figure := figure_of(case, metric)) is not None
    ]


def _load_of(case: CaseResult, metric: Metric) -> str:
    if case.load and metric in (UNDER_A_RATE if case.load.per_s else UNDER_CALLERS):
        return f" {described(case.load.per_s, case.load.callers)}"
    return ""


class Marks(NamedTuple):
    """Which signs some rows use, so that a key explains those and no others."""

    derived: bool
    interval: bool


def marks_in(cases: Iterable[CaseResult]) -> Marks:
    shown = [one for case in cases for one in (main_reading(case), *_other_readings(case)) if one]
    return Marks(any(one.derived and one.before for one in shown), any(one.low != one.high for one in shown))


# The order of cases, and the short texts about them, that every format shares.


def worst_first(cases: Iterable[CaseResult]) -> list[CaseResult]:
    """What was accepted leads, since no failing test will point to it."""
    return sorted(
        cases,
        key=lambda case: (
            not (case.accepted and case.verdict is Verdict.REGRESSED),
            not (case.failed or case.report_only),
            case.verdict.rank,
            -(case.ratio or 0) if case.verdict is Verdict.REGRESSED else 0,
        ),
    )


def is_flagged(case: CaseResult) -> bool:
    return case.failed or case.accepted or case.report_only or case.verdict is Verdict.INCONCLUSIVE


def needs_attention(case: CaseResult) -> bool:
    return bool(is_flagged(case) or case.explanation)


def title(case: CaseResult) -> str:
    return f"{case.id} on {case.worker}" if case.worker else case.id


def verdict_text(case: CaseResult) -> str:
    return f"{case.verdict}, {qualifier}" if (qualifier := _qualifier(case)) else case.verdict.value


def _qualifier(case: CaseResult) -> str:
    """Why the case passes or fails, where its verdict alone would suggest the other."""
    would_pass = case.verdict in (Verdict.OK, Verdict.IMPROVED, Verdict.UNCHANGED)
    # A new case fails in CI by itself, and then it has a record to accept.
    if case.failed and (would_pass or (case.verdict is Verdict.NEW and case.record is None)):
        return "but the test failed"
    return "accepted" if case.accepted else "report only" if case.report_only else ""


def shared_message(case: CaseResult) -> str:
    """For a reader who isn't on the machine that ran the case, and so can't open its profiles."""
    profiles = case.explanation.profiles.values() if case.explanation else ()
    return "\n".join(line for line in case.message.splitlines() if not any(path in line for path in profiles))


def left_out_text(cases: Sequence[CaseResult]) -> str:
    """The one line for all that --ort-changed left out. Empty if it left out none."""
    count = sum(case.is_left_out for case in cases)
    return f"{counted(count, 'case')} unchanged, and not measured (--ort-changed)" if count else ""


def tally(cases: Sequence[CaseResult]) -> str:
    counts = Counter(
        f"{case.verdict} ({qualifier})" if (qualifier := _qualifier(case)) else case.verdict
        for case in worst_first(cases)
    )
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "no cases"


def coverage(cases: Sequence[CaseResult]) -> str:
    """A run that passes has shown something only for the cases that it compared."""
    compared = sum(case.method is not Method.NONE for case in cases)
    return f"{counted(compared, 'case')} compared, {len(cases) - compared:,} not compared"


def run_notes(report: Report) -> list[str]:
    """The run's notices and the cases' notes, each said once."""
    holders: dict[str, list[CaseResult]] = {}
    for case in report.cases:
        for note in case.notes:
            holders.setdefault(note, []).append(case)
    notes = list(report.notices)
    for note, cases in holders.items():
        models = {case.model for case in cases}
        subject = cases[0].id if len(cases) == 1 else cases[0].model if len(models) == 1 else None
        notes.append(f"{subject or f'{len(cases)} cases'}: {note}")
    if missing := report.not_run:
        listed = ", ".join(missing[:3]) + (", ..." if len(missing) > 3 else "")
        notes.append(f"{counted(len(missing), 'case')} with a baseline didn't run: {listed}")
    if report.cases and not any(case.latency_ms or case.is_left_out for case in report.cases):
        notes.append("Nothing was measured.")
    return notes


# What a case showed under load, in words and for the JSON report.


def described(per_s: float | None, callers: int | None) -> str:
    return f"at {format_rate(per_s)}" if per_s else f"with {counted(callers or 1, 'caller')}"


def _described(loads: Sequence[Traffic]) -> str:
    return described(statistics.median(one.per_s or 0 for one in loads), loads[0].callers)


def load_of(metric: Metric, loads: Sequence[Traffic]) -> str | None:
    """Which calls a metric is of. None where that goes without saying."""
    if loads and metric in loads[0].metrics:
        return _described(loads)
    return "with one caller" if metric in TAILS else None


def falling_behind(loads: Sequence[Traffic]) -> str | None:
    if (served := served_when_behind(loads)) is None:
        return None
    return f"it can't keep up {_described(loads)}, and served {format_rate(served)}"


def alone(evidence: Evidence) -> list[Traffic]:
    return [run.traffic for run in evidence.runs if run.traffic]


def _point(loads: Sequence[Traffic]) -> LoadPoint:
    times = sorted(time / 1e6 for one in loads for time in one.times_ns)
    return LoadPoint(
        per_s=rounded(statistics.median(one.per_s or 0 for one in loads)),
        median_ms=rounded(quantile(times, 0.5)),
        p90_ms=rounded(quantile(times, 0.9)),
        kept_up=served_when_behind(loads) is None,
    )


def traffic_result(evidence: Evidence, pairs: Sequence[BothLoaded], curve: Sequence[BothLoaded]) -> LoadResult | None:
    sides = (
        dict(zip(("old", "new"), zip(*pairs, strict=True), strict=True)) if pairs else {"new": tuple(alone(evidence))}
    )
    if not (new := sides["new"]):
        return None
    if new[0].callers:
        return LoadResult(
            callers=new[0].callers, served_per_s=rounded(statistics.median(one.served_per_s for one in new))
        )
    points = {
        name: sorted([_point(own), *(_point([getattr(both, name)]) for both in curve)], key=lambda one: one.per_s)
        for name, own in sides.items()
    }
    usual = _point(new)
    return LoadResult(per_s=usual.per_s, served_per_s=rounded(served_when_behind(new) or usual.per_s), curve=points)
