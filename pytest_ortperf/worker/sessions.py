"""Everything that a worker asks of onnxruntime, and of NVIDIA's driver.

`create` builds an InferenceSession that runs on the provider asked for, or not at all. `Call` makes a feed ready, so
that running it does nothing but the model's work. `devices` lists the GPUs that CUDA will use.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import io
import itertools
import sys
import uuid
from typing import Any, Callable

import numpy as np
import onnxruntime as ort

from . import bound
from .messages import CudaDevice, CudaDevices, SessionSpec
from .values import Packed

CPU = "CPUExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
NO_DEVICE = "found no device"
_PACKED = ("bfloat16", "float8", "float4", "int4", "int2")
_registered: set[str] = set()
_graph_ids = itertools.count(1)  # onnxruntime reserves 0


# Building a session. The steps are public, since watch/sessions.py applies them to the sessions of a user's code.


def create(spec: SessionSpec, model: str | bytes) -> Any:
    options = ort.SessionOptions()
    apply_settings(spec, options)
    session = ort.InferenceSession(model, options, providers=choose_providers(spec, options), enable_fallback=False)
    refuse_fallback(spec, session)
    return session


def start_provider(spec: SessionSpec) -> None:
    """What a process does once, whatever its model. It is no part of the model's load."""
    _load_libraries(spec)
    if spec["preload"]:
        start_cuda_context(spec["device_id"])
    if spec["plugin"]:
        _plugin_devices(spec["plugin"], spec["device_id"])


def _load_libraries(spec: SessionSpec) -> None:
    """The loader doesn't look among pip's packages, so their libraries must be in the process first."""
    if spec["preload"]:
        _load_cuda_libraries()
    provider, _ = spec["providers"][0]
    if provider == TENSORRT:
        with contextlib.suppress(ImportError):  # then TensorRT is on the library path, or missing
            importlib.import_module("tensorrt_libs")


@functools.cache
def _load_cuda_libraries() -> None:
    if hasattr(ort, "preload_dlls"):
        # It prints each library that it lacks, needed or not. The provider's own error names the one that matters.
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()


def apply_settings(spec: SessionSpec, options: Any) -> None:
    for name, value in spec["attributes"].items():
        if isinstance(value, list):
            enum_name, member = value
            enum = getattr(ort, enum_name)
            if not hasattr(enum, member):
                raise ValueError(f"onnxruntime {ort.__version__} has no {member}")
            value = getattr(enum, member)
        setattr(options, name, value)
    for key, value in spec["entries"].items():
        options.add_session_config_entry(key, value)
    for library in spec["custom_ops"]:
        options.register_custom_ops_library(library)


def choose_providers(spec: SessionSpec, options: Any) -> list[Any] | None:
    """The session's `providers` argument. A plugin provider goes into its options instead."""
    _load_libraries(spec)
    if not spec["plugin"]:
        return [tuple(provider) for provider in spec["providers"]]
    cuda_devices = _plugin_devices(spec["plugin"], spec["device_id"])
    if not options.has_providers():  # a user's code may give one options object to several sessions
        _, provider_options = spec["providers"][0]
        options.add_provider_for_devices(cuda_devices, provider_options)
    return None


def refuse_fallback(spec: SessionSpec, session: Any) -> None:
    session.disable_fallback()
    # A provider that fails to load is dropped with only a line on stderr, whatever the fallback setting.
    wanted, _ = spec["providers"][0]
    if wanted not in session.get_providers():
        raise RuntimeError(f"{wanted} did not load; onnxruntime fell back to {session.get_providers()[0]}")


def _plugin_devices(module_name: str, device_id: int) -> list[Any]:
    if not hasattr(ort, "register_execution_provider_library"):
        raise RuntimeError(f"onnxruntime {ort.__version__} can't load plugin providers; use 1.23 or later")
    module = importlib.import_module(module_name)
    if module_name not in _registered:
        ort.register_execution_provider_library(module_name, module.get_library_path())
        _registered.add(module_name)
    cuda_devices = [device for device in ort.get_ep_devices() if device.ep_name == module.get_ep_name()]
    if len(cuda_devices) <= device_id:
        which = f" {device_id}" if device_id else ""
        raise RuntimeError(f"{module_name} {NO_DEVICE}{which}")
    return [cuda_devices[device_id]]


# Converting values. A tensor of a type that numpy lacks goes in and comes out as an OrtValue.


def prepare(feed: dict[str, Any]) -> dict[str, Any]:
    """A feed as `InferenceSession.run` takes it."""
    return {name: _unpack(value) if isinstance(value, Packed) else value for name, value in feed.items()}


def _unpack(value: Packed) -> Any:
    if not hasattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type"):
        raise RuntimeError(f"onnxruntime {ort.__version__} can't be fed this element type; use 1.20 or later")
    tensor = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), value.onnx_type)
    ctypes.memmove(tensor.data_ptr(), value.data.ctypes.data, value.data.nbytes)
    return tensor


def _is_packed(type_name: str) -> bool:
    return any(name in type_name for name in _PACKED)


def _has_packed_outputs(session: Any) -> bool:
    return any(_is_packed(output.type) for output in session.get_outputs())


def _as_ort_value(value: Any) -> Any:
    return value if isinstance(value, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(value)


def _as_ort_values(feed: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_ort_value(value) for name, value in feed.items()}


def from_ort_value(value: Any) -> Any:
    if not isinstance(value, ort.OrtValue):
        return value
    if not _is_packed(value.data_type()):
        return value.numpy()
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint8)
    return Packed(value.element_type(), tuple(value.shape()), data)


# Running a feed.


class Call:
    """One feed, ready to run. `run` is all that is timed.

    It is a partial of the function that does the work, so that as little of ours as can be lies within the time.
    """

    def __init__(self, session: Any, feed: dict[str, Any], spec: SessionSpec) -> None:
        self._names = [output.name for output in session.get_outputs()]
        self._binding = None
        self.run: Callable[[], Any]
        if spec.get("binder"):
            self.run = functools.partial(runner(session, spec), feed)
        elif spec["io_binding"]:
            self._binding = self._bind(session, feed, spec)
            options = _with_a_new_graph() if spec["graph_per_feed"] else None
            run = _run_to_the_end if spec["device"] != "cpu" else type(session).run_with_iobinding
            self.run = functools.partial(run, session, self._binding, options)
        elif _has_packed_outputs(session):
            self.run = functools.partial(session.run_with_ort_values, None, _as_ort_values(feed))
        else:
            self.run = functools.partial(session.run, None, feed)

    def _bind(self, session: Any, feed: dict[str, Any], spec: SessionSpec) -> Any:
        binding = session.io_binding()
        device = spec["device"]
        self._bound_inputs = []  # they must live as long as the binding
        for name, value in feed.items():
            if isinstance(value, (list, dict)) or getattr(value, "dtype", None) == np.dtype(object):
                raise ValueError(f"io_binding needs numeric tensors, and the input {name!r} is not one")
            if device == "cuda" and isinstance(value, np.ndarray):
                value = ort.OrtValue.ortvalue_from_numpy(value, device, spec["device_id"])
            # Binding a host tensor copies it, once, to the device that reads it.
            tensor = _as_ort_value(value)
            self._bound_inputs.append(tensor)
            binding.bind_ortvalue_input(name, tensor)
        _bind_outputs(binding, self._names, spec)
        binding.synchronize_inputs()
        return binding

    def named(self, result: Any) -> dict[str, Any]:
        """What `run` returned, on the host and by name."""
        values = self._binding.copy_outputs_to_cpu() if self._binding else result
        return {name: from_ort_value(value) for name, value in zip(self._names, values)}


def _with_a_new_graph() -> Any:
    """The options of runs that capture a CUDA graph of their own."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(next(_graph_ids)))
    return options


def runner(session: Any, spec: SessionSpec) -> Callable[[dict[str, Any]], Any]:
    """A function that runs any feed, for when each call has another. Its outputs can be fed to it as they are."""
    names = [output.name for output in session.get_outputs()]

    def on_the_device(feed: dict[str, Any]) -> Any:
        binding = session.io_binding()
        values = _as_ort_values(feed)
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        _bind_outputs(binding, names, spec)
        _run_to_the_end(session, binding)
        return binding.get_outputs()

    binder = spec.get("binder")
    if binder:
        return functools.partial(getattr(bound, binder), session, device=spec["device"], device_id=spec["device_id"])
    if spec["io_binding"]:
        return on_the_device
    if _has_packed_outputs(session):
        return lambda feed: session.run_with_ort_values(None, _as_ort_values(feed))
    return functools.partial(session.run, None)


def _bind_outputs(binding: Any, names: list[str], spec: SessionSpec) -> None:
    for index, name in enumerate(names):
        # WebGPU's `synchronize_outputs` returns at once. Only reading an output back waits for the work.
        device = "cpu" if spec["device"] == "webgpu" and index == 0 else spec["device"]
        binding.bind_output(name, device, spec["device_id"] if device != "cpu" else 0)


def _run_to_the_end(session: Any, binding: Any, options: Any = None) -> None:
    """With its outputs on a device, a run may return as soon as its work is queued."""
    session.run_with_iobinding(binding, options)
    binding.synchronize_outputs()


# NVIDIA's driver, asked directly. It knows what CUDA will use: a MIG slice, or the GPUs in CUDA's own order.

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


def cuda_devices() -> CudaDevices:
    """Those that this process's variables leave visible. Raises OSError without a driver."""
    driver = _Driver()
    visible = [_describe_device(driver, index) for index in range(driver.number("cuDeviceGetCount"))]
    version = driver.number("cuDriverGetVersion")
    return CudaDevices(visible, f"for CUDA {version // 1000}.{version % 1000 // 10}")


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


def start_cuda_context(device_id: int) -> None:
    """Make the context that a session would make, so that its time isn't counted as the model's load."""
    with contextlib.suppress(OSError):  # the session will meet the same fault, and name it better
        driver = _Driver()
        device = driver.number("cuDeviceGet", device_id)
        context = ctypes.c_void_p()
        driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
