"""The workflows that `ortperf init` writes: their own shell commands, run against a stand-in of the API."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pytest_ortperf.cli.init import workflows
from pytest_ortperf.cli.init.workflows import Service
from tests import code_projects, graphs
from tests.cli.test_init import job_for
from tests.forge import job_variables

pytestmark = pytest.mark.extended


def set_up(project, service):
    project.write("model.onnx", graphs.layers(2))
    project.write("pytest.ini", "[pytest]\ntestpaths = unit\naddopts = --benchmark-skip --ort-threads=1")
    project.write("unit/test_unit.py", "def test_unit(): assert False")
    project.write("app.py", code_projects.sleeping())
    project.write("test_speed.py", "import app\ndef test_work(benchmark): benchmark(app.work)")
    project.write(".gitignore", "__pycache__/\n.benchmarks/")
    project.write(
        ".gitlab-ci.yml", "stages: [check]\ninclude: .gitlab/ortperf.yml\nunit: {stage: check, script: pytest}"
    )
    project.commit()
    ran = project.ortperf("init", "--yes", f"--ci={service}", separately=True)
    assert ran.code == 0, ran.text
    project.commit()
    check_the_files(project, service)
    project.git("clone", "--bare", ".", project.outside / "team/app.git")


def shell(project, script, variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "GITHUB_OUTPUT": str(project.outside / "outputs"), **variables}
    return subprocess.run(["bash", "-ec", script], cwd=project.root, env=environment, timeout=280).returncode


def run_on_github(project, job, variables):
    """As the runner does: after a failure, only steps that ask for it still run."""
    given = yaml.safe_load((project.root / ".github/workflows/ortperf.yml").read_text())["jobs"][job]["steps"][-1]
    action = yaml.safe_load((project.root / given["uses"] / "action.yml").read_text())
    assert given["with"].keys() <= action["inputs"].keys()
    values = {
        "inputs.arguments": given["with"]["arguments"],
        "inputs.name": action["inputs"]["name"]["default"],
        "inputs.token": variables["GITHUB_TOKEN"],
        "runner.temp": str(project.outside),
        "runner.os": "Linux",
    }
    status = 0
    for step in (step for step in action["runs"]["steps"] if "run" in step):
        condition = step.get("if", "")
        if ("cancelled" in condition or "always" in condition or not status) and (
            "propose" not in condition or job == "drift"
        ):
            own = {
                name: re.sub(r"\$\{\{ (\S+) \}\}", lambda found: values[found[1]], text)
                for name, text in step["env"].items()
            }
            status = shell(project, step["run"], variables | own) or status
    return status


def run_on_gitlab(project, job, variables):
    jobs = yaml.safe_load((project.root / ".gitlab/ortperf.yml").read_text())
    shared, own = jobs[".ortperf"], jobs["ortperf" if job == "gate" else "ortperf-drift"]
    lines = [re.sub(r"(?m)^pip install.*", "", line) for line in shared["before_script"]] + own["script"]
    places = {"CI_PROJECT_DIR": str(project.root), "ORTPERF_FOLDER": shared["variables"]["ORTPERF_FOLDER"]}
    # The project has branch pipelines, which name no target. Only main gets the token that may push.
    variables = {name: value for name, value in variables.items() if "MERGE_REQUEST" not in name}
    variables |= {"CI_DEFAULT_BRANCH": "main", "CI_PROJECT_PATH": "team/app", "CI_OPEN_MERGE_REQUESTS": "team/app!7"}
    if job == "drift":
        variables["ORTPERF_GITLAB_PUSH_TOKEN"] = variables.pop("ORTPERF_GITLAB_TOKEN")
    status = shell(project, "\n".join(lines), variables | places)

    declared = shared["artifacts"]["reports"]["codequality"].replace("$ORTPERF_FOLDER", places["ORTPERF_FOLDER"])
    findings = json.loads((project.root / declared).read_text())
    failures = [finding["location"]["path"] for finding in findings if finding["severity"] == "major"]
    assert failures == (["app.py"] if status else [])
    return status


@pytest.mark.parametrize(("service", "run"), [("github", run_on_github), ("gitlab", run_on_gitlab)])
def test_from_init_to_a_caught_pull_request_and_new_baselines(project, forge, service, run):
    set_up(project, service)
    project.clone()
    project.git("switch", "-c", "feature")
    request = job_variables(project, forge, service, on_pull_request=True)
    assert run(project, "gate", request) == 0 and "2 unchanged" in forge.comments[0]["body"]
    project.write("app.py", code_projects.sleeping(code_projects.SLOW))
    assert (
        run(project, "gate", request) == 1 and len(forge.comments) == 1 and "1 regressed" in forge.comments[0]["body"]
    )
    (accepting,) = re.findall(r"(?m)^ortperf baselines accept .*", forge.comments[0]["body"])
    assert shell(project, accepting, {}) == 0 and run(project, "gate", request) == 0
    assert "1 regressed (accepted)" in forge.comments[0]["body"]
    project.git("switch", "--discard-changes", "main")
    project.write("model.onnx", graphs.layers(1, rows=64))
    project.git("commit", "-am", "a smaller model")
    assert run(project, "drift", job_variables(project, forge, service, on_pull_request=False)) == 0
    changed = project.git(
        "-C", project.outside / "team/app.git", "show", "--name-only", "--format=", "ortperf/baselines"
    )
    assert len(forge.requests) == 1 and changed == "baselines/model.onnx.json"


def check_the_files(project, service):
    if service == "gitlab":
        check_with_gitlabs_schema(project)
        project.write(
            ".gitlab-ci.yml",
            workflows.files_for(Service.GITLAB, job_for(), workflows.fit(project.outside))[workflows.GITLAB_MAIN_FILE],
        )
        check_with_gitlabs_schema(project)
        project.git("restore", ".")
        return
    assert shutil.which("actionlint"), "install actionlint"
    # actionlint reads an action's inputs, but not its steps. So they are also given to it as a workflow's.
    action = yaml.safe_load((project.root / ".github/actions/ortperf/action.yml").read_text())
    inputs = {name: {"type": "string"} for name in action["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}
    project.write(
        ".github/workflows/steps.yml", yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}})
    )
    subprocess.run(["actionlint"], cwd=project.root, check=True, timeout=120)
    (project.root / ".github/workflows/steps.yml").unlink()


def check_with_gitlabs_schema(project):
    command = [
        sys.executable,
        "-m",
        "check_jsonschema",
        "--builtin-schema=vendor.gitlab-ci",
        "--regex-variant=nonunicode",
    ]
    subprocess.run(
        [*command, workflows.GITLAB_MAIN_FILE, workflows.OUR_GITLAB_FILE], cwd=project.root, check=True, timeout=120
    )
