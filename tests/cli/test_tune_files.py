"""`ortperf tune` on several files, and on variants that onnxruntime's real tools make."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import graphs
from tests.cli.test_tune import NARROW, listed, to_paste

QUICK = [*NARROW, "--option=opt_level=all", "--top_n=1"]
SCORE = """
import numpy as np

def gain(session):
    return session.run(None, {"x": np.ones((1, 4), np.float32)})[0].mean()
"""


def best_of_files(project):
    return {entry["label"]: entry for entry in listed(project) if entry.get("best_of_model")}


def shipped(project):
    [entry] = [entry for entry in listed(project) if entry.get("recommended")]
    return entry


@pytest.fixture
def files(project, script):
    """The faster a file, the more it scales its outputs down."""
    project.model(4.0)
    project.model(2.0, "others/near.onnx", scale=0.99, input_name="renamed")
    project.model(1.0, "others/far.onnx", scale=0.5)
    project.write("quality.py", SCORE.replace('"x"', "session.get_inputs()[0].name"))
    return project


def test_the_fastest_file_that_keeps_the_score_is_shipped(files):
    files.write("others/unfit.onnx", graphs.costing(0.1, shape="1, 7"))
    files.write("others/broken.onnx", graphs.parsed("g (float[1, 4] x) => (float[1, 4] y) { y = NoSuchOperator(x) }"))
    flags = ["--score=quality.py:gain", "--tolerance=score=2%", "--shape=x=1x4"]
    ran = files.ortperf("tune", "model.onnx", "others", *QUICK, *flags)
    assert ran.code == 0 and "Ship others/near.onnx, with cpu-t1: median 2.00 ms" in ran.text, ran.text
    assert "Against model.onnx at its best settings, in fresh processes: median -50.0%" in ran.text
    assert re.search(r"others/far.onnx +cpu-t1 +1.00 .* 0.50 +loses too much", ran.text)
    assert "The score falls from 1.0 to 0.5, by 50% (limit 2%)" in ran.text
    assert "others/unfit.onnx: Its inputs don't fit" in ran.text and "others/broken.onnx: onnxruntime" in ran.text

    assert listed(files)[0] == shipped(files)
    scores = {entry["model"]: entry["score"] for entry in best_of_files(files).values()}
    assert scores == pytest.approx({"model.onnx": 1, "others/near.onnx": 0.99, "others/far.onnx": 0.5})
    output = subprocess.check_output([sys.executable, "ortperf-result/best.py"], text=True, timeout=60)
    assert "y (1, 4)" in output
    again = files.ortperf(*shlex.split(shipped(files)["command"])[1:])
    assert (
        "others/near.onnx with cpu-t1 against onnxruntime's defaults, in fresh processes: median -50.0%" in again.text
    )

    files.write("pyproject.toml", to_paste(ran.text))
    assert files.pytest().case["model"] == "others/near.onnx"


@pytest.mark.parametrize(
    ("flags", "model"),
    [
        (["--tolerance=outputs=0.1%"], "model.onnx"),
        (["--tolerance=outputs=2%"], "others/near.onnx"),
        (["--tolerance=argmax=0%,cosine=0.1%"], "others/far.onnx"),
    ],
)
def test_without_a_score_the_outputs_are_judged(files, flags, model):
    ran = files.ortperf("tune", "model.onnx", "others/near.onnx", "others/far.onnx", *QUICK, *flags)
    assert shipped(files)["model"] == model and "on generated inputs alone" in ran.text


def test_settings_that_only_the_score_shows_to_be_wrong_are_not_shipped(project, script):
    """Flushing denormals changes nothing on the timed inputs."""
    script.factor = lambda load, call: 0.1 if load["spec"]["entries"] else 1
    project.model(scale=1e30)
    project.write("quality.py", SCORE.replace("np.ones((1, 4), np.float32)", "np.full((1, 4), 1e-40, np.float32)"))
    ran = project.ortperf("tune", "model.onnx", *QUICK, "--option=flush_denormals=true", "--score=quality.py:gain")
    assert shipped(project)["configuration"] == "cpu-t1" and "Disqualified. The score falls" in ran.text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 1 / 0", "quality.py:gain raised ZeroDivisionError at line 2"),
        ("return 0", "gave the reference 0"),
        ("return 'good'", "returned 'good', and must return one finite number"),
        ("return float('nan')", "must return one finite number"),
        ("import sys; sys.exit(3)", "raised SystemExit"),
        ("import os; return int.from_bytes(os.urandom(8)) ** 4", "Seed its random numbers"),
    ],
)
def test_a_score_that_is_of_no_use_is_refused(project, script, body, words):
    project.model()
    project.write("quality.py", f"def gain(session):\n    {body}")
    assert project.ortperf("tune", "model.onnx", "--score=quality.py:gain", "--tolerance=score=0%").refused(words)


def test_bad_arguments_are_refused(files):
    assert files.ortperf("tune", "model.onnx", "--score=quality.py").refused("like quality.py:accuracy")
    assert files.ortperf("tune", "model.onnx", "--score=qualty.py:gain").refused("Did you mean 'quality.py'?")
    assert files.ortperf("tune", "model.onnx", "--score=quality.py:gian").refused("no attribute 'gian'")
    assert files.ortperf("tune", "model.onnx", "--tolerance=score=1%").refused("Add --score")
    assert files.ortperf("tune", "model.onnx", "missing.onnx").refused("doesn't exist")
    files.write("model.onnx", graphs.parsed("g (float[1, 4] x) => (float[1, 4] y) { y = RandomUniformLike(x) }"))
    assert files.ortperf("tune", "model.onnx", "others").refused("outputs are random")


@pytest.mark.parametrize("body", ["z = Sub(x, x)\n y = Div(z, z)", "z = Sub(x, x)\n y = NonZero(z)"])
def test_outputs_that_hold_nothing_judge_no_file(files, body):
    element = "int64[2, N]" if "NonZero" in body else "float[1, 4]"
    files.write("model.onnx", graphs.parsed(f"g (float[1, 4] x) => ({element} y) {{ {body} }}"))
    assert files.ortperf("tune", "model.onnx", "others").refused("'y' is empty or not finite in every feed")


def test_measuring_again_times_each_value_and_leaves_a_searchs_results_alone(files):
    assert files.ortperf("tune", "model.onnx", *QUICK).code == 0
    again = ["tune", "model.onnx", *NARROW, "--measure-only", "--option=opt_level=all,basic"]
    assert files.ortperf(*again, "--result=ortperf-result").refused("would replace the search's results")
    assert "cpu-t1-opt_level:basic against" in files.ortperf(*again).text


# Variants


def with_one_fragile_layer():
    """One input of `fragile` is huge, and has no weight. Eight bits then have no room for the others."""
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((32, 32), np.float32) / 6 for name in "abcd"}
    for weight in weights.values():
        # Without VNNI, a processor adds two neighbouring products in 16 bits, which may overflow.
        weight[1::2] = 0
        weight *= 1.4
    weights["c"][0] = 0
    text = """g (float[2, 32] x) => (float[2, 32] y) {
        [first] h1 = MatMul(x, a)
        t1 = Tanh(h1)
        [second] h2 = MatMul(t1, b)
        t2 = Tanh(h2)
        spiked = Mul(t2, spike)
        [fragile] h3 = MatMul(spiked, c)
        t3 = Tanh(h3)
        [last] y = MatMul(t3, d)
    }"""
    return graphs.parsed(text, spike=np.float32([1e4] + [1] * 31), **weights)


@pytest.fixture
def quantisable(project, script):
    """Each layer in 8 bits makes a call faster, and more so if it is calibrated."""

    def factor(load, call):
        if "saving" not in load:
            operators = [node.op_type for node in onnx.load(load["model"]).graph.node]
            load["saving"] = 0.1 * operators.count("MatMulInteger") + 0.15 * operators.count("QuantizeLinear")
        return 1 - load["saving"]

    script.factor = factor
    project.write("models/model.onnx", with_one_fragile_layer())
    (project.root / "samples").mkdir()
    for index in range(8):
        np.save(project.root / f"samples/{index}.npy", np.random.default_rng(index).random((2, 32), np.float32))
    return project


VARIANTS = ["tune", "models/model.onnx", "--variants", *QUICK, "--tolerance=cosine=1%"]


def test_the_layer_that_loses_most_is_kept_in_float_and_the_winner_can_be_made_again(quantisable, script):
    project = quantisable
    model = project.root / "models/model.onnx"
    before = model.read_bytes(), model.parent.stat().st_mtime_ns
    ran = project.ortperf(*VARIANTS, "--inputs=samples")
    assert (model.read_bytes(), model.parent.stat().st_mtime_ns) == before

    winner = shipped(project)
    assert winner["model"] == "ortperf-result/variants/model.static-int8-mixed.onnx", ran.text
    assert winner["layers_in_float"] == ["fragile"] and 0 < winner["differences"]["cosine"] < 0.01
    assert best_of_files(project)["model.static-int8.onnx"]["median"] < winner["median"]
    assert {"model.dynamic-int8.onnx", "model.int4.onnx"} < best_of_files(project).keys()
    assert "model.fused.onnx: Not made: the tool found no transformer" in ran.text
    assert "model.fp16.onnx: Not made: only a GPU gains" in ran.text
    assert "4 are kept to make variants, and 4 others judge" in ran.text and "on 4 real feeds" in ran.text

    with np.load("ortperf-result/variants/calibration.npz") as saved:
        calibration = {array.tobytes() for array in saved.values()}
    halves = [load["inputs"] for load in script.loads if len(load["inputs"]) == 4]
    judged = {feed["x"].tobytes() for feeds in halves for feed in feeds}
    assert len(calibration) == len(judged) == 4 and not calibration & judged

    command = [sys.executable, "ortperf-result/variants/make_best.py", model, project.outside / "again.onnx"]
    subprocess.run(command, check=True, timeout=120)
    assert onnx.load(project.outside / "again.onnx").graph == onnx.load(winner["model"]).graph


def test_two_feeds_are_enough_for_variants(quantisable):
    ran = quantisable.ortperf(*VARIANTS, "--inputs=samples/0.npy", "--inputs=samples/1.npy", "--max-time=0.1")
    assert ran.code == 0 and "model.static-int8.onnx" in best_of_files(quantisable), ran.text


def test_nothing_is_calibrated_on_generated_inputs_and_no_file_of_the_users_is_replaced(quantisable):
    project = quantisable
    ran = project.ortperf(*VARIANTS)
    assert "model.static-int8.onnx: Not made: it needs real inputs" in ran.text and "generated inputs alone" in ran.text
    winner = Path(shipped(project)["model"])
    assert winner.name == "model.dynamic-int8-mixed.onnx"

    project.write("pyproject.toml", to_paste(ran.text))
    assert project.ortperf(*VARIANTS).refused("which is raced or gated")
    project.write("pyproject.toml", "")
    assert project.ortperf("tune", "models/model.onnx", *QUICK).code == 0
    for path in (winner, winner.with_name("make_best.py"), winner.with_name("SHA256SUMS")):
        made = path.read_bytes()
        path.write_bytes(b"the user's own")
        assert project.ortperf(*VARIANTS).refused("not from an earlier search")
        path.write_bytes(made)


@pytest.mark.extended
def test_variants_of_a_real_transformer_from_the_hub(project):
    model = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    ran = project.ortperf("tune", model, "--variants", *QUICK, "--dim=sequence_length=8", "--tolerance=cosine=50%")
    assert ran.code == 0, ran.text
    files = best_of_files(project)
    assert files["model.fused.onnx"]["differences"]["outputs"] < 1e-3
    assert files["model.fused-dynamic-int8.onnx"]["size_bytes"] < files["model.fused.onnx"]["size_bytes"] / 3
