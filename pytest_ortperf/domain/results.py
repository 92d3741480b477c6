"""What a case came to. `CaseResult` is a case of the JSON report, field for field."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

Json = dict[str, Any]
Method = Literal["replay", "stored", "none"]
Verdict = Literal[
    "error",
    "over_budget",
    "regressed",
    "incomparable",
    "inconclusive",
    "new",
    "improved",
    "ok",
    "unchanged",
    "skipped",
]
"""Worst first: reports sort by this order."""


@dataclass(frozen=True)
class Comparison:
    """New over old, for one metric."""

    ratio: float
    low: float | None = None
    high: float | None = None
    tolerance: float | None = None
    verdict: Verdict | None = None
    """None for a metric that is reported and not gated."""


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    id: str
    verdict: Verdict
    method: Method = "none"
    accepted: bool = False
    failed: bool = False
    provider: str
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    latency_ms: dict[str, float | None] | None = None
    message: str = ""
    notes: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    model: str | None = None
    threads: str = "default"
    thread_count: int | None = None
    axes: dict[str, str] = field(default_factory=dict)
    runtime: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    comparisons: dict[str, Json] = field(default_factory=dict)
    distribution_ms: dict[str, list[float]] = field(default_factory=dict)
    explanation: Json | None = None
    command: str | None = None
    worker: str | None = None
    baseline: str | None = None
    record: Json | None = None

    def to_json(self) -> Json:
        return {item.name: getattr(self, item.name) for item in fields(CaseResult)}
