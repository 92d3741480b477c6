"""How a branch has weakened the gate, in words."""

from pytest_ortperf.domain.results import Report, Weakening

_MOST_REMOVED_CASES = 10


def heading(report: Report) -> str:
    is_certain = any(weakening.kind != "not_checked" for weakening in report.weakened)
    return "This branch weakens the gate" if is_certain else "This branch may weaken the gate"


def lines(report: Report, every: bool = False) -> list[str]:
    """Removed cases come last, and only the first few unless `every` is set."""
    removed = [weakening for weakening in report.weakened if weakening.kind == "removed"]
    others = [weakening for weakening in report.weakened if weakening.kind != "removed"]
    shown = removed if every else removed[:_MOST_REMOVED_CASES]
    texts = [describe(weakening) for weakening in (*others, *shown)]
    if len(shown) < len(removed):
        texts.append(f"{len(removed) - len(shown):,} more cases are no longer gated; the JSON report lists them")
    return texts


def describe(weakening: Weakening) -> str:
    match weakening.kind:
        case "removed":
            return f"{weakening.what} is no longer gated"
        case "not_checked":
            return f"{weakening.where}: couldn't compare {weakening.what}"
        case _:
            return f"{weakening.where}: {weakening.what} {weakening.before or 'none'} -> {weakening.after or 'none'}"
