"""Why a case got slower, in words and for the JSON report.

An explanation is of a model or of a user's code. Its cause goes into the first line of the case's message, and the
rest of it into the labelled rows below. An explanation of code may hold one of a model.
"""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import (
    Cause,
    CodeCause,
    CodeExplanation,
    Explanation,
    ModelExplanation,
    NodeTimes,
    OperatorTimes,
    TracedRuns,
    element_count,
)
from pytest_ortperf.domain.changes import (
    Change,
    OptionChanged,
    PackageChanged,
    RuntimeChanged,
    WorkloadChanged,
    describe_change,
    describe_workloads,
)
from pytest_ortperf.domain.checks import MovedNodes
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.proof import Proof
from pytest_ortperf.domain.results import ExplanationResult
from pytest_ortperf.domain.text import counted, listed, one_line
from pytest_ortperf.domain.units import format_change, format_ms
from pytest_ortperf.report.proof import describe_proof
from pytest_ortperf.worker.watch.stacks import GARBAGE_COLLECTION

_IN_THE_FIRST_LINE = 2
"""How many of the findings about code. The rest get rows of their own."""
_OPERATORS_LISTED = 4
_NODES_LISTED = 3
_EDITS_LISTED = 3
_SHAPES_LISTED = 3
_PARTS_LISTED = 5


def describe_cause(cause: Cause) -> str:
    return _describe_code_cause(cause) if isinstance(cause, CodeCause) else _describe_model_cause(cause)


def describe_why(proof: Proof | None, cause: Cause | None) -> str | None:
    """The lines that were proved to cost the time, and then how they do so, as far as `cause` says."""
    if proof is None:
        return describe_cause(cause) if cause else None
    says_how = cause is not None and (not isinstance(cause, CodeCause) or _adds_up(cause))
    if cause and says_how:
        return f"{describe_proof(proof)}. There, {describe_cause(cause)}"
    return describe_proof(proof)


def _adds_up(cause: CodeCause) -> bool:
    return isinstance(cause, causes.Findings) and cause.adds_up


def explanation_rows(explanation: Explanation) -> list[tuple[str, str]]:
    """The labelled lines that follow the cause."""
    if not isinstance(explanation, CodeExplanation):
        return _model_rows(explanation)
    of_the_model = _model_rows(explanation.model) if explanation.model else []
    return [*_code_rows(explanation), *of_the_model]


def explanation_result(explanation: Explanation) -> ExplanationResult:
    if not isinstance(explanation, CodeExplanation):
        return _model_result(explanation)

    if explanation.model:
        of_the_model = _model_result(explanation.model)
    else:
        of_the_model = ExplanationResult(operators=[], nodes=[], graph=[], profiles={})
    return replace(
        of_the_model,
        cause=describe_cause(explanation.cause) if explanation.cause else None,
        parts=explanation.parts,
        sessions=explanation.sessions,
        functions=explanation.functions,
        proof=explanation.proof,
    )


# The cause of a model's slowdown, in words.


def _describe_model_cause(cause: causes.ModelCause) -> str:
    match cause:
        case WorkloadChanged(old, new):
            return f"the inputs changed ({describe_workloads(old, new)})"
        case MovedNodes():
            return causes.describe_moved_nodes(cause)
        case causes.WeightsNotConstant(count):
            verb = "is no longer a constant" if count == 1 else "are no longer constants"
            return f"{counted(count, 'weight')} {verb}: listed as graph inputs too, they can't be folded or packed"
        case causes.ProfileDisagrees(ratio):
            return f"no cause was found: the profiled operators show only {format_change(ratio)}"
        case causes.PrecisionChanged(old, new, op, count):
            return f"precision went from {old} to {new} in {counted(count, op + ' node')}"
        case causes.FusionsLost(lost, gained):
            verb = "node is" if lost.total() == 1 else "nodes are"
            return f"{_with_counts(lost)} {verb} no longer fused; the graph gained {_with_counts(gained)}"
        case causes.LayoutLost(count):
            return (
                f"{counted(count, 'convolution')} lost the NCHWc layout, which onnxruntime applies only above the "
                "optimisation level extended, and not to an .ort file that was saved without it"
            )
        case causes.NodesReplaced(old_op, old_count, new_op, new_count, trips):
            body = f", whose body runs {trips:,.0f} times a call" if trips > 1 else ""
            return f"{counted(old_count, old_op + ' node')} replaced by {counted(new_count, new_op + ' node')}{body}"
        case causes.OverheadAdded(counts):
            return f"added {_with_counts(counts)}"
        case causes.NodesEdited():
            return _edited(cause)
        case causes.NodeReshaped():
            return _reshaped(cause)
        case causes.NodesAdded(op, old_count, new_count):
            added = counted(new_count - old_count, f"{'more' if old_count else 'new'} {op} node")
            return f"{added} ({old_count} -> {new_count})"
        case causes.MoreRuns(op, inside, old_runs, new_runs):
            return f"{op} runs {new_runs:.4g} times a call inside {inside or 'the graph'}, up from {old_runs:.4g}"
        case causes.OperatorSlower(op, name, ratio, suspects):
            subject = op if name is None else f"the {op} node {name!r}"
            ending = f" with {describe_suspects(suspects)}" if suspects else ""
            amount = f" ({format_change(ratio)} in its profile)" if ratio else ""
            return f"{subject} got slower{amount}{ending}"
        case causes.TooSmallToProfile(suspects):
            finding = "the difference is too small for a profile, which counts whole microseconds"
            return finding + (f"; what changed is {describe_suspects(suspects)}" if suspects else "")
        case causes.NoOperatorSlower(within_noise, suspects):
            finding = "no operator stands out from the noise" if within_noise else "no operator got slower overall"
            return finding + (f"; what changed is {describe_suspects(suspects)}" if suspects else "")


def _with_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {op}" for op, count in counts.most_common(_OPERATORS_LISTED))


def _edited(node: causes.NodesEdited) -> str:
    edits = ", ".join(
        f"{one_line(edit.what)} went from {edit.old or 'unset'} to {edit.new or 'unset'}"
        for edit in node.edits[:_EDITS_LISTED]
    )
    others = f" and {node.others:,} more like it were" if node.others else " was"
    return f"the {one_line(node.op)} node {node.name!r}{others} edited: {edits}"


def _reshaped(node: causes.NodeReshaped) -> str:
    old_type, old_shape = node.old
    new_type, new_shape = node.new
    if old_shape == new_shape:
        change = f"changed type: its {node.end} went from {old_type} to {new_type}"
    else:
        verb = "grew" if math.prod(new_shape) > math.prod(old_shape) else "changed shape"
        was, now = ("x".join(map(str, shape)) or "scalar" for shape in (old_shape, new_shape))
        change = f"{verb}: its {node.end} went from {was} to {now}"
    others = f"; {counted(node.others, 'other node')} changed with it" if node.others else ""
    return f"the {node.op} node {node.name!r} {change}{others}"


def describe_suspects(changes: Sequence[Change]) -> str:
    return " and ".join(map(_suspect, changes))


def _suspect(change: Change) -> str:
    match change:
        case RuntimeChanged(old, new):
            return f"{new} (was {old})"
        case OptionChanged(name, old, new):
            return f"{name}={new or 'unset'} (was {old or 'unset'})"
        case _:
            return describe_change(change)


def _model_result(explanation: ModelExplanation) -> ExplanationResult:
    return ExplanationResult(
        cause=_describe_model_cause(explanation.cause) if explanation.cause else None,
        shares=dict(explanation.shares) if explanation.shares else None,
        operators=explanation.operators,
        nodes=explanation.nodes,
        graph=[_describe_model_cause(change) for change in (*explanation.graph, *explanation.edited)],
        profiles={side: str(path) for side, path in explanation.profiles.items()},
        option=explanation.options.found if explanation.options else None,
    )


def _model_rows(explanation: ModelExplanation) -> list[tuple[str, str]]:
    """A row with nothing to say is empty, and is left out of the message."""
    shares = [f"the {name} {format_change(ratio)}" for name, ratio in (explanation.shares or {}).items()]
    operators = ", ".join(f"{row.op} {_delta(row)}" for row in explanation.operators[:_OPERATORS_LISTED])
    graph = [_describe_model_cause(change) for change in explanation.graph if change != explanation.cause]
    edited = [_edited(node) for node in explanation.edited[:_EDITS_LISTED] if node != explanation.cause]
    traces = " ".join(map(str, explanation.profiles.values()))
    return [
        ("shares", ", ".join(shares)),
        ("where", f"{operators} (profiled, so they don't add up to the latency)" if operators else ""),
        ("nodes", ", ".join(map(_node, explanation.nodes[:_NODES_LISTED]))),
        ("graph", "; ".join(graph)),
        ("edits", "; ".join(edited)),
        ("options", _options(explanation.options) if explanation.options else ""),
        ("traces", traces if operators else ""),
    ]


def _options(tried: causes.OptionsTried) -> str:
    found = tried.found
    if found:
        change = format_change(found.ratio, found.low, found.high)
        text = f"{found.name}={found.value} brings the model's speed back: with it, {change} against the old version"
    elif tried.in_vain:
        text = f"none of these brings the model's speed back: {', '.join(tried.in_vain)}"
        if len(tried.in_vain) < tried.count:
            text += f"; {tried.count - len(tried.in_vain)} more couldn't be tried"
    else:
        text = "none could be tried"
    return f"{text} (trying took {tried.seconds:.1f} s)"


def _node(row: NodeTimes) -> str:
    inside = f" in {row.inside}" if row.inside else ""
    return f"{row.op} {row.name!r}{inside} {_delta(row)}"


def _delta(row: OperatorTimes | NodeTimes) -> str:
    delta = row.new_ms - row.old_ms
    return f"{'+' if delta > 0 else ''}{format_ms(delta)}"


# The cause of a slowdown in a user's code, in words.


def _describe_code_cause(cause: causes.CodeCause) -> str:
    if isinstance(cause, causes.NotReproduced):
        return f"no cause was found: while they were traced, calls showed only {format_change(cause.ratio)}"
    if not cause.findings:
        return "no cause was found: it is spread over many parts of the code"

    findings = cause.findings[:_IN_THE_FIRST_LINE]
    # An upgrade that they all came with is named once.
    packages = findings[0].packages
    shared = packages if all(finding.packages == packages for finding in findings) else ()
    text = _with(shared) + ", and ".join(_finding(finding, names_packages=not shared) for finding in findings)
    return text if cause.adds_up else f"the evidence doesn't add up to a cause: {text}"


def _with(packages: Sequence[PackageChanged]) -> str:
    return f"with {listed(list(map(describe_change, packages)))}, " if packages else ""


def _finding(finding: causes.Finding, names_packages: bool = True) -> str:
    opening = _with(finding.packages) if names_packages else ""
    share = f" ({finding.share:.0%} of the slowdown)" if finding.share else ""
    return opening + _reason(finding.reason) + share


def _reason(reason: causes.Reason) -> str:
    match reason:
        case causes.BuiltInTheCall(model, 0, count) if count <= 1:
            return f"a session of {model} is now built inside the timed call"
        case causes.BuiltInTheCall(model, old_count, new_count):
            return (
                f"sessions of {model} are built inside the timed call more often ({old_count:.3g} -> {new_count:.3g})"
            )
        case causes.BuildSlower(model):
            return f"building the session of {model} inside the timed call takes longer"
        case causes.RunsMoreOften(model, old, new):
            return _runs_more_often(model, old, new)
        case causes.OtherModelsRun(models, replaced):
            return f"a call now runs {listed(models)}" + (f" in place of {listed(replaced)}" if replaced else "")
        case causes.FedOtherwise(model, old, new):
            was_fed, is_fed = _shapes_of(old, new)
            return f"{model} is fed {is_fed}, and used to get {was_fed}"
        case causes.SettingsChanged(model, differences):
            changed = ", ".join(f"{name} {old or 'default'} -> {new or 'default'}" for name, old, new in differences)
            return f"the session of {model} changed: {changed}"
        case causes.FileChanged(model, old_model, cause):
            changed = f"the file {model} changed" if model == old_model else f"{model} replaced {old_model}"
            return changed + (f": {_describe_model_cause(cause)}" if cause else "")
        case causes.ModelsReplaced(models):
            return f"{len(models)} models were replaced: {listed(list(map(_replaced, models)))}"
        case causes.RuntimeSlower(model, change, cause):
            if cause:
                return f"in {model}, {_describe_model_cause(cause)}"
            return f"{model} runs slower with {describe_suspects([change])}"
        case causes.SeveralDifferences(several):
            return "one or more of these: " + "; ".join(map(_reason, several))
        case causes.FunctionSlower(function, is_new, inner, opaque, is_in_a_child, line):
            text = f"{_titled(function)} takes {'the time' if is_new else 'longer'}"
            text += " in a child process" if is_in_a_child else ""
            text += f" on line {line}" if line else ""
            return text + _mostly(inner) + _unseen(opaque)
        case causes.LoopBlocked(function, inner, old_ms, new_ms):
            before = f" (it was {format_ms(old_ms, new_ms)})" if old_ms else ""
            return (
                f"the event loop is blocked by {_titled(function)} for {format_ms(new_ms)} in each call{before}"
                + _mostly(inner)
            )
        case causes.OnlyUnderLoad(ratio):
            return f"the time is lost only under load, since a call by itself shows {format_change(ratio)}"
        case causes.SlowCalls(share, slow_ms, typical_ms, inner_reason):
            return (
                f"1 call in {1 / share:.0f} takes {format_ms(slow_ms)} where the others take {format_ms(typical_ms)}, "
                f"and in those {_reason(inner_reason)}"
            )
        case causes.RunsSlower(model, ratio, suspects):
            ending = f"with {describe_suspects(suspects)}" if suspects else "for no reason that was seen"
            return f"the runs of {model} take longer ({format_change(ratio)}) {ending}"
        case causes.PythonSlower(opaque):
            return "the time outside the models grew, in no one function" + _unseen(opaque)


def _replaced(model: causes.ReplacedModel) -> str:
    change = model.change
    names = change.model if change.model == change.old_model else f"{change.old_model} by {change.model}"
    return f"{names} ({Metric.MEDIAN.show_both(model.old_ms, model.new_ms)})"


def _runs_more_often(model: str, old: Sequence[TracedRuns], new: Sequence[TracedRuns]) -> str:
    old_count = sum(runs.count for runs in old)
    new_count = sum(runs.count for runs in new)
    noun = "run" if old_count == 1 else "runs"
    text = f"{model} runs more often ({old_count:.4g} {noun} -> {new_count:.4g})"

    was_fed, is_fed = _shapes_of(old, new)
    if len(new) == len(old) == 1 and was_fed != is_fed:
        text += f", fed {is_fed} in place of {was_fed}"
    return text


def _function(function: causes.Function) -> str:
    place = f"{function.file}:{function.line}"
    if function.statement:
        return f"`{function.statement}` at {place}"
    if function.is_a_line:
        return f"the line {place}"
    if function.name == "<module>":
        return f"importing {function.file}"
    if function.file.startswith("asyncio/"):  # its place in Python's own source would tell a reader nothing
        return f"asyncio.{function.name}"
    return f"{function.name} at {place}" if function.file else function.name


def _titled(function: causes.Function) -> str:
    if function.is_a_line or function.name in ("<module>", GARBAGE_COLLECTION):
        return _function(function)
    return f"the function {_function(function)}"


def _mostly(inner: causes.Function | None) -> str:
    return f", mostly in {_function(inner)}" if inner else ""


def _unseen(opaque: Sequence[str]) -> str:
    return f", or {listed(opaque)} does, which the gate can't see inside" if opaque else ""


def _shapes_of(old: Sequence[TracedRuns], new: Sequence[TracedRuns]) -> tuple[str, str]:
    """What each side feeds, as far as it differs: the types only if they do, and an input's name only if needed.

    Of several inputs that differ, it tells of the one that grew most.
    """

    def growth(name: str) -> float:
        return max(map(element_count, _fed_as(name, new))) - max(map(element_count, _fed_as(name, old)))

    names = list(dict.fromkeys(name for runs in (*new, *old) for name in runs.inputs)) or [""]
    differing = [name for name in names if _shares(_fed_as(name, old)) != _shares(_fed_as(name, new))] or names
    name = max(differing, key=growth)

    old_counts = _fed_as(name, old)
    new_counts = _fed_as(name, new)
    has_one_type = len({tensor.partition("[")[0] for tensor in (*old_counts, *new_counts)}) == 1
    naming = f" as {name}" if len(differing) < len(names) else ""
    return _mix(old_counts, has_one_type), _mix(new_counts, has_one_type) + naming


def _fed_as(name: str, traced: Sequence[TracedRuns]) -> dict[str, float]:
    """How many runs fed each type and shape to that input."""
    counts: dict[str, float] = {}
    for runs in traced:
        tensor = runs.inputs.get(name, "nothing")
        counts[tensor] = counts.get(tensor, 0) + runs.count
    return counts


def _shares(counts: dict[str, float]) -> dict[str, float]:
    total = sum(counts.values())
    return {tensor: round(count / total, 2) for tensor, count in counts.items()}


def _mix(counts: dict[str, float], has_one_type: bool) -> str:
    def shown(tensor: str) -> str:
        if not has_one_type:
            return tensor
        shape = tensor.partition("[")[2].rstrip("]")
        return shape or "a scalar"

    if len(counts) == 1:
        return shown(next(iter(counts)))
    if len(counts) <= _SHAPES_LISTED:
        return "a mix of " + " and ".join(f"{shown(tensor)} ({_times(count)})" for tensor, count in counts.items())
    smallest, *_, largest = sorted(counts, key=element_count)
    return f"a mix of {len(counts)} shapes from {shown(smallest)} to {shown(largest)}"


def _times(count: float) -> str:
    return "once" if count == 1 else f"{count:.3g} times"


def _code_rows(explanation: causes.CodeExplanation) -> list[tuple[str, str]]:
    has_old = "old" in explanation.sessions
    parts = sorted(explanation.parts, key=lambda part: part.old_ms - part.new_ms)[:_PARTS_LISTED]
    labels = {"runs": "runs of {}", "builds": "building {}", "python": "Python"}
    split = ", ".join(f"{labels[part.part].format(part.model)} {_times_of(part, has_old)}" for part in parts)
    rest = explanation.cause.findings[_IN_THE_FIRST_LINE:] if isinstance(explanation.cause, causes.Findings) else ()
    return [
        ("profile", explanation.why_no_profile or ""),
        ("no proof", explanation.why_no_proof or ""),
        *(("also", _finding(finding)) for finding in rest),
        *_replaced_rows(explanation),
        ("a call", f"{split} (traced, so they don't add up to the latency)" if split else ""),
    ]


def _replaced_rows(explanation: causes.CodeExplanation) -> list[tuple[str, str]]:
    """Of several replaced models: which they are, unless a finding says so, and what was found in each."""
    if len(explanation.replaced) < 2:
        return []
    findings = explanation.cause.findings if isinstance(explanation.cause, causes.Findings) else ()
    is_named = any(isinstance(finding.reason, causes.ModelsReplaced) for finding in findings)
    rows = [] if is_named else [("models", _reason(causes.ModelsReplaced(explanation.replaced)))]
    for model in explanation.replaced:
        if model.change.cause:
            rows.append(("model", f"in {model.change.model}, {_describe_model_cause(model.change.cause)}"))
    return rows


def _times_of(part: causes.PartTimes, has_old: bool) -> str:
    if has_old and part.old_ms and part.new_ms:
        return Metric.MEDIAN.show_both(part.old_ms, part.new_ms)
    shown = (part.old_ms, part.new_ms) if has_old else (part.new_ms,)
    return " -> ".join(format_ms(ms) if ms else "none" for ms in shown)
