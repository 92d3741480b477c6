"""NVIDIA's driver, asked directly. It knows what CUDA will use: a MIG slice, or the GPUs in CUDA's own order."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import uuid

from .messages import CudaDevice, CudaDevices

# From cuda.h.
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise OSError(f"{function} returned {status}")

    def number(self, function: str, *arguments: object) -> int:
        """For a function whose first argument is its result."""
        result = ctypes.c_int()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value


def devices() -> CudaDevices:
    """Those that this process's variables leave visible. Raises OSError without a driver."""
    driver, found = _Driver(), []
    for index in range(driver.number("cuDeviceGetCount")):
        device, name, identity = driver.number("cuDeviceGet", index), _buffer(256), _buffer(16)
        driver.call("cuDeviceGetName", name, len(name), device)
        driver.call("cuDeviceGetUuid_v2", identity, device)  # which names a MIG slice, and not its GPU
        mode = driver.number("cuDeviceGetAttribute", _COMPUTE_MODE, device)
        found.append(
            CudaDevice(
                name=name.value.decode(),
                uuid=str(uuid.UUID(bytes=identity.raw)),
                is_exclusive=mode == _EXCLUSIVE_PROCESS,
            )
        )
    version = driver.number("cuDriverGetVersion")
    return CudaDevices(found, f"for CUDA {version // 1000}.{version % 1000 // 10}")


def _buffer(size: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(size)


def start(device_id: int) -> None:
    """Make the context that a session would make, so that its time isn't counted as the model's load."""
    with contextlib.suppress(OSError):  # the session will meet the same fault, and name it better
        driver = _Driver()
        driver.call(
            "cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), driver.number("cuDeviceGet", device_id)
        )
