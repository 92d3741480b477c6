"""From two sides' samples to the function that gained the time.

`culprit` compares two profiles. `Profiles` chooses which samples go into them.
`tree` makes the rows of the flame graph.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import Function, FunctionTimes
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.targets.code.why.profiles import (
    Doing,
    Frame,
    Profile,
    SampledCalls,
    Stack,
    StackSample,
    innermost_own,
    is_in_a_session,
)
from pytest_ortperf.versions.diff import edit_between

Key = tuple[str, str, str]
"""A function's name and file. For a module's own code, also the line's text. Its number may have moved."""
Ranking = Callable[[Frame], int]
"""The higher, the likelier to be the cause."""
_IN_A_LIBRARY, _IN_THE_PROJECT, _IN_WHAT_CHANGED, _EDITED = range(4)
# A function is named only if it has gained at least this share of what the whole profile has.
_LEAST_SHARE = 0.5
# The tree leaves out what takes less than this share of a call on both sides.
_LEAST_DRAWN = 0.005
_MODULE = "<module>"
_IMPORT = re.compile(r"import [\w.]+(, [\w.]+)*|from [\w.]+ import(?: [\w*]+(, \w+)*)?")


def top_module(file: str) -> str:
    return file.partition("/")[0].removesuffix(".py")


def modules_of(*functions: Function | None) -> frozenset[str]:
    return frozenset(top_module(function.file) for function in functions if function)


def ranking(old_root: Path, edited: Collection[str], upgraded: Collection[str]) -> Ranking:
    """What changed is likelier to be the cause than what didn't, and the user's own code than a library.

    `edited` are the project's files that differ, and `upgraded` the top-level modules of the packages that do.
    """

    @functools.cache
    def edited_functions(file: str, path: str) -> Collection[str]:
        old_path = old_root / file
        old_source = old_path.read_bytes() if old_path.is_file() else b""
        return edit_between(old_source, Path(path).read_bytes()).functions

    def rank_of(frame: Frame) -> int:
        if not frame.path:
            return _IN_WHAT_CHANGED if top_module(frame.file) in upgraded else _IN_A_LIBRARY
        if frame.file not in edited:
            return _IN_THE_PROJECT
        return _EDITED if frame.name in edited_functions(frame.file, frame.path) else _IN_WHAT_CHANGED

    return rank_of


def function_of(frame: Frame) -> Function:
    """Of the source, only an import is quoted. Other lines may hold what a report must not."""
    if frame.path and frame.name == _MODULE:
        statement = _IMPORT.match(frame.source)
        quoted = statement[0] if statement else None
        return Function(_shown(frame), frame.file, frame.line, is_a_line=True, statement=quoted)
    return Function(_shown(frame), frame.file, frame.first_line)


def _shown(frame: Frame) -> str:
    return frame.name.rpartition("<locals>.")[2]


def _key(frame: Frame) -> Key:
    is_a_line = frame.path and frame.name == _MODULE
    return frame.name, frame.file, frame.source if is_a_line else ""


@dataclass(frozen=True)
class CostlierFunction:
    function: Function
    is_new: bool
    inner: Function | None
    """The innermost function below it that has most of the gain too."""
    old: float
    new: float
    """What it takes on each side, with all that it calls."""
    share: float
    """Of what the whole profile has gained."""
    stack: Stack


def culprit(old: Profile, new: Profile, rank_of: Ranking) -> CostlierFunction | None:
    """The innermost function that has most of the gain, among those of the highest rank."""
    gained = sum(new.values()) - sum(old.values())
    if gained <= 0:
        return None
    key = functools.cache(_key)
    old_totals = _with_callees(old, key)
    new_totals = _with_callees(new, key)
    # A function that only replaces another, as after a rename, has gained only the difference.
    replaced = sum(amount for stack, amount in old.items() if any(key(frame) not in new_totals for frame in stack))
    shares = {function: (total - old_totals.get(function, replaced)) / gained for function, total in new_totals.items()}
    suspects = {function for function, share in shares.items() if share >= _LEAST_SHARE}
    if not suspects:
        return None

    def suspects_in(stack: Stack) -> list[Frame]:
        """Outermost first. A function that recurses is there once."""
        return list({key(frame): frame for frame in stack if key(frame) in suspects}.values())

    def promise_of(stack: Stack) -> tuple[int, int, float]:
        chain = suspects_in(stack)
        return max(map(rank_of, chain), default=-1), len(chain), new[stack]

    def has_a_name(frame: Frame) -> bool:
        """A comprehension or a lambda has a frame, but a reader looks for the function or the line around it."""
        _, _, line = key(frame)
        return bool(line) or not _shown(frame).startswith("<")

    stack = max(new, key=promise_of)
    chain = suspects_in(stack)
    named = [frame for frame in chain if has_a_name(frame)]
    blamed = max(reversed(named or chain), key=rank_of)
    function = function_of(blamed)

    below = [frame for frame in chain[chain.index(blamed) + 1 :] if has_a_name(frame)]
    inner = max(reversed(below), key=lambda frame: bool(frame.path), default=None)
    if inner and function.statement and not inner.path:  # what a library does as it is imported says nothing
        inner = None

    return CostlierFunction(
        function,
        is_new=key(blamed) not in old_totals,
        inner=function_of(inner) if inner else None,
        old=old_totals.get(key(blamed), 0.0),
        new=new_totals[key(blamed)],
        share=min(1.0, shares[key(blamed)]),
        stack=stack,
    )


def _with_callees(profile: Profile, key: Callable[[Frame], Key]) -> Mapping[Key, float]:
    """What each function takes, with all that it calls."""
    totals: dict[Key, float] = {}
    for stack, amount in profile.items():
        for function in set(map(key, stack)):
            totals[function] = totals.get(function, 0.0) + amount
    return totals


def costliest_line(function: Function, old: Profile, new: Profile) -> int | None:
    """The line of one of the project's functions that has most of the gain, with all that it calls."""

    def by_text(profile: Profile) -> tuple[Mapping[str, float], Mapping[str, int]]:
        totals: dict[str, float] = defaultdict(float)
        lines = {}
        for stack, ms in profile.items():
            frames = [frame for frame in stack if (_shown(frame), frame.file) == (function.name, function.file)]
            if frames and frames[-1].path:
                totals[frames[-1].source] += ms
                lines[frames[-1].source] = frames[-1].line
        return totals, lines

    old_totals, _ = by_text(old)
    new_totals, lines = by_text(new)
    # A line that only replaces others has gained only the difference.
    replaced = sum(ms for text, ms in old_totals.items() if text not in new_totals)
    gains = {text: ms - old_totals.get(text, replaced) for text, ms in new_totals.items()}
    gained = sum(new.values()) - sum(old.values())
    costliest = max(gains, key=gains.__getitem__, default=None)
    return lines[costliest] if costliest and gains[costliest] >= _LEAST_SHARE * gained > 0 else None


def tree(old: Profile, new: Profile) -> list[FunctionTimes]:
    """Each function is followed by those that it calls, the costliest today first."""
    # A node is the keys on the way to it. The root, which stands for the whole call, has none.
    root: tuple[Key, ...] = ()
    old_and_new_ms = {root: [0.0, 0.0]}
    callees: dict[tuple[Key, ...], list[tuple[Key, ...]]] = {}
    shown = {root: Function("one call", "", 0)}
    key = functools.cache(_key)
    for side, profile in enumerate((old, new)):
        for stack, ms in profile.items():
            keys = tuple(map(key, stack))
            old_and_new_ms[root][side] += ms
            for depth, frame in enumerate(stack, 1):
                node = keys[:depth]
                if node not in shown:
                    shown[node] = function_of(frame)
                    callees.setdefault(node[:-1], []).append(node)
                    old_and_new_ms[node] = [0.0, 0.0]
                old_and_new_ms[node][side] += ms
    least_old_ms, least_new_ms = (ms * _LEAST_DRAWN for ms in old_and_new_ms[root])

    def rows(node: tuple[Key, ...]) -> Iterator[FunctionTimes]:
        function = shown[node]
        name = function.statement or function.name
        yield FunctionTimes(len(node), name, function.file, function.line, *map(rounded, old_and_new_ms[node]))
        for callee in sorted(callees.get(node, ()), key=lambda callee: -old_and_new_ms[callee][1]):
            old_ms, new_ms = old_and_new_ms[callee]
            if old_ms > least_old_ms or new_ms > least_new_ms:
                yield from rows(callee)

    return list(rows(root))


# Causes that two sides' sampled calls show, in whichever thread or process they lie.

# Work that has grown by this share of the slowdown is its cause. Only otherwise are sleeping and waiting looked at.
_ENOUGH = 0.5
# A wait that has gained less can't be named: it needs half of a profile that has half of the slowdown.
_LONG_WAIT = 0.25
# The event loop counts as blocked once it is held this much longer in a call, in milliseconds and as a share.
_LEAST_BLOCKED_MS = 0.5
_LEAST_BLOCKED_SHARE = 0.25


class Lead(NamedTuple):
    """A possible cause. It becomes a finding if it accounts for enough of the time."""

    reason: causes.Reason
    ms: float
    """Of the time that a call has gained."""
    modules: frozenset[str] = frozenset()
    """The top-level modules that had a part in it."""


@dataclass(frozen=True)
class Profiles:
    """The same calls on both sides, as they were sampled. Each method looks for one kind of cause.

    own_process: the new side's. A sample of any other is a child's.
    opaque: the packages that carry an onnxruntime of their own, whose runs can't be traced.
    """

    old: SampledCalls
    new: SampledCalls
    rank_of: Ranking
    own_process: int
    opaque: tuple[str, ...] = ()

    def _both(self, doings: list[Doing], where: Callable[[StackSample], bool]) -> tuple[Profile, Profile]:
        return self.old.profile(doings, where), self.new.profile(doings, where)

    def slower_function(self, gained_ms: float, with_sessions: bool = False) -> Lead | None:
        """The culprit in the first of these profiles that shows enough of the gained time:

        1. work, in any thread or process;
        2. work and sleep;
        3. if a wait for other threads has grown, all the time of those that don't wait for others;
        4. all the time, waits included.

        A wait comes last, since work and sleep are what it waits for. If no profile shows enough, it is the first
        culprit that any has. Time in a model's sessions counts only `with_sessions`.
        """

        def counts(sample: StackSample) -> bool:
            return with_sessions or not is_in_a_session(sample.stack)

        def is_own(sample: StackSample) -> bool:  # every idle thread of a pool waits for longer when calls take longer
            return counts(sample) and (innermost_own(sample.stack) is not None or sample.is_of_the_caller)

        def is_running(sample: StackSample) -> bool:  # on a busy machine, much of its work's time is a wait for a core
            return is_own(sample) and not sample.waits_for_others

        tries = [([Doing.WORK], counts), ([Doing.WORK, Doing.SLEEP], counts)]
        old_waits, new_waits = self._both([Doing.WAIT], lambda sample: is_own(sample) and sample.waits_for_others)
        if sum(new_waits.values()) - sum(old_waits.values()) >= _LONG_WAIT * gained_ms:
            tries.append((list(Doing), is_running))
        tries.append((list(Doing), is_own))

        first_lead = None
        for doings, where in tries:
            old, new = self._both(doings, where)
            seen_ms = sum(new.values()) - sum(old.values())
            if where is is_running:  # a thread that waits for another also waits while that one is sampled
                seen_ms += self.new.sampling_ms(where) - self.old.sampling_ms(where)
            costlier = culprit(old, new, self.rank_of)
            counted_ms = min(gained_ms, seen_ms / _ENOUGH)
            if seen_ms >= _ENOUGH * gained_ms:
                return self._lead(costlier, counted_ms) if costlier else None
            if costlier and first_lead is None:
                first_lead = self._lead(costlier, counted_ms)
        return first_lead

    def _lead(self, costlier: CostlierFunction, whole_ms: float) -> Lead:
        sample = next(sample for sample, _ in self.new.samples if sample.stack == costlier.stack)
        is_in_a_child = sample.process != self.own_process
        reason = causes.FunctionSlower(costlier.function, costlier.is_new, costlier.inner, self.opaque, is_in_a_child)
        return Lead(reason, costlier.share * whole_ms, modules_of(costlier.function, costlier.inner))

    def blocked_loop(self, longest_ms: float) -> causes.LoopBlocked | None:
        """Profiling slows Python down, so the figure is bounded by how long a call takes without it."""
        old, new = self._both(list(Doing), lambda sample: sample.holds_the_loop)
        old_ms = sum(old.values())
        new_ms = sum(new.values())
        if new_ms - old_ms < max(_LEAST_BLOCKED_MS, _LEAST_BLOCKED_SHARE * old_ms):
            return None
        costlier = culprit(old, new, self.rank_of)
        if costlier is None:
            return None
        scale = min(1.0, longest_ms / costlier.new)
        return causes.LoopBlocked(costlier.function, costlier.inner, costlier.old * scale, costlier.new * scale)
