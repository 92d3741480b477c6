"""The result of a search, in words."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_ortperf.domain.metrics import OF_OUTPUTS, Metric, show_figures
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE
from pytest_ortperf.domain.statistics import Interval
from pytest_ortperf.domain.text import counted, listed
from pytest_ortperf.domain.units import format_bytes, format_change, format_fraction, format_ms
from pytest_ortperf.report.terminal import table_text
from pytest_ortperf.tune.files import Field
from pytest_ortperf.tune.quality import QualityCheck
from pytest_ortperf.tune.results import Entry
from pytest_ortperf.tune.search import Tuning
from pytest_ortperf.tune.space import REFERENCE, Candidate

_TIES_LISTED = 3
_LAYERS_LISTED = 3

# Tables


def table(entries: Sequence[Entry], objective: str, with_files: bool = False) -> str:
    """Of configurations."""
    columns = ["median", "p90", "p95"]
    if objective != "median":
        columns.append(objective)
    rows = [["configuration", *map(_heading, columns), ""]]
    failures = []
    for entry in entries:
        title = _title(entry) if with_files else entry.configuration
        if entry.error:
            failures.append(f"error: {title}: {entry.error.splitlines()[0]}")
        else:
            rows.append([title, *(f"{getattr(entry, name):.4g}" for name in columns), _marks(entry)])
    return "\n".join([table_text(rows, right=range(1, 1 + len(columns))), *failures])


def _heading(figure: str) -> str:
    return f"{figure} {'/s' if figure == 'throughput' else 'ms'}"


def _title(entry: Entry) -> str:
    return " with ".join(filter(None, (entry.label, entry.configuration)))


def _marks(entry: Entry) -> str:
    marks = {
        "best": entry.recommended,
        "tie": entry.tied,
        "defaults": entry.defaults,
        "over the limit": not entry.within_limit,
        "loses too much": entry.quality_fault,
    }
    return ", ".join(name for name, holds in marks.items() if holds)


class Measure(NamedTuple):
    """Of quality: `score`, or a metric of the outputs."""

    name: str
    bound: float | None
    """The lowest score, or the largest difference, that is good enough."""


def measures_of(check: QualityCheck) -> list[Measure]:
    """Those with a limit come first. Without a score, the others are shown too, since one of them may suit better."""
    limits = check.limits
    measures = [Measure(metric.value, limit) for metric, limit in limits.on_outputs.items()]
    score = check.reference.score
    if limits.scorer and score is not None:
        return [Measure("score", score - abs(score) * limits.scorer.limit), *measures]
    return measures + [Measure(metric.value, None) for metric in OF_OUTPUTS if metric not in limits.on_outputs]


def table_of_files(entries: Sequence[Entry], objective: str, measures: Sequence[Measure]) -> str:
    """Each file at its best settings, fastest first. Below it, each file that has no row is given its cause."""
    best = [entry for entry in entries if entry.best_of_model]
    best.sort(key=lambda entry: getattr(entry, objective), reverse=objective == "throughput")
    qualities = zip(*(_column_of(measure, best) for measure in measures), strict=True)

    names = [measure.name for measure in measures]
    rows = [["file", "settings", _heading(objective), "95% range", "size", "memory", *names, ""]]
    for entry, quality in zip(best, qualities, strict=True):
        figure = getattr(entry, objective)
        decimals = max(0, 2 - math.floor(math.log10(figure)))  # for three digits
        times = [f"{figure:.{decimals}f}", f"{entry.low:.{decimals}f} to {entry.high:.{decimals}f}"]
        sizes = [format_bytes(size) if size else "" for size in (entry.size_bytes, entry.memory_bytes)]
        rows.append([entry.label or "", entry.configuration, *times, *sizes, *quality, _standing(entry)])

    causes: dict[str | None, str] = {}
    for entry in entries:
        if entry.error and all(entry.label != row.label for row in best):
            causes.setdefault(entry.label, f"{entry.label}: {entry.error.splitlines()[0]}")
    return "\n".join([table_text(rows, right=range(2, 6 + len(measures))), *causes.values()])


def _column_of(measure: Measure, entries: Sequence[Entry]) -> list[str]:
    if measure.name == "score":
        return show_figures(*(entry.score or 0 for entry in entries))
    amounts = [entry.differences[measure.name] for entry in entries]
    return [_share(amount) if amount < LARGEST_DIFFERENCE else "unlike" for amount in amounts]


def _share(amount: float) -> str:
    """Float32's own rounding would fill a column with zeros."""
    return "<0.001%" if 0 < amount < 1e-5 else format_fraction(amount, digits=3)


def _standing(entry: Entry) -> str:
    marks = {
        "ship": entry.recommended,
        "over the limit": not entry.within_limit,
        "loses too much": entry.quality_fault,
    }
    return ", ".join(name for name, holds in marks.items() if holds)


# Conclusions


def conclusion_lines(tuning: Tuning, objective: str, defaults: str) -> list[str]:
    """`defaults` says what the search started from."""
    lines = _lines_on_an_early_end(tuning)
    pick = tuning.pick
    if pick is None:
        return [*lines, "No configuration ran."]
    lines.append(f"Best: {pick.name}, {_figure(tuning, pick, objective)}.")
    return lines + _lines_on_the_pick(tuning, pick, objective, defaults)


def conclusion_on_files(tuning: Tuning, objective: str, entries: Mapping[Candidate, Entry], field: Field) -> list[str]:
    lines = _lines_on_an_early_end(tuning)
    pick = tuning.pick
    if pick is None:
        return [*lines, "No configuration ran."]
    ranking = tuning.ranking
    reference = field.by_model[REFERENCE].label
    entry = entries[pick]

    lines.append(f"Ship {entry.model}, with {pick.name}: {_figure(tuning, pick, objective)}.")
    if tuning.gain_over_reference and tuning.best_of_files[REFERENCE] != tuning.defaults:
        change = _change(tuning.gain_over_reference, objective, pick.callers)
        lines.append(f"Against {reference} at its best settings, {change}.")
    lines += _lines_on_the_pick(tuning, pick, objective, f"{reference} with onnxruntime's defaults")
    if entry.layers_in_float:
        layers = entry.layers_in_float
        more = [f"{len(layers) - _LAYERS_LISTED} more"] if len(layers) > _LAYERS_LISTED else []
        lines.append(f"It keeps {counted(len(layers), 'layer')} in float: {listed(layers[:_LAYERS_LISTED] + more)}.")

    fastest = min(tuning.best_of_files.values(), key=ranking.cost_ms)
    if entries[fastest].quality_fault:
        lines.append(f"{entries[fastest].label} is faster, and loses too much. {entries[fastest].quality_fault}")
    return [*lines, _how_judged(field)]


def _how_judged(field: Field) -> str:
    limits = field.check.limits
    ways = []
    if limits.scorer:
        ways.append(f"by {limits.scorer.name}, which may fall by {format_fraction(limits.scorer.limit)}")
    if limits.on_outputs:
        named = listed([f"{metric}={format_fraction(limit)}" for metric, limit in limits.on_outputs.items()])
        feeds = counted(len(field.judged), "real feed") if field.has_real_inputs else "generated inputs alone"
        ways.append(f"by {named}, on {feeds}")
    text = f"Quality was judged {', and '.join(ways)}."

    if not limits.scorer and not field.has_real_inputs:
        return f"{text} Those may hide a loss, or show one that real inputs don't have. Give --inputs or --score."
    if not limits.scorer and list(limits.on_outputs) == [Metric.OUTPUTS]:
        return f"{text} For a classifier, try --tolerance argmax=1%; for embeddings, cosine=0.5%; or give --score."
    return text


def measured_lines(tuning: Tuning, objective: str, defaults: str) -> list[str]:
    """For configurations that were only measured again."""
    lines = ["Interrupted."] if tuning.interrupted else []
    for candidate in tuning.ranking.ranked():
        change = tuning.ranking.versus(candidate, tuning.defaults)
        if change and candidate != tuning.defaults:
            lines.append(f"{candidate.title} against {defaults}, {_change(change, objective, candidate.callers)}.")
    return lines


def _lines_on_an_early_end(tuning: Tuning) -> list[str]:
    lines = []
    if tuning.interrupted:
        lines.append("Interrupted: this is the best so far.")
    if tuning.out_of_time:
        lines.append("The time budget ended the search early.")
    return lines


def _figure(tuning: Tuning, candidate: Candidate, objective: str) -> str:
    cost_ms = tuning.ranking.cost_ms(candidate)
    return f"{1000 / cost_ms:,.1f} calls/s" if objective == "throughput" else f"{objective} {format_ms(cost_ms)}"


def _lines_on_the_pick(tuning: Tuning, pick: Candidate, objective: str, defaults: str) -> list[str]:
    ranking = tuning.ranking
    lines = []
    overshoot = ranking.overshoot(pick)
    if overshoot > 1:
        lines.append(f"No configuration met the latency limit; this one is closest, at {overshoot:.2f} times it.")

    gain = tuning.gain
    if gain and tuning.beats_defaults:
        lines.append(f"Against {defaults}, {_change(gain, objective, pick.callers)}.")
    elif pick == tuning.defaults:
        lines.append(f"Nothing beats {defaults}.")
    elif gain and gain.low > 0:
        lines.append(f"It is slower than {defaults}. Against them, {_change(gain, objective, pick.callers)}.")
    elif gain and gain.high >= 0:
        change = _change(gain, objective, pick.callers)
        lines.append(f"It wasn't shown to be faster than {defaults}. Against them, {change}.")
    else:
        lines.append(f"Its gain over {defaults} is not confirmed.")

    if tuning.unconfirmed and tuning.unconfirmed not in ranking.failures:
        lines.append(
            f"{tuning.unconfirmed.title} led the search, but fresh processes didn't confirm that it is better."
        )
    if tuning.current == pick:
        lines.append("The project's settings have it already.")
    elif tuning.current and tuning.gain_over_current:
        change = _change(tuning.gain_over_current, objective, pick.callers)
        lines.append(f"Against the project's settings, {tuning.current.name}, {change}.")
    if tuning.ties:
        names = ", ".join(tie.name if tie.model == pick.model else tie.title for tie in tuning.ties[:_TIES_LISTED])
        more = f" and {len(tuning.ties) - _TIES_LISTED} more" if len(tuning.ties) > _TIES_LISTED else ""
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
