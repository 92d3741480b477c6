"""Why a case got slower: the question, and every answer that a model or code can give.

The targets find the answers, and report/causes.py puts them into words.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct

from pytest_ortperf.domain.changes import Change, PackageChanged, WorkloadChanged
from pytest_ortperf.domain.checks import MovedNodes
from pytest_ortperf.domain.documents import Document
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.proof import Proof
from pytest_ortperf.domain.records import Placement
from pytest_ortperf.domain.text import counted

# Why a model got slower.


Tensor = tuple[str, tuple[int, ...]]
"""An element type and a shape."""
Tensors = tuple[Tensor, ...]


class PrecisionChanged(Struct, frozen=True):
    old: str
    new: str
    op: str
    count: int


class FusionsLost(Struct, frozen=True):
    lost: Counter[str]
    gained: Counter[str]


class LayoutLost(Struct, frozen=True):
    """Convolutions that no longer run in NCHWc, the layout in blocks of channels that suits the processor's vectors."""

    count: int


class OverheadAdded(Struct, frozen=True):
    """Nodes that only convert or move data."""

    counts: Counter[str]


class WeightsNotConstant(Struct, frozen=True):
    """Initializers that are now listed as inputs too, so that onnxruntime can't fold or pack them."""

    count: int


GraphChange = MovedNodes | WeightsNotConstant | PrecisionChanged | FusionsLost | LayoutLost | OverheadAdded


class Edit(NamedTuple):
    """Of one of a node's attributes or constants. The values are in words, and None where it isn't set."""

    what: str
    old: str | None
    new: str | None
    is_an_attribute: bool


class NodesEdited(Struct, frozen=True):
    op: str
    name: str
    edits: Sequence[Edit]
    """The most telling is first."""
    others: int
    """How many more nodes of that type got that first edit."""


class NodeReshaped(Struct, frozen=True):
    op: str
    name: str
    end: Literal["input", "output"]
    old: Tensor
    new: Tensor
    others: int
    """How many more nodes changed with it."""


class NodesAdded(Struct, frozen=True):
    op: str
    old_count: int
    new_count: int


class NodesReplaced(Struct, frozen=True):
    old_op: str
    old_count: int
    new_op: str
    new_count: int
    trips: float
    """How often the new node's body runs in a call. 0 if it has none."""


class MoreRuns(Struct, frozen=True):
    op: str
    inside: str | None
    old_runs: float
    new_runs: float


class OperatorSlower(Struct, frozen=True):
    op: str
    name: str | None
    """Set when one node accounts for most of it."""
    ratio: float | None
    """None if its runs are too short for a profile to give one."""
    suspects: Sequence[Change]
    """What changed besides the graph."""


class NoOperatorSlower(Struct, frozen=True):
    within_noise: bool
    """No operator differs by more than the noise. Otherwise some do, and they don't add up to a slowdown."""
    suspects: Sequence[Change]


class TooSmallToProfile(Struct, frozen=True):
    """The slowdown is no larger than a profile's rounding."""

    suspects: Sequence[Change]


class ProfileDisagrees(Struct, frozen=True):
    """Whatever differs in it accounts for little of the slowdown."""

    ratio: float
    """What the profiled pass itself showed."""


ModelCause = (GraphChange | NodesEdited | NodeReshaped | NodesAdded | NodesReplaced | MoreRuns | OperatorSlower) | (
    NoOperatorSlower | TooSmallToProfile | ProfileDisagrees | WorkloadChanged
)


NO_MODEL_CAUSES = (NoOperatorSlower, TooSmallToProfile, ProfileDisagrees)


class OperatorTimes(Document, frozen=True):
    op: str
    old_ms: float
    new_ms: float
    old_count: int
    new_count: int


class NodeTimes(Document, frozen=True):
    writes_nulls = True
    op: str
    old_ms: float
    new_ms: float
    name: str
    inside: str | None = None


class RestoringOption(Document, frozen=True):
    """A session option that brings the speed back."""

    name: str
    value: str
    ratio: float
    low: float
    high: float
    """These three are of today's side with that option, over the old side."""


class OptionsTried(Struct, frozen=True):
    found: RestoringOption | None
    in_vain: Sequence[str]
    """Each as `name=value`."""
    count: int
    """How many there were to try."""
    seconds: float


class ModelExplanation(Struct, frozen=True, kw_only=True):
    cause: ModelCause | None
    """None when there is no old side to differ from."""
    shares: Mapping[str, float] | None
    """When both the model and the runtime changed, the ratio that each accounts for."""
    operators: list[OperatorTimes]
    nodes: list[NodeTimes]
    graph: Sequence[GraphChange]
    edited: Sequence[NodesEdited] = ()
    """Whether or not they cost time. The costliest is first."""
    profiles: Mapping[str, Path]
    options: OptionsTried | None = None


# The sessions that code built and the runs that it made, as seen in a call that isn't timed.


class Stage(StrEnum):
    """How far a test has come."""

    IMPORT = "import"
    SETUP = "setup"
    FIRST_CALL = "first_call"
    CALL = "call"
    """The second call, which stands for those that are timed."""
    AFTER = "after"


def element_count(described: str) -> int:
    """Of an input that is described like `int64[1x7]`."""
    return math.prod(map(int, re.findall(r"\d+", described.partition("[")[2])))


class TracedRuns(Document, frozen=True):
    """The runs of one call that were fed alike."""

    inputs: dict[str, str]
    """Each input's type and shape, such as `int64[1x7]`."""
    count: int | float
    """A mean, where several calls were traced."""
    total_ms: float


class SessionTrace(Document, frozen=True, kw_only=True):
    """Sessions of one model that were built alike, at one stage."""

    writes_nulls: ClassVar[bool] = True
    model: str
    provider: str
    """The first provider that it got, and that took nodes as far as that is known."""
    requested: list[str]
    threads: int | None
    options: dict[str, str]
    built: Stage
    count: int
    build_ms: float
    runs: list[TracedRuns]


# Why a user's code got slower.


class Function(NamedTuple):
    name: str
    file: str
    """From the project's root, or from the folder of packages. Empty for a native function."""
    line: int
    is_a_line: bool = False
    """If so, it is that one line that is meant. Otherwise the function begins there."""
    statement: str | None = None
    """Its text, if it is an import."""


class BuiltInTheCall(Struct, frozen=True):
    model: str
    old_count: float
    new_count: float


class BuildSlower(Struct, frozen=True):
    model: str


class RunsMoreOften(Struct, frozen=True):
    model: str
    old: Sequence[TracedRuns]
    new: Sequence[TracedRuns]


class OtherModelsRun(Struct, frozen=True):
    """None of them stands for one model of the old side."""

    models: Sequence[str]
    replaced: Sequence[str]


class FedOtherwise(Struct, frozen=True):
    model: str
    old: Sequence[TracedRuns]
    new: Sequence[TracedRuns]


class SettingsChanged(Struct, frozen=True):
    model: str
    differences: Sequence[tuple[str, str | None, str | None]]
    """Each name, with its old and its new value. The provider and the threads are among them."""


class FileChanged(Struct, frozen=True):
    model: str
    old_model: str
    cause: ModelCause | None = None
    """From a profile of both, on a feed that they really got."""


class RuntimeSlower(Struct, frozen=True):
    model: str
    change: Change
    cause: ModelCause | None = None


ModelDifference = FedOtherwise | SettingsChanged | FileChanged | RuntimeSlower


class SeveralDifferences(Struct, frozen=True):
    """They couldn't be tried one at a time, so it isn't known which of them matters."""

    differences: Sequence[ModelDifference]


class ReplacedModel(Struct, frozen=True):
    change: FileChanged
    old_ms: float
    new_ms: float
    """The time of its runs in one call."""


class ModelsReplaced(Struct, frozen=True):
    """Several of a pipeline's. The one that gained most time is first."""

    models: Sequence[ReplacedModel]


class FunctionSlower(Struct, frozen=True):
    function: Function
    is_new: bool
    """It took no time on the old side, which may have had it all the same."""
    inner: Function | None
    """The innermost function that most of its added time is spent in, if that is another."""
    opaque: Sequence[str]
    """Packages with their own onnxruntime, in which the time may really be."""
    is_in_a_child: bool = False
    line: int | None = None
    """The one of its lines that has most of the added time."""


class LoopBlocked(Struct, frozen=True):
    function: Function
    inner: Function | None
    old_ms: float
    new_ms: float
    """For how long it holds the event loop in each call."""


class OnlyUnderLoad(Struct, frozen=True):
    ratio: float
    """Of a call that is made by itself."""


class SlowCalls(Struct, frozen=True):
    share: float
    slow_ms: float
    typical_ms: float
    reason: "Reason"
    """What they spend their time on."""


class RunsSlower(Struct, frozen=True):
    """This says where the time is, and is no cause: nothing that was seen of the model explains it."""

    model: str
    ratio: float
    suspects: Sequence[Change]


class PythonSlower(Struct, frozen=True):
    """Nor is this one: no function stands out."""

    opaque: Sequence[str]


NO_CAUSES = (RunsSlower, PythonSlower)
Reason = (
    (BuiltInTheCall | BuildSlower | RunsMoreOften | OtherModelsRun | ModelDifference | SeveralDifferences)
    | (FunctionSlower | LoopBlocked | OnlyUnderLoad | SlowCalls)
    | (ModelsReplaced | RunsSlower | PythonSlower)
)


class Finding(Struct, frozen=True):
    reason: Reason
    share: float | None
    """Of all the time that a call has gained. None where the reason gives a figure of its own."""
    packages: Sequence[PackageChanged] = ()
    """The upgrades that it came with."""


class Findings(Struct, frozen=True):
    findings: Sequence[Finding]
    """The largest first."""
    adds_up: bool


class NotReproduced(Struct, frozen=True):
    ratio: float
    """What the traced calls showed."""


CodeCause = Findings | NotReproduced


class PartTimes(Document, frozen=True):
    """A part of one call: a model's runs, building sessions, or all else."""

    writes_nulls: ClassVar[bool] = True
    part: str
    """`runs`, `builds` or `python`."""
    model: str | None
    old_ms: float
    new_ms: float


class FunctionTimes(Document, frozen=True):
    """A node of the tree of calls, with the time of all that it calls."""

    depth: int
    name: str
    file: str
    line: int
    old_ms: float
    new_ms: float


OwnStack = tuple[tuple[str, int], ...]
"""The project's own files on a stack, each with the line that it was at. The outermost is first."""


class OwnStacks(NamedTuple):
    """The milliseconds that each stack took in one call."""

    old: Mapping[OwnStack, float]
    new: Mapping[OwnStack, float]


class CodeExplanation(Struct, frozen=True, kw_only=True):
    cause: CodeCause | None
    """None when there is no old side, or calls aren't slower, or nothing that was seen explains more memory."""
    parts: list[PartTimes]
    sessions: dict[str, list[SessionTrace]]
    """Of the `old` and the `new` side."""
    functions: list[FunctionTimes]
    """Each is followed by those that it calls."""
    model: ModelExplanation | None
    """Of the model whose change cost most."""
    stacks: OwnStacks | None = None
    """They tell a proof which changes to undo first."""
    replaced: Sequence[ReplacedModel] = ()
    """Each model that has another file than on the old side, whether or not that costs time."""
    why_no_profile: str | None = None
    """Set if that failed. A proof can do without it."""
    proof: Proof | None = None
    why_no_proof: str | None = None
    """Set if parts of the diff were undone, and that showed no cause."""


# The question, and its answer for either kind of target.


Cause = ModelCause | CodeCause
Explanation = ModelExplanation | CodeExplanation


def proof_in(explanation: Explanation | None) -> Proof | None:
    return explanation.proof if isinstance(explanation, CodeExplanation) else None


class Question(Struct, frozen=True, kw_only=True):
    """Why is today's side `ratio` times worse in this metric?"""

    key: str
    """Names the files that the answer leaves."""
    changes: Sequence[Change]
    ratio: float
    metric: Metric = Metric.MEDIAN
    is_under_load: bool = False
    """It was measured with several callers, or at a rate."""
    label: str | None = None
    """Of the one part or feed that is asked about. None for the usual calls."""
    time_left_s: Callable[[], float]
    """Waiting for another run's cores takes none of it."""


# Which nodes an accelerator has lost to the CPU.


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


def describe_moved_nodes(moved: MovedNodes) -> str:
    if SESSIONS in moved.counts:
        return f"{counted(moved.counts[SESSIONS], 'session')} that used to run on an accelerator landed on the CPU"
    operators = ", ".join(f"{count} {op}" for op, count in Counter(moved.counts).most_common())
    return f"Nodes moved from the accelerator to the CPU: {operators}"
