"""`ortperf bisect`"""

import argparse
import functools
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from pytest_ortperf.cli.context import add_flags, given_flags, one_model, open_workspace, say
from pytest_ortperf.config.matrix import Case, Matrix
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.runtime_specs import RuntimeSpec
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.results import Comparison
from pytest_ortperf.domain.units import format_change
from pytest_ortperf.gate import wording
from pytest_ortperf.gate.bisection import bisect
from pytest_ortperf.gate.explain import explain
from pytest_ortperf.gate.findings import Finding
from pytest_ortperf.gate.trial import OldSide, Trial
from pytest_ortperf.gate.workspace import Workspace
from pytest_ortperf.store import base_ref
from pytest_ortperf.system.git import literal
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.inputs import feeding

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
    with open_workspace({"eps": ["cpu"], "threads": ["1"]} | given_flags(arguments)) as workspace:
        model = one_model(arguments.model, workspace.settings)
        matrix = Matrix(workspace.settings, workspace.lab.found_providers, workspace.free_names)
        case, *others = matrix.for_model(model)
        matrix.check_flags_matched("--")
        if others:
            raise UsageError(
                f"Bisecting takes one case, and there are {case.label} and {others[0].label}. Give each axis one value."
            )
        release = _RELEASE.fullmatch(arguments.good)
        is_release = release and (release[1] or not workspace.archive.repository.commit(arguments.good))
        versions = (_releases if is_release else _commits)(workspace, case, model, arguments.good, arguments.bad)
        say(f"{len(versions)} versions, from {versions[0].label} to {versions[-1].label}")

        def compare(old: _Version, new: _Version, tolerance: float) -> Comparison:
            try:
                found = _replay(workspace, case, old, new, tolerance)[1].comparisons["median"]
            except OrtperfError as error:
                say(f"  {new.label}: can't be run: {str(error).splitlines()[0]}")
                raise
            say(f"  {new.label}: {format_change(found.ratio, found.low, found.high)}")
            return found

        tolerance = case.rules.tolerances["median"]
        if (culprit := bisect(versions, tolerance, compare)) is None:
            say(f"{versions[-1].label} is not confidently slower than {versions[0].label} by more than the tolerance.")
            return 1
        trial, finding = _replay(workspace, case, culprit.last_good, culprit.first_bad, tolerance)
        step = finding.comparisons["median"]
        say(
            f"First slow: {culprit.first_bad.label}, "
            f"{format_change(step.ratio, step.low, step.high)} over {culprit.last_good.label}"
        )
        if culprit.skipped:
            say(f"Or one of those that couldn't be run: {', '.join(version.label for version in culprit.skipped)}")
        if finding.verdict != "regressed":
            say("That step alone is within the tolerance: the slowdown built up over several.")
        explanation = explain(workspace.lab, f"bisect/{model.name}", trial.old, trial.new, step.ratio, not is_release)
        say("\n".join([f"cause:   {explanation['cause']}", *wording.details([], explanation, None)]))
    return 0


def _replay(workspace: Workspace, case: Case, old: _Version, new: _Version, tolerance: float) -> tuple[Trial, Finding]:
    lab = workspace.lab
    rules = replace(case.rules, tolerance={"median": tolerance}, budget={}, placement=False)
    case = replace(case, runtime=new.runtime, rules=rules)
    workspace.admit(case, "bisect", "")
    old_model, old_runtime = old.model(), lab.builds.get(old.runtime)
    old_graph = feeding.graph_for(lab, workspace.archive.reader, old_model, old_runtime, case)
    trial = Trial(workspace, case, new.model(), None, lab.scratch)
    finding = trial.run(old=OldSide(old_model, old_graph, old_runtime, dict(case.options)))
    if finding.method != "replay":
        raise OrtperfError(f"{trial.obstacle}. Choose another --good.")
    return trial, finding


def _releases(workspace: Workspace, case: Case, model: ModelRef, good: str, bad: str | None) -> list[_Version]:
    from packaging.version import Version

    builds, files = workspace.lab.builds, workspace.archive.today(model)
    first, last = _RELEASE.fullmatch(good), _RELEASE.fullmatch(bad or builds.get(case.runtime).facts["version"])
    if not (first and last) or Version(first[2]) >= Version(last[2]):
        raise UsageError(f"--bad must be a later release than {good}. Write it like onnxruntime==1.29.0.")
    distribution = first[1] or last[1] or builds.get(case.runtime).facts["distribution"]
    numbers = [first[2], *builds.environments.releases(distribution, first[2], last[2]), last[2]]
    return [
        _Version(f"{distribution} {number}", lambda: files, RuntimeSpec((f"{distribution}=={number}",)))
        for number in numbers
    ]


def _commits(workspace: Workspace, case: Case, model: ModelRef, good: str, bad: str | None) -> list[_Version]:
    archive, settings = workspace.archive, workspace.settings
    repository = archive.repository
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
