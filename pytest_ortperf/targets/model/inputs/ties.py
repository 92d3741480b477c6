"""Free dimensions that go by different names and must still have one size."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from pytest_ortperf.targets.model.graph import Dim, Graph, Input, Node
from pytest_ortperf.targets.model.inputs import conventions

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
Size = int | str
Declared = tuple[tuple[Input, tuple[Size, ...]], ...]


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


@functools.lru_cache(8)
def tied_dims(graph: Graph, declared: Declared) -> Mapping[Size, list[Size]]:
    """For each dimension that has any, all that must equal it: fixed sizes, names and formulas."""
    groups: dict[Size, list[Size]] = {}

    def group_of(dim: Size) -> list[Size]:
        """A fixed size joins no groups: two axes that are both 64 have nothing else in common."""
        return groups.setdefault(dim, [dim]) if isinstance(dim, str) else [dim]

    for a, b in itertools.chain(_by_convention(declared), _by_operators(graph, declared)):
        first, second = group_of(a), group_of(b)
        if first is not second:
            first += second
            groups |= {one: first for one in first if isinstance(one, str)}
    return groups


def follows_another(item: Input) -> bool:
    """Whether its tied axes take their sizes from other inputs, where nobody has set either."""
    return conventions.role_of(item) in ("state", "cache")


def _by_convention(declared: Declared) -> Iterator[tuple[Size, Size]]:
    alike: dict[str, list[Size]] = defaultdict(list)
    for item, shape in sorted(declared, key=lambda pair: follows_another(pair[0])):
        role, kinds = conventions.role_of(item), _kinds(item, shape)
        if conventions.is_of_the_encoder(item):
            lengths = kinds["sequence"] if role == "cache" else shape[1:2] if len(shape) in (2, 3) else ()
            alike["encoder"] += lengths if len(lengths) == 1 else ()
        elif role == "cache" and len(kinds["past"]) == 1:
            alike["past"] += kinds["past"]
        if role in ("state", "cache") or not alike["batch"]:
            alike["batch"] += kinds["batch"][:1] or (shape[:1] if role is None and shape[:1] == (1,) else ())
    has_cache = any(conventions.role_of(item) == "cache" for item, _ in declared)
    for name, dims in alike.items():
        if has_cache or name == "batch":
            yield from ((dims[0], other) for other in dims[1:])


def _kinds(item: Input, shape: tuple[Size, ...]) -> dict[str, list[Size]]:
    kinds: dict[str, list[Size]] = defaultdict(list)
    for axis, dim in enumerate(shape):
        if isinstance(dim, str):
            kinds[conventions.kind_of(item, shape, axis)].append(dim)
    return kinds


def _by_operators(graph: Graph, declared: Declared) -> Iterator[tuple[Size, Size]]:
    """Broadcasting lets a size of 1 meet any other. So dimensions that are known to differ are never tied."""
    apart = {pair for _, shape in declared for pair in itertools.permutations(shape, 2)}
    growing: set[Size] = set()
    if any(conventions.role_of(item) == "cache" for item, _ in declared):
        for item, shape in declared:
            if not conventions.is_of_the_encoder(item):
                growing.update(shape[-1:] if conventions.role_of(item) == "mask" else _kinds(item, shape)["past"])
    for a, b in sorted(meeting_axes(graph, {item.name: shape for item, shape in declared}), key=repr):
        are_named = isinstance(a, str) and isinstance(b, str)
        if not (are_named and (a, b) in apart) and not growing & {a, b}:
            yield a, b
