"""Judging against recorded times.

Noise only ever adds time. So the fastest call is compared, and only a case that looks slow is watched for
long. Times recorded in a slow spell would hide a slowdown from that, so the typical run is compared too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.metrics import METRICS
from pytest_ortperf.domain.results import Comparison, Json, Verdict
from pytest_ortperf.domain.units import format_change
from pytest_ortperf.gate import rule
from pytest_ortperf.gate.findings import Finding
from pytest_ortperf.gate.rounds import Rounds, Typical, best_of, field_of
from pytest_ortperf.measure.alone import Run, summarise

_WATCH_RUNS = 8
_WATCH_S = 12.0
_PAUSE_S = 0.3
_LEAST_RUNS = 3
_BEYOND_NOISE = 3.0
_UNKNOWN = Typical(1.0, 1.0, math.inf)


def _ratios(runs: Sequence[Run], stored: Json, rules: Rules) -> dict[str, Comparison]:
    found = {}
    for name, tolerance in rules.tolerances.items():
        if name == "median":
            ratio = summarise(runs)["min_ms"] / stored["min_ms"]
        elif name in ("mean", "size", "outputs") or (best := best_of(runs, name)) is None:
            continue
        elif (field := field_of(name, stored)) in stored:
            ratio = best / stored[field]
        else:
            continue
        if name != "memory":
            tolerance = max(tolerance, rules.stored_tolerance)
        is_worse = ratio < 1 - tolerance if METRICS[name].more_is_better else ratio > 1 + tolerance
        if name == "memory" and best and best - best / ratio < 2e6:
            is_worse = False  # the allocator's own variation
        found[name] = Comparison(ratio, None, None, tolerance, "regressed" if is_worse else "ok")
    return found


@dataclass(frozen=True)
class _Look:
    """What the runs so far show."""

    comparisons: dict[str, Comparison]
    shifts: tuple[float, ...]
    typical: Typical

    @classmethod
    def after_another_run(cls, rounds: Rounds, entry: Json) -> "_Look":
        rounds.add()
        reference = entry.get("reference", {})
        shifts = rounds.shifts_since(reference) if reference else (1.0,)
        typical = rounds.typical_since(reference["typical"]) if "typical" in reference else _UNKNOWN
        return cls(_ratios(rounds.runs, entry["metrics"], rounds.rules), shifts, typical)

    @property
    def ratio(self) -> float:
        return self.comparisons["median"].ratio

    @property
    def limit(self) -> float:
        return 1 + (self.comparisons["median"].tolerance or 0)

    @property
    def excused(self) -> float:
        return max(1, *self.shifts)

    @property
    def worse(self) -> dict[str, Comparison]:
        return {name: item for name, item in self.comparisons.items() if item.verdict == "regressed"}


def compare(rounds: Rounds, entry: Json) -> Finding:
    lab, rules, began = rounds.lab, rounds.rules, rounds.lab.now()
    while True:
        look = _Look.after_another_run(rounds, entry)
        if not look.worse and look.typical.at_least <= look.limit:
            verdict: Verdict = "improved" if look.ratio < min(1, *look.shifts) / look.limit else "ok"
            return Finding(verdict, "stored", rounds.runs, look.comparisons)
        elapsed, count = lab.now() - began, len(rounds.runs)
        if count >= _LEAST_RUNS and list(look.worse) == ["median"] and look.typical.at_most <= look.limit:
            return _in_step_with_the_machine(look, rounds.runs)
        is_plain = look.ratio > look.limit * look.excused * _BEYOND_NOISE or list(look.worse) == ["memory"]
        is_watched = (is_plain and count >= _LEAST_RUNS) or (
            elapsed >= _WATCH_S and count >= (_WATCH_RUNS if elapsed < rule.DEFAULT_MAX_TIME_S else _LEAST_RUNS)
        )
        if is_watched or (rules.max_time and elapsed >= rules.max_time and count >= _LEAST_RUNS):
            return _judge_slow(look, rounds.runs, is_watched)
        if count >= _LEAST_RUNS:
            lab.sleep(_PAUSE_S)


def _in_step_with_the_machine(look: _Look, runs: list[Run]) -> Finding:
    median = replace(look.comparisons["median"], ratio=look.typical.at_most, verdict="ok")
    finding = Finding("ok", "stored", runs, look.comparisons | {"median": median})
    finding.notes.append("The machine is slower than when the times were recorded; the change shown allows for that.")
    return finding


def _judge_slow(look: _Look, runs: list[Run], is_watched: bool) -> Finding:
    comparisons, typical = dict(look.comparisons), min(look.typical.by_clock, look.typical.at_least)
    unexplained = [
        name
        for name, item in look.worse.items()
        if name == "memory" or max(item.ratio, 1 / item.ratio) / look.excused > 1 + (item.tolerance or 0)
    ]
    if typical > look.limit and "median" not in unexplained:
        comparisons["median"] = replace(comparisons["median"], ratio=typical, verdict="regressed")
        unexplained.append("median")
    if unexplained and is_watched:
        return Finding("regressed", "stored", runs, comparisons)
    for name in [*look.worse, *unexplained] or ["median"]:
        comparisons[name] = replace(comparisons[name], verdict="inconclusive")
    if unexplained:
        reason = f"It looks slower, but stored times need {_WATCH_S:g} s to be sure; raise --ort-max-time."
    elif look.worse:
        reason = (
            f"It looks slower, but so does the machine: a reference workload is at {format_change(look.excused)}. "
            f"Only a slowdown beyond {format_change(look.limit * look.excused)} could have been seen."
        )
    else:
        reason = (
            "The machine is faster than when the times were recorded, and the model hasn't gained as much, which "
            f"could hide a slowdown of {format_change(look.typical.at_least)}. Record it again on a quiet machine."
        )
    return Finding("inconclusive", "stored", runs, comparisons, [reason])
