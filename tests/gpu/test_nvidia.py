"""CUDA and TensorRT. Install `.[tensorrt,test]` on a machine with an NVIDIA GPU, and run `pytest tests/gpu`."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pytest_ortperf.config.providers import CUDA, TENSORRT
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system import host
from tests import graphs

pytestmark = pytest.mark.skipif(not host.has_device_file("nvidia"), reason="needs an NVIDIA GPU")


@pytest.fixture
def gate(project):
    def run(provider, *flags):
        with contextlib.closing(Machine(Path.cwd(), offline=True)) as machine:
            status = machine.availability.status(machine.builds.get(), provider, {}, {})
        if status.state == "absent":
            pytest.skip(status.reason)
        return project.pytest("--ort-model=model.onnx", f"--ort-eps={provider.name}", *flags)

    project.write("model.onnx", graphs.layers(4, width=1024, rows=1024))
    return run


@pytest.mark.parametrize("provider", [CUDA, TENSORRT], ids=lambda provider: provider.name)
def test_a_regression_fails(project, gate, provider):
    ran = gate(provider, "--ort-option=io_binding=true", "--ort-budget=outputs=5%")
    assert ran.outcome == (0, "new", "none")
    entry = project.record()["machines"][0]
    assert entry["class"]["gpu"] and entry["context"]["driver"] and list(entry["placement"]) == [provider.full_name]
    assert entry["metrics"]["device_memory_bytes"] > 0 and "gpu_percent" in entry["metrics"]
    project.write("model.onnx", graphs.layers(40, width=1024, rows=1024))
    ran = gate(provider, "--ort-option=io_binding=true")
    assert ran.outcome == (1, "regressed", "replay")
    assert ("built again" in ran.text) == (provider == TENSORRT)


def test_cuda_graphs_give_the_cpus_outputs(gate):
    assert gate(CUDA, "--ort-option=cuda.enable_cuda_graph=1", "--ort-budget=outputs=5%").outcome == (0, "new", "none")


def test_a_hidden_gpu_skips(project, gate):
    gate(CUDA)
    project.settings('eps = ["cuda"]\nenv.CUDA_VISIBLE_DEVICES = "-1"')
    assert project.pytest("--ort-model=model.onnx").outcome == (0, "skipped", "none")


@pytest.mark.parametrize(
    "axis", ["--ort-env=ORT_TENSORRT_FP16_ENABLE=0,1", "--ort-option=tensorrt.trt_fp16_enable=0,1"]
)
def test_each_precision_has_its_own_cached_engine(project, gate, axis):
    ran = gate(TENSORRT, axis)
    assert ran.code == 0
    assert len({path.parent for path in project.cache.glob("tensorrt/engine-*/*.engine")}) == 2
    assert len(list(project.cache.glob("tensorrt/timing-*/*"))) == 1
    assert all(case["metrics"]["build_ms"] > case["latency_ms"]["median"] for case in ran.cases.values())


def test_the_tuners_code_runs_on_the_gpu(project, gate):
    gate(CUDA)
    assert project.ortperf("tune", "model.onnx", "--eps=cuda", "--max-time=60", "-s", "1").code == 0
    assert CUDA.full_name in subprocess.check_output([sys.executable, "ortperf-result/best.py"], text=True, timeout=300)


def test_cuda_graphs_give_each_feed_its_own_outputs(project, gate):
    for index in range(2):
        np.savez(project.root / f"feed{index}.npz", x=np.full((1024, 1024), index - 0.5, np.float32))
    feeds = "--ort-inputs=feed0.npz", "--ort-inputs=feed1.npz"
    ran = gate(CUDA, "--ort-option=cuda.enable_cuda_graph=1", "--ort-budget=outputs=5%", *feeds)
    assert ran.outcome == (0, "new", "none")


def test_a_cuda_profile_blames_the_operator_that_does_the_work(project, gate):
    gate(CUDA)
    project.write("model.onnx", graphs.layers(4, width=1024, rows=1024, widened=1))
    assert gate(CUDA).case["explanation"]["operators"][0]["op"] == "MatMul"
