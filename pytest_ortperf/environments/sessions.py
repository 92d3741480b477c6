"""From a provider and options to the session that a worker builds."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from pytest_ortperf.config import options as option_names
from pytest_ortperf.config.providers import CPU, CUDA, TENSORRT, Provider
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.system import files
from pytest_ortperf.worker.messages import SessionSpec

_GRAPH_CAPTURE = ("cuda.enable_cuda_graph", "tensorrt.trt_cuda_graph_enable")
_TENSORRT_PREFIX = "ORT_TENSORRT_"


def _own_options(provider: Provider, options: Mapping[str, str]) -> dict[str, str]:
    prefix = f"{provider.name}."
    return {key.removeprefix(prefix): value for key, value in options.items() if key.startswith(prefix)}


def device_id(provider: Provider, options: Mapping[str, str]) -> int:
    return int(_own_options(provider, options).get("device_id", 0))


def captures_a_graph(options: Mapping[str, str]) -> bool:
    return any(options.get(key) in ("1", "True") for key in _GRAPH_CAPTURE)


def binder_for(spec: SessionSpec) -> str | None:
    """The function with which an application would use this session's IO binding."""
    return None if not spec["io_binding"] else "run_in_place" if spec["device"] == "cuda" else "run_bound"


def session_spec(runtime: Runtime, provider: Provider, options: Mapping[str, str], threads: int | None) -> SessionSpec:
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
    attributes, entries = option_names.session_settings(options, threads)
    if provider.name == "directml":
        attributes.setdefault("enable_mem_pattern", False)  # which DirectML doesn't support
    return SessionSpec(
        attributes=attributes,
        entries=entries,
        custom_ops=options.get(option_names.CUSTOM_OPS, "").splitlines(),
        # A captured graph replays fixed addresses, which only IO binding gives.
        io_binding=options.get("io_binding") == "true" or captures_a_graph(options),
        binder=None,
        providers=chain,
        plugin=plugin["module"] if plugin else None,
        preload=provider.vendor == "nvidia",
        device=provider.device,
        device_id=device_id(provider, options),
    )


def engine_folders(spec: SessionSpec, environment: Mapping[str, str], model: str, shared: object) -> tuple[Path, Path]:
    """TensorRT's engine cache, which is one model's, and its timing cache, which both sides share.

    `shared` holds the versions and the GPU; `model` the digests of the model and its feed.
    """

    def key(*parts: object) -> str:
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]

    variables = {name: value for name, value in environment.items() if name.startswith(_TENSORRT_PREFIX)}
    home = files.cache_folder() / "tensorrt"
    return home / f"engine-{key(spec, variables, model, shared)}", home / f"timing-{key(shared)}"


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
