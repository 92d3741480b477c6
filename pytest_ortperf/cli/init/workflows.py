"""The CI files that `ortperf init` writes for GitHub or GitLab.

`files_for` fills the templates. It needs the commands that install the project, which `installation` works out from
what the project has `Declared`. On GitLab it also needs the `fit` of our jobs into the project's own pipelines.
"""

import contextlib
import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from importlib import metadata, resources
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pytest_ortperf.config.axes import as_list
from pytest_ortperf.config.settings import read_pyproject, read_toml
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import RuntimeRecord
from pytest_ortperf.domain.text import json_text, one_line, read_bytes, shell_command
from pytest_ortperf.system.git import Repository

# The packages that a project declares, and the extras and groups that the gate needs of them


FOR_TESTS = ("test", "tests", "testing", "dev", "bench", "benchmark", "benchmarks")
Sets = dict[str, list[Requirement]]
"""Extras or groups, by name."""


class Declared:
    """What a project requires, and which of its extras and groups CI will install.

    At first those are the ones that are named for tests. `provide` chooses more.

    Attributes:
        installed: the project itself, if it is installed here.
        always: the requirements that are installed whatever is chosen.
        extras, groups: the names of those that are chosen.
        _extras, _groups: all that the project has, with their requirements.
    """

    def __init__(self, root: Path) -> None:
        self.pyproject = read_pyproject(root)
        self.installed = _installed_from(root)
        project = self.pyproject.get("project", {})
        tool = self.pyproject.get("tool", {})
        poetry = tool.get("poetry", {})

        self.always = _parsed([*project.get("dependencies", ()), *tool.get("uv", {}).get("dev-dependencies", ())])
        optional = {canonicalize_name(name) for names in poetry.get("extras", {}).values() for name in names}
        for requirement in _of_poetry(poetry.get("dependencies", {})):
            if canonicalize_name(requirement.name) not in optional:
                self.always.append(requirement)
        self.always += _of_poetry(poetry.get("dev-dependencies", {}))

        self._extras: Sets = _sets(project.get("optional-dependencies", {}) | poetry.get("extras", {}))
        if self.installed and not (self.always or self._extras):  # then setup.py or setup.cfg has them
            self.always = list(_required_by(self.installed, ""))
            names = self.installed.metadata.get_all("Provides-Extra", [])
            self._extras = {name: list(_required_by(self.installed, name)) for name in names}

        self._groups: Sets = _sets(self.pyproject.get("dependency-groups", {}))
        self._groups |= _sets(tool.get("pdm", {}).get("dev-dependencies", {}))
        for name, group in poetry.get("group", {}).items():
            self._groups.setdefault(name, []).extend(_of_poetry(group.get("dependencies", {})))

        self.extras = [name for name in self._extras if name in FOR_TESTS]
        self.groups = [name for name in self._groups if name in FOR_TESTS]

    def add_list(self, path: Path, within: tuple[Path, ...] = ()) -> None:
        """A requirements file that is installed too. `within` guards against files that include each other."""
        text = json_text(read_bytes(path), path)
        lines = [re.sub(r"(^|\s)#.*|\s--hash.*|\\$", "", line) for line in text.splitlines()]
        self.always += _parsed(lines)
        # A line that is only an address still has the package's name in it.
        self.always += _parsed(re.findall(r"pytest[-_]ortperf", "\n".join(lines)))

        for line in lines:
            inclusion = re.match(r"(?:-r|--requirement)[\s=]*(\S+)", line)
            if inclusion:
                inner = (path.parent / inclusion[1]).resolve()
                if inner.is_file() and inner not in within:
                    self.add_list(inner, (*within, inner))

    def provide(self, package: str) -> bool:
        """Whether what is chosen brings the package. If need be, one more extra or group is chosen."""
        chosen = [*(self._extras[name] for name in self.extras), *(self._groups[name] for name in self.groups)]
        if any(_brings(requirements, package) for requirements in (self.always, *chosen)):
            return True

        holders = []
        for sets, chosen_names in ((self._groups, self.groups), (self._extras, self.extras)):
            for name, requirements in sets.items():
                if _brings(requirements, package):
                    holders.append((len(requirements), name, chosen_names))
        if not holders:
            return False
        # The smallest, since one named `all` may also hold a runtime that clashes with this one.
        _, name, chosen_names = min(holders, key=lambda holder: holder[0])
        chosen_names.append(name)
        return True


def _parsed(lines: Iterable[object]) -> list[Requirement]:
    requirements = []
    for line in lines:
        with contextlib.suppress(InvalidRequirement):  # an option, a path, or a group that includes another
            requirements.append(Requirement(str(line).strip()))
    return requirements


def _sets(table: Mapping[str, Iterable[object]]) -> Sets:
    return {name: _parsed(lines) for name, lines in table.items()}


def _of_poetry(table: Mapping[str, Any]) -> list[Requirement]:
    lines = []
    for name, value in table.items():
        extras = value.get("extras", ()) if isinstance(value, dict) else ()
        if name != "python":
            lines.append(f"{name}[{','.join(extras)}]")
    return _parsed(lines)


def _installed_from(root: Path) -> metadata.Distribution | None:
    address = root.resolve().as_uri()
    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("url", "").rstrip("/") == address:
            return distribution
    return None


def _required_by(distribution: metadata.Distribution, extra: str) -> Iterator[Requirement]:
    for requirement in _parsed(distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            yield requirement


def _brings(requirements: Iterable[Requirement], package: str) -> bool:
    """By name, or through what the packages that are installed here require."""
    waiting = list(requirements)
    seen: set[tuple[str, str]] = set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name == package:
            return True
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                with contextlib.suppress(metadata.PackageNotFoundError):
                    waiting += _required_by(metadata.distribution(name), extra)
    return False


# The commands that give a CI job the project's packages and ours, with the tool that the project uses


_US = "pytest-ortperf"
_PYTEST = "pytest>=8.2"
_REQUIREMENTS = ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "requirements/{}.txt")
_LISTS = ("requirements.txt", *(form.format(use) for use in FOR_TESTS for form in _REQUIREMENTS))
_OF_CONDA = ("environment.yml", "environment.yaml")
_CONDA_FOLDER = "${RUNNER_TEMP:-/tmp}/ortperf-environment"
_SCRIPTS = """python -c 'import sysconfig; print(sysconfig.get_path("scripts"))'"""


class Tool(StrEnum):
    UV = "uv"
    POETRY = "poetry"
    PDM = "pdm"
    CONDA = "conda"
    PIP = "pip"


class Installation(NamedTuple):
    tool: Tool
    commands: list[str]
    """After them, the project's `python` and `pytest` come first on PATH."""
    advice: str | None
    """How to add this plugin to the project, if that is needed."""


def installation(root: Path, top: Path, runtime: RuntimeRecord) -> Installation:
    """`top` is that of the repository. A workspace of uv has one lock file for all its members."""
    declared = Declared(root)
    workspace = _uv_workspace(root, top)
    tool = _tool_of(root, workspace, declared)
    lists = [name for name in _LISTS if tool is Tool.PIP and (root / name).is_file()]
    for name in lists:
        declared.add_list(root / name)
    projects = [declared]
    if tool is Tool.UV and workspace and workspace != root:
        projects.append(Declared(workspace))
    in_conda = _names_in_conda(root) if tool is Tool.CONDA else set()

    def provide(package: str) -> bool:
        if tool is Tool.CONDA:
            return package in in_conda
        return any(project.provide(package) for project in projects)

    # These may choose another extra or group, so they come before the commands.
    has_us = provide(_US)
    has_a_runtime = provide(canonicalize_name(runtime.distribution))

    match tool:
        case Tool.UV:
            commands = _with_uv(workspace or root, bool(workspace), projects)
        case Tool.POETRY:
            commands = _with_poetry(declared)
        case Tool.PDM:
            commands = _with_pdm(root, declared)
        case Tool.CONDA:
            commands = _with_conda(root, declared)
        case Tool.PIP:
            commands = _with_pip(root, lists, declared)

    missing = []
    source = None if has_us else _our_source()
    if source:
        missing.append(source)
    if not has_a_runtime:  # unpinned, a new release would arrive in whichever pull request ran next
        missing.append(f"{runtime.distribution}=={runtime.version}")
    if missing:
        # The environment of a locking tool may have no pip of its own.
        pip = "pip" if tool in (Tool.PIP, Tool.CONDA) else 'pip --python "$(command -v python)"'
        commands.append(f"{pip} {shell_command(['install', *missing])}")
    return Installation(tool, commands, None if has_us else _how_to_add_us(tool, source))


def _uv_workspace(root: Path, top: Path) -> Path | None:
    """The nearest folder of the repository that declares one."""
    for folder in (root, *root.parents):
        if folder == root or folder.is_relative_to(top):
            if "workspace" in read_pyproject(folder).get("tool", {}).get("uv", {}):
                return folder
    return None


def _tool_of(root: Path, workspace: Path | None, declared: Declared) -> Tool:
    for tool in (Tool.UV, Tool.POETRY, Tool.PDM):
        if (root / f"{tool}.lock").is_file():
            return tool
    tools = declared.pyproject.get("tool", {})
    if "poetry" in tools:
        return Tool.POETRY
    if workspace or ("uv" in tools and "project" in declared.pyproject):
        return Tool.UV
    return Tool.CONDA if any((root / name).is_file() for name in _OF_CONDA) else Tool.PIP


def _each(flag: str, values: list[str]) -> list[str]:
    return [word for value in dict.fromkeys(values) for word in (flag, value)]


def _with_a_locking_tool(tool: Tool, arguments: list[str], run: str = "run") -> list[str]:
    """Install the tool, have it install the project, and put the project's environment first on PATH."""
    package = "'pdm[locked]'" if tool is Tool.PDM else tool  # PDM doesn't start with the latest of its own requirements
    return [
        f"pip install {package}",
        shell_command([tool, *arguments]),
        f'export PATH="$({tool} {run} {_SCRIPTS}):$PATH"',
    ]


def _with_uv(locked_in: Path, is_a_workspace: bool, projects: list[Declared]) -> list[str]:
    arguments = ["sync"]
    if (locked_in / "uv.lock").is_file():
        arguments.append("--locked")
    if is_a_workspace:
        arguments.append("--all-packages")
    arguments += _each("--group", [name for project in projects for name in project.groups])
    arguments += _each("--extra", [name for project in projects for name in project.extras])
    return _with_a_locking_tool(Tool.UV, arguments, run="run --no-sync")


def _with_poetry(declared: Declared) -> list[str]:
    arguments = ["install", *_each("--with", declared.groups), *_each("--extras", declared.extras)]
    if not declared.installed:
        arguments.append("--no-root")
    return _with_a_locking_tool(Tool.POETRY, arguments)


def _with_pdm(root: Path, declared: Declared) -> list[str]:
    # PDM refuses a group that wasn't locked.
    locked = read_toml(root / "pdm.lock").get("metadata", {}).get("groups", ())
    groups = [name for name in (*declared.groups, *declared.extras) if name in locked]
    arguments = ["sync", *_each("--group", groups)]
    if not declared.installed:
        arguments.append("--no-self")
    return _with_a_locking_tool(Tool.PDM, arguments)


def _conda_file(root: Path) -> Path:
    return next(root / name for name in _OF_CONDA if (root / name).is_file())


def _names_in_conda(root: Path) -> set[str]:
    """Which of this plugin and the runtimes its file names."""
    path = _conda_file(root)
    text = re.sub(r"(?m)(^|\s)#.*", "", json_text(read_bytes(path), path))
    names = set(re.findall(r"pytest-ortperf|onnxruntime[a-z-]*", text.lower().replace("_", "-")))
    if "onnxruntime" in names:  # conda-forge has one name for all its builds
        names.add("onnxruntime-gpu")
    return names


def _with_conda(root: Path, declared: Declared) -> list[str]:
    commands = [
        f'conda env create --quiet --prefix "{_CONDA_FOLDER}" --file {_conda_file(root).name}',
        f'export PATH="{_CONDA_FOLDER}/bin:$PATH"',
    ]
    if declared.installed:
        commands.append("pip install --no-deps -e .")
    return commands


def _with_pip(root: Path, lists: list[str], declared: Declared) -> list[str]:
    words = _each("-r", lists)
    has_requirements = declared.extras or declared.pyproject.get("project", {}).get("dependencies")
    is_a_package = {"project", "build-system"} & declared.pyproject.keys() or (root / "setup.py").is_file()
    if declared.installed or has_requirements or (is_a_package and not lists):
        words += ["-e", f".[{','.join(declared.extras)}]" if declared.extras else "."]
    words += _each("--group", declared.groups)
    if not words:
        return []
    commands = ["pip install 'pip>=25.1'"] if declared.groups else []  # which added --group
    return [*commands, shell_command(["pip", "install", *words])]


def _how_to_add_us(tool: Tool, source: str | None) -> str | None:
    """A project may support older Pythons and an older pytest than we do, and a locking tool then refuses us."""
    if source:
        requirement = source
        why = "so that its packages are locked too"
    else:
        requirement = f"{_US} @ git+URL"
        why = "by its git URL, since CI can't reach this machine's disk"

    if tool is Tool.POETRY:
        adding = ["poetry", "add", "--group", "dev"]
        commands = [[*adding, _PYTEST], [*adding, "--python", ">=3.11", requirement]]
    elif tool in (Tool.UV, Tool.PDM):
        commands = [[tool, "add", "--dev", _PYTEST, f"{requirement} ; python_version >= '3.11'"]]
    else:
        return None if source else f"Add {_US} to the project's requirements, {why}."
    return f"Add {_US} to the project, {why}: {' && '.join(map(shell_command, commands))}"


def _our_source() -> str | None:
    """The requirement that gives this very release again. None if it was installed from this machine's own disk."""
    ours = metadata.distribution(_US)
    text = ours.read_text("direct_url.json")
    if text is None:
        return f"{_US}=={ours.version}"
    origin = json.loads(text)
    url = re.sub(r"(?<=://)(?!git@)[^/]*@", "", origin["url"])  # a workflow is committed, so it holds no credentials
    if url.startswith("file:"):
        return None
    vcs_info = origin.get("vcs_info")
    if vcs_info:
        url = f"{vcs_info['vcs']}+{url}@{vcs_info['commit_id']}"
    return f"{_US} @ {url}"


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
    workflow = _filled("github-workflow.yml", values, {"INSTALL": list(map(escaped, job.install.commands))})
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
