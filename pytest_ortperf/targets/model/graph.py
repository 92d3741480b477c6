"""A model's inputs, outputs, nodes and the shapes of its weights. Field numbers are those of onnx.proto."""

import bisect
import functools
import os
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, NamedTuple

# Protobuf's wire format, read by seeking, so that weights are stepped over and never loaded.


_WINDOW = 1 << 16
_LONGEST_HEADER = 20  # a key and a value, ten bytes each
_LONGEST_TEXT = 1 << 20


class Malformed(Exception):
    pass


class Span(NamedTuple):
    """The bytes of a string, a message, a packed list or a fixed-width number."""

    start: int
    end: int


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= len(data):
            raise Malformed("it ends in the middle of a number")
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & (2**64 - 1), position
    raise Malformed("a number is too long")


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


class Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.whole = Span(0, file.seek(0, os.SEEK_END))
        self._window = b""
        self._window_start = 0

    def fields(self, span: Span | int) -> Iterator[tuple[int, Span | int]]:
        """Each field's number, with its value if it is a varint and else its place."""
        position, end = _as_span(span)
        while position < end:
            header = self.data(Span(position, min(position + _LONGEST_HEADER, end)))
            key, used = _varint(header, 0)
            kind = key & 7
            if key < 8 or kind not in (0, 1, 2, 5):
                raise Malformed("it is not protobuf")
            value, used = _varint(header, used) if kind in (0, 2) else (8 if kind == 1 else 4, used)
            position += used
            if kind == 0:
                yield key >> 3, _signed(value)
                continue
            if position + value > end:
                raise Malformed(f"{position + value - end:,} bytes or more are missing from its end")
            yield key >> 3, Span(position, position + value)
            position += value

    def data(self, span: Span | int) -> bytes:
        start, end = _as_span(span)
        if start < self._window_start or end > self._window_start + len(self._window):
            self._file.seek(start)
            self._window, self._window_start = self._file.read(max(end - start, _WINDOW)), start
        return self._window[start - self._window_start : end - self._window_start]

    def text(self, span: Span | int) -> str:
        start, end = _as_span(span)
        return self.data(Span(start, min(end, start + _LONGEST_TEXT))).decode(errors="replace")

    def integers(self, value: Span | int, most: int | None = None) -> list[int]:
        """One entry of a repeated field, packed or not."""
        if isinstance(value, int):
            return [value]
        data = self.data(value if most is None else Span(value.start, min(value.end, value.start + 10 * most)))
        numbers: list[int] = []
        position = 0
        while position < len(data) and len(numbers) != most:
            number, position = _varint(data, position)
            numbers.append(_signed(number))
        return numbers


def _encoded(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(1, number.bit_length()), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def encoded_field(number: int, value: bytes | int) -> bytes:
    if isinstance(value, int):
        return _encoded(number << 3) + _encoded(value)
    return _encoded(number << 3 | 2) + _encoded(len(value)) + value


def copy_with_additions(reader: Reader, additions: Mapping[Span, bytes], target: BinaryIO) -> None:
    """Write the whole file, with fields added at the end of these messages, however deep they lie."""
    replaced: list[tuple[Span, bytes]] = []

    def growth(message: Span, inside: list[Span]) -> int:
        """`inside` is in the file's order."""
        grown, starts = 0, [one.start for one in inside]
        for _, value in reader.fields(message) if inside else ():
            if isinstance(value, int):
                continue
            if held := inside[bisect.bisect_left(starts, value.start) : bisect.bisect_right(starts, value.end)]:
                size, more = value.end - value.start, growth(value, [one for one in held if one != value])
                old_length, new_length = _encoded(size), _encoded(size + more)
                replaced.append((Span(value.start - len(old_length), value.start), new_length))
                grown += more + len(new_length) - len(old_length)
        if message in additions:
            replaced.append((Span(message.end, message.end), additions[message]))
        return grown + len(additions.get(message, b""))

    growth(reader.whole, sorted(additions))
    position = 0
    for span, data in [*sorted(replaced, key=lambda one: one[0]), (Span(reader.whole.end, reader.whole.end), b"")]:
        for start in range(position, span.start, _LONGEST_TEXT):
            target.write(reader.data(Span(start, min(span.start, start + _LONGEST_TEXT))))
        target.write(data)
        position = span.end


def _as_span(value: Span | int) -> Span:
    if isinstance(value, int):
        raise Malformed("a number stands where a message belongs")
    return value


def as_integer(value: Span | int) -> int:
    if not isinstance(value, int):
        raise Malformed("a message stands where a number belongs")
    return value


# A model's inputs, outputs, nodes and the shapes of its weights. Field numbers are those of onnx.proto.


Dim = int | str | None
_FEW = 64
"""Of a list, only so many values are read: tree ensembles hold millions."""
_DEEPEST = 100
_INTEGER_FORMATS = {6: "i", 7: "q"}


@dataclass(frozen=True)
class Input:
    name: str
    element: int = 0
    """ONNX's number for the element type; for a map, that of its values."""
    shape: tuple[Dim, ...] | None = None
    """None when even the rank is unknown."""
    kind: Literal["tensor", "sequence", "map", "unsupported"] = "tensor"
    key_element: int = 0
    optional: bool = False
    role: str | None = None
    """What the graph shows it to be for, whatever its name. Only inputs/roles.py sets it."""


class Node(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, list[Any]]


class Constant(NamedTuple):
    shape: tuple[int, ...]
    integers: tuple[int, ...] = ()
    """The values, if they are a few integers."""


class Branch(NamedTuple):
    """One arm of an If node."""

    node_name: str
    condition: str
    is_then: bool
    nodes: slice
    """Its place among the graph's nodes."""
    span: Span


@dataclass(eq=False)
class Graph:
    """The nodes of Loop and If bodies stand in one list with the rest."""

    inputs: list[Input] = field(default_factory=list)
    outputs: list[Input] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    constants: dict[str, Constant] = field(default_factory=dict)
    external_files: dict[str, int] = field(default_factory=dict)
    """Each file's location, and the least size that it must have."""
    compiled_files: set[str] = field(default_factory=set)
    """Those of the external files that hold a provider's compiled model, which an EPContext node names."""
    overridable: int = 0
    """How many initializers are listed as inputs too. Before IR version 4, all were, and stayed constants."""

    @functools.cached_property
    def consumers(self) -> dict[str, list[tuple[Node, int]]]:
        found = defaultdict(list)
        for node in self.nodes:
            for slot, name in enumerate(node.inputs):
                found[name].append((node, slot))
        return dict(found)

    @functools.cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}


def read_graph(file: BinaryIO) -> Graph:
    parser = _GraphParser(Reader(file))
    seen, ir_version = set(), 0
    for number, value in parser.reader.fields(parser.reader.whole):
        seen.add(number)
        if number == 1:
            ir_version = as_integer(value)
        elif number == 7:
            declared = parser.graph(value, 0)
            parser.result.inputs = [item for item in declared if item.name not in parser.result.constants]
            parser.result.overridable = len(declared) - len(parser.result.inputs)
        elif number == 25:  # a function's nodes can have external data too
            for inner, node in parser.reader.fields(value):
                if inner == 7:
                    parser.node(node, 1)
    if 7 not in seen or (ir_version >= 3 and 8 not in seen):
        raise Malformed("it has no graph" if 7 not in seen else "it ends before its opset")
    if ir_version < 4:
        parser.result.overridable = 0
    return parser.result


class _GraphParser:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.result = Graph()

    def graph(self, span: Span | int, depth: int) -> list[Input]:
        if depth > _DEEPEST:
            raise Malformed("its graphs nest too deeply")
        inputs: list[Input] = []
        for number, value in self.reader.fields(span):
            if number == 1:
                self.result.nodes += self.node(value, depth)
            elif number == 5:
                self.result.constants.update([self.tensor(value)])
            elif number == 15:
                self.result.constants.update(self.sparse(value)[:1])
            elif number == 11 or (number == 12 and depth == 0):
                parts = dict(self.reader.fields(value))
                item = self.typed(self.reader.text(parts.get(1, Span(0, 0))), parts.get(2, Span(0, 0)))
                (inputs if number == 11 else self.result.outputs).append(item)
        return inputs

    def typed(self, name: str, span: Span | int, depth: int = 0) -> Input:
        for number, value in self.reader.fields(span):
            if number not in (1, 4, 5, 9) or depth > 2:
                continue
            parts = dict(self.reader.fields(value))
            if number == 1:
                return Input(name, as_integer(parts.get(1, 0)), self.shape(parts[2]) if 2 in parts else None)
            inner = self.typed(name, parts.get(2 if number == 5 else 1, Span(0, 0)), depth + 1)
            if number == 9:
                return Input(name, inner.element, inner.shape, inner.kind, inner.key_element, optional=True)
            if inner.kind == "tensor" and number == 4:
                return Input(name, inner.element, inner.shape, "sequence")
            if inner.kind == "tensor":
                return Input(name, inner.element, (), "map", as_integer(parts.get(1, 0)))
        return Input(name, kind="unsupported")

    def shape(self, span: Span | int) -> tuple[Dim, ...]:
        dims: list[Dim] = []
        for _, dim in self.reader.fields(span):
            parts = dict(self.reader.fields(dim))
            size = as_integer(parts.get(1, -1))
            name = self.reader.text(parts[2]).strip() if 2 in parts else ""
            if name.isascii() and name.isdigit() and len(name) < 10:
                size = int(name)
            dims.append(size if size >= 0 else None if name in ("", "-1", "?", "None") else name)
        return tuple(dims)

    def node(self, span: Span | int, depth: int) -> list[Node]:
        op, name, inputs, outputs = "", "", [], []
        attributes: dict[str, list[Any]] = {}
        arms: list[tuple[bool, slice, Span]] = []
        for number, value in self.reader.fields(span):
            if number == 1:
                inputs.append(self.reader.text(value))
            elif number == 2:
                outputs.append(self.reader.text(value))
            elif number == 3:
                name = self.reader.text(value)
            elif number == 4:
                op = self.reader.text(value)
            elif number == 5:
                first = len(self.result.nodes)
                key, attributes[key] = self.attribute(value, depth)
                if key in ("then_branch", "else_branch") and isinstance(
                    body_span := dict(self.reader.fields(value)).get(6), Span
                ):
                    arms.append((key == "then_branch", slice(first, len(self.result.nodes)), body_span))
        if op == "If" and inputs:
            self.result.branches += [Branch(name, inputs[0], *arm) for arm in arms]
        if op == "EPContext" and attributes.get("embed_mode") == [0]:
            for location in filter(None, attributes.get("ep_cache_context", [])):
                self.result.external_files.setdefault(str(location), 0)
                self.result.compiled_files.add(str(location))
        if op == "Constant" and outputs:
            values = next(iter(attributes.values()), [])
            if values and isinstance(values[0], Constant):
                self.result.constants[outputs[0]] = values[0]
            else:
                self.result.constants[outputs[0]] = Constant(
                    (len(values),), tuple(v for v in values if isinstance(v, int))
                )
            return []
        # A loop hands its inputs to its body, which knows them by other names.
        body = attributes.get("body", []) if op == "Loop" else []
        handed = [
            Node("Identity", [outer], [inner.name], {})
            for outer, inner in zip(inputs[2:], body[2:], strict=False)
            if isinstance(inner, Input)
        ]
        return [Node(op, inputs, outputs, attributes), *handed]

    def attribute(self, span: Span | int, depth: int) -> tuple[str, list[Any]]:
        name = ""
        values: list[Any] = []
        for count, (number, value) in enumerate(self.reader.fields(span)):
            if number == 1:
                name = self.reader.text(value)
            elif number in (3, 8):
                values += self.reader.integers(value, _FEW)
            elif number in (4, 9):
                values.append(self.reader.text(value))
            elif number in (5, 10):
                values.append(self.tensor(value)[1])
            elif number in (6, 11):
                values += self.graph(value, depth + 1)
            elif number in (22, 23):
                self.sparse(value)
            if count >= _FEW and number in (7, 8, 9):
                break
        return name, values

    def sparse(self, span: Span | int) -> list[tuple[str, Constant]]:
        return [self.tensor(value) for number, value in self.reader.fields(span) if number in (1, 2)]

    def tensor(self, span: Span | int) -> tuple[str, Constant]:
        name, element, external = "", 0, False
        shape: list[int] = []
        integers: list[int] = []
        entries: dict[str, str] = {}
        for number, value in self.reader.fields(span):
            if number == 1:
                shape += self.reader.integers(value, _FEW)
            elif number == 2:
                element = as_integer(value)
            elif number == 8:
                name = self.reader.text(value)
            elif number == 13:
                parts = {key: self.reader.text(text) for key, text in self.reader.fields(value)}
                entries[parts.get(1, "")] = parts.get(2, "")
            elif number == 14:
                external = value == 1
            elif number in (5, 7) and element in _INTEGER_FORMATS and len(integers) < _FEW:
                integers += self.reader.integers(value, _FEW)
            elif number == 9 and element in _INTEGER_FORMATS and isinstance(value, Span):
                code = _INTEGER_FORMATS[element]
                data = self.reader.data(Span(value.start, min(value.end, value.start + 8 * _FEW)))
                integers += struct.unpack_from(f"<{len(data) // struct.calcsize('<' + code)}{code}", data)
        if external and "location" in entries:
            numbers = [entries.get(key, "") for key in ("offset", "length")]
            end = sum(int(text[:20]) for text in numbers if text.isascii() and text.isdigit())
            files = self.result.external_files
            files[entries["location"]] = max(end, files.get(entries["location"], 0))
        return name, Constant(tuple(shape), tuple(integers) if len(integers) < _FEW else ())
