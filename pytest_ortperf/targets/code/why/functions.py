"""From two profiles to the function that gained most, and to the tree that a flame graph shows."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_ortperf.domain.code_causes import Function, FunctionTimes
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.targets.code.why.profiles import Frame, Profile, Stack
from pytest_ortperf.versions.edits import edit_between

Key = tuple[str, str, str]
"""A function's name and file. For one line of it, also that line's text. Its number isn't used, since lines move."""
Ranking = Callable[[Frame], int]
"""The higher, the likelier to be the cause."""
# A function is named only if it has gained at least this share of what the whole profile has.
_LEAST_SHARE = 0.5
# The tree leaves out what takes less than this share of a call on both sides.
_LEAST_DRAWN = 0.005
_MODULE = "<module>"
_IMPORT = re.compile(r"import [\w.]+(, [\w.]+)*|from [\w.]+ import(?: [\w*]+(, \w+)*)?")


def top_module(file: str) -> str:
    return file.partition("/")[0].removesuffix(".py")


def ranking(old_root: Path, edited: Collection[str], upgraded: Collection[str]) -> Ranking:
    """What changed is likelier to be the cause than what didn't, and the user's own code than a library."""

    @functools.cache
    def changed_in(file: str, path: str) -> Collection[str]:
        was = (old_root / file).read_bytes() if (old_root / file).is_file() else b""
        return edit_between(was, Path(path).read_bytes()).functions

    def rank_of(frame: Frame) -> int:
        if frame.path and frame.file in edited:
            return 3 if frame.name in changed_in(frame.file, frame.path) else 2
        return 1 if frame.path else 2 * (top_module(frame.file) in upgraded)

    return rank_of


def function_of(frame: Frame, is_a_line: bool = False) -> Function:
    """Of the source, only an import is quoted. Other lines may hold what a report must not."""
    if frame.path and (is_a_line or frame.name == _MODULE):
        statement = _IMPORT.match(frame.source)
        return Function(_shown(frame), frame.file, frame.line, True, statement[0] if statement else None)
    return Function(_shown(frame), frame.file, frame.first_line)


def _shown(frame: Frame) -> str:
    return frame.name.rpartition("<locals>.")[2]


def _key(frame: Frame, by_line: bool = False) -> Key:
    return frame.name, frame.file, frame.source if frame.path and (by_line or frame.name == _MODULE) else ""


@dataclass(frozen=True)
class Culprit:
    function: Function
    is_new: bool
    inner: Function | None
    old: float
    new: float
    """What it takes on each side, with all that it calls."""
    share: float
    """Of what the whole profile has gained."""
    stack: Stack


def culprit(old: Profile, new: Profile, rank_of: Ranking, by_line: bool = False) -> Culprit | None:
    """The innermost function that has most of the gain, among those of the highest rank. Or, `by_line`, such a line."""
    gained = sum(new.values()) - sum(old.values())
    if gained <= 0:
        return None
    key = functools.cache(functools.partial(_key, by_line=by_line))
    was, now = _with_callees(old, key), _with_callees(new, key)
    # A function that only replaces another, as after a rename, has gained only the difference.
    replaced = sum(amount for stack, amount in old.items() if any(key(frame) not in now for frame in stack))
    shares = {one: (amount - was.get(one, replaced)) / gained for one, amount in now.items()}
    named = {one for one, share in shares.items() if share >= _LEAST_SHARE}
    if not named:
        return None

    def chain_of(stack: Stack) -> list[Frame]:
        return list({key(frame): frame for frame in stack if key(frame) in named}.values())

    stack = max(new, key=lambda one: (max(map(rank_of, chain_of(one)), default=-1), len(chain_of(one)), new[one]))
    chain = chain_of(stack)
    # A comprehension or a lambda has a frame of its own, but a reader looks for the function or the line around it.
    has_a_name = [frame for frame in chain if not _shown(frame).startswith("<") or key(frame)[2]]
    frame = max(reversed(has_a_name or chain), key=rank_of)
    below = [one for one in reversed(chain[chain.index(frame) + 1 :]) if one in has_a_name]
    inner = max(below, key=lambda one: bool(one.path), default=None)
    found = function_of(frame, by_line)
    return Culprit(
        found,
        is_new=key(frame) not in was,
        inner=function_of(inner) if inner and not (found.statement and not inner.path) else None,
        old=was.get(key(frame), 0.0),
        new=now[key(frame)],
        share=min(1.0, shares[key(frame)]),
        stack=stack,
    )


def _with_callees(profile: Profile, key: Callable[[Frame], Key]) -> Mapping[Key, float]:
    totals: dict[Key, float] = {}
    for stack, amount in profile.items():
        for one in set(map(key, stack)):
            totals[one] = totals.get(one, 0.0) + amount
    return totals


def tree(old: Profile, new: Profile) -> list[FunctionTimes]:
    totals: dict[tuple[Key, ...], list[float]] = {(): [0.0, 0.0]}
    callees: dict[tuple[Key, ...], list[tuple[Key, ...]]] = {}
    shown: dict[tuple[Key, ...], Function] = {(): Function("one call", "", 0)}
    key = functools.cache(_key)
    for index, side in enumerate((old, new)):
        for stack, ms in side.items():
            keys = tuple(map(key, stack))
            totals[()][index] += ms
            for depth, frame in enumerate(stack, 1):
                if (start := keys[:depth]) not in totals:
                    callees.setdefault(start[:-1], []).append(start)
                    shown[start] = function_of(frame)
                totals.setdefault(start, [0.0, 0.0])[index] += ms
    least = [total * _LEAST_DRAWN for total in totals[()]]

    def rows(start: tuple[Key, ...]) -> Iterator[FunctionTimes]:
        name, file, line, _, statement = shown[start]
        yield FunctionTimes(len(start), statement or name, file, line, *map(rounded, totals[start]))
        for callee in sorted(callees.get(start, ()), key=lambda one: -totals[one][1]):
            if any(ms > limit for ms, limit in zip(totals[callee], least, strict=True)):
                yield from rows(callee)

    return list(rows(()))
