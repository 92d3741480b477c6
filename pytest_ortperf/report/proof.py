"""A proved cause, in words."""

from pytest_ortperf.domain.metrics import MEMORIES
from pytest_ortperf.domain.proof import Proof
from pytest_ortperf.domain.text import listed
from pytest_ortperf.domain.units import format_change


def describe_proof(proof: Proof) -> str:
    """As in `app.py:41-46 costs the time: without it, +0.4% [-1.9, +2.8]`."""
    causes = []
    for places in proof.causes:
        share = "" if places[0].share is None else f" ({places[0].share:.0%})"
        causes.append(listed([str(place) for place in places]) + share)

    is_one = len(proof.places) == 1
    what = "memory" if proof.metric in MEMORIES else "time"
    claim = f"{' and '.join(causes)} {'costs' if is_one else 'cost'} the {what}"
    if not proof.is_measured:
        return f"{claim}: nothing else that the test uses has changed"
    return f"{claim}: without {'it' if is_one else 'them'}, {format_change(proof.ratio, proof.low, proof.high)}"
