"""CUDA and TensorRT. Install `.[tensorrt,test]` on a machine with an NVIDIA GPU, and run `pytest tests/gpu`."""

import contextlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pytest_ortperf.config.providers import CUDA, TENSORRT
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system import host
from tests import code_projects, graphs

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
    assert project.ortperf("tune", "model.onnx", "--eps=cuda", "--max-time=10", "-s", "1").code == 0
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


def test_the_doctor_shows_the_gpu(project, gate):
    gate(CUDA)
    ran = project.ortperf("doctor", "--quick")
    assert "cuda: works" in ran.text and "hidden" not in ran.text


def test_tensorrt_works_or_names_what_it_lacks(project, gate):
    gate(CUDA)
    ran = project.gate("--ort-eps=tensorrt")
    assert ran.outcome == (0, "new", "none") or "pytest-ortperf[tensorrt]" in ran.case["message"]


def test_a_node_that_falls_to_the_cpu_fails(project, gate):
    project.write("model.onnx", graphs.convolving())
    gate(CUDA)
    project.write("model.onnx", graphs.convolving("q = Asinh(p)"))  # which CUDA has no kernel for
    ran = gate(CUDA, "--ort-tolerance=100000%")
    assert ran.outcome == (1, "regressed", "replay") and "1 Asinh" in ran.case["message"]


def test_a_budget_on_memory_is_the_gpus_in_a_replay(project, gate):
    project.write("old.onnx", graphs.layers(4, width=1024, rows=1024, seed=1))
    ran = gate(CUDA, "--ort-against=old.onnx", "--ort-budget=memory=100MB")  # CUDA's context alone takes more
    assert ran.case["verdict"] == "over_budget" and ran.case["metrics"]["device_memory_bytes"] > 100e6


def test_bound_callers_and_a_bfloat16_output(project, gate):
    project.write("model.onnx", graphs.parsed("g (float[64] x) => (bfloat16[64] y) { y = Cast <to = 16> (x) }"))
    ran = gate(CUDA, "--ort-option=io_binding=true", "--ort-callers=4", "--ort-budget=outputs=1%")
    assert ran.outcome == (0, "new", "none"), ran.text


SERVING = """
    import numpy as np, onnxruntime
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
    feed = {{"x": np.ones((1024, 1024), np.float32)}}

    def work():
        for _ in range({times}):
            session.run(None, feed)
        return 42
    """


@pytest.mark.parametrize("flags", [(), ("--ort-option=rate=30%",)], ids=["single calls", "under a rate"])
def test_slower_code_fails(project, gate, flags):
    gate(CUDA)
    code_projects.start_on_the_real_clock(project, code=SERVING.format(times=1)).commit()
    project.write("app.py", SERVING.format(times=10))
    ran = code_projects.against_head(project, *flags)
    assert ran.outcome == code_projects.REGRESSED and "app.py" in ran.case["message"], ran.text


MULTIPLYING = """
    import torch
    matrix = torch.ones(4096, 4096, device="cuda")

    def kernel():
        return [matrix @ matrix for _ in range({times})][-1]

    def to_the_host(product):
        return product[0, 0].item()

    def work():
        return 42 if to_the_host(kernel()) else 0
    """


def test_a_slower_kernel_of_torch_is_blamed_and_not_the_copy_after_it(project):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    code_projects.start_on_the_real_clock(project, code=MULTIPLYING.format(times=1)).commit()
    project.write("app.py", MULTIPLYING.format(times=10))
    ran = code_projects.against_head(project)
    assert ran.outcome == code_projects.REGRESSED and "to_the_host" not in code_projects.line_of_the_profile(ran)
    assert ran.case["metrics"]["device_memory_bytes"] > 4 * 4096**2
