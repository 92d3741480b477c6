"""What a case's model is fed: today, and as a baseline recorded it. That keeps shapes and types, never values."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.elements import ELEMENTS
from pytest_ortperf.domain.errors import DifferentWork, RunError, UsageError, WorkerError
from pytest_ortperf.domain.notes import Note, TestDataUnused
from pytest_ortperf.domain.records import FeedShapes, InputShape, WorkloadRecord
from pytest_ortperf.environments import sessions
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.system import host
from pytest_ortperf.system.workers import Launcher, worker_environment
from pytest_ortperf.targets.model.files import ModelFiles, ModelReader
from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import conventions, real_inputs, shapes, tracing, workloads
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.targets.model.inputs.shapes import Wishes
from pytest_ortperf.targets.model.inputs.workloads import Request, Workload
from pytest_ortperf.worker.messages import ReadSignature

_ELEMENT_NUMBERS = {element.name: number for number, element in ELEMENTS.items()}


def graph_for(launcher: Launcher, reader: ModelReader, model: ModelFiles, runtime: Runtime, case: Case) -> Graph:
    """An .ort file shows only its inputs, and only to onnxruntime."""
    if graph := reader.graph(model.path):
        return graph
    worker = launcher.start(runtime.python, worker_environment(runtime.python, case.env))
    try:
        spec = sessions.session_spec(runtime, CPU, {**case.options, "io_binding": "false"}, 1)
        listed = worker.ask(ReadSignature(spec, str(model.path)), case.rules.timeout).inputs
    except WorkerError as error:
        raise UsageError(f"{runtime.label} can't read {model.path}: {error}\nConvert the model again.") from None
    finally:
        worker.close()
    return Graph([_described_input(*item) for item in listed])


def _described_input(name: str, type_name: str, shape: list[int | str | None]) -> Input:
    words = re.findall(r"\w+", type_name.lower())
    element, optional = _ELEMENT_NUMBERS.get(words[-1], 0), words[0] == "optional"
    if "map" in words:
        return Input(name, element, (), "map", _ELEMENT_NUMBERS.get(words[words.index("map") + 1], 0), optional)
    return Input(name, element, tuple(shape), "sequence" if "seq" in words else "tensor", optional=optional)


def request_for(
    case: Case, graph: Graph, model: ModelFiles, given: Any, stored: WorkloadRecord | None, root: Path
) -> tuple[Request, list[Note]]:
    """`given` is the test's own inputs; `stored` the baseline's workload, whose choices are kept."""
    rules = case.rules
    notes: list[Note] = []
    kept = {name: size for name, size in stored.dims.items() if name in stored.chosen} if stored else {}
    wishes = Wishes(case.dims, rules.shape, kept)
    workloads.check_names(graph, wishes, case.optional_names)
    real, source = [], "generated"
    if given is not None:
        real, source = real_inputs.from_argument(given, graph, root), "the test"
    elif rules.inputs:
        real, source = (
            real_inputs.from_files(rules.inputs, graph),
            ", ".join(path.name for path in rules.inputs[:3]),
        )
    elif not (case.dims or rules.shape or rules.seed) and (beside := real_inputs.test_data_beside(model.path)):
        try:
            real, source = real_inputs.from_files(beside, graph), f"{beside[0].name} beside the model"
        except UsageError as error:
            notes.append(TestDataUnused(error))
    return Request(wishes, rules.seed, real, source, stored.integers if stored else None), notes


def guess_again(graph: Graph, failed: Workload, error: RunError, runs: Callable[[Workload], object]) -> Workload:
    """The first other guess that the model runs on. With none, the error says which flag ends the guessing."""
    for request in workloads.alternatives(graph, failed):
        try:
            workload = workloads.build(graph, request)
            if workload.dims != failed.dims or request.integers != failed.request.integers:
                runs(workload)
                return workload
        except (RunError, UsageError):
            continue
    raise RunError(f"{error}\n{workloads.advice(graph, failed)}")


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
    if recorded.feeds is None and len(today.feeds) > 1:
        raise UsageError("the baseline has the sizes of one feed only")
    kinds = recorded.feeds or [FeedShapes(1, {})]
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
