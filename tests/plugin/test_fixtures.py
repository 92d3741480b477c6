"""The fixtures, and what other tools see of a run."""

import json
import sys
from xml.etree import ElementTree

import pytest

HEAD = 'pytestmark = [pytest.mark.ort_model("model.onnx"), pytest.mark.ort_threads(1)]\n'


@pytest.fixture
def run(project, script):
    def run(source, *flags):
        project.model(2.0, scale=3)
        project.tests(HEAD + source)
        return project.pytest(*flags)

    return run


def test_the_result_has_the_fields_of_a_case_and_the_outputs(run):
    ran = run("""
def test_it(ortperf):
    result = ortperf(inputs={"x": [[1, 2, 3, 4]]})
    assert result.outputs["y"].tolist() == [[3, 6, 9, 12]]
    assert (result.id, result.verdict, result.latency_ms["median"]) == ("test_it.py::test_it[cpu-t1]", "new", 2)
""")
    assert ran.outcome == (0, "new", "none")


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("pass", "never called ortperf()"),
        ("ortperf(); ortperf()", "called once"),
        ("ortperf(); assert 0", "The test itself failed"),
    ],
)
def test_a_record_is_written_only_if_its_whole_test_passed(project, run, body, phrase):
    ran = run(f"def test_it(ortperf): {body}", "--ort-update")
    assert (ran.code, ran.case["failed"], ran.case["record"]) == (1, True, None)
    assert phrase in ran.text
    assert not project.baseline_path("test_it.py").exists()


def test_a_failed_teardown_records_nothing(project, run):
    ran = run("@pytest.fixture\ndef messy():\n    yield\n    raise OSError\ndef test_it(ortperf, messy): ortperf()")
    assert ran.code == 1
    assert not project.baseline_path("test_it.py").exists()


def test_case_inputs_and_session_work_with_pytest_benchmark(project, run):
    source = """
import os
@pytest.mark.ort_env(SET="yes", GONE=None)
@pytest.mark.ort_options(mem_arena=False, opt_level="basic", spinning=False, execution_mode="parallel", inter_threads=2,
                         mem_pattern=False, flush_denormals=False)
@pytest.mark.ort_dims(batch=[3])
def test_it(ort_case, ort_inputs, ort_session, benchmark):
    assert (ort_case.provider, ort_case.threads, ort_case.dims) == ("CPUExecutionProvider", 1, {"batch": 3})
    assert os.environ["SET"] == "yes" and "GONE" not in os.environ
    options = ort_session.get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (1, 2)
    assert not options.enable_cpu_mem_arena and not options.enable_mem_pattern
    assert (options.graph_optimization_level.name, options.execution_mode.name) == ("ORT_ENABLE_BASIC", "ORT_PARALLEL")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert options.get_session_config_entry("session.set_denormal_as_zero") == "0"
    assert benchmark.pedantic(ort_session.run, (None, ort_inputs))[0].shape == (3, 4)

def test_after():
    assert os.environ["GONE"] == "inherited" and "SET" not in os.environ
"""
    project.setenv(GONE="inherited")
    ran = run(source)
    assert ran.code == 0, ran.text


def test_the_session_refuses_a_runtime_that_it_cannot_be(project, run):
    other = project.write(project.outside / "python", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    other.chmod(0o755)
    ran = run("def test_it(ort_session): ...", f"--ort-runtime={other}")
    assert ran.code == 1 and "can't be the runtime" in ran.text


def test_a_model_from_a_fixture_in_memory_is_gated(project, script):
    source = "import onnx\n@pytest.mark.ort_threads(1)\ndef test_it(ortperf): ortperf(model=onnx.load('built.onnx'))"
    project.tests(source)
    project.model(1.0, "built.onnx")
    assert "Set --ort-store" in project.pytest().text
    project.model(2.0, "built.onnx")
    assert project.pytest().outcome == (1, "regressed", "replay")


def test_a_test_cannot_measure_another_model_than_its_id_names(project, script):
    project.model()
    project.model(name="other.onnx")
    project.tests("def test_it(ortperf):\n    measure = ortperf\n    measure('other.onnx')")
    ran = project.gate("-k", "test_it")
    assert ran.outcome == (1, "error", "none") and "empty ort_model()" in ran.text


def test_junit_and_pytest_benchmark_get_every_case(project, run):
    flags = ["--ort-model=model.onnx", "--ort-threads=1", "--junitxml=junit.xml", "--benchmark-json=b.json"]
    ran = run(
        "def test_it(ortperf): ortperf()", *flags, "--benchmark-save=saved", "--benchmark-only", "--benchmark-sort=name"
    )
    assert "benchmark: 2 tests" in ran.text
    (saved_run,) = project.root.glob(".benchmarks/*/*saved.json")
    for path in (project.root / "b.json", saved_run):
        saved = {entry["fullname"]: entry["stats"]["median"] for entry in json.loads(path.read_text())["benchmarks"]}
        assert saved == dict.fromkeys(ran.cases, pytest.approx(0.002))
    tests = ElementTree.parse(project.root / "junit.xml").iter("testcase")
    properties = [{item.get("name"): item.get("value") for item in test.iter("property")} for test in tests]
    assert [(one["ortperf_verdict"], one["ortperf_median_ms"]) for one in properties] == [("new", "2.0")] * 2


def test_the_command_in_a_failure_runs_that_case_alone(project, script):
    import shlex

    project.model(name="a model.onnx")
    project.tests("def test_it(ortperf): ortperf()")
    ran = project.pytest("--ort-model=a model.onnx", "--ort-threads=1", "--ort-env=A=x y,z")
    assert len(ran.cases) == 4
    for case in ran.cases.values():
        assert list(project.pytest(*shlex.split(case["command"])[1:]).cases) == [case["id"]]
