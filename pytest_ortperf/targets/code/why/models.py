"""The models' part in a slower call.

`split` divides a side's traced calls into each model's runs, the building of its sessions, and all else. `paired` finds
each model's counterpart on the other side. `ModelInquiry` then asks why one model's runs take longer.
"""

import bisect
import contextlib
import functools
import itertools
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from pytest_ortperf.config import providers
from pytest_ortperf.config.options import CUSTOM_OPS, parse_key, parse_value
from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import (
    ModelExplanation,
    Question,
    SessionTrace,
    Stage,
    TracedRuns,
    element_count,
)
from pytest_ortperf.domain.changes import Change, RuntimeChanged, VariableChanged, differences
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.measure.scores import without_drift
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import LONG_TURNS, lease
from pytest_ortperf.measure.turns import take_turns
from pytest_ortperf.targets.code import subject
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.targets.code.usage import SeenSession
from pytest_ortperf.targets.code.why.profiles import Observed, Span
from pytest_ortperf.targets.model.inputs import real_inputs, workloads
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.targets.model.why import explain
from pytest_ortperf.worker.watch.events import SessionBuilt, SessionRan

# Splitting a side's calls into each model's runs, the building of sessions, and all else.

Series = list[float]
"""For each turn, the milliseconds in one of its calls."""


@dataclass(eq=False)
class ModelUse:
    """All the sessions of one model, on one side."""

    name: str
    running: Series
    building: Series
    sessions: list[SeenSession] = field(default_factory=list)
    runs: list[TracedRuns] = field(default_factory=list)
    """Of one call, the costliest first."""
    builds: float = 0
    """In one call."""
    busiest: SessionBuilt | None = None
    """The session that ran longest."""

    @property
    def run_count(self) -> float:
        return sum(runs.count for runs in self.runs)

    @property
    def inputs(self) -> set[str]:
        return {name for runs in self.runs for name in runs.inputs}

    @property
    def file(self) -> Path | None:
        """None if it is gone, as one is that the test made for itself."""
        if not self.busiest:
            return None
        name = self.busiest.model_file or self.busiest.saved_as
        return Path(name) if name and Path(name).is_file() else None

    @property
    def feed(self) -> Path | None:
        """The costliest of those that were saved."""
        saved = {repr(feed.inputs): feed.file for session in self.sessions for feed in session.feeds}
        for runs in self.runs:
            if repr(runs.inputs) in saved:
                return Path(saved[repr(runs.inputs)])
        return None


@dataclass
class Split:
    calls: Series
    """The whole call, without the time that watching it took."""
    python: Series
    """All but running and building sessions."""
    models: dict[str, ModelUse]
    """Those that the calls ran or built, by name."""
    sessions: list[SessionTrace]


class _Stretch(NamedTuple):
    """A time in which a session ran or was built, or in which we recorded a run."""

    began_ns: int
    took_ns: int
    counts_for: Series | None
    """None for our own time."""


class _TracedCalls:
    """Tells in which turn something happened."""

    def __init__(self, turns: Sequence[Sequence[Span]]) -> None:
        self._calls = [(start, end, turn) for turn, spans in enumerate(turns) for start, end in spans]
        self._starts = [start for start, _, _ in self._calls]
        self.count = len(self._calls)

    def turn_at(self, time_ns: int) -> int | None:
        """None between calls, as in a `setup`."""
        index = bisect.bisect_right(self._starts, time_ns) - 1
        if index < 0:
            return None
        _, end, turn = self._calls[index]
        return turn if time_ns <= end else None

    def runs_of(self, session: SeenSession) -> list[SessionRan]:
        return [run for runs in session.runs.values() for run in runs if self.turn_at(run.began_ns) is not None]

    def built(self, session: SeenSession) -> bool:
        """Whether one of these calls built it."""
        return self.turn_at(session.built.began_ns) is not None


def split(observed: Observed, name_of: Callable[[str], str]) -> Split:
    """`name_of` gives the name under which a model's file is shown."""
    traced = _TracedCalls(observed.turns)
    turn_count = len(observed.turns)

    models: dict[str, ModelUse] = {}
    stretches_in: dict[int | None, list[_Stretch]] = defaultdict(list)
    for session in observed.seen.sessions:
        built = session.built
        name = subject.model_label(built, name_of)
        use = models.setdefault(name, ModelUse(name, [0.0] * turn_count, [0.0] * turn_count))
        use.sessions.append(session)
        stretches_in[traced.turn_at(built.began_ns)].append(_Stretch(built.began_ns, built.build_ns, use.building))
        for run in traced.runs_of(session):
            stretches_in[traced.turn_at(run.began_ns)] += [
                _Stretch(run.began_ns, run.run_ns, use.running),
                _Stretch(run.began_ns + run.run_ns, run.watching_ns, None),
            ]

    for use in models.values():
        use.runs = subject.by_inputs([run for session in use.sessions for run in traced.runs_of(session)], traced.count)
        use.busiest = max(use.sessions, key=lambda session: sum(run.run_ns for run in traced.runs_of(session))).built
        use.builds = sum(map(traced.built, use.sessions)) / traced.count

    calls = []
    python = []
    for turn, spans in enumerate(observed.turns):
        call_ms, python_ms = _share_out(turn, spans, stretches_in[turn])
        calls.append(call_ms)
        python.append(python_ms)

    in_use = {name: use for name, use in models.items() if use.runs or use.builds}
    # Of the sessions that every call builds anew, only those of the traced calls are shown.
    shown = [session for session in observed.seen.sessions if session.stage is not Stage.CALL or traced.built(session)]
    return Split(calls, python, in_use, subject.summarised(shown, name_of, traced.runs_of, traced.count))


def _share_out(turn: int, spans: Sequence[Span], stretches: Sequence[_Stretch]) -> tuple[float, float]:
    """Add each stretch of a turn to its series. Returns the milliseconds in one call, and those of Python in it."""
    to_ms_per_call = 1e-6 / len(spans)
    covered_ns = _covered_ns((stretch.began_ns, stretch.began_ns + stretch.took_ns) for stretch in stretches)
    python_ms = max(0, sum(end - start for start, end in spans) - covered_ns) * to_ms_per_call
    # Runs in several threads overlap. They share the time in which any of them was running.
    scale = to_ms_per_call * covered_ns / max(1, sum(stretch.took_ns for stretch in stretches))

    call_ms = python_ms
    for stretch in stretches:
        if stretch.counts_for is not None:
            stretch.counts_for[turn] += stretch.took_ns * scale
            call_ms += stretch.took_ns * scale
    return call_ms, python_ms


def _covered_ns(intervals: Iterable[tuple[int, int]]) -> int:
    total = 0
    reached = 0
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def paired(old: Sequence[ModelUse], new: Sequence[ModelUse]) -> list[tuple[ModelUse | None, ModelUse | None]]:
    """Every model once, with the one that stands for it on the other side, if there is one."""
    unpaired_old = list(old)
    unpaired_new = list(new)
    pairs: list[tuple[ModelUse | None, ModelUse | None]] = []
    surest_first: list[Callable[[ModelUse, ModelUse], bool]] = [
        lambda was, now: was.name == now.name,
        lambda was, now: Path(was.name).name == Path(now.name).name and was.inputs == now.inputs,
        # A pipeline's models often call their inputs the same, and differ in what they are fed.
        lambda was, now: was.inputs == now.inputs and _inputs(was.runs) == _inputs(now.runs),
        lambda was, now: was.inputs == now.inputs,
        lambda was, now: len(unpaired_old) == len(unpaired_new) == 1,
    ]
    for is_alike in surest_first:
        for now in list(unpaired_new):
            was = next((candidate for candidate in unpaired_old if is_alike(candidate, now)), None)
            if was:
                pairs.append((was, now))
                unpaired_old.remove(was)
                unpaired_new.remove(now)
    pairs += [(None, use) for use in unpaired_new]
    pairs += [(use, None) for use in unpaired_old]
    return pairs


def is_another_file(codebase: Codebase, old: ModelUse, new: ModelUse) -> bool:
    """Models that were given as bytes, and not saved, can still be told apart by their sizes."""
    if old.file and new.file:
        reader = codebase.models.reader
        return reader.files(old.file).digest != reader.files(new.file).digest
    old_bytes, new_bytes = (use.busiest.model_bytes if use.busiest else 0 for use in (old, new))
    return bool(old_bytes and new_bytes) and old_bytes != new_bytes


# Why one model's runs take longer.

# Counts and sizes within this ratio of each other are the same.
_SAME = 1.01
# Tried by itself, the model must slow by this share of what it did in the code, in logarithms.
_LEAST_REPRODUCED = 0.4
# Beside a reason with this share, no other is looked for.
_MOST = 0.75
# The fields of a `ModelSubject` that each kind of difference lies in.
_FIELDS: dict[type, tuple[str, ...]] = {
    causes.FedOtherwise: ("feeds",),
    causes.SettingsChanged: ("provider", "threads", "options", "gpu"),
    causes.FileChanged: ("model",),
    causes.RuntimeSlower: ("runtime",),
}


class ModelInquiry:
    """Finds why one model's runs take longer in a call.

    1. If it runs more often, that is the reason for as much of the time as it accounts for.
    2. For the rest, the traces show what differs about a run: the feed, the settings, the file or the runtime.
    3. If several of those differ, the model is timed outside the code with one changed at a time, to share the blame.
    4. If the file or the runtime has most of it, the operators are profiled, as for a model's own case. With
       `tries_options`, so are a few session options tried.

    explanation: what step 4 found, if it was taken.
    """

    def __init__(
        self,
        codebase: Codebase,
        uses: tuple[ModelUse, ModelUse],
        sides: Sequence[CodeSubject],
        question: Question,
        tries_options: bool,
    ) -> None:
        """The old side is first in `uses` and in `sides`."""
        self._codebase = codebase
        self._old, self._new = uses
        self._sides = sides
        self._question = question
        self._tries_options = tries_options
        self.explanation: ModelExplanation | None = None

    def reasons(self, ratio: float) -> list[tuple[causes.Reason, float]]:
        """Each with its share of the time that the runs have gained. They take `ratio` times as long."""
        old, new = self._old, self._new
        more_often = new.run_count / old.run_count
        if more_often <= _SAME:
            return self._for_each_run(ratio / more_often)
        # More runs are often smaller ones, and the same work in pieces costs more.
        share = min(1.0, math.log(more_often) / math.log(max(ratio, _SAME)))
        reasons: list[tuple[causes.Reason, float]] = [(causes.RunsMoreOften(new.name, old.runs, new.runs), share)]
        if share < _MOST:
            for reason, share_of_the_rest in self._for_each_run(ratio / more_often):
                reasons.append((reason, (1 - share) * share_of_the_rest))
        return reasons

    def _for_each_run(self, ratio: float) -> list[tuple[causes.Reason, float]]:
        """Why one run takes `ratio` times as long."""
        suspects = list(self._differences())
        has_another_file = any(isinstance(suspect, causes.FileChanged) for suspect in suspects)
        if has_another_file and not self._old_file_takes_new_feed:
            # The new file asks for another feed, so that is no cause of its own.
            suspects = [suspect for suspect in suspects if not isinstance(suspect, causes.FedOtherwise)]
        if not suspects:
            variables = [change for change in self._question.changes if isinstance(change, VariableChanged)]
            return [(causes.RunsSlower(self._new.name, ratio, variables), 1.0)]

        shares = self._shares(suspects, ratio) if len(suspects) > 1 else [1.0]
        if shares is None:
            return [(causes.SeveralDifferences(suspects), 1.0)]
        reasons: list[tuple[causes.Reason, float]] = []
        for suspect, share in zip(suspects, shares, strict=True):
            reason = self._looked_into(suspect, ratio**share) if share == max(shares) else suspect
            reasons.append((reason, share))
        return reasons

    @functools.cached_property
    def _old_file_takes_new_feed(self) -> bool:
        """True also where that can't be tried."""
        old, new = self._old, self._new
        graph = self._codebase.models.reader.graph(old.file) if old.file else None
        if not (graph and new.feed):
            return True
        try:
            workloads.build(graph, workloads.InputRequest(real=real_inputs.from_files([new.feed], graph)))
        except OrtperfError:
            return False
        return old.inputs == new.inputs

    def _differences(self) -> Iterator[causes.ModelDifference]:
        old, new = self._old, self._new
        assert old.busiest and new.busiest
        if is_more_work(old.runs, new.runs):
            yield causes.FedOtherwise(new.name, old.runs, new.runs)
        changed = _differing_settings(old, new)
        if changed:
            yield causes.SettingsChanged(new.name, changed)
        if is_another_file(self._codebase, old, new):
            yield causes.FileChanged(new.name, old.name)
        for change in self._question.changes:
            if isinstance(change, RuntimeChanged):
                yield causes.RuntimeSlower(new.name, change)

    def _shares(self, suspects: Sequence[causes.ModelDifference], ratio: float) -> list[float] | None:
        """Each one's share of the slowdown. None if trying them shows nothing."""
        try:
            times = self._time_in_turns(self._steps_through(suspects))
        except OrtperfError:  # one model may be unable to take the other's feed
            return None
        log_ratios = [max(0.0, math.log(after / before)) for before, after in itertools.pairwise(times)]
        total = sum(log_ratios)
        if total <= max(0.0, math.log(ratio)) * _LEAST_REPRODUCED:
            return None
        return [log_ratio / total for log_ratio in log_ratios]

    def _steps_through(self, suspects: Sequence[causes.ModelDifference]) -> list[ModelSubject]:
        """From the old model to the new, one difference at a time."""
        old, new = self._outside_the_code()
        steps = [old]
        for suspect in suspects:
            names = _FIELDS[type(suspect)]
            if isinstance(suspect, causes.FileChanged) and not self._old_file_takes_new_feed:
                names += _FIELDS[causes.FedOtherwise]
            steps.append(replace(steps[-1], **{name: getattr(new, name) for name in names}))
        return steps

    def _time_in_turns(self, subjects: Sequence[ModelSubject]) -> Sequence[float]:
        machine = self._codebase.machine
        with lease(machine.leases, *subjects) as cores, contextlib.ExitStack() as stack:
            sides = []
            for model in subjects:
                side = stack.enter_context(Side(machine.launcher, model, cores))
                side.start()
                side.pause()
                sides.append(side)
            turns_by_side = take_turns(sides, LONG_TURNS._replace(rounds=12, rounds_far_apart=4))
        return without_drift([[statistics.median(turn.times_ns) for turn in turns] for turns in turns_by_side])

    def _looked_into(self, suspect: causes.ModelDifference, ratio: float) -> causes.ModelDifference:
        """For another file or runtime, the operators are profiled, with all else as it is today."""
        if not isinstance(suspect, causes.FileChanged | causes.RuntimeSlower):
            return suspect
        reader = self._codebase.models.reader
        changes: list[Change] = []
        with contextlib.suppress(OrtperfError):
            old, new = self._outside_the_code()
            if isinstance(suspect, causes.RuntimeSlower):
                old = replace(new, runtime=old.runtime)
                changes.append(suspect.change)
            else:
                gets_new_feed = _inputs(self._old.runs) != _inputs(self._new.runs) and self._old_file_takes_new_feed
                old = replace(new, model=old.model, feeds=new.feeds if gets_new_feed else old.feeds)

            old_graph = reader.graph(old.model)
            new_graph = reader.graph(new.model)
            graphs = (old_graph, new_graph) if old_graph and new_graph else None
            question = Question(
                key=f"{self._question.key}/{suspect.model}",
                changes=changes,
                ratio=ratio,
                time_left_s=self._question.time_left_s,
            )
            self.explanation = explain(self._codebase.machine, old, new, question, graphs, self._tries_options)
            if not isinstance(self.explanation.cause, causes.NO_MODEL_CAUSES):
                return msgspec.structs.replace(suspect, cause=self.explanation.cause)
            # Operators that don't show the slowdown would mislead.
            self.explanation = msgspec.structs.replace(self.explanation, operators=[], nodes=[])
        return suspect

    def _outside_the_code(self) -> list[ModelSubject]:
        """The old and the new model, each by itself on its costliest feed. Raises OrtperfError."""
        uses = (self._old, self._new)
        return [self._by_itself(use, side) for use, side in zip(uses, self._sides, strict=True)]

    def _by_itself(self, use: ModelUse, side: CodeSubject) -> ModelSubject:
        reader = self._codebase.models.reader
        graph = reader.graph(use.file) if use.file else None
        if not (graph and use.file and use.feed and use.busiest):
            raise OrtperfError("The model or its feed couldn't be saved.")
        feeds = Path(tempfile.mkdtemp(dir=side.folder), "feeds")
        request = workloads.InputRequest(real=real_inputs.from_files([use.feed], graph))
        digest = workloads.build(graph, request).save(feeds)
        provider = provider_of(use.busiest)
        return ModelSubject(
            runtime=side.runtime,
            model=use.file,
            feeds=feeds,
            digests=reader.files(use.file).digest + digest,
            provider=provider,
            threads=use.busiest.threads or None,
            options=options_of(use.busiest.options, use.busiest.libraries),
            env=side.env,
            gpu=side.gpu if provider.runs_on_a_device else None,
            timeout_s=side.timeout_s,
            time_left_s=self._question.time_left_s,
        )


def _inputs(traced: Sequence[TracedRuns]) -> set[tuple[str, ...]]:
    """The types and shapes of each feed, whatever its inputs are called."""
    return {tuple(sorted(runs.inputs.values())) for runs in traced}


def is_more_work(old: Sequence[TracedRuns], new: Sequence[TracedRuns]) -> bool:
    """Whether a run is fed otherwise, in a way that can cost time. Fewer elements of the same types can't."""

    def types(traced: Sequence[TracedRuns]) -> set[str]:
        return {text.partition("[")[0] for runs in traced for text in runs.inputs.values()}

    def elements(runs: TracedRuns) -> int:
        return sum(map(element_count, runs.inputs.values()))

    def mean_elements(traced: Sequence[TracedRuns]) -> float:
        return statistics.fmean(list(map(elements, traced)), weights=[runs.count for runs in traced])

    if _inputs(old) == _inputs(new):  # only the mix can differ
        return mean_elements(new) > mean_elements(old) * _SAME
    is_more_varied = len(new) > len(old) or max(map(elements, new)) > max(map(elements, old))
    return types(old) != types(new) or is_more_varied or mean_elements(new) * _SAME >= mean_elements(old)


# What code chose for a session, in the terms of the gate's own settings.


def _differing_settings(old: ModelUse, new: ModelUse) -> list[tuple[str, str | None, str | None]]:
    """Each setting in which the two busiest sessions differ, with its old and its new value."""
    if not (old.busiest and new.busiest):
        return []
    return list(differences(_settings_of(old.busiest), _settings_of(new.busiest)))


def _settings_of(built: SessionBuilt) -> dict[str, str]:
    """An option that is a path is left out, since that always differs between the two versions' folders."""
    options = {key: value for key, value in built.options.items() if not Path(value).is_absolute()}
    return {"provider": provider_of(built).name, "threads": str(built.threads or ""), **options}


def options_of(chosen: Mapping[str, str], libraries: Sequence[str] = ()) -> dict[str, str]:
    """A session's options as the gate spells them. Those that it has no name for are left out."""
    options = {CUSTOM_OPS: "\n".join(libraries)} if libraries else {}
    for name, value in chosen.items():
        with contextlib.suppress(UsageError):
            key = parse_key(name, "")
            options[key] = parse_value(key, value, "")
    return options


def provider_of(built: SessionBuilt) -> providers.Provider:
    return providers.lookup(built.provider) or providers.CPU
