"""Markdown for a pull-request comment or a job summary."""

import re

from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.text import one_line
from pytest_ortperf.report import phrases, weakening

MOST_BYTES = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
_ROOM_FOR_THE_END = 300
_MOST_NOTES = 15


def _code(text: str, in_table: bool = False) -> str:
    """A code span, in which links, mentions and HTML are only text."""
    text = one_line(text)[:500]
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    if in_table:  # cells are split before spans are read, and a backslash could undo the escape
        text = re.sub(r"\\*\|", r"\\|", text)
    return f"{fence} {text} {fence}"


def _block(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return "\n".join([f"{fence}text", *(one_line(line)[:600] for line in text.splitlines()[:20]), fence])


def _row(case: CaseResult) -> str:
    verdict = f"**{phrases.verdict_text(case)}**" if phrases.is_flagged(case) else phrases.verdict_text(case)
    cells = [
        _code(phrases.title(case), True) + (f"<br>{_code(parts, True)}" if (parts := phrases.parts_text(case)) else ""),
        verdict,
        phrases.latency_text(case),
        phrases.change_text(case),
        phrases.method_text(case),
    ]
    return "| " + " | ".join(cells) + " |"


def _within(pieces: list[str], room: int) -> list[str]:
    kept = []
    for piece in pieces:
        room -= len(piece.encode()) + 2
        if room < 0:
            break
        kept.append(piece)
    return kept


def render(report: Report) -> str:
    cases = phrases.worst_first(report.cases)
    head = [f"### ortperf: {phrases.tally(cases)}"]
    if report.weakened:
        listed = [f"- {_code(text)}" for text in weakening.lines(report)]
        shown = _within(listed, MOST_BYTES // 4)
        shown += [f"- {len(listed) - len(shown):,} more in the JSON report"] * (len(shown) < len(listed))
        head += [f"**{weakening.heading(report)}:**", "\n".join(shown)]
    head.append(f"{phrases.coverage(cases)}." + (f" Judged against {_code(report.base.ref)}." if report.base else ""))
    if left_out := phrases.left_out_text(cases):
        head.append(f"{left_out}.")
    cases = [case for case in cases if not case.is_left_out]
    notes = phrases.run_notes(report)
    notes = [
        f"- {_code(note)}" for note in (notes if len(notes) <= _MOST_NOTES else notes[: _MOST_NOTES - 1] + notes[-1:])
    ]
    details = [
        f"{_code(phrases.title(case))}\n\n{_block(case.message)}" for case in cases if phrases.needs_attention(case)
    ]
    room = MOST_BYTES - _ROOM_FOR_THE_END - len("\n".join([*head, *notes]).encode())
    shown_details = _within(details, room // 2)
    rows = _within([_row(case) for case in cases], room - len("\n\n".join(shown_details).encode()))
    table = ["| case | verdict | latency | change | method |", "|---|---|--:|--:|---|", *rows]
    parts = [*head, "\n".join(table) if rows else ""]
    if len(rows) < len(cases) or len(shown_details) < len(details):
        parts.append(
            f"Left out for size: {len(cases) - len(rows)} rows and {len(details) - len(shown_details)} messages. "
            "The JSON and HTML reports have them all."
        )
    return "\n\n".join(filter(None, [*parts, *shown_details, "\n".join(notes)])) + "\n"
