"""`ortperf bisect`: its versions, which are commits or releases of a model or a test, and the search through them."""

import argparse
import math
import posixpath
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, parse

from pytest_ortperf.cli.context import add_flags, given_flags, one_model, open_project, say
from pytest_ortperf.config.axes import RuntimeSpec
from pytest_ortperf.config.matrix import Case, Matrix
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.changes import describe_changes
from pytest_ortperf.domain.checks import OutputDifference, Ratio, State
from pytest_ortperf.domain.errors import OrtperfError, UsageError, did_you_mean
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE
from pytest_ortperf.domain.units import DERIVED, format_change
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.gate.cases import Judged, compare
from pytest_ortperf.gate.explain import explain
from pytest_ortperf.gate.opening import admit
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.record import figures_of
from pytest_ortperf.report.causes import describe_cause, explanation_rows
from pytest_ortperf.report.figures import label_of
from pytest_ortperf.report.messages import NOT_IN_A_PROFILE, labelled
from pytest_ortperf.store import baselines
from pytest_ortperf.targets.code.collecting import find_test, is_a_test_id
from pytest_ortperf.targets.code.group import CodeCase, target_alone
from pytest_ortperf.targets.model.target import ModelTarget, OtherModel
from pytest_ortperf.targets.target import AtCommit, Comparable
from pytest_ortperf.versions.packages import is_a_runtime
from pytest_ortperf.versions.version import Version

T = TypeVar("T")
_RELEASE = re.compile(r"(?:([\w.-]+)\s*==\s*(\d[\w.!+-]*))|(\d+\.\d+(?:\.\d+)?)")


class BisectStep(NamedTuple):
    ratio: float
    has_regressed: bool


@dataclass(frozen=True)
class Culprit(Generic[T]):
    last_good: T
    first_bad: T
    skipped: list[T]
    """Versions between the two that couldn't be run, and may be to blame instead."""


def bisect(versions: Sequence[T], ratio: float, compare: Callable[[T, T, float], BisectStep]) -> Culprit[T]:
    """The last version is `ratio` times as bad as the first. `compare` takes old, new and a tolerance."""
    # Halfway, in ratio: far from both ends, so each probe is quick, and a small step doesn't hide a large one.
    threshold = math.sqrt(ratio) - 1
    good, bad, skipped = 0, len(versions) - 1, set()
    while untried := [index for index in range(good + 1, bad) if index not in skipped]:
        middle = untried[len(untried) // 2]
        try:
            is_bad = compare(versions[0], versions[middle], threshold).ratio > 1 + threshold
        except OrtperfError:
            skipped.add(middle)
        else:
            good, bad = (good, middle) if is_bad else (middle, bad)
    return Culprit(versions[good], versions[bad], list(versions[good + 1 : bad]))


@dataclass(frozen=True)
class TriedVersion:
    case: Case
    versions: list[Version]
    """Oldest first."""
    between: Callable[[Version, Version, Rules], Comparable]


class _Ends(NamedTuple):
    good: str
    bad: str | None


def _names_a_release(project: Project, text: str) -> bool:
    match = _RELEASE.fullmatch(text)
    return bool(match and (match[1] or not project.repository.commit(text)))


def _releases(project: Project, case: Case, ends: _Ends, packages: Mapping[str, str]) -> list[Version]:
    """A distribution's releases from one end to the other. `packages` are those that may be named."""
    builds = project.machine.builds
    facts, first, last = (
        builds.get(case.runtime).facts,
        _RELEASE.fullmatch(ends.good),
        _RELEASE.fullmatch(ends.bad or ""),
    )
    assert first is not None
    name: str = canonicalize_name(first[1] or (last and last[1]) or facts.distribution)
    installed = facts.version if is_a_runtime(name) else packages.get(name)
    if installed is None:
        raise UsageError(
            f"What is measured doesn't import {name}, so its releases can't matter.{did_you_mean(name, packages)} "
            "Name onnxruntime, a package that a test imports, or a git ref."
        )
    start, end = first[2] or first[3], (last[2] or last[3]) if last else installed
    is_of_another = last and last[1] and canonicalize_name(last[1]) != name
    try:
        is_later = not (is_of_another or (ends.bad and not last)) and parse(start) < parse(end)
    except InvalidVersion:
        is_later = False
    if not is_later:
        raise UsageError(f"--bad must be a later release than {ends.good}. Write it like {name}==VERSION.")
    numbers = [start, *builds.environments.releases(name, start, end), end]
    return [Version(f"{name} {number}", release=(name, number)) for number in numbers]


def _ends_in_git(project: Project, ends: _Ends) -> tuple[str, str]:
    repository, bad = project.repository, ends.bad or "HEAD"
    start, end = (baselines.resolve(repository, ref, "bisect") for ref in (ends.good, bad))
    if not repository.is_ancestor(start, end):
        raise UsageError(
            f"{ends.good} is no ancestor of {bad} in this clone. Check the order, or run `git fetch --unshallow`."
        )
    return start, end


def of_a_model(project: Project, name: str, good: str, bad: str | None) -> TriedVersion:
    machine, archive, model = project.machine, project.models, one_model(name, project.settings)
    matrix = Matrix(project.settings, machine.found_providers, project.free_names)
    case, *others = matrix.for_model(model)
    matrix.check_flags_matched("--")
    if others:
        raise UsageError(
            f"Bisecting takes one case, and there are {case.label} and {others[0].label}. Give each axis one value."
        )

    def runtime_of(version: Version) -> RuntimeSpec:
        builds = machine.builds
        return (
            builds.release(*version.release, case.provider, builds.get(case.runtime))
            if version.release
            else case.runtime
        )

    def between(old: Version, new: Version, rules: Rules) -> Comparable:
        newer = replace(case, runtime=runtime_of(new), rules=rules)
        admit(project, newer, "bisect", "")
        other = OtherModel(archive.at(old, model), machine.builds.get(runtime_of(old)).record(case.provider))
        return ModelTarget(
            machine, archive, newer, archive.at(new, model), Path(tempfile.mkdtemp(dir=machine.scratch)), other
        )

    ends = _Ends(good, bad)
    return TriedVersion(
        case,
        _releases(project, case, ends, {}) if _names_a_release(project, good) else _changing(project, model, ends),
        between,
    )


def _changing(project: Project, model: ModelRef, ends: _Ends) -> list[Version]:
    """The first end, and the commits after it that changed the model."""
    archive = project.models
    if not (path := model.path and relative_name(model.path, project.settings.root)):
        raise UsageError(
            f"{model.name} is outside the project, so git has no history of it. Give --good a release instead."
        )
    start, end = _ends_in_git(project, ends)
    last = archive.at(Version(commit=end), model)
    paths = [path, project.repository.renamed_from(start, path) or path]
    paths += [posixpath.join(posixpath.dirname(path), name) for name in last.external]
    versions = project.versions.between(start, end, filter(None, map(project.versions.work_tree.from_top, paths)))
    if ends.bad is None and archive.today(model).digest != last.digest:
        versions.append(Version())
    if len(versions) < 2:
        raise UsageError(f"{path} hasn't changed since {ends.good}. If onnxruntime has, give --good a release.")
    return versions


def of_a_test(project: Project, test_id: str, flags: Mapping[str, Any], good: str, bad: str | None) -> TriedVersion:
    scratch, ends = project.machine.scratch, _Ends(good, bad)
    # Every commit counts, since an old version may have used files that today's doesn't.
    versions = [] if _names_a_release(project, good) else project.versions.between(*_ends_in_git(project, ends))
    found = find_test(test_id, flags, scratch)
    admit(project, found.case, "bisect", "")
    assert found.test is not None
    code = target_alone(project.codebase, CodeCase(found.case, found.test))
    if not versions:
        versions = _releases(project, found.case, ends, code.recipe.code.packages if code.recipe.code else {})
    elif bad is None and code.changes_since(AtCommit(versions[-1], found.case)):
        versions.append(Version())
    if len(versions) < 2:
        raise UsageError(f"Nothing that the test uses has changed since {good}. Give --good an earlier commit.")
    return TriedVersion(found.case, versions, lambda old, new, rules: code.between(old, new))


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
    flags, is_a_test = given_flags(arguments), is_a_test_id(arguments.subject)
    with open_project(flags if is_a_test else {"eps": ["cpu"], "threads": ["1"]} | flags) as project:
        metric, ends = _named_metric(project.settings), (arguments.good, arguments.bad)
        row = (
            of_a_test(project, arguments.subject, flags, *ends)
            if is_a_test
            else of_a_model(project, arguments.subject, *ends)
        )
        return _Bisection(project, row, metric).run(f"bisect/{arguments.subject}")


def _named_metric(settings: Settings) -> Metric | None:
    named = set(settings.flag_rules.get("tolerance", ()))
    if named in (set(), {Metric.MEDIAN, Metric.MEAN}):  # as a bare percentage sets
        return None
    if len(named) > 1:
        raise UsageError(f"Bisecting takes one metric, and --tolerance names {' and '.join(sorted(named))}. Keep one.")
    return Metric(named.pop())


class _Bisection:
    """Compares the two ends, and then follows the one quantity that failed between them."""

    def __init__(self, project: Project, row: TriedVersion, named: Metric | None) -> None:
        self._machine, self._row, self._named = project.machine, row, named
        self._metric = named or Metric.MEDIAN
        self._feed: str | None = None

    def run(self, key: str) -> int:
        versions, rules = self._row.versions, self._row.case.rules
        first, last = versions[0].label, versions[-1].label
        say(f"{len(versions)} versions, from {first} to {last}")
        whole = self._replay(versions[0], versions[-1], replace(rules, only=self._named))[1]
        failed = [answer for answer in whole.judgement.answers if answer.state is State.FAILED]
        if worst := min(failed, key=lambda answer: answer.telling_rank, default=None):
            self._metric = worst.check.metric
            self._feed = whole.judgement.feeds[worst.check.against][0].label if self._metric is Metric.FEED else None
        say(f"  {last}: {self._figure(whole)}")
        if worst is None:
            worse = f"worse in {self._named}" if self._named else "slower"
            say(f"{last} is not confidently {worse} than {first} by more than the tolerance.")
            return 1
        culprit = bisect(versions, self._step(whole).ratio, self._probe)
        target, found = self._replay(culprit.last_good, culprit.first_bad, self._rules(worst.check.limit))
        say(f"First slow: {culprit.first_bad.label}, {self._figure(found)} over {culprit.last_good.label}")
        if culprit.skipped:
            say(f"Or one of those that couldn't be run: {', '.join(version.label for version in culprit.skipped)}")
        if not self._step(found).has_regressed:
            say("That step alone is within the tolerance: the slowdown built up over several.")
        rows = [
            (label_of(self._metric), self._before_and_after(found)),
            ("changed", describe_changes(found.plan.changes)),
        ]
        if self._metric not in (*NOT_IN_A_PROFILE, Metric.OUTPUTS):
            explanation = explain(
                self._machine, target, key, found.plan, found.judgement, found.old_sides, found.seconds
            )
            cause = describe_cause(explanation.cause) if explanation.cause else ""
            rows = [("cause", cause), *rows, *explanation_rows(explanation)]
        say("\n".join(labelled(rows)))
        return 0

    def _probe(self, old: Version, new: Version, worsening: float) -> BisectStep:
        # For a metric of which more is better, a worsening of w is a loss of w / (1 + w).
        limit = worsening / (1 + worsening) if self._metric.more_is_better else worsening
        try:
            found = self._replay(old, new, self._rules(limit))[1]
            step = self._step(found)
        except OrtperfError as error:
            say(f"  {new.label}: can't be run: {str(error).splitlines()[0]}")
            raise
        say(f"  {new.label}: {self._figure(found)}")
        return step

    def _rules(self, limit: float) -> Rules:
        return replace(self._row.case.rules, tolerance={self._metric: limit}, only=self._metric)

    def _replay(self, old: Version, new: Version, rules: Rules) -> tuple[Comparable, Judged]:
        rules = replace(rules, budget={}, placement=False, method=Method.REPLAY)
        target = self._row.between(old, new, rules)
        found = compare(self._machine, target, rules, Path(tempfile.mkdtemp(dir=self._machine.scratch)))
        if found.plan.obstacle:
            raise OrtperfError(f"{found.plan.obstacle}. Choose another --good.")
        return target, found

    def _followed(self, found: Judged) -> tuple[object, State]:
        """What was measured of the quantity, and its state."""
        for one in (one for feeds in found.judgement.feeds.values() for one in feeds if one.label == self._feed):
            return one.ratio, one.state
        answer = next(answer for answer in found.judgement.answers if answer.check.metric is self._metric)
        return answer.found, answer.state

    def _step(self, found: Judged) -> BisectStep:
        match self._followed(found):
            case Ratio(value, _, _), state:
                return BisectStep(1 / value if self._metric.more_is_better else value, state is State.FAILED)
            case OutputDifference(_, amount), state:
                return BisectStep(1 + min(amount, LARGEST_DIFFERENCE), state is State.FAILED)
        raise OrtperfError(f"{self._metric} can't be measured here. Bisect another metric.")

    def _before_and_after(self, found: Judged) -> str:
        ratio = self._followed(found)[0]
        after = figures_of(found.plan, found.gathering.evidence).get(self._metric)
        if not (after and isinstance(ratio, Ratio)):
            return ""
        return f"{DERIVED}{self._metric.show_both(after / ratio.value, after)} (the old figure is derived)"

    def _figure(self, found: Judged) -> str:
        figure = self._followed(found)[0]
        change = format_change(*figure) if isinstance(figure, Ratio) else format_change(self._step(found).ratio)
        if self._metric is Metric.MEDIAN:
            return change
        return f"latency with {self._feed} {change}" if self._feed else f"{self._metric} {change}"
