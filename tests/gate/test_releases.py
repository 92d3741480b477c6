"""Each release's own code, taken from git, records baselines and a report. Today's code must go on from them."""

import json
import os
import subprocess
import sys

import pytest

from tests import ROOT, decoders, graphs

pytestmark = pytest.mark.extended
RELEASES = {"format 1": "049126a", "format 2": "a343554", "format 3": "b080b45"}
TESTS = """
pytestmark = [pytest.mark.ort_model("model.onnx"), pytest.mark.ort_threads(1)]

@pytest.mark.ort_env(OMP_WAIT_POLICY="ACTIVE", KMP_AFFINITY="granularity=fine", API_TOKEN="hunter2", GONE=None)
@pytest.mark.ort_options({"session.disable_prepacking": 1, "session.load_config_from_model": 0}, opt_level="basic")
def test_settings(ortperf): ortperf()

@pytest.mark.ort_model("free.onnx")
@pytest.mark.ort_dims(batch=8)
def test_dimension(ortperf): ortperf()

@pytest.mark.ort_model("free.onnx")
def test_feeds(ortperf): ortperf(inputs=[{"x": np.ones((rows, 4))} for rows in (2, 5)])

@pytest.mark.ort_model("stream.onnx", "choice.onnx", "branches.onnx", "decoder.onnx", "merged.onnx")
def test_as_really_used(ortperf): ortperf()
"""


@pytest.fixture(params=RELEASES.values(), ids=RELEASES)
def recorded(request, project):
    source = project.outside / "release"
    source.mkdir()
    archive = subprocess.check_output(["git", "archive", request.param, "pytest_ortperf"], cwd=ROOT, timeout=60)
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True, timeout=60)
    project.write("model.onnx", graphs.layers(2))
    project.model(name="free.onnx")
    models = {"stream": graphs.stream(), "choice": graphs.choosing("Neg"), "branches": graphs.branching()}
    for name, model in (models | {"decoder": decoders.plain(), "merged": decoders.merged()}).items():
        project.write(f"{name}.onnx", model)
    project.settings('models = ["model.onnx"]\nthreads = 1\nstored-tolerance = "900%"')
    project.tests(TESTS)
    command = [sys.executable, "-m", "pytest", "--ort-json=released.json"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, check=True, timeout=300)
    project.commit()
    return project


def test_an_unchanged_gate_passes_and_a_slowdown_fails(recorded):
    released = json.loads((recorded.root / "released.json").read_text())["cases"]
    recorded.setenv(CI="true")
    ran = recorded.pytest()
    assert ran.code == 0, ran.text
    method = "stored" if released[0]["record"]["workload"].get("feeds") else "none"
    assert [(case["id"], case["method"], case["changes"]) for case in ran.cases.values()] == [
        (case["id"], method, []) for case in released
    ]
    assert recorded.ortperf("report", "released.json", "--html=r.html").code == 0
    recorded.write("model.onnx", graphs.layers(24))
    assert recorded.gate("-k", "not test_").outcome == (1, "regressed", "replay")
