"""A profiled pass. It is always a pass of its own, since profiling distorts latency."""

import bisect
import contextlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_ortperf.domain.explanations import Tensors
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.worker.messages import EndProfile

if TYPE_CHECKING:
    from pytest_ortperf.targets.model.subject import ModelSubject

# About how long each side is profiled.
_PASS_NS = 400_000_000
# A cycle is one call on each feed.
_CYCLES_IN_A_TURN = 2
_MOST_TURNS = 6
_KERNEL = "_kernel_time"
# A provider that compiles a subgraph names it by a hash or a count, which changes with the model.
_COMPILED = re.compile(r".*[-_]\d+$")


@dataclass
class Node:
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


@dataclass(frozen=True)
class Profile:
    path: Path
    nodes: list[Node]
    """In the order in which they ran."""
    start_ms: float
    """Loading and the first call, which is when providers compile."""


def take_profiles(
    machine: Machine, subjects: Sequence["ModelSubject"], paths: Sequence[Path], brief: bool = False
) -> list[Profile]:
    """The subjects take turns. `brief` is enough to see where nodes run, not how long."""
    with lease(machine.leases, *subjects) as cores, contextlib.ExitStack() as stack:
        sides = []
        for subject, path in zip(subjects, paths, strict=True):
            profiled = replace(subject, profile_prefix=machine.scratch / f"profile-{path.stem}")
            sides.append(stack.enter_context(Side(machine.launcher, profiled, cores)))
            sides[-1].load()
            sides[-1].first_calls()
            sides[-1].pause()
        slowest = max(side.call_ns for side in sides)
        cycle_ns = slowest * max(subject.feed_count for subject in subjects)
        cycles = _CYCLES_IN_A_TURN if cycle_ns < _PASS_NS / 20 else 1
        least = 0 if slowest > 10 * _PASS_NS else 1 if slowest > _PASS_NS else 4
        turns = 0 if brief else max(least, min(_MOST_TURNS, int(_PASS_NS / (cycle_ns * cycles))))
        for side in sides * turns:
            side.resume()
            side.run(cycles * side.subject.feed_count)
            side.pause()
        for side, path in zip(sides, paths, strict=True):
            side.resume()
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(side.ask(EndProfile()).path, path)
            side.worker.close()
    return [
        Profile(path, _read(path, side.subject.feed_count, cycles), (side.load_ns + side.first_ns[0]) / 1e6)
        for side, path in zip(sides, paths, strict=True)
    ]


def _events(path: Path) -> Iterator[dict[str, Any]]:
    """One a line, so that a large profile is never in memory whole."""
    with path.open(errors="replace") as file:
        for line in file:
            # onnxruntime doesn't escape node names, so a line with a quote in one is lost.
            with contextlib.suppress(ValueError):
                if isinstance(event := json.loads(line.strip().strip("[],"), strict=False), dict):
                    yield event


def _tensors(listed: Any) -> Tensors:
    return tuple((kind, tuple(shape)) for entry in listed or () for kind, shape in entry.items())


def _read(path: Path, feeds: int, cycles_in_a_turn: int) -> list[Node]:
    calls_in_a_turn = feeds * cycles_in_a_turn
    nodes: dict[tuple[str, str, str], Node] = {}
    spans: list[tuple[int, int, int, tuple[str, str, str], int]] = []
    starts = []
    for order, event in enumerate(_events(path)):
        arguments = event.get("args", {})
        if event.get("name") == "model_run":
            starts.append(event["ts"])
        elif event.get("cat") == "Node" and event["name"].endswith(_KERNEL):
            key = (event["name"].removesuffix(_KERNEL), arguments["op_name"], arguments.get("node_index", ""))
            if key not in nodes:
                tensors = (
                    _tensors(arguments.get("input_type_shape")),
                    _tensors(arguments.get("output_type_shape")),
                )
                nodes[key] = Node(key[0], _COMPILED.sub("Compiled", key[1]), arguments.get("provider", ""), *tensors)
            # A body's nodes are written before the node that holds them, hence the order reversed.
            spans.append((event["ts"], -event["dur"], -order, key, event.get("tid", 0)))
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
    return list(nodes.values())
