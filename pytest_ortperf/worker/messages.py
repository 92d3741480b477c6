"""What a worker can be asked, and what it answers. Each message travels as one line of JSON.

The worker may run under an interpreter that has only numpy and onnxruntime, so these are plain dataclasses. A request
names the type of its reply, which usually stands just above it. Any request may be answered with a `Failure` instead.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypedDict, TypeVar

R = TypeVar("R")
REQUESTS: dict[str, type] = {}
"""Every subclass of `Request`, by its name."""


class Request(Generic[R]):
    """`R` is the type of the reply."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        REQUESTS[cls.__name__] = cls


def encoded(message: object) -> bytes:
    return json.dumps([type(message).__name__, vars(message)]).encode() + b"\n"


def decoded_request(line: bytes) -> object:
    name, fields = json.loads(line)
    return REQUESTS[name](**fields)


@dataclass
class Done:
    pass


@dataclass
class Alive:
    """Sent between calls, so that a time limit applies to each call and not to a whole request."""


@dataclass
class Failure:
    error: str
    missing_module: str | None = None
    is_os_error: bool = False


# Finding out what an interpreter can do.


class SessionSpec(TypedDict):
    """How to build a session, and how to call it."""

    attributes: dict[str, int | bool | str | list[str]]
    """Of `SessionOptions`. A member of an enum is the name of its type and its own."""
    entries: dict[str, str]
    custom_ops: list[str]
    io_binding: bool
    binder: str | None
    """The function of bound.py that binds in every call. With None, buffers are bound once, outside the time."""
    providers: list[tuple[str, dict[str, str]]]
    plugin: str | None
    """The module of a plugin provider."""
    preload: bool
    """Whether to load NVIDIA's libraries from their wheels first."""
    captures: bool
    """Whether it runs as a CUDA graph."""
    graph_per_feed: bool
    """It captures a graph, which reads the addresses of one feed. So each feed needs a graph of its own."""
    device: str
    device_id: int


@dataclass
class Ready(Request[Done]):
    """Answered once the imports are done, so that they don't count against a load's time limit."""


class CudaDevice(TypedDict):
    name: str
    uuid: str
    is_exclusive: bool


@dataclass
class CudaDevices:
    devices: list[CudaDevice]
    newest_cuda: tuple[int, int]
    """The latest version that the driver can run."""


@dataclass
class ListCudaDevices(Request[CudaDevices]):
    pass


class PluginFacts(TypedDict):
    distribution: str
    version: str
    module: str


@dataclass
class RuntimeFacts:
    distribution: str
    version: str
    build: str | None
    providers: list[str]
    plugins: dict[str, PluginFacts]
    """By the name of the provider."""
    wheels: dict[str, str]
    """Every distribution that installs the onnxruntime package. More than one is a clash."""
    libraries: dict[str, str]
    """NVIDIA's, with their versions."""
    python: str
    numpy: str
    folder: str
    cuda: int | None = None
    """The major version of CUDA that it was built for."""


@dataclass
class Describe(Request[RuntimeFacts]):
    pass


@dataclass
class Probe(Request[Done]):
    """Run a tiny model, to see whether a provider works."""

    spec: SessionSpec


@dataclass
class Signature:
    inputs: list[tuple[str, str, list[int | str | None]]]
    """The name, type and shape of each."""


@dataclass
class ReadSignature(Request[Signature]):
    spec: SessionSpec
    model: str


# Loading a model, or setting up a user's test, and ending that.


@dataclass
class Loaded:
    load_ns: int


class Feedback(TypedDict):
    """How one call's outputs become the next one's inputs."""

    carried: dict[str, str]
    """Each input, with its output."""
    from_the_prompt: dict[str, str]
    """The same, for inputs that only a decoder's prompt fills."""
    start: Literal["stream", "prompt", "generated"]
    """A stream's feeds are all whole. A decoder's are its prompt and its steps; `generated` skips that prompt."""


@dataclass
class Load(Request[Loaded]):
    spec: SessionSpec
    model: str
    feeds: str
    cores: list[int]
    seed: int
    memory: bool
    """Whether the peak memory will be asked for."""
    feedback: Feedback | None = None


@dataclass
class Switch(Request[Done]):
    """From now on, the loaded model's calls are on these feeds."""

    feeds: str
    feedback: Feedback | None


@dataclass
class Unload(Request[Done]):
    """End the session, so that it removes its temporary files."""


@dataclass
class SwitchBack(Request[Done]):
    """To the feeds that it was loaded with."""


@dataclass
class RunTest(Request[Loaded]):
    """Set up a user's test, and run it until it calls `benchmark`. If it ends without that, the reply is a failure."""

    file: str
    name: str
    is_the_last: bool
    """Then every fixture is torn down with it. Otherwise those of a wider scope stay for the next test."""
    timeout_s: float
    parameters: Any
    """The fields of its `Parameters`, if it has any."""
    notes_memory: bool = True


@dataclass
class EndTest(Request[Done]):
    """Return from `benchmark`. The reply comes when the test has run to its end."""


@dataclass
class AbandonTest(Request[Done]):
    """Like `EndTest`, but only the teardown runs."""


@dataclass
class Quit(Request[Done]):
    """Tear down all that is left, and exit. There is no reply."""


@dataclass
class LoopHeld:
    longest_ns: list[int]
    """For each call, the longest time in which the event loop could serve nobody else."""


@dataclass
class WatchTheLoop(Request[LoopHeld]):
    calls: int


# Explaining a slowdown of a user's code.


@dataclass
class CallSpans:
    spans: list[tuple[int, int]]
    """When each call began and ended, in nanoseconds."""


@dataclass
class TraceCalls(Request[CallSpans]):
    """Make calls of a user's code, while its sessions are logged."""

    calls: int
    idle_ns: int = 0
    part: str = "whole"
    """Of a stream, the span may also be that to its `first_item`, or that of its `later_items`."""


@dataclass
class SampleStacks(Request[Done]):
    """Begin or end sampling the thread that makes the calls."""

    is_on: bool
    by_line: bool = False
    """Samples then have the exact line in the project's functions. That makes those several times as slow."""


# Timing calls, one at a time.


@dataclass
class Pinned:
    threads: int | None
    pid: int | None = None
    """On Windows, a virtual environment's python.exe only starts the process that does the work."""


@dataclass
class Pin(Request[Pinned]):
    cores: list[int]
    each: bool
    """Whether each thread gets a core of its own."""


@dataclass
class FirstResults:
    times_ns: list[int]
    not_finite: list[str]
    preparation_ns: int = 0
    """What each call needs besides its own time, such as a test's `setup`."""
    waits_ns: list[int] = field(default_factory=list)
    """How long the calling thread waited for a core in each call, as far as that is known."""
    used_other_threads: bool = True
    """False if a test's second call was seen to use only its own."""
    claimed_cores: list[int] = field(default_factory=list)
    """Those to which a test has pinned other threads."""
    is_the_only: bool = False
    """The test asked for one call, so it must get no other."""
    span: tuple[int, int] = (0, 0)
    """When a test's call began and ended."""
    first_items_ns: list[int] = field(default_factory=list)
    items: list[int] = field(default_factory=list)
    """These two are as in a `Turn`."""
    stream_length: int = 0
    """The lengths of those items together."""
    gpu: int | None = None
    """The CUDA device on which a test has queued work through torch or CuPy."""
    uses_a_device: bool = False
    """It has queued work on that, or on Apple's GPU."""
    has_an_open_device: bool = False
    """Its process has opened one, whether or not this test was seen to use it."""
    can_block: bool = False
    """The call ran on an event loop, and may be repeated. So `WatchTheLoop` can be asked."""


@dataclass
class FirstCalls(Request[FirstResults]):
    """Try every feed once. With `outputs`, check the results, and save them there unless they are too large."""

    outputs: str | None = None
    most_bytes: int | None = None


@dataclass
class Turn:
    times_ns: list[int]
    cpu_ns: int = 0
    began_ns: int = 0
    ended_ns: int = 0
    used_one_thread: bool = False
    """Set for a user's code that neither waited nor had another thread work."""
    waits_ns: list[int] = field(default_factory=list)
    """How long the calling thread waited for a core in each call, as far as that is known."""
    first_items_ns: list[int] = field(default_factory=list)
    """If every call returned a stream, how long each took to its first item."""
    items: list[int] = field(default_factory=list)
    """And how many items each gave."""

    def without_waits(self) -> Turn:
        """As it would have been if the calling thread had never waited for its core."""
        if not any(self.waits_ns):
            return self
        times = [time - wait for time, wait in zip(self.times_ns, self.waits_ns)]
        # The time to a stream's first item shrinks by the same share as its call.
        first_items = [
            first_item * shortened // measured
            for first_item, shortened, measured in zip(self.first_items_ns, times, self.times_ns)
        ]
        return replace(self, times_ns=times, waits_ns=[], first_items_ns=first_items)


@dataclass
class TimeCalls(Request[Turn]):
    """Time `calls` calls from the feed at `offset` on, after `discard` untimed ones."""

    calls: int
    offset: int = 0
    discard: int = 0
    stop_ns: int | None = None
    idle_ns: int = 0
    """A pause before each call."""


# Many calls at once.


@dataclass
class Served:
    per_s: float
    times_ns: list[int]
    callers_started: int | None = None
    """Set if the system refused to start them all."""
    elapsed_ns: int = 0
    """Until the last call had ended."""


@dataclass
class Serve(Request[Served]):
    """Call from several threads or tasks at once, each without a pause."""

    callers: int
    duration_ns: int
    cores: list[int]
    least_calls: int = 0


@dataclass
class Arrived:
    times_ns: list[int]
    """From when each call was due, in that order. A call that was dropped counts until it was."""
    served_per_s: float
    kept_up: bool = True
    late_ns: int = 0
    """How late a call was typically offered when no other was running."""
    offering_share: float = 0.0
    """The share of a core that offering the calls took."""
    first_items_ns: list[int] = field(default_factory=list)
    items: list[int] = field(default_factory=list)
    """These two are as in a `Turn`."""


@dataclass
class Arrive(Request[Arrived]):
    """Make the calls of a schedule from number `start` to `until`, and go on to the next moment with no queue."""

    per_s: float
    seed: int
    planned: int
    """These three make the schedule."""
    start: int
    until: int
    call_ns: float
    """How long a call should take by itself."""
    most_at_once: int
    cores: list[int]


# What a worker can tell after its calls.


@dataclass
class PeakMemory:
    bytes: int | None


@dataclass
class ReadMemory(Request[PeakMemory]):
    pass


@dataclass
class ProfileFile:
    path: str


@dataclass
class EndProfile(Request[ProfileFile]):
    pass


# For the tuner: scoring a model, and making variants of it.


@dataclass
class Scored:
    value: float


@dataclass
class RunScore(Request[Scored]):
    """Call a user's function with the loaded session."""

    file: str
    function: str
    working_folder: str


@dataclass
class Prepare(Request[Done]):
    """This request and the next two keep their temporary files in `folder`."""

    folder: str
    source: str
    target: str
    preparation: str


@dataclass
class Convert(Request[Done]):
    folder: str
    source: str
    target: str
    method: str
    in_float: list[str]
    feeds: str


@dataclass
class LayerLosses:
    by_name: dict[str, float]


@dataclass
class FindLosses(Request[LayerLosses]):
    folder: str
    source: str
    method: str
    feeds: str


# How busy the machine is.


@dataclass
class ReferenceResults:
    compute_ns: float
    memory_ns: float


@dataclass
class TimeReferences(Request[ReferenceResults]):
    cores: list[int]
    window_ns: int
    working_bytes: int


@dataclass
class Taken:
    share: float
    """Of the core that others used most."""


@dataclass
class ProbeCores(Request[Taken]):
    """Keep these cores busy for a moment, to see how much of them other processes, a quota or the hypervisor take."""

    cores: list[int]


# Forking workers.


@dataclass
class Forked:
    pid: int


@dataclass
class Fork(Request[Forked]):
    """For the parent of forked workers. The child's pipes are sent over a socket just before."""


@dataclass
class Exited:
    code: int


@dataclass
class Reap(Request[Exited]):
    pid: int
