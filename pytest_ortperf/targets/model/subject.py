"""A model as a subject: one model and its feeds, on one runtime, configured one way. And profiles of such subjects.

A profile shows which provider runs each node, and how long each takes. It is taken in a pass of its own, since
profiling distorts latency.
"""

import bisect
import contextlib
import functools
import math
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.causes import Tensors
from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.domain.records import Placement
from pytest_ortperf.environments import providers
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.providers import loader_cause
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import SHORT_TURNS, Inspection, Steadiness, Subject, Timing, lease
from pytest_ortperf.system.workers import Launcher, Refusal, Worker, worker_environment
from pytest_ortperf.worker import values
from pytest_ortperf.worker.messages import EndProfile, Feedback, FirstResults, Load, SessionSpec, Unload

# Models with 3 MB of weights were 0% to 4% slower in turns than alone. One with 20 MB was 14% to 37% slower.
_FITS_IN_THE_CACHE_TWICE = 12e6
# A server's shared cache holds some tens of megabytes.
_FITS_IN_THE_SHARED_CACHE = 64e6

# A model's calls never wait and all do the same work, and its processes start in a fraction of a second.
_TIMING = Timing(
    pace=SHORT_TURNS,
    takes_turns_until_precise=False,
    may_suspend_a_call=True,
    ends_before_it_counts=False,
    no_warm_up_from_ns=1.5e9,
    warm_from_ns=150e6,
    warm_from_share=0.5,
    far_slower=None,
    one_call=Steadiness.WITHOUT_TURNS,
    recording_runs=2,
)


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSubject(Subject):
    """All that a worker needs to time a model. Variants of it, such as the old side, are made with `replace`.

    `start` gives a worker, and `load` has it build the session and read the feeds. For a provider that builds
    engines, both go through `_session`, which turns the caches on.
    """

    timing = _TIMING

    model: Path
    feeds: Path
    """The file that `Workload.save` wrote."""
    feedback: Feedback | None = None
    seed: int = 0
    root: Path = Path()
    """What relative paths in its options start from."""
    digests: str = ""
    """Of the model and the feeds, to key a compiled engine."""
    binds_in_every_call: bool = False
    """With IO binding, the time then includes the binding and the copies."""
    profile_prefix: Path | None = None
    """If set, the session is profiled into a file whose name starts so."""

    @property
    def states(self) -> Collection[str]:
        feedbacks = filter(None, [self.feedback, *(part.request.feedback for part in self.parts)])
        return {name for links in feedbacks for name in (links["carried"] | links["from_the_prompt"]).values()}

    def steadiness(self, first: FirstResults, read_memory: Callable[[], int | None]) -> Steadiness:
        memory = None if self.provider.is_accelerator else read_memory()
        if memory is None or memory > _FITS_IN_THE_SHARED_CACHE:
            return Steadiness.OTHER_MODEL
        if memory > _FITS_IN_THE_CACHE_TWICE:
            return Steadiness.MODEL_IN_THE_SHARED_CACHE
        return Steadiness.SMALL_MODEL

    def start(self, launcher: Launcher, seed: int) -> Worker:
        _, environment = self._session()
        worker = launcher.start(self.runtime.python, environment, self.provider.forks_safely)
        worker.last_request = Unload() if self.provider.leaves_files else None
        return worker

    def load(self, worker: Worker, cores: list[int], memory: bool) -> int:
        spec, _ = self._session()
        if self.binds_in_every_call:
            spec["binder"] = providers.binder_for(spec)
        if self.profile_prefix:
            spec["attributes"] |= {"enable_profiling": True, "profile_file_prefix": str(self.profile_prefix)}
        request = Load(spec, str(self.model), str(self.feeds), cores, self.seed, memory, self.feedback)
        try:
            return worker.ask(request, self.timeout_s, "loading the model").load_ns
        except Refusal as refusal:
            raise WorkerError(
                f"{self.runtime.label} can't load the model on {self.provider.name}: {loader_cause(refusal)}"
            ) from None

    def inspect(self, machine: Machine) -> Inspection | None:
        if not self.provider.is_accelerator:
            return None
        profile = take_profiles(machine, [self], [machine.scratch / "placement.json"], most_turns=0)[0]
        placement = placement_of(profile)
        if self.provider.full_name not in placement:
            ops = ", ".join(sorted({node.op for node in profile.nodes})[:6])
            raise WorkerError(
                f"{self.provider.full_name} loaded but took none of the model's nodes ({ops or 'it has none'}), "
                f"so this would time {' and '.join(placement) or 'the CPU'}. Check its operators and types, "
                "or drop the provider."
            )
        return Inspection(placement, profile.start_ms)

    def only(self, label: str) -> Self:
        """With one of its parts, or one of its usual feeds, as all that it runs."""
        part = next((part for part in self.parts if part.label == label), None)
        if part:
            feeds = Path(part.request.feeds)
            feedback = part.request.feedback
            if feedback and feedback["start"] == "prompt":  # which would be profiled with the steps
                feedback = {**feedback, "start": "generated"}
        else:
            feeds = self.feeds.with_name(f"{self.feeds.name}-only")
            feedback = self.feedback
            usual_feeds = values.load(str(self.feeds))
            values.save(str(feeds), [usual_feeds[self.labels.index(label)]])
        return replace(self, feeds=feeds, feedback=feedback, feed_count=1, labels=(), parts=())

    def profiled(self, prefix: Path, for_times: bool) -> Self:
        if not for_times:
            return replace(self, profile_prefix=prefix)
        options, env = providers.for_a_profile(self.provider, self.options, self.env)
        return replace(self, profile_prefix=prefix, options=options, env=env)

    def discard_build(self) -> bool:
        if self._engine_folders is None:
            return False
        # The timing cache goes too: with it, a new build would pick the same kernels again.
        for folder in self._engine_folders:
            shutil.rmtree(folder, ignore_errors=True)
        return True

    def reseeded(self) -> Self:
        return replace(self, seed=self.seed + 2)  # onnxruntime's generator takes 0 and 1 for the same seed

    @functools.cached_property
    def _engine_folders(self) -> tuple[Path, Path] | None:
        if not self.provider.builds_engines:
            return None
        gpu = (self.gpu.name, self.gpu.driver) if self.gpu else None
        shared = [self.runtime.label, self.runtime.facts.libraries, gpu]
        return providers.engine_folders(*self._uncached_session(), self.digests, shared)

    def _session(self) -> tuple[SessionSpec, dict[str, str]]:
        """The session's description, and the environment of the process that builds it."""
        if self._engine_folders is None:
            return self._uncached_session()
        for folder in self._engine_folders:
            folder.mkdir(parents=True, exist_ok=True)
        return providers.with_engine_cache(*self._uncached_session(), *self._engine_folders)

    def _uncached_session(self) -> tuple[SessionSpec, dict[str, str]]:
        spec = providers.session_spec(self.runtime, self.provider, self.options, self.threads, self.env)
        return providers.with_the_tables_path(spec, worker_environment(self.runtime.python, self.env), self.root)


# Taking profiles, and what they show.


# About how long each side is profiled.
_PASS_NS = 400_000_000
# A cycle is one call on each feed.
_CYCLES_IN_A_TURN = 2
_MOST_TURNS = 6
# Operators that move or describe data, and compute nothing.
_PLUMBING = ("Memcpy", "Reorder", "Shape", "Size", "Constant", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# A vector of up to this many elements is taken for a shape.
_LARGEST_SHAPE = 16


@dataclass
class ProfiledNode:
    """One node of the optimised graph."""

    name: str
    op: str
    provider: str
    inputs: Tensors
    outputs: Tensors
    inside: str | None = None
    """The operator whose body it is in."""
    runs: float = 0
    """How often it runs in a call."""
    turns_us: list[float] = field(default_factory=list)
    """Its own time in a call, bodies left out: one figure for each turn."""
    on_later_feeds: dict[int, tuple[Tensors, Tensors]] = field(default_factory=dict)
    """Its inputs and outputs, by the index of the feed."""


@dataclass(frozen=True)
class Profile:
    path: Path
    nodes: list[ProfiledNode]
    """In the order in which they ran."""
    start_ms: float
    """Loading and the first call, which is when providers compile."""
    feeds_us: Sequence[float] = ()
    """The time of a call on each feed."""


def take_profiles(
    machine: Machine, subjects: Sequence[Subject], paths: Sequence[Path], most_turns: int = _MOST_TURNS
) -> list[Profile]:
    """The subjects take turns. With no turns, a profile shows where nodes run, and not how long."""
    with lease(machine.leases, *subjects) as cores, contextlib.ExitStack() as stack:
        sides = []
        for subject, path in zip(subjects, paths, strict=True):
            profiled = subject.profiled(machine.scratch / f"profile-{path.stem}", for_times=most_turns > 0)
            side = stack.enter_context(Side(machine.launcher, profiled, cores))
            sides.append(side)
            side.load()
            side.first_calls()
            side.pause()

        turns, cycles = _turns_and_cycles(sides)
        for _ in range(min(turns, most_turns)):
            for side in sides:
                side.resume()
                side.run(cycles * side.subject.feed_count)
                side.pause()

        for side, path in zip(sides, paths, strict=True):
            side.resume()
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(side.ask(EndProfile()).path, path)
            side.worker.close()
    return [_read_profile(path, side, cycles) for side, path in zip(sides, paths, strict=True)]


def _turns_and_cycles(sides: Sequence[Side]) -> tuple[int, int]:
    """How many turns fill a pass, and how many cycles each has."""
    slowest_ns = max(side.call_ns for side in sides)
    cycle_ns = slowest_ns * max(side.subject.feed_count for side in sides)
    cycles = _CYCLES_IN_A_TURN if cycle_ns < _PASS_NS / 20 else 1
    if slowest_ns > 10 * _PASS_NS:
        fewest_turns = 0
    elif slowest_ns > _PASS_NS:
        fewest_turns = 1
    else:
        fewest_turns = 4
    return max(fewest_turns, int(_PASS_NS / (cycle_ns * cycles))), cycles


def placement_of(profile: Profile) -> Placement:
    """For each provider, its nodes counted by type. On the CPU, only those that compute."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for node in profile.nodes:
        if node.op.startswith("Memcpy"):
            continue
        if node.provider != CPU.full_name or _computes(node):
            counts[node.provider][node.op] += 1
    return {provider: dict(sorted(ops.items())) for provider, ops in sorted(counts.items())}


def _computes(node: ProfiledNode) -> bool:
    """onnxruntime keeps arithmetic on shapes on the CPU by design."""
    if node.op.startswith(_PLUMBING):
        return False
    sizes = [shape for _, shape in (*node.inputs, *node.outputs)]
    are_all_shapes = all(len(shape) <= 1 and math.prod(shape) <= _LARGEST_SHAPE for shape in sizes)
    return not (node.outputs and are_all_shapes)


def on_the_costliest_feed(old: Profile, new: Profile) -> tuple[Profile, Profile]:
    """Both, with their nodes' shapes from the feed on which most time was gained."""
    if len(new.feeds_us) < 2 or len(old.feeds_us) != len(new.feeds_us):
        return old, new
    feed = max(range(len(new.feeds_us)), key=lambda index: new.feeds_us[index] - old.feeds_us[index])
    return _on_feed(old, feed), _on_feed(new, feed)


def _on_feed(profile: Profile, feed: int) -> Profile:
    nodes = []
    for node in profile.nodes:
        inputs, outputs = node.on_later_feeds.get(feed, (node.inputs, node.outputs))
        nodes.append(replace(node, inputs=inputs, outputs=outputs))
    return replace(profile, nodes=nodes)


# Reading the file that onnxruntime writes.


_KERNEL_SUFFIX = "_kernel_time"
# A provider that compiles a subgraph names it by a hash or a count, which changes with the model.
_COMPILED = re.compile(r".*[-_]\d+$")
_WITH_A_BODY = ("Loop", "If", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "WhisperBeamSearch")


class _Arguments(msgspec.Struct):
    op_name: str = ""
    node_index: str = ""
    provider: str = ""
    # Only a node's first runs need their shapes, and reading them all would take most of the time.
    input_type_shape: msgspec.Raw = msgspec.Raw(b"[]")
    output_type_shape: msgspec.Raw = msgspec.Raw(b"[]")


class _Event(msgspec.Struct):
    name: str
    ts: int
    dur: int
    cat: str = ""
    tid: int = 0
    args: _Arguments = msgspec.field(default_factory=_Arguments)


class _NodeKey(NamedTuple):
    name: str
    op: str
    node_index: str


class _NodeRun(NamedTuple):
    key: _NodeKey
    start_us: int
    duration_us: int
    thread: int


def _read_profile(path: Path, side: Side, cycles_in_a_turn: int) -> Profile:
    feed_count = side.subject.feed_count
    nodes, runs, calls = _nodes_runs_and_calls(_events(path, side.subject.time_left_s), feed_count)
    call_starts_us = [call.ts for call in calls]
    own_us, inside = _own_times(runs, call_starts_us)
    run_counts = Counter(run.key for run in runs)
    counts_by_call = Counter((run.key, _call_of(run, call_starts_us)) for run in runs)

    calls_in_a_turn = feed_count * cycles_in_a_turn
    for key, node in nodes.items():
        node.inside = inside.get(key)
        node.runs = run_counts[key] / max(1, len(calls))
        warm_us = own_us[key][feed_count:] or own_us[key]
        turns = [warm_us[start : start + calls_in_a_turn] for start in range(0, len(warm_us), calls_in_a_turn)]
        # Calls differ when feeds do, or when a branch is taken only now and then; else the least is the truest.
        runs_as_often_in_every_call = len({counts_by_call[key, call] for call in range(len(calls))}) == 1
        is_steady = feed_count == 1 and (runs_as_often_in_every_call or not node.inside)
        node.turns_us = [max(0.0, min(turn) if is_steady else sum(turn) / len(turn)) for turn in turns]

    calls_us = [call.dur for call in calls]
    feeds_us = [min(calls_us[feed::feed_count], default=0) for feed in range(feed_count)]
    start_ms = (side.load_ns + side.first.times_ns[0]) / 1e6
    return Profile(path, list(nodes.values()), start_ms, feeds_us)


def _events(path: Path, time_left_s: Callable[[], float]) -> Iterator[_Event]:
    """One a line, so that a large profile is never in memory whole. Raises TimeoutError."""
    decode = msgspec.json.Decoder(_Event).decode
    with path.open(errors="replace") as file:
        for line in file:
            if time_left_s() < 0:
                raise TimeoutError
            try:
                yield decode(line.strip("[],\r\n"))
            except ValueError:  # onnxruntime doesn't escape node names, so a line with a quote in one is lost
                continue


def _nodes_runs_and_calls(
    events: Iterator[_Event], feed_count: int
) -> tuple[dict[_NodeKey, ProfiledNode], list[_NodeRun], list[_Event]]:
    """The nodes, with their shapes but not yet their times; each run of a node; and each call of the model."""
    nodes: dict[_NodeKey, ProfiledNode] = {}
    runs = []
    calls = []
    for event in events:
        if event.name == "model_run":  # which is written after its nodes
            calls.append(event)
        elif event.cat == "Node" and event.name.endswith(_KERNEL_SUFFIX):
            key = _NodeKey(event.name.removesuffix(_KERNEL_SUFFIX), event.args.op_name, event.args.node_index)
            feed = len(calls)  # in the first cycle
            if key not in nodes:
                op = _COMPILED.sub("Compiled", key.op)
                nodes[key] = ProfiledNode(key.name, op, event.args.provider, *_inputs_and_outputs(event))
            elif 0 < feed < feed_count and feed not in nodes[key].on_later_feeds:
                nodes[key].on_later_feeds[feed] = _inputs_and_outputs(event)
            runs.append(_NodeRun(key, event.ts, event.dur, event.tid))
    return nodes, runs, calls


def _inputs_and_outputs(event: _Event) -> tuple[Tensors, Tensors]:
    return _tensors(event.args.input_type_shape), _tensors(event.args.output_type_shape)


def _tensors(listed: msgspec.Raw) -> Tensors:
    return tuple((kind, tuple(shape)) for entry in msgspec.json.decode(listed) for kind, shape in entry.items())


def _call_of(run: _NodeRun, call_starts_us: list[int]) -> int:
    return max(0, bisect.bisect_right(call_starts_us, run.start_us) - 1)


def _own_times(
    runs: list[_NodeRun], call_starts_us: list[int]
) -> tuple[dict[_NodeKey, list[float]], dict[_NodeKey, str]]:
    """Each node's time in each call, its body left out. And for each node in a body, the operator that holds it.

    A profile has no tree. A node is in the body of another if it ran during that one, on the same thread.
    """
    own_us: dict[_NodeKey, list[float]] = defaultdict(lambda: [0.0] * max(1, len(call_starts_us)))
    inside = {}
    holders_by_thread: dict[int, list[_NodeRun]] = defaultdict(list)
    # A holder must come before its body. It is written after it, and the sort keeps the order of equal times.
    last_written_first = runs[::-1]
    for run in sorted(last_written_first, key=lambda run: (run.start_us, -run.duration_us)):
        call = _call_of(run, call_starts_us)
        own_us[run.key][call] += run.duration_us

        holders = holders_by_thread[run.thread]
        end_us = run.start_us + max(1, run.duration_us)
        while holders and holders[-1].start_us + holders[-1].duration_us < end_us:
            holders.pop()
        if holders:
            own_us[holders[-1].key][call] -= run.duration_us
            inside[run.key] = holders[-1].key.op
        if run.key.op in _WITH_A_BODY:
            holders.append(run)
    return own_us, inside
