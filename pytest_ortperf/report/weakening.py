"""How a branch has weakened the gate, in words."""

from pytest_ortperf.domain.results import Report, Weakening

_MOST_REMOVED_CASES = 10


def heading(report: Report) -> str:
    return "This branch weakens the gate" if _any_found(report) else "This branch may weaken the gate"


def _any_found(report: Report) -> bool:
    return any(one.kind != "not_checked" for one in report.weakened)


def describe(one: Weakening) -> str:
    match one.kind:
        case "removed":
            return f"{one.what} is no longer gated"
        case "not_checked":
            return f"{one.where}: couldn't compare {one.what}"
        case _:
            return f"{one.where}: {one.what} {one.before or 'none'} -> {one.after or 'none'}"


def lines(report: Report, every: bool = False) -> list[str]:
    removed = [one for one in report.weakened if one.kind == "removed"]
    shown = removed if every else removed[:_MOST_REMOVED_CASES]
    found = [describe(one) for one in (*(one for one in report.weakened if one.kind != "removed"), *shown)]
    if len(shown) < len(removed):
        found.append(f"{len(removed) - len(shown):,} more cases are no longer gated; the JSON report lists them")
    return found
