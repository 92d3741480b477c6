"""Getting models: today's, and old ones by digest from wherever they were kept."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from pytest_ortperf.config.model_refs import HubFile, ModelRef, parse_hub
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.errors import OrtperfError, Unobtainable, UsageError
from pytest_ortperf.domain.results import Json
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.store.base_ref import FULL_HISTORY
from pytest_ortperf.system.git import GitError, Repository
from pytest_ortperf.targets.model.archive import hub
from pytest_ortperf.targets.model.archive.cache import Fill, ModelCache
from pytest_ortperf.targets.model.archive.git_history import GitModels
from pytest_ortperf.targets.model.archive.team_store import TeamStore
from pytest_ortperf.targets.model.files import ModelFiles, ModelReader, stays_inside

_DEEPENINGS = (1, 8, 64, 512)


class Archive:
    def __init__(self, settings: Settings, lab: Lab) -> None:
        self._settings = settings
        self._lab = lab
        self.reader = ModelReader()
        self.repository = Repository(settings.root)
        self._git = GitModels(self.repository, settings.offline)
        self._downloads: dict[HubFile, tuple[Path, HubFile]] = {}
        self._lost: dict[str, str] = {}
        self._kept: dict[str, list[str]] = {}
        self._at_commits: dict[tuple[str, str], str] = {}

    @functools.cached_property
    def cache(self) -> ModelCache:
        return ModelCache(self.reader, self._settings.cache_limit)

    @functools.cached_property
    def store(self) -> TeamStore | None:
        return TeamStore(self._settings.store) if self._settings.store else None

    def path_of(self, ref: ModelRef) -> Path:
        return ref.path or self._download(ref.hub)[0]

    def today(self, ref: ModelRef) -> ModelFiles:
        model = self.reader.files(self.path_of(ref))
        return replace(model, hub=self._download(ref.hub)[1]) if ref.hub else model

    def _download(self, wanted: HubFile | None) -> tuple[Path, HubFile]:
        assert wanted is not None
        if wanted not in self._downloads:
            self._lab.progress(f"fetching {wanted.repo}")
            self._downloads[wanted] = hub.download(wanted, self._lab.builds.environments, self._settings.offline)
        return self._downloads[wanted]

    def describe(self, model: ModelFiles) -> Json:
        """What a baseline keeps, to find this model again."""
        record: Json = {"digest": model.digest, "size": model.size}
        if model.external:
            record["file_digest"] = model.file_digest
        if model.hub:
            record["hub"] = asdict(model.hub)
        elif path := relative_name(model.path, self._settings.root):
            record["path"] = path
        return record

    def at_commit(self, commit: str, path: str) -> ModelFiles:
        if (commit, path) in self._at_commits and (model := self.cache.get(self._at_commits[commit, path])):
            return model
        if self.repository.objects([f"{commit}:./{path}"])[0] is None:
            path = self.repository.renamed_from(commit, path) or path
        model = self._fetch(functools.partial(self._git.fill, commit, path), None)
        assert model is not None
        self._at_commits[commit, path] = model.digest
        return model

    def find(self, recorded: Json, commits: list[str], hub_repo: str | None = None) -> ModelFiles:
        """The recorded model, checked against its digest. `commits` are likely to have it.

        A baseline can't make us download from any repository but `hub_repo`, which the user has named.
        """
        digest = recorded["digest"]
        if recorded.get("hub", {}).get("repo") != hub_repo:
            recorded = {key: value for key, value in recorded.items() if key != "hub"}
        if digest not in self._lost:
            obstacles: list[str] = []
            for model in self._search(recorded, commits, obstacles):
                if model and model.digest == digest:
                    return model
            places = "the cache or git history" if not self.store else f"the cache, git history or {self.store.name}"
            self._lost[digest] = f"the old model {digest[:6]} isn't in {places}" + "".join(
                f"; {obstacle}" for obstacle in dict.fromkeys(obstacles)
            )
        raise Unobtainable(self._lost[digest])

    def _search(self, recorded: Json, commits: list[str], obstacles: list[str]) -> Iterator[ModelFiles | None]:
        digest = recorded["digest"]
        yield self.cache.get(digest)
        yield self.in_work_tree(recorded)
        in_git = "hub" not in recorded and self.repository.exists()
        tried: set[tuple[str, str]] = set()
        if in_git:
            yield from self._from_git(recorded, commits, tried, obstacles)
        try:
            if self.store and self.store.is_remote and self._settings.offline:
                obstacles.append("the store wasn't asked, since the run is offline")
            elif self.store and self.store.has(digest):
                self._lab.progress("fetching the old model")
                damaged = "the store's copy doesn't match its digest"
                yield self._try(functools.partial(self.store.fill, digest), digest, obstacles, damaged)
            if found := recorded.get("hub"):
                wanted = parse_hub(f"hf://{found['repo']}/{found['file']}@{found['revision']}")
                yield self.reader.files(self._download(wanted)[0])
        except OrtperfError as error:
            obstacles.append(str(error).rstrip("."))
        for depth in (
            _DEEPENINGS if in_git and "path" in recorded and not self.repository.ignores(recorded["path"]) else ()
        ):
            if not self.repository.is_shallow():
                return
            try:
                self._lab.progress("fetching git history")
                self._git.deepen(depth)
            except GitError as error:
                obstacles.append(f"more history can't be fetched ({error})")
                break
            yield from self._from_git(recorded, commits, tried, obstacles)
        if in_git and self.repository.is_shallow():
            obstacles.append(f"this clone is shallow: set {FULL_HISTORY}")

    def in_work_tree(self, recorded: Json) -> ModelFiles | None:
        root, name = self._settings.root, recorded.get("path", "")
        if not stays_inside(name) or not Path(os.path.realpath(root / name)).is_relative_to(os.path.realpath(root)):
            return None
        try:
            model = self.reader.files(root / name)
        except UsageError:
            return None
        return model if model.digest == recorded["digest"] else None

    def _from_git(
        self, recorded: Json, commits: list[str], tried: set[tuple[str, str]], obstacles: list[str]
    ) -> Iterator[ModelFiles | None]:
        head = [commit for commit in [self.repository.commit("HEAD")] if commit]
        for place in self._git.candidates(recorded, [*commits, *head]):
            if place not in tried:
                tried.add(place)
                yield self._try(functools.partial(self._git.fill, *place), recorded["digest"], obstacles, None)

    def _try(self, fill: Fill, digest: str, obstacles: list[str], mismatch: str | None) -> ModelFiles | None:
        try:
            if model := self._fetch(fill, digest):
                return model
        except UsageError:
            pass  # not a whole model, so not the one we want
        except (OrtperfError, OSError) as error:
            obstacles.append(str(error))
            return None
        obstacles += [mismatch] if mismatch else []
        return None

    def _fetch(self, fill: Fill, digest: str | None) -> ModelFiles | None:
        return self.cache.fetch(fill, digest, self._lab.scratch)

    def hold_for_accept(self, model: ModelFiles) -> None:
        """A model that a fixture built is gone by the time that its report is accepted."""
        if not model.hub and relative_name(model.path, self._settings.root) is None:
            with contextlib.suppress(OSError):
                self.cache.keep(model)

    def keep(self, model: ModelFiles) -> list[str]:
        """Save a model that is being recorded. Returns what the user should know."""
        if model.digest not in self._kept:
            notes = []
            try:
                self.cache.keep(model)
            except OSError as error:
                notes.append(
                    f"The model couldn't be cached ({error.strerror}). Set ORTPERF_CACHE to a writable folder."
                )
            if self.store and self.store.is_remote and self._settings.offline:
                notes.append("The model wasn't put in the store, since the run is offline. Record it again online.")
            elif self.store:
                try:
                    self.store.put(model)
                except OrtperfError as error:
                    raise OrtperfError(f"Nothing was recorded: {error}.") from None
            elif not model.hub:
                notes += self._who_keeps(model)
            self._kept[model.digest] = notes
        return self._kept[model.digest]

    def keep_recorded(self, recorded: Json) -> list[str]:
        """Like `keep`, for a model that was measured elsewhere and may not be here."""
        if "hub" in recorded:
            return []
        if model := self.in_work_tree(recorded):
            return self.keep(model)
        notes, path = [], recorded.get("path", "")
        if stays_inside(path) and os.path.isfile(self._settings.root / path):
            notes.append(
                f"{path} here is not the model that was measured ({recorded['digest'][:6]}). "
                "If the result is from another commit, restore the baseline from git."
            )
        try:
            model = self.find(recorded, [])
        except Unobtainable as error:
            notes.append(
                f"It can't be replayed from here: {error}. Where it is built, run --ort-update with --ort-store."
            )
        else:
            notes += self.keep(model) if self.store or not path else []
        return notes

    def _who_keeps(self, model: ModelFiles) -> list[str]:
        root = self._settings.root
        names = [relative_name(Path(os.path.realpath(path)), Path(os.path.realpath(root))) for path in model.paths]
        if None in names or not self.repository.exists():
            why = "is outside the project" if None in names else "isn't in a git repository"
        elif any(self.repository.ignores(str(name)) for name in names[:20]):
            why = "is ignored by git"
        elif self.repository.text("ls-files", "--error-unmatch", "--", f":(literal){names[0]}") is None:
            return ["This model isn't in git yet. Commit it with its baseline, or set --ort-store."]
        else:
            return []
        return [
            f"This model {why}, so only this machine's cache will keep it, and other machines can't replay it. "
            "Set --ort-store, or commit it."
        ]
