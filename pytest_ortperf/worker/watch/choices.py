"""Reading what a user's code chose for a session."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

CPU, REMOTE = "CPUExecutionProvider", "AzureExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
_RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_ONNX_TYPES = dict(
    enumerate(("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "str", "bool", "float16", "float64"), 1)
)
_ATTRIBUTES = {
    "graph_optimization_level": "opt_level",
    "execution_mode": "execution_mode",
    "inter_op_num_threads": "inter_threads",
    "enable_cpu_mem_arena": "mem_arena",
    "enable_mem_pattern": "mem_pattern",
    "enable_profiling": "profiling",
}


def provider_names(providers: Any) -> list[str]:
    listed = providers if isinstance(providers, (list, tuple)) else ()
    return [str(one[0] if isinstance(one, (list, tuple)) and one else one) for one in listed]


def provider_options(providers: Any, separate: Any) -> dict[str, str]:
    """They come in pairs with the providers' names, or as a list of their own."""
    names = provider_names(providers)
    paired = [one[-1] if isinstance(one, (list, tuple)) else None for one in providers] if names else []
    return {
        f"{name}.{key}": str(value)
        for name, own in zip(names, separate or paired)
        if isinstance(own, dict)
        for key, value in own.items()
    }


def _entry(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:  # which is how it says "not set"
        return None


def ask_for_assignment(options: Any) -> None:
    if _entry(options, _RECORD_ASSIGNMENT) is None:
        options.add_session_config_entry(_RECORD_ASSIGNMENT, "1")


def provider_in_use(session: Any) -> str:
    """A provider may load and take no node. onnxruntime can tell from 1.24 on, if it was asked to keep track."""
    loaded = [name for name in session.get_providers() if name != REMOTE]
    if len(loaded) > 1 and _entry(session.get_session_options(), _RECORD_ASSIGNMENT) == "1":
        with contextlib.suppress(AttributeError):
            used = {part.ep_name for part in session.get_provider_graph_assignment_info()}
            loaded = [name for name in loaded if name in used]
    return str(next(iter(loaded), CPU))


def session_options(options: Any, keys: Iterable[str]) -> dict[str, str]:
    """Those that aren't the defaults. onnxruntime can't list a session's entries, so `keys` are asked for."""
    defaults = type(options)()
    chosen = {
        name: _spelled(value)
        for attribute, name in _ATTRIBUTES.items()
        if (value := getattr(options, attribute)) != getattr(defaults, attribute)
    }
    entries = {key: _entry(options, key) for key in sorted(keys) if key != _RECORD_ASSIGNMENT}
    return chosen | {key: entry for key, entry in entries.items() if entry is not None}


def _spelled(value: Any) -> str:
    """As our options are: `ORT_ENABLE_BASIC` is `basic`, and `ORT_DISABLE_ALL` is `disable`."""
    name = str(getattr(value, "name", value)).lower()
    return name.removeprefix("ort_").removeprefix("enable_").removesuffix("_all")


class BoundMemory:
    """An input that was bound by its address. It reads as an array does, if it lies on the CPU."""

    def __init__(self, element_type: Any, shape: Any, device: str, address: int) -> None:
        import numpy as np

        is_of_onnx = isinstance(element_type, int)
        self.dtype = (
            _ONNX_TYPES.get(element_type, f"type {element_type}") if is_of_onnx else str(np.dtype(element_type))
        )
        self.shape, self._device, self._address = tuple(map(int, shape)), device, address

    def __array__(self, *others: Any, **keywords: Any) -> Any:
        import ctypes

        import numpy as np

        if self._device != "cpu":
            raise ValueError("It lies on a device.")
        size = np.dtype(self.dtype).itemsize * math.prod(self.shape)
        return np.frombuffer(ctypes.string_at(self._address, size), self.dtype).reshape(self.shape)


def described(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}[{'x'.join(map(str, value.shape))}]"
    if hasattr(value, "is_tensor") and value.is_tensor():  # an OrtValue
        return f"{value.data_type()[len('tensor(') : -1]}[{'x'.join(map(str, value.shape()))}]"
    sizes, inner = [], value
    while isinstance(inner, (list, dict)):
        sizes.append(str(len(inner)))
        inner = inner[0] if isinstance(inner, list) and inner else None
    return type(value).__name__ + (f"[{'x'.join(sizes)}]" if sizes else "")


# A cache for the TensorRT engines that a user's code builds. Each of its processes would spend minutes on one.


_PREFIX = "ORT_TENSORRT_"
# Each option that we set, with its variable. TensorRT reads variables only when it gets no option at all.
_VARIABLES = {
    "trt_engine_cache_enable": "ORT_TENSORRT_ENGINE_CACHE_ENABLE",
    "trt_engine_cache_path": "ORT_TENSORRT_CACHE_PATH",
    "trt_timing_cache_enable": "ORT_TENSORRT_TIMING_CACHE_ENABLE",
    "trt_timing_cache_path": "ORT_TENSORRT_GLOBAL_CACHE_PATH",
}
# With these, the code keeps a cache of its own, or has TensorRT look for a file in that folder.
_OF_ITS_OWN_CACHE = ("engine_cache_enable", "cache_path", "calibration_table_name", "dump_ep_context_model")


@contextlib.contextmanager
def cached(folder: str, side: object, model: Any, providers: Any, options: Any) -> Iterator[tuple[Any, Any]]:
    """The providers and their options, to build a session with. `side` has all else that an engine depends on.

    `folder` lasts for one run, so all that it holds is for one GPU. The sides share the timings of TensorRT's kernels,
    so that they pick the same ones.
    """
    names, chosen = provider_names(providers), provider_options(providers, options)
    own = {key.partition(".")[2]: value for key, value in chosen.items() if key.startswith(f"{TENSORRT}.")}
    variables = {} if own else {name: value for name, value in os.environ.items() if name.startswith(_PREFIX)}
    is_on = (name for name, value in {**own, **variables}.items() if value.lower() not in ("", "0", "false"))
    if any(name.lower().endswith(_OF_ITS_OWN_CACHE) for name in is_on):
        yield providers, options
        return
    key = hashlib.sha256(ascii([side, _identity(model), sorted(own.items()), sorted(variables.items())]).encode())
    engines, timings = os.path.join(folder, key.hexdigest()[:20]), os.path.join(folder, "timings")
    for path in (engines, timings):
        os.makedirs(path, exist_ok=True)
    on = "1" if variables else "True"
    ours = dict(zip(_VARIABLES, (on, engines, on, timings)))
    if variables:
        os.environ.update({_VARIABLES[name]: value for name, value in ours.items()})
        try:
            yield providers, options
        finally:
            for name in _VARIABLES.values():
                del os.environ[name]
            os.environ.update(variables)
        return
    given = options or [one[-1] if isinstance(one, (list, tuple)) else {} for one in providers]
    yield names, [{**theirs, **ours} if name == TENSORRT else theirs for name, theirs in zip(names, given)]


def _identity(model: Any) -> object:
    """TensorRT's own name for an engine leaves out the weights. External ones lie among the files beside the model."""
    if not isinstance(model, (str, os.PathLike)):
        return hashlib.sha256(model).hexdigest()
    digest, (folder, name) = hashlib.sha256(), os.path.split(os.path.abspath(model))
    with open(model, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    beside = (one for one in os.scandir(folder) if one.name != name and one.is_file())
    return digest.hexdigest(), sorted((one.name, one.stat().st_size, one.stat().st_mtime_ns) for one in beside)
