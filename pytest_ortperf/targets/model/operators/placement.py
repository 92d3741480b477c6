"""Which provider runs each node."""

import math
from collections import Counter

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.records import Placement
from pytest_ortperf.targets.model.operators.profiles import Node, Profile

_PLUMBING = ("Memcpy", "Reorder", "Shape", "Size", "Constant", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# A vector of up to this many elements is taken for a shape.
_LARGEST_SHAPE = 16


def _computes(node: Node) -> bool:
    """onnxruntime keeps arithmetic on shapes on the CPU by design."""
    on_shapes = bool(node.outputs) and all(
        len(shape) <= 1 and math.prod(shape) <= _LARGEST_SHAPE for _, shape in (*node.inputs, *node.outputs)
    )
    return not (node.op.startswith(_PLUMBING) or on_shapes)


def placement_of(profile: Profile) -> Placement:
    """For each provider, its nodes counted by type. On the CPU, only those that compute."""
    counts: dict[str, Counter[str]] = {}
    for node in profile.nodes:
        if not node.op.startswith("Memcpy") and (node.provider != CPU.full_name or _computes(node)):
            counts.setdefault(node.provider, Counter())[node.op] += 1
    return {provider: dict(sorted(ops.items())) for provider, ops in sorted(counts.items())}
