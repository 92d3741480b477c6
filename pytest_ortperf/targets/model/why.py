"""Why a model got slower. This runs after the verdict is in, and can't change it.

`explain` profiles both sides. `differences` finds where the time went, and names a cause. Then `remedies` looks for a
session option that brings the speed back.
"""

import hashlib
import math
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import (
    ModelExplanation,
    NodeTimes,
    OperatorTimes,
    Question,
)
from pytest_ortperf.domain.changes import Change, ModelChanged, RuntimeChanged, WorkloadChanged
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import Quantity
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.system import files
from pytest_ortperf.targets.model.differences import Differences, Shift, elements_at
from pytest_ortperf.targets.model.edits import Origins
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.targets.model.remedies import Traits, options_that_could_matter, try_options
from pytest_ortperf.targets.model.subject import (
    ModelSubject,
    Profile,
    take_profiles,
)

_PAIRS_FOR_SHARES = 4
_MOST_ROWS = 10


def explain(
    machine: Machine,
    old: ModelSubject | None,
    new: ModelSubject,
    question: Question,
    graphs: tuple[Graph, Graph] | None,
    tries_options: bool = True,
) -> ModelExplanation:
    """With no old side, it only says where the time goes. `graphs` are those of the old and the new file."""
    machine.progress("profiling")
    folder = _profile_folder(question.key)
    if old:
        old = replace(old, time_left_s=question.time_left_s)
    new = replace(new, time_left_s=question.time_left_s)

    subjects = {"old": old, "new": new} if old else {"new": new}
    paths = {name: folder / f"{name}.json" for name in subjects}
    if new.gpu:  # the two may not fit on it together
        profiles = [take_profiles(machine, [subjects[name]], [paths[name]])[0] for name in subjects]
    else:
        profiles = take_profiles(machine, list(subjects.values()), list(paths.values()))
    old_profile = profiles[0] if old else Profile(folder, [], 0)
    differences = Differences(old_profile, profiles[-1], graphs)
    graph_changes = differences.graph_changes() if old else []
    edited = differences.edits()[:_MOST_ROWS] if old else []

    shares = None
    if old and {type(change) for change in question.changes} >= {ModelChanged, RuntimeChanged}:
        shares = _shares(machine, old, new, question.ratio)

    # On other inputs every node differs, and none of them is the cause.
    new_workload = next((change for change in question.changes if isinstance(change, WorkloadChanged)), None)
    if new.provider.queues_work:  # its nodes' times would blame the wrong operator
        return ModelExplanation(
            cause=new_workload,
            shares=shares,
            operators=[],
            nodes=[],
            graph=graph_changes,
            edited=edited,
            profiles=paths,
        )

    cause = None
    if old:
        cause = new_workload or differences.cause(_suspects(question.changes, shares), question.ratio)
    options = None
    if tries_options and old and _an_option_may_help(old.model != new.model, question.changes, cause):
        traits = _traits(profiles[-1], graphs[1] if graphs else Graph(), differences.origins, cause)
        options = try_options(machine, old, new, list(options_that_could_matter(new, traits)), question)

    is_resolved = not isinstance(cause, causes.TooSmallToProfile)
    return ModelExplanation(
        cause=cause,
        shares=shares,
        operators=[
            OperatorTimes(shift.op, rounded(shift.old_ms), rounded(shift.new_ms), len(shift.old), len(shift.new))
            for shift in _largest(differences.operators)
            if is_resolved
        ],
        nodes=[
            NodeTimes(
                shift.op, rounded(shift.old_ms), rounded(shift.new_ms), differences.named(shift).name, shift.node.inside
            )
            for shift in _largest(differences.nodes)
            if is_resolved
        ],
        graph=graph_changes,
        edited=edited,
        profiles=paths,
        options=options,
    )


def _an_option_may_help(is_another_model: bool, changes: Sequence[Change], cause: causes.ModelCause | None) -> bool:
    """None takes away work that the user has added. In the same model, more nodes are the runtime's doing."""
    if isinstance(cause, WorkloadChanged):
        return False
    if is_another_model:
        return not isinstance(cause, causes.NodesAdded | causes.NodeReshaped | causes.MoreRuns)
    return any(isinstance(change, RuntimeChanged) for change in changes)


def _traits(profile: Profile, graph: Graph, origins: Origins, cause: causes.ModelCause | None) -> Traits:
    return Traits(
        is_rewritten=origins.has_rewritten_nodes,
        # The nodes and weights of an .ort file aren't known.
        has_weights=not graph.nodes or any(len(constant.shape) > 1 for constant in graph.constants.values()),
        has_a_slower_operator=not isinstance(cause, causes.NO_MODEL_CAUSES),
        is_edited=isinstance(cause, causes.NodesEdited),
        node_count=len(profile.nodes),
        elements_made=elements_at(profile.nodes, "outputs"),
    )


def _profile_folder(key: str) -> Path:
    name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:12]
    home = files.cache_folder() / "profiles"
    try:
        files.remove_abandoned(home, "*")
        (home / name).mkdir(parents=True, exist_ok=True)
        (home / name / "new.json").touch()
        return home / name
    except OSError:
        # The profiles must outlast this run, since its report names them. A later run removes them.
        return Path(tempfile.mkdtemp(prefix=files.SCRATCH_PREFIX))


def _shares(machine: Machine, old: ModelSubject, new: ModelSubject, ratio: float) -> dict[str, float] | None:
    """How much of the slowdown is the runtime's, and how much the model's. The two ratios multiply to the case's.

    It runs the old model on both runtimes.
    """
    try:
        replay = Pairs(machine, old, replace(old, runtime=new.runtime), Needs()).replay_times(_PAIRS_FOR_SHARES)
    except OrtperfError:  # the new runtime may be unable to load the old model
        return None
    runtime = math.exp(statistics.median(score.value for score in replay.scores[Quantity(Metric.MEDIAN)]))
    return {"runtime": rounded(runtime), "model": rounded(ratio / runtime)}


def _suspects(changes: Sequence[Change], shares: dict[str, float] | None) -> list[Change]:
    """The changes besides the model's that may have slowed an operator. The runtime is cleared by a smaller share."""
    suspects: list[Change] = [change for change in changes if not isinstance(change, ModelChanged)]
    if shares and shares["runtime"] < shares["model"]:
        return [change for change in suspects if not isinstance(change, RuntimeChanged)]
    return suspects


def _largest(shifts: list[Shift]) -> list[Shift]:
    return sorted(shifts, key=lambda shift: -abs(shift.delta_ms))[:_MOST_ROWS]
