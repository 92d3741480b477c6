"""Planted causes, really profiled. Each is large, so that the verdict doesn't hang on the machine."""

import io
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from pytest_ortperf.report.causes import describe_cause
from pytest_ortperf.targets.model.differences import Differences
from pytest_ortperf.targets.model.graph import read_graph
from pytest_ortperf.targets.model.matching import common_subsequence
from pytest_ortperf.targets.model.pairing import aligned
from pytest_ortperf.targets.model.subject import Profile, ProfiledNode, _read_profile
from tests import graphs


def test_one_widened_layer_among_forty_with_every_node_renamed(explained):
    line, explanation = explained(graphs.layers(40), graphs.layers(40, seed=1, widened=5))
    assert "'n1_5_product' grew: its output went from 64x96 to 64x2304" in line
    assert {row["name"][:4] for row in explanation["nodes"][:2]} <= {"n1_5", "n1_6"}
    for path in explanation["profiles"].values():
        assert any(event["cat"] == "Node" for event in json.loads(Path(path).read_text()))


def normalising(exponent):
    text = """g (float[256, 256] x) => (float[256, 256] y) {
        mean = ReduceMean <axes = [-1]> (x)
        centred = Sub(x, mean)
        squares = Pow(centred, exponent)
        variance = ReduceMean <axes = [-1]> (squares)
        padded = Add(variance, epsilon)
        deviation = Sqrt(padded)
        normal = Div(centred, deviation)
        scaled = Mul(normal, scale)
        y = Add(scaled, bias)
    }"""
    if exponent != 2:  # one more node in the chain, and onnxruntime no longer recognises it
        text = text.replace("squares = Pow(centred,", "sizes = Abs(centred)\n squares = Pow(sizes,")
    return graphs.parsed(
        text, exponent=np.float32(exponent), epsilon=np.float32(1e-5), scale=graphs.ones(256), bias=graphs.ones(256)
    )


def test_a_broken_fusion(explained):
    line, _ = explained(normalising(2), normalising(2.0001))
    assert "1 LayerNormalization node is no longer fused" in line


def test_int8_replaced_by_float(explained):
    quantised = graphs.parsed(
        "g (float[64, 512] x) => (int32[] y) { q, s, z = DynamicQuantizeLinear(x)\n y = MatMulInteger(q, w, z) }",
        w=np.ones((512, 256), np.int8),
    )
    line, _ = explained(
        quantised, graphs.parsed("g (float[64, 512] x) => (float[] y) { y = MatMul(x, w) }", w=graphs.ones(512, 1024))
    )
    assert "precision went from int8 to float32" in line


def test_time_inside_a_loop(explained):
    line, explanation = explained(graphs.looping(5), graphs.looping(50))
    assert "MatMul runs 50 times a call inside Loop, up from 5" in line
    assert ("MatMul", "Loop") in [(row["op"], row["inside"]) for row in explanation["nodes"]]


@pytest.mark.parametrize("loops_us", [3, 15], ids=["a cheap profiler", "a costly one"])
def test_more_trips_are_named_whatever_profiling_them_costs_the_loop(loops_us):
    def profile(trips):
        nodes = [
            ProfiledNode("MatMul_1", "MatMul", "", (), (), "Loop", trips, [7 * trips] * 4),
            ProfiledNode("Loop_0", "Loop", "", (), (), None, 1, [loops_us * trips] * 4),
        ]
        return Profile(Path(), nodes, 0)

    old, new = (read_graph(io.BytesIO(graphs.looping(trips).SerializeToString())) for trips in (5, 50))
    differences = Differences(profile(5), profile(50), (old, new))
    assert describe_cause(differences.cause()).startswith("MatMul runs 50 times a call inside Loop, up from 5")
    assert "went from 5 to 50" in describe_cause(differences.edits()[0])


@pytest.mark.parametrize(
    ("calls_us", "expected_us"),
    [([[10, 10], [10, 4000]], 20), ([[10, 10], []], 10)],
    ids=["a stall is left out", "a call that skips the body counts"],
)
def test_a_turns_time_in_a_body(tmp_path, calls_us, expected_us):
    """`calls_us` has the runs of the body in each call of one turn."""

    def event(op, start, duration):
        return {"cat": "Node", "name": f"{op}_kernel_time", "ts": start, "dur": duration, "args": {"op_name": op}}

    events = []
    for call, runs_us in enumerate([[10, 10], *calls_us]):  # the first call is no part of a turn
        start = call * 10_000
        events += [event("Identity", start + 2 + 20 * run, us) for run, us in enumerate(runs_us)]
        events += [event("Loop", start + 1, 9000), {"name": "model_run", "ts": start, "dur": 9002}]
    path = tmp_path / "profile.json"
    path.write_text("\n".join(map(json.dumps, events)))
    subject = SimpleNamespace(feed_count=1, time_left_s=lambda: 1)
    side = SimpleNamespace(subject=subject, load_ns=0, first=SimpleNamespace(times_ns=[0]))
    body, _ = _read_profile(path, side, cycles_in_a_turn=2).nodes
    assert (body.inside, body.turns_us) == ("Loop", [expected_us])


def test_more_layers(explained):
    assert "14 more MatMul nodes (2 -> 16" in explained(graphs.layers(2), graphs.layers(16))[0]


def with_weights_as_inputs(model):
    listed = onnx.ModelProto.FromString(model.SerializeToString())
    for weight in listed.graph.initializer:
        listed.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    return listed


def test_weights_that_are_also_inputs(explained):
    model = graphs.layers(3, width=512, rows=4)
    assert "3 weights are no longer constants" in explained(model, with_weights_as_inputs(model))[0]


def test_weights_that_are_also_inputs_are_not_blamed_for_more_layers(explained):
    line, _ = explained(graphs.layers(2, width=32, rows=512), with_weights_as_inputs(graphs.layers(20, 32, 512)))
    assert "18 more" in line and "constant" not in line


def test_the_shapes_are_those_of_the_feed_that_cost_the_time(project, explained):
    def model(width):
        text = "g (float[N, 96] x) => (float[N, 96] y) { h = MatMul(x, a)\n y = MatMul(h, b) }"
        return graphs.parsed(text, a=graphs.ones(96, width), b=graphs.ones(width, 96))

    (project.root / "feeds").mkdir()
    for rows in (32, 1024):
        np.savez(project.root / f"feeds/{rows}.npz", x=graphs.ones(rows, 96))
    assert "went from 1024x96 to 1024x960" in explained(model(96), model(960), "--ort-inputs=feeds")[0]


def test_an_explanation_that_is_out_of_time_leaves_the_verdict(project, monkeypatch):
    monkeypatch.setattr("pytest_ortperf.gate.explain._EXTRA_S", -1e6)
    project.write("old.onnx", graphs.layers(2))
    project.write("model.onnx", graphs.layers(16))
    ran = project.gate("--ort-against=old.onnx")
    assert (ran.outcome, ran.case["explanation"]) == ((1, "regressed", "replay"), None)
    assert "stopped at its limit" in " ".join(ran.case["notes"])


def test_the_common_subsequence_is_a_longest_one():
    generator = random.Random(0)
    for _ in range(200):
        a, b = (generator.choices("abc", k=generator.randrange(12)) for _ in range(2))
        table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
        for i, j in np.ndindex(len(a), len(b)):
            table[i + 1][j + 1] = table[i][j] + 1 if a[i] == b[j] else max(table[i][j + 1], table[i + 1][j])
        found = common_subsequence(a, b)
        assert len(found) == table[-1][-1] and all(a[i] == b[j] for i, j in found)
        assert all(sorted(set(indices)) == list(indices) for indices in zip(*found, strict=True))


def test_twenty_thousand_repetitive_nodes_are_aligned():
    def nodes(ops):
        return [ProfiledNode(str(index), op, "CPUExecutionProvider", (), ()) for index, op in enumerate(ops)]

    old, new = nodes(["MatMul", "Tanh"] * 10_000), nodes(["Cast", "MatMul", "Tanh"] * 10_000 + ["Cast"])
    pairs = list(aligned(old, new))
    assert sum(bool(was and now) for was, now in pairs) >= 19_990
    assert sorted(int(now.name) for _, now in pairs if now) == list(range(len(new)))


def test_a_profile_that_shows_little_of_the_slowdown_names_no_cause():
    old, new = (
        Profile(Path(), [ProfiledNode("n", "Gemm", "", (), (), runs=1, turns_us=[us] * 4)], 0) for us in (100, 110)
    )
    assert describe_cause(Differences(old, new).cause(ratio=5)).startswith("no cause was found")
    assert describe_cause(Differences(old, new).cause(ratio=1.1)).startswith("Gemm got slower")


def test_on_request_a_passing_case_is_profiled_too(project):
    project.write("model.onnx", graphs.layers(4))
    flags = ["--ort-max-time=0.01", "--ort-stored-tolerance=10000%"]
    assert project.gate(*flags).case["explanation"] is None
    assert project.gate(*flags, "--ort-explain").case["explanation"]["operators"][0]["op"] == "MatMul"


def profile(*nodes):
    timed = [
        ProfiledNode(name, op, "CPUExecutionProvider", (), (("float", (1, width)),), runs=1, turns_us=[us] * 4)
        for name, op, width, us in nodes
    ]
    return Profile(Path(), timed, 0)


def test_in_another_architecture_a_small_node_that_grew_is_not_the_cause():
    old = profile(("hot", "OneHot", 256, 3000), ("cast", "Cast", 3, 10))
    new = profile(("conv", "Conv", 512, 3600), ("cast", "Cast", 2048, 410))
    assert describe_cause(Differences(old, new).cause()).startswith("1 OneHot node replaced by 1 Conv node")


def test_a_fusion_lost_elsewhere_is_not_blamed_for_a_wider_layer():
    old = profile(("big", "Gemm", 128, 50), ("small", "FusedGemm", 4, 2))
    new = profile(("big", "Gemm", 2048, 900), ("small", "Gemm", 4, 2), ("activation", "Erf", 4, 1))
    assert "'big' grew" in describe_cause(Differences(old, new).cause())


def test_added_layers_are_named_even_while_the_machine_drifts():
    def profile(layers, speeds):
        nodes = [
            ProfiledNode(f"{op}{index}", op, "CPUExecutionProvider", (), (), runs=1, turns_us=[us * s for s in speeds])
            for index in range(layers)
            for op, us in (("MatMul", 30), ("Tanh", 10))
        ]
        return Profile(Path(), nodes, 0)

    differences = Differences(profile(40, [1, 1, 2, 2, 2, 1, 1, 2]), profile(44, [1, 1, 2, 2, 1, 1, 1, 2]))
    assert describe_cause(differences.cause()).startswith("4 more MatMul nodes (40 -> 44)")


def test_an_operator_that_is_replaced_by_a_scan(explained):
    points = {"c": graphs.ones(400, 16)}
    fused = graphs.parsed(
        'g (float[400, 16] x) => (float[400, 400] y) { y = com.microsoft.CDist <metric = "sqeuclidean"> (x, c) }',
        **points,
    )
    fused.opset_import.add(domain="com.microsoft", version=1)
    scanned = """g (float[400, 16] x) => (float[400, 400] y) {
        last, y = Scan <num_scan_inputs = 1, body = b (float[400, 16] all, float[16] one)
        => (float[400, 16] same, float[400] far) {
            same = Identity(all)
            apart = Sub(all, one)
            far = ReduceSumSquare <axes = [1], keepdims = 0> (apart)
        }> (x, c)
    }"""
    line, _ = explained(fused, graphs.parsed(scanned, **points))
    assert "1 CDist node replaced by 1 Scan node, whose body runs 400 times a call" in line


def test_convolutions_that_lost_their_layout():
    def profile(suffix, op, us):
        nodes = [
            ProfiledNode(f"c{at}{suffix}", op, "CPUExecutionProvider", (), (), None, 1, [us] * 4) for at in range(6)
        ]
        return Profile(Path(), nodes, 0)

    cause = Differences(profile("_nchwc", "Conv", 100), profile("", "FusedConv", 250)).cause()
    assert describe_cause(cause).startswith("6 convolutions lost the NCHWc layout")
