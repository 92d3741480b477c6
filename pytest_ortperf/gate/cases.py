"""One case from start to end.

Once it is opened, a case goes through five steps:

1. plan: what has changed, how the two versions will be compared, and a check for every limit.
2. gather: measure until every check is settled.
3. judge: an answer for every check, and from those the verdict.
4. decide: what that verdict means for this run. The case may fail, be accepted, or be written to its baseline.
5. record and explain. Neither changes the verdict.

`run_case` does them all. `compare` does the first three, which is what bisect needs.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_ortperf.config.providers import Provider
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.causes import Explanation, SessionTrace
from pytest_ortperf.domain.changes import describe_changes, describe_difference, differences
from pytest_ortperf.domain.checks import Against, NoOldSide, State
from pytest_ortperf.domain.errors import BuildFailed, CacheRemoved, OrtperfError, RunError, Unobtainable, WorkerError
from pytest_ortperf.domain.evidence import Evidence, Screened
from pytest_ortperf.domain.metrics import Figures, Metric
from pytest_ortperf.domain.notes import Note, NoteKind
from pytest_ortperf.domain.records import Record
from pytest_ortperf.domain.results import CommitShare
from pytest_ortperf.domain.verdicts import Judgement, Method, Outcome, Plan, Policy, Verdict
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.commits import commits_behind
from pytest_ortperf.gate.explain import explain
from pytest_ortperf.gate.gather import Gathering, Judged
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.opening import Opened, open_model, temporary_folder
from pytest_ortperf.gate.plan import Circumstances, is_recorded, make_plan, rules_of
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.record import Recording, context_of, figures_of, stored_context
from pytest_ortperf.gate.unchanged import is_left_out
from pytest_ortperf.judge.answers import judge
from pytest_ortperf.judge.policy import decide
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.outputs import read_outputs
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.system.files import check_space
from pytest_ortperf.targets.target import Comparable

if TYPE_CHECKING:
    from pytest_ortperf.gate.suite import Suite

# Exporters write the paths of their sources into a model, so its size depends a little on the machine. This is a guess.
_EXPORTS_DIFFER_BY = 0.1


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
    commits: Sequence[CommitShare] = ()
    notes: list[Note] = field(default_factory=list)
    context_changes: Sequence[str] = ()
    """What differs, in words, among the things around stored times that are never replayed."""
    former_id: str | None = None
    build: str | None = None
    """The command that makes the case's model, if git doesn't hold that."""
    outputs: dict[str, Any] | None = None

    @property
    def is_updating(self) -> bool:
        """Such a run isn't advised to update its baseline."""
        return self.policy.update or self.outcome.write


def run_case(project: Project, job: Job, suite: "Callable[[], Suite]") -> Conclusion | None:
    """The case has been admitted. None if --ort-changed leaves it out. Raises OrtperfError if it can't be measured."""
    try:
        return _run_once(project, job, suite)
    except CacheRemoved:  # git or the store may still have what the cache had
        return _run_once(project, job, suite)


def _run_once(project: Project, job: Job, suite: "Callable[[], Suite]") -> Conclusion | None:
    with temporary_folder(project) as folder:
        if job.test:
            opened, screened = suite().open(job)
        else:
            _, opened = open_model(project, job, folder)
            screened = Screened()
        if is_left_out(project, opened):
            return None

        target = opened.target
        rules = rules_of(project, opened)
        circumstances = Circumstances.of(project, opened)
        earlier = screened._replace(runs=[*target.runs, *screened.runs])
        judged = compare(project.machine, target, rules, folder, circumstances, earlier, job.keep_outputs)

        if circumstances.branch_updated and not _is_covered_by_the_update(project, opened, judged, folder):
            circumstances = circumstances._replace(branch_updated=False)
        policy = _policy(project, opened, judged.judgement, circumstances)
        conclusion = _conclude(project, opened, judged, policy)

        _keep_for_later_replays(project, opened, conclusion)
        if rules.explain or _has_a_regression_to_explain(judged):
            try:
                _explain(project, opened, judged, conclusion)
            except (OrtperfError, OSError) as error:  # the verdict stands without it
                conclusion.notes.append(Note(f"Profiling failed: {error}"))
        if job.keep_outputs:
            conclusion.outputs = read_outputs(judged.gathering.outputs.path)[0]
        return conclusion


def _keep_for_later_replays(project: Project, opened: Opened, conclusion: Conclusion) -> None:
    # An update saves a model even if its record stays as it is, since the cache or the store may lack it.
    is_a_model_to_save = conclusion.outcome.write and not opened.job.case.is_code
    if conclusion.write or is_a_model_to_save:
        conclusion.notes += opened.target.keep()
    elif conclusion.record and "json" in project.settings.reports:
        opened.target.keep_for_a_report()


def _has_a_regression_to_explain(judged: Judged) -> bool:
    return judged.judgement.verdict is Verdict.REGRESSED and bool(judged.old_sides)


def _is_covered_by_the_update(project: Project, opened: Opened, judged: Judged, folder: Path) -> bool:
    """Whether the branch's update still excuses what failed, or what couldn't be compared.

    It does for the very version that it recorded. A later version is replayed against that one, since the update may
    have accepted all that main had lost since an old baseline, which is far more than the branch's own slowdown.

    Code that couldn't be compared must be as recorded. A model that is built can't be, since no two exports are alike.
    """
    job = opened.job
    branchs_record = opened.baseline.own
    assert branchs_record is not None
    is_excused = any(answer.state is State.FAILED and answer.is_accepted for answer in judged.judgement.answers)
    lacks_an_old_side = _lacks_an_old_side(judged.judgement)
    if not (is_excused or lacks_an_old_side) or is_recorded(project, opened):
        return True
    if lacks_an_old_side and not (opened.is_built and _has_the_size_of(opened, branchs_record)):
        return False

    since_the_update = opened.target.compared_with(project.recorded(job.owner, job.id, branchs_record))
    rules = replace(rules_of(project, opened), budget={})
    circumstances = Circumstances(cases_in_run=job.cases_in_run)
    earlier = Screened(runs=judged.gathering.evidence.runs[:1])
    again = compare(project.machine, since_the_update, rules, folder, circumstances, earlier)
    obstacle = again.plan.obstacle
    if lacks_an_old_side and isinstance(obstacle, BuildFailed) and obstacle.is_lasting:
        return True  # no version of this model can be built again, and the update has accepted that
    return again.judgement.verdict not in (Verdict.REGRESSED, Verdict.INCOMPARABLE)


def _has_the_size_of(opened: Opened, record: Record) -> bool:
    """An amended commit builds today's model as the accepted one, so a replay alone wouldn't see the difference."""
    today = opened.target.recipe.model
    accepted = record.recipe.model
    assert today and accepted
    return math.isclose(today.size, accepted.size, rel_tol=_EXPORTS_DIFFER_BY)


def _lacks_an_old_side(judgement: Judgement) -> bool:
    return any(isinstance(answer.reason, NoOldSide) for answer in judgement.answers)


def _policy(project: Project, opened: Opened, judgement: Judgement, run: Circumstances) -> Policy:
    settings = project.settings
    lacks_an_old_side = _lacks_an_old_side(judgement) or Against.STORED_TIMES in judgement.ratios
    return Policy(
        update=settings.update,
        strict=opened.job.case.rules.strict,
        report_only=settings.report_only,
        in_ci=project.in_ci,
        uses_baselines=not settings.against,
        judged_by_base=opened.baseline.is_from_base,
        is_for_a_pull_request=settings.update and lacks_an_old_side and _is_on_a_branch(project),
        branch_updated=run.branch_updated,
    )


def _is_on_a_branch(project: Project) -> bool:
    main = project.repository.main_branch()
    return main is not None and project.repository.text("branch", "--show-current") != main


def _explain(project: Project, opened: Opened, judged: Judged, conclusion: Conclusion) -> None:
    job = opened.job
    baseline = opened.baseline
    key = f"{project.settings.root}/{job.id}"
    conclusion.explanation = explain(project.machine, opened.target, key, judged)
    if baseline.record and conclusion.outcome.would_fail and not project.baselines.base:
        recorded = project.recorded(job.owner, baseline.former_id or job.id, baseline.record)
        with contextlib.suppress(Unobtainable, WorkerError):  # a model that git doesn't hold, or a broken commit
            conclusion.commits = commits_behind(project, opened, recorded, judged, conclusion.explanation)


def compare(
    machine: Machine,
    target: Comparable,
    rules: Rules,
    folder: Path,
    run: Circumstances = Circumstances(),  # noqa: B008 (it is immutable)
    earlier: Screened = Screened(),  # noqa: B008
    keep_outputs: bool = False,
) -> Judged:
    """Plan, gather and judge. When a side turns out not to run, the case is planned again."""
    began = machine.now()
    needs = replace(Needs.of(rules), draws_a_curve=run.has_charts)
    obstacle: Unobtainable | None = None
    has_guessed_again = False
    while True:
        plan, old_sides = make_plan(target, rules, run, obstacle)
        for reason in (plan.obstacle, *plan.not_run.values()):
            if reason:  # on a full disk, that is the real cause
                check_space(str(reason), folder)
        gathering = Gathering(machine, plan, target.subject, needs, folder, keep_outputs)
        try:
            evidence = _gather(gathering, target, old_sides, earlier)
        except Unobtainable as error:  # the old side doesn't run
            obstacle = error
        except RunError as error:  # today's side doesn't run on the inputs that were guessed
            if has_guessed_again:
                raise
            target.find_inputs_that_run(error)
            has_guessed_again = True
        else:
            judgement = judge(plan, evidence)
            seconds = machine.now() - began
            return Judged(plan, old_sides, gathering, judgement, seconds, rules.method is not Method.REPLAY)


def _gather(
    gathering: Gathering, target: Comparable, old_sides: Mapping[Against, Subject], earlier: Screened
) -> Evidence:
    """A side whose files were changed or removed meanwhile shows nothing, whether it ran or failed."""
    try:
        evidence = gathering.gather(old_sides, earlier)
    except (OrtperfError, OSError):
        if not all(os.path.exists(side.runtime.python) for side in (target.subject, *old_sides.values())):
            raise CacheRemoved from None
        target.check_unmodified()
        raise
    target.check_unmodified()
    return evidence


def _conclude(project: Project, opened: Opened, judged: Judged, policy: Policy) -> Conclusion:
    target = opened.target
    evidence = judged.gathering.evidence
    outcome = decide(judged.plan, judged.judgement, policy)
    record = None
    write = False
    if policy.uses_baselines:
        recording = Recording(project, opened, judged.plan, judged.judgement, judged.gathering)
        record = recording.as_it_stands()
        if record is None:
            write = outcome.write
            is_wanted = write or "json" in project.settings.reports
            record = recording.anew(is_wanted, to_compare_with=write and judged.may_use_stored_times)
    conclusion = Conclusion(
        plan=judged.plan,
        evidence=evidence,
        judgement=judged.judgement,
        policy=policy,
        outcome=outcome,
        figures=figures_of(judged.plan, evidence),
        runtime=target.subject.runtime.label,
        provider=target.subject.provider,
        sessions=target.sessions,
        record=record,
        write=write,
        context_changes=_context_changes(project, opened, judged.plan, evidence),
        former_id=opened.baseline.former_id,
        build=project.settings.build if opened.is_built else None,
    )
    conclusion.notes += [*target.notes, *target.remarks(evidence), *evidence.notes]
    conclusion.notes += [note for run in evidence.runs for note in run.notes]
    for note in judged.judgement.notes:
        if not (outcome.write and note.kind is NoteKind.STALE_TIMES):
            conclusion.notes.append(note)
    if write and judged.may_use_stored_times:
        conclusion.notes += _about_a_busy_machine(evidence)
    conclusion.notes += _about_the_baseline(project, opened, conclusion)
    return conclusion


def _context_changes(project: Project, opened: Opened, plan: Plan, evidence: Evidence) -> list[str]:
    # In a replay, whatever isn't replayed is the same for both versions.
    if plan.stored is None or plan.method is Method.REPLAY or opened.is_at_a_commit:
        return []
    context = context_of(opened.target.subject, evidence.runs[0].threads, project.settings.root)
    return [describe_difference(*difference) for difference in differences(stored_context(plan.stored), context)]


def _about_a_busy_machine(evidence: Evidence) -> Iterator[Note]:
    taken = evidence.taken_by_others(Metric.MIN)
    if taken:
        yield Note(
            f"Other work on this machine took {taken:.0%} of the time, so the stored times are too long and could "
            "hide a slowdown. Replays don't use them. Record them again when the machine is quiet."
        )


def _about_the_baseline(project: Project, opened: Opened, conclusion: Conclusion) -> Iterator[Note]:
    plan = conclusion.plan
    baseline = opened.baseline
    if baseline.note:
        yield baseline.note
    if conclusion.context_changes:
        yield Note(f"Also changed since it was recorded, and not replayed: {'; '.join(conclusion.context_changes)}.")
    if conclusion.outcome.write or opened.is_at_a_commit or baseline.record is None:
        return

    if plan.changes:
        is_faster = conclusion.judgement.verdict is Verdict.IMPROVED
        is_a_model_that_passed = not opened.job.case.is_code and not conclusion.outcome.would_fail
        if (is_faster or is_a_model_that_passed) and not is_recorded(project, opened):
            risk = " A later slowdown could hide in this improvement." if is_faster else ""
            yield Note(
                f"Changed since the baseline was recorded: {describe_changes(plan.changes)}.{risk}",
                update_advice="To record it as it is now, add --ort-update.",
            )
        return
    if plan.stored and not plan.stored.reference:
        yield Note(
            "The baseline's times are from release 1.0, and can't be compared with today's.",
            update_advice="--ort-update records new times.",
        )
    runtime = opened.target.recipe.runtime
    if all(recorded.distribution != runtime.distribution for recorded in baseline.record.recipe.runtimes):
        yield Note(
            f"The baseline was recorded with another wheel than {runtime}, and the two were not compared.",
            update_advice="To record this one, add --ort-update.",
        )
