"""The versions that `ortperf bisect` searches: commits or releases, of a model or of a test's code."""

import functools
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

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
from pytest_ortperf.system.git import literal
from pytest_ortperf.targets.code import old_packages
from pytest_ortperf.targets.code.finding import find_test
from pytest_ortperf.targets.code.versions import VersionedCode
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.target import ModelTarget, OtherModel
from pytest_ortperf.targets.target import Comparable

T = TypeVar("T")
_RELEASE = re.compile(r"(?:([\w.-]+)\s*==\s*(\d[\w.!+-]*))|(\d+\.\d+(?:\.\d+)?)")


class Labelled(NamedTuple, Generic[T]):
    label: str
    get: Callable[[], T]


@dataclass(frozen=True)
class Row(Generic[T]):
    case: Case
    versions: list[Labelled[T]]
    """Oldest first."""
    between: Callable[[T, T, Rules], Comparable]


class _Ends(NamedTuple):
    good: str
    bad: str | None


def _names_a_release(project: Project, text: str) -> bool:
    match = _RELEASE.fullmatch(text)
    return bool(match and (match[1] or not project.repository.commit(text)))


def _releases(project: Project, case: Case, ends: _Ends, packages: Mapping[str, str]) -> tuple[str, list[str]]:
    """A distribution, and its releases from one end to the other. `packages` are those that may be named."""
    builds = project.machine.builds
    facts, first, last = (
        builds.get(case.runtime).facts,
        _RELEASE.fullmatch(ends.good),
        _RELEASE.fullmatch(ends.bad or ""),
    )
    assert first is not None
    name: str = canonicalize_name(first[1] or (last and last[1]) or facts.distribution)
    installed = facts.version if old_packages.is_a_runtime(name) else packages.get(name)
    if installed is None:
        raise UsageError(
            f"What is measured doesn't import {name}, so its releases can't matter.{did_you_mean(name, packages)} "
            "Name onnxruntime, a package that a test imports, or a git ref."
        )
    start, end = first[2] or first[3], (last[2] or last[3]) if last else installed
    is_of_another = last and last[1] and canonicalize_name(last[1]) != name
    try:
        is_later = not (is_of_another or (ends.bad and not last)) and Version(start) < Version(end)
    except InvalidVersion:
        is_later = False
    if not is_later:
        raise UsageError(f"--bad must be a later release than {ends.good}. Write it like {name}==VERSION.")
    return name, [start, *builds.environments.releases(name, start, end), end]


def _ends_in_git(project: Project, ends: _Ends) -> tuple[str, str]:
    repository, bad = project.repository, ends.bad or "HEAD"
    start, end = (base_ref.resolve(repository, ref, "bisect") for ref in (ends.good, bad))
    if not repository.is_ancestor(start, end):
        raise UsageError(
            f"{ends.good} is no ancestor of {bad} in this clone. Check the order, or run `git fetch --unshallow`."
        )
    return start, end


def _commits(project: Project, start: str, end: str, paths: Iterable[str] = ()) -> dict[str, str]:
    """Each with its label, along first parents. With `paths`, only those that changed one."""
    form = ("log", "--no-show-signature", "--format=%H %h %s")
    first = project.repository.lines(*form, "-1", start)
    rest = project.repository.lines(*form, "--first-parent", "--reverse", f"{start}..{end}", "--", *map(literal, paths))
    return {line.partition(" ")[0]: line.partition(" ")[2] for line in (*first, *rest)}


def of_a_model(project: Project, name: str, good: str, bad: str | None) -> Row[tuple[ModelFiles, RuntimeSpec]]:
    machine, archive, model = project.machine, project.models, one_model(name, project.settings)
    matrix = Matrix(project.settings, machine.found_providers, project.free_names)
    case, *others = matrix.for_model(model)
    matrix.check_flags_matched("--")
    if others:
        raise UsageError(
            f"Bisecting takes one case, and there are {case.label} and {others[0].label}. Give each axis one value."
        )

    def between(old: tuple[ModelFiles, RuntimeSpec], new: tuple[ModelFiles, RuntimeSpec], rules: Rules) -> Comparable:
        newer = replace(case, runtime=new[1], rules=rules)
        admit(project, newer, "bisect", "")
        other, folder = OtherModel(old[0], machine.builds.get(old[1])), Path(tempfile.mkdtemp(dir=machine.scratch))
        return ModelTarget(machine, archive, newer, new[0], folder, other)

    def version(label: str, files: Callable[[], ModelFiles], runtime: RuntimeSpec) -> Labelled[Any]:
        return Labelled(label, lambda: (files(), runtime))

    today = functools.partial(archive.today, model)
    if _names_a_release(project, good):
        wheel, numbers = _releases(project, case, _Ends(good, bad), {})
        builds = machine.builds

        def release(number: str) -> tuple[ModelFiles, RuntimeSpec]:
            return today(), builds.release(wheel, number, case.provider, builds.get(case.runtime))

        return Row(case, [Labelled(f"{wheel} {one}", functools.partial(release, one)) for one in numbers], between)
    files = _files_in_git(project, model, _Ends(good, bad))
    return Row(case, [version(label, get, case.runtime) for label, get in files], between)


def _files_in_git(project: Project, model: ModelRef, ends: _Ends) -> list[Labelled[ModelFiles]]:
    archive = project.models
    if not (path := model.path and relative_name(model.path, project.settings.root)):
        raise UsageError(
            f"{model.name} is outside the project, so git has no history of it. Give --good a release instead."
        )
    start, end = _ends_in_git(project, ends)
    watched = {
        path,
        project.repository.renamed_from(start, path) or path,
        *(posixpath.join(posixpath.dirname(path), name) for name in archive.at_commit(end, path).external),
    }
    versions: list[Labelled[ModelFiles]] = [
        Labelled(label, functools.partial(archive.at_commit, commit, path))
        for commit, label in _commits(project, start, end, watched).items()
    ]
    if ends.bad is None and archive.today(model).digest != archive.at_commit(end, path).digest:
        versions.append(Labelled("the work tree", lambda: archive.today(model)))
    if len(versions) < 2:
        raise UsageError(f"{path} hasn't changed since {ends.good}. If onnxruntime has, give --good a release.")
    return versions


def of_a_test(project: Project, test_id: str, flags: Mapping[str, Any], good: str, bad: str | None) -> Row[Any]:
    scratch, ends = project.machine.scratch, _Ends(good, bad)
    commits = None if _names_a_release(project, good) else _commits(project, *_ends_in_git(project, ends))
    found = find_test(test_id, flags, scratch)
    admit(project, found.case, "bisect", "")
    code = VersionedCode(project.codebase, found.case, found.test, Path(tempfile.mkdtemp(dir=scratch)), None)
    versions: list[Labelled[Any]]
    if commits is None:
        name, numbers = _releases(project, found.case, ends, code.packages)
        versions = [Labelled(f"{name} {one}", functools.partial(code.with_release, name, one)) for one in numbers]
    else:
        # Every commit counts, since an old version may have used files that today's doesn't.
        versions = [Labelled(label, functools.partial(code.at_commit, commit)) for commit, label in commits.items()]
        if bad is None and code.at_commit(list(commits)[-1]).recipe != code.recipe:
            versions.append(Labelled("the work tree", lambda: code.today))
        if len(versions) < 2:
            raise UsageError(f"Nothing that the test uses has changed since {good}. Give --good an earlier commit.")
    versions = [Labelled(label, functools.cache(get)) for label, get in versions]
    return Row(found.case, versions, lambda old, new, rules: code.between(old, new))
