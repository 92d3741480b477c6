"""Part of the last step of a case: finding why it got slower. This changes no verdict."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from pytest_ortperf.domain.causes import Explanation, Question
from pytest_ortperf.domain.changes import changes_the_work
from pytest_ortperf.domain.checks import Against, Ratio, State
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.metrics import DECODING, Metric
from pytest_ortperf.domain.results import CommitShare
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Judgement, Plan
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.opening import Opened
from pytest_ortperf.gate.project import Project
from pytest_ortperf.judge.replay import ratios
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.target import Comparable, Recorded
from pytest_ortperf.versions.version import Version

# Explaining may take as long as measuring did, and this much more.
_EXTRA_S = 30.0


def explain(
    machine: Machine,
    target: Comparable,
    key: str,
    plan: Plan,
    judgement: Judgement,
    old_sides: Mapping[Against, Subject],
    measuring_s: float,
    needs: Needs = Needs(),  # noqa: B008 (it is immutable)
) -> Explanation:
    """A slowdown on the same work is explained first, since a change of inputs explains itself.

    `needs` are those that the case was measured with.
    """
    failed = {answer.check.against for answer in judgement.answers if answer.state is State.FAILED}
    against = Against.SAME_WORK if Against.SAME_WORK in failed else Against.OLD_SIDE
    label, metric, ratio = None, Metric.MEDIAN, 1.0
    if old_sides and target.recipe.code:
        metric, ratio = _failed_metric(judgement, against)
    elif old_sides:
        label, ratio = _what_to_explain(target.subject, judgement, against)
    is_loaded = metric in plan.under_load or metric is Metric.THROUGHPUT
    not_after = machine.now() + measuring_s + _EXTRA_S
    question = Question(
        key=key,
        changes=[change for change in plan.changes if against is Against.OLD_SIDE or not changes_the_work(change)],
        ratio=ratio,
        metric=metric,
        per_s=needs.schedule.per_s if needs.schedule and metric in plan.under_load else None,
        callers=needs.caller_count(target.subject)
        if is_loaded and (needs.callers or metric is Metric.THROUGHPUT)
        else None,
        label=label,
        time_left_s=lambda: not_after - machine.now(),
    )
    try:
        return target.explain(old_sides.get(against), question)
    except (OrtperfError, TimeoutError):
        if question.time_left_s() > 0:
            raise
        raise OrtperfError(f"it was stopped at its limit of {measuring_s + _EXTRA_S:.0f} s") from None


def _what_to_explain(subject: Subject, judgement: Judgement, against: Against) -> tuple[str | None, float]:
    """The label of a part or a feed, and the ratio of its time. If the usual calls got slower, they come first."""
    ratios = judgement.ratios[against]
    failed = {
        one.check.metric for one in judgement.answers if one.state is State.FAILED and one.check.against is against
    }
    found = [
        (part.label, ratios[part.metric].value ** (-1 if part.metric.more_is_better else 1))
        for part in subject.parts
        if part.metric in failed.intersection(DECODING)
    ]
    found += [(one.label, one.ratio.value) for one in judgement.feeds.get(against, ()) if one.state is State.FAILED]
    if Metric.MEDIAN in failed or not found:
        return None, ratios[Metric.MEDIAN].value
    return max(found, key=lambda one: one[1])


def _failed_metric(judgement: Judgement, against: Against) -> tuple[Metric, float]:
    """For code: the one that tells most, and how many times worse it is. If none that is timed failed, the median."""
    ratios = judgement.ratios[against]
    failed = [
        one
        for one in judgement.answers
        if one.state is State.FAILED and one.check.against is against and one.check.is_measured
    ]
    metric = min(failed, key=lambda one: one.telling_rank).check.metric if failed else Metric.MEDIAN
    return metric, ratios[metric].value ** (-1 if metric.more_is_better else 1)


# Which commits a slowdown since the baseline came from. This changes no verdict.


# A longer history is measured in so many stretches, and a stretch with this share of the slowdown is divided again.
_MOST_STRETCHES, _WORTH_DIVIDING = 8, 0.2
# Three pairs give a ratio to about one percent. Two are enough to tell main's part from the rest.
_PAIRS, _PAIRS_FOR_MAIN = 3, 2
_LEAST_SHARE = 0.05


def commits_behind(project: Project, opened: Opened, recorded: Recorded, judgement: Judgement) -> list[CommitShare]:
    """With a limit on drift, each commit that has a share. Otherwise only what was already on the main branch."""
    failed = (one for one in judgement.answers if one.state is State.FAILED and one.check.against is Against.OLD_SIDE)
    worst = min((one for one in failed if isinstance(one.found, Ratio)), key=lambda one: one.telling_rank, default=None)
    if worst is None or not isinstance(worst.found, Ratio) or not project.versions.work_tree.is_in_git:
        return []
    history = _History(project, opened, recorded, worst.check.metric, worst.found.value)
    return list(history.on_main() if opened.job.case.rules.drift is None else history.each_commit())


class _History:
    def __init__(self, project: Project, opened: Opened, recorded: Recorded, metric: Metric, ratio: float) -> None:
        self._project, self._target, self._whole = project, opened.target, math.log(ratio)
        self._metric = Metric.MEDIAN if metric is Metric.FEED else metric
        self._needs = Needs([self._metric], opened.job.case.rules.callers)
        self._repository = repository = project.versions.history.repository
        first = (
            project.codebase.version_of(recorded)
            if recorded.record.recipe.code
            else Version(commit=recorded.brought_by())
        )
        # Edits that were recorded are committed later. Until then, commits lack what the baseline has.
        since = f"{brought}^" if first.recorded and (brought := recorded.brought_by()) else first.commit
        has_commits = first.commit and since and repository.commit(since)
        names = self._target.files_that_matter
        self._versions = [first, *(project.versions.between(since or "", "HEAD", names)[1:] if has_commits else ())]
        """The baseline's, and then each commit that may matter."""
        self._main = repository.main_branch()
        tips = filter(
            None, map(repository.commit, [self._main, f"{repository.remote()}/{self._main}"] if self._main else [])
        )
        self._tips = list(tips)

    def _is_on_main(self, version: Version) -> bool:
        return any(self._repository.is_ancestor(version.commit, tip) for tip in self._tips if version.commit)

    def on_main(self) -> Iterator[CommitShare]:
        first, *later = self._versions
        if merged := list(itertools.takewhile(self._is_on_main, later)):
            is_all = not self._target.between(merged[-1], Version()).changes
            log = self._whole if is_all else self._log_ratio(first, merged[-1], _PAIRS_FOR_MAIN)
            yield from [self._share(merged, log)] * (log / self._whole >= _WORTH_DIVIDING)

    def each_commit(self) -> Iterator[CommitShare]:
        versions = [*self._versions, Version()]
        steps = self._stretches(versions) if len(versions) > 2 else ()
        return (self._share(own, log) for own, log in steps if log / self._whole >= _LEAST_SHARE)

    def _stretches(self, versions: Sequence[Version]) -> Iterator[tuple[Sequence[Version], float]]:
        """The first version is the one before them all."""
        size = math.ceil((len(versions) - 1) / _MOST_STRETCHES)
        for start in range(0, len(versions) - 1, size):
            own = versions[start : start + size + 1]
            log = self._log_ratio(own[0], own[-1], _PAIRS)
            yield from self._stretches(own) if size > 1 and log / self._whole >= _WORTH_DIVIDING else [(own[1:], log)]

    def _log_ratio(self, older: Version, newer: Version, pairs: int) -> float:
        self._project.machine.progress(f"measuring {newer.label}")
        step = self._target.between(older, newer)
        if not step.changes:
            return 0
        old = step.old_subjects()[Against.OLD_SIDE]
        if isinstance(old, Exception):
            raise old
        replay = Pairs(self._project.machine, old, step.subject, self._needs).replay_times(pairs)
        return math.log(ratios(replay).get(self._metric, Ratio(1)).value)

    def _share(self, versions: Sequence[Version], log: float) -> CommitShare:
        last = versions[-1]
        return CommitShare(
            commit=last.commit,
            label=last.label,
            count=len(versions),
            ratio=rounded(math.exp(log)),
            share=round(min(1.0, log / self._whole), 2),
            branch=self._main if self._is_on_main(last) else None,
        )
