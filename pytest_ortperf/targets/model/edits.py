"""What the user did to a model's file: which of their nodes a profiled one stands for, and which nodes they edited.

A profile is of the graph that onnxruntime has optimised. It has no attributes, and many names of onnxruntime's making.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from pytest_ortperf.domain.causes import Edit
from pytest_ortperf.targets.model.graph import Graph, Node
from pytest_ortperf.targets.model.matching import matches
from pytest_ortperf.targets.model.subject import ProfiledNode

# From a profiled node to the user's.


_END_OF_A_WORD = re.compile(r"[\W_]|$")
# A convolution that took in a normalisation, a sum and an activation lies three nodes before their output.
_MOST_FUSED = 3


def name_of(node: Node) -> str:
    """A node with no name goes by its output's, as in a viewer."""
    return node.name or next(iter(node.outputs), "")


def are_akin(op: str, other: str) -> bool:
    """As Conv and FusedConv are."""
    return op in other or other in op


class Origins:
    """Finds the node of the file that each profiled node stands for.

    1. A node that was left alone has its own name. If it had none, onnxruntime names it by its type and its place.
    2. One that was fused or rewritten has a name that is built on that of a node or a tensor. That may be of the last
       node in the fusion, so the one that does the work is looked for just before it.
    3. Where the name tells nothing, the type does, if only one such node is left on either side.
    """

    def __init__(self, graph: Graph, profiled: Sequence[ProfiledNode]) -> None:
        self._graph = graph
        self._found: dict[int, Node] = {}
        self._claimed: set[int] = set()
        self._named: dict[str, list[Node]] = defaultdict(list)
        for own in graph.nodes:
            self._named[own.name or f"{own.op}_{own.place}"].append(own)

        for node in profiled:
            self._claim(node, [own for own in self._named.get(node.name, ()) if own.op == node.op])
        self.has_rewritten_nodes = len(self._found) < len(profiled)
        for node in self._without_origin(profiled):
            self._claim(node, self._by_part_of_its_name(node))
        left = self._without_origin(profiled)
        counts = Counter(node.op for node in left)
        for node in left:
            if counts[node.op] == 1:
                self._claim(node, [own for own in graph.nodes if own.op in node.op and id(own) not in self._claimed])

    def of(self, node: ProfiledNode) -> Node | None:
        """None for one that onnxruntime added, or that can't be traced."""
        return self._found.get(id(node))

    def _without_origin(self, profiled: Sequence[ProfiledNode]) -> list[ProfiledNode]:
        return [node for node in profiled if self.of(node) is None]

    def _claim(self, node: ProfiledNode, candidates: Sequence[Node]) -> None:
        if len(candidates) == 1:
            self._found[id(node)] = candidates[0]
            self._claimed.add(id(candidates[0]))

    def _by_part_of_its_name(self, node: ProfiledNode) -> list[Node]:
        """onnxruntime adds to the end of a name, and at most a word to its start."""
        for name in (node.name, node.name.partition(" ")[2]):
            for end in reversed([match.start() for match in _END_OF_A_WORD.finditer(name) if match.start()]):
                start = name[:end]
                named = [own for own in self._named.get(start, ()) if own.name]
                last = named[0] if len(named) == 1 else self._graph.producers.get(start)
                if last:
                    return [self._doing_the_work(last, node.op)]
        return []

    def _doing_the_work(self, last: Node, op: str) -> Node:
        producers = self._graph.producers
        nodes = [last]
        for _ in range(_MOST_FUSED + 1):
            nodes = [node for node in nodes if id(node) not in self._claimed]
            for node in nodes:
                if are_akin(node.op, op):
                    return node
            nodes = [producers[name] for node in nodes for name in node.inputs if name in producers]
        return last


# From two files to the nodes that were edited.


# A longer list is data, as a tree's thresholds are. The pads of a convolution in three dimensions are six numbers.
_LONGEST_SETTING = 8
_LONGEST_TEXT = 60


class EditedNode(NamedTuple):
    old: Node
    new: Node
    edits: tuple[Edit, ...]


def edited_nodes(old: Graph, new: Graph) -> list[EditedNode]:
    """Those that both files have, with other attributes or constants. Names and the values of weights don't count."""
    edited = []
    for old_node, new_node in _paired(old, new):
        edits = [*_of_attributes(_attributes(old, old_node), _attributes(new, new_node))]
        edits += _of_constants(_constants(old, old_node), _constants(new, new_node))
        if edits:
            # An exporter may only have begun to write a default out, so those come last.
            edits.sort(key=lambda edit: edit.old is None or edit.new is None)
            edited.append(EditedNode(old_node, new_node, tuple(edits)))
    return edited


def _paired(old: Graph, new: Graph) -> Iterator[tuple[Node, Node]]:
    """Exporters number their names anew, so nodes are matched by content, as the lines of a diff are."""
    if [node.op for node in old.nodes] == [node.op for node in new.nodes]:
        yield from zip(old.nodes, new.nodes, strict=True)
        return

    def keys(graph: Graph) -> list[Hashable]:
        return [
            (node.op, frozenset(_attributes(graph, node).items()), frozenset(_constants(graph, node).items()))
            for node in graph.nodes
        ]

    next_old = next_new = 0
    for old_index, new_index in [*matches(keys(old), keys(new)), (len(old.nodes), len(new.nodes))]:
        yield from _between_two_matches(old.nodes[next_old:old_index], new.nodes[next_new:new_index])
        next_old = old_index + 1
        next_new = new_index + 1


def _between_two_matches(old: Sequence[Node], new: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """Where nodes of a type were added or removed, it can't be told which of the others was edited."""
    for op in dict.fromkeys(node.op for node in new):
        old_nodes = [node for node in old if node.op == op]
        new_nodes = [node for node in new if node.op == op]
        if len(old_nodes) == len(new_nodes):
            yield from zip(old_nodes, new_nodes, strict=True)


def _attributes(graph: Graph, node: Node) -> dict[str, str]:
    """Those that are settings, each in words. A body or a tensor is none."""
    attributes = dict(node.attributes)
    # ONNX lets a convolution leave its kernel's size to the shape of its weight.
    weights = [graph.constants[name].shape for name in node.inputs if name in graph.constants]
    kernels = [shape[2:] for shape in weights if len(shape) > 2]
    if "Conv" in node.op and kernels:
        attributes.setdefault("kernel_shape", list(kernels[0]))

    shown = {}
    for name, values in sorted(attributes.items()):
        if 0 < len(values) <= _LONGEST_SETTING and all(isinstance(value, int | float | str) for value in values):
            shown[name] = _shape(values) if name.endswith("shape") else _values(values)
    return shown


def _constants(graph: Graph, node: Node) -> dict[int, tuple[str, str]]:
    """By their place among its inputs: the shape of each, and its values if they are a few integers."""
    constants = {}
    for slot, name in enumerate(node.inputs):
        constant = graph.constants.get(name)
        if constant:
            is_a_setting = 0 < len(constant.integers) <= _LONGEST_SETTING
            constants[slot] = (_shape(constant.shape), _values(constant.integers) if is_a_setting else "")
    return constants


def _of_attributes(old: dict[str, str], new: dict[str, str]) -> Iterator[Edit]:
    for name in new | old:
        if old.get(name) != new.get(name):
            yield Edit(name, old.get(name), new.get(name), is_an_attribute=True)


def _of_constants(old: dict[int, tuple[str, str]], new: dict[int, tuple[str, str]]) -> Iterator[Edit]:
    for slot in sorted(old.keys() & new.keys()):
        old_shape, old_values = old[slot]
        new_shape, new_values = new[slot]
        if old_values and new_values and old_values != new_values:
            yield Edit(f"its constant input {slot}", old_values, new_values, is_an_attribute=False)
        elif old_shape != new_shape:
            yield Edit("its weight", old_shape, new_shape, is_an_attribute=False)


def _shape(sizes: Sequence[Any]) -> str:
    return "x".join(map(_value, sizes)) or "scalar"


def _values(values: Sequence[Any]) -> str:
    return _value(values[0]) if len(values) == 1 else f"[{', '.join(map(_value, values))}]"


def _value(value: object) -> str:
    if isinstance(value, str):
        return repr(value if len(value) <= _LONGEST_TEXT else value[:_LONGEST_TEXT] + "...")
    return f"{value:.7g}" if isinstance(value, float) else str(value)
