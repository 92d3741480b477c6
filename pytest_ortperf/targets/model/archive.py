"""Getting models: today's, and old ones by digest from wherever they were kept."""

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

# The team's store of models that git doesn't keep: a folder or an fsspec URL, laid out by digest.


class TeamStore:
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
                if self.is_remote and not self.name.startswith(("sftp:", "ssh:", "ftp:", "smb:")):
                    self._system.put_file(str(source), target)  # an object appears whole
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
            for location in graph.external_files if graph else ():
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


# Models in this machine's cache, by digest.


_GRAPH = "ortperf-model"

Fill = Callable[[Path], None]
"""Writes a model at the given path, and its external data beside it."""


def copy_model(model: ModelFiles, path: Path) -> None:
    """A copy, never a link: exporters overwrite files in place."""
    for source, target in zip(model.paths, [path, *(path.parent / name for name in model.external)], strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


class ModelCache:
    def __init__(self, reader: ModelReader, cache: Cache) -> None:
        self._reader, self._cache = reader, cache

    def get(self, digest: str) -> ModelFiles | None:
        return self._in(self._cache.get(f"models/{digest}"))

    def _in(self, entry: Path | None) -> ModelFiles | None:
        """An entry that no longer matches its digest is dropped."""
        if entry is None:
            return None
        with contextlib.suppress(UsageError, OSError):
            for path in (entry / f"{_GRAPH}.onnx", entry / f"{_GRAPH}.ort"):
                if path.exists() and (model := self._reader.files(path)).digest == entry.name:
                    return model
        files.remove(entry)
        return None

    def holds(self, model: ModelFiles) -> bool:
        return model.path.is_relative_to(self._cache.folder)

    def keep(self, model: ModelFiles) -> None:
        """Raises OSError."""
        if not self.get(model.digest):
            self._cache.keep(functools.partial(self._write, functools.partial(copy_model, model), model.digest))

    def fetch(self, fill: Fill, digest: str | None) -> ModelFiles | None:
        """Have `fill` write a model, and keep it if it has the digest wanted."""
        return self._in(self._cache.fetch(functools.partial(self._write, fill, digest)))

    def _write(self, fill: Fill, digest: str | None, folder: Path) -> str | None:
        folder.mkdir()
        fill(path := folder / f"{_GRAPH}.onnx")
        with path.open("rb") as file:
            head = file.read(8)
        if is_ort_format(head):  # only now, since Windows can't rename an open file
            path = path.rename(path.with_suffix(".ort"))
        found = self._reader.files(path).digest
        if digest not in (None, found):
            return None
        self.get(found)  # which drops a damaged entry of that name
        return f"models/{found}"


# Models in git history and Git LFS.


def write_model(history: History, commit: str, name: str, target: Path, file_digest: str = "") -> None:
    """As it was at a commit. From Git LFS, it is fetched only if its own file has that digest."""
    history.extract(commit, name, target, file_digest)
    for location in _data_files(target):
        history.extract(commit, posixpath.join(posixpath.dirname(name), location), target.parent / location)


def _data_files(path: Path) -> list[str]:
    graph = graph_of(path)
    return sorted(graph.external_files) if graph else []


class GitSearch:
    """For one recorded model, through all of history. It can be run again when a clone has been deepened."""

    def __init__(
        self, history: History, cache: ModelCache, model: ModelRecord, name: str | None, baselines: str | None
    ) -> None:
        """`name` is the model's in the repository, and `baselines` that of their folder."""
        self._history, self._cache, self._model, self._name, self._baselines = history, cache, model, name, baselines
        self._tried: set[tuple[str, str]] = set()

    def run(self) -> ModelFiles | None:
        """Raises OrtperfError if it wasn't found, and a commit that may have it couldn't be read."""
        model, obstacle = self._model, None
        for commit, name in (one for one in self._candidates() if one not in self._tried):
            self._tried.add((commit, name))
            fill = functools.partial(
                write_model, self._history, commit, name, file_digest=model.file_digest or model.digest
            )
            try:
                if found := self._cache.fetch(fill, model.digest):
                    return found
            except (FileNotInCommit, UsageError):  # not a whole model, so not the one that was recorded
                continue
            except OrtperfError as error:  # another commit may still have it
                obstacle = obstacle or error
        if obstacle:
            raise obstacle
        return None

    def _candidates(self) -> Iterator[tuple[str, str]]:
        # The last commit that put this digest into a baseline nearly always holds the model too.
        likely = functools.cache(
            lambda: self._history.bringing(self._baselines, self._model.digest)[:1] if self._baselines else []
        )
        if self._name and "\n" not in self._name:
            yield from self._versions_of(self._name, likely)
        for name in self._history.ever_added(":(icase)*.onnx", ":(icase)*.ort"):
            if name != self._name:  # it was moved before it was committed
                yield from self._versions_of(name, likely)

    def _versions_of(self, name: str, likely: Callable[[], list[str]]) -> Iterator[tuple[str, str]]:
        """Sizes rule out nearly all of them, without their weights being read."""
        names, model = [name], self._model
        if model.file_digest:  # new weights may leave the graph's own file as it was
            graphs = (
                one for one in self._history.search(names, likely) if one.sizes[0] < max(model.size, POINTER_BYTES)
            )
            if not (data := next(filter(None, (self._data_if_the_graph(one.commit, name) for one in graphs)), None)):
                return
            names += [posixpath.normpath(posixpath.join(posixpath.dirname(name), location)) for location in data]
        yield from ((one.commit, name) for one in self._history.search(names, likely) if one.may_hold(model.size))

    def _data_if_the_graph(self, commit: str, name: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(FileNotInCommit, UsageError):
            self._history.extract(commit, name, file := Path(folder, "graph"), self._model.file_digest or "")
            return _data_files(file) if sha256_of(file) == self._model.file_digest else []
        return []


# Getting models: today's, and old ones by digest from wherever they were kept.


# A model may have thousands of data files, and git is asked about each.
_FILES_CHECKED_FOR_IGNORING = 20


class Archive:
    def __init__(self, settings: Settings, machine: Machine, repository: Repository, versions: Versions) -> None:
        self._settings, self._machine, self._repository, self._versions = settings, machine, repository, versions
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
        if not self.reader.check(path):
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
        if (commit := version.commit) is None:
            return self.today(ref)
        if not (path := ref.path and relative_name(ref.path, self.root)):
            raise ModelNotFound("the model is outside the project, so git has no other version of it")
        known = self._digests_at_commits.get((commit, path))
        if known and (model := self.cache.get(known)):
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
        inside = relative_name(path, self.root)
        return self._versions.work_tree.from_top(inside) if inside and self._repository.tracks(inside) else None

    def in_work_tree(self, recorded: ModelRecord) -> ModelFiles | None:
        if not recorded.path or not stays_inside(recorded.path):
            return None
        if Path(os.path.realpath(path := self.root / recorded.path)).is_relative_to(os.path.realpath(self.root)):
            with contextlib.suppress(UsageError):
                return model if (model := self.reader.files(path)).digest == recorded.digest else None
        return None

    def find(self, recorded: ModelRecord, hub_repo: str | None = None) -> ModelFiles:
        """The recorded model, checked against its digest.

        A baseline can't make us download from any repository but `hub_repo`, which the user has named.
        """
        if recorded.digest not in self._not_found:
            obstacles = []
            for look in self._places(recorded, hub_repo):
                try:
                    if model := look():
                        return model
                except OrtperfError as error:
                    obstacles.append(str(error).rstrip("."))
            searched = f"the cache, git history or {self.store.name}" if self.store else "the cache or git history"
            # Where a place couldn't be searched, the model may well be in it.
            outcome = (
                f"couldn't be fetched: {'; '.join(dict.fromkeys(obstacles))}" if obstacles else f"isn't in {searched}"
            )
            kind = ModelUnreachable if obstacles else ModelNotInTheStore if self.store else ModelNotFound
            self._not_found[recorded.digest] = kind(f"the old model {recorded.digest[:6]} {outcome}")
        raise self._not_found[recorded.digest]

    def _places(self, recorded: ModelRecord, hub_repo: str | None) -> Iterator[Callable[[], ModelFiles | None]]:
        """The cheapest first. Each gives None if the model isn't there, and raises OrtperfError if it couldn't look."""
        yield lambda: self.cache.get(recorded.digest) or self.in_work_tree(recorded)
        work_tree, search = self._versions.work_tree, None
        if not recorded.hub and (work_tree.is_in_git or self._repository.obstacle):
            name, baselines = (
                work_tree.from_top(str(path)) if path else None for path in (recorded.path, self._settings.baselines)
            )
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
            if model := self.cache.fetch(functools.partial(store.fill, digest), digest):
                return model
        raise ModelNotFound("the store's copy doesn't match its digest")

    def _on_the_hub(self, file: HubFile, digest: str) -> ModelFiles | None:
        model = self.reader.files(self._download(parse_hub(f"hf://{file.repo}/{file.file}@{file.revision}"))[0])
        return model if model.digest == digest else None

    def _further_back(self, search: GitSearch, recorded: ModelRecord) -> ModelFiles | None:
        """History isn't fetched for a model that git is unlikely to have had."""
        if not recorded.path or self._repository.ignores(recorded.path):
            raise TooShallow()
        self._machine.progress("fetching git history")
        return next(filter(None, (search.run() for _ in self._versions.history.repository.deepening())), None)

    def keep_for_a_report(self, model: ModelFiles) -> None:
        """A model that a fixture built is gone by the time that its report is accepted."""
        if not model.hub and relative_name(model.path, self.root) is None:
            with contextlib.suppress(OSError):
                self.cache.keep(model)

    def keep(self, model: ModelFiles) -> Sequence[Note]:
        """Save a model that is being recorded. Returns what the user should know."""
        if model.digest not in self._kept:
            remarks: list[Note] = []
            try:
                self.cache.keep(model)
            except OSError as error:
                remarks.append(note_on_a_failed_cache(error))
            if self.store and self.store.is_remote and self._settings.offline:
                remarks.append(
                    Note("The model wasn't put in the store, since the run is offline. Record it again online.")
                )
            elif self.store:
                try:
                    self.store.put(model)
                except OrtperfError as error:
                    raise OrtperfError(f"Nothing was recorded: {error}.") from None
            elif not model.hub:
                why = self._why_outside_git(model)
                if why:
                    remarks.append(Note(why, NoteKind.MODEL_OUTSIDE_GIT))
            self._kept[model.digest] = remarks
        return self._kept[model.digest]

    def keep_recorded(self, recorded: ModelRecord) -> Sequence[Note]:
        """Like `keep`, for a model that was measured elsewhere and may not be here."""
        if recorded.hub:
            return []
        if model := self.in_work_tree(recorded):
            return self.keep(model)
        remarks: list[Note] = []
        if recorded.path and stays_inside(recorded.path) and os.path.isfile(self.root / recorded.path):
            remarks.append(
                Note(
                    f"{recorded.path} here is not the model that was measured ({recorded.digest[:6]}). "
                    "If the result is from another commit, restore the baseline from git."
                )
            )
        try:
            model = self.find(recorded)
        except ModelNotFound as error:
            remedy = "Where it is built, run --ort-update with --ort-store."
            return [*remarks, Note(f"It can't be replayed from here: {error}. {remedy}")]
        return [*remarks, *(self.keep(model) if self.store or not recorded.path else [])]

    def _why_outside_git(self, model: ModelFiles) -> str | None:
        """With the remedy. None if git has it, or if that can't be told."""
        risk = (
            "so only this machine's cache will keep it, and other machines can't replay it. "
            "Set --ort-store, or commit it."
        )
        root = Path(os.path.realpath(self.root))
        names = [name for path in model.paths if (name := relative_name(Path(os.path.realpath(path)), root))]
        if len(names) < len(model.paths):
            return f"This model is outside the project, {risk}"
        if not self._repository.exists():
            return None if self._repository.obstacle else f"This model isn't in a git repository, {risk}"
        if any(map(self._repository.ignores, names[:_FILES_CHECKED_FOR_IGNORING])):
            return f"This model is ignored by git, {risk}"
        if not self._repository.tracks(names[0]):
            return "This model isn't in git yet. Commit it with its baseline, or set --ort-store."
        return None


# Models on the Hugging Face hub.
#
# huggingface_hub is no dependency: it brings pytest plugins that would slow every test run. Where it isn't installed,
# it gets an environment of its own in the cache.


_TIMEOUT_S = 4 * 3600
_DOWNLOAD = """
import re, sys, time
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
offline, repo, revision, *files = sys.argv[1:]
def fetch():
    # Where the hub doesn't answer, hf_hub_download gives the copy in its cache, however old that is.
    if not (offline == "True" or constants.HF_HUB_OFFLINE or re.fullmatch("[0-9a-f]{40}", revision)):
        get_hf_file_metadata(hf_hub_url(repo, files[0], revision=revision or None))
    return [hf_hub_download(repo, one, revision=revision or None, local_files_only=offline == "True") for one in files]
def retried():
    # Only recent releases of the client can retry that first request. These waits are the client's own.
    for wait_s in () if offline == "True" or constants.HF_HUB_OFFLINE else (1, 2, 4):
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
    """The model in the hub's cache, with its external data, and the commit that it came from."""
    address = f"hf://{wanted.repo}/{wanted.file}" + (f"@{wanted.revision}" if wanted.revision else "")
    python = sys.executable
    if importlib.util.find_spec("huggingface_hub") is None:
        try:
            python = str(host.interpreter_of(environments.provide(["huggingface-hub"])))
        except Unobtainable as error:
            raise UsageError(f"Can't fetch {address}: {error}. Run `pip install huggingface-hub`.") from None

    def fetch(revision: str | None, files: list[str]) -> Path:
        command = [python, "-c", _DOWNLOAD, str(offline), wanted.repo, revision or "", *files]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S)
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
    pinned = replace(wanted, revision=path.parents[wanted.file.count("/")].name)
    if (graph := graph_of(path)) and graph.external_files:
        folder = posixpath.dirname(wanted.file)
        fetch(pinned.revision, [posixpath.normpath(posixpath.join(folder, name)) for name in graph.external_files])
    return path, pinned


def note_on_a_failed_cache(error: OSError) -> Note:
    return Note(f"What was recorded couldn't be cached ({error.strerror}). Set ORTPERF_CACHE to a writable folder.")
