"""Old files in git: searching history for them, and writing them out. The work tree and the index aren't touched."""

import functools
import json
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.system.files import check_space, remove, stays_inside
from pytest_ortperf.system.git import POINTER_BYTES, SUBMODULE_MODE, GitError, Repository, lfs_digest, literal

# git is asked about this many commits at once. A partial clone downloads all that it is asked about, so it gets one.
_BATCH = 256
_NO_FILE_MODE = "000000"
# The user's settings for their own checkout must not narrow ours, and their hooks must not run for it.
_PLAIN_CHECKOUT = (
    "core.sparseCheckout=false",
    "index.sparse=false",
    "core.splitIndex=false",
    "core.fsmonitor=false",
    f"core.hooksPath={os.devnull}",
    "submodule.recurse=false",
    # Files in Git LFS stay pointers, since few of them are needed.
    "filter.lfs.smudge=",
    "filter.lfs.process=",
    "filter.lfs.required=false",
)
_LFS_FETCH = ("lfs.fetchexclude=", "lfs.fetchinclude=", "lfs.transfer.maxretries=2")
_DIFF_FLAGS = ("--raw", "-z", "--no-abbrev", "--no-renames", "--no-relative", "--ignore-submodules=untracked")


class FileNotInCommit(GitError):
    pass


class FileInHistory(NamedTuple):
    """A commit that has the files that were searched for."""

    commit: str
    sizes: list[int]

    def may_hold(self, total_bytes: int) -> bool:
        """A small file may be a link, or a pointer of Git LFS."""
        return sum(self.sizes) == total_bytes or min(self.sizes) < POINTER_BYTES


@dataclass
class OldFiles:
    """How a commit differs from the work tree."""

    files: dict[str, Path | None] = field(default_factory=dict)
    """The commit's form of each file, by its name. None if it doesn't have it."""
    lost_submodules: list[str] = field(default_factory=list)
    """The folders of those that have been removed since, and whose files git doesn't have."""

    def add(self, folder: str, inner: "OldFiles") -> None:
        """Take in those of the submodule at that folder."""
        self.files |= {f"{folder}/{name}": path for name, path in inner.files.items()}
        self.lost_submodules += [posixpath.normpath(f"{folder}/{name}") for name in inner.lost_submodules]


class History:
    """A repository's old files. Submodules, Git LFS, and shallow and partial clones are dealt with here.

    There are two ways to get them. `differences` writes out all that a commit has otherwise than the work tree. For a
    file that is known only by its digest, `search` offers commits, and `extract` writes the file out to be checked.
    """

    def __init__(self, repository: Repository, base_commit: Callable[[], str | None] = lambda: None) -> None:
        """`repository` is at its top. `base_commit` gives the commit that the run is judged against."""
        self.repository = repository
        self._base_commit = base_commit

    def tips(self) -> list[str]:
        """The commits that are likeliest to have the old files: the base, and HEAD."""
        commits = (self._base_commit(), self.repository.commit("HEAD"))
        return [commit for commit in commits if commit]

    def search(self, names: Sequence[str], likely: Callable[[], list[str]] = list) -> Iterator[FileInHistory]:
        """One commit for each content that these files have had together.

        The tips come first, then the `likely` commits, and then all of history. Each is looked up only in its turn.
        """
        tips = self.tips()
        submodule = self.repository.submodule_with(names[0])
        paths = [submodule.folder] if submodule else names

        def stages() -> Iterator[list[str]]:
            yield tips
            yield likely()
            yield self.repository.lines("rev-list", "--all", *tips, "--full-history", "--", *map(literal, paths))

        seen: set[object] = set()
        for commits in stages():
            for commit, content, sizes in self._contents(commits, names):
                if content is not None and content not in seen:
                    seen.add(content)
                    yield FileInHistory(commit, sizes)

    def _contents(self, commits: Sequence[str], names: Sequence[str]) -> Iterator[tuple[str, object, list[int]]]:
        """Each commit, with what identifies these files in it, or None if it lacks one; and with their sizes."""
        repository = self.repository
        submodule = repository.submodule_with(names[0])
        if submodule:
            for commit in commits:
                yield commit, repository.pinned(commit, submodule.folder), [0]
            return

        step = 1 if repository.is_partial else _BATCH
        for start in range(0, len(commits), step):
            batch = commits[start : start + step]
            answers = iter(repository.objects([f"{commit}:./{name}" for commit in batch for name in names]))
            for commit in batch:
                blobs = tuple(next(answers) for _ in names)
                content = None if None in blobs else blobs
                yield commit, content, [blob[1] for blob in blobs if blob]

    def ever_added(self, *patterns: str) -> list[str]:
        """The name of every file that matches, in any commit. Names that git has to quote are left out."""
        log = ("log", "--all", *self.tips(), "--no-renames", "--diff-filter=A", "--name-only", "--format=")
        names = dict.fromkeys(self.repository.lines(*log, "--", *patterns))
        return [name for name in names if not name.startswith('"')]

    def bringing(self, name: str, text: str | None = None) -> list[str]:
        """The commits that added the file, or that put a text into it or took it out. The latest is first."""
        which = f"-S{text}" if text else "--diff-filter=A"
        search = ("log", "--format=%H %P", "--no-renames", which, *self.tips()[:1], "--", literal(name))
        commits = []
        for line in (self.repository.text(*search) or "").splitlines():
            commit, *parents = line.split()
            # The oldest commit of a shallow clone only seems to bring everything.
            if parents or not self.repository.is_shallow():
                commits.append(commit)
        return commits

    def extract(self, commit: str, name: str, target: Path, digest: str = "") -> None:
        """Write one file. One in Git LFS stays a pointer unless its digest starts with `digest`."""
        repository = self.repository
        name = posixpath.normpath(name)
        submodule = repository.submodule_with(name)
        pinned = repository.pinned(commit, submodule.folder) if submodule else None
        if submodule and pinned:
            submodule.repository.fetch_commit(pinned)
            History(submodule.repository).extract(pinned, submodule.path, target, digest)
            return

        blob = repository.objects([f"{commit}:./{name}"])[0]
        if blob is None:
            raise FileNotInCommit(f"{name} isn't in git at {commit[:9]}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            repository.run("cat-file", "blob", blob[0], stdout=file)

        pointer = pointer_in(target)
        if pointer:
            if pointer.startswith(digest):
                self.fetch_from_lfs(name, target)
        elif repository.is_link(commit, name):
            linked = posixpath.normpath(posixpath.join(posixpath.dirname(name), target.read_text(errors="replace")))
            if not stays_inside(linked) or repository.is_link(commit, linked):
                raise GitError(f"git keeps only a link at {name}")
            self.extract(commit, linked, target, digest)
        elif repository.is_executable(commit, name):
            target.chmod(0o755)

    def fetch_from_lfs(self, name: str, path: Path) -> None:
        """Replace the pointer at `path` with the file that it stands for."""
        repository = self.repository
        submodule = repository.submodule_with(name)
        if submodule:
            repository = submodule.repository
            name = submodule.path
        if repository.text("lfs", "version") is None:
            raise GitError(f"{name} is in Git LFS, and git-lfs isn't installed: install it")

        settings = list(_LFS_FETCH)
        if repository.offline:
            settings.append("lfs.url=file:///offline")
        smudge = (*_as_flags(settings), "lfs", "smudge", "--", f"./{name}")
        # Runners that skip LFS on checkout set this variable, which would leave us the pointer.
        variables = {"GIT_LFS_SKIP_SMUDGE": "0"}
        pointer = path.read_bytes()
        try:
            with path.open("wb") as file:
                repository.run(*smudge, stdin=pointer, stdout=file, variables=variables)
        except GitError as error:
            path.write_bytes(pointer)
            cause = " offline" if repository.offline else f": {error}"
            raise GitError(f"Git LFS can't fetch {name}{cause}") from None

    def differences(self, commit: str, folder: Path) -> OldFiles:
        """Each tracked file that the commit has otherwise than the work tree. Submodules count too.

        Those that it has are written below `folder`, unless they are there already.
        """
        words = self.repository.lines("diff", *_DIFF_FLAGS, commit, "--", separator="\0")
        old = OldFiles()
        its_own = []
        for facts, name in zip(words[::2], words[1::2], strict=True):
            old_mode, new_mode, old_id = facts.removeprefix(":").split()[:3]
            if old_mode == SUBMODULE_MODE:
                if new_mode not in (SUBMODULE_MODE, _NO_FILE_MODE):  # a file has taken its place
                    old.files[name] = None
                is_removed = new_mode != SUBMODULE_MODE
                old.add(name, self._differences_in_a_submodule(name, old_id, folder / name, is_removed))
            elif old_mode == _NO_FILE_MODE and new_mode == SUBMODULE_MODE:
                for inner_name in self._files_in_a_submodule(name):
                    old.files.setdefault(inner_name, None)  # the commit may have had its own files in that folder
            elif old_mode == _NO_FILE_MODE:
                old.files.setdefault(name, None)  # the commit may have had it in a submodule
            else:
                old.files[name] = folder / name
                its_own.append(name)
        self._write_out(commit, its_own, folder)
        return old

    def _differences_in_a_submodule(self, name: str, commit: str, folder: Path, is_removed: bool) -> OldFiles:
        """Empty if the work tree has the submodule, and it isn't checked out."""
        root = self.repository.root / name
        if os.path.lexists(root / ".git"):
            submodule = Repository(root, self.repository.offline)
            submodule.fetch_commit(commit)
            return History(submodule).differences(commit, folder)
        return self._removed_submodule(commit, folder) if is_removed else OldFiles()

    def _removed_submodule(self, commit: str, folder: Path) -> OldFiles:
        """All its files. git keeps its repository, but may refuse to run there, so we only borrow the objects."""
        variables = self._borrowing_from_submodules
        try:
            listed = self.repository.run("ls-tree", "-r", "-z", commit, variables=variables)
        except GitError:
            return OldFiles(lost_submodules=["."])

        old = OldFiles()
        its_own = []
        for line in filter(None, os.fsdecode(listed).split("\0")):
            facts, name = line.split("\t", 1)
            mode, _, object_id = facts.split()
            if mode == SUBMODULE_MODE:
                old.add(name, self._removed_submodule(object_id, folder / name))
            else:
                old.files[name] = folder / name
                its_own.append(name)
        self._write_out(commit, its_own, folder, variables)
        return old

    @functools.cached_property
    def _borrowing_from_submodules(self) -> dict[str, str]:
        """The variables with which git also finds the objects of every submodule that it has kept."""
        stores = []
        for git_folder in dict.fromkeys(self.repository.lines("rev-parse", "--git-dir", "--git-common-dir")):
            for folder, subfolders, file_names in os.walk(self.repository.root / git_folder / "modules"):
                if "HEAD" in file_names and "objects" in subfolders:
                    stores.append(os.path.join(folder, "objects"))
                    subfolders[:] = ["modules"]
        # A path may have the separator in it. git reads quotes and escapes as JSON writes them.
        quoted = [json.dumps(store, ensure_ascii=False) for store in stores]
        return {"GIT_ALTERNATE_OBJECT_DIRECTORIES": os.pathsep.join(quoted)}

    def _files_in_a_submodule(self, name: str) -> list[str]:
        """Empty if it isn't checked out."""
        root = self.repository.root / name
        if not os.path.lexists(root / ".git"):
            return []
        inner_names = Repository(root).lines("ls-files", "-z", "--recurse-submodules", separator="\0")
        return [f"{name}/{inner_name}" for inner_name in inner_names]

    def _write_out(self, commit: str, names: Sequence[str], folder: Path, variables: Mapping[str, str] = {}) -> None:
        """Those that aren't there already."""
        unwritten = [name for name in names if not os.path.lexists(folder / name)]
        if not unwritten:
            return
        try:
            self._check_out(commit, unwritten, folder, variables)
        except OrtperfError:  # half a file must not be taken for a whole one by the next case
            for name in unwritten:
                remove(folder / name)
            raise

    def _check_out(self, commit: str, names: Sequence[str], folder: Path, variables: Mapping[str, str]) -> None:
        """With their modes, their links and the line ends of this system."""
        flags = _as_flags(_PLAIN_CHECKOUT)
        with tempfile.TemporaryDirectory() as temporary:
            with_an_index = {**variables, "GIT_INDEX_FILE": os.path.join(temporary, "index")}
            write = ("checkout-index", "-z", "--stdin", f"--prefix={folder.as_posix()}/")
            try:
                self.repository.run(*flags, "read-tree", commit, variables=with_an_index)
                self.repository.run(*flags, *write, stdin=os.fsencode("\0".join(names)), variables=with_an_index)
            except GitError:
                check_space("", Path(temporary))  # git doesn't say why it couldn't write
                raise

    def share_with(self, top: Path, commit: str) -> None:
        """Make that folder a repository at that commit. It borrows our objects, and has our tags and branches."""
        ours = self.repository
        asked = ("--show-object-format", "--git-path", "objects", "--git-path", "shallow")
        object_format, objects, shallow = ours.lines("rev-parse", *asked)
        if object_format == "sha1":
            config = "[core]\nrepositoryformatversion = 0\n"
        else:
            config = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {object_format}\n"

        git_folder = top / ".git"
        (git_folder / "objects" / "info").mkdir(parents=True)
        (git_folder / "refs").mkdir()
        (git_folder / "HEAD").write_text(f"{commit}\n")
        (git_folder / "config").write_text(config)
        (git_folder / "objects" / "info" / "alternates").write_bytes(os.fsencode(ours.root / objects) + b"\n")
        (git_folder / "packed-refs").write_bytes(ours.run("for-each-ref", "--format=%(objectname) %(refname)"))
        if (ours.root / shallow).is_file():
            shutil.copy(ours.root / shallow, git_folder / "shallow")
        index = {"GIT_INDEX_FILE": str(git_folder / "index")}
        ours.run(*_as_flags(_PLAIN_CHECKOUT), "read-tree", commit, variables=index)


def _as_flags(settings: Sequence[str]) -> list[str]:
    """The flags that give git these settings for one command."""
    flags = []
    for setting in settings:
        flags += ["-c", setting]
    return flags


def pointer_in(path: Path) -> str | None:
    """The digest of the file that this one stands for, if it is a pointer of Git LFS."""
    if not os.path.isfile(path) or path.stat().st_size >= POINTER_BYTES:
        return None
    return lfs_digest(path.read_bytes())
