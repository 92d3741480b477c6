"""The report as a code host shows it: Markdown for a pull-request comment or a job summary, and GitHub's annotations.

All text that comes from the project goes into code spans, where links, mentions and HTML are only text. The Markdown
has a limit on its size, so rows and messages are left out from the end, where the least important cases are.
"""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_ortperf.config.project import find_root
from pytest_ortperf.domain.proof import ChangedLines, Proof
from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.text import inert, one_line
from pytest_ortperf.domain.units import DERIVED, format_change
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.report import accepting, figures, places, weakening
from pytest_ortperf.report.places import Locator
from pytest_ortperf.system import ci

MOST_BYTES = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
_ROOM_FOR_THE_END = 300
_MOST_NOTES = 15
_LONGEST_LINE = 600
_MOST_LINES_OF_A_MESSAGE = 20
_MOST_PLACES_OF_A_CAUSE = 10

# Where an absolute path may start. Nothing before it may make it part of a word, a URL or a relative path.
_START = r"(?<![\w./\\:~*)\]-])"
_ABSOLUTE = re.compile(_START + r"""(?:[A-Za-z]:\\|/)[^\s'"`,;:()\[\]]+""")


def render(report: Report) -> str:
    all_cases = weakening.worst_first(report)
    cases = [case for case in all_cases if not case.is_left_out]
    folders = LocalFolders()
    locator = Locator(report.commit)
    head = _head(report, all_cases)
    notes = _notes(report, folders)
    key = _key(cases)
    to_accept = accepting.accepting(report)
    how_to_accept = _how_to_accept(to_accept)
    let_through = weakening.ids_let_through(report)

    # The messages get up to half of the room that is left, and the table gets the rest.
    room = MOST_BYTES - _ROOM_FOR_THE_END - len("\n".join([*head, *how_to_accept, *notes, *key]).encode())
    has_a_command = to_accept.command is not None
    details = [_details(case, folders, locator, has_a_command) for case in cases if figures.needs_attention(case)]
    shown_details = _within(details, room // 2)
    rows = _within([_row(case, let_through) for case in cases], room - len("\n\n".join(shown_details).encode()))

    paragraphs = list(head)
    if rows:
        paragraphs.append("\n".join(["| verdict and change | case, and old -> new |", "|---|---|", *rows]))
    if len(rows) < len(cases) or len(shown_details) < len(details):
        paragraphs.append(
            f"Left out for size: {len(cases) - len(rows)} rows and {len(details) - len(shown_details)} messages. "
            "The JSON and HTML reports have them all."
        )
    paragraphs += [*shown_details, *how_to_accept]
    if notes:
        paragraphs += ["#### Notes", "\n".join(notes)]
    if key:
        paragraphs += ["<details><summary>How to read this</summary>", "\n".join(key), "</details>"]
    return "\n\n".join(paragraphs) + "\n"


def _head(report: Report, cases: Sequence[CaseResult]) -> list[str]:
    """The paragraphs above the table."""
    head = [f"### ortperf: {figures.heading(report)}"]
    if report.incomplete:
        head.append(_code(figures.why_incomplete(report)))
    if report.weakened:
        listed = [f"{'  ' * text.startswith(' ')}- {_code(text.strip())}" for text in weakening.lines(report)]
        shown = _within(listed, MOST_BYTES // 4)
        if len(shown) < len(listed):
            shown.append(f"- {len(listed) - len(shown):,} more in the JSON report")
        head += [f"**{weakening.heading(report)}:**", "\n".join(shown)]

    against = f" Judged against {_code(report.base.ref)}." if report.base else ""
    head.append(f"{figures.coverage(cases)}.{against}")
    left_out = figures.left_out_text(cases)
    if left_out:
        head.append(f"{left_out}.")
    return head


def _how_to_accept(to_accept: accepting.Accepting) -> list[str]:
    if not to_accept.cases:
        return []
    which = "this" if len(to_accept.cases) == 1 else f"these {len(to_accept.cases):,} cases"
    if to_accept.command:
        advice = f"**To accept {which}**, run this in the project on your branch, and commit the baselines:"
        return [advice, f"```sh\n{to_accept.command}\n```"]
    page = ci.page_of_the_job()
    job = f"[this job]({page})" if page else "this job"
    return [f"**To accept {which}**, download the JSON report of {job}, and give it to `ortperf baselines accept`."]


def _notes(report: Report, folders: "LocalFolders") -> list[str]:
    notes = figures.run_notes(report)
    if len(notes) > _MOST_NOTES:
        notes = [*notes[: _MOST_NOTES - 1], notes[-1]]  # the last may be about the run as a whole
    return [f"- {_code(folders.removed_from(note))}" for note in notes]


def _key(cases: Sequence[CaseResult]) -> list[str]:
    """It explains only what these cases show."""
    marks = figures.marks_in(cases)
    methods = {case.method for case in cases}
    lines = []
    if any("[" in case.id for case in cases):
        lines.append(
            "A case is a model or a test, with its settings in brackets. `cpu-t2` is the CPU provider with 2 threads, "
            "and `tmax` is a thread for each core."
        )
    if marks.interval:
        lines.append(
            f"`[a, b]` after a change {figures.INTERVAL_KEY}. A case regresses only if all of that range is beyond its "
            "limit."
        )
    if marks.derived:
        lines.append(f"`{DERIVED}` {figures.DERIVED_KEY}.")
    if Method.REPLAY in methods:
        lines.append("Replayed: the old version was run again in this job, alternating with the new one.")
    if Method.STORED in methods:
        lines.append(
            "Stored times are the baseline's. They are from another day, so their limit is wider. "
            "The fastest calls are compared, since noise only adds time."
        )
    if any(case.model and case.changes and figures.needs_attention(case) for case in cases):
        lines.append("The six letters and digits that stand for a model are the start of its checksum.")
    return [f"- {line}" for line in lines]


def _details(case: CaseResult, folders: "LocalFolders", locator: Locator, is_accepted_below: bool) -> str:
    """The first line wraps, so that the cause can be read on a phone. The commands below it must not."""
    message = figures.shared_message(case)
    if is_accepted_below:
        message = accepting.without_the_report(message)
    first, _, rest = folders.removed_from(message).partition("\n")
    paragraphs = [f"**{_code(figures.title(case))}**", _code(first)]
    proof = places.proof_of(case)
    if proof:
        paragraphs += [f"{places.heading_of(proof)}:", _causes(proof, locator)]
    if rest:
        paragraphs.append(_block(rest))
    return "\n\n".join(paragraphs)


def _causes(proof: Proof, locator: Locator) -> str:
    items = []
    for cause in places.causes_in(proof):
        shown = ", ".join(_place(place, locator) for place in cause.places[:_MOST_PLACES_OF_A_CAUSE])
        if len(cause.places) > _MOST_PLACES_OF_A_CAUSE:
            shown += f" and {len(cause.places) - _MOST_PLACES_OF_A_CAUSE:,} more"
        items.append(f"- {figures.join_present(': ', shown, cause.share_text)}")
    return "\n".join(items)


def _place(place: ChangedLines, locator: Locator) -> str:
    link = locator.link(place)
    return f"[{_code(str(place))}]({link})" if link else _code(str(place))


def _row(case: CaseResult, let_through: set[str]) -> str:
    """Two columns, since a phone has room for no more beside an id. A long id pushes the second out of sight."""
    verdict = weakening.verdict_text(case, let_through)
    if figures.is_flagged(case) or case.id in let_through:
        verdict = f"**{verdict}**"
    reading = figures.main_reading(case)
    if reading and reading.ratio:
        verdict += f"<br>{format_change(reading.ratio)}"

    lines = [_code(figures.title(case), in_table=True)]
    measured = str(figures.main_row(case))
    if reading and reading.feed:  # a feed's label is the user's text
        lines.append(_code(measured, in_table=True))
    elif measured:
        lines.append(measured)
    latency = figures.latency_beside(case)
    if latency:
        lines.append(latency)
    others = figures.other_figures(case)
    if others:
        lines.append(_code(others, in_table=True))
    return f"| {verdict} | {'<br>'.join(lines)} |"


def _within(pieces: list[str], room: int) -> list[str]:
    """As many of the first pieces as fit in `room` bytes."""
    kept = []
    for piece in pieces:
        room -= len(piece.encode()) + 2
        if room < 0:
            break
        kept.append(piece)
    return kept


def _code(text: str, in_table: bool = False) -> str:
    """A code span, in which links, mentions and HTML are only text."""
    text = one_line(text)[:_LONGEST_LINE]
    fence = _fence_for(text, shortest=1)
    if in_table:  # cells are split before spans are read, and a backslash could undo the escape
        text = re.sub(r"\\*\|", r"\\|", text)
    return f"{fence} {text} {fence}"


def _block(text: str) -> str:
    fence = _fence_for(text, shortest=3)
    lines = [one_line(line)[:_LONGEST_LINE] for line in text.splitlines()[:_MOST_LINES_OF_A_MESSAGE]]
    return "\n".join([f"{fence}text", *lines, fence])


def _fence_for(text: str, shortest: int) -> str:
    """More backticks than the text has in a row, so that it can't end the span or block."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_run + 1)


class LocalFolders:
    """Takes this machine's folders out of text that is read elsewhere."""

    def __init__(self) -> None:
        here = Path.cwd()
        root = find_root(here)
        # These are matched as text, since their names may hold spaces.
        self._relative_forms = {
            re.compile(_START + re.escape(f"{folder}{os.sep}")): "../" * len(here.relative_to(folder).parts)
            for folder in (here, root)
            if folder.name
        }

    def removed_from(self, text: str) -> str:
        """A path in the project becomes relative, and any other visibly loses its folders."""
        for pattern, relative in self._relative_forms.items():
            text = pattern.sub(relative, text)
        return _ABSOLUTE.sub(_last_name, text)


def _last_name(match: re.Match[str]) -> str:
    """Nodes have names such as /media/layer.0/MatMul, which lead nowhere. A temporary file may be gone by now."""
    path = Path(match[0])
    is_a_path = os.path.exists(Path(*path.parts[:3])) or path.is_relative_to(tempfile.gettempdir())
    return f".../{path.name}" if is_a_path and len(path.parts) > 2 else match[0]


# GitHub Actions' annotations and job summary.


_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"
_MOST_ANNOTATIONS = 10  # of each level, which is all that GitHub shows for a step


def annotations(report: Report) -> list[str]:
    locator = Locator(report.commit)
    lines: dict[str, list[str]] = {"warning": [], "error": []}
    if report.incomplete:
        lines["error"].append(
            f"::error title={_property('ortperf: incomplete')}::{_data(figures.why_incomplete(report))}"
        )
    if report.weakened:
        listed = _data("\n".join(weakening.lines(report)))
        lines["warning"].append(f"::warning title={_property(weakening.heading(report))}::{listed}")
    for case in figures.worst_first(report.cases):
        if figures.is_flagged(case):
            level = "error" if case.failed else "warning"
            text = _data(figures.shared_message(case))
            for place, title in places.annotations_of(case):
                where = f"file={_property(locator.path(place))}"
                if not place.is_whole_file:
                    where += f",line={place.first},endLine={place.last}"
                lines[level].append(f"::{level} {where},title={_property(title)}::{text}")
    return [*lines["warning"][:_MOST_ANNOTATIONS], *lines["error"][:_MOST_ANNOTATIONS]]


def _data(text: str) -> str:
    """Escaped as the text of a workflow command."""
    return inert(text).replace("%", "%25").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def has_a_job_summary() -> bool:
    return bool(os.environ.get(_SUMMARY_VARIABLE))


def add_to_the_job_summary(text: str) -> None:
    """Raises OSError."""
    with open(os.environ[_SUMMARY_VARIABLE], "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
