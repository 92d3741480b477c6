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
    name: str = ""
    group: str | None = None
    parameters: dict[str, Any] = {}
    extra_info: dict[str, Any] = {}
    """What a gated test gave pytest-benchmark to save."""

    @property
    def is_failed_by_the_gate(self) -> bool:
        """Then the failure that pytest holds for the test is the case's message."""
        return self.case.failed and not self.is_the_tests_fault


RESULT = pytest.StashKey[SentResult]()
_TEST_FAULT = pytest.StashKey[Fault]()
_FAILURE = pytest.StashKey[SentResult]()
"""A failure that was judged. It outlasts the test, since a plugin may run a failed test again."""
_ABSENCE = pytest.StashKey[Absent]()
_ENDING: "pytest.StashKey[Ending]" = pytest.StashKey()
"""How the test of a code case ended on today's side."""


class _NoBenchmark(Exception):
    pass


class Execution:
    def __init__(self, state: PluginState) -> None:
        self._state = state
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
        return Job(
            id=identity.id,
            owner=identity.owner,
            case=code_items.within_its_timeout(item) if identity.case.is_code else identity.case,
            cases_in_run=max(1, len(self._state.items)),
            test_digest="" if identity.case.is_code else digest_of_test(item),
            test=code_items.test_of(item) if identity.case.is_code else None,
            invocation=None if isinstance(item, ModelItem) else arguments.invocation_of(item.config),
        )

    def admit(self, item: pytest.Item) -> None:
        from pytest_ortperf.gate.opening import admit

        identity = item.stash[IDENTITY]
        try:
            admit(self._state.project, identity.case, identity.owner, identity.id)
        finally:
            self._state.progress.show("")

    def _commands(self, item: pytest.Item) -> "SuggestedCommands":
        from pytest_ortperf.report.messages import SuggestedCommands

        config, settings = self._state.config, self._state.settings
        base = self._state.project.baselines.base
        # On the author's machine, nothing else would say which base the job found.
        flags = [f"--ort-base={base.ref}"] if base and not settings.base else []
        return SuggestedCommands(rerun(item, settings, flags), accept_report(config, settings))

    def gate(self, item: pytest.Item, **job_fields: Any) -> tuple[CaseResult, dict[str, Any] | None]:
        """Measure and judge the item's case, and end the test if it doesn't pass. Also returns the outputs."""
        from pytest_ortperf.report import cases

        __tracebackhide__ = True
        state, job, outputs = self._state, dataclasses.replace(self.job(item), **job_fields), None
        if _FAILURE in item.stash:
            # Measuring until the noise gives a pass would undo the verdict's error rate.
            _conclude(item, item.stash[_FAILURE])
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
        return not (is_marked or asks_for_it or ComparedWith(self._state.project, self.job(item)).baseline.record)

    def _measure(self, item: pytest.Item, job: "Job") -> tuple[SentResult, dict[str, Any] | None]:
        from pytest_ortperf.gate.unchanged import is_left_out_unopened
        from pytest_ortperf.report.cases import unchanged

        if is_left_out_unopened(self._state.project, job):
            return SentResult(unchanged(job, rerun(item, self._state.settings))), None
        from pytest_ortperf.gate.cases import run_case
        from pytest_ortperf.report.cases import result_of

        found, base = run_case(self._state.project, job, lambda: self._suite), self._state.project.baselines.base
        if found is None:
            return SentResult(unchanged(job, rerun(item, self._state.settings))), None
        samples = [time for run in found.evidence.runs for time in run.times_for(Metric.MEDIAN)]
        sent = SentResult(
            result_of(job, self._commands(item), found, base.ref if base else None),
            write=found.write,
            remedy=found.outcome.remedy,
            former_id=found.former_id,
            samples_ns=samples[:: (len(samples) - 1) // _SAMPLES_KEPT + 1],
        )
        return sent, found.outputs

    def _gate_code(self, item: pytest.Item) -> None:
        from pytest_ortperf.plugin import code_items

        __tracebackhide__ = True
        try:
            self.gate(item, on_test_passed=functools.partial(item.stash.__setitem__, _ENDING))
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
        return True if IDENTITY in item.stash and item.stash[IDENTITY].case.is_code else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """Skip before fixtures are built for a case that can't run."""
        of_an_earlier_run: list[pytest.StashKey[Any]] = [RESULT, _ENDING, _TEST_FAULT, _ABSENCE]
        for key in of_an_earlier_run:
            if key in item.stash:
                del item.stash[key]
        if IDENTITY in item.stash and item.stash[IDENTITY].case.is_code:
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
        if is_gated(item) and RESULT not in item.stash:
            self.fail(item, OrtperfError("The test never called ortperf(), so nothing was measured. Call it once."))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if is_gated(item):
            if call.when == "call" and _ENDING in item.stash:
                from pytest_ortperf.plugin import code_items

                code_items.show_failure(item, report, item.stash[_ENDING])
            sent = item.stash.get(RESULT, None)
            is_the_gates = sent is not None and sent.case.failed and call.when == "call"
            is_judged = sent is not None and sent.case.verdict not in (Verdict.ERROR, Verdict.SKIPPED)
            is_expected = is_judged and hasattr(report, "wasxfail")
            if sent and is_the_gates and is_judged and not report.failed:
                # A test is marked xfail, or catches exceptions, for faults of its own. That excuses no verdict.
                report.outcome, report.longrepr = "failed", inert(sent.case.message)
                vars(report).pop("wasxfail", None)
            if not (report.passed or is_the_gates or is_expected) and _TEST_FAULT not in item.stash:
                item.stash[_TEST_FAULT] = fault_of(report, call)
            if call.when == "teardown" and (sent := self._final_result(item)):
                _attach(item, report, sent)
        return report

    def _final_result(self, item: pytest.Item) -> SentResult | None:
        sent, fault = item.stash.get(RESULT, None), item.stash.get(_TEST_FAULT, None)
        if sent and sent.case.verdict is Verdict.ERROR and _ENDING in item.stash:
            sent = replace(sent, is_the_tests_fault=True)
        if sent and _ENDING in item.stash and item.stash[_ENDING].outcome == "skipped":
            sent = replace(sent, was_skipped_by_its_test=True)
        if fault is None:
            return sent  # which is None under --setup-only
        if sent is None:
            error = Absent(fault.cause) if fault.is_skip else OrtperfError(f"The test failed: {fault.cause}")
            sent = self._not_measured(item, item.stash.get(_ABSENCE, error))
            is_skipped = fault.is_skip and _ABSENCE not in item.stash
            return replace(sent, is_the_tests_fault=True, was_skipped_by_its_test=is_skipped)
        if sent.case.record is None:
            return sent
        # A record is written, now or by `ortperf baselines accept`, only if its whole test passed.
        message = f"The test itself {'skipped' if fault.is_skip else 'failed'} ({fault.cause}), so nothing is recorded."
        if sent.case.verdict is not Verdict.NEW:
            message += f"\n{sent.case.message}"
        case = replace(
            sent.case, failed=not fault.is_skip, accepted=False, report_only=False, record=None, message=message
        )
        return replace(sent, case=case, write=False, remedy=None, is_the_tests_fault=True)

    def pytest_sessionfinish(self) -> None:
        if self._state.is_xdist_worker:
            self._state.config.workeroutput.setdefault("ortperf", {})["notices"] = self._state.notices  # type: ignore[attr-defined]


def _as_the_tests_own(item: pytest.Item, error: OrtperfError) -> OrtperfError:
    """For code, the error as it reads for a test that fails or skips by itself."""
    if not item.stash[IDENTITY].case.is_code:
        return error
    from pytest_ortperf.targets.code.process import TestEnded

    if not isinstance(error, TestEnded):
        return error
    if error.ending:
        item.stash[_ENDING] = error.ending
    if error.ending and error.ending.outcome == "skipped":
        return Absent(str(error))
    return OrtperfError(f"The test failed: {error}")


def _conclude(item: pytest.Item, sent: SentResult) -> None:
    __tracebackhide__ = True
    item.stash[RESULT] = sent
    if sent.case.verdict is Verdict.SKIPPED or sent.case.is_left_out:
        pytest.skip(inert(sent.case.message))
    if sent.case.failed and sent.case.verdict not in (Verdict.ERROR, Verdict.INCONCLUSIVE):
        item.stash[_FAILURE] = sent
    if sent.case.failed:
        pytest.fail(inert(sent.case.message), pytrace=False)


def _attach(item: pytest.Item, report: Any, sent: SentResult) -> None:
    """pytest-xdist carries a report's attributes to the controller, if they are plain data."""
    case = sent.case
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
    report.user_properties += [(f"ortperf_{name}", value) for name, value in properties.items() if value is not None]
    marker = item.get_closest_marker("benchmark")
    group = marker.kwargs.get("group") if marker else None
    sent = replace(sent, name=item.name, group=group and str(group))
    if ending := item.stash.get(_ENDING, None):
        given = getattr(getattr(item, "callspec", None), "params", {})
        plain = {name: one if type(one) in (bool, int, float, str) else repr(one) for name, one in given.items()}
        plain.pop(CASE_FIXTURE, None)
        sent = replace(sent, group=ending.group, extra_info=ending.extra_info, parameters=plain)
        del item.stash[_ENDING]
    report.ortperf = to_json(sent)
    if RESULT in item.stash:
        del item.stash[RESULT]


def rerun(item: pytest.Item, settings: Settings, more_flags: Sequence[str] = ()) -> str:
    """Runs this item's case, and no other."""
    flags = [_portable(flag, settings) for flag in arguments.typed_flags(item.config, _NOT_IN_A_RERUN)]
    flags += more_flags
    only_this = f"--ort-case={item.stash[IDENTITY].id}"
    if isinstance(item, ModelItem):
        return shell_command(["pytest", *(flag for flag in flags if flag != "--ort-code"), only_this])
    name = item.nodeid.partition("::")[2]
    if steady(name, item) != name:  # pytest's own id would match nothing in another run
        return shell_command(["pytest", _typed_path(item.path, settings), *flags, only_this])
    test = f"{_typed_path(item.path, settings)}::{name}"
    # A model that a flag names has cases of its own, besides the tests that take it.
    return shell_command(["pytest", test, *flags, *([only_this] if settings.flag_axes.models else [])])


def accept_report(config: pytest.Config, settings: Settings) -> str | None:
    """Records what this very run measured. None if the run writes no JSON report."""
    if (report := settings.reports.get("json")) is None:
        return None
    given = arguments.given_flags(config)
    places = [_portable(f"--{name}={given[name]}", settings) for name in ("baselines", "store") if name in given]
    return shell_command(["ortperf", "baselines", "accept", _typed_path(report, settings), *places])


def _portable(flag: str, settings: Settings) -> str:
    """With a path inside the working folder made relative, so that the command works in another clone."""
    name, _, value = flag.partition("=")
    is_a_path = name.removeprefix("--").removeprefix("ort-") in _TAKING_PATHS and Path(value).is_absolute()
    return (
        f"{name}={_typed_path(Path(value), settings)}"
        if is_a_path and Path(value).is_relative_to(settings.working_folder)
        else flag
    )


def _typed_path(path: Path, settings: Settings) -> str:
    here = settings.working_folder
    return path.relative_to(here).as_posix() if path.is_relative_to(here) else str(path)
