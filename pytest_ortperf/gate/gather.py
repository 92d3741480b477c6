"""The second step of a case: measuring until every check is settled. It judges nothing."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ortperf.domain import metrics
from pytest_ortperf.domain.checks import Against, OutputDifferences, State
from pytest_ortperf.domain.errors import WorkerError, old_side_fault
from pytest_ortperf.domain.evidence import Evidence, Focus, ReferenceReading, Replay, Run, Screened, summarise
from pytest_ortperf.domain.metrics import OF_A_PROCESS, OF_OUTPUTS, TAILS, Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import ReferenceTimes
from pytest_ortperf.domain.units import format_change, rounded
from pytest_ortperf.domain.verdicts import Judgement, Method, Plan
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.providers import lacks_an_operator
from pytest_ortperf.judge.answers import needs_another_run
from pytest_ortperf.judge.replay import LEAST_PAIRS, answer_replayed, next_pair, ratios
from pytest_ortperf.measure.alone import Needs, run_alone
from pytest_ortperf.measure.outputs import differences_between, largest_of
from pytest_ortperf.measure.pairs import Pair, Pairs
from pytest_ortperf.measure.sides import OutputFile, try_once
from pytest_ortperf.measure.subjects import Subject, lease
from pytest_ortperf.system.workers import START_TIMEOUT_S
from pytest_ortperf.worker.messages import ProbeCores, TimeReferences

# The reference workloads are timed on so many of the cores that a run has used.
_MOST_CORES = 4
# The least and the most time of one reading. Between these it is as long as the model's call.
_WINDOW_MS = (0.5, 20.0)
# From the size of a core's own cache to that of a shared one.
_WORKING_MEBIBYTES = (1, 32)
# Outputs up to this size are compared even if nobody asked, since that costs next to nothing.
_OUTPUTS_COMPARED_UNASKED = 8 << 20
# From the third run on, runs are spread out, so that they don't all meet one slow moment of the machine.
_RUNS_WITHOUT_A_PAUSE = 3
_PAUSE_S = 0.3


# A record gets no further process once its runs have taken this long.
_RECORDING_S = 6.0
# A case that took this much longer than its limit says why.
_OVER_TIME = 1.1
_BUILT_AGAIN = Note("It seemed slower, so its TensorRT engine was built again; these are the second build's figures.")


@dataclass(frozen=True)
class ReferenceWorkloads:
    """Two fixed workloads that tell a slow machine from a slow case, when a case is judged by stored times.

    They are shaped like the case, in the length of a call and in memory, so that noise slows them alike.
    """

    window_ms: float
    working_bytes: int

    @classmethod
    def like(cls, call_ms: float, size_bytes: int) -> "ReferenceWorkloads":
        mebibytes = max(_WORKING_MEBIBYTES[0], min(_WORKING_MEBIBYTES[1], size_bytes >> 20))
        return cls(rounded(max(_WINDOW_MS[0], min(_WINDOW_MS[1], call_ms))), mebibytes << 20)

    @classmethod
    def as_stored(cls, stored: ReferenceTimes) -> "ReferenceWorkloads":
        return cls.like(stored.window_ms, stored.working_bytes)

    def time_after(self, machine: Machine, subject: Subject, run: Run) -> ReferenceReading:
        """On the cores that the run has just used, since each core speeds up and slows down by itself."""
        with lease(machine.leases, subject, prefer=run.cores) as cores:
            request = TimeReferences(cores[:_MOST_CORES], int(self.window_ms * 1e6), self.working_bytes)
            times = machine.reference_worker(subject.runtime).ask(request, START_TIMEOUT_S)
        return ReferenceReading(times.compute_ns / 1e6, times.memory_ns / 1e6)


class Gathering:
    """Measures one case, asking the judge after each step whether more is needed.

    1. Each old side takes turns with today's, in one fresh pair of processes after another.
    2. Today's side runs alone, for the reported figures. Stored times and budgets may need further such runs.
    3. If an accelerator's outputs are gated, they are compared with the CPU's.

    evidence: all that has been measured so far.
    needs: what each process must measure. After a replay at a rate, it also has that replay's arrivals.
    outputs: where today's side has saved the outputs of its first calls.
    """

    def __init__(
        self, machine: Machine, plan: Plan, subject: Subject, needs: Needs, folder: Path, keep_outputs: bool = False
    ) -> None:
        """`subject` is today's side. `folder` is for the sides' outputs."""
        self._machine = machine
        self._plan = plan
        self._subject = subject
        self._folder = folder
        self.needs = needs
        self.evidence = Evidence()
        wants_outputs = keep_outputs or any(metric in needs.metrics for metric in OF_OUTPUTS)
        self.outputs = OutputFile(folder / "new-outputs", None if wants_outputs else _OUTPUTS_COMPARED_UNASKED)
        self._references: ReferenceWorkloads | None = None
        if plan.method is Method.STORED and plan.stored and plan.stored.reference:
            self._references = ReferenceWorkloads.as_stored(plan.stored.reference)
        self._running_alone_s = 0.0
        self._began = machine.now()

    def gather(self, old_sides: Mapping[Against, Subject], earlier: Screened = Screened()) -> Evidence:  # noqa: B008
        """`earlier` has just been measured. Raises Unobtainable if an old side doesn't run."""
        evidence = self.evidence
        subject = self._subject
        tracked_names = [check.name for check in self._plan.checks if check.name]
        evidence.tracked = metrics.required(subject.reported, tracked_names)
        self._take_over(earlier, old_sides)
        inspection = subject.inspect(self._machine)
        evidence.placement = inspection.placement if inspection else subject.placement_seen
        evidence.build_ms = inspection.build_ms if inspection else None

        self._replay_each(old_sides)
        if self._has_failed_a_replay() and subject.discard_build():
            # A provider that picks its kernels by timing them can be unlucky in one build.
            subject.inspect(self._machine)
            evidence.runs.clear()
            evidence.replays.clear()
            evidence.notes = [_BUILT_AGAIN]
            self._replay_each(old_sides)
        self._run_alone()
        if self._plan.checks_against(Against.CPU):
            evidence.cpu_outputs = self._differences_from_the_cpu()

        if self.outputs.not_finite:
            names = ", ".join(self.outputs.not_finite[:5])
            evidence.notes.append(
                Note(
                    f"Outputs are not finite (NaN or infinity): {names}. "
                    "Such values can change the timing; real ones go in --ort-inputs."
                )
            )
        seconds = self._machine.now() - self._began
        if seconds > self._plan.time_limit_s * _OVER_TIME:
            evidence.notes.append(self._why_over_time(seconds))
        return evidence

    def _take_over(self, earlier: Screened, old_sides: Mapping[Against, Subject]) -> None:
        """What was measured earlier counts as evidence, and its time counts against the case's."""
        for run in earlier.runs:
            self._began -= run.seconds
            self._keep_run(run)
        for against in earlier.replays.keys() & old_sides.keys():
            self.evidence.replays[against] = copy.deepcopy(earlier.replays[against])
            self._began -= earlier.replays[against].seconds

    def _differences_from_the_cpu(self) -> OutputDifferences | None:
        """None if the CPU lacks one of the model's operators. Any other failure there is an error."""
        if self.outputs.not_finite is None:  # no side has saved them yet
            try_once(self._machine, self._subject, self.outputs)
        on_cpu = OutputFile(self._folder / "cpu-outputs")
        try:
            try_once(self._machine, self._subject.on_cpu(), on_cpu)
        except WorkerError as error:
            if error.was_stopped:
                raise
            if not lacks_an_operator(error):
                raise WorkerError(f"Its outputs are to be compared with the CPU's, where it fails. {error}") from None
            self.evidence.notes.append(Note(f"On the CPU: {str(error).splitlines()[0]}"))
            return None
        return self._differences(on_cpu, self.outputs)

    def _differences(self, expected: OutputFile, actual: OutputFile) -> OutputDifferences:
        """`outputs` is reported even where it isn't gated."""
        wanted = [metric for metric in OF_OUTPUTS if metric is Metric.OUTPUTS or metric in self.needs.metrics]
        return differences_between(expected.path, actual.path, wanted, self._subject.states)

    def _why_over_time(self, seconds: float) -> Note:
        had_more_pairs = any(replay.pairs > LEAST_PAIRS for replay in self.evidence.replays.values())
        if had_more_pairs or len(self.evidence.runs) > 1:
            why = "it seemed to be slower, so it got more time."
        else:
            why = "no fewer processes can judge it."
            tails = [metric for metric in self.needs.metrics if metric in TAILS]
            if tails:
                highest = max(tails, key=TAILS.__getitem__)
                why += f" {highest} needs {metrics.CALLS_TO_GATE[highest]} calls in each process."
        return Note(f"Measuring took {seconds:.1f} s, though --ort-max-time is {self._plan.time_limit_s:g}: {why}")

    def _run_alone(self) -> None:
        machine = self._machine
        evidence = self.evidence
        began = machine.now()
        while needs_another_run(self._plan, evidence):
            if len(evidence.runs) > len(evidence.taken):
                self._probe_the_cores()
                continue
            if len(evidence.runs) >= _RUNS_WITHOUT_A_PAUSE:
                machine.sleep(_PAUSE_S)
            self._add_run()
            evidence.watched_s = machine.now() - began

    def _probe_the_cores(self) -> None:
        with lease(self._machine.leases, self._subject, prefer=self.evidence.runs[-1].cores) as cores:
            worker = self._machine.reference_worker(self._subject.runtime)
            self.evidence.taken.append(worker.ask(ProbeCores(cores), START_TIMEOUT_S).share)

    def _replay_each(self, old_sides: Mapping[Against, Subject]) -> None:
        """Each gets an equal share of the time that is left."""
        for done, (against, old) in enumerate(old_sides.items()):
            left_s = self._began + self._plan.time_limit_s - self._machine.now()
            self._replay(against, old, left_s / (len(old_sides) - done))

    def _replay(self, against: Against, old: Subject, seconds: float) -> None:
        """It goes on from the pairs of the screening, if there were any. `seconds` is the time that it has left."""
        evidence = self.evidence
        replay = evidence.replays.setdefault(against, Replay())
        focus = next_pair(self._plan, replay, against) if replay.pairs else Focus()
        if focus is None:
            return
        try:
            inspection = old.inspect(self._machine)
        except WorkerError as error:
            raise old_side_fault(error) from None
        old_outputs = OutputFile(self._folder / f"{against}-outputs", self.outputs.most_bytes)
        new = old.opposite or self._subject
        needs = needs_of_a_pair(self._plan, against, self.needs)
        outputs = {new: self.outputs, old: old_outputs}
        pairs = Pairs(self._machine, old, new, needs, outputs, self._needs_within_a_pair())
        replay.has_stalls = any(run.has_stalls for run in evidence.runs)
        try:
            pairs.replay(replay, focus, self._after_each_pair(against, seconds))
        except WorkerError as error:
            if error.subject is old:
                raise old_side_fault(error) from None
            raise

        self.needs = replace(self.needs, schedule=pairs.schedule or self.needs.schedule)
        replay.parts = pairs.parts.labels
        replay.old_size_bytes = old.size_seen
        if inspection:
            replay.old_placement = inspection.placement
        if self._plan.is_on_the_same_work(against):
            replay.outputs = self._largest_differences(old_outputs, replay.parts)
        evidence.notes += pairs.parts.failures
        if pairs.one_at_a_time:
            evidence.notes.append(_why_not_in_turns(pairs.clash))

    def _after_each_pair(self, against: Against, seconds: float) -> Callable[[Pair], Focus | None]:
        """The function counts the replay's time from now on, and asks the judge what the next pair should measure."""
        machine = self._machine
        evidence = self.evidence
        replay = evidence.replays[against]
        began = machine.now()
        screened_pairs = replay.pairs
        screened_s = replay.seconds

        def after_each(pair: Pair) -> Focus | None:
            spent_s = machine.now() - began
            pair_s = spent_s / (replay.pairs - screened_pairs)
            kept_for_the_run_alone = 0 if evidence.runs else 0.5
            replay.seconds = screened_s + spent_s
            replay.pairs_left = (seconds - spent_s) / pair_s - kept_for_the_run_alone
            replay.pairs_in_its_time = (screened_s + max(0, seconds)) / pair_s
            focus = next_pair(self._plan, replay, against)
            # The last pair's process is warm already, so it also gives the run alone.
            if focus is None and not evidence.runs:
                evidence.runs.append(pair.new_side_alone(self._needs_now()))
            so_far = format_change(ratios(replay)[Metric.MEDIAN].value)
            machine.progress(f"comparing old and new, run {replay.pairs + 1}: {so_far} so far")
            return focus

        return after_each

    def _largest_differences(self, old: OutputFile, parts: Collection[str]) -> OutputDifferences:
        """Between the two sides' outputs, on the usual calls and on these parts."""
        found = [self._differences(old, self.outputs)]
        for label, of_the_part in old.parts.items():
            if label in parts:
                found.append(self._differences(of_the_part, self.outputs.parts[label]))
        return largest_of(found)

    def _needs_within_a_pair(self) -> Needs | None:
        """For a run alone in a process that has taken turns. None if no such run is wanted."""
        # A limit on a time, or on a figure of a process, is held against a process that has done nothing else.
        needs_a_fresh_process = self.needs.has_budgets or not set(OF_A_PROCESS).isdisjoint(self.needs.metrics)
        if self._subject.gpu:  # whose readings would include the old side, which is still alive then
            return None
        return None if self.evidence.runs or needs_a_fresh_process else self._needs_now()

    def _needs_now(self) -> Needs:
        """For a run alone. The first gets half of the case's time even after a replay that took it all."""
        left_s = self.needs.tail_s - (self._machine.now() - self._began)
        tail_s = left_s if self.evidence.runs else max(left_s, self.needs.tail_s / 2)
        # A share of the capacity is worked out again, or a machine that has slowed since would break a budget.
        schedule = self.needs.schedule if self._has_failed_a_replay() else None
        return replace(self.needs, tail_s=tail_s, schedule=schedule)

    def _has_failed_a_replay(self) -> bool:
        return any(
            answer_replayed(check, self._plan, replay).state is State.FAILED
            for against, replay in self.evidence.replays.items()
            for check in self._plan.checks_against(against)
        )

    def _add_run(self) -> None:
        machine = self._machine
        evidence = self.evidence
        machine.progress(f"measuring, run {len(evidence.runs) + 1}")
        began = machine.now()
        needs = replace(self._needs_now(), is_brief=bool(evidence.runs))
        run = run_alone(machine, self._subject, needs, self.outputs)
        self._running_alone_s += machine.now() - began
        self._keep_run(run)

    def _keep_run(self, run: Run) -> None:
        self.evidence.runs.append(run)
        if self._references:
            self.evidence.readings.append(self._references.time_after(self._machine, self._subject, run))

    def references_for_a_record(self, to_compare_with: bool) -> ReferenceTimes:
        """Measure what a record holds, once the verdict is in. Times that no gate will use get no further runs."""
        evidence = self.evidence
        if self._references is None:
            self._references = ReferenceWorkloads.like(summarise(evidence.runs)[Metric.MIN], self._plan.size_bytes or 0)
            evidence.readings = [self._references.time_after(self._machine, self._subject, evidence.runs[-1])]
        seconds = min(_RECORDING_S, self._plan.time_limit_s)
        wanted = self._subject.timing.recording_runs if to_compare_with else 1
        while len(evidence.runs) < wanted and self._running_alone_s <= seconds:
            self._add_run()
        if to_compare_with and not evidence.runs[-1].is_without_waits:
            self._probe_the_cores()
        return ReferenceTimes(
            compute_ms=rounded(min(reading.compute_ms for reading in evidence.readings)),
            memory_ms=rounded(min(reading.memory_ms for reading in evidence.readings)),
            window_ms=self._references.window_ms,
            working_bytes=self._references.working_bytes,
            library="numpy",
        )


@dataclass(frozen=True)
class Judged:
    """A case that has been measured and judged."""

    plan: Plan
    old_sides: Mapping[Against, Subject]
    gathering: Gathering
    judgement: Judgement
    seconds: float
    may_use_stored_times: bool
    """False if the case is always replayed."""


def _why_not_in_turns(clash: WorkerError | None) -> Note:
    if clash is None:
        return Note("The old and the new version used the device one after the other, which is less precise.")
    return Note(
        "The old and the new version ran one after the other, which is less precise, since one failed beside "
        f"the other ({clash}). If the test holds a fixed port or file, let it choose a free port, or use tmp_path."
    )


def needs_of_a_pair(plan: Plan, against: Against, of_the_case: Needs) -> Needs:
    replays = 2 if plan.checks_against(Against.SAME_WORK) else 1
    compared = {check.metric for check in plan.checks_against(against)}
    reported = {Metric.THROUGHPUT}.intersection(of_the_case.metrics)
    tail_s = of_the_case.tail_s / LEAST_PAIRS / replays
    return replace(of_the_case, metrics=compared | reported, tail_s=tail_s, has_budgets=False, schedule=None)
