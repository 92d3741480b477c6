"""One case, from its id to its result: what the verdict means for this run, and what is to be recorded."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import Absent, OrtperfError, RunError
from pytest_ortperf.domain.metrics import TAILS
from pytest_ortperf.domain.results import CaseResult, Json
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.gate import recipes, wording
from pytest_ortperf.gate.explain import explain
from pytest_ortperf.gate.findings import Finding
from pytest_ortperf.gate.trial import Trial
from pytest_ortperf.gate.workspace import Standing, Workspace
from pytest_ortperf.measure import outputs
from pytest_ortperf.measure.alone import quantile, summarise
from pytest_ortperf.store import baselines, records

_SAMPLES_KEPT = 400
_QUANTILES = 41
_LATENCIES = ("median", "mean", *TAILS, "min")


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    owner: str
    """The model or test module whose baseline file holds this case."""
    case: Case
    inputs: Any = None
    keep_outputs: bool = False
    command: str | None = None
    """Runs this case alone."""
    how_to_accept: str = "--ort-update"


@dataclass(frozen=True)
class Outcome:
    result: CaseResult
    write: bool = False
    samples_ns: list[int] = field(default_factory=list)
    outputs: dict[str, Any] | None = None
    former_id: str | None = None
    """The id of the record that judged it, if that is another."""
    acceptable: bool = False
    """It failed, and an update would make it pass."""


def blank_result(job: Job) -> CaseResult:
    case = job.case
    return CaseResult(
        id=job.id,
        verdict="skipped",
        provider=case.provider.full_name,
        model=case.model.name if case.model else None,
        threads=case.threads,
        axes=dict(case.axes),
        command=job.command,
        baseline=baselines.file_name(job.owner),
    )


def not_measured(job: Job, error: OrtperfError) -> Outcome:
    skipped = isinstance(error, Absent)
    return Outcome(
        replace(
            blank_result(job),
            verdict="skipped" if skipped else "error",
            failed=not skipped,
            message=str(error),
        )
    )


@contextlib.contextmanager
def open_trial(workspace: Workspace, job: Job) -> Iterator[tuple[Trial, Standing]]:
    if job.case.model is None:
        raise OrtperfError(
            "This test has no model. Name one with @pytest.mark.ort_model(PATH), "
            "--ort-model PATH or ortperf(model=...)."
        )
    folder = None
    try:
        model = workspace.archive.today(job.case.model)
        standing = workspace.standing(job.owner, job.id, job.case, lambda: model.digest)
        folder = Path(tempfile.mkdtemp(dir=workspace.lab.scratch))
        yield Trial(workspace, job.case, model, standing.judged_by, folder), standing
    except (OSError, MemoryError) as error:
        raise OrtperfError(
            f"This machine failed us: {error or 'out of memory'}. Check its memory, and the space and "
            "permissions of its temporary folder (TMPDIR)."
        ) from None
    finally:
        workspace.archive.cache.release()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def runnable_feeds(trial: Trial, given: Any = None) -> list[dict[str, Any]]:
    """The case's feeds, tried once."""
    trial.feed(given)
    try:
        trial.try_once(trial.new)
    except RunError as error:
        trial.find_inputs_that_run(error)
    return trial.workload.feeds


def run_case(workspace: Workspace, job: Job) -> Outcome:
    try:
        workspace.admit(job.case, job.owner, job.id)
        with open_trial(workspace, job) as (trial, standing):
            finding = trial.run(job.inputs, job.keep_outputs)
            return _Conclusion(workspace, job, trial, standing, finding).outcome()
    except OrtperfError as error:
        return not_measured(job, error)


class _Conclusion:
    def __init__(self, workspace: Workspace, job: Job, trial: Trial, standing: Standing, finding: Finding) -> None:
        self._workspace, self._job, self._trial, self._standing, self._finding = (
            workspace,
            job,
            trial,
            standing,
            finding,
        )
        self._update = workspace.settings.update
        own = standing.own
        self._own_entry = None
        self._is_recorded = False
        if own and own["workload"]["inputs"] == trial.inputs_digest:
            own_recipe = recipes.recorded_recipe(own, trial.recipe, trial.machine_class, trial.case)
            self._is_recorded = not trial.recipe.changes_since(own_recipe)
            self._own_entry = records.machine_entry(own, trial.machine_class) if self._is_recorded else None

    def outcome(self) -> Outcome:
        trial, finding, verdict = self._trial, self._finding, self._finding.verdict
        accepted = self._is_accepted()
        failed = not accepted and (
            verdict in ("regressed", "incomparable", "over_budget")
            or (verdict == "inconclusive" and trial.case.rules.strict and not self._update)
            or (verdict == "new" and self._workspace.in_ci and not self._update)
        )
        record = self._unchanged_record()
        write = (
            not failed
            and record is None
            and not self._workspace.settings.against
            and (self._update or verdict == "new")
        )
        notes = [
            *filter(None, [trial.workload.describe(), self._standing.note]),
            *trial.notes,
            *finding.notes,
        ]
        if write or (self._update and not failed):
            notes += self._workspace.archive.keep(trial.model)
        elif record is None and "json" in self._workspace.settings.reports and not self._workspace.settings.against:
            self._workspace.archive.hold_for_accept(trial.model)
        if record is None and not self._workspace.settings.against:
            finding.reference = trial.rounds.complete(to_store=write)
        figures = summarise(finding.runs) | finding.figures | {"size_bytes": trial.model.size}
        figures = {
            name: int(value) if name.endswith(("_bytes", "calls", "pairs")) else rounded(value)
            for name, value in figures.items()
        }
        context = recipes.context_of(trial.new, trial.case, finding.runs[0].threads)
        if record is None and finding.reference:
            record = self._new_record(figures, context)
        drifted = recipes.differences(trial.entry["context"], context) if trial.entry else []
        if drifted:
            notes.append(f"Also changed since it was recorded, and not replayed: {'; '.join(drifted)}.")
        notes += [note for run in finding.runs for note in run.notes] + self._behind(failed or write)
        explanation = self._explanation(notes)
        samples = [time for run in finding.runs for time in run.times_ns]
        median = finding.comparisons.get("median")
        result = replace(
            blank_result(self._job),
            verdict=verdict,
            method=finding.method,
            accepted=accepted,
            failed=failed,
            ratio=rounded(median.ratio) if median else None,
            ratio_low=rounded(median.low) if median and median.low else None,
            ratio_high=rounded(median.high) if median and median.high else None,
            latency_ms={name: figures.get(f"{name}_ms") for name in _LATENCIES},
            message=self._message(failed, accepted, explanation, drifted),
            notes=list(dict.fromkeys(notes)),
            changes=trial.changes,
            thread_count=finding.runs[0].threads,
            runtime=trial.runtime.label,
            metrics={name: value for name, value in sorted(figures.items()) if name[:-3] not in _LATENCIES},
            comparisons={
                name: {
                    key: rounded(value) if isinstance(value, float) else value for key, value in asdict(item).items()
                }
                for name, item in finding.comparisons.items()
            },
            distribution_ms={
                name: _quantiles(times) for name, times in (finding.turn_times_ns or {"new": samples}).items()
            },
            explanation=explanation,
            record=record,
        )
        kept = outputs.read_outputs(trial.output_file.path)[0] if self._job.keep_outputs else None
        thinned = samples[:: (len(samples) - 1) // _SAMPLES_KEPT + 1]
        return Outcome(result, write, thinned, kept, self._standing.former_id, failed and self._would_an_update_pass())

    def _is_accepted(self) -> bool:
        finding, trial = self._finding, self._trial
        if self._update:
            return finding.verdict in ("regressed", "incomparable")
        # The branch has run --ort-update. That can't excuse an old model that merely wasn't found.
        by_branch = self._is_recorded and self._standing.own is not self._standing.judged_by
        by_branch = by_branch and bool(trial.changes or (self._own_entry and self._own_entry != trial.entry))
        return by_branch and (
            finding.verdict == "regressed" or (finding.verdict == "incomparable" and finding.different_work)
        )

    def _is_beyond_an_update(self) -> bool:
        return (
            self._finding.verdict == "incomparable"
            and bool(self._trial.obstacle)
            and not self._finding.different_work
            and self._standing.own is not self._standing.judged_by
            and bool(self._workspace.base)
        )

    def _would_an_update_pass(self) -> bool:
        return not (
            self._finding.verdict == "over_budget" or self._workspace.settings.against or self._is_beyond_an_update()
        )

    def _unchanged_record(self) -> Json | None:
        """The record as it stands, if this run has nothing to add to it."""
        finding, own, entry = self._finding, self._standing.own, self._own_entry
        if own is None or entry is None or entry.get("placement") != finding.placement:
            return None
        if own["recipe"]["model"] != own["recipe"]["model"] | self._trial.recipe.model:
            return None  # it has moved
        if finding.method == "stored" and finding.verdict != "ok":
            return None
        if (summarise(finding.runs).keys() & {"throughput_per_s"}) - entry["metrics"].keys():
            return None
        return own | {"machines": [entry], "recipe": own["recipe"] | {"runtimes": [entry["runtime"]]}}

    def _new_record(self, figures: dict[str, float], context: dict[str, str]) -> Json:
        """Only this machine's part. Others' are merged in when it is written."""
        trial, finding = self._trial, self._finding
        assert finding.reference is not None
        entry = {
            "class": trial.machine_class,
            "runtime": {key: value for key, value in trial.recipe.runtime.items() if key != "libraries"},
            "context": context,
            "metrics": {name: value for name, value in figures.items() if name not in ("pairs", "outputs_difference")},
            "reference": finding.reference,
            **({"placement": finding.placement} if finding.placement else {}),
        }
        if self._is_recorded and self._standing.own and "lineage" in self._standing.own:
            lineage = self._standing.own["lineage"]
        else:
            lineage = recipes.lineage(
                trial.recipe,
                trial.old_recipe,
                trial.record,
                finding.comparisons.get("median"),
                finding.method,
            )
        return {
            "recipe": {
                "model": trial.recipe.model,
                "options": trial.recipe.options,
                "runtimes": [trial.recipe.runtime],
            },
            "workload": trial.workload.record(trial.inputs_digest),
            "lineage": lineage,
            "machines": [entry],
        }

    def _behind(self, needless: bool) -> list[str]:
        trial = self._trial
        if needless or not trial.changes or not trial.record or self._is_recorded:
            return []
        risk = " A later slowdown could hide in this improvement." if self._finding.verdict == "improved" else ""
        return [f"The baseline is behind ({'; '.join(trial.changes)}).{risk} Move it on with --ort-update."]

    def _explanation(self, notes: list[str]) -> Json | None:
        trial, finding = self._trial, self._finding
        if not trial.case.rules.explain and not (finding.verdict == "regressed" and trial.old):
            return None
        ratio = finding.comparisons["median"].ratio if "median" in finding.comparisons else 1.0
        model_changed = any(change.startswith("model ") for change in trial.changes)
        try:
            key = f"{self._workspace.settings.root}/{self._job.id}"
            return explain(self._workspace.lab, key, trial.old, trial.new, ratio, model_changed)
        except (OrtperfError, OSError) as error:  # the verdict stands without it
            notes.append(f"Profiling failed: {error}")
            return None

    def _message(self, failed: bool, accepted: bool, explanation: Json | None, drifted: list[str]) -> str:
        finding, changes = self._finding, self._trial.changes
        headline = wording.headline(finding, explanation["cause"] if explanation else None)
        if finding.verdict == "new":
            headline = (
                "There is no baseline for this case, and CI records none."
                if failed
                else "Recorded: there was no baseline."
            )
        if finding.verdict == "regressed" and not changes and finding.method == "stored":
            changes = drifted or ["nothing that is recorded; look at the driver, the system or its libraries"]
        is_notable = failed or accepted or explanation is not None
        lines = [headline, *wording.details(changes, explanation, self._job.command if is_notable else None)]
        if accepted and not self._update:
            lines.append(
                "accepted: this branch updated its baseline; "
                f"the comparison is with {self._workspace.base and self._workspace.base.ref}"
            )
        elif failed and self._is_beyond_an_update():
            lines.append("accept:  no update excuses this; to judge by the branch's own baseline, pass --ort-base=none")
        elif failed and self._would_an_update_pass():
            lines.append(f"accept:  {self._job.how_to_accept}")
        return "\n".join(lines)


def _quantiles(times_ns: list[int]) -> list[float]:
    ordered = sorted(times_ns)
    return [float(f"{quantile(ordered, (step + 0.5) / _QUANTILES) / 1e6:.4g}") for step in range(_QUANTILES)]
