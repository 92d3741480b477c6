"""Small ONNX models encoded by hand, since a worker has no onnx package."""

from __future__ import annotations


def _varint(number: int) -> bytes:
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7) if number > 0x7F else bytes([number])


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _float_tensor(name: str, shape: tuple[int, ...]) -> bytes:
    dims = b"".join(_field(1, _field(1, size)) for size in shape)
    return _field(1, name) + _field(2, _field(1, _field(1, 1) + _field(2, dims)))


def matmul_chain(rows: int, width: int, layers: int = 1) -> bytes:
    """`x` [rows, width], multiplied `layers` times by the input `w` [width, width]."""
    names = ["x", *(f"y{index}" for index in range(layers))]
    nodes = [
        _field(1, names[index]) + _field(1, "w") + _field(2, names[index + 1]) + _field(4, "MatMul")
        for index in range(layers)
    ]
    graph = (
        b"".join(_field(1, node) for node in nodes)
        + _field(2, "chain")
        + _field(11, _float_tensor("x", (rows, width)))
        + _field(11, _float_tensor("w", (width, width)))
        + _field(12, _float_tensor(names[-1], (rows, width)))
    )
    return _field(1, 8) + _field(7, graph) + _field(8, _field(2, 13))
