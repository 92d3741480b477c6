"""NVIDIA GPUs. Nothing here fails or hangs a run.

CUDA's driver says which ones a process will use. NVML says how busy they are, or GPUtil where NVML is missing.
"""

import contextlib
import functools
import math
import os
import threading
import warnings
from collections.abc import Callable, Collection, Mapping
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
    """NVML's number for it. None if NVML doesn't list it, as for a MIG slice, which it finds by its UUID."""
    uuid: str
    name: str
    driver: str
    is_exclusive: bool = False
    """Only one process at a time may use it."""
    newest_cuda: int | None = None
    """The latest major version of CUDA that its driver can run."""


@dataclass(frozen=True)
class GpuReading:
    load_percent: float | None = None
    used_bytes: float | None = None
    process_bytes: Mapping[int, int | None] | None = None
    throttles: tuple[str, ...] = ()
    computing: int = 0
    """How many processes compute on it. Those that only draw, such as a desktop, don't count."""
    total_bytes: float | None = None

    def bytes_held_by(self, pids: Collection[int], idle: "GpuReading | None") -> float | None:
        """None if that can't be told. `idle` is a reading from before those processes started."""
        listed = self.process_bytes or {}
        own = sum(listed.get(pid) or 0 for pid in pids)
        if own or idle is None:
            return own or None

        # In a container, NVML's process ids aren't ours. So ours are those that have come since.
        of_newcomers = sum(held or 0 for pid, held in listed.items() if pid not in (idle.process_bytes or {}))
        if of_newcomers:
            return of_newcomers
        # What another process frees meanwhile would be taken off the total.
        if idle.computing or idle.used_bytes is None or self.used_bytes is None:
            return None
        return max(0, self.used_bytes - idle.used_bytes) or None


class Gpus:
    """Lists and reads the GPUs. A query that fails gives no GPU, or an empty reading.

    State:
        _stuck: a query has timed out, so no more are made.
        _visible: the answers of `visible`, by the values of CUDA's variables.
    """

    def __init__(self, timeout_s: float = _TIMEOUT_S, ask_cuda: AskCuda = lambda variables: None) -> None:
        self._timeout_s = timeout_s
        self._ask_cuda = ask_cuda
        self._stuck = False
        self._visible: dict[tuple[str | None, ...], list[Gpu]] = {}

    def visible(self, environment: Mapping[str, str]) -> list[Gpu]:
        """In CUDA's order, so that a device id indexes the list."""
        variables = {name: environment.get(name) for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")}
        key = tuple(variables.values())
        if key not in self._visible:
            answer = self._ask_cuda(variables)
            if answer:
                self._visible[key] = self._as_cuda_has_them(answer)
            else:
                self._visible[key] = self._by_the_variable(variables["CUDA_VISIBLE_DEVICES"])
        return self._visible[key]

    def _as_cuda_has_them(self, answer: CudaDevices) -> list[Gpu]:
        by_uuid = {gpu.uuid: gpu for gpu in self.installed}
        major, minor = answer.newest_cuda
        driver = self.installed[0].driver if self.installed else f"for CUDA {major}.{minor}"
        visible = []
        for device in answer.devices:
            prefix = "MIG" if "MIG" in device["name"] else "GPU"
            uuid = f"{prefix}-{device['uuid']}"
            gpu = by_uuid.get(uuid) or Gpu(None, uuid, device["name"], driver)
            visible.append(replace(gpu, is_exclusive=device["is_exclusive"], newest_cuda=major))
        return visible

    def _by_the_variable(self, listed: str | None) -> list[Gpu]:
        """For when CUDA's driver doesn't answer. Each entry is a GPU's number, or the start of its UUID."""
        if listed is None:
            return self.installed
        visible = []
        for entry in map(str.strip, listed.split(",")):
            matching = [gpu for gpu in self.installed if entry == str(gpu.index) or gpu.uuid.startswith(entry)]
            if not entry or not matching:
                break  # as CUDA does, at the first entry that it can't use
            visible.append(matching[0])
        return visible

    @functools.cached_property
    def installed(self) -> list[Gpu]:
        return self._guarded(_nvml_list) or self._guarded(_gputil_list) or []

    def read(self, gpu: Gpu) -> GpuReading:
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
    driver = os.fsdecode(nvml.nvmlSystemGetDriverVersion())
    gpus = []
    for index in range(nvml.nvmlDeviceGetCount()):
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid = os.fsdecode(nvml.nvmlDeviceGetUUID(handle))
        name = os.fsdecode(nvml.nvmlDeviceGetName(handle))
        gpus.append(Gpu(index, uuid, name, driver))
    return gpus


def _nvml_read(gpu: Gpu) -> GpuReading:
    nvml = _nvml()
    if gpu.index is None:
        handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
    else:
        handle = nvml.nvmlDeviceGetHandleByIndex(gpu.index)

    def ask(function: str) -> Any:
        try:
            return getattr(nvml, function)(handle)
        except (nvml.NVMLError, AttributeError):  # many queries are unsupported under MIG or WSL
            return None

    computing = ask("nvmlDeviceGetComputeRunningProcesses")
    process_bytes = None
    if computing is not None:
        # WebGPU and DirectML go through the graphics driver.
        drawing = ask("nvmlDeviceGetGraphicsRunningProcesses") or ()
        process_bytes = {process.pid: process.usedGpuMemory for process in (*computing, *drawing)}

    reasons = ask("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
    memory = ask("nvmlDeviceGetMemoryInfo")
    return GpuReading(
        load_percent=getattr(ask("nvmlDeviceGetUtilizationRates"), "gpu", None),
        used_bytes=getattr(memory, "used", None),
        total_bytes=getattr(memory, "total", None),
        process_bytes=process_bytes,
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
    reading = next(listed for listed in _gputil() if listed.id == gpu.index)
    return GpuReading(
        load_percent=None if math.isnan(reading.load) else reading.load * 100,
        used_bytes=None if math.isnan(reading.memoryUsed) else reading.memoryUsed * 2**20,
        total_bytes=None if math.isnan(reading.memoryTotal) else reading.memoryTotal * 2**20,
    )
