"""The summary at the end of a run, as lines with a colour each."""

import re
from collections.abc import Iterator, Sequence

from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.text import one_line, shell_command
from pytest_ortperf.report import document as doc

Line = tuple[str, str | None]
_MOST_QUIET_ROWS = 40
_MOST_NOTES = 20
_MOST_MODELS = 8
_IN_THE_FAILURE_ONLY = ("rerun:", "accept:", "traces:")


def inert(text: str) -> str:
    """A CI runner obeys output that looks like one of its commands."""
    return re.sub(r"(?m)^(\s*):(?=:)", r"\1: ", text).replace("##[", "## [")


def _colour(case: Json) -> str | None:
    if case["failed"]:
        return "red"
    if case["accepted"] or case["verdict"] in ("inconclusive", "skipped"):
        return "yellow"
    return "green" if case["verdict"] in ("ok", "improved") else None


def summary(document: Json, verbose: bool = False) -> list[Line]:
    cases = doc.worst_first(document["cases"])
    quiet = [case for case in cases if not doc.needs_attention(case)]
    hidden = [] if verbose else quiet[_MOST_QUIET_ROWS:]
    hidden_ids = set(map(id, hidden))
    lines = list(_rows([case for case in cases if id(case) not in hidden_ids]))
    if hidden:
        lines.append((f"... and {doc.tally(hidden)}; -v lists them", None))
    notes = doc.run_notes(document)
    if len(notes) > _MOST_NOTES and not verbose:
        notes = [*notes[: _MOST_NOTES - 2], *notes[-2:], f"{len(notes) - _MOST_NOTES} more; -v lists them"]
    lines += [(f"note: {note}", None) for note in notes]
    lines += [(text, None) for text in _fastest(cases)]
    return [(inert(one_line(text)), colour) for text, colour in lines]


def _rows(cases: Sequence[Json]) -> Iterator[Line]:
    medians = [case["latency_ms"]["median"] for case in cases if case["latency_ms"]]
    # One unit for the table, unless no one unit can show it.
    like = min(medians) if medians and max(medians) < 1000 * min(medians) else None
    cells = [(one_line(doc.title(case)), doc.latency_text(case, like), doc.change_text(case)) for case in cases]
    widths = [min(100, max(map(len, column))) for column in zip(*cells, strict=True)]
    said: dict[str, str] = {}
    for case, (name, latency, change) in zip(cases, cells, strict=True):
        method = f" ({text})" if (text := doc.method_text(case)) else ""
        reason = f": {case['message']}" if case["verdict"] == "skipped" else ""
        columns = [name.ljust(widths[0]), latency.rjust(widths[1]), change.rjust(widths[2])]
        yield (
            "  ".join([*filter(None, columns), doc.verdict_text(case) + method + reason.split("\n")[0]]),
            _colour(case),
        )
        if doc.needs_attention(case) and case["message"] in said:
            yield f"  as for {said[case['message']]}", None
        elif doc.needs_attention(case):
            said[case["message"]] = name
            for line in case["message"].splitlines():
                if not (case["failed"] and line.startswith(_IN_THE_FAILURE_ONLY)):
                    yield f"  {line}", None


def _fastest(cases: Sequence[Json]) -> list[str]:
    """Only cases that did the same work are ranked against each other."""
    best: dict[tuple[str, str], Json] = {}
    for case in cases:
        if case["latency_ms"] and case["model"]:
            work = (case["model"], case["record"]["workload"]["inputs"] if case["record"] else "")
            if work not in best or case["latency_ms"]["median"] < best[work]["latency_ms"]["median"]:
                best[work] = case
    lines = [f"fastest: {doc.title(case)}, {doc.latency_text(case)}" for case in list(best.values())[:_MOST_MODELS]]
    if lines:
        model = next(iter(best))[0] if len({model for model, _ in best}) == 1 else "MODEL"
        lines[-1] += f". To search further: {shell_command(['ortperf', 'tune', model])}"
    return lines
