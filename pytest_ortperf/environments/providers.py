"""Execution providers: the session that a case gets on one, and whether it works on this machine.

`session_spec` turns a provider and a case's options into a description, from which a worker builds the session. The
sections after it deal with CUDA graphs, TensorRT's caches, and settings that a runtime would ignore. `Availability`
tells a provider that is absent from one that is broken.
"""

import contextlib
import functools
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
from pytest_ortperf.domain.errors import OrtperfError, UsageError, WorkerError, did_you_mean
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.gpus import Gpu, Gpus
from pytest_ortperf.system import files, host
from pytest_ortperf.system.leases import Leases
from pytest_ortperf.system.workers import START_TIMEOUT_S, Launcher, Refusal, worker_environment
from pytest_ortperf.worker import engine_cache
from pytest_ortperf.worker.messages import Probe, SessionSpec

Variables = Mapping[str, str | None]
"""A case's environment variables. None unsets one."""

# These providers take only True and False for a switch. Ids and baselines spell it 1 and 0, as for the others.
_SPELLED_OUT = re.compile(
    r"migraphx\.migraphx_(\w+_enable|use_native_calibration_table|exhaustive_tune|\w+_compiled_model)"
    r"|directml\.(disable_metacommands|enable_\w+)"
)


def session_spec(
    runtime: Runtime,
    provider: Provider,
    options: Mapping[str, str],
    threads: int | None,
    variables: Variables | None = None,
) -> SessionSpec:
    is_built_in = provider.full_name in runtime.facts.providers
    plugin = None if is_built_in else runtime.facts.plugins.get(provider.full_name)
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
        providers=_provider_chain(provider, options, threads, is_plugin=bool(plugin)),
        plugin=plugin["module"] if plugin else None,
        preload=provider.vendor == "nvidia",
        device=provider.device,
        device_id=device_id(provider, options),
    )


def _provider_chain(
    provider: Provider, options: Mapping[str, str], threads: int | None, is_plugin: bool
) -> list[tuple[str, dict[str, str]]]:
    """The provider, and then those that take the nodes that it leaves, each with its options."""
    settings = _provider_options(provider, options)
    if is_plugin:
        settings.pop("device_id", None)  # it picks among the plugin's devices instead
    elif provider.name == "openvino":
        settings.setdefault("device_type", "CPU")

    # These two run their own thread pools, and ignore the session's.
    if threads and provider.name == "openvino":
        settings.setdefault("num_of_threads", str(threads))
    if threads and provider.name == "xnnpack":
        settings.setdefault("intra_op_num_threads", str(threads))

    chain = [(provider.full_name, settings)]
    if provider == TENSORRT:
        same_device = {"device_id": settings["device_id"]} if "device_id" in settings else {}
        chain.append((CUDA.full_name, same_device))
    if provider.is_accelerator:
        chain.append((CPU.full_name, {}))
    return chain


def _provider_options(provider: Provider, options: Mapping[str, str]) -> dict[str, str]:
    """The case's options for this provider, as it takes them: `cuda.device_id` becomes `device_id`."""
    prefix = f"{provider.name}."
    taken = {}
    for key, value in options.items():
        if key.startswith(prefix):
            if _SPELLED_OUT.fullmatch(key):
                value = {"1": "True", "0": "False"}.get(value, value)
            taken[key.removeprefix(prefix)] = value
    return taken


def binder_for(spec: SessionSpec) -> str | None:
    """The function with which an application would use this session's IO binding."""
    if not spec["io_binding"]:
        return None
    return "run_in_place" if spec["captures"] else "run_bound"


def device_id(provider: Provider, options: Mapping[str, str]) -> int:
    return int(_provider_options(provider, options).get("device_id", 0))


def gpu_for(gpus: Gpus, provider: Provider, options: Mapping[str, str], env: Variables) -> Gpu | None:
    """The GPU that a case runs on. Only NVIDIA's are known. WebGPU and DirectML are taken to use one, if any."""
    if not provider.runs_on_a_device or provider.vendor not in ("nvidia", None):
        return None
    # CUDA's variables mean nothing to the others.
    visible = gpus.visible(worker_environment("", env)) if provider.vendor else gpus.installed
    index = device_id(provider, options)
    return visible[index] if index < len(visible) else None


def lock_name(provider: Provider, options: Mapping[str, str], gpu: Gpu | None) -> str:
    """The name by which runs take turns on the case's device."""
    if gpu:
        return gpu.uuid.replace("/", "-")
    return f"{provider.name}-{device_id(provider, options)}"


# CUDA graphs, which run a whole model in one launch, on the addresses that they were captured with.


_CUDA_GRAPH_OPTIONS = ("cuda.enable_cuda_graph", "tensorrt.trt_cuda_graph_enable", "tensorrt_rtx.enable_cuda_graph")
_CUDA_GRAPH_VARIABLE = "ORT_TENSORRT_CUDA_GRAPH_ENABLE"


def captures_a_graph(provider: Provider, options: Mapping[str, str], variables: Variables) -> bool:
    for key in _CUDA_GRAPH_OPTIONS:
        if provider_of(key) == provider.name and options.get(key) in ("1", "True"):
            return True
    value = variables.get(_CUDA_GRAPH_VARIABLE, os.environ.get(_CUDA_GRAPH_VARIABLE))
    return provider == TENSORRT and value not in (None, "", "0")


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
    without_graphs = {key: value for key, value in options.items() if key not in _CUDA_GRAPH_OPTIONS}
    if captures_a_graph(provider, options, variables):
        without_graphs["io_binding"] = "true"  # which the graph implied
    blocking = "CUDA_LAUNCH_BLOCKING" if provider.vendor == "nvidia" else "HIP_LAUNCH_BLOCKING"
    return without_graphs, {**variables, blocking: "1", _CUDA_GRAPH_VARIABLE: None}


# TensorRT's caches for a model's session. `worker/engine_cache.py` explains the rules.


_TABLE_OPTION = "trt_int8_calibration_table_name"
_TABLE_VARIABLE = "ORT_TENSORRT_INT8_CALIBRATION_TABLE_NAME"


def engine_folders(spec: SessionSpec, environment: Mapping[str, str], model: str, shared: object) -> tuple[Path, Path]:
    """TensorRT's engine cache, which is one model's, and its timing cache, which both sides share.

    `shared` holds the versions and the GPU; `model` the digests of the model and its feed.
    """
    options = dict(spec["providers"][0][1])
    variables = engine_cache.tensorrt_variables(environment)
    # Capturing a graph doesn't change the engine, and a profile runs without it.
    options.pop("trt_cuda_graph_enable", None)
    variables.pop(_CUDA_GRAPH_VARIABLE, None)

    table = options.get(_TABLE_OPTION) or variables.get(_TABLE_VARIABLE)
    table_digest = files.sha256_of(Path(table)) if table and os.path.isfile(table) else None
    engine_key = engine_cache.folder_key(
        options, spec["attributes"], spec["entries"], spec["custom_ops"], variables, [model, table_digest], shared
    )
    home = files.cache_folder() / "tensorrt"
    return home / f"engine-{engine_key}", home / f"timing-{engine_cache.folder_key(shared)}"


def with_engine_cache(
    spec: SessionSpec, environment: Mapping[str, str], engine: Path, timing: Path
) -> tuple[SessionSpec, dict[str, str]]:
    """The session and its environment with the caches on: by variables if the user sets any, else by options."""
    (_, users_options), *fallbacks = spec["providers"]
    users_variables = engine_cache.tensorrt_variables(environment)
    if users_variables and users_options:
        raise UsageError(
            f"TensorRT would ignore {min(users_variables)}, because the option {next(iter(users_options))} is set too. "
            "Give all of its settings as options (tensorrt.trt_*), or all as variables."
        )
    if users_variables:
        return spec, engine_cache.merged(engine_cache.as_variables(str(engine), str(timing)), environment)

    options = engine_cache.merged(engine_cache.as_options(str(engine), str(timing)), users_options)
    return {**spec, "providers": [(TENSORRT.full_name, options), *fallbacks]}, dict(environment)


def with_the_tables_path(
    spec: SessionSpec, environment: Mapping[str, str], root: Path
) -> tuple[SessionSpec, dict[str, str]]:
    """TensorRT looks for an INT8 calibration table in its engine cache. That is ours, so it gets a whole path."""
    (name, options), *fallbacks = spec["providers"]
    if options.get(_TABLE_OPTION):
        folder = root / options.get(engine_cache.ENGINE_FOLDER_OPTION, "")
        options = {**options, _TABLE_OPTION: str(folder / options[_TABLE_OPTION])}

    variables = dict(environment)
    if variables.get(_TABLE_VARIABLE):
        folder = root / variables.get(engine_cache.ENGINE_FOLDER_VARIABLE, "")
        variables[_TABLE_VARIABLE] = str(folder / variables[_TABLE_VARIABLE])
    return {**spec, "providers": [(name, options), *fallbacks]}, variables


# Settings that this build of onnxruntime would ignore without a word.


_OPENMP_PREFIXES = ("OMP_", "KMP_", "GOMP_", "MKL_")


def ineffective_settings(case: Case, runtime: Runtime, threads_flag: str = "--ort-threads") -> Iterator[Note]:
    folder = runtime.facts.folder
    for name in case.env:
        if name.startswith(_OPENMP_PREFIXES) and case.provider.name != "dnnl":
            uses_openmp = _mentions(folder, "GOMP_parallel") or _mentions(folder, "__kmpc_fork_call")
            if not uses_openmp:
                is_about_waiting = "WAIT" in name or "BLOCKTIME" in name
                instead = "the option spinning" if is_about_waiting else threads_flag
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


@functools.cache
def _mentions(folder: str, text: str) -> bool | None:
    """Whether the runtime's binaries hold this string. None if there is no binary to search."""
    answers = [data.find(text.encode() + b"\0") >= 0 for data in _binaries(folder)]
    return any(answers) if answers else None


@functools.cache
def _session_keys(folder: str) -> list[str]:
    return [key.decode() for data in _binaries(folder) for key in re.findall(rb"session\.[a-z_.0-9]{3,60}", data)]


def _binaries(folder: str) -> Iterator[mmap.mmap]:
    """onnxruntime's compiled Python module, which holds the name of every setting that it knows."""
    for path in Path(folder, "capi").glob("*onnxruntime_p*"):
        if path.suffix in (".so", ".pyd", ".dll") and 0 < path.stat().st_size < 150e6:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield data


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
# For each major version of CUDA, from its release notes.
_LEAST_DRIVERS = {12: 525, 13: 580}


class ProviderStatus(NamedTuple):
    state: Literal["works", "absent", "broken"]
    reason: str = ""
    lacks_a_library: bool = False


class Availability:
    """Tells whether a provider works here. A wheel lists providers that it can't load, so its list isn't enough.

    An accelerator is absent if the runtime is built without it, or if its hardware is missing. Otherwise a worker
    probes it with a tiny model. If that fails, the error tells a missing device or library, which count as absent,
    from a provider that is broken. `_probed` keeps each probe's result, by runtime, session and environment.
    """

    def __init__(self, launcher: Launcher, gpus: Gpus, leases: Leases) -> None:
        self._leases = leases
        self._launcher = launcher
        self._gpus = gpus
        self._probed: dict[str, ProviderStatus] = {}

    def installed(self, runtime: Runtime) -> list[Provider]:
        names = dict.fromkeys([CPU.full_name, *runtime.facts.providers, *runtime.facts.plugins])
        looked_up = [providers.lookup(name) for name in names if name != _REMOTE]
        return [provider for provider in looked_up if provider]

    def status(
        self, runtime: Runtime, provider: Provider, options: Mapping[str, str], variables: Variables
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
        device_options = {key: value for key, value in options.items() if re.search(r"\.(device|backend)_", key)}
        spec = session_spec(runtime, provider, device_options, None)
        key = repr((runtime.python, spec, sorted(environment.items())))
        if key not in self._probed:
            gpu = gpu_for(self._gpus, provider, options, variables)
            # A probe would disturb another run's timing, and fail on a GPU that the other has to itself.
            with self._leases.hold(1, lock_name(provider, options, gpu)):
                status = self._probe(runtime, provider, spec, environment)
            if status.state != "works":
                status = _with_too_old_a_driver(runtime, provider, gpu) or status
            self._probed[key] = status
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
            if self._gpus.installed:
                visible = self._gpus.visible(environment)
                if len(visible) <= device:
                    hidden = " to CUDA_VISIBLE_DEVICES" if len(visible) < len(self._gpus.installed) else ""
                    return f"there is no GPU {device}: {len(visible)} are visible{hidden}"
            elif not host.has_device_file("nvidia"):
                return "this machine has no NVIDIA GPU"
        if provider.vendor == "amd" and not host.has_device_file("amd"):
            return "this machine has no AMD GPU"
        return None


def _with_too_old_a_driver(runtime: Runtime, provider: Provider, gpu: Gpu | None) -> ProviderStatus | None:
    """None if the driver is new enough. One that isn't may also look like a missing device or library."""
    if provider.vendor != "nvidia" or gpu is None or gpu.newest_cuda is None:
        return None
    needed = runtime.cuda_for(provider)
    if needed is None or needed <= gpu.newest_cuda:
        return None
    least = f" to {_LEAST_DRIVERS[needed]} or later" if needed in _LEAST_DRIVERS else ""
    return ProviderStatus(
        "broken",
        f"{provider.full_name} is built for CUDA {needed}, and NVIDIA's driver here runs only CUDA {gpu.newest_cuda} "
        f"(upgrade the driver{least}, or install onnxruntime's build for CUDA {gpu.newest_cuda})",
    )


def _classify(provider: Provider, error: WorkerError) -> ProviderStatus:
    name = provider.full_name
    cause = loader_cause(error)
    no_hardware = _NO_HARDWARE.search(cause)
    if no_hardware:
        return ProviderStatus("absent", f"{name} is installed, but has no hardware here ({no_hardware[0]})")

    missing = _MISSING_LIBRARY.search(cause)
    if not missing:
        return ProviderStatus("broken", f"{name} is installed but fails to load: {cause}")

    library = missing[1] or missing[2]
    if library.startswith(_DRIVERS):
        remedy = "install NVIDIA's driver"
    elif provider.package:
        remedy = f"install {provider.package}, or put it on the library path"
    else:
        remedy = "put it on the library path"
    return ProviderStatus("absent", f"{name} needs {library}, which wasn't found ({remedy})", lacks_a_library=True)


def lacks_an_operator(error: OrtperfError) -> bool:
    """Whether onnxruntime refused a model because the provider has no kernel for one of its operators."""
    return " NOT_IMPLEMENTED " in str(error) or "is not a registered function/op" in str(error)


def loader_cause(error: WorkerError) -> str:
    """The error, with the end of stderr unless that repeats it. onnxruntime often gives the real cause only there."""
    if isinstance(error, Refusal) and error.stderr and str(error)[-60:] not in error.stderr:
        return f"{error}\nIts stderr ends:\n{error.stderr}"
    return str(error)
