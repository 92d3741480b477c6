"""Writing out a commit's files, without touching the work tree, the index or the list of worktrees."""

import os
import tempfile
from pathlib import Path

from pytest_ortperf.system.git import SUBMODULE_MODE, Repository

# The user's settings for their own checkout must not narrow ours, and their hooks must not run for it.
_PLAIN = [
    word
    for setting in (
        *("core.sparseCheckout=false", "index.sparse=false", "core.splitIndex=false", "core.fsmonitor=false"),
        *(f"core.hooksPath={os.devnull}", "submodule.recurse=false"),
        # Files in Git LFS stay pointers, since few of them are needed.
        *("filter.lfs.smudge=", "filter.lfs.process=", "filter.lfs.required=false"),
    )
    for word in ("-c", setting)
]


def check_out(repository: Repository, commit: str, folder: Path) -> None:
    """`repository` is at the top of its work tree. Submodules come too, if the user has them. Raises GitError."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        index = {"GIT_INDEX_FILE": os.path.join(temporary, "index")}
        repository.run(*_PLAIN, "read-tree", commit, variables=index)
        repository.run(*_PLAIN, "checkout-index", "--all", f"--prefix={folder.as_posix()}/", variables=index)
    if not (folder / ".gitmodules").exists():
        return
    for entry in os.fsdecode(repository.run("ls-tree", "-r", "-z", commit)).split("\0"):
        facts, _, path = entry.partition("\t")
        if facts.startswith(SUBMODULE_MODE) and (repository.root / path / ".git").exists():
            inner, wanted = Repository(repository.root / path, repository.offline), facts.split()[2]
            inner.fetch_commit(wanted)
            check_out(inner, wanted, folder / path)
