"""Which device a provider runs on."""

from collections.abc import Mapping

from pytest_ortperf.config.providers import Provider
from pytest_ortperf.environments import sessions
from pytest_ortperf.environments.builds import worker_environment
from pytest_ortperf.environments.gpus import Gpu, Gpus


def gpu_for(gpus: Gpus, provider: Provider, options: Mapping[str, str], env: Mapping[str, str | None]) -> Gpu | None:
    """Only NVIDIA's are known. WebGPU and DirectML are taken to use one where there is one."""
    if not provider.runs_on_a_device or provider.vendor not in ("nvidia", None):
        return None
    # CUDA's variables mean nothing to the others.
    visible = gpus.visible(worker_environment("", env)) if provider.vendor else gpus.installed
    index = sessions.device_id(provider, options)
    return visible[index] if index < len(visible) else None


def lock_name(provider: Provider, options: Mapping[str, str], gpu: Gpu | None) -> str:
    return gpu.uuid.replace("/", "-") if gpu else f"{provider.name}-{sessions.device_id(provider, options)}"
