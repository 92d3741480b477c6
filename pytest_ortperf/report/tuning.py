"""The result of a search, in words."""

import math
from collections.abc import Sequence

from pytest_ortperf.domain.statistics import Interval
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import format_change, format_ms
from pytest_ortperf.report.terminal import table_text
from pytest_ortperf.tune.results import Entry
from pytest_ortperf.tune.search import Tuning

_TIES_LISTED = 4


def table(entries: Sequence[Entry], objective: str) -> str:
    columns = ["avg", "p90", "p95"]
    if objective != "median":
        columns.append(objective)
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


def conclusion_lines(tuning: Tuning, objective: str, defaults: str) -> list[str]:
    """`defaults` says what the search started from."""
    ranking = tuning.ranking
    pick = tuning.pick
    lines = []
    if tuning.interrupted:
        lines.append("Interrupted: this is the best so far.")
    if tuning.out_of_time:
        lines.append("The time budget ended the search early.")
    if pick is None:
        return [*lines, "No configuration ran."]

    cost_ms = ranking.cost_ms(pick)
    figure = f"{1000 / cost_ms:,.1f} calls/s" if objective == "throughput" else f"{objective} {format_ms(cost_ms)}"
    lines.append(f"Best: {pick.name}, {figure}.")
    overshoot = ranking.overshoot(pick)
    if overshoot > 1:
        lines.append(f"No configuration met the latency limit; this one is closest, at {overshoot:.2f} times it.")

    gain = tuning.gain
    if gain and tuning.beats_defaults:
        lines.append(f"Against {defaults}, {_change(gain, objective, pick.callers)}.")
    elif pick == tuning.defaults:
        lines.append(f"Nothing beats {defaults}.")
    elif gain and gain.high >= 0:
        change = _change(gain, objective, pick.callers)
        lines.append(f"It wasn't shown to be faster than {defaults}. Against them, {change}.")
    else:
        lines.append(f"Its gain over {defaults} is not confirmed.")

    if tuning.unconfirmed and tuning.unconfirmed not in ranking.failures:
        lines.append(f"{tuning.unconfirmed.name} led the search, but fresh processes didn't confirm that it is better.")
    if tuning.current == pick:
        lines.append("The project's settings have it already.")
    elif tuning.current and tuning.gain_over_current:
        change = _change(tuning.gain_over_current, objective, pick.callers)
        lines.append(f"Against the project's settings, {tuning.current.name}, {change}.")
    if tuning.ties:
        names = ", ".join(tie.name for tie in tuning.ties[:_TIES_LISTED])
        more = ", ..." if len(tuning.ties) > _TIES_LISTED else ""
        lines.append(f"It ties with {names}{more}.")
    return lines


def _change(gain: Interval, objective: str, callers: int) -> str:
    """`gain` is the logarithm of a ratio of times, so it is turned round for throughput."""
    sign = -1 if objective == "throughput" else 1
    low, high = sorted(math.exp(sign * bound) for bound in (gain.low, gain.high))
    text = f"in fresh processes: {objective} {format_change(math.exp(sign * gain.estimate), low, high)}"
    if objective == "throughput":
        text += f", with {counted(callers, 'caller')} for each"
    return text
