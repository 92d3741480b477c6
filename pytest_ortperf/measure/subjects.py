"""A subject is one thing to time: a model and its feed, on one runtime, configured one way."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortperf.config.providers import CPU, TENSORRT, Provider
from pytest_ortperf.domain.results import Json
from pytest_ortperf.environments import sessions
from pytest_ortperf.environments.builds import Runtime, worker_environment
from pytest_ortperf.environments.gpus import Gpu
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.system import host


@dataclass(frozen=True, kw_only=True, eq=False)
class Subject:
    runtime: Runtime
    model: Path
    feeds: Path
    feed_count: int = 1
    provider: Provider = CPU
    threads: int | None = 1
    """None leaves the choice to onnxruntime."""
    options: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str | None] = field(default_factory=dict)
    seed: int = 0
    timeout_s: float = 600.0
    digests: str = ""
    """Of the model and the feed, to key a compiled engine."""
    gpu: Gpu | None = None

    @property
    def cores(self) -> int:
        if self.threads is None or self.options.get("execution_mode") == "parallel":
            return host.usable_cores()
        return self.threads

    @functools.cached_property
    def engine_folders(self) -> tuple[Path, Path] | None:
        if self.provider != TENSORRT:
            return None
        shared = [
            self.runtime.label,
            self.runtime.facts["libraries"],
            self.gpu and (self.gpu.name, self.gpu.driver),
        ]
        return sessions.engine_folders(*self._uncached_session(), self.digests, shared)

    def session(self) -> tuple[Json, dict[str, str]]:
        """The session's description, and the environment of the process that builds it."""
        if self.engine_folders is None:
            return self._uncached_session()
        for folder in self.engine_folders:
            folder.mkdir(parents=True, exist_ok=True)
        return sessions.with_engine_cache(*self._uncached_session(), *self.engine_folders)

    def _uncached_session(self) -> tuple[Json, dict[str, str]]:
        spec = sessions.session_spec(self.runtime, self.provider, self.options, self.threads)
        return spec, worker_environment(self.runtime.python, self.env)


def thread_count(written: str) -> int | None:
    return None if written == "default" else host.usable_cores() if written == "max" else int(written)


def gpu_for(lab: Lab, provider: Provider, options: Mapping[str, str], env: Mapping[str, str | None]) -> Gpu | None:
    if provider.vendor != "nvidia" and provider.device == "cpu":
        return None
    visible = lab.gpus.visible(worker_environment("", env))
    index = sessions.device_id(provider, options)
    return visible[index] if index < len(visible) else None


def lease(
    lab: Lab, *subjects: Subject, callers: int = 1, prefer: Sequence[int] = ()
) -> AbstractContextManager[list[int]]:
    """The cores, and the device, that these subjects take turns on."""
    cores = min(host.usable_cores(), callers * max(subject.cores for subject in subjects))
    device = next(
        (
            subject.gpu.uuid
            if subject.gpu
            else f"{subject.provider.name}-{sessions.device_id(subject.provider, subject.options)}"
            for subject in subjects
            if subject.provider != CPU
        ),
        None,
    )
    return lab.leases.hold(cores, device.replace("/", "-") if device else None, prefer)
