"""The places that an old model may be in, behind one interface."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pytest_ortperf.config.model_refs import HubAddress, parse_hub
from pytest_ortperf.domain.errors import ModelNotFound, OrtperfError, UsageError
from pytest_ortperf.domain.records import ModelRecord
from pytest_ortperf.store.base_ref import FULL_HISTORY
from pytest_ortperf.system.files import stays_inside
from pytest_ortperf.system.git import GitError
from pytest_ortperf.targets.model.archive.cache import Fill, ModelCache
from pytest_ortperf.targets.model.archive.git_history import FileNotInCommit, GitModels
from pytest_ortperf.targets.model.archive.git_search import Search
from pytest_ortperf.targets.model.archive.team_store import TeamStore
from pytest_ortperf.targets.model.files import ModelFiles, ModelReader

# A shallow clone is deepened by these many commits in turn. The old model is usually in the very first.
_DEEPENINGS = (1, 8, 64, 512)


class Place(Protocol):
    def find(self, recorded: ModelRecord) -> ModelFiles | None:
        """The model with the recorded digest, or None if it isn't here. Raises OrtperfError if it couldn't look."""


def _fetch(cache: ModelCache, fill: Fill, digest: str) -> ModelFiles | None:
    try:
        return cache.fetch(fill, digest)
    except UsageError:
        return None  # not a whole model, so not the one that was recorded
    except OSError as error:
        raise ModelNotFound(f"a copy of it can't be written ({error.strerror or error})") from None


@dataclass
class Cache:
    cache: ModelCache

    def find(self, recorded: ModelRecord) -> ModelFiles | None:
        return self.cache.get(recorded.digest)


@dataclass
class WorkTree:
    root: Path
    reader: ModelReader

    def find(self, recorded: ModelRecord) -> ModelFiles | None:
        if not recorded.path or not stays_inside(recorded.path):
            return None
        path = self.root / recorded.path
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.root)):
            return None
        try:
            model = self.reader.files(path)
        except UsageError:
            return None
        return model if model.has_digest(recorded.digest) else None


@dataclass
class GitHistory:
    git: GitModels
    cache: ModelCache
    base_commit: Callable[[], str | None]
    baselines: str | None
    _tried: set[tuple[str, str]] = field(default_factory=set)

    def may_hold(self, recorded: ModelRecord) -> bool:
        return not recorded.hub and self.git.repository.exists()

    def find(self, recorded: ModelRecord) -> ModelFiles | None:
        if not recorded.hub and self.git.repository.obstacle:
            raise self.git.repository.obstacle
        if not self.may_hold(recorded):
            return None
        likeliest = [commit for commit in (self.base_commit(), self.git.repository.commit("HEAD")) if commit]
        obstacle = None
        for place in Search(self.git, recorded, likeliest, self.baselines).versions():
            if place not in self._tried:
                self._tried.add(place)
                try:
                    if model := _fetch(self.cache, functools.partial(self.git.fill, *place), recorded.digest):
                        return model
                except FileNotInCommit:
                    continue
                except OrtperfError as error:  # another commit may still have it
                    obstacle = obstacle or error
        if obstacle:
            raise obstacle
        return None


@dataclass
class DeeperHistory:
    """What a shallow clone can still fetch."""

    history: GitHistory
    git: GitModels
    progress: Callable[[str], None]

    def find(self, recorded: ModelRecord) -> ModelFiles | None:
        repository, obstacle = self.git.repository, ""
        if not self.history.may_hold(recorded):
            return None
        for depth in _DEEPENINGS if recorded.path and not repository.ignores(recorded.path) else ():
            if not repository.is_shallow():
                break
            self.progress("fetching git history")
            try:
                self.git.deepen(depth)
            except GitError as error:
                obstacle = f"more history can't be fetched ({error}); "
                break
            if model := self.history.find(recorded):
                return model
        if repository.is_shallow():
            raise ModelNotFound(f"{obstacle}this clone is shallow: set {FULL_HISTORY}")
        return None


@dataclass
class Store:
    store: TeamStore
    cache: ModelCache
    offline: bool
    progress: Callable[[str], None]

    def find(self, recorded: ModelRecord) -> ModelFiles | None:
        if self.store.is_remote and self.offline:
            raise ModelNotFound("the store wasn't asked, since the run is offline")
        if not self.store.has(recorded.digest):
            return None
        self.progress("fetching the old model")
        if model := _fetch(self.cache, functools.partial(self.store.fill, recorded.digest), recorded.digest):
            return model
        raise ModelNotFound("the store's copy doesn't match its digest")


@dataclass
class Hub:
    allowed_repo: str | None
    download: Callable[[HubAddress], ModelFiles]

    def find(self, recorded: ModelRecord) -> ModelFiles | None:
        if not recorded.hub or recorded.hub.repo != self.allowed_repo:
            return None
        model = self.download(parse_hub(f"hf://{recorded.hub.repo}/{recorded.hub.file}@{recorded.hub.revision}"))
        return model if model.has_digest(recorded.digest) else None
