"""Why a test's code got slower: each part of a call that gained time, and what differs about it."""

import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_ortperf.domain import code_causes as why
from pytest_ortperf.domain.changes import CodeChanged, LoadedModelsChanged, PackageChanged, TestChanged
from pytest_ortperf.domain.explanations import Question
from pytest_ortperf.domain.model_causes import ModelExplanation
from pytest_ortperf.domain.statistics import have_one_sign, middle_mean
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.description import model_name
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.targets.code.why import functions
from pytest_ortperf.targets.code.why.models import ModelInquiry
from pytest_ortperf.targets.code.why.observing import Observed, observe
from pytest_ortperf.targets.code.why.split import ModelUse, Series, Split, paired, split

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


def explain(codebase: Codebase, old: CodeSubject | None, new: CodeSubject, question: Question) -> why.CodeExplanation:
    codebase.machine.progress("tracing")
    observed = observe(codebase.machine, [old, new] if old else [new], question.ratio, question.not_after)
    splits, profiles = zip(*(_read(codebase, one) for one in observed), strict=True)
    before = splits[0] if old else Split([0.0], [0.0], {}, [])
    inquiry = _Inquiry(codebase, observed, (before, splits[-1]), profiles, question)
    cause = inquiry.cause() if old and question.ratio >= _LEAST_RATIO else None
    return why.CodeExplanation(
        cause=cause,
        parts=list(inquiry.parts()),
        sessions={"old": before.sessions, "new": splits[-1].sessions} if old else {"new": splits[-1].sessions},
        functions=functions.tree(profiles[0] if old else functions.Sampled(), profiles[-1]),
        model=inquiry.model,
    )


def _read(codebase: Codebase, observed: Observed) -> tuple[Split, functions.Sampled]:
    subject = observed.subject
    root = Path(subject.trees.moved(str(codebase.work_tree.root)))
    swapped = {str(path): name for name, path in subject.old_models.items()}
    return (
        split(observed, lambda file: swapped.get(file) or model_name(Path(file), root)),
        functions.read_stacks(observed, root),
    )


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


def _modules_of(use: ModelUse) -> set[str]:
    """The top-level modules that built a model's sessions, and the one that it may come with."""
    return {_top_module(use.name), *(name for session in use.sessions for name in session.built.builders)}


class _Inquiry:
    def __init__(
        self,
        codebase: Codebase,
        observed: Sequence[Observed],
        splits: tuple[Split, Split],
        profiles: Sequence[functions.Sampled],
        question: Question,
    ) -> None:
        self._codebase, self._observed, self._profiles, self._question = codebase, observed, profiles, question
        self._old, self._new = splits
        self._pairs = paired(list(self._old.models.values()), list(self._new.models.values()))
        lone = [pair for pair in self._pairs if not all(use and use.runs for use in pair)]
        self._only_in_old = [old for old, _ in lone if old and old.runs]
        self._only_in_new = [new for _, new in lone if new and new.runs]
        used = [codebase.packages.used(one.seen, one.subject.trees) for one in observed]
        self._opaque = used[-1].opaque
        self._upgrades: Mapping[PackageChanged, set[str]] = {
            change: {top for one in used for top in one.modules.get(change.name, ())}
            for change in question.changes
            if isinstance(change, PackageChanged)
        }
        """Each package that changed, with its top-level modules."""
        self.model: ModelExplanation | None = None

    def parts(self) -> Iterator[why.PartTimes]:
        def times(part: str, model: str | None, old: Series, new: Series) -> why.PartTimes:
            old_ms = middle_mean(old or [0.0])
            return why.PartTimes(part, model, rounded(old_ms), rounded(max(0.0, old_ms + _gain_ms(old, new))))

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

    def cause(self) -> why.CodeCause:
        old_ms, call_ms = middle_mean(self._old.calls), _gain_ms(self._old.calls, self._new.calls)
        # The noise of a large part can hide what a small one has surely gained.
        gained_ms = max(call_ms, sum(_gain_ms(*both) for both in self._series() if _differs_surely(*both)))
        seen = max(1e-3, 1 + gained_ms / old_ms)
        if math.log(seen) < math.log(self._question.ratio) * _LEAST_SEEN:
            return why.NotReproduced(1 + call_ms / old_ms)
        # Where one part got faster, the others have gained more than the call has.
        whole_ms = max(gained_ms, sum(max(0.0, _gain_ms(*both)) for both in self._series()))
        least_ms = _LEAST_SHARE * whole_ms
        found = [*self._in_python(least_ms), *self._in_other_models()]
        for old, new in sorted(self._pairs, key=lambda pair: -statistics.fmean(pair[1].running if pair[1] else [0])):
            found += self._in_a_model(old, new, least_ms) if new else ()
        findings = [
            why.Finding(reason, min(1.0, ms / whole_ms), self._came_with(modules))
            for reason, ms, modules in sorted(found, key=lambda one: -one[1])
            if ms >= least_ms
        ]
        named = (one for one in findings if not isinstance(one.reason, why.RunsSlower | why.PythonSlower))
        return why.Findings(findings, adds_up=sum(one.share for one in named) >= _ENOUGH)

    def _in_other_models(self) -> Iterator[tuple[why.Reason, float, set[str]]]:
        gone, added = self._only_in_old, self._only_in_new
        if added:
            reason = why.OtherModelsRun([use.name for use in added], [use.name for use in gone])
            yield reason, _gain_ms(_running(gone), _running(added)), set().union(*map(_modules_of, added))

    def _in_a_model(
        self, old: ModelUse | None, new: ModelUse, least_ms: float
    ) -> Iterator[tuple[why.Reason, float, set[str]]]:
        """Each reason, the time that it accounts for, and the top-level modules that had a part in it."""
        builders = _modules_of(new)
        building_ms = _gain_ms(old.building if old else [], new.building)
        running_ms = _gain_ms(old.running if old else [], new.running)
        reasons: list[tuple[why.Reason, float]] = []
        if running_ms >= least_ms / 2 and old and old.runs and new.runs:
            inquiry = ModelInquiry(self._codebase, (old, new), [one.subject for one in self._observed], self._question)
            reasons = inquiry.reasons(1 + running_ms / max(1e-6, middle_mean(old.running)))
            self.model = self.model or inquiry.explanation
        if new.builds > (old.builds if old else 0):
            # A session's first run is cold.
            cold = sum(share for reason, share in reasons if isinstance(reason, why.RunsSlower))
            reasons = [one for one in reasons if not isinstance(one[0], why.RunsSlower)]
            built = why.BuiltInTheCall(new.name, old.builds if old else 0, new.builds)
            yield built, building_ms + cold * running_ms, builders
        else:
            yield why.BuildSlower(new.name), building_ms, builders
        yield from ((reason, share * running_ms, builders) for reason, share in reasons)

    def _in_python(self, least_ms: float) -> Iterator[tuple[why.Reason, float, set[str]]]:
        gained_ms = _gain_ms(self._old.python, self._new.python)
        if gained_ms < least_ms:
            return
        edited = {path for one in self._question.changes if isinstance(one, CodeChanged) for path in one.paths}
        upgraded = {top for tops in self._upgrades.values() for top in tops}
        root = self._codebase.work_tree.root

        def rank_of(file: str) -> int:
            """What changed is likelier to be the cause than what didn't, and the user's own code than a library."""
            is_own = bool(file) and os.path.isfile(root / file)
            return 2 if file in edited or (not is_own and _top_module(file) in upgraded) else int(is_own)

        if found := functions.culprit(self._profiles[0], self._profiles[-1], rank_of):
            modules = {_top_module(one.file) for one in (found.function, found.inner) if one}
            reason = why.FunctionSlower(found.function, found.is_new, found.inner, self._opaque)
            yield reason, gained_ms * found.share, modules
        else:
            yield why.PythonSlower(self._opaque), gained_ms, set()

    def _came_with(self, modules: set[str]) -> list[PackageChanged]:
        """The upgrades that had a part in it. If nothing but packages changed, it must be one of them."""
        involved = [change for change, tops in self._upgrades.items() if tops & modules]
        is_edited = any(isinstance(one, CodeChanged | TestChanged) for one in self._question.changes)
        has_other_models = any(isinstance(one, LoadedModelsChanged) for one in self._question.changes)
        return involved if involved or is_edited or has_other_models else list(self._upgrades)


def _top_module(file: str) -> str:
    return file.partition("/")[0].removesuffix(".py")
