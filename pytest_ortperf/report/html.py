"""Self-contained HTML pages. The data goes in as JSON, and the scripts put it on the page only as text."""

import json
from importlib import resources

from pytest_ortperf.domain.results import Json
from pytest_ortperf.report import document as doc

# Nothing but the page itself may be loaded, whatever a name in it says.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


def _page(script: str, data: object) -> str:
    def own(name: str) -> str:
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
<style>{own("page.css")}</style>
</head>
<body>
<noscript>This report needs JavaScript.</noscript>
<script type="application/json" id="data">{embedded}</script>
<script>{plotly}</script>
<script>{own("page.js")}
{own(script)}</script>
</body>
</html>
"""


def render(document: Json) -> str:
    cases = [
        {key: value for key, value in case.items() if key != "record"}
        | {
            "title": doc.title(case),
            "verdict_text": doc.verdict_text(case),
            "change_text": doc.change_text(case),
            "latency_text": doc.latency_text(case),
            "method_text": doc.method_text(case),
        }
        for case in doc.worst_first(document["cases"])
    ]
    facts = [document["created"], document["commit"] and f"commit {document['commit'][:9]}"]
    facts.append(document["base"] and f"compared with {document['base']['ref']}")
    data = {"tally": doc.tally(document["cases"]), "facts": list(filter(None, facts)), "notes": doc.run_notes(document)}
    return _page("run.js", data | {"cases": cases})


def render_history(series: dict[str, list[Json]]) -> str:
    return _page("history.js", [{"id": case_id, "points": points} for case_id, points in series.items()])


def render_tuning(model: str, objective: str, entries: list[Json], conclusion: list[str]) -> str:
    return _page("tuning.js", {"model": model, "objective": objective, "entries": entries, "conclusion": conclusion})
