"""What was edited in a model, in the user's own names, and what a profile can't tell."""

import io
from pathlib import Path

import numpy as np
import pytest

from pytest_ortperf.report.causes import describe_cause
from pytest_ortperf.targets.model.differences import Differences
from pytest_ortperf.targets.model.edits import edited_nodes
from pytest_ortperf.targets.model.graph import read_graph
from pytest_ortperf.targets.model.subject import Profile, ProfiledNode
from tests import graphs


def graph_of(model):
    return read_graph(io.BytesIO(model.SerializeToString()))


def convolving(kernel=3, stride=1, before=""):
    text = f"""g (float[1, 16, 48, 48] x) => (float[] y) {{
        {before}
        [stem] c = Conv <strides = [{stride}, {stride}]> ({"b" if before else "x"}, w)
        [act] r = Relu(c)
        [head] y = Conv(r, v)
    }}"""
    return graphs.parsed(text, w=graphs.ones(16, 16, kernel, kernel), v=graphs.ones(16, 16, 1, 1))


def test_a_larger_kernel_is_named_with_the_users_name_for_a_fused_node(explained):
    line, explanation = explained(convolving(3), convolving(9))
    assert "the Conv node 'stem' was edited: kernel_shape went from 3x3 to 9x9" in line
    assert explanation["nodes"][0]["name"] == "stem"


def test_an_attribute_that_changes_the_operator_that_runs(explained):
    def model(mode):
        text = f'g (float[1, 16, 24, 24] x) => (float[] y) {{ c = Conv(x, w)\n y = Resize <mode = "{mode}"> (c, , s) }}'
        return graphs.parsed(text, w=graphs.ones(16, 16, 1, 1), s=np.float32([1, 1, 2, 2]))

    line, _ = explained(model("linear"), model("cubic"))
    assert "the Resize node 'y' was edited: mode went from 'linear' to 'cubic'" in line


def test_an_edit_is_found_beside_an_added_node():
    (node,) = edited_nodes(graph_of(convolving(3)), graph_of(convolving(5, before="b = Abs(x)")))
    assert (node.new.name, node.edits[0][:3]) == ("stem", ("kernel_shape", "3x3", "5x5"))
    assert not edited_nodes(graph_of(graphs.layers(3)), graph_of(graphs.layers(5, seed=1)))


def timed(*nodes):
    """Each is a name, an operator, the sizes of its input and its output, and microseconds."""
    return Profile(
        Path(),
        [
            ProfiledNode(name, op, "", (("float", (fed,)),), (("float", (made,)),), runs=1, turns_us=[us] * 4)
            for name, op, fed, made, us in nodes
        ],
        0,
    )


def test_an_edit_is_blamed_only_for_time_that_it_cost():
    def model(alpha):
        text = f"g (float[8] x) => (float[8] y) {{ a = Elu <alpha = {alpha}> (x)\n b = Elu <alpha = {alpha}> (a)"
        return graph_of(graphs.parsed(text + "\n y = Exp(b) }"))

    def cause(elu_us, exp_us):
        old, new = (
            timed(("Elu_0", "Elu", 8, 8, elu), ("Elu_1", "Elu", 8, 8, elu + 1), ("Exp_2", "Exp", 8, 8, exp))
            for elu, exp in ((50, 50), (elu_us, exp_us))
        )
        return describe_cause(Differences(old, new, (model(0.5), model(0.1))).cause())

    assert cause(200, 50).endswith("and 1 more like it were edited: alpha went from 0.5 to 0.1")
    assert cause(50, 200).startswith("Exp got slower (+300.0%")


def test_a_smaller_stride_is_blamed_for_what_follows_it():
    old = timed(("r_nchwc", "Conv", 64, 16, 10), ("y_nchwc", "Conv", 16, 16, 100))
    new = timed(("r_nchwc", "Conv", 64, 64, 40), ("y_nchwc", "Conv", 64, 64, 400))
    cause = Differences(old, new, (graph_of(convolving(stride=2)), graph_of(convolving()))).cause()
    assert describe_cause(cause) == "the Conv node 'stem' was edited: strides went from [2, 2] to [1, 1]"


def test_channels_that_the_layout_pads_are_no_growth():
    old = timed(("y", "Conv", 48, 16, 20))
    new = timed(("y_nchwc", "Conv", 48, 256, 80))
    assert describe_cause(Differences(old, new).cause()).startswith("Conv got slower")


@pytest.mark.parametrize(
    ("old_us", "new_us", "ratio", "said"),
    [
        (1, 2, 15 / 14, "the difference is too small for a profile"),
        (1, 5, 15 / 14, "the difference is too small for a profile"),
        (1, 2, 5, "no operator stands out"),
        (1, 20, 5, "Mul got slower"),
    ],
)
def test_nothing_is_said_that_whole_microseconds_cannot_show(old_us, new_us, ratio, said):
    old, new = (timed(("n", "Mul", 4, 4, us)) for us in (old_us, new_us))
    cause = describe_cause(Differences(old, new).cause(ratio=ratio))
    assert cause.startswith(said) and "%" not in cause
