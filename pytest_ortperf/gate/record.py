"""Part of the last step of a case: the record that accepting this run would write. This changes no verdict."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from pytest_ortperf.domain import variables
from pytest_ortperf.domain.changes import Recipe, RuntimeChanged
from pytest_ortperf.domain.checks import Against, State
from pytest_ortperf.domain.evidence import Evidence, summarise
from pytest_ortperf.domain.metrics import Figures, Metric
from pytest_ortperf.domain.records import Lineage, MachineClass, MachineEntry, RecipeRecord, Record, ReferenceTimes
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Judgement, Method, Plan, Verdict
from pytest_ortperf.judge.allowances import levels_and_margins
from pytest_ortperf.measure.subjects import Subject

# Within the bounds that a record is read with.
_LEVELS = (1e-8, 1e29)


def figures_of(plan: Plan, evidence: Evidence) -> dict[Metric, float]:
    """Of today's side by itself, as they are stored and reported."""
    figures = summarise(evidence.runs)
    if plan.size_bytes:
        figures[Metric.SIZE] = plan.size_bytes
    if evidence.build_ms is not None:
        figures[Metric.BUILD] = evidence.build_ms
    return {metric: metric.rounded(value) for metric, value in figures.items()}


def context_of(subject: Subject, threads: int | None, root: Path) -> dict[str, str]:
    """What surrounds the recipe. A difference in it is reported, and never replayed."""
    facts = subject.runtime.facts
    context = {"python": facts.python, "numpy": facts.numpy, "threads": str(threads or subject.threads or "default")}
    if subject.gpu:
        context |= {"driver": subject.gpu.driver, **facts.libraries}
    for name, value in subject.env.items():
        if value is not None and not variables.is_replayed(name):
            context[f"${name}"] = variables.recorded_form(name, value, root)
    return context


def entry_that_applies(record: Record | None, machine_class: MachineClass, today: Recipe) -> MachineEntry | None:
    """Times of code hold only under the same Python."""
    entry = record.entry_for(machine_class) if record else None
    return entry if entry and today.python in (None, entry.python) else None


def stored_context(entry: MachineEntry) -> dict[str, str]:
    replayed = {f"${name}" for name in variables.recorded_in(entry)}
    return {key: value for key, value in entry.context.items() if key not in replayed}


def needs_no_change(
    own: Record, today: Recipe, machine_class: MachineClass, plan: Plan, evidence: Evidence, judgement: Judgement
) -> bool:
    """Whether a record of today's recipe already holds all that this run could add to it."""
    entry, was, now = own.entry_for(machine_class), own.recipe.model, today.model
    if entry is None or entry.placement != evidence.placement or own.workload.digest != today.workload.digest:
        return False
    if not (entry.reference and own.workload.feeds) or (was and now and was.digest != now.digest):
        return False
    if today.code and own.recipe.code and today.code.untracked != own.recipe.code.untracked:
        return False
    has_moved = bool(was and now and (now.path or now.hub) and (was.path, was.hub) != (now.path, now.hub))
    has_other_times = plan.method is Method.STORED and judgement.verdict is not Verdict.OK
    wanted = {check.metric for check in plan.checks} | {Metric.THROUGHPUT}
    lacks_a_metric = any(entry.figure(metric) is None for metric in wanted & summarise(evidence.runs).keys())
    return not (has_moved or has_other_times or lacks_a_metric or exceeds_the_update(judgement))


def exceeds_the_update(judgement: Judgement) -> bool:
    """Whether a replay found a slowdown that the work tree's record doesn't account for."""
    return any(
        answer.state is State.FAILED and not answer.is_allowed and answer.check.against in judgement.ratios
        for answer in judgement.answers
    )


def part_for(machine_class: MachineClass, record: Record) -> Record:
    entries = [entry for entry in record.machines if entry.machine_class == machine_class]
    runtimes = [runtime for runtime in record.recipe.runtimes if runtime.wheel == entries[0].runtime.wheel]
    return replace(record, machines=entries, recipe=replace(record.recipe, runtimes=runtimes))


def new_record(
    today: Recipe,
    machine_class: MachineClass,
    context: Mapping[str, str],
    figures: Figures,
    evidence: Evidence,
    references: ReferenceTimes | None,
    lineage: Lineage,
    definition: str,
) -> Record:
    """Only this machine's part. Other machines' parts are merged in when it is written."""
    entry = MachineEntry(
        machine_class=machine_class,
        runtime=replace(today.runtime, libraries=None),
        context={**context, **{f"${name}": value for name, value in today.variables.items()}},
        metrics={metric.field: value for metric, value in figures.items()},
        placement=evidence.placement,
        reference=references,
    )
    recipe = RecipeRecord(
        dict(today.options), [today.runtime], today.model, today.code, [today.python] if today.python else None
    )
    return Record(recipe, today.workload, [entry], lineage, definition)


def next_lineage(today: Recipe, earlier: Record | None, plan: Plan, judgement: Judgement) -> Lineage:
    """Ties today's record to the one that judged it."""
    if earlier and not plan.changes:
        return earlier.lineage
    as_recorded = judgement.ratios.get(Against.OLD_SIDE) or judgement.ratios.get(Against.STORED_TIMES)
    if earlier is None or as_recorded is None:
        return Lineage(origin=today.fingerprint, level=1.0, levels={}, margins={})
    levels, margins = levels_and_margins(earlier.lineage, judgement)
    is_only_the_runtime = all(isinstance(change, RuntimeChanged) for change in plan.changes)
    if is_only_the_runtime and any(runtime.identity == today.runtime.identity for runtime in earlier.recipe.runtimes):
        # Another platform has recorded this upgrade, so it is in the level already.
        return replace(earlier.lineage, levels=levels, margins=margins)
    ratio = as_recorded[Metric.MEDIAN]
    return Lineage(
        origin=earlier.lineage.origin,
        level=rounded(max(_LEVELS[0], min(_LEVELS[1], earlier.lineage.level * ratio.value))),
        method=plan.method.value,
        ratio=rounded(ratio.value),
        ratio_low=ratio.low,
        ratio_high=ratio.high,
        levels=levels,
        margins=margins,
    )
