"""`ortperf bisect`"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.cli import bisect_versions
from pytest_ortperf.cli.bisect_versions import Row
from pytest_ortperf.cli.context import add_flags, given_flags, open_project, say
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.checks import Answer, Ratio, State
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.evidence import OutputDifference
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.units import format_change
from pytest_ortperf.domain.verdicts import Method
from pytest_ortperf.gate.bisection import Step, bisect
from pytest_ortperf.gate.cases import Comparison, compare
from pytest_ortperf.gate.explain import explain
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.record import figures_of
from pytest_ortperf.report.causes import describe_cause, explanation_rows
from pytest_ortperf.report.changes import describe_changes
from pytest_ortperf.report.figures import DERIVED, label_of
from pytest_ortperf.report.messages import NOT_IN_A_PROFILE, labelled
from pytest_ortperf.targets.code.finding import is_a_test_id
from pytest_ortperf.targets.target import Comparable
from pytest_ortperf.versions.version import Version

# The median is always a check. With this limit it is settled at once.
_ANY = 1e9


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
        metric, ends = _metric(project.settings), (arguments.good, arguments.bad)
        row = (
            bisect_versions.of_a_test(project, arguments.subject, flags, *ends)
            if is_a_test
            else bisect_versions.of_a_model(project, arguments.subject, *ends)
        )
        return _Bisection(project, row, metric).run(f"bisect/{arguments.subject}")


def _metric(settings: Settings) -> Metric:
    named = set(settings.flag_rules.get("tolerance", [Metric.MEDIAN]))
    if named == {Metric.MEDIAN, Metric.MEAN}:  # as a bare percentage sets
        return Metric.MEDIAN
    if len(named) > 1:
        raise UsageError(f"Bisecting takes one metric, and --tolerance names {' and '.join(sorted(named))}. Keep one.")
    return Metric(named.pop())


class _Bisection:
    def __init__(self, project: Project, row: Row, metric: Metric) -> None:
        self._machine, self._row, self._metric = project.machine, row, metric

    def run(self, key: str) -> int:
        versions, metric = self._row.versions, self._metric
        first, last = versions[0].label, versions[-1].label
        say(f"{len(versions)} versions, from {first} to {last}")
        tolerance = self._row.case.rules.tolerances[metric]
        # For a metric of which more is better, a loss of t is a worsening of t / (1 - t).
        worsening = tolerance / (1 - min(tolerance, 0.999)) if metric.more_is_better else tolerance
        if (culprit := bisect(versions, worsening, self._probe)) is None:
            worse = "slower" if metric is Metric.MEDIAN else f"worse in {metric}"
            say(f"{last} is not confidently {worse} than {first} by more than the tolerance.")
            return 1
        target, found = self._replay(culprit.last_good, culprit.first_bad, worsening)
        say(f"First slow: {culprit.first_bad.label}, {self._figure(found)} over {culprit.last_good.label}")
        if culprit.skipped:
            say(f"Or one of those that couldn't be run: {', '.join(version.label for version in culprit.skipped)}")
        if not self._step(found).has_regressed:
            say("That step alone is within the tolerance: the slowdown built up over several.")
        rows = [(label_of(metric), self._before_and_after(found)), ("changed", describe_changes(found.plan.changes))]
        if metric not in (*NOT_IN_A_PROFILE, Metric.OUTPUTS):
            explanation = explain(target, key, found.plan, found.judgement, found.old_sides, found.seconds)
            cause = describe_cause(explanation.cause) if explanation.cause else ""
            rows = [("cause", cause), *rows, *explanation_rows(explanation)]
        say("\n".join(labelled(rows)))
        return 0

    def _probe(self, old: Version, new: Version, worsening: float) -> Step:
        try:
            found = self._replay(old, new, worsening)[1]
            step = self._step(found)
        except OrtperfError as error:
            say(f"  {new.label}: can't be run: {str(error).splitlines()[0]}")
            raise
        say(f"  {new.label}: {self._figure(found)}")
        return step

    def _replay(self, old: Version, new: Version, worsening: float) -> tuple[Comparable, Comparison]:
        limit = worsening / (1 + worsening) if self._metric.more_is_better else worsening
        tolerance = {Metric.MEDIAN: _ANY, self._metric: limit}
        rules = replace(self._row.case.rules, tolerance=tolerance, budget={}, placement=False, method=Method.REPLAY)
        target = self._row.between(old, new, rules)
        found = compare(self._machine, target, rules, Path(tempfile.mkdtemp(dir=self._machine.scratch)))
        if found.plan.obstacle:
            raise OrtperfError(f"{found.plan.obstacle}. Choose another --good.")
        return target, found

    def _answer(self, found: Comparison) -> Answer:
        return next(answer for answer in found.judgement.answers if answer.check.metric is self._metric)

    def _step(self, found: Comparison) -> Step:
        has_regressed = any(answer.state is State.FAILED for answer in found.judgement.answers)
        match self._answer(found).found:
            case Ratio(value, _, _):
                return Step(1 / value if self._metric.more_is_better else value, has_regressed)
            case OutputDifference(_, amount):
                return Step(1 + min(amount, _ANY), has_regressed)
        raise OrtperfError(f"{self._metric} can't be measured here. Bisect another metric.")

    def _before_and_after(self, found: Comparison) -> str:
        ratio = self._answer(found).found
        after = figures_of(found.plan, found.gathering.evidence).get(self._metric)
        if not (after and isinstance(ratio, Ratio)):
            return ""
        return f"{DERIVED}{self._metric.show_both(after / ratio.value, after)} (the old figure is derived)"

    def _figure(self, found: Comparison) -> str:
        figure = self._answer(found).found
        change = format_change(*figure) if isinstance(figure, Ratio) else format_change(self._step(found).ratio)
        return change if self._metric is Metric.MEDIAN else f"{self._metric} {change}"
