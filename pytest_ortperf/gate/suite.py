"""The tests of code in a run. Those that are configured alike are watched together, and then screened together.

That happens when the first of them has its turn. Each then gets its part, and goes on in processes of its own only if
it must. Under pytest-xdist, one worker does the watching for all, and the workers share the screening out.
"""

import contextlib
import functools
import hashlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import Replay, Screened
from pytest_ortperf.domain.metrics import OF_A_PROCESS, OF_OUTPUTS
from pytest_ortperf.gate.compared_with import ComparedWith
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.opening import Opened, admit
from pytest_ortperf.gate.plan import Circumstances, make_plan, rules_of
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.screening import Screening, screen
from pytest_ortperf.gate.unchanged import is_left_out
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import must_run_one_at_a_time
from pytest_ortperf.system import files
from pytest_ortperf.targets.code.group import CodeCase, Group, target_alone
from pytest_ortperf.targets.code.process import TestEnded
from pytest_ortperf.targets.code.pytest_runs import Ending
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.targets.code.target import CodeTarget

T = TypeVar("T")


class Suite:
    """Opens the cases of code, sharing processes between them where that is safe.

    1. When the first such case has its turn, all cases are sorted into groups that can run in one process.
    2. When the first case of a group has its turn, today's tests of that group run once, watched. That shows what each
       test uses, and so whether anything has changed for it.
    3. The tests that have changed are then screened together, in shared pairs of processes.
    4. Each case gets its target and its part of the screening, and goes on by itself from there.

    A case that can't share, or that failed in a shared process, is watched in a process of its own.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        self._exchange = _Exchange(project.lineup.shared_folder)

    @functools.cached_property
    def _groups(self) -> dict[str, "_Group"]:
        """By the id of each case that can share processes, and that hasn't had its turn."""
        alike: dict[Hashable, list[_Prepared]] = defaultdict(list)
        for job in self._project.lineup.jobs():
            if job.test and _can_share_a_process(job.case):
                with contextlib.suppress(OrtperfError):  # which the case reports in its own turn
                    admit(self._project, job.case, job.owner, job.id)
                    prepared = _Prepared(self._project, job)
                    alike[_configuration_of_its_process(job.case)].append(prepared)
        groups = [_Group(self._project, self._exchange, cases) for cases in alike.values() if len(cases) > 1]
        return {prepared.job.id: group for group in groups for prepared in group.cases}

    def open(self, job: Job) -> tuple[Opened, Screened]:
        """Raises TestEnded unless today's test passes. A case that is opened again gets processes of its own."""
        project = self._project
        group = self._groups.pop(job.id, None)
        opened = group.opened(job.id) if group else None
        if opened is None:
            group = None
            prepared = _Prepared(project, job)
            opened = prepared.opened(target_alone(project.codebase, prepared.case, project.settings.changed))
        assert isinstance(opened.target, CodeTarget)
        job.on_test_passed(opened.target.ending)

        screened = Screened()
        if group and not is_left_out(project, opened):
            screened = group.screened(job.id)
        return replace(opened, job=job), screened


def _can_share_a_process(case: Case) -> bool:
    needs_its_own = case.rules.track or "rate" in case.options
    return not needs_its_own and case.rules.watched.isdisjoint([*OF_A_PROCESS, *OF_OUTPUTS])


def _configuration_of_its_process(case: Case) -> Hashable:
    provider = case.provider if case.sets_provider else None
    threads = case.threads if case.sets_threads else None
    return case.runtime, provider, threads, frozenset(case.options.items()), frozenset(case.env.items())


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
    """Tests that can run in one process. They are watched once, and screened in one share for each worker."""

    def __init__(self, project: Project, exchange: "_Exchange", cases: Sequence[_Prepared]) -> None:
        self._project = project
        self._exchange = exchange
        self.cases = cases
        self._opened: dict[str, Opened] = {}

    @functools.cached_property
    def _targets(self) -> dict[str, tuple[_Prepared, CodeTarget | Ending]]:
        """Of the tests that passed or skipped in the watched run."""
        project = self._project
        try:
            group = Group(project.codebase, [prepared.case for prepared in self.cases], project.settings.changed)
            watched = self._exchange.once(f"watching {self.cases[0].job.id}", group.watch)
        except OrtperfError:  # each case meets it again by itself, and reports it
            return {}
        targets = {}
        for prepared in self.cases:
            target = group.target(watched, prepared.case.test)
            if target:
                targets[prepared.job.id] = prepared, target
        for _, target in targets.values():
            if isinstance(target, CodeTarget) and self._may_be_measured(target):
                target.expect_to_be_measured()
        return targets

    def _may_be_measured(self, target: CodeTarget) -> bool:
        return bool(target.changes) or not self._project.settings.changed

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
            if isinstance(target, CodeTarget) and self._may_be_measured(target)
        }
        single_threaded = [case_id for case_id, subject in subjects.items() if subject.is_single_threaded]
        count = min(self._project.lineup.workers, len(single_threaded) // 2)
        shares = [single_threaded[start::count] for start in range(count)]
        shared_out = {case_id for share in shares for case_id in share}
        rest = [case_id for case_id in subjects if case_id not in shared_out]
        return [*shares, rest] if rest else shares

    def screened(self, case_id: str) -> Screened:
        """While another worker screens this case's share, this one screens other shares."""
        own = next((ids for ids in self._shares if case_id in ids), None)
        if own is None:
            return Screened()
        own_name = f"screening {own[0]}"
        for ids in (own, *self._shares):
            if not self._exchange.is_done(own_name):
                self._exchange.help_with(f"screening {ids[0]}", functools.partial(self._screen, ids))
        return self._exchange.once(own_name, functools.partial(self._screen, own)).get(case_id, Screened())

    def _screen(self, ids: Sequence[str]) -> dict[str, Screened]:
        by_case = {}
        for case_id in ids:
            with contextlib.suppress(OrtperfError):  # which the case reports in its own turn
                by_case[case_id] = self._screenings(self.opened(case_id))
        screen(self._project.machine, [screening for screenings in by_case.values() for screening in screenings])
        return {
            case_id: Screened(
                replays={screening.against: screening.replay for screening in screenings if screening.replay},
                runs=[screening.run for screening in screenings if screening.run],
            )
            for case_id, screenings in by_case.items()
        }

    def _screenings(self, opened: Opened | None) -> list[Screening]:
        """One for each old side of the case."""
        if opened is None or is_left_out(self._project, opened):
            return []
        target = opened.target
        rules = rules_of(self._project, opened)
        needs = Needs.of(rules)
        plan, old_sides = make_plan(target, rules, Circumstances.of(self._project, opened))
        screenings: list[Screening] = []
        for against, old in old_sides.items():
            new = old.opposite or target.subject
            assert isinstance(old, CodeSubject) and isinstance(new, CodeSubject)
            if not must_run_one_at_a_time(new, needs):
                wants_a_run = not (target.runs or screenings)
                replay = Replay(has_stalls=any(run.has_stalls for run in target.runs))
                screenings.append(Screening(plan, against, old, new, needs, wants_a_run, replay))
        return screenings


class _Exchange:
    """Work that one worker of a run does for all of them. The result reaches the others through a file."""

    def __init__(self, folder: Path | None) -> None:
        """`folder` is shared by the workers, and by nobody else. None if there is only this one."""
        self._folder = folder
        self._results: dict[str, Any] = {}

    def _file(self, name: str) -> Path | None:
        if self._folder is None:
            return None
        return self._folder / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:24]

    def is_done(self, name: str) -> bool:
        file = self._file(name)
        return name in self._results or (file is not None and file.exists())

    def once(self, name: str, work: Callable[[], T]) -> T:
        """If another worker is at it, this waits for that."""
        self.help_with(name, work, may_wait=True)
        result: T = self._results[name]
        return result

    def help_with(self, name: str, work: Callable[[], object], may_wait: bool = False) -> None:
        """Do it, unless another worker is at it."""
        if name in self._results:
            return
        file = self._file(name)
        if file is None:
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
