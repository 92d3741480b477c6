"""`memory` on a GPU is the device's, or it isn't checked. NVML is a stand-in, which counts our real workers."""

import json
import sys
from types import SimpleNamespace

import pytest

from pytest_ortperf.environments.gpus import GpuReading
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.system import host
from tests import accelerators, code_projects

accelerator, placed, driver = accelerators.accelerator, accelerators.placed, accelerators.driver
TRT = "--ort-eps=trt", "--ort-max-time=0.01"
GB = 10**9
UUID = "abababab-abab-abab-abab-abababababab"


@pytest.fixture
def nvml(driver, monkeypatch):
    """Each side that is alive holds 3 GB. As in a container, no process is listed."""
    sides = []
    start = Side.__init__
    monkeypatch.setattr(Side, "__init__", lambda side, *given: (start(side, *given), sides.append(side))[0])
    nvml = SimpleNamespace(
        total=80 * GB,
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.1",
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda index: "whole",
        nvmlDeviceGetHandleByUUID={f"MIG-{UUID}": "slice"}.__getitem__,
        nvmlDeviceGetUUID=lambda handle: f"GPU-{UUID}",
        nvmlDeviceGetName=lambda handle: "Stand-in A",
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(
            used=GB + 3 * GB * sum(not side.worker.closed for side in sides), total=nvml.total
        ),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    return nvml


@pytest.mark.parametrize("name", ["Stand-in A", "Stand-in A MIG 1g.10gb"])
def test_a_budget_holds_the_devices_memory_in_a_replay(project, placed, nvml, name):
    project.setenv(STAND_IN_GPU=name)
    project.model(note="old", name="old.onnx")
    ran = project.gate(*TRT, "--ort-against=old.onnx", "--ort-budget=memory=1GB")
    assert ran.outcome == (1, "over_budget", "replay") and "3 GB" in ran.case["message"].replace("3.00", "3")
    doctor = project.ortperf("doctor", "--quick").text
    assert f"{name} (driver 580.1)" in doctor and "hidden" not in doctor


def test_without_a_reading_the_hosts_memory_takes_no_place_of_it(project, placed, driver):
    project.model(note="old", name="old.onnx")
    for flag, verdict in (("--ort-budget=memory=1GB", "error"), ("--ort-tolerance=memory=20%", "incomparable")):
        ran = project.gate(*TRT, "--ort-against=old.onnx", flag)
        assert ran.outcome == (1, verdict, "replay") and "nvidia-ml-py" in ran.case["message"]


def test_the_tuner_gives_the_devices_memory(project, placed, nvml):
    project.model()
    flags = "--eps=trt", "--threads=1", "--option=opt_level=all", "--option=io_binding=false", "-s", "2"
    ran = project.ortperf("tune", "model.onnx", *flags)
    assert ran.code == 0, ran.text
    entries = json.loads((project.root / "ortperf-result/latencies.json").read_text())
    on_the_gpu = [entry for entry in entries if "trt" in entry["name"] or "tensorrt" in entry["name"]]
    assert {entry["memory_bytes"] for entry in on_the_gpu if "memory_bytes" in entry} == {3 * GB}


def test_two_sides_that_fill_the_gpu_run_one_after_the_other(project, placed, nvml, monkeypatch):
    monkeypatch.setattr(host, "gpus_spill", lambda: True)
    project.model(note="old", name="old.onnx")
    assert "one after the other" not in project.gate(*TRT, "--ort-against=old.onnx").text
    nvml.total = 7 * GB
    assert "one after the other" in project.gate(*TRT, "--ort-against=old.onnx").text


TORCH = """
import os, types

class cuda:
    is_initialized = lambda: True
    current_device = device_count = lambda: 0
    memory_stats = lambda number: {}
    current_stream = lambda number: types.SimpleNamespace(query=lambda: False)
    synchronize = lambda number: None

def kernel():
    with open(os.environ["SEEN"], "a") as file:
        print(os.environ.get("CUDA_LAUNCH_BLOCKING"), file=file)
"""


@pytest.mark.extended
def test_code_that_picks_its_own_gpu_has_its_memory_read_and_its_kernels_waited_for(project, nvml):
    seen = project.outside / "seen"
    project.setenv(SEEN=seen)
    using_torch = "import torch\ntorch.kernel()"
    code_projects.start(project, code=code_projects.sleeping(1, using_torch)).write("torch.py", TORCH)
    project.commit()
    ran = project.pytest(code_projects.QUICKLY, "--ort-budget=memory=1GB")
    assert ran.case["verdict"] == "over_budget" and ran.case["metrics"]["device_memory_bytes"] == 3 * GB
    assert set(seen.read_text().split()) == {"None"}

    project.write("app.py", code_projects.sleeping(code_projects.SLOW, using_torch))
    assert code_projects.against_head(project).outcome == code_projects.REGRESSED
    assert set(seen.read_text().split()) == {"None", "1"}


@pytest.mark.extended
def test_a_call_that_shows_no_sign_of_its_gpu_does_not_pass_on_the_hosts_memory(project, nvml):
    code_projects.start(project, code=code_projects.sleeping(1, "import torch"))
    project.write("torch.py", TORCH.replace("query=lambda: False", "query=lambda: True"))
    project.commit()
    assert project.pytest(code_projects.QUICKLY, "--ort-budget=memory=1GB").case["verdict"] == "error"


@pytest.mark.parametrize(
    ("idle", "busy", "held"),
    [
        (None, GpuReading(process_bytes={7: 5, 8: 2, 9: 100}), 7),
        (None, GpuReading(used_bytes=50, process_bytes={9: 50}), None),
        (GpuReading(process_bytes={90: 100}), GpuReading(process_bytes={90: 10, 91: 30}), 30),
        (GpuReading(used_bytes=10), GpuReading(used_bytes=40, process_bytes={7: None}), 30),
        (GpuReading(used_bytes=10, computing=1), GpuReading(used_bytes=40), None),
        (GpuReading(used_bytes=40), GpuReading(used_bytes=10), None),
    ],
    ids=["with a child", "no idle reading", "other ids", "no sizes", "beside another", "another has freed"],
)
def test_what_a_side_holds(idle, busy, held):
    assert busy.bytes_held_by([7, 8], idle) == held
