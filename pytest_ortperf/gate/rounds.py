"""A case's runs alone, beside the reference workloads: what is recorded, and what stored times are compared with."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.metrics import METRICS
from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure.alone import Needs, Run, fastest_ns, run_alone, summarise
from pytest_ortperf.measure.reference import Reference
from pytest_ortperf.measure.sides import OutputFile
from pytest_ortperf.measure.subjects import Subject

_RECORDING_RUNS = (6, 12)
_RECORDING_S = 6.0
_RUNS_FOR_TYPICAL = 3
_SETTLED = 1.03
_CALM = 1.12
_LUCKY_SHARE = 0.1


class Typical(NamedTuple):
    """How much slower the typical run is: by the clock, and relative to the kinder and the harsher reference."""

    by_clock: float
    at_least: float
    at_most: float


class Rounds:
    """Runs alone, each in a fresh process."""

    def __init__(self, lab: Lab, subject: Subject, rules: Rules, model_bytes: int, outputs: OutputFile | None) -> None:
        self.lab, self.subject, self.rules = lab, subject, rules
        self._model_bytes, self._outputs = model_bytes, outputs
        self.runs: list[Run] = []
        self._spent_s = 0.0
        self._reference: Reference | None = None
        self._readings: list[dict[str, float]] = []
        """A run's fastest call, and the reference workloads' times just after it."""
        self._last_read: Run | None = None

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
        # A run that was read twice would count double in the typical run.
        if (run := self.runs[-1]) is not self._last_read:
            times = self._reference.measure(self.lab, self.subject, run.cores)
            self._readings.append({"min_ms": fastest_ns(run.times_ns, run.feed_count) / 1e6, **times})
            self._last_read = run
        return {
            "window_ms": self._reference.window_ms,
            "working_bytes": self._reference.working_bytes,
            **{name: self._ordered(name)[0] for name in ("compute_ms", "memory_ms")},
        }

    def _ordered(self, name: str) -> list[float]:
        return sorted(reading[name] for reading in self._readings)

    def shifts_since(self, stored: Json) -> tuple[float, float]:
        """How much slower each reference workload is than it was."""
        now = self.time_reference(stored)
        # The shared cache is free only for moments. A long watch meets one that the model's runs can have missed.
        memory = self._ordered("memory_ms")
        return now["compute_ms"] / stored["compute_ms"], memory[int(len(memory) * _LUCKY_SHARE)] / stored["memory_ms"]

    def typical_since(self, stored: dict[str, float]) -> Typical:
        def by_references(readings: list[dict[str, float]]) -> list[float]:
            return [value / stored[name] for name, value in _typical(readings).items() if name != "min_ms"]

        least, most = sorted(by_references(self._readings))
        # A slow spell that the references can't feel may have lasted for most of the runs, and now be over.
        lately = max(min(by_references([reading])) for reading in self._readings[-_RUNS_FOR_TYPICAL:])
        return Typical(_typical(self._readings)["min_ms"] / stored["min_ms"], min(least, lately), most)

    def _is_settled(self) -> bool:
        """Times recorded in a slow spell would hide a later slowdown, so such a spell is waited out a little."""
        best = sorted(fastest_ns(run.times_ns, run.feed_count) for run in self.runs)[:2]
        now = self._ordered("compute_ms")[0]
        recent = self.lab.recent_reference_ms[self.subject.cores]
        recent.append(now)
        return best[-1] <= best[0] * _SETTLED and now <= min(recent) * _CALM

    def complete(self, to_store: bool) -> Json:
        """Measure enough for a record, and return its reference."""
        reference = self.time_reference()
        while to_store and len(self.runs) < _RECORDING_RUNS[0 if self._is_settled() else 1]:
            if self._spent_s > min(_RECORDING_S, self.rules.max_time or _RECORDING_S):
                break
            self.add()
            reference = self.time_reference()
        reference = {name: value if isinstance(value, int) else rounded(value) for name, value in reference.items()}
        # The references run on the CPU, so they can't tell how fast another device should have become.
        if len(self._readings) >= _RUNS_FOR_TYPICAL and self.subject.provider.device == "cpu":
            reference["typical"] = {name: rounded(value) for name, value in _typical(self._readings).items()}
        return reference


def _typical(readings: list[dict[str, float]]) -> dict[str, float]:
    return {
        "min_ms": statistics.median(one["min_ms"] for one in readings),
        "over_compute": statistics.median(one["min_ms"] / one["compute_ms"] for one in readings),
        "over_memory": statistics.median(one["min_ms"] / one["memory_ms"] for one in readings),
    }


def field_of(metric: str, figures: Json) -> str:
    return "device_memory_bytes" if metric == "memory" and "device_memory_bytes" in figures else METRICS[metric].field


def best_of(runs: Sequence[Run], metric: str) -> float | None:
    """The best that any one process showed."""
    values = [figures[name] for run in runs if (name := field_of(metric, figures := summarise([run]))) in figures]
    return max(values, default=None) if METRICS[metric].more_is_better else min(values, default=None)
