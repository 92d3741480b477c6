"""The controller's part: gathering results, writing baselines and reports, and the summary."""

import contextlib
import functools
import os
import shutil
from collections.abc import Generator, Mapping
from types import SimpleNamespace
from typing import Any

import pytest
from msgspec.structs import replace

from pytest_ortperf.domain.documents import from_json, to_json
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.records import Record
from pytest_ortperf.domain.results import Report, Weakening
from pytest_ortperf.domain.text import counted, inert, shell_command
from pytest_ortperf.domain.verdicts import Remedy, Verdict
from pytest_ortperf.plugin import arguments, execution
from pytest_ortperf.plugin.execution import SentResult
from pytest_ortperf.plugin.state import PluginState, as_usage_error
from pytest_ortperf.report import document, figures, markdown, terminal
from pytest_ortperf.report.document import write_report
from pytest_ortperf.store.baseline_file import BaselineFile
from pytest_ortperf.store.lookup import unused_records
from pytest_ortperf.system import ci

# Captured output of more lines than this pushes a failure's message off a terminal of 24 rows.
_BURYING_LINES = 15


class Results:
    """Gathers the results of a run, and writes all its files. Without pytest-xdist, the one process is the controller.

    1. Each worker is sent what it needs to judge as the controller would.
    2. As each test ends, its result is taken off pytest's report and added to pytest-benchmark's table.
    3. When the session ends, the baselines are written, and then the reports.
    4. The summary is printed last, after pytest-benchmark's table.
    """

    def __init__(self, state: PluginState) -> None:
        self._state = state
        self._results: dict[tuple[str, str | None], SentResult] = {}
        """By id and worker. Of a test that a plugin runs again, the last run counts."""
        self._refusals: list[str] = []
        """Usage errors that pytest-xdist's workers met while collecting."""
        self._faults: list[str] = []
        """What fails the run, though no test failed."""
        self._written: list[str] = []
        """The ids of the records that this run has changed."""
        self._failed_tests: dict[str, str] = {}
        """By node id, the verdict of each test that the gate failed."""
        self._report: Report | None = None
        """Made when the session ends, unless the run has nothing to do with us."""
        self._has_remote_workers = False
        self._expected: dict[str, str] | None = None
        """By node id, the id of each case that the run means to judge. None until the first test has started."""
        self._finished: set[str] = set()
        """The node ids of the tests that have run to their end."""
        self._has_collected_all = True

    @property
    def _received(self) -> list[SentResult]:
        return list(self._results.values())

    @property
    def _former_ids(self) -> dict[str, str]:
        """For each case that was judged by the record of another id, that id."""
        return {sent.case.id: sent.former_id for sent in self._received if sent.former_id}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        is_remote = arguments.is_remote(node)
        self._has_remote_workers |= is_remote
        # A local worker can find the base for itself, and refuses only if one of its tests needs it.
        with as_usage_error() if is_remote else contextlib.suppress(OrtperfError):
            node.workerinput["ortperf"] = to_json(self._state.project.to_send(with_files=is_remote))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {}).get("ortperf", {})
        self._state.notices += output.get("notices", [])
        if "error" in output:
            self._refusals.append(output["error"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        reporter = self._state.config.pluginmanager.get_plugin("terminalreporter")
        if reporter:
            _start_line_of_a_hub_model(reporter, nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._has_collected_all = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        expected = report.__dict__.pop("ortperf_ids", None)
        if expected and self._expected is None:
            self._report_even_if_terminated()
        if expected is not None:
            self._expected = expected
        if report.when == "teardown":
            self._finished.add(report.nodeid)
        # Taken off the report, which pytest keeps until the end.
        raw = report.__dict__.pop("ortperf", None)
        if raw is None:
            return
        sent = from_json(raw, SentResult)
        if getattr(self._state.config.option, "dist", None) == "each":
            sent = replace(sent, case=replace(sent.case, worker=report.node.gateway.id))

        key = (sent.case.id, sent.case.worker)
        if key in self._results:
            _remove_benchmark(self._state.config, report.nodeid)
        notice = _add_benchmark(self._state.config, report.nodeid, sent)
        if notice:
            self._state.notices.append(notice)
        if sent.is_failed_by_the_gate:
            self._failed_tests[report.nodeid] = sent.case.verdict.value
        self._results[key] = replace(sent, samples_ns=[])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._state.config
        is_run = not config.option.collectonly and session.exitstatus != pytest.ExitCode.USAGE_ERROR
        if self._refusals:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif is_run and self._has_something_to_report():
            self._check_required_providers()
            self._write_baselines()
            self._report = self._with_what_is_missing(self._make_report(), session)
            self._write_reports(self._report)
        if self._faults and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _has_something_to_report(self) -> bool:
        return bool(self._results or self._state.notices or self._has_typed_flags() or self._weakened)

    def _has_typed_flags(self) -> bool:
        return bool(arguments.typed_flags(self._state.config))

    @functools.cached_property
    def _weakened(self) -> list[Weakening]:
        """The branch may have removed every case. So a run with none is asked too, unless it was for other tests."""
        config = self._state.config
        is_narrowed = config.args_source is config.ArgsSource.ARGS or config.option.keyword or config.option.markexpr
        is_for_other_tests = is_narrowed and not (self._results or self._has_typed_flags())
        if is_for_other_tests or not (self._state.settings.base or ci.pull_request()):
            return []
        from pytest_ortperf.gate.weakening import Seen, find_weakenings

        seen = Seen(
            ids={sent.case.id for sent in self._received},
            skipped={sent.case.id for sent in self._received if sent.was_skipped_by_its_test},
            former_ids=self._former_ids,
        )
        return find_weakenings(self._state.project, arguments.given_flags(config), seen)

    def _check_required_providers(self) -> None:
        ran = {sent.case.provider for sent in self._received if sent.case.verdict is not Verdict.SKIPPED}
        short_of_cores = {sent.case.provider: sent.case for sent in self._received if sent.lacks_required_cores}
        self._faults += [
            f"{provider} is required, and every case of it was skipped: {case.message}. "
            "Add a case with fewer threads, or use a machine with more cores."
            for provider, case in short_of_cores.items()
            if provider not in ran
        ]

    def _write_baselines(self) -> None:
        by_file: dict[str, list[tuple[str, Record]]] = {}
        for sent in self._received:
            if sent.write:
                assert sent.case.baseline and sent.case.record
                by_file.setdefault(sent.case.baseline, []).append((sent.case.id, sent.case.record))
        if not by_file:
            return

        project = self._state.project
        for name, results in by_file.items():
            try:
                if self._has_remote_workers:
                    for _, record in results:
                        self._state.notices += [note.text for note in project.keep_recorded(record.recipe)]
                self._written += project.baselines.folder.accept(name, results)
            except (OrtperfError, OSError) as error:
                self._faults.append(f"Not recorded. {error}")
        self._state.notices += [note.text for note in project.baselines.make_sure_git_takes(by_file)]

    def _make_report(self) -> Report:
        project = self._state.project
        notices = self._state.notices
        cases = [sent.case for sent in self._received]
        if not (cases or self._has_typed_flags()):
            return document.make([], notices, [], None, None, self._weakened)

        obstacle = project.repository.obstacle
        if obstacle:
            notices.append(f"Old versions and renames can't be looked up in this repository: {obstacle}.")
        stored = set() if self._state.settings.against else self._review_baselines(can_use_git=not obstacle)
        ran = {case.id for case in cases if case.latency_ms or case.is_left_out} | set(self._former_ids.values())
        commit = project.repository.commit("HEAD") if self._state.settings.reports else None
        return document.make(
            cases, [*notices, *self._faults], sorted(stored - ran), commit, project.baselines.base, self._weakened
        )

    def _report_even_if_terminated(self) -> None:
        """As a cancelled job is. The signal would otherwise end pytest before any report is written."""
        from pytest_ortperf.system import host

        restoring = contextlib.ExitStack()
        restoring.enter_context(host.interrupted_by_termination())
        self._state.config.add_cleanup(restoring.close)

    def _with_what_is_missing(self, report: Report, session: pytest.Session) -> Report:
        """A run may end early by a signal, by -x, or by a worker's crash."""
        expected = self._expected or {}
        unfinished = [case_id for nodeid, case_id in expected.items() if nodeid not in self._finished]
        has_stopped = session.exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        has_not_started = has_stopped and self._expected is None
        return replace(
            report,
            incomplete=bool(unfinished) or has_not_started or not self._has_collected_all,
            unfinished=unfinished,
            not_run=sorted(set(report.not_run).difference(unfinished)),
        )

    def _review_baselines(self, can_use_git: bool) -> set[str]:
        """Adds notices on damaged files and unused records. Returns every id that has a record."""
        baselines = self._state.project.baselines
        stored: set[str] = set()
        for source in {baselines.own, baselines.judging}:
            files, faults = source.readable()
            self._state.notices += faults
            stored.update(*files.values())
            if source is baselines.own and can_use_git:
                self._note_unused_records(files)
        return stored

    def _note_unused_records(self, files: Mapping[str, BaselineFile]) -> None:
        state = self._state
        still_judging = {former for case_id, former in self._former_ids.items() if case_id not in self._written}
        unused = unused_records(files, state.settings.root, state.project.repository).keys() - still_judging
        if unused:
            state.notices.append(
                f"The model or test of {counted(len(unused), 'baseline')} is gone; see `ortperf baselines prune`."
            )

    def _write_reports(self, report: Report) -> None:
        if not (report.cases or self._has_typed_flags()):
            return  # a run of other tests must not replace the last gate's reports
        for kind, path in self._state.settings.reports.items():
            try:
                write_report(kind, report, path)
            except OrtperfError as error:
                self._faults.append(str(error))
        try:
            if markdown.has_a_job_summary():
                markdown.add_to_the_job_summary(markdown.render(report))
        except OSError as error:
            report.notices.append(f"The job summary couldn't be written: {error.strerror}.")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        _shorten_failures(terminalreporter, self._failed_tests)
        _hide_the_table_unless_asked_for(self._state.config)
        yield  # after pytest-benchmark's table
        if self._refusals:
            terminalreporter.write_line(inert(f"ERROR: {self._refusals[0]}"), red=True)
        if self._report is not None:
            self._print_summary(terminalreporter, self._report)

    def _print_summary(self, terminalreporter: Any, report: Report) -> None:
        terminalreporter.ensure_newline()
        terminalreporter.section("ortperf: incomplete" if report.incomplete else "ortperf")
        is_verbose = self._state.config.get_verbosity() > 0
        for text, colour in terminal.summary(report, is_verbose, self._messages_in_sight(terminalreporter)):
            markup = {colour: True} if colour else {}
            terminalreporter.write_line(text, **markup)

        if os.environ.get("GITHUB_ACTIONS") == "true":
            for line in markdown.annotations(report):
                terminalreporter.write_line(line)

        for fault in self._faults:
            terminalreporter.write_line(inert(f"ERROR: {fault}"), red=True)
        terminalreporter.write_line(inert(self._closing_line(report)), bold=True)

    def _messages_in_sight(self, terminalreporter: Any) -> set[str]:
        """The ids of the cases whose messages pytest has printed as failures, where they are still easy to find."""
        if not _failures_are_in_sight(terminalreporter):
            return set()
        return {sent.case.id for sent in self._received if sent.is_failed_by_the_gate}

    def _closing_line(self, report: Report) -> str:
        settings = self._state.settings
        line = figures.heading(report) + (f", against {report.base.ref}." if report.base else ".")
        if self._written:
            folder = os.path.relpath(settings.baselines, settings.working_folder)
            line += f" Updated {counted(len(self._written), 'baseline')} in {folder}{os.sep}."
        line += f" {figures.coverage(report.cases)}."
        advice = self._how_to_accept_all()
        return f"{line} {advice}" if advice else line

    def _how_to_accept_all(self) -> str | None:
        config = self._state.config
        remedies = [sent.remedy for sent in self._received if sent.remedy in (Remedy.UPDATE, Remedy.ACCEPT_THIS_RUN)]
        if len(remedies) < 2:  # one case's message has its command already
            return None
        if self._state.project.in_ci:
            command = execution.accept_report(config, self._state.settings)
            if command:
                return f"To accept all, with this job's report: {command}"
        if Remedy.ACCEPT_THIS_RUN in remedies:  # which an update on another machine can't do
            return None
        words = ["pytest", *arguments.joined(config.invocation_params.args), "--ort-update"]
        return f"To accept all: {shell_command(words)}"


# Corrections to what pytest's terminal reporter prints.


def _start_line_of_a_hub_model(reporter: Any, nodeid: str) -> None:
    """pytest takes an id for a path, and would print hf://owner as hf:/owner."""
    if "://" not in nodeid or "::" in nodeid or reporter.showlongtestinfo or not reporter.showfspath:
        return
    reporter.write_ensure_prefix(f"{nodeid} ")
    reporter.currentfspath = reporter.config.rootpath / nodeid


def _failures_are_in_sight(reporter: Any) -> bool:
    """Whether pytest prints the failures, with little captured output between them and our summary."""
    is_printed = reporter.config.option.tbstyle not in ("no", "line") and not reporter.no_summary
    return is_printed and _lines_of_captured_output(reporter) <= _BURYING_LINES


def _lines_of_captured_output(reporter: Any) -> int:
    """As many as a terminal needs for what pytest prints of it, from the first failure on."""
    reports = list(reporter.stats.get("failed", ()))
    if reporter.hasopt("P"):
        reports += reporter.stats.get("passed", ())

    wanted = reporter.config.option.showcapture
    if wanted == "no":
        return 0
    texts = [text for report in reports for title, text in report.sections if wanted == "all" or wanted in title]
    width = shutil.get_terminal_size().columns
    return sum(1 + len(line) // width for text in texts for line in text.splitlines())


def _shorten_failures(reporter: Any, verdicts: Mapping[str, str]) -> None:
    """In CI, pytest's list of failed tests would repeat each whole message. `verdicts` is by node id.

    This is for the summary alone. JUnit and other plugins have had the reports by then.
    """
    where = "above" if _failures_are_in_sight(reporter) else "below"
    for report in reporter.stats.get("failed", ()):
        crash = getattr(report.longrepr, "reprcrash", None)
        if crash and report.when == "call" and report.nodeid in verdicts:
            crash.message = f"{verdicts[report.nodeid]} (details {where})"


# Our cases in pytest-benchmark's table and files.
#
# It has no public way to take samples from outside, so its private session is used, here and nowhere else.


_ABOUT_THE_TABLE = tuple(
    f"--benchmark-{name}"
    for name in ("columns", "sort", "group-by", "name", "time-unit", "compare", "histogram", "verbose", "cprofile")
)


def _add_benchmark(config: pytest.Config, nodeid: str, sent: SentResult) -> str | None:
    """Returns a notice if pytest-benchmark's internals aren't as we know them."""
    session = getattr(config, "_benchmarksession", None)
    is_off = config.getoption("benchmark_disable", False) and not config.getoption("benchmark_enable", False)
    if session is None or is_off or not sent.samples_ns:
        return None

    options = {
        "disable_gc": sent.case.sessions is None,
        "timer": "perf_counter",
        "min_rounds": 1,
        "max_time": 0,
        "min_time": 0,
        "warmup": True,
    }
    try:
        from pytest_benchmark.stats import Metadata

        entry = Metadata(_as_a_benchmark_fixture(nodeid, sent), iterations=1, options=options)
        for sample in sent.samples_ns:
            entry.update(sample / 1e9)
        entry.as_dict()  # so that it fails here, and not in pytest-benchmark's summary
        session.benchmarks.append(entry)
    except (ImportError, AttributeError, TypeError) as error:
        return f"This version of pytest-benchmark can't list our cases ({error}). The gate is not affected."
    return None


def _as_a_benchmark_fixture(nodeid: str, sent: SentResult) -> SimpleNamespace:
    """The attributes that pytest-benchmark reads from its fixture."""
    case = sent.case
    parameters = {"model": case.model, "provider": case.provider, "threads": case.threads, **case.axes}
    ours = {key: to_json(getattr(case, key)) for key in ("id", "verdict", "method", "ratio", "provider", "runtime")}
    return SimpleNamespace(
        name=sent.name,
        fullname=nodeid,
        group=sent.group,
        param=sent.name.partition("[")[2].removesuffix("]"),
        params=parameters | sent.parameters,
        extra_info=ours | sent.extra_info,
        cprofile_stats=None,
        has_error=False,
        is_gated=True,
    )


def _hide_the_table_unless_asked_for(config: pytest.Config) -> None:
    """It is wide, and says less than our summary. It stays if it has a benchmark that isn't gated."""
    session = getattr(config, "_benchmarksession", None)
    if session is None or any(not hasattr(entry.fixture, "is_gated") for entry in session.benchmarks):
        return
    words = [*config.invocation_params.args, *config.getini("addopts"), *os.environ.get("PYTEST_ADDOPTS", "").split()]
    if not any(str(word).startswith(_ABOUT_THE_TABLE) for word in words):
        session.groups = []


def _remove_benchmark(config: pytest.Config, nodeid: str) -> None:
    listed = getattr(getattr(config, "_benchmarksession", None), "benchmarks", [])
    listed[:] = [entry for entry in listed if getattr(entry, "fullname", None) != nodeid]
