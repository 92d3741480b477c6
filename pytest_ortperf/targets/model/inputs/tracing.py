"""What the graph says about an input: the table that it indexes, the size that an axis must have."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_ortperf.targets.model.graph import Constant, Graph, Node

# A search from an input ends after this many tensors. What it looks for is in the first layers.
_MOST_STEPS = 300
_REARRANGING = {
    "Cast",
    "Reshape",
    "Unsqueeze",
    "Squeeze",
    "Identity",
    "Flatten",
    "Expand",
    "Tile",
    "Transpose",
}
_KEEPS_VALUES = _REARRANGING | {
    "Slice",
    "Split",
    "Gather",
    "ArrayFeatureExtractor",
    "Pad",
    "Abs",
    "SplitToSequence",
}
_KEEPS_VALUES |= {"StringNormalizer", "Tokenizer", "StringSplit", "Imputer", "Compress"}
_KEEPS_LENGTHS = _REARRANGING | {"Shape", "Gather", "Slice", "Concat", "Add", "Equal", "Not"}
_KEEPS_WEIGHTS = {"Cast", "Identity", "DequantizeLinear", "QuantizeLinear"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_KEEPS_AXES = _ARITHMETIC | _KEEPS_WEIGHTS | {"Relu", "Gelu", "Erf", "Tanh", "Sigmoid", "Clip", "Dropout", "Pow"}
_KEEPS_AXES |= {"DynamicQuantizeLinear", "LayerNormalization", "BatchNormalization", "Scaler", "Normalizer"}
_RECURRENT = ("LSTM", "GRU", "RNN")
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


@dataclass
class Uses:
    bound: int | None = None
    """Values must be below this."""
    role: str | None = None
    choices: dict[int | None, list[Any]] = field(default_factory=dict)
    """The categories or words that the model knows, for one column or for all."""
    indexes: tuple[str, int] | None = None
    """The tensor and axis that it indexes, when that is not a weight."""


def constant(graph: Graph, name: str) -> Constant | None:
    """A weight, seen through the casts and quantisation around it."""
    for _ in range(4):
        if name in graph.constants:
            return graph.constants[name]
        node = graph.producers.get(name)
        if node is None or node.op not in _KEEPS_WEIGHTS or not node.inputs:
            break
        name = node.inputs[0]
    return None


def _operand(graph: Graph, node: Node, slot: int) -> Constant | None:
    return constant(graph, node.inputs[slot]) if 0 <= slot < len(node.inputs) else None


def _integers(node: Node, name: str) -> list[int]:
    return [value for value in node.attributes.get(name, []) if isinstance(value, int)]


def _size(weight: Constant | None, axis: int) -> int | None:
    if weight and -len(weight.shape) <= axis < len(weight.shape) and weight.shape[axis] > 0:
        return weight.shape[axis]
    return None


def _table_rows(graph: Graph, node: Node, slot: int) -> int | None:
    if node.op in ("Gather", "GatherElements", "GatherBlockQuantized") and slot == 1:
        axis = _integers(node, "axis") or _integers(node, "gather_axis") or [0]
        return _size(_operand(graph, node, 0), axis[0])
    if node.op.endswith("EmbedLayerNormalization") and slot in (0, 1, 8):
        return _size(_operand(graph, node, {0: 2, 1: 4, 8: 3}[slot]), 0)
    if node.op == "OneHot" and slot == 0 and (depth := _operand(graph, node, 1)) and depth.integers:
        return depth.integers[0]
    return None


def uses_of(graph: Graph, name: str) -> Uses:
    uses = Uses()
    queue: deque[tuple[str, int, int | None]] = deque([(name, 0, None)])
    for _ in range(_MOST_STEPS):
        if not queue:
            break
        tensor, offset, column = queue.popleft()
        for node, slot in graph.consumers.get(tensor, []):
            if rows := _table_rows(graph, node, slot):
                uses.bound = max(1, min(rows - offset, uses.bound or rows))
            elif node.op in ("Gather", "GatherElements") and slot == 1:
                uses.indexes = (node.inputs[0], (_integers(node, "axis") or [0])[0])
            uses.role = uses.role or _ROLES.get((node.op, slot))
            for key, values in node.attributes.items():
                if key.startswith(_VOCABULARIES) and values and isinstance(values[0], str | int):
                    uses.choices.setdefault(column, values)
            other = _operand(graph, node, 1 - slot)
            added, picked = 0, column
            if node.op == "Add" and other and other.integers:
                added = max(other.integers)
            elif slot == 0 and node.op in _KEEPS_VALUES:
                if node.op in ("Gather", "ArrayFeatureExtractor") and other and len(other.integers) == 1:
                    picked = other.integers[0] if column is None else column
            elif node.op != "Concat" and not (node.op == "Where" and slot):
                continue
            queue.extend((output, offset + added, picked) for output in node.outputs)
    return uses


def required_size(graph: Graph, name: str, axis: int, rank: int) -> int | None:
    """Follows one axis until it meets a weight that fixes its size."""
    # The axis is counted from the end, as broadcasting does; `stride` is how much it has shrunk.
    queue, seen = deque([(name, axis - rank, 1)]), set()
    for _ in range(_MOST_STEPS):
        if not queue:
            break
        tensor, at, stride = queue.popleft()
        for node, slot in graph.consumers.get(tensor, []):
            if size := _fixed_by(graph, node, slot, at, rank):
                return size * stride
            step = _follow(node, slot, at, rank)
            if step and node.outputs and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                queue.append((node.outputs[0], step[0], stride * step[1]))
    return None


def _fixed_by(graph: Graph, node: Node, slot: int, at: int, rank: int) -> int | None:
    weight = _operand(graph, node, 1 - slot)
    if node.op in _ARITHMETIC:
        return size if (size := _size(weight, at)) != 1 else None
    if node.op == "GroupQueryAttention" and slot in (3, 4):
        return {-3: next(iter(_integers(node, "kv_num_heads")), None), -1: _head_size(graph, node)}.get(at)
    if slot != 0:
        return None
    if node.op in ("Conv", "ConvInteger", "FusedConv") and at == 1 - rank and (size := _size(weight, 1)):
        return size * (_integers(node, "group") or [1])[0]
    if node.op in ("ConvTranspose", "BatchNormalization") and at == 1 - rank:
        return _size(weight, 0)
    if at != -1:
        return None
    if node.op in ("MatMul", "MatMulInteger"):
        return _size(weight, -2) or _size(weight, 0)
    if node.op == "Gemm" and not any(_integers(node, "transA")):
        return _size(weight, 1 if any(_integers(node, "transB")) else 0)
    if node.op == "MatMulNBits":
        return next(iter(_integers(node, "K")), None)
    return _size(weight, -1) if node.op in (*_RECURRENT, "LayerNormalization") else None


def _head_size(graph: Graph, attention: Node) -> int | None:
    """From the width of the projection that makes its queries or its keys. With no keys, one makes all three."""
    heads, kv_heads = (sum(_integers(attention, name)) for name in ("num_heads", "kv_num_heads"))
    counts = (heads, kv_heads) if attention.inputs[1] else (heads + 2 * kv_heads,)
    for name, count in zip(attention.inputs, counts, strict=False):
        node = graph.producers.get(name)
        for _ in range(4):
            if node and node.inputs and node.op in ("Add", "Cast", "RotaryEmbedding"):
                node = graph.producers.get(node.inputs[0])
        if node and node.op in ("MatMul", "MatMulNBits") and count:
            return (next(iter(_integers(node, "N")), None) or _size(_operand(graph, node, 1), -1) or 0) // count or None
    return None


def _follow(node: Node, slot: int, at: int, rank: int) -> tuple[int, int] | None:
    """Where the axis is in the node's output, and by how much it is divided."""
    if node.op in _ARITHMETIC or (slot == 0 and node.op in _KEEPS_AXES):
        return at, 1
    order = _integers(node, "perm")
    if node.op == "Transpose" and len(order) == rank and at + rank in order:
        return order.index(at + rank) - rank, 1
    if node.op in ("Conv", "ConvInteger") and slot == 0 and at + rank >= 2:
        kernel, pads, index = _integers(node, "kernel_shape"), _integers(node, "pads"), at + rank - 2
        strides = _integers(node, "strides") or [1] * len(kernel)
        if len(pads) == 2 * len(kernel) == 2 * len(strides) > 2 * index and pads[index] * 2 + 1 == kernel[index]:
            return at, max(1, strides[index])
    return None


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


def kind_by_use(graph: Graph, name: str, axis: int, rank: int) -> str | None:
    """What an axis counts, where the operator that reads it says so."""
    for node, slot in first_readers(graph, name, {"Identity", "Cast", "Split", "Slice"}) if rank == 3 else ():
        if node.op in _RECURRENT and slot in (0, 5, 6) and not any(_integers(node, "layout")):
            return "batch" if axis == 1 else "sequence" if (slot, axis) == (0, 0) else None
    keeps_last = {"Unsqueeze", "Squeeze", "Reshape", "Pad", "Cast", "Identity", "Concat", *_ARITHMETIC}
    for node, slot in first_readers(graph, name, keeps_last) if axis == rank - 1 else ():
        weight = _operand(graph, node, 1) if node.op == "Conv" else None
        # A long, strided kernel over one or two channels cuts a sound wave into frames.
        frames = weight and len(weight.shape) == 3 and weight.shape[1] <= 2 and weight.shape[2] >= 8
        if slot == 0 and (node.op == "STFT" or (frames and max(_integers(node, "strides"), default=1) >= 4)):
            return "audio"
    return None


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
            axes = _operand(graph, node, 3)
            if axes and len(axes.integers) == 1 and _follows_an_input(graph, node.inputs[2:3]):
                limits.append(_size(_operand(graph, node, 0), axes.integers[0]))
        elif node.op.endswith("EmbedLayerNormalization"):
            limits.append(_size(_operand(graph, node, 3), 0))
        elif node.op in ("Range", "CumSum") and node.outputs and _follows_an_input(graph, node.inputs[:2]):
            limits.append(_rows_counted_into(graph, node))
    return min((limit for limit in limits if limit and limit >= 4), default=None)


def _follows_an_input(graph: Graph, names: list[str]) -> bool:
    """Whether a length is an input's own, and not that of something computed deep in the model."""
    inputs, queue = {item.name for item in graph.inputs}, deque(names)
    for _ in range(60):
        if not queue:
            break
        if (name := queue.popleft()) in inputs:
            return True
        if (node := graph.producers.get(name)) and node.op in _KEEPS_LENGTHS:
            queue.extend(node.inputs)
    return False


def _rows_counted_into(graph: Graph, counter: Node) -> int | None:
    queue = deque([(counter.outputs[0], int(counter.op == "CumSum"))])
    for _ in range(20):
        if not queue:
            break
        tensor, offset = queue.popleft()
        for node, slot in graph.consumers.get(tensor, []):
            if rows := _table_rows(graph, node, slot):
                return rows - offset
            other = _operand(graph, node, 1 - slot)
            if node.op == "Add" and other and len(other.integers) == 1:
                queue.extend((output, offset + other.integers[0]) for output in node.outputs)
            elif (
                (node.op in _REARRANGING and slot == 0)
                or (node.op == counter.op != "Range")
                or (node.op == "Mul" and counter.op == "CumSum")
            ):
                queue.extend((output, offset) for output in node.outputs)
    return None
