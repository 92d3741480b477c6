"""The message of a case. Its first line says what happened and why."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_ortperf.domain import checks, errors
from pytest_ortperf.domain.changes import Change, OptionChanged, WorkloadChanged, changes_the_work
from pytest_ortperf.domain.checks import Against, Answer, MovedNodes, Ratio, State
from pytest_ortperf.domain.evidence import OutputDifference
from pytest_ortperf.domain.metrics import CALLS_TO_GATE, MEMORIES, Metric
from pytest_ortperf.domain.notes import ContextChanged
from pytest_ortperf.domain.units import format_change, format_fraction, format_ms
from pytest_ortperf.domain.verdicts import Judgement, Method, Remedy, Verdict
from pytest_ortperf.gate.cases import Conclusion
from pytest_ortperf.judge.answers import verdict_of
from pytest_ortperf.judge.stored import WATCH_S
from pytest_ortperf.report.causes import describe_cause, explanation_rows
from pytest_ortperf.report.changes import describe_changes, describe_difference
from pytest_ortperf.report.notes import describe_not_made
from pytest_ortperf.report.phrases import machine_text

_NOTHING_COMPARED = "Nothing was compared"
# A profile of calls says nothing about these.
NOT_IN_A_PROFILE = (Metric.SIZE, *MEMORIES, Metric.LOAD)


class Commands(NamedTuple):
    """What the user can type, for one case."""

    rerun: str
    accept: str
    accept_report: str
    """Records what this very run measured."""


def message(found: Conclusion, commands: Commands, base_ref: str | None) -> str:
    outcome, explanation = found.outcome, found.explanation
    rows = [("changed", _what_changed(found)), *(explanation_rows(explanation) if explanation else [])]
    if outcome.would_fail or outcome.accepted or explanation:
        rows.append(("rerun", commands.rerun))
    if outcome.accepted and not found.policy.update:
        rows.append(("accepted", f"this branch updated its baseline; the comparison is with {base_ref}"))
    match outcome.remedy:
        case Remedy.UPDATE:
            rows.append(("accept", commands.accept))
        case Remedy.ACCEPT_THIS_RUN:
            rows += [("update", _beyond_the_update(found.judgement.answers)), ("accept", commands.accept_report)]
        case Remedy.DROP_THE_BASE:
            rows.append(
                ("accept", "no update excuses this; to judge by the branch's own baseline, pass --ort-base=none")
            )
    return "\n".join([headline(found), *labelled(rows)])


def labelled(rows: Sequence[tuple[str, str]]) -> list[str]:
    return [f"{label + ':':8} {text}" for label, text in rows if text]


def _what_changed(found: Conclusion) -> str:
    if found.plan.changes or found.judgement.verdict is not Verdict.REGRESSED or found.plan.method is not Method.STORED:
        return describe_changes(found.plan.changes)
    drift = [one for note in found.notes if isinstance(note, ContextChanged) for one in note.differences]
    listed = "; ".join(describe_difference(*one) for one in drift)
    return listed or "nothing that is recorded; look at the driver, the system or its libraries"


def _beyond_the_update(answers: Sequence[Answer]) -> str:
    check = next(answer.check for answer in answers if answer.state is State.FAILED and not answer.is_allowed)
    if check.allowance is None or check.allowance <= check.limit:
        return f"this branch updated its baseline, but that update saw no such change in {_label(check.metric)}"
    return (
        f"this branch updated its baseline, but what that update saw accepts a change in {_label(check.metric)} "
        f"only up to {check.allowance:.1%}"
    )


def headline(found: Conclusion) -> str:
    """A sentence for each thing that went wrong, the worst first. If nothing did, one for the latency."""
    plan, judgement = found.plan, found.judgement
    by_verdict: dict[Verdict | None, list[Answer]] = {}
    for answer in judgement.answers:
        by_verdict.setdefault(verdict_of(answer, plan), []).append(answer)
    sentences = [
        *(describe_not_made(answer.check, checks.NotMeasurable()) for answer in by_verdict.get(Verdict.ERROR, [])),
        *map(_broken_limit, by_verdict.get(Verdict.OVER_BUDGET, [])),
        *_regressions(found, by_verdict.get(Verdict.REGRESSED, [])),
        *(_not_compared(found, answer) for answer in by_verdict.get(Verdict.INCOMPARABLE, [])),
    ]
    if sentences:
        return " ".join(dict.fromkeys(sentences))
    no_baseline = "There is no baseline for this case, and CI records none."
    if judgement.verdict is Verdict.INCONCLUSIVE:
        lacks_one = Verdict.NEW in by_verdict and found.policy.in_ci and found.outcome.would_fail
        return f"{no_baseline} " * lacks_one + _undecided(by_verdict[Verdict.INCONCLUSIVE], plan.method, judgement)
    if judgement.verdict is Verdict.NEW:
        return no_baseline if found.outcome.would_fail else "Recorded: there was no baseline."
    if judgement.verdict is Verdict.UNCHANGED:
        return f"{_NOTHING_COMPARED}: nothing recorded has changed, and {_why_no_times(plan.stored is not None)}."
    latency = next(
        answer
        for answer in judgement.answers
        if (answer.check.metric, answer.check.against) == (Metric.MEDIAN, judgement.reported)
    )
    opening = "Improved" if judgement.verdict is Verdict.IMPROVED else "Within the limit"
    return f"{opening}: {_figure(latency)}, against {_other_side(latency.check.against)}."


def _label(metric: Metric) -> str:
    return {Metric.MEDIAN: "latency", Metric.MEAN: "mean latency"}.get(metric, metric)


def _figure(answer: Answer, judgement: Judgement | None = None) -> str:
    assert isinstance(answer.found, Ratio)
    label = _label(answer.check.metric)
    if answer.check.metric is Metric.FEED and judgement:
        label = f"latency with {judgement.feeds[answer.check.against][0].label}"
    limit = f"limit {format_fraction(answer.check.limit)}"
    if times := answer.times:
        limit += f"; {times.of} {format_ms(times.old_ms)} -> {format_ms(times.new_ms)}{machine_text(times)}"
    return f"{label} {format_change(*answer.found)} ({limit})"


def _figures(answers: Sequence[Answer], judgement: Judgement) -> str:
    """The mean says nothing new beside the median, or beside the feed that slowed."""
    has_median = any(answer.check.metric in (Metric.MEDIAN, Metric.FEED) for answer in answers)
    shown = (answer for answer in answers if not (has_median and answer.check.metric is Metric.MEAN))
    return ", ".join(_figure(answer, judgement) for answer in shown if isinstance(answer.found, Ratio))


def _other_side(against: Against) -> str:
    return "its stored times" if against is Against.STORED_TIMES else "the old one, replayed"


def describe_outputs(difference: OutputDifference, whose: str, limit: float) -> str:
    name, amount = difference
    if math.isinf(amount):
        return f"The output {name!r} is missing, or differs from {whose} in shape or in being finite."
    return f"The output {name!r} differs from {whose} by {amount * 100:.3g}% (limit {limit * 100:g}%)."


def _broken_limit(answer: Answer) -> str:
    check = answer.check
    match answer.found:
        case OutputDifference() as difference:
            whose = "the CPU's" if check.against is Against.CPU else "the old side's"
            return describe_outputs(difference, whose, check.limit)
        case MovedNodes() as nodes:
            return f"{describe_cause(nodes)}."
        case float(figure):
            show = check.metric.show
            return f"Over budget: {check.metric} is {show(figure)}, and its budget is {show(check.limit)}."
        case _:
            return f"Regressed: {_figure(answer)}."


def _regressions(found: Conclusion, failed: Sequence[Answer]) -> list[str]:
    sentences = [_broken_limit(answer) for answer in failed if not isinstance(answer.found, Ratio)]
    workload = next((change for change in found.plan.changes if isinstance(change, WorkloadChanged)), None)
    for against in (Against.OLD_SIDE, Against.SAME_WORK, Against.STORED_TIMES):
        answers = [answer for answer in failed if answer.check.against is against and isinstance(answer.found, Ratio)]
        if not answers:
            continue
        metrics, figures = {answer.check.metric for answer in answers}, _figures(answers, found.judgement)
        if metrics == {Metric.MEAN}:
            figures += ", so some calls are much slower than the typical one"
        cause = found.explanation.cause if found.explanation and metrics.difference(NOT_IN_A_PROFILE) else None
        if against is Against.OLD_SIDE and workload and metrics != {Metric.SIZE}:
            cause = workload
        opening = "Regressed"
        if against is Against.SAME_WORK:
            opening += f" with both sides on today's {_work_that_changed(found.plan.changes)}"
        sentences.append(
            f"{opening}: {describe_cause(cause)}; {figures}."
            if cause
            else f"{opening}: {figures}, against {_other_side(against)}."
        )
    return sentences


def _work_that_changed(changes: Sequence[Change]) -> str:
    match next(filter(changes_the_work, changes), None):
        case OptionChanged(name=name):
            return name
        case WorkloadChanged():
            return "inputs"
    return "test"


def _why_no_times(inputs_differ: bool) -> str:
    return (
        "the inputs differ from those that were timed"
        if inputs_differ
        else "no times are stored for this kind of machine"
    )


def _not_compared(found: Conclusion, answer: Answer) -> str:
    match answer.reason:
        case checks.NoOldSide(obstacle):
            return f"{_NOTHING_COMPARED}: {obstacle}. {_remedy(found, obstacle)}"
        case checks.NoStoredTimes(inputs_differ):
            why = _why_no_times(inputs_differ)
            return f"{_NOTHING_COMPARED}: stored times were asked for, and {why}. Record some with --ort-update."
        case reason:
            return describe_not_made(answer.check, reason or checks.NotMeasurable())


def _remedy(found: Conclusion, obstacle: errors.Unobtainable) -> str:
    if not found.policy.uses_baselines:
        return "Give --ort-against a version that runs here and does the same work."
    if obstacle.is_lasting:
        return "If that is intended, start afresh with --ort-update."
    if isinstance(obstacle, errors.ModelUnreachable):
        remedy = "Mend that, and run again"
    elif isinstance(obstacle, errors.ModelNotFound):
        remedy = "Keep old models in git or in an --ort-store"
    elif isinstance(obstacle, errors.CodeNotFound):
        remedy = "Commit the code together with its baseline"
    elif isinstance(obstacle, errors.PackageNotFound):
        remedy = "Make the old version's wheel available on your package index"
    else:
        remedy = "Make the old runtime available (`ortperf runtimes sync` with a network)"
    has_times = found.plan.stored is not None and found.plan.is_on_the_same_work(Against.OLD_SIDE)
    return remedy + (
        "; or use the coarser --ort-method=stored." if has_times else "; or start afresh with --ort-update."
    )


def _undecided(answers: Sequence[Answer], method: Method, judgement: Judgement) -> str:
    first = answers[0]
    limit = 1 + first.check.limit
    match first.reason, first.found:
        case _, None:
            return (
                f"The limit on {first.check.metric} is undecided: it needs {CALLS_TO_GATE[first.check.metric]} calls "
                "in a process, and --ort-max-time leaves too few. Raise it, or gate a lower percentile."
            )
        case checks.MachineBusy(taken), _:
            return (
                f"Not judged: other work on this machine took {taken:.0%} of its time, which could explain why "
                f"{_label(first.check.metric)} is over its limit. Run it again when the machine is quieter."
            )
        case _, float(figure):
            metric = first.check.metric
            return (
                f"One process had a {metric} of {metric.show(figure)}, over its budget of "
                f"{metric.show(first.check.limit)}. There was no time to confirm that in another; raise --ort-max-time."
            )
        case checks.MachineSlower(slowdown), _:
            return (
                f"It looks slower, but so does the machine: a reference workload is at {format_change(slowdown)}. "
                f"Only a slowdown beyond {format_change(limit * slowdown)} could have been seen."
            )
        case checks.MachineFaster(hidden), _:
            return (
                "The machine is faster than when the times were recorded, and the model hasn't gained as much, which "
                f"could hide a slowdown of {format_change(hidden)}. Record it again on a quiet machine."
            )
        case _, Ratio(value, low, high) if method is Method.REPLAY:
            is_rate = first.check.metric.more_is_better
            smallest = (1 - first.check.limit) * value / (high or value) if is_rate else limit * value / (low or value)
            return (
                f"Time ran out with {_figures(answers, judgement)}. The smallest change in {first.check.metric} "
                f"that could have failed it is {format_change(smallest)}; "
                "raise --ort-max-time, or use a quieter machine."
            )
        case _:
            return f"It looks slower, but stored times need {WATCH_S:g} s to be sure; raise --ort-max-time."
