"""Tests that are configured alike, watched together in as few processes as give sound evidence.

1. One process runs them all.
2. An earlier test may have run changed code on a later one's behalf, or kept it from running that. So the tests that
   met no difference by themselves run again without the others, in the reverse order.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import OrtperfError, Unobtainable
from pytest_ortperf.environments.providers import gpu_for
from pytest_ortperf.measure.subjects import thread_count
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.old_sides import Comparisons
from pytest_ortperf.targets.code.process import TestEnded
from pytest_ortperf.targets.code.pytest_runs import CodeTest, Ending, TestName
from pytest_ortperf.targets.code.subject import CodeSubject, Place, folders_of
from pytest_ortperf.targets.code.target import CodeTarget, name_of
from pytest_ortperf.targets.code.watched_run import WatchedRun, watch
from pytest_ortperf.targets.target import Reference
from pytest_ortperf.versions.diff import Diff
from pytest_ortperf.worker.watch.tripwires import COMPILERS

# Each further run settles at least one test. Those that are still in doubt after so many are measured.
_MOST_FURTHER_RUNS = 2


class CodeCase(NamedTuple):
    case: Case
    test: CodeTest
    reference: Reference | None = None


@dataclass(frozen=True)
class WatchedTests:
    """Plain data, so that one worker of a run can hand it to the others. A test that is in neither must run alone."""

    passed: dict[TestName, WatchedRun] = field(default_factory=dict)
    skipped: dict[TestName, Ending] = field(default_factory=dict)


class Group:
    def __init__(self, codebase: Codebase, cases: Sequence[CodeCase], only_changed: bool = False) -> None:
        self._codebase = codebase
        self._cases = {name_of(case.test, codebase): case for case in cases}
        self._references = [case.reference for case in cases if case.reference]
        self._leaves_some_out = only_changed and bool(self._references)
        case, test, _ = cases[0]
        runtime = codebase.machine.builds.get(case.runtime)
        self._subject = CodeSubject(
            runtime=runtime,
            provider=case.provider,
            threads=thread_count(case.threads),
            options=case.options,
            env=case.env,
            gpu=gpu_for(codebase.machine.gpus, case.provider, case.options, case.env),
            invocation=test.invocation,
            test=name_of(test, codebase),
            place=Place(codebase.work_tree),
            folder=codebase.machine.scratch,
            overrides_provider=case.sets_provider,
            overrides_threads=case.sets_threads,
            package_folders=folders_of(runtime),
        )
        self._comparisons: dict[WatchedRun, Comparisons] = {}
        self._targets: dict[tuple[WatchedRun, TestName], CodeTarget] = {}

    def target(self, findings: WatchedTests, test: CodeTest) -> CodeTarget | Ending | None:
        """The ending of a test that skipped. None for one that must be watched alone."""
        name = name_of(test, self._codebase)
        return self._target(findings.passed[name], name) if name in findings.passed else findings.skipped.get(name)

    def _target(self, run: WatchedRun, test: TestName) -> CodeTarget:
        if run not in self._comparisons:
            self._comparisons[run] = Comparisons(self._codebase, self._subject, run)
        if (run, test) not in self._targets:
            self._targets[run, test] = CodeTarget(self._comparisons[run], *self._cases[test])
        return self._targets[run, test]

    def watch(self) -> WatchedTests:
        """Raises TestEnded if there is only one test, and that doesn't pass."""
        findings, waiting = WatchedTests(), list(self._cases)
        while waiting:
            run = self._watch(waiting, must_pass=len(self._cases) == 1)
            waiting = run.not_begun
            findings.skipped.update(run.skipped)
            if not run.passed or run.passes_files_on:
                break
            findings.passed.update(dict.fromkeys(run.passed, run))
            if len(run.of_tests) > 1 and self._references:
                findings.passed.update(self._watch_again(run))
        return findings

    def _diffs(self) -> list[Diff]:
        diffs = []
        for reference in self._references:
            with contextlib.suppress(Unobtainable):  # which its case reports
                diffs.append(self._codebase.diff(self._codebase.version_of(reference)))
        return list(dict.fromkeys(diffs))

    def _edited_functions(self) -> dict[str, list[str]]:
        """By the absolute path of their file. They get tripwires only where that can leave a test out."""
        edited: dict[str, set[str]] = {}
        for diff in self._diffs() if self._leaves_some_out else ():
            for name in diff.in_substance:
                if functions := diff.edit(name).functions:
                    edited.setdefault(str(diff.todays(name)), set()).update(functions)
        return {path: sorted(functions) for path, functions in edited.items()}

    def _awaited_files(self) -> dict[str, list[str]]:
        """By their absolute paths, each with the modules that name it."""
        awaited: dict[str, set[str]] = {}
        for diff in self._diffs():
            for name, modules in diff.named_by.items():
                awaited.setdefault(str(diff.todays(name)), set()).update(str(diff.todays(module)) for module in modules)
        return {path: sorted(modules) for path, modules in awaited.items()}

    def _watch(self, tests: Sequence[TestName], must_pass: bool = False, is_again: bool = False) -> WatchedRun:
        codebase, rules = self._codebase, {test: self._cases[test].case.rules for test in tests}
        changed = {name for diff in (*self._diffs(), codebase.diff(codebase.head)) for name in diff.files}
        subject = replace(
            self._subject,
            is_traced=True,
            is_watched=True,
            was_watched_before=is_again,
            originals=codebase.work_tree.start.folder_of_originals() if self._references else None,
            edited=self._edited_functions(),
            awaited=self._awaited_files(),
        )
        try:
            return watch(codebase, subject, rules, changed, not self._leaves_some_out, must_pass)
        except TestEnded as error:
            # A compiler such as numba refuses a function that has a tripwire, and says its own name as it does.
            report = str(error.ending and error.ending.report)
            if not (subject.edited and any(name.replace(".", os.sep) in report for name in COMPILERS)):
                raise
        return watch(codebase, replace(subject, edited={}), rules, changed, not self._leaves_some_out, must_pass)

    def _watch_again(self, first: WatchedRun) -> Mapping[TestName, WatchedRun]:
        """For each test that met no difference by itself, the run that decides whether it is compared."""

        def has_changed(run: WatchedRun, test: TestName, with_earlier_tests: bool) -> bool:
            return self._target(run, test).has_changed(with_earlier_tests)

        deciding: dict[TestName, WatchedRun] = {}
        run, tests = first, [test for test in first.passed if not has_changed(first, test, False)]
        may_be_hidden = self._leaves_some_out and any(diff.in_substance for diff in self._diffs())
        if not (may_be_hidden or any(has_changed(first, test, True) for test in tests)):
            return {}
        for _ in range(_MOST_FURTHER_RUNS):
            # What was made in the project would spare a further run from running the code that makes it.
            if not tests or any(map(run.surroundings.has_made_a_cache, run.of_tests.values())):
                break
            try:
                run = self._watch(tests[::-1], is_again=True)
            except OrtperfError:
                break
            for test in run.passed:
                # Where both agree, a test stays with its first run, and so can share processes with the others.
                if has_changed(run, test, True) != has_changed(first, test, True):
                    deciding[test] = run
                else:
                    deciding.pop(test, None)
            tests = [test for test in run.passed if has_changed(run, test, True) and not has_changed(run, test, False)]
        return deciding


def target_alone(codebase: Codebase, case: CodeCase, only_changed: bool = False) -> CodeTarget:
    """Runs the test, and raises TestEnded unless it passes."""
    group = Group(codebase, [case], only_changed)
    target = group.target(group.watch(), case.test)
    assert isinstance(target, CodeTarget)
    return target
