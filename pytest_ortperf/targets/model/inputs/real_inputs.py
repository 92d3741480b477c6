"""Inputs that the user has: files and arrays, checked against the model. Nothing is unpickled.

`from_argument` and `from_files` read them. Each feed then goes through `_checked_feed`, which names its values and
converts them to the model's types. The last section reads ONNX's own test data, in `.pb` files.
"""

import io
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from pytest_ortperf.config.project import absolute
from pytest_ortperf.domain.elements import ELEMENTS, STRING, Array, unpack
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.text import read_json
from pytest_ortperf.targets.model.files import head_of
from pytest_ortperf.targets.model.graph import Graph, Input, Malformed, Reader, Span, TensorField, as_integer
from pytest_ortperf.targets.model.inputs import shapes
from pytest_ortperf.worker.values import Packed

Feed = dict[str, Any]
_SUFFIXES = (".npz", ".npy", ".json")


def from_argument(given: Any, graph: Graph, root: Path) -> list[Feed]:
    """What `ortperf(inputs=...)` takes: a feed, an array for the only input, a path, or a list of any of them."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return from_files([absolute(item, root) for item in items], graph)
    if not items:
        raise UsageError("ortperf(inputs=...) got an empty list. Give it at least one feed.")
    if not all(isinstance(item, Mapping) or hasattr(item, "shape") for item in items):
        items = [given]  # a nested list, which is the only input's value
    return [_checked_feed(item, graph, "ortperf(inputs=...)") for item in items]


def from_files(paths: Sequence[Path], graph: Graph) -> list[Feed]:
    """A file holds whole feeds, or else one input. Those of one input make a feed with the others in their folder."""
    feeds: list[Feed] = []
    single_inputs: dict[Path, list[Path]] = defaultdict(list)
    names = {item.name for item in graph.inputs}
    for path in paths:
        if path.is_dir():
            feeds += from_files(_inputs_in(path), graph)
            continue
        _check_file(path)
        suffix = path.suffix.lower()
        if suffix == ".pb" or (suffix == ".npy" and path.stem in names):
            single_inputs[path.parent].append(path)
        elif suffix == ".json":
            feeds += [_checked_feed(raw, graph, str(path)) for raw in _read_json_feeds(path, names)]
        else:
            feeds.append(_checked_feed(_read_numpy(path), graph, str(path)))

    for folder, files in single_inputs.items():
        raw = dict(_read_one_input(path, graph) for path in files)
        feeds.append(_checked_feed(raw, graph, str(folder)))
    return feeds


def _inputs_in(folder: Path) -> list[Path]:
    paths = _test_data_in(folder) or list(folder.glob("input_*.pb"))
    if not paths:
        paths = [path for path in folder.glob("[!.]*") if path.suffix.lower() in _SUFFIXES]
    if not paths:
        raise UsageError(f"{folder} holds no .npz, .npy, .json or input_N.pb file. Check the path.")
    return sorted(paths, key=_natural_order)


def _check_file(path: Path) -> None:
    if not path.is_file():
        near = did_you_mean(path.name, [neighbour.name for neighbour in path.parent.glob("*")])
        raise UsageError(f"The inputs {path} don't exist.{near} Check the path.")
    if path.suffix.lower() not in (*_SUFFIXES, ".pb"):
        raise UsageError(f"Can't tell what {path} holds. Save inputs as .npz, .npy, .json or .pb.")
    head_of(path, "The input file")  # which refuses one that can't be read, or is a Git LFS pointer


def test_data_beside(model: Path) -> list[Path]:
    return _test_data_in(model.parent)


def _test_data_in(folder: Path) -> list[Path]:
    data_sets = [path for path in folder.glob("test_data_set_*") if any(path.glob("input_*.pb"))]
    return sorted(data_sets, key=_natural_order)


def _natural_order(path: Path) -> list[Any]:
    """A key by which `input_2` comes before `input_10`. Splitting puts the numbers at the odd places."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _read_one_input(path: Path, graph: Graph) -> tuple[str, Any]:
    """A `.pb` file is for the input that its tensor names, or else for the one that its own name numbers."""
    if path.suffix.lower() == ".npy":
        return path.stem, _read_numpy(path)

    data = path.read_bytes()
    by_name = {item.name: item for item in graph.inputs}
    number = re.search(r"[0-9]+$", path.stem)
    index = int(number[0]) if number else 0
    try:
        name = _name_in(data)
        if name not in by_name and index >= len(graph.inputs):
            return name or path.stem, _read_value(data, Input(name))
        item = by_name.get(name) or graph.inputs[index]
        return item.name, _read_value(data, item)
    except Malformed as error:
        raise UsageError(f"{path} is not an ONNX tensor: {error}. Save it again.") from None


def _read_numpy(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            return {name: loaded[name] for name in loaded.files}
    except (
        ValueError,
        OSError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        TokenError,
    ) as error:
        cause = "it holds pickled objects, or is not numpy's" if "pickle" in str(error) else error
        raise UsageError(
            f"Can't read {path}: {cause}. Save plain arrays with numpy.savez, and strings with dtype=str."
        ) from None


def _read_json_feeds(path: Path, names: set[str]) -> list[Any]:
    loaded = read_json(path, 'Write it like {"input": [[1, 2]]}.')
    if isinstance(loaded, dict) and list(loaded) == ["inputs"] and "inputs" not in names:
        loaded = loaded["inputs"]
    if isinstance(loaded, list) and loaded and all(isinstance(feed, dict) for feed in loaded):
        return loaded
    return [loaded]


# Checking values against the model's inputs.


def _checked_feed(raw: Any, graph: Graph, source: str) -> Feed:
    by_name = {item.name: item for item in graph.inputs}
    required = [item.name for item in graph.inputs if not item.optional]

    # numpy.savez gives these names to arrays that have none.
    if not isinstance(raw, Mapping):
        raw = {"arr_0": raw}
    is_unnamed = list(raw) == [f"arr_{index}" for index in range(len(raw))] and "arr_0" not in by_name
    if raw and is_unnamed:
        if len(raw) != len(required):
            raise UsageError(
                f"{source} has {len(raw)} unnamed arrays, and the model takes {', '.join(required) or 'none'}. "
                "Give each array its input's name."
            )
        raw = dict(zip(required, raw.values(), strict=True))

    for name in raw:
        if name not in by_name and name not in graph.constants:
            raise UsageError(
                f"{source}: the model has no input {name!r}.{did_you_mean(str(name), by_name)} "
                f"Its inputs are {', '.join(by_name)}."
            )
    feed = {name: convert(raw[name], item, source) for name, item in by_name.items() if raw.get(name) is not None}
    if required and not feed:
        raise UsageError(f"{source} has no value for any input. The model takes {', '.join(required)}.")
    # Weights aren't fed. Their names stay, so that the run can say so.
    return feed | dict.fromkeys(name for name in raw if name not in by_name)


def convert(value: Any, item: Input, source: str) -> Any:
    """A value in the input's own type. One that would change on the way is refused."""
    try:
        if item.kind == "map":
            keys = [str(key) if item.key_element == STRING else int(key) for key in dict(value)]
            values = _array(list(dict(value).values()), item)
            return dict(zip(keys, values.tolist(), strict=True))
        tensors = value if item.kind == "sequence" else [value]
        arrays = [_array(tensor, item) for tensor in tensors]
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        expected = ELEMENTS[item.element].name if item.element in ELEMENTS else "an unknown type"
        raise UsageError(
            f"{source}: the input {item.name!r} takes a {item.kind} of {expected}, and this isn't one ({error}). "
            "Correct its values."
        ) from None

    for array in arrays:
        if not shapes.fits(item, array.shape):
            raise UsageError(
                f"{source}: the input {item.name!r} is {shapes.show(array.shape)}, and the model takes "
                f"{shapes.show(item.shape or ())}. Reshape it."
            )
    return arrays if item.kind == "sequence" else arrays[0]


def _array(value: Any, item: Input) -> Array:
    element = ELEMENTS[item.element]
    if hasattr(value, "detach"):  # a tensor of torch's
        value = value.detach().cpu()
    array = np.asarray(value)
    if item.shape in ((), (1,)) and array.size == 1:
        array = array.reshape((1,) * len(item.shape or ()))

    holds_objects = array.dtype.kind == "O"
    if holds_objects and any(entry is None or isinstance(entry, dict | list) for entry in array.flat):
        raise ValueError("it holds nulls or objects")
    if element.family == "string":
        texts = [entry.decode() if isinstance(entry, bytes) else str(entry) for entry in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if array.dtype.kind == "c" or (holds_objects and any(isinstance(entry, complex) for entry in array.flat)):
        raise ValueError("it holds complex numbers, whose imaginary parts would be lost")
    if array.dtype.kind == "V" and not array.dtype.names and array.dtype.itemsize * 8 == element.bits:
        return array.view(element.dtype)  # how numpy saves the types that it doesn't know

    if array.dtype.kind in "OUS":
        array = array.astype(np.float64)
    with np.errstate(all="ignore"):
        converted = array.astype(element.dtype, copy=False)
    if element.family != "float" and not np.array_equal(converted, array):
        raise ValueError("it has fractions, or numbers out of range")
    return converted


# ONNX's test data.


def _name_in(data: bytes) -> str:
    """The name that a tensor gives itself; empty if it gives none."""
    reader = Reader(io.BytesIO(data))
    for number, value in reader.fields(reader.whole):
        if number == TensorField.NAME:
            return reader.text(value)
    return ""


def _read_value(data: bytes, declared: Input) -> Any:
    """In an optional, the field 3 holds a tensor and 5 a sequence. In a sequence, each field 3 holds a tensor."""
    reader = Reader(io.BytesIO(data))
    span: Span | int = reader.whole
    if declared.optional:
        held = [value for number, value in reader.fields(span) if number in (3, 5)]
        if not held:
            return None
        span = held[0]
    if declared.kind == "sequence":
        return [_tensor(reader, value) for number, value in reader.fields(span) if number == 3]
    return _tensor(reader, span)


def _tensor(reader: Reader, span: Span | int) -> Array:
    shape: list[int] = []
    integers: list[int] = []
    strings = []
    raw = []
    type_number = 0
    for number, value in reader.fields(span):
        if number == TensorField.DIMS:
            shape += reader.integers(value)
        elif number == TensorField.DATA_TYPE:
            type_number = as_integer(value)
        elif number in (TensorField.RAW_DATA, TensorField.FLOAT_DATA, TensorField.DOUBLE_DATA):  # which lie alike
            raw.append(reader.data(value))
        elif number in (TensorField.INT32_DATA, TensorField.INT64_DATA, TensorField.UINT64_DATA):
            integers += reader.integers(value)
        elif number == TensorField.STRING_DATA:
            strings.append(reader.text(value))
    if type_number not in ELEMENTS or any(size < 0 for size in shape):
        raise Malformed("it is not a tensor of a known type")

    element = ELEMENTS[type_number]
    data = b"".join(raw)
    if not data:
        # Narrow types, floats among them, are kept as their bits in the low end of an integer.
        width = max(1, min(element.bits, 64) // 8)
        data = np.array(integers, np.int64).astype(f"<u{width}").tobytes()

    try:
        if type_number == STRING:
            return np.array(strings, object).reshape(shape)
        if element.native:
            return np.frombuffer(data, element.dtype.newbyteorder("<")).reshape(shape)
        unpacked: Array = unpack(Packed(type_number, tuple(shape), np.frombuffer(data, np.uint8)))
    except ValueError:
        raise Malformed("its data doesn't fill its shape") from None
    return unpacked
