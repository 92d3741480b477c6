"""Reading an ONNX file: its inputs, outputs and nodes, and the shapes of its weights.

The onnx package is no dependency, and would load every weight. So `Reader` walks protobuf's wire format by seeking, and
steps over the weights. `read_graph` picks what the gate needs from that, into a `Graph`.
"""

import bisect
import functools
import os
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Literal, NamedTuple

# Protobuf's wire format.


_WINDOW = 1 << 16
_LONGEST_HEADER = 20  # a key and a value, ten bytes each
_LONGEST_TEXT = 1 << 20
# The wire types, which are the low three bits of a field's key.
_VARINT, _EIGHT_BYTES, _LENGTH_FIRST, _FOUR_BYTES = 0, 1, 2, 5


class Malformed(Exception):
    pass


class Span(NamedTuple):
    """The bytes of a string, a message, a packed list or a fixed-width number."""

    start: int
    end: int


class Reader:
    """Reads fields from anywhere in a file. `_window` holds the bytes read last, since most fields are tiny."""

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
            number = key >> 3
            wire_type = key & 7
            if number == 0 or wire_type not in (_VARINT, _EIGHT_BYTES, _LENGTH_FIRST, _FOUR_BYTES):
                raise Malformed("it is not protobuf")

            if wire_type == _VARINT:
                value, used = _varint(header, used)
                position += used
                yield number, _signed(value)
                continue

            if wire_type == _LENGTH_FIRST:
                length, used = _varint(header, used)
            else:
                length = 8 if wire_type == _EIGHT_BYTES else 4
            position += used
            if position + length > end:
                raise Malformed(f"{position + length - end:,} bytes or more are missing from its end")
            yield number, Span(position, position + length)
            position += length

    def data(self, span: Span | int) -> bytes:
        start, end = _as_span(span)
        if start < self._window_start or end > self._window_start + len(self._window):
            self._file.seek(start)
            self._window = self._file.read(max(end - start, _WINDOW))
            self._window_start = start
        return self._window[start - self._window_start : end - self._window_start]

    def text(self, span: Span | int) -> str:
        start, end = _as_span(span)
        return self.data(Span(start, min(end, start + _LONGEST_TEXT))).decode(errors="replace")

    def integers(self, value: Span | int, most: int | None = None) -> list[int]:
        """One entry of a repeated field, packed or not."""
        if isinstance(value, int):
            return [value]
        if most is not None:  # a number takes ten bytes at most
            value = Span(value.start, min(value.end, value.start + 10 * most))
        data = self.data(value)
        numbers: list[int] = []
        position = 0
        while position < len(data) and len(numbers) != most:
            number, position = _varint(data, position)
            numbers.append(_signed(number))
        return numbers


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at that position, and the position after it."""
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


def _as_span(value: Span | int) -> Span:
    if isinstance(value, int):
        raise Malformed("a number stands where a message belongs")
    return value


def as_integer(value: Span | int) -> int:
    if not isinstance(value, int):
        raise Malformed("a message stands where a number belongs")
    return value


def copy_with_additions(reader: Reader, additions: Mapping[Span, bytes], target: BinaryIO) -> None:
    """Write the whole file, with fields added at the end of these messages, however deep they lie.

    Every message around one that grows starts with its length, which must be written anew.
    """
    replacements: list[tuple[Span, bytes]] = []

    def plan(message: Span, inside: list[Span]) -> int:
        """Notes the message's replacements, and returns its growth. `inside` has those in it that grow, in order."""
        growth = 0
        starts = [span.start for span in inside]
        fields = reader.fields(message) if inside else ()
        for _, value in fields:
            if isinstance(value, int):
                continue
            held = inside[bisect.bisect_left(starts, value.start) : bisect.bisect_right(starts, value.end)]
            if held:
                size = value.end - value.start
                more = plan(value, [span for span in held if span != value])
                old_length = _encoded(size)
                new_length = _encoded(size + more)
                replacements.append((Span(value.start - len(old_length), value.start), new_length))
                growth += more + len(new_length) - len(old_length)
        if message in additions:
            replacements.append((Span(message.end, message.end), additions[message]))
            growth += len(additions[message])
        return growth

    def copy(start: int, end: int) -> None:
        for piece in range(start, end, _LONGEST_TEXT):
            target.write(reader.data(Span(piece, min(end, piece + _LONGEST_TEXT))))

    plan(reader.whole, sorted(additions))
    position = 0
    for span, data in sorted(replacements, key=lambda replacement: replacement[0]):
        copy(position, span.start)
        target.write(data)
        position = span.end
    copy(position, reader.whole.end)


def encoded_field(number: int, value: bytes | int) -> bytes:
    if isinstance(value, int):
        return _encoded(number << 3 | _VARINT) + _encoded(value)
    return _encoded(number << 3 | _LENGTH_FIRST) + _encoded(len(value)) + value


def _encoded(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(1, number.bit_length()), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


# What is kept of a model.


Dim = int | str | None
"""A fixed size, a name, or None if the model declares neither."""


@dataclass(frozen=True)
class Input:
    """An input of a graph, or an output."""

    name: str
    element: int = 0
    """ONNX's number for the element type; for a map, that of its values."""
    shape: tuple[Dim, ...] | None = None
    """None when even the rank is unknown."""
    kind: Literal["tensor", "sequence", "map", "unsupported"] = "tensor"
    key_element: int = 0
    optional: bool = False
    role: str | None = None
    """What the graph shows it to be for, whatever its name. Only `conventions.with_roles` sets it."""


class Node(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, list[Any]]
    name: str = ""
    place: int | None = None
    """How many nodes precede it in its own graph or body, Constants aside. That is onnxruntime's index for it."""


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
        """For each tensor, the nodes that read it, each with the slot: the tensor's place among the node's inputs."""
        consumers = defaultdict(list)
        for node in self.nodes:
            for slot, name in enumerate(node.inputs):
                consumers[name].append((node, slot))
        return dict(consumers)

    @functools.cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}


# From the file to that. The numbers of the fields are those of onnx.proto.


_FEW = 64
"""Of a list, only so many values are read: tree ensembles hold millions."""
_DEEPEST = 100
_EMPTY = Span(0, 0)
# For ONNX's int32 and int64, `struct`'s code.
_INTEGER_FORMATS = {6: "i", 7: "q"}


class _ModelField:
    IR_VERSION = 1
    GRAPH = 7
    OPSET = 8
    FUNCTION = 25
    NODE_OF_A_FUNCTION = 7


class _GraphField:
    NODE = 1
    INITIALIZER = 5
    INPUT = 11
    OUTPUT = 12
    SPARSE_INITIALIZER = 15


class _TypeField:
    TENSOR = 1
    SEQUENCE = 4
    MAP = 5
    OPTIONAL = 9


class _NodeField:
    INPUT = 1
    OUTPUT = 2
    NAME = 3
    OP_TYPE = 4
    ATTRIBUTE = 5


class _AttributeField:
    NAME = 1
    FLOAT = 2
    INT = 3
    STRING = 4
    TENSOR = 5
    GRAPH = 6
    FLOATS = 7
    INTS = 8
    STRINGS = 9
    TENSORS = 10
    GRAPHS = 11
    SPARSE_TENSOR = 22
    SPARSE_TENSORS = 23


class TensorField:
    DIMS = 1
    DATA_TYPE = 2
    FLOAT_DATA = 4
    INT32_DATA = 5
    STRING_DATA = 6
    INT64_DATA = 7
    NAME = 8
    RAW_DATA = 9
    DOUBLE_DATA = 10
    UINT64_DATA = 11
    EXTERNAL_DATA = 13
    DATA_LOCATION = 14


def read_graph(file: BinaryIO) -> Graph:
    """Raises Malformed."""
    return _GraphParser(Reader(file)).model()


class _GraphParser:
    """Has a method for each kind of message in onnx.proto. Together they fill `_graph`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._graph = Graph()

    def model(self) -> Graph:
        graph = self._graph
        seen = set()
        ir_version = 0
        for number, value in self._reader.fields(self._reader.whole):
            seen.add(number)
            if number == _ModelField.IR_VERSION:
                ir_version = as_integer(value)
            elif number == _ModelField.GRAPH:
                declared = self._body(value, depth=0)
                graph.inputs = [item for item in declared if item.name not in graph.constants]
                graph.overridable = len(declared) - len(graph.inputs)
            elif number == _ModelField.FUNCTION:  # its nodes can have external data too
                for inner_number, node in self._reader.fields(value):
                    if inner_number == _ModelField.NODE_OF_A_FUNCTION:
                        self._node(node, depth=1)

        if _ModelField.GRAPH not in seen:
            raise Malformed("it has no graph")
        if ir_version >= 3 and _ModelField.OPSET not in seen:
            raise Malformed("it ends before its opset")
        if ir_version < 4:
            graph.overridable = 0
        return graph

    def _body(self, span: Span | int, depth: int) -> list[Input]:
        """Reads the main graph, or the body of a node. Returns the inputs that it declares."""
        if depth > _DEEPEST:
            raise Malformed("its graphs nest too deeply")
        inputs = []
        place = 0
        for number, value in self._reader.fields(span):
            if number == _GraphField.NODE:
                nodes = self._node(value, depth, place)
                self._graph.nodes += nodes
                place += bool(nodes)
            elif number == _GraphField.INITIALIZER:
                name, constant = self._tensor(value)
                self._graph.constants[name] = constant
            elif number == _GraphField.SPARSE_INITIALIZER:
                self._graph.constants.update(self._sparse_tensor(value)[:1])
            elif number == _GraphField.INPUT:
                inputs.append(self._value_info(value))
            elif number == _GraphField.OUTPUT and depth == 0:
                self._graph.outputs.append(self._value_info(value))
        return inputs

    def _value_info(self, span: Span | int) -> Input:
        fields = dict(self._reader.fields(span))  # 1 is the name, and 2 the type
        return self._typed(self._reader.text(fields.get(1, _EMPTY)), fields.get(2, _EMPTY))

    def _typed(self, name: str, span: Span | int, depth: int = 0) -> Input:
        kinds = (_TypeField.TENSOR, _TypeField.SEQUENCE, _TypeField.MAP, _TypeField.OPTIONAL)
        for number, value in self._reader.fields(span):
            if number not in kinds or depth > 2:
                continue
            fields = dict(self._reader.fields(value))
            if number == _TypeField.TENSOR:  # 1 is the element type, and 2 the shape
                element = as_integer(fields.get(1, 0))
                return Input(name, element, self._shape(fields[2]) if 2 in fields else None)

            # In a map, 1 is the type of the keys, and 2 that of the values. In the others, 1 is the type held.
            held = self._typed(name, fields.get(2 if number == _TypeField.MAP else 1, _EMPTY), depth + 1)
            if number == _TypeField.OPTIONAL:
                return replace(held, optional=True)
            if held.kind == "tensor" and number == _TypeField.SEQUENCE:
                return Input(name, held.element, held.shape, "sequence")
            if held.kind == "tensor":
                return Input(name, held.element, (), "map", key_element=as_integer(fields.get(1, 0)))
        return Input(name, kind="unsupported")

    def _shape(self, span: Span | int) -> tuple[Dim, ...]:
        return tuple(self._dim(dim) for _, dim in self._reader.fields(span))

    def _dim(self, span: Span | int) -> Dim:
        fields = dict(self._reader.fields(span))  # 1 is a size, and 2 a name
        size = as_integer(fields.get(1, -1))
        name = self._reader.text(fields[2]).strip() if 2 in fields else ""
        if name.isascii() and name.isdigit() and len(name) < 10:
            return int(name)
        if size >= 0:
            return size
        return None if name in ("", "-1", "?", "None") else name

    def _node(self, span: Span | int, depth: int, place: int | None = None) -> list[Node]:
        """What stands for the node in `Graph.nodes`: nothing for a Constant, and more than itself for a Loop."""
        op = ""
        name = ""
        inputs = []
        outputs = []
        attributes: dict[str, list[Any]] = {}
        arms: list[tuple[bool, slice, Span]] = []
        for number, value in self._reader.fields(span):
            if number == _NodeField.INPUT:
                inputs.append(self._reader.text(value))
            elif number == _NodeField.OUTPUT:
                outputs.append(self._reader.text(value))
            elif number == _NodeField.NAME:
                name = self._reader.text(value)
            elif number == _NodeField.OP_TYPE:
                op = self._reader.text(value)
            elif number == _NodeField.ATTRIBUTE:
                first_node = len(self._graph.nodes)
                key, values = self._attribute(value, depth)
                attributes[key] = values
                if key in ("then_branch", "else_branch"):
                    body = dict(self._reader.fields(value)).get(_AttributeField.GRAPH)
                    if isinstance(body, Span):
                        arms.append((key == "then_branch", slice(first_node, len(self._graph.nodes)), body))

        node = Node(op, inputs, outputs, attributes, name, place)
        if op == "Constant" and outputs:
            self._graph.constants[outputs[0]] = _constant_of(node)
            return []
        if op == "Loop":
            return [node, *_handed_to_the_body(node)]
        if op == "If" and inputs:
            self._graph.branches += [Branch(name, inputs[0], *arm) for arm in arms]
        if op == "EPContext" and attributes.get("embed_mode") == [0]:
            for location in attributes.get("ep_cache_context", []):
                if location:
                    self._graph.external_files.setdefault(str(location), 0)
                    self._graph.compiled_files.add(str(location))
        return [node]

    def _attribute(self, span: Span | int, depth: int) -> tuple[str, list[Any]]:
        """Its name and values. Lists of floats are left out, and a body gives its inputs."""
        name = ""
        values: list[Any] = []
        for count, (number, value) in enumerate(self._reader.fields(span)):
            if number == _AttributeField.NAME:
                name = self._reader.text(value)
            elif number == _AttributeField.FLOAT and isinstance(value, Span) and value.end - value.start == 4:
                values += struct.unpack("<f", self._reader.data(value))
            elif number in (_AttributeField.INT, _AttributeField.INTS):
                values += self._reader.integers(value, _FEW)
            elif number in (_AttributeField.STRING, _AttributeField.STRINGS):
                values.append(self._reader.text(value))
            elif number in (_AttributeField.TENSOR, _AttributeField.TENSORS):
                values.append(self._tensor(value)[1])
            elif number in (_AttributeField.GRAPH, _AttributeField.GRAPHS):
                values += self._body(value, depth + 1)
            elif number in (_AttributeField.SPARSE_TENSOR, _AttributeField.SPARSE_TENSORS):
                self._sparse_tensor(value)  # for its external data
            if count >= _FEW and number in (_AttributeField.FLOATS, _AttributeField.INTS, _AttributeField.STRINGS):
                break
        return name, values

    def _sparse_tensor(self, span: Span | int) -> list[tuple[str, Constant]]:
        """Its values and its indices, which are tensors in the fields 1 and 2."""
        return [self._tensor(value) for number, value in self._reader.fields(span) if number in (1, 2)]

    def _tensor(self, span: Span | int) -> tuple[str, Constant]:
        name = ""
        element = 0
        is_external = False
        shape: list[int] = []
        integers: list[int] = []
        external_data: dict[str, str] = {}
        for number, value in self._reader.fields(span):
            if number == TensorField.DIMS:
                shape += self._reader.integers(value, _FEW)
            elif number == TensorField.DATA_TYPE:
                element = as_integer(value)
            elif number == TensorField.NAME:
                name = self._reader.text(value)
            elif number == TensorField.EXTERNAL_DATA:  # 1 is a key, and 2 its value
                entry = {key: self._reader.text(text) for key, text in self._reader.fields(value)}
                external_data[entry.get(1, "")] = entry.get(2, "")
            elif number == TensorField.DATA_LOCATION:
                is_external = value == 1
            elif element in _INTEGER_FORMATS:
                if number in (TensorField.INT32_DATA, TensorField.INT64_DATA) and len(integers) < _FEW:
                    integers += self._reader.integers(value, _FEW)
                elif number == TensorField.RAW_DATA and isinstance(value, Span):
                    integers += self._first_raw_integers(value, _INTEGER_FORMATS[element])

        if is_external and "location" in external_data:
            self._note_external_file(external_data)
        return name, Constant(tuple(shape), tuple(integers) if len(integers) < _FEW else ())

    def _first_raw_integers(self, span: Span, code: str) -> tuple[int, ...]:
        data = self._reader.data(Span(span.start, min(span.end, span.start + 8 * _FEW)))
        count = len(data) // struct.calcsize(f"<{code}")
        return struct.unpack_from(f"<{count}{code}", data)

    def _note_external_file(self, external_data: Mapping[str, str]) -> None:
        numbers = [external_data.get(key, "") for key in ("offset", "length")]
        end = sum(int(text[:20]) for text in numbers if text.isascii() and text.isdigit())
        location = external_data["location"]
        files = self._graph.external_files
        files[location] = max(end, files.get(location, 0))


def _constant_of(node: Node) -> Constant:
    """A Constant node has one attribute: a tensor, or plain values."""
    values = next(iter(node.attributes.values()), [])
    if values and isinstance(values[0], Constant):
        return values[0]
    return Constant((len(values),), tuple(value for value in values if isinstance(value, int)))


def _handed_to_the_body(loop: Node) -> list[Node]:
    """A loop hands its inputs to its body, which knows them by other names. The first two only steer the loop."""
    body_inputs = loop.attributes.get("body", [])
    return [
        Node("Identity", [outer], [inner.name], {})
        for outer, inner in zip(loop.inputs[2:], body_inputs[2:], strict=False)
        if isinstance(inner, Input)
    ]
