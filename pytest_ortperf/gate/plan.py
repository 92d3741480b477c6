"""The first step of a case: what has changed, how the two sides will be compared, and what must be checked."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pytest_ortperf.config.providers import Provider
from pytest_ortperf.config.rules import DEFAULT_TOLERANCE_AT_A_RATE, OfTheMedian, Rules, in_effect
from pytest_ortperf.domain import checks
from pytest_ortperf.domain.changes import Recipe
from pytest_ortperf.domain.checks import Against, Check, Reason
from pytest_ortperf.domain.errors import DifferentWork, Unobtainable, UnusableVariable
from pytest_ortperf.domain.evidence import UNDER_A_RATE, UNDER_CALLERS
from pytest_ortperf.domain.metrics import GATED_WHERE_FOUND, Metric
from pytest_ortperf.domain.records import MachineClass, MachineEntry, Record
from pytest_ortperf.domain.verdicts import DEFAULT_MAX_TIME_S, Method, Plan
from pytest_ortperf.gate.opening import Opened
from pytest_ortperf.gate.project import Project
from pytest_ortperf.judge.accepted import accepted_limit
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.store.lookup import Baseline
from pytest_ortperf.targets.target import Comparable


class Circumstances(NamedTuple):
    """What a plan depends on besides its own case."""

    baseline: Baseline = Baseline()
    in_ci: bool = False
    cases_in_run: int = 1
    branch_updated: bool = False
    """The branch's own record says which slowdowns it has accepted."""
    has_charts: bool = False
    """The run writes an HTML report, or a JSON one that can be turned into that."""

    @classmethod
    def of(cls, project: Project, opened: Opened) -> "Circumstances":
        baseline = opened.baseline
        has_its_own_record = baseline.is_from_base and baseline.own is not None and baseline.own != baseline.record
        # A model's record must be of today's model, or nothing would keep that.
        branch_updated = has_its_own_record and (opened.is_kept_by_git or is_recorded(project, opened))
        return cls(
            baseline=baseline,
            in_ci=project.in_ci,
            cases_in_run=opened.job.cases_in_run,
            branch_updated=branch_updated,
            has_charts=not {"html", "json"}.isdisjoint(project.settings.reports),
        )


def is_recorded(project: Project, opened: Opened) -> bool:
    """Whether the work tree's record describes what is under test today."""
    record = opened.baseline.own
    if record is None:
        return False
    if record == opened.baseline.record and not opened.is_at_a_commit:  # the target has been compared with it already
        return not (opened.target.changes or opened.target.obstacle)
    return opened.target.is_as(project.recorded(opened.job.owner, opened.job.id, record))


def rules_of(project: Project, opened: Opened) -> Rules:
    rules = opened.job.case.rules
    if opened.target.subject.rate:
        rules = dataclasses.replace(rules, default_tolerance=DEFAULT_TOLERANCE_AT_A_RATE)
    if project.settings.against:
        return dataclasses.replace(rules, method=Method.REPLAY)
    return rules if project.baselines.base else rules.with_drift


def make_plan(
    target: Comparable, rules: Rules, run: Circumstances, obstacle: Unobtainable | None = None
) -> tuple[Plan, Mapping[Against, Subject]]:
    """The plan, and the old sides to replay. `obstacle` is given when the old side has already failed.

    The method is the first of these that applies:

    1. A replay, if something has changed or a replay was asked for, and the old version can be had.
    2. None, for a pull request that changes nothing in the case.
    3. Stored times, if this class of machine has some for the same inputs.
    4. None, with the reason.
    """
    today = target.recipe
    old = target.old_recipe
    changes = target.changes
    record = run.baseline.record
    if obstacle is None and rules.method is not Method.STORED:
        obstacle = target.obstacle

    wanted: Mapping[Against, Subject | Unobtainable] = {}
    wants_a_replay = rules.method is Method.REPLAY or (rules.method is None and bool(changes))
    if old and wants_a_replay and not obstacle:
        try:
            wanted = target.old_subjects()
        except Unobtainable as error:
            obstacle = error
    old_sides = {against: side for against, side in wanted.items() if isinstance(side, Subject)}

    stored = entry_that_applies(record, target.machine_class, today)
    are_outdated = stored is not None and stored.reference is None
    has_times = stored is not None and not are_outdated
    has_the_same_inputs = record is not None and record.workload.digest == today.workload.digest
    may_use_times = obstacle is None or (today.model is not None and _may_fall_back(obstacle, rules, run.in_ci))
    # A pull request answers for its own change. A slower driver or system is for the runs with no base to notice.
    is_not_its_doing = run.baseline.is_from_base and old is not None and not changes and not obstacle

    comparisons = [Against.OLD_SIDE]
    why_not: Reason | None = None
    if old_sides:
        method = Method.REPLAY
        comparisons = list(wanted)
    elif is_not_its_doing:
        method = Method.NONE
        why_not = checks.NothingChanged(since_the_base=True)
    elif has_times and has_the_same_inputs and may_use_times:
        method = Method.STORED
        comparisons = [Against.STORED_TIMES]
    else:
        method = Method.NONE
        needs_times = rules.method is Method.STORED and bool(changes or not are_outdated)
        why_not = _why_not_compared(bool(old), obstacle, needs_times, inputs_differ=has_times)

    subject = target.subject
    planned = list_checks(rules, subject.provider, comparisons, today.code is not None, subject.metrics_found)
    if method is Method.NONE and stored and stored.placement and not is_not_its_doing:
        planned = [_with_placement_as_recorded(check) for check in planned]
    if run.baseline.own and run.branch_updated:
        tracked = run.baseline.own.tracked_on(target.machine_class)
        planned = [
            replace(
                check,
                accepted_limit=accepted_limit(check, record, run.baseline.own, stored),
                accepted_value=tracked.get(check.name or ""),
            )
            for check in planned
        ]
    plan = Plan(
        method=method,
        checks=tuple(planned),
        changes=changes,
        why_not_compared=why_not,
        obstacle=obstacle,
        not_run={against: side for against, side in wanted.items() if isinstance(side, Unobtainable)},
        stored=stored,
        size_bytes=today.size_bytes,
        old_size_bytes=old.size_bytes if old else None,
        time_limit_s=rules.max_time or DEFAULT_MAX_TIME_S,
        is_strict=rules.strict,
        cases_in_run=run.cases_in_run,
        under_load=_metrics_under_load(subject, rules),
    )
    return plan, old_sides


def _with_placement_as_recorded(check: Check) -> Check:
    """Where nodes ran is known from the record, even if no times apply."""
    return replace(check, against=Against.STORED_TIMES) if check.metric is Metric.PLACEMENT else check


def _metrics_under_load(subject: Subject, rules: Rules) -> frozenset[Metric]:
    if subject.rate:
        return UNDER_A_RATE
    return UNDER_CALLERS if rules.callers else frozenset()


def _may_fall_back(obstacle: Unobtainable, rules: Rules, in_ci: bool) -> bool:
    """For a model. In CI nobody would read the note that the gate had become coarser."""
    return not (in_ci or rules.method is Method.REPLAY or isinstance(obstacle, DifferentWork | UnusableVariable))


def _why_not_compared(has_old: bool, obstacle: Unobtainable | None, needs_times: bool, inputs_differ: bool) -> Reason:
    if obstacle:
        return checks.NoOldSide(obstacle)
    if not has_old:
        return checks.NoBaseline()
    return checks.NoStoredTimes(inputs_differ) if needs_times else checks.NothingChanged(inputs_differ)


def entry_that_applies(record: Record | None, machine_class: MachineClass, today: Recipe) -> MachineEntry | None:
    """Times of code hold only under the same Python."""
    entry = record.entry_for(machine_class) if record else None
    return entry if entry and today.python in (None, entry.python) else None


def list_checks(
    rules: Rules,
    provider: Provider,
    comparisons: Sequence[Against] = (Against.OLD_SIDE,),
    chooses_providers: bool = False,
    metrics_found: Collection[Metric] = (),
) -> list[Check]:
    """A check for every limit of the case, and for every default. Relative ones are made for each comparison."""
    tolerances = dict(rules.tolerances)
    for metric in GATED_WHERE_FOUND:
        if metric in metrics_found:
            tolerances.setdefault(metric, rules.default_for(metric))
    on_outputs = rules.limits_on_outputs
    tolerances |= on_outputs
    if (provider.is_accelerator or chooses_providers) and rules.placement:
        tolerances[Metric.PLACEMENT] = 0
    if rules.only:
        tolerances = {metric: limit for metric, limit in tolerances.items() if metric is rules.only}

    planned = []
    for against, (metric, tolerance) in itertools.product(comparisons, tolerances.items()):
        if against is Against.STORED_TIMES:
            limit = _for_stored_times(metric, tolerance, rules)
        else:
            limit = in_effect(tolerance)
        is_asked_for = metric in rules.tolerance or metric in on_outputs
        is_for_stalls = isinstance(tolerance, OfTheMedian) or (metric is Metric.BLOCKING and not is_asked_for)
        planned.append(Check(metric, against, float(limit), is_default=not is_asked_for, is_for_stalls=is_for_stalls))
    if not rules.only:
        for against, (name, track) in itertools.product(comparisons, rules.track.items()):
            planned.append(Check(Metric.TRACKED, against, track.share, name=name, track=track))
    if provider.is_accelerator:
        for metric, limit in on_outputs.items():
            planned.append(Check(metric, Against.CPU, limit, is_default=metric not in rules.budget))
    for metric, budget in rules.budget.items():
        if metric not in on_outputs:
            planned.append(Check(metric, Against.BUDGET, budget))
    return planned


def _for_stored_times(metric: Metric, limit: float, rules: Rules) -> float:
    """Times taken on another day are coarser than a replay. What isn't a time keeps its limit."""
    return max(limit, rules.stored_tolerance) if metric.is_timed else limit
