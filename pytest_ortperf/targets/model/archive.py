"""Getting models: today's, and old ones from wherever they were kept.

A baseline names its model by digest. `Archive` keeps a model as it is recorded, and finds it again for a replay. The
places that it uses come first: this machine's cache, git history, the team's store and the Hugging Face hub.
"""

import contextlib
import functools
import importlib.util
import os
import posixpath
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_ortperf.config.model_refs import HubAddress, ModelRef, parse_hub
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.errors import (
    ModelNotFound,
    ModelNotInTheStore,
    ModelUnreachable,
    OrtperfError,
    Unobtainable,
    UsageError,
)
from pytest_ortperf.domain.notes import Note, NoteKind
from pytest_ortperf.domain.records import HubFile, ModelRecord
from pytest_ortperf.domain.text import last_lines, without_secrets
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.virtualenvs import Environments
from pytest_ortperf.system import files, host
from pytest_ortperf.system.files import sha256_of, stays_inside
from pytest_ortperf.system.git import POINTER_BYTES, GitError, Repository, TooShallow
from pytest_ortperf.targets.model.files import ModelFiles, ModelReader, graph_of, is_ort_format
from pytest_ortperf.versions.history import FileNotInCommit, History
from pytest_ortperf.versions.version import Cache, Version, Versions

# Models in this machine's cache, by digest.


_CACHED_NAME = "ortperf-model"
Fill = Callable[[Path], None]
"""Writes a model at the given path, and its external data beside it."""


class ModelCache:
    """Each entry is a folder that holds a model and its external data, and is named by their digest."""

    def __init__(self, reader: ModelReader, cache: Cache) -> None:
        self._reader = reader
        self._cache = cache

    def get(self, digest: str) -> ModelFiles | None:
        return self._model_in(self._cache.get(f"models/{digest}"))

    def _model_in(self, entry: Path | None) -> ModelFiles | None:
        """An entry that no longer matches its digest is dropped."""
        if entry is None:
            return None
        with contextlib.suppress(UsageError, OSError):
            for path in (entry / f"{_CACHED_NAME}.onnx", entry / f"{_CACHED_NAME}.ort"):
                if path.exists():
                    model = self._reader.files(path)
                    if model.digest == entry.name:
                        return model
        files.remove(entry)
        return None

    def holds(self, model: ModelFiles) -> bool:
        return model.path.is_relative_to(self._cache.folder)

    def keep(self, model: ModelFiles) -> None:
        """Raises OSError."""
        if not self.get(model.digest):
            fill = functools.partial(copy_model, model)
            self._cache.keep(functools.partial(self._write, fill, model.digest))

    def fetch(self, fill: Fill, digest: str | None) -> ModelFiles | None:
        """Have `fill` write a model, and keep it if it has the digest wanted."""
        return self._model_in(self._cache.fetch(functools.partial(self._write, fill, digest)))

    def _write(self, fill: Fill, digest: str | None, folder: Path) -> str | None:
        """Returns the name to keep the folder under. None if the model isn't the one wanted."""
        folder.mkdir()
        path = folder / f"{_CACHED_NAME}.onnx"
        fill(path)
        with path.open("rb") as file:
            head = file.read(8)
        if is_ort_format(head):  # only once it is closed, since Windows can't rename an open file
            path = path.rename(path.with_suffix(".ort"))

        actual_digest = self._reader.files(path).digest
        if digest is not None and actual_digest != digest:
            return None
        self.get(actual_digest)  # which drops a damaged entry of that name
        return f"models/{actual_digest}"


def copy_model(model: ModelFiles, path: Path) -> None:
    """A copy, never a link: exporters overwrite files in place."""
    targets = [path, *(path.parent / location for location in model.external)]
    for source, target in zip(model.paths, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def note_on_a_failed_cache(error: OSError) -> Note:
    return Note(f"What was recorded couldn't be cached ({error.strerror}). Set ORTPERF_CACHE to a writable folder.")


# Models in git history and Git LFS.


class GitSearch:
    """Looks for one recorded model through all of history. It can be run again when a clone has been deepened.

    Versions of the recorded path come first, and then those of every other model file. A version whose size fits is
    written to the cache, and its digest decides. `_tried` has each commit and name that has been written.
    """

    def __init__(
        self, history: History, cache: ModelCache, model: ModelRecord, name: str | None, baselines: str | None
    ) -> None:
        """`name` is the model's in the repository, and `baselines` that of their folder."""
        self._history = history
        self._cache = cache
        self._model = model
        self._name = name
        self._baselines = baselines
        self._tried: set[tuple[str, str]] = set()

    def run(self) -> ModelFiles | None:
        """Raises OrtperfError if it wasn't found, and a commit that may have it couldn't be read."""
        file_digest = self._model.file_digest or self._model.digest
        obstacle = None
        for commit, name in self._candidates():
            if (commit, name) in self._tried:
                continue
            self._tried.add((commit, name))
            fill = functools.partial(write_model, self._history, commit, name, file_digest=file_digest)
            try:
                model = self._cache.fetch(fill, self._model.digest)
            except (FileNotInCommit, UsageError):  # not a whole model, so not the one that was recorded
                continue
            except OrtperfError as error:  # another commit may still have it
                obstacle = obstacle or error
                continue
            if model:
                return model
        if obstacle:
            raise obstacle
        return None

    def _candidates(self) -> Iterator[tuple[str, str]]:
        likely = functools.cache(self._likely_commits)
        if self._name and "\n" not in self._name:
            yield from self._versions_of(self._name, likely)
        for name in self._history.ever_added(":(icase)*.onnx", ":(icase)*.ort"):
            if name != self._name:  # it was moved before it was committed
                yield from self._versions_of(name, likely)

    def _likely_commits(self) -> list[str]:
        """The last commit that put this digest into a baseline nearly always holds the model too."""
        if not self._baselines:
            return []
        return self._history.bringing(self._baselines, self._model.digest)[:1]

    def _versions_of(self, name: str, likely: Callable[[], list[str]]) -> Iterator[tuple[str, str]]:
        """Sizes rule out nearly all of them, without their weights being read."""
        names = [name]
        has_external_data = bool(self._model.file_digest)
        if has_external_data:  # new weights may leave the graph's own file as it was, so their files are searched too
            locations = self._recorded_data_files(name, likely)
            if not locations:
                return
            folder = posixpath.dirname(name)
            names += [posixpath.normpath(posixpath.join(folder, location)) for location in locations]

        for version in self._history.search(names, likely):
            if version.may_hold(self._model.size):
                yield version.commit, name

    def _recorded_data_files(self, name: str, likely: Callable[[], list[str]]) -> list[str]:
        """The locations of external data in the recorded graph. Empty if no version of this file is that graph."""
        for version in self._history.search([name], likely):
            if version.sizes[0] < max(self._model.size, POINTER_BYTES):
                locations = self._data_files_if_recorded(version.commit, name)
                if locations:
                    return locations
        return []

    def _data_files_if_recorded(self, commit: str, name: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(FileNotInCommit, UsageError):
            path = Path(folder, "graph")
            self._history.extract(commit, name, path, self._model.file_digest or "")
            if sha256_of(path) == self._model.file_digest:
                return _data_files(path)
        return []


def write_model(history: History, commit: str, name: str, target: Path, file_digest: str = "") -> None:
    """As it was at a commit. From Git LFS, it is fetched only if its own file has that digest."""
    history.extract(commit, name, target, file_digest)
    for location in _data_files(target):
        history.extract(commit, posixpath.join(posixpath.dirname(name), location), target.parent / location)


def _data_files(path: Path) -> list[str]:
    graph = graph_of(path)
    return sorted(graph.external_files) if graph else []


# The team's store of models that git doesn't keep: a folder or an fsspec URL, laid out by digest.


class TeamStore:
    """A model is at `DIGEST/model`, and its external data under `DIGEST/data/`."""

    def __init__(self, place: str) -> None:
        import fsspec

        self.name = re.sub(r"(?<=//).*@|\?.*", "", place)  # without credentials
        self.is_remote = "://" in place and not place.startswith("file:")
        try:
            self._system: Any
            self._system, self._top = fsspec.core.url_to_fs(place, skip_instance_cache=True)
        except (ImportError, ValueError, OSError) as error:
            raise UsageError(
                f"The store {self.name} can't be opened: {without_secrets(str(error))}. Give a folder, or a URL whose "
                "fsspec package (s3fs, gcsfs, adlfs) is installed."
            ) from None

    def put(self, model: ModelFiles) -> None:
        graph = f"{self._top}/{model.digest}/model"
        targets = [graph, *(f"{self._top}/{model.digest}/data/{location}" for location in model.external)]
        with self._failing(OrtperfError, "written"):
            # The graph goes last, so that an entry that has one is whole.
            for source, target in reversed(list(zip(model.paths, targets, strict=True))):
                if self._system.exists(target) and self._system.size(target) == source.stat().st_size:
                    continue
                is_object_storage = self.is_remote and not self.name.startswith(("sftp:", "ssh:", "ftp:", "smb:"))
                if is_object_storage:  # where an object appears whole
                    self._system.put_file(str(source), target)
                else:
                    draft = f"{target}.{uuid.uuid4().hex}.tmp"
                    self._system.makedirs(target.rpartition("/")[0], exist_ok=True)
                    self._system.put_file(str(source), draft)
                    self._system.mv(draft, target)

    def has(self, digest: str) -> bool:
        """fsspec's own `exists` answers False to any error, so this reads a byte."""
        with self._failing(ModelNotFound, "read"):
            try:
                self._system.cat_file(f"{self._top}/{digest}/model", start=0, end=1)
            except FileNotFoundError:
                # A folder that isn't mounted, or a misspelled bucket, answers the same. A web server needn't list.
                if not self.name.startswith(("http:", "https:")):
                    self._system.info(self._top)
                return False
        return True

    def fill(self, digest: str, path: Path) -> None:
        with self._failing(ModelNotFound, "read"):
            self._system.get_file(f"{self._top}/{digest}/model", str(path))
            graph = graph_of(path)
            locations = graph.external_files if graph else {}
            for location in locations:
                (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
                self._system.get_file(f"{self._top}/{digest}/data/{location}", str(path.parent / location))

    @contextlib.contextmanager
    def _failing(self, kind: type[OrtperfError], verb: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # each file system has exceptions of its own
            cause = "not found" if type(error) is FileNotFoundError else last_lines(str(error), 1, 300)
            cause = cause or type(error).__name__
            raise kind(f"the store {self.name} can't be {verb} ({cause}); check its address and credentials") from None


# Models on the Hugging Face hub.


_DOWNLOAD_TIMEOUT_S = 4 * 3600
_DOWNLOAD_SCRIPT = """
import re, sys, time
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
repo, revision, *files = sys.argv[2:]
offline = sys.argv[1] == "True"
asks_the_hub = not (offline or constants.HF_HUB_OFFLINE)
def fetch():
    # Where the hub doesn't answer, hf_hub_download gives the copy in its cache, however old that is.
    if asks_the_hub and not re.fullmatch("[0-9a-f]{40}", revision):
        get_hf_file_metadata(hf_hub_url(repo, files[0], revision=revision or None))
    return [hf_hub_download(repo, name, revision=revision or None, local_files_only=offline) for name in files]
def retried():
    # Only recent releases of the client can retry that first request. These waits are the client's own.
    waits_s = (1, 2, 4) if asks_the_hub else ()
    for wait_s in waits_s:
        try:
            return fetch()
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", 500)
            if status < 500 and status not in (408, 429):
                raise
            time.sleep(wait_s)
    return fetch()
try:
    path = retried()[-1]
except Exception as error:
    sys.exit(" ".join(str(error).split())[:400])
sys.stdout.buffer.write(b"\\n" + path.encode())
"""


def download(wanted: HubAddress, environments: Environments, offline: bool) -> tuple[Path, HubAddress]:
    """The model in the hub's cache, with its external data, and the commit that it came from.

    huggingface_hub is no dependency: it brings pytest plugins that would slow every test run. Where it isn't installed,
    it gets an environment of its own in the cache.
    """
    address = f"hf://{wanted.repo}/{wanted.file}" + (f"@{wanted.revision}" if wanted.revision else "")
    python = sys.executable
    if importlib.util.find_spec("huggingface_hub") is None:
        try:
            python = str(host.interpreter_of(environments.provide(["huggingface-hub"])))
        except Unobtainable as error:
            raise UsageError(f"Can't fetch {address}: {error}. Run `pip install huggingface-hub`.") from None

    def fetch(revision: str | None, files: list[str]) -> Path:
        command = [python, "-c", _DOWNLOAD_SCRIPT, str(offline), wanted.repo, revision or "", *files]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DOWNLOAD_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise UsageError(f"Downloading {address} took too long. Download it first, and give its path.") from None
        if done.returncode and offline:
            raise UsageError(f"{address} isn't in the hub's cache. Run once without --ort-offline.")
        if done.returncode:
            raise UsageError(
                f"Can't download {address}: {last_lines(done.stderr.decode(errors='replace'), 1)} "
                "Check the name and revision; a private model needs HF_TOKEN. If the hub is down, --ort-offline "
                "uses the copy in its cache, which may be an older revision."
            )
        return Path(done.stdout.rpartition(b"\n")[2].decode())

    path = fetch(wanted.revision, [wanted.file])
    snapshot = path.parents[wanted.file.count("/")]  # which is named by its commit
    pinned = replace(wanted, revision=snapshot.name)
    graph = graph_of(path)
    if graph and graph.external_files:
        folder = posixpath.dirname(wanted.file)
        fetch(pinned.revision, [posixpath.normpath(posixpath.join(folder, name)) for name in graph.external_files])
    return path, pinned


# All of these together.


# A model may have thousands of data files, and git is asked about each.
_FILES_CHECKED_FOR_IGNORING = 20


class Archive:
    """Gives a model at any version, and keeps those that are recorded.

    `today` gives the work tree's model, or the hub's. `at` gives it at a commit. `find` gives the one that a baseline
    names, from the first of these places that has its digest:

    1. This machine's cache, and the work tree.
    2. Git history, with Git LFS.
    3. The team's store.
    4. The hub, if the model came from the repository that the user names today.
    5. The history that a shallow clone lacks, fetched a piece at a time.

    `keep` puts a model into the cache and the store, or warns if other machines won't be able to find it.

    State:
        _downloads: for a hub address, the model's path here, and the address with its commit.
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
        self._not_found: dict[str, ModelNotFound] = {}
        self._kept: dict[str, list[Note]] = {}
        self._digests_at_commits: dict[tuple[str, str], str] = {}

    @functools.cached_property
    def store(self) -> TeamStore | None:
        return TeamStore(self._settings.store) if self._settings.store else None

    def path_of(self, ref: ModelRef) -> Path:
        return ref.path or self._download(ref.hub)[0]

    def today(self, ref: ModelRef) -> ModelFiles:
        model = self.reader.files(self.path_of(ref))
        return replace(model, hub=self._download(ref.hub)[1]) if ref.hub else model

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
            path=None if model.hub else relative_name(model.path, self.root),
            hub=HubFile(model.hub.repo, model.hub.file, model.hub.revision or "main") if model.hub else None,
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

    def find(self, recorded: ModelRecord, hub_repo: str | None = None) -> ModelFiles:
        """The recorded model, checked against its digest. Raises ModelNotFound.

        A baseline can't make us download from any repository but `hub_repo`, which the user has named.
        """
        if recorded.digest not in self._not_found:
            obstacles = []
            for look in self._places(recorded, hub_repo):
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
        if self.store:
            return ModelNotInTheStore(f"{old_model} isn't in the cache, git history or {self.store.name}")
        return ModelNotFound(f"{old_model} isn't in the cache or git history")

    def _places(self, recorded: ModelRecord, hub_repo: str | None) -> Iterator[Callable[[], ModelFiles | None]]:
        """The cheapest first. Each gives None if the model isn't there, and raises OrtperfError if it couldn't look."""
        yield lambda: self.cache.get(recorded.digest) or self.in_work_tree(recorded)

        work_tree = self._versions.work_tree
        search = None
        if not recorded.hub and (work_tree.is_in_git or self._repository.obstacle):
            name = work_tree.from_top(recorded.path) if recorded.path else None
            baselines = work_tree.from_top(str(self._settings.baselines)) if self._settings.baselines else None
            search = GitSearch(self._versions.history, self.cache, recorded, name, baselines)
            yield functools.partial(self._in_git, search)
        if self.store:
            yield functools.partial(self._in_the_store, self.store, recorded.digest)
        if recorded.hub and recorded.hub.repo == hub_repo:
            yield functools.partial(self._on_the_hub, recorded.hub, recorded.digest)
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
        if not model.hub and relative_name(model.path, self.root) is None:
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
            why = None if model.hub else self._why_outside_git(model)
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
        if recorded.hub:
            return []
        model = self.in_work_tree(recorded)
        if model:
            return self.keep(model)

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
