"""What a pull request's reader is told: that a run stopped early, what a looser limit hides, and how to accept."""

import csv
import json
import re
import shlex

import pytest

from pytest_ortperf.report import accepting

STOPPING = """
import os, pytest

def pytest_runtest_call(item):
    if "b.onnx" in item.nodeid:
        {}
"""


def with_reports(project, *arguments, **how):
    paths = {kind: project.outside / f"report.{kind}.txt" for kind in ("markdown", "html", "csv", "codequality")}
    ran = project.pytest(*arguments, *(f"--ort-{kind}={path}" for kind, path in paths.items()), **how)
    return ran, {kind: path.read_text() for kind, path in paths.items()}


@pytest.fixture
def three_models(project, script):
    for name in "abc":
        project.model(1.0, f"{name}.onnx")
    project.settings('models = ["*.onnx"]\nthreads = 1')
    assert not project.pytest().report["incomplete"]
    project.commit()
    return project


def test_every_report_of_a_stopped_run_is_headed_incomplete(three_models):
    three_models.write("conftest.py", STOPPING.format("pytest.exit('cancelled')"))
    ran, texts = with_reports(three_models, "--ort-changed")
    assert ran.report["incomplete"] and ran.report["unfinished"] == ["b.onnx[cpu-t1]", "c.onnx[cpu-t1]"]
    assert "= ortperf: incomplete =" in ran.text and "before 2 cases had a verdict: b.onnx" in ran.text
    assert texts["markdown"].startswith("### ortperf: incomplete, with 1 unchanged so far")
    assert '"heading": "incomplete' in texts["html"]
    assert next(csv.DictReader(texts["csv"].splitlines()))["verdict"] == "incomplete"
    assert json.loads(texts["codequality"])[0]["check_name"] == "ortperf/incomplete"


@pytest.mark.parametrize(("how", "flags"), [("os.kill(os.getpid(), 15)", []), ("os._exit(1)", ["-n1"])])
def test_a_signal_or_a_lost_worker_leaves_it_incomplete(three_models, how, flags):
    three_models.write("conftest.py", STOPPING.format(how))
    ran = three_models.pytest("--ort-changed", *flags, separately=True)
    assert ran.code != 0 and ran.report["incomplete"] and "b.onnx[cpu-t1]" in ran.report["unfinished"]


def test_so_does_a_stop_at_the_first_failure_or_a_module_that_fails_to_import(three_models):
    three_models.model(2.0, "a.onnx")
    assert len(three_models.pytest("-x").report["unfinished"]) == 2
    assert not three_models.pytest("-k", "a.onnx").report["incomplete"]
    three_models.tests("import missing")
    assert three_models.pytest().report["incomplete"]


def test_the_comment_has_one_command_that_accepts_every_failure(three_models):
    project = three_models
    project.git("switch", "-c", "feature")
    project.model(2.0, "a.onnx")
    project.model(3.0, "b.onnx")
    project.commit()
    project.setenv(CI="true")
    ran, texts = with_reports(project, "--ort-base=main")
    (command,) = re.findall(r"(?m)^.*ortperf baselines accept.*", texts["markdown"])
    assert ran.code == 1 and "download" not in texts["markdown"]

    (project.outside / "report.json").unlink()
    words = shlex.split(command)[1:]
    project.ortperf(*words[:-1], words[-1][:-40]).refused("Copy the whole command again")
    assert "Updated 2 baselines" in project.ortperf(*words).text
    assert project.pytest("--ort-base=main").code == 0


def test_a_command_that_would_be_too_long_gives_way_to_a_link(three_models, monkeypatch):
    monkeypatch.setattr(accepting, "_LONGEST", 100)
    three_models.model(2.0, "a.onnx")
    three_models.setenv(CI="true", GITHUB_REPOSITORY="team/app", GITHUB_RUN_ID="7")
    markdown = with_reports(three_models)[1]["markdown"]
    assert "[this job](https://github.com/team/app/actions/runs/7)" in markdown


@pytest.mark.parametrize(
    ("before", "after"),
    [('tolerance = "5%"', 'tolerance = "500%"'), ('budget = "median=1.5ms"', 'budget = "median=2s"')],
)
def test_a_case_that_passes_only_by_a_looser_limit_stands_beside_it(three_models, before, after):
    project = three_models
    common = 'models = ["*.onnx"]\nthreads = 1\n' + ('tolerance = "500%"\n' if "budget" in before else "")
    project.settings(common + before)
    project.commit()
    project.settings(common + after)
    project.model(2.0, "c.onnx")
    ran, texts = with_reports(project, "--ort-base=HEAD")
    assert ran.code == 0 and re.findall(r"(\S+) passes only because of this", ran.text) == ["c.onnx[cpu-t1]"]
    assert "\n  - ` c.onnx[cpu-t1] passes only because of this: latency" in texts["markdown"]
    assert "|---|---|\n| **ok, by a looser limit**<br>" in texts["markdown"]


def test_pytest_benchmarks_table_is_printed_only_if_it_is_asked_for_or_needed(three_models):
    assert "Name (time in" not in three_models.pytest().text
    assert "Name (time in" in three_models.pytest("--benchmark-columns=median").text
    three_models.tests("def test_plain(benchmark): benchmark.pedantic(int)")
    assert "Name (time in" in three_models.pytest().text


def test_an_update_does_not_call_accepted_what_its_pull_request_would_fail(project, script):
    project.write(".gitignore", "*.onnx")
    project.model(1.0)
    project.gate()
    project.commit()
    project.git("switch", "-c", "feature")
    project.model(2.0)
    project.forget_cache()
    ran = project.gate("--ort-update")
    assert ran.code == 0 and not ran.case["accepted"] and "regressed, recorded" in ran.text  # by stored times
    project.git("checkout", "baselines")
    script.become("a runner")
    ran = project.gate("--ort-update")
    assert ran.code == 0 and not ran.case["accepted"] and "incomparable, recorded" in ran.text
    assert "fails even after an update" in ran.text
    ran = project.gate("--ort-update", "--ort-base=main")
    assert ran.code == 1 and not ran.case["accepted"]
