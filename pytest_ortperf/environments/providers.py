"""From a provider and options to the session that a worker builds, and to the device that it runs on."""

import contextlib
import functools
import hashlib
import json
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pytest_ortperf.config import providers
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.options import CUSTOM_OPS, provider_of, session_settings
from pytest_ortperf.config.providers import CPU, CUDA, TENSORRT, Provider
from pytest_ortperf.domain.errors import UsageError, WorkerError, did_you_mean
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.gpus import Gpu, Gpus
from pytest_ortperf.system import files, host
from pytest_ortperf.system.leases import Leases
from pytest_ortperf.system.workers import START_TIMEOUT_S, Launcher, Refusal, worker_environment
from pytest_ortperf.worker.messages import Probe, SessionSpec

# CUDA graphs, which run a whole model in one launch, on the addresses that they were captured with.


_OPTIONS = ("cuda.enable_cuda_graph", "tensorrt.trt_cuda_graph_enable", "tensorrt_rtx.enable_cuda_graph")
VARIABLE = "ORT_TENSORRT_CUDA_GRAPH_ENABLE"
Variables = Mapping[str, str | None]


def captures_a_graph(provider: Provider, options: Mapping[str, str], variables: Variables) -> bool:
    by_variable = variables.get(VARIABLE, os.environ.get(VARIABLE)) not in (None, "", "0")
    own = (key for key in _OPTIONS if provider_of(key) == provider.name)
    return any(options.get(key) in ("1", "True") for key in own) or (provider == TENSORRT and by_variable)


def check_graph_capture(provider: Provider, feeds: int, feeds_back: bool, has_callers: bool) -> None:
    """Raises where a captured graph would run on other data than it is given, and still be timed."""
    remedy = "Turn CUDA graphs off for this case"
    if has_callers:
        raise UsageError(
            f"A CUDA graph can't be run by several callers at once. {remedy}, or drop its throughput or rate."
        )
    if feeds_back:
        raise UsageError(f"A CUDA graph can't follow a cache that grows. {remedy}, or drop its limits on tokens.")
    if feeds > 1 and provider != CUDA:
        raise UsageError(
            f"{provider.name} captures one CUDA graph, and there are {feeds} feeds. {remedy}, or give it one."
        )


def for_a_profile(
    provider: Provider, options: Mapping[str, str], variables: Variables
) -> tuple[dict[str, str], Variables]:
    """Settings with which each node waits for its kernels. Else its time is only that of launching them."""
    if provider.vendor is None:
        return dict(options), variables
    bound = {"io_binding": "true"} if captures_a_graph(provider, options, variables) else {}
    blocking = "CUDA_LAUNCH_BLOCKING" if provider.vendor == "nvidia" else "HIP_LAUNCH_BLOCKING"
    kept = {key: value for key, value in options.items() if key not in _OPTIONS}
    return kept | bound, {**variables, blocking: "1", VARIABLE: None}


# From a provider and options to the session that a worker builds, and to the device that it runs on.


# These providers take only True and False for a switch. Ids and baselines spell it 1 and 0, as for the others.
_SPELLED_OUT = re.compile(
    r"migraphx\.migraphx_(\w+_enable|use_native_calibration_table|exhaustive_tune|\w+_compiled_model)"
    r"|directml\.(disable_metacommands|enable_\w+)"
)


def _own_options(provider: Provider, options: Mapping[str, str]) -> dict[str, str]:
    prefix = f"{provider.name}."
    return {
        key.removeprefix(prefix): {"1": "True", "0": "False"}.get(value, value)
        if _SPELLED_OUT.fullmatch(key)
        else value
        for key, value in options.items()
        if key.startswith(prefix)
    }


def device_id(provider: Provider, options: Mapping[str, str]) -> int:
    return int(_own_options(provider, options).get("device_id", 0))


def binder_for(spec: SessionSpec) -> str | None:
    """The function with which an application would use this session's IO binding."""
    return None if not spec["io_binding"] else "run_in_place" if spec["captures"] else "run_bound"


def session_spec(
    runtime: Runtime,
    provider: Provider,
    options: Mapping[str, str],
    threads: int | None,
    variables: Variables | None = None,
) -> SessionSpec:
    own = _own_options(provider, options)
    plugin = None if provider.full_name in runtime.facts.providers else runtime.facts.plugins.get(provider.full_name)
    if plugin:
        own.pop("device_id", None)  # it picks among the plugin's devices instead
    elif provider.name == "openvino":
        own.setdefault("device_type", "CPU")
    # These two run their own thread pools, and ignore the session's.
    if threads and provider.name == "openvino":
        own.setdefault("num_of_threads", str(threads))
    if threads and provider.name == "xnnpack":
        own.setdefault("intra_op_num_threads", str(threads))
    chain = [(provider.full_name, own)]
    if provider == TENSORRT:
        chain.append((CUDA.full_name, {"device_id": own["device_id"]} if "device_id" in own else {}))
    if provider.is_accelerator:
        chain.append((CPU.full_name, {}))
    captures = captures_a_graph(provider, options, variables or {})
    attributes, entries = session_settings(options, threads)
    if provider.name == "directml":
        attributes.setdefault("enable_mem_pattern", False)  # which DirectML doesn't support
    return SessionSpec(
        attributes=attributes,
        entries=entries,
        custom_ops=options.get(CUSTOM_OPS, "").splitlines(),
        # A captured graph replays fixed addresses, which only IO binding gives.
        io_binding=options.get("io_binding") == "true" or captures,
        captures=captures,
        graph_per_feed=captures and provider == CUDA,
        binder=None,
        providers=chain,
        plugin=plugin["module"] if plugin else None,
        preload=provider.vendor == "nvidia",
        device=provider.device,
        device_id=device_id(provider, options),
    )


def gpu_for(gpus: Gpus, provider: Provider, options: Mapping[str, str], env: Mapping[str, str | None]) -> Gpu | None:
    """Only NVIDIA's are known. WebGPU and DirectML are taken to use one where there is one."""
    if not provider.runs_on_a_device or provider.vendor not in ("nvidia", None):
        return None
    # CUDA's variables mean nothing to the others.
    visible = gpus.visible(worker_environment("", env)) if provider.vendor else gpus.installed
    index = device_id(provider, options)
    return visible[index] if index < len(visible) else None


def lock_name(provider: Provider, options: Mapping[str, str], gpu: Gpu | None) -> str:
    return gpu.uuid.replace("/", "-") if gpu else f"{provider.name}-{device_id(provider, options)}"


# TensorRT's caches. Building an engine can take minutes, so each is built once.


_TENSORRT_PREFIX = "ORT_TENSORRT_"
_TABLE_OPTION, _TABLE_VARIABLE = "trt_int8_calibration_table_name", "ORT_TENSORRT_INT8_CALIBRATION_TABLE_NAME"


def engine_folders(spec: SessionSpec, environment: Mapping[str, str], model: str, shared: object) -> tuple[Path, Path]:
    """TensorRT's engine cache, which is one model's, and its timing cache, which both sides share.

    `shared` holds the versions and the GPU; `model` the digests of the model and its feed.
    """

    def key(*parts: object) -> str:
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]

    # Capturing a graph doesn't change the engine, and a profile runs without it.
    variables = {name: value for name, value in environment.items() if name.startswith(_TENSORRT_PREFIX)}
    variables.pop(VARIABLE, None)
    own = {name: value for name, value in spec["providers"][0][1].items() if name != "trt_cuda_graph_enable"}
    table = own.get(_TABLE_OPTION) or variables.get(_TABLE_VARIABLE)
    built_from = [model, files.sha256_of(Path(table)) if table and os.path.isfile(table) else None]
    home = files.cache_folder() / "tensorrt"
    engine = key(own, spec["attributes"], spec["entries"], spec["custom_ops"], variables, built_from, shared)
    return home / f"engine-{engine}", home / f"timing-{key(shared)}"


def with_the_tables_path(
    spec: SessionSpec, environment: Mapping[str, str], root: Path
) -> tuple[SessionSpec, dict[str, str]]:
    """TensorRT looks for an INT8 calibration table in its engine cache. That is ours, so it gets a whole path."""
    (name, own), *others = spec["providers"]
    if table := own.get(_TABLE_OPTION):
        own = {**own, _TABLE_OPTION: str(root / own.get("trt_engine_cache_path", "") / table)}
    variables = dict(environment)
    if table := variables.get(_TABLE_VARIABLE):
        variables[_TABLE_VARIABLE] = str(root / variables.get("ORT_TENSORRT_CACHE_PATH", "") / table)
    return {**spec, "providers": [(name, own), *others]}, variables


def with_engine_cache(
    spec: SessionSpec, environment: Mapping[str, str], engine: Path, timing: Path
) -> tuple[SessionSpec, dict[str, str]]:
    """TensorRT reads its variables only when it gets no option at all, so the cache is set the user's way."""
    own = spec["providers"][0][1]
    variables = sorted(name for name in environment if name.startswith(_TENSORRT_PREFIX))
    if variables and own:
        raise UsageError(
            f"TensorRT would ignore {variables[0]}, because the option {next(iter(own))} is set too. "
            "Give all of its settings as options (tensorrt.trt_*), or all as variables."
        )
    if variables:
        return spec, {
            **environment,
            "ORT_TENSORRT_ENGINE_CACHE_ENABLE": "1",
            "ORT_TENSORRT_CACHE_PATH": str(engine),
            "ORT_TENSORRT_TIMING_CACHE_ENABLE": "1",
            "ORT_TENSORRT_GLOBAL_CACHE_PATH": str(timing),
        }
    cached = {
        "trt_engine_cache_enable": "True",
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(timing),
        **own,
        "trt_engine_cache_path": str(engine),  # a folder shared by two models would serve one the other's engine
    }
    return {**spec, "providers": [(TENSORRT.full_name, cached), *spec["providers"][1:]]}, dict(environment)


# Settings that this build of onnxruntime would ignore without a word.


_OPENMP_PREFIXES = ("OMP_", "KMP_", "GOMP_", "MKL_")


def _binaries(folder: str) -> Iterator[mmap.mmap]:
    for path in Path(folder, "capi").glob("*onnxruntime_p*"):
        if path.suffix in (".so", ".pyd", ".dll") and 0 < path.stat().st_size < 150e6:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield data


@functools.cache
def _mentions(folder: str, text: str) -> bool | None:
    found = [data.find(text.encode() + b"\0") >= 0 for data in _binaries(folder)]
    return any(found) if found else None


@functools.cache
def _session_keys(folder: str) -> list[str]:
    return [key.decode() for data in _binaries(folder) for key in re.findall(rb"session\.[a-z_.0-9]{3,60}", data)]


def ineffective_settings(case: Case, runtime: Runtime, threads_flag: str = "--ort-threads") -> Iterator[Note]:
    folder = runtime.facts.folder
    for name in case.env:
        if name.startswith(_OPENMP_PREFIXES) and case.provider.name != "dnnl":
            if not _mentions(folder, "GOMP_parallel") and not _mentions(folder, "__kmpc_fork_call"):
                instead = "the option spinning" if "WAIT" in name or "BLOCKTIME" in name else threads_flag
                yield Note(f"{name} does nothing: {runtime.label} doesn't use OpenMP. Use {instead}.")
        elif name == "ORT_INTRA_OP_NUM_THREADS" and case.threads != "default":
            yield Note(f"{name} does nothing unless threads are 'default'. Use {threads_flag}.")
    for key in case.options:
        if key.startswith("session.") and _mentions(folder, key) is False:
            near = did_you_mean(key, _session_keys(folder))
            yield Note(f"{runtime.label} doesn't seem to know the option {key}, and ignores unknown ones.{near}")
        elif key.startswith("cpu."):
            yield Note(f"{key} does nothing: the CPU provider takes no options.")
    if "inter_threads" in case.options and case.options.get("execution_mode") != "parallel":
        yield Note("inter_threads does nothing unless execution_mode is parallel.")


# Whether a provider really works here, and if not, why.


_REMOTE = "AzureExecutionProvider"
_NO_HARDWARE = re.compile(
    r"found no device|Failed to get a WebGPU adapter|No supported adapters|no CUDA-capable device"
    r"|no ROCm-capable device|Device \S+ is not available|No devices detected",
    re.IGNORECASE,
)
# As Linux's loader says it, and as onnxruntime says it on Windows.
_MISSING_LIBRARY = re.compile(
    r'([\w.+-]+\.so[.\d]*): cannot open shared object file|depends on "([^"]+\.dll)" which is missing', re.IGNORECASE
)
_DRIVERS = ("libcuda.", "nvcuda.")


class ProviderStatus(NamedTuple):
    state: Literal["works", "absent", "broken"]
    reason: str = ""
    lacks_a_library: bool = False


class Availability:
    def __init__(self, launcher: Launcher, gpus: Gpus, leases: Leases) -> None:
        self._leases = leases
        self._launcher = launcher
        self._gpus = gpus
        self._probed: dict[str, ProviderStatus] = {}

    def installed(self, runtime: Runtime) -> list[Provider]:
        names = [CPU.full_name, *runtime.facts.providers, *runtime.facts.plugins]
        return [provider for name in dict.fromkeys(names) if name != _REMOTE and (provider := providers.lookup(name))]

    def status(
        self,
        runtime: Runtime,
        provider: Provider,
        options: Mapping[str, str],
        variables: Mapping[str, str | None],
    ) -> ProviderStatus:
        if not provider.is_accelerator:
            return ProviderStatus("works")
        if provider.full_name == _REMOTE:
            return ProviderStatus("absent", f"{_REMOTE} calls a service, and computes nothing here that could be timed")
        environment = worker_environment(runtime.python, variables)
        no_hardware = self._missing_hardware(provider, device_id(provider, options), environment)
        if provider not in self.installed(runtime):
            remedy = f"install {provider.package}" if provider.package else "it needs a build that includes it"
            reason = f"{runtime.label} is built without {provider.full_name} ({remedy})"
            return ProviderStatus("absent", f"{reason}, and {no_hardware}" if no_hardware else reason)
        if no_hardware:
            return ProviderStatus("absent", f"{provider.full_name} is installed, but {no_hardware}")
        # Only the options that choose a device or a backend: the others may not suit the probe's model.
        choosing = {key: value for key, value in options.items() if re.search(r"\.(device|backend)_", key)}
        spec = session_spec(runtime, provider, choosing, None)
        key = repr((runtime.python, spec, sorted(environment.items())))
        if key not in self._probed:
            device = lock_name(provider, options, gpu_for(self._gpus, provider, options, variables))
            # A probe would disturb another run's timing, and fail on a GPU that the other has to itself.
            with self._leases.hold(1, device):
                self._probed[key] = self._probe(runtime, provider, spec, environment)
        return self._probed[key]

    def _probe(
        self, runtime: Runtime, provider: Provider, spec: SessionSpec, environment: Mapping[str, str]
    ) -> ProviderStatus:
        with contextlib.closing(self._launcher.start(runtime.python, environment, forkable=False)) as worker:
            try:
                worker.ask(Probe(spec), START_TIMEOUT_S)
            except WorkerError as error:
                return _classify(provider, error)
        return ProviderStatus("works")

    def _missing_hardware(self, provider: Provider, device: int, environment: Mapping[str, str]) -> str | None:
        if provider.vendor == "nvidia":
            if self._gpus.installed and len(visible := self._gpus.visible(environment)) <= device:
                hidden = " to CUDA_VISIBLE_DEVICES" if len(visible) < len(self._gpus.installed) else ""
                return f"there is no GPU {device}: {len(visible)} are visible{hidden}"
            if not self._gpus.installed and not host.has_device_file("nvidia"):
                return "this machine has no NVIDIA GPU"
        if provider.vendor == "amd" and not host.has_device_file("amd"):
            return "this machine has no AMD GPU"
        return None


def loader_cause(error: WorkerError) -> str:
    """onnxruntime often gives the real cause only on stderr."""
    stderr = error.stderr if isinstance(error, Refusal) and str(error)[-60:] not in error.stderr else ""
    return f"{error}\nIts stderr ends:\n{stderr}" if stderr else str(error)


def _classify(provider: Provider, error: WorkerError) -> ProviderStatus:
    cause = loader_cause(error)
    if match := _NO_HARDWARE.search(cause):
        return ProviderStatus("absent", f"{provider.full_name} is installed, but has no hardware here ({match[0]})")
    if match := _MISSING_LIBRARY.search(cause):
        library = match[1] or match[2]
        remedy = f"install {provider.package}, or put" if provider.package else "put"
        remedy = "install NVIDIA's driver" if library.startswith(_DRIVERS) else f"{remedy} it on the library path"
        return ProviderStatus("absent", f"{provider.full_name} needs {library}, which wasn't found ({remedy})", True)
    return ProviderStatus("broken", f"{provider.full_name} is installed but fails to load: {cause}")
