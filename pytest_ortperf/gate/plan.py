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
from pytest_ortperf.domain.metrics import MEMORIES, OF_PARTS, Metric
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
        """A model's record must be of today's model, or nothing would keep that. Git keeps every version of code."""
        job, baseline = opened.job, opened.baseline
        is_updated = baseline.is_from_base and baseline.own is not None and baseline.own != baseline.record
        return cls(
            baseline,
            project.in_ci,
            job.cases_in_run,
            is_updated and (job.case.is_code or is_recorded(project, opened)),
            not {"html", "json"}.isdisjoint(project.settings.reports),
        )


def is_recorded(project: Project, opened: Opened) -> bool:
    """Whether the work tree's record describes what is under test today."""
    own, target = opened.baseline.own, opened.target
    if own is not None and own == opened.baseline.record and not opened.is_at_a_commit:
        return not (target.changes or target.obstacle)
    return own is not None and target.is_as(project.recorded(opened.job.owner, opened.job.id, own))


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
    """The plan, and the old sides to replay. `obstacle` is given when the old side has already failed."""
    baseline, in_ci = run.baseline, run.in_ci
    today, old, record, subject = target.recipe, target.old_recipe, baseline.record, target.subject
    changes = target.changes
    obstacle = obstacle or (None if rules.method is Method.STORED else target.obstacle)
    wanted: Mapping[Against, Subject | Unobtainable] = {}
    if old and not obstacle and (rules.method is Method.REPLAY or (changes and rules.method is None)):
        try:
            wanted = target.old_subjects()
        except Unobtainable as error:
            obstacle = error
    old_sides = {against: side for against, side in wanted.items() if isinstance(side, Subject)}
    stored = entry_that_applies(record, target.machine_class, today)
    are_outdated = stored is not None and stored.reference is None
    has_times = bool(record and stored and not are_outdated and record.workload.digest == today.workload.digest)

    why_not: Reason | None = None
    # A pull request answers for its own change. A slower driver or system is for the runs with no base to notice.
    is_not_its_doing = baseline.is_from_base and old is not None and not changes and not obstacle
    if old_sides:
        method, against = Method.REPLAY, list(wanted)
    elif is_not_its_doing:
        method, against, why_not = Method.NONE, [Against.OLD_SIDE], checks.NothingChanged(since_the_base=True)
    elif has_times and (obstacle is None or (today.model and _may_fall_back(obstacle, rules, in_ci))):
        method, against = Method.STORED, [Against.STORED_TIMES]
    else:
        method, against = Method.NONE, [Against.OLD_SIDE]
        needs_times = rules.method is Method.STORED and bool(changes or not are_outdated)
        why_not = _why_not_compared(bool(old), obstacle, needs_times, inputs_differ=bool(stored and not are_outdated))

    planned = list_checks(rules, subject.provider, against, today.code is not None, subject.metrics_of_parts)
    if method is Method.NONE and stored and stored.placement and not is_not_its_doing:
        # Where nodes ran is known from the record, even if no times apply.
        planned = [
            replace(one, against=Against.STORED_TIMES) if one.metric is Metric.PLACEMENT else one for one in planned
        ]
    if baseline.own and run.branch_updated:
        tracked = baseline.own.tracked_on(target.machine_class)
        planned = [
            replace(
                check,
                accepted_limit=accepted_limit(check, record, baseline.own, stored),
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
        under_load=UNDER_A_RATE if subject.rate else UNDER_CALLERS if rules.callers else frozenset(),
    )
    return plan, old_sides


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
    metrics_of_parts: Collection[Metric] = (),
) -> list[Check]:
    """A check for every limit of the case, and for every default. Relative ones are made for each comparison."""
    relative = dict(rules.tolerances)
    for metric in OF_PARTS:
        if metric in metrics_of_parts:
            relative.setdefault(metric, rules.tolerance_like_latency(metric))
    # A limit on the outputs means the same whether it is given as a tolerance or as a budget.
    if outputs := [limits[Metric.OUTPUTS] for limits in (rules.tolerance, rules.budget) if Metric.OUTPUTS in limits]:
        relative[Metric.OUTPUTS] = min(outputs)
    if (provider.is_accelerator or chooses_providers) and rules.placement:
        relative[Metric.PLACEMENT] = 0
    if rules.only:
        relative = {metric: limit for metric, limit in relative.items() if metric is rules.only}
    asked = {*rules.tolerance, *rules.budget.keys() & {Metric.OUTPUTS}}
    found = []
    for against, (metric, limit) in itertools.product(comparisons, relative.items()):
        is_for_stalls = isinstance(limit, OfTheMedian)
        limit = _for_stored_times(metric, limit, rules) if against is Against.STORED_TIMES else in_effect(limit)
        found.append(Check(metric, against, float(limit), is_default=metric not in asked, is_for_stalls=is_for_stalls))
    for against, (name, track) in itertools.product(comparisons, () if rules.only else rules.track.items()):
        found.append(Check(Metric.TRACKED, against, track.share, name=name, track=track))
    if outputs and provider.is_accelerator:
        found.append(Check(Metric.OUTPUTS, Against.CPU, min(outputs)))
    return found + [
        Check(metric, Against.BUDGET, limit) for metric, limit in rules.budget.items() if metric is not Metric.OUTPUTS
    ]


def _for_stored_times(metric: Metric, limit: float, rules: Rules) -> float:
    """Times taken on another day are coarser than a replay. What isn't a time keeps its limit."""
    is_a_time = metric not in (*MEMORIES, Metric.SIZE, Metric.OUTPUTS, Metric.PLACEMENT)
    return max(limit, rules.stored_tolerance) if is_a_time else limit
