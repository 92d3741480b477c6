"""What every format of the report says alike.

A reading is the old and the new figure behind one check. Each case has a main one, which a table shows as a `Row`: the
figures, the change and the limit. After those come the order of the cases, the short texts about a case or a run, and
what a case showed under load.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_ortperf.domain.checks import Against, Ratio, TimesCompared
from pytest_ortperf.domain.evidence import (
    UNDER_A_RATE,
    UNDER_CALLERS,
    BothLoaded,
    Evidence,
    Traffic,
    figure_of,
    served_when_behind,
)
from pytest_ortperf.domain.metrics import DECODING, LATENCIES, MEMORIES, OF_OUTPUTS, TAILS, Metric, show_figures
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE, CaseResult, LoadPoint, LoadResult, Reading, Report
from pytest_ortperf.domain.text import counted, listed
from pytest_ortperf.domain.units import DERIVED, format_change, format_fraction, format_ms, format_rate, rounded
from pytest_ortperf.domain.verdicts import Method, Verdict

DERIVED_KEY = "marks an old figure that is derived from the new one and the measured change"
INTERVAL_KEY = "is the range that holds the true change, with 95% confidence"

_FEEDS_LISTED = 8
_MISSING_CASES_LISTED = 3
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
    Metric.BLOCKING: "Holds the event loop",
    Metric.SIZE: "Model size",
    Metric.CPU: "CPU use",
    Metric.GPU: "GPU use",
    Metric.OUTPUTS: "Outputs differ by",
    Metric.ARGMAX: "Rows whose argmax moved",
    Metric.COSINE: "Cosine distance",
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
        text = join_present(" ", self.label, join_present(", ", self.figures, self.change))
        return f"{text} ({self.limit})" if self.limit else text


def join_present(separator: str, *parts: str | None) -> str:
    return separator.join(part for part in parts if part)


def rounded_ratio(ratio: Ratio) -> Ratio:
    low, high = (rounded(bound) if bound else bound for bound in (ratio.low, ratio.high))
    return Ratio(rounded(ratio.value), low, high)


def label_of(metric: str) -> str:
    """Other metrics keep the names that limits are set by."""
    return {"median": "latency", "mean": "mean latency"}.get(metric, metric)


def row_of(reading: Reading, like: float | None = None) -> Row:
    """`like` picks the unit of latencies, so that a table can keep to one."""
    if reading.track:
        both = " -> ".join(show_figures(reading.before or 0, reading.after or 0))
        change = format_change(reading.ratio) if reading.ratio else ""
        return Row(reading.metric, both, change, f"limit {reading.track}")

    metric = _BY_NAME.get(reading.metric)
    if metric is None:
        return Row("a metric that this release doesn't know")
    if metric is Metric.PLACEMENT:
        return Row("placement", f"{reading.after or 0:,.0f} moved to the CPU")

    label = f"latency with {reading.feed}" if reading.feed else f"{label_of(metric)} {reading.load or ''}".strip()
    figures = _figures_text(metric, reading, like if metric in LATENCIES else None)
    change = format_change(reading.ratio, reading.low, reading.high) if reading.ratio else ""
    return Row(label, figures, change, _limit_text(metric, reading))


def _figures_text(metric: Metric, reading: Reading, like: float | None) -> str:
    if reading.after is None:
        return ""
    if reading.before:
        mark = DERIVED if reading.derived else ""
        text = mark + metric.show_both(reading.before, reading.after, like)
    elif like:
        text = format_ms(reading.after, like)
    else:
        text = _shown(metric, reading.after)
    return f"{verb_of(metric)} by {text}" if metric in OF_OUTPUTS else text


def verb_of(metric: Metric) -> str:
    """For a metric of the outputs, to follow its name."""
    return "differ" if metric is Metric.OUTPUTS else "differs"


def _limit_text(metric: Metric, reading: Reading) -> str:
    remarks = []
    if reading.limit is not None:
        if reading.against == Against.BUDGET:
            remarks.append(f"budget {budget_text(metric, reading.limit)}")
        else:
            remarks.append(f"limit {format_fraction(reading.limit)}")
    if reading.runs > 1:
        remarks.append(f"best of {reading.runs} runs")
    return ", ".join(remarks)


def budget_text(metric: Metric, budget: float) -> str:
    return f"at least {metric.show(budget)}" if metric.more_is_better else metric.show(budget)


def _shown(metric: Metric, figure: float) -> str:
    if metric is Metric.MEMORY_GROWTH and figure <= 1:  # stored figures are positive, so no growth is kept as one byte
        return "none"
    if metric in OF_OUTPUTS and figure >= LARGEST_DIFFERENCE:
        return "more than can be measured"
    return metric.show(figure)


def _readings(case: CaseResult) -> list[Reading]:
    return case.readings or list(_from_comparisons(case))


def _from_comparisons(case: CaseResult) -> Iterator[Reading]:
    """For a report that was written before there were readings."""
    gated = {
        name: comparison for name, comparison in case.comparisons.items() if comparison.verdict and name in _BY_NAME
    }
    with_the_verdict = [name for name, comparison in gated.items() if comparison.verdict is case.verdict]
    deciding = Metric.MEDIAN if Metric.MEDIAN in with_the_verdict else next(iter(with_the_verdict), None)

    for name, comparison in gated.items():
        after = comparison.times.new_ms if comparison.times else reported_figure(case, _BY_NAME[name])
        yield Reading(
            metric=name,
            against=Against.STORED_TIMES if case.method is Method.STORED else Against.OLD_SIDE,
            limit=comparison.tolerance,
            decides=name == deciding,
            before=after / comparison.ratio if after else after,
            after=after,
            derived=True,
            ratio=comparison.ratio,
            low=comparison.low,
            high=comparison.high,
        )


def reported_figure(case: CaseResult, metric: Metric) -> float | None:
    return getattr(case.latency_ms, metric.value, None) if metric in LATENCIES else case.metrics.get(metric.field)


def main_reading(case: CaseResult) -> Reading | None:
    """The one that decided the case; or else its latency, if that was measured."""
    for reading in _readings(case):
        if reading.decides:
            return reading
    if case.verdict is Verdict.OVER_BUDGET:
        return None  # an older report doesn't have the figure that broke the budget
    return _latency_reading(case)


def _latency_reading(case: CaseResult) -> Reading | None:
    if case.latency_ms is None:
        return None
    for reading in _readings(case):
        if reading.metric == Metric.MEDIAN:
            return reading
    return Reading(metric=Metric.MEDIAN, against="", after=case.latency_ms.median)


def latency_beside(case: CaseResult) -> str:
    """The latency, for a case whose row shows another metric. Empty for the others."""
    main = main_reading(case)
    latency = _latency_reading(case)
    if latency is None or (main and main.metric == Metric.MEDIAN):
        return ""
    return str(row_of(latency)._replace(limit=""))


def main_row(case: CaseResult, like: float | None = None) -> Row:
    """Its `limit` also says how the case was compared."""
    reading = main_reading(case)
    if reading is None:
        return Row()
    row = row_of(reading, like)
    return row._replace(limit=join_present(", ", row.limit, _method_text(case, reading)))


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
    text = f"{times.of}, against stored times"
    if times.machine == 1:
        return text
    pace = f"{times.machine:.2f} times faster" if times.machine > 1 else f"{1 / times.machine:.2f} times slower"
    return f"{text}: it was {format_ms(times.old_ms)} when the machine was {pace}"


def _other_readings(case: CaseResult) -> list[Reading]:
    """Those that are worth showing beside the main one."""
    main = main_reading(case)
    readings = _readings(case)
    # With two comparisons, the case's own is the one that its main reading or its latency comes from.
    compared_against = next((reading.against for reading in (main, *readings) if reading and reading.ratio), None)

    def is_listed(reading: Reading) -> bool:
        if reading.against == Against.BUDGET:
            return True
        is_telling = bool(reading.track) or reading.metric not in _ONLY_IF_DECIDING
        return reading.against == compared_against and is_telling

    return [reading for reading in readings if reading != main and is_listed(reading)]


def other_figures(case: CaseResult) -> str:
    """What else has a limit or was measured apart from the usual calls. Empty for most cases."""
    texts = [str(row_of(reading)) for reading in _other_readings(case)]

    has_a_reading = {reading.metric for reading in _readings(case)}
    for metric in (*DECODING, Metric.MEMORY_GROWTH):
        figure = reported_figure(case, metric)
        if metric not in has_a_reading and figure is not None:
            texts.append(f"{metric} {_shown(metric, figure)}")
    texts += [f"{name} {show_figures(value)[0]}" for name, value in case.tracked.items() if name not in has_a_reading]

    main = main_reading(case)
    feed_in_the_row = main.feed if main else None
    for result in case.feeds[:_FEEDS_LISTED]:
        if result.feed != feed_in_the_row:
            texts.append(f"{result.feed}: {format_change(result.ratio)}")
    if len(case.feeds) > _FEEDS_LISTED:
        texts.append(f"{len(case.feeds) - _FEEDS_LISTED:,} more in the JSON report")
    return "; ".join(texts)


def all_figures(case: CaseResult) -> list[tuple[str, str]]:
    """Everything that was measured of the new version, each with a title. Latencies come first."""
    other_metrics = [metric for metric in Metric if metric not in LATENCIES]
    titled = []
    for metric in (*LATENCIES, *other_metrics):
        figure = reported_figure(case, metric)
        if figure is not None:
            name = _TITLES.get(metric, metric.replace("_", " ").capitalize())
            titled.append((name + _load_in_a_title(case, metric), _shown(metric, figure)))
    return titled


def _load_in_a_title(case: CaseResult, metric: Metric) -> str:
    if case.load and metric in (UNDER_A_RATE if case.load.per_s else UNDER_CALLERS):
        return f" {_describe_load(case.load.per_s, case.load.callers)}"
    return ""


class Marks(NamedTuple):
    """Which signs some rows use, so that a key explains those and no others."""

    derived: bool
    interval: bool


def marks_in(cases: Iterable[CaseResult]) -> Marks:
    shown: list[Reading] = []
    for case in cases:
        shown += filter(None, (main_reading(case), _latency_reading(case), *_other_readings(case)))
    return Marks(
        derived=any(reading.derived and reading.before for reading in shown),
        interval=any(reading.low != reading.high for reading in shown),
    )


# The order of cases, and the short texts about them.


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
    is_open = case.verdict is Verdict.INCONCLUSIVE or _is_only_recorded(case)
    return case.failed or case.accepted or case.report_only or is_open


def _is_only_recorded(case: CaseResult) -> bool:
    """An update has written its baseline, and that won't make its pull request pass."""
    is_bad = case.verdict in (Verdict.REGRESSED, Verdict.INCOMPARABLE)
    return is_bad and not (case.failed or case.accepted or case.report_only)


def needs_attention(case: CaseResult) -> bool:
    return bool(is_flagged(case) or case.explanation)


def title(case: CaseResult) -> str:
    return f"{case.id} on {case.worker}" if case.worker else case.id


def verdict_text(case: CaseResult) -> str:
    qualifier = _qualifier(case)
    return f"{case.verdict}, {qualifier}" if qualifier else case.verdict.value


def _qualifier(case: CaseResult) -> str:
    """Why the case passes or fails, where its verdict alone would suggest the other."""
    would_pass = case.verdict in (Verdict.OK, Verdict.IMPROVED, Verdict.UNCHANGED)
    # A new case fails in CI by itself, and then it has a record to accept.
    if case.failed and (would_pass or (case.verdict is Verdict.NEW and case.record is None)):
        return "but the test failed"
    if case.accepted:
        return "accepted"
    if case.report_only:
        return "report only"
    if _is_only_recorded(case):
        return "recorded"
    return ""


def shared_message(case: CaseResult) -> str:
    """For a reader who isn't on the machine that ran the case, and so can't open its profiles."""
    profiles = case.explanation.profiles.values() if case.explanation else ()
    return "\n".join(line for line in case.message.splitlines() if not any(path in line for path in profiles))


def left_out_text(cases: Sequence[CaseResult]) -> str:
    """The one line for all that --ort-changed left out. Empty if it left out none."""
    count = sum(case.is_left_out for case in cases)
    return f"{counted(count, 'case')} unchanged, and not measured (--ort-changed)" if count else ""


def tally(cases: Sequence[CaseResult]) -> str:
    counts: Counter[str] = Counter()
    for case in worst_first(cases):
        qualifier = _qualifier(case)
        label = f"{case.verdict} ({qualifier})" if qualifier else case.verdict.value
        counts[label] += 1
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "no cases"


def heading(report: Report) -> str:
    """What every format opens with."""
    return f"incomplete, with {tally(report.cases)} so far" if report.incomplete else tally(report.cases)


def why_incomplete(report: Report) -> str:
    """Empty for a run that got to its end."""
    if not report.incomplete:
        return ""
    if not report.unfinished:
        return "The run stopped early, or couldn't collect every test. A slowdown may be missing."
    missing = f"{counted(len(report.unfinished), 'case')} had a verdict: {listed(report.unfinished)}"
    return f"The run stopped before {missing}. A slowdown may be missing."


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
    notes += [f"{_name_for(cases)}: {note}" for note, cases in holders.items()]

    if report.not_run:
        first = ", ".join(report.not_run[:_MISSING_CASES_LISTED])
        more = ", ..." if len(report.not_run) > _MISSING_CASES_LISTED else ""
        notes.append(f"{counted(len(report.not_run), 'case')} with a baseline didn't run: {first}{more}")
    if report.cases and not any(case.latency_ms or case.is_left_out for case in report.cases):
        notes.append("Nothing was measured.")
    return notes


def _name_for(cases: Sequence[CaseResult]) -> str:
    """The one case's id, the model that they all share, or else their number."""
    name = None
    if len(cases) == 1:
        name = cases[0].id
    elif len({case.model for case in cases}) == 1:
        name = cases[0].model
    return name or f"{len(cases)} cases"


# What a case showed under load, in words and for the JSON report.


def _describe_load(per_s: float | None, callers: int | None) -> str:
    return f"at {format_rate(per_s)}" if per_s else f"with {counted(callers or 1, 'caller')}"


def _describe_loads(loads: Sequence[Traffic]) -> str:
    return _describe_load(_typical_rate(loads), loads[0].callers)


def _typical_rate(loads: Sequence[Traffic]) -> float:
    return statistics.median(load.per_s or 0 for load in loads)


def load_of(metric: Metric, loads: Sequence[Traffic]) -> str | None:
    """Which calls a metric is of. None where that goes without saying."""
    if loads and metric in loads[0].metrics:
        return _describe_loads(loads)
    return "with one caller" if metric in TAILS else None


def falling_behind(loads: Sequence[Traffic]) -> str | None:
    served = served_when_behind(loads)
    if served is None:
        return None
    return f"it can't keep up {_describe_loads(loads)}, and served {format_rate(served)}"


def latency_under(loads: Sequence[Traffic], metric: Metric) -> float:
    """In milliseconds, over all their calls. Every figure and chart of one load comes from here, so that they agree."""
    return figure_of(metric, [time for load in loads for time in load.times_ns]) / 1e6


def loads_alone(evidence: Evidence) -> list[Traffic]:
    """What the new version showed under load when it ran by itself."""
    return [run.traffic for run in evidence.runs if run.traffic]


def traffic_result(evidence: Evidence, pairs: Sequence[BothLoaded], curve: Sequence[BothLoaded]) -> LoadResult | None:
    """`pairs` are a replay's at the case's own load, and `curve` has one for each other rate. None without a load."""
    new_loads = [pair.new for pair in pairs] if pairs else loads_alone(evidence)
    if not new_loads:
        return None
    if new_loads[0].callers:
        served_per_s = statistics.median(load.served_per_s for load in new_loads)
        return LoadResult(callers=new_loads[0].callers, served_per_s=rounded(served_per_s))

    curves = {}
    if pairs:
        curves["old"] = _curve([pair.old for pair in pairs], [pair.old for pair in curve])
    curves["new"] = _curve(new_loads, [pair.new for pair in curve])
    per_s = _point(new_loads).per_s
    return LoadResult(per_s=per_s, served_per_s=rounded(served_when_behind(new_loads) or per_s), curve=curves)


def _curve(at_its_rate: Sequence[Traffic], at_other_rates: Sequence[Traffic]) -> list[LoadPoint]:
    points = [_point(at_its_rate), *(_point([load]) for load in at_other_rates)]
    return sorted(points, key=lambda point: point.per_s)


def _point(loads: Sequence[Traffic]) -> LoadPoint:
    return LoadPoint(
        per_s=rounded(_typical_rate(loads)),
        median_ms=rounded(latency_under(loads, Metric.MEDIAN)),
        p90_ms=rounded(latency_under(loads, Metric.P90)),
        kept_up=served_when_behind(loads) is None,
    )
