"""The ONNX model zoo's .pb files: a TensorProto, or a sequence or an optional of them."""

import io
from typing import Any

import numpy as np

from pytest_ortperf.domain.elements import ELEMENTS, STRING, Array, unpack
from pytest_ortperf.targets.model.graph import Input
from pytest_ortperf.targets.model.wire import Malformed, Reader, Span, as_integer
from pytest_ortperf.worker.values import Packed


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
