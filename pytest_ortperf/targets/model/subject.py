"""A model and its feeds, on one runtime, configured one way."""

import bisect
import contextlib
import functools
import math
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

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
    timing = _TIMING

    model: Path
    feeds: Path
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

    def steadiness(self, first: FirstResults, read_memory: Callable[[], int | None]) -> Steadiness:
        memory = None if self.provider.is_accelerator else read_memory()
        if memory is None or memory > _FITS_IN_THE_SHARED_CACHE:
            return Steadiness.OTHER_MODEL
        if memory > _FITS_IN_THE_CACHE_TWICE:
            return Steadiness.MODEL_IN_THE_SHARED_CACHE
        return Steadiness.SMALL_MODEL

    def start(self, launcher: Launcher, seed: int) -> Worker:
        worker = launcher.start(self.runtime.python, self._session()[1], self.provider.forks_safely)
        worker.last_request = Unload() if self.provider.leaves_files else None
        return worker

    def load(self, worker: Worker, cores: list[int], memory: bool) -> int:
        spec = self._session()[0]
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
        if part := next((part for part in self.parts if part.label == label), None):
            feeds, feedback = Path(part.request.feeds), part.request.feedback
            if feedback and feedback["start"] == "prompt":  # which would be profiled with the steps
                feedback = {**feedback, "start": "generated"}
        else:
            feeds, feedback = self.feeds.with_name(f"{self.feeds.name}-only"), self.feedback
            values.save(str(feeds), [values.load(str(self.feeds))[self.labels.index(label)]])
        return replace(self, feeds=feeds, feedback=feedback, feed_count=1, labels=(), parts=())

    def profiled(self, prefix: Path, for_times: bool) -> Self:
        options, env = self.options, self.env
        if for_times:
            options, env = providers.for_a_profile(self.provider, options, env)
        return replace(self, profile_prefix=prefix, options=options, env=env)

    def reseeded(self) -> Self:
        return replace(self, seed=self.seed + 1)

    def discard_build(self) -> bool:
        # With its timing cache, a new build would pick the same kernels again.
        for folder in self._engine_folders or ():
            shutil.rmtree(folder, ignore_errors=True)
        return self._engine_folders is not None

    @functools.cached_property
    def _engine_folders(self) -> tuple[Path, Path] | None:
        if not self.provider.builds_engines:
            return None
        shared = [self.runtime.label, self.runtime.facts.libraries, self.gpu and (self.gpu.name, self.gpu.driver)]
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


# A profiled pass, and which provider runs each node. It is a pass of its own, since profiling distorts latency.


# About how long each side is profiled.
_PASS_NS = 400_000_000
# A cycle is one call on each feed.
_CYCLES_IN_A_TURN = 2
_MOST_TURNS = 6
_KERNEL = "_kernel_time"
# A provider that compiles a subgraph names it by a hash or a count, which changes with the model.
_COMPILED = re.compile(r".*[-_]\d+$")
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


def on_the_costliest_feed(old: Profile, new: Profile) -> tuple[Profile, Profile]:
    """Both, with their nodes' shapes from the feed on which most time was gained."""
    if len(new.feeds_us) < 2 or len(old.feeds_us) != len(new.feeds_us):
        return old, new
    feed = max(range(len(new.feeds_us)), key=lambda index: new.feeds_us[index] - old.feeds_us[index])

    def on_that_feed(node: ProfiledNode) -> ProfiledNode:
        inputs, outputs = node.on_later_feeds.get(feed, (node.inputs, node.outputs))
        return replace(node, inputs=inputs, outputs=outputs)

    return replace(old, nodes=[*map(on_that_feed, old.nodes)]), replace(new, nodes=[*map(on_that_feed, new.nodes)])


def take_profiles(
    machine: Machine, subjects: Sequence[Subject], paths: Sequence[Path], most_turns: int = _MOST_TURNS
) -> list[Profile]:
    """The subjects take turns. With none, the profile shows where nodes run, and not how long."""
    with lease(machine.leases, *subjects) as cores, contextlib.ExitStack() as stack:
        sides = []
        for subject, path in zip(subjects, paths, strict=True):
            profiled = subject.profiled(machine.scratch / f"profile-{path.stem}", for_times=most_turns > 0)
            sides.append(stack.enter_context(Side(machine.launcher, profiled, cores)))
            sides[-1].load()
            sides[-1].first_calls()
            sides[-1].pause()
        slowest = max(side.call_ns for side in sides)
        cycle_ns = slowest * max(subject.feed_count for subject in subjects)
        cycles = _CYCLES_IN_A_TURN if cycle_ns < _PASS_NS / 20 else 1
        least = 0 if slowest > 10 * _PASS_NS else 1 if slowest > _PASS_NS else 4
        turns = min(most_turns, max(least, int(_PASS_NS / (cycle_ns * cycles))))
        for side in sides * turns:
            side.resume()
            side.run(cycles * side.subject.feed_count)
            side.pause()
        for side, path in zip(sides, paths, strict=True):
            side.resume()
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(side.ask(EndProfile()).path, path)
            side.worker.close()
    return [_read(path, side, cycles) for side, path in zip(sides, paths, strict=True)]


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


def _tensors(listed: msgspec.Raw) -> Tensors:
    return tuple((kind, tuple(shape)) for entry in msgspec.json.decode(listed) for kind, shape in entry.items())


def _read(path: Path, side: Side, cycles_in_a_turn: int) -> Profile:
    feeds = side.subject.feed_count
    calls_in_a_turn = feeds * cycles_in_a_turn
    nodes: dict[tuple[str, str, str], ProfiledNode] = {}
    spans: list[tuple[int, int, int, tuple[str, str, str], int]] = []
    starts: list[int] = []
    calls_us: list[int] = []
    for order, event in enumerate(_events(path, side.subject.time_left_s)):
        if event.name == "model_run":  # which is written after its nodes
            starts.append(event.ts)
            calls_us.append(event.dur)
        elif event.cat == "Node" and event.name.endswith(_KERNEL):
            given = event.args
            key = (event.name.removesuffix(_KERNEL), given.op_name, given.node_index)
            if key not in nodes or (0 < len(starts) < feeds and len(starts) not in nodes[key].on_later_feeds):
                tensors = _tensors(given.input_type_shape), _tensors(given.output_type_shape)
                if key in nodes:
                    nodes[key].on_later_feeds[len(starts)] = tensors
                else:
                    nodes[key] = ProfiledNode(key[0], _COMPILED.sub("Compiled", key[1]), given.provider, *tensors)
            # A body's nodes are written before the node that holds them, hence the order reversed.
            spans.append((event.ts, -event.dur, -order, key, event.tid))
    own_us = {key: [0.0] * max(1, len(starts)) for key in nodes}
    counts = dict.fromkeys(nodes, 0)
    holders: dict[int, list[tuple[int, tuple[str, str, str]]]] = {}
    for start, minus_duration, _, key, thread in sorted(spans):
        call, stack = max(0, bisect.bisect_right(starts, start) - 1), holders.setdefault(thread, [])
        while stack and stack[-1][0] < max(start + 1, start - minus_duration):
            stack.pop()
        if stack:
            own_us[stack[-1][1]][call] += minus_duration
            nodes[key].inside = stack[-1][1][1]
        if key[1] in ("Loop", "If", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "WhisperBeamSearch"):
            stack.append((start - minus_duration, key))
        own_us[key][call] -= minus_duration
        counts[key] += 1
    for key, node in nodes.items():
        node.runs = counts[key] / max(1, len(starts))
        warm = own_us[key][feeds:] or own_us[key]
        turns = [warm[at : at + calls_in_a_turn] for at in range(0, len(warm), calls_in_a_turn)]
        # Calls differ when feeds do, or when a branch is taken only now and then; else the least is the truest.
        steady = feeds == 1 and not node.inside
        node.turns_us = [max(0.0, min(turn) if steady else sum(turn) / len(turn)) for turn in turns]
    feeds_us = [min(calls_us[feed::feeds], default=0) for feed in range(feeds)]
    return Profile(path, list(nodes.values()), (side.load_ns + side.first.times_ns[0]) / 1e6, feeds_us)


def _computes(node: ProfiledNode) -> bool:
    """onnxruntime keeps arithmetic on shapes on the CPU by design."""
    on_shapes = bool(node.outputs) and all(
        len(shape) <= 1 and math.prod(shape) <= _LARGEST_SHAPE for _, shape in (*node.inputs, *node.outputs)
    )
    return not (node.op.startswith(_PLUMBING) or on_shapes)


def placement_of(profile: Profile) -> Placement:
    """For each provider, its nodes counted by type. On the CPU, only those that compute."""
    counts: dict[str, Counter[str]] = {}
    for node in profile.nodes:
        if not node.op.startswith("Memcpy") and (node.provider != CPU.full_name or _computes(node)):
            counts.setdefault(node.provider, Counter())[node.op] += 1
    return {provider: dict(sorted(ops.items())) for provider, ops in sorted(counts.items())}
