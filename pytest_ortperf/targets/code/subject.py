"""One side of a case of code: one test in one tree, with one set of packages, configured one way.

A `CodeSubject` starts the side's processes in its place. The functions at the end sum up what such a process has
logged about its sessions.
"""

import dataclasses
import functools
import itertools
import json
import math
import os
import re
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from pytest_ortperf.config.options import provider_of
from pytest_ortperf.config.providers import CPU, Provider
from pytest_ortperf.domain.causes import SessionTrace, Stage, TracedRuns, placement_of_sessions
from pytest_ortperf.domain.changes import WORK_OPTIONS
from pytest_ortperf.domain.errors import UsageError, WorkerError
from pytest_ortperf.domain.evidence import Run
from pytest_ortperf.domain.metrics import DECODING, Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import Placement
from pytest_ortperf.domain.units import format_bytes, format_ms, rounded
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.providers import session_spec
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.measure.subjects import MANY_TURNS, Steadiness, Subject, Timing
from pytest_ortperf.system import files, host
from pytest_ortperf.system.workers import Launcher, Worker
from pytest_ortperf.targets.code.changed_packages import is_a_site
from pytest_ortperf.targets.code.places import Place
from pytest_ortperf.targets.code.process import LOG_FILE, TestEnded, TestProcess
from pytest_ortperf.targets.code.pytest_runs import Ending, Invocation, Orders, TestName
from pytest_ortperf.targets.code.usage import Logged, SeenSession
from pytest_ortperf.targets.model.files import graph_of
from pytest_ortperf.worker.messages import FirstResults, Quit, Ready, RunTest
from pytest_ortperf.worker.watch.events import (
    SIDE_MODULE,
    SessionBuilt,
    SessionRan,
    WatchSettings,
    watching_variables,
)
from pytest_ortperf.worker.watch.paths import Trees, is_inside


class Finished(NamedTuple):
    """What a process left behind when its test passed."""

    ending: Ending
    logged: Logged


@dataclass
class LastPassed:
    """The one part of a subject that changes: it is filled anew each time that the subject's test passes."""

    finished: Finished | None = None


def folders_of(runtime: Runtime) -> list[Path]:
    """The test needs pytest's own environment, so another runtime's packages are laid over that."""
    if runtime.python == sys.executable:
        return []
    if runtime.facts.python.split(".")[:2] != [str(part) for part in sys.version_info[:2]]:
        raise UsageError(
            f"The test runs under pytest's own Python, and {runtime.label} is installed for {runtime.facts.python}. "
            "Name it as a requirement or a wheel, or run pytest in that environment."
        )
    return [Path(runtime.facts.folder).parent]


def _is_the_interpreters_own(folder: str) -> bool:
    """Whether a folder on the import path holds this Python's packages or its standard library."""
    standard_folders = [os.path.dirname(os.__file__), os.path.join(sys.base_prefix, "DLLs")]
    return is_a_site(folder) or any(is_inside(folder, standard) for standard in standard_folders)


class SharedProcess:
    """One process for several tests, whose fixtures are built once. After a crash, the next test starts another."""

    def __init__(self, tests: Collection[TestName], stays_open: bool = False) -> None:
        """With only one test, it ends with that test, unless it `stays_open`."""
        self.files = list(dict.fromkeys(test.file for test in tests))
        self.has_several = stays_open or len(tests) > 1
        self.process: TestProcess | None = None
        self.teardown_error: str | None = None
        """How a fixture failed as the process ended."""

    def begin_to_close(self) -> None:
        """So that two processes can end at the same time."""
        if self.process and not self.process.closed:
            self.process.resume()
            self.process.send(Quit())

    def close(self) -> None:
        if self.process:
            self.process.close()
            self.teardown_error = self.teardown_error or self.process.teardown_error()
            shutil.rmtree(self.process.folder, ignore_errors=True)


_WATCH_FILE = "watch.json"
_ORDERS_FILE = "orders.json"
# A test's calls may wait, keep state or hold a port. Starting its process costs far more than timing it.
_TIMING = Timing(
    pace=MANY_TURNS,
    takes_turns_until_precise=True,
    may_suspend_a_call=False,  # a disk, a timer or another machine would go on
    ends_before_it_counts=True,  # its assertions and teardowns come after the calls
    no_warm_up_from_ns=math.inf,  # the first call often loads the models
    warm_from_ns=80e6,
    warm_from_share=0,
    far_slower=10,
    one_call=Steadiness.ONE_CALL,
    recording_runs=1,  # stored times are the lesser gate for code
)


@dataclass(frozen=True, kw_only=True, eq=False)
class CodeSubject(Subject):
    """All that is needed to run one test as one side. Every other side is a copy of today's, made with `replace`.

    Measuring takes each of its processes through these steps:

    1. `start` prepares the place, writes the settings to a new folder, and starts pytest. A shared process that is
       still alive is used as it is.
    2. `await_imports` waits until pytest has collected the test's file.
    3. `begin_to_load` starts the test, and `load` waits until that calls `benchmark`.
    4. Measuring asks the process for calls.
    5. `end` lets the test run to its end, has the place check what the process used, and fills `last_passed`.
    6. `release` closes the process, or only leaves the test if the process is shared.

    If the test fails at any step, the place checks first, since it may know a better reason.
    """

    timing = _TIMING

    # Which test runs, and where.
    test: TestName
    invocation: Invocation
    """As on today's side. Its paths are led into this side's tree when a process starts."""
    place: Place
    folder: Path
    """The gate's own. Each process gets a folder in it, for its settings, log and output."""
    shared: SharedProcess | None = None
    """If set, the test runs in that. Otherwise it gets a fresh process each time."""

    # What the case forces on the sessions that the test builds. Otherwise the code chooses.
    overrides_provider: bool = False
    overrides_threads: bool = False

    # What this side has in place of what is installed or built today.
    python: Interpreter = field(default_factory=Interpreter.todays)
    package_folders: Sequence[Path] = ()
    """Their packages take the place of the installed ones."""
    extensions: Mapping[str, Path] = field(default_factory=dict)
    """For each compiled module that was built for this side, its file."""
    hidden: Sequence[str] = ()
    """Top-level modules that it must not find, since its version didn't have them."""
    old_models: Mapping[str, Path] = field(default_factory=dict)
    """For a model outside the project, by its short name, the file to load instead."""

    # For the watched run.
    is_watched: bool = False
    """Whether it logs all that is needed to tell what each test uses."""
    is_traced: bool = False
    """Whether it logs a second call as well as the first. Explaining a slowdown sets this too."""
    was_watched_before: bool = False
    """The tests have been watched in another order. That run made the many calls which show a rarely run function."""
    originals: str | None = None
    """A folder that gets a copy of each file before the test changes it."""
    edited: Mapping[str, list[str]] = field(default_factory=dict)
    """By the path of their file, the functions that get a tripwire."""
    awaited: Mapping[str, list[str]] = field(default_factory=dict)
    """The changed files that a later call may open or import, each with the modules that name it."""

    # What the watched run has shown.
    is_single_threaded: bool = False
    """It takes only one core, and leaves the rest to other workers."""
    returns_a_stream: bool = False
    """A call gives items one by one, as a generator does."""
    uses_an_event_loop: bool = False
    is_called_once: bool = False
    """The test allows only one call in each process."""

    # For explaining a slowdown.
    samples: Path | None = None
    """A folder for a sample of each model's feeds."""
    stacks: Path | None = None
    """A file for samples of every thread's stack."""
    samples_its_start: bool = False
    """Whether its stacks are sampled from its imports to the end of its first call."""

    # For listing a version's cases.
    tries: list[str] | None = None
    """If set, it times nothing. It lists the cases of the user's own command, and tries whether these ones skip."""

    last_passed: LastPassed = field(default_factory=LastPassed, init=False)
    """A copy that `replace` makes starts with an empty one."""

    @property
    def trees(self) -> Trees:
        return self.place.trees

    @property
    def cores(self) -> int:
        """Code may start any number of threads and processes, whatever its sessions use."""
        return 1 if self.is_single_threaded else host.usable_cores()

    @property
    def metrics_found(self) -> set[Metric]:
        found = set(DECODING) if self.returns_a_stream else set()
        if self.uses_an_event_loop:
            found.add(Metric.BLOCKING)
        return found

    def steadiness(self, first: FirstResults, read_memory: Callable[[], int | None]) -> Steadiness:
        return Steadiness.ONE_CALL if first.is_the_only else Steadiness.CODE

    def might_run_by_itself(self, error: WorkerError) -> bool:
        """Any failure may be over a port or a file. A test that fails in a shared process first gets its own."""
        return self.shared is None

    @property
    def is_shared(self) -> bool:
        """Other tests run in its process too."""
        return self.shared is not None and self.shared.has_several

    @property
    def kind_of_process(self) -> Hashable:
        """Among tests that are configured alike, those for which this is equal can run in one process."""
        settings = [frozenset(mapping.items()) for mapping in (self.options, self.env, self.old_models)]
        return self.place, self.runtime.python, self.python, tuple(self.hidden), *settings

    @property
    def overrides_sessions(self) -> bool:
        sets_session_options = any(key not in WORK_OPTIONS for key in self.options)
        return self.overrides_provider or self.overrides_threads or sets_session_options

    def start(self, launcher: Launcher, seed: int) -> TestProcess:
        process = self.shared.process if self.shared else None
        if process is None or process.closed:
            process = self._new_process(seed)
        if self.shared:
            self.shared.process = process
        process.on_failure = functools.partial(self._check_the_place, process, has_failed=True)
        return process

    def _check_the_place(self, process: TestProcess, has_failed: bool) -> Logged:
        """Checks all that the process has done, and returns what it logged during this test. Raises Unobtainable."""
        logged = process.log.take()
        self.place.check(process.log.whole, has_failed)
        return logged

    def _new_process(self, seed: int) -> TestProcess:
        """Never forked: processes that share a parent share its hash seed and its layout in memory."""
        self.place.prepare()

        folder = Path(tempfile.mkdtemp(prefix="", dir=self.folder))
        (folder / LOG_FILE).touch()
        (folder / _WATCH_FILE).write_text(json.dumps(self._watch_settings(folder)))
        orders = self._orders(folder)
        (folder / _ORDERS_FILE).write_text(json.dumps(dataclasses.asdict(orders)))

        # With -P, the working folder is on the module search path only if it is on today's.
        command = [self.python.path, "-P", "-m", SIDE_MODULE, str(folder / _ORDERS_FILE)]
        working_folder = Path(orders.invocation.working_folder)
        return TestProcess(command, self._environment(folder, seed), working_folder, folder, self.timeout_s)

    @property
    def _is_another_python(self) -> bool:
        return self.python != Interpreter.todays()

    @property
    def _our_package_folders(self) -> list[Path]:
        """The folders of packages that we installed. Python compiles their modules there."""
        return [folder for folder in self.package_folders if folder.is_relative_to(files.cache_folder())]

    def _watch_settings(self, folder: Path) -> WatchSettings:
        provider = self.provider if self.overrides_provider else CPU
        session = session_spec(self.runtime, provider, self.options, self.threads)
        if self.overrides_threads:
            session["attributes"]["intra_op_num_threads"] = self.threads or 0

        return WatchSettings(
            log=str(folder / LOG_FILE),
            today=self.trees.today,
            tree=self.trees.tree,
            not_project=list(self.trees.not_project),
            moves=self.trees.moves,
            guard=self.place.guard([self.folder, *self._our_package_folders]),
            first_paths=list(map(str, self.package_folders)),
            last_paths=list(map(str, self.place.last_paths)),
            extensions={name: str(path) for name, path in self.extensions.items()},
            last_sites=list(filter(is_a_site, self.invocation.import_paths)) if self._is_another_python else [],
            logs_imports=self.is_watched,
            edited=dict(self.edited),
            awaited=dict(self.awaited),
            originals=(self.originals, self.place.began_ns) if self.originals else None,
            hidden=list(self.hidden),
            old_models={name: str(path) for name, path in self.old_models.items()},
            session=session if self.overrides_sessions else None,
            overrides_provider=self.overrides_provider,
            engines=str(self.folder / "engines"),
            samples=str(self.samples) if self.samples else None,
            stacks=str(self.stacks) if self.stacks else None,
        )

    def _orders(self, folder: Path) -> Orders:
        test_files = self.shared.files if self.shared else [self.test.file]
        return Orders(
            invocation=self._invocation_here(),
            test_files=[str(Path(self.trees.tree, file)) for file in test_files],
            folder=str(folder),
            parent=os.getpid(),
            was_watched_before=self.was_watched_before,
            is_traced=self.is_traced,
            samples_its_start=self.samples_its_start,
            tries=self.tries,
        )

    def _invocation_here(self) -> Invocation:
        """Today's, with each path into the work tree led into this side's tree."""
        today = self.invocation
        moved_in = self.trees.moved_in

        working_folder = moved_in(today.working_folder)
        os.makedirs(working_folder, exist_ok=True)  # the old version may not have this folder

        import_paths = today.import_paths
        if self._is_another_python:
            import_paths = [folder for folder in import_paths if not _is_the_interpreters_own(folder)]

        # A path may follow an equals sign, as in `--flag=path`.
        arguments = ["=".join(map(moved_in, word.split("=", 1))) for word in today.arguments]
        return replace(
            today,
            import_paths=import_paths,
            arguments=arguments,
            working_folder=working_folder,
            rootdir=moved_in(today.rootdir),
            ini_file=None if today.ini_file is None else moved_in(today.ini_file),
        )

    def _environment(self, folder: Path, seed: int) -> dict[str, str]:
        variables = self.place.variables(self.env)
        # The seed orders sets and lays out dicts, which moves a time by a percent or two. A user's own stays.
        if variables.get("PYTHONHASHSEED", "random") in ("", "random"):
            variables["PYTHONHASHSEED"] = str(seed)
        if self._is_another_python:
            variables["PATH"] = os.pathsep.join([os.path.dirname(self.python.path), variables.get("PATH", "")])
        # Our own fixtures in the test take cores, and this case already holds them all.
        variables["ORTPERF_LOCKS"] = str(folder / "locks")
        return variables | watching_variables(str(folder / _WATCH_FILE), variables.get("PYTHONPATH"))

    def await_imports(self, worker: Worker) -> None:
        worker.ask(Ready(), self.timeout_s, "importing the test")

    def begin_to_load(self, worker: Worker, memory: bool) -> None:
        assert isinstance(worker, TestProcess)
        path = str(Path(self.trees.tree, self.test.file))
        is_the_last = not self.is_shared
        worker.begin(RunTest(path, self.test.name, is_the_last, self.timeout_s, self.test.parameters, memory))

    def load(self, worker: Worker, cores: list[int], memory: bool) -> int:
        assert isinstance(worker, TestProcess)
        return worker.await_the_benchmark(self.timeout_s).load_ns

    def end(self, worker: Worker) -> None:
        assert isinstance(worker, TestProcess)
        ending = worker.finish(self.timeout_s)
        if not self.is_shared:
            worker.close()  # its children write some of their log as they exit

        logged = self._check_the_place(worker, has_failed=False)
        self._check_provider(logged, ending)
        self.last_passed.finished = Finished(ending, logged)

        if worker.closed:
            shutil.rmtree(worker.folder, ignore_errors=True)

    def _check_provider(self, logged: Logged, ending: Ending) -> None:
        """Raises TestEnded if the case forces an accelerator, and the test's sessions didn't run on it."""
        if not (self.overrides_provider and self.provider.is_accelerator):
            return
        name = self.provider.full_name
        if logged.failed_overrides:
            raise TestEnded(f"a session couldn't be built on {name}: {logged.failed_overrides[0]}", ending)
        if name not in placement(logged.sessions):
            why = "it took none of their nodes" if logged.sessions else "the test built none in Python"
            raise TestEnded(f"no session ran on {name}: {why}. This would time the CPU, so drop the provider", ending)

    def release(self, worker: Worker) -> None:
        assert isinstance(worker, TestProcess)
        if self.shared:
            worker.abandon()
        else:
            worker.close()

    @property
    def placement_seen(self) -> Placement | None:
        finished = self.last_passed.finished
        return placement(finished.logged.sessions) if finished else None

    @property
    def size_seen(self) -> int | None:
        finished = self.last_passed.finished
        return model_bytes(finished.logged) if finished else None

    @property
    def work_seen(self) -> Mapping[str, int]:
        finished = self.last_passed.finished
        return work_of_the_first_call(finished.logged.sessions) if finished else {}

    @property
    def reported(self) -> Mapping[str, object]:
        finished = self.last_passed.finished
        return finished.ending.extra_info if finished else {}

    def on_cpu(self) -> Self:
        return replace(self, provider=CPU, gpu=None, overrides_provider=True)

    def tuned(self, runtime: Runtime, provider: Provider, threads: int | None, options: Mapping[str, str]) -> Self:
        """What isn't set stays the code's own choice."""
        sets_a_provider = provider != self.provider or any(map(provider_of, options))
        return replace(
            super().tuned(runtime, provider, threads or self.threads, options),
            package_folders=folders_of(runtime),
            overrides_provider=self.overrides_provider or sets_a_provider,
            overrides_threads=self.overrides_threads or threads is not None,
        )


# What a side's sessions and first calls show: the trace for the report, where it ran, and signs of kept state.


_MOST_SHAPES = 50
# A first call is cold, and takes up to ten times as long as a later one, or a fraction of a millisecond more.
_CHEAPER_RATIO = 30
_CHEAPER_MS = 0.5
# A shared machine alone may slow by half within a run.
_GROWTH = 2.0
_LEAST_CALLS_FOR_GROWTH = 12


RunsOf = Callable[[SeenSession], Sequence[SessionRan]]


def summarised(
    sessions: Sequence[SeenSession],
    name_of: Callable[[str], str],
    runs_of: RunsOf = lambda session: session.runs[Stage.CALL],
    calls: int = 1,
) -> list[SessionTrace]:
    """One trace for all the sessions that were built alike.

    `name_of` gives the name under which a model's file is shown. `runs_of` gives the runs of so many `calls`.
    """
    alike: dict[str, list[SeenSession]] = defaultdict(list)
    for session in sessions:
        built = session.built
        label = model_label(built, name_of)
        key = (label, built.requested, built.provider, built.threads, built.options, session.stage)
        alike[repr(key)].append(session)
    return [_trace(group, name_of, runs_of, calls) for group in alike.values()]


def model_label(built: SessionBuilt, name_of: Callable[[str], str]) -> str:
    return name_of(built.model_file) if built.model_file else f"{format_bytes(built.model_bytes)} in memory"


def _trace(group: list[SeenSession], name_of: Callable[[str], str], runs_of: RunsOf, calls: int) -> SessionTrace:
    built = group[0].built
    stage = group[0].stage
    # Sessions that are built in every call are counted for one call.
    builds = calls if stage is Stage.CALL else 1
    runs = [run for session in group for run in runs_of(session)]
    return SessionTrace(
        model=model_label(built, name_of),
        provider=built.provider,
        requested=built.requested,
        threads=built.threads or None,
        options=built.options,
        built=stage,
        count=max(1, round(len(group) / builds)),
        build_ms=rounded(sum(session.built.build_ns for session in group) / 1e6 / builds),
        runs=by_inputs(runs, calls)[:_MOST_SHAPES],
    )


def by_inputs(runs: Sequence[SessionRan], calls: int) -> list[TracedRuns]:
    """For each shape of inputs, how many runs one of so many `calls` makes, and their time. The costliest is first."""
    times_by_inputs: dict[tuple[tuple[str, str], ...], list[int]] = defaultdict(list)
    for run in runs:
        times_by_inputs[tuple(run.inputs.items())].append(run.run_ns)

    traced = []
    for inputs in sorted(times_by_inputs, key=lambda inputs: -sum(times_by_inputs[inputs])):
        times_ns = times_by_inputs[inputs]
        divides_evenly = len(times_ns) % calls == 0
        count = len(times_ns) // calls if divides_evenly else rounded(len(times_ns) / calls)
        traced.append(TracedRuns(dict(inputs), count, rounded(sum(times_ns) / 1e6 / calls)))
    return traced


def placement(sessions: Sequence[SeenSession]) -> Placement:
    """Each model counts once on a provider, however often it is loaded. What the assertions build doesn't count.

    Nor does one that stays idle beside others, since it may be another test's.
    """
    before_the_end = [session for session in sessions if session.stage is not Stage.AFTER]
    busy = [session for session in before_the_end if any(session.runs.values())]
    counted = [session.built for session in busy or before_the_end]
    used = {(built.model_file, built.model_bytes, built.provider) for built in counted}
    return placement_of_sessions(provider for _, _, provider in used)


def work_of_the_first_call(sessions: Sequence[SeenSession]) -> dict[str, int]:
    runs = [run for session in sessions for run in session.runs[Stage.FIRST_CALL]]
    # An input is described like `int64[1x7]`.
    shapes = [described.partition("[")[2] for run in runs for described in run.inputs.values()]
    return {
        "new sessions": sum(session.stage is Stage.FIRST_CALL for session in sessions),
        "runs of models": len(runs),
        "elements fed to models": sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes),
    }


def model_bytes(logged: Logged) -> int | None:
    """The size of all the models that were loaded. None if there were none."""
    paths = filter(os.path.isfile, set(map(os.path.realpath, logged.model_files)))
    of_files = [_size_with_data(Path(path), os.stat(path).st_mtime_ns) for path in paths]
    # A model that was given as bytes counts once, and not at all if it was read from one of those files.
    in_memory = {session.built.model_bytes for session in logged.sessions} - set(of_files)
    total = sum(of_files) + sum(in_memory)
    return total or None


@functools.lru_cache
def _size_with_data(path: Path, modified_ns: int) -> int:
    """`modified_ns` only keeps the cache from answering for a file that has changed."""
    try:
        graph = graph_of(path)
        external_files = graph.external_files if graph else ()
        return sum(os.path.getsize(path.parent / name) for name in (path.name, *external_files))
    except (UsageError, OSError):  # it only has a model's name, or the code decrypts it
        return 0


def signs_of_state(sessions: Sequence[SeenSession], run: Run) -> Iterator[Note]:
    """Notes on calls that seem to depend on the calls before them."""
    yield from _signs_of_a_cache(sessions, run)
    yield from _signs_of_growth(run.times_ns)


def _signs_of_a_cache(sessions: Sequence[SeenSession], run: Run) -> Iterator[Note]:
    first_ms = run.first.times_ns[0] / 1e6
    later_ms = statistics.median(run.times_ns) / 1e6
    first_ran_a_model = any(session.runs[Stage.FIRST_CALL] for session in sessions)
    later_ran_a_model = any(session.runs[Stage.CALL] for session in sessions)
    if later_ran_a_model:  # then a slow first call has only loaded something
        return

    later_are_cheaper = first_ms > later_ms * _CHEAPER_RATIO and first_ms - later_ms > _CHEAPER_MS
    if first_ran_a_model or later_are_cheaper:
        yield Note(
            f"The first call took {format_ms(first_ms)} and later ones {format_ms(later_ms)}"
            f"{', and only the first ran a model' if first_ran_a_model else ''}. Only later calls are timed. "
            "If they come from a cache, empty it in benchmark.pedantic(setup=...)."
        )


def _signs_of_growth(times_ns: Sequence[float]) -> Iterator[Note]:
    """It goes by the quickest call in each quarter of the run."""
    count = len(times_ns)
    if count < _LEAST_CALLS_FOR_GROWTH:
        return

    quarters_ms = [min(times_ns[index * count // 4 : (index + 1) * count // 4]) / 1e6 for index in range(4)]
    keeps_rising = all(earlier < later for earlier, later in itertools.pairwise(quarters_ms))
    if keeps_rising and quarters_ms[-1] > quarters_ms[0] * _GROWTH:
        yield Note(
            f"Calls kept getting slower, from {format_ms(quarters_ms[0])} to {format_ms(quarters_ms[-1])}, so the time "
            "depends on how many were made. Reset their state in benchmark.pedantic(setup=...)."
        )
