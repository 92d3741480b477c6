"""Accelerators, as far as that goes without one. tests/gpu and test_real_providers.py have the real ones."""

import os
import sys
import time
from types import SimpleNamespace

import pytest

from pytest_ortperf.config.options import parse_value
from pytest_ortperf.config.providers import CUDA, TENSORRT
from pytest_ortperf.domain.causes import moved_to_cpu
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import MachineClass, MachineEntry, RecipeRecord, Record, RuntimeRecord
from pytest_ortperf.environments import gpus, providers, virtualenvs
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.system.workers import Refusal, Worker
from pytest_ortperf.targets.target import old_runtime
from pytest_ortperf.worker.messages import Failure, Load
from tests import accelerators

accelerator, placed = accelerators.accelerator, accelerators.placed
GPU_WHEEL = Runtime("python", SimpleNamespace(providers=[TENSORRT.full_name, CUDA.full_name], plugins={}))
SMI = "0, GPU-aaa, 50, 1000, 100, 900, 550.1, Stand-in, 1, Off, Off, 40\n"
SMI += "1, GPU-bbb, [N/A], 1000, 7, 9, 550.1, Other, 2, Off, Off, 40"


def test_cuda_stands_behind_tensorrt_on_the_same_device_and_graphs_get_io_binding():
    options = {"tensorrt.device_id": "1", "tensorrt.trt_cuda_graph_enable": "True"}
    spec = providers.session_spec(GPU_WHEEL, TENSORRT, options, None)
    assert spec["providers"][1:] == [(CUDA.full_name, {"device_id": "1"}), ("CPUExecutionProvider", {})]
    assert (spec["io_binding"], spec["preload"], spec["device_id"]) == (True, True, 1)
    assert parse_value("tensorrt.trt_fp16_enable", "1", "") == "True"


def test_tensorrts_caches_do_not_cancel_its_variables():
    bare, variables = providers.session_spec(GPU_WHEEL, TENSORRT, {}, None), {"ORT_TENSORRT_FP16_ENABLE": "1"}
    old, new = (providers.engine_folders(bare, variables, model, "gpu") for model in ("old", "new"))
    assert old[0] != new[0] and old[1] == new[1]
    assert providers.engine_folders(bare, {}, "old", "gpu")[0] != old[0]
    spec, environment = providers.with_engine_cache(bare, variables, *old)
    assert (spec["providers"][0][1], environment["ORT_TENSORRT_CACHE_PATH"]) == ({}, str(old[0]))
    assert providers.with_engine_cache(bare, {}, *old)[0]["providers"][0][1]["trt_timing_cache_path"] == str(old[1])
    with pytest.raises(UsageError, match="would ignore ORT_TENSORRT_FP16_ENABLE"):
        providers.with_engine_cache(
            providers.session_spec(GPU_WHEEL, TENSORRT, {"tensorrt.device_id": "1"}, None), variables, *old
        )


def test_a_models_own_cache_options_win_but_for_the_engine_folder(tmp_path):
    given = {"tensorrt.trt_timing_cache_path": "mine", "tensorrt.trt_engine_cache_path": "mine"}
    spec = providers.session_spec(GPU_WHEEL, TENSORRT, given, None)
    cached, _ = providers.with_engine_cache(spec, {}, tmp_path / "engine", tmp_path / "timing")
    assert cached["providers"][0][1] == {
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(tmp_path / "engine"),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": "mine",
    }


def test_a_models_own_cache_variables_win_but_for_the_engine_folder(tmp_path):
    given = {
        "ORT_TENSORRT_CACHE_PATH": "mine",
        "ORT_TENSORRT_TIMING_CACHE_ENABLE": "0",
        "ORT_TENSORRT_GLOBAL_CACHE_PATH": "mine",
    }
    spec = providers.session_spec(GPU_WHEEL, TENSORRT, {}, None)
    _, variables = providers.with_engine_cache(spec, given, tmp_path / "engine", tmp_path / "timing")
    assert variables == given | {
        "ORT_TENSORRT_ENGINE_CACHE_ENABLE": "1",
        "ORT_TENSORRT_CACHE_PATH": str(tmp_path / "engine"),
    }


@pytest.fixture
def smi(project, monkeypatch):
    """GPUtil, against a stand-in for nvidia-smi."""
    pytest.importorskip("GPUtil")
    monkeypatch.setitem(sys.modules, "pynvml", None)
    project.setenv(PATH=f"{project.outside}:{os.environ['PATH']}")
    return lambda body: project.write(project.outside / "nvidia-smi", f"#!/bin/sh\n{body}\n").chmod(0o755)


def test_gputil_serves_where_nvml_is_missing_and_visible_devices_are_honoured(smi):
    smi(f"echo '{SMI}'")
    found = gpus.Gpus()
    for listed, names in (
        (None, ["Stand-in", "Other"]),
        ("1,0", ["Other", "Stand-in"]),
        ("GPU-b", ["Other"]),
        ("", []),
        ("-1,0", []),
    ):
        assert [gpu.name for gpu in found.visible({} if listed is None else {"CUDA_VISIBLE_DEVICES": listed})] == names
    assert [found.read(gpu).load_percent for gpu in found.installed] == [50, None]


@pytest.mark.parametrize("body", ["echo 'Failed to initialize NVML'", "sleep 3"])
def test_a_faulty_driver_neither_fails_nor_hangs_a_run(smi, body):
    smi(body)
    began = time.monotonic()
    assert gpus.Gpus(timeout_s=0.5).installed == []
    assert time.monotonic() - began < 2.5


def test_nvml_gives_memory_throttling_and_other_processes(monkeypatch):
    nvml = SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [SimpleNamespace(pid=7, usedGpuMemory=100)],
        nvmlDeviceGetGraphicsRunningProcesses=lambda handle: [SimpleNamespace(pid=8, usedGpuMemory=5)],
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda handle: 0x21,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert gpus.Gpus().read(gpus.Gpu(0, "", "", "")) == gpus.GpuReading(
        None, None, {7: 100, 8: 5}, ("heat",), computing=1
    )


@pytest.mark.parametrize(
    ("new", "named"),
    [
        ({"Gpu": {"Conv": 2}, "CPUExecutionProvider": {"Conv": 1, "LRN": 1}}, {"Conv": 1}),
        ({"Gpu": {"Conv": 3}, "CPUExecutionProvider": {"LRN": 1, "TopK": 2}}, {"TopK": 2}),
        ({"Gpu": {"Conv": 6}, "CPUExecutionProvider": {"LRN": 2}}, {}),
    ],
)
def test_nodes_that_move_to_the_cpu_are_named(new, named):
    moved = moved_to_cpu({"Gpu": {"Conv": 3}, "CPUExecutionProvider": {"LRN": 1}}, new)
    assert moved.counts == named


def test_a_provider_that_got_no_node_is_an_error(project, accelerator):
    ran = project.gate("--ort-eps=trt")
    assert ran.outcome == (1, "error", "none") and "took none of the model's nodes (Mul)" in ran.case["message"]


def test_a_found_provider_is_gated_only_once_it_has_a_baseline(project, placed):
    def verdicts(*flags):
        return [case["verdict"] for case in project.gate("--ort-max-time=0.01", *flags).cases.values()]

    project.gate("--ort-eps=cpu")
    project.setenv(CI="true")
    assert verdicts() == ["ok", "skipped"]
    assert verdicts("--ort-env=OTHER=case") == ["new", "skipped"]
    placed.status = providers.ProviderStatus("broken", "libnvinfer is missing")
    assert verdicts("--ort-update") == ["ok", "skipped"]
    placed.status = providers.ProviderStatus("works")
    assert verdicts("--ort-update") == ["ok", "new"]
    placed.status = providers.ProviderStatus("broken", "libnvinfer is missing")
    assert verdicts() == ["ok", "error"]


@pytest.mark.extended
def test_nodes_that_moved_fail_until_the_branch_has_accepted_them(project, placed):
    def placement(subject):
        moved = {"CPUExecutionProvider": {"LRN": 1}} if b"moved" in subject.model.read_bytes() else {}
        return {TENSORRT.full_name: {"Compiled": 1}} | moved

    placed.placement, flags = placement, ["--ort-eps=trt", "--ort-max-time=0.01"]
    project.gate(*flags)
    project.commit()
    project.model(note="moved")
    ran = project.gate(*flags)
    assert ran.outcome == (1, "regressed", "replay") and "to the CPU: 1 LRN." in ran.case["message"]
    ran = project.gate(*flags, "--ort-placement=off")
    assert ran.code == 0 and "Nodes moved from the accelerator to the CPU: 1 LRN." in ran.case["notes"]
    project.gate(*flags, "--ort-update")
    assert project.gate(*flags, "--ort-base=HEAD").case["accepted"]


def test_an_engine_is_rebuilt_before_it_is_blamed(project, script, placed):
    project.model(1.001, "new.onnx")
    script.factor = lambda load, call: 1.5 if load["cost"] > 1 and len(placed.looks) < 3 else 1
    ran = project.pytest("--ort-model=new.onnx", "--ort-against=model.onnx", "--ort-eps=trt", "--ort-threads=1")
    assert ran.outcome == (0, "ok", "replay") and "built again" in ran.text
    assert ran.case["metrics"]["build_ms"] == 1234


def test_sides_that_do_not_fit_together_take_turns_alone(project, script, placed, monkeypatch):
    loaded, send = [], Worker.send

    def crowded(worker, request):
        if isinstance(request, Load):
            if any(not other.closed for other in loaded):
                raise Refusal(Failure("CUDA failure 2: out of memory"), "")
            loaded.append(worker)
        send(worker, request)

    monkeypatch.setattr(Worker, "send", crowded)
    project.model(0.5, "new.onnx")
    ran = project.pytest("--ort-model=new.onnx", "--ort-against=model.onnx", "--ort-eps=trt", "--ort-threads=1")
    assert (*ran.outcome, ran.case["ratio"]) == (
        0,
        "improved",
        "replay",
        0.5,
    ) and "used the device one after the other" in ran.text


def test_settings_that_do_nothing_are_pointed_out(project, script):
    project.model()
    options = "--ort-option=session.intra_op.alow_spinning=0", "--ort-option=session.intra_op.allow_spinning=0"
    notes = project.gate("--ort-env=OMP_NUM_THREADS=2", *options).case["notes"]
    assert any("OMP_NUM_THREADS does nothing" in note and "--ort-threads" in note for note in notes)
    (unknown,) = [note for note in notes if "doesn't seem to know" in note]
    assert "Did you mean 'session.intra_op.allow_spinning'" in unknown


@pytest.mark.parametrize(
    ("today", "known_machine", "expected"),
    [
        (("linux", "onnxruntime", "1.30.0"), False, ("linux", "onnxruntime", "1.20.0")),
        (("windows", "onnxruntime", "1.30.0"), False, ("mac", "onnxruntime", "1.21.0")),
        (("windows", "onnxruntime", "1.20.0"), False, ("windows", "onnxruntime", "1.20.0")),
        (("linux", "onnxruntime-gpu", "1.30.0"), False, ("mac", "onnxruntime", "1.21.0")),
        (("linux", "onnxruntime-gpu", "1.21.0"), False, ("linux", "onnxruntime-gpu", "1.21.0")),
        (("linux", "onnxruntime-gpu", "1.30.0"), True, ("linux", "onnxruntime", "1.20.0")),
    ],
)
def test_which_recorded_runtime_is_the_old_one(today, known_machine, expected):
    recorded = [RuntimeRecord("linux", "onnxruntime", "1.20.0"), RuntimeRecord("mac", "onnxruntime", "1.21.0")]
    known, unknown = MachineClass("known", 2, "linux"), MachineClass("unknown", 2, "linux")
    entry = MachineEntry(known, recorded[0], {}, {"median_ms": 1, "min_ms": 1})
    record = Record(RecipeRecord({}, recorded, "a model"), None, [entry])
    assert old_runtime(record, RuntimeRecord(*today), known if known_machine else unknown) == RuntimeRecord(*expected)


def test_offline_an_upgrade_falls_back_and_says_so(project, script):
    project.model()
    project.gate()
    with project.editing() as stored:
        stored["recipe"]["runtimes"][0]["version"] = "1.17.0"
    ran = project.gate("--ort-offline")
    assert ran.outcome == (0, "ok", "stored") and "the run is offline" in ran.text
    project.setenv(CI="true")
    assert project.gate("--ort-offline").outcome == (1, "incomparable", "none")


def test_uv_is_given_pips_index_unless_it_has_its_own(project, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    project.setenv(XDG_CONFIG_HOME=project.outside)
    project.write(project.outside / "pip/pip.conf", "[global]\nindex_url = https://example.invalid/simple\n")
    assert virtualenvs.uv_settings(project.root)[0]["UV_DEFAULT_INDEX"] == "https://example.invalid/simple"
    project.write("uv.toml", 'index-url = "https://example.invalid/other"')
    assert virtualenvs.uv_settings(project.root) == ({}, [])


def test_the_doctor_describes_this_machine(project, monkeypatch):
    monkeypatch.setattr("pytest_ortperf.cli.doctor._PERCENTS", (400,))
    ran = project.ortperf("doctor")
    assert "cpu: works" in ran.text and "usable" in ran.text
    assert "The smallest slowdown caught here is 400%" in ran.text
    for name in ("onnxruntime_gpu", "onnxruntime_openvino"):
        project.write(project.outside / f"{name}-1.0.dist-info/RECORD", "onnxruntime/__init__.py,,\n")
        project.write(project.outside / f"{name}-1.0.dist-info/METADATA", f"Name: {name}\nVersion: 1.0\n")
    project.setenv(PYTHONPATH=project.outside)
    ran = project.ortperf("doctor", "--quick")
    assert ran.code == 1 and "CLASH: onnxruntime and onnxruntime-gpu and onnxruntime-openvino" in ran.text
