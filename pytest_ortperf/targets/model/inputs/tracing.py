"""What the graph says about an input: the table that it indexes, the size that an axis must have.

Each search starts at an input and follows it through the operators that leave alone what is being asked about, until
one of them gives an answer. A slot is a tensor's place among a node's inputs. An axis that is called `from_end` is
negative, and so stays the same under broadcasting.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_ortperf.targets.model.graph import Constant, Graph, Node

# A search from an input ends after this many tensors. What it looks for is in the first layers.
_MOST_STEPS = 300
_REARRANGING = {"Cast", "Reshape", "Unsqueeze", "Squeeze", "Identity", "Flatten", "Expand", "Tile", "Transpose"}
_KEEPS_VALUES = {
    *_REARRANGING,
    *("Slice", "Split", "Gather", "ArrayFeatureExtractor", "Pad", "Abs", "SplitToSequence"),
    *("StringNormalizer", "Tokenizer", "StringSplit", "Imputer", "Compress"),
}
_KEEPS_LENGTHS = _REARRANGING | {"Shape", "Gather", "Slice", "Concat", "Add", "Equal", "Not"}
_KEEPS_WEIGHTS = {"Cast", "Identity", "DequantizeLinear", "QuantizeLinear"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_KEEPS_AXES = {
    *_ARITHMETIC,
    *_KEEPS_WEIGHTS,
    *("Relu", "Gelu", "Erf", "Tanh", "Sigmoid", "Clip", "Dropout", "Pow"),
    *("DynamicQuantizeLinear", "LayerNormalization", "BatchNormalization", "Scaler", "Normalizer"),
}
_KEEPS_A_WAVE = {"Unsqueeze", "Squeeze", "Reshape", "Pad", "Cast", "Identity", "Concat", *_ARITHMETIC}
# For the slots of EmbedLayerNormalization that hold ids, the slot of their table.
_EMBEDDING_TABLES = {0: 2, 1: 4, 8: 3}
_RECURRENT = ("LSTM", "GRU", "RNN")
# How the names start of the attributes that list what a model knows.
_VOCABULARIES = ("cats_", "keys_", "pool_", "string_vocabulary", "int64_vocabulary")
# The operator and the slot in which an integer or a float means something other than data.
_ROLES = {
    ("Loop", 0): "trips",
    ("Range", 1): "trips",
    ("Reshape", 1): "new shape",
    ("ConstantOfShape", 0): "size",
    **dict.fromkeys([("Expand", 1), ("Tile", 1), ("TopK", 1), ("Range", 2), ("Resize", 2), ("Upsample", 1)], "one"),
    **dict.fromkeys([("Range", 0), ("Pad", 1), ("Slice", 1), ("CumSum", 1), ("Dropout", 2)], "zero"),
    **dict.fromkeys([("SequenceAt", 1), ("GatherND", 1), ("ScatterND", 1), ("ScatterElements", 1)], "zero"),
    ("RoiAlign", 2): "zero",
    **dict.fromkeys([("ReverseSequence", 1), *((op, 4) for op in _RECURRENT)], "lengths"),
}
# For an operator, the slots whose values decide how much it and the nodes after it do.
_SETS_WORK = {
    **dict.fromkeys(("If", "ConstantOfShape"), (0,)),
    **dict.fromkeys(("Expand", "Tile", "TopK", "Upsample", "Pad", "Reshape", "OneHot", "AffineGrid"), (1,)),
    **dict.fromkeys(("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"), (1, 2, 3, 4)),
    **dict.fromkeys(_RECURRENT, (4,)),
    "Loop": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 4),
    "NonMaxSuppression": (2, 3, 4),
}


# Which values an input may have.


@dataclass
class Uses:
    """What the graph does with an input's values."""

    bound: int | None = None
    """Values must be below this."""
    role: str | None = None
    """A value of `_ROLES`."""
    choices: dict[int | None, list[Any]] = field(default_factory=dict)
    """The categories or words that the model knows, for one column or for all."""
    indexes: tuple[str, int] | None = None
    """The tensor and axis that it indexes, when that is not a weight."""


class _Values(NamedTuple):
    """An input's values, somewhere on their way through the graph."""

    tensor: str
    offset: int = 0
    """What has been added to them."""
    column: int | None = None
    """The input's column that they were picked from. None for all."""


def uses_of(graph: Graph, name: str) -> Uses:
    uses = Uses()
    queue = deque([_Values(name)])
    for _ in range(_MOST_STEPS):
        if not queue:
            break
        values = queue.popleft()
        for node, slot in graph.consumers.get(values.tensor, []):
            rows = _table_rows(graph, node, slot)
            if rows:
                uses.bound = max(1, min(rows - values.offset, uses.bound or rows))
            elif node.op in ("Gather", "GatherElements") and slot == 1:
                uses.indexes = (node.inputs[0], _integer(node, "axis") or 0)

            uses.role = uses.role or _ROLES.get((node.op, slot))
            for key, listed in node.attributes.items():
                if key.startswith(_VOCABULARIES) and listed and isinstance(listed[0], str | int):
                    uses.choices.setdefault(values.column, listed)
            queue.extend(_passed_on(graph, node, slot, values))
    return uses


def _passed_on(graph: Graph, node: Node, slot: int, values: _Values) -> list[_Values]:
    """The values in each of the node's outputs. Empty if it makes other values of them."""
    _, offset, column = values
    operand = _operand(graph, node, 1 - slot)
    integers = operand.integers if operand else ()
    is_merged = node.op == "Concat" or (node.op == "Where" and slot > 0)
    if node.op == "Add" and integers:
        offset += max(integers)
    elif slot == 0 and node.op in _KEEPS_VALUES:
        picks_a_column = node.op in ("Gather", "ArrayFeatureExtractor") and len(integers) == 1
        if picks_a_column and column is None:
            column = integers[0]
    elif not is_merged:
        return []
    return [_Values(output, offset, column) for output in node.outputs]


def _table_rows(graph: Graph, node: Node, slot: int) -> int | None:
    """If the node takes this slot for indices into a weight, the length of that weight."""
    if node.op in ("Gather", "GatherElements", "GatherBlockQuantized") and slot == 1:
        axis = _integers(node, "axis") or _integers(node, "gather_axis") or [0]
        return _size(_operand(graph, node, 0), axis[0])
    if node.op.endswith("EmbedLayerNormalization") and slot in _EMBEDDING_TABLES:
        return _size(_operand(graph, node, _EMBEDDING_TABLES[slot]), 0)
    if node.op == "OneHot" and slot == 0:
        depth = _operand(graph, node, 1)
        if depth and depth.integers:
            return depth.integers[0]
    return None


def sets_work(graph: Graph, name: str) -> bool:
    """Whether the input's values, however they are computed on, may decide a shape, a count of trips or a branch."""
    queue = deque([name])
    seen = {name}
    while queue:
        for node, slot in graph.consumers.get(queue.popleft(), []):
            if slot in _SETS_WORK.get(node.op, ()):
                return True
            if node.op not in ("Shape", "Size"):
                queue.extend(output for output in node.outputs if output not in seen)
                seen.update(node.outputs)
    return False


# Which shape an input may have.


def required_size(graph: Graph, name: str, axis: int, rank: int) -> int | None:
    """Follows one axis until it meets a weight that fixes its size."""
    queue = deque([(name, axis - rank, 1)])  # the last is by how much strides have shrunk the axis
    seen = set()
    for _ in range(_MOST_STEPS):
        if not queue:
            break
        tensor, from_end, shrunk_by = queue.popleft()
        for node, slot in graph.consumers.get(tensor, []):
            size = _fixed_by(graph, node, slot, from_end, rank)
            if size:
                return size * shrunk_by
            step = _follow(node, slot, from_end, rank)
            if step and node.outputs and node.outputs[0] not in seen:
                next_from_end, stride = step
                seen.add(node.outputs[0])
                queue.append((node.outputs[0], next_from_end, shrunk_by * stride))
    return None


def _fixed_by(graph: Graph, node: Node, slot: int, from_end: int, rank: int) -> int | None:
    """The size that this node needs the axis to have, if it needs one."""
    weight = _operand(graph, node, 1 - slot)
    if node.op in _ARITHMETIC:
        size = _size(weight, from_end)
        return None if size == 1 else size  # which would be broadcast
    if node.op == "GroupQueryAttention" and slot in (3, 4):  # its cache: batch, heads, past, head size
        if from_end == -3:
            return _integer(node, "kv_num_heads")
        return _head_size(graph, node) if from_end == -1 else None
    if slot != 0:
        return None

    is_channel_axis = from_end + rank == 1
    if is_channel_axis and node.op in ("Conv", "ConvInteger", "FusedConv"):
        in_a_group = _size(weight, 1)
        groups = _integers(node, "group") or [1]
        return in_a_group * groups[0] if in_a_group else None
    if is_channel_axis and node.op in ("ConvTranspose", "BatchNormalization"):
        return _size(weight, 0)

    if from_end != -1:
        return None
    if node.op in ("MatMul", "MatMulInteger"):
        return _size(weight, -2) or _size(weight, 0)
    if node.op == "Gemm" and not any(_integers(node, "transA")):
        return _size(weight, 1 if any(_integers(node, "transB")) else 0)
    if node.op == "MatMulNBits":
        return _integer(node, "K")
    if node.op in (*_RECURRENT, "LayerNormalization"):
        return _size(weight, -1)
    return None


def _head_size(graph: Graph, attention: Node) -> int | None:
    """From the width of the projection that makes its queries or its keys. With no keys, one makes all three."""
    heads = sum(_integers(attention, "num_heads"))
    kv_heads = sum(_integers(attention, "kv_num_heads"))
    has_keys = bool(attention.inputs[1])
    head_counts = (heads, kv_heads) if has_keys else (heads + 2 * kv_heads,)
    for name, head_count in zip(attention.inputs, head_counts, strict=False):
        node = graph.producers.get(name)
        for _ in range(4):
            if node and node.inputs and node.op in ("Add", "Cast", "RotaryEmbedding"):
                node = graph.producers.get(node.inputs[0])
        if node and node.op in ("MatMul", "MatMulNBits") and head_count:
            width = _integer(node, "N") or _size(_operand(graph, node, 1), -1) or 0
            return (width // head_count) or None
    return None


def _follow(node: Node, slot: int, from_end: int, rank: int) -> tuple[int, int] | None:
    """Where the axis is in the node's output, and by how much it is divided."""
    if node.op in _ARITHMETIC or (slot == 0 and node.op in _KEEPS_AXES):
        return from_end, 1

    axis = from_end + rank
    order = _integers(node, "perm")
    if node.op == "Transpose" and len(order) == rank and axis in order:
        return order.index(axis) - rank, 1

    if node.op in ("Conv", "ConvInteger") and slot == 0 and axis >= 2:
        index = axis - 2  # among the spatial axes
        kernel = _integers(node, "kernel_shape")
        pads = _integers(node, "pads")
        strides = _integers(node, "strides") or [1] * len(kernel)
        is_well_formed = index < len(kernel) and len(strides) == len(kernel) and len(pads) == 2 * len(kernel)
        # Padded so, it changes the size only by its stride.
        if is_well_formed and pads[index] * 2 + 1 == kernel[index]:
            return from_end, max(1, strides[index])
    return None


def kind_by_use(graph: Graph, name: str, axis: int, rank: int) -> str | None:
    """What an axis counts, where the operator that reads it says so."""
    if rank == 3:
        for node, slot in first_readers(graph, name, {"Identity", "Cast", "Split", "Slice"}):
            # A recurrent layer takes time, batch, features. Its states, in the slots 5 and 6, have the batch there too.
            if node.op in _RECURRENT and slot in (0, 5, 6) and not any(_integers(node, "layout")):
                if axis == 1:
                    return "batch"
                return "sequence" if slot == 0 and axis == 0 else None

    if axis == rank - 1:
        for node, slot in first_readers(graph, name, _KEEPS_A_WAVE):
            if slot == 0 and _cuts_into_frames(graph, node):
                return "audio"
    return None


def _cuts_into_frames(graph: Graph, node: Node) -> bool:
    """An STFT does that to a sound wave, and so does a long, strided kernel over one or two channels."""
    if node.op == "STFT":
        return True
    weight = _operand(graph, node, 1) if node.op == "Conv" else None
    if weight is None or len(weight.shape) != 3:
        return False
    _, channels, length = weight.shape
    return channels <= 2 and length >= 8 and max(_integers(node, "strides"), default=1) >= 4


def likely_rank(graph: Graph, name: str) -> int:
    """For an input whose shape isn't declared at all."""
    for node, slot in graph.consumers.get(name, []):
        weight = _operand(graph, node, 1 - slot)
        if node.op.startswith("Conv") and weight:
            return len(weight.shape)
        if node.op.endswith("Pool") or node.op == "LRN":
            return len(_integers(node, "kernel_shape") or [0, 0]) + 2
        if node.op == "Transpose" and _integers(node, "perm"):
            return len(_integers(node, "perm"))
        if (node.op, slot) in _ROLES or node.op == "If":
            return 0 if node.op in ("Loop", "Range", "If", "SequenceAt") else 1
        if node.op in _RECURRENT:
            return 3
    return 2


def longest_sequence(graph: Graph) -> int | None:
    """The length of the model's table of positions, if it has one."""
    limits = []
    for node in graph.nodes:
        if node.op == "Slice" and len(node.inputs) > 3 and not _operand(graph, node, 2):
            # A table that is cut off where the input ends.
            axes = _operand(graph, node, 3)
            if axes and len(axes.integers) == 1 and _follows_an_input(graph, [node.inputs[2]]):
                limits.append(_size(_operand(graph, node, 0), axes.integers[0]))
        elif node.op.endswith("EmbedLayerNormalization"):
            limits.append(_size(_operand(graph, node, 3), 0))
        elif node.op in ("Range", "CumSum") and node.outputs and _follows_an_input(graph, node.inputs[:2]):
            limits.append(_rows_counted_into(graph, node))
    return min((limit for limit in limits if limit and limit >= 4), default=None)


def _follows_an_input(graph: Graph, names: list[str]) -> bool:
    """Whether a length is an input's own, and not that of something computed deep in the model."""
    inputs = {item.name for item in graph.inputs}
    queue = deque(names)
    for _ in range(60):
        if not queue:
            break
        name = queue.popleft()
        if name in inputs:
            return True
        node = graph.producers.get(name)
        if node and node.op in _KEEPS_LENGTHS:
            queue.extend(node.inputs)
    return False


def _rows_counted_into(graph: Graph, counter: Node) -> int | None:
    """How many positions fit the table that a Range or a CumSum counts into."""
    is_sum = counter.op == "CumSum"
    first_position = 1 if is_sum else 0
    queue = deque([(counter.outputs[0], first_position)])
    for _ in range(20):
        if not queue:
            break
        tensor, offset = queue.popleft()
        for node, slot in graph.consumers.get(tensor, []):
            rows = _table_rows(graph, node, slot)
            if rows:
                return rows - offset
            operand = _operand(graph, node, 1 - slot)
            is_rearranged = node.op in _REARRANGING and slot == 0
            if node.op == "Add" and operand and len(operand.integers) == 1:
                queue.extend((output, offset + operand.integers[0]) for output in node.outputs)
            elif is_rearranged or (is_sum and node.op in ("CumSum", "Mul")):
                queue.extend((output, offset) for output in node.outputs)
    return None


# Reading nodes and weights.


def first_readers(graph: Graph, name: str, through: set[str]) -> Iterator[tuple[Node, int]]:
    """The nodes that read a tensor, once it has passed through those operators."""
    queue, seen = deque([name]), {name}
    for _ in range(_MOST_STEPS):
        if not queue:
            break
        for node, slot in graph.consumers.get(queue.popleft(), []):
            if node.op not in through:
                yield node, slot
            elif slot == 0 or node.op in ("Concat", "And", "Or", "Xor", *_ARITHMETIC):
                queue.extend(output for output in node.outputs if output not in seen)
                seen.update(node.outputs)


def _operand(graph: Graph, node: Node, slot: int) -> Constant | None:
    """The weight that a node reads in a slot, if it is one."""
    return _constant(graph, node.inputs[slot]) if 0 <= slot < len(node.inputs) else None


def _constant(graph: Graph, name: str) -> Constant | None:
    """A weight, seen through the casts and quantisation around it."""
    for _ in range(4):
        if name in graph.constants:
            return graph.constants[name]
        node = graph.producers.get(name)
        if node is None or node.op not in _KEEPS_WEIGHTS or not node.inputs:
            break
        name = node.inputs[0]
    return None


def _size(weight: Constant | None, axis: int) -> int | None:
    if weight and -len(weight.shape) <= axis < len(weight.shape) and weight.shape[axis] > 0:
        return weight.shape[axis]
    return None


def _integers(node: Node, name: str) -> list[int]:
    return [value for value in node.attributes.get(name, []) if isinstance(value, int)]


def _integer(node: Node, name: str) -> int | None:
    values = _integers(node, name)
    return values[0] if values else None
