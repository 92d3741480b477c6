"""What GPUs need of us, against stand-ins. tests/gpu has the real ones."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_ortperf.config.options import parse_value
from pytest_ortperf.config.providers import CPU, CUDA, TENSORRT, lookup
from pytest_ortperf.domain.errors import DeviceFull, UsageError, WorkerError
from pytest_ortperf.domain.records import RuntimeRecord
from pytest_ortperf.environments import providers
from pytest_ortperf.environments.builds import Builds, pinned_wheels
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.system import host
from pytest_ortperf.system.workers import Refusal, Worker
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.worker import messages, values
from pytest_ortperf.worker.watch import choices
from tests import accelerators, code_projects
from tests.environments.test_providers import GPU_WHEEL

accelerator, placed, driver = accelerators.accelerator, accelerators.placed, accelerators.driver
TRT = "--ort-eps=trt", "--ort-max-time=0.01"


def test_without_nvml_or_under_mig_unlike_gpus_share_no_stored_times(project, driver, placed):
    assert project.gate(*TRT).outcome == (0, "new", "none")
    entry = project.record()["machines"][0]
    assert (entry["class"]["gpu"], entry["context"]["driver"]) == ("Stand-in A", "for CUDA 13.0")
    assert project.gate(*TRT).outcome == (0, "ok", "stored")
    project.setenv(STAND_IN_GPU="Stand-in A MIG 1g.10gb")
    assert project.gate(*TRT).outcome == (0, "unchanged", "none")


@pytest.mark.extended
def test_an_exclusive_gpu_holds_one_side_at_a_time(project, driver, placed):
    project.model(0.5, "old.onnx")
    assert "used the device one after the other" not in project.gate("--ort-against=old.onnx", *TRT).text
    project.setenv(STAND_IN_MODE=3)
    assert "used the device one after the other" in project.gate("--ort-against=old.onnx", *TRT).text


def test_a_load_leaves_out_cudas_own_start(project, driver, monkeypatch):
    real = providers.session_spec
    monkeypatch.setattr(providers, "session_spec", lambda *arguments: real(*arguments) | {"preload": True})
    values.save("feeds", [{"x": np.ones((1, 4), np.float32)}])
    with contextlib.closing(Machine(project.root, offline=True)) as machine:
        subject = ModelSubject(runtime=machine.builds.get(), model=project.model(), feeds=project.root / "feeds")
        with Side(machine.launcher, subject, host.allowed_cores()[:1]) as side:
            began = machine.now()
            side.load()
            assert side.load_ns / 1e9 < machine.now() - began - 1


def test_a_device_is_kept_busy_until_its_clocks_have_risen(project, script, placed):
    script.factor = lambda load, call: 3 if call < 60 else 1
    assert project.gate(*TRT).case["latency_ms"]["p99"] == 1


@pytest.mark.parametrize(
    ("stderr", "remedy"),
    [
        ("with error: libnvinfer.so.10: cannot open shared object file: No such", "pytest-ortperf[tensorrt]"),
        ('Error loading "a.dll" which depends on "nvinfer_10.dll" which is missing.', "pytest-ortperf[tensorrt]"),
        ("with error: libcuda.so.1: cannot open shared object file: No such", "NVIDIA's driver"),
    ],
)
def test_a_missing_library_makes_a_provider_absent(stderr, remedy):
    status = providers._classify(TENSORRT, Refusal(messages.Failure("it did not load"), stderr))
    assert status.state == "absent" and remedy in status.reason
    assert providers._classify(TENSORRT, WorkerError("undefined symbol")).state == "broken"


@pytest.mark.parametrize(
    "text",
    [
        "Available memory of 0 is smaller than requested bytes of 256",
        "CUDA failure 46: CUDA-capable device(s) is/are busy or unavailable",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "8007000E Not enough memory resources are available to complete this operation.",
        "VK_ERROR_OUT_OF_DEVICE_MEMORY",
        "hipErrorOutOfMemory",
    ],
)
def test_every_way_to_say_that_a_device_is_full(text):
    def start(launcher, seed):
        raise WorkerError(text)

    with pytest.raises(DeviceFull):
        Side(None, SimpleNamespace(provider=CUDA, options={}, feed_count=1, least_calls=1, start=start), [0])


def test_a_variable_turns_cuda_graphs_on_and_a_profile_turns_them_off():
    variables = {"ORT_TENSORRT_CUDA_GRAPH_ENABLE": "1"}
    assert providers.session_spec(GPU_WHEEL, TENSORRT, {}, None, variables)["io_binding"]
    assert not providers.session_spec(GPU_WHEEL, CUDA, {}, None, variables)["io_binding"]
    for provider, options in ((TENSORRT, {}), (CUDA, {"cuda.enable_cuda_graph": "1"})):
        profiled = providers.for_a_profile(provider, options, variables)
        assert not providers.captures_a_graph(provider, *profiled)
        assert profiled[0] == {"io_binding": "true"} and profiled[1]["CUDA_LAUNCH_BLOCKING"] == "1"
    assert providers.for_a_profile(CPU, {}, {}) == ({}, {})


def test_only_the_profile_that_explains_waits_for_each_kernel(project, script, placed):
    project.model(0.5, "old.onnx")
    project.gate("--ort-against=old.onnx", *TRT)
    blocking = {
        ("CUDA_LAUNCH_BLOCKING" in load["env"], "enable_profiling" in load["spec"]["attributes"])
        for load in script.loads
    }
    assert blocking == {(False, False), (True, True)}


def test_a_cuda_graph_is_refused_where_it_would_run_on_other_data(project, placed):
    graph = "--ort-option=tensorrt.trt_cuda_graph_enable=1"
    for index in range(2):
        np.savez(project.root / f"{index}.npz", x=np.full((1, 4), index, np.float32))
    assert "there are 2 feeds" in project.gate(*TRT, graph, "--ort-inputs=0.npz", "--ort-inputs=1.npz").case["message"]
    assert "several callers" in project.gate(*TRT, graph, "--ort-callers=2").case["message"]
    assert project.gate(*TRT, graph).outcome == (0, "new", "none")


def test_cuda_itself_captures_a_graph_for_each_feed():
    providers.check_graph_capture(CUDA, feeds=2, feeds_back=False, has_callers=False)
    assert providers.session_spec(GPU_WHEEL, CUDA, {"cuda.enable_cuda_graph": "1"}, None)["graph_per_feed"]
    with pytest.raises(UsageError, match="cache that grows"):
        providers.check_graph_capture(CUDA, feeds=2, feeds_back=True, has_callers=False)


def test_a_rebuild_forgets_the_timings_that_made_it_unlucky(project, placed, monkeypatch):
    project.model(0.5, "old.onnx")
    project.gate(*TRT)
    timings = project.write(next(project.cache.glob("tensorrt/timing-*")) / "unlucky.timing", "")
    assert "built again" in project.gate("--ort-against=old.onnx", *TRT).text and not timings.exists()


@pytest.mark.parametrize(
    "name", ["trt_int8_use_native_calibration_table", "trt_engine_hw_compatible", "trt_bf16_enable"]
)
def test_switches_are_spelled_as_each_provider_wants_them(name):
    assert parse_value(f"tensorrt.{name}", "1", "") == "True"
    spec = providers.session_spec(GPU_WHEEL, lookup("migraphx"), {"migraphx.migraphx_fp16_enable": "1"}, None)
    assert (spec["providers"][0][1], spec["device"]) == ({"migraphx_fp16_enable": "True"}, "cpu")


def test_a_calibration_table_is_found_and_is_part_of_the_engine(project):
    table = project.write("tables/int8.cache", "one")
    options = {"tensorrt.trt_int8_calibration_table_name": "int8.cache", "tensorrt.trt_engine_cache_path": "tables"}
    spec, _ = providers.with_the_tables_path(
        providers.session_spec(GPU_WHEEL, TENSORRT, options, None), {}, project.root
    )
    assert spec["providers"][0][1]["trt_int8_calibration_table_name"] == str(table)
    engine = providers.engine_folders(spec, {}, "model", "gpu")[0]
    table.write_text("another")
    assert providers.engine_folders(spec, {}, "model", "gpu")[0] != engine
    named = {"ORT_TENSORRT_INT8_CALIBRATION_TABLE_NAME": "tables/int8.cache"}
    assert list(providers.with_the_tables_path(spec, named, project.root)[1].values()) == [str(table)]


def test_an_old_runtime_gets_its_own_nvidia_libraries(project, monkeypatch):
    libraries = {"nvidia-cudnn-cu12": "9.1.0", "tensorrt-cu12-libs": "10.9.0.34"}
    record = RuntimeRecord("linux", "onnxruntime-gpu", "1.22.0", libraries=libraries)
    assert "tensorrt-cu12-libs==10.9.0.34" in pinned_wheels(record, "2.0.0")
    with contextlib.closing(Machine(project.root, offline=True)) as machine:
        monkeypatch.setattr(
            machine.builds, "get", lambda spec: SimpleNamespace(facts=SimpleNamespace(libraries=libraries))
        )
        assert machine.builds.release("onnxruntime-gpu", "1.22.0", TENSORRT, GPU_WHEEL).install == (
            "onnxruntime-gpu[cuda,cudnn]==1.22.0",
            "tensorrt-cu12-libs>=10,<11",
        )


def test_a_plugin_is_found_whatever_its_module_is_called(project):
    packages = {"onnxruntime-ep-cuda13": "onnxruntime_ep_cuda", "onnxruntime-genai": "onnxruntime_genai"}
    for name, module in packages.items():
        project.write(project.outside / f"{name.replace('-', '_')}-1.0.dist-info/RECORD", f"{module}/__init__.py,,\n")
        project.write(
            project.outside / f"{name.replace('-', '_')}-1.0.dist-info/METADATA", f"Name: {name}\nVersion: 1.0\n"
        )
    project.write(project.outside / "onnxruntime_ep_cuda/__init__.py", f"def get_ep_name(): return {CUDA.full_name!r}")
    project.write(project.outside / "onnxruntime_genai/__init__.py", "import os; os._exit(1)")
    project.setenv(PYTHONPATH=project.outside)
    with contextlib.closing(Machine(project.root, offline=True)) as machine:
        assert machine.builds.get().facts.plugins[CUDA.full_name]["module"] == "onnxruntime_ep_cuda"


@pytest.fixture
def found(project, placed, monkeypatch):
    """Makes this machine have a provider."""

    def have(name):
        monkeypatch.setattr(Machine, "found_providers", lambda machine, spec: [CPU, lookup(name)])
        placed.placement = lambda subject: {lookup(name).full_name: {"Compiled": 1}}

    return have


def test_coreml_runs_only_once_it_is_named_and_its_sessions_are_ended(project, found, monkeypatch):
    found("coreml")
    assert [case["verdict"] for case in project.gate("--ort-max-time=0.01").cases.values()] == ["new", "skipped"]
    requests, send = [], Worker.send
    monkeypatch.setattr(Worker, "send", lambda worker, request: (requests.append(type(request)), send(worker, request)))
    assert project.gate("--ort-eps=coreml", "--ort-max-time=0.01").outcome == (0, "new", "none")
    assert requests.count(messages.Unload) == requests.count(messages.Load) > 0
    assert [case["verdict"] for case in project.gate("--ort-max-time=0.01").cases.values()] == ["ok", "ok"]


def test_times_of_a_mere_submission_are_not_held_against_whole_calls(project, script, found):
    found("webgpu")
    flags = "--ort-eps=webgpu", "--ort-option=io_binding=true", "--ort-max-time=0.01"
    project.gate(*flags)
    with project.editing() as record:
        # As release 1.0 left it, which didn't wait for the device.
        del record["machines"][0]["reference"]["library"]
    script.factor = lambda load, call: 100
    assert project.gate(*flags).outcome == (0, "unchanged", "none")
    project.gate(*flags, "--ort-update")
    assert project.gate(*flags).outcome == (0, "ok", "stored")


@pytest.mark.extended
def test_code_gets_the_gpu_that_it_picks_and_one_engine_for_all_its_processes(project, driver):
    """onnxruntime's CPU wheel is asked for TensorRT. The code notes the options that reach it."""
    code = f"""
        import onnxruntime as ort
        class Session(ort.InferenceSession):
            def _create_inference_session(self, providers, options, *others):
                with open({str(project.outside / "seen")!r}, "a") as file:
                    for given in options or ():
                        print(given["trt_engine_cache_path"], given["device_id"], file=file)
                super()._create_inference_session(["CPUExecutionProvider"], None, *others)
        session = Session("model.onnx", providers=[("TensorrtExecutionProvider", {{"device_id": 1}})])
    """
    project.model()
    code_projects.start_on_the_real_clock(project, code=code_projects.sleeping(more=code))
    project.setenv(STAND_IN_SECOND_GPU="Stand-in B")
    code_projects.record(project)
    assert project.record("test_it.py")["machines"][0]["class"]["gpu"] == "Stand-in B"
    assert list((project.outside / "locks").glob("*acac*"))
    (project.outside / "seen").unlink()
    project.write("app.py", code_projects.sleeping(1.01, code))
    assert code_projects.against_head(project).code == 0
    seen = (project.outside / "seen").read_text().splitlines()
    assert len(seen) >= 4 and len(set(seen)) == 2 and seen[0].endswith(" 1")


def test_an_engine_is_cached_by_its_weights_and_in_the_users_own_way(project, monkeypatch):
    def built(own):
        with choices.cached(str(project.outside), "side", "model.onnx", [(TENSORRT.full_name, own)], None) as (
            _,
            given,
        ):
            return given, os.environ.get("ORT_TENSORRT_CACHE_PATH")

    project.model(1.0)
    first = built({})
    assert first == built({}) != built({"trt_fp16_enable": True}) and first[0][0]["trt_engine_cache_enable"] == "True"
    project.write("model.data", "weights")
    assert first != built({}) and built({"trt_engine_cache_enable": True}) == (None, None)
    monkeypatch.setenv("ORT_TENSORRT_FP16_ENABLE", "1")  # which any option would cancel
    options, folder = built({})
    assert options is None and os.path.isdir(folder) and "ORT_TENSORRT_CACHE_PATH" not in os.environ


def test_a_watched_process_loads_the_engine_cache_only_for_tensorrt():
    code = "import sys, pytest_ortperf.worker.watch.choices; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120)
    assert {"hashlib", "pytest_ortperf.worker.engine_cache"}.isdisjoint(loaded.stdout.split())


@pytest.fixture
def wheel_for_cuda(monkeypatch):
    """Makes onnxruntime's wheel one for this version of CUDA."""
    describe = Builds._at

    def build_for(cuda):
        def described(builds, python):
            runtime = describe(builds, python)
            return replace(runtime, facts=replace(runtime.facts, cuda=cuda))

        monkeypatch.setattr(Builds, "_at", described)

    return build_for


def test_the_same_release_for_another_cuda_is_a_change_and_is_not_replayed_on_todays(
    project, placed, wheel_for_cuda, monkeypatch
):
    wheel_for_cuda(12)
    project.gate(*TRT)
    assert project.gate(*TRT).case["changes"] == []
    wheel_for_cuda(13)
    monkeypatch.setattr(Builds, "_installed", lambda builds, install, exact: builds.get())
    ran = project.gate(*TRT, "--ort-method=replay")
    assert "for CUDA 12" in ran.case["changes"][0] and "for CUDA 13" in ran.case["changes"][0]
    assert ran.case["verdict"] == "incomparable" and "only one for CUDA 13" in ran.case["message"]


def test_a_baseline_that_names_no_cuda_fits_any(project, placed, wheel_for_cuda):
    project.gate(*TRT)
    wheel_for_cuda(13)
    assert project.gate(*TRT).outcome == (0, "ok", "stored")


@pytest.mark.parametrize(("version", "state"), [(12040, "broken"), (13000, "absent")])
def test_too_old_a_driver_is_named_and_is_no_reason_to_skip(project, driver, monkeypatch, version, state):
    project.setenv(STAND_IN_CUDA=version)
    monkeypatch.setattr(providers.Availability, "_probe", lambda *_: providers.ProviderStatus("absent", "no device"))
    with contextlib.closing(Machine(project.root, offline=True)) as machine:
        runtime = machine.builds.get()
        runtime = replace(runtime, facts=replace(runtime.facts, cuda=13, providers=[CUDA.full_name]))
        status = machine.availability.status(runtime, CUDA, {}, {})
    assert status.state == state and ("upgrade the driver to 580" in status.reason) == (state == "broken")
