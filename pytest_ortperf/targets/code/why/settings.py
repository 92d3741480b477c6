"""Trying each setting of a session that differs, by itself, inside the user's own code.

A setting may slow what runs beside the model, as threads that spin do. The model's own time doesn't show that.
"""

import contextlib
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_ortperf.domain import code_causes as why
from pytest_ortperf.domain.changes import differences
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import Quantity
from pytest_ortperf.domain.explanations import Question
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.targets.code import bare
from pytest_ortperf.targets.code.subject import CodeSubject, Trial
from pytest_ortperf.targets.code.why.models import settings_of
from pytest_ortperf.targets.code.why.split import ModelUse

# Each costs two pairs of processes.
_MOST_TRIED, _PAIRS = 3, 2


def tried(
    machine: Machine, sides: Sequence[CodeSubject], models: Sequence[tuple[ModelUse, ModelUse]], question: Question
) -> Iterator[why.SettingTried]:
    """Every setting that differs, whether or not there was time to try it."""
    count = 0
    for old, new in models:
        for name, was, now in differing(old, new):
            ratio, count = None, count + 1
            if count <= _MOST_TRIED and name != "provider":
                # onnxruntime can't be told to unset an entry, so the side that lacks it gets the other's value.
                side, use, value = (sides[1], new, was) if was else (sides[0], old, now)
                with contextlib.suppress(OrtperfError):
                    ratio = _ratio(machine, side, use, {name: value or ""}, question) ** (-1 if was else 1)
            yield why.SettingTried(why.SettingsChanged(new.name, [(name, was, now)]), ratio)


def differing(old: ModelUse, new: ModelUse) -> list[tuple[str, str | None, str | None]]:
    return list(differences(settings_of(old.busiest), settings_of(new.busiest))) if old.busiest and new.busiest else []


def _ratio(machine: Machine, side: CodeSubject, use: ModelUse, setting: dict[str, str], question: Question) -> float:
    """How many times worse the failed metric is with the setting than without. Raises OrtperfError."""
    assert use.busiest is not None
    threads = int(setting.pop("threads", 0)) or None
    trial = Trial(os.path.basename(use.busiest.model_file), bare.options_of(setting, []), threads)
    if not (trial.options or threads):
        raise OrtperfError("It can't be set from outside.")
    side, metric = replace(side, time_left_s=question.time_left_s), question.metric
    pairs, logs = Pairs(machine, side, replace(side, trial=trial), Needs([metric], question.callers), {}), []
    for _ in range(_PAIRS):
        with pairs.open() as pair:
            if (score := pair.scores.get(Quantity(metric))) is None:
                raise OrtperfError("The metric wasn't measured.")
            logs.append(-score.value if metric.more_is_better else score.value)
    return math.exp(statistics.fmean(logs))
