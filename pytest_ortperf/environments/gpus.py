"""NVIDIA GPUs. Nothing here fails or hangs a run.

CUDA's driver says which ones a process will use. NVML says how busy they are, or GPUtil where NVML is missing.
"""

import contextlib
import functools
import math
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pytest_ortperf.worker.messages import CudaDevices

T = TypeVar("T")
AskCuda = Callable[[Mapping[str, str | None]], CudaDevices | None]
"""Given CUDA's variables. None if there is no driver, or it has no device to show."""
_TIMEOUT_S = 10.0
# NVML's bits for a power cap, and for hardware, thermal and power-brake slowdowns.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


@dataclass(frozen=True)
class Gpu:
    index: int | None
    """NVML's number for it. None if NVML doesn't list it, as for a MIG slice."""
    uuid: str
    name: str
    driver: str
    is_exclusive: bool = False
    """Only one process at a time may use it."""


@dataclass(frozen=True)
class GpuReading:
    load_percent: float | None = None
    used_bytes: float | None = None
    process_bytes: Mapping[int, int | None] | None = None
    throttles: tuple[str, ...] = ()
    computing: int = 0
    """How many processes compute on it. Those that only draw, such as a desktop, don't count."""


class Gpus:
    def __init__(self, timeout_s: float = _TIMEOUT_S, ask_cuda: AskCuda = lambda variables: None) -> None:
        self._timeout_s, self._ask_cuda = timeout_s, ask_cuda
        self._stuck = False
        self._visible: dict[tuple[str | None, ...], list[Gpu]] = {}

    def visible(self, environment: Mapping[str, str]) -> list[Gpu]:
        """In CUDA's order, so that a device id indexes the list."""
        variables = {name: environment.get(name) for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")}
        if (key := tuple(variables.values())) not in self._visible:
            answer = self._ask_cuda(variables)
            self._visible[key] = self._as_cuda_has_them(answer) if answer else self._by_the_variable(key[0])
        return self._visible[key]

    def _as_cuda_has_them(self, answer: CudaDevices) -> list[Gpu]:
        listed = {gpu.uuid: gpu for gpu in self.installed}
        driver = self.installed[0].driver if self.installed else answer.driver
        found = []
        for device in answer.devices:
            uuid = f"{'MIG' if 'MIG' in device['name'] else 'GPU'}-{device['uuid']}"
            gpu = listed.get(uuid) or Gpu(None, uuid, device["name"], driver)
            found.append(replace(gpu, is_exclusive=device["is_exclusive"]))
        return found

    def _by_the_variable(self, listed: str | None) -> list[Gpu]:
        """For when CUDA's driver doesn't answer."""
        if listed is None:
            return self.installed
        visible = []
        for word in map(str.strip, listed.split(",")):
            match = [gpu for gpu in self.installed if word and (word == str(gpu.index) or gpu.uuid.startswith(word))]
            if not match:
                break  # as CUDA does, at the first entry that it can't use
            visible.append(match[0])
        return visible

    @functools.cached_property
    def installed(self) -> list[Gpu]:
        return self._guarded(_nvml_list) or self._guarded(_gputil_list) or []

    def read(self, gpu: Gpu) -> GpuReading:
        if gpu.index is None:
            return GpuReading()
        return self._guarded(lambda: _nvml_read(gpu)) or self._guarded(lambda: _gputil_read(gpu)) or GpuReading()

    def _guarded(self, query: Callable[[], T]) -> T | None:
        """A faulty driver can block for ever. After one such wait we stop asking."""
        answers: list[T] = []

        def ask() -> None:
            with contextlib.suppress(Exception):
                answers.append(query())

        if not self._stuck:
            thread = threading.Thread(target=ask, daemon=True)
            thread.start()
            thread.join(self._timeout_s)
            self._stuck = thread.is_alive()
        return answers[0] if answers else None


def _nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _nvml_list() -> list[Gpu]:
    nvml = _nvml()
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    driver = os.fsdecode(nvml.nvmlSystemGetDriverVersion())
    return [
        Gpu(
            index,
            os.fsdecode(nvml.nvmlDeviceGetUUID(handle)),
            os.fsdecode(nvml.nvmlDeviceGetName(handle)),
            driver,
        )
        for index, handle in enumerate(handles)
    ]


def _nvml_read(gpu: Gpu) -> GpuReading:
    nvml = _nvml()
    handle = nvml.nvmlDeviceGetHandleByIndex(gpu.index)

    def ask(function: str) -> Any:
        try:
            return getattr(nvml, function)(handle)
        except (nvml.NVMLError, AttributeError):  # many queries are unsupported under MIG or WSL
            return None

    computing = ask("nvmlDeviceGetComputeRunningProcesses")
    # WebGPU and DirectML go through the graphics driver.
    processes = None if computing is None else [*computing, *(ask("nvmlDeviceGetGraphicsRunningProcesses") or ())]
    reasons = ask("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
    return GpuReading(
        load_percent=getattr(ask("nvmlDeviceGetUtilizationRates"), "gpu", None),
        used_bytes=getattr(ask("nvmlDeviceGetMemoryInfo"), "used", None),
        process_bytes=None if processes is None else {item.pid: item.usedGpuMemory for item in processes},
        throttles=tuple(sorted({name for bit, name in _THROTTLES.items() if reasons & bit})),
        computing=len(computing or ()),
    )


def _gputil() -> list[Any]:
    # Its import of distutils warns, and a project's `filterwarnings = error` would make that a failure.
    with warnings.catch_warnings(action="ignore"):
        import GPUtil

    return list(GPUtil.getGPUs())


def _gputil_list() -> list[Gpu]:
    return [Gpu(gpu.id, gpu.uuid, gpu.name, gpu.driver) for gpu in _gputil()]


def _gputil_read(gpu: Gpu) -> GpuReading:
    found = next(item for item in _gputil() if item.id == gpu.index)
    return GpuReading(
        load_percent=None if math.isnan(found.load) else found.load * 100,
        used_bytes=None if math.isnan(found.memoryUsed) else found.memoryUsed * 2**20,
    )
