"""The commands that give a CI job the project's packages, and ours."""

import json
import re
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.config.settings import read_pyproject
from pytest_ortperf.domain.records import RuntimeRecord
from pytest_ortperf.domain.text import json_text, read_bytes, shell_command

_US = "pytest-ortperf"
_REQUIREMENTS = ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "requirements/{}.txt")
_NAMING_PACKAGES = ("*requirements*.txt", "requirements/*.txt", "pyproject.toml", "setup.cfg", "*.lock")
_FOR_TESTS = ("test", "tests", "testing", "dev", "bench", "benchmark", "benchmarks")


class Installation(NamedTuple):
    commands: list[str]
    lacks_us: bool
    """The project doesn't name this plugin, and it came from a place that a CI job can't reach."""


def installation(root: Path, runtime: RuntimeRecord) -> Installation:
    named, more = _words_of_requirements(root), []
    if _US not in named and (source := _our_source()):
        more.append(source)
    if not any(name.startswith("onnxruntime") for name in named):
        # Unpinned, a new release would arrive in whichever pull request ran next.
        more.append(f"{runtime.distribution}=={runtime.version}")
    commands = [*_of_the_project(root), *([shell_command(["pip", "install", *more])] if more else [])]
    return Installation(commands, lacks_us=_US not in named and not _our_source())


def _words_of_requirements(root: Path) -> set[str]:
    paths = (path for pattern in _NAMING_PACKAGES for path in root.glob(pattern))
    text = re.sub(r"#.*", "", "\n".join(json_text(read_bytes(path), path) for path in paths))
    return set(re.findall(r"""(?m)(?:^|["'])\s*([a-z][\w-]*)""", text.lower().replace("_", "-")))


def _of_the_project(root: Path) -> list[str]:
    if (root / "uv.lock").is_file():
        export = "uv export --quiet --frozen --no-hashes --all-groups --output-file ortperf-requirements.txt"
        return ["pip install uv", export, "pip install -r ortperf-requirements.txt"]
    names = ["requirements.txt", *(form.format(use) for use in _FOR_TESTS for form in _REQUIREMENTS)]
    words = [word for name in names if (root / name).is_file() for word in ("-r", name)]
    pyproject = read_pyproject(root)
    if "project" in pyproject or "build-system" in pyproject or (root / "setup.py").is_file():
        extras = [name for name in pyproject.get("project", {}).get("optional-dependencies", {}) if name in _FOR_TESTS]
        words += ["-e", f".[{','.join(extras)}]" if extras else "."]
    groups = [
        word for name in pyproject.get("dependency-groups", {}) if name in _FOR_TESTS for word in ("--group", name)
    ]
    commands = ["pip install 'pip>=25.1'"] if groups else []  # which added --group
    return [*commands, shell_command(["pip", "install", *words, *groups])] if words or groups else []


def _our_source() -> str | None:
    """The requirement that gives this very release again. None if it was installed from this machine's own disk."""
    ours = metadata.distribution(_US)
    if (text := ours.read_text("direct_url.json")) is None:
        return f"{_US}=={ours.version}"
    origin = json.loads(text)
    url = re.sub(r"(?<=://)(?!git@)[^/]*@", "", origin["url"])  # a workflow is committed, so it holds no credentials
    if url.startswith("file:"):
        return None
    if control := origin.get("vcs_info"):
        url = f"{control['vcs']}+{url}@{control['commit_id']}"
    return f"{_US} @ {url}"
