"""One case from start to end: plan, gather, judge, decide, and then explain and record."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_ortperf.config.providers import Provider
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain import notes
from pytest_ortperf.domain.changes import differences
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import CacheRemoved, CheckoutCompleted, OrtperfError, RunError, Unobtainable
from pytest_ortperf.domain.evidence import Evidence
from pytest_ortperf.domain.explanations import Explanation
from pytest_ortperf.domain.metrics import Figures, Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import Record
from pytest_ortperf.domain.traces import SessionTrace
from pytest_ortperf.domain.verdicts import Judgement, Method, Outcome, Plan, Policy, Verdict
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate import record as records
from pytest_ortperf.gate.explain import explain
from pytest_ortperf.gate.gather import Gathering
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.opening import open_code, open_model
from pytest_ortperf.gate.plan import Circumstances, is_recorded, is_updated_on_the_branch, make_plan
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.unchanged import definition_of
from pytest_ortperf.judge.answers import judge
from pytest_ortperf.judge.policy import decide
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.outputs import read_outputs
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.store.lookup import Baseline
from pytest_ortperf.system.files import check_space
from pytest_ortperf.targets.target import Comparable, Target


@dataclass(frozen=True)
class Comparison:
    """A case that has been measured and judged."""

    plan: Plan
    old_sides: Mapping[Against, Subject]
    gathering: Gathering
    judgement: Judgement
    seconds: float
    may_use_stored_times: bool
    """False if the case is always replayed."""


@dataclass(kw_only=True)
class Conclusion:
    """All that is known of a case at its end."""

    plan: Plan
    evidence: Evidence
    judgement: Judgement
    policy: Policy
    outcome: Outcome
    figures: Figures
    runtime: str
    provider: Provider
    sessions: Sequence[SessionTrace] | None
    record: Record | None
    """This machine's part of what accepting the run would write."""
    write: bool
    explanation: Explanation | None = None
    notes: list[Note] = field(default_factory=list)
    former_id: str | None = None
    outputs: dict[str, Any] | None = None

    @property
    def is_updating(self) -> bool:
        """Such a run isn't advised to update its baseline."""
        return self.policy.update or self.outcome.write


def run_case(project: Project, job: Job) -> Conclusion:
    """The case has been admitted. Raises OrtperfError if it can't be measured."""
    try:
        return _run_once(project, job)
    except CacheRemoved:  # git or the store may still have what the cache had
        return _run_once(project, job)


def _run_once(project: Project, job: Job) -> Conclusion:
    settings = project.settings
    rules = replace(job.case.rules, method=Method.REPLAY) if settings.against else job.case.rules
    opened: AbstractContextManager[tuple[Target, Baseline, Path]] = (
        open_code(project, job, job.test) if job.test else open_model(project, job)
    )
    with opened as (target, baseline, folder):
        run = Circumstances(baseline, project.in_ci, job.cases_in_run)
        found = compare(project.machine, target, rules, folder, run, job.keep_outputs)
        policy = Policy(
            update=settings.update,
            strict=rules.strict,
            report_only=settings.report_only,
            in_ci=project.in_ci,
            uses_baselines=not settings.against,
            judged_by_base=baseline.is_from_base,
            branch_updated=is_updated_on_the_branch(target, baseline),
        )
        outcome = decide(found.plan, found.judgement, policy)
        definition = definition_of(project, job, target.recipe.code)
        conclusion = _conclude(target, baseline, found, policy, outcome, definition, settings)
        if outcome.write:
            conclusion.notes += target.keep()
        elif conclusion.record and "json" in settings.reports:
            target.keep_for_a_report()
        if replays := conclusion.evidence.replays.values():
            conclusion.notes += target.gaps({label for replay in replays for label in replay.parts})
        if rules.explain or (found.judgement.verdict is Verdict.REGRESSED and found.old_sides):
            try:
                key = f"{settings.root}/{job.id}"
                conclusion.explanation = explain(
                    target, key, found.plan, found.judgement, found.old_sides, found.seconds
                )
            except (OrtperfError, OSError) as error:  # the verdict stands without it
                conclusion.notes.append(notes.ProfilingFailed(error))
        if job.keep_outputs:
            conclusion.outputs = read_outputs(found.gathering.outputs.path)[0]
        return conclusion


def compare(
    machine: Machine,
    target: Comparable,
    rules: Rules,
    folder: Path,
    run: Circumstances = Circumstances(),  # noqa: B008 (it is immutable)
    keep_outputs: bool = False,
) -> Comparison:
    """Plan, gather and judge. When a side turns out not to run, the case is planned again."""
    obstacle: Unobtainable | None = None
    has_guessed_again, began = False, machine.now()
    while True:
        plan, old_sides = make_plan(target, rules, run, obstacle)
        for found in filter(None, [plan.obstacle, *plan.not_run.values()]):
            check_space(str(found), folder)
        gathering = Gathering(machine, plan, target.subject, Needs.of(rules), folder, keep_outputs)
        try:
            evidence = _gather(gathering, target, old_sides)
        except CheckoutCompleted:
            continue
        except Unobtainable as error:
            obstacle = error
        except RunError as error:
            if has_guessed_again:
                raise
            target.find_inputs_that_run(error)
            has_guessed_again = True
        else:
            judgement, seconds = judge(plan, evidence), machine.now() - began
            return Comparison(plan, old_sides, gathering, judgement, seconds, rules.method is not Method.REPLAY)


def _gather(gathering: Gathering, target: Comparable, old_sides: Mapping[Against, Subject]) -> Evidence:
    """A side whose files were changed or removed meanwhile shows nothing, whether it ran or failed."""
    try:
        evidence = gathering.gather(old_sides, target.runs)
    except (OrtperfError, OSError):
        if not all(os.path.exists(side.runtime.python) for side in (target.subject, *old_sides.values())):
            raise CacheRemoved from None
        target.check_unmodified()
        raise
    target.check_unmodified()
    return evidence


def _conclude(
    target: Target,
    baseline: Baseline,
    found: Comparison,
    policy: Policy,
    outcome: Outcome,
    definition: str,
    settings: Settings,
) -> Conclusion:
    plan, evidence, judgement = found.plan, found.gathering.evidence, found.judgement
    today, machine_class = target.recipe, target.machine_class
    own = baseline.own if is_recorded(target, baseline) else None
    context = records.context_of(target.subject, evidence.runs[0].threads, settings.root)
    record, write = None, False
    if (
        own
        and own.definition == definition
        and records.entry_that_applies(own, machine_class, today)
        and records.needs_no_change(own, today, machine_class, plan, evidence, judgement)
    ):
        record = records.part_for(machine_class, own)
    elif policy.uses_baselines:
        write = outcome.write
        may_be_stored = write or "json" in settings.reports
        references = (
            found.gathering.references_for_a_record(write and found.may_use_stored_times) if may_be_stored else None
        )
        if own and not records.exceeds_the_update(judgement):
            lineage = own.lineage
        else:
            lineage = records.next_lineage(today, baseline.record, plan, judgement)
        figures = records.figures_of(plan, evidence)
        record = records.new_record(today, machine_class, context, figures, evidence, references, lineage, definition)

    remarks = [*target.notes, *filter(None, [baseline.note]), *evidence.notes, *judgement.notes]
    if outcome.write:  # which is what these would advise
        remarks = [
            note for note in remarks if not isinstance(note, notes.FasterThanStored | notes.StoredForOtherValues)
        ]
    if write and found.may_use_stored_times and (taken := evidence.taken_by_others(Metric.MIN)):
        remarks.append(notes.RecordedWhileBusy(taken))
    remarks += [note for run in evidence.runs for note in run.notes]
    if plan.stored and not (plan.stored.reference or plan.changes or outcome.write):
        remarks.append(notes.TimesOutdated())
    if plan.stored and (drift := list(differences(records.stored_context(plan.stored), context))):
        remarks.append(notes.ContextChanged(drift))
    if baseline.record and plan.changes and not (own or outcome.would_fail or outcome.write):
        remarks.append(notes.BaselineBehind(plan.changes, improved=judgement.verdict is Verdict.IMPROVED))
    known_wheels = {runtime.distribution for runtime in baseline.record.recipe.runtimes} if baseline.record else None
    if known_wheels and today.runtime.distribution not in known_wheels and not (plan.changes or outcome.write):
        remarks.append(notes.WheelNotRecorded(today.runtime))
    return Conclusion(
        plan=plan,
        evidence=evidence,
        judgement=judgement,
        policy=policy,
        outcome=outcome,
        figures=records.figures_of(plan, evidence),
        runtime=target.subject.runtime.label,
        provider=target.subject.provider,
        sessions=target.sessions,
        record=record,
        write=write,
        notes=remarks,
        former_id=baseline.former_id,
    )
