"""The git commands that we need. None touches the work tree or the index."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.text import last_lines
from pytest_ortperf.system import files

_TIMEOUT_S = 600


class GitError(OrtperfError):
    pass


class Repository:
    """Paths are relative to `root`, which may lie below the top of the work tree."""

    def __init__(self, root: Path) -> None:
        self.root = root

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
                env={
                    **os.environ,
                    "GIT_TERMINAL_PROMPT": "0",
                    "GIT_OPTIONAL_LOCKS": "0",
                    **(variables or {}),
                },
                input=stdin,
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
                timeout=_TIMEOUT_S,
            )
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise GitError(f"git failed: {error}") from None
        if done.returncode:
            raise GitError(f"git failed: {last_lines(os.fsdecode(done.stderr), 2)}")
        return done.stdout or b""

    def text(self, *arguments: str) -> str | None:
        """The command's output, or None if it failed."""
        try:
            return os.fsdecode(self.run(*arguments)).strip("\n")
        except GitError:
            return None

    def exists(self) -> bool:
        return self.text("rev-parse", "--is-inside-work-tree") == "true"

    def is_shallow(self) -> bool:
        return self.text("rev-parse", "--is-shallow-repository") == "true"

    def commit(self, ref: str) -> str | None:
        return self.text("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")

    def ignores(self, path: str) -> bool:
        return self.text("check-ignore", "--quiet", "--", f"./{path}") is not None

    def read(self, commit: str, path: str) -> bytes | None:
        if self.text("cat-file", "-t", f"{commit}:./{path}") != "blob":
            return None
        return self.run("cat-file", "blob", f"{commit}:./{path}")

    def files(self, commit: str, folder: str) -> list[str]:
        listing = self.text("ls-tree", "-r", "-z", "--name-only", commit, "--", literal(folder)) or ""
        return [path for path in listing.split("\0") if path]

    def objects(self, names: Sequence[str]) -> list[tuple[str, int] | None]:
        """The id and size of each `COMMIT:./PATH`; None where there is no such file."""
        answer = self.run("cat-file", "--batch-check", stdin=os.fsencode("".join(f"{name}\n" for name in names)))
        rows = [line.split() for line in answer.splitlines()]
        return [(row[0].decode(), int(row[2])) if len(row) == 3 and row[1] == b"blob" else None for row in rows]

    def renames(self, *commits: str) -> dict[str, str]:
        """Each renamed file's name at the first commit, and at the second or now, by git's own detection."""
        changes = self.text("diff", "-M", "-z", "--relative", "--name-status", "--diff-filter=R", *commits, "--")
        words = (changes or "").split("\0")
        return dict(zip(words[1::3], words[2::3], strict=False))

    def renamed_from(self, commit: str, path: str) -> str | None:
        return next((old for old, new in self.renames(commit).items() if new == path), None)

    def parents(self) -> list[str]:
        """HEAD's, which a shallow clone knows even though it lacks them."""
        header = (self.text("cat-file", "commit", "HEAD") or "").split("\n\n")[0].splitlines()
        return [line.split()[1] for line in header if line.startswith("parent ")]

    def remote(self) -> str | None:
        remotes = (self.text("remote") or "").split()
        return "origin" if "origin" in remotes else next(iter(remotes), None)

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        """Two fetches at once spoil each other's FETCH_HEAD and shallow file."""
        return files.locked(self.root / ".git", _TIMEOUT_S)

    def deepen(self, remote: str, commits: int, *tips: str) -> None:
        """Fetch more of a shallow clone's history, behind HEAD and each tip."""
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
