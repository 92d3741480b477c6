"""Old files in git: searching history for them, and writing them out. The work tree and the index aren't touched."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.system.files import check_space, remove, stays_inside
from pytest_ortperf.system.git import POINTER_BYTES, SUBMODULE_MODE, GitError, Repository, lfs_digest, literal

# git is asked about this many commits at once. A partial clone downloads all that it is asked about, so it gets one.
_BATCH = 256
_NO_FILE = "000000"


def _settings(*settings: str) -> list[str]:
    return [word for setting in settings for word in ("-c", setting)]


# The user's settings for their own checkout must not narrow ours, and their hooks must not run for it.
_PLAIN = _settings(
    *("core.sparseCheckout=false", "index.sparse=false", "core.splitIndex=false", "core.fsmonitor=false"),
    *(f"core.hooksPath={os.devnull}", "submodule.recurse=false"),
    # Files in Git LFS stay pointers, since few of them are needed.
    *("filter.lfs.smudge=", "filter.lfs.process=", "filter.lfs.required=false"),
)


class FileNotInCommit(GitError):
    pass


class FileInHistory(NamedTuple):
    """A commit that has the files that were searched for."""

    commit: str
    sizes: list[int]

    def may_hold(self, total_bytes: int) -> bool:
        """A small file may be a link, or a pointer of Git LFS."""
        return sum(self.sizes) == total_bytes or min(self.sizes) < POINTER_BYTES


def pointer_in(path: Path) -> str | None:
    """The digest of the file that this one stands for, if it is a pointer of Git LFS."""
    return lfs_digest(path.read_bytes()) if os.path.isfile(path) and path.stat().st_size < POINTER_BYTES else None


class History:
    def __init__(self, repository: Repository, base_commit: Callable[[], str | None] = lambda: None) -> None:
        """`repository` is at its top. `base_commit` gives the commit that the run is judged against."""
        self.repository, self._base_commit = repository, base_commit

    def tips(self) -> list[str]:
        """The commits that are likeliest to have the old files."""
        return list(filter(None, (self._base_commit(), self.repository.commit("HEAD"))))

    def search(self, names: Sequence[str], likely: Callable[[], list[str]] = list) -> Iterator[FileInHistory]:
        """One commit for each content that these files have had together.

        The tips come first, then the `likely` commits, and then all of history. Each is looked up only in its turn.
        """
        repository, tips = self.repository, self.tips()
        inner = repository.submodule_with(names[0])
        changing = (
            "rev-list",
            "--all",
            *tips,
            "--full-history",
            "--",
            *map(literal, [inner.folder] if inner else names),
        )
        seen: set[object] = {None}
        stages: list[Callable[[], list[str]]] = [lambda: tips, likely, lambda: repository.lines(*changing)]
        for commits in stages:
            for commit, content, sizes in self._contents(commits(), names):
                if content not in seen:
                    seen.add(content)
                    yield FileInHistory(commit, sizes)

    def _contents(self, commits: Sequence[str], names: Sequence[str]) -> Iterator[tuple[str, object, list[int]]]:
        """Each commit, with what identifies these files in it, or None if it lacks one; and with their sizes."""
        repository = self.repository
        if inner := repository.submodule_with(names[0]):
            yield from ((commit, repository.pinned(commit, inner.folder), [0]) for commit in commits)
            return
        step = 1 if repository.is_partial else _BATCH
        for start in range(0, len(commits), step):
            batch = commits[start : start + step]
            blobs = iter(repository.objects([f"{commit}:./{name}" for commit in batch for name in names]))
            for commit in batch:
                own = tuple(next(blobs) for _ in names)
                yield commit, None if None in own else own, [blob[1] for blob in own if blob]

    def ever_added(self, *patterns: str) -> list[str]:
        """The name of every file that matches, in any commit."""
        log = ("log", "--all", *self.tips(), "--no-renames", "--diff-filter=A", "--name-only", "--format=")
        return [name for name in dict.fromkeys(self.repository.lines(*log, "--", *patterns)) if name[0] != '"']

    def bringing(self, name: str, text: str | None = None) -> list[str]:
        """The commits that added the file, or that put a text into it or took it out. The latest is first."""
        which = f"-S{text}" if text else "--diff-filter=A"
        search = ("log", "--format=%H %P", "--no-renames", which, *self.tips()[:1], "--", literal(name))
        rows = [line.split() for line in (self.repository.text(*search) or "").splitlines()]
        # The oldest commit of a shallow clone only seems to bring everything.
        return [row[0] for row in rows if len(row) > 1 or not self.repository.is_shallow()]

    def extract(self, commit: str, name: str, target: Path, digest: str = "") -> None:
        """Write one file. One in Git LFS stays a pointer unless its digest starts with `digest`."""
        repository, name = self.repository, posixpath.normpath(name)
        if (inner := repository.submodule_with(name)) and (pinned := repository.pinned(commit, inner.folder)):
            inner.repository.fetch_commit(pinned)
            History(inner.repository).extract(pinned, inner.path, target, digest)
            return
        if (found := repository.objects([f"{commit}:./{name}"])[0]) is None:
            raise FileNotInCommit(f"{name} isn't in git at {commit[:9]}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            repository.run("cat-file", "blob", found[0], stdout=file)
        if pointer := pointer_in(target):
            if pointer.startswith(digest):
                self.fetch_from_lfs(name, target)
        elif repository.is_link(commit, name):
            linked = posixpath.normpath(posixpath.join(posixpath.dirname(name), target.read_text(errors="replace")))
            if not stays_inside(linked) or repository.is_link(commit, linked):
                raise GitError(f"git keeps only a link at {name}")
            self.extract(commit, linked, target, digest)

    def fetch_from_lfs(self, name: str, path: Path) -> None:
        """Replace the pointer at `path` with the file that it stands for."""
        inner = self.repository.submodule_with(name)
        repository, name = (inner.repository, inner.path) if inner else (self.repository, name)
        if repository.text("lfs", "version") is None:
            raise GitError(f"{name} is in Git LFS, and git-lfs isn't installed: install it")
        settings = _settings("lfs.fetchexclude=", "lfs.fetchinclude=", "lfs.transfer.maxretries=2")
        settings += _settings("lfs.url=file:///offline") if repository.offline else []
        # Runners that skip LFS on checkout set this variable, which would leave us the pointer.
        pointer, whole = path.read_bytes(), {"GIT_LFS_SKIP_SMUDGE": "0"}
        try:
            with path.open("wb") as file:
                repository.run(
                    *settings, "lfs", "smudge", "--", f"./{name}", stdin=pointer, stdout=file, variables=whole
                )
        except GitError as error:
            path.write_bytes(pointer)
            cause = " offline" if repository.offline else f": {error}"
            raise GitError(f"Git LFS can't fetch {name}{cause}") from None

    def differences(self, commit: str, folder: Path) -> dict[str, Path | None]:
        """Each tracked file that the commit has otherwise than the work tree. None if it doesn't have it.

        Those that it has are written below `folder`, unless they are there already. Submodules count too.
        """
        repository = self.repository
        how = ("--raw", "-z", "--no-abbrev", "--no-renames", "--no-relative", "--ignore-submodules=untracked")
        words = repository.lines("diff", *how, commit, "--", separator="\0")
        found: dict[str, Path | None] = {}
        missing = []
        for facts, name in zip(words[::2], words[1::2], strict=True):
            mode, _, content = facts.removeprefix(":").split()[:3]
            if mode != SUBMODULE_MODE:
                found[name] = None if mode == _NO_FILE else folder / name
                missing += [name] if found[name] and not os.path.lexists(folder / name) else []
            elif os.path.lexists(repository.root / name / ".git"):
                inner = Repository(repository.root / name, repository.offline)
                inner.fetch_commit(content)
                found |= {
                    f"{name}/{one}": path for one, path in History(inner).differences(content, folder / name).items()
                }
        if missing:
            try:
                self._write_out(commit, missing, folder)
            except OrtperfError:  # half a file must not be taken for a whole one by the next case
                for name in missing:
                    remove(folder / name)
                raise
        return found

    def share_with(self, top: Path, commit: str) -> None:
        """Make that folder a repository at that commit. It borrows our objects, and has our tags and branches."""
        ours = self.repository
        asked = ("--show-object-format", "--git-path", "objects", "--git-path", "shallow")
        object_format, objects, shallow = ours.lines("rev-parse", *asked)
        own = top / ".git"
        (own / "objects" / "info").mkdir(parents=True)
        (own / "refs").mkdir()
        (own / "HEAD").write_text(f"{commit}\n")
        extensions = "" if object_format == "sha1" else f"[extensions]\nobjectformat = {object_format}\n"
        (own / "config").write_text(f"[core]\nrepositoryformatversion = {1 if extensions else 0}\n{extensions}")
        (own / "objects" / "info" / "alternates").write_bytes(os.fsencode(ours.root / objects) + b"\n")
        (own / "packed-refs").write_bytes(ours.run("for-each-ref", "--format=%(objectname) %(refname)"))
        if (ours.root / shallow).is_file():
            shutil.copy(ours.root / shallow, own / "shallow")
        ours.run(*_PLAIN, "read-tree", commit, variables={"GIT_INDEX_FILE": str(own / "index")})

    def _write_out(self, commit: str, names: Sequence[str], folder: Path) -> None:
        """As a checkout would: with their modes, their links and the line ends of this system."""
        with tempfile.TemporaryDirectory() as temporary:
            index = {"GIT_INDEX_FILE": os.path.join(temporary, "index")}
            write = ("checkout-index", "-z", "--stdin", f"--prefix={folder.as_posix()}/")
            try:
                self.repository.run(*_PLAIN, "read-tree", commit, variables=index)
                self.repository.run(*_PLAIN, *write, stdin=os.fsencode("\0".join(names)), variables=index)
            except GitError:
                check_space("", Path(temporary))  # git doesn't say why it couldn't write
                raise
