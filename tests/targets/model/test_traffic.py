"""Streams, branches, changing shapes, pauses and leaks."""

import json

import numpy as np
import onnxruntime as ort
import pytest

from pytest_ortperf.measure.alone import gain_per_call
from pytest_ortperf.worker import commands
from tests import code_projects as code
from tests.graphs import branching, choosing, ones, parsed, stream

REGRESSED = (1, "regressed", "replay")
OK = (0, "ok", "replay")


# Streams


def test_a_state_has_the_inputs_batch_and_is_fed_back(project, script):
    project.write("model.onnx", stream())
    assert "state fed back from each call to the next" in project.gate().text
    load = script.loads[-1]
    assert load["inputs"][0]["state"].shape == (2, 1, 128)
    for io_binding in (False, True):
        spec = {"io_binding": io_binding, "device": "cpu", "device_id": 0}
        session = ort.InferenceSession(stream().SerializeToString())
        (call,) = commands.calls_for(session, load["inputs"], spec, load["feedback"])
        states = [call.named(call.run())["stateN"] for _ in range(3)]
        assert np.allclose(states[2], load["inputs"][0]["state"] + 3)


def test_axes_that_meet_in_an_operator_agree_whatever_their_names(project, script):
    text = "g (float[1, frames, 8] x, float[1, 8, width] bias) => (float[1, ?, 8] y) "
    project.write("model.onnx", parsed(text + "{ b = Transpose <perm = [0, 2, 1]> (bias) y = Add(x, b) }"))
    assert project.gate("--ort-dim=frames=300").code == 0
    assert script.loads[0]["inputs"][0]["bias"].shape == (1, 8, 300)


def test_the_advice_names_an_input_whose_size_was_guessed(project, script):
    inputs = ", ".join(f"float[n] a{letter}" for letter in "abcdefgh")
    text = f"g ({inputs}, float[other] last) => (float[7, 11] y) {{ y = Reshape(last, to) }}"
    project.write("model.onnx", parsed(text, to=np.array([7, 11])))
    assert "--ort-shape last=?" in project.gate("--ort-dim=n=3").case["message"]


# Branches


def test_both_values_of_a_flag_are_gated(project):
    project.write("old.onnx", branching())
    project.write("model.onnx", branching(products=16))
    ran = project.gate("--ort-against=old.onnx", "--ort-tolerance=50%")
    assert ran.outcome == REGRESSED and "no feed reached" not in ran.text
    first = ran.case["message"].splitlines()[0]
    assert "latency with go=false " in first and "MatMul" in first


def test_a_changed_branch_that_no_feed_reaches_is_named(project, script):
    project.write("old.onnx", branching(condition="positive", inputs="float unused"))
    project.write("model.onnx", branching(1.001, 16, condition="positive", inputs="float unused"))
    ran = project.gate("--ort-against=old.onnx")
    assert ran.outcome == OK and "The else branch of the If node 'pick' changed, and no input reached it" in ran.text
    np.savez(project.root / "below.npz", x=-ones(64, 96))
    assert "no feed reached" not in project.gate("--ort-against=old.onnx", "--ort-inputs=below.npz").text


def test_a_wrong_second_arm_of_a_where_is_seen(project, script):
    project.write("old.onnx", choosing("Neg"))
    project.write("model.onnx", choosing("Exp"))
    assert project.gate("--ort-against=old.onnx", "--ort-tolerance=outputs=0.1%").outcome == REGRESSED
    assert 0.3 < script.loads[0]["inputs"][0]["pick"].mean() < 0.7


# Changing shapes


@pytest.fixture
def shapes(project, script):
    """Three feeds, of which the shortest takes a hundredth of the time and may be slowed."""
    project.model(1.0, "old.onnx")
    project.model(1.0001)
    project.write("feeds.json", json.dumps([{"x": ones(rows, 4).tolist()} for rows in (1, 50, 49)]))

    def gate(short_ratio, *flags):
        script.factor = lambda load, call: (short_ratio if load["cost"] > 1 else 1, 50, 49)[load["feed"]]
        return project.gate("--ort-against=old.onnx", "--ort-inputs=feeds.json", *flags)

    return gate


def test_one_slow_shape_fails_though_the_total_hides_it(project, shapes):
    reports = [project.outside / name for name in ("r.md", "r.html")]
    ran = shapes(2, f"--ort-markdown={reports[0]}", f"--ort-html={reports[1]}")
    assert ran.outcome == REGRESSED and ran.case["comparisons"]["median"]["verdict"] == "ok"
    assert "latency with x 1x4 ~1.00 ms -> 2.00 ms, +100" in ran.case["message"]
    found = [(feed["feed"], round(feed["ratio"], 2), feed["verdict"]) for feed in ran.case["feeds"]]
    assert sorted(found) == [("x 1x4", 2, "regressed"), ("x 49x4", 1, "ok"), ("x 50x4", 1, "ok")]
    for text in (ran.text, *(path.read_text() for path in reports)):
        assert "latency with x 1x4 ~1.00 ms" in text and "x 49x4: " in text and "x 1x4: " not in text


def test_a_noisy_shape_is_not_passed_on_its_first_pairs(project, script, shapes):
    def factor(load, call):
        short = {0: 0.97, 1: 1.08}.get(load["index"] // 2, 1.18) if load["cost"] > 1 else 1
        return (short, 50, 49)[load["feed"]]

    script.factor = factor
    assert project.gate("--ort-against=old.onnx", "--ort-inputs=feeds.json").outcome == REGRESSED


def test_shapes_within_their_tolerance_pass(shapes):
    assert shapes(1.02).outcome == OK
    assert shapes(2, "--ort-tolerance=feed=150%").outcome == OK


# Pauses


def test_a_pause_comes_before_each_call_and_is_not_counted(project):
    project.model()
    project.settings('option = { idle = "0.03s" }')
    ran = project.gate("--ort-max-time=0.01")
    assert ran.case["latency_ms"]["median"] < 10 and ran.case["metrics"]["cpu_percent"] < 50
    assert project.record()["recipe"]["options"] == {"idle": "30ms"}
    assert project.gate("--ort-option=idle=1min").refused("limit of 10s")


def test_the_tuner_pauses_too(project, script):
    project.model()
    ran = project.ortperf("tune", "model.onnx", "--option=idle=100ms", "--threads=1")
    assert ran.code == 0 and 'idle = "100ms"' in ran.text
    assert set(script.pauses_ns) == {100_000_000}
    entries = json.loads((project.root / "ortperf-result/latencies.json").read_text())
    assert all("--option=idle=100ms" in entry["command"] for entry in entries)


# Leaks and percentiles


def test_growth_leaves_out_garbage_and_a_buffer_that_grew_once():
    def held(calls, leak):
        return leak * calls + 5_000_000 * (calls > 400) + 3_000_000 * (calls // 25 % 4)

    for leak in (0, 2000):
        assert gain_per_call([(calls, held(calls, leak)) for calls in range(0, 1001, 25)]) == pytest.approx(leak)


LEAKY = """
import time

kept = []

def work():
    time.sleep(0.0001)
    kept.append(b"x" * 40_000)
    del kept[:{}]
    return 42
"""


@pytest.mark.extended
def test_a_leak_in_code_is_over_its_budget(project):
    flags = ("--ort-code", "--ort-budget=memory_growth=5MB", "--ort-option=idle=1ms", code.QUICKLY)
    project.write("app.py", LEAKY.format(0))
    project.write(code.TEST, code.benchmark_of())
    project.commit()
    ran = project.pytest(*flags, separately=True)
    assert ran.case["verdict"] == "over_budget" and 30e6 < ran.case["metrics"]["memory_growth_bytes"] < 50e6
    project.write("app.py", LEAKY.format(-1))
    assert project.pytest(*flags, separately=True).outcome == (0, "new", "none")


@pytest.mark.extended
def test_a_model_that_holds_its_memory_keeps_a_budget(project):
    project.model()
    ran = project.gate("--ort-budget=memory_growth=1MB", "--ort-max-time=0.01")
    assert ran.code == 0 and ran.case["metrics"]["memory_growth_bytes"] < 1e6


@pytest.mark.parametrize("limit", ["--ort-budget=p99=1s", "--ort-tolerance=p99=10%"])
def test_a_percentile_that_there_is_no_time_for_is_undecided(project, script, limit):
    project.model(300, "old.onnx")
    project.model(300.1)
    ran = project.gate("--ort-against=old.onnx", "--ort-max-time=10", limit)
    assert ran.outcome == (0, "inconclusive", "replay") and "there was no time for them" in ran.case["message"]
    assert script.seconds < 20


def test_bisect_follows_the_one_shape_that_got_slower(project, script):
    project.write("feeds.json", json.dumps([{"x": ones(rows, 4).tolist()} for rows in (1, 50, 49)]))
    script.factor = lambda load, call: (2 if load["cost"] > 1.00035 else 1, 500, 490)[load["feed"]]
    commits = []
    for index in range(8):
        project.model(1 + index / 10_000)
        commits.append(project.commit())
    ran = project.ortperf("bisect", "model.onnx", "--good", commits[0], "--inputs=feeds.json")
    assert ran.code == 0 and f"First slow: {commits[4][:7]}" in ran.text and "latency with x 1x4 +100" in ran.text
