"""A side running by itself, with no other to disturb its caches."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.errors import RunError
from pytest_ortperf.domain.evidence import Run, Traffic
from pytest_ortperf.domain.metrics import CALLS_TO_GATE, CALLS_TO_REPORT, DECODING, Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.statistics import middle_mean
from pytest_ortperf.environments.gpus import GpuReading, Gpus
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure import scores, traffic
from pytest_ortperf.measure.sides import OutputFile, Side
from pytest_ortperf.measure.subjects import Part, Steadiness, Subject, lease
from pytest_ortperf.measure.traffic import Schedule
from pytest_ortperf.system import host
from pytest_ortperf.worker.host import WAITS_ARE_KNOWN
from pytest_ortperf.worker.messages import TimeCalls, WatchTheLoop

# How long a case's first process is timed, and each further one.
_FIRST_RUN_NS = 100_000_000
_FURTHER_RUN_NS = 60_000_000
_GPU_RUN_NS = 500_000_000  # NVML averages its load over about this long
# Calls in this first stretch refill the caches, and aren't counted.
_SETTLE_NS = 10_000_000
# A percentile that isn't gated is still measured if its calls take no longer than this.
_LONGEST_FOR_A_TAIL_NS = {Metric.P90: 8e8, Metric.P95: 4e8, Metric.P99: 2e8}
_MOST_CALLS = 20_000
# However little time is left, a gated percentile gets its calls if they take no longer than this.
_LEAST_TAIL_S = 1.0
# Calls after a pause vary far more. So many are made, if they take no longer than this.
_IDLE_CALLS = 10
_IDLE_RUN_NS = 1_500_000_000
# The growth of memory is given for this many calls. Fewer are made, and scaled up, if they take too long or gain too
# much.
CALLS = 1000
_LONGEST_NS = 5e9
_MOST_GAINED = 512 << 20
_WINDOWS = 9
_READINGS_IN_A_WINDOW = 4
# The event loop is watched for so many calls at most. Of three, the middle one is free of a single hiccup.
_WATCHED_CALLS = 9
_WATCHING_NS = 50_000_000


@dataclass(frozen=True)
class Needs:
    """What is measured beyond the usual, because it is gated."""

    metrics: Collection[Metric] = ()
    callers: int | None = None
    tail_s: float = math.inf
    """How long one process may spend on the calls that a percentile needs."""
    has_budgets: bool = False
    seed: int = 0
    schedule: Schedule | None = None
    """For a subject with a rate: the arrivals that the old version was given. Without it, the subject sets its own."""
    draws_a_curve: bool = False
    """Whether a report will show the latency at other rates too."""
    process_figures: bool = True
    """The load, the first call and the memory. They mean little in a process that other tests have run in."""
    is_brief: bool = False
    """If not, a run alone also gets the calls for the percentiles that aren't gated, where that is cheap."""

    @classmethod
    def of(cls, rules: Rules) -> "Needs":
        return cls(rules.watched, rules.callers, rules.max_time or math.inf, bool(rules.budget), rules.seed)

    def least_calls(self, call_ns: float) -> int:
        """For the highest gated percentile that there is time for."""
        affordable = max(self.tail_s, _LEAST_TAIL_S) * 1e9 / call_ns
        wanted = (calls for metric, calls in CALLS_TO_GATE.items() if metric in self.metrics)
        return max((calls for calls in wanted if calls <= affordable), default=0)

    def least_calls_in_a_row(self, subject: Subject, call_ns: float) -> int:
        """Under load, the percentiles don't come from calls that follow each other."""
        return 0 if subject.rate or self.callers else self.least_calls(call_ns)

    def caller_count(self, subject: Subject) -> int:
        if Metric.THROUGHPUT not in self.metrics and not self.callers:
            return 1
        return self.callers or max(2, host.usable_cores() // subject.cores)


def run_alone(
    machine: Machine,
    subject: Subject,
    needs: Needs,
    outputs: OutputFile | None = None,
    seed: int | None = None,
) -> Run:
    with lease(machine.leases, subject, callers=needs.caller_count(subject)) as cores:
        before = machine.gpus.read(subject.gpu) if subject.gpu else None
        with Side(machine.launcher, subject, cores, seed) as side:
            side.start(outputs, memory=True)
            return finish_alone(machine.gpus, side, needs, before, outputs)


def finish_alone(
    gpus: Gpus,
    side: Side,
    needs: Needs,
    idle_gpu: GpuReading | None = None,
    outputs: OutputFile | None = None,
    in_turns_ns: Sequence[int] = (),
    in_turns_at_a_rate: Traffic | None = None,
) -> Run:
    """Measure a side that is warm.

    `idle_gpu` is a reading from before it started. No other side may have started since and still be alive.
    The last two are calls that it made beside another side. They count where running alone would show the same.
    """
    subject = side.subject
    figures: dict[Metric, float] = {}
    notes: list[Note] = []
    if needs.process_figures:
        figures[Metric.LOAD] = side.load_ns / 1e6
        if side.first.times_ns:
            figures[Metric.FIRST_RUN] = side.first.times_ns[0] / 1e6

    earlier: list[int] = []
    if _first_calls_are_enough(side, needs):
        turn = side.first_turn
    else:
        if in_turns_ns and _is_unaffected_by_turns(side, needs):
            earlier = list(in_turns_ns)
        calls = max(_call_count(side, needs) - len(earlier), subject.feed_count)
        turn = side.run(calls, discard=0 if earlier else int(_SETTLE_NS / side.call_ns))
        side.resize_by(turn)
        figures[Metric.CPU] = 100 * turn.cpu_ns / max(1, turn.ended_ns - turn.began_ns)
    # Several threads also wait for each other, and that is their own cost.
    is_single_threaded = side.is_single_threaded([turn])
    is_without_waits = WAITS_ARE_KNOWN and is_single_threaded
    uses_several_cores = len(side.cores) > 1 and not (is_single_threaded or subject.gpu)
    counted = turn.without_waits() if is_without_waits else turn

    if subject.gpu:
        # Read once the calls are over, so that reading doesn't disturb them.
        reading = gpus.read(subject.gpu)
        if reading.load_percent is not None:
            figures[Metric.GPU] = reading.load_percent
        held = reading.bytes_held_by([side.worker.working_pid, *side.worker.others], idle_gpu)
        if held and needs.process_figures and side.has_memory_on_a_device:
            figures[Metric.DEVICE_MEMORY] = held
        if reading.throttles:
            notes.append(Note(f"The GPU was throttled by {' and '.join(reading.throttles)}."))
        if reading.computing > 1:
            notes.append(Note("Another process was using the GPU."))
    peak = side.peak_memory() if needs.process_figures else None
    if peak is not None:
        figures[Metric.MEMORY] = max(1, peak)

    loaded = None
    if Metric.THROUGHPUT in needs.metrics or needs.callers:
        (with_callers,) = under_callers([side], needs)
        figures[Metric.THROUGHPUT] = with_callers.served_per_s
        loaded = with_callers if needs.callers else None
    if in_turns_at_a_rate and not needs.has_budgets:
        loaded = in_turns_at_a_rate
    else:
        loaded = _at_its_rate(side, needs) or loaded
    side.resume()
    figures |= scores.stream_figures(loaded.blocks if loaded and loaded.per_s else [turn])
    figures |= figures_on_request(side, {*needs.metrics, Metric.BLOCKING})  # which needn't be named to be gated

    parts_ms = {}
    failed_parts = {}
    for part in subject.parts:
        if part.metric in needs.metrics or (part.metric in DECODING and not needs.is_brief):
            try:
                ms = _time_part(side, part, outputs)
            except RunError as error:
                failed_parts[part.label] = error
                notes.append(note_on_a_failed_part(part.label, error))
                continue
            parts_ms[part.label] = ms
            if part.metric in DECODING:
                figures[part.metric] = 1000 / ms if part.metric.more_is_better else ms

    return Run(
        times_ns=earlier + counted.times_ns,
        feed_count=subject.feed_count,
        threads=side.threads,
        cores=side.cores,
        figures=figures,
        notes=notes,
        parts_ms=parts_ms,
        failed_parts=failed_parts,
        is_without_waits=is_without_waits,
        traffic=loaded,
        first=side.first,
        uses_several_cores=uses_several_cores,
        is_on_a_device=side.has_memory_on_a_device if needs.process_figures else side.is_on_a_device,
    )


def _first_calls_are_enough(side: Side, needs: Needs) -> bool:
    if side.first.is_the_only:
        return True
    return (
        side.is_very_slow and bool(side.first.times_ns) and not needs.least_calls_in_a_row(side.subject, side.call_ns)
    )


def _at_its_rate(side: Side, needs: Needs) -> Traffic | None:
    """None for a side that has no rate."""
    if needs.schedule:
        (load,) = traffic.at_a_rate([side], needs.schedule, needs.least_calls(1e9 / needs.schedule.per_s))
        return load
    rate = side.subject.rate
    if rate is None:
        return None
    schedule = traffic.schedule_for(side, rate, needs.seed, needs.callers)
    _, (load,) = traffic.compared_at(rate, side, [side], schedule, lambda per_s: needs.least_calls(1e9 / per_s))
    return load


def note_on_a_failed_part(label: str, error: RunError, model: str = "the model") -> Note:
    return Note(f"Not gated: {label}, on which {model} doesn't run. {error}")


def under_callers(sides: Sequence[Side], needs: Needs) -> list[Traffic]:
    gives_percentiles = needs.callers and not sides[0].subject.rate
    least_calls = needs.least_calls(sum(side.call_ns for side in sides)) if gives_percentiles else 0
    return traffic.with_callers(sides, needs.caller_count(sides[0].subject), least_calls)


def _is_unaffected_by_turns(side: Side, needs: Needs) -> bool:
    """A limit on a time is always held against calls made alone."""
    return not needs.has_budgets and side.steadiness() is Steadiness.SMALL_MODEL


def _time_part(side: Side, part: Part, outputs: OutputFile | None) -> float:
    """In milliseconds. Of a text's steps, the mean counts."""
    side = side.on(part, outputs.of(part) if outputs and part.metric is Metric.FEED else None)
    least_passes = 3 if side.call_ns * part.calls < _FIRST_RUN_NS else 1
    passes = max(least_passes, round(_FURTHER_RUN_NS / side.call_ns / part.calls))
    times = side.run(min(passes, _MOST_CALLS // part.calls) * part.calls).times_ns
    pass_ns = statistics.median(sum(times[start : start + part.calls]) for start in range(0, len(times), part.calls))
    return pass_ns / part.calls / 1e6


def _call_count(side: Side, needs: Needs) -> int:
    if side.subject.gpu:
        run_ns = _GPU_RUN_NS
    elif needs.is_brief:
        run_ns = _FURTHER_RUN_NS
    else:
        run_ns = _FIRST_RUN_NS
    least_calls = 3 if side.call_ns < 3 * _FIRST_RUN_NS else 1
    calls = max(least_calls, round(run_ns / side.call_ns), needs.least_calls_in_a_row(side.subject, side.call_ns))
    if side.idle_ns:
        calls = max(calls, min(_IDLE_CALLS, int(_IDLE_RUN_NS / side.call_ns)))
    if not needs.is_brief:
        for metric, longest_ns in _LONGEST_FOR_A_TAIL_NS.items():
            if side.call_ns * CALLS_TO_REPORT[metric] < longest_ns:
                calls = max(calls, CALLS_TO_REPORT[metric])
    feeds = side.subject.feed_count
    return feeds * math.ceil(min(calls, _MOST_CALLS) / feeds)


def memory_growth(side: Side) -> float:
    """In bytes. No pause is made between the calls."""
    readings = [(0, side.held_memory())]
    made = 0
    elapsed_ns = 0
    while (made < CALLS and elapsed_ns < _LONGEST_NS) or len(readings) < _WINDOWS:
        gained = readings[-1][1] - readings[0][1]
        if gained > _MOST_GAINED and len(readings) > 3:
            break
        # The first reading shows how fast it gains, and the batches then leave room for all the others.
        affordable = min(CALLS, _LONGEST_NS * made / max(1, elapsed_ns), _MOST_GAINED * made / max(1, gained))
        calls = side.feed_count * max(1, int(affordable / (_WINDOWS * _READINGS_IN_A_WINDOW) / side.feed_count))
        turn = side.ask(TimeCalls(calls))
        made += calls
        elapsed_ns += turn.ended_ns - turn.began_ns
        readings.append((made, side.held_memory()))
    return max(1, gain_per_call(readings) * CALLS)


def gain_per_call(readings: Sequence[tuple[int, int]]) -> float:
    """From pairs of a number of calls and the bytes held after them.

    Each window counts by its least, which leaves out garbage that awaits collection. The middle of the gains between
    windows leaves out a buffer that grew once.
    """
    size = max(1, len(readings) // _WINDOWS)
    windows = [readings[start : start + size] for start in range(0, len(readings) - size + 1, size)]
    least = [(window[0][0], min(held for _, held in window)) for window in windows]
    gains = [(held - before) / (calls - start) for (start, before), (calls, held) in itertools.pairwise(least)]
    return middle_mean(gains)


def blocking(side: Side) -> float | None:
    """In milliseconds, for the typical call."""
    if not side.first.can_block:
        return None
    calls = 1 if side.is_very_slow else max(3, min(_WATCHED_CALLS, round(_WATCHING_NS / side.call_ns)))
    return max(1, statistics.median(side.ask(WatchTheLoop(calls)).longest_ns)) / 1e6


ON_REQUEST: Mapping[Metric, Callable[[Side], float | None]] = {
    Metric.MEMORY_GROWTH: memory_growth,
    Metric.BLOCKING: blocking,
}
"""The metrics that take calls of their own, and so are measured only where they are gated, if only by default.

Each function gets a warm side, and gives None if that has no such figure.
"""


def figures_on_request(side: Side, metrics: Collection[Metric]) -> dict[Metric, float]:
    figures = {metric: measure(side) for metric, measure in ON_REQUEST.items() if metric in metrics}
    return {metric: figure for metric, figure in figures.items() if figure is not None}
