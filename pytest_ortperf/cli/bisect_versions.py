"""The versions that `ortperf bisect` searches: commits or releases, of a model or of a test's code."""

import posixpath
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, parse

from pytest_ortperf.cli.context import one_model
from pytest_ortperf.config.matrix import Case, Matrix
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.config.runtime_specs import RuntimeSpec
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.gate.admission import admit
from pytest_ortperf.gate.project import Project
from pytest_ortperf.store import base_ref
from pytest_ortperf.targets.code.finding import find_test
from pytest_ortperf.targets.code.target import CodeTarget
from pytest_ortperf.targets.model.target import ModelTarget, OtherModel
from pytest_ortperf.targets.target import Comparable
from pytest_ortperf.versions.packages import is_a_runtime
from pytest_ortperf.versions.version import Version

_RELEASE = re.compile(r"(?:([\w.-]+)\s*==\s*(\d[\w.!+-]*))|(\d+\.\d+(?:\.\d+)?)")


@dataclass(frozen=True)
class Row:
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
    start, end = (base_ref.resolve(repository, ref, "bisect") for ref in (ends.good, bad))
    if not repository.is_ancestor(start, end):
        raise UsageError(
            f"{ends.good} is no ancestor of {bad} in this clone. Check the order, or run `git fetch --unshallow`."
        )
    return start, end


def of_a_model(project: Project, name: str, good: str, bad: str | None) -> Row:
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
        other = OtherModel(archive.at(old, model), machine.builds.get(runtime_of(old)))
        return ModelTarget(
            machine, archive, newer, archive.at(new, model), Path(tempfile.mkdtemp(dir=machine.scratch)), other
        )

    ends = _Ends(good, bad)
    return Row(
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


def of_a_test(project: Project, test_id: str, flags: Mapping[str, Any], good: str, bad: str | None) -> Row:
    scratch, ends = project.machine.scratch, _Ends(good, bad)
    # Every commit counts, since an old version may have used files that today's doesn't.
    versions = [] if _names_a_release(project, good) else project.versions.between(*_ends_in_git(project, ends))
    found = find_test(test_id, flags, scratch)
    admit(project, found.case, "bisect", "")
    code = CodeTarget(project.codebase, found.case, found.test, Path(tempfile.mkdtemp(dir=scratch)), None)
    if not versions:
        versions = _releases(project, found.case, ends, code.recipe.code.packages if code.recipe.code else {})
    elif bad is None and code.recipe_at(versions[-1]) != code.recipe:
        versions.append(Version())
    if len(versions) < 2:
        raise UsageError(f"Nothing that the test uses has changed since {good}. Give --good an earlier commit.")
    return Row(found.case, versions, lambda old, new, rules: code.between(old, new))
