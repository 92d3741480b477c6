"""What all the code cases of a run share."""

import functools
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.domain import notes
from pytest_ortperf.domain.records import CodeRecord, LoadedModel
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system import ci, host
from pytest_ortperf.system.files import cache_folder, stays_inside
from pytest_ortperf.targets.code.packages import Packages
from pytest_ortperf.targets.model.archive.archive import Archive
from pytest_ortperf.versions import building
from pytest_ortperf.versions.checkout import Checkout, Contents
from pytest_ortperf.versions.packages import installed_version
from pytest_ortperf.versions.requirements import Requirements
from pytest_ortperf.versions.version import Files, Version, Versions
from pytest_ortperf.versions.work_tree import Status
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES
from pytest_ortperf.worker.watch.paths import is_inside


def is_code(name: str) -> bool:
    """Such a file is part of a version even before git has it. Any other untracked file is the user's own data."""
    return name.lower().endswith((".py", *MODEL_SUFFIXES)) or building.is_a_source(name)


class Codebase:
    def __init__(self, machine: Machine, versions: Versions, models: Archive, build_command: str | None) -> None:
        self.machine, self.versions, self.models, self.build_command = machine, versions, models, build_command
        self.work_tree = versions.work_tree
        self.builder = building.Builder(machine, versions.cache)
        self.known_inputs: set[tuple[str, str]] = set()
        """Files outside git that a test was seen not to make, each with the module that opened it."""
        self._requirements: list[tuple[Files, Requirements]] = []

    @functools.cached_property
    def packages(self) -> Packages:
        return Packages(self.work_tree)

    @functools.cached_property
    def old_checkout(self) -> Checkout:
        return self._checkout_at(self._new_top())

    @functools.cached_property
    def new_checkout(self) -> Checkout:
        """For the newer side, where that can't run in the work tree."""
        return self._checkout_at(self._new_top())

    def _new_top(self) -> Path:
        """It has the work tree's name, since code may look at that."""
        return Path(tempfile.mkdtemp(prefix="", dir=self.machine.scratch), self.work_tree.top.name or "top")

    def _checkout_at(self, top: Path) -> Checkout:
        return Checkout(self.work_tree, self.versions.history, top)

    @functools.cached_property
    def guard(self) -> list[str]:
        """The start of a command that can't change the work tree."""
        top, ours = str(self.work_tree.top), (tempfile.gettempdir(), str(cache_folder()))
        inside = [str(path) for path in map(os.path.realpath, ours) if is_inside(path, top) and os.path.isdir(path)]
        return host.read_only(top, inside)

    def files_of(self, version: Version, status: Status, recorded: CodeRecord | None = None) -> dict[str, Path | None]:
        """A commit has none of today's untracked code. A baseline has what it recorded."""
        kept = set(map(self.work_tree.from_top, recorded.all_files if recorded else ()))
        untracked = [name for name in status.untracked if is_code(name) and name not in kept] if version.commit else []
        return dict.fromkeys(untracked) | self.versions.files_of(version)

    def write_whole(self, files: Files, top: Path | None = None) -> Path:
        """A version as a fresh clone would have it, for a build. Returns its top."""
        status = self.work_tree.status()
        left_out = [*status.ignored, *(name for name in status.untracked if not is_code(name))]
        checkout = self._checkout_at(top or self._new_top())
        checkout.hold(
            Contents(files={**dict.fromkeys(left_out), **files}, status=status, lists_all=True, opens_all=True)
        )
        return checkout.top

    def requirements_of(self, files: Files) -> Requirements:
        """The cases of a run share the answers for one version."""
        if not (found := next((one for theirs, one in self._requirements if theirs == files), None)):
            whole_tree = functools.cache(functools.partial(self.write_whole, files))
            found = Requirements(self.work_tree, files, self.machine.builds.environments, whole_tree)
            self._requirements.append((files, found))
        return found

    def may_be_built_from(self, name: str) -> bool:
        """Whether the setting `build` might read it."""
        is_ours = any(is_inside(str(self.work_tree.top / name), folder) for folder in self.work_tree.trees.not_project)
        return not (is_ours or name.lower().endswith((".md", ".rst")))

    def digest_of_sources(self, status: Status) -> str:
        def counts(name: str) -> bool:
            return self.may_be_built_from(name) and (name not in status.untracked or is_code(name))

        return self.work_tree.digest_of_all(status, counts)

    def keep(self, code: CodeRecord) -> Sequence[notes.Note]:
        """Save the files of code that is being recorded, as far as the work tree has them."""
        work_tree, status = self.work_tree, self.work_tree.status()
        # CI saves the cache, and a job may have written a secret into a file. A report of format 2 lists such files.
        secret = {*(status.edited if ci.in_ci() else ()), *(status.untracked if code.untracked is None else ())}
        names = {name: digest for path, digest in code.all_files.items() if (name := work_tree.from_top(path))}
        try:
            self.versions.keep({name: one for name, one in names.items() if is_code(name) or name not in secret})
        except OSError as error:
            return [notes.NotCached(error)]
        return [] if work_tree.is_in_git or work_tree.repository.obstacle else [notes.CodeNotInGit()]

    def is_as_recorded(self, code: CodeRecord) -> bool:
        work_tree = self.work_tree
        return all(work_tree.digest(work_tree.from_top(path)) == digest for path, digest in code.all_files.items())

    def uses_the_same(self, code: CodeRecord) -> bool:
        """Whether every file, package and model that the test was seen to use is known to be as it was."""
        return (
            code.untracked == []
            and self.is_as_recorded(code)
            and all(installed_version(name) == version for name, version in code.packages.items())
            and all(map(self._has_model, code.models))
            and (code.sources is None or code.sources == self.digest_of_sources(self.work_tree.status()))
        )

    def _has_model(self, loaded: LoadedModel) -> bool:
        """False for one outside the project and its packages, as in a download cache, whose place isn't known."""
        if loaded.model.path:
            return self.models.in_work_tree(loaded.model) is not None
        paths = (Path(folder, loaded.name) for folder in sys.path if stays_inside(loaded.name))
        found = next(filter(os.path.isfile, paths), None)
        return found is not None and self.models.is_the_same(ModelRef(loaded.name, found), loaded.model)

    def files_beside(self, code: CodeRecord) -> list[str]:
        """The names of files that the test might use if they were new: conftests, and data like what it read."""
        used = [PurePosixPath(name) for name in code.all_files]
        kinds = {(path.parent, path.suffix) for path in used if path.suffix != ".py"}
        above_the_test = PurePosixPath(code.test.partition("::")[0]).parents
        return sorted(
            str(path)
            for path in self._paths
            if (path.parent, path.suffix) in kinds or (path.name == "conftest.py" and path.parent in above_the_test)
        )

    @functools.cached_property
    def _paths(self) -> list[PurePosixPath]:
        work_tree = self.work_tree
        inside = filter(None, (work_tree.trees.in_today(str(work_tree.top / name)) for name in work_tree.names))
        return [PurePosixPath(work_tree.from_root(name)) for name in inside]
