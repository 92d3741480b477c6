"""Which new model takes the place of which one that is gone. Their bytes have nothing in common, so names must tell."""

import posixpath
import re
from collections.abc import Iterable

# `model_fp32` and `model_int8` are this alike, by difflib's measure.
_LEAST_LIKENESS = 0.6
# Each pair of names is compared. In a folder where so many have changed, one likeness would mean little anyway.
_MOST_PAIRS = 2500


def replacements(gone: Iterable[str], new: Iterable[str]) -> dict[str, str]:
    """Each path that is gone, with its successor.

    The two lie in folders that differ at most in a version number. Each is more like the other than any third is.
    """
    by_folder: dict[str, tuple[list[str], list[str]]] = {}
    for index, paths in enumerate((gone, new)):
        for path in paths:
            by_folder.setdefault(_without_numbers(posixpath.dirname(path)), ([], []))[index].append(path)

    found = {}
    for olds, news in by_folder.values():
        if len(olds) * len(news) > _MOST_PAIRS:
            continue
        likeness = {(old, now): _likeness(old, now) for old in olds for now in news}
        for (old, now), alike in likeness.items():
            rivals = [(other, now) for other in olds if other != old] + [(old, other) for other in news if other != now]
            if alike >= _LEAST_LIKENESS and all(likeness[rival] < alike for rival in rivals):
                found[old] = now
    return found


def _likeness(old: str, new: str) -> float:
    """Up to 1, and 1 more if only their numbers differ."""
    import difflib

    old_stem, new_stem = (posixpath.splitext(posixpath.basename(path))[0] for path in (old, new))
    differs_only_in_numbers = _without_numbers(old_stem) == _without_numbers(new_stem)
    return difflib.SequenceMatcher(None, old_stem, new_stem).ratio() + differs_only_in_numbers


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+(\.\d+)*", "0", name)
