"""Free dimensions that go by different names and must still have one size."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import agreement, conventions

Size = int | str
Declared = tuple[tuple[Input, tuple[Size, ...]], ...]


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
    for a, b in sorted(agreement.meeting_axes(graph, {item.name: shape for item, shape in declared}), key=repr):
        are_named = isinstance(a, str) and isinstance(b, str)
        if not (are_named and (a, b) in apart) and not growing & {a, b}:
            yield a, b
