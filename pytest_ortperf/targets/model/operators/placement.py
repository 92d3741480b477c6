"""Which provider runs each node, and which nodes an accelerator has lost."""

import math
from collections import Counter

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.domain.results import Json
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.model.operators.profiles import NodeTimes, Profile, take_profiles

_PLUMBING = ("Memcpy", "Reorder", "Shape", "Size", "Constant", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_LARGEST_SHAPE = 16


def _computes(node: NodeTimes) -> bool:
    """onnxruntime keeps arithmetic on shapes on the CPU by design."""
    on_shapes = bool(node.outputs) and all(
        len(shape) <= 1 and math.prod(shape) <= _LARGEST_SHAPE for _, shape in (*node.inputs, *node.outputs)
    )
    return not (node.op.startswith(_PLUMBING) or on_shapes)


def placement_of(profile: Profile) -> Json:
    """For each provider, its nodes counted by type. On the CPU, only those that compute."""
    counts: dict[str, Counter[str]] = {}
    for node in profile.nodes:
        if not node.op.startswith("Memcpy") and (node.provider != CPU.full_name or _computes(node)):
            counts.setdefault(node.provider, Counter())[node.op] += 1
    return {provider: dict(sorted(ops.items())) for provider, ops in sorted(counts.items())}


def look(lab: Lab, subject: Subject) -> tuple[Json, float]:
    """Where the nodes run, and the milliseconds to the first result. Refuses a provider that got no node."""
    profile = take_profiles(lab, [subject], [lab.scratch / "placement.json"], brief=True)[0]
    placement = placement_of(profile)
    if subject.provider.full_name not in placement:
        ops = sorted({node.op for node in profile.nodes})[:6]
        error = WorkerError(
            f"{subject.provider.full_name} loaded but took none of the model's nodes "
            f"({', '.join(ops) or 'it has none'}), "
            f"so this would time {' and '.join(placement) or 'the CPU'}. Check its operators and types, "
            "or drop the provider."
        )
        error.subject = subject
        raise error
    return placement, profile.start_ms


def lost_to_cpu(old: Json, new: Json) -> str | None:
    def accelerated(placement: Json, op: str) -> int:
        return sum(ops.get(op, 0) for provider, ops in placement.items() if provider != CPU.full_name)

    before, lost = old.get(CPU.full_name, {}), {}
    for op, count in new.get(CPU.full_name, {}).items():
        # One more layer of a kind that was always on the CPU has moved nothing.
        if count > before.get(op, 0) and (op not in before or accelerated(new, op) < accelerated(old, op)):
            lost[op] = count - before.get(op, 0)
    if not lost:
        return None
    return (
        "Nodes moved from the accelerator to the CPU: " + ", ".join(f"{count} {op}" for op, count in lost.items()) + "."
    )
