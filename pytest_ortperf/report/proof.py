"""A proved cause, in words."""

from pytest_ortperf.domain.metrics import MEMORIES, OF_OUTPUTS, Metric
from pytest_ortperf.domain.proof import Proof
from pytest_ortperf.domain.text import counted, listed
from pytest_ortperf.domain.units import format_change, format_fraction, rounded
from pytest_ortperf.report.figures import label_of, verb_of


def describe_proof(proof: Proof) -> str:
    """As in `app.py:41-46 costs the time: without it, +0.4% [-1.9, +2.8]`."""
    causes = []
    for places in proof.causes:
        share = "" if places[0].share is None else f" ({places[0].share:.0%})"
        causes.append(listed([str(place) for place in places]) + share)

    is_one = len(proof.places) == 1
    claim = f"{' and '.join(causes)} {_what_they_do(proof, is_one)}"
    if not proof.is_measured:
        return f"{claim}: nothing else that the test uses has changed"
    is_of_the_latency = proof.metric == Metric.MEDIAN
    left = format_change(proof.ratio, proof.low, proof.high) if is_of_the_latency else what_is_left(proof)
    return f"{claim}: without {'it' if is_one else 'them'}, {left}"


def _what_they_do(proof: Proof, is_one: bool) -> str:
    metric = Metric(proof.metric)
    if metric.is_timed or metric in MEMORIES:
        return f"{'costs' if is_one else 'cost'} the {'time' if metric.is_timed else 'memory'}"
    return "is the cause" if is_one else "are the cause"


def what_is_left(proof: Proof) -> str:
    """Of the regression, once those lines are undone. It is against the old version."""
    if proof.metric == Metric.PLACEMENT:
        return counted(round(proof.ratio - 1), "session") + " moved to the CPU"
    if proof.metric in OF_OUTPUTS:
        return f"{proof.metric} {verb_of(Metric(proof.metric))} by {format_fraction(rounded(proof.ratio - 1))}"
    return f"{proof.tracked or label_of(proof.metric)} is {format_change(proof.ratio, proof.low, proof.high)}"
