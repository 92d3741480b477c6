"""Beside a team's other settings and plugins, and with values as people type them."""

import shlex
import sys
import threading

import pytest

from pytest_ortperf.cli.main import main
from pytest_ortperf.system import leases
from pytest_ortperf.system.workers import worker_environment
from pytest_ortperf.worker import messages, traffic


def test_models_in_addopts_leave_the_other_tests_running(project, script):
    project.write("pytest.ini", "[pytest]\naddopts = --ort-model=models --ort-threads=1")
    names = ["models/a.onnx", "models/data.onnx", "models/A.onnx"]
    for name in names:
        project.model(name=name)
    project.tests("def test_ordinary(): pass\ndef test_takes_a_model(ortperf): ortperf()")
    assert "7 passed" in project.pytest("--ort-max-time=0.01").text
    for name in names:
        project.model(2.0, name)
    cases = project.pytest().cases
    for case_id in ("models/a.onnx[cpu-t1]", "test_it.py::test_takes_a_model[models/a.onnx-cpu-t1]"):
        command = cases[case_id]["message"].split("accept:")[1]
        assert list(project.pytest(*shlex.split(command)[1:]).cases) == [case_id]
    assert project.pytest("--ort-case=models/b.onnx[cpu-t1]").refused("matches no case", "Did you mean")


@pytest.mark.parametrize("folder", ["tests", "docs/tools", "named"])
def test_an_unrelated_conftest_is_not_needed_for_a_model(project, script, folder):
    project.model()
    project.write(f"{folder}/conftest.py", "import not_installed")
    if folder == "named":
        project.write("pytest.ini", "[pytest]\ntestpaths = named")
    assert project.gate().outcome == (0, "new", "none")
    project.tests("def test_it(ortperf): ortperf()", f"{folder}/test_it.py")
    assert project.gate().code != 0


def test_a_regression_is_not_run_again_until_it_passes(repo, script):
    repo.load_plugins("rerunfailures")
    script.loads.clear()
    repo.model(2.0)
    repo.gate()
    loads_of_one_run = len(script.loads)
    script.loads.clear()
    ran = repo.gate("--reruns=2")
    assert ran.outcome == (1, "regressed", "replay") and len(ran.report["cases"]) == 1
    # Not the same number, since the real profile decides which options an explanation tries.
    assert "2 rerun" in ran.text and len(script.loads) < 2 * loads_of_one_run


def test_a_test_that_passes_when_run_again_is_recorded_once(project, script):
    project.load_plugins("rerunfailures")
    project.model()
    project.tests("""
        runs = []
        @pytest.mark.ort_model("model.onnx")
        @pytest.mark.ort_threads(1)
        def test_it(ortperf):
            runs.append(ortperf())
            assert len(runs) > 1
    """)
    ran = project.pytest("--reruns=1", "--benchmark-sort=name")
    assert (ran.outcome, len(ran.report["cases"])) == ((0, "new", "none"), 1) and project.record("test_it.py")
    assert "benchmark: 1 tests" in ran.text


def test_workers_do_not_inherit_coverages_hooks(project):
    hooks = {"COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG", "COV_CORE_SOURCE", "COV_CORE_DATAFILE"}
    project.setenv(**dict.fromkeys(hooks, "x"))
    assert hooks.isdisjoint(worker_environment(sys.executable, {}))


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--ort-dim=batch=1,024", "write that as 1024"),
        ("--ort-shape=x=1,024x4", "write that as 1024"),
        ("--ort-threads=1,000", "is not a thread count"),
        ("--ort-option=prompt_tokens=1,024", "write that as 1024"),
        ("--ort-callers=100000", "limit of 1,024"),
        ("--ort-option=inter_threads=100000", "limit of 1,024"),
    ],
)
def test_a_count_that_cannot_be_meant_is_refused(project, flag, said):
    project.model()
    assert project.gate(flag).refused(said)


def test_callers_that_the_system_refuses_are_not_the_models_fault(repo, script, monkeypatch):
    started, start = [], threading.Thread.start

    def start_two(thread):
        if len(started) == 2:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_two)
        reply = traffic.serve_callers([list], messages.Serve(5, 1000, [0]), list)
    for thread in started:
        thread.join(30)
    assert not any(thread.is_alive() for thread in started)
    script.replies[messages.Serve] = lambda load: reply
    assert "could start threads for only 2 of 5 callers" in repo.gate("--ort-callers=5").case["message"]


def test_verbose_output_shows_the_id_as_it_is(repo):
    assert "model.onnx[cpu-t1] PASSED" in repo.gate("-v").text


def test_a_glob_works_in_a_folder_with_brackets(project, script):
    project.model(name="v[1]/m.onnx")
    for pattern in ("v[1]/*.onnx", project.root / "v[1]/*.onnx"):
        assert project.ids(f"--ort-model={pattern}", "--ort-threads=1") == ["v[1]/m.onnx[cpu-t1]"]


def test_ctrl_c_while_the_command_starts_is_quiet(monkeypatch):
    class Interrupting:
        def find_spec(self, *arguments):
            raise KeyboardInterrupt

    monkeypatch.delitem(sys.modules, "pytest_ortperf.cli.commands", raising=False)
    monkeypatch.setattr(sys, "meta_path", [Interrupting(), *sys.meta_path])
    assert main(["doctor"]) == 130


def test_a_run_that_waits_for_cores_says_so(repo, monkeypatch):
    monkeypatch.setattr(leases, "_QUIET_WAIT_S", 0.0)
    monkeypatch.setattr(leases, "_LONGEST_WAIT_S", 0.2)
    with leases.Leases().hold(10_000):
        ran = repo.gate()
    assert ran.text.count("Waiting for cores") == 1
