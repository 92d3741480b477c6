"""The search's heats, run on real workers."""

import contextlib
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_ortperf.domain.errors import DeviceFull, OrtperfError, WorkerError
from pytest_ortperf.domain.evidence import BothLoaded, Rate, Traffic, figure_of, usually_taken
from pytest_ortperf.domain.metrics import CALLS_TO_GATE, CALLS_TO_REPORT, Metric
from pytest_ortperf.domain.statistics import Score, middle_mean, quantile
from pytest_ortperf.domain.units import format_rate
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.providers import gpu_for
from pytest_ortperf.measure import traffic
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.outputs import Outputs, largest_difference
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.measure.scores import (
    Sample,
    deviation_of,
    least_steady,
    samples_of,
    typical_call,
    with_bias,
    without_drift,
)
from pytest_ortperf.measure.sides import Side, check_that_they_fit, new_seed
from pytest_ortperf.measure.subjects import LONG_TURNS, Pace, Steadiness, Subject, lease
from pytest_ortperf.measure.traffic import Schedule
from pytest_ortperf.measure.turns import take_turns
from pytest_ortperf.system import host
from pytest_ortperf.system.workers import START_TIMEOUT_S
from pytest_ortperf.tune.quality import Entrant, Quality, QualityCheck, fresh_output_file, outputs_of, saved_outputs
from pytest_ortperf.tune.ranking import Observation
from pytest_ortperf.tune.search import Effort
from pytest_ortperf.tune.space import REFERENCE, Candidate
from pytest_ortperf.worker.messages import ProbeCores, Served

# With more processes in a heat, a round of turns would outlast the machine's changes of speed.
_MOST_AT_ONCE = 6
_MEMORY_PER_MODEL_BYTE = 8  # a session takes two or three times its file, and the machine has other work
_TIMES_KEPT = 1000
_HEAT_PACE = Pace(4_000_000, 2, 8)
# A candidate's time in a first, short measurement.
_GLANCE_NS = 20_000_000
# The same at a rate, and its time in a later heat. A queue needs some tens of arrivals to show.
_GLANCE_UNDER_LOAD_S = 0.3
_UNDER_LOAD_S = 1.0
# A probe of the cores takes 40 ms.
_PROBE_EVERY_S = 1.0
# Outputs that differ by less have only had their float32 sums added up in another order.
_SAME_OUTPUTS = 1e-4


@dataclass(frozen=True)
class Goal:
    objective: str = "median"
    calls: int | None = None
    """Fixes how much of each candidate is measured. So does `duration_s`."""
    duration_s: float | None = None


class WorkerMeasurer:
    """Measures the candidates of a heat, each in a fresh process.

    1. Start a side for each candidate, and pause it. The first time that a candidate starts, keep its outputs.
    2. Time the sides as the goal asks: by throughput, at a rate, for a fixed time or number of calls, or else in turns.
    3. Probe the cores, to learn whether other work was using them.
    4. Judge the quality of the new candidates. A score may take long, and most settings leave the outputs as they are.
       So one whose outputs are those of an earlier candidate of its file takes that one's quality.

    If a side fails, its candidate is out and the heat starts again without it. If the sides can't be alive together,
    or the device can't hold them all, each runs in a heat of its own.

    Attributes:
        most_at_once: how many candidates a heat may have.
        qualities: that of each candidate that has run.
        fell_behind: those that couldn't keep up with the rate when they were last measured.
        schedule: when calls arrive, if they do so at a rate.
        one_at_a_time: two of the subject's processes can't be alive together.
        _entrants: by the name that candidates have as their `model`. What a candidate doesn't set is as there.
        _base: the reference, as it is timed.
        _judged: for each entrant, the timed outputs of those that were judged in full, with their qualities.
        _unjudged: the timed outputs of the candidates that are new in this heat.
        _taken_over: the candidates that have another's quality.
        _heats: how many heats have begun.
        _taken: the share of the cores that other work took, in each probe.
    """

    def __init__(self, machine: Machine, reference: Entrant, check: QualityCheck, model_bytes: int, goal: Goal) -> None:
        base = reference.timed
        self._machine = machine
        self._base = base
        self._check = check
        self._goal = goal
        self._entrants = {REFERENCE: reference}
        self._judged: dict[str, list[tuple[Outputs, Quality]]] = {}
        self._unjudged: dict[Candidate, Outputs] = {}
        self._taken_over: set[Candidate] = set()
        self.qualities: dict[Candidate, Quality] = {}
        self._heats = 0
        self._taken: list[float] = []
        self._probed_at = -math.inf
        self.fell_behind: dict[Candidate, Traffic] = {}

        fit_in_memory = host.total_memory() // (_MEMORY_PER_MODEL_BYTE * model_bytes)
        self.most_at_once = max(2, min(_MOST_AT_ONCE, fit_in_memory))

        self.schedule = self._schedule(base.rate) if base.rate else None
        self.one_at_a_time = base.timing.ends_before_it_counts and self._clashes()

    def _schedule(self, rate: Rate) -> Schedule:
        """A share is of what the defaults can serve, so that every candidate gets the same rate."""
        with lease(self._machine.leases, self._base) as cores, Side(self._machine.launcher, self._base, cores) as side:
            side.start()
            schedule = traffic.schedule_for(side, rate, 0, None)
            side.resume()
            return schedule

    def _clashes(self) -> bool:
        """Try two of its processes together."""
        pairs = Pairs(self._machine, replace(self._base), self._base, Needs())
        pairs.replay_times(1)
        return pairs.one_at_a_time

    def now(self) -> float:
        return self._machine.now()

    def add(self, model: str, entrant: Entrant) -> None:
        self._entrants[model] = entrant

    def subject(self, candidate: Candidate) -> Subject:
        return self._configured(self._entrants[candidate.model].timed, candidate)

    def _configured(self, base: Subject, candidate: Candidate) -> Subject:
        runtime = self._machine.builds.get(candidate.runtime)
        provider = candidate.provider
        subject = base.tuned(runtime, provider, candidate.threads, candidate.settings("option"))
        env = {**subject.env, **candidate.settings("env")}
        return replace(subject, env=env, gpu=gpu_for(self._machine.gpus, provider, subject.options, env))

    def heat(self, candidates: Sequence[Candidate], effort: Effort) -> Mapping[Candidate, Observation | OrtperfError]:
        if self.one_at_a_time and len(candidates) > 1:
            return {candidate: self.heat([candidate], effort)[candidate] for candidate in candidates}

        # Each heat starts with another candidate, since the order of loading has a bias.
        self._heats += 1
        shift = self._heats % max(1, len(candidates))
        subjects = {candidate: self.subject(candidate) for candidate in (*candidates[shift:], *candidates[:shift])}

        results: dict[Candidate, Observation | OrtperfError] = {}
        for candidate, subject in subjects.items():
            if subject.provider != self._base.provider and candidate not in self.qualities:
                try:
                    subject.inspect(self._machine)
                except OrtperfError as error:
                    results[candidate] = error

        while running := {candidate: subject for candidate, subject in subjects.items() if candidate not in results}:
            try:
                results |= self._run(running, effort)
            except WorkerError as error:
                if isinstance(error, DeviceFull) and len(running) > 1:
                    for candidate in running:
                        results |= self.heat([candidate], effort)
                else:
                    failed = next(candidate for candidate, subject in running.items() if subject is error.subject)
                    results[failed] = error

        for candidate in subjects:
            outputs = self._unjudged.pop(candidate, None)
            if outputs is not None and isinstance(results[candidate], Observation):
                results[candidate] = self._first_fault(candidate, outputs) or results[candidate]
        return results

    def _run(self, subjects: Mapping[Candidate, Subject], effort: Effort) -> dict[Candidate, Observation]:
        callers = max(candidate.callers for candidate in subjects)
        with lease(self._machine.leases, *subjects.values(), callers=callers) as cores, contextlib.ExitStack() as stack:
            seed = new_seed()
            sides = {
                candidate: stack.enter_context(Side(self._machine.launcher, subject, cores, seed))
                for candidate, subject in subjects.items()
            }
            for candidate, side in sides.items():
                file = None if candidate in self.qualities else fresh_output_file(self._machine)
                side.start(file)
                side.pause()
                if file:
                    self._unjudged[candidate] = saved_outputs(file)
            check_that_they_fit(self._machine.gpus, list(sides.values()))
            observed = self._observe(sides, effort)
            self._probe(cores)
            return observed

    def _probe(self, cores: list[int]) -> None:
        """Between the heats, while every side is paused."""
        if self.now() - self._probed_at >= _PROBE_EVERY_S:
            worker = self._machine.reference_worker(self._base.runtime)
            self._taken.append(worker.ask(ProbeCores(cores), START_TIMEOUT_S).share)
            self._probed_at = self.now()

    @property
    def taken_by_others(self) -> float | None:
        """The share of the cores that other work usually took. None on a quiet machine."""
        return usually_taken(self._taken)

    # Quality

    def _first_fault(self, candidate: Candidate, outputs: Outputs) -> OrtperfError | None:
        """Why it is disqualified, if it is. `outputs` are those on the timed feeds."""
        entrant = self._entrants[candidate.model]
        if entrant.quality.fault:  # its file is only timed, for the table
            self.qualities[candidate] = entrant.quality
            return None
        if entrant.judged is entrant.timed and not self._check.limits.scorer:
            return self._judge(candidate, outputs)

        if candidate.model not in self._judged:
            self._judged[candidate.model] = [(outputs_of(self._machine, entrant.timed), entrant.quality)]
        for earlier_outputs, quality in self._judged[candidate.model]:
            if largest_difference(earlier_outputs, outputs).amount < _SAME_OUTPUTS:
                self.qualities[candidate] = quality
                self._taken_over.add(candidate)
                return _disqualification(quality)

        fault = self._judge(candidate)
        if candidate in self.qualities:
            self._judged[candidate.model].append((outputs, self.qualities[candidate]))
        return fault

    def last_fault(self, candidate: Candidate) -> OrtperfError | None:
        return self._judge(candidate) if candidate in self._taken_over else None

    def _judge(self, candidate: Candidate, outputs: Outputs | None = None) -> OrtperfError | None:
        self._taken_over.discard(candidate)
        subject = self._configured(self._entrants[candidate.model].judged, candidate)
        try:
            self.qualities[candidate] = self._check.judge(subject, outputs)
        except OrtperfError as error:
            return error
        return _disqualification(self.qualities[candidate])

    # Times

    def _observe(self, sides: Mapping[Candidate, Side], effort: Effort) -> dict[Candidate, Observation]:
        if self._goal.objective == "throughput":
            return self._serve(sides, rounds=2 if effort == "glance" else 4)
        if self.schedule:
            return self._under_load(sides, self.schedule._replace(seed=self._heats), effort)
        if effort == "fixed":
            return self._fixed(sides)
        return self._in_turns(sides, effort)

    def _in_turns(self, sides: Mapping[Candidate, Side], effort: Effort) -> dict[Candidate, Observation]:
        samples = self._warm_samples(list(sides.values()), effort)
        steadiness = least_steady(sides.values())
        typical_ns = without_drift([[self._typical(turn) for turn in sample.turns] for sample in samples])

        observed = {}
        for index, (candidate, sample) in enumerate(zip(sides, samples, strict=True)):
            # Its noise is read beside the side whose turns came just before its own.
            score = typical_call(samples[index - 1], sample, new_began=index == 0)
            times_ns = [time for turn in sample.turns for time in turn]
            observed[candidate] = self._observation(times_ns, typical_ns[index], with_bias(score, steadiness).deviation)
        return observed

    def _typical(self, times_ns: Sequence[int]) -> float:
        """As the gate takes the median: of several feeds, each counts."""
        return statistics.fmean(times_ns) if self._base.feed_count > 1 else middle_mean(times_ns)

    def _warm_samples(self, sides: Sequence[Side], effort: Effort) -> list[Sample]:
        """Each side's turns, less the first calls, which meet cold caches."""
        least_calls = _calls_needed(Metric.P99, effort) if self._goal.objective == "p99" else 0
        has_an_accelerator = any(side.subject.provider.is_accelerator for side in sides)
        pace = LONG_TURNS if least_calls or has_an_accelerator else _HEAT_PACE
        if effort == "glance":
            turn_ns = max(pace.turn_ns, pace.least_calls * min(side.call_ns for side in sides))
            pace = pace._replace(rounds=max(3, round(_GLANCE_NS / turn_ns)))

        samples = samples_of(sides, take_turns(sides, pace, least_calls), {})
        if self._base.feed_count > 1:  # dropping calls would change the mix of feeds
            return samples
        return [replace(sample, turns=[_less_the_first_third(turn) for turn in sample.turns]) for sample in samples]

    def _fixed(self, sides: Mapping[Candidate, Side]) -> dict[Candidate, Observation]:
        deviation = with_bias(Score(0, 0), Steadiness.WITHOUT_TURNS).deviation
        observed = {}
        for candidate, side in sides.items():
            side.resume()
            if self._goal.calls:
                times_ns = side.run(self._goal.calls).times_ns
            else:
                times_ns = side.run(2**62, stop_ns=int((self._goal.duration_s or 1) * 1e9)).times_ns
            observed[candidate] = self._observation(times_ns, self._typical(times_ns), deviation)
        return observed

    def _observation(self, times_ns: Sequence[float], typical_ns: float, deviation: float) -> Observation:
        """`deviation` is that of the typical call."""
        ordered = _ordered_ms(times_ns)
        tail_ms = quantile(ordered, 0.99)
        cost_ms = tail_ms if self._goal.objective == "p99" else typical_ns / 1e6
        return Observation(cost_ms, _thinned(ordered), tail_ms, deviation_of(Metric(self._goal.objective), deviation))

    def _under_load(
        self, sides: Mapping[Candidate, Side], schedule: Schedule, effort: Effort
    ) -> dict[Candidate, Observation]:
        metric = Metric(self._goal.objective)
        calls = self._goal.calls or _calls_needed(metric, effort)
        seconds = self._goal.duration_s or (_GLANCE_UNDER_LOAD_S if effort == "glance" else _UNDER_LOAD_S)
        loads = traffic.at_a_rate(list(sides.values()), schedule, calls, seconds)

        observed = {}
        for index, (candidate, load) in enumerate(zip(sides, loads, strict=True)):
            if not load.was_offered_in_time:
                raise OrtperfError(
                    f"The generator of load fell behind at {format_rate(schedule.per_s)}. Lower the rate, or use a "
                    "quieter machine."
                )
            if load.kept_up:
                self.fell_behind.pop(candidate, None)
            else:
                self.fell_behind[candidate] = load
            ordered = _ordered_ms(load.times_ns)
            deviation = traffic.deviation(BothLoaded(loads[index - 1], load), metric)
            cost_ms = figure_of(metric, load.times_ns) / 1e6
            observed[candidate] = Observation(cost_ms, _thinned(ordered), quantile(ordered, 0.99), deviation)
        return observed

    @staticmethod
    def _serve(sides: Mapping[Candidate, Side], rounds: int) -> dict[Candidate, Observation]:
        served: dict[Candidate, list[Served]] = {candidate: [] for candidate in sides}
        for _ in range(rounds):
            for candidate, side in sides.items():
                with side.awake():
                    served[candidate].append(traffic.serve(side, candidate.callers))

        observed = {}
        for candidate, turns in served.items():
            ordered = _ordered_ms([time for turn in turns for time in turn.times_ns])
            rate = statistics.fmean(turn.per_s for turn in turns)
            error = statistics.stdev(math.log(turn.per_s) for turn in turns) / math.sqrt(rounds)
            deviation = deviation_of(Metric.THROUGHPUT, error)
            observed[candidate] = Observation(1000 / rate, _thinned(ordered), quantile(ordered, 0.99), deviation)
        return observed


def _disqualification(quality: Quality) -> OrtperfError | None:
    return OrtperfError(f"Disqualified. {quality.fault}") if quality.fault else None


def _calls_needed(metric: Metric, effort: Effort) -> int:
    """A tail needs many calls. Other metrics need no certain number."""
    by_metric = CALLS_TO_REPORT if effort == "glance" else CALLS_TO_GATE
    return by_metric.get(metric, 0)


def _less_the_first_third(turn: list[int]) -> list[int]:
    cold_calls = (len(turn) + 1) // 3
    return turn[cold_calls:]


def _ordered_ms(times_ns: Sequence[float]) -> list[float]:
    return sorted(time / 1e6 for time in times_ns)


def _thinned(ordered: list[float]) -> list[float]:
    """At most `_TIMES_KEPT` of them, at even steps."""
    step = math.ceil(len(ordered) / _TIMES_KEPT)
    return ordered[step // 2 :: step]
