"""Feeds and outputs on disk: a line of JSON, then raw little-endian tensors. No pickle."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import numpy as np


class Packed(NamedTuple):
    """A tensor of a type that numpy lacks: bfloat16, float8, int4."""

    onnx_type: int
    shape: tuple[int, ...]
    data: Any


# For each packed float type: its width, a mask, and what the masked bits of an infinity or a NaN are.
_NOT_FINITE = {
    16: ("<u2", 0x7F80, 0x7F80),
    17: ("u1", 0x7F, 0x7F),
    18: ("u1", 0xFF, 0x80),
    19: ("u1", 0x7C, 0x7C),
    20: ("u1", 0xFF, 0x80),
}


def is_finite(value: Any) -> bool:
    if isinstance(value, Packed):
        if value.onnx_type not in _NOT_FINITE:
            return True
        width, mask, pattern = _NOT_FINITE[value.onnx_type]
        masked = value.data.view(width) & mask
        return not (masked == pattern).any()
    if isinstance(value, dict):
        return all(map(is_finite, value.values()))
    if isinstance(value, list):
        return all(map(is_finite, value))
    if np.asarray(value).dtype.kind != "f":
        return True
    return bool(np.isfinite(value).all())


def save(path: str, feeds: list[dict[str, Any]]) -> None:
    arrays: list[Any] = []

    def describe(value: Any) -> Any:
        """The value's entry in the line of JSON. A numeric tensor is also added to `arrays`."""
        if value is None:
            return None
        if isinstance(value, Packed):
            return {"packed": value.onnx_type, "shape": list(value.shape), "data": describe(value.data)}
        if isinstance(value, dict):
            return {"map": [[key, item] for key, item in value.items()]}
        if isinstance(value, list):
            return {"sequence": [describe(item) for item in value]}
        if value.dtype.kind in "OU":
            return {"shape": list(value.shape), "strings": [str(item) for item in value.ravel()]}
        arrays.append(np.ascontiguousarray(value, value.dtype.newbyteorder("<")))
        return {"shape": list(value.shape), "dtype": value.dtype.name}

    header = [[[name, describe(value)] for name, value in feed.items()] for feed in feeds]
    with open(path, "wb") as file:
        file.write(json.dumps(header).encode() + b"\n")
        for array in arrays:
            file.write(array.reshape(-1).view(np.uint8))


def load(path: str) -> list[dict[str, Any]]:
    with open(path, "rb") as file:

        def restore(entry: Any) -> Any:
            """The tensors follow in the order of their entries, so each is read as its entry is met."""
            if entry is None:
                return None
            if "packed" in entry:
                return Packed(entry["packed"], tuple(entry["shape"]), restore(entry["data"]))
            if "map" in entry:
                return dict(entry["map"])
            if "sequence" in entry:
                return [restore(item) for item in entry["sequence"]]
            if "strings" in entry:
                return np.array(entry["strings"], dtype=object).reshape(entry["shape"])
            array = np.empty(math.prod(entry["shape"]), np.dtype(entry["dtype"]).newbyteorder("<"))
            file.readinto(array.view(np.uint8).data)
            return array.reshape(entry["shape"])

        header = json.loads(file.readline())
        return [{name: restore(entry) for name, entry in feed} for feed in header]
