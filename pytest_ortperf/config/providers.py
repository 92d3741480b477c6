"""Execution providers, by every name that people use for them."""

import re
from typing import NamedTuple

from pytest_ortperf.domain.errors import UsageError, did_you_mean

_SUFFIX = "ExecutionProvider"


class Provider(NamedTuple):
    name: str
    """As in ids."""
    full_name: str
    package: str | None = None
    """What to install for it, where a wheel exists."""
    vendor: str | None = None
    """Whose GPU it needs."""
    device: str = "cpu"
    """Where IO binding leaves its tensors."""
    builds_engines: bool = False
    """It compiles a model by timing kernels, so that builds are slow, worth caching, and differ from each other."""
    queues_work: bool = False
    """A node's time in a profile is only that of handing it to the device, and nothing makes it wait."""
    is_opt_in: bool = False
    """It comes with the plain wheel, so having it doesn't show that anybody uses it."""
    leaves_files: bool = False
    """Its sessions make temporary files, which stay behind if the process is killed."""

    @property
    def is_accelerator(self) -> bool:
        """Whether it takes nodes from onnxruntime's own CPU provider, and runs them in a way of its own."""
        return self != CPU

    @property
    def runs_on_a_device(self) -> bool:
        return self.device != "cpu" or self.vendor is not None

    @property
    def forks_safely(self) -> bool:
        """Drivers and other libraries' thread pools don't survive a fork."""
        return not self.is_accelerator


CPU = Provider("cpu", "CPU" + _SUFFIX, "onnxruntime")
CUDA = Provider("cuda", "CUDA" + _SUFFIX, "onnxruntime-gpu[cuda,cudnn]", "nvidia", "cuda")
TENSORRT = Provider("tensorrt", "Tensorrt" + _SUFFIX, "pytest-ortperf[tensorrt]", "nvidia", "cuda", builds_engines=True)
KNOWN = (
    CPU,
    CUDA,
    TENSORRT,
    Provider("tensorrt_rtx", "NvTensorRTRTX" + _SUFFIX, "onnxruntime-ep-nv-tensorrt-rtx", "nvidia", "cuda"),
    Provider("openvino", "OpenVINO" + _SUFFIX, "onnxruntime-openvino"),
    Provider("webgpu", "WebGpu" + _SUFFIX, "onnxruntime-ep-webgpu", device="webgpu", queues_work=True),
    Provider("dnnl", "Dnnl" + _SUFFIX),
    Provider("directml", "Dml" + _SUFFIX, "onnxruntime-directml", device="dml", queues_work=True),
    Provider("coreml", "CoreML" + _SUFFIX, is_opt_in=True, leaves_files=True),
    # To onnxruntime, "cuda" means NVIDIA's memory. So these two hand their outputs to the host.
    Provider("rocm", "ROCM" + _SUFFIX, "onnxruntime-rocm", "amd"),
    Provider("migraphx", "MIGraphX" + _SUFFIX, "onnxruntime-migraphx", "amd"),
    Provider("qnn", "QNN" + _SUFFIX, "onnxruntime-qnn"),
    Provider("xnnpack", "Xnnpack" + _SUFFIX),
)
_BY_NAME = {
    name: provider
    for provider in KNOWN
    for name in (provider.name, provider.full_name.lower(), provider.full_name.removesuffix(_SUFFIX).lower())
}
_BY_NAME |= {"trt": TENSORRT, "onednn": _BY_NAME["dnnl"]}
_SUCCESSORS = {
    "mkldnn": "dnnl",
    "mkldnn_openmp": "dnnl",
    "ngraph": "openvino",
    "cpu_openmp": "cpu",
    "mklml": "cpu",
}


def lookup(text: str) -> Provider | None:
    """A known provider by any of its names, or an unknown one by its full name."""
    name = text.strip()
    known = _BY_NAME.get(name.lower().replace("-", "_"))
    if known:
        return known
    if re.fullmatch(rf"\w+{_SUFFIX}", name, re.ASCII):
        return Provider(name.removesuffix(_SUFFIX).lower(), name)
    return None


def parse_provider(value: object, what: str, notices: list[str]) -> Provider:
    text = str(value).strip()
    successor = _SUCCESSORS.get(text.lower())
    if successor:
        notices.append(f"The provider {text} no longer exists; its successor, {successor}, is used.")
        text = successor
    provider = lookup(text)
    names = [known.name for known in KNOWN]
    if provider and provider not in KNOWN and _looks_misspelled(provider.name):
        provider = None
        text = text.removesuffix(_SUFFIX)
    if provider is None:
        raise UsageError(
            f"{what}: unknown provider {str(value)!r}.{did_you_mean(text, names)} "
            f"Use one of {', '.join(names)}, or a full name such as VitisAI{_SUFFIX}."
        )
    return provider


def _looks_misspelled(name: str) -> bool:
    import difflib

    return bool(difflib.get_close_matches(name, [known.name for known in KNOWN], cutoff=0.85))
