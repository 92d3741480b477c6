"""NVIDIA's driver, NVML and GPUtil, and WebGPU. These need an NVIDIA GPU, and not onnxruntime-gpu."""

import contextlib
import os
import subprocess
import sys

import pytest

from pytest_ortperf.config import providers
from pytest_ortperf.environments import gpus
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system import host
from tests import graphs

pytestmark = pytest.mark.skipif(not host.has_device_file("nvidia"), reason="needs an NVIDIA GPU")
HOLDING_A_CONTEXT = (
    "from pytest_ortperf.worker import cuda_driver; cuda_driver.start_context(0); print(flush=True); input()"
)


@pytest.fixture
def machine(project):
    with contextlib.closing(Machine(project.root, offline=True)) as machine:
        yield machine


def test_the_driver_nvml_and_gputil_name_the_same_gpu(machine, monkeypatch):
    gpu = machine.gpus.visible(os.environ)[0]
    for listed in (gpus._nvml_list(), gpus._gputil_list()):
        assert (listed[gpu.index].uuid, listed[gpu.index].name) == (gpu.uuid, gpu.name)
    assert machine.gpus.visible({"CUDA_VISIBLE_DEVICES": "-1"}) == []
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setitem(sys.modules, "GPUtil", None)
    alone = gpus.Gpus(ask_cuda=machine._ask_cuda).visible(os.environ)[0]
    assert (alone.name, alone.uuid) == (gpu.name, gpu.uuid)


def test_a_context_shows_in_the_readings(machine):
    gpu = machine.gpus.visible(os.environ)[0]
    before = machine.gpus.read(gpu)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDING_A_CONTEXT], **pipes) as process:
        process.stdout.readline()
        during, by_gputil = machine.gpus.read(gpu), gpus._gputil_read(gpu)
        process.kill()
    assert during.computing == before.computing + 1 and during.used_bytes > before.used_bytes + 50e6
    assert by_gputil.used_bytes > 50e6


def test_webgpu_times_the_work_and_not_its_submission(project, machine):
    status = machine.availability.status(machine.builds.get(), providers.lookup("webgpu"), {}, {})
    if status.state == "absent":
        pytest.skip(status.reason)
    flags = "--ort-eps=webgpu", "--ort-option=io_binding=true", "--ort-max-time=5"
    project.write("old.onnx", graphs.layers(8, width=512, rows=4096))
    project.write("model.onnx", graphs.layers(8, width=512, rows=4096, widened=3))
    ran = project.gate("--ort-against=old.onnx", *flags)
    assert ran.outcome == (1, "regressed", "replay") and ran.case["metrics"]["device_memory_bytes"] > 0
