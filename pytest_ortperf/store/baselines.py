"""A project's baseline files, and the base: the commit whose baselines judge a branch.

Each model or test module, called the owner of its cases, has one file. `Baselines` reads a set of them: in the work
tree, at a git commit, or as sent to a remote worker. Only the work tree's, a `BaselineFolder`, can be written.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pytest_ortperf.config.model_refs import HUB_PREFIX, WEB_PREFIXES
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.records import Record
from pytest_ortperf.domain.results import Base
from pytest_ortperf.domain.text import json_text, read_bytes
from pytest_ortperf.store.baseline_file import MOST_BYTES, BaselineFile, merged
from pytest_ortperf.system import ci, files
from pytest_ortperf.system.files import stays_inside
from pytest_ortperf.system.git import Commit, GitError, Repository, TooShallow

_SUFFIX = ".json"
_COLON = "%3A"  # before a port. Windows allows none in a file's name.
# A long history of large files would not fit in memory.
_FILES_READ_AT_ONCE = 100
_OWNER_SUFFIX = re.compile(r"\.(py|onnx|ort)\.json$", re.IGNORECASE)


def file_name(owner: str) -> str:
    """The baseline of a model or a test module, relative to the baselines' folder."""
    scheme, is_an_address, rest = owner.partition("://")
    if is_an_address:
        return f"{scheme}/{rest.replace(':', _COLON)}{_SUFFIX}"
    return owner + _SUFFIX


def owner_of(name: str, case_id: str | None = None) -> str:
    """The model or module that a file is for. A project may have a folder named `hf`, which a case's id shows."""
    owner = name.removesuffix(_SUFFIX)
    folder, _, rest = owner.partition("/")
    scheme = f"{folder}://"
    if scheme in (HUB_PREFIX, *WEB_PREFIXES) and (case_id is None or case_id.startswith(scheme)):
        return scheme + rest.replace(_COLON, ":")
    return owner


class Baselines:
    """A set of baseline files, by their names within the baselines' folder. Each is read once.

    `names` lists them, and `text` gives one, or None if there is no such file. `label` says in messages where they are.
    """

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
        by_name = {}
        faults = []
        for name in self.names():
            try:
                by_name[name] = self.read(name)
            except UsageError as error:
                if _OWNER_SUFFIX.search(name):
                    faults.append(str(error))
        return by_name, faults

    def whole(self) -> dict[str, BaselineFile]:
        """Every file. One of ours that doesn't read is an error."""
        by_name, faults = self.readable()
        if faults:
            raise UsageError(faults[0])
        return by_name

    def records(self) -> dict[str, Record]:
        return {case_id: record for file in self.whole().values() for case_id, record in file.all().items()}


class BaselineFolder(Baselines):
    """The work tree's baselines."""

    def __init__(self, folder: Path, root: Path) -> None:
        label = os.path.relpath(folder, root) if folder.is_relative_to(root) else str(folder)
        super().__init__(label, self._names, self._text)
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
        """Under a lock, `changes` is given the file as it is then. It gives records to set, or None for one to remove.

        A file that loses its last record is deleted. Returns the ids that changed.
        """
        path = self.path(name)
        with files.locked(path):
            text = self._text(name)
            current = self._parsed.get(name)
            if current is None or not current.has_text(text):
                current = BaselineFile(text, f"{self._label}/{name}")

            changed = {key: record for key, record in changes(current).items() if record != current.get(key)}
            removed = {key for key, record in changed.items() if record is None}
            if changed and removed == {*current, *changed}:
                path.unlink()
                current = BaselineFile(None, current.name)
            elif changed:
                current = current.with_changes(changed)
                _write(path, current.text)
        self._parsed[name] = current
        return sorted(changed)


def holds_only_baselines(folder: Path) -> bool:
    return all(_OWNER_SUFFIX.search(path.name) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def _write(path: Path, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    if len(data) > MOST_BYTES:
        raise UsageError(f"{path} would pass the limit of {MOST_BYTES >> 20} MiB. Run `ortperf baselines prune`.")
    files.write_atomically(path, data)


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
            by_path = repository.blob_ids(commit, folder)
        return {path.removeprefix(f"{folder}/"): blob for path, blob in by_path.items() if path.endswith(_SUFFIX)}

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
        written = [version for version in repository.versions_below(folder) if version.path.endswith(_SUFFIX)]
    for start in range(0, len(written), _FILES_READ_AT_ONCE):
        batch = written[start : start + _FILES_READ_AT_ONCE]
        with _reading("of earlier commits"):
            contents = repository.blobs([version.blob for version in batch])
        for version, data in zip(batch, contents, strict=True):
            with contextlib.suppress(UsageError):  # committed in a conflict, or not ours
                yield version.commit, BaselineFile(json_text(data, version.path), version.path)


# The commit whose baselines a branch is judged by.


def find_base(repository: Repository, ref: str | None) -> Base | None:
    """`ref`, or on a pull request its base. None when the work tree's baselines are to be used."""
    if not ref:
        request = ci.pull_request()
        return Base(ref=request.target, commit=_base_of(repository, request)) if request else None
    if ref.lower() == "none":
        return None

    tip = resolve_ref(repository, ref, "--ort-base")
    newer = _newer_on_the_remote(repository, ref, tip)
    if newer:
        ref = newer
        tip = resolve_ref(repository, newer, "--ort-base")
    return Base(ref=ref, commit=_merge_base(repository, tip, ref))


def _newer_on_the_remote(repository: Repository, ref: str, tip: str) -> str | None:
    """The remote's copy of a local branch, if HEAD holds commits of it that the local one lacks.

    Against the local branch, those commits would count as this branch's change.
    """
    if repository.text("rev-parse", "--symbolic-full-name", "--verify", "--end-of-options", ref) != f"refs/heads/{ref}":
        return None
    upstream = repository.text("rev-parse", "--abbrev-ref", f"{ref}@{{upstream}}") or f"{repository.remote()}/{ref}"
    fork = repository.text("merge-base", "HEAD", upstream)
    if fork and fork != tip and repository.is_ancestor(tip, fork):
        return upstream
    return None


def _base_of(repository: Repository, request: ci.PullRequest) -> str:
    repository.check_readable("Finding the base of this pull request")
    if not repository.exists():
        raise UsageError(
            f"This job is for a pull request, and {repository.root} is no git checkout, so its base can't be found. "
            "Install git before the checkout step. To judge by the branch's own baselines, pass --ort-base=none."
        )
    outer = repository.text("rev-parse", "--show-superproject-working-tree")
    if outer:
        return _base_in_a_submodule(repository, Repository(Path(outer), repository.offline), request)

    parents = repository.parents()
    commit = request.base_commit
    # Some services check out a trial merge, whose first parent is newer than the base that they name may be.
    if len(parents) == 2 and parents[1] == request.head_commit:
        commit = parents[0]
    if commit is None:
        _refresh(repository, request.target)

    name = commit or f"{repository.remote() or 'origin'}/{request.target}"
    tip = resolve_ref(repository, name, "The pull request's base")
    base = tip if request.is_merge_base else _merge_base(repository, tip, request.target)
    if request.may_lack_the_head and not _holds_the_pull_request(repository, request, base):
        raise UsageError(
            f"On pull_request_target, GitHub checks out {request.target} and not the pull request, so the gate would "
            f"compare {request.target} with itself. Run the gate on pull_request."
        )
    return base


def _holds_the_pull_request(repository: Repository, request: ci.PullRequest, base: str) -> bool:
    head = request.head_commit
    if head:
        return head in repository.parents() or repository.is_ancestor(head, "HEAD")
    return repository.commit("HEAD") != base


def _base_in_a_submodule(repository: Repository, outer: Repository, request: ci.PullRequest) -> str:
    """The pull request is the outer repository's. Its base pins a commit of this one."""
    top = Path(repository.lines("rev-parse", "--show-toplevel")[0])
    commit = outer.pinned(_base_of(outer, request), top.relative_to(outer.root).as_posix())
    return resolve_ref(repository, commit or "HEAD", "The submodule's commit at the pull request's base")


def _refresh(repository: Repository, branch: str) -> None:
    """A CI service may keep its checkout between jobs, and fetch only the branch under test."""
    remote = repository.remote()
    tracking = f"refs/remotes/{remote}/{branch}"
    if not repository.offline and repository.commit(tracking):
        # Many jobs have no credentials after their checkout. Then the checkout's own fetch is the latest there is.
        with repository.fetching():
            repository.text("fetch", "--quiet", "--no-tags", str(remote), f"+refs/heads/{branch}:{tracking}")


def _merge_base(repository: Repository, tip: str, name: str) -> str:
    """What the base gained since the branch left it is no part of the branch's change."""
    if tip in repository.parents():
        return tip
    try:
        for _ in repository.deepening(tip):
            fork = repository.text("merge-base", "HEAD", tip)
            if fork:
                return fork
    except TooShallow as error:
        raise UsageError(f"It can't be seen where the branch left {name}: {error}.") from None
    return tip


def resolve_ref(repository: Repository, ref: str, what: str) -> str:
    """A ref's commit, fetched if this clone lacks it. `what` names the ref in messages."""
    repository.check_readable(what)
    if not repository.exists():
        raise UsageError(f"{what} needs a git repository, and {repository.root} isn't in one.")

    remote = repository.remote()
    branch = ref.removeprefix(f"{remote}/")
    names = [ref, f"{remote}/{branch}"]
    if not remote:
        names.append(ref.removeprefix("origin/"))
    for name in names:
        commit = repository.commit(name)
        if commit:
            return commit

    cause = "the run is offline" if repository.offline else "there is no remote to fetch it from"
    try:
        if branch.startswith("HEAD"):  # such as HEAD~3
            commit = _further_back(repository, ref)
            cause = "the history is shorter"
        else:
            commit = _fetched(repository, remote, branch)
        if commit:
            return commit
    except GitError as error:
        cause = str(error)

    known = (repository.text("for-each-ref", "--format=%(refname:short)") or "").split()
    raise UsageError(
        f"{what}: {ref!r} isn't in this clone ({cause}).{did_you_mean(ref, known)} "
        f"Check the name, or clone the whole history ({ci.how_to_get_history()})."
    )


def _further_back(repository: Repository, ref: str) -> str | None:
    for _ in repository.deepening():
        commit = repository.commit(ref)
        if commit:
            return commit
    return None


def _fetched(repository: Repository, remote: str | None, branch: str) -> str | None:
    is_an_option_or_a_refspec = branch.startswith("-") or ":" in branch
    if not remote or repository.offline or is_an_option_or_a_refspec:
        return None
    with repository.fetching():
        depth = ["--depth=1"] if repository.is_shallow() else []
        repository.run("fetch", "--quiet", "--no-tags", *depth, remote, branch)
        return repository.commit("FETCH_HEAD")
