"""What inputs and dimensions are for, going by how exporters name them and lay them out.

An input may have a role, such as `mask` or `cache`: see `role_of`. An axis has a kind, such as `batch` or `image`,
which gives its default size: see `kind_of`. The second half finds what only the graph shows: which inputs are fed back
from an output, and which pick a branch.
"""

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

# By the kind of axis.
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
    "state": 1,
}

# Patterns for the words of a name. The first that matches counts.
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
    """The role that the graph showed, or else the one that the name suggests, if the type and shape allow it."""
    if item.role:
        return item.role
    role = _first_match(_INPUT_ROLES, words_of(item.name))
    shape = item.shape or ()
    if role in ("segments", "positions") and family(item) != "integer":
        return None
    if role == "lengths" and len(shape) > 1 and shape[-1] != 1:
        return None
    if role == "cache" and len(shape) < 3:
        return None
    return role


def _first_match(patterns: list[tuple[str, str]], words: str) -> str | None:
    for meaning, pattern in patterns:
        if re.search(pattern, words):
            return meaning
    return None


def kind_of(item: Input, shape: tuple[Dim, ...], axis: int) -> str:
    """What one axis of an input counts: a key of `DEFAULT_SIZES`, or `past` or `total` for a decoder's tokens."""
    dim = shape[axis]
    rank = len(shape)
    role = role_of(item)
    name = words_of(dim) if isinstance(dim, str) and not is_anonymous(dim) else ""
    named_kind = _first_match(_DIM_KINDS, name)

    # Where the names say nothing, a cache is laid out as attention takes it.
    is_attention_cache = item.role == "cache" and rank == 4 and not isinstance(shape[2], int)
    if is_attention_cache and named_kind in (None, "batch", "channels"):
        named_kind = ("batch", "heads", "past", "head size")[axis]

    batch_axis = 1 if shape[0] == 2 else 0  # a cache may stack its keys and its values first
    if role == "cache" and axis > batch_axis and named_kind not in ("batch", "heads", "head size"):
        # An encoder's keys are as long as its output, however many tokens have been decoded.
        return "sequence" if is_of_the_encoder(item) else "past"

    is_wave = family(item) == "float" and (role == "audio" or "sample" in name) and named_kind != "batch"
    is_mono_or_stereo = all(not isinstance(size, int) or size <= 2 for size in shape[1:-1])
    if is_wave and axis == rank - 1 and is_mono_or_stereo:
        return "audio" if rank > 1 or role == "audio" else "batch"

    if named_kind == "channels" and rank < 4 and role != "image":
        return "small"
    return named_kind or _kind_by_position(item, role, shape, axis)


def _kind_by_position(item: Input, role: str | None, shape: tuple[Dim, ...], axis: int) -> str:
    """For an axis whose name says nothing."""
    rank = len(shape)
    free_axes = sum(not isinstance(size, int) for size in shape)
    if role == "state" and free_axes == 1:
        return "batch"
    if rank == 1:
        return "batch" if role == "lengths" or family(item) == "string" else "sequence"

    looks_like_a_picture = rank >= 4 and role not in ("mask", "cache") and family(item) != "bool"
    is_picture = role == "image" or looks_like_a_picture
    is_one_picture = is_picture and rank == 3  # with no batch
    if axis == 0 and not is_one_picture:
        return "batch"
    if not is_picture or rank < 3:
        return "batch" if role == "cache" else "sequence"

    has_channels_last = shape[-1] in (1, 3, 4) and shape[-3] not in (1, 3)
    if has_channels_last:
        return "image" if axis in (rank - 3, rank - 2) else "depth"
    if axis in (rank - 2, rank - 1):
        return "image"
    channel_axis = 0 if is_one_picture else 1
    return "channels" if axis == channel_axis else "depth"


def is_of_the_encoder(item: Input) -> bool:
    return re.search("encoder|cross", words_of(item.name)) is not None


# What the graph shows of its inputs' purpose: which are fed back from an output, and which pick a branch.


# For an operator and the slot of a state or a cache, the output that has its next value.
_RECURRENT = {("LSTM", 5): 1, ("LSTM", 6): 2, ("GRU", 5): 1, ("RNN", 5): 1}
_ATTENTION = {
    ("GroupQueryAttention", 3): 1,
    ("GroupQueryAttention", 4): 2,
    ("MultiHeadAttention", 6): 1,
    ("MultiHeadAttention", 7): 2,
    ("Attention", 4): 1,
    ("Attention", 5): 2,
}
_NEXT_VALUES = _RECURRENT | _ATTENTION
# For an operator and a slot, the role of the input that it reads there.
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
    marked = copy.copy(graph)
    marked.inputs = [replace(item, role=_role_in(graph, item)) for item in graph.inputs]
    return marked


def _role_in(graph: Graph, item: Input) -> str | None:
    readers = [(node.op, slot) for node, slot in tracing.first_readers(graph, item.name, _COPYING)]
    for reader in readers:
        if reader in _LENGTHS:
            return _LENGTHS[reader]
    if item.name not in fed_back(graph):
        return None
    is_read_by_attention = any(reader in _ATTENTION for reader in readers)
    if role_of(item) == "cache" or is_read_by_attention or _grown_into(graph, item):
        return "cache"
    return "state"


@functools.lru_cache(_GRAPHS_KEPT)
def fed_back(graph: Graph) -> dict[str, str]:
    """Each input that is a state or a cache, with the output that holds its next value.

    They are matched by the operator that reads the input, then by name, and then by order.
    """
    tensors = [item for item in graph.inputs if item.kind == "tensor" and not item.optional]
    matched = {}
    for item in tensors:
        output_name = _by_operator(graph, item)
        if output_name:
            matched[item.name] = output_name

    outputs_by_stem = defaultdict(list)
    for output in graph.outputs:
        outputs_by_stem[_stem(output.name)].append(output)
    waiting = [item for item in tensors if item.name not in matched and _has_a_states_name(item)]
    for item in waiting:
        namesakes = [output for output in outputs_by_stem[_stem(item.name)] if _could_follow(item, output)]
        if len(namesakes) == 1:
            matched[item.name] = namesakes[0].name

    # Those that are left are matched in order, if as many outputs have their very shape.
    for item in waiting:
        layout = _layout(item)
        inputs = [state.name for state in waiting if state.name not in matched and _layout(state) == layout]
        outputs = [output.name for output in graph.outputs if _layout(output) == layout]
        outputs = [name for name in outputs if name not in matched.values()]
        if item.shape and len(inputs) == len(outputs) and not is_of_the_encoder(item):
            matched.update(zip(inputs, outputs, strict=True))

    # A model that would take nothing but its own outputs is no stream.
    return matched if len(matched) < len(graph.inputs) else {}


def _has_a_states_name(item: Input) -> bool:
    role = role_of(item)
    return role == "cache" or (role is None and _STATE_NAME.search(words_of(item.name)) is not None)


def _stem(name: str) -> str:
    """`past_key_values.0.key` and `present.0.key` have one stem, and so have `h`, `h0` and `hn`."""
    words = re.sub(r"^([hc])(n| 0|x|y)$", r"\1", words_of(name))
    return " ".join(_DIRECTION.sub("", words).split())


def _could_follow(item: Input, output: Input) -> bool:
    if item.element != output.element:
        return False
    if item.shape and output.shape:
        return len(item.shape) == len(output.shape)
    return True


def _by_operator(graph: Graph, item: Input) -> str | None:
    for node, slot in tracing.first_readers(graph, item.name, {"Identity"}):
        index = _NEXT_VALUES.get((node.op, slot))
        if index is not None and index < len(node.outputs):
            output = _as_output(graph, node.outputs[index])
            if output:
                return output
    return _grown_into(graph, item)


def _grown_into(graph: Graph, item: Input) -> str | None:
    """The output that is this input with more appended, in a model that takes tokens."""
    takes_tokens = any(family(tokens) == "integer" and len(tokens.shape or ()) == 2 for tokens in graph.inputs)
    could_be_a_cache = family(item) == "float" and len(item.shape or ()) >= 3
    if not (takes_tokens and could_be_a_cache):
        return None
    for node, slot in graph.consumers.get(item.name, []):
        is_appended_to = node.op == "Concat" and slot == 0 and node.inputs[-1] in graph.producers
        if is_appended_to and node.outputs:
            output = _as_output(graph, node.outputs[0])
            if output:
                return output
    return None


def branch_flags(graph: Graph) -> Iterator[Input]:
    """The single bools, and the integers used as bools, that decide an If."""
    if not graph.branches:
        return
    for item in graph.inputs:
        is_single = math.prod(dim for dim in item.shape or () if isinstance(dim, int)) == 1
        if item.kind == "tensor" and is_single and family(item) in ("bool", "integer"):
            readers = tracing.first_readers(graph, item.name, _KEEPS_A_CONDITION)
            if any(node.op == "If" for node, _ in readers):
                yield item


def _layout(item: Input) -> tuple[int, tuple[int | None, ...]]:
    return item.element, tuple(dim if isinstance(dim, int) else None for dim in item.shape or ())


def _as_output(graph: Graph, tensor: str) -> str | None:
    """The graph's output that is this tensor, or a copy of it."""
    copies = (node.outputs[0] for node, _ in graph.consumers.get(tensor, []) if node.op == "Identity" and node.outputs)
    names = {tensor, *copies}
    return next((output.name for output in graph.outputs if output.name in names), None)
