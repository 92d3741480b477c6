"""From a provider and options to the session that a worker builds, and to the device that it runs on."""

import re
from collections.abc import Mapping

from pytest_ortperf.config import options as option_names
from pytest_ortperf.config.providers import CPU, CUDA, TENSORRT, Provider
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.cuda_graphs import Variables, captures_a_graph
from pytest_ortperf.environments.gpus import Gpu, Gpus
from pytest_ortperf.system.workers import worker_environment
from pytest_ortperf.worker.messages import SessionSpec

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
    attributes, entries = option_names.session_settings(options, threads)
    if provider.name == "directml":
        attributes.setdefault("enable_mem_pattern", False)  # which DirectML doesn't support
    return SessionSpec(
        attributes=attributes,
        entries=entries,
        custom_ops=options.get(option_names.CUSTOM_OPS, "").splitlines(),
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
