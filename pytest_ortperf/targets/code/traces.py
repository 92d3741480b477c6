"""What a side's sessions and first calls show: the trace for the report, where it ran, and signs of kept state."""

import functools
import itertools
import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pytest_ortperf.domain import notes
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.evidence import Run
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.placement import placement_of_sessions
from pytest_ortperf.domain.records import Placement
from pytest_ortperf.domain.traces import SessionTrace, Stage, TracedRuns
from pytest_ortperf.domain.units import format_bytes, rounded
from pytest_ortperf.targets.code.log import Logged, SeenSession
from pytest_ortperf.targets.model.files import graph_of
from pytest_ortperf.worker.watch.events import SessionBuilt, SessionRan

_MOST_SHAPES = 50
# A first call is cold, and takes up to ten times as long as a later one, or a fraction of a millisecond more.
_CHEAPER_RATIO = 30
_CHEAPER_MS = 0.5
# A shared machine alone may slow by half within a run.
_GROWTH = 2.0
_LEAST_CALLS_FOR_GROWTH = 12


RunsOf = Callable[[SeenSession], Sequence[SessionRan]]


def summarised(
    sessions: Sequence[SeenSession],
    name_of: Callable[[str], str],
    runs_of: RunsOf = lambda session: session.runs[Stage.CALL],
    calls: int = 1,
) -> list[SessionTrace]:
    """`name_of` gives the name under which a model's file is shown. `runs_of` gives the runs of so many `calls`."""
    alike: dict[str, list[SeenSession]] = defaultdict(list)
    for one in sessions:
        built = one.built
        key = (model_label(built, name_of), built.requested, built.provider, built.threads, built.options, one.stage)
        alike[repr(key)].append(one)
    return [_trace(group, name_of, runs_of, calls) for group in alike.values()]


def model_label(built: SessionBuilt, name_of: Callable[[str], str]) -> str:
    return name_of(built.model_file) if built.model_file else f"{format_bytes(built.model_bytes)} in memory"


def _trace(group: list[SeenSession], name_of: Callable[[str], str], runs_of: RunsOf, calls: int) -> SessionTrace:
    built, stage = group[0].built, group[0].stage
    builds = calls if stage is Stage.CALL else 1
    return SessionTrace(
        model=model_label(built, name_of),
        provider=built.provider,
        requested=built.requested,
        threads=built.threads or None,
        options=built.options,
        built=stage,
        count=max(1, round(len(group) / builds)),
        build_ms=rounded(sum(one.built.build_ns for one in group) / 1e6 / builds),
        runs=by_inputs([run for one in group for run in runs_of(one)], calls)[:_MOST_SHAPES],
    )


def by_inputs(runs: Sequence[SessionRan], calls: int) -> list[TracedRuns]:
    """For one of so many `calls`. The costliest come first."""
    times: dict[tuple[tuple[str, str], ...], list[int]] = defaultdict(list)
    for run in runs:
        times[tuple(run.inputs.items())].append(run.run_ns)
    return [
        TracedRuns(
            dict(inputs),
            rounded(len(own) / calls) if len(own) % calls else len(own) // calls,
            rounded(sum(own) / 1e6 / calls),
        )
        for inputs, own in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]


def placement(sessions: Sequence[SeenSession]) -> Placement:
    """Each model counts once on a provider, however often it is loaded. What the assertions build doesn't count.

    Nor does one that stays idle beside others, since it may be another test's.
    """
    before_the_end = [one for one in sessions if one.stage is not Stage.AFTER]
    busy = [one for one in before_the_end if any(one.runs.values())]
    used = {(one.built.model_file, one.built.model_bytes, one.built.provider) for one in busy or before_the_end}
    return placement_of_sessions(provider for _, _, provider in used)


def work_of_the_first_call(sessions: Sequence[SeenSession]) -> dict[str, int]:
    runs = [run for session in sessions for run in session.runs[Stage.FIRST_CALL]]
    shapes = [described.partition("[")[2] for run in runs for described in run.inputs.values()]
    return {
        "new sessions": sum(session.stage is Stage.FIRST_CALL for session in sessions),
        "runs of models": len(runs),
        "elements fed to models": sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes),
    }


def model_bytes(logged: Logged) -> int | None:
    """Of all the models that were loaded. None if there were none."""
    paths = filter(os.path.isfile, set(map(os.path.realpath, logged.model_files)))
    sizes = [_size_with_data(Path(path), os.stat(path).st_mtime_ns) for path in paths]
    return sum(sizes) + sum({one.built.model_bytes for one in logged.sessions} - set(sizes)) or None


@functools.lru_cache
def _size_with_data(path: Path, modified_ns: int) -> int:
    try:
        graph = graph_of(path)
        return sum(
            os.path.getsize(path.parent / name) for name in (path.name, *(graph.external_files if graph else ()))
        )
    except (UsageError, OSError):  # it only has a model's name, or the code decrypts it
        return 0


def signs_of_state(sessions: Sequence[SeenSession], run: Run) -> Iterator[notes.Note]:
    first_ms, later_ms = run.figures[Metric.FIRST_RUN], statistics.median(run.times_ns) / 1e6
    ran_first, ran_later = (any(one.runs[stage] for one in sessions) for stage in (Stage.FIRST_CALL, Stage.CALL))
    # Where every call runs a model, a slow first one has only loaded something.
    is_cheaper = first_ms > later_ms * _CHEAPER_RATIO and first_ms - later_ms > _CHEAPER_MS
    if not ran_later and (ran_first or is_cheaper):
        yield notes.LaterCallsAreCheaper(first_ms, later_ms, skip_the_model=ran_first)
    if (count := len(run.times_ns)) >= _LEAST_CALLS_FOR_GROWTH:
        quarters = [min(run.times_ns[index * count // 4 : (index + 1) * count // 4]) / 1e6 for index in range(4)]
        if all(a < b for a, b in itertools.pairwise(quarters)) and quarters[-1] > quarters[0] * _GROWTH:
            yield notes.CallsKeepGrowing(quarters[0], quarters[-1])
