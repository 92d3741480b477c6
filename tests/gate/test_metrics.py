"""Metrics beyond the median, budgets, and outputs."""

import math
import re

import numpy as np
import pytest

from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.measure.outputs import difference, largest_difference
from pytest_ortperf.worker.messages import Serve, Served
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
    assert ran.outcome == REGRESSED and re.search(r"p99 with one caller ~\S+ ms -> \S+ ms, \+80", ran.case["message"])
    assert ran.case["metrics"]["calls"] >= 500


def test_a_tail_is_not_reported_from_too_few_calls(project, script):
    project.model(200)
    latency = project.gate().case["latency_ms"]
    assert (latency["median"], latency["p99"]) == (200, None)


def test_first_run_and_throughput(against, script):
    script.factor = lambda load, call: 5 if load["cost"] > 1 and call == 0 else 1
    assert "first_run ~1.00 ms -> 5.00 ms, +400" in against("--ort-tolerance=first_run=50%").case["message"]
    script.factor = lambda load, call: 1
    script.replies[Serve] = lambda load: Served(500 if load["cost"] > 1 else 1000, [1])
    ran = against("--ort-tolerance=throughput=10%", "--ort-callers=3")
    assert ran.outcome == REGRESSED and ran.case["comparisons"]["throughput"]["ratio"] == 0.5


@pytest.mark.extended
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
    assert ran.outcome == REGRESSED and "'y' differs from the old version's by 10%" in ran.case["message"]


def test_a_gated_metric_that_cannot_be_compared_is_not_green(project, script):
    project.model()
    project.gate()
    project.model(scale=2)
    assert project.gate("--ort-method=stored", "--ort-tolerance=outputs=1%").outcome == (1, "incomparable", "stored")


def test_masked_logits_do_not_hide_the_other_outputs(project, script):
    text = "g (float[8, 4] x) => (float[8, 4] y) { s = Mul(x, sign)\n y = Add(s, mask) }"
    for name, sign in (("old.onnx", 1), ("model.onnx", -1)):
        project.write(name, graphs.parsed(text, sign=np.float32(sign), mask=np.float32([0, 0, 0, -1e9])))
    ran = project.gate("--ort-against=old.onnx", "--ort-tolerance=outputs=1%")
    assert ran.outcome == REGRESSED and "'y' differs from the old version's by 200%" in ran.case["message"]


def test_a_large_change_in_a_metric_that_is_not_gated_is_said(project, against, script):
    assert not any("changed a lot" in note for note in against().case["notes"])
    script.load_ms = lambda load: 735.0 if load["cost"] > 1 else 5.0
    ran = against()
    assert ran.outcome == (0, "ok", "replay") and re.search(r"load changed a lot: ~?\S+ ms -> \S+ ms, 147.0x", ran.text)


def test_a_large_change_against_stored_times_is_said_too(project, script):
    project.model()
    project.gate()
    script.load_ms = lambda load: 735.0
    ran = project.gate()
    assert ran.outcome == (0, "ok", "stored") and re.search(r"load changed a lot: ~?\S+ ms -> \S+ ms, 147.0x", ran.text)


def answers(ran):
    return {(check["metric"], check["against"]): (check["answer"], check["reason"]) for check in ran.case["checks"]}


def test_stored_times_say_which_limits_they_could_not_check(project, script):
    project.model(20.0)
    project.gate("--ort-max-time=0.01")
    flags = ["--ort-tolerance=5%", "--ort-tolerance=p99=20%", "--ort-budget=median=1s"]
    ran = project.gate(*flags)
    assert answers(ran) == {
        ("median", "stored_times"): ("passed", None),
        ("mean", "stored_times"): ("not_made", "needs_replay"),
        ("p99", "stored_times"): ("not_made", "not_stored"),
        ("median", "budget"): ("passed", None),
    }
    assert "The limit on mean was not checked" in ran.text and "The limit on p99 was not checked" in ran.text
    project.gate(*flags, "--ort-update")
    script.factor = lambda load, call: 3 if call % 37 == 20 else 1
    assert answers(project.gate(*flags))["p99", "stored_times"] == ("failed", None)


def test_a_case_that_was_not_measured_lists_its_checks_too(project):
    project.write("model.onnx", graphs.parsed("g (float[1] x) => (float[1] y) { y = NoSuchOperator(x) }"))
    checks = project.gate("--ort-budget=size=1MB").case["checks"]
    assert [(check["metric"], check["limit"]) for check in checks] == [("median", 0.05), ("mean", 0.2), ("size", 1e6)]
    assert {(check["answer"], check["reason"]) for check in checks} == {("not_made", "not_measured")}


@pytest.mark.parametrize(
    ("expected", "actual", "amount"),
    [
        (np.array([10.0, 0.0]), np.array([10.0, 0.1]), 0.01),
        (np.array([1, 2, 3, 4]), np.array([1, 2, 3, 5]), 0.25),
        (np.array([np.nan, 1.0]), np.array([np.nan, 1.0]), 0),
        (np.array([1.0]), np.array([np.nan]), math.inf),
        (np.zeros(2), np.zeros(3), math.inf),
        (np.array([-1e9, 2.0, -1e9]), np.array([-1e9, 1.0, -1e9]), 0.5),
        (np.array([-9998.0, 2.0]), np.array([-9999.0, 2.02]), 0.01),
        (np.array([-1e9, 2.0]), np.array([2.0, 2.0]), 1),
        (np.array([1.0, 1e-8]), np.array([1.0, 2e-8]), 1e-8),
        (np.array([1e5, 2e4, 900.0, 30.0, 1.0]), np.array([1e5, 2e4, 900.0, 30.0, 2.0]), 1e-5),
        ([{"a": 2.0}], [{"a": 1.0}], 0.5),
    ],
)
def test_the_difference_between_outputs(expected, actual, amount):
    assert difference(expected, actual) == pytest.approx(amount)


@pytest.mark.parametrize(
    ("expected", "actual", "argmax", "cosine"),
    [
        ([[1.0, 0.0], [0.0, 1.0]], [[5.0, 0.0], [0.0, 9.0]], 0, 0),
        ([[1.0, 0.0], [0.0, 1.0]], [[1.0, 0.0], [1.0, 0.0]], 0.5, 0.5),
        ([3.0, 4.0], [4.0, 3.0], 1, 0.04),
        ([[[[3.0]], [[4.0]]]], [[[[4.0]], [[3.0]]]], 1, 0.04),  # as SqueezeNet lays its classes out
        ([1.0, 1.0], [0.0, 1.0], 0, 1 - 0.5**0.5),
        ([0.0, 0.0], [0.0, 0.0], 0, 0),
        ([1.0, 2.0], [0.0, 0.0], 1, 1),
        ([-1e9, 3.0, 4.0], [-1e9, 4.0, 3.0], 1, 0.04),
        ([-np.inf, 3.0, 4.0], [-np.inf, 4.0, 3.0], 1, 0.04),
        ([-1e9, 3.0, 4.0], [12.0, 3.0, 4.0], 1, 25 / 13),  # a mask was lost
        ([[0.5]], [[0.4]], 0.2, 0.2),
        ([[0.8], [0.6]], [[0.4], [0.3]], 0.5, 0.5),  # a batch of single scores
        ([[[[1.0, 2, 3]], [[0, 0, 0]]]], [[[[1.0, 2, 3]], [[2, 4, 6]]]], 1, 1 - 0.2**0.5),  # classes of pixels
        ([1, 2, 3, 4], [1, 2, 3, 5], 0.25, 0.25),
        ([1.0, 2.0], [1.0, np.nan], math.inf, math.inf),
        ([1.0, 2.0], [1.0, 2.0, 3.0], math.inf, math.inf),
    ],
)
def test_argmax_and_cosine(expected, actual, argmax, cosine):
    outputs = [{"y": np.array(expected)}], [{"y": np.array(actual)}]
    assert largest_difference(*outputs, Metric.ARGMAX).amount == pytest.approx(argmax)
    assert largest_difference(*outputs, Metric.COSINE).amount == pytest.approx(cosine)


def test_rows_are_counted_over_all_feeds_and_not_in_states():
    first, second = np.array([1.0, 0.0]), np.array([0.0, 1.0])
    expected = [{"y": first, "cache": first}] * 4
    actual = [{"y": first, "cache": second}] * 3 + [{"y": second, "cache": second}]
    assert largest_difference(expected, actual, Metric.ARGMAX, states={"cache"}) == ("y", 0.25)
    assert largest_difference(expected, actual, Metric.OUTPUTS, states={"cache"}).amount == 1


@pytest.mark.parametrize(("metric", "words"), [("argmax", "the argmax of 100% of its rows"), ("cosine", "of 200%")])
def test_argmax_and_cosine_gate_and_the_row_keeps_its_latency(repo, metric, words):
    limit = f"--ort-tolerance={metric}=1%"
    repo.model(scale=3.0)
    ran = repo.gate(limit)
    assert ran.outcome == (0, "ok", "replay") and ran.case["metrics"][f"{metric}_difference"] < 1e-9

    repo.model(0.5, scale=-1.0)
    ran = repo.gate(limit)
    assert ran.outcome == (1, "regressed", "replay") and words in ran.case["message"]
    assert re.search(rf"{metric} differs by .* regressed .*; latency ~?1.00 ms -> 0.500 ms, -50.0%", ran.text), ran.text
