"""The CI files that `ortperf init` writes for GitHub or GitLab.

`files_for` fills the templates, with the commands that `installing` gives. On GitLab it also needs the `fit` of our
jobs into the project's own pipelines.
"""

import glob
import hashlib
import json
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pytest_ortperf.cli.init.installing import Installation, Tool
from pytest_ortperf.config.axes import as_list
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.text import one_line, read_bytes
from pytest_ortperf.system.git import Repository

# Fitting our jobs into the GitLab pipelines that a project already has


GITLAB_MAIN_FILE = ".gitlab-ci.yml"
OUR_GITLAB_FILE = ".gitlab/ortperf.yml"
_IN_A_MERGE_REQUEST = '$CI_PIPELINE_SOURCE == "merge_request_event"'
_ON_A_BRANCH = "$CI_COMMIT_BRANCH && $CI_COMMIT_BRANCH != $CI_DEFAULT_BRANCH"
_IN_AN_EXTERNAL_REQUEST = '$CI_PIPELINE_SOURCE == "external_pull_request_event"'
_MAY_HOLD_IN_A_MERGE_REQUEST = re.compile(r"""==\s*["']merge_request_event|\$CI_MERGE_REQUEST_\w+\b(?!\s*==\s*null)""")


class Fit(NamedTuple):
    stage: str
    conditions: list[str]
    """Those under which the gate's job runs."""
    advice: str | None = None


def fit(top: Path) -> Fit:
    """One job that asks for a merge request pipeline is enough to start one, and only that then decides a merge.

    So ours asks for one only where the project's own jobs are in it too.
    """
    if not (top / GITLAB_MAIN_FILE).is_file():
        return Fit("test", [_IN_A_MERGE_REQUEST])
    documents = list(_documents(top, top / GITLAB_MAIN_FILE, {top / OUR_GITLAB_FILE}))
    unread = [include for document in documents for include in _includes(document) if "local" not in include]
    stage = _stage(documents, has_unread_files=bool(unread))

    workflows = [document.get("workflow") for document in documents]
    has_workflow_rules = any(isinstance(workflow, dict) and "rules" in workflow for workflow in workflows)
    has_a_workflow_template = any("Workflows/" in str(include.get("template")) for include in unread)
    if has_workflow_rules or has_a_workflow_template:  # which decides for all jobs
        return Fit(stage, [_IN_A_MERGE_REQUEST, _IN_AN_EXTERNAL_REQUEST, _ON_A_BRANCH])
    if any(_asks_for_a_merge_request_pipeline(job) for document in documents for job in document.values()):
        return Fit(stage, [_IN_A_MERGE_REQUEST])
    if not unread:
        return Fit(stage, [_ON_A_BRANCH])
    advice = (
        f"{GITLAB_MAIN_FILE} includes files from elsewhere, which weren't read. If they run your jobs in merge request "
        f"pipelines, add `- if: {_IN_A_MERGE_REQUEST}` to the rules of the job ortperf."
    )
    return Fit(stage, [_ON_A_BRANCH], advice)


def _stage(documents: list[dict[str, Any]], has_unread_files: bool) -> str:
    """The project's stage for tests, or else its last."""
    stages = next((as_list(document["stages"]) for document in documents if document.get("stages")), [])
    names = [name for name in stages if isinstance(name, str)]
    has_the_default_stages = not stages and not has_unread_files
    if "test" in names or has_the_default_stages:
        return "test"
    for name in names:
        if re.search("test|check|verify", name):
            return name
    # `.post` is in every pipeline, whatever its stages are.
    return names[-1] if names else ".post"


def _documents(top: Path, path: Path, seen: set[Path]) -> Iterator[dict[str, Any]]:
    """A file first, and then the local ones that it includes."""
    seen.add(path)
    try:  # this loader reads every value as text, and passes over GitLab's own tags
        documents = list(yaml.load_all(read_bytes(path), yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {one_line(str(error))}. Correct that line.") from None
    for document in documents:
        if not isinstance(document, dict):
            continue
        yield document
        for inner in _local_files(top, document):
            if inner not in seen and inner.is_file():
                yield from _documents(top, inner, seen)


def _local_files(top: Path, document: dict[str, Any]) -> Iterator[Path]:
    for include in _includes(document):
        if include.get("local"):
            pattern = str(include["local"]).lstrip("/")
            # To GitLab, `**` matches parts of names too. To pathlib, it matches only whole folders.
            yield from top.glob(re.sub(r"\*\*(?!/)", "**/*", pattern))


def _includes(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each as a table, even where it is written as a plain address or path."""
    for include in as_list(document.get("include") or []):
        if isinstance(include, dict):
            yield include
        elif "://" in include:
            yield {"remote": include}
        else:
            yield {"local": include}


def _asks_for_a_merge_request_pipeline(job: object) -> bool:
    if not isinstance(job, dict):
        return False
    for rule in as_list(job.get("rules") or []):
        if not isinstance(rule, dict):
            continue
        if "if" not in rule or _MAY_HOLD_IN_A_MERGE_REQUEST.search(str(rule["if"])):
            return rule.get("when") != "never"
    return "merge_requests" in str(job.get("only"))


# The files


_STAMP = "# `ortperf init` wrote this file, and can update it until you edit it. ({})\n"
# The digests of the files that releases wrote without that line.
_UNSTAMPED = ("b3a930073273",)
# GitHub's newer images have no conda. This step only puts it on the PATH.
_SETTING_CONDA_UP = (
    "- uses: conda-incubator/setup-miniconda@v3",
    "  with:",
    "    miniforge-version: latest",
    '    activate-environment: ""',
)


class Service(StrEnum):
    GITHUB = "github"
    GITLAB = "gitlab"
    NONE = "none"


MAIN_FILES = {Service.GITHUB: ".github/workflows/ortperf.yml", Service.GITLAB: OUR_GITLAB_FILE}


class CiJob(NamedTuple):
    """What the workflow runs."""

    folder: str
    """The project's root, from the top of the repository."""
    install: Installation
    arguments: str
    branch: str


def service_of(repository: Repository, top: Path) -> Service:
    """A company's own server may have any name. Then the CI files that are already there tell."""
    url = repository.text("remote", "get-url", repository.remote() or "origin") or ""
    host = re.split(r"[:/]", re.sub(r"^(\w+://)?([^/]*@)?", "", url))[0].lower()
    for service in (Service.GITHUB, Service.GITLAB):
        if service in host:
            return service
    if (top / GITLAB_MAIN_FILE).exists():
        return Service.GITLAB
    return Service.GITHUB if (top / ".github" / "workflows").is_dir() else Service.NONE


def main_branch(repository: Repository) -> str:
    return repository.main_branch() or repository.text("symbolic-ref", "--quiet", "--short", "HEAD") or "main"


def files_for(service: Service, job: CiJob, fit: Fit | None) -> dict[str, str]:
    """The text of each, by its path from the top of the repository."""
    python = "{}.{}".format(*sys.version_info)
    if service is Service.GITHUB:
        return _files_for_github(job, python)
    assert fit is not None
    return _files_for_gitlab(job, python, fit)


def _files_for_github(job: CiJob, python: str) -> dict[str, str]:
    def escaped(value: str) -> str:  # GitHub would evaluate what follows, even inside quotes
        return value.replace("${{", "${{ '${{' }}")

    values = {
        "PYTHON": python,
        "FOLDER": escaped(job.folder),
        "ARGUMENTS": escaped(job.arguments),
        "BRANCH": re.sub(r"[+!]", r"\\\g<0>", job.branch),  # it is read as a pattern
    }
    lines = {
        "INSTALL": list(map(escaped, job.install.commands)),
        "CONDA": _SETTING_CONDA_UP if job.install.tool is Tool.CONDA else (),
    }
    workflow = _filled("github-workflow.yml", values, lines)
    return {MAIN_FILES[Service.GITHUB]: workflow, ".github/actions/ortperf/action.yml": _filled("action.yml")}


def _files_for_gitlab(job: CiJob, python: str, fit: Fit) -> dict[str, str]:
    values = {
        "IMAGE": "condaforge/miniforge3" if job.install.tool is Tool.CONDA else f"python:{python}",
        "FOLDER": job.folder.replace("$", "$$"),  # GitLab would expand a variable there
        "ARGUMENTS": job.arguments,
        "STAGE": fit.stage,
    }
    lines = {"INSTALL": job.install.commands, "CONDITION": fit.conditions}
    return {OUR_GITLAB_FILE: _filled("gitlab.yml", values, lines), GITLAB_MAIN_FILE: _template("gitlab-main.yml")}


def is_unedited(text: str) -> bool:
    """Whether `init` wrote this."""
    first, _, rest = text.partition("\n")
    return f"{first}\n" == _STAMP.format(_digest(rest)) or _digest(text) in _UNSTAMPED


def folders_in(text: str) -> set[str]:
    """Those of the projects that a workflow runs, as it spells them."""
    return set(re.findall(r'(?:working-directory|ORTPERF_FOLDER): "(.*)"', text))


def paths_of_tests_in(text: str, root: Path, top: Path) -> list[str]:
    """Those that a workflow of ours gives the project at `root`, as far as they still exist."""
    arguments = re.search(r'(?:arguments: "|- "pytest )(.*?) (?:\$\{base|--ort-changed)', text)
    folder = relative_name(root.resolve(), top.resolve()) or "."
    if not (arguments and is_unedited(text) and folder in folders_in(text)):
        return []
    words = shlex.split(json.loads(f'"{arguments[1]}"'))
    lists = [word.removeprefix("testpaths=") for word in words if word.startswith("testpaths=")]
    return [path for paths in lists for path in shlex.split(paths) if glob.glob(path, root_dir=root)]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _template(name: str) -> str:
    return resources.files(__package__).joinpath("templates", name).read_text(encoding="utf-8")


def _filled(name: str, values: Mapping[str, str] = {}, lines: Mapping[str, Sequence[str]] = {}) -> str:
    """The template with each `@NAME@` replaced. If the name is in `lines`, its line is written once for each item."""

    def fill(place: re.Match[str]) -> str:
        # These places are inside double-quoted strings of YAML, which take JSON's escapes.
        return json.dumps(values[place[1]], ensure_ascii=False)[1:-1]

    text = ""
    for line in _template(name).splitlines(keepends=True):
        key = next((key for key in lines if f"@{key}@" in line), None)
        if key:
            text += "".join(line.replace(f"@{key}@", item) for item in lines[key])
        else:
            text += re.sub(r"@([A-Z]+)@", fill, line)
    return _STAMP.format(_digest(text)) + text
