"""Models that people ship, with no flag but the model."""

import functools
import json
import re
import shutil
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from pytest_ortperf.config.model_refs import parse_hub
from pytest_ortperf.environments.virtualenvs import Environments
from pytest_ortperf.targets.model import archive
from tests import ROOT

pytestmark = pytest.mark.extended
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/"
PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
QUICK = ("--ort-threads=1", "--ort-max-time=0.01")


def loads(path):
    try:
        return bool(ort.InferenceSession(path, providers=["CPUExecutionProvider"]))
    except Exception:  # training operators, or a locale that this machine lacks
        return False


def test_every_model_of_the_onnx_and_onnxruntime_wheels(project):
    data = Path(onnx.__file__).parent / "backend/test/data"
    iris = Path(ort.__file__).parent / "datasets/logreg_iris.onnx"
    ran = project.pytest(f"--ort-model={data}/light", f"--ort-model={data}/simple", f"--ort-model={iris}", *QUICK)
    failed = [case["model"] for case in ran.cases.values() if case["failed"]]
    assert len(ran.cases) - len(failed) >= 27
    assert not [name for name in failed if loads(data / "simple" / name)]


def test_hub_models_by_address(project):
    ran = project.pytest(f"--ort-model={MINILM}model_quantized.onnx@main", f"--ort-model={PIPER}", *QUICK)
    assert (ran.code, list(ran.cases)) == (0, [f"{MINILM}model_quantized.onnx[cpu-t1]", f"{PIPER}[cpu-t1]"])
    assert "chose batch_size=1, sequence_length=128" in ran.text and "not finite" not in ran.text
    assert len(ran.cases[f"{PIPER}[cpu-t1]"]["record"]["recipe"]["model"]["hub"]["revision"]) == 40
    assert project.pytest(f"--ort-model={MINILM}missing.onnx", "--ort-offline").refused("isn't in the hub's cache")


@pytest.fixture
def int8_and_float(project):
    """MiniLM's two files. On some older processors they are equally fast, and leave the gate nothing to find."""
    environments = Environments(project.root, False, print)
    names = ("model_quantized.onnx", "model.onnx")
    paths = [archive.download(parse_hub(MINILM + name), environments, False)[0] for name in names]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    least_s = []
    for path in paths:
        session = ort.InferenceSession(path, options)
        feed = {item.name: np.ones((1, 128), np.int64) for item in session.get_inputs()}
        call = functools.partial(session.run, None, feed)
        least_s.append(min(timeit.repeat(call, timer=time.process_time, number=1, repeat=10)))
    if least_s[1] < 1.4 * least_s[0]:
        pytest.skip("this processor gains too little from int8")
    return paths


def test_minilm_from_int8_to_float_in_a_fresh_clone_and_back(project, int8_and_float):
    int8, full = int8_and_float
    project.write("model.onnx", int8.read_bytes())
    project.gate()
    project.commit()
    project.write("model.onnx", full.read_bytes())
    project.commit()
    project.clone()
    ran = project.gate()
    assert ran.outcome == (1, "regressed", "replay") and "from int8 to float32" in ran.case["message"].splitlines()[0]
    assert project.ortperf("baselines", "accept", project.outside / "report.json").code == 0
    project.write("model.onnx", int8.read_bytes())
    assert project.gate().outcome == (0, "improved", "replay")


def test_the_first_command_of_the_readme_compares_and_explains(project, int8_and_float):
    readme = (ROOT / "README.md").read_text()
    arguments = re.search(r"&& pytest (--ort-model.*)", readme)[1].split()
    ran = project.pytest(*arguments, separately=True)
    assert ran.code == 0 and {case["method"] for case in ran.cases.values()} == {"replay"}
    assert "MatMul" in ran.text and " ms -> " in ran.text and not re.search("hf:/[^/]|didn't run", ran.text)


def test_the_examples_pass_against_their_baselines(project):
    """Stored times are left out: on a kind of machine that has some, they would make this a timed test."""
    command = [sys.executable, "-m", "pytest", "examples", "--ort-method=replay", "--ort-tolerance=50%"]
    command.append("--ignore=examples/async_service")  # which has no baseline, and a test of its own
    project.setenv(CI="true")
    report = project.outside / "examples.json"
    subprocess.run([*command, f"--ort-json={report}"], cwd=ROOT, check=True, timeout=600)
    assert {case["method"] for case in json.loads(report.read_text())["cases"] if case["latency_ms"]} == {"replay"}


def test_the_example_service_breaks_and_mends_as_its_readme_says(project):
    shutil.copytree(ROOT / "examples", project.root / "examples")
    project.commit()
    source = (project.root / "examples/service/service.py").read_text()
    command = ["examples/service", "--ort-code", "--ort-against=git:HEAD", "--ort-tolerance=100%"]
    for old, new in (("PAD_TO = 8", "PAD_TO = 512"), ("@functools.cache", "")):
        project.write("examples/service/service.py", source.replace(old, new))
        assert project.pytest(*command, separately=True).outcome == (1, "regressed", "replay")
    project.git("restore", "examples/service")
    assert project.pytest(*command, separately=True).code == 0
