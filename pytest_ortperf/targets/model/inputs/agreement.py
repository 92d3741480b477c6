"""Which axes of the inputs must have the same size, because they meet in an operator."""

import itertools
from collections.abc import Mapping, Sequence

from pytest_ortperf.targets.model.graph import Dim, Graph, Node

Axes = tuple[Dim, ...]
"""None stands for a size that isn't followed."""
_BROADCASTING = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Pow",
    "Max",
    "Min",
    "Sum",
    "Where",
    "And",
    "Or",
    "Equal",
    "Less",
    "Greater",
}
_KEEPS_THE_SHAPE = {
    *("Identity", "Cast", "Not", "Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Clip", "Dropout", "CumSum"),
    *("Relu", "Gelu", "Tanh", "Sigmoid", "Softmax", "LayerNormalization", "BatchNormalization"),
}


def meeting_axes(graph: Graph, inputs: Mapping[str, Axes]) -> set[tuple[int | str, int | str]]:
    """Pairs of dimensions. A shape is followed as far as the first operator that isn't known here, such as Reshape."""
    follower = _Follower(graph, inputs)
    for node in graph.nodes:
        try:
            shape = follower.result_of(node)
        except (IndexError, ValueError):  # a graph that onnxruntime will refuse, with a better message
            continue
        if shape is not None and node.outputs:
            follower.shapes[node.outputs[0]] = shape
    return follower.pairs


class _Follower:
    def __init__(self, graph: Graph, inputs: Mapping[str, Axes]) -> None:
        self._graph = graph
        self.shapes: dict[str, Axes] = {**{name: one.shape for name, one in graph.constants.items()}, **inputs}
        self.pairs: set[tuple[int | str, int | str]] = set()

    def result_of(self, node: Node) -> Axes | None:
        given = [self.shapes.get(name) for name in node.inputs]
        known = [shape for shape in given if shape is not None]
        if node.op in _BROADCASTING:
            result = self._broadcast(known)
            return result if len(known) == len(given) else None
        if node.op == "Concat" and known:
            axis = self._integers(node, "axis")[0] % max(1, len(known[0]))
            return tuple(None if at == axis else self._meet(dims) for at, dims in enumerate(zip(*known, strict=True)))
        if (first := given[0]) is None:
            return None
        if node.op in _KEEPS_THE_SHAPE:
            return first
        if node.op == "Transpose":
            return tuple(first[axis] for axis in self._integers(node, "perm")) or first[::-1]
        if node.op == "Unsqueeze" and (axes := self._integers(node, "axes")):
            rank, rest = len(first) + len(axes), iter(first)
            return tuple(1 if at in axes or at - rank in axes else next(rest, None) for at in range(rank))
        if node.op == "Gather" and given[1] is not None and not any(node.attributes.get("axis", [])):
            return (*given[1], *first[1:])
        if node.op == "MatMul" and (second := given[1]) and len(first) > 1 < len(second):
            self._meet([first[-1], second[-2]])
            return (*self._broadcast([first[:-2], second[:-2]]), first[-2], second[-1])
        return None

    def _integers(self, node: Node, name: str) -> list[int]:
        """An attribute, which later opsets made the second input."""
        if name == "axes" and node.inputs[1:] and (constant := self._graph.constants.get(node.inputs[1])):
            return list(constant.integers)
        return [value for value in node.attributes.get(name, []) if isinstance(value, int)]

    def _broadcast(self, shapes: Sequence[Axes]) -> Axes:
        columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
        return tuple(self._meet(dims) for dims in columns)[::-1]

    def _meet(self, dims: Sequence[Dim]) -> Dim:
        sized = [dim for dim in dims if dim is not None and dim != 1]
        self.pairs.update((a, b) for a, b in itertools.combinations(sized, 2) if a != b)
        return sized[0] if sized else None if None in dims else 1
