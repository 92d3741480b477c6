"""Markdown for a pull-request comment or a job summary."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_ortperf.config.project import find_root
from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.text import inert, one_line
from pytest_ortperf.domain.units import DERIVED
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.report import figures, weakening

# Taking this machine's folders out of text that is read elsewhere.


# Nothing before it may make it part of a word, a URL or a relative path.
_START = r"(?<![\w./\\:~*)\]-])"
_ABSOLUTE = re.compile(_START + r"""(?:[A-Za-z]:\\|/)[^\s'"`,;:()\[\]]+""")


class LocalFolders:
    def __init__(self) -> None:
        here = Path.cwd()
        root = find_root(here)
        # These are matched as text, since their names may hold spaces.
        self._own = {
            re.compile(_START + re.escape(f"{folder}{os.sep}")): "../" * len(here.relative_to(folder).parts)
            for folder in (here, root)
            if folder.name
        }

    def removed_from(self, text: str) -> str:
        """A path in the project becomes relative, and any other visibly loses its folders."""
        for pattern, relative in self._own.items():
            text = pattern.sub(relative, text)
        return _ABSOLUTE.sub(_last_name, text)


def _last_name(found: re.Match[str]) -> str:
    """Nodes have names such as /media/layer.0/MatMul, which lead nowhere. A temporary file may be gone by now."""
    path = Path(found[0])
    is_a_path = os.path.exists(Path(*path.parts[:3])) or path.is_relative_to(tempfile.gettempdir())
    return f".../{path.name}" if is_a_path and len(path.parts) > 2 else found[0]


# Markdown for a pull-request comment or a job summary.


MOST_BYTES = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
_ROOM_FOR_THE_END = 300
_MOST_NOTES = 15


def _code(text: str, in_table: bool = False) -> str:
    """A code span, in which links, mentions and HTML are only text."""
    text = one_line(text)[:600]
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    if in_table:  # cells are split before spans are read, and a backslash could undo the escape
        text = re.sub(r"\\*\|", r"\\|", text)
    return f"{fence} {text} {fence}"


def _block(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return "\n".join([f"{fence}text", *(one_line(line)[:600] for line in text.splitlines()[:20]), fence])


def _row(case: CaseResult) -> str:
    """Two columns, since a phone has room for no more beside an id."""
    verdict = f"**{figures.verdict_text(case)}**" if figures.is_flagged(case) else figures.verdict_text(case)
    row, reading = figures.main_row(case), figures.main_reading(case)
    # A feed's label is the user's text.
    measured = _code(str(row), True) if reading and reading.feed else str(row)
    others = figures.other_figures(case)
    lines = [_code(figures.title(case), True), measured, others and _code(others, True)]
    return f"| {verdict} | {'<br>'.join(filter(None, lines))} |"


def _details(case: CaseResult, folders: LocalFolders) -> str:
    """The first line wraps, so that the cause can be read on a phone. The commands below it must not."""
    first, _, rest = folders.removed_from(figures.shared_message(case)).partition("\n")
    return "\n\n".join(filter(None, [f"**{_code(figures.title(case))}**", _code(first), rest and _block(rest)]))


def _key(cases: Sequence[CaseResult]) -> list[str]:
    marks, methods = figures.marks_in(cases), {case.method for case in cases}
    lines = {
        "A case is a model or a test, with its settings in brackets. `cpu-t2` is the CPU provider with 2 threads, "
        "and `tmax` is a thread for each core.": any("[" in case.id for case in cases),
        f"`[a, b]` after a change {figures.INTERVAL_KEY}. A case regresses only if all of that range is beyond its "
        "limit.": marks.interval,
        f"`{DERIVED}` {figures.DERIVED_KEY}.": marks.derived,
        "Replayed: the old version was run again in this job, alternating with the new one.": Method.REPLAY in methods,
        "Stored times are the baseline's. They are from another day, so their limit is wider. The fastest calls are "
        "compared, since noise only adds time.": (Method.STORED in methods),
        "The six letters and digits that stand for a model are the start of its checksum.": any(
            case.model and case.changes and figures.needs_attention(case) for case in cases
        ),
    }
    return [f"- {line}" for line, applies in lines.items() if applies]


def _within(pieces: list[str], room: int) -> list[str]:
    kept = []
    for piece in pieces:
        room -= len(piece.encode()) + 2
        if room < 0:
            break
        kept.append(piece)
    return kept


def render(report: Report) -> str:
    cases, folders = figures.worst_first(report.cases), LocalFolders()
    head = [f"### ortperf: {figures.tally(cases)}"]
    if report.weakened:
        listed = [f"- {_code(text)}" for text in weakening.lines(report)]
        shown = _within(listed, MOST_BYTES // 4)
        shown += [f"- {len(listed) - len(shown):,} more in the JSON report"] * (len(shown) < len(listed))
        head += [f"**{weakening.heading(report)}:**", "\n".join(shown)]
    head.append(f"{figures.coverage(cases)}." + (f" Judged against {_code(report.base.ref)}." if report.base else ""))
    if left_out := figures.left_out_text(cases):
        head.append(f"{left_out}.")
    cases = [case for case in cases if not case.is_left_out]
    notes = figures.run_notes(report)
    notes = [
        f"- {_code(folders.removed_from(note))}"
        for note in (notes if len(notes) <= _MOST_NOTES else notes[: _MOST_NOTES - 1] + notes[-1:])
    ]
    details = [_details(case, folders) for case in cases if figures.needs_attention(case)]
    key = _key(cases)
    room = MOST_BYTES - _ROOM_FOR_THE_END - len("\n".join([*head, *notes, *key]).encode())
    shown_details = _within(details, room // 2)
    rows = _within([_row(case) for case in cases], room - len("\n\n".join(shown_details).encode()))
    table = ["| verdict | case, and old -> new |", "|---|---|", *rows]
    parts = [*head, "\n".join(table) if rows else ""]
    if len(rows) < len(cases) or len(shown_details) < len(details):
        parts.append(
            f"Left out for size: {len(cases) - len(rows)} rows and {len(details) - len(shown_details)} messages. "
            "The JSON and HTML reports have them all."
        )
    parts += shown_details
    for heading, lines in (("Notes", notes), ("How to read this", key)):
        parts += [f"#### {heading}", "\n".join(lines)] if lines else []
    return "\n\n".join(filter(None, parts)) + "\n"


# GitHub Actions' annotations and job summary.


_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"
_MOST = 10  # of each level, which is all that GitHub shows for a step


def _data(text: str) -> str:
    return "%0A".join(inert(text).replace("%", "%25").split("\n"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def annotations(report: Report, root_in_workspace: str = "") -> list[str]:
    lines: dict[str, list[str]] = {"warning": [], "error": []}
    if report.weakened:
        listed = _data("\n".join(weakening.lines(report)))
        lines["warning"].append(f"::warning title={_property(weakening.heading(report))}::{listed}")
    for case in figures.worst_first(report.cases):
        if figures.is_flagged(case):
            level = "error" if case.failed else "warning"
            file = root_in_workspace + (case.baseline or "").removesuffix(".json")
            heading = f"{figures.title(case)}: {figures.verdict_text(case)}"
            text = _data(figures.shared_message(case))
            lines[level].append(f"::{level} file={_property(file)},title={_property(heading)}::{text}")
    return [line for found in lines.values() for line in found[:_MOST]]


def has_a_job_summary() -> bool:
    return bool(os.environ.get(_SUMMARY_VARIABLE))


def add_to_the_job_summary(text: str) -> None:
    """Raises OSError."""
    with open(os.environ[_SUMMARY_VARIABLE], "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
