"""Inputs that the user has: files and arrays, checked against the model. Nothing is unpickled."""

import io
import os
import re
import zipfile
import zlib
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
from pytest_ortperf.targets.model.graph import Graph, Input, Malformed, Reader, Span, as_integer
from pytest_ortperf.targets.model.inputs import shapes
from pytest_ortperf.worker.values import Packed

Feed = dict[str, Any]
_SUFFIXES = (".npz", ".npy", ".json")


def _natural(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.name))]


def test_data_beside(model: Path) -> list[Path]:
    return sorted((path for path in model.parent.glob("test_data_set_*") if any(path.glob("input_*.pb"))), key=_natural)


def from_argument(given: Any, graph: Graph, root: Path) -> list[Feed]:
    """What `ortperf(inputs=...)` takes: a feed, an array for the only input, a path, or a list of any of them."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return from_files([absolute(item, root) for item in items], graph)
    if not items:
        raise UsageError("ortperf(inputs=...) got an empty list. Give it at least one feed.")
    if not all(isinstance(item, Mapping) or hasattr(item, "shape") for item in items):
        items = [given]
    return [_conform(item, graph, "ortperf(inputs=...)") for item in items]


def from_files(paths: Sequence[Path], graph: Graph) -> list[Feed]:
    feeds: list[Feed] = []
    together: list[Path] = []
    names = {item.name for item in graph.inputs}
    for path in paths:
        suffix = path.suffix.lower()
        if path.is_dir():
            inside = test_data_beside(path / "model") or sorted(path.glob("input_*.pb"), key=_natural)
            inside = inside or sorted((p for p in path.glob("[!.]*") if p.suffix.lower() in _SUFFIXES), key=_natural)
            if not inside:
                raise UsageError(f"{path} holds no .npz, .npy, .json or input_N.pb file. Check the path.")
            feeds += from_files(inside, graph)
        elif not path.is_file():
            near = did_you_mean(path.name, [other.name for other in path.parent.glob("*")])
            raise UsageError(f"The inputs {path} don't exist.{near} Check the path.")
        elif suffix == ".pb" or (suffix == ".npy" and path.stem in names):
            head_of(path, "The input file")
            together.append(path)
        elif suffix in _SUFFIXES:
            head_of(path, "The input file")
            feeds += [
                _conform(raw, graph, str(path)) for raw in (_json(path, names) if suffix == ".json" else [_numpy(path)])
            ]
        else:
            raise UsageError(f"Can't tell what {path} holds. Save inputs as .npz, .npy, .json or .pb.")
    for folder in dict.fromkeys(path.parent for path in together):
        parts = [_one_input(path, graph) for path in together if path.parent == folder]
        feeds.append(_conform(dict(parts), graph, str(folder)))
    return feeds


def _one_input(path: Path, graph: Graph) -> tuple[str, Any]:
    if path.suffix.lower() == ".npy":
        return path.stem, _numpy(path)
    data = path.read_bytes()
    by_name = {item.name: item for item in graph.inputs}
    index = int(match[0]) if (match := re.search(r"[0-9]+$", path.stem)) else 0
    try:
        name = name_in(data)
        if name not in by_name and index >= len(graph.inputs):
            return name or path.stem, read_value(data, Input(name))
        item = by_name.get(name) or graph.inputs[index]
        return item.name, read_value(data, item)
    except Malformed as error:
        raise UsageError(f"{path} is not an ONNX tensor: {error}. Save it again.") from None


def _numpy(path: Path) -> Any:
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


def _json(path: Path, names: set[str]) -> list[Any]:
    loaded = read_json(path, 'Write it like {"input": [[1, 2]]}.')
    if isinstance(loaded, dict) and list(loaded) == ["inputs"] and "inputs" not in names:
        loaded = loaded["inputs"]
    return loaded if isinstance(loaded, list) and loaded and all(isinstance(one, dict) for one in loaded) else [loaded]


def _conform(raw: Any, graph: Graph, source: str) -> Feed:
    by_name = {item.name: item for item in graph.inputs}
    required = [item.name for item in graph.inputs if not item.optional]
    if not isinstance(raw, Mapping):
        raw = {"arr_0": raw}
    if raw and list(raw) == [f"arr_{index}" for index in range(len(raw))] and "arr_0" not in by_name:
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
            return dict(zip(keys, _array(list(dict(value).values()), item).tolist(), strict=True))
        arrays = [_array(one, item) for one in (value if item.kind == "sequence" else [value])]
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
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if item.shape in ((), (1,)) and array.size == 1:
        array = array.reshape((1,) * len(item.shape or ()))
    if array.dtype.kind == "O" and any(one is None or isinstance(one, dict | list) for one in array.flat):
        raise ValueError("it holds nulls or objects")
    if element.family == "string":
        texts = [one.decode() if isinstance(one, bytes) else str(one) for one in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if array.dtype.kind == "c" or (array.dtype.kind == "O" and any(isinstance(one, complex) for one in array.flat)):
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


def name_in(data: bytes) -> str:
    """The name that a tensor gives itself; empty if it gives none."""
    reader = Reader(io.BytesIO(data))
    return next((reader.text(value) for number, value in reader.fields(reader.whole) if number == 8), "")


def read_value(data: bytes, declared: Input) -> Any:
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
    strings, raw, number_of_type = [], [], 0
    for number, value in reader.fields(span):
        if number == 1:
            shape += reader.integers(value)
        elif number == 2:
            number_of_type = as_integer(value)
        elif number in (4, 9, 10):  # floats and doubles lie as raw data does
            raw.append(reader.data(value))
        elif number in (5, 7, 11):
            integers += reader.integers(value)
        elif number == 6:
            strings.append(reader.text(value))
    if number_of_type not in ELEMENTS or any(size < 0 for size in shape):
        raise Malformed("it is not a tensor of a known type")
    element = ELEMENTS[number_of_type]
    # Narrow types, floats among them, are kept as their bits in the low end of an integer.
    data = b"".join(raw) or np.array(integers, np.int64).astype(f"<u{max(1, min(element.bits, 64) // 8)}").tobytes()
    try:
        if number_of_type == STRING:
            return np.array(strings, object).reshape(shape)
        if element.native:
            return np.frombuffer(data, element.dtype.newbyteorder("<")).reshape(shape)
        unpacked: Array = unpack(Packed(number_of_type, tuple(shape), np.frombuffer(data, np.uint8)))
    except ValueError:
        raise Malformed("its data doesn't fill its shape") from None
    return unpacked
