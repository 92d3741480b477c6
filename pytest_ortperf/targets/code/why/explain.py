"""Why a test's code failed: what differs in the metric that failed, under the conditions in which it did."""

import ast
import contextlib
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import ModelExplanation, Question
from pytest_ortperf.domain.changes import CodeChanged, LoadedModelsChanged, PackageChanged, TestChanged, differences
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import Quantity
from pytest_ortperf.domain.metrics import MEMORIES, TAILS, Metric
from pytest_ortperf.domain.statistics import have_one_sign, middle_mean
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.targets.code.codebase import Codebase, model_name
from pytest_ortperf.targets.code.subject import CodeSubject, Trial
from pytest_ortperf.targets.code.why import functions
from pytest_ortperf.targets.code.why.functions import Lead, Profiles, culprit, top_module
from pytest_ortperf.targets.code.why.models import (
    ModelInquiry,
    ModelUse,
    Series,
    Split,
    is_more_work,
    options_of,
    paired,
    settings_of,
    split,
)
from pytest_ortperf.targets.code.why.profiles import (
    Doing,
    Frame,
    Observed,
    Profile,
    SampledCalls,
    Span,
    Stack,
    StackSample,
    is_about_the_start,
    is_in_a_session,
    observe,
    source_lines,
    within,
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
# Tried by itself, a setting must account for this share of the slowdown, in logarithms.
_LEAST_BY_ITSELF = 0.4


def explain(
    codebase: Codebase, old: CodeSubject | None, new: CodeSubject, question: Question
) -> causes.CodeExplanation:
    subjects = [old, new] if old else [new]
    for tries_left in reversed(range(_TRIES)):
        codebase.machine.progress("tracing")
        before_s = question.time_left_s()
        inquiry = _Inquiry(codebase, subjects, observe(codebase, subjects, question), question)
        cause = inquiry.cause() if old and question.ratio >= _LEAST_RATIO else None
        has_time = 2 * (before_s - question.time_left_s()) < question.time_left_s()
        if not (isinstance(cause, causes.NotReproduced) and tries_left and has_time):
            break
    return inquiry.explanation(cause)


def _gain_ms(old: Series, new: Series) -> float:
    """Turn by turn, which cancels the machine's drift. An empty series stands for no time."""
    if new and len(old) == len(new):
        return middle_mean([after - before for before, after in zip(old, new, strict=True)])
    return middle_mean(new or [0.0]) - middle_mean(old or [0.0])


def _differs_surely(old: Series, new: Series) -> bool:
    if len(old) != len(new) or not new:
        return True
    return have_one_sign([after - before for before, after in zip(old, new, strict=True)], _CONFIDENCE)


def _running(uses: Sequence[ModelUse]) -> Series:
    return [sum(turn) for turn in zip(*(use.running for use in uses), strict=True)]


def _modules_of(use: ModelUse) -> frozenset[str]:
    """The top-level modules that built a model's sessions, and the one that it may come with."""
    return frozenset({top_module(use.name), *(name for session in use.sessions for name in session.built.builders)})


class _Inquiry:
    def __init__(
        self, codebase: Codebase, subjects: Sequence[CodeSubject], observed: Sequence[Observed], question: Question
    ) -> None:
        self._codebase, self._subjects, self._observed, self._question = codebase, subjects, observed, question
        self._is_of_the_start = is_about_the_start(subjects, question)
        for one in observed if self._is_of_the_start else ():
            one.turns = [[one.first]]
        self._old, self._new = [Split([0.0], [0.0], {}, []), *map(_split, observed)][-2:]
        self._pairs = paired(list(self._old.models.values()), list(self._new.models.values()))
        lone = [pair for pair in self._pairs if not all(use and use.runs for use in pair)]
        self._only_in_old = [old for old, _ in lone if old and old.runs]
        self._only_in_new = [new for _, new in lone if new and new.runs]
        used = [codebase.distributions.used(module.file for module in one.seen.modules) for one in observed]
        self._opaque = sorted(used[-1].opaque)
        self._upgrades: Mapping[PackageChanged, set[str]] = {
            change: {top for one in used for top in one.modules.get(change.name, ())}
            for change in question.changes
            if isinstance(change, PackageChanged)
        }
        """Each package that changed, with its top-level modules."""
        self._model: ModelExplanation | None = None
        self._tried: list[causes.SettingTried] = []
        edited = {path for one in question.changes if isinstance(one, CodeChanged | TestChanged) for path in one.paths}
        upgraded = {top for tops in self._upgrades.values() for top in tops}
        self._rank_of = functions.ranking(observed[0].root, edited, upgraded)
        self._calls = [calls_of(one, question.metric) if self._is_of_the_start else one.calls for one in observed]

    def _profiles(self, calls: Sequence[SampledCalls]) -> Profiles:
        return Profiles(calls[0], calls[-1], self._rank_of, self._observed[-1].process, tuple(self._opaque))

    def explanation(self, cause: causes.CodeCause | None) -> causes.CodeExplanation:
        has_old, is_of_a_call = len(self._observed) > 1, self._question.metric not in (Metric.LOAD, *MEMORIES)
        # Where other threads or processes do the work, the caller's wait for them would count that time twice.
        drawn = [one.profile([Doing.WORK, Doing.SLEEP], lambda sample: not sample.is_a_task) for one in self._calls]
        return causes.CodeExplanation(
            cause=cause,
            parts=list(self._parts()) if is_of_a_call else [],
            sessions={"old": self._old.sessions, "new": self._new.sessions} if has_old else {"new": self._new.sessions},
            functions=functions.tree(drawn[0] if has_old else {}, drawn[-1])
            if self._question.metric not in MEMORIES
            else [],
            model=self._model,
            tried=self._tried,
        )

    def _parts(self) -> Iterator[causes.PartTimes]:
        def times(part: str, model: str | None, old: Series, new: Series) -> causes.PartTimes:
            old_ms = middle_mean(old or [0.0])
            return causes.PartTimes(part, model, rounded(old_ms), rounded(max(0.0, old_ms + _gain_ms(old, new))))

        for old, new in self._pairs:
            name = next(use.name for use in (new, old) if use)
            if any(use and use.runs for use in (old, new)):
                yield times("runs", name, old.running if old else [], new.running if new else [])
            if any(use and use.builds for use in (old, new)):
                yield times("builds", name, old.building if old else [], new.building if new else [])
        yield times("python", None, self._old.python, self._new.python)

    def _series(self) -> Iterator[tuple[Series, Series]]:
        """The old and the new time of each part of a call. The models that only one side runs are one part."""
        yield self._old.python, self._new.python
        yield _running(self._only_in_old), _running(self._only_in_new)
        for old, new in self._pairs:
            yield old.building if old else [], new.building if new else []
            if old and new and old.runs and new.runs:
                yield old.running, new.running

    def cause(self) -> causes.CodeCause:
        question, metric = self._question, self._question.metric
        is_loaded = bool(question.per_s or question.callers)
        if metric in MEMORIES:
            cause = self._of_the_memory()
        elif metric is Metric.LOAD:
            cause = self._of_the_load()
        elif is_loaded:
            cause = self._under_load()
        else:
            cause = (metric in (Metric.MEAN, *TAILS) and self._of_slow_calls()) or self._of_a_call(question.ratio)
        cause = self._with_settings_tried(cause)
        blocked = self._profiles(self._calls).blocked_loop(middle_mean(self._new.calls))
        gained_ms = 0 if is_loaded else _gain_ms(self._old.calls, self._new.calls)
        if self._is_of_the_start or not blocked or blocked.new_ms - blocked.old_ms < _LEAST_SEEN * gained_ms:
            return cause
        # The function that blocks the loop is named once. What differs about a model says more, and follows it.
        others = cause.findings if isinstance(cause, causes.Findings) else []
        kept = [one for one in others if not isinstance(one.reason, (causes.FunctionSlower, *causes.NO_CAUSES))]
        return causes.Findings(
            [causes.Finding(blocked, None, self._came_with(_modules_in(blocked))), *kept], adds_up=True
        )

    def _findings(self, leads: Iterable[Lead], whole_ms: float) -> causes.Findings:
        findings = [
            causes.Finding(reason, min(1.0, ms / whole_ms), self._came_with(modules))
            for reason, ms, modules in sorted(leads, key=lambda one: -one.ms)
            if ms >= _LEAST_SHARE * whole_ms
        ]
        named = (one.share or 0 for one in findings if not isinstance(one.reason, causes.NO_CAUSES))
        return causes.Findings(findings, adds_up=sum(named) >= _ENOUGH)

    def _of_a_call(self, ratio: float) -> causes.CodeCause:
        """The typical call, made by one caller, should take `ratio` times as long."""
        old_ms, call_ms = middle_mean(self._old.calls), _gain_ms(self._old.calls, self._new.calls)
        # The noise of a large part can hide what a small one has surely gained.
        gained_ms = max(call_ms, sum(_gain_ms(*both) for both in self._series() if _differs_surely(*both)))
        seen = max(1e-3, 1 + gained_ms / old_ms)
        if math.log(seen) < math.log(ratio) * _LEAST_SEEN:
            return causes.NotReproduced(1 + call_ms / old_ms)
        # Where one part got faster, the others have gained more than the call has.
        whole_ms = max(gained_ms, sum(max(0.0, _gain_ms(*both)) for both in self._series()))
        leads = list(self._in_other_models())
        for old, new in sorted(self._pairs, key=lambda pair: -statistics.fmean(pair[1].running if pair[1] else [0])):
            leads += self._in_a_model(old, new, _LEAST_SHARE * whole_ms) if new else ()
        return self._findings(self._with_python(leads, _LEAST_SHARE * whole_ms), whole_ms)

    def _with_python(self, leads: list[Lead], least_ms: float) -> list[Lead]:
        """A model in which nothing differs also slows down when other work takes its core or Python's lock."""
        python_ms, profiles = max(0.0, _gain_ms(self._old.python, self._new.python)), self._profiles(self._calls)
        slowed = [one for one in leads if isinstance(one.reason, causes.RunsSlower) and not one.reason.suspects]
        both_ms, others = python_ms + sum(one.ms for one in slowed), [one for one in leads if one not in slowed]
        if both_ms < least_ms:
            return leads
        if started := profiles.started_processes():
            return [*others, Lead(started, both_ms)]
        if slowed and (lead := profiles.slower_function(both_ms)) and lead.ms >= _ENOUGH * both_ms:
            return [*others, lead]
        return [*leads, profiles.slower_function(python_ms) or Lead(causes.PythonSlower(self._opaque), python_ms)]

    def _of_slow_calls(self) -> causes.Findings | None:
        """What the new side's slow calls did, that as many of the old side's slowest didn't."""
        old, new = (sorted(one.sampled, key=lambda span: span[0] - span[1]) for one in self._observed)
        typical_ns = statistics.median(end - start for start, end in new)
        slow = [(start, end) for start, end in new if end - start > typical_ns * _SLOW_CALL]
        # Any call is slow now and then on a shared machine. The calls in question are like the slowest few.
        slow = [(start, end) for start, end in slow if end - start > _ms(slow[: len(slow) // 4 + 1]) * 1e6 / 3]
        like_them = old[: max(1, round(len(slow) * len(old) / len(new)))]
        if not slow or (gained_ms := _ms(slow) - _ms(like_them)) < _ms(like_them) * (_SLOW_CALL - 1):
            return None
        calls = [SampledCalls(one.samples, spans) for one, spans in zip(self._observed, (like_them, slow), strict=True)]
        if (lead := self._profiles(calls).slower_function(gained_ms, with_sessions=True)) is None:
            return None
        reason = causes.SlowCalls(len(slow) / len(new), _ms(slow), typical_ns / 1e6, lead.reason)
        return self._findings([lead._replace(reason=reason)], gained_ms)

    def _under_load(self) -> causes.CodeCause:
        """A queue multiplies whatever slows one call. Only if nothing does is it the calls that hold each other up."""
        alone = self._of_a_call(_SLOWER_BY_ITSELF ** (1 / _LEAST_SEEN))
        calls = [SampledCalls(one.samples, one.under_load, one.calls_under_load) for one in self._observed]
        profiles = self._profiles(calls)
        if isinstance(alone, causes.Findings) and alone.adds_up and _differs_surely(self._old.calls, self._new.calls):
            return alone
        if reason := profiles.lock() or profiles.fewer_threads():
            return causes.Findings([causes.Finding(reason, None)], adds_up=True)
        return (self._question.metric in (Metric.MEAN, *TAILS) and self._of_slow_calls()) or alone

    def _of_the_load(self) -> causes.CodeCause:
        old_ms, new_ms = (
            sum(sample.wall_ns for sample, _ in calls.samples if sample.process == one.process and not sample.is_a_task)
            / 1e6
            for calls, one in zip(self._calls, self._observed, strict=True)
        )
        if new_ms <= old_ms * self._question.ratio**_LEAST_SEEN:
            return causes.NotReproduced(new_ms / max(old_ms, 1e-3))
        lead = self._profiles(self._calls).slower_function(new_ms - old_ms, with_sessions=True)
        return self._findings(filter(None, [lead]), new_ms - old_ms)

    def _of_the_memory(self) -> causes.CodeCause:
        if (found := allocation(self._observed, self._question.metric)) is None:
            return causes.Findings([], adds_up=False)
        reason, is_in_a_session = found
        fed = [
            causes.FedOtherwise(new.name, old.runs, new.runs)
            for old, new in self._pairs
            if old and new and old.runs and new.runs and is_more_work(old.runs, new.runs)
        ]
        reasons: list[causes.Reason] = [*fed, reason] if is_in_a_session else [reason, *fed]
        return causes.Findings([causes.Finding(one, None) for one in reasons], adds_up=True)

    def _with_settings_tried(self, cause: causes.CodeCause) -> causes.CodeCause:
        """What didn't change keeps the blame only for what the settings don't account for."""
        models = [(old, new) for old, new in self._pairs if old and new]
        findings = cause.findings if isinstance(cause, causes.Findings) else []
        is_named = any(
            isinstance(one.reason, causes.SettingsChanged) and (one.share or 0) >= _ENOUGH for one in findings
        )
        if is_named and sum(len(differing(*both)) for both in models) == 1:
            return cause
        self._tried = list(tried(self._codebase.machine, self._subjects, models, self._question))
        shares = [(one.setting, math.log(one.ratio or 1) / math.log(self._question.ratio)) for one in self._tried]
        guilty = [causes.Finding(one, min(1.0, share)) for one, share in shares if share >= _LEAST_BY_ITSELF]
        if not guilty:
            return cause
        left = 1 - sum(one.share or 0 for one in guilty)
        unchanged = (
            causes.FunctionSlower,
            causes.SlowCalls,
            causes.SettingsChanged,
            causes.SeveralDifferences,
            *causes.NO_CAUSES,
        )
        others = [one for one in findings if not isinstance(one.reason, unchanged) and left >= _LEAST_SHARE]
        return causes.Findings([*sorted(guilty, key=lambda one: -(one.share or 0)), *others], adds_up=True)

    def _in_other_models(self) -> Iterator[Lead]:
        gone, added = self._only_in_old, self._only_in_new
        if added:
            reason = causes.OtherModelsRun([use.name for use in added], [use.name for use in gone])
            yield Lead(reason, _gain_ms(_running(gone), _running(added)), frozenset().union(*map(_modules_of, added)))

    def _in_a_model(self, old: ModelUse | None, new: ModelUse, least_ms: float) -> Iterator[Lead]:
        builders = _modules_of(new)
        building_ms = _gain_ms(old.building if old else [], new.building)
        running_ms = _gain_ms(old.running if old else [], new.running)
        reasons: list[tuple[causes.Reason, float]] = []
        if running_ms >= least_ms / 2 and old and old.runs and new.runs:
            inquiry = ModelInquiry(self._codebase, (old, new), [one.subject for one in self._observed], self._question)
            reasons = inquiry.reasons(1 + running_ms / max(1e-6, middle_mean(old.running)))
            self._model = self._model or inquiry.explanation
        if new.builds > (old.builds if old else 0):
            # A session's first run is cold.
            cold = sum(share for reason, share in reasons if isinstance(reason, causes.RunsSlower))
            reasons = [one for one in reasons if not isinstance(one[0], causes.RunsSlower)]
            built = causes.BuiltInTheCall(new.name, old.builds if old else 0, new.builds)
            yield Lead(built, building_ms + cold * running_ms, builders)
        else:
            yield Lead(causes.BuildSlower(new.name), building_ms, builders)
        yield from (Lead(reason, share * running_ms, builders) for reason, share in reasons)

    def _came_with(self, modules: frozenset[str]) -> list[PackageChanged]:
        """The upgrades that had a part in it. If nothing but packages changed, it must be one of them."""
        involved = [change for change, tops in self._upgrades.items() if tops & modules]
        is_edited = any(isinstance(one, CodeChanged | TestChanged) for one in self._question.changes)
        has_other_models = any(isinstance(one, LoadedModelsChanged) for one in self._question.changes)
        return involved if involved or is_edited or has_other_models else list(self._upgrades)


def _split(observed: Observed) -> Split:
    swapped = {str(path): name for name, path in observed.subject.old_models.items()}
    return split(observed, lambda file: swapped.get(file) or model_name(Path(file), observed.root))


def _ms(spans: Sequence[Span]) -> float:
    return statistics.fmean(end - start for start, end in spans) / 1e6


def _modules_in(blocked: causes.LoopBlocked) -> frozenset[str]:
    return frozenset(top_module(one.file) for one in (blocked.function, blocked.inner) if one)


# Trying each setting of a session that differs, by itself, inside the user's own code.
#
# A setting may slow what runs beside the model, as threads that spin do. The model's own time doesn't show that.


# Each costs two pairs of processes.
_MOST_TRIED, _PAIRS = 3, 2


def tried(
    machine: Machine, sides: Sequence[CodeSubject], models: Sequence[tuple[ModelUse, ModelUse]], question: Question
) -> Iterator[causes.SettingTried]:
    """Every setting that differs, whether or not there was time to try it."""
    count = 0
    for old, new in models:
        for name, was, now in differing(old, new):
            ratio, count = None, count + 1
            if count <= _MOST_TRIED and name != "provider":
                # onnxruntime can't be told to unset an entry, so the side that lacks it gets the other's value.
                side, use, value = (sides[1], new, was) if was else (sides[0], old, now)
                with contextlib.suppress(OrtperfError):
                    ratio = _ratio(machine, side, use, {name: value or ""}, question) ** (-1 if was else 1)
            yield causes.SettingTried(causes.SettingsChanged(new.name, [(name, was, now)]), ratio)


def differing(old: ModelUse, new: ModelUse) -> list[tuple[str, str | None, str | None]]:
    return list(differences(settings_of(old.busiest), settings_of(new.busiest))) if old.busiest and new.busiest else []


def _ratio(machine: Machine, side: CodeSubject, use: ModelUse, setting: dict[str, str], question: Question) -> float:
    """How many times worse the failed metric is with the setting than without. Raises OrtperfError."""
    assert use.busiest is not None
    threads = int(setting.pop("threads", 0)) or None
    trial = Trial(os.path.basename(use.busiest.model_file), options_of(setting, []), threads)
    if not (trial.options or threads):
        raise OrtperfError("It can't be set from outside.")
    side, metric = replace(side, time_left_s=question.time_left_s), question.metric
    pairs = Pairs(machine, side, replace(side, trial=trial), Needs([metric], question.callers))
    scores = pairs.replay_times(_PAIRS).scores.get(Quantity(metric), [])
    if len(scores) < _PAIRS:
        raise OrtperfError("The metric wasn't measured.")
    log_ratio = statistics.fmean(score.value for score in scores)
    return math.exp(-log_ratio if metric.more_is_better else log_ratio)


# Why a process's own figures got worse: its load, its first call, or its memory.


def calls_of(observed: Observed, metric: Metric) -> SampledCalls:
    """The one stretch of the process that the metric times. Until its first call, a side also waits for its turn."""
    if metric is not Metric.LOAD:
        return SampledCalls(observed.samples, [observed.first])
    return SampledCalls([one for one in observed.samples if one.stack[0].path], [(0, observed.first[0])])


def allocation(observed: Sequence[Observed], metric: Metric) -> tuple[causes.AllocatesMore, bool] | None:
    """The line, and whether onnxruntime allocates for it."""
    grows = metric is Metric.MEMORY_GROWTH
    old, new = (_growth(one) if grows else _peaks(one.samples) for one in observed)
    # The line that allocates is what a reader needs, whether it changed or a caller now asks for more.
    if (found := culprit(old, new, lambda frame: bool(frame.path), by_line=True)) is None:
        return None
    is_in_a_child = any(one.stack == found.stack and one.process != observed[1].process for one in observed[1].samples)
    added = min(found.new - found.old, sum(new.values()) - sum(old.values()))
    return causes.AllocatesMore(found.function, added, grows, is_in_a_child), is_in_a_session(found.stack)


def _peaks(samples: Iterable[StackSample]) -> Profile:
    """By how much each stack raised a process's peak. Children that do the same, one after another, count once."""
    by_process: dict[Stack, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for sample in samples:
        if sample.peak_bytes:
            by_process[sample.stack][sample.process] += sample.peak_bytes
    return {stack: max(own.values()) for stack, own in by_process.items()}


def _growth(observed: Observed) -> Profile:
    """The bytes that each stack keeps from one call. Python knows its own exactly. Of others, only the peak shows."""
    held: Profile = defaultdict(float)
    for frames, size in observed.allocations.sites if observed.allocations else ():
        own = [(*observed.files.of(file), line) for file, line in frames]
        held[tuple(Frame(_function_at(path, line), name, line, line, path) for name, path, line in own if path)] += size
    peaks = _peaks(sample for sample, _ in within(observed.samples, observed.sampled))
    found = held if sum(held.values()) >= sum(peaks.values()) / 2 else peaks
    return {stack: size / len(observed.sampled) for stack, size in found.items()}


def _function_at(path: str, line: int) -> str:
    name = "<module>"
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("\n".join(source_lines(path)))):  # outer ones come first
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.lineno <= line <= (
                node.end_lineno or 0
            ):
                name = node.name
    return name
