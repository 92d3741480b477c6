"""NVIDIA GPUs, through NVML, or GPUtil where NVML is missing. Nothing here fails or hangs a run."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
_TIMEOUT_S = 10.0
# NVML's bits for a power cap, and for hardware, thermal and power-brake slowdowns.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    driver: str


@dataclass(frozen=True)
class Reading:
    load_percent: float | None = None
    used_bytes: float | None = None
    process_bytes: Mapping[int, int | None] | None = None
    throttles: tuple[str, ...] = ()


class Gpus:
    def __init__(self, timeout_s: float = _TIMEOUT_S) -> None:
        self._timeout_s = timeout_s
        self._stuck = False

    def visible(self, environment: Mapping[str, str]) -> list[Gpu]:
        """In CUDA's order, so that a device id indexes the list."""
        listed = environment.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return self.installed
        visible = []
        for word in map(str.strip, listed.split(",")):
            if word.startswith("MIG-") and self.installed:
                visible.append(
                    Gpu(
                        self.installed[0].index,
                        word,
                        f"{self.installed[0].name} MIG",
                        self.installed[0].driver,
                    )
                )
                continue
            match = [gpu for gpu in self.installed if word and (word == str(gpu.index) or gpu.uuid.startswith(word))]
            if not match:
                break  # as CUDA does, at the first entry that it can't use
            visible.append(match[0])
        return visible

    @functools.cached_property
    def installed(self) -> list[Gpu]:
        return self._guarded(_nvml_list) or self._guarded(_gputil_list) or []

    def read(self, gpu: Gpu) -> Reading:
        return self._guarded(lambda: _nvml_read(gpu)) or self._guarded(lambda: _gputil_read(gpu)) or Reading()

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


def _nvml_read(gpu: Gpu) -> Reading:
    nvml = _nvml()
    handle = nvml.nvmlDeviceGetHandleByIndex(gpu.index)

    def ask(function: str) -> Any:
        try:
            return getattr(nvml, function)(handle)
        except (nvml.NVMLError, AttributeError):  # many queries are unsupported under MIG or WSL
            return None

    processes = ask("nvmlDeviceGetComputeRunningProcesses")
    reasons = ask("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
    return Reading(
        load_percent=getattr(ask("nvmlDeviceGetUtilizationRates"), "gpu", None),
        used_bytes=getattr(ask("nvmlDeviceGetMemoryInfo"), "used", None),
        process_bytes=None if processes is None else {item.pid: item.usedGpuMemory for item in processes},
        throttles=tuple(sorted({name for bit, name in _THROTTLES.items() if reasons & bit})),
    )


def _gputil() -> list[Any]:
    import GPUtil

    return list(GPUtil.getGPUs())


def _gputil_list() -> list[Gpu]:
    return [Gpu(gpu.id, gpu.uuid, gpu.name, gpu.driver) for gpu in _gputil()]


def _gputil_read(gpu: Gpu) -> Reading:
    found = next(item for item in _gputil() if item.id == gpu.index)
    return Reading(
        load_percent=None if math.isnan(found.load) else found.load * 100,
        used_bytes=None if math.isnan(found.memoryUsed) else found.memoryUsed * 2**20,
    )
