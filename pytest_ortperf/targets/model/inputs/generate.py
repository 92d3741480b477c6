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
_WORDS_IN_A_SENTENCE = 12
_WORDS = "the model reads a short line of plain text and gives an answer about time on this machine".split()  # noqa: SIM905
# Names of floats for which 1 is the neutral value.
_UNIT_FLOATS = r"scale|speed|temperature|penalty|\brate\b|ratio|gain|pitch|tempo|guidance|factor|strength"
# The usual numbers of mel bands in audio features.
_FEATURE_SIZES = (40, 64, 80, 128)


class Generator:
    """Makes a value for each input, once the shapes are chosen. For a tensor:

    1. If convention gives it a value, as it gives ones to a mask, it gets that (`_conventional`).
    2. Otherwise it is random, and within the table that it indexes, if any (`_drawn`).
    3. Where the model lists the categories or words that it knows, those replace the random values.

    Each input's seed is the case's with the input's name, so that no input's values depend on another's.
    """

    def __init__(self, graph: Graph, shapes: Shapes, seed: int, integers: int | None = None) -> None:
        """`integers` is a value for those that the graph and their names say nothing about."""
        self._graph = graph
        self._shapes = shapes
        self._seed = seed
        self._integers = integers

    def value(self, item: Input) -> Any:
        if item.kind == "unsupported" or item.element not in ELEMENTS:
            raise UsageError(
                f"The input {item.name!r} has a type that onnxruntime's Python API can't be fed "
                "(sparse, complex or nested). Export the model with a dense tensor there."
            )
        seed = f"{self._seed}/{item.name}"
        uses = tracing.uses_of(self._graph, item.name)
        if item.kind == "map":
            default_keys = _WORDS if item.key_element == STRING else range(len(_WORDS))
            keys = uses.choices.get(None) or default_keys
            values = self._tensor(item, (len(keys),), tracing.Uses(), seed)
            return dict(zip(keys, values.tolist(), strict=True))

        shape = self._shapes.by_input[item.name]
        if item.kind == "sequence":
            return [self._tensor(item, shape, uses, f"{seed}/{index}") for index in range(_SEQUENCE_ITEMS)]
        return self._tensor(item, shape, uses, seed)

    def _tensor(self, item: Input, shape: Shape, uses: tracing.Uses, seed: str) -> Array:
        element = ELEMENTS[item.element]
        is_string = element.family == "string"
        conventional = None if is_string else self._conventional(item, shape, uses)
        if conventional is not None:
            return np.broadcast_to(conventional, shape).astype(element.dtype, order="C")

        values = self._drawn(item, shape, uses, seed)
        # The choices for all columns go first, so that those for one column replace them.
        for column in sorted(uses.choices, key=lambda column: column is not None):
            choices = uses.choices[column]
            if isinstance(choices[0], str) != is_string:
                continue
            if is_string and self._is_text(item):
                values = _sentences(choices, shape, seed)
            elif column is None:
                values = _picked(choices, shape, seed).astype(element.dtype)
            elif shape and -shape[-1] <= column < shape[-1]:
                values[..., column] = _picked(choices, shape, seed)[..., column]
        return values

    def _is_text(self, item: Input) -> bool:
        """Whether the model splits this input into words, and looks those up in a pool."""
        if not any(node.op in ("Tokenizer", "StringSplit") for node in self._graph.nodes):
            return False
        for name in self._downstream(item.name):
            for node, _ in self._graph.consumers.get(name, []):
                if any(key.startswith("pool_") for key in node.attributes):
                    return True
        return False

    def _downstream(self, name: str) -> set[str]:
        names = {name}
        for node in self._graph.nodes:
            if node.inputs and node.inputs[0] in names:
                names.update(node.outputs)
        return names

    def _drawn(self, item: Input, shape: Shape, uses: tracing.Uses, seed: str) -> Array:
        element = ELEMENTS[item.element]
        if element.family == "string":
            return _sentences(_WORDS, shape, seed)
        if element.family == "bool":
            return _random(seed, shape, element.dtype, lambda bits: bits % 2)

        bound = self._bound(uses)
        if element.family == "float" and bound is None:
            # Positive, so that logarithms and roots stay finite; a sound wave swings both ways.
            shift = 0.5 if conventions.role_of(item) == "audio" else 0.0
            return _random(seed, shape, element.dtype, lambda bits: (((bits >> 39) + 1) / 2**24 - shift).astype("f4"))

        value_bits = element.bits - 1 if element.name.startswith("int") else element.bits
        beyond_the_type = 2 ** min(value_bits, 62)
        if bound is not None:
            low, high = 0, min(bound, beyond_the_type)
        elif self._integers is not None:
            low, high = self._integers, self._integers + 1
        elif element.bits <= 8:
            low, high = 0, beyond_the_type
        else:
            low, high = 1, 100
        return _random(seed, shape, element.dtype, lambda bits: low + bits % max(1, high - low))

    def _bound(self, uses: tracing.Uses) -> int | None:
        """What values must stay below: the length of the weight, or else of the other tensor, that they index."""
        if uses.bound is not None or not uses.indexes:
            return uses.bound
        name, axis = uses.indexes
        table = self._shapes.by_input.get(name, ())
        return table[axis] if -len(table) <= axis < len(table) else 1

    def _conventional(self, item: Input, shape: Shape, uses: tracing.Uses) -> Any:
        """The value that convention gives, to be broadcast to the shape. None if it gives none."""
        name = conventions.words_of(item.name)
        role = conventions.role_of(item)
        family = conventions.family(item)
        size = math.prod(shape)
        past = self._shapes.past or 0
        total_tokens = past + (self._shapes.sequence or 1)

        if role == "flag" and size == 1:
            return "cache" in name and bool(past)
        if role == "mask":
            return "padding" not in name  # a padding mask marks what to leave out
        if role == "segments" or uses.role == "zero":
            return 0
        if family == "bool":
            return None if size > 1 else 1
        if role == "last position":
            return total_tokens - 1
        if role == "total length":
            return total_tokens
        if uses.role == "one":
            return 1
        if role == "positions" and shape:
            positions = np.arange(shape[-1]) + past
            return positions % uses.bound if uses.bound else positions
        if role == "lengths" or uses.role == "lengths":
            return self._length(item, name)
        if size == 1 and re.search(r"^sr$|sampl(e|ing) rate", name):
            return conventions.DEFAULT_SIZES["audio"]

        if shape[-1:] == (2,) and size <= 128 and re.search(r"\b(sizes?|shapes?)\b", name):
            height_and_width = self._picture_size()
            if height_and_width:
                return np.array(height_and_width)
        if family == "float":
            return _conventional_float(name, shape)

        if uses.role == "new shape" and len(shape) == 1 and size:
            return np.array([1] * (size - 1) + [-1])
        if uses.role in ("trips", "size"):
            return _TRIPS
        is_constrained = uses.bound or uses.indexes or uses.choices or self._integers is not None
        return 1 if size == 1 and not is_constrained else None

    def _picture_size(self) -> Shape | None:
        """The height and width of the first input that has four axes."""
        for shape in self._shapes.by_input.values():
            if len(shape) == 4:
                has_channels_last = shape[-1] <= 4
                return shape[1:3] if has_channels_last else shape[2:]
        return None

    def _length(self, item: Input, name: str) -> int:
        past = self._shapes.past or 0
        sequence = self._shapes.sequence or 1
        if re.search(r"\bmin\b", name):
            return 1
        if re.search(r"\bmax\b", name):
            return sequence + _NEW_TOKENS
        if re.search(r"\b(past|total)\b|seqlens k", name):
            if "past" in name:
                return past
            return past + sequence if "total" in name else past + sequence - 1

        for node, slot in self._graph.consumers.get(item.name, []):
            if slot == 4 and self._shapes.by_input.get(node.inputs[0]):  # a recurrent layer: time comes first
                return self._shapes.by_input[node.inputs[0]][0]
        return self._length_of_the_input_named_like(name)

    def _length_of_the_input_named_like(self, name: str) -> int:
        """`audio_lengths` tells the length of `audio_signal`, with which it shares most words."""
        candidates = [
            item
            for item in self._graph.inputs
            if conventions.role_of(item) not in ("lengths", "mask")
            and len(self._shapes.by_input.get(item.name, ())) > 1
        ]
        if not candidates:
            return 1
        words = set(name.split())
        described = max(candidates, key=lambda item: len(words & set(conventions.words_of(item.name).split())))

        shape = self._shapes.by_input[described.name]
        declared = named_shape(self._graph, described, len(shape))
        lengths = [
            shape[axis]
            for axis, dim in enumerate(declared)
            if isinstance(dim, str) and conventions.kind_of(described, declared, axis) in ("sequence", "audio")
        ]
        if lengths:
            return min(lengths)
        has_time_last = shape[1] in (1, *_FEATURE_SIZES)
        return shape[-1] if has_time_last else shape[1]


def _conventional_float(name: str, shape: Shape) -> float | None:
    size = math.prod(shape)
    if size <= 16 and re.search(_UNIT_FLOATS, name):
        return 1
    if size == 1 and len(shape) <= 1:
        return 0.5 if "thresh" in name else 1
    return None


def _random(seed: str, shape: Shape, dtype: Any, convert: Callable[[Array], Array]) -> Array:
    """SplitMix64 over a counter. numpy's generators don't promise the same stream in every version.

    `convert` turns 63 random bits into a value, for a whole array at a time.
    """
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


def _picked(choices: list[Any], shape: Shape, seed: str) -> Array:
    known = np.array(choices, dtype=object)
    return _random(seed, shape, object, lambda bits: known[bits % len(known)])


def _sentences(vocabulary: list[str], shape: Shape, seed: str) -> Array:
    picks = _random(seed, (math.prod(shape), _WORDS_IN_A_SENTENCE), np.int64, lambda bits: bits % len(vocabulary))
    sentences = [" ".join(vocabulary[index] for index in row) for row in picks]
    return np.array(sentences, object).reshape(shape)
