"""NVIDIA's driver, asked directly. It knows what CUDA will use: a MIG slice, or the GPUs in CUDA's own order."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import uuid

from .messages import CudaDevice, CudaDevices

# From cuda.h.
_COMPUTE_MODE = 20
_EXCLUSIVE_PROCESS = 3


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status:
            raise OSError(f"{function} returned {status}")

    def number(self, function: str, *arguments: object) -> int:
        """For a function whose first argument is its result."""
        result = ctypes.c_int()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value


def visible_devices() -> CudaDevices:
    """Those that this process's variables leave visible. Raises OSError without a driver."""
    driver = _Driver()
    visible = [_describe_device(driver, index) for index in range(driver.number("cuDeviceGetCount"))]
    version = driver.number("cuDriverGetVersion")
    return CudaDevices(visible, (version // 1000, version % 1000 // 10))


def _describe_device(driver: _Driver, index: int) -> CudaDevice:
    device = driver.number("cuDeviceGet", index)
    name = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), device)
    identity = ctypes.create_string_buffer(16)
    driver.call("cuDeviceGetUuid_v2", identity, device)  # which names a MIG slice, and not its GPU
    mode = driver.number("cuDeviceGetAttribute", _COMPUTE_MODE, device)
    return CudaDevice(
        name=name.value.decode(),
        uuid=str(uuid.UUID(bytes=identity.raw)),
        is_exclusive=mode == _EXCLUSIVE_PROCESS,
    )


def start_context(device_id: int) -> None:
    """Make the context that a session would make, so that its time isn't counted as the model's load."""
    with contextlib.suppress(OSError):  # the session will meet the same fault, and name it better
        driver = _Driver()
        device = driver.number("cuDeviceGet", device_id)
        context = ctypes.c_void_p()
        driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
