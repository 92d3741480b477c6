"""Why one model's runs take longer. Where the traces don't settle that, the model is tried outside the code."""

import contextlib
import functools
import itertools
import math
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from pytest_ortperf.domain import code_causes as why
from pytest_ortperf.domain.changes import Change, RuntimeChanged, VariableChanged, differences
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.explanations import Question
from pytest_ortperf.domain.model_causes import ModelExplanation, NoOperatorSlower, ProfileDisagrees
from pytest_ortperf.domain.traces import TracedRuns, element_count
from pytest_ortperf.measure.scores import without_drift
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.measure.turns import LONG_TURNS, take_turns
from pytest_ortperf.targets.code import bare
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.targets.code.why.split import ModelUse
from pytest_ortperf.targets.model.inputs import real_inputs, workloads
from pytest_ortperf.targets.model.operators.explain import explain
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.worker.watch.events import SessionBuilt

# Counts and sizes within this ratio of each other are the same.
_SAME = 1.01
# Tried by itself, the model must slow by this share of what it did in the code, in logarithms.
_LEAST_REPRODUCED = 0.4
# Beside a reason with this share, no other is looked for.
_MOST = 0.75
_FIELDS: dict[type, tuple[str, ...]] = {
    why.FedOtherwise: ("feeds",),
    why.SettingsChanged: ("provider", "threads", "options", "gpu"),
    why.FileChanged: ("model",),
    why.RuntimeSlower: ("runtime",),
}


class ModelInquiry:
    def __init__(
        self, codebase: Codebase, uses: tuple[ModelUse, ModelUse], sides: Sequence[CodeSubject], question: Question
    ) -> None:
        self._codebase, self._uses, self._sides, self._question = codebase, uses, sides, question
        self._old, self._new = uses
        self.explanation: ModelExplanation | None = None

    def reasons(self, ratio: float) -> list[tuple[why.Reason, float]]:
        """Each with its share of the time that the runs have gained. They take `ratio` times as long."""
        old, new = self._old, self._new
        more_often = new.run_count / old.run_count
        if more_often <= _SAME:
            return self._for_each_run(ratio / more_often)
        # More runs are often smaller ones, and the same work in pieces costs more.
        share = min(1.0, math.log(more_often) / math.log(max(ratio, _SAME)))
        reasons: list[tuple[why.Reason, float]] = [(why.RunsMoreOften(new.name, old.runs, new.runs), share)]
        if share < _MOST:
            reasons += [(reason, (1 - share) * own) for reason, own in self._for_each_run(ratio / more_often)]
        return reasons

    def _for_each_run(self, ratio: float) -> list[tuple[why.Reason, float]]:
        found = list(self._differences())
        if any(isinstance(one, why.FileChanged) for one in found) and not self._old_file_takes_new_feed:
            # The new file asks for another feed, so that is no cause of its own.
            found = [one for one in found if not isinstance(one, why.FedOtherwise)]
        if not found:
            variables = [change for change in self._question.changes if isinstance(change, VariableChanged)]
            return [(why.RunsSlower(self._new.name, ratio, variables), 1.0)]
        shares = self._shares(found, ratio) if len(found) > 1 else [1.0]
        if shares is None:
            return [(why.SeveralDifferences(found), 1.0)]
        most = max(shares)
        return [
            (self._looked_into(one, ratio**share) if share == most else one, share)
            for one, share in zip(found, shares, strict=True)
        ]

    @functools.cached_property
    def _old_file_takes_new_feed(self) -> bool:
        """True also where that can't be tried."""
        old, new = self._old, self._new
        graph = self._codebase.models.reader.graph(old.file) if old.file else None
        if not (graph and new.feed):
            return True
        try:
            workloads.build(graph, workloads.Request(real=real_inputs.from_files([new.feed], graph)))
        except OrtperfError:
            return False
        return old.inputs == new.inputs

    def _differences(self) -> Iterator[why.ModelDifference]:
        old, new = self._old, self._new
        assert old.busiest and new.busiest
        if is_more_work(old.runs, new.runs):
            yield why.FedOtherwise(new.name, old.runs, new.runs)
        if changed := list(differences(settings_of(old.busiest), settings_of(new.busiest))):
            yield why.SettingsChanged(new.name, changed)
        reader = self._codebase.models.reader
        if old.file and new.file and reader.files(old.file).digest != reader.files(new.file).digest:
            yield why.FileChanged(new.name, old.name)
        for change in self._question.changes:
            if isinstance(change, RuntimeChanged):
                yield why.RuntimeSlower(new.name, change)

    def _shares(self, found: Sequence[why.ModelDifference], ratio: float) -> list[float] | None:
        """Goes from the old model to the new, one difference at a time. None if that shows nothing."""
        machine = self._codebase.machine
        try:
            old, new = self._bare()
            steps = [old]
            for one in found:
                names = _FIELDS[type(one)]
                if isinstance(one, why.FileChanged) and not self._old_file_takes_new_feed:
                    names += _FIELDS[why.FedOtherwise]
                steps.append(replace(steps[-1], **{name: getattr(new, name) for name in names}))
            with lease(machine.leases, *steps) as cores, contextlib.ExitStack() as stack:
                sides = []
                for step in steps:
                    sides.append(stack.enter_context(Side(machine.launcher, step, cores)))
                    sides[-1].start()
                    sides[-1].pause()
                turns = take_turns(sides, LONG_TURNS._replace(rounds=12, rounds_far_apart=4))
        except OrtperfError:  # one model may be unable to take the other's feed
            return None
        times = without_drift([[statistics.median(turn.times_ns) for turn in own] for own in turns])
        logs = [max(0.0, math.log(after / before)) for before, after in itertools.pairwise(times)]
        if sum(logs) <= max(0.0, math.log(ratio)) * _LEAST_REPRODUCED:
            return None
        return [one / sum(logs) for one in logs]

    def _looked_into(self, found: why.ModelDifference, ratio: float) -> why.ModelDifference:
        """For another file or runtime, the operators are profiled, with all else as it is today."""
        if not isinstance(found, why.FileChanged | why.RuntimeSlower):
            return found
        reader, changes = self._codebase.models.reader, _suspects(found)
        with contextlib.suppress(OrtperfError):
            old, new = self._bare()
            if isinstance(found, why.RuntimeSlower):
                old = replace(new, runtime=old.runtime)
            else:
                same_feed = _inputs(self._old.runs) != _inputs(self._new.runs) and self._old_file_takes_new_feed
                old = replace(new, model=old.model, feeds=new.feeds if same_feed else old.feeds)
            graphs = reader.graph(old.model), reader.graph(new.model)
            question = Question(
                key=f"{self._question.key}/{found.model}",
                changes=changes,
                ratio=ratio,
                time_left_s=self._question.time_left_s,
            )
            both = (graphs[0], graphs[1]) if graphs[0] and graphs[1] else None
            self.explanation = explain(self._codebase.machine, old, new, question, both)
            if not isinstance(self.explanation.cause, NoOperatorSlower | ProfileDisagrees):
                return msgspec.structs.replace(found, cause=self.explanation.cause)
        return found

    def _bare(self) -> list[ModelSubject]:
        """The old and the new model outside the code, each on its costliest feed. Raises OrtperfError."""
        subjects = []
        for use, side in zip(self._uses, self._sides, strict=True):
            graph = self._codebase.models.reader.graph(use.file) if use.file else None
            if not (graph and use.file and use.feed and use.busiest):
                raise OrtperfError("The model or its feed couldn't be saved.")
            feeds = Path(tempfile.mkdtemp(dir=side.folder), "feeds")
            request = workloads.Request(real=real_inputs.from_files([use.feed], graph))
            digest = workloads.build(graph, request).save(feeds)
            provider = bare.provider_of(use.busiest)
            subjects.append(
                ModelSubject(
                    runtime=side.runtime,
                    model=use.file,
                    feeds=feeds,
                    digests=self._codebase.models.reader.files(use.file).digest + digest,
                    provider=provider,
                    threads=use.busiest.threads or None,
                    options=bare.options_of(use.busiest.options, use.busiest.libraries),
                    env=side.env,
                    gpu=side.gpu if provider.runs_on_a_device else None,
                    timeout_s=side.timeout_s,
                    time_left_s=self._question.time_left_s,
                )
            )
        return subjects


def _suspects(found: why.ModelDifference) -> list[Change]:
    return [found.change] if isinstance(found, why.RuntimeSlower) else []


def settings_of(built: SessionBuilt) -> dict[str, str]:
    """A path differs between the trees, and says nothing."""
    options = {key: value for key, value in built.options.items() if not Path(value).is_absolute()}
    return {"provider": bare.provider_of(built).name, "threads": str(built.threads or ""), **options}


def _inputs(runs: Sequence[TracedRuns]) -> set[tuple[str, ...]]:
    return {tuple(sorted(one.inputs.values())) for one in runs}


def is_more_work(old: Sequence[TracedRuns], new: Sequence[TracedRuns]) -> bool:
    """Whether a run is fed otherwise, in a way that can cost time. Fewer elements of the same types can't."""

    def types(runs: Sequence[TracedRuns]) -> set[str]:
        return {text.partition("[")[0] for one in runs for text in one.inputs.values()}

    def elements(one: TracedRuns) -> int:
        return sum(map(element_count, one.inputs.values()))

    def mean_elements(runs: Sequence[TracedRuns]) -> float:
        return statistics.fmean(list(map(elements, runs)), [one.count for one in runs])

    if _inputs(old) == _inputs(new):  # only the mix can differ
        return mean_elements(new) > mean_elements(old) * _SAME
    is_more_varied = len(new) > len(old) or max(map(elements, new)) > max(map(elements, old))
    return types(old) != types(new) or is_more_varied or mean_elements(new) * _SAME >= mean_elements(old)
