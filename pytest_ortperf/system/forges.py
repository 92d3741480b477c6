"""The parts of GitHub's and GitLab's APIs that a CI job uses: one comment, and one pull request."""

import base64
import http.client
import json
import time
import urllib.error
import urllib.parse
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.text import last_lines
from pytest_ortperf.system import ci

_TIMEOUT_S = 30
_PAGE = 100
_MOST_PAGES = 100
# As Octokit does, a request is made three more times. These are the waits before each.
_WAITS_S = (1, 4, 9)
_LONGEST_WAIT_S = 60
T = TypeVar("T")


class ForgeError(OrtperfError):
    pass


class _TemporaryError(ForgeError):
    def __init__(self, message: str, retry_after_s: int = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


def _retried(action: Callable[[], T]) -> T:
    """The whole action is repeated. A write may have been made though it got a 502, so it must look again first."""
    for wait_s in _WAITS_S:
        try:
            return action()
        except _TemporaryError as error:
            time.sleep(min(_LONGEST_WAIT_S, max(wait_s, error.retry_after_s)))
    return action()


class Forge(ABC):
    """GitHub or GitLab, as this job reaches it. A subclass gives the paths and the fields in which they differ."""

    token_variable: str
    git_user: str

    def __init__(self, api: str, web: str, token: str, request: str | None, branch: str) -> None:
        """`api` and `web` are the project's addresses. `request` is the number of this job's pull request."""
        self._api = api
        self._token = token
        self.request = request
        self.branch = branch
        self.git_url = f"{web}.git"

    def keep_comment(self, marker: str, text: str) -> None:
        """Replace the comment that starts with `marker`, or add one."""
        _retried(lambda: self._keep_comment(marker, text))

    def open_request(self, source: str, title: str, text: str) -> str:
        """The address of the pull request from `source` into this job's branch. It is opened unless it is open."""
        return _retried(lambda: self._open_request(source, title, text))

    def _keep_comment(self, marker: str, text: str) -> None:
        body = {"body": f"{marker}\n{text}"}
        for comment in self._listed(self._comments_path()):
            if str(comment["body"]).startswith(marker):
                method, path = self._how_to_edit(comment["id"])
                self._call(method, path, body)
                return
        self._call("POST", self._comments_path(), body)

    @abstractmethod
    def _comments_path(self) -> str:
        """The path of this pull request's comments."""

    @abstractmethod
    def _how_to_edit(self, number: int) -> tuple[str, str]:
        """The method and the path that edit a comment."""

    @abstractmethod
    def _open_request(self, source: str, title: str, text: str) -> str: ...

    def git_variables(self) -> dict[str, str]:
        """They make git use the token, in place of the one that the checkout left, and keep it off the command line."""
        key = f"http.{self.git_url}.extraheader"
        secret = base64.b64encode(f"{self.git_user}:{self._needed_token()}".encode()).decode()
        return {
            "GIT_CONFIG_COUNT": "2",
            "GIT_CONFIG_KEY_0": key,
            "GIT_CONFIG_VALUE_0": "",
            "GIT_CONFIG_KEY_1": key,
            "GIT_CONFIG_VALUE_1": f"Authorization: Basic {secret}",
        }

    def _needed_token(self) -> str:
        if not self._token:
            raise ForgeError(f"{self.token_variable} is not set")
        return self._token

    def _listed(self, path: str, **query: str) -> Iterator[dict[str, Any]]:
        for page in range(1, _MOST_PAGES + 1):
            encoded = urllib.parse.urlencode({**query, "per_page": _PAGE, "page": page})
            entries = self._call("GET", f"{path}?{encoded}")
            yield from entries
            if len(entries) < _PAGE:
                return

    def _call(self, method: str, path: str, body: Mapping[str, object] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._api + path, data, {"Content-Type": "application/json"}, method=method)
        request.add_unredirected_header("Authorization", f"Bearer {self._needed_token()}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            said = last_lines(error.read(1000).decode(errors="replace").replace("\n", " "), 1, 300)
            message = f"the API answered {error.code} {said}"
            retry_after = error.headers.get("Retry-After", "")
            if error.code >= 500 or error.code == 429 or retry_after:  # GitHub's limit on the rate also answers 403
                raise _TemporaryError(message, int(retry_after) if retry_after.isdecimal() else 0) from None
            raise ForgeError(message) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = last_lines(str(error).replace(self._token, "***"), 1)
            raise _TemporaryError(f"the API can't be reached ({cause})") from None


class GitHub(Forge):
    token_variable = "GITHUB_TOKEN"
    git_user = "x-access-token"

    def _comments_path(self) -> str:
        return f"/issues/{self.request}/comments"

    def _how_to_edit(self, number: int) -> tuple[str, str]:
        return "PATCH", f"/issues/comments/{number}"

    def _open_request(self, source: str, title: str, text: str) -> str:
        owner = self._api.split("/")[-2]
        request = next(self._listed("/pulls", state="open", head=f"{owner}:{source}", base=self.branch), None)
        if not request:
            request = self._call("POST", "/pulls", {"title": title, "body": text, "head": source, "base": self.branch})
        return str(request["html_url"])


class GitLab(Forge):
    # A job's own token can't write comments or open merge requests.
    token_variable = "ORTPERF_GITLAB_TOKEN"
    git_user = "oauth2"

    def _comments_path(self) -> str:
        return f"/merge_requests/{self.request}/notes"

    def _how_to_edit(self, number: int) -> tuple[str, str]:
        return "PUT", f"{self._comments_path()}/{number}"

    def _open_request(self, source: str, title: str, text: str) -> str:
        branches = {"source_branch": source, "target_branch": self.branch}
        request = next(self._listed("/merge_requests", state="opened", **branches), None)
        if not request:
            wanted = {"title": title, "description": text, "remove_source_branch": True, **branches}
            request = self._call("POST", "/merge_requests", wanted)
        return str(request["web_url"])


def this_jobs_forge() -> Forge | None:
    known = ci.variables()
    if known.get("GITHUB_REPOSITORY"):
        return _github_from(known)
    if known.get("CI_API_V4_URL"):
        return _gitlab_from(known)
    return None


def _github_from(known: Mapping[str, str]) -> GitHub:
    project = known["GITHUB_REPOSITORY"]
    number = ci.github_event(known).get("pull_request", {}).get("number")
    return GitHub(
        api=f"{known.get('GITHUB_API_URL', 'https://api.github.com')}/repos/{project}",
        web=f"{known.get('GITHUB_SERVER_URL', 'https://github.com')}/{project}",
        token=known.get(GitHub.token_variable, "").strip(),
        request=str(number) if number else None,
        branch=known.get("GITHUB_REF_NAME", ""),
    )


def _gitlab_from(known: Mapping[str, str]) -> GitLab:
    # A fork's pipeline runs in the fork, and its merge request lives in the original.
    project = known.get("CI_MERGE_REQUEST_PROJECT_ID") or known.get("CI_PROJECT_ID")
    return GitLab(
        api=f"{known['CI_API_V4_URL']}/projects/{project}",
        web=known.get("CI_PROJECT_URL", ""),
        token=known.get(GitLab.token_variable, "").strip(),
        request=known.get("CI_MERGE_REQUEST_IID") or _open_request_of_the_branch(known),
        branch=known.get("CI_COMMIT_BRANCH", ""),
    )


def _open_request_of_the_branch(known: Mapping[str, str]) -> str | None:
    """A branch pipeline lists its merge requests as `group/project!7`."""
    if known.get("CI_COMMIT_BRANCH") == known.get("CI_DEFAULT_BRANCH"):
        return None
    for request in known.get("CI_OPEN_MERGE_REQUESTS", "").split(","):
        project, _, number = request.rpartition("!")
        if project == known.get("CI_PROJECT_PATH"):
            return number
    return None
