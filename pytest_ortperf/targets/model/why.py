"""Why a model got slower: a profiled pass over both sides, after the verdict is in."""

import functools
import hashlib
import itertools
import math
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import (
    CPU_PROVIDER,
    ModelExplanation,
    NodeTimes,
    OperatorTimes,
    Question,
    Tensor,
    moved_to_cpu,
)
from pytest_ortperf.domain.changes import Change, ModelChanged, RuntimeChanged, WorkloadChanged
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import Quantity
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.statistics import have_one_sign, middle_mean
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.system import files
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.targets.model.subject import (
    ModelSubject,
    Profile,
    ProfiledNode,
    on_the_costliest_feed,
    placement_of,
    take_profiles,
)

# From two profiles to where the time went, and its cause.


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
# A shift of less than this share of a call isn't listed.
_LEAST_SHARE = 0.01
# Nodes that are gone count as replaced if they took this share of a call.
_WORTH_NAMING = 0.1
# A profile adds a microsecond or two to every node, which dilutes a slowdown. With less than this share of it left,
# in logarithms, the profile shows something else.
_LEAST_SEEN = 0.25
# Longer lists are matched piece by piece, so that time and memory grow only with their length. A piece takes 8 MB.
_LONGEST_PIECE = 8000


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
        return middle_mean(self._differences_us) / 1e3 if self._differences_us else _typical_ms(self.new) - self.old_ms

    @property
    def node(self) -> ProfiledNode:
        return (self.new or self.old)[0]

    @property
    def more_runs(self) -> float:
        return sum(node.runs for node in self.new) - sum(node.runs for node in self.old)

    @functools.cached_property
    def reshaping(self) -> tuple[Literal["input", "output"], Tensor, Tensor] | None:
        """The first tensor that differs between a node and its partner, outputs first."""
        if not (self.old and self.new):
            return None
        was, now = self.old[0], self.node
        # A profile leaves out the weights that onnxruntime has packed. If their number differs, so do the positions.
        inputs = zip(was.inputs, now.inputs if len(was.inputs) == len(now.inputs) else now.inputs[:1], strict=False)
        for old, new in zip(was.outputs, now.outputs, strict=False):
            if old != new:
                return "output", old, new
        return next((("input", old, new) for old, new in inputs if old != new), None)

    @property
    def is_resized(self) -> bool:
        return self.reshaping is not None and self.reshaping[1][1] != self.reshaping[2][1]

    def is_beyond_noise(self, least_ms: float) -> bool:
        if abs(self.delta_ms) < least_ms:
            return False
        if abs(self.more_runs) >= 1 and self.more_runs * self.delta_ms > 0:
            return True
        if len(self._differences_us) < 3 or not 0.5 * self.old_ms < self.new_ms < 2 * self.old_ms:
            return True
        return have_one_sign(self._differences_us, 0.95)


def _turns_us(nodes: Sequence[ProfiledNode]) -> list[float]:
    return [sum(turn) for turn in zip(*(node.turns_us for node in nodes), strict=False)]


def _typical_ms(nodes: Sequence[ProfiledNode]) -> float:
    return statistics.median(_turns_us(nodes) or [0]) / 1e3


def _precision(node: ProfiledNode) -> str | None:
    if not any(name in node.op for name in _PRODUCTS):
        return None
    if "NBits" in node.op or "Bnb4" in node.op:
        return "4-bit"
    if node.op.startswith(("QLinear", "QGemm", "QAtt", "DynamicQuantize")) or "Integer" in node.op:
        return "int8"
    kind = next((kind for kind, _ in (*node.inputs, *node.outputs)), "float")
    return {"float": "float32", "double": "float64", "MLFloat16": "float16", "BFloat16": "bfloat16"}.get(kind, kind)


class Differences:
    def __init__(self, old: Profile, new: Profile, graphs: tuple[Graph, Graph] | None = None) -> None:
        """`graphs` are those of the old and the new file."""
        old, new = on_the_costliest_feed(old, new)
        self._old, self._new, self._graphs = old, new, graphs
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
        self._by_node = [
            Shift(node.op, [was] if was else [], [now] if now else [])
            for was, now in aligned(old.nodes, new.nodes)
            if (node := now or was)
        ]
        self.operators, self.nodes = (
            sorted(
                (shift for shift in shifts if shift.is_beyond_noise(least_ms)),
                key=lambda shift: -shift.delta_ms,
            )
            for shifts in (by_op, self._by_node)
        )

    def graph_changes(self) -> list[causes.GraphChange]:
        """The likeliest to cost time comes first."""
        gained = self._counts[1] - self._counts[0]
        overhead = Counter({op: count for op, count in gained.items() if op.startswith(_OVERHEAD)})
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
        more = self._graphs[1].overridable - self._graphs[0].overridable if self._graphs else 0
        return causes.WeightsNotConstant(more) if more > 0 else None

    def _precision_change(self) -> causes.PrecisionChanged | None:
        before, after = (Counter(filter(None, map(_precision, side.nodes))) for side in (self._old, self._new))
        lost, gained = before - after, after - before
        if not (lost and gained):
            return None
        was, now = lost.most_common(1)[0][0], gained.most_common(1)[0][0]
        ops = Counter(node.op for node in self._new.nodes if _precision(node) == now)
        return causes.PrecisionChanged(was, now, ops.most_common(1)[0][0], gained[now])

    def _lost_layout(self) -> causes.LayoutLost | None:
        """onnxruntime names a node that it has put into the blocked layout so, and leaves its type as it was."""
        old, new = (
            Counter(node.name.endswith("_nchwc") for node in side.nodes if "Conv" in node.op)
            for side in (self._old, self._new)
        )
        lost = min(old[True] - new[True], new[False] - old[False])
        return causes.LayoutLost(lost) if lost > 0 else None

    def _lost_fusions(self) -> causes.FusionsLost | None:
        lost = Counter({op: count for op, count in (self._counts[0] - self._counts[1]).items() if op in _FUSED})
        gained = self._counts[1] - self._counts[0]
        return causes.FusionsLost(lost, gained) if lost and gained else None

    def cause(self, suspects: Sequence[Change] = (), ratio: float = 1.0) -> causes.ModelCause:
        """`suspects` is what else changed, for when the graph didn't. `ratio` is the slowdown to account for."""
        if self.total_ms <= 0 or not any(shift.delta_ms > 0 for shift in (*self.operators, *self.nodes)):
            return causes.NoOperatorSlower(within_noise=not (self.operators or self.nodes), suspects=suspects)
        seen = 1 + self.total_ms / max(_typical_ms(self._old.nodes), 1e-3)
        if math.log(seen) < math.log(ratio) * _LEAST_SEEN:
            return causes.ProfileDisagrees(seen)
        reshaped = [shift for shift in self._by_node if shift.reshaping]
        changes = self.graph_changes()
        for change in changes[: 1 + isinstance(next(iter(changes), None), causes.WeightsNotConstant)]:
            if self._accounts_for_it(change, reshaped):
                return change
        # Where one operator has replaced another, it has gained more than the call has.
        gained_ms = max(self.total_ms, sum(max(0.0, shift.delta_ms) for shift in self.operators))
        if reshaped and sum(shift.delta_ms for shift in reshaped) >= gained_ms / 2:
            return self._grown(reshaped)
        return self._slower_operator(suspects)

    def _accounts_for_it(self, change: causes.GraphChange, reshaped: list[Shift]) -> bool:
        if isinstance(change, causes.OverheadAdded):
            return (self.operators or self.nodes)[0].op.startswith(_OVERHEAD)
        if isinstance(change, causes.WeightsNotConstant):
            return self._is_otherwise_the_same() or self._unpacked_ms() >= self.total_ms / 2
        if isinstance(change, causes.LayoutLost):
            return sum(shift.delta_ms for shift in self.operators if "Conv" in shift.op) >= self.total_ms / 4
        # A fusion lost elsewhere is not the cause of what a wider layer costs.
        wider_ms = sum(shift.delta_ms for shift in reshaped if shift.is_resized)
        if isinstance(change, causes.FusionsLost) and wider_ms >= 0.75 * self.total_ms:
            return False
        gained = self._counts[1] - self._counts[0]
        return not gained or sum(shift.delta_ms for shift in self.operators if shift.op in gained) >= self.total_ms / 4

    def _is_otherwise_the_same(self) -> bool:
        """Whether the two files have the same operators, and weights of the same shapes."""
        old, new = (
            (Counter(node.op for node in graph.nodes), Counter(one.shape for one in graph.constants.values()))
            for graph in self._graphs or ()
        )
        return old == new

    def _unpacked_ms(self) -> float:
        """The time gained by nodes that do the same work, and now get a weight that they used to have packed."""
        matched = (shift for shift in self._by_node if shift.old and shift.new and not shift.reshaping)
        return sum(shift.delta_ms for shift in matched if len(shift.node.inputs) > len(shift.old[0].inputs))

    @staticmethod
    def _grown(reshaped: list[Shift]) -> causes.NodeReshaped:
        most = max(shift.delta_ms for shift in reshaped)
        # A wider layer also slows the one that reads it; the one whose output grew is the cause.
        top = max(
            (shift for shift in reshaped if shift.delta_ms >= most / 3),
            key=lambda shift: (shift.old[0].outputs != shift.node.outputs, shift.delta_ms),
        )
        assert top.reshaping is not None
        return causes.NodeReshaped(top.op, top.node.name, *top.reshaping, len(reshaped) - 1)

    def _replacement(self, costliest: Shift) -> causes.NodesReplaced | None:
        """If the graph has lost nodes that did real work, and the time is in new ones or in the body of a new one."""
        lost, gained = self._counts[0] - self._counts[1], self._counts[1] - self._counts[0]
        op = costliest.node.inside if costliest.node.inside in gained else costliest.op
        old_ms = {
            one: _typical_ms([node for node in self._old.nodes if node.op == one]) * count / self._counts[0][one]
            for one, count in lost.items()
        }
        replaced = max(old_ms, key=old_ms.__getitem__, default=None)
        if replaced is None or op not in gained or old_ms[replaced] < _WORTH_NAMING * _typical_ms(self._old.nodes):
            return None
        trips = max((node.runs for node in self._new.nodes if node.inside == op), default=0)
        return causes.NodesReplaced(replaced, lost[replaced], op or "", gained[op or ""], trips)

    def _slower_operator(self, suspects: Sequence[Change]) -> causes.ModelCause:
        slower = [shift for shift in (*self.operators, *self.nodes) if shift.delta_ms > 0]
        if replacement := self._replacement(slower[0]):
            return replacement
        # More trips also cost the Loop itself, but it is its body that shows them.
        in_its_body = (shift for shift in slower if shift.node.inside == slower[0].op and shift.more_runs >= 1)
        top = slower[0] if len(slower[0].new) > len(slower[0].old) else next(in_its_body, slower[0])
        if len(top.new) > len(top.old):
            return causes.NodesAdded(top.op, len(top.old), len(top.new))
        old_runs, new_runs = (sum(node.runs for node in nodes) for nodes in (top.old, top.new))
        if new_runs > old_runs * 1.01:
            return causes.MoreRuns(top.op, top.node.inside, old_runs, new_runs)
        name = None
        slowest_node = self.nodes[0] if self.nodes and len(top.new) > 1 else None
        if slowest_node and slowest_node.op == top.op and slowest_node.delta_ms >= self.total_ms / 2:
            top, name = slowest_node, slowest_node.node.name
        # A profile's clock counts whole microseconds.
        return causes.OperatorSlower(top.op, name, top.new_ms / max(top.old_ms, 1e-3), suspects)


def aligned(
    old: list[ProfiledNode], new: list[ProfiledNode]
) -> Iterator[tuple[ProfiledNode | None, ProfiledNode | None]]:
    """Every node once, with its partner if it has one."""
    before, after = ([(node.op, node.inside, node.outputs) for node in nodes] for nodes in (old, new))
    if [node.op for node in old] == [node.op for node in new]:
        yield from zip(old, new, strict=True)
        return
    shortest = min(len(old), len(new))
    # Equal layers would let a search for the longest match slide; the common ends anchor it.
    head = next((i for i in range(shortest) if before[i] != after[i]), shortest)
    tail = next((i for i in range(shortest - head) if before[-1 - i] != after[-1 - i]), shortest - head)
    middle = _matches_in_pieces(before[head : len(old) - tail], after[head : len(new) - tail])
    matches = [(i, i) for i in range(head)] + [(head + i, head + j) for i, j in middle]
    matches += [(len(old) - i, len(new) - i) for i in range(tail, 0, -1)]
    for (last_old, last_new), (i, j) in itertools.pairwise([(-1, -1), *matches, (len(old), len(new))]):
        yield from _by_operator(old[last_old + 1 : i], new[last_new + 1 : j])
        if i < len(old):
            yield old[i], new[j]


def _by_operator(
    old: list[ProfiledNode], new: list[ProfiledNode]
) -> Iterator[tuple[ProfiledNode | None, ProfiledNode | None]]:
    waiting: dict[str, list[ProfiledNode]] = defaultdict(list)
    for node in reversed(old):
        waiting[node.op].append(node)
    for node in new:
        yield waiting[node.op].pop() if waiting[node.op] else None, node
    yield from ((node, None) for left in waiting.values() for node in left)


def _matches_in_pieces(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    pieces = math.ceil(max(len(a), len(b)) / _LONGEST_PIECE)
    for piece in range(pieces):
        a_from, a_to, b_from, b_to = (len(items) * cut // pieces for items in (a, b) for cut in (piece, piece + 1))
        yield from ((a_from + i, b_from + j) for i, j in common_subsequence(a[a_from:a_to], b[b_from:b_to]))


def common_subsequence(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The indices of a longest one, by the bit-vector method of Crochemore and others (2001).

    Row j of the usual table is one integer. Its bit i is 0 where `a[i]` lengthens the match with `b[:j]`.
    """
    places: dict[Hashable, int] = defaultdict(int)
    for index, item in enumerate(a):
        places[item] |= 1 << index
    ones = (1 << len(a)) - 1
    rows = [ones]
    for item in b:
        matching = rows[-1] & places[item]
        rows.append(((rows[-1] + matching) | (rows[-1] - matching)) & ones)
    found, i, j = [], len(a), len(b)
    while i and j:
        if rows[j] >> (i - 1) & 1:
            i -= 1
            continue
        j -= 1
        if rows[j] >> (i - 1) & 1:
            i -= 1
            found.append((i, j))
    return found[::-1]


# Why a model got slower: a profiled pass over both sides, after the verdict is in.


_PAIRS_FOR_SHARES = 4
_MOST_ROWS = 10


def explain(
    machine: Machine,
    old: ModelSubject | None,
    new: ModelSubject,
    question: Question,
    graphs: tuple[Graph, Graph] | None,
) -> ModelExplanation:
    """`graphs` are those of the old and the new file."""
    machine.progress("profiling")
    folder, changes, ratio = _profile_folder(question.key), question.changes, question.ratio
    old, new = old and replace(old, time_left_s=question.time_left_s), replace(new, time_left_s=question.time_left_s)
    subjects = {"old": old, "new": new} if old else {"new": new}
    paths = {name: folder / f"{name}.json" for name in subjects}
    if new.gpu:  # the two may not fit on it together
        profiles = [take_profiles(machine, [subjects[name]], [paths[name]])[0] for name in subjects]
    else:
        profiles = take_profiles(machine, list(subjects.values()), list(paths.values()))
    differences = Differences(profiles[0] if old else Profile(folder, [], 0), profiles[-1], graphs)
    kinds = {type(change) for change in changes}
    shares = _shares(machine, old, new, ratio) if old and kinds >= {ModelChanged, RuntimeChanged} else None
    cleared = (ModelChanged, RuntimeChanged) if shares and shares["runtime"] < shares["model"] else (ModelChanged,)
    suspects = [change for change in changes if not isinstance(change, cleared)]
    # On other inputs every node differs, and none of them is the cause.
    workload = next((change for change in changes if isinstance(change, WorkloadChanged)), None)
    if new.provider.queues_work:  # its nodes' times would blame the wrong operator
        graph = differences.graph_changes() if old else []
        return ModelExplanation(cause=workload, shares=shares, operators=[], nodes=[], graph=graph, profiles=paths)
    return ModelExplanation(
        cause=(workload or differences.cause(suspects, ratio)) if old else None,
        shares=shares,
        operators=[
            OperatorTimes(shift.op, rounded(shift.old_ms), rounded(shift.new_ms), len(shift.old), len(shift.new))
            for shift in _largest(differences.operators)
        ],
        nodes=[
            NodeTimes(shift.op, rounded(shift.old_ms), rounded(shift.new_ms), shift.node.name, shift.node.inside)
            for shift in _largest(differences.nodes)
        ],
        graph=differences.graph_changes() if old else [],
        profiles=paths,
    )


def _profile_folder(key: str) -> Path:
    name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:12]
    home = files.cache_folder() / "profiles"
    try:
        files.remove_abandoned(home, "*")
        (home / name).mkdir(parents=True, exist_ok=True)
        (home / name / "new.json").touch()
        return home / name
    except OSError:
        # The profiles must outlast this run, since its report names them. A later run removes them.
        return Path(tempfile.mkdtemp(prefix=files.SCRATCH_PREFIX))


def _largest(shifts: list[Shift]) -> list[Shift]:
    return sorted(shifts, key=lambda shift: -abs(shift.delta_ms))[:_MOST_ROWS]


def _shares(machine: Machine, old: ModelSubject, new: ModelSubject, ratio: float) -> dict[str, float] | None:
    """Runs the old model on the new runtime. The two ratios multiply to the case's."""
    try:
        replay = Pairs(machine, old, replace(old, runtime=new.runtime), Needs()).replay_times(_PAIRS_FOR_SHARES)
    except OrtperfError:  # the new runtime may be unable to load the old model
        return None
    runtime = math.exp(statistics.median(score.value for score in replay.scores[Quantity(Metric.MEDIAN)]))
    return {"runtime": rounded(runtime), "model": rounded(ratio / runtime)}
