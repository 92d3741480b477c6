"""The order of cases, and the short texts about them, that every format shares."""

from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.verdicts import Method, Verdict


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
