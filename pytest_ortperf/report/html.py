"""Self-contained HTML pages. The data goes in as JSON, and the scripts put it on the page only as text."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources

from pytest_ortperf.domain.documents import to_json
from pytest_ortperf.domain.results import CaseResult, Report
from pytest_ortperf.domain.units import DERIVED
from pytest_ortperf.report import figures, places, weakening
from pytest_ortperf.report.places import Locator

# Nothing but the page itself may be loaded, whatever a name in it says.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
# A report holds these only as rows of a case's message.
_COMMANDS = {"rerun": "Run it again", "accept": "Accept it", "or": "Or accept it so"}
_COMMAND_ROW = re.compile(r"(rerun|accept|or): +((?:pytest|ortperf) .*)")
_NOT_DRAWN = ("record", "metrics", "checks", "readings")


def render(report: Report) -> str:
    facts = [report.created]
    if report.commit:
        facts.append(f"commit {report.commit[:9]}")
    if report.base:
        facts.append(f"judged against {report.base.ref}")
    facts.append(figures.coverage(report.cases))

    marks = figures.marks_in(report.cases)
    key = []
    if marks.derived:
        key.append(f"{DERIVED} {figures.DERIVED_KEY}.")
    if marks.interval:
        key.append(f"[ ] {figures.INTERVAL_KEY}. In its bar, the dotted line is the limit.")

    locator = Locator(report.commit)
    let_through = weakening.ids_let_through(report)
    data = {
        "heading": figures.heading(report),
        "incomplete": figures.why_incomplete(report),
        "facts": [fact for fact in facts if fact],
        "weakened": {"heading": weakening.heading(report), "items": _weakenings(report)},
        "notes": figures.run_notes(report),
        "key": key,
        "cases": [_case_data(case, locator, let_through) for case in weakening.worst_first(report)],
    }
    return _page(data, "code.js", "run.js")


def _weakenings(report: Report) -> list[object]:
    items: list[object] = []
    for weakened in weakening.in_order(report):
        cases = [
            {"title": figures.title(found.case), "figures": str(figures.row_of(found.reading))}
            for found in weakening.let_through(weakened, report)
        ]
        items.append({"text": weakening.describe(weakened), "cases": cases})
    return items


def _case_data(case: CaseResult, locator: Locator, let_through: set[str]) -> dict[str, object]:
    row = figures.main_row(case)
    lines = figures.shared_message(case).splitlines()
    fields = {key: value for key, value in to_json(case).items() if key not in _NOT_DRAWN}
    return fields | {
        "title": figures.title(case),
        "message": "\n".join(line for line in lines if not _COMMAND_ROW.match(line)),
        "commands": _commands(case, lines),
        "verdict_text": weakening.verdict_text(case, let_through),
        "is_flagged": figures.is_flagged(case) or case.id in let_through,
        "reading": to_json(figures.main_reading(case)),
        "figures_text": f"{row.label} {row.figures}".strip(),
        "change_text": row.change,
        "limit_text": row.limit,
        "others_text": figures.join_present("; ", figures.latency_beside(case), figures.other_figures(case)),
        "all_figures": figures.all_figures(case),
        "proved": _proof_data(case, locator),
    }


def _proof_data(case: CaseResult, locator: Locator) -> dict[str, object] | None:
    proof = places.proof_of(case)
    if proof is None:
        return None
    causes = [
        {
            "places": [{"text": str(place), "link": locator.link(place)} for place in cause.places],
            "share_text": cause.share_text,
        }
        for cause in places.causes_in(proof)
    ]
    return {"heading": places.heading_of(proof), "causes": causes}


def _commands(case: CaseResult, message_lines: list[str]) -> list[tuple[str, str]]:
    """Each with its title: those in the message, or else the one that runs the case."""
    commands = []
    for line in message_lines:
        match = _COMMAND_ROW.match(line)
        if match:
            label, command = match.groups()
            commands.append((_COMMANDS[label], command))
    if not commands and case.command:
        commands.append((_COMMANDS["rerun"], case.command))
    return commands


def render_history(series: list[object]) -> str:
    return _page(series, "history.js")


def render_tuning(
    model: str,
    objective: str,
    entries: list[object],
    measures: Sequence[Mapping[str, object]],
    conclusion: list[str],
    advice: str,
) -> str:
    """`measures` is empty unless files are compared. `advice` is a sentence, an empty line, and what to paste."""
    data = {
        "model": model,
        "objective": objective,
        "entries": entries,
        "measures": measures,
        "conclusion": conclusion,
        "advice": advice.split("\n\n", 1),
    }
    return _page(data, "tuning.js")


def _page(data: object, *scripts: str) -> str:
    def asset(name: str) -> str:
        return resources.files(__package__).joinpath("page", name).read_text(encoding="utf-8")

    plotly = resources.files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8")
    embedded = json.dumps(data).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>ortperf</title>
<style>{asset("page.css")}</style>
</head>
<body>
<noscript>This report needs JavaScript.</noscript>
<script type="application/json" id="data">{embedded}</script>
<script>{plotly}</script>
<script>{"".join(map(asset, ("page.js", *scripts)))}</script>
</body>
</html>
"""
