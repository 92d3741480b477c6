"""How a branch has weakened the gate, in words, and which cases pass only because of that."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.metrics import GATEABLE, Metric
from pytest_ortperf.domain.results import CaseResult, Reading, Report, Weakening
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.report import figures

_MOST_REMOVED_CASES = 10
_MOST_CASES_LET_THROUGH = 5
# A report keeps four digits of a figure.
_ROUNDING = 1e-3


class LetThrough(NamedTuple):
    """A case that passes, and is over the limit that the base had."""

    case: CaseResult
    reading: Reading

    def __str__(self) -> str:
        return f"{figures.title(self.case)} passes only because of this: {figures.row_of(self.reading)}"


def heading(report: Report) -> str:
    is_certain = any(weakening.kind != "not_checked" for weakening in report.weakened)
    return "This branch weakens the gate" if is_certain else "This branch may weaken the gate"


def in_order(report: Report) -> list[Weakening]:
    """Removed cases come last."""
    return sorted(report.weakened, key=lambda weakening: weakening.kind == "removed")


def lines(report: Report, every: bool = False) -> list[str]:
    """Each weakening, and below it, indented, the cases that it lets through. Long lists are cut, unless `every`."""
    weakenings = in_order(report)
    removed = sum(weakening.kind == "removed" for weakening in weakenings)
    left_out = 0 if every else max(0, removed - _MOST_REMOVED_CASES)
    texts = []
    for weakening in weakenings[: len(weakenings) - left_out]:
        cases = let_through(weakening, report)
        shown = cases if every else cases[:_MOST_CASES_LET_THROUGH]
        texts += [describe(weakening), *(f"  {case}" for case in shown)]
        if len(shown) < len(cases):
            texts.append(f"  and {len(cases) - len(shown):,} more")
    if left_out:
        texts.append(f"{left_out:,} more cases are no longer gated; the JSON report lists them")
    return texts


def describe(weakening: Weakening) -> str:
    match weakening.kind:
        case "removed":
            return f"{weakening.what} is no longer gated"
        case "not_checked":
            return f"{weakening.where}: couldn't compare {weakening.what}"
        case _:
            return f"{weakening.where}: {weakening.what} {weakening.before or 'none'} -> {weakening.after or 'none'}"


def let_through(weakening: Weakening, report: Report) -> list[LetThrough]:
    """For a looser tolerance or budget. The other weakenings leave no figure to go by."""
    name, _, kind = weakening.what.rpartition(" ")
    name = name or Metric.MEDIAN
    if weakening.old_limit is None or weakening.new_limit is None or name not in GATEABLE:
        return []
    before = weakening.old_limit
    metric = Metric(name)
    of_its_owner = [case for case in report.cases if case.id.partition("[")[0] == weakening.where]
    readings_over = _over_a_budget if kind == "budget" else _over_a_tolerance
    found = []
    for case in of_its_owner or report.cases:
        with_the_new_limit = [
            reading
            for reading in case.readings
            if reading.metric == metric and math.isclose(reading.limit or 0, weakening.new_limit, rel_tol=_ROUNDING)
        ]
        reading = next(readings_over(before, metric, case, with_the_new_limit), None)
        if reading and not (case.failed or case.accepted or case.report_only):
            found.append(LetThrough(case, reading))
    return found


def _over_a_tolerance(limit: float, metric: Metric, case: CaseResult, readings: list[Reading]) -> Iterator[Reading]:
    """As in a verdict, the whole of its interval must be over."""
    for reading in readings:
        best = (reading.high if metric.more_is_better else reading.low) or reading.ratio
        worsening = metric.worsening(best) if best else reading.after or 0  # a difference of outputs has no ratio
        if case.method is Method.REPLAY and reading.against != Against.BUDGET and worsening > limit:
            yield reading


def _over_a_budget(limit: float, metric: Metric, case: CaseResult, readings: list[Reading]) -> Iterator[Reading]:
    for reading in readings:
        if reading.against == Against.BUDGET and reading.after and metric.worsening(reading.after / limit) > 0:
            yield reading


def ids_let_through(report: Report) -> set[str]:
    return {found.case.id for weakening in report.weakened for found in let_through(weakening, report)}


def verdict_text(case: CaseResult, let_through_ids: set[str]) -> str:
    text = figures.verdict_text(case)
    return f"{text}, by a looser limit" if case.id in let_through_ids else text


def worst_first(report: Report) -> list[CaseResult]:
    """The cases that were let through come right after those that failed or were accepted."""
    ids = ids_let_through(report)

    def rank(case: CaseResult) -> int:
        if case.failed or case.accepted or case.report_only:
            return 0
        return 1 if case.id in ids else 2

    return sorted(figures.worst_first(report.cases), key=rank) if ids else figures.worst_first(report.cases)
