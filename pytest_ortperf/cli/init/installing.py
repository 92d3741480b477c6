"""The commands that install a project in CI. `installation` works them out from what the project has `Declared`."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pytest_ortperf.config.settings import read_pyproject, read_toml
from pytest_ortperf.domain.records import RuntimeRecord
from pytest_ortperf.domain.text import json_text, read_bytes, shell_command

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
