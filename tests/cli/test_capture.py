"""`ortperf capture`, and the settings for one model that it writes."""

import sys

import numpy as np
import pytest

from tests import graphs

TEXT = graphs.parsed("g (string[N] file) => (string[N] y) { y = Identity(file) }")
APP = """
import os, sys
import numpy as np, onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
options.add_session_config_entry("session.disable_prepacking", "1")
session = onnxruntime.InferenceSession("model.onnx", options)
for rows in [*range(1, 100), *[7] * 900]:
    session.run(None, {"x": np.random.random((rows, 4)).astype(np.float32)})
onnxruntime.InferenceSession(open("text.onnx", "rb").read()).run(None, {"file": np.array(["ä", "b"], object)})
onnxruntime.InferenceSession("unused.onnx")
os._exit(3)
"""


def test_what_is_captured_can_be_gated(project, script):
    project.model()
    project.model(name="unused.onnx")
    project.write("text.onnx", TEXT)
    project.write("app.py", APP)
    ran = project.ortperf("capture", "--", sys.executable, "app.py")
    assert ran.code == 0, ran.text
    for said in ("model.onnx: 999 runs in 99 shapes", "loaded and never run", "private data", "exited with"):
        assert said in ran.text
    rows = [len(np.load(path)["x"]) for path in sorted(project.root.glob("ortperf-inputs/model/*.npz"))]
    assert 3 <= len(rows) <= 8 and rows.count(7) > 1 and rows[-1] == 99

    project.write("pyproject.toml", (project.root / "ortperf-inputs/settings.toml").read_text())
    ran = project.pytest()
    assert list(ran.cases) == ["model.onnx[cpu-t1]", "ortperf-inputs/in-memory/model.onnx[cpu-tdefault]"], ran.text
    assert project.record()["recipe"]["options"] == {"opt_level": "basic", "session.disable_prepacking": "1"}
    assert {len(feed["x"]) for feed in script.loads[0]["inputs"]} == set(rows)
    assert script.loads[-1]["inputs"][0]["file"].tolist() == ["ä", "b"]


def capture_of(project, model, *flags):
    project.model(name=model)
    run = f"import numpy, onnxruntime as o; o.InferenceSession({model!r}).run(None, dict(x=numpy.ones((2, 4), 'f')))"
    return project.ortperf("capture", *flags, "--", sys.executable, "-c", run)


def test_a_second_capture_keeps_the_first(project, script):
    assert capture_of(project, "det/model.onnx").code == 0
    first = {path: content for path, content in project.snapshot().items() if path.suffix == ".npz"}
    assert first and capture_of(project, "rec/model.onnx").code == 0
    assert first.items() < project.snapshot().items()
    project.write("pyproject.toml", (project.root / "ortperf-inputs/settings.toml").read_text())
    assert project.ids() == ["det/model.onnx[cpu-tdefault]", "rec/model.onnx[cpu-tdefault]"]


def test_a_capture_replaces_only_what_a_capture_wrote(project):
    for name in ("settings.toml", "model/0.npz", "model/notes.txt"):
        project.write(f"conf/{name}", "the user's")
    theirs = project.snapshot()
    assert capture_of(project, "model.onnx", "--into=conf").code == 0
    once = project.snapshot()
    assert theirs.items() < once.items()
    assert capture_of(project, "model.onnx", "--into=conf").code == 0
    assert theirs.items() < project.snapshot().items() and project.snapshot().keys() == once.keys()


def test_a_program_that_shows_nothing_is_told_from_one_that_cant_be_seen(project):
    assert "built no InferenceSession" in project.ortperf("capture", "--", sys.executable, "-c", "").text
    assert "could be watched" in project.ortperf("capture", "--", sys.executable, "-I", "-c", "").text
    assert project.ortperf("capture", "--", "no-such-program").refused("Can't run no-such-program")
    assert project.ortperf("capture").refused("Name the program")
    assert not (project.root / "ortperf-inputs").exists()


@pytest.fixture
def two_models(project, script):
    project.model(name="a.onnx", input_name="p")
    project.model(name="b.onnx", input_name="q")
    np.savez(project.root / "p.npz", p=graphs.ones(3, 4))
    np.savez(project.root / "q.npz", q=graphs.ones(5, 4))
    return project


def fed(script):
    return {(name, value.shape) for load in script.loads for name, value in load["inputs"][0].items()}


def test_each_of_several_inputs_goes_to_the_model_that_it_fits(two_models, script):
    flags = ["--ort-model=a.onnx", "--ort-model=b.onnx", "--ort-threads=1", "--ort-inputs=p.npz"]
    assert two_models.pytest(*flags, "--ort-inputs=q.npz").code == 0
    assert fed(script) == {("p", (3, 4)), ("q", (5, 4))}
    np.savez(two_models.root / "r.npz", r=graphs.ones(1, 4))
    ran = two_models.pytest(*flags, "--ort-inputs=q.npz", "--ort-inputs=r.npz")
    assert ran.code == 1 and "has no input 'r'" in ran.text


def test_a_models_own_settings_beat_the_files_and_yield_to_flags(two_models, script):
    own = 'models = [{ path = "a.onnx", inputs = "p.npz" }, { path = "b*", dim = { batch = 9 }, tolerance = "30%" }]'
    two_models.settings(f'threads = 1\ntolerance = "10%"\n{own}')

    def limits(*flags):
        return [case["checks"][0]["limit"] for case in two_models.pytest(*flags).cases.values()]

    assert limits() == [0.1, 0.3]
    assert fed(script) == {("p", (3, 4)), ("q", (9, 4))}
    assert limits("--ort-tolerance=40%") == [0.4, 0.4]
    assert limits("--ort-model=b.onnx") == [0.3]


@pytest.mark.parametrize(
    ("entry", "message"),
    [('path = "a.onnx"\ninput = "p.npz"', "Did you mean 'inputs'"), ('inputs = "p.npz"', "path needs text")],
)
def test_a_wrong_entry_is_refused(two_models, entry, message):
    two_models.write("pyproject.toml", f"[[tool.ortperf.models]]\n{entry}")
    assert two_models.pytest().refused(message)


def test_a_dimension_that_its_own_model_lacks_fails(two_models):
    two_models.settings('threads = 1\nmodels = [{ path = "a.onnx", dim = { bach = 2 } }]')
    ran = two_models.pytest()
    assert ran.code != 0 and "bach" in ran.text
