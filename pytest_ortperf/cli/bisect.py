"""`ortperf bisect`: finding the commit, or the release of a package, that slowed a model or a test.

`_lineup_of_a_model` and `_lineup_of_a_test` list the versions to try. `_Bisection` searches them, and replays each
pair as the gate does.
"""

import argparse
import math
import posixpath
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, parse

from pytest_ortperf.cli.context import add_flags, given_flags, one_model, open_project, say
from pytest_ortperf.config.axes import RuntimeSpec
from pytest_ortperf.config.matrix import Case, Matrix
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.rules import OfTheMedian, Rules
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.causes import proof_in
from pytest_ortperf.domain.changes import describe_changes
from pytest_ortperf.domain.checks import OutputDifference, Ratio, State
from pytest_ortperf.domain.errors import OrtperfError, UsageError, did_you_mean
from pytest_ortperf.domain.metrics import OF_OUTPUTS, Metric
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE
from pytest_ortperf.domain.units import DERIVED, format_change
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.gate.cases import compare
from pytest_ortperf.gate.explain import explain
from pytest_ortperf.gate.gather import Judged
from pytest_ortperf.gate.opening import admit
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.record import figures_of
from pytest_ortperf.report.causes import describe_why, explanation_rows
from pytest_ortperf.report.figures import label_of
from pytest_ortperf.report.messages import NOT_IN_A_PROFILE, labelled
from pytest_ortperf.store import baselines
from pytest_ortperf.targets.code.collecting import find_test, is_a_test_id
from pytest_ortperf.targets.code.group import CodeCase, target_alone
from pytest_ortperf.targets.model.target import ModelTarget, OtherModel
from pytest_ortperf.targets.target import AtCommit, Comparable
from pytest_ortperf.versions.packages import is_a_runtime
from pytest_ortperf.versions.version import Version


@dataclass(frozen=True)
class _Lineup:
    """One case, and the versions of it that are searched."""

    case: Case
    versions: list[Version]
    """Oldest first."""
    between: Callable[[Version, Version, Rules], Comparable]
    """Gives the target that compares an old version with a new one."""


class _Ends(NamedTuple):
    """--good and --bad, as they were typed."""

    good: str
    bad: str | None


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", metavar="MODEL|TEST_ID")
    parser.add_argument(
        "--good", required=True, metavar="REF|RELEASE", help="a git ref, or a release such as onnxruntime==1.28.0"
    )
    parser.add_argument("--bad", metavar="REF|RELEASE", help="default: the work tree, or the installed release")
    add_flags(
        parser,
        "env",
        "option",
        "dim",
        "shape",
        "inputs",
        "seed",
        "max-time",
        "timeout",
        "runtime",
        "offline",
        eps="the provider (default: cpu, or the code's own)",
        threads="intra-op threads (default: 1, or the code's own)",
        tolerance="the metric to bisect, and how much worse it must have got (default: 5% on the median)",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments)
    is_a_test = is_a_test_id(arguments.subject)
    if not is_a_test:
        flags = {"eps": ["cpu"], "threads": ["1"]} | flags
    ends = _Ends(arguments.good, arguments.bad)

    with open_project(flags) as project:
        metric = _named_metric(project.settings)
        if is_a_test:
            lineup = _lineup_of_a_test(project, arguments.subject, flags, ends)
        else:
            lineup = _lineup_of_a_model(project, arguments.subject, ends)
        return _Bisection(project, lineup, metric).run(f"bisect/{arguments.subject}")


def _named_metric(settings: Settings) -> Metric | None:
    """None for a bare percentage, which sets the median's limit and has the mean's follow it."""
    limits = settings.flag_rules.get("tolerance", {})
    named = {metric for metric, limit in limits.items() if not isinstance(limit, OfTheMedian)}
    is_bare = named == {Metric.MEDIAN} and Metric.MEAN in limits
    if is_bare or not named:
        return None
    if len(named) > 1:
        raise UsageError(f"Bisecting takes one metric, and --tolerance names {' and '.join(sorted(named))}. Keep one.")
    return Metric(named.pop())


# The search


class _Culprit(NamedTuple):
    last_good: Version
    first_bad: Version
    skipped: Sequence[Version]
    """Versions between the two that couldn't be run, and may be to blame instead."""


class _Bisection:
    """Finds the version at which a case got worse.

    1. Replay the last version beside the first. If no check fails, there is nothing to find.
    2. Take the most telling check that failed, and from then on follow only its metric, or its feed.
    3. Halve the versions between the two. Each is replayed beside the first, and is bad if it is more than halfway to
       the last. One that can't be run is skipped.
    4. Replay the first bad version beside the last good one, and explain the difference.

    Attributes:
        _named: the metric that --tolerance names, if it names one. Then step 1 checks no other.
        _metric: the metric that is followed.
        _feed: the label of the feed that is followed, if the check that failed was of single feeds.
    """

    def __init__(self, project: Project, lineup: _Lineup, named: Metric | None) -> None:
        self._machine = project.machine
        self._lineup = lineup
        self._named = named
        self._metric = named or Metric.MEDIAN
        self._feed: str | None = None

    def run(self, key: str) -> int:
        """Returns the exit status. `key` names the folder in which profiles are kept."""
        versions = self._lineup.versions
        first, last = versions[0], versions[-1]
        say(f"{len(versions)} versions, from {first.label} to {last.label}")
        _, overall = self._replay(first, last, replace(self._lineup.case.rules, only=self._named))

        failed = [answer for answer in overall.judgement.answers if answer.state is State.FAILED]
        if not failed:
            say(f"  {last.label}: {self._figure(overall)}")
            worse = f"worse in {self._named}" if self._named else "slower"
            say(f"{last.label} is not confidently {worse} than {first.label} by more than the tolerance.")
            return 1
        check = min(failed, key=lambda answer: answer.telling_rank).check
        self._metric = check.metric
        if self._metric is Metric.FEED:
            self._feed = overall.judgement.feeds[check.against][0].label
        say(f"  {last.label}: {self._figure(overall)}")

        culprit = self._find_culprit(self._worsening(overall))
        self._report(culprit, check.limit, key)
        return 0

    def _find_culprit(self, overall_worsening: float) -> _Culprit:
        versions = self._lineup.versions
        # Halfway, in ratio: far from both ends, so each probe is quick, and a small step doesn't hide a large one.
        threshold = math.sqrt(overall_worsening) - 1
        good = 0
        bad = len(versions) - 1
        skipped = set()
        while untried := [index for index in range(good + 1, bad) if index not in skipped]:
            middle = untried[len(untried) // 2]
            worsening = self._probe(versions[middle], threshold)
            if worsening is None:
                skipped.add(middle)
            elif worsening > 1 + threshold:
                bad = middle
            else:
                good = middle
        return _Culprit(versions[good], versions[bad], versions[good + 1 : bad])

    def _probe(self, version: Version, threshold: float) -> float | None:
        """How many times as bad as the first version it is. None if it can't be run."""
        # For a metric of which more is better, a worsening of w is a loss of w / (1 + w).
        limit = threshold / (1 + threshold) if self._metric.more_is_better else threshold
        try:
            _, judged = self._replay(self._lineup.versions[0], version, self._rules(limit))
            worsening = self._worsening(judged)
        except OrtperfError as error:
            say(f"  {version.label}: can't be run: {str(error).splitlines()[0]}")
            return None
        say(f"  {version.label}: {self._figure(judged)}")
        return worsening

    def _report(self, culprit: _Culprit, limit: float, key: str) -> None:
        target, judged = self._replay(culprit.last_good, culprit.first_bad, self._rules(limit))
        say(f"First slow: {culprit.first_bad.label}, {self._figure(judged)} over {culprit.last_good.label}")
        if culprit.skipped:
            say(f"Or one of those that couldn't be run: {', '.join(version.label for version in culprit.skipped)}")
        _, state = self._followed(judged)
        if state is not State.FAILED:
            say("That step alone is within the tolerance: the slowdown built up over several.")

        rows = [
            (label_of(self._metric), self._before_and_after(judged)),
            ("changed", describe_changes(judged.plan.changes)),
        ]
        if target.recipe.code or self._metric not in (*NOT_IN_A_PROFILE, *OF_OUTPUTS):
            explanation = explain(self._machine, target, key, judged)
            cause = describe_why(proof_in(explanation), explanation.cause) or ""
            rows = [("cause", cause), *rows, *explanation_rows(explanation)]
        say("\n".join(labelled(rows)))

    def _rules(self, limit: float) -> Rules:
        return replace(self._lineup.case.rules, tolerance={self._metric: limit}, only=self._metric)

    def _replay(self, old: Version, new: Version, rules: Rules) -> tuple[Comparable, Judged]:
        rules = replace(rules, budget={}, placement=False, method=Method.REPLAY)
        target = self._lineup.between(old, new, rules)
        judged = compare(self._machine, target, rules, Path(tempfile.mkdtemp(dir=self._machine.scratch)))
        if judged.plan.obstacle:
            raise OrtperfError(f"{judged.plan.obstacle}. Choose another --good.")
        return target, judged

    def _followed(self, judged: Judged) -> tuple[object, State]:
        """What was measured of the followed feed or metric, and its state."""
        for feeds in judged.judgement.feeds.values():
            for feed in feeds:
                if feed.label == self._feed:
                    return feed.ratio, feed.state
        answer = next(answer for answer in judged.judgement.answers if answer.check.metric is self._metric)
        return answer.found, answer.state

    def _worsening(self, judged: Judged) -> float:
        """How many times as bad as the old version the new one is."""
        measured, _ = self._followed(judged)
        match measured:
            case Ratio(value, _, _):
                return 1 / value if self._metric.more_is_better else value
            case OutputDifference(_, amount):
                return 1 + min(amount, LARGEST_DIFFERENCE)
        raise OrtperfError(f"{self._metric} can't be measured here. Bisect another metric.")

    def _figure(self, judged: Judged) -> str:
        measured, _ = self._followed(judged)
        change = format_change(*measured) if isinstance(measured, Ratio) else format_change(self._worsening(judged))
        if self._metric is Metric.MEDIAN:
            return change
        return f"latency with {self._feed} {change}" if self._feed else f"{self._metric} {change}"

    def _before_and_after(self, judged: Judged) -> str:
        ratio, _ = self._followed(judged)
        after = figures_of(judged.plan, judged.gathering.evidence).get(self._metric)
        if not (after and isinstance(ratio, Ratio)):
            return ""
        return f"{DERIVED}{self._metric.show_both(after / ratio.value, after)} (the old figure is derived)"


# The versions to try


def _lineup_of_a_model(project: Project, name: str, ends: _Ends) -> _Lineup:
    machine = project.machine
    archive = project.models
    model = one_model(name, project.settings)
    matrix = Matrix(project.settings, machine.found_providers, project.free_names)
    case, *others = matrix.for_model(model)
    matrix.check_flags_matched("--")
    if others:
        raise UsageError(
            f"Bisecting takes one case, and there are {case.label} and {others[0].label}. Give each axis one value."
        )

    def runtime_of(version: Version) -> RuntimeSpec:
        if not version.release:
            return case.runtime
        return machine.builds.release(*version.release, case.provider, machine.builds.get(case.runtime))

    def between(old: Version, new: Version, rules: Rules) -> Comparable:
        new_case = replace(case, runtime=runtime_of(new), rules=rules)
        admit(project, new_case, "bisect", "")
        old_model = OtherModel(archive.at(old, model), machine.builds.get(runtime_of(old)).record(case.provider))
        new_model = archive.at(new, model)
        folder = Path(tempfile.mkdtemp(dir=machine.scratch))
        return ModelTarget(machine, archive, new_case, new_model, folder, old_model)

    if _names_a_release(project, ends.good):
        return _Lineup(case, _releases(project, case, ends, {}), between)
    return _Lineup(case, _commits_of_a_model(project, model, ends), between)


def _commits_of_a_model(project: Project, model: ModelRef, ends: _Ends) -> list[Version]:
    """The good end, the commits after it that changed the model, and the work tree if that has changed it again."""
    archive = project.models
    path = relative_name(model.path, project.settings.root) if model.path else None
    if not path:
        raise UsageError(
            f"{model.name} is outside the project, so git has no history of it. Give --good a release instead."
        )
    start, end = _ends_in_git(project, ends)
    last = archive.at(Version(commit=end), model)
    paths = [path, project.repository.renamed_from(start, path) or path]
    paths += [posixpath.join(posixpath.dirname(path), name) for name in last.external]
    paths_from_top = filter(None, map(project.versions.work_tree.from_top, paths))

    versions = project.versions.between(start, end, paths_from_top)
    if ends.bad is None and archive.today(model).digest != last.digest:
        versions.append(Version())
    if len(versions) < 2:
        raise UsageError(f"{path} hasn't changed since {ends.good}. If onnxruntime has, give --good a release.")
    return versions


def _lineup_of_a_test(project: Project, test_id: str, flags: Mapping[str, Any], ends: _Ends) -> _Lineup:
    scratch = project.machine.scratch
    commits = []
    if not _names_a_release(project, ends.good):
        # Every commit counts, since an old version may have used files that today's doesn't.
        commits = project.versions.between(*_ends_in_git(project, ends))

    collected = find_test(test_id, flags, scratch)
    case = collected.case
    admit(project, case, "bisect", "")
    assert collected.test is not None
    target = target_alone(project.codebase, CodeCase(case, collected.test))

    if not commits:
        packages = target.recipe.code.packages if target.recipe.code else {}
        versions = _releases(project, case, ends, packages)
    elif ends.bad is None and target.changes_since(AtCommit(commits[-1], case)):
        versions = [*commits, Version()]  # the work tree
    else:
        versions = commits
    if len(versions) < 2:
        raise UsageError(f"Nothing that the test uses has changed since {ends.good}. Give --good an earlier commit.")
    return _Lineup(case, versions, lambda old, new, rules: target.between(old, new))


def _ends_in_git(project: Project, ends: _Ends) -> tuple[str, str]:
    repository = project.repository
    bad = ends.bad or "HEAD"
    start, end = (baselines.resolve_ref(repository, ref, "bisect") for ref in (ends.good, bad))
    if not repository.is_ancestor(start, end):
        raise UsageError(
            f"{ends.good} is no ancestor of {bad} in this clone. Check the order, or run `git fetch --unshallow`."
        )
    return start, end


class _Release(NamedTuple):
    package: str | None
    """None where only a number was typed."""
    number: str


def _parse_release(text: str) -> _Release | None:
    named = re.fullmatch(r"([\w.-]+)\s*==\s*(\d[\w.!+-]*)", text)
    if named:
        return _Release(named[1], named[2])
    if re.fullmatch(r"\d+\.\d+(\.\d+)?", text):
        return _Release(None, text)
    return None


def _names_a_release(project: Project, text: str) -> bool:
    """A bare number is a git ref if git knows it, as it may a tag."""
    release = _parse_release(text)
    if release is None:
        return False
    return release.package is not None or not project.repository.commit(text)


def _releases(project: Project, case: Case, ends: _Ends, packages: Mapping[str, str]) -> list[Version]:
    """A distribution's releases from one end to the other. `packages` are those that may be named."""
    builds = project.machine.builds
    facts = builds.get(case.runtime).facts
    good = _parse_release(ends.good)
    assert good is not None
    bad = _parse_release(ends.bad or "")
    bad_package = bad.package if bad else None

    name: str = canonicalize_name(good.package or bad_package or facts.distribution)
    installed = facts.version if is_a_runtime(name) else packages.get(name)
    if installed is None:
        raise UsageError(
            f"What is measured doesn't import {name}, so its releases can't matter.{did_you_mean(name, packages)} "
            "Name onnxruntime, a package that a test imports, or a git ref."
        )

    end = bad.number if bad else installed
    is_no_release = ends.bad and not bad
    is_of_another_package = bad_package and canonicalize_name(bad_package) != name
    if is_no_release or is_of_another_package or not _is_earlier(good.number, end):
        raise UsageError(f"--bad must be a later release than {ends.good}. Write it like {name}==VERSION.")
    numbers = [good.number, *builds.environments.releases(name, good.number, end), end]
    return [Version(f"{name} {number}", release=(name, number)) for number in numbers]


def _is_earlier(first: str, second: str) -> bool:
    try:
        return parse(first) < parse(second)
    except InvalidVersion:
        return False
