"""What a terminal shows: the summary at the end of a run, plain tables, and one line of progress."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.text import inert_line, one_line, shell_command
from pytest_ortperf.domain.units import DERIVED
from pytest_ortperf.domain.verdicts import Verdict
from pytest_ortperf.report import figures, weakening

Line = tuple[str, str | None]
"""A text and its colour."""


_MOST_QUIET_ROWS = 40
_MOST_NOTES = 20


def summary(report: Report, verbose: bool = False, printed: Collection[str] = ()) -> list[Line]:
    """`printed` are the ids of the cases whose messages the reader has seen already."""
    cases = [case for case in weakening.worst_first(report) if verbose or not case.is_left_out]
    quiet = [case for case in cases if not figures.needs_attention(case)]
    hidden = [] if verbose else quiet[_MOST_QUIET_ROWS:]
    hidden_ids = set(map(id, hidden))
    shown = [case for case in cases if id(case) not in hidden_ids]

    lines: list[Line] = []
    if report.incomplete:
        lines.append((figures.why_incomplete(report), "red"))
    if report.weakened:
        lines.append((f"{weakening.heading(report)}:", "yellow"))
        lines += [(f"  {text}", "yellow") for text in weakening.lines(report, verbose)]
    lines += _rows(shown, printed, weakening.ids_let_through(report))

    footer = []
    if hidden:
        footer.append(f"... and {figures.tally(hidden)}; -v lists them")
    left_out = figures.left_out_text(report.cases)
    if left_out:
        footer.append(left_out)
    footer += [*_key(shown), *_notes(report, verbose), *_way_to_rank(cases)]
    lines += [(text, None) for text in footer]
    return [(inert_line(text), colour) for text, colour in lines]


def _rows(cases: Sequence[CaseResult], printed: Collection[str], let_through: set[str]) -> Iterator[Line]:
    medians = [case.latency_ms.median for case in cases if case.latency_ms]
    # One unit for the table, unless no one unit can show it.
    like = min(medians) if medians and max(medians) < 1000 * min(medians) else None
    rows = [figures.main_row(case, like) for case in cases]
    cells = [
        (one_line(figures.title(case)), _labelled_figures(row), row.change)
        for case, row in zip(cases, rows, strict=True)
    ]
    widths = [min(100, max(map(len, column))) for column in zip(*cells, strict=True)]

    first_to_say: dict[str, str] = {}
    for case, row, (name, measured, change) in zip(cases, rows, cells, strict=True):
        padded = [name.ljust(widths[0]), measured.rjust(widths[1]), change.rjust(widths[2])]
        columns = [column for column in padded if column]
        outcome = figures.join_present("; ", _outcome(case, row, let_through), figures.latency_beside(case))
        yield "  ".join([*columns, outcome]), "yellow" if case.id in let_through else _colour(case)

        others = figures.other_figures(case)
        if others:
            yield f"  {others}", None

        was_printed = case.failed and case.id in printed
        if was_printed or not figures.needs_attention(case):
            continue
        if case.message in first_to_say:
            yield f"  as for {first_to_say[case.message]}", None
        else:
            first_to_say[case.message] = name
            for line in case.message.splitlines():
                yield f"  {line}", None


def _outcome(case: CaseResult, row: figures.Row, let_through: set[str]) -> str:
    text = weakening.verdict_text(case, let_through)
    if row.limit:
        text += f" ({row.limit})"
    if case.verdict is Verdict.SKIPPED:
        first_line = case.message.partition("\n")[0]
        text += f": {first_line}"
    return text


def _colour(case: CaseResult) -> str | None:
    if case.failed:
        return "red"
    if figures.is_flagged(case) or case.verdict is Verdict.SKIPPED:
        return "yellow"
    return "green" if case.verdict in (Verdict.OK, Verdict.IMPROVED) else None


def _labelled_figures(row: figures.Row) -> str:
    """Nearly every row is of the latency, so only the others say what they are."""
    return row.figures if row.label == figures.label_of(Metric.MEDIAN) else one_line(f"{row.label} {row.figures}")


def _key(cases: Sequence[CaseResult]) -> list[str]:
    marks = figures.marks_in(cases)
    lines = []
    if marks.derived:
        lines.append(f"{DERIVED} {figures.DERIVED_KEY}.")
    if marks.interval:
        lines.append(f"[ ] {figures.INTERVAL_KEY}.")
    return lines


def _notes(report: Report, verbose: bool) -> list[str]:
    notes = figures.run_notes(report)
    if len(notes) > _MOST_NOTES and not verbose:
        # The last two may be about the run as a whole.
        notes = [*notes[: _MOST_NOTES - 2], *notes[-2:], f"{len(notes) - _MOST_NOTES} more; -v lists them"]
    return [f"note: {note}" for note in notes]


def _way_to_rank(cases: Sequence[CaseResult]) -> list[str]:
    """For one model that did the same work in several configurations. Those didn't take turns, so none is named."""
    counts = Counter(
        (case.model, case.record.workload.digest if case.record else "") for case in cases if case.latency_ms
    )
    models = {model for (model, _), count in counts.items() if model and count > 1}
    if len(models) != 1:
        return []
    [model] = models
    # A model's name is a path from the project's root, which may not be the folder that the reader is in.
    if "://" not in model and not os.path.exists(model):
        return []
    return [f"To find the fastest configuration: {shell_command(['ortperf', 'tune', model])}"]


def table_text(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> str:
    """`right` are the columns of figures."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [
            cell.rjust(widths[index]) if index in right else cell.ljust(widths[index]) for index, cell in enumerate(row)
        ]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


# One line of progress on a terminal, for the plugin and the command alike.


# The text goes after the cursor, which is then put back, so that other output is not disturbed.
_SAVE_CURSOR = "\x1b7"
_RESTORE_CURSOR = "\x1b8"
_NO_WRAPPING = "\x1b[?7l"
_WRAPPING = "\x1b[?7h"
_CLEAR_TO_THE_END = "\x1b[K"
_FAINT = "\x1b[2m"
_PLAIN = "\x1b[0m"


class Progress:
    """It shows nothing until it is opened on a terminal."""

    def __init__(self) -> None:
        self._terminal: int | None = None

    def open(self, descriptor: int) -> None:
        """The descriptor is copied, so that progress still shows once pytest captures it."""
        takes_escapes = os.environ.get("TERM") != "dumb" and os.name != "nt"
        if self._terminal is None and takes_escapes and os.isatty(descriptor):
            self._terminal = os.dup(descriptor)

    def show(self, text: str) -> None:
        """An empty text clears the line."""
        if self._terminal is not None:
            shown = f"{_CLEAR_TO_THE_END}{_FAINT}{' ' if text else ''}{one_line(text)}{_PLAIN}"
            with contextlib.suppress(OSError):
                os.write(self._terminal, f"{_SAVE_CURSOR}{_NO_WRAPPING}{shown}{_WRAPPING}{_RESTORE_CURSOR}".encode())

    def close(self) -> None:
        if self._terminal is not None:
            self.show("")
            os.close(self._terminal)
            self._terminal = None
