"""The controller's part: gathering results, writing baselines and reports, and the summary."""

import contextlib
import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ortperf.config.project import relative_name
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.text import counted, shell_command
from pytest_ortperf.plugin import arguments, benchmark_bridge
from pytest_ortperf.report import document as doc
from pytest_ortperf.report import github, markdown, terminal
from pytest_ortperf.report.writers import write_report

if TYPE_CHECKING:
    from pytest_ortperf.plugin.state import Run


class Ledger:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._cases: list[Json] = []
        self._to_write: dict[str, list[tuple[str, Json]]] = {}
        self._former_ids: dict[str, str] = {}
        self._refusals: list[str] = []
        self._faults: list[str] = []
        self._written: list[str] = []
        self._document: Json | None = None
        self._has_remote_workers = False
        self._has_acceptable = False

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        from pytest_ortperf.plugin.state import as_usage_error

        self._has_remote_workers |= arguments.is_remote(node)
        # A local worker can find the base for itself, and refuses only if one of its tests needs it.
        with as_usage_error() if arguments.is_remote(node) else contextlib.suppress(OrtperfError):
            node.workerinput["ortperf"] = self._run.workspace.to_send(arguments.is_remote(node))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {}).get("ortperf", {})
        self._run.notices += output.get("notices", [])
        self._refusals += [output["error"]] if "error" in output else []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Taken off the report, which pytest keeps until the end.
        if (sent := report.__dict__.pop("ortperf", None)) is None:
            return
        case = sent["case"]
        if getattr(self._run.config.option, "dist", None) == "each":
            case["worker"] = report.node.gateway.id
        self._cases.append(case)
        self._has_acceptable |= sent["acceptable"]
        if sent["former_id"]:
            self._former_ids[case["id"]] = sent["former_id"]
        if sent["write"]:
            self._to_write.setdefault(case["baseline"], []).append((case["id"], case["record"]))
        if notice := benchmark_bridge.add_case(self._run.config, report.nodeid, sent):
            self._run.notices.append(notice)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        settings = self._run.settings
        is_run = not self._run.config.option.collectonly and session.exitstatus != pytest.ExitCode.USAGE_ERROR
        if self._refusals:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif is_run and (self._cases or arguments.typed_flags(self._run.config)):
            self._write_baselines()
            self._document = self._make_document()
            for kind, path in settings.reports.items():
                try:
                    write_report(kind, self._document, path)
                except OrtperfError as error:
                    self._faults.append(str(error))
            self._write_job_summary(self._document)
        if self._faults and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _write_baselines(self) -> None:
        for name, results in self._to_write.items():
            workspace = self._run.workspace
            try:
                for _, record in results if self._has_remote_workers else ():
                    self._run.notices += workspace.archive.keep_recorded(record["recipe"]["model"])
                self._written += workspace.folder.accept(name, results)
            except (OrtperfError, OSError) as error:
                self._faults.append(f"Not recorded. {error}")

    def _make_document(self) -> Json:
        workspace, notices = self._run.workspace, self._run.notices
        ran = {case["id"] for case in self._cases if case["latency_ms"]}
        ran.update(self._former_ids.values())
        in_use = {former for case_id, former in self._former_ids.items() if case_id not in self._written}
        stored: set[str] = set()
        for source in {workspace.own, workspace.judged_by} if not self._run.settings.against else ():
            texts, faults = source.readable()
            notices += faults
            stored.update(*texts.values())
            if source is workspace.own and (unused := workspace.unused(texts).keys() - in_use):
                notices.append(
                    f"{counted(len(unused), 'baseline record')} outlived a model or test; "
                    "see `ortperf baselines prune`."
                )
        base = workspace.base._asdict() if workspace.base else None
        commit = workspace.archive.repository.commit("HEAD") if self._run.settings.reports else None
        return doc.make(self._cases, [*notices, *self._faults], sorted(stored - ran), commit, base)

    def _write_job_summary(self, document: Json) -> None:
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(markdown.render(document))
            except OSError as error:
                document["notices"].append(f"The job summary couldn't be written: {error.strerror}.")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield  # after pytest-benchmark's table
        if self._refusals:
            terminalreporter.write_line(f"ERROR: {self._refusals[0]}", red=True)
        if (document := self._document) is None:
            return
        terminalreporter.section("ortperf")
        for text, colour in terminal.summary(document, self._run.config.get_verbosity() > 0):
            terminalreporter.write_line(text, **({colour: True} if colour else {}))
        terminalreporter.write_line(self._closing_line(document), bold=True)
        for fault in self._faults:
            terminalreporter.write_line(f"ERROR: {fault}", red=True)
        if os.environ.get("GITHUB_ACTIONS") == "true":
            inside = relative_name(self._run.settings.root, Path(os.environ.get("GITHUB_WORKSPACE", "")))
            for line in github.annotations(document, f"{inside}/" if inside not in (None, ".") else ""):
                terminalreporter.write_line(line)

    def _closing_line(self, document: Json) -> str:
        run = self._run
        line = f"{doc.tally(self._cases)}" + (f", against {document['base']['ref']}." if document["base"] else ".")
        if self._written:
            folder = os.path.relpath(run.settings.baselines, run.settings.working_folder)
            line += f" Wrote {counted(len(self._written), 'record')} in {folder}{os.sep}."
        if self._has_acceptable:
            command = shell_command(["pytest", *arguments.joined(run.config.invocation_params.args)])
            line += f" To accept: {run.execution.how_to_accept(command)}"
        return line
