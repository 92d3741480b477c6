"""A pass that isn't timed for the verdict: both sides are traced and sampled, under the conditions that failed."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.domain.explanations import Question
from pytest_ortperf.domain.metrics import MEMORIES, OF_A_PROCESS, TAILS, Metric
from pytest_ortperf.measure import traffic
from pytest_ortperf.measure.sides import Side, load_or_wait, new_seed
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.log import Logged
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.targets.code.why.profiles import Calls, Files, Sample, Span, read_samples
from pytest_ortperf.worker import clocks
from pytest_ortperf.worker.messages import Allocations, SampleStacks, TraceAllocations, TraceCalls

# A side's turn lasts this long, or one call. A profile needs some tens of samples in each.
_TRACED_TURN_NS, _PROFILED_TURN_NS = 6e6, 15e6
# All the turns of one kind take about this long, or longer when the slowdown is small and needs more of them.
_ALL_TURNS_NS = 4e8
_SMALL_RATIO, _TIMES_LONGER = 1.5, 3
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 60
_MOST_CALLS_IN_A_TURN = 200
# To meet a few of the calls behind a p99, each side is sampled for so many calls, if they take no longer than this.
_CALLS_FOR_A_TAIL, _TAIL_NS = 400, 2e9
_UNDER_LOAD_S = 0.7
_CALLS_FOR_GROWTH, _GROWTH_NS = 100, 5e8
_PARTS = {Metric.FIRST_TOKEN: "first_item", Metric.TOKENS: "later_items"}


@dataclass
class Observed:
    """What one side showed."""

    subject: CodeSubject
    root: Path
    """The project's, in this side's tree."""
    process: int = 0
    first: Span = (0, 0)
    """When its first call began and ended."""
    turns: list[list[Span]] = field(default_factory=list)
    """The same for each traced call."""
    sampled: list[Span] = field(default_factory=list)
    """And for each sampled call."""
    under_load: list[Span] = field(default_factory=list)
    calls_under_load: int = 0
    allocations: Allocations | None = None

    @property
    def seen(self) -> Logged:
        return self.subject.finished[0].logged

    @functools.cached_property
    def files(self) -> Files:
        return Files(self.subject.trees, self.root)

    @functools.cached_property
    def samples(self) -> list[Sample]:
        assert self.subject.stacks is not None
        return read_samples(self.subject.stacks, self.files)

    @functools.cached_property
    def calls(self) -> Calls:
        return Calls(self.samples, self.sampled)


def is_about_the_start(subjects: Sequence[CodeSubject], question: Question) -> bool:
    return question.metric in OF_A_PROCESS or any(subject.is_called_once for subject in subjects)


def observe(codebase: Codebase, subjects: Sequence[CodeSubject], question: Question) -> list[Observed]:
    is_of_the_start = is_about_the_start(subjects, question)

    def watched(subject: CodeSubject) -> Observed:
        folder = Path(tempfile.mkdtemp(dir=subject.folder))
        (folder / "stacks").touch()
        subject = replace(
            subject,
            is_traced=True,
            samples=folder,
            stacks=folder / "stacks",
            samples_memory=question.metric in MEMORIES,
            samples_its_start=is_of_the_start,
            time_left_s=question.time_left_s,
        )
        return Observed(subject, Path(subject.trees.moved(str(codebase.work_tree.root))))

    if not is_of_the_start and len(subjects) > 1:
        with contextlib.suppress(WorkerError):  # they may have got in each other's way
            return _run(codebase, list(map(watched, subjects)), question, _in_turns)
    work = _at_the_start if is_of_the_start else _in_turns
    return [_run(codebase, [watched(subject)], question, work)[0] for subject in subjects]


def _run(
    codebase: Codebase,
    found: list[Observed],
    question: Question,
    work: Callable[[dict[Side, Observed], Question], None],
) -> list[Observed]:
    machine, seed, subjects = codebase.machine, new_seed(), [one.subject for one in found]
    with lease(machine.leases, *subjects, callers=question.callers or 1) as cores, contextlib.ExitStack() as stack:
        sides = {stack.enter_context(Side(machine.launcher, one.subject, cores, seed)): one for one in found}
        for side in sides if len(sides) > 1 else ():
            side.worker.longest_wait_s = side.subject.clash_after_s * _TIMES_LONGER
        load_or_wait(list(sides))
        for side, observed in sides.items():
            side.worker.resume()
            side.start()
            observed.process, observed.first = side.worker.working_pid, side.first.span
            side.pause()
        work(sides, question)
    return found


@contextlib.contextmanager
def _sampling(sides: Sequence[Side]) -> Iterator[None]:
    for is_on in (True, False):
        for side in sides:
            with side.awake():
                side.ask(SampleStacks(is_on))
        if is_on:
            yield


def _at_the_start(sides: dict[Side, Observed], question: Question) -> None:
    """All but a leak has shown by now."""
    for side, observed in sides.items() if question.metric is Metric.MEMORY_GROWTH else ():
        calls = max(3, min(_CALLS_FOR_GROWTH, round(_GROWTH_NS / side.call_ns)))
        with _sampling([side]), side.awake():
            observed.sampled = side.ask(TraceCalls(calls)).spans
        with side.awake():
            observed.allocations = side.ask(TraceAllocations(calls))


def _in_turns(sides: dict[Side, Observed], question: Question) -> None:
    allowance_ns = _ALL_TURNS_NS * (_TIMES_LONGER if question.ratio < _SMALL_RATIO else 1) * len(sides) / 2
    part = _PARTS.get(question.metric, "whole")
    for side, turns in _take_turns(list(sides), _TRACED_TURN_NS, allowance_ns, part).items():
        sides[side].turns = turns
    with _sampling(list(sides)):
        for side, turns in _take_turns(list(sides), _PROFILED_TURN_NS, allowance_ns, part).items():
            sides[side].sampled = [span for turn in turns for span in turn]
        for side, observed in sides.items():
            if question.metric in (Metric.MEAN, *TAILS):
                with side.awake():
                    calls = min(_CALLS_FOR_A_TAIL, round(_TAIL_NS / side.call_ns))
                    observed.sampled += side.ask(TraceCalls(calls, side.idle_ns)).spans
            if question.per_s or question.callers:
                _under_load(side, observed, question, next(iter(sides)).call_ns)


def _under_load(side: Side, observed: Observed, question: Question, call_ns: float) -> None:
    began = clocks.now_ns()
    if question.per_s:
        schedule = traffic.Schedule(question.per_s, call_ns, 0, question.callers)
        times = traffic.at_a_rate([side], schedule, seconds=_UNDER_LOAD_S)[0].times_ns
    else:
        with side.awake():
            times = traffic.serve(side, question.callers or 1, int(_UNDER_LOAD_S * 1e9)).times_ns
    observed.under_load, observed.calls_under_load = [(began, clocks.now_ns())], len(times)


def _take_turns(sides: Sequence[Side], turn_ns: float, allowance_ns: float, part: str) -> dict[Side, list[list[Span]]]:
    """Sampling can make a call ten times as slow, so each turn is sized by the one before."""
    call_ns = {side: side.call_ns for side in sides}
    turns: dict[Side, list[list[Span]]] = {side: [] for side in sides}
    began = clocks.now_ns()
    for number in range(_MOST_ROUNDS):
        if number >= _LEAST_ROUNDS and clocks.now_ns() - began > allowance_ns:
            break
        for side in sides:
            calls = max(1, min(_MOST_CALLS_IN_A_TURN, round(turn_ns / call_ns[side])))
            with side.awake():
                asked_at = clocks.now_ns()
                turns[side].append(side.ask(TraceCalls(calls, side.idle_ns, part)).spans)
                call_ns[side] = (clocks.now_ns() - asked_at) / calls
    return turns
