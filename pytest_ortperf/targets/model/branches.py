"""Finding the branches of If nodes that changed, and that no feed reached."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.domain import notes
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import Part, lease
from pytest_ortperf.targets.model import wire
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.graph import Branch, Graph, Input
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.worker.messages import EndProfile

_MARK = "ortperf_branch_"
_INTEGERS = 7  # ONNX's number for an attribute that is a list of them


def changed(old: Graph, new: Graph) -> Iterator[Branch]:
    """Names and the values of weights don't count, since they cost no time."""
    unclaimed = Counter(_structure(old, branch) for branch in old.branches)
    for branch in new.branches:
        unclaimed[structure := _structure(new, branch)] -= 1
        if unclaimed[structure] < 0:
            yield branch


def _structure(graph: Graph, branch: Branch) -> str:
    nodes = [
        (
            node.op,
            {key: [one for one in values if not isinstance(one, Input)] for key, values in node.attributes.items()},
            [graph.constants.get(name) for name in node.inputs],
        )
        for node in graph.nodes[branch.nodes]
    ]
    return repr((branch.is_then, nodes))


def not_reached(
    machine: Machine, subject: ModelSubject, model: ModelFiles, branches: Sequence[Branch], parts: Sequence[Part]
) -> Iterator[notes.Note]:
    """A profile doesn't say which branch a node is in. So a copy of the model is run, with a named node in each."""
    folder = subject.feeds.parent / "marked"
    try:
        marked = replace(
            subject.on_cpu(),
            model=_marked_copy(model, branches, folder),
            options={**subject.on_cpu().options, "opt_level": "disable", "idle": "0ms"},
            profile_prefix=folder / "profile",
        )
        reached = _marks_reached(machine, marked, parts)
    except (OrtperfError, OSError, wire.Malformed) as error:
        yield notes.BranchesNotTraced(len(branches), error)
        return
    missed = [branch for index, branch in enumerate(branches) if index not in reached]
    for branch in missed:
        if not any(other.span.start < branch.span.start <= other.span.end for other in missed):
            yield notes.BranchNotReached(branch.node_name, branch.condition, branch.is_then)


def _marked_copy(model: ModelFiles, branches: Sequence[Branch], folder: Path) -> Path:
    for name, source in zip(model.external, model.paths[1:], strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)  # onnxruntime refuses links
    folder.mkdir(exist_ok=True)
    with model.path.open("rb") as file, (folder / model.path.name).open("wb") as copy:
        wire.copy_with_additions(wire.Reader(file), {one.span: _mark(at) for at, one in enumerate(branches)}, copy)
    return folder / model.path.name


def _mark(index: int) -> bytes:
    """A graph's field that holds one node. It needs no input, and being random, it is never folded away."""
    field, name = wire.encoded_field, f"{_MARK}{index}".encode()
    shape = field(1, b"shape") + field(8, 1) + field(20, _INTEGERS)
    return field(1, field(2, name) + field(3, name) + field(4, b"RandomUniform") + field(5, shape))


def _marks_reached(machine: Machine, subject: ModelSubject, parts: Sequence[Part]) -> set[int]:
    with lease(machine.leases, subject) as cores, Side(machine.launcher, subject, cores) as side:
        side.load()
        side.first_calls()
        if subject.feedback:  # a stream's first call may be unlike the others
            side.run(subject.feed_count)
        for part in parts:
            side.on(part)
        with open(side.ask(EndProfile()).path, errors="replace") as profile:
            return {int(number) for line in profile for number in re.findall(rf"{_MARK}(\d+)", line)}
