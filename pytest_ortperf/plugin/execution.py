"""Running one item's case, and sending its result to whoever keeps the ledger."""

import re
from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.settings import REPORTS
from pytest_ortperf.domain.errors import Absent, OrtperfError
from pytest_ortperf.domain.text import shell_command
from pytest_ortperf.plugin import arguments
from pytest_ortperf.plugin.collection import IDENTITY, ModelItem, is_gated
from pytest_ortperf.report.terminal import inert

if TYPE_CHECKING:
    from pytest_ortperf.gate.cases import Job, Outcome
    from pytest_ortperf.plugin.state import Run

OUTCOME = pytest.StashKey["Outcome"]()
_OWN_FAULT = pytest.StashKey[str]()
_PLAIN_KEYWORD = re.compile(r"[\w:+.\[\]/-]+", re.ASCII)


class Execution:
    def __init__(self, run: "Run") -> None:
        self._run = run

    def job(self, item: pytest.Item) -> "Job":
        from pytest_ortperf.gate.cases import Job

        identity = item.stash[IDENTITY]
        return Job(
            id=identity.id,
            owner=identity.owner,
            case=identity.case,
            command=self._command(item),
            how_to_accept=self.how_to_accept(self._command(item)),
        )

    def _command(self, item: pytest.Item) -> str:
        config, identity = self._run.config, item.stash[IDENTITY]
        flags = arguments.typed_flags(config, ("update", *REPORTS))
        label = f"[{identity.case.label}]"
        if isinstance(item, ModelItem) and identity.case.model:
            flags = [flag for flag in flags if not flag.startswith("--ort-model=")]
            words = [f"--ort-model={self._typed_path(identity.case.model)}", *flags]
            is_plain = _PLAIN_KEYWORD.fullmatch(label)
            return shell_command(
                ["pytest", *words, "-k", label if is_plain else " and ".join(_PLAIN_KEYWORD.findall(label))]
            )
        path = self._typed_path(ModelRef("", item.path))
        words = [f"{path}::{item.nodeid.partition('::')[2]}", *flags]
        takes_flag_models = any(flag.startswith("--ort-model=") for flag in flags)
        return shell_command(["pytest", *words, *(["-k", item.name.partition("[")[0]] if takes_flag_models else [])])

    def _typed_path(self, model: ModelRef) -> str:
        if model.path is None:
            return model.name + (f"@{model.hub.revision}" if model.hub and model.hub.revision else "")
        here = self._run.settings.working_folder
        return model.path.relative_to(here).as_posix() if model.path.is_relative_to(here) else str(model.path)

    def how_to_accept(self, command: str) -> str:
        if not self._run.workspace.in_ci:
            return f"{command} --ort-update"
        report = self._run.settings.reports.get("json")
        given = arguments.given_flags(self._run.config)
        places = [f"--{name}={given[name]}" for name in ("baselines", "store") if name in given]
        typed = self._typed_path(ModelRef("", report)) if report else "REPORT.json"
        accept = shell_command(["ortperf", "baselines", "accept", typed, *places])
        source = "with this job's report" if report else "with a report from --ort-json=REPORT.json"
        return f"{accept} ({source}), or {command} --ort-update; then commit the baseline"

    def gate(self, item: pytest.Item, **changes: Any) -> "Outcome":
        """Measure and judge the item's case, and end the test if it doesn't pass."""
        from pytest_ortperf.gate.cases import run_case

        try:
            outcome = run_case(self._run.workspace, replace(self.job(item), **changes))
        finally:
            self._run.show_progress("")
        return self.conclude(item, outcome)

    def conclude(self, item: pytest.Item, outcome: "Outcome") -> "Outcome":
        __tracebackhide__ = True
        item.stash[OUTCOME] = replace(outcome, outputs=None)
        if outcome.result.verdict == "skipped":
            pytest.skip(outcome.result.message)
        if outcome.result.failed:
            pytest.fail(inert(outcome.result.message), pytrace=False)
        return outcome

    def fail(self, item: pytest.Item, error: OrtperfError) -> "Outcome":
        from pytest_ortperf.gate.cases import not_measured

        return self.conclude(item, not_measured(self.job(item), error))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        self._run.open_terminal()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """Skip before fixtures are built for a case that can't run."""
        if IDENTITY in item.stash and not item.get_closest_marker("skip"):
            identity = item.stash[IDENTITY]
            try:
                self._run.workspace.admit(
                    identity.case,
                    identity.owner,
                    identity.id,
                )
            except Absent as absence:
                item.add_marker(pytest.mark.skip(reason=str(absence)))
            except OrtperfError:
                pass  # raised again by the test itself, so that it fails and doesn't error
            finally:
                self._run.show_progress("")
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        if is_gated(item) and OUTCOME not in item.stash:
            self.fail(item, OrtperfError("The test never called ortperf(), so nothing was measured. Call it once."))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if is_gated(item):
            outcome = item.stash.get(OUTCOME, None)
            is_ours = outcome is not None and outcome.result.failed and call.when == "call"
            if not report.passed and not is_ours and _OWN_FAULT not in item.stash:
                reason = report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else None
                cause = call.excinfo.exconly().splitlines()[0] if call.excinfo else "it was expected to fail"
                item.stash[_OWN_FAULT] = f"skipped:{reason or cause}" if report.skipped else f"failed:{cause[:300]}"
            if call.when == "teardown":
                self._attach(item, report)
        return report

    def _attach(self, item: pytest.Item, report: Any) -> None:
        from pytest_ortperf.gate.cases import not_measured

        how, _, cause = item.stash.get(_OWN_FAULT, ":").partition(":")
        outcome = item.stash.get(OUTCOME, None)
        if outcome is None:
            if not how:
                return  # --setup-only
            outcome = not_measured(
                self.job(item),
                Absent(cause) if how == "skipped" else OrtperfError(f"The test failed: {cause}"),
            )
        elif how and outcome.result.record:
            # A record is written, now or by `ortperf baselines accept`, only if its whole test passed.
            message = f"The test itself {how} ({cause}), so nothing is recorded."
            if outcome.result.verdict != "new":
                message += f"\n{outcome.result.message}"
            result = replace(outcome.result, failed=how == "failed", accepted=False, record=None, message=message)
            outcome = replace(outcome, write=False, acceptable=False, result=result)
        result = outcome.result
        properties = {
            "id": result.id,
            "verdict": result.verdict,
            "method": result.method,
            "accepted": str(result.accepted).lower(),
        }
        figures = {"ratio": result.ratio, "ratio_low": result.ratio_low, "ratio_high": result.ratio_high}
        figures |= {f"{name}_ms": value for name, value in (result.latency_ms or {}).items()}
        listed = {**properties, "provider": result.provider, **figures}
        report.user_properties += [(f"ortperf_{name}", value) for name, value in listed.items() if value is not None]
        marker = item.get_closest_marker("benchmark")
        report.ortperf = {
            "case": result.to_json(),
            "write": outcome.write,
            "acceptable": outcome.acceptable,
            "former_id": outcome.former_id,
            "samples_ns": outcome.samples_ns,
            "name": item.name,
            "group": marker.kwargs.get("group") if marker else None,
        }
        if OUTCOME in item.stash:
            del item.stash[OUTCOME]

    def pytest_sessionfinish(self) -> None:
        if self._run.is_worker:
            self._run.config.workeroutput.setdefault("ortperf", {})["notices"] = self._run.notices  # type: ignore[attr-defined]
