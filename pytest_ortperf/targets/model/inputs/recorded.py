"""The workload that a baseline recorded: whether today's differs from it, and making it again.

A baseline keeps the feeds' shapes and types, never their values.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_ortperf.domain.errors import DifferentWork, UsageError
from pytest_ortperf.domain.records import InputShape, WorkloadRecord
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import conventions, shapes, tracing, workloads
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.targets.model.inputs.workloads import Request, Workload


def is_as_recorded(today: Workload, recorded: WorkloadRecord) -> bool:
    """`today` is today's workload as the recorded model would be fed it."""
    wishes = today.request.wishes
    if not (wishes.dims or wishes.shapes or today.request.real) and recorded.dims.keys() == set(recorded.chosen):
        # The user set no size then, and sets none now. Any difference is the model's own.
        return True
    return today.record(digest="").is_same_work(recorded)


def rebuilt(recorded: WorkloadRecord, graph: Graph, today: Workload) -> Workload:
    """Feeds of the recorded shapes. Where today's inputs are real, their values are cut or repeated to fit."""
    request = Request(shapes.Wishes(kept=recorded.dims), recorded.seed, integers=recorded.integers)
    try:
        return replace(today, feeds=_feeds(recorded, graph, request, today))
    except UsageError as error:
        raise DifferentWork(f"the recorded inputs can't be made again ({str(error).rstrip('.')})") from None


def _feeds(recorded: WorkloadRecord, graph: Graph, request: Request, today: Workload) -> list[Feed]:
    kinds = recorded.feeds or []
    # Only the proportions matter.
    common = math.gcd(*(kind.count for kind in kinds))
    inputs = [{name: InputShape.parse(text) for name, text in kind.inputs.items()} for kind in kinds]
    elements = sum(
        kind.count // common * math.prod(shape.sizes) * (shape.items or 1)
        for kind, own in zip(kinds, inputs, strict=True)
        for shape in own.values()
    )
    if elements * 8 > host.total_memory():
        raise UsageError("they wouldn't fit in this machine's memory")
    sources = itertools.cycle(today.feeds if today.request.real else [{}])
    made = [_feed(own, graph, request, next(sources)) for own in inputs]
    return [feed for kind, feed in zip(kinds, made, strict=True) for _ in range(kind.count // common)]


def _feed(inputs: dict[str, InputShape], graph: Graph, request: Request, source: Feed) -> Feed:
    declared = {item.name: item for item in graph.inputs if item.name in inputs}
    sizes = {name: inputs[name].sizes for name, item in declared.items() if item.kind != "map"}
    resized = {
        name: _resized(source[name], sizes[name])
        for name in sizes.keys() & source.keys()
        if _can_be_resized(source[name], sizes[name], declared[name], graph)
    }
    feed = workloads.complete(graph, request, resized, sizes, None)[0]
    for name, item in declared.items():
        if item.kind == "sequence" and (count := inputs[name].items) is not None:
            feed[name] = list(itertools.islice(itertools.cycle(feed[name]), count))
        elif item.kind == "map" and inputs[name].sizes:
            feed[name] = dict(itertools.islice((feed | source)[name].items(), inputs[name].sizes[0]))
    return feed


def _can_be_resized(value: Any, sizes: tuple[int, ...], item: Input, graph: Graph) -> bool:
    """Lengths, positions and indices into other inputs are valid only for today's shapes."""
    depends_on_shapes = (
        conventions.role_of(item) in ("lengths", "positions") or tracing.uses_of(graph, item.name).indexes
    )
    return isinstance(value, np.ndarray) and value.ndim == len(sizes) and value.size > 0 and not depends_on_shapes


def _resized(value: Any, sizes: tuple[int, ...]) -> Any:
    for axis, size in enumerate(sizes):
        value = np.take(value, range(size), axis, mode="wrap")
    return value
