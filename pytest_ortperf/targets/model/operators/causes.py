"""From two profiles to where the time went, and the one sentence that says why."""

import difflib
import functools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_ortperf.domain.intervals import trimmed_interval
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import format_change, format_ms
from pytest_ortperf.measure.scores import middle_mean
from pytest_ortperf.targets.model.operators import placement
from pytest_ortperf.targets.model.operators.profiles import NodeTimes, Profile, Tensors

_FUSED = {
    *("Attention", "MultiHeadAttention", "GroupQueryAttention", "QAttention", "RotaryEmbedding"),
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSoftmax", "HardSwish"),
    *("LayerNormalization", "SkipLayerNormalization", "EmbedLayerNormalization"),
    *("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
    *(
        "FusedConv",
        "NhwcFusedConv",
        "FusedGemm",
        "FusedMatMul",
        "DynamicQuantizeMatMul",
        "MatMulIntegerToFloat",
    ),
}
_OVERHEAD = ("Cast", "Transpose", "Memcpy", "Reorder", "QuantizeLinear", "DequantizeLinear")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "LSTM", "GRU")
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Shift:
    """One operator type, or one node, on both sides."""

    op: str
    old: Sequence[NodeTimes]
    new: Sequence[NodeTimes]

    @property
    def old_ms(self) -> float:
        return _typical_ms(self.old)

    @property
    def new_ms(self) -> float:
        return max(0.0, self.old_ms + self.delta_ms)

    @functools.cached_property
    def _differences_us(self) -> list[float]:
        """Turn by turn, which cancels the machine's drift."""
        return [new - old for old, new in zip(_turns_us(self.old), _turns_us(self.new), strict=False)]

    @property
    def delta_ms(self) -> float:
        return middle_mean(self._differences_us) / 1e3 if self._differences_us else _typical_ms(self.new) - self.old_ms

    @property
    def node(self) -> NodeTimes:
        return (self.new or self.old)[0]

    @property
    def more_runs(self) -> float:
        return sum(node.runs for node in self.new) - sum(node.runs for node in self.old)

    @property
    def is_resized(self) -> bool:
        was, now = self.old[0], self.node
        return (_shapes(was.inputs), _shapes(was.outputs)) != (_shapes(now.inputs), _shapes(now.outputs))

    def is_beyond_noise(self, least_ms: float) -> bool:
        if abs(self.delta_ms) < least_ms:
            return False
        if abs(self.more_runs) >= 1 and self.more_runs * self.delta_ms > 0:
            return True
        if len(self._differences_us) < 3 or not 0.5 * self.old_ms < self.new_ms < 2 * self.old_ms:
            return True
        interval = trimmed_interval(self._differences_us, 0.95)
        return interval.low > 0 or interval.high < 0


def _turns_us(nodes: Sequence[NodeTimes]) -> list[float]:
    return [sum(turn) for turn in zip(*(node.turns_us for node in nodes), strict=False)]


def _typical_ms(nodes: Sequence[NodeTimes]) -> float:
    return statistics.median(_turns_us(nodes) or [0]) / 1e3


def _aligned(old: list[NodeTimes], new: list[NodeTimes]) -> list[Shift]:
    """Matches nodes by where they stand and what they produce, since exporters rename them freely."""
    keys = [[(node.op, node.inside, node.outputs) for node in nodes] for nodes in (old, new)]
    shortest = min(len(old), len(new))
    # Equal layers would let a longest-match search slide; the common ends anchor it.
    head = next((i for i in range(shortest) if keys[0][i] != keys[1][i]), shortest)
    tail = next((i for i in range(shortest - head) if keys[0][-1 - i] != keys[1][-1 - i]), shortest - head)
    old_end, new_end = len(old) - tail, len(new) - tail
    blocks = [(0, head, 0, head), (old_end, len(old), new_end, len(new))]
    if [key[0] for key in keys[0]] == [key[0] for key in keys[1]] or shortest > 5000:
        blocks.append((head, old_end, head, new_end))
    else:
        matcher = difflib.SequenceMatcher(None, keys[0][head:old_end], keys[1][head:new_end], autojunk=False)
        blocks += [(a + head, b + head, c + head, d + head) for _, a, b, c, d in matcher.get_opcodes()]
    shifts = []
    for old_from, old_to, new_from, new_to in blocks:
        waiting: dict[str, list[NodeTimes]] = {}
        for node in reversed(old[old_from:old_to]):
            waiting.setdefault(node.op, []).append(node)
        for node in new[new_from:new_to]:
            shifts.append(Shift(node.op, [waiting[node.op].pop()] if waiting.get(node.op) else [], [node]))
        shifts += [Shift(node.op, [node], []) for left in waiting.values() for node in left]
    return shifts


def _precision(node: NodeTimes) -> str | None:
    if not any(name in node.op for name in _PRODUCTS):
        return None
    if "NBits" in node.op or "Bnb4" in node.op:
        return "4-bit"
    if node.op.startswith(("QLinear", "QGemm", "QAtt", "DynamicQuantize")) or "Integer" in node.op:
        return "int8"
    kind = next((kind for kind, _ in (*node.inputs, *node.outputs)), "float")
    return {"float": "float32", "double": "float64", "MLFloat16": "float16", "BFloat16": "bfloat16"}.get(kind, kind)


def _shapes(tensors: Tensors) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for _, shape in tensors[:2])


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {op}" for op, count in counts.most_common(4))


class Differences:
    def __init__(self, old: Profile, new: Profile) -> None:
        self._old, self._new = old, new
        self._counts = [Counter(node.op for node in profile.nodes) for profile in (old, new)]
        self.total_ms = Shift("", old.nodes, new.nodes).delta_ms
        least_ms = _LEAST_SHARE * max(_typical_ms(old.nodes), abs(self.total_ms))
        by_op = [
            Shift(
                op,
                [node for node in old.nodes if node.op == op],
                [node for node in new.nodes if node.op == op],
            )
            for op in self._counts[0] | self._counts[1]
        ]
        self._by_node = _aligned(old.nodes, new.nodes)
        self.operators, self.nodes = (
            sorted(
                (shift for shift in shifts if shift.is_beyond_noise(least_ms)),
                key=lambda shift: -shift.delta_ms,
            )
            for shifts in (by_op, self._by_node)
        )

    def graph_changes(self) -> list[str]:
        gained = self._counts[1] - self._counts[0]
        overhead = Counter({op: count for op, count in gained.items() if op.startswith(_OVERHEAD)})
        moved = placement.lost_to_cpu(placement.placement_of(self._old), placement.placement_of(self._new))
        changes = [
            moved if any(node.provider != "CPUExecutionProvider" for node in self._old.nodes) else None,
            self._precision_change(),
            self._lost_fusions(),
            f"added {_listed(overhead)}" if overhead else None,
        ]
        return [change.rstrip(".") for change in changes if change]

    def _precision_change(self) -> str | None:
        before, after = (Counter(filter(None, map(_precision, side.nodes))) for side in (self._old, self._new))
        lost, gained = before - after, after - before
        if not (lost and gained):
            return None
        was, now = lost.most_common(1)[0][0], gained.most_common(1)[0][0]
        ops = Counter(node.op for node in self._new.nodes if _precision(node) == now)
        return f"precision went from {was} to {now} in {counted(gained[now], ops.most_common(1)[0][0] + ' node')}"

    def _lost_fusions(self) -> str | None:
        lost = Counter({op: count for op, count in (self._counts[0] - self._counts[1]).items() if op in _FUSED})
        gained = self._counts[1] - self._counts[0]
        if not (lost and gained) or self._precision_change():
            return None
        verb = "node is" if lost.total() == 1 else "nodes are"
        return f"{_listed(lost)} {verb} no longer fused; the graph gained {_listed(gained)}"

    def cause(self, blamed: str | None) -> str:
        """`blamed` is what else changed, for when the graph didn't."""
        if not self.operators and not self.nodes:
            return "no operator stands out from the noise" + (f"; what changed is {blamed}" if blamed else "")
        if self.total_ms <= 0 or not any(shift.delta_ms > 0 for shift in (*self.operators, *self.nodes)):
            return "no operator got slower overall" + (f"; what changed is {blamed}" if blamed else "")
        half = self.total_ms / 2
        gained = self._counts[1] - self._counts[0]
        structural = sum(shift.delta_ms for shift in self.operators if shift.op in gained)
        changes = self.graph_changes()
        if changes and changes[0].startswith("added"):
            is_to_blame = (self.operators or self.nodes)[0].op.startswith(_OVERHEAD)
        else:
            is_to_blame = structural >= half / 2 or not gained
        reshaped = [
            shift
            for shift in self._by_node
            if shift.new
            and shift.old
            and (shift.old[0].outputs, shift.old[0].inputs) != (shift.node.outputs, shift.node.inputs)
        ]
        # A fusion lost elsewhere is not the cause of what a wider layer costs.
        wider = sum(shift.delta_ms for shift in reshaped if shift.is_resized)
        if changes and is_to_blame and (wider < 1.5 * half or changes[0] != self._lost_fusions()):
            return changes[0]
        if reshaped and sum(shift.delta_ms for shift in reshaped) >= half:
            return self._grown(reshaped)
        return self._slower_operator(blamed)

    @staticmethod
    def _grown(reshaped: list[Shift]) -> str:
        most = max(shift.delta_ms for shift in reshaped)
        # A wider layer also slows the one that reads it; the one whose output grew is the cause.
        top = max(
            (shift for shift in reshaped if shift.delta_ms >= most / 3),
            key=lambda shift: (shift.old[0].outputs != shift.node.outputs, shift.delta_ms),
        )
        side = "outputs" if top.old[0].outputs != top.node.outputs else "inputs"
        was, now = (getattr(node, side) for node in (top.old[0], top.node))
        if _shapes(was) == _shapes(now) and was and now:
            change = f"changed type: its {side[:-1]} went from {was[0][0]} to {now[0][0]}"
        else:
            change = f"grew: its {side[:-1]} went from {_shapes(was)} to {_shapes(now)}"
        others = f"; {counted(len(reshaped) - 1, 'other node')} changed with it" if len(reshaped) > 1 else ""
        return f"the {top.op} node {top.node.name!r} {change} (+{format_ms(top.delta_ms)}){others}"

    def _slower_operator(self, blamed: str | None) -> str:
        slower = [shift for shift in (*self.operators, *self.nodes) if shift.delta_ms > 0]
        # More trips also cost the Loop itself, but it is its body that shows them.
        top = next((shift for shift in slower if shift.node.inside == slower[0].op and shift.more_runs >= 1), slower[0])
        cost = f"+{format_ms(top.delta_ms)}"
        if len(top.new) > len(top.old):
            added = counted(len(top.new) - len(top.old), f"{'more ' if top.old else 'new '}{top.op} node")
            return f"{added} ({len(top.old)} -> {len(top.new)}, {cost})"
        runs = [sum(node.runs for node in nodes) for nodes in (top.old, top.new)]
        if runs[1] > runs[0] * 1.01:
            return (
                f"{top.op} runs {runs[1]:.4g} times a call inside {top.node.inside or 'the graph'}, "
                f"up from {runs[0]:.4g} ({cost})"
            )
        subject = top.op
        if (
            len(top.new) > 1
            and self.nodes
            and self.nodes[0].op == top.op
            and self.nodes[0].delta_ms >= self.total_ms / 2
        ):
            top = self.nodes[0]
            subject = f"the {top.op} node {top.node.name!r}"
        change = format_change(top.new_ms / max(top.old_ms, 1e-3))
        return f"{subject} got slower ({change}, {cost})" + (f" with {blamed}" if blamed else "")
