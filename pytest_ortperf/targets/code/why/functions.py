"""From two profiles to the function that gained most, and to the tree that a flame graph shows."""

import ast
import contextlib
import functools
import re
from collections import Counter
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
    source_lines,
)
from pytest_ortperf.versions.diff import edit_between
from pytest_ortperf.worker.watch.stacks import PROCESS_STARTED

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
class CostlierFunction:
    function: Function
    is_new: bool
    inner: Function | None
    old: float
    new: float
    """What it takes on each side, with all that it calls."""
    share: float
    """Of what the whole profile has gained."""
    stack: Stack


def culprit(old: Profile, new: Profile, rank_of: Ranking, by_line: bool = False) -> CostlierFunction | None:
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
    return CostlierFunction(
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


# Causes that two sides' sampled calls show, in whichever thread or process they lie.


# Work that has grown by this share of the slowdown is its cause. Only otherwise are sleeping and waiting looked at.
_ENOUGH = 0.5
# A wait that has gained less can't be named: it needs half of a profile that has half of the slowdown.
_LONG_WAIT = 0.25
# The event loop counts as blocked once it is held this much longer in a call, in milliseconds and as a share.
_LEAST_BLOCKED_MS, _LEAST_BLOCKED_SHARE = 0.5, 0.25
# A thread takes part in the work if it does this share of what the busiest one does.
_TAKES_PART = 0.2
_STARTS = {(PROCESS_STARTED, ""), ("BaseProcess.start", "multiprocessing/process.py")}
_LOCKS = ("acquire", "__enter__", "__aenter__")


class Lead(NamedTuple):
    reason: causes.Reason
    ms: float
    """Of the time that a call has gained."""
    modules: frozenset[str] = frozenset()
    """The top-level modules that had a part in it."""


@dataclass(frozen=True)
class Profiles:
    old: SampledCalls
    new: SampledCalls
    rank_of: Ranking
    own_process: int
    """The new side's."""
    opaque: tuple[str, ...] = ()

    def _both(self, doings: list[Doing], where: Callable[[StackSample], bool]) -> tuple[Profile, Profile]:
        return self.old.profile(doings, where), self.new.profile(doings, where)

    def slower_function(self, gained_ms: float, with_sessions: bool = False) -> Lead | None:
        """A wait is named only when no work and no sleep accounts for the time, since those are what it waits for."""

        def counts(sample: StackSample) -> bool:
            return with_sessions or not is_in_a_session(sample.stack)

        def is_own(sample: StackSample) -> bool:  # every idle thread of a pool waits for longer when calls take longer
            return counts(sample) and (innermost_own(sample.stack) is not None or sample.is_of_the_caller)

        def is_running(sample: StackSample) -> bool:  # on a busy machine, much of its work's time is a wait for a core
            return is_own(sample) and not sample.waits_for_others

        tries = [([Doing.WORK], counts), ([Doing.WORK, Doing.SLEEP], counts)]
        was, now = self._both([Doing.WAIT], lambda sample: is_own(sample) and sample.waits_for_others)
        if sum(now.values()) - sum(was.values()) >= _LONG_WAIT * gained_ms:
            tries.append((list(Doing), is_running))
        best = None
        for doings, where in [*tries, (list(Doing), is_own)]:
            old, new = self._both(doings, where)
            seen_ms = sum(new.values()) - sum(old.values())
            if where is is_running:  # a thread that waits for another also waits while that one is sampled
                seen_ms += self.new.sampling_ms(where) - self.old.sampling_ms(where)
            is_enough = seen_ms >= _ENOUGH * gained_ms
            found = culprit(old, new, self.rank_of)
            if found and (best is None or is_enough):
                best = self.lead(found, found.share * min(gained_ms, seen_ms / _ENOUGH))
            if is_enough:
                return best if found else None
        return best

    def lead(self, found: CostlierFunction, ms: float) -> Lead:
        sample = next(sample for sample, _ in self.new.samples if sample.stack == found.stack)
        is_in_a_child = sample.process != self.own_process
        reason = causes.FunctionSlower(found.function, found.is_new, found.inner, self.opaque, is_in_a_child)
        return Lead(reason, ms, frozenset(top_module(one.file) for one in (found.function, found.inner) if one))

    def started_processes(self) -> causes.ProcessesStarted | None:
        """If calls start processes now, and didn't before."""
        old, new = (Counter(_starting(side)) for side in (self.old, self.new))
        if not new or old:
            return None
        stack = new.most_common(1)[0][0]
        return causes.ProcessesStarted(function_of(innermost_own(stack) or stack[0], is_a_line=True))

    def blocked_loop(self, longest_ms: float) -> causes.LoopBlocked | None:
        """Profiling slows Python down, so the figure is bounded by how long a call takes without it."""
        old, new = self._both(list(Doing), lambda sample: sample.holds_the_loop)
        old_ms, new_ms = sum(old.values()), sum(new.values())
        if new_ms - old_ms < max(_LEAST_BLOCKED_MS, _LEAST_BLOCKED_SHARE * old_ms):
            return None
        if (found := culprit(old, new, self.rank_of)) is None:
            return None
        scale = min(1.0, longest_ms / found.new)
        return causes.LoopBlocked(found.function, found.inner, found.old * scale, found.new * scale)

    def lock(self) -> causes.LockHeld | None:
        """The one at which calls wait longest, of those at which they didn't wait nearly as long before."""
        old, new = (_waits_at_locks(side) for side in (self.old, self.new))
        gains = {key: ms - old.get(key, (0.0,))[0] for key, (ms, _) in new.items()}
        in_all = sum(self.new.profile(list(Doing), lambda sample: innermost_own(sample.stack) is not None).values())
        if not gains or max(gains.values()) < _TAKES_PART * in_all:
            return None
        key = max(gains, key=gains.__getitem__)
        return causes.LockHeld(key[0], function_of(new[key][1], is_a_line=True), new[key][0])

    def fewer_threads(self) -> causes.FewerThreads | None:
        (before, _), (after, stack) = _working_threads(self.old), _working_threads(self.new)
        frame = next((one for one in stack if one.path), None)
        return (
            causes.FewerThreads(function_of(frame) if frame else None, before, after)
            if 0 < after <= before / 2
            else None
        )


def _starting(calls: SampledCalls) -> Iterator[Stack]:
    return (one.stack for one, _ in calls.samples if any((frame.name, frame.file) in _STARTS for frame in one.stack))


def _working_threads(calls: SampledCalls) -> tuple[int, Stack]:
    """How many threads share the work that is off the event loop, and its heaviest stack."""
    by_thread, by_stack = Counter[tuple[int, int]](), Counter[Stack]()
    for sample, _ in calls.samples:
        if not sample.holds_the_loop and (innermost_own(sample.stack) or is_in_a_session(sample.stack)):
            ns = 0 if sample.is_a_task else sample.ns_of([Doing.WORK, Doing.SLEEP])
            by_thread[sample.process, sample.thread] += ns
            by_stack[sample.stack] += ns
    most = max(by_thread.values(), default=0)
    return sum(ns > most * _TAKES_PART for ns in by_thread.values()), max(
        by_stack, key=by_stack.__getitem__, default=()
    )


def _waits_at_locks(calls: SampledCalls) -> dict[tuple[str, str], tuple[float, Frame]]:
    """By the lock's name and its file: the milliseconds in each call, and where."""
    found: dict[tuple[str, str], tuple[float, Frame]] = {}
    for stack, ms in calls.profile([Doing.WAIT]).items():
        if not (frame := innermost_own(stack)) or is_in_a_session(stack):
            continue
        # `with lock:` makes no call that a profiler sees, so its wait shows in the next sample, just inside it.
        takes_a_lock = stack[-1].name.endswith(_LOCKS) or any(one.file == "asyncio/locks.py" for one in stack)
        around = [stack[-1], *stack[-2:-1]] if stack[-1].path else [frame] * (takes_a_lock or stack[-1].file != "")
        for one in (one for one in around if one.path):
            if lock := _lock_around(one):
                key = lock[0], one.file
                found[key] = found.get(key, (0.0,))[0] + ms, one._replace(line=lock[1])
                break
    return found


def _lock_around(frame: Frame) -> tuple[str, int] | None:
    """The name and the line of the innermost `with` on a plain name around this line, or of an `acquire` on it."""
    with contextlib.suppress(SyntaxError, ValueError):
        module, locks = ast.parse("\n".join(source_lines(frame.path or ""))), []
        for node in ast.walk(module):
            if isinstance(node, ast.With | ast.AsyncWith) and node.lineno <= frame.line <= node.body[0].end_lineno:  # type: ignore[operator]
                locks += [(item.context_expr, node.lineno) for item in node.items]
            elif isinstance(node, ast.Attribute) and node.attr == "acquire" and node.lineno == frame.line:
                locks.append((node.value, node.lineno))
        named = [(ast.unparse(one), line) for one, line in locks if isinstance(one, ast.Name | ast.Attribute)]
        return named[-1] if named else None
    return None
