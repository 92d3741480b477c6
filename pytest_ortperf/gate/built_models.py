"""The old version of a model that git doesn't hold, and that the setting `build` makes.

Two exports seldom have the same bytes, so a digest can't say whether such a model has changed. The old commit makes
its own instead, in a fresh clone, with its own command, script and packages.
"""

import functools
import tempfile
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_ortperf.domain.errors import BuildFailed, ModelUnreachable, PackageNotFound, UsageError
from pytest_ortperf.domain.replacements import replacements
from pytest_ortperf.gate.project import Project
from pytest_ortperf.system.git import GitError
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.target import Recorded
from pytest_ortperf.versions.version import Version
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

if TYPE_CHECKING:
    from pytest_ortperf.gate.other_commit import OtherCommit
    from pytest_ortperf.versions.building import Built


def built_as_recorded(project: Project, model: ModelFiles, recorded: Recorded) -> ModelFiles | None:
    """By the commit that brought the record. None while that isn't committed. Raises Unobtainable."""
    try:
        commit = recorded.brought_by()
    except GitError as error:
        raise ModelUnreachable(f"the commit of the baseline couldn't be found: {error}") from None
    return built_at(project, project.commit_of(Version("the baseline", commit)), model) if commit else None


def built_at(project: Project, commit: "OtherCommit", model: ModelFiles) -> ModelFiles | None:
    """None if its command doesn't make this model, or one that this has replaced. Raises Unobtainable."""
    work_tree = project.versions.work_tree
    name = work_tree.from_top(str(model.path))
    command = commit.settings.build or project.settings.build
    assert name and command
    built = _build(project, commit.version, command)
    gone = [made for made in built if made.lower().endswith(MODEL_SUFFIXES) and not (work_tree.top / made).exists()]
    old_name = name if name in built else next(iter(replacements(gone, [name])), None)
    if old_name is None:
        return None
    try:
        return project.models.reader.files(built[old_name])
    except UsageError as error:
        raise BuildFailed(f"`{command}` made no whole {old_name} in the old checkout ({error})") from None


def _build(project: Project, version: Version, command: str) -> "Built":
    from pytest_ortperf.environments.virtualenvs import Interpreter
    from pytest_ortperf.targets.code.changed_packages import Copies, CopyFinder
    from pytest_ortperf.versions import packages
    from pytest_ortperf.versions.pins import Installed

    codebase = project.codebase
    diff = codebase.diff(version)
    pins = codebase.pins(diff)
    # An upgrade of the exporter is a change of the model. Nothing says which packages the command uses, so all count.
    installed = sorted(Installed.of(found) for found in metadata.distributions() if found.name)
    old_forms = {package.name: pins.old_address(package) or pins.old_release(package, None) for package in installed}
    differing = {name: form for name, form in old_forms.items() if form}
    install = functools.partial(
        packages.install_as_required, environments=project.machine.builds.environments, python=Interpreter.todays()
    )
    try:
        environment = install(differing | packages.dropped_since(pins))
    except PackageNotFound:  # what a lock file no longer has may have been for another platform
        environment = install(differing)

    finder = CopyFinder(codebase.work_tree, codebase.distributions, codebase.status())
    copies = Copies(codebase.work_tree, diff, finder.among((), has_children=True), outside_git=())
    moves = copies.make_own(diff.files, Path(tempfile.mkdtemp(dir=project.machine.scratch)))

    source = codebase.to_build(version, diff)
    its_packages = {package.name: package.version for package in installed} | dict(environment.versions)
    source = source._replace(identity=[source.identity, its_packages], moves=moves, packages=environment.folder)
    return codebase.builder.by_command(command, source, environment.python)
