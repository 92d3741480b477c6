"""What all the code cases of a run share."""

import functools
from collections.abc import Callable, Sequence

from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain import notes
from pytest_ortperf.domain.records import CodeRecord
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.targets.code.file_cache import FileCache
from pytest_ortperf.targets.code.history import History
from pytest_ortperf.targets.code.packages import Packages
from pytest_ortperf.targets.code.work_tree import WorkTree
from pytest_ortperf.targets.model.archive.archive import Archive


class Codebase:
    def __init__(
        self, settings: Settings, machine: Machine, models: Archive, base_commit: Callable[[], str | None]
    ) -> None:
        self.machine, self.models = machine, models
        self.work_tree = WorkTree(settings.root, [settings.baselines, machine.scratch])
        self._cache = FileCache(settings.cache_limit)
        self.history = History(self.work_tree, machine, self._cache, base_commit, settings.offline)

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
        return [] if work_tree.is_in_git else [notes.CodeNotInGit()]

    def is_as_recorded(self, code: CodeRecord) -> bool:
        return all(self.work_tree.digest(name) == digest for name, digest in code.all_files.items())
