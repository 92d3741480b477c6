"""The result of a search, in words."""

import math
from collections.abc import Sequence

from pytest_ortperf.domain.statistics import Interval
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import format_change, format_ms
from pytest_ortperf.report.terminal import table_text
from pytest_ortperf.tune.results import Entry
from pytest_ortperf.tune.search import Tuning


def table(entries: Sequence[Entry], objective: str) -> str:
    columns = ["avg", "p90", "p95", *([] if objective == "median" else [objective])]
    header = ["configuration", *(f"{name} {'/s' if name == 'throughput' else 'ms'}" for name in columns), ""]
    rows = [
        [entry.configuration, *(f"{getattr(entry, name):.4g}" for name in columns), _marks(entry)]
        for entry in entries
        if entry.error is None
    ]
    failures = [f"error: {entry.configuration}: {entry.error.splitlines()[0]}" for entry in entries if entry.error]
    return "\n".join([table_text([header, *rows], right=range(1, 1 + len(columns))), *failures])


def _marks(entry: Entry) -> str:
    marks = {
        "best": entry.recommended,
        "tie": entry.tied,
        "defaults": entry.defaults,
        "over the limit": not entry.within_limit,
    }
    return ", ".join(name for name, holds in marks.items() if holds)


def conclusion(tuning: Tuning, objective: str, defaults: str) -> list[str]:
    """`defaults` says what the search started from."""
    ranking, pick, gain = tuning.ranking, tuning.pick, tuning.gain
    lines = ["Interrupted: this is the best so far."] if tuning.interrupted else []
    lines += ["The time budget ended the search early."] if tuning.out_of_time else []
    if pick is None:
        return [*lines, "No configuration ran."]
    sign, cost = -1 if objective == "throughput" else 1, ranking.cost_ms(pick)
    figure = f"{1000 / cost:,.1f} calls/s" if objective == "throughput" else f"{objective} {format_ms(cost)}"
    lines.append(f"Best: {pick.name}, {figure}.")
    if ranking.overshoot(pick) > 1:
        lines.append(
            f"No configuration met the latency limit; this one is closest, at {ranking.overshoot(pick):.2f} times it."
        )
    callers = f", with {counted(pick.callers, 'caller')} for each" if objective == "throughput" else ""

    def change(gain: Interval) -> str:
        bounds = sorted(math.exp(sign * bound) for bound in gain[1:])
        return f"in fresh processes: {objective} {format_change(math.exp(sign * gain.estimate), *bounds)}{callers}"

    if gain and tuning.beats_defaults:
        lines.append(f"Against {defaults}, {change(gain)}.")
    elif pick == tuning.defaults:
        lines.append(f"Nothing beats {defaults}.")
    elif gain and gain.high >= 0:
        lines.append(f"It wasn't shown to be faster than {defaults}. Against them, {change(gain)}.")
    else:
        lines.append(f"Its gain over {defaults} is not confirmed.")
    if tuning.unconfirmed and tuning.unconfirmed not in ranking.failures:
        lines.append(f"{tuning.unconfirmed.name} led the search, but fresh processes didn't confirm that it is better.")
    if tuning.current == pick:
        lines.append("The project's settings have it already.")
    elif tuning.current and tuning.gain_over_current:
        lines.append(f"Against the project's settings, {tuning.current.name}, {change(tuning.gain_over_current)}.")
    if tuning.ties:
        lines.append(
            f"It ties with {', '.join(one.name for one in tuning.ties[:4])}{', ...' * (len(tuning.ties) > 4)}."
        )
    return lines
