"""Measuring one case: both sides are made ready, a method is chosen, and every check is applied."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.errors import (
    DifferentWork,
    OrtperfError,
    RunError,
    Unobtainable,
    UsageError,
    WorkerError,
)
from pytest_ortperf.domain.results import Comparison, Json, Verdict
from pytest_ortperf.environments import advice, machine
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.gate import budgets, recipes, rule, stored
from pytest_ortperf.gate.findings import Finding
from pytest_ortperf.gate.recipes import Recipe
from pytest_ortperf.gate.replay import replay
from pytest_ortperf.gate.rounds import Rounds
from pytest_ortperf.gate.workspace import Workspace
from pytest_ortperf.measure import outputs
from pytest_ortperf.measure.sides import OutputFile, Side
from pytest_ortperf.measure.subjects import Subject, gpu_for, lease, thread_count
from pytest_ortperf.store import records
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.targets.model.inputs import feeding, workloads
from pytest_ortperf.targets.model.inputs.workloads import Workload
from pytest_ortperf.targets.model.operators import placement

_OUTPUTS_COMPARED_UNASKED = 8 << 20
_NOTHING_COMPARED = "Nothing was compared"


@dataclass(frozen=True)
class OldSide:
    model: ModelFiles
    graph: Graph
    runtime: Runtime
    options: dict[str, str]


class Trial:
    def __init__(self, workspace: Workspace, case: Case, model: ModelFiles, record: Json | None, folder: Path) -> None:
        self._workspace, self._lab, self._folder = workspace, workspace.lab, folder
        self.case, self.model, self.record = case, model, record
        self.runtime = self._lab.builds.get(case.runtime)
        self.graph = feeding.graph_for(self._lab, workspace.archive.reader, model, self.runtime, case)
        self._gpu = gpu_for(self._lab, case.provider, case.options, case.env)
        self.machine_class = machine.machine_class(self._gpu.name if self._gpu else None)
        self.recipe = Recipe(
            workspace.archive.describe(model), recipes.fixed_options(case), self.runtime.record(case.provider)
        )
        self.old_recipe = recipes.recorded_recipe(record, self.recipe, self.machine_class, case) if record else None
        self.changes = self.recipe.changes_since(self.old_recipe) if self.old_recipe else []
        self.entry = records.machine_entry(record, self.machine_class) if record else None
        self.notes = advice.ineffective_settings(case, self.runtime)
        self.old: Subject | None = None
        self.obstacle: Unobtainable | None = None

    def feed(self, given: Any, old: Graph | None = None) -> None:
        """Make the workload, and with it the new side."""
        stored_workload = self.record["workload"] if self.record else None
        root = self._workspace.settings.root
        request, notes = feeding.request_for(self.case, self.graph, self.model, given, stored_workload, root)
        self.notes += notes
        self._use(workloads.build(self.graph, request, old))

    def _use(self, workload: Workload) -> None:
        self.workload = workload
        self.inputs_digest = workload.save(self._folder / "new-feeds")
        self.new = Subject(
            runtime=self.runtime,
            model=self.model.path,
            feeds=self._folder / "new-feeds",
            feed_count=len(workload.feeds),
            provider=self.case.provider,
            threads=thread_count(self.case.threads),
            options=self.case.options,
            env=self.case.env,
            seed=self.case.rules.seed,
            timeout_s=self.case.rules.timeout,
            digests=self.model.digest + self.inputs_digest,
            gpu=self._gpu,
        )

    def run(self, given: Any = None, keep_outputs: bool = False, old: OldSide | None = None) -> Finding:
        """`old` is what to compare with, in place of what the baseline or the settings name."""
        rules = self.case.rules
        self._old_side = old
        self._outputs_limit = None if keep_outputs or "outputs" in rules.watched else _OUTPUTS_COMPARED_UNASKED
        if self._workspace.settings.against or (
            self.record and rules.method != "stored" and (self.changes or rules.method == "replay")
        ):
            try:
                self._old_side = self._obtain_old_side()
            except Unobtainable as obstacle:
                self.obstacle = obstacle
        self.feed(given, self._old_side.graph if self._old_side else None)
        try:
            finding = self._measure()
        except RunError as error:
            self.find_inputs_that_run(error)
            finding = self._measure()
        self._check_limits(finding)
        if self.model.has_changed() or (self._old_side and self._old_side.model.has_changed()):
            raise OrtperfError("The model changed while it was being measured. Run again once it is written.")
        return finding

    def find_inputs_that_run(self, error: RunError) -> None:
        if self.record:  # a model that no longer runs on its recorded workload is broken
            raise RunError(f"{error}\n{workloads.advice(self.graph, self.workload)}")

        def runs(workload: Workload) -> None:
            self._use(workload)
            self.try_once(self.new)

        self._lab.progress("trying other inputs")
        feeding.guess_again(self.graph, self.workload, error, runs)

    def try_once(self, subject: Subject, output_file: OutputFile | None = None) -> None:
        with lease(self._lab, subject) as cores, Side(self._lab, subject, cores) as side:
            side.load()
            side.first_calls(output_file)

    def _obtain_old_side(self) -> OldSide:
        workspace, case = self._workspace, self.case
        runtime, options = self.runtime, dict(case.options)
        if workspace.against_model:
            model = workspace.archive.today(workspace.against_model)
        elif workspace.against_commit:
            if not (path := relative_name(self.model.path, workspace.settings.root)):
                raise Unobtainable("the model is outside the project, so git has no other version of it")
            model = workspace.archive.at_commit(workspace.against_commit, path)
        else:
            assert self.old_recipe is not None
            model = self.model
            if self.old_recipe.model["digest"] != model.digest:
                commits = [workspace.base.commit] if workspace.base else []
                model = workspace.archive.find(self.old_recipe.model, commits, model.hub.repo if model.hub else None)
            runtime = self._lab.builds.recorded(self.old_recipe.runtime, self.runtime)
            options = recipes.replay_options(case, self.old_recipe)
            if runtime.python != self.runtime.python:
                self.notes.append(f"The old side ran on {runtime.label}, as recorded, in an environment of its own.")
        if workspace.settings.against and model.digest == self.model.digest:
            self.notes.append("Both sides are the same file, byte for byte.")
        elif workspace.settings.against:
            self.changes = [f"model {model.digest[:6]} -> {self.model.digest[:6]}"]
        try:
            return OldSide(
                model,
                feeding.graph_for(self._lab, workspace.archive.reader, model, runtime, case),
                runtime,
                options,
            )
        except UsageError as error:
            raise Unobtainable(str(error)) from None

    def _measure(self) -> Finding:
        self.output_file = OutputFile(self._folder / "new-outputs", self._outputs_limit)
        self.rounds = Rounds(self._lab, self.new, self.case.rules, self.model.size, self.output_file)
        look = placement.look(self._lab, self.new) if self.case.provider != CPU else None
        finding, old_placement = None, self.entry.get("placement") if self.entry else None
        if self._old_side:
            try:
                self.old = self._old_subject(self._old_side)
                old_placement = placement.look(self._lab, self.old)[0] if look else None
                finding = self._replay(self.old)
            except DifferentWork as obstacle:
                self.obstacle = obstacle
            except WorkerError as error:
                if error.subject is not self.old:
                    raise
                self.old, self.obstacle = None, Unobtainable(f"the old side doesn't run here ({error})")
        finding = finding or self._without_replay()
        if look:
            finding.placement, finding.figures["build_ms"] = look
            moved = old_placement and placement.lost_to_cpu(old_placement, finding.placement)
            if moved and self.case.rules.placement:
                _worsen(finding, "regressed", moved)
            elif moved:
                finding.notes.append(moved)
        return finding

    def _old_subject(self, old: OldSide) -> Subject:
        feeds, digest = self.new.feeds, self.inputs_digest
        if old.model.digest != self.model.digest:
            feeds = self._folder / "old-feeds"
            digest = workloads.for_old_model(self.workload, self.graph, old.graph).save(feeds)
        return replace(
            self.new,
            runtime=old.runtime,
            model=old.model.path,
            feeds=feeds,
            options=old.options,
            digests=old.model.digest + digest,
        )

    def _replay(self, old: Subject) -> Finding:
        files = {
            self.new: self.output_file,
            old: OutputFile(self._folder / "old-outputs", self._outputs_limit),
        }
        finding = replay(self._lab, old, self.new, self.case.rules, files)
        if finding.verdict == "regressed" and self.new.engine_folders:
            # TensorRT picks its kernels by timing them, so one build can be unlucky.
            shutil.rmtree(self.new.engine_folders[0], ignore_errors=True)
            placement.look(self._lab, self.new)
            finding = replay(self._lab, old, self.new, self.case.rules, files)
            finding.notes.append(
                "It looked slower, so its TensorRT engine was built again; these are the second build's figures."
            )
        self.rounds.runs = finding.runs
        return finding

    def _without_replay(self) -> Finding:
        method, obstacle = self.case.rules.method, self.obstacle
        has_times = bool(self.record and self.entry and self.record["workload"]["inputs"] == self.inputs_digest)
        why_no_times = (
            "the inputs differ from the recorded ones" if self.entry else "none are stored for this kind of machine"
        )
        if (
            self.entry
            and has_times
            and not (obstacle and (self._workspace.in_ci or method == "replay" or isinstance(obstacle, DifferentWork)))
        ):
            finding = stored.compare(self.rounds, self.entry)
            if obstacle:
                finding.notes.append(f"Judged by stored times, which are coarser, since {obstacle}.")
            elif finding.verdict == "improved" and not self.changes and not self._workspace.settings.update:
                finding.notes.append(
                    "Nothing recorded has changed: either the system is faster, or the times were recorded while the "
                    "machine was busy. A later slowdown could hide in the gap; --ort-update records them again."
                )
            return finding
        self.rounds.add()
        finding = Finding("incomparable", "none", self.rounds.runs, different_work=isinstance(obstacle, DifferentWork))
        if obstacle:
            finding.reasons = [f"{_NOTHING_COMPARED}: {obstacle}. {self._remedy(obstacle, has_times)}"]
        elif not self.record:
            finding.verdict = "new"
        elif method == "stored":
            finding.reasons = [
                f"{_NOTHING_COMPARED}: stored times were asked for, and {why_no_times}. Record some with --ort-update."
            ]
        else:
            finding.verdict = "unchanged"
            finding.reasons = [
                f"{_NOTHING_COMPARED}: the model, runtime and options are as recorded; as for times, {why_no_times}."
            ]
            if self.entry:
                finding.notes.append(f"{_NOTHING_COMPARED}: {why_no_times}. Record the new ones with --ort-update.")
        return finding

    def _remedy(self, obstacle: Unobtainable, has_times: bool) -> str:
        if self._workspace.settings.against:
            return "Give --ort-against a model that does the same work."
        if isinstance(obstacle, DifferentWork):
            return "If that is intended, start afresh with --ort-update."
        if str(obstacle).startswith("the old model"):
            remedy = "Keep old models in git or in an --ort-store"
        else:
            remedy = "Make the old runtime available (`ortperf runtimes sync` with a network)"
        return remedy + (
            "; or use the coarser --ort-method=stored." if has_times else "; or start afresh with --ort-update."
        )

    def _check_limits(self, finding: Finding) -> None:
        rules = self.case.rules
        old_model = self._old_side.model.size if self._old_side else self.old_recipe and self.old_recipe.model["size"]
        if old_model and finding.method != "none":
            ratio, limit = self.model.size / old_model, rules.tolerances.get("size")
            verdict: Verdict | None = None if limit is None else "regressed" if ratio > 1 + limit else "ok"
            finding.comparisons["size"] = Comparison(ratio, ratio, ratio, limit, verdict)
            finding.verdict = rule.worst([finding.verdict, verdict or finding.verdict])
        self._check_outputs(finding)
        if finding.method != "none" and (self.changes or finding.method == "replay"):
            compared = {*finding.comparisons, "mean", *(["outputs"] if finding.method == "replay" else [])}
            if missed := sorted(rules.tolerances.keys() - compared):
                _worsen(
                    finding,
                    "incomparable",
                    f"{', '.join(missed)} is gated, and couldn't be compared by the method {finding.method}.",
                )
        for sentence in budgets.overruns(self.rounds, self.model.size) if rules.budget else []:
            _worsen(finding, "over_budget", f"Over budget: {sentence}")

    def _check_outputs(self, finding: Finding) -> None:
        rules = self.case.rules
        limit = min(
            (limits["outputs"] for limits in (rules.tolerance, rules.budget) if "outputs" in limits),
            default=None,
        )
        if self.output_file.not_finite:
            finding.notes.append(
                f"Outputs are not finite (NaN or infinity): {', '.join(self.output_file.not_finite[:5])}. "
                "Such values can change the timing; real ones go in --ort-inputs."
            )
        references: list[tuple[Path, str, Verdict]] = []
        if finding.method == "replay":
            references.append((self._folder / "old-outputs", "the old side's", "regressed"))
        if limit is not None and self.case.provider != CPU:
            on_cpu = replace(self.new, provider=CPU, gpu=None, options={**self.new.options, "io_binding": "false"})
            self.try_once(on_cpu, OutputFile(self._folder / "cpu-outputs"))
            references.append((self._folder / "cpu-outputs", "the CPU's", "over_budget"))
        for path, whose, verdict in references:
            if path.exists() and self.output_file.path.exists():
                name, amount = outputs.largest_difference(
                    outputs.read_outputs(path), outputs.read_outputs(self.output_file.path)
                )
                finding.figures["outputs_difference"] = max(
                    min(amount, 1e9), finding.figures.get("outputs_difference", 0)
                )
                if limit is not None and amount > limit:
                    _worsen(finding, verdict, outputs.describe(name, amount, whose, limit))


def _worsen(finding: Finding, verdict: Verdict, reason: str) -> None:
    if rule.worst([finding.verdict, verdict]) == verdict:
        finding.verdict = verdict
        finding.reasons.insert(0, reason)
    else:
        finding.reasons.append(reason)
