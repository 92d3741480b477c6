"""`ortperf init`. The workflows that it writes are run in tests/cli/test_init_workflows.py."""

import io
import json
import tomllib
from types import SimpleNamespace

import pytest
import yaml

from pytest_ortperf.cli.init import installing, workflows
from pytest_ortperf.cli.init.installing import Installation, Tool
from pytest_ortperf.cli.init.workflows import Service
from pytest_ortperf.config.project import default_baselines
from pytest_ortperf.domain.records import RuntimeRecord
from pytest_ortperf.system.git import Repository

RUNTIME = RuntimeRecord("linux", "onnxruntime", "1.32.0")


def test_a_project_is_set_up_once_and_nothing_is_overwritten(project):
    pyproject = b'[project]\r\nname = "app"\r\nversion = "1"'
    project.write("pyproject.toml", pyproject).chmod(0o640)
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
    assert (project.root / "pyproject.toml").stat().st_mode & 0o777 == 0o640
    assert (project.root / "ortperf-baselines/models/caf\u00e9 [1].onnx.json").exists() and mine.read_text() == "mine"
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


@pytest.mark.parametrize(("where", "arguments"), [("unit", ""), ("perf", " -o 'testpaths=unit perf'")])
def test_the_projects_own_pytest_settings_are_followed(project, monkeypatch, where, arguments):
    project.write(
        "tox.ini", "[pytest]\npython_files =\n  bench_*.py\ntestpaths = unit\n[testenv]\ncommands = pytest --cov"
    )
    project.tests("def test_speed(benchmark): pass", f"{where}/bench_it.py")
    project.write("unit/notes.txt", "")
    project.write("examples/bench_demo.py", "raise SystemExit('benchmark')")
    project.write("scripts/bench_script.py", "raise SystemExit")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    text = project.ortperf("init").text
    assert f"{where}/bench_it.py::test_speed" in text and f"with: pytest -m ortperf{arguments}\n" in text


QUICKLY = "--ort-threads=1 --ort-max-time=0.01 -p no:cacheprovider"
RUNNING_A_MODEL = """
import onnxruntime as ort

def test_pipeline(benchmark):
    ort.InferenceSession("models/loaded.onnx")
    session = ort.InferenceSession("models/part.onnx")
    benchmark(session.run, None, {"x": np.ones((1, 4), np.float32)})
"""


def listed_models(project):
    return tomllib.loads((project.root / "pyproject.toml").read_text("utf-8-sig"))["tool"]["ortperf"]["models"]


def test_a_model_that_a_gated_test_runs_is_left_out(project):
    for name in ("part", "loaded", "marked"):
        project.model(name=f"models/{name}.onnx", note=name)
    project.tests(RUNNING_A_MODEL + "@pytest.mark.ort_model('models/marked.onnx')\ndef test_it(ortperf): ortperf()")
    project.setenv(PYTEST_ADDOPTS=QUICKLY)
    ran = project.ortperf("init", "--yes")
    assert ran.code == 0 and "a gated test runs it already: models/part.onnx" in ran.text, ran.text
    assert listed_models(project) == ["models/loaded.onnx"]
    assert sorted(path.name for path in project.root.rglob("*.json")) == ["loaded.onnx.json", "test_it.py.json"]


def test_running_it_again_brings_the_list_up_to_date(project):
    for name in ("vad_v5", "dropped", "unwanted"):
        project.model(name=f"{name}.onnx", note=name * 200)
    table = '[tool.ortperf]\r\nmodels = [\r\n  {path = "vad_v5.onnx", seed = 3},  # ours\r\n  "dropped.onnx",\r\n]\r\n'
    project.write("pyproject.toml", table.encode())
    project.commit()
    project.git("rm", "vad_v5.onnx", "dropped.onnx")
    project.model(name="vad_v6.onnx")
    project.model(name="ranker.onnx")
    project.setenv(PYTEST_ADDOPTS=QUICKLY)
    ran = project.ortperf("init", "--yes")
    assert ran.code == 0 and "vad_v5.onnx -> vad_v6.onnx" in ran.text, ran.text
    expected = table.replace("v5", "v6").replace("dropped", "ranker")
    assert (project.root / "pyproject.toml").read_bytes() == expected.encode()


def test_an_unrelated_test_that_cannot_be_imported_is_ignored(project, monkeypatch):
    project.tests("def test_speed(benchmark): pass", "tests/test_speed.py")
    project.tests("import torch_that_is_missing", "tests/test_training.py")
    project.write("gpu/conftest.py", "import cupy_that_is_missing")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert "pytest -m ortperf --ignore=gpu --ignore=tests/test_training.py\n" in project.ortperf("init").text
    project.tests("import missing\ndef test_other(benchmark): pass", "tests/test_other.py")
    ran = project.ortperf("init")
    assert ran.code == 4 and "can't collect" in ran.text and "missing" in ran.text


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_it_takes_test_paths_and_keeps_to_them_when_it_runs_again(project, monkeypatch, service):
    project.tests("def test_speed(benchmark): pass", "my perf/test_speed.py")
    project.tests("def test_slow(benchmark): pass", "nightly/test_slow.py")
    project.ortperf("init", "missing").refused("missing is no file or folder")
    monkeypatch.setattr("pytest_ortperf.cli.init.command._record", lambda *arguments: None)
    for paths in (["my perf"], []):
        ran = project.ortperf("init", "--yes", f"--ci={service}", *paths)
        assert "Found 1 benchmark test: my perf/test_speed.py::test_speed" in ran.text, ran.text


def test_the_job_sets_conda_up_and_runs_the_build(project, monkeypatch):
    project.write("environment.yml", "dependencies: [onnxruntime]")
    project.settings('build = "python export.py"\nmodels = ["model.onnx"]')
    monkeypatch.setattr("pytest_ortperf.cli.init.command._record", lambda *arguments: None)
    assert project.ortperf("init", "--yes", "--ci=github").code == 0
    for job in yaml.safe_load((project.root / ".github/workflows/ortperf.yml").read_text())["jobs"].values():
        setting_up, installing = job["steps"][-3:-1]
        assert setting_up["uses"].startswith("conda-incubator/setup-miniconda")
        assert installing["run"].startswith("conda env create") and "\nsh -c 'python export.py'\n" in installing["run"]


@pytest.mark.extended
def test_coverage_is_turned_off_where_the_project_turns_it_on(project, monkeypatch):
    project.load_plugins("pytest_cov")
    project.write("pytest.ini", "[pytest]\naddopts = --cov=app --cov-fail-under=90")
    project.model()
    monkeypatch.setattr("sys.stdin", io.StringIO())
    before = project.snapshot()
    assert "pytest -m ortperf --no-cov" in project.ortperf("init").text and project.snapshot() == before


@pytest.mark.parametrize(
    ("files", "folder"),
    [
        ({"pyproject.toml": "[project]"}, "ortperf-baselines"),
        ({"setup.py": "setup(name='app')"}, "ortperf-baselines"),
        ({"ortperf-baselines/x": ""}, "ortperf-baselines"),
        ({"pyproject.toml": "[project]", "baselines/x": ""}, "baselines"),
        ({"pyproject.toml": "[project]", "src/app.py": ""}, "baselines"),
        ({"pyproject.toml": "[project]\n[tool.setuptools]\npackages = ['app']"}, "baselines"),
        ({"pyproject.toml": "[project]\n[build-system]\nbuild-backend = 'hatchling.build'"}, "baselines"),
    ],
)
def test_baselines_go_where_setuptools_takes_them_for_no_package(project, files, folder):
    for name, text in files.items():
        project.write(name, text)
    assert default_baselines(project.root).name == folder


def job_for(folder="."):
    return workflows.CiJob(folder, Installation(Tool.PIP, ["pip install ."], None), "-m ortperf", "main")


def test_a_folders_name_stays_text():
    job = job_for('${{ secrets.X }} "$HOME"')
    github = yaml.safe_load(workflows.files_for(Service.GITHUB, job, None)[".github/workflows/ortperf.yml"])
    assert github["jobs"]["gate"]["steps"][2]["working-directory"] == """${{ '${{' }} secrets.X }} "$HOME\""""
    ours = yaml.safe_load(
        workflows.files_for(Service.GITLAB, job, workflows.Fit("test", ["$A"]))[workflows.OUR_GITLAB_FILE]
    )
    assert ours[".ortperf"]["variables"]["ORTPERF_FOLDER"] == '$${{ secrets.X }} "$$HOME"'


@pytest.mark.extended
def test_a_second_run_updates_only_its_own_unedited_files(project):
    project.model()
    project.git("init")
    project.setenv(PYTEST_ADDOPTS="--ort-threads=1 --ort-max-time=0.01")
    assert project.ortperf("init", "--yes", "--ci=github", "--report-only").code == 0
    path = project.root / ".github/workflows/ortperf.yml"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    project.write("requirements.txt", "numpy")
    assert "+          pip install -r requirements.txt" in project.ortperf("init", "--yes").text
    assert "-r requirements.txt" in path.read_text() and "--ort-report-only" in path.read_text()
    edited = path.read_text().replace("ubuntu-latest", "gpu")
    path.write_text(edited)
    project.write("requirements-dev.txt", "numpy")
    assert "delete it and run init again" in project.ortperf("init", "--yes").text and path.read_text() == edited


MERGE_REQUEST = '$CI_PIPELINE_SOURCE == "merge_request_event"'


@pytest.mark.parametrize(
    ("text", "stage", "pipelines"),
    [
        ("unit: {script: [!reference [.a, script]]}", "test", {"branch"}),
        ("stages: [build, verify, deploy]\nunit: {except: [merge_requests]}", "verify", {"branch"}),
        (f"unit: {{rules: [{{if: '{MERGE_REQUEST}', when: never}}, {{when: always}}]}}", "test", {"branch"}),
        (f"stages: [build]\nunit: {{rules: [{{if: '{MERGE_REQUEST}'}}]}}", "build", {"request"}),
        ("include: ci/*.yml", "unit-tests", {"request"}),
        ("workflow: {rules: [{if: $CI_MERGE_REQUEST_IID}]}", "test", {"request", "branch"}),
        ("include: [{project: team/ci, file: all.yml}]", ".post", {"branch"}),
    ],
)
def test_on_gitlab_the_gate_joins_the_pipeline_that_has_the_projects_tests(project, text, stage, pipelines):
    project.write(".gitlab-ci.yml", text)
    project.write("ci/unit.yml", "stages: [unit-tests]\nunit: {only: {refs: [merge_requests]}}")
    fit = workflows.fit(project.root)
    assert fit.stage == stage and bool(fit.advice) == ("team/ci" in text)
    assert {"branch" if "CI_COMMIT_BRANCH" in condition else "request" for condition in fit.conditions} == pipelines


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
    ours = SimpleNamespace(version="1.0", requires=None, read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr(installing.metadata, "distribution", lambda name: ours)
    project.write("requirements.txt", "numpy")
    found = installing.installation(project.root, project.root, RUNTIME)
    more = " ".join(filter(None, ["pip install", requirement, "onnxruntime==1.32.0"]))
    assert found.commands == ["pip install -r requirements.txt", more] and bool(found.advice) == (requirement is None)


EXTRAS = """
[project.optional-dependencies]
all = ["onnxruntime", "onnxruntime-gpu"]
gpu = ["onnxruntime-gpu"]
cpu = ["onnxruntime"]
"""
GROUPS = '[dependency-groups]\ndocs = ["sphinx"]\nperf = ["pytest_ortperf"]\n'


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"pyproject.toml": EXTRAS + 'perf = ["pytest-ortperf"]'}, "pip install -e '.[perf,cpu]'"),
        (
            {"requirements.txt": "-r a.txt", "a.txt": "pytest-ortperf[cpu]  # the gate"},
            "pip install -r requirements.txt",
        ),
        ({"pyproject.toml": EXTRAS + GROUPS, "uv.lock": ""}, "uv sync --locked --group perf --extra cpu"),
        (
            {"pyproject.toml": EXTRAS, "../pyproject.toml": GROUPS + "[tool.uv.workspace]", "../uv.lock": ""},
            "uv sync --locked --all-packages --group perf --extra cpu",
        ),
        (
            {"pyproject.toml": '[tool.poetry.group.perf.dependencies]\npytest-ortperf = {extras = ["cpu"]}'},
            "poetry install --with perf --no-root",
        ),
        (
            {"pyproject.toml": EXTRAS + GROUPS, "pdm.lock": 'metadata.groups = ["default", "perf", "cpu"]'},
            "pdm sync --group perf --group cpu --no-self",
        ),
    ],
    ids=["extras", "lists", "uv", "workspace", "poetry", "pdm"],
)
def test_the_projects_own_tool_installs_what_holds_us_and_the_runtime(project, files, command):
    for name, text in files.items():
        project.write(name, text)
    found = installing.installation(project.root, project.root.parent, RUNTIME)
    assert command in found.commands and found.advice is None and "==" not in found.commands[-1]


def test_an_environment_that_powershell_saved_is_read(project):
    project.write("environment.yml", "dependencies:\r\n- onnxruntime\r\n- pip: [pytest-ortperf]".encode("utf-16"))
    found = installing.installation(project.root, project.root, RUNTIME)
    assert found.tool is Tool.CONDA and len(found.commands) == 2 and found.advice is None
