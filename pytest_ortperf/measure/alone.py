"""A side running by itself: the source of every absolute figure that is reported, stored or budgeted."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pytest_ortperf.domain.metrics import CALLS_TO_GATE, CALLS_TO_REPORT, TAILS
from pytest_ortperf.environments.gpus import Reading
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure.sides import OutputFile, Side
from pytest_ortperf.measure.subjects import Subject, lease
from pytest_ortperf.system import host

RUN_NS = 100_000_000
_FURTHER_RUN_NS = 60_000_000
_GPU_RUN_NS = 500_000_000  # NVML averages its load over about this long
_SETTLE_NS = 10_000_000
_SERVE_NS = 100_000_000
_LONGEST_FOR_A_TAIL_NS = {"p90": 8e8, "p95": 4e8, "p99": 2e8}
_MOST_CALLS = 20_000


@dataclass(frozen=True)
class Needs:
    """What is measured beyond the usual, because it is gated."""

    metrics: Collection[str] = ()
    callers: int | None = None

    @property
    def least_calls(self) -> int:
        return max((calls for name, calls in CALLS_TO_GATE.items() if name in self.metrics), default=0)

    def caller_count(self, subject: Subject) -> int:
        if "throughput" not in self.metrics:
            return 1
        return self.callers or max(2, host.usable_cores() // subject.cores)


@dataclass(frozen=True)
class Run:
    """One process's run."""

    times_ns: list[int]
    feed_count: int
    threads: int | None
    cores: list[int]
    figures: dict[str, float]
    notes: list[str] = field(default_factory=list)


def run_alone(lab: Lab, subject: Subject, needs: Needs, outputs: OutputFile | None = None, long: bool = True) -> Run:
    with lease(lab, subject, callers=needs.caller_count(subject)) as cores:
        before = lab.gpus.read(subject.gpu) if subject.gpu else None
        with Side(lab, subject, cores) as side:
            side.start(outputs, memory=True)
            return finish_alone(lab, side, needs, long, before)


def finish_alone(lab: Lab, side: Side, needs: Needs, long: bool = True, idle_gpu: Reading | None = None) -> Run:
    """With `long`, a model gets enough calls for the percentiles, if that is cheap."""
    subject, feeds = side.subject, side.subject.feed_count
    figures = {"load_ms": side.load_ns / 1e6}
    if side.first_ns:
        figures["first_run_ms"] = side.first_ns[0] / 1e6
    if side.is_very_slow and side.first_ns and not needs.least_calls:
        times = side.first_ns
    else:
        run_ns = _GPU_RUN_NS if subject.gpu else RUN_NS if long else _FURTHER_RUN_NS
        calls = max(needs.least_calls, round(run_ns / side.call_ns))
        calls = max(calls, 3 if side.call_ns < 3 * RUN_NS else 1)
        for name, longest_ns in _LONGEST_FOR_A_TAIL_NS.items() if long else ():
            if side.call_ns * CALLS_TO_REPORT[name] < longest_ns:
                calls = max(calls, CALLS_TO_REPORT[name])
        turn = side.run(feeds * math.ceil(min(calls, _MOST_CALLS) / feeds), discard=int(_SETTLE_NS / side.call_ns))
        times = turn.times_ns
        figures["cpu_percent"] = 100 * turn.cpu_ns / max(1, turn.ended_ns - turn.began_ns)
    notes = _read_gpu(lab, side, idle_gpu, figures) if subject.gpu else []
    if (memory := side.ask("memory")["bytes"]) is not None:
        figures["memory_bytes"] = max(1, memory)
    if "throughput" in needs.metrics:
        figures["throughput_per_s"] = serve(side, needs.caller_count(subject))[0]
    return Run(times, feeds, side.threads, side.cores, figures, notes)


def serve(side: Side, callers: int) -> tuple[float, list[int]]:
    """Calls a second from concurrent callers, and how long each of those calls took."""
    reply = side.ask("serve", callers=callers, duration_ns=max(_SERVE_NS, int(3 * side.call_ns)), cores=side.cores)
    return reply["per_s"], reply["times_ns"]


def _read_gpu(lab: Lab, side: Side, idle: Reading | None, figures: dict[str, float]) -> list[str]:
    """Read once the calls are over, so that reading doesn't disturb them."""
    assert side.subject.gpu is not None
    reading = lab.gpus.read(side.subject.gpu)
    if reading.load_percent is not None:
        figures["gpu_percent"] = reading.load_percent
    processes = reading.process_bytes or {}
    if own := processes.get(side.worker.pid):
        figures["device_memory_bytes"] = own
    elif idle and idle.used_bytes is not None and (reading.used_bytes or 0) > idle.used_bytes:
        # In a container, NVML's process ids aren't ours.
        figures["device_memory_bytes"] = (reading.used_bytes or 0) - idle.used_bytes
    notes = [f"The GPU was throttled by {' and '.join(reading.throttles)}."] if reading.throttles else []
    return notes + (["Another process was using the GPU."] if len(processes) > 1 else [])


def quantile(ordered: Sequence[float], share: float) -> float:
    position = share * (len(ordered) - 1)
    below = int(position)
    return ordered[below] + (ordered[min(below + 1, len(ordered) - 1)] - ordered[below]) * (position - below)


def fastest_ns(times_ns: Sequence[int], feed_count: int) -> float:
    """The fastest call; with several feeds, the mean of each one's fastest."""
    return statistics.fmean(min(times_ns[index::feed_count]) for index in range(feed_count))


def summarise(runs: Sequence[Run]) -> dict[str, float]:
    """Every metric that these runs support, by its field name."""
    pooled = [time for run in runs for time in run.times_ns]
    ordered = sorted(pooled)
    figures = {
        "min_ms": fastest_ns(pooled, runs[0].feed_count) / 1e6,
        "median_ms": quantile(ordered, 0.5) / 1e6,
        "mean_ms": statistics.fmean(ordered) / 1e6,
        "calls": float(len(ordered)),
    }
    for name, share in TAILS.items():
        if len(ordered) >= CALLS_TO_REPORT[name]:
            figures[f"{name}_ms"] = quantile(ordered, share) / 1e6
    for name in {name for run in runs for name in run.figures}:
        figures[name] = statistics.median(run.figures[name] for run in runs if name in run.figures)
    return figures
