"""From two profiles to where the time went, and its cause."""

import functools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import (
    CPU_PROVIDER,
    Tensor,
    moved_to_cpu,
)
from pytest_ortperf.domain.changes import Change
from pytest_ortperf.domain.statistics import have_one_sign, middle_mean
from pytest_ortperf.targets.model.edits import EditedNode, Origins, are_akin, edited_nodes, name_of
from pytest_ortperf.targets.model.graph import Graph, Node
from pytest_ortperf.targets.model.pairing import aligned
from pytest_ortperf.targets.model.subject import (
    Profile,
    ProfiledNode,
    on_the_costliest_feed,
    placement_of,
)

_FUSED = {
    *("Attention", "MultiHeadAttention", "GroupQueryAttention", "QAttention", "RotaryEmbedding"),
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSoftmax", "HardSwish"),
    *("LayerNormalization", "SkipLayerNormalization", "EmbedLayerNormalization"),
    *("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
    *("FusedConv", "NhwcFusedConv", "FusedGemm", "FusedMatMul", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
}
_OVERHEAD = ("Cast", "Transpose", "Memcpy", "Reorder", "QuantizeLinear", "DequantizeLinear")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "LSTM", "GRU")
_PRECISION_NAMES = {"float": "float32", "double": "float64", "MLFloat16": "float16", "BFloat16": "bfloat16"}
# A shift of less than this share of a call isn't listed.
_LEAST_SHARE = 0.01
# Nodes that are gone count as replaced if they took this share of a call.
_WORTH_NAMING = 0.1
# A profile adds a microsecond or two to every node, which dilutes a slowdown. With less than this share of it left,
# in logarithms, the profile shows something else.
_LEAST_SEEN = 0.25
# A profile gives each run of a node in whole microseconds.
_TICK_MS = 1e-3
# A run must take so many of those for a ratio to be good to a tenth.
_TICKS_FOR_A_RATIO = 10


class NamedNode(NamedTuple):
    op: str
    name: str


class Reshaping(NamedTuple):
    end: Literal["input", "output"]
    old: Tensor
    new: Tensor


@dataclass(frozen=True)
class Shift:
    """One operator type, or one node, on both sides."""

    op: str
    old: Sequence[ProfiledNode]
    new: Sequence[ProfiledNode]

    @functools.cached_property
    def old_ms(self) -> float:
        return _typical_ms(self.old)

    @property
    def new_ms(self) -> float:
        return max(0.0, self.old_ms + self.delta_ms)

    @functools.cached_property
    def _differences_us(self) -> list[float]:
        """Turn by turn, which cancels the machine's drift."""
        return [new - old for old, new in zip(_turns_us(self.old), _turns_us(self.new), strict=False)]

    @functools.cached_property
    def delta_ms(self) -> float:
        if self._differences_us:
            return middle_mean(self._differences_us) / 1e3
        return _typical_ms(self.new) - self.old_ms

    @property
    def node(self) -> ProfiledNode:
        return (self.new or self.old)[0]

    @property
    def more_runs(self) -> float:
        return sum(node.runs for node in self.new) - sum(node.runs for node in self.old)

    @functools.cached_property
    def reshaping(self) -> Reshaping | None:
        """The first tensor that differs between a node and its partner, outputs first."""
        if not (self.old and self.new):
            return None
        old_node = self.old[0]
        new_node = self.new[0]
        if _is_blocked(old_node) != _is_blocked(new_node):  # that layout pads the channels, which is no growth
            return None
        for old, new in zip(old_node.outputs, new_node.outputs, strict=False):
            if old != new:
                return Reshaping("output", old, new)

        # A profile leaves out the weights that onnxruntime has packed. If their number differs, so do the positions.
        new_inputs = new_node.inputs if len(old_node.inputs) == len(new_node.inputs) else new_node.inputs[:1]
        for old, new in zip(old_node.inputs, new_inputs, strict=False):
            if old != new:
                return Reshaping("input", old, new)
        return None

    @property
    def is_resized(self) -> bool:
        """Whether the tensor that differs has another shape, and not only another type."""
        if self.reshaping is None:
            return False
        _, old_shape = self.reshaping.old
        _, new_shape = self.reshaping.new
        return old_shape != new_shape

    @property
    def resolution_ms(self) -> float:
        """What rounding alone may give: a tick for each run that both sides make. One more is for the least noise."""
        runs = min(sum(node.runs for node in nodes) for nodes in (self.old, self.new))
        return (runs + 1) * _TICK_MS if runs else 0.0

    @property
    def ratio(self) -> float | None:
        """None if the old runs are too short to give one."""
        runs = sum(node.runs for node in self.old)
        if not self.old_ms or self.old_ms < runs * _TICKS_FOR_A_RATIO * _TICK_MS:
            return None
        return self.new_ms / self.old_ms

    def is_beyond_noise(self, least_ms: float) -> bool:
        if abs(self.delta_ms) < least_ms or abs(self.delta_ms) <= self.resolution_ms:
            return False
        follows_its_runs = abs(self.more_runs) >= 1 and self.more_runs * self.delta_ms > 0
        has_too_few_turns_to_test = len(self._differences_us) < 3
        has_halved_or_doubled = not 0.5 * self.old_ms < self.new_ms < 2 * self.old_ms
        if follows_its_runs or has_too_few_turns_to_test or has_halved_or_doubled:
            return True
        return have_one_sign(self._differences_us, 0.95)


def _is_blocked(node: ProfiledNode) -> bool:
    """onnxruntime ends a node's name in `_nchwc` when it gives it the blocked layout, and leaves its type."""
    return node.name.endswith("_nchwc")


def _turns_us(nodes: Sequence[ProfiledNode]) -> list[float]:
    return [sum(turn) for turn in zip(*(node.turns_us for node in nodes), strict=False)]


def _typical_ms(nodes: Sequence[ProfiledNode]) -> float:
    return statistics.median(_turns_us(nodes) or [0]) / 1e3


class Differences:
    """How two profiles differ, and the cause that this points to.

    `cause` gives the first of these that applies:

    1. No operator is slower by more than a profile can resolve, or the profiles show too little of the slowdown.
    2. An edit of the file's nodes, such as another attribute, if those nodes took at least half of the time gained.
    3. The likeliest change in the optimised graph, such as a lost fusion, if it accounts for the time.
    4. A node whose tensors changed, if such nodes took at least half of the time gained.
    5. The operator that gained most: it replaced another, has more nodes, runs more often, or is simply slower.

    State:
        total_ms: the time that a call has gained.
        operators, nodes: the shifts beyond noise, by operator type and by node, with the largest gain first.
        _by_node: a shift for every node, noise or not.
        _old_origins, origins: the node of the old or the new file that each profiled one stands for.
        _old_counts: how many nodes of each type the old side has.
        _gained, _lost: how many more of each type the new side has, and how many fewer.
    """

    def __init__(self, old: Profile, new: Profile, graphs: tuple[Graph, Graph] | None = None) -> None:
        """`graphs` are those of the old and the new file."""
        old, new = on_the_costliest_feed(old, new)
        self._old = old
        self._new = new
        self._graphs = graphs
        old_graph, new_graph = graphs or (Graph(), Graph())
        self._old_origins = Origins(old_graph, old.nodes)
        self.origins = Origins(new_graph, new.nodes)
        self._old_counts = Counter(node.op for node in old.nodes)
        new_counts = Counter(node.op for node in new.nodes)
        self._gained = new_counts - self._old_counts
        self._lost = self._old_counts - new_counts

        by_operator = [Shift(op, _nodes_of(old, op), _nodes_of(new, op)) for op in self._old_counts | new_counts]
        self._by_node = []
        for old_node, new_node in aligned(old.nodes, new.nodes):
            node = new_node or old_node
            assert node is not None
            self._by_node.append(Shift(node.op, [old_node] if old_node else [], [new_node] if new_node else []))

        self.total_ms = Shift("", old.nodes, new.nodes).delta_ms
        least_ms = _LEAST_SHARE * max(_typical_ms(old.nodes), abs(self.total_ms))
        self.operators = _beyond_noise(by_operator, least_ms)
        self.nodes = _beyond_noise(self._by_node, least_ms)

    def named(self, shift: Shift) -> NamedNode:
        """As the user's file has it, where that is known."""
        own = (self.origins if shift.new else self._old_origins).of(shift.node)
        return NamedNode(own.op, name_of(own)) if own else NamedNode(shift.op, shift.node.name)

    def edits(self) -> list[causes.NodesEdited]:
        """The one that cost most comes first."""
        return [self._described(nodes) for nodes, _ in self._edited]

    @functools.cached_property
    def _edited(self) -> list[tuple[list[EditedNode], float]]:
        """The nodes that were edited alike, with the time that they gained. The costliest are first."""
        if not self._graphs or self._graphs[0] is self._graphs[1]:
            return []
        alike: dict[Hashable, list[EditedNode]] = defaultdict(list)
        for node in edited_nodes(*self._graphs):
            alike[node.new.op, node.edits[0]].append(node)
        groups = [(nodes, self._shift_of(nodes).delta_ms) for nodes in alike.values()]
        return sorted(groups, key=lambda group: -group[1])

    @functools.cached_property
    def _running_for(self) -> tuple["_RunningFor", "_RunningFor"]:
        return _RunningFor(self._old, self._old_origins), _RunningFor(self._new, self.origins)

    def _shift_of(self, nodes: Sequence[EditedNode]) -> Shift:
        """An edit may change the operator that onnxruntime runs, so each side's nodes are found by their origin."""
        old, new = self._running_for
        return Shift("", old.these([node.old for node in nodes]), new.these([node.new for node in nodes]))

    def _described(self, nodes: Sequence[EditedNode]) -> causes.NodesEdited:
        top = max(nodes, key=lambda node: self._shift_of([node]).delta_ms)
        return causes.NodesEdited(top.new.op, name_of(top.new), top.edits, len(nodes) - 1)

    def _costly_edit(self, reshaped: list[Shift]) -> causes.NodesEdited | None:
        # Nodes that only changed places look edited. Together, they have gained nothing.
        if sum(gained_ms for _, gained_ms in self._edited) <= 0:
            return None
        for nodes, gained_ms in self._edited:
            shift = self._shift_of(nodes)
            edit = nodes[0].edits[0]
            if elements_at(shift.new, "inputs") > elements_at(shift.old, "inputs"):
                continue  # it only follows a node that grew
            if self._runs_its_body_more_often(nodes[0].new.op):
                continue  # a Loop's own time is mostly the profiler's, so only its body tells what more trips cost
            if elements_at(shift.new, "outputs") > elements_at(shift.old, "outputs"):
                if not edit.is_an_attribute:
                    continue  # a wider layer is best told by its output
                # A smaller stride, say, also costs time in all that follows.
                own = set(map(id, shift.new))
                gained_ms += sum(other.delta_ms for other in reshaped if other.is_resized and id(other.node) not in own)
            if gained_ms >= self.total_ms / 2 and gained_ms > shift.resolution_ms:
                return self._described(nodes)
        return None

    def _runs_its_body_more_often(self, op: str) -> bool:
        in_its_body = (shift for shift in self._by_node if shift.node.inside == op)
        return any(shift.old and shift.more_runs >= 1 for shift in in_its_body)

    def graph_changes(self) -> list[causes.GraphChange]:
        """The likeliest to cost time comes first."""
        overhead = Counter({op: count for op, count in self._gained.items() if op.startswith(_OVERHEAD)})
        moved = moved_to_cpu(placement_of(self._old), placement_of(self._new))
        was_accelerated = any(node.provider != CPU_PROVIDER for node in self._old.nodes)
        changes = [
            moved if moved.counts and was_accelerated else None,
            self._weights_not_constant(),
            self._precision_change() or self._lost_layout() or self._lost_fusions(),
            causes.OverheadAdded(overhead) if overhead else None,
        ]
        return [change for change in changes if change]

    def _weights_not_constant(self) -> causes.WeightsNotConstant | None:
        if not self._graphs:
            return None
        old, new = self._graphs
        more = new.overridable - old.overridable
        return causes.WeightsNotConstant(more) if more > 0 else None

    def _precision_change(self) -> causes.PrecisionChanged | None:
        def precisions(profile: Profile) -> Counter[str]:
            return Counter(precision for precision in map(_precision, profile.nodes) if precision)

        before = precisions(self._old)
        after = precisions(self._new)
        lost = before - after
        gained = after - before
        if not (lost and gained):
            return None
        new_precision = _commonest(gained)
        ops = Counter(node.op for node in self._new.nodes if _precision(node) == new_precision)
        return causes.PrecisionChanged(_commonest(lost), new_precision, _commonest(ops), gained[new_precision])

    def _lost_layout(self) -> causes.LayoutLost | None:
        def blocked_and_plain(profile: Profile) -> tuple[int, int]:
            convolutions = [node for node in profile.nodes if "Conv" in node.op]
            blocked = sum(map(_is_blocked, convolutions))
            return blocked, len(convolutions) - blocked

        old_blocked, old_plain = blocked_and_plain(self._old)
        new_blocked, new_plain = blocked_and_plain(self._new)
        lost = min(old_blocked - new_blocked, new_plain - old_plain)
        return causes.LayoutLost(lost) if lost > 0 else None

    def _lost_fusions(self) -> causes.FusionsLost | None:
        lost = Counter({op: count for op, count in self._lost.items() if op in _FUSED})
        return causes.FusionsLost(lost, self._gained) if lost and self._gained else None

    def cause(self, suspects: Sequence[Change] = (), ratio: float = 1.0) -> causes.ModelCause:
        """`suspects` is what else changed, for when the graph didn't. `ratio` is the slowdown to account for."""
        shifts = [*self.operators, *self.nodes]
        slower = [shift for shift in shifts if shift.delta_ms > 0] if self.total_ms > 0 else []
        # The call's own time is the longer one, and the ratio is of that.
        measured_ms = (ratio - 1) * max(_typical_ms(self._old.nodes), statistics.fmean(self._old.feeds_us or [0]) / 1e3)
        resolution_ms = (slower[0] if slower else Shift("", self._old.nodes, self._new.nodes)).resolution_ms
        if 0 < measured_ms <= resolution_ms:
            return causes.TooSmallToProfile(suspects)
        if not slower:
            return causes.NoOperatorSlower(within_noise=not shifts, suspects=suspects)
        seen = 1 + self.total_ms / max(_typical_ms(self._old.nodes), 1e-3)
        if math.log(seen) < math.log(ratio) * _LEAST_SEEN:
            return causes.ProfileDisagrees(seen)

        reshaped = [shift for shift in self._by_node if shift.reshaping]
        edit = self._costly_edit(reshaped)
        if edit:
            return edit
        for change in self._likeliest_graph_changes():
            if self._accounts_for_it(change, reshaped):
                return change

        # Where one operator has replaced another, it has gained more than the call has.
        gained_ms = max(self.total_ms, sum(max(0.0, shift.delta_ms) for shift in self.operators))
        if reshaped and sum(shift.delta_ms for shift in reshaped) >= gained_ms / 2:
            return self._grown(reshaped)
        return self._replacement(slower[0]) or self._slower_operator(slower, suspects)

    def _likeliest_graph_changes(self) -> list[causes.GraphChange]:
        """The first. If that is only of weights that aren't constant, the second too."""
        changes = self.graph_changes()
        if changes and isinstance(changes[0], causes.WeightsNotConstant):
            return changes[:2]
        return changes[:1]

    def _accounts_for_it(self, change: causes.GraphChange, reshaped: list[Shift]) -> bool:
        if isinstance(change, causes.OverheadAdded):
            costliest = (self.operators or self.nodes)[0]
            return costliest.op.startswith(_OVERHEAD)
        if isinstance(change, causes.WeightsNotConstant):
            return self._is_otherwise_the_same() or self._unpacked_ms() >= self.total_ms / 2
        if isinstance(change, causes.LayoutLost):
            return sum(shift.delta_ms for shift in self.operators if "Conv" in shift.op) >= self.total_ms / 4

        # A fusion lost elsewhere is not the cause of what a wider layer costs.
        wider_ms = sum(shift.delta_ms for shift in reshaped if shift.is_resized)
        if isinstance(change, causes.FusionsLost) and wider_ms >= 0.75 * self.total_ms:
            return False
        if not self._gained:
            return True
        return sum(shift.delta_ms for shift in self.operators if shift.op in self._gained) >= self.total_ms / 4

    def _is_otherwise_the_same(self) -> bool:
        """Whether the two files have the same operators, and weights of the same shapes."""

        def outline(graph: Graph) -> object:
            ops = Counter(node.op for node in graph.nodes)
            weights = Counter(weight.shape for weight in graph.constants.values())
            return ops, weights

        assert self._graphs is not None
        old, new = self._graphs
        return outline(old) == outline(new)

    def _unpacked_ms(self) -> float:
        """The time gained by nodes that do the same work, and get a weight that the old side had packed."""
        matched = (shift for shift in self._by_node if shift.old and shift.new and not shift.reshaping)
        return sum(shift.delta_ms for shift in matched if len(shift.node.inputs) > len(shift.old[0].inputs))

    def _grown(self, reshaped: list[Shift]) -> causes.NodeReshaped:
        most_ms = max(shift.delta_ms for shift in reshaped)
        costly = [shift for shift in reshaped if shift.delta_ms >= most_ms / 3]
        # A wider layer also slows the one that reads it; the one whose output grew is the cause.
        top = max(costly, key=lambda shift: (shift.old[0].outputs != shift.node.outputs, shift.delta_ms))
        assert top.reshaping is not None
        op, name = self.named(top)
        return causes.NodeReshaped(op, name, *top.reshaping, len(reshaped) - 1)

    def _replacement(self, costliest: Shift) -> causes.NodesReplaced | None:
        """If the graph has lost nodes that did real work, and the time is in new ones or in the body of a new one."""
        holder = costliest.node.inside
        new_op = holder if holder is not None and holder in self._gained else costliest.op
        if not self._lost or new_op not in self._gained:
            return None

        def lost_ms(op: str) -> float:
            return _typical_ms(_nodes_of(self._old, op)) * self._lost[op] / self._old_counts[op]

        old_op = max(self._lost, key=lost_ms)
        if lost_ms(old_op) < _WORTH_NAMING * _typical_ms(self._old.nodes):
            return None
        trips = max((node.runs for node in self._new.nodes if node.inside == new_op), default=0)
        return causes.NodesReplaced(old_op, self._lost[old_op], new_op, self._gained[new_op], trips)

    def _slower_operator(self, slower: list[Shift], suspects: Sequence[Change]) -> causes.ModelCause:
        top = slower[0]
        if len(top.new) <= len(top.old):
            # More trips also cost the Loop itself, but it is its body that shows them.
            in_its_body = [shift for shift in slower if shift.node.inside == top.op and shift.more_runs >= 1]
            if in_its_body:
                top = in_its_body[0]
        if len(top.new) > len(top.old):
            return causes.NodesAdded(top.op, len(top.old), len(top.new))

        old_runs = sum(node.runs for node in top.old)
        new_runs = sum(node.runs for node in top.new)
        if new_runs > old_runs * 1.01:
            return causes.MoreRuns(top.op, top.node.inside, old_runs, new_runs)

        # One node among several of its type is named if it took half of the time gained.
        if self.nodes and len(top.new) > 1:
            slowest = self.nodes[0]
            if slowest.op == top.op and slowest.delta_ms >= self.total_ms / 2:
                return causes.OperatorSlower(*self.named(slowest), slowest.ratio, suspects)
        return causes.OperatorSlower(top.op, None, top.ratio, suspects)


class _RunningFor:
    """Finds the profiled nodes of one side that stand for some nodes of its file."""

    def __init__(self, profile: Profile, origins: Origins) -> None:
        self._traced: dict[int, list[ProfiledNode]] = defaultdict(list)
        self._untraced: list[ProfiledNode] = []
        for node in profile.nodes:
            own = origins.of(node)
            if own:
                self._traced[id(own)].append(node)
            else:
                self._untraced.append(node)

    def these(self, nodes: Sequence[Node]) -> list[ProfiledNode]:
        """They are of one type. If one of them is lost in a fusion, each untraced node of its kind may stand for it."""
        found = [profiled for node in nodes for profiled in self._traced.get(id(node), ())]
        if all(id(node) in self._traced for node in nodes):
            return found
        return found + [profiled for profiled in self._untraced if are_akin(profiled.op, nodes[0].op)]


def elements_at(nodes: Sequence[ProfiledNode], end: Literal["inputs", "outputs"]) -> int:
    """In the first tensor at that end of each node. Further inputs are often weights."""
    return sum(math.prod(shape) for node in nodes for _, shape in getattr(node, end)[:1])


def _nodes_of(profile: Profile, op: str) -> list[ProfiledNode]:
    return [node for node in profile.nodes if node.op == op]


def _beyond_noise(shifts: list[Shift], least_ms: float) -> list[Shift]:
    real = [shift for shift in shifts if shift.is_beyond_noise(least_ms)]
    return sorted(real, key=lambda shift: -shift.delta_ms)


def _precision(node: ProfiledNode) -> str | None:
    """What a matrix product or a convolution computes in. None for other nodes."""
    if not any(name in node.op for name in _PRODUCTS):
        return None
    if "NBits" in node.op or "Bnb4" in node.op:
        return "4-bit"
    if node.op.startswith(("QLinear", "QGemm", "QAtt", "DynamicQuantize")) or "Integer" in node.op:
        return "int8"
    tensors = (*node.inputs, *node.outputs)
    element_type = tensors[0][0] if tensors else "float"
    return _PRECISION_NAMES.get(element_type, element_type)


def _commonest(counts: Counter[str]) -> str:
    return counts.most_common(1)[0][0]
