"""Which commits a slowdown since the baseline came from, and which of their lines. This changes no verdict."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from pytest_ortperf.domain.causes import CodeExplanation, Explanation
from pytest_ortperf.domain.checks import Against, Answer, Ratio
from pytest_ortperf.domain.errors import Unobtainable, WorkerError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.proof import Proof
from pytest_ortperf.domain.results import CommitShare
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.gate.gather import Judged
from pytest_ortperf.gate.opening import Opened
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.proof import Failure, prove
from pytest_ortperf.gate.proof_search import NotProved
from pytest_ortperf.judge.replay import ratios
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.targets.target import Recorded
from pytest_ortperf.versions.version import Version

# A longer history is measured in so many stretches, and a stretch with this share of the slowdown is divided again.
_MOST_STRETCHES = 8
_LARGE_SHARE = 0.2
# Three pairs give a ratio to about one percent. Two are enough to tell main's part from the rest.
_PAIRS = 3
_PAIRS_FOR_MAIN = 2
_LEAST_SHARE = 0.05


def commits_behind(
    project: Project, opened: Opened, recorded: Recorded, judged: Judged, explanation: Explanation
) -> list[CommitShare]:
    """With a limit on drift, each commit that has a share. Otherwise only what was already on the main branch."""
    failed = [answer for answer in judged.judgement.failed(Against.OLD_SIDE) if isinstance(answer.found, Ratio)]
    if not failed or not project.versions.work_tree.is_in_git:
        return []
    # Where a few of today's lines are the whole cause, no commit's own lines would say more.
    lacks_lines = isinstance(explanation, CodeExplanation) and explanation.proof is None
    history = _History(project, opened, recorded, min(failed, key=lambda answer: answer.telling_rank))
    if opened.job.case.rules.drift is None:
        return list(history.on_main())
    return list(history.each_commit(with_lines=lacks_lines))


class _Stretch(NamedTuple):
    """Some commits in a row, replayed against the one before them."""

    versions: Sequence[Version]
    log: float = 0.0
    """Of its ratio."""
    prove: Callable[[], Proof] | None = None
    """None if it wasn't replayed."""


class _History:
    """Divides a slowdown among the commits since the baseline, by replaying the two ends of each stretch of them.

    A stretch's share is the log of its ratio over the log of the whole slowdown, so that the shares add up.
    """

    def __init__(self, project: Project, opened: Opened, recorded: Recorded, failed: Answer) -> None:
        assert isinstance(failed.found, Ratio)
        metric = failed.check.metric
        self._failed = failed
        self._project = project
        self._target = opened.target
        self._whole = math.log(failed.found.value)
        self._metric = Metric.MEDIAN if metric is Metric.FEED else metric
        self._needs = Needs([self._metric], opened.job.case.rules.callers)
        self._repository = project.versions.history.repository
        self._versions = self._versions_since(recorded)
        self._main = self._repository.main_branch()
        names = [self._main, f"{self._repository.remote()}/{self._main}"] if self._main else []
        self._tips_of_main = [commit for commit in map(self._repository.commit, names) if commit]

    def _versions_since(self, recorded: Recorded) -> list[Version]:
        """The baseline's, and then each commit that may matter."""
        if recorded.record.recipe.code:
            first = self._project.codebase.version_of(recorded)
        else:
            first = Version(commit=recorded.brought_by())
        # Edits that were recorded are committed later. Until then, commits lack what the baseline has.
        brought_by = recorded.brought_by() if first.recorded else None
        since = f"{brought_by}^" if brought_by else first.commit
        if not (first.commit and since and self._repository.commit(since)):
            return [first]
        return [first, *self._project.versions.between(since, "HEAD", self._target.files_that_matter)[1:]]

    def _is_on_main(self, version: Version) -> bool:
        return any(self._repository.is_ancestor(version.commit, tip) for tip in self._tips_of_main if version.commit)

    def on_main(self) -> Iterator[CommitShare]:
        first, *later = self._versions
        merged = list(itertools.takewhile(self._is_on_main, later))
        if not merged:
            return
        # Even with no later edit, the slowdown may be that of a setting or a model that git doesn't hold.
        stretch = self._replayed([first, *merged], _PAIRS_FOR_MAIN)
        if self._is_large(stretch):
            yield self._share(stretch)

    def each_commit(self, with_lines: bool) -> Iterator[CommitShare]:
        """`with_lines`, a commit with a large share has its own diff undone in parts."""
        if len(self._versions) == 1:
            return
        work_tree = Version()
        for stretch in self._stretches([*self._versions, work_tree]):
            proof = None
            if with_lines and stretch.prove and self._is_large(stretch):
                with contextlib.suppress(NotProved):  # the commit is named all the same
                    proof = stretch.prove()
            if stretch.log / self._whole >= _LEAST_SHARE:
                yield self._share(stretch, proof)

    def _is_large(self, stretch: _Stretch) -> bool:
        return stretch.log / self._whole >= _LARGE_SHARE

    def _stretches(self, versions: Sequence[Version]) -> Iterator[_Stretch]:
        """The first version is the one before them all. One that can't be run is counted with the next."""
        last = len(versions) - 1
        size = math.ceil(last / _MOST_STRETCHES)
        start = 0
        for end in (*range(size, last, size), last):
            some = versions[start : end + 1]
            try:
                stretch = self._replayed(some, _PAIRS)
            except (Unobtainable, WorkerError):
                continue
            start = end
            can_be_divided = size > 1 and len(some) < len(versions)
            if can_be_divided and self._is_large(stretch):
                yield from self._stretches(some)
            else:
                yield stretch

    def _replayed(self, versions: Sequence[Version], pairs: int) -> _Stretch:
        """The last version against the first."""
        machine = self._project.machine
        before, *commits = versions
        machine.progress(f"measuring {commits[-1].label}")
        began = machine.now()
        step = self._target.between(before, commits[-1])
        if not step.changes:
            return _Stretch(commits)
        old = step.old_subjects()[Against.OLD_SIDE]
        if isinstance(old, Exception):
            raise old

        replay = Pairs(machine, old, step.subject, self._needs).replay_times(pairs)
        ratio = ratios(replay).get(self._metric, Ratio(1))
        answer = msgspec.structs.replace(self._failed, found=ratio)
        failure = Failure(answer, old, step.changes, self._needs, replay, machine.now() - began)
        return _Stretch(commits, math.log(ratio.value), functools.partial(prove, machine, step, failure))

    def _share(self, stretch: _Stretch, proof: Proof | None = None) -> CommitShare:
        last = stretch.versions[-1]
        return CommitShare(
            commit=last.commit,
            label=last.label,
            count=len(stretch.versions),
            ratio=rounded(math.exp(stretch.log)),
            share=round(min(1.0, stretch.log / self._whole), 2),
            branch=self._main if self._is_on_main(last) else None,
            proof=proof,
        )
