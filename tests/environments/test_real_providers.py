"""OpenVINO, WebGPU on a software adapter, and the GPU wheel, each from its real wheel."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_ortperf.system import host
from tests import code_projects as code
from tests import graphs

pytestmark = pytest.mark.extended
SWIFTSHADER = "/usr/lib/chromium/vk_swiftshader_icd.json"
RUNTIMES = """
[tool.ortperf.runtimes]
intel = { install = ["onnxruntime-openvino"], eps = ["openvino"] }
web = { install = ["onnxruntime", "onnxruntime-ep-webgpu"], eps = ["webgpu"] }
nvidia = { install = ["onnxruntime-gpu"], eps = ["cuda", "tensorrt"] }
"""
IN_DOUBLE = "d = Cast <to = 11> (p)\n s = Sigmoid(d)\n q = Cast <to = 1> (s)"
no_gpu = pytest.mark.skipif(host.has_device_file("nvidia"), reason="is about machines without an NVIDIA GPU")


@pytest.fixture
def fleet(project):
    assert Path(SWIFTSHADER).exists(), "install Debian's chromium and libvulkan1"
    project.setenv(VK_ICD_FILENAMES=SWIFTSHADER, ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1)
    project.write("pyproject.toml", RUNTIMES)
    project.write("model.onnx", graphs.convolving())
    return project


@no_gpu
def test_one_matrix_holds_every_wheel(fleet):
    flags = ["--ort-option=io_binding=false,true", "--ort-tolerance=outputs=1%", "--ort-max-time=0.1"]
    ran = fleet.gate(*flags)
    verdicts = {(case["provider"].removesuffix("ExecutionProvider"), case["verdict"]) for case in ran.cases.values()}
    assert verdicts == {
        ("CPU", "new"),
        ("OpenVINO", "new"),
        ("WebGpu", "new"),
        ("CUDA", "skipped"),
        ("Tensorrt", "skipped"),
    }
    assert "CUDAExecutionProvider is installed, but this machine has no NVIDIA GPU" in ran.text
    placement = fleet.records()["model.onnx[webgpu-t1-io_binding:true]"]["machines"][0]["placement"]
    assert placement["WebGpuExecutionProvider"]["MaxPool"] == 1 and "CPUExecutionProvider" not in placement
    assert list(fleet.records()["model.onnx[openvino-t1-io_binding:true]"]["machines"][0]["placement"].values()) == [
        {"Compiled": 1}
    ]
    assert fleet.gate("--ort-eps=cuda").outcome == (1, "error", "none")
    doctor = fleet.ortperf("doctor", "--quick").text
    assert "openvino: works" in doctor and "webgpu: works" in doctor and "tensorrt: absent" in doctor


def test_nodes_that_move_to_the_cpu_fail_whatever_the_clock_says(fleet):
    flags = ["--ort-eps=webgpu", "--ort-tolerance=10000%", "--ort-max-time=0.1"]
    fleet.gate(*flags)
    fleet.write("model.onnx", graphs.convolving(IN_DOUBLE))
    ran = fleet.gate(*flags)
    assert ran.outcome == (1, "regressed", "replay")
    assert "Nodes moved from the accelerator to the CPU" in ran.case["message"] and "1 Sigmoid" in ran.case["message"]
    assert fleet.gate(*flags, "--ort-placement=off").code == 0
    fleet.write("model.onnx", graphs.parsed("g (double[4] x) => (double[4] y) { y = Sigmoid(x) }"))
    assert "took none of the model's nodes" in fleet.gate(*flags).case["message"]


def test_a_regression_on_openvino_is_replayed(fleet):
    fleet.write("old.onnx", graphs.layers(2))
    fleet.write("model.onnx", graphs.layers(40))
    assert fleet.gate("--ort-eps=openvino", "--ort-against=old.onnx").outcome == (1, "regressed", "replay")


CHOOSING = """
    import numpy as np, onnxruntime
    def work(built=[]):
        built[:] = built or [onnxruntime.InferenceSession("model.onnx", providers={providers})]
        (given,) = built[0].get_inputs()
        built[0].run(None, {{"x": np.ones(given.shape, np.float64 if "double" in given.type else np.float32)}})
        return 42
    """


def test_code_that_loses_its_accelerator_regresses(fleet):
    code.start_on_the_real_clock(
        fleet, settings=RUNTIMES, code=CHOOSING.format(providers=["OpenVINOExecutionProvider"])
    )
    flags = ["--ort-runtime=intel", "--ort-tolerance=100000%"]
    (session,) = code.record(fleet, *flags, separately=True).case["sessions"]
    assert (session["provider"], session["built"]) == ("OpenVINOExecutionProvider", "first_call")
    fleet.write("app.py", CHOOSING.format(providers=["OpenVinoExecutionProvider"]))
    ran = fleet.pytest(*flags, separately=True)
    assert ran.outcome == code.REGRESSED, ran.text
    assert "1 session that used to run on an accelerator landed on the CPU" in ran.case["message"]


def test_a_forced_provider_reaches_the_code_and_never_times_the_cpu(fleet):
    code.start_on_the_real_clock(fleet, settings=RUNTIMES, code=CHOOSING.format(providers=["CPUExecutionProvider"]))
    ran = fleet.pytest("--ort-eps=webgpu", code.QUICKLY, separately=True)
    assert [session["provider"] for session in ran.case["sessions"]] == ["WebGpuExecutionProvider"], ran.text
    fleet.write("model.onnx", graphs.parsed("g (double[4] x) => (double[4] y) { y = Sigmoid(x) }"))
    ran = fleet.pytest("--ort-eps=webgpu", separately=True)
    assert ran.outcome == (1, "error", "none")
    assert "it took none of their nodes" in ran.case["message"]


def test_webgpu_without_an_adapter_skips(fleet):
    fleet.setenv(VK_ICD_FILENAMES="/nowhere.json")
    fleet.write("pyproject.toml", '[tool.ortperf]\neps = ["webgpu"]' + RUNTIMES)
    assert fleet.gate().outcome == (0, "skipped", "none")


@no_gpu
def test_a_missing_library_skips_with_its_remedy_unless_the_provider_is_required(fleet, monkeypatch):
    monkeypatch.setattr(host, "has_device_file", lambda vendor: True)
    fleet.write("pyproject.toml", '[tool.ortperf]\neps = ["tensorrt"]' + RUNTIMES)
    ran = fleet.gate()
    assert ran.outcome == (0, "skipped", "none") and "pytest-ortperf[tensorrt]" in ran.case["message"]
    assert fleet.gate("--ort-require-eps=tensorrt").outcome == (1, "error", "none")


@no_gpu
def test_tensorrts_libraries_are_loaded_from_their_package(fleet, monkeypatch):
    """The provider's library is the real one. NVIDIA's are empty stand-ins, so it gets no further than linking."""
    monkeypatch.setattr(host, "has_device_file", lambda vendor: True)
    fleet.write("pyproject.toml", '[tool.ortperf]\neps = ["tensorrt"]' + RUNTIMES)
    missing = []
    for _ in range(12):
        ran = fleet.gate()
        found = re.search(r"needs (\S+), which wasn't found", ran.case["message"])
        if not found or found[1] in missing:
            break
        missing.append(found[1])
        package = next(fleet.cache.glob("runtimes/*/lib/*/site-packages")) / "tensorrt_libs"
        fleet.write(
            package / "__init__.py", f"import ctypes\nfor name in {missing}: ctypes.CDLL(f'{package}/{{name}}')"
        )
        compiling = ["cc", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{found[1]}", "-o", package / found[1]]
        subprocess.run(compiling, check=True, timeout=60)
    assert {"libnvinfer.so.10", "libnvonnxparser.so.10"} <= set(missing)
    assert ran.outcome == (1, "error", "none") and "fails to load" in ran.case["message"]


def test_qnns_plugin_is_found(fleet):
    fleet.write("pyproject.toml", '[tool.ortperf.runtimes]\nqnn = { install = ["onnxruntime-qnn>=2"], eps = ["qnn"] }')
    assert re.search(
        r"qnn: (works|absent\. QNNExecutionProvider is installed)", fleet.ortperf("doctor", "--quick").text
    )


def test_webgpu_with_io_binding_is_timed_to_the_end_of_its_work(fleet):
    fleet.write("model.onnx", graphs.layers(2))
    ran = fleet.gate("--ort-eps=webgpu", "--ort-option=io_binding=false,true", "--ort-method=replay")
    plain, bound = (case["latency_ms"]["median"] for case in ran.cases.values())
    assert bound > plain / 5


@pytest.mark.parametrize("provider", ["openvino", "webgpu"])
def test_the_tuner_hands_over_code_for_other_providers(fleet, provider):
    flags = ["--threads=1", "--option=opt_level=all", "--option=io_binding=true", "-s", "1"]
    assert fleet.ortperf("tune", "model.onnx", f"--eps={provider}", *flags).code == 0
    assert not [
        entry for entry in json.loads((fleet.root / "ortperf-result/latencies.json").read_text()) if "error" in entry
    ]
    (python,) = [
        path.parent / "bin/python"
        for path in fleet.cache.glob("runtimes/*/ortperf.json")
        if provider in path.read_text()
    ]
    output = subprocess.check_output([python, "ortperf-result/best.py"], text=True, timeout=120)
    assert provider in output.lower() and "y (1, 8, 8, 8)" in output and python != sys.executable


def test_a_model_that_the_cpu_cannot_run_is_checked_and_tuned(fleet):
    """onnxruntime has BiasAdd only for CUDA and WebGPU."""

    def write(name, bias):
        text = "g (float[1, 4, 320] x) => (float[1, 4, 320] y) { y = com.microsoft.BiasAdd(x, b, x) }"
        model = graphs.parsed(text, b=bias * graphs.ones(320))
        model.opset_import.add(domain="com.microsoft", version=1)
        fleet.write(name, model)

    write("old.onnx", 1)
    write("model.onnx", 2)
    flags = "--ort-eps=webgpu", "--ort-tolerance=100000%", "--ort-max-time=0.1", "--ort-against=old.onnx"
    ran = fleet.gate(*flags, "--ort-tolerance=outputs=1%")
    assert ran.outcome == (1, "regressed", "replay") and "the old version's" in ran.case["message"]
    assert "The CPU can't run this model" in ran.text
    ran = fleet.gate(*flags, "--ort-budget=outputs=100%")
    assert ran.case["verdict"] == "error" and "Make it a tolerance" in ran.case["message"]

    ran = fleet.ortperf("tune", "model.onnx", "--eps=cpu,webgpu", "--threads=1", "--option=opt_level=all", "-s", "1")
    assert ran.code == 0 and "the defaults are those on webgpu" in ran.text, ran.text


def test_another_failure_on_the_cpu_does_not_pass_for_a_missing_operator(fleet):
    """WebGPU reads an index that is out of range without a word, and the CPU refuses it."""
    text = "g (float[4, 8] x) => (float[1, 8] y) { i = Constant <value = int64[1] {9}> () y = Gather(x, i) }"
    fleet.write("model.onnx", graphs.parsed(text))
    ran = fleet.gate("--ort-eps=webgpu", "--ort-max-time=0.1", "--ort-tolerance=outputs=1%")
    assert ran.outcome[:2] == (1, "error") and "compared with the CPU's, where it fails" in ran.case["message"]
    ran = fleet.ortperf("tune", "model.onnx", "--eps=cpu,webgpu", "--threads=1", "--option=opt_level=all", "-s", "1")
    assert ran.code and "out of data bounds" in ran.text, ran.text


def test_a_plugin_binds_a_decoders_cache_and_the_calls_of_several_callers(fleet):
    flags = "--ort-eps=webgpu", "--ort-option=io_binding=true", "--ort-max-time=0.1"
    assert fleet.gate(*flags, "--ort-callers=2").outcome == (0, "new", "none")
    fleet.write("stream.onnx", graphs.stream())
    ran = fleet.pytest("--ort-model=stream.onnx", "--ort-threads=1", *flags, "--ort-budget=outputs=1%")
    assert ran.outcome == (0, "new", "none"), ran.text
