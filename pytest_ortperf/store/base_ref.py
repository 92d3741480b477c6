"""The commit whose baselines a branch is judged by."""

import contextlib
import json
import os
from pathlib import Path

from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.results import Base
from pytest_ortperf.system.git import GitError, Repository

FULL_HISTORY = "fetch-depth: 0 on GitHub, GIT_DEPTH: 0 on GitLab"
# A shallow clone is deepened by these many commits in turn, until the merge base shows.
_DEEPENINGS = (8, 64, 512, 4096)


def find_base(repository: Repository, ref: str | None, offline: bool) -> Base | None:
    """`ref`, or on a pull request its base. None when the work tree's baselines are to be used."""
    if ref and ref.lower() == "none":
        return None
    if ref:
        return Base(
            ref=ref, commit=_merge_base(repository, resolve(repository, ref, offline, "--ort-base"), ref, offline)
        )
    if not (found := _pull_request_base(repository)):
        return None
    name, commit = found
    tip = resolve(repository, commit or f"origin/{name}", offline, "The pull request's base")
    is_merge_base = tip == os.environ.get("CI_MERGE_REQUEST_DIFF_BASE_SHA")
    return Base(ref=name, commit=tip if is_merge_base else _merge_base(repository, tip, name, offline))


def _merge_base(repository: Repository, tip: str, name: str, offline: bool) -> str:
    """What the base gained since the branch left it is no part of the branch's change."""
    if tip in repository.parents():
        return tip
    remote = None if offline else repository.remote()
    for commits in (*_DEEPENINGS, None):
        if (found := repository.text("merge-base", "HEAD", tip)) or not repository.is_shallow():
            return found or tip
        if not (remote and commits):
            break
        with contextlib.suppress(GitError):
            repository.deepen(remote, commits, tip)
    raise UsageError(
        f"This clone is too shallow to show where the branch left {name}, and no more of it could be fetched. "
        f"Clone the whole history ({FULL_HISTORY})."
    )


def _pull_request_base(repository: Repository) -> tuple[str, str | None] | None:
    """The target branch, and its commit if the CI service gives one."""
    get = os.environ.get
    github, gitlab = get("GITHUB_BASE_REF"), get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
    gitlab_commit = get("CI_MERGE_REQUEST_TARGET_BRANCH_SHA") or get("CI_MERGE_REQUEST_DIFF_BASE_SHA")
    if not (github or gitlab or gitlab_commit) or not repository.exists():
        return None
    if not github:
        return gitlab or str(gitlab_commit)[:9], gitlab_commit
    request = {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        request = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())["pull_request"]
    # GitHub checks out a trial merge, whose first parent is newer than the event's base may be.
    parents = repository.parents()
    if len(parents) == 2 and parents[1] == request.get("head", {}).get("sha"):
        return github, parents[0]
    return github, request.get("base", {}).get("sha")


def resolve(repository: Repository, ref: str, offline: bool, what: str) -> str:
    """A ref's commit, fetched if this clone lacks it."""
    if not repository.exists():
        raise UsageError(f"{what} needs a git repository, and {repository.root} isn't in one.")
    remote = repository.remote()
    branch = ref.removeprefix(f"{remote}/")
    for name in (ref, f"{remote}/{branch}", *([] if remote else [ref.removeprefix("origin/")])):
        if commit := repository.commit(name):
            return commit
    cause = "the run is offline" if offline else "there is no remote to fetch it from"
    if remote and not offline and not branch.startswith("-") and ":" not in branch:
        back = branch.startswith("HEAD") and repository.is_shallow()
        depth = ["--deepen=50"] if back else ["--depth=1"] if repository.is_shallow() else []
        try:
            with repository.fetching():
                repository.run("fetch", "--quiet", "--no-tags", *depth, remote, *([] if back else [branch]))
                if commit := repository.commit(ref if back else "FETCH_HEAD"):
                    return commit
        except GitError as error:
            cause = str(error)
    known = (repository.text("for-each-ref", "--format=%(refname:short)") or "").split()
    raise UsageError(
        f"{what}: {ref!r} isn't in this clone ({cause}).{did_you_mean(ref, known)} "
        f"Check the name, or clone the whole history ({FULL_HISTORY})."
    )
