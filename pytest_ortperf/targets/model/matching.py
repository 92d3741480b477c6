"""Matching two long lists of nodes, as the lines of a diff are matched."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

# Longer lists are matched piece by piece, so that time and memory grow only with their length. A piece takes 8 MB.
_LONGEST_PIECE = 8000


def matches(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Equal layers would let a search for the longest match slide, so the common ends anchor it."""
    shortest = min(len(a), len(b))
    head = 0
    while head < shortest and a[head] == b[head]:
        head += 1
    tail = 0
    while head + tail < shortest and a[-1 - tail] == b[-1 - tail]:
        tail += 1

    for i in range(head):
        yield i, i
    for i, j in _matches_in_pieces(a[head : len(a) - tail], b[head : len(b) - tail]):
        yield head + i, head + j
    for from_the_end in range(tail, 0, -1):
        yield len(a) - from_the_end, len(b) - from_the_end


def _matches_in_pieces(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    pieces = math.ceil(max(len(a), len(b)) / _LONGEST_PIECE)

    def bounds(length: int, piece: int) -> tuple[int, int]:
        return length * piece // pieces, length * (piece + 1) // pieces

    for piece in range(pieces):
        a_start, a_end = bounds(len(a), piece)
        b_start, b_end = bounds(len(b), piece)
        for i, j in common_subsequence(a[a_start:a_end], b[b_start:b_end]):
            yield a_start + i, b_start + j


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

    # Walk the table back from its last cell.
    matches = []
    i = len(a)
    j = len(b)
    while i and j:
        if rows[j] >> (i - 1) & 1:
            i -= 1
            continue
        j -= 1
        if rows[j] >> (i - 1) & 1:
            i -= 1
            matches.append((i, j))
    return matches[::-1]
