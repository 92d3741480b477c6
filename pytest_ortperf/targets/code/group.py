"""Tests that are configured alike, watched together in as few processes as give sound evidence."""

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
from pytest_ortperf.targets.code.places import Place
from pytest_ortperf.targets.code.process import TestEnded
from pytest_ortperf.targets.code.pytest_runs import CodeTest, Ending, TestName
from pytest_ortperf.targets.code.subject import CodeSubject, folders_of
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
    """Cases of code that can run in one process, since they have the same runtime, provider, options and variables.

    `watch` takes these steps:

    1. One process runs all the tests. If it ends early, another takes those that hadn't begun.
    2. If none of a process's tests passes, or they pass files on to each other, it stops. Those tests, and the ones
       that are still waiting, must each be watched alone.
    3. An earlier test may have run changed code on a later one's behalf, or kept it from running that. So the tests
       that met no difference by themselves may run again without the others, in the reverse order.

    `target` then makes a test's `CodeTarget` from the run that decides for it. Another worker may have done the
    watching, so that takes the findings as an argument.

    Its state:

    - `_subject` says how all the tests run. It names the first, and each test gets a copy with its own name.
    - `_references` are what the cases are compared with. A case that has no old version adds none.
    - `_leaves_some_out` is whether a test that meets no change will go unmeasured. The watched run then sets tripwires,
      and times nothing.
    - `_comparisons` and `_targets` are made once for each watched run, when they are first needed.
    """

    def __init__(self, codebase: Codebase, cases: Sequence[CodeCase], only_changed: bool = False) -> None:
        self._codebase = codebase
        self._cases = {name_of(case.test, codebase): case for case in cases}
        self._references = [case.reference for case in cases if case.reference]
        self._leaves_some_out = only_changed and bool(self._references)

        case = cases[0].case
        test = cases[0].test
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
        """For a test that skipped, its ending. None for one that must be watched alone."""
        name = name_of(test, self._codebase)
        if name in findings.passed:
            return self._target(findings.passed[name], name)
        return findings.skipped.get(name)

    def _target(self, run: WatchedRun, test: TestName) -> CodeTarget:
        if run not in self._comparisons:
            self._comparisons[run] = Comparisons(self._codebase, self._subject, run)
        if (run, test) not in self._targets:
            self._targets[run, test] = CodeTarget(self._comparisons[run], *self._cases[test])
        return self._targets[run, test]

    def watch(self) -> WatchedTests:
        """Raises TestEnded if there is only one test, and that doesn't pass."""
        findings = WatchedTests()
        waiting = list(self._cases)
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

    def _watch(self, tests: Sequence[TestName], must_pass: bool = False, is_again: bool = False) -> WatchedRun:
        codebase = self._codebase
        rules = {test: self._cases[test].case.rules for test in tests}
        diffs = [*self._diffs(), codebase.diff(codebase.head)]
        changed = {name for diff in diffs for name in diff.files}
        is_timed = not self._leaves_some_out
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
            return watch(codebase, subject, rules, changed, is_timed, must_pass)
        except TestEnded as error:
            if not (subject.edited and _names_a_compiler(error)):
                raise
        without_tripwires = replace(subject, edited={})
        return watch(codebase, without_tripwires, rules, changed, is_timed, must_pass)

    def _diffs(self) -> list[Diff]:
        """One for each old version that can be found."""
        diffs = []
        for reference in self._references:
            with contextlib.suppress(Unobtainable):  # which its case reports
                diffs.append(self._codebase.diff(self._codebase.version_of(reference)))
        return list(dict.fromkeys(diffs))

    def _edited_functions(self) -> dict[str, list[str]]:
        """By the absolute path of their file. They get tripwires only where that can leave a test out."""
        if not self._leaves_some_out:
            return {}
        edited: dict[str, set[str]] = {}
        for diff in self._diffs():
            for name in diff.in_substance:
                functions = diff.edit(name).functions
                if functions:
                    edited.setdefault(str(diff.todays(name)), set()).update(functions)
        return {path: sorted(functions) for path, functions in edited.items()}

    def _awaited_files(self) -> dict[str, list[str]]:
        """The changed files that a later call may use, by their absolute paths, each with the modules that name it."""
        awaited: dict[str, set[str]] = {}
        for diff in self._diffs():
            for name, modules in diff.named_by.items():
                paths_of_modules = {str(diff.todays(module)) for module in modules}
                awaited.setdefault(str(diff.todays(name)), set()).update(paths_of_modules)
        return {path: sorted(modules) for path, modules in awaited.items()}

    def _watch_again(self, first: WatchedRun) -> Mapping[TestName, WatchedRun]:
        """The tests for which a further run overturns the first, each with the run that decides whether it changed."""

        def changed_by_itself(run: WatchedRun, test: TestName) -> bool:
            return self._target(run, test).has_changed(with_earlier_tests=False)

        def changed_with_earlier(run: WatchedRun, test: TestName) -> bool:
            return self._target(run, test).has_changed(with_earlier_tests=True)

        in_doubt = [test for test in first.passed if not changed_by_itself(first, test)]
        # An earlier test may have kept one from running the changed code, which would then be left out wrongly.
        may_be_hidden = self._leaves_some_out and any(diff.in_substance for diff in self._diffs())
        if not (may_be_hidden or any(changed_with_earlier(first, test) for test in in_doubt)):
            return {}

        deciding: dict[TestName, WatchedRun] = {}
        run = first
        for _ in range(_MOST_FURTHER_RUNS):
            if not in_doubt:
                break
            # What was made in the project would spare a further run from running the code that makes it.
            if any(map(run.surroundings.has_made_a_cache, run.of_tests.values())):
                break
            try:
                run = self._watch(in_doubt[::-1], is_again=True)
            except OrtperfError:
                break

            for test in run.passed:
                # Where both agree, a test stays with its first run, and so can share processes with the others.
                if changed_with_earlier(run, test) != changed_with_earlier(first, test):
                    deciding[test] = run
                else:
                    deciding.pop(test, None)
            in_doubt = [
                test for test in run.passed if changed_with_earlier(run, test) and not changed_by_itself(run, test)
            ]
        return deciding


def _names_a_compiler(error: TestEnded) -> bool:
    """A compiler such as numba refuses a function that has a tripwire, and says its own name as it does."""
    if error.ending is None:
        return False
    report = str(error.ending.report)
    return any(name.replace(".", os.sep) in report for name in COMPILERS)


def target_alone(codebase: Codebase, case: CodeCase, only_changed: bool = False) -> CodeTarget:
    """Runs the test, and raises TestEnded unless it passes."""
    group = Group(codebase, [case], only_changed)
    target = group.target(group.watch(), case.test)
    assert isinstance(target, CodeTarget)
    return target
