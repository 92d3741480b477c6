"""Splitting a side's calls into each model's runs, the building of sessions, and all else."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortperf.domain.traces import SessionTrace, Stage, TracedRuns
from pytest_ortperf.targets.code import traces
from pytest_ortperf.targets.code.log import SeenSession
from pytest_ortperf.targets.code.why.observing import Observed
from pytest_ortperf.worker.watch.events import SessionBuilt, SessionRan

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
        name, built = traces.model_label(session.built, name_of), session.built
        use = models.setdefault(name, ModelUse(name, [0.0] * turn_count, [0.0] * turn_count))
        use.sessions.append(session)
        busy[turn_at(built.began_ns)].append((built.began_ns, built.build_ns, use.building))
        for run in runs_of(session):
            busy[turn_at(run.began_ns)].append((run.began_ns, run.run_ns, use.running))
            busy[turn_at(run.began_ns)].append((run.began_ns + run.run_ns, run.watching_ns, None))
    for use in models.values():
        use.runs = traces.by_inputs([run for session in use.sessions for run in runs_of(session)], len(spans))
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
    return Split(calls, python, in_use, traces.summarised(shown, name_of, runs_of, len(spans)))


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
