"""Pairing the profiled nodes of the old side with those of the new side."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from pytest_ortperf.targets.model.matching import matches
from pytest_ortperf.targets.model.subject import (
    ProfiledNode,
)

NodePair = tuple[ProfiledNode | None, ProfiledNode | None]
"""An old node and the new one that stands for it. One of them may be missing."""


def aligned(old: list[ProfiledNode], new: list[ProfiledNode]) -> Iterator[NodePair]:
    """Every node once, with its partner if it has one.

    Nodes with the same operator and outputs are matched as the lines of a diff are. Those between two matches are
    paired by operator alone.
    """
    if [node.op for node in old] == [node.op for node in new]:
        yield from zip(old, new, strict=True)
        return

    def keys(nodes: list[ProfiledNode]) -> list[Hashable]:
        return [(node.op, node.inside, node.outputs) for node in nodes]

    next_old = next_new = 0
    for old_index, new_index in matches(keys(old), keys(new)):
        yield from _by_operator(old[next_old:old_index], new[next_new:new_index])
        yield old[old_index], new[new_index]
        next_old = old_index + 1
        next_new = new_index + 1
    yield from _by_operator(old[next_old:], new[next_new:])


def _by_operator(old: list[ProfiledNode], new: list[ProfiledNode]) -> Iterator[NodePair]:
    waiting: dict[str, list[ProfiledNode]] = defaultdict(list)
    for node in reversed(old):
        waiting[node.op].append(node)
    for node in new:
        partner = waiting[node.op].pop() if waiting[node.op] else None
        yield partner, node
    for unmatched in waiting.values():
        for node in unmatched:
            yield node, None
