"""The tests of code in a run. Those that are configured alike are watched together, and then screened together.

That happens when the first of them has its turn. Each then gets its part, and goes on in processes of its own only if
it must. Under pytest-xdist, one worker does the watching for all, and the workers share the screening out.
"""

import contextlib
import functools
import hashlib
import pickle
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import OrtperfError, WorkerError
from pytest_ortperf.domain.evidence import Focus, Replay, Run, Screened
from pytest_ortperf.domain.metrics import OF_A_PROCESS, Metric
from pytest_ortperf.domain.verdicts import Plan
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.compared_with import ComparedWith
from pytest_ortperf.gate.gather import needs_of_a_pair
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.opening import Opened, admit
from pytest_ortperf.gate.plan import Circumstances, make_plan, rules_of
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.unchanged import is_left_out
from pytest_ortperf.judge.replay import needs_own_processes, next_pair
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pair, Pairs, must_run_one_at_a_time
from pytest_ortperf.system import files
from pytest_ortperf.targets.code.group import CodeCase, Group, WatchedTests, target_alone
from pytest_ortperf.targets.code.process import TestEnded
from pytest_ortperf.targets.code.pytest_runs import Ending
from pytest_ortperf.targets.code.subject import CodeSubject, SharedProcess
from pytest_ortperf.targets.code.target import CodeTarget

# Work that one worker of a run does for all of them.


T = TypeVar("T")


class Exchange:
    def __init__(self, folder: Path | None) -> None:
        """`folder` is shared by the workers, and by nobody else. None if there is only this one."""
        self._folder = folder
        self._results: dict[str, Any] = {}

    def _file(self, name: str) -> Path | None:
        return self._folder and self._folder / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:24]

    def is_done(self, name: str) -> bool:
        return name in self._results or ((file := self._file(name)) is not None and file.exists())

    def once(self, name: str, work: Callable[[], T]) -> T:
        """If another worker is at it, this waits for that."""
        self.help_with(name, work, may_wait=True)
        result: T = self._results[name]
        return result

    def help_with(self, name: str, work: Callable[[], object], may_wait: bool = False) -> None:
        """Do it, unless another worker is at it."""
        if name in self._results:
            return
        if (file := self._file(name)) is None:
            self._results[name] = work()
            return
        from filelock import FileLock

        lock = FileLock(file.with_suffix(".lock"))
        try:
            lock.acquire(blocking=may_wait)
        except TimeoutError:
            return
        try:
            if file.exists():
                self._results[name] = pickle.loads(file.read_bytes())
            else:
                self._results[name] = work()
                files.write_atomically(file, pickle.dumps(self._results[name]))
        finally:
            lock.release()


# Screening the tests of a suite in shared pairs of processes. Most pass there. None can fail there.
#
# Each round starts one process of each version, and takes the tests that are still open through it. A test may leave
# something behind that slows a later one, or that hides its slowdown. So every other round goes in the reverse order,
# and a test passes only on rounds of both orders. One whose time depends on the order gets processes of its own.


# A shared machine drifts up to twofold by itself.
_DEPENDS_ON_THE_ORDER = 2.5
# After so many tests have ended their processes, the rest are likely to do the same, as over a fixed port.
_MOST_CRASHES = 2


@dataclass(eq=False)
class Screening:
    """One comparison of one case."""

    plan: Plan
    against: Against
    old: CodeSubject
    new: CodeSubject
    needs: Needs
    wants_a_run: bool
    """Today's side hasn't yet been timed alone."""
    replay: Replay | None = field(default_factory=Replay)
    """None if what the shared processes showed doesn't count."""
    run: Run | None = None
    focus: Focus | None = field(default_factory=Focus)
    """None once it takes no further part."""
    medians_ns: list[float] = field(default_factory=list)

    def count_a_round(self, seconds: float) -> None:
        """Its scores have been added. This decides whether it takes part in the next."""
        plan, replay = self.plan, self.replay
        assert replay is not None
        for quantity, scores in replay.scores.items():
            replay.shared_scores.setdefault(quantity, []).extend(scores)
        replay.scores.clear()
        replay.seconds += seconds
        share_s = plan.time_limit_s / (2 if plan.checks_against(Against.SAME_WORK) else 1)
        replay.pairs_in_its_time = share_s / (replay.seconds / replay.pairs)
        replay.pairs_left = replay.pairs_in_its_time - replay.pairs
        is_a_suspect = needs_own_processes(plan, replay, self.against)
        self.focus = None if is_a_suspect else next_pair(plan, replay, self.against)

    def give_up(self) -> None:
        self.replay = self.run = self.focus = None


def screen(machine: Machine, screenings: Sequence[Screening]) -> None:
    """It fills them in."""
    alike: dict[Hashable, list[Screening]] = defaultdict(list)
    for one in screenings:
        alike[one.old.kind_of_process, one.new.kind_of_process].append(one)
    for group in alike.values():
        if len(group) == 1:
            group[0].give_up()
        rounds = 0
        while waiting := [one for one in group if one.focus is not None]:
            try:
                _Round(machine, waiting[:: -1 if rounds % 2 else 1], rounds).run()
            except OrtperfError:  # each case meets it again by itself, and reports it
                for one in group:
                    one.give_up()
            rounds += 1


class _Round:
    def __init__(self, machine: Machine, screenings: Sequence[Screening], number: int) -> None:
        self._machine, self._screenings, self._number = machine, screenings, number
        self._old = SharedProcess([one.old.test for one in screenings], stays_open=True)
        self._new = SharedProcess([one.new.test for one in screenings], stays_open=True)
        self._start_s = 0.0
        """What its first test took to be ready, with the imports and the fixtures that all share."""

    def run(self) -> None:
        crashes = 0
        try:
            for done, one in enumerate(self._screenings):
                self._machine.progress(
                    f"screening test {done + 1} of {len(self._screenings)}, round {self._number + 1}"
                )
                try:
                    self._take_turns(one)
                except WorkerError:
                    one.give_up()
                    if any(shared.process and shared.process.closed for shared in (self._old, self._new)):
                        self._close()  # both start afresh, so that they have run the same tests
                        if (crashes := crashes + 1) == _MOST_CRASHES:
                            raise
        finally:
            self._close()
        if error := self._old.teardown_error or self._new.teardown_error:
            raise OrtperfError(error)

    def _close(self) -> None:
        with contextlib.closing(self._old), contextlib.closing(self._new):
            for shared in (self._old, self._new):
                shared.begin_to_close()

    def _take_turns(self, screening: Screening) -> None:
        replay = screening.replay
        assert replay is not None and screening.focus is not None
        needs = needs_of_a_pair(screening.plan, screening.against, screening.needs)
        # Here the memory is only for a note, which the first round gives.
        needs = replace(needs, process_figures=self._number == 0)
        alone_needs = None
        if screening.wants_a_run and not screening.run:
            alone_needs = replace(screening.needs, process_figures=False, is_brief=True)
        pairs = Pairs(
            self._machine,
            replace(screening.old, shared=self._old),
            replace(screening.new, shared=self._new),
            needs,
            alone_needs=alone_needs,
            opened=self._number,
            start_shared_by=len(self._screenings),
        )

        def after_its_one_pair(pair: Pair) -> None:
            screening.medians_ns.append(statistics.median(pair.old.warm_times_ns()))

        began = self._machine.now()
        pairs.replay(replay, screening.focus, after_its_one_pair)
        seconds = self._machine.now() - began
        if not self._start_s:
            self._start_s = pairs.start_s
            seconds -= pairs.start_s
        screening.run = screening.run or pairs.run_alone
        screening.count_a_round(seconds + self._start_s / len(self._screenings))
        if max(screening.medians_ns) > min(screening.medians_ns) * _DEPENDS_ON_THE_ORDER:
            screening.give_up()


# The tests of code in a run. Those that are configured alike are watched together, and then screened together.
#
# That happens when the first of them has its turn. Each then gets its part, and goes on in processes of its own only if
# it must. Under pytest-xdist, one worker does the watching for all, and the workers share the screening out.


class Suite:
    def __init__(self, project: Project) -> None:
        self._project, self._exchange = project, Exchange(project.lineup.shared_folder)

    @functools.cached_property
    def _groups(self) -> dict[str, "_Group"]:
        """By the id of each case that can share processes, and that hasn't had its turn."""
        alike: dict[Hashable, list[_Prepared]] = defaultdict(list)
        for job in self._project.lineup.jobs():
            case = job.case
            needs_its_own = case.rules.track or "rate" in case.options
            if job.test and not needs_its_own and case.rules.watched.isdisjoint([*OF_A_PROCESS, Metric.OUTPUTS]):
                with contextlib.suppress(OrtperfError):  # which the case reports in its own turn
                    admit(self._project, case, job.owner, job.id)
                    settings = frozenset(case.options.items()), frozenset(case.env.items())
                    forced = case.sets_provider and case.provider, case.sets_threads and case.threads
                    alike[case.runtime, forced, settings].append(_Prepared(self._project, job))
        groups = [_Group(self._project, self._exchange, cases) for cases in alike.values() if len(cases) > 1]
        return {one.job.id: group for group in groups for one in group.cases}

    def open(self, job: Job) -> tuple[Opened, Screened]:
        """Raises TestEnded unless today's test passes. A case that is opened again gets processes of its own."""
        group = self._groups.pop(job.id, None)
        if not (group and (opened := group.opened(job.id))):
            prepared, group = _Prepared(self._project, job), None
            opened = prepared.opened(
                target_alone(self._project.codebase, prepared.case, self._project.settings.changed)
            )
        assert isinstance(opened.target, CodeTarget)
        job.on_test_passed(opened.target.ending)
        is_screened = group and not is_left_out(self._project, opened)
        return replace(opened, job=job), group.screened(job.id) if group and is_screened else Screened()


class _Prepared:
    """A case of code, and what it is to be compared with."""

    def __init__(self, project: Project, job: Job) -> None:
        assert job.test is not None
        self._has_a_base = project.baselines.base is not None
        self._compared_with = ComparedWith(project, job, job.test.body)
        self.job = job
        self.case = CodeCase(job.case, job.test, self._compared_with.at_commit or self._compared_with.recorded)

    def opened(self, target: CodeTarget) -> Opened:
        compared_with = self._compared_with
        if compared_with.at_commit is None:
            return Opened.by_its_baseline(self.job, target, compared_with)
        if self._has_a_base and not compared_with.baseline.record and target.is_new:
            return Opened.by_its_baseline(self.job, target.compared_with(compared_with.recorded), compared_with)
        return Opened.at_the_commit(self.job, target, compared_with)


class _Group:
    """Tests that can run in one process."""

    def __init__(self, project: Project, exchange: Exchange, cases: Sequence[_Prepared]) -> None:
        self._project, self._exchange, self.cases = project, exchange, cases
        self._name = cases[0].job.id
        self._opened: dict[str, Opened] = {}

    @functools.cached_property
    def _targets(self) -> dict[str, tuple[_Prepared, CodeTarget | Ending]]:
        """Of the tests that passed or skipped in the watched run."""
        project = self._project
        try:
            group = Group(project.codebase, [one.case for one in self.cases], project.settings.changed)
            findings: WatchedTests = self._exchange.once(f"watching {self._name}", group.watch)
        except OrtperfError:  # each case meets it again by itself, and reports it
            return {}
        found = {one.job.id: (one, target) for one in self.cases if (target := group.target(findings, one.case.test))}
        for _, target in found.values():
            if isinstance(target, CodeTarget) and (target.changes or not project.settings.changed):
                target.expect_to_be_measured()
        return found

    def opened(self, case_id: str) -> Opened | None:
        """None for a test that must be watched alone."""
        if case_id in self._targets and case_id not in self._opened:
            prepared, target = self._targets[case_id]
            if isinstance(target, Ending):
                raise TestEnded(target.cause, target)
            self._opened[case_id] = prepared.opened(target)
        return self._opened.get(case_id)

    @functools.cached_property
    def _shares(self) -> list[list[str]]:
        """The ids that each worker screens. Tests with several threads take every core, so they stay together."""
        subjects = {
            case_id: target.subject
            for case_id, (_, target) in self._targets.items()
            if isinstance(target, CodeTarget) and (target.changes or not self._project.settings.changed)
        }
        single = [case_id for case_id, subject in subjects.items() if subject.is_single_threaded]
        count = min(self._project.lineup.workers, len(single) // 2)
        rest = [case_id for case_id in subjects if not (count and case_id in single)]
        return list(filter(None, [*(single[start::count] for start in range(count)), rest]))

    def screened(self, case_id: str) -> Screened:
        work = {f"screening {ids[0]}": functools.partial(self._screen, ids) for ids in self._shares}
        own = next((f"screening {ids[0]}" for ids in self._shares if case_id in ids), None)
        if own is None:
            return Screened()
        for name in (own, *work):
            if not self._exchange.is_done(own):
                self._exchange.help_with(name, work[name])
        return self._exchange.once(own, work[own]).get(case_id, Screened())

    def _screen(self, ids: Sequence[str]) -> dict[str, Screened]:
        screenings = {}
        for case_id in ids:
            with contextlib.suppress(OrtperfError):
                screenings[case_id] = self._screenings(self.opened(case_id))
        screen(self._project.machine, [one for own in screenings.values() for one in own])
        return {
            case_id: Screened(
                {one.against: one.replay for one in own if one.replay}, [one.run for one in own if one.run]
            )
            for case_id, own in screenings.items()
        }

    def _screenings(self, opened: Opened | None) -> list[Screening]:
        if opened is None or is_left_out(self._project, opened):
            return []
        target, rules = opened.target, rules_of(self._project, opened)
        plan, old_sides = make_plan(target, rules, Circumstances.of(self._project, opened))
        found: list[Screening] = []
        for against, old in old_sides.items():
            new, needs = old.opposite or target.subject, Needs.of(rules)
            assert isinstance(old, CodeSubject) and isinstance(new, CodeSubject)
            if not must_run_one_at_a_time(new, needs):
                replay = Replay(has_stalls=any(run.has_stalls for run in target.runs))
                found.append(Screening(plan, against, old, new, needs, not (target.runs or found), replay))
        return found
