"""Offering the work tree's baselines to a protected branch, as a pull request."""

import os
import tempfile

from pytest_ortperf.system.forges import Forge
from pytest_ortperf.system.git import Repository, literal

BRANCH = "ortperf/baselines"
_TITLE = "Update the performance baselines"
_TEXT = (
    "A model, its code or a package has changed since these baselines were recorded. "
    "Merge this so that later changes are compared with what is on the branch now."
)
_AUTHOR = {"NAME": "ortperf", "EMAIL": "ortperf@example.invalid"}


def commit_of(repository: Repository, folder: str) -> str | None:
    """A commit after HEAD that changes only the baselines. None if they are as HEAD has them.

    No branch points at it, and the index stays as it is.
    """
    with tempfile.TemporaryDirectory() as temporary:
        index = {"GIT_INDEX_FILE": os.path.join(temporary, "index")}
        repository.run("read-tree", "HEAD", variables=index)
        repository.run("add", "--all", "--", literal(folder), variables=index)
        tree = repository.run("write-tree", variables=index).decode().strip()
    if tree == repository.text("rev-parse", "HEAD^{tree}"):
        return None
    author = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in _AUTHOR.items()}
    author = {name: os.environ.get(name, value) for name, value in author.items()}
    return repository.run("commit-tree", "-p", "HEAD", "-m", _TITLE, tree, variables=author).decode().strip()


def propose(repository: Repository, commit: str, forge: Forge) -> str:
    """Returns the pull request's address. An earlier proposal is out of date, so it is replaced."""
    # Git LFS's hook would look for models to upload, and this commit has none.
    push = ("push", "--quiet", "--force", "--no-verify", forge.git_url, f"{commit}:refs/heads/{BRANCH}")
    repository.run(*push, variables=forge.git_variables())
    return forge.open_request(BRANCH, _TITLE, _TEXT)
