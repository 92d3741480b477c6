"""The order of cases, and the short texts about them, that every format shares."""

from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_ortperf.domain.checks import TimesCompared
from pytest_ortperf.domain.metrics import DECODING, Metric
from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import format_change, format_fraction, format_ms
from pytest_ortperf.domain.verdicts import Method, Verdict

_FEEDS_LISTED = 8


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
    return f"{case.verdict}, {excuse}" if (excuse := _why_it_passes(case)) else case.verdict.value


def _why_it_passes(case: CaseResult) -> str:
    return "accepted" if case.accepted else "report only" if case.report_only else ""


def change_text(case: CaseResult) -> str:
    return "" if case.ratio is None else format_change(case.ratio, case.ratio_low, case.ratio_high)


def _times_compared(case: CaseResult) -> TimesCompared | None:
    return latency.times if (latency := case.comparisons.get(Metric.MEDIAN)) else None


def latency_text(case: CaseResult, like: float | None = None) -> str:
    """The median, unless the change beside it is that of another time."""
    if times := _times_compared(case):
        return format_ms(times.new_ms, like)
    return format_ms(case.latency_ms.median, like) if case.latency_ms else ""


def machine_text(times: TimesCompared) -> str:
    pace = f"{times.machine:.2f} times slower" if times.machine > 1 else f"{1 / times.machine:.2f} times faster"
    return f", allowing for a machine {pace}" if times.machine != 1 else ""


def method_text(case: CaseResult) -> str:
    if case.method is Method.NONE:
        return "nothing compared" if case.latency_ms else ""
    how = "replayed" if case.method is Method.REPLAY else "stored times"
    if times := _times_compared(case):
        how += f": {times.of} was {format_ms(times.old_ms)}{machine_text(times)}"
    latency = case.comparisons.get(Metric.MEDIAN)
    return f"limit {format_fraction(latency.tolerance)}, {how}" if latency and latency.tolerance is not None else how


def parts_text(case: CaseResult) -> str:
    """What was measured besides the latency of the usual calls. Empty for most cases."""
    texts = []
    for metric in (*DECODING, Metric.MEMORY_GROWTH):
        if (figure := case.metrics.get(metric.field)) is not None:
            compared = case.comparisons.get(metric)
            # Stored figures are positive, so no growth is kept as one byte.
            shown = "none" if metric is Metric.MEMORY_GROWTH and figure <= 1 else metric.show(figure)
            texts.append(f"{metric} {shown}" + (f" ({format_change(compared.ratio)})" if compared else ""))
    texts += [f"{one.feed}: {format_change(one.ratio)}" for one in case.feeds[:_FEEDS_LISTED]]
    if len(case.feeds) > _FEEDS_LISTED:
        texts.append(f"{len(case.feeds) - _FEEDS_LISTED:,} more in the JSON report")
    return "; ".join(texts)


def left_out_text(cases: Sequence[CaseResult]) -> str:
    """The one line for all that --ort-changed left out. Empty if it left out none."""
    count = sum(case.is_left_out for case in cases)
    return f"{counted(count, 'case')} unchanged, and not measured (--ort-changed)" if count else ""


def tally(cases: Sequence[CaseResult]) -> str:
    counts = Counter(
        f"{case.verdict} ({excuse})" if (excuse := _why_it_passes(case)) else case.verdict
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
        notes.append(f"{counted(len(missing), 'baselined case')} didn't run: {listed}")
    if report.cases and not any(case.latency_ms or case.is_left_out for case in report.cases):
        notes.append("Nothing was measured.")
    return notes
