"""Metrics beyond the median, budgets, and outputs."""

import math

import numpy as np
import pytest

from pytest_ortperf.measure.outputs import difference
from tests import graphs

REGRESSED = (1, "regressed", "replay")


@pytest.fixture
def against(project, script):
    project.model(1.0, "old.onnx")
    project.model(1.001)
    return lambda *flags: project.gate("--ort-against=old.onnx", *flags)


def test_a_tail_is_gated_only_on_request_and_then_gets_more_calls(against, script):
    script.factor = lambda load, call: 1.8 if load["cost"] > 1 and call % 37 == 20 else 1
    assert against().outcome == (0, "ok", "replay")
    ran = against("--ort-tolerance=p99=20%")
    assert ran.outcome == REGRESSED and "p99 +80" in ran.case["message"]
    assert ran.case["metrics"]["calls"] >= 500


def test_a_tail_is_not_reported_from_too_few_calls(project, script):
    project.model(200)
    latency = project.gate().case["latency_ms"]
    assert (latency["median"], latency["p99"]) == (200, None)


def test_first_run_and_throughput(against, script):
    script.factor = lambda load, call: 5 if load["cost"] > 1 and call == 0 else 1
    assert "first_run +400" in against("--ort-tolerance=first_run=50%").case["message"]
    script.factor = lambda load, call: 1
    script.replies["serve"] = lambda load: {"per_s": 500 if load["cost"] > 1 else 1000, "times_ns": [1]}
    ran = against("--ort-tolerance=throughput=10%", "--ort-callers=3")
    assert ran.outcome == REGRESSED and ran.case["comparisons"]["throughput"]["ratio"] == 0.5


def test_load_memory_and_size_are_really_measured(project):
    project.write("old.onnx", graphs.layers(1, width=64, rows=1))
    heavy = graphs.layers(1, width=64, rows=1)
    heavy.MergeFrom(graphs.parsed("g () => (float[] z) { z = Identity(big) }", big=graphs.ones(10_000_000)))
    project.write("model.onnx", heavy)
    ran = project.gate("--ort-against=old.onnx", "--ort-tolerance=memory=50%, size=1%", "--ort-callers=2")
    found = ran.case["comparisons"]
    assert (ran.code, found["memory"]["verdict"], found["size"]["verdict"]) == (1, "regressed", "regressed")
    assert found["load"]["ratio"] > 1.5
    assert 35e6 < ran.case["metrics"]["memory_bytes"] < 300e6
    assert ran.case["metrics"]["throughput_per_s"] > 0 < ran.case["metrics"]["cpu_percent"]


@pytest.mark.parametrize(
    ("budget", "verdict"),
    [
        ("median=2.5ms", "new"),
        ("p99=1500us", "over_budget"),
        ("size=10B", "over_budget"),
        ("throughput=9000/s", "over_budget"),
    ],
)
def test_budgets_need_no_baseline_and_an_update_does_not_accept_them(project, script, budget, verdict):
    project.model(2.0)
    ran = project.gate(f"--ort-budget={budget}", "--ort-update", "--ort-callers=2")
    assert (ran.code, ran.case["verdict"], project.baseline_path().exists()) == (
        verdict != "new",
        verdict,
        verdict == "new",
    )


def test_one_slow_process_does_not_break_a_budget(project, script):
    script.factor = lambda load, call: 2 if load["index"] < 2 else 1
    project.model(2.0)
    assert project.gate("--ort-budget=median=3ms").code == 0


def test_a_faster_wrong_model_is_no_improvement(project, against):
    project.model(0.5, scale=1.1)
    ran = against()
    assert (ran.case["verdict"], ran.case["metrics"]["outputs_difference"]) == ("improved", pytest.approx(0.1))
    ran = against("--ort-tolerance=outputs=1%")
    assert ran.outcome == REGRESSED and "'y' differs from the old side's by 10%" in ran.case["message"]


def test_a_gated_metric_that_cannot_be_compared_is_not_green(project, script):
    project.model()
    project.gate()
    project.model(scale=2)
    assert project.gate("--ort-method=stored", "--ort-tolerance=outputs=1%").outcome == (1, "incomparable", "stored")


@pytest.mark.parametrize(
    ("expected", "actual", "amount"),
    [
        (np.array([10.0, 0.0]), np.array([10.0, 0.1]), 0.01),
        (np.array([1, 2, 3, 4]), np.array([1, 2, 3, 5]), 0.25),
        (np.array([np.nan, 1.0]), np.array([np.nan, 1.0]), 0),
        (np.array([1.0]), np.array([np.nan]), math.inf),
        (np.zeros(2), np.zeros(3), math.inf),
        ([{"a": 2.0}], [{"a": 1.0}], 0.5),
    ],
)
def test_the_difference_between_outputs(expected, actual, amount):
    assert difference(expected, actual) == pytest.approx(amount)
