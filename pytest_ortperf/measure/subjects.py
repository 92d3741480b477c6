"""A subject is one thing to time, configured one way. Each kind of target has a kind of subject."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from pytest_ortperf.config.options import rate_of
from pytest_ortperf.config.providers import CPU, Provider
from pytest_ortperf.domain.evidence import Rate
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.records import Placement
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.gpus import Gpu
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.providers import lock_name
from pytest_ortperf.system import host
from pytest_ortperf.system.leases import Leases
from pytest_ortperf.system.workers import START_TIMEOUT_S, Launcher, Worker
from pytest_ortperf.worker.messages import Ready, Switch


class Inspection(NamedTuple):
    placement: Placement
    build_ms: float
    """The time to the first result, which is when providers compile."""


class Part(NamedTuple):
    """Calls that are timed apart from the usual ones: a prompt, the steps after it, or another branch."""

    label: str
    metric: Metric
    request: Switch
    calls: int = 1
    """So many calls differ from each other."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Subject(ABC):
    only_computes: ClassVar[bool] = True
    """Its calls never wait and all do the same. So one may be suspended midway, and the first is like the others."""
    starts_slowly: ClassVar[bool] = False
    """Starting a process costs far more than timing it, so each one is used for longer."""

    runtime: Runtime
    feed_count: int = 1
    """How many different calls it cycles through."""
    least_calls: int = 1
    """Fewer would miss some of its work."""
    labels: Sequence[str] = ()
    """One for each of those. Calls with the same label are judged together. Empty if there is one kind."""
    parts: Sequence[Part] = ()
    provider: Provider = CPU
    threads: int | None = 1
    """None leaves the choice to onnxruntime."""
    options: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str | None] = field(default_factory=dict)
    timeout_s: float = 600.0
    clash_after_s: float = math.inf
    """Beside another side, a step that takes this long is taken to be waiting for it."""
    time_left_s: Callable[[], float] = lambda: math.inf
    """Its processes are stopped when none is left."""
    loads_beside_another: bool = False
    """Nothing that it does as it loads can get in another side's way."""
    gpu: Gpu | None = None
    opposite: "Subject | None" = None
    """For an old side, the form of today's side that it must be compared with, if that isn't the usual one."""

    @property
    def cores(self) -> int:
        if self.threads is None or self.options.get("execution_mode") == "parallel":
            return host.usable_cores()
        return self.threads

    @property
    def rate(self) -> Rate | None:
        return rate_of(self.options)

    @property
    def may_clash(self) -> bool:
        """Two of its processes may get in each other's way, over a port or a file. They then run one by one."""
        return False

    @property
    def is_shared(self) -> bool:
        """Other tests run in its process too."""
        return False

    @property
    def metrics_of_parts(self) -> set[Metric]:
        return {part.metric for part in self.parts} | ({Metric.FEED} if self.labels else set())

    @abstractmethod
    def start(self, launcher: Launcher, seed: int) -> Worker:
        """A fresh process that can load it. Both sides of a pair get the same `seed`."""

    def await_imports(self, worker: Worker) -> None:
        worker.ask(Ready(), START_TIMEOUT_S)

    def begin_to_load(self, worker: Worker, memory: bool) -> None:  # noqa: B027 (a model loads in one step)
        """It comes before `load`, and doesn't wait."""

    @abstractmethod
    def load(self, worker: Worker, cores: list[int], memory: bool) -> int:
        """Make that process ready for calls, and return the nanoseconds that this took."""

    def end(self, worker: Worker) -> None:
        """After the last call. Raises if what the process has done turns out not to count."""
        worker.close()

    def release(self, worker: Worker) -> None:
        """The process is no longer needed, whether or not its calls went well."""
        worker.close()

    def inspect(self, machine: Machine) -> Inspection | None:
        """Find where its nodes run, if that takes a process of its own. Raises if its provider got none."""
        return None

    @property
    def placement_seen(self) -> Placement | None:
        """Where it ran, if its processes have shown that by themselves."""
        return None

    @property
    def size_seen(self) -> int | None:
        """The bytes of the models that its processes were seen to load."""
        return None

    @property
    def work_seen(self) -> Mapping[str, int]:
        """What the first call of its last process did with models. Each count goes by its name in a note."""
        return {}

    @property
    def reported(self) -> Mapping[str, object]:
        """What its last process put in `benchmark.extra_info`."""
        return {}

    def discard_build(self) -> bool:
        """Forget what the provider has compiled for it. Returns whether another build could run faster."""
        return False

    def tuned(self, runtime: Runtime, provider: Provider, threads: int | None, options: Mapping[str, str]) -> Self:
        """As one of the tuner's candidates. `options` go on top of its own."""
        return replace(self, runtime=runtime, provider=provider, threads=threads, options={**self.options, **options})

    def profiled(self, prefix: Path, for_times: bool) -> Self:
        """With onnxruntime's profiler writing to a file whose name starts so. Code has its own way to be traced."""
        raise NotImplementedError

    def reseeded(self) -> Self:
        """With other random numbers inside it, and the same inputs."""
        return self

    def on_cpu(self) -> Self:
        return replace(self, provider=CPU, gpu=None, options={**self.options, "io_binding": "false"})


def thread_count(written: str) -> int | None:
    return None if written == "default" else host.usable_cores() if written == "max" else int(written)


def lease(
    leases: Leases, *subjects: Subject, callers: int = 1, prefer: Sequence[int] = ()
) -> AbstractContextManager[list[int]]:
    """The cores, and the device, that these subjects take turns on."""
    wanted = host.usable_cores() if any(one.rate for one in subjects) else callers * max(one.cores for one in subjects)
    cores = min(host.usable_cores(), wanted)
    device = next(
        (lock_name(one.provider, one.options, one.gpu) for one in subjects if one.gpu or one.provider.is_accelerator),
        None,
    )
    return leases.hold(cores, device, prefer)
