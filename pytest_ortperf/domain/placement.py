"""Which nodes an accelerator has lost to the CPU."""

from collections import Counter
from collections.abc import Iterable

from pytest_ortperf.domain.checks import MovedNodes
from pytest_ortperf.domain.records import Placement

CPU_PROVIDER = "CPUExecutionProvider"
SESSIONS = "(sessions)"
"""In the placement of code, this stands where a model's has an operator."""


def placement_of_sessions(providers: Iterable[str]) -> Placement:
    """The CPU is always listed, so that one more session on it counts as moved only if an accelerator lost one."""
    return {provider: {SESSIONS: count} for provider, count in sorted({CPU_PROVIDER: 0, **Counter(providers)}.items())}


def moved_to_cpu(old: Placement, new: Placement) -> MovedNodes:
    def accelerated(placement: Placement, op: str) -> int:
        return sum(ops.get(op, 0) for provider, ops in placement.items() if provider != CPU_PROVIDER)

    before, moved = old.get(CPU_PROVIDER, {}), {}
    for op, count in new.get(CPU_PROVIDER, {}).items():
        # One more layer of a kind that was always on the CPU has moved nothing.
        if count > before.get(op, 0) and (op not in before or accelerated(new, op) < accelerated(old, op)):
            moved[op] = count - before.get(op, 0)
    return MovedNodes(moved)
