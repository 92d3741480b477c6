"""A project's baseline files: in the work tree, at a git commit, or as sent to a remote worker."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pytest_ortperf.config.model_refs import HUB_PREFIX
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.records import Record
from pytest_ortperf.domain.results import Base
from pytest_ortperf.domain.text import json_text, read_bytes
from pytest_ortperf.store.baseline_file import MOST_BYTES, BaselineFile, merged
from pytest_ortperf.system import ci, files
from pytest_ortperf.system.files import stays_inside
from pytest_ortperf.system.git import Commit, GitError, Repository, TooShallow

_SUFFIX = ".json"
# A long history of large files would not fit in memory.
_FILES_READ_AT_ONCE = 100
_OWNER_SUFFIX = re.compile(r"\.(py|onnx|ort)\.json$", re.IGNORECASE)


def file_name(owner: str) -> str:
    """The baseline of a model or a test module, relative to the baselines' folder."""
    return owner.replace(HUB_PREFIX, "hf/", 1) + _SUFFIX


def owner_of(name: str, case_id: str) -> str:
    """The model or module that a file is for, as that case's id names it."""
    owner = name.removesuffix(_SUFFIX)
    return HUB_PREFIX + owner.removeprefix("hf/") if case_id.startswith(HUB_PREFIX) else owner


class Baselines:
    """Each file is read once."""

    def __init__(
        self,
        label: str,
        names: Callable[[], list[str]],
        text: Callable[[str], str | None],
        is_of_a_commit: bool = False,
    ) -> None:
        self._label = label
        self._is_of_a_commit = is_of_a_commit
        self.names = names
        self.text = text
        self._parsed: dict[str, BaselineFile] = {}

    def read(self, name: str) -> BaselineFile:
        if name not in self._parsed:
            self._parsed[name] = BaselineFile(self.text(name), f"{self._label}/{name}", self._is_of_a_commit)
        return self._parsed[name]

    def readable(self) -> tuple[dict[str, BaselineFile], list[str]]:
        """Every file that reads, and what is wrong with the others that look like ours."""
        found, faults = {}, []
        for name in self.names():
            try:
                found[name] = self.read(name)
            except UsageError as error:
                faults += [str(error)] if _OWNER_SUFFIX.search(name) else []
        return found, faults

    def whole(self) -> dict[str, BaselineFile]:
        """Every file. One of ours that doesn't read is an error."""
        found, faults = self.readable()
        if faults:
            raise UsageError(faults[0])
        return found

    def records(self) -> dict[str, Record]:
        return {case_id: record for file in self.whole().values() for case_id, record in file.all().items()}


def as_sent(label: str, texts: Mapping[str, str]) -> Baselines:
    return Baselines(label, lambda: sorted(texts), texts.get)


class NotFetched(UsageError):
    """Git knows of a baseline, and can't give its content."""


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except GitError as error:
        raise NotFetched(
            f"The baselines {label} can't be read: {error}. Let git fetch from the remote, or clone without a filter."
        ) from None


def at_commit(repository: Repository, commit: str, folder: str, blobs: dict[str, bytes] | None = None) -> Baselines:
    """`blobs` keeps the files' contents by their ids, so that several commits can share them."""
    label = f"at {commit[:9]}"
    contents = {} if blobs is None else blobs

    @functools.cache
    def ids() -> dict[str, str]:
        with _reading(label):
            found = repository.blob_ids(commit, folder)
        return {path.removeprefix(f"{folder}/"): blob for path, blob in found.items() if path.endswith(_SUFFIX)}

    def text(name: str) -> str | None:
        blob = ids().get(name)
        if blob is None:
            return None
        if blob not in contents:
            # Reading all takes hardly longer than reading one. But a partial clone would have to fetch them.
            wanted = [blob] if repository.is_partial else list(set(ids().values()) - contents.keys())
            with _reading(label):
                contents.update(zip(wanted, repository.blobs(wanted), strict=True))
        return json_text(contents[blob], f"{commit[:9]}:{folder}/{name}")

    return Baselines(f"{commit[:9]}:{folder}", lambda: list(ids()), text, is_of_a_commit=True)


def through_history(repository: Repository, folder: str) -> Iterator[tuple[Commit, BaselineFile]]:
    """Each file at every commit of the first parents that wrote it, oldest first."""
    with _reading("of earlier commits"):
        written = [one for one in repository.versions_below(folder) if one.path.endswith(_SUFFIX)]
    for start in range(0, len(written), _FILES_READ_AT_ONCE):
        some = written[start : start + _FILES_READ_AT_ONCE]
        with _reading("of earlier commits"):
            contents = repository.blobs([version.blob for version in some])
        for version, data in zip(some, contents, strict=True):
            with contextlib.suppress(UsageError):  # committed in a conflict, or not ours
                yield version.commit, BaselineFile(json_text(data, version.path), version.path)


class BaselineFolder(Baselines):
    def __init__(self, folder: Path, root: Path) -> None:
        super().__init__(
            os.path.relpath(folder, root) if folder.is_relative_to(root) else str(folder),
            self._names,
            self._text,
        )
        self.folder = folder
        self._root = root

    def path(self, name: str) -> Path:
        """Neither a name nor a committed symlink may lead out of the project."""
        path = self.folder / name
        bound = os.path.realpath(self._root if self.folder.is_relative_to(self._root) else self.folder)
        if not (stays_inside(name) and name.endswith(_SUFFIX) and Path(os.path.realpath(path)).is_relative_to(bound)):
            raise UsageError(
                f"The baseline {name} leads outside {bound}. To keep baselines elsewhere, "
                "name the folder with --ort-baselines."
            )
        return path

    def _names(self) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob(f"*{_SUFFIX}"))

    def _text(self, name: str) -> str | None:
        path = self.path(name)
        return json_text(read_bytes(path, MOST_BYTES), path) if os.path.exists(path) else None

    def accept(self, name: str, results: list[tuple[str, Record]]) -> list[str]:
        """Merge results into what the file holds now, which another run may have changed."""

        def changes(current: BaselineFile) -> dict[str, Record | None]:
            updated: dict[str, Record | None] = {}
            for case_id, record in results:
                updated[case_id] = merged(updated.get(case_id) or current.get(case_id), record)
            return updated

        return self.rewrite(name, changes)

    def rewrite(self, name: str, changes: Callable[[BaselineFile], Mapping[str, Record | None]]) -> list[str]:
        """Returns the ids that changed."""
        path = self.path(name)
        with files.locked(path):
            text, current = self._text(name), self._parsed.get(name)
            if current is None or not current.has_text(text):
                current = BaselineFile(text, f"{self._label}/{name}")
            changed = {key: record for key, record in changes(current).items() if record != current.get(key)}
            if changed and all(key in changed and changed[key] is None for key in (*current, *changed)):
                path.unlink()
                current = BaselineFile(None, current.name)
            elif changed:
                current = current.with_changes(changed)
                data = current.text.encode(errors="backslashreplace")
                if len(data) > MOST_BYTES:
                    raise UsageError(
                        f"{path} would pass the limit of {MOST_BYTES >> 20} MiB. Run `ortperf baselines prune`."
                    )
                files.write_atomically(path, data)
        self._parsed[name] = current
        return sorted(changed)


# The commit whose baselines a branch is judged by.


def find_base(repository: Repository, ref: str | None) -> Base | None:
    """`ref`, or on a pull request its base. None when the work tree's baselines are to be used."""
    if ref and ref.lower() == "none":
        return None
    if ref:
        tip = resolve(repository, ref, "--ort-base")
        if newer := _newer_on_the_remote(repository, ref, tip):
            ref, tip = newer, resolve(repository, newer, "--ort-base")
        return Base(ref=ref, commit=_merge_base(repository, tip, ref))
    request = ci.pull_request()
    return Base(ref=request.target, commit=_base_of(repository, request)) if request else None


def _newer_on_the_remote(repository: Repository, ref: str, tip: str) -> str | None:
    """The remote's copy of a local branch, if HEAD holds commits of it that the local one lacks.

    Against the local branch, those commits would count as this branch's change.
    """
    if repository.text("rev-parse", "--symbolic-full-name", "--verify", "--end-of-options", ref) != f"refs/heads/{ref}":
        return None
    theirs = repository.text("rev-parse", "--abbrev-ref", f"{ref}@{{upstream}}") or f"{repository.remote()}/{ref}"
    fork = repository.text("merge-base", "HEAD", theirs)
    return theirs if fork and fork != tip and repository.is_ancestor(tip, fork) else None


def _base_of(repository: Repository, request: ci.PullRequest) -> str:
    repository.check_readable("Finding the base of this pull request")
    if not repository.exists():
        raise UsageError(
            f"This job is for a pull request, and {repository.root} is no git checkout, so its base can't be found. "
            "Install git before the checkout step. To judge by the branch's own baselines, pass --ort-base=none."
        )
    if outer := repository.text("rev-parse", "--show-superproject-working-tree"):
        return _base_in_a_submodule(repository, Repository(Path(outer), repository.offline), request)
    parents, commit = repository.parents(), request.base_commit
    # Some services check out a trial merge, whose first parent is newer than the base that they name may be.
    if len(parents) == 2 and parents[1] == request.head_commit:
        commit = parents[0]
    if commit is None:
        _refresh(repository, request.target)
    name = commit or f"{repository.remote() or 'origin'}/{request.target}"
    tip = resolve(repository, name, "The pull request's base")
    base = tip if request.is_merge_base else _merge_base(repository, tip, request.target)
    if request.may_lack_the_head and not _holds_the_pull_request(repository, request, base):
        raise UsageError(
            f"On pull_request_target, GitHub checks out {request.target} and not the pull request, so the gate would "
            f"compare {request.target} with itself. Run the gate on pull_request."
        )
    return base


def _holds_the_pull_request(repository: Repository, request: ci.PullRequest, base: str) -> bool:
    if head := request.head_commit:
        return head in repository.parents() or repository.is_ancestor(head, "HEAD")
    return repository.commit("HEAD") != base


def _base_in_a_submodule(repository: Repository, outer: Repository, request: ci.PullRequest) -> str:
    """The pull request is the outer repository's. Its base pins a commit of this one."""
    top = Path(repository.lines("rev-parse", "--show-toplevel")[0])
    commit = outer.pinned(_base_of(outer, request), top.relative_to(outer.root).as_posix())
    return resolve(repository, commit or "HEAD", "The submodule's commit at the pull request's base")


def _refresh(repository: Repository, branch: str) -> None:
    """A CI service may keep its checkout between jobs, and fetch only the branch under test."""
    remote = repository.remote()
    if not repository.offline and repository.commit(tracking := f"refs/remotes/{remote}/{branch}"):
        # Many jobs have no credentials after their checkout. Then the checkout's own fetch is the latest there is.
        with repository.fetching():
            repository.text("fetch", "--quiet", "--no-tags", str(remote), f"+refs/heads/{branch}:{tracking}")


def _merge_base(repository: Repository, tip: str, name: str) -> str:
    """What the base gained since the branch left it is no part of the branch's change."""
    if tip in repository.parents():
        return tip
    try:
        found = (repository.text("merge-base", "HEAD", tip) for _ in repository.deepening(tip))
        return next(filter(None, found), tip)
    except TooShallow as error:
        raise UsageError(f"It can't be seen where the branch left {name}: {error}.") from None


def resolve(repository: Repository, ref: str, what: str) -> str:
    """A ref's commit, fetched if this clone lacks it."""
    repository.check_readable(what)
    if not repository.exists():
        raise UsageError(f"{what} needs a git repository, and {repository.root} isn't in one.")
    remote, offline = repository.remote(), repository.offline
    branch = ref.removeprefix(f"{remote}/")
    for name in (ref, f"{remote}/{branch}", *([] if remote else [ref.removeprefix("origin/")])):
        if commit := repository.commit(name):
            return commit
    cause = "the run is offline" if offline else "there is no remote to fetch it from"
    try:
        if branch.startswith("HEAD"):  # such as HEAD~3
            if commit := next(filter(None, (repository.commit(ref) for _ in repository.deepening())), None):
                return commit
            cause = "the history is shorter"
        elif remote and not offline and not branch.startswith("-") and ":" not in branch:
            with repository.fetching():
                repository.run(
                    "fetch", "--quiet", "--no-tags", *["--depth=1"] * repository.is_shallow(), remote, branch
                )
                if commit := repository.commit("FETCH_HEAD"):
                    return commit
    except GitError as error:
        cause = str(error)
    known = (repository.text("for-each-ref", "--format=%(refname:short)") or "").split()
    raise UsageError(
        f"{what}: {ref!r} isn't in this clone ({cause}).{did_you_mean(ref, known)} "
        f"Check the name, or clone the whole history ({ci.how_to_get_history()})."
    )
