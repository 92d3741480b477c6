"""Deciding what a case's model is fed."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.elements import ELEMENTS
from pytest_ortperf.domain.errors import RunError, UsageError, WorkerError
from pytest_ortperf.domain.notes import Note, TestDataUnused
from pytest_ortperf.domain.records import WorkloadRecord
from pytest_ortperf.environments import sessions
from pytest_ortperf.environments.builds import Runtime, worker_environment
from pytest_ortperf.system.workers import Launcher
from pytest_ortperf.targets.model.files import ModelFiles, ModelReader
from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import real_inputs, workloads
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
