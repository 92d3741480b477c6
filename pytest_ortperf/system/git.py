"""The git commands that we need. None touches the work tree or the index."""

import contextlib
import functools
import io
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.replacements import replacements
from pytest_ortperf.domain.text import last_lines
from pytest_ortperf.system import ci, files, host
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

_TIMEOUT_S = 600
SUBMODULE_MODE = "160000"
_LINK_MODE = "120000"
_EXECUTABLE_MODE = "100755"
# A shallow clone is deepened by these many commits in turn. What is wanted is usually in the first few.
_DEEPENINGS = (2, 8, 64, 512, 4096)
LOCATING_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
"""With these, git tells its hooks where the repository is."""
POINTER_BYTES = 1024
"""Git LFS allows a pointer no more than this."""
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\r?\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\r?\nsize \d+")


class GitError(OrtperfError):
    pass


class TooShallow(GitError):
    def __init__(self, cause: object = None) -> None:
        fetching = f"more history can't be fetched ({cause}); " if cause else ""
        super().__init__(f"{fetching}this clone is shallow: set {ci.how_to_get_history()}")


class Commit(NamedTuple):
    id: str
    when: str
    subject: str


class FileVersion(NamedTuple):
    commit: Commit
    path: str
    blob: str


class Submodule(NamedTuple):
    folder: str
    repository: "Repository"
    path: str
    """Of the file that was asked about, inside the submodule."""


class _Entry(NamedTuple):
    """What a commit has at a path."""

    mode: str
    type: str
    id: str


class Repository:
    """Asks git about one repository. Paths are relative to `root`, which may lie below the top of the work tree.

    Every question goes through `run`, which raises GitError if git fails. `text` gives None then, and is for the
    questions to which a failure means no. A clone may be shallow or partial: `deepening` and `fetch_commit` get what
    it lacks, unless the run is `offline`.
    """

    def __init__(self, root: Path, offline: bool = False) -> None:
        self.root = root
        self.offline = offline
        self._too_shallow: TooShallow | None = None
        """Why no more history can be fetched, once that has failed."""

    # Running git.

    def _variables(self) -> dict[str, str]:
        variables = dict(os.environ)
        if self._has_a_git_folder:
            # In a hook, git's variables hold only at the top of the work tree. A `.git` is found from anywhere.
            for name in LOCATING_VARIABLES:
                variables.pop(name, None)
        variables["GIT_TERMINAL_PROMPT"] = "0"
        variables["GIT_OPTIONAL_LOCKS"] = "0"
        if self.offline:
            # A partial clone fetches a missing file as soon as any command reads it.
            variables["GIT_ALLOW_PROTOCOL"] = "none"
        return variables

    @functools.cached_property
    def _has_a_git_folder(self) -> bool:
        marks = (folder / ".git" for folder in (self.root, *self.root.parents))
        return any(os.path.isfile(mark) or os.path.exists(mark / "HEAD") for mark in marks)

    def run(
        self,
        *arguments: str,
        stdin: bytes = b"",
        stdout: IO[bytes] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> bytes:
        try:
            done = subprocess.run(
                ["git", "-c", "core.quotepath=off", "-c", "log.showSignature=false", *arguments],
                cwd=self.root,
                env={**self._variables(), **(variables or {})},
                input=stdin,
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
                timeout=_TIMEOUT_S,
            )
        except FileNotFoundError:
            raise GitError("git isn't installed, or isn't on PATH: install it") from None
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise GitError(f"git couldn't be run: {error}") from None

        if done.returncode:
            said = " ".join(last_lines(os.fsdecode(done.stderr), 4).split("\n"))
            files.check_space(said)
            raise GitError(f'git says "{said}"' if said else f"git {host.describe_exit(done.returncode)}")
        return done.stdout or b""

    def text(self, *arguments: str) -> str | None:
        """The command's output, or None if it failed."""
        try:
            return os.fsdecode(self.run(*arguments)).strip("\n")
        except GitError:
            return None

    def lines(self, *arguments: str, separator: str = "\n") -> list[str]:
        return [line for line in os.fsdecode(self.run(*arguments)).split(separator) if line]

    # The repository, its commits and its branches.

    def exists(self) -> bool:
        """Whether there is a repository that git will read. If not, `obstacle` tells the two causes apart."""
        return self.text("rev-parse", "--is-inside-work-tree") == "true"

    @functools.cached_property
    def obstacle(self) -> GitError | None:
        """Why git can't read the repository that is here. None if it can, or if there is no repository."""
        if not self._has_a_git_folder:
            return None
        try:
            self.run("rev-parse", "--git-dir")
        except GitError as error:
            return error
        return None

    def check_readable(self, needed_by: str) -> None:
        if self.obstacle:
            raise UsageError(f"{needed_by} needs git to read this repository, and {self.obstacle}.")

    def is_shallow(self) -> bool:
        return self.text("rev-parse", "--is-shallow-repository") == "true"

    @functools.cached_property
    def is_partial(self) -> bool:
        """Whether it was cloned with a filter, so that it may know of files that it hasn't fetched."""
        return self.text("config", "--get-regexp", r"^(remote\..*\.promisor|extensions\.partialclone)$") is not None

    def commit(self, ref: str) -> str | None:
        return self.text("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")

    def is_ancestor(self, older: str, newer: str) -> bool:
        """A commit counts as its own ancestor."""
        return self.text("merge-base", "--is-ancestor", older, newer) is not None

    def parents(self, commit: str = "HEAD") -> list[str]:
        """A shallow clone knows them even if it lacks them."""
        header, _, _ = (self.text("cat-file", "commit", commit) or "").partition("\n\n")
        return [line.split()[1] for line in header.splitlines() if line.startswith("parent ")]

    def remote(self) -> str | None:
        remotes = (self.text("remote") or "").split()
        if "origin" in remotes:
            return "origin"
        return remotes[0] if remotes else None

    def main_branch(self) -> str | None:
        remote = self.remote()
        default = self.text("symbolic-ref", "--quiet", "--short", f"refs/remotes/{remote}/HEAD")
        if default:
            return default.removeprefix(f"{remote}/")
        for name in ("main", "master"):
            if self.commit(name) or self.commit(f"{remote}/{name}"):
                return name
        return None

    # Files in the work tree.

    def ignores(self, path: str) -> bool:
        inner = self.submodule_with(path)
        if inner:
            return self.ignores(inner.folder) or inner.repository.ignores(inner.path)
        return self.text("check-ignore", "--quiet", "--", f"./{path}") is not None

    def ignored_among(self, paths: Sequence[str]) -> set[str]:
        # If one path lies in a submodule, git refuses the whole question.
        in_submodules = {path for path in paths if self.submodule_with(path)}
        question = "\0".join(path for path in paths if path not in in_submodules)
        answer = b""
        if question:
            with contextlib.suppress(GitError):  # which is also how it says "none"
                answer = self.run("check-ignore", "-z", "--stdin", stdin=os.fsencode(question))
        ignored = {path for path in os.fsdecode(answer).split("\0") if path}
        return ignored | {path for path in in_submodules if self.ignores(path)}

    def tracks(self, path: str) -> bool:
        inner = self.submodule_with(path)
        if inner:
            return self.tracks(inner.folder) and inner.repository.tracks(inner.path)
        return self.text("ls-files", "--error-unmatch", "--", literal(path)) is not None

    def has_had(self, path: str) -> bool:
        """Whether a commit has held it, and git doesn't ignore it now."""
        return bool(self.text("log", "-1", "--format=%H", "--", literal(path))) and not self.ignores(path)

    def keeps_in_lfs(self, path: str) -> bool:
        return (self.text("check-attr", "filter", "--", f"./{path}") or "").endswith(": lfs")

    def submodule_with(self, path: str) -> Submodule | None:
        """The outermost checked-out submodule that holds a path."""
        for folder in reversed(PurePosixPath(path).parents[:-1]):
            if os.path.lexists(self.root / folder / ".git"):
                inside = PurePosixPath(path).relative_to(folder)
                return Submodule(str(folder), Repository(self.root / folder, self.offline), str(inside))
        return None

    def read_staged(self, stage: int, path: str) -> bytes | None:
        """One version of a file that has a conflict."""
        blob = self.text("rev-parse", "--verify", "--quiet", f":{stage}:./{path}")
        return self.run("cat-file", "blob", blob) if blob else None

    # Files in commits.

    def _entry(self, commit: str, path: str) -> _Entry:
        """Its fields are empty if the commit has nothing there."""
        listed = self.run("ls-tree", "-z", "--end-of-options", commit, "--", literal(path))
        fields = os.fsdecode(listed).partition("\t")[0].split()
        return _Entry(*fields) if fields else _Entry("", "", "")

    def read(self, commit: str, path: str) -> bytes | None:
        """None if the commit has no such file. Raises GitError if git can't tell, or can't get the file."""
        entry = self._entry(commit, path)
        return self.run("cat-file", "blob", entry.id) if entry.type == "blob" else None

    def is_link(self, commit: str, path: str) -> bool:
        return self._entry(commit, path).mode == _LINK_MODE

    def is_executable(self, commit: str, path: str) -> bool:
        return self._entry(commit, path).mode == _EXECUTABLE_MODE

    def pinned(self, commit: str, folder: str) -> str | None:
        """The commit of the submodule that `commit` has at that folder."""
        entry = self._entry(commit, folder)
        return entry.id if entry.mode == SUBMODULE_MODE else None

    def blob_ids(self, commit: str, folder: str) -> dict[str, str]:
        """Of each file below a folder, by its path."""
        ids = {}
        for line in self.lines(
            "ls-tree", "-r", "-z", "--end-of-options", commit, "--", literal(folder), separator="\0"
        ):
            fields, path = line.split("\t", 1)
            entry = _Entry(*fields.split())
            if entry.type == "blob":
                ids[path] = entry.id
        return ids

    def blobs(self, ids: Sequence[str]) -> list[bytes]:
        """With one process of git, since each takes some milliseconds to start."""
        question = "".join(f"{blob}\n" for blob in ids)
        answer = io.BytesIO(self.run("cat-file", "--batch", stdin=question.encode()))
        contents = []
        for blob in ids:
            size = answer.readline().split()[-1]
            if not size.isdigit():
                raise GitError(f"this clone lacks the file {blob[:9]}, and git can't fetch it")
            contents.append(answer.read(int(size)))
            answer.readline()
        return contents

    def objects(self, names: Sequence[str]) -> list[tuple[str, int] | None]:
        """The id and size of each `COMMIT:./PATH`; None where there is no such file."""
        question = "".join(f"{name}\n" for name in names)
        answer = self.run("cat-file", "--batch-check", stdin=os.fsencode(question))
        blobs: list[tuple[str, int] | None] = []
        for line in answer.splitlines():
            match line.split():
                case [blob_id, b"blob", size]:
                    blobs.append((blob_id.decode(), int(size)))
                case _:
                    blobs.append(None)

        if self.is_partial:  # where a file that can't be fetched looks like one that isn't there
            for name, blob in zip(names, blobs, strict=False):
                commit, _, path = name.partition(":./")
                if blob is None and self._entry(commit, path).type == "blob":
                    raise GitError(f"this partial clone lacks {path}, and git can't fetch it")
        return blobs

    def versions_below(self, folder: str) -> list[FileVersion]:
        """Each file that a commit added or changed, along the first parents of HEAD. The oldest comes first."""
        which = ("--first-parent", "--reverse", "--relative", "--no-renames", "--diff-filter=AM", "-m")
        form = ("--raw", "--no-abbrev", "-z", "--format=%H %cI %s")
        log = self.run("log", *which, *form, "--", literal(folder))

        versions = []
        commit = Commit("", "", "")
        fields = iter(os.fsdecode(log).split("\0"))
        for field in fields:
            if field.lstrip("\n").startswith(":"):  # a file's modes and ids, which its path follows
                versions.append(FileVersion(commit, path=next(fields), blob=field.split()[3]))
            elif field:
                commit = Commit(*field.split(" ", 2))
        return versions

    def renames(self, *commits: str) -> dict[str, str]:
        """Each renamed or replaced file's name at the first commit, and at the second or now."""
        changes = self.text("diff", "-M", "-z", "--relative", "--name-status", "--diff-filter=ADR", *commits, "--")
        renamed = {}
        models: dict[str, list[str]] = {"A": [], "D": []}
        words = iter((changes or "").split("\0"))
        for status, name in zip(words, words, strict=False):
            if status.startswith("R"):
                renamed[name] = next(words)
            elif name.lower().endswith(MODEL_SUFFIXES):
                models[status].append(name)
        if models["D"]:
            patterns = [f":(icase)*{suffix}" for suffix in MODEL_SUFFIXES]
            untracked = self.text("ls-files", "-z", "--others", "--exclude-standard", "--", *patterns) or ""
            renamed |= replacements(models["D"], [*models["A"], *filter(None, untracked.split("\0"))])
        return renamed

    def successor(self, gone: str, base: str | None = None) -> str | None:
        """What a file that is gone has become. A shallow clone may know of it only from `base`."""
        removal = self.text("log", "-1", "--diff-filter=D", "--no-renames", "--format=%H", "--", literal(gone))
        last_edit = self.text("log", "-1", "--diff-filter=AM", "--no-renames", "--format=%H", "--", literal(gone))
        # The new file may have been rewritten since, or added some commits before the old one was removed.
        spans = [(f"{removal}^", removal), (f"{removal}^",)] if removal else [("HEAD",)]
        spans += [(commit,) for commit in (base, last_edit) if commit]
        for span in spans:
            successor = self.renames(*span).get(gone)
            if successor:
                return successor
        return None

    def renamed_from(self, commit: str, path: str) -> str | None:
        return next((old for old, new in self.renames(commit).items() if new == path), None)

    # Fetching.

    def fetch_commit(self, commit: str) -> None:
        """Unless it is here already."""
        if self.commit(commit):
            return
        remote = None if self.offline else self.remote()
        if not remote:
            cause = "the run is offline" if self.offline else "it has no remote"
            raise GitError(f"the repository {self.root.name} lacks its commit {commit[:9]}, and {cause}")
        with self.fetching():
            depth = ["--depth=1"] if self.is_shallow() else []
            self.run("fetch", "--quiet", "--no-tags", *depth, remote, commit)

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        """Two fetches at once spoil each other's FETCH_HEAD and shallow file."""
        return files.locked(self.root / ".git", _TIMEOUT_S)

    def deepening(self, *tips: str) -> Iterator[None]:
        """Yields at once, and again each time that it has fetched more history behind HEAD and the tips.

        It ends when the history is whole. Raises TooShallow if it isn't, and no more can be fetched.
        """
        yield
        steps = iter(_DEEPENINGS)
        while self.is_shallow():
            if self._too_shallow:
                raise self._too_shallow
            commits = next(steps, None)
            if commits is None:
                raise TooShallow()
            try:
                self._deepen(commits, tips)
            except GitError as error:
                self._too_shallow = TooShallow(error)  # a remote that doesn't answer isn't asked for every case
            else:
                yield

    def _deepen(self, commits: int, tips: Sequence[str]) -> None:
        if self.offline:
            raise GitError("the run is offline")
        remote = self.remote()
        if not remote:
            raise GitError("there is no remote")

        fetch = ("fetch", "--quiet", "--no-tags", f"--deepen={commits}", remote)
        with self.fetching():
            # By commit, since a pull request's checkout is on no branch.
            if self.text(*fetch, *tips, self.commit("HEAD") or "HEAD") is None:
                # The remote doesn't know a commit that was made here.
                self.run(*fetch)
                if tips:
                    self.run(*fetch, *tips)


def literal(path: str) -> str:
    """A pathspec in which `*` and `[` are only characters."""
    return f":(literal){path}"


def lfs_digest(head: bytes) -> str | None:
    """If a file that starts so is a pointer of Git LFS, the SHA-256 of the file that it stands for."""
    match = _LFS_POINTER.match(head.removeprefix(b"\xef\xbb\xbf"))
    return match[1].decode() if match else None
