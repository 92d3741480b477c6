"""A subject is one thing to time, configured one way. Each kind of target has a kind of subject."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from pytest_ortperf.config.options import rate_of
from pytest_ortperf.config.providers import CPU, Provider
from pytest_ortperf.domain.errors import DeviceFull, WorkerError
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
from pytest_ortperf.worker.messages import FirstResults, Ready, Switch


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


class Pace(NamedTuple):
    """How long a turn is, and how many rounds of turns a pair takes at most."""

    turn_ns: int
    least_calls: int
    rounds: int
    rounds_far_apart: int = 1
    """The most rounds when one side is several times slower than the other."""

    def calls(self, call_ns: float) -> int:
        # The longer a call, the less of it goes to refilling caches.
        if call_ns < 6e6:
            enough = 4
        elif call_ns < 12e6:
            enough = 3
        elif call_ns < 40e6:
            enough = 2
        else:
            enough = 1
        return max(min(self.least_calls, enough), round(self.turn_ns / call_ns))


SHORT_TURNS = Pace(3_000_000, 2, 10)
"""A shared core changes speed within milliseconds, so the shortest turns give the steadiest ratio."""
LONG_TURNS = Pace(12_000_000, 4, 6)
"""Caches and devices recover from the other side, so that the times mean something by themselves."""
MANY_TURNS = Pace(3_000_000, 2, 16, rounds_far_apart=8)
"""Short turns, for processes that are so slow to start that a noisy pair is costly to repeat."""


class Steadiness(Enum):
    """What a pair's processes run, as far as that decides how much two processes of the same cost differ."""

    SMALL_MODEL = auto()
    CODE = auto()
    MODEL_IN_THE_SHARED_CACHE = auto()
    OTHER_MODEL = auto()
    """It is too large for the processor's cache, or runs on an accelerator."""
    WITHOUT_TURNS = auto()
    ONE_CALL = auto()
    """A test that asks for one call in each process."""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How a kind of subject is best timed. Each target states its own, so that measuring needn't know the kinds."""

    pace: Pace
    takes_turns_until_precise: bool
    """Whether a noisy pair goes on with more turns. That pays where another pair would be slow to start."""
    may_suspend_a_call: bool
    """If so, two sides take turns within a long call."""
    ends_before_it_counts: bool
    """Whether a pair's processes must end well before its scores count. If not, the last pair also runs alone."""
    no_warm_up_from_ns: float
    """From this length on, a first call is as good as any other."""
    warm_from_ns: float
    warm_from_share: float
    """A call ends the warm-up if it takes longer than that time, and longer than this share of the first call."""
    far_slower: float | None
    """Calls that take so many times as long as planned are cut short. None where their cost can't change."""
    one_call: Steadiness
    """Of a process that ran by itself, and had time for a single call."""
    recording_runs: int
    """Stored times are the best of so many processes, since one alone may be a slow one."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Subject(ABC):
    """One thing to time, and all that is needed to start a process of it.

    Measuring drives each process through `start`, `await_imports`, `begin_to_load` and `load`. It then asks for calls
    with the requests in worker/messages.py, and finishes with `end` and `release`.
    """

    timing: ClassVar[Timing]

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
    def runs_on_a_device(self) -> bool:
        """OpenVINO runs on whatever it is told to."""
        is_told_to = self.provider.name == "openvino" and self.options.get("openvino.device_type", "CPU") != "CPU"
        return self.provider.runs_on_a_device or is_told_to

    @property
    def rate(self) -> Rate | None:
        return rate_of(self.options)

    @property
    def states(self) -> Collection[str]:
        """The outputs that only go into its next call, such as a decoder's cache."""
        return ()

    @property
    def metrics_found(self) -> set[Metric]:
        """Those of `GATED_WHERE_FOUND` that it has."""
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

    @abstractmethod
    def steadiness(self, first: FirstResults, read_memory: Callable[[], int | None]) -> Steadiness:
        """Of a process that is warm. `first` is what its first calls showed."""

    def might_run_by_itself(self, error: WorkerError) -> bool:
        """Whether a process that failed so beside another side is worth trying with no other alive."""
        return isinstance(error, DeviceFull)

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
    if written == "default":
        return None
    return host.usable_cores() if written == "max" else int(written)


def lease(
    leases: Leases, *subjects: Subject, callers: int = 1, prefer: Sequence[int] = ()
) -> AbstractContextManager[list[int]]:
    """The cores, and the device, that these subjects take turns on."""
    cores = host.usable_cores()
    if not any(subject.rate for subject in subjects):
        cores = min(cores, callers * max(subject.cores for subject in subjects))
    for subject in subjects:
        if subject.gpu or subject.provider.is_accelerator:
            return leases.hold(cores, lock_name(subject.provider, subject.options, subject.gpu), prefer)
    return leases.hold(cores, None, prefer)
