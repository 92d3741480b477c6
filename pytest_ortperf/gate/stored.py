"""Recording times, and judging against recorded ones.

Noise only ever adds time. So the fastest call is compared, one fast call clears a case, and only a
case that looks slow is watched for long.
"""

import bisect
from collections.abc import Sequence

from pytest_ortperf.config.rules import Rules
from pytest_ortperf.core.metrics import METRICS
from pytest_ortperf.core.results import Comparison, Json, Verdict
from pytest_ortperf.core.units import format_change
from pytest_ortperf.gate import rule
from pytest_ortperf.gate.findings import Finding
from pytest_ortperf.measure.alone import Needs, Run, fastest_ns, run_alone, summarise
from pytest_ortperf.measure.reference import Reference
from pytest_ortperf.measure.sides import OutputFile
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.runtimes.lab import Lab

_RECORDING_RUNS = (6, 12)
_RECORDING_S = 6.0
_WATCH_RUNS = 8
_WATCH_S = 12.0
_PAUSE_S = 0.3
_LEAST_RUNS = 3
_BEYOND_NOISE = 3.0
_SETTLED = 1.03
_CALM = 1.12
_LUCKY_SHARE = 0.1


class Rounds:
    """Runs alone, each in a fresh process."""

    def __init__(self, lab: Lab, subject: Subject, rules: Rules, model_bytes: int, outputs: OutputFile | None) -> None:
        self.lab, self.subject, self.rules = lab, subject, rules
        self._model_bytes, self._outputs = model_bytes, outputs
        self.runs: list[Run] = []
        self._spent_s = 0.0
        self._reference: Reference | None = None
        self._reference_ms: dict[str, list[float]] = {}

    def add(self) -> None:
        self.lab.progress(f"measuring, run {len(self.runs) + 1}")
        needs = Needs(self.rules.watched, self.rules.callers)
        began = self.lab.now()
        self.runs.append(run_alone(self.lab, self.subject, needs, self._outputs, long=not self.runs))
        self._spent_s += self.lab.now() - began

    def time_reference(self, like: Json | None = None) -> Json:
        """The best times so far. `like` is a stored reference, whose shape is then used."""
        if self._reference is None:
            shape = (
                (like["window_ms"], like["working_bytes"])
                if like
                else (summarise(self.runs)["min_ms"], self._model_bytes)
            )
            self._reference = Reference.like(*shape)
        for name, time in self._reference.measure(self.lab, self.subject).items():
            bisect.insort(self._reference_ms.setdefault(name, []), time)
        return {
            "window_ms": self._reference.window_ms,
            "working_bytes": self._reference.working_bytes,
            **{name: times[0] for name, times in self._reference_ms.items()},
        }

    def shifts_since(self, stored: Json) -> tuple[float, float]:
        """How much slower each reference workload is than it was."""
        now = self.time_reference(stored)
        # The shared cache is free only for moments. A long watch meets one that the model's runs can have missed.
        memory = self._reference_ms["memory_ms"]
        return now["compute_ms"] / stored["compute_ms"], memory[int(len(memory) * _LUCKY_SHARE)] / stored["memory_ms"]

    def _is_settled(self) -> bool:
        """Times recorded in a slow spell would hide a later slowdown, so such a spell is waited out a little."""
        best = sorted(fastest_ns(run.times_ns, run.feed_count) for run in self.runs)[:2]
        now = self._reference_ms["compute_ms"][0]
        self.lab.recent_reference_ms.append(now)
        return best[-1] <= best[0] * _SETTLED and now <= min(self.lab.recent_reference_ms) * _CALM

    def complete(self, to_store: bool) -> Json:
        """Measure enough for a record, and return its reference."""
        reference = self.time_reference()
        while to_store and len(self.runs) < _RECORDING_RUNS[0 if self._is_settled() else 1]:
            if self._spent_s > min(_RECORDING_S, self.rules.max_time or _RECORDING_S):
                break
            self.add()
            reference = self.time_reference()
        return reference


def field_of(metric: str, figures: Json) -> str:
    return "device_memory_bytes" if metric == "memory" and "device_memory_bytes" in figures else METRICS[metric].field


def best_of(runs: Sequence[Run], metric: str) -> float | None:
    """The best that any one process showed."""
    values = [figures[name] for run in runs if (name := field_of(metric, figures := summarise([run]))) in figures]
    return max(values, default=None) if METRICS[metric].more_is_better else min(values, default=None)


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


def compare(rounds: Rounds, entry: Json) -> Finding:
    lab, rules, stored_reference = rounds.lab, rounds.rules, entry.get("reference")
    began, slowdown = lab.now(), 1.0
    while True:
        rounds.add()
        comparisons = _ratios(rounds.runs, entry["metrics"], rules)
        ratio, elapsed, count = comparisons["median"].ratio, lab.now() - began, len(rounds.runs)
        worse = {name: item for name, item in comparisons.items() if item.verdict == "regressed"}
        limit = 1 + (comparisons["median"].tolerance or 0)
        if stored_reference and (worse or ratio < 1 / limit):
            shifts = rounds.shifts_since(stored_reference)
            slowdown = max(shifts) if worse else min(shifts)
        if not worse:
            verdict: Verdict = "improved" if ratio < min(1, slowdown) / limit else "ok"
            return Finding(verdict, "stored", rounds.runs, comparisons)
        excused = max(1, slowdown)
        is_plain = count >= _LEAST_RUNS and (ratio > limit * excused * _BEYOND_NOISE or list(worse) == ["memory"])
        is_watched = is_plain or (
            elapsed >= _WATCH_S and count >= (_WATCH_RUNS if elapsed < rule.DEFAULT_MAX_TIME_S else _LEAST_RUNS)
        )
        if is_watched or (rules.max_time and elapsed >= rules.max_time and count >= _LEAST_RUNS):
            break
        if count >= _LEAST_RUNS:
            lab.sleep(_PAUSE_S)
    unexplained = [
        name
        for name, item in worse.items()
        if name == "memory" or max(item.ratio, 1 / item.ratio) / excused > 1 + (item.tolerance or 0)
    ]
    if unexplained and is_watched:
        return Finding("regressed", "stored", rounds.runs, comparisons)
    for name, item in worse.items():
        comparisons[name] = Comparison(item.ratio, None, None, item.tolerance, "inconclusive")
    reason = (
        f"It looks slower, but stored times need {_WATCH_S:g} s to be sure; raise --ort-max-time."
        if unexplained
        else f"It looks slower, but so does the machine: a reference workload is at {format_change(slowdown)}. "
        f"Only a slowdown beyond {format_change(limit * excused)} could have been seen."
    )
    return Finding("inconclusive", "stored", rounds.runs, comparisons, [reason])
