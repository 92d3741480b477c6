"""What inputs and dimensions are for, going by how exporters name and lay them out."""

import copy
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from pytest_ortperf.domain.elements import ELEMENTS
from pytest_ortperf.targets.model.graph import Dim, Graph, Input
from pytest_ortperf.targets.model.inputs import tracing

DEFAULT_SIZES = {
    "batch": 1,
    "sequence": 128,
    "image": 224,
    "channels": 3,
    "depth": 16,
    "audio": 16_000,
    "small": 2,
    "heads": 12,
    "head size": 64,
}

_INPUT_ROLES = [
    ("flag", r"use cache|training|\btrain\b"),
    ("cache", r"\bpast\b(?! (seq|len))|\b(kv|key|value|k|v) cache|\bcache (key|value|k|v)\b"),
    ("mask", r"\bmasks?\b"),
    ("segments", r"token type|segment ids?|\btype ids?"),
    ("positions", r"\bposition|\bpos ids?"),
    ("lengths", r"\b(seq)?(len|lens|length|lengths)\b(?! (penalty|scale))"),
    ("audio", r"audio(?! (feat|emb))|\bwav|\bpcm\b|input values|\bsamples\b|speech|\bsignal"),
    ("image", r"\bimages?\b|\bimg|pixel"),
]
_DIM_KINDS = [
    ("total", r"\btotal\b"),
    ("heads", r"\bheads\b"),
    ("head size", r"\bhead (dim|size)\b|\bcache dim\b"),
    ("past", r"\bpast\b|\bcache|\bkv\b"),
    ("batch", r"batch|^(n|b|bs)$"),
    ("image", r"height|width|^(h|w)$"),
    ("channels", r"channel|^c$"),
    ("sequence", r"seq|length|\blen\b|token|time|frame|step|phoneme|word|^(t|s|l)$"),
    ("sequence", r"\b(nodes|edges|vertices|atoms|points|boxes|rois|patches)\b"),
]


def words_of(name: str) -> str:
    """`inputIds:0` and `input_ids` both as words."""
    return " ".join(re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_anonymous(name: str) -> bool:
    """Names that a converter made up, which tie no two inputs together."""
    return re.search(r"\[\d+\]$|^unk_*\d+$|_dynamic_axes_\d+$|^(DynamicDimension|p2o\.)|_dim_?\d+$", name) is not None


def family(item: Input) -> str:
    return ELEMENTS[item.element].family if item.element in ELEMENTS else "unknown"


def role_of(item: Input) -> str | None:
    if item.role:
        return item.role
    role = next((role for role, pattern in _INPUT_ROLES if re.search(pattern, words_of(item.name))), None)
    if role in ("segments", "positions") and family(item) != "integer":
        return None
    if role == "lengths" and len(item.shape or ()) > 1 and (item.shape or ())[-1] != 1:
        return None
    return None if role == "cache" and len(item.shape or ()) < 3 else role


def is_of_the_encoder(item: Input) -> bool:
    return re.search("encoder|cross", words_of(item.name)) is not None


def kind_of(item: Input, shape: tuple[Dim, ...], axis: int) -> str:
    """What one axis of an input counts."""
    dim, rank, role = shape[axis], len(shape), role_of(item)
    name = words_of(dim) if isinstance(dim, str) and not is_anonymous(dim) else ""
    named = next((kind for kind, pattern in _DIM_KINDS if re.search(pattern, name)), None)
    if item.role == "cache" and rank == 4 and not isinstance(shape[2], int) and named in (None, "batch", "channels"):
        # Where the names say nothing, a cache is laid out as attention takes it.
        named = ("batch", "heads", "past", "head size")[axis]
    if role == "cache" and named not in ("batch", "heads", "head size") and axis > (shape[0] == 2):
        # An encoder's keys are as long as its output, however many tokens have been decoded.
        return "sequence" if is_of_the_encoder(item) else "past"
    is_wave = family(item) == "float" and (role == "audio" or "sample" in name) and named != "batch"
    if is_wave and axis == rank - 1 and all(not isinstance(size, int) or size <= 2 for size in shape[1:-1]):
        return "audio" if rank > 1 or role == "audio" else "batch"
    if named == "channels" and rank < 4 and role != "image":
        return "small"
    if named:
        return named
    if role == "state" and sum(not isinstance(size, int) for size in shape) == 1:
        return "batch"
    if rank == 1:
        return "batch" if role == "lengths" or family(item) == "string" else "sequence"
    is_picture = role == "image" or (rank >= 4 and role not in ("mask", "cache") and family(item) != "bool")
    channels_last = shape[-1] in (1, 3, 4) and (rank < 3 or shape[-3] not in (1, 3))
    if axis == 0 and not (is_picture and rank == 3):
        return "batch"
    if not is_picture or rank < 3:
        return "batch" if role == "cache" else "sequence"
    spatial = range(rank - 3, rank - 1) if channels_last else range(rank - 2, rank)
    if axis in spatial:
        return "image"
    return "channels" if axis == (0 if rank == 3 else 1) and not channels_last else "depth"


# What the graph shows of its inputs' purpose: which are fed back from an output, and which pick a branch.


# For an operator and the slot of a state or a cache, the output that has its next value.
_RECURRENT = {("LSTM", 5): 1, ("LSTM", 6): 2, ("GRU", 5): 1, ("RNN", 5): 1}
_ATTENTION = {
    **{("GroupQueryAttention", slot): slot - 2 for slot in (3, 4)},
    **{("MultiHeadAttention", slot): slot - 5 for slot in (6, 7)},
    **{("Attention", slot): slot - 3 for slot in (4, 5)},
}
_LENGTHS = {("GroupQueryAttention", 5): "last position", ("GroupQueryAttention", 6): "total length"}
_COPYING = {"Identity", "Cast"}
_KEEPS_A_CONDITION = _COPYING | {"Not", "And", "Or", "Xor", "Squeeze", "Unsqueeze", "Reshape", "Gather"}
_STATE_NAME = re.compile(r"(?<!hidden )\bstates?\b|\b(cached?|cell|carry|hidden(?! states))\b|^[hc]x?\b|^r \d+ i$")
# Words by which the name of an output differs from that of the input that it is fed to.
_DIRECTION = re.compile(
    r"\b(past( key values?)?|present( key values?)?|new|next|prev|previous|updated|initial|final|in|out|input|output"
    r"|i|o|n)\b"
)
_GRAPHS_KEPT = 8


@functools.lru_cache(_GRAPHS_KEPT)
def with_roles(graph: Graph) -> Graph:
    """The same graph, whose inputs have the roles that their names don't give away."""
    carried = fed_back(graph)

    def role(item: Input) -> str | None:
        readers = [(node.op, slot) for node, slot in tracing.first_readers(graph, item.name, _COPYING)]
        if length := next(filter(None, map(_LENGTHS.get, readers)), None):
            return length
        if item.name not in carried:
            return None
        is_cache = role_of(item) == "cache" or _ATTENTION.keys() & readers or _grown_into(graph, item)
        return "cache" if is_cache else "state"

    marked = copy.copy(graph)
    marked.inputs = [replace(item, role=role(item)) for item in graph.inputs]
    return marked


@functools.lru_cache(_GRAPHS_KEPT)
def fed_back(graph: Graph) -> dict[str, str]:
    """Each input that is a state or a cache, with the output that holds its next value."""
    tensors = [item for item in graph.inputs if item.kind == "tensor" and not item.optional]
    found = {item.name: output for item in tensors if (output := _by_operator(graph, item))}
    by_stem = defaultdict(list)
    for one in graph.outputs:
        by_stem[_stem(one.name)].append(one)
    waiting = [item for item in tensors if item.name not in found and _has_a_states_name(item)]
    for item in waiting:
        if len(named := [one for one in by_stem[_stem(item.name)] if _could_follow(item, one)]) == 1:
            found[item.name] = named[0].name
    # Those that are left are matched in order, if as many outputs have their very shape.
    for item in waiting:
        alike = [one for one in waiting if one.name not in found and _layout(one) == _layout(item)]
        outputs = [one for one in graph.outputs if _layout(one) == _layout(item) and one.name not in found.values()]
        if item.shape and len(alike) == len(outputs) and not is_of_the_encoder(item):
            found |= {one.name: output.name for one, output in zip(alike, outputs, strict=True)}
    return found if len(found) < len(graph.inputs) else {}


def _has_a_states_name(item: Input) -> bool:
    role = role_of(item)
    return role == "cache" or (role is None and _STATE_NAME.search(words_of(item.name)) is not None)


def _stem(name: str) -> str:
    """`past_key_values.0.key` and `present.0.key` have one stem, and so have `h`, `h0` and `hn`."""
    words = re.sub(r"^([hc])(n| 0|x|y)$", r"\1", words_of(name))
    return " ".join(_DIRECTION.sub("", words).split())


def _could_follow(item: Input, output: Input) -> bool:
    return item.element == output.element and (
        not (item.shape and output.shape) or len(item.shape) == len(output.shape)
    )


def _layout(item: Input) -> tuple[int, tuple[int | None, ...]]:
    return item.element, tuple(dim if isinstance(dim, int) else None for dim in item.shape or ())


def _by_operator(graph: Graph, item: Input) -> str | None:
    for node, slot in tracing.first_readers(graph, item.name, {"Identity"}):
        index = (_RECURRENT | _ATTENTION).get((node.op, slot), len(node.outputs))
        if index < len(node.outputs) and (output := _as_output(graph, node.outputs[index])):
            return output
    return _grown_into(graph, item)


def _grown_into(graph: Graph, item: Input) -> str | None:
    """The output that is this input with more appended, in a model that takes tokens."""
    takes_tokens = any(family(one) == "integer" and len(one.shape or ()) == 2 for one in graph.inputs)
    if not (takes_tokens and family(item) == "float" and len(item.shape or ()) >= 3):
        return None
    for node, slot in graph.consumers.get(item.name, []):
        is_appended = node.op == "Concat" and slot == 0 and node.inputs[-1] in graph.producers
        if is_appended and node.outputs and (output := _as_output(graph, node.outputs[0])):
            return output
    return None


def _as_output(graph: Graph, tensor: str) -> str | None:
    copies = (node.outputs[0] for node, _ in graph.consumers.get(tensor, []) if node.op == "Identity" and node.outputs)
    names = {tensor, *copies}
    return next((output.name for output in graph.outputs if output.name in names), None)


def branch_flags(graph: Graph) -> Iterator[Input]:
    """The single bools, and the integers used as bools, that decide an If."""
    for item in graph.inputs if graph.branches else ():
        is_single = math.prod(dim for dim in item.shape or () if isinstance(dim, int)) == 1
        if item.kind == "tensor" and is_single and family(item) in ("bool", "integer"):
            readers = tracing.first_readers(graph, item.name, _KEEPS_A_CONDITION)
            if any(node.op == "If" for node, _ in readers):
                yield item
