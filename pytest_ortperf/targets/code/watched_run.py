"""The watched run: one process of today's version, which runs some tests and shows what each of them uses.

Two things watch it. The process logs what its Python does. From outside, `Reads` notes the files that any process opens
in the project, which shows what native code and other programs use.

It may also be the tests' first run alone, for the reported figures.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import posixpath
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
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
    """None if it wasn't timed."""
    seconds: float
    """For the whole test."""
    is_single_threaded: bool
    first_call: FirstResults


@dataclass(frozen=True, eq=False)
class WatchedRun:
    """What `watch` found out. It is plain data, so that one worker of pytest-xdist can hand it to the others.

    A test that failed is only in `of_tests`.
    """

    passed: dict[TestName, Passed]
    skipped: dict[TestName, Ending]
    """Also those that passed and never called `benchmark`."""
    not_begun: list[TestName]
    """The process ended before their turn."""
    of_importing: dict[str, Usage]
    """By the name of each test's file, what importing it uses."""
    of_tests: dict[TestName, Usage]
    """What each test uses by itself, whether it passed or not. They are in the order in which they ran."""
    all_modules: set[str]
    """The file of every module that the process loaded, pytest's own too."""
    surroundings: Surroundings
    copies: dict[str, str]
    """The installed packages that are copies of the project, each with the name of its source."""
    status: Status
    """git's, once the tests had run."""
    digests: dict[str, str | None]
    """Of the code that ran, so that an edit during the run shows."""
    has_written_tracked_files: bool

    @property
    def usages(self) -> list[Usage]:
        return [*self.of_importing.values(), *self.of_tests.values()]

    def used_by(self, test: TestName, with_earlier_tests: bool = True) -> list[Usage]:
        """What its module uses on import, then what the tests before it use, and last what it uses itself.

        An earlier test may have filled a cache for this one, which then didn't run the code behind it.
        """
        tests = [test]
        if with_earlier_tests:
            tests = [*itertools.takewhile(lambda earlier: earlier != test, self.of_tests), test]
        return [self.of_importing[test.file], *(self.of_tests[name] for name in tests)]

    @property
    def passes_files_on(self) -> bool:
        """Whether one test writes a tracked file, or makes one that another reads. Alone, each would meet others."""
        if len(self.of_tests) < 2:
            return False
        if self.has_written_tracked_files:
            return True

        changed_on_import = {path for usage in self.of_importing.values() for path in usage.changed}
        made_by_tests = (self.surroundings.made & self.surroundings.changed) - changed_on_import
        for usage in self.of_tests.values():
            made_by_another = made_by_tests - usage.changed
            if not made_by_another.isdisjoint(usage.read):
                return True
        return False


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
    """Run the tests in one process, and find out what each of them uses.

    1. Choose the folders in which to note what any process opens.
    2. Run the tests one after another, until all have run or the process has ended. The imports, and then each test,
       are one `Step` of the log.
    3. Work out from the steps what each test uses, which files the tests made or changed, and which of their packages
       are copies of the project.

    `subject` says how the tests run. `changed` are the names of the files that differ from any old version. With
    `must_pass`, it raises what ends a test early.
    """
    folders = _folders_to_watch(codebase.work_tree, changed, codebase.status())
    shared = SharedProcess(tests)
    began_ns = time.time_ns()
    progress = _run_the_tests(codebase.machine, replace(subject, shared=shared), tests, folders, is_timed, must_pass)
    if shared.teardown_error:
        raise TeardownFailed(shared.teardown_error)
    return _summed_up(codebase, progress, shared, began_ns)


def _folders_to_watch(work_tree: WorkTree, changed: Collection[str], status: Status) -> list[Path] | None:
    """Those that hold a changed file, and then as many as fit of those that hold what git doesn't.

    None if not even the first fit.
    """
    needed = dict.fromkeys(["", *map(posixpath.dirname, changed)])
    if len(needed) > _MOST_FOLDERS:
        return None
    outside_git = [*map(posixpath.dirname, status.untracked), *_ignored_folders(work_tree.top, status)]
    names = list(needed | dict.fromkeys(outside_git))
    return [work_tree.top / name for name in names[:_MOST_FOLDERS]]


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


@dataclass
class _Progress:
    """How far the process has got."""

    waiting: list[TestName]
    passed: dict[TestName, Passed] = field(default_factory=dict)
    skipped: dict[TestName, Ending] = field(default_factory=dict)
    steps: dict[TestName | None, Step] = field(default_factory=dict)
    """The imports come first, under None."""


def _run_the_tests(
    machine: Machine,
    subject: CodeSubject,
    tests: Mapping[TestName, Rules],
    folders: list[Path] | None,
    is_timed: bool,
    must_pass: bool,
) -> _Progress:
    """In the subject's shared process, which is closed afterwards."""
    shared = subject.shared
    assert shared is not None
    progress = _Progress(waiting=list(tests))

    # The cores come first, so that no other case's side runs while reads are noted.
    with lease(machine.leases, subject) as cores, Reads(folders or ()) as reads, contextlib.closing(shared):

        def end_step(test: TestName | None, logged: Logged) -> None:
            opened = reads.take()
            sees_every_read = bool(folders) and reads.is_complete
            progress.steps.setdefault(test, Step(logged, opened if sees_every_read else None))

        def end_imports(logged: Logged) -> None:
            if not progress.steps:  # only the first test waits for them
                end_step(None, logged)

        while progress.waiting and not (shared.process and shared.process.closed):
            machine.progress(f"running test {len(tests) - len(progress.waiting) + 1} of {len(tests)}")
            test = progress.waiting.pop(0)
            rules = tests[test]
            of_this_test = replace(subject, test=test, timeout_s=rules.timeout)
            needs = Needs.of(rules) if is_timed and not subject.rate else None
            try:
                progress.passed[test] = _run_one_test(machine, of_this_test, cores, needs, end_imports)
            except OrtperfError as error:
                if must_pass:
                    raise
                ending = error.ending if isinstance(error, TestEnded) else None
                if ending and (ending.outcome == "skipped" or ending.is_no_benchmark):
                    progress.skipped[test] = ending

            assert shared.process is not None
            progress.steps.setdefault(None, Step(Logged(), None))  # the imports may have failed
            end_step(test, shared.process.log.last)
    return progress


def _run_one_test(
    machine: Machine,
    subject: CodeSubject,
    cores: list[int],
    needs: Needs | None,
    on_imported: Callable[[Logged], object],
) -> Passed:
    """Without `needs`, it makes only the first calls, and isn't timed. Raises unless the test passes."""
    began = machine.now()
    idle_gpu = machine.gpus.read(subject.gpu) if subject.gpu and needs else None
    run = None
    with Side(machine.launcher, subject, cores) as side:
        assert isinstance(side.worker, TestProcess)
        side.await_imports()
        on_imported(side.worker.log.take())
        if needs:
            side.start(memory=True)
            needs = replace(needs, process_figures=not subject.is_shared)
            run = finish_alone(machine.gpus, side, needs, idle_gpu=idle_gpu)
        else:
            side.load()
            side.first_calls()

    finished = subject.last_passed.finished
    assert finished is not None
    whole_log = side.worker.log.whole
    has_threaded_sessions = any(session.built.threads != 1 for session in finished.logged.sessions)
    is_single_threaded = not (side.first.used_other_threads or has_threaded_sessions or whole_log.has_children)
    if not subject.is_shared:  # then the imports are this test's too
        finished = Finished(finished.ending, whole_log)
    return Passed(finished, run, machine.now() - began, is_single_threaded, side.first)


def _summed_up(codebase: Codebase, progress: _Progress, shared: SharedProcess, began_ns: int) -> WatchedRun:
    """`began_ns` is when the process began."""
    assert shared.process is not None
    work_tree = codebase.work_tree

    usages = Usages(work_tree.trees, list(progress.steps.values()), shared.files)
    of_importing = {file: usages.of_importing(file) for file in shared.files}
    of_tests = {test: usages.of_a_test(step) for test, step in progress.steps.items() if test}
    all_usages = [*of_importing.values(), *of_tests.values()]
    for usage in all_usages:
        _add_the_data_of_models(codebase, usage)

    changed_before = _note_changes(Path(work_tree.start.folder_of_originals()), of_tests)
    surroundings = Surroundings.of(work_tree, all_usages, changed_before, began_ns, codebase.machine.scratch)
    has_children = any(usage.has_children for usage in all_usages)
    status = codebase.status(is_anew=bool(surroundings.changed) or has_children)

    modules = set().union(*(usage.modules for usage in all_usages))
    models = {model for usage in all_usages for model in usage.models}
    finder = CopyFinder(work_tree, codebase.distributions, status)
    code_that_ran = work_tree.names_of((modules | models) - surroundings.changed)
    written = work_tree.names_of(surroundings.changed)
    return WatchedRun(
        passed=progress.passed,
        skipped=progress.skipped,
        not_begun=progress.waiting,
        of_importing=of_importing,
        of_tests=of_tests,
        all_modules={module.file for module in shared.process.log.whole.modules},
        surroundings=surroundings,
        copies=finder.among(modules, has_children),
        status=status,
        digests={name: work_tree.digest(name) for name in code_that_ran if not status.ignores(name)},
        has_written_tracked_files=bool(written) and not written.isdisjoint(work_tree.tracked),
    )


def _add_the_data_of_models(codebase: Codebase, usage: Usage) -> None:
    """onnxruntime reads a model's external data natively, which only Linux shows."""
    for path, model in codebase.models_at(usage.models).items():
        for data in model.paths[1:]:
            opener = usage.read.get(path, "")
            usage.read.setdefault(str(data), opener)


def _note_changes(folder: Path, of_tests: Mapping[TestName, Usage]) -> set[str]:
    """Notes which files each test has changed, and returns those that they changed when they ran before.

    The notes are files in that folder, which every worker of a run sees.
    """
    changed_before: set[str] = set()
    for test, usage in of_tests.items():
        path = folder / f"changed-by-{hashlib.sha256(repr(test).encode()).hexdigest()}"
        noted = set(json.loads(path.read_bytes())) if path.exists() else set()
        if usage.changed - noted:
            files.write_atomically(path, json.dumps(sorted(noted | usage.changed)).encode())
        changed_before |= noted
    return changed_before
