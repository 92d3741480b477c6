"""Timing the reference workloads, which say how fast the machine is just now."""

from dataclasses import dataclass

from pytest_ortperf.domain.evidence import ReferenceReading, Run
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.records import ReferenceTimes
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.subjects import Subject, lease
from pytest_ortperf.system.workers import START_TIMEOUT_S
from pytest_ortperf.worker.messages import TimeReferences

_MOST_CORES = 4
# The least and the most time of one reading. Between these it is as long as the model's call.
_WINDOW_MS = (0.5, 20.0)
# From the size of a core's own cache to that of a shared one.
_WORKING_MEBIBYTES = (1, 32)


@dataclass(frozen=True)
class References:
    """They are shaped like the model, in the length of a call and in memory, so that noise slows them as it does it."""

    window_ms: float
    working_bytes: int

    @classmethod
    def like(cls, call_ms: float, size_bytes: int) -> "References":
        mebibytes = max(_WORKING_MEBIBYTES[0], min(_WORKING_MEBIBYTES[1], size_bytes >> 20))
        return cls(rounded(max(_WINDOW_MS[0], min(_WINDOW_MS[1], call_ms))), mebibytes << 20)

    @classmethod
    def as_stored(cls, stored: ReferenceTimes) -> "References":
        return cls.like(stored.window_ms, stored.working_bytes)

    def time_after(self, machine: Machine, subject: Subject, run: Run) -> ReferenceReading:
        """On the cores that the run has just used, since each core speeds up and slows down by itself."""
        with lease(machine.leases, subject, prefer=run.cores) as cores:
            request = TimeReferences(cores[:_MOST_CORES], int(self.window_ms * 1e6), self.working_bytes)
            times = machine.reference_worker(subject.runtime).ask(request, START_TIMEOUT_S)
        delay = run.contention.delay(Metric.MIN)
        return ReferenceReading(run.fastest_ms, times.compute_ns / 1e6, times.memory_ns / 1e6, delay)
