"""What all the code cases of a run share."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain import notes
from pytest_ortperf.domain.records import CodeRecord, LoadedModel
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system.files import stays_inside
from pytest_ortperf.targets.code.file_cache import FileCache
from pytest_ortperf.targets.code.history import History
from pytest_ortperf.targets.code.packages import Packages, installed_version
from pytest_ortperf.targets.code.work_tree import WorkTree
from pytest_ortperf.targets.model.archive.archive import Archive


class Codebase:
    def __init__(
        self, settings: Settings, machine: Machine, models: Archive, base_commit: Callable[[], str | None]
    ) -> None:
        self.machine, self.models = machine, models
        self.work_tree = WorkTree(settings.root, [settings.baselines, machine.scratch], settings.offline)
        self._cache = FileCache(settings.cache_limit)
        self.history = History(self.work_tree, machine, self._cache, base_commit)

    @functools.cached_property
    def packages(self) -> Packages:
        return Packages(self.work_tree)

    def keep(self, code: CodeRecord) -> Sequence[notes.Note]:
        """Save the files of code that is being recorded, as far as the work tree has them."""
        work_tree = self.work_tree
        try:
            self._cache.keep(
                {work_tree.root / name: one for name, one in code.all_files.items() if work_tree.digest(name) == one}
            )
        except OSError as error:
            return [notes.NotCached(error)]
        return [] if work_tree.is_in_git or work_tree.repository.obstacle else [notes.CodeNotInGit()]

    def is_as_recorded(self, code: CodeRecord) -> bool:
        return all(self.work_tree.digest(name) == digest for name, digest in code.all_files.items())

    def uses_the_same(self, code: CodeRecord) -> bool:
        """Whether every file, package and model that the test was seen to use is as it was."""
        return (
            self.is_as_recorded(code)
            and all(installed_version(name) == version for name, version in code.packages.items())
            and all(map(self._has_model, code.models))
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
            for path in self._names
            if (path.parent, path.suffix) in kinds or (path.name == "conftest.py" and path.parent in above_the_test)
        )

    @functools.cached_property
    def _names(self) -> list[PurePosixPath]:
        return [PurePosixPath(name) for name in map(self.work_tree.name_of, self.work_tree.files) if name]
