"""Timing the reference workloads, which say how fast the machine is just now."""

from dataclasses import dataclass

from pytest_ortperf.domain.results import Json
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure.subjects import Subject, lease
from pytest_ortperf.system.workers import START_TIMEOUT_S

_MOST_CORES = 4
_WINDOW_MS = (0.5, 20.0)
_WORKING_BYTES = (1 << 20, 32 << 20)


@dataclass(frozen=True)
class Reference:
    """Shaped like the model, in the length of a call and the memory that it walks, to suffer as the model does."""

    window_ms: float
    working_bytes: int

    @classmethod
    def like(cls, call_ms: float, model_bytes: int) -> "Reference":
        megabytes = max(_WORKING_BYTES[0], min(_WORKING_BYTES[1], model_bytes)) >> 20
        return cls(max(_WINDOW_MS[0], min(_WINDOW_MS[1], call_ms)), megabytes << 20)

    def measure(self, lab: Lab, subject: Subject, used_cores: list[int]) -> Json:
        """On the cores that the subject has just used, since each core has its own slow spells."""
        with lease(lab, subject, prefer=used_cores) as cores:
            reply = lab.standing_worker(subject.runtime).ask(
                "reference",
                START_TIMEOUT_S,
                cores=cores[:_MOST_CORES],
                window_ns=int(self.window_ms * 1e6),
                working_bytes=self.working_bytes,
            )
        return {f"{name}_ms": time_ns / 1e6 for name, time_ns in reply.items()}
