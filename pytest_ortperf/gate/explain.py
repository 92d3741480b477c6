"""Why a case got slower: a profiled pass over both sides, after the verdict is in."""

import hashlib
import math
import statistics
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.system import files
from pytest_ortperf.targets.model.operators.causes import Differences, Shift
from pytest_ortperf.targets.model.operators.profiles import Profile, take_profiles

_SHARE_PAIRS = 4
_ROWS = 10


def _profile_folder(key: str) -> Path:
    name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:12]
    home = files.cache_folder() / "profiles"
    try:
        files.remove_abandoned(home, "*")
        (home / name).mkdir(parents=True, exist_ok=True)
        (home / name / "new.json").touch()
        return home / name
    except OSError:
        return files.scratch_folder()


def _row(shift: Shift, by_node: bool) -> Json:
    row = {"op": shift.op, "old_ms": rounded(shift.old_ms), "new_ms": rounded(shift.new_ms)}
    if by_node:
        return row | {"name": shift.node.name, "inside": shift.node.inside}
    return row | {"old_count": len(shift.old), "new_count": len(shift.new)}


def _largest(shifts: list[Shift]) -> list[Shift]:
    return sorted(shifts, key=lambda shift: -abs(shift.delta_ms))[:_ROWS]


def explain(lab: Lab, key: str, old: Subject | None, new: Subject, ratio: float, model_changed: bool) -> Json:
    """With no old side, it says where the time goes, and names no cause."""
    lab.progress("profiling")
    folder = _profile_folder(key)
    subjects = {"old": old, "new": new} if old else {"new": new}
    paths = [folder / f"{name}.json" for name in subjects]
    if new.gpu:  # the two may not fit together
        profiles = [
            take_profiles(lab, [subject], [path])[0] for subject, path in zip(subjects.values(), paths, strict=True)
        ]
    else:
        profiles = take_profiles(lab, list(subjects.values()), paths)
    differences = Differences(profiles[0] if old else Profile(folder, [], 0), profiles[-1])
    blamed, shares = _other_changes(old, new) if old else [], None
    if old and model_changed and old.runtime.python != new.runtime.python:
        shares = _shares(lab, old, new, ratio)
        if shares and shares["runtime"] < shares["model"]:
            blamed = blamed[1:]
    return {
        "cause": differences.cause(" and ".join(blamed) or None) if old else None,
        "shares": shares,
        "operators": [_row(shift, False) for shift in _largest(differences.operators)],
        "nodes": [_row(shift, True) for shift in _largest(differences.nodes)],
        "graph": differences.graph_changes() if old else [],
        "profiles": dict(zip(subjects, map(str, paths), strict=True)),
    }


def _other_changes(old: Subject, new: Subject) -> list[str]:
    changes = [f"{new.runtime.label} (was {old.runtime.label})"] if old.runtime.python != new.runtime.python else []
    return changes + [
        f"{key}={new.options.get(key, 'unset')} (was {old.options.get(key, 'unset')})"
        for key in sorted({*old.options, *new.options})
        if old.options.get(key) != new.options.get(key)
    ]


def _shares(lab: Lab, old: Subject, new: Subject, ratio: float) -> Json | None:
    """Runs the old model on the new runtime. The two ratios multiply to the case's."""
    pairs = Pairs(lab, old, replace(old, runtime=new.runtime), Needs(), {})
    scores = []
    try:
        for _ in range(_SHARE_PAIRS):
            with pairs.open() as pair:
                scores.append(pair.scores["median"])
    except OrtperfError:  # the new runtime may be unable to load the old model
        return None
    runtime = math.exp(statistics.median(scores))
    return {"runtime": rounded(runtime), "model": rounded(ratio / runtime)}
