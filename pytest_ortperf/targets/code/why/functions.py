"""From two sampled profiles to the function that got slower, and to the tree that a flame graph shows."""

import os
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortperf.domain.code_causes import Function, FunctionTimes
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.targets.code.why.observing import Observed
from pytest_ortperf.worker.watch import sessions
from pytest_ortperf.worker.watch.paths import name_among_packages

Key = tuple[str, str]
"""A function's name and file. Its line isn't part of it, since lines move."""
Stack = tuple[Key, ...]
_SESSIONS_FILE = sessions.MODULE.replace(".", "/") + ".py"
# A function is named only if it has gained at least this share of what all the Python has.
_LEAST_SHARE = 0.5
# The tree leaves out what takes less than this share of a call on both sides.
_LEAST_DRAWN = 0.005


@dataclass
class Sampled:
    """One side's profile."""

    own_ms: dict[Stack, float] = field(default_factory=lambda: defaultdict(float))
    """In one call, the time spent in the last function of each stack itself."""
    lines: dict[Key, int] = field(default_factory=dict)

    @property
    def in_python(self) -> dict[Stack, float]:
        """Without the time inside onnxruntime, which the trace accounts for."""
        return {stack: ms for stack, ms in self.own_ms.items() if all(file != _SESSIONS_FILE for _, file in stack)}


def read_stacks(observed: Observed, root: Path) -> Sampled:
    """`root` is the project's, in that side's tree."""
    trees, library = observed.subject.trees, sysconfig.get_path("stdlib") + os.sep

    def shown(file: str) -> str:
        if file == "<built-in>":
            return ""
        if installed := name_among_packages(file):
            return installed
        if os.path.isabs(file) and trees.is_of_the_project(file):
            file = os.path.relpath(trees.moved(file), root)
        return file.removeprefix(library).replace(os.sep, "/")

    files = {file: shown(file) for file in {frame[1] for stack, _ in observed.stacks for frame in stack}}
    found = Sampled()
    for frames, seconds in observed.stacks:
        kept = [((name, files[file]), line) for name, file, line in frames if file != sessions.__file__]
        found.own_ms[tuple(key for key, _ in kept)] += seconds * 1e3 / observed.profiled_calls
        found.lines.update(kept)
    return found


@dataclass(frozen=True)
class Culprit:
    function: Function
    is_new: bool
    inner: Function | None
    share: float
    """Of the time that the Python has gained."""


def culprit(old: Sampled, new: Sampled, rank_of: Callable[[str], int]) -> Culprit | None:
    """The innermost function that has gained most of the time, among those whose file has the highest rank."""
    before, after = old.in_python, new.in_python
    gained = sum(after.values()) - sum(before.values())
    if gained <= 0:
        return None
    was, now = _with_callees(before), _with_callees(after)
    # A function that only replaces another, as after a rename, has gained only the difference.
    replaced = sum(ms for stack, ms in before.items() if any(key not in now for key in stack))
    shares = {key: (ms - was.get(key, replaced)) / gained for key, ms in now.items()}
    named = {key for key, share in shares.items() if share >= _LEAST_SHARE}
    if not named:
        return None
    stack = max(after, key=lambda one: (len(named.intersection(one)), after[one] - before.get(one, 0)))
    chain = [key for key in dict.fromkeys(stack) if key in named]
    # A comprehension or a lambda has a frame of its own, but a reader looks for the function around it.
    key = max(reversed(chain), key=lambda one: (rank_of(one[1]), not one[0].startswith("<")))
    inner = next((one for one in reversed(chain[chain.index(key) + 1 :]) if not one[0].startswith("<")), None)
    return Culprit(
        Function(*key, new.lines[key]),
        is_new=key not in old.lines,
        inner=Function(*inner, new.lines[inner]) if inner else None,
        share=min(1.0, shares[key]),
    )


def _with_callees(own_ms: dict[Stack, float]) -> dict[Key, float]:
    totals: dict[Key, float] = {}
    for stack, ms in own_ms.items():
        for key in set(stack):
            totals[key] = totals.get(key, 0.0) + ms
    return totals


def tree(old: Sampled, new: Sampled) -> list[FunctionTimes]:
    totals: dict[Stack, list[float]] = {(): [0.0, 0.0]}
    callees: dict[Stack, list[Stack]] = {}
    for index, side in enumerate((old, new)):
        for stack, ms in side.own_ms.items():
            for start in (stack[:depth] for depth in range(len(stack) + 1)):
                if start not in totals:
                    callees.setdefault(start[:-1], []).append(start)
                totals.setdefault(start, [0.0, 0.0])[index] += ms
    least, lines = [total * _LEAST_DRAWN for total in totals[()]], old.lines | new.lines

    def rows(stack: Stack) -> Iterator[FunctionTimes]:
        key = stack[-1] if stack else ("one call", "")
        yield FunctionTimes(len(stack), *key, lines.get(key, 0), *map(rounded, totals[stack]))
        for callee in sorted(callees.get(stack, ()), key=lambda one: -totals[one][1]):
            if any(ms > limit for ms, limit in zip(totals[callee], least, strict=True)):
                yield from rows(callee)

    return list(rows(()))
