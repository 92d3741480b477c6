"""`ortperf bisect`"""

import argparse
import functools
import posixpath
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ortperf.cli.context import add_flags, given_flags, one_model, open_project, say
from pytest_ortperf.config.matrix import Case, Matrix
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.runtime_specs import RuntimeSpec
from pytest_ortperf.domain.checks import Against, Ratio
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.units import format_change
from pytest_ortperf.domain.verdicts import Method, Verdict
from pytest_ortperf.gate.admission import admit
from pytest_ortperf.gate.bisection import Step, bisect
from pytest_ortperf.gate.cases import Comparison, compare
from pytest_ortperf.gate.explain import explain
from pytest_ortperf.gate.project import Project
from pytest_ortperf.report.causes import describe_cause, explanation_rows
from pytest_ortperf.report.messages import labelled
from pytest_ortperf.store import base_ref
from pytest_ortperf.system.git import literal
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.target import ModelTarget, OtherModel

_RELEASE = re.compile(r"(?:(onnxruntime[\w-]*)==)?(\d+\.\d+(?:\.\d+)?)")


@dataclass(frozen=True)
class _Version:
    label: str
    model: Callable[[], ModelFiles]
    runtime: RuntimeSpec


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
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
        "tolerance",
        "max-time",
        "timeout",
        "runtime",
        "offline",
        eps="the provider (default: cpu)",
        threads="intra-op threads (default: 1)",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    with open_project({"eps": ["cpu"], "threads": ["1"]} | given_flags(arguments)) as project:
        model = one_model(arguments.model, project.settings)
        matrix = Matrix(project.settings, project.machine.found_providers, project.free_names)
        case, *others = matrix.for_model(model)
        matrix.check_flags_matched("--")
        if others:
            raise UsageError(
                f"Bisecting takes one case, and there are {case.label} and {others[0].label}. Give each axis one value."
            )
        release = _RELEASE.fullmatch(arguments.good)
        is_release = release and (release[1] or not project.repository.commit(arguments.good))
        versions = (_releases if is_release else _commits)(project, case, model, arguments.good, arguments.bad)
        say(f"{len(versions)} versions, from {versions[0].label} to {versions[-1].label}")

        def probe(old: _Version, new: _Version, tolerance: float) -> Step:
            try:
                found = _replay(project, case, old, new, tolerance)[1]
            except OrtperfError as error:
                say(f"  {new.label}: can't be run: {str(error).splitlines()[0]}")
                raise
            say(f"  {new.label}: {format_change(*_latency(found))}")
            return Step(_latency(found).value, _has_regressed(found))

        tolerance = case.rules.tolerances[Metric.MEDIAN]
        if (culprit := bisect(versions, tolerance, probe)) is None:
            say(f"{versions[-1].label} is not confidently slower than {versions[0].label} by more than the tolerance.")
            return 1
        target, found = _replay(project, case, culprit.last_good, culprit.first_bad, tolerance)
        say(f"First slow: {culprit.first_bad.label}, {format_change(*_latency(found))} over {culprit.last_good.label}")
        if culprit.skipped:
            say(f"Or one of those that couldn't be run: {', '.join(version.label for version in culprit.skipped)}")
        if not _has_regressed(found):
            say("That step alone is within the tolerance: the slowdown built up over several.")
        explanation = explain(target, f"bisect/{model.name}", found.plan, found.judgement, found.old_sides)
        assert explanation is not None  # a model always has one
        cause = describe_cause(explanation.cause) if explanation.cause else ""
        say("\n".join(labelled([("cause", cause), *explanation_rows(explanation)])))
    return 0


def _latency(found: Comparison) -> Ratio:
    return found.judgement.ratios[Against.OLD_SIDE][Metric.MEDIAN]


def _has_regressed(found: Comparison) -> bool:
    return found.judgement.verdict is Verdict.REGRESSED


def _replay(
    project: Project, case: Case, old: _Version, new: _Version, tolerance: float
) -> tuple[ModelTarget, Comparison]:
    machine = project.machine
    rules = replace(case.rules, tolerance={Metric.MEDIAN: tolerance}, budget={}, placement=False, method=Method.REPLAY)
    case = replace(case, runtime=new.runtime, rules=rules)
    admit(project, case, "bisect", "")
    other = OtherModel(old.model(), machine.builds.get(old.runtime))
    folder = Path(tempfile.mkdtemp(dir=machine.scratch))
    target = ModelTarget(machine, project.models, case, new.model(), folder, other)
    found = compare(machine, target, rules, folder)
    if found.plan.obstacle:
        raise OrtperfError(f"{found.plan.obstacle}. Choose another --good.")
    return target, found


def _releases(project: Project, case: Case, model: ModelRef, good: str, bad: str | None) -> list[_Version]:
    from packaging.version import Version

    builds, files = project.machine.builds, project.models.today(model)
    first, last = _RELEASE.fullmatch(good), _RELEASE.fullmatch(bad or builds.get(case.runtime).facts.version)
    if not (first and last) or Version(first[2]) >= Version(last[2]):
        raise UsageError(f"--bad must be a later release than {good}. Write it like onnxruntime==1.29.0.")
    distribution = first[1] or last[1] or builds.get(case.runtime).facts.distribution
    numbers = [first[2], *builds.environments.releases(distribution, first[2], last[2]), last[2]]
    return [
        _Version(f"{distribution} {number}", lambda: files, RuntimeSpec((f"{distribution}=={number}",)))
        for number in numbers
    ]


def _commits(project: Project, case: Case, model: ModelRef, good: str, bad: str | None) -> list[_Version]:
    archive, settings = project.models, project.settings
    repository = project.repository
    if not (path := model.path and relative_name(model.path, settings.root)):
        raise UsageError(
            f"{model.name} is outside the project, so git has no history of it. Give --good a release instead."
        )
    start, end = (base_ref.resolve(repository, ref, settings.offline, "bisect") for ref in (good, bad or "HEAD"))
    if repository.text("merge-base", "--is-ancestor", start, end) is None:
        raise UsageError(
            f"{good} is no ancestor of {bad or 'HEAD'} in this clone. Check the order, or run `git fetch --unshallow`."
        )
    external = archive.at_commit(end, path).external
    watched = {
        path,
        repository.renamed_from(start, path) or path,
        *(posixpath.join(posixpath.dirname(path), name) for name in external),
    }
    commits = (
        repository.text("rev-list", "--first-parent", "--reverse", f"{start}..{end}", "--", *map(literal, watched))
        or ""
    ).split()
    versions = [
        _Version(
            repository.text("log", "-1", "--format=%h %s", commit) or commit,
            functools.partial(archive.at_commit, commit, path),
            case.runtime,
        )
        for commit in (start, *commits)
    ]
    if bad is None and archive.today(model).digest != archive.at_commit(end, path).digest:
        versions.append(_Version("the work tree", lambda: archive.today(model), case.runtime))
    if len(versions) < 2:
        raise UsageError(f"{path} hasn't changed since {good}. If onnxruntime has, give --good a release.")
    return versions
