"""Getting models: today's, and old ones from wherever they were kept.

A baseline names its model by digest. `Archive` keeps a model as it is recorded, and finds it again for a replay.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.config.model_refs import HubAddress, ModelRef, parse_hub, web_ref
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.errors import (
    ModelNotFound,
    ModelNotInTheStore,
    ModelReplaced,
    ModelUnreachable,
    OrtperfError,
    UsageError,
)
from pytest_ortperf.domain.notes import Note, NoteKind
from pytest_ortperf.domain.records import HubFile, ModelRecord
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system.files import stays_inside
from pytest_ortperf.system.git import GitError, Repository, TooShallow
from pytest_ortperf.targets.model.files import ModelFiles, ModelReader
from pytest_ortperf.targets.model.places import web
from pytest_ortperf.targets.model.places.cache import ModelCache, copy_model, note_on_a_failed_cache
from pytest_ortperf.targets.model.places.hub import download
from pytest_ortperf.targets.model.places.in_git import GitSearch, write_model
from pytest_ortperf.targets.model.places.store import TeamStore
from pytest_ortperf.versions.history import FileNotInCommit
from pytest_ortperf.versions.version import Version, Versions

# A model may have thousands of data files, and git is asked about each.
_FILES_CHECKED_FOR_IGNORING = 20


class Archive:
    """Gives a model at any version, and keeps those that are recorded.

    `today` gives the work tree's model, or the one at an address. `at` gives it at a commit. `find` gives the one that
    a baseline names, from the first of these places that has its digest:

    1. This machine's cache, and the work tree.
    2. Git history, with Git LFS.
    3. The team's store.
    4. Its address, if that is in the repository of the hub, or on the server, that the user names today.
    5. The history that a shallow clone lacks, fetched a piece at a time.

    `keep` puts a model into the cache and the store, or warns if other machines won't be able to find it.

    State:
        _downloads: for a hub address, the model's path here, and the address with its commit.
        _digests_at_addresses: for any other address, the model that it gave in this run.
        _not_found: by digest, why `find` failed, so that a run searches only once.
        _kept: by digest, the notes that `keep` gave.
        _digests_at_commits: by commit and path, the digest of the model that `at` put into the cache.
    """

    def __init__(self, settings: Settings, machine: Machine, repository: Repository, versions: Versions) -> None:
        self._settings = settings
        self._machine = machine
        self._repository = repository
        self._versions = versions
        self.root = settings.root
        self.reader = ModelReader()
        self.cache = ModelCache(self.reader, versions.cache)
        self._downloads: dict[HubAddress, tuple[Path, HubAddress]] = {}
        self._digests_at_addresses: dict[str, str] = {}
        self._not_found: dict[str, ModelNotFound] = {}
        self._kept: dict[str, list[Note]] = {}
        self._digests_at_commits: dict[tuple[str, str], str] = {}

    @functools.cached_property
    def store(self) -> TeamStore | None:
        return TeamStore(self._settings.store) if self._settings.store else None

    def path_of(self, ref: ModelRef) -> Path:
        if ref.url:
            return self._from_the_web(ref.url).path
        return ref.path or self._download(ref.hub)[0]

    def today(self, ref: ModelRef) -> ModelFiles:
        if ref.url:
            return self._from_the_web(ref.url)
        model = self.reader.files(self.path_of(ref))
        return replace(model, hub=self._download(ref.hub)[1]) if ref.hub else model

    def _from_the_web(self, url: str) -> ModelFiles:
        digest = self._digests_at_addresses.get(url)
        model = self.cache.get(digest) if digest else None
        name = web_ref(url).name
        if model is None:
            self._machine.progress(f"fetching {name}")
            model = web.download(url, self.cache, self._settings.offline)
            self._digests_at_addresses[url] = model.digest
        return replace(model, url=name)

    def at_an_old_address(self, url: str) -> ModelFiles:
        """Raises ModelNotFound."""
        try:
            return self._from_the_web(url)
        except web.NothingThere:
            raise ModelReplaced(f"the old model is no longer at {web_ref(url).name}") from None
        except UsageError as error:
            raise ModelUnreachable(f"the old model couldn't be fetched: {str(error).rstrip('.')}") from None

    def may_be_built(self, model: ModelFiles) -> bool:
        """Whether the setting `build` may make it: it lies in the project, and git doesn't hold it."""
        name = relative_name(model.path, self.root)
        if not self._settings.build or name is None or model.hub or model.url:
            return False
        return self._repository.exists() and not self._repository.tracks(name)

    def _download(self, wanted: HubAddress | None) -> tuple[Path, HubAddress]:
        assert wanted is not None
        if wanted not in self._downloads or not self._downloads[wanted][0].exists():  # a copy may have left the cache
            self._machine.progress(f"fetching {wanted.repo}")
            path, pinned = download(wanted, self._machine.builds.environments, self._settings.offline)
            self._downloads[wanted] = self._in_one_folder(path), pinned
        return self._downloads[wanted]

    def _in_one_folder(self, path: Path) -> Path:
        """The hub's cache links each file to a folder of its own, and onnxruntime refuses data outside the model's."""
        external_files = self.reader.check(path)
        if not external_files:
            return path
        model = self.reader.files(path)
        copy = self.cache.get(model.digest) or self.cache.fetch(functools.partial(copy_model, model), model.digest)
        assert copy is not None
        return copy.path

    def describe(self, model: ModelFiles) -> ModelRecord:
        """What a baseline keeps, to find this model again."""
        return ModelRecord(
            digest=model.digest,
            size=model.size,
            file_digest=model.file_digest if model.external else None,
            path=None if model.hub or model.url else relative_name(model.path, self.root),
            hub=HubFile(model.hub.repo, model.hub.file, model.hub.revision or "main") if model.hub else None,
            url=model.url,
        )

    def at(self, version: Version, ref: ModelRef) -> ModelFiles:
        """Raises ModelNotFound."""
        commit = version.commit
        if commit is None:
            return self.today(ref)
        path = relative_name(ref.path, self.root) if ref.path else None
        if not path:
            raise ModelNotFound("the model is outside the project, so git has no other version of it")

        digest = self._digests_at_commits.get((commit, path))
        model = self.cache.get(digest) if digest else None
        if model:
            return model

        name = path
        try:
            if self._repository.objects([f"{commit}:./{path}"])[0] is None:
                name = self._repository.renamed_from(commit, path) or path
            in_repository = self._versions.work_tree.from_top(name) or name
            fill = functools.partial(write_model, self._versions.history, commit, in_repository)
            model = self.cache.fetch(fill, None)
        except FileNotInCommit:
            raise ModelNotFound(f"{path} isn't in git at {commit[:9]}") from None
        except GitError as error:
            raise ModelUnreachable(f"{path} at {commit[:9]} couldn't be fetched: {error}") from None
        assert model is not None
        self._digests_at_commits[commit, path] = model.digest
        return model

    def name_in_git(self, path: Path) -> str | None:
        """From the top of the repository. None unless git has the file."""
        name = relative_name(path, self.root)
        if name and self._repository.tracks(name):
            return self._versions.work_tree.from_top(name)
        return None

    def in_work_tree(self, recorded: ModelRecord) -> ModelFiles | None:
        """The recorded model, if it is still at its path. A baseline can't make us read outside the project."""
        if not recorded.path or not stays_inside(recorded.path):
            return None
        path = self.root / recorded.path
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.root)):
            return None
        try:
            model = self.reader.files(path)
        except UsageError:
            return None
        return model if model.digest == recorded.digest else None

    def find(self, recorded: ModelRecord, today: ModelFiles | None = None) -> ModelFiles:
        """The recorded model, checked against its digest. Raises ModelNotFound.

        A baseline can't make us download from any other repository or server than that of `today`.
        """
        if recorded.digest not in self._not_found:
            obstacles = []
            for look in self._places(recorded, today):
                try:
                    model = look()
                except OrtperfError as error:
                    obstacles.append(str(error).rstrip("."))
                    continue
                if model:
                    return model
            self._not_found[recorded.digest] = self._why_not_found(recorded, obstacles)
        raise self._not_found[recorded.digest]

    def _why_not_found(self, recorded: ModelRecord, obstacles: list[str]) -> ModelNotFound:
        old_model = f"the old model {recorded.digest[:6]}"
        if obstacles:  # where a place couldn't be searched, the model may well be in it
            return ModelUnreachable(f"{old_model} couldn't be fetched: {'; '.join(dict.fromkeys(obstacles))}")
        if recorded.url:
            return ModelReplaced(f"{old_model} is no longer at {recorded.url}, and no cache or store has kept it")
        if self.store:
            return ModelNotInTheStore(f"{old_model} isn't in the cache, git history or {self.store.name}")
        return ModelNotFound(f"{old_model} isn't in the cache or git history")

    def _places(self, recorded: ModelRecord, today: ModelFiles | None) -> Iterator[Callable[[], ModelFiles | None]]:
        """The cheapest first. Each gives None if the model isn't there, and raises OrtperfError if it couldn't look."""
        yield lambda: self.cache.get(recorded.digest) or self.in_work_tree(recorded)

        work_tree = self._versions.work_tree
        search = None
        if not (recorded.hub or recorded.url) and (work_tree.is_in_git or self._repository.obstacle):
            name = work_tree.from_top(recorded.path) if recorded.path else None
            baselines = work_tree.from_top(str(self._settings.baselines)) if self._settings.baselines else None
            search = GitSearch(self._versions.history, self.cache, recorded, name, baselines)
            yield functools.partial(self._in_git, search)
        if self.store:
            yield functools.partial(self._in_the_store, self.store, recorded.digest)
        if recorded.hub and today and today.hub and recorded.hub.repo == today.hub.repo:
            yield functools.partial(self._on_the_hub, recorded.hub, recorded.digest)
        if recorded.url and today and today.url and _is_another_on_its_server(recorded.url, today.url):
            yield functools.partial(self._on_the_web, recorded.url, recorded.digest)
        if search and work_tree.repository.is_shallow():
            yield functools.partial(self._further_back, search, recorded)

    def _in_git(self, search: GitSearch) -> ModelFiles | None:
        if self._repository.obstacle:
            raise self._repository.obstacle
        return search.run()

    def _in_the_store(self, store: TeamStore, digest: str) -> ModelFiles | None:
        if store.is_remote and self._settings.offline:
            raise ModelNotFound("the store wasn't asked, since the run is offline")
        if not store.has(digest):
            return None
        self._machine.progress("fetching the old model")
        with contextlib.suppress(UsageError):
            model = self.cache.fetch(functools.partial(store.fill, digest), digest)
            if model:
                return model
        raise ModelNotFound("the store's copy doesn't match its digest")

    def _on_the_hub(self, file: HubFile, digest: str) -> ModelFiles | None:
        path, _ = self._download(parse_hub(f"hf://{file.repo}/{file.file}@{file.revision}"))
        model = self.reader.files(path)
        return model if model.digest == digest else None

    def _on_the_web(self, url: str, digest: str) -> ModelFiles | None:
        with contextlib.suppress(web.NothingThere):
            model = self._from_the_web(url)
            if model.digest == digest:
                return model
        return None

    def _further_back(self, search: GitSearch, recorded: ModelRecord) -> ModelFiles | None:
        """History isn't fetched for a model that git is unlikely to have had."""
        if not recorded.path or self._repository.ignores(recorded.path):
            raise TooShallow()
        self._machine.progress("fetching git history")
        for _ in self._versions.history.repository.deepening():
            model = search.run()
            if model:
                return model
        return None

    def keep_for_a_report(self, model: ModelFiles) -> None:
        """A model that a fixture built is gone by the time that its report is accepted."""
        if not (model.hub or model.url) and relative_name(model.path, self.root) is None:
            with contextlib.suppress(OSError):
                self.cache.keep(model)

    def keep(self, model: ModelFiles) -> Sequence[Note]:
        """Save a model that is being recorded. Returns what the user should know."""
        if model.digest not in self._kept:
            self._kept[model.digest] = [*self._keep_here(model), *self._keep_for_other_machines(model)]
        return self._kept[model.digest]

    def _keep_here(self, model: ModelFiles) -> list[Note]:
        try:
            self.cache.keep(model)
        except OSError as error:
            return [note_on_a_failed_cache(error)]
        return []

    def _keep_for_other_machines(self, model: ModelFiles) -> list[Note]:
        if not self.store:
            can_be_had_again = model.hub or model.url or self.may_be_built(model)
            why = None if can_be_had_again else self._why_outside_git(model)
            return [Note(why, NoteKind.MODEL_OUTSIDE_GIT)] if why else []
        if self.store.is_remote and self._settings.offline:
            return [Note("The model wasn't put in the store, since the run is offline. Record it again online.")]
        try:
            self.store.put(model)
        except OrtperfError as error:
            raise OrtperfError(f"Nothing was recorded: {error}.") from None
        return []

    def keep_recorded(self, recorded: ModelRecord) -> Sequence[Note]:
        """Like `keep`, for a model that was measured elsewhere and may not be here."""
        if recorded.hub or recorded.url:
            return []
        model = self.in_work_tree(recorded)
        if model:
            return self.keep(model)
        if self._settings.build and recorded.path and self._repository.ignores(recorded.path):
            return []  # a replay builds it again

        notes: list[Note] = []
        if recorded.path and stays_inside(recorded.path) and os.path.isfile(self.root / recorded.path):
            notes.append(
                Note(
                    f"{recorded.path} here is not the model that was measured ({recorded.digest[:6]}). "
                    "If the result is from another commit, restore the baseline from git."
                )
            )
        try:
            model = self.find(recorded)
        except ModelNotFound as error:
            remedy = "Where it is built, run --ort-update with --ort-store."
            return [*notes, Note(f"It can't be replayed from here: {error}. {remedy}")]
        if self.store or not recorded.path:
            notes += self.keep(model)
        return notes

    def _why_outside_git(self, model: ModelFiles) -> str | None:
        """With the remedy. None if git has it, or if that can't be told."""
        risk = (
            "so only this machine's cache will keep it, and other machines can't replay it. "
            "Set --ort-store, or commit it."
        )
        root = Path(os.path.realpath(self.root))
        names = []
        for path in model.paths:
            name = relative_name(Path(os.path.realpath(path)), root)
            if not name:
                return f"This model is outside the project, {risk}"
            names.append(name)

        if not self._repository.exists():
            return None if self._repository.obstacle else f"This model isn't in a git repository, {risk}"
        if any(map(self._repository.ignores, names[:_FILES_CHECKED_FOR_IGNORING])):
            return f"This model is ignored by git, {risk}"
        if not self._repository.tracks(names[0]):
            return "This model isn't in git yet. Commit it with its baseline, or set --ort-store."
        return None


def _is_another_on_its_server(url: str, today: str) -> bool:
    scheme_and_host = "/".join(today.split("/")[:3])
    return url != today and url.startswith(f"{scheme_and_host}/")
