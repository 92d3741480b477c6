"""From a case's limits to its checks."""

from collections.abc import Collection, Sequence

from pytest_ortperf.config.providers import Provider
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.checks import Against, Check
from pytest_ortperf.domain.metrics import MEMORIES, OF_PARTS, Metric


def list_checks(
    rules: Rules,
    provider: Provider,
    comparisons: Sequence[Against] = (Against.OLD_SIDE,),
    chooses_providers: bool = False,
    metrics_of_parts: Collection[Metric] = (),
) -> list[Check]:
    """A check for every limit of the case, and for every default. Relative ones are made for each comparison."""
    relative = dict(rules.tolerances)
    for metric in OF_PARTS:
        if metric in metrics_of_parts:
            relative.setdefault(metric, rules.tolerance_like_latency(metric))
    # A limit on the outputs means the same whether it is given as a tolerance or as a budget.
    if outputs := [limits[Metric.OUTPUTS] for limits in (rules.tolerance, rules.budget) if Metric.OUTPUTS in limits]:
        relative[Metric.OUTPUTS] = min(outputs)
    if (provider.is_accelerator or chooses_providers) and rules.placement:
        relative[Metric.PLACEMENT] = 0
    asked = {*rules.tolerance, *rules.budget.keys() & {Metric.OUTPUTS}}
    found = [
        Check(
            metric,
            against,
            limit if against is not Against.STORED_TIMES else _for_stored_times(metric, limit, rules),
            is_default=metric not in asked,
        )
        for against in comparisons
        for metric, limit in relative.items()
    ]
    if outputs and provider.is_accelerator:
        found.append(Check(Metric.OUTPUTS, Against.CPU, min(outputs)))
    return found + [
        Check(metric, Against.BUDGET, limit) for metric, limit in rules.budget.items() if metric is not Metric.OUTPUTS
    ]


def _for_stored_times(metric: Metric, limit: float, rules: Rules) -> float:
    """Times taken on another day are coarser than a replay. What isn't a time keeps its limit."""
    is_a_time = metric not in (*MEMORIES, Metric.SIZE, Metric.OUTPUTS, Metric.PLACEMENT)
    return max(limit, rules.stored_tolerance) if is_a_time else limit
