"""Whether this is a CI job, and which pull request it is for, from the variables that each service sets."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

# Most services also set CI. Azure Pipelines, TeamCity, CodeBuild, Bamboo and older Jenkins don't.
_SET_BY_A_SERVICE = (
    "GITHUB_ACTIONS",
    "GITLAB_CI",
    "TF_BUILD",
    "TEAMCITY_VERSION",
    "CODEBUILD_BUILD_ID",
    "CODEBUILD_BUILD_ARN",
    "JENKINS_URL",
    "HUDSON_URL",
    "BUILDKITE",
    "CIRCLECI",
    "TRAVIS",
    "BITBUCKET_BUILD_NUMBER",
    "bamboo_buildKey",
)
# The variable that names a pull request's target branch, and one that must be set beside it, if any.
_TARGET_BRANCHES = {
    "SYSTEM_PULLREQUEST_TARGETBRANCH": None,  # Azure Pipelines
    "CODEBUILD_WEBHOOK_BASE_REF": None,
    "CHANGE_TARGET": None,  # Jenkins, in a multibranch pipeline
    "ghprbTargetBranch": None,  # Jenkins, with the GitHub pull request builder
    "BUILDKITE_PULL_REQUEST_BASE_BRANCH": None,
    "BITBUCKET_PR_DESTINATION_BRANCH": None,
    "TRAVIS_BRANCH": "TRAVIS_PULL_REQUEST",
    "gitlabTargetBranch": "gitlabMergeRequestIid",  # Jenkins, with the GitLab plugin, which sets it for a push too
    "CI_COMMIT_TARGET_BRANCH": None,  # Woodpecker
    "CI_EXTERNAL_PULL_REQUEST_TARGET_BRANCH_NAME": None,  # GitLab, for a repository on GitHub
    "DRONE_TARGET_BRANCH": "DRONE_PULL_REQUEST",
}
_MOST_ANCESTORS = 8


class PullRequest(NamedTuple):
    target: str
    """The branch that it is to be merged into."""
    base_commit: str | None = None
    head_commit: str | None = None
    is_merge_base: bool = False
    """`base_commit` is known to be the very commit to compare with."""
    may_lack_the_head: bool = False
    """The service checks out the target branch, unless the workflow asks for the pull request."""


def variables() -> Mapping[str, str]:
    """The job's variables. tox hides most of them from its commands, so they are read from tox's own process."""
    if "TOX_ENV_NAME" not in os.environ:
        return os.environ
    hidden = _variables_outside_tox()
    original_ci = os.environ.get("__TOX_ENVIRONMENT_VARIABLE_ORIGINAL_CI")
    if original_ci:
        hidden["CI"] = original_ci
    return {**hidden, **os.environ}


def _variables_outside_tox() -> dict[str, str]:
    """Those of the nearest ancestor that tox didn't start. Empty if they can't be read."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents()[:_MOST_ANCESTORS]:
            inherited: dict[str, str] = ancestor.environ()
            if "TOX_ENV_NAME" not in inherited:
                return dict(inherited)
    return {}


def _is_on(value: str | None) -> bool:
    return (value or "").strip().lower() not in ("", "0", "false")


def in_ci() -> bool:
    """A value of CI settles it, so that `CI=false` lets a job record baselines."""
    known = variables()
    if known.get("CI", "").strip():
        return _is_on(known["CI"])
    return any(_is_on(known.get(name)) for name in _SET_BY_A_SERVICE)


def how_to_get_history() -> str:
    """What makes this job's clone whole, and lets it fetch."""
    if _is_on(variables().get("TF_BUILD")):  # which takes git's credentials away after its checkout
        return "fetchDepth: 0 and persistCredentials: true in the step `checkout: self`"
    return "fetch-depth: 0 on GitHub, GIT_DEPTH: 0 on GitLab"


def page_of_the_job() -> str | None:
    """Where its artifacts are listed, on GitHub or GitLab."""
    known = variables()
    if known.get("GITHUB_RUN_ID"):
        server = known.get("GITHUB_SERVER_URL", "https://github.com")
        return f"{server}/{known.get('GITHUB_REPOSITORY')}/actions/runs/{known['GITHUB_RUN_ID']}"
    return known.get("CI_JOB_URL")


def pull_request() -> PullRequest | None:
    known = variables()
    return _on_github(known) or _on_gitlab(known) or _on_teamcity(known) or _on_another_service(known)


def github_event(known: Mapping[str, str]) -> dict[str, Any]:
    """What started the workflow. Empty if the file is out of reach, as it may be in a container."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads(Path(known["GITHUB_EVENT_PATH"]).read_bytes()))
    return {}


def _on_github(known: Mapping[str, str]) -> PullRequest | None:
    event_name = known.get("GITHUB_EVENT_NAME")
    if event_name == "merge_group":
        return _in_a_merge_queue(known)
    target = known.get("GITHUB_BASE_REF")
    if not target:
        return None
    request = github_event(known).get("pull_request", {})
    return PullRequest(
        target,
        base_commit=request.get("base", {}).get("sha"),
        head_commit=request.get("head", {}).get("sha"),
        may_lack_the_head=event_name == "pull_request_target",
    )


def _in_a_merge_queue(known: Mapping[str, str]) -> PullRequest | None:
    # A queue's branch is named after its target, and after the commit that it was built on.
    named = re.search(r"gh-readonly-queue/(.+)/pr-\d+-([0-9a-f]+)$", known.get("GITHUB_REF", ""))
    named_target, named_commit = named.groups() if named else ("", None)

    group = github_event(known).get("merge_group", {})
    target = _branch(group.get("base_ref", named_target))
    commit = group.get("base_sha", named_commit)
    if not commit:
        return None
    return PullRequest(target or str(commit)[:9], commit, is_merge_base=True)


def _on_gitlab(known: Mapping[str, str]) -> PullRequest | None:
    target = known.get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
    tip = known.get("CI_MERGE_REQUEST_TARGET_BRANCH_SHA")  # set only where the pipeline runs on the merged result
    merge_base = known.get("CI_MERGE_REQUEST_DIFF_BASE_SHA")
    commit = tip or merge_base
    if commit:
        return PullRequest(target or commit[:9], commit, is_merge_base=commit == merge_base)
    return PullRequest(target) if target else None


def _on_teamcity(known: Mapping[str, str]) -> PullRequest | None:
    """TeamCity keeps the target in a file of parameters, which another such file names."""

    def parameter(file: str, name: str) -> str:
        line = re.search(rf"(?m)^{re.escape(name)}=(.*)$", Path(file).read_text("utf-8", "replace"))
        if not line:
            return ""
        return re.sub(r"\\(.)", r"\1", line[1])  # a backslash escapes the next character

    with contextlib.suppress(KeyError, OSError):
        file = parameter(known["TEAMCITY_BUILD_PROPERTIES_FILE"], "teamcity.configuration.properties.file")
        target = parameter(file, "teamcity.pullRequest.target.branch")
        if target:
            return PullRequest(_branch(target))
    return None


def _on_another_service(known: Mapping[str, str]) -> PullRequest | None:
    for name, beside in _TARGET_BRANCHES.items():
        if known.get(name) and (beside is None or _is_on(known.get(beside))):
            return PullRequest(_branch(known[name]), head_commit=known.get("SYSTEM_PULLREQUEST_SOURCECOMMITID"))
    return None


def _branch(ref: str) -> str:
    return ref.removeprefix("refs/heads/")
