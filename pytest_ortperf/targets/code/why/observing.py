"""A pass that isn't timed for the verdict: both sides take turns while they are traced, and then profiled."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.sides import Side, new_seed
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.targets.code.sightings import Sightings
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.worker.messages import Frame, ProfileCalls, TraceCalls

# A side's turn lasts this long, or one call. A profile needs some tens of samples in each.
_TRACED_TURN_NS, _PROFILED_TURN_NS = 6e6, 15e6
# All the turns of one kind take about this long, or longer when the slowdown is small and needs more of them.
_ALL_TURNS_NS = 4e8
_SMALL_RATIO, _TIMES_LONGER = 1.5, 3
_ROUNDS = (3, 60)
_MOST_CALLS_IN_A_TURN = 200


@dataclass
class Observed:
    """What one side showed."""

    subject: CodeSubject
    turns: list[list[tuple[int, int]]] = field(default_factory=list)
    """When each traced call began and ended."""
    stacks: list[tuple[list[Frame], float]] = field(default_factory=list)
    profiled_calls: int = 0

    @property
    def seen(self) -> Sightings:
        return self.subject.finished[0].seen


def observe(machine: Machine, subjects: Sequence[CodeSubject], ratio: float, not_after: float) -> list[Observed]:
    samples = Path(tempfile.mkdtemp(dir=subjects[-1].folder))
    watched = [replace(subject, is_traced=True, samples=samples, not_after=not_after) for subject in subjects]
    allowance_ns = _ALL_TURNS_NS * (_TIMES_LONGER if ratio < _SMALL_RATIO else 1)
    try:
        return _in_turns(machine, watched, allowance_ns)
    except WorkerError:
        if len(watched) == 1:
            raise
    # They may have got in each other's way.
    return [_in_turns(machine, [subject], allowance_ns / 2)[0] for subject in watched]


def _in_turns(machine: Machine, subjects: Sequence[CodeSubject], allowance_ns: float) -> list[Observed]:
    seed, found = new_seed(), [Observed(subject) for subject in subjects]
    with lease(machine.leases, *subjects) as cores, contextlib.ExitStack() as stack:
        sides = [stack.enter_context(Side(machine.launcher, subject, cores, seed)) for subject in subjects]
        for side in sides:
            if len(sides) > 1:
                side.worker.longest_wait_s = side.subject.clash_after_s
            side.start()
            side.pause()
        for side, observed, calls in _turns(sides, found, _TRACED_TURN_NS, allowance_ns):
            observed.turns.append(side.ask(TraceCalls(calls, side.idle_ns)).spans)
        for side, observed, calls in _turns(sides, found, _PROFILED_TURN_NS, allowance_ns):
            observed.stacks += side.ask(ProfileCalls(calls, side.idle_ns)).stacks
            observed.profiled_calls += calls
    return found


def _turns(
    sides: Sequence[Side], found: Sequence[Observed], turn_ns: float, allowance_ns: float
) -> Iterator[tuple[Side, Observed, int]]:
    """Yields whose turn it is and its number of calls, while only that side runs."""
    counts = [max(1, min(_MOST_CALLS_IN_A_TURN, round(turn_ns / side.call_ns))) for side in sides]
    round_ns = sum(count * side.call_ns for count, side in zip(counts, sides, strict=True))
    for _ in range(max(_ROUNDS[0], min(_ROUNDS[1], round(allowance_ns / round_ns)))):
        for side, observed, count in zip(sides, found, counts, strict=True):
            side.resume()
            yield side, observed, count
            side.pause()
