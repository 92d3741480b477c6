"""Why one model's runs take longer. Where the traces don't settle that, the model is tried outside the code."""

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

import msgspec

from pytest_ortperf.config import providers
from pytest_ortperf.config.options import CUSTOM_OPS, parse_key, parse_value
from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import (
    ModelExplanation,
    NoOperatorSlower,
    ProfileDisagrees,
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
from pytest_ortperf.targets.code.why.profiles import Observed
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
        return sum(one.count for one in self.runs)

    @property
    def inputs(self) -> set[str]:
        return {name for one in self.runs for name in one.inputs}

    @property
    def file(self) -> Path | None:
        """None if it is gone, as one is that the test made for itself."""
        name = self.busiest and (self.busiest.model_file or self.busiest.saved_as)
        return Path(name) if name and Path(name).is_file() else None

    @property
    def feed(self) -> Path | None:
        """The costliest of those that were saved."""
        saved = {repr(feed.inputs): feed.file for session in self.sessions for feed in session.feeds}
        return next((Path(saved[key]) for one in self.runs if (key := repr(one.inputs)) in saved), None)


@dataclass
class Split:
    calls: Series
    python: Series
    models: dict[str, ModelUse]
    sessions: list[SessionTrace]


def split(observed: Observed, name_of: Callable[[str], str]) -> Split:
    """`name_of` gives the name under which a model's file is shown."""
    spans = [(start, end, turn) for turn, own in enumerate(observed.turns) for start, end in own]
    starts, turn_count = [span[0] for span in spans], len(observed.turns)

    def turn_at(time_ns: int) -> int | None:
        """None between calls, as in a `setup`."""
        index = bisect.bisect_right(starts, time_ns) - 1
        return spans[index][2] if index >= 0 and time_ns <= spans[index][1] else None

    def runs_of(session: SeenSession) -> list[SessionRan]:
        return [run for runs in session.runs.values() for run in runs if turn_at(run.began_ns) is not None]

    models: dict[str, ModelUse] = {}
    # In each turn: when something began, how long it took, and the series that it counts for. None is our own time.
    busy: dict[int | None, list[tuple[int, int, Series | None]]] = defaultdict(list)
    for session in observed.seen.sessions:
        name, built = subject.model_label(session.built, name_of), session.built
        use = models.setdefault(name, ModelUse(name, [0.0] * turn_count, [0.0] * turn_count))
        use.sessions.append(session)
        busy[turn_at(built.began_ns)].append((built.began_ns, built.build_ns, use.building))
        for run in runs_of(session):
            busy[turn_at(run.began_ns)].append((run.began_ns, run.run_ns, use.running))
            busy[turn_at(run.began_ns)].append((run.began_ns + run.run_ns, run.watching_ns, None))
    for use in models.values():
        use.runs = subject.by_inputs([run for session in use.sessions for run in runs_of(session)], len(spans))
        use.busiest = max(use.sessions, key=lambda session: sum(run.run_ns for run in runs_of(session))).built
    calls, python = [], []
    for turn, own in enumerate(observed.turns):
        per_call = 1e-6 / len(own)
        covered_ns = _covered_ns((start, start + took) for start, took, _ in busy[turn])
        # Runs in several threads overlap. They share the time in which any of them was running.
        scale = per_call * covered_ns / max(1, sum(took for _, took, _ in busy[turn]))
        python.append(max(0, sum(end - start for start, end in own) - covered_ns) * per_call)
        calls.append(python[-1])
        for _, took, series in busy[turn]:
            if series is not None:
                series[turn] += took * scale
                calls[-1] += took * scale
    for use in models.values():
        use.builds = sum(turn_at(one.built.began_ns) is not None for one in use.sessions) / len(spans)
    in_use = {name: use for name, use in models.items() if use.runs or use.builds}
    shown = [one for one in observed.seen.sessions if _is_shown(one, turn_at)]
    return Split(calls, python, in_use, subject.summarised(shown, name_of, runs_of, len(spans)))


def _is_shown(session: SeenSession, turn_at: Callable[[int], int | None]) -> bool:
    """Of those that every call builds anew, only the traced calls' count."""
    return session.stage is not Stage.CALL or turn_at(session.built.began_ns) is not None


def _covered_ns(intervals: Iterable[tuple[int, int]]) -> int:
    total = reached = 0
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def paired(old: Sequence[ModelUse], new: Sequence[ModelUse]) -> list[tuple[ModelUse | None, ModelUse | None]]:
    """Every model once, with the one that stands for it on the other side, if there is one."""
    waiting, left = list(old), list(new)
    pairs: list[tuple[ModelUse | None, ModelUse | None]] = []
    tests: list[Callable[[ModelUse, ModelUse], bool]] = [
        lambda was, now: was.name == now.name,
        lambda was, now: Path(was.name).name == Path(now.name).name and was.inputs == now.inputs,
        lambda was, now: was.inputs == now.inputs,
        lambda was, now: len(waiting) == len(left) == 1,
    ]
    for is_alike in tests:
        for now in list(left):
            if was := next((one for one in waiting if is_alike(one, now)), None):
                pairs.append((was, now))
                waiting.remove(was)
                left.remove(now)
    return [*pairs, *((None, now) for now in left), *((was, None) for was in waiting)]


# Why one model's runs take longer. Where the traces don't settle that, the model is tried outside the code.


# Counts and sizes within this ratio of each other are the same.
_SAME = 1.01
# Tried by itself, the model must slow by this share of what it did in the code, in logarithms.
_LEAST_REPRODUCED = 0.4
# Beside a reason with this share, no other is looked for.
_MOST = 0.75
_FIELDS: dict[type, tuple[str, ...]] = {
    causes.FedOtherwise: ("feeds",),
    causes.SettingsChanged: ("provider", "threads", "options", "gpu"),
    causes.FileChanged: ("model",),
    causes.RuntimeSlower: ("runtime",),
}


class ModelInquiry:
    def __init__(
        self, codebase: Codebase, uses: tuple[ModelUse, ModelUse], sides: Sequence[CodeSubject], question: Question
    ) -> None:
        self._codebase, self._uses, self._sides, self._question = codebase, uses, sides, question
        self._old, self._new = uses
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
            reasons += [(reason, (1 - share) * own) for reason, own in self._for_each_run(ratio / more_often)]
        return reasons

    def _for_each_run(self, ratio: float) -> list[tuple[causes.Reason, float]]:
        found = list(self._differences())
        if any(isinstance(one, causes.FileChanged) for one in found) and not self._old_file_takes_new_feed:
            # The new file asks for another feed, so that is no cause of its own.
            found = [one for one in found if not isinstance(one, causes.FedOtherwise)]
        if not found:
            variables = [change for change in self._question.changes if isinstance(change, VariableChanged)]
            return [(causes.RunsSlower(self._new.name, ratio, variables), 1.0)]
        shares = self._shares(found, ratio) if len(found) > 1 else [1.0]
        if shares is None:
            return [(causes.SeveralDifferences(found), 1.0)]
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
            workloads.build(graph, workloads.InputRequest(real=real_inputs.from_files([new.feed], graph)))
        except OrtperfError:
            return False
        return old.inputs == new.inputs

    def _differences(self) -> Iterator[causes.ModelDifference]:
        old, new = self._old, self._new
        assert old.busiest and new.busiest
        if is_more_work(old.runs, new.runs):
            yield causes.FedOtherwise(new.name, old.runs, new.runs)
        if changed := list(differences(settings_of(old.busiest), settings_of(new.busiest))):
            yield causes.SettingsChanged(new.name, changed)
        reader = self._codebase.models.reader
        if old.file and new.file and reader.files(old.file).digest != reader.files(new.file).digest:
            yield causes.FileChanged(new.name, old.name)
        for change in self._question.changes:
            if isinstance(change, RuntimeChanged):
                yield causes.RuntimeSlower(new.name, change)

    def _shares(self, found: Sequence[causes.ModelDifference], ratio: float) -> list[float] | None:
        """Goes from the old model to the new, one difference at a time. None if that shows nothing."""
        machine = self._codebase.machine
        try:
            old, new = self._bare()
            steps = [old]
            for one in found:
                names = _FIELDS[type(one)]
                if isinstance(one, causes.FileChanged) and not self._old_file_takes_new_feed:
                    names += _FIELDS[causes.FedOtherwise]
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

    def _looked_into(self, found: causes.ModelDifference, ratio: float) -> causes.ModelDifference:
        """For another file or runtime, the operators are profiled, with all else as it is today."""
        if not isinstance(found, causes.FileChanged | causes.RuntimeSlower):
            return found
        reader, changes = self._codebase.models.reader, _suspects(found)
        with contextlib.suppress(OrtperfError):
            old, new = self._bare()
            if isinstance(found, causes.RuntimeSlower):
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
            request = workloads.InputRequest(real=real_inputs.from_files([use.feed], graph))
            digest = workloads.build(graph, request).save(feeds)
            provider = provider_of(use.busiest)
            subjects.append(
                ModelSubject(
                    runtime=side.runtime,
                    model=use.file,
                    feeds=feeds,
                    digests=self._codebase.models.reader.files(use.file).digest + digest,
                    provider=provider,
                    threads=use.busiest.threads or None,
                    options=options_of(use.busiest.options, use.busiest.libraries),
                    env=side.env,
                    gpu=side.gpu if provider.runs_on_a_device else None,
                    timeout_s=side.timeout_s,
                    time_left_s=self._question.time_left_s,
                )
            )
        return subjects


def _suspects(found: causes.ModelDifference) -> list[Change]:
    return [found.change] if isinstance(found, causes.RuntimeSlower) else []


def settings_of(built: SessionBuilt) -> dict[str, str]:
    """A path differs between the trees, and says nothing."""
    options = {key: value for key, value in built.options.items() if not Path(value).is_absolute()}
    return {"provider": provider_of(built).name, "threads": str(built.threads or ""), **options}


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


# What code chose for a session, in the terms of the gate's own settings.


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
