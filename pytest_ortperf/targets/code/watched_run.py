"""The watched run: one process of today's version, which runs some tests and shows what each of them uses.

It may also be their first run alone, for the reported figures.
"""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import posixpath
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import Run
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs, finish_alone
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.system import files
from pytest_ortperf.targets.code.changed_packages import CopyFinder
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.data_files import Surroundings
from pytest_ortperf.targets.code.process import TestEnded, TestProcess
from pytest_ortperf.targets.code.pytest_runs import Ending, TestName
from pytest_ortperf.targets.code.subject import CodeSubject, Finished, SharedProcess
from pytest_ortperf.targets.code.usage import Logged, Reads, Step, Usage, Usages
from pytest_ortperf.versions.work_tree import Status, WorkTree, is_an_environment
from pytest_ortperf.worker.messages import FirstResults

# Old Linux kernels allow a user 8,192 watches.
_MOST_FOLDERS = 6000
# Ignored folders may be huge. Looking through so many of their entries takes some hundredths of a second.
_MOST_IGNORED_ENTRIES = 10_000


@dataclass(frozen=True)
class Passed:
    """A test that passed."""

    finished: Finished
    run: Run | None
    seconds: float
    is_single_threaded: bool
    first_call: FirstResults


@dataclass(frozen=True, eq=False)
class WatchedRun:
    """Plain data, so that one worker of pytest-xdist can hand it to the others."""

    passed: dict[TestName, Passed]
    skipped: dict[TestName, Ending]
    """Also those that passed and never called `benchmark`."""
    not_begun: list[TestName]
    """The process ended before their turn."""
    of_importing: dict[str, Usage]
    """By the name of each test's file."""
    of_tests: dict[TestName, Usage]
    """In the order in which they ran, whether they passed or not."""
    all_modules: set[str]
    """pytest's own too."""
    surroundings: Surroundings
    copies: dict[str, str]
    """The installed packages that are copies of the project, each with the name of its source."""
    status: Status
    digests: dict[str, str | None]
    """Of the code that ran, so that an edit during the run shows."""
    has_written_tracked_files: bool

    @property
    def usages(self) -> list[Usage]:
        return [*self.of_importing.values(), *self.of_tests.values()]

    def used_by(self, test: TestName, with_earlier_tests: bool = True) -> list[Usage]:
        """An earlier test may have filled a cache for this one, which then didn't run the code behind it."""
        earlier = itertools.takewhile(lambda other: other != test, self.of_tests) if with_earlier_tests else ()
        return [self.of_importing[test.file], *(self.of_tests[other] for other in (*earlier, test))]

    @property
    def passes_files_on(self) -> bool:
        """Whether one test writes a tracked file, or makes one that another reads. Alone, each would meet others."""
        if len(self.of_tests) < 2:
            return False
        made = self.surroundings.made & self.surroundings.changed
        return self.has_written_tracked_files or any(
            (made & usage.read.keys()) - usage.changed - self._made_on_import for usage in self.of_tests.values()
        )

    @property
    def _made_on_import(self) -> set[str]:
        return {path for usage in self.of_importing.values() for path in usage.changed}


class TeardownFailed(OrtperfError):
    """A fixture that several tests share raised as it was torn down."""


def watch(
    codebase: Codebase,
    subject: CodeSubject,
    tests: Mapping[TestName, Rules],
    changed: Collection[str],
    is_timed: bool,
    must_pass: bool,
) -> WatchedRun:
    """`subject` says how the tests run. `changed` are the names of the files that differ from any old version.

    With `must_pass`, it raises what ends a test early.
    """
    machine, work_tree = codebase.machine, codebase.work_tree
    folders = _folders_to_watch(work_tree, changed, codebase.status())
    shared, waiting, began_ns = SharedProcess(tests), list(tests), time.time_ns()
    passed: dict[TestName, Passed] = {}
    skipped: dict[TestName, Ending] = {}
    steps: dict[TestName | None, Step] = {}
    # The cores come first, so that no other case's side runs while reads are noted.
    with lease(machine.leases, subject) as cores, Reads(folders or ()) as reads, contextlib.closing(shared):

        def end_step(test: TestName | None, logged: Logged) -> None:
            opened = reads.take()
            steps.setdefault(test, Step(logged, opened if folders and reads.is_complete else None))

        def end_imports(logged: Logged) -> None:
            if not steps:
                end_step(None, logged)

        while waiting and not (shared.process and shared.process.closed):
            machine.progress(f"running test {len(tests) - len(waiting) + 1} of {len(tests)}")
            test = waiting.pop(0)
            one_test = replace(subject, test=test, shared=shared, timeout_s=tests[test].timeout)
            needs = Needs.of(tests[test]) if is_timed and not subject.rate else None
            try:
                passed[test] = _run(machine, one_test, cores, needs, end_imports)
            except OrtperfError as error:
                if must_pass:
                    raise
                ending = error.ending if isinstance(error, TestEnded) else None
                if ending and (ending.outcome == "skipped" or ending.is_no_benchmark):
                    skipped[test] = ending
            assert shared.process is not None
            steps.setdefault(None, Step(Logged(), None))
            end_step(test, shared.process.log.last)
    assert shared.process is not None
    if shared.teardown_error:
        raise TeardownFailed(shared.teardown_error)

    usages = Usages(work_tree.trees, list(steps.values()), shared.files)
    of_importing = {file: usages.of_importing(file) for file in shared.files}
    of_tests = {test: usages.of_a_test(step) for test, step in steps.items() if test}
    each_usage = [*of_importing.values(), *of_tests.values()]
    for usage in each_usage:
        _add_the_data_of_models(codebase, usage)
    changed_before = _note_changes(Path(work_tree.start.folder_of_originals()), of_tests)
    surroundings = Surroundings.of(work_tree, each_usage, changed_before, began_ns, machine.scratch)
    status = codebase.status(is_anew=bool(surroundings.changed or any(usage.has_children for usage in each_usage)))
    modules = set().union(*(usage.modules for usage in each_usage))
    finder = CopyFinder(work_tree, codebase.distributions, status)
    code = {*modules, *(model for usage in each_usage for model in usage.models)} - surroundings.changed
    written = work_tree.names_of(surroundings.changed)
    return WatchedRun(
        passed=passed,
        skipped=skipped,
        not_begun=waiting,
        of_importing=of_importing,
        of_tests=of_tests,
        all_modules={module.file for module in shared.process.log.whole.modules},
        surroundings=surroundings,
        copies=finder.among(modules, any(usage.has_children for usage in each_usage)),
        status=status,
        digests={name: work_tree.digest(name) for name in work_tree.names_of(code) if not status.ignores(name)},
        has_written_tracked_files=bool(written and written.intersection(work_tree.tracked)),
    )


def _run(
    machine: Machine,
    subject: CodeSubject,
    cores: list[int],
    needs: Needs | None,
    on_imported: Callable[[Logged], object],
) -> Passed:
    began, run = machine.now(), None
    idle_gpu = machine.gpus.read(subject.gpu) if subject.gpu and needs else None
    with Side(machine.launcher, subject, cores) as side:
        assert isinstance(side.worker, TestProcess)
        side.await_imports()
        on_imported(side.worker.log.take())
        if needs:
            side.start(memory=True)
            needs = dataclasses.replace(needs, process_figures=not subject.is_shared)
            run = finish_alone(machine.gpus, side, needs, idle_gpu=idle_gpu)
        else:
            side.load()
            side.first_calls()
    ending, logged = subject.finished[0]
    whole = side.worker.log.whole
    has_other_threads = side.first.used_other_threads or any(session.built.threads != 1 for session in logged.sessions)
    finished = Finished(ending, logged if subject.is_shared else whole)
    return Passed(finished, run, machine.now() - began, not (has_other_threads or whole.has_children), side.first)


def _note_changes(folder: Path, of_tests: Mapping[TestName, Usage]) -> set[str]:
    """Returns what these tests changed when they ran before. It is kept in files, which every worker of a run sees."""
    before: set[str] = set()
    for test, usage in of_tests.items():
        path = folder / f"changed-by-{hashlib.sha256(repr(test).encode()).hexdigest()}"
        its_own = set(json.loads(path.read_bytes())) if path.exists() else set()
        if usage.changed - its_own:
            files.write_atomically(path, json.dumps(sorted(its_own | usage.changed)).encode())
        before |= its_own
    return before


def _add_the_data_of_models(codebase: Codebase, usage: Usage) -> None:
    """onnxruntime reads a model's external data natively, which only Linux shows."""
    for path, model in codebase.models_at(usage.models).items():
        for data in model.paths[1:]:
            usage.read.setdefault(str(data), usage.read.get(path, ""))


def _folders_to_watch(work_tree: WorkTree, changed: Collection[str], status: Status) -> list[Path] | None:
    """Those that hold a changed file, and then as many as fit of those that hold what git doesn't.

    None if not even the first fit.
    """
    needed = dict.fromkeys(["", *map(posixpath.dirname, changed)])
    if len(needed) > _MOST_FOLDERS:
        return None
    others = [*map(posixpath.dirname, status.untracked), *_ignored_folders(work_tree.top, status)]
    return [work_tree.top / name for name in itertools.islice(needed | dict.fromkeys(others), _MOST_FOLDERS)]


def _ignored_folders(top: Path, status: Status) -> Iterator[str]:
    """The nearest to the top first. For an ignored file, that is its folder."""
    waiting = collections.deque(sorted(status.ignored))
    entries_left = _MOST_IGNORED_ENTRIES
    while waiting:
        name = waiting.popleft()
        if posixpath.basename(name) in ("__pycache__", ".git", "site-packages") or is_an_environment(top / name):
            continue
        yield name if os.path.isdir(top / name) else posixpath.dirname(name)
        with contextlib.suppress(OSError), os.scandir(top / name) as listing:
            entries = list(itertools.islice(listing, entries_left))
            waiting += [f"{name}/{entry.name}" for entry in entries if entry.is_dir()]
            entries_left -= len(entries)
