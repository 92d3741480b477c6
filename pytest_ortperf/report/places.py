"""Where in the repository a case's failure is shown: on the lines that were proved to cost the time, or on its file."""

import functools
import posixpath
import urllib.parse
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.config.project import find_root, relative_name
from pytest_ortperf.domain.proof import ChangedLines, Proof
from pytest_ortperf.domain.results import CaseResult
from pytest_ortperf.report import figures
from pytest_ortperf.report.proof import what_is_left
from pytest_ortperf.system import ci
from pytest_ortperf.system.git import Repository


class ProvedCause(NamedTuple):
    places: list[ChangedLines]
    """They work only together."""
    share_text: str
    """Empty if there is no other cause."""


def proof_of(case: CaseResult) -> Proof | None:
    proof = case.explanation.proof if case.explanation else None
    return proof if proof and proof.places else None


def causes_in(proof: Proof) -> list[ProvedCause]:
    causes = []
    for places in proof.causes:
        share = places[0].share
        causes.append(ProvedCause(places, "" if share is None else f"{share:.0%} of the slowdown"))
    return causes


def heading_of(proof: Proof) -> str:
    """What stands above the list of its causes."""
    if not proof.is_measured:
        return "Of all that the test uses, only these lines have changed"
    return f"With these lines undone, {what_is_left(proof)} against the old version"


class Annotation(NamedTuple):
    """A remark that a forge shows beside the diff."""

    place: ChangedLines
    title: str


def annotations_of(case: CaseResult) -> list[Annotation]:
    """One for each cause. With no proof, one on the case's test or model."""
    title = f"{figures.title(case)}: {figures.verdict_text(case)}"
    proof = proof_of(case)
    if proof is None:
        owner = (case.baseline or "").removesuffix(".json")
        return [Annotation(ChangedLines(owner, 1, 1, is_whole_file=True), title)]
    return [
        Annotation(_main_place(cause.places), figures.join_present(", ", title, cause.share_text))
        for cause in causes_in(proof)
    ]


def _main_place(places: list[ChangedLines]) -> ChangedLines:
    """The longest, and of those the last: an import or a definition that goes with an edit comes before it."""
    return max(reversed(places), key=lambda place: place.last - place.first)


class Locator:
    """Finds a report's files in the repository of the working folder. A report names them from the project's root."""

    def __init__(self, commit: str | None) -> None:
        self._commit = commit

    @functools.cached_property
    def _folder(self) -> str:
        """The project's root, from the top of the repository."""
        root = find_root(Path.cwd())
        prefix = Repository(root).text("rev-parse", "--show-prefix")
        if prefix is not None:
            return prefix
        # A job without git has only the files.
        known = ci.variables()
        workspace = known.get("GITHUB_WORKSPACE") or known.get("CI_PROJECT_DIR")
        return relative_name(root, Path(workspace or root)) or ""

    def path(self, place: ChangedLines) -> str:
        """From the top of the repository."""
        return posixpath.normpath(posixpath.join(self._folder, place.file))

    def link(self, place: ChangedLines) -> str | None:
        """None unless this is a job on GitHub or GitLab, for the commit that was measured."""
        known = ci.variables()
        if known.get("GITHUB_REPOSITORY"):
            files = f"{known.get('GITHUB_SERVER_URL', 'https://github.com')}/{known['GITHUB_REPOSITORY']}/blob"
            lines = f"#L{place.first}-L{place.last}"
        else:
            files = f"{known.get('CI_PROJECT_URL')}/-/blob"
            lines = f"#L{place.first}-{place.last}"
        if not (files.startswith(("https://", "http://")) and self._is_the_jobs_commit):
            return None

        path = self.path(place)
        if path.startswith(("../", "/")):
            return None
        address = f"{files}/{self._commit}/{urllib.parse.quote(path, errors='replace')}"
        return address if place.is_whole_file else address + lines

    @functools.cached_property
    def _is_the_jobs_commit(self) -> bool:
        """Any other may be of another repository, or may never have been pushed."""
        known = ci.variables()
        request = ci.pull_request()
        commits = [known.get("GITHUB_SHA"), known.get("CI_COMMIT_SHA"), request.head_commit if request else None]
        return bool(self._commit) and self._commit in commits
