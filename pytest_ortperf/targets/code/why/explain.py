"""Why a test's code failed: what differs in the metric that failed.

`explain` observes both sides, and `_Inquiry` finds the cause in what they showed. That says how the time is spent.
Which lines of the diff are to blame is then proved by gate/proof.py.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import ModelExplanation, Question
from pytest_ortperf.domain.changes import CodeChanged, LoadedModelsChanged, PackageChanged, TestChanged
from pytest_ortperf.domain.metrics import MEMORIES, TAILS, Metric
from pytest_ortperf.domain.statistics import have_one_sign, middle_mean
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.targets.code.codebase import Codebase, model_name
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.targets.code.why import functions
from pytest_ortperf.targets.code.why.functions import Lead, Profiles, modules_of, top_module
from pytest_ortperf.targets.code.why.models import (
    ModelInquiry,
    ModelUse,
    Series,
    Split,
    is_another_file,
    is_more_work,
    paired,
    split,
)
from pytest_ortperf.targets.code.why.profiles import (
    Doing,
    Observed,
    Profile,
    SampledCalls,
    Span,
    is_about_the_start,
    observe,
)

# Calls that are slower by less than this have no cause to look for.
_LEAST_RATIO = 1.02
# The traced calls must show this share of the slowdown, in logarithms.
_LEAST_SEEN = 0.4
# A part with less than this share of the gained time isn't looked into.
_LEAST_SHARE = 0.15
# Named causes must have this share together.
_ENOUGH = 0.5
# A part has surely changed if its interval at this confidence leaves out zero.
_CONFIDENCE = 0.99
# Traced calls that don't show the slowdown have usually met a slow spell, so they are traced again.
_TRIES = 3
# Under load, a call that is this much slower by itself is taken for the cause.
_SLOWER_BY_ITSELF = 1.1
# A call is a slow one if it takes this many times as long as the typical one.
_SLOW_CALL = 1.5
# A few slow calls can move these metrics, and leave the typical call as it was.
_MOVED_BY_SLOW_CALLS = (Metric.MEAN, *TAILS)


def explain(
    codebase: Codebase, old: CodeSubject | None, new: CodeSubject, question: Question
) -> causes.CodeExplanation:
    """Without an old side, it only shows where the time goes."""
    subjects = [old, new] if old else [new]
    for tries_left in reversed(range(_TRIES)):
        codebase.machine.progress("tracing")
        before_s = question.time_left_s()
        inquiry = _Inquiry(codebase, subjects, observe(codebase, subjects, question), question)
        cause = inquiry.cause() if old and question.ratio >= _LEAST_RATIO else None
        took_s = before_s - question.time_left_s()
        has_time = 2 * took_s < question.time_left_s()
        if not (isinstance(cause, causes.NotReproduced) and tries_left and has_time):
            break
    return inquiry.explanation(cause)


class _Inquiry:
    """Finds a cause in one observation of both sides.

    1. The metric says where to look: at the feeds for memory, or at the load, the slowest calls or the typical call.
    2. A typical call is split into each model's runs, the building of sessions, and Python. Each part that gained time
       gives leads, and those with enough of the gain become findings.
    3. If the new side holds the event loop for much longer, that is named first.

    _observed: the old side if there is one, and then the new.
    _old, _new: each side's traced calls, split into their parts. With no old side, that one takes no time.
    _calls: each side's samples, in the calls that the metric is about.
    _pairs: each model's use on the old side and on the new. None for a side that lacks it.
    _only_in_old, _only_in_new: the models that run on that side alone.
    _replaced: the models that both sides run, from files that differ.
    _opaque: the packages that carry an onnxruntime of their own.
    _upgrades: each package that changed, with its top-level modules.
    _model: what `cause` learns on the way, which `explanation` reports too.
    """

    def __init__(
        self, codebase: Codebase, subjects: Sequence[CodeSubject], observed: Sequence[Observed], question: Question
    ) -> None:
        self._codebase = codebase
        self._subjects = subjects
        self._observed = observed
        self._question = question
        self._has_old = len(observed) > 1
        self._is_of_the_start = is_about_the_start(subjects, question)
        if self._is_of_the_start:
            for side in observed:
                side.turns = [[side.first]]

        self._old = _split(observed[0]) if self._has_old else Split([0.0], [0.0], {}, [])
        self._new = _split(observed[-1])
        self._pairs = paired(list(self._old.models.values()), list(self._new.models.values()))
        self._only_in_old = [old for old, new in self._pairs if old and old.runs and not _runs(new)]
        self._only_in_new = [new for old, new in self._pairs if new and new.runs and not _runs(old)]
        self._replaced = [
            _replaced_model(old, new)
            for old, new in self._pairs
            if old and new and old.runs and new.runs and is_another_file(codebase, old, new)
        ]
        self._replaced.sort(key=lambda model: model.old_ms - model.new_ms)

        used = [codebase.distributions.used(module.file for module in side.seen.modules) for side in observed]
        self._opaque = sorted(used[-1].opaque)
        self._upgrades: dict[PackageChanged, set[str]] = {}
        edited: set[str] = set()
        for change in question.changes:
            if isinstance(change, PackageChanged):
                self._upgrades[change] = {top for packages in used for top in packages.modules.get(change.name, ())}
            elif isinstance(change, CodeChanged | TestChanged):
                edited.update(change.paths)
        upgraded = {top for tops in self._upgrades.values() for top in tops}
        self._rank_of = functions.ranking(observed[0].root, edited, upgraded)

        if self._is_of_the_start:
            self._calls = [_samples_of_the_start(side, question.metric) for side in observed]
        else:
            self._calls = [side.calls for side in observed]
        self._model: ModelExplanation | None = None

    def cause(self) -> causes.CodeCause | None:
        question = self._question
        if question.metric in MEMORIES:
            return self._of_the_memory()
        if question.metric is Metric.LOAD:
            return self._of_the_load()
        if question.metric is Metric.BLOCKING:
            return self._of_the_blocking()
        if question.is_under_load:
            return self._with_a_blocked_loop(self._under_load())
        return self._with_a_blocked_loop(self._of_slow_calls() or self._of_a_call(question.ratio))

    def explanation(self, cause: causes.CodeCause | None) -> causes.CodeExplanation:
        is_of_memory = self._question.metric in MEMORIES
        is_of_a_call = not is_of_memory and self._question.metric is not Metric.LOAD
        sessions = {"new": self._new.sessions}
        if self._has_old:
            sessions = {"old": self._old.sessions, **sessions}
        return causes.CodeExplanation(
            cause=cause,
            parts=list(self._parts()) if is_of_a_call else [],
            sessions=sessions,
            functions=[] if is_of_memory else self._tree(),
            model=self._model,
            stacks=causes.OwnStacks(*map(_own_stacks, self._calls)) if self._has_old else None,
            replaced=self._replaced if is_of_a_call else [],
        )

    def _tree(self) -> list[causes.FunctionTimes]:
        def drawn(calls: SampledCalls) -> Profile:
            # Where other threads or processes do the work, the caller's wait for them would count that time twice.
            return calls.profile([Doing.WORK, Doing.SLEEP], lambda sample: not sample.is_a_task)

        old = drawn(self._calls[0]) if self._has_old else {}
        return functions.tree(old, drawn(self._calls[-1]))

    def _parts(self) -> Iterator[causes.PartTimes]:
        def times(part: str, model: str | None, old: Series, new: Series) -> causes.PartTimes:
            old_ms = middle_mean(old or [0.0])
            new_ms = max(0.0, old_ms + _gain_ms(old, new))
            return causes.PartTimes(part, model, rounded(old_ms), rounded(new_ms))

        for old, new in self._pairs:
            uses = [use for use in (old, new) if use]
            name = uses[-1].name
            if any(use.runs for use in uses):
                yield times("runs", name, _running(old), _running(new))
            if any(use.builds for use in uses):
                yield times("builds", name, _building(old), _building(new))
        yield times("python", None, self._old.python, self._new.python)

    def _profiles(self, calls: Sequence[SampledCalls]) -> Profiles:
        return Profiles(calls[0], calls[-1], self._rank_of, self._observed[-1].process, tuple(self._opaque))

    def _findings(self, leads: Iterable[Lead], whole_ms: float) -> causes.Findings:
        """Of those leads that have enough of `whole_ms`, the largest first."""
        findings = [
            causes.Finding(lead.reason, min(1.0, lead.ms / whole_ms), self._came_with(lead.modules))
            for lead in sorted(leads, key=lambda lead: -lead.ms)
            if lead.ms >= _LEAST_SHARE * whole_ms
        ]
        explained = sum(finding.share or 0 for finding in findings if not isinstance(finding.reason, causes.NO_CAUSES))
        return causes.Findings(findings, adds_up=explained >= _ENOUGH)

    def _came_with(self, modules: frozenset[str]) -> list[PackageChanged]:
        """The upgrades that had a part in it. If nothing but packages changed, it must be one of them."""
        involved = [change for change, tops in self._upgrades.items() if tops & modules]
        not_packages = CodeChanged | TestChanged | LoadedModelsChanged
        if involved or any(isinstance(change, not_packages) for change in self._question.changes):
            return involved
        return list(self._upgrades)

    # The typical call.

    def _of_a_call(self, ratio: float) -> causes.CodeCause:
        """The typical call, made by one caller, should take `ratio` times as long."""
        old_ms = middle_mean(self._old.calls)
        call_gain_ms = _gain_ms(self._old.calls, self._new.calls)
        parts = list(self._series())
        # The noise of a large part can hide what a small one has surely gained.
        sure_gain_ms = sum(_gain_ms(*part) for part in parts if _differs_surely(*part))
        gained_ms = max(call_gain_ms, sure_gain_ms)
        seen_ratio = max(1e-3, 1 + gained_ms / old_ms)
        if math.log(seen_ratio) < math.log(ratio) * _LEAST_SEEN:
            return causes.NotReproduced(1 + call_gain_ms / old_ms)

        # Where one part got faster, the others have gained more than the call has.
        whole_ms = max(gained_ms, sum(max(0.0, _gain_ms(*part)) for part in parts))
        least_ms = _LEAST_SHARE * whole_ms
        leads = list(self._in_other_models())
        in_use_today = [(old, new) for old, new in self._pairs if new]
        # The one that gained most is first, since only one model's operators are reported.
        for old, new in sorted(in_use_today, key=lambda pair: -_gain_ms(_running(pair[0]), pair[1].running)):
            leads += self._in_a_model(old, new, least_ms)
        leads = self._with_replaced_models_as_one(leads)
        return self._findings(self._with_python(leads, least_ms), whole_ms)

    def _with_replaced_models_as_one(self, leads: list[Lead]) -> list[Lead]:
        """Replacing several models is one change. Apart, each may have too small a share to be named."""
        files = [lead for lead in leads if isinstance(lead.reason, causes.FileChanged)]
        if len(self._replaced) < 2 or not files:
            return leads
        looked_into = {lead.reason.model: lead.reason for lead in files if isinstance(lead.reason, causes.FileChanged)}
        self._replaced = [
            causes.ReplacedModel(looked_into.get(model.change.model, model.change), model.old_ms, model.new_ms)
            for model in self._replaced
        ]
        if self._model and len(files) > 1:  # one model's operators would be read as those of the whole call
            self._model = msgspec.structs.replace(self._model, operators=[], nodes=[])
        modules = frozenset().union(*(lead.modules for lead in files))
        together = Lead(causes.ModelsReplaced(self._replaced), sum(lead.ms for lead in files), modules)
        return [together, *(lead for lead in leads if lead not in files)]

    def _series(self) -> Iterator[tuple[Series, Series]]:
        """The old and the new time of each part of a call. The models that only one side runs are one part."""
        yield self._old.python, self._new.python
        yield _running_together(self._only_in_old), _running_together(self._only_in_new)
        for old, new in self._pairs:
            yield _building(old), _building(new)
            if _runs(old) and _runs(new):
                yield _running(old), _running(new)

    def _in_other_models(self) -> Iterator[Lead]:
        gone = self._only_in_old
        added = self._only_in_new
        if added:
            reason = causes.OtherModelsRun([use.name for use in added], [use.name for use in gone])
            gained_ms = _gain_ms(_running_together(gone), _running_together(added))
            yield Lead(reason, gained_ms, frozenset().union(*map(_builders_of, added)))

    def _in_a_model(self, old: ModelUse | None, new: ModelUse, least_ms: float) -> Iterator[Lead]:
        builders = _builders_of(new)
        building_ms = _gain_ms(_building(old), new.building)
        running_ms = _gain_ms(_running(old), new.running)

        reasons: list[tuple[causes.Reason, float]] = []
        if running_ms >= least_ms / 2 and old and old.runs and new.runs:
            sides = [side.subject for side in self._observed]
            inquiry = ModelInquiry(self._codebase, (old, new), sides, self._question, tries_options=not self._model)
            reasons = inquiry.reasons(1 + running_ms / max(1e-6, middle_mean(old.running)))
            self._model = self._model or inquiry.explanation

        old_builds = old.builds if old else 0
        if new.builds > old_builds:
            # A session's first run is cold, so runs that are slower for no other reason count for the building.
            cold_share = sum(share for reason, share in reasons if isinstance(reason, causes.RunsSlower))
            reasons = [(reason, share) for reason, share in reasons if not isinstance(reason, causes.RunsSlower)]
            built = causes.BuiltInTheCall(new.name, old_builds, new.builds)
            yield Lead(built, building_ms + cold_share * running_ms, builders)
        else:
            yield Lead(causes.BuildSlower(new.name), building_ms, builders)
        for reason, share in reasons:
            yield Lead(reason, share * running_ms, builders)

    def _with_python(self, leads: list[Lead], least_ms: float) -> list[Lead]:
        """The models' leads, with one for the rest of the call.

        A model in which nothing differs also slows down when other work takes its core or Python's lock. So a cause
        in Python may stand for such a model's lead too.
        """
        python_ms = max(0.0, _gain_ms(self._old.python, self._new.python))
        unexplained = [lead for lead in leads if _is_slower_for_no_reason(lead.reason)]
        explained = [lead for lead in leads if not _is_slower_for_no_reason(lead.reason)]
        both_ms = python_ms + sum(lead.ms for lead in unexplained)
        if both_ms < least_ms:
            return leads

        profiles = self._profiles(self._calls)
        if unexplained:
            lead = profiles.slower_function(both_ms)
            if lead and lead.ms >= _ENOUGH * both_ms:
                return [*explained, self._with_its_line(lead)]
        lead = profiles.slower_function(python_ms) or Lead(causes.PythonSlower(self._opaque), python_ms)
        return [*leads, self._with_its_line(lead)]

    def _with_its_line(self, lead: Lead) -> Lead:
        """A proof can't divide one long hunk, so this tells a reader where in it to look."""
        if not isinstance(lead.reason, causes.FunctionSlower) or lead.reason.function.is_a_line:
            return lead
        old, new = (
            SampledCalls(side.samples, side.sampled_by_line).profile([Doing.WORK, Doing.SLEEP])
            for side in self._observed
        )
        line = functions.costliest_line(lead.reason.function, old, new)
        return lead._replace(reason=msgspec.structs.replace(lead.reason, line=line))

    # The other metrics.

    def _of_slow_calls(self) -> causes.Findings | None:
        """What the new side's slow calls did, that as many of the old side's slowest didn't."""
        if self._question.metric not in _MOVED_BY_SLOW_CALLS:
            return None
        old, new = (sorted(side.sampled, key=_length_ns, reverse=True) for side in self._observed)
        typical_ns = statistics.median(map(_length_ns, new))
        slow = [call for call in new if _length_ns(call) > typical_ns * _SLOW_CALL]
        if not slow:
            return None
        # Any call is slow now and then on a shared machine. The calls in question are like the slowest few.
        slowest_ms = _mean_ms(slow[: len(slow) // 4 + 1])
        slow = [call for call in slow if _length_ns(call) > slowest_ms * 1e6 / 3]

        old_slow = old[: max(1, round(len(slow) * len(old) / len(new)))]
        gained_ms = _mean_ms(slow) - _mean_ms(old_slow)
        if gained_ms < _mean_ms(old_slow) * (_SLOW_CALL - 1):
            return None
        old_side, new_side = self._observed
        calls = [SampledCalls(old_side.samples, old_slow), SampledCalls(new_side.samples, slow)]
        lead = self._profiles(calls).slower_function(gained_ms, with_sessions=True)
        if lead is None:
            return None
        reason = causes.SlowCalls(len(slow) / len(new), _mean_ms(slow), typical_ns / 1e6, lead.reason)
        return self._findings([lead._replace(reason=reason)], gained_ms)

    def _under_load(self) -> causes.CodeCause:
        """A queue multiplies whatever slows one call. Only if nothing does is it the calls that hold each other up."""
        alone = self._of_a_call(_SLOWER_BY_ITSELF ** (1 / _LEAST_SEEN))
        if isinstance(alone, causes.Findings) and alone.adds_up and _differs_surely(self._old.calls, self._new.calls):
            return alone
        if isinstance(alone, causes.NotReproduced):
            alone = causes.Findings([causes.Finding(causes.OnlyUnderLoad(alone.ratio), None)], adds_up=True)
        return self._of_slow_calls() or alone

    def _of_the_load(self) -> causes.CodeCause:
        """Of the metric `load`, which ends as the first call begins."""
        old_ms, new_ms = (
            _wall_ms(calls, side.process) for calls, side in zip(self._calls, self._observed, strict=True)
        )
        if new_ms <= old_ms * self._question.ratio**_LEAST_SEEN:
            return causes.NotReproduced(new_ms / max(old_ms, 1e-3))
        lead = self._profiles(self._calls).slower_function(new_ms - old_ms, with_sessions=True)
        return self._findings([lead] if lead else [], new_ms - old_ms)

    def _of_the_memory(self) -> causes.Findings | None:
        fed = [
            causes.Finding(causes.FedOtherwise(new.name, old.runs, new.runs), None)
            for old, new in self._pairs
            if old and new and old.runs and new.runs and is_more_work(old.runs, new.runs)
        ]
        return causes.Findings(fed, adds_up=True) if fed else None

    def _of_the_blocking(self) -> causes.CodeCause | None:
        """The call itself may well have got faster, so nothing else is looked for."""
        blocked = self._profiles(self._calls).blocked_loop(middle_mean(self._new.calls))
        if blocked is None:
            return None
        came_with = self._came_with(modules_of(blocked.function, blocked.inner))
        return causes.Findings([causes.Finding(blocked, None, came_with)], adds_up=True)

    def _with_a_blocked_loop(self, cause: causes.CodeCause) -> causes.CodeCause:
        if self._is_of_the_start:
            return cause
        blocked = self._profiles(self._calls).blocked_loop(middle_mean(self._new.calls))
        gained_ms = 0 if self._question.is_under_load else _gain_ms(self._old.calls, self._new.calls)
        if not blocked or blocked.new_ms - blocked.old_ms < _LEAST_SEEN * gained_ms:
            return cause

        # The function that blocks the loop is named once. What differs about a model says more, and follows it.
        first = causes.Finding(blocked, None, self._came_with(modules_of(blocked.function, blocked.inner)))
        says_no_more = (causes.FunctionSlower, causes.OnlyUnderLoad, *causes.NO_CAUSES)
        kept = [finding for finding in _findings_in(cause) if not isinstance(finding.reason, says_no_more)]
        return causes.Findings([first, *kept], adds_up=True)


def _split(observed: Observed) -> Split:
    swapped = {str(path): name for name, path in observed.subject.old_models.items()}
    return split(observed, lambda file: swapped.get(file) or model_name(Path(file), observed.root))


def _replaced_model(old: ModelUse, new: ModelUse) -> causes.ReplacedModel:
    old_ms = middle_mean(old.running)
    new_ms = max(0.0, old_ms + _gain_ms(old.running, new.running))
    return causes.ReplacedModel(causes.FileChanged(new.name, old.name), old_ms, new_ms)


def _own_stacks(calls: SampledCalls) -> dict[causes.OwnStack, float]:
    stacks: dict[causes.OwnStack, float] = defaultdict(float)
    for stack, ms in calls.profile(list(Doing)).items():
        own = tuple((frame.file, frame.line) for frame in stack if frame.path)
        if own:
            stacks[own] += ms
    return stacks


def _samples_of_the_start(observed: Observed, metric: Metric) -> SampledCalls:
    """The one stretch of the process that the metric times: its first call, or all before that."""
    if metric is not Metric.LOAD:
        return SampledCalls(observed.samples, [observed.first])
    # Until its first call, a side also waits for its turn. So only the project's own stacks count.
    own_samples = [sample for sample in observed.samples if sample.stack[0].path]
    return SampledCalls(own_samples, [(0, observed.first[0])])


def _gain_ms(old: Series, new: Series) -> float:
    """Turn by turn, which cancels the machine's drift. An empty series stands for no time."""
    if new and len(old) == len(new):
        return middle_mean([after - before for before, after in zip(old, new, strict=True)])
    return middle_mean(new or [0.0]) - middle_mean(old or [0.0])


def _differs_surely(old: Series, new: Series) -> bool:
    if len(old) != len(new) or not new:
        return True
    return have_one_sign([after - before for before, after in zip(old, new, strict=True)], _CONFIDENCE)


def _runs(use: ModelUse | None) -> bool:
    return use is not None and bool(use.runs)


def _running(use: ModelUse | None) -> Series:
    return use.running if use else []


def _building(use: ModelUse | None) -> Series:
    return use.building if use else []


def _running_together(uses: Sequence[ModelUse]) -> Series:
    return [sum(turn) for turn in zip(*(use.running for use in uses), strict=True)]


def _builders_of(use: ModelUse) -> frozenset[str]:
    """The top-level modules that built a model's sessions, and the one that it may come with."""
    return frozenset({top_module(use.name), *(name for session in use.sessions for name in session.built.builders)})


def _is_slower_for_no_reason(reason: causes.Reason) -> bool:
    return isinstance(reason, causes.RunsSlower) and not reason.suspects


def _findings_in(cause: causes.CodeCause) -> Sequence[causes.Finding]:
    return cause.findings if isinstance(cause, causes.Findings) else []


def _length_ns(span: Span) -> int:
    start, end = span
    return end - start


def _mean_ms(spans: Sequence[Span]) -> float:
    return statistics.fmean(map(_length_ns, spans)) / 1e6


def _wall_ms(calls: SampledCalls, process: int) -> float:
    """Of all that process's threads."""
    samples = [sample for sample, _ in calls.samples if sample.process == process and not sample.is_a_task]
    return sum(sample.wall_ns for sample in samples) / 1e6
