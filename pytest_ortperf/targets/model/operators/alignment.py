"""Matching the nodes of two profiles by where they stand and what they produce, since exporters rename them freely."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from pytest_ortperf.targets.model.operators.profiles import Node

# Longer lists are matched piece by piece, so that time and memory grow only with their length. A piece takes 8 MB.
_LONGEST_PIECE = 8000


def aligned(old: list[Node], new: list[Node]) -> Iterator[tuple[Node | None, Node | None]]:
    """Every node once, with its partner if it has one."""
    before, after = ([(node.op, node.inside, node.outputs) for node in nodes] for nodes in (old, new))
    if [node.op for node in old] == [node.op for node in new]:
        yield from zip(old, new, strict=True)
        return
    shortest = min(len(old), len(new))
    # Equal layers would let a search for the longest match slide; the common ends anchor it.
    head = next((i for i in range(shortest) if before[i] != after[i]), shortest)
    tail = next((i for i in range(shortest - head) if before[-1 - i] != after[-1 - i]), shortest - head)
    middle = _matches_in_pieces(before[head : len(old) - tail], after[head : len(new) - tail])
    matches = [(i, i) for i in range(head)] + [(head + i, head + j) for i, j in middle]
    matches += [(len(old) - i, len(new) - i) for i in range(tail, 0, -1)]
    for (last_old, last_new), (i, j) in itertools.pairwise([(-1, -1), *matches, (len(old), len(new))]):
        yield from _by_operator(old[last_old + 1 : i], new[last_new + 1 : j])
        if i < len(old):
            yield old[i], new[j]


def _by_operator(old: list[Node], new: list[Node]) -> Iterator[tuple[Node | None, Node | None]]:
    waiting: dict[str, list[Node]] = defaultdict(list)
    for node in reversed(old):
        waiting[node.op].append(node)
    for node in new:
        yield waiting[node.op].pop() if waiting[node.op] else None, node
    yield from ((node, None) for left in waiting.values() for node in left)


def _matches_in_pieces(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    pieces = math.ceil(max(len(a), len(b)) / _LONGEST_PIECE)
    for piece in range(pieces):
        a_from, a_to, b_from, b_to = (len(items) * cut // pieces for items in (a, b) for cut in (piece, piece + 1))
        yield from ((a_from + i, b_from + j) for i, j in common_subsequence(a[a_from:a_to], b[b_from:b_to]))


def common_subsequence(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The indices of a longest one, by the bit-vector method of Crochemore and others (2001).

    Row j of the usual table is one integer. Its bit i is 0 where `a[i]` lengthens the match with `b[:j]`.
    """
    places: dict[Hashable, int] = defaultdict(int)
    for index, item in enumerate(a):
        places[item] |= 1 << index
    ones = (1 << len(a)) - 1
    rows = [ones]
    for item in b:
        matching = rows[-1] & places[item]
        rows.append(((rows[-1] + matching) | (rows[-1] - matching)) & ones)
    found, i, j = [], len(a), len(b)
    while i and j:
        if rows[j] >> (i - 1) & 1:
            i -= 1
            continue
        j -= 1
        if rows[j] >> (i - 1) & 1:
            i -= 1
            found.append((i, j))
    return found[::-1]
