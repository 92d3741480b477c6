"""ONNX's element types, as numpy and ml_dtypes know them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_ortperf.worker.values import Packed

Array = NDArray[Any]
STRING = 8


class Element(NamedTuple):
    name: str
    """As onnxruntime prints it."""
    dtype_name: str
    bits: int
    native: bool = True

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.native:
            return np.dtype(self.dtype_name)
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.dtype_name))
        return dtype

    @property
    def family(self) -> str:
        return "integer" if "int" in self.name else self.name if self.name in ("string", "bool") else "float"


ELEMENTS = {
    1: Element("float", "float32", 32),
    2: Element("uint8", "uint8", 8),
    3: Element("int8", "int8", 8),
    4: Element("uint16", "uint16", 16),
    5: Element("int16", "int16", 16),
    6: Element("int32", "int32", 32),
    7: Element("int64", "int64", 64),
    8: Element("string", "object", 512),
    9: Element("bool", "bool", 8),
    10: Element("float16", "float16", 16),
    11: Element("double", "float64", 64),
    12: Element("uint32", "uint32", 32),
    13: Element("uint64", "uint64", 64),
    16: Element("bfloat16", "bfloat16", 16, False),
    17: Element("float8e4m3fn", "float8_e4m3fn", 8, False),
    18: Element("float8e4m3fnuz", "float8_e4m3fnuz", 8, False),
    19: Element("float8e5m2", "float8_e5m2", 8, False),
    20: Element("float8e5m2fnuz", "float8_e5m2fnuz", 8, False),
    21: Element("uint4", "uint4", 4, False),
    22: Element("int4", "int4", 4, False),
    23: Element("float4e2m1", "float4_e2m1fn", 4, False),
    24: Element("float8e8m0", "float8_e8m0fnu", 8, False),
}
_NUMBERS = {element.dtype_name: number for number, element in ELEMENTS.items()}


def pack(value: Any) -> Any:
    """A value as it travels to a worker, which has no ml_dtypes."""
    if isinstance(value, list):
        return [pack(item) for item in value]
    number = _NUMBERS.get(value.dtype.name) if isinstance(value, np.ndarray) else None
    if number is None or ELEMENTS[number].native:
        return value
    data: Array = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    if ELEMENTS[number].bits == 4:
        data = np.append(data, np.zeros(data.size % 2, np.uint8)) & 15
        data = data[0::2] | data[1::2] << 4
    return Packed(number, value.shape, data)


def unpack(value: Any) -> Any:
    if not isinstance(value, Packed):
        return value
    element, data = ELEMENTS[value.onnx_type], value.data
    if element.bits == 4:
        data = np.stack([data & 15, data >> 4], axis=1).reshape(-1)[: math.prod(value.shape)]
    return data.view(element.dtype).reshape(value.shape)
