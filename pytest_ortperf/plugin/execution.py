"""Running one item's case, and sending its result to the controller on pytest's own report."""

import dataclasses
import functools
import inspect
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from msgspec.structs import replace

from pytest_ortperf.config.settings import REPORTS, Settings
from pytest_ortperf.domain.documents import Document, to_json
from pytest_ortperf.domain.errors import Absent, OrtperfError, TooFewCores
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.results import CaseResult
from pytest_ortperf.domain.text import inert, shell_command
from pytest_ortperf.domain.verdicts import Remedy, Verdict
from pytest_ortperf.plugin import arguments
from pytest_ortperf.plugin.arguments import CASE_FIXTURE
from pytest_ortperf.plugin.collection import IDENTITY, NO_BENCHMARK, ModelItem, is_gated
from pytest_ortperf.plugin.items import Fault, digest_of_test, fault_of, steady
from pytest_ortperf.plugin.state import PluginState

if TYPE_CHECKING:
    from pytest_ortperf.gate.jobs import Job
    from pytest_ortperf.gate.suite import Suite
    from pytest_ortperf.report.messages import SuggestedCommands
    from pytest_ortperf.targets.code.pytest_runs import Ending

_STDOUT = 1
# Enough for pytest-benchmark's quartiles, without making a large run's reports heavy.
_SAMPLES_KEPT = 400
_NOT_IN_A_RERUN = ("update", "case", "report-only", *REPORTS)
_TAKING_PATHS = ("model", "against", "inputs", "baselines", "store")


class SentResult(Document, frozen=True):
    """One case, as it travels to the controller."""

    case: CaseResult
    write: bool = False
    """Whether the controller is to write its record."""
    remedy: Remedy | None = None
    former_id: str | None = None
    """The id of the record that judged it, if that is another."""
    lacks_required_cores: bool = False
    """It was skipped for want of cores, and --ort-require-eps names its provider."""
    is_the_tests_fault: bool = False
    """The test itself failed, so what pytest prints for it is not the case's message."""
    was_skipped_by_its_test: bool = False
    """By a marker, a fixture or its own statements, before it was measured."""
    samples_ns: list[int] = []
    """This and the rest are for pytest-benchmark's table and files."""
    name: str = ""
    group: str | None = None
    parameters: dict[str, Any] = {}
    extra_info: dict[str, Any] = {}
    """What a gated test gave pytest-benchmark to save."""

    @property
    def is_failed_by_the_gate(self) -> bool:
        """Then the failure that pytest holds for the test is the case's message."""
        return self.case.failed and not self.is_the_tests_fault


_RESULT = pytest.StashKey[SentResult]()
"""What the gate made of the case, until the test's teardown."""
_TEST_FAULT = pytest.StashKey[Fault]()
"""The first phase of the test that failed or skipped by itself."""
_FAILURE = pytest.StashKey[SentResult]()
"""A failure that was judged. It outlasts the test, since a plugin may run a failed test again."""
_ABSENCE = pytest.StashKey[Absent]()
"""What this machine lacks for the case, if that skipped the test before its setup."""
_ENDING: "pytest.StashKey[Ending]" = pytest.StashKey()
"""How the test of a code case ended on the new version's side."""


class _NoBenchmark(Exception):
    """A test that was taken for a benchmark turned out to be none."""


class Execution:
    """Takes each item that has a case through pytest's three phases.

    1. Setup: a case that this machine can't run is skipped, before any fixture is built. A test whose code is gated
       is taken over, since it runs only in its sides.
    2. Call: `gate` measures and judges the case, and fails or skips the test by the outcome. It is called by a
       `ModelItem`, by the `ortperf` fixture, or in place of a test that was taken over.
    3. Teardown: the result is combined with how the test itself ended, and put on pytest's report for `Results`.

    What is known of an item between the phases is in its stash, under the keys above.
    """

    def __init__(self, state: PluginState) -> None:
        self._state = state
        self._has_sent_the_ids = False
        state.jobs = functools.cache(self._jobs)

    def _jobs(self) -> list["Job"]:
        return [self.job(item) for item in self._state.items if not item.get_closest_marker("skip")]

    @functools.cached_property
    def _suite(self) -> "Suite":
        from pytest_ortperf.gate.suite import Suite

        return Suite(self._state.project)

    def job(self, item: pytest.Item) -> "Job":
        from pytest_ortperf.gate.jobs import Job
        from pytest_ortperf.plugin import code_items

        identity = item.stash[IDENTITY]
        is_code = identity.case.is_code
        return Job(
            id=identity.id,
            owner=identity.owner,
            case=code_items.within_its_timeout(item) if is_code else identity.case,
            cases_in_run=max(1, len(self._state.items)),
            test_digest="" if is_code else digest_of_test(item),
            test=code_items.test_of(item) if is_code else None,
            invocation=None if isinstance(item, ModelItem) else arguments.invocation_of(item.config),
        )

    def admit(self, item: pytest.Item) -> None:
        """Raises `Absent` if the item's case is to be skipped, and another OrtperfError if it is to fail."""
        from pytest_ortperf.gate.opening import admit

        identity = item.stash[IDENTITY]
        try:
            admit(self._state.project, identity.case, identity.owner, identity.id)
        finally:
            self._state.progress.show("")

    def gate(self, item: pytest.Item, **job_fields: Any) -> tuple[CaseResult, dict[str, Any] | None]:
        """Measure and judge the item's case, and end the test if it doesn't pass. Also returns the outputs."""
        from pytest_ortperf.report import cases

        __tracebackhide__ = True
        state = self._state
        job = dataclasses.replace(self.job(item), **job_fields)
        if _FAILURE in item.stash:
            # Measuring until the noise gives a pass would undo the verdict's error rate.
            _conclude(item, item.stash[_FAILURE])

        outputs = None
        try:
            self.admit(item)
            sent, outputs = self._measure(item, job)
        except OrtperfError as error:
            error = _as_the_tests_own(item, error)
            if self._is_no_benchmark(item):
                raise _NoBenchmark from None
            sent = SentResult(cases.not_measured(job, rerun(item, state.settings), error))
        finally:
            state.progress.show("")
        _conclude(item, sent)
        return sent.case, outputs

    def _is_no_benchmark(self, item: pytest.Item) -> bool:
        """Whether the test got `benchmark` only through a fixture, as an autouse one gives it, and left it alone."""
        if not (isinstance(item, pytest.Function) and _ENDING in item.stash and item.stash[_ENDING].is_no_benchmark):
            return False
        from pytest_ortperf.gate.compared_with import ComparedWith

        is_marked = any(mark.name.startswith("ort_") for mark in item.own_markers)
        asks_for_it = "benchmark" in inspect.signature(item.function).parameters
        if is_marked or asks_for_it:
            return False
        return not ComparedWith(self._state.project, self.job(item)).baseline.record

    def _measure(self, item: pytest.Item, job: "Job") -> tuple[SentResult, dict[str, Any] | None]:
        from pytest_ortperf.gate.unchanged import is_left_out_unopened
        from pytest_ortperf.report.cases import unchanged

        if is_left_out_unopened(self._state.project, job):
            return SentResult(unchanged(job, rerun(item, self._state.settings))), None
        from pytest_ortperf.gate.cases import run_case
        from pytest_ortperf.report.cases import result_of

        conclusion = run_case(self._state.project, job, lambda: self._suite)
        base = self._state.project.baselines.base
        if conclusion is None:
            return SentResult(unchanged(job, rerun(item, self._state.settings))), None

        samples = [time for run in conclusion.evidence.runs for time in run.times_for(Metric.MEDIAN)]
        stride = (len(samples) - 1) // _SAMPLES_KEPT + 1
        sent = SentResult(
            result_of(job, self._commands(item), conclusion, base.ref if base else None),
            write=conclusion.write,
            remedy=conclusion.outcome.remedy,
            former_id=conclusion.former_id,
            samples_ns=samples[::stride],
        )
        return sent, conclusion.outputs

    def _commands(self, item: pytest.Item) -> "SuggestedCommands":
        from pytest_ortperf.report.messages import SuggestedCommands

        settings = self._state.settings
        base = self._state.project.baselines.base
        # On the author's machine, nothing else would say which base the job found.
        flags = [f"--ort-base={base.ref}"] if base and not settings.base else []
        return SuggestedCommands(rerun(item, settings, flags), accept_report(self._state.config, settings))

    def _gate_code(self, item: pytest.Item) -> None:
        from pytest_ortperf.plugin import code_items

        def keep_ending(ending: "Ending") -> None:
            item.stash[_ENDING] = ending

        __tracebackhide__ = True
        try:
            self.gate(item, on_test_passed=keep_ending)
        except _NoBenchmark:
            item.stash[NO_BENCHMARK] = True
        finally:
            if _ENDING in item.stash:
                code_items.show_output(item, item.stash[_ENDING])

    def fail(self, item: pytest.Item, error: OrtperfError) -> None:
        __tracebackhide__ = True
        _conclude(item, self._not_measured(item, error))

    def _not_measured(self, item: pytest.Item, error: OrtperfError) -> SentResult:
        from pytest_ortperf.report.cases import not_measured

        job = self.job(item)
        is_required = job.case.provider in self._state.settings.require_eps
        return SentResult(
            not_measured(job, rerun(item, self._state.settings), error),
            lacks_required_cores=is_required and isinstance(error, TooFewCores),
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        # Output isn't being captured at this point, so the descriptor is the terminal's.
        if self._state.config.pluginmanager.has_plugin("terminalreporter") and not self._state.is_xdist_worker:
            self._state.progress.open(_STDOUT)
        return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """pytest-timeout's limit is for one run of a test. A gated one runs many times, together with others."""
        return True if _is_code(item) else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """Skip before fixtures are built for a case that can't run."""
        of_an_earlier_run: list[pytest.StashKey[Any]] = [_RESULT, _ENDING, _TEST_FAULT, _ABSENCE]
        for key in of_an_earlier_run:
            if key in item.stash:
                del item.stash[key]

        if _is_code(item):
            from pytest_ortperf.plugin import code_items

            code_items.take_over(item, functools.partial(self._gate_code, item))

        if IDENTITY in item.stash and not item.get_closest_marker("skip"):
            try:
                self.admit(item)
            except Absent as absence:
                item.stash[_ABSENCE] = absence
                item.add_marker(pytest.mark.skip(reason=inert(str(absence))))
            except OrtperfError:
                pass  # raised again by the test itself, so that it fails and doesn't error
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        if is_gated(item) and _RESULT not in item.stash:
            self.fail(item, OrtperfError("The test never called ortperf(), so nothing was measured. Call it once."))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if not self._has_sent_the_ids:  # a controller of pytest-xdist collects nothing itself
            gated = filter(is_gated, self._state.items)
            report.ortperf_ids = {gated_item.nodeid: gated_item.stash[IDENTITY].id for gated_item in gated}
            self._has_sent_the_ids = True
        if not is_gated(item):
            return report

        if call.when == "call" and _ENDING in item.stash:
            from pytest_ortperf.plugin import code_items

            code_items.show_failure(item, report, item.stash[_ENDING])
        _note_the_phase(item, report, call)
        if call.when == "teardown":
            sent = self._final_result(item)
            if sent:
                _attach(item, report, sent)
        return report

    def _final_result(self, item: pytest.Item) -> SentResult | None:
        """The gate's result, combined with how the test itself ended. None under --setup-only."""
        sent = item.stash.get(_RESULT, None)
        fault = item.stash.get(_TEST_FAULT, None)
        if sent is None:
            return None if fault is None else self._ended_before_the_gate(item, fault)

        if _ENDING in item.stash:
            if sent.case.verdict is Verdict.ERROR:
                sent = replace(sent, is_the_tests_fault=True)
            if item.stash[_ENDING].outcome == "skipped":
                sent = replace(sent, was_skipped_by_its_test=True)
        if fault is None or sent.case.record is None:
            return sent
        return _without_its_record(sent, fault)

    def _ended_before_the_gate(self, item: pytest.Item, fault: Fault) -> SentResult:
        error = Absent(fault.cause) if fault.is_skip else OrtperfError(f"The test failed: {fault.cause}")
        sent = self._not_measured(item, item.stash.get(_ABSENCE, error))
        is_skipped = fault.is_skip and _ABSENCE not in item.stash
        return replace(sent, is_the_tests_fault=True, was_skipped_by_its_test=is_skipped)

    def pytest_sessionfinish(self) -> None:
        if self._state.is_xdist_worker:
            output = self._state.config.workeroutput  # type: ignore[attr-defined]
            output.setdefault("ortperf", {})["notices"] = self._state.notices


def _is_code(item: pytest.Item) -> bool:
    return IDENTITY in item.stash and item.stash[IDENTITY].case.is_code


def _as_the_tests_own(item: pytest.Item, error: OrtperfError) -> OrtperfError:
    """For code, the error as it reads for a test that fails or skips by itself."""
    if not _is_code(item):
        return error
    from pytest_ortperf.targets.code.process import TestEnded

    if not isinstance(error, TestEnded):
        return error
    if error.ending:
        item.stash[_ENDING] = error.ending
        if error.ending.outcome == "skipped":
            return Absent(str(error))
    return OrtperfError(f"The test failed: {error}")


def _conclude(item: pytest.Item, sent: SentResult) -> None:
    """Keep the result, and skip or fail the test if it calls for that."""
    __tracebackhide__ = True
    item.stash[_RESULT] = sent
    if sent.case.verdict is Verdict.SKIPPED or sent.case.is_left_out:
        pytest.skip(inert(sent.case.message))
    if sent.case.failed and sent.case.verdict not in (Verdict.ERROR, Verdict.INCONCLUSIVE):
        item.stash[_FAILURE] = sent
    if sent.case.failed:
        pytest.fail(inert(sent.case.message), pytrace=False)


def _note_the_phase(item: pytest.Item, report: Any, call: pytest.CallInfo[None]) -> None:
    """Make the phase's report agree with the verdict, and keep any fault that is the test's own."""
    sent = item.stash.get(_RESULT, None)
    is_failed_by_the_gate = sent is not None and sent.case.failed and call.when == "call"
    is_judged = sent is not None and sent.case.verdict not in (Verdict.ERROR, Verdict.SKIPPED)
    is_expected = is_judged and hasattr(report, "wasxfail")

    if sent and is_failed_by_the_gate and is_judged and not report.failed:
        # A test is marked xfail, or catches exceptions, for faults of its own. That excuses no verdict.
        report.outcome = "failed"
        report.longrepr = inert(sent.case.message)
        vars(report).pop("wasxfail", None)

    is_the_tests_fault = not (report.passed or is_failed_by_the_gate or is_expected)
    if is_the_tests_fault and _TEST_FAULT not in item.stash:
        item.stash[_TEST_FAULT] = fault_of(report, call)


def _without_its_record(sent: SentResult, fault: Fault) -> SentResult:
    """A record is written, now or by `ortperf baselines accept`, only if its whole test passed."""
    message = f"The test itself {'skipped' if fault.is_skip else 'failed'} ({fault.cause}), so nothing is recorded."
    if sent.case.verdict is not Verdict.NEW:
        message += f"\n{sent.case.message}"
    case = replace(sent.case, failed=not fault.is_skip, accepted=False, report_only=False, record=None, message=message)
    return replace(sent, case=case, write=False, remedy=None, is_the_tests_fault=True)


def _attach(item: pytest.Item, report: Any, sent: SentResult) -> None:
    """pytest-xdist carries a report's attributes to the controller, if they are plain data."""
    report.user_properties += _junit_properties(sent.case)
    report.ortperf = to_json(_for_pytest_benchmark(item, sent))
    # pytest keeps its items until the run ends.
    if _ENDING in item.stash:
        del item.stash[_ENDING]
    if _RESULT in item.stash:
        del item.stash[_RESULT]


def _junit_properties(case: CaseResult) -> list[tuple[str, object]]:
    properties = {
        "id": case.id,
        "verdict": case.verdict.value,
        "method": case.method.value,
        "accepted": str(case.accepted).lower(),
        "provider": case.provider,
        "ratio": case.ratio,
        "ratio_low": case.ratio_low,
        "ratio_high": case.ratio_high,
        **{f"{name}_ms": value for name, value in (to_json(case.latency_ms) or {}).items()},
    }
    return [(f"ortperf_{name}", value) for name, value in properties.items() if value is not None]


def _for_pytest_benchmark(item: pytest.Item, sent: SentResult) -> SentResult:
    """With the name, group and parameters under which pytest-benchmark lists the case."""
    ending = item.stash.get(_ENDING, None)
    if ending is None:
        marker = item.get_closest_marker("benchmark")
        group = marker.kwargs.get("group") if marker else None
        if group:
            group = str(group)
        return replace(sent, name=item.name, group=group)

    given = item.callspec.params if hasattr(item, "callspec") else {}
    parameters = {
        name: value if type(value) in (bool, int, float, str) else repr(value)
        for name, value in given.items()
        if name != CASE_FIXTURE
    }
    return replace(sent, name=item.name, group=ending.group, extra_info=ending.extra_info, parameters=parameters)


# The commands that a case's message suggests.


def rerun(item: pytest.Item, settings: Settings, more_flags: Sequence[str] = ()) -> str:
    """The command that runs this item's case, and no other."""
    flags = [_portable(flag, settings) for flag in arguments.typed_flags(item.config, _NOT_IN_A_RERUN)]
    flags += more_flags
    only_this = f"--ort-case={item.stash[IDENTITY].id}"
    if isinstance(item, ModelItem):
        return shell_command(["pytest", *(flag for flag in flags if flag != "--ort-code"), only_this])

    file = _typed_path(item.path, settings)
    name = item.nodeid.partition("::")[2]
    if steady(name, item) != name:  # pytest's own id would match nothing in another run
        return shell_command(["pytest", file, *flags, only_this])
    if settings.flag_axes.models:  # a model that a flag names has cases of its own, besides the tests that take it
        flags.append(only_this)
    return shell_command(["pytest", f"{file}::{name}", *flags])


def accept_report(config: pytest.Config, settings: Settings) -> str | None:
    """The command that records what this very run measured. None if the run writes no JSON report."""
    report = settings.reports.get("json")
    if report is None:
        return None
    given = arguments.given_flags(config)
    places = [_portable(f"--{name}={given[name]}", settings) for name in ("baselines", "store") if name in given]
    return shell_command(["ortperf", "baselines", "accept", _typed_path(report, settings), *places])


def _portable(flag: str, settings: Settings) -> str:
    """With a path inside the working folder made relative, so that the command works in another clone."""
    name, _, value = flag.partition("=")
    if name.removeprefix("--").removeprefix("ort-") not in _TAKING_PATHS:
        return flag
    path = Path(value)
    if path.is_absolute() and path.is_relative_to(settings.working_folder):
        return f"{name}={_typed_path(path, settings)}"
    return flag


def _typed_path(path: Path, settings: Settings) -> str:
    here = settings.working_folder
    return path.relative_to(here).as_posix() if path.is_relative_to(here) else str(path)
