"""The JSON report, from which every other report is made."""

import datetime
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Real
from pathlib import Path
from typing import get_args

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.results import CaseResult, Json, Verdict
from pytest_ortperf.domain.text import read_text
from pytest_ortperf.domain.units import format_change, format_fraction, format_ms
from pytest_ortperf.store.records import fault_in

FORMAT = 1
VERDICTS: tuple[str, ...] = get_args(Verdict)
_CASE = {
    "id": str,
    "verdict": str,
    "provider": str,
    **{
        f"{name}?": str
        for name in ("method", "message", "model", "threads", "runtime", "command", "worker", "baseline")
    },
    **{f"{name}?": float for name in ("ratio", "ratio_low", "ratio_high")},
    "latency_ms?": {"median": float, "*": float},
    "notes?": [str],
    "changes?": [str],
    "axes?": {"*": str},
    "metrics?": {},
    "accepted?": bool,
    "failed?": bool,
    "comparisons?": {"*": {"ratio": float, "tolerance?": Real}},
    "distribution_ms?": {"*": [float]},
    "explanation?": {
        "operators": [{"op": str}],
        "nodes": [{"op": str}],
        "graph": [str],
        "profiles": {"*": str},
    },
    "record?": {"workload": {"inputs": str}},
}


def make(
    cases: Sequence[Json],
    notices: Iterable[str],
    not_run: Sequence[str],
    commit: str | None,
    base: Json | None,
) -> Json:
    return {
        "format": FORMAT,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": commit,
        "base": base,
        "notices": list(dict.fromkeys(notices)),
        "not_run": list(not_run),
        "cases": list(cases),
    }


def to_text(document: Json) -> str:
    return json.dumps(document, indent=1) + "\n"


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def read(path: Path) -> Json:
    remedy = "Give a file that --ort-json wrote."
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. {remedy}") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise UsageError(f"{path} is not a report: it has no format number. {remedy}")
    if document["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {document['format']}, and this release reads up to {FORMAT}. Upgrade pytest-ortperf."
        )
    top = {
        "cases": [{}],
        "notices?": [str],
        "not_run?": [str],
        "created?": str,
        "commit?": str,
        "base?": {"ref": str},
    }
    fault = fault_in(_without_nulls(document), top)
    for case in [] if fault else document["cases"]:
        fault = fault or fault_in(_without_nulls(case), _CASE, "cases")
        fault = fault or (None if case["verdict"] in VERDICTS else f"{case['verdict']!r} is no verdict")
    if fault:
        raise UsageError(f"{path} is not a report: {fault}. {remedy}")
    blank = CaseResult(id="", verdict="skipped", provider="").to_json()
    cases = [blank | {key: value for key, value in case.items() if value is not None} for case in document["cases"]]
    return (
        {"created": "", "commit": None, "base": None}
        | document
        | {
            "notices": document.get("notices") or [],
            "not_run": document.get("not_run") or [],
            "cases": cases,
        }
    )


def joined(documents: Sequence[Json]) -> Json:
    """The reports of several shards as one."""
    cases = [case for document in documents for case in document["cases"]]
    ran = {case["id"] for case in cases if case["latency_ms"]}
    return documents[-1] | {
        "cases": cases,
        "notices": list(dict.fromkeys(notice for document in documents for notice in document["notices"])),
        "not_run": sorted({case_id for document in documents for case_id in document["not_run"]} - ran),
    }


def worst_first(cases: Iterable[Json]) -> list[Json]:
    """What was accepted leads, since no failing test will point to it."""
    return sorted(
        cases,
        key=lambda case: (
            not (case["accepted"] and case["verdict"] == "regressed"),
            not case["failed"],
            VERDICTS.index(case["verdict"]),
            -(case["ratio"] or 0) if case["verdict"] == "regressed" else 0,
        ),
    )


def needs_attention(case: Json) -> bool:
    return bool(case["failed"] or case["accepted"] or case["verdict"] == "inconclusive" or case["explanation"])


def title(case: Json) -> str:
    return f"{case['id']} on {case['worker']}" if case["worker"] else str(case["id"])


def verdict_text(case: Json) -> str:
    return f"{case['verdict']}, accepted" if case["accepted"] else str(case["verdict"])


def change_text(case: Json) -> str:
    return "" if case["ratio"] is None else format_change(case["ratio"], case["ratio_low"], case["ratio_high"])


def latency_text(case: Json, like: float | None = None) -> str:
    return format_ms(case["latency_ms"]["median"], like) if case["latency_ms"] else ""


def method_text(case: Json) -> str:
    if case["method"] == "none":
        return "nothing compared" if case["latency_ms"] else ""
    limit = (case["comparisons"].get("median") or {}).get("tolerance")
    how = "replayed" if case["method"] == "replay" else "stored times"
    return how if limit is None else f"limit {format_fraction(limit)}, {how}"


def tally(cases: Sequence[Json]) -> str:
    counts = Counter(
        f"{case['verdict']} (accepted)" if case["accepted"] else case["verdict"] for case in worst_first(cases)
    )
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "no cases"


def run_notes(document: Json) -> list[str]:
    """The run's notices and the cases' notes, each said once."""
    holders: dict[str, list[Json]] = {}
    for case in document["cases"]:
        for note in case["notes"]:
            holders.setdefault(note, []).append(case)
    notes = list(document["notices"])
    for note, cases in holders.items():
        models = {case["model"] for case in cases}
        subject = cases[0]["id"] if len(cases) == 1 else cases[0]["model"] if len(models) == 1 else None
        notes.append(f"{subject or f'{len(cases)} cases'}: {note}")
    if missing := document["not_run"]:
        listed = ", ".join(missing[:3]) + (", ..." if len(missing) > 3 else "")
        notes.append(f"{len(missing):,} baselined case{'' if len(missing) == 1 else 's'} didn't run: {listed}")
    if document["cases"] and not any(case["latency_ms"] for case in document["cases"]):
        notes.append("Nothing was measured.")
    return notes
