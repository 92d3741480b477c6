"""What the graph shows of its inputs' purpose: which are fed back from an output, and which pick a branch."""

import copy
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import conventions, tracing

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
        is_cache = conventions.role_of(item) == "cache" or _ATTENTION.keys() & readers or _grown_into(graph, item)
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
        if item.shape and len(alike) == len(outputs) and not conventions.is_of_the_encoder(item):
            found |= {one.name: output.name for one, output in zip(alike, outputs, strict=True)}
    return found if len(found) < len(graph.inputs) else {}


def _has_a_states_name(item: Input) -> bool:
    role = conventions.role_of(item)
    return role == "cache" or (role is None and _STATE_NAME.search(conventions.words(item.name)) is not None)


def _stem(name: str) -> str:
    """`past_key_values.0.key` and `present.0.key` have one stem, and so have `h`, `h0` and `hn`."""
    words = re.sub(r"^([hc])(n| 0|x|y)$", r"\1", conventions.words(name))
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
    takes_tokens = any(conventions.family(one) == "integer" and len(one.shape or ()) == 2 for one in graph.inputs)
    if not (takes_tokens and conventions.family(item) == "float" and len(item.shape or ()) >= 3):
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
        if item.kind == "tensor" and is_single and conventions.family(item) in ("bool", "integer"):
            readers = tracing.first_readers(graph, item.name, _KEEPS_A_CONDITION)
            if any(node.op == "If" for node, _ in readers):
                yield item
