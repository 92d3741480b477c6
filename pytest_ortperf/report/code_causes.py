"""The cause of a slowdown in a user's code, in words."""

from collections.abc import Sequence

from pytest_ortperf.domain import code_causes as why
from pytest_ortperf.domain.changes import PackageChanged
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.traces import TracedRuns, element_count
from pytest_ortperf.domain.units import format_change, format_ms
from pytest_ortperf.report import model_causes
from pytest_ortperf.report.changes import describe_change, listed

_IN_THE_FIRST_LINE = 2
_SHAPES_LISTED = 3
_PARTS_LISTED = 5


def describe_cause(cause: why.CodeCause) -> str:
    if isinstance(cause, why.NotReproduced):
        return f"no cause was found: while they were traced, calls showed only {format_change(cause.ratio)}"
    if not cause.findings:
        return "no cause was found: the time is spread over many parts of the call"
    first = cause.findings[:_IN_THE_FIRST_LINE]
    # An upgrade that they all came with is named once.
    shared = first[0].packages if all(one.packages == first[0].packages for one in first) else ()
    text = _with(shared) + ", and ".join(_finding(one, names_packages=not shared) for one in first)
    return text if cause.adds_up else f"the evidence doesn't add up to a cause: {text}"


def _with(packages: Sequence[PackageChanged]) -> str:
    return f"with {listed(list(map(describe_change, packages)))}, " if packages else ""


def _finding(finding: why.Finding, names_packages: bool = True) -> str:
    opening = _with(finding.packages) if names_packages else ""
    return f"{opening}{_reason(finding.reason)} ({finding.share:.0%} of the slowdown)"


def _reason(reason: why.Reason) -> str:
    match reason:
        case why.BuiltInTheCall(model, 0, count) if count <= 1:
            return f"a session of {model} is now built inside the timed call"
        case why.BuiltInTheCall(model, old_count, new_count):
            return (
                f"sessions of {model} are built inside the timed call more often ({old_count:.3g} -> {new_count:.3g})"
            )
        case why.BuildSlower(model):
            return f"building the session of {model} inside the timed call takes longer"
        case why.RunsMoreOften(model, old, new):
            was, now = (sum(one.count for one in runs) for runs in (old, new))
            shapes = _shapes_of(old, new)
            fed = (
                f", fed {shapes[1]} in place of {shapes[0]}"
                if len(new) == len(old) == 1 and len(set(shapes)) > 1
                else ""
            )
            return f"{model} runs more often ({was:.4g} run{'s' * (was != 1)} -> {now:.4g}){fed}"
        case why.OtherModelsRun(models, replaced):
            return f"a call now runs {listed(models)}" + (f" in place of {listed(replaced)}" if replaced else "")
        case why.FedOtherwise(model, old, new):
            was_fed, is_fed = _shapes_of(old, new)
            return f"{model} is fed {is_fed}, and used to get {was_fed}"
        case why.SettingsChanged(model, differences):
            changed = ", ".join(f"{name} {old or 'default'} -> {new or 'default'}" for name, old, new in differences)
            return f"the session of {model} changed: {changed}"
        case why.FileChanged(model, old_model, cause):
            changed = f"the file {model} changed" if model == old_model else f"{model} replaced {old_model}"
            return changed + (f": {model_causes.describe_cause(cause)}" if cause else "")
        case why.RuntimeSlower(model, change, cause):
            if cause:
                return f"in {model}, {model_causes.describe_cause(cause)}"
            return f"{model} runs slower with {model_causes.describe_suspects([change])}"
        case why.SeveralDifferences(several):
            return "one or more of these: " + "; ".join(map(_reason, several))
        case why.FunctionSlower(function, is_new, inner, opaque):
            text = f"the {'new ' * is_new}function {_function(function)} takes {'the time' if is_new else 'longer'}"
            return text + (f", mostly in {_function(inner)}" if inner else "") + _unseen(opaque)
        case why.RunsSlower(model, ratio, suspects):
            ending = f"with {model_causes.describe_suspects(suspects)}" if suspects else "for no reason that was seen"
            return f"the runs of {model} take longer ({format_change(ratio)}) {ending}"
        case why.PythonSlower(opaque):
            return "the time outside the models grew, in no one function" + _unseen(opaque)


def _function(function: why.Function) -> str:
    return f"{function.name} at {function.file}:{function.line}" if function.file else function.name


def _unseen(opaque: Sequence[str]) -> str:
    return f", or {listed(opaque)} does, which the gate can't see inside" if opaque else ""


def _shapes_of(old: Sequence[TracedRuns], new: Sequence[TracedRuns]) -> tuple[str, str]:
    """What each side feeds, as far as it differs: the types only if they do, and an input's name only if needed."""

    def of(runs: Sequence[TracedRuns], name: str) -> dict[str, float]:
        counts: dict[str, float] = {}
        for one in runs:
            counts[one.inputs.get(name, "nothing")] = counts.get(one.inputs.get(name, "nothing"), 0) + one.count
        return counts

    def shares(counts: dict[str, float]) -> dict[str, float]:
        return {text: round(count / sum(counts.values()), 2) for text, count in counts.items()}

    names = list(dict.fromkeys(name for one in (*new, *old) for name in one.inputs)) or [""]
    differing = [name for name in names if shares(of(old, name)) != shares(of(new, name))] or names
    name = max(differing, key=lambda one: max(map(element_count, of(new, one))) - max(map(element_count, of(old, one))))
    sides = of(old, name), of(new, name)
    has_one_type = len({text.partition("[")[0] for side in sides for text in side}) == 1

    def shown(text: str) -> str:
        return text.partition("[")[2].rstrip("]") or "a scalar" if has_one_type else text

    def mix(counts: dict[str, float]) -> str:
        if len(counts) == 1:
            return shown(next(iter(counts)))
        if len(counts) <= _SHAPES_LISTED:
            return "a mix of " + " and ".join(f"{shown(text)} ({_times(count)})" for text, count in counts.items())
        smallest, *_, largest = sorted(counts, key=element_count)
        return f"a mix of {len(counts)} shapes from {shown(smallest)} to {shown(largest)}"

    return mix(sides[0]), mix(sides[1]) + (f" as {name}" if len(differing) < len(names) else "")


def _times(count: float) -> str:
    return "once" if count == 1 else f"{count:.3g} times"


def _times_of(part: why.PartTimes, has_old: bool) -> str:
    if has_old and part.old_ms and part.new_ms:
        return Metric.MEDIAN.show_both(part.old_ms, part.new_ms)
    shown = (part.old_ms, part.new_ms) if has_old else (part.new_ms,)
    return " -> ".join(format_ms(ms) if ms else "none" for ms in shown)


def explanation_rows(explanation: why.CodeExplanation) -> list[tuple[str, str]]:
    has_old = "old" in explanation.sessions
    parts = sorted(explanation.parts, key=lambda part: part.old_ms - part.new_ms)[:_PARTS_LISTED]
    labels = {"runs": "runs of {}", "builds": "building {}", "python": "Python"}
    split = ", ".join(f"{labels[part.part].format(part.model)} {_times_of(part, has_old)}" for part in parts)
    rest = explanation.cause.findings[_IN_THE_FIRST_LINE:] if isinstance(explanation.cause, why.Findings) else ()
    return [
        *(("also", _finding(one)) for one in rest),
        ("a call", split and f"{split} (traced, so they don't add up to the latency)"),
    ]
