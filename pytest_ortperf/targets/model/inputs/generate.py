"""Values for inputs: valid for the graph, and the same bytes everywhere for one seed."""

import hashlib
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_ortperf.domain.elements import ELEMENTS, STRING, Array
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import conventions, tracing
from pytest_ortperf.targets.model.inputs.shapes import Shape, Shapes, named_shape

_CHUNK = 1 << 18
# Stored times hold only for the same inputs, so none of these may change.
_SEQUENCE_ITEMS = 3
_TRIPS = 10
_NEW_TOKENS = 20
_WORDS = "the model reads a short line of plain text and gives an answer about time on this machine".split()  # noqa: SIM905
_UNIT_FLOATS = r"scale|speed|temperature|penalty|\brate\b|ratio|gain|pitch|tempo|guidance|factor|strength"
# The usual numbers of mel bands in audio features.
_FEATURE_SIZES = (40, 64, 80, 128)


def _random(seed: str, shape: Shape, dtype: Any, convert: Callable[[Array], Array]) -> Array:
    """SplitMix64 over a counter. numpy's generators don't promise the same stream in every version."""
    start = np.uint64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little"))
    result = np.empty(math.prod(shape), dtype)
    for first in range(0, result.size, _CHUNK):
        bits = np.arange(first + 1, min(first + _CHUNK, result.size) + 1, dtype=np.uint64)
        bits = bits * np.uint64(0x9E3779B97F4A7C15) + start
        bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
        result[first : first + _CHUNK] = convert((bits >> np.uint64(1)).astype(np.int64))
    return result.reshape(shape)


class Generator:
    def __init__(self, graph: Graph, shapes: Shapes, seed: int, integers: int | None = None) -> None:
        """`integers` is a value for those that the graph and their names say nothing about."""
        self._graph, self._shapes, self._seed, self._integers = graph, shapes, seed, integers

    def value(self, item: Input) -> Any:
        if item.kind == "unsupported" or item.element not in ELEMENTS:
            raise UsageError(
                f"The input {item.name!r} has a type that onnxruntime's Python API can't be fed "
                "(sparse, complex or nested). Export the model with a dense tensor there."
            )
        seed, uses = f"{self._seed}/{item.name}", tracing.uses_of(self._graph, item.name)
        if item.kind == "map":
            keys = uses.choices.get(None) or (_WORDS if item.key_element == STRING else range(len(_WORDS)))
            return dict(zip(keys, self._tensor(item, (len(keys),), tracing.Uses(), seed).tolist(), strict=True))
        shape = self._shapes.by_input[item.name]
        if item.kind == "sequence":
            return [self._tensor(item, shape, uses, f"{seed}/{index}") for index in range(_SEQUENCE_ITEMS)]
        return self._tensor(item, shape, uses, seed)

    def _tensor(self, item: Input, shape: Shape, uses: tracing.Uses, seed: str) -> Array:
        element = ELEMENTS[item.element]
        fixed = None if element.family == "string" else self._fixed(item, shape, uses)
        if fixed is not None:
            return np.broadcast_to(fixed, shape).astype(element.dtype, order="C")
        values = self._drawn(item, shape, uses, seed)
        for column, choices in sorted(uses.choices.items(), key=lambda pair: pair[0] is not None):
            known = np.array(choices, dtype=object)
            if isinstance(choices[0], str) != (element.family == "string"):
                continue
            drawn = _random(seed, shape, object, lambda bits, known=known: known[bits % len(known)])  # type: ignore[misc]
            if element.family == "string" and self._is_text(item):
                values = self._sentences(shape, choices, seed)
            elif column is None:
                values = drawn.astype(element.dtype)
            elif shape and -shape[-1] <= column < shape[-1]:
                values[..., column] = drawn[..., column]
        return values

    def _is_text(self, item: Input) -> bool:
        return any(node.op in ("Tokenizer", "StringSplit") for node in self._graph.nodes) and any(
            key.startswith("pool_")
            for name in self._downstream(item.name)
            for node, _ in self._graph.consumers.get(name, [])
            for key in node.attributes
        )

    def _downstream(self, name: str) -> set[str]:
        names = {name}
        for node in self._graph.nodes:
            if node.inputs and node.inputs[0] in names:
                names.update(node.outputs)
        return names

    @staticmethod
    def _sentences(shape: Shape, vocabulary: list[str], seed: str) -> Array:
        picks = _random(seed, (math.prod(shape), 12), np.int64, lambda bits: bits % len(vocabulary))
        return np.array([" ".join(vocabulary[index] for index in row) for row in picks], object).reshape(shape)

    def _drawn(self, item: Input, shape: Shape, uses: tracing.Uses, seed: str) -> Array:
        element = ELEMENTS[item.element]
        if element.family == "string":
            return self._sentences(shape, _WORDS, seed)
        if element.family == "bool":
            return _random(seed, shape, element.dtype, lambda bits: bits % 2)
        bound = uses.bound
        if uses.indexes and bound is None:
            table, axis = self._shapes.by_input.get(uses.indexes[0], ()), uses.indexes[1]
            bound = table[axis] if -len(table) <= axis < len(table) else 1
        if element.family == "float" and bound is None:
            # Positive, so that logarithms and roots stay finite; a sound wave swings both ways.
            shift = 0.5 if conventions.role_of(item) == "audio" else 0.0
            return _random(seed, shape, element.dtype, lambda bits: (((bits >> 39) + 1) / 2**24 - shift).astype("f4"))
        top = 2 ** min(element.bits - element.name.startswith("int"), 62)
        if bound is not None:
            low, high = 0, min(bound, top)
        elif self._integers is not None:
            low, high = self._integers, self._integers + 1
        else:
            low, high = (0, top) if element.bits <= 8 else (1, 100)
        return _random(seed, shape, element.dtype, lambda bits: low + bits % max(1, high - low))

    def _fixed(self, item: Input, shape: Shape, uses: tracing.Uses) -> Any:
        """The value that convention gives, if it gives one."""
        name, role, family = conventions.words_of(item.name), conventions.role_of(item), conventions.family(item)
        size = math.prod(shape)
        if role == "flag" and size == 1:
            return "cache" in name and bool(self._shapes.past)
        if role == "mask":
            return "padding" not in name  # a padding mask marks what to leave out
        if role == "segments" or uses.role == "zero":
            return 0
        if family == "bool":
            return None if size > 1 else 1
        if role in ("last position", "total length"):
            return (self._shapes.past or 0) + (self._shapes.sequence or 1) - (role == "last position")
        if uses.role == "one":
            return 1
        if role == "positions" and shape:
            positions = np.arange(shape[-1]) + (self._shapes.past or 0)
            return positions % uses.bound if uses.bound else positions
        if role == "lengths" or uses.role == "lengths":
            return self._length(item, name)
        if size == 1 and re.search(r"^sr$|sampl(e|ing) rate", name):
            return conventions.DEFAULT_SIZES["audio"]
        picture = next((other for other in self._shapes.by_input.values() if len(other) == 4), None)
        if picture and shape[-1:] == (2,) and size <= 128 and re.search(r"\b(sizes?|shapes?)\b", name):
            return np.array(picture[1:3] if picture[-1] <= 4 else picture[2:])
        if family == "float":
            if size <= 16 and re.search(_UNIT_FLOATS, name):
                return 1
            return (0.5 if "thresh" in name else 1) if size == 1 and len(shape) <= 1 else None
        if uses.role == "new shape" and len(shape) == 1 and size:
            return np.array([1] * (size - 1) + [-1])
        if uses.role in ("trips", "size"):
            return _TRIPS
        return 1 if size == 1 and not (uses.bound or uses.indexes or uses.choices) and self._integers is None else None

    def _length(self, item: Input, name: str) -> int:
        past, sequence = self._shapes.past or 0, self._shapes.sequence or 1
        if re.search(r"\bmin\b", name):
            return 1
        if re.search(r"\bmax\b", name):
            return sequence + _NEW_TOKENS
        if re.search(r"\b(past|total)\b|seqlens k", name):
            return past if "past" in name else past + sequence - ("total" not in name)
        for node, slot in self._graph.consumers.get(item.name, []):
            if slot == 4 and self._shapes.by_input.get(node.inputs[0]):  # a recurrent layer: time comes first
                return self._shapes.by_input[node.inputs[0]][0]
        described = [
            other
            for other in self._graph.inputs
            if conventions.role_of(other) not in ("lengths", "mask")
            and len(self._shapes.by_input.get(other.name, ())) > 1
        ]
        if not described:
            return 1
        own_words = set(name.split())
        best = max(described, key=lambda other: len(own_words & set(conventions.words_of(other.name).split())))
        shape = self._shapes.by_input[best.name]
        declared = named_shape(self._graph, best, len(shape))
        free = [
            axis
            for axis, dim in enumerate(declared)
            if isinstance(dim, str) and conventions.kind_of(best, declared, axis) in ("sequence", "audio")
        ]
        return min(shape[axis] for axis in free) if free else shape[-1 if shape[1] in (1, *_FEATURE_SIZES) else 1]
