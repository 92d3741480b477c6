"""The tutorial's commands, as they stand, from an install by git URL to an accepted slowdown."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import ROOT

pytestmark = pytest.mark.extended
HOME = str(Path.home())


def test_the_tutorial(project):
    # A repository of the work tree, so that what isn't committed yet is tested too.
    shutil.copytree(ROOT / "pytest_ortperf", project.root / "pytest_ortperf", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project.root)
    project.commit()
    page = (ROOT / "docs/tutorial.md").read_text()
    script = ["trap 'echo \"exit $? from: $BASH_COMMAND\"' ERR", *re.findall(r"```sh\n(.*?)```", page, re.S)]
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTEST_ADDOPTS")}
    # pytester has moved HOME, where pip's settings may be.
    variables |= {"ORTPERF_URL": f"file://localhost{project.root}", "HOME": HOME}
    # Beside other tests, the slowdown moves by a third from the run that accepts it to the next.
    variables["PYTEST_ADDOPTS"] = "--ort-tolerance=100%"

    done = subprocess.run(
        ["bash", "-c", "\n".join(script)],
        cwd=project.outside,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )

    text = done.stdout
    assert re.findall(r"^exit .*", text, re.M) == ["exit 1 from: pytest --ort-changed --ort-base=main"], text
    for said in (
        "embedder.py:4 costs the time: nothing else that the test uses has changed",
        "There, model.onnx is fed 1x256, and used to get 1x8",
    ):
        assert said in page and said in text
    assert "1 regressed (accepted), against main." in text and "a gated test runs it already" in text
    assert (project.outside / "embedder/.github/workflows/ortperf.yml").exists()
