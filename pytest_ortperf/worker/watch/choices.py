"""What a user's code chose for a session: its providers, its options and its feeds, as text for the log.

The last part gives the sessions that ask for TensorRT a cache for their engines. This module loads in every watched
process, so what only that part needs is imported there.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

CPU = "CPUExecutionProvider"
REMOTE = "AzureExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
_RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_ONNX_TYPES = dict(
    enumerate(("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "str", "bool", "float16", "float64"), 1)
)
# Attributes of `SessionOptions`, each with our option's name for it.
_ATTRIBUTES = {
    "graph_optimization_level": "opt_level",
    "execution_mode": "execution_mode",
    "inter_op_num_threads": "inter_threads",
    "enable_cpu_mem_arena": "mem_arena",
    "enable_mem_pattern": "mem_pattern",
    "enable_profiling": "profiling",
}


def provider_names(providers: Any) -> list[str]:
    """`providers` is as `InferenceSession` takes it: each entry is a name, or a name paired with its options."""
    if not isinstance(providers, (list, tuple)):
        return []
    names = []
    for entry in providers:
        is_pair = isinstance(entry, (list, tuple)) and len(entry) > 0
        names.append(str(entry[0] if is_pair else entry))
    return names


def provider_options(providers: Any, separate: Any) -> dict[str, str]:
    """The options of all the providers, by `provider.option`."""
    names = provider_names(providers)
    if not names:
        return {}
    flattened = {}
    for name, options in zip(names, _options_of_each(providers, separate)):
        if isinstance(options, dict):
            for key, value in options.items():
                flattened[f"{name}.{key}"] = str(value)
    return flattened


def _options_of_each(providers: Any, separate: Any) -> Any:
    """Options come as a list of their own, or in pairs with the providers' names."""
    if separate:
        return separate
    return [entry[-1] if isinstance(entry, (list, tuple)) else {} for entry in providers]


def _entry(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:  # which is how it says "not set"
        return None


def ask_for_assignment(options: Any) -> None:
    """Have onnxruntime keep track of which provider takes which nodes, unless the code has decided that."""
    if _entry(options, _RECORD_ASSIGNMENT) is None:
        options.add_session_config_entry(_RECORD_ASSIGNMENT, "1")


def provider_in_use(session: Any) -> str:
    """A provider may load and take no node. onnxruntime can tell from 1.24 on, if it was asked to keep track."""
    loaded = [name for name in session.get_providers() if name != REMOTE]
    if len(loaded) > 1 and _entry(session.get_session_options(), _RECORD_ASSIGNMENT) == "1":
        with contextlib.suppress(AttributeError):
            used = {part.ep_name for part in session.get_provider_graph_assignment_info()}
            loaded = [name for name in loaded if name in used]
    return str(loaded[0]) if loaded else CPU


def session_options(options: Any, keys: Iterable[str]) -> dict[str, str]:
    """The options that aren't the defaults. onnxruntime can't list a session's entries, so `keys` are asked for."""
    defaults = type(options)()
    chosen = {}
    for attribute, name in _ATTRIBUTES.items():
        value = getattr(options, attribute)
        if value != getattr(defaults, attribute):
            chosen[name] = _spelled(value)

    for key in sorted(keys):
        if key == _RECORD_ASSIGNMENT:
            continue
        entry = _entry(options, key)
        if entry is not None:
            chosen[key] = entry
    return chosen


def _spelled(value: Any) -> str:
    """As our options are: `ORT_ENABLE_BASIC` is `basic`, and `ORT_DISABLE_ALL` is `disable`."""
    name = str(getattr(value, "name", value)).lower()
    return name.removeprefix("ort_").removeprefix("enable_").removesuffix("_all")


class BoundMemory:
    """An input that was bound by its address. It reads as an array does, if it lies on the CPU."""

    def __init__(self, element_type: Any, shape: Any, device: str, address: int) -> None:
        """`element_type` is ONNX's number for the type, or a numpy type."""
        import numpy as np

        if isinstance(element_type, int):
            self.dtype = _ONNX_TYPES.get(element_type, f"type {element_type}")
        else:
            self.dtype = str(np.dtype(element_type))
        self.shape = tuple(map(int, shape))
        self._device = device
        self._address = address

    def __array__(self, *others: Any, **keywords: Any) -> Any:
        import ctypes

        import numpy as np

        if self._device != "cpu":
            raise ValueError("It lies on a device.")
        size = np.dtype(self.dtype).itemsize * math.prod(self.shape)
        return np.frombuffer(ctypes.string_at(self._address, size), self.dtype).reshape(self.shape)


def described(value: Any) -> str:
    """An input's type and shape, such as `int64[1x128]`."""
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}[{_shape_text(value.shape)}]"
    if hasattr(value, "is_tensor") and value.is_tensor():  # an OrtValue
        element_type = value.data_type()[len("tensor(") : -1]
        return f"{element_type}[{_shape_text(value.shape())}]"

    sizes = []
    inner = value
    while isinstance(inner, (list, dict)):
        sizes.append(len(inner))
        inner = inner[0] if isinstance(inner, list) and inner else None
    name = type(value).__name__
    return f"{name}[{_shape_text(sizes)}]" if sizes else name


def _shape_text(sizes: Iterable[object]) -> str:
    return "x".join(map(str, sizes))


# A cache for the TensorRT engines that a user's code builds. Each of its processes would spend minutes on one.


@contextlib.contextmanager
def cached(folder: str, side: object, model: Any, providers: Any, options: Any) -> Iterator[tuple[Any, Any]]:
    """The providers and their options, to build a session with. `engine_cache` explains the rules.

    `folder` lasts for one run. `side` has all else that an engine depends on, as data that JSON can hold.
    """
    from .. import engine_cache

    prefix = f"{TENSORRT}."
    chosen = provider_options(providers, options)
    users_options = {key.removeprefix(prefix): value for key, value in chosen.items() if key.startswith(prefix)}
    users_variables = {} if users_options else engine_cache.tensorrt_variables(os.environ)
    if engine_cache.has_its_own_cache(users_options or users_variables):
        yield providers, options
        return

    key = engine_cache.folder_key(side, _identity(model), users_options, users_variables)
    engine_folder = os.path.join(folder, key)
    timing_folder = os.path.join(folder, "timings")
    os.makedirs(engine_folder, exist_ok=True)
    os.makedirs(timing_folder, exist_ok=True)

    if users_variables:
        our_variables = engine_cache.merged(engine_cache.as_variables(engine_folder, timing_folder), users_variables)
        os.environ.update(our_variables)
        try:
            yield providers, options
        finally:
            for name in our_variables:
                del os.environ[name]
            os.environ.update(users_variables)
    else:
        our_options = engine_cache.as_options(engine_folder, timing_folder)
        names = provider_names(providers)
        merged = []
        for name, given in zip(names, _options_of_each(providers, options)):
            merged.append(engine_cache.merged(our_options, given) if name == TENSORRT else given)
        yield names, merged


def _identity(model: Any) -> object:
    """What tells a model's weights from another's. External ones lie among the files beside the model."""
    import hashlib

    if not isinstance(model, (str, os.PathLike)):
        return hashlib.sha256(model).hexdigest()

    digest = hashlib.sha256()
    with open(model, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)

    folder, name = os.path.split(os.path.abspath(model))
    beside = []
    for entry in os.scandir(folder):
        if entry.name != name and entry.is_file():
            # A name is bytes if the model's path is, and JSON can't hold those.
            beside.append((os.fsdecode(entry.name), entry.stat().st_size, entry.stat().st_mtime_ns))
    return digest.hexdigest(), sorted(beside)
