"""From `ortperf init` to a caught upgrade in the lock file, with each real installer and the workflow's own steps.

onnxruntime 1.21 runs LRN several times as slowly as 1.20.
"""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from tests import graphs
from tests.cli.test_init_workflows import run_on_github, shell
from tests.forge import job_variables

pytestmark = [pytest.mark.extended, pytest.mark.skipif(sys.version_info >= (3, 14), reason="1.20 has no wheel")]
US = "pytest-ortperf @ {wheel}"
PROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\n[project.optional-dependencies]\n'
WITH_A_GROUP = PROJECT + f'cpu = ["onnxruntime{{runtime}}"]\n[dependency-groups]\nperf = ["{US}"]\n'
# The file that asks for onnxruntime, its text, how it is locked, and how a developer runs `ortperf init`.
PROJECTS = {
    "uv": ("pyproject.toml", WITH_A_GROUP, "uv lock", "uv run --extra cpu --group perf"),
    "pdm": ("pyproject.toml", WITH_A_GROUP, "pdm lock -G :all --update-reuse", "pdm sync -G :all --no-self && pdm run"),
    "poetry": (
        "pyproject.toml",
        """
        [tool.poetry]
        package-mode = false
        dependencies = {{ python = ">=3.10,<3.14", onnxruntime = "{runtime}" }}
        [tool.poetry.group.perf]
        optional = true
        dependencies.pytest-ortperf = {{ path = "{path}", python = ">=3.11" }}
        """,
        "poetry lock",
        "poetry install --with perf && poetry run",
    ),
    "pip": (
        "pyproject.toml",
        PROJECT + f'cpu = ["onnxruntime{{runtime}}"]\nperf = ["{US}"]\n',
        None,
        "uv run --no-project --with '.[cpu,perf]'",
    ),
    "conda": (
        "environment.yml",
        "channels: [conda-forge]\ndependencies: [python=3.11, pip, pip: ['onnxruntime{runtime}', '{path}']]\n",
        None,
        "uv run --no-project --with onnxruntime==1.20.0 --with {path}",
    ),
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "uv", "build", "-q", "--wheel", "-o", folder, Path(__file__).parents[2]]
    subprocess.run(command, check=True, timeout=280)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("tool", PROJECTS)
def test_an_upgrade_is_installed_and_caught(project, forge, wheel, tool):
    name, text, lock, run = PROJECTS[tool]
    assert tool != "conda" or shutil.which("conda"), "install conda"
    # The runner's own Python has pip, and nothing of ours.
    runner, ours = project.outside / "python/bin", str(Path(sys.executable).parent)
    subprocess.run([sys.executable, "-m", "uv", "venv", "-q", "--seed", runner.parent], check=True, timeout=120)
    path = os.pathsep.join(
        [str(runner), *(folder for folder in os.environ["PATH"].split(os.pathsep) if folder != ours)]
    )
    variables = {"PATH": path, "PIP_NO_COMPILE": "0", "PDM_CHECK_UPDATE": "false", "POETRY_KEYRING_ENABLED": "false"}

    def developer(script):
        assert shell(project, f"unset VIRTUAL_ENV; {script}", variables) == 0

    def require(version, table=""):
        """With a lock file, the project's own range stays as it is."""
        for runtime in (f"=={version}", ">=1.20")[: 2 if lock else 1]:
            project.write(name, textwrap.dedent(text.format(runtime=runtime, wheel=wheel.as_uri(), path=wheel)) + table)
            developer(lock or "true")

    installer = "'pdm[locked]'" if tool == "pdm" else tool if lock else "uv"
    developer(f"{ours}/uv pip install -q --python {runner}/python {installer}")
    project.write("app/__init__.py", "")
    project.write(".gitignore", ".venv/\n__pycache__/\n*.egg-info/\nbuild/\n.pdm-python\n")
    lrn = "g (float[1, 96, 55, 55] x) => (float[1, 96, 55, 55] y) { y = LRN <size = 5> (x) }"
    project.write("model.onnx", graphs.parsed(lrn))
    project.write("pytest.ini", "[pytest]\naddopts = --ort-threads=1 --ort-tolerance=50%")
    require("1.20.0")
    project.commit()
    developer(f"{run.format(path=wheel)} ortperf init --yes --ci github")
    project.commit()
    project.git("switch", "-c", "upgrade")
    require("1.21.0", "".join((project.root / name).read_text().partition("\n[tool.ortperf]")[1:]))
    project.commit()
    assert project.git("diff", "--name-only", "main") == (f"{tool}.lock" if lock else name)

    project.clone()
    steps = yaml.safe_load((project.root / ".github/workflows/ortperf.yml").read_text())["jobs"]["gate"]["steps"]
    added = project.outside / "path"
    variables |= {"GITHUB_PATH": str(added), "RUNNER_TEMP": str(project.outside)}
    developer(next(step["run"] for step in steps if "run" in step))
    variables["PATH"] = os.pathsep.join([added.read_text().strip(), path])
    assert (
        run_on_github(project, "gate", variables | job_variables(project, forge, "github", on_pull_request=True)) == 1
    )
    assert "1 regressed" in forge.comments[0]["body"] and "1.20.0" in forge.comments[0]["body"]
