"""`ortperf init`. The workflows that it writes are run in tests/cli/test_init_workflows.py."""

import io
import json
import tomllib
from types import SimpleNamespace

import pytest
import yaml

from pytest_ortperf.cli.init import installing, workflows
from pytest_ortperf.domain.records import RuntimeRecord
from pytest_ortperf.system.git import Repository


def test_a_project_is_set_up_once_and_nothing_is_overwritten(project):
    pyproject = b'[project]\r\nname = "app"\r\nversion = "1"'
    project.write("pyproject.toml", pyproject)
    project.model(name="models/caf\u00e9 [1].onnx")
    project.model(name="build/ignored.onnx")
    project.write(".gitignore", "build/\n.benchmarks/")
    mine = project.write(".github/actions/ortperf/action.yml", "mine")
    project.git("init")
    project.git("remote", "add", "origin", "git@github.com:team/app.git")
    project.setenv(CI="true", PYTEST_ADDOPTS="--ort-threads=1 --ort-max-time=0.01 -p no:cacheprovider")
    ran = project.ortperf("init", "--yes", "--report-only")
    assert ran.code == 0 and "CI wouldn't have it: build/ignored.onnx" in ran.text, ran.text
    written = (project.root / "pyproject.toml").read_bytes()
    assert written.startswith(pyproject) and b"\n" not in written.replace(b"\r\n", b"")
    assert tomllib.loads(written.decode())["tool"]["ortperf"] == {"models": ["models/caf\u00e9 [1].onnx"]}
    assert project.records("models/caf\u00e9 [1].onnx") and mine.read_text() == "mine"
    workflow = yaml.safe_load((project.root / ".github/workflows/ortperf.yml").read_text())
    assert workflow["jobs"]["gate"]["steps"][-1]["with"]["arguments"] == "-m ortperf --ort-report-only --ort-changed"
    before = project.snapshot()
    assert project.ortperf("init", "--yes").code == 0 and project.snapshot() == before


@pytest.mark.parametrize("answer", ["", "n\n"])
def test_it_shows_its_plan_and_waits_for_a_yes(project, monkeypatch, answer):
    project.tests("class TestIt:\n    def test_speed(self, benchmark): pass\ndef test_other(): pass")
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    before = project.snapshot()
    ran = project.ortperf("init")
    assert ran.code == 1 and project.snapshot() == before
    assert "1 benchmark test: test_it.py::TestIt::test_speed" in ran.text and "code = true" in ran.text


def test_the_projects_own_pytest_settings_are_followed(project, monkeypatch):
    project.write("pytest.ini", "[pytest]\npython_files =\n  bench_*.py\naddopts = --cov=app --cov-fail-under=90")
    project.tests("def test_speed(benchmark): pass", "bench_it.py")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    text = project.ortperf("init").text
    assert "bench_it.py::test_speed" in text and "pytest -m ortperf --no-cov" in text


def test_a_table_that_gates_nothing_is_told_what_to_add(project):
    project.model()
    project.settings('tolerance = "9%"')
    assert project.ortperf("init", "--yes").refused('add models = ["model.onnx"]')


def test_a_project_with_nothing_to_gate_is_refused(project):
    assert project.ortperf("init", "--yes").refused("has no .onnx or .ort model")


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("https://github.com/team/gitlab-tools", "github"),
        ("ssh://git@gitlab.example.invalid:2222/team/github-tools.git", "gitlab"),
        ("git@code.example.invalid:team/github.git", "none"),
    ],
)
def test_the_remotes_host_chooses_the_workflow(project, url, service):
    project.git("init")
    project.git("remote", "add", "origin", url)
    assert workflows.service_of(Repository(project.root), project.root) == service


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        (None, "pytest-ortperf==1.0"),
        ({"url": "file:///home/me/clone"}, None),
        (
            {"url": "https://me:secret@host.invalid/x", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "'pytest-ortperf @ git+https://host.invalid/x@abc'",
        ),
    ],
)
def test_ci_installs_the_plugin_from_where_it_came(project, monkeypatch, origin, requirement):
    ours = SimpleNamespace(version="1.0", read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr(installing.metadata, "distribution", lambda name: ours)
    project.write("requirements.txt", "numpy")
    found = installing.installation(project.root, RuntimeRecord("linux", "onnxruntime", "1.32.0"))
    more = " ".join(filter(None, ["pip install", requirement, "onnxruntime==1.32.0"]))
    assert found == (["pip install -r requirements.txt", more], requirement is None)
