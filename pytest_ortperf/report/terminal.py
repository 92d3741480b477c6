"""The summary at the end of a run, as lines with a colour each."""

from collections.abc import Iterable, Iterator, Sequence

from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.text import inert_line, one_line, shell_command
from pytest_ortperf.domain.units import format_ms
from pytest_ortperf.domain.verdicts import Verdict
from pytest_ortperf.report import phrases, weakening

Line = tuple[str, str | None]
_MOST_QUIET_ROWS = 40
_MOST_NOTES = 20
_MOST_MODELS = 8


def _colour(case: CaseResult) -> str | None:
    if case.failed:
        return "red"
    if case.accepted or case.report_only or case.verdict in (Verdict.INCONCLUSIVE, Verdict.SKIPPED):
        return "yellow"
    return "green" if case.verdict in (Verdict.OK, Verdict.IMPROVED) else None


def summary(report: Report, verbose: bool = False, whole_messages: bool = False) -> list[Line]:
    cases = phrases.worst_first(case for case in report.cases if verbose or not case.is_left_out)
    quiet = [case for case in cases if not phrases.needs_attention(case)]
    hidden = [] if verbose else quiet[_MOST_QUIET_ROWS:]
    hidden_ids = set(map(id, hidden))
    lines: list[Line] = [(f"{weakening.heading(report)}:", "yellow")] if report.weakened else []
    lines += [(f"  {text}", "yellow") for text in weakening.lines(report, verbose)]
    lines += _rows([case for case in cases if id(case) not in hidden_ids], whole_messages)
    if hidden:
        lines.append((f"... and {phrases.tally(hidden)}; -v lists them", None))
    if left_out := phrases.left_out_text(report.cases):
        lines.append((left_out, None))
    notes = phrases.run_notes(report)
    if len(notes) > _MOST_NOTES and not verbose:
        notes = [*notes[: _MOST_NOTES - 2], *notes[-2:], f"{len(notes) - _MOST_NOTES} more; -v lists them"]
    lines += [(f"note: {note}", None) for note in notes]
    lines += [(text, None) for text in _fastest(cases)]
    return [(inert_line(text), colour) for text, colour in lines]


def _rows(cases: Sequence[CaseResult], whole_messages: bool) -> Iterator[Line]:
    medians = [case.latency_ms.median for case in cases if case.latency_ms]
    # One unit for the table, unless no one unit can show it.
    like = min(medians) if medians and max(medians) < 1000 * min(medians) else None
    cells = [
        (one_line(phrases.title(case)), phrases.latency_text(case, like), phrases.change_text(case)) for case in cases
    ]
    widths = [min(100, max(map(len, column))) for column in zip(*cells, strict=True)]
    said: dict[str, str] = {}
    for case, (name, latency, change) in zip(cases, cells, strict=True):
        method = f" ({text})" if (text := phrases.method_text(case)) else ""
        reason = f": {case.message}" if case.verdict is Verdict.SKIPPED else ""
        columns = [name.ljust(widths[0]), latency.rjust(widths[1]), change.rjust(widths[2])]
        yield (
            "  ".join([*filter(None, columns), phrases.verdict_text(case) + method + reason.split("\n")[0]]),
            _colour(case),
        )
        if phrases.needs_attention(case) and case.message in said:
            yield f"  as for {said[case.message]}", None
        elif phrases.needs_attention(case):
            said[case.message] = name
            # pytest has printed the whole message of a failure already.
            lines = case.message.splitlines()[: 1 if case.failed and not whole_messages else None]
            yield from ((f"  {line}", None) for line in lines)
        if parts := phrases.parts_text(case):
            yield f"  {parts}", None


def _fastest(cases: Sequence[CaseResult]) -> list[str]:
    """Only cases that did the same work are ranked against each other."""
    best: dict[tuple[str, str], tuple[float, CaseResult]] = {}
    for case in cases:
        if case.latency_ms and case.model:
            work = (case.model, case.record.workload.digest if case.record else "")
            if work not in best or case.latency_ms.median < best[work][0]:
                best[work] = case.latency_ms.median, case
    lines = [f"fastest: {phrases.title(case)}, {format_ms(ms)}" for ms, case in list(best.values())[:_MOST_MODELS]]
    if lines:
        model = next(iter(best))[0] if len({model for model, _ in best}) == 1 else "MODEL"
        lines[-1] += f". To search further: {shell_command(['ortperf', 'tune', model])}"
    return lines


def table_text(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> str:
    """`right` are the columns of figures."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[index]) if index in right else cell.ljust(widths[index]) for index, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )
