"""A side is a subject alive in a fresh worker."""

import contextlib
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.errors import DeviceFull, RunError, WorkerError
from pytest_ortperf.domain.results import Json
from pytest_ortperf.environments.availability import loader_cause
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.system.workers import START_TIMEOUT_S, Refusal

_OUT_OF_MEMORY = re.compile(r"out of memory|Failed to allocate memory|ALLOC_FAILED|OutOfMemory", re.IGNORECASE)
_BATCH_NS = 1_500_000
_STILL_IMPROVING = 0.97
_STEADY_BATCHES = 2
_MOST_BATCHES = 50
_SLOW_CALL_NS = 15_000_000
_VERY_SLOW_CALL_NS = 1_500_000_000


@dataclass
class OutputFile:
    """Where a side leaves the outputs of its first calls."""

    path: Path
    most_bytes: int | None = None
    not_finite: list[str] | None = None
    """None until a side has run."""


@dataclass(frozen=True)
class Turn:
    times_ns: list[int]
    cpu_ns: int = 0
    lost_ns: int = 0
    """Time in which the process wanted to run and had no core. It is known only for a single thread."""
    began_ns: int = 0
    ended_ns: int = 0


class Side:
    def __init__(self, lab: Lab, subject: Subject, cores: list[int], attributes: Json | None = None) -> None:
        self.subject = subject
        self.cores = cores
        self.threads: int | None = None
        self.load_ns = 0
        self.first_ns: list[int] = []
        self.call_ns = 0.0
        """A warm call's time, roughly: enough to size turns by."""
        self._spec, environment = subject.session()
        self._spec["attributes"] |= attributes or {}
        with self._blamed():
            # Drivers and other providers' thread pools don't survive a fork.
            self.worker = lab.launcher.start(subject.runtime.python, environment, subject.provider == CPU)

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *exception: object) -> None:
        self.worker.close()

    def load(self, memory: bool = False) -> None:
        subject = self.subject
        with self._blamed():
            self.worker.ask("ready", START_TIMEOUT_S)
            self.worker.send(
                "load",
                spec=self._spec,
                model=str(subject.model),
                feeds=str(subject.feeds),
                cores=self.cores[: subject.cores],
                seed=subject.seed,
                memory=memory,
            )
            try:
                self.load_ns = self.worker.receive(subject.timeout_s, "loading the model")["load_ns"]
            except Refusal as refusal:
                raise WorkerError(
                    f"{subject.runtime.label} can't load the model on {subject.provider.name}: {loader_cause(refusal)}"
                ) from None
        self.threads = self.ask("pin", cores=self.cores[: subject.cores], each=subject.provider == CPU)["threads"]

    def first_calls(self, outputs: OutputFile | None = None) -> None:
        reply = self.ask(
            "first_calls", outputs=outputs and str(outputs.path), most_bytes=outputs and outputs.most_bytes
        )
        self.first_ns = reply["times_ns"]
        self.call_ns = statistics.fmean(self.first_ns)
        if outputs:
            outputs.not_finite = reply["not_finite"]

    @property
    def is_very_slow(self) -> bool:
        """Beside such a call, what a first call costs extra on the CPU is lost in the noise."""
        return self.subject.provider == CPU and self.call_ns > _VERY_SLOW_CALL_NS

    def warm_up(self) -> None:
        """Run until calls stop getting faster."""
        if self.is_very_slow:
            return
        best, steady, first = float(self.first_ns[0]), 0, float(self.first_ns[0])
        several = self.subject.feed_count > 1
        for _ in range(_MOST_BATCHES):
            calls = 1 if several else max(1, min(1000, round(_BATCH_NS / best)))
            typical = statistics.median(self.run(calls).times_ns)
            # A slow call is itself a long batch: one that is no faster shows as much as two short ones.
            steady = 0 if typical < best * _STILL_IMPROVING else steady + 1 + (typical > _SLOW_CALL_NS)
            best = min(best, typical)
            if steady >= _STEADY_BATCHES or (typical > 10 * _SLOW_CALL_NS and typical > first / 2):
                break
        self.call_ns = max(best, statistics.median(self.first_ns[1:])) if several else best

    def start(self, outputs: OutputFile | None = None, memory: bool = False) -> None:
        """Load, try the inputs and warm up."""
        self.load(memory)
        self.first_calls(outputs if outputs and outputs.not_finite is None else None)
        self.warm_up()

    def run(self, calls: int, offset: int = 0, discard: int = 0, stop_ns: int | None = None) -> Turn:
        return Turn(**self.ask("run", calls=calls, offset=offset, discard=discard, stop_ns=stop_ns))

    def ask(self, command: str, **arguments: Any) -> Json:
        with self.running():
            return self.worker.ask(command, self.subject.timeout_s, **arguments)

    def pause(self) -> None:
        """An idle session's threads spin, and would slow whoever runs next."""
        if self.threads != 1:
            self.worker.suspend()

    def resume(self) -> None:
        if self.threads != 1:
            self.worker.resume()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._blamed():
            try:
                yield
            except Refusal as refusal:
                if refusal.is_the_systems:
                    raise WorkerError(f"The worker can't write its files: {refusal}. Make room in TMPDIR.") from None
                raise RunError(f"The model failed on its inputs: {refusal}") from None

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            if self.subject.provider != CPU and _OUT_OF_MEMORY.search(str(error)):
                error = DeviceFull(str(error))
            error.subject = self.subject
            raise error from None
