"""Planted causes, really profiled. Each is large, so that the verdict doesn't hang on the machine."""

import json
from pathlib import Path

import numpy as np
import pytest

from pytest_ortperf.report.causes import describe_cause
from pytest_ortperf.targets.model.operators.causes import Differences
from pytest_ortperf.targets.model.operators.profiles import Node, Profile
from tests import graphs


@pytest.fixture
def explained(project):
    def run(old, new):
        project.write("old.onnx", old)
        project.write("model.onnx", new)
        ran = project.gate("--ort-against=old.onnx")
        assert ran.outcome == (1, "regressed", "replay")
        first_line = ran.case["message"].splitlines()[0]
        assert first_line in ran.text.split("= ortperf =")[1].splitlines()[2]
        return first_line, ran.case["explanation"]

    return run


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


def test_more_layers(explained):
    assert "14 more MatMul nodes (2 -> 16" in explained(graphs.layers(2), graphs.layers(16))[0]


def test_on_request_a_passing_case_is_profiled_too(project):
    project.write("model.onnx", graphs.layers(4))
    flags = ["--ort-max-time=0.01", "--ort-stored-tolerance=10000%"]
    assert project.gate(*flags).case["explanation"] is None
    assert project.gate(*flags, "--ort-explain").case["explanation"]["operators"][0]["op"] == "MatMul"


def test_a_fusion_lost_elsewhere_is_not_blamed_for_a_wider_layer():
    def profile(*nodes):
        timed = [
            Node(name, op, "CPUExecutionProvider", (), (("float", (1, width)),), runs=1, turns_us=[us] * 4)
            for name, op, width, us in nodes
        ]
        return Profile(Path(), timed, 0)

    old = profile(("big", "Gemm", 128, 50), ("small", "FusedGemm", 4, 2))
    new = profile(("big", "Gemm", 2048, 900), ("small", "Gemm", 4, 2), ("activation", "Erf", 4, 1))
    assert "'big' grew" in describe_cause(Differences(old, new).cause())


def test_added_layers_are_named_even_while_the_machine_drifts():
    def profile(layers, speeds):
        nodes = [
            Node(f"{op}{index}", op, "CPUExecutionProvider", (), (), runs=1, turns_us=[us * s for s in speeds])
            for index in range(layers)
            for op, us in (("MatMul", 30), ("Tanh", 10))
        ]
        return Profile(Path(), nodes, 0)

    differences = Differences(profile(40, [1, 1, 2, 2, 2, 1, 1, 2]), profile(44, [1, 1, 2, 2, 1, 1, 1, 2]))
    assert describe_cause(differences.cause()).startswith("4 more MatMul nodes (40 -> 44, +0.15 ms)")
