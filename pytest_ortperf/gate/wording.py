"""The message of a verdict: its first line says what happened and why."""

from pytest_ortperf.domain.results import Comparison, Json
from pytest_ortperf.domain.units import format_change, format_fraction, format_ms
from pytest_ortperf.gate.findings import Finding


def _figure(name: str, item: Comparison) -> str:
    label = "latency" if name == "median" else "mean latency" if name == "mean" else name
    return f"{label} {format_change(item.ratio, item.low, item.high)} (limit {format_fraction(item.tolerance or 0)})"


def deciding(finding: Finding) -> dict[str, Comparison]:
    found = {name: item for name, item in finding.comparisons.items() if item.verdict == finding.verdict}
    return {name: item for name, item in found.items() if name != "mean" or "median" not in found}


def headline(finding: Finding, cause: str | None) -> str:
    parts = list(finding.reasons)
    decisive = deciding(finding)
    figures = ", ".join(_figure(name, item) for name, item in decisive.items())
    against = "its stored times" if finding.method == "stored" else "the old one, replayed"
    if finding.verdict == "regressed" and figures:
        if list(decisive) == ["mean"]:
            figures += ", so some calls are much slower than the typical one"
        named = cause and decisive.keys() - {"size", "memory", "load"}
        parts.append(f"Regressed: {cause}; {figures}." if named else f"Regressed: {figures}, against {against}.")
    elif finding.verdict == "inconclusive" and finding.method == "replay":
        name, item = next(iter(decisive.items()))
        visible = (1 + (item.tolerance or 0)) * item.ratio / (item.low or item.ratio)
        parts.append(
            f"Time ran out with {figures}. The smallest change in {name} that could have failed it is "
            f"{format_change(visible)}; raise --ort-max-time, or use a quieter machine."
        )
    elif not parts and "median" in finding.comparisons:
        outcome = "Improved" if finding.verdict == "improved" else "Within the limit"
        parts.append(f"{outcome}: {_figure('median', finding.comparisons['median'])}, against {against}.")
    return " ".join(parts)


def details(changes: list[str], explanation: Json | None, command: str | None) -> list[str]:
    rows = [("changed", "; ".join(changes))]
    if explanation:

        def listed(key: str, count: int) -> str:
            return ", ".join(_shift(row) for row in explanation[key][:count])

        if shares := explanation["shares"]:
            rows.append(("shares", ", ".join(f"the {name} {format_change(ratio)}" for name, ratio in shares.items())))
        rows += [("where", listed("operators", 4)), ("nodes", listed("nodes", 3))]
        rows.append(("graph", "; ".join(line for line in explanation["graph"] if line != explanation["cause"])))
        rows.append(("traces", " ".join(explanation["profiles"].values())))
    rows.append(("rerun", command or ""))
    return [f"{label + ':':8} {text}" for label, text in rows if text]


def _shift(row: Json) -> str:
    name = f" {row['name']!r}" if "name" in row else ""
    inside = f" in {row['inside']}" if row.get("inside") else ""
    delta = row["new_ms"] - row["old_ms"]
    return f"{row['op']}{name}{inside} {'+' if delta > 0 else ''}{format_ms(delta)}"
