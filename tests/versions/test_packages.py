"""The old version has its own Python, and the packages that its commit asks for."""

import re
import shutil
import zipfile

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


def publish(index, name, version, requires=(), as_a_wheel=True):
    """One module that has its version. A source archive's own backend leaves a mark in the index when it runs."""
    files = {
        f"{name}.py": f"VERSION = {version!r}\n"
        + "".join(f"import {re.split('[=<>]', need)[0]}\n" for need in requires),
        f"{name}-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {need}\n" for need in requires),
        f"{name}-{version}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{name}-{version}.dist-info/RECORD"] = "".join(f"{file},,\n" for file in files)
    wheel = index / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    if as_a_wheel:
        return wheel
    source = index.parent / f"{name}-{version}"
    source.mkdir()
    wheel = wheel.rename(source / wheel.name)
    (source / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    (source / "backend.py").write_text(
        "import shutil\ndef build_wheel(folder, *rest):\n"
        f"    open({str(index / 'was built')!r}, 'w').close()\n"
        f"    shutil.copy({wheel.name!r}, folder)\n    return {wheel.name!r}\n"
    )
    shutil.make_archive(index / source.name, "gztar", source.parent, source.name)
    return wheel


@pytest.fixture
def upgraded(project, install):
    """A bot has upgraded `conf`. Its old release needs `parsers`, which has no wheel."""
    index = project.outside / "index"
    index.mkdir()
    old_wheels = [publish(index, "parsers", "4.9", as_a_wheel=False), publish(index, "conf", "1", ["parsers==4.*"])]
    code.start(project, code=sleeping("COST", f"import conf\nCOST = 1 if conf.VERSION == '1' else {SLOW}"))
    project.write("requirements.txt", "conf==1")
    install(*old_wheels)
    code.record(project, separately=True)
    project.git("switch", "-c", "bot")
    project.write("requirements.txt", "conf==2")
    install(publish(index, "conf", "2"))
    for installed in project.root.glob(".venv/lib/*/site-packages/parsers*"):
        shutil.rmtree(installed) if installed.is_dir() else installed.unlink()
    project.commit("upgrade")
    project.setenv(UV_FIND_LINKS=index, UV_CONFIG_FILE=project.outside / "uv.toml", UV_NO_CACHE="1")
    (project.outside / "uv.toml").write_text("no-index = true")
    return index


@pytest.mark.parametrize("against", ["--ort-base=main", "--ort-drift=10%"])
def test_what_the_old_commit_requires_is_built_from_source(project, upgraded, against):
    ran = project.pytest(against, separately=True)
    assert ran.outcome_and_ratio == code.TENFOLD, ran.text


def test_a_release_that_only_a_baseline_names_is_never_built(project, upgraded):
    publish(upgraded, "conf", "0", as_a_wheel=False)
    with project.editing(TEST) as record:
        record["recipe"]["code"]["packages"] = {"conf": "0"}
    assert project.pytest(separately=True).outcome == INCOMPARABLE and not (upgraded / "was built").exists()


def test_a_release_that_has_left_the_index_can_be_accepted(project, upgraded):
    (upgraded / "parsers-4.9.tar.gz").unlink()
    assert project.pytest("--ort-base=main", separately=True).outcome == INCOMPARABLE
    assert project.pytest("--ort-update", code.QUICKLY, separately=True).case["accepted"]
    project.setenv(CI="true")
    assert project.pytest("--ort-base=main", separately=True).code == 0
