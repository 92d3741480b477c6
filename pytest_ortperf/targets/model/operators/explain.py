"""Why a model got slower: a profiled pass over both sides, after the verdict is in."""

import hashlib
import math
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.domain.changes import ModelChanged, RuntimeChanged, WorkloadChanged
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import Quantity
from pytest_ortperf.domain.explanations import Question
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.model_causes import ModelExplanation, NodeTimes, OperatorTimes
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.system import files
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.targets.model.operators.causes import Differences, Shift
from pytest_ortperf.targets.model.profiles import Profile, take_profiles
from pytest_ortperf.targets.model.subject import ModelSubject

_PAIRS_FOR_SHARES = 4
_MOST_ROWS = 10


def explain(
    machine: Machine,
    old: ModelSubject | None,
    new: ModelSubject,
    question: Question,
    graphs: tuple[Graph, Graph] | None,
) -> ModelExplanation:
    """`graphs` are those of the old and the new file."""
    machine.progress("profiling")
    folder, changes, ratio = _profile_folder(question.key), question.changes, question.ratio
    old, new = old and replace(old, time_left_s=question.time_left_s), replace(new, time_left_s=question.time_left_s)
    subjects = {"old": old, "new": new} if old else {"new": new}
    paths = {name: folder / f"{name}.json" for name in subjects}
    if new.gpu:  # the two may not fit on it together
        profiles = [take_profiles(machine, [subjects[name]], [paths[name]])[0] for name in subjects]
    else:
        profiles = take_profiles(machine, list(subjects.values()), list(paths.values()))
    differences = Differences(profiles[0] if old else Profile(folder, [], 0), profiles[-1], graphs)
    kinds = {type(change) for change in changes}
    shares = _shares(machine, old, new, ratio) if old and kinds >= {ModelChanged, RuntimeChanged} else None
    cleared = (ModelChanged, RuntimeChanged) if shares and shares["runtime"] < shares["model"] else (ModelChanged,)
    suspects = [change for change in changes if not isinstance(change, cleared)]
    # On other inputs every node differs, and none of them is the cause.
    workload = next((change for change in changes if isinstance(change, WorkloadChanged)), None)
    if new.provider.queues_work:  # its nodes' times would blame the wrong operator
        graph = differences.graph_changes() if old else []
        return ModelExplanation(cause=workload, shares=shares, operators=[], nodes=[], graph=graph, profiles=paths)
    return ModelExplanation(
        cause=(workload or differences.cause(suspects, ratio)) if old else None,
        shares=shares,
        operators=[
            OperatorTimes(shift.op, rounded(shift.old_ms), rounded(shift.new_ms), len(shift.old), len(shift.new))
            for shift in _largest(differences.operators)
        ],
        nodes=[
            NodeTimes(shift.op, rounded(shift.old_ms), rounded(shift.new_ms), shift.node.name, shift.node.inside)
            for shift in _largest(differences.nodes)
        ],
        graph=differences.graph_changes() if old else [],
        profiles=paths,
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


def _largest(shifts: list[Shift]) -> list[Shift]:
    return sorted(shifts, key=lambda shift: -abs(shift.delta_ms))[:_MOST_ROWS]


def _shares(machine: Machine, old: ModelSubject, new: ModelSubject, ratio: float) -> dict[str, float] | None:
    """Runs the old model on the new runtime. The two ratios multiply to the case's."""
    pairs = Pairs(machine, old, replace(old, runtime=new.runtime), Needs(), {})
    log_ratios = []
    try:
        for _ in range(_PAIRS_FOR_SHARES):
            with pairs.open() as pair:
                log_ratios.append(pair.scores[Quantity(Metric.MEDIAN)].value)
    except OrtperfError:  # the new runtime may be unable to load the old model
        return None
    runtime = math.exp(statistics.median(log_ratios))
    return {"runtime": rounded(runtime), "model": rounded(ratio / runtime)}
