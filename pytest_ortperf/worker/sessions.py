"""Everything that a worker asks of onnxruntime.

`create` builds an InferenceSession that runs on the provider asked for, or not at all. `Call` makes a feed ready, so
that running it does nothing but the model's work.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import io
import itertools
import threading
from typing import Any, Callable

import numpy as np
import onnxruntime as ort

from . import bound, cuda_driver
from .messages import SessionSpec
from .values import Packed

CPU = "CPUExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
NO_DEVICE = "found no device"
_PACKED = ("bfloat16", "float8", "float4", "int4", "int2")
_registered: set[str] = set()
_device_lock = threading.Lock()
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
        cuda_driver.start_context(spec["device_id"])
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
    devices = _plugin_devices(spec["plugin"], spec["device_id"])
    if not options.has_providers():  # a user's code may give one options object to several sessions
        _, provider_options = spec["providers"][0]
        options.add_provider_for_devices(devices, provider_options)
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
    devices = [device for device in ort.get_ep_devices() if device.ep_name == module.get_ep_name()]
    if len(devices) <= device_id:
        which = f" {device_id}" if device_id else ""
        raise RuntimeError(f"{module_name} {NO_DEVICE}{which}")
    return [devices[device_id]]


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
    if value.device_name() != "cpu":
        on_the_device = value
        value = ort.OrtValue.ortvalue_from_shape_and_type(value.shape(), value.element_type())
        value.update_inplace(on_the_device)
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint8)
    return Packed(value.element_type(), tuple(value.shape()), data)


# Running a feed.

RunAFeed = Callable[[dict[str, Any]], Any]


class Call:
    """One feed, ready to run. `run` is all that is timed, or `run_beside_others` where several threads call at once.

    Each is a partial of the function that does the work, so that as little of ours as can be lies within the time.
    """

    def __init__(self, session: Any, feed: dict[str, Any], spec: SessionSpec) -> None:
        self._names = [output.name for output in session.get_outputs()]
        self._has_packed_outputs = _has_packed_outputs(session)
        self._binding = None
        self.run: Callable[[], Any]
        if spec.get("binder"):
            self.run = functools.partial(runner(session, spec), feed)
        elif spec["io_binding"]:
            self._binding = _bind_once(session, feed, spec)
            options = _with_a_new_graph() if spec["graph_per_feed"] else None
            self.run = functools.partial(_bound_run(spec, is_alone=True), session, self._binding, options)
        elif self._has_packed_outputs:
            self.run = functools.partial(session.run_with_ort_values, None, _as_ort_values(feed))
        else:
            self.run = functools.partial(session.run, None, feed)
        run_beside_others = _BindingForEachCaller(session, feed, spec).run if self._binding else self.run
        self.run_beside_others = safe_for_threads(run_beside_others, spec)

    def named(self, result: Any) -> dict[str, Any]:
        """What `run` returned, on the host and by name."""
        if self._binding:
            # numpy can't hold a packed output, and only this copy reads back from every device.
            result = self._binding.get_outputs() if self._has_packed_outputs else self._binding.copy_outputs_to_cpu()
        return {name: from_ort_value(value) for name, value in zip(self._names, result)}


def safe_for_threads(run: Callable[[], Any], spec: SessionSpec) -> Callable[[], Any]:
    """WebGPU and DirectML take one run at a time, which the session sees to with a lock.

    That lock doesn't cover a binding's copies, and one that is made during another thread's run breaks that run.
    """
    binds = spec["io_binding"] or spec.get("binder")
    if not binds or spec["device"] in ("cpu", "cuda"):
        return run

    def run_with_the_device_to_itself() -> Any:
        with _device_lock:
            return run()

    return run_with_the_device_to_itself


class _BindingForEachCaller:
    """A binding holds its outputs, so no two calls may use one at once. One is made when none is free."""

    def __init__(self, session: Any, feed: dict[str, Any], spec: SessionSpec) -> None:
        self._bind = functools.partial(_bind_once, session, feed, spec)
        self._run = functools.partial(_bound_run(spec, is_alone=False), session)
        self._free: list[Any] = []

    def run(self) -> None:
        try:
            binding = self._free.pop()
        except IndexError:
            binding = self._bind()
        self._run(binding)
        self._free.append(binding)


def _with_a_new_graph() -> Any:
    """The options of runs that capture a CUDA graph of their own."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(next(_graph_ids)))
    return options


def runner(session: Any, spec: SessionSpec, is_alone: bool = True) -> RunAFeed:
    """A function that runs any feed, for when each call has another. Its outputs can be fed to it as they are."""
    names = [output.name for output in session.get_outputs()]

    def on_the_device(feed: dict[str, Any]) -> Any:
        binding = _bind(session, feed, names, spec)
        _bound_run(spec, is_alone)(session, binding)
        return binding.get_outputs()

    binder = spec.get("binder")
    if binder:
        return functools.partial(getattr(bound, binder), session, device=spec["device"], device_id=spec["device_id"])
    if spec["io_binding"]:
        return on_the_device
    if _has_packed_outputs(session):
        return lambda feed: session.run_with_ort_values(None, _as_ort_values(feed))
    return functools.partial(session.run, None)


def _bind_once(session: Any, feed: dict[str, Any], spec: SessionSpec) -> Any:
    """A binding for many calls, whose inputs have arrived on the device."""
    for name, value in feed.items():
        if isinstance(value, (list, dict)) or getattr(value, "dtype", None) == np.dtype(object):
            raise ValueError(f"io_binding needs numeric tensors, and the input {name!r} is not one")
    binding = _bind(session, feed, [output.name for output in session.get_outputs()], spec)
    binding.synchronize_inputs()
    return binding


def _bind(session: Any, feed: dict[str, Any], output_names: list[str], spec: SessionSpec) -> Any:
    """The session copies each host tensor to the device that reads it. A plugin's device has no other allocator."""
    binding = session.io_binding()
    binding.kept_inputs = _as_ort_values(feed)  # an older binding doesn't keep them alive
    for name, value in binding.kept_inputs.items():
        binding.bind_ortvalue_input(name, value)
    for index, name in enumerate(output_names):
        # WebGPU's `synchronize_outputs` returns at once. Only reading an output back waits for the work.
        device = "cpu" if spec["device"] == "webgpu" and index == 0 else spec["device"]
        binding.bind_output(name, device, spec["device_id"] if device != "cpu" else 0)
    return binding


def _bound_run(spec: SessionSpec, is_alone: bool) -> Callable[..., Any]:
    """The function that runs a session on a binding, to the end of its work.

    A CUDA run waits for its own stream. `synchronize_outputs` would wait for every other caller too, with the GIL held.
    """
    if spec["device"] == "cpu" or (spec["device"] == "cuda" and not is_alone):
        return ort.InferenceSession.run_with_iobinding  # type: ignore[no-any-return]
    return _run_and_synchronize


def _run_and_synchronize(session: Any, binding: Any, options: Any = None) -> None:
    """With its outputs on a device, a run may return as soon as its work is queued."""
    session.run_with_iobinding(binding, options)
    binding.synchronize_outputs()
