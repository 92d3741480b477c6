"""The old version has its own Python, and the packages that its commit asks for."""

import pytest

from pytest_ortperf.environments.virtualenvs import Interpreter
from tests import code_projects as code
from tests.code_projects import INCOMPARABLE, REGRESSED, SLOW, TEST, against_head, notes_of, sleeping

pytestmark = pytest.mark.extended

TODAYS = Interpreter.todays().version
OTHER = "3.12" if TODAYS == "3.11" else "3.11"
BY_PYTHON = sleeping("COST", f"import sys, numpy\nCOST = {SLOW} if sys.version.startswith({TODAYS!r}) else 1")


def recorded_on(project, python):
    code.record(code.start_on_the_real_clock(project, code=BY_PYTHON), separately=True)
    with project.editing(TEST) as record:
        record["recipe"]["pythons"], record["machines"][0]["context"]["python"] = [python], f"{python}.1"
    project.commit()
    return project


def test_the_old_version_runs_on_its_own_python(project):
    ran = recorded_on(project, OTHER).pytest("--ort-changed", separately=True)
    assert (ran.outcome, ran.case["changes"]) == (REGRESSED, [f"Python {OTHER} -> {TODAYS}"]), ran.text
    assert f"ran with Python {OTHER}" in notes_of(ran)
    assert project.pytest("--ort-update", separately=True).code == 0
    assert project.record(TEST)["recipe"]["pythons"] == sorted([OTHER, TODAYS])
    assert project.pytest(separately=True).outcome == code.UNCHANGED


def test_a_python_that_cannot_be_had_is_incomparable_until_an_update(project):
    ran = recorded_on(project, "3.99").pytest("--ort-offline")
    assert ran.outcome == INCOMPARABLE and "Python 3.99" in ran.case["message"]
    # A branch didn't change the runner's Python, and doesn't answer for it.
    assert project.pytest("--ort-base=HEAD", "--ort-offline").case["verdict"] == "unchanged"
    assert project.pytest("--ort-update", "--ort-offline", code.QUICKLY).case["accepted"]


def test_another_machines_python_is_no_change_unless_the_project_named_it(project):
    with recorded_on(project, OTHER).editing(TEST) as record:
        record["machines"][0]["class"]["cpu"] = "a laptop"
    project.write(".github/workflows/ci.yml", f"python-version: '{OTHER}'")
    project.commit()
    assert project.pytest("--ort-base=HEAD", separately=True).outcome == (0, "unchanged", "none")
    project.write(".github/workflows/ci.yml", f"python-version: '{TODAYS}'")
    assert project.pytest("--ort-base=HEAD", separately=True).outcome == REGRESSED
    assert against_head(project, separately=True).outcome == REGRESSED


BY_VERSION = sleeping("COST", f"import idna\nCOST = 1 if idna.__version__ == '3.6' else {SLOW}")
PINS = {
    "setup.py": ["from setuptools import setup\nsetup(name='app', py_modules=[], install_requires=['idna=={}'])", {}],
    "setup.cfg": [
        "[metadata]\nname = app\n[options]\npy_modules =\ninstall_requires = idna=={}",
        {"setup.py": "from setuptools import setup; setup()"},
    ],
    "deps/base.txt": ["idna=={}", {"requirements.txt": "-r deps/all.txt", "deps/all.txt": "-r base.txt"}],
    "requirements.txt": ["idna>=3,<={}", {}],
    "pyproject.toml": [f"[tool.ortperf]{code.SETTINGS}[dependency-groups]\ntest = ['idna=={{}}']", {}],
    "poetry.lock": ["[[package]]\nname = 'IDNA'\nversion = '{}'", {}],
}


@pytest.mark.parametrize("name", PINS)
def test_a_commits_requirements_are_read_wherever_they_are(project, install, name):
    text, others = PINS[name]
    code.start_on_the_real_clock(project, code=BY_VERSION).write(name, text.format("3.6"))
    for other in others.items():
        project.write(*other)
    project.commit()
    project.write(name, text.format("3.7"))
    install("idna==3.7")
    before = project.snapshot()
    ran = against_head(project, separately=True)
    assert (ran.outcome, ran.case["changes"]) == (REGRESSED, ["idna 3.6 -> 3.7"]), ran.text
    assert project.snapshot() == before


def test_requirements_that_uv_cannot_resolve_are_not_taken_for_unchanged(project):
    code.start_on_the_real_clock(project, code=sleeping(1, "import packaging")).write(
        "requirements.txt", "packaging==0.0.404"
    )
    project.commit()
    project.write("requirements.txt", "packaging")
    ran = against_head(project, separately=True)
    assert ran.outcome == INCOMPARABLE and "packaging==0.0.404 can't be installed" in ran.case["message"]
