"""What measuring found, whichever method did it."""

from dataclasses import dataclass, field

from pytest_ortperf.domain.results import Comparison, Json, Method, Verdict
from pytest_ortperf.measure.alone import Run


@dataclass
class Finding:
    verdict: Verdict
    method: Method
    runs: list[Run]
    """The new side, alone."""
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    """Why the verdict is what it is, where the comparisons don't show it; the weightiest first."""
    notes: list[str] = field(default_factory=list)
    reference: Json | None = None
    turn_times_ns: dict[str, list[int]] = field(default_factory=dict)
    """Both sides' calls while they took turns."""
    placement: Json | None = None
    figures: dict[str, float] = field(default_factory=dict)
    """Metrics that don't come from the runs."""
    different_work: bool = False
