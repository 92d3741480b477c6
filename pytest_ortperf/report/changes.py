"""Changes, in words."""

from collections.abc import Iterable, Sequence

from pytest_ortperf.domain.changes import (
    Change,
    CodeChanged,
    LoadedModelsChanged,
    ModelChanged,
    OptionChanged,
    PackageChanged,
    PythonChanged,
    RuntimeChanged,
    SourcesChanged,
    TestChanged,
    VariableChanged,
    WorkloadChanged,
    differences,
    is_digest,
)
from pytest_ortperf.domain.records import WorkloadRecord
from pytest_ortperf.domain.results import Report, Weakening
from pytest_ortperf.domain.text import counted

_MOST_LISTED = 3


def describe_change(change: Change) -> str:
    match change:
        case ModelChanged(old, new):
            return f"model {old.digest[:6]} -> {new.digest[:6]}"
        case RuntimeChanged(old, new):
            return f"{old} -> {new}"
        case OptionChanged(name, old, new):
            return describe_difference(name, old, new)
        case VariableChanged(name, old, new):
            shown = (value and ("(not shown)" if is_digest(value) else value) for value in (old, new))
            return describe_difference(name, *shown)
        case WorkloadChanged(old, new):
            return f"inputs {describe_workloads(old, new)}"
        case CodeChanged(()):
            return "code"
        case CodeChanged(paths) if all(path.endswith((".onnx", ".ort")) for path in paths):
            return f"model in {listed(paths)}"
        case CodeChanged(paths):
            return f"code in {listed(paths)}"
        case TestChanged(paths):
            return f"test in {listed(paths)}"
        case LoadedModelsChanged(old, new):
            was, now = (listed([f"{one.name} ({one.model.digest[:6]})" for one in side]) for side in (old, new))
            return f"model {was or 'none'} -> {now or 'none'}"
        case PythonChanged(old, new):
            return f"Python {old} -> {new}"
        case SourcesChanged(made):
            return f"files that {listed(made)} may be made from" if made else "files that `build` may read"
        case PackageChanged(name, old, new):
            return f"{name} {old or 'not imported'} -> {new or 'not imported'}"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def describe_changes(changes: Iterable[Change]) -> str:
    return "; ".join(map(describe_change, changes))


def describe_difference(name: str, old: str | None, new: str | None) -> str:
    return f"{name} {old or 'unset'} -> {new or 'unset'}"


def describe_workloads(old: WorkloadRecord, new: WorkloadRecord) -> str:
    """By the dimensions' names where those tell the whole change, and else by the inputs' shapes."""
    feeds = [old.feeds or [], new.feeds or []]
    if any(len(kinds) > 1 for kinds in feeds):
        return f"{_mix(old)} -> {_mix(new)}"
    shared = old.dims.keys() & new.dims.keys()
    found = list(differences(*({name: str(one.dims[name]) for name in shared} for one in (old, new))))
    if not found and all(feeds):
        found = list(differences(*(kinds[0].inputs for kinds in feeds)))
    return ", ".join(describe_difference(*one) for one in found[:_MOST_LISTED]) or "of other sizes"


def _mix(workload: WorkloadRecord) -> str:
    """The first input stands for each kind of feed."""
    if not workload.feeds:
        return ", ".join(f"{name} {size}" for name, size in workload.dims.items())
    kinds = [f"{kind.count} of {min(kind.inputs.items(), default=('', 'nothing'))[1]}" for kind in workload.feeds]
    more = f" and {counted(len(kinds) - _MOST_LISTED, 'other shape')}" if len(kinds) > _MOST_LISTED else ""
    return f"({', '.join(kinds[:_MOST_LISTED])}{more})"


# How a branch has weakened the gate, in words.


_MOST_REMOVED_CASES = 10


def heading(report: Report) -> str:
    return "This branch weakens the gate" if _any_found(report) else "This branch may weaken the gate"


def _any_found(report: Report) -> bool:
    return any(one.kind != "not_checked" for one in report.weakened)


def describe(one: Weakening) -> str:
    match one.kind:
        case "removed":
            return f"{one.what} is no longer gated"
        case "not_checked":
            return f"{one.where}: couldn't compare {one.what}"
        case _:
            return f"{one.where}: {one.what} {one.before or 'none'} -> {one.after or 'none'}"


def lines(report: Report, every: bool = False) -> list[str]:
    removed = [one for one in report.weakened if one.kind == "removed"]
    shown = removed if every else removed[:_MOST_REMOVED_CASES]
    found = [describe(one) for one in (*(one for one in report.weakened if one.kind != "removed"), *shown)]
    if len(shown) < len(removed):
        found.append(f"{len(removed) - len(shown):,} more cases are no longer gated; the JSON report lists them")
    return found
