"""Causes that two sides' sampled calls show, in whichever thread or process they lie."""

import ast
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pytest_ortperf.domain import code_causes as why
from pytest_ortperf.targets.code.why.functions import Culprit, Ranking, culprit, function_of, top_module
from pytest_ortperf.targets.code.why.profiles import (
    Calls,
    Doing,
    Frame,
    Profile,
    Sample,
    Stack,
    innermost_own,
    is_in_a_session,
    source_lines,
)
from pytest_ortperf.worker.watch.stacks import PROCESS_STARTED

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
    reason: why.Reason
    ms: float
    """Of the time that a call has gained."""
    modules: frozenset[str] = frozenset()
    """The top-level modules that had a part in it."""


@dataclass(frozen=True)
class Profiles:
    old: Calls
    new: Calls
    rank_of: Ranking
    own_process: int
    """The new side's."""
    opaque: tuple[str, ...] = ()

    def _both(self, doings: list[Doing], where: Callable[[Sample], bool]) -> tuple[Profile, Profile]:
        return self.old.profile(doings, where), self.new.profile(doings, where)

    def slower_function(self, gained_ms: float, with_sessions: bool = False) -> Lead | None:
        """A wait is named only when no work and no sleep accounts for the time, since those are what it waits for."""

        def counts(sample: Sample) -> bool:
            return with_sessions or not is_in_a_session(sample.stack)

        def is_own(sample: Sample) -> bool:  # every idle thread of a pool waits for longer when calls take longer
            return counts(sample) and (innermost_own(sample.stack) is not None or sample.is_of_the_caller)

        def is_running(sample: Sample) -> bool:  # on a busy machine, much of its work's time is a wait for a core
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

    def lead(self, found: Culprit, ms: float) -> Lead:
        sample = next(sample for sample, _ in self.new.samples if sample.stack == found.stack)
        is_in_a_child = sample.process != self.own_process
        reason = why.FunctionSlower(found.function, found.is_new, found.inner, self.opaque, is_in_a_child)
        return Lead(reason, ms, frozenset(top_module(one.file) for one in (found.function, found.inner) if one))

    def started_processes(self) -> why.ProcessesStarted | None:
        """If calls start processes now, and didn't before."""
        old, new = (Counter(_starting(side)) for side in (self.old, self.new))
        if not new or old:
            return None
        stack = new.most_common(1)[0][0]
        return why.ProcessesStarted(function_of(innermost_own(stack) or stack[0], is_a_line=True))

    def blocked_loop(self, longest_ms: float) -> why.LoopBlocked | None:
        """Profiling slows Python down, so the figure is bounded by how long a call takes without it."""
        old, new = self._both(list(Doing), lambda sample: sample.holds_the_loop)
        old_ms, new_ms = sum(old.values()), sum(new.values())
        if new_ms - old_ms < max(_LEAST_BLOCKED_MS, _LEAST_BLOCKED_SHARE * old_ms):
            return None
        if (found := culprit(old, new, self.rank_of)) is None:
            return None
        scale = min(1.0, longest_ms / found.new)
        return why.LoopBlocked(found.function, found.inner, found.old * scale, found.new * scale)

    def lock(self) -> why.LockHeld | None:
        """The one at which calls wait longest, of those at which they didn't wait nearly as long before."""
        old, new = (_waits_at_locks(side) for side in (self.old, self.new))
        gains = {key: ms - old.get(key, (0.0,))[0] for key, (ms, _) in new.items()}
        in_all = sum(self.new.profile(list(Doing), lambda sample: innermost_own(sample.stack) is not None).values())
        if not gains or max(gains.values()) < _TAKES_PART * in_all:
            return None
        key = max(gains, key=gains.__getitem__)
        return why.LockHeld(key[0], function_of(new[key][1], is_a_line=True), new[key][0])

    def fewer_threads(self) -> why.FewerThreads | None:
        (before, _), (after, stack) = _working_threads(self.old), _working_threads(self.new)
        frame = next((one for one in stack if one.path), None)
        return (
            why.FewerThreads(function_of(frame) if frame else None, before, after) if 0 < after <= before / 2 else None
        )


def _starting(calls: Calls) -> Iterator[Stack]:
    return (one.stack for one, _ in calls.samples if any((frame.name, frame.file) in _STARTS for frame in one.stack))


def _working_threads(calls: Calls) -> tuple[int, Stack]:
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


def _waits_at_locks(calls: Calls) -> dict[tuple[str, str], tuple[float, Frame]]:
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
