"""Giving every free dimension a size."""

import ast
import functools
import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.targets.model.graph import Dim, Graph, Input, Node
from pytest_ortperf.targets.model.inputs import conventions, tracing

Shape = tuple[int, ...]
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"floor": math.floor, "ceil": math.ceil, "min": min, "max": max}


@dataclass(frozen=True)
class Wishes:
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    kept: Mapping[str, int] = field(default_factory=dict)
    """What an earlier run chose, by dimension."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    """Other default sizes, by kind, for when the usual ones don't run."""


@dataclass
class Shapes:
    by_input: dict[str, Shape] = field(default_factory=dict)
    dims: dict[str, int] = field(default_factory=dict)
    chosen: dict[str, str] = field(default_factory=dict)
    """The dimensions that nobody set, each with its kind."""
    past: int | None = None
    sequence: int | None = None


def show(shape: tuple[object, ...]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "a scalar"


def _formula(dim: str) -> ast.expr | None:
    """None for a plain name. `batch-size` is one; `past + 1` isn't."""
    if len(dim) > 200 or not any(sign in dim for sign in ("+", "*", "/", " - ", "(")):
        return None
    try:
        body = ast.parse(dim.strip(), mode="eval").body
        _evaluate(body, lambda name: 7)
    except (SyntaxError, ValueError, KeyError, TypeError, ArithmeticError):
        return None
    return body


def _evaluate(node: ast.expr, size_of: Callable[[str], int]) -> Any:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.Name):
        return size_of(node.id)
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left, size_of), _evaluate(node.right, size_of))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        function = _FUNCTIONS[node.func.id.lower().removesuffix("ing")]
        return function(*(_evaluate(argument, size_of) for argument in node.args))
    raise ValueError("not arithmetic")


def _symbols(dim: str) -> list[str]:
    found: list[str] = []
    if (formula := _formula(dim)) is None:
        return [dim]
    _evaluate(formula, lambda name: found.append(name) or 7)  # type: ignore[func-returns-value]
    return found


def named_shape(graph: Graph, item: Input, rank: int | None = None) -> tuple[int | str, ...]:
    """The declared shape, with `input[axis]` for each dimension that has no name."""
    shape = item.shape
    if shape is None:
        shape = (None,) * (tracing.likely_rank(graph, item.name) if rank is None else rank)
    return tuple(f"{item.name}[{axis}]" if dim is None else dim for axis, dim in enumerate(shape))


def free_dims(graph: Graph, inputs: list[Input] | None = None) -> set[str]:
    return {
        symbol
        for item in (graph.inputs if inputs is None else inputs)
        for dim in named_shape(graph, item)
        if isinstance(dim, str)
        for symbol in _symbols(dim)
    }


def fits(item: Input, shape: Shape) -> bool:
    return item.shape is None or (
        len(item.shape) == len(shape)
        and all(size == dim for dim, size in zip(item.shape, shape, strict=True) if isinstance(dim, int))
    )


def axis_order(old: Sequence[Dim], new: Sequence[Dim]) -> list[int]:
    """For each old axis, the new one that counts the same thing: by name or fixed size, and the rest in order."""

    def is_telling(dim: Dim) -> bool:
        is_unique = old.count(dim) == new.count(dim) == 1
        return is_unique and dim not in (None, 1) and not conventions.is_anonymous(str(dim))

    rest = (axis for axis, dim in enumerate(new) if not is_telling(dim))
    return [new.index(dim) if is_telling(dim) else next(rest) for dim in old]


class _Chooser:
    def __init__(self, graph: Graph, wishes: Wishes, old: Graph | None) -> None:
        self._graph, self._wishes = graph, wishes
        self._old_shapes = {item.name: item.shape for item in old.inputs} if old else {}
        self._inputs = [item for item in graph.inputs if item.name in wishes.shapes or not item.optional]
        # Masks and lengths follow the tensors that they describe, so they come last.
        self._inputs.sort(key=lambda item: conventions.role_of(item) in ("mask", "lengths"))
        self._declared = {
            item.name: named_shape(graph, item, len(wishes.shapes[item.name]) if item.name in wishes.shapes else None)
            for item in self._inputs
        }
        self._declared = {item.name: _without_new_tokens(item, self._declared[item.name]) for item in self._inputs}
        self._tied = tied_dims(graph, tuple((item, self._declared[item.name]) for item in self._inputs))
        self._places: dict[str, tuple[Input, int, str]] = {}
        for plain in (True, False):
            for item in self._inputs:
                for axis, dim in enumerate(self._declared[item.name]):
                    if isinstance(dim, str) and plain == (_formula(dim) is None):
                        for symbol in _symbols(dim):
                            shape = (
                                *self._declared[item.name][:axis],
                                symbol,
                                *self._declared[item.name][axis + 1 :],
                            )
                            kind = conventions.kind_of(item, shape, axis)
                            if kind in ("batch", "sequence"):
                                kind = tracing.kind_by_use(graph, item.name, axis, len(shape)) or kind
                            self._places.setdefault(symbol, (item, axis if plain else -1, kind))
        self._has_cache = any(kind == "past" and axis >= 0 for _, axis, kind in self._places.values())
        self._limit = min(filter(None, [longest_text(graph), longest_text(old) if old else None]), default=math.inf)
        self.result = Shapes(dims={name: size for name, size in wishes.dims.items() if name in self._places})

    def choose(self) -> Shapes:
        result = self.result
        for item in self._inputs:
            if item.name in self._wishes.shapes:
                self._adopt(item, self._wishes.shapes[item.name])
        for symbol in sorted(self._places, key=self._turn_of):
            if symbol not in result.dims:
                result.dims[symbol] = self._size(symbol)
                result.chosen[symbol] = self._places[symbol][2]
        for item in self._inputs:
            result.by_input.setdefault(item.name, tuple(map(self._resolve, self._declared[item.name])))
        result.past, result.sequence = self._first("past"), self._token_count()
        if self._has_cache and result.past is not None and result.sequence is not None:
            self._stretch_masks(result.past + result.sequence)
        return result

    def _turn_of(self, symbol: str) -> tuple[int, int]:
        """A dimension is sized after those that it depends on."""
        item, _, kind = self._places[symbol]
        is_tied = symbol in self._tied and not self._required(symbol)
        return {"past": 1, "total": 2}.get(kind, 0), is_tied and 1 + follows_another(item)

    def _required(self, symbol: str) -> int | None:
        item, axis, _ = self._places[symbol]
        rank = len(self._declared[item.name])
        return tracing.required_size(self._graph, item.name, axis, rank) if axis >= 0 else None

    def _adopt(self, item: Input, shape: Shape) -> None:
        if not fits(item, shape):
            raise UsageError(
                f"The input {item.name!r} has the shape {show(item.shape or ())}, and {show(shape)} doesn't fit it. "
                "Only its free dimensions can be changed."
            )
        self.result.by_input[item.name] = shape
        for dim, size in zip(self._declared[item.name], shape, strict=True):
            if isinstance(dim, str) and dim in self._places:
                if self._wishes.dims.get(dim, size) != size:
                    raise UsageError(
                        f"{dim} is set to {self._wishes.dims[dim]}, but the input {item.name!r} is given as "
                        f"{show(shape)}. Drop one of the two."
                    )
                self.result.dims.setdefault(dim, size)

    def _size(self, symbol: str) -> int:
        item, axis, kind = self._places[symbol]
        rank = len(self._declared[item.name])
        if required := self._required(symbol):
            return required
        for other in self._tied.get(symbol, ()):
            if isinstance(other, int) or self.result.dims.keys() >= set(_symbols(other)):
                return self._resolve(other)
        old_shape = self._old_shapes.get(item.name) or ()
        if axis >= 0 and len(old_shape) == rank:
            was = old_shape[axis_order(old_shape, self._declared[item.name]).index(axis)]
            if isinstance(was, int):
                return was
        if kind == "total":
            return (self._first("past") or 0) + (self._token_count() or 1)
        if conventions.is_anonymous(symbol):
            follows = conventions.role_of(item) in ("mask", "segments", "positions")
            lead = self._declared[(self._tokens() or item).name]
            if follows and len(lead) == rank and (isinstance(lead[axis], int) or lead[axis] in self.result.dims):
                return self._resolve(lead[axis])
            if kind in ("batch", "past") and (known := self._first(kind)) is not None:
                return known
        defaults = {**conventions.DEFAULT_SIZES, **self._wishes.defaults}
        if kind == "past":
            room = self._limit - (self._token_count() or 1)
            return int(max(1, min(self._wishes.kept.get(symbol, defaults["sequence"] - 1), room)))
        if kind == "sequence" and self._has_cache and item == self._tokens():
            defaults[kind] = 1  # with a cache, a decoder is fed one token at a time
        size = self._wishes.kept.get(symbol, defaults[kind])
        return int(min(size, self._limit)) if kind == "sequence" else size

    def _first(self, kind: str) -> int | None:
        dims = self.result.dims
        return next((dims[name] for name, place in self._places.items() if place[2] == kind and name in dims), None)

    def _tokens(self) -> Input | None:
        plain = [
            item for item in self._inputs if conventions.role_of(item) is None and len(self._declared[item.name]) > 1
        ]
        ranked = sorted(plain, key=lambda item: (conventions.family(item) != "integer", "encoder" in item.name))
        return next(iter(ranked), None)

    def _token_count(self) -> int | None:
        tokens = self._tokens()
        dim = self._declared[tokens.name][1] if tokens else None
        return dim if not isinstance(dim, str) else self.result.dims.get(dim)

    def _resolve(self, dim: int | str) -> int:
        if isinstance(dim, int):
            return dim
        if (formula := _formula(dim)) is None:
            return self.result.dims[dim]
        try:
            return max(1, int(_evaluate(formula, self.result.dims.__getitem__)))
        except ArithmeticError:
            raise UsageError(
                f"The dimension {dim!r} can't be worked out. Set the input's shape with --ort-shape."
            ) from None

    def _stretch_masks(self, total: int) -> None:
        """A decoder's mask covers the cache and the new tokens, whatever its exporter called that."""
        for item in self._inputs:
            declared = self._declared[item.name]
            is_own_mask = conventions.role_of(item) == "mask" and "encoder" not in item.name.lower()
            if is_own_mask and declared and isinstance(declared[-1], str) and item.name not in self._wishes.shapes:
                self.result.by_input[item.name] = (*self.result.by_input[item.name][:-1], total)
                if conventions.is_anonymous(declared[-1]):
                    self.result.dims[declared[-1]] = total


def _without_new_tokens(item: Input, shape: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Some exporters give a cache the length that it has after the step, such as `past_sequence + sequence`."""

    def cached(axis: int, dim: int | str) -> int | str:
        symbols = _symbols(dim) if isinstance(dim, str) and conventions.kind_of(item, shape, axis) == "past" else []
        named = [one for one in symbols if re.search("past|cache|kv|prev", one.lower())]
        return (named or symbols)[0] if len(symbols) > 1 else dim

    return tuple(itertools.starmap(cached, enumerate(shape))) if conventions.role_of(item) == "cache" else shape


def longest_text(graph: Graph) -> int | None:
    """The most tokens that the model has positions for."""
    bounds = [
        tracing.uses_of(graph, item.name).bound for item in graph.inputs if conventions.role_of(item) == "positions"
    ]
    return min(filter(None, [tracing.longest_sequence(graph), *bounds]), default=None)


def choose_shapes(graph: Graph, wishes: Wishes, old: Graph | None = None) -> Shapes:
    """With `old`, sizes are preferred that the old model can take too."""
    return _Chooser(graph, wishes, old).choose()


# Free dimensions that go by different names and must still have one size.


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
