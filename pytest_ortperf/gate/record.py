"""Part of the last step of a case: the record that accepting this run would write. This changes no verdict."""

import functools
from pathlib import Path

from msgspec.structs import replace

from pytest_ortperf.domain import changes
from pytest_ortperf.domain.changes import CodeChanged, SourcesChanged, TestChanged
from pytest_ortperf.domain.checks import State
from pytest_ortperf.domain.evidence import Evidence, summarise
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.records import MachineEntry, RecipeRecord, Record
from pytest_ortperf.domain.verdicts import Judgement, Method, Plan, Verdict
from pytest_ortperf.gate.gather import Gathering
from pytest_ortperf.gate.opening import Opened
from pytest_ortperf.gate.plan import entry_that_applies, is_recorded
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.unchanged import definition_of
from pytest_ortperf.judge.accepted import next_lineage
from pytest_ortperf.measure.subjects import Subject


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
        if value is not None and not changes.is_replayed(name):
            context[f"${name}"] = changes.recorded_form(name, value, root)
    return context


def stored_context(entry: MachineEntry) -> dict[str, str]:
    replayed = {f"${name}" for name in changes.recorded_in(entry)}
    return {key: value for key, value in entry.context.items() if key not in replayed}


class Recording:
    """Makes the record that accepting this run would write.

    `as_it_stands` gives the work tree's record if that needs no change, so that an update leaves no needless diff.
    Otherwise `anew` makes one. Either has only this machine's part; the others are merged in when it is written.
    """

    def __init__(
        self, project: Project, opened: Opened, plan: Plan, judgement: Judgement, gathering: Gathering
    ) -> None:
        self._project = project
        self._opened = opened
        self._plan = plan
        self._judgement = judgement
        self._gathering = gathering
        self._today = opened.target.recipe
        self._machine_class = opened.target.machine_class
        self._own = opened.baseline.own
        self._definition = definition_of(opened.job)

    @functools.cached_property
    def _is_recorded(self) -> bool:
        return is_recorded(self._project, self._opened)

    def as_it_stands(self) -> Record | None:
        """The work tree's record, if accepting this run would leave that as it is."""
        own = self._own
        if own is None or own.definition != self._definition:
            return None
        if self._is_recorded:
            stays = self._has_it_all(own)
        else:
            stays = self._is_only_an_edit(own)
        if not stays:
            return None
        entries = [entry for entry in own.machines if entry.machine_class == self._machine_class]
        wheels = [entry.runtime.wheel for entry in entries]
        runtimes = [runtime for runtime in own.recipe.runtimes if runtime.wheel in wheels]
        return replace(own, machines=entries, recipe=replace(own.recipe, runtimes=runtimes or own.recipe.runtimes))

    def _is_only_an_edit(self, own: Record) -> bool:
        """Code that is neither slower nor faster keeps its baseline, so that small slowdowns add up against that."""
        if own.recipe.code is None or _has_code_of_an_old_format(own):
            return False
        as_fast = [Verdict.OK, Verdict.UNCHANGED]
        if not self._opened.job.case.rules.strict:
            as_fast.append(Verdict.INCONCLUSIVE)
        of_files = CodeChanged | TestChanged | SourcesChanged
        return self._judgement.verdict in as_fast and all(isinstance(change, of_files) for change in self._plan.changes)

    def _has_it_all(self, own: Record) -> bool:
        """Whether a new record would tell nothing that this one doesn't."""
        evidence = self._gathering.evidence
        entry = entry_that_applies(own, self._machine_class, self._today)
        if entry is None or entry.placement != evidence.placement:
            return False
        if own.workload.digest != self._today.workload.digest:
            return False
        is_of_an_old_format = not entry.reference or not own.workload.feeds or _has_code_of_an_old_format(own)
        if is_of_an_old_format:
            return False
        was = own.recipe.model
        now = self._today.model
        if was and now:
            has_moved = any(now.place) and was.place != now.place
            if was.digest != now.digest or has_moved:
                return False
        has_other_times = self._plan.method is Method.STORED and self._judgement.verdict is not Verdict.OK
        wanted = {check.metric for check in self._plan.checks} | {Metric.THROUGHPUT}
        lacks_a_metric = any(entry.figure(metric) is None for metric in wanted & summarise(evidence.runs).keys())
        return not (has_other_times or lacks_a_metric or self._exceeds_the_update)

    @property
    def _exceeds_the_update(self) -> bool:
        """Whether a replay found a slowdown that the work tree's record doesn't account for."""
        return any(
            answer.state is State.FAILED and not answer.is_accepted and answer.check.against in self._judgement.ratios
            for answer in self._judgement.answers
        )

    def anew(self, may_be_stored: bool, to_compare_with: bool) -> Record:
        """This may take further runs, if its times are `to_compare_with`."""
        today = self._today
        evidence = self._gathering.evidence
        subject = self._opened.target.subject
        references = self._gathering.references_for_a_record(to_compare_with) if may_be_stored else None
        context = context_of(subject, evidence.runs[0].threads, self._project.settings.root)
        entry = MachineEntry(
            machine_class=self._machine_class,
            runtime=replace(today.runtime, libraries=None),
            context={**context, **{f"${name}": value for name, value in today.variables.items()}},
            metrics={metric.field: value for metric, value in figures_of(self._plan, evidence).items()},
            placement=evidence.placement,
            reference=references,
            tracked=evidence.tracked or None,
        )
        code = today.code
        lineage = next_lineage(today, self._opened.baseline.record, self._plan, self._judgement)
        if self._own and self._is_recorded and not self._exceeds_the_update:
            lineage = self._own.lineage
            was = self._own.recipe.code
            if code and was and not _has_code_of_an_old_format(self._own):
                # The same version keeps its name, so that other machines' times stay.
                code = replace(code, commit=was.commit, files=was.files)
        pythons = [today.python] if today.python else None
        recipe = RecipeRecord(dict(today.options), [today.runtime], today.model, code, pythons)
        return Record(recipe, today.workload, [entry], lineage, self._definition)


def _has_code_of_an_old_format(record: Record) -> bool:
    return record.recipe.code is not None and record.recipe.code.also_read is not None
