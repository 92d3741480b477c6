"""Giving every free dimension a size.

A dimension is a fixed size, a name, or a formula such as `past + 1`. The names, those in formulas too, are called
symbols here. `choose_shapes` sizes each symbol, and works the shapes out from them. Two dimensions with different
names may have to be equal: the last section finds those, which are said to be tied.
"""

import ast
import functools
import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.targets.model.graph import Dim, Graph, Input, Node
from pytest_ortperf.targets.model.inputs import conventions, tracing

_OF_A_STATE = " of a state"
"""It ends the name of a state's axis that is sized apart from the other inputs."""
Shape = tuple[int, ...]
Size = int | str
"""A dimension that is fixed or has a name."""


@dataclass(frozen=True)
class Wishes:
    """What has been asked for. The user sets `dims` by symbol, and `shapes` by input."""

    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    kept: Mapping[str, int] = field(default_factory=dict)
    """What an earlier run chose, by dimension."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    """Other default sizes, by kind, for when the usual ones don't run."""

    @property
    def has_least_states(self) -> bool:
        """A state's axes are then one long. Some models broadcast such a first state to whatever they need."""
        return "state" in self.defaults or any(name.endswith(_OF_A_STATE) for name in self.kept)


@dataclass
class Shapes:
    """What was chosen."""

    by_input: dict[str, Shape] = field(default_factory=dict)
    dims: dict[str, int] = field(default_factory=dict)
    chosen: dict[str, str] = field(default_factory=dict)
    """The dimensions that nobody set, each with its kind."""
    followers: dict[str, str] = field(default_factory=dict)
    """The inputs that took a size from another's given shape, each with that other."""
    past: int | None = None
    """How many tokens a decoder's cache holds."""
    sequence: int | None = None
    """How many tokens a call takes."""


def choose_shapes(graph: Graph, wishes: Wishes, old: Graph | None = None) -> Shapes:
    """With `old`, sizes are preferred that the old model can take too."""
    return _Chooser(graph, wishes, old).choose()


class _Place(NamedTuple):
    """Where a symbol first occurs, and what it counts."""

    item: Input
    axis: int | None
    """None if it occurs only within formulas."""
    kind: str


class _Chooser:
    """Sizes the symbols of one graph. Each gets the first of these that applies:

    1. The size that the user has set, by its name or in an input's shape.
    2. The size that a weight requires.
    3. The size of a dimension that it is tied to.
    4. The size that the old model has fixed on that axis.
    5. For a decoder's total, the sum of its parts. For a made-up name, the size of the like axis of another input.
    6. What an earlier run chose, or else the default for its kind. A text is cut to the model's positions.

    State:
        _inputs: those that will be fed.
        _declared: each one's shape, with a name for every free dimension.
        _places: a `_Place` for each symbol.
        _tied: for a dimension, all that must equal it.
        _most_tokens: how many positions both models have. Infinite if neither says.
        _result: what has been chosen so far.
    """

    def __init__(self, graph: Graph, wishes: Wishes, old: Graph | None) -> None:
        self._graph = graph
        self._wishes = wishes
        self._old_shapes = {item.name: item.shape for item in old.inputs} if old else {}
        self._inputs = [item for item in graph.inputs if item.name in wishes.shapes or not item.optional]
        # Masks and lengths follow the tensors that they describe, so they come last.
        self._inputs.sort(key=lambda item: conventions.role_of(item) in ("mask", "lengths"))

        self._declared: dict[str, tuple[Size, ...]] = {}
        for item in self._inputs:
            rank = len(wishes.shapes[item.name]) if item.name in wishes.shapes else None
            self._declared[item.name] = _without_new_tokens(item, named_shape(graph, item, rank))
        if wishes.has_least_states or any(_is_a_state(item) and item.name in wishes.shapes for item in self._inputs):
            self._set_states_apart()
        self._tied = _tied_dims(graph, tuple((item, self._declared[item.name]) for item in self._inputs))
        self._places = self._find_places()
        self._has_cache = any(place.kind == "past" and place.axis is not None for place in self._places.values())

        limits = [longest_text(graph), longest_text(old) if old else None]
        self._most_tokens = min((limit for limit in limits if limit), default=math.inf)
        self._result = Shapes(dims={name: size for name, size in wishes.dims.items() if name in self._places})

    def _set_states_apart(self) -> None:
        """Exporters give a state's axes the names of the picture's, though only the batch is the same in both."""
        of_the_others = {dim for item in self._inputs if not _is_a_state(item) for dim in self._declared[item.name]}
        for item in filter(_is_a_state, self._inputs):
            shape = self._declared[item.name]
            dims = list(shape)
            for axis, dim in enumerate(shape):
                if isinstance(dim, str) and dim in of_the_others and conventions.kind_of(item, shape, axis) != "batch":
                    dims[axis] = dim + _OF_A_STATE
            self._declared[item.name] = tuple(dims)

    def _find_places(self) -> dict[str, _Place]:
        """An axis that is just the symbol says more about it than a formula does, so those come first."""
        free_axes = [
            (item, axis, dim)
            for item in self._inputs
            for axis, dim in enumerate(self._declared[item.name])
            if isinstance(dim, str)
        ]
        places = {}
        for item, axis, dim in free_axes:
            if dim not in places and _formula(dim) is None:
                places[dim] = _Place(item, axis, self._kind(item, axis, dim))
        for item, axis, dim in free_axes:
            for symbol in _symbols(dim):
                if symbol not in places:
                    places[symbol] = _Place(item, None, self._kind(item, axis, symbol))
        return places

    def _kind(self, item: Input, axis: int, symbol: str) -> str:
        """What the symbol would count, if it stood alone on that axis."""
        declared = self._declared[item.name]
        shape = (*declared[:axis], symbol, *declared[axis + 1 :])
        kind = conventions.kind_of(item, shape, axis)
        if self._wishes.has_least_states and _is_a_state(item) and kind != "batch":
            return "state"
        if kind in ("batch", "sequence"):
            return tracing.kind_by_use(self._graph, item.name, axis, len(shape)) or kind
        return kind

    def choose(self) -> Shapes:
        result = self._result
        for item in self._inputs:
            if item.name in self._wishes.shapes:
                self._adopt(item, self._wishes.shapes[item.name])

        for symbol in sorted(self._places, key=self._sizing_order):
            if symbol not in result.dims:
                result.dims[symbol] = self._size(symbol)
                result.chosen[symbol] = self._places[symbol].kind

        for item in self._inputs:
            result.by_input.setdefault(item.name, tuple(map(self._resolve, self._declared[item.name])))
        result.followers = self._followers()
        result.past = self._size_of_kind("past")
        result.sequence = self._token_count()
        if self._has_cache and result.past is not None and result.sequence is not None:
            self._stretch_masks(result.past + result.sequence)
        return result

    def _followers(self) -> dict[str, str]:
        given = [item.name for item in self._inputs if item.name in self._wishes.shapes]
        setters = {dim: name for name in given for dim in self._declared[name] if dim in self._places}
        followers: dict[str, str] = {}
        for item in self._inputs:
            if item.name in given:
                continue
            symbols = [symbol for dim in self._declared[item.name] if isinstance(dim, str) for symbol in _symbols(dim)]
            for symbol in symbols:
                if symbol in setters:
                    followers.setdefault(item.name, setters[symbol])
        return followers

    def _sizing_order(self, symbol: str) -> tuple[int, int]:
        """A dimension is sized after those that it depends on."""
        item, _, kind = self._places[symbol]
        by_kind = {"past": 1, "total": 2}.get(kind, 0)
        if symbol not in self._tied or self._required(symbol):
            return by_kind, 0
        return by_kind, 2 if _follows_another(item) else 1

    def _required(self, symbol: str) -> int | None:
        item, axis, _ = self._places[symbol]
        if axis is None:
            return None
        return tracing.required_size(self._graph, item.name, axis, len(self._declared[item.name]))

    def _adopt(self, item: Input, shape: Shape) -> None:
        """Take a shape that was asked for, and with it the sizes of its symbols."""
        if not fits(item, shape):
            raise UsageError(
                f"The input {item.name!r} has the shape {show(item.shape or ())}, and {show(shape)} doesn't fit it. "
                "Only its free dimensions can be changed."
            )
        self._result.by_input[item.name] = shape
        for dim, size in zip(self._declared[item.name], shape, strict=True):
            if isinstance(dim, str) and dim in self._places:
                if self._wishes.dims.get(dim, size) != size:
                    raise UsageError(
                        f"{dim} is set to {self._wishes.dims[dim]}, but the input {item.name!r} is given as "
                        f"{show(shape)}. Drop one of the two."
                    )
                self._result.dims.setdefault(dim, size)

    def _size(self, symbol: str) -> int:
        required = self._required(symbol)
        if required:
            return required
        if self._places[symbol].kind == "state":
            return self._default_size(symbol)
        for source in (self._size_by_tie, self._size_in_the_old_model, self._size_from_other_inputs):
            size = source(symbol)
            if size is not None:
                return size
        return self._default_size(symbol)

    def _size_by_tie(self, symbol: str) -> int | None:
        for dim in self._tied.get(symbol, ()):
            if isinstance(dim, int) or all(name in self._result.dims for name in _symbols(dim)):
                return self._resolve(dim)
        return None

    def _size_in_the_old_model(self, symbol: str) -> int | None:
        item, axis, _ = self._places[symbol]
        declared = self._declared[item.name]
        old_shape = self._old_shapes.get(item.name) or ()
        if axis is None or len(old_shape) != len(declared):
            return None
        old_dim = old_shape[axis_order(old_shape, declared).index(axis)]
        return old_dim if isinstance(old_dim, int) else None

    def _size_from_other_inputs(self, symbol: str) -> int | None:
        item, axis, kind = self._places[symbol]
        if kind == "total":
            return (self._size_of_kind("past") or 0) + (self._token_count() or 1)
        if not conventions.is_anonymous(symbol):
            return None

        follows_the_tokens = conventions.role_of(item) in ("mask", "segments", "positions")
        tokens_shape = self._declared[(self._tokens() or item).name]
        if follows_the_tokens and len(tokens_shape) == len(self._declared[item.name]):
            dim = tokens_shape[-1 if axis is None else axis]
            if isinstance(dim, int) or dim in self._result.dims:
                return self._resolve(dim)
        return self._size_of_kind(kind) if kind in ("batch", "past") else None

    def _default_size(self, symbol: str) -> int:
        item, _, kind = self._places[symbol]
        kept = self._wishes.kept
        defaults = {**conventions.DEFAULT_SIZES, **self._wishes.defaults}
        if kind == "past":
            room = self._most_tokens - (self._token_count() or 1)
            size = kept.get(symbol, defaults["sequence"] - 1)
            return int(max(1, min(size, room)))
        if kind == "sequence":
            # With a cache, a decoder is fed one token at a time.
            is_one_step = self._has_cache and item == self._tokens()
            size = kept.get(symbol, 1 if is_one_step else defaults[kind])
            return int(min(size, self._most_tokens))
        return kept.get(symbol, defaults[kind])

    def _size_of_kind(self, kind: str) -> int | None:
        """That of the first symbol of this kind that has been sized."""
        for symbol, place in self._places.items():
            if place.kind == kind and symbol in self._result.dims:
                return self._result.dims[symbol]
        return None

    def _tokens(self) -> Input | None:
        """The input that is likeliest to hold the tokens: integers before floats, a decoder's before an encoder's."""
        candidates = [
            item for item in self._inputs if conventions.role_of(item) is None and len(self._declared[item.name]) > 1
        ]
        if not candidates:
            return None
        return min(candidates, key=lambda item: (conventions.family(item) != "integer", "encoder" in item.name))

    def _token_count(self) -> int | None:
        tokens = self._tokens()
        if tokens is None:
            return None
        dim = self._declared[tokens.name][1]
        return dim if isinstance(dim, int) else self._result.dims.get(dim)

    def _resolve(self, dim: int | str) -> int:
        if isinstance(dim, int):
            return dim
        formula = _formula(dim)
        if formula is None:
            return self._result.dims[dim]
        try:
            return max(1, int(_evaluate(formula, self._result.dims.__getitem__)))
        except ArithmeticError:
            raise UsageError(
                f"The dimension {dim!r} can't be worked out. Set the input's shape with --ort-shape."
            ) from None

    def _stretch_masks(self, total: int) -> None:
        """A decoder's mask covers the cache and the new tokens, whatever its exporter called that."""
        for item in self._inputs:
            declared = self._declared[item.name]
            is_decoders_mask = conventions.role_of(item) == "mask" and "encoder" not in item.name.lower()
            if not is_decoders_mask or item.name in self._wishes.shapes:
                continue
            if declared and isinstance(declared[-1], str):
                self._result.by_input[item.name] = (*self._result.by_input[item.name][:-1], total)
                if conventions.is_anonymous(declared[-1]):
                    self._result.dims[declared[-1]] = total


def _is_a_state(item: Input) -> bool:
    return conventions.role_of(item) == "state"


def _without_new_tokens(item: Input, shape: tuple[Size, ...]) -> tuple[Size, ...]:
    """Some exporters give a cache the length that it has after the step, such as `past_sequence + sequence`."""
    if conventions.role_of(item) != "cache":
        return shape
    dims = list(shape)
    for axis, dim in enumerate(shape):
        if isinstance(dim, str) and conventions.kind_of(item, shape, axis) == "past":
            symbols = _symbols(dim)
            if len(symbols) > 1:
                of_the_past = [symbol for symbol in symbols if re.search("past|cache|kv|prev", symbol.lower())]
                dims[axis] = of_the_past[0] if of_the_past else symbols[0]
    return tuple(dims)


def longest_text(graph: Graph) -> int | None:
    """The most tokens that the model has positions for."""
    limits = [tracing.longest_sequence(graph)]
    for item in graph.inputs:
        if conventions.role_of(item) == "positions":
            limits.append(tracing.uses_of(graph, item.name).bound)
    return min((limit for limit in limits if limit), default=None)


# Declared shapes, and the formulas in them.


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_ANY_SIZE = 7  # for trying a formula out
_FUNCTIONS: dict[str, Callable[..., Any]] = {"floor": math.floor, "ceil": math.ceil, "min": min, "max": max}


def named_shape(graph: Graph, item: Input, rank: int | None = None) -> tuple[int | str, ...]:
    """The declared shape, with `input[axis]` for each dimension that has no name."""
    shape = item.shape
    if shape is None:
        if rank is None:
            rank = tracing.likely_rank(graph, item.name)
        shape = (None,) * rank
    return tuple(f"{item.name}[{axis}]" if dim is None else dim for axis, dim in enumerate(shape))


def free_dims(graph: Graph, inputs: list[Input] | None = None) -> set[str]:
    """The symbols of these inputs, or else of all."""
    if inputs is None:
        inputs = graph.inputs
    symbols: set[str] = set()
    for item in inputs:
        for dim in named_shape(graph, item):
            if isinstance(dim, str):
                symbols.update(_symbols(dim))
    return symbols


def fits(item: Input, shape: Shape) -> bool:
    if item.shape is None:
        return True
    if len(item.shape) != len(shape):
        return False
    return all(size == dim for dim, size in zip(item.shape, shape, strict=True) if isinstance(dim, int))


def show(shape: tuple[object, ...]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "a scalar"


def axis_order(old: Sequence[Dim], new: Sequence[Dim]) -> list[int]:
    """For each old axis, the new one that counts the same thing: by name or fixed size, and the rest in order."""

    def is_telling(dim: Dim) -> bool:
        is_unique = old.count(dim) == new.count(dim) == 1
        return is_unique and dim not in (None, 1) and not conventions.is_anonymous(str(dim))

    rest = (axis for axis, dim in enumerate(new) if not is_telling(dim))
    return [new.index(dim) if is_telling(dim) else next(rest) for dim in old]


def _symbols(dim: str) -> list[str]:
    formula = _formula(dim)
    if formula is None:
        return [dim]
    symbols = []

    def note(name: str) -> int:
        symbols.append(name)
        return _ANY_SIZE

    _evaluate(formula, note)
    return symbols


def _formula(dim: str) -> ast.expr | None:
    """None for a plain name. `batch-size` is one; `past + 1` isn't."""
    if len(dim) > 200 or not any(sign in dim for sign in ("+", "*", "/", " - ", "(")):
        return None
    try:
        body = ast.parse(dim.strip(), mode="eval").body
        _evaluate(body, lambda name: _ANY_SIZE)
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


# Free dimensions that go by different names and must still have one size.


Axes = tuple[Dim, ...]
"""None stands for a size that isn't followed."""
Declared = tuple[tuple[Input, tuple[Size, ...]], ...]
"""The inputs that will be fed, each with its shape."""
_BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum"),
    *("Where", "And", "Or", "Equal", "Less", "Greater"),
}
_KEEPS_THE_SHAPE = {
    *("Identity", "Cast", "Not", "Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Clip", "Dropout", "CumSum"),
    *("Relu", "Gelu", "Tanh", "Sigmoid", "Softmax", "LayerNormalization", "BatchNormalization"),
}


@functools.lru_cache(8)
def _tied_dims(graph: Graph, declared: Declared) -> Mapping[Size, list[Size]]:
    """For each dimension that has any, all that must equal it: fixed sizes, names and formulas."""
    groups: dict[Size, list[Size]] = {}

    def group_of(dim: Size) -> list[Size]:
        """A fixed size joins no groups: two axes that are both 64 have nothing else in common."""
        return groups.setdefault(dim, [dim]) if isinstance(dim, str) else [dim]

    for a, b in itertools.chain(_by_convention(declared), _by_operators(graph, declared)):
        group = group_of(a)
        joining = group_of(b)
        if group is not joining:
            group.extend(joining)
            groups.update({dim: group for dim in group if isinstance(dim, str)})
    return groups


def _by_convention(declared: Declared) -> Iterator[tuple[Size, Size]]:
    """States and caches share the first batch. In a decoder, the caches have one length, and the encoder's another."""
    # Ties are made in the order in which these lists are first used, and that order picks the sizes.
    alike: dict[str, list[Size]] = defaultdict(list)
    for item, shape in sorted(declared, key=lambda item_and_shape: _follows_another(item_and_shape[0])):
        role = conventions.role_of(item)
        kinds = _kinds(item, shape)
        if conventions.is_of_the_encoder(item):
            alike["encoder"] += _encoder_length(role, shape, kinds)
        elif role == "cache" and len(kinds["past"]) == 1:
            alike["past"] += kinds["past"]

        batches = alike["batch"]
        if _follows_another(item) or not batches:
            if kinds["batch"]:
                batches.append(kinds["batch"][0])
            elif role is None and shape[:1] == (1,):
                batches.append(1)

    has_cache = _has_cache(declared)
    for name, dims in alike.items():
        if has_cache or name == "batch":
            for dim in dims[1:]:
                yield dims[0], dim


def _encoder_length(role: str | None, shape: tuple[Size, ...], kinds: Mapping[str, list[Size]]) -> list[Size]:
    """The dimension that counts the encoder's tokens. Empty unless there is exactly one."""
    if role == "cache":
        return kinds["sequence"] if len(kinds["sequence"]) == 1 else []
    return [shape[1]] if len(shape) in (2, 3) else []


def _follows_another(item: Input) -> bool:
    """Whether its tied axes take their sizes from other inputs, where nobody has set either."""
    return conventions.role_of(item) in ("state", "cache")


def _has_cache(declared: Declared) -> bool:
    return any(conventions.role_of(item) == "cache" for item, _ in declared)


def _kinds(item: Input, shape: tuple[Size, ...]) -> dict[str, list[Size]]:
    """The input's free dimensions, by their kind."""
    kinds: dict[str, list[Size]] = defaultdict(list)
    for axis, dim in enumerate(shape):
        if isinstance(dim, str):
            kinds[conventions.kind_of(item, shape, axis)].append(dim)
    return kinds


def _by_operators(graph: Graph, declared: Declared) -> Iterator[tuple[Size, Size]]:
    """Broadcasting lets a size of 1 meet any other. So dimensions that are known to differ are never tied.

    Those are two names in one input, and the lengths that grow as a decoder writes.
    """
    in_one_input = {pair for _, shape in declared for pair in itertools.permutations(shape, 2)}
    growing: set[Size] = set()
    if _has_cache(declared):
        for item, shape in declared:
            if conventions.is_of_the_encoder(item):
                continue
            if conventions.role_of(item) == "mask":
                growing.update(shape[-1:])
            else:
                growing.update(_kinds(item, shape)["past"])

    for a, b in sorted(_meeting_axes(graph, {item.name: shape for item, shape in declared}), key=repr):
        are_named_apart = isinstance(a, str) and isinstance(b, str) and (a, b) in in_one_input
        if not are_named_apart and a not in growing and b not in growing:
            yield a, b


def _meeting_axes(graph: Graph, inputs: Mapping[str, Axes]) -> set[tuple[Size, Size]]:
    """The pairs of dimensions that some operator lines up with each other."""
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
    """Follows shapes through the graph, as far as the first operator that isn't known here, such as Reshape.

    `shapes` has those that are known, by tensor. `pairs` gathers the dimensions that have met on the way.
    """

    def __init__(self, graph: Graph, inputs: Mapping[str, Axes]) -> None:
        self._graph = graph
        self.shapes: dict[str, Axes] = {name: weight.shape for name, weight in graph.constants.items()}
        self.shapes.update(inputs)
        self.pairs: set[tuple[Size, Size]] = set()

    def result_of(self, node: Node) -> Axes | None:
        given = [self.shapes.get(name) for name in node.inputs]
        known = [shape for shape in given if shape is not None]
        if node.op in _BROADCASTING:
            result = self._broadcast(known)
            return result if len(known) == len(given) else None
        if node.op == "Concat" and known:
            joined = self._integers(node, "axis")[0] % max(1, len(known[0]))
            dims_by_axis = zip(*known, strict=True)
            return tuple(None if axis == joined else self._meet(dims) for axis, dims in enumerate(dims_by_axis))

        first = given[0]
        if first is None:
            return None
        if node.op in _KEEPS_THE_SHAPE:
            return first
        if node.op == "Transpose":
            order = self._integers(node, "perm")
            return tuple(first[axis] for axis in order) if order else first[::-1]
        if node.op == "Unsqueeze":
            return self._unsqueezed(first, self._integers(node, "axes"))
        if node.op == "Gather" and given[1] is not None and not any(node.attributes.get("axis", [])):
            return (*given[1], *first[1:])
        if node.op == "MatMul":
            return self._product(first, given[1])
        return None

    @staticmethod
    def _unsqueezed(shape: Axes, new_axes: list[int]) -> Axes | None:
        if not new_axes:
            return None
        rank = len(shape) + len(new_axes)
        rest = iter(shape)
        return tuple(1 if axis in new_axes or axis - rank in new_axes else next(rest, None) for axis in range(rank))

    def _product(self, left: Axes, right: Axes | None) -> Axes | None:
        if right is None or len(left) < 2 or len(right) < 2:
            return None
        self._meet([left[-1], right[-2]])
        return (*self._broadcast([left[:-2], right[:-2]]), left[-2], right[-1])

    def _integers(self, node: Node, name: str) -> list[int]:
        """An attribute. Later opsets made `axes` the second input."""
        if name == "axes" and len(node.inputs) > 1 and node.inputs[1] in self._graph.constants:
            return list(self._graph.constants[node.inputs[1]].integers)
        return [value for value in node.attributes.get(name, []) if isinstance(value, int)]

    def _broadcast(self, shapes: Sequence[Axes]) -> Axes:
        from_the_end = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
        return tuple(self._meet(dims) for dims in from_the_end)[::-1]

    def _meet(self, dims: Sequence[Dim]) -> Dim:
        """Notes that these dimensions meet, and returns the one that comes of it."""
        sized = [dim for dim in dims if dim is not None and dim != 1]
        self.pairs.update((a, b) for a, b in itertools.combinations(sized, 2) if a != b)
        if sized:
            return sized[0]
        return None if None in dims else 1
