"""Which new model takes the place of which one that is gone. Their bytes have nothing in common, so names must tell."""

import posixpath
import re
from collections.abc import Iterable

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
            if _may_be_one_model(old, now) and all(likeness[rival] < alike for rival in rivals):
                found[old] = now
    return found


def _may_be_one_model(old: str, new: str) -> bool:
    """Numbers aside, their names differ at most in a last word, as `model_fp32` and `model_int8` do."""
    old_words, new_words = (re.split(r"[-_. ]+", _without_numbers(_stem(path))) for path in (old, new))
    must_agree = max(len(old_words) - 1, len(new_words) - 1, 1)
    return old_words[:must_agree] == new_words[:must_agree]


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _likeness(old: str, new: str) -> float:
    """Up to 1, and 1 more if only their numbers differ."""
    import difflib

    old_stem, new_stem = _stem(old), _stem(new)
    differs_only_in_numbers = _without_numbers(old_stem) == _without_numbers(new_stem)
    return difflib.SequenceMatcher(None, old_stem, new_stem).ratio() + differs_only_in_numbers


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+(\.\d+)*", "0", name)
